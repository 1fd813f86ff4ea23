"""Which scans there are, what their headers say, and whether they need denoising."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcpm.errors import InputError
from hpcpm.readers.files import each, reading
from hpcpm.readers.fmri.motion_tables import CONFOUNDS
from hpcpm.readers.matrices.atlases import IMAGES
from hpcpm.readers.matrices.bids import NATIVE_SPACES, entities
from hpcpm.readers.matrices.formats import ENDINGS
from hpcpm.readers.matrices.layouts import Layout

SCAN_ENDINGS = (*ENDINGS, *IMAGES)
_XCP_D_TO_0_6 = Layout("XCP-D", r"sub-.*_space-.*_atlas-[^_]+(_den-[^_]+)?_timeseries\.tsv")
#: Where a folder holds the same subjects in several of these, the first is read.
SCAN_LAYOUTS = (
    Layout("XCP-D", r".*_stat-mean_timeseries\.tsv"),
    _XCP_D_TO_0_6,
    Layout("DPABI", r"ROISignals_.*\.mat", prefix="ROISignals_"),
    Layout("DPABI", r"ROISignals_.*\.txt", prefix="ROISignals_"),
    Layout("GRETNA", r"GretnaTimeCourse/.*\.txt"),
    Layout("CIFTI", r".*\.ptseries\.nii"),
    Layout("fMRIPrep", r".*_desc-preproc_bold\.nii(\.gz)?"),
    Layout("BIDS", r".*_bold\.nii(\.gz)?"),
)
_DENOISING_TOOLS = ("XCP-D", "DPABI", "GRETNA")
_DENOISED_WORDS = ("denoised", "residual", "clean", "interpolated")
_SECONDS_IN = {"sec": 1, "msec": 1e-3}


@dataclass(frozen=True)
class Scan:
    path: Path
    motion_table: Path | None
    outliers: Path | None
    #: Known only where it is needed, for denoising.
    repetition_time: float | None = None

    @property
    def files(self) -> list[Path]:
        """All that may be read. The motion table's sidecar describes its aCompCor components."""
        files = list(filter(None, [self.path, self.motion_table, self.outliers]))
        return files + list(filter(Path.is_file, map(_sidecar, files)))


def is_image(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(IMAGES) and not name.endswith(".ptseries.nii")


def needs_denoising(scans: Sequence[Scan], layout: Layout, wanted: bool | None) -> bool:
    """Never twice, and never by guess."""
    first = scans[0].path
    description = entities(first).get("desc", "").lower()
    lacking = [
        s.path for s in scans if not (s.motion_table and CONFOUNDS.search(s.motion_table.name))
    ]
    # Beside fMRIPrep's confounds, so plain a name is likelier to be the user's own.
    is_by_tool = layout.name in _DENOISING_TOOLS and (layout != _XCP_D_TO_0_6 or bool(lacking))
    if is_by_tool or any(word in description for word in _DENOISED_WORDS):
        if wanted:
            raise InputError(f"By its name, {first} is denoised already. Leave out denoise=True.")
        return False
    if wanted is None:
        if not is_image(first) and len(lacking) == len(scans):
            return False
        if layout.name != "fMRIPrep":
            how = "put fMRIPrep's confounds beside each scan, and pass" if lacking else "pass"
            raise InputError(
                f"Can't tell whether {first} is denoised. Pass denoise=False if it is. "
                f"If not, {how} denoise=True."
            )
    if wanted is not False and lacking:
        raise InputError(
            f"Denoising needs fMRIPrep's *_desc-confounds_timeseries.tsv beside {lacking[0]}. "
            "Pass denoise=False if the data are clean already."
        )
    return wanted is not False


def read_headers(files: Sequence[Path]) -> list[Any]:
    """The images' headers, once we know that one label image can serve them all."""
    headers = each(_read_header, files)
    for file, header in zip(files, headers, strict=True):
        named = entities(file)
        # fMRIPrep names no space for an image that it left where it was acquired.
        is_native = named.get("desc") == "preproc" and "space" not in named
        is_native &= not np.allclose(header.get_best_affine(), headers[0].get_best_affine())
        if is_native or named.get("space") in NATIVE_SPACES:
            raise InputError(
                f"{file} is in the subject's own space, where the atlas doesn't fit. "
                "Import the images that were normalised to the atlas's template."
            )
    return headers


def _read_header(file: Path) -> Any:
    import nibabel

    with reading(file):
        header: Any = nibabel.load(file).header
        shape, _ = header.get_data_shape(), header.get_best_affine()
    if len(shape) != 4:
        raise InputError(f"{file} has the shape {shape}, and is not a series of volumes.")
    return header


def _sidecar(path: Path) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}.json")


def repetition_time(path: Path, header: Any) -> float:
    """From the BIDS sidecar, or else from a header that states its unit."""
    if (sidecar := _sidecar(path)).is_file():
        with reading(sidecar):
            if seconds := json.loads(sidecar.read_bytes()).get("RepetitionTime"):
                return float(seconds)
    if header is not None and (unit := header.get_xyzt_units()[1]) in _SECONDS_IN:
        seconds = float(header.get_zooms()[3]) * _SECONDS_IN[unit]
        if seconds > 0:
            return round(seconds, 6)
    raise InputError(f"{path} doesn't state its repetition time. Pass `repetition_time`.")
