import pytest

import vfnb as vf
from tests.endpoint import completion, refusal, tool_call
from tests.support import calls_tools, resume, says


def step(state):
    state.steps = state.get("steps", 0) + 1
    return f"secret {state.steps}"


def walker(turns=9):
    return calls_tools(*[("step", {})] * turns)


def steps(state):
    return state.get("steps", 0)


async def trace_of(model, **parts):
    return (await vf.Env(["go"], **{"rewards": [steps], "tools": [step], **parts}).run(model))[0].traces[0]


async def test_a_stop_ends_the_attempt_before_the_next_call_and_names_the_condition():
    def far_enough(state):
        return state.get("steps", 0) >= 2

    trace = await trace_of(walker(), stops=[far_enough])
    assert (trace.stop_condition, trace.reward, trace.num_turns, trace.is_truncated) == ("far_enough", 2, 2, False)


async def test_stops_are_methods_too_by_annotation_and_by_priority():
    class Walk(vf.Task):
        @vf.stop
        def a_first(self, t: vf.Trace):
            return t.num_turns == 1

        @vf.stop(priority=1)
        async def b_urgent(self, asked: "vf.Request"):
            return len(asked.messages) > 99

        @vf.stop(priority=1)
        async def c_urgent(self, trace):
            return trace.num_turns == 1 and self.data.prompt == "go"

    run = await vf.Env([Walk(vf.TaskData(prompt="go"))], tools=[step]).run(walker())
    assert run[0].traces[0].stop_condition == "c_urgent"


async def test_a_request_stop_samples_nothing_and_a_response_stop_runs_no_tool():
    early = await trace_of(walker(), stops={"early": lambda request: request.messages[-1].text == "go"})
    assert (early.stop_condition, len(early.nodes), early.calls) == ("early", 1, [])
    late = await trace_of(walker(), stops={"late": lambda response: bool(response.message.tool_calls)})
    assert (late.stop_condition, late.num_turns, late.reward) == ("late", 1, 0)


async def test_a_stop_that_skips_scoring_leaves_it_unscored_through_resume_and_replay():
    env = vf.Env(["go"], rewards=[lambda: pytest.fail("scored")], stops=[vf.stop(lambda: True, skip_scoring=True)])
    await resume(env, says("x"))
    for run in (run := await resume(env, says("x")), await env.replay(run)):  # noqa: B020
        assert (run.summary().unscored, len(run.errors), run[0].traces[0].info) == (1, 0, {"scoring_skipped": "lambda"})


async def test_a_tool_call_is_blocked_or_rewritten_and_the_models_own_call_stays_on_record():
    ran = []

    def remove(path: str):
        ran.append(path)
        return "removed"

    def guard(tool_call):
        if "etc" in tool_call.arguments:
            return "Not allowed."
        return vf.ToolCall(name="remove", arguments={"path": "trash/a"}) if '"a"' in tool_call.arguments else None

    model = calls_tools(*[("remove", {"path": path}) for path in ("etc", "a", "b")])
    trace = await trace_of(model, tools=[remove], intercepts=[guard])
    assert (ran, [message.text for message in trace.tool_messages]) == (
        ["trash/a", "b"],
        ["Not allowed.", "removed", "removed"],
    )
    blocked, changed = trace.request_rewrites
    assert (blocked.handler, blocked.node, blocked.blocked, changed.node) == ("guard", 2, True, 4)
    assert (changed.ran.arguments, trace.nodes[3].message.tool_calls[0].arguments) == (
        '{"path": "trash/a"}',
        '{"path": "a"}',
    )


async def test_a_result_is_rewritten_before_the_model_or_the_record_sees_it(serve):
    def by_result(tool_result):
        return tool_result.text.replace("secret", "***")

    def by_request(request: vf.Request):
        last = request.messages[-1]
        request.messages[-1] = last.model_copy(update={"content": last.text.replace("secret", "***")})

    for intercept in (by_result, by_request):
        endpoint = serve(lambda body: completion("ok") if len(body["messages"]) > 4 else tool_call("step", "{}"))
        run = await vf.Env(["go"], tools=[step], intercepts=[intercept]).run(vf.Model("m", base_url=endpoint.url))
        assert [item["content"] for item in endpoint.bodies[-1]["messages"][2::2]] == ["*** 1", "*** 2"]
        assert [rewrite.node for rewrite in run[0].traces[0].request_rewrites] == [2, 4]
        assert b"secret" not in (run.path / "traces.jsonl").read_bytes()


async def test_a_request_intercept_that_fills_in_an_empty_result_blocks_the_call():
    def deny(request):
        last = request.messages[-1]
        if last.role == "tool":
            return request.model_copy(
                update={"messages": [*request.messages[:-1], last.model_copy(update={"content": "no"})]}
            )
        return None

    trace = await trace_of(walker(1), intercepts=[deny])
    assert (trace.reward, trace.tool_messages[0].text, [item.blocked for item in trace.request_rewrites]) == (
        0,
        "no",
        [True],
    )


async def test_a_replaced_reply_is_scored_and_the_original_is_kept():
    trace = await trace_of(walker(), intercepts={"calm": lambda response: "I give up."})
    [rewrite] = trace.response_rewrites
    assert (trace.last_reply, trace.reward, trace.stop_condition) == ("I give up.", 0, "agent_completed")
    assert (rewrite.handler, rewrite.node, rewrite.original.tool_calls[0].name) == ("calm", 1, "step")
    assert (await trace_of(says("same"), intercepts=[lambda response: response])).response_rewrites == []


