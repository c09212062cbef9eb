"""Which sandboxes a rollout needs, and whose fault it is when one has no room left."""

import errno
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from vfnb.records.config import as_config, overlaid
from vfnb.records.errors import ConfigError, Error, SandboxError
from vfnb.records.images import images_in
from vfnb.records.task_data import SANDBOX_FIELDS, NetworkPolicy, SandboxData, ScoringPolicy
from vfnb.records.trace import Trace
from vfnb.rollout.config import Role, scoring_policy
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig, backend_of, check_runtime, runtime_for_task
from vfnb.runtimes.deployment import ManagedDeployment
from vfnb.support.keys import remember
from vfnb.tasks.selection import AnyTask

_FROM_HOST = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
_NO_NEEDS = SandboxData()

OnScore = Callable[[Trace, Runtime], Awaitable[Any]]

NOTHING_HANDED = (
    "Nothing was handed to the grader: scoring is isolated, so it starts in a fresh sandbox, and no artifacts are "
    "declared. Name the agent's files, as in artifacts=[\"/app\"], on the task's SandboxData or the agent."
)

_LEAST_FREE_BYTES = 2**16


@dataclass(frozen=True)
class SandboxPlan:
    """The sandboxes that one rollout needs. Nothing here starts one."""

    task: AnyTask
    role: Role
    is_for_agent: bool
    """False where only scoring needs one, which is then started afresh, for a replay as well."""

    @property
    def scoring(self) -> ScoringPolicy:
        return scoring_policy(self.task.data, self.role)

    @property
    def needs(self) -> SandboxData:
        return self.task.data if isinstance(self.task.data, SandboxData) else _NO_NEEDS

    def ignored_columns(self) -> str | None:
        """A warning, if the task's row has columns that look like settings of the sandbox. They have been renamed."""
        extra = self.task.data.__pydantic_extra__ or {}
        columns = {name: value for name, value in extra.items() if name != "task_image" or not images_in(value)}
        if not (names := sorted(name for name in SANDBOX_FIELDS if columns.get(f"task_{name}") is not None)):
            return None
        return (
            f"A row's columns do not set up its sandbox, so these have no effect on it: {', '.join(names)}. "
            "To apply them, make each task as vf.Task(vf.SandboxData(prompt=..., "
            f"{names[0]}=...)). If they mean something else, give them other names."
        )

    def network(self, *, for_grader: bool) -> NetworkPolicy | None:
        """The task's. The runtime lays its own beside it."""
        return (self.scoring.network if for_grader else None) or self.needs.network

    def deployment(self, *, for_grader: bool) -> ManagedDeployment:
        """Not yet started. A grader gets no services after the agent has had its own."""
        spec = None if for_grader and self.is_for_agent else self.task.deployment_spec()
        return ManagedDeployment(self._config(for_grader), spec, trust_compose=self.role.trust_compose)

    def grader_variables(self) -> dict[str, str]:
        return {name: _expanded(name, value) for name, value in (self.scoring.env or {}).items()}

    def check(self) -> None:
        """Raise ConfigError if this machine cannot give what the task asks for."""
        has_own_grader = not self.is_for_agent or self.scoring.mode == "isolated"
        for for_grader in [False] * self.is_for_agent + [True] * has_own_grader:
            self.deployment(for_grader=for_grader).check(self.network(for_grader=for_grader))
        if self.is_for_agent and self.scoring.network:
            check_runtime(self._config(False), self.scoring.network)
        if self.is_for_agent and self.scoring.mode == "isolated" and not backend_of(self._config(False)).isolates:
            raise ConfigError("Isolated scoring needs a runtime that isolates, or the agent could reach the grader.")
        if self.task.NEEDS_CONTAINER and not backend_of(self._config(not self.is_for_agent)).isolates:
            raise ConfigError(f"{type(self.task).__name__} needs a runtime that isolates, such as bubblewrap.")
        self.grader_variables()

    def _config(self, for_grader: bool) -> RuntimeConfig:
        needs, config = self.needs, self.role.runtime
        user = None if for_grader else needs.agent_user
        config = runtime_for_task(
            config, image=needs.image, workdir=needs.workdir, resources=needs.resources, user=user
        )
        if for_grader and self.scoring.runtime:
            return overlaid(config, as_config(RuntimeConfig, self.scoring.runtime, "scoring.runtime"))
        return config


def _expanded(name: str, value: str) -> str:
    if not (match := _FROM_HOST.fullmatch(value)):
        return value
    if found := os.environ.get(match[1]):
        remember(found)
    elif (found := match[2]) is None:
        raise ConfigError(f"The grader's variable {name} comes from {match[1]}, which is not set.")
    return found


async def blame_full_disk(trace: Trace, error: Error) -> bool:
    """Make an error the policy's, if it came about in the agent's sandbox and that has no room left."""
    runtime: Runtime | None = trace.deployment and trace.deployment.workspace
    # A sandbox with no limit of its own shares this machine's disk, which anything may have filled.
    if error.owner != "unknown" or runtime is None or not (runtime.type == "bubblewrap" or runtime.config.disk):
        return False
    if os.strerror(errno.ENOSPC) not in error.message:
        try:
            free = await runtime.run(["stat", "-f", "-c", "%a %S %d", "/"], timeout=30)
            blocks, block_size, inodes = map(int, free.stdout.split())
        except (SandboxError, ValueError):
            return False
        if inodes and blocks * block_size >= _LEAST_FREE_BYTES:
            return False
    error.owner, error.message = "policy", f"the agent filled its sandbox's disk ({error.message})"
    return True
