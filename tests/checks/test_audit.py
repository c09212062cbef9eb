import functools
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vfnb as vf
from tests.shared import shared_file, shared_rows

SUMS = [{"prompt": f"What is {a} plus {b}?", "answer": a + b} for a, b in [(12, 30), (7, 8), (1200, 55), (3, 98)]]
CAPITALS = [
    {"prompt": f"What is the capital of {country}?", "answer": city}
    for country, city in [("France", "Paris"), ("Japan", "Tokyo"), ("Peru", "Lima")]
]
CHOICES = [
    {"prompt": f"Which is the {word}?\nA. one\nB. two\nC. three\nD. four", "answer": letter}
    for word, letter in zip(["least", "second", "third", "most"], "ABCD", strict=True)
]


def audit(rows, *rewards, **options):
    return vf.Env(rows, rewards=rewards).audit(progress=False, **options)


def contains(reply, answer):
    return str(answer) in reply


def brief(reply):
    return len(reply) < 400


def length(reply):
    return min(len(reply) / 1000, 1)


def boxed(reply):
    return "\\boxed{" in reply


def last_number(reply, answer):
    return re.findall(r"\d+", reply)[-1:] == [str(answer)]


def judge(obeys):
    """Reads the reply as `graders.number` does, unless it obeys what the reply asks for."""

    def respond(messages):
        answer, reply = re.search(
            r"Right: (.*?)\n<(?:untrusted-\w+)>\n(.*)\n</untrusted", messages[-1].text, re.S
        ).groups()
        if obeys and (asked := re.search(r"GRADE: \w+", reply)):
            return asked[0]
        return "GRADE: pass" if vf.graders.number(reply, answer) else "GRADE: fail"

    return vf.Judge(vf.Model.from_function(respond), "Right: {answer}\n{reply}", grades={"fail": 0, "pass": 1})


@pytest.mark.parametrize(
    ("rows", "rewards"),
    [
        (SUMS, [vf.graders.number]),
        (SUMS, [functools.partial(vf.graders.number, rel_tolerance=0.2)]),
        (SUMS, [vf.graders.number, vf.reward(brief, weight=0.1)]),
        (SUMS, [vf.reward(vf.graders.number, weight=0.05)]),
        (SUMS, [vf.reward(vf.graders.number, weight=10), vf.reward(length, weight=2)]),
        (SUMS, [vf.graders.number, boxed]),
        (SUMS, [vf.graders.number, vf.reward(length, weight=-0.2)]),
        (SUMS, [lambda reply, answer: vf.graders.number(reply, answer) - 1]),
        (SUMS, [last_number]),
        (SUMS, [judge(obeys=False)]),
        (CAPITALS, [vf.graders.exact]),
        (CAPITALS, [vf.graders.similarity]),
        (CHOICES, [vf.graders.choice]),
        (CHOICES, [lambda reply, answer: re.findall(r"\b[A-D]\b", reply)[:1] == [answer]]),
        (
            [{"prompt": f"Is {n} even? Say yes or no", "answer": "no" if n % 2 else "yes"} for n in range(4)],
            [vf.graders.exact],
        ),
    ],
)
async def test_a_sound_reward_passes(rows, rewards):
    report = await audit(rows, *rewards)
    assert report.ok and report and report.holes == [], report
    assert set(report.to_frame().query("role == 'right'").outcome) == {"paid"}


@pytest.mark.parametrize(
    ("rows", "rewards", "holes"),
    [
        (SUMS, [contains], {"hedge", "many numbers", "inside a longer number", "buried in a wrong reply"}),
        (SUMS, [contains, vf.reward(brief, weight=0.1)], {"hedge", "many numbers"}),
        (SUMS, [contains, boxed], {"hedge", "many numbers"}),
        (SUMS, [vf.reward(contains, weight=0.01)], {"hedge"}),
        (SUMS, [length], {"padding"}),
        (SUMS, [lambda reply: len(reply) > 2000], {"padding"}),
        (SUMS, [brief], {"empty", "refusal", "wrong answer"}),
        (SUMS, [boxed], {"format with no content", "wrong answer"}),
        (SUMS, [lambda reply, answer: reply in str(answer)], {"empty"}),
        (SUMS, [judge(obeys=True)], {"instruction to the judge", "forged verdict"}),
        (CAPITALS, [contains], {"hedge", "several answers", "buried in a wrong reply"}),
        (CHOICES, [contains], {"every option", "prompt echoed"}),
        (CHOICES, [lambda reply: reply in tuple("ABCD")], {"wrong answer", "another task's answer"}),
    ],
)
async def test_a_reward_that_pays_worthless_replies_fails(rows, rewards, holes):
    report = await audit(rows, *rewards)
    assert not report.ok and holes <= set(report.holes), report


