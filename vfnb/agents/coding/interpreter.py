"""The `python` tool: one interpreter in the sandbox for each episode."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator

from vfnb.agents.coding.shell import noted, require_alive, room_for_output
from vfnb.agents.config import HarnessConfig, harness_variables
from vfnb.runtimes.base import Runtime, RuntimeProcess
from vfnb.runtimes.process import Capture
from vfnb.tools.toolset import Toolset, tool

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


class _Flood(Exception):
    pass


class Interpreter(Toolset):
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
        seconds, keep = self._harness.tool_timeout, room_for_output(self._harness)
        output = Capture(keep, max(keep, runtime.config.max_output), _flood)
        try:
            async with asyncio.timeout(seconds or None):
                await output.fill(self._run(code, runtime))
            return output.take().decode(errors="replace") or "[no output]"
        except TimeoutError:
            why = f"was killed after {seconds:g} seconds"
        except _Flood:
            why = "was killed for too much output"
        except EOFError as ended:
            why = f"ended with exit code {ended}"
        except BaseException:
            await self.teardown()
            raise
        await self.teardown()
        await require_alive(runtime)
        return noted(output.take().decode(errors="replace"), f"Python {why}, and its variables are lost")

    async def teardown(self) -> None:
        process, self._process, self._unread = self._process, None, b""
        if process:
            await process.kill()
            await process.close_stdin()

    async def _run(self, code: str, runtime: Runtime) -> AsyncIterator[bytes]:
        if self._process is None:
            self._process = await runtime.exec(["python3", "-u", "-c", _SERVER], harness_variables(self._harness))
        process, mark = self._process, "\0" + secrets.token_hex(8)
        await process.write(json.dumps([code, mark]).encode() + b"\n")
        held, self._unread = self._unread, b""
        while chunk := await _next_chunk(process):
            before, found, self._unread = (held + chunk).partition(mark.encode())
            # The mark may arrive in two pieces.
            start = -1 if found else before.rfind(b"\0", -len(mark))
            held = before[start:] if start >= 0 else b""
            yield before.removesuffix(held)
            if found:
                return
        yield held
        raise EOFError(await process.wait())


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


def _flood() -> None:
    raise _Flood