async def test_a_control_can_drop_the_trace():
    def cheated(trace):
        trace.drop("it cheated")
        return True

    run = await vf.Env(["go"], rewards=[lambda: 1], stops=[cheated]).run(says("x"))
    assert (run.summary().dropped, run[0].traces[0].dropped) == (1, "it cheated")


def edit(position, **changes):
    def intercept(request):
        if len(request.messages) > 1 and request.messages[-1].text:
            request.messages[position] = request.messages[position].model_copy(update=changes)

    return {"intercepts": [intercept]}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"stops": [lambda trace: None]}, "must return True or False, not None"),
        ({"stops": [lambda state: state.missing]}, "stop lambda: AttributeError"),
        ({"intercepts": [lambda response: 5]}, "plain text"),
        ({"intercepts": [lambda tool_call: False]}, "text to block it with, not False"),
        ({"intercepts": [lambda request: request.messages.clear()]}, "may not add or remove"),
        (edit(0, content="other"), "only new user and tool messages"),
        (edit(-1, tool_call_id="other"), "only the content"),
    ],
)
async def test_a_faulty_control_fails_the_trace_and_says_why(parts, message):
    with pytest.warns(vf.VfnbWarning, match=message):
        assert (await trace_of(walker(), **parts)).status == "failed"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"intercepts": [lambda trace: None]}, "exactly one of: request, response"),
        ({"stops": [lambda request, response: True]}, "at most one"),
        ({"stops": [lambda stat: True]}, "Did you mean 'state'"),
        ({"rewards": [vf.stop(steps)]}, "goes in stops="),
    ],
)
async def test_a_control_that_cannot_work_is_refused_before_any_call(parts, message):
    with pytest.raises(vf.ConfigError, match=message):
        await trace_of(vf.Model.from_function(lambda messages: pytest.fail("called")), **parts)


async def test_a_resume_refuses_a_changed_stop():
    await resume(vf.Env(["go"], stops={"done": lambda trace: trace.num_turns > 1}), says("x"))
    with pytest.raises(vf.ResumeError, match="the stop done, or something that it reads, changed"):
        await resume(vf.Env(["go"], stops={"done": lambda trace: trace.num_turns > 2}), says("x"))


def forgetful(window=None, summary="I have stepped."):
    """Steps until the fourth step's result, and refuses a conversation of more than `window` characters."""

    def respond(body):
        texts = [message["content"] or "" for message in body["messages"]]
        if window and sum(map(len, texts)) > window:
            return refusal(400, "This model's maximum context length is 99 tokens.")
        reply = tool_call("step", "{}")
        if "about to be cleared" in texts[-1] or texts[-1].startswith("secret 4"):
            reply = completion(summary if "cleared" in texts[-1] else "arrived")
        return reply | {"usage": {"prompt_tokens": 100 * len(texts), "completion_tokens": 1}}

    return respond


async def test_compaction_forks_the_graph_and_goes_on_from_the_prompt_and_the_summary(serve):
    endpoint = serve(forgetful())
    agent = {"harness": {"compaction": {"summarize_at_tokens": 550}}, "max_turns": 5}
    trace = await trace_of(vf.Model("m", base_url=endpoint.url), agent=agent, system_prompt="Walk.")
    before, after = trace.branches
    assert (before.messages[-1].text, before.nodes[-1].is_summary) == ("I have stepped.", True)
    assert [message.role for message in after.messages] == ["system", "user", "user", "assistant", "tool", "assistant"]
    assert after.messages[2].text.endswith("I have stepped.")
    assert [item["content"] for item in endpoint.bodies[-1]["messages"][:3]] == [
        item.text for item in after.messages[:3]
    ]
    assert (trace.reward, trace.last_reply, trace.is_truncated, trace.info) == (4, "arrived", False, {})


async def test_compaction_recovers_from_a_full_context_or_ends_as_truncated(serve):
    def step(state):
        state.steps = state.get("steps", 0) + 1
        return f"secret {state.steps}" + "." * (3000 if state.steps == 2 else 0)

    async def walk(window, **script):
        model = vf.Model("m", base_url=serve(forgetful(window, **script)).url)
        return await trace_of(model, tools=[step], agent={"harness": {"compaction": {}}})

    trace = await walk(2000)
    assert (trace.reward, trace.last_reply) == (4, "arrived")
    for trace in (await walk(500), await walk(2000, summary="")):
        assert (trace.stop_condition, trace.is_truncated, trace.reward) == ("compaction_failed", True, 2)


async def test_a_judge_reads_what_came_before_a_compaction(serve):
    judge = vf.Model.from_function(lambda messages: f"GRADE: {'I' if 'secret 1' in messages[-1].text else 'C'}")
    agent, rewards = {"harness": {"compaction": {"summarize_at_tokens": 550}}}, [vf.Judge(judge, "{transcript}")]
    model = vf.Model("m", base_url=serve(forgetful()).url)
    trace = await trace_of(model, agent=agent, rewards=rewards, system_prompt="Walk.")
    assert (trace.reward, len(trace.branches)) == (0, 2)


async def test_a_summary_is_never_the_reply_and_the_users_words_outlive_it():
    model = vf.Model.from_function(lambda messages: "notes" if "be cleared" in messages[-1].text else "x" * 400)
    agent = vf.Agent(model, harness={"compaction": {"summarize_at_tokens": 50}})
    async with agent.interaction("first") as chat:
        await chat.turn()
        assert len((await chat.turn("second")).messages) == 1
    assert [message.text[-6:] for message in chat.trace.messages] == ["first", "\nnotes", "second", "xxxxxx"]
    assert [message.text[0] for message in chat.trace.assistant_messages] == ["x", "x"]
