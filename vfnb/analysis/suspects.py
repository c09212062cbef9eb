"""`vf.suspect_tasks`: the tasks whose reference is probably wrong, since rollouts agree on another answer."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, grouped, is_right
from vfnb.records.episode import Slot
from vfnb.scoring.graders.graders import answer_read, layers
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun

COLUMNS = ["task_key", "suspicion", "agreed_answer", "answer", "agreeing", "right", "rollouts", "task_idx", "prompt"]

# Replies this short are answers alone, so equal ones are no sign of a temperature of 0.
_BARE_ANSWER = 30


class Vote(NamedTuple):
    """What one rollout answered."""

    slot: Slot
    run: int
    model: Hashable
    task: Row
    is_right: bool
    answer: str | None
    """As the grader read it, or None where it read none."""
    wording: Hashable
    """Equal for rollouts that only repeat each other."""


def suspect_tasks(
    runs: Sequence[SavedRun], measure: Measure, threshold: float
) -> tuple[pd.DataFrame, list[list[Slot]]]:
    """The frame, and for each of its rows the episodes that agree."""
    votes = [vote for number, run in enumerate(runs) for vote in _votes(run, number, measure, threshold)]
    by_task = grouped(votes, lambda vote: vote.task.get("key") or vote.slot.hash)
    wrong = {key: [vote for vote in group if not vote.is_right] for key, group in by_task.items()}
    # A model that says 0 whenever it is lost, or has only two answers to choose from, agrees with itself by chance.
    habits = Counter(form for group in wrong.values() for form in {_form(vote) for vote in group})
    missed = sum(map(bool, wrong.values()))
    found = []
    for key, group in by_task.items():
        camps = grouped((vote for vote in wrong[key] if vote.answer), _form)
        leads = {form: _lead(group, camp) * (1 - (habits[form] - 1) / missed) for form, camp in camps.items()}
        agreed = max((form for form in camps if len(_distinct(camps[form])) > 1), key=leads.__getitem__, default=None)
        if agreed is not None and leads[agreed] > 0:
            camp, data = camps[agreed], group[0].task["data"]
            counts = len(camp), sum(vote.is_right for vote in group), len(group)
            reference = data.get("answer", data.get("target"))  # Inspect's name for it.
            cells = key, leads[agreed], camp[0].answer, reference, *counts, data.get("idx")
            found.append(((*cells, rows.prompt_text(data)), [vote.slot for vote in camp]))
    found.sort(key=lambda item: -item[0][1])
    return pd.DataFrame([cells for cells, _ in found], columns=COLUMNS), [slots for _, slots in found]


def _lead(group: list[Vote], camp: list[Vote]) -> float:
    """The share of the votes by which an answer leads the reference, shrunk towards 0 where there are few.

    A model's rollouts share its mistakes, so together they count for less than two models do.
    """
    lead = weight = 0.0
    agreeing = {(vote.model, vote.wording) for vote in camp}
    for own in grouped(_distinct(group), lambda vote: vote.model).values():
        worth = len(own) / (len(own) + 1)
        lead += worth * sum(((vote.model, vote.wording) in agreeing) - vote.is_right for vote in own) / len(own)
        weight += worth
    return lead / (weight + 0.25)


def _distinct(votes: list[Vote]) -> list[Vote]:
    return list({(vote.model, vote.wording): vote for vote in votes}.values())


def _form(vote: Vote) -> str:
    return "".join(layers(vote.answer)[-1].casefold().split()) if vote.answer else ""


def _votes(run: SavedRun, number: int, measure: Measure, threshold: float) -> list[Vote]:
    model = run.facts().get("model")

    def read(row: Row) -> tuple[Row, Any, Hashable, Hashable] | None:
        traces = rows.traces_of(row, measure.agent)
        if not traces:
            return None
        reply = rows.last_reply(traces[-1]) or ""
        given = {name: reward for name, reward in traces[-1]["rewards"].items() if reward}
        reasons = {name: reward.get("reason") for name, reward in given.items() if measure.reward in (None, name)}
        grader, answer = answer_read(reasons, reply)
        # Other rewards, such as one for brevity, say nothing of the answer.
        score = given[grader]["score"] if grader and measure.name is None else None
        # Imported transcripts may be of several models, which a column names.
        author = model or str(rows.fields(row).get("model") or number)
        return row["task"], (answer, score), row["id"] if len(reply) <= _BARE_ANSWER else hash(reply), author

    votes = []
    for outcome, found in measure.scores_with(run, read):
        if found and outcome.status == "scored":
            task, (answer, score), wording, author = found
            right = is_right(outcome.reward if score is None else score, threshold)
            votes.append(Vote(outcome.slot, number, author, task, right, answer, wording))
    return votes
