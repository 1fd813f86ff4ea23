import signal
import subprocess
import sys

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats

import hpcpm
from benchmarks.twostep_coverage import one_study
from hpcpm.decision.hierarchy.sampling import rounds
from hpcpm.decision.hierarchy.sampling.draws import GOALS
from hpcpm.stats.convergence import effective_draws_and_rhat
from tests.decision.studies import COIN, ROOT, SMOOTH, fitted, sampled
from tests.oracles import hierarchy as oracle


def test_the_real_studys_posterior_is_stans(onysk, real_data):
    population = sampled(onysk, where="condition == 'NT'")["population"]
    expected = pd.read_csv(real_data / "onysk/expected_posterior.csv")
    ours = np.vstack([population[["mean", "se"]], population[["sd", "sd_se"]]])
    assert (abs(ours[:, 0] - expected.posterior_mean) < 0.2 * expected.posterior_sd).all()
    np.testing.assert_allclose(ours[:, 1], expected.posterior_sd, rtol=0.15)
    assert (population.ess >= 400).all() and (population.rhat < 1.05).all()


def assert_mean_is(draws, grid, weights):
    (ess,), _ = effective_draws_and_rhat(draws.reshape(2, -1, 1))
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert draws.mean() == pytest.approx(mean, abs=4 * sd / np.sqrt(ess))
    assert draws.std() == pytest.approx(sd, rel=0.06)


def test_an_unbalanced_hierarchy_has_the_posterior_of_quadrature(monkeypatch):
    monkeypatch.setitem(GOALS, "icc", 3000)
    trials = hpcpm.simulate_trials(7, 12, conditions=3, model=COIN).drop_isel(session=[0, 1, 4, 9])
    priors = {"x": {"mean": (0.5, 0.8), "sd": 0.6}}
    result = hpcpm.fit_twostep(trials, COIN, hyperpriors=priors, draws=0)
    each, sds = oracle.likelihoods(trials), np.arange(0.04, 2.4, 0.08)
    subjects = trials.subject.values
    logs = np.array(
        [[oracle.log_evidence(each, subjects, w, b) for b in sds] for w in sds]
    ) + stats.norm.logpdf(oracle.GRID, 0.5, 0.8)
    within, between, mean = np.meshgrid(sds, sds, oracle.GRID, indexing="ij")
    weights = special.softmax(logs - (within**2 + between**2) / 2 / 0.6**2)
    truths = {"mean": mean, "sd": np.hypot(within, between)}
    truths["icc"] = between**2 / truths["sd"] ** 2
    for kind, grid in truths.items():
        assert_mean_is(result["posterior"][f"coin_{kind}"].values, grid, weights)


def test_sessions_under_a_fixed_prior_have_the_posterior_of_quadrature():
    trials = hpcpm.simulate_trials(40, 8, conditions=1, model=COIN)
    tables = sampled(trials, COIN, prior={"x": (0.5, 2)})
    weights = oracle.likelihoods(trials) * oracle.normal_weights(0.5, np.sqrt(2))
    below = (weights.cumsum(axis=1) - weights / 2) / weights.sum(axis=1, keepdims=True)
    for column, share in ("lower", 0.025), ("estimate", 0.5), ("upper", 0.975):
        ours = zip(tables["estimates"][column], below, strict=True)
        shares = [np.interp(value, oracle.GRID, own) for value, own in ours]
        assert np.mean(shares) == pytest.approx(share, abs=0.02 * np.sqrt(share * (1 - share)))
    assert tables["population"].lower.isna().all() and "hyperpriors" not in tables


