"""Writes an Env as Python source, with one way to carry each value that it reaches.

What a library or a helper module offers is imported. The user's functions and classes are their own text. Plain data is
a literal, or a JSON file. Any other object is the call that `reductions` gives, or else a pickle, which refers to the
module's definitions and holds no copy of them.
"""

import ast
import builtins
import contextlib
import inspect
import io
import json
import keyword
import os
import pickle
import re
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import vfnb as vf
from vfnb.engine.source import (
    SCALARS,
    Code,
    Found,
    Namespace,
    Uncarried,
    assignments_in,
    bound_by,
    defaults_of,
    find_binding,
    find_class,
    find_function,
    is_library,
    is_literal_of,
    is_own,
    is_users_global,
    last_name,
    layers,
    listed,
    literal,
    methods_of,
    namespace_of,
    shifted,
    variable_read_by,
)
from vfnb.export.check import EnvDigest
from vfnb.export.files import Package
from vfnb.export.keys import holds_a_key
from vfnb.export.module import Module, names_read
from vfnb.export.reductions import constructed, marked
from vfnb.rollout.context import env_spec_of
from vfnb.scoring.plugged import read_signal_settings
from vfnb.scoring.signal import Kind, Signal, as_signals
from vfnb.support.fingerprint import enclosed
from vfnb.support.pickling import CACHED
from vfnb.tasks.task import changes_signals
from vfnb.tasks.taskset import as_taskset

_LONGEST_LITERAL = 2000
_MOST_ITEMS = 100
_WORTH_A_NAME = 60
_DEFINITIONS = (type, FunctionType, Signal, CACHED)


