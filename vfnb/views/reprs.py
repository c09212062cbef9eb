"""The HTML repr of each public object."""

import functools
import itertools
import math
from typing import Any

from vfnb.analysis.agreement import Agreement
from vfnb.analysis.comparison import Comparison, signed
from vfnb.analysis.diagnosis import Diagnosis
from vfnb.analysis.groups import Groups
from vfnb.analysis.summary import Summary
from vfnb.models.model import PLACES, Model, describe_model
from vfnb.records.episode import Episode
from vfnb.records.task_data import opening_messages, to_json
from vfnb.records.task_images import images_as_labels
from vfnb.records.trace import STATUSES, Trace
from vfnb.support.text import count, figure, one_line
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import Taskset, size_in_words
from vfnb.views import html, run_card, transcript, trust_cards
from vfnb.views.html import Markup, tag

_TASKS_SHOWN = 5
_FIELDS_SHOWN = 4
_VERDICT_HUES = {"b is ahead": "scored", "a is ahead": "failed", "no clear difference": "dropped"}


def to_html(value: object) -> str:
    return html.page(_card(value))


@functools.singledispatch
def _card(value: object) -> Markup:
    return html.card(repr(value))


_card.register(Episode, transcript.episode_card)
_card.register(Trace, transcript.trace_card)
_card.register(Diagnosis, trust_cards.diagnosis_card)
_card.register(Agreement, trust_cards.agreement_card)


@_card.register
def _summary_card(summary: Summary) -> Markup:
    counts = {name: getattr(summary, name) for name in STATUSES}
    others = (summary.skipped, "skipped", None), (summary.owed, "not run", "stopped")
    owed = html.join(html.stat(f"{number:,}", label, hue) for number, label, hue in others if number)
    spread = html.stat(figure(summary.stderr), f"standard error, over {count(summary.tasks, 'task')}")
    counted = None if summary.missing is None else tag("div.dim", f"Missing rewards count as {summary.missing:g}.")
    stats = *run_card.status_stats(counts), owed, run_card.repeats_stat(summary.unscored_repeats)
    return html.card(
        tag("div.stats", run_card.mean_stat(summary), spread, *stats), run_card.bounds_note(summary), counted
    )


@_card.register
def _comparison_card(comparison: Comparison) -> Markup:
    low, high = comparison.interval
    interval = "" if math.isnan(low) else f", 95% interval {signed(low)} to {signed(high)}"
    tallies = {"wins for b": comparison.wins, "losses": comparison.losses, "ties": comparison.ties}
    sides = zip("ab", comparison.names, (comparison.a, comparison.b), strict=True)
    runs = ((side, _side(comparison, position, name, summary)) for position, (side, name, summary) in enumerate(sides))
    changed = [
        [old.task_idx, figure(old.mean), figure(new.mean), signed(new.mean - old.mean), one_line(old.prompt, 100)]
        for old, new in comparison._ranked()[: min(_TASKS_SHOWN, comparison.wins + comparison.losses)]
    ]
    paired = tag("span.right.dim", f"{count(comparison.paired, 'task')} paired")
    return html.card(
        html.head(
            "Comparison", html.pill(comparison._verdict, _VERDICT_HUES.get(comparison._verdict, "unscored")), paired
        ),
        tag(
            "div.stats",
            html.stat(signed(comparison.difference), f"{comparison._label}, b − a{interval}"),
            *(html.stat(f"{tasks:,}", label) for label, tasks in tallies.items()),
        ),
        html.facts(runs),
        tag("div.note.unscored", f"b − a could be {comparison._caution}.") if comparison._caution else None,
        tag("div.note.unscored", f"Left out: {comparison.left_out}.") if comparison.left_out else None,
        html.table(["task", "a", "b", "b − a", "prompt; the largest changes first"], changed) if changed else None,
    )


