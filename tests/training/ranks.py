"""One of two processes that share a group of four completions. The second one's reward breaks on its first."""

import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")

from trl import GRPOConfig, GRPOTrainer

import vfnb as vf
from tests.training.handed import ON_CPU, byte_tokenizer, tiny_model

rank = int(os.environ["RANK"])
scores = iter([[3, 7], [None, 9]][rank])


async def score():
    return next(scores)


def shown(**batch):
    rewards = reward(**batch)
    print(f"rank {rank}: {rewards}", flush=True)
    return rewards


tokenizer = byte_tokenizer()
prompts, reward = vf.Env(["Say something."], rewards=[score]).to_grpo(tokenizer, concurrency=1)
sizes = {"num_generations": 4, "per_device_train_batch_size": 2, "max_completion_length": 2}
config = GRPOConfig("out", max_steps=1, ddp_backend="gloo", **ON_CPU, **sizes)
GRPOTrainer(tiny_model(tokenizer), shown, config, train_dataset=prompts, processing_class=tokenizer).train()
