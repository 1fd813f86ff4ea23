"""Reading a store's edges: once to check them, and then on workers, in slabs, with a cache."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from hpcpm.connectome.screening.slabs import Slab, make_slab
from hpcpm.connectome.screening.transposing import transpose
from hpcpm.errors import InputError
from hpcpm.stats.ranks import rank_type
from hpcpm.store.connectivity import CHUNK_EDGES, CHUNK_SUBJECTS, AddEdges
from hpcpm.store.datasets import create_data
from hpcpm.store.hashing import digest
from hpcpm.store.reading import open_data, read_label

#: What doesn't fit is read again on each pass, so a store may be larger than memory.
CACHE_BYTES = 640 * 2**20
_SLAB_VALUES, _BAND_VALUES = 2**25, 2**22
_CHUNKS_IN_A_CACHED_SLAB = 4
# A signature samples this many edges. With few edges, two people could share their order.
_SIGNATURE_EDGES, _FEWEST_TO_TELL_BY_ORDER = 1024, 200


class StoreIdentity(NamedTuple):
    """A store, and what tells it from another that is put in its place."""

    path: Path
    imported: str

    @classmethod
    def at(cls, path: Path) -> "StoreIdentity":
        return cls(path, read_label(path).get("imported", ""))


def stage_edges(data: xr.Dataset, out: Path) -> StoreIdentity:
    """Write a Dataset's edges where workers can read them."""

    def build(add_edges: AddEdges) -> xr.Dataset:
        for _, values in read_bands(data, np.arange(data.sizes["subject"])):
            add_edges(values)
        return xr.Dataset(coords={"subject": data["subject"].values})

    create_data("connectomes", out, build, stamp="staged")
    return StoreIdentity.at(out)


def slab_width(subjects: int, edges: int) -> int:
    # Longer lists of edges are quicker to add up, and cached slabs cost nothing for being wide.
    is_cached = what_to_cache(subjects, edges, ranked=False)
    width = CHUNK_EDGES * (_CHUNKS_IN_A_CACHED_SLAB if is_cached else 1)
    while width * subjects > _SLAB_VALUES:
        width //= 2
    return min(width, edges)


def what_to_cache(subjects: int, edges: int, ranked: bool) -> Literal["slabs", "ranks", None]:
    """Whole slabs if they all fit, or else their ranks, because sorting is slower than reading."""
    if 8 * subjects * edges <= CACHE_BYTES:
        return "slabs"
    rank_bytes = np.dtype(rank_type(subjects)).itemsize * subjects * edges
    return "ranks" if ranked and rank_bytes <= CACHE_BYTES else None


class _SlabCache:
    """An open store, and its slabs, or just their ranks, by sample and first edge."""

    def __init__(self, source: StoreIdentity) -> None:
        self._source = source
        self.entries: dict[tuple[str, int], Slab | np.ndarray] = {}
        self.locks: dict[tuple[str, int], threading.Lock] = {}

    @cached_property
    def data(self) -> xr.Dataset:
        # Once it is open, the store's checksums guard every chunk.
        data = open_data(self._source.path, "connectomes")
        if StoreIdentity.at(self._source.path) != self._source:
            raise InputError(f"{self._source.path} was replaced while the analysis was running.")
        return data

    def keep(self, key: tuple[str, int], entry: Slab | np.ndarray) -> None:
        with _CACHES_LOCK:
            self.entries[key] = entry
            # Samples run one after another, so room comes from the other ones.
            others = [other for other in self.entries if other[0] != key[0]]
            excess = sum(kept.nbytes for kept in self.entries.values()) - CACHE_BYTES
            while excess > 0 and others:
                excess -= self.entries.pop(others.pop()).nbytes


# Workers in one process share a cache, which lasts as long as anything uses its store.
_CACHES: weakref.WeakValueDictionary[StoreIdentity, _SlabCache] = weakref.WeakValueDictionary()
_CACHES_LOCK = threading.Lock()


class _Buffer(NamedTuple):
    values: np.ndarray
    proxy: np.ndarray


def _new_buffer(edges: int, subjects: int) -> _Buffer:
    return _Buffer(np.empty((edges, subjects), np.float32), np.empty((edges, subjects), np.int16))


