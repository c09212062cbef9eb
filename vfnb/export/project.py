"""A project's folder: its name, the files that every project has, `vfnb init`'s scaffold, and writing it safely."""

import hashlib
import json
import keyword
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vfnb.engine.source import is_library, location
from vfnb.records.errors import ConfigError
from vfnb.support.version import __version__

MANIFEST = ".vfnb-export.json"

_PYPROJECT = """\
[build-system]
requires = ["hatchling>=1.26"]
build-backend = "hatchling.build"

[project]
name = "{name}"
version = "0.1.0"
description = "A vfnb environment."
readme = "README.md"
requires-python = ">={python}"
# vfnb is left out on purpose. It is on no public index, so pip would fetch whatever a stranger put under that name.
dependencies = [{dependencies}]

[tool.hatch.build]
# A .gitignore further up must not keep the data out of the wheel.
ignore-vcs = true
exclude = ["__pycache__"]

[tool.hatch.build.targets.wheel]
packages = ["{module}"]

[tool.hatch.build.targets.sdist]
only-include = ["{module}", "tests"]

[tool.pytest.ini_options]
pythonpath = ["."]
"""

_README = """\
# {name}

A vfnb environment. Its code is in `{module}/environment.py`.
{problems}
## Install

It needs vfnb {version} or later, which is on no public index: install that from your own copy, never by name.
In this folder, run:

```sh
pip install /path/to/vfnb .
```

## Use

```sh
vfnb eval {name} -m MODEL -n 5
```

```python
import vfnb as vf

env = vf.load("{name}")  # or, without installing it, this folder's path
```

With pytest installed, `pytest` runs its tests.
{variables}{notes}"""

SUPPORT = '''\
"""What the generated code needs in order to bring back values that were exported."""

import io
import json
import os
import pickle
from pathlib import Path

from vfnb import ConfigError

_HERE = Path(__file__).parent


def stored(name, *references):
    """A value from a file in `_data`. A pickle holds the position of each of `references`, and no copy of it."""
    content = (_HERE / "_data" / name).read_bytes()
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in content.splitlines() if line.strip()]
    if name.endswith(".json"):
        return json.loads(content)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position):
            return references[position]

    return Unpickler(io.BytesIO(content)).load()


def tasks_from(rows, task_class, data_class, config=None):
    return [task_class(data_class(**row), config) for row in rows]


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

EXPORT_TEST = '''\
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

# The parts of `vfnb init`'s scaffold.

_ENVIRONMENT = '''\
"""The {name} environment: products of two numbers. Replace the tasks and the reward with your own."""

{standard_imports}import random

{other_imports}import vfnb as vf


def make_rows(size: int, seed: int) -> list[dict[str, object]]:
    """A row for each task. Rewards ask for its columns by name."""
    rng = random.Random(seed)
    pairs = rng.sample([(a, b) for a in range(12, 100) for b in range(12, 100)], size)
    return [{{"prompt": f"What is {{a}} times {{b}}?", "answer": a * b}} for a, b in pairs]


def correct(reply: str, answer: int) -> float:
    """The reply's final number is the answer."""
    return vf.graders.number(reply, answer)
{additions}

def load(size: int = 50, seed: int = 0) -> vf.Env:
    """These are the settings, as in `vf.load("{name}", size=10)`."""
    return vf.Env(
        make_rows(size, seed),
        rewards=[correct],{extras}
        system_prompt="End your reply with the number.",
        name="{name}",
    )
'''

_TOOL = '''

def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b
'''

_ANSWER = '''

async def answer(client: openai.AsyncOpenAI, messages: list) -> None:
    """Add the model's reply to the conversation."""
    completion = await client.chat.completions.create(model="any", messages=messages)
    messages.append(completion.choices[0].message)
'''

_ANSWER_WITH_TOOL = '''

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": multiply.__doc__, "parameters": NUMBERS}}]


async def answer(client: openai.AsyncOpenAI, messages: list) -> None:
    """Add the model's reply to the conversation. A harness runs its own tools."""
    while True:
        completion = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            return
        for call in reply.tool_calls:
            try:
                arguments = json.loads(call.function.arguments)
                result = multiply(int(arguments["a"]), int(arguments["b"]))
            except (ValueError, TypeError, KeyError) as error:
                result = f"Error: {error!r}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
'''

_HARNESS = '''

class CheckAgain(vf.Harness):
    """Your own loop around the model. Each call to `endpoint` goes to the run's model, and onto the trace."""

    APPENDS_SYSTEM_PROMPT = True

    async def launch(self, endpoint: str, secret: str, data: vf.TaskData) -> None:
        messages = [{"role": "system", "content": data.system_prompt}, {"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await answer(client, messages)
            messages.append({"role": "user", "content": "Check your work, then give your final answer."})
            await answer(client, messages)
'''

_TEST = """\
import vfnb as vf

from {module} import load


def test_the_right_answer_is_rewarded_and_doing_nothing_is_not():
    assert vf.wait(load(size=5).validate(progress=False)).ok


def test_no_worthless_reply_earns_the_reward():
    assert vf.wait(load(size=5).audit(progress=False)).ok


def test_a_model_that_knows_the_answers_scores_1(tmp_path):
    env = load(size=5)
    answers = {{task.prompt: str(task.answer) for task in env.tasks}}
    model = vf.Model.from_function(lambda messages: answers[messages[1].text])
    run = vf.wait(env.run(model, output_dir=tmp_path, progress=False))
    assert run.episodes.reward.tolist() == [1] * 5
"""


