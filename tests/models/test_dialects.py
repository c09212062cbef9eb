"""What holds in every dialect, streamed or not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import AsyncAzureOpenAI, AsyncOpenAI

import vfnb as vf
from tests.models.dialect_params import PARAMS, faults
from tests.models.dialect_replies import CACHED, READ, REASONED, WRITTEN, Anthropic, Chat, Reply, Responses
from tests.models.dialect_server import ADD, Refusal, every_dialect, play, run_on, serving, streamed_or_not
from vfnb.models.dialects import client_class

pytestmark = pytest.mark.usefixtures("brief_back_off")

PATHS = {Chat: "/chat/completions", Responses: "/responses", Anthropic: "/messages"}


@pytest.mark.parametrize(
    ("dialect", "body", "fault"),
    [
        (Chat, {"messages": [{"role": "user", "content": "x", "text": "x"}]}, "unknown key text"),
        (Chat, {"messages": [{"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url"}]}]}, "content.0"),
        (Responses, {"input": "x", "max_tokens": 1}, "unknown key max_tokens"),
        (Responses, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0"),
        (Anthropic, {"messages": []}, "lacks max_tokens"),
        (Anthropic, {"messages": [], "max_tokens": 1, "tool_choice": "auto"}, "tool_choice"),
    ],
)
def test_the_check_of_request_bodies_catches_mistakes(dialect, body, fault):
    assert fault in " ".join(faults({"model": "m", **body}, PARAMS[dialect.name]))


@every_dialect
@streamed_or_not
async def test_a_reply_is_scored_with_its_reasoning_and_usage(dialect, stream):
    run, trace, provider = await play(dialect, Reply("5", "Two and three, é.\u2028"), stream=stream, api_key="key-1234")
    assert run.summary().mean == 1.0
    assert trace.messages[-1].reasoning_content == "Two and three, é.\u2028"
    assert trace.usage == vf.Usage(
        prompt_tokens=READ - CACHED, completion_tokens=WRITTEN, cached_input_tokens=CACHED, reasoning_tokens=REASONED
    )
    assert [(call.endpoint, call.finish_reason) for call in trace.calls] == [(PATHS[dialect], "stop")]
    assert provider.requests[0].path == f"/v1{PATHS[dialect]}"
    assert provider.requests[0].headers["authorization"] == "Bearer key-1234"
    assert provider.bodies[0].get("stream", False) is stream


@every_dialect
@streamed_or_not
async def test_parallel_tool_calls_are_run_and_answered(dialect, stream):
    calls = Reply("Let me see.", calls=(ADD, ("add", '{"a": 41}'), ("photo", "{}")))
    run, trace, _ = await play(dialect, calls, Reply("5"), stream=stream)
    results = [(message.tool_call_id, message.text) for message in trace.tool_messages]
    assert results == [("call_0", "5"), ("call_1", "41"), ("call_2", "A cat.")]
    assert [call.finish_reason for call in trace.calls] == ["tool_calls", "stop"]
    assert run.summary().mean == 1.0


@every_dialect
@streamed_or_not
async def test_a_reply_cut_while_reasoning_is_empty_and_truncated(dialect, stream):
    run, trace, _ = await play(dialect, Reply(reasoning="First I", cut=True), stream=stream)
    assert (trace.last_reply, trace.messages[-1].reasoning_content) == ("", "First I")
    assert run.episodes.loc[0, ["status", "truncated"]].tolist() == ["scored", True]


@every_dialect
@pytest.mark.parametrize(
    "usage",
    [None, {}, dict.fromkeys(("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"), 0)],
    ids=["null", "empty", "zeros"],
)
async def test_missing_usage_is_not_zero(dialect, usage):
    run, trace, _ = await play(dialect, dialect.body(Reply("5")) | {"usage": usage})
    assert run.summary().mean == 1.0
    assert trace.usage is None


@pytest.mark.parametrize(("dialect", "ending"), [(Chat, 2), (Responses, 1), (Anthropic, 2)])
async def test_a_stream_that_stops_short_anywhere_is_retried(dialect, ending):
    events = dialect.events(dialect.body(Reply("5 or not", "Hm.")))
    short = [events[:length] for length in range(len(events) - ending + 1)]
    run, trace, _ = await play(dialect, *short, Reply("5"), stream=True, retries=len(short))
    assert [call.error and call.error.status_code for call in trace.calls] == [502] * len(short) + [None]
    assert run.summary().mean == 1.0


@every_dialect
async def test_a_stream_that_never_ends_well_is_not_scored(dialect):
    events = dialect.events(dialect.body(Reply("5")))
    with pytest.warns(vf.VfnbWarning):
        run, trace, _ = await play(dialect, events[:-2], stream=True, retries=1)
    assert run.episodes.status.tolist() == ["failed"]
    assert "the stream ended before the reply did" in trace.last_error.message


@pytest.mark.parametrize(
    ("dialect", "error", "status"),
    [
        (Chat, {"error": {"code": 503, "message": "Busy"}, "choices": [{"delta": {}, "finish_reason": "error"}]}, 503),
        (Chat, {"choices": [{"delta": {}, "finish_reason": "stop", "error": {"message": "Busy"}}]}, 502),
        (Responses, {"type": "error", "code": "server_error", "message": "Busy", "sequence_number": 3}, 502),
        (Anthropic, {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}, 529),
    ],
)
async def test_an_error_in_a_stream_is_retried_with_its_text_kept(dialect, error, status):
    events = dialect.events(dialect.body(Reply("5 or not")))
    run, trace, _ = await play(dialect, [*events[:4], error], Reply("5"), stream=True)
    assert trace.calls[0].error.status_code == status
    assert "Busy" in trace.calls[0].error.message
    assert run.summary().mean == 1.0


@pytest.mark.parametrize("dialect", [Chat, Responses])
@streamed_or_not
async def test_broken_arguments_reach_the_harness_and_go_back_as_an_object(dialect, stream):
    written = ['{"a": 1', "[1]", "", '{"a":  1}']
    calls = Reply(reasoning="Hm.", calls=tuple(("add", arguments) for arguments in written))
    _, trace, provider = await play(dialect, calls, Reply("5"), stream=stream, extras=["reasoning_content"])
    assert [call.arguments for call in trace.messages[1].tool_calls] == written
    assert "not valid JSON" in trace.tool_messages[0].text
    sent = (
        [call["function"] for call in provider.history[1]["tool_calls"]] if dialect is Chat else provider.history[2:6]
    )
    wrapped = [json.dumps({"invalid_arguments": arguments}) for arguments in written[:2]]
    assert [call["arguments"] for call in sent] == [*wrapped, "{}", '{"a":  1}']


@pytest.mark.parametrize(
    ("dialect", "field"),
    [
        (Chat, "messages[1].tool_calls[0].function.name"),
        (Responses, "input[2].name"),
        (Anthropic, "messages.1.content.1.tool_use.name"),
    ],
)
async def test_a_made_up_tool_name_that_the_server_will_not_take_back_does_not_end_the_episode(dialect, field):
    no = Refusal({"error": {"message": f"Invalid '{field}': string does not match pattern."}})

    def answer(body):
        return no if '"name": "functions.add"' in json.dumps(body) else Reply("5")

    first = Reply(reasoning="Hm.", calls=(("functions.add", ADD[1]),))
    _, trace, provider = await play(dialect, first, answer, extras=["reasoning_content"])
    assert (trace.reward, trace.messages[1].tool_calls[0].name) == (1, "functions.add")
    assert '"name": "functions_add"' in json.dumps(provider.history)
    with pytest.warns(vf.VfnbWarning):
        _, trace, provider = await play(dialect, first, no, extras=["reasoning_content"])
    assert (trace.status, len(provider.bodies)) == ("failed", 3)


@every_dialect
async def test_settings_for_tools_are_left_out_of_a_request_that_has_none(dialect):
    sampling = {"tool_choice": "required", "parallel_tool_calls": False}
    _, _, provider = await play(dialect, Reply("5"), sampling=sampling, tools=())
    assert not provider.bodies[0].keys() & sampling.keys()


@every_dialect
async def test_a_sampling_key_that_is_not_ours_goes_out_as_it_is(dialect):
    _, _, provider = await play(dialect, Reply("5"), sampling={"min_p": 0.1}, extras=["min_p"])
    assert provider.bodies[0]["min_p"] == 0.1


@pytest.mark.parametrize(
    ("source", "target"),
    [(Responses, Chat), (Responses, Anthropic), (Anthropic, Chat), (Anthropic, Responses), (Chat, Anthropic)],
)
async def test_a_saved_transcript_continues_in_another_dialect_without_its_state(source, target):
    first = source.body(Reply("Adding.", "Hm.", (ADD,)))
    if source is Chat:
        first["choices"][0]["message"]["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "sealed"}]
    run, _, _ = await play(source, first, Reply("5"), extras=["reasoning_details"])
    saved = vf.open_run(run.path)[0].traces[0].messages[:3]
    assert saved[1].provider_state
    _, _, provider = await play(target, Reply("5"), prompt=saved, extras=["reasoning_content"])
    sent = json.dumps(provider.history)
    assert "Adding." in sent and sent.count("call_0") == 2
    assert "sealed" not in sent and "signed" not in sent


@pytest.mark.parametrize("dialect", [Chat, Responses])
@pytest.mark.parametrize("azure", [False, True], ids=["openai", "azure"])
@streamed_or_not
async def test_the_users_own_client_carries_a_tool_loop(dialect, azure, stream):
    script = Reply(reasoning="Hm.", calls=(ADD,)), Reply("5")
    async with serving(dialect, *script, extras=["reasoning_content"]) as provider:
        if azure:
            client = AsyncAzureOpenAI(azure_endpoint=provider.origin, api_key="key-1234", api_version="2025-04-01")
        else:
            client = AsyncOpenAI(base_url=f"{provider.origin}/v1", api_key="key-1234")
        async with client:
            model = vf.Model("m", client=client, dialect=dialect.name, stream=stream, sampling={"max_tokens": 50})
            run = await run_on(model)
    request, body = provider.requests[-1], provider.bodies[-1]
    assert run.episodes.loc[0, ["reward", "turns", "output_tokens"]].tolist() == [1.0, 2, 2 * WRITTEN]
    assert (body.get("stream", False), body["max_tokens" if dialect is Chat else "max_output_tokens"]) == (stream, 50)
    assert "Hm." in json.dumps(provider.history)
    if azure:
        assert request.path == ("/openai/deployments/m" if dialect is Chat else "/openai") + PATHS[dialect]
        assert (request.query["api-version"], request.headers["api-key"]) == ("2025-04-01", "key-1234")
    else:
        assert (request.path, request.headers["authorization"]) == (f"/v1{PATHS[dialect]}", "Bearer key-1234")


_TEXT = st.text(max_size=12)
_ARGUMENTS = st.dictionaries(_TEXT, _TEXT | st.integers() | st.dictionaries(_TEXT, st.none()), max_size=2)
_CALLS = st.lists(st.tuples(st.sampled_from(["add", "photo"]), _ARGUMENTS.map(json.dumps)), max_size=3)


@every_dialect
@given(reply=st.builds(Reply, _TEXT, _TEXT, _CALLS, st.booleans()), random=st.randoms(use_true_random=False))
def test_however_a_reply_is_split_it_assembles_to_the_same_message(dialect, reply, random):
    def split(text):
        cuts = sorted(random.randint(0, len(text)) for _ in range(random.randint(0, 5)))
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    ours, body = client_class(dialect.name)("m", ""), dialect.body(reply)
    streamed = ours.decode(ours.assemble(dialect.events(body, split)))
    assert streamed == ours.decode(body)
    assert (streamed.message.text, streamed.message.reasoning_content or "") == (reply.text, reply.reasoning)
    assert [(call.name, call.arguments) for call in streamed.message.tool_calls or ()] == reply.calls


def test_a_clients_class_is_a_factory_like_any_other():
    assert repr(vf.Model("m", client=AsyncAzureOpenAI)) == "<Model m at your client>"
