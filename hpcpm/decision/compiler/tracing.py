"""Stand-ins for numbers and small tables, which record the arithmetic that is done to them."""

import functools
import itertools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from hpcpm.decision.compiler.functions import expit, gammaln
from hpcpm.decision.compiler.graph import OPERATIONS, Graph
from hpcpm.errors import InputError


def _matmul(left: Any, right: Any) -> Any:
    np.matmul(left.steps, right.steps)  # refuses shapes that the product below would broadcast
    if right.steps.ndim == 1:
        return (left * right).sum(-1)
    return (left[..., None] * (right[..., None, :, :] if left.steps.ndim > 1 else right)).sum(-2)


def _either(left: Any, right: Any, takes_right: Any) -> Any:
    """A comparison with NaN is false, which would hide a column's missing value on the right."""
    graph = right.graph
    if any(graph.steps[step][0] == "column" for step in graph.needed_for(right.steps.flat)):
        takes_right = np.where(right == right, takes_right, 1)
    return np.where(takes_right, right, left)


# NumPy's other functions, in terms of the graph's operations.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "greater": lambda left, right: np.less(right, left),
    "greater_equal": lambda left, right: np.less_equal(right, left),
    "not_equal": lambda left, right: np.logical_not(left == right),
    "maximum": lambda left, right: _either(left, right, left < right),
    "minimum": lambda left, right: _either(left, right, right < left),
    "positive": lambda value: value + 0,
    "absolute": lambda value: np.where(value < 0, -value, value),
    "sign": lambda value: (value > 0) - (value < 0),
    "matmul": _matmul,
    "square": lambda value: value * value,
    "isnan": lambda value: value != value,
    "log1p": lambda value: np.log(1 + value),
    "expit": expit,
    "logit": lambda value: np.log(value / (1 - value)),
    "expm1": lambda value: np.exp(value) - 1,
    "logaddexp": lambda one, other: np.maximum(one, other) + np.log1p(np.exp(-abs(one - other))),
    "ndtr": lambda value: value.apply("erfc", value * -math.sqrt(0.5)) / 2,
    "gammaln": gammaln,
    "floor_divide": lambda left, right: np.floor(left / right),
    "remainder": lambda left, right: left - right * np.floor(left / right),
    "tanh": lambda value: 2 / (1 + np.exp(-2 * value)) - 1,
    **dict.fromkeys(["invert", "logical_not"], lambda value: np.where(value, 0, 1)),
    **dict.fromkeys(["bitwise_and", "logical_and"], lambda one, other: np.where(one, other, 0)),
    **dict.fromkeys(["bitwise_or", "logical_or"], lambda one, other: np.where(one, 1, other)),
}
# Which of their arguments must be 0 or 1, for those to give what NumPy does.
_TRUTHS = {
    **dict.fromkeys(["invert", "bitwise_and", "bitwise_or"], slice(None)),
    **dict.fromkeys(["logical_and", "logical_or"], slice(1, None)),
}
# These only arrange entries. Their first argument is a list of tables.
_JOINS = (np.stack, np.concatenate, np.hstack, np.vstack)
_METHODS = (
    np.max,
    np.min,
    np.sum,
    np.prod,
    np.mean,
    np.std,
    np.argmax,
    np.cumsum,
    np.round,
    np.copy,
)
# These are written as products, which are faster than pow and have a slope at zero.
_WHOLE_POWERS = range(1, 5)
NOT_A_VALUE = (
    "In a rule, the data can only index a table that is declared in `values`, and not a "
    "list or an array of your own. Declare it there, even if it never changes."
)


def _in_place(ufunc: np.ufunc) -> Any:
    """As in NumPy, an operator such as ``*=`` changes a table, and replaces a number."""
    return lambda self, other: ufunc(self, other, out=self if self.is_table else None)


