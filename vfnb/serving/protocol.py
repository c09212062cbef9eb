"""verifiers' env-server protocol: its payloads, addresses and CURVE keys, and its stream of a live episode.

A request is the frames `[request id, method, payload]`, and an answer `[request id, "delta" | "reply", payload]`.
A delta has `trace`, an id, and any of `open`, items for each of `APPENDED`, `set`, `pending` and `discard`.
A run's workers show their live turns by the same deltas.
"""

import asyncio
import contextlib
import hashlib
import ipaddress
import os
import re
import struct
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import from_json

from vfnb.records.config import RetryConfig
from vfnb.records.episode import Episode, to_row
from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.records.graph import MessageNode
from vfnb.records.trace import Trace
from vfnb.store.reader import parse_row
from vfnb.support.importing import require
from vfnb.support.jsonable import clean_text
from vfnb.support.keys import redact, remember


class _Extra:
    """A module that is imported when it is first used, so that `help(vfnb)` works without the `serve` extra."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(require(self._name, extra="serve", purpose="The env server"), name)
        return value


msgpack, zmq, zmq_asyncio = _Extra("msgpack"), _Extra("zmq"), _Extra("zmq.asyncio")

Delta = dict[str, Any]
Row = dict[str, Any]

TICK_SECONDS = 0.1
HEADER = ("version", "id", "task")
APPENDED = ("nodes", "calls", "errors", "extra_usage", "request_rewrites", "response_rewrites")
"""Every other field travels whole, under `set`, when it has changed."""

MAX_REQUEST_BYTES = 32 * 2**20
CANCELLED = "Cancelled: rollout aborted"

_SHORTEST_SECRET = 32
_TCP = re.compile(r"tcp://(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+|\*)):(\d{1,5}|\*)", re.ASCII)
# Logprobs go as doubles, so that they arrive as they were recorded. verifiers narrows them itself.
_ARRAYS = {"token_ids": ("int32", "i"), "mask": ("bool", "?"), "logprobs": ("float64", "d")}
_LONG_INTEGER = 1


class Extras(BaseModel):
    """What vfnb's client adds to a request, under `vfnb`."""

    model: dict[str, Any]
    """The Model's options that verifiers' client settings lack."""
    is_exact: bool = True
    """False if JSON has changed the task's data, so that only the server's own copy of the task will do."""
    retries: RetryConfig = RetryConfig()
    journal: bytes | None = None
    """A JournalEntry with the slot's saved replies. Those that are paid for then come back in `journal` frames."""


class Client(BaseModel):
    """The endpoint that a request asks for. Its `api_key_var` is never read."""

    type: str = Field(default="eval", pattern="^(eval|train)$")
    base_url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    headers_from_env: dict[str, str] = Field(default_factory=dict)
    timeout: dict[str, float | None] = Field(default_factory=dict)
    renderer: dict[str, Any] | None = None
    renderer_model_name: str | None = None


class RunRequest(BaseModel):
    """The payload of a `run` or `describe` request."""

    task_data: dict[str, Any]
    client: Client
    model: str
    sampling: dict[str, Any]
    vfnb: Extras | None = None


def check_installed() -> None:
    _ = msgpack.packb, zmq.Context


def pack(payload: Any) -> bytes:
    return bytes(msgpack.packb(payload, default=_long_integer))


def unpack(data: bytes) -> Any:
    """Raises ValueError, whatever is wrong with the data."""
    try:
        return msgpack.unpackb(data, strict_map_key=False, ext_hook=_extension)
    except Exception as error:
        raise ValueError(f"the payload is not valid msgpack ({type(error).__name__})") from None


def _long_integer(value: int) -> Any:
    return msgpack.ExtType(_LONG_INTEGER, hex(value).encode())


def _extension(code: int, data: bytes) -> int:
    if code != _LONG_INTEGER:
        raise ValueError(code)
    return int(data, 16)


def reply(**fields: Any) -> bytes:
    return pack({"success": True, "error": None} | fields)


def refusal(error: BaseException | str, **fields: Any) -> bytes:
    text = str(error) if isinstance(error, str | VfnbError) else describe(error)
    return reply(success=False, error=redact(clean_text(text)), **fields)


def pack_delta(delta: Delta) -> bytes:
    if "nodes" in delta:
        nodes = [node | {key: _array(key, node[key]) for key in _ARRAYS if key in node} for node in delta["nodes"]]
        delta = delta | {"nodes": nodes}
    return pack(delta)


