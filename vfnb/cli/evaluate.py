"""`vfnb eval` and `vfnb replay`, the commands that make a run."""

import contextlib
import shlex
import threading
from collections.abc import Sequence
from pathlib import Path

import vfnb as vf
from vfnb.cli.console import as_json, say, stdout_kept_clear, warn
from vfnb.cli.keys import EvalKeys, ReplayKeys, checked, is_selected_already, selected
from vfnb.cli.monitor import monitor
from vfnb.cli.sources import (
    SavedConfig,
    Sources,
    Table,
    get,
    has,
    holds_dry_run,
    merged,
    short_name,
)
from vfnb.engine.launch import RunRequest
from vfnb.engine.replay import ReplayRequest
from vfnb.engine.runner import PreparedRun
from vfnb.engine.settings import RECORD, describe_scoring, digest_of, env_differences, scoring_differences
from vfnb.env import Env
from vfnb.loading import load_config
from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError, ResumeError
from vfnb.rollout.context import RunContext, env_spec_of
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun, is_run
from vfnb.store.writer import RunWriter, run_path, write_json
from vfnb.support.text import count, one_line, short_path
from vfnb.tasks.selection import SelectConfig
from vfnb.tasks.taskset import Taskset

_BEFORE_A_START = {"configs", "logs", layout.LOCK}
# The manifest goes last, so that what a failure leaves can still be cleaned.
_OURS = (
    *("logs/latest", "logs/attempt_[0-9]*/eval.log", "logs/attempt_[0-9]*/", "logs/"),
    *(layout.SETTINGS, "configs/resolved/eval.tmp", "configs/resolved/", "configs/"),
    *(f"{layout.IMAGES}/{'[0-9a-f]' * 64}.*", f"{layout.IMAGES}/", layout.SOURCE, layout.JOURNAL),
    *(layout.TRACES, f"{layout.TRACES}.tmp", layout.SET_ASIDE, layout.PARKED, "vfnb.tmp", layout.MANIFEST),
)


def eval_command(arguments: Sequence[str]) -> int:
    sources = Sources.read(arguments)
    earlier = _find_earlier_runs(sources)
    sources.require()
    table = sources.table()
    _lift_dialect(table)
    keys = checked(EvalKeys, table)
    if keys.resume and keys.clean:
        raise ConfigError("--resume keeps a run's episodes and --clean deletes them. Pass one of the two.")
    if (keys.resume or keys.clean) and keys.run.name is None:
        wanted = "--resume needs a run: its folder after it, or" if keys.resume else "--clean needs a run:"
        raise ConfigError(f"{wanted} --run.name NAME.")
    with stdout_kept_clear(keys.as_json or keys.dry_run):
        env = load_config(keys.env)
        request = RunRequest(
            model=keys.client.model(keys.model),
            n=None,
            rollouts=keys.num_rollouts,
            concurrency=keys.max_concurrent,
            sampling=keys.sampling,
            name=keys.run.name,
            output_dir=keys.output_dir,
            resume=keys.resume_mode,
            retries=keys.retries,
            budget=keys.budget,
            executor=None if keys.workers is None else vf.Processes(keys.workers),
            reuse=keys.reuse,
            by_command=True,
        )
        loaded, given = env.tasks, sources.given
        env.tasks = selected(loaded, keys.select, sources, *earlier)
        resolved = request.resolve(env_spec_of(env), env.tasks, threading.Event())
        for saved in earlier:
            _check_unchanged(saved, resolved.config[RECORD], loaded, given, resumes=keys.resume, force=keys.force)
    if keys.clean:
        _check_can_clean(resolved.path)
    if keys.dry_run:
        return _dry_run(request, resolved, keys)
    if keys.clean and resolved.path.exists():
        _clean(resolved.path)
    with stdout_kept_clear(keys.as_json):
        launch = request.launch(resolved, threading.Event())
    say(f"{_in_words(request, resolved)}, into {short_path(resolved.path)}")
    return monitor(launch, keys)


def _find_earlier_runs(sources: Sources) -> list[SavedConfig]:
    """Settles which folder is meant. Returns the saved configs that this start must be true to."""
    _read_resume(sources)
    named, given = sources.saved, sources.given
    resumes, cleans = bool(given.get("resume")), bool(given.get("clean"))
    target = _target(merged(named.table if named else {}, given))
    if sources.verifiers_run and resumes and not (target and (target / layout.MANIFEST).exists()):
        raise ResumeError(_not_ours(sources.verifiers_run))
    if resumes and target and (there := SavedConfig.in_run(target)):
        sources.saved, there.is_implied = named or there, True
        return [there, *([named] if named and named.record != there.record else [])]
    names_itself = (named or sources.verifiers_run) and not has(sources.flags, "run.name")
    if target and names_itself and not (resumes or cleans) and (target / layout.TRACES).exists():
        # A saved config runs again as it is, and its own folder has results.
        sources.flags = merged(sources.flags, {"run": {"name": None}})
    return [named] if named else []


