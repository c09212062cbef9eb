"""The explorer in real JupyterLab, and the export with no network, in Chromium."""

import base64
import io
import random
import re

import nbformat
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import expect

import vfnb as vf
from tests.browser import command, in_kernel, output_of, reload, restart, save, view_of
from tests.support import calls_tools, says, scripted, until
from tests.views.test_html import HOSTILE
from vfnb.support.text import figure, signed
from vfnb.views.explorer import explorer

pytestmark = pytest.mark.slow

SETUP = r"""
import asyncio, pathlib, random
import vfnb as vf
from tests.support import scripted

REWARDS = [[1, 0.5], [None, 0], ["fail", 0.25], *[[1, 1]] * 3]
FIELDS = [{"topic": ["even", "odd"][n % 2]} for n in range(6)]

def many(tasks):
    "Replies that do not compress, so that a snapshot cannot hold them all."
    words = lambda m: f"{random.Random(m[-1].text).randbytes(1500).hex(' ', 4)} said to {m[-1].text}."
    env = vf.Env([f"question {n}" for n in range(tasks)], rewards=[lambda idx: idx % 2])
    return vf.wait(env.run(vf.Model.from_function(words), progress=False))
"""


class Viewer:
    def __init__(self, root):
        self.root, self.page = root, root.page
        self.list, self.figures = root.get_by_role("grid"), root.get_by_role("status")
        self.rows, self.footer = root.locator(".vf-rows > .vf-row"), root.locator(".vf-footer")
        self.first, self.second = (root.locator(".vf-pane").nth(side) for side in range(2))
        self.search = root.get_by_role("searchbox")

    def lists(self, *places):
        """Each as `task rollout`."""
        for column in range(len(places[0].split()) if places else 1):
            cells = self.rows.locator(f"> :nth-child({column + 1})")
            expect(cells).to_have_text([place.split()[column] for place in places])

    def press(self, label):
        self.root.get_by_role("button", name=label).first.click()

    def choose(self, facet, value):
        self.root.get_by_role("group", name=facet, exact=True).get_by_title(value, exact=True).click()

    def sort(self, column):
        self.root.get_by_title(f"Sort by {column}", exact=True).click()

    def drag(self, facet, start, end):
        bars = self.root.get_by_role("group", name=facet, exact=True).locator(".vf-bars")
        bars.scroll_into_view_if_needed()
        box = bars.bounding_box()
        self.page.mouse.move(box["x"] + start * box["width"], box["y"] + 10)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + end * box["width"], box["y"] + 10, steps=4)
        self.page.mouse.up()

    def shows(self, summary):
        low, high = map(figure, summary.interval)
        expect(self.figures).to_contain_text(f"{figure(summary.mean)} mean")
        expect(self.figures).to_contain_text(f"95% interval {low} to {high}")


def connected(page, cell=1):
    viewer = Viewer(view_of(page, cell))
    expect(viewer.footer).to_contain_text("explorer.selection")
    return viewer


def says_in_kernel(page, expression, expected):
    until(lambda: in_kernel(page, expression) == expected)


@pytest.fixture
def offline(browser, tmp_path):
    """Opens a run's export, or any other explorer's HTML, from a file with no network."""
    context, faults = browser.new_context(offline=True, viewport={"width": 1400, "height": 900}), []

    def open_page(shown):
        file = tmp_path / f"{len(context.pages)}.html"
        if isinstance(shown, vf.Run):
            shown.export(file)
        else:
            file.write_text(f'<!DOCTYPE html><meta charset="utf-8">{shown._repr_html_()}', encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: faults.append(request.url) if request.url != file.as_uri() else None)
        page.goto(file.as_uri())
        viewer = Viewer(page.locator(".vf-explorer"))
        expect(viewer.footer).to_contain_text("saved copy")
        return viewer

    yield open_page
    context.close()
    assert faults == []


