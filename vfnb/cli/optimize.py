"""`vfnb optimize`, which searches for a better system prompt."""

import inspect
import re
import shlex
import threading
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from vfnb.cli.console import as_json, say, stdout_kept_clear
from vfnb.cli.keys import ClientKeys, PolicyKeys, Progress, checked, load_selected
from vfnb.cli.sources import Sources, Table, flag
from vfnb.env import Env
from vfnb.models.model import Model
from vfnb.records.config import BaseConfig, merge_sampling
from vfnb.records.errors import ConfigError
from vfnb.support.concurrency import wait
from vfnb.training.prompt_search import PromptSearch, SearchPlan, SearchRequest, state_of

_VERIFIERS_NAMES = {"max_total_rollouts": "max_rollouts", "reflection_minibatch_size": "batch_size"}
_FROM_AN_EVAL = ("env", "select", "model", "client", "sampling")
_FLAGS = re.compile(r"(?<![\w/.-])(max_rollouts|num_train|num_val|num_test|batch_size|max_reward)(?![\w/-])")
_DEFAULTS = inspect.unwrap(Env.optimize_prompt).__kwdefaults__


class ReflectionConfig(BaseConfig):
    """The settings of the model that writes new prompts."""

    sampling: Table = Field(default_factory=dict)


class OptimizeKeys(PolicyKeys):
    """The keys of `vfnb optimize`."""

    reflection_model: str | None = None
    reflection_client: ClientKeys | None = None
    reflection: ReflectionConfig = ReflectionConfig()
    reflection_columns: list[str] | None = None
    initial_prompt: str | None = None
    max_rollouts: int = _DEFAULTS["max_rollouts"]
    num_train: int | None = None
    num_val: int | None = None
    num_test: int | None = None
    batch_size: int = _DEFAULTS["batch_size"]
    max_reward: float | None = None
    seed: int = 0
    rich: Progress | None = Progress()
    save_results: Literal[True] = True

    @field_validator("reflection_columns", mode="before")
    @classmethod
    def _accept_commas(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def optimize_command(arguments: Sequence[str]) -> int:
    sources = Sources.read(arguments)
    if isinstance(sources.given.get("resume"), str):
        raise ConfigError(
            "Here --resume takes no folder. Repeat the search's whole command with --run.name NAME --resume."
        )
    sources.require()
    if sources.saved:
        sources.saved.table = {key: value for key, value in sources.saved.table.items() if key in _FROM_AN_EVAL}
    for layer in (*sources.files, sources.flags):
        layer |= {new: layer.pop(old) for old, new in _VERIFIERS_NAMES.items() if old in layer}
    if sources.given.get("budget"):
        raise ConfigError("A search cannot keep to a budget of tokens or cost. Leave it out, and set --max-rollouts.")
    keys = checked(OptimizeKeys, sources.table(), sources.flags)

    with stdout_kept_clear(keys.as_json or keys.dry_run):
        env = load_selected(keys, sources)
    env.system_prompt = env.system_prompt if keys.initial_prompt is None else keys.initial_prompt
    options, env.last_search = _options(keys), None
    try:
        with stdout_kept_clear(keys.as_json or keys.dry_run):
            if keys.dry_run:
                plan = SearchPlan(SearchRequest(**options), env, threading.Event())
            else:
                wait(env.optimize_prompt(**options, progress=keys.rich is not None))
    except ConfigError as error:
        message = _FLAGS.sub(lambda match: flag(match[1]), str(error))
        error.args = (re.sub(r"(as|to) env\.system_prompt", r"\1 --initial-prompt", message),)
        raise
    finally:
        if search := env.last_search:
            print(as_json(_results(search)) if keys.as_json else search, flush=True)
            if search.state == "stopped":
                say(f"To go on, run the same command with --run.name {shlex.quote(search.path.name)} --resume")
    if keys.dry_run:
        splits = {name: [task.data.idx for task in tasks] for name, tasks in plan.splits.items()}
        print(as_json({"initial_prompt": plan.prompt, "max_rollouts": keys.max_rollouts, "task_idx": splits}))
        say("Dry run: no model was called.")
    return 0


def _options(keys: OptimizeKeys) -> dict[str, Any]:
    same_names = inspect.signature(SearchRequest).parameters
    return {key: value for key, value in keys if key in same_names} | {
        "model": keys.client.model(keys.model),
        "reflection_model": _reflection_model(keys),
        "concurrency": keys.max_concurrent,
        "name": keys.run.name,
        "resume": keys.resume_mode,
        # verifiers saves an empty list where none was named.
        "reflection_columns": keys.reflection_columns or None,
    }


def _reflection_model(keys: OptimizeKeys) -> Model:
    client = keys.reflection_client or keys.client.model_copy(update={"prices": None})
    if keys.reflection_model is None and client.type != "local":
        raise ConfigError("Name the model that writes new prompts with --reflection-model NAME. It may be that of -m.")
    try:
        model = client.model(keys.reflection_model or (None if keys.reflection_client else keys.model))
    except ConfigError as error:
        text = str(error).replace("--client.", "--reflection-client.")
        raise ConfigError(text.replace("--local", "--reflection-client.type local")) from None
    model.sampling = merge_sampling(keys.reflection.sampling)
    return model


def _results(search: PromptSearch) -> dict[str, Any]:
    test = search.comparison
    figures = ("difference", "stderr", "interval", "wins", "losses", "ties", "paired", "unscored")
    return {
        "path": search.path,
        "state": search.state,
        "rollouts": search.rollouts,
        "best_prompt": search.best_prompt,
        "test": test and {"start": test.a.mean, "best": test.b.mean} | {key: getattr(test, key) for key in figures},
        "candidates": state_of(search).rows(),
        "notes": list(state_of(search).notes.values()),
    }
