"""Every dialect against a server that we did not write."""

from typing import Literal

import pytest

import vfnb as vf
from tests.llama_server import CONTEXT_PER_SLOT, MODEL, downloaded_model, start_llama_server
from tests.models.tiny import chat_env, sampled
from vfnb.models.local.renderer import Tokenizer

pytestmark = pytest.mark.slow

every_dialect = pytest.mark.parametrize("dialect", ["chat_completions", "responses", "anthropic_messages"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def llama():
    with start_llama_server() as url:

        def model(dialect="chat_completions", stream=False, tokens=False, **sampling):
            settings = {"temperature": 0, "max_tokens": 40} | sampling
            return vf.Model(
                MODEL, base_url=url, dialect=dialect, stream=stream, sampling=settings, retries=0, tokens=tokens
            )

        yield model


def mentions(reply, word):
    return word in reply


def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return f"It is sunny in {city}."


@every_dialect
@streamed_or_not
async def test_a_reply_is_scored_and_counted(llama, dialect, stream):
    env = vf.Env([{"prompt": "What is the capital of France?", "word": "Paris"}], rewards=[mentions])
    run = await env.run(llama(dialect, stream, stop=["."]), progress=False)
    episode = run.episodes.iloc[0]
    assert (episode.status, episode.reward, episode.truncated) == ("scored", 1.0, False)
    assert "." not in episode.reply
    # The same prompt has the same length in every dialect, however much of it the server had cached.
    assert episode.input_tokens == 27
    assert len(episode.reply.split()) <= episode.output_tokens < 20


@every_dialect
@streamed_or_not
async def test_a_cap_holds_and_marks_the_episode_truncated(llama, dialect, stream):
    env = vf.Env([{"prompt": "Tell me a long story.", "word": " "}], rewards=[mentions], system_prompt="Be wordy.")
    run = await env.run(llama(dialect, stream, max_tokens=5), progress=False)
    assert run.episodes.loc[0, ["reward", "output_tokens", "truncated"]].tolist() == [1.0, 5, True]


@every_dialect
async def test_a_tool_is_called_and_its_result_is_accepted(llama, dialect):
    env = vf.Env(
        [{"prompt": WEATHER}], rewards=[lambda trace: trace.num_turns], tools=[weather], agent={"max_turns": 2}
    )
    run = await env.run(llama(dialect, stream=True, tool_choice="required", max_tokens=33), progress=False)
    trace = run[0].traces[0]
    # The server closes a connection after each stream, and a request that crosses with that is sent again.
    first, second = (call for call in trace.calls if not (call.error and "the connection broke" in call.error.message))
    assert trace.tool_messages[0].text == "It is sunny in Paris."
    assert (first.finish_reason, run.summary().mean) == ("tool_calls", 2.0), second.error
    assert second.usage.input_tokens > first.usage.total_tokens


@every_dialect
async def test_a_history_with_text_and_broken_arguments_is_accepted(llama, dialect):
    call = vf.ToolCall(id="call_0", name="weather", arguments='{"city": "Par')
    prompt = [
        *WEATHER,
        vf.AssistantMessage(content="Let me look.", tool_calls=[call]),
        vf.ToolMessage(tool_call_id="call_0", content="Error: the arguments are not valid JSON"),
    ]
    env = vf.Env([{"prompt": prompt}], rewards=[lambda trace: trace.usage.completion_tokens])
    run = await env.run(llama(dialect, max_tokens=2), progress=False)
    assert run.summary().mean == 2


@every_dialect
@streamed_or_not
async def test_a_prompt_over_the_context_window_fails_without_a_score(llama, dialect, stream):
    env = vf.Env([{"prompt": "word " * 2 * CONTEXT_PER_SLOT, "word": "word"}], rewards=[mentions])
    with pytest.warns(vf.VfnbWarning):
        run = await env.run(llama(dialect, stream), progress=False)
    assert run.episodes.status.tolist() == ["failed"]
    assert [call.error.type for call in run[0].traces[0].calls] == ["ContextLengthError"]


async def test_word_problems_are_graded_against_their_worked_answers(llama):
    question = "Tom has 2 apples and buys 2 more. How many apples does he have? Answer in one sentence."
    rows = [
        {"question": question, "answer": "He has 2 + 2 = <<2+2=4>>4 apples.\n#### 4"},
        {"question": question, "answer": "He has 4 crates of 300, so 4 * 300 = <<4*300=1200>>1,200.\n#### 1,200"},
    ]
    run = await vf.Env(rows, rewards=[vf.graders.number]).run(llama(max_tokens=80), progress=False)
    assert run.episodes.reward.tolist() == [1.0, 0.0], run.episodes.reply.tolist()


async def test_tokens_are_those_that_the_server_read_and_wrote(llama):
    env = chat_env(["What is the capital of France?"], turns=2)
    [branch] = (await env.run(llama(tokens=True, max_tokens=9), progress=False))[0].traces[0].branches
    tokenizer, (ids, logprobs) = Tokenizer(downloaded_model(), None), sampled(branch)
    first = "The capital of France is Paris.<|im_end|>"
    assert tokenizer.decode(ids, keep_special=True).startswith(first)
    assert f"{first}\n<|im_start|>user\nMore." in tokenizer.decode(branch.token_ids, keep_special=True)
    assert (len(branch.token_ids), branch.is_quantized) == (branch.calls[-1].usage.total_tokens, True)
    assert all(-5 < value < 0 for value in logprobs)


async def test_a_reply_whose_tokens_the_server_does_not_all_report_keeps_none(llama):
    with pytest.warns(vf.VfnbWarning, match="saved without tokens"):
        run = await chat_env(["Hi"]).run(llama(tokens=True, grammar='root ::= "🦜"'), progress=False)
    assert (run[0].traces[0].last_reply, run[0].traces[0].branches[0].token_ids) == ("🦜", [])
