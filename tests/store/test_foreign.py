import json
import math
import os
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.endpoint import sums
from tests.store import foreign
from tests.store.foreign import append, episode, error, folder, legacy, legacy_folder, single, task, trace
from tests.support import Policy, correct, files_in, says
from tests.views.test_html import Snapshot
from vfnb.records.episode import slot_of, to_row

FRAMES = ("episodes", "traces", "rewards", "tasks", "messages", "calls", "errors")
TOML = 'model = "stub"\nnum_rollouts = 1\n[env]\nid = ""\n[env.taskset]\nid = "sums"\n'


def early_episode(idx, reply, score):
    return {"id": f"e{idx}", "ok": True, "traces": [trace(task(idx, "0.3"), reply, {"exact": score})]}


LAYOUTS = {
    "resolved": lambda: folder([single(1, "2"), single(0, "no", {"exact": 0})]),
    "configs": lambda: folder([single(1, "2"), single(0, "no", {"exact": 0})], at="configs/eval.json"),
    "toml": lambda: folder([early_episode(1, "2", 1), early_episode(0, "no", 0)], at="config.toml", text=TOML),
    "bare": lambda: folder(
        [trace(task(1, "0.3"), "2"), trace(task(0), "no", {"exact": 0})], at="config.toml", text=TOML
    ),
    "0.2": lambda: folder(
        [foreign.bare_trace(1, "2", {"exact": 1.0}), foreign.bare_trace(0, "no", {"exact": 0.0})],
        at="config.toml",
        text=TOML,
    ),
    "0.1": lambda: legacy_folder([legacy(1, "2", 1.0), legacy(0, "no", 0.0)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_every_layout_opens_compares_with_ours_and_is_left_as_it_was(layout):
    path = LAYOUTS[layout]()
    before = files_in(path)
    run = vf.open_run(path)
    columns = ["task_idx", "rollout", "status", "reward", "reply", "turns", "input_tokens", "output_tokens", "answer"]
    assert run.episodes[columns].values.tolist() == [
        [0, 0, "scored", 0, "no", 1, 10, 2, "1"],
        [1, 0, "scored", 1, "2", 1, 10, 2, "2"],
    ]
    assert [len(getattr(run, name)) for name in FRAMES] == [2, 2, 2, 2, 4, 2, 0]
    assert [item.id for item in run] == list(vf.open_run(next(path.glob("*.jsonl"))).episodes.episode_id)
    assert run.filter("reward > 0")[0].traces[0].last_reply == "2"
    listed = vf.list_runs("outputs").iloc[0]
    assert (listed.env, listed.model, listed.state, listed.planned, listed["mean"]) == (
        "sums",
        "stub",
        "finished",
        2,
        0.5,
    )
    env = vf.Env(sums(2), rewards=[correct])
    ours = await env.run(Policy().model)
    assert (vf.compare(path, ours).paired, vf.compare(run, ours).difference) == (2, 0.5)
    assert list((await env.replay(run, rewards=[lambda reply: len(reply)])).episodes.reward) == [2, 1]
    for resume in (True, False, "force"):
        with pytest.raises(vf.StorageError, match="never changes a run of verifiers"):
            await env.run(says(""), name=path.name, output_dir=path.parent, resume=resume)
    assert (files_in(path), os.listdir("outputs")) == (before, [path.name])


async def test_the_views_and_a_fork_work():
    run = vf.open_run(folder([single(idx, "1", {"exact": idx % 2}) for idx in range(6) for _ in "ab"]))
    assert "Made by verifiers" in run._repr_html_()
    assert run.plot().patches
    assert "identical" in repr(run.diagnose().findings).lower()
    assert len(Snapshot(run.explore()._repr_html_()).documents) == 12
    assert len(run.export("out.jsonl").read_text().splitlines()) == 12
    forked = await vf.Env(sums(3), rewards=[correct]).fork(run[4], Policy().model, turn=0)
    assert (forked.traces[0].last_reply, forked.reward) == ("3", 1)


def timed_out(stage, **fields):
    return single(stop_condition=f"{stage}_timeout", is_timeout=True, **fields)


FLOW_ERROR = error("Duel.run(): ValueError: no", "EnvError")
OUTCOMES = [
    (single(errors=[error("earlier")]), "scored", None),
    (episode(task(), trace(task()), errors=[error("earlier")]), "scored", None),
    (single(rewards={"exact": 1, "judge": None}), "unscored", "no score was given for judge"),
    (single(rewards={"exact": (math.nan, 1)}), "unscored", "no score was given for exact"),
    (single(rewards={"exact": None}, timing={}), "unscored", "no score"),
    (single(rewards={"exact": None}, ok=False, errors=[error("earlier"), error("last")]), "unscored", "last"),
    (single(rewards={}, info={"scoring_skipped": "truncated"}), "unscored", None),
    (single(rewards={"exact": None}, dropped="ambiguous"), "dropped", None),
    (single(rewards={}, reply=None, reached="agent", ok=False, errors=[error("400")]), "failed", "400"),
    (single(rewards={}, reached="agent", ok=False), "failed", "no cause"),
    (timed_out("scoring", rewards={"exact": None}), "unscored", "scoring timed out"),
    (timed_out("scoring", rewards={}), "unscored", "scoring timed out"),
    (timed_out("finalize"), "unscored", "finalize timed out"),
    (timed_out("agent"), "scored", None),
    (timed_out("agent", reply=None), "failed", "agent timed out"),
    (timed_out("setup", reply=None), "failed", "setup timed out"),
    (episode(task(), errors=[FLOW_ERROR]), "failed", "ValueError: no"),
    (episode(task(), trace(task()), ok=False, errors=[FLOW_ERROR]), "failed", "ValueError: no"),
    (episode(task(), trace(task()), ok=False), "failed", "no cause"),
    (episode(task(), trace(task()), ok=False, errors=[error("Duel.finalize(): no", "EnvError")]), "unscored", ": no"),
    (single(rewards={"exact": None}, ok=False, errors=[error()]) | {"errors": [error("earlier")]}, "unscored", "boom"),
    ({"id": "e", "ok": False, "errors": [FLOW_ERROR], "traces": []}, "failed", "ValueError: no"),
]


@pytest.mark.parametrize(("row", "status", "cause"), OUTCOMES)
def test_each_outcome_gets_our_status_and_its_cause(row, status, cause):
    run = vf.open_run(folder([row]))
    assert (run[0].status, run.episodes.status[0]) == (status, status)
    assert math.isnan(run[0].reward) == math.isnan(run.episodes.reward[0]) == (status != "scored")
    assert cause in run.episodes.error[0] if cause else run[0].last_error is None
    assert "earlier" not in str(run.errors[~run.errors.retried].message.tolist())


class Boxed(vf.SandboxData):
    answer: str


def test_a_task_is_known_by_what_its_author_set():
    hosts, artifact = ["example.com"], {"source": "/out", "exclude": [], "required": True}
    same = [
        task(0, "0.3", network_allow=hosts, artifacts=[artifact], timeout={"harness": 5.0}, id=7, note=None),
        task(5, prompt="What is 0 + 1?", answer="1", network={"allow": hosts, "block": []}, id="7"),
    ]
    same[1]["data"] |= {"artifacts": [artifact], "timeout": {"agent": 5.0}}
    others = [
        task(0, resources={"cpu": None}),
        task(0, image="python"),
        task(0, "0.2", skills="algebra"),
        task(0) | {"key": "mine"},
    ]
    others[3]["data"]["idx"] = 9
    run = vf.open_run(folder([episode(item, trace(item)) for item in [*same, *others]]))
    slots = Counter(slot_of(item).hash for item in run)
    assert sorted(slots.values()) == [1, 1, 2, 2]
    assert {(item.task.data.idx, item.occurrence) for item in run} == {(0, 0), (5, 1), (9, 1)}
    boxed = {"network": {"allow": hosts}, "artifacts": [{"source": "/out"}], "timeout": {"agent": 5}}
    assert slots[vf.Task(Boxed(**sums(1)[0], **boxed, id="7")).hash] == 2
    assert run[-1].task.key == "mine"
    assert slot_of(run[-1]).hash == vf.Env(sums(1)).tasks[0].hash
    assert run.episodes.task_skills.dropna().tolist() == ["algebra"]


ROW = st.tuples(st.integers(0, 3), st.integers(0, 11), st.sampled_from([0.0, 1.0, None]))


@given(st.lists(st.one_of(ROW, st.just(b"{broken\n")), max_size=12), st.lists(st.floats(0, 1), max_size=3))
@pytest.mark.filterwarnings("ignore:Skipped")
def test_slots_never_change_as_the_file_grows_by_any_steps(plan, cuts):
    def row(idx, number, score):
        given = task(idx, prompt=f"q{idx % 2}", answer="a")
        return episode(given, trace(given, "é\u2028x", {"exact": score}), id=f"{idx}-{number}")

    whole = foreign.lines([single(9), *(item if isinstance(item, bytes) else row(*item) for item in plan)])
    shutil.rmtree("outputs", ignore_errors=True)
    path, written, slots = folder([]), 0, {}
    live = vf.open_run(path)
    for end in [*sorted(round(cut * len(whole)) for cut in cuts), len(whole)]:
        append(path, whole[written:end])
        written, now = end, {item.id: slot_of(item) for item in live}
        assert slots.items() <= now.items()
        slots = now
    last = {f"{idx}-{number}": score for idx, number, score in (item for item in plan if isinstance(item, tuple))}
    found = [item for item in vf.open_run(path) if item.task.data.idx != 9]
    assert {item.id: None if item.status == "unscored" else item.reward for item in found} == last
    assert all(slots[item.id] == slot_of(item) for item in found)
    for idx in range(4):
        rollouts = [item.rollout for item in found if item.task.data.idx == idx]
        assert rollouts == list(range(len(rollouts)))


@pytest.mark.parametrize(
    "bad",
    [b"\xff\xfe\n", b"[1]\n", b"7\n", {"traces": 3}, {}, single(nodes=[{"message": {"role": "x"}}]), single(agent=3)],
)
def test_a_damaged_line_is_named_and_a_torn_one_waited_for(bad):
    last = foreign.lines([single(2)])
    path = folder([single(0), bad, single(1), last[:50]])
    run = vf.open_run(path)
    with pytest.warns(vf.VfnbWarning, match=r"1 damaged row of theirs/traces.jsonl, at line 2\.$"):
        assert list(run.episodes.task_idx) == [0, 1]
    append(path, last[50:])
    assert list(run.episodes.task_idx) == [0, 1, 2]


def test_the_plan_and_state_come_from_the_log_or_else_the_config():
    path = folder([], num_rollouts=2, select={"limit": 100})
    run = vf.open_run(path)
    assert (len(run), run.state, run.summary().owed) == (0, "running", 200)
    log = path / "logs/attempt_1/eval.log"
    log.parent.mkdir(parents=True)
    log.write_text("12:00:00 INFO running 1x2 rollouts on stub\n")
    append(path, single())
    assert (run.state, run.summary().owed) == ("running", 1)
    for file in (log, path / "traces.jsonl"):
        os.utime(file, (1, 1))
    assert run.state == "stopped"
    append(path, single())
    assert (run.state, list(run.episodes.rollout)) == ("finished", [0, 1])


def test_a_damaged_config_costs_no_episode():
    run = vf.open_run(folder([single()], text="{"))
    assert (len(run), run.config["model"]) == (1, "stub")
    assert "config is missing or damaged" in run._repr_html_()


def test_roles_and_their_own_tasks():
    own, persona = task(), task(kind="Task", prompt=None, answer=None, system_prompt="Be a customer.")
    user = trace(persona, "bye", {}, start=99.0, role={"name": "user", "trainable": False})
    assistant = trace(task(prompt=None), "tool noise", {"exact": (1, 2)}, role={"name": "assistant"}, root_reply=" 1 ")
    best_of = episode(task(1), *(trace(task(1), rewards={"exact": score}) for score in (1, 0, 0, 0)))
    run = vf.open_run(folder([episode(own, assistant, user), best_of]))
    assert [(item.agent.name, item.task.origin) for item in run[0].traces] == [
        ("user", "flow"),
        ("assistant", "derived"),
    ]
    assert list(run.episodes.reward) == [2, 0.25]
    assert run.episodes.reply[0] == run[0].traces[1].last_reply == "1"
    assert run.traces.status[0] == "skipped"


def test_rows_of_0_1_keep_their_total_tools_and_errors():
    call = json.dumps({"id": "c", "function": {"name": "add", "arguments": "{}"}})
    talk = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "input_audio"}], "tool_call_id": "c"},
        {"role": "assistant", "content": "1", "tool_calls": None},
    ]
    oldest = {
        "prompt": "Say 4",
        "completion": "4",
        "reward": 0.5,
        "exact": 1.0,
        "task": "default",
        "generation_ms": 2000,
    }
    rows = [
        legacy(0, "", 1.25, completion=talk, is_truncated=True, board="xo"),
        legacy(1, "half", 0.0, error={"error": "ModelError", "error_chain_repr": "refused"}),
        legacy(2, "3", math.nan),
        oldest,
        oldest,
    ]
    run = vf.open_run(legacy_folder(rows, num_examples=4, rollouts_per_example=2, sampling_args={"temperature": 0.5}))
    frame = run.episodes
    assert list(frame.status) == ["scored", "failed", "unscored", "scored", "scored"]
    assert frame.loc[0, ["reward", "reward_total", "metric_exact", "turns", "input_tokens"]].tolist() == [
        1.25,
        1.25,
        1,
        2,
        10,
    ]
    assert (frame.truncated[0], frame.error[1], frame.seconds[3]) == (True, "ModelError: refused", 2)
    assert frame.loc[4, ["rollout", "prompt", "reply", "metric_exact"]].tolist() == [1, "Say 4", "4", 1]
    assert math.isnan(frame.input_tokens[3])
    first = run[0].traces[0]
    assert (first.assistant_messages[0].tool_calls[0].name, first.info) == ("add", {"board": "xo"})
    assert (run.config["sampling"], run.summary().owed) == ({"temperature": 0.5}, 3)


