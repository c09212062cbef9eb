"""An Env pickled for workers, with the values that it reads from the user's modules, and what cannot be pickled."""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from vfnb.support.fingerprint import Reach, enclosed, fingerprint, installed_packages, reach, use_of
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


class Shipment:
    """An Env as it is now, pickled so that a worker that starts later gets the same. `unpack` gives `payload` back."""

    def __init__(
        self,
        payload: Any,
        env_spec: EnvSpec,
        models: Iterable[Model],
        samples: Iterable[AnyTask],
        *,
        copies_weights: bool,
    ) -> None:
        """`payload` holds the Env, the models and the samples: a task of each kind."""
        kept_back = _Table()
        met: dict[int, Any] = {}

        def keep_back(value: Any) -> int | None:
            if not copies_weights and isinstance(value, Model) and spec_of(value).kind == "transformers":
                raise ConfigError(
                    f"{value.name}'s weights are in this process, and a worker's copy would not follow their training. "
                    "Leave executor= out, or put the model behind a server."
                )
            return kept_back.place(value) if isinstance(value, Address | Pace) else None

        def note(value: Any) -> int | None:
            if isinstance(value, FunctionType | type | ModuleType | CACHED):
                met[id(value)] = value
            return keep_back(value)

        self.cargo = dump(payload, note)
        functions = [*(item.function for item in env_spec.functions), *(spec_of(model).function for model in models)]
        packages = installed_packages([*functions, *env_spec.all_tools, env_spec.flow, *map(type, samples)])
        modules = OwnModules.of(met.values(), packages, keep_back)
        self.paces = {place: item for place, item in enumerate(kept_back.items) if isinstance(item, Pace)}
        names = (name for item in kept_back.items if isinstance(item, Address) for name in _variables(item))
        self.private = pickle.dumps((kept_back.items, {name: os.environ.get(name) for name in names}, modules))
        """Keys, which modules' values may be too. They travel apart, since Ray may write a large message to disk."""


def unpack(private: bytes, cargo: bytes, pace_at: Callable[[int, float], Pace], warn: Callable[[str], None]) -> Any:
    """In a worker: the payload of a Shipment. `pace_at` makes the stand-in for each rate limit."""
    items, variables, modules = pickle.loads(private)
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    # Making an Address anew has its secrets hidden from this process's error texts too.
    kept_back = [
        pace_at(place, 60.0 / item.interval) if isinstance(item, Pace) else dataclasses.replace(item)
        for place, item in enumerate(items)
    ]
    try:
        payload = load(cargo, kept_back.__getitem__)
    except (ImportError, AttributeError, SyntaxError) as error:
        fix = "Install that where it runs." if isinstance(error, ModuleNotFoundError) else _AFTER_AN_EDIT
        raise ConfigError(f"A worker cannot load the Env: {describe(error)}. {fix}") from None
    modules.impose(kept_back.__getitem__, warn)
    return payload


def pack_tasks(tasks: Sequence[AnyTask]) -> tuple[dict[int, bytes], list[Any]]:
    """Each task's pickle by its id, and what they have in common, which the pickles refer to by position."""
    values = (value for task in tasks for value in (*vars(task).values(), *field_values(task.data).values()))
    holders, shared = Counter(id(value) for value in values if type(value) not in _SMALL), _Table()

    def refer(value: Any) -> int | None:
        is_shared = holders.get(id(value), 0) > 1 or isinstance(value, _ALWAYS_SHARED)
        return shared.place(value) if is_shared else None

    return {id(task): dump(task, refer) for task in tasks}, shared.items


