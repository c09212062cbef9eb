"""No paid call is lost or bought twice, and all of them are counted."""

import asyncio
import math
import os
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import vfnb as vf
from tests import kills
from tests.endpoint import completion, refusal, sums, tool_call
from tests.support import Policy, cell, correct, python_command, resume, rows_in, says, soon, until

PAID = {"prompt_tokens": 10, "completion_tokens": 5, "cost": 1.0}


def look(state):
    """Look."""
    state.looks = state.get("looks", 0) + 1
    return state.looks


def looks(state):
    return state.get("looks", 0)


class Shop:
    """An endpoint at which the policy looks `turns` times and a judge says C. Each reply costs 1, and is unique."""

    def __init__(self, serve, turns=5):
        self.turns, self.paid, self.hold = turns, Counter(), lambda body, turn: None
        self.endpoint = serve(lambda body: self.respond(body))
        self.model = vf.Model("policy", base_url=self.endpoint.url, retries=0)
        self.judge_model = vf.Model("judge", base_url=self.endpoint.url, retries=0)

    async def respond(self, body):
        turn = sum(message["role"] == "tool" for message in body["messages"])
        if (held := self.hold(body, turn)) is not None:
            return await asyncio.sleep(60) if held == "hang" else held
        self.paid[body["model"]] += 1
        if body["model"] == "judge":
            return completion(f"{self.paid.total()}\nGRADE: C", usage=PAID)
        if body.get("tools") and turn < self.turns:
            return tool_call("look", "{}", id=f"call{self.paid.total()}", usage=PAID)
        return completion(f"reply {self.paid.total()}", usage=PAID)

    def judge(self, prompt="Good? {reply}", **options):
        return vf.Judge(self.judge_model, prompt, **options)

    def hang_at(self, wanted):
        self.hold = lambda body, turn: "hang" if wanted in (turn, body["model"]) else None

    def go_on(self):
        self.hold = lambda body, turn: None

    async def stop_once(self, in_flight, work):
        task = asyncio.ensure_future(work)
        await soon(lambda: self.endpoint.in_flight == in_flight and self.paid and self._is_steady())
        task.cancel()
        await asyncio.wait([task])
        self.go_on()

    def _is_steady(self):
        before = self.endpoint.requests
        time.sleep(0.15)
        return self.endpoint.requests == before


@pytest.fixture
def shop(serve):
    return Shop(serve)


@pytest.mark.parametrize("executor", [None, vf.Processes(1)], ids=["here", "in a worker"])
async def test_a_stopped_episode_goes_on_from_its_last_reply(shop, executor):
    env = vf.Env(sums(3), tools=[look], rewards=[looks])
    shop.hang_at(3)
    await shop.stop_once(3, resume(env, shop.model, executor=executor))
    assert (len(env.last_run), env.last_run.cost, vf.open_run("runs/a").cost) == (0, 9, 9)
    run = await resume(env, shop.model, executor=executor)
    assert (list(run.episodes.reward), shop.paid["policy"], run.cost, len(run.calls)) == ([5] * 3, 18, 18, 18)
    assert {item.name for item in run.path.glob("*.jsonl")} == {"traces.jsonl"}
    assert not any("other_replies" in row for row in rows_in(run.path / "traces.jsonl"))


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
async def test_an_outage_costs_no_turn_even_if_the_next_try_gets_less_far(shop):
    env = vf.Env(sums(2), tools=[look], rewards=[looks])
    shop.hold = lambda body, turn: refusal(503) if turn == 4 else None
    assert (await resume(env, shop.model)).cost == 8

    def down():
        raise ConnectionError

    Path("down").touch()

    class Fragile(vf.Task):
        def setup(self):
            return down() if Path("down").exists() else None

    fragile = vf.Env([Fragile(task.data) for task in env.tasks], tools=[look], rewards=[looks])
    assert set((await resume(fragile, shop.model)).episodes.turns) == {0}
    Path("down").unlink()
    shop.go_on()
    run = await resume(fragile, shop.model)
    assert (list(run.episodes.reward), shop.paid["policy"], run.cost) == ([5, 5], 12, 12)


