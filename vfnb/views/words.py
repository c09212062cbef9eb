"""The short forms of runs, episodes and messages that cards, plots and terminal text share."""

import re

from vfnb.records.episode import Episode
from vfnb.records.errors import Error
from vfnb.records.messages import Message
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import figure, one_line

_MADE_UP_NAME = re.compile(r"(.*)--\d{8}-\d{6}-[0-9a-f]{8}")
_ENDINGS = {
    "agent_completed": "the model finished",
    "user_closed": "the user ended it",
    "agent_timeout": "out of time",
    "context_length": "out of context",
    "max_turns": "turn limit",
    "max_input_tokens": "input token limit",
    "max_output_tokens": "output token limit",
    "max_total_tokens": "total token limit",
    "max_turn_tokens": "reply token limit",
    "provider_error": "endpoint error",
}


def title_of(run: SavedRun) -> str:
    """The name that the user gave a run, or else what it is, such as `gsm8k with gpt-6-luna`."""
    name, is_scan, _ = run.path.name.partition("--scan-")
    if made_up := _MADE_UP_NAME.fullmatch(name):
        facts = run.facts()
        what = " with ".join(str(part) for part in ((facts.get("env") or {}).get("id"), facts.get("model")) if part)
        name = one_line(what or made_up[1], 120) + ", replayed" * made_up[1].endswith("--replay")
    return name + ", scanned" * bool(is_scan)


def dotted(*parts: object) -> str:
    """The parts that are not empty, with a dot between them."""
    return " · ".join(str(part) for part in parts if part)


def line_end(text: str, width: int) -> str:
    """The end of a reply, where its answer is, on one line."""
    line = one_line(text[-4 * width :], 32 * width)
    return line if len(line) <= width and len(text) <= 4 * width else "…" + line[1 - width :]


def place_of(episode: Episode) -> str:
    """`3, rollout 0`, and which repeat it is."""
    repeat = "" if episode.repeat is None else f", repeat {episode.repeat}"
    return f"{episode.task.data.idx}, rollout {episode.rollout}{repeat}"


def result_of(episode: Episode, prefix: str = "") -> str:
    """Its reward, after `prefix`, or else its status."""
    return f"{prefix}{figure(episode.reward)}" if episode.status == "scored" else episode.status


def ending_in_words(stop_condition: str, is_truncated: bool = False) -> str:
    if stop_condition == "agent_completed" and is_truncated:
        return "reply cut off"
    return _ENDINGS.get(stop_condition) or stop_condition.replace("_", " ")


def message_text(message: Message) -> str:
    parts = [message.text]
    if isinstance(message.content, list):
        parts = [part.text if part.type == "text" else "(image)" for part in message.content]
    calls = (f"{call.name}({call.arguments})" for call in message.get("tool_calls", []))
    return "\n".join(filter(None, [*parts, *calls]))


def errors_of(episode: Episode) -> list[Error]:
    return [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
