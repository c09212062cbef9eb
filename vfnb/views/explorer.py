"""The widgets of `run.explore()` and `tasks.explore()`."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd

from vfnb.analysis.outcomes import Outcome, averaged, repeats_of, roles_of
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import as_number
from vfnb.records.errors import describe
from vfnb.records.trace import STATUSES
from vfnb.support.text import count, figure, one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset
from vfnb.views import html
from vfnb.views.cards.run import dotted, histogram, line_end, status_stats
from vfnb.views.cards.transcript import episode_card, fields_of
from vfnb.views.html import Markup, tag
from vfnb.views.live.progress import button, widget_view

PAGE = 10

_TRUNCATED = "(any truncated)"
_MOST_SIDE_BY_SIDE = 8
_SLIDER_STOPS = 100
_EPISODES_SAMPLED = 20
_OPERATORS = {"<": pd.Series.lt, "<=": pd.Series.le, ">": pd.Series.gt, ">=": pd.Series.ge}
_BATCH, _BATCH_IF_INFINITE = 20_000, 200
_FIELDS_AT_A_GLANCE = 8
_TOP_VALUES = 4


class Menu(widgets.Dropdown):  # type: ignore[misc]
    """A menu of names, under a first entry whose value is empty and which chooses none of them."""

    def __init__(self, first: str, tooltip: str, width: int, names: Iterable[str] = ()) -> None:
        self._first = first
        super().__init__(tooltip=tooltip, layout={"width": f"{width}px"})
        self.offer(list(names))

    def offer(self, names: list[str]) -> None:
        chosen = self.value
        self.options = [(self._first, ""), *((one_line(name, 40), name) for name in names)]
        self.index = names.index(chosen) + 1 if chosen in names else 0


class Browser(widgets.VBox):  # type: ignore[misc]
    """The base of both explorers: a search, filters and an order over a frame, a paged list, and the chosen row.

    Only one page and one detail ever reach the browser, however many rows there are. A subclass gives `heading`,
    the columns that are `searched`, and its `orders`, each as a name, a column and whether it ascends.
    """

    noun: str
    heading: str
    searched: Sequence[str]
    orders: Sequence[tuple[str, str, bool]]

    def __init__(self, placeholder: str, filters: Sequence[Any], extras: Sequence[Any]) -> None:
        self._is_busy = True
        self._glance, self._counter, self._detail = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._search = widgets.Text(placeholder=placeholder, layout={"flex": "1 1 170px", "width": "auto"})
        self._order = Menu("in task order", "Order", 165, [name for name, _, _ in self.orders])
        self._list = widgets.Select(rows=PAGE, layout={"width": "auto"}).add_class("vf-list")
        self._previous = button(
            "",
            self.guarded(lambda: self._show_page(self._start - PAGE)),
            36,
            icon="chevron-left",
            tooltip="Previous page",
        )
        self._next = button(
            "", self.guarded(lambda: self._show_page(self._start + PAGE)), 36, icon="chevron-right", tooltip="Next page"
        )
        self._list.observe(self.guarded(self.show_detail), "value")
        controls = [self._search, *filters, self._order]
        for control in controls:
            control.observe(self.guarded(self._apply_filters), "value")
        row = {"flex_flow": "row wrap", "align_items": "center"}
        children = [
            widgets.HTML(html.style(), layout={"display": "none"}),
            self._glance,
            widgets.HBox(controls, layout=row),
            widgets.HTML(html.root(tag("pre.code.dim.heading", self.heading))),
            self._list,
            widgets.HBox([self._previous, self._next, self._counter, *extras], layout=row),
            self._detail,
        ]
        super().__init__(children, layout={"max_width": "984px"}, _dom_classes=["vf-explorer"])
        self.reload()
        self._is_busy = False

    def read(self) -> tuple[pd.DataFrame, Markup]:
        """The rows, numbered from 0, and a card that shows them at a glance."""
        raise NotImplementedError

    def narrowed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The rows that pass the subclass's own filters."""
        raise NotImplementedError

    def line(self, row: Any) -> str:
        raise NotImplementedError

    def detail(self, position: int) -> Markup:
        raise NotImplementedError

    def reload(self) -> None:
        self._frame, glance = self.read()
        self._glance.value = html.root(glance)
        self.__dict__.pop("_texts", None)
        self._apply_filters()

    def show_detail(self) -> None:
        position = self._list.value
        self._detail.value = html.root(
            tag("div.dim", "Nothing matches.") if position is None else self.detail(position)
        )

    def guarded(self, action: Callable[[], None]) -> Callable[..., None]:
        """A handler that shows its exception in the pane, since it would otherwise go only to JupyterLab's log.

        The changes that one handler makes to the controls call no other.
        """

        def handle(*_: object) -> None:
            if self._is_busy:
                return
            self._is_busy = True
            try:
                action()
            except Exception as error:
                self._detail.value = html.root(tag("div.note.failed", describe(error)))
            finally:
                self._is_busy = False

        return handle

    @functools.cached_property
    def _texts(self) -> list[str]:
        columns = (self._frame[name].fillna("") for name in self.searched)
        return ["\n".join(texts).casefold() for texts in zip(*columns, strict=True)]

    def _apply_filters(self) -> None:
        found = self._frame
        if wanted := self._search.value.strip().casefold():
            found = found.loc[[wanted in text for text in self._texts]]
        self._matches = self.narrowed(found)
        if self._order.value:
            _, column, ascending = self.orders[self._order.index - 1]
            self._matches = self._matches.sort_values(column, ascending=ascending, kind="stable")
        self._show_page(0)

    def _show_page(self, start: int) -> None:
        total = len(self._matches)
        # A quick click can arrive before its button is disabled.
        self._start = start = max(0, min(start, (total - 1) // PAGE * PAGE))
        shown = [(self.line(row), position) for position, row in self._matches[start : start + PAGE].iterrows()]
        self._list.options = shown
        self._list.index = 0 if shown else None
        self._previous.disabled, self._next.disabled = start == 0, start + PAGE >= total
        place = f"{start + 1:,}–{start + len(shown):,} of {total:,} {self.noun}" if shown else f"no {self.noun}"
        self._counter.value = html.root(tag("div.dim.counter", place))
        self.show_detail()

    _ipython_display_ = None  # That of ipywidgets 7 would be used in place of the method below.

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The widget and a still picture, for wherever a saved notebook is read without its kernel."""
        lines = "\n".join([self.heading, *(label for label, _ in self._list.options)])
        still = html.style() + self._glance.value + html.root(html.card(html.text_block(lines, code=True)))
        return {**widget_view(self), "text/html": still, "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Explorer of {len(self._matches):,} {self.noun}; run this cell in a notebook to use it>"


class EpisodeExplorer(Browser):
    """The explorer of a run's episodes."""

    heading = f"{'task':>6} {'roll':>4} {'reward':>9}  {'prompt':<42}  reply"
    searched = ("prompt", "reply", "error", "episode_id")
    orders = (
        ("lowest reward first", "reward", True),
        ("highest reward first", "reward", False),
        ("longest reply first", "length", False),
        ("shortest reply first", "length", True),
        ("most turns first", "turns", False),
        ("slowest first", "seconds", False),
    )

    def __init__(self, frames: FrameCache, state: Callable[[], str]) -> None:
        self._frames, self._state = frames, state
        self.noun = "repeats" if repeats_of(frames.run) > 1 else "episodes"
        self._status = Menu("any status", "Status", 110, STATUSES)
        self._stop = Menu("any ending", "Stop condition", 145)
        self._range = widgets.SelectionRangeSlider(
            description="reward",
            options=[0, 1],
            index=(0, 1),
            continuous_update=False,
            style={"description_width": "initial"},
            layout={"width": "300px"},
        )
        self._role = Menu("whole episode", "The role whose reward and reply are listed", 130)
        self._role.observe(self.guarded(self.reload), "value")
        self._together = widgets.Checkbox(description="Rollouts side by side", indent=False, layout={"width": "auto"})
        self._together.observe(self.guarded(self.show_detail), "value")
        refresh = button("Refresh", self.guarded(self.reload), 100, icon="refresh")
        filters = [self._status, self._stop, self._range]
        super().__init__("Search prompts, replies and errors", filters, [self._role, self._together, refresh])

    def read(self) -> tuple[pd.DataFrame, Markup]:
        frame, self._slots = self._frames.episodes(self._role.value or None)
        self._role.offer(self._roles())
        self._role.layout.display = None if self._role.options[2:] else "none"
        self._stop.offer([*frame["stop_condition"].dropna().unique(), *[_TRUNCATED] * int(frame["truncated"].any())])
        # The slider tells its stops apart by their labels, so it works on the rewards as those show them.
        rounded = frame["reward"].map({reward: float(f"{reward:.4g}") for reward in frame["reward"].unique()})
        self._fit_range(sorted(rounded.dropna().unique().tolist()))
        scores = frame.assign(unscored_repeats=0)
        if self.noun == "repeats":
            repeats = map(Outcome, self._slots, frame["task_idx"], frame["status"], frame["reward"])
            scores = pd.DataFrame(averaged(list(repeats)), columns=Outcome._fields)
        counts = status_stats(Counter(scores["status"].value_counts().to_dict()), scores["unscored_repeats"].sum())
        rewards: Any = scores["reward"].value_counts().to_dict()
        state = self._state()
        aside = count(len(scores), "episode") + (", listed by repeat" if self.noun == "repeats" else "")
        aside += " so far; Refresh for more" if state == "running" else ""
        glance = html.card(
            html.head(self._frames.run.path.name, html.pill(state), tag("span.right.dim", aside)),
            tag("div.stats", *counts, histogram(rewards, "reward")),
        )
        return frame.assign(length=frame["reply"].fillna("").str.len(), rounded=rounded), glance

    def narrowed(self, frame: pd.DataFrame) -> pd.DataFrame:
        if self._status.value:
            frame = frame[frame["status"] == self._status.value]
        if self._stop.value == _TRUNCATED:
            frame = frame[frame["truncated"]]
        elif self._stop.value:
            frame = frame[frame["stop_condition"] == self._stop.value]
        if self._is_narrowed():
            frame = frame[frame["rounded"].between(*self._range.value)]
        return frame

    def line(self, row: Any) -> str:
        outcome = figure(row["reward"]) if row["status"] == "scored" else row["status"]
        # A reply's answer is at its end, and an error's cause at its start.
        said = line_end(row["reply"], 60) if isinstance(row["reply"], str) else ""
        if row["status"] != "scored" and isinstance(row["error"], str):
            said = one_line(row["error"], 60)
        rollout = f"{row['rollout']}.{row['repeat']}" if self.noun == "repeats" else row["rollout"]
        return f"{row['task_idx']:>6} {rollout:>4} {outcome:>9}  {one_line(row['prompt'], 42):<42}  {said}"

    def detail(self, position: int) -> Markup:
        chosen = self._slots[position]
        if not self._together.value:
            return html.join(map(episode_card, self._frames.run.reader.episodes_of([chosen])))
        group = [slot for slot in self._slots if slot[:2] == chosen[:2] and slot.repeat == chosen.repeat]
        start = max(0, min(group.index(chosen), len(group) - _MOST_SIDE_BY_SIDE))
        shown = group[start : start + _MOST_SIDE_BY_SIDE]
        note = tag("div.dim", f"{len(shown)} of this task's {len(group)} rollouts") if len(shown) < len(group) else None
        return html.join([note, tag("div.columns", *map(episode_card, self._frames.run.reader.episodes_of(shown)))])

    def _roles(self) -> list[str]:
        """Every role, if the first episodes have several. That spares an ordinary run a second reading of its file."""
        with self._frames.run.snapshot() as (entries, load):
            whole = itertools.islice((entry for entry in entries if entry.status != "failed"), _EPISODES_SAMPLED)
            seen = {trace.agent.name for entry in list(whole) or entries[:1] for trace in load(entry).traces}
        return roles_of(self._frames.run) if len(seen) > 1 or self._role.value else []

    def _is_narrowed(self) -> bool:
        # The full range also lets through episodes that have no reward.
        return bool(self._range.index != (0, len(self._range.options) - 1))

    def _fit_range(self, rewards: list[float]) -> None:
        """Give the slider a stop at each reward, or at about a hundred of them. A chosen range stays chosen."""
        self._range.disabled = len(rewards) < 2
        stops = [*rewards[: -1 : 1 + len(rewards) // _SLIDER_STOPS], rewards[-1]] if rewards[1:] else [0, 1]
        low, high = self._range.value if self._is_narrowed() and rewards[1:] else (stops[0], stops[-1])
        self._range.options = [(f"\xa0{stop:g}\xa0", stop) for stop in stops]
        self._range.index = sum(stop <= low for stop in stops[1:]), sum(stop < high for stop in stops[:-1])


class TaskExplorer(Browser):
    """The explorer of a taskset, which reads it a batch at a time."""

    noun = "tasks"
    heading = f"{'idx':>6} {'chars':>6}  {'prompt':<72}  fields"
    searched = ("prompt", "fields")
    orders = (("longest first", "length", False), ("shortest first", "length", True))

    def __init__(self, taskset: Taskset) -> None:
        self._taskset, self._unread = taskset, iter(taskset)
        self._rows: list[dict[str, Any]] = []
        self._field = Menu("any field", "Field to filter by", 130)
        self._value = widgets.Text(placeholder="value, text or >3", layout={"width": "170px"})
        self._kind = Menu("all tasks", "Which tasks", 130, ["duplicates", "empty prompts"])
        self._more = button("Read more tasks", self.guarded(self.reload), 140)
        super().__init__("Search prompts and fields", [self._field, self._value, self._kind], [self._more])

    def read(self) -> tuple[pd.DataFrame, Markup]:
        wanted = len(self._rows) + (_BATCH if self._taskset.bounded else _BATCH_IF_INFINITE)
        # It stays disabled if the iterator raises, since that would then look finished.
        self._more.disabled = True
        self._rows.extend(map(_task_row, itertools.islice(self._unread, wanted - len(self._rows))))
        self._more.disabled = False
        is_complete = len(self._rows) < wanted
        self._more.layout.display = "none" if is_complete else None
        frame = pd.DataFrame(self._rows, columns=["task", "prompt", "length", "wording", "fields"], dtype=object)
        frame["empty prompts"] = frame["wording"] == ""
        frame["duplicates"] = frame["wording"].duplicated(keep=False) & ~frame["empty prompts"]
        self._fields = pd.DataFrame([row["texts"] for row in self._rows], index=frame.index, dtype=object)
        self._field.offer(list(self._fields.columns))
        return frame, self._card(frame, is_complete)

    def narrowed(self, frame: pd.DataFrame) -> pd.DataFrame:
        if self._kind.value:
            frame = frame[frame[self._kind.value]].sort_values("wording", kind="stable")
        if wanted := self._value.value.strip():
            names = [name for name in self._fields if self._field.value in ("", name)]
            found = {position for name in names for position in _matching(self._fields[name].dropna(), wanted)}
            frame = frame[frame.index.isin(found)]
        return frame

    def line(self, row: Any) -> str:
        place = f"{row['task'].data.idx:>6} {row['length']:>6,}"
        return f"{place}  {one_line(row['prompt'], 72):<72}  {one_line(row['fields'], 38)}"

    def detail(self, position: int) -> Markup:
        from vfnb.views.cards.objects import task_card

        return task_card(self._rows[position]["task"])

    def _card(self, frame: pd.DataFrame, is_complete: bool) -> Markup:
        lengths = frame["length"].astype(float) if len(frame) else pd.Series([0.0])
        size = count(len(frame), "task") if is_complete else f"the first {count(len(frame), 'task')}"
        repeats = frame["wording"][frame["duplicates"]].duplicated().sum()
        empty = frame["empty prompts"].sum()
        names = list(self._fields.columns)
        hidden = names[_FIELDS_AT_A_GLANCE:]
        return html.card(
            html.head(
                self._taskset.name, tag("span.dim", size + ("" if self._taskset.bounded else " of an infinite taskset"))
            ),
            tag(
                "div.stats",
                html.stat(f"{lengths.median():,.0f}", "median prompt, in characters"),
                html.stat(f"{lengths.max():,.0f}", "longest"),
                html.stat(f"{repeats:,}", "duplicate prompts", "unscored" if repeats else None),
                html.stat(f"{empty:,}", "empty prompts", "failed" if empty else None),
                histogram(Counter(lengths), "prompt length"),
            ),
            html.facts((one_line(name, 30), _spread(self._fields[name])) for name in names[:_FIELDS_AT_A_GLANCE]),
            tag("div.dim", f"and {count(len(hidden), 'more field')}") if hidden else None,
        )


def _task_row(task: AnyTask) -> dict[str, Any]:
    """A task with its fields as text. Prompts that differ only in letter case and spacing have the same `wording`."""
    prompt, texts = task.data.prompt_text, fields_of(task.data)
    whole = task.data.prompt if isinstance(task.data.prompt, str) else task.data.model_dump_json(include={"prompt"})
    wording = " ".join(whole.casefold().split()) if prompt.strip() or '"image_url"' in whole else ""
    fields = dotted(*texts.values())
    return {"task": task, "prompt": prompt, "length": len(prompt), "wording": wording, "fields": fields, "texts": texts}


def _matching(column: "pd.Series[Any]", wanted: str) -> Any:
    """The positions that match. `>3` compares numbers, a whole value must be equal, and other text is searched for."""
    comparison = re.fullmatch(r"([<>]=?)\s*(\S+)", wanted)
    if comparison and as_number(comparison[2]) is not None:
        return column.index[_OPERATORS[comparison[1]](column.map(as_number).astype(float), float(comparison[2]))]
    exact = column.index[column == wanted]
    return exact if len(exact) else column.index[column.str.contains(wanted, case=False, regex=False)]


def _spread(column: "pd.Series[Any]") -> Markup:
    """A field's values in brief: the range of many numbers, an example of texts that all differ, or the commonest."""
    filled = column[column.notna() & (column != "")]
    values = Counter(filled)
    numbers = filled.map(as_number).astype(float)
    has_many = len(values) > 2 * _TOP_VALUES
    if has_many and numbers.notna().all():
        parts = [tag("span", f"{numbers.min():,g} to {numbers.max():,g}, median {numbers.median():,g}")]
    elif len(filled) == len(values) > _TOP_VALUES:
        parts = [tag("span.dim", f"such as {one_line(filled.iloc[0], 70)}")]
    else:
        top = values.most_common(_TOP_VALUES if has_many else None)
        parts = [_share(text, tasks / len(column)) for text, tasks in top]
    empty = len(column) - len(filled)
    return html.join(
        [*parts, tag("span.dim", f" ({count(len(values), 'value')}{f', {empty:,} empty' if empty else ''})")]
    )


def _share(text: str, share: float) -> Markup:
    label = html.join([one_line(text, 24), tag("span.dim", f" · {share:.0%}" if share >= 0.005 else " · <1%")])
    return html.join([tag("span.share", label, style=f"--share:{share:.0%}"), " "])
