"""Importing parcel time series or preprocessed images."""

import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from pydantic import AfterValidator, BeforeValidator, Field
from threadpoolctl import threadpool_limits

from hpcpm.calls import Options, Work, call
from hpcpm.connectome.importing import AtlasSource, ConnectomeImport
from hpcpm.connectome.scan_blocks import correlate, has_fault, scan_blocks
from hpcpm.engine.analysis import Run
from hpcpm.engine.cluster import active_client, private_folder
from hpcpm.errors import InputError
from hpcpm.options import Count, Estimate, read_as
from hpcpm.readers.files import Encoding, Faults, Paths, each, unchanged
from hpcpm.readers.fmri import parcel_signals, scans
from hpcpm.readers.fmri.motion_tables import (
    MOTION_TABLE,
    OUTLIERS,
    read_displacement,
    tables_beside,
)
from hpcpm.readers.fmri.parcel_signals import Recipe
from hpcpm.readers.fmri.scans import Scan
from hpcpm.readers.ids import ids_in_names
from hpcpm.readers.matrices.atlases import node_variables
from hpcpm.readers.matrices.bids import Entities
from hpcpm.readers.matrices.checks import Edges
from hpcpm.readers.matrices.layouts import choose_files
from hpcpm.readers.tabular.subjects import Missing, Visit
from hpcpm.store.connectivity import AddEdges
from hpcpm.store.folders import hidden_beside, locked
from hpcpm.store.reading import StorePath, absolute
from hpcpm.store.results import PassingStore

# In mm, as in Chen et al. (2023), whose denoising is our default.
_USUAL_SMOOTHING = 6.0
_SECONDS_PER_TASK, _SECONDS_PER_VOXEL, _IMAGE_BYTES = 0.02, 3e-8, 400 * 2**20


