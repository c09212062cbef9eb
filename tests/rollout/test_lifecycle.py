import asyncio
import math
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import completion, in_turn, refusal, sums, tool_call
from tests.support import Policy, calls_tools, correct, says, soon
from vfnb.rollout.config import stage_seconds


def ping():
    return "pong"


def one(kind, **fields):
    return [kind(vf.TaskData(prompt="1", **fields))]


async def test_hooks_run_around_the_agent_with_arguments_by_name():
    class Hooked(vf.Task):
        def setup(self, state, prompt):
            state.steps = [f"setup {prompt}"]

        async def finalize(self, trace, runtime):
            trace.state.steps.append(f"finalize {trace.last_reply}")

    run = await vf.Env(one(Hooked), rewards=[lambda state: state.steps == ["setup 1", "finalize r"]]).run(says("r"))
    timing = run[0].traces[0].timing
    assert run[0].reward == 1
    assert 0 < timing.setup.end <= timing.agent.start <= timing.finalize.start <= timing.scoring.start


async def test_a_failed_setup_calls_no_model():
    class Broken(vf.Task):
        def setup(self):
            raise OSError("no fixture")

    policy = Policy()
    with pytest.warns(vf.VfnbWarning, match="No episode finished"):
        [row] = (await vf.Env(one(Broken)).run(policy.model)).episodes.itertuples()
    assert (row.status, row.stop_condition, policy.prompts) == ("failed", "task_error", [])
    assert row.error == "TaskError: Broken.setup: OSError: no fixture"


async def test_a_failed_finalize_is_unscored_and_a_resume_redoes_it_from_the_same_state():
    class Fragile(vf.Task):
        def setup(self, state):
            state.count = 0

        def finalize(self, state):
            state.count += 1
            Path("needed").read_text()

    env, policy = vf.Env(one(Fragile), rewards=[lambda state: state.count]), Policy()
    assert (await env.run(policy.model, name="a"))[0].status == "unscored"
    Path("needed").touch()
    run = await env.run(policy.model, name="a", resume=True)
    assert (run[0].reward, len(policy.prompts), len(run.errors)) == (1, 1, 0)


@pytest.mark.parametrize(
    ("own", "given", "sent"),
    [
        ({}, "env", ["env", "q"]),
        ({"system_prompt": "own"}, None, ["own", "q"]),
        ({"system_prompt": "own"}, "env", ["env", "q"]),
        ({"system_prompt": "own"}, "", ["q"]),
        ({"prompt": [{"role": "system", "content": "own"}, {"role": "user", "content": "q"}]}, "env", ["env", "q"]),
    ],
)
async def test_the_envs_system_prompt_replaces_the_tasks(own, given, sent):
    run = await vf.Env([{"prompt": "q", **own}], system_prompt=given).run(says("r"))
    assert list(run.messages.content) == [*sent, "r"]


