"""`run.diagnose()`: checks for what would make a run's rewards mislead."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import pandas as pd

from vfnb.analysis import rows
from vfnb.analysis.attempts import METRIC, Attempt, attempts_of, key_of, reward_names, tracking
from vfnb.analysis.groups import is_flat
from vfnb.analysis.outcomes import TOTAL, Measure, Outcome, grouped, is_right, planned_episodes
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import mean_of, wilson_interval
from vfnb.analysis.suspects import suspect_tasks
from vfnb.records.episode import Slot
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun
from vfnb.support.notebook import Shown, view
from vfnb.support.text import count, one_line, printable

# For each check of a share: the least share that is a finding, and what to do about it.
_SHARES = {
    "failed": (
        0.05,
        "Every mean leaves them out. See run.errors for the cause, then resume the run to make them again.",
    ),
    "unscored": (
        0.05,
        "Every mean leaves them out, which flatters it if they are the bad ones. See run.errors, fix the reward, "
        'then score them with await env.replay(run, only="unscored").',
    ),
    "truncated": (
        0.1,
        "The reward then measures the limit as well as the model. run.plot.stops() shows which limit to raise.",
    ),
    "flat_groups": (
        0.8,
        "Those tasks give no advantage, so training on them costs compute and teaches nothing. Keep the others, with "
        'run.groups().taskset("mixed"), or use more rollouts or a reward with finer steps.',
    ),
    "identical_rollouts": (
        0.5,
        "Such rollouts explore nothing. Look for a temperature of 0, a fixed seed, or a cache before the model.",
    ),
}
_CORRELATION = 0.7
_SUSPICION = 0.7
_LEAST_EPISODES = _LEAST_COMPARISONS = 8
_LEAST_GROUPS = 5
_BARE_ANSWER = 30
"""Replies this short are answers alone: right ones coincide, and their length says nothing of style."""
_GROUPS_TO_READ = 10

_COLUMNS = ["check", "reward", "agent", "figure", "message", "advice"]


class Result(NamedTuple):
    """What one check found."""

    check: str
    verdict: Literal["problem", "passed", "not checked"]
    message: str
    figure: float = math.nan
    advice: str = ""
    slots: Sequence[Slot] = ()
    """The episodes to read, in the order to read them."""
    reward: str | None = None
    agent: str | None = None


class Finding:
    """One thing that is wrong with a run. `run.filter(finding.episodes)` gives the episodes to read.

    Attributes:
        check: `failed`, `unscored`, `truncated`, `constant`, `length`, `flat_groups`, `identical_rollouts` or
            `suspect_tasks`.
        reward: The named reward that it concerns, if one; likewise `agent`.
        figure: The share of episodes or tasks; for `length` the correlation, and for `constant` the score.
        message: What was found; `advice` is what to do about it.
    """

    def __init__(self, result: Result, frames: FrameCache) -> None:
        self.check, self.reward, self.agent = result.check, result.reward, result.agent
        self.figure, self.message, self.advice = result.figure, result.message, result.advice
        self._slots = result.slots
        self._frames = frames

    @property
    def episodes(self) -> pd.DataFrame:
        """The rows of `run.episodes` that show it. For `length`, the best and the worst of a task in turn."""
        return self._frames.rows_of(self._slots)

    def __repr__(self) -> str:
        return printable(f"<Finding {self.check}: {self.message}>")


class Diagnosis(Shown):
    """What in a run would mislead a reader of its mean, or a policy trained on it.

    Attributes:
        findings: Each has `.check`, `.figure`, `.message`, `.advice` and `.episodes`, which `run.filter` takes.
        passed: A line for each check that found nothing, with its figure.
        not_checked: A line for each check that the run holds too little for.
    """

    def __init__(self, frames: FrameCache, measure: Measure) -> None:
        self._frames = frames
        self._results = [
            result if result.verdict == "problem" else result._replace(slots=())
            for result in _results(frames.run, measure)
        ]
        self.findings = [Finding(result, frames) for result in self._results if result.verdict == "problem"]
        self.passed, self.not_checked = (
            [f"{result.check}: {result.message}" for result in self._results if result.verdict == verdict]
            for verdict in ("passed", "not checked")
        )
        if self.findings:
            self._verdict = count(len(self.findings), "finding")
        else:
            self._verdict = "nothing found" if self.passed else "nothing to check"

    @property
    def ok(self) -> bool:
        """Whether something could be checked and nothing was found. `not_checked` says what that leaves open."""
        return bool(self.passed) and not self.findings

    def to_frame(self) -> pd.DataFrame:
        """A row per finding, with the ids of the episodes to read."""
        records = [
            (*(getattr(finding, name) for name in _COLUMNS), list(finding.episodes["episode_id"]))
            for finding in self.findings
        ]
        return pd.DataFrame(records, columns=[*_COLUMNS, "episode_ids"])

    def __repr__(self) -> str:
        passed = count(len(self.passed), "check")
        lines = [f"Diagnosis of {self._frames.run.path.name}: {self._verdict}, {passed} passed"]
        for finding in self.findings:
            lines += [f"  {finding.check}: {finding.message}", f"    {finding.advice}"]
        lines += [f"  not checked, {line}" for line in self.not_checked]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        return str(view("cards.objects.diagnosis_page")(self, self._verdict, self._results, self._frames))


def _results(run: SavedRun, measure: Measure) -> Iterator[Result]:
    found = measure.scores_with(run, lambda row: rows.is_truncated(_trained(row, measure.agent)))
    owed = planned_episodes(run) - len(found)
    if owed > 0:
        yield Result("not_run", "not checked", f"The run still lacks {count(owed, 'episode')}.")
    for result in _check_episodes([item for item in found if item[0].status != "skipped"], measure.reward):
        yield result._replace(agent=measure.agent)
    roles = grouped(attempts_of(run, measure, lambda row: _trained(row, measure.agent)), lambda attempt: attempt.role)
    for role, attempts in roles.items():
        for result in _check_attempts(attempts, key_of(measure)):
            result = result._replace(reward=None) if measure.metric else result
            if len(roles) > 1:
                yield result._replace(agent=role, message=f"[{role}] {result.message}")
            else:
                yield result._replace(agent=measure.agent)
    if measure.metric is None and any(score.slot.rollout for score, _ in found):
        yield _references(run, measure, [score for score, _ in found])


def _references(run: SavedRun, measure: Measure, scores: list[Outcome]) -> Result:
    """Agreement on another answer points at the reference only if the model is mostly right."""
    frame, slots = suspect_tasks([run], measure, 1.0)
    strong = frame[frame["suspicion"] >= _SUSPICION]
    if strong.empty:
        return Result("suspect_tasks", "passed", "In no task do the rollouts clearly agree on another answer.", 0.0)
    share, first = len(strong) / len({score.slot[:2] for score in scores}), strong.iloc[0]
    message = (
        f"In {count(len(strong), 'task')} the rollouts agree on an answer that the reference rejects, such as "
        f"{one_line(first['agreed_answer'], 40)!r} in task {first['task_idx']}. See vf.suspect_tasks(run)."
    )
    is_able = mean_of([is_right(score.reward, 1.0) for score in scores if score.status == "scored"]) >= 0.5
    advice = 'Read them. A wrong reference punishes right answers: correct it, and replay with tasks="current".'
    to_read = [slot for group in slots[: len(strong)] for slot in group]
    return Result(
        "suspect_tasks",
        "problem" if is_able else "passed",
        message,
        share,
        advice,
        to_read,
        measure.reward,
        measure.agent,
    )


def _trained(row: Row, agent: str | None) -> list[Row]:
    """One role's traces, or else all that a trainer would see or that the reward counts."""
    chosen = rows.traces_of(row, agent)
    if agent is not None or len(row["traces"]) == 1:
        return chosen
    return [trace for trace in row["traces"] if trace["agent"]["trainable"] or any(trace is item for item in chosen)]


