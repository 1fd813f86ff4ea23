"""What published atlases say in their nodes' names: the side, the network or the lobe."""

import re
from collections.abc import Sequence

import numpy as np

SIDES = {"l": "left", "lh": "left", "left": "left", "r": "right", "rh": "right", "right": "right"}
_SCHAEFER = re.compile(r"\d+[Nn]etworks_[LR]H_([A-Za-z]+)_.*")
# How AAL's names begin, in all three versions.
_AAL_LOBES = {
    "Frontal": "Precentral|Frontal_|Rolandic_|Supp_Motor|Olfactory|Rectus|OFC[a-z]|Paracentral_",
    "Insula": "Insula",
    "Limbic": "Cingul(um|ate)_|ACC_|Hippocampus|ParaHippocampal|Amygdala",
    "Occipital": "Calcarine|Cuneus|Lingual|Occipital_|Fusiform",
    "Parietal": "Postcentral|Parietal_|SupraMarginal|Angular|Precuneus",
    "Subcortical": "Caudate|Putamen|Pallidum|Thal(amus)?_|N_Acc",
    "Temporal": "Heschl|Temporal_",
    "Cerebellum": "Cerebell?um_|Vermis_",
    "Brainstem": "VTA_|SN_p|Red_N|LC_|Raphe_",
}


def shown_by_names(names: Sequence[str]) -> dict[str, np.ndarray]:
    """The variables that most of the names give. Where one doesn't, it has ""."""
    variables: dict[str, list[str]] = {
        "node_side": list(map(_side, names)),
        "node_network": list(map(_schaefer_network, names)),
        "node_lobe": list(map(_aal_lobe, names)),
    }
    # Other atlases share some of AAL's names, so nearly all must be its own.
    least = {"node_side": 0.5, "node_network": 0.5, "node_lobe": 0.95}
    return {
        variable: np.array(values, object)
        for variable, values in variables.items()
        if np.mean(list(map(bool, values))) >= least[variable]
    }


def _side(name: str) -> str:
    sides = {SIDES.get(word) for word in re.split(r"[\W_]+", name.casefold())}
    return "" if len(found := list(filter(None, sides))) != 1 else found[0]


def _schaefer_network(name: str) -> str:
    return found[1] if (found := _SCHAEFER.fullmatch(name)) else ""


def _aal_lobe(name: str) -> str:
    return next((lobe for lobe, start in _AAL_LOBES.items() if re.match(start, name)), "")


def names_and_areas(areas: np.ndarray) -> dict[str, np.ndarray]:
    """``OrbFrontal (11)`` holds a name and a Brodmann area, and ``Caudate`` only a name."""
    parts = [re.fullmatch(r"(.*?) ?(?:\(?(\d+)\)?)?", area, re.DOTALL) for area in areas]
    names, numbers = np.array([part.groups("") for part in parts if part], object).T
    return {"node_name": names, "node_brodmann": numbers} if any(names) else {}