def _ascending(band: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= band[0] < band[1]:
        raise ValueError("it should be a lower and then a higher frequency")
    return band


Band = Annotated[
    tuple[float, float],
    BeforeValidator(lambda band: band.split(",") if isinstance(band, str) else band),
    AfterValidator(_ascending),
]


@call(xr.Dataset)
def import_timeseries(
    source: Annotated[StorePath | Sequence[StorePath], read_as(Paths)],
    phenotypes: StorePath | pd.DataFrame | None = None,
    *,
    id_column: str | None = None,
    visit: Visit | None = None,
    atlas: AtlasSource | None = None,
    entities: Entities | None = None,
    id_pattern: str | None = None,
    variable: str | None = None,
    average_runs: bool = False,
    time_axis: Annotated[Count, Field(ge=0, le=1)] | None = None,
    denoise: bool | None = None,
    filter_last: bool = False,
    smoothing: Annotated[float | None, Field(ge=0, le=30)] = None,
    band: Band = (0.008, 0.09),
    repetition_time: Annotated[float | None, Field(gt=0, le=30)] = None,
    spike_fd: Annotated[float, Field(gt=0)] = 0.5,
    max_mean_fd: Annotated[float, Field(gt=0)] = 0.2,
    max_spike_share: Annotated[float, Field(ge=0, le=1)] = 0.1,
    exclude: Literal["either", "both", "none"] = "either",
    derive: Mapping[str, str] | None = None,
    missing: Missing | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: Encoding = None,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Work[xr.Dataset]:
    """Turn parcel time series or preprocessed images into connectomes, and store them.

    Parameters
    ----------
    source
        A file for each subject or run (a list, a pattern or a folder): time series of shape
        (volume, node), or images (x, y, z, volume) in the atlas's space.
    phenotypes
        A table with a row for each subject: text, Excel, SPSS or a DataFrame.
    id_column
        The table's column of subject ids. By default it is found by its name.
    visit
        The rows to use, if the table has one for each visit: "baseline", or {"wave": 2}.
        By default, that of the session in the files' names.
    atlas
        "shen268", its two files, or a node table. Images need a label image, with or without one.
    entities
        The BIDS entities of the files to read, as in {"task": "rest", "atlas": "Gordon"}.
    id_pattern
        A regular expression whose group captures the id in a file's path.
    variable
        The variable to read from .mat or .npz files that hold several.
    average_runs
        Average the Fisher z of files with the same id, instead of refusing them.
    time_axis
        0 if each row of a time series is a volume, or 1 if it is a node.
    denoise
        Remove confounds and filter. By default, for fMRIPrep's images only.
    filter_last
        Regress and then filter, as Chen et al. (2023) did, and not both together.
    smoothing
        The FWHM in mm, for images. By default 6 if denoising, and otherwise 0.
    band
        The band-pass in Hz. 0 and inf open an end.
    repetition_time
        In seconds. By default from each scan's sidecar or header.
    spike_fd
        A volume with more framewise displacement (FD), in mm, is a spike.
    max_mean_fd
        The limit on a scan's mean FD, in mm.
    max_spike_share
        The limit on the share of a scan's volumes that are spikes.
    exclude
        Leave out a scan that is over either limit, one that is over both, or none.
    derive
        New columns by name, each with its expression, as in "q1 + q2 + q3".
    missing
        Values that mean missing in the tables, besides the usual ones: a list for all columns,
        or one for each, as in {"sleep": [-1, -3]}. A column that is named has no other codes.
    decimal
        The decimal mark, for tables and time series whose own numbers don't show it.
    encoding
        The encoding of text tables, such as "cp1250". Needed only if their letters come out wrong.
    out
        The store to write. After a crash, the same call skips the subjects that were done.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.Dataset
        ``connectivity`` (subject, edge) in Fisher z, and the phenotypes along ``subject``. Where
        motion tables lie beside the scans, those include ``mean_fd`` and ``spike_share``.

    Examples
    --------
    >>> import numpy as np
    >>> for n in range(3):
    ...     np.save(f"sub-{n}.npy", np.random.default_rng(n).normal(size=(100, 5)))
    >>> hpcpm.import_timeseries("sub-*.npy")["connectivity"].shape
    (3, 10)
    """
    return _ScanImport(Options(**locals()))


class _ScanImport(ConnectomeImport):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        files = [f for f in self.data_files(scans.SCAN_ENDINGS) if not MOTION_TABLE.search(f.name)]
        files, layout, self.notes = choose_files(
            files, scans.SCAN_LAYOUTS, options.source, options.entities
        )
        self.notes.insert(0, f"Read {len(files):,} files{layout.mention}.")
        ids = ids_in_names(files, options.id_pattern, self.expected_ids(), layout.prefix)
        self.enrol(ids, list(map(str, files)), files)
        files = [files[item] for item in self.items]
        tables = tables_beside(files, MOTION_TABLE)
        self.scans = list(map(Scan, files, tables, tables_beside(files, OUTLIERS)))
        self.files = [file for scan in self.scans for file in scan.files]
        self.recipe = self._recipe(
            files, scans.needs_denoising(self.scans, layout, options.denoise)
        )
        self.notes.append(self.recipe.note())
        self.watch([*self.files, self.recipe.label_image])
        with unchanged(self.stamps):
            headers = scans.read_headers(files) if self.recipe.label_image else [None] * len(files)
            displacements = each(lambda table: read_displacement(table) if table else None, tables)
            if self.recipe.denoise:
                self.scans = each(self._ready_to_denoise, self.scans, headers, displacements)
            self.nodes = self._try_first()
        self.voxels = sum(math.prod(one.get_data_shape()) for one in headers if one is not None)
        passing = self._passing_scans(files, displacements)
        owners = np.repeat(np.arange(len(self.runs)), list(map(len, self.runs)))
        by_subject = passing.groupby(owners[passing.index])
        means = by_subject.mean().reindex(range(len(self.runs)))
        self.motion = {name: means[name].to_numpy() for name in means.columns}
        self.check_phenotypes()
        scans_of = {at: [self.scans[run] for run in own] for at, own in by_subject.groups.items()}
        self.blocks = scan_blocks(scans_of, self.recipe, self.stamps)

    def _recipe(self, files: list[Path], denoise: bool) -> Recipe:
        options, atlas = self.options, self.atlas
        kinds = {scans.is_image(file): file for file in files}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} is an image and {kinds[False]} isn't. Import one kind."
            )
        label_image = atlas.image if atlas and True in kinds else None
        if True in kinds and label_image is None:
            raise InputError(
                "Images need a label image in their own space. Pass atlas='labels.nii.gz', or "
                "atlas=['labels.nii.gz', 'shen268'] to name its nodes too."
            )
        if options.smoothing and label_image is None:
            raise InputError("`smoothing` is for images. Parcel time series can't be smoothed.")
        usual = _USUAL_SMOOTHING if denoise and label_image else 0
        return Recipe(
            variable=options.variable,
            decimal=options.decimal,
            time_axis=options.time_axis,
            nodes=atlas.size if atlas else None,
            label_image=label_image,
            smoothing=usual if options.smoothing is None else options.smoothing,
            denoise=denoise,
            filter_last=options.filter_last,
            band=options.band,
            spike_fd=options.spike_fd,
        )

    def _ready_to_denoise(self, scan: Scan, header: Any, displacement: Any) -> Scan:
        seconds = self.options.repetition_time or scans.repetition_time(scan.path, header)
        if any(0.5 / seconds <= edge < np.inf for edge in self.recipe.band):
            raise InputError(
                f"{scan.path} has a volume every {seconds:g} s, too few for a band-pass up to "
                f"{self.recipe.band[1]:g} Hz. Check `repetition_time` and `band`."
            )
        if header is not None:
            volumes = header.get_data_shape()[3]
            parcel_signals.refuse_other_length(
                scan.path, volumes, scan.motion_table, len(displacement)
            )
        return replace(scan, repetition_time=seconds)

    def _try_first(self) -> int:
        """The number of nodes. What is wrong with one scan is mostly wrong with all."""
        try:
            return self._nodes_in(self.scans[0])
        except InputError:
            each(self._nodes_in, self.scans)  # which names all that share the fault
            raise

    def _nodes_in(self, scan: Scan) -> int:
        recipe = self.recipe
        if recipe.denoise:
            parcel_signals.read_nuisance(scan, recipe)
        if recipe.label_image:
            return parcel_signals.parcel_voxels(scan.path, recipe.label_image)[1]
        series, names = parcel_signals.read_series(scan.path, recipe)
        self.refuse_other_atlas(series.shape[1], str(scan.path))
        node_variables(names, self.atlas, [])  # which refuses another order
        return series.shape[1]

    def _passing_scans(self, files: list[Path], displacements: list[Any]) -> pd.DataFrame:
        """A row for each scan that passes the rule on motion, with its motion if that is known."""
        rule, notes = self.options, self.notes
        unknown = [file for file, fd in zip(files, displacements, strict=True) if fd is None]
        if len(unknown) == len(files):
            notes.append("No motion tables lie beside the files, so nobody is left out for motion.")
            return pd.DataFrame(index=range(len(files)))
        rows = [
            (np.nan, np.nan) if fd is None else (np.nanmean(fd), np.mean(fd > rule.spike_fd))
            for fd in displacements
        ]
        motion = pd.DataFrame(rows, columns=["mean_fd", "spike_share"])
        if rule.exclude == "none":
            return motion
        if unknown:
            raise InputError(
                f"{unknown[0]} has no motion table beside it, though others have. "
                "Add it, or pass exclude='none'."
            )
        is_over = motion > [rule.max_mean_fd, rule.max_spike_share]
        moved = is_over.any(axis=1) if rule.exclude == "either" else is_over.all(axis=1)
        notes.append(
            f"{moved.sum():,} scans are left out for a mean FD over {rule.max_mean_fd:g} mm "
            f"{'or' if rule.exclude == 'either' else 'and'} over {rule.max_spike_share:.0%} of "
            f"volumes above {rule.spike_fd:g} mm."
        )
        return motion[~moved]

    def check(self) -> Estimate:
        seconds, memory = self.cost_of_storing(self.nodes)
        seconds += len(self.blocks) * _SECONDS_PER_TASK
        if self.recipe.label_image:
            seconds += self.voxels * _SECONDS_PER_VOXEL * (2 if self.recipe.smoothing else 1)
            memory += _IMAGE_BYTES
        elif self.blocks:
            began = time.process_time()
            with threadpool_limits(1):
                arrays = correlate(self.recipe, self.blocks[0])
            each(
                self.reader, (one for _, runs in self.blocks[0].connectomes(arrays) for one in runs)
            )
            seconds += (time.process_time() - began) * len(self.blocks)
        subjects = sum(len(block.places) for block in self.blocks)
        return Estimate(f"Correlate the scans of {subjects:,} subjects", seconds, memory)

    def run(self) -> xr.Dataset:
        stamp = self.stamp(self.files, [block.name for block in self.blocks])
        with ExitStack() as until_stored:

            def build(add_edges: AddEdges) -> xr.Dataset:
                run = until_stored.enter_context(self._workspace())
                return self.assemble(self._connectomes(run), "z", add_edges)

            return self.store(build, stamp)

    @contextmanager
    def _workspace(self) -> Iterator[Run]:
        """Finished subjects wait beside ``out`` until the store is whole, so a rerun resumes."""
        client = active_client(self.options.client)
        with ExitStack() as cleanup:
            if self.options.out is None:
                folder = cleanup.enter_context(private_folder(client))
            else:
                out = absolute(self.options.out)
                cleanup.enter_context(locked(folder := hidden_beside(out, "scans"), out))
            self._waiting = PassingStore(folder)
            yield Run(self._waiting, client, cleanup)
        shutil.rmtree(folder, ignore_errors=True)

    def _connectomes(self, run: Run) -> Iterator[tuple[int, list[Edges]]]:
        passing = {place for block in self.blocks for place in block.places}
        moved = [subject for place, subject in enumerate(self.subjects) if place not in passing]
        self.left_out += [(subject, "head motion") for subject in moved]
        faults = Faults()
        for block, arrays in run.sweep("scans", correlate, self.recipe, self.blocks):
            if has_fault(arrays):
                self._waiting.blocks("scans", 0).discard(block.name)  # it may be a passing one
            for place, connectomes in block.connectomes(arrays):
                runs = []
                for connectome in connectomes:
                    with faults.noted():
                        runs.append(self.reader(connectome))
                if not connectomes:
                    self.left_out.append((self.subjects[place], "too few volumes"))
                elif not faults.found:
                    yield place, runs
        faults.refuse_any()
