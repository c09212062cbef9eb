"""Runs and transcripts as plain text or JSON, for a terminal."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, Outcome, averaged, collated, planned_episodes
from vfnb.analysis.overview import Overview
from vfnb.analysis.summary import Summary, Tally, counts_in_words
from vfnb.records.episode import Episode
from vfnb.records.errors import Error
from vfnb.records.trace import Trace
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, figure, keep_ends, one_line, printable, short_path
from vfnb.views.cards.run import cause_lines, savings, usage
from vfnb.views.words import dotted, ending_in_words, line_end, message_text, place_of, result_of

_LONGEST_TEXT = 10_000
_NOT_REPORTED = ("missing", "of", "labelled", "bias", "bias_interval")


def transcript(episode: Episode) -> str:
    blocks = [f"Task {place_of(episode)}: {result_of(episode, 'reward ')}"]
    for trace in episode.traces:
        blocks += [f"\nTrace of {trace.agent.name}"] if episode.traces[1:] else []
        blocks += [_message(trace, number) for number, node in enumerate(trace.nodes) if node.copy_of is None]
        blocks += _results(trace)
    return printable("\n".join([*blocks, *map(_error, episode.errors)]))


class PlainTranscript:
    """An episode printed as it goes, for `Env.debug` outside a notebook. A `state` other than `running` ends it."""

    def __init__(self) -> None:
        self._printed: dict[str, int] = {}

    def __call__(self, episode: Episode, state: str | None) -> None:
        messages, results = [], []
        for position, trace in enumerate(episode.traces):
            is_alone = len(episode.traces) == 1 and trace.agent.name == "agent"
            who = "" if is_alone else f"{trace.agent.name}, trace {position} "
            for number in range(self._printed.get(trace.id, 0), len(trace.nodes)):
                if trace.nodes[number].copy_of is None:
                    messages.append((trace.nodes[number].timestamp, who + _message(trace, number, _LONGEST_TEXT)))
            self._printed[trace.id] = len(trace.nodes)
            results += [who + block for block in _results(trace)]
        blocks = [text for _, text in sorted(messages, key=lambda item: item[0])]
        if state != "running":
            blocks += [*results, *map(_error, episode.errors), (state or result_of(episode, "reward ")).capitalize()]
        for block in blocks:
            print(printable(block), file=sys.stderr, flush=True)


def _message(trace: Trace, number: int, longest: int = sys.maxsize) -> str:
    node = trace.nodes[number]
    reasoning = getattr(node.message, "reasoning_content", None)
    rewrites = (item for item in (*trace.request_rewrites, *trace.response_rewrites) if item.node == number)
    marks = (f"({'blocked' if item.blocked else 'rewritten'} by {item.handler})" for item in rewrites)
    fork = "" if node.parent == (number - 1 if number else None) else f" (a branch from {node.parent or 0})"
    texts = filter(None, [reasoning and f"(reasoning) {reasoning}", message_text(node.message)])
    return _block(f"[{number}] {node.message.role}{fork}", keep_ends("\n".join(texts), longest), *marks)


def _results(trace: Trace) -> Iterator[str]:
    for name, reward in trace.rewards.items():
        score = f"{figure(reward.score)} × {reward.weight:g}" if reward else "missing"
        yield _block(f"reward {one_line(name)}: {score}", reward.reason if reward else None)
    for name, value in trace.metrics.items():
        yield f"metric {one_line(name)}: {'missing' if value is None else figure(value)}"
    if trace.stop_condition:
        yield f"ended: {one_line(ending_in_words(trace.stop_condition))}"
    yield from map(_error, trace.errors)


def _error(error: Error) -> str:
    return _block("error (retried)" if error.retried else "error", str(error), (error.traceback or "").rstrip())


def _block(title: str, *texts: str | None) -> str:
    """A title over indented text, which thus cannot pass for another message."""
    return "\n".join(filter(None, [title, *texts])).replace("\n", "\n    ")


def run_report(run: SavedRun, *, with_notes: bool) -> tuple[dict[str, Any], str]:
    """A saved run's results as the command prints them: for `--json`, and as text."""
    manifest, overview, facts = run.manifest(), Overview.of(run), run.facts()
    planned, done = planned_episodes(run), overview.tally.statuses.total()
    summary = overview.summary(run, planned)
    roles = {role: tally.summary(run.clusters()) for role, tally in overview.roles.items()}
    parts = {"roles": roles, **_signal_summaries(run)}
    notes = list(dict.fromkeys([*manifest.caveats, *manifest.notes]))
    results = {
        "name": run.path.name,
        "path": str(run.path),
        "state": manifest.state,
        "env": (facts.get("env") or {}).get("id"),
        "model": facts.get("model"),
        **{key: value for key, value in vars(summary).items() if key not in _NOT_REPORTED},
        **{kind: {name: each.mean for name, each in found.items()} for kind, found in parts.items()},
        "truncated": overview.truncated,
        **{key: getattr(overview.spent, key) for key in ("input_tokens", "output_tokens", "reused", "reused_cost")},
        "cost": None if overview.spent.unpriced else overview.spent.cost,
        "causes": [dict(zip(("message", "status", "episodes"), cause, strict=True)) for cause in overview.causes],
        "error": manifest.error,
        "notes": notes,
    }
    size = f"{done:,} of {count(planned, 'episode')}" if planned > done else count(done, "episode")
    repeats = f"{overview.repeats} repeats each" if overview.repeats > 1 else ""
    what = " with ".join(one_line(str(results[key])) for key in ("env", "model") if results[key])
    cells = [
        [kind.removesuffix("s"), one_line(name, 40), figure(each.mean), f"{each.scored:,} scored"]
        for kind, found in parts.items()
        for name, each in found.items()
    ]
    lines = [
        f"{manifest.state.capitalize()}: {', '.join(filter(None, [what, size, repeats]))}",
        f"{summary.headline.capitalize()}; {counts_in_words(summary)}",
        *(f"  {line}" for line in [*_aligned(cells, right=(2, 3)), *cause_lines(overview)]),
        dotted(*(f"{value} {label}" for value, label in usage(overview))),
        *savings(overview.spent),
        *(one_line(note, 1000) for note in (manifest.error, *notes) if note and with_notes),
        f"Saved in {short_path(run.path)}",
    ]
    return results, printable("\n".join(filter(None, lines)))