class _Table:
    """A list of objects in which each has one position, by which a pickle can refer to it."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._places: dict[int, int] = {}

    def place(self, item: Any) -> int:
        if id(item) not in self._places:
            self._places[id(item)] = len(self.items)
            self.items.append(item)
        return self._places[id(item)]


def _variables(address: Address) -> Iterator[str]:
    """Those that decide where its requests go, and with which key. A key that it does not use stays here."""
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


@dataclass
class OwnModules:
    """The values and code digests of the user's modules that an Env uses, as they are in this process.

    Modules are pickled by name, so a worker imports them afresh and would miss what a cell has changed since.
    """

    packages: set[str]
    imported_late: set[str]
    values: dict[_Place, tuple[str, bytes | None]]
    """Each one's digest, and its pickle if it can be sent."""
    code: dict[tuple[str, str], set[str]]

    @classmethod
    def of(cls, roots: Iterable[Any], packages: set[str], refer: Callable[[Any], Any]) -> "OwnModules":
        """As far as these functions, classes and modules lead. Installed `packages` count as the user's too."""
        found = reach(roots, packages)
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

        values = {place: (_digest(place.get()), pickled(place)) for place in kept}
        return cls(packages, found.imported, values, _code(values, packages))

    def impose(self, find: Callable[[Any], Any], warn: Callable[[str], None]) -> None:
        """In a worker, once it has loaded the Env. Raises ConfigError if it has other code."""
        for name in sorted(self.imported_late):
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        # Plain values first: what holds a function differs for as long as anything that the function reads does.
        places = sorted(self.values, key=lambda place: not isinstance(place.get(), str | int | float | None))
        sent = [place for place in places if self._differs(place)]
        # Twice, since one may hold another that comes after it.
        for place in filter(self._differs, sent * 2):
            with contextlib.suppress(Exception):
                if packed := self.values[place][1]:
                    value = load(packed, lambda key: key.find() if isinstance(key, _Place) else find(key))
                    if not _is_for_this_machine(place.get(), value):
                        setattr(at(place.module, place.holder), place.name, value)
        self._check_code()
        if left := [".".join(filter(None, place)) for place in sent if self._differs(place)]:
            warn(
                f"Workers use their own {', '.join(left)}, which differs from this process's and cannot be replaced. "
                "If you changed it after the import, their episodes do not follow: make that change in the file."
            )

    def _differs(self, place: _Place) -> bool:
        return at(place.module, place.holder) is not None and _digest(place.get()) != self.values[place][0]

    def _check_code(self) -> None:
        for name, digests in _code(self.values, self.packages).items():
            if (expected := self.code.get(name, digests)) - digests and digests - expected:
                raise ConfigError(
                    f"A worker imported other code for {'.'.join(name)} than the run has. {_AFTER_AN_EDIT}"
                )


