"""Runs and transcripts as plain text or JSON, for a terminal."""

import dataclasses
import itertools
import math
import shutil
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, Outcome, averaged, planned_episodes
from vfnb.analysis.overview import Overview
from vfnb.analysis.summary import Summary, Tally, counts_in_words
from vfnb.records.episode import Episode
from vfnb.records.messages import AssistantMessage, Message
from vfnb.records.trace import Trace
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, figure, keep_ends, one_line, printable
from vfnb.views.cards.run import compact, line_end, money, short_path
from vfnb.views.cards.transcript import result_of

_LONGEST_TEXT = 10_000

_CAUSES_SHOWN = 5
_NARROWEST_REPLY = 30


class PlainTranscript:
    """An episode printed as it goes, for `Env.debug` outside a notebook."""

    def __init__(self) -> None:
        self._printed: Counter[str] = Counter()

    def draw(self, episode: Episode) -> None:
        """Print the messages that are new, in the order in which they came."""
        new = []
        for position, trace in enumerate(episode.traces):
            who = _who(episode, position)
            fresh = (i for i in range(self._printed[trace.id], len(trace.nodes)) if trace.nodes[i].copy_of is None)
            new += [(trace.nodes[number].timestamp, f"{who}{_message(trace, number)}") for number in fresh]
            self._printed[trace.id] = len(trace.nodes)
        for _, text in sorted(new, key=lambda item: item[0]):
            _say(text)

    def finish(self, episode: Episode, state: str | None) -> None:
        self.draw(episode)
        for line in _outcome(episode, state):
            _say(line)


def _who(episode: Episode, position: int) -> str:
    name = episode.traces[position].agent.name
    return "" if len(episode.traces) == 1 and name == "agent" else f"{name}, trace {position} "


def message_lines(message: Message) -> list[str]:
    parts = [message.text]
    if isinstance(message, AssistantMessage):
        parts = [f"(reasoning) {message.reasoning_content}" if message.reasoning_content else "", message.text]
        parts += [f"{call.name}({call.arguments})" for call in message.tool_calls or ()]
    elif not isinstance(message.content, str):
        parts = [part.text if part.type == "text" else "(image)" for part in message.content]
    return [part for part in parts if part]


def _message(trace: Trace, number: int) -> str:
    message = trace.nodes[number].message
    parts = message_lines(message)
    rewrites = (item for item in (*trace.request_rewrites, *trace.response_rewrites) if item.node == number)
    parts += [f"({'blocked' if item.blocked else 'rewritten'} by {item.handler})" for item in rewrites]
    return f"[{number}] {message.role}: " + keep_ends("\n".join(parts), _LONGEST_TEXT)


def _outcome(episode: Episode, state: str | None) -> Iterator[str]:
    for position, trace in enumerate(episode.traces):
        scores = {name: reward.score if reward else None for name, reward in trace.rewards.items()} | trace.metrics
        listed = [f"{name} {'missing' if score is None else figure(score)}" for name, score in scores.items()]
        ending = [f"ended by {trace.stop_condition}"] if trace.stop_condition else []
        for line in filter(None, [", ".join([*listed, *ending]), *map(str, trace.errors)]):
            yield f"{_who(episode, position)}{line}"
    yield from map(str, episode.errors)
    yield (state or result_of(episode, "reward ")).capitalize()


def _say(text: str) -> None:
    """Print with later lines indented, so that model text cannot pass for another message."""
    print(textwrap.indent(printable(text), "    ").lstrip(), file=sys.stderr, flush=True)


class RunReport:
    """A saved run's results, as the command line prints them."""

    def __init__(self, run: SavedRun) -> None:
        self._run, self._manifest, self._overview = run, run.manifest(), Overview.of(run)
        self._planned, self._facts = planned_episodes(run), run.facts()
        self._causes, self._env = self._overview.causes, (self._facts.get("env") or {}).get("id")
        self._notes = list(dict.fromkeys([*self._manifest.caveats, *self._manifest.notes]))
        self._signals = _signal_summaries(run)
        self.summary = self._overview.summary(run, self._planned)
        self.place = short_path(run.path)

    def to_text(self, *, with_notes: bool) -> str:
        summary, done = self.summary, self._overview.tally.statuses.total()
        size = f"{done:,} of {count(self._planned, 'episode')}" if self._planned > done else count(done, "episode")
        repeats = f", {self._overview.repeats} repeats each" if self._overview.repeats > 1 else ""
        what = " with ".join(one_line(str(part)) for part in (self._env, self._facts.get("model")) if part)
        notes = [self._manifest.error, *self._notes] if with_notes else []
        lines = [
            f"{self._manifest.state.capitalize()}: {what}{', ' if what else ''}{size}{repeats}",
            f"{summary.headline.capitalize()}; {counts_in_words(summary)}",
            *(f"  {line}" for line in self._breakdown()),
            *(f"  {episodes:,} × {one_line(message, 300)}" for message, _, episodes in self._causes[:_CAUSES_SHOWN]),
            f"  and {count(len(self._causes) - _CAUSES_SHOWN, 'other cause')}" if self._causes[_CAUSES_SHOWN:] else "",
            " · ".join(usage_in_words(self._overview)),
            *(one_line(note, 1000) for note in notes if note),
            f"Saved in {self.place}",
        ]
        return printable("\n".join(filter(None, lines)))

    def to_json(self) -> dict[str, Any]:
        overview = self._overview
        numbers = {key: value for key, value in dataclasses.asdict(self.summary).items() if key != "missing"}
        return {
            "name": self._run.path.name,
            "path": str(self._run.path),
            "state": self._manifest.state,
            "env": self._env,
            "model": self._facts.get("model"),
            **numbers,
            **{kind: {name: each.mean for name, each in found.items()} for kind, found in self._signals.items()},
            "roles": {role: tally.summary().mean for role, tally in overview.roles.items()},
            **{key: getattr(overview, key) for key in ("truncated", "input_tokens", "output_tokens", "cost")},
            "causes": [dict(zip(("message", "status", "episodes"), cause, strict=True)) for cause in self._causes],
            "error": self._manifest.error,
            "notes": self._notes,
        }

    def _breakdown(self) -> list[str]:
        parts = [("role", role, tally.summary()) for role, tally in self._overview.roles.items()]
        parts += [(kind[:-1], name, each) for kind, found in self._signals.items() for name, each in found.items()]
        cells = [[kind, one_line(name, 40), figure(each.mean), f"{each.scored:,} scored"] for kind, name, each in parts]
        return _aligned(cells, right=(2, 3))


