import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hpcpm
from tests.decision.studies import SMOOTH, fitted


def test_a_simulated_study_has_the_population_that_was_asked_for():
    effects = {"group": {"rho": 0.5}, "group:condition": {"rho": -0.4}}
    trials = hpcpm.simulate_trials(
        8000, 2, population={"rho": (1, 0.25)}, effects=effects, correlation=0.6, age_gap=5
    )
    rho, ages = trials.true_rho.values.reshape(2, -1, 2), trials.age.values.reshape(2, -1)
    np.testing.assert_allclose(rho.mean(axis=1), [[0.65, 0.85], [1.35, 1.15]], atol=0.03)
    np.testing.assert_allclose(np.cov(rho[0].T), [[0.25, 0.15], [0.15, 0.25]], atol=0.02)
    assert np.diff(ages.mean(axis=1)) == pytest.approx(5, abs=0.4)


def test_a_seed_fixes_the_trials_and_a_store_keeps_them(tmp_path):
    first, out = hpcpm.simulate_trials(6, 20, seed=3), tmp_path / "trials.zarr"
    assert hpcpm.simulate_trials(6, 20, seed=3, out=out).equals(first)
    assert not hpcpm.simulate_trials(6, 20, seed=4).choice1.equals(first.choice1)
    pd.testing.assert_frame_equal(fitted(out)["estimates"], fitted(first)["estimates"])


def test_recovery_from_the_real_fit_is_the_papers_table_s7(onysk):
    method = {"algorithm": "robust", "draws": 0}
    fit = hpcpm.fit_twostep(onysk, where="condition == 'NT'", **method)
    parameters = hpcpm.tables(hpcpm.recover(fit, subjects=72, **method))["parameters"]
    np.testing.assert_allclose(parameters.r, [0.71, 0.81, 0.90, 0.93, 0.89], atol=0.08)
    assert parameters.coverage.between(0.85, 0.98).all()


def test_recovery_by_sampling_has_intervals_that_cover():
    tables = hpcpm.tables(hpcpm.recover(models="onysk2020", runs=3, draws=0))
    assert tables["values"].covered.mean() == pytest.approx(0.95, abs=0.025)
    assert tables["fits"].converged.all()


def test_different_models_are_told_apart_and_the_summaries_follow_from_the_values():
    tables = hpcpm.tables(
        hpcpm.recover(models=["onysk2020", "daw2011"], runs=3, subjects=25, draws=50)
    )
    confusion = tables["confusion"]
    assert len(confusion) == 16
    assert (confusion.share == (confusion.simulated == confusion.fitted)).all()
    row = tables["parameters"].query("parameter == 'w'").iloc[0]
    values = tables["values"].query("parameter == 'w'")
    each = [stats.pearsonr(run.true, run.estimate).statistic for _, run in values.groupby("run")]
    assert (row.r, row.r_sd) == pytest.approx((np.mean(each), np.std(each, ddof=1)))
    assert row.bias == pytest.approx((values.estimate - values.true).mean())


def test_a_run_does_not_depend_on_how_many_there_are():
    few, more = (hpcpm.tables(hpcpm.recover(models=SMOOTH, runs=n, subjects=10)) for n in (1, 2))
    pd.testing.assert_frame_equal(few["values"], more["values"].query("run == 1"))


def test_power_is_the_t_tests_where_trials_add_a_known_noise():
    """Each rho is measured with a variance of about 4 / trials, so the textbook formula applies."""
    effects, population = {"group": {"rho": 0.3, "beta": 0}}, {"rho": (0, 0.135)}
    result = hpcpm.power(
        model=SMOOTH,
        population=population,
        effects=effects,
        subjects=[24, 80],
        trials=120,
        runs=100,
    )
    tables = hpcpm.tables(result)
    rho, nothing = tables["power"].iloc[:2], tables["power"].iloc[2:]
    shift, freedom = 0.3 * np.sqrt(rho.subjects / 4 / (0.135 + 4 / 120)), rho.subjects - 2
    expected = stats.nct.sf(stats.t.isf(0.025, freedom), freedom, shift)
    assert (abs(rho.power - expected) < 3 * rho.se).all() and rho.se.between(0.015, 0.07).all()
    assert (nothing.power < 0.12).all() and not tables["power"].unconverged.any()
    np.testing.assert_array_equal(tables["needed"].subjects, [80, np.nan])


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("simulate_trials", {"effects": {"grup": {"rho": 1}}}, "Did you mean 'group'"),
        (
            "simulate_trials",
            {"effects": {"condition": {"rho": 1}}, "conditions": 1},
            "two conditions",
        ),
        ("simulate_trials", {"population": {"rho": (0, -1)}}, "positive variance"),
        ("simulate_trials", {"subjects": 10**7}, "can have 100,000,000 trials"),
        ("recover", {"population": {"beta_2": (1, 1)}}, "different scales"),
        ("power", {"effects": {"group": {"w": 1}}}, "no parameter 'w'"),
        ("power", {"effects": {"group": {"rho": 1}}, "alpha": 1e-4}, "at least 5000 runs"),
    ],
)
def test_impossible_studies_are_refused(call, options, message):
    with pytest.raises(hpcpm.InputError, match=message):
        getattr(hpcpm, call)(**options)
