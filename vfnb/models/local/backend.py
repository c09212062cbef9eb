"""The backend for a model that runs in this process: it gathers concurrent calls into batches, on one thread."""

import asyncio
import collections
import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from vfnb.models.connection import Backend
from vfnb.models.local.hub import (
    SERVE_INSTEAD,
    Cancellation,
    cannot_run,
    check_running,
    delay_exit,
    find_checkpoint,
    in_stoppable_thread,
    package,
)
from vfnb.models.local.renderer import Renderer
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ConfigError, ContextLengthError, ProviderError, describe
from vfnb.records.graph import TokenResponse, Tokens
from vfnb.records.messages import Tool
from vfnb.support.concurrency import in_thread
from vfnb.support.text import did_you_mean

DEFAULT_MAX_TOKENS = 256
# Dividing by less could overflow, and the result would be greedy anyway.
_COLDEST = 1e-5

_GATHER_SECONDS = 0.02
_MAX_JOBS = 32
_MAX_PROMPT_TOKENS = 384
_MAX_LENGTH_SPREAD = 12
# If the shortest prompt is any shorter, CTranslate2 reports the rest of the longer ones as if it had generated them.
_MIN_OWN_TOKENS = 2
# Enough for a policy and a judge, without holding on to every checkpoint of a sweep.
_KEPT_WHEN_IDLE = 2


class ChatModel(NamedTuple):
    """A model that is loaded and ready: its renderer, its queue and its limits."""

    renderer: Renderer
    batcher: "Batcher"
    window: int
    vocab_size: int
    is_quantized: bool


class LocalBackend(Backend):
    """A chat model that runs in this process. Without `load`, it is a hub id or a folder, run with int8 weights."""

    def __init__(
        self,
        name: str,
        load: Callable[[Sequence[Tool], Cancellation], ChatModel] | None = None,
        *,
        tokens: bool = False,
    ) -> None:
        self.extends_tokens = tokens
        self._loader = load or functools.partial(_load_checkpoint, name)
        self._model: ChatModel | None = None
        self._jobs: set[Job] = set()

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:
        _checked_sampling(sampling)
        self._model = await in_stoppable_thread(lambda cancellation: self._loader(tools, cancellation))

    async def complete(self, request: Request) -> Response:
        model = self._model
        assert model is not None
        try:
            sampling = _checked_sampling(request.sampling)
        except ConfigError as error:
            raise ProviderError(str(error), 400) from None
        stop = [sampling["stop"]] if isinstance(sampling["stop"], str) else sampling["stop"]
        prompt = await in_thread(lambda: _prompt(model, request))
        job = Job(
            prompt=prompt,
            sampler=_sampler(sampling, model.vocab_size),
            max_tokens=min(int(sampling["max_tokens"]), model.window - len(prompt)),
            end_tokens=model.renderer.tokenizer.end_tokens,
            should_stop=lambda tokens: bool(stop) and model.renderer.read(tokens, request, stop)[1],
            logprobs=[] if self.extends_tokens else None,
        )
        self._jobs.add(job)
        try:
            model.batcher.submit(job)
            await asyncio.wrap_future(job.done)
        finally:
            job.done.cancel()
            self._jobs.discard(job)
        response = model.renderer.response(request, prompt, job.tokens, stop)
        if job.logprobs is None:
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


@dataclass(frozen=True)
class Sampler:
    """How each token is chosen. Every member of a batch has the same. A `top_k` of 0 is the whole vocabulary."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_stop(value: Any) -> bool:
    texts = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(text, str) and text for text in texts)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda value: _is_number(value) and value >= 0, "a number, 0 or more"),
    "top_p": (lambda value: _is_number(value) and 0 < value <= 1, "a number above 0 and at most 1"),
    "top_k": (lambda value: _is_whole(value) and value >= -1, "a whole number, or 0 for no limit"),
    "max_tokens": (lambda value: _is_whole(value) and value >= 1, "a whole number, 1 or more"),
    "stop": (_is_stop, "a non-empty string or a list of them"),
    "repetition_penalty": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "chat_template_kwargs": (lambda value: isinstance(value, dict), 'a dict such as {"enable_thinking": False}'),
}


def _checked_sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with their defaults filled in. A value of None means the default."""
    given = {key: value for key, value in settings.items() if value is not None}
    if "seed" in given:
        raise ConfigError(
            "A local model cannot honour sampling 'seed': concurrent calls share one random stream, so their "
            "replies would not repeat. Remove it, and use temperature=0 for repeatable replies."
        )
    for key, value in given.items():
        if key not in _RULES:
            raise ConfigError(
                f"A local model cannot honour sampling {key!r}.{did_you_mean(str(key), _RULES)} "
                f"It takes {', '.join(_RULES)}. To use other settings: {SERVE_INSTEAD}"
            )
        accepts, expected = _RULES[key]
        if not accepts(value):
            raise ConfigError(f"Sampling {key!r} must be {expected}, not {value!r}.")
    return {**vars(Sampler()), "max_tokens": DEFAULT_MAX_TOKENS, "stop": (), **given}


