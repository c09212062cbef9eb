import asyncio
import contextlib
import sqlite3
import threading

import anyio
import pytest

import vfnb as vf
from tests.support import cell, resume, soon
from tests.tools.calling import caller, finished, results, run_tools, saved_state, told


class Basket(vf.State):
    items: list[str] = []  # noqa: RUF012


class ShopConfig(vf.ToolsetConfig):
    price: int = 2


class Shop(vf.Toolset[ShopConfig, Basket]):
    @vf.tool
    def buy(self, item: str) -> int:
        """Buy one."""
        self.state.items.append(item)
        return self.config.price * len(self.state.items)


BUY = ("buy", {"item": "jam"})


@pytest.mark.parametrize(("shop", "bills"), [(Shop, ["2", "4"]), (Shop({"price": 5}), ["5", "10"])])
async def test_rewards_and_replays_read_the_typed_state(shop, bills):
    def bought(state):
        return isinstance(state, Basket) and state.items == ["jam", "jam"]

    env = vf.Env(["q"], tools=[shop], rewards=[bought])
    run = await env.run(caller(BUY, BUY), rollouts=2)
    assert [(told(episode), episode.reward) for episode in run] == [(bills, 1)] * 2
    assert list((await env.replay(run)).episodes.reward) == [1, 1]


async def test_states_of_several_tools_are_one_state():
    class Steps(vf.State):
        steps: int = 0

    def walk(state: Steps):
        state.steps += 1

    assert saved_state((await run_tools([Shop, walk], BUY, ("walk", {})))[0]) == {"items": ["jam"], "steps": 1}


def test_a_toolset_can_be_tried_by_hand():
    shop = Shop()
    assert (shop.buy("jam"), shop.buy("tea"), shop.state.items, Shop().state.items) == (2, 4, ["jam", "tea"], [])


@pytest.mark.parametrize("as_instance", [False, True])
async def test_nothing_crosses_between_episodes(as_instance):
    class Notes(vf.Toolset):
        on_class = []  # noqa: RUF012

        def __init__(self):
            self.from_init = {"notes": []}

        async def setup_task(self, task):
            self.prompt = task.prompt

        @vf.tool
        async def note(self):
            for notes in (self.on_class, self.from_init["notes"], self.state.setdefault("notes", [])):
                notes.append(self.prompt)
                await asyncio.sleep(0)
            return "".join([*self.on_class, *self.from_init["notes"], *self.state.notes])

    run = await run_tools([Notes() if as_instance else Notes], ("note", {}), ("note", {}), tasks="abc", rollouts=4)
    assert [told(episode) for episode in run] == [[task * 3, task * 6] for task in "abc" for _ in range(4)]


async def test_a_shared_toolset_starts_once_serves_episodes_at_once_and_keeps_their_states_apart():
    log, together = [], threading.Barrier(4, timeout=60)

    class Index(vf.Toolset):
        SHARED = True

        def setup(self):
            log.append("setup")

        def setup_task(self, task):
            self.state.prompt = task.prompt

        def teardown(self):
            log.append("teardown")

        @vf.tool
        def whose(self):
            together.wait()
            return self.state.prompt

    run = await run_tools([Index], ("whose", {}), tasks="abcd")
    assert ([told(episode) for episode in run], log) == ([["a"], ["b"], ["c"], ["d"]], ["setup", "teardown"])


async def test_one_shared_instance_can_be_in_two_runs_at_once():
    first_ended, second_began = asyncio.Event(), asyncio.Event()

    class Line(vf.Toolset):
        SHARED = True

        def setup(self):
            self.is_open = True

        def teardown(self):
            self.is_open = False

        @vf.tool
        async def check(self, is_second: bool):
            if is_second:
                second_began.set()
            await (first_ended if is_second else second_began).wait()
            return self.is_open

    line = Line()
    second = asyncio.create_task(results([line], ("check", {"is_second": True})))
    assert await results([line], ("check", {"is_second": False})) == ["true"]
    first_ended.set()
    assert await second == ["true"]


