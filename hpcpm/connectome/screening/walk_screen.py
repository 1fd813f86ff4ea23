"""The screen for Spearman with few columns: one walk up each edge's subjects, from least to most.

Each lane follows one fold and one column. It counts the training subjects that it has passed,
which gives the next one's rank, and adds up that rank times the outcome. So no edge is ranked
again for any fold. The edge's proxy is that count, which breaks ties, and the outcome's proxy is
its exact ranks without the confounds, rounded to 16 bits. Each confound takes a lane as well.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, inlined, kernel
from hpcpm.connectome.screening.marking import mark_word
from hpcpm.connectome.screening.proxies import FLOAT32_ROUNDING, scale_and_bound
from hpcpm.connectome.screening.selection_codes import TILE, WORD
from hpcpm.connectome.screening.simd import (
    INDEX,
    INT16,
    INT32,
    IrArray,
    add_products,
    aligned_zeros,
    arguments,
    has_avx512,
    intrinsic,
    padded,
    repeated,
)
from hpcpm.connectome.screening.slabs import EdgeOrders, Slab
from hpcpm.connectome.screening.training_scores import TrainingRows, TrainingSets

#: Doubled ranks must fit 16 bits.
MOST_SUBJECTS_TO_WALK = 2**15 - 2
_LANES = 32
# Edges walked side by side, since one sum alone would wait on its own last step.
_ABREAST = 2
# Subjects whose products are summed in 32 bits, before they join a float.
_STRIDE = 64
# Training subjects' values have this bit, which is also the step from one doubled rank to the next.
_TRAINS = 2


class _Lanes(NamedTuple):
    """Rows of unit length: each fold's columns and then its confounds, in groups of _LANES."""

    values: np.ndarray  # (group, subject, lane) int16, and 0 outside training
    first_ranks: np.ndarray  # (group, lane): a step below the least
    first_of_pair: np.ndarray  # (lane,): all bits set in the even ones
    to_cosine: np.ndarray  # (fold, row): the factor for a sum of products. NaN if constant
    errors: np.ndarray  # (fold, row): the length of what rounding changed
    rank_lengths: np.ndarray  # (fold,)


