import asyncio
import math
import random
import re

import pytest

import vfnb as vf
from tests.endpoint import completion, refusal
from tests.support import Policy, cell, correct, read_with_verifiers, resume, says, soon

ROWS = [{"prompt": f"{a} + 1", "answer": str(a + 1)} for a in range(3)]


def in_turn(*replies, name="scripted"):
    waiting = list(replies)

    async def reply(messages):
        return waiting.pop(0)

    return vf.Model.from_function(reply, name=name)


def never():
    return vf.Model.from_function(lambda messages: pytest.fail("the model was called"), name="policy")


class Duel(vf.Flow):
    left = vf.Role()
    right = vf.Role(model=says("wrong"))
    bonus = 0.5

    async def run(self, task, agents):
        await asyncio.gather(agents.left.run(task), agents.right.run(task))

    def finalize(self, task, episode):
        top = max(trace.reward for trace in episode.traces)
        for trace in episode.traces:
            trace.record_reward("won", trace.reward == top, weight=self.bonus)


def by_role(run):
    return run.rewards.groupby("agent").value.sum().div(len(run)).to_dict()


async def test_each_role_has_its_own_model_sampling_prompt_tools_and_limits(serve):
    first, second = serve(lambda body: completion("a")), serve(lambda body: completion("b"))

    def look(word: str):
        return word

    class Pair(vf.Flow):
        solver = vf.Role(sampling={"top_p": 0.5})
        critic = vf.Role(
            model=vf.Model("critic", base_url=second.url, sampling={"seed": 1}),
            system_prompt="Be harsh.",
            tools=[],
            max_turn_tokens=7,
            trainable=False,
        )

        async def run(self, task, agents):
            await agents.solver.run(task)
            await agents.critic.run(task)

    env = vf.Env(ROWS[:1], rewards=[lambda reply: reply == "a"], tools=[look], system_prompt="Be kind.", flow=Pair)
    run = await env.run(vf.Model("policy", base_url=first.url), sampling={"temperature": 0.3})
    [solver], [critic] = first.bodies, second.bodies
    assert (solver["temperature"], solver["top_p"], solver["messages"][0]["content"]) == (0.3, 0.5, "Be kind.")
    assert [tool["function"]["name"] for tool in solver["tools"]] == ["look"]
    assert (critic["model"], critic["seed"], critic["messages"][0]["content"]) == ("critic", 1, "Be harsh.")
    assert not {"temperature", "tools"} & critic.keys()
    assert 7 in (critic.get("max_tokens"), critic.get("max_completion_tokens"))
    assert (run[0].reward, run.summary(agent="critic").mean) == (1, 0)


async def test_finalize_rewards_across_agents_and_the_headline_picks_the_episodes_reward():
    run = await vf.Env(ROWS, rewards=[correct], flow=Duel()).run(Policy().model)
    assert (by_role(run), run.summary().mean) == ({"left": 1.5, "right": 0}, 0.75)
    led = await vf.Env(ROWS, rewards=[correct], flow=Duel(headline="left")).run(Policy().model)
    assert led.summary().mean == 1.5


async def test_a_plain_function_is_a_flow_and_only_the_envs_task_gets_the_envs_signals_and_tools():
    def look(word: str):
        return word

    async def flow(task, agents):
        agents.helper.trainable = False
        hint = await agents.helper.run("5 + 5")
        await agents.solver.run(task.with_data(prompt=f"{task.prompt} + 0 * ({hint.last_reply[1]})"))

    env = vf.Env(ROWS, rewards=[correct], tools=[look], system_prompt="Add.", flow=flow)
    run = await env.run(Policy().model)
    helper, solver = run[1].traces
    assert (helper.rewards, helper.tools, helper.messages[0].role) == ({}, [], "user")
    assert (solver.messages[1].text, solver.reward, len(solver.tools)) == ("1 + 1 + 0 * (0)", 1, 1)
    assert run.summary().mean == 1
    replayed = await env.replay(run, rewards=[lambda prompt, answer: len(prompt) + int(answer)])
    assert list(replayed.episodes.reward) == [16, 17, 18]


async def test_hooks_run_in_order_and_stop_runs_after_a_failure():
    events = []

    class Noted(vf.Flow):
        def start(self):
            events.append("start")

        async def setup(self, agents):
            events.append("setup")

        async def run(self, task, agents):
            await agents.a.run(task)
            if task.idx == 1:
                raise KeyError("move")

        async def finalize(self, task, episode):
            events.append("finalize")

        async def stop(self):
            events.append("stop")

    run = await vf.Env(ROWS[:2], rewards=[correct], flow=Noted()).run(Policy().model, concurrency=1)
    assert events == ["start", "setup", "finalize", "setup", "stop"]
    assert (run[1].status, run[1].traces[0].last_reply) == ("failed", "2")
    assert run.episodes.error[1] == "EnvError: Noted: KeyError: 'move'"


