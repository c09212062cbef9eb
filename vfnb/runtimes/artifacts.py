"""Artifacts: the files that move from the agent's sandbox to the grader's. Nothing is unpacked on this machine."""

import io
import posixpath
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field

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
        packed, size = (None, 0) if raw is None else await in_thread(_Cleaner(source, room, archive, raw).clean)
        if packed is None and artifact.required:
            raise _policy_fault(f"the artifact {source} is missing, or is a link (see required=False)")
        # A relative one follows the working folder, which may differ in the grader's sandbox.
        archive.packed[posixpath.relpath(source, runtime.workdir) if _is_relative(artifact) else source] = packed
        room -= size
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


def _is_relative(artifact: Artifact) -> bool:
    return not artifact.source.startswith("/") and posixpath.normpath(artifact.source) != "."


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
        if await process.poll() is None:
            await process.kill()
    if code not in (0, _MISSING):
        text = f"the artifact {source} could not be read: tar ended with status {code}"
        raise TaskError(text) if code == _NO_SUCH_PROGRAM else _policy_fault(text)
    return None if code else bytes(raw)


def _too_large(source: str) -> TaskError:
    return _policy_fault(f"the artifacts are too large at {source}; raise artifact_max_bytes, or exclude some files")


def _policy_fault(text: str) -> TaskError:
    return owned_by("policy", TaskError(text))


class _Cleaner:
    """Rewrites a tar file with only its safe members, since the agent may have had a hand in it."""

    def __init__(self, source: str, room: int, archive: Archive, raw: bytes) -> None:
        self._source, self._room, self._archive, self._raw = source, room, archive, raw
        self._root = posixpath.basename(source)
        self._links: set[str] = set()

    def clean(self) -> tuple[bytes | None, int]:
        output, size = io.BytesIO(), 0
        kept: set[str] = set()
        try:
            with (
                tarfile.open(fileobj=io.BytesIO(self._raw), mode="r:") as old,
                tarfile.open(fileobj=output, mode="w") as new,
            ):
                self._links = {posixpath.normpath(member.name) for member in old if member.issym()}
                for member in old.getmembers():
                    path = posixpath.normpath(member.name)
                    if path in kept or not self._is_safe(member, path, kept):
                        self._archive.left_out.append(posixpath.join(posixpath.dirname(self._source), path))
                        continue
                    size += member.size
                    if size > self._room:
                        raise _too_large(self._source)
                    new.addfile(_plain(member, path), old.extractfile(member) if member.isfile() else None)
                    kept.add(path)
        except tarfile.TarError as error:
            raise TaskError(f"the artifact {self._source} could not be read: {error}") from None
        return output.getvalue() if self._root in kept else None, size

    def _is_safe(self, member: tarfile.TarInfo, path: str, kept: set[str]) -> bool:
        if not self._stays_inside(path):
            return False
        if member.issym():
            return self._stays_inside(posixpath.join(posixpath.dirname(path), member.linkname)) and path != self._root
        if member.islnk():
            target = posixpath.normpath(member.linkname)
            return target in kept and target not in self._links
        return (member.isfile() or member.isdir()) and path not in self._links

    def _stays_inside(self, path: str) -> bool:
        """Step by step, since `..` after a link does not lead where the text suggests."""
        if path.startswith("/"):
            return False
        walked: list[str] = []
        for step in (step for step in path.split("/") if step not in ("", ".")):
            if "/".join(walked) in self._links:
                return False
            walked = walked[:-1] if step == ".." else [*walked, step]
            if walked[:1] != [self._root]:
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
