import asyncio
import base64
import copy
import dataclasses
import io
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from PIL import Image

import vfnb as vf
from tests.endpoint import in_turn, tool_call
from tests.tools.calling import results, run_tools, told
from vfnb.tools.function import MAX_ITEMS, Checkpoint


async def test_calls_run_at_once_except_those_that_share_something_and_results_keep_their_order():
    together = threading.Barrier(3, timeout=60)

    async def add_to(holder, text):
        before = getattr(holder, "text", "")
        for _ in range(10 - len(text)):
            await asyncio.sleep(0)
        holder.text = before + text
        return holder.text

    def free(text: str):
        together.wait()
        return text

    async def to_state(text: str, state):
        return await add_to(state, text)

    class Pad(vf.Toolset):
        @vf.tool
        async def to_self(self, text: str):
            return await add_to(self, text)

        @vf.tool
        @staticmethod
        def selfless(text: str):
            return free(text)

    names = ["to_state", "free", "to_self", "to_state", "selfless", "to_self", "free"]
    turn = [(name, {"text": text}) for name, text in zip(names, ["a", "1", "x", "bb", "2", "yy", "3"], strict=True)]
    assert await results([free, to_state, Pad], turn) == ["a", "1", "x", "abb", "2", "xyy", "3"]


@dataclasses.dataclass
class Board:
    moves: list


async def test_a_call_that_raises_is_undone_in_place():
    class Game(vf.Toolset):
        def setup(self):
            self.board = self.state.board = Board([])

        @vf.tool
        def move(self, to: int):
            self.board.moves.append(to)
            self.state.turns = self.state.get("turns", 0) + 1
            if to < 0:
                raise vf.ToolError("off the board")
            return 1 // to

    def kept(state):
        return (state.board.moves, state.turns) == ([1, 2], 2)

    episode = (await run_tools([Game], [("move", {"to": to}) for to in (-1, 1, 0, 2)], rewards=[kept]))[0]
    assert (told(episode)[0], told(episode)[2][:24]) == ("Error: off the board", "Error: ZeroDivisionError")
    assert episode.reward == 1


@pytest.mark.parametrize("as_method", [False, True])
async def test_a_thread_that_timed_out_no_longer_reaches_the_state(as_method):
    began, release, ended = threading.Event(), threading.Event(), threading.Event()

    def write(get_state):
        get_state().log.append("early")
        began.set()
        release.wait(120)
        get_state().log.append("late")
        get_state().flag = True
        ended.set()

    class Slow(vf.Toolset):
        @vf.tool(timeout=0.05)
        def slow(self):
            write(lambda: self.state)

    @vf.tool(timeout=0.05)
    def slow(state):
        write(lambda: state)

    def first(state):
        state.log = ["first"]

    def last(state):
        release.set()
        assert not began.is_set() or ended.wait(120)
        state.log.append("last")
        return dict(state)

    episode = (await run_tools([first, Slow if as_method else slow, last], ("first", {}), ("slow", {}), ("last", {})))[
        0
    ]
    assert told(episode)[1] == "Error: slow took longer than 0.05 seconds."
    assert told(episode)[2] == '{"log": ["first", "last"]}'


def around(inner):
    lists = st.lists(inner, max_size=2)
    return lists | st.dictionaries(st.sampled_from("ab"), inner, max_size=2) | lists.map(Board)


VALUES = around(around(around(st.integers() | st.sets(st.booleans()))))


def spoil(value):
    if isinstance(value, Board):
        spoil(value.moves)
        value.moves = None
    elif isinstance(value, list | dict | set):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)
        value.append(0) if isinstance(value, list) else value.clear()


@given(VALUES)
def test_any_nested_change_is_undone(value):
    before = copy.deepcopy(value)
    state = vf.State(value=copy.deepcopy(value))
    checkpoint = Checkpoint(state)
    spoil(state.value)
    assert checkpoint.restore().value == before
    rebuilt = checkpoint.restore(as_copies=True)
    spoil(state.value)
    assert rebuilt.value == before


def test_a_cycle_is_undone_and_a_very_large_field_is_only_put_back():
    ring, large = [], [0] * (MAX_ITEMS + 1)
    ring.append(ring)
    state = vf.State(ring=ring, large=large)
    checkpoint = Checkpoint(state)
    ring.clear()
    state.large = None
    rebuilt = checkpoint.restore(as_copies=True)
    assert rebuilt.ring[0] is rebuilt.ring and rebuilt.large is large


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
async def test_a_toolset_error_fails_the_trace_and_ends_the_other_calls():
    async def query():
        raise vf.ToolsetError("the database is down")

    async def hang():
        await asyncio.Event().wait()

    episode = (await run_tools([query, hang], [("hang", {}), ("query", {})]))[0]
    assert (episode.status, str(episode.traces[0].last_error)) == ("failed", "ToolsetError: the database is down")


async def test_a_tool_whose_own_work_is_cancelled_does_not_cancel_the_episode():
    async def wait():
        future = asyncio.Future()
        future.cancel()
        await future

    expected = ["Error: something that wait was waiting for was cancelled."] * 3
    assert await results([wait], ("wait", {}), [("wait", {})] * 2) == expected


def encoded(kind):
    file = io.BytesIO()
    Image.new("RGB", (30, 20), "red").save(file, kind)
    return file.getvalue()


def plot():
    return pyplot.subplots(figsize=(3, 2), dpi=10)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: Image.new("RGBA", (30, 20)), "png"),
        (lambda: Image.new("CMYK", (30, 20)), "png"),
        (lambda: encoded("png"), "png"),
        (lambda: encoded("jpeg"), "jpeg"),
        (lambda: plot()[0], "png"),
        (lambda: plot()[1], "png"),
    ],
)
async def test_an_image_reaches_the_endpoint(serve, make, kind):
    def look():
        return "the view", make()

    open_figures = pyplot.get_fignums()
    endpoint = serve(in_turn(tool_call("look", "{}"), "done"))
    await vf.Env(["q"], tools=[look]).run(vf.Model("m", base_url=endpoint.url))
    result, images = endpoint.bodies[1]["messages"][-2:]
    head, data = images["content"][-1]["image_url"]["url"].split(",")
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (head, image.format.lower(), image.size) == (f"data:image/{kind};base64", kind, (30, 20))
    assert (result["role"], result["content"][:8], images["role"]) == ("tool", "the view", "user")
    assert pyplot.get_fignums() == open_figures
