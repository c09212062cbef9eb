"""Which key and headers go where, and that none is ever saved or shown."""

import asyncio

import openai
import pytest

import vfnb as vf
from tests.endpoint import in_turn, refusal, sums
from tests.support import correct, files_in

ENV = vf.Env(sums(1), rewards=[correct])


async def test_the_openai_key_goes_to_openai_base_url_and_nowhere_else(serve, monkeypatch):
    named, other = serve(), serve()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-environment\n")
    monkeypatch.setenv("OPENAI_BASE_URL", named.url + "/")
    monkeypatch.setenv("MINE", "from-my-variable")
    await ENV.run(vf.Model("m"))
    await ENV.run(vf.Model("m", base_url=named.url))
    for options in ({}, {"api_key": "given-directly"}, {"api_key_var": "MINE"}):
        await ENV.run(vf.Model("m", base_url=other.url, **options))
    assert [headers["Authorization"] for headers in named.headers] == ["Bearer sk-from-the-environment"] * 2
    assert [headers.get("Authorization") for headers in other.headers] == [
        None,
        "Bearer given-directly",
        "Bearer from-my-variable",
    ]
    assert named.targets == ["/v1/chat/completions"] * 2


async def test_headers_from_variables_are_read_at_the_run_and_win_whatever_the_case(serve, monkeypatch):
    endpoint = serve()
    model = vf.Model(
        "m", base_url=endpoint.url, headers={"X-Team": "static", "X-B": "b-value"}, headers_from_env={"x-TEAM": "TEAM"}
    )
    with pytest.raises(vf.ConfigError, match="TEAM, which is not set"):
        await ENV.run(model)
    monkeypatch.setenv("TEAM", "from-variable")
    await ENV.run(model)
    assert (endpoint.headers[0].getall("x-team"), endpoint.headers[0]["x-b"]) == (["from-variable"], "b-value")


async def test_no_key_is_an_error_before_anything_is_sent_or_made(tmp_path):
    with pytest.raises(vf.ConfigError, match=r"Set OPENAI_API_KEY.*Model.local"):
        await ENV.run(vf.Model("gpt-4.1-mini"))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "localhost:8000"}, "whole URL"),
        ({"api_key_var": "sk-pasted-secret"}, "names of environment variables"),
        ({"api_key": "line\nbreak-secret"}, "one line"),
        ({"api_key": "a", "api_key_var": "B"}, "not both"),
        ({"headers": {"bad name": "v"}}, "header's name"),
        ({"dialect": "chat"}, "chat_completions"),
        ({"prices": {"input": 1}}, "output: Field required"),
    ],
)
async def test_bad_settings_are_refused_without_being_repeated(options, message):
    with pytest.raises(vf.ConfigError, match=message) as raised:
        await ENV.run(vf.Model("m", **{"base_url": "http://127.0.0.1:1/v1", **options}))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("own_client", [False, True])
async def test_no_key_or_header_value_is_saved_or_shown_even_when_the_server_repeats_it(
    serve, monkeypatch, capfd, own_client
):
    def echo(status):
        return lambda: refusal(status, f"{dict(endpoint.headers[-1])} {endpoint.targets[-1]}")

    endpoint = serve(in_turn("1", echo(500), "2", echo(400), echo(401)))
    monkeypatch.setenv("TEAM", "variable-SECRET")
    options = {"headers": {"X-Static": "static-SECRET"}, "headers_from_env": {"X-Team": "TEAM"}}
    if own_client:
        client = openai.AsyncOpenAI(
            base_url=endpoint.url, api_key="key-SECRET", default_headers={"X-Own": "own-SECRET"}
        )
        model = vf.Model("m", client=client, **options)
    else:
        url = endpoint.url.replace("//", "//user:password-SECRET@") + "?token=query-SECRET"
        model = vf.Model("m", base_url=url, api_key="key-SECRET", **options)

    def careless(answer):
        raise RuntimeError("the judge refused key-SECRET")

    env = vf.Env(sums(4), rewards=[careless])
    with pytest.raises(vf.EndpointError, match=r"\[redacted\]") as raised:
        await env.run(model, concurrency=1)
    run = env.last_run
    assert list(run.episodes.status) == ["unscored", "unscored", "failed"]
    shown = [
        str(raised.value),
        *capfd.readouterr(),
        *(item._repr_html_() + repr(item) for item in (model, env, run, *run)),
    ]
    assert "SECRET" not in "".join(shown) + str(files_in("runs"))
    if own_client:
        await client.close()


def test_a_client_keeps_to_one_loop_and_a_factory_serves_any(serve):
    endpoint = serve()

    def factory():
        return openai.AsyncOpenAI(base_url=endpoint.url, api_key="mine-only")

    client = factory()
    made, shared = vf.Model("m", client=factory), vf.Model("m", client=client)
    runs = [vf.wait(ENV.run(made)), asyncio.run(ENV.run(made)), vf.wait(ENV.run(shared)), vf.wait(ENV.run(shared))]
    assert [run[0].reward for run in runs] == [1] * 4
    assert {headers["Authorization"] for headers in endpoint.headers} == {"Bearer mine-only"}
    with pytest.raises(vf.ConfigError, match="Pass a factory"):
        asyncio.run(ENV.run(shared))
    vf.wait(client.close())
    with pytest.raises(vf.ConfigError, match=r"must be an openai\.AsyncOpenAI"):
        vf.wait(ENV.run(vf.Model("m", client=openai.OpenAI(base_url=endpoint.url, api_key="k"))))