async def test_a_failure_in_one_role_leaves_the_others_traces_on_the_record(serve):
    broken = vf.Model("m", base_url=serve(lambda body: refusal(400, "no")).url)
    with pytest.warns(vf.VfnbWarning, match="No episode finished"):
        run = await vf.Env(ROWS, rewards=[correct], flow=Duel(right=broken)).run(Policy().model)
    left, right = vf.open_run(run.path)[0].traces
    assert (left.status, left.last_reply, right.status, right.last_error.status_code) == ("scored", "1", "failed", 400)
    assert (run.summary().failed, math.isnan(run.summary().mean)) == (3, True)


async def test_a_role_with_a_dead_endpoint_stops_the_run(serve):
    locked = vf.Model("m", base_url=serve(lambda body: refusal(401, "bad key")).url)
    with pytest.raises(vf.EndpointError, match="401"):
        await vf.Env(ROWS * 50, rewards=[correct], flow=Duel(right=locked)).run(Policy().model, concurrency=2)


async def test_agents_that_a_failed_flow_left_at_work_are_stopped():
    waiting = asyncio.Event()

    async def hang(messages):
        waiting.set()
        await asyncio.Event().wait()

    async def fail():
        await waiting.wait()
        raise ValueError("oops")

    async def flow(task, agents):
        await asyncio.gather(agents.a.run(task), fail())

    with pytest.warns(vf.VfnbWarning, match="oops"):
        run = await vf.Env(ROWS[:1], rewards=[correct], flow=flow).run(vf.Model.from_function(hang))
    assert [(trace.status, trace.is_completed) for trace in run[0].traces] == [("failed", True)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "ran no agent"),
        ("await agents.lefft.run(task)", "no role 'lefft'. Did you mean 'left'"),
        ("await agents.right.run(task)", "headline role, 'left', never ran"),
        ("await agents.left.run(task); return 0.5", "what it returns is not used"),
        ("(await agents.left.run(task)).record_reward('correct', 0)", "a reward's own score"),
        ("async with agents.left.interaction(task): pass", "no agent took a turn"),
        ("await agents.left.run(5)", "A task is a Task, a prompt"),
        ("await agents.left.interaction(task).turn('hi')", "begin with a bare turn"),
        ("await agents.left.interaction().turn()", "needs a message"),
    ],
)
async def test_a_mistake_in_a_flow_fails_the_episode_and_says_why(body, message):
    flow = cell(f"async def flow(task, agents):\n    {body}")["flow"]
    env = vf.Env(ROWS[:1], rewards=[correct], flow=vf.Flow.from_function(flow, headline="left", left={}, right={}))
    with pytest.warns(vf.VfnbWarning, match=re.escape(message)):
        assert (await env.run(says("1"))).summary().failed == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vf.Env(ROWS, flow=lambda task, agents: None), "async def flow"),
        (lambda: vf.Env(ROWS, flow=vf.Flow()), "needs `async def run"),
        (lambda: vf.Env(ROWS, flow=Duel(headline="middle")), "one of the roles"),
        (lambda: Duel(rigth={}), "Did you mean 'right'"),
        (lambda: Duel(right={"model": "gpt"}), r"Use vf.Model\('gpt'\)"),
        (lambda: Duel(right={"max_turn": 2}), "Did you mean 'max_turns'"),
        (lambda: vf.Env(ROWS, flow=type("F", (Duel,), {"r": vf.reward(correct)})), "goes on a Task"),
        (lambda: vf.Env(ROWS, flow=type("F", (Duel,), {"r": (vf.Role(),)})), "Remove the comma"),
        (lambda: vf.Env(ROWS, flow=type("F", (vf.SingleAgent,), {"finalise": correct})), "Did you mean 'finalize'"),
        (lambda: vf.BestOfN(0), "n must be a whole number"),
        (lambda: vf.RankedBestOfN("gpt"), "Model of its own"),
        (lambda: vf.SimulatedUser(persona="Be a person."), "needs {scenario}"),
    ],
)
def test_a_bad_flow_is_refused_in_the_cell_that_has_it(make, message):
    with pytest.raises(vf.ConfigError, match=message):
        make()


