"""The records of a prompt search: its arguments and plan, the journal in its folder, and what it has found.

`optimize.py` carries the search out.
"""

import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from vfnb.analysis.comparison import Comparison
from vfnb.analysis.outcomes import grouped
from vfnb.engine.launch import RunRequest
from vfnb.engine.resume import Resume
from vfnb.engine.settings import RECORD, Settings, differences, scoring_differences
from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.errors import ConfigError, ResumeError, StorageError
from vfnb.records.task_data import opening_messages, to_json
from vfnb.records.trace import checked_number
from vfnb.rollout.context import EnvSpec, env_spec_of
from vfnb.run import Run
from vfnb.store.layout import SEARCH_JOURNAL, RunState
from vfnb.store.writer import LockedFolder, run_path, write_json, write_whole
from vfnb.support.importing import require
from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import Taskset, as_taskset, new_view, whole_number
from vfnb.views import html
from vfnb.views.cards.prompt_search import as_text, card

if TYPE_CHECKING:
    import pandas as pd

    from vfnb.env import Env

_MOST_BY_DEFAULT = {"test": 50, "val": 30, "train": 100}
_READ_OF_AN_ENDLESS_TASKSET = 1000
_LABELS = ("idx", "id", "name", "system_prompt")

STEPS = "steps"
BEST_PROMPT = "best_system_prompt.txt"


class SearchRequest:
    """The arguments of `Env.optimize_prompt`, checked."""

    def __init__(
        self,
        *,
        model: Model,
        reflection_model: Model,
        max_rollouts: int,
        num_train: int | None,
        num_val: int | None,
        num_test: int | None,
        batch_size: int,
        max_reward: float | None,
        reflection_columns: str | Sequence[str] | None,
        seed: int,
        concurrency: int,
        sampling: Mapping[str, Any] | None,
        name: str | None,
        output_dir: str | os.PathLike[str],
        resume: Resume,
    ) -> None:
        self.run = RunRequest(model, None, 1, concurrency, sampling, name, output_dir, resume, None, None)
        try:
            self.reflection_model = checked_model(reflection_model)
        except ConfigError as error:
            raise ConfigError(f"reflection_{error}") from None
        self.max_rollouts = whole_number(max_rollouts, "max_rollouts", least=1)
        self.batch_size = whole_number(batch_size, "batch_size", least=1)
        self.seed = whole_number(seed, "seed", least=0)
        asked = {"train": num_train, "val": num_val, "test": num_test}
        self.sizes = {key: None if n is None else whole_number(n, f"num_{key}", least=1) for key, n in asked.items()}
        self.max_reward = None if max_reward is None else checked_number(max_reward, "max_reward", 1)
        self.columns = [reflection_columns] if isinstance(reflection_columns, str) else reflection_columns
        if not isinstance(self.columns, list | tuple | None) or not all(isinstance(c, str) for c in self.columns or ()):
            raise ConfigError(f'reflection_columns takes names, as in ["answer", "hint"], not {reflection_columns!r}.')


class SearchPlan:
    """A search that is ready to start: its folder, starting prompt and tasks, and what a resume must match."""

    def __init__(self, request: SearchRequest, env: "Env", abandoned: threading.Event) -> None:
        require("gepa", extra="optimize", purpose="A prompt search")
        check_keys(request.reflection_model)
        env_spec, taskset = env_spec_of(env), as_taskset(env.tasks)
        self.splits, self.repeats = split(taskset, env_spec, request.sizes, request.seed, abandoned)
        drawn = [task for tasks in self.splits.values() for task in tasks]
        self.prompt = starting_prompt(env_spec, drawn)
        resolved = request.run.resolve(env_spec, subset(taskset, drawn), abandoned)
        if all(env_spec.role(name).system_prompt is not None for name in resolved.context.role_names or ["agent"]):
            raise ConfigError(
                "Every role of the flow has a system_prompt of its own, so the Env's would change nothing. "
                "Move the one to improve from its role to env.system_prompt."
            )
        self.batch_size = min(request.batch_size, len(self.splits["train"]))
        val, test = len(self.splits["val"]), len(self.splits["test"])
        least = 2 * (self.batch_size + val + test)
        if least > request.max_rollouts:
            raise ConfigError(
                f"max_rollouts is {request.max_rollouts:,}, and trying one new prompt takes {least:,}: it and the "
                f"starting prompt each get {self.batch_size:,} train, {val:,} validation and {test:,} test tasks. "
                "Raise max_rollouts, or lower num_val or num_test."
            )
        self.shape = {
            "the starting prompt": self.prompt,
            "the tasks or their split": digest({key: [t.hash for t in tasks] for key, tasks in self.splits.items()}),
            "seed": request.seed,
            "batch_size": self.batch_size,
            "max_reward": request.max_reward,
            "the version of gepa": importlib.metadata.version("gepa"),
        }
        self.settings: Settings = resolved.config[RECORD]
        self.path = run_path(request.run.output_dir, request.run.name, env_spec.name, "optimize")


