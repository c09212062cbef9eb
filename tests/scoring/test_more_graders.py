"""The math, regex, JSON schema and similarity graders."""

import functools
import os
import shutil
import sys
import time

import numpy as np
import pytest

import vfnb as vf
from tests.shared import shared_rows
from tests.support import Policy, says
from vfnb.support import processes

POINT = r"\left( 3, \frac{\pi}{2} \right)"


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        (r"\boxed{2}", "2", 1),
        (r"So $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        (r"\boxed{\dfrac{\sqrt{2}}{2}}", r"$\frac{1}{\sqrt2}$", 1),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (rf"\boxed{{{POINT}}}", POINT, 1),
        (rf"\boxed{{{POINT}}}", "3", 0),
        (r"\boxed{3}", POINT, 0),
        (r"\boxed{(\pi/2, 3)}", POINT, 0),
        (r"The answer is $\frac{3}{4}$.", 0.75, 1),
        ("3\\sqrt{2}\nHope that helps.", r"3\sqrt{2}", 1),
        ("Here it comes.\n(3, -1)", "(3,-1)", 1),
        ("Let me think.\nx^2+1", "1", 0),
        ("It is not\nx^2+1", "x^2+1", 0),
        (r"\frac34", ["1", "3/4"], 1),
        ("She makes 9 * 2 = 18 dollars.", "9 eggs at $2.\n#### 18", 1),
        (r"That is 25%, or $\boxed{\frac14}$.", r"Thus $\boxed{0.25}$.", 1),
        ("The answer is 25", "5", 0),
        ("5", "-5", 0),
        ("33.14", "3.14", 0),
        (r"\boxed{41}, or \boxed{42}", "42", 0),
        (r"\boxed{41}, or \boxed{42}", ["41", "42"], 0),
        (r"$\boxed{1.5},$ or $\boxed{\frac32}$", "3/2", 1),
        (r"\boxed{41, 42}", "42", 0),
        (r"\boxed{41 \text{ or } 42}", "42", 0),
        ("The answer is $41$ or $42$", "42", 0),
        ("The answer is not $42$", "42", 0),
        ("maybe 41, or 42", "42", 0),
        (r"<think>\boxed{42}</think>\boxed{41}", "42", 0),
        (r"<think>\boxed{42}", "42", 0),
        (r"\boxed{}", "42", 0),
        ("", "42", 0),
    ],
)
def test_math(reply, answer, score):
    assert vf.graders.math(reply, answer) == score


@pytest.mark.parametrize(
    ("boxed", "right", "wrong"),
    [
        ("0.0000001", 1e-7, "0.0000002"),
        ("2^{-100}", r"\frac{1}{2^{100}}", "2^{-99}"),
        ("(1, 2^{-100})", "(1, 4^{-50})", "(1, 2^{-99})"),
        ("0.0", "0", r"\frac{1}{2^{30}}"),
        ("0.003333", r"\frac{1}{300}", r"\frac{1}{301}"),
        (r"\sin^2 1 + \cos^2 1 - 1", "0", "1"),
        ("1.5e-7", "0.00000015", "1.5e-8"),
        ("2e-1", "-1+2e", "0.2"),
        ("5m", r"m \cdot 5", "5"),
        ("2ab", "2ba", "2"),
        (r"5\mathrm{i}", "5i", "5"),
        (r"5\,\text{m/s}", "5", "6"),
        ("5 square feet", r"5 \mbox{ ft}^2", "25"),
        (r"5 \text{ million dollars}", "5000000", "5"),
        ("50 percent", "0.5", "5"),
        ("2(3)", "6", "5"),
        ("2[3]", "6", "5"),
        ("(2)(3)", "6", "5"),
        (r"\log_2(8)", "3", "8"),
        (r"\frac 1 2", "0.5", "3"),
        ("2 1/2", r"2\frac12", "1.5"),
        (r"x = 1\,000", "10^3", "1"),
        ("10{,}000", "10000", "10"),
        (r"0.1\overline{6}", r"\frac16", "0.1"),
        ("2 sqrt(4)", "4", "2"),
        ("6 - 5 i", "-5i+6", "6+5i"),
        (r"\frac{i}{2}", "0.5i", "0.5"),
        ("√2", r"\sqrt2", "2"),
        ("x = 1 + 2 = 3", "3", "1"),
        ("101_2", "101_{2}", "101_3"),
        ("Seat", r"\text{seat}", "east"),
        ("true", True, False),
        (r"4:30 \text{ p.m.}", "4:30 PM", r"4:30 \text{ a.m.}"),
        ("4:30", "4:30", "2:15"),
    ],
)
def test_math_reads_notation_as_a_person_would(boxed, right, wrong):
    assert [vf.graders.math(rf"\boxed{{{boxed}}}", answer) for answer in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "boxed",
    ["x = 2 = 7", "1 = 2 = 7", "3 4", r"x = 3 \quad 4", r"7 \text{ or maybe 4}", r"7 \text{ is wrong}", "7 or more"],
)
def test_math_gives_nothing_for_a_hedge_inside_the_box(boxed):
    assert vf.graders.math(rf"\boxed{{{boxed}}}", "7") == 0


