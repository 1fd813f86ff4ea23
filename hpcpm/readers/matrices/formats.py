"""One subject's grid of numbers, from a file of any format: a matrix or a time series."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcpm.errors import InputError, suggest
from hpcpm.readers.files import read_text, reading
from hpcpm.readers.matlab import read_variables
from hpcpm.readers.matrices.text_matrix import Grid, grids_in
from hpcpm.readers.matrices.tool_files import (
    conn_grid,
    connectogram_grid,
    netcc_grid,
    with_tractography_names,
)

TEXT_ENDINGS = (".txt", ".tsv", ".csv", ".1d")
ENDINGS = (".mat", *TEXT_ENDINGS, ".npy", ".npz")
_NUMBERS = "biuf"
# A grid's names begin at its top, and judging all its digits would add a sixth to the time.
_TELLING_BYTES = 2**17


def read_grid(
    path: Path,
    variable: str | None,
    fits: Callable[[tuple[int, ...]], bool],
    decimal: str | None = ".",
) -> Grid:
    """``fits`` says which shapes could be the data, in a file of several variables."""
    name = path.name.lower()
    if name.endswith((".mat", ".npz")):
        return grid_among(_read_archive(path), path, variable, fits)
    if name.endswith(".npy"):
        with reading(path):
            return Grid(numeric(np.load(path, allow_pickle=False), str(path)))
    if name.endswith((".pconn.nii", ".ptseries.nii")):
        return _read_cifti(path)
    if name.endswith((".pkl", ".pickle", ".joblib", ".pt")):
        raise InputError(f"{path} is a pickle, which could run code. Save it with numpy.save.")
    text = read_text(path, _TELLING_BYTES)
    if name.endswith(".netcc"):
        return netcc_grid(text, path, variable)
    if name.endswith(".connectogram.txt"):
        return connectogram_grid(text, path)
    return next(grids_in([text], str(path), decimal))


def _read_archive(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() == ".mat":
        return read_variables(path)
    with reading(path), np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def grid_among(
    variables: Mapping[str, Any],
    path: Path,
    variable: str | None,
    fits: Callable[[tuple[int, ...]], bool],
) -> Grid:
    if variable in (None, "Z") and {"Z", "names", "names2"} <= variables.keys():
        grid = conn_grid(variables, path)
        numeric(grid.values, str(path))
        return grid
    if variable is None:
        shapes = {name: shape for name, v in variables.items() if (shape := _shape(v))}
        fitting = [name for name, shape in shapes.items() if fits(shape)] or list(shapes)
        # A vector of scores can have the length of a vector of edges.
        most = max((len(shapes[name]) for name in fitting), default=0)
        fitting = [name for name in fitting if len(shapes[name]) == most]
        if len(fitting) != 1:
            raise InputError(
                f"Can't tell which variable of {path} holds the data. "
                f"Pass `variable`. {suggest('', fitting or variables)}"
            )
        (variable,) = fitting
    elif variable not in variables:
        raise InputError(f"{path} has no variable {variable!r}. {suggest(variable, variables)}")
    values = variables[variable]
    if hasattr(values, "toarray"):  # sparse
        values = values.toarray()
    with reading(path):
        values = values if hasattr(values, "dtype") else np.asarray(values)
    grid = Grid(numeric(values, f"{variable!r} in {path}"), title=variable)
    return with_tractography_names(grid, variables)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list) and value and all(_shape(item) for item in value):
        return (len(value), *_shape(value[0]))  # a cell for each subject
    is_numeric = hasattr(value, "dtype") and value.dtype.kind in _NUMBERS
    return tuple(value.shape) if is_numeric else ()


def _read_cifti(path: Path) -> Grid:
    from nibabel.cifti2 import Cifti2Image

    with reading(path):
        image = Cifti2Image.from_filename(path)
        rows, columns = (
            [parcel.name for parcel in image.header.get_index_map(axis).parcels] for axis in (0, 1)
        )
        return Grid(np.asarray(image.dataobj), columns or None, rows or None)


def numeric(values: np.ndarray, label: str) -> np.ndarray:
    if values.dtype.kind not in _NUMBERS:
        raise InputError(f"{label} should hold real numbers, not {values.dtype}.")
    return values
