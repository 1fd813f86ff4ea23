"""Z' inv(G + shift I) Z for many shifts, from one reduction of G to tridiagonal form.

LAPACK has Householder's reduction, but takes twice as long on a few hundred rows. SciPy would also
hold the GIL while it ran, and local workers are threads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, kernel
from hpcpm.connectome.screening.simd import (
    INDEX,
    aligned_zeros,
    arguments,
    intrinsic,
    padded,
    pick,
    repeated,
)

# Vectors of so many columns of G, or of Z, stay in registers while they serve a group of rows.
_BAND, _STRIP, _GROUP = 16, 32, 4
# A row with a smaller sum of squares is reduced already, and reflecting it could underflow.
_NEGLIGIBLE = 1e-40


class ShiftedInverses:
    """H = Z' inv(G + shift I) Z, in the precision of Z. G is symmetric, and ``shifts`` positive.

    With G = Q T Q' and T tridiagonal, it keeps T and Q'Z, which give H in a few steps for each row.
    """

    def __init__(self, gram: np.ndarray, rows: np.ndarray, shifts: np.ndarray) -> None:
        (size, self._columns), dtype = rows.shape, rows.dtype
        width = padded(size, _BAND)
        reflections, vectors = (aligned_zeros((count, width), dtype) for count in (width, 5))
        reflections[:size, :size] = gram
        self._diagonal, self._beside = np.zeros((2, size))
        _reduce(reflections, vectors, self._diagonal, self._beside)
        groups = reflections.reshape(-1, _GROUP, width)
        overlaps = np.vecdot(groups[:, :, None], groups[:, None]).reshape(width, _GROUP)
        # An odd number of strips spreads each one's rows over all of the cache's sets.
        self._turned = aligned_zeros((size, padded(self._columns, _STRIP) | _STRIP), dtype)
        self._turned[:, : self._columns] = rows
        _turn(self._turned, reflections, overlaps)
        self._shifts, self._pivots = shifts, self._pivots_at(shifts)

    def _pivots_at(self, shifts: np.ndarray) -> np.ndarray:
        """(row, shift): D in T + shift I = L D L'."""
        pivots = np.empty((len(self._diagonal), len(shifts)))
        _factorise(self._diagonal, self._beside, shifts, pivots)
        return pivots

    def eigenvalue_bounds(self) -> tuple[float, float]:
        """G's eigenvalues lie between these. The first is one of the shifts, or 0."""
        is_below = self._pivots_at(-self._shifts).min(axis=0) > 0
        highest = self._diagonal.max() + 2 * np.abs(self._beside).max()
        return self._shifts.max(where=is_below, initial=0), highest

    def diagonals(self) -> np.ndarray:
        """(shift, column)"""
        shape = 2, len(self._shifts), self._turned.shape[1]
        sums, eliminated = aligned_zeros(shape, self._turned.dtype)
        _add_squares(self._beside, self._pivots, self._turned, eliminated, sums)
        return sums[:, : self._columns].astype(float)

    def times(self, values: np.ndarray, some: slice = slice(None)) -> np.ndarray:
        """(shift, column): H ``values``, for some of the shifts."""
        turned, pivots = self._turned[:, : self._columns], self._pivots[:, some].copy()
        solved = np.empty(pivots.shape)
        _solve(self._beside, pivots, turned @ values.astype(turned.dtype), solved)
        return (solved.astype(turned.dtype).T @ turned).astype(float)


@kernel(reorder_sums=True)
def _reduce(
    matrix: np.ndarray, vectors: np.ndarray, diagonal: np.ndarray, beside: np.ndarray
) -> None:
    """From the last row up, leaving in each row the u of its reflection I - uu'.

    A reflection v takes vw' + wv' from the matrix, where w follows from the product with v.
    That waits for the next step, so that one pass does it and multiplies by the next reflection.
    """
    u, v, w, product, by_row = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    for step in range(len(diagonal) - 1, -1, -1):
        row, own_v, own_w, squares = matrix[step], v[step], w[step], 0.0
        diagonal[step] = row[step] - 2 * own_v * own_w
        row[step:] = u[step] = v[step] = w[step] = 0
        for column in range(step):
            row[column] -= own_v * w[column] + own_w * v[column]
            squares += np.float64(row[column]) ** 2
        scale = 0.0
        if squares > _NEGLIGIBLE:
            beside[step] = -np.copysign(np.sqrt(squares), row[step - 1])
            scale = 1 / np.sqrt(squares - beside[step] * row[step - 1])
            row[step - 1] -= beside[step]
        for column in range(step):
            u[column] = row[column] = scale * row[column]
        # Only the squares on and below the diagonal are kept. Those below stand for their mirror
        # images too, so a band of rows starts its own products and adds to those of earlier bands.
        for band in range(0, step, _BAND):
            for first in range(band, min(band + _BAND, step), _GROUP):
                _update_and_multiply(matrix, first, band + _BAND, u, v, w, product, by_row)
            for lane in range(_BAND):
                product[np.uintp(band + lane)] = by_row[np.uintp(band + lane)]
        along = 0.0
        for column in range(step):
            along += product[column] * u[column]
        for column in range(step):
            v[column], w[column] = u[column], product[column] - along / 2 * u[column]


