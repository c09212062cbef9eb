"""The package's `load` function."""

from typing import TYPE_CHECKING

from vfnb.export import framework, tasksets
from vfnb.export.layout import call, listed, quoted, shifted
from vfnb.export.remarks import Uncarried
from vfnb.export.writer import Writer
from vfnb.rollout.context import env_spec_of
from vfnb.scoring.plugged import read_signal_settings
from vfnb.scoring.signal import Kind, Signal, as_signals
from vfnb.tasks.task import changes_signals
from vfnb.tasks.taskset import RowTaskset, as_taskset

if TYPE_CHECKING:
    from vfnb.env import Env


def write_load(writer: Writer, env: "Env", package: str) -> str:
    """Add it to the module, with all that it needs. Returns its name there."""
    vf = writer.imported("vfnb")
    tasks, named, has_settings = _tasks(writer, env)
    kinds: dict[str, Kind] = {"rewards": "reward", "metrics": "metric", "stops": "stop", "intercepts": "intercept"}
    for argument, kind in kinds.items():
        if signals := as_signals(getattr(env, argument), kind):
            named[argument] = listed("[", (_signal(writer, signal) for signal in signals), "]")
    if env.tools:
        labels = [getattr(tool, "__name__", type(tool).__name__) for tool in env.tools]
        tools = (
            writer.or_placeholder(tool, f"The tool {name}", "tool")
            for tool, name in zip(env.tools, labels, strict=True)
        )
        named["tools"] = listed("[", tools, "]")
    env_spec = env_spec_of(env)
    agent = env_spec.agent if env_spec.agent.model_fields_set else None
    config = read_signal_settings(env.config) if changes_signals(env_spec.settings) else None
    for argument, value in {
        "system_prompt": env.system_prompt,
        "flow": env.flow,
        "agent": agent,
        "config": config,
    }.items():
        if value is not None:
            named[argument] = writer.or_placeholder(value, f"The Env's {argument}", argument)
    named["name"] = quoted(package if env.name == as_taskset(env.tasks).name else env.name)
    writer.finish()
    name = writer.module.claim("load", object())
    lines = [f"def {name}({'**settings' if has_settings else ''}) -> {vf}.Env:"]
    lines += ['    """The settings are those of the taskset\'s config."""'] if has_settings else []
    if not tasks.isidentifier():
        local = writer.module.claim("tasks", object()) if "tasks" in writer.module.claimed else "tasks"
        lines, tasks = [*lines, shifted(f"{local} = {tasks}", 4)], local
    lines += [shifted(f"return {call(f'{vf}.Env', tasks, named=named)}", 4)]
    writer.module.add(name, "\n".join(lines))
    return name


def _tasks(writer: Writer, env: "Env") -> tuple[str, dict[str, str], bool]:
    tasks = as_taskset(env.tasks)
    try:
        if id(tasks) not in writer.survey.shared:
            if isinstance(tasks, RowTaskset) and tasks.bounded:
                return *tasksets.rows(writer, tasks), False
            if tasksets.takes_settings(tasks) and "settings" not in writer.survey.read:
                return str(tasksets.taskset(writer, tasks, with_settings=True)), {}, True
        return writer.expression(tasks, "taskset"), {}, False
    except Uncarried as cause:
        return writer.placeholder("The tasks", cause), {}, False


def _signal(writer: Writer, signal: Signal) -> str:
    try:
        return framework.listed_signal(writer, signal)
    except Uncarried as cause:
        return writer.placeholder(f"The {signal.kind} {signal.name}", cause)
