"""Training data from a run: SFT rows, preference pairs and RL samples, in the form that chat templates take."""

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from vfnb.analysis.groups import group_advantages, is_flat
from vfnb.analysis.outcomes import (
    Measure,
    Outcome,
    average,
    collated,
    grouped,
    is_right,
    training_rewards,
)
from vfnb.analysis.rows import scores_row
from vfnb.records.episode import Episode, slot_of
from vfnb.records.errors import ConfigError
from vfnb.records.graph import MessageNode, conversations, path_to
from vfnb.records.images import prompt_images
from vfnb.records.messages import AssistantMessage, Message
from vfnb.records.trace import Trace, checked_number
from vfnb.store.saved_run import SavedRun
from vfnb.support.importing import require
from vfnb.support.text import count
from vfnb.tasks.taskset import whole_number
from vfnb.views.export import replacing

Row = dict[str, Any]
MESSAGES = "json[]"
"""The type of a column that holds a conversation."""

SOURCE_COLUMNS = {
    "agent": "string",
    "task_idx": "int64",
    "rollout": "int64",
    "episode_id": "string",
    "trace_id": "string",
}

_SFT = {"prompt": MESSAGES, "completion": MESSAGES, "tools": "string", "reward": "float64", **SOURCE_COLUMNS}
_PAIRS = {
    **dict.fromkeys(["prompt", "chosen", "rejected"], MESSAGES),
    "tools": "string",
    "chosen_reward": "float64",
    "rejected_reward": "float64",
    "agent": "string",
    "task_idx": "int64",
    "chosen_trace_id": "string",
    "rejected_trace_id": "string",
}
_RL = {
    "messages": MESSAGES,
    "message_mask": "bool[]",
    "tools": "string",
    "input_ids": "int64[]",
    "completion_mask": "int8[]",
    "logprobs": "float64[]",
    "quantized": "bool",
    "reward": "float64",
    "advantage": "float64",
    **SOURCE_COLUMNS,
}
_OPTIONS = "chat_template_kwargs"
"""A sampling setting, and the column from which TRL renders a row."""
# A Dataset could not read a longer integer back.
_INT64: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(gt=-(2**63), lt=2**63)])


def as_chat(message: Message) -> Row:
    plain: Row = {"role": message.role, "content": message.text}
    plain |= {key: message.get(key) for key in ("tool_call_id", "name", "reasoning_content") if message.get(key)}
    if isinstance(message, AssistantMessage) and message.tool_calls:
        plain["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _read(call.arguments)}}
            for call in message.tool_calls
        ]
    return plain


def as_dataset(rows: Sequence[Row], columns: Mapping[str, str]) -> Any:
    """`columns` gives each one's type: `json` or an Arrow type's name, with `[]` after it for a list."""
    datasets = require("datasets", extra="data", purpose="Making a Dataset")
    if not hasattr(datasets, "Json"):
        raise ImportError(f"Chat messages need datasets 4.7 or later, not {datasets.__version__}. Upgrade it.")

    def feature(kind: str) -> Any:
        if kind.endswith("[]"):
            return datasets.List(feature(kind.removesuffix("[]")))
        return datasets.Json() if kind == "json" else datasets.Value(kind)

    def cell(value: Any, kind: str) -> Any:
        if kind == MESSAGES:
            return [*map(_exact_json, value)]
        return _exact_json(value) if kind == "json" else value

    features = datasets.Features({name: feature(kind) for name, kind in columns.items()})
    cells = {name: [cell(row[name], kind) for row in rows] for name, kind in columns.items()}
    return datasets.Dataset.from_dict(cells, features=features)


