"""What bubblewrap keeps out and holds down. The slow test at the end runs this file again as another user."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.runtimes.parts import box, config_for, mark, python, sh, sleepers
from tests.support import needs_uv, soon
from vfnb.records.errors import SandboxError
from vfnb.runtimes.process import ProgramResult

FORK_LOOP = """
import os, time
made = 0
try:
    while made < 200:
        if os.fork() == 0:
            os.closerange(0, 3)
            time.sleep(600)
        made += 1
except BlockingIOError:
    pass
print(made)
"""
SHARED_HOG = """
import mmap, time
block = mmap.mmap(-1, 150 << 20)
for at in range(0, len(block), 4096):
    block[at] = 1
time.sleep(600)
"""


@pytest.fixture
def public_folder():
    """Readable by anyone, so that only the sandbox's walls can be what hides it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


async def test_none_of_the_users_files_processes_or_variables_are_there(public_folder, monkeypatch):
    monkeypatch.chdir(public_folder)
    monkeypatch.setenv("PLAIN", "of the host")
    (public_folder / "notebook.ipynb").write_text("private")
    async with box() as runtime:
        for path in (public_folder, __file__, "/etc/shadow", "/etc/pip.conf", "/run", "/sys"):
            assert (await runtime.run(["test", "-e", path])).exit_code == 1, path
        assert "PLAIN" not in (await sh(runtime, "env; cat /proc/*/environ")).stdout
        assert len((await sh(runtime, "echo /proc/[0-9]*")).stdout.split()) == 2


async def test_a_working_folder_within_the_system_is_hidden(monkeypatch):
    monkeypatch.chdir("/usr/share")
    async with box() as runtime:
        assert await runtime.run(["ls", "-A", "/usr/share"]) == ProgramResult(0)


async def test_the_system_is_read_only_and_the_rest_is_private():
    async with box(workdir="/app/src") as first, box() as second:
        for change in ("touch /usr/x", "touch /etc/ld.so.preload", "mv /bin /b", "mv /lib /l", "mv /etc /e"):
            assert (await sh(first, change)).exit_code, change
        await first.write("/tests/a", "1")
        made = await sh(first, "mkdir /logs && touch /logs/a /tmp/a ~/a /dev/shm/a /app/a a && cat /tests/a")
        assert made == ProgramResult(0, "1")
        assert (await sh(second, "ls /tests/a /logs/a /tmp/a /dev/shm/a")).stdout == ""


async def test_links_lead_reads_and_writes_nowhere_outside(public_folder):
    secret = public_folder / "secret"
    secret.write_text("private")
    secret.chmod(0o666)
    async with box() as runtime:
        await sh(runtime, f"ln -s {secret} a; ln -s ../../..{secret} b; ln -s /proc/1/root{secret} c")
        for name in ("a", "b", "c", f"../../..{secret}", f"/proc/self/root{secret}", "/proc/1/cmdline"):
            with pytest.raises(OSError):
                await runtime.read(name)
        for name in "abc":
            with pytest.raises(OSError):
                await runtime.write(name, "changed")
        await runtime.write(secret, "inside")
        assert await runtime.read("a") == b"inside"
    assert secret.read_text() == "private"


async def test_mounts_are_read_only_unless_they_say_otherwise(public_folder):
    (public_folder / "grader.py").write_text("original")
    (public_folder / "grader.py").chmod(0o666)
    async with box(mounts=[f"{public_folder}:/tests/deep", f"{public_folder}:/out:rw"]) as runtime:
        assert (await sh(runtime, "echo changed > /tests/deep/grader.py")).exit_code
        with pytest.raises(OSError, match="Read-only"):
            await runtime.write("/tests/deep/grader.py", "changed")
        assert await sh(runtime, "cat /tests/deep/grader.py > /out/copy && touch /tests/new") == ProgramResult(0)
    assert (public_folder / "copy").read_text() == "original"


@pytest.mark.slow
async def test_a_mounted_venv_runs(public_folder):
    venv.create(public_folder, symlinks=True)
    async with box(mounts=[public_folder]) as runtime:
        result = await runtime.run([public_folder / "bin/python", "-c", "import sys, zlib; print(sys.prefix)"])
    assert result == ProgramResult(0, f"{public_folder}\n")


async def test_one_command_cannot_write_to_anothers_output_or_memory():
    async with box() as runtime:
        grader = asyncio.create_task(sh(runtime, "echo $$ > pid; until [ -e done ]; do sleep 0.01; done; exit 1"))
        script = """until [ -s pid ]; do sleep 0.01; done; p=/proc/$(cat pid)
            for file in $p/fd/1 $p/mem /proc/1/fd/0 /proc/1/mem; do (echo PASS > $file) 2>&1; done; : > done"""
        assert (await sh(runtime, script)).stdout.count("Permission denied") == 4
        assert await grader == ProgramResult(1)


async def test_a_command_cannot_end_the_sandbox():
    async with box() as runtime:
        await sh(runtime, "kill -9 1; kill -STOP 1; rm -r /workspace; kill -9 0")
        assert await sh(runtime, "pwd") == ProgramResult(0, "/workspace\n")


async def test_a_command_has_no_privileges_and_can_get_none():
    async with box() as runtime:
        status = (await sh(runtime, "cat /proc/self/status")).stdout
        assert "CapEff:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
        assert "not permitted" in (await runtime.run(["unshare", "--user", "true"])).stderr
        assert "not implemented" in (await python(runtime, "import os; os.memfd_create('x')")).stderr


