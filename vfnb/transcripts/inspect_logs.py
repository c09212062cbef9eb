"""Inspect's `.eval` and `.json` logs as transcripts. Inspect itself is not needed."""

import contextlib
import datetime
import itertools
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vfnb.records.calls import ModelCall, Span, Usage, sum_usage
from vfnb.records.errors import Error
from vfnb.records.trace import as_score
from vfnb.store.foreign_folder import redacted_error, without_secrets
from vfnb.store.reader import BAD_SHAPE, Row, parse_row
from vfnb.support.importing import require
from vfnb.support.text import did_you_mean, one_line
from vfnb.tasks.readers.common import Fault
from vfnb.tasks.readers.streams import JsonStream, Placed, opened
from vfnb.transcripts.chat import Chat, read_tools
from vfnb.transcripts.episodes import Source, Transcript

_JSON_START = re.compile(rb'\s*\{\s*"version":\s*\d+,\s*"status":\s*"\w+",\s*"eval":')
_SAMPLE_FILE = re.compile(r"samples/(.*)_epoch_(\d+)\.json", re.DOTALL)
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_FINISH_REASONS = {"stop": "stop", "tool_calls": "tool_calls"} | dict.fromkeys(
    ["max_tokens", "model_length", "content_filter"], "length"
)
_STOPS = {
    "message": "max_turns",
    "turn": "max_turns",
    "token": "max_total_tokens",
    "time": "agent_timeout",
    "working": "agent_timeout",
    "context": "context_length",
}


def is_log(path: Path, head: bytes) -> bool:
    return bool(_JSON_START.match(head)) or (head.startswith(b"PK") and ".eval" in path.suffixes)


def read_log(path: Path, head: bytes, rewards: list[str] | None) -> Source:
    """The headline score is the reward, unless others are named, since a sum of scorers would mean nothing."""
    parts = _archive_parts if head.startswith(b"PK") else _json_parts
    with _reading("its header"):
        header = next(parts(path))[1]
        spec, status = header["eval"], header.get("status", "started")
        sampling = spec.get("model_generate_config", {}) | header.get("plan", {}).get("config", {})
        source = Source(str(spec["task"]), task_column="id")
        source.settings = {"model": str(spec["model"]), "sampling": without_secrets(sampling)}
        reducers = spec.get("config", {}).get("epochs_reducer") or ["mean"]
        if rewards is None:
            rewards = _headline(header, _samples(parts(path)))
    if status != "success":
        source.caveats.append(f"Inspect's status for it is {status!r}, so samples may be missing.")
    if reducers != ["mean"]:
        source.caveats.append(f"Inspect reduced epochs by {', '.join(map(str, reducers))}. Here they are averaged.")
    source.transcripts = _transcripts(_samples(parts(path)), source, rewards)
    return source


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except BAD_SHAPE as error:
        cause = f"it lacks {error}" if type(error) is KeyError else one_line(str(error), 200)
        raise Fault(f"{place} is not as Inspect writes it ({cause}). Copy the log again.") from None


def _archive_parts(path: Path) -> Iterator[Placed]:
    """The header, then each sample."""
    if sys.version_info >= (3, 14):
        import zipfile

        from compression import zstd
    else:
        zstd = require("backports.zstd", extra="data", purpose="Reading an .eval log")
        zipfile = require("backports.zstd.zipfile", extra="data", purpose="Reading an .eval log")
    name = "its index"
    try:
        with opened(path) as file, zipfile.ZipFile(file) as archive:
            # A sample that was written again is there twice, and its name gives the later one.
            names = dict.fromkeys(archive.namelist())
            # A log that is still being written has only the second.
            name = "header.json" if "header.json" in names else "_journal/start.json"
            header = parse_row(archive.read(name))
            yield name, header
            order = {str(one): n for n, one in enumerate(header["eval"].get("dataset", {}).get("sample_ids") or ())}
            samples = filter(None, map(_SAMPLE_FILE.fullmatch, names))
            for match in sorted(samples, key=lambda match: (order.get(match[1], math.inf), match[1], int(match[2]))):
                name = match[0]
                yield name, parse_row(archive.read(name))
    except (zipfile.BadZipFile, zstd.ZstdError, NotImplementedError, *BAD_SHAPE) as error:
        raise Fault(f"{name} is damaged or cut short ({one_line(str(error), 200)}). Copy the log again.") from None


def _json_parts(path: Path) -> Iterator[Placed]:
    """The header, which is all that comes before the samples, then each sample."""
    with opened(path) as file:
        stream = JsonStream(file)
        header: Row = {}
        for key in stream.keys():  # noqa: SIM118
            if key == "samples" and stream.peek() == "[":
                yield "header", header
                yield from ((f"sample {number}", sample) for number, sample in enumerate(stream.items(), 1))
                return
            header[key] = stream.value()
        yield "header", header


