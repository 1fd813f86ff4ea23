"""Importing connectivity matrices, in the layouts that the field's tools write."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import BeforeValidator

from hpcpm.calls import Options, Work, call
from hpcpm.connectome.importing import AtlasSource, ConnectomeImport
from hpcpm.console import progress
from hpcpm.errors import InputError
from hpcpm.options import Estimate, read_as
from hpcpm.readers.files import Encoding, Faults, Paths, each, unchanged
from hpcpm.readers.fmri.motion_tables import MOTION_TABLE, mean_displacement, tables_beside
from hpcpm.readers.matrices import sources
from hpcpm.readers.matrices.atlases import node_variables
from hpcpm.readers.matrices.bids import Entities
from hpcpm.readers.matrices.checks import Connectome, EdgeReader, Edges
from hpcpm.readers.matrices.layouts import MATRIX_ENDINGS, MATRIX_LAYOUTS, PLAIN, choose_files
from hpcpm.readers.matrices.r_or_z import Measure
from hpcpm.readers.matrices.text_matrix import Grid
from hpcpm.readers.matrices.vectors import VectorReader
from hpcpm.readers.tabular.read import read_table
from hpcpm.readers.tabular.subjects import Missing, Visit
from hpcpm.readers.tabular.table import Dialect
from hpcpm.readers.tabular.values import as_id
from hpcpm.store.connectivity import AddEdges
from hpcpm.store.reading import StorePath

# Formats differ a hundredfold in speed, so an estimate times this many of the user's own files.
_TIMED_FILES = 16


def _as_array(source: Any) -> Any:
    if isinstance(source, list | tuple) and source and isinstance(source[0], np.ndarray):
        for place, matrix in enumerate(source, start=1):
            if np.shape(matrix) != source[0].shape:
                raise ValueError(f"item {place} is {np.shape(matrix)}, and 1 is {source[0].shape}")
        source = np.ma.stack(source) if np.ma.isMaskedArray(source[0]) else np.stack(source)
    return np.ma.filled(source.astype(float), np.nan) if np.ma.isMaskedArray(source) else source


def _as_ids(ids: Any) -> Any:
    return list(map(as_id, ids)) if pd.api.types.is_list_like(ids) else ids


Matrices = Annotated[
    StorePath | Sequence[StorePath] | np.ndarray | Sequence[np.ndarray],
    read_as(np.ndarray | Paths, BeforeValidator(_as_array)),
]
Ids = Annotated[
    StorePath | Sequence[str | int], read_as(Path | list[str], BeforeValidator(_as_ids))
]


@call(xr.Dataset)
def import_connectomes(
    source: Matrices,
    phenotypes: StorePath | pd.DataFrame | None = None,
    *,
    id_column: str | None = None,
    visit: Visit | None = None,
    atlas: AtlasSource | None = None,
    measure: Literal["r", "z", "other"] | None = None,
    edge_order: Literal["upper", "nilearn"] | None = None,
    diagonal: bool | None = None,
    ids: Ids | None = None,
    entities: Entities | None = None,
    id_pattern: str | None = None,
    variable: str | None = None,
    average_runs: bool = False,
    derive: Mapping[str, str] | None = None,
    missing: Missing | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: Encoding = None,
    out: StorePath | None = None,
) -> Work[xr.Dataset]:
    """Check connectivity matrices or vectors, match them to phenotypes by id, and store them.

    Parameters
    ----------
    source
        A file for each subject (a list, a pattern or a folder), or one file or array of shape
        (subject, node, node), (node, node, subject) or (subject, edge).
    phenotypes
        A table with a row for each subject: text, Excel, SPSS or a DataFrame.
    id_column
        The table's column of subject ids. By default it is found by its name.
    visit
        The rows to use, if the table has one for each visit: "baseline", or {"wave": 2}.
        By default, that of the session in the files' names.
    atlas
        "shen268", its two files, a node table, a label image, or a label image and one of those.
    measure
        What the values are. r is stored as Fisher z. It must be given if the data don't settle it.
    edge_order
        For vectors: the upper triangle by rows, or nilearn's lower triangle.
    diagonal
        For vectors: whether they hold the diagonal. Needed only if their values don't show it.
    ids
        The ids of a stack's subjects, in order: a text file, or in Python a list.
    entities
        The BIDS entities of the files to read, as in {"task": "rest", "atlas": "Gordon"}.
    id_pattern
        A regular expression whose group captures the id in a file's path.
    variable
        The variable to read from .mat, .npz or .netcc files that hold several.
    average_runs
        Average the Fisher z of files with the same id, instead of refusing them.
    derive
        New columns by name, each with its expression, as in "q1 + q2 + q3".
    missing
        Values that mean missing in the tables, besides the usual ones: a list for all columns,
        or one for each, as in {"sleep": [-1, -3]}. A column that is named has no other codes.
    decimal
        The decimal mark, for tables and matrices whose own numbers don't show it.
    encoding
        The encoding of text tables, such as "cp1250". Needed only if their letters come out wrong.
    out
        The store to write. Without it the data stay in memory.

    Returns
    -------
    xarray.Dataset
        ``connectivity`` (subject, edge), and the phenotypes along ``subject``.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> matrices = [np.corrcoef(np.random.default_rng(n).normal(size=(5, 50))) for n in range(3)]
    >>> people = pd.DataFrame({"id": ["a", "b", "c"], "age": [21, 34, 27]})
    >>> hpcpm.import_connectomes(matrices, people, ids=["c", "a", "b"])["connectivity"].shape
    (3, 10)
    """
    return _MatrixImport(Options(**locals()))


class _MatrixImport(ConnectomeImport):
    def __init__(self, options: Options) -> None:
        self._began = time.process_time()
        super().__init__(options)
        size = self.atlas.size if self.atlas else None
        self.reader = EdgeReader(
            VectorReader(options.edge_order, options.diagonal, options.measure, size)
        )
        self.measure, self._is_settled = Measure(options.measure), False
        self.files: list[Path] = []
        with unchanged(self.stamps):
            self.source = source = self._find()
            if self.table is None and source.scores is not None:
                dialect = Dialect.of(options)
                self.table = read_table(source.scores, (), dialect, name="all_behav")
                dialect.refuse_unknown_columns(self.table)
            self.enrol(source.ids, source.labels, source.files)
            self.refuse_numbering_of_ids(source.numbering)
            tables = tables_beside(source.files, MOTION_TABLE)
            self.watch(tables)
            self.motion = mean_displacement(tables, self.runs)
            self.check_phenotypes()
            self._try_first()
        self.notes = [f"Read {source.description}.", *self.notes, self.measure.note()]

    def _find(self) -> sources.MatrixSource:
        options, layout = self.options, PLAIN
        if not isinstance(options.source, np.ndarray):
            found = self.data_files(MATRIX_ENDINGS)
            self.files, layout, self.notes = choose_files(
                found, MATRIX_LAYOUTS, options.source, options.entities
            )
        elif options.entities:
            raise InputError("`entities` chooses among files, and `source` is an array.")
        files = self.files
        beside = sources.ids_beside(files[0]) if len(files) == 1 else None
        self.watch([*files, beside])
        listed = options.ids or beside
        ids = sources.read_ids(listed, options.encoding) if isinstance(listed, Path) else listed
        ids = ids or None
        rows = None if self.table is None else len(self.table)
        expected = len(ids) if ids else rows
        stack = None
        if len(files) == 1:
            stack = sources.stack_in_file(
                files[0], options.variable, options.decimal, layout, ids, expected
            )
        elif not files:
            array, alone = Grid(options.source), Grid(options.source[np.newaxis])
            stack = sources.stack_in_grid("the array", array, layout, ids, expected)
            stack = stack or sources.stack_in_grid("the array", alone, layout, ids, 1)
        if stack:
            return stack
        if listed:
            raise InputError("`ids` is for a stack. For ids in file names, use `id_pattern`.")
        known = self.expected_ids()
        return sources.source_of_files(
            files, layout, options.variable, options.decimal, options.id_pattern, known
        )

    def _try_first(self) -> None:
        """Settle the nodes and the measure, by the first connectome that holds anything."""
        source, items, measure, faults = self.source, self.items, self.measure, Faults()
        # The first alone, because a stack would read a whole batch for it.
        read = itertools.chain(source.read(items[:1]), source.read(items[1:]))
        found = (edges for edges in self._checked_edges(read, faults) if edges.peak > 0)
        if (first := next(found, None)) is None:
            faults.refuse_any()
            raise InputError("Every connectome is empty: it holds only zeros or NaN.")
        self.refuse_other_atlas(self.reader.nodes, first.label)
        node_variables(self.reader.node_names, self.atlas, [])  # which refuses another order
        witnesses = itertools.chain([first], found if source.is_stack else [])
        if measure.given is None and not any(map(measure.settle, witnesses)):
            raise measure.unsettled(first)
        measure.check(first, source.is_stack)
        self._is_settled = True

    def _checked_edges(self, connectomes: Iterable[Connectome], faults: Faults) -> Iterator[Edges]:
        """The edges of those that pass every check. A stack's first fault is the whole file's."""
        for connectome in connectomes:
            edges = None
            with nullcontext() if self.source.is_stack else faults.noted():
                read = self.reader(connectome)
                if read.peak > 0 and self._is_settled:
                    self.measure.check(read, self.source.is_stack)
                edges = read
            if edges:
                yield edges

    def check(self) -> Estimate:
        planned, items, nodes = time.process_time(), self.items, self.reader.nodes
        batch = self.source.batch
        sample = self.source.read(items[: max(batch, _TIMED_FILES)])
        timed = len(each(self.reader, sample))
        reading = planned - self._began + (time.process_time() - planned) * len(items) / timed
        seconds, memory = self.cost_of_storing(nodes)
        work = f"Import {len(self.subjects):,} subjects with {nodes:,} nodes"
        return Estimate(work, reading + seconds, memory + 16 * batch * nodes**2)

    def run(self) -> xr.Dataset:
        stamp = self.stamp(self.files, *self.motion.values()) if self.files else None
        return self.store(self._build, stamp)

    def _build(self, add_edges: AddEdges) -> xr.Dataset:
        with progress("import", len(self.subjects)) as advance:
            return self.assemble(self._connectomes(advance), str(self.measure.name), add_edges)

    def _connectomes(self, advance: Callable[[], None]) -> Iterator[tuple[int, list[Edges]]]:
        faults, read = Faults(), self.source.read(self.items)
        opening = list(itertools.islice(read, 3))
        shapes = [connectome.values.shape for connectome in opening]
        if len(shapes) == 3 and shapes[0] != shapes[1] == shapes[2]:
            # The first is the odd one, so it is blamed, and not all of the others.
            self.reader.nodes = 0
            with suppress(InputError):
                self.reader(opening[1])
        connectomes = self._checked_edges(itertools.chain(opening, read), faults)
        for place, items in enumerate(self.runs):
            runs = list(itertools.islice(connectomes, len(items)))
            if not faults.found:  # after one, the rest are only checked
                yield place, runs
            advance()
        faults.refuse_any()
