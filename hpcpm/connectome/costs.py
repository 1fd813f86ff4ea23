"""CPM's time on one core, and its memory. The constants are fitted to the benchmarks."""

from hpcpm.connectome.crossvalidation import FOLDS_AT_ONCE
from hpcpm.connectome.edges import CACHE_BYTES, fits_in_cache, slab_width
from hpcpm.connectome.study import Plan
from hpcpm.connectome.verdicts import TILE

LIBRARY_BYTES = 300 * 2**20
# For each subject and edge: to check a store on the client, to read it, and to sort its edges.
SURVEY_SECONDS, READ_SECONDS, _SORT_SECONDS = 7e-9, 5e-9, 12e-9
#: To start the workers, load the compiled code and store a result.
START_SECONDS = 1.0


def _size(plan: Plan) -> tuple[int, int]:
    return len(plan.sample.subjects), len(plan.usable)


def _shares(plan: Plan) -> list[float]:
    """The share of the edges that each level selects, by chance alone."""
    method = plan.method
    return [2 * count / len(plan.usable) for count in method.top_counts] or list(method.thresholds)


def _passes(plan: Plan) -> float:
    return (1 + 1.5 * plan.method.inner_folds) * (2 if plan.method.top_counts else 1)


def seconds_for_repeat(plan: Plan) -> float:
    """What a repeat costs before its first column."""
    (subjects, edges), folds = _size(plan), len(plan.fold_labels)
    for_each_value = (6e-10 if plan.method.ranked else 9e-10) * folds
    if not fits_in_cache(subjects, edges):
        unsorted = 1 - cache_bytes(plan) / (2 * subjects * edges) if plan.method.ranked else 0
        for_each_value += -(-folds // FOLDS_AT_ONCE) * (READ_SECONDS + unsorted * _SORT_SECONDS)
    return _passes(plan) * (for_each_value * (subjects + 100) * edges + 4e-4 * folds)


def seconds_for_column(plan: Plan) -> float:
    """What each column adds to a repeat."""
    method, (subjects, edges), shares = plan.method, _size(plan), _shares(plan)
    in_doubt = sum(share**0.75 for share in shares) * (1 if method.ranked else 0.3)
    if method.top_counts:
        in_doubt += 3 * shares[0] ** 0.75
    for_each_edge = 1e-12 + 4e-11 * in_doubt + 1.1e-10 * shares[0]
    seconds = (subjects + 230) * edges * for_each_edge
    seconds += (subjects + 60) * len(shares) * (5e-8 if method.binary else 1.5e-8)
    seconds += subjects * method.levels * len(plan.controls) * 1.5e-8
    seconds *= _passes(plan)
    if method.model == "ridge":
        for selected in (share * edges for share in shares[: method.levels]):
            seconds += 4e-10 * (subjects + 150) * selected * min(subjects, selected) + 1e-3
    return seconds * len(plan.fold_labels)


def seconds_beside_repeats(plan: Plan, edge_test_columns: int) -> float:
    """Preparing the edges, the final models, and any tests of single edges."""
    subjects, edges = _size(plan)
    preparing = 2 * READ_SECONDS + _SORT_SECONDS * plan.method.ranked
    return subjects * edges * (preparing + edge_test_columns * 5e-11)


def cache_bytes(plan: Plan) -> int:
    subjects, edges = _size(plan)
    for_each_value = 6 if fits_in_cache(subjects, edges) else 2 * plan.method.ranked
    return min(for_each_value * subjects * edges, CACHE_BYTES)


def bytes_for_slab(plan: Plan) -> int:
    """One slab as it is read, and a tile of its edges in each fold."""
    subjects, edges = _size(plan)
    return subjects * (8 * slab_width(subjects, edges) + 2 * FOLDS_AT_ONCE * TILE)


def bytes_for_column(plan: Plan) -> int:
    method, (subjects, edges), levels = plan.method, _size(plan), len(_shares(plan))
    folds, strengths = len(plan.fold_labels), 16 * levels * subjects
    in_each_fold = strengths + (edges if method.model == "ridge" else 0)
    in_each_fold += 16 * max(method.top_counts, default=0)
    selecting = (2 if method.ranked else 8) * subjects + slab_width(subjects, edges)
    selecting *= min(folds, FOLDS_AT_ONCE)
    predicting = 3 * strengths // 2 + 8 * subjects + 32 * levels * folds
    if folds > FOLDS_AT_ONCE:  # predictions wait beside later selections, and may be pooled
        selecting += 3 * predicting
    return min(folds, FOLDS_AT_ONCE) * in_each_fold + max(selecting, predicting) + 8 * subjects
