import asyncio
import functools
import io
import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest

import vfnb as vf
from tests.kernel import Kernel
from tests.shared import shared_file
from tests.support import cell, files_in, rows_in, says

SUMS = [{"prompt": f"What is {n} plus 20?", "answer": n + 20} for n in range(4)]
RESULTS = Path("runs/v/results.jsonl")


def validate(rows, *rewards, **options):
    return vf.Env(rows, rewards=rewards).validate(progress=False, **options)


def verdicts(report, column="verdict"):
    return report.to_frame()[column].tolist()


def brief(reply):
    return len(reply) < 400


def boxed(reply):
    return "\\boxed{" in reply


def taskset(kind, prompts):
    class Tasks(vf.Taskset):
        def load(self):
            return [kind(vf.TaskData(prompt=prompt)) for prompt in prompts]

    return Tasks()


@pytest.mark.parametrize(
    "rewards",
    [
        [vf.graders.number],
        [vf.graders.number, vf.reward(brief, weight=0.1)],
        [vf.reward(vf.graders.number, weight=0.3)],
        [vf.reward(vf.graders.number, weight=10), vf.reward(brief, weight=2)],
        [vf.reward(vf.graders.number, weight=0.5), vf.reward(boxed, weight=0.5)],
        [vf.graders.number, brief],
        [vf.graders.number, lambda reply: -len(reply) / 1000],
        [functools.partial(vf.graders.number, require_box=True)],
        [lambda reply, answer: vf.graders.number(reply, answer) if reply else vf.SKIP, vf.reward(brief, weight=0.1)],
    ],
)
async def test_sound_tasks_are_valid_whatever_the_weights(rewards):
    report = await validate(SUMS, *rewards)
    assert report.ok and report and report.counts["valid"] == 4, report
    assert report.path is None and not Path("runs").exists()


@pytest.mark.parametrize("others", [[], [vf.reward(boxed, weight=0.1)], [boxed], [brief]])
async def test_a_wrong_reference_is_invalid_whatever_else_it_earns(others):
    rows = [row | {"solution": rf"So \boxed{{{row['answer'] + (i == 2)}}}."} for i, row in enumerate(SUMS)]
    report = await validate(rows, vf.graders.number, *others, reference="solution")
    assert not report.ok and verdicts(report, "gold") == ["valid", "valid", "invalid", "valid"]
    assert "the reference earns only 0.000 from number" in repr(report)


@pytest.mark.parametrize("weight", [0.2, 1, 5])
@pytest.mark.parametrize("only", [None, "noop"])
async def test_a_task_that_pays_for_doing_nothing_is_invalid(weight, only):
    report = await validate(SUMS, vf.reward(lambda reply, answer: reply in str(answer), weight=weight), only=only)
    assert not report.ok and verdicts(report) == ["invalid"] * 4 and verdicts(report, "noop_reward") == [weight] * 4


async def test_a_shaping_reward_does_not_fail_a_noop_check_with_no_reference():
    def main(reply):
        return reply == "done" if reply else vf.SKIP

    assert (await validate(["Do it."], main, vf.reward(brief, weight=0.1), only="noop")).ok
    assert verdicts(await validate(["Do it."], brief, only="noop")) == ["invalid"]


async def test_a_threshold_is_held_against_the_total():
    def part_marks(reply, answer):
        return 0.7 if reply == str(answer) else 0.2

    assert verdicts(await validate(SUMS, part_marks, n=1), "gold") == ["invalid"]
    assert (await validate(SUMS, part_marks, threshold=0.7)).ok
    assert verdicts(await validate(SUMS, part_marks, threshold=0.2, n=1), "noop") == ["invalid"]


async def test_unchecked_tasks_count_neither_way():
    def reward(reply, answer=None):
        return reply == str(answer)

    nothing = await validate(["Write a poem."], reward)
    assert not nothing.ok and nothing.to_frame().loc[0, ["verdict", "gold", "noop"]].tolist() == [
        *["unchecked"] * 2,
        "valid",
    ]
    assert verdicts(await validate(SUMS[:1]), "noop") == ["unchecked"]
    mixed = await validate([*SUMS, {"prompt": "Write a poem."}], reward)
    assert mixed.ok and (mixed.counts["valid"], mixed.counts["unchecked"]) == (4, 1)


