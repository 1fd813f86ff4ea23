"""The files in which CONN, AFNI, DSI Studio and QSIRecon keep a matrix beside its nodes' names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcpm.errors import InputError, listing, suggest
from hpcpm.readers.files import reading
from hpcpm.readers.matrices.text_matrix import Grid, grids_in

# Pearson's correlation, its Fisher z, and the partial correlation.
_AFNI_MEASURES = {"CC": "r", "FZ": "z", "PC": "r"}


def conn_grid(variables: Mapping[str, Any], path: Path) -> Grid:
    """CONN's sources by targets, cut down to the targets that are also sources."""
    sources, targets = (np.atleast_1d(variables[name]).tolist() for name in ("names", "names2"))
    place_of = {name: place for place, name in enumerate(targets)}
    if absent := [name for name in sources if name not in place_of]:
        raise InputError(f"In {path}, the sources {listing(absent)} are not among the targets.")
    with reading(path):
        values = variables["Z"] if hasattr(variables["Z"], "dtype") else np.asarray(variables["Z"])
        if targets != sources:
            columns = [place_of[name] for name in sources]
            values = _SomeColumns(values, columns) if len(values.shape) == 3 else values[:, columns]
    return Grid(values, sources, sources, measure="z")


class _SomeColumns:
    """Cuts a stack's matrices as they are read, so that the stack is never copied."""

    def __init__(self, stack: Any, columns: list[int]) -> None:
        self._stack, self._columns = stack, columns
        self.shape, self.dtype = (stack.shape[0], len(columns), stack.shape[2]), stack.dtype

    def __getitem__(self, where: tuple[Any, ...]) -> np.ndarray:
        return self._stack[where][:, self._columns]


def with_tractography_names(grid: Grid, variables: Mapping[str, Any]) -> Grid:
    """The grid with its nodes' names, if these are DSI Studio's or QSIRecon's variables."""
    prefixes = [
        name.removesuffix("region_labels") for name in variables if name.endswith("_region_labels")
    ]
    own = [prefix for prefix in prefixes if grid.title.startswith(prefix)]
    if own and grid.title.endswith("_connectivity"):
        names = np.ravel(variables[f"{max(own, key=len)}region_labels"]).tolist()
    elif "name" in variables and (grid.title == "connectivity" or grid.title.endswith(" r2r")):
        text = np.ravel(variables["name"])  # a line for each name, often as numbers
        if text.dtype.kind in "iuf":
            text = np.array([text.astype(np.uint8).tobytes().decode(errors="replace")])
        names = "".join(map(str, text)).strip("\0\n").split("\n")
    else:
        return grid
    if grid.values.shape != (len(names), len(names)):
        return grid
    names = [str(name).strip() for name in names]
    return replace(grid, column_names=names, row_names=names, measure="other")


def connectogram_grid(text: str, path: Path) -> Grid:
    """DSI Studio's text has a row and a column of sums before the names."""
    lines = [line.partition("\t")[2] for line in text.split("\n")[1:]]
    return replace(next(grids_in(["\n".join(lines)], str(path), ".")), measure="other")


def netcc_grid(text: str, path: Path, variable: str | None) -> Grid:
    """AFNI's 3dNetCorr writes the nodes' names and numbers, and then matrices under ``# CC``."""
    _, *parts = re.split(
        r"^# *([A-Za-z]\w*) *$", text.replace("# WITH_ROI_LABELS", "#"), flags=re.M
    )
    matrices, wanted = dict(zip(parts[::2], parts[1::2], strict=True)), variable or "CC"
    if wanted not in matrices:
        raise InputError(f"{path} has no matrix {wanted!r}. {suggest(wanted, matrices)}")
    with reading(path):
        values = np.loadtxt(matrices[wanted].split("\n"), ndmin=2)
    heading = next(line for line in text.split("\n") if line.strip() and line[0] != "#")
    names = [name.strip() for name in heading.strip().split("\t" if "\t" in heading else None)]
    return Grid(values, names, names, wanted, _AFNI_MEASURES.get(wanted, "other"))
