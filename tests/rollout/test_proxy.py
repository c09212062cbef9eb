"""The proxy, as loops in this process meet it."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

import vfnb as vf
from tests.endpoint import Endpoint, completion, in_turn, refusal
from tests.rollout.programs import LOOPS, SYSTEM
from tests.support import calls_tools, says
from vfnb.rollout.proxy import server

CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/messages"
KEY = "sk-the-real-key-0123456789"
SIGNED = [{"type": "thinking", "thinking": "Add.", "signature": "upstream's"}]


def user(text):
    return {"role": "user", "content": text}


class Client:
    def __init__(self, http, endpoint, secret, mcp_urls):
        self.http, self.endpoint, self.secret, self.mcp_urls = http, endpoint, secret, mcp_urls

    def send(self, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.secret}", **(headers or {})}
        return self.http.post(self.endpoint + path, headers=headers, **options)

    async def post(self, path, body, headers=None):
        async with self.send(path, headers, json=body) as response:
            return response.status, await response.json()

    async def ask(self, *messages, headers=None, **settings):
        status, body = await self.post(CHAT, {"messages": messages, **settings}, headers)
        assert status == 200, body
        return body["choices"][0]["message"]


def env_with(script, *, agent=None, **options):
    """`script(client)` is the agent program."""

    class Scripted(vf.Harness):
        SUPPORTS_MCP = True

        async def launch(self, endpoint, secret, mcp_urls):
            async with aiohttp.ClientSession() as http:
                await script(Client(http, endpoint, secret, mcp_urls))

    return vf.Env(
        [{"prompt": "Go."}], rewards=[lambda reply: 1], agent={"harness": Scripted, **(agent or {})}, **options
    )


async def trace_of(script, model, *, sampling=None, **options):
    return (await env_with(script, **options).run(model, sampling=sampling, progress=False))[0].traces[0]


def counting():
    asked = []

    async def model(messages):
        asked.append(messages)
        return f"reply {len(asked)}"

    return vf.Model.from_function(model), asked


def texts(trace):
    return [[message.text for message in branch.messages] for branch in trace.branches]


@contextlib.contextmanager
def served(respond, **options):
    with contextlib.closing(Endpoint(respond)) as endpoint:
        yield vf.Model("m", base_url=endpoint.url, api_key=KEY, retries=0, **options), endpoint


def adder(messages, tools):
    if results := [message.text for message in messages if message.role == "tool"]:
        return " and ".join(results)
    calls = [vf.ToolCall(name=tools[0].name, arguments=f'{{"b":  {a + 1}, "a": {a}.0}}') for a in (1, 3)]
    return vf.AssistantMessage(content="Adding.", reasoning_content="Add.", tool_calls=calls, provider_state=SIGNED)


def on_sdk(name, stream, said):
    async def script(client):
        said.append(await LOOPS[name](client.endpoint, client.secret, "Go.", stream))

    return script


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LOOPS)
async def test_an_official_sdk_leaves_one_branch_with_its_signed_reasoning(name, stream):
    said, asked = [], []

    def model(messages, tools, sampling):
        asked.append((messages, sampling))
        return adder(messages, tools)

    trace = await trace_of(on_sdk(name, stream, said), vf.Model.from_function(model), sampling={"temperature": 0.5})
    assert (trace.errors, trace.stop_condition, said) == ([], "agent_completed", ["3 and 7"])
    assert texts(trace) == [[SYSTEM, "Go.", "Adding.", "3", "7", "3 and 7"]]
    assert [call.node for call in trace.calls] == [2, 5] == [i for i, node in enumerate(trace.nodes) if node.sampled]
    assert [tool.name for tool in trace.tools] == ["add"] == [trace.messages[3].name]
    assert asked[1] == (trace.messages[:5], {"temperature": 0.5})
    assert (asked[1][0][2].provider_state, trace.workspace) == (SIGNED, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
async def test_an_sdk_reads_past_keep_alives_and_raises_for_a_late_error(name, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0)
    raised, said = [], []

    async def script(client):
        with pytest.raises(Exception, match="not so") as caught:
            await on_sdk(name, True, said)(client)
        raised.append(type(caught.value).__name__)
        await on_sdk(name, True, said)(client)

    with served(in_turn(lambda: refusal(400, "not so"), "fine")) as (model, _):
        trace = await trace_of(script, model)
    assert (said, trace.reward) == (["fine"], 1)
    assert raised[0] in ("APIError", "APIStatusError", "BadRequestError")


async def test_a_stream_is_kept_alive_until_the_reply_is_whole(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.001)
    go_on, received = asyncio.Event(), []

    async def model(messages):
        await go_on.wait()
        return "late"

    async def script(client):
        async with client.send(CHAT, json={"messages": [user("a")], "stream": True}) as response:
            received.append(await response.content.readline())
            go_on.set()
            received.append(await response.read())

    await trace_of(script, vf.Model.from_function(model))
    assert received[0] == b": waiting\n"
    assert b'"late"' in received[1]
    assert received[1].endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("front", "dialect"), [(RESPONSES, "responses"), (MESSAGES, "anthropic_messages"), (CHAT, "chat_completions")]
)
@pytest.mark.parametrize("stream", [False, True])
async def test_our_own_client_is_answered_in_each_dialect(front, dialect, stream):
    def add(a: float, b: float):
        """Add."""
        return int(a + b)

    inner = []

    async def script(client):
        model = vf.Model("any", base_url=client.endpoint, api_key=client.secret, dialect=dialect, stream=stream)
        inner.append(await vf.Agent(model, tools=[add], sampling={"thinking": {"type": "adaptive"}}).run("Go."))

    trace = await trace_of(script, vf.Model.from_function(adder))
    assert texts(trace) == texts(inner[0]) == [["Go.", "Adding.", "3", "7", "3 and 7"]]
    assert (inner[0].messages[1].reasoning_content, inner[0].calls[0].endpoint) == ("Add.", front)


SCHEMA = {"type": "object"}
FORM = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
FORCED = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"tools": [FORCED], "tool_choice": FORCED, "response_format": FORM, "stop": "B", "max_tokens": 1}),
        (
            RESPONSES,
            {
                "tools": [{"type": "function", "name": "f"}],
                "tool_choice": {"type": "function", "name": "f"},
                "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}},
            },
        ),
        (
            MESSAGES,
            {
                "tools": [{"name": "f", "input_schema": SCHEMA}],
                "tool_choice": {"type": "tool", "name": "f"},
                "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
                "stop_sequences": ["B"],
            },
        ),
    ],
)
async def test_the_runs_sampling_holds_but_for_what_the_program_parses_by(path, body):
    async def script(client):
        await client.post(path, {"input" if path == RESPONSES else "messages": [user("a")], "top_p": 0.1, **body})

    with served(lambda body: "{}") as (model, endpoint):
        trace = await trace_of(script, model, sampling={"max_tokens": 50, "stop": "A"})
    stop = "A" if path == RESPONSES else ["A", "B"]
    expected = {"max_tokens": 50, "stop": stop, "tool_choice": FORCED, "response_format": FORM}
    assert trace.calls[0].sampling == expected
    assert endpoint.bodies[0].items() >= (expected | {"model": "m"}).items()
    assert endpoint.headers[0]["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        (CHAT, {"messages": [user("a")], "n": 2}, "n above 1"),
        (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
        (CHAT, {"messages": [{"content": "a"}]}, "malformed"),
        (CHAT, {"messages": []}, "no messages"),
        (CHAT, [], "not a JSON object"),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "came from elsewhere"),
        (MESSAGES, {"messages": [user("a")], "tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_2025"),
        (MESSAGES, {"messages": [user([{"type": "document"}])]}, "document"),
    ],
)
async def test_what_cannot_be_carried_is_refused_and_fails_a_program_that_gives_up(path, body, complaint):
    answers = []

    async def script(client):
        await client.ask(user("first"))
        answers.append(await client.post(path, body))

    trace = await trace_of(script, says("hi"))
    assert answers[0][0] == 400
    assert complaint in answers[0][1]["error"]["message"]
    assert (trace.status, trace.num_turns) == ("failed", 1)
    assert complaint in trace.last_error.message


async def test_a_setting_that_is_left_out_is_warned_of():
    with pytest.warns(vf.VfnbWarning, match="set logit_bias, which the model was not sent"):
        await trace_of(lambda client: client.ask(user("a"), logit_bias={"1": 5}), says("hi"))


async def test_side_routes_bad_keys_and_huge_requests_add_no_turn(monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 2000)
    seen = []

    async def script(client):
        async with client.http.get(f"{client.endpoint}/models", headers={"x-api-key": client.secret}) as response:
            seen.append((await response.json())["data"][0]["id"])
        seen.append(await client.post("/messages/count_tokens", {"messages": [user("four" * 100)]}))
        seen.append((await client.post(CHAT, {"messages": [user("a")]}, {"Authorization": "Bearer other"}))[0])
        seen.append((await client.post("/embeddings", {}))[0])
        seen.append((await client.post(CHAT, {"messages": [user("a" * 3000)]}))[0])
        await client.ask(user("cut \ud83d"))

    trace = await trace_of(script, says("hi"))
    assert seen == ["says", (200, {"input_tokens": 100}), 401, 404, 413]
    assert (texts(trace), trace.reward) == ([["cut \ufffd", "hi"]], 1)


async def test_rewritten_history_and_sub_agents_fork_the_graph():
    async def script(client):
        first = await client.ask(user("task"))
        await client.ask(user("sub-task"))
        await client.ask(user([{"type": "text", "text": "task"}]), first, user("more"))
        await client.ask(user("task"), {"role": "assistant", "content": "summary"}, user("end"))

    with served(in_turn(*(completion(f"reply {number}") for number in range(1, 5)))) as (model, _):
        trace = await trace_of(script, model)
    assert texts(trace) == [
        ["sub-task", "reply 2"],
        ["task", "reply 1", "more", "reply 3"],
        ["task", "summary", "end", "reply 4"],
    ]
    assert (trace.num_turns, trace.last_reply, trace.num_output_tokens) == (4, "reply 4", 20)


async def test_overlapping_requests_each_get_their_own_node_and_call():
    barrier = asyncio.Barrier(8)

    async def model(messages):
        await barrier.wait()
        return messages[-1].text.upper()

    async def thread(client, name):
        await client.ask(user(name), await client.ask(user(name), stop=name), user(name * 2), stop=name * 2)

    trace = await trace_of(
        lambda client: asyncio.gather(*(thread(client, name) for name in "abcdefgh")), vf.Model.from_function(model)
    )
    assert sorted(texts(trace)) == [[name, name.upper(), name * 2, name.upper() * 2] for name in "abcdefgh"]
    assert len(trace.calls) == trace.num_turns == 16
    assert all(trace.nodes[call.node].message.text == call.sampling["stop"][0].upper() for call in trace.calls)


async def test_overlapping_requests_cannot_pass_max_turns():
    model, asked = counting()

    def script(client):
        return asyncio.gather(*(client.post(CHAT, {"messages": [user(name)]}) for name in "abcdef"))

    trace = await trace_of(script, model, agent={"max_turns": 3})
    assert (len(asked), trace.num_turns, trace.stop_condition, trace.reward) == (3, 3, "max_turns", 1)


async def test_a_retry_adds_no_turn_but_an_honest_repeat_does():
    model, _ = counting()
    seen = []

    async def script(client):
        retry, keyed = {"X-Stainless-Retry-Count": "1"}, {"Idempotency-Key": "k"}
        for headers in (None, retry, {"X-Stainless-Retry-Count": "0"}, retry, keyed, keyed):
            seen.append((await client.ask(user("a"), headers=headers))["content"][-1])
        seen.append((await client.post(CHAT, {"messages": [user("b")]}, keyed))[0])

    trace = await trace_of(script, model)
    assert (seen, trace.num_turns) == ([*"112233", 400], 3)


async def test_a_client_that_hung_up_gets_the_reply_that_was_under_way():
    began, go_on, replies = asyncio.Event(), asyncio.Event(), []

    async def model(messages):
        began.set()
        await go_on.wait()
        return "slow"

    async def script(client):
        first = asyncio.create_task(client.ask(user("a")))
        await began.wait()
        first.cancel()
        for _ in range(2):  # By the end of these, the server has seen the connection close.
            await client.post("/messages/count_tokens", {"messages": [user("a")]})
        go_on.set()
        replies.append((await client.ask(user("a")))["content"])

    trace = await trace_of(script, vf.Model.from_function(model))
    assert (replies, len(trace.calls), texts(trace)) == (["slow"], 1, [["a", "slow"]])


async def test_a_program_that_gives_up_on_a_slow_model_is_not_scored():
    began = asyncio.Event()

    async def model(messages):
        if messages[0].text == "slow":
            began.set()
            await asyncio.Event().wait()
        return "hi"

    async def script(client):
        await client.ask(user("a"))
        waiting = asyncio.create_task(client.ask(user("slow")))
        await began.wait()
        waiting.cancel()

    trace = await trace_of(script, vf.Model.from_function(model))
    assert trace.status == "failed"
    assert "before its last request had been answered" in trace.last_error.message


async def chatter(client):
    messages = [user("a")]
    while True:
        messages += [await client.ask(*messages), user("more")]


def second_turn(trace):
    return trace.num_turns >= 2


def says_more(request):
    return request.messages[-1].text == "more"


def says_hi(response):
    return response.message.text == "hi"


@pytest.mark.parametrize(
    ("options", "condition", "turns"),
    [
        ({"agent": {"max_turns": 2}}, "max_turns", 2),
        ({"agent": {"max_output_tokens": 12}}, "max_output_tokens", 3),
        ({"agent": {"max_turn_tokens": 5}}, "max_turn_tokens", 1),
        ({"stops": [second_turn]}, "second_turn", 2),
        ({"stops": [says_more]}, "says_more", 1),
        ({"stops": [says_hi]}, "says_hi", 1),
    ],
)
async def test_a_limit_or_a_stop_ends_the_program_and_the_trace_is_scored(options, condition, turns):
    with served(lambda body: "hi") as (model, endpoint):
        trace = await trace_of(chatter, model, **options)
    assert (trace.stop_condition, trace.num_turns, endpoint.requests, trace.reward) == (condition, turns, turns, 1)


def tool_loop(ran):
    async def script(client):
        messages = [user("the password")]
        while calls := (reply := await client.ask(*messages)).get("tool_calls"):
            ran.append(json.loads(calls[0]["function"]["arguments"])["x"])
            messages += [reply, {"role": "tool", "tool_call_id": calls[0]["id"], "content": "raw"}]
        ran.append(reply["content"])

    return script


async def test_intercepts_hold_on_every_later_turn():
    def hide(request):
        if request.messages[-1].role == "user":
            request.messages[-1] = vf.UserMessage(content="hidden")

    def double(tool_call):
        return tool_call.model_copy(update={"arguments": {"x": 2 * json.loads(tool_call.arguments)["x"]}})

    def mark(tool_result):
        return f"{tool_result.name}: {tool_result.text}"

    def shout(response):
        return response.message.text.upper() or None

    ran = []
    model = calls_tools(("f", {"x": 1}), ("f", {"x": 5}))
    trace = await trace_of(tool_loop(ran), model, intercepts=[hide, double, mark, shout])
    assert ran == [2, 10, "DONE"]
    assert texts(trace) == [["hidden", "", "f: raw", "", "f: raw", "DONE"]]
    assert trace.messages[1].tool_calls[0].arguments == '{"x": 1}'
    rewrites = [(item.handler, item.node) for item in trace.request_rewrites + trace.response_rewrites]
    assert rewrites == [("hide", 0), ("double", 2), ("mark", 2), ("double", 4), ("mark", 4), ("shout", 5)]


async def test_a_blocked_call_never_reaches_the_program():
    def forbid(tool_call):
        return "Not allowed." if "5" in tool_call.arguments else None

    ran = []
    trace = await trace_of(tool_loop(ran), calls_tools(("f", {"x": 1}), ("f", {"x": 5})), intercepts=[forbid])
    assert (ran, trace.stop_condition, trace.messages[-1].text, trace.reward) == ([1], "forbid", "Not allowed.", 1)


async def test_an_intercept_that_raises_fails_the_trace_and_keeps_the_reply():
    trace = await trace_of(chatter, says("hi"), intercepts=[vf.intercept(lambda response: 1 / 0, name="broken")])
    assert (trace.status, trace.last_error.type, trace.last_reply) == ("failed", "TaskError", "hi")


@pytest.mark.parametrize("status", [400, 500])
async def test_a_model_error_fails_the_trace_even_if_the_program_shrugs_and_shows_it_no_key(status):
    seen = []

    async def script(client):
        await client.ask(user("a"))
        seen.append(await client.post(CHAT, {"messages": [user("b")]}))

    with served(in_turn("hi", lambda: refusal(status, f"bad, for {KEY}"))) as (model, _):
        trace = await trace_of(script, model)
    assert (trace.status, trace.last_error.type, trace.last_error.status_code) == ("failed", "ProviderError", status)
    assert KEY not in repr(seen) + trace.model_dump_json()
    assert status == 500 or "bad, for [redacted]" in seen[0][1]["error"]["message"]


@pytest.mark.parametrize(("compacts", "condition"), [(True, "agent_completed"), (False, "context_length")])
async def test_a_full_context_is_the_programs_to_deal_with(compacts, condition):
    async def script(client):
        await client.ask(user("a"))
        _, body = await client.post(CHAT, {"messages": [user("long")]})
        if compacts and body["error"]["code"] == "context_length_exceeded":
            await client.ask(user("short"))

    with served(in_turn("hi", lambda: refusal(400, "too long", code="context_length_exceeded"), "hi")) as (model, _):
        trace = await trace_of(script, model)
    assert (trace.stop_condition, trace.reward) == (condition, 1)


async def test_each_rollout_has_a_secret_that_opens_no_other():
    barrier, clients, statuses = asyncio.Barrier(3), [], []

    async def script(client):
        clients.append(client)
        await barrier.wait()
        other = clients[clients.index(client) - 1].secret
        statuses.append((await client.post(CHAT, {"messages": [user("a")]}, {"Authorization": f"Bearer {other}"}))[0])
        async with client.http.post(client.endpoint.replace("/v1", f"/mcp/{other}"), json={}) as response:
            statuses.append(response.status)
        await client.ask(user(client.secret))

    run = await env_with(script).run(says("hi"), rollouts=3, progress=False)
    assert sorted(statuses) == [401] * 3 + [404] * 3
    assert {episode.traces[0].messages[0].text for episode in run} == {client.secret for client in clients}
    assert len({client.secret for client in clients}) == 3
    listening = {it.laddr.port for it in psutil.Process().net_connections() if it.status == psutil.CONN_LISTEN}
    assert not listening & {urlsplit(client.endpoint).port for client in clients}


class Tally(vf.State):
    total: int = 0


def bump(by: int, state: Tally):
    """Add to the total."""
    state.total += by
    return state.total


def total(state):
    return state.total


async def call_over_mcp(client, name, **arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    async with client.http.post(client.mcp_urls["tools"], json=message) as response:
        return (await response.json())["result"]["content"][0]["text"]


async def test_the_envs_tools_work_on_the_traces_state_and_pass_each_intercept_once():
    def limit(tool_call):
        by = json.loads(tool_call.arguments)["by"]
        return "Too much." if by > 50 else tool_call.model_copy(update={"arguments": {"by": by * 2}})

    seen = []

    async def script(client):
        call = (await client.ask(user("a")))["tool_calls"][0]["function"]
        for by in (json.loads(call["arguments"])["by"], 99, 10):
            seen.append(await call_over_mcp(client, "bump", by=by))

    trace = await trace_of(script, calls_tools(("bump", {"by": 1})), tools=[bump], metrics=[total], intercepts=[limit])
    assert (seen, trace.metrics["total"]) == (["2", "Too much.", "22"], 22)


async def test_a_tool_whose_backend_is_down_fails_the_trace():
    def lookup():
        """Look it up."""
        raise vf.ToolsetError("the index is down")

    trace = await trace_of(lambda client: call_over_mcp(client, "lookup"), says("hi"), tools=[lookup])
    assert (trace.status, trace.last_error.type) == ("failed", "ToolsetError")


@pytest.mark.slow
async def test_the_official_mcp_client_reaches_the_tools():
    async def script(client):
        model = vf.Model("any", base_url=client.endpoint, api_key=client.secret)
        await vf.Agent(model, tools=[vf.MCPServer(client.mcp_urls["tools"])]).run("Go.")

    trace = await trace_of(
        script, calls_tools(("bump", {"by": 4}), ("bump", {"by": "x"})), tools=[bump], metrics=[total]
    )
    assert (trace.metrics["total"], trace.tool_messages[0].text, trace.num_branches) == (4, "4", 1)
    assert "valid integer" in trace.tool_messages[1].text
