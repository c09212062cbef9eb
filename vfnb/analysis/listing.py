"""A folder of runs as a DataFrame."""

import os
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from vfnb.analysis.outcomes import Measure, planned_episodes, repeats_of
from vfnb.analysis.summary import summarise
from vfnb.records.errors import VfnbError, VfnbWarning
from vfnb.records.trace import STATUSES
from vfnb.store.journal import Spending
from vfnb.store.saved_run import SavedRun, runs_under

_RUNS = ["name", "created", "env", "model", "state", "episodes", "planned", "mean", "stderr", *STATUSES, "path"]
_RUNS += ["tags", "system_prompt", "cost"]


def list_runs(folder: str | os.PathLike[str]) -> pd.DataFrame:
    root = Path(folder).expanduser().resolve()
    records = []
    for path in runs_under(root) if root.is_dir() else ():
        try:
            records.append(_describe(SavedRun.open(path), path.relative_to(root).as_posix()))
        except (VfnbError, OSError) as error:
            warnings.warn(f"Left out {path.name}: {error}", VfnbWarning, stacklevel=3)
    columns = _RUNS + ["repeats", "unscored_repeats"] * any(record["repeats"] > 1 for record in records)
    return pd.DataFrame(records, columns=columns).sort_values("created", ascending=False, ignore_index=True)


def _describe(run: SavedRun, name: str) -> dict[str, Any]:
    manifest, settings, summary = run.manifest(), run.facts(), summarise(run, Measure())
    counts: dict[str, int] = {name: getattr(summary, name) for name in STATUSES}
    return {
        "name": name,
        "created": pd.Timestamp(manifest.created, unit="s", tz="UTC").floor("ms"),
        "env": settings.get("env", {}).get("id"),
        "model": settings.get("model"),
        "state": manifest.state,
        "episodes": sum(counts.values()),
        "planned": planned_episodes(run),
        "mean": summary.mean,
        "stderr": summary.stderr,
        **counts,
        "path": str(run.path),
        "tags": manifest.tags,
        "system_prompt": settings.get("env", {}).get("system_prompt"),
        "cost": Spending.of(run).total().whole_cost,
        "repeats": repeats_of(run),
        "unscored_repeats": summary.unscored_repeats,
    }
