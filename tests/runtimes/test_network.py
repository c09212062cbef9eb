"""Live traffic, only ever towards loopback servers that the test starts."""

import asyncio

import pytest

from tests.runtimes.parts import box, config_for, fetch, python, sh, site
from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes import network


@pytest.fixture
def server():
    with site() as started:
        yield started


@pytest.fixture
def lookups(monkeypatch):
    """Every name leads to loopback, so that no lookup leaves the machine."""
    asked = []

    async def resolve(host):
        asked.append(host)
        return ["127.0.0.1"]

    monkeypatch.setattr(network, "resolve", resolve)
    return asked


@pytest.fixture
def loopback_is_public(monkeypatch, lookups):
    monkeypatch.setattr("vfnb.runtimes.network.is_public", lambda address: True)


async def proxy_of(runtime):
    port = int((await sh(runtime, "echo ${http_proxy##*:}")).stdout)
    return await asyncio.open_connection("127.0.0.1", await runtime.expose(port))


async def ask(runtime, request):
    reader, writer = await proxy_of(runtime)
    writer.write(request.encode())
    answer = await reader.read()
    writer.close()
    return answer.decode()


async def status(runtime, host, server):
    return int((await ask(runtime, f"GET http://{host}:{server.port}/ HTTP/1.1\r\nHost: x\r\n\r\n")).split()[1])


async def test_there_is_no_route_out_and_a_star_does_not_cover_loopback(server, lookups):
    async with box(allow=["*"]) as runtime:
        assert await fetch(runtime, server.url) == "unreachable"
        assert (await python(runtime, "print(len(open('/proc/net/route').readlines()[1:]))")).stdout == "0\n"
        for _ in ("in setup", "after it"):
            assert [await status(runtime, host, server) for host in ("127.0.0.1", "localhost", "a.test")] == [403] * 3
            await runtime.set_network()
    assert not server.seen


async def test_a_rule_opens_one_server_to_the_usual_clients(server):
    with site() as other:
        async with box(allow=[f"127.0.0.1:{server.port}"]) as runtime:
            await runtime.set_network()
            assert await fetch(runtime, server.url, no_proxy="", NO_PROXY="") == "hello"
            assert await status(runtime, "127.0.0.1", other) == 403
    assert not other.seen


async def test_setup_is_open_and_then_no_policy_means_no_network(server, lookups, loopback_is_public):
    async with box() as runtime:
        assert await status(runtime, "a.test", server) == 200
        await runtime.set_network()
        assert await status(runtime, "secret.a.test", server) == 403
    assert lookups == ["a.test"]


async def test_the_tasks_policy_and_the_runtimes_both_apply(server, loopback_is_public):
    async with box(block=["b.test"]) as runtime:
        await runtime.set_network([NetworkPolicy(allow=["a.test", "*.b.test"]), None])
        assert [await status(runtime, host, server) for host in ("a.test", "x.b.test", "c.test")] == [200, 403, 403]


async def test_a_request_arrives_whole_and_for_the_host_that_was_checked(server, loopback_is_public):
    head = f"POST http://a.test:{server.port}/p?q=1 HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\n"
    async with box() as runtime:
        assert (await ask(runtime, f"{head}Content-Length: 200000\r\n\r\n{'x' * 200_000}")).endswith("hello")
    headers = {"Host": f"a.test:{server.port}", "Connection": "close", "Content-Length": "200000"}
    assert server.seen == [("/p?q=1", headers, b"x" * 200_000)]


async def test_a_tunnel_works_until_the_policy_starts(server, loopback_is_public):
    connect = f"CONNECT a.test:{server.port} HTTP/1.1\r\nHost: a.test\r\n\r\n"
    async with box() as runtime:
        assert (await ask(runtime, f"{connect}GET / HTTP/1.0\r\n\r\n")).endswith("hello")
        reader, writer = await proxy_of(runtime)
        writer.write(connect.encode())
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        await runtime.set_network()
        assert await reader.read() == b""
        writer.close()
        assert " 403 " in await ask(runtime, connect)


async def test_what_is_no_proxy_request_is_refused(lookups):
    async with box() as runtime:
        for line in ("nonsense", "GET / HTTP/1.1", "GET ftp://a.test/ HTTP/1.1", "CONNECT a.test HTTP/1.1"):
            assert (await ask(runtime, f"{line}\r\nHost: a.test\r\n\r\n")).startswith("HTTP/1.1 400 ")
    assert not lookups


async def test_host_url_is_only_for_loopback():
    async with box() as runtime:
        with pytest.raises(ConfigError, match="loopback"):
            await runtime.host_url("not a url")


async def test_subprocess_refuses_a_policy_at_run_time_too():
    async with config_for("subprocess").make() as runtime:
        with pytest.raises(SandboxError, match="cannot enforce"):
            await runtime.set_network(NetworkPolicy(allow=[]))
