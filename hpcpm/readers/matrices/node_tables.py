"""What the columns of an atlas's table say of its nodes, under any of their usual names."""

import re

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing
from hpcpm.readers.files import reading
from hpcpm.readers.matrices.node_names import SIDES, names_and_areas, shown_by_names
from hpcpm.readers.tabular.table import Table
from hpcpm.readers.tabular.values import name_key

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
#: The ``name_key`` of the usual columns.
NODE_COLUMNS = {
    *_NUMBERS,
    *_OTHER_NUMBERS,
    *(key for keys in (*_TEXTS.values(), *_AXES) for key in keys),
    *_NETWORK_WORDS,
}
_BACKGROUND = ("", "background", "unknown", "none", "unlabeled", "unlabelled", "unclassified")
# The centres in Glasser's table are voxels of FSL's 1 mm template, whose x runs to the left.
_VOXEL_SIGNS, _VOXEL_ORIGIN = np.array([-1, 1, 1]), np.array([90, -126, -72])
# Centres are taken for such voxels if this share then lie on the side that the table states.
_AGREEING_SIDES = 0.9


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
                if np.mean(sides == np.where(places[:, 0] < 0, "left", "right")) < _AGREEING_SIDES:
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
