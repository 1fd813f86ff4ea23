"""CPM for many columns at once: select, fit and predict in each fold of a repeat."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcpm.connectome.prediction.edges import Edges, HeldEdges
from hpcpm.connectome.prediction.fold_results import FoldFit, FoldResult, RepeatResult, score_folds
from hpcpm.connectome.prediction.learners.base import (
    FoldData,
    LinearModel,
    SelectingLearner,
)
from hpcpm.connectome.prediction.variant import Variant
from hpcpm.connectome.screening.cutoffs import critical_r, top_cutoffs
from hpcpm.connectome.screening.proxies import SampleRows, sample_rows
from hpcpm.connectome.screening.selection_codes import as_bits, as_codes, as_flags, selected_at
from hpcpm.connectome.screening.selector import Selector
from hpcpm.connectome.screening.slabs import Slab, slabs_by_fold
from hpcpm.connectome.screening.strengths import Strengths
from hpcpm.connectome.screening.training_scores import TrainingSets
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import Split, deal_folds, splits_of, whole_sample

#: The most folds of one repeat that are screened together, as a *group*.
FOLDS_AT_ONCE = 10
# Strengths are fitted in pieces that stay in the CPU's cache.
_BYTES_AT_ONCE = 2**21

#: An index into (column, level).
Place = tuple[int | slice, ...]


class _SomeFolds(NamedTuple):
    """Some folds of one repeat."""

    splits: Sequence[Split]
    #: (column, level, sign, edge), to which the first columns' selections are added.
    times_selected: np.ndarray | None = None

    def groups(self) -> Iterator["_SomeFolds"]:
        for first in range(0, len(self.splits), FOLDS_AT_ONCE):
            yield self._replace(splits=self.splits[first : first + FOLDS_AT_ONCE])


def _splits_in(groups: Iterable[_SomeFolds]) -> list[Split]:
    return [split for group in groups for split in group.splits]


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
    #: How many groups of folds share one pass over the edges, which may have to be read for it.
    groups_in_a_pass: int = 1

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
        numbered, step = list(folds.items()), self.groups_in_a_pass
        for first in range(0, len(numbered), step):
            yield from self._cross_validate(dict(numbered[first : first + step]), counted)

    def codes_in_whole_sample(self) -> np.ndarray:
        """(column, edge)"""
        columns, split = len(self.outcomes), whole_sample(self.outcomes.shape[1])
        if self.variant.tune:
            return self._tuned_fit(split, (0, 0), columns).codes
        return self._select([_SomeFolds([split])], columns)[1][0]

    def _cross_validate(self, folds: Mapping[int, np.ndarray], counted: int) -> list[RepeatResult]:
        """All are finished before any is given, since other problems use the same scratch."""
        shape = len(folds), counted, self.variant.levels, 2, self.edge_count
        times_selected = np.zeros(shape, np.uint32)
        repeats = list(map(_SomeFolds, map(splits_of, folds.values()), times_selected))
        fits = (
            (
                self._tuned_fit(split, (number, fold), counted)
                for number, repeat in zip(folds, repeats, strict=True)
                for fold, split in enumerate(repeat.splits)
            )
            if self.variant.tune
            else self._fits(repeats, 0)
        )
        return [
            self._gathered(itertools.islice(fits, len(repeat.splits)), own)
            for repeat, own in zip(repeats, times_selected, strict=True)
        ]

    def _gathered(self, fits: Iterable[FoldFit], times_selected: np.ndarray) -> RepeatResult:
        counted, levels, signs, _ = times_selected.shape
        held_out = np.full((counted, levels, signs, self.outcomes.shape[1]), np.nan)
        tested, chosen = [], []
        for fit in fits:
            tested.append(fit.result)
            chosen.append(fit.chosen_level)
            if self.variant.tune:
                times_selected += selected_at(fit.codes[:counted], levels)
            if len(self.connectomes) == 1:  # a joint model has no one strength
                test = fit.result.subjects
                held_out[..., test] = fit.strengths[:counted, ..., test]
        pooling = self.variant.pooling
        return RepeatResult(tested, np.stack(chosen), times_selected, held_out, pooling)

    def _fits(self, repeats: Sequence[_SomeFolds], kept: int, inner: int = 0) -> Iterator[FoldFit]:
        """At every level, with the codes of at least the first ``kept`` columns.

        The first ``inner`` folds predict only from the whole model, which is the last network.
        """
        columns, learner = len(self.outcomes), self.learner
        signs_in_networks = np.transpose(list(learner.networks.values()))
        kept, unchosen = columns if learner.needs == "edges" else kept, np.zeros(columns, np.int64)
        groups, done = [group for repeat in repeats for group in repeat.groups()], itertools.count()
        for first in range(0, len(groups), self.groups_in_a_pass):
            some = groups[first : first + self.groups_in_a_pass]
            strengths, codes = self._select(some, kept)
            held = self.held_edges(codes)
            for fold, split in enumerate(_splits_in(some)):
                edges = sum(own.edge_counts(fold) for own in strengths) @ signs_in_networks
                sums = side_by_side(strengths, fold)
                networks = slice(-1 if next(done) < inner else 0, None)
                result = self._test(split, sums, codes[fold], held, edges[..., networks], networks)
                yield FoldFit(result, sums, codes[fold], unchosen)
            del held  # or two would be in memory

    @cached_property
    def _untuned(self) -> "PredictionProblem":
        return replace(self, variant=replace(self.variant, tune=False))

    def _tuned_fit(self, split: Split, key: tuple[int, ...], kept: int) -> FoldFit:
        """At the level where the whole model scores best in an inner CV; the loosest, if some tie.

        The fold shares its inner folds' pass over the edges, so it is fitted at every level.
        """
        fold_of = np.full(len(split.training), -1)
        families, variant = self.families[split.training], self.variant
        fold_of[split.training] = deal_folds(families, variant.inner_folds, variant.seed, *key)
        inner = splits_of(fold_of)
        fits = self._untuned._fits([_SomeFolds([*inner, split])], kept, inner=len(inner))
        results = [next(fits).result for _ in inner]
        score, _ = score_folds(results, variant.is_binary, variant.pooling)
        return next(fits).at_levels(score[..., -1].round(9).argmax(axis=1))

    def targets(self, outcomes: np.ndarray, training: np.ndarray) -> np.ndarray:
        """What is fitted and scored: the outcomes without the confounds, or else their classes."""
        return outcomes if self.variant.is_binary else self.confounds.remove(outcomes, training)

    def _test(
        self,
        split: Split,
        strengths: np.ndarray,
        codes: np.ndarray,
        held: HeldEdges | None,
        edges: np.ndarray,
        networks: slice,
    ) -> FoldResult:
        training, test = split
        outcomes = self.targets(self.outcomes, training)
        predicted = np.empty((*edges.shape, len(test)))
        for where, model, predictors in self.fit(strengths, codes, held, outcomes, training):
            predicted[where] = model.of(networks).predict(predictors.take(test, axis=-1))
        observed, base_rate = outcomes.take(test, axis=-1), outcomes @ training / training.sum()
        return FoldResult(
            test, predicted, observed[:, None, None], base_rate.reshape(-1, 1, 1, 1), edges
        )

    def _cutoffs(self, groups: Sequence[_SomeFolds]) -> np.ndarray:
        """(connectome, fold, column, sign, level)"""
        splits = _splits_in(groups)
        variant, shape = self.variant, (len(splits), len(self.outcomes))
        cutoffs = np.empty(
            (len(self.connectomes), *shape, 2, len(variant.sparsities or variant.thresholds))
        )
        for part, edges in enumerate(self.connectomes if variant.sparsities else ()):
            counts = edges.top_counts(variant.sparsities)
            largest = np.full((*shape, 2, max(counts)), -np.inf)
            for selector, slab, folds, allowed, _ in self._selectors(part, groups):
                selector.keep_largest(slab, largest[folds], allowed)
            cutoffs[part] = top_cutoffs(largest, counts)
        if not variant.sparsities:
            training = TrainingSets(splits, self.confounds, variant.ranked)
            cutoffs[:] = critical_r(training.degrees_of_freedom, variant.thresholds)[:, None, None]
        return cutoffs

    def _selectors(
        self, part: int, groups: Sequence[_SomeFolds]
    ) -> Iterator[tuple[Selector, Slab, slice, np.ndarray | None, _SomeFolds]]:
        """A connectome's slabs, each with a Selector, its folds, allowed edges and group."""
        selectors: dict[tuple[int, int], Selector] = {}
        edges, ranked = self.connectomes[part], self.variant.ranked
        firsts = [0, *itertools.accumulate(len(group.splits) for group in groups)]
        for whole in edges.slabs:
            for first, group in zip(firsts, groups, strict=False):
                for slab, own in slabs_by_fold([whole], group.splits, ranked):
                    if (folds := (first + own.start, first + own.stop)) not in selectors:
                        selectors[folds] = Selector(
                            group.splits[own], self.confounds, ranked, self.scores, edges.scratch
                        )
                    if (allowed := self.allowed) is not None:
                        allowed = as_bits(allowed[:, self.spans[part]][:, slab.where])
                    yield selectors[folds], slab, slice(*folds), allowed, group

    def _select(
        self, groups: Sequence[_SomeFolds], kept: int
    ) -> tuple[list[Strengths], np.ndarray]:
        """Each connectome's strengths, and the codes (fold, column, edge) of ``kept`` columns."""
        (columns, subjects), levels = self.outcomes.shape, self.variant.levels
        cutoffs, count = self._cutoffs(groups), len(_splits_in(groups))
        strengths, record = [], np.zeros((count, kept, self.edge_count), np.uint8)
        for part, (edges, own) in enumerate(zip(self.connectomes, self.spans, strict=True)):
            strengths.append(Strengths(count, columns, levels, subjects, edges.scratch))
            for selector, slab, folds, allowed, group in self._selectors(part, groups):
                selected = selector.select(slab, cutoffs[part, folds], allowed)
                strengths[part].add(slab.values, selected, folds.start)
                if kept:
                    codes = as_codes(selected[:, :, :kept], len(slab.edges))
                    record[folds, :, own][..., slab.where] = codes
                if (counts := group.times_selected) is not None and len(counts):
                    flags = as_flags(selected[:, :, : len(counts)], len(slab.edges))
                    counts[..., own][..., slab.where] += flags.sum(axis=0, dtype=np.uint8)
        return strengths, record

    def fit(
        self,
        strengths: np.ndarray,
        codes: np.ndarray,
        held: HeldEdges | None,
        outcomes: np.ndarray,
        training: np.ndarray,
    ) -> Iterator[tuple[Place, LinearModel, np.ndarray]]:
        """Yield each model's place, the model, and its predictors."""
        learner, binary = self.learner, self.variant.is_binary
        for where, values, negative in self._predictors(strengths, codes, held, training):
            predictors = self.confounds.remove(values, training)
            data = FoldData(
                predictors, negative, outcomes[where[0]], training, binary, self.confounds
            )
            yield where, learner.fit(data), predictors

    def _predictors(
        self, strengths: np.ndarray, codes: np.ndarray, held: HeldEdges | None, training: np.ndarray
    ) -> Iterator[tuple[Place, np.ndarray, np.ndarray]]:
        """What the learner needs for each fit, and which of those predictors are negative."""
        if held is None:
            step = max(1, _BYTES_AT_ONCE // strengths[0].nbytes)
            for some in (slice(first, first + step) for first in range(0, len(strengths), step)):
                yield (some,), strengths[some], np.tile([False, True], len(self.connectomes))
            return
        levels = self.variant.levels
        for column, level in np.ndindex(len(codes), levels):
            positive, negative = selected_at(codes[column, held.edges], levels)[level]
            members = positive | negative
            yield (column, level), held.as_seen_by(training, members), negative[members]

    def held_edges(self, codes: np.ndarray) -> HeldEdges | None:
        """Those that these codes (fold, column, edge) select, if the learner is fitted to edges."""
        if self.learner.needs == "strengths":
            return None
        edges = np.flatnonzero(codes.any(axis=(0, 1)))
        held = np.empty((len(edges), self.outcomes.shape[1]), np.float32)
        for connectome, own in zip(self.connectomes, self.spans, strict=True):
            for slab in connectome.slabs:
                for positions, values in filter(None, [(slab.edges, slab.values), slab.gaps]):
                    _, wanted, found = np.intersect1d(edges, own.start + positions, True, True)
                    held[wanted] = values[found]
        return HeldEdges(edges, held, any(own.has_gaps for own in self.connectomes))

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
