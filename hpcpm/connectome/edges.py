"""Reading edges from a store: once on the client to check them, and then on each worker."""

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xarray as xr

from hpcpm.connectome.slabs import Slab, by_edge_first, make_slab
from hpcpm.errors import InputError
from hpcpm.store.data import create_data
from hpcpm.store.edges import CHUNK_EDGES, AddEdges, rows_per_chunk
from hpcpm.store.hashing import digest
from hpcpm.store.reading import open_data

#: Slabs past this much are read again on each pass, so a store may be larger than memory.
CACHE_BYTES = 640 * 2**20
_SLAB_VALUES = 2**25
_SIGNATURE_EDGES, _FEWEST_TO_TELL_BY_ORDER = 1024, 200


def slab_parts(subjects: int, edges: int) -> list[slice]:
    width = CHUNK_EDGES
    while width * subjects > _SLAB_VALUES:
        width //= 2
    return [slice(start, min(start + width, edges)) for start in range(0, edges, width)]


def read_edges(data: xr.Dataset, rows: np.ndarray, part: slice) -> np.ndarray:
    """(subject, edge) float32, for rows in increasing order."""
    values = data["connectivity"][:, part].values
    return values if len(rows) == len(values) else values[rows]


@dataclass(frozen=True)
class Survey:
    """What one pass over some subjects' edges shows. It also proves every chunk intact."""

    rows: np.ndarray
    digests: list[str]  # for each slab
    incomplete: list[np.ndarray]  # for each sample: (edge,) bool
    signatures: np.ndarray  # (subject,) text, the same in whichever study a connectome appears


def survey_edges(data: xr.Dataset, rows: np.ndarray, samples: list[np.ndarray]) -> Survey:
    """``samples`` are sets of positions among ``rows``."""
    count = data.sizes["edge"]
    picks = np.unique(np.linspace(0, count - 1, _SIGNATURE_EDGES).astype(int))
    digests, picked = [], []
    incomplete = [np.zeros(count, bool) for _ in samples]
    for part in slab_parts(data.sizes["subject"], count):
        values = read_edges(data, rows, part)
        digests.append(digest(values))
        picked.append(values[:, picks[(picks >= part.start) & (picks < part.stop)] - part.start])
        known = np.isfinite(values)
        for sample, flags in zip(samples, incomplete, strict=True):
            flags[part] = ~known[sample].all(axis=0)
    marks = np.nan_to_num(np.hstack(picked), posinf=0, neginf=0)
    if count >= _FEWEST_TO_TELL_BY_ORDER:
        _refuse_twins(marks, data["subject"].values[rows])
        # Which of two edges is the larger survives a change of file format, or from r to z.
        marks = np.sign(np.diff(marks)).astype(np.int8)
    return Survey(rows, digests, incomplete, np.array([digest(row) for row in marks], object))


def _refuse_twins(marks: np.ndarray, ids: np.ndarray) -> None:
    """Imports refuse these too, but a Dataset may have been joined from two stores."""
    first_with: dict[str, str] = {}
    for subject, row in zip(ids, marks, strict=True):
        if row.any() and (twin := first_with.setdefault(digest(row), subject)) != subject:
            raise InputError(
                f"{twin!r} and {subject!r} have the same connectome, which would leak across folds."
            )


def stage_edges(data: xr.Dataset, out: Path) -> Path:
    """Write a Dataset's edges where workers can read them."""

    def build(add_edges: AddEdges) -> xr.Dataset:
        height = rows_per_chunk(data.sizes["edge"])
        for start in range(0, data.sizes["subject"], height):
            some = data["connectivity"].isel(subject=slice(start, start + height))
            add_edges(some.values)
        return xr.Dataset(coords={"subject": data["subject"].values})

    create_data("connectomes", out, build, stamp="staged")
    return out


class _Cache:
    def __init__(self, slabs: int) -> None:
        #: By sample and place: a slab or just its ranks, and its size.
        self.entries: dict[tuple[str, int], tuple[Slab | np.ndarray, int]] = {}
        self.locks = [threading.Lock() for _ in range(slabs)]
        self.is_full = False

    def keep(self, sample: str, place: int, entry: Slab | np.ndarray, size: int) -> None:
        with _CACHES_LOCK:
            # Samples run one after another, so room comes from the other ones.
            others = [key for key in self.entries if key[0] != sample]
            room = CACHE_BYTES - sum(taken for _, taken in self.entries.values())
            while room < size and others:
                room += self.entries.pop(others.pop())[1]
            if room >= size:
                self.entries[sample, place] = entry, size


# Workers in one process share a cache, which lasts as long as anything uses its store.
_CACHES: weakref.WeakValueDictionary[tuple[Path, str], _Cache] = weakref.WeakValueDictionary()
_CACHES_LOCK = threading.Lock()


class StoredEdges:
    """One sample's slabs. It pickles as a path, and can be iterated again and again."""

    def __init__(
        self, path: Path, survey: Survey, sample: np.ndarray, ranked: bool, fill: bool
    ) -> None:
        self._arguments = path, survey, sample, ranked, fill
        self._name = digest(sample, ranked, fill)
        with _CACHES_LOCK:
            key = path, digest(survey.digests)
            self._cache = _CACHES.setdefault(key, _Cache(len(survey.digests)))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StoredEdges, self._arguments

    @cached_property
    def _data(self) -> xr.Dataset:
        return open_data(self._arguments[0], "connectomes")

    def __iter__(self) -> Iterator[Slab]:
        self._help_to_fill_cache()
        for place, lock in enumerate(self._cache.locks):
            with lock:
                kept, _ = self._cache.entries.get((self._name, place), (None, 0))
                if kept is None:
                    kept = self._read(place, None)
            yield kept if isinstance(kept, Slab) else self._read(place, kept)

    def _help_to_fill_cache(self) -> None:
        """Take the slabs that no other thread is sorting, rather than queue behind it."""
        for place, lock in enumerate(self._cache.locks):
            if self._cache.is_full:
                return
            if lock.acquire(blocking=False):
                try:
                    if (self._name, place) not in self._cache.entries:
                        self._read(place, None)
                        self._cache.is_full = (self._name, place) not in self._cache.entries
                finally:
                    lock.release()

    def _read(self, place: int, ranks: np.ndarray | None) -> Slab:
        path, survey, sample, ranked, fill = self._arguments
        subjects, edges = self._data["connectivity"].shape
        part = slab_parts(subjects, edges)[place]
        values = read_edges(self._data, survey.rows, part)
        if digest(values) != survey.digests[place]:
            raise InputError(f"{path} was replaced while the analysis was running.")
        values = by_edge_first(values, sample)
        slab = make_slab(np.arange(part.start, part.stop), values, ranked, fill, ranks)
        distinct = {id(array): array.nbytes for array in (values, *slab.scores, *(slab.gaps or ()))}
        if (size := sum(distinct.values())) * edges / len(values) <= CACHE_BYTES:
            self._cache.keep(self._name, place, slab, size)
        elif ranked and ranks is None:  # sorting costs far more than reading
            self._cache.keep(self._name, place, slab.scores.values, slab.scores.values.nbytes)
        return slab
