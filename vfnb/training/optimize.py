"""The search for a better system prompt, on the gepa package: its steps, its budget, and the adapter for gepa."""

import asyncio
import contextlib
import copy
import functools
import math
import queue
import re
import statistics
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from vfnb.analysis.outcomes import grouped, is_right
from vfnb.engine.launch import warn_of_notices
from vfnb.engine.scheduler import Notice, RunEnded, RunStarted, Subscriber, Tick
from vfnb.records.episode import Episode, fault_owner
from vfnb.records.errors import EndpointError, ResumeError, StorageError, TaskError
from vfnb.records.task_data import field_values
from vfnb.records.trace import Trace
from vfnb.run import Run, compare, open_run
from vfnb.support.concurrency import in_thread, interruptible, show_briefly
from vfnb.support.text import count, keep_ends, one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import as_taskset
from vfnb.training.prompt_search import (
    STEPS,
    Candidate,
    Journal,
    PromptSearch,
    SearchPlan,
    SearchRequest,
    SearchState,
    digest,
    subset,
)
from vfnb.views.live.progress import DRAW_SECONDS, SearchProgress, guarded, plain_renderer
from vfnb.views.words import message_text

if TYPE_CHECKING:
    from vfnb.env import Env

DEFAULT_COLUMNS = ("answer", "feedback")

_LONGEST_CONVERSATION = 8000
_LONGEST_VALUE = 1500

Examples = Sequence[Mapping[str, Any]]

_PART = "system_prompt"
_OPENING = re.compile(r"\A\s*<think(?:ing)?>", re.IGNORECASE)
_PAIR_OR_CLOSING = re.compile(r"(<think(?:ing)?>.*?)?</think(?:ing)?>", re.IGNORECASE | re.DOTALL)

_BLANK_BATCHES_IN_A_ROW = 3
_IDLE_REFLECTIONS_IN_A_ROW = 5
_WORDS = {"train": "train", "val": "validation", "test": "test"}


class _OverBudget(Exception):
    """The end of the budget in the middle of a round, which only a resume with a lower budget can meet."""


async def optimize_prompt(
    env: "Env", request: SearchRequest, new_env: Callable[..., "Env"], *, progress: bool
) -> PromptSearch:
    """`new_env` is the class Env, which is needed to ask the reflection model."""
    with interruptible():
        frozen, abandoned = copy.copy(env), threading.Event()
        try:
            plan = await in_thread(functools.partial(SearchPlan, request, frozen, abandoned))
        finally:
            abandoned.set()
        with contextlib.closing(Journal(plan)) as journal:
            journal.open(request.run.resume)
            searcher = _Searcher(frozen, new_env, request, plan, journal)
            env.last_search = search = PromptSearch(searcher.found)
            display = (
                guarded("search", lambda: SearchProgress(searcher.found, plain_renderer(plan.path.name)))
                if progress
                else None
            )
            try:
                await searcher.run(display or (lambda event: None))
            except StorageError:
                # Its message says that the episodes which the disk would not take are there.
                env.last_run = next(reversed(search.runs.values()), env.last_run)
                raise
            return search


