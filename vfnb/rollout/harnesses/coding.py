"""The `bash` and `python` harnesses: the chat loop, with tools for work in a sandbox."""

import asyncio
import contextlib
import json
import math
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vfnb.records.errors import ConfigError, HarnessError, SandboxError, ToolError, owned_by
from vfnb.rollout.config import HarnessConfig, copy_skills, harness_variables, own_folder, skills_of
from vfnb.rollout.harnesses.chat import ChatSession, HarnessAdapter, HarnessSession
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import Capture, RuntimeProcess
from vfnb.tasks.selection import AnyTask
from vfnb.tools.toolset import Toolset, tool

if TYPE_CHECKING:
    from vfnb.rollout.rollout import Rollout

_MAX_EDITED_BYTES = 16 * 2**20
# The command comes on standard input, since one argument holds only 128 KiB. Small images have no bash.
_RUN = (
    'exec "$(command -v bash || echo sh)" -c '
    """'__command=$(cat); exec </dev/null 2>&1; eval "unset __command; $__command"'"""
)
_ROOM_FOR_NOTES = 200

# Reads [code, mark] lines, and writes the mark once the code has run. It must suit whichever python3 an image has.
_SERVER = """
import ast, json, linecache, os, sys, traceback, types
orders, marks, pid = os.fdopen(os.dup(0)), os.dup(1), os.getpid()
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(1, 2)
server, main = sys.modules["__main__"], types.ModuleType("__main__")
sys.modules["__main__"] = main
for number, line in enumerate(orders, 1):
    code, mark = json.loads(line)
    name = "<call %d>" % number
    linecache.cache[name] = len(code), None, code.splitlines(True), name
    try:
        tree = compile(code, name, "exec", ast.PyCF_ONLY_AST)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, name, "exec"), vars(main))
        if last:
            sys.displayhook(eval(compile(ast.Expression(last.value), name, "eval"), vars(main)))
    except BaseException as error:
        if os.getpid() == pid:
            traceback.print_exception(type(error), error, error.__traceback__.tb_next)
    if os.getpid() != pid:
        os._exit(0)
    os.write(marks, mark.encode())
"""


def bash_tool(config: HarnessConfig) -> Callable[..., Any]:
    seconds = config.tool_timeout or math.inf
    keep = room_for_output(config)

    # It keeps the time itself, so that the model sees what a slow command had printed.
    @tool(timeout=0)
    async def bash(command: str, runtime: Runtime) -> str:
        """Run a shell command and get its output. Each call is a new shell that starts in the working directory.

        Args:
            command: The command line.
        """
        result = await runtime.run(
            ["sh", "-c", _RUN], harness_variables(config), stdin=command, timeout=seconds, max_output=keep
        )
        output = result.stdout + result.stderr
        if not result.exit_code:
            return output or "[no output]"
        await require_alive(runtime)
        note = f"exit code {result.exit_code}"
        if result.timed_out:
            note = f"killed after {seconds:g} seconds"
        elif result.exit_code == 137:
            note = f"killed, perhaps for too much {'output' if result.truncated else 'memory'}; {note}"
        return noted(output, note)

    return bash


async def edit(path: str, old_str: str, new_str: str, runtime: Runtime) -> str:
    """Replace one piece of text in a file.

    Args:
        path: The file, which must exist.
        old_str: The exact text to replace. It must occur once only.
        new_str: What to put in its place.
    """
    if not old_str:
        raise ToolError("old_str is empty. To make a new file, use the shell.")
    old = old_str.encode()
    try:
        content = await runtime.read(path, _MAX_EDITED_BYTES)
        start = content.find(old)
        if start < 0:
            raise ToolError(f"old_str is not in {path}. It must match exactly, white space included.")
        if content.find(old, start + 1) >= 0:
            raise ToolError(f"old_str is in {path} more than once. Include more of the text around it.")
        await runtime.write(path, content.replace(old, new_str.encode()))
    except OSError as error:
        await require_alive(runtime)
        raise ToolError(str(error)) from None
    return f"Edited {path}."


def room_for_output(config: HarnessConfig) -> int:
    return max(2, config.max_tool_result_characters - _ROOM_FOR_NOTES)


def noted(output: str, note: str) -> str:
    return f"{output.removesuffix(chr(10))}\n[{note}]".removeprefix("\n")


async def require_alive(runtime: Runtime) -> None:
    """A failure in a dead sandbox is not the model's to put right."""
    if not await runtime.alive():
        raise owned_by("unknown", SandboxError("The sandbox has died."))


