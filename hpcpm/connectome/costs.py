"""The memory of CPM's steps, and their nominal time, by which the work is cut into blocks.

The times are those of a typical core, and are never measured: every machine must cut the same
blocks, so that any can resume a run. They need only be right in proportion to one another.
"""

import numpy as np

from hpcpm.connectome.comparisons import REPEATS_IN_A_HALF
from hpcpm.connectome.edge_source import CACHE_BYTES, slab_width, what_to_cache
from hpcpm.connectome.plan import Plan
from hpcpm.connectome.prediction.crossvalidation import FOLDS_AT_ONCE
from hpcpm.connectome.prediction.kernels import REPEATS_AT_ONCE
from hpcpm.connectome.prediction.learners.base import KernelLearner, SelectingLearner
from hpcpm.connectome.screening.selection_codes import TILE
from hpcpm.stats.ranks import rank_type
from hpcpm.store.connectivity import CHUNK_EDGES

LIBRARY_BYTES = 300 * 2**20
# For each subject and edge: to read it, and to sort its edges.
_READ_SECONDS, _SORT_SECONDS = 5e-9, 12e-9
# For each pair of subjects: for each edge of a kernel, and for each subject in its decomposition.
_PRODUCT_SECONDS, _DECOMPOSING_SECONDS = 2.5e-11, 2e-10
# Once it has selected its edges, the final model sums them, and then takes their Haufe weights.
_FINAL_PASSES = 2
# A result's arrays are copied as the samples are joined, and again as they are stored.
_COPIES_OF_A_RESULT = 5
# For each outcome and edge, in the final models and their copies.
_BYTES_FOR_A_WEIGHT = 100
# With this many columns, nearly every edge is borderline for one of them.
_COLUMNS_TO_DOUBT_ALL = 48
# Ten folds together select about this many times the edges that one does.
_HELD_TO_SELECTED = 3
# Reading takes as long as the work of about eight groups, so more would gain little.
_MOST_GROUPS_IN_A_PASS, _BYTES_IN_A_SHARED_PASS = 20, 512 * 2**20


def _size(plan: Plan) -> tuple[int, int]:
    return len(plan.sample.subjects), plan.edge_count


def _cached(plan: Plan) -> str | None:
    return what_to_cache(*_size(plan), plan.variant.ranked)


def _exact_bytes(plan: Plan) -> int:
    return np.dtype(rank_type(len(plan.sample.subjects)) if plan.variant.ranked else float).itemsize


def _shares(plan: Plan) -> list[float]:
    """The share of the edges that each level selects, by chance alone."""
    return [2 * share for share in plan.variant.sparsities] or list(plan.variant.thresholds)


def _passes(plan: Plan) -> float:
    inner_folds = plan.variant.inner_folds if plan.variant.tune else 0
    nulls = 1 + sum(control.null is not None for control in plan.controls.values())
    return nulls * (1 + 1.2 * inner_folds) * (2 if plan.variant.sparsities else 1)


def _seconds_for_kernels(plan: Plan, learner: KernelLearner, columns: int) -> float:
    """A repeat's. Where gaps are filled, each fold begins afresh."""
    (subjects, edges), folds = _size(plan), len(plan.fold_labels)
    free = len(plan.sample.confounds.design(np.ones(subjects, bool)))
    seconds = learner.seconds(subjects, subjects / folds + free, columns)
    seconds += columns * subjects * (6e-8 / folds + 2e-9 * free)
    if any(own.has_gaps for own in plan.connectomes):
        seconds += learner.seconds_to_begin(subjects, columns)
        seconds += subjects**2 * (_DECOMPOSING_SECONDS * subjects + _PRODUCT_SECONDS * edges / 10)
    return folds * seconds * (1 + sum(c.null is not None for c in plan.controls.values()))


def seconds_to_begin(plan: Plan, columns: int) -> float:
    """What the repeats of a block share."""
    learner = plan.variant.learner
    if not isinstance(learner, KernelLearner) or any(own.has_gaps for own in plan.connectomes):
        return 0.0
    return learner.seconds_to_begin(len(plan.sample.subjects), columns)


