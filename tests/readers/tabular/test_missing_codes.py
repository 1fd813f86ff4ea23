"""A code for a missing answer is never a score, and a score is never a gap."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
from click.testing import CliRunner

import hpcpm
from benchmarks.missing_codes import STUDIES, on_clean_tables, with_codes
from hpcpm import InputError
from hpcpm.cli import commands
from tests.readers.samples import IDS, R, advice, correlations, notes, trials

SCALE = [1, 2, 3, 4, 5] * 12
AGES = list(range(19, 66))


def imported(columns, **options):
    table = pd.DataFrame({name: pd.Series(values) for name, values in columns.items()})
    return hpcpm.import_connectomes(correlations(len(table), 5), table, **options)


@pytest.mark.parametrize(
    ("scores", "codes"),
    [
        ([3, 0, 12, 5, 8], [555, 888, 999]),
        (SCALE, [777]),
        (SCALE, [77, 88, 88]),
        (SCALE, [-121]),
        (AGES, [-818, 9999]),
        (AGES, [444, 444]),
        ([0, 1], [888] * 30),
        ([0.25, 1.5, 2.75], [-777, -888]),
    ],
)
def test_codes_far_from_the_scores_are_missing(scores, codes):
    dataset = imported({"x": scores + codes})
    np.testing.assert_array_equal(dataset["x"], scores + [np.nan] * len(codes))
    assert f"{codes[0]} is read as missing in 'x'" in notes(dataset)


@pytest.mark.parametrize(
    "scores",
    [
        [412, 555, 777, 803, 999],
        [*range(60, 99, 2), 99, 99],
        [-3, -2, -1, 1, 2, 3] * 15,
        [-3, -1, 1, 3] * 15,
        [-1, 1] * 30,
        [-1, 0, 1, 2] * 15,
        [77, 91, 94, 96, 99, 103, 110],
        [0, 0, 1, 1, 2, 3, 5, 14, 60, 4311],
        [0, 5, 10, 100] * 15,
    ],
)
def test_scores_that_look_like_codes_are_kept(scores):
    assert imported({"x": scores})["x"].values.tolist() == scores


@pytest.mark.parametrize(
    ("scores", "suspects"),
    [
        (AGES, [-1]),
        (AGES, [99, 99]),
        (SCALE, [-1, -1, -3]),
        (SCALE, [-1]),
        (SCALE, [9]),
        (SCALE, [450]),
        ([0, 1] * 100, [-1] * 15 + [-3] * 4),
        ([0, 0, 0, 1, 1, 2, 2, 4, 9, 31, 140, 290], [999]),
    ],
)
def test_what_could_be_either_is_asked_about_and_both_answers_work(scores, suspects):
    columns = {"x": scores + suspects, "change": [-3, -1, 0, 2]}
    given = advice("missing", imported, columns)
    assert given == {"missing": {"x": sorted(set(suspects))}}
    dataset = imported(columns, **given)
    np.testing.assert_array_equal(dataset["x"], scores + [np.nan] * len(suspects))
    assert dataset["change"].values[:4].tolist() == columns["change"]
    assert imported(columns, missing={"X": []})["x"].values.tolist() == columns["x"]


def test_the_advice_keeps_what_was_given_and_covers_every_column():
    columns = {"a": [*AGES, -1, "refused"], "b": [*AGES, -3, 999]}
    given = advice("missing", imported, columns, missing="refused")
    assert given["missing"] == {"*": ["refused"], "a": [-1], "b": [-3, 999]}
    dataset = imported(columns, **given)
    assert dataset["a"].isnull().sum() == dataset["b"].isnull().sum() == 2


def test_uk_biobanks_fields_show_whose_codes_they_hold():
    dataset = imported({"2050-2.0": [0, 1, -1, 2], "21003-2.0": [61, 55, 70, 48]})
    np.testing.assert_array_equal(dataset["2050-2.0"], [0, 1, np.nan, 2])
    dataset = imported({"guilt": [1, 2, -818, 4, 1, 2], "meals": [14, -3, 15, 17, 14, 16]})
    assert dataset["meals"].isnull().sum() == 1
    # Its -10 is "less than one", and a change can be -1.
    for columns in {"p1070_i2": [1, 2, -10, 3]}, {"a": [1, -818, 2], "change": [-1, 0, 1]}:
        assert advice("missing", imported, columns)


def test_a_small_tables_columns_together_show_its_codes():
    columns = {"sleep": [6, 7, 7, 8, 9, 5, 7, -1], "mood": [1, 2, -3, 4, 2, 3, 3, 1]}
    assert advice("missing", imported, columns) == {"missing": {"sleep": [-1], "mood": [-3]}}


def test_a_column_of_nothing_but_the_tables_codes_is_empty():
    assert imported({"a": [1, 777, 999, 2], "b": [777, 999, 999, 777]})["b"].isnull().all()


def test_a_code_among_words_is_no_level():
    dataset = imported({"sex": ["f", "m", "777", "f"], "room": ["A1", "B2", "777", "12", "C3"]})
    assert dataset["sex"].values.tolist() == ["f", "m", "", "f", ""]
    assert dataset["room"].values[2] == "777"


def test_a_mistyped_column_is_refused():
    with pytest.raises(InputError, match=r"'slep', which is not a column. Did you mean 'sleep'"):
        imported({"sleep": [7, 8, -1]}, missing={"slep": [-1]})


def by_a_subjects_table(values, _, **options):
    people = pd.DataFrame({"id": IDS, "x": values})
    return hpcpm.import_trials(trials(IDS, ["a"]), people, **options)["x"]


def by_a_log(values, _, **options):
    log = trials(IDS)
    log["x"] = log["subject"].map(dict(zip(IDS, values, strict=True)))
    return hpcpm.import_trials(log, **options)["x"][::2]


def by_adding(values, _, **options):
    people = pd.DataFrame({"id": IDS, "x": values})
    return hpcpm.add_phenotypes(hpcpm.import_connectomes(R, ids=IDS), people, **options)["x"]


def by_a_stack(values, folder, **options):
    scipy.io.savemat(folder / "all.mat", {"all_mats": R, "all_behav": values})
    return hpcpm.import_connectomes(folder / "all.mat", **options)["all_behav"]


@pytest.mark.parametrize("route", [by_a_subjects_table, by_a_log, by_adding, by_a_stack])
def test_every_route_is_checked(route, tmp_path):
    scores = [21, 22, 22, 23, 24, 25]
    np.testing.assert_array_equal(route([*scores, 888], tmp_path), [*scores, np.nan])
    given = advice("missing", route, [*scores, -3], tmp_path)
    np.testing.assert_array_equal(route([*scores, -3], tmp_path, **given), [*scores, np.nan])


def test_a_trials_own_values_are_data():
    log = trials().assign(points=lambda log: np.resize([-1, 5, 6, 7, 777], len(log)))
    assert set(np.unique(hpcpm.import_trials(log)["points"])) == {-1, 5, 6, 7, 777}


def test_a_columns_codes_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("r.npy", R)
    pd.DataFrame({"x": [7, 8, 7, 6, 7, -1, -3], "y": [1] * 6 + [999]}).to_csv("t.csv", index=False)
    call = "import connectomes r.npy --phenotypes t.csv --out o --missing x=-1,-3 --missing"
    assert "twice" in CliRunner().invoke(commands, f"{call} x=7").output
    assert CliRunner().invoke(commands, f"{call} y=").exit_code == 0
    assert (hpcpm.load("o")["x"].isnull().sum(), hpcpm.load("o")["y"][-1]) == (2, 999)


def test_clean_tables_lose_no_score_and_are_seldom_refused():
    found = on_clean_tables(range(1000))
    assert found["right"] + found["refused"] == 1000
    assert found["refused"] <= 10


@pytest.mark.parametrize("study", list(STUDIES)[:3])
def test_planted_codes_are_never_scores(study):
    assert set(with_codes(study, range(100))) <= {"right", "refused"}