class Writer:
    """Carries the values of one Env into a module. `survey` tells which objects are held in two places.

    A decorator that runs again may give something else than it did. Without `keeps_decorators`, its result is written.
    """

    def __init__(self, package: Package, survey: EnvDigest, *, keeps_decorators: bool) -> None:
        self.package, self.survey, self.keeps_decorators = package, survey, keeps_decorators
        self.module = Module(package, survey)
        self.has_gaps = False
        self.configurable: object = None
        """The Taskset that takes the settings of `load`. One that other code holds too is made outside it."""
        self._factories: dict[str, str] = {}

    def write(self, env: vf.Env, title: str) -> tuple[str, str]:
        """The module's text, and the name in it of the function that makes the Env."""
        spec, tasks = env_spec_of(env), as_taskset(env.tasks)
        self.configurable = None if id(tasks) in self.survey.shared else tasks
        written = self._or_gap(tasks, "The tasks", "tasks")
        arguments: dict[str, Any] = {}
        for kind in typing.get_args(Kind):
            signals = as_signals(getattr(env, f"{kind}s"), kind)
            arguments[f"{kind}s"] = [self._or_gap(item, f"The {kind} {item.name}") for item in signals]
        arguments["tools"] = [
            self._or_gap(tool, f"The tool {getattr(tool, '__name__', type(tool).__name__)}") for tool in env.tools
        ]
        settings = {
            "system_prompt": env.system_prompt,
            "flow": env.flow,
            "agent": spec.agent if spec.agent.model_fields_set else None,
            "config": read_signal_settings(env.config) if changes_signals(spec.settings) else None,
            "name": title if env.name == tasks.name else env.name,
        }
        arguments |= {
            key: self._or_gap(item, f"The Env's {key}", key) for key, item in settings.items() if item is not None
        }
        body = self.call(vf.Env, written, **{key: item for key, item in arguments.items() if item})
        for name, namespace in self.module.wanted:  # It grows as they are bound.
            self._bind(name, namespace)
        load = self.module.claim("load", object())
        parameters = "**settings" if "settings" in names_read(written) else ""
        self.module.add(load, f"def {load}({parameters}) -> {self.expression(vf.Env)}:\n{shifted(f'return {body}', 4)}")
        return f'"""The {title} environment."""\n\n{self.module.text(load)}', load

    def _or_gap(self, value: Any, label: str, hint: str = "") -> Code:
        try:
            return self.expression(value, hint)
        except Uncarried as cause:
            return self._gap(label, cause)

    def _gap(self, label: str, cause: Exception) -> Code:
        """An expression that raises, so that the package cannot run without what it lacks."""
        self.has_gaps = True
        self.package.problems.append(f"{label} could not be carried: {cause}")
        return self.support("not_carried", label)

    # Any value.

    def expression(self, value: Any, hint: str = "") -> Code:
        """Source that gives the value. Raises Uncarried. `hint` names its variable or file, if it needs one."""
        if isinstance(value, Code):
            return value
        if id(value) in self.module.names:
            return Code(self.module.names[id(value)])
        # The name of a long text may show that it is a key.
        is_long = type(value) is str and len(value) > _WORTH_A_NAME
        for name, space in self._globals_holding(value) if is_long or id(value) in self.survey.seen else ():
            if is_long or name in self.survey.globals_read:
                self._bind(name, space)
                return Code(name)
        hint = hint or getattr(value, "__name__", type(value).__name__.lower())
        try:
            text = self._made(value, hint)
        except RecursionError:
            raise Uncarried("it holds itself, or is nested too deeply.") from None
        except Uncarried:
            # The user's own line may make it, as `Point = namedtuple(...)` does.
            for name, space in self._globals_holding(value):
                if find_binding(name, space):
                    self._bind(name, space)
                    return Code(name)
            raise
        needs_a_name = id(value) in self.survey.shared and not text.isidentifier()
        return Code(self.module.assign(hint, value, text) if needs_a_name else text)

    def _globals_holding(self, value: Any) -> list[tuple[str, Namespace]]:
        places = ((name, space) for space in self.module.loose for name in space if space[name] is value)
        named = (place for place in places if place[0][0] != "_" or place[0] in self.survey.globals_read)
        return [place for place in named if self.module.is_free(place[0], value)]

    def _made(self, value: Any, hint: str) -> str:
        """An expression that imports or makes the value, whether or not it has a name already."""
        if type(value) in SCALARS:
            return literal(value)
        if text := self.module.imported(value):
            return text
        if isinstance(value, type):
            return self._class(value)
        is_function = isinstance(value, FunctionType) and is_own(value)
        can_be_undecorated = is_function or isinstance(value, Signal | CACHED)
        if callable(value) and (self.keeps_decorators or not can_be_undecorated) and (name := self._decorated(value)):
            return name
        if is_function:
            return self._function(value)
        if type(value) in (list, tuple, set, frozenset, dict):
            return self.stored(value, hint) or self.container(value, hint)
        return constructed(self, value) or self._pickled(value, hint)

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Code:
        written: list[str] = list(map(self.expression, arguments))
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in keywords):
            written += [f"{name}={self.expression(item, name)}" for name, item in keywords.items()]
        else:
            written.append(f"**{self.container(keywords)}")
        return Code(listed(f"{self.expression(function)}(", written, ")"))

    def member(self, owner: Any, name: str) -> Code:
        return Code(f"{self.expression(owner)}.{name}")

    def support(self, function: str, /, *arguments: Any, **keywords: Any) -> Code:
        name = self.module.add_import(self.module.claim(function, sys.intern(function)), "._support", function)
        return self.call(Code(name), *arguments, **keywords)

    def variable(self, secret: str, label: str, purpose: str) -> Code:
        return Code(f'{self.member(os, "environ")}["{self.package.keys.variable(secret, label, purpose)}"]')

    def container(self, value: Any, hint: str = "") -> Code:
        if isinstance(value, dict):
            pairs = (f"{self.expression(key, hint)}: {self.expression(item, hint)}" for key, item in value.items())
            return Code(listed("{", pairs, "}"))
        items = [self.expression(item, hint) for item in value]
        if isinstance(value, list):
            return Code(listed("[", items, "]"))
        if isinstance(value, tuple):
            return Code(f"({items[0]},)" if len(items) == 1 else listed("(", items, ")"))
        return Code(listed(f"{type(value).__name__}([", sorted(items), "])"))

    def stored(self, value: Any, hint: str, *, as_rows: bool = False) -> Code | None:
        """Rows and large data go in a file. What holds a key stays in the source, where the key becomes a variable."""
        plain = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        if (not as_rows and len(repr(plain)) <= _LONGEST_LITERAL) or self.package.keys.are_in(plain):
            return None
        plain = list(plain) if type(plain) is tuple else plain
        if not all(map(_stays_in_json, (plain, *_parts(plain)))) or self._holds_shared(plain):
            with contextlib.suppress(Uncarried):
                if len(value) > _MOST_ITEMS:
                    return self._pickled(value, hint)
            return None
        encoder = json.JSONEncoder(ensure_ascii=False, indent=None if as_rows else 1)
        text = "".join(f"{encoder.encode(item)}\n" for item in (plain if as_rows else [plain]))
        name = self.package.add_data(hint, ".jsonl" if as_rows else ".json", text.encode(errors="backslashreplace"))
        read = self.support("stored", name)
        return read if type(value) is type(plain) else self.call(type(value), read)

    def _holds_shared(self, value: Any) -> bool:
        return not self.survey.shared.isdisjoint(map(id, _parts(value)))

    def _pickled(self, value: Any, hint: str) -> Code:
        kind = f"{type(value).__module__.lstrip('_')}.{type(value).__name__}".removeprefix("builtins.")
        file = io.BytesIO()
        pickler = _Pickler(file, value, self.survey.shared)
        try:
            pickler.dump(value)
        except Exception:
            raise Uncarried(f"a {kind} cannot be written down. Make it in a function that the Env calls.") from None
        text = file.getvalue().decode("latin-1")
        names_a_key = re.search(r"(?i)api_?key|authorization|password|SecretStr", text[:5000])
        if any(map(holds_a_key, pickler.pickled)) or names_a_key or self.package.keys.found_in(text):
            raise Uncarried(f"this {kind} may hold a key. Make it in a function, from an environment variable.")
        references = [self.expression(item) for _, item in pickler.references.values()]
        self.package.imported |= {item.__module__ for item in pickler.pickled if isinstance(item, _DEFINITIONS)}
        self.package.notes.append(
            f"`{hint}` ({kind}) is stored as a pickle, which another release of its library may not read."
        )
        return self.support("stored", self.package.add_data(hint, ".pickle", file.getvalue()), *references)

    # The user's functions, classes and globals.

    def _decorated(self, value: Any) -> str | None:
        """The name of the decorated `def` that gave this value, if one did."""
        for function in filter(is_own, layers(value)):
            name, namespace = function.__code__.co_qualname, function.__globals__
            if namespace.get(name) is value and self.module.is_free(name, value):
                found = find_function(function)
                if found.node.decorator_list:
                    self.module.name(name, value)
                    self.module.add(name, found.text(self._signature_edits(found, function)), namespace)
                    return name
        return None

    def _function(self, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        found = find_function(function)
        name, attributes = getattr(found.node, "name", None), dict(vars(function))
        if function.__name__ != code.co_name:
            attributes["__name__"] = function.__name__
        if inspect.cleandoc(function.__doc__ or "") != ((name and ast.get_docstring(found.node)) or ""):
            attributes["__doc__"] = function.__doc__
        edits = self._signature_edits(found, function)
        if code.co_freevars or (name and found.source.enclosing(found.node)):
            values = {key: item for key, item in enclosed(function).items() if item is not function or key != name}
            made = self._from_factory(found.text(edits, decorated=False), name, values, namespace)
        elif name is None:
            made = Code(found.text(edits))
            self.module.wanted += [(other, namespace) for other in names_read(made)]
        else:
            made = Code(self.module.name(name, object() if attributes else function))
            text = found.text(edits, decorated=False, name=made)
            self.module.add(made, text + self._set_on(made, {} if made == name else {"__name__": name}), namespace)
        return marked(self, made, attributes)

    def _class(self, kind: type) -> str:
        generic, namespace = vars(kind).get("__pydantic_generic_metadata__", {}), namespace_of(kind)
        if generic.get("origin"):
            return listed(f"{self.expression(generic['origin'])}[", map(self.expression, generic["args"]), "]")
        outer, _, last = kind.__qualname__.rpartition(".")
        if getattr(namespace.get(outer), last, None) is kind:
            return self.member(namespace[outer], last)
        if not is_own(kind):
            return "type(None)" if kind is type(None) else self._pickled(kind, kind.__name__)
        found = find_class(kind)
        name = self.module.name(kind.__name__, kind)
        fields = [item for item in found.node.body if isinstance(item, ast.Assign | ast.AnnAssign)]
        held = [*kind.__bases__, *vars(kind).get("__orig_bases__", ()), *inspect.get_annotations(kind).values()]
        edits = self._class_edits([*found.node.bases, *fields], held)
        values = {
            key: item for method in methods_of(kind) for key, item in enclosed(method).items() if item is not kind
        }
        if values:
            self.module.add(name, f"{name} = {self._from_factory(found.text(edits), kind.__name__, values, namespace)}")
        else:
            later = dict(_set_later(found, kind)) | ({} if name == kind.__name__ else {"__name__": kind.__name__})
            self.module.add(name, found.text(edits, name=name) + self._set_on(name, later), namespace)
        return name

    def _set_on(self, name: str, attributes: Mapping[str, Any]) -> str:
        return "".join(f"\n\n\n{name}.{key} = {self.expression(item, key)}" for key, item in attributes.items())

    def _from_factory(self, text: str, name: str | None, values: dict[str, Any], namespace: Namespace) -> Code:
        """A call to a new function that returns this definition, and whose parameters are what that encloses."""
        body = f"{text}\n\nreturn {name}" if name else f"return {text}"
        rest = f"({', '.join(values)}):\n{shifted(body, 4)}"
        if rest not in self._factories:
            self._factories[rest] = factory = self.module.claim(f"make_{name or 'function'}", object())
            self.module.add(factory, f"def {factory}{rest}", namespace)
        return self.call(Code(self._factories[rest]), **values)

    def _signature_edits(self, found: Found, function: FunctionType) -> dict[Any, str]:
        """Defaults and type hints were worked out when it was defined, from names that may have moved on since."""
        arguments, is_nested = found.node.args, found.source.enclosing(found.node) is not None
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        edits: dict[Any, str] = {}
        for name, node in defaults_of(arguments).items():
            value = getattr(parameters.get(name), "default", None)
            if isinstance(node, ast.Name):
                can_stay = function.__globals__.get(node.id, self) is value
            else:
                # Two lambdas that differ only in their defaults cannot be told apart.
                can_stay = type(value) not in SCALARS and not isinstance(found.node, ast.Lambda)
            if not is_literal_of(node, value) and (is_nested or not can_stay):
                edits[node] = self.expression(value, name)
        hints = {item.arg: item.annotation for item in ast.walk(arguments) if isinstance(item, ast.arg)}
        for name, written in (hints | {"return": getattr(found.node, "returns", None)}).items():
            hint = function.__annotations__.get(name, "")
            if written and is_nested and not isinstance(hint, str):
                edits[written] = self.expression(hint, name)
            elif written:
                edits |= self._class_edits([written], [hint])
        return edits

    def _class_edits(self, nodes: Iterable[ast.AST], held: Iterable[Any]) -> dict[Any, str]:
        """A base or a type hint means the class that it was made with, even if that one's cell has been run since."""
        classes = {kind.__name__: kind for value in held for kind in _classes_in(value) if is_own(kind)}
        names = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
        return {name: self.expression(classes[name.id]) for name in names if name.id in classes}

    def _bind(self, name: str, namespace: Namespace) -> None:
        if name == "display" and name not in namespace and hasattr(builtins, name):
            self.module.add_import(name, "IPython.display", name)
        if name not in namespace or not is_users_global(name, namespace[name]):
            return
        value = namespace[name]
        if name in self.module.values:
            held = self.module.values[name]
            is_same = held is value or (type(value) in SCALARS and repr(held) == repr(value))
            if name in self.survey.globals_read and not is_same:
                self.package.problems.append(f"`{name}` means two things in the code of this Env. Rename one.")
            return
        earlier = self.module.names.get(id(value))
        self.module.values[name] = value
        if id(value) in self.survey.seen:
            self.module.names.setdefault(id(value), name)
        found = find_binding(name, namespace)
        if isinstance(value, ModuleType):
            self.module.add_import(name, value.__name__)
        elif self.package.copies(namespace.get("__name__")):
            self.module.add_import(name, namespace["__name__"], name)
        elif found and self._imports(found.node, name, value):
            self.module.add_import(name, found.node.module, bound_by(found.node)[name].name)
        elif earlier:
            self.module.add(name, f"{name} = {earlier}")
        else:
            self._assign(name, value, found, namespace)

    def _imports(self, node: Any, name: str, value: Any) -> bool:
        """Whether this is the `from` import that gave the value, and one that the package can make too."""
        module = getattr(node, "module", None)
        is_reachable = module and (is_library(module) or self.package.copies(module))
        return bool(is_reachable) and getattr(sys.modules.get(node.module), bound_by(node)[name].name, self) is value

    def _assign(self, name: str, value: Any, found: Found | None, namespace: Namespace) -> None:
        """Its present value; or the user's own line, where that is known to give the value or nothing else can."""
        nodes = list(ast.walk(found.node)) if found else []
        called = set(map(last_name, nodes))
        if called & {"get_ipython", "input", "getpass"} or {ast.Await, ast.ImportFrom} & set(map(type, nodes)):
            found = None
        if found and self._gives(found, value):
            self.module.add(name, found.text(), namespace)
        elif type(value) is str and "getpass" in called:
            self.module.add(name, f"{name} = {self.variable(value, name, f'what was typed in for {name}')}")
        else:
            try:
                if (text := self._made(value, name)) != name:
                    self.module.add(name, f"{name} = {text}")
            except (Uncarried, RecursionError) as cause:
                if found:
                    self.package.notes.append(f"`{name}` is made anew by its own line, at each import of the package.")
                    self.module.add(name, found.text(), namespace)
                else:
                    self.module.add(name, f"{name} = {self._gap(f'`{name}`', cause)}")

    def _gives(self, assignment: Found, value: Any) -> bool:
        """Whether an assignment reads this value from the environment, is its literal, or makes a type hint."""
        variables = filter(None, map(variable_read_by, ast.walk(assignment.node)))
        is_variable = type(value) is str and value in map(os.environ.get, variables)
        is_hint = bool(typing.get_origin(value)) or type(value).__module__ in ("typing", "typing_extensions")
        return is_variable or is_hint or (is_literal_of(assignment.node.value, value) and not self._holds_shared(value))


class _Pickler(pickle.Pickler):
    """A pickler that leaves out what the module must make itself, and puts its position among `references` instead."""

    def __init__(self, file: io.BytesIO, root: Any, shared: set[int]) -> None:
        super().__init__(file, 4)
        self.root, self.shared = root, shared
        self.references: dict[int, tuple[int, Any]] = {}
        self.pickled: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in SCALARS:
            return None
        is_users = isinstance(value, _DEFINITIONS) and is_own(value)
        has_secrets = isinstance(value, Code | vf.Model | vf.MCPServer | vf.HarnessConfig)
        if value is not self.root and (has_secrets or id(value) in self.shared or is_users):
            return self.references.setdefault(id(value), (len(self.references), value))[0]
        self.pickled.append(value)
        return None


def _parts(value: Any) -> Iterator[Any]:
    if type(value) in (dict, list, tuple):
        for item in value.values() if type(value) is dict else value:
            yield item
            yield from _parts(item)


def _stays_in_json(part: Any) -> bool:
    """Whether JSON gives it back with the same type, whatever it holds. NaN does: Python reads what it wrote."""
    if type(part) is dict:
        return all(type(key) is str for key in part)
    return type(part) in (list, str, float, bool, type(None)) or (type(part) is int and part.bit_length() <= 4000)


def _set_later(found: Found, kind: type) -> Iterator[tuple[str, Any]]:
    """A plain class's data that its text is known not to give, as after `Shop.LIMIT = 5` in a later cell."""
    if type(kind).__module__ not in ("builtins", "abc") or found.node.decorator_list or issubclass(kind, tuple):
        return
    written = assignments_in(found.node)
    for key, value in vars(kind).items():
        node = written.get(key)
        if isinstance(node, ast.Name):
            is_given = namespace_of(kind).get(node.id, value) is value
        else:
            is_given = node is not None and (any(map(last_name, ast.walk(node))) or is_literal_of(node, value))
        if not is_given and type(value) in (*SCALARS, list, dict, set, tuple) and not key.startswith("__"):
            yield key, value


def _classes_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type):
        yield hint
    elif typing.get_origin(hint):
        for part in (typing.get_origin(hint), *typing.get_args(hint)):
            yield from _classes_in(part)
