"""Writing ``connectivity``, a few subjects at a time."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr

from hpcpm.store.checksums import COMPRESSORS, checksum_of
from hpcpm.store.hashing import with_one_nan

# Imports stream by subject, and analyses by edge.
CHUNK_SUBJECTS, CHUNK_EDGES = 256, 4096
_MOST_BUFFERED_EDGES = 2**25

#: Takes the next subjects' (subject, edge) values, and keeps no reference to them.
AddEdges = Callable[[np.ndarray], None]


def rows_per_chunk(edges: int) -> int:
    """``CHUNK_SUBJECTS``, or fewer where so many would fill the memory."""
    return max(1, min(CHUNK_SUBJECTS, _MOST_BUFFERED_EDGES // edges))


class EdgeWriter:
    """Fills one buffer while a thread writes the other.

    Zarr describes the array, but would copy each chunk several times and leave it unflushed.
    """

    def __init__(self, store: Path, thread: ThreadPoolExecutor) -> None:
        #: Of each subject's values, however they are cut into chunks. SHA-256 would add a tenth.
        self.subject_checksums: list[str] = []
        self._folder, self._thread = store / "connectivity", thread
        self._buffers: list[np.ndarray] = []
        self._subjects = 0
        self._writing: Future[None] | None = None

    def add(self, rows: np.ndarray) -> None:
        edges = rows.shape[1]
        if not self._buffers:
            self._buffers = list(np.empty((2, rows_per_chunk(edges), edges), np.float32))
        height = len(self._buffers[0])
        for row in rows:
            buffered = self._buffers[0][self._subjects % height]
            buffered[:] = row
            self.subject_checksums.append(checksum_of(with_one_nan(buffered)).hex())
            self._subjects += 1
            if self._subjects % height == 0:
                self._hand_over(height)

    def finish(self) -> None:
        if not self._subjects:
            return
        height, edges = self._buffers[0].shape
        if rest := self._subjects % height:
            self._hand_over(rest)
        self._wait()
        zarr.create_array(
            self._folder,
            shape=(self._subjects, edges),
            chunks=self._chunk_shape(),
            dtype="float32",
            fill_value=np.nan,
            dimension_names=("subject", "edge"),
            zarr_format=3,
            compressors=COMPRESSORS,
        )

    def _chunk_shape(self) -> tuple[int, int]:
        height, edges = self._buffers[0].shape
        return min(height, self._subjects), min(CHUNK_EDGES, edges)

    def _hand_over(self, filled: int) -> None:
        self._wait()
        rows, shape = self._buffers[0][:filled], self._chunk_shape()
        folder = self._folder / "c" / str((self._subjects - 1) // shape[0])
        self._writing = self._thread.submit(_write_chunks, rows, shape, folder)
        self._buffers.reverse()

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()


def _write_chunks(rows: np.ndarray, shape: tuple[int, int], folder: Path) -> None:
    folder.mkdir(parents=True)
    chunk = np.empty(shape, "<f4")
    for number, start in enumerate(range(0, rows.shape[1], shape[1])):
        part = rows[:, start : start + shape[1]]
        if part.shape != shape:
            chunk.fill(np.nan)
        chunk[: part.shape[0], : part.shape[1]] = part
        with (folder / str(number)).open("wb") as file:
            file.writelines([chunk.data, checksum_of(chunk)])
            file.flush()
            os.fsync(file.fileno())
