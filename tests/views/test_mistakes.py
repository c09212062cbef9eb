"""What a newcomer is told after a likely mistake."""

import asyncio
import copy
import inspect
import pickle

import pytest

import vfnb as vf
from tests.kernel import Kernel
from tests.shared import shared_file
from tests.support import says, scripted

MODEL = says("4")


@pytest.fixture
def env():
    return vf.Env([{"prompt": "2 + 2?", "answer": "4"}], rewards=[vf.graders.number])


@pytest.mark.parametrize("method", ["run", "debug", "replay", "validate", "audit"])
def test_a_forgotten_await_is_named(env, method):
    forgotten = getattr(env, method)(*[MODEL] * (method in ("run", "debug", "replay")))
    with pytest.raises(vf.ConfigError, match="`await` missing"):
        vf.compare(forgotten, forgotten)
    forgotten.close()


def test_a_method_is_a_plain_coroutine_function(env):
    work = env.run(MODEL, progress=False)
    assert (inspect.iscoroutinefunction(env.run), inspect.iscoroutine(work)) == (True, True)
    assert ("rollouts" in inspect.signature(env.run).parameters, env.run.__doc__) == (True, vf.Env.run.__doc__)
    assert asyncio.run(work).summary().mean == 1

    async def in_tasks():
        cancelled = asyncio.create_task(env.run(MODEL, progress=False))
        assert "Env.run" in repr(cancelled)
        cancelled.cancel()
        return await asyncio.gather(cancelled, env.run(MODEL, progress=False), return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(in_tasks())] == [asyncio.CancelledError, vf.Run]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda env: env.run(MODEL, temperature=0), "Pass sampling={'temperature': ...}."),
        (lambda env: env.start(MODEL, system_prompt="Hi"), "set env.system_prompt first."),
        (lambda env: env.run(MODEL, max_turns=2), "agent={'max_turns': ...}."),
        (lambda env: env.run(MODEL, num_examples=2), "Did you mean 'n'?"),
        (
            lambda env: env.audit(model=MODEL),
            "It takes: n, probes, reference, attacker, budget, concurrency, name, output_dir, resume, progress.",
        ),
        (lambda env: vf.Env(["a"], max_turns=2), "agent={'max_turns': ...}."),
        (lambda env: vf.Env(["a"], reward=[]), "Did you mean 'rewards'?"),
        (lambda env: vf.Run("runs/a"), "vf.open_run(path)."),
    ],
)
def test_a_misplaced_argument_is_told_its_place(env, mistake, advice):
    with pytest.raises(TypeError) as raised:
        vf.wait(mistake(env))
    assert str(raised.value).endswith(advice)


def test_a_tools_arguments_are_told_their_place(env):
    game = env.play(0)
    with pytest.raises(TypeError, match=r"call\(tool, {'item': ...}\)"):
        vf.wait(game.call("lookup", item="jam"))
    game.close()


def test_a_missing_attribute_points_to_the_right_one(env):
    run = scripted([[1]])
    for owner, name, advice in [
        (run, "replay", r"vf.Env\(run\).replay"),
        (run, "to_csv", "run.export"),
        (run, "episode", "Did you mean 'episodes'"),
        (env, "explore", "env.tasks.explore"),
    ]:
        with pytest.raises(AttributeError, match=advice):
            getattr(owner, name)
    assert copy.copy(run).name == run.name
    assert pickle.loads(pickle.dumps(env)).name == env.name


def test_a_setting_that_nothing_would_read_is_refused(env):
    with pytest.raises(AttributeError, match=r"env.agent = {'max_turns'"):
        env.max_turns = 1
    env.notes = "An attribute of the user's own."


def test_a_query_with_one_equals_sign_does_not_select_everything():
    with pytest.raises(vf.ConfigError, match="write == and not ="):
        scripted([[1, 0]]).filter("reward = 1")


