"""Rows of columns as transcripts: which columns hold the messages, the rewards and the task."""

import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.records.trace import as_score
from vfnb.store.reader import Row
from vfnb.support.jsonable import jsonable
from vfnb.support.text import did_you_mean, one_line
from vfnb.tasks.readers.common import Fault
from vfnb.tasks.readers.streams import Placed
from vfnb.tasks.rows import CHAT_START, parse_chat, spelling
from vfnb.transcripts import trl
from vfnb.transcripts.chat import Chat, read_tools, with_role
from vfnb.transcripts.episodes import Source, Transcript

_MESSAGES = ("messages", "conversation", "conversations", "transcript", "traj", "trajectory")
_COMPLETIONS = ("completion", "response")
_SYSTEM = ("system", "system_prompt")
_REWARDS = ("reward", "score", "total_reward")
_TASKS = ("task_id", "problem_id", "question_id", "example_id", "instance_id", "prompt_id")
_OTHERS = ("prompt", "step", "tools", "images", "image", "model")
_USUAL = {*_MESSAGES, *_COMPLETIONS, *_SYSTEM, *_REWARDS, *_TASKS, *_OTHERS}
_ROWS_TO_CHOOSE_BY = 100


@dataclass(frozen=True)
class Columns:
    """The columns that `import_run` was given, or that were chosen. None leaves the choice open."""

    messages: list[str] | None
    reward: list[str] | None
    task: str | None

    def chosen(self, names: Collection[str]) -> "Columns":
        """With the columns of the usual names for those left open. A task of None is then the prompt."""
        messages = self.messages or _message_columns(names)
        _check_present("messages", messages, names)
        if len(messages) == 1 and messages[0] in _COMPLETIONS and "prompt" in names:
            messages = ["prompt", *messages]
        reward = self.reward
        if reward is None:
            reward = _at_most_one("reward", [name for name in names if name in _REWARDS], names)
        _check_present("task", [self.task] if self.task else [], names)
        tasks = [self.task] if self.task else _at_most_one("task", [name for name in names if name in _TASKS], names)
        if used_twice := set(reward).intersection(messages + tasks):
            raise Fault(f"{min(used_twice)!r} cannot be the reward as well. Pass another reward=. {_listing(names)}")
        if not tasks and "prompt" in names:
            tasks = ["prompt"]
        if not tasks and set(names) - {*messages, *reward, "step", "tools"}:
            raise Fault(
                f"no column is called {_either(_TASKS)}. Name the one that tells the tasks apart with task=, or pass "
                f"task={messages[-1]!r} to group transcripts that have the same prompt. {_listing(names)}"
            )
        return Columns(messages, reward, tasks[0] if tasks and tasks[0] not in messages else None)


def read_table(name: str, read: Callable[[], Iterator[Placed]], asked: Columns, *, once: bool = False) -> Source:
    """`read` gives the rows from the start, and with `once` does so only the first time."""
    asked = Columns(
        asked.messages and list(map(_usual, asked.messages)), asked.reward, asked.task and _usual(asked.task)
    )
    rows = read()
    first = [(place, _as_object(place, row, asked)) for place, row in itertools.islice(rows, _ROWS_TO_CHOOSE_BY)]
    if not first:
        raise Fault("it has no rows.")
    names = dict.fromkeys(name for _, row in first for name in row)
    source, rows = Source(name), itertools.chain(first, rows)
    weights = None
    if names.keys() >= trl.COLUMNS:
        rows, again = itertools.tee(rows) if once else (rows, read())
        weights = trl.reward_weights((_as_object(*row, asked) for row in again), asked.reward, source.caveats)
        asked = Columns(asked.messages, list(weights or asked.reward or ()), asked.task)
    columns = asked.chosen(names)
    reader = _RowReader(columns, weights)
    source.task_column = columns.task
    source.prompt_column = next((name for name in columns.messages or () if name not in _SYSTEM), None)
    source.transcripts = _transcripts(rows, reader, asked, names, source)
    return source


def _transcripts(
    rows: Iterable[Placed], reader: "_RowReader", asked: Columns, names: Row, source: Source
) -> Iterator[Transcript]:
    known = set(names)
    for place, row in rows:
        if type(row) is not dict or not known.issuperset(row):
            row = _as_object(place, row, asked)
        if not known.issuperset(row):
            known.update(row)
            names |= dict.fromkeys(row)
            # A score that is missing from the first rows must not pass for a column like any other.
            if asked.reward is None and (
                late := [name for name in row if name in _REWARDS and name not in reader.rewards]
            ):
                raise Fault(
                    f"{place}: the first rows have no {late[0]!r}. Name the scores with reward=. {_listing(names)}"
                )
        try:
            yield reader.transcript(place, row)
        except (Fault, ConfigError) as fault:
            raise Fault(f"{place}: {fault}") from None
    _check_present("reward", reader.rewards, names)
    if len(reader.models) == 1:
        source.settings["model"] = reader.models.pop()


