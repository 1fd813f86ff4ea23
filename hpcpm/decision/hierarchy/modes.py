"""Each unit's posterior mode, by safeguarded Newton steps from one start or from many."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import compiled, inlined, kernel
from hpcpm.decision.compiler.evaluation import Likelihood, evaluate, terms_at
from hpcpm.decision.hierarchy.linalg import factorise, solve
from hpcpm.decision.hierarchy.population import Cohort, Modes, Population, Prior
from hpcpm.stats.streams import generator

# Stop when the predicted decrease is under this, in nats: a thousandth of a posterior SD is 1e-6.
_TOLERANCE = 1e-7
_LONGEST_STEP = 2.0  # on the fitting scale. A longer one can land where a rate has saturated
_MOST_EVALUATIONS = 200
# A step must gain this share of what was predicted, or else shrinks to no less than this of itself.
_ARMIJO_SHARE, _LEAST_BACKTRACK = 1e-4, 0.1
# Along a kink, only a sliver of each step is accepted, and it gains next to nothing.
_STALLED_STEP_SIZE, _STALLED_GAIN = 0.05, 1e-4
#: A search holds a copy of its sessions for every start. This many stay in the cache.
UNITS_IN_A_SEARCH = 128
_STARTS = 8
# Under a flat prior, too, starts must be where the likelihood has a slope.
_WIDEST_SPREAD = 1.5
# How far starts spread, in the prior's SDs. Modes differ most in their rates.
_RATE_SPREAD, _OTHER_SPREAD = 1.5, 0.75
# A gain in nats that is more than two searches for one mode would differ by.
_REAL_GAIN = 0.01
# A Hessian that isn't finite never becomes positive definite, however much of the prior is added.
_LARGEST_WEIGHT = 1e30


@inlined()
def objective_of(
    prior: Prior, points: np.ndarray, terms: np.ndarray, unit: int, prior_gradient: np.ndarray
) -> float:
    """A unit's negative log posterior, less the prior's constant.

    It fills ``prior_gradient``, which is the precision times the distance from the mean.
    """
    first, sessions = prior.bounds[unit], prior.bounds[unit + 1] - prior.bounds[unit]
    size, means, precisions = points.shape[1], prior.means, prior.precisions
    total = 0.0
    for row in range(sessions * size):
        prior_gradient[row] = 0.0
    for session in range(sessions):
        total += terms[first + session, 0]
        for place in range(size):
            distance = points[first + session, place] - means[first + session, place]
            for row in range(sessions * size):
                prior_gradient[row] += precisions[sessions, session * size + place, row] * distance
    for session in range(sessions):
        for place in range(size):
            distance = points[first + session, place] - means[first + session, place]
            total += 0.5 * distance * prior_gradient[session * size + place]
    return total


@kernel()
def factorise_hessian(
    prior: Prior, terms: np.ndarray, unit: int, factor: np.ndarray, weight: float
) -> bool:
    """Fill ``factor`` with the Cholesky factor of a unit's Hessian, and say if that is exact.

    The prior's precision counts ``weight`` times. Where the result isn't positive definite, more
    is added, until the posterior is no wider than the prior in any direction.
    """
    first, sessions = prior.bounds[unit], prior.bounds[unit + 1] - prior.bounds[unit]
    size, precisions = prior.means.shape[1], prior.precisions
    was_definite = True
    while weight < _LARGEST_WEIGHT:
        for row in range(sessions * size):
            for column in range(row + 1):
                factor[row, column] = weight * precisions[sessions, row, column]
        for session in range(sessions):
            corner = session * size
            for row in range(size):
                for column in range(row + 1):
                    entry = terms[first + session, 1 + size + row * size + column]
                    factor[corner + row, corner + column] += entry
        definite = factorise(factor, sessions * size)
        if definite and was_definite:  # after a failure, it takes one doubling more than enough
            break
        weight, was_definite = 2 * weight, definite
    return weight == 1


@inlined()
def _newton_step(
    prior: Prior, modes: Modes, unit: int, vector: np.ndarray, factor: np.ndarray, steps: np.ndarray
) -> float:
    """Fill a unit's step, given the prior's gradient in ``vector``. Returns -gradient @ step."""
    first, last, size = prior.bounds[unit], prior.bounds[unit + 1], steps.shape[1]
    for session in range(first, last):
        for place in range(size):
            vector[(session - first) * size + place] += modes.terms[session, 1 + place]
            steps[session, place] = vector[(session - first) * size + place]
    factorise_hessian(prior, modes.terms, unit, factor, 1.0)
    solve(factor, vector, (last - first) * size)
    longest = _LONGEST_STEP
    for row in range((last - first) * size):
        longest = max(longest, abs(vector[row]))
    predicted_decrease = 0.0
    for session in range(first, last):
        for place in range(size):
            step = vector[(session - first) * size + place] * (_LONGEST_STEP / longest)
            predicted_decrease += step * steps[session, place]
            steps[session, place] = -step
    return predicted_decrease


@compiled()
def _descend(
    likelihood: Likelihood, sessions: np.ndarray, prior: Prior, modes: Modes
) -> tuple[np.ndarray, np.ndarray]:
    """Move ``modes`` downhill. Returns each unit's objective, and whether it came to rest.

    All units step together, so that the likelihood always has full lanes. A search that stalls,
    as it does at the kink of a maximum, has come to rest.
    """
    bounds, units, widest = prior.bounds, len(prior.bounds) - 1, prior.precisions.shape[1]
    objectives, settled = np.empty(units), np.empty(units, np.bool_)
    points, terms = modes
    tried, tried_terms, steps = np.empty_like(points), np.empty_like(terms), np.empty_like(points)
    vector, factor = np.empty(widest), np.empty((widest, widest))
    predicted_decreases, step_sizes = np.empty(units), np.empty(units)
    queue = np.empty(len(points), np.int64)
    for evaluation in range(_MOST_EVALUATIONS):
        queued = 0
        for unit in range(units):
            if evaluation == 0:
                objective, accepted = objective_of(prior, points, terms, unit, vector), True
            elif settled[unit]:
                continue
            else:
                objective = objective_of(prior, tried, tried_terms, unit, vector)
                predicted = step_sizes[unit] * predicted_decreases[unit]
                accepted = objective <= objectives[unit] - _ARMIJO_SHARE * predicted
                if accepted:
                    _copy_rows(tried, points, bounds[unit], bounds[unit + 1])
                    _copy_rows(tried_terms, terms, bounds[unit], bounds[unit + 1])
                else:  # go to the lowest point of the parabola through both ends
                    lowest = 0.5 * predicted / (objective - objectives[unit] + predicted)
                    step_sizes[unit] *= lowest if lowest > _LEAST_BACKTRACK else _LEAST_BACKTRACK
            if accepted:
                stalled = evaluation > 0 and step_sizes[unit] < _STALLED_STEP_SIZE
                stalled = stalled and objectives[unit] - objective < _STALLED_GAIN
                objectives[unit], step_sizes[unit] = objective, 0.0 if stalled else 1.0
                predicted_decreases[unit] = _newton_step(prior, modes, unit, vector, factor, steps)
            settled[unit] = not step_sizes[unit] * predicted_decreases[unit] > _TOLERANCE
            for session in range(bounds[unit], bounds[unit] if settled[unit] else bounds[unit + 1]):
                for place in range(points.shape[1]):
                    tried[session, place] = (
                        points[session, place] + step_sizes[unit] * steps[session, place]
                    )
                queue[queued] = session
                queued += 1
        if queued == 0:
            break
        evaluate(likelihood, sessions, tried, queue[:queued], tried_terms)
    for unit in range(units):
        if not (math.isfinite(objectives[unit]) and math.isfinite(predicted_decreases[unit])):
            objectives[unit], settled[unit] = math.inf, False
    return objectives, settled


@inlined()
def _copy_rows(source: np.ndarray, target: np.ndarray, first: int, last: int) -> None:
    for session in range(first, last):
        for place in range(source.shape[1]):
            target[session, place] = source[session, place]


class Searches(NamedTuple):
    """Where searches ended. The first axis is the start, and start 0 is the given modes."""

    points: np.ndarray  # (start, session, parameter)
    terms: np.ndarray  # (start, session, term)
    objectives: np.ndarray  # (start, unit)

    def best(self, sizes: np.ndarray) -> tuple[Modes, np.ndarray]:
        """Each unit's highest mode, and the start that found it."""
        gains = self.objectives[0] - self.objectives.min(axis=0)
        starts = np.where(gains > _REAL_GAIN, self.objectives.argmin(axis=0), 0)
        picked = starts.repeat(sizes), np.arange(sizes.sum())
        return Modes(self.points[picked], self.terms[picked]), starts


