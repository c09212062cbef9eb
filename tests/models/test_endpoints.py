"""Endpoints that misbehave."""

import asyncio
import email.utils
import json
import math
import random
import socket
import time
from collections import Counter

import openai
import pytest
from aiohttp import web

import vfnb as vf
from tests.endpoint import Endpoint, completion, in_turn, question_in, refusal, solve, sums
from tests.support import correct, rows_in, soon, until


def run_on(endpoint, tasks=1, model=None, **options):
    return vf.Env(sums(tasks), rewards=[correct]).run(vf.Model("m", base_url=endpoint.url, **model or {}), **options)


@pytest.fixture
def waits(monkeypatch):
    """The waits between attempts, which are recorded and skipped."""
    from vfnb.models import connection

    asked = []

    class Clock:
        def __getattr__(self, name):
            return getattr(asyncio, name)

        async def sleep(self, seconds):
            asked.append(seconds)

    monkeypatch.setattr(connection, "asyncio", Clock())
    return asked


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        (lambda: refusal(401, "Incorrect API key provided"), "go only to their own hosts.*api_key"),
        (lambda: refusal(403, "Forbidden"), "api_key"),
        (lambda: refusal(404, "The model `m` does not exist"), "Check the model's name, 'm'"),
        (lambda: refusal(400, "Invalid model: m"), "Check the model's name"),
        (lambda: web.Response(status=404, text="Not Found"), "usually ends in /v1"),
        (lambda: web.Response(text="<!DOCTYPE html>" + "<p>chat</p>" * 300), "is a web page"),
        (
            lambda: web.Response(status=307, headers={"Location": "http://127.0.0.1:1/v2"}),
            "redirects to http://127.0.0.1:1/v2",
        ),
        (lambda: refusal(429, "You exceeded your current quota", code="insufficient_quota"), "top it up"),
        (lambda: {"type": "error", "error": {"type": "permission_error", "message": "Not yours"}}, "api_key"),
        (lambda: refusal(402, "Insufficient Balance"), "top it up"),
        (lambda: refusal(400, "Your credit balance is too low to access the API"), "top it up"),
        (lambda: refusal(429, "slow down", {"Retry-After": "14400"}), "4.0 hours"),
    ],
)
async def test_a_hopeless_endpoint_is_one_clear_error_with_no_retry_and_no_run(serve, answer, fix, tmp_path):
    endpoint = serve(lambda body: answer())
    with pytest.raises(vf.EndpointError, match=fix):
        await run_on(endpoint, 500, concurrency=4)
    assert len(endpoint.bodies) <= 4
    assert list((tmp_path / "runs").iterdir()) == []


@pytest.mark.parametrize("own_client", [False, True])
async def test_nothing_listening_is_one_clear_error(own_client):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        model, cause = vf.Model("m", base_url=url), "Refused"
        if own_client:
            model, cause = (
                vf.Model("m", client=lambda: openai.AsyncOpenAI(base_url=url, api_key="mine")),
                "ConnectError",
            )
        with pytest.raises(vf.EndpointError, match=f"Cannot connect.*{cause}.*server is running"):
            await vf.Env(sums(500)).start(model)


def test_a_background_failure_that_nothing_shows_or_awaits_is_a_warning(serve):
    model = vf.Model("m", base_url=serve(lambda body: refusal(401)).url)
    with pytest.warns(vf.VfnbWarning, match=r"background run failed.*401"):
        run = vf.Env(sums(3)).start(model, progress=False)
        until(lambda: run.state == "failed")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
