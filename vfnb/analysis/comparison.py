"""Two runs, paired by task."""

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from pydantic_core import to_json

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, Outcome, Ranges, grouped, planned_episodes, scores_with_fields
from vfnb.analysis.summary import (
    Summary,
    Tally,
    TaskId,
    interval_in_words,
    mean_of,
    standard_error,
    summary_frame,
    t_interval,
)
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun
from vfnb.store.source import Section, Sections, SourceText, read_sections
from vfnb.support.notebook import Shown, view
from vfnb.support.text import count, printable, signed

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from vfnb.views.explorer.explorer import Explorer

_TIE = 1e-9

SAME_REPLIES = "the same replies, scored again"
"""The verdict where only the scoring differs, so that a higher mean is no better model."""


class TaskResult(NamedTuple):
    """One task's mean reward in one run."""

    task_idx: int
    task_key: str
    prompt: str
    cluster: Hashable
    mean: float
    task: TaskId


class Side:
    """One run's mean reward for each task, by what tasks are paired on."""

    def __init__(self, run: SavedRun, measure: Measure, on: str, missing: float | None, cluster: str | None) -> None:
        self.run, self.measure = run, measure
        weights: dict[str, float] = {}

        def read(row: Row) -> tuple[str, str, int, bool]:
            for trace in rows.traces_of(row, measure.agent) if measure.name is None else ():
                weights.update((name, reward["weight"]) for name, reward in trace["rewards"].items() if reward)
            replies = [node["message"] for trace in row["traces"] for node in trace["nodes"] if node["sampled"]]
            data = row["task"]["data"]
            return row["task"].get("key"), rows.prompt_text(data), hash(to_json(replies)), "step" in data

        found = scores_with_fields(run, measure, [on, cluster], read)
        self.scores = [score for score, _ in found]
        tally = Tally(self.scores, missing)
        self.name = run.path.name
        facts = run.facts()
        sampling = sorted((facts.get("sampling") or {}).items())
        self.settings = {
            "model": str(facts.get("model") or ""),
            "system prompt": (facts.get("env") or {}).get("system_prompt") or "",
            "sampling": ", ".join(f"{key}={value}" for key, value in sampling if value is not None),
            "rewards": ", ".join(name + f" × {weight:g}" * (weight != 1) for name, weight in sorted(weights.items())),
        }
        self.code = _code_of(run, facts.get("env") or {})
        clusters = run.clusters()
        self.summary: Summary = tally.summary(clusters, planned_episodes(run))
        self.tasks: dict[Hashable, TaskResult] = {}
        self.pooled: list[Outcome] = []
        """The scores, with a task's rollouts at all training steps under its first."""
        self._places: dict[Hashable, tuple[Hashable, int]] = {}
        sizes: Counter[Hashable] = Counter()
        for task, items in grouped(found, lambda item: item[0].slot[:2]).items():
            last, ((value, group), (key, prompt, _, has_step)) = items[-1]
            pair = value, last.slot.occurrence
            unit = clusters.get(task, pair) if group is None else group
            result = TaskResult(last.task_idx, key, prompt, unit, math.nan, task)
            first = self.tasks.setdefault(pair, result)
            if value is None or not (first is result or (has_step and first.task_key == key)):
                fault = "lacks it" if value is None else f"shares {value!r} with another"
                raise ConfigError(
                    f"Tasks cannot be paired on {on!r}: in {self.name}, task {last.task_idx} {fault}. "
                    "Give on= a field that tells them apart."
                )
            for score, _ in items:
                self._places[score.slot[:3]] = pair, sizes[pair] + score.slot.rollout
                self.pooled.append(score if first is result else score._replace(slot=Slot(*first.task, 0)))
            sizes[pair] += 1 + max(score.slot.rollout for score, _ in items)
        means = Tally(self.pooled, missing).task_means()
        self.tasks = {pair: one._replace(mean=means.get(one.task, math.nan)) for pair, one in self.tasks.items()}
        self.replies = {self.place_of(score): replies for score, (_, (_, _, replies, _)) in found}
        """A hash of all that the model wrote in each episode."""

    def place_of(self, score: Outcome) -> tuple[Hashable, int]:
        """What pairs an episode with one of the other run: its task, and which rollout it is."""
        return self._places[score.slot[:3]]


def _code_of(run: SavedRun, env: Row) -> Sections:
    """A run of the first release has only the versions of its signals."""
    signals = env.get("signals") or {}
    versions = {key.replace("/", " ", 1): Section(version=signal.get("version")) for key, signal in signals.items()}
    return read_sections(run.path) or versions


