"""CPM for many columns at once: select, fit and predict in each fold of a repeat."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.prediction.learners import LEARNERS
from hpcpm.connectome.prediction.learners.base import (
    FoldData,
    Learner,
    LinearModel,
    SelectingLearner,
)
from hpcpm.connectome.screening.cutoffs import critical_r, top_cutoffs
from hpcpm.connectome.screening.proxies import SampleRows, sample_rows
from hpcpm.connectome.screening.selection_codes import as_bits, as_codes, as_flags, selected_at
from hpcpm.connectome.screening.selector import Selector
from hpcpm.connectome.screening.slabs import Slab, slabs_by_fold
from hpcpm.connectome.screening.strengths import StrengthBuffer, Strengths
from hpcpm.connectome.screening.training_scores import TrainingSets
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import Split, deal_folds, splits_of

#: Folds that share one pass over the edges.
FOLDS_AT_ONCE = 10
# Strengths are fitted in pieces that stay in the CPU's cache.
_BYTES_AT_ONCE = 2**21

#: An index into (column, level).
Place = tuple[int | slice, ...]


@dataclass(frozen=True)
class Variant:
    """How to select and fit. Levels run from the loosest to the strictest.

    A field with the name of a keyword of ``cpm`` is given that keyword's value.
    """

    correlation: str
    model: str
    tune: bool
    inner_folds: int
    seed: int
    pooling: scoring.Pooling
    thresholds: tuple[float, ...]
    is_binary: bool
    #: Shares of the edges to keep at each end. If there are any, they take the thresholds' place.
    sparsities: tuple[float, ...] = ()

    @property
    def ranked(self) -> bool:
        return self.correlation == "spearman"

    @property
    def learner(self) -> Learner:
        return LEARNERS[self.model]

    @property
    def levels(self) -> int:
        return len(self.sparsities or self.thresholds) if self.has_levels else 1

    @property
    def has_levels(self) -> bool:
        return self.learner.selects and not self.tune


class Memo:
    """The last value of each kind, which a worker's threads share. It pickles empty."""

    def __init__(self) -> None:
        self._lock, self._kept = threading.Lock(), dict[str, tuple[Any, Any]]()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()

    def recall(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        with self._lock:
            if kind not in self._kept or self._kept[kind][0] != key:
                self._kept = {k: kept for k, kept in self._kept.items() if kept[0] == key}
                self._kept[kind] = key, compute()
            return self._kept[kind][1]


class Edges(NamedTuple):
    """One connectome of one sample, and the memory that its fits reuse."""

    slabs: Iterable[Slab]
    usable: np.ndarray  # (edge,) bool
    has_gaps: bool  # which each fold fills for itself
    buffer: StrengthBuffer
    memo: Memo

    def top_counts(self, sparsities: Sequence[float]) -> list[int]:
        return [max(1, round(share * self.usable.sum())) for share in sparsities]


class FoldResult(NamedTuple):
    """One fold's test subjects. Arrays end in their axis."""

    subjects: np.ndarray
    predicted: np.ndarray  # (column, level, network, subject); log odds for a binary outcome
    observed: np.ndarray  # (column, 1, 1, subject), without the confounds
    base_rate: np.ndarray  # (column, 1, 1, 1): the mean in training
    edges: np.ndarray  # (column, level, network)

    def of_whole_model(self) -> "FoldResult":
        """Only the last network."""
        return self._replace(predicted=self.predicted[..., -1:, :], edges=self.edges[..., -1:])

    def beyond_base_rate(self) -> np.ndarray:
        """Log odds that can be pooled: the more cases a fold tests, the fewer it trained on."""
        departures = self.predicted - special.logit(self.base_rate)
        return np.where((self.edges[..., None] > 0) & np.isfinite(departures), departures, 0)


class RepeatResult(NamedTuple):
    """One repeat's out-of-fold results."""

    folds: list[FoldResult]
    chosen_level: np.ndarray  # (fold, column), by the inner CV
    times_selected: np.ndarray  # (counted column, level, sign, edge)
    strengths: np.ndarray  # (counted column, level, sign, subject), while held out
    pooling: scoring.Pooling

    def score(self, binary: bool) -> tuple[np.ndarray, np.ndarray]:
        """rho or AUC: the repeat's, and each fold's."""
        measure, chance = (scoring.auc, 0.5) if binary else (scoring.rho, 0.0)
        _, predicted, observed, *_ = zip(*self.folds, strict=True)
        if binary and self.pooling != "repeat":
            predicted = tuple(fold.beyond_base_rate() for fold in self.folds)
        score, by_fold = scoring.score_repeat(measure, predicted, observed, pooling=self.pooling)
        return self._with_no_edge_at(chance, score), by_fold

    def score_given(self, covariates: Covariates) -> np.ndarray:
        tests, predicted, observed, *_ = zip(*self.folds, strict=True)
        score = scoring.score_given(covariates, predicted, observed, tests, self.pooling)
        return self._with_no_edge_at(0, score)

    def _with_no_edge_at(self, chance: float, score: np.ndarray) -> np.ndarray:
        """Pooled training means run against the outcome, but an empty model predicts nothing."""
        return np.where(sum(fold.edges for fold in self.folds), score, chance)

    def accuracy(self, binary: bool, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """r2 or balanced accuracy: the repeat's, and each fold's."""
        observed = [fold.observed[columns] for fold in self.folds]
        predicted = [fold.predicted[columns] for fold in self.folds]
        if binary:
            base_rates = (fold.base_rate[columns] for fold in self.folds)
            predicted = list(map(scoring.call_cases, predicted, base_rates))
        measure = scoring.balanced_accuracy if binary else scoring.r2
        return scoring.score_repeat(
            measure, predicted, observed, pooling=self.pooling, few_columns=True
        )

    def by_subject(self, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """Predicted (column, level, network, subject) and observed (column, subject)."""
        order = np.argsort(np.concatenate([fold.subjects for fold in self.folds]))
        predicted = np.concatenate([fold.predicted[columns] for fold in self.folds], axis=-1)
        observed = np.concatenate([fold.observed[columns, 0, 0] for fold in self.folds], axis=-1)
        return predicted[..., order], observed[..., order]


@dataclass(frozen=True)
class PredictionProblem:
    """One sample's edges, the columns to predict from them, and how.

    The edges of several connectomes are numbered one after another. Each selects its own.
    """

    connectomes: Sequence[Edges]
    outcomes: np.ndarray  # (column, subject)
    confounds: Covariates
    families: np.ndarray
    variant: Variant
    #: (column, edge): the edges that each column may use, if not all.
    allowed: np.ndarray | None = None

    @cached_property
    def scores(self) -> SampleRows:
        return sample_rows(self.outcomes, self.variant.ranked)

    @property
    def spans(self) -> list[slice]:
        """Each connectome's edges."""
        stops = itertools.accumulate((len(edges.usable) for edges in self.connectomes), initial=0)
        return [slice(*ends) for ends in itertools.pairwise(stops)]

    @property
    def edge_count(self) -> int:
        return self.spans[-1].stop

    @property
    def learner(self) -> SelectingLearner:
        assert isinstance(self.variant.learner, SelectingLearner)
        return self.variant.learner

    def repeats(self, folds: Mapping[int, np.ndarray], counted: int = 0) -> Iterator[RepeatResult]:
        """Run these numbered repeats, and count the selections of the first ``counted`` columns."""
        return (self._cross_validate(fold_of, number, counted) for number, fold_of in folds.items())

    def _cross_validate(self, fold_of: np.ndarray, repeat: int, counted: int) -> RepeatResult:
        splits, levels, learner = splits_of(fold_of), self.variant.levels, self.learner
        signs_in_networks = np.transpose(list(learner.networks.values()))
        kept = len(self.outcomes) if learner.needs == "edges" else 0
        times_selected = np.zeros((counted, levels, 2, self.edge_count), np.uint32)
        held_out = np.full((counted, levels, 2, len(fold_of)), np.nan)
        tested, chosen_levels = [], []
        for first in range(0, len(splits), FOLDS_AT_ONCE):
            some = splits[first : first + FOLDS_AT_ONCE]
            keys = [(repeat, first + place) for place in range(len(some))]
            cutoffs, chosen = self.cutoffs(self.scores, some, keys)
            chosen_levels.append(chosen)
            strengths, codes = self.select(self.scores, some, cutoffs, kept, times_selected)
            for fold, split in enumerate(some):
                edges = sum(own.edge_counts(fold) for own in strengths) @ signs_in_networks
                sums = side_by_side(strengths, fold)
                if len(strengths) == 1:  # a joint model has no one strength
                    held_out[..., split.test] = sums[:counted, ..., split.test]
                tested.append(self._test(split, sums, codes[fold], edges))
        chosen = np.concatenate(chosen_levels)
        return RepeatResult(tested, chosen, times_selected, held_out, self.variant.pooling)

    def targets(self, outcomes: np.ndarray, training: np.ndarray) -> np.ndarray:
        """What is fitted and scored: the outcomes without the confounds, or else their classes."""
        return outcomes if self.variant.is_binary else self.confounds.remove(outcomes, training)

    def _test(
        self, split: Split, strengths: np.ndarray, codes: np.ndarray, edges: np.ndarray
    ) -> FoldResult:
        training, test = split
        outcomes = self.targets(self.outcomes, training)
        predicted = np.empty((*edges.shape, len(test)))
        for where, model, predictors in self.fit(strengths, codes, outcomes, training):
            predicted[where] = model.predict(predictors.take(test, axis=-1))
        observed, base_rate = outcomes.take(test, axis=-1), outcomes @ training / training.sum()
        return FoldResult(
            test, predicted, observed[:, None, None], base_rate.reshape(-1, 1, 1, 1), edges
        )

    def cutoffs(
        self, scores: SampleRows, splits: Sequence[Split], keys: Sequence[tuple[int, ...]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cutoffs (connectome, fold, column, sign, level), and which candidate a tuned one was."""
        variant, shape = self.variant, (len(splits), len(self.outcomes))
        cutoffs = np.empty(
            (len(self.connectomes), *shape, 2, len(variant.sparsities or variant.thresholds))
        )
        for part, edges in enumerate(self.connectomes if variant.sparsities else ()):
            counts = edges.top_counts(variant.sparsities)
            largest = np.full((*shape, 2, max(counts)), -np.inf)
            for selector, slab, folds, allowed in self._selectors(part, scores, splits):
                selector.keep_largest(slab, largest[folds], allowed)
            cutoffs[part] = top_cutoffs(largest, counts)
        if not variant.sparsities:
            training = TrainingSets(splits, self.confounds, variant.ranked)
            cutoffs[:] = critical_r(training.degrees_of_freedom, variant.thresholds)[:, None, None]
        if not variant.tune:
            return cutoffs, np.zeros(shape, np.int64)
        best = np.stack([self._tune(*fold) for fold in zip(splits, keys, strict=True)])
        return np.take_along_axis(cutoffs, best[None, ..., None, None], axis=-1), best

    def _selectors(
        self, part: int, scores: SampleRows, splits: Sequence[Split]
    ) -> Iterator[tuple[Selector, Slab, slice, np.ndarray | None]]:
        """A connectome's slabs, each with its Selector, its folds and its allowed edges."""
        selectors: dict[tuple[int, int], Selector] = {}
        slabs, ranked = self.connectomes[part].slabs, self.variant.ranked
        for slab, folds in slabs_by_fold(slabs, splits, ranked):
            if (key := (folds.start, folds.stop)) not in selectors:
                selectors[key] = Selector(splits[folds], self.confounds, ranked, scores)
            if (allowed := self.allowed) is not None:
                allowed = as_bits(allowed[:, self.spans[part]][:, slab.where])
            yield selectors[key], slab, folds, allowed

    def _tune(self, split: Split, key: tuple[int, ...]) -> np.ndarray:
        """Each column's level at which the whole model scores best; the loosest, if several tie."""
        fold_of = np.full(len(split.training), -1)
        families, variant = self.families[split.training], self.variant
        fold_of[split.training] = deal_folds(families, variant.inner_folds, variant.seed, *key)
        untuned = replace(self, variant=replace(variant, tune=False))
        inner = untuned._cross_validate(fold_of, 0, 0)
        whole_models = [fold.of_whole_model() for fold in inner.folds]
        score, _ = inner._replace(folds=whole_models).score(variant.is_binary)
        return score[..., -1].round(9).argmax(axis=1)

    def select(
        self,
        scores: SampleRows,
        splits: Sequence[Split],
        cutoffs: np.ndarray,
        kept: int,
        times_selected: np.ndarray | None = None,
    ) -> tuple[list[Strengths], np.ndarray]:
        """Each connectome's strengths, and the codes (fold, column, edge) of ``kept`` columns.

        The first columns' selections are added to ``times_selected`` (column, level, sign, edge).
        """
        (columns, subjects), levels = self.outcomes.shape, self.variant.levels
        strengths, record = [], np.zeros((len(splits), kept, self.edge_count), np.uint8)
        for part, (edges, own) in enumerate(zip(self.connectomes, self.spans, strict=True)):
            strengths.append(Strengths(len(splits), columns, levels, subjects, edges.buffer))
            for selector, slab, folds, allowed in self._selectors(part, scores, splits):
                selected = selector.select(slab, cutoffs[part, folds], allowed)
                strengths[part].add(slab.values, selected, folds.start)
                if kept:
                    codes = as_codes(selected[:, :, :kept], len(slab.edges))
                    record[folds, :, own][..., slab.where] = codes
                if times_selected is not None and len(times_selected):
                    flags = as_flags(selected[:, :, : len(times_selected)], len(slab.edges))
                    times_selected[..., own][..., slab.where] += flags.sum(axis=0, dtype=np.uint8)
            strengths[part].finish()
        return strengths, record

    def fit(
        self, strengths: np.ndarray, codes: np.ndarray, outcomes: np.ndarray, training: np.ndarray
    ) -> Iterator[tuple[Place, LinearModel, np.ndarray]]:
        """Yield each model's place, the model, and its predictors."""
        learner, binary = self.learner, self.variant.is_binary
        for where, values, negative in self._predictors(strengths, codes, training):
            predictors = self.confounds.remove(values, training)
            data = FoldData(
                predictors, negative, outcomes[where[0]], training, binary, self.confounds
            )
            yield where, learner.fit(data), predictors

    def _predictors(
        self, strengths: np.ndarray, codes: np.ndarray, training: np.ndarray
    ) -> Iterator[tuple[Place, np.ndarray, np.ndarray]]:
        """What the learner needs for each fit, and which of those predictors are negative."""
        if self.variant.learner.needs == "strengths":
            step = max(1, _BYTES_AT_ONCE // strengths[0].nbytes)
            for some in (slice(first, first + step) for first in range(0, len(strengths), step)):
                yield (some,), strengths[some], np.tile([False, True], len(self.connectomes))
            return
        used, levels = np.flatnonzero(codes.any(axis=0)), self.variant.levels
        values = self.values_of(used, training)
        for column, level in np.ndindex(len(codes), levels):
            positive, negative = selected_at(codes[column, used], levels)[level]
            members = positive | negative
            yield (column, level), values[members], negative[members]

    def values_of(self, edges: np.ndarray, training: np.ndarray) -> np.ndarray:
        """Some edges, in increasing order, as this fold sees them: (edge, subject)."""
        values = np.empty((len(edges), len(training)), np.float32)
        for _, positions, slab_values in self.pieces(training):
            _, wanted, found = np.intersect1d(edges, positions, True, return_indices=True)
            values[wanted] = slab_values[found]
        return values

    def pieces(self, training: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each slab's connectome, edges and values. An edge with gaps is 0, then comes filled."""
        split = Split(training, np.arange(0))
        for part, (edges, own) in enumerate(zip(self.connectomes, self.spans, strict=True)):
            for slab, _ in slabs_by_fold(edges.slabs, [split], ranked=False):
                yield part, own.start + slab.edges, slab.values


def side_by_side(strengths: Sequence[Strengths], fold: int) -> np.ndarray:
    """(column, level, strength, subject), with each connectome's two signs in turn."""
    sums = [own.of(fold) for own in strengths]
    return sums[0] if len(sums) == 1 else np.concatenate(sums, axis=2)
