"""The plain kind of supervised sandbox, a scratch folder on this machine, and what it shares with bubblewrap's."""

import contextlib
import ctypes
import os
import shutil
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import signal as signal
else:
    # The same without the enums. A fork copies each page that it touches, and they are spread over many.
    import _signal as signal

_PR_SET_CHILD_SUBREAPER = 36


def fork() -> int:
    """A child in which none of the supervisor's signal handlers can run."""
    handled = (signal.SIGTERM, signal.SIGINT)
    signal.pthread_sigmask(signal.SIG_BLOCK, handled)
    try:
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for number in (*handled, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)


def enter_folder(workdir: str) -> None:
    os.makedirs(workdir, exist_ok=True)
    os.chdir(workdir)


def signal_group(pid: int, number: int) -> None:
    try:
        os.killpg(pid, number)
    except OSError:  # It has no group of its own yet.
        _signal_each([pid], number)


class FolderSandbox:
    """A scratch folder, and the processes that were started in it. A BubblewrapSandbox has these methods too."""

    def __init__(self, workdir: str) -> None:
        self.workdir = workdir
        self._groups: list[int] = []
        if sys.platform == "linux":
            # A daemon whose parent has gone then becomes our child, so it can still be found.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        os.mkdir(self.workdir, 0o700)

    def build(self) -> None:
        """Finish making it. `remove` is called even if this fails."""

    def fork(self, *, is_warm: bool) -> int:
        pid = fork()
        if sys.platform != "linux":
            self._groups.append(pid)
        return pid

    def enter(self, *, is_warm: bool) -> None:
        """Called in a command's process, before it becomes the command."""
        enter_folder(self.workdir)

    def open(self, path: str, flags: int) -> int:
        return os.open(path, flags, 0o666)

    def ended(self, pid: int) -> None:
        """Called for each child that has been waited for."""

    def watch(self) -> None:
        """Called several times a second."""
        for group in self._groups.copy():
            try:
                os.killpg(group, 0)
            except OSError:  # Another process could be given its number.
                self._groups.remove(group)

    def signal(self, pid: int, number: int) -> None:
        family = _descendants(pid) if number == signal.SIGKILL else []
        signal_group(pid, number)
        _signal_each(family, signal.SIGKILL)

    def kill_all(self) -> bool:
        """Kill what runs here, and say whether there was anything."""
        while self._groups:
            signal_group(self._groups.pop(), signal.SIGKILL)
        if sys.platform != "linux":
            return False
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        _signal_each(_descendants(os.getpid()), signal.SIGKILL)
        return True

    def remove(self) -> None:
        deadline = time.monotonic() + 10
        while self.kill_all() and time.monotonic() < deadline:
            time.sleep(0.002)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        _unlock(self.workdir)
        for parent, folders, _ in os.walk(self.workdir):
            for folder in folders:
                _unlock(os.path.join(parent, folder))
        shutil.rmtree(self.workdir, ignore_errors=True)


def _unlock(folder: str) -> None:
    with contextlib.suppress(OSError):
        if not os.path.islink(folder):
            os.chmod(folder, 0o700)


def _signal_each(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found
