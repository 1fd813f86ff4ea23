"""The one reader of tables: phenotypes, subjects, trials and nodes."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing
from hpcpm.readers.files import read_text, reading
from hpcpm.readers.matlab import matlab_table
from hpcpm.readers.tabular.table import Dialect, Table, free_name
from hpcpm.readers.tabular.values import as_number, clean, name_key
from hpcpm.store.reading import absolute

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WORKBOOK_SIGNATURES = (b"PK", b"\xd0\xcf\x11\xe0")
SPSS = (".sav", ".zsav")
MOST_COLUMNS = 50_000
_SPACES = r"\s+"
SEPARATORS = "\t;|,"
# Titles and preambles take far fewer rows than this.
_HEADER_WITHIN = 100
# A separator is judged on a sample: so many lines from each end, and so many cells of each.
_SAMPLE_LINES, _SAMPLE_CELLS = 60, 30
_PLAIN_NUMBER = re.compile(r"[-\d.,]+")

HeaderFor = Callable[[Sequence[object]], Sequence[str] | None]


def read_table(
    source: Path | pd.DataFrame,
    known: Collection[str] = (),
    dialect: Dialect | None = None,
    header_for: HeaderFor | None = None,
    name: str = "the DataFrame",
) -> Table:
    """Read delimited text, a workbook, an SPSS or MATLAB file, or a DataFrame.

    ``known`` holds the ``name_key`` of columns to expect, which help to find the header.
    ``header_for`` is given a row of data, and gives the names if it is of a layout that has none.
    ``name`` is what messages call a DataFrame.
    """
    separator, dialect = "", dialect or Dialect()
    if isinstance(source, pd.DataFrame):
        body = _numbered(source.reset_index() if _index_is_data(source) else source)
    else:
        path = absolute(source, follow_links=False)
        name, ending = path.name, path.suffix.lower()
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path} is empty.")
        if ending == ".mat":
            body = _numbered(matlab_table(path))
        elif ending in SPSS:
            body = _numbered(_read_spss(path))
        else:
            if ending in WORKBOOKS:
                grid = _read_sheet(path, known)
            else:
                grid, separator = cells_in(read_text(path, encoding=dialect.encoding), path)
            body = _under_header(name, _numbered(grid), separator, known, header_for)
    names, notes = _column_names(name, body.columns, known)
    if not len(body):
        raise InputError(f"{name} has no rows below its header.")
    places = pd.MultiIndex.from_product([[name], body.index])
    cells = body.set_axis(names, axis=1).set_axis(places)
    return Table(name, cells, dialect, separator, notes)


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(range(1, len(frame) + 1))


def _index_is_data(frame: pd.DataFrame) -> bool:
    if any(name in frame.columns for name in frame.index.names):
        return False
    return any(frame.index.names) or not pd.api.types.is_numeric_dtype(frame.index)


def _read_spss(path: Path) -> pd.DataFrame:
    """Codes stay numbers, to be summed. Where every code has a label, those are a column too."""
    import pyreadstat

    with reading(path):
        values, about = pyreadstat.read_sav(path)
    frame = pd.DataFrame(values)
    labelled = {
        free_name(f"{column}_label", list(frame)): frame[column].map(labels)
        for column, labels in about.variable_value_labels.items()
        if frame[column].dropna().isin(labels).all()
    }
    return pd.concat([frame, pd.DataFrame(labelled)], axis=1)


def _read_sheet(path: Path, known: Collection[str]) -> pd.DataFrame:
    """The first sheet that has a column we expect, or else the first that isn't empty."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with reading(path), path.open("rb") as file:
        if not file.read(4).startswith(_WORKBOOK_SIGNATURES):
            raise InputError(f"{path} is not a workbook. If it is text, end its name in .csv.")
    with reading(path), CalamineWorkbook.from_path(path) as workbook:
        sheets = [
            workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        ]
    grids = [pd.DataFrame(rows, dtype=object) for rows in sheets if rows]
    if not grids:
        raise InputError(f"{path} is empty.")

    def is_expected(grid: pd.DataFrame) -> bool:
        return any(name_key(cell) in known for cell in grid.iloc[:_HEADER_WITHIN].to_numpy().flat)

    return max(grids, key=is_expected)


