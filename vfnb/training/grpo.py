"""An Env's prompts and reward, for TRL's GRPOTrainer."""

import importlib.metadata
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from vfnb.analysis.outcomes import Measure, collated, grouped, steady_mean, training_rewards
from vfnb.analysis.rows import named_scores, scores_row
from vfnb.checks.marks import Marks
from vfnb.engine.runner import make_plan
from vfnb.engine.scheduler import Work, run_all
from vfnb.engine.unsaved import UnsavedRun
from vfnb.models.connection import Backend
from vfnb.models.model import Model
from vfnb.records.calls import Request, Response, Usage
from vfnb.records.config import merge_sampling
from vfnb.records.episode import Episode, fault_owner, slot_of
from vfnb.records.errors import ConfigError, notify
from vfnb.records.images import prompt_images
from vfnb.records.messages import AssistantMessage, Message
from vfnb.records.task_data import opening_messages
from vfnb.rollout.config import Role
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.flows.base import SingleAgent, flow_name
from vfnb.rollout.task_setup import TaskSetup
from vfnb.support.concurrency import wait
from vfnb.support.jsonable import clean_text
from vfnb.support.text import one_line, printable
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.training.samples import MESSAGES, Row, as_chat, as_dataset

_COLUMNS = {"prompt": MESSAGES, "task_idx": "int64", "task_hash": "string"}
_FIRST_TRL_TO_SKIP_UNSCORED = (1, 6)
_FIRST_TRL_TO_MATCH_METRICS_BY_NAME = (1, 14)
_THINKING_SWITCHES = ("enable_thinking", "thinking")

_TRAINER = Model.from_function(lambda messages: "", name="trainer")
_completion: ContextVar[Response] = ContextVar("completion")


class _TrainersCompletion(Backend):
    """A backend that replies with the trainer's completion, so that all else in the episode goes as in a run."""

    async def complete(self, request: Request) -> Response:
        return _completion.get()


