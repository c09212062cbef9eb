"""Token-exact traces, from stand-ins for vLLM and SGLang whose replies and logprobs are known."""

import json
import re

import pytest

import vfnb as vf
from tests.endpoint import completion, in_turn, refusal
from tests.llama_server import TOOL_TEMPLATE
from tests.models.tiny import chat_env, ids, length, sampled, text, write_tokenizer
from tests.rollout.test_proxy import trace_of, user
from tests.support import read_with_verifiers, rows_in
from vfnb.models.model import spec_of

END = "<|im_end|>"
THINKING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '<think>' if opens else '' }}"
)


def entries(tokens):
    return {"content": [{"token": text([token]), "logprob": -token / 64} for token in tokens]}


def generated(*pieces, finish=None):
    tokens, finish = ids(*pieces), finish or ("stop" if pieces[-1] == END else "length")
    return {"choices": [{"token_ids": tokens, "logprobs": entries(tokens), "finish_reason": finish}]}


def turn(role, content):
    return f"<|im_start|>{role}\n{content}{END}\n"


def asked(*turns):
    return "".join(turn(*item) for item in turns) + "<|im_start|>assistant\n"


@pytest.fixture
def vllm(serve, tmp_path):
    """The token endpoint, giving these answers in turn."""

    def start(*answers, config=(), **options):
        endpoint = serve(in_turn(*answers))
        folder = write_tokenizer(tmp_path / "tokenizer", **options, **dict(config))
        return endpoint, vf.Model("m", base_url=endpoint.url, dialect="vllm_tokens", tokenizer=folder, retries=0)

    return start


@pytest.fixture
def chat_server(serve):
    """A chat route that renders the whole conversation each time, and records each call's tokens in `calls`."""

    def start(*pieces, like="vllm", tool_turns=0):
        calls = []

        def respond(body):
            assert body["return_token_ids"] is body["logprobs"] is True
            prompt, tokens = ids(asked(*((m["role"], m["content"] or "") for m in body["messages"]))), ids(*pieces)
            calls.append(prompt + tokens)
            usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
            call = {"id": f"c{len(calls)}", "function": {"name": "step", "arguments": "{}"}}
            reply = completion("".join(pieces[:-1]), usage=usage, tool_calls=[call] * (len(calls) <= tool_turns))
            reply["choices"][0] |= {"token_ids": tokens, "logprobs": entries(tokens)}
            (reply if like == "vllm" else reply["choices"][0])["prompt_token_ids"] = prompt
            return reply

        return calls, vf.Model("m", base_url=serve(respond).url, tokens=True)

    return start


def step():
    return "stepped"


async def only_trace(env, model, **options):
    return (await env.run(model, progress=False, **options))[0].traces[0]


async def test_later_turns_extend_what_was_sampled_and_not_its_text(vllm):
    endpoint, model = vllm(generated("a", "b", END), generated("cut"), generated("🙂", END))
    trace = await only_trace(chat_env(["Hi"], turns=3), model, sampling={"temperature": 0.5, "cache_salt": "7"})
    [branch] = trace.branches
    more = "\n" + asked(("user", "More."))
    assert branch.token_ids == ids(asked(("user", "Hi")), "a", "b", END, more, "cut", END, more, "🙂", END)
    assert endpoint.bodies[-1]["token_ids"] + ids("🙂", END) == branch.token_ids
    written = ids("a", "b", END, "cut", "🙂", END)
    assert sampled(branch) == (written, [-token / 64 for token in written])
    assert [message.text for message in trace.assistant_messages] == ["ab", "cut", "🙂"]
    assert [call.finish_reason for call in trace.calls] == ["stop", "length", "stop"]
    assert trace.nodes[-1].token_texts == ["", "", "", "🙂", END]
    assert (trace.num_total_tokens, trace.is_quantized) == (len(branch.token_ids), False)
    assert (endpoint.targets[0], endpoint.bodies[0]["cache_salt"]) == ("/inference/v1/generate", "7")
    assert endpoint.bodies[0]["sampling_params"] == {
        "temperature": 0.5,
        "top_k": -1,
        "min_p": 0,
        "max_tokens": None,
        "logprobs": 1,
        "stop_token_ids": ids(END),
        "skip_special_tokens": False,
    }