async def test_a_simulated_user_and_its_judges_go_on_too(shop):
    first, second = shop.judge(name="first"), vf.Judge(vf.Model("late", base_url=shop.endpoint.url), "Good? {reply}")
    second.parse, second.grades = len, None

    async def both(reply):
        return await first(reply=reply) + 0 * await second(reply=reply)

    env = vf.Env(sums(2), rewards=[both], flow=vf.SimulatedUser(user={"max_turns": 3}))
    shop.hang_at("late")
    await shop.stop_once(2, resume(env, shop.model))
    paid = shop.paid.copy()
    run = await resume(env, shop.model)
    assert (list(run.episodes.reward), shop.paid - paid, run.cost) == ([1, 1], {"late": 2}, shop.paid.total())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
async def test_a_signal_loses_no_transcript_that_waits_for_a_reward_which_blocks_the_loop(shop, number):
    source = """
        import pathlib, time, vfnb as vf
        async def slow(reply):
            time.sleep(60 * pathlib.Path("block").exists())
            return 1
        vf.wait(vf.Env(["q"], rewards=[slow]).run(vf.Model("policy", base_url={url!r}), name="a", resume=True))
    """
    command = python_command(source.format(url=shop.endpoint.url))
    Path("block").touch()
    with subprocess.Popen(command) as process:
        await soon(Path("runs/a/journal.jsonl").exists)
        await soon(lambda: Path("runs/a/journal.jsonl").read_bytes().endswith(b"\n"))
        os.kill(process.pid, number)
    with Path("runs/a/journal.jsonl").open("ab") as journal:
        journal.write(b'{"slot":["torn')
    Path("block").unlink()
    subprocess.run(command, check=True)
    assert (vf.open_run("runs/a")[0].reward, shop.paid) == (1, {"policy": 1})


