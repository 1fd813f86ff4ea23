"""Adding up lists of edges, for a strip of subjects at a time, so that they stay in the cache."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, kernel
from hpcpm.connectome.screening.simd import (
    DOUBLE,
    INDEX,
    SUBJECT_LANES,
    add_products,
    arguments,
    has_avx512,
    intrinsic,
    prefetch,
    repeated,
)

#: More would crowd a wide slab out of the cache, and fewer would repeat each list too often.
STRIP_LANES = 2 * SUBJECT_LANES
#: How early each is asked for: a member's part of the strip, and an edge's values.
MEMBERS_AHEAD, _EDGES_AHEAD = 24, 12
_FLOATS_IN_A_LINE, _DOUBLES_IN_A_LINE = 16, 8


class Lists(NamedTuple):
    """The edges of some networks. Each network is one sign of one column in one fold.

    An edge is listed only at the strictest level that it passes, and those come first.
    """

    rows: np.ndarray  # (list,): of the sums
    signs: np.ndarray  # (list,)
    bounds: np.ndarray  # (list * level + 1,): where each level's members begin and end
    members: np.ndarray  # followed by MEMBERS_AHEAD spare places
    used: np.ndarray  # the edges that are in any list


@kernel(reorder_sums=True)
def add_lists(
    values: np.ndarray, lists: Lists, weight: float, strip: np.ndarray, sums: np.ndarray
) -> None:
    """Add ``values`` (edge, subject) to ``sums`` (row, level, sign, subject)."""
    subjects, levels, used = values.shape[1], sums.shape[1], lists.used
    for start in range(0, subjects, STRIP_LANES):
        for place, edge in enumerate(used):
            soon, part = used[min(place + _EDGES_AHEAD, len(used) - 1)], values[edge, start:]
            for lane in range(0, STRIP_LANES, _FLOATS_IN_A_LINE):
                prefetch(values, (soon, start + lane))
            for lane in range(min(STRIP_LANES, subjects - start)):
                strip[edge, lane] = part[lane]
        for place in range(len(lists.rows)):
            where = lists.rows[place], lists.signs[place], start
            _add_list(strip, lists.members, lists.bounds[place * levels :], weight, sums, where)


@intrinsic
def _add_list(
    _: Any, strip: Any, members: Any, bounds: Any, weight: Any, sums: Any, where: Any
) -> Any:
    """Add one list to the sums. ``where`` is its row, its sign and the strip's first subject.

    With a weight, the CPU's multipliers do the adding, while its adders convert from float32.
    """
    doubles = ir.VectorType(DOUBLE, SUBJECT_LANES)

    def generate(context: Any, builder: Any, *given: Any) -> None:
        strip, members, bounds, weight, sums, where = arguments(context, builder, *given)
        (row, sign, start), (_, levels, _, subjects) = where, sums.shape
        strip.shape[1], weights = INDEX(STRIP_LANES), repeated(builder, weight, doubles)

        def plus(index: Any, step: int) -> Any:
            return builder.add(index, INDEX(step))

        def add(*lanes: int) -> None:
            totals = {lane: cgutils.alloca_once_value(builder, doubles(None)) for lane in lanes}
            with cgutils.for_range(builder, levels) as band:
                level = builder.sub(levels, passed := plus(band.index, 1))
                for lane in range(lanes[0], lanes[-1] + SUBJECT_LANES, _DOUBLES_IN_A_LINE):
                    sums.prefetch(plus(row, 1), level, sign, plus(start, lane))
                with cgutils.for_range(builder, bounds.item(passed), bounds.item(band.index)) as at:
                    now, soon = (members.item(plus(at.index, by)) for by in (0, MEMBERS_AHEAD))
                    for lane, total in totals.items():
                        strip.prefetch(soon, lane)
                        strip.prefetch(soon, lane + _FLOATS_IN_A_LINE)
                        add_products(builder, total, weights, strip.load(SUBJECT_LANES, now, lane))
                # The totals run on, since each level takes in the edges of the stricter ones.
                for lane, total in totals.items():
                    own = row, level, sign, plus(start, lane)
                    before = sums.load(SUBJECT_LANES, *own)
                    sums.store(builder.fadd(before, builder.load(total)), *own)

        left, parts = builder.sub(subjects, start), range(0, STRIP_LANES, SUBJECT_LANES)
        is_whole = builder.icmp_signed(">=", left, INDEX(STRIP_LANES))
        all_at_once = is_whole if has_avx512(context) else cgutils.false_bit
        with builder.if_else(all_at_once) as (then, otherwise):
            with then:
                add(*parts)
            with otherwise:
                for lane in parts:
                    with builder.if_then(builder.icmp_signed(">", left, INDEX(lane))):
                        add(lane)

    return types.none(strip, members, bounds, types.float64, sums, where), generate