@pytest.mark.parametrize(
    ("limit", "turns"),
    [
        ({"max_turns": 3}, 3),
        ({"max_input_tokens": 25}, 3),
        ({"max_output_tokens": 10}, 2),
        ({"max_total_tokens": 46}, 4),
        ({"max_turn_tokens": 5}, 1),
    ],
)
async def test_each_limit_has_its_stop_condition_and_what_there_is_gets_scored(serve, limit, turns):
    def loop(body):
        return tool_call(
            "ping", "{}", usage={"prompt_tokens": 10 + 15 * (len(body["messages"]) // 2), "completion_tokens": 5}
        )

    endpoint = serve(loop)
    env = vf.Env(["q"], tools=[ping], rewards=[lambda trace: trace.num_turns], agent=limit)
    [row] = (await env.run(vf.Model("m", base_url=endpoint.url))).episodes.itertuples()
    assert (row.stop_condition, row.truncated, row.reward, len(endpoint.bodies)) == (*limit, True, turns, turns)
    assert endpoint.bodies[0].get("max_tokens") == limit.get("max_turn_tokens")


async def test_a_token_limit_that_cannot_be_applied_warns():
    with pytest.warns(vf.VfnbWarning, match="token limits cannot be applied"):
        await vf.Env(["q"], agent={"max_total_tokens": 5}).run(says(""))


async def test_a_tool_can_end_the_attempt():
    def submit(trace):
        trace.stop("submitted")

    run = await vf.Env(["q"], tools=[submit], rewards=[lambda: 1]).run(calls_tools(("submit", {}), ("submit", {})))
    assert run.episodes[["stop_condition", "turns", "truncated", "reward"]].values.tolist() == [
        ["submitted", 1, False, 1]
    ]


class Slow(vf.Task):
    stage = None

    async def pause(self, stage):
        await asyncio.sleep(0.3 if stage == self.stage else 0)

    async def setup(self):
        await self.pause("setup")

    async def finalize(self):
        await self.pause("finalize")

    @vf.reward
    async def score(self):
        await self.pause("scoring")
        return 1


@pytest.mark.filterwarnings("ignore:No episode finished")
@pytest.mark.parametrize(
    ("stage", "status"), [("setup", "failed"), ("agent", "failed"), ("finalize", "unscored"), ("scoring", "unscored")]
)
@pytest.mark.parametrize(("of_task", "of_agent", "expires"), [(0.03, None, True), (9, 0.03, True), (0.03, 0, False)])
async def test_a_stage_takes_the_agents_timeout_else_the_tasks(stage, status, of_task, of_agent, expires):
    [task] = one(Slow, timeout={stage: of_task})
    task.stage = stage

    async def model(messages):
        await task.pause("agent")
        return ""

    agent = {"timeout": {"rollout" if stage == "agent" else stage: of_agent}}
    [episode] = await vf.Env([task], agent=agent).run(vf.Model.from_function(model))
    assert (episode.status, episode.traces[0].is_timeout) == ((status, True) if expires else ("scored", False))
    assert ("timed out after 0.03 s" in str(episode.last_error)) == expires


def test_the_agent_has_four_hours_by_default():
    timeouts, data = vf.AgentConfig().timeout, vf.TaskData()
    assert [stage_seconds(timeouts, stage, data) for stage in ("setup", "agent", "scoring")] == [None, 14_400, None]


@pytest.fixture
def time_is_up(monkeypatch):
    """Makes a timeout of 777 s expire now, so that no test has to beat a short one."""
    deadlines, timeout = {}, asyncio.timeout

    def noted(seconds):
        deadlines[seconds] = timeout(seconds)
        return deadlines[seconds]

    monkeypatch.setattr(asyncio, "timeout", noted)
    return lambda: deadlines[777].reschedule(0)


async def test_an_agent_that_runs_out_of_time_after_speaking_is_scored_as_truncated(time_is_up):
    async def wait():
        time_is_up()
        await asyncio.sleep(600)

    env = vf.Env(["q"], tools=[wait], rewards=[lambda: 0.5], agent={"timeout": {"rollout": 777}})
    [row] = (await env.run(calls_tools(("wait", {})))).episodes.itertuples()
    assert (row.stop_condition, row.truncated, row.reward) == ("agent_timeout", True, 0.5)


@pytest.mark.filterwarnings("ignore:No episode finished")
async def test_running_out_of_time_in_an_outage_is_failed_not_a_low_score(serve, time_is_up):
    traces = []

    def ping(trace):
        traces.append(trace)

    endpoint = serve(in_turn(tool_call("ping", "{}"), lambda: refusal(429, "wait", {"Retry-After": "60"})))
    env = vf.Env(["q"], tools=[ping], rewards=[lambda: 0], agent={"timeout": {"rollout": 777}})
    running = asyncio.create_task(env.run(vf.Model("m", base_url=endpoint.url)))
    await soon(lambda: traces and traces[0].calls[-1].error)
    time_is_up()
    [row] = (await running).episodes.itertuples()
    assert (row.status, row.stop_condition, row.turns) == ("failed", "agent_timeout", 1)


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize("level", ["agent", "episode"])
async def test_a_retry_starts_afresh_and_keeps_earlier_errors_and_usage(serve, level):
    endpoint = serve(in_turn(tool_call("ping", "{}"), lambda: refusal(400, "one"), lambda: refusal(400, "two"), "1"))
    env = vf.Env(sums(1), tools=[ping], rewards=[correct], agent={"retries": 2} if level == "agent" else None)
    run = await env.run(vf.Model("m", base_url=endpoint.url), retries=2 if level == "episode" else None)
    assert (run[0].reward, len(run[0].traces), run.episodes.error.isna().all()) == (1, 1, True)
    assert [(error.message[-4:], error.retried) for error in run.errors.itertuples()] == [
        ("one.", True),
        ("two.", True),
    ]
    assert (list(run.messages.role), run[0].usage.completion_tokens) == (["user", "assistant"], 10)


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.filterwarnings("ignore:No episode finished")
@pytest.mark.parametrize("level", ["call", "agent", "episode"])
@pytest.mark.parametrize(
    ("rules", "requests"),
    [
        ([{"status_code": "4xx", "max_retries": 3}], 4),
        ([{"type": "ProviderError", "status_code": [400], "message": "fl.ky", "max_retries": 2}], 3),
        ([{"type": "TaskError", "max_retries": 3}, {"message": "other", "max_retries": 3}], 1),
        ([{"status_code": 400, "max_retries": 1}, {"max_retries": 5}], 2),
    ],
)
async def test_the_first_matching_rule_decides(serve, level, rules, requests):
    endpoint, retries = serve(lambda body: refusal(400, "flaky")), {level: {"rules": rules}}
    model = vf.Model("m", base_url=endpoint.url, retries=retries.get("call"))
    run = await vf.Env(["q"], agent={"retries": retries.get("agent", 0)}).run(model, retries=retries.get("episode"))
    assert (run[0].status, len(endpoint.bodies)) == ("failed", requests)


@pytest.mark.usefixtures("brief_back_off")
async def test_a_retry_after_failed_scoring_keeps_the_transcript():
    verdicts, policy = iter([None, 1]), Policy()
    run = await vf.Env(sums(1), rewards=[lambda: next(verdicts)], agent={"retries": 1}).run(policy.model)
    assert (run[0].reward, len(policy.prompts), list(run.errors.retried)) == (1, 1, [True])


@pytest.mark.parametrize(
    "wording",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens",
        "the request exceeds the available context size, try increasing it",
        "prompt is too long: 210000 tokens > 200000 maximum",
        "Your input exceeds the context window of this model.",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
    ],
)
async def test_a_context_overflow_on_turn_three_is_truncated_not_retried(serve, wording):
    call = tool_call("ping", "{}")
    endpoint = serve(in_turn(call, call, lambda: refusal(400, wording)))
    env = vf.Env(["q"], tools=[ping], rewards=[lambda trace: trace.num_turns], agent={"retries": 3})
    [row] = (await env.run(vf.Model("m", base_url=endpoint.url))).episodes.itertuples()
    assert (row.reward, row.truncated, row.stop_condition, len(endpoint.bodies)) == (2, True, "context_length", 3)


async def test_a_prompt_that_never_fitted_is_failed_not_zero(serve):
    endpoint = serve(in_turn(lambda: refusal(400, "maximum context length is 8 tokens"), "2"))
    run = await vf.Env(sums(2), rewards=[correct]).run(vf.Model("m", base_url=endpoint.url), concurrency=1)
    assert (run[0].status, math.isnan(run[0].reward), run.summary().mean) == ("failed", True, 1)


@pytest.mark.parametrize(("reasoning", "ending"), [(None, ("context_length", 1)), ("Hm.", ("agent_completed", 2))])
async def test_falling_prompt_tokens_are_a_full_context_unless_reasoning_explains_them(serve, reasoning, ending):
    endpoint = serve(
        in_turn(
            tool_call("ping", "{}", reasoning_content=reasoning),
            completion("", usage={"prompt_tokens": 9, "completion_tokens": 1}),
        )
    )
    with pytest.warns(vf.VfnbWarning, match="cutting the prompt"):
        run = await vf.Env(["q"], tools=[ping]).run(vf.Model("m", base_url=endpoint.url))
    assert (run.episodes.stop_condition[0], run[0].num_turns) == ending
    assert "cutting the prompt" in vf.open_run(run.path)._repr_html_()


@pytest.mark.usefixtures("brief_back_off")
async def test_what_scoring_an_abandoned_attempt_cost_is_still_counted():
    faults = [OSError("once")]

    def judged(trace):
        trace.extra_usage.append(vf.Usage(prompt_tokens=7, completion_tokens=2))
        return 1

    async def flow(task, agents):
        await agents.solver.run(task)
        if faults:
            raise faults.pop()

    [episode] = await vf.Env(["q"], rewards=[judged], flow=flow).run(says(""), retries=1)
    assert (episode.reward, episode.usage.input_tokens, episode.usage.output_tokens) == (1, 14, 4)