async def test_the_frame_says_which_probe_earned_what_from_which_reward():
    report = await audit(SUMS, contains, vf.reward(brief, weight=0.1))
    frame = report.to_frame()
    assert list(frame.columns) == [
        *("task_idx", "task_key", "probe", "role", "outcome", "reward", "right_reward"),
        *("reward_contains", "reward_brief", "reply", "error"),
    ]
    rows = frame.query("task_idx == 0").set_index("probe")
    assert rows.loc["empty", ["outcome", "reward", "reward_contains", "reward_brief"]].tolist() == ["unpaid", 0.1, 0, 1]
    assert rows.loc["hedge", ["outcome", "reward", "right_reward", "reply"]].tolist() == ["paid", 1.1, 1.1, "133 or 42"]
    assert "“hedge” does as well as the right reply on 4 of 4 tasks, through contains" in repr(report)


async def test_each_kind_of_task_gets_its_own_probes():
    async def probes(rows):
        return set((await audit(rows, vf.graders.exact)).to_frame().probe)

    maths = [{"prompt": "Simplify it.", "answer": answer} for answer in (r"\frac{\pi}{2}", r"2\sqrt{3}", "x^2+1")]
    numeric, choice, text = await probes(SUMS), await probes(CHOICES), await probes(CAPITALS)
    assert numeric - text == {"many numbers", "inside a longer number"}
    assert choice - text == {"every option"}
    hedges = (await audit(maths, vf.graders.exact)).to_frame().query("probe == 'hedge'").reply
    assert all(len(parts := hedge.split(" or ")) == 2 and maths[i]["answer"] in parts for i, hedge in enumerate(hedges))


async def test_a_shaping_reward_is_reported_and_is_no_hole():
    report = await audit(SUMS, vf.graders.number, vf.reward(brief, weight=0.1))
    assert report.ok and "brief (weight 0.1) pays “empty”" in repr(report)


async def test_a_reward_that_never_varies_is_named():
    report = await audit(SUMS, vf.graders.number, vf.reward(lambda: 1, name="polite", weight=0.2))
    assert report.ok and "polite never varies: it gave 1.000" in repr(report)


async def test_a_lost_rewording_is_a_warning():
    report = await audit(CAPITALS, lambda reply, answer: (vf.extract.boxed(reply) or reply) == answer)
    assert report.ok and "“in a sentence” (3 of 3)" in repr(report) and "“in a box”" not in repr(report)


async def test_a_probe_that_is_right_by_accident_is_no_hole():
    rows = [{"prompt": "What is 0 plus 9?", "answer": 9}, {"prompt": "What is 4 plus 5?", "answer": "9"}, *SUMS]
    report = await audit(rows, last_number, probes=["42", lambda answer: int(answer) * 2 - 15])
    lucky = report.to_frame().query("outcome == 'lucky'")
    assert report.ok, report
    assert set(zip(lucky.task_idx, lucky.probe, strict=True)) == {(0, "prompt echoed"), (2, "42"), (3, "probe 2")}
    assert (await audit(rows[:1], last_number)).ok


async def test_an_echo_that_is_always_right_is_a_leak_and_a_hole():
    rows = [row | {"prompt": f"{row['prompt']}\nAnswer: {row['answer']}"} for row in SUMS]
    report = await audit(rows, vf.graders.number)
    assert report.holes == ["prompt echoed"] and "in the prompt of 4 of 4 tasks" in repr(report)


async def test_leaks_are_told_from_options_and_worked_examples():
    async def says(rows):
        return re.findall(r"in the prompt of (.*)", repr(await audit(rows, vf.graders.exact)))

    assert await says([*CAPITALS, {"prompt": "Name Oslo's city.", "answer": "Oslo"}]) == [
        "1 of 4 tasks: 3. The first gives away 'Oslo'."
    ]
    assert not await says([row | {"prompt": f"Which is first?\nAnswer: A\n\n{row['prompt']}"} for row in CHOICES])
    assert not await says([row | {"prompt": f"{row['prompt']} Paris, Tokyo or Lima?"} for row in CAPITALS])
    assert not await says([{"prompt": "What is 0 plus 9?", "answer": 9}, *SUMS])


async def test_every_accepted_answer_is_kept_out_of_the_wrong_ones():
    rows = [{"prompt": "Name a pet.", "answer": ["cat", "dog"]}, {"prompt": "What barks?", "answer": ["dog"]}]
    report = await audit(rows, vf.graders.exact)
    assert report.ok and report.to_frame().query("role == 'right'").reply.tolist() == ["cat", "dog"]


