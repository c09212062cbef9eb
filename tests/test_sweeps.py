import asyncio
import itertools
import math
import os
import re
import socket
from collections import Counter
from pathlib import Path

import ipykernel
import matplotlib.pyplot as plt
import pytest

import vfnb as vf
from tests.endpoint import completion, question_in, refusal, solve, sums, tool_call
from tests.kernel import Kernel
from tests.support import cell, correct, files_in, run_python, says, soon, until
from vfnb.models.connection import Pace

PRICES = {"input": 1000, "output": 2000}
"""A call has 15 tokens, and so costs 0.02."""


def sweep(envs, models, **options):
    return vf.sweep(envs, models, **{"progress": False, **options})


def sums_env(tasks=4, **options):
    return vf.Env(sums(tasks), **{"rewards": [correct], "name": "sums", **options})


def at(endpoint, *names, **options):
    return [vf.Model(name, base_url=endpoint.url, **options) for name in names]


def weak_on_odd(body):
    is_odd = int(re.findall(r"\d+", question_in(body))[0]) % 2
    return "no idea" if body["model"] == "weak" and is_odd else solve(body)


def slowly(seconds):
    async def respond(body):
        await asyncio.sleep(seconds)
        return solve(body)

    return respond


@pytest.fixture
def dead():
    """A model at a port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield vf.Model("dead", base_url=f"http://127.0.0.1:{held.getsockname()[1]}/v1", prices=PRICES)


async def test_the_table_has_each_cell_with_its_difference_from_the_first_of_its_environment(serve):
    endpoint = serve(weak_on_odd)
    result = await sweep(
        {"few": sums_env(4), "many": sums_env(6)},
        at(endpoint, "weak", "strong", prices=PRICES),
        system_prompt={"plain": None, "brief": "Be brief."},
        sampling=[{"temperature": 0}, {"temperature": 1}],
        name="grid",
        tags={"who": "me"},
    )
    table = result.table
    labels = ["few", "many"], ["weak", "strong"], ["plain", "brief"], ["temperature=0", "temperature=1"]
    assert list(table.iloc[:, :4].itertuples(index=False, name=None)) == list(itertools.product(*labels))
    asked = Counter((body["model"], len(body["messages"]), body["temperature"]) for body in endpoint.bodies)
    assert asked == dict.fromkeys(itertools.product(labels[1], [1, 2], [0, 1]), 10)
    for row, run in zip(table.itertuples(), result.runs, strict=True):
        comparison = vf.compare(result.runs[0 if row.env == "few" else 8], run)
        assert (row.mean, (row.low, row.high)) == (run.summary().mean, run.summary().interval)
        assert (row.difference, (row.difference_low, row.difference_high)) == (
            comparison.difference,
            comparison.interval,
        )
        assert (row.difference, row.paired, row.state) == (0.5 * (row.model == "strong"), len(run), "finished")
        assert (row.cost, row.input_tokens, row.run) == (pytest.approx(run.cost), 10 * len(run), run.name)
        assert (row.cost_per_episode, row.tokens_per_episode) == (pytest.approx(0.02), 15)
    tags = {"sweep": "grid", "env": "few", "model": "weak", "system_prompt": "plain", "sampling": "temperature=0"}
    assert vf.list_runs().set_index("name").tags[f"grid/{table.run[0]}"] == tags | {"who": "me"}


async def test_running_it_again_pays_only_for_what_is_new(serve):
    endpoint, env = serve(), sums_env()
    a, b, c = at(endpoint, "a", "b", "c")

    async def calls(*arguments, **options):
        before = len(endpoint.bodies)
        assert set((await sweep(*arguments, **{"n": 2, **options})).table["mean"]) == {1}
        return len(endpoint.bodies) - before

    assert await calls(env, [a, b]) == 4
    assert await calls([env], {"second": b, "first": a}) == 0
    assert await calls(env, c) == 2
    assert await calls(env, [c, a, b], system_prompt=["Be brief.", None]) == 6
    assert await calls(env, a, sampling=[{"temperature": 1, "top_p": 0.5}, None]) == 2
    assert await calls(env, at(endpoint, "a", sampling={"top_p": 0.5}), sampling={"temperature": 1.0}) == 0
    assert await calls(env, a, n=3, rollouts=2) == 4
    assert await calls(env, a, n=1) == 0
    assert await calls({"renamed": env}, [a, b], n=3) == 1


async def test_a_cells_folder_keeps_its_name_from_release_to_release():
    result = await sweep(sums_env(), says("1"), system_prompt="Be brief.", sampling={"temperature": 0.5})
    assert result.runs[0].name == "sums-1cf09a--says--da1913710793"


async def test_models_with_one_name_stay_apart(serve):
    first, second = serve(), serve(lambda body: "wrong")
    models = [*at(first, "m"), *at(second, "m")]
    await sweep(sums_env(), models[0])
    table = (await sweep(sums_env(), models[::-1])).table
    assert list(table["mean"]) == [0, 1] and (len(first.bodies), len(second.bodies)) == (4, 4)
    assert list(table.model) == [f"m at 127.0.0.1:{endpoint.port}" for endpoint in (second, first)]


async def test_models_that_differ_in_what_is_never_saved_go_by_their_labels(serve):
    endpoint = serve(lambda body, request: solve(body) if request.headers["route"] == "to-good" else "wrong")
    models = {name: at(endpoint, "m", headers={"route": f"to-{name}"})[0] for name in ("good", "bad")}
    assert list((await sweep(sums_env(), models)).table["mean"]) == [1, 0]
    with pytest.raises(vf.ConfigError, match="Two cells have the same"):
        await sweep(sums_env(), list(models.values()))


async def test_clients_from_factories_are_told_apart_by_their_urls(serve):
    from openai import AsyncOpenAI

    urls = [serve().url, serve(lambda body: "wrong").url]
    models = [vf.Model("m", client=lambda url=url: AsyncOpenAI(base_url=url, api_key="for-tests")) for url in urls]
    assert list((await sweep(sums_env(), models)).table["mean"]) == [1, 0]


async def test_an_edited_reward_scores_again_without_the_policy_even_with_the_budget_spent(serve):
    endpoint, env = serve(), sums_env()
    models, budget = at(endpoint, "a", "b"), {"tokens": 120}
    first = await sweep(env, models, budget=budget)
    env.rewards = [lambda reply: 0.25]
    assert list((await sweep(env, models, budget=budget)).table["mean"]) == [0.25, 0.25]
    assert len(endpoint.bodies) == 8 and list(first.table["mean"]) == [1, 1]


async def test_a_new_judge_is_held_to_the_budget_and_asked_nothing_twice(serve):
    policy, judges, env = serve(), serve(lambda body: "GRADE: C"), sums_env(10)
    await sweep(env, at(policy, "a", "b"))
    env.rewards = [vf.ReferenceJudge(at(judges, "judge")[0])]
    with pytest.warns(vf.VfnbWarning, match="390 of 390 tokens"):
        assert list((await sweep(env, at(policy, "a", "b"), budget={"tokens": 390})).table.scored) == [3, 3]
    assert list((await sweep(env, at(policy, "a", "b"))).table.scored) == [10, 10]
    assert (len(policy.bodies), len(judges.bodies)) == (20, 20)


def with_tool(body):
    return solve(body) if body["messages"][-1]["role"] == "tool" else tool_call("hint", "{}")


async def test_an_edited_tool_is_refused_before_any_call_and_reuse_keeps_what_still_holds(serve):
    endpoint, source = serve(with_tool), 'def hint():\n    "A hint."\n    return {!r}'
    old, new = (sums_env(2, tools=[cell(source.format(text))["hint"]]) for text in ("old", "new"))
    await sweep(old, at(endpoint, "a"), name="first")
    before = files_in("runs")
    with pytest.raises(vf.ResumeError, match=r"(?s)In the cell sums · a: .*hint changed.*reuse='runs.+first',"):
        await sweep(new, at(endpoint, "b", "a"), name="first")
    assert files_in("runs") == before and len(endpoint.bodies) == 4
    result = await sweep(new, at(endpoint, "a"), name="second", reuse="runs/first")
    assert len(endpoint.bodies) == 6 and result.table.tokens_per_episode[0] == 30


async def test_tools_that_count_their_calls_are_no_edit(serve):
    source = 'def hint():\n    "A hint."\n    calls[0] += 1\n    return {!r}'
    namespace, endpoint = cell("calls = [0]"), serve(with_tool)
    first, second = (cell(source.format(text), namespace)["hint"] for text in ("first", "second"))
    envs = {"short": sums_env(1, tools=[first]), "long": sums_env(12, tools=[second])}
    namespace.pop("hint")
    for _ in range(2):
        await sweep(envs, at(endpoint, "a", "b"), concurrency=1)
    assert len(endpoint.bodies) == 52


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"envs": []}, "envs is empty"),
        ({"envs": "sums.csv"}, "envs takes a vf.Env"),
        ({"envs": [sums_env(), sums_env()]}, "Two environments are called 'sums'"),
        (
            {"envs": [sums_env(), vf.Env([" "], rewards=[lambda reply: 1])]},
            "In the cell tasks · a: Task 0 has an empty",
        ),
        ({"models": ["gpt"]}, r"Use vf.Model\('gpt'\)"),
        ({"models": {1: says("1")}}, "names in models must be text"),
        ({"system_prompt": ["a", 1]}, "A system prompt is text"),
        ({"system_prompt": ["a", "a"]}, "Two cells have the same"),
        ({"system_prompt": {"a", "b"}}, "Use a list"),
        ({"sampling": [{}, {"temperature": -1}]}, "must be a number"),
        ({"sampling": {"cold": {"temperature": 0}}}, "Give a list"),
        ({"name": "a/b"}, "plain folder name"),
        ({"n": 0}, "n must be"),
        ({"budget": {"dollars": 1}}, "budget"),
        ({"reuse": "nowhere"}, "no run at"),
    ],
)
async def test_a_mistake_is_refused_before_any_call_or_folder(serve, change, message):
    endpoint = serve()
    with pytest.raises(vf.ConfigError, match=message):
        await sweep(**{"envs": sums_env(), "models": at(endpoint, "a"), **change})
    assert not endpoint.requests and not Path("runs").exists()


async def test_a_cell_that_cannot_open_stops_the_sweep_before_any_call(serve):
    class Broken(vf.Toolset):
        SHARED = True

        async def setup(self):
            await asyncio.sleep(0.1)
            raise RuntimeError("no database")

        @vf.tool
        def look(self):
            """Look."""

    endpoint = serve()
    with pytest.raises(vf.ConfigError, match=r"In the cell bad · a: .*no database"):
        await sweep({"good": sums_env(), "bad": sums_env(tools=[Broken])}, at(endpoint, "a"))
    assert not endpoint.bodies
    assert (await sweep({"good": sums_env()}, at(endpoint, "a"))).table.scored[0] == 4


async def test_a_run_and_a_sweep_never_share_a_folder():
    await sums_env().run(says("1"), name="run", progress=False)
    await sweep(sums_env(), says("1"))
    with pytest.raises(vf.ResumeError, match=r"holds a run\. Give the sweep another name"):
        await sweep(sums_env(), says("1"), name="run")
    with pytest.raises(vf.ResumeError, match="holds a sweep"):
        await sums_env().run(says("1"), name="sweep")
    with pytest.raises(vf.ResumeError, match="already has 4 episodes"):
        await sweep(sums_env(), says("1"), resume=False)


async def test_the_budget_covers_every_start_and_leaves_the_cells_equally_far(serve):
    fast, slow, env = serve(), serve(slowly(0.03)), sums_env(40)
    models = [*at(fast, "cheap", prices=PRICES), *at(slow, "dear", prices={"input": 4000, "output": 8000}), says("1")]
    for cap, each in [(1.05, 10), (1.05, 10), (2.05, 20)]:
        with pytest.warns(vf.VfnbWarning, match="Stopped at the budget") as warned:
            table = (await sweep(env, models, budget={"cost": cap})).table
        assert list(table.scored) == list(table.paired) == [each] * 3 and len(warned) == 1
        assert set(table.state) == {"stopped"} and set(table.not_run) == {40 - each}
        assert (len(fast.bodies), len(slow.bodies)) == (each, each)
    # What the cells that are left out have paid still counts.
    with pytest.warns(vf.VfnbWarning, match="a cost of 2.1 of 2.11"):
        assert (await sweep(env, at(fast, "new", prices=PRICES), budget={"cost": 2.11})).table.scored[0] == 5


async def test_a_scan_of_a_cell_is_not_charged_to_the_sweep(serve):
    models, judges = at(serve(), "a", prices=PRICES), serve(lambda body: "GRADE: yes")
    first = await sweep(sums_env(), models, n=2, budget={"cost": 0.1})
    await first.runs[0].scan({"sure": "Is it sure?"}, model=at(judges, "judge", prices=PRICES)[0], progress=False)
    assert list((await sweep(sums_env(), models, budget={"cost": 0.1})).table.scored) == [4]


async def test_under_a_budget_environments_get_through_the_same_share(serve):
    with pytest.warns(vf.VfnbWarning, match="Stopped at the budget"):
        result = await sweep({"a": sums_env(10), "b": sums_env(40)}, at(serve(), "m"), budget={"tokens": 25 * 15})
    assert list(result.table.scored) == [5, 20]


async def test_a_budget_too_small_for_one_round_pays_for_one_episode(serve):
    endpoint = serve()
    with pytest.warns(vf.VfnbWarning, match="Stopped at the budget"):
        await sweep(sums_env(), at(endpoint, *"abcdef"), budget={"tokens": 20})
    assert len(endpoint.bodies) == 1


async def test_a_cell_with_no_price_fails_under_a_cap_on_cost(serve):
    endpoint = serve()
    with pytest.warns(vf.VfnbWarning, match="1 of 2 cells failed.*reports no cost"):
        result = await sweep(sums_env(), [*at(endpoint, "a"), *at(endpoint, "b", prices=PRICES)], budget={"cost": 5})
    assert list(result.table.scored) == [1, 4] and math.isnan(result.table.cost[0])


async def test_concurrency_holds_for_each_endpoint_across_cells_and_judges(serve):
    opened = asyncio.Event()

    async def once_both_are_full(body):
        while not opened.is_set():
            await asyncio.sleep(0.005)
        return solve(body)

    async def verdict(body):
        await asyncio.sleep(0.02)
        return "GRADE: C"

    one, two, judges = serve(once_both_are_full), serve(once_both_are_full), serve(verdict)
    env = sums_env(6, rewards=[vf.ReferenceJudge(model=at(judges, "judge")[0])])
    running = asyncio.ensure_future(sweep(env, [*at(one, *"abcd"), *at(two, "e", "f")], concurrency=3))
    await soon(lambda: one.in_flight == two.in_flight == 3)
    opened.set()
    assert set((await running).table.scored) == {6}
    assert (one.peak, two.peak, len(judges.bodies)) == (3, 3, 36) and judges.peak <= 3


async def test_the_slowest_pace_at_an_endpoint_holds_for_all_its_calls(serve, monkeypatch):
    turns = []

    async def turn(pace):
        turns.append(pace)

    monkeypatch.setattr(Pace, "turn", turn)
    paced, other = serve(), serve()
    models = [*at(paced, "a", requests_per_minute=600), *at(paced, "b", requests_per_minute=60), *at(paced, "c")]
    await sweep(sums_env(), [*models, *at(other, "d")], system_prompt=["x", "y"])
    assert [pace.interval for pace in set(turns)] == [1] and len(turns) == len(paced.bodies) == 24


@pytest.mark.parametrize("budget", [None, {"cost": 5}])
async def test_a_dead_endpoint_fails_its_own_cells_and_the_table_says_so(serve, dead, brief_back_off, budget):
    endpoint = serve(lambda body: refusal(404, "no such model") if body["model"] == "typo" else solve(body))
    models = [dead, *at(endpoint, "good", "typo", prices=PRICES)]
    with pytest.warns(vf.VfnbWarning, match="2 of 3 cells failed"):
        result = await sweep(sums_env(), models, budget=budget, concurrency=2)
    table = result.table
    assert list(table.state) == ["failed", "finished", "failed"] and list(table.not_run) == [4, 0, 4]
    assert "Cannot connect" in table.error[0] and "no such model" in table.error[2]
    assert table["mean"].isna().tolist() == [True, False, True] and table.difference.isna().all()
    assert "Cannot connect" in result._repr_html_() and "Cannot connect" in repr(result)
    assert [len(run.episodes) for run in result.runs] == [0, 4, 0] and result.plot().has_data()


@pytest.mark.parametrize("budget", [None, {"tokens": 10_000}])
async def test_an_endpoint_that_dies_midway_is_taken_up_by_the_next_start(serve, brief_back_off, budget):
    steady, flaky = serve(), serve(lambda body: solve(body) if len(flaky.bodies) < 4 else refusal(500, "out of memory"))
    env, models = sums_env(20), [*at(steady, "steady"), *at(flaky, "flaky")]
    with pytest.warns(vf.VfnbWarning, match="1 of 2 cells failed.*out of memory"):
        table = (await sweep(env, models, budget=budget, concurrency=1)).table
    assert (list(table.scored), list(table["mean"]), table.paired[1]) == ([20, 3], [1, 1], 3)
    flaky.respond, before = solve, len(flaky.bodies)
    assert list((await sweep(env, models, budget=budget)).table.scored) == [20, 20]
    assert (len(steady.bodies), len(flaky.bodies) - before) == (20, 17)


async def test_an_interrupt_loses_no_reply_and_the_next_start_buys_none_again(serve):
    released, answered = asyncio.Event(), []

    async def respond(body):
        while body["messages"][-1]["role"] == "tool" and not released.is_set():
            await asyncio.sleep(0.005)
        answered.append(body)
        return with_tool(body)

    def hint():
        """A hint."""

    endpoint, env = serve(respond), sums_env(3, tools=[hint])
    running = asyncio.ensure_future(sweep(env, at(endpoint, "a", "b")))
    await soon(lambda: len(endpoint.bodies) == 12)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert set(vf.list_runs().state) == {"stopped"}
    await soon(lambda: not endpoint.in_flight)
    released.set()
    assert list((await sweep(env, at(endpoint, "a", "b"))).table.scored) == [3, 3] and len(answered) == 12


@pytest.mark.parametrize("turns", range(3))
async def test_an_interrupt_as_the_display_appears_leaves_no_folder_locked(monkeypatch, turns):
    def interrupt(left):
        asyncio.get_running_loop().call_soon(*((interrupt, left - 1) if left else (running.cancel,)))

    monkeypatch.setattr("vfnb.sweeps.running.plain_renderer", lambda *_: interrupt(turns) or (lambda progress: None))
    running = asyncio.ensure_future(vf.sweep(sums_env(), says("1"), system_prompt=["a", "b"]))
    with pytest.raises(asyncio.CancelledError):
        await running
    assert set(vf.list_runs().state) == {"stopped"}
    assert list((await sweep(sums_env(), says("1"), system_prompt=["a", "b"])).table.scored) == [4, 4]


async def test_a_cell_that_ends_does_not_close_what_the_others_flow_uses(serve):
    class Connected(vf.Flow):
        def start(self):
            self.link = {"open": True}

        def stop(self):
            self.link["open"] = False

        async def run(self, task, agents):
            await agents.agent.run(task)
            assert self.link["open"]

    models = [*at(serve(), "fast"), *at(serve(slowly(0.1)), "slow")]
    assert list((await sweep(sums_env(flow=Connected()), models)).table.scored) == [4, 4]


async def test_every_cell_gets_the_same_tasks_of_an_endless_taskset():
    class Random(vf.Taskset):
        INFINITE = True

        def load(self):
            while True:
                yield vf.Task(vf.TaskData(prompt=os.urandom(8).hex()))

    result = await sweep(vf.Env(Random, rewards=[lambda reply: 1]), says("1"), system_prompt=["a", "b"], n=3)
    assert vf.compare(*result.runs).paired == 3


async def test_what_is_left_out_or_unknown_shows_and_text_stays_text(serve):
    def fussy(reply, answer):
        return None if reply == "no idea" else float(int(answer) > 1)

    models = {"<b>$a$</b>": at(serve(weak_on_odd), "strong")[0], "weak": at(serve(weak_on_odd), "weak")[0]}
    result = await sweep(sums_env(rewards=[fussy]), models | {"function": says("1")})
    table = result.table
    assert (list(table.unscored), list(table.paired)) == ([0, 2, 0], [4, 2, 4])
    assert (table.bound_low[1], table.bound_high[1], table.difference_bound_low[1]) == (0.25, 0.75, -0.5)
    assert table.cost.isna().all() and table.input_tokens.isna().tolist() == [False, False, True]
    assert table.error.notna().tolist() == [False, True, False]
    card = result._repr_html_()
    assert "2 unscored" in card and "unknown" in card and "&lt;b&gt;$a$" in card
    ax = result.plot()
    assert ax.get_xlabel() == "tokens per episode" and "1 cell with no token counts" in ax.texts[-1].get_text()
    assert ax.figure.legends[0].get_texts()[0].get_text() == r"<b>\$a\$</b>"


async def test_the_plot_has_a_panel_for_each_environment(serve):
    endpoint = serve(lambda body: completion(weak_on_odd(body)))
    models = [*at(endpoint, "weak", prices=PRICES), *at(endpoint, "strong", prices={"input": 1e5, "output": 2e5})]
    result = await sweep({"a": sums_env(), "b": sums_env()}, models)
    ax = result.plot()
    points = [tuple(line.get_xydata()[0]) for line in ax.lines if line.get_marker() == "o"]
    assert (len(ax.figure.axes), ax.get_xscale(), points) == (2, "log", [(0.02, 0.5), (2, 1)])
    own = plt.subplots()[1]
    assert result.plot(x="tokens", env="b", ax=own) is own
    for options, message in [({"ax": own}, "Name it"), ({"env": "c"}, "It has: a, b"), ({"x": "time"}, "x must")]:
        with pytest.raises(vf.ConfigError, match=message):
            result.plot(**options)


async def test_long_prompts_that_begin_alike_are_told_apart():
    prompts = [f"{'You are a careful assistant. ' * 5}Answer {how}." for how in ("briefly", "at length")]
    text = repr(await sweep(sums_env(), says("1"), system_prompt=prompts))
    assert "…briefly.:" in text and "…at length.:" in text


def test_a_script_runs_it_through_wait_and_a_second_process_pays_nothing(serve):
    endpoint = serve()
    for _ in range(2):
        done = run_python(f"""
            import vfnb as vf
            env = vf.Env([{{"prompt": "1 + 1", "answer": "2"}}], rewards=[vf.graders.exact])
            vf.wait(vf.sweep(env, [vf.Model(name, base_url={endpoint.url!r}) for name in "ab"]))
            print({{"pandas", "matplotlib"}} & set(sys.modules))
        """)
        assert done.stdout == "set()\n" and done.stderr.count("Sweep sweep, finished") == 1
    assert len(endpoint.bodies) == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "interrupt"])
def test_in_a_kernel_one_card_shows_all_cells_and_can_end_them(serve, tmp_path, how):
    if how == "stop" and ipykernel.version_info < (7, 4):
        pytest.skip("a click reaches the kernel during an await only from ipykernel 7.4")
    endpoint, kernel = serve(slowly(600)), Kernel(tmp_path)
    try:
        running = kernel.send(f"""
            import vfnb as vf
            env = vf.Env(["q", "r"], rewards=[lambda reply: 1])
            result = await vf.sweep(env, [vf.Model(name, base_url={endpoint.url!r}) for name in "ab"])
        """)
        until(lambda: endpoint.in_flight == 4)
        if how == "stop":
            (panel,) = kernel.panels("stop")
            kernel.tell(panel, "stop")
        else:
            kernel.manager.interrupt_kernel()
        output = kernel.collect(running)
        assert ("run the sweep again" in output.error) == (how == "interrupt")
        assert "Sweep sweep, stopped" in str(output.of_type("update_display_data"))
        assert kernel.value("list(vf.list_runs().state)") == "['stopped', 'stopped']"
    finally:
        kernel.close()


@pytest.mark.slow
async def test_cells_can_run_in_worker_processes(serve):
    endpoint = serve(slowly(0.02))
    models = at(endpoint, "a", "b", requests_per_minute=60_000)
    result = await sweep(sums_env(8, rewards=[vf.graders.exact]), models, executor=vf.Processes(1), concurrency=3)
    assert list(result.table["mean"]) == [1, 1] and endpoint.peak <= 3
