"""An episode as a transcript, in static HTML."""

import bisect
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from vfnb.analysis.outcomes import grouped
from vfnb.records.episode import Episode
from vfnb.records.errors import Error
from vfnb.records.graph import MessageNode, conversations
from vfnb.records.images import images_as_labels
from vfnb.records.messages import AssistantMessage, Message, TextContentPart, ToolCall
from vfnb.records.state import SavedState, save_state
from vfnb.records.task_data import TaskData, to_json
from vfnb.records.trace import SCANS, TIMED_STAGES, Rewrite, Trace
from vfnb.support.jsonable import jsonable
from vfnb.support.text import count, duration, figure, one_line
from vfnb.views import html, rendering
from vfnb.views.html import Markup, tag
from vfnb.views.words import ending_in_words, place_of

# A token costs some 50 bytes of the notebook.
_SHOWN_IN_A_TRACE = 4000
_CHANCES = (0.01, 0.1, 0.4, 0.8)

# Only pictures that are inside the record: a web address would be fetched, and SVG can hold script.
_INLINE_IMAGE = re.compile(r"data:image/(png|jpeg|jpg|gif|webp);base64,[A-Za-z0-9+/=\s]*")
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# No record ties an error to its message, so this reads the words that our tools, and most others, give the model.
_TOOL_ERROR = re.compile(r"\A\s*Error\b|^Traceback \(most recent|^\[(?:exit code|killed).*\]\Z", re.MULTILINE)
_LINE_WIDTH = 80
_LINES_UNFOLDED = {"system": 8, "tool": 12, "reason": 8}
_LINES_UNFOLDED_OTHERWISE = 60


def episode_card(episode: Episode, state: str | None = None, title: str | None = None) -> Markup:
    """The card of an episode. `state`, such as `running`, stands in for the status of one that has not ended."""
    several = len(episode.traces) > 1
    traces = html.join(
        trace_card(trace, state, position) if several else tag("div.body", *_trace_parts(trace, state))
        for position, trace in enumerate(episode.traces)
    )
    source = "mean of the trained traces" if episode.headline is None else f"that of {episode.headline}"
    return html.card(
        html.head(
            title or f"Task {place_of(episode)}",
            _outcome(episode, state),
            tag("span.dim", source) if several and episode.status == "scored" and not state else None,
            raw_switch(traces),
        ),
        *map(_error, episode.errors),
        _fields({name: _as_text(value) for name, value in images_as_labels(episode.fields or {}).items()}),
        task_fields(episode.task.data),
        traces,
    )


def _outcome(attempt: Episode | Trace, state: str | None) -> Markup:
    """A reward has no colour, since one episode does not show what a good one is."""
    if state or attempt.status != "scored":
        return html.pill(state or attempt.status)
    return html.pill(f"reward {figure(attempt.reward)}", "reward")


def raw_switch(content: Markup) -> Markup | None:
    return html.switch("raw-switch.right", "Raw") if 'class="vf-rich"' in content else None


def stamp(episode: Episode) -> object:
    """A value that changes when a live episode has something new to show, and costs less than drawing it."""
    return [(trace.id, len(trace.nodes), len(trace.calls), trace.is_completed) for trace in episode.traces]


def trace_card(trace: Trace, state: str | None = None, position: int | None = None) -> Markup:
    state = None if trace.is_completed and trace.status != "failed" else state
    untrained = None if trace.agent.trainable else html.pill("not trained", "dropped")
    # A helper role that nothing scores is as it should be.
    outcome = None if untrained and trace.ok and not trace.rewards else _outcome(trace, state)
    body = tag("div.body", *_trace_parts(trace, state))
    number = None if position is None else tag("span.dim", f"trace {position}")
    switch = raw_switch(body) if position is None else None
    return html.card(html.head(trace.agent.name, number, outcome, untrained, switch), body)


def fields_of(data: TaskData) -> dict[str, str]:
    """A task's own fields as text, with a label in place of each image."""
    saved = images_as_labels(to_json(data))
    return {name: _as_text(value) for name, value in saved.items() if name not in ("idx", "prompt")}


def task_fields(data: TaskData, *, is_open: bool = False) -> Markup | None:
    return _fields(fields_of(data), is_open=is_open)


