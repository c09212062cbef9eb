"""A live episode leaves in pieces, each once, and is put together exactly."""

import asyncio
import contextlib
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import PydanticSerializationError

import vfnb as vf
from tests.support import soon
from vfnb.records.calls import ModelCall
from vfnb.records.episode import Episode, to_row
from vfnb.records.errors import Error
from vfnb.records.task_data import RowData, TraceTask
from vfnb.records.trace import Trace, add_message
from vfnb.serving.protocol import Assembly, BrokenStream, DeltaSender, pack_delta, unpack, unpack_delta

TASK = TraceTask(type="Task", data=RowData(prompt="hi", big=10**30, nothing=None))
USAGE = {"prompt_tokens": 1, "completion_tokens": 2}
STATE = {"values": {"n": 1}}
SCORES = {"rewards": {"r": {"score": 1}}, "metrics": {}}
EVERY_FIELD = {
    "version": 2,
    "id": "t",
    "task": TASK,
    "agent": {"name": "critic"},
    "tools": [{"name": "f", "description": "", "parameters": {}}],
    "nodes": [{"message": {"role": "assistant", "content": "a"}, "sampled": True}],
    "calls": [{"node": 0}],
    "rewards": {"r": {"score": 0.5}, "missing": None},
    "metrics": {"m": 2},
    "signals": {"reward/r": {"version": "v"}},
    "earlier_scores": {"reward/r": {"run": {"version": "u"}, **SCORES}},
    "own_scores": {"ok": True, **SCORES},
    "request_rewrites": [{"handler": "h", "node": 0}],
    "response_rewrites": [{"handler": "g", "node": 0}],
    "info": {"note": [1]},
    "saved_state": STATE,
    "final_state": STATE,
    "extra_usage": [USAGE],
    "root_reply": "a",
    "mm_token_type_id_map": {"7": 1},
    "workspace": "docker",
    "is_completed": True,
    "ok": True,
    "stop_condition": "done",
    "is_timeout": True,
    "errors": [{"type": "TaskError", "message": "no"}],
    "tool_errors": [{"type": "KeyError", "message": "no"}],
    "dropped": "why",
    "timing": {"start": 1.0},
}


class Stream:
    def __init__(self):
        self.episode, self.sent, self.assembly, self.is_down = Episode(task=TASK), [], Assembly(), False
        self.sender = DeltaSender(self.episode, self._send)
        self.trace = self.begin()

    def _send(self, delta):
        if self.is_down:
            raise OSError
        self.sent.append(unpack_delta(pack_delta(delta)))
        before = copy.deepcopy(self.sent)
        self.assembly.apply(self.sent[-1])
        assert self.sent == before

    def begin(self):
        self.episode.traces.append(Trace(task=TASK))
        return self.episode.traces[-1]

    def ask(self, text="question"):
        add_message(self.trace, vf.UserMessage(content=text))
        self.trace.calls.append(ModelCall())

    def answer(self, text="answer"):
        self.trace.calls[-1].node = add_message(self.trace, vf.AssistantMessage(content=text), sampled=True)

    def flush(self):
        count = len(self.sent)
        self.sender.flush()
        return self.sent[count:]

    def check_whole(self):
        row = self.assembly.finish(self.sender.finish())
        assert to_row(Episode.model_validate(row)) == to_row(self.episode)


@pytest.mark.parametrize("is_live", [True, False])
def test_every_field_of_a_trace_is_routed(is_live):
    saved = {name for name, field in Trace.model_fields.items() if not field.exclude}
    assert EVERY_FIELD.keys() == saved, "give the new field a value above, so that its journey is checked"
    stream = Stream()
    stream.episode.traces[:] = [Trace.model_validate(EVERY_FIELD)]
    if is_live:
        stream.flush()
    [arrived] = stream.assembly.finish(stream.sender.finish())["traces"]
    [expected] = json.loads(to_row(stream.episode))["traces"]
    assert {name: arrived[name] for name in saved} == {name: expected[name] for name in saved}


def test_each_piece_leaves_once():
    stream = Stream()
    for turn in range(5):
        stream.ask(f"q{turn}")
        stream.flush()
        stream.answer(f"a{turn}")
        stream.flush()
        assert not stream.flush()
    stream.trace.record_reward("r", 1)
    stream.check_whole()
    texts = [node["message"]["content"] for delta in stream.sent for node in delta.get("nodes", ())]
    assert texts == [f"{kind}{turn}" for turn in range(5) for kind in "qa"]
    assert [call["node"] for delta in stream.sent for call in delta.get("calls", ())] == [1, 3, 5, 7, 9]
    assert sum("open" in delta for delta in stream.sent) == 1
    assert sum("agent" in delta.get("set", ()) for delta in stream.sent) == 1


