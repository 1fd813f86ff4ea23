"""One pass over a study's edges, on the client, before any long work."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from hpcpm.errors import InputError
from hpcpm.store.edges import CHUNK_SUBJECTS
from hpcpm.store.hashing import digest

_SIGNATURE_EDGES, _FEWEST_TO_TELL_BY_ORDER = 1024, 200
_BAND_VALUES = 2**22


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
class Survey:
    """What some subjects' edges show. Making it also proves their chunks intact."""

    digest: str
    incomplete: list[np.ndarray]  # for each sample: (edge,) bool
    signatures: np.ndarray  # (subject,) text, the same in whichever study a connectome appears


def survey_edges(data: xr.Dataset, rows: np.ndarray, samples: list[np.ndarray]) -> Survey:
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
    return Survey(digest(digests), incomplete, np.array([digest(row) for row in marks], object))


def _refuse_twins(marks: np.ndarray, ids: np.ndarray) -> None:
    """Imports refuse these too, but a Dataset may have been joined from two stores."""
    first_with: dict[str, str] = {}
    for subject, row in zip(ids, marks, strict=True):
        if row.any() and (twin := first_with.setdefault(digest(row), subject)) != subject:
            raise InputError(
                f"{twin!r} and {subject!r} have the same connectome, which would leak across folds."
            )
