"""Derived columns. An expression is parsed and walked here, and never run as Python."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from hpcpm.errors import InputError, suggest
from hpcpm.store.filtering import matching_columns

Columns = Mapping[str, np.ndarray]

_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`([^`]*)`""")


def _where(test: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(test), np.nan, np.where(test, yes, no))


def _fill(values: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), other, values)


def _zscore(values: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    return (values - known.mean()) / known.std(ddof=1) if len(known) > 1 else values * np.nan


def _residual(values: np.ndarray, *covariates: np.ndarray) -> np.ndarray:
    design = np.column_stack([np.ones(len(values)), *covariates])
    known = np.isfinite(values) & np.isfinite(design).all(axis=1)
    design[:, 1:] -= design[known, 1:].sum(axis=0) / max(known.sum(), 1)
    return values - design @ np.linalg.lstsq(design[known], values[known])[0]


def _truth(combine: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """A test that gives 1 or 0, or is missing wherever an operand is."""

    def tested(*operands: np.ndarray) -> np.ndarray:
        gaps = [values == "" if values.dtype == object else np.isnan(values) for values in operands]
        return np.where(np.any(gaps, axis=0), np.nan, combine(*operands))

    return tested


_OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Eq: _truth(np.equal),
    ast.NotEq: _truth(np.not_equal),
    ast.Lt: _truth(np.less),
    ast.LtE: _truth(np.less_equal),
    ast.Gt: _truth(np.greater),
    ast.GtE: _truth(np.greater_equal),
    ast.And: _truth(np.logical_and),
    ast.Or: _truth(np.logical_or),
    ast.Not: _truth(np.logical_not),
}
_ACROSS_COLUMNS: dict[str, Callable[..., np.ndarray]] = {
    "sum": lambda *items: np.sum(items, axis=0),
    "mean": lambda *items: np.mean(items, axis=0),
    "min": lambda *items: np.min(items, axis=0),
    "max": lambda *items: np.max(items, axis=0),
}
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **_ACROSS_COLUMNS,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log": np.log,
    "exp": np.exp,
    "where": _where,
    "fill": _fill,
    "zscore": _zscore,
    "residual": _residual,
}


def derive(
    expressions: Mapping[str, str], columns: Columns, rows: int, taken: Collection[str]
) -> dict[str, np.ndarray]:
    """Each expression's values. A later one may use an earlier one."""
    derived: dict[str, np.ndarray] = {}
    for name, expression in expressions.items():
        if not name or name in columns or name in taken:
            raise InputError(f"Can't derive {name!r}: that name is taken. Choose another.")
        try:
            with np.errstate(all="ignore"):
                derived[name] = _Expression(expression, {**columns, **derived}, rows).values()
        except InputError as error:
            raise InputError(f"Can't derive {name!r} from {expression!r}: {error}") from None
    return derived


class _Expression:
    def __init__(self, text: str, columns: Columns, rows: int) -> None:
        self.columns, self.rows = columns, rows
        self.backticked: dict[str, str] = {}
        self.text = _QUOTED.sub(self._as_identifier, text).replace("\n", " ").strip()

    def _as_identifier(self, quoted: re.Match[str]) -> str:
        if quoted[1] is None:
            return quoted[0]
        identifier = f"backticked__{len(self.backticked)}"
        self.backticked[identifier] = quoted[1]
        return f" {identifier} "

    def values(self) -> np.ndarray:
        try:
            return self._value(ast.parse(self.text, mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
            raise InputError(
                f"{getattr(error, 'msg', 'it is too long')}. "
                "Put a name with spaces or signs in `backticks`."
            ) from None

    def _value(self, node: ast.expr) -> np.ndarray:
        values = self._evaluate(node)
        return values if values.dtype == object else np.where(np.isinf(values), np.nan, values)

    def _evaluate(self, node: ast.expr) -> np.ndarray:
        operator: Any
        match node:
            case ast.Constant(str(text)):
                return np.full(self.rows, text, object)
            case ast.Constant(int(number) | float(number)):
                return np.full(self.rows, float(number))
            case ast.Name(name):
                return self._column(self.backticked.get(name, name))
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self._number(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self._number(left), self._number(right))
            case ast.BoolOp(operator, operands):
                return reduce(_OPERATORS[type(operator)], map(self._number, operands))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [right]):
                sides = self._value(left), self._value(right)
                if sides[0].dtype != sides[1].dtype:
                    raise InputError("it compares text with a number.")
                return _OPERATORS[type(operator)](*sides)
            case ast.Compare(left, [operator], [right]) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self._number(left), self._number(right))
            case ast.Call(ast.Name(name), [_, *_] as arguments, []):
                return self._call(name, [self._number(argument) for argument in arguments])
        raise InputError(
            f"{self._shown(node)} is not allowed. Use columns, numbers, + - * / **, one "
            f"comparison at a time, and, or, not, and the functions {', '.join(FUNCTIONS)}."
        )

    def _call(self, name: str, arguments: list[np.ndarray]) -> np.ndarray:
        if name not in FUNCTIONS:
            raise InputError(f"there is no function {name!r}. {suggest(name, FUNCTIONS)}")
        if name in _ACROSS_COLUMNS and len(arguments) == 1:
            raise InputError(
                f"{name} works across columns, for each subject, so it needs two or more. "
                "To centre and scale a column over the subjects, use zscore."
            )
        function = FUNCTIONS[name]
        # NumPy would take a second argument for the place to write to.
        if len(arguments) == 1 or not isinstance(function, np.ufunc):
            with suppress(TypeError):
                return function(*arguments)
        raise InputError(f"{name} can't take {len(arguments)} arguments.")

    def _number(self, node: ast.expr) -> np.ndarray:
        values = self._value(node)
        if values.dtype == object:
            raise InputError(f"{self._shown(node)} is text, where a number is needed.")
        return values

    def _column(self, name: str) -> np.ndarray:
        if len(alike := matching_columns(self.columns, name)) != 1:
            raise InputError(f"{name!r} is not a column. {suggest(name, self.columns)}")
        values = self.columns[alike[0]]
        return values if values.dtype == object else values.astype(float)

    def _shown(self, node: ast.expr) -> str:
        text = ast.unparse(node)
        return repr(self.backticked.get(text, text))
