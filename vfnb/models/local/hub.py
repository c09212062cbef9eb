"""A local model's files, in a folder or on the Hugging Face hub, and the means to stop slow work on them.

That work runs in threads, inside native code, which aborts the process if Python exits under it: see `delay_exit`.
"""

import asyncio
import atexit
import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from vfnb.records.errors import ConfigError, EndpointError, describe
from vfnb.support.concurrency import in_thread
from vfnb.support.importing import require
from vfnb.support.text import one_line, redact

T = TypeVar("T")

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"

SERVE_INSTEAD = "Serve it with vLLM or llama.cpp and use vf.Model(name, base_url=...)."

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LISTING_SECONDS = 10


def package(module: str) -> ModuleType:
    return require(module, extra="local", purpose="vf.Model.local")


class Abandoned(Exception):
    """The exception that unwinds work whose result nobody is waiting for."""


class _Gate:
    """A count of the threads in native code, which the interpreter waits for when it exits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.inside = 0
        self.closed = False

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.wait_for(lambda: not self.inside)


_gate = _Gate()
atexit.register(_gate.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gate.reset)


def check_running() -> None:
    """Raise if the interpreter has begun to exit."""
    if _gate.closed:
        raise EndpointError("The local model has stopped, because Python is exiting.", 503)


@contextlib.contextmanager
def delay_exit() -> Iterator[None]:
    """Keep the interpreter alive until the block ends."""
    with _gate.changed:
        check_running()
        _gate.inside += 1
    try:
        yield
    finally:
        with _gate.changed:
            _gate.inside -= 1
            _gate.changed.notify_all()


class Cancellation(threading.Event):
    """A flag that a caller sets when it has stopped waiting. Slow work calls `check` between its steps."""

    def check(self) -> None:
        check_running()
        if self.is_set():
            raise Abandoned


async def in_stoppable_thread(work: Callable[[Cancellation], T]) -> T:
    cancellation = Cancellation()
    try:
        return await in_thread(lambda: work(cancellation))
    except asyncio.CancelledError:
        cancellation.set()
        raise


def cannot_run(name: str, cause: str, fix: str = SERVE_INSTEAD) -> ConfigError:
    return ConfigError(f"vfnb cannot run {name!r}: {cause}. {fix}")


class Checkpoint:
    """The files in a folder, laid out as `save_pretrained` writes them."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        # What stays the same from one version of the weights to the next.
        self.source = str(folder)

    def version(self) -> str:
        """What changes whenever the weights do."""
        stats = [self.file(name).stat() for name in self.weight_names()]
        # A copy can keep a file's modification time, but not its change time.
        return repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def file(self, filename: str) -> Path:
        if not self.has(filename):
            raise self.lacks(filename, "Name a model that transformers' save_pretrained wrote, with its tokenizer.")
        return self.folder / filename

    def lacks(self, what: str, fix: str) -> ConfigError:
        return cannot_run(self.name, f"it has no {what}", fix)

    def read_text(self, filename: str) -> str:
        path = self.file(filename)
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise self.damaged(filename, str(error)) from error

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(filename):
            return {}
        try:
            value = json.loads(self.read_text(filename))
        except json.JSONDecodeError as error:
            raise self.damaged(filename, str(error)) from error
        if not isinstance(value, dict):
            raise self.damaged(filename, "it is not a JSON object")
        return value

    def damaged(self, filename: str, detail: str) -> ConfigError:
        fix = f"Save or download {self.folder / filename} again."
        return cannot_run(self.name, f"its {filename} cannot be read ({detail})", fix)

    def weight_names(self) -> list[str]:
        if self.has(_SINGLE_FILE):
            return [_SINGLE_FILE]
        if not self.has(_SHARD_INDEX):
            raise self.lacks(f"{_SINGLE_FILE} or shards of one", SERVE_INSTEAD)
        shards = self.read_json(_SHARD_INDEX).get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
            raise self.damaged(_SHARD_INDEX, "its weight_map must name files beside it")
        return sorted(set(shards.values()))


class HubUnreachable(ConfigError):
    """The error for a model that is not in the cache, when the hub does not answer."""


