"""The backend behind `vf.Model.local` and `vf.Model.from_transformers`."""

import asyncio
import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vfnb.models.connection import Backend
from vfnb.models.local.batching import Batcher, Job, Sampling, parse_sampling
from vfnb.models.local.convert import Architecture, build_once, cache_entry, read_architecture
from vfnb.models.local.hub import (
    Cancellation,
    Checkpoint,
    cannot_run,
    delay_exit,
    find_checkpoint,
    in_stoppable_thread,
    package,
    require_all,
)
from vfnb.models.local.renderer import Renderer
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ConfigError, ContextLengthError, ProviderError
from vfnb.records.graph import TokenResponse, Tokens
from vfnb.records.messages import Tool
from vfnb.support.concurrency import in_thread

# Raise this whenever the converter's output changes.
_CONVERSION = 3
# Enough for a policy and a judge, without holding on to every checkpoint of a sweep.
_KEPT_WHEN_IDLE = 2


@dataclass(frozen=True)
class ChatModel:
    renderer: Renderer
    batcher: Batcher
    window: int
    vocab_size: int
    is_quantized: bool

    def make_job(self, request: Request, sampling: Sampling, *, with_tokens: bool) -> Job:
        prompt = self.renderer.prompt(request)
        self._check_prompt(prompt)
        return Job(
            prompt=prompt,
            sampler=sampling.sampler,
            max_tokens=min(sampling.max_tokens, self.window - len(prompt)),
            end_tokens=self.renderer.tokenizer.end_tokens,
            should_stop=lambda tokens: bool(sampling.stop) and self.renderer.read(tokens, request, sampling.stop)[1],
            logprobs=[] if with_tokens else None,
        )

    def make_response(self, job: Job, request: Request, sampling: Sampling) -> Response:
        response = self.renderer.response(request, job.prompt, job.tokens, sampling.stop)
        if job.logprobs is None:
            return response
        texts = self.renderer.tokenizer.texts(job.tokens)
        return TokenResponse.of(response, Tokens(job.prompt, job.tokens, job.logprobs, texts, self.is_quantized))

    def _check_prompt(self, prompt: list[int]) -> None:
        name = self.renderer.name
        if len(prompt) >= self.window:
            raise ContextLengthError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room for a reply in the {self.window:,}-token "
                f"context window of {name!r}.",
                400,
            )
        if max(prompt) >= self.vocab_size:
            raise ProviderError(f"The prompt holds token {max(prompt)}, for which {name!r} has no weights.", 400)


def load_chat_model(name: str, tools: Sequence[Tool], cancellation: Cancellation) -> ChatModel:
    """Everything that the small files can rule out is checked before the weights are downloaded."""
    with delay_exit():
        require_all()
    checkpoint = find_checkpoint(name, cancellation)
    shape = read_architecture(checkpoint)
    checkpoint.weight_names()
    renderer = Renderer.load(checkpoint)
    renderer.check_tools(tools)
    batcher = load_weights(checkpoint, shape, cancellation)
    return ChatModel(renderer, batcher, shape.max_position_embeddings, shape.vocab_size, is_quantized=True)


class _Loaded:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._models: weakref.WeakValueDictionary[Path, Batcher] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Batcher] = collections.deque(maxlen=_KEPT_WHEN_IDLE)
        self._inherited: list[Batcher] = []

    def get(self, name: str, entry: Path) -> Batcher:
        with delay_exit(), self._lock:
            model = self._models[entry] = self._models.get(entry) or _load(name, entry)
            if model in self._recent:
                self._recent.remove(model)
            self._recent.append(model)
            return model

    def forget(self) -> None:
        """A forked child has none of a model's threads, so both using it and freeing it would hang."""
        self._inherited.extend(self._models.values())
        self._models.clear()
        self._lock = threading.Lock()


_loaded = _Loaded()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loaded.forget)


def load_weights(checkpoint: Checkpoint, shape: Architecture, cancellation: Cancellation) -> Batcher:
    """Download, convert and load the model, skipping whichever steps are already done."""
    from vfnb.models.local.convert import convert  # It imports numpy.

    entry = cache_entry("ctranslate2", checkpoint.source, f"{_CONVERSION} {checkpoint.version()} {shape!r}")
    build_once(entry, lambda folder: convert(checkpoint, shape, folder, cancellation), cancellation)
    cancellation.check()
    return _loaded.get(checkpoint.name, entry)


def _load(name: str, entry: Path) -> Batcher:
    try:
        return Batcher(package("ctranslate2").Generator(str(entry), device="cpu", compute_type="int8"))
    except (RuntimeError, ValueError) as error:
        raise cannot_run(name, f"its conversion did not load ({error})", f"Delete {entry} and try again.") from error


Loader = Callable[[Sequence[Tool], Cancellation], ChatModel]


class LocalBackend(Backend):
    """A chat model that runs in this process. Without `load`, it is a hub id or a folder, run with int8 weights."""

    def __init__(self, name: str, load: Loader | None = None, *, tokens: bool = False) -> None:
        self.extends_tokens = tokens
        self._loader = load or functools.partial(load_chat_model, name)
        self._model: ChatModel | None = None
        self._jobs: set[Job] = set()

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:
        parse_sampling(sampling)
        self._model = await in_stoppable_thread(lambda cancellation: self._loader(tools, cancellation))

    async def complete(self, request: Request) -> Response:
        model = self._model
        assert model is not None
        try:
            sampling = parse_sampling(request.sampling, model.vocab_size)
        except ConfigError as error:
            raise ProviderError(str(error), 400) from None
        job = await in_thread(lambda: model.make_job(request, sampling, with_tokens=self.extends_tokens))
        self._jobs.add(job)
        try:
            model.batcher.submit(job)
            await asyncio.wrap_future(job.done)
        finally:
            job.done.cancel()
            self._jobs.discard(job)
        return model.make_response(job, request, sampling)

    async def aclose(self) -> None:
        for job in self._jobs:
            job.done.cancel()
        model, self._model = self._model, None
        if model:
            await in_thread(model.batcher.settle)
