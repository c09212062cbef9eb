"""The settings that a run saves, and which changes to them a resume must refuse."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from vfnb.models.model import Model, ModelSpec, describe_model, spec_of
from vfnb.records.trace import LIMITS
from vfnb.rollout.config import Role
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.flows.base import SingleAgent, flow_name, has_hook
from vfnb.support.fingerprint import Depth
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, inexpressible, select_table, steps_of

Settings = dict[str, Any]

MOVED = "The endpoint moved"

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_OF_A_MODEL = ("dialect", "tokens", "tokenizer", "weights")

RECORD = "vfnb"

Gaps = dict[str, str]

_NO_ORIGIN = "its Env was built in Python, or loaded with an object or a secret as a setting"


def resolve_settings(context: RunContext, model: Model, sampling: dict[str, Any]) -> Settings:
    env_spec, flow, setups = context.env_spec, context.flow, context.setups.all()
    client = describe_model(model)
    tools = {name: tool for task_setup in setups for name, tool in task_setup.toolbox.describe().items()}
    for role, toolbox in context.setups.role_tools.items():
        tools |= {f"{role}/{name}": tool for name, tool in toolbox.describe().items()}
    controls = {
        f"{item.signal.kind}/{item.signal.name}": item for task_setup in setups for item in task_setup.controls.all
    }
    code: dict[str, str | None] = {key: item.version for key, item in controls.items()}
    used = (
        hook for task_setup in setups for hook in task_setup.hooks.values() if hook.name not in ("validate", "solve")
    )
    hooks: dict[str, str | None] = {f"hook/{hook.label}": hook.version for hook in used}
    hooks |= {key: item.version_with_data for key, item in controls.items()}
    flow_hooks = [] if type(flow) is SingleAgent else [name for name in ("setup", "run") if has_hook(flow, name)]
    for name in flow_hooks:
        code[f"flow/{name}"] = flow._version(name, Depth.CONSTANTS)
        hooks[f"flow/{name}"] = flow._version(name, Depth.EVERYTHING)
    env = {
        "id": env_spec.name,
        "flow": flow_name(flow),
        "headline": flow.headline,
        "system_prompt": env_spec.system_prompt,
        "agent": env_spec.agent.model_dump(),
        "roles": {name: _describe_role(role) for name, role in flow.roles.items()},
        "tools": tools,
        "code": code,
        "hooks": hooks,
        **describe_scoring(context)["env"],
    }
    settings = {"model": client.pop("name"), "client": client, "sampling": sampling, "env": env, "python": _PYTHON}
    return dict(jsonable(settings))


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
        label = f"the {_in_words(key)}"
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
    others = [key for key in ("agent", "roles", "hooks") if saved["env"].get(key) != now["env"][key]]
    return lines or [f"the settings of its {key} changed" for key in others]


def cautions(saved: Settings, now: Settings) -> Iterator[str]:
    """Changes that are usually harmless, such as a server on a new port or a mended hook."""
    old_url, new_url = (settings.get("client", {}).get("base_url") for settings in (saved, now))
    if old_url and new_url and old_url != new_url:
        yield f"{MOVED}: earlier episodes came from {old_url}, later ones from {new_url}."
    old_hooks = saved.get("env", {}).get("hooks", {})
    for key, version in now["env"]["hooks"].items():
        if old_hooks.get(key) != version and _same_python(saved, now):
            yield (
                f"The {_in_words(key)}, or something that it reads, has changed; episodes that it has seen are kept."
            )
    for name, old in saved.get("env", {}).get("tools", {}).items():
        new = now["env"]["tools"].get(name, {})
        if old.get("code") == new.get("code") and old.get("data") != new.get("data"):
            yield f"Data or a library that the tool {name} reads has changed; episodes that used it are kept."
    env = now["env"]
    has_code = env["tools"] or env["hooks"] or "program" in env["agent"]["harness"] or now["client"].get("code")
    if saved.get("python") and not _same_python(saved, now) and has_code:
        yield (
            f"Earlier episodes were made on Python {saved['python']}, later ones on {now['python']}. Code cannot be "
            "compared between the two, so an edit to a tool, hook, stop, flow or harness would have gone unnoticed."
        )


def _decisive(settings: Settings, with_code: bool) -> dict[str, Any]:
    env, client = settings.get("env", {}), settings.get("client", {})
    return {
        "model": settings.get("model"),
        "kind of model": client.get("kind"),
        **{key: client.get(key) for key in _OF_A_MODEL},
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
        **{key: client.get(key) for key in _OF_A_MODEL},
        "sampling": role.get("model_sampling", {}) | (role.get("sampling") or {}) or None,
        **{key: role.get(key) for key in ("model_name", "system_prompt", "has_own_tools")},
        **_decisive_limits(role, with_code),
    }


def _code_differences(saved: Settings, now: Settings) -> Iterator[str]:
    before, after = saved.get("env", {}).get("code", {}), now["env"]["code"]
    for key in before | after:
        if key not in before or key not in after:
            yield f"the {_in_words(key)} is {'new' if key in after else 'gone'}"
        elif before[key] != after[key] and _same_python(saved, now):
            yield f"the {_in_words(key)}, or a setting that it reads, changed"
    old, new = saved.get("client", {}).get("code"), now["client"].get("code")
    if old and new and old != new and saved["model"] == now["model"] and _same_python(saved, now):
        yield f"model: its function's code changed (if it is the same model, give from_function name={now['model']!r})"


def _tool_differences(saved: Settings, now: Settings) -> Iterator[str]:
    before, after = saved.get("env", {}).get("tools", {}), now["env"]["tools"]
    if before.keys() != after.keys():
        yield f"tools: were {', '.join(before) or 'none'}, now {', '.join(after) or 'none'}"
    for name in before.keys() & after.keys():
        parts = ["description", "parameters", *(["code"] if _same_python(saved, now) else [])]
        if changed := [part for part in parts if before[name].get(part) != after[name][part]]:
            yield f"tools: the {' and '.join(changed)} of {name} changed"


def _same_python(saved: Settings, now: Settings) -> bool:
    """Code is compared as bytecode, which differs between Python releases."""
    return bool(saved.get("python") == now["python"])


def _in_words(key: str) -> str:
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
        **{key: described[key] for key in ("base_url", "api_key_var", "headers_from_env", "dialect")},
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