@pytest.mark.parametrize("conditions", [1, 2])
def test_with_no_information_the_posterior_is_the_prior(conditions, monkeypatch):
    """This is what holds the Jacobians of a full covariance, in both kinds of move."""

    def rule(p, q, trial):
        trial.first_choice((p.a + p.b + p.c) * (trial.number > 1000))
        trial.second_choice(0)

    for kind in "sd", "icc", "correlation":
        monkeypatch.setitem(GOALS, kind, 3000)
    model = hpcpm.Model("idle", rule, dict.fromkeys("abc", "linear"), {})
    priors = {"a": {"mean": (1, 2), "sd": 0.5}, "b": {"sd": 3}}
    trials = hpcpm.simulate_trials(6, 2, conditions=conditions)
    options = {"covariance": "full", "formula": "group", "permutations": 0, "draws": 0}
    draws = hpcpm.fit_twostep(trials, model, hyperpriors=priors, **options)["posterior"]
    scales = np.array([0.5, 3, 2])
    expected = [
        (draws["idle_mean"], stats.norm([1, 0, 0], [2, 5, 5])),
        (draws["idle_effect"], stats.norm(0, 5 / 0.5)),
        (draws["idle_sd"], stats.chi(conditions, scale=scales)),
    ]
    if conditions == 1:  # LKJ(2) on three parameters
        expected.append((draws["idle_correlation"], stats.beta(2.5, 2.5, -1, 2)))
    else:
        expected.append((draws["idle_icc"], stats.beta(0.5, 0.5)))
    for values, prior in expected:
        shares = prior.cdf(values.values).reshape(-1, 3)
        deciles = np.arange(0.1, 1, 0.1)
        np.testing.assert_allclose(np.quantile(shares, deciles, axis=0).T - deciles, 0, atol=0.04)


def test_true_values_rank_uniformly_among_the_draws():
    """A short form of the simulation-based calibration in benchmarks/twostep_coverage.py."""
    outcomes = pd.concat(one_study("prior", seed) for seed in range(15))
    assert stats.kstest(outcomes["rank"].dropna(), "uniform").pvalue > 0.01
    assert outcomes.query("quantity == 'session'").covered.mean() == pytest.approx(0.95, abs=0.025)


def test_arviz_reads_the_stored_draws(small, tmp_path):
    odd = hpcpm.Model.from_record(SMOOTH.record() | {"name": "a/b"})
    options = {"formula": "group", "covariance": "full", "permutations": 0, "draws": 0}
    hpcpm.fit_twostep(small, [SMOOTH, odd], out=tmp_path / "fit.zarr", **options)
    result = hpcpm.load(tmp_path / "fit.zarr")
    theirs = arviz_stats.summary(result, var_names=["smooth_mean", "smooth_sd"], round_to="none")
    ours = hpcpm.tables(result)["population"].query("model == 'smooth'")
    assert list(theirs.index[:2]) == ["smooth_mean[rho]", "smooth_mean[beta]"]
    np.testing.assert_allclose(theirs["mean"], [*ours["mean"], *ours.sd], atol=0.01)
    assert result["posterior"]["smooth_effect"].sel(term="group").shape[::2] == (2, 2)


KILLED_IN_THE_SECOND_ROUND = """
import itertools, os, signal, sys
import hpcpm
from hpcpm.decision.hierarchy.sampling import draws, rounds
from tests.decision.studies import SMOOTH

def killing(*arguments, work=rounds.Sampler.run, calls=itertools.count(1), **options):
    if next(calls) == 2 * 4 + 2:  # each chain's warm-up and first round, and one chain's second
        os.kill(os.getpid(), signal.SIGKILL)
    return work(*arguments, **options)

draws.GOALS["sd"], rounds.Sampler.run = 1500, killing
with hpcpm.connect("local", workers=1):
    hpcpm.fit_twostep(hpcpm.simulate_trials([9, 11], 80, seed=1), SMOOTH, draws=0, out=sys.argv[1])
"""


def test_a_killed_fit_resumes_to_the_same_numbers(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(GOALS, "sd", 1500)
    whole, out = hpcpm.fit_twostep(small, SMOOTH, draws=0), tmp_path / "fit.zarr"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_ROUND, out], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    resumed = hpcpm.fit_twostep(small, SMOOTH, draws=0, out=out)
    assert "Resuming chains-1: 2 of 2" in capsys.readouterr().err
    for group in "posterior", "estimates":
        xr.testing.assert_equal(resumed[group].to_dataset(), whole[group].to_dataset())


