"""An exported package's README, test, `__init__` and support module."""

import hashlib
from collections.abc import Mapping, Sequence

from vfnb.export.layout import call, import_line, quoted, table
from vfnb.export.portrait import ENDLESS_SAMPLE, EnvDigest
from vfnb.export.project import instructions
from vfnb.export.report import Export
from vfnb.support.text import count

SUPPORT = '''\
"""What the generated code needs in order to bring back values that were exported."""

import ast
import json
import os
import pickle
from pathlib import Path

from vfnb import ConfigError

_HERE = Path(__file__).parent


def stored(name):
    """A value from a file in `_data`."""
    content = (_HERE / "_data" / name).read_bytes()
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in content.splitlines() if line.strip()]
    if name.endswith(".txt"):
        return ast.literal_eval(content.decode())
    return json.loads(content) if name.endswith(".json") else pickle.loads(content)


def packaged(path):
    """The full path of one of this package's files."""
    return str(_HERE / path)


def with_attributes(target, /, **attributes):
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
    return target


def restored(kind, /, **attributes):
    """An instance as it was when it was exported. Its `__init__` does not run again."""
    return with_attributes(object.__new__(kind), **attributes)


def require(variables):
    """At once, and not when a rollout has been paid for."""
    if unset := [f"{name} ({purpose})" for name, purpose in variables.items() if name not in os.environ]:
        raise ConfigError(f"{_HERE.name} needs environment variables that are not set: {'; '.join(unset)}.")


def not_carried(what):
    raise NotImplementedError(f"{what} could not be exported. Put it in here; README.md says why.")
'''

_TEST = '''\
import hashlib
import itertools

from {module} import load


def test_the_tasks_are_those_that_were_exported():
    """After changing them on purpose, update the count and the digest."""
    hashes = [task.hash for task in itertools.islice(load().tasks, {limit})]
    assert len(hashes) == {number}
    assert hashlib.sha256("".join(hashes).encode()).hexdigest()[:16] == "{digest}"


def test_the_rewards_have_their_weights():
    assert {{reward.name: reward.weight for reward in load().rewards}} == {weights}
'''


def init(load: str, variables: Mapping[str, str]) -> str:
    line = import_line(".environment", load, "load")
    if variables:
        purposes = table({name: quoted(purpose) for name, purpose in variables.items()})
        line = f"from ._support import require\n\n{call('require', purposes)}\n\n{line}  # noqa: E402"
    return f'{line}\n\n__all__ = ["load"]\n'


def test(module: str, survey: EnvDigest, weights: dict[str, float], is_bounded: bool) -> str:
    digest = hashlib.sha256("".join(survey.tasks).encode()).hexdigest()[:16]
    limit = None if is_bounded else ENDLESS_SAMPLE
    text = _TEST.format(module=module, limit=limit, number=len(survey.tasks), digest=digest, weights=weights)
    return text if weights else text.partition("\n\ndef test_the_rewards")[0]


def readme(module: str, export: Export, survey: EnvDigest, is_bounded: bool) -> str:
    size = count(len(survey.tasks), "task") if is_bounded else "endless tasks"
    parts = [f"# {export.name}", f"A vfnb environment with {size}. Its code is in `{module}/environment.py`."]
    rewards = [f"`{name}` (weight {weight:g})" for name, weight in survey.signals.get("reward", {}).items()]
    others = {kind: [f"`{name}`" for name in names] for kind, names in survey.signals.items() if kind != "reward"}
    held = {"reward": rewards, **others, "tool": [f"`{name}`" for name in survey.tools]}
    parts += _section("", [f"{kind.capitalize()}s: {', '.join(names)}" for kind, names in held.items() if names])
    parts += _section("Incomplete: mend these before you trust its scores", export.problems)
    parts += [instructions(module).rstrip()]
    parts += _section("Environment variables", [f"`{name}`: {use}." for name, use in export.variables.items()])
    return "\n\n".join([*parts, *_section("Notes", export.notes)]) + "\n"


def _section(title: str, items: Sequence[str]) -> list[str]:
    return [*([f"## {title}"] if title else []), "\n".join(f"- {item}" for item in items)] if items else []
