"""`run.agreement()`."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from vfnb.analysis import rows
from vfnb.analysis.intervals import mean_of
from vfnb.analysis.scores import Measure, is_right
from vfnb.records.errors import ConfigError
from vfnb.records.score import as_score
from vfnb.store.reader import Row
from vfnb.support.shown import Shown
from vfnb.support.text import count, figure, printable

if TYPE_CHECKING:
    import pandas as pd

    from vfnb.analysis.frame_cache import FrameCache

_MOST_GRADES = 21
_COLUMNS = ["episode_id", "task_idx", "rollout", "label", "reward", "agrees", "prompt", "reply"]

Pair = tuple[float, float]
"""A label and a reward."""


class Agreement(Shown):
    """How well a reward agrees with labels, over the episodes that have both. Whatever is undefined is NaN.

    Attributes:
        accuracy: The share of episodes on which they agree.
        kappa: Cohen's: 1 is full agreement, and 0 what chance would give. NaN if both always say one same thing.
        weighted_kappa: With quadratic weights, so that a near miss on a graded scale costs less than a far one.
        compared: How many episodes had both.
        unlabelled: Episodes left out for having no label.
        unscored: Labelled episodes left out for having no score.
        unmatched: Labels left out for naming no episode of this run.
    """

    def __init__(self, frames: "FrameCache", labels: Any, measure: Measure, threshold: float) -> None:
        from vfnb.analysis.labels import read_labels

        self.threshold = _checked(threshold)
        label_of, self.unmatched = read_labels(labels, *frames.episodes())
        found = measure.scores_with(frames.run, lambda row: _texts(row, measure.agent))
        labelled = [(score, label_of[score.slot[:3]], texts) for score, texts in found if score.slot[:3] in label_of]
        self._episodes = [item for item in labelled if item[0].status == "scored"]
        self._names = measure.label, labels if isinstance(labels, str) else "the labels"
        self.compared = len(self._episodes)
        self.unlabelled, self.unscored = len(found) - len(labelled), len(labelled) - self.compared
        pairs = [(label, score.reward) for score, label, _ in self._episodes]
        is_binary = set(label_of.values()) <= {0.0, 1.0}
        if not is_binary:
            _check_scales(pairs)
        self._is_graded = not is_binary and self.threshold == 1
        self._verdicts = _as_grades(pairs) if self._is_graded else _cut(pairs, self.threshold, is_binary)
        self.accuracy = mean_of([label == verdict for label, verdict in self._verdicts])
        self.kappa = _kappa(self._verdicts, lambda a, b: a != b)
        self.weighted_kappa = _kappa(self._verdicts, lambda a, b: (a - b) ** 2)

    @property
    def confusion(self) -> "pd.DataFrame":
        """Counts of episodes, with a row for each label and a column for each verdict of the reward."""
        import pandas as pd

        counts = Counter(self._verdicts)
        classes = sorted(set(itertools.chain(*counts))) if self._is_graded else [False, True]
        cells = [[counts[label, verdict] for verdict in classes] for label in classes]
        return pd.DataFrame(cells, index=pd.Index(classes, name="label"), columns=pd.Index(classes, name="reward"))

    @property
    def disagreements(self) -> "pd.DataFrame":
        """The rows of `to_frame()` that do not agree. `run.filter` takes them."""
        frame = self.to_frame()
        return frame[~frame["agrees"]].drop(columns="agrees").reset_index(drop=True)

    @property
    def left_out(self) -> str:
        """Such as `3 episodes with no label`; empty if nothing was."""
        reasons = [
            (self.unlabelled, "episode", "with no label"),
            (self.unscored, "episode", "with no score"),
            (self.unmatched, "label", "for no episode of this run"),
        ]
        return ", ".join(f"{count(number, noun)} {reason}" for number, noun, reason in reasons if number)

    def to_frame(self) -> "pd.DataFrame":
        """A row per compared episode: its label, its reward, and whether they agree."""
        import pandas as pd

        records = [
            (episode_id, score.task_idx, score.slot.rollout, label, score.reward, wanted == given, *texts)
            for (score, label, (episode_id, *texts)), (wanted, given) in zip(
                self._episodes, self._verdicts, strict=True
            )
        ]
        return pd.DataFrame(records, columns=_COLUMNS).astype({"agrees": bool})

    def __repr__(self) -> str:
        figures = f"kappa {figure(self.kappa)}, accuracy {figure(self.accuracy)} over {count(self.compared, 'episode')}"
        left_out = f"; left out {self.left_out}" if self.left_out else ""
        return printable(f"<Agreement of {' with '.join(self._names)}: {figures}{left_out}>")


def _checked(threshold: float) -> float:
    try:
        return as_score(threshold)
    except (TypeError, ValueError):
        raise ConfigError(f"threshold must be a number, such as 0.5, not {threshold!r}.") from None


def _texts(row: Row, agent: str | None) -> tuple[str, str, str | None]:
    traces = rows.traces_of(row, agent)
    return row["id"], rows.prompt_text(row["task"]["data"]), rows.last_reply(traces[-1]) if traces else None


def _cut(pairs: Sequence[Pair], threshold: float, is_binary: bool) -> list[Pair]:
    return [(is_right(label, 1.0 if is_binary else threshold), is_right(reward, threshold)) for label, reward in pairs]


def _check_scales(pairs: Sequence[Pair]) -> None:
    if not pairs:
        return
    labels, rewards = ((min(side), max(side)) for side in zip(*pairs, strict=True))
    labels_fit, rewards_fit = (low >= 0 and high <= 1 + 1e-9 for low, high in (labels, rewards))
    if labels_fit != rewards_fit:
        raise ConfigError(
            f"The labels run from {labels[0]:g} to {labels[1]:g} and the reward from {rewards[0]:g} to {rewards[1]:g}, "
            "which are different scales. Rescale the labels, or make them right or wrong, as in "
            f'`run.episodes["label"].astype(float).dropna() >= {labels[1]:g}`.'
        )


def _as_grades(pairs: Sequence[Pair]) -> list[Pair]:
    """A reward counts as the grade that it is nearest to, which may be one that no label has."""
    pairs = [(round(label, 9), reward) for label, reward in pairs]
    grades = sorted({label for label, _ in pairs})
    if len(grades) > _MOST_GRADES:
        raise ConfigError(
            f"The labels take {len(grades):,} values, too many to be grades. Round them, or give a threshold such as "
            "0.5, at which both they and the reward are cut."
        )
    gaps = (after - before for before, after in itertools.pairwise(grades))
    step = min(gaps, default=0.5 if grades and 0 < grades[0] < 1 else 1.0)

    def grade_of(reward: float) -> float:
        nearest = min(grades, key=lambda grade: abs(grade - reward))
        return round(nearest + step * round((reward - nearest) / step), 9)

    return [(label, grade_of(reward)) for label, reward in pairs]


def _kappa(pairs: Sequence[Pair], cost: Callable[[float, float], float]) -> float:
    labels, verdicts = Counter(label for label, _ in pairs), Counter(verdict for _, verdict in pairs)
    by_chance = math.fsum(cost(a, b) * labels[a] * verdicts[b] for a in labels for b in verdicts)
    return 1 - len(pairs) * math.fsum(itertools.starmap(cost, pairs)) / by_chance if by_chance else math.nan
