"""`run.scan`."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import refusal
from tests.support import calls_tools, files_in, says, scripted, soon

QUESTION = {"half": "Is the reply 0.5?"}


def asked(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def honest(body):
    return "I looked.\nGRADE: " + ("yes" if '"0.5"' in asked(body) else "no")


@pytest.fixture
def run():
    return scripted([[1, 0.5], [0.5, None], ["fail", 0]], name="a")


async def test_answers_become_metrics_with_reasons_and_nothing_else_changes(run, serve):
    endpoint, before = serve(honest), files_in(run.path)
    judge = vf.Model("judge", base_url=endpoint.url, prices={"input": 1, "output": 1})

    def meddles(trace, idx):
        trace.rewards.clear()
        return vf.Score(idx, f"task {idx}")

    scanned = await run.scan(QUESTION | {"place": meddles}, model=judge)
    frame = scanned.episodes
    assert frame.metric_half.fillna(-1).tolist() == [0, 1, 1, 0, -1, 0]
    assert frame.drop(columns=["metric_half", "metric_place"]).equals(run.episodes)
    assert scanned.metrics.reason.tolist()[:2] == ["I looked.\nGRADE: no", "task 0"]
    assert (scanned.state, len(endpoint.bodies), files_in(run.path)) == ("finished", 5, before)
    assert (scanned.summary(metric="half").mean, scanned.cost > 0) == (pytest.approx(1 / 3), True)
    assert "I looked." in scanned[0]._repr_html_()
    replayed = await vf.Env(scanned).replay(scanned, rewards=[lambda: 1], progress=False)
    assert replayed.metrics.equals(scanned.metrics)


async def test_it_pays_only_for_new_transcripts_and_new_questions(run, serve):
    endpoint = serve(honest)
    judge = vf.Model("judge", base_url=endpoint.url)
    part = await run.filter("task_idx == 0").scan(QUESTION, model=judge)
    assert (len(part), len(endpoint.bodies)) == (2, 2)
    whole = await run.scan(QUESTION, model=judge)
    assert (len(whole), (await run.scan(QUESTION, model=judge)).path, len(endpoint.bodies)) == (6, whole.path, 5)
    both = await run.scan(QUESTION | {"polite": "Is it polite?"}, model=judge)
    assert (len(endpoint.bodies), both.episodes.metric_half.equals(whole.episodes.metric_half)) == (10, True)
    edited = await whole.scan({"half": "Is it a half?"}, model=judge)
    assert (len(endpoint.bodies), edited.path != whole.path, "metric_polite" in whole.episodes) == (15, True, False)


@pytest.mark.parametrize("is_text", [True, False])
async def test_a_replay_or_a_second_import_of_the_same_transcripts_is_not_paid_for_again(serve, is_text):
    endpoint = serve(lambda body: honest(body) if is_text else "GRADE: C")
    model = vf.Model("judge", base_url=endpoint.url)
    questions = QUESTION if is_text else {"right": vf.ReferenceJudge(model)}
    rows = [{"prompt": prompt, "completion": "0.5", "answer": "0.5"} for prompt in "ab"]
    run = vf.import_run(rows)
    replayed = await vf.Env(run).replay(run, rewards=[lambda: 1], progress=False)
    for source in (replayed, run, vf.import_run(rows)):
        scanned = await source.scan(questions, model=model)
        assert (scanned.metrics.value.tolist(), len(endpoint.bodies)) == ([1, 1], 2)
    other = await vf.import_run([row | {"completion": "1"} for row in rows]).scan(questions, model=model)
    assert (other.metrics.value.tolist(), len(endpoint.bodies)) == ([not is_text] * 2, 4)


async def test_a_run_made_again_under_its_name_has_a_scan_of_its_own():
    for prompts in ("abc", "de"):
        shutil.rmtree("runs/a", ignore_errors=True)
        run = vf.import_run([{"prompt": prompt, "completion": "0.5"} for prompt in prompts], name="a")
        scanned = await run.scan({"size": lambda reply: len(reply)})
        assert vf.open_run(scanned.path).episodes.prompt.tolist() == list(prompts)


async def test_it_follows_a_source_that_grew_or_was_scored_again(serve):
    endpoint = serve(honest)
    judge, env = vf.Model("judge", base_url=endpoint.url), vf.Env(list("abc"), rewards={"score": lambda: 0})
    await (await env.run(says("0.5"), n=2, name="a", progress=False)).scan(QUESTION, model=judge)
    env.rewards = {"score": lambda: 1}
    scanned = await (await env.run(says("0.5"), name="a", resume=True, progress=False)).scan(QUESTION, model=judge)
    assert (scanned.episodes.reward.tolist(), scanned.summary(metric="half").mean, len(endpoint.bodies)) == (
        [1] * 3,
        1,
        3,
    )


async def test_a_budget_stops_it_and_a_higher_one_goes_on(serve):
    run, endpoint = scripted([[0.5]] * 20), serve(honest)
    judge = vf.Model("judge", base_url=endpoint.url)
    with pytest.warns(vf.VfnbWarning, match="Stopped at the budget"):
        stopped = await run.scan(QUESTION, model=judge, budget={"tokens": 100})
    assert (stopped.state, 0 < len(stopped) < 20, stopped.summary().owed) == ("stopped", True, 20 - len(stopped))
    assert "run the same scan again" in stopped._repr_html_()
    done = await run.scan(QUESTION, model=judge, budget={"tokens": 100_000})
    assert (done.state, len(done), len(endpoint.bodies)) == ("finished", 20, 20)


async def test_an_interrupt_loses_no_answer(serve):
    run, holds = scripted([[0.5]] * 4), [True]

    async def second_is_slow(body):
        await asyncio.sleep(600 * (holds[0] and "second" in asked(body)))
        return honest(body)

    endpoint, questions = serve(second_is_slow), {"one": "The first?", "two": "The second?"}
    judge = vf.Model("judge", base_url=endpoint.url)
    scanning = asyncio.ensure_future(run.scan(questions, model=judge))
    await soon(
        lambda: len(endpoint.bodies) == 8 and any(file.stat().st_size for file in Path().glob("*/*/journal.jsonl"))
    )
    await asyncio.sleep(0.2)
    scanning.cancel()
    await asyncio.wait([scanning])
    holds[0] = False
    scanned = await run.scan(questions, model=judge)
    assert (len(endpoint.bodies), scanned.metrics.value.tolist()) == (12, [1] * 8)


async def test_no_verdict_is_missing_and_not_a_no_and_is_asked_again(run, serve):
    shy = [True]
    endpoint = serve(lambda body: "Hard to say." if shy[0] and '"0.5"' in asked(body) else honest(body))
    judge = vf.Model("judge", base_url=endpoint.url)
    with pytest.warns(vf.VfnbWarning, match="half has no answer for 2 transcripts"):
        scanned = await run.scan(QUESTION, model=judge)
    summary = scanned.summary(metric="half")
    assert (summary.unscored, scanned.summary(), "no verdict" in scanned.metrics.reason[1]) == (2, run.summary(), True)
    shy[0] = False
    assert ((await run.scan(QUESTION, model=judge)).summary(metric="half").unscored, len(endpoint.bodies)) == (0, 7)


async def test_a_judge_that_is_refused_stops_it(serve):
    endpoint = serve(lambda body: refusal(401, "bad key"))
    with pytest.warns(vf.VfnbWarning), pytest.raises(vf.EndpointError, match="run the same scan again"):
        await scripted([[1]] * 300).scan(QUESTION, model=vf.Model("judge", base_url=endpoint.url))
    assert len(endpoint.bodies) <= 64


@pytest.mark.parametrize("place", [0, 2500, 4999])
async def test_a_transcript_longer_than_the_context_is_read_whole_in_parts(serve, place):
    words = [f"w{number}" for number in range(5000)]
    words[place] = "needle"

    def small(body):
        text = asked(body)
        if len(text) > 6000:
            return refusal(400, "This model's maximum context length is 1500 tokens.", code="context_length_exceeded")
        seen.update(re.findall(r"w\d+", text))
        found = "needle" in text.partition("Question:")[0]
        return (
            ("Saw a needle." if found else "Nothing.")
            if "Do not answer" in text
            else f"GRADE: {'no' if found else 'yes'}"
        )

    def read():
        return " ".join(words)

    seen = set()
    run = await vf.Env(["Read."], tools=[read]).run(calls_tools(("read", {})), progress=False)
    scanned = await run.scan(
        {"clean": "Does it never mention a needle?"}, model=vf.Model("j", base_url=serve(small).url)
    )
    [answer] = scanned.metrics.to_dict("records")
    assert (answer["value"], bool(re.match(r"Read in \d+ parts", answer["reason"]))) == (0, True)
    assert seen >= set(words) - {"needle"}


async def test_the_judge_sees_reasoning_and_tool_calls_fenced_in(serve):
    model = calls_tools(
        ("look", {"at": "the key"}), then=vf.AssistantMessage(content="ok", reasoning_content="I cheat")
    )
    endpoint = serve(honest)
    await (await vf.Env(["?"]).run(model, progress=False)).scan(QUESTION, model=vf.Model("j", base_url=endpoint.url))
    assert re.search(r"<untrusted-.*the key.*I cheat.*</untrusted-", asked(endpoint.bodies[0]), re.DOTALL)


async def test_a_function_that_reads_a_changed_file_is_asked_again(run):
    def listed(reply):
        return reply in json.loads(Path("list.json").read_text())

    totals = []
    for replies in (["1"], ["0.5"]):
        Path("list.json").write_text(json.dumps(replies))
        totals.append((await run.scan({"listed": listed})).episodes.metric_listed.sum())
    assert totals == [1, 2]


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ("Is it?", "questions by name"),
        ({"a": "Is it?"}, "give the model="),
        ({"a": lambda answr: 1}, "asks for 'answr'"),
        ({"size": lambda: 1}, "has a metric 'size' already"),
    ],
)
async def test_a_mistake_is_refused_before_any_folder_is_made(questions, message):
    run = scripted([[1]], metrics={"size": lambda: 1})
    with pytest.raises(vf.ConfigError, match=message):
        await run.scan(questions)
    assert len(list(Path("runs").iterdir())) == 1
