"""Packs an Env for another process, and names what cannot travel."""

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
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel

from vfnb.engine.runner import Order
from vfnb.models.address import Address
from vfnb.models.connection import Pace
from vfnb.models.model import Model, spec_of
from vfnb.records.config import RetryConfig
from vfnb.records.errors import ConfigError, describe
from vfnb.records.task_data import field_values
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.flows.base import flow_name
from vfnb.scoring.scorer import Scorer
from vfnb.support.fingerprint import Reach, enclosed, fingerprint, installed_packages, reach, use_of
from vfnb.support.pickling import CACHED, at, dump, goes_by_value, load, name_of
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import TaskConfig

_LARGEST_BYTES = 20_000_000
_MISSING = object()
_NO_IDENTITY = (str, bytes, int, float, tuple, type(None), type, FunctionType, ModuleType)
AFTER_AN_EDIT = "If its file was edited after you imported it, undo that, or reload the module and make the Env again."

_SMALL = frozenset({str, int, float, bool, type(None)})
_DEEPEST = 12


class _Place(NamedTuple):
    module: str
    holder: str
    """A class or function in it, or nothing for the module itself."""
    name: str

    def get(self) -> Any:
        holder = at(self.module, self.holder)
        return (
            getattr(holder, self.name)
            if isinstance(holder, FunctionType)
            else _members(holder).get(self.name, _MISSING)
        )

    def find(self) -> Any:
        importlib.import_module(self.module)
        if (value := self.get()) is _MISSING:
            raise LookupError(self)
        return value


@dataclass
class OwnModules:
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
            with contextlib.suppress(Exception):
                packed = dump(
                    place.get(), lambda part: refer(part) if (home := homes.get(id(part), place)) == place else home
                )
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
                    f"A worker imported other code for {'.'.join(name)} than the run has. {AFTER_AN_EDIT}"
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


@dataclass
class Cargo:
    """What every worker gets. It is one pickle, so functions that share a global in a cell share it there too."""

    env_spec: EnvSpec
    model: Model
    sampling: Mapping[str, Any] | None
    retries: RetryConfig
    scorers: list[tuple[AnyTask, Scorer]]
    """With a task of each kind. They carry the run's own versions of the signals, by which a resume goes."""
    finale_version: str | None
    shared: list[Any]
    """What tasks have in common, such as their classes."""


def pack_env(
    value: Any, context: RunContext, tasks: Iterable[AnyTask], models: Iterable[Model], refer: Callable[[Any], Any]
) -> tuple[bytes, OwnModules]:
    """Pickle what holds an Env, and note what that uses of the user's modules."""
    met: dict[int, Any] = {}

    def note(part: Any) -> Any:
        if isinstance(part, FunctionType | type | ModuleType) or type(part) is CACHED:
            met[id(part)] = part
        return refer(part)

    packed, env_spec = dump(value, note), context.env_spec
    functions = [*(signal.function for signal in env_spec.functions), *(spec_of(model).function for model in models)]
    packages = installed_packages([*functions, *env_spec.all_tools, context.flow, *map(type, tasks)])
    return packed, OwnModules.of(met.values(), packages, refer)


def load_env(packed: bytes, modules: OwnModules, find: Callable[[Any], Any], warn: Callable[[str], None]) -> Any:
    try:
        value = load(packed, find)
    except (ImportError, AttributeError, SyntaxError) as error:
        fix = "Install that where it runs." if isinstance(error, ModuleNotFoundError) else AFTER_AN_EDIT
        raise ConfigError(f"A worker cannot load the Env: {describe(error)}. {fix}") from None
    modules.impose(find, warn)
    return value


class _Table:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self._places: dict[int, int] = {}

    def place(self, item: Any) -> int:
        if id(item) not in self._places:
            self._places[id(item)] = len(self.items)
            self.items.append(item)
        return self._places[id(item)]


