import asyncio
import functools
import hashlib
import math
import os
import sys
import threading
import time
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, correct, says, until


async def score(*rewards, row=None, reply="4", **env):
    return await vf.Env([row or {"prompt": "2 + 2?", "answer": "4"}], rewards=rewards, **env).run(says(reply))


async def test_the_reward_is_the_weighted_sum_and_metrics_stay_out_of_it():
    async def style(reply):
        return {"digits": reply.isdigit(), "long": 0.5}

    run = await score(correct, vf.reward(style, weight=-0.25), metrics=[lambda reply: {"size": 7}])
    assert run.rewards[["name", "score", "weight", "value"]].values.tolist() == [
        ["correct", 1, 1, 1],
        ["digits", 1, -0.25, -0.25],
        ["long", 0.5, -0.25, -0.125],
    ]
    assert run.episodes[["reward", "reward_long", "metric_size"]].values.tolist() == [[0.625, 0.5, 7]]


async def test_arguments_come_by_name():
    got = {}

    def everything(*, schema, Level, trace, task, state, reply, prompt, task_reply, absent="default", runtime=None):
        got.update(locals())
        return 1

    await score(everything, row={"prompt": "q", "Level": 3, "schema": "s", "reply": "a column"}, reply=" hi \n")
    assert [got[name] for name in ("schema", "Level", "reply", "prompt", "task_reply", "absent", "runtime")] == [
        *("s", 3, "hi", "q", "a column", "default", None)
    ]
    assert (got["task"].level, got["state"] is got["trace"].state, isinstance(got["task"], vf.TaskData)) == (
        3,
        True,
        True,
    )


def forgets_to_await(runtime):
    return runtime.run(["true"]).exit_code


class Callable:
    async def __call__(self, reply):
        return 1

    def method(self, reply):
        return 1


async def later(reply):
    return 1


def passes_through(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "reward",
    [
        Callable(),
        Callable().method,
        lambda reply: later(reply),
        passes_through(later),
        lambda **everything: everything["reply"] == everything["answer"],
        functools.partial(lambda reply, answer: answer == "bound", answer="bound"),
        vf.reward(vf.reward(correct, weight=9), weight=1),
        vf.graders.exact,
    ],
)
async def test_any_kind_of_callable_is_a_reward(reward):
    assert (await score(reward))[0].reward == 1


async def test_a_reward_that_changes_its_argument_harms_no_other_rollout():
    env = vf.Env([{"prompt": "q", "answer": {"steps": [1, 2]}}], rewards=[lambda answer: answer["steps"].pop()])
    run = await env.run(says(""), rollouts=3)
    assert (list(run.episodes.reward), run[2].task.data.answer) == ([2, 2, 2], {"steps": [1, 2]})


async def test_a_column_never_sets_a_graders_option():
    run = await score(vf.graders.number, row={"prompt": "q", "answer": "4", "tolerance": 10}, reply="5")
    assert run[0].reward == 0


