"""`vfnb validate`, `vfnb audit` and `vfnb debug`, the commands that check an environment with no policy."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from vfnb.checks.audit import findings_of
from vfnb.cli.console import as_json, reworded, stdout_kept_clear
from vfnb.cli.keys import CommonKeys, KeysT, Progress, RunConfig, checked, load_selected, only_for_eval
from vfnb.cli.sources import Sources, has, without_eval_keys, without_hosted
from vfnb.env import Env
from vfnb.loading.settings import EVERY_ROLE, read_file
from vfnb.records.errors import ConfigError, RolloutError
from vfnb.support.concurrency import wait
from vfnb.support.text import printable, redact

Row = dict[str, Any]

_AS_A_FILE = 'file=$(mktemp) && printf %s "$1" > "$file" && chmod +x "$file" && { "$file"; s=$?; rm "$file"; exit $s; }'
# Linux takes no longer argument.
_LONGEST_SCRIPT = 128 * 1024 - 1


class ValidateKeys(CommonKeys):
    """The keys of `vfnb validate`."""

    only: Literal["setup", "gold", "noop"] | None = None
    reference: str | None = None
    threshold: float | None = None
    output_dir: str = "runs"
    run: RunConfig = RunConfig()
    resume: bool = False
    rich: Progress | None = Progress()


class AuditKeys(CommonKeys):
    """The keys of `vfnb audit`."""

    reference: str | None = None
    probes: str | list[str] | dict[str, str | None] | None = None
    rich: Progress | None = Progress()


class DebugKeys(CommonKeys):
    """The keys of `vfnb debug`."""

    max_concurrent: int = Field(default=8, ge=1)
    command: str | None = None
    script_path: str | None = None


def validate_command(arguments: Sequence[str]) -> int:
    keys, sources = _read_keys(ValidateKeys, arguments)
    if "output_dir" in sources.flags and keys.run.name is None:
        raise ConfigError("-o needs --run.name NAME: a validation is saved only under a name.")
    with stdout_kept_clear(keys.as_json):
        env = load_selected(keys, sources)
        checking = env.validate(
            only=keys.only,
            reference=keys.reference,
            threshold=keys.threshold,
            concurrency=keys.max_concurrent,
            name=keys.run.name,
            output_dir=keys.output_dir,
            resume=keys.resume,
            progress=keys.rich is not None,
        )
        found = wait(checking)
    if keys.as_json:
        tasks = found.to_frame().to_dict("records")
        print(as_json({"ok": found.ok, "counts": found.counts, "path": found.path, "tasks": tasks}))
    else:
        print(reworded(repr(found)))
    return 0 if found.ok else 1


def audit_command(arguments: Sequence[str]) -> int:
    keys, sources = _read_keys(AuditKeys, arguments)
    # `-n None` asks for all.
    has_limit = keys.select.limit is not None or has(sources.flags, "select.limit")
    with stdout_kept_clear(keys.as_json):
        env = load_selected(keys, sources)
        checking = env.audit(
            **({"n": None} if has_limit else {}),
            probes=keys.probes,
            reference=keys.reference,
            concurrency=keys.max_concurrent,
            progress=keys.rich is not None,
        )
        found = wait(checking)
    if keys.as_json:
        findings = [{"level": finding.level, "text": finding.text} for finding in findings_of(found)]
        probes = found.to_frame().to_dict("records")
        print(as_json({"ok": found.ok, "holes": found.holes, "findings": findings, "probes": probes}))
    else:
        print(reworded(repr(found)))
    return 0 if found.ok else 1


def debug_command(arguments: Sequence[str]) -> int:
    keys, sources = _read_keys(DebugKeys, arguments)
    argv = _argv(keys)
    with stdout_kept_clear(keys.as_json):
        env = load_selected(keys, sources)
        if not len(env.tasks):
            raise ConfigError("No task is selected, so there is nothing to run the command in.")
        rows = wait(_run_all(env, argv, keys))
    passed = sum(row["ok"] for row in rows)
    print(as_json({"ok": passed == len(rows), "tasks": rows}) if keys.as_json else f"{passed} of {len(rows)} passed.")
    return 0 if passed == len(rows) else 1


def _read_keys(kind: type[KeysT], arguments: Sequence[str]) -> tuple[KeysT, Sources]:
    sources = Sources.read(arguments, EVERY_ROLE)
    sources.take_environment()
    sources.require(["env", "select"])
    sources.files = [without_eval_keys(file) for file in sources.files]
    if sources.saved:
        sources.saved.table = without_eval_keys(sources.saved.table)
    sources.ignore_in_configs(only_for_eval(kind))
    return checked(kind, without_hosted(sources.table())), sources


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
        reason = "nonzero_exit" if result.exit_code else "pass"
        row |= {
            "reason": "timeout" if result.timed_out else reason,
            "exit_code": result.exit_code,
            "truncated": result.truncated,
        }
        row |= {"stdout": redact(result.stdout), "stderr": redact(result.stderr)}
    return {"ok": row["reason"] == "pass", **row, "seconds": round(time.perf_counter() - began, 3)}


def _as_text(row: Row) -> str:
    words = {"pass": "passed", "timeout": "timed out", "error": "failed"}
    how = words.get(row["reason"], f"exit code {row['exit_code']}")
    lines = [f"Task {row['task_idx']}: {how}{', output cut' if row['truncated'] else ''}"]
    # Indented, so that a command's output cannot pass for a verdict.
    for name, margin in (("stdout", "  "), ("stderr", "  ! "), ("error", "  ! ")):
        lines += [margin + line for line in (row[name] or "").splitlines()]
    return "\n".join(lines)
