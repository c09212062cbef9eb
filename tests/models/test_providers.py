"""Stand-ins that refuse, and charge, what hosted providers do."""

import asyncio
import hashlib
import json
import re
from typing import get_args

import anthropic
import openai
import pydantic
import pytest
from anthropic._data.deprecated_models import DEPRECATED_MODELS
from openai.types.shared import chat_model

import vfnb as vf
from tests.endpoint import completion, in_turn, refusal, solve, sums, tool_call
from tests.models.dialect_params import PARAMS, faults
from tests.models.dialect_replies import Anthropic, Reply, Responses
from tests.models.dialect_server import ADD, add, five
from tests.support import ROOT, correct, resume

pytestmark = pytest.mark.usefixtures("brief_back_off")

MARK = {"type": "ephemeral"}
NO_TOOLS_HERE = (
    "Function tools with reasoning_effort are not supported for gpt-6-luna in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


def one(reply):
    return 1.0


def look() -> str:
    """Look something up."""
    return "fact " * 1000


def endpoints(run):
    return [call.endpoint for episode in run for call in episode.traces[0].calls]


def like_openai(body, request):
    if body.get("temperature", 1) != 1:
        return refusal(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if request.path.endswith("/chat/completions"):
        return refusal(400, NO_TOOLS_HERE) if "tools" in body else "5"
    assert not faults(body, PARAMS["responses"], ())
    has_result = body["input"][-1]["type"] == "function_call_output"
    return Responses.body(Reply("5") if has_result else Reply(reasoning="Hm.", calls=(ADD,)))


class LikeAnthropic:
    """It signs each thinking block over all that came before, and keeps a prompt cache. A token is 4 characters."""

    def __init__(self, turns=2, context=10**6, tool=ADD):
        self.turns, self.context, self.tool = turns, context, tool
        self.cached = set()

    def respond(self, body):
        assert not faults(body, PARAMS["anthropic_messages"], ())
        if "temperature" in body:
            return refusal(400, "`temperature` is deprecated for this model.")
        prefix, ends, marked = json.dumps([body.get("tools"), body.get("system")]), [], []
        for index, message in enumerate(body["messages"]):
            for block in message["content"]:
                if block["type"] == "thinking" and block["signature"] != self.signature(prefix):
                    return refusal(400, f"messages.{index}.content.0: Invalid `signature` in `thinking` block.")
                prefix += json.dumps({key: value for key, value in block.items() if key != "cache_control"})
                ends.append(prefix)
                marked += [len(ends)] if "cache_control" in block else []
        if len(prefix) // 4 > self.context:
            return refusal(400, f"prompt is too long: {len(prefix) // 4} tokens > {self.context} maximum")
        searched = [end for mark in marked for end in ends[max(0, mark - 20) : mark]]
        read = max((len(end) // 4 for end in searched if end in self.cached), default=0)
        written = len(ends[marked[-1] - 1]) // 4 - read if marked else 0
        self.cached |= {ends[mark - 1] for mark in marked}
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "output_tokens": 0}
        usage["input_tokens"] = len(prefix) // 4 - read - written
        is_summary = body["messages"][-1]["content"][-1].get("text") == "Sum up."
        goes_on = "tools" in body and not is_summary and len(body["messages"]) // 2 + 1 < self.turns
        said = Anthropic.call(len(body["messages"]), *self.tool) if goes_on else {"type": "text", "text": "5"}
        thought = {"type": "thinking", "thinking": "Hm.", "signature": self.signature(prefix)}
        return Anthropic.wrap([thought, said], "tool_use" if goes_on else "end_turn") | {"usage": usage}

    @staticmethod
    def signature(prefix):
        return hashlib.sha256(prefix.encode()).hexdigest()


@pytest.fixture
def at_openai(serve, monkeypatch):
    endpoint = serve(like_openai)
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-openai")
    return endpoint


@pytest.fixture
def at_anthropic(serve, monkeypatch):
    def start(**options):
        stand_in = LikeAnthropic(**options)
        endpoint = serve(lambda body: stand_in.respond(body))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-for-anthropic")
        return endpoint

    return start


def test_no_page_or_message_names_a_retired_model():
    notes = open(chat_model.__file__, encoding="utf-8").read().partition("Deprecated values:")[2]  # noqa: SIM115
    retired = {*re.findall(r'"([\w.-]+)"', notes), *DEPRECATED_MODELS}
    current = {*get_args(chat_model.ChatModel), *get_args(get_args(anthropic.types.Model)[0])} - retired
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("vfnb/**/*.py")]
    name = re.compile(r"\b(?:gpt-\d|claude-[a-z]+-\d)(?:[.-]?[a-z0-9])*")
    named = {found for file in files for found in name.findall(file.read_text("utf-8"))}
    assert retired and named
    assert named - current == set()


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
async def test_the_readmes_example_runs_with_a_tool(vendor, request):
    endpoint = request.getfixturevalue(f"at_{vendor}")
    endpoint = endpoint if vendor == "openai" else endpoint()
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    source, changes = re.subn(r'vf\.Env\("gsm8k.jsonl",', r"\g<0> tools=[add],", source)
    if vendor == "anthropic":
        source = re.sub(r'vf\.Model\(".*?"', 'vf.Model("claude-sonnet-5-6"', source)
    with open("gsm8k.jsonl", "w", encoding="utf-8") as file:
        file.writelines(json.dumps({"question": f"2 + 3? ({i})", "answer": "#### 5"}) + "\n" for i in range(50))
    names = {"add": add}
    await eval(compile(source, "README.md", "exec", flags=0x2000), names)
    episodes = names["run"].episodes
    assert (changes, len(episodes), set(episodes.reward), set(episodes.turns)) == (1, 200, {1.1}, {2})
    assert not any("reasoning_effort" in body or "reasoning" in body for body in endpoint.bodies)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("own_client", [False, True])
async def test_only_the_requests_that_chat_completions_refuses_go_to_responses(at_openai, own_client, stream):
    model = vf.Model("gpt-6-luna", client=openai.AsyncOpenAI if own_client else None, stream=stream)
    run = await vf.Env(["2 + 3?"], tools=[add], rewards=[five]).run(model, rollouts=3, concurrency=1)
    assert (run.summary().mean, set(endpoints(run)), len(run.calls)) == (1, {"/responses"}, 6)
    assert at_openai.targets == ["/v1/chat/completions", *["/v1/responses"] * 6]
    assert at_openai.bodies[-1]["input"][1]["type"] == "reasoning"
    plain = await vf.Env(["2 + 3?"], rewards=[five]).run(model)
    assert endpoints(plain) == ["/chat/completions"]


async def test_a_dialect_that_was_named_is_kept_and_the_error_names_the_other(at_openai):
    with pytest.raises(vf.EndpointError, match='dialect="responses"'):
        await vf.Env(sums(50), tools=[add], rewards=[five]).run(vf.Model("gpt-6-luna", dialect="chat_completions"))
    assert set(at_openai.targets) == {"/v1/chat/completions"}


async def test_a_claude_model_at_a_gateway_gets_chat_completions_and_not_anthropics_key(at_openai, at_anthropic):
    unused = at_anthropic()
    await vf.Env(["2 + 3?"], rewards=[five]).run(vf.Model("claude-sonnet-5-6"))
    assert (at_openai.targets, unused.requests) == (["/v1/chat/completions"], 0)
    assert "for-anthropic" not in str(at_openai.headers)


async def test_a_claude_model_with_no_key_asks_for_anthropics():
    with pytest.raises(vf.ConfigError, match="ANTHROPIC_API_KEY"):
        await vf.Env(["2 + 3?"], rewards=[five]).run(vf.Model("claude-sonnet-5-6"))


def judged_by(model, tasks=200):
    return vf.Env(sums(tasks), rewards=[vf.Judge(model, "Right?\n{reply}", parse=float, name="judge")])


@pytest.mark.parametrize("executor", [None, vf.Processes(1)], ids=["here", "in a worker"])
async def test_a_judge_that_is_only_ever_refused_stops_the_run_and_nothing_is_bought_twice(at_openai, serve, executor):
    policy = serve()
    model = vf.Model("m", base_url=policy.url)
    refused = judged_by(vf.Model("gpt-6-luna", sampling={"temperature": 0}))
    with pytest.raises(vf.EndpointError, match=r"judge has given no reply.*temperature.*resume=True"):
        await resume(refused, model, concurrency=4, executor=executor)
    assert 20 <= policy.requests < 40
    run = await resume(judged_by(vf.Model("gpt-6-luna")), model)
    assert (run.summary().scored, policy.requests) == (200, 200)


async def test_a_judge_with_a_wrong_key_stops_the_run_at_once(serve):
    policy, judge = serve(), serve(lambda body: refusal(401, "Incorrect API key provided"))
    with pytest.raises(vf.EndpointError, match=r"judge has given no reply.*Check the key"):
        await judged_by(vf.Model("j", base_url=judge.url)).run(vf.Model("m", base_url=policy.url), concurrency=2)
    assert policy.requests < 6


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
async def test_a_judge_that_has_answered_stops_neither_the_run_nor_its_resume(serve):
    judge = serve(in_turn("5", lambda: refusal(400, "flagged")))
    env, model = judged_by(vf.Model("j", base_url=judge.url), 60), vf.Model("m", base_url=serve().url)
    for size in (40, 60):
        run = await resume(env, model, n=size, concurrency=1)
        assert (len(run), run.summary().scored) == (size, 1)


@pytest.mark.parametrize("how", ["beside one of the same name", "inside a reward", "after an empty reply"])
async def test_a_refused_judge_stops_the_run_however_it_is_called(at_openai, serve, how):
    refused, sound = vf.Model("gpt-6-luna", sampling={"temperature": 0}), vf.Model("gpt-6-luna")
    judge = vf.Judge(refused, "{reply}", parse=float, name="refused")

    async def own(reply):
        return await judge(reply=reply)

    rewards = {
        "beside one of the same name": [vf.Judge(sound, "{reply}", parse=float), judge],
        "inside a reward": [own],
        "after an empty reply": [vf.ReferenceJudge(refused)],
    }
    policy = serve(in_turn("", "5"))
    with pytest.raises(vf.EndpointError, match="judge has given no reply"):
        await vf.Env(sums(60), rewards=rewards[how]).run(vf.Model("m", base_url=policy.url), concurrency=2)
    assert policy.requests < 30


@pytest.mark.parametrize("key", [{"api_key_var": "ANTHROPIC_API_KEY"}, {"api_key": "sk-ant-for-tests"}])
async def test_anthropics_key_does_not_follow_openais_variable(at_openai, at_anthropic, key):
    theirs = at_anthropic()
    await vf.Env(["2 + 3?"], rewards=[five]).run(vf.Model("claude-sonnet-5-6", **key))
    assert (at_openai.requests, theirs.requests) == (0, 1)


async def test_anthropic_gets_a_schemas_bounds_in_words(at_anthropic):
    class Grade(pydantic.BaseModel):
        minimum: int = pydantic.Field(ge=0, le=5, description="The lowest.")

    endpoint = at_anthropic()
    await vf.Env(["2 + 3?"], rewards=[five]).run(vf.Model("claude-sonnet-5-6", sampling={"response_format": Grade}))
    sent = endpoint.bodies[0]["output_config"]["format"]["schema"]
    assert sent == anthropic.transform_schema(sent)
    assert sent["properties"]["minimum"]["description"] == 'The lowest. {"maximum": 5, "minimum": 0}'


async def test_a_long_episode_is_read_from_the_cache_and_writes_are_priced(at_anthropic):
    at_anthropic(turns=30, tool=("look", "{}"))
    env = vf.Env(["Go."], tools=[look], rewards=[one], agent={"max_turns": 40})
    prices = {"input": 2, "output": 0, "cached_input": 0.2}
    cached = await env.run(vf.Model("claude-sonnet-5-6", prices=prices))
    plain = await env.run(vf.Model("claude-sonnet-5-6", prices=prices, sampling={"cache_control": False}))
    sizes = list(plain.calls.input_tokens)
    assert (len(sizes), list(cached.calls.input_tokens)) == (30, sizes)
    assert cached.cost == pytest.approx((0.2 * sum(sizes[:-1]) + 2.5 * sizes[-1]) / 1e6)
    assert plain.cost == pytest.approx(2 * sum(sizes) / 1e6)
    assert "cache_control" not in cached[0].model_dump_json()


@pytest.mark.parametrize("options", [{}, {"tools": [add], "agent": {"max_turns": 1}}])
async def test_a_single_turn_pays_for_no_cache_write(at_anthropic, options):
    endpoint = at_anthropic()
    await vf.Env(["2 + 3?"], rewards=[one], **options).run(vf.Model("claude-sonnet-5-6"))
    assert "cache_control" not in json.dumps(endpoint.bodies)


async def test_a_server_that_refuses_cache_marks_gets_none(serve):
    def respond(body):
        is_marked = "cache_control" in json.dumps(body)
        return (
            refusal(400, "cache_control: Extra inputs are not permitted") if is_marked else Anthropic.body(Reply("5"))
        )

    model = vf.Model("m", base_url=serve(respond).url, dialect="anthropic_messages")
    assert (await vf.Env(["2 + 3?"], tools=[add], rewards=[five]).run(model, rollouts=3)).summary().scored == 3


@pytest.mark.parametrize(("price", "cost"), [(None, 10 + 60 * 1.25 + 40 * 2), (2.5, 10 + 60 * 2.5 + 40 * 4)])
async def test_a_write_for_an_hour_costs_more(serve, price, cost):
    usage = {"input_tokens": 10, "output_tokens": 1, "cache_creation_input_tokens": 100}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 40, "ephemeral_5m_input_tokens": 60}
    endpoint = serve(lambda body: Anthropic.body(Reply("5")) | {"usage": usage})
    prices = {"input": 1, "output": 0, "cache_write": price}
    model = vf.Model("m", base_url=endpoint.url, dialect="anthropic_messages", prices=prices)
    assert (await vf.Env(["2 + 3?"], rewards=[five]).run(model)).cost == pytest.approx(cost / 1e6)


async def test_openais_cache_writes_are_priced(serve):
    usage = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cache_write_tokens": 80}}
    model = vf.Model(
        "m", base_url=serve(lambda body: completion("5", usage=usage)).url, prices={"input": 1, "output": 0}
    )
    assert (await vf.Env(["2 + 3?"], rewards=[five]).run(model)).cost == pytest.approx(120 / 1e6)


async def test_an_agent_programs_own_marks_reach_the_model(at_anthropic):
    endpoint, hour = at_anthropic(turns=1), MARK | {"ttl": "1h"}
    system = [{"type": "text", "text": "Fixed.", "cache_control": hour}, {"type": "text", "text": "Varies."}]
    tools = [{"name": name, "description": "", "input_schema": {"type": "object"}} for name in "ab"]
    tools[0]["cache_control"] = hour
    messages = [{"role": "user", "content": [{"type": "text", "text": "2 + 3?", "cache_control": MARK}]}]

    class Program(vf.Harness):
        async def launch(self, endpoint, secret):
            async with anthropic.AsyncAnthropic(base_url=endpoint, api_key=secret) as client:
                await client.messages.create(model="m", max_tokens=9, system=system, tools=tools, messages=messages)

    run = await vf.Env(["2 + 3?"], rewards=[five], agent={"harness": Program}).run(vf.Model("claude-sonnet-5-6"))
    (body,) = endpoint.bodies
    assert (run.summary().mean, body["system"], body["tools"], body["messages"]) == (1, system, tools, messages)


async def test_thinking_whose_signature_a_compaction_broke_is_left_out(at_anthropic):
    endpoint = at_anthropic(turns=99, context=4000, tool=("look", "{}"))
    env = vf.Env(
        ["Go."], tools=[look], rewards=[one], agent={"harness": {"compaction": {"prompt": "Sum up."}}, "max_turns": 8}
    )
    (episode,) = await env.run(vf.Model("claude-sonnet-5-6"))
    assert (episode.status, episode.traces[0].stop_condition) == ("scored", "max_turns")
    sent = [json.dumps(body["messages"]) for body in endpoint.bodies]
    assert any("Sum up." in text and text.count('"signature"') < text.count('"tool_use"') for text in sent)
    assert any("context was cleared" in text and '"thinking"' in text for text in sent)


async def test_credit_that_is_held_for_requests_in_flight_slows_the_run_down(serve):
    async def respond(body):
        if endpoint.in_flight > 4:
            said = "This request would exceed your available credits given your current in-flight requests."
            return refusal(402, said, metadata={"reason": "in_flight_budget_exhausted"})
        await asyncio.sleep(0.01)
        return solve(body)

    endpoint = serve(respond)
    run = await vf.Env(sums(24), rewards=[correct]).run(vf.Model("m", base_url=endpoint.url))
    assert (run.summary().scored, endpoint.requests > 24) == (24, True)


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.05),
        ({"cost": 1.05, "is_byok": False, "cost_details": {"upstream_inference_cost": 1}}, 1.05),
        ({"cost": 0.05, "is_byok": True}, 2),
    ],
)
async def test_openrouters_cost_includes_what_the_users_own_key_was_charged(serve, usage, cost):
    endpoint = serve(lambda body: completion("5", usage={"prompt_tokens": 10, "completion_tokens": 1, **usage}))
    model = vf.Model("m", base_url=endpoint.url, prices={"input": 200_000, "output": 0})
    run = await vf.Env(sums(50), rewards=[one]).run(model, budget={"cost": 5})
    assert (run.cost, len(run)) == (pytest.approx(cost * (5 // cost)), 5 // cost)


async def test_openrouter_shows_the_cause_of_an_upstream_error(serve):
    raw = json.dumps({"error": {"message": "tools.0.input_schema: JSON schema is invalid"}})
    endpoint = serve(lambda body: refusal(400, "Provider returned error", metadata={"raw": raw}))
    with pytest.warns(vf.VfnbWarning, match="JSON schema is invalid"):
        await vf.Env(["Go."], rewards=[one]).run(vf.Model("m", base_url=endpoint.url))


@pytest.mark.parametrize(
    "said",
    [
        "Input length (160062 tokens) exceeds the maximum allowed length (59862 tokens). Use a shorter input.",
        "Invalid request: Your request exceeded model token limit: 262144 (requested: 291351)",
        "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 129024]",
    ],
    ids=["SGLang", "Kimi", "DashScope"],
)
async def test_a_full_context_is_scored_as_truncated(serve, said):
    endpoint = serve(in_turn(tool_call("look", "{}"), lambda: refusal(400, said)))
    (episode,) = await vf.Env(["Go."], tools=[look], rewards=[one]).run(vf.Model("m", base_url=endpoint.url))
    assert (episode.status, episode.traces[0].stop_condition) == ("scored", "context_length")


async def test_kimi_gets_a_tool_call_back_with_some_reasoning(serve):
    def respond(body):
        if any("tool_calls" in message and not message.get("reasoning_content") for message in body["messages"]):
            return refusal(400, "thinking is enabled but reasoning_content is missing in assistant tool call message")
        return "5" if body["messages"][1:] else tool_call(*ADD)

    run = await vf.Env(["2 + 3?"], tools=[add], rewards=[five]).run(
        vf.Model("m", base_url=serve(respond).url), rollouts=4
    )
    assert (run.summary().scored, run[0].traces[0].assistant_messages[0].reasoning_content) == (4, None)


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
@pytest.mark.parametrize(("status", "header", "requests"), [(500, "false", 1), (400, "true", 2), (401, "true", 2)])
async def test_the_servers_word_on_retrying_outranks_the_status(serve, status, header, requests):
    endpoint = serve(in_turn(lambda: refusal(status, headers={"x-should-retry": header}), "5"))
    await vf.Env(["2 + 3?"], rewards=[five]).run(vf.Model("m", base_url=endpoint.url))
    assert endpoint.requests == requests


@pytest.mark.parametrize(("ranges", "is_direct"), [("::1/128, 127.0.0.0/8", True), ("10.0.0.0/8,a/b", False)])
async def test_no_proxy_takes_ranges(serve, monkeypatch, ranges, is_direct):
    proxy, direct = serve(), serve()
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
    monkeypatch.setenv("no_proxy", ranges)
    await vf.Env(sums(1), rewards=[correct]).run(vf.Model("m", base_url=direct.url))
    assert (direct.requests, proxy.requests) == (is_direct, not is_direct)


async def test_each_trace_has_its_own_session_unless_the_user_names_one(serve):
    endpoint = serve(lambda body: "5" if body["messages"][1:] else tool_call(*ADD))
    env = vf.Env(["2 + 3?"], tools=[add], rewards=[five])
    run = await env.run(vf.Model("m", base_url=endpoint.url), rollouts=3)
    assert sorted(sent["X-Session-ID"] for sent in endpoint.headers) == sorted([item.traces[0].id for item in run] * 2)
    await env.run(vf.Model("m", base_url=endpoint.url, headers={"X-Session-ID": "mine"}))
    assert endpoint.headers[-1].getall("X-Session-ID") == ["mine"]


async def test_response_format_takes_a_pydantic_class(serve):
    class Step(pydantic.BaseModel):
        note: str | None = None

    class Answer(pydantic.BaseModel):
        steps: list[Step]
        last: Step | None = pydantic.Field(None, description="The last.")
        value: int

    endpoint = serve(lambda body: '{"steps": [], "value": 5}')
    env = vf.Env(["2 + 3?"], rewards=[lambda reply: Answer.model_validate_json(reply).value])
    run = await env.run(vf.Model("m", base_url=endpoint.url), sampling={"response_format": Answer})
    assert run.summary().mean == 5
    assert endpoint.bodies[0]["response_format"] == openai.lib._parsing.type_to_response_format_param(Answer)


async def test_ollama_behind_a_gateway_is_asked_once_for_its_context_and_for_no_second_reply(serve):
    endpoint = serve(lambda body: completion(solve(body)) | {"system_fingerprint": "fp_ollama"})
    run = await vf.Env(sums(3), rewards=[correct]).run(vf.Model("m", base_url=endpoint.url), concurrency=1)
    assert (run.summary().mean, endpoint.requests, len(endpoint.bodies)) == (1, 4, 3)
