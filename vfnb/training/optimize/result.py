"""What a prompt search has found."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vfnb.analysis.comparison import Comparison
from vfnb.run import Run
from vfnb.store.layout import RunState
from vfnb.views.prompt_search import search_page, search_text

if TYPE_CHECKING:
    import pandas as pd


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
