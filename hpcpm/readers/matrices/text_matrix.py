"""Numbers in rows and columns of text, perhaps under a title, with names above and beside them."""

import functools
import operator
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from hpcpm.errors import InputError
from hpcpm.readers.matrices.checks import is_connectome
from hpcpm.readers.tabular.subjects import ID_NAMES
from hpcpm.readers.tabular.values import (
    as_number,
    decimal_marks,
    either_way,
    has_whole_number,
    name_key,
    unclear_mark,
)

#: For time series: if every value is like 512.345, both readings give the same correlations.
ANY_SCALE = "any"
# So many cells show whether a row or a column is of words, and so many in sequence are no chance.
_SAMPLE = 8
# An empty row, a fence, or a comment of MRtrix's.
_NOTHING = re.compile(r"[\s,;]*|```\w*|# (?:command_history|mrtrix_version):.*")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_QUOTED = re.compile(r'"([^"\n]*)"')
# Within quotes, each mark that could separate cells has a private character as its stand-in.
_MARKS, _STAND_INS = ",;\t ", "\ue000\ue001\ue002\ue003"
_HIDING, _SHOWING = str.maketrans(_MARKS, _STAND_INS), str.maketrans(_STAND_INS, _MARKS)


@dataclass(frozen=True)
class Grid:
    #: An array, or one that stays on disk.
    values: Any
    column_names: list[str] | None = None
    row_names: list[str] | None = None
    #: The heading of the rows' names, or the variable that held the values.
    title: str = ""
    #: "r", "z" or "other", if the file says so.
    measure: str | None = None


@dataclass(frozen=True)
class _LineFormat:
    separator: str | None
    #: Whether every line ends in the separator, as MATLAB's do.
    is_padded: bool = False
    #: How many columns of text stand before the numbers, and how many after.
    before: int = 0
    after: int = 0

    def cells(self, line: str, most: int = -1) -> list[str]:
        return line.split(self.separator, most)

    def texts_and_numbers(self, line: str) -> tuple[list[str], str]:
        if self.is_padded:
            line = line.rstrip(" ").removesuffix(self.separator or "")
        if not self.before + self.after:
            return [], line
        *before, line = self.cells(line, self.before)
        line, *after = line.rsplit(self.separator, self.after)
        return list(map(_name, before + after)), line


def grids_in(blocks: Iterable[str], label: str, decimal: str | None) -> Iterator[Grid]:
    """A grid for each block of a file's lines. The first block shows how all are laid out.

    ``decimal`` is the mark to assume where the file's own numbers don't show it, or ``ANY_SCALE``.
    """
    form, rows = None, 0
    for text in blocks:
        if '"' in text:
            text = _QUOTED.sub(lambda quoted: quoted[1].strip().translate(_HIDING), text)
        every_line = text.split("\n")
        lines = [line for line in every_line if not _NOTHING.fullmatch(line)]
        if not lines:
            continue
        if form is None:
            form, header, lines = _detect_format(lines)
        texts, numbers = zip(*map(form.texts_and_numbers, lines), strict=True)
        decimal = _decimal_mark(list(numbers), form.separator, decimal, label)
        values = _numbers(list(numbers), form.separator, decimal, label, rows + 1)
        if not rows:
            if not form.before + form.after:
                values = _with_empty_nodes(values, every_line, form)
            width = values.shape[1]
            names, headings = _headings(header, form, width, label)
            # Of several columns of text: the one with the columns' own names, or with ids.
            signs = [
                (text in names, name_key(heading) in ID_NAMES, bool(heading))
                for text, heading in zip(texts[0], headings, strict=False)
            ]
            naming = signs.index(max(signs)) if signs else None
        if values.shape[1] != width or set(map(len, texts)) != {len(headings)}:
            raise InputError(f"The rows of {label} differ in length.")
        rows += len(values)
        grid = Grid(values, names or None)
        if naming is not None:
            grid = replace(grid, row_names=[row[naming] for row in texts], title=headings[naming])
        yield grid
    if not rows:
        raise InputError(f"{label} is empty.")