def test_a_decorated_function_can_still_be_called_and_the_original_is_untouched():
    assert vf.reward(correct, weight=3)("a", "a") is True
    assert vf.Env(["q"], rewards=correct).rewards[0].weight == 1


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True), np.array(1), Decimal(1), Fraction(1)])
async def test_numbers_of_any_kind_are_scores(value):
    assert (await score(lambda: value))[0].reward == 1


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "is a return missing"),
        (math.nan, "finite"),
        (math.inf, "finite"),
        (10**400, "too large"),
        ("1", "must be a number"),
        ([1], "must be a number"),
        (1j, "must be a number"),
        ({"a": 1, "b": None}, "'b': returned None"),
        ({"correct": 1}, "already recorded"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_what_is_no_score_leaves_the_episode_unscored(value, cause):
    async def bad():
        await asyncio.sleep(0.02)
        return value

    run = await score(correct, bad)
    [row] = run.episodes.itertuples()
    assert (row.status, math.isnan(row.reward), row.reward_correct, row.reply) == ("unscored", True, 1, "4")
    assert cause in row.error
    assert (run.summary().unscored, math.isnan(run.summary().mean)) == (1, True)


@pytest.mark.parametrize(
    "error", [KeyError("gold"), SystemExit(1), StopIteration(), TimeoutError(), asyncio.CancelledError()]
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_reward_that_raises_gives_nan_and_its_traceback(error, is_async):
    def broken(reply):
        raise error

    async def broken_async(reply):
        broken(reply)

    run = await score(broken_async if is_async else broken, correct)
    [failure] = run.errors.itertuples()
    assert (run[0].status, math.isnan(run[0].reward), failure.stage) == ("unscored", True, "scoring")
    assert "raise error" in failure.traceback
    assert type(error).__name__ in failure.traceback


async def test_a_metric_that_raises_is_missing_and_the_episode_is_scored():
    run = await score(correct, metrics={"broken": lambda: 1 / 0})
    assert (run[0].reward, math.isnan(run.episodes.metric_broken[0]), list(run.errors.signal)) == (1, True, ["broken"])


async def test_skip_is_an_absent_key_and_no_reward_at_all_is_unscored():
    run = await score(correct, lambda: vf.SKIP, lambda: {"a": vf.SKIP})
    assert (list(run[0].traces[0].rewards), run[0].reward) == (["correct"], 1)
    assert [(await score(*rewards))[0].status for rewards in ([], [lambda: vf.SKIP])] == ["unscored"] * 2


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda reply, anser: 1,
            "asks for 'anser'.*Did you mean 'answer'.*On offer: reply, trace, task, state.*answer",
        ),
        (lambda completion: 1, "called 'reply'"),
        (lambda hint: 1, "task 0|the task"),
        (forgets_to_await, "Make it `async def`"),
        (len, "only by position"),
    ],
)
async def test_a_name_that_nothing_supplies_fails_before_any_model_call(reward, message):
    policy = Policy()
    with pytest.raises(vf.ConfigError, match=message):
        await vf.Env([*sums(1), {"prompt": "q", "answer": "", "hint": ""}], rewards=[reward]).run(policy.model)
    assert policy.prompts == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vf.ReferenceJudge, "Pass an instance"),
        (lambda: functools.partial(vf.graders.number, tolerence=1), "unexpected keyword argument 'tolerence'"),
        (lambda: max, "no signature"),
        (lambda: vf.reward(correct, timeout="5"), "timeout must be seconds"),
        (lambda: vf.reward(correct, priority="high"), "priority must be a number"),
    ],
)
async def test_a_mistake_in_a_rewards_settings_is_named(make, message):
    with pytest.raises(vf.ConfigError, match=message):
        await vf.Env(sums(1), rewards=[make()]).run(says("1"))


def test_a_weight_may_come_from_numpy():
    assert vf.reward(correct, weight=np.int64(2)).weight == 2


async def test_a_field_that_only_the_last_row_lacks_also_fails_first():
    policy = Policy()
    with pytest.raises(vf.ConfigError, match="task 500 does not supply"):
        await vf.Env([*sums(500), {"prompt": "q"}], rewards=[correct]).run(policy.model)
    assert policy.prompts == []


@pytest.mark.parametrize("rewards", [[0.5], [None], {"correct": None}, "correct", [correct, correct]])
async def test_bad_rewards_are_refused(rewards):
    with pytest.raises(vf.ConfigError, match=r"must be a function|Two rewards"):
        await vf.Env(sums(1), rewards=rewards).run(says(""))


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_timeout_is_unscored_and_other_scores_stay(is_async):
    released = threading.Event()
    slow = functools.partial(asyncio.sleep, 600) if is_async else lambda: released.wait()
    run = await score(vf.reward(slow, timeout=0.05), correct)
    released.set()
    assert (run[0].status, run.episodes.reward_correct[0], run[0].traces[0].is_timeout) == ("unscored", 1, True)
    assert "timed out after 0.05 s" in run.episodes.error[0]


def on_main_thread():
    print("printing does not disturb the worker")
    return {"main": threading.current_thread() is threading.main_thread(), "pid": os.getpid()}


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_a_process_reward_runs_on_a_workers_main_thread_and_no_worker_outlives_the_run():
    [row] = (await score(vf.reward(on_main_thread, process=True))).episodes.itertuples()
    assert (row.reward_main, row.reward_pid != os.getpid(), is_alive(int(row.reward_pid))) == (1, True, False)


async def test_a_process_that_hangs_crashes_or_raises_costs_only_its_own_score():
    def check(answer):
        if answer == "1":
            Path("pid").write_text(str(os.getpid()))
            while True:
                pass
        if answer == "2":
            os._exit(3)
        return 1 / (answer != "3")

    run = await vf.Env(sums(5), rewards=[vf.reward(check, process=True, timeout=0.5)]).run(says(""))
    assert list(run.episodes.status) == ["unscored"] * 3 + ["scored"] * 2
    for error, cause in zip(run.episodes.error, ["timed out", "exit status 3", "ZeroDivisionError"], strict=False):
        assert cause in error
    assert "in check" in run.errors.traceback[2]
    until(lambda: not is_alive(int(Path("pid").read_text())))


async def test_waiting_for_a_worker_is_not_timed():
    reward = vf.reward(lambda: time.sleep(0.05) or 1, process=True, timeout=1)
    tasks = 30 * (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count())
    run = await vf.Env(sums(tasks), rewards=[reward]).run(says(""), concurrency=tasks)
    assert list(run.episodes.reward) == [1] * tasks


