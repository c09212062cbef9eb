"""Writes folders of completions to the current folder, with TRL 1.21.0, a tiny random model and no network."""

import shutil
import tempfile

from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefgh"]


def length(completions, **_):
    return [float(len(str(completion)) % 7) for completion in completions]


def has_a(completions, **_):
    return [float("a" in (one if isinstance(one, str) else one[0]["content"])) for one in completions]


def only_first(prompts, completions, log_extra, **_):
    """Does not apply to the second prompt, and logs two columns that are no rewards."""
    log_extra("entropy", [len(str(completion)) % 5 / 4 for completion in completions])
    log_extra("topic", ["first" if "a b" in str(prompt) else "second" for prompt in prompts])
    return [str(one).count("c") / 2 if "a b" in str(p) else None for p, one in zip(prompts, completions, strict=True)]


def train(name, prompts, rewards, **settings):
    set_seed(0)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        usual = {"max_steps": 3, "logging_steps": 1, "num_generations": 4, "per_device_train_batch_size": 8}
        quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
        config = GRPOConfig(folder, log_completions=True, max_completion_length=8, **usual | quiet | settings)
        rows = Dataset.from_dict({"prompt": prompts})
        GRPOTrainer(model, rewards, config, train_dataset=rows, processing_class=tokenizer).train()
        shutil.copytree(f"{folder}/completions", name, dirs_exist_ok=True)


texts = ["a b", "c d"]
chats = [[{"role": "system", "content": "h"}, {"role": "user", "content": text}] for text in texts]
train("trl-plain", texts, [length, has_a])
train("trl-weighted", chats, [length, has_a, only_first], reward_weights=[0.5, 2.0, 1.0], scale_rewards="none")
train("trl-reused", texts, [length], num_iterations=2, max_steps=4)
train("trl-scaled", texts, [length, has_a], reward_weights=[0.25, 3.0])
train("trl-batch", texts, [length, has_a], reward_weights=[0.25, 3.0], scale_rewards="batch")
