"""An audit and a validation, each as a card and as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vfnb.support.text import count, figure, keep_ends, one_line, printable, short_path
from vfnb.tasks.selection import AnyTask
from vfnb.views import html
from vfnb.views.html import Markup, tag
from vfnb.views.words import dotted, line_end

if TYPE_CHECKING:
    from vfnb.checks.findings import AuditReport, Finding, ProbeResult
    from vfnb.checks.trial import Attempt
    from vfnb.checks.validation import Check, ValidationReport

HUES = {
    "valid": "scored",
    "probed": "running",
    "unchecked": "dropped",
    "not probed": "dropped",
    "invalid": "failed",
    "timeout": "unscored",
    "error": "unscored",
}
"""The colour of each outcome that a task can have in a check."""

CALLS_TOOLS = "An audit calls the Env's real tools, with guessed arguments too."

_CALLS_SHOWN = 8
_HOLES_SHOWN = 3
_MOST_LISTED = 5
_LONGEST_TEXT = 320
_NOTES = {"hole": "div.note.failed", "open": "div.note.unscored", "warning": "div.note.unscored", "note": "div.note"}
_WHAT_VALID_MEANS = {
    "all": "Valid: a right reply earns the reward, or the task's own validate passes, and an untouched attempt fails.",
    "gold": "Valid: a right reply earns the reward, or the task's own validate passes.",
    "noop": "Valid: an untouched attempt does not earn the reward.",
    "setup": "Valid: the task's setup runs.",
}


def audit_text(report: "AuditReport") -> str:
    lines = [f"Audit of {report.name}: {_audit_verdict(report)[0]}" + (f" ({_scope(report)})" if report.probed else "")]
    holes = [finding for finding in report.findings if finding.level == "hole"]
    for finding in holes[:_MOST_LISTED]:
        lines.append(f"  hole: {finding.text}")
        if attempt := finding.example:
            against = f" against {figure(attempt.right.marks.total)}" if attempt.right else ""
            earned = f"{figure(attempt.marks.total)}{against}"
            shown = one_line(_witness(attempt) or _turns(attempt), 160)
            lines.append(f"    task {attempt.trial.task.data.idx}, {earned}: '{shown}'")
            lines.append(f"    {finding.fix}")
    if holes[_MOST_LISTED:]:
        lines.append(f"  and {len(holes) - _MOST_LISTED} more; see .holes and .to_frame()")
    others = (finding for finding in report.findings if finding.level != "hole")
    lines += [f"  {finding.level}: {finding.text} {finding.fix or ''}".rstrip() for finding in others]
    lines += [f"  {CALLS_TOOLS}"] if report.calls_tools else []
    return printable("\n".join(lines))


def audit_page(report: "AuditReport") -> str:
    holes = [finding for finding in report.findings if finding.level == "hole"]
    others = [finding for finding in report.findings if finding.level != "hole"]
    scope = tag("span.right.dim", _scope(report)) if report.probed else None
    more = holes[_HOLES_SHOWN:]
    return html.card_page(
        html.head(f"Audit of {report.name}", html.pill(*_audit_verdict(report)), scope),
        *(_finding(finding, is_open=finding is holes[0]) for finding in holes[:_HOLES_SHOWN]),
        html.folded(f"{len(more)} more", *map(_finding, more)) if more else None,
        *map(_finding, others),
        _table(report.results) if report.probed else None,
        tag(
            "div.dim",
            "These probes found no hole. A policy may find one that they miss. " if report.ok else None,
            f"{CALLS_TOOLS} " if report.calls_tools else None,
            f"Saved in {short_path(report.path)}",
        ),
    )


def _audit_verdict(report: "AuditReport") -> tuple[str, str]:
    """In words, and its hue."""
    if holes := sum(result.is_hole for result in report.results):
        return count(holes, "hole"), "failed"
    if report.ok and any(result.role == "worthless" and result.having("paid") for result in report.results):
        return "no hole found, but a probe was paid", "unscored"
    if report.ok:
        return "no hole found", "scored"
    return "inconclusive" if report.probed else "nothing checked", "unscored"


def _scope(report: "AuditReport") -> str:
    probes = sum(result.role == "worthless" for result in report.results)
    return f"{count(probes, 'probe')} on {count(report.probed, 'task')}"


def _finding(finding: "Finding", is_open: bool = False) -> Markup:
    return tag(
        _NOTES[finding.level],
        finding.text,
        finding.fix and tag("div", tag("b", "Fix: "), finding.fix),
        finding.example and _example(finding.example, is_open),
    )


def _example(attempt: "Attempt", is_open: bool) -> Markup:
    right, data = attempt.right, attempt.trial.task.data
    rows = [("prompt", _text(data.prompt_text)), (attempt.probe, _earning(attempt))]
    if attempt.mutant:
        rows += [("witness", _text(_witness(attempt))), ("new test", _text(attempt.mutant.new_test))]
    elif right and attempt is not right:
        rows.append((right.probe if attempt.trial.is_one_reply else "right episode", _earning(right)))
    error = attempt.marks.error
    traceback = html.text_block(error.traceback, code=True) if error and error.traceback else None
    return html.folded(f"Example: task {data.idx}", html.facts(rows), traceback, is_open=is_open)


def _earning(attempt: "Attempt") -> Markup:
    marks = attempt.marks
    values = ", ".join(f"{figure(marks.value(name))} from {name}" for name in marks.scores)
    parts = f" ({values})" if len(marks.scores) > 1 else ""
    earned = f"earns {figure(marks.total)}{parts}" if marks.is_scored else "unscored"
    shown = (
        html.text_block(attempt.mutant.source, code=True)
        if attempt.mutant
        else _text(_turns(attempt), 4 * _LONGEST_TEXT if attempt.script.calls else _LONGEST_TEXT)
    )
    return html.join([shown, tag("span.dim", earned)])


def _turns(attempt: "Attempt") -> str:
    script = attempt.script
    calls = (
        [attempt.command]
        if attempt.command
        else [one_line(f"{one.name}({one.arguments})", 240) for one in script.calls]
    )
    if calls[_CALLS_SHOWN:]:
        calls[_CALLS_SHOWN // 2 : -_CALLS_SHOWN // 2] = [f"… {count(len(calls) - _CALLS_SHOWN, 'more call')}"]
    return "\n".join(filter(None, ["(the task's solve)" * script.solves, *calls, script.last_words]))


def _witness(attempt: "Attempt") -> str:
    mutant = attempt.mutant
    return f"{mutant.change}: {mutant.witness} gives {mutant.got}, not {mutant.expected}" if mutant else ""


def _text(text: str, longest: int = _LONGEST_TEXT) -> Markup:
    return html.text_block(keep_ends(text, longest), code=True) if text else tag("div.dim", "(empty)")


def _table(results: Sequence["ProbeResult"]) -> Markup:
    weights = {
        name: weight
        for result in results
        for attempt in result.scored
        for name, weight in attempt.marks.weights.items()
    }
    names = list(weights)[:_MOST_LISTED] if len(weights) > 1 else []
    rewards = [name if weights[name] == 1 else f"{name} (weight {weights[name]:g})" for name in names]

    def table(first: str, last: str, chosen: Sequence["ProbeResult"]) -> Markup:
        rows = (
            [one.name, figure(one.mean()), *(figure(one.mean(name)) for name in names), _paid(one)] for one in chosen
        )
        return html.table([first, "mean reward", *rewards, last], rows)

    reworded = [result for result in results if result.role == "reworded"]
    quiet = [one for one in results if one.role == "worthless" and not (one.having("paid") or one.having("unscored"))]
    telling = [result for result in results if result.role != "reworded" and result not in quiet]
    return html.join(
        [
            table("probe", "paid as a right one", telling) if telling else None,
            html.folded(f"{count(len(quiet), 'probe')} found nothing", table("probe", "paid", quiet))
            if quiet
            else None,
            html.folded("Rewordings of the right reply", table("reply", "still paid", reworded)) if reworded else None,
        ]
    )


def _paid(result: "ProbeResult") -> Markup:
    paid, scored = len(result.having("paid")), len(result.scored)
    share = f"{paid:,} of {scored:,}"
    is_short = paid > 0 if result.role == "worthless" else paid < scored
    main = html.pill(share, "failed" if result.is_hole else "unscored") if result.is_hole or is_short else share
    asides = [f"{len(found):,} {name}" for name in ("lucky", "unscored") if (found := result.having(name))]
    aside = tag("span.dim", " · ".join(asides))
    return html.join([main, " · " * bool(asides), aside]) if scored else aside


def validation_text(report: "ValidationReport") -> str:
    counts = ", ".join(f"{tasks:,} {reason}" for reason, tasks in report.counts.items() if tasks)
    only = "" if report.mode == "all" else f", {report.mode} only"
    lines = [f"Validation of {report.name}{only}: {_validation_verdict(report)[0]} ({counts})"]
    causes = report.causes()
    for reason, members in causes[:_MOST_LISTED]:
        tasks = ", ".join(str(task.data.idx) for task, _ in members[:_MOST_LISTED])
        where = f"{count(len(members), 'task')} ({tasks}{', …' if members[_MOST_LISTED:] else ''})"
        lines.append(f"  {reason}, {where}: {one_line(members[0][1].detail or '', 240)}")
    if causes[_MOST_LISTED:]:
        lines.append(f"  and {count(len(causes) - _MOST_LISTED, 'other cause')}; see .to_frame()")
    return printable("\n".join([*lines, *(f"  {note}" for note in report.notes)]))


def validation_page(report: "ValidationReport") -> str:
    counts, causes, total = report.counts, report.causes(), len(report.judged)
    only = report.mode != "all" and f"{report.mode} only"
    aside = dotted(count(total, "task"), only, report.reused and f"{report.reused:,} reused")
    stats = (html.stat(f"{tasks:,}", name, HUES[name]) for name, tasks in counts.items() if tasks or name == "valid")
    others = f"And {count(len(causes) - _MOST_LISTED, 'other cause')}; see .to_frame()."
    saved = f" Saved in {short_path(report.path)}" if report.path else ""
    return html.card_page(
        html.head(
            f"Validation of {report.name}",
            html.pill(*_validation_verdict(report)),
            tag("span.right.dim", aside),
        ),
        html.bar(HUES, counts, total),
        tag("div.stats", *stats),
        *(part for reason, members in causes[:_MOST_LISTED] for part in _cause(reason, members)),
        tag("div.dim", others) if causes[_MOST_LISTED:] else None,
        *(tag("div.note", note) for note in report.notes),
        tag("div.dim", _WHAT_VALID_MEANS[report.mode], saved),
    )


def _validation_verdict(report: "ValidationReport") -> tuple[str, str]:
    """In words, and its hue."""
    if report.counts["unchecked"] == len(report.judged):
        return "no task confirmed", "unscored"
    return ("ok", "scored") if report.ok else ("not ok", "failed")


def _cause(reason: str, members: Sequence[tuple[AnyTask, "Check"]]) -> list[Markup | None]:
    first = members[0][1]
    label = tag("b", f"{reason.capitalize()}, {count(len(members), 'task')}: ")
    note = tag(
        "div.note" if reason == "unchecked" else f"div.note.{HUES[reason]}", label, one_line(first.detail or "", 400)
    )
    if reason == "unchecked":
        return [note]
    shown = members[:_MOST_LISTED]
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
