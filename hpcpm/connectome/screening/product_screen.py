"""The screen for many columns, and for Pearson: one product of 16-bit proxies serves all folds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, kernel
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
    clear,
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
        self._running = aligned_zeros((len(self._bounds), COLUMN_LANES, EDGE_LANES), np.int32)

    def mark(
        self, slab: Slab, tile: slice, cutoffs: np.ndarray, bits: tuple[np.ndarray, np.ndarray]
    ) -> None:
        """Fill in the ``bits`` that are selected for certain, and those that are borderline."""
        edges = self._training.proxies(slab.scores.part(tile), None, self._edges)
        _pack_pairs(edges.runs, self._pairs, self._edge_pairs)
        pairs = self._outcome_pairs, self._edge_pairs, self._bounds
        selected, borderline = bits
        if self._settles_all:
            clear(selected)
        certain = None if self._settles_all else selected
        _screen(*pairs, self._outcomes, edges, cutoffs, self._running, certain, borderline)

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
    selected: np.ndarray | None,
    borderline: np.ndarray,
) -> None:
    """``running`` is (bound, column, edge): the sums of products up to each segment's bound.

    It has one group of columns and one run of edges, which is a word, and so stays in the L1 cache.
    """
    folds, columns, _ = borderline.shape
    rows = outcomes[1:], edges[1:]
    for group in range(len(outcome_pairs)):
        first = group * COLUMN_LANES
        for run in range(len(edge_pairs)):
            multiply_pairs(outcome_pairs[group], edge_pairs[run], bounds, running)
            for fold in range(folds):
                for column in range(first, min(first + COLUMN_LANES, columns)):
                    place, doubts = (fold, column, run), borderline[fold, column]
                    for level in range(1 if selected is None else cutoffs.shape[3]):
                        limits = cutoffs[fold, column, 0, level], -cutoffs[fold, column, 1, level]
                        if selected is None:
                            _compare(running, rows, place, limits, False, (None, doubts))
                        else:
                            bits = selected[fold, column, level], doubts
                            _compare(running, rows, place, limits, level > 0, bits)


@intrinsic
def _compare(_: Any, running: Any, rows: Any, place: Any, limits: Any, adds: Any, bits: Any) -> Any:
    """One word of bits at one level, whose ``place`` is a fold, a column and a run.

    ``rows`` are the loadings, scales and error bounds of the outcomes, and those of the edges.
    """

    def generate(context: Any, builder: Any, *given: Any) -> None:
        running, rows, place, limits, adds, bits = arguments(context, builder, *given)
        (loadings, scales, bounds), (fold, column, run) = zip(*rows, strict=True), place
        floats, first = ir.VectorType(scales[0].element, WORD), builder.mul(run, INDEX(WORD))
        running.shape[1:] = INDEX(COLUMN_LANES), INDEX(WORD)

        def of_both(arrays: Any, *indices: Any) -> tuple[Any, Any]:
            own = repeated(builder, arrays[0].item(*indices, column), floats)
            return own, arrays[1].load(WORD, *indices, first)

        lane = builder.urem(column, INDEX(COLUMN_LANES))
        ends = fold, builder.add(fold, INDEX(1)), builder.sub(running.shape[0], INDEX(1))
        before, after, whole = (running.load(WORD, end, lane) for end in ends)
        product = builder.sitofp(builder.add(builder.sub(whole, after), before), floats)
        left = cgutils.alloca_once_value(builder, product)

        def remove(term: Any) -> None:
            explained = builder.fmul(*of_both(loadings, fold, term), flags=["contract"])
            builder.store(builder.fsub(builder.load(left), explained, flags=["contract"]), left)

        remove(0)
        with cgutils.for_range(builder, loadings[0].shape[1], start=INDEX(1)) as confound:
            remove(confound.index)
        r = builder.fmul(builder.load(left), builder.fmul(*of_both(scales, fold)))
        mark_word(builder, r, builder.fadd(*of_both(bounds, fold)), limits, adds, bits, run)

    return types.none(running, rows, place, limits, types.boolean, bits), generate
