"""Selecting edges: screen them all, then settle the borderline ones exactly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcpm.connectome.screening import settling
from hpcpm.connectome.screening.product_screen import ProductScreen
from hpcpm.connectome.screening.proxies import SampleRows
from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.connectome.screening.selection_codes import TILE, WORD
from hpcpm.connectome.screening.slabs import Slab
from hpcpm.connectome.screening.subsample import Subsample
from hpcpm.connectome.screening.training_scores import TrainingSets
from hpcpm.connectome.screening.walk_screen import MOST_SUBJECTS_TO_WALK, WalkScreen
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import Split

# With more columns than this, the product is quicker than the walk.
_MOST_COLUMNS_TO_WALK = 9

#: Those of the selected edges, and of the borderline ones.
Bits = tuple[np.ndarray, np.ndarray]


class Selector:
    """Selects edges for many columns in some folds of one repeat, a slab of edges at a time.

    Both methods may be given the bits (tile, column, word) of the edges that are ``allowed``.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        confounds: Covariates,
        ranked: bool,
        outcomes: SampleRows,
        scratch: Scratch,
    ) -> None:
        columns, subjects = outcomes.proxy.shape
        walks = ranked and columns <= _MOST_COLUMNS_TO_WALK and subjects <= MOST_SUBJECTS_TO_WALK
        self._subsample = None
        if ranked and not walks and not (subsample := Subsample(splits)).is_whole:
            self._subsample, outcomes = subsample, subsample.ranks(outcomes, Scratch())
            splits, confounds = subsample.splits, confounds.of(subsample.subjects)
        training = TrainingSets(splits, confounds, ranked)
        exact = training.rows(outcomes)
        self._screen = (
            WalkScreen(training, exact) if walks else ProductScreen(training, outcomes, exact)
        )
        self._settling = training.reranking, settling.plan_settling(training, exact)
        self._scratch = scratch

    def select(self, slab: Slab, cutoffs: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """The bits of the selected edges, which the next call reuses."""
        slab, rounded = self._in_subsample(slab), cutoffs.astype(np.float32)
        selected, borderline = self._bits_for(slab, cutoffs)
        for tile, bits in enumerate(zip(selected, borderline, strict=True)):
            self._mark(slab, tile, rounded, allowed, bits)
        settling.settle(slab.scores.values, *self._settling, cutoffs, borderline, selected)
        return selected

    def keep_largest(self, slab: Slab, heaps: np.ndarray, allowed: np.ndarray | None) -> None:
        """Keep the largest r and -r in ``heaps`` (fold, column, sign, place), the least first."""
        slab, least = self._in_subsample(slab), heaps[..., :1]
        for tile, bits in enumerate(zip(*self._bits_for(slab, least), strict=True)):
            self._mark(slab, tile, least.astype(np.float32), allowed, bits)
            (selected, borderline), values = bits, slab.scores.values[tile * TILE :]
            candidates = borderline | selected[:, :, 0, 0] | selected[:, :, 0, 1]
            settling.keep_largest(values, *self._settling, candidates, heaps)

    def _in_subsample(self, slab: Slab) -> Slab:
        if self._subsample is None:
            return slab
        return replace(slab, scores=self._subsample.ranks(slab.scores, self._scratch))

    def _bits_for(self, slab: Slab, cutoffs: np.ndarray) -> Bits:
        """Room for each tile's."""
        tiles, (folds, columns, signs, levels) = -(-len(slab.edges) // TILE), cutoffs.shape
        leading, words = (tiles, folds, columns), TILE // WORD
        return (
            self._scratch.empty("selected", (*leading, levels, signs, words), np.int64),
            self._scratch.empty("borderline", (*leading, words), np.int64),
        )

    def _mark(
        self, slab: Slab, tile: int, cutoffs: np.ndarray, allowed: np.ndarray | None, bits: Bits
    ) -> None:
        self._screen.mark(slab, slice(tile * TILE, (tile + 1) * TILE), cutoffs, bits)
        if allowed is not None:
            selected, borderline = bits
            selected &= allowed[tile, :, None, None]
            borderline &= allowed[tile]
