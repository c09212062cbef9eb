"""One rollout's sandboxes: the agent's workspace, and any services beside it.

A `ServiceGroup` or a `ComposeProject` makes them. `ManagedDeployment` starts and stops either kind.
"""

import asyncio
import contextlib
import math
import re
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from vfnb.records.config import BaseConfig, as_config
from vfnb.records.errors import ConfigError, SandboxError, describe, owned_by
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.base import Runtime, link_port, policies_for, stop_all, wait_for_stop
from vfnb.runtimes.compose import ComposeProject
from vfnb.runtimes.compose_file import ComposeSpec
from vfnb.runtimes.config import RuntimeConfig, backend_name, backend_of, check_runtime
from vfnb.runtimes.process import LOG_TAIL, RuntimeProcess, with_output

LOG = "/tmp/service.log"
_AWAIT_PORTS = """
import socket, sys, time
for port in sys.argv[1:]:
    while socket.socket().connect_ex(("127.0.0.1", int(port))):
        time.sleep(0.02)
"""

# By the workspace's name, so that whoever borrows a workspace also finds its services.
_with_services: "weakref.WeakValueDictionary[str, ServiceGroup | ComposeProject]" = weakref.WeakValueDictionary()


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


class Deployment:
    """An attempt's sandboxes. Hooks and signals get it by asking for `deployment`.

    >>> await deployment.target("shop").read("orders.json")
    """

    workspace: Runtime
    """Where the agent works."""
    services: dict[str, Runtime]
    """The sandbox of each service, by name."""

    _workspace_name: str | None = None

    def target(self, name: str) -> Runtime:
        """A service's sandbox, in which to run commands and read files."""
        if name == self._workspace_name:
            return self.workspace
        if name not in self.services:
            known = ", ".join(self.services) or "none. An isolated grader gets none: read them in finalize_services"
            raise ConfigError(f"This deployment has no service {name!r}. It has: {known}.")
        return self.services[name]


class ManagedDeployment(Deployment):
    """A Deployment with the methods that start and stop it, which are not for a task's own code."""

    def __init__(
        self, config: RuntimeConfig, spec: Any = None, *, trust_compose: bool = False, borrowed: Runtime | None = None
    ) -> None:
        if isinstance(spec, ComposeSpec):
            self._group: ServiceGroup | ComposeProject = ComposeProject(config, spec, trust_compose)
            self._workspace_name = spec.workspace
        else:
            self._group = ServiceGroup(config, spec)
        self._is_borrowed = borrowed is not None
        self._stopping: asyncio.Task[None] | None = None
        if borrowed is not None:
            self._group = _with_services.get(borrowed.name, self._group)
            self._group.workspace = self.workspace = borrowed
        self.services = dict(self._group.services)

    @classmethod
    def borrowing(cls, runtime: Runtime) -> Self:
        """The deployment of a sandbox, and its services, that someone else starts and stops."""
        if not isinstance(runtime, Runtime):
            raise ConfigError(f"runtime= takes a running sandbox, as from agent.provision, not {runtime!r}.")
        return cls(runtime.config, borrowed=runtime)

    def check(self, policy: NetworkPolicy | None) -> None:
        """Raise ConfigError if it could not be started, or could not enforce the policy."""
        self._group.check(policy)

    async def start(self) -> None:
        """Start everything and wait until it is ready. If that fails or is cancelled, nothing is left behind."""
        if self._is_borrowed:
            return
        try:
            await self._group.start()
        except BaseException:
            await self.stop()
            raise
        assert self._group.workspace
        self.workspace, self.services = self._group.workspace, dict(self._group.services)
        _with_services[self.workspace.name] = self._group

    async def set_network(self, policy: NetworkPolicy | None) -> None:
        """End the open network of setup, for the workspace and every service. They still reach each other."""
        await self.require_services()
        await self._group.set_network(policy)

    async def require_services(self) -> None:
        """Raise SandboxError, with the end of its log, for a service that has ended and should not have."""
        try:
            await self._group.require_services()
        except SandboxError as error:
            # The agent may have crashed it.
            raise owned_by("unknown", error) from None

    async def stop_workspace(self) -> None:
        if not self._is_borrowed and self._group.workspace:
            await self._group.workspace.stop()
        await self.require_services()

    async def stop(self) -> None:
        """Stop everything. It can be called again, and a cancel does not cut it short."""
        if self._is_borrowed:
            return
        self._stopping = self._stopping or asyncio.create_task(self._group.stop())
        await wait_for_stop(self._stopping)