def _exact_json(value: Any) -> str:
    """A Dataset's parser reads 0.3 as 0.30000000000000004, which a model would learn to put in its tool calls."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_exact_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_exact_json, value)) + "]"
    if not isinstance(value, float):
        return json.dumps(value)
    from pandas.io.json import ujson_loads  # type: ignore[attr-defined]

    forms = "fe" if abs(value) < 1e18 else "e"
    spellings = (f"{value:.{places}{form}}" for form in forms for places in range(1, 18))
    return next((text for text in spellings if float(text) == value == ujson_loads(text)), repr(value))


def _read(arguments: str) -> Any:
    """Templates want an object. What the model wrote stays text if it is not one."""
    try:
        value = json.loads(arguments.strip() or "{}", parse_int=_INT64.validate_python)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


class Samples:
    """Rows for a trainer, from `run.to_sft`, `run.to_preferences` or `run.to_rl_samples`.

    `len(samples)`, `samples[i]` and `for row in samples` give them as dicts.
    """

    def __init__(
        self, kind: str, columns: Mapping[str, str], rows: list[Row], used: int, left_out: Counter[str]
    ) -> None:
        self._kind, self._columns, self._rows = kind, columns, rows
        self.used = used
        """How many traces the rows come from."""
        self.left_out = dict((+left_out).most_common())
        """How many traces gave no row, by reason."""

    def to_dataset(self) -> Any:
        """A `datasets.Dataset`, to pass as a trainer's `train_dataset`."""
        self._check_not_empty()
        return as_dataset(self._rows, self._columns)

    def to_jsonl(self, path: str | os.PathLike[str]) -> Path:
        """Write a row on each line, as `datasets.load_dataset("json", data_files=path)` reads them."""
        self._check_not_empty()
        file = Path(path).expanduser()
        with replacing(file) as draft, draft.open("w", encoding="ascii", newline="\n") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in self._rows)
        return file

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def __repr__(self) -> str:
        reasons = ", ".join(f"{traces:,} {reason}" for reason, traces in self.left_out.items())
        return f"<{count(len(self), self._kind)} from {count(self.used, 'trace')}; left out: {reasons or 'none'}>"

    def _check_not_empty(self) -> None:
        if not self._rows:
            raise ConfigError(f"There are no {self._kind}s: {self!r}")


@dataclass
class Candidate:
    """A trace that may become rows, with the reward to train it on: its own, or else its group's lowest."""

    episode: Episode
    trace: Trace
    score: Outcome
    """The mean over a replay's repeats."""
    reward: float = math.nan

    @property
    def source(self) -> Row:
        return {
            "agent": self.trace.agent.name,
            "task_idx": self.episode.task.data.idx,
            "rollout": self.episode.rollout,
            "episode_id": self.episode.id,
            "trace_id": self.trace.id,
        }

    @property
    def why_not_to_imitate(self) -> str | None:
        if self.score.status != "scored":
            return self.score.status
        if any(call.finish_reason == "length" and call.node is not None for call in self.trace.calls):
            # A chat template would close the reply, and so teach the model to stop in the middle.
            return "cut off"
        return "rewritten" if self.trace.response_rewrites else None


def groups_of(run: SavedRun, measure: Measure, left_out: Counter[str]) -> Iterator[list[Candidate]]:
    """One role's traces on one task, a task at a time. Every other trace is counted in `left_out`."""
    if measure != Measure():
        measure.scores(run)  # Raises for a reward or role that the run does not have.
    with run.snapshot() as (entries, load):
        for of_task in grouped(entries, lambda entry: entry.slot[:2]).values():
            rollouts = [[*map(load, repeats)] for repeats in grouped(of_task, lambda entry: entry.slot[:3]).values()]
            keys = _group_keys([repeats[0] for repeats in rollouts])
            candidates = (found for repeats in rollouts for found in _candidates(repeats, measure, left_out))
            groups = collated((keys[id(found.trace)], found) for found in candidates)
            yield from filter(None, (_rewarded(group, left_out) for group in groups.values()))


def _candidates(repeats: list[Episode], measure: Measure, left_out: Counter[str]) -> Iterator[Candidate]:
    episode, rows = repeats[0], [scores_row(repeat) for repeat in repeats]
    for position, trace in enumerate(episode.traces):
        score = average([measure.score(row, slot_of(episode), 0, [row["traces"][position]]) for row in rows])
        if measure.agent not in (None, trace.agent.name):
            left_out["of another role"] += 1
        elif not trace.agent.trainable:
            left_out["untrainable"] += 1
        elif score.status != "scored" and not (score.owner == "unknown" and trace.num_turns):
            left_out["unscored" if score.status == "skipped" else score.status] += 1
        elif not trace.num_turns:
            left_out["with no reply"] += 1
        elif prompt_images(trace.all_messages):
            left_out["with images"] += 1
        elif (named := trace.rewards.get(measure.reward or "")) and named.weight < 0:
            # A penalty stays one, or the rows would teach what it is there to stop.
            yield Candidate(episode, trace, score._replace(reward=0.0 - score.reward))
        else:
            yield Candidate(episode, trace, score)
    if not episode.traces:
        left_out["failed"] += 1


def _rewarded(group: list[Candidate], left_out: Counter[str]) -> list[Candidate]:
    """The group with the rewards to train on. Where nothing was scored, there is no lowest reward to give."""
    for found, reward in zip(group, training_rewards([found.score for found in group]), strict=True):
        found.reward = reward
        left_out[found.score.status] += math.isnan(reward)
    return [found for found in group if not math.isnan(found.reward)]


