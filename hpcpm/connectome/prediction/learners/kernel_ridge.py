"""Kernel ridge regression, for many columns and folds from one decomposition.

With A = inv(K + penalty I), let F hold the rows that are fitted without a penalty: the constant,
the confounds, and an indicator for each test subject, which takes them out of the fit. Then

    free weights   b = y A F' inv(F A F')
    coefficients   c = y A - b F A
    their diagonal d = diag(A - A F' inv(F A F') F A)

and c / d are the training subjects' own leave-one-out residuals.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import kernel
from hpcpm.connectome.prediction.learners.base import (
    KernelFold,
    KernelLearner,
    Spectrum,
    can_be_left_out,
)

#: The kernel's diagonal is 1. A grid that followed its spread would depend on the test subjects.
PENALTIES = 10 ** np.arange(3, -4.1, -0.5)
# What rounding leaves of the errors of an outcome that is constant.
_NO_ERROR = 1e-18
# The bound allows this share for rounding, and pays with so many columns for each test subject.
_ROUNDING, _COLUMNS_FOR_A_TESTED = 1e-8, 2


class KernelRidge(KernelLearner):
    can_classify = True
    # The decomposition takes five times the kernel's memory, which then fills a worker of 4 GiB.
    most_subjects = 8000
    sentence = (
        "Kernel ridge regression used all edges, with the correlation between two subjects' edges "
        "as its kernel, and a penalty chosen by leave-one-out among the training subjects."
    )
    joint_sentence = "The joint kernel was the mean of the connectomes' kernels."

    def departures(
        self, spectrum: Spectrum, outcomes: np.ndarray, folds: Sequence[KernelFold]
    ) -> list[np.ndarray]:
        outcomes = outcomes - outcomes.mean(axis=1, keepdims=True)
        free = [np.zeros((len(outcomes), len(fold.test) + len(fold.basis))) for fold in folds]
        for place, fit in _better_fits(spectrum, outcomes, folds):
            free[place][fit.columns] = fit.free_weights
        for place, fold in enumerate(folds):
            own, shared = np.split(free[place], [len(fold.test)], axis=1)
            explained = (outcomes @ fold.basis.T - shared) @ fold.basis_in_test
            free[place] = np.nan_to_num(outcomes[:, fold.test] - own - explained, copy=False)
        return free

    def coefficients(
        self, spectrum: Spectrum, outcomes: np.ndarray, fold: KernelFold
    ) -> np.ndarray:
        outcomes = outcomes - outcomes.mean(axis=1, keepdims=True)
        coefficients = np.zeros(outcomes.shape)
        for _, fit in _better_fits(spectrum, outcomes, [fold]):
            coefficients[fit.columns] = fit.whole[fit.columns] - fit.free_weights @ fit.rows
        return np.nan_to_num(coefficients)

    # Nominal times, as in costs.py. Changing them changes how a run is cut into blocks.
    def seconds(self, subjects: int, tested: float, columns: int) -> float:
        return len(PENALTIES) * (
            1.5e-4 + 5e-11 * (subjects + 150) * (tested + 12) * (columns / 2 + 3 * tested)
        )

    def seconds_to_begin(self, subjects: int, columns: int) -> float:
        return len(PENALTIES) * 2.5e-11 * subjects**2 * (subjects + 4 * columns)


class _Inverse:
    """A, at one penalty. It is formed only if some of its rows are wanted."""

    def __init__(self, spectrum: Spectrum, penalty: float) -> None:
        self._root = spectrum.vectors / np.sqrt(spectrum.values + penalty)
        self.diagonal = np.einsum("sk,sk->s", self._root, self._root)

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self._root @ self._root.T

    def times(self, rows: np.ndarray, is_formed: bool) -> np.ndarray:
        return rows @ self._matrix if is_formed else rows @ self._root @ self._root.T

    def rows(self, subjects: np.ndarray) -> np.ndarray:
        return self._matrix[subjects] if len(subjects) else self._root[:0]


class _Fit(NamedTuple):
    """Some columns, in one fold and at one penalty."""

    columns: np.ndarray
    free_weights: np.ndarray  # (column, free row): b, or NaN if the free rows leave nothing to fit
    whole: np.ndarray  # (every column, subject): y A
    rows: np.ndarray  # (free row, subject): F A


class _OnFreeRows:
    """Values (subject, column), to be multiplied by each fold's F."""

    def __init__(self, values: np.ndarray, folds: Sequence[KernelFold]) -> None:
        self._values, self._folds = values, folds
        self._on_bases = _by_fold(np.vstack([fold.basis for fold in folds]) @ values, folds)

    def __getitem__(self, place: int) -> np.ndarray:
        return np.concatenate([self._values[self._folds[place].test], self._on_bases[place]])


