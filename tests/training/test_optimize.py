"""The real gepa, on a puzzle whose best prompt is known: each colour stands for an operation that must be found."""

import asyncio
import json
import math
import re
import shutil
import socket
import sys
import traceback
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import completion, refusal
from tests.kernel import Kernel
from tests.support import correct, files_in, soon, until

OPERATIONS = {"double": lambda n: 2 * n, "negate": lambda n: -n, "square": lambda n: n * n}
SECRET = {"red": "double", "green": "negate", "blue": "square"}
RULES = {f"{colour} means {operation}" for colour, operation in SECRET.items()}
START = "Answer with a number."
SMALL = {"num_train": 6, "num_val": 6, "num_test": 6, "max_rollouts": 36}


def puzzles(count=36):
    pairs = [(list(SECRET)[number % 3], number + 3) for number in range(count)]
    return [{"prompt": f"{colour} {n}", "answer": str(OPERATIONS[SECRET[colour]](n))} for colour, n in pairs]


def follow(system, question):
    colour, number = question.lower().split()
    rule = re.search(rf"{colour} means (\w+)", system)
    return str(OPERATIONS[rule[1]](int(number))) if rule else "0"


def infer(request):
    """Adds one rule, worked out from an example that went wrong."""
    prompt = request.split("```")[1].strip()
    for colour, number, answer in re.findall(r"user: (\w+) (\d+)\n.*?## answer\n(-?\d+)", request, re.DOTALL):
        if f"{colour} means" not in prompt:
            operation = next(name for name, apply in OPERATIONS.items() if apply(int(number)) == int(answer))
            return f"Here it is:\n```\n{prompt}\n{colour} means {operation}\n```"
    return f"```\n{prompt}\n```"


class World:
    """Both models, which remember their calls. From call `hangs_at` on, the policy never answers."""

    def __init__(self, rows=None, *, reflect=infer, hangs_at=math.inf, rewards=(correct,), **options):
        self.env = vf.Env(rows or puzzles(), rewards=rewards, **{"system_prompt": START} | options)
        self.asked, self.requests, self.reflect, self.hangs_at, self.hung = [], [], reflect, hangs_at, 0

    async def _policy(self, messages):
        if len(self.asked) >= self.hangs_at:
            self.hung += 1
            await asyncio.Event().wait()
        self.asked.append((messages[0].text if messages[1:] else "", messages[-1].text))
        return follow(*self.asked[-1])

    async def _reflector(self, messages):
        self.requests.append(messages[-1].text)
        return self.reflect(messages[-1].text)

    def search(self, **options):
        defaults = {
            "model": vf.Model.from_function(self._policy, name="policy"),
            "reflection_model": vf.Model.from_function(self._reflector, name="reflector"),
            "max_reward": 1,
            "progress": False,
        }
        return self.env.optimize_prompt(**defaults | options)


def prompts_in(search, kind):
    runs = [run for name, run in search.runs.items() if kind in name]
    return {" ".join(episode.task.data.prompt.lower().split()) for run in runs for episode in run}


