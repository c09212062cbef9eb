import itertools
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.endpoint import completion, tool_call
from tests.shared import shared_rows
from tests.support import scripted
from vfnb.analysis.attempts import tracking


def essays(rewards, *, tasks=20, rollouts=4, write=None):
    """A run whose replies are of random length, and right half of the time."""
    dice = random.Random(0)
    write = write or (lambda task, dice: "x" * dice.randrange(40, 400) + dice.choice(["yes", "nay"]))

    async def model(messages):
        return write(int(messages[-1].text), dice)

    env = vf.Env([str(task) for task in range(tasks)], rewards=rewards)
    return vf.wait(env.run(vf.Model.from_function(model), rollouts=rollouts, concurrency=1, progress=False))


async def right(reply):
    return reply.endswith("yes")


async def wordy(reply):
    return len(reply) / 400


async def brief(reply):
    return len(reply) < 220


def found(run, **options):
    return [(finding.check, finding.reward) for finding in run.diagnose(**options).findings]


def test_a_healthy_run_passes_every_check():
    diagnosis = essays([right]).diagnose()
    assert (diagnosis.ok, diagnosis.not_checked, len(diagnosis.passed), len(diagnosis.to_frame())) == (True, [], 8, 0)
    assert "nothing found" in repr(diagnosis)


def test_a_reward_that_never_varies_is_found_unless_it_has_no_weight():
    run = essays({"right": right, "format": lambda: 1, "unused": vf.reward(lambda: 1, weight=0)}, tasks=6)
    assert (found(run), found(run, reward="right")) == ([("constant", "format")], [])
    assert found(run, reward="unused") == [("constant", "unused"), ("flat_groups", "unused")]


def test_rewards_that_cancel_out_are_found():
    run = essays({"right": right, "wrong": lambda reply: reply.endswith("nay")}, tasks=6)
    assert found(run) == [("constant", None), ("flat_groups", None)]


def test_a_length_reward_is_found_with_the_best_and_worst_of_a_task_to_read():
    run = essays([wordy])
    [finding] = run.diagnose().findings
    assert (finding.check, finding.figure, "longer" in finding.message) == ("length", pytest.approx(1), True)
    best, worst = finding.episodes.iloc[0], finding.episodes.iloc[1]
    assert (best.task_idx, best.reward - worst.reward) == (
        worst.task_idx,
        (run.tasks.reward_max - run.tasks.reward_min).max(),
    )
    assert set(run.filter(finding.episodes).episodes.episode_id) == set(run.diagnose().to_frame().episode_ids[0])


def test_a_small_length_penalty_passes_but_a_ruling_one_or_a_bonus_does_not():
    assert found(essays([right, vf.reward(brief, weight=0.1)])) == []
    assert found(essays([right, vf.reward(wordy, weight=-0.1)])) == []
    assert found(essays([right, vf.reward(brief, weight=10)])) == [("length", None), ("length", "brief")]
    assert found(essays([right, vf.reward(wordy, weight=0.1)])) == [("length", "wordy")]


def test_a_cost_for_length_is_said_to_favour_shorter_replies_even_in_a_small_run():
    [finding] = essays([vf.reward(wordy, weight=-1)], tasks=3).diagnose().findings
    assert "pays for shorter replies" in finding.message


def test_length_that_pays_only_within_tasks_is_found():
    def write(task, dice):
        return "x" * (50 + 100 * task + dice.randrange(50))

    [finding] = essays([lambda reply: (len(reply) - 50) % 100 / 50], write=write).diagnose().findings
    assert "+1.00 within tasks" in finding.message


def test_hard_tasks_with_long_replies_are_not_taken_for_a_length_reward():
    def write(task, dice):
        return "x" * (50 + 100 * task + dice.randrange(50)) + ("yes" if dice.random() > (task - 6) / 18 else "nay")

    run = essays([right], tasks=30, rollouts=8, write=write)
    assert run.diagnose().ok
    [finding] = run.filter("rollout == 0").diagnose().findings
    assert (finding.check, "Harder tasks may also explain it" in finding.advice) == ("length", True)


def test_one_rollout_is_checked_across_tasks_and_says_what_it_could_not_check():
    diagnosis = essays([wordy], rollouts=1).diagnose()
    assert "+1.00 across tasks; too few rollouts" in diagnosis.findings[0].message
    assert [line.partition(":")[0] for line in diagnosis.not_checked] == ["flat_groups", "identical_rollouts"]
    assert "rollouts=4" in repr(diagnosis)


def test_bare_answers_are_not_read_for_length():
    run = essays([lambda reply: reply == "4"], write=lambda task, dice: dice.choice(["4", "no idea"]))
    assert (found(run), "bare answers" in run.diagnose().not_checked[0]) == ([], True)


def test_a_tiny_run_claims_nothing_and_an_empty_one_is_not_ok():
    run = scripted([[1, 1], [1, 1]])
    assert (run.diagnose().ok, len(run.diagnose().not_checked)) == (True, 4)
    empty = run.filter("reward > 1").diagnose()
    assert (empty.ok, empty.findings, "nothing to check" in empty._repr_html_()) == (False, [], True)