class Symbol(NDArrayOperatorsMixin):
    """A number or a table in a rule. It behaves as a NumPy array would.

    A whole number from the data can index a table.
    """

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ipow__ = map(_in_place, (np.divide, np.power))
    __ifloordiv__, __imod__ = map(_in_place, (np.floor_divide, np.remainder))
    __iand__, __ior__ = map(_in_place, (np.bitwise_and, np.bitwise_or))

    def __init__(self, graph: Graph, steps: Any) -> None:
        self.graph, self.memory = graph, np.asarray(steps, dtype=np.intp)

    @property
    def steps(self) -> np.ndarray:
        """The step that each entry now holds."""
        return self.memory

    @property
    def is_table(self) -> bool:
        return self.memory.ndim > 0

    @staticmethod
    def of(graph: Graph, value: Any) -> "Symbol":
        """A number, a Symbol or a nested list of either, as a Symbol."""
        if isinstance(value, Symbol):
            return value
        if isinstance(value, list | tuple) or np.ndim(value):
            return Symbol(graph, [Symbol.of(graph, item).steps for item in value])
        if not math.isfinite(value):
            advice = (
                "Use a large number, such as -1000 for the logit of an option that isn't on offer."
                if math.isinf(value)
                else "If an array of your own was changed in place, write `array = array + ...`."
            )
            raise InputError(f"A rule's numbers must be finite, and {value} isn't. {advice}")
        return Symbol(graph, graph.constant(value))

    def apply(self, operation: str, *arguments: Any) -> "Symbol":
        """One of the graph's operations, entry by entry."""
        entries = np.broadcast(*(self.of(self.graph, argument).steps for argument in arguments), 0)
        steps = [self.graph.apply(operation, *map(int, entry[:-1])) for entry in entries]
        return Symbol(self.graph, np.reshape(steps, entries.shape))

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        name, target = ufunc.__name__, keywords.pop("out", [None])[0]
        if method != "__call__" or keywords or name not in OPERATIONS | _COMPOSED:
            raise unknown_function(name)
        if name == "power" and isinstance(arguments[1], Real) and arguments[1] in _WHOLE_POWERS:
            result: Any = math.prod([arguments[0]] * round(arguments[1]))
        elif name in OPERATIONS:
            result = self.apply(name, *arguments)
        else:
            symbols = [self.of(self.graph, argument) for argument in arguments]
            for symbol in symbols[_TRUTHS.get(name, slice(0))]:
                self.graph.truths.update(symbol.steps.ravel().tolist())
            result = _COMPOSED[name](*symbols)
        if isinstance(target, np.ndarray):
            # It can't hold the result, so its other names and views are stale. NaN is refused.
            target.fill(np.nan)
        elif target is not None:
            if not target.is_table:
                raise InputError("In a rule, `out` must be a table. Assign to a number with =.")
            target[...] = result
            return target
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        entries = np.empty(self.steps.shape, object)
        for place, step in np.ndenumerate(self.steps):
            entries[place] = Symbol(self.graph, step)
        entries.flags.writeable = bool(copy)  # a write through numpy.asarray would be lost
        return entries

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.where:
            return self.apply("where", *arguments)
        if function is np.clip:
            return _clip(*arguments, **keywords)
        if function in _JOINS:
            parts = [self.of(self.graph, part).steps for part in arguments[0]]
            return Symbol(self.graph, function(parts, *arguments[1:], **keywords))
        if function in (np.zeros_like, np.ones_like, np.shape, np.ndim, np.size):
            return function(self.steps.astype(float), *arguments[1:], **keywords)
        if function is np.dot:
            return self.of(self.graph, arguments[0]).dot(arguments[1])
        if function is np.outer:
            left, right = (self.of(self.graph, argument).flatten() for argument in arguments)
            return left[:, None] * right
        if function in _METHODS:
            return getattr(self, function.__name__)(*arguments[1:], **keywords)
        raise unknown_function(function.__name__)

    def __getitem__(self, index: Any) -> "Symbol":
        picked, index = self._pick(index), _as_now(index)
        any_case = tuple(0 if isinstance(entry, Symbol) else entry for entry in index)
        steps = self.steps
        return _View(self, index) if np.shares_memory(steps[any_case], steps) else picked

    def _pick(self, index: Any) -> "Symbol":
        if (branches := self._branches(index)) is None:
            return Symbol(self.graph, self.steps[index])
        entry, cases = branches
        picked, *others = reversed([self._pick(case) for case in reversed(cases)])
        for place, other in enumerate(others, 1):
            picked = self.apply(
                "where", entry if len(cases) == 2 else entry == place, other, picked
            )
        return picked

    def __setitem__(self, index: Any, value: Any) -> None:
        if (branches := self._branches(index)) is None:
            self.steps[index] = self.of(self.graph, value).steps
            return
        (entry, cases), value = branches, value.copy() if isinstance(value, Symbol) else value
        if len(cases) == 2:  # the index is its own truth, which saves a comparison
            self[cases[1]] = self.apply("where", entry, value, self._pick(cases[1]))
            self[cases[0]] = self.apply("where", entry, self._pick(cases[0]), value)
        else:
            for place, case in enumerate(cases):
                self[case] = self.apply("where", entry == place, value, self._pick(case))

    def __bool__(self) -> bool:
        raise InputError(
            "A rule is run once, before any data, so it can't use if, and, or, not or Python's "
            "max on them. Use numpy.where, &, |, ~ and numpy.maximum."
        )

    def __float__(self) -> float:
        raise InputError("A rule must use NumPy's functions, such as numpy.exp, and not math's.")

    def __call__(self, *_: Any, **__: Any) -> None:
        name = self.graph.steps[int(self.steps.flat[0])][-1]
        raise InputError(
            f"{name!r} is a number in a rule, and can't be called. A model's trial has choose, "
            "observe, diffuse and record. A task's has give, chance, pick, uniform and normal."
        )

    def __int__(self) -> int:
        raise InputError("A rule needs no int(): any whole number can index one of its tables.")

    def __index__(self) -> int:
        raise InputError(NOT_A_VALUE)

    def __len__(self) -> int:
        return len(self.steps)

    def copy(self, *_: Any) -> "Symbol":
        return Symbol(self.graph, self.steps.copy())

    __copy__ = __deepcopy__ = copy

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps.shape

    @property
    def size(self) -> int:
        return self.steps.size

    def flatten(self) -> "Symbol":
        return Symbol(self.graph, self.steps.flatten())

    def dot(self, other: Any) -> Any:
        other = self.of(self.graph, other)
        return self @ other if self.is_table and other.is_table else self * other

    # NumPy calls these on each entry of an array that was made from several Symbols.
    exp, log, sqrt, tanh = (
        (lambda self, ufunc=ufunc: ufunc(self)) for ufunc in (np.exp, np.log, np.sqrt, np.tanh)
    )

    def round(self, decimals: int = 0) -> Any:
        return np.rint(self * 10**decimals) / 10**decimals

    def argmax(self) -> Any:
        """The first place that has the largest entry."""
        entries, place = self.flatten(), 0
        for each in reversed(range(len(entries))):
            place = np.where(entries[each] == entries.max(), each, place)  # type: ignore[assignment]
        return place

    def cumsum(self) -> "Symbol":
        return self.of(self.graph, list(itertools.accumulate(self.flatten())))  # type: ignore[call-overload]

    def max(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        return self._reduce(np.maximum, axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        return self._reduce(np.minimum, axis, keepdims)

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        return self._reduce(np.add, axis, keepdims)

    def prod(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        return self._reduce(np.multiply, axis, keepdims)

    def mean(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        return self.sum(axis, keepdims) / np.size(self.steps, axis)

    def std(self, axis: int | None = None, keepdims: bool = False) -> Any:
        return np.sqrt(((self - self.mean(axis, True)) ** 2).mean(axis, keepdims))

    def _reduce(self, combine: Any, axis: int | None, keepdims: bool) -> "Symbol":
        parts = self.steps.ravel() if axis is None else np.moveaxis(self.steps, axis, 0)
        whole = functools.reduce(combine, (Symbol(self.graph, part.copy()) for part in parts))
        return Symbol(
            self.graph, whole.steps.reshape(self.steps.sum(axis, keepdims=keepdims).shape)
        )

    def _branches(self, index: Any) -> tuple["Symbol", list[tuple[Any, ...]]] | None:
        """The first Symbol in an index, and the index with each possible number in its place."""
        index = _as_now(index)
        for place, entry in enumerate(index):
            if isinstance(entry, Symbol):
                before, after = index[:place], index[place + 1 :]
                axis = sum(part is not None for part in before)
                if any(part is ... for part in before):
                    axis = -1 - sum(part is not None for part in after)
                if entry.is_table:
                    raise InputError("In a rule, an index is one number. For a mask, use where.")
                length = self.steps.shape[axis]
                self.graph.indexes.add((int(entry.steps), length))
                return entry, [(*before, case, *after) for case in range(length)]
        return None


class _View(Symbol):
    """Part of a table, which the data may choose. Each sees what is written to the other."""

    def __init__(self, table: Symbol, index: tuple[Any, ...]) -> None:
        self.graph, self._table, self._index = table.graph, table, index
        # Where the data choose the part, it may be any of the table.
        self.memory = self.steps if np.shares_memory(self.steps, table.memory) else table.memory

    @property
    def steps(self) -> np.ndarray:
        return self._table._pick(self._index).steps

    @property
    def is_table(self) -> bool:
        return True

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = self.copy()
        changed[index] = value
        self._table[self._index] = changed


def _as_now(index: Any) -> tuple[Any, ...]:
    """An index as a tuple, which no later write can change."""
    entries = index if isinstance(index, tuple) else (index,)
    return tuple(entry.copy() if isinstance(entry, Symbol) else entry for entry in entries)


def _clip(value: Any, a_min: Any = None, a_max: Any = None, out: Any = None) -> Any:
    value = value if a_min is None else np.maximum(value, a_min)
    return np.positive(value if a_max is None else np.minimum(value, a_max), out=out)


def unknown_function(name: str) -> InputError:
    return InputError(
        f"A rule can't use {name!r}. It can use arithmetic, @ and comparisons; NumPy's where, "
        "exp, expm1, log, log1p, logaddexp, sqrt, sin, cos, tanh, abs, sign, floor, isnan, clip, "
        "round, maximum, minimum, max, min, argmax, sum, cumsum, prod, mean, std, dot, outer, "
        "flatten, stack and concatenate; and scipy.special's expit, "
        "logit, softmax, log_softmax, logsumexp, ndtr and gammaln."
    )
