"""Trial logs become one long table, in which we know what each column is."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hpcpm.console import progress
from hpcpm.errors import InputError, listing
from hpcpm.readers.files import find_files, read_text, reading
from hpcpm.readers.ids import captured, ids_in_names
from hpcpm.readers.matlab import ELEMENT
from hpcpm.readers.tabular.read import SPSS, WORKBOOKS, read_table
from hpcpm.readers.tabular.subjects import ID_NAMES, find_id_column
from hpcpm.readers.tabular.table import Dialect, Table, free_name
from hpcpm.readers.tabular.values import name_key
from hpcpm.store.schemas import row_ids

ENDINGS = (".csv", ".tsv", ".txt", ".dat", ".mat", *WORKBOOKS, *SPSS)
TRIAL_NAMES = ("trial", "trialno", "trialnr", "trialnum", "trialnumber", "trl")
_SPELLINGS = {
    "subject": ID_NAMES,
    "condition": ("condition", "cond"),
    "trial": TRIAL_NAMES,
}
#: Other marks of a gap may name a condition, as "-" does beside "+".
NO_CONDITION = ("", "nan", "n/a")
# Fewer files are read too soon to need a progress bar.
_MANY_FILES = 200


class UnknownColumnError(InputError):
    """A column that the task needs wasn't recognised."""


class LogFormat(NamedTuple):
    """How a task's logs name their columns."""

    #: Our name for each of the task's columns, and the ``name_key`` of those that others give it.
    own_spellings: Mapping[str, Sequence[str]]
    required: Sequence[str]
    #: A row that has none of these holds nothing of a trial.
    events: Sequence[str]
    responses: Sequence[str]
    #: Whether those are all that a trial has. Of a task that we don't know, they may not be.
    is_whole: bool = True
    #: Whether a column of our very name is taken, even if another has a name like it.
    prefers_own_names: bool = True
    #: Whether a log's condition may be a kind of trial, and not a session of its own.
    may_mix_conditions: bool = True
    #: How many values a choice may have instead, if its options differ between states.
    most_codes: Mapping[str, int] = {}
    #: The names of the columns of a file that has no header, if it is known by this row.
    header_for: Callable[[Sequence[object]], Sequence[str] | None] | None = None
    #: Undoes the quirks of a known file, and says so in the notes.
    mend: Callable[[Table, list[str]], Table] = lambda table, _: table

    @property
    def spellings(self) -> dict[str, Sequence[str]]:
        return {**_SPELLINGS, **self.own_spellings}


@dataclass(frozen=True)
class TrialTable:
    table: Table
    #: The table's column for each of our names that it has.
    roles: dict[str, str]
    #: Each row's subject.
    subjects: np.ndarray


def read_trials(
    source: list[Path] | pd.DataFrame,
    log_format: LogFormat,
    columns: Mapping[str, str],
    id_column: str | None,
    id_pattern: str | None,
    expected_ids: Sequence[str],
    dialect: Dialect,
    notes: list[str],
) -> TrialTable:
    known = {key for keys in log_format.spellings.values() for key in keys}
    known |= set(map(name_key, filter(None, columns.values())))

    def read(file: Path | pd.DataFrame) -> Table:
        if isinstance(file, Path) and file.suffix.lower() == ".json":
            table = _read_json(file, dialect)
        else:
            table = read_table(file, known, dialect, header_for=log_format.header_for)
        return _with_crossed(log_format.mend(table, notes), columns.get("condition", ""), notes)

    if isinstance(source, pd.DataFrame):
        tables = [read(source)]
    elif len(source) < _MANY_FILES:
        tables = [read(file) for file in source]
    else:
        tables = []
        with progress("import", len(source)) as advance:
            for file in source:
                tables.append(read(file))
                advance()
    roles = _roles(tables[0], log_format, columns, id_column)
    table = _stacked(tables, roles)
    if id_pattern is None and "subject" in roles:
        subjects = table.ids(roles["subject"])
    elif ELEMENT in table.columns and len(tables) == 1:
        places = table.numbers(ELEMENT)[0].astype(int) - 1
        subjects = np.array(row_ids(places.max() + 1), object)[places]
        notes.append("The structs have no ids, so the subjects are named by their place.")
    elif isinstance(source, pd.DataFrame):
        raise unknown_column(table, "subject")
    else:
        ids = ids_in_names(source, id_pattern, expected_ids)
        sizes = list(map(len, tables))
        subjects = np.repeat(np.array(ids, object), sizes)
        notes.append("The subjects' ids come from the files' names.")
        if len(tables) == 1:
            table = replace(table, name="the file")  # its name is an id, and notes hold none
        if id_pattern and len(captured(id_pattern, source[0])) > 1:
            conditions = np.repeat([captured(id_pattern, file)[1] for file in source], sizes)
            roles["condition"] = free_name("from the file's name", table.columns)
            table = replace(table, cells=table.cells.assign(**{roles["condition"]: conditions}))
    table = replace(table, cells=table.cells.drop(columns=ELEMENT, errors="ignore"))
    found = ", ".join(f"{role} = {column!r}" for role, column in roles.items())
    notes.append(f"Read {table.name}, with the columns {found}.")
    return TrialTable(table, roles, subjects)


