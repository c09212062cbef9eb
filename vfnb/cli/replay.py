"""`vfnb replay`."""

import re
from collections.abc import Sequence

from vfnb.cli.attend import attend, load_env
from vfnb.cli.console import say, stdout_kept_clear, warn
from vfnb.cli.keys import ReplayKeys, checked, fill_in_headers, is_selected_already
from vfnb.cli.sources import SavedConfig, Sources, Table, get, has, short_name, without_eval_keys, without_hosted
from vfnb.engine.replay import ReplayRequest
from vfnb.engine.settings import describe_scoring, scoring_differences
from vfnb.env import Env
from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError
from vfnb.rollout.context import RunContext, env_spec_of
from vfnb.store.saved_run import SavedRun
from vfnb.tasks.selection import SelectConfig


def main(arguments: Sequence[str]) -> int:
    sources = Sources.read(arguments)
    if not sources.names:
        raise ConfigError("Name the run to score again: vfnb replay runs/NAME")
    source = SavedRun.open(sources.names.pop(0))
    sources.take_environment()
    sources.files = [without_eval_keys(file, "select") for file in sources.files]
    if sources.saved:
        sources.files.insert(0, {"env": sources.saved.table.get("env")})
    if "num_rollouts" in sources.flags:
        sources.flags["repeats"] = sources.flags.pop("num_rollouts")
    saved = sources.saved = SavedConfig.in_run(source.path)
    sources.require(["env"])
    is_named = has(sources.given, "env.taskset.id")
    own = saved.table.get("env") if saved else _verifiers_env(source.settings())
    if sources.names_another(own):
        made, named = short_name(get(own, "taskset.id")), short_name(get(sources.given, "env.taskset.id"))
        warn(f"Run {source.path.name!r} was made with {made}, and you named {named}, whose rewards will score it.")
    sources.saved = SavedConfig({"env": own}, {}, None)
    table = without_hosted(sources.table())
    try:
        return _replay(source, saved, table, is_named=is_named)
    except ConfigError as error:
        error.args = (f"{error}{_way_on(str(error), table)}",)
        raise


def _replay(source: SavedRun, saved: SavedConfig | None, table: Table, *, is_named: bool) -> int:
    fill_in_headers(table)
    keys = checked(ReplayKeys, table)
    with stdout_kept_clear(keys.as_json):
        env = load_env(keys.env)
        if saved:
            _check_rewards(saved, env, is_meant=is_named)
    request = ReplayRequest(
        source=_first(source, keys.select.limit),
        rewards=None,
        only=keys.only,
        tasks=keys.tasks,
        repeats=keys.repeats,
        concurrency=keys.max_concurrent,
        name=keys.run.name,
        output_dir=keys.output_dir,
    )
    return attend(env, request.prepare, keys)


def _way_on(message: str, table: Table) -> str:
    """A run often comes without the files and keys that its config names."""
    judges = get(table, "env.taskset.task.judges")
    if judges and re.search("judge|rubric", message, re.IGNORECASE):
        return " To replay without its judges, pass --taskset.task.judges '[]'."
    if message.startswith("system_prompt is the path"):
        return " The saved transcripts hold that prompt, so you can pass --taskset.system-prompt None."
    return ""


def _verifiers_env(settings: Table) -> Table:
    """Where its agents ran plays no part in scoring them again."""
    env = settings.get("env") if has(settings, "env.taskset") else {}
    playing = ("harness", "runtime", "deployment", "model", "client")
    return {
        name: {key: item for key, item in value.items() if key not in playing}
        if isinstance(value, dict) and "harness" in value
        else value
        for name, value in (env.items() if isinstance(env, dict) else ())
    }


def _check_rewards(saved: SavedConfig, env: Env, *, is_meant: bool) -> None:
    changes = scoring_differences(saved.record, _scoring_of(env, saved))
    listed = "".join(f"\n  {change}" for change in changes)
    if changes and not is_meant and not saved.is_whole:
        raise ConfigError(
            f"{saved.label} was started in Python, and its config gives other signals, so nothing was changed:"
            f"{listed}\n"
            "To score with the environment as it loads now, name it after the run: vfnb replay RUN ENVIRONMENT"
        )
    if changes:
        say(f"Since the run was scored:{listed}")


def _scoring_of(env: Env, saved: SavedConfig) -> Table:
    """Signals belong to classes of task, so only the run's own tasks count."""
    env_spec, tasks = env_spec_of(env), env.tasks
    if not is_selected_already(saved, tasks):
        tasks = as_config(SelectConfig, saved.table.get("select"), "select").apply(tasks)
    context = RunContext(env_spec.for_taskset(tasks))
    for task in tasks if tasks.bounded else tasks.take(saved.record.get("num_tasks", 1)):
        context.setups.of(task)
    return describe_scoring(context)


def _first(source: SavedRun, limit: int | None) -> SavedRun:
    if limit is None:
        return source
    slots = [entry.slot for entry in source.entries()]
    wanted = set(list(dict.fromkeys(slot[:3] for slot in slots))[:limit])
    return source.restricted_to(slot for slot in slots if slot[:3] in wanted)
