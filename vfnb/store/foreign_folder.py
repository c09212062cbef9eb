"""A run's folder that verifiers wrote: how it is recognised, and what its config and log say about the run."""

import contextlib
import itertools
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from vfnb.models.address import public_url
from vfnb.records.config import read_document
from vfnb.store.layout import MANIFEST, RESULTS, TRACES, Manifest, RunState
from vfnb.store.reader import Entry, Row, parse_row
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import redact, remember

_HIDDEN = "[redacted]"
_SECRET_NAME = re.compile(r"(^|_)(api_?key|secret|password|(auth|access|hf)_token)$|^token$", re.IGNORECASE)


_METADATA = "metadata.json"
_CONFIGS = ("configs/resolved/*.json", "configs/*.json", "config.toml", _METADATA)
_FIRST_LOGS = ("logs/attempt_1/eval.log", "logs/eval.log", "eval.log")
_PLAN = re.compile(rb"running (\d+)x(\d+) rollouts")
_IDLE_SECONDS = 15 * 60
"""verifiers saves no state, so an unfinished run counts as running until it has been quiet for this long."""


class Folder(NamedTuple):
    """A run of verifiers', known by the file that holds its rows. Nothing is ever written to it."""

    rows: Path

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """None unless verifiers wrote a run here. One of ours may have lost its manifest."""
        if (path / MANIFEST).exists():
            return None
        if (path / TRACES).is_file():
            folder = cls(path / TRACES)
            if first := folder.first_row():
                return None if {"occurrence", "status"} <= first.keys() else folder
            config = folder.config()
            return folder if config and "vfnb" not in config else None
        folder = cls(path / RESULTS)
        return folder if folder.rows.is_file() and (folder.first_row() or (path / _METADATA).is_file()) else None

    @property
    def path(self) -> Path:
        return self.rows.parent

    def first_row(self) -> Row:
        """Empty if there is none yet."""
        with contextlib.suppress(FileNotFoundError), self.rows.open("rb") as lines:
            for line in itertools.islice(lines, 100):
                with contextlib.suppress(ValueError, RecursionError):
                    row = parse_row(line)
                    if isinstance(row, dict) and row.keys() & {"traces", "nodes", "completion"}:
                        return row
        return {}

    def settings(self) -> dict[str, Any]:
        """The config without its secrets, with `model`, `sampling`, `client` and `env` where an eval has them."""
        config = without_secrets(self.config())
        if self.rows.name == RESULTS:
            config = _from_metadata(config)
        elif "taskset" in config:
            config["env"] = _table(config, "env") | {"taskset": config.pop("taskset")}
        if not config.get("model"):
            agent = _table(_first_trace(self.first_row()), "agent")
            config["model"] = _table(agent, "config").get("model")
        sampling = {name: value for name, value in _table(config, "sampling").items() if value is not None}
        return config | {"env": _table(config, "env"), "client": _table(config, "client"), "sampling": sampling}

    def manifest(self, entries: Sequence[Entry]) -> Manifest:
        settings, first = self.settings(), _first_trace(self.first_row())
        repeats = max([_count(settings, "num_rescores"), *(entry.slot.repeat + 1 for entry in entries), 1])
        planned = self._planned(settings, entries) * repeats
        timing = _table(first, "timing")
        began = timing.get("start") or timing.get("start_time")
        unfinished: RunState = "running" if time.time() - self._last_change() < _IDLE_SECONDS else "stopped"
        release = _table(first, "verifiers").get("version") or _table(settings, "version_info").get("vf_version")
        notes = [] if self.config() else ["Its config is missing or damaged."]
        if self.rows.name == RESULTS:
            notes.append("No weights were saved, so the one reward is the total, and its parts are among the metrics.")
        return Manifest(
            name=self.path.name,
            created=began if isinstance(began, float) else self._last_change(),
            state="finished" if entries and len(entries) >= planned else unfinished,
            planned=planned,
            repeats=repeats,
            caveats=[f"Made by verifiers {release}." if release else "Made by verifiers."],
            notes=notes,
        )

    def config(self) -> dict[str, Any]:
        """As it was saved, secrets included. Empty if it is missing or damaged."""
        for file in (file for pattern in _CONFIGS for file in sorted(self.path.glob(pattern))):
            with contextlib.suppress(ValueError):
                config = jsonable(read_document(file, "The config"))
                if isinstance(config, dict):
                    return config
        return {}

    def _planned(self, settings: Row, entries: Sequence[Entry]) -> int:
        """The config gives at most a limit on the tasks. Only the log says how many there were."""
        made = len({entry.slot[:3] for entry in entries})
        for name in _FIRST_LOGS:
            with contextlib.suppress(OSError), (self.path / name).open("rb") as log:
                if plan := _PLAN.search(log.read(2**20)):
                    return max(made, int(plan[1]) * int(plan[2]))
        seen = len({entry.slot[:2] for entry in entries if entry.task_idx >= 0})
        tasks = _count(_table(settings, "select"), "limit") or _count(settings, "num_tasks") or seen
        return max(made, tasks * _count(settings, "num_rollouts"))

    def _last_change(self) -> float:
        files = [self.rows, self.path / "logs/latest/eval.log", *(self.path / name for name in _FIRST_LOGS)]
        return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)