def settle(cohort: Cohort, prior: Prior, modes: Modes) -> tuple[np.ndarray, np.ndarray]:
    return _descend(cohort.likelihood(), cohort.sessions, prior, modes)


@functools.cache
def _offsets(scales: tuple[str, ...]) -> np.ndarray:
    """The starts' distances from the prior's mean, in its SDs: a Latin hypercube."""
    quantiles = [NormalDist().inv_cdf((start + 0.5) / _STARTS) for start in range(_STARTS)]
    random = generator(0, "starts")
    spreads = [_RATE_SPREAD if scale in ("probit", "logit") else _OTHER_SPREAD for scale in scales]
    return np.column_stack([spread * random.permutation(quantiles) for spread in spreads])


def search(cohort: Cohort, population: Population, modes: Modes) -> Searches:
    """Descend from the given modes, and from other starts."""
    prior, count = population.prior_for(cohort), len(cohort.sessions)
    spread = np.sqrt(population.covariances.sum(axis=0).diagonal()).clip(max=_WIDEST_SPREAD)
    fresh = prior.means + (_offsets(tuple(cohort.model.parameters.values())) * spread)[:, None]
    starts = [modes.points[None], fresh]
    if count > cohort.units:  # one of a subject's sessions may be stuck alone
        odd = (np.arange(count) - cohort.bounds[:-1].repeat(cohort.sizes))[:, None] % 2 == 1
        starts += [np.where(odd, fresh, modes.points), np.where(odd, modes.points, fresh)]
    points = np.concatenate(starts)
    copies, flat = len(points), points.reshape(-1, points.shape[2])
    bounds = np.append(0, np.tile(cohort.sizes, copies).cumsum())
    likelihood, sessions = cohort.likelihood(), np.tile(cohort.sessions, copies)
    prior = prior._replace(bounds=bounds, means=np.tile(prior.means, (copies, 1)))
    terms = terms_at(likelihood, sessions, flat, True)
    objectives, _ = _descend(likelihood, sessions, prior, Modes(flat, terms))
    return Searches(points, terms.reshape(copies, count, -1), objectives.reshape(copies, -1))
