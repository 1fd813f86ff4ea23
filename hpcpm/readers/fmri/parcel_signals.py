"""One scan becomes a matrix of Fisher z: parcel means, denoising, and Pearson's correlation."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from hpcpm.errors import InputError
from hpcpm.readers.files import reading
from hpcpm.readers.fmri.denoising import Nuisance, denoised, regressed_then_filtered
from hpcpm.readers.fmri.motion_tables import CONFOUNDS, read_displacement
from hpcpm.readers.fmri.scans import Scan
from hpcpm.readers.matrices.atlases import read_labels
from hpcpm.readers.matrices.checks import (
    LARGEST_DISTINCT_R,
    are_node_names,
    is_symmetric,
    refuse_size,
)
from hpcpm.readers.matrices.formats import read_grid
from hpcpm.readers.matrices.text_matrix import ANY_SCALE

# A scan needs this many volumes, or as many degrees of freedom once it is denoised.
LEAST_DEGREES_OF_FREEDOM = 10
_COMPCOR_COMPONENTS = 5
_COSINES_HERTZ = 1 / 128  # fMRIPrep's high-pass
_SCRUBBED_AROUND = (-1, 0, 1, 2)  # a movement disturbs the volumes beside it too
_LEAST_COVERAGE = 0.5  # of a parcel's voxels, and of an atlas's parcels
_VOXELS_AT_ONCE = 2**24
# How much more alike a series' neighbours must be along a row than down a column.
_TELLING_SMOOTHNESS = 0.25


@dataclass(frozen=True)
class Recipe:
    """What is done to every scan."""

    variable: str | None
    decimal: str | None
    time_axis: int | None
    nodes: int | None
    label_image: Path | None
    smoothing: float
    denoise: bool
    filter_last: bool
    band: tuple[float, float]
    spike_fd: float

    def note(self) -> str:
        steps = [f"smoothed by {self.smoothing:g} mm"] if self.smoothing else []
        if self.denoise:
            cosines = " with its cosines" if self.band[0] < _COSINES_HERTZ else ""
            steps.append(
                f"cleared of aCompCor{cosines}, 24 motion terms, a trend and spikes over "
                f"{self.spike_fd:g} mm, and band-passed from {self.band[0]:g} to {self.band[1]:g} "
                f"Hz {'afterwards' if self.filter_last else 'in the same step'}"
            )
        else:
            steps.append("taken as denoised already")
        return f"The signals are {', '.join(steps)}. Their Pearson r is stored as Fisher z."


def scan_matrix(scan: Scan, recipe: Recipe) -> tuple[np.ndarray | None, list[str]]:
    """The scan's Fisher z (node, node), or None if too few volumes are left; and node names."""
    nuisance = read_nuisance(scan, recipe) if recipe.denoise else None
    names: list[str] = []
    if nuisance is not None and nuisance.degrees_of_freedom < LEAST_DEGREES_OF_FREEDOM:
        return None, names
    if recipe.label_image is not None:
        series = _parcel_means(scan.path, recipe.label_image, recipe.smoothing)
    else:
        series, names = read_series(scan.path, recipe)
    if nuisance is None:
        series = _without_censored(series, scan)
    else:
        refuse_other_length(scan.path, len(series), scan.motion_table, len(nuisance.scrubbed))
    if len(series) < LEAST_DEGREES_OF_FREEDOM:
        return None, names
    # Averaging a constant can leave rounding noise, which would correlate like any signal.
    with np.errstate(invalid="ignore"):
        has_signal = np.ptp(series, axis=0) > 1e-12 * np.abs(series).max(axis=0)
    series = series[:, has_signal]
    matrix = np.full((len(has_signal), len(has_signal)), np.nan)
    if has_signal.sum() > 1:
        if nuisance is not None:
            with reading(scan.path):
                clean = regressed_then_filtered if recipe.filter_last else denoised
                series = clean(series, nuisance)
        correlations = np.corrcoef(series, rowvar=False)
        correlations[np.abs(correlations) > LARGEST_DISTINCT_R] = np.nan
        matrix[np.ix_(has_signal, has_signal)] = np.arctanh(correlations)
    return matrix.astype(np.float32), names


def _without_censored(series: np.ndarray, scan: Scan) -> np.ndarray:
    """Depending on its mode, XCP-D has removed its outliers, or has only interpolated them."""
    if scan.outliers:
        kept = read_displacement(scan.outliers) == 0
        if len(series) != kept.sum():
            refuse_other_length(scan.path, len(series), scan.outliers, len(kept))
            series = series[kept]
    return series[~np.isnan(series).all(axis=1)]


def refuse_other_length(scan: Path, volumes: int, table: Path | None, rows: int) -> None:
    if volumes != rows:
        raise InputError(f"{scan} has {volumes} volumes, but {table} has {rows}.")


def read_series(path: Path, recipe: Recipe) -> tuple[np.ndarray, list[str]]:
    """Parcel time series as (volume, node), and the nodes' names if the file has them."""
    decimal = recipe.decimal or ANY_SCALE
    grid = read_grid(
        path, recipe.variable, lambda shape: len(shape) == 2 and min(shape) > 2, decimal
    )
    if grid.values.ndim != 2:
        raise InputError(f"{path} has the shape {grid.values.shape}, and is not volumes by nodes.")
    series = np.asarray(grid.values, float)
    if series.shape[0] == series.shape[1] > 1 and is_symmetric(series):
        raise InputError(f"{path} is a symmetric matrix. Use import_connectomes.")
    axis = recipe.time_axis
    if axis is None and recipe.nodes in series.shape and series.shape[0] != series.shape[1]:
        axis = 1 - series.shape.index(recipe.nodes)
    if axis is None and not are_node_names(grid.column_names):
        if are_node_names(grid.row_names):
            axis = 1
        elif _smoothness(series.T) > max(_smoothness(series), 0) + _TELLING_SMOOTHNESS:
            raise InputError(
                f"Time seems to run along the rows of {path}, which is {series.shape[0]} x "
                f"{series.shape[1]}. Pass time_axis=1 if each row is a node, or else time_axis=0."
            )
    names = grid.column_names
    if axis == 1:
        series, names = series.T, grid.row_names
    elif names is None or names[0].casefold() in ("time", "t", "seconds"):
        steps = np.diff(series[:, 0])
        if len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.01):
            series, names = series[:, 1:], names and names[1:]  # a column of times
    refuse_size(series.shape[1], str(path))
    return series, names or []


