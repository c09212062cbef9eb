import itertools

import numpy as np
import pandas as pd
import pytest

import vfnb as vf

CHAT = [{"role": "user", "content": "Hi"}]


def task(row, **options):
    return vf.Taskset.from_rows([row], **options)[0]


@pytest.mark.parametrize("column", ["prompt", "Question", " PROBLEM ", "instruction", "input", "messages", "Question:"])
def test_the_prompt_column_is_guessed(column):
    assert task({column: "Why?", "other": 1}).prompt == "Why?"


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "a", "label": 1}, {}, "there are 0 such.* The columns are: text, label"),
        ({"instruction": "a", "input": "b"}, {}, "there are 2 such.* The columns are: instruction, input"),
        ({"text": "a"}, {"prompt": "txet"}, "neither a column nor a template.*Did you mean 'text'"),
        ({"text": "a"}, {"prompt": ["text"]}, "takes a column, a template or a function"),
        ({"prompt": "a", "gold": 1}, {"answer": "glod"}, "Did you mean 'gold'"),
        ({"prompt": "a"}, {"answer": "prompt"}, "both the prompt and the answer"),
        ({"prompt": "a", "Best Answer": 1, "best_answer": 2}, {}, "would both be called 'best_answer'"),
        ({"prompt": ["a", "b"]}, {}, "Row 0: .*not a chat message"),
        ({"messages": '[{"role": '}, {}, "Row 0: the 'messages' cell is not valid JSON"),
        (42, {}, "Row 0 is 42"),
    ],
)
def test_a_row_that_cannot_be_a_task_is_explained(row, options, message):
    with pytest.raises(vf.ConfigError, match=message):
        task(row, **options)


def test_a_row_without_the_prompt_column_is_refused():
    with pytest.raises(vf.ConfigError, match=r"Row 1: it has no 'question'. The columns are: qestion"):
        vf.Taskset.from_rows([{"question": "a"}, {"qestion": "b"}])


@pytest.mark.parametrize(
    ("column", "field"),
    [
        ("Best Answer", "best_answer"),
        ("Price ($)", "price"),
        ("Größe", "größe"),
        ("उत्तर", "उत्तर"),
        ("2024", "task_2024"),
        ("class", "task_class"),
        ("?", "unnamed"),
        *((name, f"task_{name}") for name in ("idx", "timeout", "description", "image", "reply", "state", "self")),
    ],
)
def test_a_column_becomes_a_field_that_a_function_can_ask_for(column, field):
    made = task({"prompt": "a", column: "value"})
    assert made[field] == "value"
    assert (made.data.idx, made.data.timeout, made.data.description) == (0, None, None)


def test_clashing_columns_get_the_same_fields_in_any_order():
    row = {"prompt": "a", "state": 1, "task_state": 2, "_id": 3, "id": 4}
    made = [task(dict(items)) for items in itertools.permutations(row.items())]
    assert len({one.key for one in made}) == 1
    assert (made[0].task_task_state, made[0].task_state, made[0].task_id, made[0].id) == (1, 2, 3, "4")


def test_named_prompt_and_answer_columns_displace_their_namesakes():
    made = task({"Text": "a", "prompt": "b", "Gold Label": "c", "answer": "d"}, prompt="text", answer="gold_label")
    assert (made.prompt, made.task_prompt, made.answer, made.task_answer) == ("a", "b", "c", "d")


def test_id_name_and_system_prompt_are_text():
    data = task({"prompt": 12, "ID": 7, "name": "", "System Prompt": "Be brief."}).data
    assert (data.prompt, data.id, data.name, data.system_prompt) == ("12", "7", None, "Be brief.")


def test_a_function_makes_the_prompt():
    made = task({"Two Words": "a"}, prompt=lambda row: [{"role": "user", "content": row["Two Words"] * 2}])
    assert (made.data.prompt_text, made.two_words) == ("aa", "a")


@pytest.mark.parametrize(
    "messages", [CHAT, tuple(CHAT), CHAT[0], np.array(CHAT), '[{"role": "user", "content": "Hi"}]']
)
def test_chat_messages_come_in_several_forms(messages):
    assert task({"messages": messages}).key == task(CHAT).key


def test_a_frame_gives_plain_values():
    frame = pd.DataFrame(
        {
            "question": ["a", "b"],
            "id": [1, None],
            "level": pd.array([3, None], dtype="Int64"),
            "count": [1, 2],
            "tags": [np.array([1, 2]), None],
            "day": pd.to_datetime(["2024-01-02", None]),
        },
        index=pd.Index(["x", "y"], name="source"),
    )
    first, second = vf.Taskset.from_frame(frame)
    assert repr([first.id, first.level, first["count"], first.tags, first.source]) == "['1', 3, 1, [1, 2], 'x']"
    assert [second.id, second.level, second.tags, second.day] == [None] * 4


def test_a_frame_and_its_rows_give_the_same_keys():
    rows = [{"question": "a", "answer": 1.5, "note": "x"}, {"question": "b", "answer": 2.0}]
    from_frame = vf.Taskset.from_frame(pd.DataFrame(rows, index=[9, 4]))
    assert [one.key for one in from_frame] == [one.key for one in vf.Taskset.from_rows(rows)]


def test_a_frame_with_a_repeated_column_is_refused():
    with pytest.raises(vf.ConfigError, match="two columns called 'prompt'"):
        vf.Taskset.from_frame(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]))


def test_a_stream_may_add_a_column_later():
    tasks = vf.Taskset.from_rows(iter([{"prompt": "a"}, {"prompt": "b", "State": 1}]))
    assert tasks[1].task_state == 1
