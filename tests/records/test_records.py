import datetime
import json
import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.endpoint import completion, in_turn, refusal, tool_call
from tests.support import calls_tools, read_with_verifiers, rows_in, says
from vfnb.records.episode import settle_episode, to_row
from vfnb.records.trace import add_history, add_message

TASK = {"type": "Task", "data": {"idx": 0, "prompt": "q"}, "hash": "h"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def ping():
    return "pong"


def test_editing_history_forks_the_graph_and_equal_history_does_not():
    trace = vf.Trace(task=TASK)
    user, call = vf.UserMessage(content="q"), vf.ToolCall(id="1", name="f", arguments='{"a": 1, "b": 2}')
    add_history(trace, [user])
    add_message(trace, vf.AssistantMessage(tool_calls=[call]), sampled=True)
    resent = vf.AssistantMessage(content="", tool_calls=[call.model_copy(update={"arguments": '{"b":2,"a":1}'})])
    add_history(trace, [vf.UserMessage(content="q"), resent, vf.ToolMessage(tool_call_id="1", content="r")])
    assert [node.parent for node in trace.nodes] == [None, 0, 1]
    add_history(trace, [user, vf.AssistantMessage(content="summary")])
    assert [len(branch.nodes) for branch in trace.branches] == [3, 2]
    assert ([message.text for message in trace.messages], trace.num_turns, trace.last_reply) == (
        ["q", "summary"],
        1,
        "",
    )


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=1, max_size=6))
def test_the_branches_are_the_conversations_that_no_other_extends(conversations):
    trace = vf.Trace(task=TASK)
    for conversation in conversations:
        add_history(trace, [vf.UserMessage(content=text) for text in conversation])
    texts = {"".join(conversation) for conversation in conversations}
    longest = [text for text in texts if not any(other != text and other.startswith(text) for other in texts)]
    assert sorted("".join(message.text for message in branch.messages) for branch in trace.branches) == sorted(longest)


def trace_of(score, name="agent", trainable=True, **fields):
    rewards = {"r": None if score is None else {"score": score}}
    return vf.Trace(
        **{"task": TASK, "agent": {"name": name, "trainable": trainable}, "ok": True, "rewards": rewards} | fields
    )


@pytest.mark.parametrize(
    ("traces", "headline", "status", "reward"),
    [
        ([trace_of(1), trace_of(0), trace_of(9, trainable=False)], None, "scored", 0.5),
        ([trace_of(1), trace_of(None, trainable=False)], None, "scored", 1),
        ([trace_of(1), trace_of(None)], None, "unscored", math.nan),
        ([trace_of(1, "solver"), trace_of(0, "rival")], "solver", "scored", 1),
        ([trace_of(1), trace_of(0, dropped="odd")], None, "scored", 1),
        ([trace_of(1, dropped="odd")], None, "dropped", math.nan),
        ([trace_of(1), trace_of(None, ok=False)], None, "failed", math.nan),
        ([], None, "failed", math.nan),
    ],
)
def test_an_episode_of_several_traces(traces, headline, status, reward):
    episode = vf.Episode(task=TASK, traces=traces, headline=headline)
    settle_episode(episode)
    assert (episode.status, episode.reward) == (status, pytest.approx(reward, nan_ok=True))
    assert to_row(vf.Episode.model_validate_json(to_row(episode))) == to_row(episode)


