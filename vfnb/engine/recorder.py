"""The subscriber that saves a run."""

import asyncio
import contextlib
import time

from vfnb.engine.events import EpisodeEnded, Event, Notice, RunEnded, Tick
from vfnb.records.episode import to_row
from vfnb.records.errors import VfnbError, VfnbWarning, describe, notify
from vfnb.store.writer import RunWriter
from vfnb.support.secrets import redact
from vfnb.support.threads import in_thread

_SYNC_SECONDS = 1.0


class Recorder:
    """`supersedes` says that rows will replace earlier ones, so the file needs compacting at the end."""

    def __init__(self, writer: RunWriter, *, supersedes: bool) -> None:
        self._writer = writer
        self._supersedes = supersedes
        self._appended = False
        self._unsynced = False
        self._synced_at = time.monotonic()
        self._syncing: asyncio.Future[None] | None = None

    def __call__(self, event: Event) -> None:
        if type(event) is EpisodeEnded:
            self._appended = self._unsynced = True
            self._writer.append(event.row or to_row(event.episode))
        elif type(event) is Tick:
            self._sync_now_and_then()
        elif type(event) is Notice and event.text not in self._writer.manifest.notes:
            self._writer.manifest.notes.append(event.text)
        elif type(event) is RunEnded:
            self._finish(event)

    def _sync_now_and_then(self) -> None:
        if self._syncing and self._syncing.done():
            finished, self._syncing = self._syncing, None
            finished.result()
        if self._unsynced and self._syncing is None and time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self._unsynced, self._synced_at = False, time.monotonic()
            self._syncing = in_thread(self._writer.sync)

    def _finish(self, event: RunEnded) -> None:
        if self._syncing and not self._syncing.cancel():
            self._syncing.exception()  # Marks it as seen; `finish` syncs again.
        manifest, error = self._writer.manifest, event.error
        manifest.state = event.state
        if error:
            manifest.error = redact(str(error) if isinstance(error, VfnbError) else describe(error))
        self._writer.finish(compact=self._supersedes and self._appended)


def warn_of_notices(event: Event) -> None:
    if type(event) is Notice and event.is_warning:
        _warn(event.text)


def warn_of_failure(event: Event) -> None:
    """For a background run with no display, whose error would otherwise be seen only by awaiting it."""
    if type(event) is RunEnded and event.error:
        _warn(f"A background run failed: {describe(event.error)}")


def _warn(text: str) -> None:
    # The user's filter may make warnings errors, but episodes in flight are paid for. The text is saved with the run.
    with contextlib.suppress(VfnbWarning):
        notify(text)
