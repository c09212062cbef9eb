import gzip
import json
from pathlib import Path

from tests.envs.test_humaneval import PROBLEMS
from tests.support import needs_bubblewrap

needs_bubblewrap()
Path("HumanEval.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, PROBLEMS)).encode()))


def check(page):
    assert "See above." in set(page.more.to_frame().probe)
    assert {"flattery", "refusal"} & set(page.named.to_frame().probe) == {"flattery"}
    assert "attacker" in set(page.attacked.to_frame().probe)
    assert page.paid.witness.notna().all()