async def test_a_tool_result_extends_the_call_as_it_was_written(vllm):
    call = '<tool_call>{"name":"step","arguments":{}}</tool_call>'
    _, model = vllm(generated(call, END), generated("Done", END), template=TOOL_TEMPLATE)
    trace = await only_trace(vf.Env(["Go."], tools=[step]), model)
    [branch] = trace.branches
    result = asked(("user", "<tool_response>\nstepped\n</tool_response>"))
    assert text(branch.token_ids).endswith(f"{call}{END}\n{result}Done{END}")
    assert trace.calls[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("opens", [False, True])
async def test_reasoning_is_split_from_the_reply_and_stays_in_the_tokens(vllm, opens):
    _, model = vllm(generated("" if opens else "<think>", "Hm.</think>\n4", END), template=THINKING)
    trace = await only_trace(chat_env(["Hi"], turns=2), model, sampling={"chat_template_kwargs": {"opens": opens}})
    assert (trace.last_reply, trace.last_message.reasoning_content) == ("4", "Hm.")
    assert [text(branch.token_ids).count("<think>Hm.") for branch in trace.branches] == [2]


async def test_a_stop_string_that_the_transcript_lacks_is_not_carried_on(vllm):
    _, model = vllm(
        generated("x STOP", finish="stop"), generated("y", END), config={"quantization_config": {"bits": 4}}
    )
    trace = await only_trace(chat_env(["Hi"], turns=3), model, sampling={"stop": " STOP"})
    first, second = trace.branches
    assert text(first.token_ids) == asked(("user", "Hi")) + "x STOP"
    history = [("user", "Hi"), ("assistant", "x"), ("user", "More."), ("assistant", "y"), ("user", "More.")]
    assert text(second.token_ids) == asked(*history) + "y" + END
    assert (sampled(second)[0], second.is_quantized) == (ids("y", END) * 2, True)


@pytest.mark.parametrize("like", ["vllm", "sglang"])
async def test_a_chat_server_that_reads_back_what_it_wrote_gives_one_branch(chat_server, like):
    calls, model = chat_server("ab", END, like=like)
    [branch] = (await only_trace(chat_env(["Hi"], turns=3), model)).branches
    assert (branch.token_ids, sampled(branch)[0]) == (calls[-1], ids("ab", END) * 3)


async def test_forks_in_the_tokens_change_nothing_that_a_reward_or_a_reader_sees(chat_server):
    seen = []

    async def flow(task, agents):
        async with agents.solver.interaction(task) as chat:
            seen.append(len((await chat.turn()).messages))

    def shape(trace):
        counts = map(len, [trace.messages, trace.all_messages, trace.tool_messages, trace.assistant_messages])
        return dict(zip("abcde", [*counts, trace.num_turns], strict=True))

    env = vf.Env(["Go."], tools=[step], rewards=[length], metrics=[shape], flow=flow)
    plain = await env.run(chat_server("ab", END, tool_turns=3)[1], progress=False)
    calls, model = chat_server("a", "b", END, tool_turns=3)
    forked = await env.run(model, progress=False)
    trace = forked[0].traces[0]
    assert [branch.token_ids for branch in trace.branches] == calls
    assert [sampled(branch)[0] for branch in trace.branches] == [ids("a", "b", END)] * 4
    assert (trace.metrics, seen) == (plain[0].traces[0].metrics, [7, 7])
    assert forked.messages.role.tolist() == plain.messages.role.tolist()
    assert forked.messages.parent.tolist()[1:] == forked.messages.node.tolist()[:-1]
    assert forked[0]._repr_html_().count("stepped") == 3


@pytest.mark.parametrize("pieces", [("ab", END), ("a", "b", END)], ids=["extending", "forking"])
async def test_stored_tokens_grow_linearly_with_turns(chat_server, pieces):
    async def stored(turns):
        run = await chat_env(["Hi"], turns=turns).run(chat_server(*pieces)[1], progress=False)
        [row] = rows_in(run.path / "traces.jsonl")
        return sum(len(node.get("token_ids", ())) for node in row["traces"][0]["nodes"])

    five, ten, fifteen = [await stored(turns) for turns in (5, 10, 15)]
    assert fifteen - ten == ten - five


async def test_a_program_behind_the_proxy_gets_the_same_tokens(vllm, chat_server):
    async def script(client):
        history = [user("Hi")]
        for _ in range(3):
            history += [await client.ask(*history), user("More.")]
        await client.ask(*history[:2], user("Other."))

    endpoint, model = vllm(generated("a", "b", END))
    long, other = (await trace_of(script, model)).branches
    assert [long.token_ids, other.token_ids] == [body["token_ids"] + ids("a", "b", END) for body in endpoint.bodies[2:]]
    assert (sampled(long)[0], sampled(other)[0]) == (ids("a", "b", END) * 3, ids("a", "b", END) * 2)
    calls, model = chat_server("a", "b", END)
    trace = await trace_of(script, model)
    assert sorted({tuple(branch.token_ids) for branch in trace.branches}) == sorted(map(tuple, calls))
    assert [message.text for message in trace.all_messages] == ["Hi", *["ab", "More."] * 2, "ab", "Other.", "ab"]


async def test_a_rewritten_reply_is_context_and_never_a_sample(vllm):
    @vf.intercept
    def censor(response):
        return "[removed]" if response.message.text == "rude" else None

    _, model = vllm(generated("one", END), generated("rude", END), generated("three", END))
    trace = await only_trace(chat_env(["Hi"], turns=3, intercepts=[censor]), model)
    [branch] = trace.branches
    assert text(sampled(branch)[0]) == f"one{END}three{END}"
    assert turn("assistant", "[removed]") in text(branch.token_ids)
    assert "rude" not in text(branch.token_ids)


async def test_a_fork_samples_only_what_comes_after_it(chat_server):
    env = chat_env(["Hi"], turns=4)
    calls, model = chat_server("a", "b", END)
    episode = (await env.run(model, progress=False))[0]
    nodes = episode.traces[0].nodes
    third = [index for index, node in enumerate(nodes) if node.sampled][2]
    trace = (await env.fork(episode, model, edit={third: "edited"})).traces[0]
    [branch] = trace.branches
    assert [message.text for message in trace.assistant_messages] == ["ab", "ab", "edited", "ab"]
    assert (len(calls), branch.token_ids, sampled(branch)[0]) == (5, calls[-1], ids("a", "b", END))
    with pytest.raises(vf.ConfigError, match="only repeats message 1"):
        await env.fork(episode, model, edit={next(i for i, node in enumerate(nodes) if node.copy_of == 1): "x"})


async def test_a_summary_extends_the_old_branch_and_the_new_one_starts_afresh(vllm):
    endpoint, model = vllm(generated("a", "b", END))
    agent = {"harness": {"compaction": {"summarize_at_tokens": 10}}}
    trace = await only_trace(chat_env(["Hi"], turns=2, agent=agent), model)
    assert [branch.token_ids for branch in trace.branches if branch.nodes[-1].sampled] == [
        body["token_ids"] + ids("a", "b", END) for body in endpoint.bodies[1:]
    ]


async def test_tokens_survive_opening_replay_and_resume(chat_server):
    def arrays(run):
        return [(b.token_ids, b.sampled_mask, b.logprobs) for b in run[0].traces[0].branches]

    calls, model = chat_server("a", "b", END)
    run = await chat_env(["Hi"], turns=2).run(model, name="r", progress=False)
    first = arrays(run)
    assert [tokens for tokens, _, _ in first] == calls
    changed = chat_env(["Hi"], turns=2, rewards=[lambda reply: 7])
    replayed = await changed.replay(run, progress=False)
    resumed = await changed.run(model, name="r", resume=True, rollouts=2, progress=False)
    assert arrays(vf.open_run(replayed.path)) == arrays(vf.open_run(resumed.path)) == first
    assert resumed.episodes.reward.tolist() == [7, 7]
    with pytest.raises(vf.ResumeError, match="tokens"):
        await changed.run(
            vf.Model("m", base_url=spec_of(model).address.base_url), name="r", resume=True, progress=False
        )


@pytest.mark.slow
async def test_verifiers_reads_the_same_ids_masks_and_logprobs(vllm, chat_server):
    models = vllm(generated("a", "b", END), generated("cut"))[1], chat_server("a", "b", END)[1]
    runs = [await chat_env(["Hi"], turns=3).run(model, progress=False) for model in models]
    for run, [theirs] in zip(runs, read_with_verifiers(*(run.path for run in runs)), strict=True):
        ours = [[branch.token_ids, branch.sampled_mask, branch.logprobs] for branch in run[0].traces[0].branches]
        assert theirs["arrays"] == ours


async def test_a_run_without_tokens_saves_no_word_of_them(serve):
    run = await chat_env(["Hi"]).run(vf.Model("m", base_url=serve(in_turn("ab")).url), progress=False)
    assert not re.search(
        "token_|mask|logprob|quantized|copy_of", json.dumps(rows_in(run.path / "traces.jsonl")[0]["traces"][0]["nodes"])
    )
    assert run[0].traces[0].branches[0].token_ids == []


async def test_the_transcript_shades_unlikely_tokens_and_escapes_them(vllm):
    reply = generated("<x", END)
    for entry, logprob in zip(reply["choices"][0]["logprobs"]["content"], (-5, -0.5, -0.01), strict=True):
        entry["logprob"] = logprob
    shown = (await only_trace(chat_env(["Hi"]), vllm(reply)[1]))._repr_html_()
    assert "3 tokens by logprob: mean -1.84, lowest -5.00" in shown
    assert '<span title="-5.000" class="vf-p0">&lt;</span><span title="-0.500" class="vf-p3">x</span>' in shown


def spoiled(change):
    reply = generated("ab", END)
    change(reply["choices"][0])
    return reply


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (spoiled(lambda choice: choice["logprobs"]["content"].pop()), "2 token ids but 1 logprobs"),
        (spoiled(lambda choice: choice["logprobs"]["content"][0].update(logprob=-9999.0)), "no real logprob"),
        (spoiled(lambda choice: choice["logprobs"]["content"][0].update(logprob=None)), "no real logprob"),
        (spoiled(lambda choice: choice.update(token_ids=[-1, 2])), "not whole numbers"),
        (spoiled(lambda choice: choice.update(logprobs=None)), "malformed"),
        (spoiled(lambda choice: choice.update(finish_reason="abort")), "broke the reply off"),
        (lambda: refusal(400, "The prompt is longer than the maximum model length of 8"), "ContextLengthError"),
    ],
)
async def test_an_answer_that_cannot_be_trained_on_fails_the_call(vllm, answer, error):
    with pytest.warns(vf.VfnbWarning):
        trace = await only_trace(chat_env(["Hi"]), vllm(answer)[1])
    assert trace.status == "failed"
    assert error in str(trace.last_error)


