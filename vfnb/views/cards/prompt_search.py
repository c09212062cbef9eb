"""A prompt search as a card and as text."""

from typing import TYPE_CHECKING

from vfnb.analysis.comparison import Comparison
from vfnb.analysis.summary import interval_in_words
from vfnb.support.text import count, figure, keep_ends, one_line, printable, short_path, signed
from vfnb.views import html
from vfnb.views.html import Markup, tag
from vfnb.views.words import dotted

if TYPE_CHECKING:
    from vfnb.training.prompt_search import Candidate, SearchState

_ROWS_SHOWN = 8
_LONGEST_PROMPT = 4000
_HUES = {"start": "dropped", "best": "scored", "accepted": "running", "rejected": "dropped", "pending": "unscored"}
_WARNINGS = ("missing", "test", "columns")
_NO_PROMPT = "(no system prompt)"
_NO_GAIN = "No prompt beat the starting one on the validation tasks, so the test tasks were not run."


def card(search: "SearchState", elapsed: str | None = None) -> Markup:
    best, start, is_running = search.best, search.candidates[0], search.state == "running"
    aside = tag("span.right.dim", dotted(_spent(search), elapsed))
    gain = figure(start.val_reward) + (f" → {figure(best.val_reward)}" if best is not start else "")
    place = search.activity if is_running else f"Saved in {short_path(search.path)}"
    return html.card(
        html.head(f"Prompt search {search.path.name}", html.pill(search.state), aside),
        html.bar({"spent": "running"}, {"spent": search.rollouts}, search.max_rollouts) if is_running else None,
        tag(
            "div.stats",
            *_test_stats(search.comparison),
            html.stat(gain, "validation reward" + (", which chose the best" if best is not start else "")),
            html.stat(f"{len(search.candidates) - 1:,}", "proposed"),
        ),
        *_candidates(search),
        *(tag("div.note.unscored" if key in _WARNINGS else "div.note", text) for key, text in _notes(search).items()),
        None if best is start else tag("div.dim", f"Best prompt, candidate {best.candidate}"),
        None if best is start else tag("div.note.scored", html.text_block(keep_ends(best.prompt, _LONGEST_PROMPT))),
        tag("div.dim", f"{_splits(search)} · {place}"),
    )


def headline(search: "SearchState") -> str:
    return f"Prompt search {search.path.name}, {search.state}: {_spent(search)}; {_splits(search)}"


def candidate_line(item: "Candidate") -> str:
    scores = {"batch": _batch(item), "validation": _validation(item)}
    listed = ", ".join(f"{name} {text}" for name, text in scores.items() if text)
    label = "start" if item.parent is None else f"from {item.parent}, {item.status}"
    return f"candidate {item.candidate} ({label}): {listed} | {one_line(item.prompt, 40) or _NO_PROMPT}"


def as_text(search: "SearchState") -> str:
    best, start = search.best, search.candidates[0]
    gain = f", best {figure(best.val_reward)}" if best is not start else ""
    lines = [
        headline(search),
        f"Validation: start {figure(start.val_reward)}{gain}; {len(search.candidates) - 1:,} proposed",
    ]
    if test := search.comparison:
        lines.append(
            f"Test: start {figure(test.a.mean)}, best {figure(test.b.mean)}; {signed(test.difference)}"
            f"{interval_in_words(test.interval, show=signed)} over {count(test.paired, 'unseen task')}: "
            f"{_verdict(test)[0]}"
        )
    lines += _notes(search).values()
    if best is not start:
        # Indented, so that model text cannot pass for a line of the report.
        prompt = keep_ends(best.prompt, _LONGEST_PROMPT).replace("\n", "\n    ")
        lines += [f"Best prompt, candidate {best.candidate}:", f"    {prompt}"]
    return printable("\n".join([*lines, f"Saved in {short_path(search.path)}"]))


def _test_stats(test: Comparison | None) -> list[Markup]:
    if test is None:
        return []
    verdict, hue = _verdict(test)
    return [
        html.stat(signed(test.difference), verdict + interval_in_words(test.interval, show=signed), hue),
        html.stat(f"{figure(test.a.mean)} → {figure(test.b.mean)}", f"on {count(test.paired, 'unseen test task')}"),
    ]


def _verdict(test: Comparison) -> tuple[str, str | None]:
    low, high = test.interval
    if low > 0:
        return "better", "scored"
    return ("worse", "failed") if high < 0 else ("no clear difference", None)


def _candidates(search: "SearchState") -> list[Markup]:
    best, every = search.best, search.candidates
    kept = {0, best.candidate, *range(len(every))[-(_ROWS_SHOWN - 2) :]}
    rows = []
    for item in every if len(every) <= _ROWS_SHOWN else (every[number] for number in sorted(kept)):
        status = {best.candidate: "best", 0: "start"}.get(item.candidate, item.status)
        cells = item.candidate, item.parent, html.pill(status, _HUES[status]), _batch(item), _validation(item)
        rows.append([*(tag("div.line", cell) for cell in cells), one_line(item.prompt, 70) or _NO_PROMPT])
    table = html.table(["candidate", "from", "", "train batch", "validation", "prompt"], rows)
    hidden = len(every) - len(rows)
    return [table, tag("div.dim", f"And {hidden:,} more; see .candidates.")] if hidden else [table]


def _batch(item: "Candidate") -> str:
    return "" if item.parent is None else f"{figure(item.parent_batch_reward)} → {figure(item.batch_reward)}"


def _validation(item: "Candidate") -> str:
    missing = f", {item.val_missing:,} missing (ranked as {figure(item.rank_score)})" if item.val_missing else ""
    return figure(item.val_reward) + missing if item.status == "accepted" else ""


def _notes(search: "SearchState") -> dict[str, str]:
    return search.notes | ({"no gain": _NO_GAIN} if search.state == "finished" and not search.comparison else {})


def _spent(search: "SearchState") -> str:
    return f"{search.rollouts:,} of {count(search.max_rollouts, 'rollout')}"


def _splits(search: "SearchState") -> str:
    return "{train:,} train, {val:,} validation and {test:,} test tasks".format(**search.sizes)
