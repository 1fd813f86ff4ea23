"""Outcomes as a part that the covariates explain, which a shuffle leaves, and a part that it moves.

This is Freedman and Lane's scheme, with two additions. Small sites and families leave few close
neighbours to swap with, so the fit also holds products of the covariates. And classes have no
residuals, so a binary outcome stands for a logistic liability, whose residuals are drawn.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special

from hpcpm.stats.covariates import Covariates
from hpcpm.stats.strata import Traits

# Each column of the fit keeps a little of any real effect in the shuffles.
_SUBJECTS_FOR_A_PRODUCT = 10
# More would cost much memory in a large sample, where neighbours are close anyway.
_MOST_PRODUCTS = 100
# Steps by the bound on the logistic curvature (Böhning and Lindsay, 1988). Stopping after so many
# keeps the log odds finite where the covariates separate the classes.
_LOGISTIC_STEPS, _MOST_CURVATURE = 30, 0.25
# Both parts are rounded to this share of an outcome's largest value.
_GRID = 2.0**-40
# A column that keeps less than this share of its spread within the cells is constant there.
_CONSTANT = 1e-9


class NullModel(NamedTuple):
    """Both parts are (outcome, subject)."""

    fitted: np.ndarray
    residuals: np.ndarray

    def shuffled(self, orders: np.ndarray) -> np.ndarray:
        """(shuffle, outcome, subject), given the orders (shuffle, subject)."""
        return np.add(self.fitted, self.residuals.take(orders, axis=1).swapaxes(0, 1), order="C")


def as_many_cases(liabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """In each row of (shuffle, outcome, subject), the most liable are the cases."""
    controls = np.sum(classes == 0, axis=1)[None, :, None]
    return 1.0 * (liabilities >= np.take_along_axis(np.sort(liabilities), controls, axis=2))


def fit_null_model(
    outcomes: np.ndarray, design: np.ndarray, traits: Traits, uniforms: np.ndarray | None
) -> NullModel:
    """``design`` is (column, subject). Binary outcomes need ``uniforms``, a draw per subject."""
    # Only differences within the cells that a shuffle keeps to should set the slopes.
    cells = np.unique(traits.fixed, axis=1, return_inverse=True)[1]

    def cell_means(rows: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(cells, row) / np.bincount(cells) for row in rows])[:, cells]

    design = np.vstack([design, *_products(traits)])
    within = design - cell_means(design)
    varies = within.std(axis=1) > _CONSTANT * design.std(axis=1)
    basis = Covariates(within[varies]).basis(np.ones(len(cells), bool), ranked=False)

    def projected(rows: np.ndarray) -> np.ndarray:
        return cell_means(rows) + rows @ basis.T @ basis

    if uniforms is None:
        # On this grid sums are exact, so tied outcomes stay tied among subjects who are alike.
        step = np.ldexp(_GRID, np.frexp(np.abs(outcomes).max(axis=1, keepdims=True))[1])
        whole, fitted = (np.round(rows / step) * step for rows in (outcomes, projected(outcomes)))
        return NullModel(fitted, whole - fitted)
    log_odds = np.zeros(outcomes.shape) + special.logit(outcomes.mean(axis=1, keepdims=True))
    for _ in range(_LOGISTIC_STEPS):
        log_odds += projected(outcomes - special.expit(log_odds)) / _MOST_CURVATURE
    # A residual is logistic, given that it puts the liability on its class's side of 0.
    signs = 2 * outcomes - 1
    residuals = -signs * special.logit((1 - uniforms) * special.expit(signs * log_odds))
    return NullModel(log_odds, residuals)


def _products(traits: Traits) -> list[np.ndarray]:
    """Of each pair of traits, as far as the sample affords: first those with fewest columns."""
    columns = [values[None] for values in traits.measures]
    columns += [codes == np.unique(codes)[1:, None] for codes in traits.categories]
    columns = [rows - rows.mean(axis=1, keepdims=True) for rows in columns]
    pairs = sorted(itertools.combinations(columns, 2), key=lambda pair: len(pair[0]) * len(pair[1]))
    subjects, products = traits.fixed.shape[1], []
    affordable = min(subjects // _SUBJECTS_FOR_A_PRODUCT, _MOST_PRODUCTS)
    for first, second in pairs:
        if (affordable := affordable - len(first) * len(second)) >= 0:
            products.append((first[:, None] * second).reshape(-1, subjects))
    return products