def env_name(settings: Row) -> str | None:
    """Ours is `env.id`. verifiers keeps a flow's id there, if any, and the taskset's beside it."""
    env = _table(settings, "env")
    parts = [env.get("id"), _table(env, "taskset").get("id")]
    return "+".join(dict.fromkeys(str(part) for part in parts if part)) or None


def plugged_rewards(settings: Row) -> set[str]:
    task = _table(_table(_table(settings, "env"), "taskset"), "task")
    judges = [judge.get("name") or judge.get("id") for judge in task.get("judges") or () if isinstance(judge, dict)]
    rewards = _table(task, "rewards")
    return {*map(str, judges), *(name for name in rewards if _table(rewards, name).get("fn"))}


def without_secrets(settings: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Headers and variables keep only their names. From now on, no error text repeats a header's value either."""
    return {key: _safe_value(key, value, depth) for key, value in settings.items()}


def _safe_value(key: str, value: Any, depth: int) -> Any:
    match value:
        case dict() if key.endswith("headers"):
            remember(*(item for item in value.values() if isinstance(item, str)))
            return dict.fromkeys(value)
        case dict() if key == "env" and depth:
            return dict.fromkeys(value, _HIDDEN)
        case dict():
            return without_secrets(value, depth + 1)
        case list():
            return [_safe_value("", item, depth) for item in value]
        case str() if _SECRET_NAME.search(key):
            remember(value)
            return _HIDDEN
        case str() if key.endswith("url"):
            with contextlib.suppress(ValueError):
                return public_url(value)
            return _HIDDEN
    return value


def redacted_error(error: dict[str, Any]) -> dict[str, Any]:
    """A server may have echoed a header."""
    return {key: redact(value) if key in ("message", "traceback") and value else value for key, value in error.items()}


def _from_metadata(saved: Row) -> Row:
    """The settings in a 0.1 run's metadata. The rest of it sums the results up, which is for the Run to do."""
    names = {
        "model": "model",
        "sampling_args": "sampling",
        "num_examples": "num_tasks",
        "rollouts_per_example": "num_rollouts",
        "version_info": "version_info",
        "state_columns": "state_columns",
    }
    return {
        **{ours: saved[theirs] for theirs, ours in names.items() if theirs in saved},
        "env": {"id": saved.get("env_id"), "args": saved.get("env_args", {})},
        "client": {"base_url": saved.get("base_url")},
    }


def _first_trace(row: Row) -> Row:
    traces = row.get("traces", [row])
    return traces[0] if isinstance(traces, list) and traces and isinstance(traces[0], dict) else {}


def _table(parent: Row, name: str) -> Row:
    table = parent.get(name)
    return table if isinstance(table, dict) else {}


def _count(table: Row, name: str) -> int:
    number = table.get(name)
    return number if type(number) is int and number > 0 else 0
