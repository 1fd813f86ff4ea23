"""Fitting a population by expectation-maximisation, with Laplace's approximation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hpcpm.decision.hierarchy.e_step import ScoreSums, expect, free_entries
from hpcpm.decision.hierarchy.m_step import Scoring, advance, collapsed, mean_errors, plain_step
from hpcpm.decision.hierarchy.population import Cohort, Modes, Population

#: An E-step, such as ``expect``. A large cohort's is spread over workers.
EStep = Callable[[Cohort, Population, Modes, np.ndarray, bool], ScoreSums]

_PLAIN_START, _PLAIN_TOLERANCE = 0.01, 1e-3  # as published
_TOLERANCE = 0.02  # standard errors
_MOST_ITERATIONS = 500
_RESTART_AT = (0, 3)  # at once, and again when the population is about right
# The cosine between two steps that go the same way, and how far such a step may be stretched.
_STRAIGHT, _LONGEST_STEP = 0.8, 8.0
# A fit that is still going after this many iterations is probably going round in circles.
_LATE = 30
# So it takes less of a turn, as a cosine, to halve its step, which then grows back more slowly.
_TURN, _LATE_TURN, _REGROWTH, _LATE_REGROWTH = -0.5, 0, 1.25, 1.05
# Steps that hardly shrink would add up to no end, so a stretch at most triples.
_LEAST_SHRINKAGE = 1 / 3
# Modes and population can chase each other, where a unit has two modes of nearly equal height.
_MOST_FINAL_RESTARTS, _FEW_MOVED = 5, 0.005


class Fit(NamedTuple):
    """A population, and the sessions' modes under it."""

    population: Population
    modes: Modes
    errors: np.ndarray  # (column, parameter), of the coefficients
    collapsed: np.ndarray  # (level, parameter)
    iterations: int
    converged: bool

    @classmethod
    def fixed(cls, population: Population) -> "Fit":
        """A population that was given. Its sessions' modes are yet to be found."""
        shape, nothing = population.coefficients.shape, Modes(np.empty(0), np.empty(0))
        return cls(
            population, nothing, np.full(shape, np.nan), collapsed(population.covariances), 0, True
        )

    def as_arrays(self) -> dict[str, np.ndarray]:
        named = {name: np.asarray(getattr(self, name)) for name in self._fields[2:]}
        return self.population._asdict() | self.modes._asdict() | named

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Fit":
        population = Population(arrays["coefficients"], arrays["covariances"])
        modes = Modes(arrays["points"], arrays["terms"])
        ending = int(arrays["iterations"]), bool(arrays["converged"])
        return cls(population, modes, arrays["errors"], arrays["collapsed"], *ending)


def fit_plain(cohort: Cohort, full: bool, expect: EStep = expect) -> Fit:
    """As in Onysk and Seriès (2020): a narrow start, warm starts only, and a relative test."""
    size = len(cohort.model.parameters)
    entries = free_entries(size, full)
    coefficients = np.zeros((cohort.design.shape[1], size))
    coefficients[0] = _PLAIN_START
    population = Population(coefficients, _PLAIN_START * np.eye(size)[None])
    modes = Modes.at(cohort, cohort.design @ coefficients)
    sums, iterations, converged = expect(cohort, population, modes, entries, False), 0, False
    while not converged and iterations < _MOST_ITERATIONS:
        previous, population = population, plain_step(population, sums, cohort.design, entries)
        old, new = (
            np.append(p.coefficients, p.covariances[0].diagonal()) for p in (previous, population)
        )
        iterations, converged = iterations + 1, (abs(new - old) < _PLAIN_TOLERANCE * abs(old)).all()
        sums = expect(cohort, population, modes, entries, False)
    errors = mean_errors(sums).reshape(-1, size)
    return Fit(population, modes, errors, collapsed(population.covariances), iterations, converged)


def fit_robust(cohort: Cohort, full: bool, expect: EStep = expect) -> Fit:
    """Fisher scoring from the model's typical population, restarting each unit's search."""
    typical = Population.of(cohort.model)
    if cohort.units < len(cohort.sessions):
        typical = typical._replace(covariances=typical.covariances.repeat(2, axis=0) / 2)
    modes = Modes.at(cohort, typical.coefficients.repeat(len(cohort.sessions), axis=0))
    return refit(cohort, typical, modes, full, True, expect)


def refit(
    cohort: Cohort,
    start: Population,
    modes: Modes,
    full: bool,
    restarts: bool = False,
    expect: EStep = expect,
) -> Fit:
    """Fisher scoring from ``start``, with no effect for columns that it lacks. Moves ``modes``."""
    size = len(cohort.model.parameters)
    entries, coefficients = free_entries(size, full), np.zeros((cohort.design.shape[1], size))
    coefficients[: len(start.coefficients)] = start.coefficients
    population = start._replace(coefficients=coefficients)
    step_size, last_step, final_restarts = 1.0, None, _MOST_FINAL_RESTARTS * restarts
    resting, scoring = False, Scoring(cohort.design, Population.of(cohort.model), entries)
    for iteration in range(_MOST_ITERATIONS):
        restart = resting or (restarts and iteration in _RESTART_AT)
        sums = expect(cohort, population, modes, entries, restart)
        if resting and not sums.moved:
            break
        if resting and sums.moved < _FEW_MOVED * cohort.units:
            final_restarts = 0  # in a large cohort, some unit or other always moves
        target, step = scoring.propose(population, sums)
        last_step = None if resting else last_step
        step_size, damping = _next_step_size(last_step, step, step_size, iteration > _LATE)
        resting, last_step = abs(step).max() * damping < _TOLERANCE, step
        if resting:
            if not final_restarts:
                break
            final_restarts -= 1
        elif iteration + 1 < _MOST_ITERATIONS:
            population = advance(population, target, step_size)
    errors = mean_errors(sums).reshape(-1, size)
    return Fit(
        population, modes, errors, collapsed(target.covariances), iteration + 1, bool(resting)
    )


def _next_step_size(
    last_step: np.ndarray | None, step: np.ndarray, step_size: float, is_late: bool
) -> tuple[float, float]:
    """The share of this step to take, and the share by which to judge whether it is small.

    By the angle from the last step: a turn back halves the share, a straight run stretches it
    beyond 1, and anything else brings it back to 1.
    """
    if last_step is None:
        return 1.0, 1.0
    along = step @ last_step
    cosine = along / np.sqrt((step @ step) * (last_step @ last_step) + 1e-300)
    if step_size > 1 and cosine < _STRAIGHT:
        return 1.0, 1.0
    if cosine < (_LATE_TURN if is_late else _TURN):
        # A mode or its curvature can jump, and then the score has no root. Close in on the jump.
        return step_size / 2, step_size / 2
    if step_size >= 1 and cosine >= _STRAIGHT:  # a crawl: go to where the steps would add up to
        shrinkage = 1 - along / (last_step @ last_step)
        return min(step_size / max(shrinkage, _LEAST_SHRINKAGE), _LONGEST_STEP), 1.0
    return min(1.0, (_LATE_REGROWTH if is_late else _REGROWTH) * step_size), 1.0
