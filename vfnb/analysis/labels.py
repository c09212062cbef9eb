"""Labels on a run's episodes, and the random samples that they are best given to."""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vfnb.analysis.summary import as_number
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.store.labels import Draw, Label, SavedLabels, save_labels
from vfnb.store.saved_run import SavedRun
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line
from vfnb.tasks.taskset import whole_number

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["episode_id", "task_idx", "rollout"]

_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "right", "correct", "pass", "good"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n", "wrong", "incorrect", "fail", "bad"], 0.0),
    **dict.fromkeys(["", "na", "nan", "n/a", "#n/a", "none", "null"], None),
}

drawn_here: defaultdict[Path, set[Draw]] = defaultdict(set)
"""The samples that this process has drawn from each run. They are saved with its next labels."""


def sample(run: SavedRun, n: int, seed: int) -> list[Slot]:
    draw = whole_number(seed, "seed", least=0), whole_number(n, "n", least=1)
    drawn_here[run.path].add(draw)
    chosen = members(run, draw)
    return [entry.slot for entry in run.entries() if entry.slot[:3] in chosen]


def members(run: SavedRun, draw: Draw) -> set[tuple[str, int, int]]:
    """A sample's episodes. Each has a rank of its own, so a replay or a larger sample has the same ones."""
    seed, n = draw
    places = {entry.slot[:3]: (seed, entry.task_idx, *entry.slot[1:3]) for entry in run.entries()}
    return set(heapq.nsmallest(n, places, lambda episode: hashlib.sha256(b"%d %d %d %d" % places[episode]).digest()))


def label(run: SavedRun, labels: Any, name: str) -> None:
    if not (isinstance(labels, Mapping) or (hasattr(labels, "items") and labels.ndim == 1)):
        raise ConfigError(f"label takes a dict or a Series by episode_id, not a {type(labels).__name__}.")
    first_ids = _first_ids(run)
    given: dict[str, Label | None] = {}
    for episode_id, value in labels.items():
        if episode_id not in first_ids:
            fix = 'Key the labels by episode_id, as `frame.set_index("episode_id")["label"]` does. None was saved.'
            raise ConfigError(f"This run has no episode {one_line(repr(episode_id), 50)}. {fix}")
        given[first_ids[episode_id]] = _checked(value)
    save(run, name, given)


def save(run: SavedRun, name: str, labels: dict[str, Label | None]) -> None:
    if not isinstance(name, str) or not name.strip() or name in COLUMNS:
        raise ConfigError(f'The labels need a name other than {", ".join(COLUMNS)}, such as "correct"; not {name!r}.')
    save_labels(run, name, labels, drawn_here[run.path] - SavedLabels.of(run).draws)


def _first_ids(run: SavedRun) -> dict[str, str]:
    """For each row's id, that of its first repeat, which is the id that the episode has in the replay's source."""
    found = run.collect(lambda row, entry: (row["id"], entry.slot))
    firsts = {slot[:3]: episode_id for episode_id, slot in reversed(found)}
    return {episode_id: firsts[slot[:3]] for episode_id, slot in found}


def _checked(value: Any) -> Label | None:
    import pandas as pd

    plain = None if pd.isna(value) is True else jsonable(value)
    if not isinstance(plain, bool | int | float | str | None) or (isinstance(value, float) and math.isinf(value)):
        raise ConfigError(f"A label is a bool, a number or text, not {one_line(repr(value), 50)}. None was saved.")
    return plain


def labels_frame(run: SavedRun) -> "pd.DataFrame":
    import pandas as pd

    saved = SavedLabels.of(run).by_name
    found = run.collect(lambda row, entry: (row["id"], entry.task_idx, entry.slot.rollout)) if saved else []
    frame = pd.DataFrame([item for item in found if any(item[0] in given for given in saved.values())], columns=COLUMNS)
    for name, given in saved.items():
        frame[name] = [given.get(episode_id) for episode_id in frame["episode_id"]]
    return frame


def label_as_number(value: Any) -> float | None:
    """None for a blank label."""
    import pandas as pd

    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    number = as_number(value)
    if number is None and pd.isna(value) is not True:
        raise ConfigError(
            f"The label {one_line(repr(value), 50)} is not a number, a bool or a word such as yes or no. Give each "
            'word a number first, as in `run.episodes["label"].map({"great": 1, "poor": 0})`.'
        )
    return number