def test_the_rescorings_of_verifiers_replay_are_repeats_not_rollouts():
    rows = [single(0, rewards={"exact": score}, id="same") for score in (1, 0, 1, 0)] + [single(0, id="other")]
    text = json.dumps({"taskset": {"id": "sums"}, "num_rescores": 4})
    run = vf.open_run(folder(rows, at="configs/resolved/replay.json", text=text))
    assert run.episodes[["rollout", "repeat"]].values.tolist() == [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0]]
    assert (run.summary().mean, run.summary().scored, run.config["model"]) == (0.75, 2, "stub")


def test_listing_finds_nested_runs_and_a_validation_is_no_run():
    legacy_folder([legacy(0, "1", 1)], "evals/sums--stub/ab12")
    debug = single(
        0, None, {}, reached="agent", role={"name": "debug", "trainable": False}, info={"debug": {"ok": True}}
    )
    folder([debug], "sums--debug/cd34", at="configs/resolved/debug.json", text='{"taskset": {"id": "sums"}}')
    verdicts = folder([{"index": 0, "valid": True}], "checked", file="results.jsonl", at="summary.json", text="{}")
    listed = vf.list_runs("outputs").sort_values("name")
    assert listed[["name", "env", "scored", "unscored"]].values.tolist() == [
        ["evals/sums--stub/ab12", "sums", 1, 0],
        ["sums--debug/cd34", "sums", 0, 1],
    ]
    with pytest.raises(vf.ConfigError, match="verdicts of a validation"):
        vf.open_run(verdicts)
    with pytest.raises(vf.ConfigError, match="list_runs"):
        vf.open_run("outputs")
    with pytest.raises(vf.StorageError, match="nor by a release of verifiers"):
        vf.open_run(folder([{"nodes": "?"}], "strange"))


