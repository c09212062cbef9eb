"""`vfnb debug`."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from vfnb.cli.attend import load_env
from vfnb.cli.checks import read_keys
from vfnb.cli.console import print_json, stdout_kept_clear
from vfnb.cli.keys import DebugKeys, selected
from vfnb.env import Env
from vfnb.loading.settings import read_file
from vfnb.records.errors import ConfigError, RolloutError
from vfnb.support.concurrency import wait
from vfnb.support.text import printable, redact

Row = dict[str, Any]

_AS_A_FILE = 'file=$(mktemp) && printf %s "$1" > "$file" && chmod +x "$file" && { "$file"; s=$?; rm "$file"; exit $s; }'
# Linux takes no longer argument.
_LONGEST_SCRIPT = 128 * 1024 - 1


def main(arguments: Sequence[str]) -> int:
    keys, sources = read_keys(DebugKeys, arguments)
    argv = _argv(keys)
    with stdout_kept_clear(keys.as_json):
        env = load_env(keys.env)
        env.tasks = selected(env.tasks, keys.select, sources)
        if not len(env.tasks):
            raise ConfigError("No task is selected, so there is nothing to run the command in.")
        rows = wait(_run_all(env, argv, keys))
    passed = sum(row["ok"] for row in rows)
    if keys.as_json:
        print_json({"ok": passed == len(rows), "tasks": rows})
    else:
        print(f"{passed} of {len(rows)} passed.")
    return 0 if passed == len(rows) else 1


def _argv(keys: DebugKeys) -> list[str]:
    if (keys.command is None) == (keys.script_path is None):
        raise ConfigError('Give exactly one of --command and --script-path, as in --command "ls -R".')
    text = read_file(keys.script_path, "--script-path") if keys.command is None else keys.command
    if len(text.encode(errors="replace")) > _LONGEST_SCRIPT:
        raise ConfigError("The script is over 128 KiB. Mount it with --runtime.mounts, and run it with --command.")
    return ["sh", "-c", _AS_A_FILE, "sh", text] if text.startswith("#!") else ["sh", "-c", text]


async def _run_all(env: Env, argv: list[str], keys: DebugKeys) -> list[Row]:
    waiting, rows = enumerate(list(env.tasks)), dict[int, Row]()

    async def work() -> None:
        for position, task in waiting:
            rows[position] = {"task_idx": task.data.idx, "task_key": task.key} | await _run(env, position, argv)
            if not keys.as_json:
                print(printable(_as_text(rows[position])), flush=True)

    workers = [asyncio.create_task(work()) for _ in range(keys.max_concurrent)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
    return [rows[position] for position in sorted(rows)]


async def _run(env: Env, position: int, argv: list[str]) -> Row:
    began = time.perf_counter()
    row: Row = {"reason": "error", "exit_code": None, "stdout": "", "stderr": "", "truncated": False, "error": None}
    try:
        result = await env.shell(position, argv)
    except RolloutError as error:
        row["error"] = redact(str(error))
    else:
        reason = "timeout" if result.timed_out else "nonzero_exit" if result.exit_code else "pass"
        row |= {"reason": reason, "exit_code": result.exit_code, "truncated": result.truncated}
        row |= {"stdout": redact(result.stdout), "stderr": redact(result.stderr)}
    return {"ok": row["reason"] == "pass", **row, "seconds": round(time.perf_counter() - began, 3)}


def _as_text(row: Row) -> str:
    how = {"pass": "passed", "timeout": "timed out", "error": "failed"}.get(row["reason"])
    lines = [
        f"Task {row['task_idx']}: {how or 'exit code ' + str(row['exit_code'])}{', output cut' * row['truncated']}"
    ]
    # Indented, so that a command's output cannot pass for a verdict.
    for name, margin in (("stdout", "  "), ("stderr", "  ! "), ("error", "  ! ")):
        lines += [margin + line for line in (row[name] or "").splitlines()]
    return "\n".join(lines)
