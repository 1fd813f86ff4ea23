"""A result on disk: its fingerprint, its finished blocks, and at last its DataTree."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xarray as xr

from hpcpm.console import logger
from hpcpm.errors import InputError
from hpcpm.store.blocks import Arrays as Arrays
from hpcpm.store.blocks import BlockFiles, count_blocks, open_sweep
from hpcpm.store.checksums import FORMAT_VERSION, LABEL_CHECKSUM, METADATA, label, seal, write_group
from hpcpm.store.fingerprints import Fingerprint, Standing
from hpcpm.store.folders import draft_of, existing_label, is_whole, locked, publish
from hpcpm.store.reading import UNFINISHED, read_label
from hpcpm.store.replacing import EXTENSION, replace_by_extension

# Within the unfinished folder: the whole result, on its way in.
_COMPLETE = ".complete"


class PassingStore:
    """Blocks in a folder that is no result: those of an import, or of a run with no ``out``."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._sweeps: dict[str, BlockFiles] = {}

    def blocks(self, sweep: str, total: int) -> BlockFiles:
        if sweep not in self._sweeps:
            self._sweeps[sweep] = open_sweep(self.scratch, sweep, total, self._file_prefix())
        return self._sweeps[sweep]

    def _file_prefix(self) -> str:
        return ""


class ResultStore(PassingStore):
    """An unfinished result. Where locks don't reach between hosts, another run may share it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path / UNFINISHED)
        self.path = path
        self._began = read_label(path)

    def _file_prefix(self) -> str:
        return self._began[LABEL_CHECKSUM][:8]

    def finish(self, tree: xr.DataTree) -> bool:
        """Store the result. False if another run was quicker, whose result then stands whole."""
        groups = [node for node in tree.subtree if not node.is_root]
        began = {name: value for name, value in self._began.items() if name != "blocks"}
        with draft_of(complete := self.scratch / _COMPLETE) as draft:
            for node in groups:
                write_group(node.to_dataset(inherit=False), draft, node.path)
            label(draft, **began | {str(name): value for name, value in tree.attrs.items()})
            seal(draft, began["kind"], groups=[node.path for node in groups])
            if read_label(self.path) != self._began:
                raise InputError(f"Another run has finished or replaced {self.path}.")
            is_first = publish(draft, complete) and not is_whole(self.path)
        self.move_in()
        return is_first

    def move_in(self) -> None:
        """If a result is complete, rename its groups into place, and last the root that lists them.

        Any run may do this, or go on from where a killed one stopped.
        """
        if is_whole(self.path):
            return
        for entry in sorted(self.scratch.glob(f"{_COMPLETE}/*"), key=lambda e: e.name == METADATA):
            with suppress(FileNotFoundError):  # another run has moved it
                entry.replace(self.path / entry.name)

    def remove_if_empty(self) -> None:
        with suppress(InputError, OSError):
            if read_label(self.path) == self._began and not count_blocks(self.scratch)[0]:
                shutil.rmtree(self.scratch)
                (self.path / METADATA).unlink()
                self.path.rmdir()

    def forget(self, beginning: Mapping[str, Any]) -> None:
        """Remove the blocks of an older hpcpm, and what it wrote of the result."""
        groups = [metadata.parent for metadata in self.path.glob(f"*/{METADATA}")]
        for folder in [*groups, *filter(Path.is_dir, self.scratch.iterdir())]:
            shutil.rmtree(folder)
        label(self.path, **beginning)
        self._began = read_label(self.path)


def as_if_stored(tree: xr.DataTree, provenance: Mapping[str, Any]) -> xr.DataTree:
    """Make a result what ``load`` would give for it, without the time that Zarr takes."""
    for node in tree.subtree:
        group = node.to_dataset(inherit=False)
        if text := {name: v for name, v in group.variables.items() if v.dtype.kind in "UT"}:
            node.dataset = group.assign({name: v.astype(object) for name, v in text.items()})
    attributes: dict[Any, Any] = {"format_version": FORMAT_VERSION, **provenance, **tree.attrs}
    tree.attrs = json.loads(json.dumps(attributes))
    return tree


@contextmanager
def claim_result(
    out: Path, fingerprint: Fingerprint, versions: Mapping[str, str]
) -> Iterator[ResultStore | None]:
    """Lock ``out`` for this run, creating it if need be. Yields None if it is finished."""
    beginning = {"format_version": FORMAT_VERSION, **fingerprint.label(), "versions": versions}
    if is_new := existing_label(out, fingerprint.kind) is None:
        with draft_of(out) as draft:
            (draft / UNFINISHED).mkdir(mode=0o700)
            label(draft, **beginning)
            publish(draft, out)
    if is_whole(out):
        fingerprint.standing(out)  # refuses another run that was quicker
        yield None
    else:
        with locked(out / UNFINISHED, out):
            store = ResultStore(out)
            # Another run may have begun here, or finished, since we looked.
            if fingerprint.standing(out) is Standing.OUTDATED_BLOCKS:
                logger.info(f"An older hpcpm began {out}, so its blocks are computed again.")
                store.forget(beginning)
            store.move_in()
            try:
                yield None if is_whole(out) else store
            except Exception:
                # With nothing to resume, it would only stand in the way of the mended call.
                if is_new:
                    store.remove_if_empty()
                raise
    if os.access(out, os.W_OK):
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)


def adopt_extension(out: Path) -> bool:
    """Put a whole extension in its result's place, unless another run has got as far already."""
    ours, theirs = (read_label(own)["options"]["permutations"] for own in (out / EXTENSION, out))
    if ours > theirs:
        replace_by_extension(out)
    else:
        shutil.rmtree(out / EXTENSION, ignore_errors=True)
    return ours > theirs


def forget_other_extension(out: Path, fingerprint: Fingerprint) -> None:
    """Remove an extension to another number of permutations that was begun and given up."""
    try:
        fingerprint.standing(out / EXTENSION)
    except InputError:
        with locked(out / EXTENSION / UNFINISHED, out):
            shutil.rmtree(out / EXTENSION, ignore_errors=True)