def subset(taskset: Taskset, tasks: list[AnyTask]) -> Taskset:
    """A taskset of these tasks, with the tools and config of the one that they came from."""
    return new_view(taskset, lambda: tasks, "filter", None, bounded=True)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def split(
    taskset: Taskset, env_spec: EnvSpec, asked: dict[str, int | None], seed: int, abandoned: threading.Event
) -> tuple[dict[str, list[AnyTask]], int]:
    """The tasks of each split, and how many were left out as repeats.

    The draw depends on what the tasks say and on `seed`, and not on their order.
    """
    enough = max(_READ_OF_AN_ENDLESS_TASKSET, 2 * sum(size or 0 for size in asked.values()))
    source = taskset if taskset.bounded else taskset.take(enough)
    tasks = list(itertools.takewhile(lambda _: not abandoned.is_set(), source))
    distinct = grouped(tasks, _wording)
    is_one_question = env_spec.flow.scores_a_reply and not env_spec.tools and all(type(task) is Task for task in tasks)
    # A game or a repository may give every task the same opening, and hold the difference in a field.
    by_fields = {} if is_one_question else grouped(tasks, _fields)
    if len(by_fields) > 2 * len(distinct):
        distinct = by_fields
    drawn = (distinct[key][0] for key in sorted(distinct, key=lambda key: digest([seed, key])))
    sizes = _sizes(asked, len(distinct), len(tasks))
    return {name: list(itertools.islice(drawn, size)) for name, size in sizes.items()}, len(tasks) - len(distinct)


def starting_prompt(env_spec: EnvSpec, tasks: Iterable[AnyTask]) -> str:
    if env_spec.system_prompt is not None:
        return env_spec.system_prompt
    openings = (opening_messages(task.data, None)[:1] for task in tasks)
    own = {first[0].text if first and first[0].role == "system" else "" for first in openings}
    if len(own) > 1:
        raise ConfigError(
            f"The tasks have {len(own):,} different system prompts, and the search puts one in place of them all. "
            "If that is what you want, give the one to start from as env.system_prompt."
        )
    return own.pop()


def _wording(task: AnyTask) -> str:
    """A digest of a task's prompt, letter case and spacing aside."""
    said = (message.content for message in opening_messages(task.data, None) if message.role != "system")
    return digest([" ".join(item.casefold().split()) if isinstance(item, str) else repr(item) for item in said])


def _fields(task: AnyTask) -> str:
    return digest({name: value for name, value in to_json(task.data).items() if name not in _LABELS})


