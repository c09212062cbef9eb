"""Runs that the first release wrote. Every later release must pass these tests, with the runs left as they are."""

import datetime
import decimal
import json
import math
import shutil
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import refusal
from tests.support import cell, files_in, read_with_verifiers, rows_in

FOLDER = Path(__file__).with_name("format-1")
FLOWS = FOLDER.with_name("format-1-flows")
NAN = math.nan
STATUSES = ["scored", "scored", "unscored", "failed", "dropped", "scored", "scored", "scored"]
REWARDS = [1.5, 1, NAN, NAN, NAN, 1, 0, 0]
JAM = "7f758d739f9a399533aaf4ac31802e58796ea937d630495a4a79abd02144a031"
PICTURED = "616747564f5a85d3cb5c615256f86dd28b62863d40b45191faf7bbcb9bc56ddb"

# Another Python is worth a warning when a run is resumed.
pytestmark = pytest.mark.filterwarnings("ignore:Earlier episodes were made on Python")


@pytest.fixture
def notebook():
    """The code that made the runs, beside copies of them in `runs/`."""
    shutil.copytree(FOLDER, "runs")
    return cell((FOLDER / "made_by.py").read_text("utf-8"))


def near(values):
    return pytest.approx(values, nan_ok=True)


def cells(frame, *columns):
    chosen = frame[list(columns)].astype(object)
    return [tuple(row) for row in chosen.where(chosen.notna(), None).itertuples(index=False)]


@pytest.mark.parametrize(("name", "size"), [("shop", 8), ("review", 4), ("review-twice", 4)])
def test_every_saved_value_is_read_and_no_file_changes(name, size):
    def within(saved, read):
        if isinstance(saved, dict):
            return all(key in read and within(value, read[key]) for key, value in saved.items())
        if isinstance(saved, list):
            return len(saved) == len(read) and all(map(within, saved, read))
        return saved == read

    before, run = files_in(FOLDER), vf.open_run(FOLDER / name)
    episodes = {episode.id: json.loads(episode.model_dump_json()) for episode in run}
    assert (len(episodes), run.state, run.name) == (size, "finished", name)
    assert all(within(row, episodes[row["id"]]) for row in rows_in(FOLDER / name / "traces.jsonl"))
    assert all(len(frame) for frame in (run.episodes, run.traces, run.tasks, run.rewards, run.messages, run.calls))
    assert name in run._repr_html_()
    assert files_in(FOLDER) == before


def test_the_frames_and_the_summary():
    run = vf.open_run(FOLDER / "shop")
    columns = ["task_idx", "status", "reward", "reward_correct", "reward_looked", "metric_length", "reply", "turns"]
    assert cells(run.episodes, *columns, "input_tokens", "output_tokens", "stop_condition", "answer") == [
        (0, "scored", 1.5, 1, 1, 1, "3", 2, 19, 6, "agent_completed", "3"),
        (1, "scored", 1, 1, 0, 1, "1", 1, 6, 2, "agent_completed", "1"),
        (2, "unscored", None, None, 0, 9, "Nothing 🙂", 1, 8, 3, "agent_completed", "0"),
        (3, "failed", None, None, None, None, None, 0, None, None, "provider_error", "0"),
        (4, "dropped", None, None, None, None, "drop", 1, 6, 2, "agent_completed", "0"),
        (5, "scored", 1, 1, 0, 1, "5", 3, 105, 7, "agent_completed", "5"),
        (6, "scored", 0, 0, 0, 1, "7", 1, 6, 2, "agent_completed", "8"),
        (7, "scored", 0, 0, 0, 1, "7", 1, 6, 2, "agent_completed", "8"),
    ]
    assert cells(run.episodes[:2], "task_key", "prompt", "tags") == [
        (JAM, "What does jam cost?", ["café", {"size": 1e-07, "lid": None}]),
        (PICTURED, "How many?", None),
    ]
    assert cells(run.rewards[:2], "name", "score", "weight", "value") == [("correct", 1, 1, 1), ("looked", 1, 0.5, 0.5)]
    assert cells(run.errors, "task_idx", "stage", "signal", "type", "status_code") == [
        (2, "scoring", "correct", "TaskError", None),
        (3, "agent", None, "ProviderError", 400),
    ]
    assert cells(run.messages[:7], "node", "parent", "role", "content", "reasoning", "images") == [
        (0, None, "system", "Be brief.", None, 0),
        (1, 0, "user", "What does jam cost?", None, 0),
        (2, 1, "assistant", "", "Look it up.", 0),
        (3, 2, "tool", "3", None, 0),
        (6, 3, "assistant", "3", None, 0),
        (0, None, "system", "Be brief.", None, 0),
        (1, 0, "user", "How many?", None, 1),
    ]
    assert cells(run.calls[:2], "node", "model", "finish_reason", "input_tokens", "output_tokens") == [
        (2, "clerk", "tool_calls", 8, 4),
        (6, "clerk", "stop", 11, 2),
    ]
    summary = run.summary()
    assert (summary.mean, summary.stderr, summary.tasks, summary.owed) == near((0.7, 0.3, 5, 0))
    assert (summary.scored, summary.unscored, summary.failed, summary.dropped) == (5, 1, 1, 1)
    assert sorted(vf.list_runs(FOLDER).name) == ["review", "review-twice", "shop"]


