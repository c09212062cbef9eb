"""What a sweep found: a result for each cell, and the table of them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vfnb.analysis import rows
from vfnb.analysis.comparison import Comparison, Side, caution_of
from vfnb.analysis.outcomes import Measure
from vfnb.analysis.overview import Overview
from vfnb.analysis.summary import Summary, mean_of, summary_frame
from vfnb.records.calls import Spent
from vfnb.store.layout import RunState
from vfnb.store.saved_run import SavedRun
from vfnb.sweeps.grid import Labels
from vfnb.sweeps.launch import CellRun

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class CellResult:
    """A cell as it stood when its sweep ended."""

    labels: Labels
    name: str
    state: RunState
    error: str | None
    """Why it failed, or else the commonest cause of its episodes with no score."""
    caveats: list[str]
    summary: Summary
    comparison: Comparison
    """With the first cell of its environment."""
    is_first: bool
    spent: Spent
    tokens_per_episode: float
    cost_per_episode: float


def read_results(runs: Sequence[CellRun]) -> list[CellResult]:
    results = []
    for _, of_one_env in itertools.groupby(runs, lambda run: run.labels.env):
        first = None
        for run in of_one_env:
            saved, manifest = run.launch.saved, run.launch.manifest
            # The cells of an environment have one taskset, in which a position is unique and a key may not be.
            side = Side(saved, Measure(), "task_idx", None, None)
            first = first or side
            error = manifest.error or _commonest_cause(saved, side.summary)
            ending = saved.path.name, manifest.state, error, manifest.caveats
            scores = side.summary, Comparison(first, side), side is first
            results.append(CellResult(run.labels, *ending, *scores, run.source.spent, *_per_episode(saved)))
    return results


def _commonest_cause(run: SavedRun, summary: Summary) -> str | None:
    causes = Overview.of(run).causes if summary.unscored or summary.failed else []
    return next((message for message, _, _ in causes), None)


def _per_episode(run: SavedRun) -> tuple[float, float]:
    """The tokens and cost of the average transcript, whichever run paid for it. Judges are no cost of the model's."""
    found = run.collect(lambda row, entry: None if entry.status == "failed" else rows.billed(row["traces"]))
    billed = [one for one in found if one and one[0]]
    return mean_of([read + written for _, read, written, _ in billed]), mean_of([cost for *_, cost in billed])


def as_table(results: Sequence[CellResult]) -> "pd.DataFrame":
    import pandas as pd

    summaries = summary_frame(dict(enumerate(result.summary for result in results)), "").reset_index(drop=True)
    labels = pd.DataFrame([result.labels._asdict() | {"state": result.state} for result in results])
    differences = pd.DataFrame(map(_difference_columns, results))
    if any(caution_of(result.comparison) for result in results if not result.is_first):
        bounds = [(0.0, 0.0) if result.is_first else result.comparison.bounds for result in results]
        differences[["difference_bound_low", "difference_bound_high"]] = bounds
    rest = pd.DataFrame(map(_other_columns, results))
    return pd.concat([labels, summaries.iloc[:, :4], differences, summaries.iloc[:, 4:], rest], axis=1)


def _difference_columns(result: CellResult) -> dict[str, Any]:
    comparison = result.comparison
    return {
        "difference": comparison.difference,
        "difference_stderr": comparison.stderr,
        "difference_low": comparison.interval[0],
        "difference_high": comparison.interval[1],
        "wins": comparison.wins,
        "losses": comparison.losses,
        "paired": comparison.paired,
    }


def _other_columns(result: CellResult) -> dict[str, Any]:
    spent = result.spent
    return {
        "not_run": result.summary.owed,
        "input_tokens": spent.input_tokens if has_token_counts(spent) else math.nan,
        "output_tokens": spent.output_tokens if has_token_counts(spent) else math.nan,
        "cost": spent.whole_cost,
        "tokens_per_episode": result.tokens_per_episode,
        "cost_per_episode": result.cost_per_episode,
        "error": result.error,
        "run": result.name,
    }


def has_token_counts(spent: Spent) -> bool:
    return bool(spent.input_tokens or spent.output_tokens or not spent.calls)
