"""The reward, called as TRL calls it. test_trl.py gives it to the trainer itself."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

import vfnb as vf
from tests.endpoint import completion, in_turn, sums
from tests.support import correct, needs_bubblewrap, says
from tests.training.handed import END, Letters, add
from vfnb.records.errors import VfnbWarning


def batch(row, *replies, end=END):
    return {
        "prompts": [row["prompt"]] * len(replies),
        "completions": [[{"role": "assistant", "content": reply}] for reply in replies],
        "completion_ids": [[*map(ord, reply), end] for reply in replies],
        **{name: [row[name]] * len(replies) for name in row.keys() - {"prompt"}},
    }


def scores(env, *replies, **options):
    prompts, reward = env.to_grpo(Letters())
    return reward(**batch(prompts[0], *replies, **options))


class Sum(vf.TaskData):
    answer: str


class Adding(vf.Task[Sum]):
    def setup(self, state):
        state.bonus = 10

    @vf.reward(weight=3)
    def right(self, reply, state):
        return (reply == self.data.answer) * state.bonus


async def test_a_completion_earns_what_the_same_rollout_does(serve):
    def briefed(trace):
        return trace.messages[0].text == "Be brief."

    def polite(response):
        return response.message.text.replace("!", "")

    judge = serve(lambda body: "GRADE: C" if "\n2\n" in body["messages"][-1]["content"] else "GRADE: I")
    rewards = [
        vf.reward(vf.Judge(vf.Model("j", base_url=judge.url), "Is {reply} right? Say GRADE: C or I."), weight=0.5),
        vf.reward(briefed, weight=-2),
    ]
    tasks = [Adding(Sum(prompt="1 + 1?", answer="2", system_prompt="Replaced."))]
    env = vf.Env(tasks, rewards=rewards, metrics={"size": lambda reply: len(reply)}, intercepts=[polite])
    env.system_prompt, replies, logged = "Be brief.", ["2", " 2!", "three"], {}
    policy = serve(in_turn(*replies))
    run = await env.run(vf.Model("m", base_url=policy.url), rollouts=3, concurrency=1, progress=False)
    prompts, reward = env.to_grpo(Letters())
    assert prompts[0]["prompt"] == policy.bodies[0]["messages"]
    for _ in range(2):
        given = reward(**batch(prompts[0], *replies), log_metric=logged.__setitem__, trainer_state=None)
        assert given == list(run.episodes.reward) == [28.5, 28.5, -2]
    assert (logged["vfnb/unscored"], logged["vfnb/reward_briefed"]) == (0, 1)
    assert logged["vfnb/metric_size"] == pytest.approx(run.episodes.metric_size.mean())


def test_a_grader_has_its_sandbox():
    needs_bubblewrap()

    async def runs(reply, runtime):
        return (await runtime.run(["sh", "-c", reply])).exit_code == 0

    assert scores(vf.Env(["Write a command."], rewards=[runs]), "true", "false") == [1, 0]


def test_a_broken_reward_gives_the_lowest_of_its_group_and_says_why_once():
    def score(reply, trace):
        return trace.drop("unfit") if reply == "drop" else vf.SKIP if reply == "skip" else 1 / int(reply)

    prompts, reward = vf.Env(["q"], rewards={"score": score}).to_grpo(Letters())
    logged = {}
    with pytest.warns(VfnbWarning) as caught:
        given = reward(**batch(prompts[0], "2", "0", "0", "skip", "drop"), log_metric=logged.__setitem__)
    assert (given, logged) == ([0.5, 0.5, 0.5, None, None], {"vfnb/unscored": 0.8, "vfnb/reward_score": 0.5})
    first, second = (str(warning.message) for warning in caught)
    assert "division by zero" in first and "no reward applied" in second
    assert [episode.status for episode in reward.last_episodes] == ["scored", *["unscored"] * 3, "dropped"]


def test_a_judge_that_fails_leaves_no_part_of_the_total(serve):
    judge = vf.Judge(vf.Model("j", base_url=serve(lambda body: completion("Hm.")).url), "{reply}? GRADE: C or I")
    with pytest.warns(VfnbWarning, match="no verdict"):
        assert scores(vf.Env(sums(1), rewards=[correct, judge]), "1") == [None]


def test_rewards_see_truncation_and_token_counts():
    def size(trace):
        return 100 * trace.is_truncated + 10 * trace.num_input_tokens + trace.num_output_tokens

    env = vf.Env(["q"], rewards=[size])
    assert [scores(env, "ab", end=end) for end in (END, 1, 2, ord("c"))] == [[13], [13], [113], [113]]
    env.agent = {"scoring": {"skip_on_truncated": True}}
    with pytest.warns(VfnbWarning, match="skip_on_truncated"):
        assert scores(env, "ab", end=ord("c")) == [None]


def test_what_trl_parsed_out_of_a_completion_is_not_lost():
    prompts, reward = vf.Env(["q"], rewards={"one": lambda: 1}).to_grpo(Letters())
    parsed = [{"content": "4", "reasoning_content": "hm"}, {"content": "", "tool_calls": [{"function": {"name": "f"}}]}]
    reward(**batch(prompts[0], "hm 4", "call f") | {"completions": [[message] for message in parsed]})
    replies = [episode.traces[0].last_message for episode in reward.last_episodes]
    assert [(reply.text, reply.reasoning_content) for reply in replies] == [("4", "hm"), ("call f", None)]


@pytest.mark.parametrize(
    ("prompt", "written", "reply"),
    [("q", "<think>3?</think> 4", "4"), ("q<think>\n", "3?</think>4", "4"), ("q", "<think>3?", "")],
)
def test_a_reasoning_models_thoughts_are_no_part_of_its_reply(prompt, written, reply):
    tokenizer = Letters()
    tokenizer.chat_template = "</think>"
    prompts, reward = vf.Env([prompt], rewards={"one": lambda: 1}).to_grpo(tokenizer)
    reward(**batch(prompts[0], written))
    message = reward.last_episodes[0].traces[0].last_message
    assert (message.text, message.reasoning_content) == (reply, "3?")


class Switchable(Letters):
    chat_template = "</think>"

    def apply_chat_template(self, messages, enable_thinking=True, **options):
        return super().apply_chat_template([*messages, {"content": "<think>" * enable_thinking}])


def test_a_reward_that_cannot_tell_whether_thinking_is_on_refuses():
    prompts, reward = vf.Env(sums(1), rewards=[correct]).to_grpo(Switchable())
    for given in ({}, {"log_metric": lambda name, value: None}):
        with pytest.raises(vf.ConfigError, match="pass on log_metric unchanged"):
            reward(**batch(prompts[0], "1"), **given)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"agent": {"max_turn_tokens": 2}}, "max_turn_tokens=2"),
        ({"flow": vf.SingleAgent(agent={"sampling": {"stop": "X", "max_tokens": 3}})}, "stop=.*X.*, max_tokens=3"),
    ],
)
def test_limits_that_only_a_sampler_can_apply_are_warned_of(options, named):
    with pytest.warns(VfnbWarning, match=f"does not apply this Env's {named}"):
        vf.Env(sums(1), rewards=[correct], **options).to_grpo(Letters())


def test_rows_find_their_own_tasks_and_no_others():
    prompts, reward = vf.Env(sums(9), rewards=[correct]).to_grpo(Letters(), n=3)
    assert [reward(**batch(row, "3")) for row in prompts.select([2, 0])] == [[1], [0]]
    others, _ = vf.Env(sums(9)[5:], rewards=[correct]).to_grpo(Letters())
    for row, message in [
        (others[0], "not one of this reward's"),
        (prompts[0] | {"prompt": prompts[1]["prompt"]}, "was changed"),
        ({"prompt": prompts[0]["prompt"]}, "task_idx and task_hash"),
    ]:
        with pytest.raises(vf.ConfigError, match=message):
            reward(**batch(row, "1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add]}, "it has tools"),
        ({"flow": vf.BestOfN(2)}, "the flow BestOfN"),
        ({"agent": {"harness": "bash"}}, "the bash harness"),
        ({"intercepts": {"hint": lambda request: None}}, "intercept hint may change the prompt"),
        ({"rewards": {"odd": lambda anser: 1}}, "anser"),
        ({"rewards": []}, "no reward"),
    ],
)
def test_what_one_reply_cannot_stand_for_is_refused(options, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.Env(sums(1), **{"rewards": [correct], **options}).to_grpo(Letters())


def test_a_model_is_no_tokenizer_and_an_old_trl_is_refused(monkeypatch):
    env = vf.Env(sums(1), rewards=[correct])
    with pytest.raises(vf.ConfigError, match="takes the tokenizer"):
        env.to_grpo(says("1"))
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.5.1")
    with pytest.raises(ImportError, match="as if it scored 0"):
        env.to_grpo(Letters())


@pytest.mark.parametrize(
    ("version", "processes", "logs_rewards"), [("1.13.0", 2, False), ("1.13.0", 1, True), ("1.14.0", 2, True)]
)
def test_processes_log_the_same_names_where_trl_needs_that(monkeypatch, version, processes, logs_rewards):
    class Trainer(dict):
        accelerator = SimpleNamespace(num_processes=processes, process_index=0)

        def log(self, name, value):
            self[name] = value

    prompts, reward = vf.Env(sums(1), rewards=[correct]).to_grpo(Letters())
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    monkeypatch.setitem(sys.modules, "accelerate.utils", SimpleNamespace(gather_object=lambda own: own * processes))
    reward(**batch(prompts[0], "1"), log_metric=(trainer := Trainer()).log)
    assert trainer == {"vfnb/unscored": 0} | ({"vfnb/reward_correct": 1} if logs_rewards else {})
