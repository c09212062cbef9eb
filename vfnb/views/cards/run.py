"""The card of a run, live or finished, and the short forms of texts and figures that other views share."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vfnb.analysis.outcomes import planned_episodes
from vfnb.analysis.overview import Overview
from vfnb.analysis.summary import Summary, bounds_in_words
from vfnb.records.trace import STATUSES, Status
from vfnb.store.saved_run import SavedRun, describe_damage
from vfnb.support.text import count, figure, one_line
from vfnb.views import html
from vfnb.views.html import Markup, tag

_BINS = 20
_CAUSES_SHOWN = 3


def saved_run_card(run: SavedRun, state: str, *, show_path: bool = True) -> Markup:
    manifest, overview = run.manifest(), Overview.of(run)
    notes = list(dict.fromkeys([*manifest.caveats, *manifest.notes]))
    if run.damaged_lines:
        notes.append(describe_damage(run.path, run.damaged_lines))
    aside = "filtered" if run.is_filtered else None
    body = outcome(run, overview, state, planned_episodes(run), notes, manifest.error, aside)
    return html.card(*body, origin(run, show_path=show_path))


def outcome(
    run: SavedRun,
    overview: Overview,
    state: str,
    planned: int,
    notes: Sequence[str],
    error: str | None,
    aside: str | None,
) -> list[Markup | None]:
    summary = overview.summary(run, planned)
    return [
        title(run.path.name, state, overview, planned, aside),
        bar(overview, planned),
        numbers(overview, mean_stat(summary)),
        bounds_note(summary),
        roles(overview),
        tag("div.note.failed", error) if error else None,
        *causes(overview),
        *(tag("div.note", note) for note in notes),
    ]


def origin(run: SavedRun, *, show_path: bool = True) -> Markup | None:
    place = f"saved in {short_path(run.path)}" if show_path and run.path.exists() else None
    parts = [str(part) for part in (run.facts().get("model"), place) if part]
    return tag("div.dim", " · ".join(parts)) if parts else None


def title(name: str, state: str, overview: Overview, planned: int, aside: str | None) -> Markup:
    done = overview.tally.statuses.total()
    progress = f"{done:,} of {count(planned, 'episode')}" if planned else count(done, "episode")
    repeats = f"{overview.repeats} repeats each" if overview.repeats > 1 else None
    details = " · ".join(filter(None, [progress, repeats, aside]))
    return html.head(name, html.pill(state), tag("span.right.dim", details))


def bar(overview: Overview, planned: int) -> Markup:
    statuses = overview.tally.statuses
    total = max(planned, statuses.total(), 1)
    shares = (
        tag(f"div.{name}", style=f"width:{100 * statuses[name] / total:.2f}%") for name in STATUSES if statuses[name]
    )
    return tag("div.bar", *shares, role="progressbar", **{"aria-valuenow": 100 * statuses.total() // total})


def mean_stat(summary: Summary) -> Markup:
    low, high = summary.interval
    interval = "" if math.isnan(low) else f", 95% interval {figure(low)} to {figure(high)}"
    return html.stat(figure(summary.mean), f"mean reward{interval}")


def bounds_note(summary: Summary) -> Markup | None:
    if not bounds_in_words(summary):
        return None
    low, high = map(figure, summary.bounds)
    span = low if low == high else f"anywhere from {low} to {high}"
    return tag("div.note.unscored", f"With the missing rewards, the mean could be {span}. See run.errors.")


def status_stats(counts: Mapping[str, int] | Mapping[Status, int]) -> Iterator[Markup]:
    for name in STATUSES:
        if counts[name] or name != "dropped":
            yield html.stat(f"{counts[name]:,}", name, name if counts[name] and name != "scored" else None)


def numbers(overview: Overview, mean: Markup) -> Markup:
    tokens = f"{compact(overview.input_tokens)} / {compact(overview.output_tokens)}"
    optional = [
        (overview.truncated, f"{overview.truncated:,}", "truncated"),
        (overview.failed_calls, f"{overview.failed_calls:,}", "failed calls"),
        (overview.tool_errors, f"{overview.tool_errors:,}", "tool errors"),
        (overview.input_tokens, tokens, "tokens in / out"),
        (overview.cost is not None, money(overview.cost or 0), "cost"),
    ]
    extras = (html.stat(value, label) for present, value, label in optional if present)
    counts = *status_stats(overview.tally.statuses), repeats_stat(overview.tally.unscored_repeats)
    return tag("div.stats", mean, *counts, *extras, histogram(overview.rewards, "reward"))


def repeats_stat(unscored: int) -> Markup | None:
    return html.stat(f"{unscored:,}", "unscored repeats", "unscored") if unscored else None


def roles(overview: Overview) -> Markup | None:
    rows = []
    for role, tally in overview.roles.items():
        summary = tally.summary()
        low, high = summary.interval
        interval = "" if math.isnan(low) else f"{figure(low)} to {figure(high)}"
        mean = figure(summary.mean) if summary.scored or not summary.skipped else tag("span.dim", "no rewards")
        left_out = "; ".join(filter(None, [summary.left_out, bounds_in_words(summary)]))
        rows.append([role, mean, interval, f"{summary.scored:,}", left_out])
    return html.table(["role", "mean reward", "95% interval", "scored", "left out"], rows) if rows else None


def histogram(counts: Mapping[float, int], label: str) -> Markup | None:
    if len(counts) < 2:
        return None
    low, high = min(counts), max(counts)
    bins = [0] * _BINS
    for value, number in counts.items():
        bins[min(_BINS - 1, int((value - low) / (high - low) * _BINS))] += number
    heights = (max(4, round(100 * number / max(bins))) if number else 0 for number in bins)
    bars = (
        tag("div", style=f"height:{height}%", title=f"{number:,}") for height, number in zip(heights, bins, strict=True)
    )
    left, right = (tag("span", f"{end if abs(end) >= 100 else float(f'{end:.3g}'):,g}") for end in (low, high))
    ends = tag("div.ends", left, " ", tag("span", label), " ", right)
    return tag("div.hist.right", tag("div.bins", *bars), ends)


def causes(overview: Overview) -> Iterator[Markup]:
    for message, status, episodes in overview.causes[:_CAUSES_SHOWN]:
        yield tag(
            f"div.note.{'failed' if status == 'failed' else 'unscored'}", f"{episodes:,} × {one_line(message, 300)}"
        )
    if rest := overview.causes[_CAUSES_SHOWN:]:
        yield tag("div.dim", f"and {count(len(rest), 'other cause')}; see run.errors")


def line_end(text: str, width: int) -> str:
    """The end of a reply, where its answer is, on one line."""
    line = one_line(text[-4 * width :], 32 * width)
    return line if len(line) <= width and len(text) <= 4 * width else "…" + line[1 - width :]


def money(cost: float) -> str:
    return f"{cost:,.{2 if cost >= 1 else 4}f}"


def compact(number: int) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 10 * size:
            return f"{number / size:.{1 if number < 100 * size else 0}f}{suffix}"
    return f"{number:,}"


def short_path(path: Path) -> str:
    """The path from the working folder, if it is inside it, so that a shared notebook shows no home folder."""
    here = Path(os.path.realpath(os.curdir))
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
