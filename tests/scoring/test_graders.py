import doctest
import inspect
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared import shared_rows
from vfnb import extract, graders

seeded = settings(derandomize=True, deadline=None, database=None)
# `code` takes tests in place of an answer; see test_code_grader.py.
GRADERS = [getattr(graders, name) for name in graders.__all__ if name != "code"]


@pytest.mark.parametrize(
    "reply",
    [
        "18",
        "18.0",
        "+18",
        "18!",
        "*18*",
        "`18`",
        "18kg",
        "18 cm²",
        "It is $18$.",
        "答案是18。",
        "So she makes **$18** every day.",
        "The answer is 18, since 9 * 2 = 18 for 9 eggs",
        "The answer is 18 (9 × 2).",
        "The answer is 9 * 2 = 18.",
        "The answer is 18, not 17.",
        "18 is the answer.",
        "18. She sells the rest.",
        "Final answer:\n\n$$\\boxed{18}$$",
        "Final Answer: The final answer is $\\boxed{18}$. I hope it is correct.",
        "### Final Answer\n\nJanet makes **\\$18** a day from 9 eggs.",
        "**Answer:** 18\n\nExplanation: 16 - 7 = 9 eggs, sold at $2.",
        '{"steps": 3, "answer": 18, "confidence": 0.9}',
        "<answer>18</answer>",
        "<answer>\\boxed{18}</answer>",
        "I will use <answer>...</answer> tags. <answer>18</answer>",
        "<think>17 or 19</think>18",
        r"\boxed{\$18}",
        r"\boxed{x = 18}",
        r"\boxed{9 \times 2 = 18}",
        r"\boxed{18 \text{ cm}^2}",
        r"\boxed{\textbf{18}}",
        r"\boxed{18^\circ}",
        r"\boxed{18} after 3 days with 9 eggs",
        r"\boxed{18}, or \boxed{\frac{36}{2}}",
        "\\[\n9 \\times 2 = 18 \\text{ dollars}\n\\]",
        "9 eggs * $2 = $18",
        r"So $2x = 36$, or $x = \boxed{18}$.",
        "That is 216 / 12 = 18 dozen eggs.",
        "#### 1. Count the eggs\n16 - 7 = 9\n#### 2. Sell them\nShe makes $18.",
        "1. She has 9 eggs.\n2. She makes $18.",
        "#### 18\n\nThat took 2 steps.",
        "A: 5 apples\nB: 13 apples\nTogether they have 18.",
        "The answer is found by adding 9 and 9. That gives 18.",
        "After 3 weeks, 18 remain.",
        "The total cost for 9 eggs is $18.",
        "The sum of 8 and 10 is 18.",
        "She has 16 - 7 = 9 eggs, so she makes $18.",
        "Since she sells 9 eggs at $2, she makes $18.",
        "The answer is 18, 9 eggs at $2 each.",
        "The answer is 18 = 9 * 2.",
        "The answer is 18; she sells 9 eggs.",
        "The answer is 18, and she sells 9 eggs.",
        "She makes $18 (9 eggs, $2 each).",
        "The answer is 18. Let me know if you want 2 or 3 more.",
        "x = -3 or x = 18. A length is positive, so the answer is 18.",
        "The answer is 17. Wait, I made a mistake. The answer is 18.",
        r"\boxed{17} Oops, I miscounted. \boxed{18}",
        r"She has \boxed{9} eggs. At $2 each, 9 * 2 = \boxed{18}",
        r"Eggs: \boxed{9}. Final answer: \boxed{18}",
        "<answer>17</answer> Sorry, I misread. <answer>18</answer>",
    ],
)
def test_ways_to_answer_18(reply):
    assert graders.number(reply, 18) == 1.0
    assert [graders.number(reply, other) for other in (2, 3, 9, 17, -18)] == [0.0] * 5


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot say.",
        "maybe 41, or 42",
        "41 or 42",
        "41, 42",
        "41-42",
        "41 to 42",
        "between 41 and 42",
        "**41** or **42**",
        "41 apples or 42 apples",
        "x = 41 or x = 42",
        "It is 41, maybe 42.",
        "It is 41. Or 42?",
        "It could be 41. Then again it might be 42.",
        "It is 41. It is 42.",
        "Is it 41? Is it 42?",
        "In 41, 42",
        "40 41 42",
        "40\n41\n42",
        "- 41\n- 42",
        "1. 41\n2. 42",
        "39 then 40 then 41 then 42",
        ", ".join(map(str, range(43))),
        "The answer is 42 or 41.",
        "The answer is 42 (or 41).",
        "The answer is 42, 41, 40",
        "The answer is 42 or 42 or 41",
        "The answer is 42. Or maybe 41.",
        "The answer is 41. The answer is 42.",
        "The answer is either 41 or 42.",
        "Final answer: 41\nFinal answer: 42",
        "#### 41\n#### 42",
        r"\boxed{41} or \boxed{42}",
        r"\boxed{41} \boxed{42}",
        "\\boxed{41}\n\\boxed{42}\n\\boxed{42}",
        r"\boxed{41}. Alternatively, 6 * 7 = \boxed{42}",
        r"If so, \boxed{41}; otherwise \boxed{42}",
        r"41 or \boxed{42}",
        r"\boxed{42} or 41",
        r"\boxed{41, 42}",
        r"\boxed{x = 41 \text{ or } x = 42}",
        "<answer>41</answer><answer>42</answer>",
        "<answer>41 or 42</answer>",
        "<answer>41</answer> \\boxed{42}",
        "The answer is not 42.",
        r"It is not \boxed{42}",
        "6 * 7 = 42\nFinal answer: unknown",
        "He has 42 eggs. How many are left?",
        "more than 42",
        "42 or more",
        "-(42)",
        "Option 1: 41\nOption 2: 42",
        r"\boxed{\text{at least } 42}",
        r"\boxed{x^2 = 42}",
        "<think>42",
        "<think>42</think>",
        r"\boxed{42",
        "<answer>42",
        r"42, so \boxed{x}",
        "41 + 42",
        "41 * 42 =",
        "41:42",
        "42/0",
        "±42",
        "42²",
        "42x",
        "x - 42",
        "x > 42",
        r"\sqrt{42}",
        r"42\pi",
        r"\boxed{42\sqrt{41}}",
        r"\boxed{42!}",
        r"\boxed{42_5}",
        r"\boxed{(42, \infty)}",
        r"\boxed{x \le 42}",
        r"\boxed{2x = 42}",
        r"\frac{\pi}{42}",
        "1e999999999999",
    ],
)
def test_replies_with_no_single_number(reply):
    assert extract.number(reply) is None
    assert graders.number(reply, [41, 42]) == 0.0


