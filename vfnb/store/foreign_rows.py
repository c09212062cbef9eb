"""The rows that any release of verifiers wrote, read as our episodes.

From the top: the reader of episodes, then their tasks, their traces, and last the flat rows of verifiers 0.1.
"""

import contextlib
import hashlib
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

from pydantic import ValidationError

from vfnb.records.calls import Span
from vfnb.records.episode import EnvRef, Episode, RunRef, Slot, settle_episode, slot_of, to_row
from vfnb.records.errors import Error, StorageError
from vfnb.records.task_data import (
    SANDBOX_FIELDS,
    RowData,
    SandboxData,
    TaskTimeout,
    TraceTask,
    content_hash,
    field_values,
    to_json,
)
from vfnb.records.trace import INHERITED, LIMITS, TIMED_STAGES, OwnScores, SignalRun, Trace
from vfnb.store.foreign_folder import Folder, env_name, redacted_error, without_secrets
from vfnb.store.reader import BAD_SHAPE, Entry, Row, RowReader, parse_row

_KNOWN = {
    *("id", "example_id", "prompt", "completion", "answer", "info", "task", "reward", "metrics", "timing"),
    *("is_completed", "is_truncated", "stop_condition", "tool_defs", "oai_tools", "token_usage"),
    *("error", "error_chain", "long_error_chain", "generation_ms", "scoring_ms", "total_ms"),
}

_DEFAULTS: Row = {
    "scoring": {
        "mode": "shared",
        "retries": {"max_retries": 2, "rules": []},
        "skip_on_truncated": False,
        "skip_on_timeout": False,
    },
    "network": {"allow": ["*"], "block": []},
    "skills": [],
    "artifacts": [],
    "artifact_max_bytes": 33554432,
    "timeout": {},
    "resources": {},
}

WEIGHTS_FOLDED_IN = "weights folded in"
"""The version of inherited scores that were saved already multiplied by their weights."""

_AS_THEY_ARE = ("id", "tools", "extra_usage", "root_reply", "is_completed", "stop_condition", "is_timeout", "dropped")
_NODE_KEYS = {
    *("parent", "message", "sampled", "timestamp", "tools", "loss_weights", "weight_versions"),
    *("advantages", "reference_logprobs", "trainer_logprobs", "entropies"),
}
_EMPTY_WHEN_UNUSED = {"token_ids", "mask", "is_content", "logprobs", "semantic_parents"}

UNKNOWN_TASK_IDX = -1
"""Releases that kept the task only on its traces have none for an episode in which no agent ran."""

_UNKNOWN_TASK: Row = {"type": "Task", "data": {"idx": UNKNOWN_TASK_IDX, "name": "not saved"}}


