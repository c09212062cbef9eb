"""Rows of named values as tasks' data: their columns, their images, and prompt templates over them."""

import ast
import contextlib
import functools
import json
import keyword
import math
import mimetypes
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, ValidationError

from vfnb.records.config import explain
from vfnb.records.errors import ConfigError, describe
from vfnb.records.images import images_in, joined, prompt_images
from vfnb.records.messages import (
    ContentPart,
    Message,
    TextContentPart,
    UserMessage,
    as_image_part,
    is_content_image,
    is_image_placeholder,
    parse_prompt,
)
from vfnb.records.task_data import FRAMEWORK_FIELDS, INJECTED_NAMES, SANDBOX_FIELDS, RowData
from vfnb.support.text import did_you_mean, one_line

if TYPE_CHECKING:
    import pandas as pd

# A LaTeX command's arguments stay as they are, so that \boxed{answer} never gives the answer away.
_LATEX = r"(?P<latex>\\(?![nt]\{)[A-Za-z]+(?:\{[^{}]*\})+)"
_DOUBLED_STYLE = re.compile(_LATEX + r"|\{\{|\}\}|\{(?P<inside>[^{}\n]+)\}|[{}]")
_PLAIN_STYLE = re.compile(_LATEX + r"|(?<!\{)\{\{[^{}\n]+\}\}|\{(?P<inside>[^{}\n]+)\}")
_FIELD = re.compile(
    r"(?P<name>\w[\w -]*)(?P<path>(?:\.\w+|\[[^\]]+\])*)(?P<quoted>!r)?(?:!s)?"
    r"(?::(?P<spec>(?:.?[<>^])?[-+#\d,_.]*[a-zA-Z%]?))?"
)
_STEP = re.compile(r"\.(\w+)|\[['\"]?([^\]]+?)['\"]?\]")

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction", "input", "messages")
FRAME_COLUMNS = ["task_idx", "task_key", "prompt"]
"""The first columns of `Taskset.to_frame`, and of a file from `Taskset.save`."""
LITERAL = "__python_literal__"
"""In such a file, the one key of an object that stands for a value which JSON lacks, such as a tuple."""

Row = Mapping[Any, Any]
PromptSource = str | Callable[[Row], Any] | None

_TEXT_FIELDS = ("id", "name", "system_prompt")
_RESERVED = (FRAMEWORK_FIELDS | set(INJECTED_NAMES) | {"self"}) - set(_TEXT_FIELDS)
CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# pandas saves a list as its repr. Python's parser needs far more memory than JSON's, hence the bound.
_LONGEST_REPR = 1_000_000


class _Field(NamedTuple):
    """A placeholder in a prompt template, such as `{info.title!r}`."""

    column: Any
    path: tuple[str, ...] = ()
    quoted: bool = False
    spec: str = ""

    def pieces(self, row: Row) -> list[Any]:
        """The value's text, or its images."""
        value = row.get(self.column)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            raise ConfigError(f"it has no {self.column!r}, which the prompt template needs.")
        try:
            value = functools.reduce(_step_into, self.path, value)
            if not images_in(value):
                return [format(repr(value) if self.quoted else value, self.spec)]
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"the prompt template does not fit its {self.column!r} ({describe(error)}).") from None
        items = [item for item in value if item is not None] if isinstance(value, list | tuple) else [value]
        if not all(map(is_content_image, items)):
            raise ConfigError(f"{self.column!r} holds images among other values. Name a part, as in {{column.image}}.")
        return [as_image_part(item) for item in items]


