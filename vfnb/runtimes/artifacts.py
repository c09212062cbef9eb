"""Artifacts: the files that move from the agent's sandbox to the grader's. Nothing is unpacked on this machine."""

import io
import posixpath
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

from vfnb.records.errors import SandboxError, TaskError, owned_by
from vfnb.records.task_data import Artifact
from vfnb.runtimes.base import Runtime
from vfnb.support.concurrency import in_thread
from vfnb.support.text import one_line

ALWAYS_TAKEN = Artifact(source="/logs/artifacts", required=False)

_MISSING = 44
_NO_SUCH_PROGRAM = 127
_PACK = f'cd "$1" 2>/dev/null && [ -e "./$2" ] || exit {_MISSING}; name=$2; shift 2; exec tar -cf - "$@" -- "./$name"'
_UNPACK = 'mkdir -p -- "$1" && cd "$1" && { rm -rf -- "./$2" 2>/dev/null; exec tar -xf -; }'


@dataclass
class Archive:
    """The artifacts that were taken from a sandbox."""

    packed: dict[str, bytes | None] = field(default_factory=dict)
    """By source: a tar file that we wrote ourselves, or None if it was not there."""
    left_out: list[str] = field(default_factory=list)
    """Paths that were neither files, folders nor links that stay inside their artifact."""


async def collect(runtime: Runtime, artifacts: Sequence[Artifact], max_bytes: int) -> Archive:
    archive, room = Archive(), max_bytes
    # A sandbox that does not isolate would find this machine's own folder there.
    for artifact in [ALWAYS_TAKEN] * runtime.isolates + list(artifacts):
        source = posixpath.normpath(posixpath.join(runtime.workdir, artifact.source))
        raw = await _pack(runtime, source, artifact.exclude, room)
        packed, size = (None, 0) if raw is None else await in_thread(partial(_clean, raw, source, room, archive))
        room -= size
        if packed is None and artifact.required:
            raise owned_by("policy", TaskError(f"the artifact {source} is missing, or is a link (see required=False)"))
        # A relative one follows the working folder, which may differ in the grader's sandbox.
        is_relative = not artifact.source.startswith("/") and posixpath.normpath(artifact.source) != "."
        archive.packed[posixpath.relpath(source, runtime.workdir) if is_relative else source] = packed
    return archive


async def restore(runtime: Runtime, archive: Archive) -> None:
    """Put the artifacts in a sandbox. What the agent deleted is deleted here too, whatever `setup` has put there."""
    for source, packed in archive.packed.items():
        if packed is None and source == ALWAYS_TAKEN.source:
            continue
        place = posixpath.split(posixpath.normpath(posixpath.join(runtime.workdir, source)))
        command = ["rm", "-rf", "--", posixpath.join(*place)] if packed is None else ["sh", "-c", _UNPACK, "sh", *place]
        result = await runtime.run(command, stdin=packed)
        if result.exit_code:
            raise SandboxError(f"the artifact {source} could not be restored: {one_line(result.stderr, 300)}")


async def _pack(runtime: Runtime, source: str, exclude: Sequence[str], room: int) -> bytes | None:
    folder, name = posixpath.split(source)
    if not name:
        raise TaskError("an artifact cannot be the whole of /")
    patterns = [f"--exclude={pattern}" for pattern in exclude]
    # tar's complaints go nowhere, since a pipe that nobody reads would stop it.
    process = await runtime.exec(["sh", "-c", f"exec 2>/dev/null; {_PACK}", "sh", folder, name, *patterns])
    raw = bytearray()
    try:
        await process.close_stdin()
        async for chunk in process.stdout:
            raw += chunk
            # Each file costs a header and padding, so many small ones meet the limit too.
            if len(raw) > 2 * room + 2**20:
                raise _too_large(source)
        code = await process.wait()
    finally:
        await process.kill()
    if code not in (0, _MISSING):
        error = TaskError(f"the artifact {source} could not be read: tar ended with status {code}")
        raise error if code == _NO_SUCH_PROGRAM else owned_by("policy", error)
    return None if code else bytes(raw)


def _too_large(source: str) -> TaskError:
    text = f"the artifacts are too large at {source}; raise artifact_max_bytes, or exclude some files"
    return owned_by("policy", TaskError(text))


def _clean(raw: bytes, source: str, room: int, archive: Archive) -> tuple[bytes | None, int]:
    """The tar file with only its safe members, since the agent may have had a hand in it, and their size."""
    folder, root = posixpath.split(source)
    output, size = io.BytesIO(), 0
    kept: set[str] = set()
    try:
        with tarfile.open(fileobj=io.BytesIO(raw), mode="r:") as old, tarfile.open(fileobj=output, mode="w") as new:
            links = {posixpath.normpath(member.name) for member in old if member.issym()}
            for member in old.getmembers():
                path = posixpath.normpath(member.name)
                if path in kept or not _is_safe(member, path, root, links, kept):
                    archive.left_out.append(posixpath.join(folder, path))
                    continue
                size += member.size
                if size > room:
                    raise _too_large(source)
                new.addfile(_plain(member, path), old.extractfile(member) if member.isfile() else None)
                kept.add(path)
    except tarfile.TarError as error:
        raise TaskError(f"the artifact {source} could not be read: {error}") from None
    return output.getvalue() if root in kept else None, size


def _is_safe(member: tarfile.TarInfo, path: str, root: str, links: set[str], kept: set[str]) -> bool:
    if not _stays_inside(path, root, links):
        return False
    if member.issym():
        return _stays_inside(posixpath.join(posixpath.dirname(path), member.linkname), root, links) and path != root
    if member.islnk():
        target = posixpath.normpath(member.linkname)
        return target in kept and target not in links
    return (member.isfile() or member.isdir()) and path not in links


def _stays_inside(path: str, root: str, links: set[str]) -> bool:
    """Step by step, since `..` after a link does not lead where the text suggests."""
    walked: list[str] = []
    # An absolute path's first step is "/", which is never the root's name.
    for step in PurePosixPath(path).parts:
        if "/".join(walked) in links:
            return False
        walked = walked[:-1] if step == ".." else [*walked, step]
        if walked[:1] != [root]:
            return False
    return bool(walked)


def _plain(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo:
    """A copy of the member with no owner, set-id bit or extended attribute."""
    info = tarfile.TarInfo(path)
    info.type = tarfile.REGTYPE if member.isfile() else member.type
    info.size = member.size if member.isfile() else 0
    info.linkname = posixpath.normpath(member.linkname) if member.islnk() else member.linkname
    info.mode, info.mtime = member.mode & 0o755 | (0o700 if member.isdir() else 0o600), member.mtime
    return info
