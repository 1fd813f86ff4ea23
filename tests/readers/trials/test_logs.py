"""Published sets of trials, and logs with a file for each subject."""

import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.io

import hpcpm
from tests.readers.samples import STAGES, assert_same, assert_trials, trials

TABLE = trials()


def misses(dataset, stage):
    """Misses among each session's own trials."""
    return ((dataset[stage] < 0) & (dataset["trial"] <= dataset["length"])).sum("trial")


def test_onysk(real_data):
    folder = real_data / "onysk"
    dataset = hpcpm.import_trials(folder / "all_subjects.csv", folder / "qs_scores.csv")
    theirs = pd.read_csv(folder / "subject_info.csv", dtype={"subject": str}).set_index("subject")
    for condition, suffix in (("NT", "nt"), ("BID", "tr")):
        cell = dataset.isel(session=dataset["condition"] == condition)
        counts = theirs.loc[cell["subject"].values]
        np.testing.assert_array_equal(misses(cell, "choice2"), counts[f"missed_{suffix}"])
        np.testing.assert_array_equal(
            (cell["reward"] == 1).sum("trial"), counts[f"total_reward_{suffix}"]
        )
        np.testing.assert_allclose(cell["rt1"].mean("trial"), counts[f"avg_rt1_{suffix}"])
    assert dataset.sizes["session"] == 134
    assert dataset["age"].dtype == float
    assert "25-34" in dataset["age_column"].values
    assert "group_column" not in dataset


def test_nussenbaum(real_data):
    folder = real_data / "nussenbaum"
    dataset = hpcpm.import_trials(folder / "online_data_for_matlab.txt", folder / "mbmf_ages.csv")
    raw = pd.read_csv(folder / "online_data_for_matlab.txt")
    assert misses(dataset, "choice1").sum() == (raw["choice_1"] == 0).sum() == 380
    assert (
        misses(dataset, "reward").sum()
        == (raw[["choice_1", "state", "choice_2"]] == 0).any(axis=1).sum()
    )
    assert dataset["rt1"].values[0, 0] == pytest.approx(1.13148)
    assert dataset["age"].notnull().sum() == 151


def test_hbayesdm(real_data):
    dataset = hpcpm.import_trials(real_data / "hbayesdm" / "ts_exampleData.txt")
    assert misses(dataset, "choice1").sum() == 11 * 201 - 2190
    # Subject 1 begins at trial 2, with the second choices 4 and 1.
    assert dataset["state"].values[0, :3].tolist() == [-1, 1, 0]
    assert dataset["choice2"].values[0, :3].tolist() == [-1, 1, 0]


def test_magic_carpet(real_data):
    dataset = hpcpm.import_trials(real_data / "magic_carpet")
    assert dataset["subject"].values[0] == "03187"
    np.testing.assert_array_equal(misses(dataset, "reward"), dataset["slow"].sum("trial"))
    seen = dataset["state"].values >= 0
    is_common = (dataset["choice1"] == dataset["state"]).values
    np.testing.assert_array_equal(is_common[seen], dataset["common"].values[seen])


def test_gillans_misses_are_not_choice_two(real_data):
    dataset = hpcpm.import_trials(real_data / "gillan")
    for place, file in enumerate(sorted((real_data / "gillan").iterdir())):
        rows = [line.split(",") for line in file.read_text().splitlines() if line.count(",") == 14]
        for stage, at in (("choice1", 5), ("choice2", 9)):
            expected = [{"left": 0, "right": 1, "-1": -1}[row[at]] for row in rows]
            assert dataset[stage].values[place].tolist() == expected
    assert misses(dataset, "choice1").sum() == 43


def test_gillans_layout_with_preambles_of_any_length(tmp_path):
    table = trials(conditions=["all"])
    for preamble, (subject, session) in enumerate(table.groupby("subject")):
        lines = ["AgeDropdown,30", *["", "instructionLoop"] * 60 * preamble]
        for row in session.fillna(-1).astype(dict.fromkeys(STAGES, int)).itertuples():
            key1, key2 = (["left", "right", "-1"][choice] for choice in (row.choice1, row.choice2))
            state = row.state + 2 if row.state >= 0 else -1
            first = f"{key1},{1 if row.choice1 == 0 else 2},400,{row.choice1 == row.state}"
            second = f"{key2},{1 if row.choice2 == 0 else 2},{state},500,{row.reward}"
            lines.append(f"{row.trial},.3,.4,.5,.6,{first},{second},1")
        (tmp_path / f"{subject}.csv").write_text("\n".join(lines))
    assert_trials(hpcpm.import_trials(tmp_path), table)


