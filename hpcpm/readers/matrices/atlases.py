"""What is known of each node: from the Shen atlas, a node table or a label image."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import platformdirs

from hpcpm.errors import InputError
from hpcpm.readers.files import reading
from hpcpm.readers.matrices.checks import are_node_names, reordering
from hpcpm.readers.matrices.node_files import read_node_table
from hpcpm.readers.matrices.node_names import SIDES, names_and_areas, shown_by_names
from hpcpm.readers.matrices.node_tables import NodeTable
from hpcpm.readers.tabular.read import read_table
from hpcpm.readers.tabular.table import Dialect, Table
from hpcpm.store.reading import absolute

SHEN = "shen268"
SHEN_URL = (
    "https://raw.githubusercontent.com/bioimagesuiteweb/bisweb/"
    "0325420389c7cf8e7e844b8633ca0ed0a1b17ff9/web/images/"
)
SHEN_FILES = {
    "shen.json": "f1246b3dceb545d628da2d7568ce9391594aee60d5e3d5927cca2519e923a0f9",
    "atlases/humanmni.json": "0461bbf80ea1c7ddeb129adc09cadb181116235635804ab0bb27a523950d1876",
}
IMAGES = (".nii", ".nii.gz")
# The share of a table's labels that its image may lack, as AAL3's does.
_UNUSED_LABELS = 0.03
# The share of nodes whose sides may disagree, since a centre near the midline can cross it.
_CROSSED_SIDES = 0.1
# A centre within so many mm of the midline has no side.
_MIDLINE_MM = 1


@dataclass(frozen=True)
class Atlas:
    name: str
    size: int
    #: ``node_name``, ``node_x`` and so on: those that are known.
    variables: dict[str, np.ndarray]
    #: The label image, if one was given.
    image: Path | None = None
    #: Each node's label in an image, where it is known.
    numbers: tuple[float, ...] = ()
    #: Other names, by which files may know the nodes.
    aliases: tuple[np.ndarray, ...] = ()
    notes: tuple[str, ...] = ()

    def take(self, nodes: list[int]) -> Self:
        return replace(
            self,
            size=len(nodes),
            variables={name: values[nodes] for name, values in self.variables.items()},
            numbers=tuple(self.numbers[node] for node in nodes) if self.numbers else (),
            aliases=tuple(names[nodes] for names in self.aliases),
        )


def read_atlas(source: pd.DataFrame | list[Path], dialect: Dialect) -> Atlas:
    """Read one description of the nodes, or join a label image to a table of them."""
    if isinstance(source, pd.DataFrame):
        return _from_table(read_table(source, dialect=dialect))
    files = [
        path if str(path).lower() == SHEN else absolute(path, follow_links=False) for path in source
    ]
    images = [file for file in files if file.name.lower().endswith(IMAGES)]
    json_files = [file for file in files if file.suffix.lower() == ".json"]
    atlases = [_from_json(json_files)] if json_files else []
    for file in files:
        if str(file).lower() == SHEN:
            atlases.append(_from_json(download_shen()))
        elif file.is_dir():
            atlases.append(_from_json([file / Path(name).name for name in SHEN_FILES]))
        elif not file.exists():
            raise InputError(f"The atlas {str(file)!r} is neither {SHEN!r} nor a file.")
        elif file not in images + json_files:
            atlases.append(_from_table(read_node_table(file, dialect)))
    if len(atlases) > 1 or len(images) > 1:
        raise InputError("`atlas` takes one description of the nodes, and one label image.")
    if not images:
        return atlases[0]
    image = _from_image(images[0])
    if not atlases:
        return image
    table = atlases[0]
    unused = table.size - image.size
    if 0 < unused <= _UNUSED_LABELS * table.size and set(image.numbers) <= set(table.numbers):
        table = table.take([table.numbers.index(number) for number in image.numbers])
        note = f"The atlas's rows for {unused} labels that its image lacks are left out."
        table = replace(table, notes=(*table.notes, note))
    if image.size != table.size:
        raise InputError(
            f"{image.name} has {image.size} labels, but {table.name} has {table.size}."
        )
    return replace(table, variables=image.variables | table.variables, image=image.image)


def node_variables(
    names: list[str] | None, atlas: Atlas | None, notes: list[str]
) -> dict[str, np.ndarray]:
    """The atlas in the order of the files' own nodes, with whatever their names add to it."""
    if atlas:
        notes += atlas.notes
        known = [atlas.variables.get("node_name", np.empty(0)), *atlas.aliases]
        orders = (reordering(own.tolist(), names) for own in known) if names else ()
        if order := next(filter(None, orders), None):
            notes.append("The atlas is matched to the nodes by name.")
            return atlas.take(order).variables
    variables = dict(atlas.variables) if atlas else {}
    if not (names and are_node_names(names)):
        return variables
    theirs = {"node_name": np.array(names, object)} | shown_by_names(names)
    if atlas and "node_side" in theirs and "node_side" in variables:
        sides = theirs["node_side"], variables["node_side"]
        crossed = (sides[0] != sides[1]) & (sides[0] != "") & (sides[1] != "")
        if crossed.mean() > _CROSSED_SIDES:
            node = crossed.argmax()
            raise InputError(
                f"Node {node + 1} is {names[node]!r} in the files, but {atlas.name} has it on the "
                f"{sides[1][node]}. Give an atlas in the files' order, or with their names."
            )
    return theirs | variables


