import csv
import json
import math

import openpyxl
import pandas as pd
import pytest

import vfnb as vf
from tests.endpoint import completion, in_turn, tool_call
from tests.support import Policy, files_in, says, scripted

OWNER = ["episode_id", "trace_id", "agent", "task_idx", "rollout"]


def ping():
    return "pong"


async def test_the_six_frames(serve):
    usage = {"prompt_tokens": 30, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 10}}
    model = vf.Model("m", base_url=serve(in_turn(tool_call("ping", "{}"), completion(" a ", usage=usage))).url)
    row = {"prompt": "q", "status": "mine", "task_status": "also mine", "reward_r": 7, "level": 2}
    env = vf.Env([row], tools=[ping], rewards={"r": vf.reward(lambda: 0.5, weight=4)}, metrics={"m": lambda: 3})
    run = await env.run(model)
    [episode] = run.episodes.drop(columns=["episode_id", "task_key", "seconds", "error"]).to_dict("records")
    assert list(episode.items()) == [
        *{"task_idx": 0, "rollout": 0, "status": "scored", "reward": 2, "reward_r": 0.5, "metric_m": 3}.items(),
        *{"prompt": "q", "reply": "a", "turns": 2, "input_tokens": 40, "output_tokens": 7}.items(),
        *{"stop_condition": "agent_completed", "truncated": False, "tool_errors": 0}.items(),
        *{"task_task_status": "mine", "task_status": "also mine", "task_reward_r": 7, "level": 2}.items(),
    ]
    assert (run.episodes.task_key[0], 0 < run.episodes.seconds[0] < 60) == (env.tasks[0].key, True)
    assert list(run.rewards) == [*OWNER, "name", "score", "weight", "value", "carried_over", "reason"]
    assert run.tasks[["rollouts", "scored", "reward", "level"]].values.tolist() == [[1, 1, 2, 2]]
    assert list(run.messages.role) == ["user", "assistant", "tool", "assistant"]
    assert json.loads(run.messages.tool_calls[1])[0]["id"] == run.messages.tool_call_id[2]
    assert run.calls[["node", "input_tokens", "finish_reason"]].values.tolist() == [
        [1, 10, "tool_calls"],
        [3, 30, "stop"],
    ]
    assert (len(run.errors), list(run.errors)[:5]) == (0, OWNER)


def test_an_empty_view_has_every_frame_and_editing_a_frame_changes_nothing():
    run = scripted([[1], [0]])
    frame = run.episodes
    frame.loc[0, "reward"] = 99
    empty = run.filter("reward > 1")
    for name in ("episodes", "rewards", "tasks", "messages", "calls", "errors"):
        assert (len(getattr(empty, name)), "task_idx" in getattr(empty, name)) == (0, True)
    assert (run.episodes.reward[0], len(empty.filter("reward > 0")), math.isnan(empty.summary().mean)) == (1, 0, True)


def test_a_gap_does_not_round_a_long_whole_number():
    assert scripted([[1], [1]], fields=[{"big": 2**60 + 1}, {}]).episodes.big[0] == 2**60 + 1


def test_filter_takes_a_query_a_mask_rows_or_a_function():
    run = scripted([[1, 0], [0, None], [1, 1]], fields=[{"level": level} for level in (1, 2, 3)])
    limit, frame = 1, run.episodes
    conditions = [
        "reward < @limit",
        frame.reward < limit,
        frame.sort_values("reward").reward < 1,
        (frame.reward == 0).to_numpy(),
        frame[frame.reward == 0],
        lambda episodes: episodes.reply == "0",
    ]
    for condition in conditions:
        assert [(episode.task.data.idx, episode.rollout) for episode in run.filter(condition)] == [(0, 1), (1, 0)]
    assert len(run.filter("error.str.contains('None')")) == 1


def test_a_query_compares_text_from_a_csv_as_numbers_when_it_is_asked_to():
    fields = [{"level": level, "hard": hard} for level, hard in (("2", "TRUE"), ("10", "false"), ("03", ""))]
    run, wanted = scripted([[1], [0], [0]], fields=fields), [2, 3]
    queries = {
        "level == 3": [2],
        "level != 3": [0, 1],
        "level in @wanted": [0, 2],
        "reward < 1 & level > 3": [1],
        "level.between(2, 3)": [0, 2],
        "hard == True": [0],
        "level == '03'": [2],
    }
    for query, expected in queries.items():
        assert list(run.filter(query).episodes.task_idx) == expected, (query, wanted)
    with pytest.raises(vf.ConfigError, match="prompt holds text"):
        run.filter("prompt == 1")
    with pytest.raises(vf.ConfigError, match="None of those rows"):
        run.filter(scripted([[1]]).episodes)


