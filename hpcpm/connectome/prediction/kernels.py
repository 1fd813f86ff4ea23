"""Prediction from all edges at once, through the correlations between subjects' connectomes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.prediction.crossvalidation import PredictionProblem
from hpcpm.connectome.prediction.edges import Edges
from hpcpm.connectome.prediction.fold_results import FoldResult, RepeatResult
from hpcpm.connectome.prediction.learners.base import KernelFold, KernelLearner, Spectrum
from hpcpm.connectome.screening.slabs import fill_with_mean
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import Split, splits_of, whole_sample

#: Repeats share the learner's set-up, as many as keep to this number of values, and at least ten.
VALUES_AT_ONCE, REPEATS_AT_ONCE = 2**24, 10
# A connectome is flat if its mean leaves less than this share of its squares.
_NOTHING_LEFT = 1e-13

#: Some edges' positions, and their values (edge, subject).
Piece = tuple[np.ndarray, np.ndarray]


def scale_of(sums: np.ndarray, squares: np.ndarray, edges: np.ndarray | int) -> np.ndarray:
    """1 / the SD of each subject's edges, and 0 for a flat connectome."""
    left = squares - sums**2 / np.maximum(edges, 1)
    return np.sqrt(edges / np.where(left > _NOTHING_LEFT * squares, left, np.inf))


def _complete(edges: Edges) -> Iterator[Piece]:
    for slab in edges.slabs:
        kept = edges.usable[slab.where].copy()
        if slab.gaps is not None:
            kept &= ~np.isin(slab.edges, slab.gaps[0])
        yield slab.edges[kept], slab.values[kept].astype(float)


def _filled(edges: Edges, training: np.ndarray) -> Iterator[Piece]:
    for positions, values in (slab.gaps for slab in edges.slabs if slab.gaps is not None):
        kept = edges.usable[positions]
        # The mean of an edge that one subject has is their value, and a final model would keep it.
        is_shared = np.isfinite(values[kept]).sum(axis=1, where=training, keepdims=True) > 1
        filled = fill_with_mean(values[kept], training)
        yield positions[kept], np.where(is_shared, filled, 0).astype(float)


def pieces_of(edges: Edges, training: np.ndarray) -> Iterator[Piece]:
    """Every usable edge, with any gaps filled from these subjects."""
    return itertools.chain(_complete(edges), _filled(edges, training) if edges.has_gaps else ())


class _Moments(NamedTuple):
    """Sums over edges, of each subject's values and of each pair of subjects' products."""

    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, pieces: Iterator[Piece], subjects: int) -> "_Moments":
        sums, products = np.zeros(subjects), np.zeros((subjects, subjects))
        for _, values in pieces:
            sums += values.sum(axis=0)
            products += values.T @ values
        return cls(sums, products)

    def as_correlations(self, edges: int) -> np.ndarray:
        """In place of the products."""
        sums, products = self
        scale = scale_of(sums, products.diagonal(), edges) / np.sqrt(max(edges, 1))
        products -= np.outer(sums, sums / max(edges, 1))
        products *= scale
        return np.multiply(products, scale[:, None], out=products)


def _spectrum(kernel: np.ndarray, among: np.ndarray) -> Spectrum:
    values, vectors = np.linalg.eigh(kernel if among.all() else kernel[np.ix_(among, among)])
    return Spectrum(np.maximum(values, 0), vectors)


