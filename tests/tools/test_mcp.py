import asyncio
import base64
import contextlib
import io
import socket
import sys
import threading
from pathlib import Path

import httpx
import PIL.Image
import psutil
import pytest
import uvicorn
from mcp import Client, MCPError, StdioServerParameters
from starlette.responses import Response

import vfnb as vf
from tests.kernel import Kernel
from tests.support import files_in, python_command, resume, soon, until
from tests.tools import sdk_server
from tests.tools.calling import caller, finished, results, run_tools, told
from vfnb.tools.mcp import client as mcp_session
from vfnb.tools.toolbox import Toolbox, ToolHost

SMALL = [sys.executable, "-S", "-I", Path(__file__).with_name("small_server.py")]
SDK = [sys.executable, sdk_server.__file__]
KEY = "key-7c1e59a2b8d4"
ADD = ("add", {"a": 1, "b": 2})
PID = ("pid", {})

some_fail = pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")


class Gateway:
    """The SDK's server over HTTP, behind a check of the key."""

    def __init__(self):
        self.outage = None
        self.app = sdk_server.build().streamable_http_app()
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"
        self.web = uvicorn.Server(uvicorn.Config(self.handle, interface="asgi3", log_config=None))
        self.thread = threading.Thread(target=self.web.run, args=([self.socket],), daemon=True)
        self.thread.start()

    async def handle(self, scope, receive, send):
        has_key = scope["type"] != "http" or (b"authorization", f"Bearer {KEY}".encode()) in scope["headers"]
        status = self.outage if has_key else 401
        await (Response(status_code=status) if status else self.app)(scope, receive, send)

    def server(self, **options):
        return vf.MCPServer(self.url, headers={"Authorization": f"Bearer {KEY}"}, **options)


@pytest.fixture(scope="module")
def gateway():
    gateway = Gateway()
    yield gateway
    gateway.web.should_exit = True
    gateway.thread.join()


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def everything_saved(run):
    return b"".join(files_in(run.path).values()).decode()


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_sdks_server_gives_tools(gateway, transport):
    server = vf.MCPServer(SDK) if transport == "stdio" else gateway.server()
    turn = [ADD, ("add", {"a": "one", "b": 2}), ("add", "[1]"), ("add", '{"a": "\\ud800"}'), ("refuse", {})]
    run = await run_tools([server], turn, ("picture", {}), PID, rollouts=2)
    total, invalid, shapeless, garbled, refused, (caption, image), pid = told(run[0])
    assert (total, shapeless, caption.text) == ("3", "Error: the arguments must be a JSON object", "here")
    assert "valid integer" in invalid and "not valid Unicode" in garbled and "not today" in refused
    assert image.image_url.url == f"data:image/png;base64,{base64.b64encode(sdk_server.PNG).decode()}"
    add = run[0].traces[0].tools[0]
    assert (add.name, add.description, add.parameters["required"]) == ("add", "Add two numbers.", ["a", "b"])
    assert (told(run[1])[-1], is_gone(pid), list(run.episodes.reward)) == (pid, transport == "stdio", [1, 1])
    assert KEY not in everything_saved(run)


async def test_every_page_is_listed_then_filtered_prefixed_and_given_a_name_that_endpoints_take():
    server = vf.MCPServer(SMALL, tools=["strict", "read.env"], prefix="os", env={"PLACE": "the attic"})
    assert await results([server], ("os_read_env", {"name": "PLACE"}), ("os_strict", {}), PID) == [
        "the attic",
        "Error: x is required",
        "Error: there is no tool called 'pid'. The tools are: os_read_env, os_strict.",
    ]


async def test_a_servers_array_is_given_items_as_openai_demands():
    run = await run_tools([vf.MCPServer(SMALL, tools=["pid"])])
    tags = run[0].traces[0].tools[0].parameters["properties"]["tags"]
    assert tags == {"type": ["array", "null"], "default": {"type": "array"}, "items": {}}


@pytest.mark.slow
async def test_each_episode_can_have_a_process_of_its_own():
    run = await run_tools([vf.MCPServer(SMALL, shared=False)], PID, PID, rollouts=3)
    pids = [set(told(episode)) for episode in run]
    assert ([len(own) for own in pids], len(set.union(*pids))) == ([1, 1, 1], 3)
    assert all(map(is_gone, set.union(*pids)))