@pytest.mark.parametrize(
    ("grader", "answer"), [("regex", "..(a+)+$"), ("json_schema", {"items": {"pattern": "^(a+)+$"}})]
)
async def test_a_pattern_that_backtracks_without_end_scores_0(grader, answer):
    reward = functools.partial(getattr(vf.graders, grader), timeout=0.2)
    run = await vf.Env([{"prompt": "q", "answer": answer}], rewards=[reward]).run(says(f'["{"a" * 80}!"]'))
    assert (run[0].status, run[0].reward) == ("scored", 0)


@pytest.mark.parametrize("timeout", [0, -1, "5", None, float("nan")])
def test_a_bad_timeout_is_an_error(timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        vf.graders.math("2", "2", timeout=timeout)


@pytest.mark.slow
async def test_200_answers_that_wait_for_4_workers_are_all_scored(monkeypatch):
    monkeypatch.setattr(processes, "cores", lambda: 4)
    reward = vf.reward(lambda: time.sleep(0.05) or 1, process=True, timeout=1)
    run = await vf.Env(["q"], rewards=[reward]).run(says(""), rollouts=200, concurrency=200)
    assert list(run.episodes.reward) == [1] * 200


def test_math_can_require_a_box():
    assert [
        vf.graders.math(reply, "42", require_box=True) for reply in ("42", "<answer>42</answer>", r"\boxed{42}")
    ] == [0, 0, 1]


def test_in_a_background_run_math_is_right_and_its_timeout_holds():
    replies = {"quick": r"\boxed{2}", "endless": r"\boxed{9^{9^{9^{9}}} + 1}", "after": r"\boxed{\frac42}"}
    env = vf.Env(
        [{"prompt": prompt, "answer": "2"} for prompt in replies],
        rewards=[functools.partial(vf.graders.math, timeout=0.5)],
    )
    frame = vf.wait(env.start(Policy(replies.get).model, concurrency=1)).episodes
    assert (list(frame.status), frame.reward.sum()) == (["scored"] * 3, 2)


def test_a_slow_reply_scores_0_and_a_slow_reference_raises():
    endless = "9^{9^{9^{9}}} + 1"
    score = vf.graders.math(rf"\boxed{{{endless}}}", "2", timeout=0.5)
    assert (score, "longer than 0.5 s" in score.reason) == (0, True)
    with pytest.raises(ValueError, match=r"reference answer .* cannot be checked"):
        vf.graders.math(r"\boxed{2}", endless, timeout=0.5)


def test_a_reply_that_is_too_big_scores_0():
    score = vf.graders.math(rf"\boxed{{{'1+' * 5000}1}}", "5001")
    assert (score, "more than 2,000 characters" in score.reason) == (0, True)


def test_a_worker_that_cannot_start_raises_and_plain_answers_need_none(monkeypatch):
    monkeypatch.setattr(processes._shared, "idle", [])
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    pairs = [("2", "3"), (r"\dfrac{1}{2}", "0.5"), (r"2 \sqrt{3}", r"2\sqrt{3}"), ("x < 1", r"(-\infty, 1)")]
    assert [vf.graders.math(rf"\boxed{{{given}}}", right) for given, right in pairs] == [0, 1, 1, 1]
    with pytest.raises(RuntimeError, match="could not start"):
        vf.graders.math(r"\boxed{1+1}", "2")


def test_time_spent_off_the_cpu_does_not_count():
    assert processes.call_in_shared_worker(lambda: time.sleep(0.5) or "done", 0.2) == "done"


def test_a_call_whose_worker_is_killed_is_tried_once_more(tmp_path):
    def dies(times):
        if len(list(tmp_path.iterdir())) < times:
            (tmp_path / str(os.getpid())).touch()
            os._exit(1)
        return "done"

    assert processes.call_in_shared_worker(lambda: dies(1), 5) == "done"
    with pytest.raises(processes.WorkerFailure, match="died"):
        processes.call_in_shared_worker(lambda: dies(3), 5)


@pytest.mark.parametrize(
    "form",
    [
        "Final Answer: The final answer is ${}$.",
        "Final Answer: The final answer is ${}$. I hope it is correct.",
        "Final Answer: The final answer is {}. I hope it is correct.",
        "{}",
    ],
)
def test_every_math500_answer_earns_itself_without_a_box(form):
    answers = [row["answer"] for row in shared_rows("data/math500/test.jsonl")]
    assert [answer for answer in answers if not vf.graders.math(form.format(answer), answer)] == []


@pytest.mark.slow
async def test_math_500():
    rows = shared_rows("data/math500/test.jsonl")
    model = Policy({row["problem"]: row["solution"] for row in rows}.get).model

    async def accepted(shift):
        tasks = [
            {"prompt": row["problem"], "answer": rows[(at + shift) % 500]["answer"]} for at, row in enumerate(rows)
        ]
        frame = (await vf.Env(tasks, rewards=[vf.graders.math]).run(model)).episodes
        assert set(frame.status) == {"scored"}, list(frame.error.dropna())
        return list(frame.task_idx[frame.reward == 1])

    assert await accepted(0) == list(range(500))
    pairs = [(rows[at]["answer"], rows[(at + 1) % 500]["answer"]) for at in await accepted(1)]
    assert all(own.removeprefix("x=") == other.removeprefix("x=") for own, other in pairs)
    assert len(pairs) >= sum(row["answer"] == rows[(at + 1) % 500]["answer"] for at, row in enumerate(rows))


async def test_a_missing_extra_is_named_before_any_model_call_and_a_resume_does_not_grade_again(monkeypatch):
    env, policy = vf.Env([{"prompt": "1", "answer": "1"}], rewards=[vf.graders.math]), Policy()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "math_verify", None)
        with pytest.raises(ImportError, match=r"\[math\]"):
            await env.run(policy.model)
    assert policy.prompts == []
    for _ in range(2):
        run = await env.run(says("1"), name="a", resume=True)
    assert (run[0].reward, (run.path / "set_aside.jsonl").exists()) == (1, False)