def _group_keys(episodes: list[Episode]) -> dict[int, Hashable]:
    """The group of each trace, by its `id()`, among the rollouts of one task.

    Two problems of one episode never share a group. Those that differ only between rollouts, as a game's prompts do,
    go by their place: a role's first problem with its other firsts, and so on.
    """
    keys: dict[int, Hashable] = {}
    for role in {role for episode in episodes for role in episode.by_agent}:
        played = [episode.by_agent.get(role, []) for episode in episodes]
        tries = [Counter(map(_problem, traces)) for traces in played]
        # A role with one problem an episode keeps one baseline, even where some rollouts' prompts happen to agree.
        counts = [sum(tries, Counter())] if any(len(tried) > 1 for tried in tries) else tries
        recurring = {problem for tried in counts for problem, times in tried.items() if times > 1}
        for traces, tried in zip(played, tries, strict=True):
            places = {problem: place for place, problem in enumerate(tried)}
            for trace in traces:
                problem = _problem(trace)
                keys[id(trace)] = role, problem if problem in recurring else places[problem]
    return keys


def _problem(trace: Trace) -> Hashable:
    """What tells a trace's problem from others: its task, and if that has no prompt, what the flow opened with."""
    said = (node.message.text for node in trace.nodes if node.message.role == "user")
    return trace.task.hash if trace.task.origin else None, next(said, None) if trace.task.data.prompt is None else None


Choose = Callable[[list[Candidate], Counter[str]], Iterator[Row]]
"""Gives a group's rows, and counts the traces that it leaves out."""


def sft(run: SavedRun, measure: Measure, best: int | None, threshold: float | None) -> Samples:
    most = None if best is None else whole_number(best, "best", least=1)
    least = None if threshold is None else checked_number(threshold, "threshold", 1)

    def choose(group: list[Candidate], left_out: Counter[str]) -> Iterator[Row]:
        taken = 0
        for found in _best_first(group):
            if least is not None and found.score.status == "scored" and not is_right(found.reward, least):
                left_out[f"below threshold={least:g}"] += 1
            elif reason := found.why_not_to_imitate or ("not the best" if taken == most else None):
                left_out[reason] += 1
            else:
                taken += 1
                yield from _replies(found)

    return _gather(run, measure, "SFT row", _SFT, choose)


def preferences(run: SavedRun, measure: Measure, margin: float) -> Samples:
    margin = checked_number(margin, "margin", 0.5)
    if margin < 0:
        raise ConfigError(f"margin must be 0 or more, not {margin:g}.")

    def choose(group: list[Candidate], left_out: Counter[str]) -> Iterator[Row]:
        left_out["rewritten"] += sum(bool(found.trace.response_rewrites) for found in group)
        group = [found for found in group if not found.trace.response_rewrites]
        apart = [
            (better, worse)
            for better, worse in itertools.combinations(_best_first(group), 2)
            if not is_flat([better.reward, worse.reward]) and is_right(better.reward - worse.reward, margin)
        ]
        apart.sort(key=lambda pair: pair[1].reward - pair[0].reward)
        whole = [pair for pair in apart if not pair[0].why_not_to_imitate]
        if row := next(filter(None, itertools.starmap(_pair, whole)), None):
            left_out["not the best or worst"] += len(group) - 2
            yield row
        elif whole:
            left_out["with no common prompt"] += len(group)
        else:
            left_out["whose best is cut off" if apart else "with no gap in reward"] += len(group)

    return _gather(run, measure, "preference pair", _PAIRS, choose)


def rl_samples(run: SavedRun, measure: Measure, normalize: bool) -> Samples:
    def choose(group: list[Candidate], left_out: Counter[str]) -> Iterator[Row]:
        if len(group) == 1:
            left_out["alone in their group"] += 1
            return
        _, gains = group_advantages([found.reward for found in group], normalize=normalize)
        for found, gain in zip(group, gains, strict=True):
            scores = {"reward": found.reward, "advantage": gain}
            rows = [row | scores | found.source for row in _branches(found.trace)]
            left_out["rewritten"] += not rows
            yield from rows

    return _gather(run, measure, "RL sample", _RL, choose)


def _gather(run: SavedRun, measure: Measure, kind: str, columns: Mapping[str, str], choose: Choose) -> Samples:
    left_out: Counter[str] = Counter()
    rows = [row for group in groups_of(run, measure, left_out) for row in choose(group, left_out)]
    used = {row[name] for row in rows for name in columns if name.endswith("trace_id")}
    # TRL cannot take None there, so every row has a dict or there is no such column.
    if any(row[_OPTIONS] for row in rows):
        columns = {**columns, _OPTIONS: "json"}
    rows = [{name: row[name] for name in columns} for row in rows]
    return Samples(kind, columns, rows, len(used), left_out)


