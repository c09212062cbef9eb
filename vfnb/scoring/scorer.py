"""Runs a task's rewards and metrics on a trace, and knows which saved scores are out of date."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from vfnb.models.journal import SlotJournal, in_sync_signals, slot_journal
from vfnb.records.calls import Spent
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, Error, RolloutError, TaskError, capture_error, describe, owned_by
from vfnb.records.replies import SavedReply
from vfnb.records.state import StateNotSaved, save_state
from vfnb.records.task_data import TaskData, TraceTask
from vfnb.records.trace import (
    INHERITED,
    EarlierScores,
    Forfeit,
    Reward,
    Score,
    SignalRun,
    Trace,
    WatchedScores,
    as_score,
    policy_fault,
    reason_of,
    running_signal,
    scores_read,
    unwatched,
)
from vfnb.scoring.signal import SKIP, Arguments, Signal, by_priority
from vfnb.support.concurrency import in_thread, is_async, is_being_cancelled
from vfnb.support.fingerprint import Code, as_version
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import without_keys
from vfnb.support.processes import ProcessPool, WorkerFailure, outcome_of, pack

Prepare = Callable[[], Awaitable[tuple["Scorer", object]]]
"""Readies a sandbox, within the time for scoring, and gives the scorer and task to go on with."""

_NOTHING = contextlib.nullcontext()
_UNKNOWN = "reward/reward"


class SignalTimeout(TaskError):
    """A signal outran its own timeout."""


class _Offline(TaskError):
    """The signal needs something that only a live episode has."""


class BoundSignal:
    """A reward or metric that is ready to call, with its version. `owner` is a task, if it is one's method."""

    def __init__(self, signal: Signal, owner: object | None) -> None:
        self.signal = signal
        self.key = f"{signal.kind}/{signal.name}"
        self.label = f"{signal.kind} {signal.name}"
        self._on_loop = is_async(signal.function)
        self.owner = owner if signal.takes_self else None
        self.arguments = Arguments(signal.function, f"The {self.label}", skip=self.owner is not None)
        self.reaches_state = self.arguments.takes_all or not {"state", "trace"}.isdisjoint(self.arguments.names)
        self.code = Code(signal.function, self.owner)
        digest = self.code.digest()
        self.has_changed_itself = digest != as_version(digest)
        # Saved runs hold versions of this form.
        self.version: str = _short_digest((as_version(digest), []))
        if signal.process and self.arguments.uses_sandbox:
            raise ConfigError(f"The {self.label} uses a sandbox, which cannot be sent to a process. Drop process=True.")
        if signal.process:
            try:
                pack((signal.function, self.owner))
            except Exception as error:
                raise ConfigError(
                    f"The {self.label} has process=True, but something that it uses cannot be sent to a process "
                    f"({describe(error)}). Create that object inside the function, or drop process=True."
                ) from None
        # A grader's package or a judge's key must not turn out to be missing after the policy has been paid.
        inner = getattr(signal.function, "func", signal.function)
        check = getattr(inner, "__vfnb_check__", None)
        self.is_built_in = check is not None
        self.is_ours = str(getattr(inner, "__module__", "")).startswith("vfnb.scoring.")
        if check:
            check()

    async def call(self, task: object, trace: Trace, pool: ProcessPool, run: SignalRun) -> Any:
        """Its result. The time that it takes is added to `run.seconds`."""
        signal = self.signal
        positional = () if self.owner is None else (task,)
        if signal.process and trace.deployment:
            trace = trace.model_copy(update={"deployment": None})
        call = functools.partial(signal.function, *positional, **self.arguments.build(trace))
        try:
            if signal.process:
                return await _timed(run, _call_in_process(pool, call, signal.timeout))
            async with _NOTHING if signal.timeout is None else (deadline := asyncio.timeout(signal.timeout)):
                result = call() if self._on_loop else await in_thread(functools.partial(_call_timed, run, call))
                # A lambda or a sync decorator around a coroutine function also gives an awaitable.
                return await _timed(run, result) if hasattr(result, "__await__") else result
        except TimeoutError:
            if signal.timeout and (signal.process or deadline.expired()):
                raise SignalTimeout(f"timed out after {signal.timeout:g} s") from None
            raise
        except StateNotSaved as error:
            raise _Offline(f"it reads state.{error}, which was not saved with the episode") from None
        except WorkerFailure as error:
            if error.kind == StateNotSaved.__name__:
                raise _Offline("it reads state that was not saved with the episode") from None
            raise