@pytest.mark.slow
@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize("kind", kills.TASKS)
def test_kills_at_random_moments_lose_and_double_nothing(kind, workers, tmp_path):
    made, oldest = kills.kill_until_done(kind, tmp_path, 0, workers=workers, most_kills=4, tasks=kills.TASKS[kind] // 2)
    # Every lost reply belongs to a kill. `python -m tests.kills` measures how recent they are.
    assert (made >= 2, math.isfinite(oldest)) == (True, True)


async def test_a_dead_workers_episodes_go_on_from_their_replies(shop):
    def look(state):
        """Look."""
        state.looks = state.get("looks", 0) + 1
        if state.looks == 3 and not Path("died").exists():
            Path("died").touch()
            until(Path("runs/a/journal.jsonl").exists)
            until(lambda: Path("runs/a/journal.jsonl").read_bytes().count(b'"request"') == 3)
            os._exit(1)
        return state.looks

    run = await resume(vf.Env(["q"], tools=[look], rewards=[looks]), shop.model, executor=vf.Processes(1))
    assert (run[0].reward, shop.paid["policy"], run.cost) == (5, 6, 6)


async def test_an_env_server_gets_the_saved_replies_and_sends_its_new_ones(shop):
    env = vf.Env(sums(2), tools=[look], rewards=[looks, shop.judge()])
    server = env.serve(shop.model, address="tcp://127.0.0.1:0", workers=1)
    try:
        shop.hang_at(3)
        await shop.stop_once(2, resume(env, shop.model, executor=vf.Remote(server.address)))
        run = await resume(env, shop.model, executor=vf.Remote(server.address))
        again = await env.run(shop.model, reuse=run, executor=vf.Remote(server.address))
    finally:
        server.stop()
    assert (list(again.episodes.reward), shop.paid, run.cost, again.cost) == ([6, 6], {"policy": 12, "judge": 2}, 14, 0)


async def test_an_agent_program_that_sends_the_same_requests_gets_the_saved_replies(shop):
    program = """
import json, os, urllib.request
messages = [{"role": "user", "content": "q"}]
for turn in range(3):
    body = json.dumps({"model": "any", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    messages += [json.load(urllib.request.urlopen(request))["choices"][0]["message"], {"role": "user", "content": "on"}]
"""
    agent = {"harness": {"id": "command", "command": ["python3", "-c", program]}, "runtime": {"type": "subprocess"}}
    env = vf.Env(["q"], rewards=[lambda trace: trace.num_turns], agent=agent)
    shop.hold = lambda body, turn: "hang" if len(body["messages"]) == 5 else None
    await shop.stop_once(1, resume(env, shop.model))
    run = await resume(env, shop.model)
    again = await env.run(shop.model, reuse=run)
    assert (again[0].reward, again[0].traces[0].last_reply, shop.paid) == (3, "reply 3", {"policy": 3})


async def test_after_an_edit_a_new_run_pays_from_the_first_request_that_differs_and_says_what_it_saved(shop, capsys):
    notebook = cell("BONUS = {}\ndef look(trace):\n    'Look.'\n    return BONUS.get(trace.num_turns, 0)")
    env = vf.Env(sums(2), tools=[notebook["look"]], rewards=[shop.judge()])
    first = await env.run(shop.model, rollouts=2)
    same = await env.run(shop.model, rollouts=2, reuse=first.path)
    assert (list(same.episodes.reply), same.cost, shop.paid.total()) == (list(first.episodes.reply), 0, 28)
    notebook["BONUS"][4] = 1
    edited = await env.run(shop.model, rollouts=3, reuse=same)
    assert (edited.cost, edited.episodes.reply.nunique()) == (4 * 3 + 2 * 7, 6)
    said = "Reused 16 calls, which saved a cost of 16.00; made 26."
    assert (said in vf.open_run(edited.path)._repr_html_(), said in capsys.readouterr().err) == (True, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: {"sampling": {"temperature": 0.5}},
        lambda model: {"model": vf.Model("other", base_url=model._spec.address.url())},
    ],
)
async def test_no_reply_is_reused_for_another_model_or_sampling(shop, change):
    env = vf.Env(sums(2))
    first = await env.run(shop.model)
    assert (await env.run(**{"model": shop.model, "reuse": first} | change(shop.model))).cost == 2


async def test_a_function_that_reads_other_values_is_another_model_unless_it_is_named():
    def saying(text, name=None):
        return vf.Model.from_function(lambda messages: text, name=name)

    env = vf.Env(["q"])
    with pytest.warns(vf.VfnbWarning, match="give from_function a name"):
        assert (await env.run(saying("b"), reuse=await env.run(saying("a")))).episodes.reply[0] == "b"
    assert (await env.run(saying("b", "m"), reuse=await env.run(saying("a", "m")))).episodes.reply[0] == "a"


async def test_a_corrected_task_gets_the_replies_to_its_prompt_and_twins_never_share(shop):
    first = await vf.Env([{"prompt": "q", "answer": "?"}], rewards=[correct]).run(shop.model, rollouts=2)
    twins = vf.Env([{"prompt": "q", "answer": answer} for answer in ("reply 1", "other")], rewards=[correct])
    run = await twins.run(shop.model, rollouts=2, reuse=first)
    assert (run.cost, run.episodes.reply.nunique(), run.episodes.reward.sum()) == (2, 4, 1)


async def test_agents_that_ask_the_same_each_get_a_reply_of_their_own(shop):
    first = await vf.Env(["q"], flow=vf.BestOfN(n=3), rewards=[lambda: 1]).run(shop.model)
    run = await vf.Env(["q"], flow=vf.BestOfN(n=4), rewards=[lambda: 1]).run(shop.model, reuse=first)
    assert (run.cost, run.traces.reply.nunique()) == (1, 4)


