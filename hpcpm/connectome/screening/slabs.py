"""Edges in pieces that fit in memory, with their missing values dealt with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import kernel
from hpcpm.connectome.screening.proxies import SampleRows, sample_rows
from hpcpm.stats.folds import Split


class EdgeOrders(NamedTuple):
    subjects: np.ndarray  # (edge, place): from the least value up
    ties: np.ndarray  # (edge,): how far breaking its ties moves its ranks. NaN if it is constant

    def part(self, edges: slice) -> "EdgeOrders":
        return EdgeOrders(self.subjects[edges], self.ties[edges])


@dataclass(frozen=True)
class Slab:
    """Some edges. One with a missing value is made constant, so that it is never selected."""

    edges: np.ndarray  # (edge,) positions in the connectome
    values: np.ndarray  # (edge, subject) float32
    scores: SampleRows
    #: The positions and the values, with NaN, of the edges that each fold fills in for itself.
    gaps: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def where(self) -> slice | np.ndarray:
        """The positions as an index. A slice is much the quicker."""
        first, last = self.edges[[0, -1]]
        return slice(first, last + 1) if last - first < len(self.edges) else self.edges

    @cached_property
    def orders(self) -> EdgeOrders:
        """Only for ranked scores."""
        ranks = self.scores.values
        orders = EdgeOrders(np.empty(ranks.shape, np.uint16), np.empty(len(ranks)))
        _order(ranks, np.empty(ranks.shape[1], np.int32), orders)
        return orders

    @property
    def nbytes(self) -> int:
        """With room for the orders."""
        arrays = self.values, *self.scores, *(self.gaps or ())
        orders = 0 if self.scores.values is self.values else 2 * self.values.size
        return orders + sum({id(array): array.nbytes for array in arrays}.values())


def make_slab(
    edges: np.ndarray,
    values: np.ndarray,
    ranked: bool,
    fill: bool = False,
    ranks: np.ndarray | None = None,
    buffer: np.ndarray | None = None,
) -> Slab:
    """Takes over ``values``. ``ranks`` and ``buffer`` are as for ``sample_rows``."""
    incomplete = ~np.isfinite(values).all(axis=1)
    gaps = (edges[incomplete], values[incomplete]) if fill and incomplete.any() else None
    values[incomplete] = 0
    return Slab(edges, values, sample_rows(values, ranked, ranks, buffer), gaps)


@kernel(reorder_sums=True)
def _order(ranks: np.ndarray, next_places: np.ndarray, orders: EdgeOrders) -> None:
    """A counting sort. Tied subjects share a rank that lies in the middle of their places."""
    subjects = ranks.shape[1]
    for edge in range(len(ranks)):
        next_places[:] = 0
        for rank in ranks[edge]:
            next_places[np.uintp(rank + subjects - 1) >> 1] += 1
        cubes = 0.0
        for middle in range(subjects):
            tied = next_places[middle]
            cubes += np.float64(tied) ** 3
            next_places[middle] = middle - ((tied - 1) >> 1)
        orders.ties[edge] = np.sqrt((cubes - subjects) / 3) if cubes < subjects**3 else np.nan
        for subject, rank in enumerate(ranks[edge]):
            group = np.uintp(rank + subjects - 1) >> 1
            orders.subjects[edge, np.uintp(next_places[group])] = subject
            next_places[group] += 1


def slabs_by_fold(
    slabs: Iterable[Slab], splits: Sequence[Split], ranked: bool
) -> Iterator[tuple[Slab, slice]]:
    """Each slab with the folds that it serves: all of them, or the one that filled its gaps."""
    for slab in slabs:
        yield slab, slice(0, len(splits))
        if slab.gaps is not None:
            edges, values = slab.gaps
            for fold, split in enumerate(splits):
                filled = fill_with_mean(values, split.training)
                yield make_slab(edges, filled, ranked), slice(fold, fold + 1)


def fill_with_mean(values: np.ndarray, training: np.ndarray) -> np.ndarray:
    known = np.isfinite(values)
    used = known & training
    means = values.sum(axis=1, where=used, dtype=float) / np.maximum(used.sum(axis=1), 1)
    return np.where(known, values, means[:, None].astype(np.float32))
