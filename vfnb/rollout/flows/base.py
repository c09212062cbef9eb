"""`vf.Flow`, which turns one task into one episode, and the running of its `finalize`."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from vfnb.models.model import Model
from vfnb.records.config import RetryConfig, as_config, overlaid
from vfnb.records.episode import Episode, fault_owner, settle_episode
from vfnb.records.errors import ConfigError, EnvError, capture_error, owned_by
from vfnb.records.state import StateNotSaved
from vfnb.records.task_data import own_copy
from vfnb.records.trace import OwnScores, Reward, SignalRun, Trace, as_score, running_signal
from vfnb.rollout.config import AgentConfig, Role
from vfnb.rollout.stalls import endpoint_stall
from vfnb.scoring.scorer import forget_judge_calls
from vfnb.scoring.signal import Signal
from vfnb.support.concurrency import call_user, is_async, is_being_cancelled
from vfnb.support.fingerprint import Depth, as_version, use_of, walk
from vfnb.support.jsonable import jsonable
from vfnb.support.text import did_you_mean
from vfnb.tasks.selection import AnyTask

if TYPE_CHECKING:
    from vfnb.rollout.agent import Agent, Agents

RoleSettings = AgentConfig | Mapping[str, Any]

_MEANT = {"finalise": "finalize", "set_up": "setup", "teardown": "stop"}

_JUDGE_CALLS = "judge_calls"
_OWED = "finalize"
"""The missing reward that keeps a trace unscored until `finalize` has run."""


class Flow:
    """Who takes part in an episode, and in what order. Subclass it, name the roles, and write `run`.

    One Flow serves all episodes at once, so what belongs to one goes in local variables or `trace.state`.

    >>> class Duel(vf.Flow):
    ...     left, right = vf.Role(), vf.Role(sampling={"temperature": 1.2})
    ...     async def run(self, task, agents):
    ...         await asyncio.gather(agents.left.run(task), agents.right.run(task))
    ...     def finalize(self, task, episode):
    ...         shortest = min(len(trace.last_reply) for trace in episode.traces)
    ...         for trace in episode.traces:
    ...             trace.record_reward("shortest", len(trace.last_reply) == shortest, weight=0.1)
    >>> vf.Env(rows, rewards=[correct], flow=Duel(right={"model": other_model}))

    Args:
        **settings: By role, what to change in it. Any other attribute of the class can be set too.
    """

    headline: str | None = None
    """The role whose reward is the episode's. None means the mean over the trainable traces."""
    max_concurrent_agents: int | None = None
    """How many agents of one episode may be at work at once."""
    scores_a_reply = False
    """Set it where one reply to the task, on its own, earns the Env's rewards. The checks then play one attempt."""
    episode_timeout: float | None = None
    """Seconds for `setup` and `run`, after which the episode is failed."""
    finalize_timeout: float | None = None
    """Seconds for `finalize`, after which the episode is unscored."""
    _retries: RetryConfig | None = None
    """For a run that sets none."""
    _agent_type: "type[Agent] | None" = None

    def __init__(self, **settings: Any) -> None:
        known = [name for name in dir(type(self)) if name[0] != "_" and not inspect.isroutine(getattr(Flow, name, 0))]
        for name, value in settings.items():
            if name not in known:
                hint = did_you_mean(name, known) or f" Its roles are: {', '.join(self.roles) or 'none'}."
                raise ConfigError(f"{type(self).__name__} has no role or setting {name!r}.{hint}")
            old = getattr(self, name)
            is_role = isinstance(old, AgentConfig)
            setattr(self, name, overlaid(as_role(old, name), as_role(value, name)) if is_role else value)

    @staticmethod
    def from_function(
        fn: Callable[..., Awaitable[Any]], *, headline: str | None = None, **roles: RoleSettings
    ) -> "Flow":
        """A flow from `async def fn(task, agents)`. With no roles given, any name after `agents.` is the run's model.

        >>> vf.Flow.from_function(interview, candidate={}, interviewer={"model": big, "trainable": False})
        """
        return FunctionFlow(fn, headline, roles)

    async def run(self, task: Any, agents: "Agents") -> Any:
        """Play one episode. Every trace that an agent starts joins it."""
        raise NotImplementedError

    def setup(self, agents: "Agents") -> Any:
        """Runs before `run`, in each episode. It may set `agents.<role>.trainable`."""

    def finalize(self, task: Any, episode: Episode) -> Any:
        """Runs once every trace is scored, to add rewards that compare them. A replay runs it again."""

    def start(self) -> Any:
        """Runs once, before a run or replay. Like `setup`, `finalize` and `stop`, it may be sync or async."""

    def stop(self) -> Any:
        """Runs once, after a run or replay, however that ends."""

    def complete(self, episode: Episode) -> bool:
        """Whether a resume keeps this saved episode. If not, it is played again.

        By default that is one that the outside made fail. Any other failure may be the policy's doing.
        """
        return episode.status != "failed" or fault_owner(episode) == "unknown"

    @property
    def roles(self) -> dict[str, Role]:
        """Each role by name."""
        holders = [*map(vars, reversed(type(self).__mro__)), vars(self)]
        members = {name: value for holder in holders for name, value in holder.items()}
        return {name: as_role(value, name) for name, value in members.items() if isinstance(value, AgentConfig)}

    @property
    def _judges_attempts(self) -> bool:
        """Whether `finalize` may add rewards."""
        return has_hook(self, "finalize")

    def _version(self, hook: str, depth: Depth, ignored: tuple[type, ...] = ()) -> str | None:
        if not has_hook(self, hook):
            return None
        # What `start` assigns, such as a client or a port, differs from run to run, so its code stands in for that.
        uses = (use_of(inspect.unwrap(getattr(type(self), name)).__code__) for name in ("start", "stop"))
        assigned = {target.removeprefix("self.") for use in uses for target in use.assigned if "." in target}
        owner = copy.copy(self)
        for name in assigned:
            vars(owner).pop(name, None)
        own = walk(hook_code(self, hook), depth, owner=owner, ignored=ignored)
        start = walk(type(self).start, depth, owner=owner, ignored=ignored).digest if assigned & own.words else ""
        return own.digest + start

    def _check(self) -> None:
        if not has_hook(self, "run") or not is_async(hook_code(self, "run")):
            raise ConfigError(f"The flow {flow_name(self)} needs `async def run(self, task, agents)`.")
        for hook, names in {"run": ("task", "agents"), "setup": ("agents",), "finalize": ("task", "episode")}.items():
            check_takes(getattr(self, hook), f"{flow_name(self)}.{hook}", *names)
        # These would be ignored, and the run scored without them.
        for name, member in inspect.getmembers_static(self):
            where = f"{flow_name(self)}.{name}"
            if isinstance(member, Signal):
                raise ConfigError(f"{where}: a {member.kind} goes on a Task, or in vf.Env({member.kind}s=[...]).")
            if isinstance(member, tuple) and len(member) == 1 and isinstance(member[0], AgentConfig):
                raise ConfigError(f"{where} is a tuple. Remove the comma after the role.")
            if (meant := _MEANT.get(name)) and not has_hook(self, meant):
                raise ConfigError(f"{where} would never be called. Did you mean {meant!r}?")
        if self.headline is not None and self.roles and self.headline not in self.roles:
            raise ConfigError(f"headline must be one of the roles ({', '.join(self.roles)}), not {self.headline!r}.")
        for name in ("episode_timeout", "finalize_timeout"):
            if not isinstance(seconds := getattr(self, name) or 0, int | float) or seconds < 0:
                raise ConfigError(f"{name} must be seconds or None, not {seconds!r}.")
        limit = self.max_concurrent_agents
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ConfigError(f"max_concurrent_agents must be None or a whole number above 0, not {limit!r}.")

    def _check_keys(self) -> None:
        """Raise ConfigError if a model that `finalize` asks has no key."""

    def __repr__(self) -> str:
        return f"<Flow {flow_name(self)}{': ' if self.roles else ''}{', '.join(self.roles)}>"