class Shipment:
    """A run as it is now, so that a worker that starts later gets the same. Raises ConfigError if it cannot travel."""

    def __init__(self, order: Order) -> None:
        context, tasks = order.context, order.plan.tasks
        shared, kept_back = _Table(), _Table()
        common = _held_by_several(tasks)

        def refer_to_shared(value: Any) -> int | None:
            is_shared = id(value) in common or isinstance(value, type | FunctionType | TaskConfig | Address | Pace)
            return shared.place(value) if is_shared else None

        def keep_back(value: Any) -> int | None:
            if isinstance(value, Model) and spec_of(value).kind == "transformers":
                raise ConfigError(
                    f"{value.name}'s weights are in this process, and a worker's copy would not follow their training. "
                    "Leave executor= out, or put the model behind a server."
                )
            return kept_back.place(value) if isinstance(value, Address | Pace) else None

        try:
            self.tasks = {id(task): dump(task, refer_to_shared) for task in tasks}
            scorers = [
                (task, task_setup.scorer)
                for task_setup, task in {context.setups.of(task): task for task in tasks}.items()
            ]
            settings = order.model, order.sampling, order.retries
            cargo = Cargo(context.env_spec, *settings, scorers, context.finalizer.version, shared.items)
            self.cargo, modules = pack_env(cargo, context, (task for task, _ in scorers), [order.model], keep_back)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(explain_unpicklable(order, error)) from None
        self.paces = {place: item for place, item in enumerate(kept_back.items) if isinstance(item, Pace)}
        names = (name for item in kept_back.items if isinstance(item, Address) for name in _variables(item))
        self.private = pickle.dumps((kept_back.items, {name: os.environ.get(name) for name in names}, modules))
        """Keys, which modules' values may be too. They travel apart, since Ray may write a large message to disk."""


def unpack(private: bytes, cargo: bytes, pace_at: Callable[[int, float], Pace], warn: Callable[[str], None]) -> Cargo:
    items, variables, modules = pickle.loads(private)
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    # Making an Address anew has its secrets hidden from this process's error texts too.
    kept_back = [
        pace_at(place, 60.0 / item.interval) if isinstance(item, Pace) else dataclasses.replace(item)
        for place, item in enumerate(items)
    ]
    unpacked: Cargo = load_env(cargo, modules, kept_back.__getitem__, warn)
    return unpacked


def unpack_task(packed: bytes, cargo: Cargo) -> AnyTask:
    task: AnyTask = load(packed, cargo.shared.__getitem__)
    return task


def _variables(address: Address) -> Iterator[str]:
    """Those that decide where its requests go, and with which key. A key that it does not use stays here."""
    vendor = address.vendor
    yield vendor.url_variable
    yield from address.headers_from_env.values()
    if address.api_key_var:
        yield address.api_key_var
    elif (key := os.environ.get(vendor.key_variable)) and address.key() == key.strip():
        yield vendor.key_variable


def _held_by_several(tasks: Sequence[AnyTask]) -> set[int]:
    values = (value for task in tasks for value in (*vars(task).values(), *field_values(task.data).values()))
    return {key for key, n in Counter(id(value) for value in values if type(value) not in _SMALL).items() if n > 1}


def explain_unpicklable(order: Order, error: Exception) -> str:
    env_spec = order.context.env_spec
    signals = [*env_spec.rewards, *env_spec.metrics, *env_spec.controls]
    parts: list[tuple[str, Any]] = [
        *((f"the {signal.kind} {signal.name}", signal.function) for signal in signals),
        *(
            (f"the tool {getattr(tool, '__name__', type(tool).__name__)}", tool)
            for tool in order.context.env_spec.all_tools
        ),
        (f"the flow {flow_name(env_spec.flow)}", env_spec.flow),
        (f"the model {order.model.name}", order.model),
        ("the agent's settings", env_spec.agent),
    ]
    faults = [_fault(label, part) for label, part in parts if not _travels(part)]
    if not faults:
        stuck = next((task for task in order.plan.tasks if not _travels(task)), None)
        faults = [describe(error) if stuck is None else _fault(f"task {stuck.data.idx}", stuck)]
    return "The run cannot be sent to workers:" + "".join(f"\n  {fault}" for fault in faults)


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
        yield from ((name, value.__globals__[name]) for name in _names(value.__code__) if name in value.__globals__)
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


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _travels(value: Any) -> bool:
    try:
        dump(value)
    except Exception:
        return False
    return True