def test_the_list_the_mean_and_the_selection_follow_the_mouse_and_the_keys(run_cells):
    page = run_cells("explorer = scripted(REWARDS, fields=FIELDS).explore()\nexplorer", "1")
    viewer = connected(page)
    chosen = "[(e.task.data.idx, e.rollout) for e in explorer.selection]"
    expect(viewer.figures).to_contain_text("leaves out 1 unscored, 1 failed")
    expect(viewer.first).to_contain_text("Task 0, rollout 0")
    expect(output_of(page, 1).locator("[data-copy]")).to_be_hidden()

    viewer.drag("reward", 0.2, 0.6)
    viewer.lists("0 1", "2 1")
    expect(viewer.figures).to_contain_text("0.375 mean reward")
    says_in_kernel(page, chosen, "[(0, 1), (2, 1)]")
    viewer.press("reward 0.25 to 0.5")
    viewer.choose("status", "unscored")
    viewer.lists("1 0")
    expect(viewer.first).to_contain_text("returned None")
    viewer.choose("status", "unscored")
    viewer.choose("topic", "odd")
    says_in_kernel(page, "len(explorer.selection), f'{explorer.selection.summary().mean:.3f}'", "6 0.667")
    expect(viewer.figures).to_contain_text("0.667 mean reward")
    viewer.rows.nth(2).get_by_title("List only this task").click()
    viewer.lists("3 0", "3 1")
    viewer.press("task 3")
    viewer.press("topic odd")
    says_in_kernel(page, "len(explorer.selection)", "12")

    viewer.sort("reward")
    expect(viewer.first).to_contain_text("Task 1, rollout 1")
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "x", "d", "d"):
        page.keyboard.press(key)
    expect(viewer.first).to_contain_text("Task 2, rollout 1")
    page.keyboard.press("ArrowLeft")
    says_in_kernel(page, "explorer.episode.task.data.idx, explorer.episode.status", "2 failed")
    cells = "(({content}) => [content.activeCellIndex, content.widgets.length])(window.jupyterapp.shell.currentWidget)"
    assert page.evaluate(cells) == [1, 3]

    viewer.press("Group by task")
    viewer.lists("1", "2", "0", "3", "4", "5")
    expect(viewer.rows.nth(2)).to_contain_text("0.750")
    expect(viewer.rows.nth(2).locator(".vf-square")).to_have_count(2)


def test_a_large_run_is_read_from_the_kernel_and_survives_a_restart_as_a_partial_copy(lab, run_cells):
    page = run_cells("explorer = many(1200).explore()\nexplorer", "print('done')")
    viewer = connected(page)
    expect(output_of(page, 2)).to_contain_text("done")
    viewer.list.press("End")
    expect(viewer.first).to_contain_text("said to question 1199.")
    expect(viewer.rows.last).to_contain_text("question 1199")
    assert viewer.rows.count() < 40
    viewer.search.fill("SAID to question 1150.")
    viewer.lists("1150")
    expect(viewer.first.locator("mark")).to_have_text("said to question 1150.")
    says_in_kernel(page, "explorer.selection[0].task.data.idx", "1150")
    viewer.search.fill("")
    says_in_kernel(page, "len(explorer.selection)", "1200")
    save(page)
    [notebook] = lab.folder.glob("testalargerun*.ipynb")
    assert (900_000 < notebook.stat().st_size < 1_150_000, "widget-view" in notebook.read_text()) == (True, False)

    reload(page)
    connected(page).list.press("End")
    expect(viewer.first).to_contain_text("said to question 1199.")
    restart(page)
    expect(viewer.footer).to_contain_text("A partial saved copy, with no kernel")
    reload(page)
    expect(viewer.footer).to_contain_text(re.compile(r"It lists all 1,200 episodes, and opens and searches \d{3}\."))
    expect(output_of(page, 1)).not_to_contain_text("Error displaying")
    viewer.drag("reward", 0.9, 0.9)
    expect(viewer.figures).to_contain_text("600 of 1,200 episodes")
    viewer.list.press("End")
    expect(viewer.first).to_contain_text("not in the saved copy")
    viewer.search.fill("said to question 21.")
    viewer.lists("21")
    expect(viewer.first.locator("mark")).to_have_text("said to question 21.")


def test_a_notebook_that_is_not_trusted_keeps_a_table(lab, run_cells):
    card = "(await vf.Env(['?']).run(vf.Model.from_function(lambda _: '$x^2$'), progress=False))[0]"
    page = run_cells("scripted(REWARDS, fields=FIELDS).explore()", card)
    connected(page)
    expect(output_of(page, 2).locator("math")).to_be_visible()
    save(page)
    notebook = nbformat.read(next(lab.folder.glob("testanotebookthatisnot*.ipynb")), as_version=4)
    notebook.cells.pop(0)
    nbformat.write(notebook, lab.folder / "untrusted.ipynb")
    other = lab.open("untrusted.ipynb")
    output = output_of(other, 0)
    expect(output.get_by_role("row")).to_have_count(13)
    expect(output.get_by_role("row").nth(2)).to_have_text(re.compile(r"0\s*1\s*0.500\s*task 0"))
    expect(output).to_contain_text("trust the notebook")
    expect(output.locator("button, input, script")).to_have_count(0)
    assert len(output.inner_text()) < 1000
    # Maths without its tags would read as x2.
    assert re.search(
        r"rollout 0 unscored\s*No reward.*assistant\s*\$x\^2\$", output_of(other, 1).inner_text(), re.DOTALL
    )
    other.close()


