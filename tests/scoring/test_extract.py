import doctest
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared import shared_rows
from vfnb import extract

seeded = settings(derandomize=True, deadline=None, database=None)
EXTRACTORS = [getattr(extract, name) for name in extract.__all__]
EVERY_FORM = '<answer>B</answer> \\boxed{1} {"a": 1}\n```\nx\n```\n'
PIECES = [
    *'{}[]()"\\$*.,-/^%=:?\n 019AIbe\x02−²½',
    *["<think>", "</think>", "<answer>", "</answer>", "\\boxed{", "\\frac", "\\text{", "```", "**", "####"],
    *[" or ", "Answer:", "the answer is ", "wait, no", " million", "not "],
]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (" plain ", "plain"),
        ("<think>a</think>\nb", "b"),
        ("<THINKING>a</THINKING>b", "b"),
        ("a</think>b", "b"),
        ("<think>a</think>b</think>c", "c"),
        ("<think>a<think>b</think>c", "c"),
        ("4<think>a</think>2", "4\n2"),
        ("<think>a", None),
        ("b<think>a", None),
        ("<think>a</think> ", None),
    ],
)
def test_without_thinking(text, said):
    assert extract.without_thinking(text) == said


@pytest.mark.parametrize("extractor", EXTRACTORS)
@pytest.mark.parametrize(
    "text", [None, "", f"<think>{EVERY_FORM}</think>", f"{EVERY_FORM}</think>", f"<think>{EVERY_FORM}"]
)
def test_nothing_is_extracted_from_thinking(extractor, text):
    assert extractor(text) is None


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_a_reply_must_be_text(extractor):
    with pytest.raises(TypeError, match="Pass a string"):
        extractor([{"role": "assistant", "content": "1"}])


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"\boxed{\frac{1}{2}}", r"\frac{1}{2}"),
        (r"\boxed{1} then \fbox { 2 }", "2"),
        (r"\boxed{\{1\}}", r"\{1\}"),
        (r"\boxed{\left\{1\right.}", r"\left\{1\right."),
        (r"\boxed{\boxed{3}}", "3"),
        (r"\boxed{3}, in \boxed{} as asked", "3"),
        (r"\boxed{3} no, \boxed{4", None),
        ("3", None),
    ],
)
def test_boxed(text, content):
    assert extract.boxed(text) == content


def test_the_last_box_of_every_math500_solution_is_its_answer():
    rows = shared_rows("data/math500/test.jsonl")
    assert [extract.boxed(row["solution"]) for row in rows] == [row["answer"].strip() for row in rows]


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<think><answer>X</answer></think><answer>B</answer>", "B"),
        ("<answer>a</answer><ANSWER id='2'>\nb < c\n</Answer>", "b < c"),
        ("I use <answer> tags: <answer>b</answer>", "b"),
        ("<answer>a</answer><answer>b", None),
        ("<answers>a</answers>", None),
        ("<answer> </answer>", None),
    ],
)
def test_tag(text, content):
    assert extract.tag(text) == content


def test_a_tags_name_is_literal():
    assert extract.tag("<a.b>1</a.b><axb>2</axb>", "a.b") == "1"


@pytest.mark.parametrize("name", ["", "<answer>", "think"])
def test_a_tag_that_could_never_be_found_is_an_error(name):
    with pytest.raises(ValueError, match="tag"):
        extract.tag("text", name)


@pytest.mark.parametrize(
    ("text", "language", "source"),
    [
        ("```\na\n```\n```js\nb\n```", None, "b"),
        ("```Py\na\n```\n```\nb\n```", "python", "a"),
        ("```\na\n```\n```js\nb\n```", "python", "a"),
        ("```js\nb\n```", "python", None),
        ("```python\n    return 1\n```", None, "    return 1"),
        ("1. Run:\n   ```\n   if a:\n       b\n   ```", None, "if a:\n    b"),
        ("````md\n```\na\n```\n````", None, "```\na\n```"),
        ('```\ndef f():\n    """\n    ```\n    """\n```', None, 'def f():\n    """\n    ```\n    """'),
        ("~~~\r\na\r\n~~~\r\n", None, "a"),
        ("<answer>```python\na\n```</answer>", "python", "a"),
        ("```\na\n```\n```\nb", None, None),
        ("```\n\n```", None, None),
        ("Use ```a``` here", None, None),
    ],
)
def test_code(text, language, source):
    assert extract.code(text, language) == source


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": 1} or rather {"a": {"b": [2]}}.', {"a": {"b": [2]}}),
        ("```json\n[1, true, null]\n```", [1, True, None]),
        ('{"a": "}\\"]"}', {"a": '}"]'}),
        ('On [0, 1) a 5" {set} gives {"a": 1}, see x[0] and [this](url).', {"a": 1}),
        ("{}", {}),
        ('{"a": 1}, as [1] and [2, 3] show.', {"a": 1}),
        ("It is [1, 2], or rather [3, 4]", [3, 4]),
        ('{"a": {"b": 1}, "c": ', None),
        ('{"a": oops, "b": {"c": 1}}', None),
        ("{'a': [1]}", None),
        ('{"a": 1} then {"a": 2,}', None),
        ('{"a": NaN}', None),
        ("42", None),
        ("As [1] shows, there is none.", None),
    ],
)
def test_json(text, value):
    assert extract.json(text) == value


@pytest.mark.parametrize(("text", "value"), [("$18.00", 18), ("0.1", 0.1), ("1/4", 0.25), ("50%", 50), ("0", 0)])
def test_a_number_is_an_int_when_whole(text, value):
    found = extract.number(text)
    assert (found, type(found)) == (value, type(value))


def test_choice_reads_only_the_given_letters():
    assert [extract.choice("Answer: e", "ABCD"), extract.choice("Answer: e"), extract.choice("K", "jk")] == [
        None,
        "E",
        "K",
    ]


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text('ab{}[]"\\\n'),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"}'), inner, max_size=3),
        max_leaves=8,
    )
)
def test_json_survives_surrounding_prose(value):
    assert extract.json(f"Here {{you}} go: {json.dumps([value])} Done.") == [value]


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_thinking_never_changes_what_is_extracted(text):
    for extractor in EXTRACTORS:
        assert extractor(f"<think>{EVERY_FORM}</think>{text}") == extractor(text)


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["{", "[", "9", "<think>", "`", "\\boxed{", "<answer>", "<answer ", '{"a":', "\\"])
def test_a_megabyte_of_one_token_holds_no_answer(piece):
    text = piece * (1_000_000 // len(piece))
    assert {extractor(text) for extractor in EXTRACTORS if extractor is not extract.without_thinking} == {None}


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_the_example_in_the_docstring_holds(extractor):
    (example,) = doctest.DocTestFinder().find(extractor, globs=vars(extract).copy())
    assert doctest.DocTestRunner().run(example) == (0, 1)
