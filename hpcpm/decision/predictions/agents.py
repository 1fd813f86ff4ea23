"""The parameters that agents play with after a fit by the EM."""

import numpy as np

from hpcpm.compiling import compiled
from hpcpm.decision.hierarchy.modes import factorise_hessian
from hpcpm.decision.hierarchy.population import Cohort, Modes, Population, Prior


def laplace_draws(
    cohort: Cohort, population: Population, modes: np.ndarray, normal: np.ndarray
) -> np.ndarray:
    """Turn standard normal draws (session, draw, parameter) into those of Laplace's posterior."""
    _correlate(population.prior_for(cohort), Modes.at(cohort, modes).terms, normal)
    return modes[:, None] + normal


@compiled()
def _correlate(prior: Prior, terms: np.ndarray, draws: np.ndarray) -> None:
    """Give each unit's draws the inverse of its Hessian for their covariance."""
    size, widest = draws.shape[2], prior.precisions.shape[1]
    factor, solved = np.empty((widest, widest)), np.empty(widest)
    for unit in range(len(prior.bounds) - 1):
        first, count = prior.bounds[unit], (prior.bounds[unit + 1] - prior.bounds[unit]) * size
        factorise_hessian(prior, terms, unit, factor, 1.0)
        for draw in range(draws.shape[1]):
            for row in range(count - 1, -1, -1):
                entry = draws[first + row // size, draw, row % size]
                for later in range(row + 1, count):
                    entry -= factor[later, row] * solved[later]
                solved[row] = entry / factor[row, row]
                draws[first + row // size, draw, row % size] = solved[row]