def _diff(a: Side, b: Side) -> Iterator[str]:
    """The lines of a unified diff, a section at a time, of the settings and the code that differ."""
    are_whole = "packages" in a.code and "packages" in b.code
    old, new = ({name: Section(text=text) for name, text in side.settings.items()} | side.code for side in (a, b))
    for title in (title for title in old | new if are_whole or (title in old and title in new)):
        before, after = old.get(title, Section()), new.get(title, Section())
        # Under one version, texts differ only by what the code's own counters and logs held.
        if before.version == after.version and (before.version or before.text == after.text):
            continue
        first, second = (
            section.text.splitlines() if are_whole or not section.version else [] for section in (before, after)
        )
        lines = itertools.islice(difflib.unified_diff(first, second, lineterm=""), 2, None)
        changes = [" …" if line.startswith("@@") else line for line in lines][1:]
        yield f"@@ {title} @@"
        yield from changes or ["  Its version differs: other data, or code that was not saved."]


class Comparison(Shown):
    """`b` minus `a`, over the tasks that both have scored. Pairing cancels out how hard each task is.

    Attributes:
        difference: The mean of the tasks' differences, with its `stderr` and 95% `interval`.
        bounds: The least and the most that the difference could be, with missing rewards anywhere in the range seen.
            They also cover a task that the difference leaves out because all its rewards are missing on one side.
        wins: Tasks where `b` is ahead; likewise `losses` and `ties`.
        paired: How many tasks were compared.
        only_a: Tasks left out because only `a` has them; likewise `only_b`.
        unscored: Tasks left out because one side, or both, has no score for them.
        a: The Summary of that whole run; likewise `b`.
        names: Those of the two runs.
        diff: What differs in their settings and their `source`, as a diff from `a` to `b`. Empty if nothing does.
    """

    def __init__(self, a: Side, b: Side, view_of_b: Callable[[Iterable[Slot]], Any] | None = None) -> None:
        shared = [(a.tasks[pair], b.tasks[pair]) for pair in a.tasks if pair in b.tasks]
        pairs = [(old, new) for old, new in shared if not math.isnan(new.mean - old.mean)]
        self._changes = {name: (old, b.settings[name]) for name, old in a.settings.items() if old != b.settings[name]}
        differences = [new.mean - old.mean for old, new in pairs]
        self.names = a.name, b.name
        self.diff: str = SourceText("\n".join(_diff(a, b)))
        self.a, self.b = a.summary, b.summary
        self.difference = mean_of(differences)
        self.stderr, units = standard_error(differences, [old.cluster for old, _ in pairs])
        self.interval = t_interval(self.difference, self.stderr, units)
        self.paired = len(differences)
        self.wins = sum(difference > _TIE for difference in differences)
        self.losses = sum(difference < -_TIE for difference in differences)
        self.ties = self.paired - self.wins - self.losses
        self.only_a, self.only_b = len(a.tasks) - len(shared), len(b.tasks) - len(shared)
        self.unscored = len(shared) - self.paired
        self.bounds, widest, bounded = _extremes(shared, a, b)
        others = count(bounded - self.paired, "task")
        # Ends a sentence on the bounds, where they cover tasks that the difference leaves out.
        self._also_bounded = f", counting {others} that the difference leaves out" if bounded > self.paired else ""
        self._sides, self._view_of_b = (a, b), view_of_b
        self._verdict = _verdict(self.interval, widest) if pairs else "nothing paired"
        if pairs and have_same_replies(a, b):
            self._verdict = SAME_REPLIES
        self._pairs = sorted(pairs, key=lambda pair: -round(abs(pair[1].mean - pair[0].mean), 9))

    @property
    def tasks(self) -> "pd.DataFrame":
        """A row per paired task, those that changed most first."""
        import pandas as pd

        records = [
            (old.task_idx, old.task_key, old.mean, new.mean, new.mean - old.mean, old.prompt)
            for old, new in self._pairs
        ]
        return pd.DataFrame(records, columns=["task_idx", "task_key", "a", "b", "difference", "prompt"])

    @property
    def left_out(self) -> str:
        """Such as `3 tasks only in a`; empty if every task was compared."""
        reasons = {"only in a": self.only_a, "only in b": self.only_b, "with no score on one side": self.unscored}
        return ", ".join(f"{count(tasks, 'task')} {reason}" for reason, tasks in reasons.items() if tasks)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Each task's mean reward in `b` against that in `a`."""
        return cast("Axes", view("plots.draw_comparison")(ax, self, self._sides, self._pairs))

    def explore(self) -> "Explorer":
        """A viewer that sets each episode of `a` beside that of `b`. After a replay, it lists what changed."""
        source = view("explorer.comparisons.ComparisonSource")(self, *self._sides, self._view_of_b)
        return cast("Explorer", view("explorer.explorer.Explorer")(source))

    def __repr__(self) -> str:
        interval = interval_in_words(self.interval, show=signed)
        outcome = f"b - a = {signed(self.difference)}{interval} over {count(self.paired, 'task')}"
        if caution := caution_of(self):
            outcome += f", but {caution}{self._also_bounded}"
        left_out = f"; left out {self.left_out}" if self.left_out else ""
        up, down = ("higher", "lower") if self._verdict == SAME_REPLIES else ("wins", "losses")
        return printable(f"<Comparison: {outcome}; {self.wins:,} {up}, {self.losses:,} {down}{left_out}>")

    def _repr_html_(self) -> str:
        return str(
            view("cards.objects.comparison_page")(
                self, self._sides, self._pairs, self._changes, self._verdict, self._also_bounded
            )
        )


