"""A live episode as a stream of plain dicts, and the same episode put together again.

The sender looks at the episode once a tick, so an episode that nobody streams pays nothing. A delta has `trace`, an
id, and any of `open`, items for each of `APPENDED`, `set`, `links`, `pending` and `discard`.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json

from vfnb.records.episode import Episode, to_row
from vfnb.records.graph import MessageNode
from vfnb.records.trace import Trace
from vfnb.store.reader import parse_row
from vfnb.support.jsonable import jsonable

Delta = dict[str, Any]
Row = dict[str, Any]

TICK_SECONDS = 0.1
HEADER = ("version", "id", "task")
APPENDED = ("nodes", "calls", "errors", "extra_usage", "request_rewrites", "response_rewrites")
"""Every other field travels whole, under `set`, when it has changed."""
_NOT_SET = frozenset([*HEADER, *APPENDED])
_LINKS = "semantic_parents"


class BrokenStream(ValueError):
    """The deltas that arrived do not make the episode that was sent."""


class Assembly:
    """The receiving end. It never changes a delta."""

    def __init__(self) -> None:
        self.traces: dict[str, Row] = {}
        self.pending: dict[str, list[Row]] = {}
        self._shown: dict[str, tuple[list[MessageNode], Trace | None]] = {}

    def apply(self, delta: Delta) -> None:
        name = delta["trace"]
        if delta.get("discard"):
            for held in (self.traces, self.pending, self._shown):
                held.pop(name, None)
            return
        if ("open" in delta) == (name in self.traces):
            raise BrokenStream(f"trace {name} was {'opened twice' if 'open' in delta else 'never opened'}")
        if "open" in delta:
            self.traces[name] = delta["open"] | {field: [] for field in APPENDED}
        trace = self.traces[name]
        nodes = trace["nodes"]
        for key, links in delta.get("links", {}).items():
            if not 0 <= (index := int(key)) < len(nodes):
                raise BrokenStream(f"trace {name} links node {index}, which has not arrived")
            nodes[index] = nodes[index] | {_LINKS: [*nodes[index].get(_LINKS, ()), *links]}
        for field in APPENDED:
            trace[field] += delta.get(field, ())
        for field, value in delta.get("set", {}).items():
            trace[field] = value
        if "nodes" in delta or "pending" in delta:
            self.pending[name] = delta.get("pending", [])
        if name in self._shown:
            self._shown[name] = self._shown[name][0], None

    def live_traces(self) -> list[Trace]:
        """For a display: the traces so far, their pending messages included."""
        return [self._live(name) for name in self.traces]

    def finish(self, ending: Row) -> Row:
        """The episode's row, given what `DeltaSender.finish` returned."""
        traces = []
        for size in ending["traces"]:
            if (trace := self.traces.get(size["id"])) is None:
                raise BrokenStream(f"trace {size['id']} never arrived")
            for field in APPENDED:
                if field in size and size[field] != len(trace[field]):
                    raise BrokenStream(f"trace {size['id']} has {size[field]} {field}, and {len(trace[field])} arrived")
            traces.append(trace)
        return {**ending["head"], "traces": traces}

    def _live(self, name: str) -> Trace:
        row, (nodes, trace) = self.traces[name], self._shown.get(name, ([], None))
        if trace is None:
            nodes += map(MessageNode.model_validate, row["nodes"][len(nodes) :])
            pending = enumerate(self.pending.get(name, ()), len(nodes))
            preview = [MessageNode(parent=index - 1 if index else None, message=item) for index, item in pending]
            trace = Trace.model_validate(row | {"nodes": nodes + preview})
            self._shown[name] = nodes, trace
        return trace


