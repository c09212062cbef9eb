import gzip
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vfnb as vf

ROWS = [
    {"question": "Café\u2028or tea?", "answer": "007", "level": 1, "tags": ["a"]},
    {"question": "Two\nlines", "answer": "1/2", "level": 2, "tags": []},
]
CHAT = [{"role": "user", "content": "Hi"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pd.DataFrame(ROWS)


def keys(tasks):
    return [task.key for task in tasks]


@pytest.fixture
def read(tmp_path):
    def read(content, name="tasks.json", **options):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return vf.Taskset.from_file(tmp_path / name, **options)

    return read


EITHER_SUFFIX = {
    "array": json.dumps(ROWS, indent=2),
    "lines": LINES,
    "crlf and blank lines": LINES.replace("\n", "\r\n\r\n"),
    "joined files with marks": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", ["tasks.json", "tasks.jsonl", "TASKS.NDJSON.GZ"])
@pytest.mark.parametrize("form", EITHER_SUFFIX)
def test_arrays_and_lines_give_the_same_tasks(read, form, name):
    assert keys(read(EITHER_SUFFIX[form], name)) == keys(vf.Taskset.from_rows(ROWS))


@pytest.mark.parametrize(
    "document",
    [
        {"version": 2, "authors": ["me"], "data": ROWS},
        FRAME.to_dict("list"),
        FRAME.set_axis([7, 3]).to_json(),
        *(FRAME.to_json(orient=orient) for orient in ("columns", "index", "split")),
        FRAME.to_json(orient="table", index=False),
    ],
)
def test_other_shapes_give_the_same_tasks(read, document):
    assert keys(read(document)) == keys(vf.Taskset.from_rows(ROWS))


@pytest.mark.parametrize(
    ("document", "rows"),
    [
        (["a", "b"], ["a", "b"]),
        (ROWS[0], ROWS[:1]),
        ({"messages": CHAT}, [CHAT]),
        ([CHAT, CHAT], [CHAT, CHAT]),
        ({"prompt": "a", "tests": [{"in": 1}]}, [{"prompt": "a", "tests": [{"in": 1}]}]),
        ({"prompt": ["a"], "info": [{"n": 1}]}, [{"prompt": "a", "info": {"n": 1}}]),
        ({"q1": {"prompt": "a"}, "q2": {"prompt": "b"}}, [{"id": "q1", "prompt": "a"}, {"id": "q2", "prompt": "b"}]),
    ],
)
def test_prompts_single_rows_and_rows_by_id(read, document, rows):
    assert keys(read(document)) == keys(vf.Taskset.from_rows(rows))


def test_an_object_that_could_be_a_row_or_hold_rows_is_refused(read):
    document = {"prompt": "Double it.", "tests": [{"input": "1"}, {"input": "2"}]}
    with pytest.raises(vf.ConfigError, match=r'one row.*split="tests"'):
        read(document)
    assert (len(read(document, split="tests")), len(read(document, format="jsonl"))) == (2, 1)


def test_values_keep_their_types(read):
    task = read([{"prompt": "a", "text": "4", "whole": 4, "real": 4.0, "flag": True, "nothing": None}])[0]
    assert [repr(task[name]) for name in ("text", "whole", "real", "flag", "nothing")] == [
        "'4'",
        "4",
        "4.0",
        "True",
        "None",
    ]


def test_several_arrays_are_splits(read):
    document = {"train": ROWS, "test": ROWS[:1]}
    assert len(read(document, split="test")) == 1
    with pytest.raises(vf.ConfigError, match="several splits: train, test"):
        read(document)
    with pytest.raises(vf.ConfigError, match="Did you mean 'train'"):
        read(document, split="trian")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: it is not valid JSON"),
        ('{"prompt": "a"}\n{"prompt": "b', "line 2: it is not valid JSON"),
        ('{"prompt": "a"}\n{\'prompt\': 1}\n', "line 2: .*double quotes"),
        ('[\n{"prompt": "a"},\n]', "spare comma"),
        ('[\n{"prompt": "a"},\n{"prompt": "a", "prompt": "b"},\n{}\n]', "line 3: two keys .* same name, 'prompt'"),
        ('{"prompt": "a"}\n42\n', "line 2: 42 is not a row"),
        ('[{"prompt": "a"}, null]', "item 2: None is not a row"),
        ('{"prompt": ["a", "b"], "answer": [1]}', "prompt has 2, answer has 1"),
        ('{"a": {"x": 1}, "b": {"x": 2}}', "columns or rows"),
        ('{"columns": ["prompt"], "data": [["a", "b"]]}', "lists with a value for each"),
        ('{"prompt": "a", "n": ' + "9" * 5_000 + "}", "too many digits"),
        ('{"prompt": "a", "n": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
        ("[" * 100_000, "limit of 64 levels"),
        ("[]", "no rows"),
        ("question,answer\na,b\n", 'format="csv"'),
    ],
    ids=lambda value: value[:30],
)
def test_broken_json_names_the_file_place_and_cause(read, content, message):
    with pytest.raises(vf.ConfigError, match=rf"tasks\.json.*{message}"):
        read(content)


texts = st.text(st.characters(codec="utf-8"), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.fixed_dictionaries({"prompt": texts, "gold": values}), min_size=1, max_size=3), st.booleans())
def test_what_the_json_module_writes_is_read_back(tmp_path_factory, rows, lines):
    path = tmp_path_factory.getbasetemp() / ("round_trip.jsonl" if lines else "round_trip.json")
    path.write_text("\n".join(json.dumps(part, ensure_ascii=False) for part in (rows if lines else [rows])), "utf-8")
    assert [{"prompt": task.prompt, "gold": task.gold} for task in vf.Taskset.from_file(path)] == rows
