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
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from vfnb.records.errors import ConfigError, EndpointError, describe
from vfnb.support.concurrency import in_thread
from vfnb.support.importing import require
from vfnb.support.keys import redact
from vfnb.support.text import one_line

T = TypeVar("T")

SERVE_INSTEAD = "Serve it with vLLM or llama.cpp and use vf.Model(name, base_url=...)."
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = {"generation_config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"}
# The hub's own rule. Its client raises a bare ValueError for any other name.
_HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\b[\w.-]+\b/)?\b[\w.-]{1,96}\b")

package = functools.partial(require, extra="local", purpose="vf.Model.local")

_exiting = threading.Event()
_in_native_code: set[object] = set()
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_native_code.clear)


@atexit.register
def _wait_for_native_code() -> None:
    _exiting.set()
    while _in_native_code:
        time.sleep(0.01)


def check_running() -> None:
    """Raise if Python has begun to exit, or if nobody waits for this `in_stoppable_thread` any more."""
    if _exiting.is_set():
        raise EndpointError("The local model has stopped, because Python is exiting.", 503)
    abandoned = _abandoned.get()
    if abandoned and abandoned.is_set():
        raise asyncio.CancelledError


@contextlib.contextmanager
def delay_exit() -> Iterator[None]:
    mark = object()
    _in_native_code.add(mark)
    try:
        check_running()
        yield
    finally:
        _in_native_code.discard(mark)


async def in_stoppable_thread(work: Callable[[], T]) -> T:
    """If this is cancelled, the work ends at its next `check_running`."""
    abandoned = threading.Event()
    token = _abandoned.set(abandoned)
    try:
        return await in_thread(work)
    finally:
        abandoned.set()
        _abandoned.reset(token)


def cannot_run(name: str, cause: str, fix: str = SERVE_INSTEAD) -> ConfigError:
    return ConfigError(f"vfnb cannot run {name!r}: {cause}. {fix}")


class Checkpoint(NamedTuple):
    """A folder that is laid out as `save_pretrained` writes it. One from the hub may still lack its weights."""

    name: str
    folder: Path
    is_from_hub: bool = False

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def read(self, filename: str, parse: Callable[[str], T]) -> T:
        try:
            return parse((self.folder / filename).read_text(encoding="utf-8"))
        except Exception as error:  # Before 1.0, tokenizers raises a bare Exception.
            raise self.damaged(filename, str(error)) from error

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(filename):
            return {}
        return self.read(filename, lambda text: dict(json.loads(text)))

    def damaged(self, filename: str, detail: str) -> ConfigError:
        fix = f"Save or download the model and its tokenizer to {self.folder} again."
        return cannot_run(self.name, f"its {filename} cannot be read ({detail})", fix)

    def weight_files(self) -> list[Path]:
        """The safetensors files. This is the call that downloads them."""
        filenames = [_SINGLE_FILE]
        if self.has(_SHARD_INDEX) and not self.has(_SINGLE_FILE):
            shards = self.read_json(_SHARD_INDEX).get("weight_map")
            if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
                raise self.damaged(_SHARD_INDEX, "its weight_map must name files beside it")
            filenames = sorted(set(shards.values()))
        for filename in filenames:
            if self.is_from_hub:
                _download(self.name, filename, self.folder.name)
            elif not self.has(filename):
                raise cannot_run(self.name, f"it has no {filename}")
        return [self.folder / filename for filename in filenames]


def find_checkpoint(name: str) -> Checkpoint:
    """The folder with this name if there is one, else the hub's model, else the cached copy of that."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Checkpoint(name, folder.resolve())
    if folder.exists() or not _HUB_ID.fullmatch(name):
        fix = "Name the folder that holds config.json, or give a hub id such as 'owner/model'."
        raise cannot_run(name, "there is no such folder", fix)
    config = package("huggingface_hub").try_to_load_from_cache(name, "config.json")
    snapshot = Path(config).parent if isinstance(config, str) else None
    try:
        revision, listed = _listing(name)
    except Exception as error:
        if snapshot is None:
            raise _explain(name, "config.json", error) from error
    else:
        if snapshot is None or snapshot.name != revision:
            # Asking for the branch, not the commit, is what lets the hub's cache find this snapshot offline.
            snapshot = _download(name, "config.json", None).parent
        index = [] if _SINGLE_FILE in listed else [_SHARD_INDEX]
        for filename in listed.intersection([*_SMALL_FILES, *TEMPLATE_FILES.values(), *index]):
            _download(name, filename, snapshot.name)
    return Checkpoint(name, snapshot, is_from_hub=True)


@functools.cache
def _listing(name: str) -> tuple[str, frozenset[str]]:
    """The latest revision and its files. Asked once, so that a model does not change between runs of one process."""
    info = package("huggingface_hub").model_info(name, timeout=10)
    return info.sha, frozenset(sibling.rfilename for sibling in info.siblings or ())


def _download(name: str, filename: str, revision: str | None) -> Path:
    """A file of a commit that is already in the cache is found there, with no request."""
    check_running()

    class Bar(package("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        """A progress bar for weights only."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The hub's default hides the bar unless stderr is a terminal, which in a notebook it is not.
            super().__init__(*args, **{**kwargs, "disable": not filename.endswith(".safetensors")})

    try:
        return Path(package("huggingface_hub").hf_hub_download(name, filename, revision=revision, tqdm_class=Bar))
    except Exception as error:
        raise _explain(name, filename, error) from error


def _explain(name: str, filename: str, error: Exception) -> ConfigError:
    if isinstance(error, package("huggingface_hub.errors").GatedRepoError):
        return cannot_run(name, "it is gated", "Accept its terms on its hub page, then log in with `hf auth login`.")
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        cause = f"it is no folder, and the Hugging Face hub has no such model with a {filename} that you may read"
        return cannot_run(name, cause, "Check its spelling; for a private model, log in with `hf auth login`.")
    return cannot_run(
        name,
        f"its {filename} could not be downloaded from the Hugging Face hub ({one_line(redact(describe(error)), 160)})",
        "Check the connection, HF_HUB_OFFLINE and the room in HF_HOME, or name a folder that holds the model.",
    )