ONE_EACH = trials(conditions=["all"])
STRUCTS = [
    {
        "subj": subject,
        "choice1": one["choice1"].to_numpy() + 1,
        "state": one["state"].to_numpy() + 2,
        "choice2": one["choice2"].to_numpy() + 1,
        "money": one["reward"].to_numpy(),
        "drift": np.ones((120, 4)),
    }
    for subject, one in ONE_EACH.groupby("subject")
]


def struct_array(structs):
    array = np.empty(len(structs), [(field, object) for field in structs[0]])
    array[:] = [tuple(struct.values()) for struct in structs]
    return array


def anonymous(struct):
    return {field: value for field, value in struct.items() if field != "subj"}


@pytest.mark.parametrize(
    "variables",
    [
        {"data": struct_array(STRUCTS)},
        {"data": STRUCTS},
        {"data": struct_array(list(map(anonymous, STRUCTS)))},
    ],
    ids=["struct array", "cell array", "no ids"],
)
def test_a_matlab_struct_for_each_subject(variables, tmp_path):
    scipy.io.savemat(tmp_path / "all.mat", variables)
    assert_trials(hpcpm.import_trials(tmp_path / "all.mat", rows="all"), ONE_EACH)


def test_a_matlab_field_of_ragged_cells_is_passed_over(tmp_path):
    presses = np.empty(2, object)
    presses[:] = [np.ones(2), np.ones(3)]
    structs = [struct | {"presses": presses} for struct in STRUCTS]
    scipy.io.savemat(tmp_path / "all.mat", {"data": struct_array(structs)})
    assert_trials(hpcpm.import_trials(tmp_path / "all.mat", rows="all"), ONE_EACH)


@pytest.mark.parametrize("way", ["variables", "struct", "v7.3", "a struct for each trial"])
def test_a_matlab_file_for_each_subject(way, tmp_path):
    for struct in STRUCTS:
        path, fields = tmp_path / f"task_{struct['subj']}.mat", anonymous(struct)
        if way == "v7.3":
            hdf5storage.savemat(str(path), {"log": fields}, store_python_metadata=False)
        elif way == "a struct for each trial":
            each = [
                {name: values[trial] for name, values in fields.items()} for trial in range(120)
            ]
            scipy.io.savemat(path, {"log": struct_array(each)})
        else:
            scipy.io.savemat(path, fields if way == "variables" else {"log": fields})
    dataset = hpcpm.import_trials(tmp_path, rows="all")  # everyone here misses every ninth
    assert_trials(dataset, ONE_EACH)
    assert dataset["subject"].values.tolist() == ["01", "02", "03"]


def test_a_file_for_each_session(tmp_path):
    for (subject, condition), own in TABLE.groupby(["subject", "condition"]):
        own.drop(columns=["subject", "condition"]).to_csv(
            tmp_path / f"{subject}_{condition}.csv", index=False
        )
    dataset = hpcpm.import_trials(tmp_path, id_pattern=r"(\d+)_(\w)")
    assert_same(dataset, hpcpm.import_trials(TABLE))


def test_a_file_for_each_subject_in_their_own_dialects(tmp_path):
    styles = [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}]
    for style, (subject, own) in zip(styles, TABLE.groupby("subject"), strict=True):
        (tmp_path / subject).mkdir()
        own = own.drop(columns="subject").rename(columns=str.title if style else str)
        own.to_csv(tmp_path / subject / "log.csv", index=False, **style)
    assert_same(hpcpm.import_trials(tmp_path), hpcpm.import_trials(TABLE))


def picks(sessions):
    random, rows = np.random.default_rng(0), 40 * sessions
    columns = {"choice": random.integers(1, 5, rows), "gain": 50, "loss": 0}
    return pd.DataFrame({"subject": "a", "trial": np.arange(rows) % 40 + 1, **columns})


def test_crossed_conditions_are_read_as_a_single_one_is():
    log = picks(4).assign(drug=np.repeat(["+", "-"], 80), day=np.tile(np.repeat([1, 2], 40), 2))
    log["drug_day"] = np.repeat([1, 2, 3, 4], 40)  # which is not what was asked for
    log.loc[5, "drug"] = "+."
    dataset = hpcpm.import_trials(log, task="igt", columns={"condition": "drug + day"})
    assert dataset["condition"].values.tolist() == ["+_1", "+_2", "-_1", "-_2"]


def test_codes_that_are_off_by_one_do_not_make_an_option_into_misses():
    log = picks(1).eval("choice = choice - 1")
    with pytest.raises(hpcpm.InputError, match="has no '4'"):
        hpcpm.import_trials(log, task="igt", codes={"choice": [1, 2, 3, 4]})
