"""Crashes, full disks, second writers and damage."""

import asyncio
import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, correct, files_in, python_command, resume, rows_in, run_python, says, until

TRACES = Path("runs/a/traces.jsonl")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and signals")

# Reports each episode as a display would, after the store has seen it. The reward's version and a failing model
# vary, so that kills also land in the rewriting that a resume does.
WRITER = """
    import asyncio, os, sys, vfnb as vf
    from vfnb.engine.scheduler import EpisodeEnded

    async def answer(messages):
        await asyncio.sleep(0.002)
        if sys.argv[2] == "flaky" and messages[0].text.endswith("7"):
            raise OSError("flaky")
        return messages[0].text * 300

    def report(event):
        if isinstance(event, EpisodeEnded) and event.episode.status == "scored":
            os.write(1, f"{event.episode.id}\\n".encode())

    async def main():
        env = vf.Env([str(number) for number in range(400)], rewards=[vf.reward(lambda: 1, weight=int(sys.argv[1]))])
        opened = env._open

        def watched(launch, *rest, **more):
            launch.scheduler.subscribers.append(report)
            return opened(launch, *rest, **more)

        env._open = watched
        os.write(1, b"ready\\n")
        await env.run(vf.Model.from_function(answer), rollouts=3, concurrency=8, name="a", resume=True, progress=False)

    asyncio.run(main())
"""


