"""A bubblewrap sandbox as the supervisor builds and watches it, and the system calls that this takes."""

import contextlib
import ctypes
import errno
import functools
import json
import os
import resource
import socket
import stat
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any

from vfnb.runtimes.supervisor.folder import enter_folder, fork, signal, signal_group

NEW_USER, NEW_IPC = 0x10000000, 0x08000000
SET_DUMPABLE = 4

_NS_GET_USERNS = 0xB701
_REMOUNT, _READ_ONLY, _NO_SUID, _NO_DEV = 32, 1, 2, 4
_SET_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
# These have one number on every architecture.
_PIDFD_SEND_SIGNAL, _IO_URING_SETUP, _CLONE3, _OPENAT2, _MEMFD_SECRET = 424, 425, 435, 437, 447
_NO_MAGIC_LINKS, _AT_CWD, _AF_VSOCK = 2, -100, 40
_NAMES = ("arch", "socket", "clone", "unshare", "add_key", "request_key", "keyctl", "memfd_create", "set_affinity")
NUMBERS = {
    "x86_64": (0xC000003E, 41, 56, 272, 248, 249, 250, 319, 203),
    "aarch64": (0xC00000B7, 198, 220, 97, 217, 218, 219, 279, 122),
}

_libc = ctypes.CDLL(None, use_errno=True)
_calls = {name: getattr(_libc, name) for name in ("setns", "unshare", "prctl", "mount", "capset", "ioctl", "syscall")}

# All else is read-only.
_WRITABLE = ("/", "/dev", "/dev/pts")

USER_ID = 1000
_NOBODY = 65534
_CAP_SYS_ADMIN = 1 << 21
_DYING_SECONDS = 0.05
_PAGE = resource.getpagesize()


def call(name: str, *arguments: int | bytes | None) -> int:
    result: int = _calls[name](*(ctypes.c_long(item) if isinstance(item, int) else item for item in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number) if name == "syscall" else f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def remount(path: str, options: str = "", *, read_only: bool = False) -> None:
    flags = _REMOUNT | _NO_SUID | _NO_DEV | (_READ_ONLY if read_only else 0)
    call("mount", None, path.encode(), None, flags, options.encode())


def drop_capabilities() -> None:
    call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))
    prctl(_SET_NO_NEW_PRIVS, 1)


@functools.cache
def call_filter(*, pinned: bool) -> bytes:
    """A seccomp program against the ways round the limits and the namespaces."""
    number = dict(zip(_NAMES, NUMBERS[os.uname().machine], strict=True))
    load, equal, at_least, any_bit, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, absent, denied = ((answer, 0, 0, k) for k in (0x7FFF0000, 0x50000 | errno.ENOSYS, 0x50000 | errno.EPERM))
    # Calls of another architecture, x32 included, have other numbers.
    steps = [(load, 0, 0, 4), (equal, 1, 0, number["arch"]), absent, (load, 0, 0, 0), (at_least, 0, 1, 1 << 30), absent]
    # Keyrings hold the user's keys, and a memfd is memory that no process is charged for. The filter cannot see
    # the arguments of clone3 and io_uring.
    missing = [number[name] for name in ("add_key", "request_key", "keyctl", "memfd_create")]
    for each in (*missing, _MEMFD_SECRET, _CLONE3, _IO_URING_SETUP):
        steps += [(equal, 0, 1, each), absent]
    if pinned:
        steps += [(equal, 0, 1, number["set_affinity"]), denied]
    # A user namespace could mount memory without a cap, and no network namespace confines vsock.
    by_first_argument = (("clone", any_bit, NEW_USER), ("unshare", any_bit, NEW_USER), ("socket", equal, _AF_VSOCK))
    for name, test, value in by_first_argument:
        steps += [(equal, 0, 4, number[name]), (load, 0, 0, 16), (test, 0, 1, value), denied, allow]
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, allow))


