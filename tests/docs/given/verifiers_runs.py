from pathlib import Path

from tests.store.foreign import folder, single

PACKAGE = """
import vfnb as vf

def load():
    rows = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(2)]
    return vf.Env(rows, rewards=[vf.graders.exact])
"""

folder([single(0, "1"), single(1, "wrong", {"exact": 0.5})], "sums--gpt-6-luna--null--1a2b3c4d")
Path("sums.py").write_text(PACKAGE, encoding="utf-8")


def check(page):
    assert (page.run.summary().mean, page.rescored.summary().mean) == (0.75, 0.5)
    assert page.stricter.summary().mean == 0.5
    assert page.comparison.difference == 0.25