async def test_a_failed_finalize_leaves_every_trace_unscored_and_a_resume_mends_it_with_no_model_call():
    class Broken(Duel):
        def finalize(self, task, episode):
            episode.traces[0].record_reward("won", 1)
            raise KeyError("rank")

    Broken.__name__ = "Duel"
    run = await resume(vf.Env(ROWS, rewards=[correct], flow=Broken()), Policy().model)
    assert (run.summary().unscored, run.summary(agent="left").unscored) == (3, 3)
    assert "won" not in set(run.rewards.name)
    assert run.episodes.error[0] == "EnvError: Duel.finalize: KeyError: 'rank'"
    run = await resume(vf.Env(ROWS, rewards=[correct], flow=Duel()), never())
    assert (by_role(run), len(run.errors)) == ({"left": 1.5, "right": 0}, 0)


async def test_finalize_waits_for_a_missing_score_and_runs_again_when_it_or_a_reward_changes():
    def flaky(reply, answer):
        return reply == answer if reply != "wrong" else None

    def env(reward, **settings):
        return vf.Env(ROWS, rewards={"correct": reward}, flow=Duel(**settings))

    run = await resume(env(flaky), Policy().model)
    assert (run.summary().unscored, run.summary(agent="left").scored) == (3, 0)
    assert by_role(await resume(env(correct), never())) == {"left": 1.5, "right": 0}
    assert by_role(await resume(env(correct, bonus=2.0), never())) == {"left": 3, "right": 0}
    reversed_ = await resume(env(lambda reply: reply == "wrong", bonus=2.0), never())
    assert by_role(reversed_) == {"left": 0, "right": 3}


async def test_replay_runs_finalize_again_from_the_scores_before_it():
    class Halving(Duel):
        def finalize(self, task, episode):
            super().finalize(task, episode)
            for trace in episode.traces:
                trace.rewards["correct"].weight /= 2

    env = vf.Env(ROWS, rewards=[correct], flow=Halving())
    run = await env.run(Policy().model)
    assert by_role(await env.replay(await env.replay(run))) == by_role(run) == {"left": 1, "right": 0}
    flipped = await env.replay(run, rewards={"correct": lambda reply: reply == "wrong"})
    assert by_role(flipped) == {"left": 0, "right": 1}
    with pytest.warns(vf.VfnbWarning, match="had a finalize"):
        assert by_role(await vf.Env(ROWS, rewards=[correct]).replay(run)) == {"left": 1, "right": 0}


PROPOSER = """
class Sum(vf.TaskData):
    total: int

class Solve(vf.Task[Sum]):
    @vf.reward
    def right(self, reply):
        return WORTH * (reply == str(self.data.total))

async def flow(task, agents):
    agents.proposer.trainable = False
    number = int((await agents.proposer.run(task)).last_reply)
    await agents.solver.run(Solve(Sum(prompt=f"{number} + {number}", total=2 * number)))
"""


async def test_replay_scores_a_task_that_the_flow_made_or_says_that_it_cannot():
    notebook = cell(f"WORTH = 1\n{PROPOSER}")
    env = vf.Env(ROWS, flow=notebook["flow"])
    run = await env.run(Policy().model)
    notebook["WORTH"] = 5
    assert (run.summary().mean, (await env.replay(run)).summary().mean) == (1, 5)
    del notebook["Solve"]
    with pytest.warns(vf.VfnbWarning, match="not scored again|carried over"):
        assert (await env.replay(run)).rewards.carried_over.all()


async def test_a_corrected_answer_reaches_copies_of_the_task_and_stays():
    async def flow(task, agents):
        await agents.a.run(task.with_data(prompt=f"{task.prompt} + 0"))

    run = await vf.Env([{"prompt": "1 + 1", "answer": "3"}], rewards=[correct], flow=flow).run(Policy().model)
    env = vf.Env([{"prompt": "1 + 1", "answer": "2"}], rewards=[correct], flow=flow)
    mended = await env.replay(run, tasks="current")
    assert [item.summary().mean for item in (run, mended, await env.replay(mended))] == [0, 1, 1]


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (vf.BestOfN(3), "the flow's run, or something that it reads, changed"),
        (vf.BestOfN(2, agent={"max_turns": 2}), "limit max_turns of role agent: was not set, now 2"),
        (vf.BestOfN(2, agent=says("x")), "model of role agent"),
        (None, "flow: was"),
    ],
)
async def test_a_resume_refuses_a_changed_flow(flow, message):
    await resume(vf.Env(ROWS, rewards=[correct], flow=vf.BestOfN(2)), Policy().model)
    assert len(await resume(vf.Env(ROWS, rewards=[correct], flow=vf.BestOfN(2, threshold=0.5)), never())) == 3
    with pytest.raises(vf.ResumeError, match=message):
        await resume(vf.Env(ROWS, rewards=[correct], flow=flow), never())


