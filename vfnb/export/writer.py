"""Writes an Env as a Python module, with one way to carry each value that it reaches.

What a library or a helper module offers is imported. The user's functions and classes are their own text. Plain data is
a literal, or a JSON file. Any other object is the call that `reductions` gives, or else a pickle, which refers to the
module's definitions and holds no copy of them.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import io
import itertools
import json
import keyword
import operator
import os
import pickle
import re
import sys
import typing
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import vfnb
from vfnb.export.check import EnvDigest
from vfnb.export.files import Package
from vfnb.export.keys import looks_secret
from vfnb.export.reductions import Call, Code, Rows, Uncarried, from_variable, marked, reduce, support, taskset_call
from vfnb.export.source import (
    POSTPONED_ANNOTATIONS,
    SCALARS,
    Found,
    History,
    Namespace,
    Source,
    assignments_in,
    bound_by,
    compiled,
    defaults_of,
    is_helper,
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
    numbered,
    quoted,
    shifted,
    variable_read_by,
)
from vfnb.rollout.config import HarnessConfig
from vfnb.rollout.context import env_spec_of
from vfnb.scoring.plugged import read_signal_settings
from vfnb.scoring.signal import Kind, Signal, as_signals
from vfnb.support.fingerprint import enclosed, use_of
from vfnb.support.pickling import CACHED
from vfnb.tasks.task import changes_signals
from vfnb.tasks.taskset import RowTaskset, as_taskset

if TYPE_CHECKING:
    from vfnb.env import Env

_LONGEST_LITERAL = 2000
_MOST_ITEMS = 100
_WORTH_A_NAME = 60
_PUBLIC = ("vfnb", "vfnb.graders", "vfnb.extract")
_NO_SOURCE = "the source of {} was not found. If its file has changed, restart; if exec made it, write it in a cell."


class _Statement(NamedTuple):
    """A statement of the module, with the globals that it needs at once, and those that its functions need later."""

    text: str
    early: list[str]
    late: list[str]


class Writer:
    """The module for one Env. `survey` tells which globals its code reads, and which objects are held in two places.

    A decorator that runs again may give something else than it did. Without `keeps_decorators`, its result is written.
    """

    def __init__(self, package: Package, survey: EnvDigest, *, keeps_decorators: bool) -> None:
        self.package, self.survey, self.keeps_decorators = package, survey, keeps_decorators
        spaces = [vars(sys.modules["__main__"]), *survey.scopes.values()]
        self.loose = [space for space in spaces if not package.copies(space.get("__name__"))]
        """The globals of cells and scripts, from which what is needed is picked out."""
        self.has_gaps = False
        self._history = History()
        self._claimed: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Any]] = {}
        self._statements: dict[str, _Statement] = {}
        self._imports: dict[str, tuple[str, str | None]] = {}
        self._factories: dict[str, str] = {}
        self._pending: list[tuple[str, Namespace]] = []

    def module(self, env: "Env", title: str) -> tuple[str, str]:
        """The module's text, and the name in it of the function that makes the Env."""
        spec, tasks = env_spec_of(env), as_taskset(env.tasks)
        can_be_set = not isinstance(tasks, RowTaskset) and id(tasks) not in self.survey.shared
        source = taskset_call(tasks, Code("settings")) if can_be_set else None
        tasks_code = self._or_gap(source or tasks, "The tasks", "tasks")
        arguments: dict[str, Any] = {}
        for kind in typing.get_args(Kind):
            signals = as_signals(getattr(env, f"{kind}s"), kind)
            arguments[f"{kind}s"] = [self._or_gap(_bare(item), f"The {kind} {item.name}") for item in signals]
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
        body = self.expression(Call(vfnb.Env, tasks_code, **{key: item for key, item in arguments.items() if item}))
        while self._pending:
            self._bind_if_needed(*self._pending.pop(0))
        name = self._claim("load", object())
        parameters = "**settings" if source and "settings" in _statement(tasks_code.text).early else ""
        self._add(name, f"def {name}({parameters}) -> {self.expression(vfnb.Env)}:\n{shifted(f'return {body}', 4)}")
        return f'"""The {title} environment."""\n\n{self._render(name)}', name

    # Values.

    def expression(self, value: Any, hint: str = "value") -> str:
        """Source that gives the value. Raises Uncarried. `hint` names its variable or file, if it needs one."""
        if isinstance(value, Code):
            return self._import("._support", value.text, sys.intern(value.text)) if value.is_support else value.text
        if isinstance(value, Call):
            return self._call(value, hint)
        if type(value) in SCALARS:
            is_long = isinstance(value, str) and len(value) > _WORTH_A_NAME
            return (self._users_name(value) if is_long else None) or literal(value)
        if id(value) in self._names:
            return self._names[id(value)][0]
        is_shared, is_definition = id(value) in self.survey.shared, isinstance(value, type | FunctionType)
        if id(value) in self.survey.seen:
            name = self._users_name(value, only_if_read=is_definition or not is_shared)
            if name:
                return name
        try:
            text = self._made(value, hint)
        except RecursionError:
            raise Uncarried("it holds itself, or is nested too deeply.") from None
        except Uncarried:
            name = self._users_name(value, only_if_assigned=True)
            if name:
                return name
            raise
        if not is_shared or text.isidentifier():
            return text
        name = self._claim(value.__name__ if is_definition else hint, value)
        self._names[id(value)] = name, value
        self._add(name, f"{name} = {text}")
        return name

    def _made(self, value: Any, hint: str) -> str:
        """An expression that imports or makes the value, whether or not it has a name already."""
        if isinstance(value, ModuleType):
            return self._import(value.__name__, None, value)
        if home := self._home(value):
            return self._imported(*home, value)
        if isinstance(value, type):
            return self._class(value)
        is_function = isinstance(value, FunctionType) and is_own(value)
        can_be_undecorated = is_function or isinstance(value, Signal | CACHED)
        if callable(value) and (self.keeps_decorators or not can_be_undecorated) and (name := self._decorated(value)):
            return name
        if is_function:
            return self._function(value)
        if type(value) in (list, tuple, set, frozenset, dict, Rows):
            return self._stored(value, hint) or self._container(value, hint)
        reduced = reduce(value, self.package)
        return self._pickled(value, hint) if reduced is None else self.expression(reduced, hint)

    def _or_gap(self, value: Any, label: str, hint: str = "value") -> Code:
        try:
            return Code(self.expression(value, hint))
        except Uncarried as cause:
            return Code(self._gap(label, cause))

    def _gap(self, label: str, cause: Uncarried) -> str:
        """An expression that raises, so that the package cannot run without what it lacks."""
        self.has_gaps = True
        self.package.problems.append(f"{label} could not be carried: {cause}")
        return self.expression(Call(support("not_carried"), label))

    def _call(self, call: Call, hint: str) -> str:
        arguments = [self.expression(item, hint) for item in call.arguments]
        if call.function is getattr:
            return f"{arguments[0]}.{call.arguments[1]}"
        if call.function is operator.getitem:
            is_tuple = type(call.arguments[1]) is tuple and re.fullmatch(r"\(.+\)", arguments[1])
            return f"{arguments[0]}[{arguments[1][1:-1].rstrip(',') if is_tuple else arguments[1]}]"
        if call.function is operator.or_:
            return " | ".join(arguments)
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in call.keywords):
            arguments += [f"{name}={self.expression(item, name)}" for name, item in call.keywords.items()]
        else:
            arguments.append(f"**{self._container(call.keywords, hint)}")
        return listed(f"{self.expression(call.function, hint)}(", arguments, ")")

    def _container(self, value: Any, hint: str) -> str:
        if isinstance(value, dict):
            pairs = (f"{self.expression(key, hint)}: {self.expression(item, hint)}" for key, item in value.items())
            return listed("{", pairs, "}")
        items = [self.expression(item, hint) for item in value]
        if isinstance(value, list):
            return listed("[", items, "]")
        if isinstance(value, tuple):
            return f"({items[0]},)" if len(items) == 1 else listed("(", items, ")")
        braces = listed("{", sorted(items), "}") if items else ""
        return braces if braces and type(value) is set else f"{type(value).__name__}({braces})"

    def _stored(self, value: Any, hint: str) -> str | None:
        """Rows and large data go in a file. What holds a key stays in the source, where the key becomes a variable."""
        plain = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        is_small = not isinstance(value, Rows) and len(repr(plain)) <= _LONGEST_LITERAL
        if is_small or self.package.keys.are_in(plain):
            return None
        if not _is_json(plain if type(plain) is dict else list(plain)) or self._holds_shared(value):
            with contextlib.suppress(Uncarried):
                if len(value) > _MOST_ITEMS:
                    return self._pickled(list(value) if isinstance(value, Rows) else value, hint)
            return None
        if isinstance(value, Rows):
            suffix, text = ".jsonl", "\n".join(map(json.JSONEncoder(ensure_ascii=False).encode, value))
        else:
            suffix, text = ".json", json.dumps(plain, ensure_ascii=False, indent=1)
        read = Call(
            support("stored"), self.package.add_data(hint, suffix, f"{text}\n".encode(errors="backslashreplace"))
        )
        return self.expression(read if isinstance(value, list | dict) else Call(type(value), read))

    def _holds_shared(self, value: Any, depth: int = 50) -> bool:
        if type(value) not in (dict, list, tuple, Rows) or not depth:
            return False
        items = value.values() if type(value) is dict else value
        return any(id(item) in self.survey.shared or self._holds_shared(item, depth - 1) for item in items)

    def _pickled(self, value: Any, hint: str) -> str:
        kind = f"{type(value).__module__.lstrip('_')}.{type(value).__name__}".removeprefix("builtins.")
        file = io.BytesIO()
        pickler = _Pickler(file, value, self.survey.shared)
        try:
            pickler.dump(value)
        except Exception:
            raise Uncarried(f"a {kind} cannot be written down. Make it in a function that the Env calls.") from None
        text = file.getvalue().decode("latin-1")
        names_a_key = re.search(r"(?i)api_?key|authorization|password|SecretStr", text[:5000])
        if pickler.saw_a_key or names_a_key or self.package.keys.found_in(text):
            raise Uncarried(f"this {kind} may hold a key. Make it in a function, from an environment variable.")
        references = [Code(self.expression(item, hint)) for _, item in pickler.references.values()]
        self.package.imported |= pickler.modules
        self.package.notes.append(
            f"`{hint}` ({kind}) is stored as a pickle, which another release of its library may not read."
        )
        name = self.package.add_data(hint, ".pickle", file.getvalue())
        return self.expression(Call(support("stored"), name, *references))

    # Functions and classes.

    def _decorated(self, value: Any) -> str | None:
        """The name of the decorated `def` that gave this value, if one did."""
        for function in filter(is_own, layers(value)):
            name, namespace = function.__code__.co_qualname, function.__globals__
            is_result = namespace.get(name) is value and self._is_free(name, value)
            found = self._history.function(function) if is_result else None
            if found and found.node.decorator_list:
                self._name(name, value)
                self._add(name, found.text(self._signature_edits(found, function)), namespace)
                return name
        return None

    def _function(self, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        found = self._history.function(function)
        if found is None:
            raise Uncarried(_NO_SOURCE.format(code.co_qualname))
        name, attributes = getattr(found.node, "name", None), dict(vars(function))
        if function.__name__ != code.co_name:
            attributes["__name__"] = function.__name__
        if inspect.cleandoc(function.__doc__ or "") != ((name and ast.get_docstring(found.node)) or ""):
            attributes["__doc__"] = function.__doc__
        edits = self._signature_edits(found, function)
        made: Any
        if code.co_freevars or (name and found.source.enclosing(found.node)):
            values = {key: item for key, item in enclosed(function).items() if item is not function or key != name}
            made = Call(self._factory(found.text(edits, decorated=False), name, values, namespace), **values)
        elif name is None:
            made = Code(found.text(edits))
            self._need(made.text, namespace)
        else:
            made = Code(self._definition_name(name, object() if attributes else function))
            text = found.text(edits, decorated=False, name=made.text)
            self._add(made.text, text + _renaming(made.text, name), namespace)
        return self.expression(marked(made, attributes))

    def _class(self, kind: type) -> str:
        generic, namespace = vars(kind).get("__pydantic_generic_metadata__", {}), namespace_of(kind)
        if generic.get("origin"):
            return self.expression(Call(operator.getitem, generic["origin"], generic["args"]))
        outer, _, last = kind.__qualname__.rpartition(".")
        if getattr(namespace.get(outer), last, None) is kind:
            return self.expression(Call(getattr, namespace[outer], last))
        if not is_own(kind):
            return "type(None)" if kind is type(None) else self._pickled(kind, kind.__name__)
        found = self._history.kind(kind)
        if found is None:
            raise Uncarried(_NO_SOURCE.format(f"the class {kind.__name__}"))
        name = self._definition_name(kind.__name__, kind)
        fields = [item for item in found.node.body if isinstance(item, ast.Assign | ast.AnnAssign)]
        held = [*kind.__bases__, *vars(kind).get("__orig_bases__", ()), *inspect.get_annotations(kind).values()]
        edits = self._class_edits([*found.node.bases, *fields], held)
        values = {
            key: item for method in methods_of(kind) for key, item in enclosed(method).items() if item is not kind
        }
        if values:
            factory = self._factory(found.text(edits), kind.__name__, values, namespace)
            self._add(name, f"{name} = {self.expression(Call(factory, **values))}")
        else:
            text = found.text(edits, name=name) + _renaming(name, kind.__name__)
            later = (f"\n\n\n{name}.{key} = {self.expression(item, key)}" for key, item in _set_later(found, kind))
            self._add(name, text + "".join(later), namespace)
        return name

    def _definition_name(self, wish: str, value: Any) -> str:
        """Its own name, unless another version of it has that."""
        name = wish if self._is_free(wish, value) else self._claim(wish, value)
        self._name(name, value)
        return name

    def _factory(self, text: str, name: str | None, parameters: Iterable[str], namespace: Namespace) -> Code:
        """A new function that returns this definition, and whose parameters are what that encloses."""
        body = f"{text}\n\nreturn {name}" if name else f"return {text}"
        rest = f"({', '.join(parameters)}):\n{shifted(body, 4)}"
        if rest not in self._factories:
            self._factories[rest] = factory = self._claim(f"make_{name or 'function'}", object())
            self._add(factory, f"def {factory}{rest}", namespace)
        return Code(self._factories[rest])

    def _signature_edits(self, found: Found, function: FunctionType) -> dict[Any, str]:
        """Defaults and type hints were worked out when it was defined, from names that may have moved on since."""
        arguments, is_nested = found.node.args, found.source.enclosing(found.node) is not None
        positional = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        edits = {}
        for name, node in defaults_of(arguments).items():
            value = defaults.get(name)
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

    # Globals and imports.

    def _is_free(self, name: str, value: Any) -> bool:
        return self._claimed.get(name, value) is value and self.survey.read.get(name, value) is value

    def _claim(self, wish: str, value: Any) -> str:
        """A name like `wish` that means nothing else, here or to the user."""
        stem = re.sub(r"\W+", "_", wish).strip("_") or "value"
        for name in numbered(stem if stem.isidentifier() else f"value_{stem}"):
            is_reserved = keyword.iskeyword(name) or hasattr(builtins, name) or name == "settings"
            is_users = any(space.get(name, value) is not value for space in self.loose)
            if self._is_free(name, value) and not is_reserved and not is_users:
                break
        self._claimed[name] = value
        return name

    def _name(self, name: str, value: Any) -> None:
        self._claimed[name] = value
        self._names.setdefault(id(value), (name, value))

    def _add(self, name: str, text: str, namespace: Namespace | None = None) -> None:
        """Add the statement that binds a name. If it is the user's own text, `namespace` has what it refers to."""
        self._statements[name] = _statement(text)
        if namespace is not None:
            self._need(text, namespace, but=name)

    def _need(self, text: str, namespace: Namespace, but: str = "") -> None:
        _, early, late = _statement(text)
        self._pending += [(name, namespace) for name in (*early, *late) if name != but]

    def _bind_if_needed(self, name: str, namespace: Namespace) -> None:
        if name in self._claimed and name not in self.survey.read:
            return
        if name in namespace and is_users_global(name, namespace[name]):
            self._bind(name, namespace)
        elif name == "display" and hasattr(builtins, name):
            self._imports[name] = "IPython.display", name

    def _users_name(self, value: Any, *, only_if_read: bool = False, only_if_assigned: bool = False) -> str | None:
        """The user's own name for a value, which this binds."""
        for namespace in self.loose:
            for name, held in list(namespace.items()):
                is_wanted = name in self.survey.read or (name[0] != "_" and not only_if_read)
                is_its = held is value and is_wanted and self._is_free(name, value)
                if is_its and (not only_if_assigned or self._history.binding(name, namespace)):
                    self._bind(name, namespace)
                    return name
        return None

    def _bind(self, name: str, namespace: Namespace) -> None:
        """Make one of the user's globals hold the same value in the module."""
        value = namespace[name]
        if name in self._claimed:
            held = self._claimed[name]
            if held is not value and not (type(value) in SCALARS and repr(held) == repr(value)):
                self.package.problems.append(f"`{name}` means two things in the code of this Env. Rename one.")
            return
        self._claimed[name] = value
        earlier = self._names.get(id(value))
        if id(value) in self.survey.seen:
            self._name(name, value)
        found = self._history.binding(name, namespace)
        if home := self._import_of(name, value, found, namespace):
            self._imports[name] = home
        elif earlier:
            self._add(name, f"{name} = {earlier[0]}")
        else:
            is_assignment = found and not isinstance(found.node, ast.ImportFrom)
            self._assign(name, value, found if is_assignment else None, namespace)

    def _assign(self, name: str, value: Any, found: Found | None, namespace: Namespace) -> None:
        """Its present value; or the user's own line, where that is known to give the value or nothing else can."""
        nodes = list(ast.walk(found.node)) if found else []
        called = set(map(last_name, nodes))
        if called & {"get_ipython", "input", "getpass"} or ast.Await in map(type, nodes):
            found = None
        if found and self._gives(found, value):
            self._add(name, found.text(), namespace)
            return
        if type(value) is str and "getpass" in called:
            text = self.expression(from_variable(self.package, value, name, f"what was typed in for {name}"))
        else:
            try:
                text = literal(value) if type(value) in SCALARS else self._made(value, name)
            except Uncarried as cause:
                if found:
                    self.package.notes.append(f"`{name}` is made anew by its own line, at each import of the package.")
                    self._add(name, found.text(), namespace)
                    return
                text = self._gap(f"`{name}`", cause)
        if text != name:
            self._add(name, f"{name} = {text}")

    def _gives(self, assignment: Found, value: Any) -> bool:
        """Whether an assignment reads this value from the environment, is its literal, or makes a type hint."""
        variables = filter(None, map(variable_read_by, ast.walk(assignment.node)))
        is_variable = type(value) is str and value in map(os.environ.get, variables)
        is_hint = bool(typing.get_origin(value)) or type(value).__module__ in ("typing", "typing_extensions")
        return is_variable or is_hint or (is_literal_of(assignment.node.value, value) and not self._holds_shared(value))

    def _import_of(
        self, name: str, value: Any, found: Found | None, namespace: Namespace
    ) -> tuple[str, str | None] | None:
        """The module and member from which a global can be imported: by the user's own import, if that gave it."""
        if isinstance(value, ModuleType):
            return value.__name__, None
        if self.package.copies(namespace.get("__name__")):
            return namespace["__name__"], name
        if found and isinstance(found.node, ast.ImportFrom):
            module, member = found.node.module or "", bound_by(found.node)[name].name
            is_its = getattr(sys.modules.get(module), member, self) is value
            if is_its and (is_library(module) or self.package.copies(module)):
                return module, member
        return self._home(value)

    def _home(self, value: Any) -> tuple[str, str] | None:
        """The library or helper module that offers a value, by the shortest path, and its name there."""
        if value is vfnb.SKIP:
            return "vfnb", "SKIP"
        inner = value.function if isinstance(value, Signal) else value
        name, home = (getattr(inner, part, None) if callable(inner) else None for part in ("__name__", "__module__"))
        if isinstance(name, str) and isinstance(home, str) and (is_library(home) or self.package.copies(home)):
            parts = home.split(".")
            homes = [parts[0].lstrip("_"), *(".".join(parts[:end]) for end in range(1, len(parts) + 1))]
            for module in [*_PUBLIC, home] if parts[0] == "vfnb" else homes:
                holder = getattr(vfnb, module[5:]) if module in _PUBLIC[1:] else sys.modules.get(module)
                if getattr(holder, name, None) is value:
                    return module, name
        spaces = self.survey.scopes.values() if id(value) in self.survey.seen else []
        places = ((space.get("__name__", ""), key) for space in spaces for key, held in space.items() if held is value)
        return next((place for place in places if self.package.copies(place[0])), None)

    def _imported(self, module: str, member: str, value: Any) -> str:
        if module == "builtins":
            return member
        if module in _PUBLIC:
            return f"{self._import('vfnb', None, vfnb)}{module[4:]}.{member}"
        if module in sys.stdlib_module_names and member.islower():
            return f"{self._import(module, None, sys.modules[module])}.{member}"
        return self._import(module, member, value)

    def _import(self, module: str, member: str | None, value: Any) -> str:
        name = self._claim(member or ("vf" if module == "vfnb" else module.rpartition(".")[2]), value)
        self._imports[name] = module, member
        return name

    # The module's text.

    def _render(self, last: str) -> str:
        """The imports and statements that `last` needs, in an order in which they run, and then that."""
        order: list[str] = []
        for name in self._reached(last):
            self._place(name, order, [])
        order.remove(last)
        statements = [self._statements[name] for name in (*order, last)]
        body, was_short = "", False
        for statement in statements:
            is_short = "\n" not in statement.text and not statement.text.startswith(("def ", "async ", "class "))
            body += ("\n" if is_short and was_short else "\n\n\n") + statement.text
            was_short = is_short
        used = {name for statement in statements for name in (*statement.early, *statement.late)}
        lines = {
            line for name in used & self._imports.keys() for line in _import_lines(name, *self._imports[name], body)
        }
        if any(
            item.__code__.co_flags & POSTPONED_ANNOTATIONS for item in self.survey.functions if self._is_loose(item)
        ):
            lines.add("from __future__ import annotations")
        groups = itertools.groupby(sorted(lines, key=_import_order), key=lambda line: _import_order(line)[0])
        return "\n\n".join("\n".join(group) for _, group in groups) + body + "\n"

    def _is_loose(self, function: FunctionType) -> bool:
        return any(function.__globals__ is space for space in self.loose)

    def _place(self, name: str, order: list[str], waiting: list[str]) -> None:
        """A decorator or constructor may call a function at once, so what that reads goes first too, if it can."""
        if name in order or name in waiting or name not in self._statements:
            return
        statement, waiting = self._statements[name], [*waiting, name]
        for other in (*statement.early, *statement.late):
            if other in statement.early or self._reached(other, early_only=True).keys().isdisjoint(waiting):
                self._place(other, order, waiting)
        order.append(name)

    def _reached(self, name: str, *, early_only: bool = False) -> dict[str, None]:
        found: dict[str, None] = {}
        queue = [name]
        for item in queue:
            if item in self._statements and item not in found:
                found[item] = None
                queue += [*self._statements[item].early, *(() if early_only else self._statements[item].late)]
        return found


class _Pickler(pickle.Pickler):
    """A pickler that leaves out what the module must make itself, and puts its position among `references` instead."""

    def __init__(self, file: io.BytesIO, root: Any, shared: set[int]) -> None:
        super().__init__(file, 4)
        self.root, self.shared = root, shared
        self.references: dict[int, tuple[int, Any]] = {}
        self.modules: set[str] = set()
        self.saw_a_key = False

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in SCALARS:
            return None
        is_definition = isinstance(value, type | FunctionType | Signal | CACHED)
        has_secrets = isinstance(value, Call | Code | vfnb.Model | vfnb.MCPServer | HarnessConfig)
        if value is not self.root and (has_secrets or id(value) in self.shared or (is_definition and is_own(value))):
            return self.references.setdefault(id(value), (len(self.references), value))[0]
        if is_definition:
            self.modules.add(value.__module__)
        elif isinstance(value, dict) or (isinstance(value, tuple) and hasattr(value, "_asdict")):
            fields = value if isinstance(value, dict) else value._asdict()
            self.saw_a_key |= any(_may_be_a_key(name, item) for name, item in fields.items() if type(name) is str)
        return None


def _may_be_a_key(name: str, value: Any) -> bool:
    """Whether the value would become a variable if it stood in the source under this name."""
    if isinstance(value, dict):
        return bool(value) and name.lower().endswith("headers")
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return isinstance(text, str) and looks_secret(name, text)


def _bare(signal: Signal) -> Any:
    """In an Env's list a function will do for a signal, unless that has settings or its `def` was decorated."""
    function = signal.function
    is_decorated = getattr(function, "__globals__", {}).get(signal.name) is signal
    return function if signal.settings() == Signal(function, signal.kind).settings() and not is_decorated else signal


@functools.lru_cache(maxsize=8)
def _statement(text: str) -> _Statement:
    source = Source(text)
    read = list(use_of(compiled(text)).read)
    at_once = set()
    for node, parent in source.parents.items():
        if isinstance(node, ast.Name) and not _is_in_a_function_body(node, source):
            at_once.add(node.id)
        elif isinstance(node, ast.Call) and last_name(node.func) in ("query", "eval") and node.args:
            read += re.findall(r"@([^\W\d]\w*)", ast.unparse(node.args[0]))  # As in a pandas query.
        is_hint = node in (getattr(parent, "annotation", None), getattr(parent, "returns", None))
        if is_hint and "Literal" not in ast.dump(node):
            read += re.findall(r"(?<![\w.])[^\W\d]\w*", ast.unparse(node))  # It may be quoted.
    return _Statement(text, [name for name in read if name in at_once], [name for name in read if name not in at_once])


def _is_in_a_function_body(node: ast.AST, source: Source) -> bool:
    parent = source.parents.get(node)
    is_function = isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    is_body = isinstance(node, ast.stmt) or node is getattr(parent, "body", None)
    return (is_function and is_body) or (parent is not None and _is_in_a_function_body(parent, source))


def _is_json(value: Any, depth: int = 50) -> bool:
    """Whether JSON gives it back with the same types."""
    if type(value) is dict:
        return depth > 0 and all(type(key) is str and _is_json(item, depth - 1) for key, item in value.items())
    if type(value) is list:
        return depth > 0 and all(_is_json(item, depth - 1) for item in value)
    return type(value) in (str, float, bool, type(None)) or (type(value) is int and value.bit_length() <= 4000)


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


def _renaming(name: str, own_name: str) -> str:
    return "" if name == own_name else f"\n\n\n{name}.__name__ = {quoted(own_name)}"


def _import_lines(name: str, module: str, member: str | None, body: str) -> Iterator[str]:
    line = f"from {module} import {member}" if member else f"import {module}"
    yield line if name == (member or module) else f"{line} as {name}"
    # `import xml` does not bring `xml.dom` with it.
    for chain in set(re.findall(rf"(?<![\w.]){name}(?:\.\w+)+", body)) if name == module != "vfnb" else ():
        paths = itertools.accumulate(chain.split("."), "{}.{}".format)
        yield from (f"import {path}" for path in paths if getattr(sys.modules.get(path), "__name__", "") == path)


def _import_order(line: str) -> tuple[int, bool, str]:
    """As isort has it: `__future__`, the standard library, other libraries, and the package's own modules."""
    top = line.split()[1].partition(".")[0]
    groups = [top == "__future__", top in sys.stdlib_module_names, bool(top) and not is_helper(top), True]
    return groups.index(True), line.startswith("from"), line.lower()