class WalkScreen:
    def __init__(self, training: TrainingSets, exact: TrainingRows) -> None:
        bases, counts, subjects = training.bases, training.counts, training.trains.shape[1]
        outcomes = training.by_subject(exact) - exact.loadings @ bases
        outcomes *= np.nan_to_num(exact.scale)[..., None]
        rows = np.concatenate([outcomes, bases], axis=1)
        largest = min(2**15, 2**31 // (_STRIDE * subjects)) - 2 * _TRAINS
        units = np.abs(rows).max(axis=2, keepdims=True) / largest
        steps = np.floor(rows / np.where(units > 0, units, 1) / (2 * _TRAINS))
        values = (2 * steps + 1) * _TRAINS * training.trains[:, None]
        rank_lengths = np.sqrt((counts**3.0 - counts) / 3)
        to_cosine = units[..., 0] / rank_lengths[:, None]
        to_cosine[:, : outcomes.shape[1]][np.isnan(exact.scale)] = np.nan
        self._lanes = _Lanes(
            _in_groups(values.reshape(-1, subjects)),
            _in_groups(np.repeat(-1 - counts, rows.shape[1])[:, None])[:, 0].copy(),
            np.resize(np.array([-1, 0], np.int16), _LANES),
            to_cosine,
            np.linalg.norm(values * units - rows, axis=2),
            rank_lengths,
        )
        sums = aligned_zeros((len(self._lanes.values) * _LANES, TILE), np.float32)
        self._scratch = sums, aligned_zeros((3, TILE), np.float32)

    def mark(
        self, slab: Slab, tile: slice, cutoffs: np.ndarray, bits: tuple[np.ndarray, np.ndarray]
    ) -> None:
        """Fill in the ``bits`` that are selected for certain, and those that are borderline."""
        _screen(slab.orders.part(tile), self._lanes, cutoffs, *self._scratch, *bits)


def _in_groups(rows: np.ndarray) -> np.ndarray:
    """(row, subject) as (group, subject, lane)."""
    rows = np.pad(rows, [(0, padded(len(rows), _LANES) - len(rows)), (0, 0)])
    groups = aligned_zeros((len(rows) // _LANES, rows.shape[1], _LANES), np.int16)
    groups[:] = rows.reshape(len(groups), _LANES, -1).swapaxes(1, 2)
    return groups


@kernel(reorder_sums=True)
def _screen(
    edges: EdgeOrders,
    lanes: _Lanes,
    cutoffs: np.ndarray,
    sums: np.ndarray,
    scratch: np.ndarray,
    selected: np.ndarray,
    borderline: np.ndarray,
) -> None:
    """``sums`` is (lane, edge)."""
    (folds, columns, _), rows, count = borderline.shape, lanes.errors.shape[1], len(edges.ties)
    for group in range(len(lanes.values)):
        own = lanes.values[group], lanes.first_ranks[group], lanes.first_of_pair
        for first in range(0, count, _ABREAST):
            pair = first, min(first + _ABREAST, count) - 1
            _walk(edges.subjects, pair, own, sums[group * _LANES :])
    scales, bounds = scratch[0], scratch[1]
    for fold in range(folds):
        products = sums[fold * rows : (fold + 1) * rows]
        _scale_edges(edges, lanes, fold, columns, products, scratch)
        for column in range(columns):
            factors = (
                np.float32(lanes.to_cosine[fold, column]),
                np.float32(lanes.errors[fold, column]),
            )
            for level in range(cutoffs.shape[3]):
                limits = cutoffs[fold, column, 0, level], -cutoffs[fold, column, 1, level]
                bits = selected[fold, column, level], borderline[fold, column]
                _compare((products[column], scales, bounds), factors, limits, level > 0, bits)


@inlined(reorder_sums=True)
def _scale_edges(
    edges: EdgeOrders,
    lanes: _Lanes,
    fold: int,
    columns: int,
    products: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Each edge's scale and error bound, into the first two rows of ``scratch``."""
    scales, bounds, explained = scratch[0], scratch[1], scratch[2]
    strides, confounds = edges.subjects.shape[1] / _STRIDE, len(products) - columns
    rounding = (strides + 4 * confounds + 32) * FLOAT32_ROUNDING
    error = 0.0  # in the length of an edge's loadings on the confounds
    explained[:] = 0
    for row in range(columns, len(products)):
        error = np.sqrt(error**2 + (lanes.errors[fold, row] + rounding) ** 2)
        for edge in range(TILE):
            explained[edge] += (products[row, edge] * lanes.to_cosine[fold, row]) ** 2
    to_share = 1 / lanes.rank_lengths[fold]
    for edge in range(len(edges.ties)):
        # The loadings are at most this long, and up to twice the error shorter.
        most = np.sqrt(explained[edge]) + error
        ties = edges.ties[edge] * to_share
        squares = np.nan if np.isnan(ties) else 1.0
        scales[edge], bounds[edge] = scale_and_bound(
            squares, 1 - most**2, ties, rounding + 2 * most * error
        )
    scales[len(edges.ties) :] = np.nan


@intrinsic
def _walk(_: Any, orders: Any, edges: Any, lanes: Any, sums: Any) -> Any:
    """``sums[:_LANES, edges]``: of each lane's values times their ranks."""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        orders, edges, lanes, sums = arguments(context, builder, *given)
        # As many as stay in registers.
        for abreast in [edges] if has_avx512(context) else [[edge] for edge in edges]:
            _walk_abreast(builder, orders, abreast, lanes, sums)

    return types.none(orders, edges, lanes, sums), generate


def _walk_abreast(
    builder: Any, orders: IrArray, edges: list[Any], lanes: list[IrArray], sums: IrArray
) -> None:
    """The CPU adds neighbouring lanes' products. So sum both and the even one, then subtract."""
    (values, first_ranks, first_of_pair), subjects = lanes, orders.shape[1]
    values.shape[1] = INDEX(_LANES)
    whole, floats = (ir.VectorType(element, _LANES // 2) for element in (INT32, sums.element))
    # Were this a constant, the compiler would lose sight of the instruction for pairs.
    is_even = first_of_pair.load(_LANES)

    def variables(value: Any) -> list[Any]:
        return [cgutils.alloca_once_value(builder, value) for _ in edges]

    ranks = variables(first_ranks.load(_LANES))
    evens, odds = variables(floats(None)), variables(floats(None))
    with cgutils.for_range_slice(builder, INDEX(0), subjects, INDEX(_STRIDE)) as (start, _):
        stop = builder.add(start, INDEX(_STRIDE))
        stop = builder.select(builder.icmp_signed("<", stop, subjects), stop, subjects)
        for edge, line in itertools.product(edges, range(0, _STRIDE, 32)):
            later = builder.add(edge, INDEX(2 * _ABREAST))
            orders.prefetch(later, builder.add(start, INDEX(line)))
        of_pairs, of_evens = variables(whole(None)), variables(whole(None))
        with cgutils.for_range(builder, stop, start=start) as place:
            for edge, rank, both, even in zip(edges, ranks, of_pairs, of_evens, strict=True):
                value = values.load(_LANES, orders.item(edge, place.index))
                step = builder.and_(value, ir.VectorType(INT16, _LANES)(_TRAINS))
                builder.store(now := builder.add(builder.load(rank), step), rank)
                add_products(builder, both, value, now)
                add_products(builder, even, value, builder.and_(now, is_even))
        for both, even, *totals in zip(of_pairs, of_evens, evens, odds, strict=True):
            parts = builder.load(even), builder.sub(builder.load(both), builder.load(even))
            for total, part in zip(totals, parts, strict=True):
                added = builder.fadd(builder.load(total), builder.sitofp(part, floats))
                builder.store(added, total)
    for edge, *totals in zip(edges, evens, odds, strict=True):
        for lane in range(_LANES):
            total = builder.extract_element(builder.load(totals[lane % 2]), INT32(lane // 2))
            builder.store(total, sums.address(lane, edge))


@intrinsic
def _compare(_: Any, edges: Any, column: Any, limits: Any, adds: Any, bits: Any) -> Any:
    """One column's bits at one level.

    The edges have their sums of products, scales and error bounds. The column has the factor that
    makes a sum a cosine, and its error.
    """

    def generate(context: Any, builder: Any, *given: Any) -> None:
        edges, column, limits, adds, bits = arguments(context, builder, *given)
        floats = ir.VectorType(edges[0].element, WORD)
        factor, error = (repeated(builder, value, floats) for value in column)
        with cgutils.for_range(builder, INDEX(TILE // WORD)) as word:
            sums, scales, bounds = (
                v.load(WORD, builder.mul(word.index, INDEX(WORD))) for v in edges
            )
            r = builder.fmul(builder.fmul(sums, factor), scales)
            margin = builder.fadd(bounds, builder.fmul(error, scales))
            mark_word(builder, r, margin, limits, adds, bits, word.index)

    return types.none(edges, column, limits, types.boolean, bits), generate
