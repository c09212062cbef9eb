"""The widgets of `run.explore()` and `tasks.explore()`."""

import contextlib
import itertools
import json
import math
import operator
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd

from vfnb.analysis.outcomes import Measure, repeats_of, roles_of
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import as_number
from vfnb.records.errors import describe
from vfnb.records.images import images_as_labels
from vfnb.records.task_data import to_json
from vfnb.records.trace import STATUSES
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, figure, one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset
from vfnb.views import html
from vfnb.views.cards import run as run_card
from vfnb.views.cards.objects import task_card
from vfnb.views.cards.transcript import episode_card
from vfnb.views.html import Markup, tag

PAGE = 10

_ORDERS = {
    "in task order": None,
    "lowest reward first": ("reward", True),
    "highest reward first": ("reward", False),
    "longest reply first": ("length", False),
    "shortest reply first": ("length", True),
    "most turns first": ("turns", False),
    "slowest first": ("seconds", False),
}
_TRUNCATED = "(any truncated)"
_MOST_SIDE_BY_SIDE = 8
_EPISODES_SAMPLED = 20

_COMPARISON = re.compile(r"(<=|>=|<|>)\s*(\S+)")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_BATCH, _BATCH_IF_INFINITE = 20_000, 200
_FIELDS_AT_A_GLANCE = 8
_TOP_VALUES = 4
_SUGGESTIONS = 50
_TASK_ORDERS = {"in task order": 0, "longest first": -1, "shortest first": 1}


def dropdown(options: Sequence[Any], width: int, tooltip: str) -> Any:
    return widgets.Dropdown(options=options, tooltip=tooltip, layout={"width": f"{width}px"})


def search_box(placeholder: str) -> Any:
    return widgets.Text(placeholder=placeholder, layout={"flex": "1 1 170px", "width": "auto"})


