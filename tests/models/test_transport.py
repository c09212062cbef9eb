"""The fast path is a whole HTTP client."""

import asyncio
import base64
import gzip
import json
import ssl
import sys
import types
import zlib

import pytest
import trustme
from aiohttp import web

import vfnb as vf
from tests.endpoint import completion, solve, sums
from tests.support import correct, files_in, run_python

ENV = vf.Env(sums(2), rewards=[correct])


@pytest.fixture
def secure(serve, monkeypatch, tmp_path):
    """An HTTPS endpoint whose authority is in ca.pem, and in no variable."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    return serve(tls=context)


@pytest.fixture
def proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_certificates_are_checked_and_a_variable_names_a_private_authority(secure, monkeypatch, variable):
    model = vf.Model("m", base_url=secure.url)
    with pytest.raises(vf.EndpointError, match=r"not trusted.*SSL_CERT_FILE"):
        await ENV.run(model)
    monkeypatch.setenv(variable, "missing.pem")
    with pytest.raises(vf.ConfigError, match=variable):
        await ENV.run(model)
    monkeypatch.setenv(variable, "ca.pem")
    assert ((await ENV.run(model)).summary().mean, len(secure.bodies)) == (1, 2)


async def test_http_goes_through_the_proxy_unless_no_proxy_names_the_host(serve, proxies):
    proxy, direct = serve(), serve()
    proxies.setenv("HTTP_PROXY", f"http://me:proxy-SECRET@127.0.0.1:{proxy.port}")
    await ENV.run(vf.Model("m", base_url=direct.url))
    assert (len(direct.bodies), {headers["Host"] for headers in proxy.headers}) == (0, {f"127.0.0.1:{direct.port}"})
    assert proxy.headers[0]["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:proxy-SECRET").decode()
    proxies.setenv("NO_PROXY", "example.invalid,127.0.0.1")
    await ENV.run(vf.Model("m", base_url=direct.url))
    assert (len(direct.bodies), len(proxy.bodies), "SECRET" in str(files_in("runs"))) == (2, 2, False)


async def test_https_is_tunnelled_so_the_proxy_never_sees_the_key(secure, proxies):
    heads = []

    async def copy(reader, writer):
        while chunk := await reader.read(65536):
            writer.write(chunk)
        writer.close()

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", secure.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        proxies.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        proxies.setenv("SSL_CERT_FILE", "ca.pem")
        run = await ENV.run(vf.Model("m", base_url=secure.url, api_key="tunnelled-key"), concurrency=1)
    assert (run.summary().mean, secure.headers[0]["Authorization"]) == (1, "Bearer tunnelled-key")
    assert [(head.startswith(b"CONNECT 127.0.0.1"), b"tunnelled" in head) for head in heads] == [(True, False)]


async def test_a_socks_proxy_is_refused_not_bypassed(serve, proxies):
    proxies.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(vf.ConfigError, match=r"socks5.*NO_PROXY"):
        await ENV.run(vf.Model("m", base_url=serve().url))


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_compressed_replies_are_asked_for_and_read(serve, encoding, compress):
    def respond(body):
        return web.Response(
            body=compress(json.dumps(completion(solve(body))).encode()), headers={"Content-Encoding": encoding}
        )

    endpoint = serve(respond)
    assert (await ENV.run(vf.Model("m", base_url=endpoint.url))).summary().mean == 1
    assert encoding in endpoint.headers[0]["Accept-Encoding"]


async def test_a_response_that_unpacks_past_the_limit_is_refused(serve):
    bomb = gzip.compress(b" " * (129 * 2**20), 1)
    endpoint = serve(lambda body: web.Response(body=bomb, headers={"Content-Encoding": "gzip"}))
    with pytest.warns(vf.VfnbWarning, match="larger than 128 MB"):
        await ENV.run(vf.Model("m", base_url=endpoint.url), n=1)
    assert len(endpoint.bodies) == 1


async def test_connections_are_kept_alive_and_one_that_went_stale_costs_nothing(serve):
    connections = []

    def respond(body, request):
        connections.append(request.transport)
        if len(connections) == 3:
            asyncio.get_running_loop().call_later(0.02, request.transport.close)
        return solve(body)

    env = vf.Env(sums(5), rewards=[correct], metrics=[lambda: asyncio.sleep(0.15, 0)])
    run = await env.run(vf.Model("m", base_url=serve(respond).url), concurrency=1)
    assert (run.summary().scored, len(set(connections)), len(connections)) == (5, 2, 5)


def hang_up_on(endpoint_of, numbers, after=0.0):
    async def respond(body, request):
        if len(endpoint_of().bodies) in numbers:
            await asyncio.sleep(after)
            request.transport.abort()
        return solve(body)

    return respond


async def test_a_connection_that_closes_as_it_is_reused_uses_up_no_retry(serve, monkeypatch):
    monkeypatch.setattr("vfnb.models.transport._CLOSING_SECONDS", 60)
    endpoint = serve(hang_up_on(lambda: endpoint, {2}))
    run = await ENV.run(vf.Model("m", base_url=endpoint.url, retries=0), concurrency=1)
    assert (run.summary().scored, len(run.calls), len(endpoint.bodies)) == (2, 3, 3)


@pytest.mark.parametrize(
    ("numbers", "after", "requests"), [({1}, 0, 2), ({2}, 0.1, 2), ({2, 3}, 0, 3)], ids=["new", "late", "twice"]
)
async def test_any_other_hang_up_is_a_failed_call(serve, monkeypatch, numbers, after, requests):
    monkeypatch.setattr("vfnb.models.transport._CLOSING_SECONDS", after / 2 or 60)
    endpoint = serve(hang_up_on(lambda: endpoint, numbers, after))
    run = await ENV.run(vf.Model("m", base_url=endpoint.url, retries=0), concurrency=1)
    assert (run.summary().failed, len(endpoint.bodies)) == (1, requests)
    assert "the connection broke" in run.episodes.error.dropna().item()


async def test_a_silent_generation_outlasts_every_short_timeout(serve, monkeypatch):
    async def respond(body):
        await asyncio.sleep(0.6)
        return solve(body)

    monkeypatch.setattr("vfnb.models.transport._CONNECT_SECONDS", 0.2)
    monkeypatch.setattr("vfnb.models.transport._KEEP_ALIVE_SECONDS", 0.1)
    run = await ENV.run(vf.Model("m", base_url=serve(respond).url))
    assert (run.summary().mean, len(run.calls)) == (1, 2)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_a_low_open_file_limit_slows_the_run_and_loses_nothing(serve):
    done = run_python(f"""
        import resource, vfnb as vf
        from tests.endpoint import sums
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        env = vf.Env(sums(600), rewards=[vf.graders.exact])
        run = vf.wait(env.run(vf.Model("m", base_url="{serve().url}"), concurrency=300))
        print(run.summary().scored, len(run.calls))
    """)
    assert (done.stdout, "ulimit -n" in done.stderr) == ("600 600\n", True)


async def test_a_connect_timeout_does_not_show_a_key_in_the_query(monkeypatch, proxies):
    async def time_out(*_, **__):
        raise TimeoutError

    monkeypatch.setattr("aiohttp.TCPConnector.connect", time_out)
    with pytest.raises(vf.EndpointError, match="Cannot connect") as raised:
        await ENV.run(vf.Model("m", base_url="http://127.0.0.1:1/v1?code=hush%2Bhush%3D%3D", retries=0))
    assert "hush" not in str(raised.value)


async def test_off_linux_the_systems_store_is_asked_through_truststore(secure, monkeypatch):
    """truststore's own Linux side stands in for the others, with the test's authority as the system's."""
    monkeypatch.setattr("vfnb.models.transport.sys", types.SimpleNamespace(platform="darwin"))
    model = vf.Model("m", base_url=secure.url)
    with pytest.raises(vf.EndpointError, match="not trusted"):
        await ENV.run(model)
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda self: self.load_verify_locations("ca.pem"))
    monkeypatch.setattr(ssl, "create_default_context", None)
    assert (await ENV.run(model)).summary().mean == 1