def _read_resume(sources: Sources) -> None:
    value = sources.given.get("resume")
    if not isinstance(value, str):
        return
    # With -o, the run may be given by its name alone.
    under = Path(str(sources.flags.get("output_dir", "")), value).expanduser()
    run = SavedRun.open(under if is_run(under) else value)
    if run.foreign:
        raise ResumeError(_not_ours(run.path))
    place = {"output_dir": str(run.path.parent), "run": {"name": run.path.name}}
    meant = _target(merged(place, sources.flags))
    if meant and meant.resolve() != run.path:
        raise ConfigError(
            f"--resume goes on in {short_path(run.path)}, and --run.name and -o name {short_path(meant)}. "
            "Leave those two out. To go on under another name, copy the run's folder and resume the copy."
        )
    sources.flags = merged(sources.flags, place, {"resume": True})


def _target(table: Table) -> Path | None:
    name, output_dir = get(table, "run.name"), table.get("output_dir") or "runs"
    return run_path(output_dir, name) if isinstance(name, str) and isinstance(output_dir, str) else None


def _not_ours(folder: Path) -> str:
    place = shlex.quote(short_path(folder))
    return f"vfnb resumes only its own runs, and never changes {place}. Read it with vfnb show, or use vfnb replay."


def _lift_dialect(table: Table) -> None:
    """Move the dialect from the harness, where verifiers sets it, to the client."""
    dialect = get(table, "env.agent.harness.dialect")
    if dialect not in (None, "auto", "chat_completions") and not get(table, "env.agent.client"):
        table.update(merged(table, {"client": {"dialect": table["env"]["agent"]["harness"].pop("dialect")}}))


def _dry_run(request: RunRequest, resolved: PreparedRun, keys: EvalKeys) -> int:
    folder = resolved.path
    if not keys.clean:
        request.check_folder(resolved)
    print(as_json(resolved.config))
    say(f"Dry run: {_in_words(request, resolved)}. No model was called.")
    if not folder.exists() or holds_dry_run(folder):
        write_json(folder / layout.SETTINGS, resolved.config)
        say(f"To run it: vfnb eval @ {shlex.quote(short_path(folder / layout.SETTINGS))}")
    return 0


def _in_words(request: RunRequest, resolved: PreparedRun) -> str:
    size = f"{count(len(resolved.plan.tasks), 'task')} × {count(request.rollouts, 'rollout')}"
    url = get(resolved.config, "client.base_url")
    place = f"at {url}" if url else "on this machine"
    return f"{resolved.context.env_spec.name}, {size}, with {request.model.name} {place}"


def _check_unchanged(
    saved: SavedConfig, now: Table, loaded: Taskset, given: Table, *, resumes: bool, force: bool
) -> None:
    """Refuse a saved config that does not make the same Env again, as when that was changed in Python after loading.

    A run that the command started can differ only by an edit to its package or settings, which the user means.
    """
    changes = env_differences(saved.record, now) if not saved.is_whole and "model" in saved.record else []
    if _has_other_tasks(saved, now, loaded, given, resumes):
        changes.append(
            f"the tasks differ: it had {saved.record['num_tasks']:,}, and this is {count(now['num_tasks'], 'task')}"
        )
    listed = "".join(f"\n  {change}" for change in changes)
    if changes and (force or saved.is_whole or (not resumes and "env" in given)):
        warn(f"This is not the same as {saved.label.replace('Run', 'run', 1)}:{listed}")
    elif changes:
        raise ResumeError(
            f"{saved.label} cannot be rebuilt as it was, so nothing was changed:"
            f"{listed}\nEither its Env was changed in Python, or its package or vfnb has changed since. "
            "Go on where it was started, or pass --force to use the environment as it loads now."
        )


def _has_other_tasks(saved: SavedConfig, now: Table, loaded: Taskset, given: Table, resumes: bool) -> bool:
    # Where a package stands in for an Env from Python, the same tasks are expected of it.
    stands_in = has(given, "env.taskset.id") and not saved.is_whole
    if saved.record.get("tasks") in (None, now["tasks"]) or (not resumes and "env" in given and not stands_in):
        return False
    if "select" not in given:
        return True
    if saved.table.get("select") is None:
        return resumes
    # Another selection is asked for, which is sound if the old one still gives the old tasks.
    before = as_config(SelectConfig, saved.table["select"], "select").apply(loaded)
    return not before.bounded or digest_of(before) != saved.record["tasks"]


