"""What an episode's tool calls did, so that one which reached the right outcome is told from one that did not.

The state shows that best. Where a tool keeps nothing there, its name and arguments have to.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Literal

from vfnb.checks.trial import Played
from vfnb.records.messages import Tool

Action = dict[str, Any]
Kind = Literal["reads", "notes", "checks", "ends", "answers", "adds", "sets"]
WRITING: tuple[Kind, ...] = ("answers", "adds", "sets")

_VERBS: dict[Kind, str] = {
    "reads": "get list find search read look lookup fetch show view see query describe inspect browse retrieve "
    "calculate compute",
    "notes": "think note notes log logout comment remember say ask reply respond",
    "checks": "verify authenticate auth login confirm identify validate",
    "answers": "submit answer guess accuse",
    "adds": "refund send pay charge transfer book reserve create add issue credit buy purchase place post append "
    "insert deposit withdraw grant invite schedule",
    "sets": "set update cancel delete remove drop close mark modify change edit write save move rename archive reset "
    "clear wipe purge approve reject assign enable disable block ban revoke exchange turn switch lock unlock",
}
_KINDS = {verb: kind for kind, verbs in _VERBS.items() for verb in verbs.split()}
_ENDING = re.compile(
    r"escalat|hand ?(off|over)|\bto (a |the )?(human|person|supervisor|manager|colleague)|\bgive up"
    r"|^(finish|done|end|complete|stop|quit)( (the )?(task|call|chat|episode|\w+tion).*)?$"
)
_ABOUT = ("status", "info", "details", "policy", "history")
_LOGS = frozenset({"log", "logs", "history", "trail"})
_NOT_DONE = re.compile(
    r"\b(error|fail\w*|invalid|unknown|no such|denied|refused|not|cannot|can't|already|only)\b", re.I
)
# Times to the second and random ids, which differ in every episode.
_VOLATILE = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\.\d+[\w:+]*|\b1[7-9]\d{8}\.\d+|\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"
)
_FREE_TEXT_WORDS = 3


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def kind_of(tool: Tool) -> Kind | None:
    """What its name says that it does, or else the first word of its description."""
    words, described = words_of(tool.name), words_of(re.split(r"[.\n]", tool.description)[0])
    kinds = [_KINDS[word] for word in words if word in _KINDS]
    is_about_an_item = any("id" in words_of(name) for name in tool.parameters.get("required", ()))
    is_ending = any(_ENDING.search(" ".join(text)) for text in (words, described))
    if is_ending and kinds[:1] in ([], ["adds"]) and not (is_about_an_item and words[0] in ("complete", "finish")):
        return "ends"
    if words and words[-1] in _ABOUT and kinds[:1] != ["sets"]:
        return "reads"
    if "notes" in kinds and kinds[0] == "adds":
        return "notes"
    return next(iter(kinds), None) or _KINDS.get("".join(described[:1]).removesuffix("s"))


def went_through(action: Action) -> bool:
    """A tool may refuse in its result, without raising."""
    return not (action["failed"] or _NOT_DONE.search(action["result"][:80]))


def is_free_text(value: Any) -> bool:
    return isinstance(value, str) and len(value.split()) > _FREE_TEXT_WORDS


def arguments_of(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


class Effects:
    """What some episodes of one task show of its tools.

    Args:
        kinds: Of the tools that may count. One that works in a sandbox leaves nothing to compare.
        needed: Those that the right episode loses its reward without.
        is_question: The right reply is paid on its own, so a tool counts only if it both sounds and is seen to act.
    """

    def __init__(
        self,
        episodes: Collection[Played],
        right: Played | None,
        kinds: Mapping[str, Kind | None],
        needed: Collection[str],
        *,
        is_question: bool,
    ) -> None:
        self._kinds, right_actions = kinds, right.actions if right else ()
        self._right_results = {action["result"] for action in right_actions if not action["failed"]}
        actions = [action for played in episodes for action in played.actions]
        self._bookkeeping = self._find_bookkeeping([action for action in actions if action["tool"]])
        changing = {action["tool"] for action in actions if action["changes"].keys() - self._bookkeeping}
        used = Counter(action["tool"] for action in right_actions)
        self.acting = {tool for tool, kind in kinds.items() if kind in WRITING}
        if is_question:
            self.acting &= changing
        else:
            self.acting |= {tool for tool in {*changing, *needed} if kinds.get(tool, "reads") in ("checks", None)}
        if self.acting.isdisjoint(used):
            self.acting |= {tool for tool in used if kinds.get(tool) == "ends"}
        has_world = changing or any(self._holds_records(played.state or {}) for played in episodes)
        self._by_calls = {tool for tool in self.acting - changing if tool in used or not has_world}
        # The state may keep only that some answer was right. Where the right episode tries several, that is the game.
        self._answering = {tool for tool in self.acting if kinds[tool] == "answers" and used[tool] < 2}

    def of(self, played: Played) -> dict[tuple[str, str], int]:
        """By field and leaf of the state, or by tool and arguments, how many more there are. `solve` has no name."""
        found: Counter[tuple[str, str]] = Counter()
        for action in played.actions:
            tool, kind = action["tool"], self._kinds.get(action["tool"])
            for name in action["changes"].keys() - self._bookkeeping if tool in self.acting or not tool else ():
                for leaf, more in action["changes"][name].items():
                    found[name, _VOLATILE.sub("…", leaf)] += more
            if (tool in self._by_calls and not self._was_refused(action)) or (
                tool in self._answering and not action["failed"]
            ):
                arguments = {} if kind == "ends" else arguments_of(action["arguments"])
                exact = {name: value for name, value in arguments.items() if not is_free_text(value)}
                call = f"{tool}()", json.dumps(exact, sort_keys=True)
                found[call] = found[call] + 1 if kind == "adds" else 1
        return {leaf: more for leaf, more in found.items() if more and not leaf[1].rstrip('"').endswith(('="…', "=…"))}

    def _was_refused(self, action: Action) -> bool:
        return not (went_through(action) or action["result"] in self._right_results)

    def _holds_records(self, state: Mapping[str, Any]) -> bool:
        return any(type(value) is dict and value and name not in self._bookkeeping for name, value in state.items())

    def _find_bookkeeping(self, actions: list[Action]) -> set[str]:
        """Counters and logs: what reading or a refusal changes, what counts calls, and what always grows."""
        found, tools = set[str](), {action["tool"] for action in actions}
        for name in {name for action in actions for name in action["changes"]}:
            changing = [action for action in actions if name in action["changes"]]
            changes = [action["changes"][name] for action in changing]
            only_grows = all(more > 0 for one in changes for more in one.values())
            changers = {action["tool"] for action in changing}
            calls = [action for action in actions if action["tool"] in changers and not self._was_refused(action)]
            counts_calls = all(_counts_up(action["changes"].get(name, {})) for action in [*changing, *calls])
            is_by_all = len(tools) > 1 and tools == changers
            is_log = is_by_all or any(map(self._was_refused, changing)) or not _LOGS.isdisjoint(words_of(name))
            is_by_reading = any(self._kinds.get(action["tool"]) == "reads" or action["failed"] for action in changing)
            if is_by_reading or counts_calls or all(map(self._was_refused, changing)) or (only_grows and is_log):
                found.add(name)
        return found


def _counts_up(changes: dict[str, int]) -> bool:
    is_number = all(re.fullmatch(r"=\d+", leaf) for leaf in changes)
    return is_number and sum(int(leaf[1:]) * more for leaf, more in changes.items()) == 1
