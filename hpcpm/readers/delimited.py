"""Delimited text becomes a grid of cells."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import pandas as pd

from hpcpm.errors import InputError
from hpcpm.readers.cells import as_number
from hpcpm.readers.files import read_text, reading

SPACES = r"\s+"
_SEPARATORS = "\t;|,"
_SAMPLE_LINES = 60


def read_cells(path: Path) -> tuple[pd.DataFrame, str]:
    """Every cell as text, with rows numbered from 1, and the separator."""
    text = read_text(path)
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
                raise too_many_cells(f"Row {line[1]} of {path.name}") from error
            raise
    grid.index += 1
    return grid, separator


def too_many_cells(place: str) -> InputError:
    return InputError(
        f"{place} has more cells than the header has names. "
        "Name every column, and put quotes around any value that holds the separator."
    )


def _split(lines: list[str], separator: str) -> list[list[str]]:
    if separator == SPACES:
        lines, separator = [" ".join(line.split()) for line in lines], " "
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return list(rows)


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines alike, and leaves no other in the cells."""

    def lines_cut_well(separator: str) -> float:
        rows = [row for row in _split(lines, separator) if len(row) > 1]
        if not rows:
            return 0
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda size: widths[size] * size)
        cells = [cell for row in rows if len(row) == width for cell in row[:30]]
        marked = filter(re.compile(f"[{_SEPARATORS}]").search, cells)
        return (len(cells) - sum(as_number(cell, ",") is None for cell in marked)) / min(width, 30)

    scores = {separator: lines_cut_well(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] < len(lines) / 2 < lines_cut_well(SPACES):
        return SPACES
    return best if scores[best] else ","