class _Searcher:
    """One search under way. It makes each step that gepa asks for as a saved run, and keeps to the budget."""

    def __init__(
        self, env: "Env", new_env: Callable[..., "Env"], request: SearchRequest, plan: SearchPlan, journal: Journal
    ) -> None:
        self._env, self._new_env, self._request, self._plan, self._journal = env, new_env, request, plan, journal
        start, sizes = Candidate(0, None, plan.prompt), {name: len(plan.splits[name]) for name in _WORDS}
        self.found = SearchState(plan.path, [start], sizes, request.max_rollouts)
        self._round = self._blank_batches = self._idle_reflections = 0
        self._lowest = math.inf
        self._missing: Counter[str] = Counter()
        self._parent = start, math.nan
        self._under_way: tuple[str, Env] | None = None
        self._way_on = f"The search is saved; to go on, run it again with name={plan.path.name!r} and resume=True."
        if plan.repeats:
            self.found.notes["repeats"] = f"Left out {count(plan.repeats, 'task')} for being the same as another."

    async def run(self, publish: Subscriber) -> None:
        """Leaves `found` whole however the search ends."""
        found = self.found
        publish(RunStarted(found.max_rollouts, ()))
        ticking = asyncio.create_task(self._tick(publish))
        try:
            with contextlib.suppress(_OverBudget):
                await _Adapter(self).drive(self._plan, self._request)
            if found.best.candidate:
                await self._test(found.candidates[0], found.best)
            found.state = "finished"
            self._journal.publish(found)
        except Exception:
            found.state = "failed"
            raise
        except BaseException as interrupt:
            found.state = "stopped"
            show_briefly(interrupt, f"Interrupted. The candidates so far are in env.last_search. {self._way_on}")
            raise
        finally:
            ticking.cancel()
            self._count_rollouts()
            publish(RunEnded(found.state))

    async def next_round(self) -> bool:
        """Whether another round starts. It must fit the budget even if its prompt is accepted and then tested."""
        found, steps, max_reward = self.found, self._journal.steps, self._request.max_reward
        if found.candidates[-1].status == "pending":
            found.candidates[-1].status = "rejected"
        self._round += 1
        if max_reward is not None and is_right(found.best.val_reward, max_reward) and not found.best.val_missing:
            found.notes["end"] = "Ended early: a prompt has full marks on every validation task."
            return False
        if any(name.startswith(f"{self._round:03d}/") for name in steps):
            return True
        self._journal.publish(found)
        if self._idle_reflections >= _IDLE_REFLECTIONS_IN_A_ROW:
            found.notes["end"] = f"Ended early: {self._idle_reflections} reflections in a row gave no new prompt."
            return False
        return self._fits(2 * self._plan.batch_size + len(self._plan.splits["val"]))

    async def evaluate(self, prompt: str, split: str, tasks: list[AnyTask]) -> tuple[list[float], Examples]:
        """The prompt's score on each task, and for train tasks what the reflection model is to see."""
        candidate = self._accepted(prompt) or self.found.candidates[-1]
        name = f"{self._round:03d}/candidate-{candidate.candidate}-{split}"
        if self._round and name not in self._journal.steps and not self._fits(len(tasks)):
            raise _OverBudget
        run = await self._play(name, candidate, split, tasks)
        episodes = _in_order_of(tasks, run)
        scores = self._scores(episodes, split)
        self._journal.finish(name)
        summary = run.summary()
        if split == "val":
            candidate.status, candidate.val_reward, candidate.val_stderr = "accepted", summary.mean, summary.stderr
            candidate.val_missing = len(tasks) - summary.scored
            candidate.val_outages = sum(map(_met_outage, episodes))
        elif candidate.status == "pending":
            candidate.batch_reward = summary.mean
        else:
            self._parent = candidate, summary.mean
        self._rank()
        named = self._request.columns
        absent = set() if self._round else set(named or ()).difference(*map(column_values, episodes))
        if absent:
            self._warn("columns", f"No task or trace.info has the reflection_columns {', '.join(sorted(absent))}.")
        columns = DEFAULT_COLUMNS if named is None else named
        return scores, [describe_episode(episode, prompt, columns) for episode in episodes if split == "train"]

    async def propose(self, current: str, examples: Examples) -> str | None:
        from gepa.strategies.instruction_proposal import InstructionProposalSignature as Proposal

        request = str(Proposal.prompt_renderer({"current_instruction_doc": current, "dataset_with_feedback": examples}))
        (parent, parent_reward), name = self._parent, f"{self._round:03d}/reflection"
        self.found.activity = f"reflecting on candidate {parent.candidate}"
        asking, model = self._new_env([request], name="reflection"), self._request.reflection_model
        episode = (await self._step(name, digest(parent.prompt), 0, asking, model))[0]
        if episode.status == "failed":
            raise EndpointError(f"The reflection model failed: {why_missing(episode)}\n{self._way_on}")
        self._journal.finish(name)
        trace = episode.traces[0]
        prompt = Proposal.output_extractor(_after_reasoning(trace.last_reply).strip())["new_instruction"]
        faults = {
            "cut off by the reflection model's max_tokens": trace.is_truncated,
            "empty": not prompt,
            "the same as an accepted prompt": self._accepted(prompt),
        }
        if fault := next((fault for fault, applies in faults.items() if applies), None):
            self._idle_reflections += 1
            self.found.notes[fault] = f"Proposals that were {fault} were not tried."
            return None
        self._idle_reflections, candidates = 0, self.found.candidates
        candidates.append(Candidate(len(candidates), parent.candidate, prompt, parent_batch_reward=parent_reward))
        return prompt

    async def _test(self, *candidates: Candidate) -> None:
        tasks = self._plan.splits["test"]
        names = {f"test/candidate-{candidate.candidate}": candidate for candidate in candidates}
        owed = len(tasks) * len(names.keys() - self._journal.steps.keys())
        least = self._journal.rollouts + owed
        if owed and least > self._request.max_rollouts:
            raise ResumeError(f"To test the best prompt so far, max_rollouts must be at least {least:,}.")
        runs = [await self._play(name, candidate, "test", tasks) for name, candidate in names.items()]
        self.found.comparison = comparison = compare(*runs)
        if comparison.left_out:
            self._warn("test", f"The test left out {comparison.left_out}. A resume tries those again.")

    def _scores(self, episodes: list[Episode], split: str) -> list[float]:
        """gepa needs a number for each. With the lowest one seen, a prompt never gains by breaking the scoring."""
        missing = [episode for episode in episodes if episode.status != "scored"]
        self._blank_batches = self._blank_batches + 1 if len(missing) == len(episodes) else 0
        if self._blank_batches >= (1 if split == "val" else _BLANK_BATCHES_IN_A_ROW):
            batches = f"any {_WORDS[split]} task" if split == "val" else f"{self._blank_batches} batches in a row"
            raise TaskError(f"Nothing was scored on {batches}. The last: {why_missing(missing[-1])}\n{self._way_on}")
        self._lowest = min([self._lowest, *(episode.reward for episode in episodes if episode.status == "scored")])
        if missing:
            self._missing.update(episode.status for episode in missing)
            listed = ", ".join(f"{number:,} {status}" for status, number in self._missing.items())
            self._warn(
                "missing",
                f"Episodes with no reward: {listed}. To rank prompts, each counts as the lowest reward seen "
                f"({self._lowest:g}), unless an outage was the cause; the means leave them out. "
                f"The last: {one_line(why_missing(missing[-1]), 200)}",
            )
        scores = [episode.reward if episode.status == "scored" else self._lowest for episode in episodes]
        fair = [score for score, episode in zip(scores, episodes, strict=True) if not _met_outage(episode)]
        # What an outage cost counts as the others' mean, which moves the prompt neither up nor down.
        usual = statistics.fmean(fair) if fair else self._lowest
        return [usual if _met_outage(episode) else score for score, episode in zip(scores, episodes, strict=True)]

    def _rank(self) -> None:
        """Work out every candidate's `rank_score` again, since the lowest reward may have fallen."""
        for candidate in self.found.candidates:
            share = (candidate.val_missing - candidate.val_outages) / (
                len(self._plan.splits["val"]) - candidate.val_outages
            )
            candidate.rank_score = candidate.val_reward + (share and share * (self._lowest - candidate.val_reward))

    async def _play(self, name: str, candidate: Candidate, split: str, tasks: list[AnyTask]) -> Run:
        self.found.activity = f"candidate {candidate.candidate} on {count(len(tasks), f'{_WORDS[split]} task')}"
        identity = digest([candidate.prompt, [task.hash for task in tasks]])
        env = copy.copy(self._env)
        env.tasks, env.last_run = subset(as_taskset(env.tasks), tasks), None
        if candidate.candidate:
            env.system_prompt = candidate.prompt
        options = {"concurrency": self._request.run.concurrency, "sampling": self._request.run.sampling}
        return await self._step(name, identity, len(tasks), env, self._request.run.model, **options)

    async def _step(self, name: str, identity: str, rollouts: int, env: "Env", model: Any, **options: Any) -> Run:
        """A finished step stays as gepa saw it, failures included, or the steps after it would not follow."""
        path = self.found.path / STEPS / name
        run = open_run(path) if self._journal.begin(name, identity, rollouts).finished and path.exists() else None
        if run is None or len(run) != max(1, rollouts):  # A reflection is one episode, and no rollout.
            self._under_way = name, env
            options |= {"name": path.name, "output_dir": path.parent, "resume": self._request.run.resume or True}
            try:
                run = await env.run(model, progress=False, **options)
            except EndpointError as error:
                # It would tell the user to resume the step's own run.
                cause = str(error).partition(" Finished episodes are saved;")[0]
                raise EndpointError(f"{cause}\n{self._way_on}", error.status_code) from None
        self.found.runs[name], self._under_way = run, None
        return run

    def _fits(self, rollouts: int) -> bool:
        tests = 1 if "test/candidate-0" in self._journal.steps else 2
        return self._journal.rollouts + rollouts + tests * len(self._plan.splits["test"]) <= self._request.max_rollouts

    def _accepted(self, prompt: str) -> Candidate | None:
        return next((one for one in self.found.candidates if one.status == "accepted" and one.prompt == prompt), None)

    def _warn(self, topic: str, text: str) -> None:
        is_new, self.found.notes[topic] = topic not in self.found.notes, text
        if is_new:
            warn_of_notices(Notice(one_line(text, 1000)))

    async def _tick(self, publish: Subscriber) -> None:
        while True:
            await asyncio.sleep(DRAW_SECONDS)
            self._count_rollouts()
            publish(Tick())

    def _count_rollouts(self) -> None:
        self.found.rollouts = self._journal.rollouts
        if self._under_way:
            name, env = self._under_way
            if env.last_run:
                self.found.runs[name] = env.last_run
            self.found.rollouts -= max(0, self._journal.steps[name].rollouts - len(env.last_run or ()))


