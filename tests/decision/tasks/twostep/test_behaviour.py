import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hpcpm
from hpcpm.decision.summaries import describe_trials
from hpcpm.decision.tasks.twostep.trials import EVENTS
from tests.decision.studies import fitted, with_misses


def test_descriptions_agree_with_the_authors_own(onysk, real_data):
    theirs = pd.read_csv(real_data / "onysk/subject_info.csv", dtype={"subject": str}).set_index(
        "subject"
    )
    tables = describe_trials(onysk, ["group"])
    sessions, subjects = (tables[name].set_index("subject") for name in ("sessions", "subjects"))
    neutral, body = (sessions[sessions.condition == name] for name in ("NT", "BID"))
    for suffix, ours in {"_nt": neutral, "_tr": body, "": subjects}.items():
        columns = {"reward": "total_reward", "rt1": "avg_rt1", "rt2": "avg_rt2", "rt": "avg_rt"}
        for our_name, name in (columns | ({"missed": "missed"} if suffix else {})).items():
            np.testing.assert_allclose(ours[our_name], theirs[name + suffix][ours.index])
    groups = [theirs.total_reward_nt[subjects.group == name] for name in ("HC", "ED")]
    rewards = "condition == 'NT' and measure == 'reward'"
    row = tables["comparisons"].query(rewards).iloc[0]
    welch = stats.ttest_ind(*groups, equal_var=False)
    assert (row.t, row.df, row.p) == pytest.approx((welch.statistic, welch.df, welch.pvalue))
    row = tables["performance"].query(f"group == 'HC' and {rewards}").iloc[0]
    assert (row["mean"], row.sd, row.subjects) == pytest.approx(
        (groups[0].mean(), groups[0].std(), 32)
    )


def test_a_missing_session_is_not_taken_for_a_group_difference(small):
    comparisons = describe_trials(small.drop_isel(session=[21, 23, 25]), ["Group"])["comparisons"]
    measures = set(comparisons.query("condition == 'all conditions'").measure)
    assert "reward_rate" in measures and "reward" not in measures


def test_a_small_group_with_fewer_trials_is_not_found_to_differ():
    studies, rejected = 400, 0
    for seed in range(studies):
        data = hpcpm.simulate_trials([60, 20], 150, conditions=1, seed=seed)
        data["length"] = data["length"].where(data["group"] == "control", 30)
        p = describe_trials(data, ["group"])["comparisons"].set_index("measure").p
        rejected += p["reward_rate"] <= 0.05
    assert rejected <= stats.binom.ppf(0.995, studies, 0.05)


def test_stay_probabilities_match_a_literal_count(small):
    small = with_misses(small)
    for session, row in describe_trials(small, [])["sessions"].iterrows():
        stays = {}
        trials = zip(*(small[name].values[session] for name in EVENTS), strict=True)
        for (choice1, state, _, reward), (following, *_) in itertools.pairwise(trials):
            if reward >= 0 and following >= 0:
                transition = "common" if choice1 == state else "rare"
                kind = f"stay_{'' if reward else 'un'}rewarded_{transition}"
                stays.setdefault(kind, []).append(following == choice1)
        assert [np.mean(stayed) for stayed in stays.values()] == pytest.approx(
            list(row[list(stays)])
        )


@pytest.mark.parametrize("planned", [False, True])
def test_each_score_picks_out_its_kind_of_agent(planned):
    means = {"beta_mb": 3 * planned, "beta_mf": 3 * (not planned), "alpha": 2, "rho": 0}
    trials = hpcpm.simulate_trials(100, population={name: (means[name], 1e-6) for name in means})
    scores = describe_trials(trials, [])["subjects"][["model_free", "model_based"]].mean()
    assert scores.iloc[int(planned)] > 0.5 and abs(scores.iloc[1 - planned]) < 0.05


def test_exclusion_rules_leave_out_whole_subjects_and_say_why():
    trials = hpcpm.simulate_trials(
        30, 100, population=dict.fromkeys(["rho", "beta_mf", "beta_mb"], (0, 0.01))
    )
    trials.choice1[0, :10] = -1
    trials.choice2[2, :9] = -1  # nine are allowed
    trials.reward[4:6, :90] = 0
    trials.choice1[7, :97] = 1
    trials["instruction_seconds"] = ("session", np.where(trials.subject == "s09", 40.0, 90.0))
    rules = {"hurried": "instruction_seconds < 60", "nobody": "age > 200"}
    tables = fitted(
        trials, exclude={"missed": 9, "reward_sd": 2, "same_choice": 0.95, "rules": rules}
    )
    assert list(tables["exclusions"].subject) == ["s01", "s03", "s04", "s09"]
    assert list(tables["exclusions"].reason.str[:7]) == ["more th", "rewards", "one fir", "hurried"]
    assert tables["sessions"].subject.nunique() == 26 and len(tables["sessions"]) == 52
    assert list(fitted(trials, exclude="paper")["exclusions"].subject) == ["s01", "s03"]
    assert fitted(trials)["exclusions"].empty
    with pytest.raises(hpcpm.InputError, match="Did you mean 'missed'"):
        fitted(trials, exclude={"mised": 9})
    with pytest.raises(hpcpm.InputError, match="Every session is left out"):
        fitted(trials, exclude={"rules": {"everyone": "age > 0"}})