async def test_what_start_assigns_is_no_setting_of_the_flow():
    class Served(vf.Flow):
        def start(self):
            self.port = random.random()

        async def run(self, task, agents):
            await agents.a.run(task.with_data(port=self.port))

    env = vf.Env(ROWS, rewards=[correct], flow=Served())
    await resume(env, Policy().model, n=1)
    assert len(await resume(env, Policy().model)) == 3


async def test_complete_decides_what_a_resume_keeps():
    class UntilRight(vf.SingleAgent):
        def complete(self, episode):
            return episode.reward == 1

    env, policy = vf.Env(ROWS, rewards=[correct], flow=UntilRight()), Policy(lambda prompt: "1")
    await resume(env, policy.model)
    await resume(env, policy.model)
    assert sorted(policy.prompts[3:]) == ["1 + 1", "2 + 1"]


async def test_an_episode_stopped_between_two_agents_is_owed_and_one_stopped_in_finalize_is_kept():
    paused = []

    class Slow(vf.Flow):
        async def run(self, task, agents):
            await agents.a.run(task)
            await pause(task.idx == 0)
            await agents.b.run(task)

        async def finalize(self, task, episode):
            await pause(task.idx == 1)

    async def pause(is_due):
        if is_due:
            paused.append(True)
            await asyncio.Event().wait()

    env = vf.Env(ROWS, rewards=[correct], flow=Slow())
    running = asyncio.ensure_future(resume(env, Policy().model))
    await soon(lambda: len(paused) == 2 and len(env.last_run) == 1)
    env.last_run.stop()
    assert (await running).episodes[["task_idx", "status"]].values.tolist() == [[1, "unscored"], [2, "scored"]]


async def test_a_flow_that_runs_out_of_time_fails_and_a_finalize_that_does_is_unscored():
    class Slow(vf.Flow):
        episode_timeout = finalize_timeout = 1

        async def run(self, task, agents):
            await agents.a.run(task)
            await asyncio.sleep(60 * task.idx)

        async def finalize(self, task, episode):
            await asyncio.sleep(60)

    run = await vf.Env(ROWS[:2], rewards=[correct], flow=Slow()).run(Policy().model)
    assert [(episode.status, episode.is_timeout) for episode in run] == [("unscored", True), ("failed", True)]


async def test_a_role_can_name_another_model_at_the_runs_endpoint(serve):
    endpoint = serve()
    await vf.Env(ROWS[:1], flow=vf.SingleAgent(agent={"model_name": "b"})).run(vf.Model("a", base_url=endpoint.url))
    assert endpoint.bodies[0]["model"] == "b"


async def test_max_concurrent_agents_holds_within_an_episode():
    working = peak = 0

    async def model(messages):
        nonlocal working, peak
        working += 1
        await asyncio.sleep(0.01)
        working, peak = working - 1, max(peak, working)
        return "1"

    await vf.Env(ROWS[:1], flow=vf.BestOfN(5, max_concurrent_agents=2)).run(vf.Model.from_function(model))
    assert peak == 2


async def test_best_of_n_marks_the_best_and_whether_any_passed():
    env = vf.Env(ROWS[:1], rewards=[correct], flow=vf.BestOfN(4))
    [episode] = await env.run(in_turn("1", "7", "1", "8"))
    assert [tuple(trace.metrics.values()) for trace in episode.traces] == [(1, 1), (0, 1), (1, 1), (0, 1)]
    assert episode.reward == 0.5
    [episode] = await env.run(says("no"))
    assert [trace.metrics for trace in episode.traces] == [{"best": 1, "pass_at_n": 0}] * 4


def ranks_by_length(messages):
    shown = re.findall(r"<untrusted-\w+>\n(.*?)\n</untrusted", messages[-1].text)
    sizes = sorted({len(text) for text in shown}, reverse=True)
    return f'{{"tiers": {[[i + 1 for i, text in enumerate(shown) if len(text) == size] for size in sizes]}}}'


async def test_a_judge_ranks_the_attempts_and_a_replay_can_change_the_judge():
    def env(judge):
        return vf.Env(ROWS[:1], rewards=[correct], flow=vf.RankedBestOfN(judge, 3, task_weight=0.25))

    ranked = env(vf.Model.from_function(ranks_by_length))
    run = await env(says("They are all fine.")).run(in_turn("1", "long", "2"))
    assert (run[0].status, "no verdict" in run.episodes.error[0]) == ("unscored", True)
    for only in ("unscored", "all"):
        run = await ranked.replay(run, only=only)
        assert [trace.reward for trace in run[0].traces] == [0.5, 1, 0.25]
        assert [trace.metrics["task_reward"] for trace in run[0].traces] == [1, 0, 0]
        assert len(run[0].traces[0].info["judge_calls"]) == 1