def unpack_delta(data: bytes) -> Delta:
    delta: Delta = unpack(data)
    for node in delta.get("nodes", ()):
        for key in node.keys() & _ARRAYS.keys():
            node[key] = list(struct.unpack(f"<{node[key]['shape'][0]}{_ARRAYS[key][1]}", node[key]["data"]))
    return delta


def _array(key: str, values: list[Any]) -> dict[str, Any]:
    dtype, code = _ARRAYS[key]
    return {
        "__nd__": True,
        "dtype": dtype,
        "shape": [len(values)],
        "data": struct.pack(f"<{len(values)}{code}", *values),
    }


class Keys(NamedTuple):
    """Both ends' CURVE keys. They come from one shared secret, so that there is only that to hand out."""

    server_public: bytes
    server_secret: bytes
    client_public: bytes
    client_secret: bytes


def checked_address(address: str) -> tuple[str, bool]:
    """The address as ZeroMQ takes it, and whether only this machine can reach it. No name is looked up."""
    if isinstance(address, str) and re.fullmatch(r"ipc://.+", address):
        return address, True
    match = _TCP.fullmatch(address) if isinstance(address, str) else None
    if match is None or (match[3] != "*" and int(match[3]) > 65535):
        raise ConfigError(f"The address must be like tcp://127.0.0.1:5000 or ipc:///tmp/env, not {address!r}.")
    return address.replace("//localhost:", "//127.0.0.1:"), is_loopback(match[1] or match[2])


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def keys_for(address: str, secret_var: str | None) -> Keys | None:
    """Refuses an address that others can reach, unless there is a secret."""
    make_one = "python -c 'import secrets; print(secrets.token_hex())'"
    if secret_var is None:
        if checked_address(address)[1]:
            return None
        raise ConfigError(
            f"{address} is not a loopback address, so both ends need a shared secret. Make one with {make_one}, "
            "put it in a variable on each, and name that with secret_var=."
        )
    secret = os.environ.get(secret_var, "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise ConfigError(
            f"secret_var must name a variable with {_SHORTEST_SECRET} characters or more. Make them with {make_one}."
        )
    remember(secret)
    from zmq.utils import z85

    server, client = (
        z85.encode(hashlib.sha256(f"vfnb {end} {secret}".encode()).digest()) for end in ("server", "client")
    )
    return Keys(zmq.curve_public(server), server, zmq.curve_public(client), client)


def new_socket(context: Any, kind: int, address: str) -> Any:
    """A socket with no high-water mark, at which ZeroMQ would drop a part of an episode or block the loop."""
    socket = context.socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 60, 10
    socket.ipv6 = "[" in address
    return socket


class BrokenStream(ValueError):
    """The deltas that arrived do not make the episode that was sent."""


class Assembly:
    """The receiving end of a stream of deltas, which puts the traces together again. It never changes a delta."""

    def __init__(self) -> None:
        self.traces: dict[str, Row] = {}
        self.pending: dict[str, list[Row]] = {}
        self._nodes: dict[str, list[MessageNode]] = {}
        self._shown: dict[str, Trace] = {}

    def apply(self, delta: Delta) -> None:
        name = delta["trace"]
        self._shown.pop(name, None)
        if delta.get("discard"):
            for held in (self.traces, self.pending, self._nodes):
                held.pop(name, None)
            return
        if ("open" in delta) == (name in self.traces):
            raise BrokenStream(f"trace {name} was {'opened twice' if 'open' in delta else 'never opened'}")
        if "open" in delta:
            self.traces[name] = delta["open"] | {field: [] for field in APPENDED}
        for field in APPENDED:
            self.traces[name][field] += delta.get(field, ())
        self.traces[name] |= delta.get("set", {})
        if "nodes" in delta or "pending" in delta:
            self.pending[name] = delta.get("pending", [])

    def live_traces(self) -> list[Trace]:
        """For a display: the traces so far, their pending messages included."""
        for name in self.traces.keys() - self._shown.keys():
            row, nodes = self.traces[name], self._nodes.setdefault(name, [])
            nodes += map(MessageNode.model_validate, row["nodes"][len(nodes) :])
            pending = enumerate(self.pending.get(name, ()), len(nodes))
            preview = [MessageNode(parent=index - 1 if index else None, message=item) for index, item in pending]
            self._shown[name] = Trace.model_validate(row | {"nodes": nodes + preview})
        return [self._shown[name] for name in self.traces]

    def finish(self, ending: Row) -> Row:
        """The episode's row, given what `DeltaSender.finish` returned."""
        for size in ending["traces"]:
            trace = self.traces.get(size["id"])
            if trace is None or any(size[field] != len(trace[field]) for field in APPENDED):
                raise BrokenStream(f"trace {size['id']} did not arrive whole")
        return {**ending["head"], "traces": [self.traces[size["id"]] for size in ending["traces"]]}


