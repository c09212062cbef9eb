"""What one rollout remembers between its hooks, tools and signals."""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import TypeVar

from vfnb.records.config import explain
from vfnb.records.errors import ConfigError
from vfnb.records.task_data import field_values
from vfnb.support.jsonable import MAX_DEPTH, jsonable


class StateNotSaved(BaseException):
    """A re-scored signal read a field that JSON could not hold.

    It is no Exception, so that a signal's own `except Exception: return 0.0` cannot turn it into a wrong score.
    """


class _Lost:
    """Stands in for a field that was not saved."""


class State(BaseModel):
    """Mutable notes, fresh for each rollout. Set any attribute or key, or subclass it with typed defaults.

    Fields that survive a round trip through JSON are saved with the trace, so that a replay can read them.

    >>> class GameState(State):
    ...     guesses: list[int] = []
    """

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    def __getitem__(self, name: str) -> Any:
        value = field_values(self)[name]
        if value is _Lost:
            raise StateNotSaved(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in type(self).model_fields or self.__pydantic_extra__ is None:
            setattr(self, name, value)
        else:
            self.__pydantic_extra__[name] = value

    def __contains__(self, name: str) -> bool:
        return name in field_values(self)

    def get(self, name: str, default: Any = None) -> Any:
        """A field's value, or `default` if it was never set."""
        try:
            return self[name]
        except KeyError:
            return default

    def setdefault(self, name: str, default: Any) -> Any:
        """A field's value, which is first set to `default` if need be: `state.setdefault("seen", []).append(x)`."""
        if name not in self:
            self[name] = default
        return self[name]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


StateT = TypeVar("StateT", bound=State, default=State)


class SavedState(BaseModel):
    """The state as scoring found it: the fields that JSON holds exactly, and the names of the rest."""

    values: dict[str, Any] = Field(default_factory=dict)
    lost: list[str] = Field(default_factory=list)


def combine_states(kinds: Iterable[type[State]]) -> type[State]:
    """One class whose instances are instances of all of these, and that can be made with no arguments."""
    distinct: list[type[State]] = list(dict.fromkeys([*kinds, State]))
    bases = [kind for kind in distinct if not any(other is not kind and issubclass(other, kind) for other in distinct)]
    for first, second in itertools.combinations(bases, 2):
        for name in first.model_fields.keys() & second.model_fields.keys():
            if _declared(first, name) != _declared(second, name):
                raise ConfigError(
                    f"{first.__name__} and {second.__name__} declare the state field {name!r} differently, and a "
                    "trace has one state. Rename one field, or use one State class for both."
                )
    combined = bases[0] if len(bases) == 1 else type("And".join(kind.__name__ for kind in bases), tuple(bases), {})
    try:
        combined()
    except ValidationError as error:
        raise ConfigError(f"Each field of {combined.__name__} needs a default: {explain(error)}.") from None
    return combined


def _declared(kind: type[State], name: str) -> tuple[str, Any]:
    field = kind.model_fields[name]
    return repr(field.annotation), jsonable(field.get_default(call_default_factory=True, validated_data={}))


def save_state(state: State) -> SavedState | None:
    """A snapshot, or None if the state is empty."""
    fields, private = field_values(state), state.__pydantic_private__ or {}
    if not fields and not private:
        return None
    saved = SavedState(lost=list(private))
    for name, value in fields.items():
        plain = jsonable(value)
        if isinstance(name, str) and value is not _Lost and _round_trips(state, name, value, plain):
            saved.values[name] = plain
        else:
            saved.lost.append(str(name))
    return saved


def restore_state(kind: type[StateT], saved: SavedState | None) -> StateT:
    """A state of class `kind` from a snapshot. Reading a field that is not in it raises StateNotSaved."""
    if saved is None and not kind.__pydantic_fields__:
        return kind()
    saved = saved or SavedState()
    values = jsonable(saved.values)
    # A declared field that the rollout never had would otherwise be scored at its default.
    lost = {*saved.lost, *(name for name in kind.model_fields if name not in values)}
    state: Any = (_guarded(kind, lost) if lost else kind).model_construct()
    for name, value in values.items():
        _assign(state, name, value)
    for name in lost:
        (state.__dict__ if name in kind.model_fields else state.__pydantic_extra__ or state.__dict__)[name] = _Lost
    return cast(StateT, state)


def _assign(state: State, name: str, value: Any) -> None:
    if name in type(state).model_fields:
        state.__pydantic_validator__.validate_assignment(state, name, value)
    else:
        state[name] = value


def _guarded(kind: type[StateT], lost: set[str]) -> type[StateT]:
    def __getattribute__(self: State, name: str) -> Any:
        if name in lost:
            raise StateNotSaved(name)
        return object.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__, "__module__": kind.__module__})


def _round_trips(state: State, name: str, value: Any, plain: Any) -> bool:
    if _is_json(value):
        return True
    try:
        probe = state.model_copy()
        _assign(probe, name, plain)
        return type(probe[name]) is type(value) and bool(probe[name] == value)
    except Exception:
        return False


def _is_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is list:
        return depth < MAX_DEPTH and all(_is_json(item, depth + 1) for item in value)
    if kind is dict:
        return depth < MAX_DEPTH and all(type(key) is str and _is_json(item, depth + 1) for key, item in value.items())
    return (value is None or kind in (str, bool, int) or isinstance(value, float)) and bool(jsonable(value) == value)
