"""Making tables. Results hold them as they are shown, each as a group along ``row``."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr


class Moments(NamedTuple):
    """Each (cell, item), of the values that aren't NaN."""

    known: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @property
    def se(self) -> np.ndarray:
        return self.sd / np.sqrt(self.known.clip(1))


class Cells(NamedTuple):
    """The combinations of labels that some rows have, in sorted order."""

    labels: pd.DataFrame
    cell_of: np.ndarray  # (row,)

    @classmethod
    def of(cls, labels: pd.DataFrame) -> "Cells":
        cell_of = np.zeros(len(labels), int)
        if len(labels.columns):
            cell_of = labels.groupby(list(labels), dropna=False).ngroup().to_numpy()
        return cls(labels.iloc[np.unique(cell_of, return_index=True)[1]], cell_of)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """(cell, item), from values (row, item). NaN counts as 0."""
        columns = np.where(np.isnan(values), 0, values).T
        return np.array([np.bincount(self.cell_of, column) for column in columns]).T

    def moments(self, values: np.ndarray) -> Moments:
        known = self.sums(~np.isnan(values)).astype(int)
        mean = ratio(self.sums(values), known)
        squares = self.sums((values - mean[self.cell_of]) ** 2)
        return Moments(known, mean, np.sqrt(ratio(squares, known - 1)))


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide among."""
    return part / np.where(whole > 0, whole, np.nan)


def long_table(outer: Any, inner: Any, columns: Mapping[str, Any]) -> pd.DataFrame:
    """A row for each pair of rows of two tables of labels, with values (outer, inner)."""
    tables = pd.DataFrame(outer), pd.DataFrame(inner)
    shape = len(tables[0]), len(tables[1])
    labels = {
        name: column.array.take(places.ravel())
        for table, places in zip(tables, np.indices(shape), strict=True)
        for name, column in table.items()
    }
    values = {name: np.broadcast_to(own, shape).flatten() for name, own in columns.items()}
    return pd.DataFrame(labels | values, copy=False)


def as_tree(
    tables: Mapping[str, pd.DataFrame], arrays: Mapping[str, xr.Dataset], **attributes: Any
) -> xr.DataTree:
    """A result, from its tables and from whatever else it keeps."""
    groups = {name: _as_group(table) for name, table in tables.items()}
    tree = xr.DataTree(xr.Dataset(attrs={"tables": list(tables), **attributes}))
    # from_dict would copy each group again, which shows in the time of a quick fit.
    tree.children = {name: xr.DataTree(group) for name, group in {**groups, **arrays}.items()}
    return tree


def _as_group(table: pd.DataFrame) -> xr.Dataset:
    variables = {}
    for place, (name, column) in enumerate(table.items()):
        column = column.infer_objects() if column.dtype == object else column
        if pd.api.types.is_numeric_dtype(column.dtype):
            values = column.to_numpy()
        else:
            text = column.array if column.dtype == "str" else column.astype(str).array
            values = text.to_numpy(object, na_value="")
        attributes = {"place": place, "column": name}
        key = str(name).replace("/", "%2F")  # a DataTree would take a slash for a path
        variables[key] = xr.Variable("row", values, attributes, fastpath=True)
    return xr.Dataset(variables)


def stored_tables(tree: xr.DataTree) -> dict[str, pd.DataFrame]:
    tables = {}
    for name in tree.attrs["tables"]:
        columns = sorted(tree[name].variables.values(), key=lambda column: column.attrs["place"])
        tables[name] = pd.DataFrame({column.attrs["column"]: column.values for column in columns})
    return tables