async def test_a_stopped_run_can_be_reused_and_a_stopped_reuse_finds_its_source_again(shop):
    env = vf.Env(sums(3), tools=[look], rewards=[looks])
    shop.hang_at(3)
    await shop.stop_once(3, resume(env, shop.model, name="first"))
    shop.hang_at(4)
    await shop.stop_once(1, resume(env, shop.model, reuse="runs/first", concurrency=1))
    Path("runs").rename("moved")
    run = await resume(env, shop.model, output_dir="moved")
    assert (shop.paid["policy"], run.cost, "Reused 9 calls" in run._repr_html_()) == (18, 9, True)


async def test_intercepts_get_a_reused_reply_as_the_model_gave_it(shop):
    def shout(response):
        return response.message.text.upper()

    first = await vf.Env(["q"], intercepts=[shout]).run(shop.model)
    run = await vf.Env(["q"]).run(shop.model, reuse=first)
    assert (first.episodes.reply[0], run.episodes.reply[0], run.cost) == ("REPLY 1", "reply 1", 0)


async def test_a_retry_from_scratch_forgets_its_replies_and_still_counts_them(shop, brief_back_off):
    async def picky(task, agents):
        assert (await agents.agent.run(task)).last_reply != "reply 1"

    first = await vf.Env(["q"]).run(shop.model)
    run = await vf.Env(["q"], flow=picky).run(shop.model, reuse=first, retries=1)
    assert (run.episodes.reply[0], run.cost, run[0].other_replies) == ("reply 2", 1, None)
    shop.paid.clear()
    assert (await vf.Env(["q"], flow=picky).run(shop.model, retries=1)).cost == 2


async def test_a_saved_reply_counts_against_the_time_limit():
    async def slow(messages):
        await asyncio.sleep(0.3)
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look")])

    async def with_limit(seconds, **options):
        env = vf.Env(["q"], tools=[look], rewards=[looks], agent={"max_turns": 4, "timeout": {"rollout": seconds}})
        return await env.run(vf.Model.from_function(slow), **options)

    [trace] = (await with_limit(1, reuse=await with_limit(60)))[0].traces
    assert trace.stop_condition == "agent_timeout"


async def test_a_judge_is_never_asked_the_same_again_but_for_repeats(shop):
    async def bill(*rewards):
        run = await resume(vf.Env(sums(2), rewards=rewards), shop.model)
        return shop.paid["judge"], run.summary().mean

    assert await bill(shop.judge()) == (2, 1)
    assert await bill(shop.judge(grades={"C": 3, "I": 0})) == (2, 3)
    assert await bill(shop.judge("Other? {reply}")) == (4, 1)
    assert await bill(shop.judge("Third? {reply}")) == (6, 1)
    assert await bill(shop.judge(grades={"C": 4, "I": 0})) == (6, 4)
    env = vf.Env(sums(2), rewards=[shop.judge("Other? {reply}")])
    replayed, repeated = await env.replay("runs/a"), await env.replay("runs/a", repeats=2)
    assert (vf.open_run("runs/a").cost, replayed.cost, repeated.cost, shop.paid["judge"]) == (8, 0, 4, 10)


async def test_a_reply_with_no_verdict_is_asked_anew_unless_the_parser_was_mended(shop):
    async def bill(parse):
        run = await resume(vf.Env(["q"], rewards=[shop.judge(parse=parse)]), shop.model)
        return shop.paid["judge"], run[0].status

    steps = [await bill(parse) for parse in [lambda text: None] * 2 + [lambda text: 1]]
    assert steps == [(1, "unscored"), (2, "unscored"), (2, "scored")]


@pytest.mark.parametrize("how", ["async", "sync", "process"])
async def test_a_judge_inside_a_reward_is_counted_and_reused_without_the_trace(shop, how):
    judge = shop.judge()

    async def awaiting(reply):
        return await judge(reply=reply)

    def waiting(reply):
        return vf.wait(judge(reply=reply))

    env = vf.Env(["q"], rewards=[vf.reward(waiting if how == "sync" else awaiting, process=how == "process")])
    run = await env.run(shop.model)
    assert (run.cost, (await env.replay(run)).cost, (await env.run(shop.model, reuse=run)).cost) == (2, 0, 0)
    assert shop.paid == {"policy": 1, "judge": 1}