def _sampler(sampling: dict[str, Any], vocab_size: int) -> Sampler:
    penalty = float(sampling["repetition_penalty"])
    if sampling["temperature"] < _COLDEST:
        return Sampler(top_k=1, repetition_penalty=penalty)
    top_k = int(sampling["top_k"]) if 0 < sampling["top_k"] < vocab_size else 0
    return Sampler(float(sampling["temperature"]), float(sampling["top_p"]), top_k, penalty)


@dataclass(eq=False)
class Job:
    """One reply to generate. `done` resolves when `tokens` is complete; cancelling it stops the work."""

    prompt: list[int]
    sampler: Sampler
    max_tokens: int
    end_tokens: frozenset[int]
    should_stop: Callable[[list[int]], bool]
    logprobs: list[float] | None = None
    """None if they are not wanted."""
    tokens: list[int] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)

    def advance(self, token: int, logprob: float) -> bool:
        """Take the next token, and say whether the job is over."""
        if self.done.done():
            return True
        self.tokens.append(token)
        if self.logprobs is not None:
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
        status = error.status_code if isinstance(error, ProviderError) else 500
        kind = type(error) if isinstance(error, ProviderError) else ProviderError
        with contextlib.suppress(InvalidStateError):
            self.done.set_exception(kind(f"The local model failed: {describe(error)}", status))


class Batcher:
    """A loaded CTranslate2 model and its queue of jobs. Its thread lives only while there is work."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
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
        for job in peers[: 2 * _MAX_JOBS]:
            if len(batch) < _MAX_JOBS and _fits([*batch, job]):
                batch.append(job)
        return batch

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
            return_scores=any(job.logprobs is not None for job in batch),
            callback=lambda step: batch[step.batch_id].advance(step.token_id, step.log_prob),
        )
        # Its worker frees the callback after this has returned, and would abort the process if Python had exited.
        while self.generator.num_active_batches:
            time.sleep(0.001)
        if not all(job.done.done() for job in batch):
            raise RuntimeError("generation ended before the reply did")


def _fits(batch: list[Job]) -> bool:
    lengths = [len(job.prompt) for job in batch]
    # The penalty would also count prompt tokens that are read one at a time, and so depend on the batch.
    may_differ = batch[0].sampler.repetition_penalty == 1 and min(lengths) >= _MIN_OWN_TOKENS
    if max(lengths) - min(lengths) > (_MAX_LENGTH_SPREAD if may_differ else 0):
        return False
    return sum(lengths) - len(batch) * _shared_length(batch) <= _MAX_PROMPT_TOKENS


def _shared_length(batch: list[Job]) -> int:
    """How many leading tokens need reading only once."""
    prompts = [job.prompt for job in batch]
    first, last, limit = min(prompts), max(prompts), max(0, min(map(len, prompts)) - _MIN_OWN_TOKENS)
    return next((index for index in range(limit) if first[index] != last[index]), limit)


class _Loaded:
    """The CTranslate2 models that are in memory, so that runs share them."""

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


def _load_checkpoint(name: str, tools: Sequence[Tool], cancellation: Cancellation) -> ChatModel:
    """Download, convert and load a model, skipping whichever steps are already done."""
    # Whatever a missing package or the small files can rule out is checked before the weights are downloaded.
    with delay_exit():
        for module in ("ctranslate2", "jinja2", "ml_dtypes", "platformdirs", "safetensors", "tokenizers"):
            package(module)
        from vfnb.models.local import convert  # It imports numpy.
    checkpoint = find_checkpoint(name, cancellation)
    shape = convert.read_architecture(checkpoint)
    checkpoint.weight_names()
    renderer = Renderer(checkpoint)
    renderer.check_tools(tools)
    entry = convert.converted(checkpoint, shape, cancellation)
    cancellation.check()
    batcher = _loaded.get(checkpoint.name, entry)
    return ChatModel(renderer, batcher, shape.max_position_embeddings, shape.vocab_size, is_quantized=True)


def _load(name: str, entry: Path) -> Batcher:
    try:
        return Batcher(package("ctranslate2").Generator(str(entry), device="cpu", compute_type="int8"))
    except (RuntimeError, ValueError) as error:
        raise cannot_run(name, f"its conversion did not load ({error})", f"Delete {entry} and try again.") from error
