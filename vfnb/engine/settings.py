"""The settings that a run saves, and which changes to them a resume must refuse."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from vfnb.models.model import DECISIVE, Model, ModelSpec, describe_model, model_digest, spec_of
from vfnb.records.trace import LIMITS
from vfnb.rollout.config import Role
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.flows.base import Flow, flow_name
from vfnb.support.fingerprint import Depth
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, inexpressible, select_table, steps_of
from vfnb.tools.toolbox import MCP_SERVER

Settings = dict[str, Any]

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_CODE_TABLES = ("code", "hooks", "more")

RECORD = "vfnb"

Gaps = dict[str, str]

_NO_ORIGIN = "its Env was built in Python, or loaded with an object or a secret as a setting"


def resolve_settings(context: RunContext, model: Model, sampling: dict[str, Any]) -> Settings:
    env_spec, flow, versions, client = context.env_spec, context.flow, context.versions, describe_model(model)
    code, data = versions.table("tool code"), versions.table("tool data")
    env = {
        "id": env_spec.name,
        "flow": flow_name(flow),
        "headline": flow.headline,
        "system_prompt": env_spec.system_prompt,
        "agent": env_spec.agent.model_dump(),
        "roles": {name: _describe_role(role) for name, role in flow.roles.items()},
        "tools": {
            name: tool | {"code": code[f"tool/{name}"], "data": data[f"tool/{name}"]}
            for name, tool in versions.tools.items()
        },
        "task_types": sorted({task_setup.task_type for task_setup in context.setups.all()}),
        **{table: versions.table(table) for table in _CODE_TABLES},
        **describe_scoring(context)["env"],
    }
    models = (context.role_settings(name)[1] for name in context.role_names or ["agent"])
    unnamed = {one.name for one in models if one and not spec_of(one).named}
    functions = {name: version for name, version in versions.table("functions").items() if name in unnamed}
    reads = {key: names for key, names in versions.reads.items() if not key.startswith(("reward/", "metric/"))}
    reads = {key: names for key, names in reads.items() if key not in versions.table("functions")}
    settings = {"model": client.pop("name"), "client": client, "sampling": sampling, "env": env, "python": _PYTHON}
    return dict(jsonable(settings | {"functions": functions, "reads": reads}))


def saved_model_digest(record: Settings, role: str) -> str:
    """The digest of the model that played a role, from its run's record."""
    own = record.get("env", {}).get("roles", {}).get(role, {})
    client = own.get("client") or {"name": record.get("model"), **(record.get("client") or {})}
    return model_digest(client | {"name": own.get("model_name") or client["name"]})


def with_unselected_hooks(saved: Settings, now: Settings) -> Settings:
    """The record to save. It keeps the hooks of the classes of task that are left out now, whose episodes remain."""
    before, env = saved.get("env", {}), dict(now["env"])
    absent = set(before.get("task_types", ())) - set(env["task_types"])
    for table in _CODE_TABLES:
        env[table] = {key: old for key, old in before.get(table, {}).items() if _task_type(key) in absent} | env[table]
    return now | {"env": env | {"task_types": sorted({*absent, *env["task_types"]})}}


def _describe_role(role: Role) -> dict[str, Any]:
    described = role.model_dump(exclude_unset=True, exclude={"model", "tools"})
    own_model = {"client": describe_model(role.model), "model_sampling": role.model.sampling} if role.model else {}
    return described | own_model | ({} if role.tools is None else {"has_own_tools": True})


def describe_scoring(context: RunContext) -> Settings:
    signals = {
        key: {"weight": bound.signal.weight, "version": bound.version}
        for task_setup in context.setups.all()
        for key, bound in task_setup.scorer.signals.items()
    }
    return {"env": {"signals": signals, "finalize": context.finalizer.version}, "python": _PYTHON}


