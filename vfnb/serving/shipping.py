"""Packs what a run needs for another process, and names what cannot travel."""

import dataclasses
import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from vfnb.agents.cast import RunContext
from vfnb.agents.flow import flow_name
from vfnb.agents.kits import EnvAdditions
from vfnb.agents.recipe import EnvSpec
from vfnb.engine.crew import Order
from vfnb.models.http.address import Address
from vfnb.models.model import Model
from vfnb.models.throttle import Pace
from vfnb.records.config import RetryConfig
from vfnb.records.errors import ConfigError, describe
from vfnb.records.task_data import field_values
from vfnb.scoring.scorer import Scorer
from vfnb.serving.own_modules import AFTER_AN_EDIT, OwnModules
from vfnb.support.code_use import enclosed
from vfnb.support.fingerprint import installed_packages
from vfnb.support.pickling import CACHED, dump, load
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import TaskConfig

_SMALL = frozenset({str, int, float, bool, type(None)})
_DEEPEST = 12


@dataclass
class Cargo:
    """What every worker gets. It is one pickle, so functions that share a global in a cell share it there too."""

    env_spec: EnvSpec
    added: EnvAdditions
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

    packed, added = dump(value, note), context.setups.added
    functions = [*(signal.function for signal in added.functions), *(model._function for model in models)]
    packages = installed_packages([*functions, *added.tools, context.flow, *map(type, tasks)])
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
            if isinstance(value, Model) and value._kind == "transformers":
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
            cargo = Cargo(
                context.env_spec, context.setups.added, *settings, scorers, context.finalizer.version, shared.items
            )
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
        pace_at(place, 60.0 / item._interval) if isinstance(item, Pace) else dataclasses.replace(item)
        for place, item in enumerate(items)
    ]
    unpacked: Cargo = load_env(cargo, modules, kept_back.__getitem__, warn)
    return unpacked


def unpack_task(packed: bytes, cargo: Cargo) -> AnyTask:
    task: AnyTask = load(packed, cargo.shared.__getitem__)
    return task


def _variables(address: Address) -> Iterator[str]:
    """Those that decide where its requests go, and with which key. A key that it does not use stays here."""
    vendor = address._vendor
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
            for tool in order.context.setups.added.tools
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
        if isinstance(value, Model) and not callable(value._client) and not _travels(value._client):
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