def module_name(name: str) -> str:
    """`My-Env` is imported as `my_env`."""
    module = name.replace("-", "_").lower() if isinstance(name, str) else ""
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", module):
        raise ConfigError(
            f"{name!r} cannot name a package. Use ASCII letters, digits, - and _, from a letter on, as in word-games."
        )
    installed = location(module) if is_library(module) else None
    is_a_library = installed is not None and not (installed / "environment.py").is_file()  # An earlier export has one.
    is_pythons = keyword.iskeyword(module) or module in sys.stdlib_module_names or module in ("vfnb", "tests")
    is_bundled = (Path(__file__).parents[1] / "envs" / f"{module}.py").exists()
    if is_a_library or is_pythons or is_bundled:
        raise ConfigError(
            f"{module!r} already has a meaning: in Python, or as a bundled environment or an installed library. "
            f"Choose another name, such as {name}-env."
        )
    return module


def project_name(module: str) -> str:
    return module.replace("_", "-")


def project_files(
    module: str,
    test: str,
    python: str = "3.11",
    dependencies: Sequence[str] = (),
    problems: Sequence[str] = (),
    variables: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> dict[str, bytes]:
    names = {"name": project_name(module), "module": module}
    listed = "".join(f"\n    {json.dumps(line)}," for line in dependencies) + "\n" * bool(dependencies)
    texts = {
        "pyproject.toml": _PYPROJECT.format(**names, dependencies=listed, python=python),
        "README.md": _README.format(
            **names,
            version=__version__,
            problems=_section("Incomplete: mend these before you trust its scores", problems),
            variables=_section("Environment variables", variables),
            notes=_section("Notes", notes),
        ),
        f"tests/test_{module}.py": test,
    }
    return {path: text.encode(errors="backslashreplace") for path, text in texts.items()}


def _section(title: str, items: Sequence[str]) -> str:
    return f"\n## {title}\n\n" + "".join(f"- {item}\n" for item in items) if items else ""


def scaffold(module: str, *, with_tool: bool, with_harness: bool) -> dict[str, bytes]:
    additions, extras = _TOOL * with_tool, "\n        tools=[multiply]," * with_tool
    if with_harness:
        additions += (_ANSWER_WITH_TOOL if with_tool else _ANSWER) + _HARNESS
        extras = '\n        agent={"harness": CheckAgain, "max_turns": 8},'
    code = _ENVIRONMENT.format(
        name=project_name(module),
        standard_imports="import json\n" * (with_tool and with_harness),
        other_imports="import openai\n" * with_harness,
        additions=additions,
        extras=extras,
    )
    return project_files(module, _TEST.format(module=module)) | {
        f"{module}/__init__.py": b'from .environment import load\n\n__all__ = ["load"]\n',
        f"{module}/environment.py": code.encode(),
    }


class Destination:
    """The folder that an export writes to. Only what an earlier export wrote, and nobody has edited, is replaced."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        if any(part.exists() and not part.is_dir() for part in (path, *path.parents)):
            raise ConfigError(f"{path} is a file, or lies in one. Give the path of a folder.")
        if (path / MANIFEST).exists() and not overwrite:
            raise ConfigError(f"{path} holds an earlier export. Pass overwrite=True to replace it.")
        try:
            listed = dict(json.loads((path / MANIFEST).read_bytes())["files"])
        except (OSError, ValueError, LookupError, TypeError):
            listed = {}
        self._ours = {name: digest for name, digest in listed.items() if self._is_unchanged(name, digest)}

    def check(self, names: Iterable[str]) -> None:
        """Raise ConfigError if writing these would replace a file that an export did not leave as it is."""
        taken = [name for name in names if name not in self._ours and not _is_free(self.path, name)]
        if taken:
            raise ConfigError(
                f"{self.path} has {', '.join(taken[:5])}, which you wrote or edited, and an export never replaces "
                "your work. Move that away, or choose another folder."
            )

    def write(self, files: Mapping[str, bytes]) -> None:
        self.check(files)
        digests = {name: _digest(content) for name, content in files.items()}
        # Listed first, so that an interrupt leaves no new file that a later export would take for the user's.
        self._record(digests | self._ours)
        for name in self._ours:
            (self.path / name).unlink()
        self._record(digests)
        write_files(self.path, files)

    def _record(self, digests: Mapping[str, str]) -> None:
        write_files(self.path, {MANIFEST: json.dumps({"files": digests}, indent=1).encode()})

    def _is_unchanged(self, name: str, digest: str) -> bool:
        file = self.path / name
        is_inside = file.resolve() == file and file.is_relative_to(self.path)
        return is_inside and file.is_file() and _digest(file.read_bytes()) == digest


def _is_free(folder: Path, name: str) -> bool:
    """Whether nothing is there, and no file or link stands in the way."""
    file = folder / name
    parents = (parent for parent in file.parents if parent.is_relative_to(folder))
    return not file.exists() and file.resolve() == file and not any(parent.is_file() for parent in parents)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
