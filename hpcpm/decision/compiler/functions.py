"""Special functions, written as arithmetic so that a rule can trace and differentiate them."""

import math
from typing import Any

import numpy as np

# Stirling's series, whose next term is 2e-13 at 8.
_STIRLING, _SHIFT = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188), 8


def gammaln(value: Any) -> Any:
    """For positive numbers."""
    far = value + _SHIFT
    inverse = 1 / far
    series: Any = 0
    for weight in reversed(_STIRLING):
        series = weight + series * (inverse * inverse)
    shifts = np.log(value) + np.log(math.prod(value + shift for shift in range(1, _SHIFT)))
    return (far - 0.5) * np.log(far) - far + math.log(2 * math.pi) / 2 + series * inverse - shifts


def logsumexp(a: Any, axis: int | None = None, b: Any = 1, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims) + np.log((b * np.exp(a - a.max(axis, True))).sum(axis, keepdims))


def log_softmax(x: Any, axis: int | None = None) -> Any:
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x: Any, axis: int | None = None) -> Any:
    weights = np.exp(x - x.max(axis, True))
    return _as_chances(weights * (1 / weights.sum(axis, True)))


def expit(x: Any) -> Any:
    return _as_chances(1 / (1 + np.exp(-x)))


def _as_chances(symbol: Any) -> Any:
    symbol.graph.chances.update(symbol.steps.ravel().tolist())
    return symbol