def _fields(texts: dict[str, str], *, is_open: bool = False) -> Markup | None:
    fields = {name: text or "(empty)" for name, text in texts.items()}
    brief = " · ".join(f"{name}: {text}" for name, text in fields.items())
    if not fields or (one_line(brief, 120) == brief and not is_open):
        return tag("div.dim", brief) if fields else None
    table = html.facts((name, html.text_block(text)) for name, text in fields.items())
    return table if is_open else html.folded(one_line(brief, 120), table)


def conversation(messages: Sequence[Message]) -> Markup:
    """Messages that belong to no trace, and so have no numbers."""
    rows = (_row(message, None, None, *map(_call, message.get("tool_calls", []))) for message in messages)
    return tag("div.body", *rows)


def branches(trace: Trace, *, is_live: bool = False) -> Iterator[Markup]:
    """Each conversation in a trace. Where there are several, only the last is open.

    Replies are shaded by logprob. verifiers saves no text for its tokens, so its runs are not.
    """
    paths = conversations(trace.nodes)
    known = {i: node for i, node in enumerate(trace.nodes) if 0 < len(node.token_texts) == len(node.logprobs)}
    shaded = {i: _shaded(node, max(2, _SHOWN_IN_A_TRACE // len(known))) for i, node in known.items() if not is_live}
    for number, path in enumerate(paths, start=1):
        body = _folding(list(_rows(trace, path, shaded, is_live)))
        label = f"Branch {number} of {len(paths)}: {count(len(path), 'message')}"
        if trace.nodes[path[-1]].is_summary:
            label += ", then the context was compacted"
        yield body if len(paths) == 1 else html.folded(label, body, is_open=number == len(paths))


def _folding(rows: list[Markup]) -> Markup:
    ends = 40  # How many messages stay in view at each end.
    if len(rows) > 3 * ends:
        rows[ends:-ends] = [html.folded(f"{len(rows) - 2 * ends:,} more messages", *rows[ends:-ends])]
    return tag("div.body", *rows)


def _trace_parts(trace: Trace, state: str | None) -> Iterator[Markup | None]:
    if isinstance(origin := trace.info.get("forked_from"), dict):
        edited = f", with an edit to {_as_text(origin['edited']).strip('[]')}" if origin.get("edited") else ""
        yield tag("div.dim", f"A fork: the messages before number {origin.get('messages_kept')} were kept{edited}.")
    yield from map(_error, trace.errors)
    if trace.dropped is not None:
        yield tag("div.note", f"Dropped: {trace.dropped}")
    elif stop := trace.info.get("scoring_skipped"):
        yield tag("div.note.unscored", f"Not scored: the stop {stop} skips scoring.")
    elif not state and trace.status == "unscored" and not (trace.rewards or trace.errors) and trace.agent.trainable:
        yield tag("div.note.unscored", "No reward applied to this attempt.")
    yield _scores(trace)
    yield from branches(trace, is_live=state == "running")
    yield tag("div.dim", html.pill("truncated") if trace.is_truncated else None, " ", " · ".join(_measures(trace)))
    yield _details(trace)


def _rows(trace: Trace, path: Sequence[int], shaded: Mapping[int, Markup], is_live: bool) -> Iterator[Markup]:
    """One conversation, with each tool result beside its call."""
    rewrites = grouped((*trace.request_rewrites, *trace.response_rewrites), lambda item: item.node)
    waiting = list(path)
    while waiting:
        number = waiting.pop(0)
        node, calls = trace.nodes[number], []
        for call in node.message.get("tool_calls", []):
            # Its result is among the tool messages that come next.
            answers = itertools.takewhile(lambda at: trace.nodes[at].message.role == "tool", waiting)
            result = next((at for at in answers if trace.nodes[at].message["tool_call_id"] == call.id), None)
            if result is None:
                calls.append(_call(call, tag("div.result.dim", "(running)" if is_live else "(not run)")))
            else:
                waiting.remove(result)
                calls.append(_answered(call, trace.nodes[result].message, result, rewrites.get(result, [])))
        summary = html.pill("summary, to compact the context", "dropped") if node.is_summary else None
        yield _row(node.message, number, summary, *calls, *map(_rewrite, rewrites.get(number, [])), shaded.get(number))


def _row(message: Message, number: int | None, before: Markup | None = None, *after: Markup | None) -> Markup:
    body = _reply(message) if isinstance(message, AssistantMessage) else _content(message)
    return tag(f"div.msg.{message.role}", _number(number), tag("div.role", message.role), before, *body, *after)


def _call(call: ToolCall, *after: Markup) -> Markup:
    written = _text(f"{call.name}({call.arguments})", "call", rendering.arguments(call.name, call.arguments))
    return tag("div.call", written, *after)


def _answered(call: ToolCall, result: Message, number: int, rewrites: list[Rewrite]) -> Markup:
    of_the_call = (_rewrite(item) for item in rewrites if item.blocked or item.ran)
    of_the_result = (_rewrite(item) for item in rewrites if not (item.blocked or item.ran))
    kind = "div.result.failed" if _TOOL_ERROR.search(result.text) else "div.result"
    return _call(call, *of_the_call, tag(kind, _number(number), *_content(result), *of_the_result))


def _number(number: int | None) -> Markup:
    """A message's number. The style draws it, so that it is not copied with the text."""
    title = None if number is None else f"Message {number}, for env.fork(edit=...)"
    return tag("span.number", title=title, **{"data-number": number})


def _rewrite(rewrite: Rewrite) -> Markup:
    verb, hue = ("replaced" if rewrite.ran else "rewritten"), "unscored"
    if rewrite.blocked:
        verb, hue = "blocked", "failed"
    mark = html.pill(f"{verb} by {rewrite.handler}", hue)
    if rewrite.original:
        own = *_reply(rewrite.original), *map(_call, rewrite.original.tool_calls or ())
        return tag("details", tag("summary", mark, " What the model wrote"), *own)
    return tag("div", mark, rewrite.ran and _call(rewrite.ran))


def _reply(message: AssistantMessage) -> Iterator[Markup]:
    text, reasoning = message.text, message.reasoning_content
    if inline := _THINKING.match(text):
        text, reasoning = text[inline.end() :], "\n".join(filter(None, [reasoning, inline[0].strip()]))
    if reasoning:
        label = f"Reasoning, {count(len(reasoning), 'character')}"
        yield tag(
            "details.reasoning", tag("summary", label), _text(reasoning, "reasoning", rendering.markdown(reasoning))
        )
    if text.strip():
        yield _text(text, "assistant", rendering.markdown(text))
    elif not message.tool_calls:
        yield tag("div.dim", "(empty reply)")


def _content(message: Message) -> Iterator[Markup]:
    render = rendering.json_document if message.role == "tool" else rendering.markdown
    parts = message.content if isinstance(message.content, list) else [TextContentPart(text=message.text)]
    for part in parts:
        yield _text(part.text, message.role, render(part.text)) if part.type == "text" else _image(part.image_url.url)


def _text(text: str, kind: str, rendered: Markup | None) -> Markup:
    """Text as it was written, beside how it renders. The style sheet shows one of the two, and folds a long one."""
    lines = max(text.count("\n") + len(text) // _LINE_WIDTH, (rendered or "").count("\n") if kind == "tool" else 0)
    is_long = lines > _LINES_UNFOLDED.get(kind, _LINES_UNFOLDED_OTHERWISE)
    return tag(
        f"div.text.of-{kind}" + ".long" * is_long,
        rendered and tag("div.rich", rendered, hidden="hidden"),
        tag("pre.raw", Markup("\n"), text),
        html.switch("more", f"all {count(len(text), 'character')}") if is_long else None,
    )


def _image(url: str) -> Markup:
    if _INLINE_IMAGE.fullmatch(url):
        return tag("img", src=url, alt="image")
    return tag("div.dim", f"Image, not loaded: {one_line(url, 200)}")


def _error(error: Error) -> Markup:
    hue = "unscored" if error.stage in ("scoring", "finalize") else "failed"
    traceback = html.folded("Traceback", html.text_block(error.traceback, code=True)) if error.traceback else None
    return tag(
        "div.note" if error.retried else f"div.note.{hue}",
        "Retried after " if error.retried else None,
        str(error),
        traceback,
    )


def _scores(trace: Trace) -> Markup | None:
    """Each reward and metric, with the reason that it gave."""
    rows = []
    for name, reward in trace.rewards.items():
        if reward is None:
            rows.append(_score(name, html.pill("missing", "unscored"), None, None))
            continue
        weight = tag("span.dim", f"× {reward.weight:g} = {figure(reward.value)}") if reward.weight != 1 else None
        mark = html.pill("carried over", "unscored") if reward.carried_over else None
        rows.append(_score(name, figure(reward.score), html.join([weight, " ", mark]), reward.reason))
    reasons = {name: answer["reason"] for name, answer in trace.info.get(SCANS, {}).items()}
    reasons |= {name: reason for run in trace.signals.values() for name, reason in (run.reasons or {}).items()}
    for name, value in trace.metrics.items():
        shown = "missing" if value is None else f"{value:.6g}"
        rows.append(_score(name, shown, tag("span.dim", "metric"), reasons.get(name)))
    return tag("div.scores", tag("div.role", "Why this score"), *rows) if rows else None


def _score(name: str, score: str, aside: Markup | None, reason: str | None) -> Markup:
    why = _text(reason, "reason", None) if reason else None
    return tag("div.score", tag("span", name, " ", tag("b", score), " ", aside), " ", why)


def _measures(trace: Trace) -> Iterator[str]:
    yield count(trace.num_turns, "turn")
    if usage := trace.usage:
        yield f"{usage.input_tokens:,} tokens in, {usage.completion_tokens:,} out"
        if usage.cost is not None:
            yield f"cost {usage.cost:.3g}"
    if any(node.copy_of is not None for node in trace.nodes):
        yield f"tokens in {trace.num_branches} branches"
    if failed := sum(call.error is not None for call in trace.calls):
        yield count(failed, "failed call")
    if trace.tool_errors:
        yield count(len(trace.tool_errors), "tool error")
    spans = ((stage, getattr(trace.timing, stage)) for stage in TIMED_STAGES)
    yield from (f"{stage} {duration(span.duration)}" for stage, span in spans if span.end)
    if trace.stop_condition:
        yield f"ended: {ending_in_words(trace.stop_condition)}"


def _details(trace: Trace) -> Markup | None:
    # The state is saved only once scoring is reached.
    state = trace.saved_state or (save_state(trace.state) if trace.is_completed else None)
    facts = state_facts(state, {key: value for key, value in trace.info.items() if key != SCANS})
    brief = state and state.values and f"State: {one_line(_as_text(state.values), 100)}"
    return facts and html.folded(brief or "State and info", facts)


def state_facts(state: SavedState | None, info: Mapping[str, object]) -> Markup | None:
    parts = {"state": state and state.values, "state not saved": state and state.lost, "info": info}
    shown = [(name, html.text_block(_as_text(value), code=True)) for name, value in parts.items() if value]
    return html.facts(shown) if shown else None


def _as_text(value: object) -> str:
    return (value or "") if isinstance(value, str | None) else json.dumps(jsonable(value), ensure_ascii=False)


def _shaded(node: MessageNode, room: int) -> Markup:
    logprobs, pairs = node.logprobs, list(zip(node.token_texts, node.logprobs, strict=True))
    tokens = [_token(*pair) for pair in (pairs if len(pairs) <= room else pairs[: room // 2] + pairs[-(room // 2) :])]
    if len(tokens) < len(pairs):
        tokens.insert(room // 2, tag("span.dim", f"\n… {count(len(pairs) - len(tokens), 'more token')} …\n"))
    label = (
        f"{count(len(pairs), 'token')} by logprob: mean {sum(logprobs) / len(pairs):.2f}, lowest {min(logprobs):.2f}"
    )
    key = (
        html.join([" ", tag(f"span.p{level}", f"under {chance:.0%}")])
        for level, chance in reversed(list(enumerate(_CHANCES)))
    )
    return html.folded(
        label + (" (quantised weights)" if node.is_quantized else ""),
        tag("pre.tokens", Markup("\n"), *tokens),
        tag("div.dim.tokens", "Probability:", *key),
    )


def _token(text: str, logprob: float) -> Markup:
    level = bisect.bisect(_CHANCES, math.exp(min(0, logprob)))
    # A token with nothing to see would have nowhere to be shaded.
    shown = text.replace("\n", "↵\n") or "·"
    return tag(f"span.p{level}" if level < len(_CHANCES) else "span", shown, title=f"{logprob:.3f}")
