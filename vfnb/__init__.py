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
    from vfnb.engine.budget import Budget
    from vfnb.env import Env
    from vfnb.loading import load
    from vfnb.models.connection import Prices
    from vfnb.models.model import Model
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
    from vfnb.records.state import State
    from vfnb.records.task_data import (
        Artifact,
        NetworkPolicy,
        Resources,
        SandboxData,
        ScoringPolicy,
        TaskData,
        TaskTimeout,
    )
    from vfnb.records.trace import Score, Trace
    from vfnb.rollout.agent import Agent, Agents, Interaction, Segment
    from vfnb.rollout.config import AgentConfig, HarnessConfig, Role, TimeoutConfig
    from vfnb.rollout.flows.agentic_judge import AgenticJudge
    from vfnb.rollout.flows.base import Flow, SingleAgent
    from vfnb.rollout.flows.bundled import BestOfN, RankedBestOfN, SimulatedUser
    from vfnb.rollout.harnesses.program import Harness
    from vfnb.run import Run, compare, list_runs, open_run, suspect_tasks
    from vfnb.runtimes.base import Runtime
    from vfnb.runtimes.compose_file import ComposeSpec
    from vfnb.runtimes.config import RuntimeConfig
    from vfnb.runtimes.deployment import Deployment, Service
    from vfnb.runtimes.process import ProgramResult
    from vfnb.scoring.judges.builtin import PairwiseJudge, ReferenceJudge, RubricJudge
    from vfnb.scoring.judges.judge import Judge
    from vfnb.scoring.signal import SKIP, intercept, metric, reward, stop
    from vfnb.serving.executors import Processes, Ray
    from vfnb.serving.remote import Remote
    from vfnb.support.concurrency import allow_nested_asyncio, wait
    from vfnb.sweeps import sweep
    from vfnb.tasks.task import Task, TaskConfig
    from vfnb.tasks.taskset import Taskset, TasksetConfig
    from vfnb.tools.mcp.config import MCPServer
    from vfnb.tools.toolset import Toolset, ToolsetConfig, tool
    from vfnb.transcripts import import_run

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
    "import_run",
    "intercept",
    "list_runs",
    "load",
    "metric",
    "open_run",
    "reward",
    "stop",
    "suspect_tasks",
    "sweep",
    "tool",
    "wait",
]

_MODULES = {
    "engine.budget": "Budget",
    "env": "Env",
    "loading": "load",
    "models.connection": "Prices",
    "models.model": "Model",
    "records.calls": "Request Response Usage",
    "records.config": "RetryConfig RetryRule",
    "records.episode": "Episode",
    "records.errors": (
        "ConfigError EndpointError ProviderError ResumeError SandboxError StorageError "
        "TaskError ToolError ToolsetError VfnbError VfnbWarning"
    ),
    "records.messages": (
        "AssistantMessage ImageUrlContentPart SystemMessage TextContentPart ToolCall ToolMessage UserMessage"
    ),
    "records.state": "State",
    "records.task_data": "Artifact NetworkPolicy Resources SandboxData ScoringPolicy TaskData TaskTimeout",
    "records.trace": "Score Trace",
    "rollout.agent": "Agent Agents Interaction Segment",
    "rollout.config": "AgentConfig HarnessConfig Role TimeoutConfig",
    "rollout.flows.agentic_judge": "AgenticJudge",
    "rollout.flows.base": "Flow SingleAgent",
    "rollout.flows.bundled": "BestOfN RankedBestOfN SimulatedUser",
    "rollout.harnesses.program": "Harness",
    "run": "Run compare list_runs open_run suspect_tasks",
    "sweeps": "sweep",
    "transcripts": "import_run",
    "runtimes.base": "ProgramResult Runtime",
    "runtimes.config": "RuntimeConfig",
    "runtimes.compose_file": "ComposeSpec",
    "runtimes.deployment": "Deployment Service",
    "scoring.judges.builtin": "PairwiseJudge ReferenceJudge RubricJudge",
    "scoring.judges.judge": "Judge",
    "scoring.signal": "SKIP intercept metric reward stop",
    "serving.remote": "Remote",
    "serving.executors": "Processes Ray",
    "support.concurrency": "allow_nested_asyncio wait",
    "tasks.task": "Task TaskConfig",
    "tasks.taskset": "Taskset TasksetConfig",
    "tools.mcp.config": "MCPServer",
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
