"""One store of connectomes, or several by name, as one table of people."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.connectome.edge_source import StoreIdentity, stage_edges
from hpcpm.errors import InputError
from hpcpm.phenotypes.samples import Phenotypes
from hpcpm.store.filtering import columns_along
from hpcpm.store.reading import Data, absolute, open_data

#: What the tables call a lone store, and the model of several together.
ALL, JOINT = "all", "joint"
# Two files may round one column differently.
_SAME_NUMBER = 1e-6


class Connectomes:
    def __init__(self, given: Data | Mapping[str, Data]) -> None:
        is_named = isinstance(given, Mapping) and not isinstance(given, xr.Dataset)
        stores: Mapping[str, Data] = given if is_named else {ALL: given}  # type: ignore[assignment,dict-item]
        if not stores or JOINT in stores or not all(name.strip() for name in stores):
            raise InputError(
                f"`data` needs a name for each store, other than {JOINT!r}, "
                "as in {'rest': 'rest.zarr', 'task': 'task.zarr'}."
            )
        # Noted before the data are opened, so that no later change of a store can slip through.
        self.sources = {
            name: StoreIdentity.at(absolute(store))
            for name, store in stores.items()
            if isinstance(store, str | os.PathLike)
        }
        self.data = {name: open_data(store, "connectomes") for name, store in stores.items()}
        #: The columns on which the stores disagree, and the name that each store's own has.
        self._disputed: dict[str, list[str]] = {}
        self.people = self._people() if len(stores) > 1 else next(iter(self.data.values()))

    def _people(self) -> xr.Dataset:
        """Everyone who is in any store, with the columns of all."""
        tables = {
            name: columns_along(data, "subject").set_index("subject").replace("", np.nan)
            for name, data in self.data.items()
        }
        ids = pd.Index(sorted(set().union(*(table.index for table in tables.values()))))
        if not np.all([ids.isin(table.index) for table in tables.values()], axis=0).any():
            firsts = (f"{name} begins with {table.index[0]!r}" for name, table in tables.items())
            raise InputError(f"No id is in all of the stores: {', and '.join(firsts)}.")
        columns: dict[str, pd.Series] = {}
        for column in dict.fromkeys(name for table in tables.values() for name in table):
            versions = {
                f"{column}_{name}": table[column].reindex(ids)
                for name, table in tables.items()
                if column in table and table[column].notna().any()
            }
            merged = pd.Series(np.nan, ids)
            for version in reversed(versions.values()):
                merged = version.where(version.notna(), merged)
            if not all(_agree(merged, version) for version in versions.values()):
                self._disputed[column] = list(versions)
                columns = versions | columns
            columns[column] = merged
        people = xr.Dataset(
            {name: ("subject", _plain(values)) for name, values in columns.items()},
            {"subject": ids.to_numpy(object)},
        )
        left_out = {
            subject: reason
            for data in self.data.values()
            if "left_out_id" in data
            for subject, reason in zip(
                data["left_out_id"].values, data["left_out_reason"].values, strict=True
            )
            if subject not in ids
        }
        people["left_out_id"] = "left_out", np.array(list(left_out), object)
        people["left_out_reason"] = "left_out", np.array(list(left_out.values()), object)
        derived = [data.attrs.get("derived", {}) for data in reversed(self.data.values())]
        return people.assign_attrs(derived={k: v for own in derived for k, v in own.items()})

    def leave_out_incomplete(self, phenotypes: Phenotypes) -> np.ndarray:
        """So that all models share their folds. Returns the positions of those who remain."""
        for name, data in reversed(self.data.items()):
            is_here = pd.Index(phenotypes.ids).isin(data["subject"].values)
            phenotypes.unscanned[~is_here] = f"no {name} connectome"
        return np.flatnonzero(phenotypes.unscanned == "")

    def refuse_disputed(self, phenotypes: Phenotypes, entries: Iterable[str | None]) -> None:
        """``entries`` are the columns, formulas and queries that the analysis was given."""
        groups = (name for names in phenotypes.group_columns.values() for name in names)
        text = "\n".join(filter(None, [*entries, *groups]))
        for column, names in self._disputed.items():
            if re.search(rf"(?<!\w){re.escape(column)}(?!\w)", text, re.IGNORECASE):
                raise InputError(
                    f"The stores disagree on the column {column!r}. "
                    f"Name the one that you mean: {' or '.join(names)}."
                )

    def readable(self, folder: Callable[[], Path]) -> dict[str, StoreIdentity]:
        """A store of each for the workers. A Dataset is written in the folder."""
        return {
            name: self.sources.get(name) or stage_edges(data, folder() / f"data-{place}")
            for place, (name, data) in enumerate(self.data.items())
        }

    def rows(self, name: str, ids: np.ndarray) -> np.ndarray:
        """Where these subjects are in one store."""
        return pd.Index(self.data[name]["subject"].values).get_indexer(ids)


def hash_name(what: str, connectome: str) -> str:
    return what if connectome == ALL else f"{what} of {connectome}"


def _plain(values: pd.Series) -> np.ndarray:
    """Numbers with NaN, or text with "", as in a store."""
    if pd.api.types.is_numeric_dtype(values := values.infer_objects()):
        return values.to_numpy(float)
    return values.astype(str).fillna("").to_numpy(object)


def _agree(merged: pd.Series, version: pd.Series) -> bool:
    first, second = (_plain(values[version.notna()]) for values in (merged, version))
    if first.dtype == second.dtype == float:
        return np.allclose(first, second, rtol=_SAME_NUMBER, atol=0)
    return np.array_equal(first, second)