@pytest.mark.parametrize(
    "reply",
    [
        "It is not 17, it is 18.",
        "<answer>She makes $18 from 9 eggs.</answer>",
        "The answer should be 20 minus the 2 eaten. So 20 - 2 = 18.",
        "It is 18.\n\nWritten by GPT-4.",
        "It takes 18 hours to clean 9 rooms.",
        "Janet makes $18 every day by selling 9 eggs.",
        "She makes $18. Would you like 2 more examples?",
        "The answer is 18 hours, or 1080 minutes.",
        "The answer is 18, but 18 is wrong.",
        "The answer is 18, 19 or 20.",
    ],
)
def test_what_is_ambiguous_is_no_answer(reply):
    assert graders.number(reply, [2, 4, 9, 17, 18, 20, 1080]) == 0.0


@pytest.mark.parametrize(
    "prose",
    [
        'By "total" I mean all of them.',
        "Wait, that's wrong: 9 * 2 = 17.",
        "Actually, it's 17.",
        "Sorry, I cannot be sure.",
        "Alternatively, one could add 9 and 8.",
        "I hope the answer is helpful.",
        "The answer is based on the table.",
        "Let us check the answer: 9 + 8 = 17.",
        "Explanation of the answer: she sells 9 eggs.",
        "A common wrong answer is 17.",
    ],
)
@pytest.mark.parametrize("form", [r"\boxed{{{}}}", "<answer>{}</answer>", "Answer: {}", "So the answer is {}."])
def test_prose_after_a_declaration_changes_nothing(form, prose):
    cases = [(graders.number, "18"), (graders.math, "18"), (graders.choice, "B"), (graders.exact, "Paris")]
    assert [grader(f"{form.format(answer)}\n{prose}", answer) for grader, answer in cases] == [1] * 4