def _call_timed(run: SignalRun, call: Callable[[], Any]) -> Any:
    """A sync signal is timed in its thread, since a busy loop is slow to take its result."""
    began, in_sync_signals[id(run)] = time.perf_counter(), slot_journal.get()
    try:
        return call()
    finally:
        del in_sync_signals[id(run)]
        run.seconds = (run.seconds or 0.0) + time.perf_counter() - began


async def _timed(run: SignalRun, work: Awaitable[Any]) -> Any:
    began = time.perf_counter()
    result = await work
    run.seconds = (run.seconds or 0.0) + time.perf_counter() - began
    return result


async def _call_in_process(pool: ProcessPool, call: Callable[[], Any], timeout: float | None) -> Any:
    """A judge that it asks there gets the journal's saved replies, and adds to them."""
    journal = slot_journal.get()
    packed = pack(functools.partial(_with_journal, call, journal.saved if journal else ()))
    (succeeded, result), spent, replies = await pool.call(packed, timeout)
    if journal:
        journal.add_all(spent, replies)
    if not succeeded:
        raise WorkerFailure(*result)
    return result


def _with_journal(call: Callable[[], Any], saved: Sequence[SavedReply]) -> tuple[object, Spent, list[SavedReply]]:
    journal = SlotJournal(Episode(task=TraceTask(type="", data=TaskData())), saved)
    with journal:
        return outcome_of(call), journal.spent, journal.replies()


def _short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


