"""Plays an episode: its flow, its retries and its `finalize`."""

import asyncio

from vfnb.records.config import RetryConfig
from vfnb.records.episode import Episode, settle_episode
from vfnb.records.errors import EnvError, capture_error
from vfnb.records.state import save_state
from vfnb.records.trace import scores_read
from vfnb.rollout.agent import Agents, EpisodeContext, SetupFailed
from vfnb.rollout.context import RunContext
from vfnb.rollout.flows.base import SingleAgent, flow_name, has_hook, within
from vfnb.rollout.fork import Fork
from vfnb.rollout.grading import Retries, abandon, copy_for_flow
from vfnb.support.concurrency import call_user, is_async, is_being_cancelled
from vfnb.tasks.selection import AnyTask


async def play(
    context: RunContext, task: AnyTask, episode: Episode, config: RetryConfig, fork: Fork | None = None
) -> None:
    """An episode that fails starts afresh as often as `config` allows, keeping its errors."""
    episode.headline = context.flow.headline
    retries = Retries(config if config.model_fields_set else context.flow._retries or config)
    while True:
        await _run_flow(EpisodeContext(context, task, episode, fork))
        if episode.ok or episode.status != "failed" or context.fatal:
            break
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        if not await retries.allow_another(errors):
            break
        episode.errors = errors
        abandon(episode)
    if type(context.flow) is not SingleAgent:
        for trace in episode.traces:
            trace.final_state = state if (state := save_state(trace.state)) != trace.saved_state else None
    if context.finalizer.version:
        await context.finalizer.run(copy_for_flow(task), episode)


async def _run_flow(episode_context: EpisodeContext) -> None:
    flow, episode = episode_context.context.flow, episode_context.episode
    # Any other flow may start another agent after scoring, so its episode is not whole until it returns.
    episode.flow_is_running = type(flow) is not SingleAgent
    try:
        try:
            work = _set_up_and_run(episode_context)
            await (within(flow.episode_timeout, work, episode) if flow.episode_timeout else work)
        except BaseException as failure:
            await episode_context.end(type(failure))
            raise
        await episode_context.end(None)
        _check_outcome(episode)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        if not isinstance(error, SetupFailed):
            episode.errors.append(capture_error(error, EnvError, where=flow_name(flow), stage="flow"))
            if not episode.num_turns:
                episode.errors[-1].owner = "outside"
    finally:
        if episode.flow_is_running:
            episode_context.stop_watching()
        settle_episode(episode)
    episode.flow_is_running = False


async def _set_up_and_run(episode_context: EpisodeContext) -> None:
    flow, agents = episode_context.context.flow, Agents(episode_context)
    if has_hook(flow, "setup"):
        await call_user(flow.setup, is_async(flow.setup), agents)
    reading = scores_read.set(episode_context.flow_touched)
    try:
        result = await flow.run(episode_context.flow_task, agents)
    finally:
        scores_read.reset(reading)
    if isinstance(result, int | float):
        raise EnvError("what it returns is not used; give a score with trace.record_reward(name, value)")


def _check_outcome(episode: Episode) -> None:
    if not episode.traces:
        raise EnvError("it ran no agent; is an `await` missing?")
    if all(not trace.nodes and trace.stop_condition == "user_closed" for trace in episode.traces):
        raise EnvError("no agent took a turn; is an `await` missing?")
    if episode.headline is not None and episode.headline not in episode.by_agent:
        raise EnvError(f"its headline role, {episode.headline!r}, never ran")
    for trace in episode.traces:
        if not trace.ok and trace.status == "failed" and not trace.errors:
            raise EnvError(
                f"it cancelled an attempt of {trace.agent.name!r}, or ended without waiting for it. To give one up on "
                "purpose, use the role's timeout or a stop"
            )