def test_it_follows_a_live_run_without_losing_the_place(lab, run_cells):
    source = """
        async def model(messages):
            if len(messages) == 1:
                call = vf.ToolCall(name="look", arguments={})
                return vf.AssistantMessage(reasoning_content="Hmm.", tool_calls=[call])
            while messages[0].text in ("question 1", "question 50") and not pathlib.Path("go").exists():
                await asyncio.sleep(0.05)
            return "an answer"

        def look():
            return "a clue"

        env = vf.Env([f"question {n}" for n in range(100)], tools=[look], rewards=[lambda idx: idx % 2])
        run = env.start(vf.Model.from_function(model), concurrency=2, progress=False)
        explorer = run.explore()
        explorer
    """
    page = run_cells(source)
    viewer = connected(page)
    expect(viewer.figures).to_contain_text("51 episodes")
    expect(viewer.figures).to_contain_text("leaves out 2 running")
    viewer.list.press("End")
    expect(viewer.first).to_contain_text("a clue")
    expect(viewer.first.locator(".vf-pill")).to_have_text("running")
    viewer.first.get_by_text("Reasoning").click()
    scrolled = viewer.list.evaluate("list => list.scrollTop")
    assert in_kernel(page, "explorer.episode") == "None"

    (lab.folder / "go").touch()
    expect(viewer.figures).to_contain_text("over 100 tasks100 episodes")
    expect(viewer.first).to_contain_text("Task 50, rollout 0 reward 0.000")
    expect(viewer.first.get_by_text("Hmm.")).to_be_visible()
    assert viewer.list.evaluate("list => list.scrollTop") == scrolled > 0
    expect(output_of(page, 1).locator("[data-copy]")).to_contain_text("The first 20 of 100 episodes")
    save(page)
    restart(page)
    reload(page)
    expect(viewer.footer).to_contain_text("A whole saved copy")
    expect(viewer.figures).to_contain_text("over 100 tasks100 episodes")


def test_it_opens_while_every_episode_is_in_flight(run_cells):
    source = """
        async def never(messages):
            await asyncio.sleep(600)

        env = vf.Env(["a", "b"], rewards=[lambda: 1], metrics={"size": lambda: 1})
        env.start(vf.Model.from_function(never), progress=False).explore()
    """
    viewer = connected(run_cells(source))
    viewer.lists("0", "1")
    expect(viewer.figures).to_contain_text("leaves out 2 running")


