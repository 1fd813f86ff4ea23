"""The labels that a user's own statistic is tested on, and who may swap them."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.errors import InputError
from hpcpm.phenotypes.formulas import column_named, column_of
from hpcpm.phenotypes.grouping import AUTO, family_codes, find_families, find_sites
from hpcpm.stats.shuffles import QuickShuffler
from hpcpm.stats.strata import Traits
from hpcpm.store.filtering import columns_along, rows_where


class Labels:
    """From arrays, or from the columns of a store."""

    def __init__(self, store: xr.Dataset | None, labels: Any, where: str | None) -> None:
        self.unit = "row" if store is None else "session" if "session" in store.dims else "subject"
        self._table = None if store is None else columns_along(store, self.unit)
        self.names = _names(labels) if store is not None or isinstance(labels, str) else []
        self.notes: list[str] = []
        if self._table is None:
            if self.names or where:
                raise InputError(
                    "Names of columns and `where` need a store as `data`. Give arrays."
                )
            self.values = _as_rows(labels)
            self._count = len(self.values)
            self.rows = np.arange(self._count)
            return
        self._count, self.rows = len(self._table), rows_where(self._table, where)
        if not self.names:
            self.values = self._picked(labels, "labels")
            return
        columns = [column_of(self._table, name, "Label").iloc[self.rows] for name in self.names]
        complete = pd.concat(columns, axis=1).dropna()
        if missing := len(self.rows) - len(complete):
            self.notes.append(
                f"Left out {missing:,} of {len(self.rows):,} {self.unit}s with no label."
            )
        self.rows = complete.index.to_numpy()
        self.values = (complete.iloc[:, 0] if isinstance(labels, str) else complete).to_numpy()

    def shuffler(self, seed: int, families: Any, sites: Any) -> QuickShuffler:
        """Refuses a design in which no shuffle could change anything."""
        count = len(self.rows)
        if count < 2:
            raise InputError(f"A shuffle needs at least two labels, and there are {count}.")
        family, site = self._codes(families, "families"), self._codes(sites, "sites")
        self.families = family_codes(family[0]) if family else np.arange(count)
        self.sites = np.array(site or [np.zeros(count, int)])
        none = np.empty((0, count))
        traits = Traits(self.sites, none, none)
        shuffler = QuickShuffler(seed, self.families, np.arange(count), traits)
        table = pd.DataFrame(np.asarray(self.values).reshape(count, -1))
        if not shuffler.can_move(pd.util.hash_pandas_object(table, index=False).to_numpy()):
            raise InputError(
                "No shuffle is possible that would change the labels: they are the same for all "
                "who may swap places. Check `labels`, `sites` and `families`."
            )
        return shuffler

    def _codes(self, given: Any, role: str) -> list[np.ndarray]:
        """For each column of this role, with -1 for what is missing."""
        if given is None or given is False:
            return []
        if not isinstance(given, str):
            values = np.asarray(self._picked(given, role), object)
            if values.ndim != 1:
                raise InputError(f"`{role}` must have one value for each {self.unit}.")
            return [pd.factorize(pd.Series(values).replace("", None))[0]]
        if self._table is None:
            if given != AUTO:
                raise InputError(f"`{role}` can name a column only of a store. Give an array.")
            return []
        table = self._table.iloc[self.rows]
        names = self._found(table, role) if given == AUTO else [given]
        if names and given == AUTO:
            self.notes.append(
                f"Shuffles respect the {role} in {' and '.join(names)}, found by name. "
                f"If there are none, give {role}=None (in TOML, false)."
            )
        return [pd.factorize(column_of(table, name, role.title()))[0] for name in names]

    def _found(self, table: pd.DataFrame, role: str) -> list[str]:
        if len(self.names) == 1:  # the one thing to test is no nuisance
            table = table.drop(columns=column_named(table, self.names[0]))
        if role == "sites":
            return find_sites(table)
        is_repeated = "subject" in table and not table["subject"].is_unique
        return ["subject"] if is_repeated else find_families(table)

    def _picked(self, given: Any, role: str) -> Any:
        values = _as_rows(given, role)
        if len(values) != self._count:
            raise InputError(
                f"`{role}` has {len(values):,} values, for {self._count:,} {self.unit}s."
            )
        return values.take(self.rows, axis=0)


def _names(labels: Any) -> list[str]:
    names = [labels] if isinstance(labels, str) else labels
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(names) if is_text else []


def _as_rows(given: Any, role: str = "labels") -> Any:
    if isinstance(given, pd.Series | pd.DataFrame):
        return given
    try:
        if (values := np.asarray(given)).ndim:
            return values
    except ValueError:  # its rows differ in length
        pass
    raise InputError(f"`{role}` must be an array with a row for each subject.")