class KernelProblem(PredictionProblem):
    """A subject's edges are standardised among themselves, so no fold changes the kernel.

    Only filled gaps do, and then each fold has its own.
    """

    @property
    def _learner(self) -> KernelLearner:
        assert isinstance(self.variant.learner, KernelLearner)
        return self.variant.learner

    def repeats(self, folds: Mapping[int, np.ndarray], counted: int = 0) -> Iterator[RepeatResult]:
        """The same subjects must take part in all of these repeats."""
        step = max(REPEATS_AT_ONCE, VALUES_AT_ONCE // self._values_in_a_repeat(folds))
        every = list(folds.values())
        for some in (every[first : first + step] for first in range(0, len(every), step)):
            splits = [splits_of(fold_of) for fold_of in some]
            departures = self._departures(list(itertools.chain(*splits)), some[0] >= 0)
            for own in splits:
                yield RepeatResult(
                    [self._tested(split, next(departures)) for split in own],
                    np.zeros((len(own), len(self.outcomes)), np.int64),
                    np.zeros((counted, 1, 2, 0), np.uint32),
                    np.full((counted, 1, 2, len(some[0])), np.nan),
                    self.variant.pooling,
                )

    def _values_in_a_repeat(self, folds: Mapping[int, np.ndarray]) -> int:
        """Its predictions, and each fold's basis and that basis's product with the inverse."""
        (fold_of, *_), (columns, subjects) = folds.values(), self.outcomes.shape
        free = 1 + len(self.confounds.design(np.ones(subjects, bool)))
        return subjects * (columns + 3 * free * int(fold_of.max() + 1))

    def _tested(self, split: Split, departures: np.ndarray) -> FoldResult:
        outcomes = self.targets(self.outcomes, split.training)
        mean = (outcomes @ split.training / split.training.sum()).reshape(-1, 1, 1, 1)
        departures = departures[:, None, None]
        is_binary = self.variant.is_binary
        predicted = scoring.as_log_odds(departures, mean) if is_binary else mean + departures
        usable = np.concatenate([edges.usable for edges in self.connectomes])
        count = np.count_nonzero(usable if self.allowed is None else usable & self.allowed, axis=-1)
        edges = np.broadcast_to(count, len(outcomes))[:, None, None]
        observed = outcomes.take(split.test, axis=-1)[:, None, None]
        return FoldResult(split.test, predicted, observed, mean, edges)

    def _departures(self, splits: Sequence[Split], among: np.ndarray) -> Iterator[np.ndarray]:
        """Each split's predictions (column, test subject), less its training mean."""
        if self.allowed is not None:
            yield from self._departures_by_lesion(self.allowed, splits, among)
            return
        outcomes, confounds = self.outcomes.compress(among, axis=1), self.confounds.of(among)
        places = np.cumsum(among) - 1
        for spectrum, some in self._spectra(splits, among):
            folds = [_fold(confounds, split.training[among], places[split.test]) for split in some]
            yield from self._learner.departures(spectrum, outcomes, folds)

    def _departures_by_lesion(
        self, allowed: np.ndarray, splits: Sequence[Split], among: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Neighbouring columns that may use the same edges share a kernel."""
        firsts = np.flatnonzero(np.append(True, np.diff(allowed, axis=0).any(axis=1)))
        parts = []
        for first, outcomes in zip(firsts, np.split(self.outcomes, firsts[1:]), strict=True):
            connectomes = [
                edges._replace(usable=edges.usable & allowed[first, own])
                for edges, own in zip(self.connectomes, self.spans, strict=True)
            ]
            lesioned = replace(self, connectomes=connectomes, outcomes=outcomes, allowed=None)
            parts.append(list(lesioned._departures(splits, among)))
        return map(np.concatenate, zip(*parts, strict=True))

    def _spectra(
        self, splits: Sequence[Split], among: np.ndarray
    ) -> Iterator[tuple[Spectrum, Sequence[Split]]]:
        """Each kernel's decomposition, with the splits that it serves."""
        subjects, memo = len(among), self.connectomes[0].memo
        counts = [int(edges.usable.sum()) for edges in self.connectomes]
        complete = (_Moments.of(_complete(edges), subjects) for edges in self.connectomes)

        def mean_kernel(each: Iterator[_Moments]) -> np.ndarray:
            return sum(map(_Moments.as_correlations, each, counts), np.zeros(1)) / len(counts)

        def with_gaps(edges: Edges, rest: _Moments, training: np.ndarray) -> _Moments:
            return _Moments(*map(np.add, rest, _Moments.of(_filled(edges, training), subjects)))

        if any(edges.has_gaps for edges in self.connectomes):
            kept = list(complete)
            for split in splits:
                filled = map(with_gaps, self.connectomes, kept, itertools.repeat(split.training))
                yield _spectrum(mean_kernel(filled), among), [split]
            return
        key = [(id(edges.slabs), edges.usable.tobytes()) for edges in self.connectomes]
        kernel = memo.recall("kernel", key, lambda: mean_kernel(complete))
        if among.all():
            yield memo.recall("spectrum", key, lambda: _spectrum(kernel, among)), splits
        else:
            yield _spectrum(kernel, among), splits

    def final_models(self) -> dict[str, np.ndarray]:
        """As ``fit_final_models`` gives them, but with weights on each subject's z-scores."""
        split = whole_sample(self.outcomes.shape[1])
        ((spectrum, _),) = self._spectra([split], split.training)
        fold = _fold(self.confounds, *split)
        coefficients = self._learner.coefficients(spectrum, self.outcomes, fold)
        centres = self.outcomes.mean(axis=1, keepdims=True)
        if self.variant.is_binary:
            chances, centres = centres, scoring.as_log_odds(0, centres)
            coefficients = scoring.as_log_odds(coefficients, chances) - centres
        weights, means = np.zeros((len(centres), self.edge_count)), np.zeros(self.edge_count)
        fitted = np.zeros(self.outcomes.shape)
        for edges, own in zip(self.connectomes, self.spans, strict=True):
            count, (sums, squares) = int(edges.usable.sum()), np.zeros((2, len(split.training)))
            for positions, values in pieces_of(edges, split.training):
                sums += values.sum(axis=0)
                squares += np.einsum("es,es->s", values, values)
                means[own][positions] = values.mean(axis=1)
            for positions, values in pieces_of(edges, split.training):
                scores = (values - sums / count) * scale_of(sums, squares, count)
                slopes = coefficients @ scores.T / (count * len(self.connectomes))
                weights[:, own][:, positions] = slopes
                fitted += slopes @ scores
        usable = np.concatenate([edges.usable for edges in self.connectomes])
        outcome, edge = np.nonzero(np.broadcast_to(usable, weights.shape))
        return {
            "intercept": (centres[:, 0] - fitted.mean(axis=1)).reshape(1, -1, 1, 1),
            "centre": centres[:, 0],
            "place": np.column_stack([0 * edge, outcome, 0 * edge, edge]),
            "weight": weights[outcome, edge, None],
            "mean": means[edge],
            "fitted": fitted[:, None],
        }


def _fold(confounds: Covariates, training: np.ndarray, test: np.ndarray) -> KernelFold:
    constant, basis = training / np.sqrt(training.sum()), confounds.basis(training, ranked=False)
    # The basis is 0 for the test subjects, so their residuals are minus its values there.
    in_test = -confounds.remove(basis, training)[:, test] if len(basis) else basis[:, test]
    in_test = np.vstack([np.full(len(test), constant.max()), in_test])
    return KernelFold(test, np.vstack([constant, basis]), in_test)