class ForeignReader(RowReader):
    """A RowReader that converts each of verifiers' rows as it is read.

    verifiers saves no slots, so they are given out in the order of the rows, and no later row changes an earlier one's.
    An id that comes again takes its old slot, and so supersedes.
    """

    def __init__(self, folder: Folder, on_damage: Callable[[list[int]], None] | None = None) -> None:
        settings = folder.settings()
        self._env_id, self._model = env_name(settings) or "", settings["model"] and str(settings["model"])
        self._is_replay = "num_rescores" in settings
        super().__init__(folder.rows, None, on_damage)

    def _line_of(self, stream: BinaryIO, entry: Entry) -> bytes:
        try:
            return to_row(_placed(self._read(super()._line_of(stream, entry), entry.offset), entry))
        except BAD_SHAPE:
            raise StorageError(f"{self.file} was rewritten while it was being read. Try again.") from None

    def _forget(self) -> None:
        super()._forget()
        self._numbers: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def _parse(self, line: bytes, offset: int, needs_row: bool) -> tuple[Entry, Row]:
        episode = self._read(line, offset)
        digest, idx = sys.intern(slot_of(episode).hash), episode.task.data.idx
        task, position = (digest, self._number(digest, idx)), self._number("tasks", (digest, idx))
        # verifiers' replay saves each scoring of a trace as an episode, and repeats are not rollouts.
        rollout = self._number(task, episode.traces[0].id if self._is_replay and episode.traces else episode.id)
        repeat = self._number((task, rollout), episode.id) if self._is_replay else 0
        slot = Slot(*task, rollout, repeat)
        entry = Entry(slot, position if idx is None else idx, episode.status, episode.reward, offset, len(line))
        return entry, _placed(episode, entry).model_dump(exclude_none=True, warnings=False) if needs_row else {}

    def _number(self, group: Hashable, member: Hashable) -> int:
        """The member's place in its group, in order of first appearance."""
        return self._numbers[group].setdefault(member, len(self._numbers[group]))

    def _read(self, line: bytes, offset: int) -> Episode:
        row = parse_row(line)
        has_ids = "traces" in row and "id" in row and all("id" in trace for trace in row["traces"])
        spare_id = "" if has_ids else hashlib.sha256(b"%d %b" % (offset, line.rstrip())).hexdigest()[:32]
        if "traces" not in row:
            bare = {"id": spare_id} | (row if "nodes" in row else as_bare_trace(row, self._model))
            row = {"id": bare["id"], "ok": is_ok(bare), "traces": [bare]}
        saved: list[Row] = row["traces"]
        if not (type(saved) is list and (saved or "task" in row or "id" in row)):
            raise ValueError("not an episode")
        saved_task = row.get("task") or _main_trace(saved).get("task", _UNKNOWN_TASK)
        task = read_task(saved_task)
        traces = [
            read_trace({"id": f"{spare_id}-{position}"} | trace, _task_of(trace, saved_task, task))
            for position, trace in enumerate(saved)
        ]
        run, env = row.get("run") or _main_trace(saved).get("run"), row.get("env")
        episode = Episode(
            id=row.get("id") or spare_id,
            env=EnvRef(id=(env.get("id") if isinstance(env, dict) else env) or self._env_id),
            run=RunRef(id=run["id"], name=run.get("name")) if run else None,
            task=task,
            is_timeout=row.get("is_timeout", False),
            errors=[
                Error.model_validate(redacted_error(error) | {"retried": True}) for error in row.get("errors") or ()
            ],
            traces=sorted(traces, key=lambda trace: trace.timing.start),
        )
        _settle(episode, was_ok=bool(row.get("ok")), traces_were_ok=all(map(is_ok, saved)))
        return episode


def _placed(episode: Episode, entry: Entry) -> Episode:
    slot = entry.slot
    episode.occurrence, episode.rollout, episode.repeat = slot.occurrence, slot.rollout, slot.repeat or None
    if episode.task.data.idx is None:
        episode.task.data = episode.task.data.model_copy(update={"idx": entry.task_idx})
    return episode


def _main_trace(traces: list[Row]) -> Row:
    return next(filter(_is_trainable, traces), traces[0] if traces else {})


def _is_trainable(trace: Row) -> bool:
    return bool((trace.get("agent") or {}).get("trainable", True))


def _settle(episode: Episode, *, was_ok: bool, traces_were_ok: bool) -> None:
    """Only the last error can be this attempt's. It is the flow's, unless a failed trace explains the outcome."""
    if not episode.traces or not was_ok:
        if not episode.errors and traces_were_ok:
            episode.errors.append(Error(type="EnvError", message="verifiers saved no cause for this failure"))
        if episode.errors and (traces_were_ok or episode.errors[-1].type in ("EnvError", "TimeoutError")):
            last = episode.errors[-1]
            last.retried = None
            last.stage = "finalize" if last.message.partition("(")[0].endswith(".finalize") else "flow"
            for trace in episode.traces if last.stage == "finalize" else ():
                # As a failed `finalize` of ours leaves it: unscored, with its own scores kept for another try.
                trace.own_scores = OwnScores(
                    rewards=trace.rewards, metrics=trace.metrics, dropped=trace.dropped, ok=trace.ok
                )
                trace.rewards, trace.ok = trace.rewards | {"finalize": None}, False
    settle_episode(episode)


def read_task(saved: Row) -> TraceTask:
    data = RowData.model_validate(authored(saved["data"]))
    digest = content_hash(to_json(data))
    has_own_key = saved.get("key") not in (None, saved.get("hash"))
    return TraceTask(type=saved["type"], data=data, key=str(saved["key"]) if has_own_key else digest, hash=digest)