def test_fields_can_be_named_as_in_the_file():
    run = scripted([[1], [0]], fields=[{"World Region": region, "Class": region} for region in ("Asia", "Europe")])
    for column in ("World Region", "Class"):
        assert run.summary(by=column)["mean"].to_dict() == {"Asia": 1, "Europe": 0}
    for query, advice in [("Status == 'scored'", "Did you mean 'status'"), ("world_region == Asia", "'Asia'.*quotes")]:
        with pytest.raises(vf.ConfigError, match=advice):
            run.filter(query)
    with pytest.raises(vf.ConfigError, match="one task field"):
        run.summary(by=["World Region", "Class"])


async def test_a_comparison_shows_what_differs_between_the_runs(env):
    plain = await env.run(MODEL, progress=False)
    env.system_prompt = "Be <b>brief</b>."
    card = vf.compare(plain, await env.run(MODEL, sampling={"temperature": 0}, progress=False))._repr_html_()
    assert all(text in card for text in ("Be &lt;b&gt;brief", "(not set)", "temperature=0"))
    assert ("model: " in card, "rewards: " in card) == (False, False)
    halved = await env.replay(plain, rewards=[vf.reward(vf.graders.exact, weight=0.5)], progress=False)
    assert "exact × 0.5" in vf.compare(plain, halved)._repr_html_()
    with pytest.warns(vf.VfnbWarning, match="share no task"):
        assert "nothing paired" in vf.compare(plain, scripted([[1]]))._repr_html_()


def test_a_saved_runs_card_counts_failed_calls_as_the_live_one_does():
    assert "<b>1</b> <span>failed calls" in scripted([[1, "fail"]])._repr_html_()


async def test_a_run_gives_an_env_its_tasks():
    run = scripted([[1, 0], [0, 0]], fields=[{"level": 1, "state": "a"}, {"level": 2, "state": None}])
    env = vf.Env(run, rewards=[lambda level: level])
    assert list(env.tasks.to_frame().task_key) == list(run.tasks.task_key)
    assert list((await env.replay(run, progress=False)).episodes.reward) == [1, 1, 2, 2]
    assert [len(vf.Env(part).tasks) for part in (run.filter("level == 2"), await vf.Env(["a", "a"]).run(MODEL))] == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    "name", ["0.1.14-single-turn", "0.3.1.dev33-single-turn", "0.4.1.dev86-single-turn", "0.4.1.dev86-errors"]
)
async def test_a_run_of_verifiers_is_replayed_without_its_package(name):
    run = vf.open_run(shared_file(f"verifiers/runs/{name}"))
    # verifiers saves `note` only where it is not None.
    reward = (lambda note: note is None) if "note" in run.tasks else (lambda reply: len(reply))
    replayed = await vf.Env(run).replay(run, rewards=[reward], tasks="current", progress=False)
    assert list(replayed.episodes.task_key) == list(run.episodes.task_key)
    assert (replayed.summary().unscored, replayed.summary().failed) == (0, run.summary().failed)


@pytest.mark.slow
def test_a_cell_shows_its_run_once_and_its_plot_without_a_repr(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    kernel = Kernel(tmp_path)
    try:
        kernel.run("import vfnb as vf; env = vf.Env(['a'], rewards=[lambda: 1]); model = vf.Model.from_function(str)")
        for source, is_kept in [("await env.run(model)", False), ("run = await env.run(model)", True)]:
            last = kernel.run(source).of_type("update_display_data")[-1]
            assert ("mean reward" in last["data"]["text/html"]) is is_kept
        for source in ("(ax := run.plot())", "ax"):
            output = kernel.run(source)
            [picture] = output.of_type("display_data")
            assert (output.of_type("execute_result"), "image/png" in picture["data"]) == ([], True)
            assert 'class="vf-plot"' in picture["data"]["text/html"]
        dark = kernel.run("import matplotlib.style; matplotlib.style.use('dark_background'); run.plot()")
        assert "text/html" not in dark.of_type("display_data")[0]["data"]
    finally:
        kernel.close()
