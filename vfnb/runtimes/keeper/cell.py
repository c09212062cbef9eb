"""A bubblewrap sandbox, as its keeper sees it.

bwrap builds the namespaces round an idle first process. The keeper joins them all, as nsenter does, except that only
its children are in the PID namespace. So it sees the sandbox's files and network and no others, while nothing
inside can see, signal or trace it. Each command gets a user namespace of its own, which keeps other commands out of
its memory and pipes, and marks its descendants for good.
"""

import contextlib
import errno
import json
import os
import resource
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from vfnb.runtimes.keeper import linux
from vfnb.runtimes.keeper.folder import Place, fork, signal
from vfnb.runtimes.keeper.survey import Survey

USER_ID = 1000
_NOBODY = 65534
_CAP_SYS_ADMIN = 1 << 21
_DYING_SECONDS = 0.05
_PAGE = resource.getpagesize()


class BubblewrapSandbox(Place):
    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self._filter = linux.call_filter(pinned=bool(spec["cores"]))
        self._lifeline: socket.socket | None = None
        self._bwrap = 0
        self._marks: dict[int, int] = {}
        self._mark = -1
        self._warm = 0
        self._is_next_warm = False
        self._survey: Survey | None = None

    def build(self) -> None:
        proc = os.open("/proc", os.O_RDONLY)
        # Linux does not count root's processes, so root hands the sandbox to nobody: after the mounts if it can.
        if os.geteuid() == 0 and not _may_mount(proc):
            _become_nobody()
        as_root = os.geteuid() == 0
        first = self._start_bwrap(as_root)
        # The paths that modules came from are about to be the sandbox's, where a command could put its own.
        sys.meta_path.clear()
        _join(first, as_root)
        self._furnish(as_root)
        with contextlib.suppress(OSError):
            _put("sys/net/ipv4/ip_unprivileged_port_start", "0", proc)
        if as_root:
            _become_nobody()
        _own_user_namespace(proc)
        os.close(proc)
        linux.drop_capabilities()
        linux.prctl(linux.SET_DUMPABLE, 0)
        self._proc = os.open("/proc", os.O_RDONLY)

    def remove(self) -> None:
        if self._lifeline:
            # The first process ends with its input, and Linux then kills the rest of its PID namespace.
            self._lifeline.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()

    def fork(self, *, is_warm: bool) -> int:
        self._is_next_warm = is_warm
        if is_warm and not self._survey:
            self._survey = Survey()
        told, self._mark = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            pid = fork()
        except OSError:
            os.close(told)
            os.close(self._mark)
            raise
        if pid:
            os.close(self._mark)
            self._marks[pid] = told
            self._warm = pid if is_warm else self._warm
        return pid

    def enter(self) -> None:
        # A user namespace takes its creator's limit as the one for all that its parent holds: the whole sandbox.
        _limit(resource.RLIMIT_NPROC, self.spec["processes"] + 1)
        _own_user_namespace(self._proc)
        if self._is_next_warm:
            # Its IPC objects then go with it, since a survey cannot list them all.
            linux.call("unshare", linux.NEW_IPC)
        os.write(self._mark, os.readlink("self/ns/user", dir_fd=self._proc).encode())
        _put("self/oom_score_adj", "1000", self._proc)
        if self.spec["cores"]:
            os.sched_setaffinity(0, self.spec["cores"])
        linux.drop_capabilities()
        linux.install(self._filter)
        super().enter()
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, 4096)
        _limit(resource.RLIMIT_DATA, self.spec["memory"])

    def open(self, path: str, flags: int) -> int:
        fd = linux.open_plainly(path, flags)
        # Some files in /proc do more for a privileged process, which the one that gets this descriptor may be.
        if os.fstat(fd).st_dev == os.fstat(self._proc).st_dev:
            os.close(fd)
            raise OSError(errno.EINVAL, "Not a regular file")
        return fd

    def signal(self, pid: int, number: int) -> None:
        super().signal(pid, number)
        if number != signal.SIGKILL:
            return
        with contextlib.suppress(BlockingIOError):
            # What descends from a warm command with no exec does not show the keeper its namespace.
            marks = {os.read(self._marks[pid], 64).decode(), *([None] if pid == self._warm else [])}
            done = {str(command) for command in self._marks}
            for _ in range(100):
                if not (family := {name for name in self._names() if self._user_namespace(name) in marks} - done):
                    break
                for name in family:
                    self._kill(name)
                done |= family

    def ended(self, pid: int) -> None:
        if pid == self._bwrap:
            raise RuntimeError("bwrap was killed")
        if pid in self._marks:
            os.close(self._marks.pop(pid))

    def kill_all(self) -> bool:
        if not any(self._names()):
            return False
        if (pid := fork()) == 0:
            try:
                # From inside, one call reaches them all, so that none can fork its way out.
                if os.getppid() == 0:
                    os.kill(-1, signal.SIGKILL)
            finally:
                os._exit(0)
        if os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
            os.kill(pid, signal.SIGKILL)
        return True

    def is_as_built(self) -> bool:
        deadline = time.monotonic() + _DYING_SECONDS
        while any(self._names()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return bool(self._survey and self._survey.still_holds())

    def watch(self) -> None:
        """Kill the largest processes while all together are over the limit, as Linux does for a cgroup."""
        sizes = {name: self._resident(name) for name in self._names()}
        if sum(sizes.values()) <= self.spec["memory"]:
            return
        sizes = {name: self._share(name, size) for name, size in sizes.items()}
        while sum(sizes.values()) > self.spec["memory"]:
            self._kill(largest := max(sizes, key=sizes.__getitem__))
            del sizes[largest]

    def _start_bwrap(self, as_root: bool) -> int:
        self._lifeline, inside = socket.socketpair()
        (complaints, stderr), (facts, info) = os.pipe(), os.pipe()
        program, *arguments = self.spec["bwrap"]
        argv = [program, "--info-fd", "3", *(["--cap-drop", "ALL"] if as_root else ["--unshare-user"]), *arguments]
        streams = (inside.fileno(), inside.fileno(), stderr, info)
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)]
        self._lifeline.send(b".")
        self._bwrap = os.posix_spawn(program, argv, {}, file_actions=actions)
        for fd in (inside.detach(), stderr, info):
            os.close(fd)
        try:
            with contextlib.suppress(ConnectionError):
                if self._lifeline.recv(1):
                    return int(json.loads(os.read(facts, 4096))["child-pid"])
            raise RuntimeError(os.read(complaints, 4096).decode(errors="replace").strip() or "bwrap ended at once")
        finally:
            os.close(facts)
            os.close(complaints)

    def _furnish(self, as_root: bool) -> None:
        os.umask(0o022)
        for path, text in self.spec["files"].items():
            if not os.path.exists(path):
                _put(path, text, flags=os.O_CREAT)
        linux.remount("/etc", read_only=True)
        linux.remount("/dev", "size=64m,nr_inodes=4096")
        os.chmod("/dev/shm", 0o1777)
        disk = self.spec["disk"]
        linux.remount("/", f"size={disk},nr_inodes={max(disk // 4096, 4096)}")
        root = os.stat("/").st_dev
        for folder in self.spec["folders"]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
            if as_root and os.lstat(folder).st_dev == root:
                os.lchown(folder, _NOBODY, _NOBODY)

    def _names(self) -> Iterator[str]:
        return (name for name in os.listdir(self._proc) if name.isdigit() and name != "1")

    def _user_namespace(self, name: str) -> str | None:
        try:
            return os.readlink(f"{name}/ns/user", dir_fd=self._proc)
        except OSError:
            return None

    def _resident(self, name: str) -> int:
        with contextlib.suppress(OSError, IndexError):
            if pages := int(_get(f"{name}/statm", self._proc).split()[1]):
                return pages * _PAGE
            # Once its first thread has ended, a process's memory shows only under the others.
            last = os.listdir(f"/proc/{name}/task")[-1]
            return int(_get(f"{name}/task/{last}/statm", self._proc).split()[1]) * _PAGE
        return 0

    def _share(self, name: str, resident: int) -> int:
        """Its memory, with pages that forked processes have in common counted once among them."""
        try:
            return int(_get(f"{name}/smaps_rollup", self._proc).split(b"\nPss:")[1].split()[0]) * 1024
        except (OSError, IndexError):
            return resident and self._resident(name)

    def _kill(self, name: str) -> None:
        with contextlib.suppress(OSError):
            folder = os.open(name, os.O_RDONLY, dir_fd=self._proc)
            try:
                linux.signal_process(folder, signal.SIGKILL)
            finally:
                os.close(folder)


