import itertools
import json
import statistics
import sys
from types import SimpleNamespace

import pytest

import vfnb as vf
from tests.analysis.flows import duel
from tests.endpoint import completion, in_turn
from tests.support import correct, rows_in, says, scripted
from tests.training.handed import with_tools

MIXED = [[0, 1, None, 2], [0, 0, "fail", "drop"], [None, None, None, 1]]
NO_SCORE = {"unscored": 4, "failed": 1, "dropped": 1}


def texts(messages):
    return [message["content"] for message in messages]


def in_order(*replies):
    queue = itertools.cycle(replies)

    async def reply(messages):
        return next(queue)

    return vf.Model.from_function(reply)


def run_of(env, model, rollouts=1):
    return vf.wait(env.run(model, rollouts=rollouts, concurrency=1, progress=False))


def number(reply):
    return float(reply)


def edited(run, edit):
    """The run, after `edit` has changed each saved row."""
    rows = rows_in(run.path / "traces.jsonl")
    for row in rows:
        edit(row)
    (run.path / "traces.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return vf.open_run(run.path)


@pytest.mark.parametrize(
    ("options", "rewards", "others"),
    [
        ({}, [2, 1], {"below threshold=1": 3, "not the best": 1}),
        ({"best": None}, [2, 1, 1], {"below threshold=1": 3}),
        ({"threshold": None}, [2, 0, 1], {"not the best": 3}),
        ({"best": 2, "threshold": 1.5}, [2], {"below threshold=1.5": 5}),
    ],
)
def test_sft_takes_the_best_and_accounts_for_every_trace(options, rewards, others):
    samples = scripted(MIXED).to_sft(**options)
    assert [row["reward"] for row in samples] == [float(row["completion"][0]["content"]) for row in samples] == rewards
    assert samples[0]["prompt"] == [{"role": "user", "content": "task 0"}]
    assert samples.left_out == NO_SCORE | others
    assert samples.used + sum(samples.left_out.values()) == 12
    assert "4 unscored" in repr(samples)


def test_a_pair_is_the_best_against_the_worst_that_has_a_score():
    run = scripted(MIXED)
    [pair] = pairs = run.to_preferences(margin=2)
    assert [texts(pair[name]) for name in ("prompt", "chosen", "rejected")] == [["task 0"], ["2"], ["0"]]
    assert pairs.left_out == {"failed": 1, "dropped": 1, "with no gap in reward": 6, "not the best or worst": 2}
    assert len(run.to_preferences(margin=2.1)) == len(scripted([[0.1 + 0.2, 0.3]]).to_preferences()) == 0


@pytest.mark.parametrize("normalize", [False, True])
def test_advantages_are_the_runs_own_and_a_broken_reward_gets_its_groups_lowest(normalize):
    run = scripted([*MIXED, [-3, 5, 5, None]])
    samples = run.to_rl_samples(normalize=normalize)
    expected = run.advantages(normalize=normalize).set_index("episode_id").advantage
    assert [row["advantage"] for row in samples] == pytest.approx([expected[row["episode_id"]] for row in samples])
    assert [row["reward"] for row in samples] == [0, 1, 0, 2, 0, 0, 1, 1, 1, 1, -3, 5, 5, -3]
    scale = statistics.stdev([0, 1, 0, 2]) if normalize else 1
    assert [row["advantage"] * scale for row in samples][:6] == pytest.approx([-0.75, 0.25, -0.75, 1.25, 0, 0])
    assert samples.left_out == {"failed": 1, "dropped": 1}
    assert (samples[0]["message_mask"], samples[0]["input_ids"]) == ([False, True], None)


def test_one_named_reward_can_choose():
    run = scripted([[{"a": 1, "b": 0}, {"a": 0, "b": 5}, {"b": 9}]])
    assert [row["reward"] for row in run.to_rl_samples(reward="a")] == [1, 0]
    assert run.to_sft(reward="a")[0]["rollout"] == 0
    assert run.filter("rollout < 2").to_sft()[0]["rollout"] == 1


async def test_repeats_are_averaged_and_are_not_rollouts():
    noise = {"1": itertools.cycle([1, None, 3]), "0": itertools.cycle([0, 3, 0])}

    async def unsteady(reply):
        return next(noise[reply])

    env = vf.Env(["task 0"], rewards=[unsteady])
    again = await env.replay(scripted([[1, 0]]), rewards=[unsteady], repeats=3, progress=False)
    assert [(row["reward"], row["advantage"]) for row in again.to_rl_samples()] == [(2, 0.5), (1, -0.5)]
    assert (len(again.to_sft(best=None)), again.to_preferences().left_out) == (2, {})
    alone = await env.replay(scripted([[0]]), rewards=[unsteady], repeats=3, progress=False)
    assert len(alone.to_preferences()) == len(alone.to_rl_samples()) == 0


def test_only_what_the_model_wrote_is_a_completion():
    run = with_tools()
    first, second, last = run.to_sft()
    assert texts(first["prompt"]) == ["Use tools.", "Example?", "Given.", "Add."]
    function = {"name": "add", "arguments": {"a": 0.123456789012, "b": 0}}
    call = {"id": "c1", "type": "function", "function": function}
    assert second["completion"] == [{"role": "assistant", "content": "", "tool_calls": [call]}]
    assert last["prompt"][-1] == {"role": "tool", "content": "0.123456789012", "tool_call_id": "c1", "name": "add"}
    assert last["completion"] == [{"role": "assistant", "content": "It is 0.1", "reasoning_content": "Read it off."}]
    assert [tool["function"]["name"] for tool in json.loads(last["tools"])] == ["shout", "add"]
    assert run.to_rl_samples()[0]["message_mask"] == [False] * 4 + [True, False, True, False, True]
    [pair] = run.to_preferences()
    assert (texts(pair["prompt"])[-1], texts(pair["rejected"])[-1], len(pair["chosen"])) == ("GO", "It is 5.0", 3)


def test_datasets_and_files_hold_the_rows_as_they_are():
    run = with_tools()
    for samples in (run.to_sft(), run.to_preferences(), run.to_rl_samples()):
        assert rows_in(samples.to_jsonl("out/rows.jsonl")) == list(samples) == list(samples.to_dataset())
    with pytest.raises(vf.ConfigError, match="run's own files"):
        samples.to_jsonl(run.path / "traces.jsonl")
    assert len(vf.open_run(run.path)) == 2


def test_a_dataset_keeps_the_numbers_in_a_tool_call():
    arguments = {"a": [tenths / 10 for tenths in range(-100, 100)], "b": {"c": [37.7749295, 1e-20, 1e30, 2.0, True]}}
    model = in_order(vf.AssistantMessage(tool_calls=[vf.ToolCall(name="f", arguments=arguments)]), "1")
    [call] = run_of(vf.Env(["go"], rewards=[number]), model).to_sft().to_dataset()[0]["completion"][0]["tool_calls"]
    assert json.dumps(call["function"]["arguments"]) == json.dumps(arguments)


@pytest.mark.parametrize("arguments", ["{broken", "[1]", '{"a": NaN}', f'{{"a": {10**30}}}'])
def test_arguments_that_a_dataset_cannot_hold_as_an_object_stay_text(arguments):
    model = in_order(vf.AssistantMessage(tool_calls=[vf.ToolCall(name="f", arguments=arguments)]), "1")
    [call] = run_of(vf.Env(["go"], rewards=[number]), model).to_sft().to_dataset()[0]["completion"][0]["tool_calls"]
    assert call["function"]["arguments"] == arguments


def test_helpers_and_the_roles_of_a_failed_episode_are_left_out():
    run = duel(["left", "right", "right fails", "finalize fails"])
    samples = run.to_sft()
    assert [(row["agent"], texts(row["completion"])) for row in samples] == [
        ("left", ["I am left."]),
        ("right", ["I am right."]),
    ]
    assert samples.left_out == {"untrainable": 4, "below threshold=1": 2, "failed": 2, "unscored": 2}
    assert run.to_sft(agent="left").left_out["of another role"] == 8


def test_roles_and_the_problems_that_a_flow_makes_have_baselines_of_their_own():
    async def flow(task, agents):
        posed = await agents.setter.run(task)
        for _ in range(2):
            solved = await agents.solver.run(f"Solve {posed.last_reply}")
            solved.record_reward("solved", float(solved.last_reply))

    run = run_of(
        vf.Env(["Pose."], rewards=[number], flow=flow), in_order(*["1", "10", "12", "5", "20", "28"]), rollouts=2
    )
    assert {row["reward"]: row["advantage"] for row in run.to_rl_samples()} == {
        1: -2,
        5: 2,
        10: -1,
        12: 1,
        20: -4,
        28: 4,
    }
    assert [texts(pair["prompt"]) for pair in run.to_preferences()] == [["Pose."], ["Solve 1"], ["Solve 5"]]
    best_of = run_of(vf.Env(["q"], rewards=[number], flow=vf.BestOfN(2)), in_order(*"1236"), rollouts=2)
    assert [row["advantage"] for row in best_of.to_rl_samples()] == [-2, -1, 0, 3]


def test_luck_and_other_prompts_make_no_pair():
    rolls = iter([1, 6])

    def roll() -> int:
        """Roll a die."""
        return next(rolls)

    model = in_order(vf.AssistantMessage(tool_calls=[vf.ToolCall(name="roll")]), "done")
    env = vf.Env(["Roll."], tools=[roll], rewards={"rolled": lambda trace: int(trace.tool_messages[0].text)})
    assert run_of(env, model, rollouts=2).to_preferences().left_out == {"with no common prompt": 2}


def test_a_score_for_saying_nothing_is_no_sample_and_no_baseline():
    def silence(row):
        if row["rollout"] == 0:
            row["traces"][0] |= {"nodes": [], "calls": []}

    run = edited(scripted([[9, 1, 3]]), silence)
    assert [row["advantage"] for row in run.to_rl_samples()] == [-1, 1]
    assert (run.to_sft()[0]["reward"], run.to_preferences().left_out) == (3, {"with no reply": 1})


def test_a_reply_that_was_cut_off_is_never_imitated_but_can_be_pushed_against(serve):
    endpoint = serve(in_turn(completion("3", finish="length"), "2", completion("1", finish="length")))
    run = run_of(vf.Env(["q"], rewards=[number]), vf.Model("m", base_url=endpoint.url), rollouts=3)
    assert (run.to_sft()[0]["reward"], run.to_sft().left_out) == (2, {"cut off": 2})
    assert [(pair["chosen_reward"], pair["rejected_reward"]) for pair in run.to_preferences()] == [(2, 1)]
    assert len(run.to_rl_samples()) == 3


def test_rewritten_replies_and_images_are_left_out():
    def censor(response):
        return "9" if response.message.text == "bad" else None

    run = run_of(vf.Env(["q"], rewards=[number], intercepts=[censor]), in_order("bad", "1", "0"), rollouts=3)
    for samples in (run.to_sft(best=None, threshold=None), run.to_preferences(), run.to_rl_samples()):
        assert (samples.used, samples.left_out) == (2, {"rewritten": 1})
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": "data:image/png;base64,AA=="}]}]
    run = run_of(vf.Env([{"prompt": image, "answer": "1"}], rewards=[correct]), says("1"))
    assert run.to_sft().left_out == {"with images": 1}


def test_a_compaction_gives_each_reply_the_context_that_it_had():
    async def flow(task, agents):
        async with agents.agent.interaction(task) as chat:
            await chat.turn()
            await chat.turn("second")

    agent = {"harness": {"compaction": {"summarize_at_tokens": 50, "prompt": "Sum up."}}}
    env = vf.Env(["first"], rewards=[number], flow=flow, agent=agent)
    run = run_of(env, in_order("x" * 400, "notes", "1", "y" * 400, "notes", "0"), rollouts=2)
    assert [(len(row["prompt"]), row["completion"][0]["content"][0]) for row in run.to_sft()] == [
        (1, "x"),
        (3, "n"),
        (3, "1"),
    ]
    assert [(sum(row["message_mask"]), row["advantage"]) for row in run.to_rl_samples()] == [
        *[(2, 0.5), (1, 0.5)],
        *[(2, -0.5), (1, -0.5)],
    ]
    [pair] = run.to_preferences()
    assert (texts(pair["prompt"])[-1], texts(pair["chosen"]), texts(pair["rejected"])) == ("second", ["1"], ["0"])


def test_a_pair_goes_on_past_a_fork_for_tokens():
    def fork(row):
        question, reply = nodes = row["traces"][0]["nodes"]
        copies = [question | {"copy_of": 0}, reply | {"copy_of": 1, "parent": 2, "sampled": False}]
        row["traces"][0]["nodes"] = [*nodes, *copies, question | {"parent": 3}, reply | {"parent": 4}]

    [pair] = edited(scripted([[1, 0]]), fork).to_preferences()
    assert (texts(pair["chosen"]), texts(pair["rejected"])) == (["1", "task 0", "1"], ["0", "task 0", "0"])


def test_tokens_that_two_branches_share_are_trained_on_once():
    def fork(row):
        nodes = row["traces"][0]["nodes"]
        nodes[1] |= {"token_ids": [7, 8], "mask": [False, True], "logprobs": [-0.5]}
        for token in (20, 30):
            tokens = {"token_ids": [9, token], "mask": [False, True], "logprobs": [-0.25], "is_quantized": token == 30}
            nodes += [nodes[0] | {"parent": 1}, nodes[1] | tokens | {"parent": len(nodes)}]

    samples = edited(scripted([[1, 0]]), fork).to_rl_samples()
    assert [[row[name] for name in ("input_ids", "completion_mask", "logprobs", "quantized")] for row in samples][
        :2
    ] == [
        [[7, 8, 9, 20], [0, 1, 0, 1], [0, -0.5, 0, -0.25], False],
        [[7, 8, 9, 30], [0, 0, 0, 1], [0, -0.5, 0, -0.25], True],
    ]
    assert list(samples.to_dataset()) == list(samples)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.to_sft(best=0), "best must be a whole number"),
        (lambda run: run.to_sft(threshold="high"), "threshold must be a number"),
        (lambda run: run.to_preferences(margin=-1), "margin must be 0 or more"),
        (lambda run: run.to_rl_samples(reward="scor"), "Did you mean 'score'"),
        (lambda run: run.to_sft(reward=number), "name as a string, not a function"),
        (lambda run: run.to_sft(reward=vf.reward(number, weight=2)), "name as a string"),
        (lambda run: run.summary(agent=["agent"]), "name as a string, not a list"),
        (lambda run: run.to_sft(agent="judge"), "It has: agent"),
        (lambda run: run.to_sft().to_dataset(), "no SFT rows.* left out: 1 below threshold=1"),
        (lambda run: run.to_preferences().to_jsonl("pairs.jsonl"), "no preference pairs"),
    ],
)
def test_bad_requests_name_their_fault(ask, message):
    with pytest.raises(vf.ConfigError, match=message):
        ask(scripted([[0.5]]))


