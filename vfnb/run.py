"""The Run that users hold."""

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from vfnb.analysis import comparison
from vfnb.analysis import labels as labelling
from vfnb.analysis.groups import Groups, advantages, pass_rate
from vfnb.analysis.outcomes import Measure
from vfnb.analysis.summary import Summary, Tally, summaries_by, summarise, summary_frame
from vfnb.engine.replay import with_omitted_nulls
from vfnb.engine.scheduler import Scheduler
from vfnb.records.episode import Episode, Slot
from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.records.task_data import RowData
from vfnb.store.foreign_rows import UNKNOWN_TASK_IDX
from vfnb.store.journal import Spending
from vfnb.store.layout import RunState
from vfnb.store.saved_run import SavedRun
from vfnb.store.source import SourceText, read_sections
from vfnb.support.text import count, missing_attribute, printable
from vfnb.tasks.taskset import Taskset
from vfnb.views import html
from vfnb.views.cards.run import saved_run_card

if TYPE_CHECKING:
    import pandas as pd

    from vfnb.analysis.agreement import Agreement
    from vfnb.analysis.diagnosis import Diagnosis
    from vfnb.analysis.query import FrameCache
    from vfnb.engine.budget import Budget
    from vfnb.models.model import Model
    from vfnb.training.samples import Samples
    from vfnb.views.explorer.explorer import Explorer
    from vfnb.views.explorer.runs import RunSource
    from vfnb.views.plots import Plots

_INSTEAD = {
    **dict.fromkeys(["reward", "mean", "score"], "run.summary().mean, or run.episodes.reward"),
    **dict.fromkeys(["to_frame", "to_pandas", "df", "head", "results"], "run.episodes, which is a DataFrame"),
    **dict.fromkeys(["to_csv", "to_parquet", "to_json", "save"], 'run.export("episodes.csv")'),
    **dict.fromkeys(["replay", "rescore"], "await env.replay(run), or await vf.Env(run).replay(run, rewards=[...])"),
    "resume": "await env.run(model, name=run.name, resume=True)",
    "compare": "vf.compare(a, b)",
}