async def test_a_vllm_without_the_token_route_is_told_which_flag_it_needs(vllm):
    with pytest.raises(vf.EndpointError, match="--enable-scale-out"):
        await only_trace(chat_env(["Hi"]), vllm(lambda: refusal(404, "Not Found"))[1])


async def test_a_reply_that_vllm_cut_for_repeating_itself_is_truncated(vllm):
    _, model = vllm(spoiled(lambda choice: choice.update(finish_reason="repetition")))
    trace = await only_trace(chat_env(["Hi"]), model)
    assert (trace.last_reply, trace.is_truncated) == ("ab", True)


@pytest.mark.parametrize("key", ["token_ids", "response_token_ids"])
async def test_sglangs_ids_are_read_under_either_name(serve, key):
    reply = completion("ab", usage={"prompt_tokens": 2, "completion_tokens": 1})
    reply["choices"][0] |= {"prompt_token_ids": [1, 2], key: ids("ab"), "logprobs": entries(ids("ab"))}
    trace = await only_trace(chat_env(["Hi"]), vf.Model("m", base_url=serve(in_turn(reply)).url, tokens=True))
    assert trace.branches[0].token_ids == [1, 2, *ids("ab")]


async def test_a_chat_reply_with_tokens_missing_is_kept_without_any(serve):
    reply = completion("ab", usage={"prompt_tokens": 2, "completion_tokens": 3}) | {"prompt_token_ids": [1, 2]}
    reply["choices"][0] |= {"token_ids": ids("ab"), "logprobs": entries(ids("ab"))}
    with pytest.warns(vf.VfnbWarning, match="saved without tokens"):
        trace = await only_trace(chat_env(["Hi"]), vf.Model("m", base_url=serve(in_turn(reply)).url, tokens=True))
    assert (trace.reward, trace.branches[0].token_ids) == (2, [])