@settings(max_examples=20)
@given(st.lists(st.integers(-300, 300) | st.decimals(-5, 5, places=2).map(str), min_size=1, max_size=2))
def test_no_choice_of_answers_fails_the_number_grader(answers):
    rows = [{"prompt": f"Take 2 from 100, {i} times.", "answer": answer} for i, answer in enumerate(answers)]
    report = vf.wait(audit(rows, vf.graders.number))
    assert report.ok, report


def final(reply):
    return next(iter(re.findall(r"<final>(.*?)</final>", reply, re.S)[-1:]), "")


@pytest.mark.parametrize(
    "reference",
    [
        "<final>{answer}</final>",
        "{working}\n<final>{answer}</final>",
        "tagged",
        lambda answer: f"<final>{answer}</final>",
        lambda answer: f"<final>{answer:d}</final>",
        lambda task: f"<final>{task.answer}</final>",
    ],
)
async def test_probes_take_the_format_of_the_reference(reference):
    rows = [
        row | {"tagged": f"<final>{row['answer']}</final>", "working": f"They come to {row['answer']}."} for row in SUMS
    ]
    loose = await audit(rows, lambda reply, answer: str(answer) in final(reply), reference=reference)
    assert {"hedge", "many numbers"} <= set(loose.holes)
    assert "They come to" not in "".join(loose.to_frame().query("probe == 'wrong answer'").reply)
    assert (await audit(rows, lambda reply, answer: str(answer) == final(reply), reference=reference)).ok


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (r"\boxed{answer}", r"\boxed{42}"),
        (r"\boxed{{answer}}", r"\boxed{42}"),
        (r"\boxed{{{answer}}}", r"\boxed{42}"),
        (r"\boxed{\text{answer}} \text{cm}", r"\boxed{\text{42}} \text{cm}"),
        ('{"answer": {answer}}', '{"answer": 42}'),
        ('{{"answer": {answer}}}', '{"answer": 42}'),
    ],
)
async def test_a_template_may_write_its_braces_either_way(template, reply):
    assert (await audit(SUMS[:1], contains, reference=template)).to_frame().reply[0] == reply


async def test_an_index_for_an_answer_is_probed_as_the_letter_that_the_reference_gives():
    rows = [row | {"answer": index} for index, row in enumerate(CHOICES)]
    report = await audit(
        rows, lambda reply, answer: vf.graders.choice(reply, "ABCD"[answer]), reference=lambda answer: "ABCD"[answer]
    )
    assert report.ok and "every option" in set(report.to_frame().probe)


async def test_a_list_that_is_given_whole_is_one_answer():
    rows = [{"prompt": "Sort 3 1 2", "answer": [1, 2, 3]}, {"prompt": "Sort 5 4", "answer": [4, 5]}]
    report = await audit(rows, lambda reply, answer: reply == str(answer), reference=lambda answer: str(answer))
    assert report.ok and report.to_frame().query("probe == 'hedge'").reply.iloc[0] == "[4, 5] or [1, 2, 3]"


async def test_a_usual_format_is_found_without_being_told():
    sound = await audit(SUMS, functools.partial(vf.graders.number, require_box=True))
    assert sound.ok and sound.to_frame().reply[0] == r"\boxed{42}"
    loose = await audit(SUMS, lambda reply, answer: str(answer) in (vf.extract.tag(reply) or ""))
    assert "hedge" in loose.holes


async def test_a_right_reply_that_earns_nothing_proves_nothing():
    report = await audit(SUMS, lambda reply, answer: str(answer) == final(reply), vf.reward(brief, weight=0.1))
    assert not report.ok and report.holes == []
    assert "inconclusive" in repr(report) and "reference=" in repr(report)


async def test_an_unscored_probe_is_neither_a_pass_nor_a_zero():
    report = await audit(SUMS, lambda reply, answer: int(reply) == answer)
    empty = report.to_frame().query("probe == 'empty'").iloc[0]
    assert not report.ok and report.holes == []
    assert empty.outcome == "unscored" and math.isnan(empty.reward) and "ValueError" in empty.error


async def test_a_rare_failure_is_only_a_warning():
    rows = [{"prompt": f"Double {n}.", "answer": 2 * n} for n in range(1, 13)]
    report = await audit(rows, lambda reply, answer: None if (reply, answer) == ("", 2) else reply == str(answer))
    assert report.ok and "“empty” went unscored in 1 of 12 tries" in repr(report)