def _parse_template(text: str, columns: list[Any]) -> list[str | _Field]:
    """A template's texts and placeholders. Other braces may all be doubled, as for str.format, or all be left."""
    doubled = all(match[0] in ("{{", "}}") or _field_in(match, columns) for match in _DOUBLED_STYLE.finditer(text))
    parts: list[str | _Field] = []
    end = 0
    for match in (_DOUBLED_STYLE if doubled else _PLAIN_STYLE).finditer(text):
        parts += [text[end : match.start()], _field_in(match, columns) or (match[0][0] if doubled else match[0])]
        end = match.end()
    if not any(isinstance(part, _Field) for part in parts):
        raise ConfigError(
            f"prompt={one_line(text)!r} is neither a column nor a template such as 'Q: {{text}}'."
            f"{_listing(columns, text)}"
        )
    return [*parts, text[end:]]


def _field_in(match: re.Match[str], columns: list[Any]) -> _Field | None:
    """None for braces that are text."""
    inside = match["inside"]
    if inside is None:
        return None
    column = _find_column(inside, columns)
    if column is not None and str(column) == inside:
        return _Field(column)
    field = _FIELD.fullmatch(inside.strip())
    if field is None:
        return None
    column = _find_column(field["name"], columns)
    if column is not None:
        path = tuple(attribute or key for attribute, key in _STEP.findall(field["path"]))
        return _Field(column, path, bool(field["quoted"]), field["spec"] or "")
    is_script = match.string[match.start() - 1 : match.start()] in ("^", "_")
    if is_script or len(field["name"]) == 1 or field["name"][0].isdigit() or field["spec"]:
        return None
    raise ConfigError(f"The prompt template names {match[0]}, which is not a column.{_listing(columns, field['name'])}")


def _fill_template(parts: list[str | _Field], row: Row) -> str | list[UserMessage]:
    pieces: list[Any] = []
    for part in parts:
        pieces += [part] if isinstance(part, str) else part.pieces(row)
    content = joined(pieces)
    return content if isinstance(content, str) else [UserMessage(content=content)]


