"""The folder of a named validation, laid out as verifiers' is. No verdict that it has been given is destroyed."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock

from vfnb.checks.verdicts import FINAL, REASONS, Check, Mode, Verdict
from vfnb.records.errors import ResumeError, StorageError
from vfnb.store import layout
from vfnb.support.jsonable import jsonable
from vfnb.support.text import count
from vfnb.support.version import __version__

FORMAT = 1

RESULTS = "results.jsonl"
SUMMARY = "summary.json"
SETTINGS = layout.VALIDATION_SETTINGS

Key = tuple[str, str, str | None]


class ValidationStore:
    """Holds the folder's lock while it is open. Verdicts are appended as they come, and put in order at the end."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path, self._resume = path, resume
        self._lock = filelock.FileLock(path / layout.LOCK, thread_local=False)
        self._file: BinaryIO | None = None
        self._saved: dict[Key, Verdict] = {}

    def __enter__(self) -> Self:
        layout.refuse_other_kinds(self.path, "validation")
        if (self.path / layout.TRACES).exists() or (self.path / "metadata.json").exists():
            raise ResumeError(f"{self.path} holds a run. Give the validation another name.")
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                raise StorageError(f"Something else is writing to {self.path}. Wait, or choose another name.") from None
            try:
                self._read()
            except BaseException:
                self._lock.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._file:
                self._file.close()
        finally:
            self._lock.release()

    def find(self, task_hash: str, mode: Mode, version: str) -> Verdict | None:
        return self._saved.get((task_hash, mode, version))

    def begin(self, settings: dict[str, Any], kept: Sequence[Verdict | None], mode: Mode) -> None:
        with self._explained():
            layout.write_json(self.path / SETTINGS, {"format": FORMAT, "vfnb": __version__, **settings})
            self.settle(kept, mode)
            self._file = (self.path / RESULTS).open("ab", buffering=0)

    def append(self, verdict: Verdict) -> None:
        assert self._file
        with self._explained():
            row = _line(verdict)
            while row:
                row = row[self._file.write(row) :]

    def settle(self, verdicts: Sequence[Verdict | None], mode: Mode) -> None:
        """Leave one row for each task that has a verdict. Any other row is first made safe beside them."""
        with self._explained():
            if self._file:
                self._file.close()
            rows = [_line(verdict) for verdict in verdicts if verdict]
            safe = {*rows, *self._lines(layout.SET_ASIDE)}
            if others := [line for line in self._lines(RESULTS) if line not in safe]:
                self._replace(layout.SET_ASIDE, [*self._lines(layout.SET_ASIDE), *others])
            self._replace(RESULTS, rows)
            layout.write_json(self.path / SUMMARY, summarise(verdicts, mode))

    def _read(self) -> None:
        self._check_format()
        if not self._resume and (rows := len(self._lines(RESULTS))):
            raise ResumeError(
                f"Validation {self.path.name!r} already has {count(rows, 'verdict')}. "
                "Pass resume=True to continue it, or choose another name."
            )
        for line in [*self._lines(layout.SET_ASIDE), *self._lines(RESULTS)] if self._resume else ():
            with contextlib.suppress(ValueError):  # A torn or damaged row is checked again.
                verdict = Verdict.model_validate(json.loads(line))
                if verdict.reason in FINAL:
                    self._saved[verdict.task_key, verdict.mode, verdict.version] = verdict

    def _check_format(self) -> None:
        """Settings that are missing or damaged are written anew, since each row says what it was a verdict on."""
        try:
            saved = json.loads((self.path / SETTINGS).read_bytes())["format"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return
        if isinstance(saved, int) and saved > FORMAT:
            raise StorageError(
                f"{self.path} has validation format {saved}, and this vfnb reads up to {FORMAT}. Upgrade it."
            )

    def _lines(self, name: str) -> list[bytes]:
        file = self.path / name
        return [line + b"\n" for line in file.read_bytes().split(b"\n") if line.strip()] if file.exists() else []

    def _replace(self, name: str, lines: Sequence[bytes]) -> None:
        draft = self.path / f"{name}.tmp"
        with draft.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self.path}: {error.strerror or error}. Put that right or choose another "
                f"output_dir, then validate again with name={self.path.name!r} and resume=True."
            ) from None


def summarise(verdicts: Sequence[Verdict | None], mode: Mode) -> dict[str, Any]:
    outcomes = _outcomes(verdicts)
    final = sum(outcomes[reason] for reason in FINAL)
    was_judged = outcomes["valid"] or outcomes["invalid"]
    summary: dict[str, Any] = {
        "mode": mode,
        "total": len(verdicts),
        "recorded": len(verdicts) - outcomes["missing"],
        "terminal": final,
        "owed": len(verdicts) - final,
        "outcomes": outcomes,
        "valid_rate": outcomes["valid"] / (len(verdicts) - outcomes["unchecked"]) if was_judged else None,
    }
    if mode == "all":
        gold, noop = [one and one.gold for one in verdicts], [one and one.noop for one in verdicts]
        summary["checks"] = {"gold": _outcomes(gold), "noop": _outcomes(noop)}
    return summary


def _outcomes(checks: Sequence[Check | None]) -> dict[str, int]:
    counts = Counter(check.reason if check else "missing" for check in checks)
    return {reason: counts[reason] for reason in (*reversed(REASONS), "missing")}


def _line(verdict: Verdict) -> bytes:
    return json.dumps(jsonable(_saved_row(verdict)), ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def _saved_row(check: Check) -> dict[str, Any]:
    """verifiers' keys are there even when null; ours only when they hold something."""
    theirs = ("index", "name", "valid", "error", "error_type")
    fields = dict(check) | {"valid": check.valid}
    return {
        name: _saved_row(value) if isinstance(value, Check) else value
        for name, value in fields.items()
        if value is not None or name in theirs
    }
