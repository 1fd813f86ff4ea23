"""Writing, sealing and reading a store's files, so that none is lost or changed unnoticed.

Each chunk ends in its CRC-32C, and the store's root lists every file with its checksum.
Zarr alone would read a missing chunk as a fill value, and accept one from another place.
"""

import asyncio
import errno
import json
import math
import os
import re
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pandas as pd
import xarray as xr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.codecs import Crc32cCodec
from zarr.storage import LocalStore

from hpcpm.errors import InputError
from hpcpm.store.hashing import digest

FORMAT_VERSION = 2
METADATA = "zarr.json"
#: A group's attribute that pairs each array's folder with its variable's name, in order.
NAMES = "variable_names"
#: The root's attribute that covers all its others.
LABEL_CHECKSUM = "label_checksum"
#: No compression: it makes edges four times slower to read, and saves a tenth.
COMPRESSORS = (Crc32cCodec(),)
_CHECKSUM_BYTES = 4
_CHUNK_BYTES = 2**24
_FLUSHES_AT_ONCE = 8
_ZARR_FILE = re.compile(rf"{METADATA}|c|\d+")
_PLAIN_NAME = re.compile(r"(?!c$)[A-Za-z][A-Za-z0-9_-]{0,99}")


def damage(root: Path, key: str, fault: str) -> InputError:
    return InputError(f"{root} is damaged: {key} {fault}. Restore the store, or make it again.")


def not_found(path: Path) -> FileNotFoundError:
    """As the cause of an error, it lets a sweep tell when only a worker's node lacks the file."""
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))


class CheckedStore(LocalStore):
    """A read-only store that names a missing, truncated or altered file, and sees no others."""

    def __init__(self, root: Path, checksums: dict[str, str]) -> None:
        super().__init__(root, read_only=True)
        self.checksums = checksums

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        if key not in self.checksums:
            return await super().get(key, prototype) if key == METADATA else None
        path = self.root / key
        try:
            # Only edges are large enough to be worth the handing over to a thread.
            is_large = key.startswith("connectivity/c/")
            read = await asyncio.to_thread(path.read_bytes) if is_large else path.read_bytes()
        except FileNotFoundError as error:
            raise damage(self.root, key, "is missing") from error
        except OSError as error:
            raise InputError(f"Can't read {path}: {error.strerror}.") from error
        file = (prototype or default_buffer_prototype()).buffer.from_bytes(read)
        content = file.as_numpy_array()
        if key.endswith(METADATA):
            is_whole = checksum_of(content).hex() == self.checksums[key]
        else:
            body, ending = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
            is_whole = checksum_of(body).hex() == ending.tobytes().hex() == self.checksums[key]
        if not is_whole:
            raise damage(self.root, key, "is truncated or altered")
        return file

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        # A killed add_phenotypes may have left arrays that the root doesn't list.
        async for name in super().list_dir(prefix):
            if f"{prefix.rstrip('/')}/{name}/{METADATA}".lstrip("/") in self.checksums:
                yield name


def checksum_of(content: bytes | np.ndarray) -> bytes:
    """The CRC-32C, as Zarr puts it at a chunk's end."""
    return google_crc32c.value(content).to_bytes(_CHECKSUM_BYTES, "little")


def refuse_incomplete(root: Path, attributes: Mapping[str, Any]) -> None:
    """Every file that the root's attributes list must be there, and they must leave none out."""
    checksums = attributes["checksums"]
    nodes = [*attributes.get("groups", []), *dict(attributes.get(NAMES, []))]
    nodes += ["connectivity"] if attributes["kind"] == "connectomes" else []
    needed = [f"{node.lstrip('/')}/{METADATA}" for node in nodes]
    for key, checksum in checksums.items():
        if not (root / key).is_file():
            raise damage(root, key, "is missing") from not_found(root / key)
        if key.endswith(METADATA):
            content = (root / key).read_bytes()
            if checksum_of(content).hex() != checksum:
                raise damage(root, key, "is truncated or altered")
            needed += [key.removesuffix(METADATA) + part for part in _parts(json.loads(content))]
    for key in needed:
        if key not in checksums:
            raise damage(root, key, "is missing")


def _parts(metadata: Mapping[str, Any]) -> list[str]:
    """The files within a group's or an array's folder: its arrays' metadata, or its chunks."""
    if metadata["node_type"] == "group":
        return [f"{folder}/{METADATA}" for folder, _ in metadata["attributes"].get(NAMES, [])]
    chunk = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    grid = [math.ceil(size / step) for size, step in zip(metadata["shape"], chunk, strict=True)]
    return ["/".join(["c", *map(str, index)]) for index in np.ndindex(*grid)]


