"""An Env pickled for workers, with the values that it reads from the user's modules, and what cannot be pickled."""

import contextlib
import functools
import gc
import importlib
import itertools
import json
import os
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel

from vfnb.models.address import Address
from vfnb.models.connection import Pace
from vfnb.models.model import Model, spec_of
from vfnb.records.errors import ConfigError, describe
from vfnb.records.task_data import field_values
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.flows.base import flow_name
from vfnb.support.fingerprint import Depth, Walk, enclosed, fingerprint, installed_packages, use_of, walk
from vfnb.support.pickling import CACHED, at, dump, goes_by_value, load, name_of
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import TaskConfig

_LARGEST_BYTES = 20_000_000
_MISSING = object()
_NO_IDENTITY = (str, bytes, int, float, tuple, type(None), type, FunctionType, ModuleType)
_AFTER_AN_EDIT = "If its file was edited after you imported it, undo that, or reload the module and make the Env again."

_SMALL = frozenset({str, int, float, bool, type(None)})
_ALWAYS_SHARED = (type, FunctionType, TaskConfig, Address, Pace)
_DEEPEST = 12
# The insides of these libraries' objects would tell the user nothing.
_OPAQUE = ("openai", "anthropic", "httpx", "aiohttp", "threading", "asyncio", "queue", "concurrent")


@dataclass
class Cargo:
    """What every worker is sent. It is one pickle, so functions that share a global share it there too."""

    env_spec: EnvSpec
    models: list[Model]
    samples: list[AnyTask]
    """A task of each kind."""
    shared: dict[int, Any]
    """What the pickles of tasks refer to by key, such as their classes."""


class Shipment:
    """A cargo and some tasks as they are now, pickled so that a worker that starts later gets the same.

    Raises ConfigError for what cannot be pickled.
    """

    def __init__(self, cargo: Cargo, tasks: Sequence[AnyTask] = (), *, copies_weights: bool) -> None:
        self.kept_back: dict[int, Any] = {}
        """The addresses and rate limits, by id."""
        met: dict[int, Any] = {}

        def keep_back(value: Any) -> int | None:
            if not copies_weights and isinstance(value, Model) and spec_of(value).kind == "transformers":
                raise ConfigError(
                    f"{value.name}'s weights are in this process, and a worker's copy would not follow their training. "
                    "Leave executor= out, or put the model behind a server."
                )
            if isinstance(value, FunctionType | type | ModuleType | CACHED):
                _put(value, met)
            return _put(value, self.kept_back) if isinstance(value, Address | Pace) else None

        try:
            self.tasks = _pack_tasks(tasks, cargo.shared)
            self.cargo = dump(cargo, keep_back)
        except ConfigError:
            raise
        except Exception as error:
            faults = "".join(f"\n  {fault}" for fault in _faults(cargo, tasks) or [describe(error)])
            raise ConfigError(f"The run cannot be sent to workers:{faults}") from None
        spec = cargo.env_spec
        functions = [*(item.function for item in spec.functions), *(spec_of(model).function for model in cargo.models)]
        packages = installed_packages([*functions, *spec.all_tools, spec.flow, *map(type, cargo.samples)])
        modules = OwnModules(list(met.values()), packages, keep_back)
        names = (name for item in self.kept_back.values() if isinstance(item, Address) for name in _variables(item))
        self.private = pickle.dumps((self.kept_back, {name: os.environ.get(name) for name in names}, modules))
        """Keys, which modules' values may be too. They travel apart, since Ray may write a large message to disk."""


def unpack(private: bytes, cargo: bytes, pace_at: Callable[[int, float], Pace], warn: Callable[[str], None]) -> Any:
    """In a worker: the cargo of a Shipment. `pace_at` makes the stand-in for each rate limit."""
    items, variables, modules = pickle.loads(private)
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    # Making an Address anew has its secrets hidden from this process's error texts too.
    kept_back = {
        key: pace_at(key, 60.0 / item.interval) if isinstance(item, Pace) else replace(item)
        for key, item in items.items()
    }
    try:
        payload = load(cargo, kept_back.__getitem__)
    except (ImportError, AttributeError, SyntaxError) as error:
        fix = "Install that where it runs." if isinstance(error, ModuleNotFoundError) else _AFTER_AN_EDIT
        raise ConfigError(f"A worker cannot load the Env: {describe(error)}. {fix}") from None
    modules.impose(kept_back.__getitem__, warn)
    return payload


def _pack_tasks(tasks: Sequence[AnyTask], shared: dict[int, Any]) -> dict[int, bytes]:
    """Each task's pickle by its id. What they have in common is put in `shared`."""
    values = (value for task in tasks for value in (*vars(task).values(), *field_values(task.data).values()))
    holders = Counter(id(value) for value in values if type(value) not in _SMALL)

    def refer(value: Any) -> int | None:
        is_shared = holders.get(id(value), 0) > 1 or isinstance(value, _ALWAYS_SHARED)
        return _put(value, shared) if is_shared else None

    return {id(task): dump(task, refer) for task in tasks}


