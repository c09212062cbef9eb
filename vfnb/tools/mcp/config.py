"""`vf.MCPServer`: where a server is, and which of its tools to use."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from vfnb.records.errors import ConfigError
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.support.concurrency import in_thread, wait
from vfnb.support.fingerprint import fingerprint
from vfnb.support.importing import require
from vfnb.support.text import redact, remember
from vfnb.tools.session import Service, ServiceSource, stop_all

_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|credential|cookie", re.IGNORECASE)
# Below this length it is a setting, as in TOKENIZERS_PARALLELISM=false, and hiding it would garble results.
_SHORTEST_KEY = 10
_PLAIN_WORD = re.compile(r"(?!--)[\w@./\\-]+")


class MCPServer:
    """The tools of an MCP server, for `tools=[...]`: a command that speaks over stdio, or a streamable HTTP URL.

    `tools` names the ones to use, as the server calls them. With a `prefix`, the model sees `<prefix>_<tool>`.
    One process or session serves a whole run; with `shared=False` each episode gets its own.
    A command gets `env` and a few basic variables, none of your keys. No value in `env` or `headers` is saved or shown.
    The server has `start_timeout` seconds to start and list its tools.

    >>> files = MCPServer(["python", "server.py"], env={"ROOT": "data"}, tools=["read_file"])
    >>> search = MCPServer("http://localhost:8000/mcp", headers={"Authorization": f"Bearer {key}"})
    """

    def __init__(
        self,
        target: str | Sequence[str | os.PathLike[str]],
        /,
        *,
        tools: Iterable[str] | None = None,
        prefix: str | None = None,
        shared: bool = True,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        start_timeout: float = 60,
    ) -> None:
        self._spec = McpSpec(target, tools, prefix, shared, headers, env, cwd, start_timeout)
        self.url = self._spec.url

    @staticmethod
    def serve(tools: Any, *, port: int = 0, path: str | None = None, task: TaskData | None = None) -> "ServedTools":
        """Serve a Toolset, or a list of tools, over HTTP on this machine, in the background until `.close()`.

        Give clients its `.url`, whose path is a secret unless you choose one. Each client session has a state and
        toolsets of its own, as an episode has. `task` is what `setup_task` and tools that ask for `task` get.

        >>> with MCPServer.serve(Pantry) as server:
        ...     print(server.url)
        """
        return ServedTools(tools, port, path, task)

    @staticmethod
    def serve_stdio(tools: Any, *, task: TaskData | None = None) -> None:
        """Serve a Toolset, or a list of tools, on this script's standard input and output until the client leaves."""
        require("mcp", extra="mcp", purpose="Serving tools")
        from vfnb.tools.mcp.server import serve_stdio

        serve_stdio(tools, task)

    def __vfnb_source__(self) -> "McpSpec":
        return self._spec

    def __repr__(self) -> str:
        return f"<MCPServer {self._spec.label}>"


