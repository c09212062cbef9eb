import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.endpoint import question_in, refusal, solve
from tests.kernel import Kernel
from tests.support import Policy, files_in
from vfnb.records.episode import slot_of
from vfnb.tasks.selection import SelectConfig
from vfnb.tasks.taskset import select_table, steps_of

SAVED = "runs/a/configs/resolved/eval.json"


@pytest.fixture
def env(adds):
    return vf.load("adds.py", size=30)


@pytest.fixture
def start(endpoint):
    """Makes the run from Python."""

    def run(env, model=None, **options):
        model = model or vf.Model("m", base_url=endpoint.url, sampling={"temperature": 0.3})
        return vf.wait(env.run(model, name="a", progress=False, **options))

    return run


def cut_to(rows):
    file = Path("runs/a/traces.jsonl")
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:rows]))


@pytest.mark.parametrize(
    ("select", "options", "command"),
    [
        (lambda tasks: tasks, {"n": 5, "rollouts": 2}, "--resume runs/a"),
        (lambda tasks: tasks.shuffle(1).take(20), {"n": 7}, f"@ {SAVED} --resume"),
        (lambda tasks: tasks.take(12).shuffle(2)[3:9].exclude(ids="t4"), {"rollouts": 2}, "--run.name a --resume"),
        (lambda tasks: tasks.include("2:20:3"), {}, "adds.py -m m --run.name a --resume"),
    ],
)
def test_a_run_from_python_resumes_with_no_episode_made_twice(vfnb, env, start, endpoint, select, options, command):
    env.tasks = select(env.tasks)
    slots = [slot_of(episode) for episode in start(env, **options)]
    cut_to(3)
    endpoint.bodies.clear()
    vfnb("eval", command)
    assert ([slot_of(episode) for episode in vf.open_run("runs/a")], len(endpoint.bodies)) == (slots, len(slots) - 3)
    assert {body["temperature"] for body in endpoint.bodies} == {0.3}


def test_a_run_from_the_command_resumes_in_python(vfnb, at, env, start, endpoint):
    vfnb("eval", at, "--env.taskset.size 30 -s --select.seed 1 -n 5 -r 2 --sampling.temperature 0.3 --run.name a")
    cut_to(4)
    env.tasks = env.tasks.shuffle(1)
    run = start(env, n=5, rollouts=2, resume=True)
    assert (len(run), endpoint.requests, run._saved.manifest().notes) == (10, 16, [])


