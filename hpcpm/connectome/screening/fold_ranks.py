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
    SUBJECT_LANES,
    aligned_zeros,
    arguments,
    intrinsic,
    padded,
    pick,
)
from hpcpm.stats.ranks import rank_type

_LANES = 16


class Reranking(NamedTuple):
    """The folds, and scratch for the row in hand. Subjects are padded."""

    held_out: HeldOut
    weights: np.ndarray  # (fold, subject): 1 in training, or 0
    ranks: np.ndarray  # (subject,)
    places: np.ndarray  # (subject,) from 0 up. Tied subjects share one, which lies among theirs
    drops: np.ndarray  # (place,)


def plan_reranking(training: np.ndarray, held_out: HeldOut) -> Reranking:
    folds, subjects = training.shape
    size, dtype = padded(subjects, SUBJECT_LANES), rank_type(subjects)
    weights = aligned_zeros((folds, size), dtype)
    weights[:, :subjects] = training
    ranks, places = aligned_zeros((size,), dtype), aligned_zeros((size,), np.uint32)
    return Reranking(held_out, weights, ranks, places, aligned_zeros((size + _LANES,), dtype))


@inlined(reorder_sums=True)
def rerank(ranks: np.ndarray, plan: Reranking, fold: int, out: np.ndarray) -> None:
    """A row's training ranks, with 0 for held-out subjects."""
    for subject in range(len(ranks)):
        plan.ranks[subject] = ranks[subject]
        plan.places[subject] = np.uint32(ranks[subject] + len(ranks) - 1) >> 1
    drops, next_drops, count = plan.drops, plan.drops[1:], plan.held_out.counts[fold]
    for place in range(len(drops)):
        drops[place] = 0
    drops[0] = -count
    for subject in plan.held_out.subjects[fold, :count]:
        place = plan.places[subject]
        drops[place] += 1
        next_drops[place] += 1
    _accumulate(drops)
    _lower(plan.ranks, drops, plan.places, plan.weights[fold], out)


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


@intrinsic
def _lower(_: Any, ranks: Any, drops: Any, places: Any, weights: Any, out: Any) -> Any:
    """``out[:] = (ranks - drops[places]) * weights``"""

    def generate(context: Any, builder: Any, *given: Any) -> None:
        ranks, drops, places, weights, out = arguments(context, builder, *given)
        with cgutils.for_range_slice(builder, INDEX(0), out.shape[0], INDEX(_LANES)) as (at, _):
            found = ir.VectorType(drops.element, _LANES)(None)
            for lane in range(0, _LANES, 2):  # loads are the limit, so each brings two places
                both = builder.bitcast(places.load(2, builder.add(at, INDEX(lane))), INDEX)
                pair = builder.trunc(both, INT32), builder.lshr(both, INDEX(32))
                for odd, place in enumerate(pair):
                    found = builder.insert_element(found, drops.item(place), INT32(lane + odd))
            lowered = builder.mul(
                builder.sub(ranks.load(_LANES, at), found), weights.load(_LANES, at)
            )
            if out.element != ranks.element:
                lowered = builder.sitofp(lowered, ir.VectorType(out.element, _LANES))
            out.store(lowered, at)

    return types.none(ranks, drops, places, weights, out), generate
