"""One attempt's sandboxes: the workspace, and any services beside it."""

import asyncio
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError, SandboxError, owned_by
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.base import Runtime, see_through
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.containers.compose_file import ComposeSpec
from vfnb.runtimes.services import Service, ServiceGroup
from vfnb.support.text import did_you_mean

if TYPE_CHECKING:
    from vfnb.runtimes.containers.compose import ComposeProject

# By the workspace's name, so that whoever borrows a workspace also finds its services.
_with_services: "weakref.WeakValueDictionary[str, ServiceGroup | ComposeProject]" = weakref.WeakValueDictionary()


class Deployment:
    """An attempt's sandboxes. Hooks and signals get it by asking for `deployment`.

    >>> await deployment.target("shop").read("orders.json")
    """

    workspace: Runtime
    """Where the agent works."""
    services: dict[str, Runtime]
    """The sandbox of each service, by name."""

    _workspace_name: str | None

    def target(self, name: str) -> Runtime:
        """A service's sandbox, in which to run commands and read files."""
        if name == self._workspace_name:
            return self.workspace
        if name in self.services:
            return self.services[name]
        hint = did_you_mean(name, list(self.services)) or f" It has: {', '.join(self.services) or 'none'}."
        if not self.services:
            hint += " An isolated grader gets no services: read them in finalize_services."
        raise ConfigError(f"This deployment has no service {name!r}.{hint}")


class ManagedDeployment(Deployment):
    """A Deployment with the methods that start and stop it, which are not for a task's own code."""

    def __init__(self, config: RuntimeConfig, spec: Any = None, *, trust_compose: bool = False) -> None:
        self._group = _group_for(config, spec, trust_compose)
        self._workspace_name = spec.workspace if isinstance(spec, ComposeSpec) else None
        self._is_borrowed = False
        self._stopping: asyncio.Task[None] | None = None
        self.services = {}

    @classmethod
    def borrowing(cls, runtime: Runtime) -> Self:
        """Around a sandbox, and its services, that someone else starts and stops."""
        if not isinstance(runtime, Runtime):
            raise ConfigError(f"runtime= takes a running sandbox, as from agent.provision, not {runtime!r}.")
        deployment = cls(runtime.config)
        deployment._group = _with_services.get(runtime.name, deployment._group)
        deployment._group.workspace = deployment.workspace = runtime
        deployment.services, deployment._is_borrowed = dict(deployment._group.services), True
        return deployment

    def check(self, policy: NetworkPolicy | None) -> None:
        """Raise ConfigError if it could not be started, or could not enforce the policy."""
        self._group.check(policy)

    async def start(self) -> None:
        """Start everything and wait until it is ready. If that fails or is cancelled, nothing is left behind."""
        if self._is_borrowed:
            return
        if self._stopping or self._group.workspace:
            raise SandboxError("A deployment starts only once.")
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
        """Stop the agent's sandbox. The services go on."""
        if not self._is_borrowed and self._group.workspace:
            await self._group.workspace.stop()
        await self.require_services()

    async def stop(self) -> None:
        """Stop everything. It can be called again, and a cancel does not cut it short."""
        if self._is_borrowed:
            return
        self._stopping = self._stopping or asyncio.create_task(self._group.stop())
        await see_through(self._stopping)


def _group_for(config: RuntimeConfig, spec: Any, trust_compose: bool) -> "ServiceGroup | ComposeProject":
    if isinstance(spec, ComposeSpec):
        from vfnb.runtimes.containers.compose import ComposeProject

        return ComposeProject(config, spec, trust_compose)
    if spec is not None and not isinstance(spec, Mapping):
        raise ConfigError(
            "deployment_spec must return a dict of vf.Service by name, a vf.ComposeSpec or None, "
            f"not a {type(spec).__name__}."
        )
    return ServiceGroup(
        config, {name: as_config(Service, it, f"The service {name!r}") for name, it in (spec or {}).items()}
    )
