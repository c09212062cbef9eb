"""verifiers' authoring API over vfnb's own classes: `import vfnb.v1 as vf` is the only edit that a package needs.

`vfnb.load` runs a package without even that edit. What is called `Env` here is a `vfnb.Flow`. A name of verifiers that
is not in `__all__` can stand in an annotation, and any other use of it raises an error that says what to do.
"""

import inspect
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING, Any

from vfnb.records.calls import ModelCall, Request, Response, Span, Usage
from vfnb.records.config import BaseConfig, RetryConfig, RetryRule
from vfnb.records.episode import EnvRef, Episode, RunRef
from vfnb.records.errors import (
    EnvError,
    Error,
    HarnessError,
    ProviderError,
    RolloutError,
    SandboxError,
    TaskError,
    ToolsetError,
)
from vfnb.records.graph import Branch, MessageNode
from vfnb.records.messages import (
    AssistantMessage,
    Content,
    ContentPart,
    ImageUrlContentPart,
    ImageUrlSource,
    Message,
    SystemMessage,
    TextContentPart,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from vfnb.records.state import State, StateT
from vfnb.records.task_data import Artifact, NetworkPolicy, Resources, RowData, TaskTimeout, TraceTask
from vfnb.records.trace import Reward, Rewrite, Timing, Trace, TraceAgent
from vfnb.rollout.agent import Agents, Interaction, Segment
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.compose_file import ComposeSpec
from vfnb.runtimes.deployment import Deployment
from vfnb.runtimes.process import ProgramResult, RuntimeProcess
from vfnb.scoring.plugged import MetricConfig, RewardConfig, StopConfig
from vfnb.support.text import did_you_mean
from vfnb.tasks.selection import SelectConfig, TaskMatchConfig
from vfnb.v1 import env, utils
from vfnb.v1.agent import Agent, Harness, harness_config_type, import_harness, load_harness, make_agent
from vfnb.v1.configs import (
    ARTIFACTS_DIR,
    AgentConfig,
    BaseClientConfig,
    BindMount,
    CustomRuntimeConfig,
    DeploymentConfig,
    DockerConfig,
    EvalClientConfig,
    HarnessConfig,
    RuntimeConfig,
    SamplingConfig,
    ScoringConfig,
    SubprocessConfig,
)
from vfnb.v1.decorators import intercept, metric, reward, stop, tool
from vfnb.v1.env import (
    Env,
    EnvConfig,
    SingleAgentEnv,
    SingleAgentEnvConfig,
    default_agent_harness,
    default_harness_id,
    env_config_type,
    environment_class,
    import_environment,
    load_environment,
    resolve_env_config,
)
from vfnb.v1.judge import (
    Criterion,
    Judge,
    JudgeConfig,
    JudgeResponse,
    JudgeView,
    ReferenceJudge,
    ReferenceJudgeConfig,
    RubricJudge,
    RubricJudgeConfig,
    import_judge,
    judge_config_type,
    load_judge,
)
from vfnb.v1.plugins import ADVICE, stand_in
from vfnb.v1.task import (
    Task,
    TaskConfig,
    TaskData,
    Taskset,
    TasksetConfig,
    import_taskset,
    load_taskset,
    task_type,
    taskset_config_type,
)
from vfnb.v1.toolset import SharedToolsetConfig, Toolset, ToolsetConfig
from vfnb.v1.utils import (
    compare_stdout_results,
    extract_boxed_answer,
    parse_judge_choice,
    parse_pytest_outcomes,
    verify_boxed_math_answer,
)


class InterceptionError(RolloutError):
    """In verifiers, a failure of the proxy before the model. vfnb itself never raises it."""

    stop_condition = "interception_error"


class TunnelError(InterceptionError):
    """In verifiers, a failure of a remote sandbox's way to that proxy. vfnb itself never raises it."""

    stop_condition = "tunnel_error"


ID = str
MessageContent = Content
Messages = list[Message]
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

_SUBMODULES = {
    "envs": "AgenticJudgeEnv AgenticJudgeEnvConfig BestOfNEnv BestOfNEnvConfig UserSimEnv UserSimEnvConfig",
    "errors": (
        "EnvError HarnessError InterceptionError ProviderError RolloutError SandboxError TaskError ToolsetError "
        "TunnelError"
    ),
    "harness": "Harness",
    "judges": "Criterion ReferenceJudge ReferenceJudgeConfig RubricJudge RubricJudgeConfig",
    "runtimes": (
        "BindMount CustomRuntimeConfig DeploymentConfig DockerConfig RuntimeConfig ScoringConfig SubprocessConfig"
    ),
    "taskset": "Taskset TasksetConfig",
    "types": (
        "ID AssistantMessage ContentPart ImageUrlContentPart ImageUrlSource Message MessageContent Messages Request "
        "Response SystemMessage TextContentPart Tool ToolCall ToolMessage Usage UserMessage content_text"
    ),
    "utils.image": "image_data_url",
    "utils.score": (
        "compare_stdout_results extract_boxed_answer parse_judge_choice parse_pytest_outcomes verify_boxed_math_answer"
    ),
}


def _add_submodule(name: str, members: dict[str, Any]) -> None:
    """Make one of verifiers' modules importable with no file of its own, and the `__module__` of what we define for it.

    That name is part of the version of any tool or reward that uses the class, so a resume depends on it.
    """
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
    vars(module).update(members, __all__=list(members))
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, module)
    for member in members.values():
        if member.__module__.startswith(__name__):
            module.__file__ = inspect.getfile(member)
            for item in (member, *filter(inspect.isfunction, vars(member).values())):
                first_line = getattr(item, "__firstlineno__", None)
                item.__module__ = name
                if first_line:  # Python 3.13 drops it with the old module, and `??` could then show no source.
                    member.__firstlineno__ = first_line


_everything = vars(utils) | vars(env) | globals()
for _path, _names in _SUBMODULES.items():
    _add_submodule(f"{__name__}.{_path}", {name: _everything[name] for name in _names.split()})

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in ADVICE:
            raise AttributeError(f"vfnb.v1 has no {name!r}.{did_you_mean(name, __all__)}")
        value = globals()[name] = stand_in(name)
        return value

    def __dir__():
        return __all__
