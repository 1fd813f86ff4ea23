"""A statistic for ``permutation_test``, which `hpcpm demo` runs."""

import numpy as np


def strongest_edge(edges: np.ndarray, score: np.ndarray) -> float:
    """The largest correlation of any edge with the score, of either sign."""
    standard = (score - score.mean()) / score.std()
    return np.abs(standard @ edges / edges.std(axis=0)).max() / len(score)
