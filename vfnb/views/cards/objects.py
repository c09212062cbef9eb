"""The HTML repr of each public object: first those of an environment's parts, then those of a run's results."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from vfnb.analysis.comparison import SAME_REPLIES, Comparison, Side, TaskResult, caution_of
from vfnb.analysis.groups import Groups
from vfnb.analysis.summary import Summary, counts_in_words, interval_in_words
from vfnb.models.model import PLACES, Model, describe_model
from vfnb.records.episode import Episode
from vfnb.records.task_data import opening_messages
from vfnb.records.trace import Trace
from vfnb.rollout.config import Role
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.flows.base import SingleAgent, flow_name
from vfnb.rollout.task_setup import signals_for
from vfnb.scoring.signal import Signal
from vfnb.support.text import count, figure, one_line, signed
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import Taskset, size_in_words
from vfnb.views import html
from vfnb.views.cards import transcript
from vfnb.views.cards.run import bounds_note, mean_stat, status_stats
from vfnb.views.html import Markup, tag
from vfnb.views.words import line_end, title_of

if TYPE_CHECKING:
    from vfnb.analysis.agreement import Agreement
    from vfnb.analysis.diagnosis import Diagnosis, Result
    from vfnb.analysis.query import FrameCache

_EXAMPLES = 4
_WIDTH = 76
_DIFF_LINES = {"+": "div.added", "-": "div.removed"}
_DIFF_LINES_OPEN = 40
_TASKS_SHOWN = 5
_FIELDS_SHOWN = 4
_VERDICT_HUES = {
    "b is ahead": "scored",
    "a is ahead": "failed",
    "no clear difference": "dropped",
    SAME_REPLIES: "dropped",
}


def to_html(value: object) -> str:
    return html.page(_card(value))


@functools.singledispatch
def _card(value: object) -> Markup:
    return html.card(repr(value))


_card.register(Episode, transcript.episode_card)
_card.register(Trace, transcript.trace_card)


def env_page(env_spec: EnvSpec, taskset: Taskset) -> str:
    first = next(iter(taskset), None)
    methods, functions = signals_for(first, env_spec.for_taskset(taskset)) if first else ([], env_spec.functions)
    signals = [*methods, *functions]
    flow = env_spec.flow
    roles = (_described(name, _role_in_brief(role)) for name, role in flow.roles.items())
    settings = env_spec.agent.model_dump(exclude_defaults=True)
    rows = [
        ("first prompt", first and one_line(first.data.prompt_text, 200)),
        ("system prompt", env_spec.system_prompt and one_line(env_spec.system_prompt, 200)),
        ("rewards", html.join(_signal(item) for item in signals if item.kind == "reward")),
        ("metrics", html.join(_signal(item) for item in signals if item.kind == "metric")),
        ("tools", html.join(_described(tool.name, tool.description) for tool in env_spec.toolbox.definitions)),
        ("stops", html.join(_signal(item) for item in signals if item.kind == "stop")),
        ("intercepts", html.join(_signal(item) for item in signals if item.kind == "intercept")),
        ("flow", None if type(flow) is SingleAgent else html.join([tag("div", flow_name(flow)), *roles])),
        ("agent", ", ".join(f"{key}={value!r}" for key, value in settings.items())),
    ]
    head = html.head(env_spec.name, tag("span.dim", f"Env, {size_in_words(taskset)}"))
    return html.card_page(head, html.facts(rows))


def _role_in_brief(role: Role) -> str:
    limits = [f"{name}={value}" for name, value in role if name.startswith("max_") and value]
    return ", ".join(
        [role.model.name if role.model else "the run's model", *limits, *["not trained"] * (not role.trainable)]
    )


def _signal(signal: Signal) -> Markup:
    weight = f" × {signal.weight:g}" if signal.kind == "reward" and signal.weight != 1 else ""
    return _described(f"{signal.name}{weight}", inspect.cleandoc(signal.__doc__ or ""))


def _described(name: str, description: str) -> Markup:
    return tag("div", tag("code", name), " ", tag("span.dim", one_line(description.partition("\n")[0], 100)))


@_card.register
def _model_card(model: Model) -> Markup:
    described = describe_model(model)
    rows = [
        ("endpoint", described.get("base_url")),
        ("dialect", described.get("dialect")),
        ("key from", described.get("api_key_var")),
        ("headers", ", ".join([*described.get("header_names", ()), *described.get("headers_from_env", ())])),
        ("sampling", ", ".join(f"{key}={value!r}" for key, value in model.sampling.items())),
    ]
    return html.card(
        html.head(model.name, tag("span.dim", f"Model {PLACES.get(described['kind'], '')}")), html.facts(rows)
    )


@_card.register(Task)
def task_card(task: Task[Any, Any, Any]) -> Markup:
    title = type(task).__name__ + ("" if task.data.idx is None else f" {task.data.idx}")
    messages = transcript.conversation(opening_messages(task.data, None))
    return html.card(
        html.head(title, tag("span.dim", f"key {str(task.key)[:12]}"), transcript.raw_switch(messages)),
        messages,
        transcript.task_fields(task.data, is_open=True),
    )


@_card.register(Taskset)
def _taskset_card(taskset: Taskset) -> Markup:
    first = list(itertools.islice(taskset, _TASKS_SHOWN + 1))
    shown = [(task, transcript.fields_of(task.data)) for task in first[:_TASKS_SHOWN]]
    names = list(dict.fromkeys(name for _, fields in shown for name in fields))
    rows = (
        [task.data.idx, one_line(task.data.prompt_text, 110)]
        + [one_line(fields.get(name, ""), 40) for name in names[:_FIELDS_SHOWN]]
        for task, fields in shown
    )
    more_fields = f" Also: {one_line(', '.join(names[_FIELDS_SHOWN:]), 200)}." if names[_FIELDS_SHOWN:] else ""
    more = f"The first {_TASKS_SHOWN}.{more_fields}" if first[_TASKS_SHOWN:] else more_fields
    return html.card(
        html.head(taskset.name, tag("span.dim", f"Taskset, {size_in_words(taskset)}")),
        html.table(["idx", "prompt", *names[:_FIELDS_SHOWN]], rows),
        tag("div.dim", more) if more else None,
    )


@_card.register
def _summary_card(summary: Summary) -> Markup:
    others = (summary.skipped, "skipped", None), (summary.owed, "not run", "stopped")
    owed = html.join(html.stat(f"{number:,}", label, hue) for number, label, hue in others if number)
    spread = html.stat(figure(summary.stderr), f"standard error, over {count(summary.tasks, 'task')}")
    counted = None if summary.missing is None else tag("div.dim", f"Missing rewards count as {summary.missing:g}.")
    stats = *status_stats(vars(summary), summary.unscored_repeats), owed
    if summary.labelled:
        label = "the reward's bias" + interval_in_words(summary.bias_interval, ", 95% interval {}", signed)
        stats = html.stat(signed(summary.bias), label), html.stat(f"{summary.labelled:,}", "labels")
        counted = tag("div.dim", f"What the labels would say of all {count(summary.scored, 'episode')}.")
    return html.card(tag("div.stats", mean_stat(summary), spread, *stats), bounds_note(summary), counted)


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
        html.bar(kinds, shares, 1),
        tag(
            "div.stats",
            *(html.stat(f"{shares[kind]:.0%}", labels[kind], hue) for kind, hue in kinds.items()),
            html.stat(f"{groups.flat:.0%}", "flat: the same reward every time"),
        ),
        tag("div.dim", too_few) if groups.counts["too_few"] else None,
    )


def comparison_page(
    comparison: Comparison,
    sides: Sequence[Side],
    pairs: list[tuple[TaskResult, TaskResult]],
    changes: dict[str, tuple[str, str]],
    verdict: str,
    also_bounded: str,
) -> str:
    interval = interval_in_words(comparison.interval, ", 95% interval {}", signed)
    names = ("tasks higher in b", "lower", "the same") if verdict == SAME_REPLIES else ("wins for b", "losses", "ties")
    tallies = dict(zip(names, (comparison.wins, comparison.losses, comparison.ties), strict=True))
    changed = [
        [old.task_idx, figure(old.mean), figure(new.mean), signed(new.mean - old.mean), one_line(old.prompt, 100)]
        for old, new in pairs[: min(_TASKS_SHOWN, comparison.wins + comparison.losses)]
    ]
    pill = html.pill(verdict, _VERDICT_HUES.get(verdict, "unscored"))
    caution = caution_of(comparison)
    return html.card_page(
        html.head("Comparison", pill, tag("span.right.dim", f"{count(comparison.paired, 'task')} paired")),
        tag(
            "div.stats",
            html.stat(signed(comparison.difference), f"{sides[0].measure.label}, b − a{interval}"),
            *(html.stat(f"{tasks:,}", label) for label, tasks in tallies.items()),
        ),
        html.facts(_sides(sides, changes)),
        _code_diff(comparison.diff, changes),
        tag("div.note.unscored", f"b − a could be {caution}{also_bounded}.") if caution else None,
        tag("div.note.unscored", f"Left out: {comparison.left_out}.") if comparison.left_out else None,
        html.table(["task", "a", "b", "b − a", "prompt; the largest changes first"], changed) if changed else None,
    )


def _code_diff(diff: str, changes: dict[str, tuple[str, str]]) -> Markup | None:
    """The diff, without the settings that are short enough to have been shown whole."""
    shown = {name for name, values in changes.items() if all(one_line(value, 300) == value for value in values)}
    sections = re.findall(r"^@@ (.*) @@\n((?:[-+ ].*\n?)*)", diff, re.MULTILINE)
    blocks = {
        title: tag("div.diff", *(tag(_DIFF_LINES.get(line[0], "div"), line) for line in text.rstrip("\n").split("\n")))
        for title, text in sections
        if title not in shown
    }
    label = f"What differs: {one_line(', '.join(blocks), 200)}"
    is_short = diff.count("\n") <= _DIFF_LINES_OPEN
    return html.folded(label, html.facts(blocks.items()), is_open=is_short) if blocks else None


def _sides(sides: Sequence[Side], changes: dict[str, tuple[str, str]]) -> Iterator[tuple[str, Markup]]:
    """Each run in brief, with those of its settings that the other does not share."""
    for position, side in enumerate(sides):
        settings = (
            tag("div", tag("span.dim", f"{setting}: "), one_line(values[position], 300) or "(not set)")
            for setting, values in changes.items()
        )
        brief = tag("span.dim", f" · mean {figure(side.summary.mean)}, {counts_in_words(side.summary)}")
        yield "ab"[position], html.join([title_of(side.run), brief, *settings])


def diagnosis_page(diagnosis: "Diagnosis", outcome: str, results: Sequence["Result"], frames: "FrameCache") -> str:
    problems = [result for result in results if result.verdict == "problem"]
    passed, unchecked = (
        [(result.check.replace("_", " "), result.message) for result in results if result.verdict == verdict]
        for verdict in ("passed", "not checked")
    )
    hue = "scored" if diagnosis.ok else "dropped"
    verdict = html.pill(outcome, "failed" if problems else hue)
    label = f"{count(len(passed), 'check')} passed"
    return html.card_page(
        html.head("Diagnosis", verdict, tag("span.right.dim", title_of(frames.run))),
        *(_finding(problem, number, frames) for number, problem in enumerate(problems)),
        tag("div.note.unscored", "Not checked", html.facts(unchecked)) if unchecked else None,
        html.folded(label, html.facts(passed), is_open=diagnosis.ok) if passed else None,
    )


def _finding(finding: "Result", number: int, frames: "FrameCache") -> Markup:
    frame, rows = frames.rows_of(finding.slots[:_EXAMPLES], finding.agent), []
    column = f"reward_{finding.reward}" if f"reward_{finding.reward}" in frame else "reward"
    for _, repeats in frame.groupby(["task_idx", "rollout"], sort=False):
        first, errors = repeats.iloc[0], repeats["error"].dropna()
        reply = first["reply"] if isinstance(first["reply"], str) else ""
        is_fault = finding.check in ("failed", "unscored") and len(errors)
        said = one_line(errors.iloc[0], _WIDTH) if is_fault else line_end(reply, _WIDTH)
        rows.append([first["task_idx"], first["rollout"], figure(repeats[column].mean()), f"{len(reply):,}", said])
    episodes = count(len({slot[:3] for slot in finding.slots}), "episode")
    examples = html.folded(
        f"{episodes} to read: run.filter(diagnosis.findings[{number}].episodes)",
        html.table(["task", "rollout", "score", "characters", "end of the reply, or error"], rows),
        is_open=not number,
    )
    return tag("div.note.failed", tag("div", tag("b", finding.message)), tag("div", finding.advice), examples)


def agreement_page(agreement: "Agreement", title: str, *, is_graded: bool) -> str:
    rule = "grade by grade" if is_graded else f"right is a reward of {agreement.threshold:g} or more"
    wrong = agreement.disagreements
    examples = (
        [row["task_idx"], row["rollout"], f"{row['label']:g}", figure(row["reward"]), line_end(row["reply"], _WIDTH)]
        for row in wrong.head(_EXAMPLES).fillna({"reply": ""}).to_dict("records")
    )
    header = ["task", "rollout", "label", "reward", "end of the reply; all are in .disagreements"]
    return html.card_page(
        html.head("Agreement", tag("span.dim", title), tag("span.right.dim", rule)),
        tag(
            "div.stats",
            html.stat(figure(agreement.kappa), "Cohen's kappa"),
            html.stat(figure(agreement.weighted_kappa), "weighted kappa") if is_graded else None,
            html.stat(figure(agreement.accuracy), f"accuracy, over {count(agreement.compared, 'episode')}"),
            html.stat(f"{len(wrong):,}", "disagree", "failed" if len(wrong) else None),
        ),
        _confusion(agreement, is_graded) if agreement.compared else None,
        *(tag("div.note.unscored", note) for note in _cautions(agreement, is_graded)),
        html.table(header, examples) if len(wrong) else None,
    )


def _confusion(agreement: "Agreement", is_graded: bool) -> Markup:
    table = agreement.confusion
    names = [f"{name:g}" for name in table.index] if is_graded else ["wrong", "right"]
    body = []
    for row, (name, counts) in enumerate(zip(names, table.to_numpy().tolist(), strict=True)):
        hues = ("scored" if column == row else "failed" for column in range(len(counts)))
        cells = (
            html.pill(f"{number:,}", hue) if number else tag("span.dim.zero", 0)
            for number, hue in zip(counts, hues, strict=True)
        )
        body.append([tag("span.dim", f"label {name}"), *cells])
    return html.table(["", *(f"reward {name}" for name in names)], body)


def _cautions(agreement: "Agreement", is_graded: bool) -> Iterator[str]:
    if agreement.left_out:
        yield f"Left out: {agreement.left_out}."
    if agreement.compared and math.isnan(agreement.kappa):
        yield "Kappa is undefined: the labels and the reward always say one same thing. Label episodes of both kinds."
    rewards = set(agreement.to_frame()["reward"])
    if not is_graded and len(rewards) > 1 and not agreement.confusion.sum().all():
        span = f"from {figure(min(rewards))} to {figure(max(rewards))}"
        yield f"The reward runs {span}, all on one side of {agreement.threshold:g}. Choose a threshold in between."
