"""A Python program that is forked from the supervisor gets what a started one gets, and no more."""

import ast
import asyncio
import os
import select

import pytest

from tests.runtimes.parts import box, config_for, mark, sh, sleepers
from tests.support import needs, run_python, soon
from vfnb.runtimes import supervised
from vfnb.runtimes.backends import bubblewrap
from vfnb.runtimes.supervisor.main import FORKABLE

IS_WARM = "import os; os.write(1, b'%d' % (b'forkable' not in open('/proc/self/cmdline', 'rb').read())); os._exit(0)"
FACTS = """
import _signal, os, resource, sys
fields = ("Uid", "Gid", "Groups", "CapEff", "CapPrm", "CapInh", "CapAmb", "NoNewPrivs", "Seccomp", "SigBlk", "SigIgn")
with open("/proc/self/status") as status:
    rights = [line for line in status if line.startswith(fields)]
facts = {
    "rights": rights,
    "descriptors": os.listdir("/proc/self/fd"),
    "limits": [resource.getrlimit(kind) for kind in range(16)],
    "variables": dict(os.environ),
    "files": [os.getcwd(), sorted(os.listdir("/")), os.umask(0), os.getsid(0) == os.getpid()],
    "python": [sys.version, sys.executable, sys.path, sys.argv, repr(sys.flags), __name__, sys.stdin.read()],
    "ours": [name for name in sys.modules if "vfnb" in name],
    "imported": __import__("colorsys").__file__,
}
print(facts, flush=True)
os._exit(0)
"""
LITTER = """
import builtins, ctypes, os, socket, sys
libc, port = ctypes.CDLL(None), socket.socket(socket.AF_UNIX)
places = ["left", "/left", "/tmp/left", "/dev/shm/left", os.path.expanduser("~/left")]
found = [*filter(os.path.exists, places), *{"left"} & {*vars(builtins), *sys.modules, *os.environ}]
found += ["segment"] * (libc.shmget(7, 1, 0) >= 0) + ["socket"] * (port.connect_ex("\\0left") == 0)
found += {name for name in os.listdir("/proc") if name.isdigit()} - {"1", str(os.getpid())}
for place in places:
    open(place, "w").close()
builtins.left = sys.modules["left"] = os.environ["left"] = "1"
assert libc.shmget(7, 1, 0o1666) >= 0
port.bind("\\0left")
port.listen()
print(found, flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _system_python():
    config_for("bubblewrap")
    needs(bubblewrap.system_python(), "the system has no Python 3.11 or later")


async def is_warm(runtime):
    return int((await runtime.run([*FORKABLE, IS_WARM])).stdout)


async def test_only_a_first_command_in_an_unaltered_system_is_forked():
    async with box() as fresh, box() as used, box() as varied, box(mounts=["/usr/bin:/usr/local/bin"]) as mounted:
        await sh(used, ":")
        varied.env["TZ"] = "UTC+3"
        assert [await is_warm(runtime) for runtime in (fresh, fresh, used, varied, mounted)] == [1, 0, 0, 0, 0]


async def test_it_has_the_same_rights_limits_and_surroundings():
    async with box(memory=0.5, max_processes=9) as runtime:
        forked, started = [(await runtime.run([*FORKABLE, FACTS, "word"], stdin="é")).stdout for _ in range(2)]
    assert ast.literal_eval(forked) == ast.literal_eval(started)


async def test_nothing_passes_to_a_program_in_another_sandbox():
    async with box() as first, box() as second:
        for runtime in (first, second):
            assert await anext((await runtime.exec([*FORKABLE, LITTER])).stdout) == b"[]\n"
    async with box() as third:
        assert (await third.run([*FORKABLE, LITTER])).stdout == "[]\n"


@pytest.fixture
def patient_spares(monkeypatch):
    monkeypatch.setattr(supervised, "_SPARE_SECONDS", 60)
    monkeypatch.setattr(supervised, "_spares", {})
    yield supervised._spares
    supervised._close_spares()


async def closed_box_runs(source, then=None, **settings):
    """Its process id, which is 2 only for a sandbox's first command."""
    async with box(allow=[], **settings) as runtime:
        await runtime.set_network()
        result = await runtime.run([*FORKABLE, f"import os\n{source}\nos.write(1, b'%d' % os.getpid()); os._exit(0)"])
        assert (result.exit_code, result.stderr) == (0, "")
        if then:
            await then(runtime)
    return int(result.stdout)


async def test_a_sandbox_left_as_it_was_built_serves_the_next_with_the_same_settings(patient_spares):
    segment = "import ctypes; assert ctypes.CDLL(None).shmget(7, 1, 0o3666) >= 0"
    assert [await closed_box_runs(segment) for _ in range(3)] == [2, 3, 4]
    assert await closed_box_runs("", memory=0.5) == 2