@pytest.mark.parametrize(
    ("grader", "reply", "answer", "reason"),
    [
        (graders.number, r"\boxed{17}", 18, "read “17” in the box"),
        (graders.number, "#### 18", 18, "read “18” after “####”"),
        (graders.number, "She has 18.", 18, "read “18” with no declaration"),
        (graders.number, "The answer is 17 or 18.", 18, "several numbers: “17, 18”"),
        (graders.number, "The answer is at most 9.", 9, "not one number after “The answer is”: “at most 9.”"),
        (graders.number, r"\boxed{18", 18, "the last box never closes"),
        (graders.number, "I cannot solve problem 3.", 3, "the reply refuses to answer"),
        (graders.exact, "<answer>Lyon</answer>", "Paris", "read “Lyon” in the tag"),
        (graders.exact, "x" * 10_000, "Paris", f"read “{'x' * 59}…” with no declaration"),
        (graders.math, "<think>5", "5", "the reply is empty, or all thinking"),
        (
            graders.json_schema,
            "[1]",
            {"items": {"type": "string"}},
            "read “[1]” as JSON: at $[0], 1 is not of type 'string'",
        ),
    ],
    ids=lambda value: str(value)[:20] if not callable(value) else None,
)
def test_a_score_says_what_was_read(grader, reply, answer, reason):
    assert grader(reply, answer).reason == reason


def test_the_shared_faulty_replies_are_scored_rightly():
    rows = [row for row in shared_rows("repro/graders.jsonl") if row["grader"] != "code"]
    assert [getattr(graders, row["grader"])(row["reply"], row["answer"]) for row in rows] == [
        row["want"] for row in rows
    ]


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        ("The answer is 25", 5, 0),
        ("5", "−5", 0),
        ("33.14", 3.14, 0),
        ("$29.00.", 29, 1),
        ("The answer is 72, in total, so", 72, 1),
        (r"\left( 3, \frac{\pi}{2} \right)", 3, 0),
        (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", 3, 0),
        ("−5", -5, 1),
        ("-$5", -5, 1),
        ("$-5", -5, 1),
        ("-$ 5", -5, 1),
        ("x = - 5", -5, 1),
        (r"\boxed{- 5}", -5, 1),
        ("negative 5", -5, 1),
        ("€1,234,567.50", "1234567.5", 1),
        (r"\boxed{1{,}000}", "1\u202f000", 1),
        (r"10,\!080", 10080, 1),
        ("1/2", 0.5, 1),
        (".5", Fraction(1, 2), 1),
        (r"-\dfrac{1}{2}", Decimal("-0.50"), 1),
        (r"\frac12", "½", 1),
        (r"1\frac{1}{2}", "1 1/2", 1),
        ("1/3", 1 / 3, 1),
        ("0.333", "1/3", 0),
        ("The answer is 1/3, or about 0.33.", "1/3", 1),
        ("1.5e3", 1500, 1),
        (r"1.5 \times 10^{-3}", 0.0015, 1),
        ("3×10⁸ m/s", 3e8, 1),
        ("1.8 billion", 1_800_000_000, 1),
        ("1.8 billion", 1.8, 0),
        ("50%", 50, 1),
        ("50%", 0.5, 1),
        ("0.5", "50%", 1),
        ("50", "50%", 1),
        ("0.5%", "50%", 0),
        ("1800%", 18, 0),
        ("The answer is 0.5, or 50%.", 0.5, 1),
        ("0.1", np.float32(0.1), 1),
        ("7", np.int64(7), 1),
        ("0", 0, 1),
        ("9007199254740993", 2**53, 0),
        ("0.10000000000000000001", 0.1, 0),
        ("18", "9 * 2 = <<9*2=18>>18 for 9 eggs\n#### 18", 1),
        ("18", "She has 9 eggs.\nA: 18", 1),
        ("18", r"Twice 9 is $\boxed{18}$.", 1),
        ("18", "18 dollars", 1),
        ("2", [1, "2"], 1),
        ("2", np.array([1, 2]), 1),
        ("3", {1, 2}, 0),
    ],
)
def test_number(reply, answer, score):
    assert graders.number(reply, answer) == score