def _put(value: Any, table: dict[int, Any]) -> int:
    table[id(value)] = value
    return id(value)


def _variables(address: Address) -> Iterator[str]:
    """The environment variables that decide where requests go, and with which key. An unused key is left out."""
    vendor = address.vendor
    yield vendor.url_variable
    yield from address.headers_from_env.values()
    if address.api_key_var:
        yield address.api_key_var
    elif (key := os.environ.get(vendor.key_variable)) and address.key() == key.strip():
        yield vendor.key_variable


class _Place(NamedTuple):
    """Where a value is kept in a module: a global, an attribute of a class, or a function's defaults."""

    module: str
    holder: str
    """A class or function in it, or nothing for the module itself."""
    name: str

    def get(self) -> Any:
        holder = at(self.module, self.holder)
        if isinstance(holder, FunctionType):
            return getattr(holder, self.name)
        return _members(holder).get(self.name, _MISSING)

    def find(self) -> Any:
        importlib.import_module(self.module)
        if (value := self.get()) is _MISSING:
            raise LookupError(self)
        return value


class OwnModules:
    """The values and code digests of the user's modules that an Env uses, as they are in this process.

    Modules are pickled by name, so a worker imports them afresh and would miss what a cell has changed since.
    """

    def __init__(self, roots: Iterable[Any], packages: set[str], refer: Callable[[Any], Any]) -> None:
        """Collect all that these functions, classes and modules use. Installed `packages` count as the user's too."""
        found = walk(list(roots), Depth.EVERYTHING, packages)
        late = {name.partition(".")[0] for name in found.imported}
        places = (place for place in _places(found) if place.module != "__main__" and place.get() is not _MISSING)
        kept = sorted(
            {item for item in places if item.module.partition(".")[0] in late or not goes_by_value(item.module)}
        )
        # An object that several places hold, such as a sentinel, must stay one object.
        homes = {id(place.get()): place for place in reversed(kept) if not isinstance(place.get(), _NO_IDENTITY)}

        def pickled(place: _Place) -> bytes | None:
            def key_for(part: Any) -> Any:
                home = homes.get(id(part), place)
                return refer(part) if home == place else home

            with contextlib.suppress(Exception):
                packed = dump(place.get(), key_for)
                return packed if len(packed) <= _LARGEST_BYTES else None
            return None

        self._packages, self._imported_late = packages, found.imported
        self._values = {place: (_digest(place.get()), pickled(place)) for place in kept}
        """Each one's digest, and its pickle if it can be sent."""
        self._code = _code(kept, packages)

    def impose(self, find: Callable[[Any], Any], warn: Callable[[str], None]) -> None:
        """Give a worker's modules the values, once it has loaded the Env. Raises ConfigError if it has other code."""
        for name in sorted(self._imported_late):
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        # Plain values first: what holds a function differs for as long as anything that the function reads does.
        places = sorted(self._values, key=lambda place: not isinstance(place.get(), str | int | float | None))
        sent = [place for place in places if self._differs(place)]
        # Twice, since one may hold another that comes after it.
        for place in filter(self._differs, sent * 2):
            with contextlib.suppress(Exception):
                if packed := self._values[place][1]:
                    value = load(packed, lambda key: key.find() if isinstance(key, _Place) else find(key))
                    if not _is_for_this_machine(place.get(), value):
                        setattr(at(place.module, place.holder), place.name, value)
        for (module, name), digests in _code(self._values, self._packages).items():
            expected = self._code.get((module, name), digests)
            if expected - digests and digests - expected:
                raise ConfigError(
                    f"A worker imported other code for {module}.{name} than the run has. {_AFTER_AN_EDIT}"
                )
        if left := [".".join(filter(None, place)) for place in sent if self._differs(place)]:
            warn(
                f"Workers use their own {', '.join(left)}, which differs from this process's and cannot be replaced. "
                "If you changed it after the import, their episodes do not follow: make that change in the file."
            )

    def _differs(self, place: _Place) -> bool:
        return at(place.module, place.holder) is not None and _digest(place.get()) != self._values[place][0]


def _places(found: Walk) -> Iterator[_Place]:
    """The places in modules that the code reads.

    A global that a function assigns counts only if it is plain data: a model that it loads is each worker's own.
    """
    met = (value for _, value in found.seen.values() if isinstance(value, FunctionType | type | ModuleType))
    assigned = {
        (id(function.__globals__), name)
        for function in found.functions
        for name in use_of(function.__code__).assigned.difference(function.__code__.co_freevars)
    }
    for value in filter(found.is_own, met):
        module, path = name_of(value)
        if isinstance(value, FunctionType):
            home, scope = value.__globals__.get("__name__", ""), value.__globals__
            if _members(sys.modules.get(home)) is scope:
                names = (
                    name
                    for name in use_of(value.__code__).read
                    if (id(scope), name) not in assigned or _is_plain(scope.get(name))
                )
                yield from (_Place(home, "", name) for name in names if not name.startswith("__"))
        if at(module, path) is not value:
            continue
        if path:
            holder, _, name = path.rpartition(".")
            yield _Place(module, holder, name)
        if isinstance(value, FunctionType):
            yield from (
                _Place(module, path, name) for name in ("__defaults__", "__kwdefaults__") if getattr(value, name)
            )
        else:
            # A reference to a module does not say which of its values are used, and the rest may be whole data sets.
            names = (name for name in found.words.intersection(vars(value)) if not name.startswith("__"))
            yield from (_Place(module, path, name) for name in names if (id(vars(value)), name) not in assigned)


