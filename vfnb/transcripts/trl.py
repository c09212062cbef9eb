"""The completions that TRL's GRPOTrainer logs, and the total reward that it trained on.

A file has a column for each reward function, then any that `log_extra` added, then the advantage. It has no total and
no weights, and does not say where the rewards end. The advantages follow from all three, so weights are proposed
here, and accepted only if they give those advantages again.
"""

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vfnb.store.reader import Row
from vfnb.tasks.readers.common import Fault
from vfnb.tasks.readers.streams import Placed, file_rows

COLUMNS = frozenset({"step", "prompt", "completion", "advantage"})

Array = np.ndarray[Any, Any]

_SCALINGS = ("group", "batch", "none")
_EPSILON = 1e-4
"""What TRL adds to the standard deviation that it divides by. It is all that shows the scale of the weights."""
_ROUNDING = 1e-6
"""A few times the precision of the 32-bit floats that TRL works in."""


def folder_rows(folder: Path) -> Iterator[Placed]:
    """The rows of a `completions` folder, or of the `output_dir` that holds one, in order of step."""
    files = [*folder.glob("completions_*.parquet*")] or [*folder.glob("completions/completions_*.parquet*")]
    if not files:
        raise Fault("it is a folder with none of TRL's completions_*.parquet files. Name a file in it.")
    for file in sorted(files, key=lambda file: [int(digits) for digits in re.findall(r"\d+", file.name)]):
        try:
            for place, row in file_rows(file):
                yield f"{file.name}, {place}", row
        except Fault as fault:
            raise Fault(f"{file.name}: {fault}") from None


def reward_weights(rows: Iterable[Row], named: list[str] | None, caveats: list[str]) -> dict[str, float] | None:
    """Each reward's weight in TRL's total. None if columns were `named` that do not make up that total."""
    log = _Log(rows, named)
    if log.repeats:
        caveats.append(
            f"{log.repeats:,} of its steps repeat the completions of the step before, as TRL logs them again when it "
            "trains on a batch more than once. They are no new samples."
        )
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # For groups that have no scores.
        found = log.explanation(is_named=named is not None)
    if found is None and named is not None:
        caveats.append("Its total is the plain sum of the columns that were named, which is not what TRL trained on.")
        return None
    if found is None:
        raise Fault(
            f"no weighted sum of its columns ({', '.join(log.names) or 'none holds scores'}) gives TRL's advantages, "
            "so the total that it trained on is not known. Name the columns to add up with reward=[...]."
        )
    groups, weights = found
    counted = dict(zip(log.names, map(float, weights), strict=False))
    unseen = [name for column, name in enumerate(log.names) if groups.hides(weights, column)]
    if doubtful := [name for name in unseen if name not in counted]:
        raise Fault(
            f"the advantages are the same with and without {doubtful[0]!r}, so it may be a reward or come from "
            f"log_extra. Pass reward={[*counted, *doubtful]!r} if it is a reward, or else reward={[*counted]!r}."
        )
    if unseen:
        assumed = ", ".join(f"{name} × {counted[name]:g}" for name in unseen)
        caveats.append(f"The advantages do not show every weight. Its total assumes {assumed}.")
    elif log.advantages.any() and any(groups.gives_advantages(factor * weights) for factor in (0.9, 1.1)):
        caveats.append("The advantages show only the ratios of the weights, so its total may be off by a factor.")
    if groups.size < log.usual_size:
        caveats.append("Several of TRL's groups have the same prompt, and are one task here. TRL does not log images.")
    return counted


class _Log:
    """The numbers of all the rows. A run is the rows in a stretch that have the same step and prompt."""

    def __init__(self, rows: Iterable[Row], named: list[str] | None) -> None:
        columns: dict[str, list[Any]] = {}
        advantages: list[Any] = []
        steps: list[int] = []
        self.runs: list[int] = []
        self.repeats, before = 0, None
        for number, (_, batch) in enumerate(itertools.groupby(rows, lambda row: row.get("step"))):
            logged = list(batch)
            for name in named or [name for name in logged[0] if name not in COLUMNS]:
                column = columns.setdefault(name, [])
                column += [None] * (len(steps) - len(column)) + [row.get(name) for row in logged]
            advantages += [row.get("advantage") for row in logged]
            steps += [number] * len(logged)
            self.runs += [len(list(run)) for _, run in itertools.groupby(row.get("prompt") for row in logged)]
            completions = [row.get("completion") for row in logged]
            self.repeats += completions == before and any(row.get("advantage") for row in logged)
            before = completions
        # TRL's scores are floats, so a column of any other type came from log_extra, as did all after it.
        kinds = {float, type(None)} | ({int, bool} if named else set())
        self.names = list(itertools.takewhile(lambda name: kinds.issuperset(map(type, columns[name])), columns))
        if named is not None and self.names != named:
            self.names = []
        padded = [columns[name] + [None] * (len(steps) - len(columns[name])) for name in self.names]
        self.scores = np.array(padded, dtype=float).reshape(len(padded), len(steps)).T
        self.advantages = np.array([one if type(one) in (int, float) else math.nan for one in advantages], dtype=float)
        self.steps = np.array(steps)
        self.usual_size = Counter(self.runs).most_common(1)[0][0]

    def explanation(self, *, is_named: bool) -> "tuple[_Groups, Array] | None":
        """The groups, and the weights of the first few columns. TRL's default of 1 for each goes first."""
        widths = range(len(self.names) if is_named else 1, len(self.names) + 1) if self.names else ()
        # Neighbouring groups may share a prompt, so a run may be several groups.
        sizes = (size for size in range(self.usual_size, 1, -1) if self.usual_size % size == 0)
        for groups in filter(len, (_Groups(self, size) for size in sizes)):
            for width in widths:
                if groups.gives_advantages(np.ones(width)):
                    return groups, np.ones(width)
            for width in widths:
                for weights in groups.proposals(width):
                    if groups.gives_advantages(weights):
                        # Where their scale does not show, the one that was proposed is noise.
                        usual = np.where(groups.varies[:width], weights / abs(weights).max(), 1).round(5)
                        return groups, usual if groups.gives_advantages(usual) else weights
        return None


