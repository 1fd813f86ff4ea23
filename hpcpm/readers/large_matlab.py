"""MATLAB files whose large arrays stay on disk."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpcpm.readers import large
from hpcpm.readers.matlab import read_variables

# zlib can expand this a thousandfold.
_PIECE_BYTES = 2**16
_COMPRESSED, _CLASS_AND_COMPLEX_BITS, _DOUBLE, _SINGLE = 15, 0x8FF, 6, 7
# MATLAB may store doubles in any type that holds them exactly.
_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8"}

#: Each variable's name, with its array if that stays on disk.
_Listing = Iterator[tuple[str, Any]]


def open_mat(path: Path) -> dict[str, Any]:
    """A file's variables. An array within a struct or a cell array is read whole."""
    with path.open("rb") as file:
        listing = {b"\0\1IM": _before_v73, b"\0\2IM": _in_v73}.get(file.read(128)[-4:])
    if listing is None or path.stat().st_size < large.BATCH_BYTES // 8:
        return read_variables(path)
    variables = dict(listing(path))
    small = [name for name, array in variables.items() if array is None]
    arrays = {name: array for name, array in variables.items() if array is not None}
    return (read_variables(path, small) if small else {}) | arrays


def _is_large(shape: tuple[int, ...]) -> bool:
    return 8 * math.prod(shape) > large.BATCH_BYTES


def _in_v73(path: Path) -> _Listing:
    import pymatreader

    for name, shape, kind in pymatreader.whosmat(path):
        stays = kind in ("double", "single", "unknown") and _is_large(shape)
        yield name, _InHdf5(path, name) if stays else None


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


def _before_v73(path: Path) -> _Listing:
    """SciPy reads a variable only whole, and can't list a file that holds a table or a string.

    Each variable is a tag and, perhaps compressed, its flags, shape, name and values.
    """
    with path.open("rb") as file:
        file.seek(128)
        while tag := file.read(8):
            (kind, size), start = struct.unpack("<II", tag), file.tell()
            opening = file.read(min(size, _PIECE_BYTES))
            if kind == _COMPRESSED:
                opening = zlib.decompressobj().decompress(opening, _PIECE_BYTES)[8:]
            header = io.BytesIO(opening)
            flags, lengths, name = (_field(header) for _ in range(3))
            is_real = int.from_bytes(flags, "little") & _CLASS_AND_COMPLEX_BITS in (
                _DOUBLE,
                _SINGLE,
            )
            array = None
            if is_real and _is_large(shape := tuple(np.frombuffer(lengths, "<i4").tolist())):
                dtype = np.dtype(_TYPES[struct.unpack("<II", header.read(8))[0]])
                if kind == _COMPRESSED:
                    values = large.scratch_file(path, math.prod(shape) * dtype.itemsize)
                    file.seek(start)
                    _inflate(file, size, values)
                else:
                    values = path.open("rb")
                values.seek(header.tell() + (8 if kind == _COMPRESSED else start))
                array = large.OnDisk(values, shape, True, dtype)
            yield name.decode("latin1"), array
            file.seek(start + size)


def _field(header: IO[bytes]) -> bytes:
    """Up to four bytes lie within their tag. More follow it, padded to a multiple of eight."""
    _, short_size, rest = struct.unpack("<HH4s", header.read(8))
    size = int.from_bytes(rest, "little")
    return rest[:short_size] if short_size else header.read(size + -size % 8)[:size]


def _inflate(file: IO[bytes], size: int, unpacked: IO[bytes]) -> None:
    stream = zlib.decompressobj()
    for left in range(size, 0, -_PIECE_BYTES):
        unpacked.write(stream.decompress(file.read(min(left, _PIECE_BYTES))))
    if not stream.eof:
        raise EOFError("it is truncated")