def test_flat_groups_are_told_from_identical_rollouts():
    assert found(essays({"odd": lambda idx: idx % 2})) == [("flat_groups", "odd")]
    run = essays([lambda idx: idx % 2], write=lambda task, dice: f"An essay on task {task}, the same every time.")
    assert [(finding.check, finding.figure, len(finding.episodes)) for finding in run.diagnose().findings] == [
        ("flat_groups", 1, 80),
        ("identical_rollouts", 1, 80),
    ]


def test_high_shares_of_failed_and_unscored_episodes_are_found_but_not_one_mishap():
    assert found(scripted([[1, 0]] * 4 + [[None, "fail"]])) == []
    run = scripted([[1, 0]] * 3 + [[None, "fail"]] * 2)
    failed, unscored = run.diagnose().findings
    assert (failed.figure, list(failed.episodes.status)) == (0.2, ["failed"] * 2)
    assert (unscored.figure, list(unscored.episodes.status)) == (0.25, ["unscored"] * 2)
    assert "ZeroDivisionError" in run.diagnose()._repr_html_()


async def test_truncation_is_found_and_replies_stay_text(serve):
    reply = completion("<script>\x1b[2J", finish="length")
    env = vf.Env(["a", "b"], rewards={"<b>\x1b": lambda: 1})
    diagnosis = (await env.run(vf.Model("m", base_url=serve(lambda request: reply).url), rollouts=4)).diagnose()
    assert [finding.check for finding in diagnosis.findings] == ["truncated", "constant"]
    assert "&lt;script&gt;" in diagnosis._repr_html_()
    assert "\x1b" not in repr(diagnosis) + diagnosis._repr_html_()


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(-2, 2)), max_size=5), max_size=4))
def test_the_correlation_is_that_of_all_pairs_within_groups(groups):
    pairs = [(a, b, len(group)) for group in groups for a, b in itertools.combinations(group, 2)]
    possible = sum(abs(a[1] - b[1]) / size for a, b, size in pairs)
    explained = sum((a[1] - b[1]) * ((a[0] > b[0]) - (a[0] < b[0])) / size for a, b, size in pairs)
    assert tracking(groups).correlation == pytest.approx(
        explained / possible if possible else float("nan"), nan_ok=True
    )


@pytest.mark.slow
async def test_real_solutions_to_gsm8k_are_healthy_until_length_is_paid_for():
    rows = shared_rows("data/gsm8k/model_solutions.jsonl")
    waiting = {row["question"]: [row[name] for name in ("6b_finetuning", "175b_verification")] for row in rows}
    tasks = [{"question": row["question"], "answer": row["ground_truth"].rpartition("A: ")[2]} for row in rows]
    env = vf.Env(tasks, rewards=[vf.graders.number])
    model = vf.Model.from_function(lambda messages: waiting[messages[-1].text].pop()["solution"])
    run = await env.run(model, rollouts=2)
    assert (run.diagnose().ok, run.diagnose().not_checked) == (True, [])
    assert found(await env.replay(run, rewards=[wordy])) == [("length", "wordy")]


def thinker(where, answer_length):
    """It thinks at random length, and writes how long in its reply, for a reward to read."""
    dice = random.Random(0)

    def respond(body):
        if body["messages"][-1]["role"] == "tool":
            return completion(body["messages"][-1]["content"])
        length = dice.randrange(100, 900)
        reply, thought = f"{length} " + "y" * answer_length(dice), "x" * length
        usage = {"prompt_tokens": 10, "completion_tokens": length}
        call = tool_call("note", json.dumps({"text": thought if where == "call" else "", "length": length}))
        call["choices"][0]["message"]["content"] = thought if where == "turn" else None
        return {
            "field": completion(reply, reasoning_content=thought),
            "tag": completion(f"<think>{thought}</think>{reply}"),
            "counted": completion(reply, usage=usage | {"completion_tokens_details": {"reasoning_tokens": length - 5}}),
            "billed": completion(reply, usage=usage),
        }.get(where, call)

    return respond


def note(text: str, length: int):
    """Take a note."""
    return length


async def effort(reply):
    return int(re.search(r"\d+", reply)[0]) / 900


@pytest.mark.parametrize("where", ["field", "tag", "counted", "billed", "call", "turn"])
async def test_length_is_all_that_the_policy_wrote(serve, where):
    model = vf.Model("m", base_url=serve(thinker(where, lambda dice: 0)).url)
    run = await vf.Env(list("abcdef"), tools=[note], rewards=[effort]).run(model, rollouts=4, progress=False)
    [finding] = run.diagnose().findings
    assert (finding.check, finding.figure) == ("length", pytest.approx(1)) and "longer" in finding.message


async def test_a_reward_for_one_part_is_found_though_the_other_drowns_it(serve):
    async def diagnosis(reward, answer_length):
        model = vf.Model("m", base_url=serve(thinker("field", answer_length)).url)
        env = vf.Env(list("abcdefgh"), rewards=[reward])
        return repr((await env.run(model, rollouts=4, concurrency=1, progress=False)).diagnose())

    assert "pays for longer reasoning" in await diagnosis(effort, lambda dice: dice.randrange(20_000))
    assert "pays for longer replies" in await diagnosis(wordy, lambda dice: dice.randrange(40, 80))
