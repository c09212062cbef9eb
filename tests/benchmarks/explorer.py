"""The explorer on large runs, in real JupyterLab and Chromium."""

import random
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import expect

import vfnb as vf
from tests.browser import chromium, command, in_kernel, jupyterlab, view_of, wait_until_idle

UNTIL_PAINTED = """async (root, [selector, action]) => {
    const began = performance.now(), node = root.querySelector(selector);
    if (action === "click") node.click(); else node.scrollTop += 1e6;
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - began;
}"""
STEPS = {
    "filter": (".vf-values [title=money]", "click"),
    "sort": ("[title='Sort by reward']", "click"),
    "scroll": (".vf-list", "scroll"),
}


def make_run(folder, episodes):
    """Prompts of 40 words and replies of 80, which all differ."""
    chance = random.Random(episodes)
    words = [chance.randbytes(3).hex() for _ in range(5000)]

    async def reply(messages):
        return " ".join(["the", *chance.choices(words, k=80)])

    async def score():
        return chance.random()

    topics = ["money", "time", "distance"]
    rows = [{"prompt": " ".join(chance.choices(words, k=40)), "topic": topics[n % 3]} for n in range(episodes // 4)]
    work = vf.Env(rows, rewards=[score]).run(
        vf.Model.from_function(reply), rollouts=4, output_dir=folder, progress=False
    )
    return vf.wait(work).path


def opened(lab, episodes):
    """The viewer with every row, and the seconds until its first picture and until then."""
    lab.write(name := f"{episodes}.ipynb", "run.explore()")
    page = lab.open(name)
    in_kernel(page, f"len((run := __import__('vfnb').open_run({str(make_run(lab.folder, episodes))!r})).episodes)")
    began = time.perf_counter()
    command(page, "notebook:run-all-cells")
    view = view_of(page, 0)
    view.get_by_role("grid").wait_for()
    first = time.perf_counter() - began
    expect(view.get_by_role("status")).to_contain_text(f"{episodes:,} episodes")
    whole = time.perf_counter() - began
    wait_until_idle(page)
    return view, first, whole


def race(bench):
    with chromium() as browser, jupyterlab(browser, Path(bench.folder)) as lab:
        view, first, whole = opened(lab, 200_000)
        times = {name: median(view.evaluate(UNTIL_PAINTED, step) for _ in range(7)) for name, step in STEPS.items()}
        bench.show(
            "The explorer on 200,000 episodes, once the frame is built", {"opens": first, "all rows": whole}, "s"
        )
        for name, milliseconds in times.items():
            bench.judge(f"ms to {name}", milliseconds, 100)
        view, _, _ = opened(lab, 20_000)
        began = time.perf_counter()
        view.get_by_role("searchbox").fill("the")
        view.get_by_role("button", name="text the").wait_for()
        bench.judge("seconds to search 20,000 for a word that all have", time.perf_counter() - began, 1)