def _join(pid: int, as_root: bool) -> None:
    spaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "ipc", "uts", "pid", "mnt")]
    for fd in spaces if as_root else [linux.owner_of(spaces[-1]), *spaces]:
        linux.call("setns", fd, 0)
        os.close(fd)


def _own_user_namespace(proc: int) -> None:
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", linux.NEW_USER)
    linux.prctl(linux.SET_DUMPABLE, 1)
    _put("self/setgroups", "deny", proc)
    _put("self/uid_map", f"{USER_ID} {user} 1", proc)
    _put("self/gid_map", f"{USER_ID} {group} 1", proc)


def _may_mount(proc: int) -> bool:
    return bool(int(_get("self/status", proc).split(b"CapEff:")[1].split()[0], 16) & _CAP_SYS_ADMIN)


def _become_nobody() -> None:
    try:
        os.setgroups([])
        os.setresgid(_NOBODY, _NOBODY, _NOBODY)
        os.setresuid(_NOBODY, _NOBODY, _NOBODY)
    except OSError as error:
        raise RuntimeError(f"root could not become the user nobody ({error.strerror})") from None


def _limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _get(path: str, folder: int) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        return os.read(fd, 8192)
    finally:
        os.close(fd)


def _put(path: str, text: str, folder: int | None = None, flags: int = 0) -> None:
    fd = os.open(path, os.O_WRONLY | flags, 0o644, dir_fd=folder)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
