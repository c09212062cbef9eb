"""The user's functions and classes, in the user's own words."""

import ast
import functools
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, GeneratorType
from typing import TYPE_CHECKING, Any

from vfnb.export.bytecode import POSTPONED_ANNOTATIONS, codes_in
from vfnb.export.history import Definition, Found, is_literal_of, layers, methods_of
from vfnb.export.layout import SCALARS, call, literal, shifted
from vfnb.export.objects import with_keywords
from vfnb.export.origins import is_own, namespace_of
from vfnb.export.remarks import Uncarried
from vfnb.support.fingerprint import enclosed
from vfnb.tools.toolset import ToolOptions

if TYPE_CHECKING:
    from vfnb.export.writer import Writer

_NO_SOURCE = "the source of {} was not found. If its file has changed, restart; if exec made it, write it in a cell."


class Definitions:
    """A decorator that is run again may give something else than it did. Without them, its result is written down."""

    def __init__(self, writer: "Writer", keeps_decorators: bool) -> None:
        self.writer, self.module, self.history = writer, writer.module, writer.history
        self.keeps_decorators = keeps_decorators
        self.kept_a_decorator = False
        self._makers: dict[str, str] = {}

    def build(self, writer: "Writer", value: Any, hint: str) -> str | None:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, GeneratorType):
            return self._generator(value)
        if not callable(value):
            return None
        is_plain = isinstance(value, FunctionType) and is_own(value)
        is_cache = hasattr(type(value), "cache_info")
        is_known = is_plain or is_cache or type(value).__module__.startswith("vfnb.")
        if (self.keeps_decorators or not is_known) and (name := self.decorated(value)):
            return name
        if is_cache:
            cache = with_keywords(writer, writer.expression(functools.lru_cache), value.cache_parameters())
            return f"{cache}({writer.expression(value.__wrapped__)})"
        return self._function(value) if is_plain else None

    def decorated(self, value: Any) -> str | None:
        """The name of the decorated `def` that gave this value, if one did."""
        for function in layers(value):
            if not isinstance(function, FunctionType) or not is_own(function):
                continue
            name, namespace = function.__code__.co_qualname, function.__globals__
            if namespace.get(name) is value and self.module.is_free(name, value):
                found = self.history.code(function.__code__, namespace)
                if found and found.node.decorator_list:
                    self.kept_a_decorator = True
                    self._note_flags(function)
                    self._define(name, value, found.text(self._edits(found, function)), namespace)
                    return name
        return None

    def marked(self, text: str, attributes: Mapping[str, Any]) -> str:
        """A callable with what was set on it afterwards."""
        writer, rest = self.writer, {key: item for key, item in attributes.items() if not isinstance(item, ToolOptions)}
        if "__wrapped__" in rest:
            wrapped = rest.pop("__wrapped__")
            text = call(writer.expression(functools.update_wrapper), text, writer.expression(wrapped))
            rest = {key: item for key, item in rest.items() if getattr(wrapped, key, self) != item}
        if rest:
            text = with_keywords(writer, writer.support("with_attributes"), rest, text)
        for options in (item for item in attributes.values() if isinstance(item, ToolOptions)):
            chosen = {key: item for key, item in vars(options).items() if item is not None}
            text = with_keywords(writer, f"{writer.imported('vfnb')}.tool", chosen, text)
        return text

    def _define(self, name: str, value: Any, text: str, namespace: Mapping[str, Any]) -> None:
        self.module.claimed[name] = value
        self.writer.name(value, name)
        self.writer.add(name, text, namespace)

    def _note_flags(self, function: FunctionType) -> None:
        self.module.postpones_annotations |= bool(function.__code__.co_flags & POSTPONED_ANNOTATIONS)

    def _function(self, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        found = self.history.code(code, namespace)
        if found is None:
            raise Uncarried(_NO_SOURCE.format(code.co_qualname))
        self._note_flags(function)
        node, attributes = found.node, dict(vars(function))
        if function.__name__ != code.co_name:
            attributes["__name__"] = function.__name__
        written = None if isinstance(node, ast.Lambda) else ast.get_docstring(node)
        if inspect.cleandoc(function.__doc__ or "") != (written or ""):
            attributes["__doc__"] = function.__doc__
        values = {
            name: item for name, item in enclosed(function).items() if item is not function or name != code.co_name
        }
        edits = self._edits(found, function)
        if not edits and (factory := self._factory(found, function)):
            return self.marked(with_keywords(self.writer, factory, values), attributes)
        if code.co_freevars or (found.source.scope_of(node) and not isinstance(node, ast.Lambda)):
            text = found.text(edits, decorated=False)
            return self.marked(self._enclosing(text, getattr(node, "name", None), values, namespace), attributes)
        if isinstance(node, ast.Lambda):
            self.writer.need(text := found.text(edits), namespace)
            return self.marked(text, attributes)
        holder = object() if attributes else function
        name = node.name if self.module.is_free(node.name, holder) else self.module.claim(node.name, holder)
        text = found.text(edits, decorated=False, name=name)
        self._define(name, holder, text + _renaming(name, node.name), namespace)
        return self.marked(name, attributes)

    def _edits(self, found: Found, function: FunctionType) -> dict[Any, str]:
        """Defaults and type hints were worked out when it was defined, from names that may have moved on since."""
        arguments, is_nested = found.node.args, found.source.scope_of(found.node) is not None
        pairs = [*zip(arguments.defaults, function.__defaults__ or (), strict=False)]
        named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        pairs += [(node, (function.__kwdefaults__ or {}).get(argument.arg)) for argument, node in named if node]
        edits = {}
        for node, value in pairs:
            is_global = (
                isinstance(node, ast.Name) and not is_nested and function.__globals__.get(node.id, self) is value
            )
            is_left = not is_nested and not isinstance(node, ast.Name) and type(value) not in SCALARS
            if not (is_literal_of(node, value) or is_global or is_left):
                edits[node] = self.writer.expression(value, getattr(node, "id", "default"))
        hints = {item.arg: item.annotation for item in ast.walk(arguments) if isinstance(item, ast.arg)}
        for name, node in (hints | {"return": getattr(found.node, "returns", None)}).items():
            hint = function.__annotations__.get(name, "") if node else ""
            if node and is_nested and not isinstance(hint, str) and _names(node) & _locals_around(found):
                edits[node] = self.writer.expression(hint, name)
            else:
                edits |= self._class_edits([node], [hint])
        return edits

    def _factory(self, found: Found, function: FunctionType) -> str | None:
        """The user's own factory, if all that it does is return this function with its arguments enclosed."""
        outer, node = found.source.scope_of(found.node), found.node
        factory = function.__globals__.get(getattr(outer, "name", ""))
        if not isinstance(outer, ast.FunctionDef) or not isinstance(factory, FunctionType):
            return None
        body = outer.body[ast.get_docstring(outer) is not None :]
        returned = getattr(body[-1], "value", None) if isinstance(body[-1], ast.Return) else None
        is_def = body[:-1] == [node] and getattr(returned, "id", None) == node.name and not node.decorator_list
        is_simple = (is_def or (len(body) == 1 and returned is node)) and not outer.args.posonlyargs
        is_simple = is_simple and not (outer.args.vararg or outer.args.kwarg or outer.decorator_list)
        takes_all = set(inspect.signature(factory).parameters) == set(function.__code__.co_freevars)
        is_same = any(code is function.__code__ for code in codes_in(factory.__code__))
        return self.writer.expression(factory) if is_simple and takes_all and is_same else None

    def _enclosing(self, text: str, name: str | None, values: dict[str, Any], namespace: Mapping[str, Any]) -> str:
        """A call to a new factory, which encloses the values that the user's did."""
        body = f"{text}\n\nreturn {name}" if name else f"return {text}"
        rest = f"({', '.join(values)}):\n{shifted(body, 4)}"
        if rest not in self._makers:
            self._makers[rest] = maker = self.module.claim(f"make_{name or 'function'}", object())
            self.writer.add(maker, f"def {maker}{rest}", namespace)
        return with_keywords(self.writer, self._makers[rest], values)

    def _generator(self, generator: Any) -> str:
        """From its start. The fresh process shows whether it gives the same again."""
        code, frame = generator.gi_code, generator.gi_frame
        found = frame and self.history.code(code, frame.f_globals)
        function = frame and frame.f_globals.get(code.co_name)
        if found and isinstance(found.node, ast.GeneratorExp) and not code.co_freevars:
            self.writer.need(text := found.text(), frame.f_globals)
            return str(text)
        if getattr(function, "__code__", None) is code:
            arguments = {name: frame.f_locals.get(name) for name in inspect.signature(function).parameters}
            return with_keywords(self.writer, self.writer.expression(function), arguments)
        raise Uncarried("a generator cannot be started again. Yield the tasks from the load() of a Taskset class.")

    def _class(self, kind: type) -> str | None:
        generic = vars(kind).get("__pydantic_generic_metadata__", {})
        if generic.get("origin"):
            origin, *arguments = map(self.writer.expression, (generic["origin"], *generic["args"]))
            return f"{origin}[{', '.join(arguments)}]"
        if not is_own(kind):
            return None
        namespace = namespace_of(kind)
        outer, _, last = kind.__qualname__.rpartition(".")
        if outer and "<locals>" not in outer and getattr(namespace.get(outer), last, None) is kind:
            return f"{self.writer.expression(namespace[outer])}.{last}"
        found = self.history.kind(kind)
        if found is None:
            raise Uncarried(_NO_SOURCE.format(f"the class {kind.__name__}"))
        methods = methods_of(kind)
        for method in methods:
            self._note_flags(method)
        name = kind.__name__ if self.module.is_free(kind.__name__, kind) else self.module.claim(kind.__name__, kind)
        self.module.claimed[name] = kind
        self.writer.name(kind, name)
        values = {key: item for method in methods for key, item in enclosed(method).items() if item is not kind}
        fields = [item for item in found.node.body if isinstance(item, ast.Assign | ast.AnnAssign)]
        held = [*kind.__bases__, *vars(kind).get("__orig_bases__", ()), *inspect.get_annotations(kind).values()]
        edits = self._class_edits([*found.node.bases, *fields], held)
        if values:
            made = self._enclosing(found.text(edits), kind.__name__, values, namespace)
            self.module.add(name, f"{name} = {made}")
        else:
            text = found.text(edits, name=name) + _renaming(name, kind.__name__)
            self.writer.add(name, text + self._later_settings(found, kind, name), namespace)
        return name

    def _class_edits(self, nodes: Iterable[ast.AST | None], held: Iterable[Any]) -> dict[Any, str]:
        """A base or a type hint means the class that it was made with, even if that one's cell has been run since."""
        classes = {kind.__name__: kind for value in held for kind in _classes_in(value) if is_own(kind)}
        names = (part for node in nodes if node for part in ast.walk(node) if isinstance(part, ast.Name))
        texts = {name: self.writer.expression(classes[name.id]) for name in names if name.id in classes}
        return {name: text for name, text in texts.items() if text != name.id and "." not in text}

    def _later_settings(self, found: Found, kind: type, name: str) -> str:
        """As `Shop.LIMIT = 5` in a later cell."""
        if type(kind).__module__ not in ("builtins", "abc") or found.node.decorator_list or issubclass(kind, tuple):
            return ""
        written = {}
        for item in found.node.body:
            for part in ast.walk(item) if not isinstance(item, Definition | ast.ClassDef) else ():
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    written[part.id] = getattr(item, "value", None)
        lines = []
        for key, value in vars(kind).items():
            node, is_data = written.get(key), type(value) in (*SCALARS, list, dict, set, tuple)
            if is_data and key[:2] != "__" and not (node and self._gives(node, value, kind)):
                lines.append(f"\n{name}.{key} = {self.writer.expression(value, key)}")
        return "\n\n" * bool(lines) + "".join(lines)

    def _gives(self, node: ast.expr, value: Any, kind: type) -> bool:
        """False if the text is known to give something else."""
        if isinstance(node, ast.Name):
            return namespace_of(kind).get(node.id, value) is value
        return bool(_names(node)) or isinstance(node, ast.BinOp | ast.Tuple) or is_literal_of(node, value)


def _classes_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type):
        yield hint
    for part in filter(None, (typing.get_origin(hint), *typing.get_args(hint))):
        yield from _classes_in(part)


def _renaming(name: str, own_name: str) -> str:
    return "" if name == own_name else f"\n\n\n{name}.__name__ = {literal(own_name)}"


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _locals_around(found: Found) -> set[str]:
    parts = list(ast.walk(found.source.scope_of(found.node) or found.node))
    stored = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    defined = {part.name for part in parts if isinstance(part, ast.ClassDef)}
    return stored | defined | {part.arg for part in parts if isinstance(part, ast.arg)}