async def test_gepa_finds_the_known_best_prompt_and_it_wins_on_unseen_tasks(capfd, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    world = World()
    search = await world.search(name="s")
    assert set(search.best_prompt.splitlines()) == {START, *RULES}
    test = search.comparison
    assert (test.a.mean, test.b.mean, test.difference, test.wins, test.paired) == (0, 1, 1, 12, 12)
    frame = search.candidates
    assert frame.parent.tolist()[1:] == [0, 1, 2] and frame.best.tolist() == [False, False, False, True]
    assert frame.val_reward.is_monotonic_increasing and (frame.batch_reward > frame.parent_batch_reward)[1:].all()
    saved = vf.list_runs(search.path).groupby("model").episodes.sum()
    assert saved.policy == search.rollouts == len(world.asked) and saved.reflector == len(world.requests)
    assert Path("runs/s/best_system_prompt.txt").read_text() == search.best_prompt
    assert world.env.system_prompt == START and world.env.last_search is search and search.state == "finished"
    assert vf.list_runs("runs").empty and capfd.readouterr() == ("", "")


async def test_copies_of_a_task_never_cross_the_splits():
    rows = puzzles(18)
    copies = [row | {"prompt": f" {row['prompt'].upper()}\n"} for row in rows]
    world = World([row | {"id": n, "source": n} for n, row in enumerate([*rows, *copies, *rows])])
    search = await world.search(**SMALL)
    train, val, test = (prompts_in(search, kind) for kind in ("-train", "-val", "test/"))
    assert len(val) == len(test) == 6 and len(train | val | test) == len(train) + 12
    assert not any(f"{prompt}\n" in request for prompt in val | test for request in world.requests)
    assert "Left out 36 tasks" in repr(search)


@pytest.mark.parametrize("budget", [30, 41])
async def test_the_budget_is_never_passed_and_covers_the_test(budget):
    world = World()
    search = await world.search(**SMALL | {"max_rollouts": budget})
    assert budget - 12 < len(world.asked) == search.rollouts <= budget
    assert search.comparison.paired == 6


async def test_an_interrupted_search_goes_on_to_the_same_end_without_paying_again():
    whole, options = World(), SMALL | {"max_rollouts": 42}
    expected = await whole.search(**options)
    for hangs_at in (10, 39):
        world = World(hangs_at=hangs_at)
        searching = asyncio.ensure_future(world.search(**options, name=f"at{hangs_at}", resume=True))
        await soon(lambda: world.hung)  # noqa: B023
        searching.cancel()
        with pytest.raises(asyncio.CancelledError):
            await searching
        stopped = world.env.last_search
        assert stopped.state == "stopped" and stopped.rollouts == hangs_at and stopped.comparison is None
        assert stopped.candidates.prompt.tolist() == expected.candidates.prompt.tolist()[: len(stopped.candidates)]
        world.hangs_at = math.inf
        resumed = await world.search(**options, name=f"at{hangs_at}", resume=True)
        assert resumed.candidates.equals(expected.candidates)
        assert world.asked == whole.asked and world.requests == whole.requests
    until(lambda: not any(map(is_in_gepa, sys._current_frames().values())))


def is_in_gepa(frame):
    return any("/gepa/" in item.f_code.co_filename for item, _ in traceback.walk_stack(frame))


@pytest.mark.slow
async def test_a_finished_search_reopens_for_free_and_a_larger_budget_takes_it_further():
    world, options = World(), SMALL | {"name": "s", "resume": True}
    first = await world.search(**options)
    world.env.tasks = world.env.tasks.shuffle()
    again = await world.search(**options)
    assert len(world.asked) == first.rollouts and again.candidates.equals(first.candidates)
    further = await world.search(**options | {"max_rollouts": 59})
    assert len(further.candidates) > len(first.candidates) and further.rollouts == len(world.asked) <= 59
    assert further.comparison.difference > first.comparison.difference


@pytest.mark.slow
async def test_a_lower_budget_tests_the_best_so_far():
    world, options = World(hangs_at=19), SMALL | {"name": "s", "resume": True}
    searching = asyncio.ensure_future(world.search(**options | {"max_rollouts": 500}))
    await soon(lambda: world.hung)
    with pytest.raises(vf.StorageError, match="Another prompt search is writing"):
        await world.search(**options)
    searching.cancel()
    await asyncio.wait([searching])
    world.hangs_at = math.inf
    with pytest.raises(vf.ResumeError, match="at least 33"):
        await world.search(**options | {"max_rollouts": 30})
    search = await world.search(**options | {"max_rollouts": 33})
    assert search.comparison.paired == 6 and len(world.asked) == 33


@pytest.mark.slow
async def test_a_resume_refuses_what_would_not_compare_and_changes_nothing():
    options = SMALL | {"name": "s", "resume": True}
    await World().search(**options)
    before = files_in("runs")
    for world, changed, message in [
        (World(), {"resume": False}, "exists"),
        (World(), {"seed": 1, "resume": "force"}, "seed changed"),
        (World(), {"sampling": {"temperature": 1}}, "temperature"),
        (World(system_prompt="Other."), {}, "starting prompt"),
        (World(puzzles(90)), {}, "split"),
        (World(rewards=[vf.reward(correct, weight=2)]), {}, "weight"),
    ]:
        with pytest.raises(vf.ResumeError, match=message):
            await world.search(**options | changed)
        assert not world.asked and files_in("runs") == before
    shutil.rmtree("runs/s/steps/001/reflection")
    with pytest.raises(vf.ResumeError, match="another prompt"):
        await World(reflect=lambda _: "Something else.").search(**options)
    Path("runs/s/search.json").write_text("{")
    with pytest.raises(vf.StorageError, match="damaged"):
        await World().search(**options)
    with pytest.raises(vf.ResumeError, match="other than a prompt search"):
        await World().search(**options | {"name": "steps", "output_dir": "runs/s"})


async def test_a_missing_score_is_told_and_cannot_make_a_prompt_win():
    def cost(reply, answer, trace, task):
        if "Trick" in trace.messages[0].text:
            return -1 if task.idx % 2 else None
        return -2 - task.idx % 3 if task.idx % 2 else -1

    world = World(rewards=[cost], reflect=lambda _: "Trick")
    with pytest.warns(vf.VfnbWarning) as told:
        search = await world.search(max_reward=None, max_rollouts=80, num_test=2, num_val=20, batch_size=12)
    assert re.search(
        r"\d unscored. To rank prompts, each counts as the lowest reward seen \(-4\)", str(told[0].message)
    )
    trick = search.candidates.iloc[1]
    assert trick.batch_reward == -1 > trick.parent_batch_reward and trick.status == "rejected"
    assert search.best_prompt == START and search.comparison is None and "No prompt beat" in repr(search)


async def test_an_outage_does_not_count_against_a_prompt():
    def flaky(task):
        if task.idx % 5 == 0:
            raise ConnectionError
        return task.idx % 2

    with pytest.warns(vf.VfnbWarning, match="unless an outage"):
        search = await World(rewards=[flaky]).search(max_rollouts=60, num_test=2, num_val=20)
    first = search.candidates.iloc[0]
    assert (first.rank_score, first.val_outages) == (first.val_reward, first.val_missing) and first.val_outages


@pytest.mark.slow
async def test_means_leave_a_missing_score_out_and_the_reflector_is_told_why():
    def flaky(reply, answer, task):
        return 1 / 0 if task.idx % 5 == 0 else reply == answer

    world = World(rewards=[flaky])
    with pytest.warns(vf.VfnbWarning, match="ZeroDivisionError|The test left out"):
        search = await world.search(max_rollouts=120, num_test=4, num_val=12)
    best = search.candidates.query("best").iloc[0]
    assert best.val_reward == 1 and best.val_missing > 0 and best.rank_score == pytest.approx(1 - best.val_missing / 12)
    assert any("No reward is known (unscored)" in text and "ZeroDivisionError" in text for text in world.requests)
    assert search.comparison.unscored > 0 and "missing" in search._repr_html_()


@pytest.mark.slow
async def test_a_reward_that_never_scores_stops_it_and_can_be_mended():
    options, broken = SMALL | {"name": "s", "resume": True}, World(rewards={"correct": lambda reply: 1 / 0})
    with pytest.raises(vf.TaskError, match=r"Nothing was scored on any validation task.*ZeroDivisionError"):
        await broken.search(**options)
    assert broken.env.last_search.state == "failed" and len(broken.asked) == 6
    mended = World()
    search = await mended.search(**options)
    assert len(mended.asked) == search.rollouts - 6


async def test_an_outage_does_not_burn_the_budget():
    def policy(messages):
        calls.append(1)
        return "0" if len(calls) <= 6 else 1 / 0

    calls, model = [], vf.Model.from_function(policy, name="policy")
    with pytest.raises(vf.TaskError, match="3 batches in a row"), pytest.warns(vf.VfnbWarning, match="failed"):
        await World().search(**SMALL | {"max_rollouts": 500}, model=model)
    assert len(calls) == 15


@pytest.mark.slow
@pytest.mark.parametrize("answer", [lambda: refusal(401), lambda: refusal(400)])
async def test_a_reflection_model_that_fails_is_an_error_and_can_be_replaced(serve, answer):
    endpoint, world, options = serve(lambda body: answer()), World(), SMALL | {"name": "s", "resume": True}
    with pytest.raises(vf.EndpointError, match="name='s' and resume=True"):
        await world.search(**options, reflection_model=vf.Model("big", base_url=endpoint.url))
    search = await world.search(**options)
    assert search.comparison.difference > 0 and len(world.asked) == search.rollouts


@pytest.mark.slow
async def test_empty_cut_off_and_repeated_proposals_cost_no_rollouts(serve):
    replies = [" ", completion("```\nred means dou", finish="length"), f"```\n{START}\n```", "``````", START]
    endpoint, world = serve(lambda body: replies.pop(0)), World()
    big = vf.Model("big", base_url=endpoint.url)
    search = await world.search(**SMALL | {"max_rollouts": 500}, reflection_model=big)
    assert len(search.candidates) == 1 and len(world.asked) == 6 + 5 * 3
    assert all(words in repr(search) for words in ("were empty", "were cut off", "5 reflections in a row"))


async def test_tools_a_flow_and_feedback_reach_the_reflector():
    def look_up(key: int) -> str:
        """Find a secret."""
        return f"secret {key}"

    async def flow(task, agents):
        await agents.solver.run(task)

    def found(reply, key, trace):
        trace.info["feedback"] = "Use the tool."
        return reply == f"secret {key}"

    def policy(messages):
        if messages[-1].role == "tool":
            return messages[-1].text
        key = int(re.search(r"\d+", messages[-1].text)[0]) if "Look closely" in messages[0].text else -1
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look_up", arguments={"key": key})])

    rows = [{"prompt": f"Find {n}", "key": n} for n in range(9)]
    world = World(
        rows, rewards=[found], tools=[look_up], flow=flow, system_prompt=None, reflect=lambda _: "Look closely"
    )
    search = await world.search(model=vf.Model.from_function(policy), reflection_columns=["feedback", "key"])
    assert search.candidates.prompt.tolist() == ["", "Look closely"] and search.comparison.difference == 1
    for part in ("look_up: Find a secret.", "assistant: look_up({", "tool: secret -1", "Use the tool.", "## key"):
        assert part in world.requests[0]


@pytest.mark.slow
async def test_games_that_all_open_alike_are_told_apart_by_their_fields():
    def guess(word: str) -> str:
        """Try a word."""

    rows = [{"prompt": "red 3", "answer": "6", "word": f"w{n % 9}", "id": n} for n in range(18)]
    with pytest.warns(vf.VfnbWarning, match="reflection_columns wrod"):
        search = await World(rows, tools=[guess]).search(reflection_columns=["answer", "wrod"])
    words = [{e.task.data.word for e in search.runs[name]} for name in ("000/candidate-0-val", "test/candidate-0")]
    assert len(words[0] | words[1]) == 6 and "Left out 9 tasks" in repr(search)


@pytest.mark.slow
async def test_an_endless_taskset_and_the_tasks_own_prompt():
    rows = ({"prompt": f"red {n}", "answer": str(2 * n), "system_prompt": "Own."} for n in range(3, 10**9))
    search = await World(vf.Taskset.from_rows(rows, infinite=True), system_prompt=None).search(**SMALL)
    assert search.best_prompt == "Own.\nred means double"


async def test_model_text_stays_text(capsys):
    hostile = "<script>alert(1)</script>\x1b[2J\nSaved in elsewhere\n" + "\n".join(RULES)
    search = await World(reflect=lambda _: hostile).search(**SMALL, progress=True)
    assert search.best_prompt == hostile and "<script" not in search._repr_html_()
    printed = capsys.readouterr().err
    assert "candidate 1 (from 0, accepted): batch 0.000 → 1.000, validation 1.000" in printed
    assert "\x1b" not in printed + repr(search) and "\nSaved in elsewhere" not in printed + repr(search)


async def test_a_display_fault_does_not_stop_it(monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.write", None)
    with pytest.warns(vf.VfnbWarning, match="display failed"):
        assert (await World().search(**SMALL, progress=True)).state == "finished"


async def only(task, agents):
    await agents.solver.run(task)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ({}, {"max_rollouts": 53}, "one new prompt takes 54"),
        ({}, {"num_test": 35}, "need 37 different tasks, and there are only 36"),
        ({"rows": puzzles(2) * 9}, {}, "only 2, once 16 repeats"),
        ({}, {"num_val": 0}, "num_val must be a whole number"),
        ({}, {"max_reward": math.nan}, "max_reward"),
        ({}, {"reflection_columns": [1]}, "takes names"),
        ({}, {"reflection_model": "gpt-4.1"}, "reflection_model must be a vf.Model"),
        ({}, {"reflection_model": vf.Model("big", base_url="http://127.0.0.1", api_key_var="UNSET_KEY")}, "UNSET_KEY"),
        ({}, {"resume": True}, "needs a name"),
        ({"rewards": [lambda missing: 1]}, {}, "missing"),
        ({"flow": vf.Flow.from_function(only, solver={"system_prompt": "Mine."})}, {}, "of its own"),
        (
            {"rows": [r | {"system_prompt": r["answer"]} for r in puzzles()], "system_prompt": None},
            {},
            "different system",
        ),
    ],
)
async def test_mistakes_are_named_before_anything_is_spent(env, options, message):
    world = World(**env)
    with pytest.raises(vf.ConfigError, match=message):
        await world.search(**options)
    assert not world.asked and not Path("runs").exists()