def seconds_for_half(plan: Plan) -> float:
    """To cross-validate the real data in half of the sample, with any baseline."""
    outcomes, repeats = len(plan.sample.names), min(plan.repeats, REPEATS_IN_A_HALF)
    seconds = repeats * seconds_for_repeat(plan, outcomes) + seconds_to_begin(plan, outcomes) / 5
    return seconds * (2 if plan.sample.baseline else 1)


def groups_in_a_repeat(plan: Plan) -> int:
    return -(-len(plan.fold_labels) // FOLDS_AT_ONCE)


def groups_in_a_pass(plan: Plan, columns: int) -> int:
    """Where each pass reads the edges again, groups of folds with few columns share one."""
    has_gaps = any(own.has_gaps for own in plan.connectomes)
    if _cached(plan) == "slabs" or not plan.variant.has_levels or has_gaps:
        return 1
    most = min(_MOST_GROUPS_IN_A_PASS, plan.repeats * groups_in_a_repeat(plan))
    return int(np.clip(_BYTES_IN_A_SHARED_PASS // _bytes_for_group(plan, columns), 1, most))


def seconds_for_repeat(plan: Plan, columns: int) -> float:
    sharing = groups_in_a_pass(plan, columns)
    return seconds_for_pass(plan, columns, sharing) + columns * seconds_for_column(plan)


def seconds_for_pass(plan: Plan, columns: int = _COLUMNS_TO_DOUBT_ALL, sharing: int = 1) -> float:
    """What a repeat costs for its edges. The fewer the columns, the fewer edges are in doubt."""
    if isinstance(learner := plan.variant.learner, KernelLearner):
        return _seconds_for_kernels(plan, learner, 0)
    (subjects, edges), folds = _size(plan), len(plan.fold_labels)
    confounds = len(plan.sample.confounds.columns)
    confounds += sum(df for _, df in plan.sample.confounds.splines)
    bounding, settling = (8e-11, 5e-10) if plan.variant.ranked else (6e-11, 2e-10)
    in_doubt = min(columns / _COLUMNS_TO_DOUBT_ALL, 1)
    for_each_value = folds * (bounding + settling * in_doubt + 7e-11 * confounds * (1 + in_doubt))
    for_each_value += groups_in_a_repeat(plan) / sharing * _seconds_for_a_value(plan, _cached(plan))
    return _passes(plan) * (for_each_value * (subjects + 100) * edges + 4e-4 * folds)


def _seconds_for_a_value(plan: Plan, cached: str | None) -> float:
    """To have it in a slab."""
    if cached == "slabs":
        return 0.0
    subjects, edges = _size(plan)
    # A slab that is narrower than a chunk still reads all of it.
    reading = _READ_SECONDS * max(1, min(edges, CHUNK_EDGES) / slab_width(subjects, edges))
    return reading + (_SORT_SECONDS if plan.variant.ranked and not cached else 0)


def seconds_to_read(plan: Plan) -> float:
    """What a sample's edges cost outside its repeats: to fill the cache, and in the final model."""
    (subjects, edges), cached = _size(plan), _cached(plan)
    filling = _seconds_for_a_value(plan, None) if cached else 0
    return subjects * edges * (filling + _FINAL_PASSES * _seconds_for_a_value(plan, cached))


def seconds_for_column(plan: Plan) -> float:
    """What each column adds to a repeat."""
    if isinstance(learner := plan.variant.learner, KernelLearner):
        return _seconds_for_kernels(plan, learner, 1) - _seconds_for_kernels(plan, learner, 0)
    assert isinstance(learner, SelectingLearner)
    variant, (subjects, edges), shares = plan.variant, _size(plan), _shares(plan)
    borderline = sum(share**0.75 for share in shares) * (1 if variant.ranked else 0.8)
    if variant.sparsities:
        borderline += 3 * shares[0] ** 0.75
    for_each_edge = 7e-13 + 2.2e-11 * borderline + 6e-11 * shares[0]
    seconds = (subjects + 230) * edges * for_each_edge
    seconds += (subjects + 60) * len(shares) * (5e-8 if variant.is_binary else 1.5e-8)
    seconds += subjects * variant.levels * len(plan.controls) * 1.5e-8
    seconds *= _passes(plan)
    for share in shares[: variant.levels]:
        seconds += learner.seconds(subjects, share * edges)
    return seconds * len(plan.fold_labels)


def bytes_for_edges(plan: Plan, samples: int = 1) -> int:
    """The cache, the slab in hand and the last one's ranks, and a tile of edges."""
    (subjects, edges), cached = _size(plan), _cached(plan)
    kept, in_hand = {"slabs": (8, 0), "ranks": (2, 9), None: (0, 13)}[cached]
    if not plan.variant.learner.selects:
        # The kernel and its decomposition's work, and the sums that filled gaps are added to.
        squares = 6 + sum(own.has_gaps for own in plan.connectomes)
        cache = min(samples * 6 * subjects * edges, CACHE_BYTES) * (cached == "slabs")
        return cache + 8 * squares * subjects**2 + 18 * subjects * slab_width(subjects, edges)
    cache = min(samples * kept * subjects * edges, CACHE_BYTES)
    if plan.variant.learner.needs == "edges" and cached == "slabs":
        cache += 4 * subjects * edges  # the selected ones are copied
    return cache + subjects * in_hand * slab_width(subjects, edges) + _bytes_for_tile(plan)


def _bytes_for_tile(plan: Plan) -> int:
    return len(plan.sample.subjects) * TILE * (4 + _exact_bytes(plan))


def _bytes_for_group(plan: Plan, columns: int) -> int:
    times_selected = 8 * plan.variant.levels * plan.edge_count * len(plan.sample.names)
    return _bytes_for_tile(plan) + times_selected + columns * bytes_for_column(plan)


def bytes_for_block(plan: Plan, columns: int) -> int:
    further_groups = groups_in_a_pass(plan, columns) - 1
    return columns * bytes_for_column(plan) + further_groups * _bytes_for_group(plan, columns)


def bytes_for_column(plan: Plan) -> int:
    variant, (subjects, edges), levels = plan.variant, _size(plan), len(_shares(plan))
    if not variant.learner.selects:
        return 8 * subjects * (REPEATS_AT_ONCE + 12) * (1 + len(plan.controls))
    folds, strengths = len(plan.fold_labels), 16 * levels * subjects * len(plan.connectomes)
    at_once = min(variant.inner_folds + 1 if variant.tune else folds, FOLDS_AT_ONCE)
    in_each_fold = strengths + (edges if variant.learner.needs == "edges" else 0)
    in_each_fold += 16 * round(edges * max(variant.sparsities, default=0))
    in_each_fold += len(plan.connectomes) * slab_width(subjects, edges) * (1 + 2 * levels) // 8
    selecting = at_once * _exact_bytes(plan) * subjects
    predicting = 3 * strengths // 2 + 8 * subjects + 32 * levels * folds
    if folds > at_once:  # predictions wait beside later selections, and may be pooled
        selecting += 3 * predicting
    if variant.learner.needs == "edges" and _cached(plan) != "slabs":  # else all have room
        in_each_fold += round(4 * subjects * _HELD_TO_SELECTED * _shares(plan)[0] * edges / at_once)
    return at_once * in_each_fold + max(selecting, predicting) + 8 * subjects


def bytes_for_result(plan: Plan) -> int:
    """Each repeat's predictions, outcomes and folds, and the final models, on the client."""
    rows = 2 + plan.variant.levels * len(plan.variant.learner.networks)
    weights = _BYTES_FOR_A_WEIGHT * plan.edge_count * len(plan.sample.names)
    return weights + _COPIES_OF_A_RESULT * 8 * rows * plan.repeats * plan.sample.outcomes.size
