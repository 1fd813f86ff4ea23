"""Inner loops in portable LLVM vector code, which numba doesn't reach unaided.

BLAS has no 16-bit integer product, though CPUs do it twice as fast as float32, and exactly.
All arrays here are C-contiguous and padded, and nothing checks their bounds.
"""

import math
from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, inlined

INT16, INT32, DOUBLE, INDEX = ir.IntType(16), ir.IntType(32), ir.DoubleType(), cgutils.intp_t

# An intrinsic is called without its first parameter, which a type checker can't know.
intrinsic: Any = numba.extending.intrinsic


class IrArray:
    """An array argument of an intrinsic."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self.element = context.get_data_type(kind.dtype)
        self.shape = cgutils.unpack_tuple(builder, array.shape)

    def address(self, *indices: Any) -> Any:
        """That of an element. Indices left off at the end are 0."""
        builder, offset = self._builder, INDEX(0)
        for axis, size in enumerate(self.shape):
            index = indices[axis] if axis < len(indices) else 0
            index = INDEX(index) if isinstance(index, int) else builder.zext(index, INDEX)
            offset = builder.add(builder.mul(offset, size), index)
        return builder.gep(self._data, [offset])

    def item(self, *indices: Any) -> Any:
        return self._builder.load(self.address(*indices))

    def load(self, lanes: int, *indices: Any) -> Any:
        kind = ir.VectorType(self.element, lanes)
        address = self._builder.bitcast(self.address(*indices), kind.as_pointer())
        return self._builder.load(address, align=1)

    def store(self, vector: Any, *indices: Any) -> None:
        address = self._builder.bitcast(self.address(*indices), vector.type.as_pointer())
        self._builder.store(vector, address, align=1)

    def prefetch(self, *indices: Any) -> None:
        """A hint, which is harmless even out of bounds."""
        builder, byte_address = self._builder, cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [byte_address, INT32, INT32, INT32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read_as_data = INT32(0), INT32(3), INT32(1)
        builder.call(
            hint, [builder.bitcast(self.address(*indices), byte_address), *to_read_as_data]
        )


def arguments(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """An intrinsic's arguments, with its arrays as IrArrays and its tuples as lists."""

    def unpacked(kind: Any, value: Any) -> Any:
        if isinstance(kind, types.Tuple | types.UniTuple):
            return list(map(unpacked, kind, cgutils.unpack_tuple(builder, value)))
        return IrArray(context, builder, kind, value) if isinstance(kind, types.Array) else value

    return list(map(unpacked, signature.args, values))


def has_avx512(context: Any) -> bool:
    """Without it, a CPU's vector registers hold a quarter as much."""
    return "+avx512bw" in context.codegen().magic_tuple()[2]


def pick(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(list(lanes)))


def repeated(builder: Any, value: Any, kind: Any) -> Any:
    """A vector with the bits of ``value`` in every lane."""
    return pick(builder, builder.bitcast(value, ir.VectorType(kind.element, 1)), [0] * kind.count)


#: Rows of edges are padded to a multiple of this, and rows of subjects to one of SUBJECT_LANES.
EDGE_LANES, SUBJECT_LANES = 64, 32
#: Columns that share each load of edges in ``multiply_pairs``.
COLUMN_LANES = 4
#: Rows whose values for one pair of subjects fill a cache line.
PANEL_LANES = 16
#: Rows that ``add_dots`` takes at once. One sum alone would wait on its own last step.
ROW_LANES = 4

_DOUBLES = ir.VectorType(DOUBLE, SUBJECT_LANES)


