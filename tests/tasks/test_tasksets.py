import hashlib
import itertools
import json
import pickle
import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.support import Policy, run_python, says


class SumData(vf.TaskData):
    answer: int


class Settings(vf.TaskConfig):
    bonus: float = 0


class SumTask(vf.Task[SumData, vf.State, Settings]):
    @vf.reward
    def right(self, reply):
        return (reply == str(self.data.answer)) + self.config.bonus


class SumsConfig(vf.TasksetConfig):
    size: int = 10
    task: Settings = Settings()


class Sums(vf.Taskset[SumTask, SumsConfig]):
    made = 0

    def load(self):
        for number in itertools.count() if self.INFINITE else range(self.config.size):
            self.made += 1
            data = SumData(prompt=f"{number} + 1", answer=number + 1, id=f"id{number}", name=f"n{number}", idx=99)
            yield SumTask(data, self.config.task)


class Endless(Sums):
    INFINITE = True


def positions(tasks):
    return [task.data.idx for task in tasks]


async def test_the_class_style_runs_with_its_typed_config():
    run = await vf.Env(Sums({"size": 3, "task": {"bonus": 1}})).run(Policy().model)
    assert (list(run.episodes.reward), list(run.episodes["name"])) == ([2, 2, 2], ["n0", "n1", "n2"])
    with pytest.raises(vf.ConfigError, match="Did you mean 'size'"):
        Sums({"sise": 3})


def test_tasks_are_loaded_lazily_and_once():
    tasks = Sums()
    assert (repr(tasks.take(2)), tasks.made) == ("<Taskset Sums: loaded on demand>", 0)
    assert (tasks[2].answer, tasks.made) == (3, 3)
    assert (len(tasks), tasks[-1].data.idx, positions(tasks.shuffle().take(0)), tasks.made) == (10, 9, [], 10)
    with pytest.raises(IndexError, match="has 10 tasks"):
        tasks[10]
    with pytest.raises(TypeError, match=r"by position.*to_frame"):
        tasks["answer"]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda tasks: tasks.include([1, "4:9:2", range(2, 3)]), [1, 2, 4, 6, 8]),
        (lambda tasks: tasks.include("0,8:"), [0, 8, 9]),
        (lambda tasks: tasks.include(ids=["id3"], names="n5", keys=[tasks[7].key]), [3, 5, 7]),
        (lambda tasks: tasks.exclude(":7", names=["n8"]), [7, 9]),
        (lambda tasks: tasks.filter(lambda task: task.answer % 2).skip(1).take(2), [2, 4]),
        (lambda tasks: tasks.filter(lambda task: task["answer"] > 8), [8, 9]),
        (lambda tasks: tasks[2:8:3], [2, 5]),
        (lambda tasks: tasks[-2:], [8, 9]),
        (lambda tasks: tasks.take(99), list(range(10))),
    ],
)
def test_selection(select, expected):
    assert positions(select(Sums())) == expected


def test_shuffle_is_pythons_own_with_that_seed():
    expected = list(range(10))
    random.Random(5).shuffle(expected)
    assert positions(Sums().shuffle(5)) == positions(Sums().shuffle(np.int64(5))) == expected


@pytest.mark.parametrize("idx", [-1, "3:3", "0:4:0", "a", 1.5, [True]])
def test_a_bad_position_is_refused(idx):
    with pytest.raises(vf.ConfigError, match="idx cannot hold"):
        Sums().include(idx)


def test_an_entry_that_matches_nothing_warns():
    with pytest.warns(vf.VfnbWarning, match="No task has id 'typo'"):
        assert positions(Sums().include(ids=["typo", "id1"])) == [1]


async def test_an_infinite_taskset_works_once_it_has_an_end():
    tasks = Endless()
    assert (positions(tasks.skip(5).take(2)), positions(tasks.include("3:5")), tasks[40].answer) == ([5, 6], [3, 4], 41)
    assert "infinite" in tasks._repr_html_()
    assert (await vf.Env(tasks).run(Policy().model, n=4)).summary().mean == 1
    with pytest.raises(vf.ConfigError, match="with n="):
        await vf.Env(tasks).run(says(""))
    for endless in (
        tasks.shuffle,
        tasks.to_frame,
        tasks.__len__,
        lambda: tasks.include(ids="a"),
        lambda: tasks.exclude("3:"),
    ):
        with pytest.raises(vf.ConfigError, match=r"take\(n\)"):
            endless()


