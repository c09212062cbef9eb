"""`Env.debug`: one episode, shown as it goes, in which the user's first exception rises."""

import asyncio
import contextlib
from collections.abc import Mapping
from traceback import walk_tb
from typing import Any

from vfnb.engine.unsaved import UnsavedRun, task_at
from vfnb.models.model import Model, checked_model
from vfnb.records.episode import Episode
from vfnb.records.errors import (
    ConfigError,
    ContextLengthError,
    EndpointError,
    ProviderError,
    TaskError,
    on_user_error,
)
from vfnb.rollout.context import EnvSpec
from vfnb.support.concurrency import HEARTBEAT_SECONDS, in_thread, kernel_version, show_briefly
from vfnb.support.notebook import first_users_frame
from vfnb.support.text import printable
from vfnb.tasks.taskset import Taskset
from vfnb.tools.toolset_service import ToolsetService
from vfnb.views import html
from vfnb.views.cards import transcript
from vfnb.views.live.progress import guarded
from vfnb.views.panel import CellOutput
from vfnb.views.text import PlainTranscript
from vfnb.views.words import errors_of

_CLEAN_UP_SECONDS = 5.0
_ENDPOINT_ERRORS = {kind.__name__: kind for kind in (ProviderError, EndpointError, ContextLengthError)}


async def debug(
    env_spec: EnvSpec, taskset: Taskset, model: Model, i: int, sampling: Mapping[str, Any] | None
) -> Episode:
    __tracebackhide__ = True
    if isinstance(model, int):
        raise ConfigError("debug takes the model first, and then the task's position: env.debug(model, 0).")
    session = _Session()
    show = guarded("episode", _CellTranscript if kernel_version() else PlainTranscript)
    work = asyncio.create_task(session.run(env_spec, taskset, checked_model(model), i, sampling))
    try:
        while not work.done():
            await asyncio.wait([work], timeout=HEARTBEAT_SECONDS)
            if session.episode:
                show(session.episode, "running")
    except asyncio.CancelledError as interrupt:
        show_briefly(interrupt, "Interrupted.")
        work.cancel()
        await asyncio.wait([work], timeout=_CLEAN_UP_SECONDS)
        raise
    finally:
        if session.episode:
            show(session.episode, None if session.ran_to_its_end else "stopped")
    fault = None if work.cancelled() else work.exception()
    if error := session.error or fault:
        raise error.with_traceback(first_users_frame(error.__traceback__) or error.__traceback__)
    assert session.episode is not None
    for failure in errors_of(session.episode):
        if failure.type in _ENDPOINT_ERRORS and not failure.retried:
            raise _ENDPOINT_ERRORS[failure.type](printable(failure.message), failure.status_code)
    return session.episode


class _Session:
    """The running of the episode, which is cancelled at the first exception of the user's code."""

    def __init__(self) -> None:
        self.episode: Episode | None = None
        self.error: BaseException | None = None
        self.ran_to_its_end = False
        self._playing: asyncio.Future[None] | None = None

    async def run(
        self, env_spec: EnvSpec, taskset: Taskset, model: Model, i: int, sampling: Mapping[str, Any] | None
    ) -> None:
        task = await in_thread(lambda: task_at(taskset, i))
        on_user_error.set(self._halt)
        try:
            async with UnsavedRun.open(env_spec, taskset, model, sampling, task) as unsaved:
                self.episode, work = unsaved.begin(task)
                # A task of its own, so that ending it at an error does not hurry the clean-up.
                self._playing = asyncio.ensure_future(work)
                await self._playing
                self.ran_to_its_end = True
                _raise_faults_of_workers(self.episode, unsaved.task_setup(task).scorer.signals)
        except ConfigError as error:
            # A shared toolset's `setup` runs before the episode, where a failure is reported as one of the settings.
            if error.__cause__ and self.episode is None and _arose_in_a_toolset(error.__cause__):
                self._halt(error.__cause__)
            raise

    def _halt(self, error: BaseException) -> None:
        """Keep the first error and end the episode. It may be called from any thread."""
        if self.error is None:
            self.error = error
            if self._playing:
                with contextlib.suppress(RuntimeError):  # The loop closed while an abandoned thread ran on.
                    self._playing.get_loop().call_soon_threadsafe(self._playing.cancel)


def _raise_faults_of_workers(episode: Episode, signals: Mapping[str, Any]) -> None:
    for error in errors_of(episode):
        if error.traceback and error.signal and error.signal in signals and signals[error.signal].signal.process:
            fix = "It ran in another process, where %debug cannot go. Leave process=True out while you debug it."
            raise TaskError(printable(f"{error.message}\n\n{error.traceback}\n{fix}"))


def _arose_in_a_toolset(error: BaseException) -> bool:
    return any(
        frame.f_globals.get("__name__") == ToolsetService.__module__ for frame, _ in walk_tb(error.__traceback__)
    )


class _CellTranscript:
    """An episode drawn as it goes, in a notebook cell. A `state` other than `running` ends it."""

    def __init__(self) -> None:
        self._output = CellOutput("", "")
        self._drawn: object = None

    def __call__(self, episode: Episode, state: str | None) -> None:
        stamp = transcript.stamp(episode), state
        if stamp != self._drawn:
            self._drawn = stamp
            self._output.show(html.page(transcript.episode_card(episode, state)), state or repr(episode))
        if state != "running":
            self._output.give_way(episode)