async def test_changes_in_one_tick_share_a_delta():
    stream = Stream()

    async def work():
        stream.ask()
        stream.answer()
        stream.trace.record_reward("r", 1)
        await soon(lambda: stream.sent)

    await stream.sender.follow(work(), 0.001)
    [delta] = stream.sent
    assert (len(delta["nodes"]), len(delta["calls"]), list(delta["set"]["rewards"])) == (2, 1, ["r"])
    stream.ask()
    await asyncio.sleep(0.005)
    assert len(stream.sent) == 1


async def test_a_failed_send_goes_again():
    stream = Stream()
    stream.ask()
    stream.answer()
    stream.is_down = True
    with pytest.raises(OSError):
        stream.sender.flush()

    async def work():
        await asyncio.sleep(0.005)
        stream.is_down = False
        await soon(lambda: stream.sent)

    await stream.sender.follow(work(), 0.001)
    assert ["open" in delta and len(delta["nodes"]) for delta in stream.sent] == [2]
    stream.check_whole()


def test_messages_in_flight_are_previewed_and_then_cleared():
    stream = Stream()
    stream.ask()
    [delta] = stream.flush()
    assert delta["pending"] == [{"role": "user", "content": "question"}]
    assert "nodes" not in delta and "calls" not in delta
    assert [message.text for message in stream.assembly.live_traces()[0].messages] == ["question"]
    stream.answer()
    assert "pending" not in stream.flush()[0]
    assert [message.text for message in stream.assembly.live_traces()[0].messages] == ["question", "answer"]
    stream.ask("never answered")
    stream.flush()
    stream.check_whole()
    assert stream.assembly.pending == {stream.trace.id: []}


def test_a_retried_attempt_is_discarded():
    stream = Stream()
    stream.ask()
    stream.flush()
    first = stream.episode.traces.pop()
    second = stream.begin()
    assert stream.flush()[0] == {"trace": first.id, "discard": True}
    assert [trace.id for trace in stream.assembly.live_traces()] == [second.id]


def test_a_piece_that_changes_after_it_has_left_arrives_changed():
    stream = Stream()
    stream.ask()
    stream.answer()
    stream.flush()
    stream.trace.nodes[1].message = vf.AssistantMessage(content="edited by a hook")
    stream.check_whole()


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_gap_is_refused(lost):
    stream = Stream()
    for _ in range(3):
        stream.ask()
        stream.answer()
        stream.flush()
    ending, assembly = stream.sender.finish(), Assembly()
    with pytest.raises(BrokenStream, match="never opened" if lost == 0 else "did not arrive whole"):
        for delta in stream.sent[:lost] + stream.sent[lost + 1 :]:
            assembly.apply(delta)
        assembly.finish(ending)
    with pytest.raises(BrokenStream, match="did not arrive whole"):
        Assembly().finish(ending)


def test_token_arrays_travel_as_raw_bytes_and_arrive_exactly():
    node = {"token_ids": [1, 70000], "mask": [False, True], "logprobs": [-17.123457]}
    data = pack_delta({"trace": "t", "nodes": [node]})
    ids = {"__nd__": True, "dtype": "int32", "shape": [2], "data": b"\1\0\0\0\x70\x11\1\0"}
    assert unpack(data)["nodes"][0]["token_ids"] == ids
    assert unpack_delta(data)["nodes"] == [node]


STEPS = {
    "ask": Stream.ask,
    "turn": lambda stream: (stream.ask("\ud800"), stream.answer()),
    "plain turn": lambda stream: (stream.ask(), stream.answer()),
    "answer": lambda stream: stream.trace.calls and stream.answer(),
    "fail": lambda stream: stream.trace.errors.append(Error(type="E", message="m")),
    "forgive": lambda stream: stream.trace.errors.clear(),
    "drop": lambda stream: setattr(stream.trace, "dropped", None if stream.trace.dropped else "why"),
    "end": lambda stream: setattr(stream.trace, "is_completed", True),
    "another": lambda stream: setattr(stream, "trace", stream.begin()),
    "retry": lambda stream: (stream.episode.traces.clear(), setattr(stream, "trace", stream.begin())),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=25))
def test_any_history_arrives_exactly(steps):
    stream = Stream()
    for step in steps:
        STEPS[step](stream)
        with contextlib.suppress(PydanticSerializationError):  # A lone surrogate waits for the end.
            stream.flush()
    row = stream.assembly.finish(stream.sender.finish())
    assert json.loads(to_row(Episode.model_validate(row))) == json.loads(to_row(stream.episode))
