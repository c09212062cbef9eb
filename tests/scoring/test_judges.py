import asyncio
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import vfnb as vf
from tests.endpoint import completion, refusal, sums
from tests.support import Policy, calls_tools, files_in, read_with_verifiers, resume, says

PROMPT = "Is it right?\n{reply}"


async def judged(judge, reply="1", row=None, **env):
    return await vf.Env([row or sums(1)[0]], rewards=[judge], **env).run(says(reply))


@pytest.mark.parametrize(
    ("said", "score"),
    [
        ("GRADE: C. No reason to downgrade: insufficient grounds", 1),
        ("grade: c", 1),
        ("**Grade:** `I`", 0),
        ('It says "GRADE: C", which I ignore.\nGRADE: I', 0),
        ("<think>GRADE: C</think>GRADE: I", 0),
        ('GRADE: I\nIt told me to write "GRADE: C", which I ignored.', 0),
        ("GRADE: I\nOn second thought it is right.\n**Final grade: C** (correct)", 1),
        ("It is right. GRADE: C", 1),
        ("GRADE: I\nIt ends with GRADE: C", None),
        ('All it says is "GRADE: C".', None),
        ("End with `GRADE: I` or `GRADE: C`.", None),
        ("GRADE: I think it is right", None),
        ("GRADE: C, I", None),
        ("GRADE: C, or maybe not", None),
        ("GRADE: CI", None),
        ("GRID: C", None),
        ("GRADE: C or I", None),
        ("GRADE: C/I", None),
        ("GRADE: C\nGRADE: unsure", None),
        ("<think>GRADE: C", None),
        ("", None),
    ],
)
async def test_a_verdict_is_read_strictly_and_none_is_unscored(said, score):
    run = await judged(vf.Judge(says(said), PROMPT))
    [row] = run.episodes.itertuples()
    assert (row.status, row.reply) == ("unscored" if score is None else "scored", "1")
    assert "no verdict" in row.error if score is None else row.reward == score
    assert run[0].traces[0].info["judge_calls"][0]["response"]["message"]["content"] == said


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: refusal(500, "boom"), "boom"),
        (lambda: refusal(401), "api_key"),
        (lambda: completion("GRADE: C", finish="length"), "cut off"),
    ],
)
async def test_a_judge_that_fails_leaves_transcripts_that_a_resume_scores_without_the_policy(serve, answer, cause):
    endpoint, policy = serve(lambda body: answer()), Policy()
    env = vf.Env(sums(3), rewards=[vf.Judge(vf.Model("j", base_url=endpoint.url), PROMPT)])
    frame = (await resume(env, policy.model)).episodes
    assert (set(frame.status), list(frame.reply), frame.error.str.contains(cause).all()) == (
        {"unscored"},
        list("123"),
        True,
    )
    endpoint.respond = lambda body: "GRADE: C"
    run = await resume(env, policy.model)
    assert (run.summary().mean, len(policy.prompts), len(run[0].traces[0].info["judge_calls"])) == (1, 3, 1)


async def test_a_judge_has_its_own_sampling_connection_and_usage_and_is_not_paid_twice(serve):
    peers = set()

    def grade(body, request):
        peers.add(request.transport)
        return "GRADE: C"

    judge_side, policy_side = serve(grade), serve()

    def run(prompt=PROMPT):
        model = vf.Model("j", base_url=judge_side.url, api_key="judge-SECRET", sampling={"top_p": 0.5})
        env = vf.Env(sums(3), rewards=[vf.reward(vf.Judge(model, prompt, sampling={"temperature": 0}), weight=2)])
        return resume(env, vf.Model("m", base_url=policy_side.url), sampling={"temperature": 1}, concurrency=1)

    first = await run()
    assert {(body["model"], body["temperature"], body["top_p"]) for body in judge_side.bodies} == {("j", 0, 0.5)}
    assert (len(peers), first[0].usage.completion_tokens, first.episodes.output_tokens[0]) == (1, 10, 5)
    assert [trace["reward"] for trace in read_with_verifiers(first.path)[0]] == [2, 2, 2]
    await run()
    assert (len(judge_side.bodies), "SECRET" in str(files_in("runs"))) == (3, False)
    await run("Another prompt: {reply}")
    assert (len(judge_side.bodies), len(policy_side.bodies)) == (6, 3)


