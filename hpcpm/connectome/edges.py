"""A store's edges as workers read them: slab by slab, with a cache."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from hpcpm.connectome.ranks import rank_type
from hpcpm.connectome.slabs import Slab, make_slab, transpose
from hpcpm.connectome.survey import read_bands
from hpcpm.connectome.training import Scores
from hpcpm.errors import InputError
from hpcpm.store.data import create_data
from hpcpm.store.edges import CHUNK_EDGES, AddEdges
from hpcpm.store.hashing import digest
from hpcpm.store.reading import open_data, read_label

# What doesn't fit is read again on each pass, so a store may be larger than memory.
_CACHE_BYTES = 640 * 2**20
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


def what_to_cache(subjects: int, edges: int, ranked: bool) -> Literal["slabs", "ranks", None]:
    """Whole slabs if they all fit, or else their ranks, because sorting is slower than reading."""
    if 8 * subjects * edges <= _CACHE_BYTES:
        return "slabs"
    rank_bytes = np.dtype(rank_type(subjects)).itemsize * subjects * edges
    return "ranks" if ranked and rank_bytes <= _CACHE_BYTES else None


class _Cache:
    """Slabs, or just their ranks, by sample and first edge."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, int], Slab | np.ndarray] = {}
        self.locks: dict[tuple[str, int], threading.Lock] = {}

    def keep(self, key: tuple[str, int], entry: Slab | np.ndarray) -> None:
        with _CACHES_LOCK:
            self.entries[key] = entry
            # Samples run one after another, so room comes from the other ones.
            others = [other for other in self.entries if other[0] != key[0]]
            excess = sum(kept.nbytes for kept in self.entries.values()) - _CACHE_BYTES
            while excess > 0 and others:
                excess -= self.entries.pop(others.pop()).nbytes


# Workers in one process share a cache, which lasts as long as anything uses its store.
_CACHES: weakref.WeakValueDictionary[Source, _Cache] = weakref.WeakValueDictionary()
_CACHES_LOCK = threading.Lock()


class StoredEdges:
    """Some rows' slabs, each valid until the next. It pickles as a path, and iterates often."""

    def __init__(self, source: Source, rows: np.ndarray, ranked: bool, fill: bool) -> None:
        self._source, self._rows, self._ranked, self._fill = source, rows, ranked, fill
        self._sample = digest(rows, ranked, fill)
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
        room = _new_room(width, subjects)
        starts = range(0, edges, width)
        if cached := what_to_cache(subjects, edges, self._ranked):
            # Threads share out the slabs that nobody has begun, and only then wait for the rest.
            for wait, start in itertools.product((False, True), starts):
                key = self._sample, start
                if (lock := self._cache.locks.setdefault(key, threading.Lock())).acquire(wait):
                    try:
                        if key not in self._cache.entries:
                            self._cache.keep(key, self._entry(start, room, cached))
                    finally:
                        lock.release()
        for start in starts:
            kept = self._cache.entries.get((self._sample, start))
            yield kept if isinstance(kept, Slab) else self._read(start, room, kept)

    def _entry(self, start: int, room: Scores, cached: str) -> Slab | np.ndarray:
        if cached == "slabs":
            return self._read(start, _new_room(*room.values.shape), None)
        return self._read(start, room, None).scores.values

    def _read(self, start: int, room: Scores, ranks: np.ndarray | None) -> Slab:
        edges = np.arange(start, min(start + len(room.values), self._data.sizes["edge"]))
        values, proxy = room.part(slice(len(edges)))
        for own, band in read_bands(self._data, self._rows, slice(start, start + len(edges))):
            transpose(np.ascontiguousarray(band), values, own.start)
        return make_slab(edges, values, self._ranked, self._fill, ranks, proxy)


def _new_room(edges: int, subjects: int) -> Scores:
    return Scores(np.empty((edges, subjects), np.float32), np.empty((edges, subjects), np.int16))