def test_a_fit_does_not_depend_on_the_other_models_but_does_on_its_seed(small):
    alone, together = sampled(small, SMOOTH), sampled(small, COIN, SMOOTH)
    own = together["population"].query("model == 'smooth'").reset_index(drop=True)
    pd.testing.assert_frame_equal(own, alone["population"])
    assert not sampled(small, SMOOTH, seed=1)["population"].equals(own)


def test_the_default_hyperpriors_suit_a_parameter_in_any_unit():
    def rule(p, q, trial):
        trial.first_choice(p.x / 300)
        trial.second_choice(0)

    trials = hpcpm.simulate_trials(30, conditions=1, model=COIN, population={"x": (1, 0.25)})
    wide = hpcpm.Model("wide", rule, {"x": "linear"}, {}, {"x": (0, 300**2)})
    usual, scaled = (sampled(trials, model)["population"].iloc[0] for model in (COIN, wide))
    assert scaled["mean"] / 300 == pytest.approx(usual["mean"], abs=0.25 * usual.se)
    assert scaled.sd / 300 == pytest.approx(usual.sd, abs=0.5 * usual.sd_se)


def test_many_sessions_give_the_reliability_that_was_simulated():
    trials = hpcpm.simulate_trials(60, 40, conditions=12, model=COIN, correlation=0.5)
    tables = sampled(trials, COIN)
    true = trials.true_x.values.reshape(60, 12)
    within = true.var(axis=1, ddof=1).mean()
    between = true.mean(axis=1).var(ddof=1) - within / 12
    assert tables["reliability"].icc[0] == pytest.approx(between / (between + within), abs=0.05)
    assert tables["models"].iterations[0] == rounds.FIRST_SWEEPS


@pytest.mark.parametrize("algorithm", ["sampled", "robust"])
def test_a_fixed_parameter_is_a_constant_in_the_rule(small, algorithm, tmp_path, one_round):
    def rule(p, q, trial):
        trial.first_choice(p.rho * trial.previous)
        trial.second_choice(0.7 * (q.second[trial.state, 1] - q.second[trial.state, 0]))
        q.second[trial.state, trial.choice2] = 2 * trial.reward - 1

    typical = {"rho": SMOOTH.population["rho"]}
    written = hpcpm.Model("smooth", rule, {"rho": "linear"}, {"second": np.zeros((2, 2))}, typical)
    options = {"algorithm": algorithm, "out": tmp_path / "fit.zarr"}
    held = fitted(small, SMOOTH, fixed={"beta": 0.7}, **options)
    for name, table in fitted(small, written, algorithm=algorithm).items():
        pd.testing.assert_frame_equal(held[name], table, obj=name)
    recovery = hpcpm.recover(tmp_path / "fit.zarr", runs=1, draws=0)
    assert list(hpcpm.tables(recovery)["parameters"].parameter) == ["rho"]
    with pytest.raises(hpcpm.InputError, match="fixed was"):
        fitted(small, SMOOTH, fixed={"beta": 0.8}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hyperpriors": {"alpah": {"sd": 1}}}, "Did you mean 'alpha'"),
        ({"hyperpriors": {"alpha": {"sdd": 1}}}, "Did you mean 'sd'"),
        ({"hyperpriors": {"alpha": {"sd": 0}}}, "greater than"),
        ({"hyperpriors": {"alpha": (0, 1)}}, "needs a mapping"),
        ({"hyperpriors": {"alpha": {"sd": 1}}, "by": "group"}, "population that is sampled"),
        ({"hyperpriors": {"alpha": {"sd": 1}}, "fixed": {"alpha": 1}}, "fits a parameter 'alpha'"),
        ({"fixed": {"alpah": 1}}, "Did you mean 'alpha'"),
        ({"fixed": {"alpha": -0.3}}, "from 0 to 1"),
        ({"models": COIN, "fixed": {"x": 1}}, "no parameter to fit"),
    ],
)
def test_priors_and_values_that_make_no_sense_are_refused(small, options, message):
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.fit_twostep(small, **options)
