"""Proxies, and how far they can move a correlation in each fold.

Remove the mean and the confounds from a row's proxy and from its exact scores, in training, and
scale both to unit length. By Cauchy-Schwarz, a correlation of proxies is then within the two rows'
error bounds of the exact one, where a row's bound is the distance between its two forms, plus room
for float32 rounding. That distance follows from the proxy's *residual*: what a rising line on the
exact scores leaves of it. The residual can be bounded without knowing those scores.
"""

from typing import NamedTuple

import numpy as np

from hpcpm.compiling import inlined, kernel
from hpcpm.connectome.screening.held_out import HeldOut, rank_residual
from hpcpm.stats.ranks import centred_ranks

# Up to here, a sum of products of doubled ranks fits 32 bits: it is under subjects**3 / 3.
_MOST_SUBJECTS_IN_INT32 = 1860
# Values up to the first fit 16 bits, and inner products of rows up to the second length fit 32.
_LARGEST_PROXY, _PROXY_LENGTH = 32_000, 46_000
FLOAT32_ROUNDING = 2.0**-24
# A proxy says nothing if its residual may be this share of it, as when a held-out outlier took all
# the bits, or the confounds explain the row. Its error bound is then the whole range of r.
_USELESS_RESIDUAL, _ANY_ERROR = 0.9, 2.0


class SampleRows(NamedTuple):
    """Rows over the whole sample, (row, subject)."""

    values: np.ndarray  # ranks for Spearman
    proxy: np.ndarray
    proxy_sums: np.ndarray  # (row, 2): of the proxy and of its squares

    def part(self, rows: slice) -> "SampleRows":
        return SampleRows(self.values[rows], self.proxy[rows], self.proxy_sums[rows])


class TrainingProxies(NamedTuple):
    """Proxies in each fold. Rows are padded."""

    runs: np.ndarray  # (run, subject, lane): the proxies themselves, side by side
    loadings: np.ndarray  # (fold, 1 + confound, row), the constant first
    scale: np.ndarray  # (fold, row): 1 / length without the confounds; NaN if never selected
    error_bound: np.ndarray  # (fold, row)


def ranks_are_proxies(subjects: int) -> bool:
    return subjects <= _MOST_SUBJECTS_IN_INT32


def _rank_scale(subjects: int) -> float:
    """The most that ranks are multiplied by to give their proxy."""
    return 1.0 if ranks_are_proxies(subjects) else _PROXY_LENGTH / np.sqrt(subjects**3 / 3)


def sample_rows(
    values: np.ndarray,
    ranked: bool,
    ranks: np.ndarray | None = None,
    buffer: np.ndarray | None = None,
) -> SampleRows:
    """``ranks`` saves the sort, if they are known, and the proxy may be put in ``buffer``."""
    subjects = values.shape[1]
    if ranked:
        values = centred_ranks(values) if ranks is None else ranks
    if ranked and ranks_are_proxies(subjects):
        proxy = values
    else:
        proxy = np.empty(values.shape, np.int16) if buffer is None else buffer
        _quantise(values, _rank_scale(subjects) if ranked else np.inf, proxy)
    _sum_proxies(proxy, sums := np.empty((len(proxy), 2)))
    return SampleRows(values, proxy, sums)


def residuals_by_rounding(held_out: HeldOut, subjects: int) -> np.ndarray:
    """The most that rounding to integers leaves in each fold, (fold, 1)."""
    return np.sqrt(subjects - held_out.counts)[:, None] / 2


def residuals_of_ranks(sums: np.ndarray, held_out: HeldOut, subjects: int) -> np.ndarray:
    """Bounds (fold, row), from the sums of the sorted held-out ranks."""
    residuals = np.empty_like(sums[:, 0])
    _rank_residuals(sums, held_out, subjects, residuals)
    if ranks_are_proxies(subjects):
        return residuals
    return _rank_scale(subjects) * residuals + residuals_by_rounding(held_out, subjects)


@kernel(reorder_sums=True)
def _quantise(values: np.ndarray, largest_scale: float, proxy: np.ndarray) -> None:
    for row in range(len(values)):
        total = squares = 0.0
        for subject in range(values.shape[1]):
            total += values[row, subject]
        mean = total / values.shape[1]
        fourths = 0.0
        for subject in range(values.shape[1]):
            square = (values[row, subject] - mean) ** 2
            squares, fourths = squares + square, fourths + square * square
        # The root of the fourth powers bounds the largest value, and vectorises better.
        scale = min(_PROXY_LENGTH / np.sqrt(squares), _LARGEST_PROXY / np.sqrt(np.sqrt(fourths)))
        scale = min(scale, largest_scale) if squares > 0 else 0.0
        for subject in range(values.shape[1]):
            proxy[row, subject] = np.int32(np.rint((values[row, subject] - mean) * scale))