def _step_into(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        return value[int(step) if step.isdigit() and step not in value else step]
    return value[int(step)] if step.removeprefix("-").isdigit() else getattr(value, step)


def _find_column(name: Any, columns: list[Any]) -> Any | None:
    if name in columns:
        return name
    for normal in (spelling, field_name):
        alike = [column for column in columns if normal(column) == normal(name) != ""]
        if len(alike) == 1:
            return alike[0]
    return None


def _listing(columns: list[Any], asked: str = "") -> str:
    names = [str(column) for column in columns]
    return f"{did_you_mean(asked, names)} The columns are: {one_line(', '.join(names), 600) or 'none'}."


def _read_image_files(value: Any) -> Any:
    """An undecoded `datasets` image that has only a path, or a list of them, with the file's bytes filled in."""
    if type(value) is list and value and type(value[0]) is dict:
        return [_read_image_files(item) for item in value]
    if type(value) is not dict or value.keys() != {"bytes", "path"} or value["bytes"] is not None:
        return value
    path = str(value["path"])
    if not (mimetypes.guess_type(path)[0] or "").startswith("image/"):
        return value
    try:
        return value | {"bytes": Path(path).read_bytes()}
    except OSError as error:
        raise ConfigError(f"the image {path!r} cannot be read ({error.strerror}). Give a local file.") from None


def is_literal(value: Any) -> bool:
    return type(value) is dict and value.keys() == {LITERAL}


def _read_literal(value: Any) -> Any:
    """Nothing is executed."""
    if not is_literal(value):
        return value
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(value[LITERAL]) <= _LONGEST_REPR:
            return ast.literal_eval(value[LITERAL])
    raise ConfigError(f"a {LITERAL} must be a Python literal of at most {_LONGEST_REPR:,} characters. Use a list.")


def _identity(image: Any) -> str:
    part = as_image_part(image)
    return part.digest or part.image_url.url


def _parts_of(messages: Any) -> list[Any]:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [part for content in contents if isinstance(content, list) for part in content]


def _fill_placeholders(messages: Any, images: list[Any]) -> list[Any]:
    """Hugging Face's chats mark each image's place with `{"type": "image"}`, and keep the images in a column."""
    places = sum(map(is_image_placeholder, _parts_of(messages)))
    if places != len(images):
        raise ConfigError(
            f'the prompt has {places} of {{"type": "image"}}, but the row\'s image column has {len(images)}. '
            "Give one PIL image for each."
        )
    waiting = iter(images)

    def fill(part: Any) -> Any:
        if not is_image_placeholder(part):
            return part
        image = next(waiting)
        return images[part["index"]] if part.get("index") in range(len(images)) else image

    return [{**item, "content": list(map(fill, item["content"]))} if _parts_of([item]) else item for item in messages]


def _before_last_question(prompt: str | list[Message] | None, images: list[Any]) -> list[Message]:
    """The images go at the start of the last user message, since any earlier ones are examples or history."""
    messages: list[Message] = [UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt or ())
    if not any(message.role == "user" for message in messages):
        messages.append(UserMessage(content=""))
    position = max(position for position, message in enumerate(messages) if message.role == "user")
    said = messages[position].content or []
    parts: list[ContentPart] = [TextContentPart(text=said)] if isinstance(said, str) else said
    messages[position] = UserMessage(content=[*map(as_image_part, images), *parts])
    return messages


def field_name(column: object) -> str:
    """`Best Answer` as `best_answer`."""
    letters = (letter if f"a{letter}".isidentifier() else " " for letter in spelling(column))
    return "_".join(part.strip("_") for part in "".join(letters).split() if part.strip("_"))


def spelling(column: object) -> str:
    """The name without regard to letter case and spacing. Two columns with the same spelling are a mistake."""
    return "_".join(unicodedata.normalize("NFKC", str(column)).lower().split())


def columns_named_by(prompt: PromptSource, answer: str | None) -> frozenset[str]:
    texts = [text for text in (prompt, answer) if isinstance(text, str)]
    in_braces = [name for text in texts for name in re.findall(r"\{([^{}]+)\}", text)]
    return frozenset(filter(None, map(field_name, [*texts, *in_braces])))


def as_row(item: Any, position: int) -> Row:
    """A dict from a dict, a bare prompt, a list of chat messages, or a list of images and texts."""
    if type(item) is dict or isinstance(item, Mapping):
        return item
    is_chat = isinstance(item, list) and all(isinstance(part, Mapping | BaseModel) for part in item)
    has_image = any(map(is_content_image, item if isinstance(item, list) else [item]))
    if isinstance(item, str) or is_chat or has_image:
        return {"prompt": item}
    raise ConfigError(
        f"Row {position} is {one_line(repr(item), 60)}. A row must be a prompt, or a dict such as "
        '{"prompt": "2 + 2?", "answer": "4"}.'
    )


def _frame_rows(frame: "pd.DataFrame") -> list[Row]:
    if frame.columns.has_duplicates:
        raise ConfigError(f"The DataFrame has two columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
    named_index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named_index) if named_index else frame
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [{column: _plain(value) for column, value in record.items()} for record in records]


def readable_rows(rows: Any) -> Any:
    """A DataFrame's rows, or a `datasets` data set that gives PIL images in place of arrays. Else `rows` itself."""
    # Whoever holds a DataFrame has imported pandas; nobody else should pay for that.
    if "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame):
        return _frame_rows(rows)
    if "datasets" not in sys.modules or not isinstance(rows, sys.modules["datasets"].Dataset):
        return rows
    gives_arrays = rows.format["type"] not in (None, "custom")
    return rows.with_format(None) if gives_arrays and "Image(" in repr(rows.features) else rows


def _plain(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def parse_chat(text: str, column: Any) -> Any:
    """Messages that were saved as text, in JSON or as Python prints them. Other text stays, and nothing is executed."""
    if not CHAT_START.match(text):
        return text
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if len(text) <= _LONGEST_REPR:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(text.strip())
        raise ConfigError(
            f'the {column!r} cell is not valid JSON ({error}). Write it as [{{"role": "user", "content": "…"}}].'
        ) from None


class RowLayout:
    """The mapping of a table's columns to a task's fields: the prompt, the answer, and a name for each other one."""

    def __init__(self, columns: list[Any], prompt: PromptSource, answer: str | None) -> None:
        self._field_sets: dict[tuple[str, ...], set[str]] = {}
        self._fields: dict[Any, str] = {}
        self._taken: set[str] = set()
        self._spellings: dict[str, Any] = {}
        # Kept across rows: if one has only `image` and the next only `solution`, neither column is the lone one.
        self._image_columns: dict[Any, None] = {}
        # The rows of `Taskset.to_frame` are tasks already: their fields have their names, and their prompts are whole.
        self._holds_tasks = columns[:3] == FRAME_COLUMNS and prompt in (None, "prompt")
        self._make_prompt = self._prompt_maker("prompt" if self._holds_tasks else prompt, columns)
        if answer is not None:
            column = _find_column(answer, columns)
            if column is None:
                raise ConfigError(f"answer={answer!r} is not a column.{_listing(columns, str(answer))}")
            if column in self._fields:
                raise ConfigError(f"The column {column!r} cannot be both the prompt and the answer. Give a template.")
            self._assign(column, "answer")
        if self._holds_tasks:
            self._keep_field_names(columns[3:])
        for column in sorted((column for column in columns if column not in self._fields), key=_naming_order):
            self._new_field(column)

    def data(self, row: Row, position: int) -> RowData:
        try:
            values = self._values(row)
            data = RowData(idx=position, **values)
        except ValidationError as error:
            raise ConfigError(f"Row {position}: {explain(error)}") from None
        except ConfigError as error:
            raise ConfigError(f"Row {position}: {error}") from error.__cause__
        # Rows with the same columns can share this set, since the data is frozen. It is a fifth of a task's memory.
        names = self._field_sets.setdefault(tuple(values), data.__pydantic_fields_set__)
        object.__setattr__(data, "__pydantic_fields_set__", names)
        return data

    def _values(self, row: Row) -> dict[str, Any]:
        if self._holds_tasks:
            row = {column: _read_literal(value) for column, value in row.items() if column not in FRAME_COLUMNS[:2]}
        may_hold_images = any(is_content_image(value) or type(value) in (list, tuple, dict) for value in row.values())
        if may_hold_images:
            row = {column: _read_image_files(value) for column, value in row.items()}
        fields = {self._fields.get(column) or self._new_field(column): value for column, value in row.items()}
        if getattr(fields.get("task_image"), "ndim", 0) == 3 or hasattr(fields.get("task_image"), "read"):
            raise ConfigError(
                "its image is an array or an open file, which the model would not be shown. Convert it with "
                "PIL.Image.fromarray or PIL.Image.open. If it is not for the model, rename the column."
            )
        prompt = self._make_prompt(row)
        fields["prompt"] = prompt if type(prompt) is str and not may_hold_images else _as_prompt(prompt)
        if may_hold_images and not self._holds_tasks:
            fields["prompt"] = self._with_images(fields["prompt"], row)
        for name in _TEXT_FIELDS:
            if name in fields:
                text = _as_text(fields[name])
                fields[name] = text if self._holds_tasks else text or None
        return fields

    def _with_images(self, prompt: Any, row: Row) -> Any:
        """The prompt with the row's lone image column. A template or function that gave any image has chosen."""
        # An answer is never shown to the model unasked.
        found = {column: images_in(row[column]) for column in row if self._fields[column] not in ("prompt", "answer")}
        found = {column: images for column, images in found.items() if images}
        if isinstance(prompt, list | tuple) and any(map(is_image_placeholder, _parts_of(prompt))):
            return _fill_placeholders(prompt, self._lone(found))
        if not found:
            return prompt
        prompt = parse_prompt(prompt)
        shown = set(map(_identity, prompt_images(prompt)))
        if shown and "prompt" not in self._taken:
            return prompt
        if shown:
            found = {column: images for column, images in found.items() if not shown.issuperset(map(_identity, images))}
        return _before_last_question(prompt, self._lone(found)) if found else prompt

    def _lone(self, found: dict[Any, list[Any]]) -> list[Any]:
        self._image_columns.update(dict.fromkeys(found))
        if len(self._image_columns) > 1:
            raise ConfigError(
                f"several columns hold images: {', '.join(map(repr, self._image_columns))}. Place those that the model "
                'is to see with a template, such as prompt="{image} {question}", or with a function of the row that '
                "returns a list of images and texts."
            )
        return next(iter(found.values()), [])

    def _keep_field_names(self, columns: list[Any]) -> None:
        for column in columns:
            name = column.removeprefix("task_") if column in ("task_task_idx", "task_task_key") else str(column)
            is_taken = column in self._fields or name in self._taken
            # A row cannot set up a sandbox, so such a column is renamed as any row's is, and a run warns of it.
            if name.isidentifier() and not is_taken and name not in {*SANDBOX_FIELDS, *INJECTED_NAMES, "idx", "self"}:
                self._assign(column, name)

    def _prompt_maker(self, prompt: PromptSource, columns: list[Any]) -> Callable[[Row], Any]:
        if callable(prompt):
            return prompt
        if not isinstance(prompt, str | int | None):
            raise ConfigError(f"prompt= takes a column, a template or a function, not {one_line(repr(prompt))}.")
        column = _prompt_column(columns) if prompt is None else _find_column(prompt, columns)
        # Names match without their punctuation, but "{question}?" is a template.
        if column is None or (column != prompt and "{" in str(prompt)):
            return functools.partial(_fill_template, _parse_template(str(prompt), columns))
        self._assign(column, "prompt")
        return functools.partial(_prompt_in, column, field_name(column) == "messages")

    def _new_field(self, column: Any) -> str:
        name = field_name(column) or "unnamed"
        twin = self._spellings.setdefault(spelling(column), column)
        if twin != column:
            raise ConfigError(f"The columns {twin!r} and {column!r} would both be called {name!r}. Rename one.")
        while not _is_free(name) or name in self._taken:
            name = f"task_{name}"
        self._assign(column, name)
        return name

    def _assign(self, column: Any, name: str) -> None:
        self._fields[column] = name
        self._taken.add(name)


def _prompt_column(columns: list[Any]) -> Any:
    candidates = [column for column in columns if field_name(column) in PROMPT_COLUMNS]
    if len(candidates) != 1:
        raise ConfigError(
            f"The prompt is the one column called {', '.join(PROMPT_COLUMNS[:-1])} or {PROMPT_COLUMNS[-1]}, and there "
            f'are {len(candidates)} such. Name one with prompt="column", or give a template.{_listing(columns)}'
        )
    return candidates[0]


def _is_free(name: str) -> bool:
    return name not in _RESERVED and not keyword.iskeyword(name) and not name[:1].isdigit()


def _naming_order(column: Any) -> tuple[bool, str]:
    # A column that already has its field's name keeps it, and the order of the columns never changes a key.
    return spelling(column) != field_name(column) or not _is_free(field_name(column)), spelling(column)


def _prompt_in(column: Any, holds_chat: bool, row: Row) -> Any:
    if column not in row:
        raise ConfigError(f"it has no {column!r}.{_listing(list(row))}")
    return parse_chat(row[column], column) if holds_chat and isinstance(row[column], str) else row[column]


def _as_prompt(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, Mapping | BaseModel) or is_content_image(value):
        return [value]
    return value if isinstance(value, list | tuple | bytes) else _as_text(value)


def _as_text(value: Any) -> str | None:
    if isinstance(value, float) and (math.isnan(value) or value.is_integer()):
        # pandas turns a column of whole numbers into floats once a value is missing.
        return None if math.isnan(value) else str(int(value))
    return None if value is None else str(value)