def _under_header(
    name: str,
    grid: pd.DataFrame,
    separator: str,
    known: Collection[str],
    header_for: HeaderFor | None,
) -> pd.DataFrame:
    """Find the header below any titles, and drop empty rows and columns."""
    filled = grid.to_numpy() != ""
    is_fence = grid.iloc[:, 0].to_numpy() == "```"
    kept = filled.any(axis=1) & ~is_fence
    grid, filled = grid[kept], filled[kept]
    if not len(grid):
        raise InputError(f"{name} is empty.")
    typical = len(grid) * 3 // 4  # a row that is well below any preamble
    if header_for and (header := header_for(grid.iloc[typical][filled[typical]].tolist())):
        body = grid.loc[filled.sum(axis=1) > len(header) / 2, filled[typical]]
        return body.set_axis(list(header), axis=1)
    row = _header_row(grid.iloc[:_HEADER_WITHIN].to_numpy(), filled[:_HEADER_WITHIN], known)
    names, body, filled = list(grid.iloc[row]), grid.iloc[row + 1 :], filled[row + 1 :]
    named = max(place for place, cell in enumerate(names) if cell != "") + 1
    if separator in ("\t", _SPACES) and len(names) == named + 1 and filled[:, -1].all():
        names = ["", *names[:-1]]  # R gives its row names no heading
    elif separator and (beyond := filled[:, named:].any(axis=1)).any():
        raise _too_many_cells(f"Row {body.index[beyond.argmax()]} of {name}")
    elif separator == _SPACES and (short := ~filled[:, named - 1]).any():
        raise InputError(
            f"Row {body.index[short.argmax()]} of {name} has too few cells, and spaces don't show "
            "which is missing. Write NA there."
        )
    used = [place for place, cell in enumerate(names) if cell != "" or filled[:, place].any()]
    return body.set_axis(pd.Index(names, dtype=object), axis=1).iloc[:, used]


def _header_row(rows: np.ndarray, filled: np.ndarray, known: Collection[str]) -> int:
    """The first full row with the most names that we expect. Titles and groups are sparse."""
    counts = filled.sum(axis=1)
    full = np.flatnonzero(counts > np.median(counts[len(counts) // 2 :]) / 2)

    def likeness(row: int) -> tuple[int, bool]:
        texts = map(str, rows[row, filled[row]])
        keys = [text if _PLAIN_NUMBER.fullmatch(text) else name_key(text) for text in texts]
        expected = len(set(keys).intersection(known))
        # A row that groups the columns repeats its words, where a header's mostly differ.
        return expected, bool(expected) or 2 * len(set(keys)) > len(keys)

    return max(full.tolist(), key=likeness)


def _column_names(
    name: str, header: Collection[object], known: Collection[str]
) -> tuple[list[str], tuple[str, ...]]:
    """The names and a note. Columns of one name are all numbered, so none is used by mistake."""
    if len(header) > MOST_COLUMNS:
        raise InputError(f"{name} has {len(header):,} columns, and the limit is {MOST_COLUMNS:,}.")
    names = [
        re.sub(r"\s*\n\s*", " ", clean(cell)) or f"column_{place}"
        for place, cell in enumerate(header, start=1)
    ]
    repeated = [column for column, count in Counter(names).items() if count > 1]
    if not repeated:
        return names, ()
    if all(as_number(column) is not None for column in repeated):
        raise InputError(
            f"{name} has no header: its first full row holds numbers, such as {repeated[0]}."
        )
    if needed := [column for column in repeated if name_key(column) in known]:
        raise InputError(f"{name} has more than one column named {listing(needed)}.")
    seen, taken = Counter[str](), set(names)
    for place, column in enumerate(names):
        if column in repeated:
            seen[column] += 1
            names[place] = free_name(f"{column}_{seen[column]}_of_several", taken)
    example = f"{repeated[0]}_1_of_several"
    note = f"More than one column is named {listing(repeated)}. They are set aside as {example!r}"
    return names, (f"{note} and so on.",)


def cells_in(text: str, path: Path) -> tuple[pd.DataFrame, str]:
    """Every cell as text, and the separator."""
    head = text.split("\n", _SAMPLE_LINES)
    # The last lines too, because a preamble can be long.
    tail = head.pop().rsplit("\n", _SAMPLE_LINES)[-_SAMPLE_LINES:]
    lines = [line for line in head + tail if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty.")
    with reading(path):
        separator = _separator(lines)
        try:
            grid = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=separator,
                names=range(max(map(len, _split(lines, separator)))),
                index_col=False,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                raise _too_many_cells(f"Row {line[1]} of {path.name}") from error
            raise
    return grid, separator


def _too_many_cells(place: str) -> InputError:
    return InputError(
        f"{place} has more cells than the header has names. "
        "Name every column, and put quotes around any value that holds the separator."
    )


def _split(lines: list[str], separator: str) -> list[list[str]]:
    if separator == _SPACES:
        lines, separator = [" ".join(line.split()) for line in lines], " "
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines alike, and leaves no other in the cells."""

    def lines_cut_well(separator: str) -> float:
        rows = [row for row in _split(lines, separator) if len(row) > 1]
        if not rows:
            return 0
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda size: widths[size] * size)
        cells = [cell for row in rows if len(row) == width for cell in row[:_SAMPLE_CELLS]]
        marked = filter(re.compile(f"[{SEPARATORS}]").search, cells)
        uncut = sum(as_number(cell, ",") is None for cell in marked)
        return (len(cells) - uncut) / min(width, _SAMPLE_CELLS)

    scores = {separator: lines_cut_well(separator) for separator in SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] < len(lines) / 2 < lines_cut_well(_SPACES):
        return _SPACES
    return best if scores[best] else ","
