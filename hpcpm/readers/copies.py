"""Finding a connectome that is there twice, even if one copy was rounded."""

import numpy as np
from scipy.spatial import KDTree

from hpcpm.errors import InputError
from hpcpm.readers.edges import ROUNDING

_SKETCH_SIZE = 12


class Copies:
    """Keeps a sketch of each connectome, in place of its edges."""

    def __init__(self) -> None:
        self._labels: list[str] = []
        self._sketches: list[np.ndarray] = []
        self._weights = np.empty(0, np.float32)
        self._starts = np.empty(0, int)
        self._scale = np.inf

    def add(self, label: str, values: np.ndarray) -> None:
        if not self._labels:
            self._weights = np.random.default_rng(0).normal(size=len(values)).astype(np.float32)
            self._starts = np.unique(np.arange(_SKETCH_SIZE) * len(values) // _SKETCH_SIZE)
            self._scale = float(np.nanstd(values, dtype=float))
        # Sums of randomly weighted edges keep the distance between two connectomes.
        sums = np.add.reduceat(values * self._weights, self._starts)
        if np.isnan(sums).any():
            sums = np.add.reduceat(np.nan_to_num(values) * self._weights, self._starts)
        self._labels.append(label)
        self._sketches.append(sums / np.sqrt(len(values) / len(self._starts)))

    def refuse_any(self) -> None:
        if len(self._labels) < 2:
            return
        sketches = np.array(self._sketches)
        _, first, kinds = np.unique(sketches, axis=0, return_index=True, return_inverse=True)
        pairs = [(first[kind], row) for row, kind in enumerate(kinds) if first[kind] != row]
        if not pairs and sketches.shape[1] == _SKETCH_SIZE:
            radius = 5 * ROUNDING * self._scale
            gaps, nearest = KDTree(sketches).query(sketches, [2], 0, np.inf, radius)
            pairs = [(row, np.ravel(nearest)[row]) for row in np.flatnonzero(np.isfinite(gaps))]
        if pairs:
            one, other = (self._labels[row] for row in pairs[0])
            raise InputError(
                f"{one} and {other} hold the same connectome, which would leak between folds. "
                "Remove one."
            )