class Snapshot:
    """The state of a sandbox's writable files and of its network, to tell whether a command has changed them."""

    def __init__(self) -> None:
        devices = {os.stat(path).st_dev for path in _WRITABLE}
        self._files = [(path, _state(path)) for path in _walk("/", devices)]
        self._network = _network()

    def still_holds(self) -> bool:
        # Folders come before their contents, so a link in the place of one is never followed.
        return all(_state(path) == state for path, state in self._files) and _network() == self._network


def _walk(path: str, devices: set[int]) -> Iterator[str]:
    facts = os.lstat(path)
    if facts.st_dev in devices:
        yield path
        for name in os.listdir(path) if stat.S_ISDIR(facts.st_mode) else ():
            yield from _walk(os.path.join(path, name), devices)


def _state(path: str) -> tuple[object, ...]:
    """No command can set a ctime. The rest is for a change within one tick of its clock."""
    facts = os.lstat(path)
    attributes = os.listxattr(path, follow_symlinks=False)
    return facts.st_ctime_ns, facts.st_mtime_ns, facts.st_ino, facts.st_mode, facts.st_size, attributes


def _network() -> tuple[bytes, bytes]:
    """The packets so far, and the Unix sockets.

    A socket outlives its process only as a closed connection, or inside a message on a Unix socket. A count of all
    sockets would not do: it includes bwrap's own for a moment after that is closed.
    """
    with open("/proc/1/net/dev", "rb") as packets, open("/proc/1/net/unix", "rb") as sockets:
        return packets.read(), sockets.read()


