"""A sandbox's network: the policy's rules, the HTTP proxy that applies them, and TCP tunnels in and out.

A sandbox that isolates has no route of its own. Everything leaves through a tunnel, either to the proxy or to one
server that `Runtime.host_url` named.
"""

import asyncio
import contextlib
import functools
import ipaddress
import re
import socket
import weakref
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.process import CHUNK, Lifetime, RuntimeProcess
from vfnb.support.concurrency import in_thread

Stream = tuple[StreamReader, StreamWriter]
Handler = Callable[[StreamReader, StreamWriter], Awaitable[None]]
Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_RULE = re.compile(r"(?:(https?)://)?(?:\[([0-9a-f:.]+)\]|([\w*?.-]+))(?::(\d{1,5}))?/?", re.ASCII)
_HOST = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
# IPv6 forms whose last 32 bits are the IPv4 address that they lead to: mapped, and NAT64.
_WRAPPERS = [ipaddress.IPv6Network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]
_SITE = [ipaddress.ip_network(net) for net in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")]
# Azure serves each virtual machine's settings from a public address.
_PLATFORM = ipaddress.IPv4Address("168.63.129.16")

_PATIENCE_SECONDS = 30
_FOR_THIS_HOP = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


@dataclass(frozen=True)
class Destination:
    """Where a request goes. A CONNECT tunnel counts as https."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, scheme: str, host: str, port: int) -> "Destination":
        host = host.lower().removesuffix(".")
        if not (0 < port < 65536 and (_HOST.fullmatch(host) or ("%" not in host and _literal(host)))):
            raise ValueError("not a host and port")
        return cls(scheme, host, port)


@dataclass(frozen=True)
class Rule:
    """One entry of an allow or block list: a host, a glob or a range of addresses."""

    host: str | Network
    scheme: str | None = None
    port: int | None = None

    def matches(self, to: Destination, address: Address | None = None, *, subdomains: bool = False) -> bool:
        if self.scheme not in (None, to.scheme) or self.port not in (None, to.port):
            return False
        if not isinstance(self.host, str):
            address = address or _literal(to.host)
            return address is not None and _unwrapped(address) in self.host
        return fnmatchcase(to.host, self.host) or (subdomains and fnmatchcase(to.host, f"*.{self.host}"))

    def names(self, to: Destination, address: Address) -> bool:
        """Whether it asks for this address that is not public. Whoever owns a name can point it anywhere."""
        if not self.matches(to, address):
            return False
        if not isinstance(self.host, str):
            return self.host.prefixlen > 0
        if self.host == "localhost":
            return _unwrapped(address).is_loopback
        return self.host == to.host and any(_unwrapped(address) in network for network in _SITE)


@functools.lru_cache(maxsize=4096)
def parse_rule(text: str) -> Rule:
    lowered = text.strip().lower()
    try:
        return Rule(_network(lowered))
    except ValueError:
        parts = _RULE.fullmatch(lowered)
    if not parts or not 0 < int(parts[4] or 1) < 65536 or (parts[2] and not _literal(parts[2])):
        raise ConfigError(
            f"{text!r} is not a network rule. Write a host, a glob or an address, with no path, such as "
            "example.com, *.example.com, https://example.com:8443 or 10.0.0.0/8."
        )
    host = (parts[2] or parts[3]).removesuffix(".")
    return Rule(_network(host) if _literal(host) else host, parts[1], int(parts[4]) if parts[4] else None)


def is_open(policy: NetworkPolicy) -> bool:
    return "*" in policy.allow and not policy.block


def permits(policies: Sequence[NetworkPolicy], to: Destination, address: Address | None) -> bool:
    """Whether a request may go to this address, which its host resolved to.

    With None, whether the name may be looked up, which would itself carry data out.
    """
    blocked = [parse_rule(rule) for policy in policies for rule in policy.block]
    if any(rule.matches(to, at, subdomains=True) for rule in blocked for at in (None, address)):
        return False
    if not all(any(parse_rule(rule).matches(to) for rule in policy.allow) for policy in policies):
        return False
    allowed = (parse_rule(rule) for policy in policies for rule in policy.allow)
    return address is None or is_public(address) or any(rule.names(to, address) for rule in allowed)


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    if isinstance(address, ipaddress.IPv6Address) and (address.is_site_local or address.sixtofour or address.teredo):
        return False
    return address.is_global and not (address.is_multicast or address.is_reserved or address == _PLATFORM)


def _network(text: str) -> Network:
    address = _literal(text)
    return ipaddress.ip_network(_unwrapped(address) if address else text)


def _literal(host: str) -> Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _unwrapped(address: Address) -> Address:
    if any(address in wrapper for wrapper in _WRAPPERS):
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address


class Egress:
    """The HTTP proxy through which a sandbox reaches what its policies allow."""

    def __init__(self, policies: list[NetworkPolicy]) -> None:
        self.policies = policies
        self._clients: weakref.WeakSet[Any] = weakref.WeakSet()

    async def variables(self, tunnels: "Tunnels") -> dict[str, str]:
        """What sends the usual clients through it, except to servers in the sandbox. It listens from the first call."""
        url = f"http://127.0.0.1:{await tunnels.listen_once(self, self._serve)}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1"}
        return variables | {name.upper(): value for name, value in variables.items()}

    def restrict(self, policies: list[NetworkPolicy]) -> None:
        """Apply other policies, and cut the connections that the earlier ones allowed."""
        self.policies = policies
        for client in list(self._clients):
            client.cancel()

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        import h11  # Imported here, since every Env loads this module.

        self._clients.add(asyncio.current_task())
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                to, is_tunnel, to_send = await _read_request(reader)
            server = await self._connect(to)
        except (ValueError, h11.ProtocolError):
            _refuse(
                writer, "400 Bad Request", "This is an HTTP proxy. Ask for an http:// URL, or CONNECT to host:port."
            )
        except OSError as error:
            _refuse(writer, "403 Forbidden" if isinstance(error, PermissionError) else "502 Bad Gateway", str(error))
        else:
            if is_tunnel:
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            server[1].write(to_send)
            await splice((reader, writer), server)

    async def _connect(self, to: Destination) -> Stream:
        found = await resolve(to.host) if permits(self.policies, to, None) else []
        addresses = [address for address in found if permits(self.policies, to, ipaddress.ip_address(address))]
        if not addresses:
            raise PermissionError(f"The sandbox's network policy does not allow {to.host}:{to.port}.")
        for address in addresses:
            # By the address that was checked: a second lookup could give another.
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_PATIENCE_SECONDS / 3):
                    return await asyncio.open_connection(address, to.port)
        raise ConnectionError(f"{to.host}:{to.port} did not answer.")


def _refuse(writer: StreamWriter, status: str, reason: str) -> None:
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(reason.encode()) + 1}\r\nContent-Type: text/plain\r\n"
    writer.write(f"{head}Connection: close\r\n\r\n{reason}\n".encode())


async def resolve(host: str) -> list[str]:
    found = await in_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def _read_request(reader: StreamReader) -> tuple[Destination, bool, bytes]:
    """Where a request goes, whether it asks for a tunnel, and the first bytes that the server there should get."""
    import h11

    parser = h11.Connection(h11.SERVER)
    while (request := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await reader.read(CHUNK))
    if not isinstance(request, h11.Request):
        raise ValueError("not a request")
    if request.method == b"CONNECT":
        url = urlsplit(f"//{request.target.decode()}")
        return Destination.of("https", url.hostname or "", url.port or 0), True, parser.trailing_data[0]
    url = urlsplit(request.target.decode())
    if url.scheme != "http":
        raise ValueError(url.scheme)
    to = Destination.of("http", url.hostname or "", 80 if url.port is None else url.port)
    # The connection leads to this server alone, so the client must not use it again for another.
    headers = [(b"Host", url.netloc.rpartition("@")[2].encode()), (b"Connection", b"close")]
    headers += [(name, value) for name, value in request.headers.raw_items() if name.lower() not in _FOR_THIS_HOP]
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    head = h11.Connection(h11.CLIENT).send(h11.Request(method=request.method, target=target, headers=headers))
    return to, False, (head or b"") + parser.trailing_data[0]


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
    """TCP connections into and out of one sandbox, relayed by small Python programs that run in it."""

    def __init__(self, execute: Callable[[list[str]], Awaitable[RuntimeProcess]], lifetime: Lifetime) -> None:
        self._exec, self._lifetime = execute, lifetime
        # The ports that have been opened, in either direction, by what they lead to.
        self._ports: dict[Hashable, int] = {}
        self._relays: dict[int, Handler] = {}
        self._servers: list[asyncio.Server] = []
        self._connections = 0
        self._lock = asyncio.Lock()

    async def inward(self, url: str) -> str:
        parts = urlsplit(url)
        host = "127.0.0.1" if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname or ""
        address = _literal(host)
        if not (address and address.is_loopback):
            raise ConfigError("host_url takes the URL of a server on loopback, such as http://127.0.0.1:8000/v1.")
        server = host, parts.port or (443 if parts.scheme in ("https", "wss") else 80)

        async def forward(reader: StreamReader, writer: StreamWriter) -> None:
            await splice((reader, writer), await asyncio.open_connection(*server))

        login, at, _ = parts.netloc.rpartition("@")
        return parts._replace(netloc=f"{login}{at}127.0.0.1:{await self.listen_once(server, forward)}").geturl()

    async def outward(self, port: int) -> int:
        if not (isinstance(port, int) and 0 < port < 65536):
            raise ConfigError(f"A port is a whole number from 1 to 65535, not {port!r}.")
        if port not in self._ports:
            self._ports[port] = await self._serve(functools.partial(self.forward, port), host="127.0.0.1", port=0)
        return self._ports[port]

    async def forward(self, port: int, reader: StreamReader, writer: StreamWriter) -> None:
        await splice((reader, writer), await self.dial(port))

    async def listen_once(self, key: Hashable, handler: Handler) -> int:
        """As `listen`, but a later call with this key gets the same port."""
        async with self._lock:
            if key not in self._ports:
                self._ports[key] = await self.listen(handler)
        return self._ports[key]

    async def listen(self, handler: Handler, port: int = 0) -> int:
        """Hand the connections made to a loopback port inside to `handler`, and give that port."""
        process = await self._exec(["python3", "-I", "-c", _LISTEN, str(port)])
        printed = (byte async for chunk in process.stdout for byte in chunk)
        try:
            front, back = map(int, bytes([await anext(printed, 0) for _ in range(11)]).split())
        except ValueError:
            raise SandboxError("Connections into and out of this sandbox need a working python3 in it.") from None

        async def pick_up() -> None:
            await self._handle(handler, *await self.dial(back))

        async def answer() -> None:
            async for _ in printed:
                while len(self._lifetime.tasks) > 4 * MAX_CONNECTIONS:
                    await asyncio.sleep(0.1)
                self._lifetime.create_task(pick_up())
            await process.close_stdin()

        self._lifetime.create_task(answer())
        self._relays[front] = handler
        return front

    async def dial(self, port: int) -> Stream:
        process = await self._exec(["python3", "-I", "-c", _DIAL, str(port)])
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
            task = self._lifetime.create_task(self._handle(handler, reader, writer))
            task.add_done_callback(lambda _: writer.transport.abort() if task.cancelled() else None)

        server = await asyncio.start_server(accept, **where)
        self._servers.append(server)
        if self._lifetime.stopping:
            server.close()
            self._lifetime.require_running()
        return int(server.sockets[0].getsockname()[1])

    async def _handle(self, handler: Handler, reader: StreamReader, writer: StreamWriter) -> None:
        self._connections += 1
        try:
            if self._connections <= MAX_CONNECTIONS:
                await handler(reader, writer)
        finally:
            self._connections -= 1
            writer.close()


async def splice(client: Stream, server: Stream) -> None:
    """Copy both ways until the server has finished. A client that has finished sending still gets its answer.

    The client's side is closed by `Tunnels`, which accepted it.
    """
    upload = asyncio.create_task(_copy(client[0], server[1]))
    try:
        await _copy(server[0], client[1])
    finally:
        upload.cancel()
        server[1].close()


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(CHUNK):
            writer.write(data)
            await writer.drain()
        if hasattr(writer, "write_eof"):  # The process of a user's own backend need not have it.
            writer.write_eof()
            return
    writer.close()