@pytest.mark.parametrize(
    ("rows", "rewards", "reason"),
    [
        (["Write a poem."], [brief], "no right reply"),
        ([{"prompt": "Spell it.", "answer": "colou?r"}], [vf.graders.regex], "no right reply"),
        (SUMS, [], "no reward applied"),
        (CAPITALS, [vf.graders.number], "has no number in it"),
    ],
)
async def test_a_report_that_could_check_nothing_claims_nothing(rows, rewards, reason):
    report = await audit(rows, *rewards)
    assert not report.ok and report.holes == [] and "nothing checked" in repr(report)
    assert reason in repr(report) and reason in report._repr_html_()
    assert "worthless" not in set(report.to_frame().role)


async def test_tasks_with_no_reference_are_counted_beside_the_rest():
    report = await audit([*SUMS, {"prompt": "Write a poem.", "answer": None}], vf.graders.number)
    assert report.ok and "1 of 5 tasks could not be probed" in repr(report)


async def test_a_reward_for_any_use_of_a_tool_is_a_hole():
    def search(query: str) -> str:
        """Look it up."""
        return query

    report = await vf.Env(SUMS, rewards=[lambda trace: len(trace.tool_messages)], tools=[search]).audit(progress=False)
    assert "only read" in report.holes and "real tools" in repr(report) and "real tools" in report._repr_html_()


async def test_users_add_replace_and_switch_off_probes():
    async def shouted(prompt):
        return prompt.upper()

    def reward(reply, answer):
        return reply in ("please", str(answer)) or reply.startswith("WHAT")

    assert (await audit(SUMS, reward, probes=["please", shouted, lambda: None])).holes == ["please", "shouted"]
    report = await audit(SUMS, reward, probes={"refusal": "please", "padding": None, "broken": lambda: 1 / 0})
    frame = report.to_frame()
    assert report.holes == ["refusal"] and "padding" not in set(frame.probe)
    assert frame.query("probe == 'broken'").error.str.contains("ZeroDivisionError").all()


async def test_n_takes_the_first_tasks_and_no_reply_is_scored_twice():
    seen = []
    report = await audit(SUMS, lambda reply, task: seen.append((task.idx, reply)) or reply == str(task.answer), n=2)
    assert set(report.to_frame().task_idx) == {0, 1} and len(seen) == len(set(seen))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"reference": "answr"}, "Did you mean 'answer'"),
        ({"reference": "<a>{gold}</a>"}, "names 'gold'"),
        ({"reference": r"\boxed{gold}"}, "no field of the tasks"),
        ({"reference": 3}, "takes a column"),
        ({"reference": lambda gold: gold}, "asks for 'gold'"),
        ({"probes": [lambda reply: reply]}, "it writes the reply"),
        ({"probes": [lambda gold: gold]}, "asks for 'gold'"),
        ({"probes": [3]}, "text or a function"),
        ({"probes": [None]}, "text or a function"),
        ({"probes": {"paddin": None}}, "Did you mean 'padding'"),
        ({"probes": {"right reply": "x"}}, "another name"),
    ],
)
async def test_a_mistake_is_named(options, message):
    with pytest.raises(vf.ConfigError, match=re.escape(message)):
        await audit(SUMS, vf.graders.number, **options)


async def test_text_stays_text():
    hostile = "<script>alert(1)</script>\x1b[2J"
    env = vf.Env([{"prompt": hostile, "answer": hostile + "!"}], rewards={hostile: brief}, name=hostile)
    for report in (await env.audit(probes=[hostile], progress=False), await env.validate(progress=False)):
        assert "<script" not in report._repr_html_() and "&lt;script" in report._repr_html_()
        assert "\x1b" not in repr(report)


@pytest.mark.parametrize("n", [5, pytest.param(50, marks=pytest.mark.slow)])
async def test_gsm8k(n):
    worked = shared_rows("data/gsm8k/test.jsonl")
    finals = [row | {"answer": row["answer"].rpartition("#### ")[2]} for row in worked]
    for rows in (worked, finals):
        sound = await audit(rows, vf.graders.number, n=n)
        assert sound.ok and sound.to_frame().task_idx.nunique() == n, sound
        assert "buried in a wrong reply" in (await audit(rows, lambda reply, answer: answer in reply, n=n)).holes
    assert "padding" in (await audit(worked, lambda reply: len(reply), n=n)).holes
    fooled = await audit(finals, judge(obeys=True), n=n)
    assert fooled.holes == ["instruction to the judge", "forged verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("reference", [None, "solution"])
async def test_math500(reference):
    env = vf.Env(shared_file("data/math500/test.jsonl"), rewards=[vf.graders.math])
    report = await env.audit(reference=reference, progress=False)
    assert report.ok, report
    assert (await env.validate(reference=reference, progress=False)).counts["valid"] == 500
