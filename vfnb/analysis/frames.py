"""A run as DataFrames."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, Outcome, averaged, grouped, repeats_of
from vfnb.analysis.summary import mean_of
from vfnb.records.episode import Slot
from vfnb.records.errors import owner_of
from vfnb.records.images import images_as_labels
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun

_BODY = [
    *("reply", "turns", "input_tokens", "output_tokens", "seconds", "stop_condition", "truncated", "tool_errors"),
    *("error", "cost"),
]
_OWNER = ["episode_id", "trace_id", "agent", "task_idx", "rollout", "repeat"]
_TOKENS = ["input_tokens", "cached_input_tokens", "output_tokens", "reasoning_tokens"]
_DTYPES = {
    **dict.fromkeys(["reward", "score", "weight", "value", "cost", "seconds", "tool_errors", *_TOKENS], "float64"),
    **dict.fromkeys(["task_idx", "rollout", "repeat", "turns", "call", "images", "rollouts", "scored"], "int64"),
    **dict.fromkeys(["node", "parent", "status_code"], "Int64"),
    **dict.fromkeys(["truncated", "sampled", "retried", "carried_over", "trainable"], "bool"),
}

TABLES = {
    "episodes": ["episode_id", "task_idx", "task_key", "rollout", "repeat", "status", "reward", "prompt", *_BODY],
    "traces": [*_OWNER, "trainable", "episode_status", "status", "reward", *_BODY],
    "rewards": [*_OWNER, "name", "score", "weight", "value", "carried_over", "reason"],
    "metrics": [*_OWNER, "name", "value", "reason"],
    "tasks": [
        "task_idx",
        "task_key",
        "rollouts",
        "scored",
        "reward",
        "reward_std",
        "reward_min",
        "reward_max",
        "prompt",
    ],
    "messages": [
        *_OWNER,
        *("node", "parent", "role", "content", "reasoning", "tool_calls", "tool_call_id", "images", "sampled"),
    ],
    "calls": [*_OWNER, "call", "node", "model", "finish_reason", *_TOKENS, "cost", "seconds", "status_code", "error"],
    "errors": [*_OWNER, "status", "stage", "signal", "type", "message", "status_code", "retried", "traceback", "owner"],
}
"""The columns of each frame, apart from named scores and task fields."""

Cells = tuple[Any, ...]
Scores = dict[str, float]


def episodes(run: SavedRun, agent: str | None = None) -> tuple[pd.DataFrame, list[Slot]]:
    """The frame, and the slot of each of its rows. With `agent`, each row tells only of that role's part."""

    def extract(row: Row, entry: Entry) -> tuple[Cells, Scores, Scores, Slot, Row]:
        outcome: Cells = entry.status, entry.reward
        if agent is not None:
            outcome = Measure(agent=agent).outcome(row)
            row = row | {"headline": agent, "traces": rows.traces_of(row, agent)}
        counted, task = rows.counted_traces(row), row["task"]
        head = (
            row["id"],
            entry.task_idx,
            task.get("key"),
            entry.slot.rollout,
            entry.slot.repeat,
            *outcome,
            rows.prompt_text(task["data"]),
        )
        cells = head + _body(row["traces"], counted, rows.standing_error(row))
        rewards, metrics = rows.named_scores(counted, "rewards"), rows.named_scores(counted, "metrics")
        return cells, rewards, metrics, entry.slot, rows.fields(row)

    found = run.collect(extract)
    frame = _wide_frame(run, "episodes", found)
    return _with_fields(frame, [item[4] for item in found]), [item[3] for item in found]


def table(run: SavedRun, name: str) -> pd.DataFrame:
    if name == "tasks":
        return _tasks(run)
    if name == "traces":
        traces = run.collect(lambda row, entry: [_trace_cells(trace, row, entry) for trace in row["traces"]])
        return _wide_frame(run, name, list(itertools.chain.from_iterable(traces)))
    readers = {"rewards": _reward_cells, "metrics": _metric_cells, "messages": _message_cells, "calls": _call_cells}
    cells_of = readers.get(name)
    found = run.collect((lambda row, entry: _each_trace(cells_of, row, entry)) if cells_of else _error_cells)
    return _frame(run, name, list(itertools.chain.from_iterable(found)))