class BubblewrapSandbox:
    """The namespaces that bwrap makes. The supervisor joins them, and gives each command limits and a filter."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self._filter = call_filter(pinned=bool(spec["cores"]))
        self._hold_open: socket.socket | None = None
        self._bwrap = 0
        self._marks: dict[int, int] = {}
        self._mark = -1
        self._warm = 0
        self._snapshot: Snapshot | None = None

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
        self._populate(as_root)
        with contextlib.suppress(OSError):
            _put("sys/net/ipv4/ip_unprivileged_port_start", "0", proc)
        if as_root:
            _become_nobody()
        _own_user_namespace(proc)
        os.close(proc)
        drop_capabilities()
        prctl(SET_DUMPABLE, 0)
        self._proc = os.open("/proc", os.O_RDONLY)

    def remove(self) -> None:
        if self._hold_open:
            # The first process ends with its input, and Linux then kills the rest of its PID namespace.
            self._hold_open.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()

    def fork(self, *, is_warm: bool) -> int:
        if is_warm and not self._snapshot:
            self._snapshot = Snapshot()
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

    def enter(self, *, is_warm: bool) -> None:
        # A user namespace takes its creator's limit as the one for all that its parent holds: the whole sandbox.
        _limit(resource.RLIMIT_NPROC, self.spec["processes"] + 1)
        _own_user_namespace(self._proc)
        if is_warm:
            # Its IPC objects then go with it, since a snapshot cannot list them all.
            call("unshare", NEW_IPC)
        os.write(self._mark, os.readlink("self/ns/user", dir_fd=self._proc).encode())
        _put("self/oom_score_adj", "1000", self._proc)
        if self.spec["cores"]:
            os.sched_setaffinity(0, self.spec["cores"])
        drop_capabilities()
        address = bytes(ctypes.c_char_p(self._filter))
        call("prctl", _SET_SECCOMP, _FILTER_MODE, struct.pack("H6x", len(self._filter) // 8) + address, 0, 0)
        enter_folder(self.spec["workdir"])
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, 4096)
        _limit(resource.RLIMIT_DATA, self.spec["memory"])

    def open(self, path: str, flags: int) -> int:
        """Open a path without following the links in /proc that lead to another process's files."""
        how = struct.pack("QQQ", flags, 0o666 if flags & os.O_CREAT else 0, _NO_MAGIC_LINKS)
        fd = call("syscall", _OPENAT2, _AT_CWD, os.fsencode(path), how, len(how))
        # Some files in /proc do more for a privileged process, which the one that gets this descriptor may be.
        if os.fstat(fd).st_dev == os.fstat(self._proc).st_dev:
            os.close(fd)
            raise OSError(errno.EINVAL, "Not a regular file")
        return fd

    def signal(self, pid: int, number: int) -> None:
        signal_group(pid, number)
        if number != signal.SIGKILL:
            return
        with contextlib.suppress(BlockingIOError):
            # What descends from a warm command with no exec does not show the supervisor its namespace.
            marks = {os.read(self._marks[pid], 64).decode(), *([None] if pid == self._warm else [])}
            done = {str(command) for command in self._marks}
            for _ in range(100):
                family = {name for name in self._names() if self._user_namespace(name) in marks} - done
                if not family:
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
            time.sleep(0.0003)
        return bool(self._snapshot and self._snapshot.still_holds())

    def watch(self) -> None:
        """Kill the largest processes while all together are over the limit, as Linux does for a cgroup."""
        sizes = {name: self._resident(name) for name in self._names()}
        if sum(sizes.values()) <= self.spec["memory"]:
            return
        sizes = {name: self._share(name, size) for name, size in sizes.items()}
        while sum(sizes.values()) > self.spec["memory"]:
            largest = max(sizes, key=sizes.__getitem__)
            self._kill(largest)
            del sizes[largest]

    def _start_bwrap(self, as_root: bool) -> int:
        self._hold_open, inside = socket.socketpair()
        (complaints, stderr), (facts, info) = os.pipe(), os.pipe()
        program, *arguments = self.spec["bwrap"]
        argv = [program, "--info-fd", "3", *(["--cap-drop", "ALL"] if as_root else ["--unshare-user"]), *arguments]
        streams = (inside.fileno(), inside.fileno(), stderr, info)
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)]
        self._hold_open.send(b".")
        self._bwrap = os.posix_spawn(program, argv, {}, file_actions=actions)
        for fd in (inside.detach(), stderr, info):
            os.close(fd)
        with open(facts, "rb", buffering=0) as told, open(complaints, "rb", buffering=0) as complained:
            with contextlib.suppress(ConnectionError):
                if self._hold_open.recv(1):
                    return int(json.loads(told.read(4096))["child-pid"])
            raise RuntimeError(complained.read(4096).decode(errors="replace").strip() or "bwrap ended at once")

    def _populate(self, as_root: bool) -> None:
        os.umask(0o022)
        for path, text in self.spec["files"].items():
            if not os.path.exists(path):
                _put(path, text, flags=os.O_CREAT)
        remount("/etc", read_only=True)
        remount("/dev", "size=64m,nr_inodes=4096")
        os.chmod("/dev/shm", 0o1777)
        disk = self.spec["disk"]
        remount("/", f"size={disk},nr_inodes={max(disk // 4096, 4096)}")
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
        """Kill a process through its folder in /proc, which works whichever PID namespace that /proc shows."""
        with contextlib.suppress(OSError):
            folder = os.open(name, os.O_RDONLY, dir_fd=self._proc)
            try:
                call("syscall", _PIDFD_SEND_SIGNAL, folder, signal.SIGKILL, None, 0)
            finally:
                os.close(folder)


def _join(pid: int, as_root: bool) -> None:
    spaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "ipc", "uts", "pid", "mnt")]
    for fd in spaces if as_root else [call("ioctl", spaces[-1], _NS_GET_USERNS), *spaces]:
        call("setns", fd, 0)
        os.close(fd)


def _own_user_namespace(proc: int) -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", NEW_USER)
    prctl(SET_DUMPABLE, 1)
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
    with open(os.open(path, os.O_RDONLY, dir_fd=folder), "rb", buffering=0) as file:
        return file.read(8192)


def _put(path: str, text: str, folder: int | None = None, flags: int = 0) -> None:
    with open(os.open(path, os.O_WRONLY | flags, 0o644, dir_fd=folder), "wb", buffering=0) as file:
        file.write(text.encode())