class _CompletionReader:
    """The trainer's tokenizer, used to read a completion as the response that a model would have given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        # A model may end its turn with another special token than the tokenizer's own end.
        added = self._tokenizer.added_tokens_decoder
        self._ends = {*self._tokenizer.all_special_ids, *(number for number in added if added[number].special)}

    def template_options(self, trainer: object, prompts: Sequence[list[Row]]) -> Row:
        options = getattr(trainer, "chat_template_kwargs", None)
        if options is not None:
            return dict(options)
        for prompt in prompts[:1] if self._thinks else ():
            off, on = (self._read(prompt, dict.fromkeys(_THINKING_SWITCHES, is_on)) for is_on in (False, True))
            if self._opens_thinking(off) != self._opens_thinking(on):
                raise ConfigError(
                    "With this chat template, the trainer's chat_template_kwargs decide whether a completion starts as "
                    "reasoning, and the reward cannot see them. Give it to GRPOTrainer as it is, or have your wrapper "
                    "pass on log_metric unchanged."
                )
        return {}

    @property
    def _thinks(self) -> bool:
        return "</think>" in str(self._tokenizer.chat_template)

    def _read(self, prompt: list[Row], options: Row) -> Sequence[int]:
        rendered = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True, **options)
        return list(rendered["input_ids"])

    def _opens_thinking(self, read: Sequence[int]) -> bool:
        return self._thinks and self._tokenizer.decode(read[-8:]).rstrip().endswith("<think>")

    def response(self, prompt: list[Row], completion: list[Row], ids: Sequence[int], options: Row) -> Response:
        if len(completion) != 1:
            raise ConfigError("The reward scores one reply. Give the trainer no tools or environment_factory.")
        read = self._read(prompt, options)
        return Response(
            message=self._message(completion[0], read, ids),
            finish_reason="stop" if len(ids) and int(ids[-1]) in self._ends else "length",
            usage=Usage(prompt_tokens=len(read), completion_tokens=len(ids)),
        )

    def _message(self, parsed: Row, read: Sequence[int], ids: Sequence[int]) -> AssistantMessage:
        """As a run with these weights reads it: reasoning is kept apart, and with no tools a call is only text."""
        text, reasoning = parsed.get("content") or "", parsed.get("reasoning_content") or parsed.get("thinking")
        if self._thinks or parsed.get("tool_calls"):
            text, reasoning = self._tokenizer.decode(ids, skip_special_tokens=True), None
        if self._opens_thinking(read) or (self._thinks and text.lstrip().startswith("<think>")):
            reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
            reasoning, text = reasoning.strip(), text.lstrip()
        return AssistantMessage(content=clean_text(text), reasoning_content=reasoning or None)


class GRPOReward:
    """An Env's total reward, as a reward function for TRL. It must be the trainer's only one.

    A completion on which a reward raised gets its group's lowest reward. One that an outage left with no score gets
    None, and so no gradient.
    """

    def __init__(self, context: RunContext, tasks: list[AnyTask], reader: _CompletionReader, concurrency: int) -> None:
        self._context, self._reader, self._concurrency = context, reader, concurrency
        self._tasks = {(task.data.idx, task.hash): task for task in tasks}
        self.__name__ = context.env_spec.name
        self.last_episodes: list[Episode] = []
        """The latest batch, with each completion's scores and errors."""
        self._said: set[object] = set()

    def __call__(
        self,
        *,
        prompts: Sequence[list[Row]],
        completions: Sequence[list[Row]],
        completion_ids: Sequence[Sequence[int]],
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        if not columns.keys() >= {"task_idx", "task_hash"}:
            raise ConfigError(
                "The reward needs the dataset's task_idx and task_hash columns. Use the dataset that to_grpo gave "
                "with it, and leave remove_unused_columns=False."
            )
        # TRL does not give a reward its trainer, but `log_metric` is the trainer's method.
        trainer = getattr(log_metric, "__self__", None)
        if len(getattr(trainer, "reward_funcs", ())) > 1:
            raise ConfigError(
                "The trainer has another reward function beside the Env's. TRL would then count a completion that "
                "an outage left with no score as 0. Move that function into the Env's rewards=[...]."
            )
        tasks = [self._task(*row) for row in zip(columns["task_idx"], columns["task_hash"], prompts, strict=True)]
        options = self._reader.template_options(trainer, prompts)
        responses = [
            self._reader.response(*row, options) for row in zip(prompts, completions, completion_ids, strict=True)
        ]
        self.last_episodes = wait(self._score(tasks, responses))
        for episode in self.last_episodes:
            if episode.status not in ("scored", "dropped"):
                self._explain(episode)
        accelerator = getattr(trainer, "accelerator", None)
        if log_metric:
            _log(self.last_episodes, log_metric, accelerator)
        return _rewards(self.last_episodes, accelerator)

    def __repr__(self) -> str:
        return printable(f"<GRPOReward of {self.__name__}>")

    def _task(self, idx: int, digest: str, prompt: list[Row]) -> AnyTask:
        task = self._tasks.get((idx, digest))
        if task is None:
            raise ConfigError(
                f"Task {idx} of the trainer's dataset is not one of this reward's. Take the training and evaluation "
                "sets from one call of to_grpo, as with dataset.train_test_split()."
            )
        own = [(message.role, message.text) for message in _opening(self._context, task)]
        if not isinstance(prompt, list) or [(message.get("role"), message.get("content")) for message in prompt] != own:
            raise ConfigError(
                f"The prompt of task {idx} was changed after to_grpo, so it would be scored against another. Change "
                "the Env's tasks or system_prompt instead."
            )
        return task

    async def _score(self, tasks: list[AnyTask], responses: list[Response]) -> list[Episode]:
        """Each batch opens and closes its own connections, since nothing tells a reward that training is over."""
        context = RunContext(self._context.env_spec, _TRAINER)
        context.setups = self._context.setups

        def jobs() -> Iterator[Work]:
            for task, response in zip(tasks, responses, strict=True):
                episode, work = unsaved.begin(task)
                episodes.append(episode)
                # The task that does the work starts with a copy of this context.
                _completion.set(response)
                yield episode, work

        episodes: list[Episode] = []
        async with UnsavedRun(context).opened() as unsaved:
            context.connections[_TRAINER].backend = _TrainersCompletion()
            await run_all(jobs(), len(tasks), self._concurrency)
        return episodes

    def _explain(self, episode: Episode) -> None:
        marks = Marks(episode)
        stop = next((trace.info["scoring_skipped"] for trace in episode.traces if "scoring_skipped" in trace.info), "")
        cause = f"{stop} skips scoring" if stop else one_line(marks.why_unscored, 300)
        kind = (marks.error.signal, marks.error.type) if marks.error else cause
        if kind not in self._said:
            self._said.add(kind)
            result = "its group's lowest reward" if fault_owner(episode) == "unknown" else "no advantage"
            notify(
                f"A completion of task {episode.task.data.idx} has no score, and so gets {result}: {cause}. The "
                "trainer logs the share of these as vfnb/unscored; see the reward's last_episodes."
            )


def to_grpo(
    env_spec: EnvSpec, taskset: Taskset, tokenizer: Any, n: int | None, concurrency: int
) -> tuple[Any, GRPOReward]:
    if not hasattr(tokenizer, "apply_chat_template"):
        raise ConfigError(f"to_grpo takes the tokenizer of the model to train, not a {type(tokenizer).__name__}.")
    if _trl_is_before(_FIRST_TRL_TO_SKIP_UNSCORED):
        raise ImportError("This TRL trains on a completion with no score as if it scored 0. Install trl>=1.6.")
    _check_agent(env_spec)
    concurrency = whole_number(concurrency, "concurrency", least=1)
    n = None if n is None else whole_number(n, "n", least=1)
    context = RunContext(env_spec.for_taskset(taskset), _TRAINER)
    tasks = make_plan(taskset, n, 1, context, threading.Event()).tasks
    context.check()
    _check_setups(context.setups.all())
    rows = [_row(context, task) for task in tasks]
    for text in env_spec.redefinitions():
        notify(text)
    _warn_of_sampling(env_spec.role("agent"))
    return as_dataset(rows, _COLUMNS), GRPOReward(context, tasks, _CompletionReader(tokenizer), concurrency)


def _opening(context: RunContext, task: AnyTask) -> list[Message]:
    own = context.setups.role("agent").system_prompt
    return opening_messages(task.data, context.setups.of(task).system_prompt if own is None else own)


def _row(context: RunContext, task: AnyTask) -> Row:
    prompt = _opening(context, task)
    if prompt_images(prompt):
        raise ConfigError(f"Task {task.data.idx} has an image, and to_grpo hands over only text.")
    return {"prompt": [*map(as_chat, prompt)], "task_idx": task.data.idx, "task_hash": task.hash}


def _rewards(episodes: Sequence[Episode], accelerator: Any) -> list[float | None]:
    """What each completion of this process is trained on. Its group is all those of its task in the batch."""
    own = [Measure().score(scores_row(episode), slot_of(episode), episode.task.data.idx or 0) for episode in episodes]
    everyones, start = own, 0
    if getattr(accelerator, "num_processes", 1) > 1:
        # A group may be spread over several processes, each of which has an equal part of the batch.
        everyones = importlib.import_module("accelerate.utils").gather_object(own)
        start = accelerator.process_index * len(own)
    groups = grouped(everyones, lambda score: (score.slot.hash, score.task_idx))
    of_task = {task: iter(training_rewards(group)) for task, group in groups.items()}
    rewards = [next(of_task[score.slot.hash, score.task_idx]) for score in everyones]
    return [None if math.isnan(reward) else reward for reward in rewards[start : start + len(own)]]


def _log(episodes: Sequence[Episode], log_metric: Callable[[str, float], None], accelerator: Any) -> None:
    """Log the share with no score, and each reward and metric under its name in `run.episodes`."""
    scored = [scores_row(episode) for episode in episodes if episode.status == "scored"]
    log_metric("vfnb/unscored", (len(episodes) - len(scored)) / len(episodes))
    # Each process would gather once for each of its own names, so one with other names would hang the rest.
    if getattr(accelerator, "num_processes", 1) > 1 and _trl_is_before(_FIRST_TRL_TO_MATCH_METRICS_BY_NAME):
        return
    for kind in ("reward", "metric"):
        scores = (item for row in scored for item in named_scores(row["traces"], f"{kind}s").items())
        for name, values in collated(item for item in scores if not math.isnan(item[1])).items():
            log_metric(f"vfnb/{kind}_{name}", steady_mean(values))


def _warn_of_sampling(role: Role) -> None:
    """For an Env that shapes its replies in ways that only the sampler can carry out."""
    settings = {"max_turn_tokens": role.max_turn_tokens, **merge_sampling(role.sampling)}
    listed = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value is not None)
    if listed:
        notify(
            f"GRPOTrainer samples by itself, so it does not apply this Env's {listed}. Each completion is scored "
            "whole, and may earn what it would not in a run. Set the same in GRPOConfig: max_completion_length, "
            "temperature, chat_template_kwargs, or generation_kwargs for the rest."
        )


