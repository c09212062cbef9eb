"""`vf.sweep`, and the Sweep that it gives."""

import asyncio
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vfnb.engine.budget import Budget
from vfnb.engine.launch import RunRequest, checked_tags, prepare_off_loop
from vfnb.engine.resume import Resume
from vfnb.engine.runner import Executor
from vfnb.engine.scheduler import RunEnded, RunStarted
from vfnb.env import Env
from vfnb.models.model import EndpointLimits, Model, spec_of, with_pace
from vfnb.records.config import RetryConfig, as_config
from vfnb.run import Run
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun
from vfnb.store.writer import run_path
from vfnb.support.concurrency import in_thread, interruptible, show_briefly
from vfnb.support.notebook import Shown
from vfnb.sweeps.dispatcher import Dispatcher
from vfnb.sweeps.display import Report, SweepProgress
from vfnb.sweeps.grid import make_cells
from vfnb.sweeps.launch import HOW_TO_RESUME, SweepLaunch, prepare
from vfnb.sweeps.results import as_table, read_results
from vfnb.tasks.taskset import whole_number
from vfnb.views import html
from vfnb.views.live.progress import clicks_arrive, guarded, plain_renderer

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Sampling = Mapping[str, Any] | None


class Sweep(Shown):
    """The result of `vf.sweep`.

    Attributes:
        runs: A Run for each cell, in the order of the table's rows.
        path: Its folder, which holds those runs.
    """

    _report: Report

    def __init__(self, path: Path, runs: list[Run]) -> None:
        self.path, self.runs = path, runs

    @property
    def table(self) -> "pd.DataFrame":
        """A row per cell: its mean, its paired difference from its environment's first cell, tokens and cost."""
        return as_table(self._report.results)

    def plot(
        self, *, x: Literal["cost", "tokens"] | None = None, env: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Each cell's mean reward against the cost of an episode, in a panel for each environment.

        Args:
            x: By default cost, or tokens if a price is unknown.
            env: Only the environment of this name.
        """
        from vfnb.sweeps.plot import draw

        return draw(self._report.results, x, env, ax)

    def __repr__(self) -> str:
        return self._report.text()

    def _repr_html_(self) -> str:
        return html.page(self._report.card())


async def sweep(
    envs: Env | Iterable[Env] | Mapping[str, Env],
    models: Model | Iterable[Model] | Mapping[str, Model],
    *,
    system_prompt: str | Iterable[str | None] | Mapping[str, str | None] | None = None,
    sampling: Sampling | Iterable[Sampling] = None,
    name: str | None = None,
    n: int | None = None,
    rollouts: int = 1,
    concurrency: int = 64,
    output_dir: str | os.PathLike[str] = "runs",
    resume: Resume = True,
    progress: bool = True,
    retries: int | RetryConfig | Mapping[str, Any] | None = None,
    budget: Budget | Mapping[str, float] | None = None,
    executor: Executor | None = None,
    reuse: Sweep | Run | str | os.PathLike[str] | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Sweep:
    """Run every environment with every model, system prompt and sampling. Await it, or use `vf.wait`.

    Each cell is an ordinary run, found again by its own settings, so running the sweep again pays only for what is
    new. A cell whose endpoint is dead fails, and the rest go on. Arguments that are not listed are as for `Env.run`.

    >>> result = await vf.sweep(env, [small, large], system_prompt=[None, "Think first."], name="prompts")
    >>> result.table

    Args:
        envs: One Env, a list, or a dict that names them. So too for `models` and `system_prompt`.
        system_prompt: None stands for each Env's own.
        sampling: One dict or a list of them, each laid over the model's own.
        name: The sweep's folder under `output_dir`; `"sweep"` by default.
        concurrency: Episodes in flight at most at each endpoint, in all cells together.
        budget: One cap for the whole sweep, its earlier starts included. The cells get equally far under it.
        reuse: An earlier sweep or its path, from which each cell takes its own replies; or one run, for all cells.
    """
    path = run_path(output_dir, "sweep" if name is None else name)
    concurrency, tags = whole_number(concurrency, "concurrency", least=1), checked_tags(tags)
    cap = None if budget is None else as_config(Budget, budget, "budget")
    cells, limits = make_cells(envs, models, system_prompt, sampling, n), EndpointLimits(concurrency)
    endpoints = {cell.model: limits.at(cell.url) for cell in cells}
    for model, endpoint in endpoints.items():
        endpoint.keep_to(spec_of(model).pace)
    planned = []
    for cell in cells:
        endpoint = endpoints[cell.model]
        # An executor's workers know only the Model's own pace.
        model = with_pace(cell.model, endpoint.pace)
        request = RunRequest(model, n, rollouts, concurrency, cell.sampling, cell.folder, path, resume, retries, None)
        labels = {"sweep": path.name} | {key: label or None for key, label in cell.labels._asdict().items()}
        planned.append((cell, dataclasses.replace(request, executor=executor, tags=labels | tags), endpoint))
    with interruptible():
        launch = await prepare_off_loop(functools.partial(prepare, path, planned, _reused(reuse)))
        runs = [Run(run.launch.saved, run.scheduler, cell.tasks) for run, cell in zip(launch.runs, cells, strict=True)]
        result = Sweep(path, runs)
        with limits.applied():
            result._report = await _run(result, launch, Dispatcher(launch, concurrency, cap), progress)
    return result


def _reused(reuse: Sweep | Run | str | os.PathLike[str] | None) -> Path | SavedRun | None:
    """A sweep as its folder."""
    if isinstance(reuse, Sweep):
        return reuse.path
    if isinstance(reuse, str | os.PathLike) and (Path(reuse).expanduser() / layout.SWEEP).exists():
        return Path(reuse).expanduser().resolve()
    return None if reuse is None else SavedRun.of(reuse)


async def _run(result: Sweep, launch: SweepLaunch, dispatcher: Dispatcher, progress: bool) -> Report:
    def make_display() -> Callable[..., None]:
        stop = dispatcher.stop if clicks_arrive() else None
        renderer = plain_renderer(result.path.name, stop, "Nothing that was paid for is lost.", result)
        return SweepProgress(result.path, launch, renderer).follow

    show: Callable[..., None] = guarded("sweep", make_display) if progress else lambda event, **_: None
    dispatcher.subscribers.append(show)
    for run in launch.runs:
        run.scheduler.subscribers.append(functools.partial(show, run=run))
    show(RunStarted(sum(run.source.owed for run in launch.runs), ()))
    try:
        await dispatcher.run()
        results = await in_thread(functools.partial(read_results, launch.runs))
    except asyncio.CancelledError as interrupt:
        show(RunEnded("stopped"))
        show_briefly(interrupt, f"Interrupted. All that was paid for is saved; to go on, {HOW_TO_RESUME}.")
        raise
    except Exception:
        show(RunEnded("failed"))
        raise
    report = Report(result.path, results, dispatcher.notes, launch.spent())
    show(RunEnded(report.state), report=report)
    return report
