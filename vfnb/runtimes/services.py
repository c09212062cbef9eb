"""Programs beside the workspace, each in a sandbox of its own, joined to it only by their ports."""

import asyncio
import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from vfnb.records.config import BaseConfig
from vfnb.records.errors import ConfigError, SandboxError, describe
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig, backend_of, check_runtime
from vfnb.runtimes.network.tunnels import splice
from vfnb.runtimes.process import Reader, RuntimeProcess, Writer

LOG = "/tmp/service.log"
LOG_TAIL = 2000

_NAME = re.compile(r"[a-z][a-z0-9_-]*")
_PAUSE_SECONDS = 0.1
_AWAIT_PORTS = """
import socket, sys, time
for port in sys.argv[1:]:
    while socket.socket().connect_ex(("127.0.0.1", int(port))):
        time.sleep(0.02)
"""


class Service(BaseConfig):
    """A program that runs beside each attempt, in a sandbox of its own. `Task.deployment_spec` gives them by name.

    >>> {"site": Service(command="python3 -m http.server 8000", files={"index.html": "Hello"}, ports=[8000])}

    The agent reaches it at 127.0.0.1:8000 under any network policy, and sees none of its files.
    """

    command: str | list[str] = Field(min_length=1)
    """A line for `sh`, or a list of words. It must stay in the foreground. Its output goes to /tmp/service.log."""
    files: dict[str, str | bytes | Path] = Field(default_factory=dict, repr=False)
    """Contents by path in its sandbox, written before it starts. A `Path` is a file of this machine to copy."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Variables for every command in its sandbox."""
    ports: list[Annotated[int, Field(ge=1024, le=65535)]] = Field(default_factory=list)
    """TCP ports that the workspace and the other services find on their own 127.0.0.1."""
    ready: str | list[str] | None = Field(default=None, min_length=1)
    """A command, tried in its sandbox until it exits with 0, once all its ports take connections."""
    ready_timeout: float = Field(default=60, gt=0, allow_inf_nan=False)
    """Seconds from its start."""
    may_exit: bool = False
    """Whether the attempt is still scored if it ends after it was ready, as when the agent can bring it down."""
    runtime: RuntimeConfig = Field(default_factory=RuntimeConfig)
    """Its sandbox. Only the type and the network rules are taken from the agent's."""

    @field_validator("files")
    @classmethod
    def _anchor_sources(cls, files: dict[str, Any]) -> dict[str, Any]:
        return {to: what.expanduser().absolute() if isinstance(what, Path) else what for to, what in files.items()}


class ServiceGroup:
    """A workspace and its services, of which there may be none."""

    def __init__(self, config: RuntimeConfig, specs: Mapping[str, Service]) -> None:
        self._config, self._specs = config, specs
        self._processes: dict[str, RuntimeProcess] = {}
        self.workspace: Runtime | None = None
        self.services: dict[str, Runtime] = {}

    def check(self, policy: NetworkPolicy | None) -> None:
        check_runtime(self._config, policy)
        if not self._specs:
            return
        _require_isolation(self._config)
        _check_addresses(self._specs)
        for name, service in self._specs.items():
            with _naming(name):
                config = self._config_of(service)
                _require_isolation(config)
                named: list[NetworkPolicy | None] = [*self._config._policies(policy)]
                for rules in named or [None]:
                    check_runtime(config, rules)
                for source in service.files.values():
                    if isinstance(source, Path) and not source.is_file():
                        raise ConfigError(f"{source} is not a file. To show it a folder, use its runtime's mounts.")

    async def start(self) -> None:
        if self._specs:
            self.check(None)
        self.workspace = self._config.make()
        self.services.update({name: self._config_of(service).make() for name, service in self._specs.items()})
        await self.workspace.start()
        # In the order given, so that each can count on those before it.
        for name, service in self._specs.items():
            with _naming(name):
                await self._furnish(name, service)
                await self._launch(name, service)
            await self._link(self.workspace, name)

    async def set_network(self, policy: NetworkPolicy | None) -> None:
        assert self.workspace
        await self.workspace.set_network(policy)
        for runtime in self.services.values():
            await runtime.set_network(self._config._policies(policy))

    async def require_services(self) -> None:
        for name, process in self._processes.items():
            if not self._specs[name].may_exit and (code := await process.poll()) is not None:
                with _naming(name):
                    raise await _failure(self.services[name], f"It exited with {code} during the attempt.")

    async def stop(self) -> None:
        await stop_all([self.workspace, *self.services.values()])

    def _config_of(self, service: Service) -> RuntimeConfig:
        own = service.runtime
        return own if own.type or own.image else own.model_copy(update={"type": self._config.type})

    async def _furnish(self, name: str, service: Service) -> None:
        runtime = self.services[name]
        await runtime.start()
        for other in self._specs:
            if other != name:
                await self._link(runtime, other)
        runtime.env.update(service.env)
        for path, content in service.files.items():
            await runtime.write(path, content.read_bytes() if isinstance(content, Path) else content)

    async def _link(self, client: Runtime, name: str) -> None:
        """From one sandbox straight to the other: no port opens on this machine for another attempt to find."""
        ports = self._specs[name].ports
        for port in ports:

            async def forward(reader: Reader, writer: Writer, port: int = port) -> None:
                await splice((reader, writer), await self.services[name]._tunnels.dial(port))

            await client._tunnels.listen(forward, port)
        if ports:
            client.env.update({f"{_prefix(name)}_HOST": "127.0.0.1", f"{_prefix(name)}_PORT": str(ports[0])})

    async def _launch(self, name: str, service: Service) -> None:
        runtime = self.services[name]
        process = self._processes[name] = await runtime.run_background(_words(service.command), log=LOG)
        probe = _Probe(runtime, service)
        ready, ended = waits = runtime._keep(probe.until_ready()), runtime._keep(process.wait())
        try:
            await asyncio.wait(waits, timeout=service.ready_timeout, return_when=asyncio.FIRST_COMPLETED)
            if ready.done() and not ready.cancelled() and (service.may_exit or not ended.done()):
                return ready.result()
            runtime._require_running()
            if ended.done():
                hint = "" if ended.result() else " Its command must stay in the foreground."
                raise await _failure(runtime, f"It exited with {ended.result()} before it was ready.{hint}")
            late = f"It was not ready in {service.ready_timeout:g} seconds (ready_timeout): {probe.waiting_for}."
            raise await _failure(runtime, late)
        finally:
            ready.cancel()
            ended.cancel()


