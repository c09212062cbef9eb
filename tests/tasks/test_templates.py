import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vfnb as vf

ROW = {
    "text": "Hi {answer}",
    "answer": "SECRET",
    "Source Language": "English",
    "Price ($)": 3,
    "b": 2.5,
    "choices": ["x", "y"],
    "info": {"topic": "maps"},
}


def prompt(template, row=ROW):
    return vf.Taskset.from_rows([row], prompt=template)[0].prompt


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Translate: {text}", "Translate: Hi {answer}"),
        ("{b}?", "2.5?"),
        ("{Source Language}, {source_language}, { b }, {Price ($)}", "English, English, 2.5, 3"),
        ("{b:.2f} {choices[1]} {choices[-2]!r} {info[topic]} {info.topic}", "2.50 y 'x' maps maps"),
        ('{b} as {{"answer": {{"n": 1}}}}', '2.5 as {"answer": {"n": 1}}'),
        ('{b:.2f} as {"answer": {"n": 1}}', '2.50 as {"answer": {"n": 1}}'),
        ('{"n": {b}}', '{"n": 2.5}'),
        ("{b} as {answer: number}", "2.5 as {answer: number}"),
        (r"{b} in \boxed{}", r"2.5 in \boxed{}"),
        (r"{b} in \boxed{{}}", r"2.5 in \boxed{}"),
        (r"{b} in \boxed{answer}", r"2.5 in \boxed{answer}"),
        (r"{b} in \boxed{{answer}}", r"2.5 in \boxed{answer}"),
        (r"{b} in \boxed{\text{answer}}", r"2.5 in \boxed{\text{answer}}"),
        (r"\sqrt{{{b}}}", r"\sqrt{2.5}"),
        (r"\frac{a}{b} x_{ij} {1, 2} {n} {b}", r"\frac{a}{b} x_{ij} {1, 2} {n} 2.5"),
        ("{} {{answer}} {b} }", "{} {{answer}} 2.5 }"),
    ],
)
def test_columns_are_filled_in_and_other_braces_stay(template, expected):
    assert prompt(template) == expected


def test_the_columns_of_a_template_stay_fields():
    task = vf.Taskset.from_rows([{"question": "a", "prompt": "b"}], prompt="{question} {prompt}")[0]
    assert (task.prompt, task.question, task.task_prompt) == ("a b", "a", "b")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{b} {txet}", "names {txet}, which is not a column. Did you mean 'text'"),
        ("{b} {choises[0]}", "Did you mean 'choices'"),
        ("Translate this", "neither a column nor a template"),
        ("{{text}}", "neither a column nor a template"),
        ("{choices[5]}", "Row 0: .*does not fit"),
        ("{text:.2f}", "Row 0: .*does not fit"),
    ],
)
def test_a_bad_template_is_explained(template, message):
    with pytest.raises(vf.ConfigError, match=message):
        prompt(template)


@pytest.mark.parametrize("second", [{}, {"text": None}, {"text": float("nan")}])
def test_a_missing_value_never_reaches_a_prompt(second):
    with pytest.raises(vf.ConfigError, match="Row 1: it has no 'text'"):
        vf.Taskset.from_rows([{"text": "a"}, second], prompt="Say {text}")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["{{", "}}", "{text}", "{b:>6}", "{choices[0]}", "answer", " ", '"', "\n", "^"])))
def test_a_template_agrees_with_str_format(parts):
    template = "".join(parts) + "{text}"
    assert prompt(template) == template.format(**ROW)