class StoredEdges:
    """Some rows' slabs, each valid until the next. It pickles as a path, and iterates often."""

    def __init__(self, source: StoreIdentity, rows: np.ndarray, ranked: bool, fill: bool) -> None:
        self._source, self._rows, self._ranked, self._fill = source, rows, ranked, fill
        self._sample = digest(rows, ranked, fill)
        with _CACHES_LOCK:
            self._cache = _CACHES.setdefault(source, _SlabCache(source))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StoredEdges, (self._source, self._rows, self._ranked, self._fill)

    def __iter__(self) -> Iterator[Slab]:
        subjects, edges = len(self._rows), self._cache.data.sizes["edge"]
        width = slab_width(subjects, edges)
        buffer = _new_buffer(width, subjects)
        starts = range(0, edges, width)
        if cached := what_to_cache(subjects, edges, self._ranked):
            # Threads share out the slabs that nobody has begun, and only then wait for the rest.
            for wait, start in itertools.product((False, True), starts):
                key = self._sample, start
                if (lock := self._cache.locks.setdefault(key, threading.Lock())).acquire(wait):
                    try:
                        if key not in self._cache.entries:
                            self._cache.keep(key, self._entry(start, buffer, cached))
                    finally:
                        lock.release()
        for start in starts:
            kept = self._cache.entries.get((self._sample, start))
            yield kept if isinstance(kept, Slab) else self._read(start, buffer, kept)

    def _entry(self, start: int, buffer: _Buffer, cached: str) -> Slab | np.ndarray:
        if cached == "slabs":
            return self._read(start, _new_buffer(*buffer.values.shape), None)
        return self._read(start, buffer, None).scores.values

    def _read(self, start: int, buffer: _Buffer, ranks: np.ndarray | None) -> Slab:
        edges = np.arange(start, min(start + len(buffer.values), self._cache.data.sizes["edge"]))
        values, proxy = (rows[: len(edges)] for rows in buffer)
        for own, band in read_bands(self._cache.data, self._rows, slice(start, start + len(edges))):
            transpose(np.ascontiguousarray(band, values.dtype), values, own.start)
        return make_slab(edges, values, self._ranked, self._fill, ranks, proxy)


def read_bands(
    data: xr.Dataset, rows: np.ndarray, edges: slice = slice(None)
) -> Iterator[tuple[slice, np.ndarray]]:
    """Some of the ``rows``, which increase, and their values (subject, edge), chunk by chunk."""
    stored = data["connectivity"].variable
    height = stored.encoding.get("chunks", [CHUNK_SUBJECTS])[0]
    height *= max(1, _BAND_VALUES // height // stored[:, edges].shape[1])
    for start in np.unique(rows // height) * height:
        own = slice(*np.searchsorted(rows, [start, start + height]))
        values = stored[start : start + height, edges].values
        yield own, values if len(rows[own]) == len(values) else values[rows[own] - start]


@dataclass(frozen=True)
class EdgeSurvey:
    """What some subjects' edges show. Making it also proves their chunks intact."""

    digest: str
    incomplete: list[np.ndarray]  # for each sample: (edge,) bool
    signatures: np.ndarray  # (subject,) text, the same in whichever study a connectome appears


def survey_edges(data: xr.Dataset, rows: np.ndarray, samples: list[np.ndarray]) -> EdgeSurvey:
    """``samples`` are sets of positions among ``rows``."""
    count = data.sizes["edge"]
    picks = np.unique(np.linspace(0, count - 1, _SIGNATURE_EDGES).astype(int))
    members = [np.isin(np.arange(len(rows)), sample) for sample in samples]
    incomplete = [np.zeros(count, bool) for _ in samples]
    digests: list[str] = []
    marks = np.empty((len(rows), len(picks)), np.float32)
    for own, values in read_bands(data, rows):
        digests += map(digest, values)
        marks[own] = np.nan_to_num(values[:, picks], posinf=0, neginf=0)
        if not (known := np.isfinite(values)).all():
            for member, flags in zip(members, incomplete, strict=True):
                flags |= ~known[member[own]].all(axis=0)
    if count >= _FEWEST_TO_TELL_BY_ORDER:
        _refuse_twins(marks, data["subject"].values[rows])
        # Which of two edges is the larger survives a change of file format, or from r to z.
        marks = np.sign(np.diff(marks)).astype(np.int8)
    return EdgeSurvey(digest(digests), incomplete, np.array([digest(row) for row in marks], object))


def _refuse_twins(marks: np.ndarray, ids: np.ndarray) -> None:
    """Imports refuse these too, but a Dataset may have been joined from two stores."""
    first_with: dict[str, str] = {}
    for subject, row in zip(ids, marks, strict=True):
        if row.any() and (twin := first_with.setdefault(digest(row), subject)) != subject:
            raise InputError(
                f"{twin!r} and {subject!r} have the same connectome, which would leak across folds."
            )
