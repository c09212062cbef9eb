"""The preset for mini-swe-agent."""

import math
from pathlib import Path

import yaml

from vfnb.agents.config import harness_variables
from vfnb.agents.programs.base import Harness
from vfnb.agents.programs.command import KEPT_OUTPUT, text_of
from vfnb.agents.skills import own_folder
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.runtimes.base import ProgramResult, Runtime

_MODULE = "minisweagent.run.mini"
_SCRIPT = f"""\
# /// script
# requires-python = ">=3.10"
# dependencies = ["mini-swe-agent==2.4.6"]
# ///
import runpy

runpy.run_module("{_MODULE}", run_name="__main__")
"""
_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_SILENT_STARTUP": "1",
    # The run's own connection has made whatever retries are worth making.
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
}
_NO_LIMIT_SECONDS = 7 * 24 * 3600


class MiniSweAgent(Harness):
    async def setup(self, runtime: Runtime) -> None:
        await self._program(runtime)

    async def launch(self, trace: Trace, runtime: Runtime, endpoint: str, secret: str, data: TaskData) -> ProgramResult:
        folder = f"{own_folder(runtime)}/{trace.id}"
        settings = {
            "run": {"task": text_of(data)},
            "environment": {"timeout": math.ceil(self.config.tool_timeout) or _NO_LIMIT_SECONDS},
            # One name for every model, since litellm picks routes and parameters by it.
            "model": {"model_name": "openai/policy", "model_kwargs": {"api_base": endpoint, "api_key": secret}},
        }
        await runtime.write(f"{folder}/run.yaml", yaml.safe_dump(settings))
        argv = [*await self._program(runtime), "-y", "--exit-immediately", "--cost-limit", "0"]
        argv += [] if {"-c", "--config"} & set(argv[1:]) else ["-c", "mini.yaml"]
        argv += ["-c", f"{folder}/run.yaml", "-o", f"{folder}/trajectory.json"]
        env = _VARIABLES | {"MSWEA_GLOBAL_CONFIG_DIR": folder} | harness_variables(self.config)
        return await runtime.run(argv, env, timeout=math.inf, max_output=KEPT_OUTPUT)

    async def _program(self, runtime: Runtime) -> list[str]:
        if self.config.command:
            return self.config.command
        for mount in runtime.config.mounts:
            if Path(mount.source, "bin", "mini").is_file():
                # Not bin/mini itself, which names the folder that the venv was made in.
                return [f"{mount.target}/bin/python", "-I", "-m", _MODULE]
        if not (await runtime.run(["sh", "-c", "command -v mini"], harness_variables(self.config))).exit_code:
            return ["mini"]
        return await runtime.prepare_uv_script(_SCRIPT, harness_variables(self.config), activate=False)