@pytest.mark.parametrize("how", ["copied", *(pytest.param(how, marks=pytest.mark.slow) for how in ("made", "said"))])
@pytest.mark.parametrize(
    ("script", "groups"),
    [
        (["easy hard", "easy hard"], [[0, 2], [1, 3]]),
        (["easy hard", "hard easy"], [[0, 3], [1, 2]]),
        (["easy hard", "hard", "easy"], [[0, 3], [1, 2]]),
        (["easy1 hard1", "easy2 hard2"], [[0, 2], [1, 3]]),
        (["open a", "open b", "open c", "open c"], [[0, 2, 4, 6], [1, 3], [5, 7]]),
        (["a", "a", "b"], [[0, 1, 2]]),
        (["a a", "a", "b b"], [[0, 1, 2], [3, 4]]),
    ],
)
def test_two_problems_of_an_episode_never_share_a_baseline(how, script, groups):
    episodes, rewards = iter(script), [2**power for power in range(sum(map(len, groups)))]

    async def flow(task, agents):
        for prompt in next(episodes).split():
            if how == "said":
                async with agents.solver.interaction(task.with_data(prompt=None)) as chat:
                    await chat.turn(prompt)
            elif how == "copied":
                await agents.solver.run(task.with_data(prompt=prompt))
            else:
                trace = await agents.solver.run(prompt)
                trace.record_reward("number", float(trace.last_reply))

    run = run_of(vf.Env(["q"], rewards=[number], flow=flow), in_order(*map(str, rewards)), rollouts=len(script))
    baselines = {rewards[i]: sum(rewards[j] for j in group) / len(group) for group in groups for i in group}
    assert {row["reward"]: row["reward"] - row["advantage"] for row in run.to_rl_samples()} == pytest.approx(baselines)
    if script[0] == "easy hard":
        assert sorted(texts(pair["prompt"]) for pair in run.to_preferences()) == [["easy"], ["hard"]]


