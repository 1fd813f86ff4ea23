"""Exact correlations of the borderline edges.

A slab is taken one fold at a time, so that the outcomes' rows stay in the CPU's cache, and each
tile's rows are made just before they are needed.
"""

from typing import NamedTuple

import numpy as np

from hpcpm.compiling import inlined, kernel
from hpcpm.connectome.screening.fold_ranks import Reranking
from hpcpm.connectome.screening.selection_codes import TILE, WORD
from hpcpm.connectome.screening.simd import (
    ROW_LANES,
    SUBJECT_LANES,
    add_dots,
    list_bits,
    longest_dot,
    padded,
    prefetch,
)
from hpcpm.connectome.screening.training_scores import Folds, TrainingRows, TrainingSets, fill_row

# Subjects at a time: few enough for a tile's exact rows to stay in the L2 cache.
_LONGEST_SPAN = 704
# Nearly always, a word has at most so many borderline edges.
_LIKELY_IN_A_WORD = 6
# How early a column's bits are fetched from memory.
_COLUMNS_AHEAD = 8


class _Passing(NamedTuple):
    """Those of a tile's borderline edges that pass the loosest level in one fold."""

    columns: np.ndarray
    edges: np.ndarray
    r: np.ndarray


class Settling(NamedTuple):
    """The outcomes, and scratch for one tile in one fold."""

    folds: Folds
    outcomes: TrainingRows
    edges: TrainingRows
    span: int  # subjects at a time
    wanted: np.ndarray  # (word,): the edges that are borderline for any column
    listed: np.ndarray  # those edges, or one column's
    products: np.ndarray  # one for each borderline edge
    passing: _Passing


def plan_settling(training: TrainingSets, outcomes: TrainingRows) -> Settling:
    subjects, most = training.folds.members.shape[1], outcomes.exact.shape[1] * TILE + 1
    # Pearson has too few borderline edges to reuse a row, and whole rows stream best.
    spans = -(-subjects // _LONGEST_SPAN) if training.ranked else 1
    span = padded(-(-subjects // spans), SUBJECT_LANES)
    if outcomes.exact.dtype == np.int16:
        span = min(span, longest_dot(subjects))
    return Settling(
        training.folds,
        outcomes,
        training.allocate_rows(1, TILE),
        span,
        np.empty(TILE // WORD, np.int64),
        np.empty(TILE + _LIKELY_IN_A_WORD, np.uint16),
        np.zeros(most),
        _Passing(np.empty(most, np.uint32), np.empty(most, np.uint16), np.empty(most)),
    )


@kernel(reorder_sums=True)
def settle(
    values: np.ndarray,
    reranking: Reranking | None,
    plan: Settling,
    cutoffs: np.ndarray,
    borderline: np.ndarray,
    selected: np.ndarray,
) -> None:
    """Add to ``selected`` those that pass, of the ``borderline`` (tile, fold, column, word)."""
    for fold in range(len(cutoffs)):
        for tile in range(len(borderline)):
            _fill_tile(values[tile * TILE :], reranking, plan, fold, borderline[tile, fold])
            count = _find_passing(plan, fold, cutoffs[fold], borderline[tile, fold])
            _set_bits(plan.passing, count, cutoffs[fold], selected[tile, fold])


@kernel(reorder_sums=True)
def keep_largest(
    values: np.ndarray,
    reranking: Reranking | None,
    plan: Settling,
    borderline: np.ndarray,
    heaps: np.ndarray,
) -> None:
    """Offer ``heaps`` (fold, column, sign, place) r and -r of one tile's borderline edges."""
    columns, _, r = plan.passing
    for fold in range(len(heaps)):
        _fill_tile(values, reranking, plan, fold, borderline[fold])
        for place in range(_find_passing(plan, fold, heaps[fold], borderline[fold])):
            _push_if_larger(heaps[fold, columns[place], 0], r[place])
            _push_if_larger(heaps[fold, columns[place], 1], -r[place])


@inlined(reorder_sums=True)
def _fill_tile(
    values: np.ndarray, reranking: Reranking | None, plan: Settling, fold: int, bits: np.ndarray
) -> None:
    """The rows of those edges that are borderline for any column."""
    for word in range(TILE // WORD):
        plan.wanted[word] = 0
    for column in range(len(bits)):
        for word in range(TILE // WORD):
            plan.wanted[word] |= bits[column, word]
    for edge in plan.listed[: _list_edges(plan.wanted, plan.listed)]:
        fill_row(values[edge], plan.folds, reranking, fold, plan.edges, (0, edge))


@inlined(reorder_sums=True)
def _find_passing(plan: Settling, fold: int, cutoffs: np.ndarray, bits: np.ndarray) -> int:
    """Fill in ``plan.passing`` by the first of the ``cutoffs``, and return its length."""
    outcomes, edges, which, passing = plan.outcomes, plan.edges, plan.listed, plan.passing
    lefts, rights, scales, passed = outcomes.exact[fold], edges.exact[0], edges.scale[0], 0
    length = plan.folds.counts[fold] + -plan.folds.counts[fold] % SUBJECT_LANES
    for start in range(0, length, plan.span):
        stop, products = min(start + plan.span, length), plan.products
        for column in range(len(lefts)):
            count = _list_edges(bits[column], which)
            for first in range(0, count, ROW_LANES):
                add_dots(lefts, column, rights, which, first, (start, stop), products)
            if stop == length:
                for confound, loading in enumerate(outcomes.loadings[fold, column]):
                    for place in range(count):
                        products[place] -= loading * edges.loadings[0, which[place], confound]
                upper, lower = cutoffs[column, 0, 0], -cutoffs[column, 1, 0]
                scale = outcomes.scale[fold, column]
                for place in range(count):
                    r, at = products[place] * scale * scales[which[place]], np.uintp(passed)
                    passing.columns[at], passing.edges[at], passing.r[at] = column, which[place], r
                    passed += (r > upper) | (r < lower)  # a branch couldn't be foreseen
            if plan.span < length:  # else one short stretch stays in the cache
                products = products[count + -count % ROW_LANES :]
    return passed


@inlined(reorder_sums=True)
def _set_bits(passing: _Passing, count: int, cutoffs: np.ndarray, selected: np.ndarray) -> None:
    for place in range(count):
        column, edge, r = passing.columns[place], passing.edges[place], passing.r[place]
        for level in range(selected.shape[1]):
            prefetch(selected, (np.intp(column) + _COLUMNS_AHEAD, level, place & 1))
            above, below = r > cutoffs[column, 0, level], -r > cutoffs[column, 1, level]
            bit = np.int64(above | below) << edge % WORD
            selected[column, level, np.uintp(below), edge // WORD] |= bit


@inlined(reorder_sums=True)
def _list_edges(words: np.ndarray, edges: np.ndarray) -> int:
    """Returns their number. The last is repeated up to a multiple of ROW_LANES."""
    count = 0
    for word in range(TILE // WORD):
        count = list_bits(words[word], word * WORD, _LIKELY_IN_A_WORD, edges, count)
    last = edges[max(count - 1, 0)]
    for spare in range(ROW_LANES - 1):
        edges[np.uintp(count + spare)] = last
    return count


@inlined(reorder_sums=True)
def _push_if_larger(heap: np.ndarray, value: float) -> None:
    """Put a value in place of a heap's least, which is its first, if it is larger."""
    if not value > heap[0]:  # NaN is never larger
        return
    place, last = 0, len(heap) - 1
    while 2 * place < last:
        left, right = 2 * place + 1, min(2 * place + 2, last)
        child = left + (heap[right] < heap[left])
        if heap[child] >= value:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = value
