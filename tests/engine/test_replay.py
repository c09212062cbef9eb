import datetime
import itertools

import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, calls_tools, correct, files_in, says


def length(reply):
    return len(reply)


async def test_a_replay_is_a_new_run_and_the_source_stays_untouched(tmp_path):
    env, policy = vf.Env(sums(10), rewards=[correct], metrics=[length]), Policy()
    run = await env.run(policy.model, output_dir="elsewhere")
    before = files_in(run.path)
    replayed = await env.replay(str(run.path), rewards=[vf.reward(length, weight=2)])
    assert list(replayed.episodes.reward) == [2] * 9 + [4]
    assert [column for column in replayed.episodes if "_length" in column or "correct" in column] == [
        "reward_length",
        "metric_length",
    ]
    assert list(replayed.episodes.episode_id) == list(run.episodes.episode_id)
    assert (files_in(run.path), len(policy.prompts), env.last_run) == (before, 10, replayed)
    assert replayed.path.parent == run.path.parent != replayed.path


async def test_only_unscored_leaves_scored_episodes_alone_and_marks_older_scores():
    asked = []

    def mended(answer):
        asked.append(answer)
        return 5

    run = await vf.Env(sums(3), rewards={"score": lambda answer: 1 / (answer != "2")}).run(says(""))
    with pytest.warns(vf.VfnbWarning, match="2 traces: old scores carried over"):
        replayed = await vf.Env(sums(3), rewards={"score": mended}).replay(run, only="unscored")
    assert asked == ["2"]
    assert replayed.rewards[["score", "carried_over"]].values.tolist() == [[1, True], [5, False], [1, True]]


async def test_failed_episodes_are_copied_as_they_are():
    env = vf.Env(sums(2), rewards=[correct])
    run = await env.run(Policy({"What is 0 + 1?": "1"}.__getitem__).model)
    assert list((await env.replay(run, rewards=[length])).episodes.status) == ["scored", "failed"]


class Pantry(vf.State):
    seen: set[str] = set()  # noqa: RUF012
    day: datetime.date = datetime.date(2020, 1, 1)
    handle: object = None


def look(item: str, state: Pantry):
    state.seen.add(item)
    state.day += datetime.timedelta(1)
    state.handle = object()
    state.notes = {"plain": [1]}
    state.pair = (1, 2)


class PantryTask(vf.Task[vf.TaskData, Pantry]):
    @vf.reward
    def typed(self, state):
        state.notes["plain"].append(2)
        return state.seen == {"rice"} and state.day.day == 2 and state["notes"] == {"plain": [1, 2]}

    @vf.reward(weight=2)
    def live(self, state):
        try:
            return state.handle is not None
        except Exception:
            return 0

    @vf.reward(weight=4)
    def changed_by_json(self, trace):
        return trace.state.get("pair") == (1, 2)


async def test_saved_state_is_read_again_and_what_cannot_run_offline_is_carried_over():
    env = vf.Env([PantryTask(vf.TaskData(prompt="q"))], tools=[look])
    run = await env.run(calls_tools(("look", {"item": "rice"})))
    with pytest.warns(vf.VfnbWarning, match="carried over"):
        replayed = await env.replay(run)
    assert replayed.rewards[["name", "score", "carried_over"]].values.tolist() == [
        ["changed_by_json", 1, True],
        ["live", 1, True],
        ["typed", 1, False],
    ]
    assert replayed.summary().mean == run.summary().mean == 7
    new = await env.replay(run, rewards=[lambda state: state.handle is None])
    assert new[0].status == "unscored"
    assert "state.handle, which was not saved" in new.episodes.error[0]


async def test_a_reward_that_needs_the_agents_sandbox_is_carried_over():
    class Boxed(vf.Task):
        async def setup(self, runtime):
            await runtime.write("score", b"0.5")

        @vf.reward
        async def tests(self, runtime):
            return float(await runtime.read("score"))

    env = vf.Env([Boxed(vf.TaskData(prompt="q"))], agent={"runtime": {"type": "subprocess"}})
    run = await env.run(says(""))
    with pytest.warns(vf.VfnbWarning, match="carried over"):
        replayed = await env.replay(run)
    assert replayed.rewards[["score", "carried_over"]].values.tolist() == [[0.5, True]]


async def test_what_a_hook_recorded_is_carried_over_unless_the_rewards_are_replaced():
    class Hooked(vf.Task):
        def finalize(self, trace):
            trace.record_reward("bonus", 3)

    env = vf.Env([Hooked(vf.TaskData(prompt="q"))], rewards=[length])
    run = await env.run(says("ab"))
    with pytest.warns(vf.VfnbWarning, match="bonus"):
        assert (await env.replay(run)).summary().mean == 5
    assert (await env.replay(run, rewards=[length])).summary().mean == 2


async def test_a_dropped_episode_is_judged_afresh():
    run = await vf.Env(sums(1), rewards=[lambda trace: trace.drop("ambiguous")]).run(says("1"))
    replayed = await vf.Env(sums(1), rewards=[correct]).replay(run)
    assert (run[0].status, replayed[0].status) == ("dropped", "scored")


async def test_fields_that_json_would_change_come_from_the_env():
    env = vf.Env([{"prompt": "q", "pair": (1, 2), "table": {1: "a"}, "hint": None}])
    run = await env.run(says(""))
    replayed = await env.replay(run, rewards=[lambda pair, table, hint: pair == (1, 2) and 1 in table and hint is None])
    assert replayed.summary().mean == 1


async def test_an_env_with_other_tasks_scores_against_the_saved_ones():
    run = await vf.Env(sums(3)).run(Policy().model)
    endless = vf.Taskset.from_rows((f"task {number}" for number in itertools.count()), infinite=True)
    assert (await vf.Env(endless, rewards=[correct]).replay(run)).summary().mean == 1
    with pytest.warns(vf.VfnbWarning, match="other fields for 1 saved task"):
        await vf.Env([{"prompt": "What is 0 + 1?", "answer": "edited"}], rewards=[correct]).replay(run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewards": [correct], "only": "unscored"}, "cannot be combined"),
        ({"only": "failed"}, "only must be"),
        ({"name": "a"}, "leaves its source untouched"),
        ({"name": "b"}, "already has 1 episode"),
        ({"rewards": [lambda anser: 1]}, "Did you mean 'answer'"),
        ({"run_or_path": "runs/aa"}, "no run at.*list_runs"),
        ({"run_or_path": 3}, "Expected a Run"),
    ],
)
async def test_bad_arguments_change_nothing(arguments, message):
    env = vf.Env(sums(1))
    for name in "ab":
        await env.run(says(""), name=name)
    before = files_in("runs")
    with pytest.raises(vf.ConfigError, match=message):
        await env.replay(**{"run_or_path": "runs/a", **arguments})
    assert files_in("runs") == before