@pytest.mark.slow
def test_a_run_goes_from_a_real_kernel_to_the_command_and_back(vfnb, adds, endpoint, tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.run(f"""
            import vfnb as vf
            env, model = vf.load("adds.py", size=30), vf.Model("m", base_url="{endpoint.url}")
            env.tasks = env.tasks.shuffle(1).take(20)
            await env.run(model, n=3, rollouts=2, name="a")
        """)
        assert vfnb("eval --resume runs/a -n 5 --json").json["notes"] == []
        kernel.run('await env.run(model, n=7, rollouts=2, name="a", resume=True)')
    finally:
        kernel.close()
    assert (len(vf.open_run("runs/a")), endpoint.requests) == (14, 14)


def test_views_that_the_package_takes_are_not_taken_twice(vfnb, adds, start, endpoint):
    made = "env = vf.Env(rows, rewards=[correct]); env.tasks = env.tasks.filter(bool).shuffle(3).skip(1); return env #"
    adds.write_text(adds.read_text().replace("return vf.Env(", made))
    start(vf.load("adds.py"), n=3)
    vfnb("eval --resume runs/a")
    assert endpoint.requests == 3


@pytest.mark.slow
@pytest.mark.parametrize("from_cells", [True, False])
def test_an_exported_selection_is_not_made_twice(vfnb, env, start, endpoint, from_cells):
    env = vf.Env(list(env.tasks), rewards=env.rewards, name="adds") if from_cells else env
    env.tasks = env.tasks.shuffle(1).skip(20)
    keys = [task.key for task in env.tasks]
    start(env, n=4)
    env.export("exported")
    for flags, wanted in (("", keys[:4]), ("-n 6", keys[:6])):
        again = vf.open_run(vfnb(f"eval exported @ {SAVED} --json", flags).json["path"])
        assert [episode.task.key for episode in again] == wanted
    checked = vfnb(f"validate exported @ {SAVED} --only-gold --json").json["tasks"]
    assert (len(checked), vfnb("replay runs/a exported --json").json["scored"]) == (4, 4)
    split = vfnb(f"optimize exported @ {SAVED} --reflection-model m --dry-run").json["task_idx"]
    assert sorted(idx for part in split.values() for idx in part) == [0, 1, 2, 3]
    asked = endpoint.requests
    vfnb("eval exported --resume runs/a -n 5")
    assert ([episode.task.key for episode in vf.open_run("runs/a")], endpoint.requests) == (keys[:5], asked + 1)


def test_resume_does_not_ignore_another_name_or_folder(vfnb, at, endpoint):
    vfnb("eval", at, "-n 1 -o out --run.name a")
    before = files_in(".")
    for flags in ("--run.name b", "-o runs", "--run.dir b"):
        assert "copy the run's folder" in vfnb("eval --resume out/a -n 2", flags, code=2).err
    assert files_in(".") == before
    vfnb("eval --resume out/a -o out --run.name a -n 2")
    vfnb("eval --resume a -o out -n 3")
    assert (len(vf.open_run("out/a")), endpoint.requests) == (3, 3)
    assert "-o needs --run.name" in vfnb("validate adds.py -o out", code=2).err


STEPS = st.one_of(
    st.tuples(st.sampled_from(["take", "skip", "shuffle"]), st.integers(0, 12)),
    st.tuples(st.sampled_from(["include", "exclude"]), st.sampled_from(["2:", "0:15:2", "1:4,8:30", "5:6"])),
    st.tuples(st.just("__getitem__"), st.builds(slice, st.none() | st.integers(0, 5), st.none() | st.integers(0, 20))),
)


@given(steps=st.lists(STEPS, max_size=6))
def test_a_saved_selection_gives_the_same_tasks(steps):
    whole = tasks = vf.Taskset.from_rows([f"q{number}" for number in range(20)])
    for name, argument in steps:
        tasks = getattr(tasks, name)(argument)
    if tasks:
        again = SelectConfig.model_validate(select_table(steps_of(tasks))).apply(whole)
        assert [task.key for task in again] == [task.key for task in tasks]


def test_a_resume_can_widen_the_run_and_follows_it_when_it_is_moved(vfnb, env, start, endpoint):
    start(env, n=2)
    shutil.move("runs", "elsewhere")
    vfnb("eval @ elsewhere/a/configs/resolved/eval.json --resume -n 3 -r 2")
    assert (len(vf.open_run("elsewhere/a")), endpoint.requests, Path("runs").exists()) == (6, 6, False)


def brief(reply):
    return len(reply) < 2


def setting(name, value):
    return lambda env: setattr(env, name, value(env))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("tasks", lambda env: env.tasks.filter(lambda task: task.data.idx % 2)), "by a filter"),
        (setting("tasks", lambda env: env.tasks[::2]), "by a slice"),
        (setting("tasks", lambda env: [{"prompt": "1 + 1", "answer": "2"}]), "the tasks differ"),
        (setting("rewards", lambda env: [*env.rewards, brief]), "the reward brief is gone"),
        (setting("rewards", lambda env: {"correct": brief}), "the reward correct, or something that it reads"),
        (setting("rewards", lambda env: [vf.reward(env.rewards[0], weight=2)]), "weight of the reward correct"),
        (setting("metrics", lambda env: [brief]), "the metric brief is gone"),
        (setting("system_prompt", lambda env: "Be brief."), "system prompt"),
        (setting("agent", lambda env: {"timeout": {"scoring": 5}}), "settings of its agent"),
    ],
)
def test_what_python_changed_after_loading_is_refused(vfnb, env, start, endpoint, change, message):
    change(env)
    start(env, n=3)
    before, asked = files_in("runs"), endpoint.requests
    for command in ("--resume runs/a", "--resume runs/a -n 5", "adds.py --run.name a --resume", f"@ {SAVED} -n 2"):
        err = vfnb("eval", command, code=2).err
        assert "nothing was changed" in err and message in err, err
    assert (files_in("runs"), endpoint.requests) == (before, asked)


