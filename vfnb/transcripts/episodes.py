"""Transcripts as the rows of a run.

Only the last transcript settles which columns are a task's and which a rollout's. So each is encoded as far as it can
be and put in a temporary file, and the rows are finished from there. Memory holds a few numbers for each task.
"""

import functools
import hashlib
import json
import keyword
import marshal
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from pydantic_core import to_json

from vfnb.records.episode import RunRef
from vfnb.records.task_data import FRAMEWORK_FIELDS, INJECTED_NAMES, content_hash
from vfnb.records.trace import INHERITED, TRUNCATING_STOPS, new_id
from vfnb.store.reader import Row, parse_row
from vfnb.support.text import count
from vfnb.tasks.readers.common import TOO_DEEP, Fault
from vfnb.tasks.rows import field_name
from vfnb.transcripts.chat import Chat

_NO_TIME = {"start": 0.0, "end": 0.0}
_BATCH_BYTES = 2**17
_TEXT_FIELDS = ("id", "name")
_RESERVED = {*FRAMEWORK_FIELDS, *INJECTED_NAMES, "self"} - set(_TEXT_FIELDS)
_LONGEST_KEY = 100
_sorted_json = json.JSONEncoder(sort_keys=True).encode

# That scoring began is what tells an unscored trace from a failed one.
_TIMING = {
    "start": 0.0,
    "setup": _NO_TIME,
    "agent": _NO_TIME,
    "finalize": _NO_TIME,
    "scoring": _NO_TIME | {"start": 1.0},
}
_TRACE: Row = {
    "version": 1,
    "agent": {"config": {}, "name": "agent", "trainable": True},
    "tools": [],
    "metrics": {},
    "request_rewrites": [],
    "response_rewrites": [],
    "info": {},
    "extra_usage": [],
    "is_completed": True,
    "is_timeout": False,
    "is_truncated": False,
    "errors": [],
    "timing": _TIMING,
}
_SCORED = b'"ok":true,"status":"scored","reward":%b'


@dataclass(slots=True)
class Transcript:
    """One rollout, as a source gives it."""

    place: str
    chat: Chat
    task: Any
    """What names its task; None if the prompt does."""
    columns: Row
    rewards: dict[str, Row | None]
    details: Row
    """Keys of a saved trace that the source knows more about, such as `calls` and `errors`."""


@dataclass
class Source:
    """Transcripts, and what is known of them all. Reading `transcripts` may add to the rest."""

    name: str
    transcripts: Iterable[Transcript] = ()
    task_column: str | None = None
    prompt_column: str | None = None
    """What `task=` takes to group by the prompt, in a source that can be grouped so."""
    settings: Row = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Group:
    """The rollouts of one task at one step. `marks` stand for the first one's columns, `opening` for its prompts."""

    idx: int
    key: str | None
    marks: Row
    opening: tuple[int | None, int | None]
    opens_alike: bool = True
    size: int = 0
    hash: str = ""


