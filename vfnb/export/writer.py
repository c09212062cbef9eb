"""Writes live values as Python, adding to the module whatever they need."""

import builtins
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import vfnb
from vfnb.export import data, framework, objects
from vfnb.export.bytecode import outer_names
from vfnb.export.contents import Contents
from vfnb.export.definitions import Definitions
from vfnb.export.helpers import Helpers
from vfnb.export.history import History, is_literal_of
from vfnb.export.keys import Keys
from vfnb.export.layout import SCALARS, import_line, literal, quoted
from vfnb.export.module import Module
from vfnb.export.origins import is_library, is_own, is_users_global, module_of
from vfnb.export.portrait import EnvDigest
from vfnb.export.remarks import Remarks, Uncarried

Namespace = Mapping[str, Any]

_WORTH_A_NAME = 60
_PUBLIC = ("vfnb", "vfnb.graders", "vfnb.extract")


class Writer:
    """`survey` tells which globals the code reads, and which objects are held in two places."""

    def __init__(self, package: str, survey: EnvDigest, *, keeps_decorators: bool) -> None:
        self.remarks, self.keys, self.history = Remarks(), Keys(package), History()
        self.contents = Contents(self.keys, self.remarks)
        self.helpers = Helpers(self.keys, self.contents, self.remarks)
        self.survey = survey
        spaces = [vars(sys.modules["__main__"]), *survey.namespaces.values()]
        self.namespaces = [space for space in spaces if not self.helpers.holds(space.get("__name__"))]
        self.module = Module(survey.read, self.namespaces)
        self.definitions = Definitions(self, keeps_decorators)
        self.extras: set[str] = set()
        """Those of vfnb that the Env needs."""
        self._named: dict[int, tuple[str, Any]] = {}
        self._pending: list[tuple[str, Namespace]] = []

    def expression(self, value: Any, hint: str = "value") -> str:
        """Raises Uncarried. `hint` names the variable or file, if the value needs one."""
        if type(value) in SCALARS:
            is_long = isinstance(value, str) and len(value) > _WORTH_A_NAME
            name = self._global_name(value) if is_long else None
            return name or literal(value)
        if id(value) in self._named:
            return self._named[id(value)][0]
        if id(value) in self.survey.seen and (name := self._global_name(value, only_if_read=True)):
            return name
        if id(value) in self.survey.shared and not isinstance(value, type | FunctionType):
            return self._global_name(value) or self.variable(hint, value)
        try:
            text = self._built(value, hint)
        except RecursionError:
            raise Uncarried("it holds itself, or is nested too deeply.") from None
        except Uncarried:
            if name := self._global_name(value, only_if_assigned=True):
                return name
            raise
        if id(value) in self.survey.shared and not text.isidentifier():
            own_name = getattr(value, "__name__", "")
            return self.variable(own_name if own_name.isidentifier() else hint, value, text)
        return text

    def or_placeholder(self, value: Any, label: str, hint: str) -> str:
        try:
            return self.expression(value, hint)
        except Uncarried as cause:
            return self.placeholder(label, cause)

    def placeholder(self, label: str, cause: Uncarried) -> str:
        """An expression that raises, so that the package cannot run without what it lacks."""
        self.remarks.problem(f"{label} could not be carried: {cause}")
        return f"{self.support('not_carried')}({quoted(label)})"

    def variable(self, wish: str, value: Any, text: str | None = None) -> str:
        text = text or self._built(value, wish)
        name = self.module.claim(wish, value)
        self.name(value, name)
        self.module.add(name, f"{name} = {text}")
        return name

    def name(self, value: Any, name: str) -> None:
        self._named.setdefault(id(value), (name, value))

    def add(self, name: str, text: str, namespace: Namespace) -> None:
        """Add a statement in the user's words, and all that it names."""
        self.module.add(name, text)
        self.need(text, namespace, but=name)

    def need(self, text: str, namespace: Namespace, but: str = "") -> None:
        early, late = outer_names(text)
        self._pending += [(name, namespace) for name in (*early, *late) if name != but]

    def finish(self) -> None:
        while self._pending:
            name, namespace = self._pending.pop(0)
            if name in self.module.claimed and name not in self.survey.read:
                continue
            if is_users_global(name, namespace):
                self.bind(name, namespace[name], namespace)
            elif name == "display" and hasattr(builtins, name):
                self.module.imports[name] = "from IPython.display import display"

    def bind(self, name: str, value: Any, namespace: Namespace) -> None:
        """Make the global `name` hold this value."""
        if name in self.module.claimed:
            held = self.module.claimed[name]
            if held is not value and not (type(value) in SCALARS and repr(held) == repr(value)):
                self.remarks.problem(f"`{name}` means two things in the code of this Env. Rename one.")
            return
        self.module.claimed[name] = value
        if line := self._import_line(name, value, namespace):
            self.module.imports[name] = line
            if id(value) in self.survey.seen:
                self.name(value, name)
        elif id(value) in self._named:
            self.module.add(name, f"{name} = {self._named[id(value)][0]}")
        else:
            if id(value) in self.survey.seen:
                self.name(value, name)
            self._assign(name, value, namespace)

    def _assign(self, name: str, value: Any, namespace: Namespace) -> None:
        """The user's own line where it is known to give the value, or where nothing else can."""
        found = self.history.agent_task(name, namespace)
        if found and type(value) is str and "getpass(" in found.text():
            self.module.add(name, f"{name} = {self.from_variable(value, name, f'what was typed in for {name}')}")
            return
        is_one_object = not data.holds_shared(value, self.survey.shared)
        if found and is_one_object and (is_literal_of(found.node.value, value) or objects.is_type_hint(value)):
            self.add(name, found.text(), namespace)
            return
        try:
            text = literal(value) if type(value) in SCALARS else self._built(value, name)
            if found and type(value) is str and objects.reads_a_variable(found.node.value, value):
                self.add(name, found.text(), namespace)
            elif text != name:
                self.module.add(name, f"{name} = {text}")
        except Uncarried as cause:
            if found and not objects.needs_a_kernel(found.node):
                self.add(name, found.text(), namespace)
                self.remarks.note(f"`{name}` is made anew by its own line, each time that the package is imported.")
            else:
                self.module.add(name, f"{name} = {self.placeholder(f'`{name}`', cause)}")

    def _global_name(self, value: Any, *, only_if_read: bool = False, only_if_assigned: bool = False) -> str | None:
        """The user's own name for it, bound."""
        for namespace in self.namespaces:
            for name, held in list(namespace.items()):
                is_wanted = name in self.survey.read or (name[0] != "_" and not only_if_read)
                if held is value and is_wanted and self.module.is_free(name, value):
                    if only_if_assigned and not self.history.agent_task(name, namespace):
                        continue
                    self.bind(name, value, namespace)
                    return name
        return None

    def _built(self, value: Any, hint: str) -> str:
        if isinstance(value, ModuleType):
            return self.imported(value.__name__)
        if path := self._public_path(value):
            return path
        for build in (self.definitions.build, data.build, framework.build, objects.build):
            if text := build(self, value, hint):
                return text
        return data.pickled(self, value, hint)

    def _import_line(self, name: str, value: Any, namespace: Namespace) -> str | None:
        if isinstance(value, ModuleType):
            return import_line(value.__name__, None, name)
        home = namespace.get("__name__")
        place = (str(home), name) if self.helpers.holds(home) else self.history.import_of(name, value, namespace)
        if place is None or not (is_library(place[0]) or self.helpers.holds(place[0])):
            place = self._home(value)
        if place is None:
            return None
        self._note_extra(value)
        return import_line(*place, name)

    def _home(self, value: Any) -> tuple[str, str] | None:
        """The module that offers it, by the shortest path, and its name there."""
        if type(value) in SCALARS:
            return None
        inner = getattr(value, "function", value) if callable(value) else None
        name, home = getattr(inner, "__name__", None), getattr(inner, "__module__", None)
        if isinstance(name, str) and isinstance(home, str):
            parts = home.split(".")
            homes = [parts[0], home.lstrip("_"), *(".".join(parts[:end]) for end in range(2, len(parts) + 1))]
            homes = [*_PUBLIC, home] if parts[0] == "vfnb" else homes
            for module in homes if is_library(home) or self.helpers.holds(home) else ():
                if getattr(self._public_module(module), name, None) is value:
                    return module, name
        defined_in = module_of(value) if isinstance(value, type | FunctionType) and is_own(value) else None
        spaces = self.survey.namespaces.values() if id(value) in self.survey.seen else ()
        helpers = (space for space in spaces if self.helpers.holds(space.get("__name__")))
        places = ((space["__name__"], name) for space in helpers for name, held in space.items() if held is value)
        return next((place for place in places if defined_in in (None, place[0])), None)

    @staticmethod
    def _public_module(name: str) -> ModuleType | None:
        return getattr(vfnb, name[5:]) if name in _PUBLIC[1:] else sys.modules.get(name)

    def _public_path(self, value: Any) -> str | None:
        place = ("vfnb", "SKIP") if value is vfnb.SKIP else self._home(value)
        if place is None:
            return None
        self._note_extra(value)
        module, name = place
        if module == "builtins":
            return name
        if module in _PUBLIC:
            return f"{self.imported('vfnb')}{module[4:]}.{name}"
        if module in sys.stdlib_module_names and name.islower():
            return f"{self.imported(module)}.{name}"
        return self.module.add_import(module, name, value)

    def _note_extra(self, value: Any) -> None:
        for extra, grader in (("math", vfnb.graders.math), ("schema", vfnb.graders.json_schema)):
            if value is grader:
                self.extras.add(extra)

    def imported(self, module: str) -> str:
        """The name under which the module is at hand."""
        wish = {"vfnb": "vf", "numpy": "np", "pandas": "pd"}.get(module, "")
        return self.module.add_import(module, None, sys.modules.get(module) or __import__(module), wish)

    def from_variable(self, secret: str, label: str, purpose: str) -> str:
        return f'{self.imported("os")}.environ["{self.keys.variable(secret, label, purpose)}"]'

    def support(self, function: str) -> str:
        """One of the functions in the package's `_support.py`."""
        return self.module.add_import("._support", function, sys.intern(function))

    def arguments(self, values: Mapping[str, Any]) -> dict[str, str]:
        return {name: self.expression(value, name) for name, value in values.items()}
