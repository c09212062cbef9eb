"""A line of verifiers' results, in any of its shapes, as an Episode that has yet to be given its slot."""

from vfnb.records.episode import EnvRef, Episode, RunRef, settle_episode
from vfnb.records.errors import Error
from vfnb.records.task_data import TraceTask
from vfnb.records.trace import OwnScores, Trace
from vfnb.store.foreign.legacy import as_bare_trace
from vfnb.store.foreign.privacy import redacted_error
from vfnb.store.foreign.tasks import read_task, task_of_trace
from vfnb.store.foreign.traces import is_ok, read_trace
from vfnb.store.reader import Row

UNKNOWN_TASK_IDX = -1
"""Releases that kept the task only on its traces have none for an episode in which no agent ran."""

_UNKNOWN_TASK: Row = {"type": "Task", "data": {"idx": UNKNOWN_TASK_IDX, "name": "not saved"}}


def read_episode(row: Row, spare_id: str, env_id: str, model: str | None) -> Episode:
    """The last three stand in for what older rows lack."""
    if "traces" not in row:
        bare = {"id": spare_id} | (row if "nodes" in row else as_bare_trace(row, model))
        row = {"id": bare["id"], "ok": is_ok(bare), "traces": [bare]}
    saved: list[Row] = row["traces"]
    if not (type(saved) is list and (saved or "task" in row or "id" in row)):
        raise ValueError("not an episode")
    saved_task = row.get("task") or _main_trace(saved).get("task", _UNKNOWN_TASK)
    task = read_task(saved_task)
    traces = [
        read_trace({"id": f"{spare_id}-{position}"} | trace, _task_of(trace, saved_task, task))
        for position, trace in enumerate(saved)
    ]
    run, env = row.get("run") or _main_trace(saved).get("run"), row.get("env")
    episode = Episode(
        id=row.get("id") or spare_id,
        env=EnvRef(id=(env.get("id") if isinstance(env, dict) else env) or env_id),
        run=RunRef(id=run["id"], name=run.get("name")) if run else None,
        task=task,
        is_timeout=row.get("is_timeout", False),
        errors=[Error.model_validate(redacted_error(error)) for error in row.get("errors") or ()],
        traces=sorted(traces, key=lambda trace: trace.timing.start),
    )
    _settle(episode, was_ok=bool(row.get("ok")), traces_were_ok=all(map(is_ok, saved)))
    return episode


def _main_trace(traces: list[Row]) -> Row:
    return next(filter(_is_trainable, traces), traces[0] if traces else {})


def _is_trainable(trace: Row) -> bool:
    return bool((trace.get("agent") or {}).get("trainable", True))


def _task_of(trace: Row, saved_task: Row, task: TraceTask) -> TraceTask:
    return task if trace["task"] == saved_task else task_of_trace(trace["task"], task, trainable=_is_trainable(trace))


def _settle(episode: Episode, *, was_ok: bool, traces_were_ok: bool) -> None:
    """Only the last error can be this attempt's. It is the flow's, unless a failed trace explains the outcome."""
    for error in episode.errors:
        error.retried = True
    if not episode.traces or not was_ok:
        if not episode.errors and traces_were_ok:
            episode.errors.append(Error(type="EnvError", message="verifiers saved no cause for this failure"))
        if episode.errors and (traces_were_ok or episode.errors[-1].type in ("EnvError", "TimeoutError")):
            last = episode.errors[-1]
            last.retried, last.stage = None, "finalize" if _in_finalize(last) else "flow"
            for trace in episode.traces if last.stage == "finalize" else ():
                _withhold(trace)
    settle_episode(episode)


def _in_finalize(error: Error) -> bool:
    return error.message.partition("(")[0].endswith(".finalize")


def _withhold(trace: Trace) -> None:
    """As a failed `finalize` of ours leaves it: unscored, with its own scores kept for another try."""
    trace.own_scores = OwnScores(rewards=trace.rewards, metrics=trace.metrics, dropped=trace.dropped, ok=trace.ok)
    trace.rewards, trace.ok = trace.rewards | {"finalize": None}, False
