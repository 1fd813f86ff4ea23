"""Adding columns to a store without importing its edges or trials again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.calls import Options, Work, call
from hpcpm.console import logger
from hpcpm.errors import InputError, listing
from hpcpm.options import Estimate
from hpcpm.phenotypes.estimates import as_fit, estimates_table
from hpcpm.readers.files import Encoding
from hpcpm.readers.notes import who
from hpcpm.readers.tabular.derive import derive
from hpcpm.readers.tabular.subjects import (
    Missing,
    Visit,
    are_row_ids,
    match_subjects,
    read_subjects,
    renamed,
    respelled,
)
from hpcpm.readers.tabular.table import Dialect
from hpcpm.store.datasets import update_data
from hpcpm.store.reading import DATA_KINDS, Data, StorePath, absolute, load, open_data
from hpcpm.store.schemas import reserved_names


@call(xr.Dataset)
def add_phenotypes(
    data: Data,
    phenotypes: StorePath | pd.DataFrame | xr.DataTree | None = None,
    *,
    id_column: str | None = None,
    visit: Visit | None = None,
    derive: Mapping[str, str] | None = None,
    replace: bool = False,
    missing: Missing | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: Encoding = None,
) -> Work[xr.Dataset]:
    """Add a table's columns, or derived ones, to connectomes or trials.

    Parameters
    ----------
    data
        A store, which is changed in one atomic step that doesn't touch its edges or trials.
        Given a Dataset, this returns a new one and writes nothing.
    phenotypes
        A table with a row for each subject. Subjects who have no row keep what they had. Or a
        result of ``fit``, whose estimates become columns named model_parameter_condition.
    id_column
        The table's column of subject ids. By default it is found by its name.
    visit
        The rows to use, if the table has one for each visit: "baseline", or {"wave": 2}.
    derive
        New columns by name, each with its expression, as in "q1 + q2 + q3".
    replace
        Let a column that is there already be given other values, instead of refusing.
    missing
        Values that mean missing in the table, besides the usual ones: a list for all columns,
        or one for each, as in {"sleep": [-1, -3]}. A column that is named has no other codes.
    decimal
        The table's decimal mark. Needed only if its numbers don't show it.
    encoding
        The encoding of text tables, such as "cp1250". Needed only if their letters come out wrong.

    Returns
    -------
    xarray.Dataset
        The data with their new columns.

    Examples
    --------
    >>> data = hpcpm.simulate_connectomes(30, 10)
    >>> "older" in hpcpm.add_phenotypes(data, derive={"older": "age > 30"})
    True
    """
    return _Addition(Options(**locals()))


class _Addition:
    def __init__(self, options: Options) -> None:
        self.options, self.expressions, self.table = options, options.derive or {}, None
        if options.phenotypes is None and not self.expressions:
            raise InputError("There is nothing to add. Pass `phenotypes`, `derive` or both.")
        data = load(options.data) if isinstance(options.data, Path) else options.data
        if not isinstance(data, xr.Dataset):
            raise InputError(f"Phenotypes go with {' or '.join(DATA_KINDS)}, not with a result.")
        self.dataset = open_data(data, _kind_of(data))
        if (fit := as_fit(options.phenotypes)) is not None:
            self.table, self.options.id_column = estimates_table(fit), "subject"
        elif options.phenotypes is not None:
            dialect = Dialect.of(options)
            self.table = read_subjects(
                options.phenotypes, options.id_column, dialect, options.visit
            )
            dialect.refuse_unknown_columns(self.table)

    def check(self) -> Estimate:
        changes = self._changes(self.dataset, is_quiet=True)
        return Estimate(f"Add {len(changes.variables):,} columns")

    def run(self) -> xr.Dataset:
        if isinstance(self.options.data, Path):
            return update_data(absolute(self.options.data), self._changes)
        changes = self._changes(self.dataset)
        return self.dataset.assign(changes.variables).assign_attrs(changes.attrs)

    def _changes(self, dataset: xr.Dataset, is_quiet: bool = False) -> xr.Dataset:
        """The columns that differ from the store's, with its new notes and expressions."""
        reserved = reserved_names(_kind_of(dataset))
        dims = dataset["subject"].dims
        stored = {str(k): v.values for k, v in dataset.variables.items() if v.dims == dims}
        # A column that varies by trial is not one that a subject's value can replace.
        others = dataset.variables.keys() - stored.keys()
        taken = reserved | {str(name) for name in (*others, *dataset.dims)}
        notes: list[str] = []
        listed: list[str] = []
        columns, has_row = self._columns(dataset, notes, listed)
        columns = respelled(renamed(columns, taken, notes), set(stored) - reserved)
        for name in sorted(columns.keys() & stored.keys()):
            columns[name] = _updated(name, stored[name], columns[name], has_row)
        known = {k: v for k, v in stored.items() if k not in self.expressions} | columns
        columns |= derive(self.expressions, known, dataset["subject"].size, taken)
        new = {
            name: values
            for name, values in columns.items()
            if name not in stored or not pd.Index(values).equals(pd.Index(stored[name]))
        }
        clashing = [name for name in new if name in stored and _loses(stored[name], new[name])]
        if clashing and not self.options.replace:
            raise InputError(
                f"The data already have {listing(clashing)}, with other values. "
                "Pass replace=True to overwrite them, or rename the new columns."
            )
        notes.append(f"Added {listing(new, 20)}." if new else "These columns are there already.")
        if not is_quiet:
            for message in notes + listed:
                logger.info(message)
        attributes: dict[str, object] = {}
        if new:
            attributes["notes"] = [*dataset.attrs.get("notes", []), *notes]
        before = dataset.attrs.get("derived", {})
        derived = {name: before[name] for name in before if name not in new} | self.expressions
        if derived != before:
            attributes["derived"] = derived
        variables = {name: (dims, values) for name, values in new.items()}
        return xr.Dataset(variables, attrs=attributes)

    def _columns(
        self, dataset: xr.Dataset, notes: list[str], listed: list[str]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The table's columns, and who has a row in it."""
        if self.table is None:
            return {}, np.zeros(0, bool)
        subjects = dataset["subject"].values
        ids = sorted(set(subjects))
        if are_row_ids(ids) and "left_out_id" in dataset:
            ids = sorted({*ids, *dataset["left_out_id"].values})  # they had rows too
        match = match_subjects(self.table, self.options.id_column, ids)
        places = pd.Index(ids).get_indexer(pd.Index(subjects))
        notes += match.notes
        unmatched = {
            "Subjects with no row in the table": sorted(set(subjects[match.rows[places] < 0])),
            "Rows of the table for nobody in the data": match.unused_ids,
        }
        for what, strangers in unmatched.items():
            if strangers:
                notes.append(f"{what}: {len(strangers):,}.")
                listed.append(f"{what}: {who(strangers)}.")
        return match.columns(places, notes), match.rows[places] >= 0


def _is_known(values: np.ndarray) -> np.ndarray:
    return values != "" if values.dtype == object else ~np.isnan(values)


def _updated(name: str, old: np.ndarray, new: np.ndarray, has_row: np.ndarray) -> np.ndarray:
    """The table's values, and the old ones of the subjects who have no row in it."""
    was_text = old.dtype == object
    if was_text and not _is_known(new).any():  # an empty column is read as numbers
        new = np.full(len(old), "", object)
    if was_text == (new.dtype == object):
        return np.where(has_row, new, old)
    if _is_known(old[~has_row]).any():
        theirs, ours = ("numbers", "text") if was_text else ("text", "numbers")
        raise InputError(
            f"{name!r} holds {ours} in the data and {theirs} in the table, so the subjects who "
            "have no row would lose their values. Give everyone a row, or rename the column."
        )
    return new


def _loses(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether a known value would change. Filling a gap loses nothing."""
    known = _is_known(old)
    return bool((old[known] != new[known]).any())


def _kind_of(dataset: xr.Dataset) -> str:
    return dataset.attrs.get("kind", "trials" if "session" in dataset.dims else "connectomes")
