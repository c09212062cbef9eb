"""Tasks: as rows in a file, or as the user's Taskset class with its config and selection."""

from typing import TYPE_CHECKING, Any, cast

from vfnb.export.data import stored_rows
from vfnb.export.layout import call, listed, shifted, table
from vfnb.export.objects import with_keywords
from vfnb.export.portrait import CACHES
from vfnb.records.images import images_in
from vfnb.records.task_data import RowData, SandboxData, TaskData, field_values, to_json
from vfnb.support.images import is_image
from vfnb.tasks.rows import PROMPT_COLUMNS
from vfnb.tasks.selection import AnyTask, View
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import RowTaskset, Taskset

if TYPE_CHECKING:
    from vfnb.export.writer import Writer


def takes_settings(tasks: Taskset) -> bool:
    """Whether it is made from a config alone, which the package's `load(**settings)` can then change."""
    kind = type(tasks)
    return kind.__init__ is Taskset.__init__ and vars(tasks).keys() - CACHES == {"config"}


def taskset(writer: "Writer", tasks: Taskset, *, with_settings: bool = False) -> str | None:
    if isinstance(tasks, RowTaskset) and tasks.bounded:
        source, named = rows(writer, tasks)
        return call(f"{writer.imported('vfnb')}.Taskset.from_rows", source, named=named)
    if view := tasks._made_by:
        parent, step = cast(Taskset, view.parent), _selection(writer, view)
        return f"{taskset(writer, parent, with_settings=with_settings) or writer.expression(parent, 'taskset')}{step}"
    if isinstance(tasks, RowTaskset):
        given = {"prompt": tasks._prompt, "answer": tasks._answer, "infinite": True}
        chosen = {key: value for key, value in given.items() if value is not None}
        source = writer.expression(tasks._given_rows(), "rows")
        return with_keywords(writer, f"{writer.imported('vfnb')}.Taskset.from_rows", chosen, source)
    if not takes_settings(tasks):
        return None
    chosen = {name: value for name, value in tasks.config if name in tasks.config.model_fields_set}
    config = table(writer.arguments(chosen), *["**settings"] * with_settings)
    return call(writer.expression(type(tasks)), *([config] if chosen else ["settings"] if with_settings else []))


def rows(writer: "Writer", tasks: Taskset) -> tuple[str, dict[str, str]]:
    """An expression for the tasks as they are now, and the arguments that go with it."""
    held = list(tasks)
    if any(item.data.idx != position for position, item in enumerate(held)):
        tell = writer.remarks.problem if "idx" in writer.survey.words else writer.remarks.note
        tell("Only the selected tasks were written, so their idx counts from 0 again.")
    if any(isinstance(item.data, SandboxData) and item.data.skills for item in held):
        writer.remarks.problem("The folders in the tasks' skills were not copied. Give them in the harness's skills.")
    kinds = {(type(item), type(item.data), id(item.config)) for item in held}
    if len(kinds) != 1 or not all(map(_is_plain, held)):
        return listed("[", (task(writer, item) or writer.expression(item, "task") for item in held), "]"), {}
    first, values = held[0], [_row(item.data) for item in held]
    stored = stored_rows(writer, values, "tasks")
    # As rows, their images would be attached to the prompts again.
    has_images = any(images_in(field_values(item.data)) for item in held)
    if type(first) is Task and type(first.data) is RowData and not has_images and _load_as_they_are(values, held):
        is_ambiguous = any(name in PROMPT_COLUMNS[1:] for row in values for name in row)
        return stored or writer.expression(values, "tasks"), {"prompt": '"prompt"'} if is_ambiguous else {}
    made = call(
        writer.expression(type(first)), f"{writer.expression(type(first.data))}(**row)", *_config(writer, first)
    )
    source = stored or writer.expression(values, "tasks")
    return f"[\n{shifted(made, 4)}\n{shifted(f'for row in {source}', 4)}\n]", {}


def task(writer: "Writer", item: AnyTask) -> str | None:
    if not _is_plain(item):
        return None
    data = with_keywords(writer, writer.expression(type(item.data)), _row(item.data))
    return call(writer.expression(type(item)), data, *_config(writer, item))


def _is_plain(item: AnyTask) -> bool:
    return type(item).__init__ is Task.__init__ and vars(item).keys() - CACHES == {"data", "config"}


def _config(writer: "Writer", item: AnyTask) -> list[str]:
    return [writer.expression(item.config, "task_config")] if item.config.model_fields_set else []


def _row(data: TaskData) -> dict[str, Any]:
    row = {name: value for name, value in field_values(data).items() if name != "idx"}
    row = {name: value for name, value in row.items() if value is not None or _must_be_given(data, name)}
    as_saved = [name for name, value in row.items() if any(map(is_image, images_in(value)))]
    as_saved += ["prompt"] if isinstance(data.prompt, list) else []
    saved = to_json(data) if as_saved else {}
    return row | {name: saved[name] for name in as_saved if name in saved}


def _must_be_given(data: TaskData, name: str) -> bool:
    field = type(data).model_fields.get(name)
    return field is None or field.default is not None


def _load_as_they_are(values: list[dict[str, Any]], held: list[AnyTask]) -> bool:
    """A column called `description`, for one, would become `task_description`."""
    samples = {tuple(row): (row, item) for row, item in zip(values, held, strict=True)}.values()
    return all(
        "prompt" in row and Taskset.from_rows([row], prompt="prompt")[0].hash == item.hash for row, item in samples
    )


def _selection(writer: "Writer", view: View) -> str:
    """What follows the parent in the call that takes this view."""
    method, argument = view.method, view.argument
    if method in ("include", "exclude"):
        chosen = {key: value for key, value in argument.items() if value}
        return with_keywords(writer, f".{method}", chosen or {"idx": []})
    if method == "slice":
        parts = argument.start, argument.stop, argument.step
        return f"[{':'.join('' if part is None else str(part) for part in parts)}]"
    return "" if (method, argument) == ("skip", 0) else call(f".{method}", writer.expression(argument, "keep"))