def _is_plain(value: Any) -> bool:
    try:
        return len(json.dumps(value)) <= _LARGEST_BYTES
    except (TypeError, ValueError, RecursionError):
        return False


def _members(holder: Any) -> Any:
    return getattr(holder, "__dict__", {})


def _code(places: Iterable[_Place], packages: set[str]) -> dict[tuple[str, str], set[str]]:
    """The digests of the functions that these places lead to, by module and name. Lambdas share a name."""
    code: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for value in walk([place.get() for place in places], Depth.EVERYTHING, packages).functions:
        # Methods that a library generates have no file to edit, and pytest compiles a test module in a way of its own.
        if not value.__code__.co_filename.startswith("<") and "@pytest_ar" not in value.__globals__:
            code[value.__globals__.get("__name__", ""), value.__code__.co_qualname].add(fingerprint(value.__code__))
    return dict(code)


def _digest(value: Any) -> str:
    """A digest of a value. For a function, class or module it leaves out code, and what has a place of its own."""
    if isinstance(value, FunctionType):
        assigned = use_of(value.__code__).assigned
        held = [item for name, item in enclosed(value).items() if name not in assigned and not isinstance(item, type)]
        value = name_of(value), [name_of(item) if isinstance(item, FunctionType) else item for item in held]
    elif isinstance(value, type) and issubclass(value, BaseModel):
        value = name_of(value), {name: field.default for name, field in value.model_fields.items()}
    elif isinstance(value, type | ModuleType):
        value = name_of(value)
    elif isinstance(value, functools.partial):
        value = _digest(value.func), value.args, value.keywords
    return fingerprint([value])


def _is_for_this_machine(own: Any, sent: Any) -> bool:
    """Whether only the worker's own path exists, as on a node that keeps the module in another folder."""
    are_paths = isinstance(own, str | os.PathLike) and isinstance(sent, str | os.PathLike)
    return are_paths and os.path.isabs(sent) and os.path.exists(own) and not os.path.exists(sent)


def _faults(cargo: Cargo, tasks: Sequence[AnyTask]) -> list[str]:
    spec = cargo.env_spec
    parts: list[tuple[str, Any]] = [
        *((f"the {signal.kind} {signal.name}", signal.function) for signal in spec.functions),
        *((f"the tool {getattr(tool, '__name__', type(tool).__name__)}", tool) for tool in spec.all_tools),
        (f"the flow {flow_name(spec.flow)}", spec.flow),
        *((f"the model {model.name}", model) for model in cargo.models),
        ("the agent's settings", spec.agent),
    ]
    of_tasks = (_fault(f"task {task.data.idx}", task) for task in tasks or cargo.samples if not _travels(task))
    return [_fault(label, part) for label, part in parts if not _travels(part)] or list(itertools.islice(of_tasks, 1))


def _fault(label: str, value: Any) -> str:
    """Names the object in `value` that cannot be pickled, and the way to it."""
    path: list[str] = []
    seen = {id(value): value}
    while len(path) < _DEEPEST and type(value).__module__.partition(".")[0] not in _OPAQUE:
        if isinstance(value, Model) and not callable(spec_of(value).client) and not _travels(spec_of(value).client):
            return f"{label} has a client of your own. Pass a function that makes it: client=lambda: AsyncOpenAI(...)."
        step = next(((name, part) for name, part in _parts(value) if id(part) not in seen and not _travels(part)), None)
        if step is None:
            break
        name, value = step
        path += [name] * bool(name)
        seen[id(value)] = value
    what = f"uses {' > '.join(path)}, which is" if path else "is"
    fix = "Make it inside the function that uses it, or import it from a module."
    return f"{label} {what} a {type(value).__name__} that cannot be pickled. {fix}"


def _parts(value: Any) -> list[tuple[str, Any]]:
    """What a value holds, under the names that a user would know."""
    if isinstance(value, FunctionType):
        scope = value.__globals__ | enclosed(value)
        named = [(name, scope[name]) for name in use_of(value.__code__).read if name in scope]
        return [*named, ("a default", [value.__defaults__, value.__kwdefaults__])]
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple | set | MethodType | CACHED):
        return [("", item) for item in gc.get_referents(value)]
    members = {**_members(value), **(value.model_extra or {} if isinstance(value, BaseModel) else {})}
    own = ((name, item) for name, item in members.items() if not name.startswith(("__", "_abc")))
    named = [("" if name.startswith("_") or name == "function" else name, item) for name, item in own]
    return [*named, ("", type(value))]


def _travels(value: Any) -> bool:
    try:
        dump(value)
    except Exception:
        return False
    return True
