"""Prints docs/reference.md, from the signatures and the first paragraph of each docstring."""

import inspect
import re

import vfnb as vf
from tests import surface

OPENING = """\
# Reference

These are the public names, with the first lines of their docstrings; `?` in a notebook shows the rest, and the defaults
that are cut short here. [`vfnb.v1`](verifiers.md), [the command](command.md), [the frames' columns](results.md),
[the run directory](run-directory.md) and [the serve protocol](serving.md) are public too. Every other module,
and every name with a leading underscore, is private. A heading without `vf.` is something that you are handed.

A program that uses only public names keeps working in later releases, and a saved run keeps opening. A wrong result may
be corrected, a frame may gain columns, and wording and looks may change.
"""
TOPICS = {
    "Environments": "Env load wait allow_nested_asyncio Budget (Playground) (Validation) (Audit) (Export)",
    "Tasks": "Taskset TasksetConfig Task TaskConfig TaskData TaskTimeout State",
    "Signals": "reward metric stop intercept Score SKIP graders extract Judge ReferenceJudge PairwiseJudge RubricJudge",
    "Models": "Model Prices RetryConfig RetryRule",
    "Tools": "tool Toolset ToolsetConfig MCPServer",
    "Agents and flows": (
        "AgentConfig HarnessConfig TimeoutConfig Flow Role Agents Agent Interaction Segment "
        "SingleAgent BestOfN RankedBestOfN SimulatedUser AgenticJudge Harness"
    ),
    "Sandboxes": (
        "RuntimeConfig Runtime ProgramResult SandboxData Resources NetworkPolicy ScoringPolicy Artifact "
        "Deployment Service ComposeSpec"
    ),
    "Results": (
        "Run open_run import_run list_runs compare sweep suspect_tasks (Explorer) (Summary) (Comparison) (Sweep) "
        "(Plots) (Groups) (Diagnosis) (Finding) (Agreement)"
    ),
    "Records": (
        "Episode Trace Usage Request Response SystemMessage UserMessage AssistantMessage ToolMessage ToolCall "
        "TextContentPart ImageUrlContentPart"
    ),
    "Scale and training": "Processes Ray Remote (Server) (GRPOReward) (Samples) (PromptSearch)",
    "Errors": (
        "VfnbError ConfigError ResumeError StorageError ProviderError EndpointError TaskError ToolError ToolsetError "
        "SandboxError VfnbWarning"
    ),
}
HEADER = "| Name | Meaning |\n|---|---|"
_LONG_DEFAULT = re.compile(r"""=('(?:[^'\\]|\\.){40,}'|"(?:[^"\\]|\\.){40,}"|\(\{.*\},\))(?=[,)])""")


def _meaning(item):
    if item is vf.SKIP:
        return "What a signal returns where it does not apply."
    return " ".join((inspect.getdoc(item) or "").split("\n\n")[0].split()).replace("|", "\\|")


def _call(name, function):
    text = _LONG_DEFAULT.sub("=…", surface.signature(function))
    return f"`await {name}{text.removesuffix(' async')}`" if text.endswith(" async") else f"`{name}{text}`"


def _row(name, item):
    if inspect.isclass(item):
        builds = surface.constructor(item)
        fields = ", ".join(f"`{field}`" for field in surface.fields(item))
        return f"| {_call(name, builds) if builds else f'`{name}`'} | {_meaning(item)}{fields and f' Has {fields}.'} |"
    return f"| {_call(name, item) if callable(item) else f'`{name}`'} | {_meaning(item)} |"


def _own_members(kind, documented):
    """Without those that it shares with a base which has its own table."""
    inherited = {name for base in kind.__mro__[1:] if base in documented for name in surface.members(base)}
    return [name for name, value in surface.members(kind).items() if name not in inherited and surface.is_code(value)]


def _topic(names, objects):
    rows, tables = [], []
    documented = [item for name, item in objects.items() if inspect.isclass(item) and ".v1." not in name]
    for name in names:
        if name in ("graders", "extract"):
            rows += [_row(f"vf.{name}.{part}", getattr(getattr(vf, name), part)) for part in getattr(vf, name).__all__]
            continue
        item, label = (objects[name], name.strip("()")) if name in objects else (objects[f"vfnb.{name}"], f"vf.{name}")
        members = _own_members(item, documented) if inspect.isclass(item) else []
        if not members and name not in objects:
            rows.append(_row(label, item))
            continue
        own = [_row(f".{member}", getattr(item, member)) for member in members]
        if name in objects:
            fields = ", ".join(f"`{field}`" for field in surface.fields(item))
            about = _meaning(item) + (fields and f" Has {fields}.")
            tables.append("\n".join([f"### {label}", "", about, *(["", HEADER, *own] if own else [])]))
        else:
            tables.append("\n".join([f"### {label}", "", HEADER, _row(label, item), *own]))
    return ["\n".join([HEADER, *rows])] * bool(rows) + tables


def page():
    objects = dict(surface.named())
    listed = " ".join(TOPICS.values()).split()
    assert sorted(listed) == sorted([*vf.__all__, *(f"({name})" for name in surface.RETURNED)])
    parts = [part for topic, names in TOPICS.items() for part in (f"## {topic}", *_topic(names.split(), objects))]
    return OPENING + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