class DeltaSender:
    """The sending end of a stream of deltas. It looks at a live episode once a tick, and sends what is new.

    `send` takes one delta and must not block. If it raises, the next flush sends that again.
    """

    def __init__(self, episode: Episode, send: Callable[[Delta], None]) -> None:
        self._episode, self._send = episode, send
        self._sent = Assembly()
        self._seen: dict[str, tuple[object, ...]] = {}

    async def follow(self, work: Awaitable[object], seconds: float = TICK_SECONDS) -> None:
        """Await the work that fills the episode in, and flush once a tick meanwhile."""
        ticks = asyncio.create_task(self._keep_flushing(seconds))
        try:
            await work
        finally:
            ticks.cancel()

    async def _keep_flushing(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            # The send failed, a reward's thread changed what was being read, or JSON cannot hold it. That can wait.
            with contextlib.suppress(Exception):
                self.flush()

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
            self._emit(row["id"], row | items, [])
        return {"head": head, "traces": [{"id": row["id"]} | {key: len(row[key]) for key in APPENDED} for row in rows]}

    def _discard_all_but(self, kept: set[str]) -> None:
        for name in [name for name in self._sent.traces if name not in kept]:
            self._deliver({"trace": name, "discard": True})

    def _send_settled(self, trace: Trace) -> None:
        sent, settled = self._sent.traces.get(trace.id), _settled(trace)
        first = {field: len(sent[field]) if sent else 0 for field in APPENDED}
        ends = settled | {"nodes": len(trace.nodes)}
        wanted: dict[str, Any] = dict.fromkeys([*Trace.model_fields, *Trace.model_computed_fields], True)
        wanted |= {field: set(range(first[field], ends[field])) for field in APPENDED}
        wanted["task"] = sent is None
        include = {field: part for field, part in wanted.items() if part}
        row = from_json(trace.model_dump_json(include=include, exclude_none=True, warnings=False))
        nodes, cut = row.get("nodes", []), max(0, settled["nodes"] - first["nodes"])
        self._emit(trace.id, row | {"nodes": nodes[:cut]}, [node["message"] for node in nodes[cut:]])

    def _emit(self, name: str, row: Row, pending: list[Row]) -> None:
        """`row` has only the new items of each appended field."""
        delta: Delta = {"trace": name}
        sent = self._sent.traces.get(name, {})
        if not sent:
            delta["open"] = {field: row[field] for field in HEADER}
        fields = (field for field in (*row, *sent) if field not in HEADER and field not in APPENDED)
        changed = {field: row.get(field) for field in fields if row.get(field) != sent.get(field)}
        parts = {field: row.get(field) for field in APPENDED} | {"set": changed}
        delta |= {key: part for key, part in parts.items() if part}
        if pending != ([] if "nodes" in delta else self._sent.pending.get(name, [])):
            delta["pending"] = pending
        if len(delta) > 1:
            self._deliver(delta)

    def _deliver(self, delta: Delta) -> None:
        self._send(delta)
        self._sent.apply(delta)


def _glance(trace: Trace) -> tuple[object, ...]:
    """Differs whenever there is a new turn, stage or score to show, and costs far less than a dump."""
    timing, calls = trace.timing, trace.calls
    sizes = len(trace.nodes), len(calls), len(trace.rewards), len(trace.metrics), len(trace.errors)
    stages = timing.setup.start, timing.agent.start, timing.finalize.start, timing.scoring.start
    return *sizes, *stages, calls and calls[-1].time.end, trace.stop_condition, trace.is_completed, trace.ok


def _settled(trace: Trace) -> dict[str, int]:
    """How many items of each list are as they will stay. A prompt's nodes get their tokens with the reply."""
    # Errors wait for the end, since a retry marks them and a limit takes them back.
    counts = {field: len(getattr(trace, field)) for field in APPENDED} | {"errors": 0}
    if trace.is_completed:
        return counts
    nodes = next((index for index in range(len(trace.nodes), 0, -1) if trace.nodes[index - 1].sampled), 0)
    waiting = (i for i, call in enumerate(trace.calls) if not call.error and (call.node is None or call.node >= nodes))
    return counts | {"nodes": nodes, "calls": next(waiting, counts["calls"])}


def _extends(row: Row, sent: Row | None) -> bool:
    """Whether `row` is what was sent, with more items."""
    if sent is None or any(row[field] != sent[field] for field in HEADER):
        return False
    return all(row[field][: len(sent[field])] == sent[field] for field in APPENDED)