async def test_sync_methods_share_a_thread_and_teardown_comes_before_scoring():
    class Database(vf.Toolset):
        def setup(self):
            self.connection = sqlite3.connect(":memory:")

        def teardown(self):
            (self.state.tables,) = self.connection.execute("select count(*) from sqlite_master").fetchone()
            self.connection.close()

        @vf.tool
        def sql(self, query: str):
            return self.connection.execute(query).fetchall()

    turns = ("sql", {"query": "create table t (x)"}), ("sql", {"query": "select 7"})
    run = await run_tools([Database], *turns, rewards=[lambda state: state.tables], rollouts=8)
    assert [(told(episode), episode.reward) for episode in run] == [(["[]", "[[7]]"], 1)] * 8


async def test_teardown_can_leave_a_context_that_setup_entered():
    class Scoped(Shop):
        async def setup(self):
            self.stack = contextlib.AsyncExitStack()
            await self.stack.enter_async_context(anyio.create_task_group())

        async def teardown(self):
            await self.stack.aclose()

    assert (await run_tools([Scoped], BUY))[0].reward == 1


async def test_inheritance_prefixes_and_names():
    class Base(Shop):
        @vf.tool(name="return")
        def give_back(self):
            return "no"

        @vf.tool
        def haggle(self): ...

        @vf.tool
        @staticmethod
        def hours(day: str):
            return f"{day}: 9 to 5"

    class Market(Base):
        TOOL_PREFIX = "market"
        haggle = None

        def buy(self, item: str, many: int):
            return many * super().buy(item)

    turn = [("market_buy", {"item": "jam", "many": 3}), ("market_return", {}), ("market_hours", {"day": "Monday"})]
    episode = (await run_tools([Market], turn))[0]
    assert told(episode) == ["6", "no", "Monday: 9 to 5"]
    assert [tool.name for tool in episode.traces[0].tools] == [name for name, _ in turn]
    assert episode.traces[0].tools[0].description == "Buy one."


async def test_one_function_can_be_two_tools_with_their_own_timeouts():
    async def pause(seconds: float):
        await asyncio.sleep(seconds)
        return "awake"

    tools = [vf.tool(pause, name="nap", timeout=0.01), vf.tool(name="sleep", timeout=0)(pause), pause]
    turn = [("nap", {"seconds": 600}), ("sleep", {"seconds": 0.05}), ("pause", {"seconds": 600})]
    assert await results(tools, turn, agent={"harness": {"tool_timeout": 0.02}}) == [
        "Error: nap took longer than 0.01 seconds.",
        "awake",
        "Error: pause took longer than 0.02 seconds.",
    ]


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
@pytest.mark.parametrize("hook", ["setup", "setup_task"])
async def test_a_setup_that_fails_is_never_scored_and_teardown_still_runs(hook):
    log = []

    def step(name):
        def method(self, *task):
            log.append(name)
            if name == hook:
                raise OSError("disk gone")

        return method

    broken = type("Broken", (Shop,), {name: step(name) for name in ("setup", "setup_task", "teardown")})
    episode = (await run_tools([broken], BUY))[0]
    error = episode.traces[0].last_error
    assert (episode.status, error.type, log.count("teardown")) == ("failed", "ToolsetError", 1)
    assert "OSError: disk gone" in error.message and "raise OSError" in error.traceback


@pytest.mark.parametrize("shared", [False, True])
async def test_a_teardown_that_fails_is_a_warning_and_costs_no_episode(shared):
    class Untidy(Shop):
        SHARED = shared

        def teardown(self):
            raise OSError("disk gone")

    with pytest.warns(vf.VfnbWarning, match="Untidy failed as it stopped: OSError: disk gone"):
        assert (await run_tools([Untidy], BUY))[0].reward == 1


async def test_a_shared_setup_that_fails_stops_the_run_before_any_model_call():
    class Early(Shop):
        SHARED = True

        def setup(self):
            self.state.items.clear()

    asked = []
    with pytest.raises(vf.ConfigError, match=r"Early could not start.*self\.state exists only in a tool"):
        await vf.Env(["q"], tools=[Early]).run(vf.Model.from_function(asked.append))
    assert asked == []


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
@pytest.mark.parametrize("body", ["self.remember(task)", "setattr(self, 'answer', task)"])
@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_shared_setup_task_that_sets_an_attribute_is_never_scored(kind, body):
    source = f"""class A(vf.Toolset):{TOOL}
    SHARED = True
    def remember(self, task): self.answer = task
    {kind} setup_task(self, task): {body}"""
    episode = (await run_tools([cell(source)["A"]], ("go", {})))[0]
    assert (episode.status, episode.num_turns) == ("failed", 0)
    assert "Keep it in self.state.answer" in episode.traces[0].last_error.message