class _Probe:
    def __init__(self, runtime: Runtime, service: Service) -> None:
        self._runtime, self._service = runtime, service
        self.waiting_for = "its readiness check did not end"

    async def until_ready(self) -> None:
        for port in self._service.ports:
            self.waiting_for = f"nothing listens on 127.0.0.1:{port}"
            result = await self._runtime.run(["python3", "-I", "-S", "-c", _AWAIT_PORTS, str(port)], timeout=math.inf)
            if result.exit_code:
                raise SandboxError(f"Its ports need a working python3 in its sandbox. {result.stderr[-LOG_TAIL:]}")
        self.waiting_for = "its readiness check did not end"
        while command := self._service.ready:
            result = await self._runtime.run(_words(command), timeout=math.inf, max_output=LOG_TAIL)
            if not result.exit_code:
                return
            said = (result.stdout + result.stderr).strip()
            self.waiting_for = f"its readiness check exits with {result.exit_code}" + (f" ({said})" if said else "")
            await asyncio.sleep(_PAUSE_SECONDS)


async def stop_all(runtimes: list[Runtime | None]) -> None:
    """Stop each, even if another fails to."""
    outcomes = await asyncio.gather(*(runtime.stop() for runtime in runtimes if runtime), return_exceptions=True)
    for outcome in outcomes:
        if outcome:
            raise outcome


def with_log(message: str, log: str) -> str:
    log = log[-LOG_TAIL:].strip()
    return f"{message} The end of its log:\n{log}" if log else f"{message} Its log is empty."


async def _failure(runtime: Runtime, message: str) -> SandboxError:
    with contextlib.suppress(SandboxError):
        message = with_log(message, (await runtime.run(["tail", "-c", str(LOG_TAIL), LOG], timeout=30)).stdout)
    return SandboxError(message)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, SandboxError) as error:
        raise type(error)(f"The service {name!r}: {error}") from error
    except OSError as error:
        raise SandboxError(f"The service {name!r}: {describe(error)}") from error


def _require_isolation(config: RuntimeConfig) -> None:
    if not backend_of(config).isolates:
        raise ConfigError(
            f"Services need a runtime that isolates, such as bubblewrap. Under {config._type_name}, attempts would "
            "share their ports and the agent could read their files."
        )


def _check_addresses(specs: Mapping[str, Service]) -> None:
    owners: dict[str, str] = {}
    for name, service in specs.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(f"{name!r} cannot name a service. Use small letters, then also digits, - and _.")
        for claim in (*(f"port {port}" for port in service.ports), f"variable {_prefix(name)}_PORT"):
            if claim in owners:
                raise ConfigError(f"The services {owners[claim]!r} and {name!r} both take the {claim}. Change one.")
            owners[claim] = name


def _prefix(name: str) -> str:
    return f"{name.upper().replace('-', '_')}_SERVICE"


def _words(command: str | list[str]) -> list[str]:
    return ["sh", "-c", command] if isinstance(command, str) else command
