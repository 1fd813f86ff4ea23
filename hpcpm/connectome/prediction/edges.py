"""A sample's edges as its fits reach them, and what a worker keeps of them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.connectome.screening.slabs import Slab, fill_with_mean


class Memo:
    """The last value of each kind, which a worker's threads share. It pickles empty."""

    def __init__(self) -> None:
        self._lock, self._kept = threading.Lock(), dict[str, tuple[Any, Any]]()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()

    def recall(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        with self._lock:
            if kind not in self._kept or self._kept[kind][0] != key:
                self._kept = {k: kept for k, kept in self._kept.items() if kept[0] == key}
                self._kept[kind] = key, compute()
            return self._kept[kind][1]


class Edges(NamedTuple):
    """One connectome of one sample, and the memory that its fits reuse."""

    slabs: Iterable[Slab]
    usable: np.ndarray  # (edge,) bool
    has_gaps: bool  # which each fold fills for itself
    scratch: Scratch
    memo: Memo

    def top_counts(self, sparsities: Sequence[float]) -> list[int]:
        return [max(1, round(share * self.usable.sum())) for share in sparsities]


class HeldEdges(NamedTuple):
    """The edges that some folds selected, in memory, so that each need not read the store."""

    edges: np.ndarray  # (edge,) in increasing order
    values: np.ndarray  # (edge, subject), with their gaps
    has_gaps: bool

    def as_seen_by(self, training: np.ndarray, members: np.ndarray) -> np.ndarray:
        values = self.values[members]
        return fill_with_mean(values, training) if self.has_gaps else values
