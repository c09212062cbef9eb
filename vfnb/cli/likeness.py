"""Whether the command has rebuilt the Env and the tasks that a saved config was made from."""

from vfnb.cli.console import warn
from vfnb.cli.keys import EvalKeys, checked
from vfnb.cli.sources import SavedConfig, Sources
from vfnb.cli.tables import Table, has, merged
from vfnb.engine.saved_config import digest_of
from vfnb.engine.settings import env_differences
from vfnb.records.config import as_config
from vfnb.records.errors import ResumeError
from vfnb.support.text import count
from vfnb.tasks.select_config import SelectConfig
from vfnb.tasks.taskset import Taskset


def selected(loaded: Taskset, select: SelectConfig, sources: Sources, *others: SavedConfig) -> Taskset:
    """A package that was exported from the run's Env holds the run's selection already, so that is not made again."""
    for saved in filter(None, [sources.saved, *others]) if has(sources.given, "env.taskset.id") else ():
        if is_selected_already(saved, loaded):
            saved.table["select"] = {"limit": saved.table["select"].get("limit")}
            if saved is sources.saved:
                table = merged(saved.table, sources.given)
                select = checked(EvalKeys, {"select": table["select"]}).select
    return select.apply(loaded)


def is_selected_already(saved: SavedConfig, loaded: Taskset) -> bool:
    """Whether the run's tasks are the first of these, and its selection would give others."""
    table, digest, size = saved.table.get("select"), saved.record.get("tasks"), saved.record.get("num_tasks")
    if not table or not size or digest_of(loaded.take(size)) != digest:
        return False
    again = as_config(SelectConfig, table, "select").apply(loaded)
    return again.bounded and digest_of(again) != digest


def check_likeness(
    saved: SavedConfig, now: Table, loaded: Taskset, given: Table, *, resumes: bool, force: bool
) -> None:
    """An Env may be changed in Python after it is loaded, and no config shows that. What it then does differs.

    A run that the command started can differ only by an edit to its package or settings, which the user means.
    """
    record = saved.record
    changes = env_differences(record, now) if not saved.is_whole and "model" in record else []
    if _has_other_tasks(saved, now, loaded, given, resumes):
        changes.append(
            f"the tasks differ: it had {record['num_tasks']:,}, and this is {count(now['num_tasks'], 'task')}"
        )
    if not changes:
        return
    listed = "".join(f"\n  {change}" for change in changes)
    if force or saved.is_whole or (not resumes and "env" in given):
        warn(f"This is not the same as {saved.label.replace('Run', 'run', 1)}:{listed}")
        return
    raise ResumeError(
        f"{saved.label} cannot be rebuilt as it was, so nothing was changed:"
        f"{listed}\nEither its Env was changed in Python, or its package has been edited since. "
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