def _signal_summaries(run: SavedRun) -> dict[str, dict[str, Summary]]:
    """The summary of each reward and metric, as `run.summary(reward=name)` gives it, in one pass over the file."""

    def read(row: Row, entry: Entry) -> list[tuple[tuple[str, str], Outcome]]:
        traces = rows.counted_traces(row)
        measures = [Measure(name) for name in rows.named_scores(traces, "rewards")]
        measures += [Measure(metric=name) for name in rows.named_scores(traces, "metrics")]
        outcomes = {(measure.kind, measure.label): measure.outcome(row) for measure in measures}
        return [(signal, Outcome(entry.slot, entry.task_idx, *outcome)) for signal, outcome in outcomes.items()]

    found = collated(item for items in run.collect(read) for item in items)
    clusters = run.clusters()
    return {
        kind: {name: Tally(averaged(scores)).summary(clusters) for (of, name), scores in found.items() if of == kind}
        for kind in ("rewards", "metrics")
    }


def run_lines(runs: Iterable[Mapping[Any, Any]]) -> str:
    cells = [["run", "state", "mean", "scored", "episodes", "model"]]
    for run in runs:
        size = f"{run['episodes']:,}" + (f"/{run['planned']:,}" if run["planned"] > run["episodes"] else "")
        model = one_line(run["model"], 40) if isinstance(run["model"], str) else ""
        cells.append([one_line(run["name"], 200), run["state"], figure(run["mean"]), f"{run['scored']:,}", size, model])
    return "\n".join(_aligned(cells, right=(2, 3, 4)))


def episode_lines(episodes: Iterable[Episode]) -> str:
    width = max(30, shutil.get_terminal_size((120, 24)).columns - 40)
    cells = [["episode", "task", "rollout", "reward", "reply or error"]]
    for number, episode in enumerate(episodes):
        error, counted = episode.last_error, episode.counted_traces
        reply = counted[-1].last_reply if counted else ""
        text = one_line(str(error), width) if error else line_end(reply, width)
        cells.append([str(number), str(episode.task.data.idx), str(episode.rollout), result_of(episode), text])
    return "\n".join(_aligned(cells, right=(0, 1, 2, 3)))


def _aligned(cells: Sequence[Sequence[str]], *, right: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)]
        for row in cells
    )
    return ["  ".join(row).rstrip() for row in padded]