@pytest.mark.parametrize(
    ("reply", "answer", "options", "score"),
    [
        ("1.1", 1, {"tolerance": 0.1}, 1),
        ("1.11", 1, {"tolerance": 0.1}, 0),
        ("-101", -100, {"rel_tolerance": 0.01}, 1),
        ("-102", -100, {"rel_tolerance": 0.01}, 0),
        ("maybe 41, or 42", 42, {"require_box": True}, 0),
        ("The answer is 42", 42, {"require_box": True}, 0),
        ("<answer>42</answer>", 42, {"require_box": True}, 0),
        (r"\boxed{42}. The answer is 42.", 42, {"require_box": True}, 1),
        (r"\boxed{42}. Sorry, the answer is 41.", [41, 42], {"require_box": True}, 0),
    ],
)
def test_number_options(reply, answer, options, score):
    assert graders.number(reply, answer, **options) == score


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "0.1", None])
def test_a_bad_tolerance_is_an_error(value):
    with pytest.raises(ValueError, match="tolerance must be"):
        graders.number("1", 1, tolerance=value)


@pytest.mark.parametrize("grader", GRADERS)
@pytest.mark.parametrize(
    "answer", [None, float("nan"), np.float32("nan"), Decimal("NaN"), pd.NA, "", " ", [], [None], {"a": 1}]
)
def test_a_missing_reference_is_an_error_whatever_the_reply(grader, answer):
    with pytest.raises(ValueError, match="The reference answer"):
        grader("", answer)


@pytest.mark.parametrize(
    "answer",
    ["Paris", "41 or 42", "1,2", "3 cats and 4 dogs", r"2\pi", "1/0", "1e99999", Decimal("1e99999"), True, [1, "x"]],
)
def test_a_reference_that_is_not_one_number_is_an_error(answer):
    with pytest.raises(ValueError, match="The reference answer"):
        graders.number("1", answer)


@pytest.mark.parametrize(("system", "right"), [("6b_finetuning", 286), ("175b_verification", 742)])
def test_number_agrees_with_every_published_gsm8k_label(system, right):
    rows = shared_rows("data/gsm8k/model_solutions.jsonl")
    scores = [graders.number(row[system]["solution"], row["ground_truth"]) for row in rows]
    assert scores == [row[system]["is_correct"] for row in rows]
    assert sum(scores) == right


def test_every_gsm8k_solution_earns_its_own_answer():
    solutions = [row["answer"] for row in shared_rows("data/gsm8k/test.jsonl")]
    assert [graders.number(solution, solution) for solution in solutions] == [1.0] * 1319
    assert [extract.number(s) for s in solutions] == [int(s.split("####")[1].replace(",", "")) for s in solutions]


def test_every_math500_solution_with_a_whole_answer_earns_it():
    rows = [row for row in shared_rows("data/math500/test.jsonl") if row["answer"].removeprefix("-").isdigit()]
    assert {graders.number(row["solution"], row["answer"]) for row in rows} == {1.0}


@seeded
@given(
    st.integers(-(10**20), 10**20),
    st.sampled_from(["{}", "{:,}", "So it is **{:,}** in all.", "\\boxed{{{}}}", "3 + 4 = 7\n#### {}"]),
)
def test_an_integer_matches_itself_and_nothing_near_it(value, form):
    reply = form.format(value)
    assert [graders.number(reply, value + step) for step in (-1, 0, 1)] == [0.0, 1.0, 0.0]


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False) | st.fractions(max_denominator=10**6))
def test_a_printed_number_matches_itself(value):
    assert graders.number(f"The answer is {value}.", value) == 1.0


