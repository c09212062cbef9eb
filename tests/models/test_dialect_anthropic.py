"""Anthropic's Messages API."""

import pytest

import vfnb as vf
from tests.models.dialect_replies import Anthropic, Reply
from tests.models.dialect_server import ADD, PICTURE, play, streamed_or_not

pytestmark = pytest.mark.usefixtures("brief_back_off")

QUESTION = vf.UserMessage(content="2 + 3?")
UNCACHED = {"cache_control": False}
THINKING = {"type": "enabled", "budget_tokens": 20_000}


def text(text):
    return {"type": "text", "text": text}


def image(media_type):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": "aGk="}}


async def test_a_request_has_the_version_the_key_a_cap_and_the_system_prompt_apart():
    _, _, provider = await play(Anthropic, Reply("5"), system_prompt="Be brief.", api_key="key-1234", sampling=UNCACHED)
    body, headers = provider.bodies[0], provider.requests[0].headers
    assert (headers["anthropic-version"], headers["x-api-key"]) == ("2023-06-01", "key-1234")
    assert (body["max_tokens"], body["system"]) == (16_384, [text("Be brief.")])
    assert body["messages"] == [{"role": "user", "content": [text("2 + 3?")]}]
    assert body["tools"][0]["input_schema"]["required"] == ["a"]


async def test_a_later_system_message_stays_in_its_place():
    _, _, provider = await play(
        Anthropic, Reply("5"), prompt=[QUESTION, vf.SystemMessage(content="Be brief.")], sampling=UNCACHED
    )
    assert provider.history[1] == {"role": "system", "content": [text("Be brief.")]}


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"max_tokens": 99, "stop": "END"}, {"max_tokens": 99, "stop_sequences": ["END"]}),
        ({"stop": ["a", "b"], "stop_sequences": ["c"]}, {"stop_sequences": ["c", "a", "b"]}),
        ({"thinking": THINKING}, {"thinking": THINKING, "max_tokens": 36_384}),
        (
            {"reasoning_effort": "low", "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
            {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}}},
        ),
        ({"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": "none", "parallel_tool_calls": False}, {"tool_choice": {"type": "none"}}),
        ({"parallel_tool_calls": False}, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "add"}}},
            {"tool_choice": {"type": "tool", "name": "add"}},
        ),
    ],
)
async def test_sampling_is_mapped_on_every_turn(sampling, expected):
    _, trace, provider = await play(Anthropic, Reply(calls=(ADD,)), Reply("5"), sampling=sampling)
    assert [{key: body[key] for key in expected} for body in provider.bodies] == [expected] * 2
    assert trace.calls[0].sampling == sampling


async def test_images_go_out_by_address_or_as_data():
    urls = ["https://example.com/cat.png", PICTURE, "data:image/jpg;name=cat;base64,aGk=", "data:image/gif,h%69"]
    prompt = [{"role": "user", "content": [{"type": "image_url", "image_url": url} for url in urls]}]
    _, _, provider = await play(Anthropic, Reply("5"), prompt=prompt, sampling=UNCACHED)
    by_address = {"type": "image", "source": {"type": "url", "url": urls[0]}}
    assert provider.history[0]["content"] == [by_address, *map(image, ("image/png", "image/jpeg", "image/gif"))]


async def test_the_results_of_one_turn_share_a_message():
    _, _, provider = await play(Anthropic, Reply(calls=(ADD, ("photo", "{}"))), Reply("5"), sampling=UNCACHED)
    results = [
        {"type": "tool_result", "tool_use_id": "call_0", "content": "5"},
        {"type": "tool_result", "tool_use_id": "call_1", "content": [text("A cat."), image("image/png")]},
    ]
    assert provider.history[2:] == [{"role": "user", "content": results}]


@streamed_or_not
async def test_thinking_goes_back_signed_and_in_its_order(stream):
    blocks = [
        Anthropic.thinking("Plan.", "first"),
        {"type": "redacted_thinking", "data": "sealed"},
        text("Adding."),
        Anthropic.call(0, *ADD),
        Anthropic.thinking("", "omitted"),
        Anthropic.thinking("Again.", "second"),
        Anthropic.call(1, *ADD),
    ]
    _, trace, provider = await play(Anthropic, Anthropic.wrap(blocks, "tool_use"), Reply("5"), stream=stream)
    assert provider.history[1] == {"role": "assistant", "content": blocks}
    assert trace.messages[1].reasoning_content == "Plan.\n\nAgain."


async def test_blank_text_and_unfinished_thinking_do_not_go_back():
    kept = [Anthropic.thinking("Plan."), Anthropic.call(0, *ADD)]
    first = Anthropic.wrap([kept[0], text("\n\n"), kept[1], Anthropic.thinking("And th", "")], "max_tokens")
    _, _, provider = await play(Anthropic, first, Reply("5"))
    assert provider.history[1]["content"] == kept


async def test_an_empty_reply_is_left_out_of_the_history():
    _, _, provider = await play(
        Anthropic, Reply("5"), prompt=[QUESTION, vf.AssistantMessage(), QUESTION], sampling=UNCACHED
    )
    assert provider.history == [{"role": "user", "content": [text("2 + 3?")] * 2}]


async def test_an_edited_reply_goes_out_as_edited_with_its_thinking():
    edited = vf.AssistantMessage(content="After.", provider_state=[Anthropic.thinking("Hm."), text("Before.")])
    _, _, provider = await play(Anthropic, Reply("5"), prompt=[QUESTION, edited, QUESTION])
    assert provider.history[1]["content"] == [Anthropic.thinking("Hm."), text("After.")]


@pytest.mark.parametrize("reasoning", ["", "Hm."])
async def test_arguments_cut_short_reach_the_harness_and_go_back_as_an_object(reasoning):
    body = Anthropic.body(Reply(reasoning=reasoning, calls=(ADD,), cut=True))
    events = Anthropic.events(body, lambda whole: [whole[:7]])
    _, trace, provider = await play(Anthropic, events, Reply("5"), stream=True)
    assert trace.messages[1].tool_calls[0].arguments == '{"a": 2'
    assert "not valid JSON" in trace.tool_messages[0].text
    assert provider.history[1]["content"][-1]["input"] == {"invalid_arguments": '{"a": 2'}


@pytest.mark.parametrize(("content", "reply"), [([text("First you")], "First you"), ([], "Against policy.")])
@streamed_or_not
async def test_a_refusal_keeps_its_text_and_is_marked_truncated(content, reply, stream):
    body = Anthropic.wrap(content, "refusal", stop_details={"type": "refusal", "explanation": "Against policy."})
    _, trace, _ = await play(Anthropic, body, stream=stream)
    assert (trace.last_reply, trace.is_truncated) == (reply, True)


@pytest.mark.parametrize(("reason", "truncated"), [("stop_sequence", False), ("model_context_window_exceeded", True)])
async def test_the_stop_reason_says_whether_a_reply_was_cut(reason, truncated):
    _, trace, _ = await play(Anthropic, Anthropic.wrap([text("5")], reason))
    assert trace.is_truncated is truncated


@pytest.mark.parametrize("reason", ["pause_turn", "schema_enforcement_failed"])
async def test_an_unfinished_turn_is_retried_and_its_calls_are_not_run(reason):
    _, trace, _ = await play(Anthropic, Anthropic.wrap([Anthropic.call(0, *ADD)], reason), Reply("5"))
    assert (trace.calls[0].error.status_code, trace.tool_messages, trace.last_reply) == (502, [], "5")