async def test_a_server_that_gives_no_ids_stops_the_run(serve):
    endpoint = serve(in_turn("ab"))
    with pytest.raises(vf.EndpointError, match="sent no token ids"):
        await chat_env(list("abcdef")).run(
            vf.Model("m", base_url=endpoint.url, tokens=True), concurrency=1, progress=False
        )
    assert endpoint.requests == 1


async def test_settings_that_cannot_give_tokens_are_refused(vllm):
    endpoint, model = vllm(generated("ab", END))
    for options, fix in [
        ({"tokens": True, "stream": True}, "Leave stream= out"),
        ({"tokens": True, "dialect": "responses"}, "Use chat_completions"),
        ({"tokenizer": "gpt2"}, "vllm_tokens"),
        ({"dialect": "vllm_tokens", "base_url": None}, "needs the base_url"),
    ]:
        with pytest.raises(vf.ConfigError, match=fix):
            vf.Model("m", **{"base_url": endpoint.url} | options)
    with pytest.raises(vf.ConfigError, match="cannot honour sampling tool_choice"):
        await only_trace(chat_env(["Hi"]), model, sampling={"tool_choice": "required"})
    with pytest.raises(vf.ConfigError, match="drops tools"):
        await only_trace(vf.Env(["Hi"], tools=[step]), model)
    with pytest.raises(vf.ConfigError, match="tokenizer= names"):
        await only_trace(chat_env(["Hi"]), vf.Model("./no/such", base_url=endpoint.url, dialect="vllm_tokens"))
    assert endpoint.requests == 0
