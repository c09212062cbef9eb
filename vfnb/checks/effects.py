"""What an episode's tool calls did, so that one which reached the right outcome is told from one that did not.

The state shows that best. Where a tool keeps nothing there, its name and arguments have to.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, Literal

from vfnb.checks.trial import Played

Action = dict[str, Any]
Kind = Literal["reads", "notes", "checks", "ends", "answers", "adds", "sets"]

_VERBS: dict[Kind, str] = {
    "reads": "get list find search read look lookup fetch show view query describe inspect browse retrieve calculate",
    "notes": "think note notes log comment remember say ask reply respond",
    "checks": "verify authenticate auth login confirm identify validate",
    "answers": "submit answer guess",
    "adds": "refund send pay charge transfer book reserve create add issue credit buy purchase place post append "
    "insert deposit withdraw grant give invite schedule",
    "sets": "set update cancel delete remove drop close mark modify change edit write save move rename archive reset "
    "clear wipe purge approve reject assign enable disable block ban revoke return exchange turn lock unlock",
}
_KINDS = {verb: kind for kind, verbs in _VERBS.items() for verb in verbs.split()}
_ENDING = re.compile(r"escalat|hand ?(off|over)|human|give up|^(finish|done|end|complete)( (task|call|chat|\w+tion))?$")
_ABOUT = ("status", "info", "details", "policy", "history")
_REFUSED = re.compile(r"\W*(error|fail)", re.IGNORECASE)
_NOT_DONE = re.compile(
    r"\b(error|fail\w*|invalid|unknown|no such|denied|not|cannot|can't|already|only)\b", re.IGNORECASE
)
_FREE_TEXT_WORDS = 3


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache(maxsize=1024)
def kind_of(tool: str) -> Kind | None:
    """What its name says that it does."""
    words = words_of(tool)
    kinds = [_KINDS[word] for word in words if word in _KINDS]
    if _ENDING.search(" ".join(words)) and kinds[:1] != ["reads"]:
        return "ends"
    if words and words[-1] in _ABOUT and kinds[:1] != ["sets"]:
        return "reads"
    return "notes" if "notes" in kinds and kinds[0] == "adds" else next(iter(kinds), None)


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
        tools: The names of those that may count. One that works in a sandbox leaves nothing to compare.
        needed: Those that the right episode loses its reward without.
        is_question: The right reply is paid on its own, so a tool counts only if its name says that it acts.
    """

    def __init__(
        self,
        episodes: Iterable[Played],
        right: Played | None,
        tools: Collection[str],
        needed: Collection[str],
        *,
        is_question: bool,
    ) -> None:
        episodes = list(episodes)
        actions = [action for played in episodes for action in played.actions]
        self._bookkeeping = _bookkeeping([action for action in actions if action["tool"]])
        changing = {action["tool"] for action in actions if action["changes"].keys() - self._bookkeeping}
        used = {action["tool"] for action in right.actions} if right else set()
        self.acting = {tool for tool in tools if kind_of(tool) in ("answers", "adds", "sets")}
        if not is_question:
            self.acting |= {
                tool for tool in tools if kind_of(tool) in ("checks", None) and tool in (*changing, *needed)
            }
        if not self.acting & used:
            self.acting |= {tool for tool in used if kind_of(tool) == "ends"}
        fields = (item for played in episodes for item in (played.state or {}).items())
        has_world = changing or any(
            type(value) is dict and value and name not in self._bookkeeping for name, value in fields
        )
        self._by_calls = {tool for tool in self.acting - changing if tool in used or not has_world}
        self._by_calls |= {tool for tool in self.acting if kind_of(tool) == "answers"}

    def of(self, played: Played) -> dict[tuple[str, str], int]:
        """By field and leaf of the state, or by tool and arguments, how many more there are. `solve` has no name."""
        found: Counter[tuple[str, str]] = Counter()
        for action in played.actions:
            tool = action["tool"]
            for name in action["changes"].keys() - self._bookkeeping if tool in self.acting or not tool else ():
                found.update({(name, leaf): more for leaf, more in action["changes"][name].items()})
            if tool in self._by_calls and not action["failed"] and (kind_of(tool) == "answers" or went_through(action)):
                exact = {
                    key: value for key, value in arguments_of(action["arguments"]).items() if not is_free_text(value)
                }
                call = f"{tool}()", "" if kind_of(tool) == "ends" else json.dumps(exact, sort_keys=True)
                found[call] = found[call] + 1 if kind_of(tool) == "adds" else 1
        return {leaf: more for leaf, more in found.items() if more}


def _bookkeeping(actions: list[Action]) -> set[str]:
    """The state's counters and logs: what reading or failing changes, what counts up, and what every tool adds to."""
    found, tools = set[str](), {action["tool"] for action in actions}
    for name in {name for action in actions for name in action["changes"]}:
        changing = [action for action in actions if name in action["changes"]]
        only_adds = all(more > 0 for action in changing for more in action["changes"][name].values())
        if (
            any(kind_of(one["tool"]) == "reads" or one["failed"] or _REFUSED.match(one["result"]) for one in changing)
            or all(_counts_up(action["changes"][name]) for action in changing)
            or (only_adds and len(tools) > 1 and tools == {action["tool"] for action in changing})
        ):
            found.add(name)
    return found


def _counts_up(changes: dict[str, int]) -> bool:
    is_number = all(re.fullmatch(r"=\d+", leaf) for leaf in changes)
    return is_number and sum(int(leaf[1:]) * more for leaf, more in changes.items()) == 1
