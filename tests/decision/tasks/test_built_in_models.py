"""Every task's models: their likelihoods, derivatives and simulators."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import hpcpm
from benchmarks.tasks import MODELS, distances_from_stan, null_p_values, recovered
from hpcpm.decision.hierarchy.population import Modes, Population
from hpcpm.decision.model import as_model
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.tasks import TASK_OF_MODEL
from tests.decision.studies import assert_derivatives_match, fitted, rows_of
from tests.oracles import rules as oracle


def at_one_point(name, subjects, trials, **means):
    """Agents who all have the typical parameters."""
    typical = {
        key: (means.get(key, mean), 1e-20) for key, (mean, _) in as_model(name).population.items()
    }
    return hpcpm.simulate_trials(subjects, trials, model=name, population=typical, conditions=1)


@pytest.mark.parametrize("name", MODELS)
def test_hbayesdms_files_give_its_own_likelihoods(real_data, name):
    known = pd.read_csv(real_data / "hbayesdm/expected_loglik.csv", dtype={"subject": str})
    known = known[known.model == name]
    trials = hpcpm.import_trials(
        real_data / "hbayesdm" / known.file.iloc[0], task=as_model(name).task
    )
    wide = known.pivot(index="subject", columns="name", values="value")
    ours = hpcpm.loglik(trials, name, wide.reset_index()).to_dataframe().groupby("subject").loglik
    np.testing.assert_allclose(ours.sum(), wide.loglik, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", [*MODELS, "bandit3arm_delta"])
def test_missed_trials_teach_nothing_and_derivatives_match_finite_differences(name):
    model, trials = as_model(name), hpcpm.simulate_trials(9, 40, model=name, conditions=1)
    is_missed = np.random.default_rng(0).random((9, 40)) < 0.15
    for column in (*model.response_columns, *TASK_OF_MODEL[name].outcomes):
        if column in trials:
            trials[column].values[is_missed] = -1 if trials[column].dtype == np.int8 else np.nan
    trials["length"][3] = 17
    true = pd.DataFrame({key: trials[f"true_{key}"] for key in model.parameters})
    rule, values, _ = TASK_OF_MODEL[name].models[name]
    plain = [oracle.loglik(rule, values, dict(true.loc[n]), rows_of(trials, n)) for n in range(9)]
    np.testing.assert_allclose(hpcpm.loglik(trials, name, true), plain, rtol=1e-9)

    below = 0.5 + np.random.default_rng(1).random((9, len(model.parameters))) / 2
    cohort = Sessions.of(trials).cohort(model)
    assert_derivatives_match(cohort, Population.of(model).coefficients - below, atol=1e-5)


@pytest.mark.parametrize("name", [*MODELS, "lagged_regression"])
def test_each_simulator_draws_from_its_likelihood(name):
    """Only then has the score a mean of zero at the truth, and the Hessian its variance."""
    model, count = as_model(name), 4000
    cohort = Sessions.of(at_one_point(name, count, 50)).cohort(model)
    terms = Modes.at(cohort, Population.of(model).coefficients.repeat(count, axis=0)).terms
    size = len(model.parameters)
    scores = terms[:, 1 : 1 + size]
    for each in scores, scores**2 - terms[:, 1 + size :: size + 1]:
        assert (abs(each.mean(axis=0)) < 4 * stats.sem(each)).all()


@pytest.mark.parametrize(("bias", "drift"), [(0, 0), (-1, 3), (0.6, 0.5), (1, -2)])
def test_simulated_times_have_the_wiener_distribution(bias, drift):
    trials = at_one_point("choiceRT_ddm", 400, 250, beta=bias, delta=drift)
    boundary, bias, delay = (trials[f"true_{key}"].values[0] for key in ("alpha", "beta", "tau"))
    grid, times = np.geomspace(1e-4, 12, 4000), trials.RT.values - delay
    for choice in 0, 1:
        density = oracle.wiener_density(choice, grid, drift, boundary, bias).clip(0)
        expected = integrate.cumulative_trapezoid(density, grid, initial=0)
        own = np.sort(times[trials.choice.values == choice])
        assert abs(own.searchsorted(grid) / times.size - expected).max() < 1.95 / np.sqrt(
            times.size
        )


def test_a_delay_past_the_fastest_response_is_impossible_and_no_estimate_is():
    trials = hpcpm.simulate_trials(
        8, 120, model="choiceRT_ddm", conditions=1, population={"tau": (-2.5, 0.01)}
    )
    fastest, values = trials.RT.min("trial").values, {"alpha": 1.5, "beta": 0.5, "delta": 1}
    assert fastest.max() < 0.25  # so that every search starts beyond it
    assert np.isneginf(hpcpm.loglik(trials, "choiceRT_ddm", values | {"tau": fastest})).all()
    for options in {"algorithm": "robust"}, {"algorithm": "sampled"}, {"prior": "flat"}:
        delays = fitted(trials, "choiceRT_ddm", **options)["estimates"].query("parameter == 'tau'")
        assert (delays.estimate < fastest).all() and not (delays.upper >= fastest).any()
        np.testing.assert_allclose(delays.estimate, trials.true_tau, atol=0.04)


@pytest.mark.parametrize("name", ["bandit2arm_delta", "gng_m1", "dd_hyperbolic"])
def test_with_hbayesdms_priors_the_posterior_is_stans(real_data, name):
    assert abs(distances_from_stan(name)).max() < 0.25


def test_intervals_cover_the_truth_and_a_null_test_is_not_small():
    assert recovered("bandit3arm_delta", runs=3)["values"].covered.mean() >= 0.9
    p = pd.concat(null_p_values("dd_hyperbolic", seed) for seed in range(6)).p
    assert stats.kstest(p, "uniform").pvalue > 0.01


def test_the_lagged_regression_is_a_logistic_regression_of_staying():
    trials = hpcpm.simulate_trials(3, 400, groups=1, conditions=1)
    trials.choice2.values[:, ::7] = -1
    ours = (
        fitted(trials, "lagged_regression", prior="flat")["estimates"]
        .estimate.to_numpy()
        .reshape(3, 4)
    )
    for session, weights in enumerate(ours):
        now = pd.DataFrame(rows_of(trials, session))
        before = now.shift().query("choice2 >= 0")
        reward, common = 2 * before.reward - 1, np.where(before.choice1 == before.state, 1, -1)
        design = np.column_stack([np.ones(len(before)), reward, common, reward * common])
        residuals = (now.choice1[before.index] == before.choice1) - 1 / (
            1 + np.exp(-design @ weights)
        )
        np.testing.assert_allclose(residuals @ design, 0, atol=1e-3)  # its normal equations
