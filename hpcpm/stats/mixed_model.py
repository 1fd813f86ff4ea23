"""A linear mixed model, with a random intercept for each subject.

Differences within subjects, and the means of subjects with k sessions, are independent strata
whose variances are ``residual`` and ``residual + k subject``. So the data reduce to one small
matrix of products for each stratum, and a fit is quick enough to repeat under every shuffle.
"""

from typing import NamedTuple

import numpy as np

# The logarithm of the subject's variance over the residual one is searched on ever finer grids.
# The first reaches so far to each side of 0, and each later one a step of the one before.
_LARGEST_LOG_RATIO, _STEPS_TO_A_SIDE, _ZOOMS = 18.0, 10, 7
_GRID = np.linspace(-1, 1, 2 * _STEPS_TO_A_SIDE + 1)
# Below this ratio the subjects' variance is as good as 0, and the model is a plain regression.
_SINGULAR_RATIO = 1e-6
# The share of a response's sum of squares that rounding could leave unexplained.
_ROUNDING = 1e-13


class MixedFit(NamedTuple):
    """By REML. The last axis is the response."""

    estimates: np.ndarray  # (column, response)
    errors: np.ndarray  # (column, response), NaN for a response that the design explains exactly
    variances: np.ndarray  # (2, response): the subject's, then the residual
    deviance: np.ndarray  # (response,), lme4's REML criterion


class MixedModel:
    """``response ~ design + (1 | subject)``, for several responses at once.

    Parameters
    ----------
    design : (session, column), the intercept first
    responses : (session, response)
    bounds : (subject + 1,), where each subject's sessions start
    """

    def __init__(self, design: np.ndarray, responses: np.ndarray, bounds: np.ndarray) -> None:
        (self.sessions, self.columns), sizes = design.shape, np.diff(bounds)
        self.centres = responses.mean(axis=0)
        joined = np.empty((responses.shape[1], self.sessions, self.columns + 1))
        joined[..., :-1], joined[..., -1] = design, (responses - self.centres).T
        means = np.add.reduceat(joined, bounds[:-1], axis=1) / sizes[:, None]
        distinct_sizes, counts = np.unique(sizes, return_counts=True)
        strata = [
            joined - means.repeat(sizes, axis=1),
            *(k**0.5 * means[:, sizes == k] for k in distinct_sizes),
        ]
        self.products = np.stack([stratum.mT @ stratum for stratum in strata], axis=1)
        #: Each stratum's k, which is 0 within subjects, and how many independent rows it has.
        self.multiples = np.append(0, distinct_sizes)
        self.counts = np.append(self.sessions - len(sizes), counts)
        self.is_repeated = sizes.max() > 1
        # Estimates can all be equal, and then there would be no Cholesky factor without this.
        self.floors = _ROUNDING * ((responses**2).sum(axis=0) + _ROUNDING)
        self.products[:, 0, -1, -1] += self.floors

    def fit(self) -> MixedFit:
        ratios, deviance = self._minimise(restricted=True)
        factors = np.linalg.cholesky(self._weighted(1 / (1 + ratios[:, None] * self.multiples)))
        inverse = np.linalg.inv(factors[:, :-1, :-1])
        estimates = np.einsum("rji,rj->ir", inverse, factors[:, -1, :-1])
        estimates[0] += self.centres
        residual = factors[:, -1, -1] ** 2 / (self.sessions - self.columns)
        errors = np.sqrt((inverse**2).sum(axis=1).T * residual)
        errors[:, (factors[:, -1, -1] ** 2 < 2 * self.floors) & (ratios < 1)] = np.nan
        return MixedFit(estimates, errors, np.array([ratios * residual, residual]), deviance)

    def aic(self) -> np.ndarray:
        """By maximum likelihood: REML's can't compare models with different terms."""
        return self._minimise(restricted=False)[1] + 2 * (self.columns + 1 + self.is_repeated)

    def degrees_of_freedom(self, fit: MixedFit) -> np.ndarray:
        """(column, response): Satterthwaite's degrees of freedom, by the observed information."""
        degrees = np.full(fit.estimates.shape, float(self.sessions - self.columns))
        # The derivatives of the strata's variances by the subject's and the residual one.
        slopes = np.array([self.multiples, np.ones_like(self.multiples)])
        pairs = slopes[:, None] * slopes
        for response in np.flatnonzero(fit.variances[0] > _SINGULAR_RATIO * fit.variances[1]):
            variances, products = fit.variances[:, response] @ slopes, self.products[response]
            plain, first, second = (
                np.tensordot(weights / variances**power, products, 1)
                for power, weights in enumerate([slopes[1], slopes, pairs], 1)
            )
            # `first` and `second` are for the derivatives by the two variances. `information` is
            # REML's about those, and `gradients` are of the estimates' variances.
            covariance = np.pad(np.linalg.inv(plain[:-1, :-1]), (0, 1))
            residual = np.eye(len(plain))[-1] - covariance @ plain[-1]
            traces = pairs @ (self.counts / variances**2)
            traces -= 2 * (covariance * second).sum(axis=(2, 3))
            traces += np.einsum("iab,jba->ij", covariance @ first, covariance @ first)
            quadratic_forms = second @ residual @ residual
            quadratic_forms -= first @ residual @ covariance @ (first @ residual).T
            information = quadratic_forms - traces / 2
            gradients = (covariance @ first @ covariance).diagonal(axis1=1, axis2=2)[:, :-1]
            spread = (gradients * np.linalg.solve(information, gradients)).sum(axis=0)
            degrees[:, response] = 2 * covariance.diagonal()[:-1] ** 2 / spread
        return degrees

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        """The strata's products, summed with weights (..., response, stratum)."""
        return np.einsum("...rs,rsab->...rab", weights, self.products)

    def _minimise(self, restricted: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each response's best ratio of variances, and its deviance there."""
        degrees = self.sessions - restricted * self.columns
        best, half_width = np.zeros(len(self.products)), _LARGEST_LOG_RATIO
        for _ in range(_ZOOMS if self.is_repeated else 1):
            grid = best + half_width * _GRID[:, None]
            variances = 1 + self.is_repeated * np.exp(grid)[..., None] * self.multiples
            factors = np.linalg.cholesky(self._weighted(1 / variances))
            logs = 2 * np.log(factors.diagonal(axis1=2, axis2=3))
            deviances = np.log(variances) @ self.counts + restricted * logs[..., :-1].sum(axis=2)
            deviances += degrees * (1 + logs[..., -1] + np.log(2 * np.pi / degrees))
            best = grid[deviances.argmin(axis=0), np.arange(len(best))]
            half_width /= _STEPS_TO_A_SIDE
        return self.is_repeated * np.exp(best), deviances.min(axis=0)