def _check_episodes(found: Sequence[tuple[Outcome, bool]], reward: str | None) -> Iterator[Result]:
    """The checks of whole episodes. `found` is each one's outcome, and whether it was truncated."""
    whole = [(score, is_cut) for score, is_cut in found if score.status != "failed"]
    unscored = [score for score, _ in whole if score.status == "unscored" or score.unscored_repeats]
    state = "unscored in one repeat or more" if any(score.unscored_repeats for score in unscored) else "unscored"
    yield _of_episodes("failed", [score for score, _ in found if score.status == "failed"], len(found), "failed")
    yield _of_episodes("unscored", unscored, len(whole), state)._replace(reward=reward)
    yield _of_episodes("truncated", [score for score, is_cut in whole if is_cut], len(whole), "cut short by a limit")


def _check_attempts(attempts: list[Attempt], reward: str | None) -> Iterator[Result]:
    """The checks of one role's attempts. With no `reward`, each one that has a weight is checked, and their sum."""
    weighed = {name for attempt in attempts for name, weight in attempt.weights.items() if weight}
    names = [reward] if reward else [name for name in reward_names(attempts) if name in weighed]
    total = names[0] if len(names) == 1 else TOTAL
    constant = {name: _constant(attempts, name) for name in names}
    yield from constant.values()
    varying = [name for name in names if constant[name].verdict != "problem"]
    if varying or not names:
        if total is TOTAL:
            whole = _constant(attempts, TOTAL)
            if whole.verdict != "passed":
                yield whole
        overall = _length(attempts, total if len(varying) != 1 else varying[0])
        yield overall
        for name in varying if len(varying) > 1 else ():
            yield _as_part(_length(attempts, name), attempts, overall)
    yield _flat(attempts, total)
    yield _identical(attempts)