async def test_an_instance_that_cannot_be_copied_is_refused():
    shop = Shop()
    shop.lock = threading.Lock()
    with pytest.raises(vf.ConfigError, match=r"cannot be copied for each episode.*setup\(\)"):
        await run_tools([shop], BUY)


@pytest.mark.parametrize("stuck_in", ["setup", "call"])
async def test_a_cancel_does_not_wait_for_a_thread_and_tears_down(stuck_in):
    log, release = [], threading.Event()

    def reach(place):
        if place == stuck_in:
            log.append("stuck")
            release.wait(120)

    class Slow(vf.Toolset):
        def setup(self):
            reach("setup")

        def teardown(self):
            log.append("teardown")

        @vf.tool
        def work(self):
            reach(self and "call")

    running = asyncio.create_task(run_tools([Slow], ("work", {})))
    await soon(lambda: log)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert log == (["stuck"] if stuck_in == "setup" else ["stuck", "teardown"])
    release.set()
    await soon(lambda: log == ["stuck", "teardown"])


CELL = """
class Config(vf.ToolsetConfig):
    step: int = 1

class Counter(vf.Toolset[Config]):
    def setup(self):
        self.total = 0

    def helper(self):
        return self.config.step + 0

    @vf.tool
    def bump(self):
        self.total += self.helper()
        return self.total

tools = [Counter({"step": 1})]
"""


@pytest.mark.parametrize("edit", [("total = 0", "total = 5"), ("step + 0", "step + 1"), ('"step": 1', '"step": 2')])
async def test_a_resume_takes_the_same_cell_again_and_refuses_an_edited_one(edit):
    def env(source):
        return vf.Env(["q"], tools=cell(source)["tools"], rewards=[finished])

    model = caller(("bump", {}))
    await resume(env(CELL), model)
    assert [told(episode) for episode in await resume(env(CELL), model, rollouts=2)] == [["1"], ["1"]]
    with pytest.raises(vf.ResumeError, match="bump changed"):
        await resume(env(CELL.replace(*edit)), model, rollouts=3)


TOOL = "\n    @vf.tool\n    def go(self): ...\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class A(vf.Toolset):\n    def go(self): ...", "has no tools. Mark"),
        (f"class A:{TOOL}", r"class A\(vf.Toolset\)"),
        (f"class B(vf.Toolset):{TOOL}A = B().go", "Pass the whole B"),
        (f"class A(vf.Toolset):{TOOL}    def __init__(self, path): ...", "pass an instance"),
        (f"class C(vf.ToolsetConfig):\n    path: str\nclass A(vf.Toolset[C]):{TOOL}", "pass an instance"),
        (f"class B(vf.Toolset):{TOOL}A = B({{'size': 1}})", "no setting 'size'"),
        (f"class A(vf.Toolset):{TOOL}    def setup(self, trace): ...", r"def setup\(self\)"),
        (f"class A(vf.Toolset):{TOOL}    SHARED = True\n    def setup_task(self, t): self.t = t", "self.state.t"),
        (f"class A(vf.Toolset):{TOOL}    SHARED = True\n    def setup_task(self, t): self.d['k'] = t", "self.state.d"),
        (f"class A(vf.Toolset):{TOOL}    TOOL_PREFIX = 'a b'", "cannot be a tool's name"),
        (f"class B(vf.Toolset):{TOOL}A = B()\nA.state = 1", "cannot be replaced"),
        (f"class S(vf.State):\n    n: int\nclass A(vf.Toolset[vf.ToolsetConfig, S]):{TOOL}", "needs a default"),
        ("class S(vf.State):\n    items: int = 0\ndef A(state: S): ...", "field 'items' differently"),
        ("class A(vf.Toolset):\n    @vf.tool\n    def state(self): ...", "every Toolset has a state"),
        ("def A(): ...\nA = vf.tool(A, name='buy')", "Two tools are called 'buy'"),
        ("@vf.tool('go')\ndef A(): ...", r"@vf.tool\(name="),
        ("@vf.tool(timeout=-1)\ndef A(): ...", "number of seconds"),
    ],
)
def test_a_mistake_is_refused_when_the_env_is_made(source, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.Env(["q"], tools=[Shop, cell(source)["A"]])
