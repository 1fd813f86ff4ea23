"""MATLAB files of every version."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.errors import InputError
from hpcpm.readers.files import reading

#: The column that says which element of a struct array a row came from.
ELEMENT = "struct_element"


def read_variables(path: Path, names: list[str] | None = None) -> dict[str, Any]:
    """A file's variables. A struct's fields stand among them, under their own names."""
    import pymatreader

    with reading(path):
        return _flattened(pymatreader.read_mat(path, variable_names=names))


def _flattened(struct: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in struct.items():
        if isinstance(value := _as_struct(value), dict):
            for field, inner in _flattened(value).items():
                flat[f"{name}.{field}" if field in flat or field in struct else field] = inner
        elif not name.startswith("__"):
            flat[name] = value
    return flat


def _as_struct(value: Any) -> Any:
    """A cell array of structs, or of such cell arrays, as one struct of lists."""
    if not (isinstance(value, list) and value and isinstance(_as_struct(value[0]), dict)):
        return value
    if not all(isinstance(item, dict) for item in map(_as_struct, value)):
        return value
    items = [_flattened(_as_struct(item)) for item in value]
    fields = dict.fromkeys(field for item in items for field in item)
    return {field: [item.get(field, np.nan) for item in items] for field in fields}


def matlab_table(path: Path) -> pd.DataFrame:
    """The vectors of a file or of its struct as columns. A struct array's elements are stacked."""
    variables = read_variables(path)
    nested = [value for value in variables.values() if _is_nested(value)]
    # A struct for each subject has choices and rewards as vectors. One for each trial hasn't.
    is_by_subject = len(nested) >= 3
    if is_by_subject:
        count = len(nested[0])
        each = {
            name: value
            for name, value in variables.items()
            if isinstance(value, list | np.ndarray) and len(value) == count
        }
        structs = [{name: value[place] for name, value in each.items()} for place in range(count)]
    else:
        structs = [variables]
    frames = [pd.DataFrame(dict(_columns(struct))) for struct in structs]
    if not any(frame.size for frame in frames):
        raise InputError(
            f"{path} holds no vectors. Save a struct with a vector for each column; "
            "only MATLAB can read its `table` objects."
        )
    if is_by_subject:
        frames = [frame.assign(**{ELEMENT: place}) for place, frame in enumerate(frames, start=1)]
    return pd.concat(frames)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and any(map(_has_several, value))


def _has_several(item: Any) -> bool:
    # A list stays one, since cells of different lengths make no array.
    return len(item if isinstance(item, list) else np.atleast_1d(item)) > 1


def _columns(struct: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The vectors of the usual length, and the scalars, which hold for every row."""
    vectors = {
        name: value
        for name, value in struct.items()
        if (isinstance(value, list) and not _is_nested(value))
        or (isinstance(value, np.ndarray) and value.ndim == 1 and value.size)
    }
    lengths = [len(vector) for vector in vectors.values()]
    rows = max(sorted(lengths, reverse=True), key=lengths.count, default=0)
    for name, value in struct.items():
        if name in vectors and len(value) == rows:
            # An element that was never set is an empty array.
            yield (
                name,
                [np.nan if np.size(cell) == 0 else np.asarray(cell).item() for cell in value],
            )
        elif np.isscalar(value):
            yield name, [value] * rows