def test_tool_calls_state_tokens_and_forks():
    run = vf.open_run(FOLDER / "shop")
    [jam], [pictured], [long] = (run[position].traces for position in (0, 1, 5))
    assert [(call.name, call.arguments) for call in jam.messages[2].tool_calls] == [("price", '{"item": "jam"}')]
    assert (jam.saved_state.values, jam.saved_state.lost) == ({"looked_up": ["jam"]}, ["opened"])
    assert [branch.token_ids for branch in jam.branches] == [
        [2, 6, 0, 4, 4, 3, 5, 0, 4, 2, 3, 0],
        [2, 6, 0, 4, 4, 3, 5, 0, 0, 1, 0, 1, 0],
    ]
    assert jam.branches[0].logprobs == [0] * 8 + [-0.5, -0.25, -0.375, 0]
    assert (jam.usage.input_tokens, jam.usage.output_tokens, jam.usage.total_tokens) == (19, 6, 25)
    assert pictured.messages[1].content[1].image_url.url.startswith("data:image/gif;base64,R0lG")
    assert [[message.text[:8] for message in branch.messages[2:]] for branch in long.branches] == [
        ["", "Not allo", "jam tea ", "Sum up.", "Tea is 5"],
        ["Your con", "5"],
    ]
    assert [(item.handler, item.node, item.blocked) for item in long.request_rewrites] == [("no_secrets", 3, True)]
    assert (run[4].traces[0].dropped, run[6].occurrence, run[7].occurrence) == ("asked to", 0, 1)


def test_roles_and_repeats():
    run, twice = vf.open_run(FOLDER / "review"), vf.open_run(FOLDER / "review-twice")
    assert cells(run.episodes, "task_idx", "rollout", "reward", "reply") == [
        (0, 0, 3.25, "A better draft."),
        (0, 1, 3.25, "A better draft."),
        (1, 0, 0.25, "No."),
        (1, 1, 0.25, "No."),
    ]
    assert cells(run.traces[:2], "agent", "trainable", "status", "reward") == [
        ("author", True, "scored", 3.25),
        ("critic", False, "skipped", None),
    ]
    assert (run.summary().mean, twice.summary().mean, twice.summary().scored) == (1.75, 3.25, 2)
    assert cells(twice.episodes, "rollout", "repeat") == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert cells(twice.rewards[:3], "name", "value", "carried_over") == [
        ("revised", 0.25, True),
        ("better", 1, False),
        ("longer", 2, False),
    ]


def test_verifiers_reads_them():
    shop, review = read_with_verifiers(FOLDER / "shop", FOLDER / "review")
    assert (len(shop), shop[0]["reward"], [trace["reward"] for trace in review[:2]]) == (8, 1.5, [3.25, 0])


