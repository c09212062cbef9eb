"""`vf.MCPServer`: where a server is, and which of its tools to use."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated, Any, cast
from urllib.parse import urljoin, urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, validate_call

from vfnb.models.address import is_http_url, public_url
from vfnb.records.config import explain
from vfnb.records.errors import ConfigError
from vfnb.records.task_data import TaskData
from vfnb.support.concurrency import wait
from vfnb.support.fingerprint import fingerprint
from vfnb.support.importing import require
from vfnb.support.keys import redact, remember
from vfnb.tools.service import Service
from vfnb.tools.toolbox import stop_all

_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|credential|cookie", re.IGNORECASE)
# Below this length it is a setting, as in TOKENIZERS_PARALLELISM=false, and hiding it would garble results.
_SHORTEST_KEY = 10

_TextOrPath = Annotated[
    str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
]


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
        try:
            self._spec: McpSpec = McpSpec(
                target=target,
                tools=[tools] if isinstance(tools, str) else cast(list[str] | None, tools),
                prefix=prefix,
                shared=shared,
                headers=headers or {},
                env=env or {},
                cwd=cast(str | None, cwd),
                start_timeout=start_timeout,
            )
        except ValidationError as error:
            raise ConfigError(f"MCPServer: {explain(error)}") from None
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


class ServedTools(MCPServer, AbstractContextManager["ServedTools"]):
    """Tools that are being served at `.url` until `.close()`. In `tools=[...]`, each episode has its own session."""

    def __init__(self, tools: Any, port: int, path: str | None, task: TaskData | None) -> None:
        require("mcp", extra="mcp", purpose="Serving tools")
        from vfnb.tools.mcp.server import listen

        self._listener = listen(tools, port, path, task)
        super().__init__(self._listener.url, shared=False)

    def close(self) -> None:
        """Stop serving, and tear every toolset down."""
        wait(stop_all([self._listener]))

    def __exit__(self, *_: object) -> None:
        self.close()


class McpSpec:
    """An MCPServer's settings, checked, with the means to keep its secrets out of text."""

    @validate_call
    def __init__(
        self,
        target: Any,
        tools: Annotated[list[str], Field(min_length=1)] | None,
        prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,32}$")] | None,
        shared: bool,
        headers: Mapping[str, _TextOrPath],
        env: Mapping[str, _TextOrPath],
        cwd: _TextOrPath | None,
        start_timeout: PositiveFloat,
    ) -> None:
        self.is_native = True
        """False for the server of a toolset that was written for verifiers."""
        self.url: str | None = target if isinstance(target, str) and re.match(r"[\w+]+://", target) else None
        self.command = [] if self.url else _command(target)
        self.only = tools
        self.prefix, self.shared, self.cwd, self.start_timeout = prefix, shared, cwd, start_timeout
        self.headers, self.env = dict(headers), dict(env)
        if self.url and not is_http_url(self.url):
            raise ConfigError("An MCP server's URL looks like http://localhost:8000/mcp, or the same with https.")
        if (self.url and (self.env or self.cwd)) or (self.headers and not self.url):
            raise ConfigError("A command takes env= and cwd=. A URL takes headers=. Leave the others out.")
        for name, value in self.headers.items():
            if not re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value):
                raise ConfigError(f"headers[{name!r}] must be ASCII on one line, with no space at either end.")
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
            return public_url(urljoin(self.url, "/"))
        arguments = [word for word in self.command[1:] if word not in ("-m", "-y")]  # As in python -m and npx -y.
        script = [word for word in arguments[:1] if re.fullmatch(r"(?!-)[\w@./\\-]+", word)]
        return self.hidden(" ".join(Path(word).name for word in [self.command[0], *script]))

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
            "code": fingerprint([Path(word).name for word in self.command]),
            "data": fingerprint(self.label if self.url else self.command),
        }

    def launch(self, launches: asyncio.Semaphore) -> Service:
        from vfnb.tools.mcp.client import McpClient

        return McpClient(self, launches)


def mcp_spec_of(server: MCPServer) -> McpSpec:
    return server.__vfnb_source__()


def _command(target: Any) -> list[str]:
    with suppress(TypeError, ValueError):
        words = shlex.split(target, posix=os.name == "posix") if isinstance(target, str) else target
        command = [os.fspath(word) for word in words]
        if command:
            return command
    raise ConfigError('An MCPServer takes a URL, or a command as a list of strings such as ["python", "server.py"].')


def _words(values: Iterable[str]) -> re.Pattern[str]:
    """Matches any of them, and the token in `Bearer token`. Shorter ones would garble ordinary text."""
    parts = {part for value in values for part in (value, re.sub(r"(?i)^(bearer|basic) ", "", value)) if len(part) >= 4}
    return re.compile("|".join(map(re.escape, sorted(parts, key=len, reverse=True))) or r"(?!)")
