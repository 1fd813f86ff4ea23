"""Edges and outcomes as each fold's training subjects see them.

Both are rows, and are treated alike. Beside its proxy, a row has *exact* scores: its ranks among
the training subjects, or the values themselves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import inlined, kernel
from hpcpm.connectome.screening import proxies
from hpcpm.connectome.screening.fold_ranks import Reranking, plan_reranking, rerank
from hpcpm.connectome.screening.held_out import HeldOut, sum_held_out
from hpcpm.connectome.screening.proxies import SampleRows, TrainingProxies, dot_of_ranks
from hpcpm.connectome.screening.simd import EDGE_LANES, SUBJECT_LANES, aligned_zeros, padded
from hpcpm.connectome.screening.transposing import in_runs
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import Split

# A row is constant if the confounds leave less than this share of its variance.
_NOTHING_LEFT = 1e-12


class TrainingRows(NamedTuple):
    """Exact scores of each fold's training subjects, its *members*, padded with zeros."""

    exact: np.ndarray  # (fold, row, member), centred
    loadings: np.ndarray  # (fold, row, confound)
    scale: np.ndarray  # (fold, row): 1 / length without the confounds; NaN for a constant row


class Folds(NamedTuple):
    members: np.ndarray  # (fold, member): the training subjects, and others as padding
    counts: np.ndarray  # (fold,)
    bases: np.ndarray  # (fold, confound, member): orthonormal


