"""The backend for a model that runs in this process: it gathers concurrent calls into batches, on one thread."""

import asyncio
import collections
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, ValidationError

from vfnb.models.connection import Backend
from vfnb.models.local.hub import (
    SERVE_INSTEAD,
    cannot_run,
    check_running,
    delay_exit,
    find_checkpoint,
    in_stoppable_thread,
    package,
)
from vfnb.models.local.renderer import Renderer
from vfnb.records.calls import Request, Response
from vfnb.records.config import BaseConfig, explain
from vfnb.records.errors import ConfigError, ContextLengthError, ProviderError, describe
from vfnb.records.graph import TokenResponse, Tokens
from vfnb.records.messages import Tool
from vfnb.support.concurrency import in_thread

# Dividing by less could overflow, and the result would be greedy anyway.
_COLDEST = 1e-5

_GATHER_SECONDS = 0.02
_MAX_PROMPT_TOKENS = 384
_MAX_LENGTH_SPREAD = 12
# If the shortest prompt is any shorter, CTranslate2 reports the rest of the longer ones as if it had generated them.
_MIN_OWN_TOKENS = 2

# By process, since a forked child has none of a model's threads: both using it and freeing it would hang.
_loaded: "weakref.WeakValueDictionary[tuple[int, Path], Batcher]" = weakref.WeakValueDictionary()
_inherited: "list[Batcher]" = []
# Enough for a policy and a judge, without holding on to every checkpoint of a sweep.
_kept_when_idle: "collections.deque[Batcher]" = collections.deque(maxlen=2)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_loaded.values()))


class ChatModel(NamedTuple):
    """A model that is loaded and ready: its renderer, its queue and its limits."""

    renderer: Renderer
    batcher: "Batcher"
    window: int
    vocab_size: int
    is_quantized: bool


class LocalBackend(Backend):
    """A chat model that runs in this process. Without `load`, it is a hub id or a folder, run with int8 weights."""

    _model: ChatModel | None = None

    def __init__(
        self, name: str, load: Callable[[Sequence[Tool]], ChatModel] | None = None, *, tokens: bool = False
    ) -> None:
        self.extends_tokens = tokens
        self._loader = load or functools.partial(_load_checkpoint, name)
        self._jobs: set[Job] = set()

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:
        _checked_sampling(sampling, ConfigError)
        self._model = await in_stoppable_thread(lambda: self._loader(tools))

    async def complete(self, request: Request) -> Response:
        model = self._model
        assert model is not None
        sampling = _checked_sampling(request.sampling, functools.partial(ProviderError, status_code=400))
        prompt = await in_thread(lambda: _prompt(model, request))
        job = Job(
            prompt=prompt,
            sampler=_sampler(sampling, model.vocab_size),
            max_tokens=min(sampling.max_tokens, model.window - len(prompt)),
            end_tokens=model.renderer.tokenizer.end_tokens,
            should_stop=lambda tokens: bool(sampling.stop) and model.renderer.read(tokens, request, sampling.stop)[1],
            wants_logprobs=self.extends_tokens,
        )
        self._jobs.add(job)
        try:
            model.batcher.submit(job)
            await asyncio.wrap_future(job.done)
        finally:
            job.done.cancel()
            self._jobs.discard(job)
        response = model.renderer.response(request, prompt, job.tokens)
        if not job.wants_logprobs:
            return response
        texts = model.renderer.tokenizer.texts(job.tokens)
        return TokenResponse.of(response, Tokens(prompt, job.tokens, job.logprobs, texts, model.is_quantized))

    async def aclose(self) -> None:
        for job in self._jobs:
            job.done.cancel()
        model, self._model = self._model, None
        if model:
            await in_thread(model.batcher.settle)


def _prompt(model: ChatModel, request: Request) -> list[int]:
    prompt, name = model.renderer.prompt(request), model.renderer.name
    if len(prompt) >= model.window:
        raise ContextLengthError(
            f"The prompt has {len(prompt):,} tokens, which leaves no room for a reply in the {model.window:,}-token "
            f"context window of {name!r}.",
            400,
        )
    if max(prompt) >= model.vocab_size:
        raise ProviderError(f"The prompt holds token {max(prompt)}, for which {name!r} has no weights.", 400)
    return prompt