def write_group(
    dataset: xr.Dataset, folder: Path, group: str | None = None, taken: Iterable[str] = ()
) -> dict[Any, str]:
    """Add a Dataset to an unsealed store. Gives each variable's folder, none of them taken."""
    folders = _folder_names(dataset, taken)
    arrays = {
        folders[name]: xr.Variable(
            variable.dims,
            _storable(variable.values),
            variable.attrs,
            encoding={"chunks": _chunk_shape(variable), "compressors": COMPRESSORS},
        )
        for name, variable in dataset.variables.items()
    }
    attributes = dataset.attrs | {NAMES: [[place, name] for name, place in folders.items()]}
    stored = xr.Dataset(arrays, attrs=attributes)
    stored = stored.set_coords([folders[name] for name in dataset.coords])
    # Given a folder, Zarr would wait for a thread at each of its many looks at the disk.
    files: dict[str, Buffer] = {}
    stored.to_zarr(files, zarr_format=3, consolidated=False, write_empty_chunks=True)
    for key, content in files.items():
        path = folder / (group or "").lstrip("/") / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.as_numpy_array().data)
    return folders


def _storable(values: np.ndarray) -> np.ndarray:
    """Zarr has no stable type for objects, nor for strings of fixed width."""
    if values.dtype == object and values.size:
        values = pd.Series(values.ravel()).infer_objects().to_numpy().reshape(values.shape)
    if values.dtype.kind in "OU":
        return np.where(pd.isna(values), "", values).astype(np.dtypes.StringDType())
    return values


def _folder_names(dataset: xr.Dataset, taken: Iterable[str]) -> dict[Any, str]:
    """A variable's own name where that is safe as a folder on any file system."""
    used = {name.casefold() for name in (*taken, *map(str, dataset.dims), "connectivity")}
    folders = {}
    for name in dataset.variables:
        place = str(name)
        if name not in dataset.dims:
            while not _PLAIN_NAME.fullmatch(place) or place.casefold() in used:
                place = f"{re.sub('[^A-Za-z0-9]', '', str(name))[:40]}-{digest(place)[:8]}"
                place = place if place[0].isalpha() else f"v{place}"
        used.add(place.casefold())
        folders[name] = place
    return folders


def _chunk_shape(variable: xr.Variable) -> tuple[int, ...]:
    """Few, large chunks, because clusters ration inodes."""
    shape = [max(size, 1) for size in variable.shape]
    if variable.nbytes > _CHUNK_BYTES:
        shape[0] = max(1, shape[0] * _CHUNK_BYTES // variable.nbytes)
    return tuple(shape)


def list_checksums(folder: Path) -> dict[str, str]:
    """Flush every array's and group's files to disk, and give each one's checksum by its key."""
    files = []
    for parent, children, names in os.walk(folder):
        children[:] = sorted(children)
        if parent != str(folder):
            files += [Path(parent, name) for name in sorted(names) if _ZARR_FILE.fullmatch(name)]
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as threads:
        checksums = threads.map(_flushed_checksum, files)
        keys = (file.relative_to(folder).as_posix() for file in files)
        return dict(zip(keys, checksums, strict=True))


def _flushed_checksum(path: Path) -> str:
    with path.open("r+b") as file:  # Windows flushes only a file that is open for writing
        os.fsync(file.fileno())
        if path.name == METADATA:
            return checksum_of(file.read()).hex()
        file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        return file.read().hex()


def label_checksum(attributes: dict[str, Any]) -> str:
    return digest({name: value for name, value in attributes.items() if name != LABEL_CHECKSUM})


def _attributes(folder: Path) -> dict[str, Any]:
    root = folder / METADATA
    return json.loads(root.read_bytes())["attributes"] if root.exists() else {}


def _proposed_label(folder: Path, attributes: Mapping[str, Any]) -> Path:
    """The root's next metadata, in a file that no other writer shares."""
    plain = json.loads(json.dumps(attributes))
    plain[LABEL_CHECKSUM] = label_checksum(plain)
    proposal = folder / f".{METADATA}.{uuid.uuid4().hex}.partial"
    with proposal.open("w") as file:
        json.dump({"zarr_format": 3, "node_type": "group", "attributes": plain}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    return proposal


def label(folder: Path, **attributes: Any) -> None:
    """Add to the attributes of a store's root, in one atomic write."""
    _proposed_label(folder, _attributes(folder) | attributes).replace(folder / METADATA)


def label_if_unchanged(folder: Path, before: dict[str, Any], changes: dict[str, Any]) -> bool:
    """``label``, unless the attributes are no longer those ``before``. This needs no lock.

    Each writer proposes, withdraws the others' proposals, and only then looks at the root. So an
    earlier proposal has either been renamed already, which shows, or can no longer be.
    """
    proposal = _proposed_label(folder, before | changes)
    for other in set(folder.glob(f".{METADATA}.*partial")) - {proposal}:
        other.unlink(missing_ok=True)
    if _attributes(folder)[LABEL_CHECKSUM] == before[LABEL_CHECKSUM]:
        with suppress(FileNotFoundError):
            proposal.replace(folder / METADATA)
            return True
    proposal.unlink(missing_ok=True)
    return False


def seal(folder: Path, kind: str, **attributes: Any) -> None:
    """Mark a store as whole. Nothing opens it before this."""
    attributes |= {"kind": kind, "checksums": list_checksums(folder)}
    refuse_incomplete(folder, _attributes(folder) | attributes)
    label(folder, format_version=FORMAT_VERSION, **attributes)
