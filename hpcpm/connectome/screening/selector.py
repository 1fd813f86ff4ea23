"""Selecting edges: screen them all, then settle the borderline ones exactly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcpm.connectome.screening import settling
from hpcpm.connectome.screening.product_screen import ProductScreen
from hpcpm.connectome.screening.proxies import SampleRows
from hpcpm.connectome.screening.selection_codes import TILE, WORD
from hpcpm.connectome.screening.simd import aligned_zeros
from hpcpm.connectome.screening.slabs import Slab
from hpcpm.connectome.screening.subsample import Subsample
from hpcpm.connectome.screening.training_scores import TrainingSets
from hpcpm.connectome.screening.walk_screen import MOST_SUBJECTS_TO_WALK, WalkScreen
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import Split

# With more columns than this, the product is quicker than the walk.
_MOST_COLUMNS_TO_WALK = 9


class Selector:
    """Selects edges for many columns in some folds of one repeat, a slab of edges at a time.

    Both methods may be given the bits (tile, column, word) of the edges that are ``allowed``.
    """

    def __init__(
        self, splits: Sequence[Split], confounds: Covariates, ranked: bool, outcomes: SampleRows
    ) -> None:
        columns, subjects = outcomes.proxy.shape
        walks = ranked and columns <= _MOST_COLUMNS_TO_WALK and subjects <= MOST_SUBJECTS_TO_WALK
        self._subsample = None
        if ranked and not walks and not (subsample := Subsample(splits)).is_whole:
            self._subsample, outcomes = subsample, subsample.ranks(outcomes)
            splits, confounds = subsample.splits, confounds.of(subsample.subjects)
        training = TrainingSets(splits, confounds, ranked)
        exact = training.rows(outcomes)
        self._screen = (
            WalkScreen(training, exact) if walks else ProductScreen(training, outcomes, exact)
        )
        self._settling = training.reranking, settling.plan_settling(training, exact)
        # Kept from slab to slab, because fresh memory is slow.
        self._selected = self._borderline = np.empty(0, np.int64)

    def select(self, slab: Slab, cutoffs: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """The bits of the selected edges, which the next call reuses."""
        slab = self._in_subsample(slab)
        tiles, rounded = self._tiles_of(slab, cutoffs), cutoffs.astype(np.float32)
        for tile in range(tiles):
            self._mark(slab, tile, rounded, allowed)
        bits = self._borderline[:tiles], self._selected[:tiles]
        settling.settle(slab.scores.values, *self._settling, cutoffs, *bits)
        return self._selected[:tiles]

    def keep_largest(self, slab: Slab, heaps: np.ndarray, allowed: np.ndarray | None) -> None:
        """Keep the largest r and -r in ``heaps`` (fold, column, sign, place), the least first."""
        slab = self._in_subsample(slab)
        for tile in range(self._tiles_of(slab, least := heaps[..., :1])):
            self._mark(slab, tile, least.astype(np.float32), allowed)
            selected, values = self._selected[tile, :, :, 0], slab.scores.values[tile * TILE :]
            candidates = self._borderline[tile] | selected[:, :, 0] | selected[:, :, 1]
            settling.keep_largest(values, *self._settling, candidates, heaps)

    def _in_subsample(self, slab: Slab) -> Slab:
        return replace(slab, scores=self._subsample.ranks(slab.scores)) if self._subsample else slab

    def _tiles_of(self, slab: Slab, cutoffs: np.ndarray) -> int:
        """Their number, for which this makes room."""
        tiles, (folds, columns, signs, levels) = -(-len(slab.edges) // TILE), cutoffs.shape
        if len(self._selected) < tiles:
            leading, words = (tiles, folds, columns), TILE // WORD
            self._selected = aligned_zeros((*leading, levels, signs, words), np.int64)
            self._borderline = aligned_zeros((*leading, words), np.int64)
        return tiles

    def _mark(self, slab: Slab, tile: int, cutoffs: np.ndarray, allowed: np.ndarray | None) -> None:
        selected, borderline = bits = self._selected[tile], self._borderline[tile]
        self._screen.mark(slab, slice(tile * TILE, (tile + 1) * TILE), cutoffs, bits)
        if allowed is not None:
            selected &= allowed[tile, :, None, None]
            borderline &= allowed[tile]
