"""The ``where`` of an analysis: which subjects or sessions it uses."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.errors import InputError, listing


def columns_along(dataset: xr.Dataset, dimension: str) -> pd.DataFrame:
    """Every variable that has one value for each subject, or for each session."""
    return pd.DataFrame(
        {name: v.values for name, v in dataset.variables.items() if v.dims == (dimension,)}
    )


def matching_columns(table: pd.DataFrame | Collection[str], name: str) -> list[str]:
    """The column of this name, or else those that differ from it only in letter case."""
    return [name] if name in table else [c for c in table if c.casefold() == name.casefold()]


def _in_other_case(table: pd.DataFrame, query: str) -> dict[str, pd.Series]:
    found = {word: matching_columns(table, word) for word in re.findall(r"\w+", query)}
    return {word: table[names[0]] for word, names in found.items() if len(names) == 1}


def rows_matching(table: pd.DataFrame, query: str) -> np.ndarray:
    """Whether a pandas query is true of each row."""
    try:
        picked = table.eval(
            query,
            resolvers=[_in_other_case(table, query)],
            local_dict={},
            global_dict={},
            engine="python",
        )
    except Exception as error:  # pandas passes on whatever the expression raises
        raise InputError(
            f"Can't evaluate {query!r}: {error}. The columns are {listing(table, 20)}."
        ) from error
    if not isinstance(picked, pd.Series) or not pd.api.types.is_bool_dtype(picked):
        raise InputError(f"{query!r} must be true or false for each row, as 'age > 18' is.")
    return picked.fillna(False).to_numpy(bool)


def only_subjects(ids: np.ndarray, count: int, where: str | None) -> str:
    """A query for this many of the subjects, evenly spread, that keeps to ``where``."""
    picked = [str(ids[place]) for place in np.arange(count) * len(ids) // count]
    return f"subject in {picked!r}" + (f" and ({where})" if where else "")


def rows_where(table: pd.DataFrame, where: str | None) -> np.ndarray:
    """The positions of the rows that an analysis uses."""
    if where is None:
        return np.arange(len(table))
    if not (picked := rows_matching(table, where)).any():
        raise InputError(f"where={where!r} leaves nobody in the analysis.")
    return np.flatnonzero(picked)
