"""TCP connections into and out of a sandbox."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.runtimes.process import CHUNK, Reader, Writer

if TYPE_CHECKING:
    from vfnb.runtimes.base import Runtime

Stream = tuple[Reader, Writer]
Handler = Callable[[Reader, Writer], Awaitable[None]]

# Each costs this process file descriptors, which a sandbox must not be able to use up.
MAX_CONNECTIONS = 128

_DIAL = """
import os, socket, sys, threading
peer = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
def send():
    for data in iter(lambda: os.read(0, 65536), b""):
        peer.sendall(data)
    peer.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
for data in iter(lambda: peer.recv(65536), b""):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
os._exit(0)
"""
# For each client it prints a dot, and joins the client to whoever then dials its second port.
_LISTEN = """
import socket, sys, threading
def bound(port):
    server = socket.socket()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(("127.0.0.1", port))
    server.listen(128)
    return server
def copy(source, sink):
    try:
        for data in iter(lambda: source.recv(65536), b""):
            sink.sendall(data)
    finally:
        sink.shutdown(socket.SHUT_WR)
front, back = bound(int(sys.argv[1])), bound(0)
print("%5d %5d" % (front.getsockname()[1], back.getsockname()[1]), end="", flush=True)
sys.stderr = None
while True:
    client = front.accept()[0]
    print(".", end="", flush=True)
    host = back.accept()[0]
    for ends in ((client, host), (host, client)):
        threading.Thread(target=copy, args=ends, daemon=True).start()
    del client, host, ends
"""


class Tunnels:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._inward: dict[tuple[str, int], int] = {}
        self._outward: dict[int, int] = {}
        self._relays: dict[int, Handler] = {}
        self._servers: list[asyncio.Server] = []
        self._connections = 0
        self._lock = asyncio.Lock()

    async def inward(self, url: str) -> str:
        parts = urlsplit(url)
        host = "127.0.0.1" if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname or ""
        if not _is_loopback(host):
            raise ConfigError("host_url takes the URL of a server on loopback, such as http://127.0.0.1:8000/v1.")
        server = host, parts.port or (443 if parts.scheme in ("https", "wss") else 80)

        async def forward(reader: Reader, writer: Writer) -> None:
            await splice((reader, writer), await asyncio.open_connection(*server))

        async with self._lock:
            if server not in self._inward:
                self._inward[server] = await self.listen(forward)
        login, at, _ = parts.netloc.rpartition("@")
        return parts._replace(netloc=f"{login}{at}127.0.0.1:{self._inward[server]}").geturl()

    async def outward(self, port: int) -> int:
        if not (isinstance(port, int) and 0 < port < 65536):
            raise ConfigError(f"A port is a whole number from 1 to 65535, not {port!r}.")

        async def forward(reader: Reader, writer: Writer) -> None:
            await splice((reader, writer), await self.dial(port))

        async with self._lock:
            if port not in self._outward:
                self._outward[port] = await self._serve(forward, host="127.0.0.1", port=0)
        return self._outward[port]

    async def listen(self, handler: Handler, port: int = 0) -> int:
        """Hand the connections made to a loopback port inside to `handler`, and give that port."""
        process = await self._runtime.exec(["python3", "-I", "-c", _LISTEN, str(port)])
        said = b""
        while len(said) < 11 and (chunk := await anext(process.stdout, b"")):
            said += chunk
        try:
            front, back = map(int, said[:11].split())
        except ValueError:
            raise SandboxError("Connections into and out of this sandbox need a working python3 in it.") from None

        async def pick_up() -> None:
            await self._handle(handler, *await self.dial(back))

        async def answer(dots: bytes) -> None:
            while True:
                for _ in dots:
                    while len(self._runtime._tasks) > 4 * MAX_CONNECTIONS:
                        await asyncio.sleep(0.1)
                    self._runtime._keep(pick_up())
                if not (dots := await anext(process.stdout, b"")):
                    return

        self._runtime._keep(answer(said[11:]))
        self._relays[front] = handler
        return front

    async def dial(self, port: int) -> Stream:
        """Connect to a loopback port inside."""
        process = await self._runtime.exec(["python3", "-I", "-c", _DIAL, str(port)])
        return process._spawned.stdout, process._spawned.stdin

    async def revive(self) -> None:
        """Listen again on the same ports, after every process inside was killed."""
        for port, handler in list(self._relays.items()):
            await self.listen(handler, port)

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def _serve(self, handler: Handler, **where: Any) -> int:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = self._runtime._keep(self._handle(handler, reader, writer))
            task.add_done_callback(lambda _: writer.transport.abort() if task.cancelled() else None)

        self._servers.append(server := await asyncio.start_server(accept, **where))
        if self._runtime._stopping:
            server.close()
            self._runtime._require_running()
        return int(server.sockets[0].getsockname()[1])

    async def _handle(self, handler: Handler, reader: Reader, writer: Writer) -> None:
        self._connections += 1
        try:
            if self._connections <= MAX_CONNECTIONS:
                await handler(reader, writer)
        finally:
            self._connections -= 1
            writer.close()


async def splice(client: Stream, server: Stream) -> None:
    """Copy both ways until the server has finished. A client that has finished sending still gets its answer."""
    upload = asyncio.create_task(_copy(client[0], server[1]))
    try:
        await _copy(server[0], client[1])
    finally:
        upload.cancel()
        client[1].close()
        server[1].close()


async def _copy(reader: Reader, writer: Writer) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(CHUNK):
            writer.write(data)
            await writer.drain()
        if write_eof := getattr(writer, "write_eof", None):
            write_eof()
            return
    writer.close()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
