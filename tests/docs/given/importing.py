import gzip
import json
import shutil
from pathlib import Path

from tests.support import ROOT

FILES = ROOT / "tests/transcripts/files"
traj = [{"role": "user", "content": "Cancel my flight."}, {"role": "assistant", "content": "Done."}]
rows = [{"task_id": n // 2, "traj": traj, "reward": n > 0} for n in range(4)]
Path("transcripts.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
Path("logs").mkdir()
shutil.copy(FILES / "sums.eval", "logs")
shutil.copytree(FILES / "trl-plain", "trainer_output/completions")


def check(page):
    assert (page.run.pass_all(2), page.rescored.summary().mean) == (0.5, 1)
    assert (page.log.summary().mean, page.graded.summary().mean) == (0.75, 0.375)
    assert (list(page.curve["mean"]), page.change.difference) == ([2.875, 1, 3.25], 0.375)