def find_checkpoint(name: str, cancellation: Cancellation) -> Checkpoint:
    """The folder with this name if there is one, else the hub's model, else the cached copy of that."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return Checkpoint(name, folder.resolve())
    if folder.is_file():
        raise cannot_run(name, "it is a file", "Name the folder that holds config.json and model.safetensors.")
    if not _HUB_ID.fullmatch(name):
        raise cannot_run(name, "there is no such folder", "Check the path, or give a hub id such as 'owner/model'.")
    cached = _cached_snapshot(name)
    try:
        revision, filenames = _listing(name)
    except Exception as error:
        if cached is None:
            raise _explain(name, error) from error
        return _Snapshot(name, cached, cancellation, hub_error=error)
    if "config.json" not in filenames:
        raise cannot_run(name, "it has no config.json")
    if cached is None or cached.name != revision:
        # Asking for the branch, not the commit, is what lets the hub's cache find this snapshot offline.
        cached = _download(name, "config.json", None, cancellation).parent
    return _Snapshot(name, cached, cancellation, filenames)


class _Snapshot(Checkpoint):
    """One revision of a hub model. Its listed files are downloaded on demand; with the hub down, the cache is all."""

    def __init__(
        self,
        name: str,
        folder: Path,
        cancellation: Cancellation,
        listed: frozenset[str] = frozenset(),
        hub_error: Exception | None = None,
    ) -> None:
        super().__init__(name, folder)
        self.source = name
        self._cancellation, self._listed, self._hub_error = cancellation, listed, hub_error

    def version(self) -> str:
        return self.folder.name

    def has(self, filename: str) -> bool:
        return super().has(filename) if self._hub_error else filename in self._listed

    def file(self, filename: str) -> Path:
        path = super().file(filename)
        return path if path.is_file() else _download(self.name, filename, self.folder.name, self._cancellation)

    def lacks(self, what: str, fix: str) -> ConfigError:
        if self._hub_error is None:
            return super().lacks(what, fix)
        error = _explain(self.name, self._hub_error)
        return type(error)(f"{error} The cached copy has no {what}.")


@functools.cache
def _listing(name: str) -> tuple[str, frozenset[str]]:
    """The latest revision and its files. Asked once, so that a model does not change between runs of one process."""
    info = package("huggingface_hub").model_info(name, timeout=_LISTING_SECONDS)
    return info.sha, frozenset(sibling.rfilename for sibling in info.siblings or ())


def _cached_snapshot(name: str) -> Path | None:
    try:
        config = package("huggingface_hub").try_to_load_from_cache(name, "config.json")
    except ValueError as error:
        raise cannot_run(name, "it is neither a folder nor a valid hub id", "Check its spelling.") from error
    return Path(config).parent if isinstance(config, str) else None


def _download(name: str, filename: str, revision: str | None, cancellation: Cancellation) -> Path:
    cancellation.check()
    download = package("huggingface_hub").hf_hub_download
    try:
        return Path(download(name, filename, revision=revision, tqdm_class=_progress_bar(filename, cancellation)))
    except (Abandoned, EndpointError):
        raise
    except Exception as error:
        raise _explain(name, error) from error


def _progress_bar(filename: str, cancellation: Cancellation) -> type:
    """A bar for weights only. Its updates are the one place where a download can be stopped."""
    base = package("huggingface_hub.utils").tqdm
    downloader = threading.current_thread()

    class Bar(base):  # type: ignore[misc,valid-type]
        """The hub's progress bar, which also looks for a cancellation."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The hub's default hides the bar unless stderr is a terminal, which in a notebook it is not.
            super().__init__(*args, **{**kwargs, "disable": not filename.endswith(".safetensors")})

        def update(self, n: float | None = 1) -> None:
            if cancellation.is_set():
                self.close()
                # Xet transfers report from threads of their own, where raising would stop nothing.
                if threading.current_thread() is downloader:
                    raise Abandoned
            super().update(n)

    return Bar


def _explain(name: str, error: Exception) -> ConfigError:
    errors = package("huggingface_hub.errors")
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = one_line(redact(describe(error)), 160)
    if isinstance(error, errors.GatedRepoError):
        return cannot_run(name, "it is gated", "Accept its terms on its hub page, then log in with `hf auth login`.")
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        cause = "there is no such folder, and the Hugging Face hub has no such model that you may read"
        return cannot_run(name, cause, "Check its spelling; for a private model, log in with `hf auth login`.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return cannot_run(name, f"it could not be saved ({detail})", "Set HF_HOME to a writable folder with room.")
    return HubUnreachable(
        f"vfnb cannot run {name!r}: it is not downloaded, and the Hugging Face hub cannot be reached "
        f"({detail}). Check the connection and HF_HUB_OFFLINE, or name a folder that holds the model."
    )