def _sizes(asked: dict[str, int | None], distinct: int, total: int) -> dict[str, int]:
    """The size of each split. Those that were not given share what is left."""
    sizes = {name: asked[name] or 0 for name in _MOST_BY_DEFAULT}
    unset = [name for name, size in sizes.items() if not size]
    needed = sum(sizes.values()) + len(unset)
    if needed > distinct:
        repeats = f", once {count(total - distinct, 'repeat')} are left out" if total > distinct else ""
        raise ConfigError(
            f"The train, validation and test splits need {needed:,} different tasks, and there are only "
            f"{distinct:,}{repeats}. Add tasks, or lower num_train, num_val or num_test."
        )
    for position, name in enumerate(unset):
        sizes[name] = min(_MOST_BY_DEFAULT[name], (distinct - sum(sizes.values())) // (len(unset) - position))
    return sizes


class Step(BaseModel):
    """The journal's entry for one run of a search."""

    digest: str
    """Of its prompt and tasks."""
    rollouts: int
    finished: bool = False


class _Saved(BaseModel):
    """The contents of `search.json`."""

    format: Literal[1] = 1
    shape: dict[str, Any]
    """What decides the path that gepa takes, given the same scores."""
    settings: Settings
    steps: dict[str, Step] = Field(default_factory=dict)


class Journal(LockedFolder):
    """A search's folder, with the record of the steps that it has begun, from which it resumes."""

    def __init__(self, plan: SearchPlan) -> None:
        super().__init__(plan.path, "prompt search")
        self._saved = _Saved(shape=plan.shape, settings=plan.settings)
        self.steps = self._saved.steps

    def open(self, resume: Resume) -> None:
        if (self.path / SEARCH_JOURNAL).exists():
            self._take_over(resume)
        self._save()

    @property
    def rollouts(self) -> int:
        """A step counts in full once it has begun."""
        return sum(step.rollouts for step in self.steps.values())

    def begin(self, name: str, digest: str, rollouts: int) -> Step:
        if name not in self.steps:
            self.steps[name] = Step(digest=digest, rollouts=rollouts)
            self._save()
        elif self.steps[name].digest != digest:
            raise ResumeError(
                f"Search {self.path.name!r} cannot be resumed: its step {name} was made with another prompt or other "
                f"tasks. Start a new one under another name, from the prompt in {self.path / BEST_PROMPT}."
            )
        return self.steps[name]

    def finish(self, name: str) -> None:
        if not self.steps[name].finished:
            self.steps[name].finished = True
            self._save()

    def publish(self, search: "SearchState") -> None:
        """Write the candidates, for people to read. A resume works them out again."""
        with self.explained():
            write_json(self.path / "candidates.json", search.rows())
            write_whole(self.path / BEST_PROMPT, search.best.prompt.encode(errors="replace"))

    def _save(self) -> None:
        # Twice a step, so not indented, which only the slow encoder can do.
        with self.explained():
            write_whole(self.path / SEARCH_JOURNAL, json.dumps(self._saved.model_dump()).encode())

    def _take_over(self, resume: Resume) -> None:
        name, now = self.path.name, self._saved
        if not resume:
            raise ResumeError(
                f"Search {name!r} exists. Either pass resume=True to continue it, or choose another name."
            )
        try:
            before = _Saved.model_validate(json.loads((self.path / SEARCH_JOURNAL).read_bytes()))
        except ValueError:
            raise StorageError(
                f"{self.path / SEARCH_JOURNAL} is damaged, or from a later vfnb. The runs in {STEPS}/ open without it."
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
        self.steps.update(before.steps)


@dataclass
class Candidate:
    """A prompt that the search tried, and its scores. It is a row of `PromptSearch.candidates`."""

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


@dataclass
class SearchState:
    """What a search has found so far, and what it is doing."""

    path: Path
    candidates: list[Candidate]
    sizes: dict[str, int]
    max_rollouts: int
    rollouts: int = 0
    state: RunState = "running"
    activity: str = "starting"
    comparison: Comparison | None = None
    runs: dict[str, Run] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """By topic."""

    @property
    def best(self) -> Candidate:
        accepted = (item for item in self.candidates if item.status == "accepted")
        return max(accepted, key=lambda item: item.rank_score, default=self.candidates[0])

    def rows(self) -> list[dict[str, Any]]:
        best = self.best
        return [asdict(item) | {"best": item is best} for item in self.candidates]


class PromptSearch:
    """The result of `Env.optimize_prompt`. After an interrupt or an error it is in `env.last_search`."""

    def __init__(self, found: SearchState) -> None:
        self._found = found
        self.path = found.path
        """The search's folder."""
        self.runs = found.runs
        """Each step's Run by name, the reflection model's replies included."""

    @property
    def comparison(self) -> Comparison | None:
        """The best prompt (`b`) against the starting one (`a`) on the test tasks, which the search never saw.

        It is the figure to report. None if no prompt beat the starting one, or the search did not finish.
        """
        return self._found.comparison

    @property
    def rollouts(self) -> int:
        """How many of `max_rollouts` have been made."""
        return self._found.rollouts

    @property
    def state(self) -> RunState:
        """`running`, `finished`, `stopped` or `failed`."""
        return self._found.state

    @property
    def best_prompt(self) -> str:
        """The prompt with the highest `rank_score`. A tie goes to the earlier one."""
        return self._found.best.prompt

    @property
    def candidates(self) -> "pd.DataFrame":
        """A row per prompt that was tried; row 0 is the starting one.

        `batch_reward` and `parent_batch_reward` are from the train tasks on which it was proposed. If it won there,
        it is `accepted` and has `val_reward`, the mean over the scored validation tasks; `val_missing` counts the
        others, and `val_outages` those of them that an outage cost. `rank_score` is what the search goes by: that mean
        with each other missing score as the lowest one seen.
        """
        import pandas as pd

        frame = pd.DataFrame(self._found.rows()).astype({"parent": "Int64"})
        return frame[[*frame.columns.drop("prompt"), "prompt"]]

    def __repr__(self) -> str:
        return as_text(self._found)

    def _repr_html_(self) -> str:
        return html.page(card(self._found))


def state_of(search: PromptSearch) -> SearchState:
    return search._found