class Sampler(BaseConfig):
    """How each token is chosen. Every member of a batch has the same. A `top_k` of 0 is the whole vocabulary."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    repetition_penalty: float = Field(default=1.0, gt=0)


_StopString = Annotated[str, Field(min_length=1)]


class Sampling(Sampler):
    """All the sampling keys that a local model takes."""

    max_tokens: int = Field(default=256, ge=1)
    stop: list[_StopString] | _StopString = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def _checked_sampling(settings: dict[str, Any], refusal: Callable[[str], Exception]) -> Sampling:
    try:
        return Sampling.model_validate(settings)
    except ValidationError as error:
        raise refusal(
            f"A local model cannot honour these settings ({explain(error)}). For replies that repeat, use "
            f"temperature=0 in place of a seed. To use other keys: {SERVE_INSTEAD}"
        ) from None


def _sampler(sampling: Sampling, vocab_size: int) -> Sampler:
    penalty = sampling.repetition_penalty
    if sampling.temperature < _COLDEST:
        return Sampler(top_k=1, repetition_penalty=penalty)
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    return Sampler(temperature=sampling.temperature, top_p=sampling.top_p, top_k=top_k, repetition_penalty=penalty)


@dataclass(eq=False)
class Job:
    """One reply to generate. `done` resolves when `tokens` is complete; cancelling it stops the work."""

    prompt: list[int]
    sampler: Sampler
    max_tokens: int
    end_tokens: frozenset[int]
    should_stop: Callable[[list[int]], bool]
    wants_logprobs: bool
    logprobs: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)

    def advance(self, token: int, logprob: float) -> bool:
        """Take the next token, and say whether the job is over."""
        if self.done.done():
            return True
        self.tokens.append(token)
        self.logprobs.append(logprob)
        try:
            check_running()
            if token in self.end_tokens or len(self.tokens) >= self.max_tokens or self.should_stop(self.tokens):
                self.done.set_result(None)
        except Exception as error:
            self.fail(error)
        return self.done.done()

    def fail(self, error: Exception) -> None:
        """Does nothing to a job that is over, as one that has just been cancelled is."""
        with contextlib.suppress(InvalidStateError):
            self.done.set_exception(ProviderError(f"The local model failed: {describe(error)}", 500))


class Batcher:
    """A loaded CTranslate2 model and its queue of jobs. Its thread lives only while there is work."""

    def __init__(self, generator: Any, size: int = 32) -> None:
        self.generator = generator
        self._size = size
        self._lock = threading.Lock()
        self._waiting: list[Job] = []
        self._serving = False

    def submit(self, job: Job) -> None:
        with self._lock:
            if not self._serving:
                threading.Thread(target=self._serve, name="vfnb-local-model", daemon=True).start()
                self._serving = True
            self._waiting.append(job)

    def settle(self) -> None:
        """Wait until no work for a cancelled job can touch anything of the user's."""

    def _choose(self, waiting: Sequence[Job]) -> list[Job]:
        """The oldest job, so that none starves, and those nearest to it in length that can run with it."""
        oldest = waiting[0]
        peers = [job for job in waiting[1:] if job.sampler == oldest.sampler]
        peers.sort(key=lambda job: abs(len(job.prompt) - len(oldest.prompt)))
        batch = [oldest]
        for job in peers[: 2 * self._size]:
            if len(batch) < self._size and self._fits([*batch, job]):
                batch.append(job)
        return batch

    def _fits(self, batch: list[Job]) -> bool:
        lengths = [len(job.prompt) for job in batch]
        # The penalty would also count prompt tokens that are read one at a time, and so depend on the batch.
        may_differ = batch[0].sampler.repetition_penalty == 1 and min(lengths) >= _MIN_OWN_TOKENS
        if max(lengths) - min(lengths) > (_MAX_LENGTH_SPREAD if may_differ else 0):
            return False
        return sum(lengths) - len(batch) * _shared_length(batch) <= _MAX_PROMPT_TOKENS

    def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                with delay_exit():
                    self._generate(batch)
            except Exception as error:
                for job in batch:
                    job.fail(error)

    def _next_batch(self) -> list[Job]:
        # Calls that were started together arrive a little apart.
        time.sleep(_GATHER_SECONDS)
        with self._lock:
            waiting = [job for job in self._waiting if not job.done.done()]
            batch = self._choose(waiting) if waiting else []
            self._waiting = [job for job in waiting if job not in batch]
            self._serving = bool(batch)
            return batch

    def _generate(self, batch: list[Job]) -> None:
        sampler, shared = batch[0].sampler, _shared_length(batch)
        # The converted model's tokens are named by their ids.
        self.generator.generate_batch(
            [list(map(str, job.prompt[shared:])) for job in batch],
            static_prompt=list(map(str, batch[0].prompt[:shared])) or None,
            cache_static_prompt=False,
            include_prompt_in_result=False,
            # Each job ends itself through the callback, so CTranslate2's own limits are put out of reach.
            max_length=max(len(job.prompt) + job.max_tokens for job in batch),
            end_token=[],
            sampling_temperature=sampler.temperature,
            sampling_topk=sampler.top_k,
            sampling_topp=sampler.top_p,
            repetition_penalty=sampler.repetition_penalty,
            return_scores=any(job.wants_logprobs for job in batch),
            callback=lambda step: batch[step.batch_id].advance(step.token_id, step.log_prob),
        )
        # Its worker frees the callback after this has returned, and would abort the process if Python had exited.
        while self.generator.num_active_batches:
            time.sleep(0.001)
        if not all(job.done.done() for job in batch):
            raise RuntimeError("generation ended before the reply did")


def _shared_length(batch: list[Job]) -> int:
    """How many leading tokens need reading only once."""
    prompts = [job.prompt for job in batch]
    first, last, limit = min(prompts), max(prompts), max(0, min(map(len, prompts)) - _MIN_OWN_TOKENS)
    return next((index for index in range(limit) if first[index] != last[index]), limit)


def _load_checkpoint(name: str, tools: Sequence[Tool]) -> ChatModel:
    """Download, convert and load a model, skipping whichever steps are already done."""
    # Whatever a missing package or the small files can rule out is checked before the weights are downloaded.
    with delay_exit():
        for module in ("ctranslate2", "jinja2", "ml_dtypes", "platformdirs", "safetensors", "tokenizers"):
            package(module)
        from vfnb.models.local import convert  # It imports numpy.
    checkpoint = find_checkpoint(name)
    shape = convert.read_architecture(checkpoint)
    renderer = Renderer(checkpoint)
    renderer.check_tools(tools)
    entry = convert.converted(checkpoint, shape)
    key = os.getpid(), entry
    try:
        with delay_exit():
            loaded = _loaded.get(key) or Batcher(
                package("ctranslate2").Generator(str(entry), device="cpu", compute_type="int8")
            )
    except (RuntimeError, ValueError) as error:
        raise cannot_run(name, f"its conversion did not load ({error})", f"Delete {entry} and try again.") from error
    batcher = _loaded.setdefault(key, loaded)  # Another thread may have loaded it meanwhile.
    if batcher not in _kept_when_idle:
        _kept_when_idle.append(batcher)
    return ChatModel(renderer, batcher, shape.max_position_embeddings, shape.vocab_size, is_quantized=True)
