"""Goes on from the middle of a saved episode."""

import threading
from collections.abc import Mapping
from typing import Any

from vfnb.engine.replay import match_tasks
from vfnb.engine.unsaved import UnsavedRun
from vfnb.models.model import Model, checked_model
from vfnb.records.episode import Episode, slot_of
from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage, Message, parse_messages
from vfnb.records.task_data import to_json
from vfnb.records.trace import Trace
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.fork import Fork
from vfnb.support.concurrency import in_thread, interruptible
from vfnb.support.text import count
from vfnb.tasks.taskset import Taskset, whole_number


async def fork_episode(
    env_spec: EnvSpec,
    taskset: Taskset,
    source: Any,
    model: Model,
    sampling: Mapping[str, Any] | None,
    turn: int | None,
    edits: Mapping[int, Any] | None,
    trace: int | str | None,
) -> Episode:
    if isinstance(source, Trace) and source.task.origin is None:
        source = Episode(task=source.task, traces=[source])
    if not isinstance(source, Episode):
        raise ConfigError(f"fork takes an episode, such as run[0], not a {type(source).__name__}.")
    fork = _plan(source, _choose(source, trace), turn, edits or {})
    saved = {slot_of(source).hash: to_json(source.task.data)}
    tasks, _ = await in_thread(lambda: match_tasks(saved, taskset, threading.Event(), use_edited=False))
    task = tasks[slot_of(source).hash]
    async with UnsavedRun.open(env_spec, taskset, checked_model(model), sampling, task) as unsaved:
        episode, work = unsaved.begin(task, fork)
        with interruptible():
            await work
        if fork.drift:
            unsaved.warn(
                f"{count(len(fork.drift), 'message')} before the fork came out differently this time. The model was "
                "shown the saved text, but the state is that of this time."
            )
    episode.rollout = source.rollout
    if fork.target < len(episode.traces):
        origin = {"trace": source.traces[fork.target].id, "messages_kept": fork.end, "edited": sorted(fork.edits)}
        episode.traces[fork.target].info["forked_from"] = origin
    return episode


def _choose(episode: Episode, wanted: int | str | None) -> int:
    if wanted is None:
        matches = [i for i, trace in enumerate(episode.traces) if any(trace is item for item in episode.counted_traces)]
    else:
        matches = [i for i, trace in enumerate(episode.traces) if wanted in (i, trace.agent.name)]
    if len(matches) != 1:
        listed = ", ".join(f"{position} ({trace.agent.name})" for position, trace in enumerate(episode.traces))
        raise ConfigError(
            f"Say which one trace to fork, by position or role, with trace=. There are: {listed or 'none'}."
        )
    return matches[0]


def _plan(episode: Episode, target: int, turn: int | None, edits: Mapping[int, Any]) -> Fork:
    nodes = episode.traces[target].nodes
    replies = [index for index, node in enumerate(nodes) if node.sampled]
    if not isinstance(edits, Mapping) or any(type(index) is not int or not 0 <= index < len(nodes) for index in edits):
        raise ConfigError(f'edit maps a message\'s number, 0 to {len(nodes) - 1}, to its new text, as in {{0: "Hi"}}.')
    if copies := [index for index in edits if nodes[index].copy_of is not None]:
        raise ConfigError(f"Message {copies[0]} only repeats message {nodes[copies[0]].copy_of}. Edit that one.")
    if turn is None and not edits:
        raise ConfigError("Say where to fork: turn= is how many replies to keep, and edit= changes messages.")
    if turn is None:
        end = max(edits) + 1
    elif whole_number(turn, "turn", least=0) > len(replies):
        raise ConfigError(f"turn={turn} is past the end: the trace has {count(len(replies), 'turn')}.")
    else:
        end = replies[turn] if turn < len(replies) else len(nodes)
    if edits and max(edits) >= end:
        raise ConfigError(f"Message {max(edits)} comes after turn {turn}, so it is not kept. Leave turn= out.")
    changed = {index: _edited(nodes[index].message, new, index) for index, new in edits.items()}
    return Fork(episode.traces, target, end, changed)


def _edited(old: Message, new: Any, index: int) -> Message:
    if isinstance(new, str):
        return AssistantMessage(content=new) if old.role == "assistant" else old.model_copy(update={"content": new})
    [message] = parse_messages([new])
    if message.role != old.role:
        raise ConfigError(f"Message {index} is the {old.role}'s, and cannot be replaced by the {message.role}'s.")
    return message