def test_force_goes_on_and_says_what_differs(vfnb, env, start, endpoint):
    env.rewards = [*env.rewards, brief]
    start(env, n=2)
    assert "the reward brief is gone" in vfnb("eval --resume runs/a --force").err
    assert (vf.open_run("runs/a").summary().mean, endpoint.requests) == (1, 2)


def test_a_filtered_run_resumes_once_the_same_tasks_are_named(vfnb, env, start, endpoint):
    env.tasks = env.tasks.filter(lambda task: task.data.idx in (3, 8))
    start(env)
    cut_to(1)
    vfnb("eval --resume runs/a --select.include.idx 3,8")
    assert (sorted(vf.open_run("runs/a").episodes.task_idx), endpoint.requests) == ([3, 8], 3)


def test_an_env_from_cells_needs_an_id_that_gives_the_same(vfnb, env, start, endpoint):
    start(vf.Env(list(env.tasks), rewards=env.rewards), n=4)
    cut_to(2)
    assert "built in Python" in vfnb("eval --resume runs/a", code=2).err
    assert "the tasks differ" in vfnb("eval adds.py --env.taskset.first 1 --resume runs/a", code=2).err
    vfnb("eval adds.py --resume runs/a")
    assert (len(vf.open_run("runs/a")), endpoint.requests) == (4, 6)


def test_a_function_model_is_refused(vfnb, env, start, at):
    start(env, Policy().model, n=2)
    before = files_in("runs")
    assert "policy, was a Python function" in vfnb("eval --resume runs/a", code=2).err
    assert "kind of model" in vfnb("eval", at, "--resume runs/a", code=2).err
    assert files_in("runs") == before


def test_a_key_or_query_that_was_not_saved_is_asked_for(vfnb, env, start, endpoint, monkeypatch):
    start(env, vf.Model("m", base_url=f"{endpoint.url}?code=in-the-query", api_key="given-as-a-value"), n=2)
    cut_to(1)
    err = vfnb("eval --resume runs/a", code=2).err
    assert "Pass --client.base-url" in err and "Pass --client.api-key-var" in err
    monkeypatch.setenv("KEY", "given-as-a-value")
    vfnb(f"eval --resume runs/a --client.api-key-var KEY --client.base-url {endpoint.url}?code=in-the-query")
    assert endpoint.headers[2]["Authorization"] == "Bearer given-as-a-value"
    saved = b"".join(files_in("runs").values())
    assert b"given-as-a-value" not in saved and b"in-the-query" not in saved


def test_a_mended_reward_scores_again_and_only_failures_are_asked_again(vfnb, at, adds, endpoint):
    source = adds.read_text()
    adds.write_text(source.replace("reply == answer", "1 / 0"))
    endpoint.respond = lambda body: refusal(400) if solve(body) == "2" else solve(body)
    assert "vfnb eval --resume runs/a" in vfnb("eval", at, "--run.name a", code=1).err
    adds.write_text(source)
    endpoint.respond = solve
    done = vfnb("eval --resume runs/a --json")
    assert (done.json["scored"], [question_in(body) for body in endpoint.bodies[6:]]) == (6, ["What is 1 + 1?"])
    assert "Scored again, because they changed: reward correct" in done.err


def test_other_sampling_needs_force(vfnb, at):
    vfnb("eval", at, "-n 1 --run.name a")
    assert "pass --force" in vfnb("eval --resume runs/a -n 2 --sampling.seed 1", code=2).err
    assert "Resumed by force" in vfnb("eval --run.name a --resume --force -n 2 --sampling.seed 1").err


def test_what_was_deleted_from_the_file_that_names_the_environment_does_not_come_back(vfnb, at):
    Path("e.toml").write_text('[env.taskset]\nid = "adds.py"\ntask.rewards.correct.weight = 3\n[run]\nname = "a"')
    vfnb("eval", at, "@ e.toml")
    Path("e.toml").write_text('[env.taskset]\nid = "adds.py"\n[run]\nname = "a"')
    assert vfnb("eval @ e.toml --resume --json").json["mean"] == 1