def _check_can_clean(folder: Path) -> None:
    """Refuse to clean anything but a run's own folder. `folder` is as `layout.run_path` gives it."""
    if folder.is_symlink() or (folder.exists() and folder.resolve() != folder):
        refusal = "is a link"
    elif folder.exists() and not (folder.is_dir() and _is_our_run(folder)):
        refusal = "is not a run that vfnb wrote"
    elif Path.cwd().resolve().is_relative_to(folder):
        refusal = "holds the working folder"
    else:
        return
    raise ConfigError(f"--clean deletes only a run's own folder, and {folder} {refusal}. Nothing was deleted.")


def _clean(folder: Path) -> None:
    # Holding the lock shows that nothing is writing, and keeps it so.
    with contextlib.closing(RunWriter(folder)):
        for item in _written_by_us(folder):
            if item.is_symlink() or item.is_file():
                item.unlink()
            elif not any(item.iterdir()):
                item.rmdir()
    kept = sorted(item.name for item in folder.iterdir() if item.name != layout.LOCK)
    rest = f" What vfnb did not write for it stays: {one_line(', '.join(kept), 200)}." if kept else ""
    say(f"Deleted the earlier run in {short_path(folder)}.{rest}")


def _written_by_us(folder: Path) -> list[Path]:
    """The run's own files, and each folder after what it holds. Nothing behind a link is among them."""
    found = [item for pattern in _OURS for item in folder.glob(pattern) if item.parent.resolve() == item.parent]
    return [
        item
        for item in found
        if not (item.is_symlink() and item.name in ("configs", "resolved", "logs", layout.IMAGES))
    ]


def _is_our_run(folder: Path) -> bool:
    if (folder / layout.LOCK).is_symlink():
        return False
    names = {item.name for item in folder.iterdir()}
    is_unstarted = names <= _BEFORE_A_START and (names <= {layout.LOCK} or (folder / layout.SETTINGS).is_file())
    return (folder / layout.MANIFEST).is_file() or is_unstarted


def replay_command(arguments: Sequence[str]) -> int:
    sources = Sources.read(arguments, takes_run=True)
    if sources.run is None:
        raise ConfigError("Name the run to score again: vfnb replay runs/NAME")
    source = SavedRun.open(sources.run)
    sources.keep_only("env")
    if sources.saved:
        sources.files.insert(0, {"env": sources.saved.table.get("env")})
    if "num_rollouts" in sources.flags:
        sources.flags["repeats"] = sources.flags.pop("num_rollouts")
    saved = sources.saved = SavedConfig.in_run(source.path)
    sources.require(["env"])
    own = saved.table.get("env") if saved else _verifiers_env(source.settings())
    if sources.names_another(own):
        made, named = short_name(get(own, "taskset.id")), short_name(get(sources.given, "env.taskset.id"))
        warn(f"Run {source.path.name!r} was made with {made}, and you named {named}, whose rewards will score it.")
    sources.saved = SavedConfig({"env": own}, {})
    keys = checked(ReplayKeys, sources.table())
    with stdout_kept_clear(keys.as_json):
        env = load_config(keys.env)
        if saved:
            _check_rewards(saved, env, is_meant=has(sources.given, "env.taskset.id"))
        request = ReplayRequest(
            source=_first(source, keys.select.limit),
            rewards=None,
            only=keys.only,
            tasks=keys.tasks,
            repeats=keys.repeats,
            concurrency=keys.max_concurrent,
            name=keys.run.name,
            output_dir=keys.output_dir,
            budget=keys.budget,
            resume=keys.resume,
        )
        launch = request.prepare(env_spec_of(env), env.tasks, threading.Event())
    return monitor(launch, keys)


def _verifiers_env(settings: Table) -> Table:
    """The `env` table of a run of verifiers', without where its agents ran, which plays no part in scoring."""
    env = settings["env"] if has(settings, "env.taskset") else {}
    playing = ("harness", "runtime", "deployment", "model", "client")
    return {
        name: {key: item for key, item in value.items() if key not in playing}
        if isinstance(value, dict) and "harness" in value
        else value
        for name, value in env.items()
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
    """The Env's signals as a run records them. They belong to classes of task, so only the run's own tasks count."""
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