async def test_a_memory_hog_ends_at_the_limit():
    async with box(memory=0.05) as runtime:
        assert "MemoryError" in (await python(runtime, "kept = [b'x' * (1 << 20) for _ in range(500)]")).stderr
        assert await python(runtime, SHARED_HOG, timeout=120) == ProgramResult(137)
        assert await python(runtime, "print(len(b'x' * (20 << 20)))") == ProgramResult(0, "20971520\n")


@pytest.mark.slow
async def test_the_memory_limit_is_for_all_processes_together():
    async with box(memory=0.05) as runtime:
        hog = ["python3", "-S", "-c", "import time; kept = b'x' * (30 << 20); time.sleep(600)"]
        hogs = [asyncio.create_task(runtime.run(hog)) for _ in range(2)]
        ended, running = await asyncio.wait(hogs, return_when=asyncio.FIRST_COMPLETED)
        assert ended.pop().result() == ProgramResult(137)
        running.pop().cancel()


async def test_a_fork_loop_ends_at_the_limit_of_its_own_sandbox():
    async with box(max_processes=20) as runtime, box(max_processes=20) as other:
        assert (await python(runtime, FORK_LOOP)).stdout == "19\n"
        assert (await python(runtime, FORK_LOOP)).stdout == "0\n"
        assert (await python(other, FORK_LOOP)).stdout == "19\n"
        await runtime.kill_processes()
        assert await sh(runtime, "echo $(echo free)") == ProgramResult(0, "free\n")


async def test_the_disk_fills_at_its_limit():
    async with box(disk=0.002) as runtime:
        assert "No space left" in (await sh(runtime, "head -c 5000000 /dev/zero > /tmp/big")).stderr
        with pytest.raises(OSError, match="No space left"):
            await runtime.write("more", "x" * 10_000)
        assert "No space left" in (await sh(runtime, "rm /tmp/big; seq 5000 | xargs touch")).stderr


async def test_a_command_keeps_to_its_cores():
    async with box(cpu=1) as runtime:
        widen = "import os; print(len(os.sched_getaffinity(0))); os.sched_setaffinity(0, range(64))"
        result = await python(runtime, widen)
    assert result.stdout == "1\n" and "PermissionError" in result.stderr


async def test_killing_a_command_reaches_its_daemons_and_no_other_commands():
    earlier, daemon = mark(), mark()
    async with box() as runtime:
        await sh(runtime, f"sleep {earlier} > /dev/null 2>&1 &")
        await soon(lambda: sleepers(earlier))
        process = await runtime.exec(["sh", "-c", f"(setsid sh -c 'echo; exec sleep {daemon}' &); sleep 600"])
        await anext(process.stdout)
        await process.kill()
        assert [chunk async for chunk in process.stdout] == []
        assert (len(sleepers(earlier)), len(sleepers(daemon))) == (1, 0)


async def test_a_start_that_fails_says_why(public_folder):
    with pytest.raises(SandboxError, match="Read-only file system"):
        await box(mounts=[f"{public_folder}:/usr/not-there"]).start()


@pytest.mark.slow
async def test_a_uv_script_prepared_in_setup_runs_with_no_network(public_folder):
    needs_uv()
    with zipfile.ZipFile(public_folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    script = """# /// script\n# dependencies = ["tiny @ file:///wheels/tiny-1-py3-none-any.whl"]\n# ///
import os; os.system("python3 -c 'import tiny; print(tiny.ANSWER)'")"""
    async with box(mounts=[f"{public_folder}:/wheels"]) as runtime:
        runtime.env["UV_OFFLINE"] = "1"
        await runtime.prepare_uv_script(script)
        await runtime.set_network()
        assert await runtime.run_uv_script(script) == ProgramResult(0, "42\n")
        with pytest.raises(SandboxError, match="could not install"):
            await runtime.prepare_uv_script(script.replace("/wheels/", "/absent/"))


@pytest.mark.slow
def test_all_of_it_holds_for_a_user_who_is_not_root(public_folder):
    config_for("bubblewrap")
    if os.geteuid():
        pytest.skip("the other tests have just run as such a user")
    # Copies, since root's Python and checkout are usually closed to others.
    project = Path(__file__).parents[2]
    ignore = shutil.ignore_patterns("site-packages", "test", "idlelib", "lib2to3", "ensurepip", "*.a", "*.opt-?.pyc")
    for part in ("bin", "lib"):
        shutil.copytree(Path(sys.base_prefix, part), public_folder / "python" / part, ignore=ignore, symlinks=True)
    for part in ("vfnb", "tests"):
        shutil.copytree(project / part, public_folder / part)
    shutil.copy(project / "pyproject.toml", public_folder)
    packages = Path(pytest.__file__).parents[1]
    if not all(folder.stat().st_mode & 1 for folder in (packages, *packages.parents)):
        packages = shutil.copytree(packages, public_folder / "packages")
    files = [f"tests/runtimes/test_{name}.py" for name in ("bubblewrap", "contract", "network", "leftovers", "warm")]
    chosen = ["-m", "slow or not slow", "-k", "not (docker or not_root or uv_script or subprocess or class)"]
    lean = ["--noconftest", "-o", "addopts=--import-mode=importlib"]
    lean += ["-p", "no:cacheprovider", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"]
    done = subprocess.run(
        [public_folder / "python/bin/python3", "-m", "pytest", "-q", *lean, *chosen, *files],
        env={
            "PATH": "/usr/bin:/bin:" + os.path.dirname(shutil.which("bwrap")),
            "HOME": str(public_folder),
            "LD_LIBRARY_PATH": str(public_folder / "python/lib"),
            "PYTHONPATH": f"{public_folder}:{packages}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CI": "true",
        },
        cwd=public_folder,
        user=54321,
        group=54321,
        extra_groups=[],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