def _with_crossed(table: Table, condition: str, notes: list[str]) -> Table:
    """A condition such as "drug + day" becomes a column, with values such as placebo_2."""
    # A column's own name may have a plus in it. But drug_day is not "drug + day".
    if "+" not in condition or any("+" in name for name in table.named([name_key(condition)])):
        return table
    columns = [table.find(name.strip()) for name in condition.split("+")]
    parts = [table.levels(column, notes, NO_CONDITION) for column in columns]
    crossed = ["_".join(row) if all(row) else "" for row in zip(*parts, strict=True)]
    return replace(table, cells=table.cells.assign(**{condition: crossed}))


def find_logs(sources: Sequence[Path]) -> list[Path]:
    """Beside tables in a folder, JSON files describe them and are no logs."""
    files = find_files(sources, (*ENDINGS, ".json"))
    named = {source.name for source in sources}
    tables = [file for file in files if file.suffix.lower() != ".json" or file.name in named]
    return tables or files


def _read_json(path: Path, dialect: Dialect) -> Table:
    """A list with an object for each row, as jsPsych writes."""
    with reading(path):
        rows = json.loads(read_text(path, encoding=dialect.encoding))
    rows = rows.get("trials") if isinstance(rows, dict) else rows
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{path.name} should hold a list, with an object for each trial.")
    frame = pd.DataFrame(rows, dtype=object).map(
        lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell
    )
    return read_table(frame, (), dialect, name=path.name)


def _roles(
    table: Table, log_format: LogFormat, columns: Mapping[str, str], id_column: str | None
) -> dict[str, str]:
    chosen = {role: table.find(column) for role, column in columns.items() if column}
    if len(set(chosen.values())) < len(chosen):
        raise InputError(f"`columns` uses one column twice: {listing(columns.values(), 9)}.")
    if log_format.prefers_own_names:
        for role in log_format.own_spellings.keys() - columns.keys():
            alike = [role] if role in table.cells else table.named([name_key(role)])
            if len(alike) == 1 and alike[0] not in chosen.values():
                chosen[role] = alike[0]
    roles = {}
    for role, spellings in log_format.spellings.items():
        if role in columns or role in chosen:
            found = [chosen[role]] if role in chosen else []
        elif role == "subject":
            is_here = id_column and table.named([name_key(id_column)])
            keyword = "columns={{'subject': {!r}}}"
            column = find_id_column(table, id_column if is_here else None, keyword=keyword)
            found = [column] if column else []
        else:
            found = [column for column in table.named(spellings) if column not in chosen.values()]
        if len(found) > 1:
            raise InputError(
                f"{role} could be {listing(found)} in {table.name}. "
                f"Say which, as in columns={{{role!r}: {found[0]!r}}}."
            )
        if found:
            roles[role] = found[0]
        elif role in log_format.required:
            raise unknown_column(table, role)
    return roles


def unknown_column(table: Table, role: str) -> InputError:
    return UnknownColumnError(
        f"Can't tell which column of {table.name} is {role}. Say so, as in "
        f"columns={{{role!r}: 'your name'}}. Its columns are {listing(table.columns, 30)}."
    )


def _stacked(tables: list[Table], roles: Mapping[str, str]) -> Table:
    """The files' rows in one table, under the first file's spelling of each column."""
    first = tables[0]
    if len(tables) == 1:
        return first
    spelling = {name_key(column): column for column in first.columns}
    frames, names = [], set[str]()
    for table in tables:
        cells = table.cells
        if table.columns != first.columns:
            cells = cells.rename(
                columns=lambda name: (
                    name if name in first.cells else spelling.get(name_key(name), name)
                )
            )
            if absent := [column for column in roles.values() if column not in cells]:
                raise InputError(f"{table.name} has no column {absent[0]!r}, as {first.name} has.")
        # Files in a folder for each subject can share a name.
        names.add(
            name := f"{table.name} (file {len(names) + 1})" if table.name in names else table.name
        )
        frames.append((name, cells.droplevel(0)))
    cells = pd.concat(dict(frames))
    return replace(first, name=f"{len(tables):,} files", cells=cells)