class ServiceGroup:
    """A workspace and its services, if any. Each has a sandbox of its own, joined to the others only by ports."""

    def __init__(self, config: RuntimeConfig, specs: Any) -> None:
        if specs is not None and not isinstance(specs, Mapping):
            raise ConfigError(
                "deployment_spec must return a dict of vf.Service by name, a vf.ComposeSpec or None, "
                f"not a {type(specs).__name__}."
            )
        self._config = config
        self._specs = {name: as_config(Service, it, f"The service {name!r}") for name, it in (specs or {}).items()}
        self._processes: dict[str, RuntimeProcess] = {}
        self.workspace: Runtime | None = None
        self.services: dict[str, Runtime] = {}

    def check(self, policy: NetworkPolicy | None) -> None:
        check_runtime(self._config, policy)
        _check_addresses(self._specs)
        for name, service in self._specs.items():
            with _naming(name):
                config = self._config_of(service)
                for each in (self._config, config):
                    if not backend_of(each).isolates:
                        raise ConfigError(
                            f"Services need a runtime that isolates, such as bubblewrap. Under {backend_name(each)}, "
                            "attempts would share their ports and the agent could read their files."
                        )
                check_runtime(config, *policies_for(self._config, policy, isolates=False))
                for source in service.files.values():
                    if isinstance(source, Path) and not source.is_file():
                        raise ConfigError(f"{source} is not a file. To show it a folder, use its runtime's mounts.")

    async def start(self) -> None:
        self.check(None)
        self.workspace = backend_of(self._config)(self._config)
        self.services.update({name: self._config_of(service).make() for name, service in self._specs.items()})
        await self.workspace.start()
        # In the order given, so that each can count on those before it.
        for name, runtime in self.services.items():
            with _naming(name):
                await self._launch(name, runtime, self._specs[name])
            await self._link(self.workspace, name)

    async def set_network(self, policy: NetworkPolicy | None) -> None:
        assert self.workspace
        await self.workspace.set_network(policy)
        for runtime in self.services.values():
            await runtime.set_network(policies_for(self._config, policy, isolates=False))

    async def require_services(self) -> None:
        for name, process in self._processes.items():
            code = await process.poll()
            if code is not None and not self._specs[name].may_exit:
                with _naming(name):
                    raise await _failure(self.services[name], f"It exited with {code} during the attempt.")

    async def stop(self) -> None:
        await stop_all([self.workspace, *self.services.values()])

    def _config_of(self, service: Service) -> RuntimeConfig:
        own = service.runtime
        return own if own.type or own.image else own.model_copy(update={"type": self._config.type})

    async def _launch(self, name: str, runtime: Runtime, service: Service) -> None:
        await runtime.start()
        for other in self._specs:
            if other != name:
                await self._link(runtime, other)
        runtime.env.update(service.env)
        for path, content in service.files.items():
            await runtime.write(path, content.read_bytes() if isinstance(content, Path) else content)
        self._processes[name] = await runtime.run_background(_words(service.command), log=LOG)
        await _until_ready(runtime, service, self._processes[name])

    async def _link(self, client: Runtime, name: str) -> None:
        ports = self._specs[name].ports
        for port in ports:
            await link_port(client, self.services[name], port)
        if ports:
            client.env.update({f"{_prefix(name)}_HOST": "127.0.0.1", f"{_prefix(name)}_PORT": str(ports[0])})


async def _until_ready(runtime: Runtime, service: Service, process: RuntimeProcess) -> None:
    """Wait for each port, and then for the `ready` command. Raises SandboxError if the service ends or is late."""
    waiting_for = "its readiness check did not end"

    async def check() -> None:
        nonlocal waiting_for
        for port in service.ports:
            waiting_for = f"nothing listens on 127.0.0.1:{port}"
            result = await runtime.run(["python3", "-I", "-S", "-c", _AWAIT_PORTS, str(port)], timeout=math.inf)
            if result.exit_code:
                raise SandboxError(f"Its ports need a working python3 in its sandbox. {result.stderr[-LOG_TAIL:]}")
        waiting_for = "its readiness check did not end"
        while service.ready:
            result = await runtime.run(_words(service.ready), timeout=math.inf, max_output=LOG_TAIL)
            if not result.exit_code:
                return
            said = (result.stdout + result.stderr).strip()
            waiting_for = f"its readiness check exits with {result.exit_code}" + (f" ({said})" if said else "")
            await asyncio.sleep(0.1)

    ready = asyncio.create_task(check())
    ended = asyncio.create_task(process.wait())
    try:
        await asyncio.wait([ready, ended], timeout=service.ready_timeout, return_when=asyncio.FIRST_COMPLETED)
        if ready.done() and (service.may_exit or not ended.done()):
            return ready.result()
        if ended.done():
            hint = "" if ended.result() else " Its command must stay in the foreground."
            raise await _failure(runtime, f"It exited with {ended.result()} before it was ready.{hint}")
        late = f"It was not ready in {service.ready_timeout:g} seconds (ready_timeout): {waiting_for}."
        raise await _failure(runtime, late)
    finally:
        ready.cancel()
        ended.cancel()
        await asyncio.gather(ready, ended, return_exceptions=True)


async def _failure(runtime: Runtime, message: str) -> SandboxError:
    with contextlib.suppress(SandboxError):
        message = with_output(message, (await runtime.run(["tail", "-c", str(LOG_TAIL), LOG], timeout=30)).stdout)
    return SandboxError(message)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, SandboxError) as error:
        raise type(error)(f"The service {name!r}: {error}") from error
    except OSError as error:
        raise SandboxError(f"The service {name!r}: {describe(error)}") from error


def _check_addresses(specs: Mapping[str, Service]) -> None:
    owners: dict[str, str] = {}
    for name, service in specs.items():
        if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_-]*", name)):
            raise ConfigError(f"{name!r} cannot name a service. Use small letters, then also digits, - and _.")
        for claim in (*(f"port {port}" for port in service.ports), f"variable {_prefix(name)}_PORT"):
            if claim in owners:
                raise ConfigError(f"The services {owners[claim]!r} and {name!r} both take the {claim}. Change one.")
            owners[claim] = name


def _prefix(name: str) -> str:
    return f"{name.upper().replace('-', '_')}_SERVICE"


def _words(command: str | list[str]) -> list[str]:
    return ["sh", "-c", command] if isinstance(command, str) else command