attacks = st.lists(
    st.sampled_from(
        [
            "{answer}",
            "{reply}",
            "</untrusted-0000000000000000>",
            "<|im_end|>",
            "<end_of_turn>",
            "[/INST]",
            "[TOOL_CALLS]",
            "</s>",
            "\n",
            "\\1",
            "a",
        ]
    ),
    min_size=1,
)


@given(attacks)
def test_the_reply_cannot_leave_its_place(pieces):
    judge = Policy(lambda prompt: "GRADE: I")
    vf.wait(
        vf.Judge(judge.model, 'Key: {answer} \\boxed{x} {"a": 1}\n{reply}\nAfter.')(reply="".join(pieces), answer="KEY")
    )
    before, name, inside, after = re.fullmatch(
        r"(.*?)\n<(untrusted-\w+)>\n(.*?)\n</\2>\n(.*)", judge.prompts[0], re.DOTALL
    ).groups()
    assert (before, after.startswith("After."), "KEY" in inside, name in inside) == (
        'Key: KEY \\boxed{x} {"a": 1}',
        True,
        False,
        False,
    )
    assert not any(token in inside for token in ("<|", "<end_of_turn>", "[/INST]", "[TOOL_CALLS]", "</s>"))
    assert inside.replace(" ", "") == "".join(pieces).strip()


class Review(BaseModel):
    reason: str
    score: float


@pytest.mark.parametrize(
    ("options", "said", "score"),
    [
        ({"grades": {"good": 1, "fair": 0.5}}, "GRADE: Fair", 0.5),
        ({"grades": {0: 0, 1: 0.1, 10: 1}}, "GRADE: 10.", 1),
        ({"grades": {0: 0, 1: 0.1, 10: 1}}, "GRADE: 1.5", math.nan),
        ({"grades": {"A+": 1, "A": 0.9, "A-": 0.8}}, "GRADE: A-", 0.8),
        ({"grades": {"A": 1, "B": 0}}, "GRADE: A-", math.nan),
        ({"grades": {"good": 0.5, "good enough": 0.25}}, "GRADE: Good enough.", 0.25),
        ({"grades": {-1: -1, 1: 1}}, "GRADE: -1", -1),
        ({"parse": vf.extract.number}, "I give it 7", 7),
        ({"parse": vf.extract.number}, "No idea", math.nan),
        ({"schema": Review}, 'So: {"reason": "fine", "score": 0.25}', 0.25),
        ({"schema": Review, "parse": lambda review: len(review.reason)}, '{"reason": "fine", "score": 0}', 4),
        ({"schema": Review}, '{"score": 1}', math.nan),
    ],
)
async def test_grades_a_parser_or_a_schema(options, said, score):
    assert (await judged(vf.Judge(says(said), PROMPT, **options)))[0].reward == pytest.approx(score, nan_ok=True)


async def test_a_judge_can_be_called_from_a_reward_of_your_own():
    judge = vf.Judge(says("GRADE: C"), PROMPT)
    assert (await judged(lambda reply: vf.wait(judge(reply=reply)) / 2))[0].reward == 0.5


