"""The `bash` and `edit` tools."""

import math
from collections.abc import Callable
from typing import Any

from vfnb.agents.config import HarnessConfig, harness_variables
from vfnb.records.errors import SandboxError, ToolError, owned_by
from vfnb.runtimes.base import Runtime
from vfnb.tools.toolset import tool

_MAX_EDITED_BYTES = 16 * 2**20
# The command comes on standard input, since one argument holds only 128 KiB. Small images have no bash.
_RUN = (
    'exec "$(command -v bash || echo sh)" -c '
    """'__command=$(cat); exec </dev/null 2>&1; eval "unset __command; $__command"'"""
)
_ROOM_FOR_NOTES = 200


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
