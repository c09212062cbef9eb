"""TaskSetup: the signals, hooks, tools and state of a class of task, worked out once for a run."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from vfnb.records.config import generic_argument
from vfnb.records.errors import ConfigError
from vfnb.records.state import State, combine_states
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.rollout.config import HarnessConfig
from vfnb.rollout.controls import Control, Controls
from vfnb.rollout.harnesses.chat import HarnessAdapter
from vfnb.scoring.plugged import SignalSettings, plug
from vfnb.scoring.scorer import BoundSignal, Scorer, unfinished
from vfnb.scoring.signal import Arguments, Signal, by_priority, signals_of
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Code
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, changes_signals
from vfnb.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from vfnb.rollout.context import EnvSpec

_HOOKS = ("setup", "finalize", "stage_verifier", "finalize_services", "validate", "solve")
_SANDBOX_METHODS = ("runtime_env", "deployment_spec", "grading_task")


class Hook:
    """A hook that a task overrides."""

    def __init__(self, task: AnyTask, name: str) -> None:
        method: Callable[..., Any] = getattr(task, name)
        self.name = name
        self.label = f"{type(task).__name__}.{name}"
        self.arguments = Arguments(method, self.label, given=["targets"] * (name == "finalize_services"))
        self.code = Code(getattr(type(task), name), task)
        self._on_loop = is_async(method)

    async def call(self, task: AnyTask, trace: Trace, **given: Any) -> Any:
        return await call_user(getattr(task, self.name), self._on_loop, **self.arguments.build(trace), **given)


def signals_for(task: AnyTask, env_spec: "EnvSpec | None") -> tuple[Sequence[Signal], Sequence[Signal]]:
    with_rewards = not (env_spec and env_spec.replace_rewards)
    methods = [signal for signal in signals_of(type(task)) if with_rewards or signal.kind != "reward"]
    functions = list(env_spec.functions) if env_spec else []
    layers: list[SignalSettings] = [task.config]
    if env_spec:
        layers = [task.config if changes_signals(task.config) else env_spec.taskset_settings, env_spec.settings]
    for settings in filter(changes_signals, layers):
        methods, functions = plug(settings, methods, functions, with_rewards=with_rewards)
    return methods, functions


def adapter_of(config: HarnessConfig) -> HarnessAdapter:
    """The harness that a config names. All but `chat` are imported only when they are used."""
    if config.program is None and config.id == "chat":
        return HarnessAdapter(config)
    if config.program is None and config.id in ("bash", "python"):
        from vfnb.rollout.harnesses.coding import CodingAdapter

        return CodingAdapter(config)
    from vfnb.rollout.harnesses.program import ProgramAdapter

    return ProgramAdapter(config)


class RoleSetup(NamedTuple):
    """What one role works with on a class of task."""

    toolbox: Toolbox
    state_type: type[State]
    adapter: HarnessAdapter
    needs_sandbox: bool
    """Whether anything before scoring does."""


class TaskSetup:
    """The signals, hooks and tools of one class of task. A task that a flow made itself has no `env_spec`."""

    def __init__(self, task: AnyTask, env_spec: "EnvSpec | None", setups: "TaskSetups") -> None:
        kind = type(task)
        self._config = task.config  # Keeps the ids in its key from being used again.
        methods, functions = signals_for(task, env_spec)
        self.scorer = Scorer(methods, functions, task)
        signals = by_priority(methods, functions, task)
        self.controls = Controls([Control(*pair) for pair in signals if pair[0].kind in ("stop", "intercept")])
        self.hooks = {name: Hook(task, name) for name in _HOOKS if getattr(kind, name) is not getattr(Task, name)}
        self.sandbox_methods = {
            f"{kind.__name__}.{name}": Code(getattr(kind, name), task)
            for name in _SANDBOX_METHODS
            if getattr(kind, name) is not getattr(Task, name)
        }
        self.task_type = kind.__name__
        self.system_prompt = env_spec.system_prompt if env_spec else None
        self._tools = [*(env_spec.all_tools if env_spec else ()), *task._tools()]
        self.toolbox = Toolbox(self._tools)
        for source in self.toolbox.sources:
            for signal in signals_of(source) if isinstance(source, type) else ():
                place = f"on a Task, or in vf.Env({signal.kind}s=[...]), where it can ask for `state`"
                raise ConfigError(f"{source.__name__}.{signal.name} would never run: a {signal.kind} goes {place}.")
        in_sandbox = {name for name, hook in self.hooks.items() if hook.arguments.needs_sandbox}
        self.finalizes_in_sandbox = "finalize" in in_sandbox
        self.scores_in_sandbox = (
            "stage_verifier" in in_sandbox
            or any(bound.arguments.needs_sandbox for bound in self.scorer.signals.values())
            or kind.grading_task is not Task.grading_task
        )
        self._plays_in_sandbox = (
            self.finalizes_in_sandbox
            or "setup" in in_sandbox
            or any(control.arguments.needs_sandbox for control in self.controls.all)
            or kind.deployment_spec is not Task.deployment_spec
        )
        self._state_type = generic_argument(kind, State)
        self._setups = setups
        self.for_role = functools.cache(self._role_setup)
        combine_states([self._state_type, *self.toolbox.state_types])  # Raises now for a State that cannot be made.

    def _role_setup(self, name: str) -> RoleSetup:
        role = self._setups.role(name)
        adapter, toolbox = adapter_of(role.harness), self._setups.role_tools.get(name, self.toolbox)
        if toolbox.parts:
            adapter.check_tools()
        if adapter.tools:
            toolbox = Toolbox([*adapter.tools, *(self._tools if role.tools is None else role.tools)])
        needs_sandbox = self._plays_in_sandbox or adapter.needs_runtime or toolbox.needs_runtime
        state_type = combine_states([self._state_type, *toolbox.state_types])
        return RoleSetup(toolbox, state_type, adapter, needs_sandbox)

    def can_finish(self, trace: Trace) -> bool:
        """Whether the scores that a whole transcript lacks can be had without the sandbox that its agent worked in."""
        if not trace.workspace:
            return True
        if not trace.timing.scoring.start:
            return not (self.finalizes_in_sandbox or self.scores_in_sandbox)
        owed = (self.scorer.signals.get(key) for key in unfinished(trace) if key.startswith("reward/"))
        return all(bound and not bound.arguments.uses_sandbox for bound in owed)

    def check(self, data: TaskData) -> None:
        """Raise ConfigError if anything asks for a name that this task does not supply."""
        asking: list[BoundSignal | Hook | Control] = [
            *self.scorer.signals.values(),
            *self.hooks.values(),
            *self.controls.all,
        ]
        for item in asking:
            item.arguments.check(data)


class TaskSetups:
    """A run's TaskSetup for each class and config of task, made when it is first needed."""

    def __init__(self, env_spec: "EnvSpec") -> None:
        self._env_spec = env_spec
        self.role = functools.cache(env_spec.role)
        roles = env_spec.flow.roles.items()
        self.role_tools = {name: Toolbox(role.tools) for name, role in roles if role.tools is not None}
        self._by_settings: dict[tuple[type, object, bool], TaskSetup] = {}
        self._by_identity: dict[tuple[type, int], tuple[TaskSetup, object]] = {}

    def of(self, task: AnyTask, *, is_outsider: bool = False) -> TaskSetup:
        """An outsider is a task that a flow made itself, rather than one of the Env's tasks or a copy of one."""
        identity = type(task), id(task.config)
        if identity in self._by_identity and not is_outsider:
            return self._by_identity[identity][0]
        settings = type(task), _key_of(task.config), is_outsider
        if settings not in self._by_settings:
            self._by_settings[settings] = TaskSetup(task, None if is_outsider else self._env_spec, self)
        if not is_outsider:
            # Holding the config keeps its id from being used again.
            self._by_identity[identity] = self._by_settings[settings], task.config
        return self._by_settings[settings]

    def count_edits(self, edits: Mapping[str, int]) -> None:
        """Scores made while a signal was being edited carry a version that they may not have come from."""
        for task_setup in self.all():
            for key in edits.keys() & task_setup.scorer.signals.keys():
                bound = task_setup.scorer.signals[key]
                bound.version = f"{bound.version.partition('+')[0]}+{edits[key]}"

    def all(self) -> list[TaskSetup]:
        """Those of the Env's own tasks."""
        return [task_setup for (_, _, is_outsider), task_setup in self._by_settings.items() if not is_outsider]


def _key_of(setting: Any) -> object:
    """Equal only for equal settings. Their JSON would not do: two lambdas, or two Models, can print alike."""
    if isinstance(setting, BaseModel | dict):
        return type(setting), tuple((name, _key_of(value)) for name, value in dict(setting).items())
    if is_dataclass(setting) and not isinstance(setting, type):
        return type(setting), tuple(_key_of(getattr(setting, item.name, None)) for item in fields(setting))
    if isinstance(setting, list | tuple):
        return type(setting), tuple(map(_key_of, setting))
    if isinstance(setting, set):
        return frozenset(setting)
    return type(setting), setting if isinstance(setting, Hashable) else id(setting)
