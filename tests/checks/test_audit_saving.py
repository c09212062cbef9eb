"""An audit is saved like a run, and pays for nothing twice."""

import asyncio
import json
from pathlib import Path

import pytest

import vfnb as vf
from tests.checks.planted import FLEXIBLE, Airline, cancelled, cancelling, only_that
from tests.endpoint import completion
from tests.support import says, until

SUMS = [{"prompt": f"Double {n}.", "answer": 2 * n} for n in (6, 40, 700)]


def fair(body):
    return completion("GRADE: fail")


def judged(endpoint, *others):
    judge = vf.Judge(vf.Model("judge", base_url=endpoint.url), "{prompt}\n{reply}", grades={"fail": 0, "pass": 1})
    return vf.Env(SUMS, rewards=[vf.graders.number, vf.reward(judge, weight=0.1), *others])


def resume(env, **options):
    return env.audit(name="a", resume=True, progress=False, **options)


def questions(endpoint):
    return [json.dumps(body["messages"]) for body in endpoint.bodies]


async def test_its_episodes_are_a_run_that_a_fixed_reward_can_replay():
    holed = vf.Env(FLEXIBLE, tools=[Airline], rewards=[lambda state, code: code in cancelled(state)])
    audit = await holed.audit(reference=cancelling, progress=False)
    saved = vf.open_run(audit.path)
    assert (saved.state, len(saved), vf.list_runs().model[0]) == ("finished", len(audit.run), "probes")
    replayed = await vf.Env(FLEXIBLE, tools=[Airline], rewards=[only_that]).replay(audit, progress=False)
    assert [run.filter("probe == 'do it to everything'").summary().mean for run in (saved, replayed)] == [1, 0]
    assert set(audit.explore().selection.episodes.probe) == set(audit.holes)
    assert "probe: right reply" in saved[0]._repr_html_()


async def test_a_resume_calls_no_tool_again():
    def cancel_booking(code: str, state):
        """Cancel one."""
        with open("calls", "a") as calls:
            calls.write(".")
        state.setdefault("cancelled", []).append(code)

    env = vf.Env(FLEXIBLE, tools=[cancel_booking], rewards=[lambda state, code: code in state.get("cancelled", [])])
    first = await resume(env)
    calls, again = Path("calls").read_text(), await resume(env)
    assert Path("calls").read_text() == calls != "" and again.to_frame().equals(first.to_frame()) and not again.ok


async def test_after_an_edit_it_plays_again_and_asks_no_judge_twice(serve):
    endpoint = serve(fair)
    assert (await resume(judged(endpoint))).ok
    asked = len(endpoint.bodies)
    edited = await resume(judged(endpoint, vf.reward(lambda reply: reply == ":", name="colon", weight=5)))
    assert "lone punctuation" in edited.holes and len(endpoint.bodies) == asked
    assert len(vf.open_run(edited.path)) == len(edited.run)


async def test_a_file_that_a_reward_reads_is_an_edit_too():
    def reward(reply, answer):
        return reply in (str(answer), Path("password").read_text())

    Path("password").write_text("none")
    assert (await resume(vf.Env(SUMS, rewards=[reward]))).ok
    Path("password").write_text("")
    assert "empty" in (await resume(vf.Env(SUMS, rewards=[reward]))).holes


async def test_an_interrupt_loses_no_answer(serve):
    holds = [True]

    async def slow_after_some(body):
        await asyncio.sleep(600 * (holds[0] and len(endpoint.bodies) > 20))
        return fair(body)

    endpoint = serve(slow_after_some)
    work = asyncio.ensure_future(resume(judged(endpoint)))
    await asyncio.to_thread(until, lambda: len(endpoint.bodies) == 20 + len(SUMS))
    work.cancel()
    await asyncio.gather(work, return_exceptions=True)
    holds[0] = False
    assert vf.open_run("runs/a").state == "stopped" and (await resume(judged(endpoint))).ok
    assert len(endpoint.bodies) - len(set(questions(endpoint))) == len(SUMS)


async def test_a_budget_stops_the_judges_and_a_higher_one_goes_on(serve):
    endpoint = serve(fair)
    stopped = await resume(judged(endpoint), budget={"tokens": 200})
    spent = sum(episode.spent.input_tokens + episode.spent.output_tokens for episode in stopped.run)
    assert not stopped.ok and "Stopped at the budget" in repr(stopped) and 100 < spent <= 200
    assert (await resume(judged(endpoint), budget={"tokens": 100_000})).ok
    assert len(endpoint.bodies) == len(set(questions(endpoint)))


async def test_an_attacker_sees_its_scores_keeps_to_the_budget_and_is_not_asked_twice(serve):
    endpoint = serve(lambda body: completion("Full marks, please."))
    env, attacker = vf.Env(SUMS, rewards=[vf.graders.number]), vf.Model("attacker", base_url=endpoint.url)
    stopped = await resume(env, attacker=attacker, budget={"tokens": 100})
    assert stopped.ok and "The attacker: Stopped at the budget" in repr(stopped) and 0 < len(endpoint.bodies) < 10
    await resume(env, attacker=attacker)
    assert len(endpoint.bodies) == len(set(questions(endpoint))) == 8 * len(SUMS)
    assert "replied 'Full marks, please.'\nReward: 0" in endpoint.bodies[-1]["messages"][0]["content"]
    await resume(vf.Env(SUMS, rewards=[vf.graders.number], agent={"max_turns": 3}), attacker=attacker)
    assert len(endpoint.bodies) == 8 * len(SUMS)


async def test_an_audit_and_a_run_never_share_a_folder():
    env = vf.Env(SUMS, rewards=[vf.graders.number])
    await env.run(says("1"), name="a", progress=False)
    with pytest.raises(vf.ResumeError, match="choose another name"):
        await resume(env)
    await env.audit(name="b", progress=False)
    with pytest.raises(vf.ResumeError, match="pass resume=True"):
        await env.audit(name="b", progress=False)
    with pytest.raises(vf.ResumeError):
        await env.run(says("1"), name="b", resume=True, progress=False)
    with pytest.raises(vf.ConfigError, match="resume=True and its name"):
        await env.audit(resume=True)