@pytest.mark.slow
@posix
def test_a_writer_killed_at_random_points_loses_and_repeats_nothing():
    dice, reported, kills = random.Random(7), set(), 0
    for round_ in range(12):
        command = [*python_command(WRITER), str(1 + round_ // 3), dice.choice(["flaky", "sound"])]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
            assert writer.stdout.readline() == "ready\n"
            seen = [writer.stdout.readline() for _ in range(dice.choice([0, 1, 60, 200]))]
            time.sleep(dice.uniform(0, 0.08))
            writer.kill()
            reported.update("".join([*seen, writer.stdout.read()]).split())
        kills += writer.returncode == -9
        if TRACES.exists():
            frame = vf.open_run("runs/a").episodes
            assert reported <= set(frame.episode_id)
            assert frame.reward.nunique() <= 1
    assert (kills >= 8, len(reported) > 100) == (True, True)
    subprocess.run([*python_command(WRITER), "9", "sound"], check=True, capture_output=True)
    rows = rows_in(TRACES)
    assert sorted((row["task"]["data"]["idx"], row["rollout"], row["reward"]) for row in rows) == [
        (task, rollout, 9) for task in range(400) for rollout in range(3)
    ]
    assert reported <= {row["id"] for row in rows}


@pytest.mark.slow
@posix
def test_a_file_that_cannot_grow_stops_the_run_and_another_process_resumes_without_paying_twice(tmp_path):
    script = """
        import resource, signal, sys, vfnb as vf
        from tests.endpoint import sums
        from tests.support import Policy, correct
        env, policy = vf.Env(sums(60), rewards=[correct]), Policy()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, resource.RLIM_INFINITY))
        try:
            vf.wait(env.run(policy.model, concurrency=4, name="a", resume=True, progress=False))
        except vf.StorageError as error:
            print(error, file=sys.stderr)
        print(len(policy.prompts), len(env.last_run.episodes))
    """
    (tmp_path / "temporary").mkdir()
    variables = os.environ | {"TMPDIR": str(tmp_path / "temporary"), "PYTHONDONTWRITEBYTECODE": "1"}
    first = run_python(script.format(limit=30_000), env=variables)
    paid, reachable = map(int, first.stdout.split())
    assert len(rows_in(TRACES)) < paid == reachable < 60
    assert "File too large" in first.stderr
    assert run_python(script.format(limit=-1), env=variables).stdout == f"{60 - paid} 60\n"
    assert (len(rows_in(TRACES)), list((tmp_path / "temporary").iterdir())) == (60, [])


async def test_a_full_disk_keeps_finished_episodes_reachable_even_with_nowhere_to_put_them(monkeypatch):
    write, policy, env = os.write, Policy(), vf.Env(sums(40), rewards=[correct])

    def nearly_full(descriptor, data):
        if data.endswith(b"}\n") and os.fstat(descriptor).st_size > 10_000:
            write(descriptor, data[:20])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", nearly_full)
        patch.setattr("tempfile.tempdir", "missing")
        with pytest.raises(vf.StorageError, match=r"No space left.*in env.last_run.*Free some space.*resume=True"):
            await env.run(policy.model, concurrency=4, name="a")
    assert len(rows_in(TRACES)) < len(policy.prompts) == len(list(env.last_run)) == env.last_run.summary().scored < 40
    assert (len(await env.run(policy.model, name="a", resume=True)), len(policy.prompts), len(rows_in(TRACES))) == (
        40,
    ) * 3


@posix
def test_a_read_only_folder_is_refused_before_any_call_and_its_runs_still_open(tmp_path):
    done = run_python("""
        import os, shutil, tempfile, vfnb as vf
        from tests.support import Policy
        folder, policy, env = tempfile.mkdtemp(), Policy(), vf.Env(["1", "2"])
        vf.wait(env.run(policy.model, n=1, name="a", output_dir=folder, progress=False))
        os.system(f"chmod -R a=rX {folder}")
        is_root = os.geteuid() == 0
        if is_root:
            os.seteuid(65534)
        for name in "ab":
            try:
                vf.wait(env.run(policy.model, name=name, resume=True, output_dir=folder, progress=False))
            except vf.StorageError as error:
                print("Make the folder writable" in str(error))
        print(len(policy.prompts), len(vf.open_run(folder + "/a")))
        if is_root:
            os.seteuid(0)
        os.system(f"chmod -R u+w {folder}")
        shutil.rmtree(folder)
    """)
    assert done.stdout == "True\nTrue\n1 1\n"


@posix
async def test_a_folder_deleted_during_the_run_is_an_error_and_the_episodes_stay_reachable(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    env = vf.Env(sums(4), rewards=[correct])
    policy = Policy(lambda prompt: (len(policy.prompts) == 3 and shutil.rmtree("runs")) or "1")
    with pytest.raises(vf.StorageError, match="moved or deleted"):
        await env.run(policy.model, concurrency=1)
    assert [episode.reward for episode in env.last_run] == [1, 0, 0, 0]


def test_a_second_writer_is_refused_in_this_process_and_in_another():
    env = vf.Env(["1"])
    policy = Policy(lambda prompt: asyncio.sleep(600))
    first = env.start(policy.model, name="a")
    until(lambda: policy.prompts)
    with pytest.raises(vf.StorageError, match="Another run is writing"):
        vf.wait(env.run(policy.model, name="a", resume=True))
    with pytest.raises(vf.StorageError, match="still going, with other settings"):
        env.start(policy.model, name="a", resume=True, rollouts=2)
    assert env.last_run is first
    again = env.start(policy.model, name="a", resume=True)
    other = run_python("""
        import vfnb as vf
        try:
            vf.Env(["1"]).start(vf.Model.from_function(str), name="a", resume=True)
        except vf.StorageError as error:
            print(error)
    """)
    assert "Another run is writing" in other.stdout
    again.stop()
    assert (first.state, len(policy.prompts)) == ("stopped", 1)
    assert len(vf.wait(env.run(Policy().model, name="a", resume=True))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:200],
        lambda line: b"\x00" * 300,
        lambda line: b"\xff\xfe" + line[5:-1],
        lambda line: b"[]",
        lambda line: b"{}",
        lambda line: line.replace(b'"nodes"', b'"nodez"').rstrip(),
        lambda line: line.replace(b'"rollout":0', b'"rollout":"0"').rstrip(),
    ],
)
async def test_a_damaged_row_is_reported_by_line_skipped_and_kept(damage):
    env, policy = vf.Env(sums(4), rewards=[correct]), Policy()
    await env.run(policy.model, concurrency=1, name="a")
    lines = TRACES.read_bytes().splitlines(keepends=True)
    lines[1] = damage(lines[1]) + b"\n"
    TRACES.write_bytes(b"".join(lines))
    before = files_in("runs")
    with pytest.warns(vf.VfnbWarning, match="at line 2"):
        run = vf.open_run("runs/a")
        assert (list(run.episodes.task_idx), run.summary().owed, files_in("runs")) == ([0, 2, 3], 1, before)
    with pytest.warns(vf.VfnbWarning, match="at line 2"):
        run = await env.run(policy.model, name="a", resume=True)
    assert (len(run), len(policy.prompts), Path("runs/a/set_aside.jsonl").read_bytes()) == (4, 5, lines[1])


async def test_a_torn_line_that_was_set_aside_does_not_swallow_the_next():
    await resume(vf.Env(sums(1), rewards={"score": lambda: 0}), says(""))
    row, aside = TRACES.read_bytes(), TRACES.with_name("set_aside.jsonl")
    aside.write_bytes(b'{"torn')
    await resume(vf.Env(sums(1), rewards={"score": lambda: 1}), says(""))
    assert aside.read_bytes().startswith(b'{"torn\n' + row)


async def test_a_later_row_supersedes_an_earlier_one_and_an_open_run_sees_it():
    run = await vf.Env(sums(1), rewards=[correct]).run(says("1"), name="a")
    assert run.summary().mean == 1
    other = await vf.Env(sums(1), rewards=[correct]).run(says("2"))
    with TRACES.open("ab") as file:
        file.write((other.path / "traces.jsonl").read_bytes())
    assert (len(run), run.summary().mean, list(run.episodes.reply)) == (1, 0, ["2"])


async def test_a_file_saved_again_by_an_editor_still_opens_and_resumes():
    env, policy = vf.Env(sums(3), rewards=[correct]), Policy()
    await env.run(policy.model, name="a")
    TRACES.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(json.dumps(row).encode() for row in rows_in(TRACES)))
    assert len(list(vf.open_run("runs/a"))) == 3
    assert (len(await env.run(policy.model, name="a", resume=True)), len(policy.prompts)) == (3, 3)


