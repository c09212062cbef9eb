"""`run.explore()`: the explorer of a run's episodes."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd

from vfnb.analysis.outcomes import Measure, repeats_of, roles_of
from vfnb.analysis.query import FrameCache
from vfnb.records.trace import STATUSES
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, figure, one_line
from vfnb.views import html
from vfnb.views.cards import run as run_card
from vfnb.views.cards.transcript import episode_card
from vfnb.views.explorer.browser import Browser, dropdown, search_box
from vfnb.views.html import Markup, tag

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


class EpisodeExplorer(Browser):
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
        """The full range also lets through episodes that have no reward."""
        slider = self._range
        return bool(slider.value[1] - slider.value[0] < slider.max - slider.min - slider.step / 2)

    def _searchable(self) -> list[str]:
        if self._haystacks is None:
            columns = (_texts(self._frame[name]) for name in ("prompt", "reply", "error", "episode_id"))
            self._haystacks = ["\n".join(texts).casefold() for texts in zip(*columns, strict=True)]
        return self._haystacks


def _starts_with_several_roles(run: SavedRun) -> bool:
    """Spares an ordinary run a second reading of its file."""
    with run.snapshot() as (entries, load):
        whole = itertools.islice((entry for entry in entries if entry.status != "failed"), _EPISODES_SAMPLED)
        return len({trace.agent.name for entry in list(whole) or entries[:1] for trace in load(entry).traces}) > 1


def _texts(column: "pd.Series[Any]") -> "pd.Series[Any]":
    return column.astype(object).where(column.notna(), "")