def have_same_replies(a: Side, b: Side) -> bool:
    """Whether the model wrote the same in each episode that both runs have, as after a replay."""
    shared = a.replies.keys() & b.replies.keys()
    return bool(shared) and all(a.replies[place] == b.replies[place] for place in shared)


def caution_of(comparison: Comparison) -> str:
    """The bounds in words, if they are more than the difference itself."""
    if not any(abs(bound - comparison.difference) > _TIE for bound in comparison.bounds):
        return ""
    return f"{signed(comparison.bounds[0])} to {signed(comparison.bounds[1])} with the missing rewards"


def _verdict(interval: tuple[float, float], widest: tuple[float, float]) -> str:
    """Names a winner only if it would win whatever the missing rewards had been."""
    if interval[0] > 0 and widest[0] > 0:
        return "b is ahead"
    if interval[1] < 0 and widest[1] < 0:
        return "a is ahead"
    return "missing rewards could overturn it" if interval[0] > 0 or interval[1] < 0 else "no clear difference"


def _extremes(
    pairs: list[tuple[TaskResult, TaskResult]], a: Side, b: Side
) -> tuple[tuple[float, float], tuple[float, float], int]:
    """The difference with every missing reward against `b` and then for it.

    Also gives the far ends of those two intervals, and how many tasks they are over.
    """
    lows, highs, clusters = [], [], []
    # A run in which only right replies scored has seen no low value, but the other run may have.
    ranges = Ranges(part for side in (a, b) for score in side.scores for part in score.parts)
    in_a, in_b = (Tally(map(ranges.with_bounds, side.pooled), side.summary.missing).task_bounds() for side in (a, b))
    for old, new in pairs:
        if old.task in in_a and new.task in in_b:
            lows.append(in_b[new.task][0] - in_a[old.task][1])
            highs.append(in_b[new.task][1] - in_a[old.task][0])
            clusters.append(old.cluster)
    least, most = (t_interval(mean_of(ends), *standard_error(ends, clusters)) for ends in (lows, highs))
    return (mean_of(lows), mean_of(highs)), (least[0], most[1]), len(lows)


def table(sides: Sequence[Side]) -> "pd.DataFrame":
    """A row per run, each compared with the first."""
    import pandas as pd

    comparisons = [Comparison(sides[0], side) for side in sides]
    runs = pd.DataFrame([(side.name, side.settings["model"] or None) for side in sides], columns=["run", "model"])
    summaries = summary_frame(dict(enumerate(side.summary for side in sides)), "").reset_index(drop=True)
    differences = pd.DataFrame(
        [(one.difference, one.stderr, *one.interval, one.wins, one.losses, one.paired) for one in comparisons],
        columns=["difference", "difference_stderr", "difference_low", "difference_high", "wins", "losses", "paired"],
    )
    usual = list(summaries).index("dropped") + 1
    frame = pd.concat([runs, summaries.iloc[:, :usual], differences, summaries.iloc[:, usual:]], axis=1)
    if any(map(caution_of, comparisons[1:])):
        # The first row compares a run with itself.
        frame[["difference_bound_low", "difference_bound_high"]] = [(0.0, 0.0), *(v.bounds for v in comparisons[1:])]
    return frame
