"""Streamline counts, as tractography's tools write them."""

import csv

import numpy as np
import pytest
import scipy.io

import hpcpm
from hpcpm import InputError
from tests.readers.samples import IDS, NODE_NAMES, UPPER, R, Z, advice, write_each

COUNTS = np.abs(Z * 400).round() * (np.abs(Z) > 0.05) + 9 * np.eye(12)
TRACED = "{}_dwi.src.gz.gqi.1.25.fib.gz.AAL2.count.pass"


def mrtrix(path, matrix):
    comment = "command_history: tck2connectome a.tck, b.mif out.csv  (version=3.0.4)"
    np.savetxt(path, np.triu(matrix), "%g", ",", header=comment)


def dsi_studio(path, matrix, names=("connectivity",)):
    text = np.frombuffer("".join(f"{name}\n" for name in NODE_NAMES).encode(), np.uint8)
    matrices = {name: (matrix / n).astype(np.float32) for n, name in enumerate(names, start=1)}
    scipy.io.savemat(path, matrices | {"name": text}, format="4")


def connectogram(path, matrix):
    sums = (2 * matrix.sum(axis=0)).astype(int)
    rows = [["data", "data", *sums], ["data", "data", *NODE_NAMES]]
    rows += [[sums[at], NODE_NAMES[at], *row] for at, row in enumerate(matrix.astype(int))]
    path.write_text("".join("".join(f"{cell}\t" for cell in row) + "\n" for row in rows))


def qsirecon(path, matrix):
    variables = {"command": "tck2connectome"}
    for atlas, size in ("atlas_A", 4), ("atlas_A_12", 12):
        variables[f"{atlas}_region_ids"] = np.arange(1, size + 1)
        variables[f"{atlas}_region_labels"] = np.array(["first", *NODE_NAMES[1:size]])
        variables[f"{atlas}_radius2_count_connectivity"] = matrix[:size, :size] / 1000
    scipy.io.savemat(path, variables, long_field_names=True)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("{}_connectome.csv", mrtrix),
        (TRACED + ".connectivity.mat", dsi_studio),
        (TRACED + ".connectogram.txt", connectogram),
    ],
)
@pytest.mark.parametrize("subjects", [1, 7])
def test_counts_are_stored_as_they_are(name, write, subjects, tmp_path):
    write_each(tmp_path, name, COUNTS[:subjects], write, IDS[:subjects])
    dataset = hpcpm.import_connectomes(tmp_path)
    np.testing.assert_array_equal(dataset["connectivity"], COUNTS[:subjects, *UPPER])
    assert (dataset["subject"].values.tolist(), dataset.attrs["measure"]) == (
        IDS[:subjects],
        "other",
    )
    assert write is mrtrix or dataset["node_name"].values.tolist() == NODE_NAMES


def test_dsi_studios_kinds_are_not_taken_for_subjects(tmp_path):
    ids = [str(1001 + n) for n in range(7)]
    write_each(tmp_path, TRACED + ".connectivity.mat", COUNTS, dsi_studio, ids)
    write_each(tmp_path, TRACED.replace("count", "qa") + ".connectivity.mat", R, dsi_studio, ids)
    write_each(tmp_path, TRACED + ".network_measures.txt", R, ids=ids)
    given = advice("entities", hpcpm.import_connectomes, tmp_path)
    dataset = hpcpm.import_connectomes(tmp_path, **given)
    assert dataset["subject"].values.tolist() == ids
    np.testing.assert_array_equal(dataset["connectivity"], COUNTS[:, *UPPER])


def test_nor_are_its_measures_in_names_without_pass_or_end(tmp_path):
    ids = [str(1001 + n) for n in range(7)]
    for measure, matrices in ("count", COUNTS), ("mean_length", COUNTS + 1):
        name = f"{{}}.qsdr.fz.tt.gz.AAL3.{measure}.connectogram.txt"
        write_each(tmp_path, name, matrices, connectogram, ids)
    given = advice("entities", hpcpm.import_connectomes, tmp_path)
    assert hpcpm.import_connectomes(tmp_path, **given)["subject"].values.tolist() == ids