async def test_a_reply_cut_off_in_its_reasoning_is_empty_and_truncated(serve, key):
    run = await run_on(serve(lambda body: completion(None, finish="length", **{key: "hmm"})))
    assert run.episodes[["reply", "truncated", "reward"]].values.tolist() == [["", True, 0]]
    assert run.messages.reasoning[1] == "hmm"


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (None, [math.nan, math.nan]),
        ({"prompt_tokens": None, "completion_tokens": None}, [math.nan, math.nan]),
        (
            {
                "prompt_tokens": 7,
                "completion_tokens": 2,
                "prompt_tokens_details": None,
                "completion_tokens_details": None,
            },
            [7, 2],
        ),
        ({"prompt_tokens": 7, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": None}}, [7, 2]),
    ],
)
async def test_missing_token_counts_are_missing_not_zero(serve, usage, tokens):
    run = await run_on(serve(lambda body: completion("1", usage=usage)))
    assert list(run.episodes.loc[0, ["reward", "input_tokens", "output_tokens"]]) == pytest.approx(
        [1, *tokens], nan_ok=True
    )
    assert run.calls.cached_input_tokens.isna().all()


@pytest.mark.parametrize("given", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("honoured", ["max_tokens", "max_completion_tokens"])
async def test_a_cap_holds_whichever_name_the_server_takes(serve, given, honoured):
    def respond(body):
        if honoured != "max_tokens" and "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return "x" * body.get(honoured, 99)

    endpoint = serve(respond)
    run = await run_on(endpoint, 12, sampling={given: 10}, concurrency=2)
    assert set(run.episodes.reply) == {"x" * 10}
    assert len(endpoint.bodies) <= 14


async def test_a_reply_cut_inside_a_character_is_kept(serve):
    bodies = [
        json.dumps(completion("a\ud83d")).encode(),
        json.dumps(completion("aX")).encode().replace(b"X", b"\xf0\x9f"),
    ]
    run = await run_on(serve(in_turn(*(web.Response(body=body) for body in bodies))), 2)
    assert list(run.episodes.reply) == ["a\ufffd"] * 2


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def half_a_body(request):
    response = web.StreamResponse(headers={"Content-Length": "500"})
    await response.prepare(request)
    await response.write(b'{"choices": [')
    request.transport.close()
    return response


async def silence(request):
    await asyncio.sleep(600)


def half_a_stream(request):
    event = {"choices": [{"index": 0, "delta": {"content": "0"}, "finish_reason": None}]}
    return web.Response(text=f"data: {json.dumps(event)}\n\n", content_type="text/event-stream")


FAULTS = {
    "429": lambda request: refusal(429, "Rate limit reached"),
    "429 with Retry-After": lambda request: refusal(429, "Rate limit reached", {"Retry-After": "0"}),
    "429 with a date": lambda request: refusal(429, "slow", {"Retry-After": email.utils.formatdate(usegmt=True)}),
    "408": lambda request: refusal(408),
    "500": lambda request: refusal(500),
    "502 page": lambda request: web.Response(status=502, text="<html>Bad Gateway</html>"),
    "529": lambda request: refusal(529, "Overloaded"),
    "200 with an error": lambda request: {"error": {"code": 429, "message": "upstream"}},
    "200 with no choices": lambda request: {"choices": []},
    "200 with null choices": lambda request: {"choices": None},
    "200 with a list": lambda request: web.json_response([]),
    "200 with broken JSON": lambda request: web.Response(text='{"choices": [{"mess'),
    "200 with nothing": lambda request: web.Response(),
    "Ollama giving up": lambda request: completion("0", finish=None) | {"system_fingerprint": "fp_ollama"},
    "llama.cpp's shared cache": lambda request: refusal(500, "Context size has been exceeded.", code=500),
    "Ollama quoting": lambda request: refusal(500, "error parsing tool call: raw='{insufficient funds', err=EOF"),
    "llama.cpp quoting": lambda request: refusal(500, "Failed to parse input at pos 3: my context window is"),
    "aborted generation": lambda request: completion("0", finish="abort"),
    "bad gzip": lambda request: web.Response(body=b"junk", headers={"Content-Encoding": "gzip"}),
    "hang-up": hang_up,
    "half a body": half_a_body,
    "half a stream": half_a_stream,
    "silence": silence,
}


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_passing_fault_is_retried_and_stays_on_the_record(serve, fault):
    endpoint = serve(lambda body, request: FAULTS[fault](request) if len(endpoint.bodies) == 1 else solve(body))
    run = await run_on(endpoint, model={"timeout": 0.5 if fault == "silence" else 60})
    assert (run[0].reward, list(run.calls.error.notna()), len(run.errors), run.episodes.turns[0]) == (
        1,
        [True, False],
        0,
        1,
    )


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fault", "status"), [("hang-up", 503), ("half a body", 503), ("silence", 504), ("500", 500)])
async def test_a_fault_under_the_users_own_client_is_retried(serve, fault, status, stream):
    endpoint = serve(lambda body, request: FAULTS[fault](request) if len(endpoint.bodies) == 1 else solve(body))
    timeout = 1 if fault == "silence" else 60
    async with openai.AsyncOpenAI(base_url=endpoint.url, api_key="mine", timeout=timeout) as client:
        run = await vf.Env(sums(1), rewards=[correct]).run(vf.Model("m", client=client, stream=stream))
    assert (run[0].reward, run[0].traces[0].calls[0].error.status_code) == (1, status)


@pytest.mark.slow
async def test_five_thousand_episodes_with_three_calls_in_ten_failing_all_end_scored_once(serve):
    dice, answered, faults = random.Random(3), Counter(), Counter()

    def respond(body, request):
        if dice.random() >= 0.3:
            answered[question_in(body)] += 1
            return solve(body)
        fault = dice.choice(list(FAULTS))
        faults[fault] += 1
        return FAULTS[fault](request)

    run = await run_on(serve(respond), 5000, {"timeout": 3}, concurrency=256)
    assert (run.summary().scored, run.summary().mean, len(rows_in(run.path / "traces.jsonl"))) == (5000, 1, 5000)
    assert (len(answered), set(answered.values()), set(faults)) == (5000, {1}, set(FAULTS))
    assert run.calls.error.notna().sum() == faults.total() > 2000


@pytest.mark.parametrize("header", ["Retry-After: 65", "Retry-After: date", "retry-after-ms: 65000"])
async def test_retry_after_is_waited_for(serve, waits, header):
    name, value = header.replace("date", email.utils.formatdate(time.time() + 66, usegmt=True)).split(": ")
    run = await run_on(serve(in_turn(lambda: refusal(429, "slow down", {name: value}), "1")))
    assert (run[0].reward, waits) == (1, [pytest.approx(65.5, abs=1.5 if "GMT" in value else 0.5)])


@pytest.mark.filterwarnings("ignore:No episode finished")
async def test_waits_double_with_jitter_and_the_call_is_given_up(serve, waits):
    run = await run_on(serve(lambda body: refusal(503)))
    bases = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 8]
    assert all(0.5 * base <= wait <= 1.5 * base and wait != base for wait, base in zip(waits, bases, strict=True))
    assert (run[0].status, run.errors.status_code[0], len(run.calls)) == ("failed", 503, 9)