def test_a_source_that_raised_never_passes_for_a_shorter_taskset():
    def rows():
        yield "a"
        raise OSError("disk")

    tasks = vf.Taskset.from_rows(rows())
    with pytest.raises(OSError, match="disk"):
        len(tasks)
    with pytest.raises(vf.ConfigError, match="raised earlier"):
        len(tasks)


def test_to_frame_and_back():
    frame = Sums({"size": 2}).to_frame()
    assert list(frame) == ["task_idx", "task_key", "prompt", "id", "name", "answer"]
    again = vf.Taskset.from_frame(frame)
    assert [task.key for task in again] == list(frame.task_key)
    assert list(vf.Taskset.from_frame(pd.DataFrame({"prompt": []})).to_frame()) == ["task_idx", "task_key", "prompt"]


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
CALLED = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]


class Described(vf.TaskData):
    Level: int
    task_key: str


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": CHAT}, {"prompt": CALLED}, {"prompt": "text"}],
        [{"prompt": "a", "level": 3, "id": 7}, {"prompt": "b"}, {"prompt": "c", "level": 2**62 + 1}],
        [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2.5}, {"prompt": "c", "answer": True}],
        [{"prompt": "a", "question": "b", "state": 1, "timeout": 5, "task_idx": 4, "tags": ["x", {"y": None}]}],
        [vf.TaskData(description="d", system_prompt="", timeout={"agent": 5}), vf.TaskData(prompt="")],
        [Described(prompt="a", Level=1, task_key="k")],
    ],
)
def test_a_frame_of_tasks_gives_the_same_tasks_back(rows):
    tasks = vf.Taskset.from_rows(rows, prompt="prompt")
    again = vf.Taskset.from_frame(tasks.to_frame())
    assert [(task.key, task.prompt) for task in again] == [(task.key, task.prompt) for task in tasks]
    assert [task.key for task in vf.Taskset.from_frame(again.to_frame().iloc[::-1])] == [task.key for task in tasks][
        ::-1
    ]


def test_an_edited_frame_changes_only_the_edited_key():
    tasks = vf.Taskset.from_rows([{"prompt": CHAT, "answer": "1"}, {"prompt": "b", "answer": "2"}])
    edited = vf.Taskset.from_frame(tasks.to_frame().replace({"answer": {"2": "3"}}))
    assert [task.key for task in edited] == [
        tasks[0].key,
        vf.Taskset.from_rows([{"prompt": "b", "answer": "3"}])[0].key,
    ]


def test_a_reserved_field_name_is_refused():
    with pytest.raises(vf.ConfigError, match="task_image"):

        class Picture(vf.TaskData):
            image: str


def test_the_key_is_pinned_because_saved_runs_depend_on_it():
    task = vf.Taskset.from_rows([{"question": "café?", "answer": 4, "meta": {"b": None, "a": [1.5]}, "hint": None}])[0]
    text = b'{"answer":4,"meta":{"a":[1.5],"b":null},"prompt":"caf\\u00e9?"}'
    assert task.key == hashlib.sha256(text).hexdigest() == pickle.loads(pickle.dumps(task)).key


def test_the_key_is_the_same_in_every_process():
    source = "import vfnb as vf; print(vf.Env([{'prompt': 'q', 'tags': set('abcdef'), 'o': object()}]).tasks[0].key)"
    assert run_python(source).stdout == run_python(source).stdout


json_values = st.recursive(
    st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
fields = st.dictionaries(st.sampled_from(["answer", "level", "meta"]), json_values)


@given(fields, fields)
def test_keys_are_equal_just_when_content_is_whatever_the_order_and_position(one, other):
    first = vf.Taskset.from_rows([{"prompt": "q", **one}])[0]
    second = vf.Env([{"prompt": "earlier"}, dict(reversed({"prompt": "q", **other}.items()))], system_prompt="s").tasks[
        1
    ]
    assert (first.key == second.key) == (json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True))


async def test_an_overridden_key_is_shown_but_content_decides_what_a_resume_reuses():
    class Keyed(vf.Task):
        key = "mine"

    for prompt in "12":
        run = await vf.Env([Keyed(vf.TaskData(prompt=prompt))]).run(Policy().model, name="a", resume=True)
        assert run.episodes[["task_key", "reply"]].values.tolist() == [["mine", prompt]]
