"""The traces of a run that may be trained on, in the groups within which their rewards compare."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from vfnb.analysis.repeats import Outcome, average, by_episode
from vfnb.analysis.rows import scores_row
from vfnb.analysis.scores import Measure, training_rewards
from vfnb.records.episode import Episode, slot_of
from vfnb.records.trace import Trace
from vfnb.store.reader import Entry
from vfnb.store.saved_run import SavedRun
from vfnb.training.chat import Row, has_images

SOURCE_COLUMNS = {
    "agent": "string",
    "task_idx": "int64",
    "rollout": "int64",
    "episode_id": "string",
    "trace_id": "string",
}


@dataclass
class Candidate:
    episode: Episode
    trace: Trace
    score: Outcome
    """The mean over a replay's repeats."""
    reward: float
    """What it is trained on, which for a trace with no score is its group's lowest."""

    @property
    def source(self) -> Row:
        episode, trace = self.episode, self.trace
        values = trace.agent.name, episode.task.data.idx, episode.rollout, episode.id, trace.id
        return dict(zip(SOURCE_COLUMNS, values, strict=True))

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
        tasks: dict[tuple[str, int], list[Entry]] = {}
        for entry in entries:
            tasks.setdefault(entry.slot[:2], []).append(entry)
        for of_task in tasks.values():
            rollouts = [[*map(load, repeats)] for repeats in by_episode(of_task, lambda entry: entry.slot)]
            keys = _group_keys([repeats[0] for repeats in rollouts])
            groups: dict[Hashable, list[Candidate]] = {}
            for repeats in rollouts:
                for found in _candidates(repeats, measure, left_out):
                    groups.setdefault(keys[id(found.trace)], []).append(found)
            for group in groups.values():
                if rewarded := _rewarded(group, measure.reward, left_out):
                    yield rewarded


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
        elif has_images(trace.all_messages):
            left_out["with images"] += 1
        else:
            yield Candidate(episode, trace, score, score.reward)
    if not episode.traces:
        left_out["failed"] += 1


def _rewarded(group: list[Candidate], name: str | None, left_out: Counter[str]) -> list[Candidate]:
    """The group with the rewards to train on. Where nothing was scored, there is no lowest reward to give."""
    scores = [found.score for found in group]
    for position, found in enumerate(group):
        named = found.trace.rewards.get(name or "")
        if named and named.weight < 0:
            # A penalty stays one, or the rows would teach what it is there to stop.
            scores[position] = found.score._replace(reward=0.0 - found.reward)
    for found, reward in zip(group, training_rewards(scores), strict=True):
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
    """Its task, and if that has no prompt, what the flow opened with."""
    said = (node.message.text for node in trace.nodes if node.message.role == "user")
    return trace.task.hash if trace.task.origin else None, next(said, None) if trace.task.data.prompt is None else None
