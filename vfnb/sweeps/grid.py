"""The cells of a sweep: each combination of its arguments, with its labels and the name of its folder."""

import copy
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vfnb.env import Env
from vfnb.models.model import Model, checked_model, describe_model, model_digest, spec_of, url_of
from vfnb.records.config import merge_sampling
from vfnb.records.errors import ConfigError
from vfnb.rollout.context import EnvSpec, env_spec_of
from vfnb.rollout.flows.base import has_hook
from vfnb.support.text import one_line
from vfnb.tasks.taskset import Taskset, as_taskset, whole_number


class Labels(NamedTuple):
    """What a cell is called in the table."""

    env: str
    model: str
    system_prompt: str | None
    sampling: str

    def __str__(self) -> str:
        return " · ".join(one_line(part, 60) for part in self if part)


@dataclass
class Cell:
    """One combination, which becomes one run."""

    labels: Labels
    env_spec: EnvSpec
    tasks: Taskset
    model: Model
    url: str | None
    sampling: Mapping[str, Any] | None
    digest: str
    """Of its model, system prompt and sampling."""

    @property
    def folder(self) -> str:
        model = self.model.name.rpartition("/")[2]
        return f"{_slug(self.labels.env)}-{_digest(self.labels.env)[:6]}--{_slug(model)}--{self.digest}"


class _ModelChoice(NamedTuple):
    """One of a sweep's models, with what tells it from the others."""

    label: str
    model: Model
    url: str | None
    identity: str


def make_cells(envs: Any, models: Any, system_prompt: Any, sampling: Any, n: int | None) -> list[Cell]:
    """In the table's order: by environment, then model, system prompt and sampling."""
    others = list(itertools.product(_models(models), _prompts(system_prompt), _samplings(sampling)))
    cells: dict[str, Cell] = {}
    for env_label, env in _envs(envs).items():
        env_spec, tasks = env_spec_of(env), as_taskset(env.tasks)
        if n is not None:
            # Taken once, since an endless taskset may give other tasks each time that it is read.
            tasks = tasks.take(whole_number(n, "n", least=1))
        for choice, (prompt_label, given_prompt), given_sampling in others:
            prompt = env_spec.system_prompt if given_prompt is None else given_prompt
            merged = merge_sampling(choice.model.sampling, given_sampling)
            in_words = ", ".join(f"{key}={value}" for key, value in sorted(merged.items()))
            labels = Labels(env_label, choice.label, prompt_label or prompt, in_words)
            digest = _digest([choice.identity, prompt, merged])
            cell = Cell(labels, _own_spec(env_spec, prompt), tasks, choice.model, choice.url, given_sampling, digest)
            if cells.setdefault(cell.folder, cell) is not cell:
                raise ConfigError(
                    f"Two cells have the same model, system prompt and sampling: {labels}. Leave one out; rollouts= "
                    "gives more samples. If they are different models, give Model.from_function a name for each, or "
                    'pass them in a dict: {"first": a, "second": b}.'
                )
    return list(cells.values())


def _own_spec(env_spec: EnvSpec, system_prompt: str | None) -> EnvSpec:
    """A flow that starts and stops is copied, or the first cell to end would close what the others are using."""
    flow = env_spec.flow
    if has_hook(flow, "start") or has_hook(flow, "stop"):
        flow = copy.copy(flow)
    return replace(env_spec, system_prompt=system_prompt, flow=flow)


def _choices(given: Any, argument: str) -> list[tuple[str | None, Any]]:
    """One value, a list or a dict of names, as pairs of a name, if there is one, and a value."""
    choices: list[tuple[str | None, Any]] = [(None, given)]
    if isinstance(given, Mapping):
        if not all(isinstance(name, str) and name for name in given):
            raise ConfigError(f'The names in {argument} must be text, as in {{"baseline": ...}}.')
        choices = list(given.items())
    elif isinstance(given, set | frozenset):
        raise ConfigError(f"{argument} is a set, which has no first item to compare the others with. Use a list.")
    elif isinstance(given, Iterable) and not isinstance(given, str | Taskset):
        choices = [(None, item) for item in given]
    if not choices:
        raise ConfigError(f"{argument} is empty, so there is nothing to run. Give at least one.")
    return choices


def _envs(given: Any) -> dict[str, Env]:
    envs: dict[str, Env] = {}
    for name, env in _choices(given, "envs"):
        if not isinstance(env, Env):
            raise ConfigError(f"envs takes a vf.Env, a list of them or a dict of names, not a {type(env).__name__}.")
        label = name or env.name
        if label in envs:
            raise ConfigError(
                f"Two environments are called {label!r}, and a sweep finds their results again by name. Give each its "
                'own, with vf.Env(..., name="easy"), or pass a dict: {"easy": a, "hard": b}.'
            )
        envs[label] = env
    return envs


def _models(given: Any) -> list[_ModelChoice]:
    choices = []
    for name, model in _choices(given, "models"):
        url = url_of(checked_model(model))
        identity = [model_digest(describe_model(model)), url, name if _has_unsaved_settings(model) else None]
        choices.append(_ModelChoice(name or model.name, model, url, _digest(identity)))
    return [choice._replace(label=_distinct_label(choice, choices)) for choice in choices]


def _has_unsaved_settings(model: Model) -> bool:
    """Whether headers, a URL's query or a function's values may make it another model. Its label then tells."""
    spec = spec_of(model)
    address = spec.address
    return bool(not spec.named or address.headers or address.headers_from_env or "?" in (address.base_url or ""))


def _distinct_label(choice: _ModelChoice, choices: list[_ModelChoice]) -> str:
    namesakes = [other for other in choices if other.label == choice.label and other.identity != choice.identity]
    if not namesakes:
        return choice.label
    if choice.url and all(other.url != choice.url for other in namesakes):
        parts = urlsplit(choice.url)
        return f"{choice.label} at {parts.netloc}{parts.path.removesuffix('/v1')}"
    return f"{choice.label} {choice.identity[:6]}"


def _prompts(given: Any) -> list[tuple[str | None, str | None]]:
    prompts = _choices(given, "system_prompt")
    for _, prompt in prompts:
        if not isinstance(prompt, str | None):
            raise ConfigError(f"A system prompt is text, or None for the Env's own, not a {type(prompt).__name__}.")
    return prompts


def _samplings(given: Any) -> list[Any]:
    if not isinstance(given, Mapping):
        return [sampling for _, sampling in _choices(given, "sampling")]
    if given and all(isinstance(value, Mapping) for value in given.values()):
        raise ConfigError(
            "This sampling could be one with nested settings, or several with names. Give a list, with a dict for "
            'each: sampling=[{"temperature": 0}, {"temperature": 1}].'
        )
    return [given]


def _digest(value: Any) -> str:
    """Saved sweeps depend on it, so it must never change. A temperature of 1 is that of 1.0."""
    numbers_alike = json.loads(json.dumps(value), parse_float=_whole_if_possible)
    return hashlib.sha256(json.dumps(numbers_alike, sort_keys=True).encode()).hexdigest()[:12]


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:40].strip("-.") or "x"
