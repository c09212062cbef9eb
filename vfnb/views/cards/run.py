"""The card of a run, live or finished."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vfnb.analysis.outcomes import planned_episodes
from vfnb.analysis.overview import Overview
from vfnb.analysis.summary import Summary, bounds_in_words, interval_in_words
from vfnb.records.calls import Spent
from vfnb.records.trace import STATUSES
from vfnb.store.saved_run import SavedRun, describe_damage
from vfnb.support.text import count, figure, one_line, short_path
from vfnb.views import html
from vfnb.views.html import Markup, tag
from vfnb.views.words import dotted, title_of

_BINS = 20
_CAUSES_SHOWN = 3
_METRICS_SHOWN = 8


def saved_run_card(run: SavedRun, state: str, *, show_path: bool = True) -> Markup:
    manifest = run.manifest()
    notes = list(dict.fromkeys([*manifest.caveats, *manifest.notes]))
    overview = Overview.of(run)
    if run.reader.damaged_lines:
        notes.append(describe_damage(run.path, run.reader.damaged_lines))
    aside = "filtered" if run.is_filtered else None
    return run_card(
        run, overview, planned_episodes(run), notes, state, aside=aside, error=manifest.error, show_path=show_path
    )


def run_card(
    run: SavedRun,
    overview: Overview,
    planned: int,
    notes: Sequence[str],
    state: str,
    *,
    aside: str | None,
    error: object = None,
    in_flight: Markup | None = None,
    show_path: bool = True,
) -> Markup:
    """The card of a run. A live display gives `in_flight`, and gets a mean that costs nothing to work out."""
    statuses = overview.tally.statuses
    summary = None if in_flight else overview.summary(run, planned)
    mean = mean_stat(summary) if summary else html.stat(figure(overview.tally.running_mean), "mean reward so far")
    done = f"{statuses.total():,} of {count(planned, 'episode')}" if planned else count(statuses.total(), "episode")
    repeats = f"{overview.repeats} repeats each" if overview.repeats > 1 else None
    place = show_path and run.path.exists() and f"saved in {short_path(run.path)}"
    told = " ".join([str(error), *notes])
    return html.card(
        html.head(title_of(run), html.pill(state), tag("span.right.dim", dotted(done, repeats, aside))),
        html.bar({name: name for name in STATUSES}, statuses, max(planned, statuses.total())),
        tag(
            "div.stats",
            mean,
            *status_stats(statuses, overview.tally.unscored_repeats),
            *(html.stat(value, label) for value, label in usage(overview)),
            histogram(overview.rewards, "reward"),
        ),
        summary and bounds_note(summary),
        _roles(overview),
        _metrics(overview),
        tag("div.note.failed", error) if error else None,
        *(
            tag(f"div.note.{hue}", line) if hue else tag("div.dim", f"{line}; see run.errors")
            for line, hue in cause_lines(overview).items()
        ),
        *(tag("div.note", note) for note in (*savings(overview.spent), *notes)),
        _how_to_resume(run) if state in ("stopped", "failed") and show_path and "resume=" not in told else None,
        in_flight or tag("div.dim", dotted(run.facts().get("model"), place)),
    )


def _how_to_resume(run: SavedRun) -> Markup | None:
    if run.foreign or run.is_filtered or not run.path.exists():
        return None
    if "scan" in run.facts():
        return tag("div.note", "To go on, run the same scan again.")
    manifest = run.manifest()
    method = "env.replay" if manifest.source and not manifest.is_resumed else "env.run"
    arguments = tag("code", f"name={run.path.name!r}, resume=True")
    return tag("div.note", f"To go on, call {method} as before, with ", arguments, ".")


def mean_stat(summary: Summary) -> Markup:
    return html.stat(
        figure(summary.mean), f"mean {summary.of}" + interval_in_words(summary.interval, ", 95% interval {}")
    )


def bounds_note(summary: Summary) -> Markup | None:
    if not bounds_in_words(summary):
        return None
    low, high = map(figure, summary.bounds)
    span = low if low == high else f"anywhere from {low} to {high}"
    return tag("div.note.unscored", f"With the missing rewards, the mean could be {span}. See run.errors.")


def status_stats(counts: Mapping[Any, int], unscored_repeats: int) -> Iterator[Markup]:
    for name in STATUSES:
        if counts[name] or name != "dropped":
            yield html.stat(f"{counts[name]:,}", name, name if counts[name] and name != "scored" else None)
    if unscored_repeats:
        yield html.stat(f"{unscored_repeats:,}", "unscored repeats", "unscored")


def usage(overview: Overview) -> list[tuple[str, str]]:
    """Each figure that the run has besides its scores, with its label."""
    spent = overview.spent
    unpriced = f", without {count(spent.unpriced, 'call')} with no price" if spent.unpriced else ""
    optional = [
        (overview.truncated, f"{overview.truncated:,}", "truncated"),
        (overview.failed_calls, f"{overview.failed_calls:,}", "failed calls"),
        (overview.tool_errors, f"{overview.tool_errors:,}", "tool errors"),
        (spent.input_tokens, f"{spent.input_tokens:,} / {spent.output_tokens:,}", "tokens in / out"),
        (spent.cost is not None or spent.reused_cost, _money(spent.cost or 0), f"cost{unpriced}"),
    ]
    return [(value, label) for is_present, value, label in optional if is_present]


def savings(spent: Spent) -> list[str]:
    """A sentence on what another run's replies spared, if they spared anything."""
    cost = "" if spent.reused_cost is None else f", which saved a cost of {_money(spent.reused_cost)}"
    return [f"Reused {count(spent.reused, 'call')}{cost}; made {spent.calls:,}."] if spent.reused else []


def _money(cost: float) -> str:
    return f"{cost:,.{2 if cost >= 1 else 4}f}"


def _roles(overview: Overview) -> Markup | None:
    rows = []
    for role, tally in overview.roles.items():
        summary = tally.summary({})  # An import has one role, so no clusters.
        mean = figure(summary.mean) if summary.scored or not summary.skipped else tag("span.dim", "no rewards")
        left_out = "; ".join(filter(None, [summary.left_out, bounds_in_words(summary)]))
        rows.append([role, mean, interval_in_words(summary.interval, "{}"), f"{summary.scored:,}", left_out])
    return html.table(["role", "mean reward", "95% interval", "scored", "left out"], rows) if rows else None


def _metrics(overview: Overview) -> Markup | None:
    stats = []
    for name, tally in itertools.islice(overview.metrics.items(), _METRICS_SHOWN):
        missing = tally.statuses["unscored"]
        stats.append(
            html.stat(figure(tally.running_mean), one_line(name, 30) + f", without {missing:,}" * bool(missing))
        )
    return tag("div.stats", *stats) if stats else None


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
    # Without the style sheet there are no bars to see.
    return tag("div.hist.right", tag("div.bins", *bars), ends, hidden="hidden")


def cause_lines(overview: Overview) -> dict[str, str]:
    """A line for each of the commonest errors, with its hue, and one with no hue for the rest."""
    lines = {
        f"{episodes:,} × {one_line(message, 300)}": "failed" if status == "failed" else "unscored"
        for message, status, episodes in overview.causes[:_CAUSES_SHOWN]
    }
    if rest := overview.causes[_CAUSES_SHOWN:]:
        lines[f"and {count(len(rest), 'other cause')}"] = ""
    return lines
