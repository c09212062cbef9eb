"""Which sandboxes an attempt needs. Nothing here starts one."""

import os
import re
from dataclasses import dataclass

from vfnb.agents.kits import TaskSetup
from vfnb.agents.role import Role
from vfnb.records.config import as_config, overlaid
from vfnb.records.errors import ConfigError
from vfnb.records.sandbox import Artifact, NetworkPolicy, ScoringPolicy
from vfnb.records.task_data import SANDBOX_FIELDS, SandboxData, TaskData
from vfnb.records.task_images import images_in
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.deployment import Deployment
from vfnb.support.secrets import remember
from vfnb.tasks.selection import AnyTask

_ARTIFACT_BYTES = 32 * 2**20
_FROM_HOST = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
_USUAL_SCORING = ScoringPolicy()
_NO_NEEDS = SandboxData()


@dataclass(frozen=True)
class SandboxPlan:
    task: AnyTask
    role: Role
    scoring: ScoringPolicy
    is_for_agent: bool
    """False where only scoring needs one, which is then started afresh, for a replay as well."""

    @property
    def needs(self) -> SandboxData:
        return self.task.data if isinstance(self.task.data, SandboxData) else _NO_NEEDS

    @property
    def artifacts(self) -> list[Artifact]:
        return [*(self.needs.artifacts or ()), *self.role.artifacts]

    @property
    def artifact_bytes(self) -> int:
        return self.needs.artifact_max_bytes or _ARTIFACT_BYTES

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

    def deployment(self, *, for_grader: bool) -> Deployment:
        """Not yet started. A grader gets no services after the agent has had its own."""
        spec = None if for_grader and self.is_for_agent else self.task.deployment_spec()
        return Deployment(self._config(for_grader), spec, trust_compose=self.role.trust_compose)

    def grader_variables(self) -> dict[str, str]:
        return {name: _expanded(name, value) for name, value in (self.scoring.env or {}).items()}

    def check(self) -> None:
        """Raise ConfigError if this machine cannot give what the task asks for."""
        has_own_grader = not self.is_for_agent or self.scoring.mode == "isolated"
        for for_grader in [False] * self.is_for_agent + [True] * has_own_grader:
            self.deployment(for_grader=for_grader)._check(self.network(for_grader=for_grader))
        if self.is_for_agent and self.scoring.network:
            self._config(False)._check(self.scoring.network)
        if self.is_for_agent and self.scoring.mode == "isolated" and not self._config(False)._backend().isolates:
            raise ConfigError("Isolated scoring needs a runtime that isolates, or the agent could reach the grader.")
        if self.task.NEEDS_CONTAINER and not self._config(not self.is_for_agent)._backend().isolates:
            raise ConfigError(f"{type(self.task).__name__} needs a runtime that isolates, such as bubblewrap.")
        self.grader_variables()

    def _config(self, for_grader: bool) -> RuntimeConfig:
        needs, config = self.needs, self.role.runtime
        user = None if for_grader else needs.agent_user
        config = config._for_task(image=needs.image, workdir=needs.workdir, resources=needs.resources, user=user)
        if for_grader and self.scoring.runtime:
            return overlaid(config, as_config(RuntimeConfig, self.scoring.runtime, "scoring.runtime"))
        return config


def plan_sandbox(
    task_setup: TaskSetup, task: AnyTask, role: Role, name: str, *, for_agent: bool = False, for_scoring: bool = False
) -> SandboxPlan | None:
    """None if nothing asks for one. The last two say that the caller does."""
    for_agent = for_agent or task_setup.for_role(name).needs_sandbox
    if for_agent or for_scoring or task_setup.scores_in_sandbox:
        return SandboxPlan(task, role, scoring_policy(task.data, role), for_agent)
    return None


def scoring_policy(data: TaskData, role: Role) -> ScoringPolicy:
    own = (data.scoring if isinstance(data, SandboxData) else None) or _USUAL_SCORING
    return own if role.scoring is None else overlaid(own, role.scoring)


def _expanded(name: str, value: str) -> str:
    if not (match := _FROM_HOST.fullmatch(value)):
        return value
    if found := os.environ.get(match[1]):
        remember(found)
    elif (found := match[2]) is None:
        raise ConfigError(f"The grader's variable {name} comes from {match[1]}, which is not set.")
    return found
