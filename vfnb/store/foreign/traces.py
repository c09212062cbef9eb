"""A verifiers trace of any release since 0.2, as ours."""

import math
from typing import Any

from vfnb.records.calls import Span
from vfnb.records.errors import Error, Stage
from vfnb.records.task_data import TraceTask
from vfnb.records.trace import INHERITED, LIMITS, TIMED_STAGES, SignalRun, Trace
from vfnb.store.foreign.privacy import redacted_error, without_secrets
from vfnb.store.reader import Row

WEIGHTS_FOLDED_IN = "weights folded in"
"""The version of inherited scores that were saved already multiplied by their weights."""

_AS_THEY_ARE = ("id", "tools", "extra_usage", "root_reply", "is_completed", "stop_condition", "is_timeout", "dropped")
_NODE_KEYS = {
    *("parent", "message", "sampled", "timestamp", "tools", "loss_weights", "weight_versions"),
    *("advantages", "reference_logprobs", "trainer_logprobs", "entropies"),
}
_EMPTY_WHEN_UNUSED = {"token_ids", "mask", "is_content", "logprobs", "semantic_parents"}


def read_trace(saved: Row, task: TraceTask) -> Trace:
    agent, rewards = saved.get("agent") or {}, saved.get("rewards") or {}
    config = agent.get("config") or {}
    runtime, nodes = agent.get("runtime") or saved.get("runtime") or {}, saved["nodes"]
    trace = Trace.model_validate(
        {
            **{name: saved[name] for name in _AS_THEY_ARE if saved.get(name) is not None},
            "task": task,
            "agent": agent | {"config": _agent_config(config)},
            "nodes": [_node(node) for node in nodes],
            "calls": [_call(call) for call in saved["calls"]] if "calls" in saved else _calls_of(nodes),
            "rewards": {name: _reward(reward) for name, reward in rewards.items()},
            "metrics": {name: _finite(value) for name, value in (saved.get("metrics") or {}).items()},
            "info": (saved.get("info") or {}) | _rewrites(saved),
            "mm_token_type_id_map": saved.get("mm_token_type_id_map") or None,
            "workspace": runtime.get("type", "unknown"),
            "ok": is_ok(saved),
            "errors": [redacted_error(error) for error in saved.get("errors") or ()],
            "timing": _timing(saved.get("timing") or {}),
        }
    )
    trace.signals[INHERITED] = SignalRun(
        WEIGHTS_FOLDED_IN if any(isinstance(reward, int | float) for reward in rewards.values()) else INHERITED,
        rewards=list(trace.rewards),
        metrics=list(trace.metrics),
        # A reward that drops a trace gives no score. Any other drop is taken to be a hook's, which no replay undoes.
        dropped=(trace.dropped is not None and not all(trace.rewards.values())) or None,
    )
    if (trace.rewards and (trace.ok or "timing" not in saved)) or trace.stop_condition == "scoring_timeout":
        # That scoring began is what tells an unscored trace from a failed one.
        trace.timing.scoring.start = trace.timing.scoring.start or trace.timing.start or 1.0
    _settle_trace(trace, may_retry=_may_retry(config))
    return trace


def is_ok(saved: Row) -> bool:
    """Releases that saved no `ok` went by the errors."""
    return bool(saved.get("ok", not saved.get("errors")))


def _agent_config(config: Row) -> Row:
    """Only what we save ourselves. The rest holds headers, and keys that another release's reader refuses."""
    without_secrets({"client": config.get("client")})
    kept = {name: config[name] for name in ("model", *LIMITS) if config.get(name) is not None}
    sampling = {name: value for name, value in (config.get("sampling") or {}).items() if value is not None}
    harness = (config.get("harness") or {}).get("id")
    return kept | {"sampling": without_secrets(sampling)} | ({"harness": {"id": harness}} if harness else {})


def _may_retry(config: Row) -> bool:
    retries = config.get("retries")
    return retries is None or bool(retries.get("max_retries") or retries.get("rules"))


def _node(saved: Row) -> Row:
    node = {
        name: value for name, value in saved.items() if name in _NODE_KEYS or (value and name in _EMPTY_WHEN_UNUSED)
    }
    if node.get("sampled") and any(link["type"] == "compaction_attempt" for link in node.get("semantic_parents", ())):
        node["is_summary"] = True
    return node


def _call(saved: Row) -> Row:
    sampling, error = saved.get("sampling"), saved.get("error")
    return saved | {"sampling": sampling and without_secrets(sampling), "error": error and redacted_error(error)}


def _calls_of(nodes: list[Row]) -> list[Row]:
    """Before there were calls, each reply held its own usage."""
    return [
        {"node": index, "usage": node.get("usage"), "finish_reason": node.get("finish_reason")}
        for index, node in enumerate(nodes)
        if node.get("sampled")
    ]


def _reward(saved: Any) -> Row | None:
    reward = saved if isinstance(saved, dict) else {"score": saved}
    return None if _finite(reward["score"]) is None else {"score": reward["score"], "weight": reward.get("weight", 1)}


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rewrites(saved: Row) -> Row:
    """Ours say which message was changed, and these do not."""
    kinds = ("request_rewrites", "response_rewrites")
    return {kind: [rewrite["handler"] for rewrite in saved[kind]] for kind in kinds if saved.get(kind)}


def _timing(saved: Row) -> Row:
    timing = {"agent": saved.get("generation") or {}} | saved
    boot, setup = saved.get("boot") or {}, saved.get("setup") or {}
    if boot.get("start"):
        timing["setup"] = {"start": boot["start"], "end": setup.get("end") or boot.get("end", 0)}
    return timing


def _settle_trace(trace: Trace, *, may_retry: bool) -> None:
    """Give the trace the status that it would have had here, with a cause for whatever is missing."""
    for error in trace.errors if trace.ok else trace.errors[:-1] if may_retry else ():
        error.retried = True
    if trace.ok and (stage := _spoilt_by_timeout(trace)):
        trace.ok = False
        # verifiers goes on to the later stages, and scores what is not there.
        for later in TIMED_STAGES[TIMED_STAGES.index(stage) + 1 :]:
            setattr(trace.timing, later, Span())
        trace.errors.append(
            Error(type="HarnessError" if stage == "agent" else "TaskError", message=f"{stage} timed out")
        )
    missing = [name for name, reward in trace.rewards.items() if reward is None]
    if trace.ok and missing and trace.dropped is None:
        trace.ok = False
        trace.errors.append(Error(type="TaskError", message=f"no score was given for {', '.join(missing)}"))
    if not trace.ok and not trace.errors:
        trace.errors.append(Error(type="RolloutError", message="verifiers saved no cause for this failure"))
    for error in trace.errors:
        if not error.retried:
            error.stage = _last_stage(trace)
            error.signal = f"reward/{missing[0]}" if error.stage == "scoring" and len(missing) == 1 else None


def _spoilt_by_timeout(trace: Trace) -> str | None:
    """verifiers calls a trace ok whichever stage ran out of time."""
    match trace.stop_condition:
        case "setup_timeout" | "finalize_timeout":
            return trace.stop_condition.removesuffix("_timeout")
        case "agent_timeout" if not trace.num_turns:
            return "agent"
        case "scoring_timeout" if not (trace.rewards and all(trace.rewards.values())):
            return "scoring"
    return None


def _last_stage(trace: Trace) -> Stage | None:
    stages: tuple[Stage, ...] = ("scoring", "finalize", "agent", "setup")
    return next((stage for stage in stages if getattr(trace.timing, stage).start), None)
