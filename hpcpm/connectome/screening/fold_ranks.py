"""Whole-sample ranks become those among a fold's training subjects, with no sort.

A doubled rank drops by two for each held-out subject below it, and by one for each tied with it.
Fewer subjects also move the centre, by their number.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from hpcpm.compiling import cgutils, inlined
from hpcpm.connectome.screening.held_out import HeldOut
from hpcpm.connectome.screening.simd import (
    INDEX,
    INT32,
    aligned_zeros,
    arguments,
    intrinsic,
    padded,
    pick,
)
from hpcpm.stats.ranks import rank_type

_LANES = 16


class Reranking(NamedTuple):
    """Each fold's held-out subjects, and scratch for the row in hand."""

    held_out: HeldOut
    drops: np.ndarray  # (place,) from the least up. Tied subjects share a place in their middle


def plan_reranking(held_out: HeldOut, subjects: int) -> Reranking:
    drops = aligned_zeros((padded(subjects + 1, _LANES),), rank_type(subjects))
    return Reranking(held_out, drops)


@inlined(reorder_sums=True)
def rerank(
    ranks: np.ndarray, plan: Reranking, fold: int, training: np.ndarray, out: np.ndarray
) -> None:
    """The ranks of a fold's ``training`` subjects among themselves."""
    drops, next_drops, count = plan.drops, plan.drops[1:], plan.held_out.counts[fold]
    for place in range(len(drops)):
        drops[place] = 0
    drops[0] = -count
    for subject in plan.held_out.subjects[fold, :count]:
        own = _place_of(ranks[subject], len(ranks))
        drops[own] += 1
        next_drops[own] += 1
    _accumulate(drops)
    for member in range(len(training)):
        rank = ranks[training[member]]
        out[member] = rank - drops[_place_of(rank, len(ranks))]


@inlined(reorder_sums=True)
def _place_of(rank: int, subjects: int) -> np.uintp:
    return np.uintp(rank + subjects - 1) >> np.uintp(1)


@intrinsic
def _accumulate(_: Any, values: Any) -> Any:
    """A cumulative sum, in place."""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        (values,) = arguments(context, builder, *given)
        zeros = ir.VectorType(values.element, _LANES)(None)
        carried = cgutils.alloca_once_value(builder, zeros)
        with cgutils.for_range_slice(builder, INDEX(0), values.shape[0], INDEX(_LANES)) as (at, _):
            sums = values.load(_LANES, at)
            # Each round adds the total of a group's first half to all of its second half.
            for half in (2**power for power in range(_LANES.bit_length() - 1)):
                sources = [k // half * half - 1 if k & half else _LANES for k in range(_LANES)]
                sources = ir.VectorType(INT32, _LANES)(sources)
                sums = builder.add(sums, builder.shuffle_vector(sums, zeros, sources))
            before = builder.load(carried)
            values.store(builder.add(before, sums), at)
            builder.store(builder.add(before, pick(builder, sums, [_LANES - 1] * _LANES)), carried)

    return types.none(values), generate
