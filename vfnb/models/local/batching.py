"""Gathers concurrent calls into batches, and generates them in one thread."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from vfnb.models.local.hub import SERVE_INSTEAD, check_running, delay_exit
from vfnb.records.errors import ConfigError, ProviderError, describe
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


@dataclass(frozen=True)
class Sampler:
    """How each token is chosen. Every member of a batch has the same. A `top_k` of 0 is the whole vocabulary."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Sampling:
    sampler: Sampler
    max_tokens: int
    stop: tuple[str, ...]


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


def parse_sampling(settings: Mapping[str, Any], vocab_size: int | None = None) -> Sampling:
    """Check a sampling dict and fill in its defaults. A value of None means the default."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        _check(key, value)
    stop = given.get("stop", ())
    return Sampling(
        sampler=_sampler(given, vocab_size),
        max_tokens=int(given.get("max_tokens", DEFAULT_MAX_TOKENS)),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
    )


def _check(key: str, value: Any) -> None:
    if key == "seed":
        raise ConfigError(
            "A local model cannot honour sampling 'seed': concurrent calls share one random stream, so their "
            "replies would not repeat. Remove it, and use temperature=0 for repeatable replies."
        )
    if key not in _RULES:
        raise ConfigError(
            f"A local model cannot honour sampling {key!r}.{did_you_mean(str(key), _RULES)} "
            f"It takes {', '.join(_RULES)}. To use other settings: {SERVE_INSTEAD}"
        )
    accepts, expected = _RULES[key]
    if not accepts(value):
        raise ConfigError(f"Sampling {key!r} must be {expected}, not {value!r}.")


def _sampler(given: dict[str, Any], vocab_size: int | None) -> Sampler:
    temperature = float(given.get("temperature", 1))
    penalty = float(given.get("repetition_penalty", 1))
    if temperature < _COLDEST:
        return Sampler(top_k=1, repetition_penalty=penalty)
    top_k = max(0, int(given.get("top_k", 0)))
    if vocab_size is not None and top_k >= vocab_size:
        top_k = 0
    return Sampler(temperature, float(given.get("top_p", 1)), top_k, penalty)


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
        if not self.done.done():
            self.tokens.append(token)
            if self.logprobs is not None:
                self.logprobs.append(logprob)
            if token in self.end_tokens or len(self.tokens) >= self.max_tokens or self.should_stop(self.tokens):
                with contextlib.suppress(InvalidStateError):
                    self.done.set_result(None)
        return self.done.done()

    def fail(self, error: Exception) -> None:
        status = error.status_code if isinstance(error, ProviderError) else 500
        kind = type(error) if isinstance(error, ProviderError) else ProviderError
        with contextlib.suppress(InvalidStateError):
            self.done.set_exception(kind(f"The local model failed: {describe(error)}", status))


class Batcher:
    """A loaded model and its queue. Its thread lives only while there is work."""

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
        return choose_batch(waiting)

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
        self.generator.generate_batch(
            [_token_names(job.prompt[shared:]) for job in batch],
            static_prompt=_token_names(batch[0].prompt[:shared]) or None,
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
            callback=lambda step: advance(batch[step.batch_id], step.token_id, step.log_prob),
        )
        # Its worker frees the callback after this has returned, and would abort the process if Python had exited.
        while self.generator.num_active_batches:
            time.sleep(0.001)
        for job in batch:
            if not job.done.done():
                raise RuntimeError("generation ended before the reply did")


def choose_batch(waiting: Sequence[Job]) -> list[Job]:
    """The oldest job, so that none starves, and those nearest to it in length that can run with it."""
    oldest = waiting[0]
    peers = [job for job in waiting[1:] if job.sampler == oldest.sampler]
    peers.sort(key=lambda job: abs(len(job.prompt) - len(oldest.prompt)))
    batch = [oldest]
    for job in peers[: 2 * _MAX_JOBS]:
        if len(batch) < _MAX_JOBS and _fits([*batch, job]):
            batch.append(job)
    return batch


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


def advance(job: Job, token: int, logprob: float) -> bool:
    try:
        check_running()
        return job.advance(token, logprob)
    except Exception as error:
        job.fail(error)
        return True


def _token_names(tokens: list[int]) -> list[str]:
    return [str(token) for token in tokens]