@seeded
@given(
    st.lists(st.integers(0, 999), min_size=2, max_size=6, unique=True),
    st.sampled_from(["{}", "\\boxed{{{}}}", "<answer>{}</answer>", "The answer is {}"]),
    st.sampled_from([" or ", ", ", "\n", ", or maybe ", " and "]),
)
def test_no_guess_in_a_list_earns_anything(values, form, separator):
    assert graders.number(separator.join(map(form.format, values)), values) == 0.0


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b",
        "(B)",
        "**B.**",
        "B) Vitamin C",
        "B. Paris\n\nA city on the Seine.",
        "B, because the others are rivers.",
        "Answer: b",
        "Option B",
        "The answer is B because A is too small.",
        "The answer is B, not C.",
        "The answer is B. A good check is C's size.",
        "The correct option is **(B) Paris**.",
        "Answer: B\n\nA) is a river.\nC) is a hill.",
        "A) is a river.\nB) is a city.\nC) is a hill.\n\nSo the answer is B.",
        "A) is a river.\nB) is a city.\n\nI pick B.",
        "A quick look shows that B is correct. C is a hill.",
        "I think it's B.",
        "The answer is A. Wait, I misread. The answer is B.",
        r"\boxed{\text{(B)}}",
        "<think><answer>A</answer></think><answer>B</answer>",
    ],
)
def test_ways_to_pick_b(reply):
    assert [letter for letter in "ABCDI" if graders.choice(reply, letter)] == ["B"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [("A", "A"), ("The answer is A because it fits.", "A"), ("The answer is A given the map.", "A"), ("(I)", "I")],
)
def test_a_and_i_can_be_picked(reply, letter):
    assert graders.choice(reply, letter) == 1.0


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot say.",
        "A hard question.",
        "The answer is a city.",
        "Answer: I do not know.",
        "Answer: A city in France.",
        "Oranges have vitamin C.",
        "A or B",
        "A, B, C, D",
        "A B C D",
        "ABCD",
        "A\nB\nC\nD",
        "A) red B) green C) blue",
        "Which is it?\nA. red\nB. green\nC. blue",
        "Answer:\nA) red\nB) green",
        "Answer: A\nAnswer: B",
        "Answer: A/B",
        "Answer: a or b",
        "The answer is (A) or (B).",
        "The answer is A and B.",
        "The answer is B. Or maybe C.",
        "The answer is not B.",
        "A is correct. B is correct.",
        r"\boxed{A} \boxed{B}",
        r"\boxed{A, B}",
        "<answer>A</answer> or <answer>B</answer>",
        "<think>B",
    ],
)
def test_replies_with_no_single_pick(reply):
    assert graders.choice(reply, list("ABCDI")) == 0.0


@pytest.mark.parametrize("answer", ["b", "(B)", "B. Paris", r"\text{(B)}", "The answer is B.", ("A", "B")])
def test_forms_of_a_reference_letter(answer):
    assert (graders.choice("B", answer), graders.choice("C", answer)) == (1.0, 0.0)


@pytest.mark.parametrize("answer", [1, "1", "Paris", "AB", "A or B", "A city", "Z"])
def test_a_reference_that_is_not_one_letter_is_an_error(answer):
    with pytest.raises(ValueError, match="The reference answer"):
        graders.choice("A", answer)


def test_a_letter_may_be_followed_by_why_another_is_wrong():
    assert [graders.choice(f"The answer is B, and {other} is wrong.", "B") for other in "AB"] == [1.0, 0.0]