@pytest.mark.parametrize(
    "trace",
    [
        *(f"open('{folder}left', 'w')" for folder in ("", "/", "/tmp/", "/var/tmp/", "/dev/shm/", "/home/sandbox/")),
        "os.mkdir('left'); os.rmdir('left')",
        "os.chmod('/tmp', 0o700)",
        "os.utime('.', (1, 1))",
        "os.rename('/var', '/old'); os.symlink('/usr', '/var')",
        "if not os.fork(): os.closerange(0, 3); __import__('time').sleep(600)",
        "import socket; door = socket.create_server(('127.0.0.1', 8000)); socket.create_connection(door.getsockname())",
    ],
)
async def test_a_sandbox_with_any_trace_of_a_program_is_not_used_again(trace, patient_spares):
    await closed_box_runs(trace)
    assert await closed_box_runs("") == 2


async def test_a_socket_that_holds_itself_in_a_message_never_reaches_the_next_program(patient_spares):
    door = "import socket; door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); door.bind('\\0left')"
    for _ in range(5):
        await closed_box_runs(f"{door}; door.connect('\\0left'); socket.send_fds(door, [b'.'], [door.fileno()])")


@pytest.mark.parametrize("then", [lambda runtime: sh(runtime, ":"), lambda runtime: runtime.read("/etc/passwd")])
async def test_nor_is_one_whose_supervisor_has_heard_anything_else(then, patient_spares):
    await closed_box_runs("", then)
    assert await closed_box_runs("") == 2


async def test_a_spare_ends_by_itself_and_a_new_sandbox_takes_its_place(patient_spares):
    await closed_box_runs("")
    [channel] = patient_spares
    # Shortened only now, since a supervisor that ends as it answers never becomes a spare.
    channel.send({"do": "spare", "seconds": 0})
    await soon(lambda: select.select([channel.socket], [], [], 0)[0] and not channel.socket.recv(4096))
    assert [await closed_box_runs("") for _ in range(2)] == [2, 3]


async def test_a_sandbox_that_is_stopped_as_it_starts_lets_go_of_the_spare_that_it_took(patient_spares):
    await closed_box_runs("")
    [channel] = patient_spares
    runtime = box(allow=[])
    started, _ = await asyncio.gather(runtime.start(), runtime.stop(), return_exceptions=True)
    assert "stopped as it started" in str(started)
    assert not patient_spares
    assert channel.socket.fileno() == -1


def test_a_spare_that_still_waits_at_exit_is_closed():
    source = """
        import asyncio, warnings
        from tests.runtimes.test_warm import closed_box_runs, supervised
        supervised._SPARE_SECONDS = 60
        asyncio.run(closed_box_runs(""))
        assert supervised._spares
        warnings.simplefilter("default", ResourceWarning)
    """
    assert run_python(source).stderr == ""


async def test_killing_it_reaches_a_daemon_that_has_hidden_itself_and_no_other_command():
    daemon = "import ctypes, os, time\nif not os.fork(): os.setsid(); ctypes.CDLL(None).prctl(4, 0); os.write(1, b'.')"
    other = mark()
    async with box() as runtime:
        process = await runtime.exec([*FORKABLE, f"{daemon}\ntime.sleep(600)"])
        await anext(process.stdout)
        await sh(runtime, f"sleep {other} > /dev/null 2>&1 &")
        await process.kill()
        assert [chunk async for chunk in process.stdout] == []
        await soon(lambda: sleepers(other))


async def test_memory_that_no_heap_limit_covers_is_still_watched():
    hog = "import ctypes, mmap, time\nctypes.CDLL(None).prctl(4, 0)\nkept = mmap.mmap(-1, 80 << 20)\n"
    async with box(memory=0.05) as runtime:
        result = await runtime.run([*FORKABLE, f"{hog}kept[::4096] = bytes(20 << 10)\ntime.sleep(600)"], timeout=120)
    assert (result.exit_code, result.timed_out) == (137, False)


def test_a_python_that_a_command_could_change_is_not_used(tmp_path, monkeypatch):
    (python := tmp_path / "python3.11").touch()
    (tmp_path / "python3").symlink_to(python)
    monkeypatch.setattr(bubblewrap, "_SYSTEM", (str(tmp_path),))
    monkeypatch.setattr(bubblewrap, "_SYSTEM_PATH", str(tmp_path))
    python.chmod(0o755)
    assert bool(bubblewrap.system_python()) == (os.geteuid() == 0)
    python.chmod(0o775)
    assert not bubblewrap.system_python()