class _Groups:
    """A log's rows in groups of one size. Those whose advantages do not sum to 0 were cut, and are left out."""

    def __init__(self, log: _Log, size: int) -> None:
        ends = itertools.accumulate(log.runs)
        starts = [
            s for run, end in zip(log.runs, ends, strict=True) if run % size == 0 for s in range(end - run, end, size)
        ]
        rows = np.array(starts, dtype=int)[:, None] + np.arange(size)
        advantages = log.advantages[rows]
        is_whole = abs(advantages.sum(axis=1)) <= 1e-3 * abs(advantages).sum(axis=1) + 1e-2
        self.size, self._log = size, log
        self._rows = rows[is_whole] if is_whole.mean() > 0.8 else rows[:0]
        self._advantages = log.advantages[self._rows]
        # A completion that has no score has the advantage 0, and shows nothing.
        scores = np.where(self._advantages[:, :, None] == 0, math.nan, np.nan_to_num(log.scores[self._rows]))
        self.varies = (
            np.nansum(abs(scores - np.nanmean(scores, axis=1, keepdims=True)) > _ROUNDING * abs(scores), axis=(0, 1))
            > 0
        )

    def __len__(self) -> int:
        return len(self._rows)

    def gives_advantages(self, weights: Array) -> bool:
        totals = self._filled(len(weights)) @ weights
        largest = np.nan_to_num(
            np.nanmax((abs(self._filled(len(weights))) @ abs(weights))[self._rows], axis=1, keepdims=True)
        )
        for scaling in _SCALINGS:
            divisor = 1.0 if scaling == "none" else self._spread(totals, scaling) + _EPSILON
            error = abs(_centred(totals[self._rows]) / divisor - self._advantages)
            if (error <= _ROUNDING * (abs(self._advantages) + largest / divisor)).all():
                return True
        return False

    def hides(self, weights: Array, column: int) -> bool:
        """Whether more of this column would change the totals and not the advantages."""
        others = np.pad(weights, (0, max(0, column + 1 - len(weights))))
        others[column] += abs(others[column]) or 1
        return bool(np.nansum(abs(self._log.scores[:, column]))) and self.gives_advantages(others)

    def proposals(self, width: int) -> Iterator[Array]:
        """Weights that fit the advantages, with ever more digits. Those that cannot be seen are 1."""
        varies = self.varies[:width]
        if not varies.any() or np.isinf(self._log.scores[:, :width]).any():
            return
        scores, advantages = _centred(self._filled(width)[self._rows])[:, :, varies], self._advantages[:, :, None]
        unscaled, ratios = np.ones(width), np.ones(width)
        unscaled[varies] = np.linalg.lstsq(scores.reshape(-1, varies.sum()), advantages.ravel(), rcond=None)[0]
        # However a group was scaled, its totals are a multiple of its advantages: nothing is left over.
        along = np.nan_to_num(advantages / np.linalg.norm(advantages, axis=1, keepdims=True))
        left_over = (scores - along * (along * scores).sum(axis=1, keepdims=True)).reshape(-1, varies.sum())
        direction = np.linalg.svd(left_over, full_matrices=False)[2][-1]
        direction *= np.sign(((scores @ direction) * self._advantages).sum()) or 1
        ratios[varies] = direction / abs(direction).max()
        scales = [self._scale(ratios, scaling) for scaling in ("group", "batch")]
        for digits in range(1, 8):
            yield from (np.where(varies, ratios * _rounded(scale, digits), 1).round(5) for scale in scales if scale > 0)
            yield _rounded(unscaled, digits)
        yield ratios

    def _scale(self, weights: Array, scaling: str) -> float:
        """The factor on the weights at which TRL's divisor is `_EPSILON` more than the spread of the totals."""
        totals = self._filled(len(weights)) @ weights
        divisors = np.linalg.norm(_centred(totals[self._rows]), axis=1) / np.linalg.norm(self._advantages, axis=1)
        gaps = divisors - self._spread(totals, scaling)[:, 0]
        return float(_EPSILON / np.median(gaps[np.isfinite(gaps)]))

    def _filled(self, width: int) -> Array:
        """TRL counts a missing score as 0, unless all of a completion's are missing."""
        scores = self._log.scores[:, :width]
        return np.where(np.isnan(scores) & ~np.isnan(scores).all(axis=1, keepdims=True), 0.0, scores)

    def _spread(self, totals: Array, scaling: str) -> Array:
        if scaling == "group":
            spread = np.nanstd(totals[self._rows], axis=1, ddof=1)
        else:
            steps = self._log.steps
            batches = np.split(totals, np.flatnonzero(np.diff(steps)) + 1)
            spread = np.array([np.nanstd(batch, ddof=1) for batch in batches])[steps[self._rows[:, 0]]]
        return np.asarray(np.nan_to_num(spread))[:, None]


def _centred(values: Array) -> Array:
    """Less the mean of their group, and 0 where they are missing."""
    return np.asarray(np.nan_to_num(values - np.nanmean(values, axis=1, keepdims=True)))


def _rounded(values: Any, digits: int) -> Array:
    """To significant digits, with what is negligible as 0."""
    return np.array([float(f"{value:.{digits}g}") for value in np.atleast_1d(values).round(7)])
