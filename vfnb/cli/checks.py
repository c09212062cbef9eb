"""`vfnb validate`, `vfnb audit` and `vfnb debug`, the commands that check an environment with no policy."""

import time
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from vfnb.checks.audit import findings_of
from vfnb.checks.marks import sweep
from vfnb.cli.console import as_json, reworded, stdout_kept_clear
from vfnb.cli.keys import CommonKeys, KeysT, Progress, RunConfig, checked, load_selected
from vfnb.cli.sources import Sources, Table, has
from vfnb.env import Env
from vfnb.loading.settings import EVERY_ROLE, read_file
from vfnb.records.errors import ConfigError, RolloutError
from vfnb.support.concurrency import wait
from vfnb.support.keys import redact
from vfnb.support.text import printable

_AS_A_FILE = 'file=$(mktemp) && printf %s "$1" > "$file" && chmod +x "$file" && { "$file"; s=$?; rm "$file"; exit $s; }'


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
    output_dir: str = "runs"
    run: RunConfig = RunConfig()
    resume: bool = False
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
            n=None if has_limit else 50,
            probes=keys.probes,
            reference=keys.reference,
            concurrency=keys.max_concurrent,
            name=keys.run.name,
            output_dir=keys.output_dir,
            resume=keys.resume,
            progress=keys.rich is not None,
        )
        found = wait(checking)
    if keys.as_json:
        findings = [{"level": one.level, "text": one.text, "fix": one.fix} for one in findings_of(found)]
        probes = found.to_frame().to_dict("records")
        print(
            as_json({"ok": found.ok, "holes": found.holes, "findings": findings, "path": found.path, "probes": probes})
        )
    else:
        print(reworded(repr(found)))
    return 0 if found.ok else 1


def debug_command(arguments: Sequence[str]) -> int:
    keys, sources = _read_keys(DebugKeys, arguments)
    argv = _argv(keys)
    rows: dict[int, Table] = {}

    async def work(position: int) -> None:
        task = tasks[position]
        rows[position] = {"task_idx": task.data.idx, "task_key": task.key} | await _run(env, position, argv)
        if not keys.as_json:
            print(printable(_as_text(rows[position])), flush=True)

    with stdout_kept_clear(keys.as_json):
        env = load_selected(keys, sources)
        if not len(env.tasks):
            raise ConfigError("No task is selected, so there is nothing to run the command in.")
        tasks = dict(enumerate(env.tasks))
        wait(sweep(tasks, work, keys.max_concurrent))
    passed = sum(row["ok"] for row in rows.values())
    results = {"ok": passed == len(rows), "tasks": [rows[position] for position in tasks]}
    print(as_json(results) if keys.as_json else f"{passed} of {len(rows)} passed.")
    return 0 if passed == len(rows) else 1


def _read_keys(kind: type[KeysT], arguments: Sequence[str]) -> tuple[KeysT, Sources]:
    sources = Sources.read(arguments, EVERY_ROLE)
    sources.require(["env", "select"])
    sources.keep_only("env", "select")
    return checked(kind, sources.table(), sources.flags), sources


def _argv(keys: DebugKeys) -> list[str]:
    if (keys.command is None) == (keys.script_path is None):
        raise ConfigError('Give exactly one of --command and --script-path, as in --command "ls -R".')
    text = read_file(keys.script_path, "--script-path") if keys.command is None else keys.command
    # Linux takes no longer argument.
    if len(text.encode(errors="replace")) >= 128 * 1024:
        raise ConfigError("The script is over 128 KiB. Mount it with --runtime.mounts, and run it with --command.")
    return ["sh", "-c", _AS_A_FILE, "sh", text] if text.startswith("#!") else ["sh", "-c", text]


async def _run(env: Env, position: int, argv: list[str]) -> Table:
    began = time.perf_counter()
    row: Table = {"reason": "error", "exit_code": None, "stdout": "", "stderr": "", "truncated": False, "error": None}
    try:
        result = await env.shell(position, argv)
    except RolloutError as error:
        row["error"] = redact(str(error))
    else:
        reason = "nonzero_exit" if result.exit_code else "pass"
        row |= {
            "reason": "timeout" if result.timed_out else reason,
            "exit_code": result.exit_code,
            "stdout": redact(result.stdout),
            "stderr": redact(result.stderr),
            "truncated": result.truncated,
        }
    return {"ok": row["reason"] == "pass", **row, "seconds": round(time.perf_counter() - began, 3)}


def _as_text(row: Table) -> str:
    words = {"pass": "passed", "timeout": "timed out", "error": "failed"}
    how = words.get(row["reason"], f"exit code {row['exit_code']}")
    lines = [f"Task {row['task_idx']}: {how}{', output cut' if row['truncated'] else ''}"]
    # Indented, so that a command's output cannot pass for a verdict.
    for name, margin in (("stdout", "  "), ("stderr", "  ! "), ("error", "  ! ")):
        lines += [margin + line for line in (row[name] or "").splitlines()]
    return "\n".join(lines)
