"""An Env's HTML repr."""

import inspect

from vfnb.agents.flow import SingleAgent, flow_name
from vfnb.agents.recipe import EnvSpec
from vfnb.agents.role import Role
from vfnb.scoring.signal import Signal
from vfnb.support.text import one_line
from vfnb.tasks.taskset import Taskset, size_in_words
from vfnb.views import html
from vfnb.views.html import Markup, tag


def env_page(env_spec: EnvSpec, taskset: Taskset) -> str:
    first = next(iter(taskset), None)
    added = env_spec.setups(taskset).added
    methods, functions = added.signals_for(first) if first else ([], added.functions)
    signals = [*methods, *functions]
    flow = env_spec.flow
    roles = (_described(name, _role_in_brief(role)) for name, role in flow.roles.items())
    settings = env_spec.agent.model_dump(exclude_defaults=True)
    rows = [
        ("first prompt", first and one_line(first.data.prompt_text, 200)),
        ("system prompt", env_spec.system_prompt and one_line(env_spec.system_prompt, 200)),
        ("rewards", html.join(_signal(item) for item in signals if item.kind == "reward")),
        ("metrics", html.join(_signal(item) for item in signals if item.kind == "metric")),
        ("tools", html.join(_described(tool.name, tool.description) for tool in env_spec.toolbox.definitions)),
        ("stops", html.join(_signal(item) for item in signals if item.kind == "stop")),
        ("intercepts", html.join(_signal(item) for item in signals if item.kind == "intercept")),
        ("flow", None if type(flow) is SingleAgent else html.join([tag("div", flow_name(flow)), *roles])),
        ("agent", ", ".join(f"{key}={value!r}" for key, value in settings.items())),
    ]
    head = html.head(env_spec.name, tag("span.dim", f"Env, {size_in_words(taskset)}"))
    return html.page(html.card(head, html.facts(rows)))


def _role_in_brief(role: Role) -> str:
    limits = [f"{name}={value}" for name, value in role if name.startswith("max_") and value]
    return ", ".join(
        [role.model.name if role.model else "the run's model", *limits, *["not trained"] * (not role.trainable)]
    )


def _signal(signal: Signal) -> Markup:
    weight = f" × {signal.weight:g}" if signal.kind == "reward" and signal.weight != 1 else ""
    return _described(f"{signal.name}{weight}", inspect.cleandoc(signal.__doc__ or ""))


def _described(name: str, description: str) -> Markup:
    return tag("div", tag("code", name), " ", tag("span.dim", one_line(description.partition("\n")[0], 100)))