def _smoothness(series: np.ndarray) -> float:
    """The correlation of each value with the one below it, once both means are removed."""
    series = np.nan_to_num(series, posinf=0, neginf=0)
    series = series - series.mean(axis=0) - series.mean(axis=1, keepdims=True) + series.mean()
    return float((series[1:] * series[:-1]).sum() / max((series**2).sum(), 1e-300))


def read_nuisance(scan: Scan, recipe: Recipe) -> Nuisance:
    """24 motion terms, 5 aCompCor components and the volumes to scrub."""
    from nilearn.interfaces.fmriprep import load_confounds

    assert scan.motion_table is not None
    assert scan.repetition_time is not None
    # nilearn finds the table from the name of fMRIPrep's image, which needn't exist.
    image = CONFOUNDS.sub("_desc-preproc_bold.nii.gz", str(scan.motion_table))
    with reading(f"{scan.motion_table}, which must be as fMRIPrep wrote it"):
        confounds, steady = load_confounds(
            image,
            strategy=("motion", "high_pass", "compcor"),
            motion="full",
            compcor="anat_combined",
            n_compcor=_COMPCOR_COMPONENTS,
        )
    assert confounds is not None
    if not any(name.startswith("a_comp_cor") for name in confounds):
        raise InputError(f"{scan.motion_table} has no aCompCor components of the combined mask.")
    # aCompCor comes from data without these cosines. A band-pass above them does their work.
    if recipe.band[0] >= _COSINES_HERTZ:
        confounds = confounds.loc[:, ~confounds.columns.str.startswith("cosine")]
    terms = confounds.to_numpy(float)
    if not np.isfinite(terms).all():
        raise InputError(f"{scan.motion_table} has gaps in its motion or aCompCor columns.")
    volumes = np.arange(len(terms))
    spikes = np.flatnonzero(read_displacement(scan.motion_table) > recipe.spike_fd)
    scrubbed = np.isin(volumes, np.add.outer(spikes, _SCRUBBED_AROUND))
    if steady is not None:
        scrubbed |= ~np.isin(volumes, steady)
    return Nuisance(terms, scrubbed, scan.repetition_time, recipe.band)


def parcel_voxels(path: Path, label_image: Path) -> tuple[np.ndarray, int]:
    """The node of each of the image's voxels, from 1, in Fortran order; and how many nodes."""
    import nibabel
    from nilearn.image import resample_img
    from nilearn.image.resampling import BoundingBoxError

    image: Any = nibabel.load(path)
    labels, affine = read_labels(label_image)
    numbers = np.unique(labels[labels > 0])
    nodes = np.searchsorted(numbers, labels, side="right").astype(np.int32)
    atlas, voxels = nibabel.Nifti1Image(nodes, affine), np.zeros(0, int)
    with suppress(BoundingBoxError):
        resampled = resample_img(atlas, image.affine, image.shape[:3], interpolation="nearest")
        voxels = np.asarray(resampled.dataobj).ravel(order="F")
    if (inside := len(np.unique(voxels[voxels > 0]))) < _LEAST_COVERAGE * len(numbers):
        raise InputError(
            f"Only {inside} of the {len(numbers)} parcels of {label_image.name} lie within {path}, "
            "so the two are not in one space."
        )
    return voxels, len(numbers)


def _parcel_means(path: Path, label_image: Path, smoothing: float) -> np.ndarray:
    """Denoising does the same linear thing to every series, so it can wait for the means."""
    import nibabel
    from nilearn.image import smooth_img

    with reading(path):
        image: Any = nibabel.load(path, keep_file_open=True)
        voxels, nodes = parcel_voxels(path, label_image)
        inside = np.flatnonzero(voxels)
        sums = scipy.sparse.csr_array(
            (np.ones(len(inside)), (voxels[inside] - 1, np.arange(len(inside)))),
            (nodes, len(inside)),
        )
        step = max(1, _VOXELS_AT_ONCE // len(voxels))
        means, lowest, highest = [], np.inf, -np.inf
        for start in range(0, image.shape[3], step):
            volumes = np.nan_to_num(
                np.asarray(image.dataobj[..., start : start + step], np.float32)
            )
            raw = volumes.reshape(len(voxels), -1, order="F")[inside]
            lowest, highest = (
                np.minimum(lowest, raw.min(axis=1)),
                np.maximum(highest, raw.max(axis=1)),
            )
            if smoothing:
                smoothed = smooth_img(nibabel.Nifti1Image(volumes, image.affine), smoothing)
                raw = np.asarray(smoothed.dataobj).reshape(len(voxels), -1, order="F")[inside]
            means.append(sums @ raw)
    # Smoothing would fill a parcel outside the field of view with its neighbours' signal.
    sizes = np.bincount(voxels, minlength=nodes + 1)[1:]
    is_covered = sums @ np.greater(highest, lowest) >= np.maximum(_LEAST_COVERAGE * sizes, 1)
    return (np.hstack(means) / np.where(is_covered, sizes, np.nan)[:, np.newaxis]).T
