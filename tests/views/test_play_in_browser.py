"""`env.play` and `env.debug` in real JupyterLab, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.browser import output_of, reload, restart, run_again, save, view_of
from tests.support import until

pytestmark = pytest.mark.slow

SETUP = r'''
import asyncio, pathlib, time
from typing import Literal
import vfnb as vf

class Hunt(vf.State):
    looks: int = 0

class House(vf.Toolset[vf.ToolsetConfig, Hunt]):
    def teardown(self):
        with open("put_away", "a") as file:
            file.write("x")

    @vf.tool
    def look(self, room: Literal["hall", "attic"], minutes: int = 1, saying: str = ""):
        """Search a room for $5 or <b>$6</b>.

        Args:
            minutes: How long to search.
        """
        self.state.looks += 1
        return f"{saying} A key, after {minutes + 1} minutes." if room == "attic" else "Dust."

def found(reply, answer):
    return answer in reply

rows = [{"prompt": f"Where is the {thing}?", "answer": "attic"} for thing in ("key", "cat")]
env = vf.Env(rows, tools=[House], rewards=[found], metrics={"looks": lambda state: state.looks})
'''
MARKUP = '<img src="/api/leak" onerror="window.ran = 1"> $x^2$'


def click(output, label):
    output.get_by_role("button", name=label).click()


def test_a_game_is_played_with_the_mouse(lab, run_cells):
    page = run_cells("game = env.play(0)\ngame", "print('the kernel is free')")
    game = view_of(page, 1)
    expect(output_of(page, 2)).to_contain_text("the kernel is free")
    expect(game).to_contain_text("Search a room for $5 or <b>$6</b>.")
    expect(game.get_by_text("answer", exact=True)).to_be_hidden()

    game.locator("select").last.select_option(label="attic")
    game.get_by_placeholder("How long to search").press_sequentially("41")
    game.get_by_placeholder('text · default: ""').press_sequentially(MARKUP)
    click(game, "Call tool")
    expect(game).to_contain_text(f"{MARKUP} A key, after 42 minutes.")
    game.get_by_placeholder("Your reply").press_sequentially("It is in the attic")
    click(game, "Send reply")
    expect(game).to_contain_text("reward 1.000")
    expect(game).to_contain_text('State: {"looks": 1}')
    expect(game.get_by_placeholder("Your reply")).to_be_hidden()
    expect(game.locator("img, mjx-container, pre b")).to_have_count(0)

    click(game, "Next task")
    expect(game).to_contain_text("Where is the cat?")
    game.get_by_placeholder("Your reply").fill("The hall")
    click(game, "Send reply")
    expect(game).to_contain_text("reward 0.000")
    click(game, "Restart")
    expect(game.locator(".vf-pill")).to_have_text("your turn")
    click(game, "Stop")
    expect(game.locator(".vf-pill")).to_have_text("stopped")
    assert ((lab.folder / "put_away").read_text(), page.evaluate("window.ran")) == ("xxx", None)


def test_enter_sends_and_half_typed_text_stays_with_its_task(run_cells):
    page = run_cells("game = env.play(0)\ngame")
    game = view_of(page, 1)
    reply, saying = game.get_by_placeholder("Your reply"), game.get_by_placeholder('text · default: ""')
    reply.fill("half a thought")
    saying.fill("Hello.")
    saying.press("Enter")
    expect(game.locator(".vf-result")).to_contain_text("Dust.")
    expect(reply).to_have_value("half a thought")
    click(game, "Next task")
    expect(game).to_contain_text("Where is the cat?")
    expect(reply).to_have_value("")
    expect(saying).to_have_value("")
    for key in ("Enter", "Control+Enter"):
        expect(game.locator(".vf-pill")).to_have_text("your turn")
        reply.fill("In the")
        reply.press("Shift+Enter")
        reply.press_sequentially("attic")
        reply.press(key)
        expect(game).to_contain_text("reward 1.000")
        assert game.locator(".vf-assistant .vf-raw").text_content() == "In the\nattic"
        click(game, "Restart")


def test_a_game_goes_on_after_a_reload_and_is_a_transcript_once_its_kernel_is_gone(run_cells):
    page = run_cells("game = env.play(0)\ngame")
    click(view_of(page, 1), "Call tool")
    copy = output_of(page, 1).locator("[data-copy]")
    expect(copy).to_contain_text("Dust.")
    save(page)
    reload(page)
    click(view_of(page, 1), "Call tool")
    expect(view_of(page, 1).locator(".vf-call")).to_have_count(2)
    restart(page)
    reload(page)
    expect(copy.get_by_text("Dust.")).to_be_visible()
    expect(copy.get_by_text("To play, run the cell again.")).to_be_visible()
    expect(output_of(page, 1).get_by_role("button")).to_have_count(0)
    expect(output_of(page, 1)).not_to_contain_text("Error displaying")


def test_waiting_traces_are_chosen_between_and_running_the_cell_again_ends_the_old_game(lab, run_cells):
    page = run_cells("env.flow = vf.BestOfN(2)\nenv.play()")
    game = view_of(page, 1)
    expect(game).to_contain_text("2 are waiting")
    game.locator("select").first.select_option(label="agent, trace 1")
    click(game, "Call tool")
    expect(game.locator(".vf-call").first).to_be_visible()
    game.locator("select").first.select_option(label="agent, trace 0")
    expect(game.locator(".vf-call").first).to_be_hidden()
    run_again(page, 1)
    until(lambda: (lab.folder / "put_away").exists() and (lab.folder / "put_away").read_text() == "xx")
    expect(game.locator(".vf-call")).to_have_count(0)
    expect(game).to_contain_text("2 are waiting")


def test_debug_shows_turns_as_they_come_and_ends_as_one_transcript(lab, run_cells):
    source = """
        async def slow(messages):
            if len(messages) == 1:
                return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look", arguments={"room": "hall"})])
            while not pathlib.Path("go").exists():
                await asyncio.sleep(0.05)
            return "attic"

        await env.debug(vf.Model.from_function(slow))
    """
    page = run_cells(source, "print('done')")
    output = output_of(page, 1)
    expect(output).to_contain_text("Dust.")
    expect(output.locator(".vf-pill")).to_have_text("running")
    (lab.folder / "go").touch()
    expect(output_of(page, 2)).to_contain_text("done")
    expect(output.locator(".vf-pill")).to_have_text("reward 1.000")
