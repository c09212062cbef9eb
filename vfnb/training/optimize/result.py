"""A prompt search's folder, and what the search has found."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import filelock
from pydantic import BaseModel, Field

from vfnb.analysis.comparison import Comparison
from vfnb.engine.launch import Resume
from vfnb.engine.settings import Settings, differences, scoring_differences
from vfnb.records.errors import ResumeError, StorageError
from vfnb.run import Run
from vfnb.store import layout
from vfnb.store.layout import RunState
from vfnb.support.jsonable import jsonable
from vfnb.views.live.prompt_search import search_page, search_text

if TYPE_CHECKING:
    import pandas as pd

JOURNAL = layout.SEARCH_JOURNAL
CANDIDATES = "candidates.json"
STEPS = "steps"
BEST_PROMPT = "best_system_prompt.txt"


class Step(BaseModel):
    digest: str
    """Of its prompt and tasks."""
    rollouts: int
    finished: bool = False


class _Saved(BaseModel):
    format: Literal[1] = 1
    shape: dict[str, Any]
    """What decides the path that gepa takes, given the same scores."""
    settings: Settings
    steps: dict[str, Step] = Field(default_factory=dict)


class Journal:
    """Holds the folder's lock from construction until `close`."""

    def __init__(self, path: Path, shape: dict[str, Any], settings: Settings, resume: Resume) -> None:
        self.path = path
        layout.refuse_other_kinds(path, "prompt search")
        if not (path / JOURNAL).exists() and any(item.name != layout.LOCK for item in path.glob("*")):
            raise ResumeError(f"{path} holds something other than a prompt search. Choose another name.")
        self._lock = filelock.FileLock(path / layout.LOCK, thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise StorageError(f"Another search is writing to {path}. Wait for it, or choose another name.") from None
        except OSError as error:
            raise StorageError(f"Cannot write to {path}: {error.strerror}. Choose another output_dir.") from error
        try:
            self._saved = _Saved(shape=shape, settings=settings)
            if (path / JOURNAL).exists():
                self._take_over(resume)
            self.steps = self._saved.steps
            self.save()
        except BaseException:
            self.close()
            raise

    @property
    def rollouts(self) -> int:
        """A step counts in full once it has begun."""
        return sum(step.rollouts for step in self.steps.values())

    def begin(self, name: str, digest: str, rollouts: int) -> Step:
        if name not in self.steps:
            self.steps[name] = Step(digest=digest, rollouts=rollouts)
            self.save()
        elif self.steps[name].digest != digest:
            raise ResumeError(
                f"Search {self.path.name!r} cannot be resumed: its step {name} was made with another prompt or other "
                f"tasks. Start a new one under another name, from the prompt in {self.path / BEST_PROMPT}."
            )
        return self.steps[name]

    def save(self) -> None:
        # Twice a step, so not indented, which only the slow encoder can do.
        _replace(self.path / JOURNAL, json.dumps(self._saved.model_dump()))

    def publish(self, candidates: list[dict[str, Any]], best_prompt: str) -> None:
        """For people to read. A resume works them out again."""
        _replace(self.path / CANDIDATES, json.dumps(jsonable(candidates), indent=2))
        _replace(self.path / BEST_PROMPT, best_prompt)

    def close(self) -> None:
        self._lock.release()

    def _take_over(self, resume: Resume) -> None:
        name, now = self.path.name, self._saved
        if not resume:
            raise ResumeError(
                f"Search {name!r} exists. Either pass resume=True to continue it, or choose another name."
            )
        try:
            before = _Saved.model_validate(json.loads((self.path / JOURNAL).read_bytes()))
        except ValueError:
            raise StorageError(
                f"{self.path / JOURNAL} is damaged, or from a later vfnb. The runs in {STEPS}/ open without it."
            ) from None
        # Until a step has counted, the first run's own resume deals with a change, such as a mended reward.
        if not any(step.finished for step in before.steps.values()):
            return
        fixed = [f"{key} changed" for key, value in now.shape.items() if before.shape.get(key) != value]
        others = [*differences(before.settings, now.settings), *scoring_differences(before.settings, now.settings)]
        if fixed or (others and resume != "force"):
            listed = "".join(f"\n  {change}" for change in fixed or others)
            force = "" if fixed else ' To rank new scores against the old ones all the same, pass resume="force".'
            raise ResumeError(
                f"Search {name!r} cannot be resumed, because its settings differ:{listed}\n"
                f"Restore them, or use another name.{force}"
            )
        now.steps = before.steps


def _replace(file: Path, text: str) -> None:
    """Whole or not at all."""
    draft = file.with_suffix(".tmp")
    try:
        with draft.open("wb") as stream:
            stream.write(text.encode(errors="replace"))
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise StorageError(f"Cannot write {file}: {error.strerror}. Put that right, then resume.") from error


@dataclass
class Candidate:
    candidate: int
    parent: int | None
    prompt: str
    status: Literal["pending", "rejected", "accepted"] = "pending"
    val_reward: float = math.nan
    val_stderr: float = math.nan
    val_missing: int = 0
    val_outages: int = 0
    rank_score: float = math.nan
    batch_reward: float = math.nan
    parent_batch_reward: float = math.nan


class PromptSearch:
    """The result of `Env.optimize_prompt`. After an interrupt or an error it is in `env.last_search`.

    Attributes:
        comparison: The best prompt (`b`) against the starting one (`a`) on the test tasks, which the search never
            saw. It is the figure to report. None if no prompt beat the starting one, or the search did not finish.
        runs: Each step's Run by name, the reflection model's replies included.
        rollouts: How many of `max_rollouts` have been made.
        state: `running`, `finished`, `stopped` or `failed`.
        path: The search's folder.
    """

    def __init__(self, path: Path, prompt: str, sizes: dict[str, int], max_rollouts: int) -> None:
        self.path = path
        self.state: RunState = "running"
        self.comparison: Comparison | None = None
        self.runs: dict[str, Run] = {}
        self.rollouts = 0
        self._candidates = [Candidate(0, None, prompt)]
        self._sizes, self._max_rollouts = sizes, max_rollouts
        self._activity = "starting"
        self._notes: dict[str, str] = {}

    @property
    def best_prompt(self) -> str:
        """The prompt with the highest `rank_score`. A tie goes to the earlier one."""
        return self._best.prompt

    @property
    def candidates(self) -> "pd.DataFrame":
        """A row per prompt that was tried; row 0 is the starting one.

        `batch_reward` and `parent_batch_reward` are from the train tasks on which it was proposed. If it won there,
        it is `accepted` and has `val_reward`, the mean over the scored validation tasks; `val_missing` counts the
        others, and `val_outages` those of them that an outage cost. `rank_score` is what the search goes by: that mean
        with each other missing score as the lowest one seen.
        """
        import pandas as pd

        frame = pd.DataFrame(self._rows()).astype({"parent": "Int64"})
        return frame[[*frame.columns.drop("prompt"), "prompt"]]

    @property
    def _best(self) -> Candidate:
        accepted = (item for item in self._candidates if item.status == "accepted")
        return max(accepted, key=lambda item: item.rank_score, default=self._candidates[0])

    def _rows(self) -> list[dict[str, Any]]:
        best = self._best
        return [dataclasses.asdict(item) | {"best": item is best} for item in self._candidates]

    def __repr__(self) -> str:
        return search_text(self)

    def _repr_html_(self) -> str:
        return search_page(self)