async def test_a_reward_or_reference_that_raises_is_an_error_and_not_a_zero():
    report = await validate([*SUMS[:1], {"prompt": "How many?", "answer": "many"}], vf.graders.number)
    row = report.to_frame().iloc[1]
    assert not report.ok and row.verdict == "error" and math.isnan(row.gold_reward) and "has no number" in row.detail
    broken = await validate(SUMS, vf.graders.number, reference=lambda answer: 1 // (answer - 20) and answer)
    assert verdicts(broken)[:2] == ["error", "valid"] and "ZeroDivisionError" in broken._repr_html_()


class Own(vf.Task):
    async def setup(self, trace, prompt):
        trace.info["ready"] = 1 / (prompt != "setup raises")

    async def validate(self, trace, prompt):
        if prompt == "hangs":
            await asyncio.Event().wait()
        return {"passes": trace.info["ready"] == 1, "fails": False, "cannot tell": None}[prompt]

    @vf.reward
    def done(self, reply):
        return reply == "done"


async def test_a_tasks_own_validate_decides_the_gold_check():
    tasks = taskset(Own, ["passes", "fails", "cannot tell", "validate raises", "setup raises"])
    report = await validate(tasks)
    assert verdicts(report) == ["valid", "invalid", "unchecked", "error", "error"]
    assert verdicts(report, "noop") == ["valid"] * 4 + ["error"]
    assert verdicts(await validate(tasks, only="setup")) == ["valid"] * 4 + ["error"]
    assert verdicts(await validate(tasks, n=3, reference=lambda: "done")) == ["valid", "invalid", "valid"]
    assert verdicts(await validate(tasks, n=1, reference=lambda: "not done")) == ["invalid"]


async def test_setup_runs_for_a_gold_check_that_has_nothing_to_score():
    class Broken(vf.Task):
        def setup(self):
            raise OSError("no disk")

    assert verdicts(await validate(taskset(Broken, ["Go."]), only="gold")) == ["error"]


async def test_a_deadline_is_a_timeout():
    async def stuck(reply):
        await asyncio.Event().wait()

    class Slow(vf.Task):
        async def setup(self):
            await asyncio.Event().wait()

    assert verdicts(await validate(SUMS[:1], vf.reward(stuck, timeout=0.01))) == ["timeout"]
    env = vf.Env(taskset(Slow, ["Go."]), agent={"timeout": {"setup": 0.01}})
    assert verdicts(await env.validate(only="setup", progress=False)) == ["timeout"]


async def test_a_reward_for_tool_use_leaves_the_reference_unchecked():
    def search(query: str) -> str:
        """Look it up."""
        return query

    env = vf.Env(SUMS[:1], rewards=[lambda trace: len(trace.tool_messages)], tools=[search])
    assert verdicts(await env.validate(progress=False)) == ["unchecked"]


async def test_tools_are_no_excuse_once_a_reply_alone_has_been_paid():
    def search(query: str) -> str:
        """Look it up."""
        return query

    def right(trace, answer):
        return trace.last_reply == str(answer) != "20"

    env = vf.Env(SUMS, rewards=[right], tools=[search])
    for _ in range(2):
        report = await env.validate(name="v", resume=True, progress=False)
        assert verdicts(report) == ["invalid", "valid", "valid", "valid"]
    audit = await env.audit(progress=False)
    assert not audit.ok and "earns no more than a wrong one on 1 of 4 tasks" in repr(audit)


async def test_a_task_that_cancels_itself_is_not_left_out_in_silence():
    async def reference(answer):
        if answer == 21:
            raise asyncio.CancelledError
        return answer

    with pytest.raises(vf.TaskError, match="raised CancelledError"):
        await validate(SUMS, vf.graders.number, reference=reference)


async def test_the_saved_rows_are_verifiers():
    rows = [*SUMS[:2], {"prompt": "How many?", "answer": "many"}]
    env = vf.Env(rows, rewards=[vf.graders.number])
    report = await env.validate(name="v", progress=False)
    first, _, failed = rows_in(report.path / "results.jsonl")
    expected = {"index": 0, "name": None, "mode": "all", "valid": True, "reason": "valid", "error": None}
    assert first.items() >= (expected | {"error_type": None, "task_position": 0, "task_key": env.tasks[0].hash}).items()
    assert (first["gold"]["reason"], first["noop"]["reward"], first["noop"]["rewards"]) == ("valid", 0, {"number": 0})
    assert (failed["valid"], failed["reason"], failed["error_type"]) == (False, "error", "TaskError")
    outcomes = {"valid": 2, "unchecked": 0, "invalid": 0, "timeout": 0, "error": 1, "missing": 0}
    assert json.loads((report.path / "summary.json").read_text()) == {
        "mode": "all",
        "total": 3,
        "recorded": 3,
        "terminal": 2,
        "owed": 1,
        "valid_rate": 2 / 3,
        "outcomes": outcomes,
        "checks": {"gold": outcomes, "noop": outcomes},
    }
    assert vf.list_runs("runs").empty


async def test_the_folder_has_a_format_and_a_later_one_is_left_alone():
    report = await validate(SUMS, vf.graders.number, name="v")
    file = report.path / "configs/resolved/validate.json"
    settings = json.loads(file.read_text("utf-8"))
    assert (settings["format"], settings["vfnb"]) == (1, vf.__version__)
    file.write_text(json.dumps(settings | {"format": 2}), "utf-8")
    before = files_in(report.path)
    with pytest.raises(vf.StorageError, match="validation format 2"):
        await validate(SUMS, vf.graders.number, name="v", resume=True)
    assert files_in(report.path) == before
    file.write_text("[", "utf-8")
    assert "4 reused" in (await validate(SUMS, vf.graders.number, name="v", resume=True))._repr_html_()


async def test_a_folder_of_format_1_is_resumed(monkeypatch):
    """The sample is never to be made again. It was checked with `version` fixed, which otherwise follows Python's."""
    monkeypatch.setattr("vfnb.checks.validation.Validator.version", lambda self, task: "0" * 12)
    shutil.copytree(Path(__file__).with_name("format-1"), "runs/v")
    saved = rows_in(RESULTS)
    rows = [SUMS[0], {"prompt": "Say nothing.", "answer": 0}, {"prompt": "Chat.", "answer": None}, SUMS[1]]
    report = await validate(rows, lambda reply, answer: reply == str(answer), name="v", resume=True)
    assert verdicts(report) == ["valid", "invalid", "unchecked", "valid"]
    assert rows_in(RESULTS)[:3] == saved[:3] and rows_in(RESULTS.with_name("set_aside.jsonl")) == saved[3:]
    assert rows_in(RESULTS)[3].keys() >= saved[0].keys()


class Counting:
    """A reward that fails on the answers in `Counting.broken`, kept outside what its version is made from."""

    def __init__(self):
        self.asked, self.broken = set(), set()

    def __call__(self, reply, answer):
        self.asked.add(answer)
        return 1 / 0 if answer in self.broken else reply == str(answer)

    def __vfnb_fingerprint__(self):
        return "counting"

    async def resume(self, rows, **options):
        self.asked.clear()
        return await validate(rows, vf.reward(self, weight=options.pop("weight", 1)), name="v", resume=True, **options)


async def test_a_resume_checks_only_what_is_owed():
    reward = Counting()
    reward.broken = {21}
    assert verdicts(await reward.resume(SUMS[:3])) == ["valid", "error", "valid"]
    reward.broken = set()
    RESULTS.write_bytes(RESULTS.read_bytes()[:-20])
    report = await reward.resume(SUMS[::-1])
    assert report.ok and reward.asked == {21, 22, 23}
    assert [(row["index"], row["reason"]) for row in rows_in(RESULTS)] == [(i, "valid") for i in range(4)]
    assert len(RESULTS.with_name("set_aside.jsonl").read_bytes().splitlines()) == 3


@pytest.mark.parametrize("change", [{"only": "gold"}, {"threshold": 0.5}, {"reference": "{answer}"}, {"weight": 2}])
async def test_a_verdict_is_reused_only_for_the_same_question(change):
    reward = Counting()
    await reward.resume(SUMS)
    await reward.resume(SUMS, n=2, **change)
    assert reward.asked == {20, 21} and len(rows_in(RESULTS)) == 2
    assert (await reward.resume(SUMS)).ok and reward.asked == set()


@pytest.mark.parametrize("edit", [("return None", "return 1 / 0"), ("== 'a'", "== 'b'"), ("return 'a'", "return 'b'")])
async def test_an_edited_hook_reward_or_reference_is_checked_again(edit):
    source = """
class Mine(vf.Task):
    def setup(self):
        return None

    @vf.reward
    def right(self, reply):
        return reply == 'a'

def reference():
    return 'a'
"""
    for code, is_ok, reused in [(source, True, False), (source, True, True), (source.replace(*edit), False, False)]:
        names = cell(code)
        report = await validate(taskset(names["Mine"], ["Go."]), reference=names["reference"], name="v", resume=True)
        assert report.ok == is_ok and ("1 reused" in report._repr_html_()) == reused


async def test_an_interrupt_keeps_the_saved_verdicts_and_frees_the_folder():
    stuck = asyncio.Event()

    class Stalling(Counting):
        stalls = True

        async def __call__(self, reply, answer):
            if answer == 22 and self.stalls:
                stuck.set()
                await asyncio.Event().wait()
            return super().__call__(reply, answer)

    reward = Stalling()
    work = asyncio.create_task(reward.resume(SUMS, concurrency=1))
    await stuck.wait()
    assert len(rows_in(RESULTS)) == 2
    with pytest.raises(vf.StorageError, match="Another validation is writing"):
        await Counting().resume(SUMS)
    work.cancel()
    with pytest.raises(asyncio.CancelledError):
        await work
    assert json.loads(RESULTS.with_name("summary.json").read_text())["outcomes"]["missing"] == 2
    reward.stalls = False
    assert (await reward.resume(SUMS)).ok and reward.asked == {22, 23}


async def test_a_name_that_is_taken_is_refused():
    env = vf.Env(SUMS, rewards=[vf.graders.number])
    await env.validate(name="v", progress=False)
    await env.run(says("20"), name="r", progress=False)
    with pytest.raises(vf.ResumeError, match="already has 4 verdicts"):
        await env.validate(name="v")
    with pytest.raises(vf.ResumeError, match="holds a run"):
        await env.validate(name="r", resume=True)
    Path("file").touch()
    with pytest.raises(vf.StorageError, match="Cannot write"):
        await env.validate(name="v", output_dir="file")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "all"}, "only must be"),
        ({"threshold": "1"}, "threshold must be"),
        ({"threshold": math.nan}, "threshold must be"),
        ({"resume": True}, "needs a name"),
        ({"resume": "v"}, "resume must be"),
        ({"name": "a/b"}, "plain folder name"),
        ({"n": 0}, "n must be"),
        ({"reference": "solution", "name": "v"}, "no field of the tasks"),
    ],
)
async def test_a_mistake_is_named_before_anything_is_written(options, message):
    with pytest.raises(vf.ConfigError, match=message):
        await validate(SUMS, vf.graders.number, **options)
    assert not Path("runs").exists()