@kernel(reorder_sums=True)
def _rank_residuals(sums: np.ndarray, held_out: HeldOut, subjects: int, out: np.ndarray) -> None:
    for fold in range(len(out)):
        for row in range(out.shape[1]):
            out[fold, row] = rank_residual(sums[fold], row, held_out.counts[fold], subjects)


@kernel(reorder_sums=True)
def _sum_proxies(proxy: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(proxy)):
        squares = dot_of_ranks(proxy[row], proxy[row])
        # A row that is constant throughout is never selected, and needn't be settled.
        sums[row, 0], sums[row, 1] = proxy[row].sum(), squares if squares else np.nan


@inlined(reorder_sums=True)
def dot_of_ranks(left: np.ndarray, right: np.ndarray) -> float:
    """The sum of products of ranks or proxies, in 32 bits if it fits, which vectorises best."""
    small, large = np.int32(0), 0.0
    if len(left) <= _MOST_SUBJECTS_IN_INT32:
        for subject in range(len(left)):
            small = np.int32(small + left[subject] * right[subject])
    else:
        for subject in range(len(left)):
            large += np.float64(left[subject]) * right[subject]
    return small + large


@kernel(reorder_sums=True)
def measure_residuals(
    scores: SampleRows,
    sums: np.ndarray,
    members: np.ndarray,
    counts: np.ndarray,
    exact: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """The residuals themselves, from the held-out sums and the training members' exact ranks."""
    for row in range(len(scores.proxy)):
        for fold in range(len(sums)):
            ranks, proxy = exact[fold, row, : counts[fold]], scratch[: counts[fold]]
            for member in range(len(proxy)):
                proxy[member] = scores.proxy[row, members[fold, member]]
            explained = dot_of_ranks(ranks, proxy) ** 2 / max(dot_of_ranks(ranks, ranks), 1.0)
            total = scores.proxy_sums[row, 0] - sums[fold, 0, row]
            squares = scores.proxy_sums[row, 1] - sums[fold, 1, row]
            out[fold, row] = np.sqrt(max(squares - total**2 / counts[fold] - explained, 0.0))


@kernel(reorder_sums=True)
def bound_errors(
    scores: SampleRows,
    sums: np.ndarray,
    counts: np.ndarray,
    residuals: np.ndarray,
    bases: np.ndarray,
    out: TrainingProxies,
) -> None:
    """Fill in all but the runs, from the held-out sums, which are spoiled."""
    proxy = scores.proxy
    for fold in range(len(sums)):
        squares, left, root = sums[fold, 1], sums[fold, 2], np.sqrt(counts[fold])
        for row in range(len(proxy)):
            loading = (scores.proxy_sums[row, 0] - sums[fold, 0, row]) / root
            squares[row] = scores.proxy_sums[row, 1] - squares[row]
            out.loadings[fold, 0, row], left[row] = loading, squares[row] - loading**2
        for confound in range(bases.shape[1]):
            for row in range(len(proxy)):
                loading = 0.0
                for subject in range(proxy.shape[1]):
                    loading += proxy[row, subject] * bases[fold, confound, subject]
                out.loadings[fold, 1 + confound, row] = loading
                left[row] -= loading**2
        rounding = (4 * bases.shape[1] + 16) * FLOAT32_ROUNDING
        for row in range(len(proxy)):
            scale, bound = scale_and_bound(squares[row], left[row], residuals[fold, row], rounding)
            out.scale[fold, row], out.error_bound[fold, row] = scale, bound
        for row in range(len(proxy), out.scale.shape[1]):
            out.scale[fold, row] = np.nan


@inlined(reorder_sums=True)
def scale_and_bound(
    squares: float, left: float, residual: float, rounding: float
) -> tuple[float, float]:
    """From a proxy's sum of squares, and what is left of it without the mean and the confounds."""
    scale = 1 / np.sqrt(left)
    sine = residual * scale
    if sine < _USELESS_RESIDUAL:
        # The chord of that angle is at most this.
        return scale, sine * (1 + sine**2 / 2) + rounding * squares * scale**2
    # Every comparison with NaN fails, so such a row is never selected.
    return np.nan if np.isnan(squares) else 0.0, _ANY_ERROR