class Scorer:
    """Scores traces with the signals for tasks of one class and config. `owner` is one such task."""

    def __init__(self, methods: Sequence[Signal], functions: Sequence[Signal], owner: object) -> None:
        listed = by_priority(methods, functions, owner)
        self.metrics = [BoundSignal(*item) for item in listed if item[0].kind == "metric"]
        self.rewards = [BoundSignal(*item) for item in listed if item[0].kind == "reward"]
        self.signals: dict[str, BoundSignal] = {}
        for bound in (*self.metrics, *self.rewards):
            if self.signals.setdefault(bound.key, bound) is not bound:
                kind, name = bound.signal.kind, bound.signal.name
                raise ConfigError(f'Two {kind}s are called {name!r}. Name one with vf.{kind}(fn, name="other").')
        self.needing_an_episode = [
            key for key, bound in self.signals.items() if bound.reaches_state or bound.arguments.uses_sandbox
        ]
        """Keys of the signals that may need what a saved episode lacks."""
        self._turn: Any = next(filter(None, (bound.arguments.turn for bound in self.signals.values())), None)

    @property
    def metrics_version(self) -> str:
        return _short_digest([metric.version for metric in self.metrics])

    def check(self, data: TaskData) -> None:
        """Raise ConfigError if a signal asks for something that this task does not supply."""
        for bound in self.signals.values():
            bound.arguments.check(data)

    def is_sandbox_due(self, trace: Trace) -> bool:
        return not trace.signals or any(
            bound.arguments.uses_sandbox and key not in trace.signals for key, bound in self.signals.items()
        )

    async def score(
        self, task: object, trace: Trace, pool: ProcessPool, timeout: float | None, prepare: Prepare | None = None
    ) -> list[str]:
        """Run each signal that has left nothing on the trace: metrics first, then rewards, each group at once.

        A failure is recorded, never raised. Returns the keys of those that cannot run on a saved trace.
        """
        trace.timing.scoring.start = time.time()
        offline: list[str] = []
        scorer = self
        deadline = None
        try:
            # The wait for a core comes first, so that it is not timed and no sandbox stands idle through it.
            turn = self._turn() if prepare and self._turn else _NOTHING
            async with turn, (deadline := asyncio.timeout(timeout) if timeout else None) or _NOTHING:
                if prepare:
                    scorer, task = await self._prepared(prepare, task, trace)
                await _run_signals(scorer, task, trace, pool, offline)
        except asyncio.CancelledError:
            _fail_the_rest(scorer, trace, owned_by("outside", TaskError("the run stopped before it finished")))
            raise
        except Exception as error:
            is_late = deadline is not None and deadline.expired()
            trace.is_timeout |= is_late
            _fail_the_rest(scorer, trace, SignalTimeout(f"scoring timed out after {timeout:g} s") if is_late else error)
        finally:
            if trace.errors and not scorer.rewards and (fault := policy_fault(trace)):
                # The reward was to come from a grader or a flow that the policy kept from running.
                trace.rewards.setdefault("reward", Reward(score=0, reason=fault.message))
            trace.timing.scoring.end = time.time()
            scorer.settle(trace)
        return offline

    async def _prepared(self, prepare: Prepare, task: object, trace: Trace) -> tuple["Scorer", object]:
        try:
            return await prepare()
        except RolloutError as error:
            if error.owner != "policy":
                raise
            trace.errors.append(capture_error(error, TaskError, stage="scoring"))
            return self, task

    def settle(self, trace: Trace) -> None:
        """Set `ok`, and list the scores in the signals' order whichever finished first."""
        trace.ok = trace.dropped is not None or all(trace.rewards.values())
        if len(self.signals) > 1:
            runs = [trace.signals[key] for key in self.signals if key in trace.signals]
            trace.rewards = {name: trace.rewards[name] for run in runs for name in run.rewards} | trace.rewards
            trace.metrics = {name: trace.metrics[name] for run in runs for name in run.metrics} | trace.metrics

    def outdated(self, trace: Trace) -> list[str]:
        """Keys of the signals whose scores on this trace come from another version, or that are new or gone."""
        if "scoring_skipped" in trace.info:
            return []
        keys = dict.fromkeys([*self.signals, *trace.signals])
        return [key for key in keys if not self._is_up_to_date(key, trace.signals.get(key))]

    def _is_up_to_date(self, key: str, run: SignalRun | None) -> bool:
        if run is None or key not in self.signals or run.version != self.signals[key].version:
            return False
        return run.inputs is None or run.inputs == self.metrics_version

    def is_current(self, trace: Trace) -> bool:
        """Whether the trace's scores come from these very signals, with their present weights."""
        return not self.outdated(trace) and not self.reweighted(trace)

    def reweighted(self, trace: Trace) -> list[str]:
        runs = trace.signals
        return [one.key for one in self.rewards if one.key in runs and runs[one.key].weight != one.signal.weight]

    def with_prerequisites(self, trace: Trace, keys: Collection[str]) -> list[str]:
        """The keys, and the metrics that wrote state which they can read, since saved state is from before those."""
        if not self.metrics or not any(self.signals[key].reaches_state for key in keys if key in self.signals):
            return list(keys)
        saved = {metric.key: trace.signals.get(metric.key) for metric in self.metrics if metric.reaches_state}
        return [*keys, *(key for key, run in saved.items() if run and run.wrote_state is not False)]

    def mark_outdated(self, trace: Trace, keys: Collection[str]) -> None:
        """Replace these signals' scores with missing ones, so that no mean can include them.

        The last whole set is kept, so that undoing a mistaken edit costs no call to a judge.
        """
        earlier, failed = trace.earlier_scores or {}, unfinished(trace)
        returning = {key: earlier[key] for key in keys if key in earlier and key in self.signals}
        earlier |= {key: scores_of(trace, key) for key in keys if key in trace.signals and key not in failed}
        trace.earlier_scores = earlier or None
        forget(trace, keys)
        for key in filter(self.signals.__contains__, keys):
            if key in returning and self._is_up_to_date(key, returning[key].run):
                put_back(trace, key, returning[key])
            else:
                changed = TaskError("it has changed; resume the run to score this episode again")
                _fail(self.signals[key], trace, owned_by("outside", changed))
        self.settle(trace)

    def reweight(self, trace: Trace) -> None:
        for key in self.reweighted(trace):
            run, weight = trace.signals[key], self.signals[key].signal.weight
            for reward in filter(None, map(trace.rewards.get, run.rewards)):
                reward.weight = weight if reward.weight == run.weight else reward.weight
            run.weight = weight


def scores_of(trace: Trace, key: str) -> EarlierScores:
    run = trace.signals[key]
    return EarlierScores(
        run=run,
        rewards={name: trace.rewards[name] for name in run.rewards},
        metrics={name: trace.metrics[name] for name in run.metrics},
        dropped=trace.dropped if run.dropped else None,
    )


