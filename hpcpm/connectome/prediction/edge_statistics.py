"""Whole-sample statistics of single edges, and of the components that they form."""

import numpy as np

from hpcpm.connectome.prediction.crossvalidation import PredictionProblem
from hpcpm.connectome.prediction.networks import COMPONENTS
from hpcpm.connectome.screening.cutoffs import critical_r
from hpcpm.connectome.screening.proxies import sample_rows
from hpcpm.connectome.screening.selection_codes import TILE
from hpcpm.connectome.screening.slabs import slabs_by_fold
from hpcpm.connectome.screening.training_scores import TrainingRows, TrainingSets
from hpcpm.stats.folds import whole_sample


def edge_statistics(problem: PredictionProblem, kept: int) -> dict[str, np.ndarray]:
    """Each column's largest |r| and largest component, and the first ``kept`` columns in full.

    Components join edges of either sign that pass the loosest threshold, and signed components
    those of one sign. Each kind is numbered from 1 by decreasing size, and 0 stands for none.
    """
    columns, subjects = problem.outcomes.shape
    split, ranked = whole_sample(subjects), problem.variant.ranked
    training = TrainingSets([split], problem.confounds, ranked)
    outcomes = _unit_rows(training.rows(sample_rows(problem.outcomes, ranked)), 1)
    r = np.empty((columns, problem.edge_count))
    for slab, _ in slabs_by_fold(problem.connectomes[0].slabs, [split], ranked):
        for part in (slice(start, start + TILE) for start in range(0, len(slab.edges), TILE)):
            edges = _unit_rows(training.rows(slab.scores.part(part)), -1)
            r[:, slab.edges[part]] = outcomes @ edges.T
    cutoff = critical_r(training.degrees_of_freedom, problem.variant.thresholds)[0, 0]
    nodes = int(np.ceil(np.sqrt(2 * problem.edge_count)))  # n nodes have n (n - 1) / 2 edges
    ends = np.array(np.triu_indices(nodes, 1), np.int32)
    found = {"r": r[:kept].copy(), "largest_r": np.zeros(columns)}
    for kind in COMPONENTS:
        found[kind] = np.zeros((kept, problem.edge_count), np.int32)
        found[f"largest_{kind}"] = np.zeros(columns)
    for column in range(columns):
        sizes = np.abs(r[column])
        passing = np.flatnonzero(sizes > cutoff)
        found["largest_r"][column] = np.fmax.reduce(sizes, initial=0)
        # Negative edges join copies of the nodes, so that they meet no positive one.
        for kind, shift in zip(COMPONENTS, (0, nodes * (r[column, passing] < 0)), strict=True):
            numbers = _components(ends[:, passing] + shift, 2 * nodes)
            found[f"largest_{kind}"][column] = np.sum(numbers == 1)
            if column < kept:
                found[kind][column, passing] = numbers
    return found


def _unit_rows(rows: TrainingRows, sign: int) -> np.ndarray:
    """Rows whose product with those of the other sign is r given the confounds. NaN if constant."""
    return np.hstack([rows.exact[0], sign * rows.loadings[0]]) * rows.scale[0, :, None]


def _components(ends: np.ndarray, nodes: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # slow to import, and seldom needed

    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(nodes, nodes))
    labels = csgraph.connected_components(graph, directed=False)[1][ends[0]]
    by_size = np.argsort(-np.bincount(labels), kind="stable")
    return np.argsort(by_size)[labels] + 1