class DeltaSender:
    """The sending end. `send` takes one delta and must not block; if it raises, the next flush sends that again."""

    def __init__(self, episode: Episode, send: Callable[[Delta], None]) -> None:
        self._episode, self._send = episode, send
        self._sent = Assembly()
        self._seen: dict[str, tuple[object, ...]] = {}

    @contextlib.contextmanager
    def ticking(self, seconds: float = TICK_SECONDS) -> Iterator[None]:
        """Flush once a tick, on the running loop."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer
            timer = loop.call_later(seconds, tick)
            # The send failed, or a reward's thread changed what was being read. Either can wait for the next tick.
            with contextlib.suppress(Exception):
                self.flush()

        timer = loop.call_later(seconds, tick)
        try:
            yield
        finally:
            timer.cancel()

    def flush(self) -> None:
        """Send what has settled since the last flush, in one delta for each trace."""
        traces = self._episode.traces
        self._discard_all_but({trace.id for trace in traces})
        for trace in traces:
            if (glance := _glance(trace)) != self._seen.get(trace.id):
                self._send_settled(trace)
                self._seen[trace.id] = glance

    def finish(self) -> Row:
        """Send all that is left. Returns the ending: `head`, the episode without its traces, and their sizes."""
        head = parse_row(to_row(self._episode))
        rows = head.pop("traces")
        # A piece that changed after it had left cannot be mended, so its trace goes again from the start.
        self._discard_all_but({row["id"] for row in rows if _extends(row, self._sent.traces.get(row["id"]))})
        for row in rows:
            sent = self._sent.traces.get(row["id"])
            items = {field: row[field][len(sent[field]) if sent else 0 :] for field in APPENDED}
            self._emit(row["id"], row | items, [node.get(_LINKS) for node in row["nodes"]], [])
        return {"head": head, "traces": [{"id": row["id"]} | {key: len(row[key]) for key in APPENDED} for row in rows]}

    def _discard_all_but(self, kept: set[str]) -> None:
        for name in [name for name in self._sent.traces if name not in kept]:
            self._deliver({"trace": name, "discard": True})
            self._seen.pop(name, None)

    def _send_settled(self, trace: Trace) -> None:
        sent, settled = self._sent.traces.get(trace.id), _settled(trace)
        first = {field: len(sent[field]) if sent else 0 for field in APPENDED}
        ends = settled | {"nodes": len(trace.nodes)}
        wanted: dict[str, Any] = dict.fromkeys([*Trace.model_fields, *Trace.model_computed_fields], True)
        wanted |= {field: set(range(first[field], ends[field])) for field in APPENDED}
        wanted["task"] = sent is None
        include = {field: part for field, part in wanted.items() if part}
        row = _dump(trace, include)
        nodes, cut = row.get("nodes", []), max(0, settled["nodes"] - first["nodes"])
        links = [getattr(node, _LINKS, None) if node.__pydantic_extra__ else None for node in trace.nodes]
        self._emit(trace.id, row | {"nodes": nodes[:cut]}, links, [node["message"] for node in nodes[cut:]])

    def _emit(self, name: str, row: Row, links: list[Any], pending: list[Row]) -> None:
        """`row` has only the new items of each appended field, and `links` has every node's."""
        delta: Delta = {"trace": name}
        sent = self._sent.traces.get(name, {})
        if not sent:
            delta["open"] = {field: row[field] for field in HEADER}
        known = (len(node.get(_LINKS, ())) for node in sent.get("nodes", ()))
        late = {
            index: now[had:] for index, (had, now) in enumerate(zip(known, links, strict=False)) if now and now[had:]
        }
        fields = (field for field in (*row, *sent) if field not in _NOT_SET)
        changed = {field: row.get(field) for field in fields if row.get(field) != sent.get(field)}
        parts = {"links": late, **{field: row.get(field) for field in APPENDED}, "set": changed}
        delta |= {key: part for key, part in parts.items() if part}
        if pending != ([] if "nodes" in delta else self._sent.pending.get(name, [])):
            delta["pending"] = pending
        if len(delta) > 1:
            self._deliver(delta)

    def _deliver(self, delta: Delta) -> None:
        self._send(delta)
        self._sent.apply(delta)


def _dump(trace: Trace, include: dict[str, Any]) -> Row:
    """Some of its fields, as `Episode._to_row` writes them."""
    options: dict[str, Any] = {"include": include, "exclude_none": True, "warnings": False}
    try:
        return dict(from_json(trace.__pydantic_serializer__.to_json(trace, **options)))
    except ValueError:
        return dict(jsonable(trace.model_dump(**options)))


def _glance(trace: Trace) -> tuple[object, ...]:
    """Differs whenever there is a new turn, stage or score to show, and costs far less than a dump."""
    timing, calls = trace.timing, trace.calls
    sizes = len(trace.nodes), len(calls), len(trace.rewards), len(trace.metrics), len(trace.errors)
    stages = timing.setup.start, timing.agent.start, timing.finalize.start, timing.scoring.start
    return *sizes, *stages, calls and calls[-1].time.end, trace.stop_condition, trace.is_completed, trace.ok


def _settled(trace: Trace) -> dict[str, int]:
    """How many items of each list are as they will stay. A prompt's nodes get their tokens with the reply."""
    if trace.is_completed:
        # Errors wait for the end, since a retry marks them and a limit takes them back.
        return {field: len(getattr(trace, field)) for field in APPENDED} | {"errors": 0}
    nodes = next((index for index in range(len(trace.nodes), 0, -1) if trace.nodes[index - 1].sampled), 0)
    counts = {"nodes": nodes, "errors": 0, "extra_usage": len(trace.extra_usage)}
    for field in ("calls", "request_rewrites", "response_rewrites"):
        items = getattr(trace, field)
        waiting = (i for i, item in enumerate(items) if not getattr(item, "error", None) and not _lands(item, nodes))
        counts[field] = next(waiting, len(items))
    return counts


def _lands(item: Any, nodes: int) -> bool:
    return item.node is not None and item.node < nodes


def _extends(row: Row, sent: Row | None) -> bool:
    """Whether `row` is what was sent, with more items and links."""
    if sent is None or any(row[field] != sent[field] for field in HEADER):
        return False
    cut = {field: row[field][: len(sent[field])] for field in APPENDED}
    for index, (now, then) in enumerate(zip(cut["nodes"], sent["nodes"], strict=False)):
        if _LINKS in now:
            bare = {key: value for key, value in now.items() if key != _LINKS}
            cut["nodes"][index] = bare | ({_LINKS: now[_LINKS][: len(then[_LINKS])]} if _LINKS in then else {})
    return all(cut[field] == sent[field] for field in APPENDED)