def _of_episodes(check: str, bad: list[Outcome], episodes: int, state: str) -> Result:
    if not episodes:
        return Result(check, "not checked", "There is no episode to check.")
    limit, advice = _SHARES[check]
    share = len(bad) / episodes
    message = f"{len(bad):,} of {count(episodes, 'episode')} ({share:.0%}) {state}."
    # In a small run a single mishap is a large share.
    is_high = share >= limit and (len(bad) > 1 or share >= 0.25)
    return Result(check, "problem" if is_high else "passed", message, share, advice, [score.slot for score in bad])


def _constant(attempts: list[Attempt], name: str | None) -> Result:
    scored = [attempt for attempt in attempts if attempt.scored(name)]
    rewards = [attempt.mean(name) for attempt in scored]
    if rewards and not is_flat(rewards):
        return Result("constant", "passed", f"{_subject(name)} runs from {min(rewards):.3g} to {max(rewards):.3g}.")
    if len(rewards) < _LEAST_EPISODES:
        message = f"{_subject(name)} has {count(len(rewards), 'score')}; it takes {_LEAST_EPISODES} to tell."
        return Result("constant", "not checked", message, reward=name)
    advice = (
        "A reward that never varies teaches nothing. If these replies do differ in quality, fix the reward; "
        "if not, the tasks are too easy or too hard for this model."
    )
    message = f"{_subject(name)} is {rewards[0]:.3g} every time, in {count(len(rewards), 'rollout')}."
    return Result("constant", "problem", message, rewards[0], advice, [attempt.slot for attempt in scored], name)


def _length(attempts: list[Attempt], name: str | None) -> Result:
    """Check a reward against all that the policy wrote, then its reasoning and last reply where those are a part."""
    results = [_length_of("total", attempts, name)]
    for part in ("reasoning", "reply"):
        is_a_part = any(0 < getattr(attempt.lengths, part) < attempt.lengths.total for attempt in attempts)
        if is_a_part and results[-1].verdict != "problem":
            results.append(_length_of(part, attempts, name))
    return results[-1] if results[-1].verdict == "problem" else results[0]


def _length_of(part: str, attempts: list[Attempt], name: str | None) -> Result:
    """Check one length, within tasks if it can be, since hard tasks draw both longer replies and lower rewards."""
    groups = _by_task(attempt for attempt in attempts if attempt.scored(name))
    points = [[(getattr(attempt.lengths, part), attempt.mean(name)) for attempt in group] for group in groups]
    every = [point for group in points for point in group]
    if len({reward for _, reward in every}) == 2 and max(length for length, _ in every) <= _BARE_ANSWER:
        return Result("length", "not checked", f"{_subject(name)}: the replies are bare answers.", reward=name)
    within = tracking(points)
    across = tracking([[(mean_of([x for x, _ in group]), mean_of([y for _, y in group])) for group in points]])
    is_within = within.evidence >= _LEAST_COMPARISONS
    found = within if is_within else across
    if found.evidence < _LEAST_COMPARISONS:
        return Result("length", "not checked", f"{_subject(name)}: too few replies differ in reward.", reward=name)
    figures = [f"{within.correlation:+.2f} within tasks"] * is_within
    figures += [f"{across.correlation:+.2f} across tasks"] * (across.evidence >= _LEAST_COMPARISONS)
    detail = ", ".join(figures) + ("" if is_within else "; too few rollouts differ to check within them")
    strength = abs(found.correlation)
    if strength < _CORRELATION or _at_least(min(1.0, (1 + strength) / 2), found.evidence) <= 0.65:
        message = f"{_subject(name)}: correlation with length {detail}."
        return Result("length", "passed", message, found.correlation, reward=name)
    favoured = "longer" if found.correlation * _sign(attempts, name) > 0 else "shorter"
    has_more = any(attempt.lengths.total > attempt.lengths.reply for attempt in attempts)
    what = {"reasoning": "reasoning", "reply": "replies", "total": "output" if has_more else "replies"}[part]
    message = f"{_subject(name)} mostly pays for {favoured} {what}: correlation {detail}."
    advice = f"A policy can earn it by writing {favoured} {what} alone. Score the content, or lower this weight."
    advice += "" if is_within else " Harder tasks may also explain it: more rollouts of each would tell."
    compared = groups if is_within else [[attempt for group in groups for attempt in group]]
    return Result("length", "problem", message, found.correlation, advice, _contrasts(compared, name), name)