def download_shen() -> list[Path]:
    """The two files of the Shen atlas, downloaded once and checked on every use."""
    import pooch

    folder = platformdirs.user_cache_path("hpcpm") / SHEN
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return [
            Path(pooch.retrieve(SHEN_URL + name, checksum, Path(name).name, folder))
            for name, checksum in SHEN_FILES.items()
        ]
    except (OSError, ValueError) as error:
        reason = "a file has the wrong checksum" if "hash" in str(error) else type(error).__name__
        raise InputError(
            f"Can't download the Shen atlas ({reason}). On a machine with a network, fetch "
            f"{' and '.join(SHEN_URL + name for name in SHEN_FILES)}. "
            f"Put both in {folder}, or pass their folder as `atlas`."
        ) from error


def _from_json(files: list[Path]) -> Atlas:
    """BioImage Suite's nodes, whose attributes index the lists of labels in a second file."""
    content = {}
    for file in files:
        with reading(file):
            content.update(json.loads(file.read_bytes()))
    if not {"rois", "labels"} <= content.keys():
        raise InputError("An atlas in JSON needs both shen.json and humanmni.json.")
    with reading(files[0]):
        nodes, lists = content["rois"], content["labels"]["data"]
        lobes, areas, networks = (
            np.array([lists[at]["labels"].get(str(node["attr"][at]), "") for node in nodes], object)
            for at in (0, 3, 4)
        )
        variables = {
            "node_lobe": np.array([lobe[2:] for lobe in lobes], object),
            "node_side": np.array([SIDES.get(lobe[:1].lower(), "") for lobe in lobes], object),
            "node_network": networks,
            **names_and_areas(areas),
            **{f"node_{axis}": np.array([node[axis] for node in nodes], float) for axis in "xyz"},
        }
    return Atlas(SHEN if len(nodes) == 268 else files[0].stem, len(nodes), variables)


def _from_table(table: Table) -> Atlas:
    nodes = NodeTable(table)
    return Atlas(
        Path(table.name).stem,
        len(nodes.table),
        nodes.variables,
        numbers=nodes.numbers,
        aliases=nodes.aliases,
        notes=tuple(nodes.notes),
    )


def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A label image's whole numbers, and its affine."""
    import nibabel

    with reading(path):
        image = nibabel.squeeze_image(nibabel.load(path))
        labels = np.nan_to_num(np.asarray(image.dataobj))
    if labels.ndim != 3 or not np.allclose(labels, labels.round(), 0, 1e-3) or labels.max() < 1:
        raise InputError(f"{path} is not a label image: one volume, with a number for each parcel.")
    return labels.round().astype(np.int32), image.affine


def _from_image(path: Path) -> Atlas:
    """Nodes in the order of their labels, each at its centre of mass."""
    labels, affine = read_labels(path)
    voxels = np.argwhere(labels > 0)
    numbers, nodes, sizes = np.unique(labels[labels > 0], return_inverse=True, return_counts=True)
    centres = np.array([np.bincount(nodes, along) / sizes for along in voxels.T])
    x, y, z = (affine[:3, :3] @ centres + affine[:3, 3:]).round(2)
    sides = np.select([x < -_MIDLINE_MM, x > _MIDLINE_MM], ["left", "right"], "").astype(object)
    variables = {"node_x": x, "node_y": y, "node_z": z, "node_side": sides}
    return Atlas(
        path.name.partition(".nii")[0], len(sizes), variables, path, tuple(numbers.tolist())
    )
