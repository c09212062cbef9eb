"""`run.agreement()`: how well a reward agrees with labels."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfnb.analysis import rows
from vfnb.analysis.labels import label_as_number
from vfnb.analysis.outcomes import Measure, collated, is_right, steady_mean
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import mean_of
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.records.trace import checked_number
from vfnb.store.labels import SavedLabels
from vfnb.store.reader import Row
from vfnb.support.notebook import Shown, view
from vfnb.support.text import count, figure, on_offer, one_line, printable

_KEYS = 'Key them by episode_id, as `frame.set_index("episode_id")["label"]` does, or by (task_idx, rollout).'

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

    def __init__(self, frames: FrameCache, labels: Any, measure: Measure, threshold: float) -> None:
        self.threshold = checked_number(threshold, "threshold", 0.5)
        label_of, self.unmatched = _read_labels(_saved_or_given(labels, frames), *frames.episodes())
        found = measure.scores_with(frames.run, lambda row: _texts(row, measure.agent))
        labelled = [(score, label_of[score.slot[:3]], texts) for score, texts in found if score.slot[:3] in label_of]
        self._episodes = [item for item in labelled if item[0].status == "scored"]
        self._title = f"{measure.label} with {labels if isinstance(labels, str) else 'the labels'}"
        self.compared = len(self._episodes)
        self.unlabelled, self.unscored = len(found) - len(labelled), len(labelled) - self.compared
        pairs = [(label, score.reward) for score, label, _ in self._episodes]
        is_binary = set(label_of.values()) <= {0.0, 1.0}
        if pairs and not is_binary:
            _check_scales(pairs)
        self._is_graded = not is_binary and self.threshold == 1
        self._verdicts = _as_grades(pairs) if self._is_graded else _cut(pairs, self.threshold, is_binary)
        self.accuracy = mean_of([label == verdict for label, verdict in self._verdicts])
        self.kappa = _kappa(self._verdicts, lambda a, b: a != b)
        self.weighted_kappa = _kappa(self._verdicts, lambda a, b: (a - b) ** 2)

    @property
    def confusion(self) -> pd.DataFrame:
        """Counts of episodes, with a row for each label and a column for each verdict of the reward."""
        counts = Counter(self._verdicts)
        classes = sorted(set(itertools.chain(*counts))) if self._is_graded else [False, True]
        cells = [[counts[label, verdict] for verdict in classes] for label in classes]
        return pd.DataFrame(cells, index=pd.Index(classes, name="label"), columns=pd.Index(classes, name="reward"))

    @property
    def disagreements(self) -> pd.DataFrame:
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

    def to_frame(self) -> pd.DataFrame:
        """A row per compared episode: its label, its reward, and whether they agree."""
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
        return printable(f"<Agreement of {self._title}: {figures}{left_out}>")

    def _repr_html_(self) -> str:
        return str(view("cards.objects.agreement_page")(self, self._title, is_graded=self._is_graded))


def _saved_or_given(labels: Any, frames: FrameCache) -> Any:
    """A name stands for the run's saved labels of that name, if it has any, and else for a column."""
    saved, frame = SavedLabels.of(frames.run).by_name, frames.episodes()[0]
    if not isinstance(labels, str) or labels not in saved:
        return labels
    if labels in frame:
        raise ConfigError(
            f"{labels!r} names both saved labels and a column. Pass run.labels.set_index('episode_id')[{labels!r}] "
            f"or run.episodes[{labels!r}]."
        )
    return {episode_id: saved[labels].get(episode_id) for episode_id in frame["episode_id"]}


def _read_labels(labels: Any, frame: pd.DataFrame, slots: Sequence[Slot]) -> tuple[dict[Hashable, float], int]:
    """The label of each episode that has one, by its slot without the repeat; and how many labels fit no episode."""
    values, strays = _by_row(labels, frame)
    labelled = zip(slots, map(label_as_number, values), strict=True)
    found = collated((slot[:3], number) for slot, number in labelled if number is not None)
    return {episode: steady_mean(numbers) for episode, numbers in found.items()}, strays


def _by_row(labels: Any, frame: pd.DataFrame) -> tuple[list[Any], int]:
    if isinstance(labels, str):
        if labels not in frame and not frame.empty:
            raise ConfigError(f"run.episodes has no column {labels!r}.{on_offer(labels, frame.columns)}")
        return list(frame.get(labels, ())), 0
    if isinstance(labels, list | tuple | np.ndarray):
        labels = dict(enumerate(labels))
    if not isinstance(labels, pd.Series | Mapping):
        raise ConfigError(f"labels must be a column's name, a Series or a mapping, not a {type(labels).__name__}.")
    by_key = dict(labels.items())
    if len(by_key) < len(labels):
        raise ConfigError(f"The labels' index holds a key twice, and an episode takes one label. {_KEYS}")
    keys = _row_keys(by_key, frame)
    if by_key and by_key.keys().isdisjoint(keys):
        raise ConfigError(f"No label's key, such as {one_line(repr(next(iter(by_key))), 50)}, is in this run. {_KEYS}")
    return [by_key.get(key) for key in keys], len(by_key.keys() - set(keys))


def _row_keys(by_key: dict[Any, Any], frame: pd.DataFrame) -> list[Hashable]:
    if all(isinstance(key, tuple) for key in by_key):
        return list(zip(frame["task_idx"], frame["rollout"], strict=True))
    if not all(map(pd.api.types.is_integer, by_key)):
        return list(frame["episode_id"])
    # Fewer or more may be positions in another frame, such as the tasks', and would be paired wrongly in silence.
    if by_key.keys() != set(frame.index):
        sizes = f"There are {len(by_key):,} labels by position, which are not those of the {len(frame):,} rows"
        raise ConfigError(f"{sizes} of run.episodes. {_KEYS}")
    return list(frame.index)


def _texts(row: Row, agent: str | None) -> tuple[str, str, str | None]:
    traces = rows.traces_of(row, agent)
    return row["id"], rows.prompt_text(row["task"]["data"]), rows.last_reply(traces[-1]) if traces else None


def _cut(pairs: Sequence[Pair], threshold: float, is_binary: bool) -> list[Pair]:
    return [(is_right(label, 1.0 if is_binary else threshold), is_right(reward, threshold)) for label, reward in pairs]


def _check_scales(pairs: Sequence[Pair]) -> None:
    labels, rewards = ((min(side), max(side)) for side in zip(*pairs, strict=True))
    labels_fit, rewards_fit = (low >= 0 and high <= 1 + 1e-9 for low, high in (labels, rewards))
    if labels_fit != rewards_fit:
        raise ConfigError(
            f"The labels run from {labels[0]:g} to {labels[1]:g} and the reward from {rewards[0]:g} to {rewards[1]:g}, "
            "which are different scales. Rescale the labels, or make them right or wrong, as in "
            f'`run.episodes["label"].astype(float).dropna() >= {labels[1]:g}`.'
        )


def _as_grades(pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs with each reward as the grade that it is nearest to, which may be one that no label has."""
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
