"""Atlases' tables in the forms that their authors publish, with made-up places."""

import nibabel
import numpy as np
import pandas as pd
import pytest

import hpcpm
from hpcpm import InputError
from tests.readers.samples import correlations, notes, write_each

R = correlations(nodes=4)
PLACES = [(-31, -42.5, -20), (-8, 12, 55), (33, -40, -18), (9, 14, 57)]
SIDES = ["left", "left", "right", "right"]
SCHAEFER = [f"7Networks_{side}_{part}" for side in ("LH", "RH") for part in ("Vis_1", "Cont_PFC_2")]
AAL = ["Fusiform_L", "Supp_Motor_Area_L", "Cerebelum_6_R", "Cingulum_Mid_R"]
WORDS = ["Left Frontal lobe", "Left Area 4", "Right Gyrus, anterior", "Right Area 4"]
NETWORKS = ["Vis", "Cont"] * 2
LOBES = ["Occipital", "Frontal", "Cerebellum", "Limbic"]


def lines(form, names, head=""):
    fields = zip(range(1, 5), names, PLACES, "LLRR", NETWORKS, strict=True)
    return head + "".join(
        form.format(n=n, name=name, x=x, y=y, z=z, s=s, net=net, i=90 - x, j=y + 126, k=z + 72)
        + "\n"
        for n, name, (x, y, z), s, net in fields
    )


#: Each file's name, its text, and what it gives besides the sides.
PUBLISHED = {
    "Centroid_RAS.csv": (
        lines("{n},{name},{x},{y},{z}", SCHAEFER, "ROI Label,ROI Name,R,A,S\n"),
        {"name": SCHAEFER, "network": NETWORKS, "x": None},
    ),
    "order.txt": (
        lines("{n}\t{name}\t120\t18\t13{n}\t0", SCHAEFER),
        {"name": SCHAEFER, "network": NETWORKS},
    ),
    "order_info.txt": (
        lines("{name}\n{n} 120 18 131 255", SCHAEFER),
        {"name": SCHAEFER, "network": NETWORKS},
    ),
    "Glasser_dseg.tsv": (
        lines(
            "{n}\t{name}\tp{n}\t{net}\tx", WORDS, "index\tlabel\tcifti_label\tcommunity_yeo\tb\n"
        ),
        {"name": WORDS, "network": NETWORKS},
    ),
    "UniqueRegionList.csv": (
        lines("{name},{s},{n},{i},{j},{k}", "abcd", "regionName,LR,regionID,x-cog,y-cog,z-cog\n"),
        {"name": list("abcd"), "x": None},
    ),
    "Parcels.csv": (
        lines(
            "{n},{s},80.5,{x} {y} {z},{net}", "abcd", "ParcelID,Hem,Area,Centroid (MNI),Community\n"
        ),
        {"network": NETWORKS, "x": None},
    ),
    "aal.nii.txt": (lines("{n} {name} 200{n}", AAL), {"name": AAL, "lobe": LOBES}),
    "ROI_MNI_V4.txt": (lines("F{n}{s}\t{name}\t200{n}", AAL), {"name": AAL, "lobe": LOBES}),
    "AAL.xml": (
        "<atlas><data>"
        + lines("<label><index>200{n}</index><name>{name}</name></label>", AAL)
        + "</data></atlas>",
        {"name": AAL, "lobe": LOBES},
    ),
    "FSL-labels.xml": (
        '<atlas><header><type>Label</type></header><data><label index="0">Unclassified</label>'
        + lines('<label index="{n}">{name}</label>', AAL)
        + "</data></atlas>",
        {"name": AAL, "lobe": LOBES},
    ),
    "AAL_dseg.tsv": (
        lines("{n}\t{name}", AAL, "index\tname\n0\tBackground\n"),
        {"name": AAL, "lobe": LOBES},
    ),
    "LUT.txt": (
        lines(
            "{n}   {name}   20 30 40 0", AAL, "#No. Label Name: R G B A\n\n0  Unknown  0 0 0 0\n"
        ),
        {"name": AAL, "lobe": LOBES},
    ),
    "fs_default.txt": (
        lines(
            "{n}   {s}.{net}  {name}   20 30 40 255", AAL, "# MRtrix\n\n0  ???   Unknown  0 0 0 0\n"
        )
        + "4   R.Cont  Cingulum_Mid_R-Proper   20 30 40 255\n",
        {"name": AAL, "lobe": LOBES},
    ),
    "Kong2022_order.txt": (
        lines(
            "{n}\t{name}", [name.replace("7Net", "17net") for name in SCHAEFER], "0\tUnclassified\n"
        ),
        {"name": [name.replace("7Net", "17net") for name in SCHAEFER], "network": NETWORKS},
    ),
    "allInfo.txt": (
        lines("{x} {y} {z} 5 {n} {net} {s}", "abcd", "x y z radius netWorkbenchLabel netName LR\n"),
        {"network": NETWORKS, "x": None},
    ),
    "viewer.node": (
        lines("{x}\t{y}\t{z}\t1\t2.5\t{name}", SCHAEFER, "# Four nodes\n"),
        {"name": SCHAEFER, "network": NETWORKS, "x": None},
    ),
    "titled.csv": (
        lines("{n};{name};{x};{y};{z}", AAL, "Our atlas;;;;\n;;;;\n").replace(".", ","),
        {"name": AAL, "lobe": LOBES, "x": None},
    ),
    "spaces.txt": (lines("{n} {name}", WORDS), {"name": WORDS}),
    "names.txt": (lines("{name}", WORDS), {"name": WORDS}),
    "names_and_places.csv": (
        lines("{name},{x},{y},{z}", AAL),
        {"name": AAL, "lobe": LOBES, "x": None},
    ),
}