@pytest.mark.usefixtures("brief_back_off")
async def test_a_rate_limit_that_never_lifts_stops_the_run(serve, monkeypatch):
    monkeypatch.setattr("vfnb.models.connection.RATE_LIMIT_PATIENCE_SECONDS", 0.1)
    with pytest.raises(vf.EndpointError, match="did not lift"):
        await run_on(serve(lambda body: refusal(429, "Rate limit reached")), 50, concurrency=4)


async def test_concurrency_backs_off_under_429s_and_recovers(serve):
    served = refused = working = 0
    all_at_once = asyncio.Event()

    async def respond(body):
        nonlocal served, refused, working
        if served < 400 and working >= 8:
            refused += 1
            return refusal(429, "too many at once")
        working += 1
        await asyncio.sleep(0.02)
        if served >= 600:
            # Held until all 64 are out, so that the peak does not depend on the machine's speed.
            if working == 64:
                all_at_once.set()
            await asyncio.wait_for(all_at_once.wait(), 30)
        served, working = served + 1, working - 1
        endpoint.peak = 0 if served == 400 else endpoint.peak
        return solve(body)

    endpoint = serve(respond)
    run = await run_on(endpoint, 900)
    assert (run.summary().scored, endpoint.peak) == (900, 64)
    assert refused < 56 + 400 / 3