def test_choice_options():
    assert graders.choice("Z", "Z", letters="XYZ") == 1.0
    assert [graders.choice(reply, "B", require_box=True) for reply in ("B", r"\boxed{B}")] == [0.0, 1.0]
    with pytest.raises(ValueError, match="letters must be"):
        graders.choice("A", "A", letters="A-D")


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        (" Paris\n", "Paris", 1),
        ("paris.", "Paris", 1),
        ('**"Paris."**', "Paris", 1),
        ("Paris", "Paris.", 1),
        ("cafe\u0301", "café", 1),
        ("It is <answer>Paris</answer>, on the Seine.", "Paris", 1),
        (r"<answer>\boxed{\text{Paris}}</answer>", "Paris", 1),
        ("<answer>Lyon</answer> Wait, no. <answer>Paris</answer>", "Paris", 1),
        ("<answer>paris</answer> <answer>Paris</answer>", "Paris", 1),
        ("<think><answer>X</answer></think><answer>B</answer>", "B", 1),
        ("<think><answer>X</answer></think><answer>B</answer>", "X", 0),
        ("<think><answer>B</answer>", "B", 0),
        ("It is Paris", "Paris", 0),
        ("Paris or Lyon", ["Paris", "Lyon"], 0),
        ("<answer>Lyon</answer><answer>Paris</answer>", ["Paris", "Lyon"], 0),
        ("Lyon or <answer>Paris</answer>", "Paris", 0),
        (r"\boxed{Paris}, or maybe Lyon", "Paris", 0),
        ("Lyon", ("Paris", "Lyon"), 1),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\left( 3, \frac{\pi}{2} \right)", 1),
        ("3", r"\left( 3, \frac{\pi}{2} \right)", 0),
        ("init", "__init__", 0),
        ("a", "'a'", 0),
        ("5", ".5", 0),
        ("", ".", 0),
        ("18", 18.0, 1),
        ("18", np.int64(18), 1),
        ("true", True, 1),
    ],
)
def test_exact(reply, answer, score):
    assert graders.exact(reply, answer) == score


def test_exact_options():
    replies = [" CO ", "<answer>CO</answer>", "**CO**.", "Co"]
    assert [graders.exact(reply, "CO", case_sensitive=True) for reply in replies] == [1, 1, 1, 0]
    assert [graders.exact(reply, "CO", strict=True) for reply in replies] == [1, 1, 0, 0]


@seeded
@given(st.text().filter(str.strip))
def test_any_text_matches_itself_and_no_longer_text(text):
    assert (graders.exact(text, text), graders.exact(f"{text} x", text)) == (1.0, 0.0)


@pytest.mark.parametrize("grader", GRADERS)
def test_options_are_keyword_only_with_defaults(grader):
    reply, answer, *options = inspect.signature(grader).parameters.values()
    assert (reply.name, answer.name) == ("reply", "answer")
    assert all(option.kind is option.KEYWORD_ONLY and option.default is not option.empty for option in options)


@pytest.mark.parametrize("grader", GRADERS)
def test_the_example_in_the_docstring_holds(grader):
    (example,) = doctest.DocTestFinder().find(grader, globs=vars(graders).copy())
    assert doctest.DocTestRunner().run(example) == (0, 1)


@pytest.mark.parametrize(
    ("grader", "reply", "answer", "score"),
    [
        ("number", "\\boxed{42}\n\nThe answer is less than 100, which makes sense.", 42, 1),
        ("math", "Thus \\boxed{5}.\n\nThe answer is an integer between 0 and 999, as required.", "5", 1),
        ("choice", "Answer: B\n\nWhy the answer is not A: it is too small.", "B", 1),
        ("choice", "Option B is correct.\n\nHope this helps!", "B", 1),
        ("number", "\\boxed{42}\n\nThe answer is not 42.", 42, 0),
        ("number", "\\boxed{42}\n\nThe answer is 41.", 42, 0),
        ("number", "Answer: 18\n\nAnswer: 19", 19, 1),
        ("number", "Answer: 18\n\nAnswer: 19", 18, 0),
        ("number", "It is false that the answer is 18.", 18, 0),
        ("number", "It's not true that the answer is 18.", 18, 0),
        ("number", "Answer: 5 cents", "$5", 0),
        ("number", "Answer: $5", "5 cents", 0),
        ("number", "Answer: €5", "$5", 0),
        ("number", "Answer: $5$", "5 cents", 1),
        ("number", "Answer: 5 dollars", "$5", 1),
        ("math", r"\boxed{\pi R^2}", r"\pi r^2", 0),
        ("exact", "The answer is Jeopardy!", "Jeopardy!", 1),
    ],
)
def test_what_stands_around_a_declared_answer(grader, reply, answer, score):
    assert getattr(graders, grader)(reply, answer) == score
