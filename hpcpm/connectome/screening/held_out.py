"""Sums over each fold's held-out subjects, for a run of rows side by side.

They take a tenth of the work of sums over the training subjects, and tell enough to screen by.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, inlined, kernel
from hpcpm.connectome.screening.simd import (
    DOUBLE,
    EDGE_LANES,
    INDEX,
    arguments,
    intrinsic,
    repeated,
)

# The rows whose sums fit in registers.
_ABREAST = 16


class HeldOut(NamedTuple):
    """Those whom each fold doesn't train on."""

    subjects: np.ndarray  # (fold, place), with padding
    counts: np.ndarray  # (fold,)


@kernel(reorder_sums=True)
def sum_held_out(
    runs: np.ndarray, held_out: HeldOut, sort: bool, scratch: np.ndarray, sums: np.ndarray
) -> None:
    """Fill in ``sums`` (fold, 3, row): of the values, their squares, and each times its place.

    With ``sort``, places count from the least value. ``scratch`` is like a run.
    """
    for run in range(len(runs)):
        for fold in range(len(sums)):
            subjects = held_out.subjects[fold, : held_out.counts[fold]]
            own = scratch[: len(subjects)]
            for place, subject in enumerate(subjects):
                _copy_row(runs[run], subject, own, place)
            if sort:
                _sort_lanes(own)
            _sum_lanes(own, sums[fold], run * EDGE_LANES)


@inlined(reorder_sums=True)
def rank_residual(sums: np.ndarray, row: int, held_out: int, subjects: int) -> float:
    """At least the length that a row's whole-sample ranks keep, given those in training.

    ``sums`` are one fold's, of sorted ranks. Scale the ranks to lie between -1 and 1. Training
    lowers a rank z by g(z), the sum of sign(z - h) over the held-out ranks h. What a straight line
    leaves of g has a mean square over that interval which follows from the sums. Every subject has
    an equal share of the interval, and g's mean there, so theirs can only be less, even with ties.
    The held-out subjects' own part is taken off, for which g is twice their centred place.
    """
    total, by_place = sums[0, row] / subjects, sums[2, row] / subjects
    squares, by_g = sums[1, row] / subjects**2, 2 * by_place - (held_out - 1) * total
    slope = 1.5 * (held_out - squares)  # the line is slope * z - total
    of_all = subjects * (held_out**2 - 2 * by_g - total**2 - slope**2 / 3)
    line_squares = slope**2 * squares + (held_out - 2 * slope) * total**2
    of_held_out = (held_out**3 - held_out) / 3 - 2 * slope * by_g + line_squares
    left = max(of_all - of_held_out, 0.0)
    return np.sqrt(left) / (1 - slope / subjects) if slope < subjects else np.inf


@inlined(reorder_sums=True)
def _sort_lanes(values: np.ndarray) -> None:
    """Batcher's merge exchange, whose steps are the same for every lane (Knuth, 5.2.2 M)."""
    top = 1
    while 2 * top < len(values):
        top *= 2
    bit = top
    while bit:
        distance, span, wanted = bit, top, 0
        while distance:
            place = wanted
            while place + distance < len(values):
                _order_rows(values, place, place + distance)
                place += 1 + ((place + 1) & bit ^ wanted)  # the next with that bit as wanted
            distance, span, wanted = max(span - bit, 0), span // 2, bit
        bit //= 2


@intrinsic
def _copy_row(_: Any, source: Any, row: Any, target: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, *given: Any) -> None:
        source, row, target, place = arguments(context, builder, *given)
        target.store(source.load(EDGE_LANES, row), place)

    return types.none(source, types.intp, target, types.intp), generate


@intrinsic
def _order_rows(_: Any, values: Any, first: Any, second: Any) -> Any:
    """In each lane, leave the lesser value in the first row."""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        values, first, second = arguments(context, builder, *given)
        values.shape[1] = INDEX(EDGE_LANES)
        one, other = values.load(EDGE_LANES, first), values.load(EDGE_LANES, second)
        is_less = builder.icmp_signed("<", one, other)
        values.store(builder.select(is_less, one, other), first)
        values.store(builder.select(is_less, other, one), second)

    return types.none(values, types.intp, types.intp), generate


@intrinsic
def _sum_lanes(_: Any, values: Any, sums: Any, first: Any) -> Any:
    """Those of ``sum_held_out``, into ``sums[:, first:]``."""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        values, sums, first = arguments(context, builder, *given)
        kind, fused = ir.VectorType(DOUBLE, _ABREAST), ["contract"]
        for lane in range(0, EDGE_LANES, _ABREAST):
            totals = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(3)]
            with cgutils.for_range(builder, values.shape[0]) as place:
                row = builder.sitofp(values.load(_ABREAST, place.index, lane), kind)
                places = repeated(builder, builder.sitofp(place.index, DOUBLE), kind)
                terms = row, *(builder.fmul(row, by, flags=fused) for by in (row, places))
                for total, term in zip(totals, terms, strict=True):
                    builder.store(builder.fadd(builder.load(total), term, flags=fused), total)
            for which, total in enumerate(totals):
                sums.store(builder.load(total), which, builder.add(first, INDEX(lane)))

    return types.none(values, sums, types.intp), generate