def put_back(trace: Trace, key: str, scores: EarlierScores) -> None:
    forget(trace, [key])
    trace.signals[key] = scores.run
    trace.rewards |= scores.rewards
    trace.metrics |= scores.metrics
    trace.dropped = trace.dropped if scores.dropped is None else scores.dropped


def unfinished(trace: Trace) -> list[str]:
    """Keys of the signals that failed on this trace."""
    if not trace.errors:
        return []
    return list(dict.fromkeys(error.signal for error in trace.errors if error.signal and not error.retried))


def forget(trace: Trace, keys: Collection[str]) -> None:
    for run in filter(None, [trace.signals.pop(key, None) for key in keys]):
        for name in run.rewards:
            trace.rewards.pop(name, None)
        for name in run.metrics:
            trace.metrics.pop(name, None)
        if run.dropped:
            trace.dropped = None
        forget_judge_calls(trace, run.version)
    if trace.errors:
        trace.errors = [error for error in trace.errors if error.retried or error.signal not in keys]


def forget_judge_calls(trace: Trace, version: str) -> None:
    if judge_calls := trace.info.get("judge_calls"):
        judge_calls[:] = [call for call in judge_calls if call.get("version") != version]


def _due(signals: list[BoundSignal], trace: Trace) -> list[BoundSignal]:
    return [bound for bound in signals if bound.key not in trace.signals]


def _fail_the_rest(scorer: Scorer, trace: Trace, error: Exception) -> None:
    for bound in _due([*scorer.metrics, *scorer.rewards], trace):
        _fail(bound, trace, error)
    if trace.deployment and not scorer.rewards and not any(run.rewards for run in trace.signals.values()):
        # The reward was to come from the sandbox that did not start, and something must show that it is missing.
        trace.signals[_UNKNOWN], trace.rewards["reward"] = SignalRun("", rewards=["reward"]), None
        trace.errors.append(capture_error(error, TaskError, stage="scoring", signal=_UNKNOWN))


async def _run_signals(scorer: Scorer, task: object, trace: Trace, pool: ProcessPool, offline: list[str]) -> None:
    """Run the metrics and then the rewards, and note which rewards depend on the metrics."""

    async def run_all(signals: list[BoundSignal]) -> None:
        if len(signals) == 1:
            await _run(scorer, signals[0], task, trace, pool, offline)
        elif signals:
            await asyncio.gather(*(_run(scorer, bound, task, trace, pool, offline) for bound in signals))

    readers = [bound for bound in scorer.rewards if bound.reaches_state]
    metrics = _due(scorer.metrics, trace)
    writers = [bound for bound in metrics if bound.reaches_state]
    notes_before = _notes(trace) if writers else None
    await run_all(metrics)
    if writers:
        has_written = _notes(trace) != notes_before or save_state(trace.state) != trace.saved_state
        for bound in writers:
            trace.signals[bound.key].wrote_state = has_written
        if has_written:
            # Rewards from before these metrics did not see what they write.
            version = scorer.metrics_version
            stale = {key for key, run in trace.signals.items() if run.inputs != version}
            forget(trace, [bound.key for bound in readers if bound.key in stale])
    if not readers:
        await run_all(_due(scorer.rewards, trace))
        return
    trace.metrics = WatchedScores("metrics", trace.metrics)
    try:
        await run_all(_due(scorer.rewards, trace))
    finally:
        trace.metrics = unwatched(trace.metrics)


def _notes(trace: Trace) -> Any:
    return jsonable({key: value for key, value in trace.info.items() if key != "judge_calls"})


async def _run(
    scorer: Scorer, bound: BoundSignal, task: object, trace: Trace, pool: ProcessPool, offline: list[str]
) -> None:
    run = trace.signals[bound.key] = SignalRun(bound.version, bound.signal.weight)
    read: set[str] = set()
    token, reading = running_signal.set(run), scores_read.set(read)
    try:
        fault = policy_fault(trace) if trace.errors else None
        if fault and (fault.stage != "scoring" or bound.arguments.uses_sandbox):
            _forfeit(bound, trace, Score(0, fault.message))
            return
        if bound.arguments.uses_sandbox and not trace.deployment and (trace.workspace or bound.arguments.needs_sandbox):
            raise _Offline("it needs the agent's sandbox, which a saved episode no longer has")
        _record(bound, trace, await bound.call(task, trace, pool, run))
    except asyncio.CancelledError as error:
        if is_being_cancelled():
            forget(trace, [bound.key])
            raise
        _fail(bound, trace, error)
    except Forfeit as forfeit:
        _forfeit(bound, trace, forfeit.score)
    except (Exception, SystemExit) as error:
        if isinstance(error, _Offline):
            offline.append(bound.key)
        trace.is_timeout |= isinstance(error, SignalTimeout)
        _fail(bound, trace, error)
    finally:
        running_signal.reset(token)
        run.seconds = run.seconds and (round(run.seconds, 3) if run.seconds > 0.0005 else 0.0)
        scores_read.reset(reading)
    could_read = bound.reaches_state and bound.signal.kind == "reward"
    if could_read and ("metrics" in read or any(other.wrote_state for other in trace.signals.values())):
        run.inputs = scorer.metrics_version


