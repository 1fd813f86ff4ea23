"""An atlas's file becomes a table: it may have a header, or none, or be in XML."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from hpcpm.errors import InputError
from hpcpm.readers.files import read_text, reading
from hpcpm.readers.matrices.node_tables import NODE_COLUMNS
from hpcpm.readers.tabular.read import SEPARATORS, SPSS, WORKBOOKS, cells_in, read_table
from hpcpm.readers.tabular.table import Dialect, Table
from hpcpm.readers.tabular.values import as_number, name_key

# An empty line, a fence, or a comment that isn't the header.
_NO_ROW = re.compile(r"[\s,;]*|```\w*|sep=.|\ufeff?#(?![,;\t]?\w*[,;\t]\w).*")
# Workbench puts a label's number and colour on the line below its name.
_WORKBENCH = re.compile(r"(\d+ +){4}\d+ *")
# The numbers in BrainNet Viewer's lines: the coordinates, a colour and a size.
_BRAINNET_NUMBERS = 5
_HEADER_WITHIN = 20


def read_node_table(path: Path, dialect: Dialect) -> Table:
    ending = path.suffix.lower()
    if ending == ".xml":
        return read_table(_from_xml(path), (), dialect, name=path.name)
    if ending not in (*WORKBOOKS, *SPSS, ".mat"):
        text = read_text(path, encoding=dialect.encoding)
        lines = [line for line in text.split("\n") if not _NO_ROW.fullmatch(line)]
        if len(lines) > 1 and (table := _without_header(lines, path, dialect)):
            return table
    return read_table(path, NODE_COLUMNS, dialect)


def _from_xml(path: Path) -> pd.DataFrame:
    """AAL's labels have an index and a name. FSL's probabilistic ones count from 0, not from 1."""
    with reading(path):
        atlas = ElementTree.parse(path)
        shift = atlas.findtext("header/type") != "Label"
        rows = [
            (
                label.findtext("index") or int(label.attrib["index"]) + shift,
                label.findtext("name", label.text),
            )
            for label in atlas.iter("label")
        ]
    return pd.DataFrame(rows, columns=["index", "name"])


def _without_header(lines: list[str], path: Path, dialect: Dialect) -> Table | None:
    """The rows under the names that their layout implies. None if they do have a header."""
    if all(map(_WORKBENCH.fullmatch, lines[1::2])) and not any(map(_WORKBENCH.match, lines[::2])):
        lines = [
            f"{n.split()[0]}\t{name}" for name, n in zip(lines[::2], lines[1::2], strict=False)
        ]
    for text in lines, _with_tabs(lines):
        grid, separator = cells_in("\n".join(text), path)
        is_filled = grid != ""
        grid = grid[is_filled.sum(axis=1) > is_filled.any().sum() / 2].loc[:, is_filled.any()]
        is_number = grid.map(_is_number)
        of_numbers = is_number.mean() > 0.5
        if separator in SEPARATORS and len(grid) > len(lines) / 2 and of_numbers.any():
            if not is_number.loc[:, of_numbers].iloc[0].any():
                return None
            table = read_table(
                grid.rename(columns=lambda at: f"column_{at + 1}"), (), dialect, name=path.name
            )
            return _named_by_layout(replace(table, separator=separator))
    # One word alone may be part of a node's name, as in "Frontal lobe".
    for line in lines[:_HEADER_WITHIN]:
        cells, words = (
            NODE_COLUMNS.intersection(map(name_key, parts))
            for parts in (re.split(f"[{SEPARATORS}]", line), line.split())
        )
        if cells or len(words) > 1:
            return None
    names = [line.strip(' "\t,;').partition("\t")[0] for line in lines]
    return read_table(pd.DataFrame({"name": names}), (), dialect, name=path.name)


def _is_number(cell: str) -> bool:
    return (number := as_number(cell)) is not None and not np.isnan(number)


def _with_tabs(lines: list[str]) -> list[str]:
    """Lines with spaces between their numbers, and perhaps within a name too."""
    rows = [line.split() for line in lines]

    def numbers_in(ends: Iterable[list[str]]) -> int:
        return min(len(list(takewhile(_is_number, end))) for end in ends)

    later = rows[len(rows) // 2 :]
    before = numbers_in(later)
    after = numbers_in(row[before:][::-1] for row in later)
    if after < 3 and (not before or len({tuple(row[before:-1]) for row in rows}) < len(rows)):
        after = 0  # as in "Visual 1"
    ends = [max(before, len(row) - after) for row in rows]
    # MRtrix pads a short name into a column of its own, before the long one.
    is_padded = all(
        end - before == 2 and f"{row[before]}  " in line
        for line, row, end in zip(lines, rows, ends, strict=True)
    )
    joint = "\t" if is_padded else " "
    return [
        "\t".join(filter(None, [*row[:before], joint.join(row[before:end]), *row[end:]]))
        for row, end in zip(rows, ends, strict=True)
    ]


def _named_by_layout(table: Table) -> Table:
    filled = [column for column in table.columns if table.text(column).any()]
    numbers = {column: table.numbers(column) for column in filled}
    texts = [column for column in numbers if numbers[column][1].mean() > 0.5]
    before = list(takewhile(lambda column: column not in texts, numbers))
    after = [column for column in numbers if column not in before + texts]
    names: dict[str, str] = {}
    if len(before) in (1, 4):
        names[before.pop(0)] = "index"
    if len(before) in (3, _BRAINNET_NUMBERS):
        names |= zip(before, "xyz", strict=False)
    elif before:
        raise InputError(
            f"{table.name} has no header, and its numbers could mean several things. Add a first "
            "line that names its columns, such as index, name, network, x, y and z."
        )
    elif len(after) == 3 and any((numbers[column][0] < 0).any() for column in after):
        names |= zip(after, "xyz", strict=True)  # colours aren't negative
    if texts:
        # Of a short name and a long one, the long one.
        names[max(texts, key=lambda text: len("".join(set(table.text(text)))))] = "name"
    cells = table.cells.rename(columns=names)
    if len(texts) > 1 and "index" in cells:  # MRtrix repeats a row for each of its long names
        cells = cells[~cells.drop(columns="name").duplicated()]
    return replace(table, cells=cells)
