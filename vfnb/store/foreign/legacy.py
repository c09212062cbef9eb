"""A row of verifiers 0.1's `results.jsonl`, in the shape of a later release's trace."""

import json
from typing import Any

from vfnb.store.reader import Row

TOTAL = "total"
"""The one reward. Weights were not saved, so the scores that it sums cannot be told from metrics."""

_DURATIONS = ("generation_ms", "scoring_ms", "total_ms")
_KNOWN = {
    *("id", "example_id", "prompt", "completion", "answer", "info", "task", "reward", "metrics", "timing"),
    *("is_completed", "is_truncated", "stop_condition", "tool_defs", "oai_tools", "token_usage"),
    *("error", "error_chain", "long_error_chain", *_DURATIONS),
}


def as_bare_trace(row: Row, model: str | None) -> Row:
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
        "rewards": {TOTAL: {"score": row["reward"]}},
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
    message = {name: value for name, value in saved.items() if value is not None}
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
    calls: list[Row] = [{"node": node, "model": model} for node in replies]
    for call, span in zip(calls, spans, strict=False):
        call["time"] = span
    for call in calls if tokens else ():
        read, written = (tokens["input_tokens"], tokens["output_tokens"]) if tokens and call is calls[-1] else (0, 0)
        call["usage"] = {"prompt_tokens": round(read), "completion_tokens": round(written)}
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