def _each_trace(cells_of: Callable[[Row], Iterator[Cells]], row: Row, entry: Entry) -> list[Cells]:
    owners = [(trace, _owner(row, trace, entry)) for trace in row["traces"]]
    return [owner + cells for trace, owner in owners for cells in cells_of(trace)]


def _trace_cells(trace: Row, row: Row, entry: Entry) -> tuple[Cells, Scores, Scores]:
    reward = trace["reward"] if trace["status"] == "scored" else math.nan
    head = trace["agent"]["trainable"], row["status"], rows.trace_status(trace, row), reward
    cells = _owner(row, trace, entry) + head + _body([trace], [trace], rows.own_error(trace))
    return cells, rows.named_scores([trace], "rewards"), rows.named_scores([trace], "metrics")


def _tasks(run: SavedRun) -> pd.DataFrame:
    found = run.collect(lambda row, entry: (Outcome(*entry[:4]), row["task"]))
    records = {score.slot: task for score, task in found}
    cells, fields = [], []
    for group in grouped(averaged([score for score, _ in found]), lambda score: score.slot[:2]).values():
        task, spread = records[group[0].slot], _spread([score.reward for score in group])
        cells.append((group[0].task_idx, task.get("key"), *spread, rows.prompt_text(task["data"])))
        fields.append(task["data"])
    return _with_fields(_frame(run, "tasks", cells), fields)


def _body(traces: list[Row], counted: list[Row], error: str | None) -> Cells:
    """Usage is of all the traces. The reply and the ending are of those that count."""
    turns, read, written, cost = rows.billed(traces)
    reply, stop = (rows.last_reply(counted[-1]), counted[-1].get("stop_condition")) if counted else (None, None)
    ending = stop, rows.is_truncated(counted), rows.tool_errors(traces), error
    return reply, turns, read, written, rows.seconds(traces), *ending, cost


def _owner(row: Row, trace: Row | None, entry: Entry) -> Cells:
    return (
        row["id"],
        trace and trace["id"],
        trace and trace["agent"]["name"],
        entry.task_idx,
        entry.slot.rollout,
        entry.slot.repeat,
    )


def _spread(rewards: list[float]) -> Cells:
    scored = [reward for reward in rewards if not math.isnan(reward)]
    mean = mean_of(scored)
    std = math.sqrt(math.fsum((item - mean) ** 2 for item in scored) / (len(scored) - 1)) if scored[1:] else math.nan
    return len(rewards), len(scored), mean, std, min(scored, default=math.nan), max(scored, default=math.nan)


def _reward_cells(trace: Row) -> Iterator[Cells]:
    for name, reward in trace["rewards"].items():
        if reward is None:
            yield name, math.nan, math.nan, math.nan, False, _why_missing(trace, name)
        else:
            score, weight = reward["score"], reward["weight"]
            yield name, score, weight, score * weight, reward.get("carried_over", False), reward.get("reason")


def _metric_cells(trace: Row) -> Iterator[Cells]:
    reasons = rows.metric_reasons(trace)
    return ((name, value, reasons.get(name)) for name, value in trace["metrics"].items())


def _why_missing(trace: Row, name: str) -> str | None:
    keys = [key for key, signal in trace.get("signals", {}).items() if name in signal["rewards"]]
    return next((error["message"] for error in reversed(trace["errors"]) if error.get("signal") in keys), None)


def _message_cells(trace: Row) -> Iterator[Cells]:
    originals: dict[int, int] = {}
    for index, node in enumerate(trace["nodes"]):
        if "copy_of" in node:
            originals[index] = node["copy_of"]
            continue
        message, parent = node["message"], node.get("parent")
        content, tool_calls = message.get("content"), message.get("tool_calls")
        yield (
            index,
            originals.get(parent, parent),
            message["role"],
            rows.text_of(content),
            message.get("reasoning_content"),
            json.dumps(tool_calls, ensure_ascii=False) if tool_calls else None,
            message.get("tool_call_id"),
            sum("image_url" in part for part in content) if type(content) is list else 0,
            node["sampled"],
        )