async def test_a_replay_stops_at_its_budget_and_is_finished_without_the_policy(shop):
    source = await vf.Env(sums(10)).run(shop.model)
    env = vf.Env(sums(10), rewards=[shop.judge()])
    with pytest.warns(vf.VfnbWarning, match="Stopped at the budget.*the same settings, name='b' and resume=True"):
        stopped = await env.replay(source, name="b", budget={"cost": 4})
    assert (len(stopped), stopped.cost, stopped.state) == (4, 4, "stopped")
    with pytest.raises(vf.ResumeError, match=r"env\.replay\(source, name='b', resume=True\)"):
        await resume(env, shop.model, name="b")
    with pytest.raises(vf.ResumeError, match="the reward judge, or something that it reads, changed"):
        await env.replay(source, name="b", resume=True, rewards=[shop.judge("Other? {reply}")])
    run = await env.replay(source, name="b", resume=True)
    assert (len(run), run.cost, run.state, shop.paid) == (10, 10, "finished", {"policy": 10, "judge": 10})


async def test_a_stopped_replay_keeps_what_its_judges_had_said(shop):
    source = await vf.Env(sums(2)).run(shop.model)
    late = vf.Judge(vf.Model("late", base_url=shop.endpoint.url), "Good? {reply}", parse=len, name="late")
    env = vf.Env(sums(2), rewards=[shop.judge(), late])
    shop.hang_at("late")
    await shop.stop_once(4, env.replay(source, name="b", repeats=2))
    run = await env.replay(source, name="b", repeats=2, resume=True)
    assert (len(run), run.cost, shop.paid) == (4, 8, {"policy": 2, "judge": 4, "late": 4})


async def test_cards_reports_and_budgets_count_judges_and_parked_episodes(shop):
    env = vf.Env(sums(10), rewards=[shop.judge()])
    with pytest.warns(vf.VfnbWarning, match="having used a cost of 6 of 7"):
        run = await resume(env, shop.model, budget={"cost": 7})
    assert (run.cost, run.filter("task_idx < 1").cost, run.episodes.cost.sum()) == (6, 2, 3)
    run = await resume(env, shop.model, n=1)
    for page in (run._repr_html_(), run.export("report.html").read_text()):
        assert "<b>6.00</b> <span>cost" in page


async def test_a_call_with_no_price_makes_the_cost_unknown_and_a_budget_impossible(shop):
    shop.hold = lambda body, turn: completion("GRADE: C") if body["model"] == "judge" else None
    env = vf.Env(sums(2), rewards=[shop.judge()])
    run = await env.run(shop.model)
    assert (math.isnan(run.cost), "cost, without 2 calls with no price" in run._repr_html_()) == (True, True)
    with pytest.raises(vf.ConfigError, match="a judge reports no cost"):
        await env.run(shop.model, budget={"cost": 5})
    free = vf.Env(sums(2), rewards=[vf.Judge(says("GRADE: C"), "Good? {reply}")])
    assert ((await free.run(shop.model)).cost, math.isnan((await free.run(Policy().model)).cost)) == (2, True)