class _RowReader:
    """Makes a transcript of each row. `weights` are TRL's, which sums the rewards that apply to a completion."""

    def __init__(self, columns: Columns, weights: dict[str, float] | None) -> None:
        *self._prompts, self._completion = columns.messages or []
        self.rewards = weights or dict.fromkeys(columns.reward or (), 1.0)
        self.task = columns.task
        self.models: set[str] = set()
        self._sums_what_applies = weights is not None

    def transcript(self, place: str, row: Row) -> Transcript:
        """It takes what it reads out of the row, which leaves the other columns."""
        task = None
        if self.task and ((task := row.get(self.task)) is None or task != task):
            raise Fault(f"it has no {self.task!r}, which names its task. Fill it in, or pass another task=.")
        chat, details = self._chat(row), {}
        if "tools" in row and (tools := read_tools(row["tools"])):
            details["tools"] = tools
            del row["tools"]
        if type(row.get("model")) is str:
            self.models.add(row["model"])
        return Transcript(place, chat, task, row, self._rewards(row), details)

    def _chat(self, row: Row) -> Chat:
        chat = Chat(row.get("images") or row.get("image"))
        is_encoded = False
        for column in self._prompts:
            value = row.pop(column, None)
            if column in _SYSTEM:
                chat.extend([{"role": "system", "content": value}] if value else [], sampled=False)
                continue
            is_encoded = type(value) is str and bool(CHAT_START.match(value))
            chat.extend(_new(_messages(value, column, None if is_encoded else "user"), chat), sampled=False)
        value = row.pop(self._completion, None)
        if type(value) is not list:
            # What a model wrote stays text, whatever it looks like, unless the prompt shows that chats are text here.
            has_prompt = any(column not in _SYSTEM for column in self._prompts)
            is_text = has_prompt and not (is_encoded and CHAT_START.match(str(value)))
            value = _messages(value, self._completion, "assistant" if is_text else None)
        chat.extend(_new(value, chat) if self._prompts else value, sampled=True)
        return chat

    def _rewards(self, row: Row) -> dict[str, Row | None]:
        rewards: dict[str, Row | None] = {}
        for name, weight in self.rewards.items():
            value = row.pop(name, None)
            try:
                rewards[name] = (
                    None if value is None or value != value else {"score": as_score(value), "weight": weight}
                )
            except (TypeError, ValueError, OverflowError) as error:
                raise Fault(f"in {name!r}, {error}. Make it one, or null, or pass another reward=.") from None
        if self._sums_what_applies and any(rewards.values()):
            return {name: reward for name, reward in rewards.items() if reward}
        return rewards


def _messages(value: Any, column: str, role: str | None) -> list[Any]:
    """A cell's messages. Text is one message of this role, or with no role the JSON of a list."""
    if type(value) is str and role:
        return [{"role": role, "content": value}]
    if type(value) is str:
        try:
            value = jsonable(json.loads(value))
        except (ValueError, RecursionError):
            value = jsonable(parse_chat(value, column))
    if value is None:
        empty = ' If it is empty text, which pandas reads from a CSV as missing, fill in "".' if role else ""
        raise Fault(f"it has no {column!r}. Leave the row out, or pass another messages=.{empty}")
    if role and type(value) not in (list, dict):
        fix = f"Make the column text, as pandas.read_csv(..., dtype={{{column!r}: str}}) does."
        raise Fault(f"{column!r} holds {value!r}, which is neither text nor messages. {fix}")
    if type(value) not in (list, dict):
        raise Fault(
            f"{column!r} holds {one_line(repr(value), 60)}, which is not a list of messages. If the prompt and the "
            'reply are text in two columns, name both, as in messages=["question", "reply"].'
        )
    return value if type(value) is list else [value]


def _new(messages: list[Any], chat: Chat) -> list[Any]:
    """Without those that the chat has, where a column repeats the ones before it."""
    known = len(chat.nodes)
    return (
        messages[known:]
        if len(messages) > known and list(map(with_role, messages[:known])) == [n["message"] for n in chat.nodes]
        else messages
    )


@functools.lru_cache(maxsize=1024)
def _usual(column: str) -> str:
    """`Task ID` as `task_id`. A name that is not a usual one stays as it is."""
    return spelling(column) if spelling(column) in _USUAL else column


def _as_object(place: str, row: Any, asked: Columns) -> Row:
    """With the usual spelling of its columns, except those named in `reward=`, whose names the rewards take."""
    if type(row) not in (dict, list):
        raise Fault(
            f"{place}: {one_line(repr(row), 60)} is not a row. Write an object such as "
            '{"messages": [{"role": "user", "content": "…"}], "reward": 1}.'
        )
    if type(row) is list:
        return {"messages": row}
    names = [name if name in (asked.reward or ()) else _usual(name) for name in row]
    if len(set(names)) < len(row):
        alike = [repr(old) for old, new in zip(row, names, strict=True) if names.count(new) > 1]
        raise Fault(f"{place}: its columns {' and '.join(alike)} differ only in case or spacing. Rename or drop one.")
    return dict(zip(names, row.values(), strict=True))


def _message_columns(names: Collection[str]) -> list[str]:
    found = [[name] for name in names if name in _MESSAGES]
    found += [["prompt", name] for name in names if name in _COMPLETIONS and "prompt" in names]
    if len(found) > 1:
        choices = [f"messages={columns if columns[1:] else columns[0]!r}" for columns in found]
        raise Fault(f"several columns could hold the messages. Pass {_either(choices)}. {_listing(names)}")
    if not found:
        raise Fault(
            f"no column is called {_either(_MESSAGES)}, and there is no prompt with a completion. Name the column "
            f'with messages=, or two as in messages=["question", "reply"]. {_listing(names)} If one of these holds '
            "the rows, load the file and pass that list."
        )
    return [name for name in names if name in _SYSTEM] + found[0]


def _at_most_one(argument: str, found: list[str], names: Collection[str]) -> list[str]:
    if len(found) > 1:
        choices = [f"{argument}={name!r}" for name in found]
        raise Fault(f"several columns could be the {argument}. Pass {_either(choices)}. {_listing(names)}")
    return found


def _check_present(argument: str, columns: Iterable[str], names: Collection[str]) -> None:
    for column in columns:
        if column not in names:
            raise Fault(f"{argument}={column!r} is not a column.{did_you_mean(column, list(names))} {_listing(names)}")


def _either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"


def _listing(names: Iterable[str]) -> str:
    return f"The columns are: {one_line(', '.join(names), 600) or 'none'}."