@pytest.mark.slow
@some_fail
async def test_a_server_that_dies_fails_the_trace_says_why_without_secrets_and_is_started_again(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "not for the server")
    server = vf.MCPServer([*SMALL, "--token", "abcdefgh"], env={"API_KEY": KEY, "PLACE": "the attic"})
    reads = [("read_env", {"name": name}) for name in ("API_KEY", "OTHER_KEY")]

    def respond(messages):
        turn = [PID, ("die", {})] if messages[0].text == "b" else [PID, *reads]
        calls = [vf.ToolCall(name=name, arguments=values) for name, values in turn]
        return "done" if len(messages) > 1 else vf.AssistantMessage(tool_calls=calls)

    env = vf.Env(list("abc"), tools=[server], rewards=[finished])
    run = await env.run(vf.Model.from_function(respond), concurrency=1)
    assert list(run.episodes.status) == ["scored", "failed", "scored"]
    assert told(run[0])[0] != told(run[2])[0] and told(run[2])[1:] == ["[redacted]", "not set"]
    error = run[1].traces[0].last_error
    assert (error.type, "lost the key [redacted] in [redacted]" in error.message) == ("ToolsetError", True)
    shown = everything_saved(run) + repr(server) + repr(env) + env._repr_html_()
    assert not any(secret in shown for secret in (KEY, "the attic", "abcdefgh"))


@some_fail
async def test_a_server_that_hangs_is_not_the_models_timeout(monkeypatch):
    monkeypatch.setattr(mcp_session, "_PROBE_SECONDS", 0.05)
    run = await run_tools([vf.MCPServer(SMALL)], ("hang", {}), agent={"harness": {"tool_timeout": 0.05}})
    assert (run[0].status, "has stopped answering" in run[0].traces[0].last_error.message) == ("failed", True)


@some_fail
@pytest.mark.parametrize("status", [429, 502])
async def test_an_http_outage_fails_the_trace(gateway, status):
    async def cut_off():
        gateway.outage = status

    try:
        episode = (await run_tools([gateway.server(), cut_off], ("cut_off", {}), ADD))[0]
    finally:
        gateway.outage = None
    assert (episode.status, f"HTTP {status}" in episode.traces[0].last_error.message) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("arguments", [["hang"], []], ids=["starting", "in a call"])
async def test_a_cancel_leaves_no_process(arguments, shared):
    running = asyncio.create_task(run_tools([vf.MCPServer([*SMALL, *arguments], shared=shared)], ("hang", {})))
    await soon(Path("hanging").exists)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    server, child = Path("hanging").read_text().split()
    assert is_gone(server)
    until(lambda: is_gone(child))