class _Unwind(BaseException):
    """The exception that ends gepa's thread. gepa would catch an Exception in places, and go on."""


class _Adapter:
    """gepa's adapter and logger. gepa runs in a thread, and each of its requests is carried out on the loop.

    With no model and no folder of its own, gepa calls nobody and writes nothing.
    """

    def __init__(self, searcher: _Searcher) -> None:
        self._searcher, self._loop = searcher, asyncio.get_running_loop()
        self._requests: asyncio.Queue[Callable[[], Awaitable[Any]] | None] = asyncio.Queue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    async def drive(self, plan: SearchPlan, request: SearchRequest) -> None:
        """An error or an interrupt rises here, and never passes through gepa."""
        running = in_thread(functools.partial(self._optimize, plan, request))
        running.add_done_callback(lambda _: self._requests.put_nowait(None))
        try:
            while asked := await self._requests.get():
                self._answers.put(await asked())
            running.result()
        finally:
            self._answers.put(_Unwind)

    def log(self, message: str) -> None:
        """gepa would print it, with the model's text as it is."""

    def evaluate(
        self, batch: list[tuple[str, AnyTask]], candidate: dict[str, str], capture_traces: bool = False
    ) -> Any:
        from gepa.core.adapter import EvaluationBatch

        split, tasks = batch[0][0], [task for _, task in batch]
        scores, examples = self._ask(lambda: self._searcher.evaluate(candidate[_PART], split, tasks))
        return EvaluationBatch([None] * len(batch), scores, list(examples) if capture_traces else None)

    def make_reflective_dataset(self, candidate: dict[str, str], batch: Any, parts: list[str]) -> dict[str, Examples]:
        return {_PART: batch.trajectories}

    def propose_new_texts(
        self, candidate: dict[str, str], dataset: Mapping[str, Examples], parts: list[str]
    ) -> dict[str, str]:
        prompt = self._ask(lambda: self._searcher.propose(candidate[_PART], dataset[_PART]))
        return {} if prompt is None else {_PART: prompt}

    def _optimize(self, plan: SearchPlan, request: SearchRequest) -> None:
        from gepa.api import optimize

        with contextlib.suppress(_Unwind):
            optimize(
                {_PART: plan.prompt},
                [("train", task) for task in plan.splits["train"]],
                [("val", task) for task in plan.splits["val"]],
                adapter=cast(Any, self),
                logger=self,
                stop_callbacks=lambda gepa_state: not self._ask(self._searcher.next_round),
                track_best_outputs=False,
                seed=request.seed,
                reflection_minibatch_size=plan.batch_size,
                skip_perfect_score=request.max_reward is not None,
                # With room for rounding, as in `is_right`.
                perfect_score=(request.max_reward or 0.0) - 1e-9,
            )

    def _ask(self, request: Callable[[], Awaitable[Any]]) -> Any:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so `_Unwind` is waiting.
            self._loop.call_soon_threadsafe(self._requests.put_nowait, request)
        answer = self._answers.get()
        if answer is _Unwind:
            raise _Unwind
        return answer


