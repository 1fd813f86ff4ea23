"""Exact verdicts on the edges that the screen left in doubt."""

from typing import NamedTuple

import numpy as np

from hpcpm.compiling import inlined, kernel
from hpcpm.connectome.training import TrainingRows
from hpcpm.connectome.vectors import (
    ROW_LANES,
    SUBJECT_LANES,
    add_dots,
    find_bytes,
    longest_dot,
    padded,
)
from hpcpm.connectome.verdicts import IN_DOUBT, NEGATIVE, TILE

# Subjects at a time: few enough for a tile's exact rows to stay in the L2 cache.
_LONGEST_SPAN = 704


class _Doubts(NamedTuple):
    """One fold's doubtful edges, column by column.

    A column's last edge is repeated up to a multiple of ROW_LANES.
    """

    starts: np.ndarray  # (column + 1,)
    edges: np.ndarray
    products: np.ndarray


class Settler:
    def __init__(self, outcomes: TrainingRows, subjects: int) -> None:
        self._outcomes, columns = outcomes, outcomes.exact.shape[1]
        spans = -(-subjects // _LONGEST_SPAN)
        self._span = padded(-(-subjects // spans), SUBJECT_LANES)
        if outcomes.exact.dtype == np.int16:
            self._span = min(self._span, longest_dot(subjects))
        most = columns * TILE + ROW_LANES
        starts = np.zeros(columns + 1, np.uint32)
        self._doubts = _Doubts(starts, np.zeros(most, np.uint16), np.empty(most))

    def settle(self, edges: TrainingRows, cutoffs: np.ndarray, verdicts: np.ndarray) -> None:
        """Replace each doubtful one among a tile's verdicts (fold, column, edge)."""
        _settle(self._outcomes, edges, cutoffs, self._span, self._doubts, verdicts)


@kernel
def _settle(
    outcomes: TrainingRows,
    edges: TrainingRows,
    cutoffs: np.ndarray,
    span: int,
    doubts: _Doubts,
    verdicts: np.ndarray,
) -> None:
    folds, columns, _ = verdicts.shape
    for fold in range(folds):
        _list_doubts(verdicts[fold], doubts)
        exact = edges.exact[min(fold, len(edges.exact) - 1)]
        _multiply(outcomes.exact[fold], exact, span, doubts)
        for column in range(columns):
            own = cutoffs[fold, column], verdicts[fold, column]
            _judge(outcomes, edges, fold, column, doubts, *own)


@inlined
def _list_doubts(verdicts: np.ndarray, doubts: _Doubts) -> None:
    count = 0
    for column in range(len(verdicts)):
        count = find_bytes(verdicts[column], IN_DOUBT, 0, doubts.edges, count)
        last = doubts.edges[max(count - 1, 0)]
        for spare in range(ROW_LANES - 1):
            doubts.edges[count + spare] = last
        count += -count % ROW_LANES
        doubts.starts[column + 1] = count
    for place in range(count):
        doubts.products[place] = 0


@inlined
def _multiply(outcomes: np.ndarray, edges: np.ndarray, span: int, doubts: _Doubts) -> None:
    subjects = edges.shape[1]
    for start in range(0, subjects, span):
        stop = min(start + span, subjects)
        for column in range(len(outcomes)):
            for first in range(doubts.starts[column], doubts.starts[column + 1], ROW_LANES):
                which, totals = doubts.edges[first:], doubts.products[first:]
                add_dots(outcomes, column, edges, which, (start, stop), totals)


@inlined
def _judge(
    outcomes: TrainingRows,
    edges: TrainingRows,
    fold: int,
    column: int,
    doubts: _Doubts,
    cutoffs: np.ndarray,
    verdicts: np.ndarray,
) -> None:
    own = slice(doubts.starts[column], doubts.starts[column + 1])
    which, products = doubts.edges[own], doubts.products[own]
    for confound, loading in enumerate(outcomes.loadings[fold, column]):
        for place in range(len(which)):
            products[place] -= loading * edges.loadings[fold, which[place], confound]
    scale, scales = outcomes.scale[fold, column], edges.scale[fold]
    for level in range(cutoffs.shape[1]):
        upper, lower = cutoffs[0, level], -cutoffs[1, level]
        for place in range(len(which)):
            edge = which[place]
            r = products[place] * scale * scales[edge]
            # No branch: each way is as likely as the other.
            passed = -np.int64((r > upper) | (r < lower)) & (level + 1 + NEGATIVE * (r < lower))
            verdicts[edge] = max(verdicts[edge], passed) if level else passed