@pytest.mark.parametrize(
    ("name", "write", "variable", "divisor"),
    [
        (
            "{}.tt.gz.AAL2.connectivity.mat",
            lambda path, m: dsi_studio(path, m, ("number of tracts r2r", "qa r2r")),
            "qa r2r",
            2,
        ),
        (
            "{0}/dwi/{0}_space-T1w_connectivity.mat",
            qsirecon,
            "atlas_A_12_radius2_count_connectivity",
            1000,
        ),
    ],
)
def test_one_of_a_files_matrices_is_chosen(name, write, variable, divisor, tmp_path):
    write_each(tmp_path, name, COUNTS, write)
    with pytest.raises(InputError, match=f"`variable`.*'{variable}'"):
        hpcpm.import_connectomes(tmp_path)
    dataset = hpcpm.import_connectomes(tmp_path, variable=variable)
    np.testing.assert_allclose(dataset["connectivity"], COUNTS[:, *UPPER] / divisor, 1e-6)
    assert dataset["node_name"].values[1:].tolist() == NODE_NAMES[1:]
    assert dataset["node_name"].values[0] in ("first", NODE_NAMES[0])


def spelled(form, separator, marks=",."):
    """A writer, whose ``marks`` are those of thousands and of decimals."""

    def write(path, matrix):
        rows = ([format(n, form).translate(str.maketrans(",.", marks)) for n in r] for r in matrix)
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(rows)

    return write


LARGE = (1000 + 7 * COUNTS) * (1 - np.eye(12))
SPELLINGS = [("\t", ",."), ("\t", ".,"), (";", ".,"), (",", ",."), (",", ".,"), (" ", ",.")]


@pytest.mark.parametrize(("separator", "marks"), SPELLINGS)
@pytest.mark.parametrize(
    ("matrices", "form"),
    [
        (7 * COUNTS + 2997 * np.eye(12), ",.0f"),  # 973 beside 3,060
        (1000 * LARGE, ",.0f"),  # 1,063,000
        (LARGE + 0.5, ",.1f"),
        (LARGE / 1000, ".3f"),  # 0.000 beside 1.063
        (R.round(3), ".3f"),
        (R.round(3), "g"),
    ],
)
def test_a_mark_is_read_as_the_other_numbers_show(matrices, form, separator, marks, tmp_path):
    write_each(tmp_path, "{}.txt", matrices, spelled(form, separator, marks))
    wrong = marks[0]  # as the table of phenotypes may need
    dataset = hpcpm.import_connectomes(tmp_path, measure="other", decimal=wrong)
    np.testing.assert_allclose(dataset["connectivity"], matrices[:, *UPPER], 1e-6)


@pytest.mark.parametrize(("separator", "marks"), SPELLINGS)
@pytest.mark.parametrize("is_stack", [False, True])
def test_counts_that_all_have_a_mark_are_asked_about(separator, marks, is_stack, tmp_path):
    write = spelled(",.0f", separator, marks)
    if is_stack:
        write(tmp_path / "all.txt", LARGE.reshape(7, -1))
    else:
        write_each(tmp_path, "{}.txt", LARGE, write)
    with pytest.raises(InputError, match=r"decimals or thousands.*decimal="):
        hpcpm.import_connectomes(tmp_path, measure="other")
    for decimal, scale in (marks[1], 1), (marks[0], 1000):
        dataset = hpcpm.import_connectomes(tmp_path, measure="other", decimal=decimal)
        np.testing.assert_allclose(dataset["connectivity"], LARGE[:, *UPPER] / scale, 1e-6)


def test_correlations_under_dsi_studios_names_are_still_r(tmp_path):
    names = np.array(NODE_NAMES, object)
    write_each(
        tmp_path, "{}.mat", R, lambda p, m: scipy.io.savemat(p, {"connectivity": m, "name": names})
    )
    assert hpcpm.import_connectomes(tmp_path).attrs["measure"] == "z"


def test_a_binary_graph_is_not_r_and_counts_dont_mix_with_z():
    graphs = (COUNTS > 0).astype(float)
    np.testing.assert_array_equal(
        hpcpm.import_connectomes(graphs)["connectivity"], graphs[:, *UPPER]
    )
    with pytest.raises(InputError, match=r"is z .*, but subject 7 in the array is other"):
        hpcpm.import_connectomes(np.concatenate([Z[:6], COUNTS[6:]]))