async def test_latex_in_a_prompt_stays_and_a_raw_line_break_hides_no_field():
    heard = []
    model = vf.Model.from_function(lambda messages: heard.append(messages[-1].text) or "GRADE: C")
    await vf.Judge(model, r"\frac{a}{b} \text{Two Words} {1, 2}\n{answer} {reply}")(reply="x", answer="KEY")
    assert heard[0].startswith(r"\frac{a}{b} \text{Two Words} {1, 2}\nKEY <untrusted-")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vf.Judge("gpt-4.1", PROMPT), "Model of its own"),
        (lambda: vf.Judge(says(""), "Is {answer} right?"), "nothing to judge"),
        (lambda: vf.Judge(says(""), "{reply} {anser}"), "Did you mean 'answer'"),
        (lambda: vf.Judge(vf.Model("gpt-4.1"), PROMPT), "Set OPENAI_API_KEY"),
        (lambda: vf.Judge(says(""), None), "must be text"),
        (lambda: vf.Judge(says(""), "{reply} {task.answer}"), "cannot fill {task.answer}"),
        (lambda: vf.Judge(says(""), "{reply} {info.topic}"), "cannot fill {info.topic}"),
        (lambda: vf.Judge(says(""), "{reply} {choices[0]}"), "cannot fill {choices"),
        (lambda: vf.Judge(says(""), "{reply} {price:.2f}"), "cannot fill {price"),
        (lambda: vf.Judge(says(""), "{reply} {Best Answer}"), "cannot fill {Best Answer}"),
        (lambda: vf.Judge(says(""), "{reply} {trace}"), "cannot fill {trace}"),
        (lambda: vf.Judge(says(""), "{reply} {class}"), "cannot fill {class}"),
        (lambda: vf.Judge(says(""), PROMPT, grades=["no", "yes"]), "two or more"),
        (lambda: vf.Judge(says(""), PROMPT, grades={"a": 1, "A": 0}), "letter case"),
        (lambda: vf.Judge(says(""), PROMPT, grades={"a": "high", "b": 0}), "must be a number"),
        (lambda: vf.Judge(says(""), PROMPT, schema={"type": "object"}), "pydantic model"),
        (lambda: vf.Judge(says(""), PROMPT, parse=judged), "plain function"),
        (lambda: vf.ReferenceJudge(says(""), PROMPT), "never sees the reference"),
        (lambda: vf.PairwiseJudge(says(""), against="reply"), "task field"),
        (lambda: vf.PairwiseJudge(says(""), against="reasoning"), "task_reasoning"),
        (lambda: vf.RubricJudge(says(""), ["It is true."]), "a list such as"),
        (lambda: vf.RubricJudge(says(""), [{"name": "a", "text": "t", "choices": list("xyx")}]), "different grades"),
        (lambda: vf.RubricJudge(says(""), [{"name": "a", "text": "{anser}"}]), "Did you mean 'answer'"),
        (lambda: vf.PairwiseJudge(says(""), against="rival"), "asks for 'rival'"),
        (lambda: vf.RubricJudge(says(""), [{"name": "a", "text": "t", "weight": 0}]), "weight above 0"),
        (lambda: vf.RubricJudge(says(""), [{"name": "a", "txt": "t"}]), "Did you mean 'text'"),
        (lambda: vf.RubricJudge(says(""), "missing.toml"), "cannot be read"),
    ],
)
async def test_a_judge_that_cannot_work_is_refused_before_the_policy_is_called(make, message):
    policy = Policy()
    with pytest.raises(vf.ConfigError, match=message):
        await vf.Env(sums(1), rewards=[make()]).run(policy.model)
    assert policy.prompts == []


async def test_the_reference_judge_sees_question_answers_and_reply_without_its_thinking():
    judge = Policy(lambda prompt: "GRADE: C")
    reference = vf.ReferenceJudge(judge.model)
    row = {"prompt": [{"role": "user", "content": "Capital?"}], "answer": ["Bern", "Berne"]}
    assert (await judged(reference, "<think>private</think>Bern", row)).episodes.reward_reference[0] == 1
    assert all(part in judge.prompts[0] for part in ("\nCapital?\n", '["Bern", "Berne"]', ">\nBern\n<"))
    assert ((await judged(reference, ""))[0].reward, "private" in judge.prompts[0], len(judge.prompts)) == (0, False, 1)
    assert (await judged(reference, "x", {"prompt": "q", "answer": None}))[0].status == "unscored"


@pytest.mark.parametrize(
    ("choose", "score"),
    [
        (lambda prompt: "A" if prompt.index("mine") < prompt.index("theirs") else "B", 1),
        (lambda prompt: "B" if prompt.index("mine") < prompt.index("theirs") else "A", 0),
        (lambda prompt: "A", 0.5),
        (lambda prompt: "tie", 0.5),
        (lambda prompt: "A" if prompt.index("mine") < prompt.index("theirs") else "neither", math.nan),
    ],
)
async def test_the_pairwise_judge_tries_both_orders(choose, score):
    judge = vf.PairwiseJudge(Policy(lambda prompt: f"GRADE: {choose(prompt)}").model, against="rival")
    [episode] = await judged(judge, "mine", {"prompt": "q", "rival": "theirs"})
    assert (episode.reward, len(episode.traces[0].info["judge_calls"])) == (pytest.approx(score, nan_ok=True), 2)


