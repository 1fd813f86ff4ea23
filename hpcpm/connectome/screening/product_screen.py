"""The screen for many columns, and for Pearson: one product of 16-bit proxies serves all folds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, inlined, kernel
from hpcpm.connectome.screening.marking import mark_word
from hpcpm.connectome.screening.proxies import SampleRows, TrainingProxies
from hpcpm.connectome.screening.selection_codes import TILE, WORD
from hpcpm.connectome.screening.simd import (
    COLUMN_LANES,
    EDGE_LANES,
    INDEX,
    PANEL_LANES,
    aligned_zeros,
    arguments,
    interleave,
    intrinsic,
    multiply_pairs,
    repeated,
)
from hpcpm.connectome.screening.slabs import Slab
from hpcpm.connectome.screening.training_scores import TrainingRows, TrainingSets

# Where a fold holds out this share of the subjects, ranks move so far that hardly any edge passes
# for certain. Settling those few too costs less than looking for them.
_HELD_OUT_TO_SETTLE_ALL = 1 / 20


class ProductScreen:
    def __init__(self, training: TrainingSets, outcomes: SampleRows, exact: TrainingRows) -> None:
        self._training, self._outcomes = training, training.proxies(outcomes, exact)
        held_out = 1 - training.trains.mean()
        self._settles_all = training.ranked and held_out >= _HELD_OUT_TO_SETTLE_ALL
        # Those who train in all folds but one are that fold's segment, and those who always train
        # are the last. A fold's training sum is that of the other segments, so each product is
        # formed once for all the folds.
        trains, ever = training.trains, training.trains.any(axis=0)
        segments = [np.flatnonzero(part) for part in (*(ever & ~trains), trains.all(axis=0))]
        pairs = [np.append(part, [-1] * (len(part) % 2)).astype(int) for part in segments]
        self._pairs = np.concatenate(pairs).reshape(-1, 2)
        self._bounds = np.cumsum([0, *(len(part) // 2 for part in pairs)])
        self._outcome_pairs = _in_groups(self._packed(self._outcomes), len(outcomes.proxy))
        # Kept from tile to tile, because fresh memory is slow.
        self._edges = training.allocate_proxies(TILE)
        self._edge_pairs = self._packed(self._edges)
        running = aligned_zeros((len(self._bounds), COLUMN_LANES, TILE), np.int32)
        self._scratch = running, aligned_zeros((TILE,), np.float32)

    def mark(
        self, slab: Slab, tile: slice, cutoffs: np.ndarray, bits: tuple[np.ndarray, np.ndarray]
    ) -> None:
        """Fill in the ``bits`` that are selected for certain, and those that are borderline."""
        edges = self._training.proxies(slab.scores.part(tile), None, self._edges)
        _pack_pairs(edges.runs, self._pairs, self._edge_pairs)
        pairs = self._outcome_pairs, self._edge_pairs, self._bounds
        selected, borderline = bits
        if self._settles_all:
            selected[:] = 0
        certain = None if self._settles_all else selected
        _screen(*pairs, self._outcomes, edges, cutoffs, *self._scratch, certain, borderline)

    def _packed(self, proxies: TrainingProxies) -> np.ndarray:
        shape = len(proxies.runs), EDGE_LANES // PANEL_LANES, len(self._pairs), PANEL_LANES, 2
        _pack_pairs(proxies.runs, self._pairs, packed := aligned_zeros(shape, np.int16))
        return packed


def _in_groups(packed: np.ndarray, columns: int) -> np.ndarray:
    """Panels of columns, cut into (group, pair, COLUMN_LANES, 2)."""
    pairs = packed.shape[2]
    groups = packed.reshape(-1, pairs, PANEL_LANES // COLUMN_LANES, COLUMN_LANES, 2).swapaxes(1, 2)
    return groups.reshape(-1, pairs, COLUMN_LANES, 2)[: -(-columns // COLUMN_LANES)].copy()


@kernel(reorder_sums=True)
def _pack_pairs(runs: np.ndarray, pairs: np.ndarray, packed: np.ndarray) -> None:
    """``packed`` is (run, panel, pair, lane, 2)."""
    for run in range(len(runs)):
        for pair in range(len(pairs)):
            interleave(runs[run], pairs[pair, 0], pairs[pair, 1], packed[run], pair)


@kernel(reorder_sums=True)
def _screen(
    outcome_pairs: np.ndarray,
    edge_pairs: np.ndarray,
    bounds: np.ndarray,
    outcomes: TrainingProxies,
    edges: TrainingProxies,
    cutoffs: np.ndarray,
    running: np.ndarray,
    confounded: np.ndarray,
    selected: np.ndarray | None,
    borderline: np.ndarray,
) -> None:
    """``running`` is (bound, lane, edge): the sums of products up to each segment's bound."""
    folds, columns, _ = borderline.shape
    for group in range(len(outcome_pairs)):
        for run in range(len(edge_pairs)):
            multiply_pairs(outcome_pairs[group], edge_pairs[run], bounds, run, running)
        for fold in range(folds):
            for lane in range(min(COLUMN_LANES, columns - group * COLUMN_LANES)):
                column = group * COLUMN_LANES + lane
                _sum_over_confounds(outcomes, edges, fold, column, confounded)
                sums = running[fold, lane], running[fold + 1, lane], running[-1, lane]
                own = (
                    outcomes.loadings[fold, 0, column],
                    outcomes.scale[fold, column],
                    outcomes.error_bound[fold, column],
                )
                theirs = edges.loadings[fold, 0], edges.scale[fold], edges.error_bound[fold]
                doubts = borderline[fold, column]
                for level in range(1 if selected is None else cutoffs.shape[3]):
                    limits = cutoffs[fold, column, 0, level], -cutoffs[fold, column, 1, level]
                    if selected is None:
                        _compare(sums, confounded, own, theirs, limits, False, (None, doubts))
                    else:
                        bits = selected[fold, column, level], doubts
                        _compare(sums, confounded, own, theirs, limits, level > 0, bits)