def _forfeit(bound: BoundSignal, trace: Trace, score: Score) -> None:
    """A reward that the policy defeated is 0. A penalty stays missing, since 0 would let the policy off it."""
    if bound.signal.kind == "reward" and bound.signal.weight >= 0:
        _record(bound, trace, score)
    else:
        _fail(bound, trace, TaskError(f"it could not run: {score.reason}"))


async def lost_state_read_by(bound: BoundSignal, task: object, trace: Trace) -> str | None:
    """Try a signal on a copy of a saved trace. Returns why it cannot run, if it reads state that was not saved."""
    with contextlib.closing(ProcessPool()) as pool:
        try:
            await bound.call(task, trace, pool, SignalRun(bound.version))
        except (Exception, SystemExit) as error:
            return str(error) if isinstance(error, _Offline) else None
    return None


def _record(bound: BoundSignal, trace: Trace, result: Any) -> None:
    signal, run = bound.signal, trace.signals[bound.key]
    scores: dict[str, Any] = trace.rewards if signal.kind == "reward" else trace.metrics
    if result is None and run.dropped:
        return
    if isinstance(result, Mapping) and not result:
        raise TaskError("returned an empty dict (vf.SKIP means 'does not apply')")
    inherited = trace.signals[INHERITED].metrics if signal.kind == "metric" and INHERITED in trace.signals else ()
    problems = []
    for key, value in result.items() if isinstance(result, Mapping) else [(signal.name, result)]:
        name = str(key)
        if value is SKIP:
            continue
        if name in scores and name not in inherited:
            raise TaskError(f"another {signal.kind} has already recorded {name!r}; give each score its own name")
        try:
            score = as_score(value)
            if signal.kind == "reward":
                scores[name] = Reward(score=score, weight=signal.weight, reason=reason_of(value))
            else:
                scores[name] = score
                run.note_reason(name, value)
        except (TypeError, ValueError, OverflowError) as error:
            scores[name] = None
            reason = "returned None; is a return missing? (vf.SKIP means 'does not apply')" if value is None else error
            problems.append(str(reason) if name == signal.name else f"{name!r}: {reason}")
        (run.rewards if signal.kind == "reward" else run.metrics).append(name)
    if problems:
        trace.errors.append(_error(bound, TaskError("; ".join(problems))))


def _fail(bound: BoundSignal, trace: Trace, error: BaseException) -> None:
    run = trace.signals.setdefault(bound.key, SignalRun(bound.version, bound.signal.weight))
    is_reward = bound.signal.kind == "reward"
    scores: dict[str, Any] = trace.rewards if is_reward else trace.metrics
    # Another signal's score may already hold the name, and must stay that signal's.
    name = bound.key if bound.signal.name in scores else bound.signal.name
    scores[name] = None
    (run.rewards if is_reward else run.metrics).append(name)
    trace.errors.append(_error(bound, error))


def _error(bound: BoundSignal, error: BaseException) -> Error:
    remote = error if isinstance(error, WorkerFailure) else None
    cause = TaskError(str(remote)) if remote else error
    record = capture_error(cause, TaskError, where=bound.label, stage="scoring", signal=bound.key)
    if bound.arguments.uses_sandbox and not isinstance(cause, RolloutError):
        # What it could not reach may be a server that the policy was to start.
        record.owner = "unknown"
    if isinstance(cause, SignalTimeout) and bound.is_built_in and hasattr(bound.signal.function, "model"):
        record.owner = "outside"  # A judge that falls silent is down.
    if remote and remote.traceback:
        record.traceback = without_keys(remote.traceback)
    return record