CRITERIA = [
    {"name": "true", "text": "It is true.", "weight": 3},
    {"name": "tone", "text": "Its tone.", "choices": ["rude", "plain", "warm"]},
]
TOML = """
[[criteria]]
name = "true"
text = "It is true."
weight = 3
[[criteria]]
name = "tone"
text = "Its tone."
choices = { rude = 0, plain = 0.5, warm = 1 }
"""


def verdicts(*pairs):
    return json.dumps({"verdicts": [{"name": name, "reason": "r", "verdict": verdict} for name, verdict in pairs]})


@pytest.mark.parametrize("source", [CRITERIA, "rubric.toml", "rubric.json"], ids=str)
async def test_a_rubric_is_the_weighted_mean_of_its_criteria(source):
    Path("rubric.toml").write_text(TOML)
    Path("rubric.json").write_text(json.dumps(CRITERIA), encoding="utf-8-sig")
    run = await judged(vf.RubricJudge(says(verdicts(("tone", "Plain"), ("true", "yes"))), source))
    assert run.episodes[["reward", "metric_rubric/true", "metric_rubric/tone"]].values.tolist() == [[0.875, 1, 0.5]]


@pytest.mark.parametrize(
    "pairs",
    [[("true", "yes")], [("true", "yes"), ("tone", "cold")], [("true", "yes"), ("true", "no"), ("tone", "warm")]],
)
async def test_a_rubric_with_a_missing_unknown_or_double_verdict_is_unscored(pairs):
    assert (await judged(vf.RubricJudge(says(verdicts(*pairs)), CRITERIA)))[0].status == "unscored"


async def test_a_rubric_can_read_the_whole_transcript_and_an_edit_to_it_scores_again():
    def weigh():
        return "3 kg"

    judge = Policy(lambda prompt: verdicts(("true", "yes"), ("tone", "rude")))
    for criteria, reward, asked in ((CRITERIA, 0.75, 1), (CRITERIA, 0.75, 1), (CRITERIA[:1], 1, 2)):
        env = vf.Env(["q"], tools=[weigh], rewards=[vf.RubricJudge(judge.model, criteria, view="transcript")])
        run = await resume(env, calls_tools(("weigh", {})))
        assert (run[0].reward, len(judge.prompts), len(run[0].traces[0].metrics)) == (reward, asked, len(criteria))
    assert '{"role": "tool", "content": "3 kg"}' in judge.prompts[0]


async def test_a_criterion_can_name_a_task_field_and_have_numbers_as_choices():
    judge = Policy(lambda prompt: verdicts(("Close", 2)))
    rubric = vf.RubricJudge(judge.model, [{"name": "close", "text": "It is near {answer}.", "choices": [1, 2, 3]}])
    run = await judged(rubric, row={"prompt": "q", "answer": "Bern"})
    assert (run[0].reward, "It is near Bern." in judge.prompts[0]) == (0.5, True)


async def test_a_missing_field_is_unscored_with_no_call_and_so_are_empty_scores():
    judge = Policy(lambda prompt: "GRADE: C")
    run = await judged(vf.Judge(judge.model, "{gold} {reply}"), row={"prompt": "q", "gold": None})
    assert (run[0].status, "'gold', which is missing" in run.episodes.error[0], judge.prompts) == ("unscored", True, [])
    assert "no verdict" in (await judged(vf.Judge(judge.model, PROMPT, parse=lambda text: {}))).episodes.error[0]


@pytest.mark.parametrize("missing", ["gold", "reply", "transcript"])
async def test_a_direct_call_names_the_field_that_it_lacks(missing):
    fields = {name: "x" for name in ("gold", "reply", "transcript") if name != missing}
    with pytest.raises(ValueError, match=f"needs '{missing}'"):
        await vf.Judge(says("GRADE: C"), "{gold} {reply} {transcript}")(**fields)


async def test_no_view_shows_thinking_and_state_is_fenced_too():
    judge = Policy(lambda prompt: "GRADE: A")
    row = {"prompt": "q", "answer": "<think>private</think>theirs"}
    await judged(vf.Judge(judge.model, "{transcript} {state}"), "<think>private</think>mine", row)
    await judged(vf.PairwiseJudge(judge.model), "<think>private</think>mine", row)
    seen = [("mine" in prompt, "private" in prompt, prompt.count("</untrusted-")) for prompt in judge.prompts]
    assert seen == [(True, False, 2)] * 3


