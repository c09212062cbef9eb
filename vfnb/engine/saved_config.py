"""The config that a run saves, which `vfnb eval @ file` runs again.

Beside the command's keys it has a record, which is no setting: what a resume compares, a digest of the tasks, and
under `unsaved` the keys that it could not fill in, each with the reason.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

from vfnb.agents.cast import RunContext
from vfnb.agents.recipe import EnvSpec
from vfnb.engine.settings import Settings, describe_scoring
from vfnb.models.model import Model, describe_model
from vfnb.tasks.select_config import inexpressible, select_table
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset

RECORD = "vfnb"

Gaps = dict[str, str]

_NO_ORIGIN = "its Env was built in Python, or loaded with an object or a secret as a setting"


def task_keys(
    env_spec: EnvSpec, taskset: Taskset, n: int | None, tasks: Sequence[AnyTask]
) -> tuple[Settings, Settings, Gaps]:
    """The `env` and `select` tables, their part of the record, and what they cannot hold."""
    gaps = {} if env_spec.origin else {"env": _NO_ORIGIN}
    steps = [*taskset._steps, *([] if n is None else [("limit", n)])]
    if step := inexpressible(steps):
        gaps["select"] = f"its tasks were chosen in Python, by a {step} that a config cannot hold"
    keys = {"env": env_spec.origin or {}, "select": None if step else select_table(steps)}
    return keys, {"num_tasks": len(tasks), "tasks": digest_of(tasks)}, gaps


def digest_of(tasks: Iterable[AnyTask]) -> str:
    """The order plays no part, as in a resume."""
    return hashlib.sha256(" ".join(sorted(task.hash for task in tasks)).encode()).hexdigest()[:32]


def model_keys(model: Model) -> tuple[Settings, Gaps]:
    """`model` and `client`, with no key and no header's value, and what they cannot hold."""
    if made_of := {"function": "a Python function", "transformers": "weights in memory"}.get(model._kind):
        return {"model": None, "client": None}, {"model": f"its model, {model.name}, was {made_of}"}
    if model._kind == "local":
        return {"model": model.name, "client": {"type": "local"} | ({} if model._tokens else {"tokens": False})}, {}
    described, retries = describe_model(model), model._retries
    client: Settings = {
        "type": "eval",
        **{key: described[key] for key in ("base_url", "api_key_var", "headers_from_env", "dialect")},
        **{key: described[key] for key in ("tokens", "tokenizer") if key in described},
        "headers": dict.fromkeys(described["header_names"]),
        "stream": model._stream,
        "timeout": model._timeout,
        # Unset, retries are automatic; set to the default, there are none.
        "retries": retries.model_dump(exclude_unset=True) or None,
        "requests_per_minute": model._pace and round(60.0 / model._pace._interval, 6),
        "prices": model._prices and model._prices.model_dump(),
    }
    return {"model": model.name, "client": client}, _endpoint_gaps(model)


def _endpoint_gaps(model: Model) -> Gaps:
    if model._client is not None:
        return dict.fromkeys(("client.base_url", "client.api_key_var"), "its model had a client object of its own")
    gaps = {}
    url = urlsplit(model._address.url())
    if url.query or "@" in url.netloc:
        gaps["client.base_url"] = "its URL had a query or credentials, which are never saved"
    if model._address.api_key:
        gaps["client.api_key_var"] = "its key was given as a value, which is never saved"
    return gaps


def replayed_config(source: dict[str, Any], context: RunContext, output_dir: str, name: str) -> Settings:
    """The source's config, with the Env and the signals that score it again."""
    env_spec, record = context.env_spec, source.get(RECORD, {})
    env = {"id": env_spec.name} | record.get("env", {})
    env |= describe_scoring(context)["env"]
    gaps = {key: why for key, why in record.get("unsaved", {}).items() if key != "env"}
    gaps |= {} if env_spec.origin else {"env": _NO_ORIGIN}
    place = {"output_dir": output_dir, "run": {"name": name}}
    record = record | {"env": env, "by_command": False, "unsaved": gaps}
    return source | place | {"env": env_spec.origin or {}, RECORD: record}