@pytest.mark.parametrize(("weight", "best", "rewards"), [(-3, "0", [-1, 0]), (0, "1", [1, 0]), (3, "1", [1, 0])])
def test_a_named_penalty_stays_a_penalty(weight, best, rewards):
    run = run_of(vf.Env(["q"], rewards=[vf.reward(number, weight=weight)]), in_order("1", "0"), rollouts=2)
    assert texts(run.to_preferences(reward="number")[0]["chosen"]) == [best]
    assert [texts(row["completion"]) for row in run.to_sft(reward="number", threshold=0)] == [[best]]
    assert [row["reward"] for row in run.to_rl_samples(reward="number")] == rewards


def test_rows_keep_the_template_options_of_their_own_replies():
    options = {"enable_thinking": False}

    class Both(vf.Flow):
        quick = vf.Role(sampling={"chat_template_kwargs": options})
        plain = vf.Role()

        async def run(self, task, agents):
            await agents.quick.run(task)
            await agents.plain.run(task)

    env = vf.Env(["q"], rewards=[number], flow=Both())
    run = run_of(env, in_order(*"1234"), rollouts=2)
    for samples in (run.to_sft(), run.to_preferences(), run.to_rl_samples()):
        assert {row["agent"]: row["chat_template_kwargs"] for row in samples} == {"quick": options, "plain": {}}
        assert rows_in(samples.to_jsonl("rows.jsonl")) == list(samples) == list(samples.to_dataset())
    assert "chat_template_kwargs" not in run.to_sft(agent="plain")[0]

    def think_in_one(row):
        row["traces"][0]["calls"][0]["sampling"] = {"extra_body": {"chat_template_kwargs": {"think": row["rollout"]}}}

    assert edited(run, think_in_one).to_preferences().left_out == {"with no common prompt": 2}


def test_a_datasets_release_with_no_json_columns_is_named(monkeypatch):
    samples = run_of(vf.Env(["a"], rewards=[number]), says("1")).to_sft()
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(__version__="3.6.0"))
    with pytest.raises(ImportError, match=r"datasets 4\.7 or later, not 3\.6\.0"):
        samples.to_dataset()
