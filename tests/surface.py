"""All that users may rely on, a line each. `python -m tests.surface` prints it."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap

from pydantic import BaseModel

MODULES = [
    "vfnb",
    "vfnb.extract",
    "vfnb.graders",
    "vfnb.v1",
    "vfnb.v1.errors",
    "vfnb.v1.types",
    "vfnb.v1.utils.image",
    "vfnb.v1.utils.score",
]
# Classes that users are handed and never name.
RETURNED = {
    "Agreement": "analysis.agreement",
    "Audit": "checks.audit",
    "Comparison": "analysis.comparison",
    "Diagnosis": "analysis.diagnosis",
    "Explorer": "views.explorer.explorer",
    "Export": "export.export",
    "Finding": "analysis.diagnosis",
    "GRPOReward": "training.grpo",
    "Groups": "analysis.groups",
    "Playground": "views.playing",
    "Plots": "views.plots",
    "PromptSearch": "training.prompt_search",
    "Samples": "training.samples",
    "Server": "serving.server",
    "Summary": "analysis.summary",
    "Sweep": "sweeps.running",
    "Validation": "checks.validation",
}
# Named in annotations, but made only by vfnb.
HANDED = {*RETURNED, "Agents", "Deployment", "Interaction", "Run"}


def named():
    """Each public name with its object."""
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            if not inspect.ismodule(item := getattr(module, name)):
                yield f"{module.__name__}.{name}", item
    for name, home in RETURNED.items():
        yield f"({name})", getattr(importlib.import_module(f"vfnb.{home}"), name)


def is_ours(item):
    return (getattr(item, "__module__", None) or "").split(".")[0] == "vfnb"


def members(kind):
    """The public methods, properties and class attributes that our own classes give it."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= {name: value for name, value in vars(base).items() if not name.startswith(("_", "model_"))}
    return {name: found[name] for name in sorted(found.keys() - fields(kind).keys())}


def fields(kind):
    if issubclass(kind, BaseModel):
        return {name: _default(field.default) for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        return {field.name: _default(field.default) for field in dataclasses.fields(kind) if field.name[0] != "_"}
    return dict.fromkeys(kind._fields if issubclass(kind, tuple) else _set_when_made(kind), "")


def _set_when_made(kind):
    for base in filter(is_ours, kind.__mro__):
        yield from (name for name in inspect.get_annotations(base) if name[0] != "_" and not hasattr(kind, name))
    for builds in filter(is_ours, (vars(base).get("__init__") for base in reversed(kind.__mro__))):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(builds)))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self" and node.attr[0] != "_" and not hasattr(kind, node.attr):
                yield node.attr


def function_in(member):
    function = getattr(member, "__func__", member)
    return function if inspect.isfunction(function) else None


def is_code(member):
    """A method or a property, as against a value."""
    return hasattr(type(member), "__get__") and not inspect.ismemberdescriptor(member)


def _default(value):
    return f"={value!r}" if value is None or isinstance(value, str | int | float | tuple) else ""


def signature(function):
    """Without annotations, whose text differs between Python versions."""
    whole = inspect.signature(function)
    bare = [item.replace(annotation=item.empty) for item in whole.parameters.values() if item.name[0] != "_"]
    text = str(whole.replace(parameters=bare, return_annotation=whole.empty))
    text = re.sub(r"<[^<>]* at 0x\w+>", "...", re.sub(r"^\((self|cls)(, /)?(, |(?=\)))", "(", text))
    return f"{text} async" if inspect.iscoroutinefunction(function) else text


def constructor(kind):
    """None where the fields are the arguments, or only vfnb makes one."""
    builds = function_in(kind.__init__)
    return builds if is_ours(builds) and not dataclasses.is_dataclass(kind) and kind.__name__ not in HANDED else None


def _class_lines(name, kind):
    yield name + (signature(builds) if (builds := constructor(kind)) else "")
    for field, default in sorted(fields(kind).items()):
        yield f"{name}.{field}{default}"
    for member, value in members(kind).items():
        yield f"{name}.{member}{signature(function) if (function := function_in(value)) else _default(value)}"


def python_lines():
    first_names = {}
    for name, item in named():
        if not is_ours(item) or not callable(item):
            yield name
        elif first_names.setdefault(id(item), name) != name:
            yield f"{name} is {first_names[id(item)]}"
        elif inspect.isclass(item):
            yield from _class_lines(name, item)
        else:
            yield name + signature(item)


def undocumented():
    """The names that would show nothing under `?`."""
    for name, item in named():
        if inspect.isclass(item) and is_ours(item):
            if not vars(item).get("__doc__") or item.__doc__.startswith(f"{item.__name__}("):
                yield name
            for member, value in members(item).items():
                if is_code(value) and not inspect.getdoc(getattr(item, member)):
                    yield f"{name}.{member}"
        elif is_ours(item) and callable(item) and not item.__doc__:
            yield name


if __name__ == "__main__":
    print(*python_lines(), sep="\n")