class Spool:
    """Transcripts that wait in a temporary file until all have been seen."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size = 0
        self._file = file
        self._groups: dict[Any, _Group] = {}
        self._columns: Row = {}
        """Only its keys matter."""
        self._varying: set[str] = set()
        self._batches: list[int] = []

    def fill(self, source: Source) -> None:
        batch: list[tuple[Any, ...]] = []
        size, last = 0, None
        for transcript in source.transcripts:
            try:
                system, prompt = transcript.chat.opening()
                group = self._group_of(transcript, system, prompt, source.task_column)
                outcome, nodes, rewards, rest = _encoded(transcript)
            except (ValueError, RecursionError):
                raise Fault(f"{transcript.place}: {TOO_DEEP}") from None
            # A rollout that follows one of its task shares that one's record of the task.
            opening, last = None if group is last else (group.idx, system, prompt), group
            batch.append((opening, group.size, transcript.columns, outcome, nodes, rewards, rest))
            group.size += 1
            size += len(nodes)
            if size > _BATCH_BYTES:
                self._save(batch)
                batch, size = [], 0
        self._save(batch)
        source.caveats += self._unlike_openings(source)

    def rows(self, env: str, run: RunRef) -> Iterator[bytes]:
        """The lines of `traces.jsonl`, several at a time."""
        names = _field_names(self._columns)
        of_task = [(column, name) for column, name in names.items() if column not in self._varying]
        of_episode = [(column, name) for column, name in names.items() if column in self._varying]
        groups = list(self._groups.values())
        origin = to_json({"env": {"id": env}, "run": run}, exclude_none=True)[1:-1]
        # An id is a random start and a count.
        episode_id, trace_id, number = new_id()[:24].encode(), new_id()[:24].encode(), 0
        task = b""
        self._file.seek(0)
        for length in self._batches:
            pieces: list[bytes] = []
            for opening, rollout, columns, outcome, nodes, rewards, rest in marshal.loads(self._file.read(length)):
                if opening:
                    idx, system, prompt = opening
                    data = {name: columns.get(column) for column, name in of_task}
                    task = _encoded_task(groups[idx], data, system, prompt)
                fields = b""
                if of_episode:
                    fields = b'"fields":%b,' % _encode({name: columns.get(column) for column, name in of_episode})
                number += 1
                # The first digits differ, since displays shorten an id.
                start = b"%08x" % (number * 0x9E3779B1 & 0xFFFFFFFF)
                # In pieces, so that the long ones are copied only once.
                pieces += b'{"id":"', start, episode_id, b'",', origin, b',"task":', task, b',"occurrence":0,'
                pieces += b'"rollout":%d,' % rollout, fields, b'"is_timeout":false,"errors":[],', outcome
                pieces += b',"traces":[{"id":"', start, trace_id, b'","task":', task, b",", outcome
                pieces += b',"nodes":', nodes, b',"rewards":', rewards, b",", rest, b"}]}\n"
            yield b"".join(pieces)
        # The rows of one would supersede the other's.
        if len({group.hash for group in groups}) < len(groups):
            raise Fault("two of its tasks would be saved as the same one. Name them by text or whole numbers in task=.")

    def _unlike_openings(self, source: Source) -> Iterator[str]:
        """Only the user knows whether rows with one id and other prompts are one task."""
        first: dict[str, _Group] = {}
        unlike = {
            group.key
            for group in self._groups.values()
            if group.key is not None
            and (first.setdefault(group.key, group).opening != group.opening or not group.opens_alike)
        }
        if not unlike:
            return
        text = (
            f"In {len(unlike):,} of {count(len(first), 'task')}, rollouts with the same {source.task_column} open with "
            "different prompts. That is as expected with a simulated user."
        )
        if source.prompt_column:
            text += (
                f" If ids restart in each file, step or data set, import again with task={source.prompt_column!r} to "
                "group by the prompt, or with a column that tells the tasks apart."
            )
        yield text

    def _save(self, batch: list[tuple[Any, ...]]) -> None:
        self.size += len(batch)
        self._batches.append(self._file.write(marshal.dumps(batch)))

    def _group_of(self, transcript: Transcript, system: str | None, prompt: Any, task_column: str | None) -> _Group:
        columns, task, varying = transcript.columns, transcript.task, self._varying
        opening = hash(system), hash(prompt) if type(prompt) is str else _mark(prompt)
        if task is None and prompt is None:
            raise Fault(f"{transcript.place}: no prompt comes before its first reply. Name its task with task=.")
        key = None if task is None else _task_key(task)
        identity: Any = opening if key is None else key
        step = columns.get("step")
        if step is not None and step == step:  # NaN is no step.
            identity = identity, _task_key(step)
        marks = {}
        for name, value in columns.items():
            if name not in varying and value is not None and name != task_column and name != "step":
                marks[name] = _mark(value)
        self._columns |= columns
        group = self._groups.get(identity)
        if group is None:
            group = self._groups[identity] = _Group(len(self._groups), key, marks, opening)
            return group
        if marks != group.marks:
            varying.update(name for name in marks | group.marks if marks.get(name) != group.marks.get(name))
            group.marks = {name: mark for name, mark in group.marks.items() if name not in varying}
        if opening != group.opening:
            # A simulated user words its request anew each time. No one wording may pass for the task's.
            same_system, same_prompt = (
                new if new == old else None for new, old in zip(opening, group.opening, strict=True)
            )
            group.opening, group.opens_alike = (same_system, same_prompt), False
        return group


def _encoded(transcript: Transcript) -> tuple[bytes, bytes, bytes, bytes]:
    """As JSON: the keys of the outcome, which the episode repeats; the nodes; the rewards; the trace's other keys."""
    chat, rewards, details = transcript.chat, transcript.rewards, transcript.details
    if chat.extras:
        details["info"] = details.get("info", {}) | {"message_extras": chat.extras}
    if chat.tool_errors:
        details["tool_errors"] = chat.tool_errors
    total = _total(rewards)
    if details or total is None:
        outcome = _settle(rewards, total, details)
        rest = _rest_of_trace(rewards, chat.replies, details)
    else:
        outcome = _SCORED % to_json(total)
        rest = _usual_rest(tuple(rewards), tuple(chat.replies))
    return outcome, to_json(chat.nodes), to_json(rewards), rest


