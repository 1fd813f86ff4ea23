"""How each tool names its files: which to read from a folder, and whether they hold r or z."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from hpcpm.errors import InputError
from hpcpm.readers.matrices.bids import (
    entities,
    refuse_mixed,
    with_entities,
    without_joined_runs,
)
from hpcpm.readers.matrices.formats import ENDINGS
from hpcpm.store.reading import absolute

MATRIX_ENDINGS = (*ENDINGS, ".pconn.nii", ".netcc")
_BYSTANDERS = re.compile(r"(NodalIndex|subjectIDs|README|participants)\.\w+", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    name: str
    #: Matches the names of its files.
    pattern: str
    measure: str | None = None
    #: Matches what stands before the id.
    prefix: str = ""

    @property
    def mention(self) -> str:
        """What a note says after the files that it counts."""
        return f" in the layout of {self.name}" if self.name else ""

    def fits(self, names: list[str]) -> Iterator[object]:
        """Whether each ``folder/file`` is one of its own."""
        pattern = self.pattern if "/" in self.pattern else f"[^/]*/{self.pattern}"
        return map(re.compile(pattern).fullmatch, names)


CONN_SUBJECTS = Layout("CONN", r"resultsROI_Subject\d+_Condition\d+\.mat", "z")
# GRETNA puts one letter before the id, and that must not be the r of "rest".
_GRETNA_ID = r"(?:[\dA-Z_]|sub).*\.txt"
#: Where a folder holds the same subjects in several of these, the first is read.
MATRIX_LAYOUTS = (
    Layout("XCP-D", r".*(?:stat|measure)-pearsoncorrelation.*_(?:relmat|conmat)\.tsv", "r"),
    Layout("BIDS", r".*_(?:relmat|conmat)\.tsv"),
    CONN_SUBJECTS,
    Layout("CONN", r"resultsROI_Condition\d+\.mat", "z"),
    Layout("DPABI", r"ROICorrelation_FisherZ_.*\.mat", "z", "ROICorrelation_FisherZ_"),
    Layout("DPABI", r"ROICorrelation_FisherZ_.*\.txt", "z", "ROICorrelation_FisherZ_"),
    Layout("DPABI", r"ROICorrelation_(?!FisherZ_).*\.mat", "r", "ROICorrelation_"),
    Layout("DPABI", r"ROICorrelation_(?!FisherZ_).*\.txt", "r", "ROICorrelation_"),
    Layout("GRETNA", r"GretnaSFCMatrixZ/z.*\.txt", "z", "z"),
    Layout("GRETNA", r"GretnaSFCMatrixR/r.*\.txt", "r", "r"),
    Layout("GRETNA", f"z{_GRETNA_ID}", "z", "z_?"),
    Layout("GRETNA", f"r{_GRETNA_ID}", "r", "r_?"),
    Layout("HCP", r"netmats1\.txt", "z"),
    Layout("HCP", r"netmats2\.txt", "z"),
    Layout("CIFTI", r".*\.pconn\.nii"),
    Layout("AFNI", r".*\.netcc"),
    Layout("QSIRecon", r"sub-.*_space-.*_connectivity\.mat"),
    Layout("DSI Studio", r".*\.connectivity\.mat"),
    Layout("DSI Studio", r".*\.connectogram\.txt"),
)
PLAIN = Layout("", ".*")


def choose_files(
    files: list[Path],
    layouts: Sequence[Layout],
    source: Sequence[Path],
    wanted: Mapping[str, list[str]] | None,
) -> tuple[list[Path], Layout, list[str]]:
    """The files to read, their layout, and a note on those passed over."""
    is_folder = all(absolute(path).is_dir() for path in source)
    files = [file for file in files if not _BYSTANDERS.fullmatch(file.name)]
    files, chosen = with_entities(files, wanted) if wanted else (files, [])
    files, layout, notes = _choose(files, layouts, is_folder)
    refuse_mixed(files, wanted or {})
    if layout.name == "XCP-D" and len(joined := without_joined_runs(files)) < len(files):
        files = joined
        notes.append("Where XCP-D has joined a subject's runs, only the joined file is read.")
    return files, layout, chosen + notes


def _choose(
    files: list[Path], layouts: Sequence[Layout], is_folder: bool
) -> tuple[list[Path], Layout, list[str]]:
    if not files:
        raise InputError("`source` holds only tables of subjects or nodes, and no data.")
    names = [f"{file.parts[-2].strip('/')}/{file.name}" for file in files]
    found = {one: own for one in layouts if (own := list(compress(files, one.fits(names))))}
    if found and (is_folder or _is_among_its_like(files, next(iter(found.values())))):
        tool = next(iter(found)).name
        layout = max((one for one in found if one.name == tool), key=lambda one: len(found[one]))
        # A lone letter is too weak a sign to pass over a folder's other matrices.
        if _GRETNA_ID not in layout.pattern or _is_gretna_folder(files, found):
            others = len(files) - len(found[layout])
            note = f"Other files in the folder are not read: {others:,}."
            return found[layout], layout, [note] if others else []
    measures = {layout.measure: own[0] for layout, own in found.items()}
    if {"r", "z"} <= measures.keys():
        raise InputError(
            f"By their names, {measures['r']} holds r and {measures['z']} holds Fisher z. "
            "Import files of one kind."
        )
    whole = [layout for layout, own in found.items() if len(own) == len(files)]
    return files, whole[0] if whole else PLAIN, []


def _is_among_its_like(files: list[Path], own: list[Path]) -> bool:
    """Whether a pattern has caught a BIDS tool's other files of the same subjects, too."""
    if len(own) == len(files) or not all(file.name.startswith("sub-") for file in files):
        return False
    return {entities(file).get("sub") for file in files} == {entities(f).get("sub") for f in own}


def _is_gretna_folder(files: list[Path], found: dict[Layout, list[Path]]) -> bool:
    """Whether every subject is there in the same kinds, and all else is GRETNA's time courses."""
    subjects = [{file.name[1:] for file in own} for own in found.values()]
    own = {file for some in found.values() for file in some}
    return all(some == subjects[0] for some in subjects) and all(
        file in own or file.name in subjects[0] or file.suffix != ".txt" for file in files
    )
