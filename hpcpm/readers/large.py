"""Arrays that stay on disk, and are read a part at a time."""

import math
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from hpcpm.errors import InputError
from hpcpm.readers.files import open_text, reading
from hpcpm.readers.formats import numeric
from hpcpm.readers.grids import Grid, grids_in
from hpcpm.readers.matlab import read_variables

#: The most of a stack that is held at once.
BATCH_BYTES = 2**27
# Enough lines to show a table's title, header and row names.
_OPENING_LINES = 12
# zlib can expand this a thousandfold.
_DEFLATED_BYTES = 2**16
_MAT_COMPRESSED, _MAT_COMPLEX = 15, 0x800
# MATLAB may store doubles in any type that holds them exactly.
_MAT_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8"}


class OnDisk:
    """A NumPy array that is mapped anew for each read, so that its pages don't pile up."""

    def __init__(
        self, file: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype
    ) -> None:
        """The values start at the file's position. It stays open for as long as the array lives."""
        order: Any = "F" if is_fortran else "C"
        offset = file.tell()
        self._mapped = lambda: np.memmap(file, dtype, "r", offset, shape, order)
        self.shape, self.dtype = shape, dtype
        self.slowest_axis = len(shape) - 1 if is_fortran else 0
        weakref.finalize(self, file.close)

    def __getitem__(self, where: tuple[Any, ...]) -> np.ndarray:
        """``where`` has one list, which makes NumPy copy."""
        axis = self.slowest_axis
        if not isinstance(where[axis], slice):
            return self._mapped()[where]
        step = max(1, BATCH_BYTES * self.shape[axis] // (math.prod(self.shape) * 8))
        parts = [
            self._mapped()[*where[:axis], start : start + step, *where[axis + 1 :]]
            for start in range(0, self.shape[axis], step)
        ]
        return np.concatenate(parts, axis)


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
            "Set TMPDIR to a folder with more room."
        )
    return tempfile.TemporaryFile()


def open_table(path: Path) -> Grid:
    """A text file's grid, parsed a block of lines at a time."""
    size = BATCH_BYTES // 8  # parsing holds several copies
    with reading(path), open_text(path, size) as text:
        opening = "".join(islice((line for line in text if line.strip()), _OPENING_LINES))
        blocks = iter(lambda: text.read(size) + text.readline(), "")
        unpacked = _scratch_file(path, path.stat().st_size)
        count, names = 0, []
        for grid in grids_in(chain([opening + next(blocks, "")], blocks), str(path)):
            unpacked.write(grid.values.data)
            count += len(grid.values)
            names += grid.row_names or []
        unpacked.seek(0)
    values: Any = OnDisk(unpacked, (count, grid.values.shape[1]), False, grid.values.dtype)
    return replace(grid, values=values, row_names=names or None)


def open_mat(path: Path) -> dict[str, Any]:
    """A MATLAB file's variables. Large arrays stay on disk, unless a struct or cell holds them."""
    import h5py
    import pymatreader

    if path.stat().st_size < BATCH_BYTES // 8:
        return read_variables(path)
    listed = pymatreader.whosmat(path)
    large = {
        name
        for name, shape, kind in listed
        if kind in ("double", "single", "unknown") and math.prod(shape) * 8 > BATCH_BYTES
    }
    if h5py.is_hdf5(path):
        arrays: dict[str, Any] = {name: _InHdf5(path, name) for name in large}
    else:
        arrays = dict(_old_mat_arrays(path, listed, large)) if large else {}
    small = [name for name, _, _ in listed if name not in arrays]
    return (read_variables(path, small) if small else {}) | arrays


def _old_mat_arrays(path: Path, listed: list[Any], wanted: set[str]) -> Iterator[tuple[str, Any]]:
    """SciPy reads a variable only whole. In versions 5 to 7, each is one tagged element."""
    with path.open("rb") as file:
        if not file.read(128).endswith(b"\x01IM"):
            return
        for name, shape, _ in listed:
            kind, size = struct.unpack("<II", file.read(8))
            start = file.tell()
            if name in wanted:
                if kind == _MAT_COMPRESSED:
                    element = _inflated(file, size, _scratch_file(path, math.prod(shape) * 8))
                    element.seek(8)
                else:
                    element = path.open("rb")
                    element.seek(start)
                yield name, _old_mat_array(element, shape)
            file.seek(start + size)


def _inflated(file: IO[bytes], size: int, unpacked: IO[bytes]) -> IO[bytes]:
    stream = zlib.decompressobj()
    for left in range(size, 0, -_DEFLATED_BYTES):
        unpacked.write(stream.decompress(file.read(min(left, _DEFLATED_BYTES))))
    if not stream.eof:
        raise EOFError("it is truncated")
    return unpacked


def _old_mat_array(element: IO[bytes], shape: tuple[int, ...]) -> OnDisk:
    """Its flags, shape, name and values each follow a tag. If complex, it is only to be refused."""
    is_complex = struct.unpack("<4I", element.read(16))[2] & _MAT_COMPLEX
    for _ in ("shape", "name"):
        kind, size = struct.unpack("<II", element.read(8))
        if kind < 2**16:  # or else it is short, and lies within its tag
            element.seek(math.ceil(size / 8) * 8, os.SEEK_CUR)
    kind, _ = struct.unpack("<II", element.read(8))
    return OnDisk(element, shape, True, np.dtype(complex if is_complex else _MAT_TYPES[kind]))


class _InHdf5:
    """A variable of a v7.3 file, whose axes are stored in reverse."""

    def __init__(self, path: Path, name: str) -> None:
        import h5py

        self.open = lambda: h5py.File(path)
        self.name = name
        with self.open() as file:
            self.shape, self.dtype = file[name].shape[::-1], file[name].dtype

    def __getitem__(self, where: tuple[Any, ...]) -> np.ndarray:
        with self.open() as file:
            return file[self.name][where[::-1]].T
