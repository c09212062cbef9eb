"""A run's cached frames, and `run.filter`'s queries on them."""

import ast
import functools
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
import pandas as pd

from vfnb.analysis import frames
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError, describe
from vfnb.store.reader import T
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import did_you_mean

# Quoted text comes first, so that nothing inside it is taken for syntax.
_PANDAS_SYNTAX = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`|@(\w+)|([&|])""")
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


class FrameCache:
    """A run's frames, built again only when the run has changed. They are shared, so copy one before a user gets it."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self._built: dict[object, tuple[object, Any]] = {}

    def table(self, name: str) -> pd.DataFrame:
        if name not in frames.TABLES:
            raise ConfigError(f"table must be one of {', '.join(frames.TABLES)}, not {name!r}.")
        return self.episodes()[0] if name == "episodes" else self._get(frames.table, name)

    def episodes(self, agent: str | None = None) -> tuple[pd.DataFrame, list[Slot]]:
        return self._get(frames.episodes, agent)

    def rows_of(self, wanted: Iterable[Slot], agent: str | None = None) -> pd.DataFrame:
        """A copy of those episodes' rows, with all their repeats, in the order given."""
        frame, slots = self.episodes(agent)
        ranks = {episode: rank for rank, episode in enumerate(dict.fromkeys(slot[:3] for slot in wanted))}
        chosen = sorted((ranks[slot[:3]], position) for position, slot in enumerate(slots) if slot[:3] in ranks)
        return frame.iloc[[position for _, position in chosen]].copy()

    def select(self, condition: Any, names: dict[str, Any]) -> list[Slot]:
        """The slots that a query, a mask, a function of the frame or some of its rows pick. `names` serve `@name`."""
        frame, slots = self.episodes()
        if isinstance(condition, str):
            condition = _Query(frame, names).evaluate(condition)
        elif callable(condition):
            condition = condition(frame.copy())
        chosen = np.flatnonzero(_as_mask(condition, frame))
        if isinstance(condition, pd.DataFrame) and len(condition) and not len(chosen) and not self.run.is_filtered:
            raise ConfigError("None of those rows is an episode of this run. For the same tasks, filter on task_key.")
        return [slots[position] for position in chosen]

    def _get(self, build: Callable[[SavedRun, Any], T], argument: str | None) -> T:
        stamp, key = self.run.reader.stamp(), (build, argument)
        if key not in self._built or self._built[key][0] != stamp:
            self._built[key] = stamp, build(self.run, argument)
        return cast(T, self._built[key][1])


def _as_mask(condition: Any, frame: pd.DataFrame) -> Any:
    if isinstance(condition, pd.DataFrame) and "episode_id" in condition:
        return frame["episode_id"].isin(condition["episode_id"])
    if isinstance(condition, pd.Series) and condition.index.sort_values().equals(frame.index):
        # A mask made from a sorted frame is in another order. A missing value selects nothing.
        condition = [False if pd.isna(value) else value for value in condition.sort_index()]
    mask = np.asarray(condition)
    if mask.shape != (len(frame),) or (mask.dtype != bool and len(frame)):
        raise ConfigError(
            f'filter takes a query such as "reward < 1", rows of run.episodes, or a True or False for each of its '
            f"{len(frame):,} rows. On a run that is still growing, use a query."
        )
    return mask


class _Query:
    """A query in pandas' syntax, in which numbers held as text compare as numbers, and a gap matches nothing."""

    def __init__(self, frame: pd.DataFrame, variables: dict[str, Any]) -> None:
        self._frame, self._variables = frame, variables
        self._names: dict[Any, Any] = {
            "index": frame.index.to_series(),
            "inf": np.inf,
            "Inf": np.inf,
            **dict(frame.items()),
        }
        self._compared_with: defaultdict[Any, list[Any]] = defaultdict(list)

    def evaluate(self, query: str) -> Any:
        try:
            tree = ast.parse(_PANDAS_SYNTAX.sub(self._as_python, query).strip(), mode="eval")
            result = self._condition(tree.body)
        except Exception as error:
            raise ConfigError(
                f"The query failed ({describe(error)}). For equality, write == and not =. Text goes in quotes, and a "
                f"variable after @. The columns are: {', '.join(self._frame.columns)}."
            ) from None
        for column, values in self._compared_with.items():
            if any(map(pd.api.types.is_number, values)) and not any(isinstance(value, str) for value in values):
                _check_holds_numbers(self._names[column])
        return result

    def _as_python(self, match: re.Match[str]) -> str:
        text, column, variable, connective = match.groups()
        if connective:
            return " and " if connective == "&" else " or "
        if text:
            return str(text)
        known, name = (self._variables, variable) if variable else (self._names, column)
        if name not in known:
            raise NameError(f"there is no {'variable' if variable else 'column'} {name!r}")
        alias = f"__value_{len(self._names)}"
        self._names[alias] = known[name]
        return alias

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case None | ast.Constant():
                return node and node.value
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [self._value(item) for item in items]
            case ast.Name(name) if name in self._names:
                return self._names[name]
            case ast.Name(name):
                raise NameError(f"there is no column {name!r}.{did_you_mean(name.lower(), self._frame.columns)}")
            case ast.Compare(first, comparisons, others):
                return self._compare(comparisons, [first, *others])
            case ast.Call(ast.Attribute(column, "isin"), [values], []):
                return self._compare([ast.In()], [column, values])
            case ast.Call(ast.Attribute(column, "between"), [low, high], []):
                return self._compare([ast.LtE(), ast.LtE()], [low, column, high])
            case ast.Call(ast.Name(name), arguments, []) if isinstance(getattr(np, name, None), np.ufunc):
                return getattr(np, name)(*map(self._value, arguments))
            case ast.Call(function, arguments, keywords):
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                return self._value(function)(*map(self._value, arguments), **named)
            case ast.Attribute(column, "str"):
                return _numbers_as_text(self._value(column)).str
            case ast.Attribute(owner, name):
                return getattr(self._value(owner), name)
            case ast.Subscript(owner, key):
                return self._value(owner)[self._value(key)]
            case ast.Slice(start, stop, step):
                return slice(*map(self._value, (start, stop, step)))
            case ast.BoolOp(connective, parts):
                return functools.reduce(_OPERATORS[type(connective)], map(self._condition, parts))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return np.logical_not(self._condition(operand))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._value(operand))
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                sides = [self._value(left), self._value(right)]
                joins_text = isinstance(operation, ast.Add) and not any(map(_is_numeric, sides))
                return _OPERATORS[type(operation)](*(sides if joins_text else map(_text_as_numbers, sides)))
        raise SyntaxError(f"a query cannot hold {ast.unparse(node)}; pass a function of the frame")

    def _condition(self, node: ast.expr) -> Any:
        """A column of True and False with gaps, or of those words, as plain booleans. A gap is False."""
        column = self._value(node)
        if not isinstance(column, pd.Series) or column.dtype == bool:
            return column
        flags = [0 if cell in (None, "") else _as_number(cell) for cell in _cells(column)]
        if column.dtype == float or not set(flags) <= {0, 1}:
            raise TypeError(f"{ast.unparse(node)} is not True or False, so compare it with something")
        return pd.Series(flags, index=column.index, dtype=bool)

    def _compare(self, comparisons: list[ast.cmpop], nodes: list[ast.expr]) -> "pd.Series[bool]":
        holds = pd.Series(True, index=self._frame.index)
        for comparison, sides in zip(comparisons, itertools.pairwise(map(self._value, nodes)), strict=True):
            holds &= _compare(comparison, *sides)
            for column, other in itertools.permutations(sides):
                if isinstance(column, pd.Series) and column is self._names.get(column.name, ()):
                    self._compared_with[column.name] += list(other) if _is_collection(other) else [other]
        return holds


def _compare(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(comparison, ast.NotEq | ast.NotIn | ast.IsNot):
        return np.logical_not(_compare(ast.In() if isinstance(comparison, ast.NotIn) else ast.Eq(), left, right))
    if type(comparison) in _OPERATORS:
        return _each(functools.partial(_holds, _OPERATORS[type(comparison)]), left, right)
    is_membership = isinstance(comparison, ast.In)
    if _is_collection(right) or (is_membership and isinstance(left, pd.Series) and isinstance(right, pd.Series)):
        is_member = _member_test(right)
        return _each(lambda cell, _: is_member(cell), left, None)
    if is_membership and isinstance(right, pd.Series):
        return _each(lambda wanted, cell: _member_test(cell if _is_collection(cell) else [cell])(wanted), left, right)
    if _is_collection(left):
        return _compare(ast.In(), right, left) if isinstance(right, pd.Series) else False
    # As in pandas, one gap does not equal another, so `error == error` finds the rows that have an error.
    names_none = left is None or right is None
    return _each(lambda one, other: one is other if names_none else _holds(operator.eq, one, other), left, right)


def _each(test: Callable[[Any, Any], bool], left: Any, right: Any) -> Any:
    """The test for each row, where either side is a column."""
    columns = [side for side in (left, right) if isinstance(side, pd.Series)]
    if not columns:
        return test(left, right)
    index = columns[0].index
    sides = (
        _cells(side.reindex(index)) if isinstance(side, pd.Series) else [side] * len(index) for side in (left, right)
    )
    return pd.Series(list(map(test, *sides)), index=index, dtype=bool)


def _holds(comparison: Callable[[Any, Any], Any], one: Any, other: Any) -> bool:
    if isinstance(one, str) != isinstance(other, str):
        one, other = _as_number(one), _as_number(other)
    try:
        return one is not None and other is not None and bool(comparison(one, other))
    except TypeError:
        return False


def _member_test(values: Iterable[Any]) -> Callable[[Any], bool]:
    """Whether a value equals any of these. Sets make it quick for a long list."""
    members = _cells(pd.Series(list(values), dtype=object))
    texts = {value for value in members if isinstance(value, str)}
    numbers = set(filter(_is_numeric, members))
    spelt = set(map(_as_number, texts)) - {None}

    def is_member(value: Any) -> bool:
        if isinstance(value, str):
            return value in texts or (bool(numbers) and _as_number(value) in numbers)
        return (value in numbers or value in spelt) if _is_numeric(value) else value in members

    return is_member


def _cells(column: "pd.Series[Any]") -> list[Any]:
    """Plain values, with None for a gap."""
    return [None if is_gap else cell for cell, is_gap in zip(column.tolist(), column.isna(), strict=True)]


def _is_collection(value: Any) -> bool:
    return pd.api.types.is_list_like(value) and not isinstance(value, pd.Series)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, pd.Series):
        return pd.api.types.is_numeric_dtype(value)
    return pd.api.types.is_number(value) or pd.api.types.is_bool(value)


def _as_number(value: Any) -> Any:
    """The number that a value is or spells, or else None. A whole number stays exact, as a long id must."""
    if not isinstance(value, str):
        return value if _is_numeric(value) else None
    text = value.strip().lower()
    if text in ("true", "false"):
        return text == "true"
    try:
        number = int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        return None
    return None if number != number else number


def _text_as_numbers(column: Any) -> Any:
    if not isinstance(column, pd.Series) or _is_numeric(column):
        return column
    return pd.Series([_as_number(cell) for cell in _cells(column)], index=column.index, dtype=float)


def _numbers_as_text(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Other values stay, since `.str.len()` and `.str.get()` serve lists too."""
    cells = [str(cell) if _is_numeric(cell) else cell for cell in _cells(column)]
    return pd.Series(cells, index=column.index, dtype=object)


def _check_holds_numbers(column: "pd.Series[Any]") -> None:
    cells = _cells(column)
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    if texts and all(_as_number(cell) is None for cell in cells):
        raise ConfigError(f"The column {column.name} holds text, such as {texts[0][:40]!r}. Compare it with text.")
