"""`run.summary(labels=...)`: what labels would say of a whole run, from a random sample of them and the reward.

This is prediction-powered inference with a tuned weight (PPI++). The reward's mean over all episodes is corrected by
how far it lies from the labels where there are both. Errors are taken over tasks.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vfnb.analysis.labels import drawn_here, label_as_number, members
from vfnb.analysis.outcomes import Measure, Outcome, collated, planned_episodes, scores_with_fields, unfiltered
from vfnb.analysis.summary import UNDEFINED, Summary, Tally, TaskId, natural_order, t_interval, wilson_interval
from vfnb.records.errors import ConfigError
from vfnb.store.labels import SavedLabels
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, on_offer

_FEWEST_LABELS = 10
# With fewer, the weight that is fitted to them makes the interval too narrow.
_FEWEST_TO_TUNE = 20
# A sample with no disagreement still allows about three: the rule of three.
_UNSEEN_DISAGREEMENTS = 3

Episode = tuple[str, int, int]


class Estimate(NamedTuple):
    """The labels' mean over all episodes, and by how much the reward's mean is above it."""

    mean: float = math.nan
    stderr: float = math.nan
    interval: tuple[float, float] = UNDEFINED
    bias: float = math.nan
    bias_interval: tuple[float, float] = UNDEFINED


def corrected_summaries(
    run: SavedRun, measure: Measure, name: str, by: str | None, cluster: str | None
) -> dict[Hashable, Summary]:
    """One for each value of the field `by`, or else one under None."""
    saved = SavedLabels.of(run)
    if not isinstance(name, str) or name not in saved.by_name:
        fix = "Label run.sample(100), in its explorer or with run.label."
        raise ConfigError(f"This run has no labels called {name!r}.{on_offer(name, saved.by_name)} {fix}")
    found = scores_with_fields(run, measure, [by, cluster], lambda row: row["id"])
    given = {score.slot[:3]: label_as_number(saved.by_name[name].get(id)) for score, (_, id) in found if _counts(score)}
    labels = _drawn_at_random(run, saved, given)
    parts = collated((part, score) for score, ((part, _), _) in found)
    clusters = run.clusters() | {score.slot[:2]: group for score, ((_, group), _) in found if group is not None}
    planned = 0 if by else planned_episodes(run)
    return {
        value: _summary(parts[value], clusters, labels, name, planned) for value in sorted(parts, key=natural_order)
    }


def _counts(score: Outcome) -> bool:
    """An episode with no reward can still be labelled. One that failed or was dropped is in no mean."""
    return score.status in ("scored", "unscored")


def _drawn_at_random(run: SavedRun, saved: SavedLabels, given: dict[Episode, float | None]) -> dict[Episode, float]:
    """The labels of each sample that is wholly labelled. Whoever chooses or skips episodes biases the rest."""
    labelled = {episode: label for episode, label in given.items() if label is not None}
    if len(labelled) == len(given):
        return labelled
    populations = [run, unfiltered(run)] if run.is_filtered else [run]
    draws = saved.draws | drawn_here[run.path]
    samples = [(draw, members(population, draw) & given.keys()) for draw in draws for population in populations]
    chosen = {episode for _, drawn in samples if drawn <= labelled.keys() for episode in drawn}
    if len(chosen) >= _FEWEST_LABELS:
        return {episode: labelled[episode] for episode in chosen}
    fix = "Label every episode of run.sample(100), and call summary on the run that it was drawn from."
    begun = [(len(drawn & labelled.keys()), draw, drawn) for draw, drawn in samples if not drawn <= labelled.keys()]
    if begun and max(begun)[0]:
        done, (seed, n), drawn = max(begun)
        fix = (
            f"run.sample({n}, seed={seed}) still lacks {count(len(drawn) - done, 'label')}; add them, or begin another."
        )
    raise ConfigError(
        f"The {count(len(labelled), 'label')} do not cover a random sample of {_FEWEST_LABELS} or more of these "
        f"episodes, so a mean from them could be far off. {fix}"
    )


def _summary(
    part: list[Outcome], clusters: dict[TaskId, Hashable], labels: dict[Episode, float], name: str, planned: int
) -> Summary:
    counted = [score for score in part if _counts(score)]
    tasks = [score.slot[:2] for score in counted]
    given = [labels.get(score.slot[:3], math.nan) for score in counted]
    found = estimate(tasks, [score.reward for score in counted], given, [clusters.get(task, task) for task in tasks])
    return dataclasses.replace(
        Tally(part).summary(clusters, planned),
        **found._asdict(),
        of=name,
        scored=len(counted),
        unscored=0,
        tasks=len(set(tasks)),
        bounds=(found.mean, found.mean),
        labelled=int(np.isfinite(given).sum()),
    )


def estimate(
    tasks: Sequence[Hashable], rewards: Sequence[float], labels: Sequence[float], clusters: Sequence[Hashable]
) -> Estimate:
    """Each argument has a value for each episode. NaN stands for no reward, or no label."""
    task, cluster = (pd.factorize(pd.Series(list(values), dtype=object))[0] for values in (tasks, clusters))
    reward, label = np.asarray(rewards, dtype=float), np.asarray(labels, dtype=float)
    is_scored, is_labelled = np.isfinite(reward), np.isfinite(label)
    if not is_labelled.any():
        return Estimate()
    units, size = len(set(cluster[is_labelled])), int(is_labelled.sum())

    def mean_and_errors(values: Any, chosen: Any, rollouts: Any) -> tuple[float, Any]:
        """A mean in which each task counts once, and each cluster's share of its error."""
        weights = np.where(chosen, 1 / np.maximum(1, rollouts[task]), 0)
        weights, values = weights / weights.sum(), np.where(chosen, values, 0)
        mean = float(weights @ values)
        return mean, np.bincount(cluster, weights * (values - mean))

    def stderr_of(errors: Any, least: float = 0.0) -> float:
        return math.sqrt(max(float(errors @ errors) * units / (units - 1), least)) if units > 1 else math.nan

    rollouts = np.bincount(task)
    own, own_errors = mean_and_errors(label, is_labelled, rollouts)
    is_binary = set(label[is_labelled]) <= {0, 1}
    alone = _with_interval(min(1, own) if is_binary else own, stderr_of(own_errors), units, size, is_binary)
    if not is_scored.any():
        return alone
    plain, plain_errors = mean_and_errors(reward, is_scored, np.bincount(task, is_scored))
    # The reward is only a predictor here, so any value that does not depend on the label may fill a gap.
    predicted = np.where(is_scored, reward, plain)
    everywhere, errors_everywhere = mean_and_errors(predicted, np.full(len(task), True), rollouts)
    in_sample, errors_in_sample = mean_and_errors(predicted, is_labelled, rollouts)
    gap = errors_everywhere - errors_in_sample
    is_tuned = units >= _FEWEST_TO_TUNE and size < len(task) and np.ptp(predicted[is_labelled]) > 0
    weight = -float(own_errors @ gap) / float(gap @ gap) if is_tuned else 0.0
    unseen = _UNSEEN_DISAGREEMENTS / size**2 if is_binary and size < len(task) else 0.0
    mean, errors = own + weight * (everywhere - in_sample), own_errors + weight * gap
    stderr = stderr_of(errors, weight**2 * float(errors_everywhere @ errors_everywhere) + unseen)
    helped = _with_interval(min(1, max(0, mean)) if is_binary else mean, stderr, units, len(task), is_binary)
    if not (weight and np.ptp(helped.interval) < np.ptp(alone.interval)):
        helped, errors = alone, own_errors
    bias = plain - helped.mean
    return helped._replace(bias=bias, bias_interval=t_interval(bias, stderr_of(plain_errors - errors, unseen), units))


def _with_interval(mean: float, stderr: float, units: int, trials: int, is_binary: bool) -> Estimate:
    mean = round(mean, 12)
    interval = wilson_interval(mean, stderr, units, trials) if is_binary else t_interval(mean, stderr, units)
    return Estimate(mean, stderr, interval)