class Browser(widgets.VBox):  # type: ignore[misc]
    """The base of both explorers: filters, a paged list, and a pane for the chosen row.

    Only one page and one detail ever reach the browser, however many rows there are.
    """

    noun: str
    heading: str

    def __init__(self, filters: Sequence[Any], extras: Sequence[Any]) -> None:
        self._matches: Sequence[int] = ()
        self._page = 0
        self._is_updating = False
        self._glance, self._counter, self._detail = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._list = widgets.Select(rows=PAGE, layout={"width": "auto"}).add_class("vf-list")
        self._previous, self._next = (
            widgets.Button(icon=f"chevron-{side}", tooltip=tooltip, layout={"width": "36px"})
            for side, tooltip in (("left", "Previous page"), ("right", "Next page"))
        )
        self._previous.on_click(self.guarded(lambda: self._show_page(self._page - 1)))
        self._next.on_click(self.guarded(lambda: self._show_page(self._page + 1)))
        self._list.observe(self.guarded(self.show_detail), "value")
        for control in filters:
            control.observe(self.guarded(self.apply_filters), "value")
        row = {"flex_flow": "row wrap", "align_items": "center"}
        children = [
            widgets.HTML(html.style(), layout={"display": "none"}),
            self._glance,
            widgets.HBox(list(filters), layout=row),
            widgets.HTML(html.root(tag("pre.code.dim.heading", self.heading))),
            self._list,
            widgets.HBox([self._previous, self._next, self._counter, *extras], layout=row),
            self._detail,
        ]
        super().__init__(children, layout={"max_width": "984px"})
        self.add_class("vf-explorer")

    def glance(self) -> Markup:
        raise NotImplementedError

    def find_matches(self) -> Sequence[int]:
        """The positions of the rows that pass the filters, in the order to list them."""
        raise NotImplementedError

    def line(self, position: int) -> str:
        raise NotImplementedError

    def detail(self, position: int) -> Markup:
        raise NotImplementedError

    def redraw(self) -> None:
        self._glance.value = html.root(self.glance())
        self.apply_filters()

    def apply_filters(self) -> None:
        self._matches = self.find_matches()
        self._show_page(0)

    def show_detail(self) -> None:
        position = self._list.value
        self._detail.value = html.root(
            tag("div.dim", "Nothing matches.") if position is None else self.detail(position)
        )

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Changes to the controls inside it call no handler."""
        before, self._is_updating = self._is_updating, True
        try:
            yield
        finally:
            self._is_updating = before

    def guarded(self, action: Callable[[], None]) -> Callable[[object], None]:
        """A handler that shows its exception in the pane, since it would otherwise go only to JupyterLab's log."""

        def handle(_: object) -> None:
            try:
                if not self._is_updating:
                    action()
            except Exception as error:
                self._detail.value = html.root(tag("div.note.failed", describe(error)))

        return handle

    def _show_page(self, page: int) -> None:
        total = len(self._matches)
        self._page = max(0, min(page, (total - 1) // PAGE))
        start = self._page * PAGE
        shown = [int(position) for position in self._matches[start : start + PAGE]]
        with self.updating():
            self._list.options = [(self.line(position), position) for position in shown]
            self._list.index = 0 if shown else None
        self._previous.disabled, self._next.disabled = start == 0, start + PAGE >= total
        place = f"{start + 1:,}–{start + len(shown):,} of {total:,} {self.noun}" if shown else f"no {self.noun}"
        self._counter.value = html.root(tag("div.dim.counter", place))
        self.show_detail()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The widget and a still picture, for wherever a saved notebook is read without its kernel."""
        lines = "\n".join([self.heading, *(label for label, _ in self._list.options)])
        still = html.page(self.glance(), html.card(html.text_block(lines, code=True)))
        return {**super()._repr_mimebundle_(**options), "text/html": still, "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Explorer of {len(self._matches):,} {self.noun}; run this cell in a notebook to use it>"


class EpisodeExplorer(Browser):
    """The explorer of a run's episodes."""

    noun = "episodes"
    heading = f"{'task':>6} {'roll':>4} {'reward':>9}  {'prompt':<42}  reply"

    def __init__(self, frames: FrameCache, state: Callable[[], str]) -> None:
        self._frames, self._state = frames, state
        self._search = search_box("Search prompts, replies and errors")
        self._status = dropdown([("any status", ""), *((name, name) for name in STATUSES)], 110, "Status")
        self._stop = dropdown([("any ending", "")], 145, "Stop condition")
        self._order = dropdown(list(_ORDERS), 165, "Order")
        self._range = widgets.FloatRangeSlider(
            description="reward",
            continuous_update=False,
            value=(0, 100),
            style={"description_width": "initial"},
            layout={"width": "300px"},
        )
        self._together = widgets.Checkbox(description="Rollouts side by side", indent=False, layout={"width": "auto"})
        self._role = dropdown([("whole episode", "")], 130, "The role whose reward and reply are listed")
        refresh = widgets.Button(description="Refresh", icon="refresh", layout={"width": "100px"})
        filters = [self._search, self._status, self._stop, self._range, self._order]
        super().__init__(filters, [self._role, self._together, refresh])
        self._role.observe(self.guarded(self._read), "value")
        self._together.observe(self.guarded(self.show_detail), "value")
        refresh.on_click(self.guarded(self._read))
        self._read()

    def glance(self) -> Markup:
        frame, state = self._frame, self._state()
        statuses: Any = Counter(frame["status"].value_counts().to_dict())
        rewards: Any = frame["reward"].value_counts().to_dict()
        unscored_repeats = 0
        if self._has_repeats:
            scores = Measure(agent=self._role.value or None).scores(self._frames.run)
            statuses = Counter(score.status for score in scores)
            rewards = Counter(score.reward for score in scores if score.status == "scored")
            unscored_repeats = sum(score.unscored_repeats for score in scores)
        counts = *run_card.status_stats(statuses), run_card.repeats_stat(unscored_repeats)
        aside = count(statuses.total(), "episode") + (", listed by repeat" if self._has_repeats else "")
        aside += " so far; Refresh for more" if state == "running" else ""
        return html.card(
            html.head(self._frames.run.path.name, html.pill(state), tag("span.right.dim", aside)),
            tag("div.stats", *counts, run_card.histogram(rewards, "reward")),
        )

    def find_matches(self) -> Sequence[int]:
        frame = self._frame
        keep = np.ones(len(frame), dtype=bool)
        if self._status.value:
            keep &= frame["status"] == self._status.value
        if self._stop.value:
            keep &= (
                frame["truncated"] if self._stop.value == _TRUNCATED else frame["stop_condition"] == self._stop.value
            )
        if self._is_narrowed():
            slack = 1e-6 * self._range.step
            keep &= frame["reward"].between(self._range.value[0] - slack, self._range.value[1] + slack)
        if text := self._search.value.strip().casefold():
            keep &= np.array([text in haystack for haystack in self._searchable()], dtype=bool)
        positions: Any = np.flatnonzero(keep)
        if order := _ORDERS[self._order.value]:
            column = _texts(frame["reply"]).map(len) if order[0] == "length" else frame[order[0]]
            positions = column.iloc[positions].sort_values(ascending=order[1], kind="stable").index.to_numpy()
        return positions  # type: ignore[no-any-return]

    def line(self, position: int) -> str:
        row = self._frame.iloc[position]
        outcome = figure(row["reward"]) if row["status"] == "scored" else row["status"]
        said = next(
            (text for text in (row["status"] != "scored" and row["error"], row["reply"]) if isinstance(text, str)), ""
        )
        # A reply's answer is at its end, and an error's cause at its start.
        said = one_line(said, 60) if said == row["error"] else run_card.line_end(said, 60)
        rollout = f"{row['rollout']}.{row['repeat']}" if self._has_repeats else row["rollout"]
        place = f"{row['task_idx']:>6} {rollout:>4} {outcome:>9}"
        return f"{place}  {one_line(row['prompt'], 42):<42}  {said}"

    def detail(self, position: int) -> Markup:
        chosen = self._slots[position]
        if not self._together.value:
            return html.join(map(episode_card, self._frames.run.load([chosen])))
        group = [slot for slot in self._slots if slot[:2] == chosen[:2] and slot.repeat == chosen.repeat]
        start = max(0, min(group.index(chosen), len(group) - _MOST_SIDE_BY_SIDE))
        shown = group[start : start + _MOST_SIDE_BY_SIDE]
        note = tag("div.dim", f"{len(shown)} of this task's {len(group)} rollouts") if len(shown) < len(group) else None
        return html.join([note, tag("div.columns", *map(episode_card, self._frames.run.load(shown)))])

    def _read(self) -> None:
        run, role = self._frames.run, self._role.value or None
        self._frame, self._slots = self._frames.episodes(role)
        self._has_repeats = repeats_of(run) > 1
        self.noun = "repeats" if self._has_repeats else "episodes"
        roles = roles_of(run) if role or _starts_with_several_roles(run) else []
        self._haystacks: list[str] | None = None
        endings = [
            *self._frame["stop_condition"].dropna().unique(),
            *[_TRUNCATED] * int(self._frame["truncated"].any()),
        ]
        with self.updating():
            self._role.options = [("whole episode", ""), *((one_line(name, 40), name) for name in roles)]
            self._role.index = roles.index(role) + 1 if role in roles else 0
            self._role.layout.display = None if roles[1:] else "none"
            chosen = self._stop.value
            self._stop.options = [("any ending", ""), *((one_line(ending, 40), ending) for ending in endings)]
            self._stop.index = endings.index(chosen) + 1 if chosen in endings else 0
            self._fit_range(self._frame["reward"].min(), self._frame["reward"].max())
        self.redraw()

    def _fit_range(self, low: float, high: float) -> None:
        slider, narrowed = self._range, self._range.value if self._is_narrowed() else None
        slider.disabled = not low < high
        if slider.disabled:
            low = 0.0 if math.isnan(low) else low
            high = low + 1
        step = 10 ** math.floor(math.log10((high - low) / 20))
        with slider.hold_trait_notifications():
            slider.min, slider.max = (
                round(bound(edge / step) * step, 12) for bound, edge in ((math.floor, low), (math.ceil, high))
            )
            slider.step, slider.readout_format = step, f".{max(0, -round(math.log10(step)))}f"
        slider.value = narrowed or (slider.min, slider.max)

    def _is_narrowed(self) -> bool:
        """Whether the reward's slider filters. The full range also lets through episodes that have no reward."""
        slider = self._range
        return bool(slider.value[1] - slider.value[0] < slider.max - slider.min - slider.step / 2)

    def _searchable(self) -> list[str]:
        if self._haystacks is None:
            columns = (_texts(self._frame[name]) for name in ("prompt", "reply", "error", "episode_id"))
            self._haystacks = ["\n".join(texts).casefold() for texts in zip(*columns, strict=True)]
        return self._haystacks


def _starts_with_several_roles(run: SavedRun) -> bool:
    """Whether the first episodes have several roles, which spares an ordinary run a second reading of its file."""
    with run.snapshot() as (entries, load):
        whole = itertools.islice((entry for entry in entries if entry.status != "failed"), _EPISODES_SAMPLED)
        return len({trace.agent.name for entry in list(whole) or entries[:1] for trace in load(entry).traces}) > 1


def _texts(column: "pd.Series[Any]") -> "pd.Series[Any]":
    return column.astype(object).where(column.notna(), "")


class TaskSurvey:
    """The tasks read so far, with their fields as text by position. A task that lacks a field has the empty text."""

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
        comparison = _COMPARISON.fullmatch(wanted)
        if comparison and as_number(comparison[2]) is not None:
            holds, bound = _OPERATORS[comparison[1]], float(comparison[2])
            numbers = {position: as_number(text) for position, text in column.items()}
            return {at for at, number in numbers.items() if number is not None and holds(number, bound)}.__contains__
        if wanted in column.values():
            return lambda position: column.get(position) == wanted
        return lambda position: wanted.casefold() in column.get(position, "").casefold()


def _as_text(value: object) -> str:
    return (value or "") if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


class TaskExplorer(Browser):
    """The explorer of a taskset, which reads it a batch at a time."""

    noun = "tasks"
    heading = f"{'idx':>6} {'chars':>6}  {'prompt':<72}  fields"

    def __init__(self, taskset: Taskset) -> None:
        self._taskset, self._unread, self._survey = taskset, iter(taskset), TaskSurvey()
        self._search = search_box("Search prompts and fields")
        self._field = dropdown([("any field", "")], 130, "Field to filter by")
        self._value = widgets.Combobox(placeholder="value, text or >3", layout={"width": "170px"})
        self._kind = dropdown(["all tasks", "duplicates", "empty prompts"], 130, "Which tasks")
        self._order = dropdown(list(_TASK_ORDERS), 130, "Order")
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
            run_card.histogram(Counter(map(float, lengths)), "prompt length"),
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
        direction = _TASK_ORDERS[self._order.value]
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
    if len(values) > 2 * _TOP_VALUES and None not in map(as_number, values):
        numbers = list(map(float, values.elements()))
        median = statistics.median(numbers)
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