def hook_code(flow: Flow, hook: str) -> Any:
    return flow._function if isinstance(flow, FunctionFlow) else getattr(type(flow), hook)


def has_hook(flow: Flow, hook: str) -> bool:
    return getattr(type(flow), hook) is not getattr(Flow, hook)


def judge_was_down(episode: Episode) -> bool:
    """Whether an outage kept an agentic judge from its verdict."""
    notes = (trace.info.get("judge") for trace in episode.traces)
    return any(isinstance(note, dict) and note.get("owner") == "outside" for note in notes)


def flow_name(flow: Flow) -> str:
    if isinstance(flow, FunctionFlow):
        return str(getattr(getattr(flow._function, "func", flow._function), "__name__", "flow"))
    return type(flow).__name__


class FunctionFlow(Flow):
    """A flow made from an `async def flow(task, agents)`."""

    def __init__(
        self, function: Callable[..., Awaitable[Any]], headline: str | None, roles: Mapping[str, RoleSettings]
    ) -> None:
        if not callable(function) or not is_async(function):
            raise ConfigError(f"A flow is a vf.Flow or an `async def flow(task, agents)`, not {function!r}.")
        self._function, self.headline = function, headline
        self._roles = {name: as_role(role, name) for name, role in roles.items()}
        check_takes(function, f"The flow {flow_name(self)}", "task", "agents")

    async def run(self, task: AnyTask, agents: "Agents") -> Any:
        return await self._function(task, agents)

    @property
    def roles(self) -> dict[str, Role]:
        return self._roles


