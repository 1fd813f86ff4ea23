"""Logs whose rows aren't one trial each, and logs of any task."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.io

import hpcpm
from hpcpm import InputError
from tests.readers.samples import STAGES, assert_same, assert_trials, notes, trials

TABLE = trials(conditions=["all"], length=100).drop(columns="condition")
# With misses at random, as people make them.
ROWS = (
    TABLE.groupby("subject").sample(frac=1, random_state=0).assign(trial=TABLE["trial"].to_numpy())
)
ROWS = ROWS.reset_index(drop=True)
UNNUMBERED = ROWS.drop(columns="trial")


def with_screens(table, every=1, **cells):
    """A row with only an id and these cells, before some of the trials."""
    screens = table.iloc[::every][["subject"]].assign(**cells)
    return pd.concat([screens, table]).sort_index(kind="stable", ignore_index=True)


@pytest.mark.parametrize(
    "log",
    [
        with_screens(UNNUMBERED.assign(trial_type="choice"), trial_type="fixation"),
        with_screens(UNNUMBERED.assign(Screen="task"), 25, Screen="cue card"),
        with_screens(UNNUMBERED.assign(task="main", trial_index=0), trial_index=0),
        with_screens(
            UNNUMBERED.assign(**{"loop.thisN": ROWS["trial"]}), 20, **{"rest.keys": "space"}
        ),
        with_screens(ROWS.assign(event="trial"), event="iti", trial=ROWS["trial"]),
        with_screens(
            ROWS.assign(event="trial", trial=2 * ROWS["trial"]),
            event="iti",
            trial=2 * ROWS["trial"] - 1,
        ),
        UNNUMBERED.assign(event=np.where(ROWS["choice1"].isna(), "timeout", "choice")),
    ],
)
def test_a_logs_own_marks_tell_screens_from_missed_trials(log):
    assert_trials(hpcpm.import_trials(log), ROWS.assign(condition="all"))


def with_numbered_screens(table, counted_in):
    """A fixation before each trial, with all rows numbered afresh in each of these groups."""
    screens = table[["subject", "condition"]].assign(event="fixation")
    log = pd.concat([screens, table.assign(event="trial")])
    log = log.sort_index(kind="stable", ignore_index=True)
    return log.assign(trial=log.groupby(counted_in).cumcount() + 1)


@pytest.mark.parametrize("counted_in", [["subject"], ["subject", "condition"]])
@pytest.mark.parametrize("has_practice", [False, True])
def test_numbered_screens_leave_no_misses_behind(counted_in, has_practice):
    table = trials()
    log = with_numbered_screens(table, counted_in).assign(phase="main")
    if has_practice:  # which has numbers of its own
        practice = trials(conditions=["a"], length=10, seed=1)
        log = pd.concat([practice.assign(event="trial", phase="practice"), log])
    dataset = hpcpm.import_trials(log)
    assert dataset["length"].values.tolist() == [120] * 6
    assert_trials(dataset, table)


@pytest.mark.parametrize(
    ("every", "pattern"), [(1, "No two trials in a row"), (20, "Nobody has a response")]
)
def test_unmarked_screens_are_asked_about(every, pattern):
    log = with_screens(UNNUMBERED.assign(shown=1), every, shown=0)
    with pytest.raises(InputError, match=f"{pattern}.*rows="):
        hpcpm.import_trials(log)
    assert_trials(hpcpm.import_trials(log, rows="shown == 1"), ROWS.assign(condition="all"))
    assert hpcpm.import_trials(log, rows="all").sizes["trial"] == 100 + 100 // every


def test_chance_misses_raise_no_alarm():
    for seed in range(40):
        random = np.random.default_rng(seed)
        log = (
            trials(["1", "2", "3"][: 2 + seed % 2], ["a"], 200, seed).dropna().drop(columns="trial")
        )
        log.loc[random.random(len(log)) < random.uniform(0, 0.4), STAGES] = np.nan
        assert hpcpm.import_trials(log)["length"].sum() == len(log)


def test_a_stretch_that_was_pasted_twice_is_refused():
    log = pd.concat([UNNUMBERED[:170], UNNUMBERED[110:]])
    with pytest.raises(
        InputError, match=r"'02' has the very same.*trial 11 and from their trial 71"
    ):
        hpcpm.import_trials(log)


def test_visits_are_not_joined_unless_that_is_asked_for():
    log = UNNUMBERED.assign(Visit=1 + (ROWS["trial"] > 50))
    with pytest.raises(InputError, match="more than one 'Visit'"):
        hpcpm.import_trials(log)
    assert hpcpm.import_trials(log, columns={"condition": "Visit"})["choice1"].shape == (6, 50)
    assert hpcpm.import_trials(log, columns={"condition": ""})["choice1"].shape == (3, 100)


def test_json_is_read_and_a_sidecar_is_not(tmp_path):
    log = with_screens(UNNUMBERED.assign(trial_type="choice"), trial_type="fixation")
    for subject, own in log.groupby("subject"):
        rows = [row | {"keys": ["f", "j"]} for row in json.loads(own.to_json(orient="records"))]
        (tmp_path / f"{subject}.json").write_text(json.dumps(rows))
    assert_trials(hpcpm.import_trials(tmp_path), ROWS.assign(condition="all"))
    (tmp_path / "01.json").write_text('{"choice1": {"Description": "The first choice"}}')
    with pytest.raises(InputError, match="should hold a list"):
        hpcpm.import_trials(tmp_path)
    TABLE.to_csv(tmp_path / "log.csv", index=False)
    assert_same(hpcpm.import_trials(tmp_path), hpcpm.import_trials(TABLE))


def by_stage(table, **names):
    keys = [name for name in ("subject", "trial") if name in table]
    first = table[keys].assign(stage=1, choice=table["choice1"], rt=table["rt1"], state=9, reward=0)
    second = table[[*keys, "state", "reward"]].assign(
        stage=2, choice=table["choice2"], rt=table["rt2"]
    )
    return pd.concat([first, second[table["choice1"].notna()]]).sort_index(kind="stable")


@pytest.mark.parametrize(
    "log",
    [
        by_stage(ROWS),
        by_stage(ROWS).sample(frac=1, random_state=0),
        by_stage(UNNUMBERED),
        pd.concat(
            [ROWS.drop(columns=["choice2", "reward", "rt2"]), ROWS.drop(columns=["choice1", "rt1"])]
        ),
        ROWS.assign(choice2=ROWS["choice2"] + 2 * ROWS["state"] + 3),
    ],
)
def test_a_row_for_each_stage_is_one_trial(log):
    assert_same(hpcpm.import_trials(log), hpcpm.import_trials(ROWS))


def test_second_choices_from_3_to_6_stand_for_the_state():
    log = ROWS.assign(choice2=ROWS["choice2"] + 2 * ROWS["state"] + 3).drop(columns="state")
    expected = ROWS.assign(condition="all", state=ROWS["state"].where(ROWS["choice2"].notna()))
    assert_trials(hpcpm.import_trials(log), expected)


@pytest.mark.parametrize("value", [0, 1, 2, -1, 99, np.nan])
def test_a_constant_second_choice_is_refused(value):
    with pytest.raises(InputError, match=r"'choice2' is .* on every trial"):
        hpcpm.import_trials(ROWS.assign(choice2=value))


def cells_of(items):
    cells = np.empty(len(items), object)
    cells[:] = items
    return cells


@pytest.mark.parametrize("layout", ["trials", "subjects of trials", "subjects of struct arrays"])
def test_a_matlab_cell_array_of_structs(layout, tmp_path):
    each = [own.to_dict("records") for _, own in ROWS.groupby("subject")]
    if layout == "trials":
        cells = cells_of(ROWS.to_dict("records"))
    elif layout == "subjects of trials":
        cells = cells_of([None] * 3)
        for place, rows in enumerate(each):
            cells[place] = cells_of(rows)
    else:
        cells = cells_of([None] * 3)
        for place, (subject, own) in enumerate(ROWS.groupby("subject")):
            cells[place] = {
                "subject": subject,
                "trials": own.drop(columns="subject").to_records(index=False),
            }
    scipy.io.savemat(tmp_path / "all.mat", {"data": cells})
    assert_trials(hpcpm.import_trials(tmp_path / "all.mat"), ROWS.assign(condition="all"))


def bandit(arms=3, rows=240, seed=0):
    random = np.random.default_rng(seed)
    log = pd.DataFrame({"id": np.arange(rows) // 80, "trial": np.arange(rows) % 80 + 1})
    log["choice"] = np.where(random.random(rows) < 0.05, -1, random.integers(arms, size=rows))
    return log.assign(outcome=random.integers(2, size=rows) * (log["choice"] >= 0))


BANDIT = bandit()


def coded(*values, miss=np.nan):
    return BANDIT.assign(choice=np.array([*values, miss], object)[BANDIT["choice"]])


@pytest.mark.parametrize("miss", [np.nan, -1, 999, "timeout", "None"])
@pytest.mark.parametrize("options", [(0, 1, 2), (1, 2, 3), ("A", "B", "C")])
def test_any_tasks_options_and_misses_are_read(options, miss):
    log = coded(*options, miss=miss).sample(frac=1, random_state=0)
    for given in {"task": "bandit"}, {"responses": {"choice": options}}:
        dataset = hpcpm.import_trials(log, **given)
        assert dataset["choice"].values.ravel().tolist() == BANDIT["choice"].tolist()
        assert len(dataset.attrs["responses"]["choice"]) == 3


def test_zero_is_a_miss_beside_options_from_one():
    for given in {"task": "bandit"}, {"responses": {"choice": [1, 2, 3]}}:
        dataset = hpcpm.import_trials(coded(1, 2, 3, miss=0), **given)
        assert dataset["choice"].values.ravel().tolist() == BANDIT["choice"].tolist()


@pytest.mark.parametrize(
    ("log", "options", "cause"),
    [
        (coded(1, 2, 3, miss=7), {}, r"'7' in row \d+ .* none of its options, '1', '2', '3'"),
        (coded(0, 1, 2), {}, "has '0' in row"),
        (pd.concat([coded(0, 1, 2)[:80], coded(1, 2, 3)[80:]]), {}, "has '0' in row"),
        (coded(1, 2, 3, miss=7), {"task": "bandit"}, "Can't tell the options"),
        (pd.concat([coded(0, 1, 2)[:80], coded(1, 2, 3)[80:]]), {"task": "bandit"}, "count from 0"),
        (BANDIT.eval("outcome = outcome * choice"), {"task": "bandit"}, "Can't tell the options"),
        (coded(1, 2, 3), {"task": "prl"}, "Can't tell the options"),
        (coded(1, 2, 3).drop(columns="outcome"), {"task": "bandit"}, "which column .* is outcome"),
        (coded(1, 2, 3), {"task": "igt"}, "which column .* is gain"),
        (coded(1, 2, 3), {"task": None}, "If this isn't the two-step task"),
        (coded(1, 2, 3), {"responses": {"trial": [1, 2]}}, "can't be named 'trial'"),
        (pd.concat([BANDIT, BANDIT[:80].assign(id=9)]), {"task": "bandit"}, "one is a copy"),
        (
            coded(1, 2, 3).assign(type=np.where(BANDIT["choice"] < 0, "forced", "free")),
            {},
            "'type' is 'forced'",
        ),
    ],
)
def test_what_the_data_dont_settle_is_refused_with_its_cause(log, options, cause):
    with pytest.raises(InputError, match=cause):
        hpcpm.import_trials(log, **options or {"responses": {"choice": [1, 2, 3]}})


def test_codes_settle_a_stray_value_and_an_empty_no_go():
    dataset = hpcpm.import_trials(
        coded(1, 2, 3, miss=7), task="bandit", codes={"choice": [1, 2, 3]}
    )
    assert dataset["choice"].values.ravel().tolist() == BANDIT["choice"].tolist()
    log = BANDIT.assign(
        cue=1 + BANDIT["trial"] % 4, keyPressed=np.where(BANDIT["choice"] == 1, "space", "")
    )
    with pytest.raises(InputError, match="codes="):
        hpcpm.import_trials(log, task="gng")
    dataset = hpcpm.import_trials(log, task="gng", codes={"keyPressed": ["", "space"]})
    np.testing.assert_array_equal(dataset["keyPressed"].values.ravel(), BANDIT["choice"] == 1)


def test_an_empty_outcome_is_not_taken_for_none_unasked():
    log = BANDIT.assign(outcome=BANDIT["outcome"].replace(0, np.nan))
    with pytest.raises(InputError, match=r"'outcome' is empty in row.*missing=\{'outcome': \[\]"):
        hpcpm.import_trials(log, task="bandit")
    dataset = hpcpm.import_trials(log, task="bandit", missing={"outcome": []})
    assert dataset["outcome"].count() == BANDIT["outcome"].sum()


def test_a_row_of_totals_is_no_subject_and_an_option_has_many_spellings():
    log = coded("left", "middle", "right")
    log.loc[log["choice"].eq("right").idxmax(), "choice"] = "Right."
    log = pd.concat([log, pd.DataFrame([{"id": "Total", "trial": 9720, "outcome": 111}])])
    dataset = hpcpm.import_trials(log, task="bandit")
    assert dataset["choice"].values.ravel().tolist() == BANDIT["choice"].tolist()


def test_conditions_that_take_turns_are_asked_about():
    log = BANDIT.assign(condition=np.where(BANDIT["trial"] % 3, "gain", "loss"))
    with pytest.raises(InputError, match="changes back and forth"):
        hpcpm.import_trials(log, task="bandit")
    assert hpcpm.import_trials(log, task="bandit", columns={"condition": ""}).sizes["session"] == 3
    apart = hpcpm.import_trials(log, task="bandit", columns={"condition": "condition"})
    assert apart["length"].values.tolist() == [54, 26] * 3


def test_people_who_answer_every_offer_alike_are_only_noted():
    offers = hpcpm.simulate_trials(1, 48, task="dd", groups=1, conditions=1).to_dataframe()
    log = pd.concat([offers.assign(subject=name) for name in "ab"]).reset_index()
    assert "none is a copy" in notes(hpcpm.import_trials(log, task="dd"))
