"""Connectomes that have been found, in files or a stack: whose they are, and how to read them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing
from hpcpm.readers.files import read_ahead, read_text, reading
from hpcpm.readers.ids import ids_in_names
from hpcpm.readers.matrices import on_disk
from hpcpm.readers.matrices.checks import (
    MOST_NODES,
    MOST_SUBJECTS,
    Connectome,
    is_connectome,
    reordering,
)
from hpcpm.readers.matrices.formats import TEXT_ENDINGS, grid_among, numeric, read_grid
from hpcpm.readers.matrices.layouts import CONN_SUBJECTS, Layout
from hpcpm.readers.matrices.text_matrix import Grid
from hpcpm.readers.tabular.subjects import ID_NAMES
from hpcpm.readers.tabular.values import as_id, clean, name_key
from hpcpm.store.reading import absolute
from hpcpm.store.schemas import nodes_in, row_ids

_CACHE_BYTES = 2**22
_ID_VARIABLES = {*ID_NAMES, *(f"{name}s" for name in ID_NAMES)}


@dataclass(frozen=True)
class MatrixSource:
    #: What they are, for the notes.
    description: str
    ids: list[str]
    labels: list[str]
    read: Callable[[Sequence[int]], Iterator[Connectome]]
    #: Each connectome's own file. Those of a stack have none.
    files: Sequence[Path] = ()
    #: How many are read at a time.
    batch: int = 1
    #: Scores that came in a stack's file, in the same order.
    scores: pd.DataFrame | None = None
    #: Names of a stack's subjects that count up, and so were not taken for ids.
    numbering: Sequence[str] = ()

    @property
    def is_stack(self) -> bool:
        return not self.files


def source_of_files(
    files: list[Path],
    layout: Layout,
    variable: str | None,
    decimal: str | None,
    id_pattern: str | None,
    expected_ids: Sequence[str],
) -> MatrixSource:
    """A file for each subject, or for each run."""
    if any(map(_is_netmats, files)):
        raise InputError(
            "Each netmats file holds all the subjects, so import one. netmats1.txt has full "
            "correlations and netmats2.txt partial ones: they are not two visits."
        )
    if layout == CONN_SUBJECTS and id_pattern is None:
        files, ids = _in_conn_order(files), row_ids(len(files))
    else:
        ids = ids_in_names(files, id_pattern, expected_ids, layout.prefix)

    def read_file(file: Path) -> Connectome:
        try:
            grid = read_grid(file, variable, _could_be_connectomes, decimal)
        except InputError as fault:
            return Connectome(str(file), np.empty(0), fault=fault)
        return _connectome(str(file), grid.values, grid, layout)

    def read(places: Sequence[int]) -> Iterator[Connectome]:
        return read_ahead(read_file, [files[place] for place in places])

    description = f"{len(files):,} files{layout.mention}"
    return MatrixSource(description, ids, list(map(str, files)), read, files)


def _in_conn_order(files: list[Path]) -> list[Path]:
    """CONN numbers its subjects by their place in its project, and keeps no ids."""
    numbers = np.array([re.findall(r"\d+", file.name) for file in files], int)
    if len(conditions := np.unique(numbers[:, 1])) > 1:
        raise InputError(
            f"CONN's files are of the conditions {listing(conditions)}. Import one, with a "
            f"pattern such as resultsROI_Subject*_Condition{conditions[0]:03}.mat."
        )
    if absent := sorted(set(range(1, len(files) + 1)) - set(numbers[:, 0].tolist())):
        raise InputError(
            f"CONN's files have numbers and no ids, and there is none for subject {absent[0]}. "
            r"To match by a column of CONN's numbers, pass id_pattern='Subject(\d+)'."
        )
    return [files[place] for place in np.argsort(numbers[:, 0])]


def stack_in_file(
    path: Path,
    variable: str | None,
    decimal: str | None,
    layout: Layout,
    ids: list[str] | None,
    expected: int | None,
) -> MatrixSource | None:
    """None if the file is one subject's. The ``ids`` that are given come before the file's own."""
    ending = path.suffix.lower()
    if ending == ".npy":
        return stack_in_grid(path.name, Grid(on_disk.open_npy(path)), layout, ids, expected)
    if path.name.lower().endswith((".netcc", ".connectogram.txt")):
        return None
    if ending not in (".mat", ".npz"):
        if ending in TEXT_ENDINGS:
            grid = on_disk.open_table(path, decimal)
        else:
            grid = read_grid(path, None, _could_be_connectomes)
        return stack_in_grid(path.name, grid, layout, ids, expected)
    with reading(path):
        variables = on_disk.open_npz(path) if ending == ".npz" else on_disk.open_mat(path)
    grid = grid_among(variables, path, variable, _could_be_connectomes)
    if grid.measure and len(grid.values.shape) == 2:
        return None
    own_ids = _ids_among(variables)
    expected = len(own_ids) if own_ids else expected
    stack = stack_in_grid(path.name, grid, layout, ids or own_ids, expected)
    if stack is None or "all_behav" not in variables:
        return stack
    with reading(path):
        scores = pd.DataFrame(np.asarray(variables["all_behav"]))
    numbered = [f"all_behav_{n + 1}" for n in range(scores.shape[1])]
    scores.columns = ["all_behav"] if len(numbered) == 1 else numbered
    return replace(stack, scores=scores)


def stack_in_grid(
    name: str, grid: Grid, layout: Layout, ids: list[str] | None, expected: int | None
) -> MatrixSource | None:
    """None if the grid is one subject's. ``expected`` subjects settle a doubtful axis."""
    values = numeric(grid.values, name)
    shape = values.shape
    if len(shape) not in (1, 2, 3) or 0 in shape:
        raise InputError(f"{name} has the shape {shape}, which can't hold connectomes.")
    axis = _subject_axis(name, values, expected)
    if axis is None:
        return None
    count = shape[axis]
    if count > MOST_SUBJECTS:
        raise InputError(f"{name} holds {count:,} subjects. The limit is {MOST_SUBJECTS:,}.")
    numbering: list[str] = []
    if len(shape) == 2:
        edge_names = grid.row_names if axis else grid.column_names
        _refuse_shuffled_edges(name, edge_names or [])
        if not (ids := ids or _own_ids(grid, axis)):
            numbering = (grid.column_names if axis else grid.row_names) or []
        grid = Grid(values, measure=grid.measure)
    if ids is not None and len(ids) != count:
        raise InputError(f"{name} holds {count:,} subjects, with {len(ids):,} ids.")
    labels = [f"subject {place:,} in {name}" for place in range(1, count + 1)]
    # Subjects that lie one after another are best read few at a time, to stay in the CPU's cache.
    size = _CACHE_BYTES if axis == _slowest_axis(values) else on_disk.BATCH_BYTES
    batch = min(count, max(1, size // 8 * count // math.prod(shape)))

    def read(places: Sequence[int]) -> Iterator[Connectome]:
        for start in range(0, len(places), batch):
            ascending, order = np.unique(places[start : start + batch], return_inverse=True)
            subjects = _along(name, values, axis, ascending.tolist())
            for at in order:
                yield _connectome(labels[ascending[at]], _squared(subjects[at]), grid, layout)

    description = f"{count:,} connectomes in {name}{layout.mention}"
    ids = ids or row_ids(count)
    return MatrixSource(description, ids, labels, read, batch=batch, numbering=numbering)


def _could_be_connectomes(shape: tuple[int, ...]) -> bool:
    if len(shape) == 3:
        return shape[1] in (shape[0], shape[2]) and shape[1] > 2
    return (len(shape) == 2 and shape[0] == shape[1] > 2) or any(map(nodes_in, shape))


def _along(name: str, values: Any, axis: int, places: list[int]) -> np.ndarray:
    where: list[Any] = [slice(None)] * len(values.shape)
    where[axis] = places
    with reading(name):
        return np.moveaxis(np.asarray(values[tuple(where)]), axis, 0)


def _slowest_axis(values: Any) -> int | None:
    if isinstance(values, np.ndarray):
        return int(np.argmax(values.strides))
    return getattr(values, "slowest_axis", None)


def _squared(values: np.ndarray) -> np.ndarray:
    """A whole matrix that was written on one row, as a matrix again."""
    nodes = math.isqrt(values.size)
    if values.ndim == 1 and nodes**2 == values.size and 2 < nodes <= MOST_NODES:
        matrix = values.reshape(nodes, nodes)
        if not nodes_in(values.size) or is_connectome(matrix):
            return matrix
    return values


def _subject_axis(name: str, values: Any, expected: int | None) -> int | None:
    def first_along(axis: int) -> np.ndarray:
        return _squared(_along(name, values, axis, [0])[0])

    shape = values.shape
    if len(shape) == 1 or (len(shape) == 2 and shape[0] == shape[1] != expected):
        return None
    if len(shape) == 3:
        axes = [axis for axis in (0, 2) if shape[1] == shape[2 - axis]]
        if len(axes) == 2 and shape[1] <= MOST_NODES:
            axes = [axis for axis in axes if is_connectome(first_along(axis))] or axes
    else:
        axes = [axis for axis in (0, 1) if nodes_in(shape[1 - axis])]
        if math.isqrt(shape[1]) ** 2 == shape[1] and first_along(0).ndim == 2:
            axes = [0] if is_connectome(first_along(0)) else [*axes, 0]
        # A table with a stray column would pass for this whenever its rows number 66, 78, 91...
        if axes == [1] and shape[0] < shape[1] != expected:
            raise InputError(
                f"{name} has rows of {shape[1]:,} numbers, which aren't a matrix's edges. Remove "
                "any other columns. If each column is a subject, give their `ids` or `phenotypes`."
            )
    if not axes:
        raise InputError(
            f"{name} is {' x '.join(map(str, shape))}: neither square matrices, "
            "nor a vector of edges for each subject."
        )
    return max(axes, key=lambda axis: shape[axis] == expected)


def _ids_among(variables: dict[str, Any]) -> list[str] | None:
    for name, values in variables.items():
        if name_key(name) in _ID_VARIABLES:
            cells = np.ravel(values).tolist()
            return [clean(cell.decode() if isinstance(cell, bytes) else cell) for cell in cells]
    return None


def _own_ids(grid: Grid, axis: int) -> list[str] | None:
    """The names along the subjects' axis, unless R or pandas only numbered them."""
    if axis:
        names, is_titled = grid.column_names or [], False
        bare = [name.removeprefix("V").removeprefix("X") for name in names]
    else:
        bare = names = grid.row_names or []
        is_titled = bool(grid.title)
    numbering = [list(map(str, range(first, first + len(names)))) for first in (0, 1)]
    return None if not names or (bare in numbering and not is_titled) else list(map(as_id, names))


def _refuse_shuffled_edges(label: str, names: list[str]) -> None:
    """Sorted as text, e10 comes before e2, and then every edge lies between the wrong nodes."""
    stem = names[0].rstrip("0123456789") if names else ""
    numbers = [name.removeprefix(stem) for name in names]
    if names and all(map(str.isdecimal, numbers)):
        places = np.array(numbers, float)
        if (is_back := np.diff(places) < 0).any() and np.ptp(places) == len(places) - 1:
            at = is_back.argmax()
            raise InputError(
                f"In {label}, the edge {names[at]!r} comes before {names[at + 1]!r}. "
                "Put the edges in the order of their numbers."
            )


def _is_netmats(path: Path) -> bool:
    return path.name.lower() in ("netmats1.txt", "netmats2.txt")


def ids_beside(file: Path) -> Path | None:
    """The HCP keeps its list at the top of the package, up to three folders above."""
    lists = [folder / "subjectIDs.txt" for folder in file.parents[:4]] if _is_netmats(file) else []
    return next(filter(Path.is_file, lists), None)


def read_ids(path: Path, encoding: str | None) -> list[str]:
    """A list with one id on each line, perhaps under a heading."""
    lines = read_text(absolute(path), encoding=encoding).split("\n")
    ids = [as_id(line.strip(' "')) for line in lines if line.strip()]
    return ids[1:] if ids and name_key(ids[0]) in ID_NAMES else ids


def _connectome(label: str, values: np.ndarray, grid: Grid, layout: Layout) -> Connectome:
    rows, columns = grid.row_names, grid.column_names
    if rows and columns and rows != columns and (order := reordering(columns, rows)):
        values, columns = values[:, order], rows
    measure = grid.measure or layout.measure
    if layout.name == "GRETNA" and values.ndim == 2 and values.diagonal().any():
        measure = None  # GRETNA's diagonal is zero, so the letter means something else
    names = columns or rows
    is_named = names and values.ndim == 2 and len(names) == len(values)
    return Connectome(label, values, names if is_named else None, measure)
