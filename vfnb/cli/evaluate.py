"""`vfnb eval`."""

import functools
import shlex
import threading
from collections.abc import Sequence
from pathlib import Path

from vfnb.cli.attend import attend, load_env
from vfnb.cli.console import print_json, say, stdout_kept_clear
from vfnb.cli.keys import EvalKeys, check_likeness, checked, fill_in_headers, selected
from vfnb.cli.sources import SavedConfig, Sources, Table, get, has, is_rehearsed, merged, without_hosted
from vfnb.engine.launch import Launch, PreparedRun, RunRequest
from vfnb.engine.runner import Executor
from vfnb.engine.settings import RECORD
from vfnb.records.errors import ConfigError, ResumeError
from vfnb.rollout.context import EnvSpec, env_spec_of
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun, is_run
from vfnb.store.writer import RunWriter
from vfnb.support.text import count, one_line
from vfnb.tasks.taskset import Taskset
from vfnb.views.cards.run import short_path

_BEFORE_A_START = {"configs", "logs", layout.LOCK}
_FOLDERS = ("configs", "resolved", "logs")
# The manifest goes last, so that what a failure leaves can still be cleaned.
_OURS = (
    *("logs/latest", "logs/attempt_[0-9]*/eval.log", "logs/attempt_[0-9]*/", "logs/"),
    *(layout.SETTINGS, "configs/resolved/eval.tmp", "configs/resolved/", "configs/"),
    *(layout.TRACES, f"{layout.TRACES}.tmp", layout.SET_ASIDE, layout.PARKED, "vfnb.tmp", layout.MANIFEST),
)


def check_can_clean(folder: Path) -> None:
    """`folder` is a plain name joined to the output folder, as `layout.run_path` gives it."""
    refusal = None
    if folder.is_symlink() or (folder.exists() and folder.resolve() != folder):
        refusal = "is a link"
    elif not folder.exists():
        return
    elif not folder.is_dir() or not _is_our_run(folder):
        refusal = "is not a run that vfnb wrote"
    elif Path.cwd().resolve().is_relative_to(folder):
        refusal = "holds the working folder"
    if refusal:
        raise ConfigError(f"--clean deletes only a run's own folder, and {folder} {refusal}. Nothing was deleted.")


def clean(folder: Path) -> None:
    check_can_clean(folder)
    if not folder.exists():
        return
    # Holding the lock shows that nothing is writing, and keeps it so.
    writer = RunWriter(folder)
    try:
        for item in _written_by_us(folder):
            if item.is_symlink() or item.is_file():
                item.unlink()
            elif not any(item.iterdir()):
                item.rmdir()
    finally:
        writer.close()
    kept = sorted(item.name for item in folder.iterdir() if item.name != layout.LOCK)
    rest = f" What vfnb did not write for it stays: {one_line(', '.join(kept), 200)}." if kept else ""
    say(f"Deleted the earlier run in {short_path(folder)}.{rest}")


def _written_by_us(folder: Path) -> list[Path]:
    """Each folder comes after what it holds. Nothing that lies behind a link is among them."""
    found = [item for pattern in _OURS for item in folder.glob(pattern) if item.parent.resolve() == item.parent]
    return [item for item in found if not (item.is_symlink() and item.name in _FOLDERS)]


def _is_our_run(folder: Path) -> bool:
    if (folder / layout.LOCK).is_symlink():
        return False
    names = {item.name for item in folder.iterdir()}
    is_unstarted = names <= _BEFORE_A_START and (names <= {layout.LOCK} or (folder / layout.SETTINGS).is_file())
    return (folder / layout.MANIFEST).is_file() or is_unstarted


