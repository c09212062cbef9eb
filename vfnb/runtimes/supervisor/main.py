"""The supervisor's program: the fork server, and the channel and loop by which each supervisor answers its runtime.

A warm command is a Python program that runs in a fork of the supervisor, with no exec, and so starts at once.
"""

import contextlib
import errno
import gc
import json
import os
import select
import socket
import stat
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from vfnb.runtimes.supervisor.folder import FolderSandbox, signal

if sys.platform == "linux":
    from vfnb.runtimes.supervisor import namespaces

FORKABLE = ("python3", "-I", "-S", "-B", "-X", "utf8", "-X", "forkable", "-c")
"""Starts a command that may be run warm. Its source has to end the process itself, since nothing is flushed."""

_FINDERS = list(sys.meta_path)
_TICK_SECONDS = 0.1
_MAX_FDS = 3

Message = dict[str, Any]


class Channel:
    """One end of the connection between a runtime and its supervisor: JSON messages, with file descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # Whatever socket.setdefaulttimeout has said.
        self.socket = sock
        self._bytes = b""
        self._fds: list[int] = []

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        line = json.dumps(message | {"fds": len(fds)}).encode() + b"\n"
        sent = socket.send_fds(self.socket, [line], fds) if fds else 0
        if sent < len(line):
            self.socket.sendall(line[sent:])

    def receive(self) -> list[Message]:
        """The messages that one read completes, each with its `fds`. Raises ConnectionError at the end."""
        data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, _MAX_FDS)
        if not data:
            raise ConnectionError
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds += fds
        *lines, self._bytes = (self._bytes + data).split(b"\n")
        messages: list[Message] = [json.loads(line) for line in lines]
        for message in messages:
            count = message["fds"]
            message["fds"], self._fds = self._fds[:count], self._fds[count:]
            if len(message["fds"]) < count:
                # The kernel drops descriptors for which this process has no room.
                message["error"] = [24, "Too many open files; raise `ulimit -n` or lower the concurrency"]
        return messages


def main(fd: int, owner: int) -> None:
    """The fork server: forks a supervisor for each socket that arrives on `fd`, until the process `owner` ends."""
    # Under a low number, which select needs.
    control = socket.socket(fileno=os.dup(fd))
    os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if sys.platform == "linux" and os.uname().machine in namespaces.NUMBERS:
        namespaces.call_filter(pinned=False)  # Cached here, so that no supervisor has to make it.
    _prepare_to_fork()
    gc.freeze()
    parent = os.getpid()
    # A process forked from the owner holds its sockets too, so their closing alone would not tell of its death.
    while os.getppid() == owner:
        if not select.select([control], [], [], 0.5)[0]:
            continue
        data, fds, _, _ = socket.recv_fds(control, 1, 1)
        if not data:
            return
        for client in fds:
            with contextlib.suppress(OSError):
                if os.fork() == 0:
                    control.close()
                    _supervise(Channel(socket.socket(fileno=client)), parent)
            os.close(client)


def _supervise(channel: Channel, parent: int) -> NoReturn:
    sandbox: FolderSandbox | namespaces.BubblewrapSandbox | None = None
    try:
        channel.socket.set_inheritable(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while not (messages := channel.receive()):
            pass
        spec = messages[0]
        sandbox = namespaces.BubblewrapSandbox(spec) if "bwrap" in spec else FolderSandbox(spec["workdir"])
        sandbox.build()
        channel.send({})
        _Supervisor(channel, sandbox).serve(parent)
    except Exception as error:
        channel.send({"fatal": str(error) or type(error).__name__})
    finally:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if sandbox:
                sandbox.remove()
            channel.socket.close()
        finally:
            os._exit(0)


class _Supervisor:
    """Answers one runtime's requests, each with the method of its name. It never blocks on what a command controls."""

    def __init__(self, channel: Channel, sandbox: "FolderSandbox | namespaces.BubblewrapSandbox") -> None:
        self._channel, self._sandbox = channel, sandbox
        self._commands: dict[int, int] = {}
        self._has_seen_secrets = False
        self._expiry = float("inf")
        self._reply_fds: list[int] = []

    def serve(self, parent: int) -> None:
        """Until the fork server ends or a spare expires. Raises ConnectionError once the runtime hangs up."""
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        due = time.monotonic() + _TICK_SECONDS
        while os.getppid() == parent and time.monotonic() < self._expiry:
            ready = select.select([self._channel.socket.fileno(), woken], [], [], _TICK_SECONDS)[0]
            if woken in ready:
                os.read(woken, 4096)
                self._reap()
            if self._channel.socket.fileno() in ready:
                for message in self._channel.receive():
                    self._answer(message)
            if time.monotonic() > due:
                self._sandbox.watch()
                due = time.monotonic() + _TICK_SECONDS

    def _answer(self, message: Message) -> None:
        if message["do"] == "signal":
            for pid in [pid for pid, command in self._commands.items() if command == message["id"]]:
                self._sandbox.signal(pid, message["number"])
            return
        # Any other request leaves a path, a command line or a variable in this memory, which a warm command inherits.
        self._has_seen_secrets |= message["do"] not in ("spare", "claim") and not message.get("warm")
        reply: Message = {}
        try:
            getattr(self, f"_{message['do']}")(message)
        except OSError as error:
            reply["error"] = [error.errno, error.strerror or str(error)]
        except (ValueError, RecursionError):
            reply["error"] = [errno.EINVAL, "Not a usable path"]
        self._channel.send(reply, [] if reply else self._reply_fds)
        while self._reply_fds:
            os.close(self._reply_fds.pop())

    def _spawn(self, message: Message) -> None:
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._reply_fds += [feed, out, err]
        try:
            pid = self._sandbox.fork(is_warm=message["warm"])
            if pid == 0:
                self._become(message, (stdin, stdout, stderr))
        finally:
            for fd in (stdin, stdout, stderr):
                os.close(fd)
        self._commands[pid] = message["id"]

    def _become(self, message: Message, streams: tuple[int, int, int]) -> NoReturn:
        try:
            os.setsid()
            for target, fd in enumerate(streams):
                os.dup2(fd, target)
            self._sandbox.enter(is_warm=message["warm"])
            if message["warm"]:
                _run_warm(message["argv"], message["env"])
                os._exit(0)
            # Through the system's own shell: a file that a command wrote could name /proc/self/exe as its
            # interpreter, which at this point is still the Python outside the sandbox.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *message["argv"]], message["env"])
        except BaseException as error:
            os.write(2, f"Could not start the command: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def _open(self, message: Message) -> None:
        path, flags = message["path"], os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
        if message["write"]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            flags |= os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        fd = self._sandbox.open(path, flags)
        self._reply_fds.append(fd)
        if not stat.S_ISREG(mode := os.fstat(fd).st_mode):
            raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "Not a regular file")

    def _socket(self, message: Message) -> None:
        self._reply_fds.append(socket.socket().detach())

    def _clear(self, message: Message) -> None:
        deadline = time.monotonic() + 30
        while self._sandbox.kill_all():
            if time.monotonic() > deadline:
                raise OSError(errno.ETIMEDOUT, "Some processes would not end")
            time.sleep(0.002)
            self._reap()
        self._reap()

    def _spare(self, message: Message) -> None:
        if (
            isinstance(self._sandbox, FolderSandbox)
            or self._has_seen_secrets
            or self._commands
            or not self._sandbox.is_as_built()
        ):
            raise OSError(errno.EBUSY, "The sandbox has been changed")
        self._expiry = time.monotonic() + message["seconds"]

    def _claim(self, message: Message) -> None:
        self._expiry = float("inf")

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._sandbox.ended(ended[0])
                if (command := self._commands.pop(ended[0], None)) is not None:
                    self._channel.send({"exited": command, "code": os.waitstatus_to_exitcode(ended[1])})


def _prepare_to_fork() -> None:
    """Leave nothing of vfnb or of this machine's variables for a warm command to inherit."""
    compile("", "", "exec")  # The first call builds the classes of the syntax tree.
    sys.path.pop()
    os.environ.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "vfnb"]:
        del sys.modules[name]


def _run_warm(argv: list[str], env: dict[str, str]) -> None:
    """Do what exec and Python's start would have done, and then run the source."""
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    os.environ.update(env, PWD=os.getcwd())
    sys.meta_path[:] = _FINDERS
    source, *arguments = argv[len(FORKABLE) :]
    sys.argv = ["-c", *arguments]
    main = sys.modules["__main__"] = type(sys)("__main__")
    exec(source, vars(main))