def test_an_export_cannot_replace_the_rows():
    path = legacy_folder([legacy(0, "1", 1)])
    with pytest.raises(vf.ConfigError, match="own files"):
        vf.open_run(path).export(path / "results.jsonl")


async def test_no_header_or_variable_is_shown_exported_or_replayed():
    token = "s3cret-only-in-a-trace"
    refused = error(f"401 for {foreign.SECRET} and {token}", "ProviderError")
    row = single(rewards={}, ok=False, reached="agent", errors=[refused])
    row["traces"][0]["agent"]["config"]["client"] = {"headers": {"X-Key": token}}
    row["traces"][0]["calls"].append({"error": refused, "sampling": {"extra_headers": {"X": "s3cret-in-sampling"}}})
    judge = {
        "id": "reference",
        "headers": {"X-Judge": "s3cret-of-a-judge"},
        "base_url": "http://me:s3cret@127.0.0.1/v1",
    }
    env = {"taskset": {"id": "sums", "task": {"judges": [judge]}}, "agent": {"harness": {"env": {"TOKEN": "s3cret"}}}}
    run = vf.open_run(folder([row | {"errors": [refused]}, single(1)], env=env))
    old = vf.open_run(legacy_folder([legacy(0, "1", 1)], "old", env_args={"judge_api_key": "s3cret-argument"}))
    replayed = await vf.Env(sums(2)).replay(run, rewards=[correct])
    shown = [run.config, old.config, run.export("report.html").read_text(), [to_row(item) for item in run]]
    assert "s3cret" not in str([*shown, files_in(replayed.path), *(getattr(run, name).to_json() for name in FRAMES)])
    assert run.config["client"]["headers"] == {"Authorization": None}
    assert "401 for [redacted]" in run.episodes.error[0]


@pytest.mark.slow
def test_a_large_run_is_not_held_in_memory():
    path = folder(single(idx // 4, "word " * 4000) for idx in range(2000))
    vf.open_run(folder([single()], "warm-up")).summary()
    tracemalloc.start()
    try:
        run = vf.open_run(path)
        assert (run.summary().scored, sum(item.reward for item in run)) == (2000, 2000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Path(path, "traces.jsonl").stat().st_size / 10
