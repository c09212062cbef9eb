import json
from pathlib import Path

from tests.endpoint import sums

Path("gsm8k.jsonl").write_text("\n".join(map(json.dumps, sums(60))), encoding="utf-8")


def check(page):
    assert (len(page.explorer.selection), len(page.tasks.selection)) == (200, 60)
