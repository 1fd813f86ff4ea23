"""One arm's final models, applied to new connectomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse

from hpcpm.connectome.edge_source import read_bands
from hpcpm.connectome.prediction.kernels import scale_of
from hpcpm.connectome.prediction.networks import NETWORKS, strength_weights


class Applied(NamedTuple):
    """Arrays start with (outcome, level, network)."""

    predicted: np.ndarray  # (..., subject)
    strength: np.ndarray  # (..., subject)
    edges: np.ndarray
    centres: np.ndarray  # the mean prediction in the discovery sample, if that is known
    #: The share of the models' edge values that were missing.
    filled: float


def apply_models(
    model: xr.Dataset, edge_set: int, stores: Sequence[tuple[xr.Dataset, np.ndarray]]
) -> Applied:
    """``stores`` are the model's connectomes in turn, each with the subjects' rows."""
    intercepts = model["intercept"].values[edge_set]
    entries = model.isel(entry=model["place"].values[:, 0] == edge_set)
    _, outcome, level, edge = entries["place"].values.T
    # (entry, network): the place of each weight's model in the flattened intercepts.
    numbers = np.arange(intercepts.size).reshape(intercepts.shape)[outcome, level]
    slopes, means = entries["weight"].values, entries["mean"].values
    signs = np.zeros_like(slopes)
    if has_strengths := model["network"].values.tolist() == list(NETWORKS) and len(stores) == 1:
        # The positive and the negative network's weights tell each edge's sign.
        signs = (slopes[:, :2] != 0) @ strength_weights(NETWORKS).T
    predicted, strength = np.zeros((2, intercepts.size, len(stores[0][1])))
    first = filled = 0
    for data, rows in stores:
        own = (first <= edge) & (edge < first + data.sizes["edge"])
        part = _Entries(numbers[own], edge[own] - first, means[own], data, rows, intercepts.size)
        first += data.sizes["edge"]
        if model.attrs.get("standardised"):
            ones = np.ones_like(slopes[own])
            weighted, sums, squares = part.sums((slopes[own], 1), (ones, 1), (ones, 2))
            # These weights add up to 0, so a subject's mean edge drops out.
            counts = np.bincount(numbers[own].ravel(), minlength=intercepts.size)[:, None]
            predicted += weighted * scale_of(sums, squares, counts)
        else:
            weighted, strength = part.sums((slopes[own], 1), (signs[own], 1))
            predicted += weighted
        filled += part.filled
    shape = intercepts.shape
    centres = np.bincount(numbers.ravel(), (slopes * means[:, None]).ravel(), intercepts.size)
    centres = intercepts + centres.reshape(shape)
    if "centre" in model:
        centres[:] = model["centre"].values[:, None, None]
    return Applied(
        predicted=intercepts[..., None] + predicted.reshape(*shape, -1),
        strength=np.where(has_strengths, strength.reshape(*shape, -1), np.nan),
        edges=np.bincount(numbers[slopes != 0], minlength=intercepts.size).reshape(shape),
        centres=centres,
        filled=filled / max(len(edge) * predicted.shape[1], 1),
    )


class _Entries:
    """The entries on one connectome: each one's models (entry, network), edge and mean."""

    def __init__(
        self,
        numbers: np.ndarray,
        edges: np.ndarray,
        means: np.ndarray,
        data: xr.Dataset,
        rows: np.ndarray,
        models: int,
    ) -> None:
        self._data, self._rows, self.filled = data, rows, 0
        self._used, self._columns, self._times = np.unique(
            edges, return_inverse=True, return_counts=True
        )
        self._places = numbers.ravel(), np.repeat(self._columns, numbers.shape[1])
        self._shape = models, len(self._used)
        # A published model has no discovery mean, so the new sample's serves.
        self._means = means if np.isfinite(means).all() else self._own_means()[self._columns]

    def _own_means(self) -> np.ndarray:
        sums, counts = np.zeros((2, len(self._used)))
        for _, band in read_bands(self._data, self._rows):
            known = np.isfinite(values := band[:, self._used])
            sums += values.sum(axis=0, where=known, dtype=float)
            counts += known.sum(axis=0)
        return sums / np.maximum(counts, 1)

    def sums(self, *terms: tuple[np.ndarray, int]) -> np.ndarray:
        """(term, model, subject): sums of weights (entry, network) times a power of the edges.

        A missing value takes its entry's mean, and is counted in ``filled``.
        """

        def matrix(weights: np.ndarray) -> sparse.csr_array:
            return sparse.csr_array((weights.ravel(), self._places), shape=self._shape)

        matrices = [
            (matrix(weights), matrix(weights * self._means[:, None] ** power), power)
            for weights, power in terms
        ]
        sums = np.empty((len(terms), self._shape[0], len(self._rows)))
        for own, band in read_bands(self._data, self._rows):
            values = np.ascontiguousarray(band[:, self._used].T, float)
            values[lacking := ~np.isfinite(values)] = 0
            self.filled += (count := self._times @ lacking.sum(axis=1))
            for total, (on_values, on_gaps, power) in zip(sums, matrices, strict=True):
                total[:, own] = on_values @ values**power + (on_gaps @ lacking if count else 0)
        return sums
