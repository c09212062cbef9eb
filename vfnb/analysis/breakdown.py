"""Summaries of a run: whole, clustered, or split by a task field or by role."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any

from vfnb.analysis.repeats import Outcome, planned_episodes
from vfnb.analysis.scores import Measure, TaskField, by_role, lacks_scores
from vfnb.analysis.summary import Summary, Tally
from vfnb.records.errors import ConfigError
from vfnb.records.score import as_score
from vfnb.store.saved_run import SavedRun

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = ["mean", "stderr", "low", "high", "tasks", "scored", "unscored", "failed", "dropped"]


def summarise(run: SavedRun, measure: Measure, missing: float | None = None, cluster: str | None = None) -> Summary:
    if cluster is None:
        return tally(run, measure, checked_missing(missing)).summary(planned_episodes(run))
    return _summary(_split(run, measure, None, cluster).get(None, []), missing, cluster, planned_episodes(run))


def tally(run: SavedRun, measure: Measure, missing: float | None = None) -> Tally:
    if measure != Measure() or lacks_scores(run) or any(entry.slot.repeat for entry in run.entries()):
        return Tally(measure.scores(run), missing)
    # The usual case goes straight from the index, with no second copy of it.
    totals = Tally(missing=missing)
    for entry in run.entries():
        totals.add(entry.slot[:2], entry.status, entry.reward)
    return totals


def summaries_by(
    run: SavedRun, by: str, measure: Measure, missing: float | None = None, cluster: str | None = None
) -> dict[Hashable, Summary]:
    """In order of the field's values, numbers held as text included; tasks without the field come last."""
    if by == "agent":
        return {role: summarise(run, each, missing, cluster) for role, each in by_role(run, measure).items()}
    parts = _split(run, measure, by, cluster)
    return {value: _summary(parts[value], missing, cluster, 0) for value in sorted(parts, key=natural_order)}


def summary_frame(summaries: dict[Hashable, Summary], by: str) -> "pd.DataFrame":
    import pandas as pd

    index = pd.Index(list(summaries), name=by, dtype=object if None in summaries else None)
    frame = pd.DataFrame(map(summary_cells, summaries.values()), index=index, columns=SUMMARY_COLUMNS)
    return frame.assign(**rare_columns(summaries.values()))


def rare_columns(summaries: Collection[Summary]) -> dict[str, list[float]]:
    """Columns that are there only when they have something to say."""
    columns = {name: [getattr(summary, name) for summary in summaries] for name in ("skipped", "unscored_repeats")}
    columns = {name: values for name, values in columns.items() if any(values)}
    if any(
        summary.bounds != (summary.mean, summary.mean) and not math.isnan(summary.bounds[0]) for summary in summaries
    ):
        columns["bound_low"] = [summary.bounds[0] for summary in summaries]
        columns["bound_high"] = [summary.bounds[1] for summary in summaries]
    return columns


def summary_cells(summary: Summary) -> tuple[float, ...]:
    counts = summary.tasks, summary.scored, summary.unscored, summary.failed, summary.dropped
    return summary.mean, summary.stderr, *summary.interval, *counts


def checked_missing(missing: float | None) -> float | None:
    try:
        return None if missing is None else as_score(missing)
    except (TypeError, ValueError):
        raise ConfigError(f"missing must be a number, such as 0.0, not {missing!r}.") from None


def natural_order(value: Any) -> tuple[int, float, list[Any]]:
    """Numbers, then text with `level 2` before `level 10`, then None."""
    number = as_number(value)
    if number is not None:
        return 0, number, []
    runs = re.split(r"([0-9]+(?:\.[0-9]+)?)", str(value))
    return 2 if value is None else 1, 0.0, [float(run) if place % 2 else run for place, run in enumerate(runs)]


def as_number(value: Any) -> float | None:
    """None for anything but a finite number, which may be held as text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _split(
    run: SavedRun, measure: Measure, by: str | None, cluster: str | None
) -> dict[Hashable, list[tuple[Outcome, Hashable]]]:
    part_of, cluster_of = (None if name is None else TaskField(name) for name in (by, cluster))
    parts = defaultdict(list)
    found = measure.scores_with(run, lambda row: (part_of and part_of(row), cluster_of and cluster_of(row)))
    for score, (part, group) in found:
        # A task that lacks the field is a cluster of its own.
        parts[part].append((score, score.slot[:2] if group is None else group))
    for field in filter(None, (part_of, cluster_of)):
        field.check()
    return dict(parts)


def _summary(
    scores: list[tuple[Outcome, Hashable]], missing: float | None, cluster: str | None, planned: int
) -> Summary:
    clusters = {score.slot[:2]: group for score, group in scores} if cluster else None
    return Tally((score for score, _ in scores), checked_missing(missing)).summary(planned, clusters)
