"""Opening stores of every kind."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import xarray as xr

from hpcpm.errors import InputError
from hpcpm.store.blocks import count_blocks
from hpcpm.store.checksums import (
    FORMAT_VERSION,
    LABEL_CHECKSUM,
    METADATA,
    NAMES,
    CheckedStore,
    damage,
    label_checksum,
    not_found,
    refuse_incomplete,
)
from hpcpm.store.migrations import migrated
from hpcpm.store.replacing import finish_replacing
from hpcpm.store.schemas import conformed

DATA_KINDS = ("connectomes", "trials")
FIT_KINDS = ("fit", "fit_twostep")
UNFINISHED = "unfinished"
#: On every common file system.
LONGEST_NAME_BYTES = 255
_BOOKKEEPING = ("checksums", "groups", "stamp", "imported", NAMES, LABEL_CHECKSUM)

StorePath = str | os.PathLike[str]
Data = StorePath | xr.Dataset
Result = StorePath | xr.DataTree


def absolute(path: StorePath, follow_links: bool = True) -> Path:
    """A path that means the same to workers. Every path from a user comes through here."""
    try:
        whole = Path(path).expanduser().absolute()
        if any(len(os.fsencode(name)) > LONGEST_NAME_BYTES for name in whole.parts):
            raise ValueError(f"a name in it is over {LONGEST_NAME_BYTES} bytes long")
        with suppress(FileNotFoundError, NotADirectoryError):
            whole.stat()  # finds a loop of links, and a folder that we may not enter
        return whole.resolve() if follow_links else whole
    except FileNotFoundError as error:
        raise InputError(
            f"{path} is relative to the working folder, which has been deleted. "
            "Change to a folder that exists."
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Can't use the path {path}: {reason}.") from error


def read_label(path: Path) -> dict[str, Any]:
    """The attributes of a store's root, once it is known to be a store that we can read."""
    try:
        finish_replacing(path)
        if not path.exists():
            raise InputError(f"There is no store at {path}.") from not_found(path)
        attributes = dict(json.loads((path / METADATA).read_bytes())["attributes"])
        version, _ = attributes["format_version"], attributes["kind"]
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"You may not read {path}.") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, KeyError) or not any(path.glob(f"*/{METADATA}")):
            raise InputError(f"{path} is not an hpcpm store.") from error
        raise damage(path, METADATA, "is missing or can't be read") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} is in format {version}, and this hpcpm reads formats up to "
            f"{FORMAT_VERSION}. Upgrade hpcpm."
        )
    return attributes


def load(path: StorePath) -> xr.Dataset | xr.DataTree:
    """Open any store, and check that it is whole.

    Parameters
    ----------
    path
        The ``out`` of an import, a simulation or an analysis.

    Returns
    -------
    xarray.Dataset or xarray.DataTree
        A Dataset for connectomes or trials, or a DataTree for a result. ``connectivity`` is read
        when it is used, and everything else at once.

    Raises
    ------
    InputError
        If the store is unfinished, damaged or not ours.

    Examples
    --------
    >>> _ = hpcpm.simulate_connectomes(30, 10, out="study.zarr")
    >>> hpcpm.load("study.zarr")["connectivity"].shape
    (30, 45)
    """
    path = absolute(path)
    attributes = read_label(path)
    if "checksums" not in attributes:
        raise InputError(_why_unsealed(path))
    if attributes.get(LABEL_CHECKSUM) != label_checksum(attributes):
        raise damage(path, METADATA, "is altered")
    try:
        refuse_incomplete(path, attributes)
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from error
    store = CheckedStore(path, attributes["checksums"])
    public = {name: value for name, value in attributes.items() if name not in _BOOKKEEPING}
    if attributes["kind"] in DATA_KINDS:
        return _open_group(store, None).drop_attrs(deep=False).assign_attrs(public)
    groups = {name: _open_group(store, name) for name in attributes["groups"]}
    return migrated(xr.DataTree.from_dict({"/": xr.Dataset(attrs=public), **groups}))


def _open_group(store: Any, group: str | None) -> xr.Dataset:
    """A group's variables under their own names, and in the order in which they were written."""
    stored = xr.open_dataset(
        store,
        group=group,
        engine="zarr",
        consolidated=False,
        zarr_format=3,
        cache=False,
        create_default_indexes=False,  # the Dataset below makes them
    )
    names = dict(stored.attrs.pop(NAMES))
    variables = {}
    for place in [*(place for place in stored.variables if place not in names), *names]:
        variable = stored.variables[place]
        if place != "connectivity":
            variable = variable.to_base_variable().load()
        is_text = variable.dtype.kind == "T"
        variables[names.get(place, place)] = variable.astype(object) if is_text else variable
    coordinates = [names.get(place, place) for place in stored.coords]
    return xr.Dataset(variables, attrs=stored.attrs).set_coords(coordinates)


def _why_unsealed(path: Path) -> str:
    if (path / UNFINISHED).is_dir():
        done, total = count_blocks(path / UNFINISHED)
        how_far = f": {done} of {total} blocks are done" if total else ""
        return f"{path} is unfinished{how_far}. Run it again to resume."
    return (
        f"{path} has no list of checksums, so another program wrote it. "
        "Open it with xarray, and pass the Dataset."
    )


def open_data(data: Data, kind: str) -> xr.Dataset:
    """The Dataset for an analysis's ``data``, which must be of this kind."""
    dataset = load(data) if isinstance(data, str | os.PathLike) else data
    if not isinstance(dataset, xr.Dataset) or dataset.attrs.get("kind", kind) != kind:
        found = getattr(dataset, "attrs", {}).get("kind", type(dataset).__name__)
        raise InputError(f"This needs {kind}, as a store's path or its Dataset, but got {found}.")
    return conformed(dataset, kind) if dataset is data else dataset


def open_result(result: Result, *kinds: str) -> xr.DataTree:
    """The DataTree of a finished analysis, which must be of one of these kinds."""
    tree = load(result) if isinstance(result, str | os.PathLike) else result
    found = getattr(tree, "attrs", {}).get("kind", type(tree).__name__)
    if not isinstance(tree, xr.DataTree) or found not in kinds:
        raise InputError(f"This needs a result of {' or '.join(kinds)}, but got {found}.")
    return tree