def _task_of(trace: Row, saved_task: Row, episode: TraceTask) -> TraceTask:
    """verifiers does not say where a trace's own task came from, so its class has to tell."""
    task = episode if trace["task"] == saved_task else read_task(trace["task"])
    if task.hash == episode.hash:
        return episode
    if task.type != episode.type or (task.type == "Task" and not _is_trainable(trace)):
        return task.model_copy(update={"origin": "flow"})
    cleared = dict.fromkeys(field_values(episode.data).keys() - field_values(task.data).keys())
    return task.model_copy(update={"origin": "derived", "data": task.data.model_copy(update=cleared)})


def authored(saved: Row) -> Row:
    """A task's data as its author set it, without nulls or verifiers' defaults."""
    data = _without_nulls(saved)
    data |= {name: _without_nulls(data[name]) for name in _DEFAULTS if type(data.get(name)) is dict}
    if network := {side: data.pop(f"network_{side}") for side in ("allow", "block") if f"network_{side}" in data}:
        data = _own_fields_aside(data, {"network"}) | {"network": network}
    # Before verifiers claimed one of these names, an author could use it for anything.
    data = _own_fields_aside(data, {name for name in _DEFAULTS if type(data.get(name)) is not type(_DEFAULTS[name])})
    data |= {name: str(data[name]) for name in ("id", "name", "description") if name in data}
    if timeout := data.get("timeout"):
        stages = {"agent": timeout.get("harness")} | timeout
        data["timeout"] = {name: stages[name] for name in TaskTimeout.model_fields if stages.get(name) is not None}
    data = {name: value for name, value in data.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
    if sandbox := {name: value for name, value in data.items() if name in SANDBOX_FIELDS}:
        # In the form that a task of ours saves, so that both hash alike.
        with contextlib.suppress(ValidationError):
            data |= to_json(SandboxData.model_validate(sandbox))
    return data


def _without_nulls(values: Row) -> Row:
    return {name: value for name, value in values.items() if value is not None}


def _own_fields_aside(data: Row, names: set[str]) -> Row:
    return {f"task_{name}" if name in names else name: value for name, value in data.items()}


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
    _settle_trace(trace, config.get("retries"))
    return trace


def is_ok(saved: Row) -> bool:
    """Releases that saved no `ok` went by the errors."""
    return bool(saved.get("ok", not saved.get("errors")))


def _agent_config(config: Row) -> Row:
    """Only what we save ourselves. The rest holds headers, and keys that another release's reader refuses."""
    without_secrets({"client": config.get("client")})
    harness = (config.get("harness") or {}).get("id")
    return _without_nulls(
        {
            **{name: config.get(name) for name in ("model", *LIMITS)},
            "sampling": without_secrets(_without_nulls(config.get("sampling") or {})),
            "harness": {"id": harness} if harness else None,
        }
    )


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


def _settle_trace(trace: Trace, retries: Row | None) -> None:
    """Give the trace the status that it would have had here, with a cause for whatever is missing."""
    may_retry = retries is None or retries.get("max_retries") or retries.get("rules")
    earlier = trace.errors[:-1] if may_retry else []
    for error in trace.errors if trace.ok else earlier:
        error.retried = True
    stage = _spoilt_by_timeout(trace)
    missing = [name for name, reward in trace.rewards.items() if reward is None]
    if trace.ok and stage:
        # verifiers goes on to the later stages, and scores what is not there.
        for later in TIMED_STAGES[TIMED_STAGES.index(stage) + 1 :]:
            setattr(trace.timing, later, Span())
        trace.errors.append(
            Error(type="HarnessError" if stage == "agent" else "TaskError", message=f"{stage} timed out")
        )
    elif trace.ok and missing and trace.dropped is None:
        trace.errors.append(Error(type="TaskError", message=f"no score was given for {', '.join(missing)}"))
    elif not trace.ok and not trace.errors:
        trace.errors.append(Error(type="RolloutError", message="verifiers saved no cause for this failure"))
    for error in trace.errors:
        if not error.retried:
            trace.ok = False
            error.stage = next((stage for stage in reversed(TIMED_STAGES) if getattr(trace.timing, stage).start), None)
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


def as_bare_trace(row: Row, model: str | None) -> Row:
    """A row of verifiers 0.1, in the form of the lone traces that 0.2 saved.

    It has one reward, `total`. Weights were not saved, so the scores that it sums cannot be told from metrics.
    """
    prompt, completion = _messages(row["prompt"], "user"), _messages(row["completion"], "assistant")
    nodes = [
        {
            "parent": index - 1 if index else None,
            "message": message,
            "sampled": index >= len(prompt) and message["role"] == "assistant",
        }
        for index, message in enumerate(prompt + completion)
    ]
    others = {name: value for name, value in row.items() if name not in _KNOWN}
    metrics = row.get("metrics", others) or {}
    metrics = {name: value for name, value in metrics.items() if isinstance(value, int | float | None)}
    error = row.get("error")
    return {
        "task": {"type": "Task", "data": _task_data(row, prompt)},
        "agent": {"config": {"model": model}},
        "tools": [tool.get("function", tool) for tool in row.get("tool_defs") or row.get("oai_tools") or ()],
        "nodes": nodes,
        "calls": _calls(row, [index for index, node in enumerate(nodes) if node["sampled"]], model),
        "rewards": {"total": {"score": row["reward"]}},
        "metrics": metrics,
        "info": {name: value for name, value in others.items() if name not in metrics},
        "is_completed": row.get("is_completed", True),
        "stop_condition": row.get("stop_condition"),
        "errors": [_error(error)] if error else [],
        "timing": _legacy_timing(row.get("timing") or row, was_scored=not error),
    }


def _task_data(row: Row, prompt: list[Row]) -> Row:
    """Later releases, and we, keep the system prompt apart and a lone question as text."""
    has_system = len(prompt) > 1 and prompt[0]["role"] == "system" and isinstance(prompt[0]["content"], str)
    rest = prompt[has_system:]
    is_text = len(rest) == 1 and rest[0]["role"] == "user" and isinstance(rest[0]["content"], str)
    return {
        "idx": row.get("example_id", row.get("id")),
        "prompt": rest[0]["content"] if is_text else rest,
        "system_prompt": prompt[0]["content"] if has_system else None,
        "answer": None if row.get("answer") == "" else row.get("answer"),
        "info": row.get("info") or None,
        "task_task": None if row.get("task") == "default" else row.get("task"),
    }


def _messages(saved: Any, role: str) -> list[Row]:
    return [{"role": role, "content": saved}] if isinstance(saved, str) else [_message(item) for item in saved or ()]


def _message(saved: Row) -> Row:
    message = _without_nulls(saved)
    content = message.get("content", "")
    message["content"] = [_part(part) for part in content] if isinstance(content, list) else content
    calls = [json.loads(call) if isinstance(call, str) else call for call in message.pop("tool_calls", ())]
    if message["role"] == "developer":
        message["role"] = "system"
    elif message["role"] == "tool":
        message.setdefault("tool_call_id", "")
    return message | ({"tool_calls": calls} if calls else {})


def _part(saved: Row) -> Row:
    if saved["type"] == "image_url":
        return saved
    return {"type": "text", "text": saved["text"] if saved["type"] == "text" else f"[{saved['type']}]"}


def _calls(row: Row, replies: list[int], model: str | None) -> list[Row]:
    """Only the rollout's total of tokens was saved. The last call gets it all, so that the sums are right."""
    tokens, spans = row.get("token_usage"), ((row.get("timing") or {}).get("model") or {}).get("spans", [])
    usage = {"prompt_tokens": 0, "completion_tokens": 0} if tokens else None
    calls: list[Row] = [{"node": node, "model": model, "usage": usage} for node in replies]
    for call, span in zip(calls, spans, strict=False):
        call["time"] = span
    if calls and tokens:
        calls[-1]["usage"] = {
            "prompt_tokens": round(tokens["input_tokens"]),
            "completion_tokens": round(tokens["output_tokens"]),
        }
    if calls and row.get("is_truncated"):
        calls[-1]["finish_reason"] = "length"
    return calls


def _error(saved: Any) -> Row:
    if isinstance(saved, dict):
        return {"type": saved["error"], "message": saved.get("error_chain_repr", "")}
    return {"type": "RolloutError", "message": str(saved)}


def _legacy_timing(saved: Row, *, was_scored: bool) -> Row:
    """A failed rollout was scored all the same, but its transcript is not whole."""
    start = saved.get("start_time") or 0.0
    ended = start + (saved.get("generation_ms") or 0) / 1000
    agent = saved.get("generation") or {"start": start, "end": ended}
    scoring = saved.get("scoring") or {"start": ended, "end": ended + (saved.get("scoring_ms") or 0) / 1000}
    return {"start": start, "agent": agent} | ({"scoring": scoring} if was_scored else {})