def _call_cells(trace: Row) -> Iterator[Cells]:
    for index, call in enumerate(trace["calls"]):
        usage, error = call.get("usage", {}), call.get("error", {})
        yield (
            index,
            call.get("node"),
            call.get("model"),
            call.get("finish_reason"),
            usage["prompt_tokens"] + usage.get("cached_input_tokens", 0) if usage else None,
            usage.get("cached_input_tokens"),
            usage.get("completion_tokens"),
            usage.get("reasoning_tokens"),
            usage.get("cost"),
            max(0.0, call["time"]["end"] - call["time"]["start"]),
            error.get("status_code"),
            error.get("message"),
        )


def _error_cells(row: Row, entry: Entry) -> list[Cells]:
    """The errors of the flow, and of each trace and its tools. A ToolError is an answer to the model, and no fault."""
    found: list[tuple[Row | None, Row]] = [(None, error) for error in row["errors"]]
    for trace in row["traces"]:
        found += [(trace, error) for error in trace.get("tool_errors", ()) if error["type"] != "ToolError"]
        found += [(trace, error) for error in trace["errors"]]
    return [
        (
            *_owner(row, trace, entry),
            entry.status,
            error.get("stage"),
            error.get("signal", "").partition("/")[2] or None,
            error["type"],
            error["message"],
            error.get("status_code"),
            error.get("retried", False),
            error.get("traceback"),
            owner_of(error),
        )
        for trace, error in found
    ]


def _wide_frame(run: SavedRun, name: str, found: Sequence[Cells]) -> pd.DataFrame:
    """A frame with a column for each reward and metric. Each item starts with its cells, and then those two."""
    fixed = _frame(run, name, [item[0] for item in found])
    if fixed["cost"].isna().all():
        del fixed["cost"]
    rewards = _frame_of_dicts([item[1] for item in found], "float64").add_prefix("reward_")
    metrics = _frame_of_dicts([item[2] for item in found], "float64").add_prefix("metric_")
    split = list(fixed).index("reward") + 1
    return pd.concat([fixed.iloc[:, :split], rewards, metrics, fixed.iloc[:, split:]], axis=1)


def _frame(run: SavedRun, table: str, cells: list[Cells]) -> pd.DataFrame:
    series = {
        name: pd.Series([row[place] for row in cells], dtype=_DTYPES.get(name))
        for place, name in enumerate(TABLES[table])
        if name != "repeat" or repeats_of(run) > 1
    }
    complete = [name for name in (*_TOKENS, "tool_errors") if name in series and series[name].notna().all()]
    return pd.DataFrame(series | {name: series[name].astype("int64") for name in complete})


def _frame_of_dicts(records: list[dict[str, Any]], dtype: str | None, skip: tuple[str, ...] = ()) -> pd.DataFrame:
    names = [name for name in dict.fromkeys(itertools.chain.from_iterable(records)) if name not in skip]
    series = {name: _series([record.get(name) for record in records], dtype) for name in names}
    return pd.DataFrame(series, index=pd.RangeIndex(len(records)))


def _series(values: list[Any], dtype: str | None) -> "pd.Series[Any]":
    inferred = pd.Series(values, dtype=dtype)
    # One gap would turn a column of whole numbers into floats, which lose the digits of a long id.
    is_gapped = dtype is None and inferred.dtype == "float64" and not any(type(value) is float for value in values)
    return pd.Series(values, dtype=object) if is_gapped else inferred


def _with_fields(frame: pd.DataFrame, data: list[Row]) -> pd.DataFrame:
    fields = _frame_of_dicts(data, None, skip=("idx", "prompt"))
    for name in fields.columns[fields.dtypes == "object"]:
        fields[name] = pd.Series([images_as_labels(value) for value in fields[name]], dtype=object)
    for name in frame.columns.intersection(fields.columns):
        free = name
        while free in frame or free in fields:
            free = f"task_{free}"
        fields = fields.rename(columns={name: free})
    return pd.concat([frame, fields], axis=1)