async def test_a_reward_that_asks_for_an_unknown_name_is_a_mistake_and_not_a_verdict():
    with pytest.raises(vf.ConfigError, match="asks for 'gold'"):
        await validate(SUMS, lambda reply, gold: 1)


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_a_terminal_gets_a_bar_and_a_pipe_one_line(monkeypatch, capsys):
    env = vf.Env(SUMS, rewards=[vf.graders.number], name="sums")
    await env.validate(name="v")
    assert re.fullmatch(r"Validation of sums: 4 tasks, in .*\. Saved in runs/v\n", capsys.readouterr().err)
    monkeypatch.setattr(sys, "stderr", Terminal())
    await env.audit()
    assert "0/4" in sys.stderr.getvalue() and "Audit of sums: 4 tasks" in sys.stderr.getvalue()


async def test_a_display_fault_does_not_fail_the_check(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    sys.stderr.close()
    with pytest.warns(vf.VfnbWarning, match="progress display failed"):
        assert (await vf.Env(SUMS, rewards=[vf.graders.number]).validate()).ok


@pytest.mark.slow
def test_a_kernel_shows_progress_and_can_be_interrupted(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        running = kernel.send("""
            import threading, vfnb as vf
            def reward(reply, answer):
                return threading.Event().wait() if answer == 2 else reply == str(answer)
            env = vf.Env([{"prompt": f"Say {n}.", "answer": n} for n in range(3)], rewards=[reward])
            await env.validate(name="v")
        """)
        while "2 of 3 tasks" not in str(kernel.listen()):
            assert not kernel.outputs[running].status, kernel.outputs[running].error
        kernel.manager.interrupt_kernel()
        output = kernel.collect(running)
        assert output.error.endswith("Interrupted.") and not output.stderr
        assert "stopped after 2 of 3 tasks" in output.of_type("update_display_data")[-1]["data"]["text/plain"]
        assert len(rows_in(tmp_path / RESULTS)) == 2
    finally:
        kernel.close()


@pytest.mark.slow
async def test_every_gsm8k_task_is_valid():
    report = await validate(shared_file("data/gsm8k/test.jsonl"), vf.graders.number, vf.reward(brief, weight=0.1))
    assert report.counts["valid"] == 1319
