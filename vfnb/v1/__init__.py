"""verifiers' authoring API over vfnb's own classes: `import vfnb.v1 as vf` is the only edit that a package needs.

`vfnb.load` runs a package without even that edit. What is called `Env` here is a `vfnb.Flow`. A name of verifiers that
is not in `__all__` can stand in an annotation, and any other use of it raises an error that says what to do.
"""

from typing import TYPE_CHECKING

from vfnb.records.calls import ModelCall, Span
from vfnb.records.config import BaseConfig, RetryConfig, RetryRule
from vfnb.records.episode import EnvRef, Episode, RunRef
from vfnb.records.errors import Error
from vfnb.records.graph import Branch, MessageNode
from vfnb.records.state import State
from vfnb.records.task_data import Artifact, NetworkPolicy, Resources, RowData, TaskTimeout, TraceTask
from vfnb.records.trace import Reward, Rewrite, Timing, Trace, TraceAgent
from vfnb.rollout.agent import Agents, Interaction, Segment
from vfnb.runtimes.base import ProgramResult, Runtime
from vfnb.runtimes.compose_file import ComposeSpec
from vfnb.runtimes.deployment import Deployment
from vfnb.runtimes.process import RuntimeProcess
from vfnb.scoring.plugged import MetricConfig, RewardConfig, StopConfig
from vfnb.v1.agent import Agent, make_agent
from vfnb.v1.configs import (
    AgentConfig,
    BaseClientConfig,
    EvalClientConfig,
    HarnessConfig,
    SamplingConfig,
    SelectConfig,
    TaskMatchConfig,
)
from vfnb.v1.decorators import intercept, metric, reward, stop, tool
from vfnb.v1.env import Env, EnvConfig, SingleAgentEnv, SingleAgentEnvConfig
from vfnb.v1.errors import (
    EnvError,
    HarnessError,
    InterceptionError,
    ProviderError,
    RolloutError,
    SandboxError,
    TaskError,
    ToolsetError,
    TunnelError,
)
from vfnb.v1.harness import Harness
from vfnb.v1.judge import Judge, JudgeConfig, JudgeResponse, JudgeView
from vfnb.v1.judges import Criterion, ReferenceJudge, ReferenceJudgeConfig, RubricJudge, RubricJudgeConfig
from vfnb.v1.loaders import (
    default_agent_harness,
    default_harness_id,
    env_config_type,
    environment_class,
    harness_config_type,
    import_environment,
    import_harness,
    import_judge,
    import_taskset,
    judge_config_type,
    load_environment,
    load_harness,
    load_judge,
    load_taskset,
    resolve_env_config,
    task_type,
    taskset_config_type,
)
from vfnb.v1.runtimes import (
    ARTIFACTS_DIR,
    BindMount,
    CustomRuntimeConfig,
    DeploymentConfig,
    DockerConfig,
    RuntimeConfig,
    ScoringConfig,
    SubprocessConfig,
)
from vfnb.v1.task import StateT, Task, TaskConfig, TaskData
from vfnb.v1.taskset import Taskset, TasksetConfig
from vfnb.v1.toolset import SharedToolsetConfig, Toolset, ToolsetConfig
from vfnb.v1.types import (
    ID,
    AssistantMessage,
    ContentPart,
    ImageUrlContentPart,
    ImageUrlSource,
    Message,
    MessageContent,
    Messages,
    Request,
    Response,
    SystemMessage,
    TextContentPart,
    Tool,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from vfnb.v1.unsupported import ADVICE, stand_in
from vfnb.v1.utils.score import (
    compare_stdout_results,
    extract_boxed_answer,
    parse_judge_choice,
    parse_pytest_outcomes,
    verify_boxed_math_answer,
)

TimeSpan = Span
EnvInfo = EnvRef
WireEpisode = Episode
RunInfo = RunRef
EvalRunInfo = RunRef
WireTaskData = RowData
InterceptRecord = Rewrite
WireTrace = Trace
AgentInfo = TraceAgent
DecoratedFunctionConfig = MetricConfig
RewardFunctionConfig = RewardConfig
StopFunctionConfig = StopConfig
ClientConfig = EvalClientConfig
Sampling = SamplingConfig
NetworkPolicyConfig = NetworkPolicy
TaskResources = Resources
SharedEnvConfig = EnvConfig
SharedTasksetConfig = TasksetConfig
Judges = list[JudgeConfig]
TRACE_VERSION = Trace.model_fields["version"].default

__all__ = [
    "ARTIFACTS_DIR",
    "ID",
    "TRACE_VERSION",
    "Agent",
    "AgentConfig",
    "AgentInfo",
    "Agents",
    "Artifact",
    "AssistantMessage",
    "BaseClientConfig",
    "BaseConfig",
    "BindMount",
    "Branch",
    "ClientConfig",
    "ComposeSpec",
    "ContentPart",
    "Criterion",
    "CustomRuntimeConfig",
    "DecoratedFunctionConfig",
    "Deployment",
    "DeploymentConfig",
    "DockerConfig",
    "Env",
    "EnvConfig",
    "EnvError",
    "EnvInfo",
    "Episode",
    "Error",
    "EvalClientConfig",
    "EvalRunInfo",
    "Harness",
    "HarnessConfig",
    "HarnessError",
    "ImageUrlContentPart",
    "ImageUrlSource",
    "Interaction",
    "InterceptRecord",
    "InterceptionError",
    "Judge",
    "JudgeConfig",
    "JudgeResponse",
    "JudgeView",
    "Judges",
    "Message",
    "MessageContent",
    "MessageNode",
    "Messages",
    "ModelCall",
    "NetworkPolicyConfig",
    "ProgramResult",
    "ProviderError",
    "ReferenceJudge",
    "ReferenceJudgeConfig",
    "Request",
    "Response",
    "RetryConfig",
    "RetryRule",
    "Reward",
    "RewardFunctionConfig",
    "RolloutError",
    "RubricJudge",
    "RubricJudgeConfig",
    "RunInfo",
    "Runtime",
    "RuntimeConfig",
    "RuntimeProcess",
    "Sampling",
    "SamplingConfig",
    "SandboxError",
    "ScoringConfig",
    "Segment",
    "SelectConfig",
    "SharedEnvConfig",
    "SharedTasksetConfig",
    "SharedToolsetConfig",
    "SingleAgentEnv",
    "SingleAgentEnvConfig",
    "State",
    "StateT",
    "StopFunctionConfig",
    "SubprocessConfig",
    "SystemMessage",
    "Task",
    "TaskConfig",
    "TaskData",
    "TaskError",
    "TaskMatchConfig",
    "TaskResources",
    "TaskTimeout",
    "Taskset",
    "TasksetConfig",
    "TextContentPart",
    "TimeSpan",
    "Timing",
    "Tool",
    "ToolCall",
    "ToolMessage",
    "Toolset",
    "ToolsetConfig",
    "ToolsetError",
    "Trace",
    "TraceTask",
    "TunnelError",
    "Usage",
    "UserMessage",
    "WireEpisode",
    "WireTaskData",
    "WireTrace",
    "compare_stdout_results",
    "default_agent_harness",
    "default_harness_id",
    "env_config_type",
    "environment_class",
    "extract_boxed_answer",
    "harness_config_type",
    "import_environment",
    "import_harness",
    "import_judge",
    "import_taskset",
    "intercept",
    "judge_config_type",
    "load_environment",
    "load_harness",
    "load_judge",
    "load_taskset",
    "make_agent",
    "metric",
    "parse_judge_choice",
    "parse_pytest_outcomes",
    "resolve_env_config",
    "reward",
    "stop",
    "task_type",
    "taskset_config_type",
    "tool",
    "verify_boxed_math_answer",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in ADVICE:
            from vfnb.support.text import did_you_mean

            raise AttributeError(f"vfnb.v1 has no {name!r}.{did_you_mean(name, __all__)}")
        value = globals()[name] = stand_in(name)
        return value

    def __dir__():
        return __all__