async def test_a_newer_format_is_refused_and_a_lost_manifest_costs_no_episode():
    await vf.Env(sums(2)).run(says(""), name="a")
    manifest = Path("runs/a/vfnb.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    for opening in (lambda: vf.open_run("runs/a"), lambda: vf.Env(sums(2)).start(says(""), name="a", resume=True)):
        with pytest.raises(vf.StorageError, match="format 3"):
            opening()
    manifest.unlink()
    assert len(vf.open_run("runs/a")) == 2


@pytest.mark.filterwarnings("ignore:Skipped")
async def test_another_programs_run_is_never_rewritten():
    TRACES.parent.mkdir(parents=True)
    TRACES.write_text('{"traces": []}\n')
    with pytest.raises(vf.StorageError, match="not written by vfnb"):
        await vf.Env(sums(1)).run(says(""), name="a", resume=True)
    assert TRACES.read_text() == '{"traces": []}\n'


async def test_a_resume_never_replaces_a_file_that_it_has_open_which_windows_refuses(monkeypatch):
    replace, replaced = Path.replace, []

    def as_on_windows(draft, target):
        replaced.append(target.name)
        assert str(target) not in [file.path for file in psutil.Process().open_files()]
        return replace(draft, target)

    await resume(vf.Env(sums(3), rewards={"score": lambda: 0}), says(""))
    monkeypatch.setattr(Path, "replace", as_on_windows)
    run = await resume(vf.Env(sums(3), rewards={"score": lambda: 1}), says(""), n=2)
    assert (list(run.episodes.reward), replaced.count("traces.jsonl")) == ([1, 1], 2)
