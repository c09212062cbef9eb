"""`tasks.explore()`: the explorer of a taskset."""

import itertools
import json
import math
import operator
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence

import ipywidgets as widgets

from vfnb.records.images import images_as_labels
from vfnb.records.task_data import to_json
from vfnb.support.text import count, one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset
from vfnb.views import html
from vfnb.views.cards import run
from vfnb.views.cards.objects import task_card
from vfnb.views.explorer.browser import Browser, dropdown, search_box
from vfnb.views.html import Markup, tag

_COMPARISON = re.compile(r"(<=|>=|<|>)\s*(\S+)")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_BATCH, _BATCH_IF_INFINITE = 20_000, 200
_FIELDS_AT_A_GLANCE = 8
_TOP_VALUES = 4
_SUGGESTIONS = 50
_ORDERS = {"in task order": 0, "longest first": -1, "shortest first": 1}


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


class TaskExplorer(Browser):
    noun = "tasks"
    heading = f"{'idx':>6} {'chars':>6}  {'prompt':<72}  fields"

    def __init__(self, taskset: Taskset) -> None:
        self._taskset, self._unread, self._survey = taskset, iter(taskset), TaskSurvey()
        self._search = search_box("Search prompts and fields")
        self._field = dropdown([("any field", "")], 130, "Field to filter by")
        self._value = widgets.Combobox(placeholder="value, text or >3", layout={"width": "170px"})
        self._kind = dropdown(["all tasks", "duplicates", "empty prompts"], 130, "Which tasks")
        self._order = dropdown(list(_ORDERS), 130, "Order")
        self._more = widgets.Button(description="Read more tasks", layout={"width": "140px"})
        super().__init__([self._search, self._field, self._value, self._kind, self._order], [self._more])
        self._field.observe(self.guarded(self._suggest_values), "value")
        self._more.on_click(self.guarded(self._read_more))
        self._read_more()

    def glance(self) -> Markup:
        survey = self._survey
        lengths = list(map(len, survey.prompts))
        size = count(len(lengths), "task") if self._is_complete else f"the first {count(len(lengths), 'task')}"
        repeats = sum(len(group) - 1 for group in survey.duplicates())
        stats = [
            html.stat(f"{statistics.median(lengths or [0]):,.0f}", "median prompt, in characters"),
            html.stat(f"{max(lengths, default=0):,}", "longest"),
            html.stat(f"{repeats:,}", "duplicate prompts", "unscored" if repeats else None),
            html.stat(f"{len(survey.empty):,}", "empty prompts", "failed" if survey.empty else None),
            run.histogram(Counter(map(float, lengths)), "prompt length"),
        ]
        fields = [
            (one_line(name, 30), _spread(survey.values(name))) for name in list(survey.fields)[:_FIELDS_AT_A_GLANCE]
        ]
        hidden = len(survey.fields) - len(fields)
        return html.card(
            html.head(
                self._taskset.name, tag("span.dim", size + ("" if self._taskset.bounded else " of an infinite taskset"))
            ),
            tag("div.stats", *stats),
            html.facts(fields),
            tag("div.dim", f"and {count(hidden, 'more field')}") if hidden else None,
        )

    def find_matches(self) -> Sequence[int]:
        survey = self._survey
        kinds = {"duplicates": list(itertools.chain(*survey.duplicates())), "empty prompts": survey.empty}
        positions: Sequence[int] = kinds.get(self._kind.value, range(len(survey.tasks)))
        if text := self._search.value.strip().casefold():
            positions = [position for position in positions if text in survey.haystacks[position]]
        if wanted := self._value.value.strip():
            tests = [survey.field_test(name, wanted) for name in survey.fields if self._field.value in ("", name)]
            positions = [position for position in positions if any(test(position) for test in tests)]
        direction = _ORDERS[self._order.value]
        return sorted(positions, key=lambda position: direction * len(survey.prompts[position]))

    def line(self, position: int) -> str:
        survey = self._survey
        prompt = survey.prompts[position]
        fields = " · ".join(column[position] for column in survey.fields.values() if column.get(position))
        place = f"{survey.tasks[position].data.idx:>6} {len(prompt):>6,}"
        return f"{place}  {one_line(prompt, 72):<72}  {one_line(fields, 38)}"

    def detail(self, position: int) -> Markup:
        return task_card(self._survey.tasks[position])

    def _read_more(self) -> None:
        wanted, before = _BATCH if self._taskset.bounded else _BATCH_IF_INFINITE, len(self._survey.tasks)
        try:
            for task in itertools.islice(self._unread, wanted):
                self._survey.add(task)
        except Exception:
            self._more.disabled = True  # An iterator that has raised would look finished.
            raise
        self._is_complete = len(self._survey.tasks) - before < wanted
        self._more.layout.display = "none" if self._is_complete else None
        with self.updating():
            chosen = self._field.index
            self._field.options = [("any field", ""), *((one_line(name, 30), name) for name in self._survey.fields)]
            self._field.index = chosen
        self.redraw()

    def _suggest_values(self) -> None:
        values = self._survey.values(self._field.value).most_common(_SUGGESTIONS) if self._field.value else []
        # The browser's widget writes suggestions into the page as markup.
        self._value.options = [text for text, _ in values if 0 < len(text) <= 60 and not set(text) & set("<>&\"'")]


def _spread(values: Counter[str]) -> Markup:
    total, empty = values.total(), values.pop("", 0)
    numbers = [as_number(text) for text in values]
    if len(values) > 2 * _TOP_VALUES and not any(map(math.isnan, numbers)):
        median = statistics.median(as_number(text) for text in values.elements())
        parts = [tag("span", f"{min(numbers):,g} to {max(numbers):,g}, median {median:,g}")]
    elif values and values.most_common(1)[0][1] == 1 and len(values) > _TOP_VALUES:
        parts = [tag("span.dim", f"such as {one_line(next(iter(values)), 70)}")]
    else:
        top = values.most_common(_TOP_VALUES if len(values) > 2 * _TOP_VALUES else None)
        parts = [_share(text, tasks / total) for text, tasks in top]
    counts = count(len(values), "value") + (f", {empty:,} empty" if empty else "")
    return html.join([*parts, tag("span.dim", f" ({counts})")])


def _share(text: str, share: float) -> Markup:
    label = html.join([one_line(text, 24), tag("span.dim", f" · {share:.0%}" if share >= 0.005 else " · <1%")])
    return html.join([tag("span.share", label, style=f"--share:{share:.0%}"), " "])
