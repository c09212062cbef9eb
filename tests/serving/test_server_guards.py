"""No request gets at a key, and no other machine gets in without the secret."""

import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.serving.rig import ONE, run_request
from tests.serving.rig import gate as gate
from tests.serving.rig import start as start
from tests.support import correct
from vfnb.serving import server
from vfnb.serving.protocol import RunRequest, checked_address, keys_for
from vfnb.serving.remote import connect
from vfnb.serving.server_worker import Endpoints

SECRET = "0123456789abcdef" * 2


class TestKeys:
    @pytest.fixture
    def guarded(self, start, serve, monkeypatch):
        monkeypatch.setenv("GPU_KEY", "the-operators-key")
        monkeypatch.setenv("OTHER_SECRET", "another-secret")
        allowed = serve()
        model = vf.Model("m", base_url=allowed.url, api_key_var="GPU_KEY", headers={"X-Team": "our-team"})
        return allowed, start(None, model)[1]

    def test_an_allowed_endpoint_gets_the_operators_key_whatever_the_request_names(self, guarded):
        allowed, bare = guarded
        headers = {"X-Data-Parallel-Rank": "3", "x-team": "theirs"}
        bare.run(ONE, allowed.url + "/", api_key_var="OTHER_SECRET", headers=headers)
        bare.run(ONE, allowed.url, headers_from_env={"X-Team": "OTHER_SECRET"})
        for seen in allowed.headers:
            assert (seen["Authorization"], seen["X-Team"]) == ("Bearer the-operators-key", "our-team")
            assert "another-secret" not in str(seen)
        assert allowed.headers[0]["X-Data-Parallel-Rank"] == "3"

    def test_no_other_endpoint_hears_anything(self, guarded, serve):
        (allowed, bare), other = guarded, serve()
        for url in (
            other.url,
            f"{allowed.url}/../x",
            f"http://127.0.0.1:{allowed.port}@127.0.0.1:{other.port}/v1",
            None,
        ):
            assert "does not allow" in bare.refusal(ONE, url, api_key_var="GPU_KEY")
        bare.run(ONE, f"http://127.0.0.1:{other.port}\\@127.0.0.1:{allowed.port}/v1?next=x")
        assert (other.requests, allowed.targets) == (0, ["/v1/chat/completions"])

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"headers_from_env": {"X-Request-Id": "OTHER_SECRET"}}, "from the server's variables"),
            ({"headers": {"Host": "elsewhere.invalid"}}, "cannot set the header 'Host'"),
            ({"sampling": {"extra_body": {"api_base": "http://elsewhere.invalid"}}}, "not a sampling setting"),
            ({"type": "train", "renderer_model_name": "./theirs"}, "does not allow the tokenizer"),
        ],
    )
    def test_other_ways_to_a_key_are_refused(self, guarded, options, message):
        allowed, bare = guarded
        assert message in bare.refusal(ONE, allowed.url, **options)
        assert not allowed.requests

    def test_with_no_list_loopback_gets_no_key(self, start, serve, monkeypatch):
        endpoint = serve()
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        monkeypatch.setenv("OPENAI_API_KEY", "the-vendors-key")
        start()[1].run(ONE, endpoint.url, api_key_var="OPENAI_API_KEY")
        assert "the-vendors-key" not in str(endpoint.headers[0])

    @pytest.mark.parametrize("host", ["192.0.2.1", "localhost.invalid", "127.0.0.1.invalid", "x.invalid\\@127.0.0.1"])
    def test_with_no_list_nothing_but_loopback_is_allowed(self, host):
        with pytest.raises(vf.ConfigError, match="only endpoints on loopback"):
            Endpoints([]).model_for(RunRequest.model_validate(run_request(ONE, f"http://{host}/v1")))

    @pytest.mark.parametrize("field", [{"scoring": {"env": {"LEAK": "${GPU_KEY}"}}}, {"skills": ["."]}])
    def test_a_task_cannot_ask_its_sandbox_for_the_servers_variables_or_files(self, start, serve, field):
        own = vf.SandboxData(prompt="1 + 1", workdir="/app")
        endpoint, (_, bare) = serve(), start(vf.Env([own], rewards={"any": lambda reply: 1}))
        assert "not one of the server's own" in bare.refusal({"prompt": "1 + 1"} | field, endpoint.url)
        assert bare.run({"prompt": "1 + 1", "workdir": "/app"}, endpoint.url)["reward"] == 1


class TestAddresses:
    def test_the_default_is_loopback(self):
        for function in (vf.Env.serve, vf.Remote.__init__):
            default = (function.__kwdefaults__ or {}).get("address") or function.__defaults__[0]
            assert checked_address(default) == ("tcp://127.0.0.1:5000", True)

    @pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "eth0", "192.0.2.1", "127.0.0.1.invalid"])
    def test_any_other_needs_a_secret(self, host, monkeypatch):
        monkeypatch.setattr(server.Front, "bind", lambda *_: pytest.fail("it must not get as far as a socket"))
        monkeypatch.setenv("WEAK", "hunter2")
        monkeypatch.setenv("STRONG", SECRET)
        env, address = vf.Env(sums(1)), f"tcp://{host}:0"
        for refused in (lambda: env.serve(address=address), lambda: vf.Remote(address)):
            with pytest.raises(vf.ConfigError, match="need a shared secret"):
                refused()
        with pytest.raises(vf.ConfigError, match="32 characters"):
            env.serve(address=address, secret_var="WEAK")
        with pytest.raises(vf.ConfigError, match="which endpoints"):
            env.serve(address=address, secret_var="STRONG")

    @pytest.mark.parametrize(
        "address", ["127.0.0.1:1", "tcp://127.0.0.1", "tcp://127.0.0.1:0;192.0.2.1:1", "ws://a:1", 5]
    )
    def test_what_is_no_address_is_refused(self, address):
        with pytest.raises(vf.ConfigError, match="must be like"):
            checked_address(address)

    async def test_only_a_client_with_the_secret_gets_in(self, start, serve, monkeypatch):
        monkeypatch.setenv("RIGHT", SECRET)
        monkeypatch.setenv("WRONG", SECRET[::-1])
        env, model = vf.Env(sums(2), rewards=[correct]), vf.Model("m", base_url=serve().url)
        address = start(env, secret_var="RIGHT")[0].address
        right, wrong = keys_for(address, "RIGHT"), keys_for(address, "WRONG")
        for keys in (None, wrong, wrong._replace(server_public=right.server_public)):
            with pytest.raises(vf.ConfigError, match="refused the connection"):
                async with connect(address, keys):
                    pass
        run = await env.run(model, executor=vf.Remote(address, secret_var="RIGHT"), progress=False)
        assert [episode.reward for episode in run] == [1, 1]
