"""The columns of every public frame, in order. They are promised: rename, move and remove none."""

import pytest

import vfnb as vf
from tests.analysis.flows import duel
from vfnb.training.prompt_search import Candidate, PromptSearch, SearchState

OWNER = "episode_id trace_id agent task_idx rollout"
OUTCOME = "reply turns input_tokens output_tokens seconds stop_condition truncated tool_errors error"
SIGNALS = "status reward reward_number reward_brief metric_length"
SUMMARY = "mean stderr low high tasks scored unscored failed dropped"
LISTING = "name created env model state episodes planned mean stderr scored unscored failed dropped path"
LISTING += " tags system_prompt cost"
RUN_FRAMES = {
    "episodes": f"episode_id task_idx task_key rollout {SIGNALS} prompt {OUTCOME} answer level",
    "traces": f"{OWNER} trainable episode_status {SIGNALS} {OUTCOME}",
    "tasks": "task_idx task_key rollouts scored reward reward_std reward_min reward_max prompt answer level",
    "rewards": f"{OWNER} name score weight value carried_over reason",
    "metrics": f"{OWNER} name value reason",
    "labels": "episode_id task_idx rollout",
    "messages": f"{OWNER} node parent role content reasoning tool_calls tool_call_id images sampled",
    "calls": f"{OWNER} call node model finish_reason input_tokens cached_input_tokens output_tokens reasoning_tokens "
    "cost seconds status_code error",
    "errors": f"{OWNER} status stage signal type message status_code retried traceback owner",
}


def names(frame):
    return " ".join(frame.columns)


@pytest.fixture
def env():
    rows = [{"prompt": f"{n} + 0?", "answer": str(n), "level": n % 2} for n in range(2)]
    rewards = {"number": vf.graders.number, "brief": vf.reward(lambda reply: len(reply) < 9, weight=0.1)}
    return vf.Env(rows, rewards=rewards, metrics={"length": lambda reply: len(reply)})


@pytest.fixture
def run(env):
    replies = iter("0101")

    async def model(messages):
        return next(replies)

    return vf.wait(env.run(vf.Model.from_function(model), rollouts=2, concurrency=1, progress=False))


def test_a_runs_frames(run):
    assert {table: names(getattr(run, table)) for table in RUN_FRAMES} == RUN_FRAMES
    assert names(vf.list_runs()) == LISTING


def test_with_no_episodes_only_the_scores_and_fields_are_missing(run):
    own = {"reward_number", "reward_brief", "metric_length", "answer", "level"}
    for table, columns in RUN_FRAMES.items():
        assert list(getattr(run.filter("reward > 9"), table)) == [name for name in columns.split() if name not in own]
    assert names(vf.list_runs("nowhere")) == LISTING


async def test_a_known_cost_follows_the_error(env, serve):
    model = vf.Model("priced", base_url=serve(lambda body: "0").url, prices={"input": 1, "output": 1})
    run = await env.run(model, progress=False)
    for table in ("episodes", "traces"):
        assert names(getattr(run, table)) == RUN_FRAMES[table].replace(" error", " error cost")


async def test_repeats(env, run):
    repeated = await env.replay(run, repeats=2, progress=False)
    for table, columns in RUN_FRAMES.items():
        assert names(getattr(repeated, table)) == columns.replace(" rollout ", " rollout repeat ")
    assert names(vf.list_runs()) == f"{LISTING} repeats unscored_repeats"
    assert names(repeated.steadiness().reset_index()) == (
        "reward episodes agree unsteady within_std between_std reliability widest unscored_repeats"
    )


def test_statistics(run):
    other = run.filter("rollout == 0")
    assert names(run.summary(by="level").reset_index()) == f"level {SUMMARY}"
    assert names(duel().summary(by="agent").reset_index()) == f"agent {SUMMARY} skipped bound_low bound_high"
    assert names(vf.compare(run, other).tasks) == "task_idx task_key a b difference prompt"
    assert names(vf.compare(run, other, other)) == (
        f"run model {SUMMARY} difference difference_stderr difference_low difference_high wins losses paired"
    )
    assert names(run.groups().to_frame()) == "task_idx task_key kind scored right reward prompt"
    assert names(run.advantages()) == "episode_id task_idx rollout reward baseline advantage status"
    assert names(run.diagnose().to_frame()) == "check reward agent figure message advice episode_ids"


def test_agreement(run):
    agreement = run.agreement("level")
    assert names(agreement.to_frame()) == "episode_id task_idx rollout label reward agrees prompt reply"
    assert names(agreement.disagreements) == "episode_id task_idx rollout label reward prompt reply"
    confusion = agreement.confusion
    assert (confusion.index.name, confusion.columns.name, list(confusion)) == ("label", "reward", [False, True])


async def test_tasks_and_checks(env):
    assert names(env.tasks.to_frame()) == "task_idx task_key prompt answer level"
    assert names((await env.validate(progress=False)).to_frame()) == (
        "task_idx task_key verdict detail gold gold_reward noop noop_reward reference prompt seconds"
    )
    assert names((await env.audit(progress=False)).to_frame()) == (
        "task_idx task_key probe role outcome reward right_reward reward_number reward_brief reply error"
    )


def test_a_prompt_searchs_candidates(tmp_path):
    assert names(PromptSearch(SearchState(tmp_path, [Candidate(0, None, "Be brief.")], {}, 1)).candidates) == (
        "candidate parent status val_reward val_stderr val_missing val_outages rank_score "
        "batch_reward parent_batch_reward best prompt"
    )


def test_training_rows(run):
    source = "agent task_idx rollout episode_id trace_id"
    assert " ".join(run.to_sft()[0]) == f"prompt completion tools reward {source}"
    assert " ".join(run.to_preferences()[0]) == (
        "prompt chosen rejected tools chosen_reward rejected_reward agent task_idx chosen_trace_id rejected_trace_id"
    )
    assert " ".join(run.to_rl_samples()[0]) == (
        f"messages message_mask tools input_ids completion_mask logprobs quantized reward advantage {source}"
    )
