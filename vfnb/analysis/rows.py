"""Figures and texts read straight from a saved row, since building every Episode would cost several times as much."""

import math
from typing import Any

from vfnb.records.episode import Episode
from vfnb.records.trace import SCANS, TIMED_STAGES
from vfnb.store.reader import Row


def scores_row(episode: Episode) -> Row:
    """An episode as a row, without its task and transcripts."""
    bulk: Any = {"task": True, "traces": {"__all__": {"task", "nodes", "calls", "tools", "info"}}}
    return episode.model_dump(exclude=bulk, exclude_none=True, warnings=False)


def counted_traces(row: Row) -> list[Row]:
    """The traces that make up the episode's reward, as `Episode.counted_traces` gives them."""
    traces: list[Row] = row["traces"]
    if "headline" in row:
        return [trace for trace in traces if trace["agent"]["name"] == row["headline"]]
    return traces if len(traces) == 1 else [trace for trace in traces if trace["agent"]["trainable"]] or traces


def traces_of(row: Row, agent: str | None) -> list[Row]:
    """One role's traces, or else those that make up the episode's reward."""
    if agent is None:
        return counted_traces(row)
    return [trace for trace in row["traces"] if trace["agent"]["name"] == agent]


def trace_status(trace: Row, row: Row) -> str:
    """A trace's status, or `skipped` for a role that is owed no reward, such as a simulated user."""
    status: str = trace["status"]
    # While a flow's finalize is owed, every trace waits for it, whether or not it would be given a reward.
    own = trace if trace["ok"] else trace.get("own_scores", trace)
    if status != "unscored" or trace["agent"]["trainable"] or own["rewards"] or not own["ok"]:
        return status
    return status if any(trace is counted for counted in counted_traces(row)) else "skipped"


def is_truncated(traces: list[Row]) -> bool:
    return any(trace["is_truncated"] for trace in traces)


def text_of(content: Any) -> str:
    if content is None or type(content) is str:
        return content or ""
    return "\n".join(part["text"] for part in content if "text" in part)


def fields(row: Row) -> Row:
    """The task's data, with the episode's own fields."""
    data: Row = row["task"]["data"]
    return data | row["fields"] if "fields" in row else data


def prompt_text(data: Row) -> str:
    prompt = data.get("prompt")
    return "\n\n".join(text_of(item.get("content")) for item in prompt) if type(prompt) is list else prompt or ""


def last_reply(trace: Row) -> str | None:
    if "root_reply" in trace:
        return str(trace["root_reply"]).strip()
    for node in reversed(trace["nodes"]):
        if node["sampled"] and not node.get("is_summary"):
            return text_of(node["message"].get("content")).strip()
    return None


def standing_error(row: Row) -> str | None:
    """The error that `Episode.last_error` would give, as text."""
    for owner in (row, *reversed(row["traces"])):
        if owner["errors"] and (error := own_error(owner)):
            return error
    return None


def own_error(owner: Row) -> str | None:
    """The last failure that no retry made good, of one trace or of an episode's flow."""
    error = next((error for error in reversed(owner["errors"]) if not error.get("retried")), None)
    return None if error is None else f"{error['type']}: {error['message']}"


def tool_errors(traces: list[Row]) -> float:
    """How many tool calls gave an error. NaN if a trace with tools was saved without them."""
    total = 0.0
    for trace in traces:
        if "tool_errors" in trace:
            total += len(trace["tool_errors"])
        elif trace.get("tools") or (not trace["timing"]["start"] and _has_tool_results(trace)):
            return math.nan
    return total


def _has_tool_results(trace: Row) -> bool:
    return any(node["message"]["role"] == "tool" for node in trace["nodes"])


def billed(traces: list[Row]) -> tuple[int, float, float, float]:
    """Turns, input tokens, output tokens and cost. A total is NaN if any reply lacks its figure."""
    turns, read, written, cost = 0, 0.0, 0.0, 0.0
    for trace in traces:
        for call in trace["calls"]:
            if "node" not in call:
                continue
            turns += 1
            if usage := call.get("usage"):
                read += usage["prompt_tokens"] + usage.get("cached_input_tokens", 0)
                written += usage["completion_tokens"]
                cost += usage.get("cost", math.nan)
            else:
                read = written = cost = math.nan
    return (turns, read, written, cost) if turns else (0, math.nan, math.nan, math.nan)


def seconds(traces: list[Row]) -> float:
    """From the first trace's start to the last one's end. Stages count by length, since scoring may be redone later."""
    start, end = math.inf, -math.inf
    for trace in traces:
        timing = trace["timing"]
        spent = sum(_length(timing[stage]) for stage in TIMED_STAGES)
        start, end = min(start, timing["start"]), max(end, timing["start"] + spent)
    return end - start if end > 0 else math.nan  # An imported trace may have no times.


def stage_seconds(traces: list[Row]) -> dict[str, float]:
    """Seconds by stage, with the agent's split into model calls and the rest."""
    spent = {stage: sum(_length(trace["timing"][stage]) for trace in traces) for stage in TIMED_STAGES}
    model = min(spent["agent"], sum(_length(call["time"]) for trace in traces for call in trace["calls"]))
    agent = {"model calls": model, "tools and waiting": spent["agent"] - model}
    return {"setup": spent["setup"], **agent, "finalize": spent["finalize"], "scoring": spent["scoring"]}


def _length(span: Row) -> float:
    return float(max(0.0, span["end"] - span["start"]))


def metric_reasons(trace: Row) -> dict[str, str]:
    given = {name: why for run in trace.get("signals", {}).values() for name, why in run.get("reasons", {}).items()}
    return {name: answer["reason"] for name, answer in trace["info"].get(SCANS, {}).items()} | given


def named_scores(traces: list[Row], kind: str) -> dict[str, float]:
    """Each reward's or metric's unweighted mean over the traces that were not dropped; NaN if any lacks it."""
    found: dict[str, list[float]] = {}
    for trace in traces:
        if "dropped" not in trace:
            for name, item in trace[kind].items():
                score = item["score"] if item and kind == "rewards" else item
                found.setdefault(name, []).append(math.nan if score is None else score)
    return {name: values[0] if len(values) == 1 else math.fsum(values) / len(values) for name, values in found.items()}