@pytest.mark.parametrize("file", PUBLISHED)
def test_a_published_table_gives_all_that_it_holds(file, tmp_path):
    text, expected = PUBLISHED[file]
    (tmp_path / file).write_text(text)
    dataset = hpcpm.import_connectomes(R, atlas=tmp_path / file, missing=[-8])
    expected = expected | {"side": SIDES}
    if "x" in expected:
        expected |= zip("xyz", map(list, zip(*PLACES, strict=True)), strict=True)
    found = {name[5:]: dataset[name].values.tolist() for name in dataset if "node_" in name}
    assert found == expected


def test_bare_coordinates_are_read_and_other_numbers_refused(tmp_path):
    np.savetxt(path := tmp_path / "nodes.txt", PLACES)
    assert hpcpm.import_connectomes(R, atlas=path)["node_z"].values.tolist() == [-20, 55, -18, 57]
    np.savetxt(path, np.array(PLACES)[:, :2])
    with pytest.raises(InputError, match="has no header"):
        hpcpm.import_connectomes(R, atlas=path)
    path.write_text("x y\n" + path.read_text())
    assert hpcpm.import_connectomes(R, atlas=path)["node_y"].values[0] == -42.5


def test_brainnets_nodes_may_have_no_names(tmp_path):
    (path := tmp_path / "a.node").write_text(lines("{x} {y} {z} 1 1 -", "abcd"))
    dataset = hpcpm.import_connectomes(R, atlas=path)
    assert dataset["node_x"].values[0] == -31
    assert "node_name" not in dataset
    path.write_text("name\n")
    with pytest.raises(InputError, match="no rows"):
        hpcpm.import_connectomes(R, atlas=path)


def test_columns_that_are_not_used_are_named():
    table = pd.DataFrame({"name": WORDS, "colour": "red", "volume": [4, 3, 2, 1]})
    assert "Not used: 'colour', 'volume'" in notes(hpcpm.import_connectomes(R, atlas=table))


def test_a_first_node_numbered_0_is_no_background():
    table = pd.DataFrame({"index": range(4), "name": WORDS})
    assert hpcpm.import_connectomes(R, atlas=table)["node_name"].values.tolist() == WORDS


def test_an_atlas_with_the_sides_the_other_way_round(tmp_path):
    names = ["R_V1_ROI", "R_MT_ROI", "L_V1_ROI", "L_MT_ROI"]
    write_each(tmp_path, "{}.csv", R, lambda path, m: pd.DataFrame(m, names, names).to_csv(path))
    table = pd.DataFrame({"name": ["V1_L", "MT_L", "V1_R", "MT_R"], "x": [-9, -44, 10, 45]})
    with pytest.raises(InputError, match=r"Node 1 is 'R_V1_ROI' in the files, but .* on the left"):
        hpcpm.import_connectomes(tmp_path, atlas=table)
    for atlas in table.iloc[[2, 3, 0, 1]], table.assign(cifti_label=names[2:] + names[:2]):
        assert hpcpm.import_connectomes(tmp_path, atlas=atlas)["node_x"].values[1] == 45


def test_a_table_may_list_a_few_labels_that_its_image_lacks(tmp_path):
    labels = np.delete(np.arange(1, 41, dtype=np.int16), 5).reshape(13, 3, 1).repeat(2, axis=2)
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), image := tmp_path / "labels.nii")
    matrices, table = correlations(2, 39), tmp_path / "labels.txt"
    table.write_text("".join(f"{n} p{n}\n" for n in range(1, 41)))
    assert hpcpm.import_connectomes(matrices, atlas=[image, table])["node_name"].values[5] == "p7"
    table.write_text("".join(f"{n} p{n}\n" for n in range(1, 81)))
    with pytest.raises(InputError, match="has 39 labels, but labels has 80"):
        hpcpm.import_connectomes(matrices, atlas=[image, table])
