"""The tables of head motion that fMRIPrep and XCP-D put beside a scan."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hpcpm.errors import InputError, listing
from hpcpm.readers.files import each, read_text
from hpcpm.readers.matrices.bids import PROCESSING, entities
from hpcpm.readers.tabular.values import as_numbers

CONFOUNDS = re.compile(r"_desc-confounds_(?:timeseries|regressors)\.tsv$")
MOTION_TABLE = re.compile(rf"{CONFOUNDS.pattern}|_motion\.tsv$")
#: XCP-D's marks of the volumes that it censors.
OUTLIERS = re.compile(r"_outliers\.tsv$")
# In XCP-D's multiverse layout, a column's name ends in the hash of its settings.
_DISPLACEMENT = re.compile(r"framewise_displacement(_filtered)?(_hash-[\w+]+)?")


def tables_beside(files: Sequence[Path], kind: re.Pattern[str]) -> list[Path | None]:
    """For each scan, its table of this kind, if one lies beside it."""
    tables: dict[object, Path] = {}
    for folder in {file.parent for file in files if "sub" in entities(file)}:
        for path in sorted(folder.glob("sub-*.tsv")):
            if kind.search(path.name):
                tables.setdefault(_acquisition(path), path)
    if not tables:
        return [None] * len(files)
    # A table without a hash serves every way of processing its scan.
    return [tables.get(_acquisition(f)) or tables.get(_acquisition(f, "hash")) for f in files]


def mean_displacement(
    tables: Sequence[Path | None], runs: Sequence[list[int]]
) -> dict[str, np.ndarray]:
    """Each subject's ``mean_fd`` over their runs, if any run has a motion table."""
    if not any(tables):
        return {}
    means = np.array(each(lambda t: np.nanmean(read_displacement(t)) if t else np.nan, tables))
    return {"mean_fd": np.array([means[own].mean() for own in runs])}


def _acquisition(path: Path, *ignored: str) -> tuple[Path, frozenset[tuple[str, str]]]:
    """The same for all of a folder's files that come from one scan."""
    named, ignored = entities(path).items(), (*PROCESSING, "cohort", *ignored)
    return path.parent, frozenset(one for one in named if one[0] not in ignored)


def read_displacement(table: Path) -> np.ndarray:
    """Framewise displacement in mm, without breathing if XCP-D filtered that out."""
    header, *rows = read_text(table, encoding="utf-8-sig").rstrip().split("\n")
    columns = [name.strip('"') for name in header.split("\t")]
    names = list(filter(_DISPLACEMENT.fullmatch, columns))
    names = [name for name in names if "_filtered" in name] or names
    own = [name for name in names if name.endswith(f"-{entities(table).get('hash')}")]
    if len(names := own or names) > 1:
        raise InputError(f"{table} has the motion of several settings: {listing(names)}.")
    if not names:
        raise InputError(f"{table} has no column framewise_displacement between its tabs.")
    # An empty line is a volume only where it is a lone column's empty cell.
    place = columns.index(names[0])
    cells = [row.split("\t", place + 1) for row in rows if row.strip() or len(columns) == 1]
    if any(len(row) <= place for row in cells):
        raise InputError(f"A row of {table} ends before its {names[0]}.")
    # The first column would show a row of units or of totals.
    texts = np.array([row[at].strip('"') for at in (0, place) for row in cells], object)
    numbers, is_text = as_numbers(texts, ".")
    if is_text.any():
        raise InputError(f"{table} has {texts[is_text][0]!r}, which isn't a number.")
    displacement = numbers[len(cells) :]
    if np.isnan(displacement).all():
        raise InputError(f"{table} has no values of framewise_displacement.")
    return displacement
