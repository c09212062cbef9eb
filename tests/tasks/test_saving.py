import datetime
import enum
import io
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import BaseModel, Field, field_serializer

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, correct, resume
from vfnb.records.task_data import field_values

RED, BLUE = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add."},
    {"role": "assistant", "tool_calls": [{"id": "1", "name": "add", "arguments": "{}"}]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]


def jpeg():
    RED.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def saved_and_loaded(tasks, name="tasks.jsonl"):
    loaded = vf.Taskset.from_file(tasks.save(name))
    assert [task.key for task in loaded] == [task.key for task in tasks]
    return loaded


@pytest.mark.parametrize(
    "rows",
    [
        ["only a prompt", '[{"role": "user", "content": "text that looks like a chat"}]', "é\u2028\r\n中 ```"],
        [{"messages": CHAT, "system_prompt": "Other.", "id": 7, "name": "n"}],
        [{"question": "q", "a": 1}, {"question": "r", "b": None}],
        [{"prompt": "q", "Best Answer": 1, "class": 2, "2024": 3, "state": 4, "timeout": 5, "idx": 6, "名前": 7}],
        [{"prompt": "q", "task_idx": "a", "task_key": "b", "image": "c", "schema": "d", "description": "e"}],
        [{"prompt": "q", "info": {"A b": [1, {"": None}], "big": 2**70}, "empty": [], "ratio": 1.0}],
        [{"prompt": "q", "pair": (1, "a"), "set": {1, 2}, "raw": b"\x00", "by_id": {1: [(2,)]}, "none": set()}],
        [{"prompt": "q", "odd": {"__python_literal__": "(1,)"}}],
        [{"question": "q", "image": jpeg()}, {"question": "r", "image": {"bytes": jpeg(), "path": "r.jpg"}}],
        [{"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": "https://x.invalid/a.png"}]}]}],
    ],
)
def test_a_saved_taskset_has_the_same_keys_and_values(rows):
    tasks = vf.Taskset.from_rows(rows)
    for name in ("tasks.jsonl", "folder/tasks.jsonl.gz"):
        assert [field_values(task.data) for task in saved_and_loaded(tasks, name)] == [
            field_values(task.data) for task in tasks
        ]


def test_images_stay_where_they_were_placed():
    rows = [{"text": "q", "left": RED, "hidden": [BLUE], "answer": BLUE, "input": "another prompt column"}]
    tasks = vf.Taskset.from_rows(rows, prompt="{text} {left}")
    (task,) = saved_and_loaded(saved_and_loaded(tasks))
    assert task.prompt == tasks[0].prompt and task.hidden[0].tobytes() == task.answer.tobytes() == BLUE.tobytes()


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    LEAVES, lambda one: st.lists(one) | st.tuples(one) | st.dictionaries(st.text(), one), max_leaves=6
)


@given(st.text(), VALUES)
def test_any_text_and_plain_value_comes_back(prompt, value):
    (task,) = saved_and_loaded(vf.Taskset.from_rows([{"prompt": prompt, "value": value}]))
    assert (task.prompt, task.value) == (prompt, value)


async def test_a_run_of_a_view_resumes_from_its_file_with_no_call():
    policy, view = Policy(), vf.Taskset.from_rows(sums(9)).shuffle(1).filter(lambda task: task.answer != "3")[1:5]
    await resume(vf.Env(view, rewards=[correct]), policy.model)
    run = await resume(vf.Env(view.save("view.jsonl"), rewards=[correct]), policy.model)
    assert (len(policy.prompts), run.summary().scored) == (4, 4)


class Point(BaseModel):
    x: int


class SumData(vf.TaskData):
    answer: tuple[int, int] = (1, 2)
    point: Point = Point(x=1)
    hint: str | None = None


def test_a_class_of_task_gives_its_data():
    class Sum(vf.Task[SumData]):
        pass

    data = SumData(prompt="q", system_prompt="", timeout=vf.TaskTimeout(agent=5))
    row = {"prompt": "q", "level": np.int64(3), "gap": float("nan")}
    first, second = saved_and_loaded(vf.Taskset.from_rows([Sum(data), row]))
    assert (first.answer, first.point, first.hint, first.timeout.agent) == ((1, 2), {"x": 1}, None, 5)
    assert (second.level, second.gap) == (3, None)


class Keyed(vf.Task):
    key = "mine"


class Secretive(vf.TaskData):
    solution: str = Field(default="s", exclude=True)


class Rounded(vf.TaskData):
    value: float = 1.26

    @field_serializer("value")
    def _round(self, value):
        return round(value)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"prompt": "q", "day": datetime.date(2020, 1, 1)}, r"field 'day' \(date\) would come back as another"),
        ({"prompt": "q", "grid": np.eye(2)}, "field 'grid'"),
        ({"prompt": "q", "limits": [float("inf")]}, "field 'limits'"),
        ({"prompt": "q", "check": len}, "field 'check'"),
        ({"prompt": "q", "colour": enum.Enum("Colour", "red").red}, "field 'colour'"),
        (Keyed(vf.TaskData(prompt="q")), "Keyed has a key of its own"),
        (vf.SandboxData(prompt="q", workdir="/app"), "sandbox's 'workdir'"),
        (Secretive(prompt="q"), "does not save its field 'solution'"),
        (Rounded(prompt="q"), "field 'value'"),
    ],
)
def test_what_would_not_come_back_is_refused_and_the_old_file_stays(task, cause):
    Path("tasks.jsonl").write_text("old")
    with pytest.raises(vf.ConfigError, match=f"Nothing was saved, because of task 1: .*{cause}"):
        vf.Taskset.from_rows(["fine", task]).save("tasks.jsonl")
    assert os.listdir() == ["tasks.jsonl"] and Path("tasks.jsonl").read_text() == "old"


def test_other_refusals_name_their_cause():
    tasks, deep = vf.Taskset.from_rows(["q"]), []
    for _ in range(70):
        deep = [deep]
    for refused, path, cause in [
        (tasks, "a.csv", "saved as .jsonl"),
        (tasks.take(0), "a.jsonl", "no tasks to save"),
        (vf.Taskset.from_rows(map(str, itertools.count()), infinite=True), "a.jsonl", "Saving needs an end"),
        (vf.Taskset.from_rows([{"prompt": "q", "deep": deep}]), "a.jsonl", "would not load"),
    ]:
        with pytest.raises(vf.ConfigError, match=cause):
            refused.save(path)
    Path("taken.jsonl").mkdir()
    with pytest.raises(vf.StorageError, match="Cannot write"):
        tasks.save("taken.jsonl")
    assert os.listdir() == ["taken.jsonl"]


def test_a_literal_in_a_file_is_never_executed():
    row = '{"task_idx": 0, "task_key": "", "prompt": "q", "x": {"__python_literal__": "open(\'ran\', \'w\')"}}'
    Path("a.jsonl").write_text(row)
    with pytest.raises(vf.ConfigError, match="must be a Python literal"):
        vf.Taskset.from_file("a.jsonl")
    assert not Path("ran").exists()
