"""A sweep's finished blocks, in one file for each run that has worked on it.

A run only ever adds to the end of its own file, so it needs no lock, and any number of blocks take
one place in a quota of files. Each block has a checksum: one that a kill or a power cut left torn
is simply not done.
"""

import io
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpcpm.errors import RunError

Arrays = dict[str, np.ndarray]

# The checksum of a block's name and arrays, and the length of each in bytes.
_HEADER = struct.Struct("<IHQ")


class BlockFiles:
    """The blocks in the files whose names start with ``prefix``.

    The prefix keeps out those of a different run, which may still be writing after its ``out`` was
    deleted and used again.
    """

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder = folder
        self._own = folder / f"{prefix}{uuid.uuid4().hex}.blocks"
        self._places = {
            name: (path, start)
            for path in sorted(folder.glob(f"{prefix}*.blocks"))
            for name, start in _whole_blocks(path)
        }

    def names(self) -> set[str]:
        return set(self._places)

    def is_done(self, name: str) -> bool:
        return name in self._places

    def write(self, name: str, arrays: Mapping[str, Any]) -> None:
        body = io.BytesIO()
        name_bytes = body.write(name.encode())
        for array in (np.array(list(arrays), str), *arrays.values()):
            np.save(body, array, allow_pickle=False)
        content = body.getbuffer()
        header = _HEADER.pack(zlib.crc32(content), name_bytes, len(content) - name_bytes)
        try:
            # Closed each time, since a network file system may hold back an open file's data.
            with self._own.open("ab") as file:
                start = file.tell() + len(header) + name_bytes
                file.writelines([header, content])
        except OSError as error:
            raise RunError(
                f"Can't write in {self.folder}: {error.strerror}. Finished blocks are kept."
            ) from error
        self._places[name] = self._own, start

    def discard(self, name: str) -> None:
        """Spoil a block's checksum, so that the next run does it again."""
        path, start = self._places.pop(name)
        with path.open("r+b") as file:
            file.seek(start)
            file.write(b"\0")

    def read(self, name: str) -> Arrays:
        path, start = self._places[name]
        with path.open("rb") as file:
            file.seek(start)
            return {key: np.load(file) for key in np.load(file).tolist()}


def _whole_blocks(path: Path) -> Iterator[tuple[str, int]]:
    """Each one's name, and where its arrays start."""
    with suppress(OSError, struct.error), path.open("rb") as file:
        size = path.stat().st_size
        while True:
            checksum, name_bytes, array_bytes = _HEADER.unpack(file.read(_HEADER.size))
            start = file.tell() + name_bytes
            if not array_bytes or start + array_bytes > size:
                return
            content = file.read(name_bytes + array_bytes)
            if zlib.crc32(content) == checksum:
                yield content[:name_bytes].decode(), start


def open_sweep(scratch: Path, sweep: str, total: int, prefix: str = "") -> BlockFiles:
    (folder := scratch / sweep).mkdir(exist_ok=True)
    (folder / "total").write_text(str(total))
    return BlockFiles(folder, prefix)


def count_blocks(scratch: Path) -> tuple[int, int]:
    """How many are done, and how many there are, in the sweeps that have begun."""
    totals = list(scratch.glob("*/total"))
    done = sum(len(BlockFiles(total.parent).names()) for total in totals)
    return done, sum(int(total.read_text().strip("\0") or 0) for total in totals)