async def test_a_copy_replays(notebook):
    before = files_in("runs/shop")
    again = await notebook["shop"]().replay("runs/shop")
    assert (list(again.episodes.status), list(again.episodes.reward)) == (STATUSES, near(REWARDS))
    assert list(again.episodes.episode_id) == list(vf.open_run("runs/shop").episodes.episode_id)
    other = await notebook["shop"]().replay("runs/shop", rewards={"jam": lambda state: "looked_up" in state})
    assert list(other.episodes.reward) == near([1, 0, 0, NAN, 0, 0, 0, 0])
    with pytest.warns(vf.VfnbWarning, match="revised"):
        review = await notebook["review"]().replay("runs/review")
    assert (list(review.episodes.reward), notebook["ASKED"]) == ([3.25, 3.25, 0.25, 0.25], [])
    assert (files_in("runs/shop"), review.config["output_dir"]) == (before, "runs")


async def test_a_copy_resumes_and_asks_only_for_what_it_lacks(notebook, serve):
    notebook["SCRIPT"]["Refuse this"] = (None, "0", [])
    endpoint, saved = serve(lambda body: notebook["respond"](body) or refusal(400)), vf.open_run(FOLDER / "shop")
    run = await notebook["shop"]().run(notebook["clerk"](endpoint.url), name="shop", resume=True)
    assert [body["messages"][-1]["content"] for body in endpoint.bodies] == ["Refuse this."]
    assert list(run.episodes.reward) == near([1.5, 1, NAN, 1, NAN, 1, 0, 0, 1])
    [parked] = rows_in(FOLDER / "shop/parked.jsonl")
    assert list(run.episodes.episode_id.drop(3)) == [*saved.episodes.episode_id.drop(3), parked["id"]]
    set_aside = (FOLDER / "shop/set_aside.jsonl").read_bytes()
    assert b'{"id":"torn by a crash\n' in set_aside
    assert Path("runs/shop/set_aside.jsonl").read_bytes().startswith(set_aside)

    run = await notebook["review"]().run(notebook["writer"], rollouts=2, name="review", resume=True)
    assert (list(run.episodes.reward), notebook["ASKED"]) == ([3.25, 3.25, 0.25, 0.25], [])
    run = await notebook["review"]().run(notebook["writer"], rollouts=3, name="review", resume=True)
    assert (list(run.episodes.reward), len(notebook["ASKED"])) == ([3.25] * 3 + [0.25] * 3, 6)


def with_later_keys(value, name=""):
    """A key from a later release in every object, but for those whose keys are the user's."""
    if isinstance(value, list):
        return [with_later_keys(item) for item in value]
    if not isinstance(value, dict) or name in ("values", "info", "config", "sampling", "parameters"):
        return value
    if name == "data":
        return value | {"timeout": {"later": 1}}
    later = {} if name in ("rewards", "metrics", "signals", "earlier_scores") else {"later": {"key": [1]}}
    return {key: with_later_keys(item, key) for key, item in value.items()} | later


async def test_keys_that_a_later_release_adds_are_passed_over(notebook):
    for name in ("shop", "review"):
        rows = Path("runs", name, "traces.jsonl")
        rows.write_text("".join(json.dumps(with_later_keys(row)) + "\n" for row in rows_in(rows)), "utf-8")
    assert [episode.status for episode in vf.open_run("runs/shop")] == STATUSES
    assert list((await notebook["shop"]().replay("runs/shop")).episodes.reward) == near(REWARDS)
    moved = Path("runs/review").rename("runs/moved")
    manifest = json.loads((moved / "vfnb.json").read_bytes()) | {"later": 1}
    (moved / "vfnb.json").write_text(json.dumps(manifest), "utf-8")
    run = await notebook["review"]().run(notebook["writer"], rollouts=2, name="moved", resume=True)
    assert (run.summary().mean, notebook["ASKED"]) == (1.75, [])
    manifest = json.loads((moved / "vfnb.json").read_bytes())
    assert (manifest["later"], manifest["name"]) == (1, "moved")


