"""Ridge regression on the selected edges themselves.

The penalty is chosen in float32, which takes half the time, and again in float64 if rounding could
have decided it. The slopes are refined in float64 either way.
"""

import numpy as np

from hpcpm.compiling import kernel
from hpcpm.connectome.prediction.learners.base import (
    FoldData,
    LinearModel,
    SelectingLearner,
    can_be_left_out,
)
from hpcpm.connectome.prediction.tridiagonal import ShiftedInverses

PENALTIES = 10 ** np.arange(-1, 6.1, 0.5)
# How many roundings the Gram matrix may be off by, and a sum over its rows. On AOMIC they are off
# by under 0.1 and 2, and on edges that are mostly 0 the first comes near 4.
_IN_THE_GRAM, _IN_A_SUM = 4, 64
# Each refinement multiplies the slopes' error by the rounding's share, which must be under the
# first of these. So a step as small as the second leaves at most 1e-8, and 1e-12 is usual.
_MOST_TO_REFINE, _SMALL_STEP, _MOST_STEPS = 1e-3, 1e-5, 5


class Ridge(SelectingLearner):
    needs = "edges"
    sentence = (
        "The outcome was fitted to the positive edges, the negative edges and both by ridge "
        "regression, with standardised edges and a penalty chosen by leave-one-out among the "
        "training subjects."
    )

    def fit(self, data: FoldData) -> LinearModel:
        # With the positive edges first, each network's are a slice.
        order, positive = np.argsort(data.negative, kind="stable"), np.sum(~data.negative)
        subjects = np.flatnonzero(data.training)
        standardised = np.empty((len(order), len(subjects)))
        means, scales = np.empty((2, len(order)))
        _standardise(data.predictors, order, subjects, standardised, means, scales)
        mean = data.outcomes[subjects].mean()
        spread = data.outcomes[subjects].std() or 1.0  # float32 has no room for every unit
        outcome = (data.outcomes[subjects] - mean) / spread
        basis = data.confounds.basis(data.training, ranked=False)[:, subjects]
        basis = np.vstack([np.full(len(subjects), len(subjects) ** -0.5), basis])
        rounded = standardised.astype(np.float32)
        products = rounded @ rounded.T if len(order) < len(subjects) else None
        weights = np.zeros((len(self.networks), len(order)))
        for network, (has_positive, has_negative) in enumerate(self.networks.values()):
            own = slice(0 if has_positive else positive, None if has_negative else positive)
            if not len(edges := standardised[own]):
                continue
            gram = None if products is None else products[own, own]
            path = _Path(rounded[own], outcome, basis, gram)
            if path.is_in_doubt():
                path = _Path(edges, outcome, basis)
            weights[network, order[own]] = spread * scales[own] * path.slopes(edges)
        return LinearModel(mean - weights[:, order] @ means, weights)

    def seconds(self, subjects: int, selected_edges: float) -> float:
        # Nominal, as in costs.py. It grows with the work of forming the smaller Gram matrix.
        return 6e-11 * (subjects + 150) * selected_edges * min(subjects, selected_edges) + 8e-4


class _Path:
    """The fits at every penalty, in the precision of ``edges`` (edge, subject).

    ``basis`` is orthonormal, and spans the constant and the confounds. The edges and the outcome
    are without them, but their leverage counts, or a subject would help to predict themselves.
    """

    def __init__(
        self,
        edges: np.ndarray,
        outcome: np.ndarray,
        basis: np.ndarray,
        gram: np.ndarray | None = None,
    ) -> None:
        (count, subjects), leverages = edges.shape, np.sum(basis**2, axis=0)
        self._outcome, self._epsilon = outcome, np.finfo(edges.dtype).eps
        # Invert the smaller Gram matrix: the edges', or in the dual form the subjects'.
        self._is_dual = count >= subjects
        if self._is_dual:
            # Its eigenvalues along the basis are 0, which rounding would swamp. Make them typical.
            lifted = np.vstack([edges, np.sqrt(count) * basis], dtype=edges.dtype)
            identity, column = np.eye(subjects, dtype=edges.dtype), PENALTIES[:, None]
            self._inverses = ShiftedInverses(lifted.T @ lifted, identity, PENALTIES)
            left = column * (self._inverses.diagonals() - leverages / (count + column))
        else:
            gram = edges @ edges.T if gram is None else gram
            self._inverses = ShiftedInverses(gram, edges, PENALTIES)
            left = (1 - leverages) - self._inverses.diagonals()
        # A subject's residual over ``left``, 1 less their leverage, is their error when left out.
        is_counted = can_be_left_out(basis)
        left[:, ~is_counted] = np.inf
        self._least_left = left.min(axis=1)
        self._most_leverage = leverages.max(where=is_counted, initial=0)
        self._residuals = self._residuals_of(outcome)
        with np.errstate(divide="ignore", invalid="ignore"):
            self._errors = np.vecdot(left_out := self._residuals / left, left_out)
        self._best = int(np.argmin(self._errors))
        self._lowest, self._highest = self._inverses.eigenvalue_bounds()

    def _residuals_of(self, values: np.ndarray, some: slice = slice(None)) -> np.ndarray:
        """(penalty, subject)"""
        product = self._inverses.times(values, some)
        return PENALTIES[some, None] * product if self._is_dual else values - product

    def is_in_doubt(self) -> bool:
        """Whether rounding could have chosen the penalty, or left too much to refine."""
        lowest, errors, best = self._lowest, self._errors, self._best
        # Rounding moves the eigenvalues, so it matters by the lowest of them plus the penalty.
        if not self._is_dual:  # but these are differences, which lose digits as they near 0
            unexplained = np.sqrt(np.vecdot(self._residuals, self._residuals) / len(self._outcome))
            lowest *= np.minimum(self._least_left, unexplained).clip(0)
        rounding = self._epsilon * _IN_THE_GRAM * (self._highest + PENALTIES)
        doubt = rounding / (lowest + PENALTIES) + self._epsilon * _IN_A_SUM
        doubt /= 1 - self._most_leverage
        is_worse = errors * (1 - doubt) > errors[best] * (1 + doubt[best])
        is_rough = rounding[best] / PENALTIES[best] > _MOST_TO_REFINE
        return is_rough or is_worse.sum() < len(PENALTIES) - 1

    def slopes(self, edges: np.ndarray) -> np.ndarray:
        """At the penalty with the least leave-one-out error, given the edges in float64."""
        residuals, best = self._residuals[self._best], slice(self._best, self._best + 1)
        slopes = edges @ residuals / PENALTIES[best]
        for _ in range(_MOST_STEPS):
            missed = self._outcome - slopes @ edges - residuals
            residuals = residuals + self._residuals_of(missed, best)[0]
            before, slopes = slopes, edges @ residuals / PENALTIES[best]
            if np.abs(slopes - before).max() <= _SMALL_STEP * np.abs(slopes).max():
                break
        return slopes


@kernel(reorder_sums=True)
def _standardise(
    values: np.ndarray,
    order: np.ndarray,
    subjects: np.ndarray,
    standardised: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
) -> None:
    for place, edge in enumerate(order):
        row, total, squares = standardised[place], 0.0, 0.0
        for subject in range(len(row)):
            row[subject] = values[edge, subjects[subject]]
        for subject in range(len(row)):
            total += row[subject]
        mean = total / len(row)
        for subject in range(len(row)):
            squares += (row[subject] - mean) ** 2
        scale = np.sqrt(len(row) / squares) if squares > 0 else 0.0
        for subject in range(len(row)):
            row[subject] = (row[subject] - mean) * scale
        means[place], scales[place] = mean, scale