def _by_fold(of_bases: np.ndarray, folds: Sequence[KernelFold]) -> list[np.ndarray]:
    return np.split(of_bases, np.cumsum([len(fold.basis) for fold in folds]))


class _Bound:
    """The sum of (c / diag(A))**2, which takes no pass over the subjects in each fold.

    d differs little from diag(A), so this rules out most penalties for most columns.
    """

    def __init__(self, inverse: _Inverse, whole: np.ndarray, folds: Sequence[KernelFold]) -> None:
        self._weights = inverse.diagonal**-2
        weighted = whole * self._weights
        self._squares = np.einsum("cs,cs->c", weighted, whole)
        self._products = _OnFreeRows(np.ascontiguousarray(inverse.times(weighted, True).T), folds)

    def at(self, place: int, rows: np.ndarray, free_weights: np.ndarray) -> np.ndarray:
        change = (rows * self._weights) @ rows.T @ free_weights
        change -= 2 * self._products[place]
        return (1 - _ROUNDING) * self._squares + np.einsum("fc,fc->c", change, free_weights)


def _better_fits(
    spectrum: Spectrum, outcomes: np.ndarray, folds: Sequence[KernelFold]
) -> Iterator[tuple[int, _Fit]]:
    """Each fold's place, and its fits of the columns for which no larger penalty was as good."""
    most_tested = max(len(fold.test) for fold in folds)
    lowest = np.full((len(folds), len(outcomes)), np.inf)
    rounding = _NO_ERROR * np.sum(outcomes**2, axis=1)
    counted = [can_be_left_out(fold.basis) for fold in folds]
    for is_counted, fold in zip(counted, folds, strict=True):
        is_counted[fold.test] = False
    bases, taken_out = np.vstack([fold.basis for fold in folds]), np.empty(outcomes.shape)
    for penalty in PENALTIES:
        inverse = _Inverse(spectrum, penalty)
        whole = inverse.times(outcomes, most_tested > 0)
        of_bases = _by_fold(inverse.times(bases, most_tested > 0), folds)
        on_free = _OnFreeRows(np.ascontiguousarray(whole.T), folds)
        is_worth_bounding = 0 < _COLUMNS_FOR_A_TESTED * most_tested < len(outcomes)
        bound = _Bound(inverse, whole, folds) if is_worth_bounding else None
        for place, fold in enumerate(folds):
            rows = np.vstack([inverse.rows(fold.test), of_bases[place]])
            to_weights = np.linalg.inv(np.hstack([rows[:, fold.test], rows @ fold.basis.T]))
            diagonal = inverse.diagonal - np.einsum("fs,fs->s", rows, to_weights @ rows)
            weights = 1 / np.where(counted[place], diagonal, np.inf)
            free_weights, columns = to_weights @ on_free[place], np.arange(len(outcomes))
            if bound and counted[place].any():
                least = np.min((weights * inverse.diagonal)[counted[place]]) ** 2
                columns = columns[least * bound.at(place, rows, free_weights) < lowest[place]]
            own, errors = free_weights.T[columns], np.empty(len(columns))
            np.matmul(own, rows, out=taken_out[: len(own)])
            _sum_squares(whole, columns, taken_out, weights, errors)
            own[errors <= rounding[columns]] = np.nan
            is_better = errors < lowest[place, columns]
            lowest[place, columns[is_better]] = errors[is_better]
            yield place, _Fit(columns[is_better], own[is_better], whole, rows)
        del inverse  # or two would be held


@kernel(reorder_sums=True)
def _sum_squares(
    whole: np.ndarray,
    columns: np.ndarray,
    taken_out: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for place, column in enumerate(columns):
        total = 0.0
        for subject in range(len(weights)):
            total += ((whole[column, subject] - taken_out[place, subject]) * weights[subject]) ** 2
        sums[place] = total