def main(arguments: Sequence[str]) -> int:
    sources = Sources.read(arguments)
    sources.take_environment()
    earlier = _find_earlier_runs(sources)
    sources.require()
    table = without_hosted(sources.table())
    _lift_dialect(table)
    fill_in_headers(table)
    keys = checked(EvalKeys, table)
    _check_modes(keys)
    with stdout_kept_clear(keys.as_json or keys.dry_run):
        env = load_env(keys.env)
        request, loaded, given = _request(keys), env.tasks, sources.given
        env.tasks = selected(loaded, keys.select, sources, *earlier)
        resolved = request.resolve(env_spec_of(env), env.tasks, threading.Event())
        for saved in earlier:
            check_likeness(saved, resolved.config[RECORD], loaded, given, resumes=keys.resume, force=keys.force)
    if keys.dry_run:
        return _rehearse(request, resolved, keys)
    if keys.clean:
        clean(resolved.path)
    return attend(env, functools.partial(_launch, request, resolved), keys, _to_resume)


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
    """`--resume` stands alone, or takes a run's folder."""
    value = sources.given.get("resume")
    if not isinstance(value, str):
        return
    settled: Table = {"resume": value.lower() != "false"}
    if value.lower() not in ("true", "false"):
        output_dir = sources.flags.get("output_dir")
        under = Path(output_dir, value).expanduser() if isinstance(output_dir, str) else None
        run = SavedRun.open(under if under and is_run(under) else value)
        folder = run.path
        if run.foreign:
            raise ResumeError(_not_ours(folder))
        meant = _target(merged({"output_dir": str(folder.parent), "run": {"name": folder.name}}, sources.flags))
        if meant and meant.resolve() != folder:
            raise ConfigError(
                f"--resume goes on in {short_path(folder)}, and --run.name and -o name {short_path(meant)}. "
                "Leave those two out. To go on under another name, copy the run's folder and resume the copy."
            )
        settled |= {"output_dir": str(folder.parent), "run": {"name": folder.name}}
    sources.flags = merged(sources.flags, settled)


def _target(table: Table) -> Path | None:
    name, output_dir = get(table, "run.name"), table.get("output_dir") or "runs"
    return layout.run_path(output_dir, name) if isinstance(name, str) and isinstance(output_dir, str) else None


def _not_ours(folder: Path) -> str:
    place = shlex.quote(short_path(folder))
    return f"vfnb resumes only its own runs, and never changes {place}. Read it with vfnb show, or use vfnb replay."


def _lift_dialect(table: Table) -> None:
    """verifiers sets it on the harness, and here it belongs to the endpoint."""
    dialect = get(table, "env.agent.harness.dialect")
    if dialect not in (None, "auto", "chat_completions") and not get(table, "env.agent.client"):
        table.update(merged(table, {"client": {"dialect": table["env"]["agent"]["harness"].pop("dialect")}}))


def _check_modes(keys: EvalKeys) -> None:
    if keys.resume and keys.clean:
        raise ConfigError("--resume keeps a run's episodes and --clean deletes them. Pass one of the two.")
    if (keys.resume or keys.clean) and keys.run.name is None:
        wanted = "--resume needs a run: its folder after it, or" if keys.resume else "--clean needs a run:"
        raise ConfigError(f"{wanted} --run.name NAME.")


def _request(keys: EvalKeys) -> RunRequest:
    return RunRequest(
        model=keys.client.model(keys.model),
        n=None,
        rollouts=keys.num_rollouts,
        concurrency=keys.max_concurrent,
        sampling=keys.sampling,
        name=keys.run.name,
        output_dir=keys.output_dir,
        resume="force" if keys.resume and keys.force else keys.resume,
        retries=keys.retries,
        budget=keys.budget,
        executor=_executor(keys.workers),
        by_command=True,
    )


def _executor(workers: int | None) -> Executor | None:
    if workers is None:
        return None
    from vfnb.serving.executors import Processes

    return Processes(workers)


def _launch(request: RunRequest, resolved: PreparedRun, _: EnvSpec, __: Taskset, abandoned: threading.Event) -> Launch:
    launch = request.launch(resolved, abandoned)
    say(f"{_in_words(request, resolved)}, into {short_path(resolved.path)}")
    return launch


def _rehearse(request: RunRequest, resolved: PreparedRun, keys: EvalKeys) -> int:
    folder = resolved.path
    check_can_clean(folder) if keys.clean else request.check_folder(resolved)
    print_json(resolved.config)
    say(f"Dry run: {_in_words(request, resolved)}. No model was called.")
    if not folder.exists() or is_rehearsed(folder):
        layout.write_json(folder / layout.SETTINGS, resolved.config)
        say(f"To run it: vfnb eval @ {shlex.quote(short_path(folder / layout.SETTINGS))}")
    return 0


def _in_words(request: RunRequest, resolved: PreparedRun) -> str:
    size = f"{count(len(resolved.plan.tasks), 'task')} × {count(request.rollouts, 'rollout')}"
    url = get(resolved.config, "client.base_url")
    place = f"at {url}" if url else "on this machine"
    return f"{resolved.context.env_spec.name}, {size}, with {request.model.name} {place}"


def _to_resume(place: str) -> str:
    return f"vfnb eval --resume {shlex.quote(place)}"
