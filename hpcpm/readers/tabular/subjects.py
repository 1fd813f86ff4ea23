"""A table with a row for each subject, matched to the subjects in the data."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator

from hpcpm.errors import InputError, listing, suggest
from hpcpm.options import OneOrMore, read_as
from hpcpm.readers.ids import id_key, match_ids
from hpcpm.readers.tabular.read import read_table
from hpcpm.readers.tabular.table import EVERY_COLUMN, Dialect, Table, free_name
from hpcpm.readers.tabular.values import as_number, name_key
from hpcpm.store.schemas import row_ids

#: The names of id columns, the surest first.
ID_NAMES = (
    *("participantid", "subjectid", "subjid", "subid", "srcsubjectid", "participant", "subject"),
    *("subj", "sub", "eid", "pid", "subjectnr", "subjectnumber", "participantnumber", "id"),
)
_ROW_ID = re.compile(r"row-\d+")
_VISIT_NAMES = (
    *("sessionid", "session", "ses", "visit", "visitid", "visitcode", "viscode", "eventname"),
    *("event", "redcapeventname", "timepoint", "wave", "instance"),
)


def _by_column(missing: Any) -> Any:
    """A list holds for every column. On the command line, a column's codes come as "-1,-3"."""
    if not isinstance(missing, Mapping):
        return {EVERY_COLUMN: missing}
    return {
        column: list(filter(None, codes.split(","))) if isinstance(codes, str) else codes
        for column, codes in missing.items()
    }


#: The type of the option ``missing``, in every call that reads a table.
Missing = Annotated[
    Sequence[str | float] | Mapping[str, Sequence[str | float]],
    read_as(dict[str, Annotated[list[str | float], OneOrMore]], BeforeValidator(_by_column)),
]
#: The type of the option ``visit``.
Visit = str | int | Mapping[str, str | int]


def read_subjects(
    source: Path | pd.DataFrame, id_column: str | None, dialect: Dialect, visit: Visit | None = None
) -> Table:
    """With ``visit``, which may name its column, only that visit's rows."""
    table = read_table(source, [name_key(id_column)] if id_column else ID_NAMES, dialect)
    if visit is None:
        return table
    if not isinstance(visit, Mapping):
        if not (columns := table.named(_VISIT_NAMES)):
            raise InputError(
                f"Can't tell which column of {table.name} holds the visits. Name it, as in "
                f"visit={{'your column': {visit!r}}}. The columns are {listing(table.columns, 20)}."
            )
        fitting = [name for name in columns if _visit_key(visit) in _visits(table, name)]
        visit = {(fitting or columns)[0]: visit}
    for name, label in visit.items():
        column = table.find(name)
        if not (is_chosen := _visits(table, column) == _visit_key(label)).any():
            labels = filter(None, pd.unique(table.ids(column)))
            raise InputError(
                f"{table.name} has no visit {label!r} in {column!r}. {suggest(label, labels)}"
            )
        table = _only(table, is_chosen, f"whose {column!r} is {label!r}")
    return table


def at_sessions(table: Table, id_column: str | None, sessions: Mapping[str, str]) -> Table:
    """Of a table with a row for each visit, the rows of the session that each id's files name."""
    column = find_id_column(table, id_column, sessions)
    if column is None or not pd.Index((ids := table.ids(column))[ids != ""]).has_duplicates:
        return table
    own = {id_key(subject): _visit_key(session) for subject, session in sessions.items()}
    labels = set(own.values())
    shared = min(labels) if len(labels) == 1 else None
    wanted = np.array([own.get(id_key(subject), shared) for subject in ids], object)
    for name in table.named(_VISIT_NAMES):
        if (is_chosen := _visits(table, name) == wanted).any():
            return _only(table, is_chosen, f"whose {name!r} is the session in the files' names")
    return table


def _visit_key(label: str | int) -> str:
    """The same for ``ses-01`` and 1, and for ``ses-baselineArm1`` and ``baseline_arm_1``."""
    bare = str(label).casefold().removeprefix("ses-")
    number = as_number(bare) if bare[-1:].isdigit() else None
    return name_key(bare) if number is None else repr(number)


def _visits(table: Table, column: str) -> np.ndarray:
    places, labels = pd.factorize(table.ids(column))
    return np.array(list(map(_visit_key, labels)), object)[places]


def _only(table: Table, is_chosen: np.ndarray, which: str) -> Table:
    note = f"Of {table.name}, the {is_chosen.sum():,} rows {which} are used."
    return replace(table.take(np.flatnonzero(is_chosen)), notes=(*table.notes, note))


@dataclass(frozen=True)
class Match:
    """Which row of a table describes each subject in the data."""

    #: Without its column of ids.
    table: Table
    #: The id in each row of the table.
    ids: np.ndarray
    #: Each subject's row, or -1.
    rows: np.ndarray
    notes: list[str]

    @property
    def unused_ids(self) -> list[str]:
        return np.delete(self.ids, self.rows[self.rows >= 0]).tolist()

    def columns(self, subjects: np.ndarray, notes: list[str]) -> dict[str, np.ndarray]:
        """The table's columns for the subjects at these places. Those with no row get gaps."""
        rows = self.rows[subjects]
        # Only these rows decide a column's type, so a row of units or totals does no harm.
        typed = self.table.take(rows[rows >= 0]).typed(self.table.columns, notes)
        places = np.where(rows >= 0, np.cumsum(rows >= 0) - 1, -1)
        return {
            name: np.append(values, np.array("" if values.dtype == object else np.nan))[places]
            for name, values in typed.items()
        }


def are_row_ids(ids: Sequence[str]) -> bool:
    return all(_ROW_ID.fullmatch(subject) for subject in ids)


