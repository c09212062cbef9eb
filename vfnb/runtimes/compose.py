"""One rollout's Compose project, through `docker compose` or `podman compose`."""

import asyncio
import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import time
import warnings
from pathlib import Path

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes import compose_file
from vfnb.runtimes.backends.docker import MAKE_WORKDIR, DockerRuntime, end, find_engine
from vfnb.runtimes.base import Runtime, policies_for, stop_all
from vfnb.runtimes.compose_file import ComposeSpec, Inspection, Model, read_model
from vfnb.runtimes.config import RuntimeConfig, backend_name, check_runtime
from vfnb.runtimes.network import is_open
from vfnb.runtimes.process import LOG_TAIL, with_output
from vfnb.support.concurrency import in_thread
from vfnb.support.text import on_offer

_PROJECT_LABEL, _SERVICE_LABEL = "com.docker.compose.project", "com.docker.compose.service"
_FOR_THE_ENGINE = ("PATH", "HOME", "DOCKER_", "XDG_", "CONTAINER", "PODMAN_")
# Removes the project once its input ends: at a stop, or with this process. The last line that it read is the process
# id of a Compose command that may still be creating things.
_GUARD = 'while read -r line; do busy=$line; done; [ -z "$busy" ] || kill -s KILL -- "-$busy"; "$@" || "$@"'
_DOWN = ("down", "--volumes", "--remove-orphans", "--rmi", "local", "--timeout", "0")


class _Container(DockerRuntime):
    """A container that Compose has started, and will remove."""

    def __init__(self, config: RuntimeConfig, project: "ComposeProject", details: Model) -> None:
        super().__init__(config)
        self._project, self.container = project, details["Id"]
        self.workdir = config.workdir or details["Config"].get("WorkingDir") or "/"

    async def setup(self) -> None:
        if self is self._project.workspace:
            self.workdir = self.config.workdir or ("/workspace" if self.workdir == "/" else self.workdir)
            await self._as_root(MAKE_WORKDIR, self.workdir)

    async def teardown(self) -> None:
        if not self._project.is_stopping:
            await self.engine.call("stop", "-t", "0", self.container)

    async def restrict(self, policies: list[NetworkPolicy]) -> None:
        await self._project.restrict(policies, only=self.container)