class ServedTools(MCPServer):
    """Tools that are being served at `.url` until `.close()`. In `tools=[...]`, each episode has its own session."""

    def __init__(self, tools: Any, port: int, path: str | None, task: TaskData | None) -> None:
        require("mcp", extra="mcp", purpose="Serving tools")
        from vfnb.tools.mcp.server import listen

        self._listener = listen(tools, port, path, task)
        super().__init__(self._listener.url, shared=False)

    def close(self) -> None:
        """Stop serving, and tear every toolset down."""
        wait(stop_all([self._listener]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class McpSpec(ServiceSource):
    """An MCPServer's settings, checked, with the means to keep its secrets out of text."""

    def __init__(
        self,
        target: str | Sequence[str | os.PathLike[str]],
        tools: Iterable[str] | None,
        prefix: str | None,
        shared: bool,
        headers: Mapping[str, str] | None,
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
        start_timeout: float,
    ) -> None:
        self.is_native = True
        """False for the server of a toolset that was written for verifiers."""
        self.url = _url(target) if isinstance(target, str) and re.match(r"[\w+]+://", target) else None
        self.command = [] if self.url else _command(target)
        names = [tools] if isinstance(tools, str) else tools
        self.only = None if names is None else list(names)
        self.prefix, self.shared, self.cwd, self.start_timeout = prefix, shared, cwd, start_timeout
        self.headers, self.env = _strings(headers, "headers"), _strings(env, "env")
        self._check()
        values = self.headers | self.env
        keys = [value for name, value in values.items() if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_KEY]
        remember(*keys)
        self._keys = _words(keys)
        address = urlsplit(self.url or "")
        self._private = _words([*values.values(), address.password or "", address.query])

    @property
    def label(self) -> str:
        """Without a URL's path or a command's options, where keys are often put."""
        if self.url:
            address = urlsplit(self.url)
            return f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        words = [Path(self.command[0]).name]
        for word in self.command[1:3]:
            if not _PLAIN_WORD.fullmatch(word):
                break
            words.append(Path(word).name)
            if not word.startswith("-"):
                break
        return self.hidden(" ".join(words))

    def hidden(self, text: str) -> str:
        """A report of a fault, without anything that was given in confidence."""
        return redact(self._private.sub("[redacted]", text))

    def without_keys(self, text: str) -> str:
        """A result keeps the other values: a server that is given a folder has to be able to name files in it."""
        return self._keys.sub("[redacted]", text)

    def describe(self) -> dict[str, Any]:
        """A resume refuses another command, and warns of another address, as it does for a model."""
        return {
            "description": "by HTTP" if self.url else "by stdio",
            "parameters": {"tools": self.only and sorted(self.only), "prefix": self.prefix, "shared": self.shared},
            "code": fingerprint([Path(word).name for word in self.command]).digest,
            "data": fingerprint(self.label if self.url else self.command).digest,
        }

    async def prepare(self) -> None:
        # In a thread, because the first time takes most of a second.
        await in_thread(lambda: require("mcp.client.client", extra="mcp", purpose="MCP"))

    def launch(self, trace: Trace | None, launches: asyncio.Semaphore) -> Service:
        from vfnb.tools.mcp.client import McpClient

        return McpClient(self, launches)

    def _check(self) -> None:
        if self.url and (self.env or self.cwd):
            raise ConfigError("env= and cwd= are for an MCP server's command. A URL takes headers=.")
        if self.headers and not self.url:
            raise ConfigError("headers= is for an MCP server's URL. A command takes env=.")
        for name, value in self.headers.items():
            if not re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value):
                raise ConfigError(f"headers[{name!r}] must be ASCII on one line, with no space at either end.")
        if self.only is not None and not (self.only and all(isinstance(name, str) for name in self.only)):
            raise ConfigError("An MCPServer's tools= is a list of names. Leave it out to use them all.")
        if self.prefix and not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", str(self.prefix)):
            raise ConfigError(f"A prefix is up to 32 ASCII letters, digits, _ and -, not {self.prefix!r}.")
        if not isinstance(self.start_timeout, int | float) or not self.start_timeout > 0:
            raise ConfigError(f"start_timeout is a number of seconds above 0, not {self.start_timeout!r}.")


def mcp_spec_of(server: MCPServer) -> McpSpec:
    return server.__vfnb_source__()


def _url(text: str) -> str:
    try:
        address = urlsplit(text)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return text
    except ValueError:
        pass
    raise ConfigError("An MCP server's URL looks like http://localhost:8000/mcp, or the same with https.")


def _command(target: Any) -> list[str]:
    try:
        words = shlex.split(target, posix=os.name == "posix") if isinstance(target, str) else target
        command = [os.fspath(word) for word in words]
    except (TypeError, ValueError):
        command = []
    if not command:
        raise ConfigError(
            'An MCPServer takes a URL, or a command as a list of strings such as ["python", "server.py"].'
        )
    return command


def _strings(given: Any, argument: str) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{argument} must be a dict, not {type(given).__name__}.")
    values = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in (given or {}).items()}
    for name, value in values.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise ConfigError(f"{argument}[{name!r}] must be text, not {type(value).__name__}.")
    return values


def _words(values: Iterable[str]) -> re.Pattern[str]:
    """Matches any of them, and the token in `Bearer token`. Shorter ones would garble ordinary text."""
    parts = {part for value in values for part in (value, re.sub(r"(?i)^(bearer|basic) ", "", value)) if len(part) >= 4}
    return re.compile("|".join(map(re.escape, sorted(parts, key=len, reverse=True))) or r"(?!)")
