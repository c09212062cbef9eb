"""What a Harbor task does in its sandbox."""

import asyncio
import json
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

import vfnb as vf
from vfnb.envs.harbor.spec import Healthcheck, Spec, upload
from vfnb.runtimes.process import KILLED
from vfnb.support.text import redact, remember

COMPOSE_FILE = "environment/docker-compose.yaml"
_REWARDS = "/logs/verifier"
_TEMPLATE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
_MAX_REWARD_BYTES = 1 << 20
_KEPT_OUTPUT = 4000
# The agent may have locked these folders, or put links in their place.
_CLEAR = (
    'for path; do [ -L "$path" ] || chmod -R u+rwx "$path" 2>/dev/null; rm -rf "$path" 2>/dev/null; '
    'mkdir -p "$path" && [ ! -L "$path" ] && [ -z "$(ls -A "$path" 2>&1)" ] || exit 1; done'
)


class HarborData(vf.SandboxData):
    digest: str = ""
    category: str | None = None
    difficulty: str | None = None
    # Neither is saved: a moved folder is the same task, and task.toml may hold a key.
    folder: Path = Field(default=Path(), exclude=True, repr=False)
    spec: Spec = Field(default=Spec(), exclude=True, repr=False)


class HarborConfig(vf.TaskConfig):
    reward_key: str = "reward"
    keep_processes: bool = False
    forward_env: list[str] = Field(default_factory=list)


class HarborTask(vf.Task[HarborData, vf.State, HarborConfig]):
    NEEDS_CONTAINER = True

    def runtime_env(self) -> Mapping[str, str]:
        return self.variables(self.data.spec.environment.env)

    def deployment_spec(self) -> Any:
        return vf.ComposeSpec(self.data.folder, COMPOSE_FILE) if (self.data.folder / COMPOSE_FILE).is_file() else None

    async def setup(self, runtime: vf.Runtime) -> None:
        await runtime.run(["mkdir", "-p", "/logs/agent", "/logs/artifacts", _REWARDS])
        files = self.data.folder / "environment"
        if files.is_dir() and not any((files / name).exists() for name in ("Dockerfile", "docker-compose.yaml")):
            await upload(files, runtime, runtime.workdir)
        if check := self.data.spec.environment.healthcheck:
            await wait_until_healthy(runtime, check)

    async def finalize(self, runtime: vf.Runtime) -> None:
        for hook in self.data.spec.verifier.collect:
            result = await runtime.run(["sh", "-c", hook.command], timeout=hook.timeout_sec)
            if result.exit_code:
                raise RuntimeError(f"`{hook.command}` ended with status {result.exit_code}: {result.stderr[-300:]}")

    async def stage_verifier(self, runtime: vf.Runtime) -> None:
        await self.end_processes(runtime)
        if (await runtime.run(["sh", "-c", _CLEAR, "sh", _REWARDS, "/tests"])).exit_code:
            raise OSError(f"{_REWARDS} and /tests could not be emptied")
        await upload(self.data.folder / "tests", runtime, "/tests")

    @vf.reward
    async def solved(self, runtime: vf.Runtime, trace: vf.Trace) -> float:
        verifier = self.data.spec.verifier
        variables = self.variables((verifier.environment.env if verifier.environment else {}) | verifier.env)
        result = await runtime.run(
            ["bash", "/tests/test.sh"], variables, timeout=verifier.timeout_sec, max_output=_KEPT_OUTPUT
        )
        trace.info["test_output"] = redact(result.stdout + result.stderr)
        if result.timed_out:
            return vf.Score(0, f"tests/test.sh ran for more than {verifier.timeout_sec:g} s")
        if result.exit_code == KILLED:
            return vf.Score(0, "tests/test.sh was killed: for too much memory or output, or by the code under test")
        await self.end_processes(runtime)
        scores = await read_scores(runtime)
        key = self.config.reward_key
        if key not in scores:
            found = (
                f"only {', '.join(scores)}; choose one with reward_key=" if scores else "no reward.txt or reward.json"
            )
            raise RuntimeError(f"tests/test.sh ended with status {result.exit_code} and wrote {found}")
        trace.record_metrics({name: score for name, score in scores.items() if name != key})
        return vf.Score(scores[key], f"tests/test.sh wrote {scores[key]:g}, and ended with status {result.exit_code}")

    async def end_processes(self, runtime: vf.Runtime) -> None:
        """What the agent left running could write a reward."""
        if not self.config.keep_processes:
            await runtime.kill_processes()

    def variables(self, templates: Mapping[str, str]) -> dict[str, str]:
        return {name: self.expanded(value) for name, value in templates.items()}

    def expanded(self, value: str) -> str:
        """A task gets only those variables of this machine that the user has named."""
        if not (match := _TEMPLATE.fullmatch(value)):
            return value
        name, default = match.groups()
        if name in self.config.forward_env and (found := os.environ.get(name)):
            remember(found)
            return found
        if default is None:
            raise vf.ConfigError(
                f'{self.data.name} asks for the variable {name}. Set it, and pass forward_env=["{name}"].'
            )
        return default


class HarborTaskWithSolution(HarborTask):
    async def solve(self, runtime: vf.Runtime) -> None:
        spec = self.data.spec
        await upload(self.data.folder / "solution", runtime, "/solution")
        await runtime.run(
            ["bash", "/solution/solve.sh"], self.variables(spec.solution.env), timeout=spec.agent.timeout_sec
        )


async def wait_until_healthy(runtime: vf.Runtime, check: Healthcheck) -> None:
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while (await runtime.run(["sh", "-c", check.command], timeout=check.timeout_sec)).exit_code:
        is_starting = time.monotonic() < grace_ends
        failures += not is_starting
        if not is_starting and failures >= check.retries:
            raise RuntimeError(f"the healthcheck `{check.command}` failed {failures} times")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


async def read_scores(runtime: vf.Runtime) -> dict[str, float]:
    text, table = [await read_if_there(runtime, f"{_REWARDS}/reward.{kind}") for kind in ("txt", "json")]
    try:
        scores = {} if table is None else json.loads(table)
        if not (
            isinstance(scores, dict) and all(type(x) in (int, float) and math.isfinite(x) for x in scores.values())
        ):
            raise ValueError("reward.json must be an object of finite numbers")
        if text is not None and not math.isfinite(float(text)):
            raise ValueError(f"reward.txt must hold a finite number, not {float(text)}")
        # Code under test could write the one file that the tests do not.
        if text is not None and scores.setdefault("reward", float(text)) != float(text):
            raise ValueError("reward.txt and reward.json disagree")
    except ValueError as error:
        raise RuntimeError(f"the reward is unreadable: {error}") from None
    return scores


async def read_if_there(runtime: vf.Runtime, path: str) -> bytes | None:
    try:
        return await runtime.read(path, _MAX_REWARD_BYTES)
    except FileNotFoundError:
        return None