def _decimal_mark(
    lines: list[str], separator: str | None, assumed: str | None, label: str
) -> str | None:
    """The mark that the numbers show, or else the one assumed. 2.009 alone could be 2009."""
    marks = [mark for mark in (".", ",", _STAND_INS[0]) if mark != separator]
    if not any(mark in line for line in lines for mark in marks):
        return assumed
    cells: dict[str, None] = {}
    for line in lines:
        for cell in line.split(separator):
            if cell not in cells and (shown := decimal_marks([_name(cell)])):
                return shown.pop()
            cells[cell] = None
    texts = list(map(_name, cells))
    unclear = either_way(texts)
    has_whole = has_whole_number(texts)
    # A program that pads 2.01 to 2.010 would not write 973 without its decimals.
    if has_whole and (padded := [cell for cell in unclear if cell.endswith("0")]):
        return "." if "," in padded[0] else ","
    if unclear and (assumed is None or (assumed == ANY_SCALE and has_whole)):
        raise unclear_mark(f"{label} has {unclear[0]!r}")
    return unclear[0][-4] if unclear and assumed == ANY_SCALE else assumed


def _with_empty_nodes(values: np.ndarray, lines: list[str], form: _LineFormat) -> np.ndarray:
    """A row of empty cells is a node's, if that makes a matrix which is empty in its column too."""
    is_filled = [
        not _NOTHING.fullmatch(line) for line in lines if form.separator and form.separator in line
    ]
    rows = np.flatnonzero(is_filled)[-len(values) :]
    if all(is_filled) or len(rows) < len(values):
        return values
    before = len(list(takewhile(operator.not_, reversed(is_filled[: rows[0]]))))
    after, span = len(is_filled) - 1 - rows[-1], rows[-1] + 1 - rows[0]
    empty_columns = len(list(takewhile(bool, np.isnan(values).all(axis=0))))
    # A separator at the end of every line may stand before a last, empty node.
    for size in range(values.shape[1] + form.is_padded, values.shape[1] - 1, -1):
        first = max(min(empty_columns, before, size - span), size - span - after)
        if size > len(values) and size >= span and first <= before:
            matrix = np.full((size, size), np.nan)
            matrix[rows - rows[0] + first, : values.shape[1]] = values
            if is_connectome(matrix):
                return matrix
    return values


def _name(cell: str) -> str:
    return cell.strip(" '").translate(_SHOWING)


def _detect_format(lines: list[str]) -> tuple[_LineFormat, list[str], list[str]]:
    """The form of the lines, the cells of their header if they have one, and the lines below."""
    last = lines[-1].strip()
    separator = next((mark for mark in "\t;," if mark in last), None)
    if separator == "," and re.search(r"\d +[-+]?\d+,\d", last):
        separator = None  # spaces between numbers with decimal commas
    form = _LineFormat(separator)

    def filled(line: str) -> int:
        return len(form.cells(line.rstrip(" \t,;")))

    # A title is short, and holds words.
    while len(lines) > 1 and 2 * filled(lines[0]) <= filled(last):
        if all(as_number(_name(cell)) is not None for cell in form.cells(lines[0])):
            break
        del lines[0]
    if separator and all(line.rstrip(" ").endswith(separator) for line in lines):
        form = replace(form, is_padded=True)
    header, data = (form.cells(form.texts_and_numbers(line)[1]) for line in (lines[0], lines[-1]))
    if len(lines) > 1 and _are_names(header[1:] or header, data[1:]):
        header, lines = list(map(_name, header)), lines[1:]
    else:
        header = []
    before = after = 0
    while before + after < len(data) - 1:
        if (header[:1] == [""] and not before) or _are_names(
            _column(lines, form, before), data[before + 1 :]
        ):
            before += 1
        elif _are_words(_column(_sample_of(lines), form, -1 - after - form.is_padded)):
            after += 1
        else:
            break
    return replace(form, before=before, after=after), header, lines


