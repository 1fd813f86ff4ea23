"""What the imports of matrices and of time series share: who is who, and the store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.calls import Options
from hpcpm.errors import InputError
from hpcpm.options import read_as
from hpcpm.readers import METHOD_VERSION
from hpcpm.readers.files import Paths, Stamps, file_stamps, find_files, unchanged, without
from hpcpm.readers.ids import id_key
from hpcpm.readers.matrices.atlases import node_variables, read_atlas
from hpcpm.readers.matrices.bids import sessions_of
from hpcpm.readers.matrices.checks import (
    MOST_SUBJECTS,
    DuplicateFinder,
    EdgeReader,
    Edges,
    stored_values,
)
from hpcpm.readers.notes import LIBRARY_BYTES, LeftOut, all_left_out, announce, summarised
from hpcpm.readers.tabular.derive import derive
from hpcpm.readers.tabular.subjects import (
    Match,
    are_row_ids,
    at_sessions,
    match_subjects,
    possible_ids,
    read_subjects,
    renamed,
)
from hpcpm.readers.tabular.table import EVERY_COLUMN, Dialect
from hpcpm.readers.tabular.values import as_number, name_key
from hpcpm.store.connectivity import AddEdges, rows_per_chunk
from hpcpm.store.datasets import create_data, refuse_occupied
from hpcpm.store.hashing import digest
from hpcpm.store.reading import StorePath, absolute
from hpcpm.store.schemas import reserved_names

# Rough costs, for the estimate that `hpcpm check` prints.
_SECONDS_PER_EDGE, _SECONDS_PER_ARRAY, _WORKING_BYTES_PER_EDGE = 1e-8, 1e-2, 150
_ARRAYS_BESIDE_PHENOTYPES = 10
# These count by what is read from them, or not at all.
_NOT_IN_STAMP = ("source", "phenotypes", "atlas", "out", "client")
_SUMMARIES = ("total", "grandtotal", "sum", "mean", "average", "median")

AtlasSource = Annotated[
    Literal["shen268"] | StorePath | Sequence[StorePath] | pd.DataFrame,
    read_as(pd.DataFrame | Paths),
]


class ConnectomeImport:
    """An import of connectomes. A subclass finds its items, enrols them, and reads their edges."""

    #: Who is to be imported, sorted by id, and which of the items are each one's runs.
    subjects: list[str]
    runs: list[list[int]]
    #: The subjects' measures of head motion, by name.
    motion: dict[str, np.ndarray]
    #: The phenotypes and the notes on them, which hold unless somebody is left out later.
    _of_everyone: tuple[dict[str, np.ndarray], list[str]]

    def __init__(self, options: Options) -> None:
        self.options, self.reader = options, EdgeReader()
        self.notes: list[str] = []
        self.left_out: LeftOut = []
        self._match: Match | None = None
        #: Each subject's place in the match.
        self._places = np.empty(0, int)
        #: Of every source file, from before it is read.
        self.stamps: Stamps = {}
        atlas = options.atlas if isinstance(options.atlas, list) else []
        tables = [options.phenotypes, getattr(options, "ids", None), *atlas]
        self._tables = [absolute(path, False) for path in tables if isinstance(path, Path)]
        self.watch(table for table in self._tables if table.is_file())
        dialect = Dialect.of(options)
        self.table = None
        if options.phenotypes is not None:
            self.table = read_subjects(
                options.phenotypes, options.id_column, dialect, options.visit
            )
            dialect.refuse_unknown_columns(self.table)
        # A code for a missing answer, such as -3, is a coordinate like any other.
        words = [code for code in dialect.missing.get(EVERY_COLUMN, ()) if as_number(code) is None]
        dialect = dialect._replace(missing={EVERY_COLUMN: words})
        self.atlas = None if options.atlas is None else read_atlas(options.atlas, dialect)

    def watch(self, files: Iterable[Path | None]) -> None:
        """Have the import refused if one of these changes before it ends."""
        self.stamps.update(file_stamps(f for f in files if f and str(f) not in self.stamps))

    def data_files(self, endings: tuple[str, ...]) -> list[Path]:
        return without(find_files(self.options.source, endings), *self._tables)

    def expected_ids(self) -> list[str]:
        return [] if self.table is None else possible_ids(self.table, self.options.id_column)

    def enrol(self, ids: list[str], labels: list[str], files: Sequence[Path]) -> None:
        """Match the items to the table. Subjects take the table's spelling of their id."""
        runs_of = _runs_by_id(ids, labels, self.options.average_runs)
        found = list(runs_of)
        if self.table is None:
            # With a table, these would go for want of phenotypes.
            summaries = [name for name in found if name_key(name) in _SUMMARIES]
            self.left_out += [(name, "named as a summary of the others") for name in summaries]
            self.subjects = sorted(runs_of.keys() - summaries)
            self.runs = [runs_of[subject] for subject in self.subjects]
        else:
            table, id_column = self.table, self.options.id_column
            if self.options.visit is None and (sessions := sessions_of(runs_of, files)):
                table = at_sessions(table, id_column, sessions)
            self._match = match = match_subjects(table, id_column, found)
            self.left_out += [(found[at], "no phenotypes") for at in np.flatnonzero(match.rows < 0)]
            self.left_out += [(subject, "no connectome") for subject in match.unused_ids]
            matched = np.flatnonzero(match.rows >= 0)
            self._places = matched[np.argsort(match.ids[match.rows[matched]])]
            self.subjects = match.ids[match.rows[self._places]].tolist()
            self.runs = [runs_of[found[place]] for place in self._places]
        if self.options.out is not None:
            refuse_occupied(self.options.out, "connectomes", self.subjects)

    @property
    def items(self) -> list[int]:
        return [item for runs in self.runs for item in runs]

    def refuse_numbering_of_ids(self, numbering: Sequence[str]) -> None:
        """Matching by order and by these numbers would pair the subjects differently."""
        ids = list(map(id_key, self._match.ids)) if self._match else []
        numbers = list(map(id_key, numbering))
        if self.table is not None and ids != numbers and sorted(ids) == sorted(numbers):
            raise InputError(
                f"The connectomes are numbered {numbering[0]} to {numbering[-1]}, and the ids in "
                f"{self.table.name} are those numbers in another order. Give `ids`, in the order "
                "of the connectomes, to say who is who."
            )

    def refuse_other_atlas(self, nodes: int, label: str) -> None:
        if self.atlas and self.atlas.size != nodes:
            raise InputError(
                f"The atlas {self.atlas.name} has {self.atlas.size} nodes, but {label} has {nodes}."
            )

    def check_phenotypes(self) -> None:
        """Find a fault in the table or in ``derive`` before the long work."""
        notes: list[str] = []
        self._of_everyone = self._phenotypes(np.arange(len(self.subjects)), notes), notes

    def _phenotypes(self, kept: np.ndarray, notes: list[str]) -> dict[str, np.ndarray]:
        """The table's, the measured and the derived columns of the subjects at these places."""
        columns, reserved = {}, reserved_names("connectomes")
        if self._match:
            notes += self._match.notes
            columns = self._match.columns(self._places[kept], notes)
        elif are_row_ids(self.subjects):
            notes.append("The data have no ids, so the subjects are named by their row.")
        columns = renamed(columns, [*reserved, *self.motion], notes)
        columns |= {name: values[kept] for name, values in self.motion.items()}
        return columns | derive(self.options.derive or {}, columns, len(kept), reserved)

    def cost_of_storing(self, nodes: int) -> tuple[float, float]:
        """The CPU seconds and the bytes that it takes to store the subjects, once read."""
        subjects, edges = len(self.subjects), nodes * (nodes - 1) // 2
        arrays = _ARRAYS_BESIDE_PHENOTYPES + (len(self.table.columns) if self.table else 0)
        held = subjects if self.options.out is None else min(subjects, rows_per_chunk(edges))
        seconds = subjects * edges * _SECONDS_PER_EDGE + arrays * _SECONDS_PER_ARRAY
        return seconds, LIBRARY_BYTES + (8 * held + _WORKING_BYTES_PER_EDGE) * edges

    def stamp(self, files: Iterable[Path], *others: Any) -> str:
        """Changes with anything that could change the store."""
        atlas = self.atlas
        options = {k: v for k, v in vars(self.options).items() if k not in _NOT_IN_STAMP}
        sources = {str(file): self.stamps[str(file)] for file in files}
        subjects = [self.subjects, self.runs, self._places, self.left_out]
        if match := self._match:
            subjects += [match.rows, match.table.columns, match.table.cells.to_numpy(object)]
        nodes = (
            [atlas.name, *atlas.variables, *atlas.variables.values(), *atlas.aliases]
            if atlas
            else []
        )
        return digest(METHOD_VERSION, options, sources, *subjects, *nodes, *others)

    def store(self, build: Callable[[AddEdges], xr.Dataset], stamp: str | None) -> xr.Dataset:
        def build_from_unchanged(add_edges: AddEdges) -> xr.Dataset:
            with unchanged(self.stamps):
                return build(add_edges)

        return announce(create_data("connectomes", self.options.out, build_from_unchanged, stamp))

    def assemble(
        self, connectomes: Iterable[tuple[int, list[Edges]]], measure: str, add_edges: AddEdges
    ) -> xr.Dataset:
        """Pass on the mean of the runs of the subject at each place, and return all else."""
        kept, with_flat_node, duplicates = [], [], DuplicateFinder()
        has_gap: np.ndarray | bool = False
        for place, runs in connectomes:
            runs = [run for run in runs if run.peak > 0]
            if not runs:
                self.left_out.append((self.subjects[place], "empty connectome"))
                continue
            values, are_flat = zip(*(stored_values(run, measure) for run in runs), strict=True)
            for run, stored in zip(runs, values, strict=True):
                duplicates.add(run.label, stored)
            row = values[0] if len(values) == 1 else _mean_of_known(values)
            add_edges(row[np.newaxis])
            has_gap = has_gap | np.isnan(row)
            kept.append(place)
            if all(are_flat):
                with_flat_node.append(self.subjects[place])
        if not kept:
            raise all_left_out(self.left_out)
        duplicates.refuse_any()

        notes, nodes = self.notes + sorted(self.reader.notes), self.reader.nodes
        if len(kept) == len(self.subjects):
            columns = self._of_everyone[0]
            notes += self._of_everyone[1]
        else:
            columns = self._phenotypes(np.array(kept), notes)
        of_nodes = node_variables(self.reader.node_names, self.atlas, notes)
        variables = {
            "subject": ("subject", np.array(self.subjects, object)[kept]),
            "node": ("node", np.arange(1, nodes + 1)),
            **{name: ("subject", values) for name, values in columns.items()},
            **{name: ("node", values) for name, values in of_nodes.items()},
        }
        notes.append(f"Stored {len(kept):,} subjects, each with {nodes:,} nodes.")
        if flat := len(with_flat_node):
            notes.append(f"{flat:,} subjects have a flat or empty node. Its edges are missing.")
            variables["flat_node_id"] = ("flat_node", np.array(with_flat_node, object))
        if gaps := np.count_nonzero(has_gap):
            notes.append(f"{gaps:,} of the {np.size(has_gap):,} edges are missing for someone.")
        named: dict[str, Any] = {"atlas": self.atlas.name} if self.atlas else {}
        if self.options.derive:
            named["derived"] = dict(self.options.derive)
        stored_measure = "other" if measure == "other" else "z"
        return summarised(variables, self.left_out, notes, measure=stored_measure, **named)


def _runs_by_id(ids: list[str], labels: list[str], average_runs: bool) -> dict[str, list[int]]:
    runs_of = defaultdict(list)
    for item, subject in enumerate(ids):
        runs_of[subject].append(item)
    if len(runs_of) > MOST_SUBJECTS:
        raise InputError(f"There are {len(runs_of):,} subjects. The limit is {MOST_SUBJECTS:,}.")
    if "" in runs_of:
        raise InputError(f"There is no id for {labels[runs_of[''][0]]}.")
    for subject, runs in runs_of.items():
        if len(runs) > 1 and not average_runs:
            raise InputError(
                f"The id {subject!r} is on both {labels[runs[0]]} and {labels[runs[1]]}. Remove "
                "one, or pass average_runs=True if they are runs of one subject."
            )
    return runs_of


def _mean_of_known(runs: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(runs, axis=0, dtype=float) / np.isfinite(runs).sum(axis=0)
