"""Network rules, and the HTTP proxy that applies them to all that leaves a sandbox."""

import asyncio
import contextlib
import functools
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from urllib.parse import urlsplit

import h11

from vfnb.records.errors import ConfigError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.network.tunnels import Stream, splice
from vfnb.runtimes.process import CHUNK, Reader, Writer
from vfnb.support.concurrency import in_thread

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

CLOSED = NetworkPolicy(allow=[])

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


def permits_name(policies: Sequence[NetworkPolicy], to: Destination) -> bool:
    """Whether every policy lets the name through. Asked before the lookup, which would itself carry data out."""
    return not _blocked(policies, to, None) and all(
        any(parse_rule(rule).matches(to) for rule in policy.allow) for policy in policies
    )


def permits(policies: Sequence[NetworkPolicy], to: Destination, address: Address) -> bool:
    """Whether a request may go to this address, which its host resolved to."""
    if not permits_name(policies, to) or _blocked(policies, to, address):
        return False
    return is_public(address) or any(parse_rule(rule).names(to, address) for p in policies for rule in p.allow)


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    if isinstance(address, ipaddress.IPv6Address) and (address.is_site_local or address.sixtofour or address.teredo):
        return False
    return address.is_global and not (address.is_multicast or address.is_reserved or address == _PLATFORM)


def _blocked(policies: Sequence[NetworkPolicy], to: Destination, address: Address | None) -> bool:
    return any(parse_rule(rule).matches(to, address, subdomains=True) for policy in policies for rule in policy.block)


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


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = HTTPStatus(status), reason


def proxy_variables(port: int) -> dict[str, str]:
    """What sends the usual clients through the proxy, except to servers in the sandbox itself."""
    url = f"http://127.0.0.1:{port}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1"}
    return variables | {name.upper(): value for name, value in variables.items()}


class Egress:
    def __init__(self, policies: list[NetworkPolicy]) -> None:
        self._policies = policies
        self._clients: set[asyncio.Task[object]] = set()

    def restrict(self, policies: list[NetworkPolicy]) -> None:
        """Apply other policies, and cut the connections that the earlier ones allowed."""
        self._policies = policies
        for client in self._clients:
            client.cancel()

    async def serve(self, reader: Reader, writer: Writer) -> None:
        task = asyncio.current_task()
        assert task
        self._clients.add(task)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                request, rest = await _read_request(reader)
            to, head = _route(request)
            server = await self._connect(to)
            if request.method == b"CONNECT":
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            server[1].write(head + rest)
            await splice((reader, writer), server)
        except _Refusal as refusal:
            body, status = f"{refusal.reason}\n".encode(), refusal.status
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n".encode()
            writer.write(head + b"Content-Type: text/plain\r\nConnection: close\r\n\r\n" + body)
            await writer.drain()
        finally:
            self._clients.discard(task)

    async def _connect(self, to: Destination) -> Stream:
        forbidden = _Refusal(403, f"The sandbox's network policy does not allow {to.host}:{to.port}.")
        if not permits_name(self._policies, to):
            raise forbidden
        try:
            found = await resolve(to.host)
        except (OSError, UnicodeError):
            raise _Refusal(502, f"{to.host} could not be resolved.") from None
        addresses = [address for address in found if permits(self._policies, to, ipaddress.ip_address(address))]
        if not addresses:
            raise forbidden
        for address in addresses:
            # By the address that was checked: a second lookup could give another.
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_PATIENCE_SECONDS / 3):
                    return await asyncio.open_connection(address, to.port)
        raise _Refusal(502, f"{to.host}:{to.port} did not answer.")


async def resolve(host: str) -> list[str]:
    found = await in_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def _read_request(reader: Reader) -> tuple[h11.Request, bytes]:
    parser = h11.Connection(h11.SERVER)
    with contextlib.suppress(h11.RemoteProtocolError):
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await reader.read(CHUNK))
        if isinstance(event, h11.Request):
            return event, parser.trailing_data[0]
    raise _Refusal(400, "This is an HTTP proxy.")


def _route(request: h11.Request) -> tuple[Destination, bytes]:
    """Where a request goes, and its head as that server should get it."""
    try:
        if request.method == b"CONNECT":
            url = urlsplit(f"//{request.target.decode()}")
            return Destination.of("https", url.hostname or "", url.port or 0), b""
        url = urlsplit(request.target.decode())
        if url.scheme != "http":
            raise ValueError(url.scheme)
        to = Destination.of("http", url.hostname or "", 80 if url.port is None else url.port)
        # The connection leads to this server alone, so the client must not use it again for another.
        headers = [(b"Host", url.netloc.rpartition("@")[2].encode()), (b"Connection", b"close")]
        headers += [(name, value) for name, value in request.headers.raw_items() if name.lower() not in _FOR_THIS_HOP]
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        forwarded = h11.Request(method=request.method, target=target, headers=headers)
        return to, h11.Connection(h11.CLIENT).send(forwarded) or b""
    except (ValueError, h11.LocalProtocolError):
        raise _Refusal(400, "Ask for a whole http:// URL, or CONNECT to host:port.") from None
