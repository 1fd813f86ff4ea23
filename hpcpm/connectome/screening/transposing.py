"""Turning rows into columns, a square at a time in registers, several times as fast as NumPy."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import kernel
from hpcpm.connectome.screening.simd import EDGE_LANES, INDEX, INT32, arguments, intrinsic

_SIDE = 16


@kernel(reorder_sums=True)
def in_runs(rows: np.ndarray, runs: np.ndarray) -> None:
    """Put rows (row, subject) side by side, as (run, subject, lane)."""
    for first in range(0, len(rows), EDGE_LANES):
        transpose(rows[first : first + EDGE_LANES], runs[first // EDGE_LANES], 0)


@kernel(reorder_sums=True)
def transpose(rows: np.ndarray, target: np.ndarray, start: int) -> None:
    """Make the rows the target's columns from ``start`` on. Both are contiguous, of one type."""
    count, columns = rows.shape
    for first in range(0, count, _SIDE):
        in_squares = columns - columns % _SIDE if first + _SIDE <= count else 0
        for column in range(0, in_squares, _SIDE):
            _transpose_square(rows, first, column, target, start + first)
        for column in range(in_squares, columns):
            for row in range(first, min(first + _SIDE, count)):
                target[column, start + row] = rows[row, column]


@intrinsic
def _transpose_square(_: Any, rows: Any, row: Any, column: Any, target: Any, place: Any) -> Any:
    """``target[column:, place:] = rows[row:, column:].T``, for _SIDE of each."""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        rows, row, column, target, place = arguments(context, builder, *given)
        # Reading so many rows at once defeats the CPU's own guess of what comes next.
        ahead = builder.add(row, INDEX(_SIDE)), builder.mul(column, INDEX(_SIDE))
        for line in range(0, _SIDE**2, 32):
            rows.prefetch(ahead[0], builder.add(ahead[1], INDEX(line)))
        parts = [rows.load(_SIDE, builder.add(row, INDEX(k)), column) for k in range(_SIDE)]
        # Each round swaps the two off-diagonal quarters of ever smaller squares.
        for half in (_SIDE >> power for power in range(1, _SIDE.bit_length())):
            upper = [k + _SIDE - half if k & half else k for k in range(_SIDE)]
            lanes = [ir.VectorType(INT32, _SIDE)([k + by for k in upper]) for by in (0, half)]
            parts = [
                builder.shuffle_vector(parts[k & ~half], parts[k | half], lanes[bool(k & half)])
                for k in range(_SIDE)
            ]
        for k, part in enumerate(parts):
            target.store(part, builder.add(column, INDEX(k)), place)

    return types.none(rows, types.intp, types.intp, target, types.intp), generate