@pytest.mark.usefixtures("brief_back_off")
async def test_a_full_shared_cache_lowers_concurrency_as_a_429_does(serve, monkeypatch):
    lowered = []
    monkeypatch.setattr("vfnb.models.connection.Throttle.note_rate_limit", lambda self: lowered.append(self))
    faults = refusal(500, "Context size has been exceeded."), refusal(500, "crash")
    run = await run_on(serve(in_turn(*faults, "1")))
    assert (len(lowered), run[0].traces[0].calls[0].error.type) == (1, "ProviderError")


@pytest.mark.parametrize("setting", [{"timeout": None}, {"timeout": -1}, {"requests_per_minute": "60"}], ids=str)
def test_a_limit_that_is_no_fit_number_is_refused_by_name(setting):
    with pytest.raises(vf.ConfigError, match=f"{next(iter(setting))} is a number"):
        vf.Model("m", **setting)


async def test_requests_per_minute_spaces_the_calls_of_all_runs(serve):
    model = vf.Model("m", base_url=serve().url, requests_per_minute=1200)
    runs = await asyncio.gather(*(vf.Env(sums(4)).run(model) for _ in range(2)))
    starts = [episode.traces[0].calls[0].time.start for run in runs for episode in run]
    assert max(starts) - min(starts) >= 7 * 0.049


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize("death", ["closed", "503", "quota"])
async def test_an_endpoint_that_dies_stops_the_run_and_a_resume_finishes_it(serve, death):
    async def respond(body):
        if len(endpoint.bodies) <= 10:
            return solve(body)
        await asyncio.sleep(600 if death == "closed" else 0.01)
        return refusal(503) if death == "503" else refusal(429, code="insufficient_quota")

    endpoint, env = serve(respond), vf.Env(sums(300), rewards=[correct])
    model = vf.Model("m", base_url=endpoint.url)
    running = asyncio.create_task(env.run(model, name="a", concurrency=4))
    if death == "closed":
        await soon(lambda: len(endpoint.bodies) == 14)
        await asyncio.to_thread(endpoint.close)
    with pytest.raises(vf.EndpointError, match="name='a' and resume=True"):
        await running
    summary = env.last_run.summary()
    assert (env.last_run.state, summary.scored, summary.failed < 6) == ("failed", 10, True)
    assert len(set(map(question_in, endpoint.bodies))) < 25
    endpoint.close()
    revived = serve(port=endpoint.port)
    assert ((await env.run(model, name="a", resume=True)).summary().scored, len(revived.bodies)) == (300, 290)


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "bad image"),
        (500, "crash"),
        (403, "flagged by moderation"),
        (429, "Request too large for m in organization o on tokens per min (TPM): Limit 30000, Requested 30601."),
        (400, "1 validation error: {'loc': ('body', 'messages'), 'input': 'What is my credit balance?'}"),
    ],
)
async def test_a_task_that_the_endpoint_cannot_handle_fails_alone(serve, status, message):
    endpoint = serve(lambda body: refusal(status, message) if solve(body) == "1" else solve(body))
    summary = (await run_on(endpoint, 3, rollouts=8, concurrency=1)).summary()
    assert (summary.failed, summary.scored) == (8, 16)


async def test_a_setting_that_the_server_always_refuses_does_not_burn_through_the_tasks(serve):
    endpoint = serve(lambda body: refusal(400, "top_k is not allowed"))
    with pytest.raises(vf.EndpointError, match=r"top_k is not allowed.*sampling"):
        await run_on(endpoint, 500, concurrency=4)
    assert len(endpoint.bodies) < 30


async def test_every_request_of_a_high_concurrency_is_in_flight_at_once():
    everyone = asyncio.Barrier(512)

    async def respond(body):
        await everyone.wait()
        return solve(body)

    endpoint = Endpoint(respond)
    try:
        assert (await asyncio.wait_for(run_on(endpoint, 512, concurrency=512), 60)).summary().scored == 512
    finally:
        endpoint.close()