class ComposeProject:
    """A workspace and its services as the containers of a Compose file. It has the methods of a ServiceGroup."""

    def __init__(self, config: RuntimeConfig, spec: ComposeSpec, is_trusted: bool) -> None:
        self._config = config if config.type else config.model_copy(update={"type": "docker"})
        self._spec, self._is_trusted = spec, is_trusted
        self._name = f"vfnb-{secrets.token_hex(6)}"
        self._folder = Path(spec.directory).expanduser().absolute()
        self._file = Path(os.path.abspath(self._folder / spec.file))
        self._model: Model = {}
        self._exits: dict[str, str] = {}
        self._ids: list[str] = []
        self._guard: subprocess.Popen[bytes] | None = None
        self.is_stopping = False
        self.workspace: Runtime | None = None
        self.services: dict[str, Runtime] = {}

    def check(self, policy: NetworkPolicy | None) -> None:
        self._must_close(policies_for(self._config, policy, isolates=True), self._checked_file())

    async def start(self) -> None:
        self._checked_file()
        self._model = await self._resolve()
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, "sh", *self._command(*_DOWN)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env=_variables(),
            start_new_session=True,
        )
        up = ("--project-directory", str(self._file.parent), "--env-file", os.devnull, "--file", "-", "up", "--detach")
        try:
            await self._compose(*up, stdin=json.dumps(self._model))
        except SandboxError as error:
            raise await self._failure(str(error)) from None
        listed = await find_engine().call("ps", "--all", "--quiet", "--filter", f"label={_PROJECT_LABEL}={self._name}")
        self._ids = listed.split()
        containers = {_service_of(details): details for details in await self._until_ready()}
        if self._spec.workspace not in containers:
            raise SandboxError(f"Compose made no container for the workspace, {self._spec.workspace!r}.")
        self.workspace = _Container(self._config, self, containers.pop(self._spec.workspace))
        plain = RuntimeConfig(type="docker")
        self.services.update({name: _Container(plain, self, details) for name, details in containers.items()})
        for runtime in (self.workspace, *self.services.values()):
            await runtime.start()

    async def set_network(self, policy: NetworkPolicy | None) -> None:
        await self.restrict(policies_for(self._config, policy, isolates=True))

    async def restrict(self, policies: list[NetworkPolicy], only: str | None = None) -> None:
        engine, must_close = find_engine(), self._must_close(policies, self._model)
        for details in await self._inspect(only):
            network = self._exits.get(_service_of(details))
            if network and must_close == (network in _networks_of(details)):
                change = ("disconnect", "--force") if must_close else ("connect",)
                await engine.call("network", *change, network, details["Id"])
        if not must_close:
            return
        internal = {it.get("name") for it in self._model["networks"].values() if it.get("internal")} | {"none"}
        for details in await self._inspect(only):
            if left := sorted(_networks_of(details) - internal):
                name = _service_of(details)
                raise SandboxError(f"The service {name!r} is still on the network {left[0]}, against the policy.")

    async def require_services(self) -> None:
        if not self.is_stopping:
            await self._require_alive([it for it in await self._inspect() if _service_of(it) != self._spec.workspace])

    async def stop(self) -> None:
        self.is_stopping = True
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()
        await stop_all([self.workspace, *self.services.values()])
        if guard := self._guard:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await in_thread(lambda: guard.wait(120))
            # No error, since the attempt's result still stands.
            if guard.returncode != 0:
                command = shlex.join(self._command(*_DOWN))
                warnings.warn(f"A Compose project may be left over. Remove it with: {command}", stacklevel=1)

    def _checked_file(self) -> Model:
        """Check the file and the runtime's settings, and return the file as it is written."""
        if not self._file.is_file():
            raise ConfigError(f"There is no Compose file at {self._file}. Check the ComposeSpec's directory and file.")
        if not self._is_trusted:
            Inspection(self._folder, self._file).of_file(str(self._file), "file")
        try:
            written = read_model(self._file)
        except ConfigError:
            written = {}  # A trusted file may use tags that only Compose knows.
        if "include" not in written and isinstance(services := written.get("services"), dict):
            self._require_workspace(services)
        if self._config.type not in ("docker", DockerRuntime):
            raise ConfigError(
                f'A Compose file needs runtime="docker", not {backend_name(self._config)}. Elsewhere, use vf.Service.'
            )
        if given := [name for name in ("disk", "gpu") if getattr(self._config, name)]:
            raise ConfigError(f"Under Compose, {given[0]} is set in the file, not by the task or the runtime.")
        check_runtime(self._config)
        return written

    def _require_workspace(self, services: Model) -> None:
        """A file may leave out `main`, and list only what runs beside it."""
        name = self._spec.workspace
        if name not in services and name != ComposeSpec.workspace:
            raise ConfigError(
                f"{self._file} has no service {name!r} to be the workspace.{on_offer(name, map(str, services))}"
            )

    def _must_close(self, policies: list[NetworkPolicy], model: Model) -> bool:
        """Whether the policies close the network. Raises ConfigError for one that cannot be enforced."""
        if all(map(is_open, policies)):
            return False
        if all(policy.allow for policy in policies):
            raise ConfigError('Compose cannot enforce a list of hosts. Use allow=[] for no network, or allow=["*"].')
        obstacle = "podman" if find_engine().is_podman else compose_file.way_out(model)
        if obstacle:
            raise ConfigError(
                f"With {obstacle}, the network of {self._file} cannot be closed. To leave it open, give the task "
                'network={"allow": ["*"]}.'
            )
        return True

    async def _resolve(self) -> Model:
        """The whole project as one document, which is what `up` is given."""
        dot_env = () if self._is_trusted else ("--env-file", os.devnull)
        arguments = (*dot_env, "--file", str(self._file), "config", "--no-consistency", "--format", "json")
        printed = await self._compose(*arguments, bare=not self._is_trusted)
        try:
            model: Model = json.loads(printed)
        except ValueError:
            raise SandboxError("`compose config` printed no JSON. Install a recent Docker Compose.") from None
        services = model["services"] = model.get("services") or {}
        self._require_workspace(services)
        if self._spec.workspace not in services:
            services[self._spec.workspace] = {"networks": {"default": None}}
            model.setdefault("networks", {}).setdefault("default", {"name": f"{self._name}_default"})
        compose_file.fit_workspace(services[self._spec.workspace], self._config, self._file.parent)
        if not self._is_trusted:
            Inspection(self._folder, self._file, self._name).of_model(model)
        compose_file.apply_limits(model, self._spec.workspace, self._config, is_trusted=self._is_trusted)
        if not (find_engine().is_podman or compose_file.way_out(model)):
            self._exits = compose_file.split_networks(model, self._name)
        return model

    async def _until_ready(self) -> list[Model]:
        deadline = time.monotonic() + self._spec.ready_timeout
        while True:
            containers = await self._inspect()
            await self._require_alive(containers)
            waiting = [details for details in containers if _status(details) not in ("exited", "healthy")]
            if not waiting:
                return containers
            name = _service_of(waiting[0])
            if _status(waiting[0]) == "unhealthy":
                raise await self._failure(f"The service {name!r} fails its health check.", name)
            if time.monotonic() > deadline:
                seconds = self._spec.ready_timeout
                raise await self._failure(f"The service {name!r} was not ready in {seconds:g} seconds.", name)
            await asyncio.sleep(0.25)

    async def _require_alive(self, containers: list[Model]) -> None:
        """A service that exits with 0 was a job, such as filling a database."""
        for details in containers:
            name, state = _service_of(details), details["State"]
            if state["Status"] in ("exited", "dead") and (state["ExitCode"] or name == self._spec.workspace):
                raise await self._failure(f"The service {name!r} exited with {state['ExitCode']}.", name)

    async def _inspect(self, only: str | None = None) -> list[Model]:
        ids = [only] if only else self._ids
        return list(json.loads(await find_engine().call("container", "inspect", *ids))) if ids else []

    async def _failure(self, message: str, *service: str) -> SandboxError:
        with contextlib.suppress(SandboxError, TimeoutError):
            log = await asyncio.wait_for(self._compose("logs", "--no-color", "--tail", "20", *service), 30)
            message = with_output(message, log)
        return SandboxError(message)

    def _command(self, *arguments: str) -> list[str]:
        return [find_engine().program, "compose", "--project-name", self._name, *arguments]

    async def _compose(self, *arguments: str, stdin: str = "", bare: bool = False) -> str:
        # Without the program's name, which the engine supplies.
        process = await find_engine().start(*self._command(*arguments)[1:], cwd="/", env=_variables(bare=bare))
        try:
            # Before it has its input, so that it creates nothing that the guard would miss.
            self._tell_guard(str(process.pid))
            out, err = await process.communicate(stdin.encode())
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Compose is a child of the docker command.
            with contextlib.suppress(SandboxError):
                self._tell_guard("")
            await end(process)
        if process.returncode:
            raise SandboxError(f"Compose failed: {err.decode(errors='replace').strip()[-LOG_TAIL:]}")
        return out.decode(errors="replace")

    def _tell_guard(self, line: str) -> None:
        if self.is_stopping:
            raise SandboxError("The Compose project has been stopped.")
        if self._guard and self._guard.stdin:
            self._guard.stdin.write(f"{line}\n".encode())


def _variables(*, bare: bool = False) -> dict[str, str]:
    """COMPOSE_FILE and its like are meant for the user's own projects."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("COMPOSE_")}
    return {name: value for name, value in kept.items() if not bare or name.startswith(_FOR_THE_ENGINE)}


def _service_of(details: Model) -> str:
    return str(details["Config"]["Labels"][_SERVICE_LABEL])


def _networks_of(details: Model) -> set[str]:
    return set(details["NetworkSettings"].get("Networks") or ())


def _status(details: Model) -> str:
    """A running container's health, or else its state."""
    state = details["State"]
    health = (state.get("Health") or {}).get("Status") or "healthy"
    return str(health if state["Status"] == "running" else state["Status"])