class SingleAgent(Flow):
    """One attempt by one agent: the flow of an Env that names none."""

    agent = Role()
    scores_a_reply = True

    async def run(self, task: AnyTask, agents: "Agents") -> Any:
        await agents.agent.run(task)


def as_flow(given: Any) -> Flow:
    if isinstance(given, type) and issubclass(given, Flow):
        given = given()
    flow = SingleAgent() if given is None else given if isinstance(given, Flow) else Flow.from_function(given)
    flow._check()
    return flow


def as_role(given: Any, name: str) -> Role:
    if isinstance(given, AgentConfig) and not isinstance(given, Role):
        return overlaid(Role(), given)
    return as_config(Role, {"model": given} if isinstance(given, Model) else given, f"role {name}")


def check_takes(function: Callable[..., Any], label: str, *names: str) -> None:
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise ConfigError(f"{label} must take ({', '.join(names)}).") from None


class FlowFinalizer:
    """Runs a flow's `finalize` on an episode, and takes its effects off again for a new scoring."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.version = as_version(flow._version("finalize", Depth.EVERYTHING) or "") or None
        """None if the flow has no `finalize`."""

    async def run(self, task: AnyTask, episode: Episode) -> None:
        """It waits until every trace has its own scores, since it would otherwise compare missing ones."""
        if self.version is None or episode.status == "failed":
            return
        # It works on copies, so that a failure or an abandoned thread leaves no half of its scores behind.
        copies = [_scratch_copy(trace) for trace in episode.traces]
        self.withhold(episode)
        if not all(trace.ok for trace in copies):
            return
        try:
            work = self._call(task, episode.model_copy(update={"traces": list(copies), "ok": True}))
            await within(self._flow.finalize_timeout or None, work, episode)
            outcomes = [_checked_scores(trace) for trace in copies]
        except (Exception, SystemExit, StateNotSaved, asyncio.CancelledError) as error:
            is_stopped = isinstance(error, asyncio.CancelledError) and is_being_cancelled()
            cause = owned_by("outside", EnvError("the run stopped before it finished")) if is_stopped else error
            if isinstance(error, StateNotSaved):
                cause = EnvError(f"it reads state.{error}, which was not saved with the episode")
            episode.errors.append(
                capture_error(cause, EnvError, where=f"{flow_name(self._flow)}.finalize", stage="finalize")
            )
            if is_stopped:
                raise
            return
        finally:
            for trace, scratch in zip(episode.traces, copies, strict=True):
                trace.info |= {key: value for key, value in scratch.info.items() if key == _JUDGE_CALLS}
        for trace, scratch, scores in zip(episode.traces, copies, outcomes, strict=True):
            _give(trace, scores)
            _take_info(trace, scratch.info)
        episode.finalized = self.version
        settle_episode(episode)

    def withhold(self, episode: Episode) -> None:
        """Leave the episode unscored until `run`."""
        if self.version is not None and episode.status != "failed":
            for trace in episode.traces:
                trace.own_scores = _scores(trace)
                trace.rewards, trace.ok = trace.rewards | {_OWED: None}, False
        settle_episode(episode)

    def undo(self, episode: Episode) -> None:
        for trace in episode.traces:
            if trace.own_scores:
                _give(trace, trace.own_scores)
                before = trace.own_scores.info or {}
                trace.info = {
                    key: value for key, value in (trace.info | before).items() if before.get(key, 0) is not None
                }
                forget_judge_calls(trace, _OWED)
                trace.own_scores = None
        # Most episodes have none of these, and assigning to a pydantic model is slow.
        if episode.errors or episode.finalized or episode.is_timeout:
            episode.errors = [error for error in episode.errors if error.retried or error.stage != "finalize"]
            episode.finalized = None
            episode.is_timeout &= episode.status == "failed"

    async def _call(self, task: AnyTask, episode: Episode) -> None:
        token = running_signal.set(SignalRun(_OWED))
        try:
            result = await call_user(self._flow.finalize, is_async(self._flow.finalize), task, episode)
        finally:
            running_signal.reset(token)
        if result is not None:
            raise EnvError("what it returns is not used; give each score with trace.record_reward(name, value)")


async def within(seconds: float | None, work: Awaitable[None], episode: Episode) -> None:
    try:
        async with asyncio.timeout(seconds) as deadline:
            await work
    except TimeoutError:
        if not deadline.expired():
            raise
        episode.is_timeout = True
        unfinished = (trace for trace in episode.traces if not trace.timing.scoring.start)
        is_stalled = any(trace.calls and endpoint_stall(trace, seconds or 0) for trace in unfinished)
        raise owned_by("outside" if is_stalled else "unknown", EnvError(f"timed out after {seconds:g} s")) from None


def _scores(trace: Trace) -> OwnScores:
    return OwnScores(rewards=trace.rewards, metrics=trace.metrics, dropped=trace.dropped, ok=trace.ok)


def _give(trace: Trace, scores: OwnScores) -> None:
    trace.rewards, trace.metrics, trace.dropped, trace.ok = scores.rewards, scores.metrics, scores.dropped, scores.ok


def _scratch_copy(trace: Trace) -> Trace:
    rewards = {name: reward and reward.model_copy() for name, reward in trace.rewards.items()}
    return trace.model_copy(update={"rewards": rewards, "metrics": dict(trace.metrics), "info": own_copy(trace.info)})


def _take_info(trace: Trace, info: dict[str, Any]) -> None:
    keys = (trace.info | info).keys() - {_JUDGE_CALLS}
    old = {key: jsonable(trace.info.get(key)) for key in keys}
    if trace.own_scores:
        trace.own_scores.info = {key: old[key] for key in keys if old[key] != jsonable(info.get(key))} or None
    trace.info = info


def _checked_scores(trace: Trace) -> OwnScores:
    for name, reward in trace.rewards.items():
        if reward is not None and not isinstance(reward, Reward):
            raise EnvError(f"trace.rewards[{name!r}] was set by hand; use trace.record_reward({name!r}, value)")
        if reward:
            reward.score, reward.weight = as_score(reward.score), as_score(reward.weight)
    return _scores(trace)
