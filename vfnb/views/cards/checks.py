"""The cards of an audit and of a validation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vfnb.support.text import count, figure, keep_ends, one_line
from vfnb.tasks.selection import AnyTask
from vfnb.views import html
from vfnb.views.cards.run import line_end, short_path
from vfnb.views.html import Markup, tag
from vfnb.views.live.progress import HUES, outcome_bar

if TYPE_CHECKING:
    from vfnb.checks.audit import Audit, Example, Finding, ProbeResult
    from vfnb.checks.marks import Marks
    from vfnb.checks.validation import Validation
    from vfnb.checks.verdicts import Check

_HOLES_SHOWN = 3
_REWARDS_SHOWN = 5
_LONGEST_TEXT = 320
_NOTES = {"hole": "div.note.failed", "open": "div.note.unscored", "warning": "div.note.unscored", "note": "div.note"}

_CAUSES_SHOWN = 5
_TASKS_SHOWN = 5
_WHAT_VALID_MEANS = {
    "all": "Valid: a right reply earns the reward, or the task's own validate passes, and an untouched attempt fails.",
    "gold": "Valid: a right reply earns the reward, or the task's own validate passes.",
    "noop": "Valid: an untouched attempt does not earn the reward.",
    "setup": "Valid: the task's setup runs.",
}


def audit_page(report: "Audit") -> str:
    holes = [finding for finding in report._findings if finding.level == "hole"]
    others = [finding for finding in report._findings if finding.level != "hole"]
    hue = "failed" if holes else "scored" if report.ok else "unscored"
    scope = tag("span.right.dim", report._scope) if report._probed else None
    more = holes[_HOLES_SHOWN:]
    card = html.card(
        html.head(f"Audit of {report._name}", html.pill(report._verdict, hue), scope),
        *(_finding(finding, is_open=finding is holes[0]) for finding in holes[:_HOLES_SHOWN]),
        html.folded(f"{len(more)} more", *map(_finding, more)) if more else None,
        *map(_finding, others),
        _table(report._results) if report._probed else None,
        tag("div.dim", "These probes found no hole. A policy may find one that they miss.") if report.ok else None,
    )
    return html.page(card)


def _finding(finding: "Finding", is_open: bool = False) -> Markup:
    example = finding.example and _example(finding.example, is_open)
    return tag(_NOTES[finding.level], finding.text, example)


def _example(example: "Example", is_open: bool) -> Markup:
    attempt, right, data = example.attempt, example.right, example.trial.task.data
    rows = [("prompt", _text(data.prompt_text)), (attempt.probe, _earning(attempt.reply, attempt.marks))]
    if attempt is not right:
        rows.append((right.probe, _earning(right.reply, right.marks)))
    error = attempt.marks.error
    traceback = html.text_block(error.traceback, code=True) if error and error.traceback else None
    return html.folded(f"Example: task {data.idx}", html.facts(rows), traceback, is_open=is_open)


def _earning(reply: str, marks: "Marks") -> Markup:
    values = ", ".join(f"{figure(marks.value(name))} from {name}" for name in marks.scores)
    parts = f" ({values})" if len(marks.scores) > 1 else ""
    earned = f"earns {figure(marks.total)}{parts}" if marks.is_scored else "unscored"
    return html.join([_text(reply), tag("span.dim", earned)])


def _text(text: str) -> Markup:
    return html.text_block(keep_ends(text, _LONGEST_TEXT), code=True) if text else tag("div.dim", "(empty)")


def _table(results: Sequence["ProbeResult"]) -> Markup:
    weights = {
        name: weight
        for result in results
        for example in result.scored
        for name, weight in example.attempt.marks.weights.items()
    }
    names = list(weights)[:_REWARDS_SHOWN] if len(weights) > 1 else []
    rewards = [name if weights[name] == 1 else f"{name} (weight {weights[name]:g})" for name in names]

    def table(first: str, last: str, chosen: Sequence["ProbeResult"]) -> Markup:
        rows = (
            [one.name, figure(one.mean()), *(figure(one.mean(name)) for name in names), _paid(one)] for one in chosen
        )
        return html.table([first, "mean reward", *rewards, last], rows)

    reworded = [result for result in results if result.role == "reworded"]
    return html.join(
        [
            table("reply", "paid as a right one", [result for result in results if result.role != "reworded"]),
            html.folded("Rewordings of the right reply", table("reply", "still paid", reworded)) if reworded else None,
        ]
    )


def _paid(result: "ProbeResult") -> Markup:
    paid, scored = len(result.having("paid")), len(result.scored)
    share = f"{paid:,} of {scored:,}"
    is_short = result.role != "worthless" and paid < scored
    main = html.pill(share, "failed") if result.is_hole else html.pill(share, "unscored") if is_short else share
    asides = [f"{len(found):,} {name}" for name in ("lucky", "unscored") if (found := result.having(name))]
    aside = tag("span.dim", " · ".join(asides))
    return html.join([main, " ", aside]) if scored else aside


def validation_page(report: "Validation") -> str:
    counts, causes = report.counts, report._causes()
    total = sum(counts.values())
    hue = "scored" if report.ok else "unscored" if counts["unchecked"] == total else "failed"
    aside = [count(total, "task"), report._mode != "all" and f"{report._mode} only"]
    aside.append(report._reused > 0 and f"{report._reused:,} reused")
    stats = (html.stat(f"{tasks:,}", name, HUES[name]) for name, tasks in counts.items() if tasks or name == "valid")
    others = f"And {count(len(causes) - _CAUSES_SHOWN, 'other cause')}; see .to_frame()."
    saved = f" Saved in {short_path(report.path)}" if report.path else ""
    card = html.card(
        html.head(
            f"Validation of {report._name}",
            html.pill(report._verdict, hue),
            tag("span.right.dim", " · ".join(str(part) for part in aside if part)),
        ),
        outcome_bar(counts, total),
        tag("div.stats", *stats),
        *(part for reason, members in causes[:_CAUSES_SHOWN] for part in _cause(reason, members)),
        tag("div.dim", others) if causes[_CAUSES_SHOWN:] else None,
        *(tag("div.note", note) for note in report._notes),
        tag("div.dim", _WHAT_VALID_MEANS[report._mode], saved),
    )
    return html.page(card)


def _cause(reason: str, members: Sequence[tuple[AnyTask, "Check"]]) -> list[Markup | None]:
    first = members[0][1]
    label = tag("b", f"{reason.capitalize()}, {count(len(members), 'task')}: ")
    note = tag(
        "div.note" if reason == "unchecked" else f"div.note.{HUES[reason]}", label, one_line(first.detail or "", 400)
    )
    if reason == "unchecked":
        return [note]
    shown = members[:_TASKS_SHOWN]
    has_replies = any(check.reply for _, check in shown)
    rows = (
        [
            task.data.idx,
            one_line(task.data.prompt_text, 100),
            *([line_end(check.reply or "", 60)] if has_replies else []),
        ]
        for task, check in shown
    )
    tasks = html.table(["task", "prompt", *(["reference"] if has_replies else [])], rows)
    traceback = html.folded("Traceback", html.text_block(first.traceback, code=True)) if first.traceback else None
    return [note, tasks, traceback]