def differences(saved: Settings, now: Settings) -> list[str]:
    """The changes that would make new episodes unlike the saved ones, a line each."""
    before, after = (_decisive(settings, _same_python(saved, now)) for settings in (saved, now))
    lines = [
        f"{name}: was {_shown(before.get(name))}, now {_shown(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    return [*lines, *_tool_differences(saved, now), *_code_differences(saved, now)]


def scoring_differences(saved: Settings, now: Settings) -> list[str]:
    """The changes that would give saved episodes other scores, a line each."""
    before, after = saved["env"]["signals"], now["env"]["signals"]
    lines = []
    for key in before | after:
        label = f"the {in_words(key)}"
        if key not in before or key not in after:
            lines.append(f"{label} is {'new' if key in after else 'gone'}")
        elif before[key]["weight"] != after[key]["weight"]:
            lines.append(f"the weight of {label}: was {before[key]['weight']:g}, now {after[key]['weight']:g}")
        elif before[key]["version"] != after[key]["version"]:
            lines.append(f"{label}, or something that it reads, changed")
    if saved["env"].get("finalize") != now["env"]["finalize"]:
        lines.append("the flow's finalize, or something that it reads, changed")
    if lines and not _same_python(saved, now):
        lines.append(f"code cannot be compared between Python {saved.get('python')} and {now['python']}")
    return lines


def env_differences(saved: Settings, now: Settings) -> list[str]:
    """Every change to the Env, also those that a resume lets through."""
    same_model = saved | {key: now[key] for key in ("model", "client", "sampling")}
    lines = [*differences(same_model, now), *scoring_differences(saved, now)]
    others = [key for key in ("agent", "roles") if saved["env"].get(key) != now["env"][key]]
    return lines or [f"the settings of its {key} changed" for key in others]


def doubts(saved: Settings, now: Settings, flow: Flow) -> Iterator[str]:
    """What cannot be compared in a run of the first release, which promised to resume all the same."""
    if not saved or "more" in saved["env"]:
        return
    if not _same_python(saved, now) and _has_code(now):
        yield (
            f"Earlier episodes were made on Python {saved.get('python')}, later ones on {now['python']}. Code cannot "
            "be compared between the two, so an edit to a tool, hook, stop, flow or harness would have gone unnoticed."
        )
    # Its digests of a flow's data also cover the roles, and parts of vfnb that have changed since.
    for key, version in saved["env"].get("hooks", {}).items() if _same_python(saved, now) else ():
        if key.startswith("flow/") and flow._version(key.removeprefix("flow/"), Depth.EVERYTHING) != version:
            yield f"Data that the {in_words(key)} reads may have changed; episodes that it has seen are kept."


def moves(saved: Settings, now: Settings) -> Iterator[str]:
    """The servers that are at another address now. A resume lets that through, as for a server on a new port."""
    old_url, new_url = ((settings.get("client") or {}).get("base_url") for settings in (saved, now))
    if old_url and new_url and old_url != new_url:
        yield f"The endpoint moved: earlier episodes came from {old_url}, later ones from {new_url}."
    for name, old in saved.get("env", {}).get("tools", {}).items():
        if name.rpartition("/")[2].startswith(MCP_SERVER) and old["data"] != now["env"]["tools"].get(name, old)["data"]:
            yield f"The {name} moved: earlier episodes used it at another address or path."


def _decisive(settings: Settings, with_code: bool) -> dict[str, Any]:
    env, client = settings.get("env", {}), settings.get("client", {})
    return {
        "model": settings.get("model"),
        "kind of model": client.get("kind"),
        **{key: client.get(key) for key in DECISIVE},
        **{f"sampling {key}": value for key, value in settings.get("sampling", {}).items()},
        "system prompt (system_prompt)": env.get("system_prompt"),
        "flow": env.get("flow"),
        **_decisive_limits(env.get("agent", {}), with_code),
        **{
            f"{label} of role {name}": value
            for name, role in env.get("roles", {}).items()
            for label, value in _decisive_for_role(role, with_code).items()
        },
    }


def _decisive_limits(agent: dict[str, Any], with_code: bool) -> dict[str, Any]:
    harness = agent.get("harness", {})
    return {
        **{f"harness {key}": value for key, value in harness.items() if with_code or key != "program"},
        **{f"limit {name}": agent.get(name) for name in LIMITS},
        "limit timeout.rollout": agent.get("timeout", {}).get("rollout"),
        **{f"runtime {key}": value for key, value in agent.get("runtime", {}).items()},
        **{name: agent.get(name) or None for name in ("scoring", "artifacts")},
    }


def _decisive_for_role(role: dict[str, Any], with_code: bool) -> dict[str, Any]:
    client = role.get("client", {})
    return {
        "model": client.get("name"),
        "model's code": client.get("code") if with_code else None,
        **{key: client.get(key) for key in DECISIVE},
        "sampling": role.get("model_sampling", {}) | (role.get("sampling") or {}) or None,
        **{key: role.get(key) for key in ("model_name", "system_prompt", "has_own_tools")},
        **_decisive_limits(role, with_code),
    }


def _code_differences(saved: Settings, now: Settings) -> Iterator[str]:
    old_env, env = saved.get("env", {}), now["env"]
    old_code, code = saved.get("client", {}).get("code"), now["client"].get("code")
    if not _same_python(saved, now):
        if "more" in old_env and _has_code(now):
            yield f"Python: was {saved.get('python')}, now {now['python']}, and code cannot be compared between the two"
    elif old_code and code and old_code != code and saved["model"] == now["model"]:
        yield f"model: its function's code changed (if it is the same model, give from_function name={now['model']!r})"
    # A class of task that only one of the two selections has is no change.
    unshared = set(old_env.get("task_types", env["task_types"])) ^ set(env["task_types"])
    lines = {}
    for table in _CODE_TABLES:
        before, after = old_env.get(table, env[table]), env[table]
        for key in (key for key in before | after if _task_type(key) not in unshared):
            if table == "hooks" and key.startswith("flow/"):
                continue  # See `doubts`.
            if key not in before or key not in after:
                lines[key] = f"the {in_words(key)} is {'new' if key in after else 'gone'}"
            elif before[key] != after[key] and _same_python(saved, now):
                lines[key] = f"the {in_words(key)}, or something that it reads, changed{_names(saved, now, key)}"
    yield from lines.values()


def _names(saved: Settings, now: Settings, key: str) -> str:
    """The names that this code reads and whose values differ, in brackets."""
    before, after = (settings.get("reads", {}).get(key, {}) for settings in (saved, now))
    names = [name for name in before if before[name] != after.get(name, before[name])]
    return f" ({one_line(', '.join(names), 100)})" if names else ""


def other_models(saved: Settings, now: Settings) -> dict[str, str]:
    """The models that may be others under the same name, each with the reason."""
    before, after = saved.get("functions", {}), now["functions"]
    edited = (name for name in after if before.get(name, after[name]) != after[name])
    why = dict.fromkeys(
        edited, "something that it reads has changed. If it is the same model, give from_function a name"
    )
    old, new = _addresses(saved), _addresses(now)
    for name in (name for name in new if name in old and old[name] != new[name]):
        why[name] = f"it was served at {old[name]}, and {new[name]} may have other weights"
    return why


def _addresses(settings: Settings) -> dict[str, str]:
    roles = settings.get("env", {}).get("roles", {}).values()
    usual = {"name": settings.get("model"), **(settings.get("client") or {})}
    clients = [(None, usual), *((role.get("model_name"), role.get("client") or usual) for role in roles)]
    return {name or client["name"]: client["base_url"] for name, client in clients if client.get("base_url")}


def _has_code(settings: Settings) -> bool:
    """Whether any code shapes its transcripts."""
    env = settings["env"]
    programs = (role.get("harness", {}).get("program") for role in (env["agent"], *env["roles"].values()))
    return any([settings["functions"], env["tools"], env["hooks"], env["more"], *programs])


def class_differences(saved: Settings, now: Settings, old_type: str, new_type: str) -> list[str]:
    """For a saved task that is now of another class: the hooks in which the two differ, a line each."""

    def hooks(settings: Settings, task_type: str) -> dict[str, str]:
        tables = (settings["env"][table] for table in _CODE_TABLES if table in saved["env"])
        items = (item for table in tables for item in table.items())
        return {key.rpartition(".")[2]: version for key, version in items if _task_type(key) == task_type}

    if not saved:
        return []
    before, after = hooks(saved, old_type), hooks(now, new_type)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return [f"tasks of class {old_type} are now of class {new_type}, which has another {name}" for name in changed]


def _task_type(key: str) -> str | None:
    return key.removeprefix("hook/").rpartition(".")[0] if key.startswith("hook/") else None


def _tool_differences(saved: Settings, now: Settings) -> Iterator[str]:
    before, after = saved.get("env", {}).get("tools", {}), now["env"]["tools"]
    if before.keys() != after.keys():
        yield f"tools: were {', '.join(before) or 'none'}, now {', '.join(after) or 'none'}"
    for name in before.keys() & after.keys():
        parts = ["description", "parameters", *(["code", "data"] if _same_python(saved, now) else [])]
        changed = [part for part in parts if before[name].get(part) != after[name][part]]
        if changed[:1] not in ([], ["data"]):
            yield f"tools: the {' and '.join(part for part in changed if part != 'data')} of {name} changed"
        elif changed and not name.rpartition("/")[2].startswith(MCP_SERVER):
            yield f"tools: data or a library that {name} reads changed{_names(saved, now, f'tool/{name}')}"


def _same_python(saved: Settings, now: Settings) -> bool:
    """Code is compared as bytecode, which differs between Python releases."""
    return bool(saved.get("python") == now["python"])


def in_words(key: str) -> str:
    """`stop/solved` as `stop solved`, and `flow/run` as `flow's run`."""
    kind, _, name = key.partition("/")
    return f"flow's {name}" if kind == "flow" else f"{kind} {name}"


def _shown(value: Any) -> str:
    return "not set" if value is None else one_line(json.dumps(value, ensure_ascii=False), 100)


def task_keys(
    env_spec: EnvSpec, taskset: Taskset, n: int | None, tasks: Sequence[AnyTask]
) -> tuple[Settings, Settings, Gaps]:
    """The `env` and `select` tables, their part of the record, and what they cannot hold."""
    gaps = {} if env_spec.origin else {"env": _NO_ORIGIN}
    steps = [*steps_of(taskset), *([] if n is None else [("limit", n)])]
    if step := inexpressible(steps):
        gaps["select"] = f"its tasks were chosen in Python, by a {step} that a config cannot hold"
    keys = {"env": env_spec.origin or {}, "select": None if step else select_table(steps)}
    return keys, {"num_tasks": len(tasks), "tasks": digest_of(tasks)}, gaps


def digest_of(tasks: Iterable[AnyTask]) -> str:
    """The order plays no part, as in a resume."""
    return hashlib.sha256(" ".join(sorted(task.hash for task in tasks)).encode()).hexdigest()[:32]


def model_keys(model: Model) -> tuple[Settings, Gaps]:
    """`model` and `client`, with no key and no header's value, and what they cannot hold."""
    spec = spec_of(model)
    if made_of := {"function": "a Python function", "transformers": "weights in memory"}.get(spec.kind):
        return {"model": None, "client": None}, {"model": f"its model, {model.name}, was {made_of}"}
    if spec.kind == "local":
        return {
            "model": model.name,
            "client": {"type": "local"} | ({} if spec.tokens else {"tokens": False}),
        }, {}
    described, retries = describe_model(model), spec.retries
    client: Settings = {
        "type": "eval",
        **{key: described[key] for key in ("base_url", "api_key_var", "headers_from_env")},
        "dialect": spec.address.portable_dialect,
        **{key: described[key] for key in ("tokens", "tokenizer") if key in described},
        "headers": dict.fromkeys(described["header_names"]),
        "stream": spec.stream,
        "timeout": spec.timeout,
        # Unset, retries are automatic; set to the default, there are none.
        "retries": retries.model_dump(exclude_unset=True) or None,
        "requests_per_minute": spec.pace and round(60.0 / spec.pace.interval, 6),
        "prices": spec.prices and spec.prices.model_dump(),
    }
    return {"model": model.name, "client": client}, _endpoint_gaps(spec)


def _endpoint_gaps(spec: ModelSpec) -> Gaps:
    if spec.client is not None:
        return dict.fromkeys(("client.base_url", "client.api_key_var"), "its model had a client object of its own")
    gaps = {}
    url = urlsplit(spec.address.url())
    if url.query or "@" in url.netloc:
        gaps["client.base_url"] = "its URL had a query or credentials, which are never saved"
    if spec.address.api_key:
        gaps["client.api_key_var"] = "its key was given as a value, which is never saved"
    return gaps


def replayed_config(source: dict[str, Any], context: RunContext, output_dir: str, name: str) -> Settings:
    """The source's config, with the Env and the signals that score it again."""
    env_spec, record = context.env_spec, source.get(RECORD, {})
    env = {"id": env_spec.name} | record.get("env", {}) | describe_scoring(context)["env"]
    gaps = {key: why for key, why in record.get("unsaved", {}).items() if key != "env"}
    gaps |= {} if env_spec.origin else {"env": _NO_ORIGIN}
    place = {"output_dir": output_dir, "run": {"name": name}}
    record = record | {"env": env, "by_command": False, "unsaved": gaps}
    return source | place | {"env": env_spec.origin or {}, RECORD: record}