def _samples(parts: Iterator[Placed]) -> Iterator[Placed]:
    next(parts)
    return parts


def _headline(header: Row, samples: Iterator[Placed]) -> list[str]:
    results = header.get("results") or {}
    first = [{"scorer": one.get("scorer"), "score": one["name"]} for one in results.get("scores") or ()][:1]
    named = results.get("headline") or header["eval"].get("headline_metric") or (first[0] if first else {})
    scorer, part = named.get("scorer"), named.get("score")
    for _, sample in samples:
        found = [(name, owner) for name, owner, _, _ in _scores(sample) if scorer in (None, owner)]
        # A sample whose scorer broke lacks the later scores, but never the earlier ones.
        if found:
            return [next((name for name, owner in found if name == f"{owner}_{part}"), found[0][0])]
    return [scorer] if scorer else []


def _scores(sample: Row) -> Iterator[tuple[str, str, float | None, str | None]]:
    """Each score's name, scorer, number and explanation. A scorer that gives a dict has a score for each key."""
    for scorer, score in (sample.get("scores") or {}).items():
        value, reason = score.get("value"), score.get("explanation") or score.get("reason")
        values = {f"{scorer}_{key}": one for key, one in value.items()} if type(value) is dict else {scorer: value}
        yield from ((name, scorer, _number(one), reason and str(reason)) for name, one in values.items())


