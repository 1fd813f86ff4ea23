"""Stacks in NumPy, text and MATLAB v7.3 files, which stay on disk and are read in parts."""

import math
import shutil
import struct
import tempfile
import weakref
import zipfile
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from hpcpm.errors import InputError
from hpcpm.readers.files import open_text, reading
from hpcpm.readers.matlab import read_variables
from hpcpm.readers.matrices.formats import numeric
from hpcpm.readers.matrices.text_matrix import Grid, grids_in

#: The most of a stack that is held at once.
BATCH_BYTES = 2**27
# Enough lines to show a table's title, header and row names.
_OPENING_LINES = 12


class OnDisk:
    """A NumPy array in a file, of which only the part that is asked for is held."""

    def __init__(
        self, file: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype
    ) -> None:
        """The values start at the file's position. It stays open for as long as the array lives."""
        self._file, self._offset, self._is_fortran = file, file.tell(), is_fortran
        self.shape, self.dtype = shape, dtype
        self.slowest_axis = len(shape) - 1 if is_fortran else 0
        weakref.finalize(self, file.close)

    def __getitem__(self, where: tuple[Any, ...]) -> np.ndarray:
        """``where`` has a list for one axis, and takes all of the others."""
        if self._is_fortran:
            return self._in_c_order(self.shape[::-1], where[::-1]).T
        return self._in_c_order(self.shape, where)

    def _in_c_order(self, shape: tuple[int, ...], where: tuple[Any, ...]) -> np.ndarray:
        if isinstance(where[0], slice):
            # Mapped anew for each part, so that its pages don't pile up.
            step = max(1, BATCH_BYTES // (8 * math.prod(shape[1:])))
            mapped = partial(np.memmap, self._file, self.dtype, "r", self._offset, shape)
            return np.concatenate(
                [mapped()[at : at + step][where] for at in range(0, shape[0], step)]
            )
        # Not mapped: that ends the process if someone saves over the file.
        layers = np.empty((len(where[0]), *shape[1:]), self.dtype)
        for layer, place in zip(layers, where[0], strict=True):
            self._file.seek(self._offset + place * layer.nbytes)
            if self._file.readinto(layer) < layer.nbytes:  # type: ignore[attr-defined]
                raise EOFError("it is truncated")
        return layers


def open_npy(path: Path, start: int = 0) -> OnDisk:
    with reading(path):
        return _npy_at(path.open("rb"), start, path)


def _npy_at(file: IO[bytes], start: int, path: Path) -> OnDisk:
    try:
        file.seek(start)
        is_first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = header(file)
        numeric(np.empty(0, dtype), str(path))
    except Exception:
        file.close()
        raise
    return OnDisk(file, shape, is_fortran, dtype)


def open_npz(path: Path) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if member.file_size <= BATCH_BYTES:
                with archive.open(member) as content:
                    variables[name] = npy.read_array(content, allow_pickle=False)
            elif member.compress_type == zipfile.ZIP_STORED:
                # A member's data follow its 30-byte header, its name and its extra field.
                file.seek(member.header_offset + 26)
                start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                variables[name] = open_npy(path, start)
            else:
                unpacked = _scratch_file(path, member.file_size)
                with archive.open(member) as content:
                    shutil.copyfileobj(content, unpacked)
                variables[name] = _npy_at(unpacked, 0, path)
    return variables


def _scratch_file(path: Path, size: int) -> IO[bytes]:
    """Room to unpack ``path``. The file has no name, so not even a kill leaves it behind."""
    if size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        raise InputError(
            f"Unpacking {path} needs {size / 2**30:,.1f} GiB in {folder}, which has less. "
            "Set TMPDIR to a folder with more room, and start Python again."
        )
    return tempfile.TemporaryFile()


def open_table(path: Path, decimal: str | None) -> Grid:
    """A text file's grid, parsed a block of lines at a time."""
    size = BATCH_BYTES // 8  # parsing holds several copies
    with reading(path), open_text(path, size) as text:
        opening = "".join(islice((line for line in text if line != "\n"), _OPENING_LINES))
        blocks = iter(lambda: text.read(size) + text.readline(), "")
        unpacked = _scratch_file(path, path.stat().st_size)
        count, names = 0, []
        texts = (block.replace("\0", "") for block in chain([opening + next(blocks, "")], blocks))
        for grid in grids_in(texts, str(path), decimal):
            unpacked.write(grid.values.data)
            count += len(grid.values)
            names += grid.row_names or []
        unpacked.seek(0)
    values = OnDisk(unpacked, (count, grid.values.shape[1]), False, grid.values.dtype)
    return replace(grid, values=values, row_names=names or None)


def open_mat(path: Path) -> dict[str, Any]:
    """A file's variables. Only v7.3 lets an array be read in parts, and not one within a struct."""
    import h5py
    import pymatreader

    if not h5py.is_hdf5(path):
        return read_variables(path)
    listed = pymatreader.whosmat(path)
    large = {
        name: _InHdf5(path, name)
        for name, shape, kind in listed
        if kind in ("double", "single", "unknown") and 8 * math.prod(shape) > BATCH_BYTES
    }
    small = [name for name, _, _ in listed if name not in large]
    return (read_variables(path, small) if small else {}) | large


class _InHdf5:
    """A variable of a v7.3 file, whose axes are stored in reverse."""

    def __init__(self, path: Path, name: str) -> None:
        import h5py

        self._open, self._name = partial(h5py.File, path), name
        with self._open() as file:
            self.shape, self.dtype = file[name].shape[::-1], file[name].dtype

    def __getitem__(self, where: tuple[Any, ...]) -> np.ndarray:
        with self._open() as file:
            return file[self._name][where[::-1]].T
