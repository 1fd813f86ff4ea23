"""Codings and awkward cases in a long table of trials."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcpm
from hpcpm import InputError
from hpcpm.readers.trials import logs
from tests.readers.samples import STAGES, assert_same, assert_trials, left_out, notes, trials

TABLE = trials()


def recoded(table, miss=np.nan, **levels):
    return table.assign(
        **{
            s: table[s].map(dict(enumerate(pair))).astype(object).fillna(miss)
            for s, pair in levels.items()
        }
    )


ONE_TWO = {"choice1": (1, 2), "state": (2, 3), "choice2": (1, 2), "reward": (0, 1)}


@pytest.mark.parametrize(
    "table",
    [
        recoded(TABLE, **ONE_TWO),
        recoded(TABLE, 0, **ONE_TWO),
        recoded(TABLE, -1, **ONE_TWO),
        recoded(TABLE, 999, **ONE_TWO),
        TABLE.fillna(-1),
        TABLE.fillna(-99),
        recoded(TABLE, 0, **dict.fromkeys(STAGES, (-1, 1))),
        recoded(TABLE, reward=(-1, 1), choice1=(-1, 1)),
        recoded(
            TABLE, "timeout", choice1=("A", "B"), state=("blue", "red"), reward=("loss", "win")
        ),
        recoded(TABLE, reward=(False, True)),
        recoded(TABLE, reward=(0, 25)),
        recoded(TABLE, reward=(-10, 10)),
        TABLE.assign(choice2=(TABLE["choice2"] + 2 * TABLE["state"]).map(dict(enumerate("wxyz")))),
        TABLE.assign(trial=TABLE["trial"] - 1),
        TABLE.assign(trial=TABLE["trial"] + 120 * (TABLE["condition"] == "b")),
        TABLE.dropna(subset="choice1"),
        TABLE.assign(choice2=TABLE["choice2"].mask(TABLE["choice1"].isna(), 1)),
    ],
)
def test_codings_are_worked_out(table):
    assert_trials(hpcpm.import_trials(table), TABLE)


def test_four_second_choices_stand_for_the_state():
    table = TABLE.assign(choice2=TABLE["choice2"] + 2 * TABLE["state"] + 1).drop(columns="state")
    expected = TABLE.assign(state=TABLE["state"].where(TABLE["choice2"].notna()))
    assert_trials(hpcpm.import_trials(table), expected)


@given(st.integers(0, 2**32 - 1))
def test_the_order_of_rows_changes_nothing(seed):
    shuffled = TABLE.sample(frac=1, random_state=seed)
    assert hpcpm.import_trials(shuffled).identical(hpcpm.import_trials(TABLE))


def test_unequal_sessions_and_conditions():
    table = TABLE.query("(subject != '02' or condition == 'b') and (subject != '03' or trial < 80)")
    dataset = hpcpm.import_trials(table)
    assert_trials(dataset, table)
    assert dataset["condition"].values.tolist() == list("abbab")
    assert dataset["length"].values.tolist() == [120, 120, 120, 79, 79]


def test_any_other_layout_takes_a_mapping():
    theirs = {"subject": "Vp", "condition": "Tag", "trial": "Nr", "choice1": "Schiff"}
    theirs |= {"state": "Planet", "choice2": "Alien", "reward": "Schatz"}
    table = TABLE.rename(columns=theirs)
    with pytest.raises(InputError, match=r"which column .* is choice1.*'Schiff'"):
        hpcpm.import_trials(table)
    assert_same(hpcpm.import_trials(table, columns=theirs), hpcpm.import_trials(TABLE))
    with pytest.raises(InputError, match="Did you mean 'Schiff'"):
        hpcpm.import_trials(table, columns=theirs | {"choice1": "Schif"})
    with pytest.raises(InputError, match="'Vp' isn't one"):
        hpcpm.import_trials(table, columns={"Vp": "subject"})


def test_codes_that_the_data_dont_settle_are_asked_for():
    table = recoded(TABLE, reward=(2, 1))
    with pytest.raises(InputError, match=r"codes=\{'reward'"):
        hpcpm.import_trials(table)
    assert_trials(hpcpm.import_trials(table, codes={"reward": [2, 1]}), TABLE)


@pytest.mark.parametrize("codes", [["", 1], [0, 99], [-10, 0], ["none", 1]])
def test_an_outcome_that_looks_like_a_miss_is_asked_for(codes):
    table = recoded(TABLE, reward=codes)
    with pytest.raises(InputError, match=r"would all count as missed.*codes=\{'reward'"):
        hpcpm.import_trials(table)
    assert_trials(hpcpm.import_trials(table, codes={"reward": codes}), TABLE)


def test_a_few_missing_rewards_beside_one_outcome_are_misses():
    table = TABLE[:120].assign(reward=TABLE["reward"] * 0 + 1)
    lost = table.dropna().index[:3]
    table.loc[lost, "reward"] = np.nan
    assert (hpcpm.import_trials(table)["reward"].values[0, lost] == -1).all()


def changed(row, **cells):
    table = TABLE.astype(dict.fromkeys(cells, object))
    table.loc[row, list(cells)] = list(cells.values())
    return table


def test_two_codings_in_one_study_are_not_read_as_misses():
    table = pd.concat(
        [TABLE.query("subject == '01'"), recoded(TABLE, **ONE_TWO).query("subject != '01'")]
    )
    with pytest.raises(InputError, match="Can't tell how 'choice1'"):
        hpcpm.import_trials(table)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (changed(4, choice1=7), "'7' is in row 5"),
        (changed(4, choice1=2), "'2' is in row 5"),
        (changed(4, state="x"), "'x' is in row 5"),
        (changed(4, reward=3), "'3' is in row 5"),
        (changed(4, trial=4), "same trial number in row 4 of the DataFrame and row 5"),
        (changed(4, trial=4.5), "whole number.*row 5"),
        (changed(4, trial=10**9), "The limits are 100,000 trials"),
        (changed(4, subject=""), "no subject in row 5"),
        (changed(4, rt1="slow"), "'rt1' should be a number, but row 5"),
        (TABLE.drop(columns="condition"), r"columns=\{'condition'"),
        (TABLE.assign(subject=range(720)), "Every row .* a session of its own"),
        (TABLE.drop(columns="state"), "is state"),
        (TABLE.assign(ch1=1), "choice1 could be 'choice1', 'ch1'"),
        (pd.concat([TABLE, TABLE[:120].assign(subject="04")]), "'01' in 'a' and '04' in 'a'"),
    ],
)
def test_faults_are_refused_with_their_place(table, cause):
    with pytest.raises(InputError, match=cause):
        hpcpm.import_trials(table)


@pytest.mark.parametrize("swapped", [["02"], ["01", "02", "03"]])
def test_counterbalanced_transitions(swapped):
    table = TABLE.assign(
        choice1=TABLE["choice1"].mask(TABLE["subject"].isin(swapped), 1 - TABLE["choice1"])
    )
    dataset = hpcpm.import_trials(table)
    assert_trials(dataset, TABLE)
    assert f"In {2 * len(swapped)} of 6 sessions" in notes(dataset)


def test_a_short_session_is_not_swapped_by_chance():
    table = trials([f"{number:03}" for number in range(300)], ["a"], length=12)
    assert_trials(hpcpm.import_trials(table), table)


def test_a_short_session_of_a_counterbalanced_study_needs_the_tasks_own_mark():
    clean = TABLE.query("subject != '03' or trial < 4")
    marks = np.where(clean["choice1"] == clean["state"], "common", "rare")
    table = clean.assign(
        choice1=clean["choice1"].mask(clean["subject"] != "01", 1 - clean["choice1"])
    )
    assert "too few trials" in left_out(hpcpm.import_trials(table))["03"]
    assert_trials(hpcpm.import_trials(table.assign(transition=marks)), clean)


@pytest.mark.parametrize("seed", range(10))
def test_a_screen_side_is_refused(seed):
    side = np.random.default_rng(seed + 1).permutation(len(TABLE)) % 2
    with pytest.raises(InputError, match="screen side"):
        hpcpm.import_trials(TABLE.assign(choice1=side))


@pytest.mark.parametrize(("keys", "miss"), [((1, 2), 0), ((1, 2), -1), ((0, 1), -1)])
def test_a_lone_subject_who_presses_one_key(keys, miss):
    table = TABLE[:120].assign(
        choice1=TABLE["choice1"] * 0, state=(TABLE["choice1"] - TABLE["state"]).abs()
    )
    dataset = hpcpm.import_trials(recoded(table, miss, choice1=keys, state=keys, choice2=keys))
    assert_trials(dataset, table)


def test_one_key_and_all_missed_subjects_are_kept():
    table = TABLE.copy()
    one_key = (table["subject"] == "01") & table["choice1"].notna()
    table.loc[one_key, "state"] = (table["choice1"] != table["state"]).astype(float)
    table.loc[one_key, "choice1"] = 0
    table.loc[table["subject"] == "02", STAGES] = np.nan
    dataset = hpcpm.import_trials(recoded(table, 0, **ONE_TWO))
    assert_trials(dataset, table)
    assert "without one completed trial: 2" in notes(dataset)


@pytest.mark.parametrize("runs_on", [0, 10])
@pytest.mark.parametrize("mark", [("practice", 1, 0), ("phase", "Practice", "main")])
def test_practice_trials_are_dropped(mark, runs_on):
    name, yes, no = mark
    practice = trials(length=10, seed=5).assign(**{name: yes})
    real = TABLE.assign(trial=TABLE["trial"] + runs_on, **{name: no})
    dataset = hpcpm.import_trials(pd.concat([practice, real]))
    assert_trials(dataset, TABLE)
    assert "Dropped 60 practice trials" in notes(dataset)


def test_milliseconds_become_seconds():
    dataset = hpcpm.import_trials(TABLE.assign(rt1=(TABLE["rt1"] * 1000).fillna(2500)))
    np.testing.assert_allclose(dataset["rt1"].values.ravel(), TABLE["rt1"])


def test_subjects_are_joined_by_id_and_other_columns_are_kept():
    table = TABLE.assign(dose=TABLE["condition"].map({"a": 0, "b": 5}), cue=TABLE["trial"] % 3)
    people = pd.DataFrame({"ID": [3, 9, 1], "age": [33, 99, 11], "length": [180, 170, 160]})
    dataset = hpcpm.import_trials(table, people, derive={"per_year": "dose / age"})
    assert dataset["age"].values.tolist() == [11, 11, 33, 33]
    assert dataset["length_column"].values.tolist() == [160, 160, 180, 180]
    assert dataset["per_year"].values.tolist() == [0, 5 / 11, 0, 5 / 33]
    assert dataset["cue"].values[0, :4].tolist() == [1, 2, 0, 1]
    assert left_out(dataset) == {"02": "not in the subjects table", "9": "no trials"}


def test_a_log_that_is_rewritten_while_it_is_read_is_refused(tmp_path, monkeypatch):
    trials().to_csv(log := tmp_path / "trials.csv", index=False)
    read_table = logs.read_table

    def read_then_rewrite(*arguments, **keywords):
        table = read_table(*arguments, **keywords)
        trials()[:-1].to_csv(log, index=False)
        return table

    monkeypatch.setattr(logs, "read_table", read_then_rewrite)
    with pytest.raises(hpcpm.InputError, match="changed during the import"):
        hpcpm.import_trials(log)


def test_importing_trials_does_not_wait_for_numba():
    code = "import sys, hpcpm; hpcpm.import_trials; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