def padded(size: int, lanes: int) -> int:
    return -(-size // lanes) * lanes


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def clear(array: np.ndarray) -> None:
    """Zero a contiguous array. As bytes it goes to memset, which needn't read the memory first."""
    array.view(np.uint8).fill(0)


def add_products(builder: Any, total: Any, left: Any, right: Any) -> None:
    """Floats add to float64, and int16 x 2n to int32 x n. Either is one instruction."""
    lanes, before = left.type.count, builder.load(total)
    if left.type.element == INT16:
        wide = builder.mul(*(builder.sext(v, ir.VectorType(INT32, lanes)) for v in (left, right)))
        pairs = builder.add(*(pick(builder, wide, range(odd, lanes, 2)) for odd in (0, 1)))
        builder.store(builder.add(before, pairs), total)
    else:
        wide = builder.fmul(
            *(builder.fpext(v, _DOUBLES) for v in (left, right)), flags=["contract"]
        )
        builder.store(builder.fadd(before, wide, flags=["contract"]), total)


@intrinsic
def interleave(_: Any, run: Any, first: Any, second: Any, out: Any, pair: Any) -> Any:
    """Two subjects of a run (subject, lane) become a pair in ``out`` (panel, pair, lane, 2).

    A negative ``second`` stands for zeros.
    """

    def generate(context: Any, builder: Any, *given: Any) -> None:
        run, first, second, out, pair = arguments(context, builder, *given)
        is_there = builder.icmp_signed(">=", second, INDEX(0))
        second = builder.select(is_there, second, first)
        order = [lane // 2 + PANEL_LANES * (lane % 2) for lane in range(2 * PANEL_LANES)]
        for panel in range(EDGE_LANES // PANEL_LANES):
            one, other = (run.load(PANEL_LANES, at, panel * PANEL_LANES) for at in (first, second))
            other = builder.select(is_there, other, other.type(None))
            both = builder.shuffle_vector(one, other, ir.VectorType(INT32, len(order))(order))
            out.store(both, panel, pair)

    return types.none(run, types.intp, types.intp, out, types.intp), generate


@intrinsic
def multiply_pairs(_: Any, columns: Any, edges: Any, bounds: Any, out: Any) -> Any:
    """``out[b, c]`` = the sum over ``bounds[b]`` pairs of ``columns[pair, c] . edges[pair]``.

    ``columns`` is int16 (pair, COLUMN_LANES, 2), ``edges`` int16 (panel, pair, PANEL_LANES, 2),
    and ``out`` int32 (bound, COLUMN_LANES, EDGE_LANES). The first bound is 0, and its sums are not
    written.
    """

    def generate(context: Any, builder: Any, *given: Any) -> None:
        columns, edges, bounds, out = arguments(context, builder, *given)
        # As many sums as stay in registers.
        lanes, across = (16, 4) if has_avx512(context) else (8, 2)
        kind = ir.VectorType(INT32, lanes)
        for array, width in ((columns, COLUMN_LANES), (edges, PANEL_LANES)):
            array.shape[-2:] = INDEX(width), INDEX(2)
        for start in range(0, EDGE_LANES, lanes * across):
            sums = {
                (column, edge): cgutils.alloca_once_value(builder, kind(None))
                for column in range(COLUMN_LANES)
                for edge in range(start, start + lanes * across, lanes)
            }
            with cgutils.for_range(builder, bounds.shape[0], start=INDEX(1)) as bound:
                first = bounds.item(builder.sub(bound.index, INDEX(1)))
                with cgutils.for_range(builder, bounds.item(bound.index), start=first) as pair:
                    for (column, edge), total in sums.items():
                        panel, lane = divmod(edge, PANEL_LANES)
                        right = edges.load(2 * lanes, panel, pair.index, lane)
                        left = repeated(builder, columns.load(2, pair.index, column), kind)
                        add_products(builder, total, builder.bitcast(left, right.type), right)
                for (column, edge), total in sums.items():
                    out.store(builder.load(total), bound.index, column, edge)

    return types.none(columns, edges, bounds, out), generate


@intrinsic
def add_dots(
    _: Any, lefts: Any, left: Any, rights: Any, which: Any, first: Any, span: Any, totals: Any
) -> Any:
    """``totals[k] += lefts[left, span] . rights[which[k], span]``, for ROW_LANES k from ``first``.

    ``span`` is a start and a stop. The ``totals`` are float64, and begin afresh at a start of 0.
    int16 rows are summed in 32 bits within each lane: see ``longest_dot``.
    """
    kind = ir.VectorType(INT32, SUBJECT_LANES // 2) if lefts.dtype == types.int16 else _DOUBLES
    lines = range(0, SUBJECT_LANES, 512 // lefts.dtype.bitwidth)

    def generate(context: Any, builder: Any, *given: Any) -> None:
        lefts, left, rights, which, first, span, totals = arguments(context, builder, *given)
        rows = [which.item(builder.add(first, INDEX(k))) for k in range(ROW_LANES)]
        sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in rows]
        steps = *span, INDEX(SUBJECT_LANES)
        with cgutils.for_range_slice(builder, *steps) as (subject, _):
            for line in lines:
                lefts.prefetch(builder.add(left, INDEX(1)), builder.add(subject, INDEX(line)))
            shared = lefts.load(SUBJECT_LANES, left, subject)
            for row, total in zip(rows, sums, strict=True):
                add_products(builder, total, shared, rights.load(SUBJECT_LANES, row, subject))
        vectors = list(map(builder.load, sums))
        if kind != _DOUBLES:
            vectors = [builder.sitofp(v, ir.VectorType(DOUBLE, kind.count)) for v in vectors]
        own, is_first = _totals(builder, vectors), builder.icmp_signed("==", span[0], INDEX(0))
        added = builder.fadd(totals.load(ROW_LANES, first), own)
        totals.store(builder.select(is_first, own, added), first)

    return types.none(lefts, types.intp, rights, which, types.intp, span, totals), generate


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """One vector of each of these vectors' sums."""

    def halved(vector: Any) -> Any:
        half = vector.type.count // 2
        return builder.fadd(*(pick(builder, vector, range(at, at + half)) for at in (0, half)))

    def pairs_added(one: Any, other: Any) -> Any:
        lanes = one.type.count
        orders = (ir.VectorType(INT32, lanes)(list(range(odd, 2 * lanes, 2))) for odd in (0, 1))
        return builder.fadd(*(builder.shuffle_vector(one, other, order) for order in orders))

    while vectors[0].type.count > len(vectors):
        vectors = list(map(halved, vectors))
    while len(vectors) > 1:
        vectors = list(map(pairs_added, vectors[::2], vectors[1::2]))
    return vectors[0]


def longest_dot(largest: int) -> int:
    """The length up to which ``add_dots`` is exact for int16 values of at most this size."""
    return SUBJECT_LANES * max(1, (2**31 - 1) // (2 * largest**2))


@intrinsic
def prefetch(_: Any, array: Any, indices: Any) -> Any:
    """Ask for the cache line of an element that will soon be needed. It may be out of bounds."""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        array, indices = arguments(context, builder, *given)
        array.prefetch(*indices)

    return types.none(array, indices), generate


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return types.intp(types.int64), lambda _, builder, __, given: builder.ctpop(*given)


@intrinsic
def _lowest_bit(_: Any, word: Any) -> Any:
    """Its place, or 64 if there is none."""
    is_defined = cgutils.false_bit
    return types.intp(types.int64), lambda _, builder, __, given: builder.cttz(*given, is_defined)


@inlined(reorder_sums=True)
def list_bits(word: int, origin: int, likely: int, places: np.ndarray, count: int) -> int:
    """Append to ``places[:count]`` the set bits of a word, numbered from ``origin``.

    Returns the new count. They are taken ``likely`` at a time, since idle steps cost less than a
    branch that can't be foreseen, so as many places after the last may be spoiled.
    """
    stop = count + _count_bits(word)
    while True:
        for step in range(likely):
            places[np.uintp(count + step)] = origin + _lowest_bit(word)
            word &= word - 1
        if not word:
            return stop
        count += likely
