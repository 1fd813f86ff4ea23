"""Writing stores of connectomes and trials."""

import shutil
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from hpcpm.console import logger
from hpcpm.errors import InputError, listing
from hpcpm.store.checksums import (
    FORMAT_VERSION,
    NAMES,
    label_if_unchanged,
    list_checksums,
    refuse_incomplete,
    seal,
    write_group,
)
from hpcpm.store.connectivity import AddEdges, EdgeWriter, rows_per_chunk
from hpcpm.store.folders import draft_of, existing_label, publish, remove_abandoned_drafts
from hpcpm.store.hashing import digest, with_one_nan
from hpcpm.store.reading import absolute, open_data, read_label

# Starts the attribute ``imported`` where it is a hash of values. In format 1 it is one of bytes.
_VALUES_PREFIX = "values-"


def create_data(
    kind: str, out: Path | None, build: Callable[[AddEdges], xr.Dataset], stamp: str | None = None
) -> xr.Dataset:
    """Make a store whole, or not at all.

    Parameters
    ----------
    build
        Returns every variable but ``connectivity``. That it passes to its argument, as
        (subject, edge) arrays in order.
    out
        None keeps the data in memory. A store that is already there keeps its data: it is
        returned if it was made with the same values, and otherwise refused.
    stamp
        A cheap digest of the method's version, the options and the sources. If the store has it,
        nothing is built.
    """
    if out is None:
        rows: list[np.ndarray] = []
        dataset = build(lambda edges: rows.append(edges.astype(np.float32)))
        if rows:
            dataset["connectivity"] = (("subject", "edge"), np.concatenate(rows))
        return dataset.assign_attrs(kind=kind, format_version=FORMAT_VERSION)
    out = absolute(out)
    existing = existing_label(out, kind)
    if existing is not None and stamp is not None and existing.get("stamp") == stamp:
        remove_abandoned_drafts(out)
        return open_data(out, kind)
    with draft_of(out) as draft:
        with ThreadPoolExecutor(1) as thread:
            edges = EdgeWriter(draft, thread)
            dataset = build(edges.add)
            edges.finish()
        write_group(dataset, draft)
        seal(draft, kind, stamp=stamp, imported=_hash_of_values(dataset, edges.subject_checksums))
        if not publish(draft, out):
            _adopt(out, draft, kind)
    return open_data(out, kind)


def _hash_of_values(dataset: xr.Dataset, subject_checksums: list[str]) -> str:
    """Stays with the store, so that its import knows it after phenotypes have been added."""
    variables = {name: digest(with_one_nan(v.values)) for name, v in dataset.variables.items()}
    return _VALUES_PREFIX + digest(variables, subject_checksums, dataset.attrs.get("measure"))


def _adopt(out: Path, draft: Path, kind: str) -> None:
    """Refuse the store at ``out``, unless it was made with the draft's values."""
    old, new = existing_label(out, kind), read_label(draft)
    if old is None:
        raise InputError(f"Can't write {out}: the empty folder there can't be replaced.")
    if old.get("imported", "").startswith(_VALUES_PREFIX):
        is_same = old["imported"] == new["imported"]
    else:
        # Only the hash of bytes still knows a column that add_phenotypes has overwritten.
        of_bytes = digest(new["checksums"], sorted(new[NAMES]), new.get("measure"))
        is_same = old.get("imported") == of_bytes or _holds(out, draft, kind)
    if not is_same:
        is_older = old.get("format_version", FORMAT_VERSION) < FORMAT_VERSION
        cause = ", from an older hpcpm, which may have read the same files otherwise"
        raise _occupied(out, kind, cause if is_older else "")
    if new["stamp"] is not None:
        open_data(out, kind)  # a damaged label must not get a good checksum
        with suppress(OSError):  # the new stamp only saves reading the sources next time
            label_if_unchanged(out, old, {"stamp": new["stamp"]})


def _holds(out: Path, draft: Path, kind: str) -> bool:
    """Whether ``out`` has all of the draft's values."""
    old, new = open_data(out, kind), open_data(draft, kind)
    if old.attrs.get("measure") != new.attrs.get("measure"):
        return False
    has_same_atlas = old.attrs.get("atlas") == new.attrs.get("atlas")
    for name, variable in new.variables.items():
        if has_same_atlas and variable.dims == ("node",) and name not in old.variables:
            logger.info(f"{out} has no {name}, which an import to another `out` would now give.")
            continue

        if name == "swapped" and name not in old.variables:
            continue  # which trials of format 1 only say in their notes
        if name not in old.variables or old[name].shape != variable.shape:
            return False
        step = rows_per_chunk(variable.shape[1]) if name == "connectivity" else len(variable) + 1
        bands = (slice(start, start + step) for start in range(0, len(variable), step))
        if not all(
            variable[rows].load().equals(old.variables[name][rows].load()) for rows in bands
        ):
            return False
    return True


def refuse_occupied(out: Path, kind: str, subjects: Collection[str]) -> None:
    """Refuse before the long work an ``out`` that can't hold these subjects' data."""
    if existing_label(out := absolute(out), kind) is not None:
        existing = open_data(out, kind)
        stored = set(existing["subject"].values)
        known = stored.union(existing["left_out_id"].values if "left_out_id" in existing else ())
        if different := sorted((stored - set(subjects)) | (set(subjects) - known)):
            raise _occupied(out, kind, f" (it differs in the subjects {listing(different, 3)})")


def _occupied(out: Path, kind: str, how: str = "") -> InputError:
    return InputError(
        f"{out} already holds other {kind}{how}. It was left as it is. "
        "Choose another `out`, or delete it first."
    )


def update_data(path: Path, change: Callable[[xr.Dataset], xr.Dataset]) -> xr.Dataset:
    """Add or replace the variables and attributes that ``change`` gives for a store's Dataset.

    New arrays go into folders of their own. The one write that lists them in the root is the
    whole change, so a kill leaves the store as it was before or after.
    """
    before = read_label(path)
    with draft_of(path) as draft:
        changes = change(open_data(path, before["kind"]))
        if changes.variables or changes.attrs:
            _move_in(changes, draft, path, before)
    return open_data(path, before["kind"])


def _move_in(changes: xr.Dataset, draft: Path, path: Path, before: dict[str, Any]) -> None:
    added = write_group(changes, draft, taken=[entry.name for entry in path.iterdir()])
    folders = {name: folder for folder, name in before[NAMES]} | added
    replaced = {folder for folder, _ in before[NAMES]} - set(folders.values())
    checksums = {
        key: checksum
        for key, checksum in (before["checksums"] | list_checksums(draft)).items()
        if key.partition("/")[0] not in replaced
    }
    names = [[folder, name] for name, folder in folders.items()]
    after = changes.attrs | {"checksums": checksums, NAMES: names}
    moved = [folder for folder in added.values() if publish(draft, path / folder, folder)]
    is_listed = False
    if len(moved) == len(added):
        refuse_incomplete(path, before | after)
        is_listed = label_if_unchanged(path, before, after)
    for folder in replaced if is_listed else moved:
        shutil.rmtree(path / folder, ignore_errors=True)
    if not is_listed:
        raise InputError(f"Another run was changing {path}, so nothing was added. Run this again.")