def _signal_summaries(run: SavedRun) -> dict[str, dict[str, Summary]]:
    """The summary of each reward and metric, as `run.summary(reward=name)` gives it, in one pass over the file."""
    found: dict[str, defaultdict[str, list[Outcome]]] = {"rewards": defaultdict(list), "metrics": defaultdict(list)}

    def read(row: Row, entry: Entry) -> list[tuple[str, str, Outcome]]:
        traces = rows.counted_traces(row)
        outcomes = [("rewards", name, Measure(name).outcome(row)) for name in rows.named_scores(traces, "rewards")]
        for name, value in rows.named_scores(traces, "metrics").items():
            outcomes.append(("metrics", name, ("unscored" if math.isnan(value) else "scored", value)))
        return [(kind, name, Outcome(entry.slot, entry.task_idx, *outcome)) for kind, name, outcome in outcomes]

    for kind, name, score in itertools.chain.from_iterable(run.collect(read)):
        found[kind][name].append(score)
    return {kind: {name: Tally(averaged(each)).summary() for name, each in by.items()} for kind, by in found.items()}


def usage_in_words(overview: Overview) -> list[str]:
    tokens = f"{compact(overview.input_tokens)} tokens in, {compact(overview.output_tokens)} out"
    parts = [
        (overview.truncated, f"{overview.truncated:,} truncated"),
        (overview.failed_calls, count(overview.failed_calls, "failed call")),
        (overview.tool_errors, count(overview.tool_errors, "tool error")),
        (overview.input_tokens, tokens),
        (overview.cost is not None, f"cost {money(overview.cost or 0)}"),
    ]
    return [text for is_present, text in parts if is_present]


def run_lines(runs: Iterable[Mapping[Any, Any]]) -> str:
    cells = [["run", "state", "mean", "scored", "episodes", "model"]]
    for run in runs:
        size = f"{run['episodes']:,}" + (f"/{run['planned']:,}" if run["planned"] > run["episodes"] else "")
        model = one_line(run["model"], 40) if isinstance(run["model"], str) else ""
        cells.append([one_line(run["name"], 200), run["state"], figure(run["mean"]), f"{run['scored']:,}", size, model])
    return "\n".join(_aligned(cells, right=(2, 3, 4)))


def episode_lines(episodes: Iterable[Episode]) -> str:
    width = max(_NARROWEST_REPLY, shutil.get_terminal_size((120, 24)).columns - 40)
    cells = [["episode", "task", "rollout", "reward", "reply or error"]]
    for number, episode in enumerate(episodes):
        error, counted = episode.last_error, episode.counted_traces
        reply = counted[-1].last_reply if counted else ""
        text = one_line(str(error), width) if error else line_end(reply, width)
        cells.append([str(number), str(episode.task.data.idx), str(episode.rollout), result_of(episode), text])
    return "\n".join(_aligned(cells, right=(0, 1, 2, 3)))


def transcript(episode: Episode) -> str:
    blocks = [f"Task {episode.task.data.idx}, rollout {episode.rollout}: {result_of(episode, 'reward ')}"]
    for trace in episode.traces:
        blocks += [f"\nTrace of {trace.agent.name}"] if episode.traces[1:] else []
        blocks += _trace_blocks(trace)
    blocks += [_block("error", error.traceback or str(error)) for error in episode.errors]
    return printable("\n".join(blocks))


def _trace_blocks(trace: Trace) -> Iterator[str]:
    for number, node in enumerate(trace.nodes):
        if node.copy_of is not None:
            continue
        message = node.message
        fork = "" if node.parent == (number - 1 if number else None) else f" (a branch from {node.parent or 0})"
        yield _block(f"[{number}] {message.role}{fork}", "\n".join(message_lines(message)))
    for name, reward in trace.rewards.items():
        yield f"reward {one_line(name)}: " + (f"{figure(reward.score)} × {reward.weight:g}" if reward else "missing")
        if reward and reward.reason:
            yield _block("  because", reward.reason)
    for name, value in trace.metrics.items():
        yield f"metric {one_line(name)}: {'missing' if value is None else figure(value)}"
    if trace.stop_condition:
        yield f"ended by {one_line(trace.stop_condition)}"
    for error in trace.errors:
        yield _block("error (retried)" if error.retried else "error", f"{error}\n{error.traceback or ''}".rstrip())


def _block(title: str, text: str) -> str:
    """A title over indented text, which thus cannot pass for another message."""
    return "\n    ".join([title, *text.split("\n")])


def _aligned(cells: Sequence[Sequence[str]], *, right: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)]
        for row in cells
    )
    return ["  ".join(row).rstrip() for row in padded]
