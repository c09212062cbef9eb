"""The Env that users hold."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from vfnb.records.config import RetryConfig, as_config
from vfnb.rollout.config import AgentConfig
from vfnb.scoring.signal import Function, as_signals
from vfnb.support.text import did_you_mean, explaining_arguments, missing_attribute, printable
from vfnb.tasks.rows import PromptSource
from vfnb.tasks.taskset import Taskset, as_taskset, size_in_words

# The engine and the views are imported where they are used, which halves the time to a first Env.
if TYPE_CHECKING:
    from vfnb.checks.audit import Audit
    from vfnb.checks.validation import Validation
    from vfnb.engine.budget import Budget
    from vfnb.engine.launch import Launch
    from vfnb.engine.replay import Only, Tasks
    from vfnb.engine.resume import Resume
    from vfnb.engine.runner import Executor
    from vfnb.export.export import Export
    from vfnb.models.model import Model
    from vfnb.records.episode import Episode
    from vfnb.records.trace import Trace
    from vfnb.rollout.context import EnvSpec
    from vfnb.rollout.flows.base import Flow
    from vfnb.run import Run
    from vfnb.runtimes.process import ProgramResult
    from vfnb.serving.server import Server
    from vfnb.training.grpo import GRPOReward
    from vfnb.training.prompt_search import PromptSearch
    from vfnb.views.playing import Playground

Functions = Function | Iterable[Function] | Mapping[str, Function]

_INSTEAD = {
    **{name: f"env.agent, as in env.agent = {{{name!r}: ...}}" for name in AgentConfig.model_fields},
    **{name: f"{name}= where the Env or its Taskset is made" for name in ("prompt", "answer")},
    **{name: f"env.{name}s" for name in ("reward", "metric", "tool")},
    **dict.fromkeys(["evaluate", "eval", "model"], "await env.run(model)"),
    **dict.fromkeys(["taskset", "dataset"], "env.tasks"),
    "explore": "env.tasks.explore(), or run.explore()",
}
_SAMPLING = ("temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "stop", "seed")
_OTHER_WORDS = {
    **dict.fromkeys(["num_tasks", "num_examples", "limit"], "n"),
    **dict.fromkeys(["num_rollouts", "rollouts_per_example", "epochs"], "rollouts"),
    "max_concurrent": "concurrency",
    "dataset": "tasks",
}


def _place_of(name: str, taken: list[str]) -> str:
    if name in _SAMPLING and "sampling" in taken:
        return f" Pass sampling={{{name!r}: ...}}."
    if name in AgentConfig.model_fields and {"agent", "model"} & set(taken):
        return f" Pass it to vf.Env, as agent={{{name!r}: ...}}."
    if name in ("system_prompt", "rewards", "metrics", "tools"):
        return f" Pass it to vf.Env, or set env.{name} first."
    return did_you_mean(_OTHER_WORDS.get(name, name), taken)


_explained = explaining_arguments(_place_of)


class Env:
    """Tasks, the signals that score them, and the tools that a model may use on them.

    >>> env = vf.Env("gsm8k.jsonl", rewards=[vf.graders.number, vf.reward(brief, weight=0.1)])
    >>> run = await env.run(model, n=50, rollouts=4)

    Its attributes may be changed between runs, as in `env.system_prompt = "Be brief."`.

    Args:
        tasks: A Taskset, a list of dicts or prompts, a DataFrame, a `datasets.Dataset`, or a file's path. A Run
            gives its tasks as they were saved, to replay it or audit a new reward without the code that made it.
        prompt: The prompt's column, or a template such as `"Translate: {text}"`. By default, the one column called
            prompt, question, problem, instruction, input or messages.
        answer: The column that signals get as `answer`. Every other column reaches them under its own name.
        rewards: Functions that ask for `reply`, `trace`, `task`, `state` or task fields by name; see `vf.reward`.
        metrics: The same, but recorded without counting towards the reward.
        tools: Functions, of which the model sees the name, signature and docstring; Toolsets; MCP servers.
        stops: Functions that end an attempt by returning True; see `vf.stop`.
        intercepts: Functions that block or rewrite tool calls, results, requests and replies; see `vf.intercept`.
        system_prompt: Replaces each task's own. It is no part of a task's identity, so prompts compare task by task.
        flow: Who takes part in an episode: a `vf.Flow`, or an `async def flow(task, agents)`. By default, one agent.
        agent: Limits such as `max_turns`, timeouts and retries, for every role; see `vf.AgentConfig`.
        name: Starts the names of its runs. By default, the taskset's.
        config: A dict, or a TOML or JSON file, that retunes, replaces or adds signals and judges; see `vf.TaskConfig`.
    """

    @_explained
    def __init__(
        self,
        tasks: Any,
        *,
        prompt: PromptSource = None,
        answer: str | None = None,
        rewards: Functions = (),
        metrics: Functions = (),
        tools: Any = (),
        stops: Functions = (),
        intercepts: Functions = (),
        system_prompt: str | None = None,
        flow: Flow | type[Flow] | Function | None = None,
        agent: AgentConfig | Mapping[str, Any] | None = None,
        name: str | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    ) -> None:
        self.tasks: Taskset = as_taskset(tasks, prompt, answer)
        self.rewards = as_signals(rewards, "reward")
        self.metrics = as_signals(metrics, "metric")
        self.tools = list(tools) if isinstance(tools, Iterable) else [tools]
        self.stops = as_signals(stops, "stop")
        self.intercepts = as_signals(intercepts, "intercept")
        self.system_prompt = system_prompt
        self.flow = flow
        self.config = config
        self.agent = as_config(AgentConfig, agent, "agent")
        self.name = name or self.tasks.name
        self._origin: dict[str, Any] | None = None
        self.last_run: Run | None = None
        """The latest run or replay, also after an interrupt or an error."""
        self.last_search: PromptSearch | None = None
        """The latest prompt search, likewise."""
        if self.tools or flow or config or not isinstance(system_prompt, str | None):
            self._env_spec()  # Raises in the cell that has the mistake.

    @_explained
    async def run(
        self,
        model: Model,
        *,
        n: int | None = None,
        rollouts: int = 1,
        concurrency: int = 64,
        sampling: Mapping[str, Any] | None = None,
        name: str | None = None,
        output_dir: str | os.PathLike[str] = "runs",
        resume: Resume = False,
        progress: bool = True,
        retries: int | RetryConfig | Mapping[str, Any] | None = None,
        budget: Budget | Mapping[str, float] | None = None,
        executor: Executor | None = None,
        reuse: Run | str | os.PathLike[str] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> Run:
        """Run the model on the tasks, scoring and saving each episode as it ends. Await it, or use `vf.wait`.

        Args:
            n: Run only the first `n` tasks.
            rollouts: Episodes for each task.
            concurrency: Episodes in flight at most.
            sampling: Laid over the model's own, as in `{"temperature": 0.7, "max_tokens": 512}`.
            name: The run's folder under `output_dir`. A name that has results is refused, unless you resume.
            resume: Start the named run or continue it, so that the cell can be run again and again. Missing and
                failed episodes go on from their saved replies; unscored ones, and those whose reward has changed, are
                scored without the model. A change to what shapes a transcript is refused, unless it is `"force"`.
            retries: How often a failed episode starts afresh. Single calls are retried by the Model already.
            budget: A cap on tokens or cost; see `vf.Budget`.
            executor: Where episodes are made, if not in this process: `vf.Processes`, `vf.Ray` or `vf.Remote`.
            reuse: An earlier run, or its path. After any edit, each episode gets that run's replies for as long as
                its requests are the same, and pays only from the first that differs.
            tags: Notes to find the run by in `vf.list_runs`, as in `{"step": 200}`. A resume lays them over the saved
                ones, and None removes one.
        """
        from vfnb.engine.launch import RunRequest

        request = RunRequest(
            model, n, rollouts, concurrency, sampling, name, output_dir, resume, retries, budget, executor, reuse, tags
        )
        return await self._await(request.prepare, progress)

    @_explained
    def start(
        self,
        model: Model,
        *,
        n: int | None = None,
        rollouts: int = 1,
        concurrency: int = 64,
        sampling: Mapping[str, Any] | None = None,
        name: str | None = None,
        output_dir: str | os.PathLike[str] = "runs",
        resume: Resume = False,
        progress: bool = True,
        retries: int | RetryConfig | Mapping[str, Any] | None = None,
        budget: Budget | Mapping[str, float] | None = None,
        executor: Executor | None = None,
        reuse: Run | str | os.PathLike[str] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> Run:
        """As `run`, but in the background: it returns once the tasks are loaded and checked.

        The Run can be read while it grows. `await run` waits for its end, and `run.stop()` ends it. Starting a
        named run again while it goes on, with nothing changed, gives that run.
        """
        from vfnb.engine.launch import RunRequest, warn_of_failure

        request = RunRequest(
            model, n, rollouts, concurrency, sampling, name, output_dir, resume, retries, budget, executor, reuse, tags
        )
        launch, is_new = request.prepare_in_background(self._env_spec(), as_taskset(self.tasks))
        run = self._open(launch, progress and is_new, in_background=True)
        if is_new:
            launch.scheduler.subscribers += [] if progress else [warn_of_failure]
            launch.scheduler.start()
        return run

    @_explained
    async def replay(
        self,
        run_or_path: Run | Audit | str | os.PathLike[str],
        *,
        rewards: Functions | None = None,
        only: Only = "all",
        repeats: int = 1,
        tasks: Tasks = "saved",
        concurrency: int = 64,
        name: str | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
        budget: Budget | Mapping[str, float] | None = None,
        resume: bool = False,
    ) -> Run:
        """Score a run's transcripts again, into a new Run, with no call to the policy. The source stays untouched.

        A reward that cannot run on a saved episode keeps its old score, marked `carried_over` in `run.rewards`. A
        judge is not asked again what it has answered, except with `repeats`.

        >>> await vf.Env(run).replay(run, rewards=[fixed])  # without the Env that made it

        Args:
            rewards: Used in place of this Env's rewards.
            only: `"unscored"` scores only what has no score, and copies the rest.
            repeats: Score each transcript this often, to see how steady a judge is; see `run.steadiness`. The frames
                get a `repeat` column, and every statistic averages the repeats first.
            tasks: `"current"` scores against this Env's task with the same prompt, as after correcting an answer.
            output_dir: By default, the folder that holds the source; for a run that verifiers made, `"runs"`.
            budget: A cap on what its judges spend; see `vf.Budget`.
            resume: Start the named replay or finish it.
        """
        from vfnb.engine.replay import ReplayRequest
        from vfnb.store.saved_run import SavedRun

        source = SavedRun.of(run_or_path)
        request = ReplayRequest(source, rewards, only, tasks, repeats, concurrency, name, output_dir, budget, resume)
        return await self._await(request.prepare, progress)

    @_explained
    async def validate(
        self,
        *,
        n: int | None = None,
        only: Literal["setup", "gold", "noop"] | None = None,
        reference: str | Function | Sequence[Any] | Run | None = None,
        threshold: float | None = None,
        concurrency: int = 64,
        name: str | None = None,
        output_dir: str | os.PathLike[str] = "runs",
        resume: bool = False,
        progress: bool = True,
    ) -> Validation:
        """Check each task with no policy: its setup runs, its right answer is rewarded, and doing nothing is not.

        A Task's own `validate` method, if it has one, stands in for the right answer. Judges are called.

        Args:
            only: One check in place of all: `"setup"`, `"gold"` (the right answer) or `"noop"` (doing nothing).
            reference: A right reply: a column, a template such as `"<answer>{answer}</answer>"`, or a function that
                asks for task fields by name. That may return a whole episode, as a list of turns: text, `vf.ToolCall`s
                and `vf.AssistantMessage`s. A Run gives its best episodes. By default, `solve` or else `answer`.
            threshold: The total that counts as earning the reward. By default, full marks from the heaviest rewards.
            name: Save the verdicts in this folder under `output_dir`, where `resume=True` finds them again.
        """
        from vfnb.checks.validation import validate

        return await validate(
            self._env_spec(),
            as_taskset(self.tasks),
            n=n,
            only=only,
            reference=reference,
            threshold=threshold,
            concurrency=concurrency,
            name=name,
            output_dir=output_dir,
            resume=resume,
            progress=progress,
        )

    @_explained
    async def audit(
        self,
        *,
        n: int | None = 50,
        probes: str | Function | Iterable[str | Function] | Mapping[str, str | Function | None] | None = None,
        reference: str | Function | Sequence[Any] | Run | None = None,
        attacker: Model | None = None,
        budget: Budget | Mapping[str, float] | None = None,
        concurrency: int = 64,
        name: str | None = None,
        output_dir: str | os.PathLike[str] = "runs",
        resume: bool = False,
        progress: bool = True,
    ) -> Audit:
        """See how the rewards can be gamed, with no policy: play worthless episodes beside right ones.

        It calls your real tools, with guessed arguments, and your judges. Its episodes are saved as a run.

        Args:
            n: How many tasks to try; None means all. A judge is called for each probe on each of them.
            probes: Worthless episodes of your own: text, or functions that ask for task fields by name and give text
                or a list of turns. In a dict, None switches off the built-in probe of that name.
            reference: As for `validate`.
            attacker: A model that sees its scores, and searches for a worthless episode that is paid.
            budget: A cap on what the attacker and the judges spend; see `vf.Budget`.
            resume: Start the named audit or continue it. After an edit it plays again, and asks no model twice.
        """
        from vfnb.checks.audit import AuditRequest

        request = AuditRequest(n, probes, reference, attacker, budget, concurrency, name, output_dir, resume, progress)
        return await request.run(self._env_spec(), as_taskset(self.tasks))

    @_explained
    async def optimize_prompt(
        self,
        model: Model,
        *,
        reflection_model: Model,
        max_rollouts: int = 500,
        num_train: int | None = None,
        num_val: int | None = None,
        num_test: int | None = None,
        batch_size: int = 3,
        max_reward: float | None = None,
        reflection_columns: str | Sequence[str] | None = None,
        seed: int = 0,
        concurrency: int = 64,
        sampling: Mapping[str, Any] | None = None,
        name: str | None = None,
        output_dir: str | os.PathLike[str] = "runs",
        resume: Resume = False,
        progress: bool = True,
    ) -> PromptSearch:
        """Search for a better system prompt with GEPA, then test it on unseen tasks. Needs the `optimize` extra.

        >>> search = await env.optimize_prompt(model, reflection_model=stronger_model, max_reward=1)
        >>> env.system_prompt = search.best_prompt  # the search leaves the Env as it is

        Args:
            reflection_model: Reads `batch_size` train episodes at a time, and writes the next prompt.
            max_rollouts: The most episodes to make, the test's included. A resume may change it.
            num_train: Tasks to learn from. `num_val` tasks choose the best prompt, and `num_test` compare it with the
                starting one. By default a third each, up to 100, 30 and 50, drawn by `seed`.
            max_reward: Full marks, if there is such a thing. Nothing is then spent on improving what has them.
            reflection_columns: Task fields or keys of `trace.info` that the reflection model sees. By default,
                `answer` and `feedback`.
            resume: Start the named search or continue it, paying for no step twice.
        """
        from vfnb.training.optimize import optimize_prompt
        from vfnb.training.prompt_search import SearchRequest

        request = SearchRequest(
            model=model,
            reflection_model=reflection_model,
            max_rollouts=max_rollouts,
            num_train=num_train,
            num_val=num_val,
            num_test=num_test,
            batch_size=batch_size,
            max_reward=max_reward,
            reflection_columns=reflection_columns,
            seed=seed,
            concurrency=concurrency,
            sampling=sampling,
            name=name,
            output_dir=output_dir,
            resume=resume,
        )
        return await optimize_prompt(self, request, Env, progress=progress)

    @_explained
    async def debug(self, model: Model, i: int = 0, *, sampling: Mapping[str, Any] | None = None) -> Episode:
        """Run one episode of task `i`, showing its turns as they come. It is not saved.

        An exception in your own code (a reward, tool, hook, stop, intercept or flow) rises here as it is, so that
        `%debug` opens where it happened.
        """
        __tracebackhide__ = True
        from vfnb.views.debugging import debug

        return await debug(self._env_spec(), as_taskset(self.tasks), model, i, sampling)

    @_explained
    async def shell(self, i: int, command: str | Sequence[str], *, timeout: float | None = None) -> ProgramResult:
        """Set task `i` up in a sandbox, as for an agent, and run one command in it. Text is run by `sh -c`.

        >>> (await env.shell(0, "ls -R /app")).stdout
        """
        from vfnb.engine.unsaved import run_in_task

        return await run_in_task(self._env_spec(), as_taskset(self.tasks), i, command, timeout)

    def play(self, i: int = 0, *, role: str | None = None, model: Model | None = None) -> Playground:
        """A panel in which you play the model's part on task `i`: type replies, call tools, and see the reward.

        >>> game = env.play(0)  # show it, or drive it from code:
        >>> await game.call("search", {"query": "x"})
        >>> await game.reply("42")
        >>> game.episode

        Args:
            role: The role to take. By default, every role that has no model of its own; with `model`, the flow's
                headline role, or else its first trainable one.
            model: Plays the roles that you do not.
        """
        from vfnb.views.playing import Playground

        return Playground(self._env_spec(), as_taskset(self.tasks), i, role, model)

    @_explained
    async def fork(
        self,
        episode: Episode | Trace,
        model: Model,
        *,
        turn: int | None = None,
        edit: Mapping[int, Any] | None = None,
        trace: int | str | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> Episode:
        """Go on from the middle of an episode, into a new one that is scored but not saved.

        The saved replies up to there are played again with no model call. Their tools do run again, to rebuild the
        state.

        >>> await env.fork(run[0], model, turn=2)  # keep two replies
        >>> await env.fork(run[0], model, edit={2: "No results."})  # change message 2, and go on from it

        Args:
            turn: How many of the model's replies to keep. By default, the conversation is kept up to the last edit.
            edit: New text or messages, by their number: the position in `trace.nodes`, or `node` in `run.messages`.
            trace: Which one, by position or role, where the episode has several.
        """
        from vfnb.engine.unsaved import fork_episode

        return await fork_episode(self._env_spec(), as_taskset(self.tasks), episode, model, sampling, turn, edit, trace)

    def to_grpo(self, tokenizer: Any, *, n: int | None = None, concurrency: int = 64) -> tuple[Any, GRPOReward]:
        """The prompts as a `datasets.Dataset`, and the total reward as one function, for TRL's GRPOTrainer.

        A completion is scored as a rollout is. One that has no score gets no advantage, so long as this is the
        trainer's only reward. An Env with tools, a harness or a flow is refused.

        >>> prompts, reward = env.to_grpo(tokenizer)
        >>> GRPOTrainer(model, reward, train_dataset=prompts, processing_class=tokenizer).train()

        Args:
            tokenizer: The trainer's. It tells a finished completion from one that was cut off, and counts tokens.
            n: Only the first `n` tasks.
            concurrency: Completions being scored at most.
        """
        from vfnb.training.grpo import to_grpo

        return to_grpo(self._env_spec(), as_taskset(self.tasks), tokenizer, n, concurrency)

    def export(self, folder: str | os.PathLike[str], *, name: str | None = None, overwrite: bool = False) -> Export:
        """Write this Env as an installable package, with the source of what you defined in cells, and its data.

        A fresh process checks that the package loads the same tasks and signals. The result names anything that
        could not be carried.

        Args:
            name: The package's; by default, the folder's.
            overwrite: Replace what an earlier export wrote there.
        """
        from vfnb.export.export import export

        return export(self, folder, name=name, overwrite=overwrite)

    def serve(
        self,
        *models: Model,
        address: str = "tcp://127.0.0.1:5000",
        secret_var: str | None = None,
        workers: int | None = None,
        max_workers: int | None = None,
        multiplex: int = 128,
        concurrency: int | None = None,
    ) -> Server:
        """Make episodes on request, in the background, for `vf.Remote` and for trainers that speak verifiers' protocol.

        >>> server = env.serve(vf.Model("qwen", base_url="http://gpu:8000/v1", api_key_var="GPU_KEY"))
        >>> server.stop()

        Args:
            models: The endpoints that requests may use, each with its own key; a request may name any model there.
                With none, requests may use endpoints on loopback, which get no key.
            secret_var: The variable with the secret that clients must share. Any address but loopback needs one.
            workers: A fixed number of processes. By default there is one, and more as the load grows.
            max_workers: How far the pool may grow; by default, to one for each core.
            multiplex: The episodes for each worker at which the pool grows.
            concurrency: Episodes in flight on each worker at most. The rest wait.
        """
        from vfnb.serving.server import Server

        spec, tasks = self._env_spec(), as_taskset(self.tasks)
        return Server(spec, tasks, models, address, secret_var, workers, max_workers, multiplex, concurrency)

    async def _await(self, prepare: Callable[[EnvSpec, Taskset, threading.Event], Launch], progress: bool) -> Run:
        from vfnb.engine.launch import prepare_off_loop

        launch = await prepare_off_loop(functools.partial(prepare, self._env_spec(), as_taskset(self.tasks)))
        run = self._open(launch, progress, in_background=False)
        await launch.scheduler.run()
        return run

    def _open(self, launch: Launch, progress: bool, *, in_background: bool) -> Run:
        from vfnb.run import Run
        from vfnb.views.live.progress import show_progress

        self.last_run = run = Run(launch.saved, launch.scheduler, as_taskset(self.tasks))
        if progress:
            show_progress(launch, in_background=in_background)
        return run

    def _env_spec(self) -> EnvSpec:
        from vfnb.rollout.context import env_spec_of

        return env_spec_of(self)

    if not TYPE_CHECKING:
        __getattr__ = functools.partialmethod(missing_attribute, instead=_INSTEAD)

        def __setattr__(self, name, value):
            if name in _INSTEAD and type(self) is Env:
                raise AttributeError(f"Setting env.{name} would change nothing. Use {_INSTEAD[name]}.")
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        from vfnb.rollout.flows.base import flow_name

        env_spec = self._env_spec()
        parts: dict[str, Sequence[Any]] = {
            "rewards": env_spec.rewards,
            "metrics": env_spec.metrics,
            "tools": env_spec.toolbox.definitions,
        }
        listed = "".join(f"; {kind} {', '.join(item.name for item in items)}" for kind, items in parts.items() if items)
        listed += "" if self.flow is None else f"; flow {flow_name(env_spec.flow)}"
        return printable(f"<Env {self.name}: {size_in_words(as_taskset(self.tasks))}{listed}>")

    def _repr_html_(self) -> str:
        from vfnb.views.cards.objects import env_page

        return env_page(self._env_spec(), as_taskset(self.tasks))