def _total(rewards: dict[str, Row | None]) -> float | None:
    """None unless there are rewards, and all have scores."""
    values = []
    for reward in rewards.values():
        if reward is None:
            return None
        values.append(reward["score"] * reward["weight"])
    return math.fsum(values) if values else None


def _settle(rewards: dict[str, Row | None], total: float | None, details: Row) -> bytes:
    """Give a trace the status that it would have had in a run, with a cause for each score that is missing."""
    errors, calls = details.setdefault("errors", []), details.get("calls", [])
    is_cut = bool(calls) and calls[-1].get("finish_reason") == "length"
    details["is_truncated"] = is_cut or details.get("stop_condition") in TRUNCATING_STOPS
    details["timing"] = _TIMING | details.get("timing", {})
    if any(error["stage"] == "agent" and not error.get("retried") for error in errors):
        details["timing"]["scoring"] = _NO_TIME
        return b'"ok":false,"status":"failed","reward":null'
    explained = {error.get("signal") for error in errors}
    missing = [name for name, reward in rewards.items() if reward is None]
    for name in missing:
        if f"reward/{name}" not in explained:
            message = f"the source has no score for {name}"
            errors.append({"type": "TaskError", "message": message, "stage": "scoring", "signal": f"reward/{name}"})
    if total is None:
        return b'"ok":%b,"status":"unscored","reward":null' % to_json(not missing)
    return _SCORED % to_json(total)


def _rest_of_trace(rewards: Iterable[str], replies: Iterable[int], details: Row) -> bytes:
    metrics = list(details.get("metrics", ()))
    signals = {INHERITED: {"version": INHERITED, "weight": 1.0, "rewards": list(rewards), "metrics": metrics}}
    calls = [{"node": node, "time": _NO_TIME} for node in replies]
    return to_json(_TRACE | {"calls": calls, "signals": signals} | details, inf_nan_mode="null")[1:-1]


@functools.lru_cache(maxsize=256)
def _usual_rest(rewards: tuple[str, ...], replies: tuple[int, ...]) -> bytes:
    return _rest_of_trace(rewards, replies, {})


def _encoded_task(group: _Group, data: Row, system: str | None, prompt: Any) -> bytes:
    """Its key leaves out the step and the other columns, so that tasks pair across steps and across sources."""
    opening = {}
    if system is not None and group.opening[0] is not None:
        opening["system_prompt"] = system
    if prompt is not None and group.opening[1] is not None:
        opening["prompt"] = prompt
    for name in _TEXT_FIELDS:
        if name in data and (value := data.pop(name)) is not None:
            data[name] = value if type(value) is str else _sorted_json(value)
    is_bare, is_exact = not data, {str, int}.issuperset(map(type, data.values()))
    data = {"idx": group.idx} | opening | data
    if not group.hash:
        # The hash is of the data as it is saved, where a NaN is a null.
        group.hash = content_hash(data if is_exact else parse_row(_encode(data)))
        if group.key is None:
            group.key = group.hash if is_bare else content_hash(opening)
    return _encode({"type": "Task", "data": data, "key": group.key, "hash": group.hash})


def _encode(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null")
    except ValueError:
        raise Fault(TOO_DEEP) from None


def _task_key(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if type(value) is float and value.is_integer():
        return str(int(value))  # pandas turns a column of whole numbers into floats once a value is missing.
    text = value if type(value) is str else _sorted_json(value)
    return text if len(text) <= _LONGEST_KEY else hashlib.sha256(text.encode()).hexdigest()


def _mark(value: Any) -> int:
    """Equal for equal values, and small. Numbers go by their text, since -1 and -2 have the same hash."""
    kind = type(value)
    return hash((value,) if kind is str else _sorted_json(value) if kind is dict or kind is list else repr(value))


def _field_names(columns: Iterable[str]) -> dict[str, str]:
    """A name for each column that a reward can ask for, as in a Taskset. One that needs no change goes first."""
    names: dict[str, str] = {}
    for column in sorted(columns, key=lambda column: (field_name(column) != column or column in _RESERVED, column)):
        name = field_name(column) or "unnamed"
        while name in _RESERVED or name in names.values() or keyword.iskeyword(name) or name[0].isdigit():
            name = f"task_{name}"
        names[column] = name
    return {column: names[column] for column in columns}