def _best_first(group: list[Candidate]) -> list[Candidate]:
    return sorted(group, key=lambda found: (-found.reward, found.score.status != "scored"))


def _replies(found: Candidate) -> Iterator[Row]:
    """A row for each reply, so that under any chat template the loss falls only on what the model wrote."""
    nodes = found.trace.nodes
    chat = [as_chat(node.message) for node in nodes]
    for index, node in enumerate(nodes):
        if node.sampled:
            path = path_to(nodes, index)
            yield {
                "prompt": [chat[i] for i in path[:-1]],
                "completion": [chat[index]],
                "tools": _tools(found.trace, nodes[path[0]]),
                _OPTIONS: _template_options(found.trace, index),
                "reward": found.reward,
                **found.source,
            }


def _pair(better: Candidate, worse: Candidate) -> Row | None:
    """The two conversations from where they part, if it is the model's replies that part them."""
    for path, other in itertools.product(_conversations(better.trace), _conversations(worse.trace)):
        ours = [better.trace.nodes[index] for index in path]
        theirs = [worse.trace.nodes[index] for index in other]
        differing = (i for i, pair in enumerate(zip(ours, theirs, strict=False)) if _gist(pair[0]) != _gist(pair[1]))
        split = next(differing, 0)
        tools = _tools(better.trace, ours[0])
        options = _template_options(better.trace, path[split])
        is_alike = tools == _tools(worse.trace, theirs[0]) and options == _template_options(worse.trace, other[split])
        if split and ours[split].sampled and theirs[split].sampled and is_alike:
            parts = {"prompt": ours[:split], "chosen": ours[split:], "rejected": theirs[split:]}
            return {name: [as_chat(node.message) for node in nodes] for name, nodes in parts.items()} | {
                "tools": tools,
                _OPTIONS: options,
                "chosen_reward": better.reward,
                "rejected_reward": worse.reward,
                "chosen_trace_id": better.trace.id,
                "rejected_trace_id": worse.trace.id,
                **better.source,
            }
    return None


def _conversations(trace: Trace) -> Iterator[list[int]]:
    """Each conversation's nodes up to its last reply, the latest first."""
    for path in reversed(conversations(trace.nodes)):
        if replies := [place for place, index in enumerate(path) if trace.nodes[index].sampled]:
            yield path[: replies[-1] + 1]


def _template_options(trace: Trace, index: int) -> Row:
    """The chat template's options for the reply at this node. verifiers saves them under `extra_body`."""
    sampling = next((call.sampling for call in trace.calls if call.node == index), None) or {}
    return dict(sampling.get(_OPTIONS) or (sampling.get("extra_body") or {}).get(_OPTIONS) or {})


def _gist(node: MessageNode) -> object:
    """What a message says, without the ids of tool calls, which a server makes up."""
    chat = as_chat(node.message)
    calls = [call["function"] for call in chat.get("tool_calls", ())]
    return chat["role"], chat["content"], chat.get("reasoning_content"), calls


def _branches(trace: Trace) -> Iterator[Row]:
    """A reply that lies on several branches is trained on in the longest, and is only context in the others."""
    indexes = {id(node): index for index, node in enumerate(trace.nodes)}
    spent = {rewrite.node for rewrite in trace.response_rewrites}
    for branch in sorted(trace.branches, key=lambda branch: -sum(node.sampled for node in branch.nodes)):
        path = [indexes[id(node)] for node in branch.nodes]
        trained = [trace.nodes[index].sampled and index not in spent for index in path]
        spent.update(path)
        if not any(trained):
            continue
        mask = [int(flag and is_new) for node, is_new in zip(branch.nodes, trained, strict=True) for flag in node.mask]
        tokens = {"input_ids": branch.token_ids, "completion_mask": mask, "logprobs": branch.logprobs}
        yield {
            "messages": [*map(as_chat, branch.messages)],
            "message_mask": trained,
            "tools": _tools(trace, branch.nodes[0]),
            _OPTIONS: _template_options(trace, path[trained.index(True)]),
            **(tokens if any(mask) else dict.fromkeys(tokens)),
            "quantized": branch.is_quantized,
        }


def _tools(trace: Trace, root: MessageNode) -> str | None:
    """A branch's tools as JSON text, to which Arrow cannot add one tool's parameters as another's nulls.

    A sub-agent's branch has its own. Where no root names any, as in verifiers' runs, they are the trace's.
    """
    tools = root.tools if any(node.tools for node in trace.nodes) else trace.tools
    schemas = [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in tools or ()]
    return json.dumps(schemas) if schemas else None
