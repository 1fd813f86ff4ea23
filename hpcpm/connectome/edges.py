"""A store's edges as workers read them: slab by slab, with a cache."""

import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from hpcpm.connectome.slabs import Slab, make_slab, transpose
from hpcpm.connectome.survey import read_bands
from hpcpm.errors import InputError
from hpcpm.store.data import create_data
from hpcpm.store.edges import CHUNK_EDGES, AddEdges
from hpcpm.store.hashing import digest
from hpcpm.store.reading import open_data, read_label

#: Slabs past this much are read again on each pass, so a store may be larger than memory.
CACHE_BYTES = 640 * 2**20
_SLAB_VALUES = 2**25


class Source(NamedTuple):
    """A store, and what tells it from another that is put in its place."""

    path: Path
    imported: str

    @classmethod
    def at(cls, path: Path) -> "Source":
        return cls(path, read_label(path).get("imported", ""))


def stage_edges(data: xr.Dataset, out: Path) -> Source:
    """Write a Dataset's edges where workers can read them."""

    def build(add_edges: AddEdges) -> xr.Dataset:
        for _, values in read_bands(data, np.arange(data.sizes["subject"])):
            add_edges(values)
        return xr.Dataset(coords={"subject": data["subject"].values})

    create_data("connectomes", out, build, stamp="staged")
    return Source.at(out)


def slab_width(subjects: int, edges: int) -> int:
    width = CHUNK_EDGES
    while width * subjects > _SLAB_VALUES:
        width //= 2
    return min(width, edges)


def fits_in_cache(subjects: int, edges: int) -> bool:
    """Whether whole slabs are kept. If not, their ranks are, because sorting is slow."""
    return 8 * subjects * edges <= CACHE_BYTES


class _Cache:
    """Slabs, or just their ranks, by sample and first edge."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, int], Slab | np.ndarray] = {}
        self.locks: dict[tuple[str, int], threading.Lock] = {}

    def keep(self, key: tuple[str, int], entry: Slab | np.ndarray) -> bool:
        with _CACHES_LOCK:
            # Samples run one after another, so room comes from the other ones.
            others = [other for other in self.entries if other[0] != key[0]]
            room = CACHE_BYTES - sum(kept.nbytes for kept in self.entries.values())
            while room < entry.nbytes and others:
                room += self.entries.pop(others.pop()).nbytes
            if room >= entry.nbytes:
                self.entries[key] = entry
            return key in self.entries


# Workers in one process share a cache, which lasts as long as anything uses its store.
_CACHES: weakref.WeakValueDictionary[Source, _Cache] = weakref.WeakValueDictionary()
_CACHES_LOCK = threading.Lock()


class StoredEdges:
    """Some rows' slabs, each valid until the next. It pickles as a path, and iterates often."""

    def __init__(self, source: Source, rows: np.ndarray, ranked: bool, fill: bool) -> None:
        self._source, self._rows, self._ranked, self._fill = source, rows, ranked, fill
        self._sample = digest(rows, ranked, fill)
        self._can_cache_more = True
        with _CACHES_LOCK:
            self._cache = _CACHES.setdefault(source, _Cache())

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StoredEdges, (self._source, self._rows, self._ranked, self._fill)

    @cached_property
    def _data(self) -> xr.Dataset:
        # Once it is open, the store's checksums guard every chunk.
        data = open_data(self._source.path, "connectomes")
        if Source.at(self._source.path) != self._source:
            raise InputError(f"{self._source.path} was replaced while the analysis was running.")
        return data

    def __iter__(self) -> Iterator[Slab]:
        subjects, edges = len(self._rows), self._data.sizes["edge"]
        width = slab_width(subjects, edges)
        room = np.empty((width, subjects), np.float32)
        starts = range(0, edges, width)
        # Threads first share out the sorting, rather than queue behind one another.
        for start in starts:
            self._fill_cache(start, room, wait=False)
        for start in starts:
            self._fill_cache(start, room, wait=True)
            kept = self._cache.entries.get((self._sample, start))
            yield kept if isinstance(kept, Slab) else self._read(start, room, kept)

    def _fill_cache(self, start: int, room: np.ndarray, wait: bool) -> None:
        key, whole = (self._sample, start), fits_in_cache(len(self._rows), self._data.sizes["edge"])
        lock = self._cache.locks.setdefault(key, threading.Lock())
        if (whole or self._ranked) and lock.acquire(blocking=wait):
            try:
                if self._can_cache_more and key not in self._cache.entries:
                    slab = self._read(start, np.empty_like(room) if whole else room, None)
                    if not self._cache.keep(key, slab if whole else slab.scores.values):
                        self._can_cache_more = False
            finally:
                lock.release()

    def _read(self, start: int, room: np.ndarray, ranks: np.ndarray | None) -> Slab:
        edges = np.arange(start, min(start + len(room), self._data.sizes["edge"]))
        values = room[: len(edges)]
        for own, band in read_bands(self._data, self._rows, slice(start, start + len(room))):
            transpose(np.ascontiguousarray(band), values, own.start)
        return make_slab(edges, values, self._ranked, self._fill, ranks)