def _side(comparison: Comparison, position: int, name: str, summary: Summary) -> Markup:
    """With those of its settings that the other run does not share."""
    settings = (
        tag("div", tag("span.dim", f"{setting}: "), one_line(values[position], 300) or "(not set)")
        for setting, values in comparison._changes.items()
    )
    return html.join([name, tag("span.dim", f" · {_in_brief(summary)}"), *settings])


def _in_brief(summary: Summary) -> str:
    return ", ".join(filter(None, [f"mean {figure(summary.mean)}", f"{summary.scored:,} scored", summary.left_out]))


@_card.register
def _groups_card(groups: Groups) -> Markup:
    kinds = {"always_wrong": "failed", "mixed": "running", "always_right": "scored"}
    shares = {kind: getattr(groups, kind) for kind in kinds}
    too_few = f"{count(groups.counts['too_few'], 'task')} left out, with fewer than two scored rollouts."
    head = html.head("Tasks by outcome", tag("span.right.dim", f"right is a reward of {groups.threshold:g} or more"))
    if math.isnan(groups.mixed):
        return html.card(head, tag("div.note.unscored", f"{too_few} Run with rollouts=4 or more."))
    labels = {kind: f"{kind.replace('_', ' ')}: {count(groups.counts[kind], 'task')}" for kind in kinds}
    return html.card(
        head,
        tag("div.bar", *(tag(f"div.{hue}", style=f"width:{shares[kind]:.2%}") for kind, hue in kinds.items())),
        tag(
            "div.stats",
            *(html.stat(f"{shares[kind]:.0%}", labels[kind], hue) for kind, hue in kinds.items()),
            html.stat(f"{groups.flat:.0%}", "flat: the same reward every time"),
        ),
        tag("div.dim", too_few) if groups.counts["too_few"] else None,
    )


@_card.register
def _model_card(model: Model) -> Markup:
    described = describe_model(model)
    kind = PLACES.get(described["kind"])
    rows = [
        ("endpoint", described.get("base_url")),
        ("dialect", described.get("dialect")),
        ("key from", described.get("api_key_var")),
        ("headers", ", ".join([*described.get("header_names", ()), *described.get("headers_from_env", ())])),
        ("sampling", ", ".join(f"{key}={value!r}" for key, value in model.sampling.items())),
    ]
    return html.card(html.head(model.name, tag("span.dim", f"Model {kind or ''}")), html.facts(rows))


@_card.register(Task)
def task_card(task: Task[Any, Any, Any]) -> Markup:
    title = type(task).__name__ + ("" if task.data.idx is None else f" {task.data.idx}")
    return html.card(
        html.head(title, tag("span.right.dim", f"key {str(task.key)[:12]}")),
        transcript.conversation(opening_messages(task.data, None)),
        transcript.task_fields(task.data, is_open=True),
    )


@_card.register(Taskset)
def _taskset_card(taskset: Taskset) -> Markup:
    first = list(itertools.islice(taskset, _TASKS_SHOWN + 1))
    shown = [(task, images_as_labels(to_json(task.data))) for task in first[:_TASKS_SHOWN]]
    names = [
        name for name in dict.fromkeys(name for _, data in shown for name in data) if name not in ("idx", "prompt")
    ]
    rows = (
        [task.data.idx, one_line(task.data.prompt_text, 110)]
        + [one_line(str(data.get(name, "")), 40) for name in names[:_FIELDS_SHOWN]]
        for task, data in shown
    )
    more_fields = f" Also: {one_line(', '.join(names[_FIELDS_SHOWN:]), 200)}." if names[_FIELDS_SHOWN:] else ""
    more = f"The first {_TASKS_SHOWN}.{more_fields}" if first[_TASKS_SHOWN:] else more_fields
    return html.card(
        html.head(taskset.name, tag("span.dim", f"Taskset, {size_in_words(taskset)}")),
        html.table(["idx", "prompt", *names[:_FIELDS_SHOWN]], rows),
        tag("div.dim", more) if more else None,
    )
