"""Running a model's compiled loops on many sessions."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import compiled, inlined
from hpcpm.decision.compiler.codegen import LANES, compile_loop, run_loop
from hpcpm.decision.compiler.model import SCALES, TracedModel
from hpcpm.decision.compiler.trial_loops import TrialLoop, likelihood_loop

_LINEAR, _PROBIT, _LOGIT, _LOG = range(len(SCALES))

_addresses: dict[tuple[str, object], tuple[int, int]] = {}
_compiling = threading.Lock()


class Likelihood(NamedTuple):
    """A compiled loop and the data that it reads. It holds an address, so it stays in-process."""

    address: int
    scales: np.ndarray  # (parameter, 3), as in TracedModel
    rows: np.ndarray  # (session, trial, 1 + column)
    lengths: np.ndarray  # (session,)


def address_of(model: TracedModel, purpose: str | Callable[[TracedModel], TrialLoop]) -> int:
    """Where a model's code is, loaded once in each process.

    The purpose is the likelihood's "value" or "derivatives", or a function that builds a loop.
    """
    return _loaded(model, purpose)[0]


def _loaded(
    model: TracedModel, purpose: str | Callable[[TracedModel], TrialLoop]
) -> tuple[int, int]:
    """The loop's address, and its number of results."""
    key = (model.arithmetic, purpose)
    with _compiling:
        if key not in _addresses:
            loop = (
                purpose(model)
                if callable(purpose)
                else likelihood_loop(model, purpose == "derivatives")
            )
            _addresses[key] = compile_loop(loop), len(loop.results)
    return _addresses[key]


@inlined()
def _transform(
    scales: np.ndarray, place: int, point: float, derivatives: bool
) -> tuple[float, float, float]:
    """The natural value, and its first and second derivatives if they are wanted."""
    scale, low, width = scales[place, 0], scales[place, 1], scales[place, 2]
    if scale == _PROBIT:
        density = math.exp(-0.5 * point * point) / math.sqrt(2 * math.pi) if derivatives else 0.0
        value = low + width * (0.5 * math.erfc(-point / math.sqrt(2)))
        return value, width * density, -point * (width * density)
    if scale == _LOGIT:
        value = 1 / (1 + math.exp(-point))
        return value, value * (1 - value), value * (1 - value) * (1 - 2 * value)
    if scale == _LOG:
        value = math.exp(point)
        return value, value, value
    return point, 1.0, 0.0


@compiled()
def _transform_all(scales: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(points)):
        for place in range(len(scales)):
            out[0, row, place], out[1, row, place], _ = _transform(
                scales, place, points[row, place], True
            )


def to_natural(model: TracedModel, points: np.ndarray) -> np.ndarray:
    """(2, ..., parameter): points on the natural scale, and its slope at each."""
    rows = np.ascontiguousarray(points, dtype=float).reshape(-1, points.shape[-1])
    out = np.empty((2, *rows.shape))
    _transform_all(model.scales, rows, out)
    return out.reshape(2, *points.shape)


@compiled()
def evaluate(
    likelihood: Likelihood,
    sessions: np.ndarray,
    points: np.ndarray,
    queue: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fill ``terms`` for the points in ``queue``.

    Parameters
    ----------
    sessions : (point,)
    points : (point, parameter), on the fitting scale
    terms : (point, 1), or (point, 1 + parameter + parameter**2) for a loop with derivatives
        The negative log-likelihood, its gradient and its Hessian, on the fitting scale.
    """
    address, scales, rows, lengths = likelihood
    size = len(scales)
    natural, slope = np.empty((size, LANES)), np.empty((size, LANES))
    curvature = np.empty((size, LANES))
    starts, results = np.empty(LANES, np.int64), np.empty((terms.shape[1], LANES))
    for first in range(0, len(queue), LANES):
        trials = 0
        for lane in range(LANES):
            point = queue[min(first + lane, len(queue) - 1)]  # spare lanes repeat the last
            starts[lane] = sessions[point] * rows.shape[1] * rows.shape[2]
            trials = max(trials, lengths[sessions[point]])
            for place in range(size):
                transformed = _transform(scales, place, points[point, place], terms.shape[1] > 1)
                natural[place, lane], slope[place, lane], curvature[place, lane] = transformed
        run_loop(address, natural, rows, starts, trials, results)  # type: ignore[call-arg]
        for lane in range(min(LANES, len(queue) - first)):
            point, entry = queue[first + lane], 1 + size
            terms[point, 0] = results[0, lane]
            for high in range(size if terms.shape[1] > 1 else 0):
                terms[point, 1 + high] = results[1 + high, lane] * slope[high, lane]
                for low in range(high + 1):
                    second = results[entry, lane] * slope[high, lane] * slope[low, lane]
                    terms[point, 1 + size + high * size + low] = second
                    terms[point, 1 + size + low * size + high] = second
                    entry += 1
                terms[point, 1 + size + high * size + high] += (
                    results[1 + high, lane] * curvature[high, lane]
                )


def terms_at(
    likelihood: Likelihood, sessions: np.ndarray, points: np.ndarray, derivatives: bool
) -> np.ndarray:
    """``evaluate`` for every point."""
    size = points.shape[1]
    terms = np.empty((len(points), 1 + derivatives * (size + size**2)))
    evaluate(likelihood, sessions, points, np.arange(len(points)), terms)
    return terms


def each_trial(
    model: TracedModel,
    purpose: Callable[[TracedModel], TrialLoop],
    natural: np.ndarray,
    rows: np.ndarray,
    kind: type = float,
) -> np.ndarray:
    """(result, session, trial), from a loop that gives results after every trial.

    ``natural`` has each session's parameters, or one set for them all.
    """
    address, results = _loaded(model, purpose)
    out: np.ndarray = np.empty((results, *rows.shape[:2]), kind)
    natural, rows = (np.require(array, float, ["C", "W"]) for array in (natural, rows))
    _fill(address, natural, rows, out)
    return out


@compiled()
def _fill(address: int, natural: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    sessions, trials, width = rows.shape
    parameters, starts = np.empty((natural.shape[1], LANES)), np.empty(LANES, np.int64)
    results = np.empty((trials, len(out), LANES))
    for first in range(0, sessions, LANES):
        for lane in range(LANES):
            session = min(first + lane, sessions - 1)  # spare lanes repeat the last
            starts[lane] = session * trials * width
            for place in range(natural.shape[1]):
                parameters[place, lane] = natural[session % len(natural), place]
        run_loop(address, parameters, rows, starts, trials, results)  # type: ignore[call-arg]
        for lane in range(min(LANES, sessions - first)):
            for result in range(len(out)):
                for trial in range(trials):
                    out[result, first + lane, trial] = results[trial, result, lane]
