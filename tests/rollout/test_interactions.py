import asyncio

import pytest

import vfnb as vf
from tests.endpoint import completion
from tests.support import Policy, calls_tools, correct, says

ECHO = vf.Model.from_function(lambda messages: messages[-1].text.upper(), name="echo")


def add(a: int, b: int):
    return a + b


async def test_a_standalone_agent_runs_a_prompt_a_row_and_a_task():
    class Sum(vf.Task):
        @vf.reward
        def five(self, reply):
            return reply == "5"

    agent = vf.Agent(Policy().model, system_prompt="Add.")
    trace = await agent.run("2 + 3")
    assert ([message.text for message in trace.messages], trace.status) == (["Add.", "2 + 3", "5"], "unscored")
    assert (await agent.run(Sum(vf.TaskData(prompt="1 + 4")))).reward == 1
    assert (await vf.Agent(Policy().model, rewards=[correct]).run({"question": "1 + 1", "answer": "2"})).reward == 1


async def test_an_interaction_takes_turns_with_tools_and_is_scored_when_it_closes():
    agent = vf.Agent(calls_tools(("add", {"a": 1, "b": 2})), tools=[add], rewards=[lambda trace: trace.num_turns])
    async with agent.interaction("Add.") as chat:
        first = await chat.turn()
        assert ([message.role for message in first.messages], first.last_reply) == (
            ["assistant", "tool", "assistant"],
            "done",
        )
        second = await chat.turn([{"role": "user", "content": "Sure?"}])
        assert (len(second.messages), chat.trace.rewards) == (1, {})
    assert (chat.trace.reward, chat.trace.stop_condition, len(chat.trace.branches)) == (3, "user_closed", 1)
    assert await chat.close() is chat.trace
    with pytest.raises(vf.ConfigError, match="over"):
        await chat.turn("More?")


async def test_an_interaction_can_be_spread_over_cells(serve):
    chat = vf.Agent(
        vf.Model("m", base_url=serve(lambda body: completion(str(len(body["messages"])))).url)
    ).interaction()
    replies = [(await asyncio.ensure_future(chat.turn("Hi"))).last_reply for _ in range(2)]
    assert (replies, (await asyncio.ensure_future(chat.close())).is_completed) == (["1", "3"], True)


async def test_a_limit_gives_an_empty_terminated_segment_and_the_message_goes_unsent():
    async with vf.Agent(ECHO, max_turns=1, rewards=[lambda reply: reply == "A"]).interaction() as chat:
        assert (await chat.turn("a")).last_reply == "A"
        ended = await chat.turn("b")
        assert (ended.terminated, ended.messages, ended.last_reply) == (True, [], "")
        with pytest.raises(vf.ConfigError, match=r"over \(max_turns\)"):
            await chat.turn("c")
    assert (chat.trace.reward, chat.trace.is_truncated, len(chat.trace.nodes)) == (1, True, 2)


async def test_what_is_said_beside_a_tool_call_at_the_limit_is_no_answer():
    call = vf.AssistantMessage(content="Let me see: 5", tool_calls=[vf.ToolCall(name="add")])
    async with vf.Agent(says(call), tools=[add], max_turns=1).interaction("Move.") as chat:
        assert await chat.turn() == vf.Segment([], terminated=True)


async def test_a_failed_turn_is_terminated_and_never_scored():
    model = vf.Model.from_function(lambda messages: "fine" if len(messages) == 1 else 1 / 0)
    async with vf.Agent(model, rewards=[lambda: 1]).interaction("go") as chat:
        await chat.turn()
        assert (await chat.turn("again")) == vf.Segment([], terminated=True, failed=True)
    assert (chat.trace.status, chat.trace.rewards) == ("failed", {})


async def test_the_time_limit_counts_only_while_the_agent_works():
    async with vf.Agent(ECHO, timeout={"rollout": 1}).interaction() as chat:
        await chat.turn("a")
        await asyncio.sleep(1.1)
        assert (await chat.turn("b")).last_reply == "B"


async def test_a_failed_setup_raises_on_entry_and_is_the_episodes_one_error():
    class Broken(vf.Task):
        def setup(self):
            raise KeyError("board")

    async def flow(task, agents):
        async with agents.a.interaction(task):
            pytest.fail("it was entered")

    with pytest.warns(vf.VfnbWarning, match="board"):
        run = await vf.Env([Broken(vf.TaskData(prompt="x"))], flow=flow).run(ECHO)
    assert list(run.errors.message) == ["Broken.setup: KeyError: 'board'"]


async def test_an_interaction_that_a_flow_leaves_open_is_closed_and_scored():
    async def flow(task, agents):
        await agents.a.interaction(task).turn()

    assert (await vf.Env(["x"], rewards=[lambda: 1], flow=flow).run(says("y"))).summary().mean == 1


async def test_a_turn_that_the_flow_gives_up_on_is_not_scored_as_a_whole_one():
    async def flow(task, agents):
        async with agents.a.interaction(task) as chat:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(chat.turn(), 0.01)

    async def hang(messages):
        await asyncio.Event().wait()

    with pytest.warns(vf.VfnbWarning, match="cancelled an attempt"):
        assert (await vf.Env(["x"], rewards=[lambda: 1], flow=flow).run(vf.Model.from_function(hang))).summary().failed
