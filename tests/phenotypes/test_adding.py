"""Derived columns, and adding phenotypes to a store."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import hpcpm
from hpcpm import InputError
from tests.readers.samples import IDS, R, assert_same, notes, people, trials, write_each

ITEMS = pd.DataFrame(
    {
        "id": IDS[:4],
        "q1": [1, 2, 3, 8],
        "q2": [0, 5, np.nan, 1],
        "item 3/b": [2, 2, 4, 3],
        "sex": ["f", "m", "", "f"],
    }
)
NAN = np.nan


def derived(expression):
    return hpcpm.import_connectomes(R[:4], ITEMS, derive={"new": expression})["new"].values


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("q1 + q2 + `item 3/b`", [3, 9, NAN, 12]),
        ("sum(Q1, 6 - q2)", [7, 3, NAN, 13]),
        ("mean(q1, fill(q2, 0))", [0.5, 3.5, 1.5, 4.5]),
        ("max(q1, q2) - min(q1, q2)", [1, 3, NAN, 7]),
        ("q1 / q2", [NAN, 0.4, NAN, 8]),
        ("-q1 ** 2 * 0.5", [-0.5, -2, -4.5, -32]),
        ("exp(log(q2)) + sqrt(abs(-4))", [NAN, 7, NAN, 3]),
        ("q2 > 0", [0, 1, NAN, 1]),
        ("sex == 'f' and not q1 >= 8 or q1 == 2", [1, 1, NAN, 0]),
        ("where(sex != 'f', q1, 0)", [0, 2, NAN, 0]),
        ("9 ** 9 ** 9 ** 9", [NAN] * 4),
        ("zscore(q2)", scipy.stats.zscore(ITEMS["q2"], ddof=1, nan_policy="omit")),
    ],
)
def test_expressions(expression, expected):
    np.testing.assert_allclose(derived(expression), expected)


def test_residuals():
    known = ITEMS.dropna()
    line = scipy.stats.linregress(known["q2"], known["q1"])
    expected = ITEMS["q1"] - line.intercept - line.slope * ITEMS["q2"]
    np.testing.assert_allclose(derived("residual(q1, q2)"), expected)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("q1 + q22", "Did you mean 'q2'"),
        ("q1 + sex", "'sex' is text"),
        ("sex == 1", "compares text with a number"),
        ("item 3/b", "backticks"),
        ("abs(q1, q2)", "can't take 2 arguments"),
        ("q1 - mean(q1)", "across columns.*zscore"),
        ("q1 / max(q1) + q2", "across columns"),
        ("", "Can't derive"),
        ("+".join(["q1"] * 20_000), "too long"),
        ("open('{marker}', 'w')", "is text"),
        ("print(q1)", "no function 'print'"),
        ("__import__('pathlib').Path('{marker}').touch()", "not allowed"),
        ("q1.tofile('{marker}')", "not allowed"),
        ("q1.__class__", "not allowed"),
        ("[q1 for _ in q1]", "not allowed"),
        ("(lambda: 1)()", "not allowed"),
        ("f'{{q1}}'", "not allowed"),
    ],
    ids=lambda value: value[:20],
)
def test_an_expression_runs_no_code(expression, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        derived(expression.format(marker=tmp_path / "ran"))
    assert not list(tmp_path.iterdir())


def test_a_columns_name_is_not_an_expression(tmp_path):
    name = f"open('{tmp_path / 'ran'}', 'w')"
    table = ITEMS.rename(columns={"q1": name})
    dataset = hpcpm.import_connectomes(R[:4], table, derive={"a": f"`{name}` + 1", "b": "2 * a"})
    assert dataset["b"].values.tolist() == [4, 6, 8, 18]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["q1", "connectivity"])
def test_a_derived_column_overwrites_nothing(name):
    with pytest.raises(InputError, match="name is taken"):
        hpcpm.import_connectomes(R[:4], ITEMS, derive={name: "q2"})


@pytest.fixture
def store(tmp_path):
    write_each(tmp_path / "fc", "{}.npy", R)
    hpcpm.import_connectomes(tmp_path / "fc", people(), out=tmp_path / "data.zarr")
    return tmp_path / "data.zarr"


def edge_files(store):
    files = filter(os.path.isfile, (store / "connectivity").rglob("*"))
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def test_added_phenotypes_are_matched_by_id_and_the_edges_stay(store, capsys):
    before, edges = hpcpm.load(store).load(), edge_files(store)
    table = pd.concat([ITEMS[::-1].assign(id=[11, 10, 7, 2]), pd.DataFrame({"id": [999]})])
    hpcpm.add_phenotypes(store, table, derive={"total": "q1 + age"})
    after = hpcpm.load(store)
    np.testing.assert_array_equal(after["total"], [22, 36, 22, 53, NAN, NAN, NAN])
    assert after["sex"].values.tolist() == ["f", "m", "", "f", "", "", ""]
    assert_same(after[list(before.variables)], before)
    assert edges and edge_files(store) == edges
    assert "no row in the table: 3" in notes(after)
    assert "nobody in the data: '999'" in capsys.readouterr().err


def test_added_columns_are_checksummed(store):
    hpcpm.add_phenotypes(store, ITEMS)
    shutil.copy(store / "q2" / "c" / "0", store / "q1" / "c" / "0")
    with pytest.raises(InputError, match="q1/c/0 is truncated or altered"):
        hpcpm.load(store)


def test_a_job_that_imports_and_adds_can_run_again(store):
    first = hpcpm.add_phenotypes(store, ITEMS, derive={"total": "q1 + q2"}).load()
    (store.parent / "fc" / "sub-002.npy").touch()
    assert hpcpm.import_connectomes(store.parent / "fc", people(), out=store).identical(first)
    assert hpcpm.add_phenotypes(store, ITEMS, derive={"total": "q1 + q2"}).identical(first)


def test_other_values_replace_a_column_only_when_asked(store):
    older = people().assign(age=99.5).rename(columns={"age": "AGE"})
    with pytest.raises(InputError, match=r"already have 'age'.*replace=True"):
        hpcpm.add_phenotypes(store, older)
    assert hpcpm.load(store)["age"].values[0] == 21
    folders = len(list(store.iterdir()))
    hpcpm.add_phenotypes(store, older, replace=True)
    assert hpcpm.load(store)["age"].values[0] == 99.5
    assert len(list(store.iterdir())) == folders


def test_a_table_of_a_few_subjects_leaves_the_others_alone(store):
    hpcpm.add_phenotypes(store, pd.DataFrame({"id": [35], "score": [5]}))
    dataset = hpcpm.add_phenotypes(store, pd.DataFrame({"id": [2], "score": [6]}), replace=True)
    assert dataset["score"].values.tolist() == [6, -2.25, 1234.5, 0.125, 5, 7, 3.75]


@pytest.mark.parametrize(("column", "value"), [("sex", 2), ("q1", "refused")])
def test_a_column_of_another_type_doesnt_wipe_those_without_a_row(column, value):
    data = hpcpm.import_connectomes(R[:4], ITEMS)
    with pytest.raises(InputError, match="no row would lose their values"):
        hpcpm.add_phenotypes(data, pd.DataFrame({"id": IDS[:1], column: value}), replace=True)
    everyone = pd.DataFrame({"id": IDS[:4], column: value})
    assert hpcpm.add_phenotypes(data, everyone, replace=True)[column].values.tolist() == [value] * 4


def test_an_empty_cell_of_text_leaves_the_others_alone():
    data = hpcpm.import_connectomes(R[:4], ITEMS)
    added = hpcpm.add_phenotypes(data, ITEMS[2:3].assign(q2=4), replace=True)
    assert added["q2"].values.tolist() == [0, 5, 4, 1]
    assert added["sex"].values.tolist() == ["f", "m", "", "f"]


def test_a_dataset_is_copied_and_trials_take_phenotypes_too():
    dataset = hpcpm.import_trials(trials())
    added = hpcpm.add_phenotypes(dataset, pd.DataFrame({"id": [3, 1], "eat": [30, 10]}))
    np.testing.assert_array_equal(added["eat"], [10, 10, NAN, NAN, 30, 30])
    assert "eat" not in dataset


def test_subjects_without_ids_keep_their_rows():
    matrices = R.copy()
    matrices[1] = np.nan
    table = people().assign(participant_id=[7, 6, 5, 4, 3, 2, 1])
    added = hpcpm.add_phenotypes(hpcpm.import_connectomes(matrices), table)
    np.testing.assert_array_equal(added["age"], table["age"].drop(1))
    assert "BY ROW ORDER" in notes(added)
