"""Scores a saved episode again, for a resume or a replay."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from pydantic import ValidationError

from vfnb.records.config import as_config, generic_argument
from vfnb.records.episode import Episode, settle_episode
from vfnb.records.errors import ConfigError
from vfnb.records.state import SavedState, restore_state, save_state
from vfnb.records.task_data import RowData, TaskData, TraceTask, field_values, to_json, with_episode_fields
from vfnb.records.trace import INHERITED, Trace
from vfnb.rollout.context import RunContext
from vfnb.rollout.flows.base import SingleAgent, hook_code
from vfnb.rollout.grading import copy_for_flow
from vfnb.rollout.rollout import AgentTask
from vfnb.scoring.scorer import unfinished
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, TaskConfig, copy_with

Assigned = list[tuple[Trace, AgentTask | None]]


async def finish_scoring(context: RunContext, agent_task: AgentTask | None, trace: Trace) -> None:
    if agent_task:
        grader = context.agent_context(trace.agent.name).grader
        await grader.regrade(agent_task.task_setup, agent_task.task, trace, unfinished(trace))
    elif owes_scores(trace):
        context.warn(cannot_rebuild(trace))


async def rescore_episode(
    context: RunContext,
    task: AnyTask,
    episode: Episode,
    rescore_trace: Callable[[RunContext, AgentTask | None, Trace], Awaitable[None]] = finish_scoring,
    assigned: Assigned | None = None,
) -> None:
    """Take the flow's `finalize` off a saved episode, score each trace again, and run `finalize` anew.

    `assigned` is its `agent_tasks`, if the caller has them already.
    """
    finalizer = context.finalizer
    finalizer.undo(episode)
    try:
        for trace, agent_task in assigned or agent_tasks(context, task, episode):
            # The flow's `run` is not run again, so the weights that it set are put back.
            weights = _changed_weights(trace) if "weights" in context.flow_touched(episode) else {}
            await rescore_trace(context, agent_task, trace)
            for name, reward in trace.rewards.items():
                if reward and name in weights:
                    reward.weight = weights[name]
    except BaseException:
        finalizer.withhold(episode)
        raise
    settle_episode(episode)
    if finalizer.version:
        _restore_final_states(episode)
        await finalizer.run(copy_for_flow(task), episode)


def owes_scores(trace: Trace) -> bool:
    return not trace.timing.scoring.start or bool(unfinished(trace))


def _changed_weights(trace: Trace) -> dict[str, float]:
    given = {name: run.weight for key, run in trace.signals.items() if key != INHERITED for name in run.rewards}
    rewards = {name: reward for name, reward in trace.rewards.items() if reward and name in given}
    return {name: reward.weight for name, reward in rewards.items() if reward.weight != given[name]}


def agent_tasks(context: RunContext, task: AnyTask, episode: Episode) -> Iterator[tuple[Trace, AgentTask | None]]:
    """`task` is the Env's task for the episode. None stands for one that the flow made and cannot be made again."""
    for trace in episode.traces:
        if "graded_by" in trace.info or trace.task.is_inexact:
            yield trace, None
        elif trace.task.origin == "flow":
            made = _made_by_flow(context, trace.task)
            yield (
                trace,
                None if made is None else AgentTask(made, context.setups.of(made, is_outsider=True), trace.task),
            )
        else:
            own = _derived(task, episode.task.data, trace.task.data) if trace.task.origin else task
            if episode.fields:
                own = copy_with(own, with_episode_fields(own.data, episode.fields), own.hash)
            yield trace, AgentTask(own, context.setups.of(own), trace.task)


def _restore_final_states(episode: Episode) -> None:
    """For `finalize`: each state as the flow left it, with whatever scoring has written to it just now."""
    for trace in episode.traces:
        saved = trace.saved_state or SavedState()
        if INHERITED in trace.signals or not (trace.final_state or trace.saved_state):
            continue
        final, now = trace.final_state or saved, (save_state(trace.state) or SavedState()).values
        rewritten = {name: value for name, value in now.items() if saved.values.get(name) != value}
        trace.state = restore_state(type(trace.state), SavedState(values=final.values | rewritten, lost=final.lost))


def update_roles(context: RunContext, episode: Episode) -> bool:
    """Give it the flow's present `headline` and `trainable`, which shape no transcript. Returns whether any changed."""
    flow = context.flow
    if type(flow) is SingleAgent or any(INHERITED in trace.signals for trace in episode.traces):
        return False
    before = episode.headline, [trace.agent.trainable for trace in episode.traces]
    if flow.headline is None or flow.headline in episode.by_agent:
        episode.headline = flow.headline
    for trace in episode.traces:
        # Where the flow's code sets it, the saved value is that code's doing.
        if trace.agent.name in context.role_names and "trainable" not in context.flow_touched(episode):
            trace.agent = trace.agent.model_copy(update={"trainable": context.setups.role(trace.agent.name).trainable})
    return before != (episode.headline, [trace.agent.trainable for trace in episode.traces])


def survives_saving(task: AnyTask, source: AnyTask | None) -> bool:
    """Whether a replay would make this task's data again exactly. `source` is the Env's task that it is a copy of."""
    values, others = field_values(task.data), field_values(source.data) if source else {}
    own = [
        name for name, value in values.items() if value is not others.get(name) and type(value) not in (str, int, bool)
    ]
    if not own:
        return True
    try:
        saved = RowData.model_validate(to_json(task.data))
        again = _derived(source, source.data, saved).data if source else _data_for(type(task), saved)
        return all(bool(field_values(again).get(name) == values[name]) for name in own)
    except Exception:
        return False


def cannot_rebuild(trace: Trace) -> str:
    if grader := trace.info.get("graded_by"):
        return f"Traces that a {grader} graded in a sandbox were not scored again."
    if trace.task.is_inexact:
        return "Traces whose task the flow gave a value that JSON cannot hold, such as a tuple, were not scored again."
    return (
        f"Traces of the flow's own {trace.task.type} were not scored again: that class is not found beside the flow, "
        "or the saved data does not fit it."
    )


def _derived(task: AnyTask, original: TaskData, changed: TaskData) -> AnyTask:
    """The flow's changes, made to the Env's own task, which holds values that JSON did not keep."""
    before, after = to_json(original), to_json(changed)
    changes = {name: value for name, value in field_values(changed).items() if before.get(name) != after.get(name)}
    derived = task.with_data(**changes)
    # This gives typed fields their types back, where the changes were valid in the first place.
    with contextlib.suppress(ValidationError):
        derived.data = type(task.data).model_validate(field_values(derived.data))
    return derived


def _data_for(kind: type, saved: TaskData) -> TaskData:
    data_type = generic_argument(kind, TaskData)
    return (RowData if data_type is TaskData else data_type).model_validate(to_json(saved))


def _made_by_flow(context: RunContext, record: TraceTask) -> AnyTask | None:
    """Its class is looked for only where the flow's own code would find it, never imported by the saved name."""
    scope = getattr(hook_code(context.flow, "run"), "__globals__", {})
    kind: Any = Task if record.type == Task.__name__ else scope.get(record.type)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        return None
    try:
        return kind(
            _data_for(kind, record.data), as_config(generic_argument(kind, TaskConfig), record.config, "config")
        )
    except (ValidationError, ConfigError, TypeError):
        return None
