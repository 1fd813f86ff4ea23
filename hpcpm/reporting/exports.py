"""The tables as CSV files, and the consensus edges as masks for BioImage Suite."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.connectome.prediction.networks import SIGNS
from hpcpm.figures.lookup import (
    OutcomeRows,
    Tables,
    arms_in,
    level_column,
    short_arm_name,
    tables_of_arm,
)
from hpcpm.figures.words import when

# A spreadsheet runs a cell that starts so, unless it is a plain number.
_FORMULA = re.compile(r"(?!-?[\d.]+\Z)\s*[-=+@]|[\t\r]")


def file_name(place: int, name: str) -> str:
    """For an outcome or a model. The number keeps apart names that differ only in what is lost."""
    return "-".join([str(place + 1), *re.findall(r"\w+", name)])[:40]


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_tables(tables: Tables, folder: Path) -> None:
    folder.mkdir()
    for name, table in tables.items():
        safe = table.rename(columns=_as_text)
        for column, values in safe.select_dtypes(exclude=["number", "bool"]).items():
            safe[column] = values.map({value: _as_text(value) for value in values.unique()})
        # Excel reads UTF-8 only after a byte-order mark, and splits bare text at semicolons.
        safe.to_csv(
            folder / f"{name}.csv", index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC
        )


def write_masks(every: Tables, outcomes: Sequence[str], folder: Path) -> None:
    """A square matrix of 0 and 1 for each level, consensus and sign of these outcomes."""
    folder.mkdir()
    for place, arm in enumerate(arms_in(every)):
        tables, _ = tables_of_arm(every, "performance", arm.get("model"), arm.get("connectome"))
        if "nodes" in tables:  # a joint model has its connectomes' masks
            start = f"{file_name(place, short_arm_name(every, arm))}-" if arm else ""
            _write_masks_of_arm(tables, outcomes, folder, start)


def _write_masks_of_arm(tables: Tables, outcomes: Sequence[str], folder: Path, start: str) -> None:
    nodes, column = pd.Index(tables["nodes"]["node"]), level_column(tables["performance"])
    levels, percents = tables["performance"][column].unique(), {"haufe": np.nan}
    if "consensus" in tables:
        percents = {f"{percent:g}": percent for percent in tables["consensus"]["consensus"]}
    for name, level in itertools.product(outcomes, levels):
        outcome = OutcomeRows(tables, "nodes", name, level if len(levels) > 1 else None)
        stem = start + file_name(outcome.place, name) + when(len(levels) > 1, f"-{column}-{level}")
        for (label, percent), sign in itertools.product(percents.items(), SIGNS):
            edges = outcome.edges(sign, percent)
            first, second = (nodes.get_indexer(edges[end]) for end in ("node_1", "node_2"))
            text = np.full((len(nodes), len(nodes), 2), [b"0", b" "])
            text[first, second, 0] = text[second, first, 0] = b"1"
            text[:, -1, 1] = b"\n"
            (folder / f"{stem}-{label}-{sign}.txt").write_bytes(text.tobytes())