def _after_reasoning(reply: str) -> str:
    """Only reasoning that starts the reply goes, since a prompt may well speak of `<think>` tags itself."""
    text, is_opened = _OPENING.subn("", reply)
    closings = list(_PAIR_OR_CLOSING.finditer(text))
    unpaired = [closing for closing in closings if not closing[1]]
    if is_opened:
        return text[(unpaired or closings)[0].end() :] if closings else ""
    # Some chat templates open the block themselves.
    return next((text[found.end() :] for found in unpaired if text.count("```", 0, found.start()) % 2 == 0), text)


def describe_episode(episode: Episode, prompt: str, columns: Sequence[str]) -> dict[str, str]:
    is_alone = len(episode.traces) == 1
    talk = (("" if is_alone else f"[{trace.agent.name}]\n") + _talk(trace, prompt) for trace in episode.traces)
    described = {"Conversation": keep_ends("\n\n".join(talk), _LONGEST_CONVERSATION)}
    if tools := {tool.name: tool.description for trace in episode.counted_traces for tool in trace.tools}:
        described["Tools"] = keep_ends("\n".join(f"{name}: {text}" for name, text in tools.items()), _LONGEST_VALUE)
    values = column_values(episode)
    described |= {name: keep_ends(str(values[name]), _LONGEST_VALUE) for name in columns if name in values}
    return described | {"Result": "\n".join(_result(episode))}


