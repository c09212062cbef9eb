"""Lays an `env` table over an Env of our own style: its flow, the flow's settings, and the roles."""

import copy
import inspect
from typing import Any

from vfnb.agents.agentic_judge import AgenticJudge
from vfnb.agents.bundled import BestOfN, SimulatedUser
from vfnb.agents.flow import Flow, FunctionFlow, SingleAgent, as_flow, flow_name
from vfnb.agents.role import Role
from vfnb.env import Env
from vfnb.loading.agentic_judge import JudgeTaskConfig, ScoreConfig, agentic_judge
from vfnb.loading.common import COMMON_KEYS, apply_common
from vfnb.loading.roles import EVERY_ROLE, role_from
from vfnb.loading.tables import as_table, converted, from_text, refuse_unknown, without_nulls
from vfnb.records.config import as_config, overlaid
from vfnb.records.errors import ConfigError
from vfnb.support.text import did_you_mean

_FLOWS: dict[str, type[Flow]] = {"best-of-n": BestOfN, "user-sim": SimulatedUser, "agentic-judge": AgenticJudge}


def apply_env_table(env: Env, table: dict[str, Any]) -> None:
    own = without_nulls({key: value for key, value in table.items() if key not in COMMON_KEYS}, "env")
    before = as_flow(env.flow)
    flow_id = table.get("id")
    kind = _named_flow(flow_id, before) if flow_id else None
    for_all = own.pop(EVERY_ROLE, None)
    if kind is AgenticJudge:
        env.flow = before = _judged(before, own)
        kind, own = None, {}
    flow = kind() if kind else copy.copy(before)
    settings = _settings_of(flow)
    if "agent" in own and "agent" not in flow.roles:
        roles = f"are {', '.join(flow.roles)}. Name one of those" if flow.roles else "are not declared by its flow"
        raise ConfigError(f"env.agent cannot be set: this environment's roles {roles}.")
    refuse_unknown(own, [*flow.roles, *settings, *COMMON_KEYS], "env")
    values = {name: converted(own[name], settings[name], f"env.{name}") for name in own.keys() & settings}
    if kind:
        # Through the constructor, which checks them.
        flow = kind(**values, **{flow.headline or "agent": before.roles["agent"]})
    else:
        vars(flow).update(values)
    for name in own.keys() - settings:
        _set_role(flow, name, role_from(own[name], f"env.{name}"))
    if for_all and not flow.roles:
        env.agent = overlaid(env._env_spec().agent, role_from(for_all, "env.agent"))
    for name in flow.roles if for_all else ():
        _set_role(flow, name, role_from(for_all, f"env.{name}"))
    apply_common(flow, table)
    if kind or vars(flow) != vars(before):
        env.flow = flow


def _judged(before: Flow, own: dict[str, Any]) -> Flow:
    refuse_unknown(own, ["solver", "judge", "task", "score", *COMMON_KEYS], "env")
    solver, judge = (role_from(own.get(name), f"env.{name}") for name in ("solver", "judge"))
    task = as_config(JudgeTaskConfig, from_text(JudgeTaskConfig, as_table(own.get("task"), "env.task")), "env.task")
    score = as_config(ScoreConfig, without_nulls(own.get("score"), "env.score"), "env.score")
    return agentic_judge(overlaid(before.roles["agent"], solver), judge, task, score)


def _named_flow(flow_id: Any, own: Flow) -> type[Flow] | None:
    """None where the Env has that flow already."""
    if flow_id == "best-of-n-judge":
        raise ConfigError(f"env.id={flow_id} is not supported. See vf.RankedBestOfN and agentic-judge.")
    if flow_id not in _FLOWS:
        raise ConfigError(f"env.id may be {', '.join(_FLOWS)}, not {flow_id!r}.{did_you_mean(str(flow_id), _FLOWS)}")
    if type(own) is _FLOWS[flow_id]:
        return None
    if type(own) is not SingleAgent:
        raise ConfigError(
            f"env.id={flow_id} would replace this environment's own flow, {flow_name(own)}. Leave it unset."
        )
    return _FLOWS[flow_id]


def _settings_of(flow: Flow) -> dict[str, Any]:
    """Its plain attributes, with their types."""
    members = inspect.getmembers_static(flow, lambda value: type(value) in (bool, int, float, str))
    return {name: type(value) for name, value in members if name[0] != "_" and not hasattr(Flow, name)}


def _set_role(flow: Flow, name: str, changes: Role) -> None:
    role = flow.roles[name]
    if changes.model or changes.model_name:
        role = role.model_copy(update={"model": None, "model_name": None})
    role = overlaid(role, changes)
    if isinstance(flow, FunctionFlow):
        flow._roles = flow._roles | {name: role}
    else:
        setattr(flow, name, role)