def _column(lines: list[str], form: _LineFormat, place: int) -> list[str]:
    """The cells at a place near either end. A line that is too short gives its last or first."""
    if place < 0:
        return [line.rsplit(form.separator, -place)[place:][0] for line in lines]
    return [form.cells(line, place + 1)[: place + 1][-1] for line in lines]


def _sample_of(items: list[str]) -> list[str]:
    return items[:: len(items) // _SAMPLE + 1]


def _are_words(cells: list[str]) -> bool:
    return 2 * sum(as_number(_name(cell)) is None for cell in cells) > len(cells)


def _are_names(cells: list[str], data: list[str]) -> bool:
    """Whether the cells are words, or distinct whole numbers that don't look like ``data``."""
    if _are_words(_sample_of(cells)):
        return True
    if not all(_name(cell).isdecimal() for cell in cells):
        return False
    numbers = [int(_name(cell)) for cell in cells]
    if len(set(numbers)) < max(2, len(numbers)):
        return False
    if marked := [cell for cell in map(_name, data) if re.search(r"\d[.,]\d", cell)]:
        # The data may be counts too, with marks for their thousands.
        return not all(map(_GROUPED.fullmatch, marked)) or numbers == sorted(numbers)
    return len(cells) > _SAMPLE and bool((np.diff(numbers) == 1).all())


def _headings(
    header: list[str], form: _LineFormat, width: int, label: str
) -> tuple[list[str], list[str]]:
    """The names above the numbers, and those above the columns of text."""
    if not header:
        return [], [""] * (form.before + form.after)
    lacking = form.before + width + form.after - len(header)
    if lacking not in (0, bool(form.before)):  # R gives its row names no heading
        raise InputError(f"{label} has {len(header)} names above {len(header) + lacking} columns.")
    header, end = [""] * lacking + header, form.before + width
    return header[form.before : end], header[: form.before] + header[end:]


def _numbers(
    lines: list[str], separator: str | None, decimal: str | None, label: str, first_row: int
) -> np.ndarray:
    if not any(lines):  # NumPy would warn
        return np.empty((0, 1))
    plain = [line.replace("n/a", "nan") if "/" in line else line for line in lines]
    if decimal == ",":
        # NumPy must stumble on a point, which may set off thousands here.
        plain = [line.replace(".", "?") for line in plain]
        for comma in {",", _STAND_INS[0]} - {separator}:
            plain = [line.replace(comma, ".") for line in plain]
    with suppress(ValueError):
        return np.loadtxt(plain, delimiter=separator, comments=None, ndmin=2)
    mark = "," if decimal == "," else "."
    return _numbers_cell_by_cell(lines, separator, mark, label, first_row)


def _numbers_cell_by_cell(
    lines: list[str], separator: str | None, decimal: str, label: str, first_row: int
) -> np.ndarray:
    """Slower, but it knows every spelling of a gap, and can say what is wrong."""

    @functools.cache
    def number_in(cell: str) -> float | None:
        with suppress(ValueError):
            if decimal == "." and "_" not in cell:  # Python takes 1_2 for 12
                return float(cell)
        return as_number(_name(cell), decimal)

    rows: list[list[float | None]] = []
    for number, line in enumerate(lines, start=first_row):
        cells = line.split(separator)
        row = list(map(number_in, cells))
        if None in row:
            raise InputError(
                f"Row {number} of the numbers in {label} has "
                f"{_name(cells[row.index(None)])[:40]!r}, which isn't one."
            )
        if rows and len(row) != len(rows[0]):
            raise InputError(
                f"Row {number} of the numbers in {label} has {len(row)} of them, "
                f"and the first has {len(rows[0])}."
            )
        rows.append(row)
    return np.array(rows)