async def test_a_server_that_cannot_be_used_stops_the_run_before_any_model_call(gateway):
    def pid(): ...

    asked = []
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for tools, message in [
            ([vf.MCPServer("no-such-program --now")], r"(?s)no-such-program could not start.*not found"),
            ([vf.MCPServer([*SMALL[:3], "-c", "import gone"], shared=False)], r"No module named 'gone'"),
            ([vf.MCPServer([*SMALL, "hang"], start_timeout=0.05)], r"no answer in 0.05 seconds"),
            ([vf.MCPServer(SMALL, tools=["pit"])], "Did you mean 'pid'"),
            ([vf.MCPServer(SMALL), pid], "Two tools are called 'pid'.*prefix="),
            ([vf.MCPServer(gateway.url)], "HTTP 401: check headers="),
            ([vf.MCPServer(f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp")], "could not start.*ConnectError"),
        ]:
            with pytest.raises(vf.ConfigError, match=message):
                await vf.Env(["q"], tools=tools).run(vf.Model.from_function(asked.append))
    assert asked == []


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("", {}, "takes a URL, or a command"),
        (["python", 3], {}, "list of strings"),
        ("ws://localhost/mcp", {}, "looks like http"),
        ("http://localhost:port/mcp", {}, "looks like http"),
        ("http://localhost/mcp", {"env": {"A": "b"}}, "A URL takes headers="),
        ("http://localhost/mcp", {"headers": {"A": "b\n"}}, "on one line"),
        ("python", {"headers": {"A": "b"}}, "A command takes env="),
        ("python", {"env": {"KEY": None}}, "env.KEY: .*valid string"),
        ("python", {"tools": []}, "tools: .*at least 1 item"),
        ("python", {"prefix": "a b"}, "prefix: .*should match"),
        ("python", {"start_timeout": 0}, "start_timeout: .*greater than 0"),
    ],
)
def test_a_bad_setting_is_refused(target, options, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.MCPServer(target, **options)


@pytest.mark.slow
async def test_a_resume_takes_a_new_key_and_refuses_other_tools():
    def env(key, **options):
        return vf.Env(["q"], tools=[vf.MCPServer(SMALL, env={"API_KEY": key}, **options)], rewards=[finished])

    model = caller(PID)
    await resume(env("first-key-1234"), model)
    assert len(await resume(env("second-key-1234"), model, rollouts=2)) == 2
    with pytest.raises(vf.ResumeError, match="MCP server 1 changed"):
        await resume(env("second-key-1234", tools=["pid"]), model, rollouts=3)


class Total(vf.State):
    total: int = 0


ended = []


class Tally(vf.Toolset[vf.ToolsetConfig, Total]):
    def teardown(self):
        ended.append(self.state.total)

    @vf.tool
    async def add(self, amount: int) -> int:
        """Add to the total."""
        total = self.state.total + amount
        await asyncio.sleep(0.001)
        self.state.total = total
        if amount < 0:
            raise vf.ToolError("only upwards")
        return total


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdks_client_calls_a_toolset_and_each_session_has_its_own_state(mode):
    def look(task):
        return task.prompt, sdk_server.PNG

    ended.clear()
    with vf.MCPServer.serve([Tally, look], task=vf.TaskData(prompt="Count.")) as server:
        async with Client(server.url, mode=mode) as first, Client(server.url, mode=mode) as second:
            add, _ = (await first.list_tools()).tools
            assert (add.name, add.description, add.input_schema["required"]) == ("add", "Add to the total.", ["amount"])
            await asyncio.gather(*(first.call_tool("add", {"amount": 1}) for _ in range(5)))
            refused = await first.call_tool("add", {"amount": -1})
            assert (refused.is_error, refused.content[0].text) == (True, "Error: only upwards")
            assert (await second.call_tool("add", {"amount": 20})).content[0].text == "20"
            caption, image = (await second.call_tool("look")).content
            assert (caption.text, base64.b64decode(image.data)) == ("Count.", sdk_server.PNG)
        assert ended == [20, 5]


async def test_served_tools_work_in_an_env_and_need_the_whole_url():
    with vf.MCPServer.serve(Tally) as server:
        run = await run_tools([server], ("add", {"amount": 2}), ("add", {"amount": -1}), rollouts=2)
        assert [told(episode) for episode in run] == [["2", "Error: only upwards"]] * 2
        port = httpx.URL(server.url).port
        assert httpx.post(f"http://127.0.0.1:{port}/mcp", json={}).status_code == 404
        with pytest.raises(vf.ConfigError, match=f"Port {port} cannot be used"):
            vf.MCPServer.serve(Tally, port=port)
    with vf.MCPServer.serve(Tally, port=port, path="/mcp") as again:
        assert again.url == f"http://127.0.0.1:{port}/mcp"


async def test_closing_the_server_tears_down_open_sessions_and_a_failed_setup_is_a_server_fault():
    class Broken(Tally):
        def setup(self):
            raise OSError("disk gone")

    ended.clear()
    with vf.MCPServer.serve(Tally) as server:
        async with Client(server.url, keep_open_on_network_error=True) as client:
            await client.call_tool("add", {"amount": 3})
            server.close()
            assert ended == [3]
    with vf.MCPServer.serve(Broken) as server:
        async with Client(server.url) as client:
            with pytest.raises(MCPError, match="disk gone"):
                await client.list_tools()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdks_client_calls_a_toolset_over_stdio(mode):
    command, *arguments = python_command("""
        import vfnb as vf

        class Loud(vf.Toolset):
            def teardown(self):
                open("ended", "w").write(str(self.state.count))

            @vf.tool
            def count(self):
                print("not a message")
                self.state.count = self.state.get("count", 0) + 1
                return self.state.count

        vf.MCPServer.serve_stdio(Loud)
    """)
    async with Client(StdioServerParameters(command=command, args=arguments), mode=mode) as client:
        assert [(await client.call_tool("count")).content[0].text for _ in range(2)] == ["1", "2"]
    assert Path("ended").read_text() == "2"


@pytest.mark.slow
def test_a_kernel_serves_a_cells_toolset_and_starts_a_server(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        output = kernel.run(f"""
            import vfnb as vf
            from tests.tools.calling import results

            class Echo(vf.Toolset):
                @vf.tool
                def echo(self, text: str):
                    return text

            served = vf.MCPServer.serve(Echo)
            print(await results([served, vf.MCPServer({SDK!r})], ("echo", dict(text="hi")), {ADD!r}))
            served.close()
        """)
        assert (output.stdout, output.stderr) == ("['hi', '3']\n", "")
        assert "no standard input" in kernel.collect(kernel.send("vf.MCPServer.serve_stdio(Echo)")).error
    finally:
        kernel.close()


def mcp_results():
    from mcp import types
    from mcp.server.mcpserver import Image

    file = io.BytesIO()
    PIL.Image.new("RGB", (2, 2)).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    text, image = (
        types.TextContent(type="text", text="a"),
        types.ImageContent(type="image", data=data, mime_type="image/png"),
    )

    def embedded(resource):
        return types.EmbeddedResource(type="resource", resource=resource)

    said, shown = vf.TextContentPart(text="a"), vf.ImageUrlContentPart(image_url=f"data:image/png;base64,{data}")
    return [
        (text, "a"),
        ([text, "b", text], "a\nb\na"),
        (image, [shown]),
        ((text, image), [said, shown]),
        (Image(data=file.getvalue(), format="png"), [shown]),
        (types.CallToolResult(content=[text, image]), [said, shown]),
        (types.CallToolResult(content=[], structured_content={"n": 1}), '{"n": 1}'),
        (types.CallToolResult(content=[text], is_error=True), "Error: a"),
        (embedded(types.TextResourceContents(uri="note://a", text="a")), "a"),
        (embedded(types.BlobResourceContents(uri="note://a", blob=data)), [shown]),
        (types.ResourceLink(type="resource_link", name="a", uri="note://a"), "note://a"),
        (
            types.AudioContent(type="audio", data="AAAA", mime_type="audio/wav"),
            "[audio/wav content, which cannot be shown]",
        ),
        ({"page": file.getvalue()}, [vf.TextContentPart(text='{"page": "[image]"}'), shown]),
    ]


async def test_mcp_content_from_a_plain_tool_or_a_toolset_is_sent_as_text_and_images():
    returned, expected = zip(*mcp_results(), strict=True)

    def plain(number: int):
        """Give a result."""
        return returned[number]

    class Tools(vf.Toolset):
        @vf.tool
        def method(self, number: int):
            """Give a result."""
            return returned[number]

    calls = [(name, {"number": number}) for name in ("plain", "method") for number in range(len(returned))]
    assert await results([plain, Tools], calls) == [*expected, *expected]


@pytest.mark.filterwarnings("ignore:No episode finished")
async def test_an_outage_behind_a_served_tool_is_no_score():
    def search():
        raise ConnectionRefusedError("the index is down")

    with vf.MCPServer.serve([search]) as server:
        run = await run_tools([vf.MCPServer(server.url)], ("search", {}))
    assert (run[0].status, set(run.errors.owner)) == ("failed", {"outside"})


@pytest.mark.parametrize("names", ["pid", {"pid"}, ("pid",)])
async def test_tools_takes_one_name_or_several(names):
    toolbox = Toolbox([vf.MCPServer(SMALL, tools=names)])
    async with contextlib.aclosing(ToolHost()) as host:
        assert [tool.name for tool in (await host.open(toolbox, None)).definitions] == ["pid"]


@pytest.mark.parametrize("options", [{"cwd": 5}, {"tools": 5}, {"tools": [5]}, {"tools": []}])
def test_a_setting_of_the_wrong_kind_is_named(options):
    with pytest.raises(vf.ConfigError, match=next(iter(options))):
        vf.MCPServer(SMALL, **options)


@pytest.mark.parametrize("command", ["npx -y @someone/files", "python -m files"])
def test_a_server_is_named_by_what_its_launcher_runs(command):
    assert repr(vf.MCPServer(f"{command} {KEY}")) == f"<MCPServer {command.split()[0]} files>"
