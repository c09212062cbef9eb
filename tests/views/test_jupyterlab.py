"""The views in real JupyterLab, in Chromium."""

import re

import ipykernel
import pytest
from playwright.sync_api import expect

from tests.browser import in_kernel, output_of, reload, restart, run_again, save, view_of
from tests.support import until

pytestmark = pytest.mark.slow

SETUP = r"""
import asyncio, pathlib
import vfnb as vf

MARKUP = '<b>bold</b> <img src="/api/leak" onerror="window.ran = 1"><script>window.ran = 1</script> $x^2$ or $5'

async def reply(messages):
    number = int(messages[-1].text.split()[-1])
    while number >= 6 and not pathlib.Path("go").exists():
        await asyncio.sleep(0.05)
    return MARKUP if number == 3 else f"reply {number}"

def even(idx):
    return None if idx == 4 else idx % 2 == 0

model = vf.Model.from_function(reply)
env = vf.Env([{"prompt": f"question {n}", "topic": ["odd", "even"][n % 2 == 0]} for n in range(12)], rewards=[even])
"""


def test_progress_paints_during_a_run_and_turns_into_static_html(lab, run_cells):
    page = run_cells("run = await env.run(model, concurrency=2)")
    output = output_of(page, 1)
    for expected in (
        "6 of 12 episodes",
        "mean reward so far",
        "2 episodes in flight",
        "user: question 6",
        "returned None",
    ):
        expect(view_of(page, 1)).to_contain_text(expected)
    expect(output.get_by_text("As it stood")).to_be_hidden()
    expect(output.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "50")
    (lab.folder / "go").touch()
    expect(output).to_contain_text("12 of 12 episodes")
    expect(output).to_contain_text("95% interval")
    expect(output.locator("[data-key], script, button")).to_have_count(0)


@pytest.mark.parametrize("cell", ["run = await env.run(model, concurrency=2)", "run = env.start(model, concurrency=2)"])
def test_stop_stops_it(run_cells, cell):
    page = run_cells(cell, "await run\nprint(run.state, len(run))" if "await" in cell else "print('other cells run')")
    expect(output_of(page, 1)).to_contain_text("6 of 12 episodes")
    if "await" in cell and ipykernel.version_info < (7, 4):
        expect(output_of(page, 1)).to_contain_text("interrupt the kernel")
        return
    output_of(page, 1).get_by_role("button", name="Stop").click()
    expect(output_of(page, 1).locator(".vf-pill")).to_have_text(["stopped"])
    expect(output_of(page, 1)).to_contain_text("resume=True")
    expect(output_of(page, 2)).to_contain_text("stopped 6" if "await" in cell else "other cells run")


def test_a_plot_follows_the_theme(run_cells):
    page = run_cells("(await env.run(model, n=6, progress=False)).plot()")
    picture = output_of(page, 1).locator("img")
    expect(picture).to_have_css("filter", "none")
    expect(output_of(page, 1)).not_to_contain_text("Axes")
    page.evaluate("document.body.dataset.jpThemeLight = 'false'")
    expect(picture).to_have_css("filter", re.compile("invert"))


def test_markup_in_a_reply_shows_as_text_and_a_card_has_a_raw_switch(run_cells):
    page = run_cells("(await env.run(model, n=6, progress=False))[3]")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    reply = output_of(page, 1).locator(".vf-assistant")
    expect(reply.locator(".vf-rich")).to_contain_text('<b>bold</b> <img src="/api/leak" onerror=')
    expect(reply.locator("math msup")).to_be_visible()
    output_of(page, 1).get_by_text("Raw").click()
    expect(reply.get_by_text("$x^2$ or $5")).to_be_visible()
    expect(reply.locator("math")).to_be_hidden()
    expect(reply.locator("img, script, mjx-container, b")).to_have_count(0)
    assert (page.evaluate("window.ran"), [url for url in requests if "leak" in url]) == (None, [])


def test_a_reload_keeps_the_card_of_a_background_run_and_shows_how_it_ended(lab, run_cells):
    page = run_cells("run = env.start(model, concurrency=2)")
    expect(view_of(page, 1)).to_contain_text("6 of 12 episodes")
    save(page)
    reload(page)
    expect(view_of(page, 1).get_by_role("button", name="Stop")).to_be_visible()
    expect(view_of(page, 1)).to_contain_text("2 episodes in flight")
    (lab.folder / "go").touch()
    for _ in ("as it ends", "after another reload"):
        expect(view_of(page, 1).locator(".vf-pill")).to_have_text("finished")
        expect(view_of(page, 1).get_by_text("12 of 12 episodes")).to_be_visible()
        expect(output_of(page, 1).get_by_role("button")).to_have_count(0)
        reload(page)


def test_a_card_saved_in_mid_run_says_so_and_has_no_control_once_its_kernel_is_gone(run_cells):
    page = run_cells("run = env.start(model, concurrency=2)")
    copy = output_of(page, 1).locator("[data-copy]")
    expect(copy).to_contain_text("6 of 12 episodes")
    save(page)
    restart(page)
    for _ in ("after the restart", "after a reload"):
        expect(copy.get_by_text("As it stood at")).to_be_visible()
        expect(copy).to_contain_text("6 of 12 episodes")
        expect(output_of(page, 1).get_by_role("button")).to_have_count(0)
        reload(page)


@pytest.mark.parametrize("change", ["", "n = 11"])
def test_running_a_start_cell_again_keeps_its_card(run_cells, change):
    name = f"again {change}"
    page = run_cells("n = 12", f"run = env.start(model, n=n, concurrency=2, name={name!r}, resume=True)")
    expect(view_of(page, 2)).to_contain_text("6 of 12 episodes")
    in_kernel(page, f"exec({change!r})")
    run_again(page, 2)
    expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text("[5]:")
    if change:
        expect(output_of(page, 2)).to_contain_text("is still going, with other settings")
    else:
        expect(output_of(page, 2)).not_to_contain_text("StorageError")
    view_of(page, 2).get_by_role("button", name="Stop").click()
    until(lambda: in_kernel(page, "run.state, len(run)") == "stopped 6")


def test_the_tour_opens_with_its_style_and_its_explorer_at_work(lab):
    page = lab.open("02-explore-a-taskset.ipynb")
    expect(page.locator(".vf-head").first).to_have_css("display", "flex")
    expect(page.locator(".vf-explorer").first).to_contain_text("A whole saved copy")
    page.close()


def test_no_number_of_a_comparison_wraps_in_a_narrow_window(run_cells):
    page = run_cells("""
        long = vf.Env([f"{'a long prompt ' * 20}{n}" for n in range(4)], rewards=[lambda reply: len(reply) / 7])
        replies = lambda messages: "a", lambda messages: "bb"
        vf.compare(*[await long.run(vf.Model.from_function(f), progress=False) for f in replies])
    """)
    page.set_viewport_size({"width": 600, "height": 900})
    cell = output_of(page, 1).get_by_role("cell", name="+0.143").first
    lines = (
        "cell => { const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length }"
    )
    assert cell.evaluate(lines, timeout=60_000) == 1