@intrinsic
def _update_and_multiply(
    _: Any, matrix: Any, first: Any, stop: Any, u: Any, v: Any, w: Any, by_column: Any, by_row: Any
) -> Any:
    """For M = ``matrix[rows, :stop]``, with the group of rows from ``first``:

    ``M -= vw' + wv'``, and then ``by_column += u[rows] M`` and ``by_row[rows] = M u``.
    """

    def generate(context: Any, builder: Any, *given: Any) -> None:
        matrix, first, stop, u, v, w, by_column, by_row = arguments(context, builder, *given)
        kind = ir.VectorType(matrix.element, _BAND)
        rows = [builder.add(first, INDEX(place)) for place in range(_GROUP)]
        sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in rows]
        owns = [[repeated(builder, x.item(row), kind) for x in (u, v, w)] for row in rows]
        with cgutils.for_range_slice(builder, INDEX(0), stop, INDEX(_BAND)) as (column, _):
            us, vs, ws, totals = (x.load(_BAND, column) for x in (u, v, w, by_column))
            loaded = [matrix.load(_BAND, row, column) for row in rows]
            for row, values, (own_u, own_v, own_w), total in zip(
                rows, loaded, owns, sums, strict=True
            ):
                values = _plus(builder, values, own_v, builder.fneg(ws))
                values = _plus(builder, values, own_w, builder.fneg(vs))
                matrix.store(values, row, column)
                totals = _plus(builder, totals, own_u, values)
                builder.store(_plus(builder, builder.load(total), us, values), total)
            by_column.store(totals, column)
        for row, total in zip(rows, map(builder.load, sums), strict=True):
            while half := total.type.count // 2:
                total = builder.fadd(
                    *(pick(builder, total, range(at, at + half)) for at in (0, half))
                )
            by_row.store(total, row)

    return types.none(matrix, types.intp, types.intp, u, v, w, by_column, by_row), generate


@kernel()
def _turn(rows: np.ndarray, reflections: np.ndarray, overlaps: np.ndarray) -> None:
    """Multiply by Q'. A strip of columns stays in the cache for all the reflections."""
    for strip in range(0, rows.shape[1], _STRIP):
        for first in range((len(rows) - 1) // _GROUP * _GROUP, -1, -_GROUP):
            _reflect(rows[: first + _GROUP], strip, reflections, overlaps, first)


@intrinsic
def _reflect(_: Any, rows: Any, strip: Any, reflections: Any, overlaps: Any, first: Any) -> Any:
    """Apply the group of reflections from ``first`` to a strip of ``rows``, the last one first.

    ``overlaps`` are each one's products with those of its group.
    """
    bits = rows.dtype.bitwidth

    def generate(context: Any, builder: Any, *given: Any) -> None:
        rows, strip, reflections, overlaps, first = arguments(context, builder, *given)
        two_registers = 1024 if "+avx512f" in context.codegen().magic_tuple()[2] else 512
        kind = ir.VectorType(rows.element, lanes := two_registers // bits)
        group = [builder.add(first, INDEX(place)) for place in range(_GROUP)]
        for start in (builder.add(strip, INDEX(lane)) for lane in range(0, _STRIP, lanes)):
            sums = {own: cgutils.alloca_once_value(builder, kind(None)) for own in group}
            with cgutils.for_range(builder, rows.shape[0]) as row:
                values = rows.load(lanes, row.index, start)
                for own, total in sums.items():
                    weight = repeated(builder, reflections.item(own, row.index), kind)
                    builder.store(_plus(builder, builder.load(total), weight, values), total)
            steps: dict[int, Any] = {}
            for place in reversed(range(_GROUP)):  # each meets what the earlier ones have added
                total = builder.load(sums[group[place]])
                for earlier, step in steps.items():
                    overlap = repeated(builder, overlaps.item(group[place], earlier), kind)
                    total = _plus(builder, total, overlap, step)
                steps[place] = builder.fneg(total)
            with cgutils.for_range(builder, rows.shape[0]) as row:
                values = rows.load(lanes, row.index, start)
                for place, step in steps.items():
                    weight = repeated(builder, reflections.item(group[place], row.index), kind)
                    values = _plus(builder, values, weight, step)
                rows.store(values, row.index, start)

    return types.none(rows, types.intp, reflections, overlaps, types.intp), generate


def _plus(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """``total + left * right``, as one instruction."""
    return builder.fadd(total, builder.fmul(left, right, flags=["contract"]), flags=["contract"])


@kernel()
def _factorise(
    diagonal: np.ndarray, beside: np.ndarray, shifts: np.ndarray, pivots: np.ndarray
) -> None:
    for step in range(len(diagonal)):
        for place, shift in enumerate(shifts):
            taken = beside[step] ** 2 / pivots[step - 1, place] if step else 0.0
            pivots[step, place] = diagonal[step] + shift - taken


@kernel()
def _solve(beside: np.ndarray, pivots: np.ndarray, values: np.ndarray, solved: np.ndarray) -> None:
    steps, shifts = solved.shape
    for step in range(steps):
        for place in range(shifts):
            taken = beside[step] * solved[step - 1, place] if step else 0.0
            solved[step, place] = (values[step] - taken) / pivots[step, place]
    for step in range(steps - 2, -1, -1):
        for place in range(shifts):
            solved[step, place] -= beside[step + 1] / pivots[step, place] * solved[step + 1, place]


@kernel(reorder_sums=True)
def _add_squares(
    beside: np.ndarray,
    pivots: np.ndarray,
    rows: np.ndarray,
    eliminated: np.ndarray,
    sums: np.ndarray,
) -> None:
    """For each shift, the sum over the rows of inv(L) ``rows``, squared and divided by D."""
    for place in range(len(sums)):
        last, total = eliminated[place], sums[place]
        for step in range(len(rows)):
            row, weight = rows[step], rows.dtype.type(1 / pivots[step, place])
            factor = rows.dtype.type(beside[step] / pivots[step - 1, place])  # 0 for the first
            for column in range(len(row)):
                last[column] = value = row[column] - factor * last[column]
                total[column] += weight * value * value
