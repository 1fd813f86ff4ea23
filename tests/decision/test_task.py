"""Tasks of the user's own, and predictive checks that play the study's task."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hpcpm
from benchmarks.tasks import checks_held
from tests.decision.studies import SMOOTH, fitted, run_examples

QUICK = {"draws": 0, "algorithm": "robust"}
ONE_STUDY = {"conditions": 1, "groups": 1}


def _cued(world, trial):
    trial.give("points", trial.normal(world.means[trial.cue - 1, trial.key], 0.5))
    trial.give("side", trial.pick([1, 1, 2]))
    trial.give("noise", trial.uniform(2, 3))


def _learner(p, q, trial):
    values = q.value[trial.cue - 1]
    key = trial.choose("key", p.beta * values)
    values[key] += p.rate * (trial.points - values[key])


MEANS = {"means": [[0, 1], [2, -1]]}
CUED = hpcpm.Task("cued", _cued, {"cue": [1, 2, 2]}, MEANS)
LEARNER = hpcpm.Model(
    "learner", _learner, {"rate": "probit", "beta": (0, 3)}, {"value": np.zeros((2, 2))}
)


def report_of(result, tmp_path):
    return " ".join(
        hpcpm.report(result, tmp_path / "page.html").read_text("utf-8").split()
    ).replace("&#39;", "'")


def test_the_manuals_own_model_and_task_run():
    names = run_examples("own-models.md")
    assert names["checks"].simulated.notna().all() and names["recovery"].r.min() > 0.6


def test_the_page_of_tasks_runs():
    assert {"value", "error", "frequency_error"} < set(run_examples("tasks.md")["regressors"])


def test_a_tasks_rule_gives_what_it_says():
    trials = hpcpm.simulate_trials(200, 60, model=LEARNER, task=CUED)
    assert (trials.cue == np.resize([1, 2, 2], 60)).all()
    means = np.array(MEANS["means"])[trials.cue.values.astype(int) - 1, trials.key.values]
    assert stats.kstest((trials.points.values - means).ravel(), "norm", (0, 0.5)).pvalue > 0.001
    assert stats.kstest(trials.noise.values.ravel(), "uniform", (2, 1)).pvalue > 0.001
    shares = np.bincount(trials.side.values.astype(int).ravel()) / trials.side.size
    np.testing.assert_allclose(shares, [0.25, 0.25, 0.5], atol=0.01)


def test_a_fit_replays_its_own_inputs_and_keeps_its_task_for_recovery_and_power(tmp_path):
    trials = hpcpm.simulate_trials(24, 60, model=LEARNER, task=CUED, **ONE_STUDY)
    trials.key.values[:, 5] = -1
    trials.cue.values[:, 5] = trials.points.values[:, 5] = np.nan
    task, out = hpcpm.Task("cued", _cued, ["cue"], MEANS), tmp_path / "fit.zarr"
    checks = hpcpm.tables(hpcpm.fit(trials, LEARNER, task=task, out=out, **QUICK))["checks"]
    assert checks.observed.between(checks.lower, checks.upper).all()
    assert checks.set_index("measure").simulated["key_0"] > 0.55  # as cue 2 is the commoner
    assert "played our own task, cued" in report_of(out, tmp_path)
    recovery = hpcpm.recover(out, runs=2, trials=150, **QUICK)
    assert hpcpm.tables(recovery)["parameters"].r.max() > 0.8
    assert "played our own task, cued" in report_of(recovery, tmp_path)
    planned = hpcpm.power(
        out, effects={"group": {"beta": 2}}, subjects=16, runs=10, algorithm="robust"
    )
    assert hpcpm.tables(planned)["power"].power.item() > 0.5
    with pytest.raises(hpcpm.InputError, match="no data to come from"):
        hpcpm.simulate_trials(model=LEARNER, task=task)
    with pytest.raises(hpcpm.InputError, match="different run"):
        hpcpm.fit(trials, LEARNER, out=out, **QUICK)
    # The report's job holds the model and the task, and runs as it is.
    hpcpm.report(out)
    job = tmp_path / "job.toml"
    job.write_text(
        (tmp_path / "fit-files/job.toml").read_text().replace('"fit.zarr"', '"again.zarr"')
    )
    hpcpm.simulate_trials(24, 60, model=LEARNER, task=CUED, out=tmp_path / "DATA.zarr", **ONE_STUDY)
    hpcpm.run(job)
    assert hpcpm.tables(tmp_path / "again.zarr")["checks"].simulated.notna().all()


def test_with_no_task_nothing_is_simulated_and_the_report_says_so(tmp_path):
    trials = hpcpm.simulate_trials(8, 30, model=LEARNER, task=CUED)
    fit = hpcpm.fit(trials, LEARNER, **QUICK)
    assert hpcpm.tables(fit)["checks"].simulated.isna().all()
    assert "Nothing was simulated from learner" in report_of(fit, tmp_path)
    with pytest.raises(hpcpm.InputError, match="no `task` was given"):
        hpcpm.recover(fit)
    with pytest.raises(hpcpm.InputError, match="reads 'points'"):
        hpcpm.fit(trials, LEARNER, task=hpcpm.Task("half", inputs=["cue"]))
    with pytest.raises(hpcpm.InputError, match="can't play this task: an index from cue is 1"):
        hpcpm.fit(trials, LEARNER, task=hpcpm.Task("short", _cued, ["cue"], {"means": [[0, 1]]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "igtt"}, "Did you mean 'igt'"),
        ({"task": {"name": "prl", "drift": 0.1}}, "prl has no option 'drift'"),
        ({"task": {"name": "twostep", "bounds": [0.8, 0.2]}}, "lowest chance"),
        ({"task": "igt", "model": "prl_rp"}, "has 2 options, and in its task 4"),
        ({"task": "gng", "model": "prl_rp"}, "has no choice 'keyPressed'"),
        ({"model": LEARNER}, "give the `task`"),
        ({"model": LEARNER, "task": hpcpm.Task("far", _cued, {"cue": 3}, MEANS)}, "from cue is 2"),
    ],
)
def test_a_task_that_cant_be_played_is_told_why(options, message):
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.simulate_trials(4, 10, **options)


def test_an_input_that_the_trials_lack_is_refused_before_the_fit(small, tmp_path):
    task = hpcpm.Task("twostep", inputs=["stake"])
    with pytest.raises(hpcpm.InputError, match=r"reads trial\.stake"):
        hpcpm.fit(small, SMOOTH, task=task, out=tmp_path / "fit.zarr", **QUICK)
    assert not list(tmp_path.iterdir())


def test_a_model_that_cant_play_its_task_is_still_fitted():
    def rule(p, q, trial):
        trial.choose("choice", p.bias)
        trial.observe("outcome", p.mean, 1)

    model = hpcpm.Model("payoffs", rule, {"bias": "linear", "mean": "linear"})
    trials = hpcpm.simulate_trials(4, 40, task="prl", **ONE_STUDY)
    fit = hpcpm.fit(trials, model, prior="flat")
    assert "The task gives 'outcome'" in dict(fit.attrs["not_simulated"])["payoffs"]
    means = hpcpm.tables(fit)["estimates"].query("parameter == 'mean'").estimate
    np.testing.assert_allclose(means, trials.outcome.mean("trial"), atol=1e-3)


def test_the_two_step_task_has_options():
    task = {"name": "twostep", "transition": 0.9, "drift": 0, "bounds": [0.8, 1]}
    trials = hpcpm.simulate_trials(100, task=task)
    assert (trials.choice1 == trials.state).mean().item() == pytest.approx(0.9, abs=0.01)
    assert 0.85 < trials.reward.mean().item() < 0.99


def _with_copied_reward(p, q, trial):
    trial.first_choice(p.beta * (q.first[1] - q.first[0]))
    trial.second_choice(0)
    q.first[trial.choice1] = 2 * trial.paid - 1


def test_an_agent_is_never_fed_the_persons_own_outcomes(small):
    model = hpcpm.Model("copy", _with_copied_reward, {"beta": "log"}, {"first": [0, 0]})
    fit = hpcpm.fit_twostep(small.assign(paid=small.reward), model, draws=0)
    assert hpcpm.tables(fit)["stays"].simulated.isna().all()
    assert "reads 'paid'" in dict(fit.attrs["not_simulated"])["copy"]


def reversing_study(subjects=100, trials=200, rate=0.5):
    """Planners, with 80% transitions and states whose chances of 0.8 and 0.2 change places."""
    random, everyone = np.random.default_rng(0), np.arange(subjects)
    values, good, rows = np.zeros((subjects, 2, 2)), random.integers(2, size=subjects), []
    for trial in range(1, trials + 1):
        draws, best = random.random((5, subjects)), values.max(axis=2)
        choice1 = 1 * (draws[0] < 1 / (1 + np.exp(-2 * (best[:, 1] - best[:, 0]))))
        state = np.where(draws[1] < 0.8, choice1, 1 - choice1)
        choice2 = 1 * (draws[2] < 1 / (1 + np.exp(-np.diff(values[everyone, state])[:, 0])))
        reward = 1 * (draws[3] < np.where(state == good, 0.8, 0.2))
        values *= 1 - rate
        values[everyone, state, choice2] += reward
        good = np.where(draws[4] < 0.03, 1 - good, good)
        events = {"choice1": choice1, "state": state, "choice2": choice2, "reward": reward}
        rows.append(pd.DataFrame({"subject": everyone, "trial": trial, **events}))
    return hpcpm.import_trials(pd.concat(rows))


def test_agents_play_the_studys_own_transitions_and_rewards(tmp_path):
    fit = hpcpm.fit_twostep(reversing_study(), draws=0, algorithm="plain")
    stays = hpcpm.tables(fit)["stays"]
    np.testing.assert_allclose(stays.simulated, stays.stay, atol=0.025)
    text = report_of(fit, tmp_path)
    assert "80% common transitions and chances of reward that reverse between 0.2" in text


@pytest.mark.parametrize(
    ("task", "model", "said"),
    [
        ("twostep", "onysk2020", "which the data don't rule out"),
        (
            {"name": "twostep", "drift": 0.1, "bounds": [0, 1]},
            "onysk2020",
            r"drift between about 0\.[01]\d and 0\.9",
        ),
        ({"name": "prl", "chance": 0.9}, "prl_rp", r"reverse between 0\.(0[7-9]|1[0-3]) and"),
        ("bandit", "bandit3arm_delta", "drift"),
        ("gng", "gng_m4", "are fixed"),
        ("pstRT", "pstRT_rlddm1", "are fixed"),
        ("igt", "igt_pvl_delta", "own decks"),
        ("ra", "ra_prospect", "same offers"),
    ],
)
def test_the_true_model_passes_its_checks_in_the_task_that_the_data_show(task, model, said):
    trials = hpcpm.simulate_trials(40, 120, model=model, task=task, **ONE_STUDY)
    fit = hpcpm.fit(trials, model, **QUICK)
    assert re.search(said, fit.attrs["environment"]["description"])
    checks = hpcpm.tables(fit)["checks"]
    margins = (checks.upper - checks.lower) / 2
    assert (abs(checks.observed - checks.simulated) < 1.7 * margins).all() and margins.max() < 0.08


def test_a_schedule_that_everyone_shares_is_found(real_data):
    trials = hpcpm.import_trials(real_data / "hbayesdm/prl_exampleData.txt", task="prl")
    assert (
        "one schedule" in hpcpm.fit(trials, "prl_rp", **QUICK).attrs["environment"]["description"]
    )


def test_a_wrong_model_fails_its_checks(tmp_path):
    biased = {"b": (1, 0.1), "pi": (0.8, 0.01)}
    trials = hpcpm.simulate_trials(30, 160, model="gng_m4", population=biased, **ONE_STUDY)
    fit = hpcpm.fit(trials, "gng_m1", **QUICK)
    row = hpcpm.tables(fit)["checks"].set_index("measure").loc["go_on_nogo_to_win"]
    assert row.observed > row.upper
    assert "go_on_nogo_to_win" in report_of(fit, tmp_path).partition("95% interval in")[2][:150]


def test_a_check_s_interval_holds_a_further_study_19_times_in_20():
    """Each of 300 cells is a study, whose agents have the very parameters of the prior."""
    known = {"A": (0, 1e-8), "tau": (0, 1e-8)}
    trials = hpcpm.simulate_trials(
        6, 40, model="bandit2arm_delta", conditions=100, groups=1, population=known
    )
    prior = {"algorithm": "robust", "prior": known, "task": {"name": "bandit", "drift": 0.05}}
    checks = fitted(trials, "bandit2arm_delta", **prior)["checks"]
    assert 0.88 <= checks.observed.between(checks.lower, checks.upper).mean() <= 0.99


def test_a_large_study_needs_to_repeat_only_some_replays(monkeypatch):
    trials = hpcpm.simulate_trials(1280, 40, conditions=1, model="prl_rp")
    prior = {
        "prior": dict.fromkeys(["Arew", "Apun", "beta"], (-0.5, 0.2)),
        "task": {"name": "prl", "block": 20},
    }
    halves = []
    for repeated in 256, 2000:
        monkeypatch.setattr("hpcpm.decision.predictions.checks._SESSIONS_REPEATED", repeated)
        checks = fitted(trials, "prl_rp", **prior)["checks"]
        halves.append(checks.upper - checks.simulated)
    # The centre of single replays is less sure: 1 + 1 against 1 + 1/2, for four sessions in five.
    np.testing.assert_allclose(halves[0] / halves[1], np.sqrt(1.9 / 1.5), rtol=0.15)


@pytest.mark.parametrize("algorithm", ["sampled", "robust"])
def test_the_checks_allow_for_shrinkage(algorithm):
    """Agents with the estimates themselves fail on this measure in a third of these studies."""
    assert sum(checks_held("prl_rp", seed, algorithm)["win_stay"] for seed in range(15)) >= 13


def test_a_counterbalanced_studys_side_bias_keeps_its_sign():
    def rule(p, q, trial):
        trial.first_choice(
            p.side * (1 - 2 * trial.swapped) * trial.second_on_left + p.again * q.key
        )
        trial.second_choice(0)
        q.key = (2 * trial.logged_choice1 - 1) * (1 - 2 * trial.swapped)

    random, rows = np.random.default_rng(0), 10 * 200
    log = pd.DataFrame({"subject": np.arange(rows) // 200, "trial": np.arange(rows) % 200})
    log["second_on_left"] = random.choice([-1, 1], rows)
    log["choice1"] = 1 * (random.random(rows) < 1 / (1 + np.exp(-log.second_on_left)))
    log["state"] = log.choice1 ^ (log.subject % 2) ^ (random.random(rows) > 0.7)
    log["choice2"], log["reward"] = random.integers(2, size=(2, rows))
    trials = hpcpm.import_trials(log)
    assert trials.swapped.values.tolist() == [0, 1] * 5
    model = hpcpm.Model("side", rule, {"side": "linear", "again": "linear"}, {"key": 0})
    tables = fitted(
        trials, model, prior="flat", task=hpcpm.Task("twostep", inputs=["second_on_left"])
    )
    np.testing.assert_allclose(
        tables["estimates"].query("parameter == 'side'").estimate, 1, atol=0.45
    )
    assert tables["stays"].simulated.notna().all()
    with pytest.raises(hpcpm.InputError, match="doesn't say which sessions were swapped"):
        hpcpm.loglik(trials.drop_vars("swapped"), model, {"side": 1, "again": 0})


def test_estimates_become_phenotypes_unless_they_are_shrunk_toward_a_group(small, tmp_path):
    people = hpcpm.simulate_connectomes(22, 6).assign_coords(
        subject=[f"s{n:02}" for n in range(22)]
    )
    fit = hpcpm.fit(
        small, SMOOTH, formula="condition", permutations=0, out=tmp_path / "fit.zarr", **QUICK
    )
    estimates = hpcpm.tables(fit)["estimates"].query(
        "parameter == 'rho' and condition == 'salient'"
    )
    for given in fit, tmp_path / "fit.zarr":
        added = hpcpm.add_phenotypes(people, given)
        np.testing.assert_array_equal(
            added.smooth_rho_salient, [np.nan, *estimates.estimate, np.nan]
        )
    for options in {"formula": "age"}, {"by": "group"}:
        with pytest.raises(hpcpm.InputError, match=r"shrunk toward what '(age|group)'"):
            hpcpm.add_phenotypes(
                people, hpcpm.fit(small, SMOOTH, permutations=0, **options, **QUICK)
            )


def test_describe_and_exclusions_work_for_any_task(tmp_path):
    trials = hpcpm.simulate_trials(10, 80, task="prl", conditions=1)
    result = hpcpm.describe(trials, "group")
    choice, won = trials.choice.values[3], trials.outcome.values[3, :-1] > 0
    row = hpcpm.tables(result)["sessions"].iloc[3]
    assert row.win_stay == pytest.approx((choice[1:] == choice[:-1])[won].mean())
    assert row.reward == trials.outcome[3].sum()
    assert "a probabilistic reversal task" in report_of(result, tmp_path)
    trials.choice[0, :5], trials.choice[1] = -1, 1
    left_out = fitted(trials, "prl_rp", exclude={"missed": 4, "same_choice": 0.95})["exclusions"]
    assert list(left_out.subject) == ["s01", "s02"]
    own = hpcpm.simulate_trials(6, 30, model=LEARNER, task=CUED)
    assert "key_repeated" in report_of(hpcpm.describe(own), tmp_path)
    with pytest.raises(hpcpm.InputError, match="has rewards"):
        fitted(own, LEARNER, exclude="paper")


@pytest.mark.parametrize("model", ["gng_m1", "pst_gainloss_Q"])
def test_a_built_in_tasks_chances_follow_the_inputs_that_are_given(model):
    if model == "gng_m1":
        task = hpcpm.Task("gng", inputs={"cue": [1, 3]}, chance=1)
        trials = hpcpm.simulate_trials(4, 40, model=model, task=task)
        expected = trials.keyPressed - (trials.cue == 3)  # go to win, and go to avoid a loss
        np.testing.assert_array_equal(trials.outcome, expected)
    else:
        task = hpcpm.Task("pst", inputs={"type": [12]})
        trials = hpcpm.simulate_trials(20, 100, model=model, task=task)
        assert trials.reward.values[trials.choice == 1].mean() == pytest.approx(0.8, abs=0.03)
        with pytest.raises(hpcpm.InputError, match="'type' holds 13"):
            hpcpm.simulate_trials(4, model=model, task=hpcpm.Task("pst", inputs={"type": [13]}))


@pytest.mark.parametrize("points", [-1, 0.5, 200])
def test_two_step_trials_hold_no_reward_but_0_or_1(points):
    def rule(world, trial):
        trial.give("state", trial.choice1)
        trial.give("reward", trial.points)

    task = hpcpm.Task("points", rule, inputs={"points": [1, points]})
    with pytest.raises(hpcpm.InputError, match=f"reward is {points}, and in its task that is 0 or"):
        hpcpm.simulate_trials(4, 10, task=task)