async def test_a_simulated_user_knows_the_scenario_and_the_assistant_does_not():
    user = in_turn("A table, please.", "For two.", "###DONE###", name="user")
    flow = vf.SimulatedUser(user={"model": user})
    env = vf.Env(
        ["You want a table for two."], rewards=[lambda reply, prompt: "two" in prompt and reply == "Booked."], flow=flow
    )
    run = await env.run(in_turn("For how many?", "Booked."))
    [person], [assistant] = run[0].by_agent["user"], run[0].by_agent["assistant"]
    assert "You want a table for two." in person.messages[0].text
    assert [item.text for item in assistant.messages] == ["A table, please.", "For how many?", "For two.", "Booked."]
    assert (run[0].reward, assistant.metrics, assistant.stop_condition) == (1, {"user_turns": 2}, "user_closed")
    assert (person.agent.trainable, (await env.replay(run)).summary().mean) == (False, 1)


async def test_a_simulated_user_runs_out_of_turns_or_leaves_at_once():
    def env(reply):
        return vf.Env(["x"], rewards=[lambda: 1], flow=vf.SimulatedUser(user={"model": says(reply)}))

    [episode] = await env("More.").run(says("Here."))
    assert [(trace.num_turns, trace.stop_condition) for trace in episode.traces] == [
        (8, "max_turns"),
        (8, "user_closed"),
    ]
    assert (await env("###DONE###").run(never())).summary().dropped == 1


async def test_verifiers_reads_multi_agent_runs_with_the_same_rewards():
    async def flow(task, agents):
        await agents.a.run("1 + 1")
        await agents.b.run(task.with_data(prompt="2 + 2"))

    shout = vf.intercept(lambda response: "1", name="shout")
    duel = await vf.Env(ROWS[:1], rewards=[correct], intercepts=[shout], flow=Duel()).run(says("no"))
    mixed = await vf.Env(ROWS[:1], rewards=[lambda: 0.25], flow=flow).run(Policy().model)
    read = read_with_verifiers(duel.path, mixed.path)
    assert [[trace["reward"] for trace in run] for run in read] == [[1.5, 1.5], [0, 0.25]]


@pytest.mark.slow
async def test_two_thousand_two_agent_episodes_at_concurrency_256_never_cross_or_stall():
    class Notes(vf.State):
        seen: list[int] = []  # noqa: RUF012

    class Notebook(vf.Toolset[vf.ToolsetConfig, Notes]):
        @vf.tool
        async def note(self, number: int):
            seen = self.state.seen
            await asyncio.sleep(jitter.random() / 500)
            self.state.seen = [*seen, number]
            return "noted"

    class Relay(vf.Flow):
        first, second = vf.Role(), vf.Role()
        max_concurrent_agents = 1

        async def run(self, task, agents):
            async with agents.first.interaction(task) as a, agents.second.interaction(task, hide_prompt=True) as b:
                said = await a.turn()
                for _ in range(2):
                    task.visits.append(task.number)
                    said = await a.turn((await b.turn(said.last_reply)).last_reply)
                b.trace.state.visits = task.visits

        def finalize(self, task, episode):
            for trace in episode.traces:
                trace.record_reward("agree", {item.last_reply for item in episode.traces} == {str(task.number)})

    async def model(messages):
        await asyncio.sleep(jitter.random() / 200)
        number = next(message.text for message in reversed(messages) if message.role == "user")
        if messages[-1].role == "tool":
            return number
        if number == "13" and len(messages) == 1 and not failed:
            failed.append(True)
            raise RuntimeError("down")
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="note", arguments={"number": int(number)})] * 2)

    def own(state, number, trace):
        turns = 3 if trace.agent.name == "first" else 2
        return state.seen == [number] * 2 * turns and state.get("visits", [number] * 2) == [number] * 2

    jitter, failed = random.Random(0), []
    rows = [{"prompt": str(number), "number": number, "visits": []} for number in range(1000)]
    env = vf.Env(rows, rewards=[own], tools=[Notebook], flow=Relay())
    run = await env.run(vf.Model.from_function(model), rollouts=2, concurrency=256)
    assert (run.summary().scored, run.summary().failed, set(run.episodes.reward.dropna())) == (1999, 1, {2})
    assert run.rewards.trace_id.nunique() >= 3998