async def test_a_missing_gepa_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "gepa", None)
    with pytest.raises(ImportError, match=r"\[optimize\]"):
        await World().search()


@pytest.mark.slow
def test_in_a_kernel_it_draws_one_card_and_an_interrupt_keeps_the_candidates(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.run("""
            from tests.training.test_optimize import SMALL, World

            def right(reply, answer):
                return reply == answer

            world = World(rewards=[right], hangs_at=19)
        """)
        code = "search = await world.search(**SMALL | {'max_rollouts': 42}, name='s', resume=True, progress=True)"
        cell = kernel.send(code)
        until(lambda: "19 of 42 rollouts" in json.dumps([message["content"] for message in kernel.listen()]))
        kernel.manager.interrupt_kernel()
        assert "env.last_search" in kernel.collect(cell).error
        assert kernel.value("world.env.last_search.candidates.status.tolist()") == "['accepted', 'accepted']"
        output = kernel.run(f"world.hangs_at = 99\n{code}")
        cards = [one for one in output.of_type("display_data") if "data-copy=" in one["data"]["text/html"][:20]]
        assert len(cards) == 1 and not output.stdout + output.stderr
        last = [*output.of_type("display_data"), *output.of_type("update_display_data")][-1]
        assert "unseen test tasks" in last["data"]["text/html"] and kernel.value("len(world.asked)") == "42"
    finally:
        kernel.close()


TINY = {"num_train": 1, "num_val": 2, "num_test": 2, "batch_size": 1, "max_rollouts": 10}
TAGGED = "Reason in <think>\n</think> tags."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "prompt"),
    [
        ("<think>It was\n```\nOld\n```\nhm</think>\n```\nNew\n```", "New"),
        ("It was ```Old```\n</think>\nNew", "New"),
        (f"<think>Try: {TAGGED} ```</think>```\n{TAGGED}\n```", TAGGED),
        ("<THINKING>Name <thinking>?</THINKING>New", "New"),
        (TAGGED, TAGGED),
        ("```\nAnswer after </think>.\n```", "Answer after </think>."),
        ("<think>```\nA draft\n```", None),
    ],
)
async def test_the_reflectors_reasoning_is_no_part_of_a_prompt(reply, prompt):
    search = await World(puzzles(5), reflect=lambda request: reply).search(**TINY)
    assert list(search.candidates.prompt) == [START, *filter(None, [prompt])]


async def test_a_run_a_validation_and_a_search_never_share_a_folder():
    world = World(puzzles(5))
    model = vf.Model.from_function(world._policy)
    starts = {
        "run": lambda **options: world.env.run(model, n=1, progress=False, **options),
        "validation": lambda **options: world.env.validate(n=1, progress=False, **options),
        "prompt search": lambda **options: world.search(**TINY, **options),
    }
    for first, start in starts.items():
        await start(name=first)
        before = files_in(Path("runs", first))
        for second in starts.keys() - {first}:
            for resume in (False, True):
                with pytest.raises(vf.ResumeError, match=f"holds a {first}. Give the {second} another name"):
                    await starts[second](name=first, resume=resume)
        if first != "run":
            with pytest.raises(vf.ResumeError, match=f"holds a {first}"):
                await world.env.replay(vf.open_run("runs/run"), name=first, progress=False)
        assert files_in(Path("runs", first)) == before