def _places(found: Reach) -> Iterator[_Place]:
    """What a function writes to counts only if it is plain data: a model that it loads is each worker's own."""
    for value in found.things:
        module, path = name_of(value)
        if isinstance(value, FunctionType):
            home, scope = value.__globals__.get("__name__", ""), value.__globals__
            if _members(sys.modules.get(home)) is scope:
                names = (
                    name
                    for name in use_of(value.__code__).read
                    if (id(scope), name) not in found.scratch or _is_plain(scope.get(name))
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
            yield from (_Place(module, path, name) for name in names if (id(vars(value)), name) not in found.scratch)


def _is_plain(value: Any) -> bool:
    try:
        return len(json.dumps(value)) <= _LARGEST_BYTES
    except (TypeError, ValueError, RecursionError):
        return False


def _members(holder: Any) -> Any:
    return getattr(holder, "__dict__", {})


def _code(places: Iterable[_Place], packages: set[str]) -> dict[tuple[str, str], set[str]]:
    """By name, which lambdas share."""
    code: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for value in reach([place.get() for place in places], packages).things:
        # pytest compiles a test module's assertions in a way of its own.
        if isinstance(value, FunctionType) and "@pytest_ar" not in value.__globals__:
            name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
            # Methods that a library generates have no file to edit.
            if not value.__code__.co_filename.startswith("<"):
                code[name].add(fingerprint(value.__code__).digest)
    return dict(code)


def _digest(value: Any) -> str:
    """Of a function, class or module, only what is in no place of its own and is no code."""
    if isinstance(value, FunctionType):
        use = use_of(value.__code__)
        scratch = {path[0] for path in use.assigned | use.filled}
        held = [item for name, item in enclosed(value).items() if name not in scratch and not isinstance(item, type)]
        value = name_of(value), [name_of(item) if isinstance(item, FunctionType) else item for item in held]
    elif isinstance(value, type) and issubclass(value, BaseModel):
        value = name_of(value), {name: field.default for name, field in value.model_fields.items()}
    elif isinstance(value, type | ModuleType):
        value = name_of(value)
    elif isinstance(value, functools.partial):
        value = _digest(value.func), value.args, value.keywords
    return fingerprint([value]).digest


def _is_for_this_machine(own: Any, sent: Any) -> bool:
    """Such as a path beside the module's file, on a node that keeps the module elsewhere."""
    are_paths = isinstance(own, str | os.PathLike) and isinstance(sent, str | os.PathLike)
    return are_paths and os.path.isabs(sent) and os.path.exists(own) and not os.path.exists(sent)


@contextlib.contextmanager
def naming_unpicklable(env_spec: EnvSpec, models: Iterable[Model], tasks: Iterable[AnyTask]) -> Iterator[None]:
    """Turns a failure to pickle into a ConfigError that names each culprit, and the way to it."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        signals = [*env_spec.rewards, *env_spec.metrics, *env_spec.controls]
        parts: list[tuple[str, Any]] = [
            *((f"the {signal.kind} {signal.name}", signal.function) for signal in signals),
            *((f"the tool {getattr(tool, '__name__', type(tool).__name__)}", tool) for tool in env_spec.all_tools),
            (f"the flow {flow_name(env_spec.flow)}", env_spec.flow),
            *((f"the model {model.name}", model) for model in models),
            ("the agent's settings", env_spec.agent),
        ]
        faults = [_fault(label, part) for label, part in parts if not _travels(part)]
        if not faults:
            stuck = next((task for task in tasks if not _travels(task)), None)
            faults = [describe(error) if stuck is None else _fault(f"task {stuck.data.idx}", stuck)]
        raise ConfigError("The run cannot be sent to workers:" + "".join(f"\n  {fault}" for fault in faults)) from None


def _fault(label: str, value: Any) -> str:
    path: list[str] = []
    seen = {id(value)}
    while len(path) < _DEEPEST:
        if isinstance(value, Model) and not callable(spec_of(value).client) and not _travels(spec_of(value).client):
            return f"{label} has a client of your own. Pass a function that makes it: client=lambda: AsyncOpenAI(...)."
        step = next(((name, part) for name, part in _parts(value) if id(part) not in seen and not _travels(part)), None)
        if step is None:
            break
        name, value = step
        path += [name] * bool(name)
        seen.add(id(value))
        if _is_foreign(value):
            break
    what = f"uses {' > '.join(path)}, which is" if path else "is"
    fix = "Make it inside the function that uses it, or import it from a module."
    return f"{label} {what} a {type(value).__name__} that cannot be pickled. {fix}"


def _is_foreign(value: Any) -> bool:
    """A library's object, whose insides would tell the user nothing."""
    home = type(value).__module__.partition(".")[0]
    return home in ("openai", "anthropic", "httpx", "aiohttp", "threading", "asyncio", "queue", "concurrent")


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        # Its globals, in the order in which the pickler comes to them.
        met: list[int] = []
        _travels(value, lambda part: met.append(id(part)))
        by_id = {id(item): (name, item) for name, item in value.__globals__.items() if not name.startswith("__")}
        yield from (by_id[key] for key in dict.fromkeys(met) if key in by_id)
        yield from enclosed(value).items()
        yield "a default", [value.__defaults__, value.__kwdefaults__]
    elif type(value) is CACHED:
        yield "", value.__wrapped__
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), ("", value.__func__))
    elif isinstance(value, Mapping):
        yield from ((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple | set):
        yield from (("", item) for item in value)
    else:
        members = {
            **getattr(value, "__dict__", {}),
            **(value.model_extra or {} if isinstance(value, BaseModel) else {}),
        }
        own = ((name, item) for name, item in members.items() if not name.startswith(("__", "_abc")))
        yield from (("" if name.startswith("_") or name == "function" else name, item) for name, item in own)
        yield "", type(value)


def _travels(value: Any, meet: Callable[[Any], None] | None = None) -> bool:
    """Whether it can be pickled. `meet` is shown each object that the pickler comes to."""
    try:
        dump(value, meet)
    except Exception:
        return False
    return True
