"""What a list of tasks looks like: prompt lengths, duplicates, and the spread of each field."""

import json
import math
import operator
import re
from collections import Counter
from collections.abc import Callable

from vfnb.records.task_data import to_json
from vfnb.records.task_images import images_as_labels
from vfnb.tasks.selection import AnyTask

_COMPARISON = re.compile(r"(<=|>=|<|>)\s*(\S+)")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class TaskSurvey:
    """Fields are held as text, by task position; a task that lacks one has the empty text."""

    def __init__(self) -> None:
        self.tasks: list[AnyTask] = []
        self.prompts: list[str] = []
        self.fields: dict[str, dict[int, str]] = {}
        self.haystacks: list[str] = []
        self.empty: list[int] = []
        self._by_prompt: dict[str, list[int]] = {}

    def add(self, task: AnyTask) -> None:
        position, saved, prompt = len(self.tasks), to_json(task.data), task.data.prompt_text
        texts = {
            name: _as_text(value) for name, value in images_as_labels(saved).items() if name not in ("idx", "prompt")
        }
        for name, text in texts.items():
            self.fields.setdefault(name, {})[position] = text
        self.tasks.append(task)
        self.prompts.append(prompt)
        self.haystacks.append("\n".join([prompt, *texts.values()]).casefold())
        whole = _as_text(saved.get("prompt"))
        if prompt.strip() or '"image_url"' in whole:
            self._by_prompt.setdefault(" ".join(whole.casefold().split()), []).append(position)
        else:
            self.empty.append(position)

    def duplicates(self) -> list[list[int]]:
        """Groups of tasks whose prompts differ only in letter case and spacing."""
        return [group for group in self._by_prompt.values() if len(group) > 1]

    def values(self, field: str) -> Counter[str]:
        return Counter(self.fields[field].get(position, "") for position in range(len(self.tasks)))

    def field_test(self, field: str, wanted: str) -> Callable[[int], bool]:
        """`>3` compares numbers, one of the field's values matches exactly, and other text is searched for."""
        column = self.fields[field]
        if (comparison := _COMPARISON.fullmatch(wanted)) and not math.isnan(bound := as_number(comparison[2])):
            return lambda position: _OPERATORS[comparison[1]](as_number(column.get(position, "")), bound)
        if wanted in column.values():
            return lambda position: column.get(position) == wanted
        return lambda position: wanted.casefold() in column.get(position, "").casefold()


def as_number(text: str) -> float:
    """NaN for anything but a finite number."""
    try:
        return float(text) if math.isfinite(float(text)) else math.nan
    except ValueError:
        return math.nan


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