@inlined(reorder_sums=True)
def _sum_over_confounds(
    outcomes: TrainingProxies,
    edges: TrainingProxies,
    fold: int,
    column: int,
    confounded: np.ndarray,
) -> None:
    """The confounds' part in each sum of products. With no confound it is left at 0."""
    for term in range(1, edges.loadings.shape[1]):
        loading = outcomes.loadings[fold, term, column]
        for edge in range(TILE):
            earlier = confounded[edge] if term > 1 else np.float32(0)
            confounded[edge] = earlier + loading * edges.loadings[fold, term, edge]


@intrinsic
def _compare(
    _: Any, sums: Any, confounded: Any, column: Any, edges: Any, limits: Any, adds: Any, bits: Any
) -> Any:
    """One column's bits at one level.

    ``sums`` run up to the test fold, through it, and to the end. The column and the edges each
    have a loading on the constant, a scale and an error bound.
    """

    def generate(context: Any, builder: Any, *given: Any) -> None:
        sums, confounded, column, edges, limits, adds, bits = arguments(context, builder, *given)
        floats = ir.VectorType(confounded.element, WORD)
        mean, scale, bound = (repeated(builder, value, floats) for value in column)
        with cgutils.for_range(builder, INDEX(TILE // WORD)) as word:
            at = builder.mul(word.index, INDEX(WORD))
            before, after, whole, means, scales, bounds = (v.load(WORD, at) for v in sums + edges)
            product = builder.sitofp(builder.add(builder.sub(whole, after), before), floats)
            explained = builder.fadd(builder.fmul(mean, means), confounded.load(WORD, at))
            r = builder.fmul(builder.fsub(product, explained), builder.fmul(scale, scales))
            mark_word(builder, r, builder.fadd(bound, bounds), limits, adds, bits, word.index)

    return types.none(sums, confounded, column, edges, limits, types.boolean, bits), generate