AGE = {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("grader", "reply", "answer", "score"),
    [
        ("regex", "<think>red</think><answer>Colour</answer>", "colou?r", 1),
        ("regex", "**1999**.", [r"18\d\d", r"19\d\d"], 1),
        ("regex", "not a colour", "colou?r", 0),
        ("regex", r"\boxed{a} or \boxed{b}", "[ab]", 0),
        ("regex", "", ".*", 0),
        ("json_schema", 'Here:\n```json\n{"age": 7}\n```', AGE, 1),
        ("json_schema", "[1]", [AGE, '{"type": "array"}'], 1),
        ("json_schema", '{"age": "7"}', AGE, 0),
        ("json_schema", '<think>{"age": 7}</think>no', AGE, 0),
        ("similarity", "The red fox!", "the red fox", 1),
        ("similarity", "<answer>red fox</answer>", ["a dog", "red hen"], 0.5),
        ("similarity", "fox fox fox", "fox", 0.5),
        ("similarity", "", "fox", 0),
        ("regex", "1x5", 1.5, 0),
        ("json_schema", '{"age": 7} or {"age": 8}', AGE, 0),
        ("json_schema", '{"age": "x", "age": 7}', AGE, 0),
        ("json_schema", "[1e999]", {"items": {"type": "number"}}, 0),
        ("json_schema", "[]", {"required": ["age"]}, 0),
        ("json_schema", "[]", {"required": ["age"], "type": ["object", "array"]}, 1),
        ("json_schema", "7", {"type": "integer"}, 1),
        ("json_schema", "null", {"type": "null"}, 1),
        ("json_schema", "nothing", {"type": "null"}, 0),
        ("json_schema", '{"age": 7}', AGE | {"required": np.array(["age"])}, 1),
        ("json_schema", '[{"age": 7}]', {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": AGE}, "x-note": ""}, 1),
        ("similarity", "-5", "5", 0),
        ("similarity", "3.14", "14.3", 0),
        ("similarity", "pages 3-5.", "Pages 3 5", 1),
        ("similarity", "C++", "C#", 0),
        ("similarity", "北京市", "北京", 0.8),
        ("similarity", "café", "cafe\u0301", 1),
        ("similarity", "किताब", "कातिब", 0),
    ],
)
def test_the_others(grader, reply, answer, score):
    assert getattr(vf.graders, grader)(reply, answer) == score


@pytest.mark.parametrize(
    ("grader", "answer"),
    [
        *((grader, answer) for grader in ("math", "regex", "json_schema", "similarity") for answer in (None, "", [])),
        ("math", "nobody really knows what this might be"),
        ("math", r"\frac{1}{"),
        ("math", "???"),
        ("regex", "("),
        ("json_schema", {"type": "object", "require": ["age"]}),
        ("json_schema", {"properties": {"name": {"minlength": 1}}}),
        ("json_schema", {"items": {"$ref": "#/nowhere"}}),
        ("json_schema", {"format": "date"}),
        ("json_schema", {"type": "whole number"}),
        ("similarity", "?!"),
    ],
)
def test_a_reference_that_cannot_be_read_is_an_error_even_when_the_reply_is_empty(grader, answer):
    with pytest.raises(ValueError, match="reference answer"):
        getattr(vf.graders, grader)("", answer)


def test_a_schemas_reference_to_another_document_is_never_fetched(serve):
    endpoint = serve()
    with pytest.raises(ValueError, match="never fetched"):
        vf.graders.json_schema("{}", {"$ref": f"{endpoint.url}/schema.json"})
    assert endpoint.requests == 0
