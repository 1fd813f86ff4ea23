"""The awkward cases of a connectome import."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcpm
from hpcpm import InputError
from hpcpm.catalogue import find_call
from tests.readers.samples import (
    EDGES,
    IDS,
    NODE_NAMES,
    UPPER,
    R,
    Z,
    assert_same,
    correlations,
    left_out,
    notes,
    people,
    with_diagonal,
    write_each,
)

WEAK_Z = Z / 3


def imported(folder, matrices=R, table=None, name="{}.npy", ids=IDS, **options):
    return hpcpm.import_connectomes(write_each(folder, name, matrices, ids=ids), table, **options)


def replaced(matrices, place, matrix):
    return [matrix if at == place else own for at, own in enumerate(matrices)]


@given(st.permutations(range(7)), st.permutations(range(7)))
def test_the_order_of_rows_changes_nothing(files, rows):
    ids = [IDS[place] for place in files]
    dataset = hpcpm.import_connectomes(R[files], people().iloc[rows], ids=ids)
    assert dataset.identical(hpcpm.import_connectomes(R, people(), ids=IDS))
    np.testing.assert_array_equal(dataset["score"], people()["score"])


@pytest.mark.parametrize("in_files", ["sub-0027018", "0027018", "27018"])
@pytest.mark.parametrize("in_table", ["sub-0027018", "SUB_27018", "0027018", 27018, 27018.0])
def test_spellings_of_one_id(in_files, in_table, tmp_path):
    table = pd.DataFrame({"id": [5, in_table], "age": [50, 20]})
    dataset = imported(tmp_path, R[:2], table, ids=[in_files, "0000005"])
    subject = dataset.isel(subject=dataset["age"].values.argmin())
    assert subject["subject"].item() == str(in_table).removesuffix(".0")
    np.testing.assert_allclose(subject["connectivity"], EDGES[0], 1e-6)


def test_an_id_loses_its_underscore_in_a_bids_label(tmp_path):
    table = pd.DataFrame({"id": ["PNC_X7Q", "002_S_0295", "1_12"], "age": [9, 71, 30]})
    dataset = imported(tmp_path, R[:3], table, ids=["sub-002S0295", "sub-PNCX7Q", "sub-112"])
    assert dataset["age"].values.tolist() == [71, 9]
    np.testing.assert_allclose(dataset["connectivity"], EDGES[:2], 1e-6)
    assert left_out(dataset) == {"1_12": "no connectome", "sub-112": "no phenotypes"}


def test_ids_that_would_collide_stay_apart(tmp_path):
    table = pd.DataFrame({"id": ["7", "007", "07"], "age": [1, 3, 2]})
    dataset = imported(tmp_path, R[:3], table, ids=["sub-07", "sub-007", "sub-7"])
    assert dataset["age"].values.tolist() == [3, 2, 1]
    np.testing.assert_allclose(dataset["connectivity"], EDGES[[1, 0, 2]], 1e-6)


def test_an_id_that_fits_two_rows_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"who is who.*'7'.*'007', '07'"):
        imported(tmp_path, R[:2], pd.DataFrame({"id": ["007", "07", "8"]}), ids=["7", "8"])


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("fc_{}_rest.txt", ["HC_01", "ED_01", "HC_02"]),
        ("{}_fc.txt", ["NDAR_INV1A", "NDAR_INV2B", "NDAR_INV3C"]),
        ("site 1/{}/run-1/matrix.csv", ["04", "05", "16"]),
        ("z{}.txt", ["patient1", "control1", "patient2"]),
        ("{}.txt", ["rest1", "rest2", "rest3"]),
    ],
)
def test_ids_are_found_in_file_names(name, ids, tmp_path):
    dataset = imported(tmp_path, R[:3], pd.DataFrame({"id": ids, "place": range(3)}), name, ids)
    assert dataset["subject"].values.tolist() == sorted(ids)
    np.testing.assert_allclose(dataset["connectivity"], EDGES[np.argsort(ids)], 1e-6)


def test_a_folder_for_each_site_is_not_a_subject(tmp_path):
    dataset = imported(tmp_path, R[:3], ids=["leiden/a", "leiden/b", "oslo/c"], average_runs=True)
    assert dataset["subject"].values.tolist() == ["a", "b", "c"]


def test_id_pattern_settles_names_that_vary_in_two_places(tmp_path):
    names = ["20240101_12", "20240305_7"]
    table = pd.DataFrame({"id": [7, 12]})
    with pytest.raises(InputError, match="id_pattern"):
        imported(tmp_path, R[:2], table, ids=names)
    dataset = hpcpm.import_connectomes(tmp_path, table, id_pattern=r"_(\d+)\.npy")
    np.testing.assert_allclose(dataset["connectivity"], EDGES[:2], 1e-6)


def test_a_pattern_that_matches_a_file_and_its_folder_reads_it_once(tmp_path):
    write_each(tmp_path, "{}/fc.npy", R)
    assert hpcpm.import_connectomes(tmp_path / "**")["subject"].values.tolist() == IDS


def test_links_keep_their_own_names(tmp_path):
    write_each(tmp_path / ".annex", "{}", R, lambda p, m: np.savetxt(p, m), "abcdefg")
    for subject, key in zip(IDS, "abcdefg", strict=True):
        (tmp_path / f"{subject}.txt").symlink_to(tmp_path / ".annex" / key)
    assert hpcpm.import_connectomes(tmp_path)["subject"].values.tolist() == IDS


def test_subjects_on_one_side_are_left_out_counted_and_listed(tmp_path, capsys):
    dataset = imported(tmp_path, R[1:], people()[:-1], ids=IDS[1:])
    assert left_out(dataset) == {IDS[0]: "no connectome", IDS[-1]: "no phenotypes"}
    assert "Left out 1 (no phenotypes): 'sub-230'" in capsys.readouterr().err
    # A gap in one outcome costs no subject.
    assert dataset["score"].isnull().sum() == 1
    assert dataset["age"].notnull().sum() == 5


def test_a_batch_jobs_log_gets_no_ids(capsys, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    hpcpm.add_phenotypes(hpcpm.import_connectomes(R, people()[1:], ids=IDS), people()[:3])
    log = capsys.readouterr().err
    assert "Left out 1 (no phenotypes)" in log
    assert "sub-" not in log


def test_the_same_id_twice_is_refused_naming_both(tmp_path):
    with pytest.raises(InputError, match=r"'sub-007' is in both row 2 of .* and row 8 of"):
        imported(tmp_path, R, pd.concat([people(), people()[1:2]]))
    write_each(tmp_path, "{}_run-2.npy", correlations(1, seed=1), ids=IDS[:1])
    with pytest.raises(InputError, match=r"sub-002\.npy and .*sub-002_run-2\.npy.*average_runs"):
        hpcpm.import_connectomes(tmp_path)


def test_runs_are_averaged_as_z_when_asked(tmp_path):
    second = correlations(seed=1)
    second[0, 3, :] = second[0, :, 3] = np.nan
    write_each(tmp_path, "{}_run-2.npy", second)
    dataset = imported(tmp_path, name="{}_run-1.npy", average_runs=True)
    expected = np.nanmean([EDGES, np.arctanh(second[:, *UPPER])], axis=0)
    np.testing.assert_allclose(dataset["connectivity"], expected, atol=1e-6)


@pytest.mark.parametrize("decimals", [16, 4])
def test_the_same_connectome_twice_is_refused_naming_both(decimals, tmp_path):
    with pytest.raises(InputError, match=r"sub-007\.npy and .*sub-104\.npy hold the same"):
        imported(tmp_path, replaced(R, 5, R[1].round(decimals)), out=tmp_path / ".out")
    assert not (tmp_path / ".out").exists()


def test_similar_connectomes_are_not_copies():
    noise = np.random.default_rng(0).normal(scale=0.005, size=(2000, EDGES.shape[1]))
    assert hpcpm.import_connectomes(EDGES[0] + noise, edge_order="upper").sizes["subject"] == 2000


def test_without_ids_rows_are_matched_in_order_and_aloud(capsys):
    dataset = hpcpm.import_connectomes(R, people()[::-1])
    np.testing.assert_allclose(dataset["connectivity"], EDGES[::-1], 1e-6)
    assert "BY ROW ORDER" in capsys.readouterr().err
    with pytest.raises(InputError, match="7 subjects, and it has 6 rows"):
        hpcpm.import_connectomes(R, people()[1:])


def test_a_column_of_row_numbers_is_not_taken_for_ids(tmp_path):
    table = pd.DataFrame({"row": [1, 2, 3], "Proband": [3, 1, 2]})
    with pytest.raises(InputError, match="id_column"):
        imported(tmp_path, R[:3], table, ids="123")
    with pytest.raises(InputError, match="could be in 'subject', 'id'"):
        hpcpm.import_connectomes(tmp_path, table.set_axis(["id", "subject"], axis=1))
    dataset = hpcpm.import_connectomes(tmp_path, table, id_column="proband")
    assert dataset["row"].values.tolist() == [2, 3, 1]


@pytest.mark.parametrize("diagonal", [np.nan, np.inf, 0, 1])
@pytest.mark.parametrize(("matrices", "measure"), [(R, "r"), (Z, "z"), (Z, None)])
def test_the_diagonal_and_rounding_change_no_edge(matrices, measure, diagonal, tmp_path):
    matrices = with_diagonal(matrices, diagonal) + 1e-15 * np.tri(12, k=-1)
    dataset = imported(tmp_path, matrices, name="{}.txt", measure=measure)
    np.testing.assert_array_equal(dataset["connectivity"], EDGES.astype(np.float32))


@pytest.mark.parametrize(
    ("matrix", "options", "cause"),
    [
        (R[3] + 0.01 * np.eye(12, k=5), {}, "is not symmetric: row 1, column 6"),
        (np.triu(R[3], -1), {}, "is not symmetric"),
        (R[3, 1:, 1:], {}, "has 11 nodes, but"),
        (R[3, 1:], {}, "is 11 x 12, not a square"),
        (Z[3], {}, "is not r"),
        (Z[3], {"measure": "r"}, "is not r"),
        (with_diagonal(WEAK_Z[3], np.inf), {}, "is z"),
        (WEAK_Z[3], {}, "holds r or Fisher z"),
        (R[3].astype(complex), {}, "should hold real numbers"),
    ],
)
def test_one_wrong_file_is_refused_by_name(matrix, options, cause, tmp_path):
    with pytest.raises(InputError, match=rf"sub-011\.npy {cause}"):
        imported(tmp_path / "in", replaced(R, 3, matrix), out=tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(("diagonal", "measure"), [(1, None), (1, "z"), (0, None)])
def test_an_r_file_among_z_files_is_refused(diagonal, measure, tmp_path):
    with pytest.raises(InputError, match=r"sub-011\.npy"):
        imported(tmp_path, replaced(Z, 3, with_diagonal(R[3], diagonal)), measure=measure)


@pytest.mark.parametrize("matrices", [WEAK_Z, with_diagonal(R, 0), np.abs(Z) * 500])
def test_a_measure_that_cant_be_told_is_asked_for(matrices):
    with pytest.raises(InputError, match="Pass measure="):
        hpcpm.import_connectomes(matrices)


def test_one_subject_settles_a_stack():
    stack = np.concatenate([WEAK_Z[:6], Z[6:]])
    np.testing.assert_allclose(
        hpcpm.import_connectomes(stack)["connectivity"], stack[:, *UPPER], 1e-6
    )


def test_z_is_never_transformed_twice(tmp_path):
    dataset = imported(tmp_path, WEAK_Z, name="z{}.txt")
    np.testing.assert_allclose(dataset["connectivity"], EDGES / 3, 1e-6)
    with pytest.raises(InputError, match=r"is not r \(by its name\)"):
        hpcpm.import_connectomes(tmp_path, measure="r")


def test_vectors_need_their_edge_order():
    with pytest.raises(InputError, match="edge_order="):
        hpcpm.import_connectomes(EDGES, measure="z")


@pytest.mark.parametrize("blank", [0, np.nan])
def test_a_flat_node_is_missing_and_counted(blank, tmp_path):
    matrices = R.copy()
    matrices[2, 4, :] = matrices[2, :, 4] = blank
    matrices[3, 0, 5] = matrices[3, 5, 0] = 0  # one edge can be a true zero
    dataset = imported(tmp_path, matrices)
    touches = (UPPER[0] == 4) | (UPPER[1] == 4)
    np.testing.assert_array_equal(
        dataset["connectivity"].isnull(), np.outer(np.arange(7) == 2, touches)
    )
    assert dataset["flat_node_id"].values.tolist() == [IDS[2]]
    assert "11 of the 66 edges are missing" in notes(dataset)


@pytest.mark.parametrize("nodes", [[0], [5], [11], [0, 1, 10, 11]])
@pytest.mark.parametrize("style", [{"header": False}, {"header": NODE_NAMES, "sep": "\t"}])
@pytest.mark.parametrize("subjects", [1, 7])
def test_a_row_of_empty_cells_is_a_node(nodes, style, subjects, tmp_path):
    matrices = R[:subjects].copy()
    matrices[:, nodes, :] = matrices[:, :, nodes] = np.nan
    for subject, matrix in zip(IDS, matrices, strict=False):
        pd.DataFrame(matrix).to_csv(tmp_path / f"{subject}.csv", index=False, **style)
    found = hpcpm.import_connectomes(tmp_path)["connectivity"]
    np.testing.assert_allclose(found, np.arctanh(matrices[:, *UPPER]), 1e-6)


@pytest.mark.parametrize(("end", "place"), [("", 0), ("", 12), ("", 5), (",", 5)])
def test_an_empty_row_with_no_empty_column_is_none(end, place, tmp_path):
    def write(path, matrix):
        rows = [",".join(map(str, row)) + end for row in matrix]
        path.write_text("\n".join([*rows[:place], "," * 11 + end, *rows[place:]]))

    dataset = hpcpm.import_connectomes(write_each(tmp_path, "{}.csv", R, write))
    np.testing.assert_allclose(dataset["connectivity"], EDGES, 1e-6)


@pytest.mark.parametrize("odd", [0, 8])
def test_every_broken_file_is_named_at_once(odd, tmp_path):
    matrices, ids = list(correlations(40)), [f"sub-{n:02}" for n in range(40)]
    matrices[odd] = matrices[odd][1:, 1:]
    matrices[20], matrices[39] = Z[0], matrices[39] + np.eye(12, k=1) / 9
    write_each(tmp_path, "{}.npy", matrices, ids=ids)
    (tmp_path / "sub-05.npy").write_bytes(b"")
    with pytest.raises(InputError, match="4 files can't be used") as refusal:
        hpcpm.import_connectomes(tmp_path)
    blamed = [int(re.search(r"sub-(\d+)", line)[1]) for line in str(refusal.value).split("\n")[1:]]
    assert blamed == sorted([odd, 5, 20, 39])


def test_a_fault_of_every_file_is_said_once(tmp_path):
    write_each(tmp_path, "{}.npy", correlations(40)[:, *UPPER], ids=range(40))
    with pytest.raises(InputError, match=r"^[^\n]*edge_order=[^\n]* The next 19 files fail too"):
        hpcpm.import_connectomes(tmp_path)


def test_a_perfect_correlation_is_missing_and_not_infinite():
    matrices = R.copy()
    matrices[0, 0, 1] = matrices[0, 1, 0] = 1
    values = hpcpm.import_connectomes(matrices)["connectivity"].values
    assert np.argwhere(~np.isfinite(values)).tolist() == [[0, 0]]
    assert np.isnan(values[0, 0])


def test_other_measures_are_stored_as_they_are():
    counts = np.abs(Z * 40).astype(int)
    counts[0, 3, :] = counts[0, :, 3] = 0
    dataset = hpcpm.import_connectomes(counts, measure="other")
    np.testing.assert_array_equal(dataset["connectivity"], counts[:, *UPPER])
    assert dataset.attrs["measure"] == "other"


@pytest.mark.parametrize("label", ["Total", "MEAN", "Grand total"])
def test_a_summary_row_is_no_subject(tmp_path, label):
    table = pd.DataFrame(EDGES, pd.Index(IDS, name="id")).add_prefix("e")
    table.loc[label] = table.mean()
    table.to_csv(tmp_path / "all.csv")
    dataset = hpcpm.import_connectomes(tmp_path / "all.csv", measure="z", edge_order="upper")
    assert list(dataset["subject"]) == sorted(IDS)
    assert list(dataset["left_out_id"]) == [label]


def test_a_stray_column_does_not_turn_subjects_into_edges():
    table = np.random.default_rng(0).normal(size=(66, 190 + 1))
    options = {"measure": "z", "edge_order": "upper"}
    with pytest.raises(InputError, match="rows of 191 numbers"):
        hpcpm.import_connectomes(table, **options)
    for named in {"ids": [f"s{n:03}" for n in range(191)]}, {"phenotypes": pd.DataFrame(table.T)}:
        dataset = hpcpm.import_connectomes(table, **named, **options)
        np.testing.assert_allclose(dataset["connectivity"], table.T, 1e-6)


def test_the_users_array_is_not_changed():
    vectors = R[:, *UPPER].copy()
    hpcpm.import_connectomes(vectors, measure="r", edge_order="upper")
    np.testing.assert_array_equal(vectors, R[:, *UPPER])


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pkl", "pickle.npy", "pickle.npz"])
@pytest.mark.parametrize("copies", [1, 2])
def test_nothing_is_unpickled(name, copies, tmp_path):
    objects = np.array([Marker(tmp_path / "ran")])
    files = [tmp_path / f"{copy}{name}" for copy in range(copies)]
    for file in files:
        if name in ("a.npy", "a.npz"):
            (np.save if name == "a.npy" else np.savez)(file, objects)
        else:
            file.write_bytes(pickle.dumps(objects))
    with pytest.raises(InputError, match=re.escape(name)):
        hpcpm.import_connectomes(files)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ending", [".mat", ".npy", ".txt"])
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_truncated_file_is_named(ending, keep, tmp_path):
    file = write_each(tmp_path, "{}" + ending, R) / f"{IDS[4]}{ending}"
    file.write_bytes(file.read_bytes()[: int(keep * file.stat().st_size)])
    with pytest.raises(InputError, match=file.name):
        hpcpm.import_connectomes(tmp_path)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((2, 5001, 5001), "5,001 nodes. The limits"), ((1_000_001, 3, 3), "The limit is 1,000,000")],
)
def test_sizes_past_the_limits_are_refused(shape, cause):
    with pytest.raises(InputError, match=cause):
        hpcpm.import_connectomes(np.broadcast_to(np.float32(0.5), shape), measure="r")


def test_a_source_that_isnt_there(tmp_path):
    with pytest.raises(InputError, match="no files at"):
        hpcpm.import_connectomes(tmp_path / "fc" / "*.mat")


def test_the_table_may_lie_among_the_matrices(tmp_path):
    people().to_csv(tmp_path / "people.csv", index=False)
    dataset = imported(tmp_path, R, tmp_path / "people.csv", "{}.csv")
    assert_same(dataset, hpcpm.import_connectomes(R, people()))


def test_check_finds_faults_and_writes_nothing(tmp_path):
    options = {"source": R, "phenotypes": people(), "out": tmp_path / "out.zarr"}
    call = find_call("import_connectomes")
    assert "7 subjects with 12 nodes" in call.check(call.parse(options)).work
    with pytest.raises(InputError, match="Did you mean 'age'"):
        call.check(call.parse(options | {"derive": {"older": "aeg + 1"}}))
    assert not list(tmp_path.iterdir())


def test_two_tables_of_one_name_are_not_taken_for_data(tmp_path):
    write_each(tmp_path, "{}.npy", R)
    tables = {"people": people(), "nodes": pd.DataFrame({"name": list("abcdefghijkl")})}
    for folder, table in tables.items():
        (tmp_path / folder).mkdir()
        table.assign(notes="none").to_csv(tmp_path / folder / "info.csv", index=False)
    dataset = hpcpm.import_connectomes(
        tmp_path, tmp_path / "people/info.csv", atlas=tmp_path / "nodes/info.csv"
    )
    assert dataset["subject"].values.tolist() == IDS
    assert left_out(dataset) == {}