class TrainingSets:
    """The training subjects of some folds of one repeat, and their confounds."""

    def __init__(self, splits: Sequence[Split], confounds: Covariates, ranked: bool) -> None:
        self.ranked = ranked
        self.trains = np.array([split.training for split in splits])  # (fold, subject)
        self.counts, subjects = self.trains.sum(axis=1), self.trains.shape[1]
        held_out = self.trains.argsort(kind="stable").astype(np.uint32)
        self._held_out = HeldOut(held_out, subjects - self.counts)
        bases = [confounds.basis(split.training, ranked) for split in splits]
        self.bases = np.zeros((len(splits), max(map(len, bases)), subjects))
        for place, basis in enumerate(bases):
            self.bases[place, : len(basis)] = basis
        members = (~self.trains).argsort(kind="stable")[:, : self.counts.max()].astype(np.uint32)
        of_members = np.take_along_axis(self.bases, members[:, None], axis=2)
        self.folds = Folds(members, self.counts, np.ascontiguousarray(of_members))
        self.degrees_of_freedom = self.counts - 2 - [len(basis) for basis in bases]
        self._scratch = aligned_zeros((self._held_out.counts.max(), EDGE_LANES), np.int16)
        self.reranking = plan_reranking(self._held_out, subjects) if ranked else None

    def allocate_rows(self, folds: int, count: int) -> TrainingRows:
        _, confounds, size = self.folds.bases.shape
        dtype = (np.int16 if size < 2**15 else np.float32) if self.ranked else np.float64
        return TrainingRows(
            aligned_zeros((folds, count, padded(size, SUBJECT_LANES)), dtype),
            np.zeros((folds, count, confounds)),
            np.zeros((folds, count)),
        )

    def allocate_proxies(self, count: int) -> TrainingProxies:
        (folds, confounds, size), width = self.bases.shape, padded(count, EDGE_LANES)
        return TrainingProxies(
            aligned_zeros((width // EDGE_LANES, size, EDGE_LANES), np.int16),
            np.zeros((folds, 1 + confounds, width), np.float32),
            np.zeros((folds, width), np.float32),
            np.zeros((folds, width), np.float32),
        )

    def by_subject(self, rows: TrainingRows) -> np.ndarray:
        """The exact scores as (fold, row, subject), with 0 for those who don't train."""
        spread = np.zeros((*rows.scale.shape, self.trains.shape[1]), rows.exact.dtype)
        for fold, count in enumerate(self.counts):
            spread[fold][:, self.trains[fold]] = rows.exact[fold, :, :count]
        return spread

    def rows(self, scores: SampleRows) -> TrainingRows:
        rows = self.allocate_rows(len(self.counts), len(scores.values))
        _fill_rows(scores.values, self.folds, self.reranking, rows)
        return rows

    def proxies(
        self, scores: SampleRows, rows: TrainingRows | None, buffer: TrainingProxies | None = None
    ) -> TrainingProxies:
        """Given all their exact ``rows``, the error bounds are tighter, above all with ties."""
        count, subjects = scores.proxy.shape
        found = buffer or self.allocate_proxies(count)
        by_sorting = self.ranked and rows is None
        sums = self._sum_held_out(scores.proxy, found.runs, by_sorting)
        if by_sorting:
            of_ranks = sums
            if not proxies.ranks_are_proxies(subjects):
                runs = np.empty(found.runs.shape, scores.values.dtype)
                of_ranks = self._sum_held_out(scores.values, runs, sort=True)
            residuals = proxies.residuals_of_ranks(of_ranks, self._held_out, subjects)
        else:
            residuals = np.empty(found.scale.shape)
            residuals[:] = proxies.residuals_by_rounding(self._held_out, subjects)
        if self.ranked and rows is not None:
            members, gathered = self.folds.members, np.empty(subjects, np.int16)
            exact = rows.exact
            proxies.measure_residuals(
                scores, sums, members, self.counts, exact, gathered, residuals
            )
        proxies.bound_errors(scores, sums, self.counts, residuals, self.bases, found)
        if rows is not None:
            found.scale[:, :count][np.isnan(rows.scale[:, :count])] = np.nan
        return found

    def _sum_held_out(self, rows: np.ndarray, runs: np.ndarray, sort: bool) -> np.ndarray:
        in_runs(rows, runs)
        sums = np.empty((len(self.counts), 3, len(runs) * EDGE_LANES))
        scratch = self._scratch.astype(rows.dtype, copy=False)
        sum_held_out(runs[: -(-len(rows) // EDGE_LANES)], self._held_out, sort, scratch, sums)
        return sums


@kernel(reorder_sums=True)
def _fill_rows(
    values: np.ndarray, folds: Folds, reranking: Reranking | None, rows: TrainingRows
) -> None:
    for row in range(len(values)):
        for fold in range(len(folds.counts)):
            fill_row(values[row], folds, reranking, fold, rows, (fold, row))


@inlined(reorder_sums=True)
def fill_row(
    values: np.ndarray,
    folds: Folds,
    reranking: Reranking | None,
    fold: int,
    rows: TrainingRows,
    place: tuple[int, int],
) -> None:
    """Put one row's exact scores in a fold at this place. With ``reranking``, they are ranks."""
    exact, members = rows.exact[place], folds.members[fold, : folds.counts[fold]]
    for spare in range(len(members), folds.members.shape[1]):  # a larger fold may have used it
        exact[spare] = 0
    if reranking is None:
        _centre(values, members, exact)
        squares = _dot(exact, exact)
    else:
        rerank(values, reranking, fold, members, exact)
        squares = dot_of_ranks(exact, exact)
    left = squares
    for confound in range(folds.bases.shape[1]):  # iterating over the rows would not vectorise
        rows.loadings[place][confound] = loading = _dot(folds.bases[fold, confound], exact)
        left -= loading**2
    rows.scale[place] = 1 / np.sqrt(left) if left > _NOTHING_LEFT * squares else np.nan


@inlined(reorder_sums=True)
def _centre(values: np.ndarray, members: np.ndarray, centred: np.ndarray) -> None:
    # Measured from one of its own values, a constant row is exactly 0, and a large mean is gone.
    origin, total = np.float64(values[members[0]]), 0.0
    for member in range(len(members)):
        centred[member] = values[members[member]] - origin
    for member in range(len(members)):
        total += centred[member]
    for member in range(len(members)):
        centred[member] -= total / len(members)


@inlined(reorder_sums=True)
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for subject in range(len(left)):
        total += left[subject] * right[subject]
    return total