def column_values(episode: Episode) -> dict[str, Any]:
    """What a signal left in `trace.info`, over the task's fields."""
    sources = [field_values(episode.task.data), *(trace.info for trace in episode.counted_traces)]
    return {name: value for source in sources for name, value in source.items() if value is not None}


def why_missing(episode: Episode) -> str:
    dropped = next((trace.dropped for trace in episode.traces if trace.dropped), None)
    return keep_ends(str(episode.last_error or dropped or "no reward applied to it"), _LONGEST_VALUE)


def _talk(trace: Trace, prompt: str) -> str:
    said = (message for message in trace.messages if not (message.role == "system" and message.text == prompt))
    return "\n".join(f"{message.role}: {message_text(message)}" for message in said)


def _result(episode: Episode) -> list[str]:
    if episode.status != "scored":
        return [f"No reward is known ({episode.status}): {why_missing(episode)}"]
    lines = [f"Reward {episode.reward:.4g} (higher is better)"]
    for trace in episode.counted_traces:
        lines += [f"{name}: {item.score:.4g} (weight {item.weight:g})" for name, item in trace.rewards.items() if item]
        lines += ["The attempt was cut off by a limit on its length."] if trace.is_truncated else []
    return lines


def _met_outage(episode: Episode) -> bool:
    return episode.status != "scored" and fault_owner(episode) == "outside"


def _in_order_of(tasks: list[AnyTask], run: Run) -> list[Episode]:
    """gepa pads a batch, so a task may come twice."""
    episodes = grouped(run, lambda episode: episode.task.hash)
    return [episodes[task.hash].pop(0) for task in tasks]