@pytest.mark.parametrize("condition", ["rewrad > 0", "reward", [True], [0, 1], None])
def test_a_filter_that_is_no_condition_is_refused(condition):
    with pytest.raises(vf.ConfigError, match=r"columns are|filter takes"):
        scripted([[1], [0]]).filter(condition)


async def test_a_view_has_all_the_methods_of_a_run():
    run = scripted([[1, 0], [0, 0], [1, 1]], fields=[{"level": level} for level in (1, 2, 3)])
    view = run.filter("level != 2")
    assert (len(view), view.summary().mean, view.summary().owed, view.pass_at(2), len(view.messages)) == (
        4,
        0.75,
        0,
        1,
        8,
    )
    assert (len(view.filter("reward == 1")), view[2].task.data.idx, vf.compare(run, view).only_a) == (3, 2, 1)
    assert len(await vf.Env(["unrelated"], rewards=[lambda: 1]).replay(view)) == 4
    assert "filtered" in view._repr_html_()


async def test_list_runs_is_newest_first_and_passes_over_other_things(tmp_path):
    assert len(vf.list_runs("runs")) == 0
    for name in "ab":
        await vf.Env(["1"], rewards=[lambda: 1], name="mine").run(Policy().model, name=name)
    (tmp_path / "runs" / "notes").mkdir()
    assert vf.list_runs()[["name", "env", "model", "state", "mean"]].values.tolist() == [
        [name, "mine", "policy", "finished", 1] for name in "ba"
    ]


REPLIES = [
    '=HYPERLINK("http://127.0.0.1")',
    "+1+1",
    "@SUM(1)",
    "-2+3",
    "-5",
    "007",
    'a;=1,"é"\n😀',
    "\x1b[2J\x00",
    "#N/A",
]


@pytest.fixture
async def hostile():
    mixed = [1, "one", [1], {"a": None}, None, 2**70, True, 1.5, "x"]
    rows = [{"prompt": str(number), "mixed": value, "long": "😀" * 20_000} for number, value in enumerate(mixed)]
    return await vf.Env(rows, rewards=[lambda idx: idx or None]).run(Policy(lambda prompt: REPLIES[int(prompt)]).model)


def test_parquet_and_jsonl_hold_the_text_exactly(hostile):
    parquet = pd.read_parquet(hostile.export("out/run.parquet"))
    lines = [json.loads(line) for line in hostile.export("run.JSONL").read_text().splitlines()]
    assert list(parquet.reply) == [line["reply"] for line in lines] == REPLIES
    assert (math.isnan(parquet.reward[0]), lines[0]["reward"], lines[1]["reward"]) == (True, None, 1)
    assert (json.loads(parquet.mixed[3]), lines[5]["mixed"]) == ({"a": None}, 2**70)
    assert len(pd.read_parquet(hostile.export("messages.parquet", table="messages"))) == 18


def test_a_csv_has_no_formula_and_keeps_plain_numbers(hostile):
    with hostile.export("run.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["reply"] for row in rows] == [f"'{reply}" for reply in REPLIES[:4]] + REPLIES[4:]
    assert [row["reward"] for row in rows[:2]] == ["", "1.0"]


def test_a_sheet_has_only_text_where_text_was(hostile):
    columns = {
        column[0].value: column[1:] for column in openpyxl.load_workbook(hostile.export("run.xlsx")).active.columns
    }
    assert {cell.data_type for cell in columns["reply"]} == {"s"}
    assert [cell.value for cell in columns["reply"]] == [*REPLIES[:7], "\ufffd[2J\ufffd", "#N/A"]
    assert [cell.value for cell in columns["reward"][:2]] == [None, 1]
    assert "characters cut" in columns["long"][0].value
    assert len(columns["long"][0].value.encode("utf-16-le")) <= 2 * 32_767


@pytest.mark.parametrize(
    ("path", "table", "message"),
    [
        ("run.txt", "episodes", "must end in"),
        ("run.csv", "reward", "table must be"),
        ("runs/a/traces.jsonl", "episodes", "own files"),
    ],
)
async def test_a_bad_export_writes_nothing(path, table, message):
    run = await vf.Env(["q"]).run(says(""), name="a")
    before = files_in(".")
    with pytest.raises(vf.ConfigError, match=message):
        run.export(path, table=table)
    assert files_in(".") == before
