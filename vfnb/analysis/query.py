"""A run's cached frames, and `run.filter`'s queries on them."""

import ast
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from vfnb.analysis import frames
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError, describe
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import did_you_mean

# Quoted text comes first, so that nothing inside it is taken for syntax.
_PANDAS_SYNTAX = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`|@(\w+)|([&|])""")
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}

TABLES = ("episodes", "traces", "rewards", "tasks", "messages", "calls", "errors")


class FrameCache:
    """A run's frames, built again only when the run has changed. They are shared, so copy one before a user gets it."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self._built: dict[object, tuple[object, Any]] = {}

    def table(self, name: str) -> pd.DataFrame:
        if name not in TABLES:
            raise ConfigError(f"table must be one of {', '.join(TABLES)}, not {name!r}.")
        return self.episodes()[0] if name == "episodes" else self._get(name)

    def episodes(self, agent: str | None = None) -> tuple[pd.DataFrame, list[Slot]]:
        """The frame, and the slot of each of its rows. With `agent`, each row tells only of that role's part."""
        return self._get("episodes", agent)  # type: ignore[no-any-return]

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
            condition = _evaluate(condition, frame, names)
        elif callable(condition):
            condition = condition(frame.copy())
        chosen = np.flatnonzero(_as_mask(condition, frame))
        if isinstance(condition, pd.DataFrame) and len(condition) and not len(chosen) and not self.run.is_filtered:
            raise ConfigError("None of those rows is an episode of this run. For the same tasks, filter on task_key.")
        return [slots[position] for position in chosen]

    def _get(self, name: str, *arguments: str | None) -> Any:
        stamp, key = self.run.stamp(), (name, *arguments)
        if key not in self._built or self._built[key][0] != stamp:
            self._built[key] = stamp, getattr(frames, name)(self.run, *arguments)
        return self._built[key][1]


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


def _evaluate(query: str, frame: pd.DataFrame, names: dict[str, Any]) -> Any:
    try:
        return _Query(frame, names).evaluate(query)
    except ConfigError:
        raise
    except Exception as error:
        fault = f"The query failed ({describe(error)})."
        if unknown := re.fullmatch(r"name '(\w+)' is not defined", str(error)):
            hint = did_you_mean(unknown[1].lower(), frame.columns)
            fault += hint or f" Text goes in quotes, '{unknown[1]}', and a variable after @."
        raise ConfigError(f"{fault} The columns are: {', '.join(frame.columns)}.") from None


class _Query(ast.NodeTransformer):
    """A pandas query in which numbers held as text compare as numbers, and a gap matches nothing.

    It works out each comparison and puts a name for the result in its place. pandas then combines the results.
    """

    def __init__(self, frame: pd.DataFrame, variables: dict[str, Any]) -> None:
        self._frame, self._variables = frame, variables
        self._values: dict[str, Any] = {}
        self._compared_with_numbers: set[str] = set()
        self._compared_with_text: set[str] = set()

    def evaluate(self, query: str) -> Any:
        statements = ast.parse(_PANDAS_SYNTAX.sub(self._as_python, query).strip()).body
        if len(statements) != 1 or not isinstance(statements[0], ast.Expr):
            raise ConfigError(f"The query {query!r} compares nothing. To test for equality, write == and not =.")
        result = self._value(self._as_condition(self.visit(statements[0].value)))
        for column in self._compared_with_numbers - self._compared_with_text:
            _check_holds_numbers(self._frame[column])
        return result

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        sides = [self._value(self.visit(side)) for side in (node.left, *node.comparators)]
        holds = pd.Series(True, index=self._frame.index)
        for comparison, (left, right) in zip(node.ops, itertools.pairwise(sides), strict=True):
            self._note(left, right)
            self._note(right, left)
            holds &= _compare(comparison, left, right)
        return self._named(holds)

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute) and not node.keywords:
            column, method = node.func.value, node.func.attr
            if method == "isin" and len(node.args) == 1:
                return self.visit(ast.Compare(column, [ast.In()], node.args))
            if method == "between" and len(node.args) == 2:
                return self.visit(ast.Compare(node.args[0], [ast.LtE(), ast.LtE()], [column, node.args[1]]))
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if node.attr == "str":
            node.value = self._converted(node.value, _as_text)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        sides = self._value(node.left), self._value(node.right)
        if not isinstance(node.op, ast.Add) or any(map(_is_numeric, sides)):
            node.left, node.right = (self._converted(side, _as_float) for side in (node.left, node.right))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        node.values = [self._as_condition(self.visit(value)) for value in node.values]
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not | ast.Invert):
            node.operand = self._as_condition(node.operand)
        return node

    def _as_python(self, match: re.Match[str]) -> str:
        text, column, variable, connective = match.groups()
        if connective:
            return " and " if connective == "&" else " or "
        if text:
            return str(text)
        known, name = (self._variables, variable) if variable else (self._frame, column)
        if name not in known:
            raise NameError(f"there is no {'variable' if variable else 'column'} {name!r}")
        return self._named(known[name]).id

    def _named(self, value: Any) -> ast.Name:
        name = f"__value_{len(self._values)}"
        self._values[name] = value
        return ast.Name(name)

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return [self._value(item) for item in node.elts]
        if isinstance(node, ast.Name) and node.id in self._values:
            return self._values[node.id]
        if isinstance(node, ast.Name) and node.id in self._frame:
            return self._frame[node.id]
        return self._frame.eval(ast.unparse(node), resolvers=[self._values], local_dict={}, engine="python")

    def _converted(self, node: ast.expr, convert: Callable[[Any], Any]) -> ast.expr:
        column = self._value(node)
        if not isinstance(column, pd.Series) or (convert is _as_float and _is_numeric(column)):
            return node
        dtype = float if convert is _as_float else object
        return self._named(pd.Series([convert(cell) for cell in _cells(column)], index=column.index, dtype=dtype))

    def _as_condition(self, node: ast.expr) -> ast.expr:
        """A column of True and False with gaps, or of those words, as plain booleans. A gap is False."""
        column = self._value(node)
        if isinstance(column, pd.Series) and not pd.api.types.is_numeric_dtype(column):
            flags = [0 if cell in (None, "") else _as_number(cell) for cell in _cells(column)]
            if all(flag in (0, 1) for flag in flags):
                return self._named(pd.Series(flags, index=column.index, dtype=bool))
        return self._named(column)

    def _note(self, column: Any, other: Any) -> None:
        if isinstance(column, pd.Series) and column.name in self._frame and not isinstance(other, pd.Series):
            for value in other if _is_collection(other) else [other]:
                if _is_numeric(value):
                    self._compared_with_numbers.add(str(column.name))
                elif isinstance(value, str):
                    self._compared_with_text.add(str(column.name))


def _compare(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(comparison, ast.NotEq | ast.NotIn | ast.IsNot):
        equal = _compare(ast.In() if isinstance(comparison, ast.NotIn) else ast.Eq(), left, right)
        return ~equal if isinstance(equal, pd.Series) else not equal
    if type(comparison) in _ORDERS:
        order = _ORDERS[type(comparison)]
        return _each(lambda one, other: _holds(order, one, other), left, right)
    is_membership = isinstance(comparison, ast.In)
    if _is_collection(right) or (is_membership and isinstance(left, pd.Series) and isinstance(right, pd.Series)):
        is_member = _member_test(right)
        return _each(lambda cell, _: is_member(cell), left, None)
    if is_membership and isinstance(right, pd.Series):
        return _each(lambda wanted, cell: _member_test(cell if _is_collection(cell) else [cell])(wanted), left, right)
    if _is_collection(left):
        return _compare(ast.In(), right, left) if isinstance(right, pd.Series) else False
    return _each(lambda one, other: one is other or _holds(operator.eq, one, other), left, right)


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


def _as_float(value: Any) -> float:
    number = _as_number(value)
    return math.nan if number is None else float(number)


def _as_text(value: Any) -> Any:
    """A number as text. Anything else stays, since `.str.len()` and `.str.get()` serve lists too."""
    return str(value) if _is_numeric(value) else value


def _check_holds_numbers(column: "pd.Series[Any]") -> None:
    cells = _cells(column)
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    if texts and all(_as_number(cell) is None for cell in cells):
        raise ConfigError(f"The column {column.name} holds text, such as {texts[0][:40]!r}. Compare it with text.")