def test_all_views_of_an_explorer_share_one_choice_which_outlasts_a_move_and_a_reload(run_cells):
    page = run_cells("explorer = scripted(REWARDS, fields=FIELDS).explore()\nexplorer", "explorer", "1")
    first, second = connected(page), connected(page, 2)
    first.choose("topic", "odd")
    second.search.fill("task 3")
    for viewer in (first, second):
        viewer.lists("3 0", "3 1")
    second.list.press("ArrowDown")
    page.evaluate("window.jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
    command(page, "notebook:move-cell-down")
    save(page)
    for _ in ("after the move", "after a reload"):
        for viewer in (connected(page), connected(page, 3)):
            viewer.lists("3 0", "3 1")
            expect(viewer.first).to_contain_text("Task 3, rollout 1")
        assert in_kernel(page, "len(explorer.selection), explorer.episode.rollout") == "2 1"
        reload(page)


def test_the_view_and_its_saved_copy_follow_a_resume(run_cells):
    start = "run = await vf.Env(list('abcd'), rewards={}).run(model, name='resumed', resume=True, progress=False)"
    page = run_cells(
        "model = vf.Model.from_function(lambda messages: 'x')\n"
        + start.format("{'old': lambda: 0.25, 'one': lambda: 0}"),
        "run.explore()",
        start.format("{'new': lambda: 0.75, 'one': lambda: 0}"),
    )
    viewer = connected(page, 2)
    expect(viewer.figures).to_contain_text("0.750 mean reward")
    expect(viewer.root).not_to_contain_text("mean of old")
    expect(output_of(page, 2).locator("[data-copy]")).to_contain_text("mean reward 0.750")
    save(page)
    restart(page)
    reload(page)
    expect(viewer.footer).to_contain_text("A whole saved copy")
    expect(viewer.figures).to_contain_text("0.750 mean reward")


def test_one_key_labels_an_episode_and_moves_on_with_the_rewards_hidden(run_cells):
    page = run_cells("run = scripted([[0.625]] * 5)\nrun.explore()")
    viewer = connected(page)
    viewer.list.press("1")
    viewer.press("Label")
    viewer.press("Hide rewards")
    for key in "1030":
        page.keyboard.press(key)
    expect(viewer.root).to_contain_text("4 of 5 labelled")
    expect(viewer.first).to_contain_text("Task 4")
    expect(viewer.root.get_by_title("Sort by reward")).to_have_count(0)
    expect(viewer.root.locator(".vf-value, .vf-reward, .vf-scores").filter(visible=True)).to_have_count(0)
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Delete")
    expect(viewer.root).to_contain_text("3 of 5 labelled")
    assert in_kernel(page, "vf.open_run(run.path).labels.label.tolist()") == "[1, 0, 3]"

    viewer.choose("label", "(none)")
    viewer.lists("3", "4")
    in_kernel(page, "run.label({run[3].id: 1})")
    viewer.lists("4")
    viewer.root.get_by_label("Name of the labels").fill("rollout")
    viewer.press("1 right")
    expect(viewer.root).to_contain_text("need a name other than")


def test_after_a_replay_it_lists_the_scores_that_changed_and_names_no_winner(run_cells):
    source = """
        run = scripted([[1, 0], [0, 0], [1, 1]])
        rescored = await vf.Env(run).replay(run, rewards={"score": lambda idx: idx > 0}, progress=False)
        explorer = vf.compare(run, rescored).explore()
        explorer
    """
    page = run_cells(source)
    viewer = connected(page)
    viewer.lists("0 0", "1 0", "1 1")
    expect(viewer.root).to_contain_text("the same replies, scored again")
    expect(viewer.root).not_to_contain_text(re.compile("ahead|win"))
    expect(viewer.first).to_contain_text("a · Task 0, rollout 0 reward 1.000")
    expect(viewer.second).to_contain_text("b · Task 0, rollout 0 reward 0.000")
    viewer.choose("change", "lower in b")
    viewer.lists("1 0", "1 1")
    says_in_kernel(
        page, "explorer.selection.name == rescored.name, len(explorer.selection), explorer.episode.reward", "True 2 1.0"
    )


def test_a_taskset_has_facets_lengths_duplicates_and_a_selection_that_runs(run_cells):
    source = """
        rows = [("Add 1", "1", "sums"), ("add  1", "2", "sums")]
        rows += [("", "10", "none"), ("A long question", "3", "sums 2")]
        explorer = vf.Taskset.from_rows([dict(zip(("prompt", "level", "topic"), row)) for row in rows]).explore()
        explorer
    """
    endless = (
        "import itertools\nvf.Taskset.from_rows((f'task {n}' for n in itertools.count()), infinite=True).explore()"
    )
    page = run_cells(source, endless)
    viewer = connected(page)
    expect(viewer.figures).to_contain_text("longest 15")
    viewer.choose("prompts", "duplicate")
    viewer.lists("0", "1")
    expect(viewer.first.get_by_role("group", name="Rollouts").get_by_role("button")).to_have_count(2)
    ran = "vf.wait(vf.Env(explorer.selection).run(vf.Model.from_function(lambda _: 'x'), progress=False))"
    says_in_kernel(page, f"{ran}.episodes.level.tolist()", "['1', '2']")
    viewer.press("prompts duplicate")
    viewer.sort("level")
    viewer.lists("0", "1", "3", "2")
    viewer.drag("prompt length", 0.9, 0.99)
    viewer.lists("3")
    viewer.press("prompt length 15")
    viewer.search.fill("sums")
    viewer.lists("0", "1", "3")
    more = connected(page, 2)
    more.press("Read more tasks")
    expect(more.figures).to_contain_text("400 tasks")


@pytest.mark.parametrize("seed", range(6))
def test_its_mean_interval_and_bounds_are_those_of_summary(offline, seed):
    chance = random.Random(seed)
    outcomes = [[0, 1], [0, 1, 1, None, "fail", "drop"], [-2, 0.3, 7.5, 40, None, None]][seed % 3]
    tasks, rollouts = [(7, 1), (9, 4), (30, 3), (260, 2), (12, 1), (4, 5)][seed]
    rewards = [[chance.choice(outcomes) for _ in range(rollouts)] for _ in range(tasks)]
    run = scripted(rewards, fields=[{"half": "ab"[n % 2]} for n in range(tasks)])
    viewer = offline(run)
    viewer.shows(run.summary())
    if "but" in run.summary().headline:
        expect(viewer.figures).to_contain_text(run.summary().headline.partition("but ")[2])
    viewer.choose("half", "a")
    viewer.shows(run.filter("half == 'a'").summary())


def test_the_interval_of_an_imported_training_run_is_over_its_prompts(offline, tmp_path):
    rows = [
        {"step": step, "prompt": f"{n}?", "completion": "…", "reward": n // 2, "half": "ab"[n % 2]}
        for step in range(10)
        for n in range(6)
    ]
    run = vf.import_run(rows, output_dir=tmp_path)
    viewer = offline(run)
    viewer.shows(run.summary(cluster="task_key"))
    viewer.choose("half", "a")
    viewer.shows(run.filter("half == 'a'").summary(cluster="task_key"))


def test_repeats_are_averaged_first_and_each_role_and_reward_has_its_mean(offline):
    chance = random.Random(0)
    run = scripted([[1, 0], [0, 0], [1, 1], [0, 1]])
    noisy = {"noisy": lambda: chance.choice([0, 1, 1, None]), "place": lambda idx: idx}
    repeated = vf.wait(vf.Env(run).replay(run, rewards=noisy, repeats=3, progress=False))
    viewer = offline(repeated)
    expect(viewer.figures).to_contain_text("24 repeats")
    viewer.shows(repeated.summary())
    viewer.root.get_by_role("combobox").select_option("place")
    viewer.shows(repeated.summary(reward="place"))

    async def duel(task, agents):
        await agents.left.run(task)
        await agents.right.run(task)

    env = vf.Env(list("abc"), flow=duel, rewards=[lambda idx, trace: idx * len(trace.agent.name)])
    run = vf.wait(env.run(says("x"), progress=False))
    viewer = offline(run)
    viewer.root.get_by_role("combobox").select_option("reward of left")
    viewer.shows(run.summary(agent="left"))
    expect(viewer.first).to_contain_text("right trace 1")


@pytest.mark.parametrize("options", [{}, {"missing": 0}, {"cluster": "passage"}])
def test_two_runs_are_paired_as_compare_pairs_them(offline, options):
    chance, fields = random.Random(1), [{"passage": n // 3} for n in range(12)]
    a, b = (
        scripted([[chance.choice([0, 0.5, 1, 1, None]) for _ in range(rollouts)] for _ in range(tasks)], fields=fields)
        for tasks, rollouts in ((12, 2), (10, 3))
    )
    comparison = vf.compare(a, b, **options)
    viewer = offline(comparison.explore())
    expect(viewer.figures).to_contain_text(f"{signed(comparison.difference)} b − a")
    expect(viewer.figures).to_contain_text(" to ".join(map(signed, comparison.interval)))
    expect(viewer.figures).to_contain_text(f"over {comparison.paired} paired tasks34 pairs")
    viewer.first.get_by_role("button", name="b 2").click()
    expect(viewer.first).to_contain_text("b · Task 0, rollout 2")


def test_any_two_rollouts_stand_side_by_side_with_their_first_difference_even_from_a_filtered_view(offline):
    replies = iter(["The sum is **12**, so 7.", "The sum is **12**, so 7.", "The sum is **15**, so 9.", "other"])
    env = vf.Env(["Add."], system_prompt="Be brief.", rewards=[lambda reply: "7" in reply])
    run = vf.wait(env.run(vf.Model.from_function(lambda _: next(replies)), rollouts=4, concurrency=1, progress=False))
    viewer = offline(run.filter("reward == 1"))
    viewer.lists("0 0", "0 1")
    viewer.press("Side by side")
    expect(viewer.second).to_contain_text("Task 0, rollout 2")
    expect(viewer.root.locator(".vf-assistant .vf-differs")).to_have_text(["12", ",", "15", ","])
    viewer.rows.nth(1).click(modifiers=["Shift"])
    expect(viewer.root).to_contain_text("the same messages")
    viewer.first.get_by_role("button", name="3 0.000").click()
    expect(viewer.root.locator(".vf-differs")).to_have_text(["other", "The"])


def test_a_transcript_reads_well_and_search_finds_and_marks_every_part(offline):
    picture = io.BytesIO()
    Figure(figsize=(1, 1)).savefig(picture, format="png")
    urls = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}", "http://127.0.0.1:1/remote.png"

    def python(code: str):
        if "boom" in code:
            raise vf.ToolError("it went boom")
        return "\n".join(f"line {number}" for number in range(20_000))

    reply = "# Result\n\n- $\\frac{a}{b}$ costs $5\n\n![x](http://127.0.0.1:1/x.png) " + HOSTILE
    model = calls_tools(
        ("python", {"code": 'import os\nprint("café")'}),
        ("python", {"code": "boom"}),
        then=vf.AssistantMessage(content=reply, reasoning_content="a private thought"),
    )
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    rewards = {"graded": lambda: vf.Score(0, "the units are wrong")}
    env = vf.Env([[{"role": "user", "content": content}]], tools=[python], rewards=rewards)
    env.agent = {"harness": {"max_tool_result_characters": 10**6}}
    viewer = offline(vf.wait(env.run(model, progress=False)))
    pane = viewer.first
    expect(pane.locator(".vf-scores")).to_contain_text("graded 0.000 the units are wrong")
    expect(pane.locator("img")).to_have_js_property("naturalWidth", 100)
    expect(pane.locator(".vf-call .vf-keyword")).to_have_text("import")
    expect(pane.locator(".vf-result.vf-failed")).to_have_text("Error: it went boom")
    expect(pane.get_by_role("heading", name="Result")).to_be_visible()
    expect(pane.locator("li mfrac")).to_be_visible()
    expect(pane.locator("script, a")).to_have_count(0)
    long = pane.locator(".vf-long")
    assert (long.bounding_box()["height"] < 200, long.text_content().count("line ")) == (True, 20_000)
    viewer.press("Raw")
    expect(pane.get_by_text("# Result")).to_be_visible()
    viewer.press("Raw")

    for text in ("private THOUGHT", 'print("café")', "line 12345", "\\frac{a}", "units are", "<script>alert"):
        viewer.search.fill(text)
        expect(pane.locator("mark").first).to_have_text(re.compile(f"^{re.escape(text[:4])}", re.IGNORECASE))
        expect(pane.locator("mark").first).to_be_in_viewport()
    viewer.search.fill("boom")
    expect(viewer.root).to_contain_text("1 of 2 hits")
    viewer.search.press("Enter")
    expect(pane.locator(".vf-failed .vf-current")).to_have_text("boom")
    viewer.search.fill("nowhere")
    expect(pane).to_contain_text("Nothing matches")


def test_a_mean_halfway_between_two_figures_is_rounded_as_python_rounds_it(offline):
    for reward in (0.5625, 0.1875, -0.3125, 1234.25, 0.1235):
        expect(offline(scripted([[reward]])).figures).to_contain_text(f"{figure(reward)} mean")


def test_it_copes_with_one_value_no_score_and_no_episode(offline):
    for run in (scripted([[-7]]), scripted([[None, "fail"]]), scripted([[1]]).filter("reward > 1")):
        viewer = offline(run)
        for label in ("Side by side", "Group by task", "Group by task"):
            viewer.press(label)
        viewer.list.press("ArrowDown")
        viewer.search.fill("task")
        expect(viewer.root.get_by_role("button", name="text task")).to_be_visible()
        expect(viewer.rows).to_have_count(len(run))


def test_a_snapshot_that_lacks_rows_gives_the_mean_of_all(offline, monkeypatch):
    monkeypatch.setattr(explorer, "NOTEBOOK_BYTES", 6000)
    run = scripted([[number >= 150] for number in range(300)])
    viewer = offline(run.explore())
    expect(viewer.footer).to_contain_text(re.compile(r"It lists \d+ of 300 episodes"))
    expect(viewer.figures).to_contain_text("only the first")
    expect(viewer.footer).to_contain_text(f"In all: {run.summary().headline}")


def test_the_export_has_a_table_without_scripts(browser, tmp_path):
    file = scripted([[1, 0]]).export(tmp_path / "run.html")
    page = browser.new_context(java_script_enabled=False).new_page()
    page.goto(file.as_uri())
    expect(page.get_by_role("row").nth(2)).to_have_text(re.compile(r"0\s*1\s*0.000\s*task 0"))
    expect(page.get_by_role("button")).to_have_count(0)
    page.context.close()
