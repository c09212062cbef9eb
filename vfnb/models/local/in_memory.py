"""Generation with a transformers model in memory, which is the user's own and so is left as it was."""

import hashlib
import inspect
import json
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from vfnb.models.local.backend import Batcher, ChatModel, Job
from vfnb.models.local.hub import Checkpoint, delay_exit
from vfnb.models.local.renderer import END_TOKEN_FILES, Renderer
from vfnb.records.errors import ConfigError
from vfnb.records.messages import Tool

# One step at a time in the process, since two Models may share modules, whose mode each step sets and puts back.
_stepping = threading.Lock()

_SAMPLED_PER_TENSOR = 1024


class TorchBatcher(Batcher):
    """A queue of jobs that a torch model generates a step at a time, so that each can end by itself."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__(model, size)
        self._torch = sys.modules["torch"]
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes = set(inspect.signature(base.forward).parameters)
        # transformers has renamed it.
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"

    def settle(self) -> None:
        with _stepping:
            pass

    def _fits(self, batch: list[Job]) -> bool:
        """A model that takes no positions cannot be told where a padded prompt begins."""
        return "position_ids" in self._takes or len(batch[-1].prompt) == len(batch[0].prompt)

    def _generate(self, batch: list[Job]) -> None:
        torch, device = self._torch, self.generator.get_input_embeddings().weight.device
        width = max(len(job.prompt) for job in batch)
        ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in batch], device=device)
        seen = torch.tensor([[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in batch], device=device)
        cache = None
        while True:
            with _stepping, torch.no_grad():
                # Checked under the lock, so that the model is never touched once its run has ended.
                going = [row for row, job in enumerate(batch) if not job.done.done()]
                if not going:
                    return
                if len(going) < len(batch) and _can_shrink(cache):
                    batch, ids, seen = [batch[row] for row in going], ids[going], seen[going]
                    if cache is not None:
                        cache.reorder_cache(torch.tensor(going, device=device))
                logits, cache = self._forward(ids, seen, cache)
                chosen = self._sample(logits, batch)
                logprobs = logits.log_softmax(-1).gather(-1, chosen)
            for job, token, logprob in zip(batch, chosen[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
                job.advance(token, logprob)
            ids = chosen.to(device) if cache is not None else torch.cat([ids, chosen.to(device)], -1)
            seen = torch.cat([seen, seen.new_ones(len(batch), 1)], -1)

    def _forward(self, ids: Any, seen: Any, cache: Any) -> tuple[Any, Any]:
        """Eval mode is set module by module, since `train()` would also switch on those that the user had frozen."""
        optional = {
            "attention_mask": seen if "position_ids" in self._takes else None,
            "position_ids": (seen.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            self._cache_name: cache,
            "use_cache": self._cache_name in self._takes,
            "logits_to_keep": 1,
        }
        taken = {key: value for key, value in optional.items() if key in self._takes}
        training = [module for module in self.generator.modules() if module.training]
        for module in training:
            module.training = False
        try:
            output = self.generator(input_ids=ids, return_dict=True, **taken)
        finally:
            for module in training:
                module.training = True
        logits = output.logits[:, -1].float()
        if logits.isnan().any():
            raise ArithmeticError("its logits are not numbers, so its weights may have diverged")
        return logits, output.get(self._cache_name) if self._cache_name in self._takes else None

    def _sample(self, logits: Any, batch: list[Job]) -> Any:
        sampler = batch[0].sampler
        penalty = sampler.repetition_penalty
        if penalty != 1:
            logits = logits.clone()
            for row, job in zip(logits, batch, strict=True):
                used = row[job.tokens]
                row[job.tokens] = self._torch.where(used < 0, used * penalty, used / penalty)
        if sampler.top_k == 1:
            return logits.argmax(-1, keepdim=True)
        logits = logits / sampler.temperature
        if not sampler.top_k and sampler.top_p == 1:
            return logits.softmax(-1).multinomial(1)
        best, tokens = logits.topk(sampler.top_k or logits.shape[-1])
        chances = best.softmax(-1)
        chances = chances.masked_fill(chances.cumsum(-1) - chances >= sampler.top_p, 0)
        return tokens.gather(-1, chances.multinomial(1))


def _can_shrink(cache: Any) -> bool:
    """Other kinds of cache are reordered in place, and so keep their number of rows."""
    layers = getattr(cache, "layers", [None])
    return cache is None or all(
        type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers
    )


class InMemory:
    """The model and tokenizer that `Model.from_transformers` was given."""

    def __init__(self, model: Any, tokenizer: Any, name: str | None, batch_size: int) -> None:
        can_generate = getattr(model, "can_generate", None)
        if not (can_generate and can_generate()) or model.config.is_encoder_decoder:
            raise ConfigError(
                f"from_transformers takes a causal language model, not a {type(model).__name__}. "
                "Load it with AutoModelForCausalLM.from_pretrained, and unwrap it if a trainer has wrapped it."
            )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(
                f"from_transformers takes a fast tokenizer, not a {type(tokenizer).__name__}. "
                "Load it with AutoTokenizer.from_pretrained; of a processor, pass its .tokenizer."
            )
        if not tokenizer.chat_template:
            raise ConfigError(
                "The tokenizer has no chat template. Set tokenizer.chat_template, or use an instruct model."
            )
        if type(batch_size) is not int or batch_size < 1:
            raise ConfigError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
        self.name: str = name or getattr(model.config, "name_or_path", "") or type(model).__name__
        self._model, self._tokenizer = model, tokenizer
        self._batcher = TorchBatcher(model, batch_size)
        self._rendering: tuple[str, Renderer] | None = None

    def load(self, tools: Sequence[Tool]) -> ChatModel:
        renderer, model = self._renderer(), self._model
        renderer.check_tools(tools)
        config = model.config.get_text_config()
        window = getattr(config, "max_position_embeddings", None) or sys.maxsize
        return ChatModel(renderer, self._batcher, window, config.vocab_size, _is_quantized(model))

    def digest(self) -> str:
        """Changes when the weights are trained. It reads a sample of each tensor, so that it is quick at any size."""
        digest = hashlib.sha256()
        for parameter in self._model.parameters():
            if not parameter.is_meta:
                values = parameter.data.reshape(-1)
                # An odd step, so that the sample does not fall in one column.
                digest.update(repr(values[:: len(values) // _SAMPLED_PER_TENSOR | 1].tolist()).encode())
        return digest.hexdigest()[:16]

    def _renderer(self) -> Renderer:
        """Over a saved copy of the tokenizer, since calling the user's own would reset its padding and truncation."""
        tokenizer = self._tokenizer
        ends = [getattr(config, "eos_token_id", None) for config in (self._model.config, self._model.generation_config)]
        version = json.dumps([ends, tokenizer.special_tokens_map, tokenizer.chat_template, len(tokenizer)])
        if self._rendering is None or self._rendering[0] != version:
            with tempfile.TemporaryDirectory() as folder, delay_exit():
                tokenizer.save_pretrained(folder)
                for filename, ids in zip(END_TOKEN_FILES, ends, strict=True):
                    Path(folder, filename).write_text(json.dumps({"eos_token_id": ids}))
                self._rendering = version, Renderer(Checkpoint(self.name, Path(folder)))
        return self._rendering[1]

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self.name} is from Model.from_transformers, whose weights stay in this process. "
            "Run it here, or serve the weights and use vf.Model(name, base_url=...)."
        )


def _is_quantized(model: Any) -> bool:
    if getattr(model, "is_quantized", False) or getattr(model.config, "quantization_config", None):
        return True
    return any("quantized" in type(module).__module__ for module in model.modules())