async def test_verifiers_reads_what_we_write_and_agrees(serve):
    usage = {"prompt_tokens": 40, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
    answers = tool_call("ping", "{}"), completion("é\u2028", reasoning="hm", usage=usage), "raise", lambda: refusal(400)
    rows = [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}, PICTURE]}], "id": 1, "network": "x"},
        {"messages": "second", "id": 2, "timeout": "a column", "scoring": 3},
        {"messages": "third", "id": 3, "image": None},
    ]
    rewards = [vf.reward(lambda reply: {"a": 1 / (reply != "raise"), "b": 0.5}, weight=2)]
    agent = {"max_turns": 5, "timeout": {"rollout": 0, "scoring": 60}, "retries": 0, "harness": {"tool_timeout": 5}}
    model = vf.Model("m", base_url=serve(in_turn(*answers)).url, sampling={"top_k": 3})
    env = vf.Env(rows, rewards=rewards, tools=[ping], agent=agent)
    run = await env.run(model, concurrency=1)
    assert [episode.status for episode in run] == ["scored", "unscored", "failed"]
    theirs, replayed = read_with_verifiers(run.path, (await env.replay(run, concurrency=1)).path)
    assert theirs == replayed
    assert theirs[0]["reward"] == run[0].reward == 3
    for other, [ours] in zip(theirs, (episode.traces for episode in run), strict=True):
        assert (other["id"], other["ok"], other["reply"]) == (ours.id, ours.status == "scored", ours.last_reply)
        assert other["rewards"] == {name: reward and reward.score for name, reward in ours.rewards.items()}
        assert (other["turns"], other["branches"]) == (ours.num_turns, len(ours.branches))
        assert other["tokens"] == [ours.num_input_tokens, ours.num_output_tokens, ours.num_total_tokens]


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def circular():
    items = []
    items.append(items)
    return items


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


AWKWARD = {
    "surrogate": "a\ud800b",
    "nul": "a\x00b",
    "nan": math.nan,
    "infinity": -math.inf,
    "bytes": b"\xff\xfe",
    "set": {1, "a"},
    "keys": {(1, 2): 3, None: 4, "\udc00": 5},
    "array": np.array([[math.nan]]),
    "date": datetime.datetime(2020, 1, 1),
    "huge": 10**5000,
    "object": object(),
    "unprintable": Unprintable(),
    "circular": circular(),
    "deep": nested(3000),
    "generator": (item for item in "ab"),
}


@pytest.mark.parametrize("kind", AWKWARD)
async def test_a_value_that_json_cannot_hold_never_costs_an_episode(kind):
    def hand_over(state, trace):
        state.value = trace.info["value"] = AWKWARD[kind]
        return AWKWARD[kind]

    def complain():
        raise ValueError(AWKWARD[kind])

    env = vf.Env(
        [{"prompt": "q", "field": AWKWARD[kind]}], tools=[hand_over], rewards=[lambda field: 1], metrics=[complain]
    )
    run = await env.run(calls_tools(("hand_over", {})), name="a")
    [line] = (run.path / "traces.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    json.loads(line, parse_constant=pytest.fail)
    assert (run[0].reward, len(run.messages), (await env.replay(run))[0].reward) == (1, 4, 1)
    assert (await env.run(calls_tools(), name="a", resume=True))[0].id == run.episodes.episode_id[0]


@given(st.text(st.characters(), min_size=1).filter(str.strip))
def test_any_text_survives_saving(text):
    run = vf.wait(vf.Env([text], system_prompt=text, rewards=[lambda: 1]).run(says(text), progress=False))
    kept = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert [message.text for message in run[0].traces[0].messages] == [kept] * 3
    assert (len(rows_in(run.path / "traces.jsonl")), run[0].reward) == (1, 1)


async def test_a_row_grows_linearly_with_turns():
    async def size(turns):
        run = await vf.Env(["q"], tools=[ping]).run(calls_tools(*[("ping", {})] * turns))
        return (run.path / "traces.jsonl").stat().st_size

    none, hundred, two_hundred = [await size(turns) for turns in (0, 100, 200)]
    assert two_hundred - none == pytest.approx(2 * (hundred - none), rel=0.03)


async def test_scores_whose_total_would_overflow_leave_the_episode_unscored_and_saved():
    run = await vf.Env(["q"], rewards=[lambda: dict.fromkeys("ab", -sys.float_info.max)]).run(says("paid for"))
    assert (run[0].status, run.episodes.reply[0]) == ("unscored", "paid for")
    assert "within ±1e100" in run.episodes.error[0]