class Anything(vf.TaskData):
    value: object


@pytest.mark.parametrize(
    ("data", "digest"),
    [
        (vf.TaskData(prompt="hi", idx=3), "14479f4e87d340fe0ca0d522d87a5b3a028ebb1af24fbb8d3ef4553044fc6db6"),
        (
            vf.SandboxData(prompt="hi", scoring="shared", resources={}, timeout={}),
            "14479f4e87d340fe0ca0d522d87a5b3a028ebb1af24fbb8d3ef4553044fc6db6",
        ),
        (
            vf.TaskData(prompt=[{"role": "assistant", "tool_calls": [{"name": "f"}]}], timeout={"agent": 5}),
            "c66ff44a6a3412bfe1012465f5880c86471e2aa175683418ea713796d64950f1",
        ),
        (
            vf.SandboxData(
                scoring="isolated", artifacts=["/app"], network={"block": ["a.example"]}, resources={"cpu": 1}
            ),
            "a33c61527c33975bc9d06c090cec6d6f3f32a052719a8478a8a35e34194e82c4",
        ),
        (
            Anything(value=[{2, 1}, (1,), b"\xff", datetime.date(2020, 1, 2), decimal.Decimal("1.50"), NAN, {1: None}]),
            "f93acb6d42fac0aa45bc62101143cc33bd5cf4d7c7ff593cb27b1a59b4b606f7",
        ),
    ],
)
def test_a_tasks_hash_never_changes(data, digest):
    assert vf.Task(data).hash == digest


@pytest.mark.parametrize("name", ["simulated-user", "best-of-n", "guess-number", "tic-tac-toe", "lookup"])
async def test_a_run_of_a_bundled_flow_opens_replays_and_resumes_with_no_call(name):
    shutil.copytree(FLOWS, "runs")
    made = cell((FLOWS / "made_by.py").read_text("utf-8"))
    env, saved = made["envs"]()[name], vf.open_run(FLOWS / name)
    replayed = await env.replay(f"runs/{name}", progress=False)
    resumed = await env.run(made["policy"], n=1, name=name, resume=True, progress=False)
    for run in (replayed, resumed):
        assert (run[0].id, run[0].status, run[0].reward) == (saved[0].id, "scored", saved[0].reward)
    assert made["ASKED"] == []


@pytest.fixture
def adapters():
    """The code that made the runs of the bundled adapters, beside copies of them in `runs/`."""
    shutil.copytree(FOLDER.with_name("format-1-envs"), "runs")
    return cell(Path("runs/made_by.py").read_text("utf-8"))


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
@pytest.mark.parametrize(
    ("name", "before", "today"),
    [("textarena-alone", 18 / 19, 0), ("textarena-two", 1, 1)],
)
async def test_a_run_of_an_adapter_resumes_with_no_call_and_gets_todays_score(
    name, before, today, adapters, bubblewrap
):
    saved = vf.open_run(f"runs/{name}")[0]
    run = await adapters["ENVS"][name]().run(adapters["policy"], n=1, name=name, resume=True, progress=False)
    assert (saved.reward, run[0].id, run[0].reward, adapters["ASKED"]) == (near(before), saved.id, today, [])


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
async def test_a_harbor_run_replays_with_its_score_and_is_not_mixed_with_todays(adapters, bubblewrap):
    before = files_in(Path("runs/harbor"))
    with pytest.raises(vf.ResumeError, match=r"solved has changed.*sandbox, which is gone"):
        await adapters["harbor"]().run(adapters["policy"], n=1, name="harbor", resume=True, progress=False)
    assert before.items() <= files_in(Path("runs/harbor")).items()
    run = await adapters["harbor"]().replay("runs/harbor", progress=False)
    assert (run[0].reward, run.rewards.carried_over.all(), adapters["ASKED"]) == (1, True, [])