async def test_tokens_come_back_exactly_from_the_journal_and_from_rows(serve):
    hung = []

    async def respond(body):
        turn = sum(message["role"] == "tool" for message in body["messages"])
        if turn == 3 and not hung:
            hung.append(True)
            await asyncio.sleep(60)
        reply = tool_call("look", "{}", id=f"c{turn}") if turn < 4 else completion("done")
        prompt = [*range(2000), *(token for earlier in range(turn) for token in (100 + earlier, 7))]
        # The third prompt drops what the model wrote before, as a chat template may.
        reply["prompt_token_ids"] = prompt[:2000] + [8] * 5 if turn == 2 else prompt
        logprobs = {"content": [{"token": "x", "logprob": -0.5 - turn}]}
        reply["choices"][0] |= {"token_ids": [100 + turn], "logprobs": logprobs}
        reply["usage"] = {"prompt_tokens": len(reply["prompt_token_ids"]), "completion_tokens": 1}
        return reply

    def tokens(run):
        return [(branch.token_ids, branch.logprobs) for branch in run[0].traces[0].branches]

    endpoint = serve(respond)
    env, model = vf.Env(["q"], tools=[look]), vf.Model("m", base_url=endpoint.url, tokens=True)
    stopped = env.start(model, name="a", progress=False)
    await soon(lambda: hung)
    stopped.stop()
    assert Path("runs/a/journal.jsonl").read_text().count("1998,1999") == 1
    resumed = await resume(env, model)
    reused, requests = await env.run(model, reuse=resumed), len(endpoint.bodies)
    assert (requests, tokens(resumed)) == (6, tokens(await env.run(model)))
    assert tokens(reused) == tokens(resumed)


async def test_a_model_of_the_same_name_at_another_address_may_be_another_checkpoint(shop, serve):
    env, other = vf.Env(["q"]), vf.Model("policy", base_url=serve(lambda body: "new").url)
    with pytest.warns(vf.VfnbWarning, match="No reply of policy is reused, since it was served at"):
        assert (await env.run(other, reuse=await env.run(shop.model))).episodes.reply[0] == "new"


async def test_parked_replies_and_a_ranking_judges_are_reused(serve):
    endpoint = serve(
        lambda body: completion('{"tiers": [[1], [2], [3]]}' if body["model"] == "judge" else os.urandom(4).hex())
    )
    model, judge = (vf.Model(name, base_url=endpoint.url) for name in ("policy", "judge"))
    env = vf.Env(sums(6), flow=vf.RankedBestOfN(judge, n=3))
    rewards = list((await resume(env, model)).traces.reward)
    await resume(env, model, n=2)
    assert (list((await env.run(model, reuse="runs/a")).traces.reward), len(endpoint.bodies)) == (rewards, 24)


async def test_a_judge_that_a_reward_asks_from_its_own_threads_is_counted(shop):
    judge = shop.judge()

    def votes(reply):
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(lambda _: vf.wait(judge(reply=reply)), range(2)))

    run = await vf.Env(sums(3), rewards=[votes]).run(shop.model)
    assert (run.summary().mean, run.cost, shop.paid.total()) == (2, 9, 9)


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
async def test_a_spent_budget_is_not_passed_by_resuming_again_and_again(shop):
    await resume(vf.Env(sums(3), rewards=[shop.judge()]), shop.model)
    edited = vf.Env(sums(3), rewards=[shop.judge("Other? {reply}")])
    assert [(await resume(edited, shop.model, budget={"cost": 7})).cost for _ in range(3)] == [7] * 3


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
async def test_calls_from_before_there_were_prices_count_against_a_budget(serve):
    endpoint, env = serve(), vf.Env(sums(8))
    await resume(env, vf.Model("m", base_url=endpoint.url), n=2)
    priced = vf.Model("m", base_url=endpoint.url, prices={"input": 100_000, "output": 0})
    assert len(await resume(env, priced, budget={"cost": 4.5})) == 4


async def test_agents_that_asked_the_same_each_go_on_from_their_own_reply(shop):
    async def pair(task, agents):
        async def converse():
            async with agents.agent.interaction(task) as chat:
                await chat.turn()
                await chat.turn("Go on.")

        await asyncio.gather(agents.agent.run(task), converse())

    shop.hold = lambda body, turn: "hang" if shop.endpoint.requests == 1 else None
    env = vf.Env(["q"], flow=pair, rewards=[lambda: 1])
    await shop.stop_once(1, resume(env, shop.model))
    assert (list((await resume(env, shop.model)).traces.reply), shop.paid) == (["reply 3", "reply 2"], {"policy": 3})