class Run:
    """The episodes of one run, read from its folder as they are needed. Get one from `Env.run` or `vf.open_run`.

    `len(run)`, `run[i]` and `for episode in run` give Episodes in order of task, then rollout. After
    `replay(repeats=k)` they give each repeat, as the frames do; statistics average an episode's repeats first.
    """

    def __init__(self, _saved: SavedRun, _scheduler: Scheduler | None = None, _taskset: Taskset | None = None) -> None:
        if not isinstance(_saved, SavedRun):
            raise TypeError("A Run comes from `await env.run(model)`, or from vf.open_run(path).")
        self._saved, self._scheduler, self._taskset = _saved, _scheduler, _taskset

    @property
    def path(self) -> Path:
        """Its folder, which `vf.open_run` takes."""
        return self._saved.path

    @property
    def name(self) -> str:
        """Its folder's name, which `env.run(name=..., resume=True)` takes."""
        return self.path.name

    @property
    def state(self) -> RunState:
        """`running`, `finished`, `stopped` or `failed`. A run whose process was killed still reads `running`."""
        return "running" if self._scheduler and not self._scheduler.ended.is_set() else self._saved.manifest().state

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was last started with."""
        return self._saved.settings()

    @property
    def tags(self) -> dict[str, Any]:
        """The notes that it was given with `tags=`."""
        return dict(self._saved.manifest().tags)

    @property
    def cost(self) -> float:
        """All that it has paid for, judges, other roles and stopped or failed episodes too. NaN if a price is unknown.

        Replies that it reused, and a replay's transcripts, were paid for by their own run.
        """
        return Spending.of(self._saved).total().whole_cost

    @property
    def source(self) -> str:
        """The text of its rewards, tools, flow and judge prompts, with packages and the git commit, and no key."""
        return SourceText.of(read_sections(self.path))

    @property
    def episodes(self) -> "pd.DataFrame":
        """A row per episode: status, reward (NaN unless scored), each reward and metric, reply, tokens, task fields."""
        return self._table("episodes")

    @property
    def traces(self) -> "pd.DataFrame":
        """A row per trace, so per agent that took part: its role, status, reward, named scores, reply and tokens."""
        return self._table("traces")

    @property
    def rewards(self) -> "pd.DataFrame":
        """A row per trace and reward: score, weight, their product, `value`, and the `reason` for the score."""
        return self._table("rewards")

    @property
    def metrics(self) -> "pd.DataFrame":
        """A row per trace and metric: its `value`, and the `reason` if it gave one, as a scan's answers do."""
        return self._table("metrics")

    @property
    def labels(self) -> "pd.DataFrame":
        """A row per labelled episode, with a column for each name of labels. `run.filter` takes its rows."""
        return labelling.labels_frame(self._saved)

    @property
    def tasks(self) -> "pd.DataFrame":
        """A row per task: the mean and spread of its scored rollouts, and its fields."""
        return self._table("tasks")

    @property
    def messages(self) -> "pd.DataFrame":
        """A row per message. `node` is its number in its trace, as `env.fork(edit=...)` takes it."""
        return self._table("messages")

    @property
    def calls(self) -> "pd.DataFrame":
        """A row per model call, failed attempts included: tokens, cost, seconds, error."""
        return self._table("calls")

    @property
    def errors(self) -> "pd.DataFrame":
        """A row per error of a stage or a signal, and per exception that a tool let out, with its `owner`."""
        return self._table("errors")

    @property
    def plot(self) -> "Plots":
        """`run.plot()` draws the reward distribution, and `run.plot.<kind>()` the others; see `run.plot?`."""
        from vfnb.views.plots import Plots

        return Plots(self._saved)

    @overload
    def summary(
        self,
        *,
        by: None = None,
        reward: str | None = ...,
        metric: str | None = ...,
        agent: str | None = ...,
        missing: float | None = ...,
        cluster: str | None = ...,
        labels: str | None = ...,
    ) -> Summary: ...
    @overload
    def summary(
        self,
        *,
        by: str,
        reward: str | None = ...,
        metric: str | None = ...,
        agent: str | None = ...,
        missing: float | None = ...,
        cluster: str | None = ...,
        labels: str | None = ...,
    ) -> "pd.DataFrame": ...
    def summary(
        self,
        *,
        by: str | None = None,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        missing: float | None = None,
        cluster: str | None = None,
        labels: str | None = None,
    ) -> "Summary | pd.DataFrame":
        """The mean over tasks of each task's scored rollouts, with its error and what it left out.

        Args:
            by: A task field, or `"agent"` for the roles. The result is then a DataFrame with a row for each value.
            reward: One named reward, unweighted, in place of the total.
            metric: One metric, in place of the reward.
            agent: One role.
            missing: Count what unscored and failed episodes lack as this, instead of leaving them out. Their rewards
                that did score keep their values.
            cluster: A task field whose tasks are not independent, such as questions on one passage.
            labels: The name of labels that were given to a whole `run.sample`. The mean is then an estimate of what
                they would say of every episode, helped by the reward, and `bias` is how far the reward lies above it.
        """
        measure = Measure(reward, agent, metric)
        if labels is not None:
            from vfnb.analysis.corrected import corrected_summaries

            if missing is not None:
                raise ConfigError("With labels=, an episode that has no reward counts like any other. Drop missing=.")
            summaries = corrected_summaries(self._saved, measure, labels, by, cluster)
            return summaries.get(None, Tally(of=labels).summary({})) if by is None else summary_frame(summaries, by)
        if by is None:
            return summarise(self._saved, measure, missing, cluster)
        return summary_frame(summaries_by(self._saved, by, measure, missing, cluster), by)

    def pass_at(
        self,
        k: int,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        threshold: float = 1.0,
    ) -> float:
        """pass@k: the unbiased chance that at least one of k rollouts of a task reaches `threshold`.

        A task with fewer than k scored rollouts is left out, with a warning. If all are, the result is NaN.
        """
        return pass_rate(self._saved, k, Measure(reward, agent, metric), threshold, every=False)

    def pass_all(
        self,
        k: int,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        threshold: float = 1.0,
    ) -> float:
        """pass^k: the unbiased chance that all of k rollouts of a task reach `threshold`. See `pass_at`."""
        return pass_rate(self._saved, k, Measure(reward, agent, metric), threshold, every=True)

    def advantages(
        self, *, reward: str | None = None, metric: str | None = None, agent: str | None = None, normalize: bool = False
    ) -> "pd.DataFrame":
        """Each episode's reward minus the mean of its task's rollouts.

        One whose reward raised or returned None counts with its group's lowest. One lost to an outage has NaN.
        `normalize` divides by the group's sample standard deviation; a flat group's advantages are 0.
        """
        return advantages(self._saved, Measure(reward, agent, metric), normalize=normalize)

    def groups(
        self, *, reward: str | None = None, metric: str | None = None, agent: str | None = None, threshold: float = 1.0
    ) -> Groups:
        """The shares of tasks that are always right, always wrong or mixed. `.taskset("mixed")` gives those tasks."""
        return Groups(self._saved, Measure(reward, agent, metric), threshold, self._taskset)

    def diagnose(
        self, *, reward: str | None = None, metric: str | None = None, agent: str | None = None
    ) -> "Diagnosis":
        """Look for what would mislead: rewards that never vary or mostly track length, many failed, unscored or
        truncated episodes, flat groups and identical rollouts. With several roles, each is checked by itself.

        >>> diagnosis = run.diagnose()
        >>> run.filter(diagnosis.findings[0].episodes).explore()
        """
        from vfnb.analysis.diagnosis import Diagnosis

        return Diagnosis(self._frames, Measure(reward, agent, metric))

    def agreement(
        self,
        labels: Any,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        threshold: float = 1.0,
    ) -> "Agreement":
        """How well a reward agrees with labels: Cohen's kappa, accuracy, a confusion table and the disagreements.

        >>> run.agreement("is_correct", reward="judge")

        Args:
            labels: The name of saved labels, or a column of `run.episodes`; or a Series or mapping by `episode_id`, by
                `(task_idx, rollout)`, or with the index of `run.episodes`. A label is a bool, a number, text such as
                "yes", or blank.
            threshold: The least reward that counts as right. Labels other than 0 and 1 are grades on the reward's
                scale, compared grade by grade; give a threshold other than 1 to cut them at it too.
        """
        from vfnb.analysis.agreement import Agreement

        return Agreement(self._frames, labels, Measure(reward, agent, metric), threshold)

    def steadiness(self, *, agent: str | None = None) -> "pd.DataFrame":
        """After `replay(repeats=k)`: a row per reward, on how alike its scores of one transcript are.

        `agree` is the share of `episodes` whose scored repeats are all equal, and `unsteady` counts the others, which
        `run.unsteady()` gives. `within_std` is the noise of one score, `between_std` the real spread of transcripts,
        and `reliability` the share of one score's variance that is real. `widest` is the largest gap between repeats.
        """
        from vfnb.analysis.attempts import steadiness

        return steadiness(self._saved, agent)

    def unsteady(self, *, reward: str | None = None, metric: str | None = None, agent: str | None = None) -> "Run":
        """After `replay(repeats=k)`: a view of the episodes whose repeats disagree on `reward`, or else on any."""
        from vfnb.analysis.attempts import unsteady_slots

        return self._view(unsteady_slots(self._saved, Measure(reward, agent, metric)))

    def filter(self, condition: Any) -> "Run":
        """A view of some episodes, with all the same methods. It holds those that match now, and copies nothing.

        >>> run.filter("reward < 1 and level > 3")
        >>> run.filter(run.episodes.reply.str.contains("sorry"))

        Args:
            condition: A pandas query on `run.episodes`, a mask of it, some of its rows, or a function that gives one.
        """
        caller = sys._getframe(1)
        return self._view(self._frames.select(condition, {**caller.f_globals, **caller.f_locals}))

    def sample(self, n: int, *, seed: int = 0) -> "Run":
        """A view of `n` episodes drawn at random, or all if there are fewer. A larger sample holds it."""
        return self._view(labelling.sample(self._saved, n, seed))

    def label(self, labels: Any, *, name: str = "label") -> None:
        """Save labels beside the run, as a key in its explorer does. Its replays and scans have them too.

        >>> run.label({run[0].id: True, run[1].id: False}, name="correct")

        Args:
            labels: A dict or a Series by `episode_id`. A label is a bool, a number or text; None takes one off.
        """
        labelling.label(self._saved, labels, name)

    async def scan(
        self,
        questions: Mapping[str, str | Callable[..., Any]],
        *,
        model: "Model | None" = None,
        budget: "Budget | Mapping[str, float] | None" = None,
        progress: bool = True,
    ) -> "Run":
        """Ask each question of every transcript, into a new Run that has the answers as metrics, with their reasons.

        Running it again goes on where it stopped, and pays only for new transcripts and new questions.

        >>> scanned = await run.scan({"gave_up": "Does the model give up?"}, model=judge)
        >>> scanned.summary(metric="gave_up")

        Args:
            questions: By the name of its metric: a yes-or-no question for `model`, or a function as for `vf.metric`.
            budget: A cap on what the scan spends; see `vf.Budget`.
        """
        from vfnb.engine.launch import prepare_off_loop
        from vfnb.engine.scan import ScanRequest
        from vfnb.views.scanning import show_scan

        launch = await prepare_off_loop(ScanRequest(self._saved, questions, model, budget).prepare)
        if progress:
            show_scan(launch)
        await launch.scheduler.run()
        own = {entry.slot for entry in self._saved.entries()}
        # Its folder also holds what was scanned for other views of this run.
        is_part = self._saved.is_filtered or any(entry.slot not in own for entry in launch.saved.entries())
        return Run(launch.saved, launch.scheduler, self._taskset)._view(own if is_part else None)

    def explore(self) -> "Explorer":
        """A viewer to filter, search and read the episodes. It follows a live run, and works on in a saved notebook."""
        from vfnb.views.explorer.explorer import Explorer

        return Explorer(self._as_source())

    def export(self, path: str | os.PathLike[str], *, table: str = "episodes") -> Path:
        """Write one of the frames as .parquet, .csv, .xlsx or .jsonl, or the whole run as an .html report.

        In a CSV, text that a spreadsheet would run as a formula gets an apostrophe in front.
        """
        from vfnb.views.export import export

        return export(self._frames, self._as_source, path, table)

    def to_sft(
        self,
        *,
        best: int | None = 1,
        threshold: float | None = 1.0,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
    ) -> "Samples":
        """Each task's best traces, for TRL's SFTTrainer: a `prompt` and `completion` for every reply in them.

        The result says what it left out, and has `.to_dataset()` and `.to_jsonl(path)`.

        Args:
            best: How many traces to take for each task and role; None means all.
            threshold: The least reward worth imitating; None takes the best, however poor.
        """
        from vfnb.training.samples import sft

        return sft(self._saved, Measure(reward, agent, metric), best, threshold)

    def to_preferences(
        self, *, margin: float = 0.0, reward: str | None = None, metric: str | None = None, agent: str | None = None
    ) -> "Samples":
        """Each task's best trace against its worst, for TRL's DPOTrainer: `prompt`, `chosen` and `rejected`.

        Their rewards must differ, and by at least `margin`. See `to_sft` for the result.
        """
        from vfnb.training.samples import preferences

        return preferences(self._saved, Measure(reward, agent, metric), margin)

    def to_rl_samples(
        self, *, normalize: bool = False, reward: str | None = None, metric: str | None = None, agent: str | None = None
    ) -> "Samples":
        """A row for each branch of each trace: its messages, its tokens if they were recorded, and its `advantage`.

        That is its reward minus the mean of its role's on the task, over their standard deviation if `normalize`.
        See `to_sft` for the result.
        """
        from vfnb.training.samples import rl_samples

        return rl_samples(self._saved, Measure(reward, agent, metric), normalize)

    def stop(self) -> None:
        """End the run. Finished episodes are kept, and a resume makes the rest."""
        if self._scheduler:
            self._scheduler.stop()

    def __await__(self) -> Generator[Any, None, Self]:
        if self._scheduler:
            yield from self._scheduler.wait().__await__()
        return self

    def __len__(self) -> int:
        return len(self._saved.entries())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Episode]:
        with self._saved.snapshot() as (entries, load):
            yield from map(load, entries)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        with self._saved.snapshot() as (entries, load):
            if isinstance(index, slice):
                return [load(entry) for entry in entries[index]]
            if isinstance(index, str):
                raise TypeError(f"A Run is indexed by position. For a column, use run.episodes[{index!r}].")
            if not -len(entries) <= operator.index(index) < len(entries):
                raise IndexError(f"There is no episode {index}: the run has {count(len(entries), 'episode')}.")
            return load(entries[index])

    if not TYPE_CHECKING:
        __getattr__ = functools.partialmethod(missing_attribute, instead=_INSTEAD)

    def __repr__(self) -> str:
        summary = self.summary()
        details = [summary.headline, f"{summary.scored:,} scored", summary.left_out]
        return printable(f"<Run {self.name}, {self.state}: {', '.join(filter(None, details))}>")

    def _repr_html_(self) -> str:
        return html.page(saved_run_card(self._saved, self.state))

    @functools.cached_property
    def _frames(self) -> "FrameCache":
        from vfnb.analysis.query import FrameCache

        return FrameCache(self._saved)

    def _saved_tasks(self) -> Taskset:
        found = self._saved.collect(lambda row, entry: (entry, row["task"]["data"]))
        tasks = {str(entry.slot[:2]): data for entry, data in found if entry.task_idx != UNKNOWN_TASK_IDX}
        tasks = with_omitted_nulls(tasks) if self._saved.foreign else tasks
        return Taskset.from_rows([RowData.model_validate(data) for data in tasks.values()])

    def _as_source(self) -> "RunSource":
        from vfnb.views.explorer.runs import RunSource

        return RunSource(self._frames, lambda: self.state, self._scheduler, self._view)

    def _view(self, slots: Iterable[Slot] | None) -> "Run":
        return self if slots is None else Run(self._saved.restricted_to(slots), self._scheduler, self._taskset)

    def _table(self, name: str) -> "pd.DataFrame":
        return self._frames.table(name).copy()


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a run of vfnb's or verifiers', even one still being written. Nothing that it names is imported or run."""
    return Run(SavedRun.open(path))


def list_runs(dir: str | os.PathLike[str] = "runs") -> "pd.DataFrame":
    """A row per run in a folder, newest first, with its model, state, mean, counts, tags, prompt and cost."""
    from vfnb.analysis import listing

    return listing.list_runs(dir)


def compare(
    a: Run | str | os.PathLike[str],
    b: Run | str | os.PathLike[str],
    *more: Run | str | os.PathLike[str],
    reward: str | None = None,
    metric: str | None = None,
    agent: str | None = None,
    missing: float | None = None,
    cluster: str | None = None,
    on: str = "task_key",
) -> Any:
    """`b` minus `a`, paired by task: a Comparison. With more runs, a DataFrame that compares each with the first.

    `reward`, `metric`, `agent`, `missing` and `cluster` are as for `Run.summary`.

    Args:
        on: What tasks are paired by. If their prompts differ between the runs, give a field such as `"id"`, or
            `"task_idx"`.
    """
    measure = Measure(reward, agent, metric)
    runs = [SavedRun.of(run) for run in (a, b, *more)]
    sides = [comparison.Side(run, measure, on, missing, cluster) for run in runs]
    if a is not b and len({(saved.path, saved.is_filtered) for saved in runs[:2]}) == 1 and not runs[0].is_filtered:
        text = (
            f"Both sides are the folder {runs[0].path}, which a resume changes in place. Use env.replay to keep both."
        )
        warnings.warn(text, VfnbWarning, stacklevel=2)
    for side in sides[1:]:
        if sides[0].tasks and side.tasks and sides[0].tasks.keys().isdisjoint(side.tasks):
            fix = 'If they are the same tasks in other words, pair them with on="task_idx" or on="id".'
            warnings.warn(f"{sides[0].name} and {side.name} share no task. {fix}", VfnbWarning, stacklevel=2)
    if more:
        return comparison.table(sides)
    return comparison.Comparison(sides[0], sides[1], (b if isinstance(b, Run) else Run(runs[1]))._view)


def suspect_tasks(
    *runs: Run | str | os.PathLike[str],
    reward: str | None = None,
    metric: str | None = None,
    agent: str | None = None,
    threshold: float = 1.0,
) -> "pd.DataFrame":
    """The tasks whose reference is probably wrong, since rollouts agree on another answer; the most suspect first.

    Give runs of several models if you have them: one model can repeat its own mistake. `suspicion`, from 0 to 1,
    is a rank, not a probability. `reward`, `metric`, `agent` and `threshold` are as for `Run.groups`.
    """
    from vfnb.analysis import suspects

    if not runs:
        raise ConfigError("suspect_tasks takes one run or more, as in vf.suspect_tasks(run, other).")
    saved = list({(one.path, one.only): one for one in map(SavedRun.of, runs)}.values())
    return suspects.suspect_tasks(saved, Measure(reward, agent, metric), threshold)[0]