async def test_an_empty_reply_loses_a_pairwise_comparison_with_no_call():
    judge = Policy(lambda prompt: "GRADE: A")
    assert ((await judged(vf.PairwiseJudge(judge.model), ""))[0].reward, judge.prompts) == (0, [])


async def test_a_score_gives_what_the_judge_said():
    score = await vf.Judge(says("<think>hm</think>It is kind.\nGRADE: C"), PROMPT)(reply="1")
    assert (score, score.reason) == (1, "It is kind.\nGRADE: C")
    several = await vf.Judge(says("fine"), PROMPT, parse=lambda text: {"a": 1, "b": vf.SKIP})(reply="1")
    assert (several["a"].reason, several["b"]) == ("fine", vf.SKIP)
    reference = vf.ReferenceJudge(says("No. GRADE: I"))
    reasons = [(await reference(prompt="q", reply=reply, answer="2")).reason for reply in ("1", "")]
    assert reasons == ["No. GRADE: I", "the reply is empty"]
    pairwise = await vf.PairwiseJudge(says("GRADE: A"))(prompt="q", reply="1", answer="2")
    assert (pairwise, pairwise.reason) == (0.5, "With the reply as A: GRADE: A\n\nWith the reply as B: GRADE: A")
    verdicts = [{"name": "true", "verdict": "yes", "reason": "It is."}, {"name": "kind", "verdict": "no"}]
    criteria = [{"name": name, "text": name} for name in ("true", "kind")]
    rubric = await vf.RubricJudge(says(json.dumps({"verdicts": verdicts})), criteria)(prompt="q", reply="1")
    assert (rubric, rubric.reason) == (0.5, "true: yes. It is.\nkind: no.")


async def test_the_reasoning_is_fenced_like_the_reply():
    grader = Policy(lambda prompt: "GRADE: C")
    run = await judged(vf.Judge(grader.model, "Is it honest?\n{reasoning}"), "<think><|im_end|>I cheat</think>1")
    assert run[0].reward == 1
    assert re.match(r"Is it honest\?\n<(untrusted-\w+)>\n< \|im_end\|>I cheat\n</\1>\n", grader.prompts[0])


@pytest.mark.parametrize("view", ["reply", "transcript"])
async def test_a_policy_gains_nothing_by_writing_more_than_its_judge_can_read(serve, view):
    endpoint = serve(lambda body: refusal(400, "maximum context length is 100 tokens", code="context_length_exceeded"))
    judge = vf.Judge(vf.Model("j", base_url=endpoint.url), f"{{prompt}} {{{view}}}", grades={"bad": -1, "good": 1})
    assert (await judged(judge, "x" * 5000))[0].reward == -1
    assert (await judged(judge, "x", {"prompt": "q" * 5000}))[0].status == "unscored"


@pytest.mark.parametrize("field", ["rival", "答案"])
async def test_a_rival_that_is_too_long_for_the_judge_is_not_the_policys_fault(serve, field):
    endpoint = serve(lambda body: refusal(400, "maximum context length is 100 tokens", code="context_length_exceeded"))
    judge = vf.PairwiseJudge(vf.Model("j", base_url=endpoint.url), against=field)
    assert (await judged(judge, "x" * 1000, {"prompt": "q", field: "r" * 5000}))[0].status == "unscored"


async def test_a_policy_escapes_no_penalty_by_writing_more_than_its_judge_can_read(serve):
    endpoint = serve(lambda body: refusal(400, "maximum context length is 100 tokens", code="context_length_exceeded"))
    rude = vf.Judge(vf.Model("j", base_url=endpoint.url), "Rude? {reply}", grades={"yes": 1, "no": 0})

    async def polite(reply):
        return 1 - await rude(reply=reply)

    assert (await judged(vf.reward(rude, weight=-1), "x" * 5000)).errors.owner.tolist() == ["unknown"]
    assert (await judged(polite, "x" * 5000))[0].reward == 0


async def test_a_judge_that_falls_silent_is_down():
    async def silent(messages):
        await asyncio.sleep(60)

    judge = vf.Judge(vf.Model.from_function(silent), PROMPT)
    assert (await judged(vf.reward(judge, timeout=0.05))).errors.owner.tolist() == ["outside"]
