"""An atlas's table of nodes, as its authors publish it: under any header, or none, or in XML."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing
from hpcpm.readers.files import read_text, reading
from hpcpm.readers.matrices.node_names import SIDES, names_and_areas, shown_by_names
from hpcpm.readers.tabular.read import SEPARATORS, SPSS, WORKBOOKS, cells_in, read_table
from hpcpm.readers.tabular.table import Dialect, Table
from hpcpm.readers.tabular.values import as_number, name_key

_NUMBERS = ("node", "index", "roi", "nodeid", "roilabel")
# These may be a region's, which both sides share. Then they give no order.
_OTHER_NUMBERS = ("parcelid", "regionid", "roiid", "id")
_TEXTS = {
    "node_name": (
        *("name", "nodename", "roiname", "label", "region", "regionname", "parcelname"),
        *("labelname", "fulllabel", "parcel"),
    ),
    "node_lobe": ("lobe",),
    "node_side": ("hemisphere", "side", "hemi", "hem", "lr"),
    "node_brodmann": ("balabel", "brodmann", "ba", "bacode"),
}
_NETWORK_WORDS = ("network", "community", "yeo", "rsn", "system", "netname")
_AXES = [[form.format(axis) for axis in "xyz"] for form in ("{}", "mni{}", "{}mni")]
_KNOWN = {
    *_NUMBERS,
    *_OTHER_NUMBERS,
    *(key for keys in (*_TEXTS.values(), *_AXES) for key in keys),
    *_NETWORK_WORDS,
}
_BACKGROUND = ("", "background", "unknown", "none", "unlabeled", "unlabelled", "unclassified")
# The centres in Glasser's table are voxels of FSL's 1 mm template, whose x runs to the left.
_VOXEL_SIGNS, _VOXEL_ORIGIN = np.array([-1, 1, 1]), np.array([90, -126, -72])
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
        return _as_table(_from_xml(path), path, dialect)
    if ending not in (*WORKBOOKS, *SPSS, ".mat"):
        text = read_text(path, encoding=dialect.encoding)
        lines = [line for line in text.split("\n") if not _NO_ROW.fullmatch(line)]
        if len(lines) > 1 and (table := _without_header(lines, path, dialect)):
            return table
    return read_table(path, _KNOWN, dialect)


def _from_xml(path: Path) -> pd.DataFrame:
    """AAL's labels have an index and a name. FSL's count from 0, and its images from 1."""
    with reading(path):
        rows = [
            (
                label.findtext("index") or int(label.attrib["index"]) + 1,
                label.findtext("name", label.text),
            )
            for label in ElementTree.parse(path).iter("label")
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
            table = _as_table(grid.rename(columns=lambda at: f"column_{at + 1}"), path, dialect)
            return _named_by_layout(replace(table, separator=separator))
    # One word alone may be part of a node's name, as in "Frontal lobe".
    for line in lines[:_HEADER_WITHIN]:
        cells, words = (
            _KNOWN.intersection(map(name_key, parts))
            for parts in (re.split(f"[{SEPARATORS}]", line), line.split())
        )
        if cells or len(words) > 1:
            return None
    names = [line.strip(' "\t,;').partition("\t")[0] for line in lines]
    return _as_table(pd.DataFrame({"name": names}), path, dialect)


def _as_table(frame: pd.DataFrame, path: Path, dialect: Dialect) -> Table:
    table = read_table(frame, (), dialect)
    return replace(table, name=path.name, cells=table.cells.rename({table.name: path.name}))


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


class NodeTable:
    """What a table's columns say of the nodes."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.notes: list[str] = []
        self.numbers: tuple[float, ...] = ()
        self.variables: dict[str, np.ndarray] = {}
        #: What each column that is used gives.
        self._used: dict[str, str] = {}
        self._put_in_order()
        self._drop_background()
        self._take_texts()
        self._take_coordinates()
        if not self.variables:
            raise InputError(
                f"{table.name} has none of a node table's columns (name, network, lobe, "
                f"hemisphere, ba_label, x, y, z). It has {listing(table.columns)}."
            )
        self.aliases = tuple(self.table.text(column) for column in self._distinct_texts())
        self._add_what_names_show()

    def _put_in_order(self) -> None:
        table = self.table
        for column in table.named(_NUMBERS) + table.named(_OTHER_NUMBERS):
            numbers, is_text = table.numbers(column)
            if is_text.all():
                continue
            if (unclear := np.isnan(numbers) | pd.Index(numbers).duplicated()).any():
                if name_key(column) in _OTHER_NUMBERS:
                    continue
                raise InputError(
                    f"The node in {table.place(unclear.argmax())} has no number of its own."
                )
            self.table, self.numbers = table.take(np.argsort(numbers)), tuple(np.sort(numbers))
            self._used[column] = "order"
            return

    def _drop_background(self) -> None:
        if not (column := self._name_column()) or self.numbers[:1] not in ((), (0,)):
            return
        name = name_key(self.table.text(column)[0])
        if name == "background" or (self.numbers and name in _BACKGROUND):
            self.table = self.table.take(np.arange(1, len(self.table)))
            self.numbers = self.numbers[1:]
            self.notes.append("The atlas's row for the background is no node, and is left out.")

    def _has_words(self, column: str) -> bool:
        return bool(self.table.numbers(column)[1].any())

    def _distinct_texts(self) -> list[str]:
        table = self.table
        return [
            column
            for column in table.columns
            if self._has_words(column) and len(set(table.text(column))) == len(table)
        ]

    def _name_column(self) -> str | None:
        named = [column for key in _TEXTS["node_name"] for column in self.table.named([key])]
        others = [
            column
            for column in self._distinct_texts()
            if re.search("name|label|region|parcel|^roi|node|area", name_key(column))
            and name_key(column) != "balabel"
        ]
        return next(iter([*filter(self._has_words, named), *others, *named]), None)

    def _take_texts(self) -> None:
        table = self.table
        columns = {
            variable: next((column for key in keys for column in table.named([key])), None)
            for variable, keys in _TEXTS.items()
        }
        networks = table.named(["network"]) + [
            column
            for fits in (str.startswith, str.__contains__)
            for word in _NETWORK_WORDS
            for column in table.columns
            if fits(name_key(column), word) and self._has_words(column)
        ]
        columns |= {"node_name": self._name_column(), "node_network": next(iter(networks), None)}
        for variable, column in columns.items():
            if column:
                self.variables[variable] = table.levels(column, [])
                self._used[column] = variable.removeprefix("node_")
        if table.named(["balabel"]):
            self.variables = names_and_areas(self.variables.pop("node_brodmann")) | self.variables
        if "node_side" in self.variables:
            sides = [SIDES.get(side.casefold(), "") for side in self.variables["node_side"]]
            self.variables["node_side"] = np.array(sides, object)

    def _take_coordinates(self) -> None:
        table = self.table
        for axis, *keys in zip("xyz", *_AXES, strict=True):
            for column in table.named(keys)[:1]:
                self.variables[f"node_{axis}"] = table.strict_numbers(column)
                self._used[column] = axis
        if "node_x" in self.variables:
            return
        ras, voxels = (
            [column for key in keys for column in table.named([key])]
            for keys in ("ras", ("xcog", "ycog", "zcog"))
        )
        if len(columns := ras if len(ras) == 3 else voxels) == 3:
            places = np.column_stack([table.strict_numbers(column) for column in columns])
            if columns == voxels and not (places < 0).any():
                places = places * _VOXEL_SIGNS + _VOXEL_ORIGIN
                sides = self.variables.get("node_side", np.full(len(table), ""))
                if np.mean(sides == np.where(places[:, 0] < 0, "left", "right")) < 0.9:
                    return  # they are voxels of another grid
                self.notes.append("The atlas's centres are voxels of FSL's 1 mm MNI template.")
        elif columns := table.named(["centroidmni", "mnicentroid", "centroid", "mni"])[:1]:
            triples = [re.findall(r"-?[\d.]+", text) for text in table.text(columns[0])]
            if set(map(len, triples)) != {3}:
                return
            with reading(table.name):
                places = np.array(triples, float)
        else:
            return
        self.variables |= {f"node_{axis}": places[:, at] for at, axis in enumerate("xyz")}
        self._used |= dict(
            zip(columns, "xyz" if len(columns) == 3 else ["x, y and z"], strict=True)
        )

    def _add_what_names_show(self) -> None:
        shown = (
            shown_by_names(self.variables["node_name"].tolist())
            if "node_name" in self.variables
            else {}
        )
        taken = [f"{what} = {column!r}" for column, what in self._used.items()]
        taken += [
            f"{new.removeprefix('node_')} from the names"
            for new in shown
            if new not in self.variables
        ]
        self.variables = shown | self.variables
        note = f"Read the nodes in {self.table.name}, with {', '.join(taken)}."
        if unused := [column for column in self.table.columns if column not in self._used]:
            note += f" Not used: {listing(unused, 20)}."
        self.notes.insert(0, note)