def possible_ids(table: Table, id_column: str | None) -> list[str]:
    """The values of every column that may hold the ids."""
    columns = [table.find(id_column)] if id_column else table.named(ID_NAMES) or table.columns[:1]
    return [subject for column in columns for subject in table.ids(column)]


def find_id_column(
    table: Table, id_column: str | None, ids: Collection[str] = (), keyword: str = "id_column={!r}"
) -> str | None:
    """The column of ids. ``ids``, from the data, settle it where the names don't.

    ``keyword`` is how the user would name the column, for a refusal.
    """
    if id_column:
        return table.find(id_column)
    keys = set(map(id_key, ids))

    def keys_in(column: str) -> list[str]:
        places, distinct = pd.factorize(table.ids(column))
        return np.array(list(map(id_key, distinct)), object)[places].tolist()

    named = sorted(table.named(ID_NAMES), key=lambda column: ID_NAMES.index(name_key(column)))
    fitting = [column for column in named if not keys or keys.intersection(keys_in(column))]
    if keys and not fitting:
        # Plain numbers could be scores or row numbers that equal the ids by chance.
        fitting = [
            column
            for column in table.columns
            if table.numbers(column)[1].mean() > 0.5 and keys.intersection(keys_in(column))
        ]
    if any(keys_in(column) != keys_in(fitting[0]) for column in fitting[1:]):
        raise InputError(
            f"The ids in {table.name} could be in {listing(fitting)}. Say which, as in "
            f"{keyword.format(fitting[0])}."
        )
    return next(iter(fitting or named), None)


def match_subjects(table: Table, id_column: str | None, ids: Sequence[str]) -> Match:
    """Match the data's distinct ids to the table's rows; by order, if they are ``row_ids``."""
    by_order = are_row_ids(ids)
    column = find_id_column(table, id_column, () if by_order else ids)
    if column is None and not by_order:
        raise InputError(
            f"Can't tell which column of {table.name} holds ids such as {listing(ids[:3])}. "
            f"Pass `id_column`. The columns are {listing(table.columns, 20)}."
        )
    notes = []
    theirs = np.array(row_ids(len(table)), object)
    if column is not None:
        if name_key(column) not in ID_NAMES and id_key(column) in map(id_key, ids):
            raise InputError(f"{table.name} has no header: its first row is that of {column!r}.")
        theirs = table.ids(column)
        if (nameless := theirs == "").any():
            if by_order:
                raise InputError(f"There is no id in {table.place(nameless.argmax())}.")
            notes.append(f"Rows of {table.name} that have no id are ignored: {nameless.sum()}.")
            table, theirs = table.take(np.flatnonzero(~nameless)), theirs[~nameless]
        _refuse_repeats(table, theirs)
        table = replace(table, cells=table.cells.drop(columns=column))
    if by_order and (column is None or not are_row_ids(theirs.tolist())):
        if len(table) != len(ids):
            raise InputError(
                f"The data have no ids, so they can only be matched to {table.name} by order. "
                f"But they hold {len(ids):,} subjects, and it has {len(table):,} rows."
            )
        notes.append(f"The data have no ids, so they are matched to {table.name} BY ROW ORDER.")
        return Match(table, theirs, np.arange(len(ids)), notes)
    rows = match_ids(ids, theirs.tolist(), table.name)
    if (rows < 0).all():
        raise InputError(
            f"No id in the data ({listing(ids, 3)}) is in the column {column!r} of {table.name} "
            f"({listing(theirs, 3)}). Check `id_column`, and `id_pattern` for ids in file names."
        )
    notes.append(f"{(rows >= 0).sum():,} subjects are matched to {table.name} by {column!r}.")
    return Match(table, theirs, rows, notes)


def _refuse_repeats(table: Table, ids: np.ndarray) -> None:
    if (repeated := pd.Index(ids).duplicated()).any():
        subject = ids[repeated.argmax()]
        first, second = np.flatnonzero(ids == subject)[:2]
        advice = "Keep one row for each subject."
        if column := _visit_column(table, ids):
            labels = table.ids(column)
            advice = (
                f"If each row is a visit, choose one, as in visit={ {column: labels[first]} }. "
                f"They are {listing(filter(None, pd.unique(labels)))}."
            )
        rows = f"{table.place(first)} and {table.place(second)}"
        raise InputError(f"The id {subject!r} is in both {rows}. {advice}")


def _visit_column(table: Table, ids: np.ndarray) -> str | None:
    """A column that tells each subject's rows apart: one of a usual name, or with few values."""
    most_rows = pd.Series(ids).value_counts().max()
    for column in dict.fromkeys([*table.named(_VISIT_NAMES), *table.columns]):
        labels = table.ids(column)
        is_likely = name_key(column) in _VISIT_NAMES or len(set(labels)) == most_rows
        if is_likely and not pd.MultiIndex.from_arrays([ids, labels]).has_duplicates:
            return column
    return None


def respelled(columns: Mapping[str, np.ndarray], known: Collection[str]) -> dict[str, np.ndarray]:
    """The columns, with ``AGE`` as ``age`` if that is how a known column is spelled."""
    spelling = {name.casefold(): name for name in known if name not in columns}
    return {
        name if name in known else spelling.pop(name.casefold(), name): values
        for name, values in columns.items()
    }


def renamed(
    columns: Mapping[str, np.ndarray], taken: Collection[str], notes: list[str]
) -> dict[str, np.ndarray]:
    """The columns under their own names, but for those whose names are taken."""
    kept = {}
    for name, values in columns.items():
        new = free_name(f"{name}_column", [*taken, *columns]) if name in taken else name
        if new != name:
            notes.append(f"The name {name!r} is taken, so that column is stored as {new!r}.")
        kept[new] = values
    return kept
