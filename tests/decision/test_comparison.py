"""Comparing models, through the public calls alone."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hpcpm
from tests.decision.studies import fitted, model_named, with_misses
from tests.oracles.frequencies import exact_frequencies

SCORES = ["nll", "nlml", "nlml_sampled", "iaic", "ibic", "iaic_sampled", "ibic_sampled"]


def onysk_counting(name, first, second=None):
    """onysk2020, with functions of the values and the trial that say which choices count."""

    def rule(p, q, trial):
        best, options = q.second.max(axis=1), q.second[trial.state]
        weighed = p.beta_mb * (best[1] - best[0]) + p.beta_mf * (q.first[1] - q.first[0])
        trial.first_choice(weighed + p.rho * trial.previous, first(q, trial))
        trial.second_choice(p.beta_2 * (options[1] - options[0]), (second or first)(q, trial))
        q.first *= 1 - p.alpha
        q.second *= 1 - p.alpha
        q.first[trial.choice1] += trial.reward
        q.second[trial.state, trial.choice2] += trial.reward
        q.seen = q.seen + 1

    published = model_named("onysk2020")
    values = {"first": np.zeros(2), "second": np.zeros((2, 2)), "seen": 0}
    return hpcpm.Model(name, rule, published.parameters, values, published.population)


def late(q, trial):
    return trial.complete & (trial.number > 9)


@pytest.mark.parametrize("truth", [0.5, 2])
def test_any_number_but_zero_makes_a_response_count(small, truth):
    scaled = onysk_counting("late", lambda q, trial: truth * late(q, trial))
    ours, expected = fitted(small, scaled), fitted(small, onysk_counting("late", late))
    for name in "models", "comparison":
        pd.testing.assert_frame_equal(ours[name], expected[name])


def test_a_model_gains_nothing_by_skipping_trials_of_the_real_study(onysk, tmp_path):
    options = {"where": "condition == 'NT'", "draws": 50, "algorithm": "robust"}
    fit = hpcpm.fit_twostep(onysk, [model_named("nussenbaum"), "onysk2020"], **options)
    tables = hpcpm.tables(fit)
    comparison = tables["comparison"]
    assert list(comparison.model) == ["onysk2020", "nussenbaum2020"]
    assert comparison.ibic[1] - comparison.ibic[0] == pytest.approx(386, abs=1)
    by_hand = fitted(onysk, onysk_counting("late", late), **options)["models"].iloc[0]
    np.testing.assert_allclose(comparison.loc[0, SCORES].astype(float), list(by_hand[SCORES]))
    for name, alone in fitted(onysk, **options).items():
        if name in ("estimates", "population", "models", "sessions", "stays"):
            own = tables[name].query("model == 'onysk2020'").reset_index(drop=True)
            pd.testing.assert_frame_equal(own, alone)
    choices = 2 * int((onysk.choice2.values[onysk.condition == "NT", 9:] >= 0).sum())
    assert (comparison.responses == choices).all()
    text = hpcpm.report(fit, tmp_path / "fit.html").read_text(encoding="utf-8")
    assert f"{choices:,} responses. For that alone, onysk2020 had a second fit" in text


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 50},
        {"by": "group", "permutations": 0},
        {"formula": "condition", "permutations": 0},
        {"prior": "flat"},
        {"prior": model_named("onysk2020").population},
    ],
)
def test_models_that_differ_only_in_what_they_count_tie(small, options):
    trials = with_misses(small)
    models = [
        "onysk2020",
        onysk_counting("practised", lambda q, trial: q.seen >= 5),
        onysk_counting("first", lambda q, trial: trial.number <= 70, lambda q, trial: False),
    ]
    comparison = fitted(trials, *models, **options)["comparison"]
    shared = onysk_counting(
        "shared", lambda q, trial: (q.seen >= 5) & (trial.number <= 70), lambda q, trial: False
    )
    expected = fitted(trials, shared, **options)["comparison"][SCORES]
    np.testing.assert_allclose(comparison[SCORES], pd.concat([expected] * 3), rtol=1e-7)
    complete = trials.choice2.values >= 0
    is_shared = (trials.choice1.values >= 0) & (complete.cumsum(axis=1) - complete >= 5)
    assert (comparison.responses == is_shared[:, :70].sum()).all()
    if options.get("prior") != "flat":
        np.testing.assert_allclose(comparison.exceedance, 1 / 3, atol=0.01)


def test_a_lead_has_the_error_of_a_paired_test_over_subjects(small):
    tables = fitted(small, "onysk2020", "onysk2022")
    comparison = tables["comparison"]
    nlml = tables["sessions"].groupby(["subject", "model"]).nlml.sum().unstack()
    paired = stats.ttest_rel(nlml[comparison.model[1]], nlml[comparison.model[0]])
    z = comparison.difference[1] / comparison.difference_se_subjects[1]
    assert z == pytest.approx(paired.statistic)


def test_the_integrated_bic_has_the_number_of_trials_that_count(small):
    trials = with_misses(small)
    model = fitted(trials, onysk_counting("late", late))["models"].iloc[0]
    counted = int((trials.choice2[:, 9:] >= 0).sum())
    assert model.ibic == pytest.approx(2 * model.nlml + 10 * np.log(counted))
    assert model.trials == counted


def test_recovery_compares_models_on_the_responses_that_they_share(tmp_path):
    skipping = model_named("nussenbaum")
    options = {"runs": 2, "subjects": 30, "trials": 100, "draws": 0, "algorithm": "robust"}
    result = hpcpm.recover(models=["onysk2020", skipping], **options)
    tables = hpcpm.tables(result)
    confusion = tables["confusion"]
    assert (confusion.share == (confusion.simulated == confusion.fitted)).all()
    assert (tables["fits"].responses == 2 * 30 * 91).all()
    alone = hpcpm.tables(hpcpm.recover(models="onysk2020", **options))["values"]
    pd.testing.assert_frame_equal(tables["values"].query("model == 'onysk2020'"), alone)
    assert "5,460 responses" in hpcpm.report(result, tmp_path / "r.html").read_text("utf-8")


def test_models_that_share_no_response_are_fitted_but_not_ranked(small, tmp_path):
    models = [onysk_counting("late", late), onysk_counting("early", lambda q, t: t.number <= 9)]
    fit = hpcpm.fit_twostep(small, models, algorithm="robust", draws=0)
    recovery = hpcpm.recover(fit, runs=1, algorithm="robust", draws=0)
    assert hpcpm.tables(fit)["comparison"][["ibic", "rank"]].isna().all(axis=None)
    assert hpcpm.tables(fit)["models"].ibic.notna().all()
    assert hpcpm.tables(recovery)["confusion"].share.isna().all()
    for name, result in ("fit", fit), ("recovery", recovery):
        text = hpcpm.report(result, tmp_path / f"{name}.html").read_text("utf-8")
        assert "No response counts in every model" in text


@pytest.mark.parametrize("others", [["gillan2016"], ["gillan2016", "onysk2022"]])
def test_the_tutorials_exceedance_is_that_of_exact_integration(others):
    trials = hpcpm.simulate_trials(subjects=(30, 30), effects={"group": {"beta_mb": -0.6}})
    options = {"formula": "group * condition", "exclude": "paper", "permutations": 0, "draws": 500}
    tables = fitted(trials, "onysk2020", *others, **options)
    comparison = tables["comparison"]
    nlml = tables["sessions"].groupby(["subject", "model"]).nlml_sampled.sum().unstack()
    for name, exact in exact_frequencies(-nlml[comparison.model].to_numpy()).items():
        np.testing.assert_allclose(comparison[name], exact, atol=0.01, err_msg=name)
