"""The hand-offs in TRL's own trainers, with a tiny random model."""

import functools
import importlib.util
import itertools
import re
import subprocess

import pytest

import vfnb as vf
from tests.serving.namespaces import can_isolate, isolated
from tests.support import correct, needs, says
from tests.training.handed import ON_CPU, byte_tokenizer, tiny_model, with_tools
from vfnb.records.errors import VfnbWarning

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trl():
    needs(all(map(importlib.util.find_spec, ["torch", "trl"])), "torch and trl are not installed")
    return importlib.import_module("trl")


@pytest.fixture(autouse=True)
def nothing_is_reported(trl, monkeypatch):
    """Each trainer would send usage statistics, and `load_dataset` would count a download, even of a local file."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def tokenizer(trl):
    return byte_tokenizer()


@pytest.fixture
def make(trl, tokenizer):
    """Makes a trainer of one step, over a fresh model."""
    model = functools.partial(tiny_model, tokenizer)

    def trainer(kind, dataset, *rewards, **settings):
        config = getattr(trl, f"{kind}Config")("out", max_steps=1, learning_rate=0.01, **ON_CPU, **settings)
        extra = {"reward_funcs": list(rewards)} if rewards else {"ref_model": model()} if kind == "DPO" else {}
        made = getattr(trl, f"{kind}Trainer")
        return made(model(), args=config, train_dataset=dataset, processing_class=tokenizer, **extra)

    return trainer


def learns(trainer):
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert trainer.model.lm_head.weight.isfinite().all()
    return not trainer.model.lm_head.weight.equal(before)


def as_dataset(samples, how):
    from datasets import load_dataset

    if how == "dataset":
        return samples.to_dataset()
    return load_dataset("json", data_files=str(samples.to_jsonl("rows.jsonl")), split="train", cache_dir="cache")


@pytest.mark.parametrize("how", ["dataset", "jsonl"])
def test_sft_trainer_puts_its_loss_on_the_models_own_words(make, tokenizer, how):
    trainer = make("SFT", as_dataset(with_tools().to_sft(), how), max_length=None)
    rows = list(trainer.train_dataset)
    taught = [tokenizer.decode([label for label in row["labels"] if label != -100]) for row in rows]
    assert taught[0] == '<tool_call>\n{"name": "shout", "arguments": {"text": "go"}}\n</tool_call><|im_end|>\n'
    assert taught[1].startswith('<tool_call>\n{"name": "add", "arguments": {"a": 0.123456789')
    assert taught[2] == "It is 0.1<|im_end|>\n"
    whole = tokenizer.decode(rows[2]["input_ids"])
    assert "Say it louder." in whole and "<tool_response>\nGO" in whole and "null" not in whole
    assert learns(trainer)


@pytest.mark.parametrize("how", ["dataset", "jsonl"])
def test_dpo_trainer_takes_the_pairs(make, tokenizer, how):
    trainer = make("DPO", as_dataset(with_tools().to_preferences(), how), max_length=None)
    [row] = trainer.train_dataset
    prompt, chosen, rejected = (tokenizer.decode(row[f"{name}_ids"]) for name in ("prompt", "chosen", "rejected"))
    assert "Add two numbers." in prompt and prompt.endswith("GO\n</tool_response><|im_end|>\n<|im_start|>assistant\n")
    assert chosen.endswith("It is 0.1<|im_end|>\n") and rejected.endswith("It is 5.0<|im_end|>\n")
    assert learns(trainer)


def grpo(make, tokenizer, script, *others, **settings):
    """One step on one group, whose completions score as in `script`. Returns the advantages that the loss got."""
    scores = itertools.cycle(script)

    async def score():
        if (value := next(scores)) == "down":
            raise ConnectionError("the judge is down")
        return value

    prompts, reward = vf.Env(["Say something."], rewards=[score], name="env").to_grpo(tokenizer, concurrency=1)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 4, "logging_steps": 1}
    trainer = make("GRPO", prompts, reward, *others, **sizes, **settings)
    seen, compute_loss = [], trainer.compute_loss

    def watch(model, inputs, **options):
        seen.extend(inputs["advantages"].tolist())
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = watch
    with pytest.warns(VfnbWarning, match="has no score"):
        moved = learns(trainer)
    return sorted(seen), moved, trainer.state.log_history[0], reward


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"scale_rewards": "none"}, 1),
        ({"scale_rewards": "group"}, 7**0.5),
        ({"scale_rewards": "batch"}, 7**0.5),
        ({"multi_objective_aggregation": "normalize_then_sum"}, 7**0.5),
    ],
)
def test_grpo_gives_a_completion_lost_to_an_outage_no_advantage_and_no_say_in_the_baseline(
    make, tokenizer, settings, scale
):
    advantages, moved, log, reward = grpo(make, tokenizer, [10, "down", 11, 15], **settings)
    assert advantages == pytest.approx([value / scale for value in (-2, -1, 0, 3)], abs=1e-3)
    assert (moved, log["rewards/env/mean"], log["vfnb/reward_score"], log["vfnb/unscored"]) == (True, 12, 12, 0.25)
    traces = [episode.traces[0] for episode in reward.last_episodes]
    assert sum(trace.is_truncated for trace in traces) / 4 == log["completions/clipped_ratio"]
    assert sum(trace.num_total_tokens for trace in traces) == log["num_tokens"]


@pytest.mark.parametrize("script", [[None], [5, None, None, None], [5, 5, None, 5], [5, "down", 5, 5]])
def test_grpo_learns_nothing_from_a_group_in_which_only_missing_scores_differ(make, tokenizer, script):
    assert grpo(make, tokenizer, script)[:2] == ([0, 0, 0, 0], False)


def test_grpo_gives_a_completion_that_broke_its_reward_the_lowest_advantage(make, tokenizer):
    assert grpo(make, tokenizer, [10, None, 11, 17], scale_rewards="none")[0] == [-2, -2, -1, 5]


def test_a_second_reward_function_is_refused_before_any_step(make, tokenizer):
    prompts, reward = vf.Env(["Say something."], rewards=[lambda: 1]).to_grpo(tokenizer)
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1}
    trainer = make("GRPO", prompts, reward, lambda prompts, **_: [0.0] * 2, **sizes)
    with pytest.raises(vf.ConfigError, match="another reward function"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_group_that_is_spread_over_two_processes_has_one_lowest_reward(trl):
    needs(can_isolate(), "no network namespace can be made")
    launch = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "-m",
        "tests.training.ranks",
    )
    with isolated(*launch) as command:
        done = subprocess.run(**command, capture_output=True, text=True, timeout=170)
    assert sorted(re.findall(r"rank \d: \[.*?\]", done.stdout)) == ["rank 0: [3.0, 7.0]", "rank 1: [3.0, 9.0]"], (
        done.stderr
    )


@pytest.fixture
def thinks_unless_told(tokenizer, monkeypatch):
    from trl.chat_template_utils import qwen3_5_think_chat_template

    monkeypatch.setattr(tokenizer, "chat_template", qwen3_5_think_chat_template)


@pytest.mark.usefixtures("thinks_unless_told")
@pytest.mark.parametrize(("options", "written"), [({"enable_thinking": False}, "4"), (None, "3?</think>4")])
def test_grpo_reads_a_completion_under_the_trainers_template_options(make, tokenizer, options, written):
    prompts, reward = vf.Env([{"prompt": "2 + 2?", "answer": "4"}], rewards=[correct]).to_grpo(tokenizer)
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1, "logging_steps": 1}
    trainer = make("GRPO", prompts, reward, chat_template_kwargs=options, **sizes)
    generate, ids = trainer._generate_single_turn, tokenizer.encode(f"{written}<|im_end|>")
    trainer._generate_single_turn = lambda *given, **more: ([ids, ids], *generate(*given, **more)[1:])
    trainer.train()
    log, traces = trainer.state.log_history[0], [episode.traces[0] for episode in reward.last_episodes]
    assert (log["reward"], log["num_tokens"]) == (1, sum(trace.num_total_tokens for trace in traces))


@pytest.mark.usefixtures("thinks_unless_told")
@pytest.mark.parametrize("how", ["dataset", "jsonl"])
async def test_sft_trainer_renders_a_row_as_it_was_sampled(make, tokenizer, how):
    env = vf.Env([{"prompt": "2 + 2?", "answer": "4"}], rewards=[correct])
    run = await env.run(says("4"), sampling={"chat_template_kwargs": {"enable_thinking": False}}, progress=False)
    [row] = make("SFT", as_dataset(run.to_sft(), how)).train_dataset
    assert tokenizer.decode([label for label in row["labels"] if label != -100]) == "4<|im_end|>\n"
