"""Runs a script with vfnb, and vfnb alone, seeing a standard library without its POSIX parts."""

import builtins
import runpy
import sys

MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
NAMES = {
    "os": "fork getegid geteuid getgid getuid killpg pread sched_getaffinity setsid uname O_DIRECTORY O_NONBLOCK",
    "signal": "alarm pthread_sigmask setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE",
    "socket": "recv_fds send_fds AF_UNIX",
    "sys": "",
}
CHANGED = {("sys", "platform"): "win32", ("os", "name"): "nt"}
real_import = builtins.__import__


class Reduced:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name in NAMES[self._module.__name__].split():
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return CHANGED.get((self._module.__name__, name)) or getattr(self._module, name)


def import_(name, globals=None, *rest, **options):
    is_ours = (globals or {}).get("__name__", "").split(".")[0] == "vfnb"
    if is_ours and name in MODULES:
        raise ModuleNotFoundError(f"Windows has no module {name}")
    module = real_import(name, globals, *rest, **options)
    return Reduced(module) if is_ours and name in NAMES else module


def run(script):
    builtins.__import__ = import_
    runpy.run_path(script, run_name="__main__")
    assert sys.modules["vfnb.models.transport"].sys.platform == "win32"
