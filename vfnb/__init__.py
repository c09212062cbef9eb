"""Build, debug and trust reinforcement-learning environments for language models, in a notebook.

>>> import vfnb as vf
>>> env = vf.Env([{"prompt": "What is 2 + 2?", "answer": "4"}], rewards=[vf.graders.number])
>>> run = await env.run(vf.Model.local(), rollouts=4)
>>> run.episodes

Only the names in `__all__` are public. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from vfnb.support.version import __version__ as __version__

if TYPE_CHECKING:
    from vfnb import extract, graders
    from vfnb.agents.agent import Agent
    from vfnb.agents.agentic_judge import AgenticJudge
    from vfnb.agents.bundled import BestOfN, RankedBestOfN, SimulatedUser
    from vfnb.agents.config import AgentConfig, HarnessConfig, TimeoutConfig
    from vfnb.agents.flow import Flow, SingleAgent
    from vfnb.agents.interaction import Interaction, Segment
    from vfnb.agents.programs.base import Harness
    from vfnb.agents.role import Role
    from vfnb.agents.scene import Agents
    from vfnb.engine.budget import Budget
    from vfnb.env import Env
    from vfnb.loading import load
    from vfnb.models.model import Model
    from vfnb.models.prices import Prices
    from vfnb.records.calls import Request, Response, Usage
    from vfnb.records.config import RetryConfig, RetryRule
    from vfnb.records.episode import Episode
    from vfnb.records.errors import (
        ConfigError,
        EndpointError,
        ProviderError,
        ResumeError,
        SandboxError,
        StorageError,
        TaskError,
        ToolError,
        ToolsetError,
        VfnbError,
        VfnbWarning,
    )
    from vfnb.records.messages import (
        AssistantMessage,
        ImageUrlContentPart,
        SystemMessage,
        TextContentPart,
        ToolCall,
        ToolMessage,
        UserMessage,
    )
    from vfnb.records.sandbox import Artifact, NetworkPolicy, Resources, ScoringPolicy
    from vfnb.records.score import Score
    from vfnb.records.state import State
    from vfnb.records.task_data import SandboxData, TaskData, TaskTimeout
    from vfnb.records.trace import Trace
    from vfnb.run import Run, compare, list_runs, open_run
    from vfnb.runtimes.base import ProgramResult, Runtime
    from vfnb.runtimes.compose import ComposeSpec
    from vfnb.runtimes.config import RuntimeConfig
    from vfnb.runtimes.deployment import Deployment
    from vfnb.runtimes.services import Service
    from vfnb.scoring.judges.judge import Judge
    from vfnb.scoring.judges.reference import PairwiseJudge, ReferenceJudge
    from vfnb.scoring.judges.rubric import RubricJudge
    from vfnb.scoring.signal import SKIP, intercept, metric, reward, stop
    from vfnb.serving.executors import Processes, Ray
    from vfnb.serving.remote import Remote
    from vfnb.support.loops import allow_nested_asyncio, wait
    from vfnb.tasks.task import Task, TaskConfig
    from vfnb.tasks.taskset import Taskset, TasksetConfig
    from vfnb.tools.mcp_client import MCPServer
    from vfnb.tools.toolset import Toolset, ToolsetConfig, tool

__all__ = [
    "SKIP",
    "Agent",
    "AgentConfig",
    "AgenticJudge",
    "Agents",
    "Artifact",
    "AssistantMessage",
    "BestOfN",
    "Budget",
    "ComposeSpec",
    "ConfigError",
    "Deployment",
    "EndpointError",
    "Env",
    "Episode",
    "Flow",
    "Harness",
    "HarnessConfig",
    "ImageUrlContentPart",
    "Interaction",
    "Judge",
    "MCPServer",
    "Model",
    "NetworkPolicy",
    "PairwiseJudge",
    "Prices",
    "Processes",
    "ProgramResult",
    "ProviderError",
    "RankedBestOfN",
    "Ray",
    "ReferenceJudge",
    "Remote",
    "Request",
    "Resources",
    "Response",
    "ResumeError",
    "RetryConfig",
    "RetryRule",
    "Role",
    "RubricJudge",
    "Run",
    "Runtime",
    "RuntimeConfig",
    "SandboxData",
    "SandboxError",
    "Score",
    "ScoringPolicy",
    "Segment",
    "Service",
    "SimulatedUser",
    "SingleAgent",
    "State",
    "StorageError",
    "SystemMessage",
    "Task",
    "TaskConfig",
    "TaskData",
    "TaskError",
    "TaskTimeout",
    "Taskset",
    "TasksetConfig",
    "TextContentPart",
    "TimeoutConfig",
    "ToolCall",
    "ToolError",
    "ToolMessage",
    "Toolset",
    "ToolsetConfig",
    "ToolsetError",
    "Trace",
    "Usage",
    "UserMessage",
    "VfnbError",
    "VfnbWarning",
    "allow_nested_asyncio",
    "compare",
    "extract",
    "graders",
    "intercept",
    "list_runs",
    "load",
    "metric",
    "open_run",
    "reward",
    "stop",
    "tool",
    "wait",
]

_MODULES = {
    "agents.agent": "Agent",
    "agents.agentic_judge": "AgenticJudge",
    "agents.bundled": "BestOfN RankedBestOfN SimulatedUser",
    "agents.config": "AgentConfig HarnessConfig TimeoutConfig",
    "agents.flow": "Flow SingleAgent",
    "agents.interaction": "Interaction Segment",
    "agents.programs.base": "Harness",
    "agents.role": "Role",
    "agents.scene": "Agents",
    "engine.budget": "Budget",
    "env": "Env",
    "loading": "load",
    "models.model": "Model",
    "models.prices": "Prices",
    "records.calls": "Request Response Usage",
    "records.config": "RetryConfig RetryRule",
    "records.episode": "Episode",
    "records.errors": (
        "ConfigError EndpointError ProviderError ResumeError SandboxError "
        "StorageError TaskError ToolError ToolsetError VfnbError VfnbWarning"
    ),
    "records.messages": (
        "AssistantMessage ImageUrlContentPart SystemMessage TextContentPart ToolCall ToolMessage UserMessage"
    ),
    "records.sandbox": "Artifact NetworkPolicy Resources ScoringPolicy",
    "records.score": "Score",
    "records.state": "State",
    "records.task_data": "SandboxData TaskData TaskTimeout",
    "records.trace": "Trace",
    "run": "Run compare list_runs open_run",
    "runtimes.base": "ProgramResult Runtime",
    "runtimes.compose": "ComposeSpec",
    "runtimes.config": "RuntimeConfig",
    "runtimes.deployment": "Deployment",
    "runtimes.services": "Service",
    "scoring.judges.judge": "Judge",
    "scoring.judges.reference": "PairwiseJudge ReferenceJudge",
    "scoring.judges.rubric": "RubricJudge",
    "scoring.signal": "SKIP intercept metric reward stop",
    "serving.executors": "Processes Ray",
    "serving.remote": "Remote",
    "support.loops": "allow_nested_asyncio wait",
    "tasks.task": "Task TaskConfig",
    "tasks.taskset": "Taskset TasksetConfig",
    "tools.mcp_client": "MCPServer",
    "tools.toolset": "Toolset ToolsetConfig tool",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            from vfnb.support.text import did_you_mean

            raise AttributeError(f"vfnb has no {name!r}.{did_you_mean(name, __all__)}")
        home = next((module for module, names in _MODULES.items() if name in names.split()), None)
        module = importlib.import_module(f"vfnb.{home or name}")
        value = globals()[name] = getattr(module, name) if home else module
        return value

    def __dir__():
        return __all__