async def test_a_process_reward_that_cannot_travel_fails_before_any_model_call():
    lock = threading.Lock()
    with pytest.raises(vf.ConfigError, match="cannot be sent to a process"):
        await score(vf.reward(lambda: lock.locked(), process=True))


class Parent(vf.Task):
    @vf.reward
    def b(self):
        return 1

    @vf.reward(weight=2)
    def off(self):
        return 1

    @vf.metric
    async def size(self, reply):
        return len(reply) + len(self.data.prompt)


class Child(Parent):
    a = vf.reward(correct)

    def off(self):
        return 1

    @vf.reward(priority=1)
    def z(self, trace):
        return trace.metrics["size"] + self.b()


async def test_methods_are_inherited_switched_off_ordered_and_joined_by_the_envs_own():
    class Data(vf.TaskData):
        answer: str

    run = await vf.Env([Child(Data(prompt="q", answer="4"))], rewards={"extra": lambda: 10}).run(says("4"))
    assert run.rewards[["name", "score"]].values.tolist() == [["z", 3], ["a", 1], ["b", 1], ["extra", 10]]


@pytest.mark.parametrize("process", [False, True])
async def test_a_score_keeps_its_reason(process):
    def parts(reply):
        return {"why": vf.Score(True, f"<b>{reply}</b>"), "bare": 0.5, "missing": None}

    env = vf.Env(["q"], rewards=[vf.reward(parts, process=process)], metrics={"m": lambda: vf.Score(3, "counted")})
    run = vf.open_run((await env.run(says("hi"), progress=False)).path)
    reasons = run.rewards.set_index("name").reason
    assert (reasons["why"], reasons.isna()["bare"], "returned None" in reasons["missing"]) == ("<b>hi</b>", True, True)
    card = run[0]._repr_html_()
    assert "&lt;b&gt;hi" in card and "counted" in card and "<b>hi" not in card


def thinks(*turns):
    return vf.Model.from_function(lambda messages: turns[sum(message.role == "assistant" for message in messages)])


async def given_to(signal, model, row=None, **env):
    """What the signal returns, which need not be a score."""
    seen = []

    @functools.wraps(signal)
    def spy(**arguments):
        seen.append(signal(**arguments))
        return 1

    await vf.Env([row or "q"], rewards=[spy], **env).run(model, progress=False)
    return seen


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("4", ""),
        (vf.AssistantMessage(content="4", reasoning_content="two and two"), "two and two"),
        (vf.AssistantMessage(content="<think>b</think>4", reasoning_content="a"), "a\n\nb"),
        ("<THINKING>a</THINKING> so <think>b</think> 4", "a\n\nb"),
        ("opened by the template</think>4", "opened by the template"),
        ("<think>cut short", "cut short"),
    ],
)
async def test_a_signal_can_ask_for_the_reasoning(said, expected):
    assert await given_to(lambda reasoning: reasoning, thinks(said)) == [expected]


async def test_reasoning_is_of_every_turn_that_the_policy_wrote():
    def look():
        """Look."""
        return "<think>a tool's</think>"

    @vf.intercept
    def censor(response):
        return None if response.message.tool_calls else "censored"

    example = [{"role": "assistant", "content": "<think>an example's</think>"}, {"role": "user", "content": "q"}]
    call = vf.AssistantMessage(reasoning_content="first", tool_calls=[vf.ToolCall(name="look")])
    model = thinks(None, call, "<think>second</think>4")
    seen = await given_to(lambda reasoning: reasoning, model, {"prompt": example}, tools=[look], intercepts=[censor])
    assert seen == ["first\n\nsecond"]


async def test_a_column_called_reasoning_is_never_confused_with_the_policys():
    row, model = {"prompt": "q", "Reasoning": "the author's"}, thinks("<think>the policy's</think>4")
    for signal in (lambda reasoning: 1, lambda reasoning=None: 1, vf.Judge(model, "{reasoning}")):
        with pytest.raises(vf.ConfigError, match="task_reasoning"):
            await vf.Env([row], rewards=[signal]).run(model, progress=False)
    assert await given_to(lambda task_reasoning: task_reasoning, model, row) == ["the author's"]
    assert await given_to(lambda **fields: fields["reasoning"], model, row) == ["the author's"]
    env = vf.Env([row], rewards=[lambda reply: reply == "the author's"])
    assert await env.validate(reference=lambda reasoning: reasoning, progress=False)
    assert env.tasks[0].key == hashlib.sha256(b'{"prompt":"q","reasoning":"the author\'s"}').hexdigest()