def _as_part(result: Result, attempts: list[Attempt], overall: Result) -> Result:
    """Pass a reward that costs length while the total follows something else: it is a length penalty at work."""
    if result.verdict != "problem" or result.figure * _sign(attempts, result.reward) > 0 or overall.verdict != "passed":
        return result
    message = f"{result.reward} is a length penalty ({result.figure:+.2f}), and does not dominate the total."
    return result._replace(verdict="passed", message=message)


def _sign(attempts: list[Attempt], name: str | None) -> int:
    """-1 for a reward whose weight makes it a cost."""
    return -1 if name is not TOTAL and any(attempt.weights.get(name, 0) < 0 for attempt in attempts) else 1


def _contrasts(groups: list[list[Attempt]], name: str | None) -> list[Slot]:
    """Best and worst in turn, from where the rewards lie furthest apart."""
    pairs = []
    for group in groups:
        ranked = sorted(group, key=lambda attempt: attempt.mean(name))
        pairs += list(zip(reversed(ranked), ranked, strict=True))[: 1 if groups[1:] else len(ranked) // 2]
    pairs = [(best, worst) for best, worst in pairs if best.mean(name) > worst.mean(name)]
    pairs.sort(
        key=lambda pair: (pair[1].mean(name) - pair[0].mean(name), -abs(pair[0].lengths.total - pair[1].lengths.total))
    )
    return [attempt.slot for pair in pairs[:_GROUPS_TO_READ] for attempt in pair]


def _flat(attempts: list[Attempt], name: str | None) -> Result:
    groups = [group for group in _by_task(item for item in attempts if item.scored(name)) if len(group) > 1]
    flat = [group for group in groups if is_flat([attempt.mean(name) for attempt in group])]
    values = Counter(f"{group[0].mean(name):.3g}" for group in flat).most_common(2)
    commonest = f": {', '.join(f'{tasks:,} at {value}' for value, tasks in values)}" if flat else ""
    return _of_groups("flat_groups", flat, len(groups), f"has the same reward{commonest}")._replace(reward=name)


def _identical(attempts: list[Attempt]) -> Result:
    groups = [group for group in _by_task(attempts) if len(group) > 1]
    same = [group for group in groups if len({attempt.output for attempt in group}) == 1]
    are_bare = 2 * sum(group[0].lengths.total <= _BARE_ANSWER for group in same) > len(same)
    return _of_groups("identical_rollouts", same, len(groups), "is the same, word for word", are_bare=are_bare)


def _of_groups(check: str, bad: list[list[Attempt]], groups: int, state: str, *, are_bare: bool = False) -> Result:
    if groups < _LEAST_GROUPS:
        what = "scored rollouts" if check == "flat_groups" else "rollouts"
        have = f"this run has {groups}" if groups else "run with rollouts=4 or more"
        return Result(check, "not checked", f"It takes {_LEAST_GROUPS} tasks with two {what} or more; {have}.")
    limit, advice = _SHARES[check]
    # Bare answers coincide whenever their rewards do.
    limit = _SHARES["flat_groups"][0] if are_bare else limit
    share = len(bad) / groups
    is_high = share >= limit and _at_least(share, groups) > limit - 0.3
    message = f"In {len(bad):,} of {count(groups, 'task')} ({share:.0%}) every rollout {state}."
    slots = [attempt.slot for group in bad for attempt in group]
    return Result(check, "problem" if is_high else "passed", message, share, advice, slots)


def _at_least(share: float, trials: float) -> float:
    """The low end of the share's 95% interval."""
    return wilson_interval(share, math.nan, round(trials), round(trials))[0]


def _by_task(attempts: Iterable[Attempt]) -> list[list[Attempt]]:
    return list(grouped(attempts, lambda attempt: attempt.slot[:2]).values())


def _subject(name: str | None) -> str:
    if name is TOTAL:
        return "The total reward"
    return f"The metric {name.removeprefix(METRIC)}" if name.startswith(METRIC) else f"The reward {name}"