class Interpreter(Toolset):
    """The `python` harness's tool: one interpreter that lasts through a rollout."""

    def __init__(self, harness: HarnessConfig) -> None:
        self._harness = harness
        self._process: RuntimeProcess | None = None
        self._unread = b""

    @tool(timeout=0)
    async def python(self, code: str, runtime: Runtime) -> str:
        """Run Python code, and get what it prints and the value of its last expression. Variables are kept.

        Args:
            code: The code to run.
        """
        seconds, output = self._harness.tool_timeout, Capture(room_for_output(self._harness))
        try:
            async with asyncio.timeout(seconds or None):
                ending = await self._run(code, runtime, output)
        except TimeoutError:
            ending = f"was killed after {seconds:g} seconds"
        except BaseException:
            await self.teardown()
            raise
        if ending is None:
            return bytes(output).decode(errors="replace") or "[no output]"
        output.add(self._unread)
        await self.teardown()
        await require_alive(runtime)
        return noted(bytes(output).decode(errors="replace"), f"Python {ending}, and its variables are lost")

    async def teardown(self) -> None:
        process, self._process, self._unread = self._process, None, b""
        if process:
            await process.kill()
            await process.close_stdin()

    async def _run(self, code: str, runtime: Runtime, output: Capture) -> str | None:
        """None once the code has run, or else how the interpreter came to its end."""
        if self._process is None:
            self._process = await runtime.exec(["python3", "-u", "-c", _SERVER], harness_variables(self._harness))
        process, mark = self._process, "\0" + secrets.token_hex(8)
        await process.write(json.dumps([code, mark]).encode() + b"\n")
        while chunk := await _next_chunk(process):
            before, found, self._unread = (self._unread + chunk).partition(mark.encode())
            if not found:  # The mark may arrive in two pieces.
                before, self._unread = before[: -len(mark)], before[-len(mark) :]
            output.add(before)
            if output.seen > max(room_for_output(self._harness), runtime.config.max_output):
                return "was killed for too much output"
            if found:
                return None
        return f"ended with exit code {await process.wait()}"


async def _next_chunk(process: RuntimeProcess) -> bytes:
    """Empty once it has ended, even if a child of its own still holds the pipe."""
    reading, ending = asyncio.ensure_future(anext(process.stdout, b"")), asyncio.ensure_future(process.wait())
    try:
        await asyncio.wait([reading, ending], return_when=asyncio.FIRST_COMPLETED)
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(reading, 0.5)
        return b""
    finally:
        reading.cancel()
        ending.cancel()


class CodingAdapter(HarnessAdapter):
    """The `bash` or `python` harness: a chat with tools that work in a sandbox, each of which the model is told of."""

    needs_runtime = True
    unused: tuple[str, ...] = ("command", "install")

    def __init__(self, config: HarnessConfig) -> None:
        offered: dict[str, tuple[Any, str]] = {
            "bash": (bash_tool(config), "Use the bash tool to look around and to run commands."),
            "edit": (edit, "Use the edit tool to change part of a file."),
        }
        if config.id == "python":
            offered = {"python": (Interpreter(config), "Use the python tool to run code.")}
            self.unused += ("edit",)
        super().__init__(config)
        if unknown := [name for name in config.disabled_tools if name not in offered]:
            raise ConfigError(f"The {config.id} harness has no tool {unknown[0]!r}. It has: {', '.join(offered)}.")
        disabled = [*config.disabled_tools, *([] if config.edit else ["edit"])]
        kept = [entry for name, entry in offered.items() if name not in disabled]
        self.tools = [tool for tool, _ in kept]
        advice = "".join(f"{sentence} " for _, sentence in kept)
        self._briefing = f"You are working in a sandbox. {advice}When you have finished, reply without calling a tool."

    async def set_up(self, task: AnyTask, runtime: Runtime) -> None:
        probe = ["sh", "-c", "command -v python3"]
        if self.config.id == "python" and (await runtime.run(probe, harness_variables(self.config))).exit_code:
            raise HarnessError("The python harness needs python3 on the sandbox's PATH.")
        await copy_skills(self.config, task.data, runtime)

    def session(self, rollout: "Rollout") -> HarnessSession:
        text = self._briefing
        if skills := skills_of(self.config.skills, rollout.task.data):
            folder = f"{own_folder(rollout.trace.deployment.workspace)}/skills"
            names = ", ".join(skill.name for skill in skills)
            text += f"\n\nThese folders in {folder} hold instructions and files that may help you: {names}."
        return ChatSession(rollout, text).carry_on
