"""The M-steps: the textbook one, and Fisher scoring, which needs a twentieth of its iterations."""

import math

import numpy as np

from hpcpm.compiling import compiled
from hpcpm.decision.hierarchy.e_step import ScoreSums
from hpcpm.decision.hierarchy.linalg import invert, semidefinite
from hpcpm.decision.hierarchy.population import Population

VARIANCE_FLOOR = 1e-4
# With few units the quadratic model may have no maximum.
_VARIANCE_CEILING = 1e12
# A step needn't be exact, as the next iteration mends it.
_PROJECTIONS, _MOST_SWEEPS, _LEAST_GAIN = 100, 1000, 1e-10
# The ridge doubles until the step is safe. The last, of 1e11, outweighs any information.
_FIRST_RIDGE, _RIDGES = 0.25, 42
_FAR_STEP = 4  # standard errors. Means that are so far off say little about the variances


def plain_step(
    population: Population, sums: ScoreSums, design: np.ndarray, entries: np.ndarray
) -> Population:
    """Regress the modes on the design, and add their mean covariance to the residuals'.

    Both follow from the scores: a mode lies ``covariance @ prior_gradient`` from its mean.
    """
    covariance = population.covariances[0]
    covariance_score = np.zeros_like(covariance)
    covariance_score[*entries] = sums.covariance_score
    projected = sums.mean_score.reshape(population.coefficients.shape) @ covariance
    shift = np.linalg.solve(design.T @ design, projected)
    change = (2 * covariance @ covariance_score @ covariance - projected.T @ shift) / len(design)
    updated = covariance.copy()
    updated[*entries] += (change + change.T)[*entries] / 2
    return Population(population.coefficients + shift, updated[None])


def mean_errors(sums: ScoreSums) -> np.ndarray:
    """The coefficients' standard errors, flat. All are NaN if the fit isn't at a maximum."""
    inverse = np.full_like(sums.mean_information, np.nan)
    invert(sums.mean_information, len(inverse), inverse)
    return np.sqrt(inverse.diagonal())


class Scoring:
    """Fisher scoring within a trust region, with the covariances kept above the floor.

    Far from the answer the information can be tiny or negative. An unchecked step would then
    land where a rate has saturated, and nothing would bring it back.
    """

    def __init__(self, design: np.ndarray, typical: Population, entries: np.ndarray) -> None:
        self.moments, self.entries = design.T @ design / len(design), entries
        self.typical_variances = typical.covariances[0].diagonal()

    def propose(self, population: Population, sums: ScoreSums) -> tuple[Population, np.ndarray]:
        """Where to go next, and each parameter's step in its standard errors."""
        covariances, free = population.covariances, (slice(None), *self.entries)
        limits = np.maximum(covariances.sum(axis=0).diagonal(), self.typical_variances)
        shift, standardised = np.empty((2, *population.coefficients.shape))
        is_far = _mean_step(sums, self.moments, limits, shift, standardised) > _FAR_STEP
        if self.entries.shape[1] > covariances.shape[1]:
            change = _covariance_step(covariances, sums) - covariances
        else:
            variances, change = covariances[free].ravel(), -covariances
            _variance_step(variances, sums.covariance_score.copy(), sums.covariance_information)
            change[free] += variances.reshape(len(covariances), -1)
        covariance_steps = change[free].ravel() * abs(sums.covariance_information.diagonal()) ** 0.5
        # A variance can at most double. While the means are far off, it can at most halve too.
        change /= max(1 + is_far, (change.diagonal(axis1=1, axis2=2) / limits).max())
        target = Population(population.coefficients + shift, covariances + change)
        return target, np.concatenate([standardised.ravel(), covariance_steps])


@compiled()
def _mean_step(
    sums: ScoreSums,
    moments: np.ndarray,
    limits: np.ndarray,
    shift: np.ndarray,
    standardised: np.ndarray,
) -> float:
    """Fill Newton's step, with a ridge if that would move sessions by more than an SD.

    Returns the longest of the ``standardised`` steps.
    """
    (columns, size), count, ridge = shift.shape, len(sums.mean_score), 0.0
    information, inverse = np.empty((count, count)), np.zeros((count, count))
    for _ in range(_RIDGES):
        for row in range(count):
            for column in range(count):
                information[row, column] = sums.mean_information[row, column]
            for column in range(columns):
                added = ridge * moments[row // size, column] / limits[row % size]
                information[row, column * size + row % size] += added
        is_safe, longest = not math.isnan(invert(information, count, inverse)), 0.0
        for place in range(size):
            moved = 0.0
            for column in range(columns):
                row, step = column * size + place, 0.0
                for other in range(count):
                    step += inverse[row, other] * sums.mean_score[other]
                shift[column, place] = step
                standardised[column, place] = step / math.sqrt(inverse[row, row])
                longest = max(longest, abs(standardised[column, place]))
                for earlier in range(column + 1):
                    pair = moments[column, earlier] * step * shift[earlier, place]
                    moved += pair if earlier == column else 2 * pair
            is_safe = is_safe and moved <= limits[place]
        if is_safe:
            break
        ridge = max(2 * ridge, _FIRST_RIDGE)
    return longest


@compiled()
def _variance_step(variances: np.ndarray, score: np.ndarray, information: np.ndarray) -> None:
    """Maximise the quadratic model above the floor, one variance at a time."""
    for _ in range(_MOST_SWEEPS):
        gain = 0.0
        for one in range(len(variances)):
            step = max(
                score[one] / (information[one, one] + 1e-12), VARIANCE_FLOOR - variances[one]
            )
            step = min(step, _VARIANCE_CEILING - variances[one])
            variances[one] += step
            gain += step * step * information[one, one]
            for other in range(len(variances)):
                score[other] -= information[one, other] * step
        if gain < _LEAST_GAIN:
            break


def _covariance_step(covariances: np.ndarray, sums: ScoreSums) -> np.ndarray:
    """The same with every eigenvalue above the floor, by accelerated projected gradient."""
    shape = covariances.shape
    # Scaling each parameter to its own information keeps the constraint's form.
    own = sums.covariance_information.diagonal().reshape(shape).diagonal(axis1=1, axis2=2)
    units = (own + 1e-12) ** -0.25
    scales = (units[:, :, None] * units[:, None, :]).ravel()
    information = sums.covariance_information * scales * scales[:, None]
    rate, floor = 1 / np.linalg.eigvalsh(information)[-1], VARIANCE_FLOOR * np.eye(shape[1])
    start = current = ahead = (covariances - floor).ravel() / scales
    for count in range(_PROJECTIONS):
        slope = sums.covariance_score * scales - information @ (ahead - start)
        following = semidefinite((ahead + rate * slope).reshape(shape)).ravel()
        current, ahead = following, following + count / (count + 3) * (following - current)
    return (current * scales).reshape(shape) + floor


def advance(population: Population, target: Population, share: float) -> Population:
    """Go this share of the way. Only the covariances, which can crawl, go past the target."""
    means = population.coefficients + min(share, 1) * (
        target.coefficients - population.coefficients
    )
    covariances = population.covariances + share * (target.covariances - population.covariances)
    if share > 1:
        covariances = semidefinite(covariances, VARIANCE_FLOOR)
    return Population(means, covariances)


def collapsed(covariances: np.ndarray) -> np.ndarray:
    """(level, parameter): whether a parameter has no variance left, given the others."""
    left = 1 / np.linalg.inv(covariances).diagonal(axis1=1, axis2=2)
    # An eigenvalue at the floor leaves one of n parameters at most n floors. 1% is for rounding.
    return left <= 1.01 * covariances.shape[1] * VARIANCE_FLOOR