def _trl_is_before(release: tuple[int, int]) -> bool:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("trl"))[:2])) < release
    except importlib.metadata.PackageNotFoundError:
        return False


def _check_agent(env_spec: EnvSpec) -> None:
    if type(env_spec.flow) is not SingleAgent:
        raise _refusal(f"it has the flow {flow_name(env_spec.flow)}")
    role = env_spec.role("agent")
    if role.harness.id != "chat" or role.harness.program:
        raise _refusal(f"it has the {role.harness.id} harness")
    if role.model or role.model_name or not role.trainable:
        raise _refusal("its agent is not the model under training")


def _check_setups(setups: list[TaskSetup]) -> None:
    if any(setup.for_role("agent").toolbox.parts for setup in setups):
        raise _refusal("it has tools")
    for control in (control for setup in setups for control in setup.controls.all):
        if control.signal.kind == "intercept" and control.subject == "request":
            raise _refusal(f"its {control.label} may change the prompt")
    if not any(setup.scorer.rewards or setup.hooks or setup.scores_in_sandbox for setup in setups):
        raise ConfigError("This Env has no reward, so there is nothing to train on. Give it rewards=[...].")


def _refusal(cause: str) -> ConfigError:
    return ConfigError(
        f"This Env cannot go to GRPOTrainer, which samples one reply to each prompt by itself: {cause}. Run it and "
        "train on run.to_sft(), run.to_preferences() or run.to_rl_samples(), or serve it to a trainer with env.serve()."
    )