def _number(value: Any) -> float | None:
    """As Inspect's `value_to_float`, except that what it cannot read is missing, and not 0."""
    try:
        if type(value) is str:
            value = _GRADES.get(value, _WORDS.get(value.lower(), value))
        return as_score(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


def _transcripts(samples: Iterator[Placed], source: Source, rewards: list[str]) -> Iterator[Transcript]:
    names: dict[str, None] = {}
    for place, sample in samples:
        with _reading(place):
            names |= dict.fromkeys(name for name, *_ in _scores(sample))
            try:
                transcript = _transcript(place, sample, source, rewards)
            except Fault as fault:
                raise Fault(f"{place}: {fault}") from None
        yield transcript
    for name in rewards:
        if names and name not in names:
            raise Fault(
                f"it has no score {name!r}.{did_you_mean(name, list(names))} Pass reward= one of: {', '.join(names)}."
            )


def _transcript(place: str, sample: Row, source: Source, named: list[str]) -> Transcript:
    attachments, events = sample.get("attachments") or {}, sample.get("events") or []
    asked = sample["input"] if type(sample["input"]) is list else [{"role": "user", "content": sample["input"]}]
    messages = sample.get("messages") or [message | {"source": "input"} for message in asked]
    model_events = [event for event in events if event["event"] == "model"]
    by_reply = {
        choice["message"].get("id"): event for event in model_events for choice in event["output"].get("choices", ())
    }
    chat, calls = Chat(), []
    for message in messages:
        is_given = message.get("source") == "input"
        chat.extend([_message(_resolved(message, attachments))], sampled=not is_given)
        if message["role"] == "assistant" and not is_given:
            calls.append(_call(chat.replies[-1], message, by_reply.pop(message.get("id") or "", None)))
    own: Row = next((event for event in model_events if event["model"] == source.settings["model"]), {})
    scores = {name: (number, reason) for name, _, number, reason in _scores(sample)}
    rewards: dict[str, Row | None] = {}
    for name in named:
        number, reason = scores.pop(name, (None, None))
        rewards[name] = (
            None if number is None else {"score": number, "weight": 1.0} | ({"reason": reason} if reason else {})
        )
    start = _seconds(sample.get("started_at"))
    details = {
        "agent": {"config": source.settings, "name": "agent", "trainable": True},
        "tools": read_tools(_resolved(own.get("tools", []), attachments)) or [],
        "calls": calls,
        "extra_usage": _other_usage(sample, calls),
        "metrics": {name: number for name, (number, _) in scores.items()},
        "errors": _errors(sample, events, rewards),
        "tool_errors": [],
        "info": {
            key: _resolved(sample[key], attachments) for key in ("scores", "store", "limit", "uuid") if sample.get(key)
        },
        "timing": {"start": start, "agent": {"start": start, "end": start + float(sample.get("total_time") or 0)}},
    }
    if limit := sample.get("limit"):
        details["stop_condition"] = _STOPS.get(limit["type"], f"{limit['type']}_limit")
    columns: Row = {key: sample[key] for key in ("id", "epoch", "target", "choices", "invalidation") if key in sample}
    for key, value in _resolved(sample.get("metadata") or {}, attachments).items():
        columns[f"metadata_{key}" if key in (*columns, "step") else key] = value
    return Transcript(place, chat, f"{source.name}/{sample['id']}", columns, rewards, details)


def _resolved(value: Any, attachments: Row) -> Any:
    """Inspect keeps images and long texts once, and refers to them."""
    if type(value) is str and value.startswith(("attachment://", "tc://")):
        return attachments.get(value.partition("://")[2], value)
    if type(value) is list:
        return [_resolved(item, attachments) for item in value]
    return {key: _resolved(item, attachments) for key, item in value.items()} if type(value) is dict else value


def _message(saved: Row) -> Row:
    """In the form that `Chat` reads."""
    content = saved["content"]
    message = {"role": saved["role"], "content": content if type(content) is str else [*map(_part, content)]}
    if saved["role"] == "tool":
        message |= {"tool_call_id": saved.get("tool_call_id"), "name": saved.get("function")}
    if error := saved.get("error"):
        message |= {"content": message["content"] or f"Error: {error['message']}", "is_error": True}
    calls = [
        {"id": call["id"], "type": call.get("type"), "name": call["function"], "arguments": call["arguments"]}
        for call in saved.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls, "reasoning": saved.get("reasoning"), "metadata": saved.get("metadata")}


def _part(part: Row) -> Row:
    if part["type"] == "reasoning":
        # Redacted reasoning is encrypted, and only its summary can be read.
        return {"type": "thinking", "thinking": part.get("summary") if part.get("redacted") else part["reasoning"]}
    # The provider ran this one, so no message answers it.
    return part | {"type": "server_tool_use"} if part["type"] == "tool_use" else part


def _call(node: int, message: Row, event: Row | None) -> Row:
    call = ModelCall(node=node, model=message.get("model"))
    if event:
        output = event["output"]
        call = ModelCall(
            node=node,
            model=event["model"],
            finish_reason=_FINISH_REASONS.get(output["choices"][0].get("stop_reason")),
            usage=_usage(output["usage"]) if output.get("usage") else None,
            time=Span(_seconds(event["timestamp"]), _seconds(event.get("completed"))),
        )
    return call.model_dump(exclude_none=True)


def _usage(saved: Row) -> Usage:
    """Inspect's input leaves out both cache reads and cache writes."""
    return Usage(
        prompt_tokens=saved.get("input_tokens", 0) + (saved.get("input_tokens_cache_write") or 0),
        completion_tokens=saved.get("output_tokens", 0),
        cached_input_tokens=saved.get("input_tokens_cache_read"),
        reasoning_tokens=saved.get("reasoning_tokens"),
        cost=saved.get("total_cost"),
    )


def _other_usage(sample: Row, calls: list[Row]) -> list[Row]:
    """What the sample used beyond the replies in its transcript, such as for graders."""
    total = sum_usage(map(_usage, (sample.get("model_usage") or {}).values()))
    rest = total.model_dump(exclude_none=True) if total else {}
    for call in calls:
        rest = {name: max(0, value - call.get("usage", {}).get(name, 0)) for name, value in rest.items()}
    return [rest] if rest.get("prompt_tokens") or rest.get("completion_tokens") else []


def _errors(sample: Row, events: list[Row], rewards: Row) -> list[Row]:
    errors = [_error(saved, stage="agent", retried=True) for saved in sample.get("error_retries") or ()]
    if not sample.get("error"):
        return errors
    before = list(itertools.takewhile(lambda event: event["event"] != "error", events))
    scorers = [event["name"] for event in before if event.get("type") == "scorer"]
    if scorers:
        broken = [name for name, reward in rewards.items() if reward is None]
        signal = f"reward/{broken[0]}" if broken else f"metric/{scorers[-1]}"
        return [*errors, _error(sample["error"], stage="scoring", signal=signal)]
    model_events = [event for event in before if event["event"] == "model"]
    owner = "outside" if model_events and model_events[-1].get("error") else None
    return [*errors, _error(sample["error"], stage="agent", owner=owner)]


def _error(saved: Row, **known: Any) -> Row:
    """Inspect's message is the exception's repr."""
    called = re.fullmatch(r"(\w+)\((.*)\)", saved["message"], re.DOTALL)
    kind, message = called.groups() if called else ("RolloutError", saved["message"])
    error = Error(type=kind, message=message, traceback=saved.get("traceback"), **known)
    return redacted_error(error.model_dump(exclude_none=True))


def _seconds(time: str | None) -> float:
    return datetime.datetime.fromisoformat(time).timestamp() if time else 0.0
