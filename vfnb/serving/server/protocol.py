"""verifiers' env-server protocol: its payloads and addresses, and our CURVE keys for it.

A request is the frames `[request id, method, payload]`, and an answer `[request id, "delta" | "reply", payload]`.
"""

import hashlib
import ipaddress
import os
import re
import struct
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from vfnb.records.config import RetryConfig
from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.serving.deltas import Delta
from vfnb.support.importing import require
from vfnb.support.jsonable import clean_text
from vfnb.support.text import redact, remember


class _Extra:
    """A module that is imported when it is first used, so that `help(vfnb)` works without the `serve` extra."""

    def __init__(self, name: str, *parts: str) -> None:
        self._names = [name, *parts]

    def __getattr__(self, name: str) -> Any:
        module, *_ = [require(part, extra="serve", purpose="The env server") for part in self._names]
        value = vars(self)[name] = getattr(module, name)
        return value


msgpack, zmq = _Extra("msgpack"), _Extra("zmq", "zmq.asyncio")

MAX_REQUEST_BYTES = 32 * 2**20
CANCELLED = "Cancelled: rollout aborted"

_SHORTEST_SECRET = 32
_TCP = re.compile(r"tcp://(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+|\*)):(\d{1,5}|\*)", re.ASCII)
# Logprobs go as doubles, so that they arrive as they were recorded. verifiers narrows them itself.
_ARRAYS = {"token_ids": "int32", "mask": "bool", "logprobs": "float64"}
_FORMATS = {"int32": "i", "bool": "?", "float64": "d"}
_LONG_INTEGER = 1


class Extras(BaseModel):
    """What vfnb's client adds to a request, under `vfnb`."""

    model: dict[str, Any]
    """The Model's options that verifiers' client settings lack."""
    is_exact: bool = True
    """False if JSON has changed the task's data, so that only the server's own copy of the task will do."""
    retries: RetryConfig = RetryConfig()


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
    task_data: dict[str, Any]
    client: Client
    model: str
    sampling: dict[str, Any]
    vfnb: Extras | None = None


def check_installed() -> None:
    """Raise ImportError now, with the line that installs what is missing."""
    _ = msgpack.packb, zmq.Context


def pack(payload: Any) -> bytes:
    return bytes(msgpack.packb(payload, default=_long_integer))


def unpack(data: bytes) -> Any:
    """Raises ValueError, whatever is wrong with the data."""
    decode = msgpack.unpackb
    try:
        # Links are keyed by a node's index.
        return decode(data, strict_map_key=False, ext_hook=_extension)
    except Exception as error:
        raise ValueError(f"the payload is not valid msgpack ({type(error).__name__})") from None


def _long_integer(value: Any) -> Any:
    if not isinstance(value, int):
        raise TypeError(f"msgpack cannot hold a {type(value).__name__}")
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
        nodes = [
            node | {key: _array(node[key], _ARRAYS[key]) for key in _ARRAYS if key in node} for node in delta["nodes"]
        ]
        delta = delta | {"nodes": nodes}
    return pack(delta)


def unpack_delta(data: bytes) -> Delta:
    delta: Delta = unpack(data)
    for node in delta.get("nodes", ()):
        node |= {key: _listed(node[key]) for key in _ARRAYS if isinstance(node.get(key), dict)}
    return delta


def _array(values: list[Any], dtype: str) -> dict[str, Any]:
    data = struct.pack(f"<{len(values)}{_FORMATS[dtype]}", *values)
    return {"__nd__": True, "dtype": dtype, "shape": [len(values)], "data": data}


def _listed(array: dict[str, Any]) -> list[Any]:
    return list(struct.unpack(f"<{array['shape'][0]}{_FORMATS[array['dtype']]}", array["data"]))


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
    if match[2] == "localhost":
        return f"tcp://127.0.0.1:{match[3]}", True
    try:
        return address, ipaddress.ip_address(match[1] or match[2]).is_loopback
    except ValueError:
        return address, False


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
    if not zmq.has("curve"):
        raise ConfigError("This build of ZeroMQ has no CURVE. Install pyzmq from its wheel.")
    remember(secret)
    from zmq.utils import z85

    server, client = (
        z85.encode(hashlib.sha256(f"vfnb {end} {secret}".encode()).digest()) for end in ("server", "client")
    )
    return Keys(zmq.curve_public(server), server, zmq.curve_public(client), client)


def new_socket(context: Any, kind: int, address: str) -> Any:
    """With no high-water mark, at which ZeroMQ would drop a part of an episode or block the loop."""
    socket = context.socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 60, 10
    socket.ipv6 = "[" in address
    return socket
