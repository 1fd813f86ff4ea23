import mixedlm
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hpcpm
from benchmarks.twostep_calibration import SCENARIOS, one_study
from hpcpm.decision import shuffle_blocks
from hpcpm.decision.hierarchy import em
from hpcpm.decision.hierarchy.cell_tests import Exchanges
from hpcpm.decision.hierarchy.em import fit_robust
from hpcpm.decision.hierarchy.formula_tests import BaselineFit
from hpcpm.decision.model import as_model
from hpcpm.decision.options import FitSettings
from hpcpm.decision.plan import FitPlan
from hpcpm.decision.sessions import Sessions
from hpcpm.phenotypes.designs import build_design, design_terms
from hpcpm.stats.design import Design
from hpcpm.stats.mixed_model import MixedModel
from tests.decision.studies import SMOOTH, fitted

FORMULA, CELLS = "group * condition + age", ["group", "condition"]


def test_planted_effects_come_back_and_are_the_only_ones_found():
    planted = {
        "group": {"beta_mf": -0.9},
        "condition": {"rho": 0.4},
        "group:condition": {"beta_2": 1.2},
        "age": {"rho": 0.06},
    }
    trials = hpcpm.simulate_trials([60, 70], effects=planted)
    trials = trials.drop_isel(session=np.arange(0, 260, 13))  # unbalanced
    effects = fitted(trials, formula=FORMULA, permutations=39)["effects"]
    truth = np.array([planted[row.term].get(row.parameter, 0) for row in effects.itertuples()])
    assert (abs(effects.estimate - truth) < 3.3 * effects.se).all()
    assert (effects.p_fwer[truth != 0] == 1 / 40).all()
    assert (effects.p_fwer[truth == 0] > 0.05).mean() > 0.9
    assert (effects.p_fwer >= effects.p).all()
    assert effects.contrast[0] == "patient - control"
    z = effects.estimate / effects.se * np.sqrt(127 / 130)
    np.testing.assert_allclose(effects.p_wald, 2 * stats.t.sf(abs(z), 127))


def test_p_holds_its_level_where_the_textbook_p_does_not():
    """A short form of benchmarks/twostep_calibration.py, with age confounded with group."""
    sizes = {"subjects": [14, 16], "trials": 100}
    scenario, routes = SCENARIOS["age-matters"], ["robust", "by"]
    studies = pd.concat(one_study(scenario, seed, routes, **sizes) for seed in range(20))
    rates = studies[~studies.is_real].groupby("test").rejects.mean()
    # Three standard errors, for 300 tests.
    assert rates[["Robust EM", "`by`, mixed model"]].between(0.015, 0.09).all()
    assert rates["`by`, `p_nominal`"] > 0.2
    assert rates["Robust EM, `p_wald`"] < 0.1  # which is how often its interval misses


def test_model_based_control_rises_with_age(nussenbaum_trials):
    effects = fitted(nussenbaum_trials, formula="age", permutations=99)["effects"].set_index(
        "parameter"
    )
    assert effects.lower["beta_mb"] > 0 and effects.p["beta_mb"] == 0.01


def test_the_mixed_model_gives_the_authors_lmertest_output(real_data):
    data = pd.concat(map(pd.read_csv, real_data.glob("onysk/published/stan_*.csv"))).sort_values(
        "sub"
    )
    ed, bid, age = data.group == "ED", data.condition == "BID", stats.zscore(data.age, ddof=1)
    design = np.column_stack([np.ones(134), ed, bid, age, ed & bid])
    model = MixedModel(design, data[["beta_1_MB"]].to_numpy(), np.arange(0, 135, 2))
    fit = model.fit()
    published = [
        [1.41568, -0.60894, 0.21850, -0.08899, -0.48625],
        [0.17193, 0.24771, 0.11409, 0.11816, 0.15786],
        [79.61457, 78.29708, 65, 64, 65],
    ]
    ours = np.hstack([fit.estimates, fit.errors, model.degrees_of_freedom(fit)]).T
    np.testing.assert_allclose(ours, published, rtol=0, atol=5e-4)
    np.testing.assert_allclose(fit.variances[:, 0], [0.6504, 0.2083], atol=1e-4)
    assert fit.deviance[0] == pytest.approx(309.2, abs=0.05)


def test_an_unbalanced_mixed_model_matches_another_library():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 4, 30)
    data = pd.DataFrame(
        {"subject": np.arange(30).repeat(sizes), "x": random.normal(size=sizes.sum())}
    )
    data["y"] = data.x + random.normal(size=30).repeat(sizes) + random.normal(size=len(data))
    design = np.column_stack([np.ones(len(data)), data.x])
    model = MixedModel(design, data[["y"]].to_numpy(), np.append(0, sizes.cumsum()))
    fit, theirs = model.fit(), mixedlm.lmer("y ~ x + (1 | subject)", data)
    np.testing.assert_allclose(fit.estimates[:, 0], theirs.beta, atol=1e-4)
    np.testing.assert_allclose(fit.errors[:, 0], np.sqrt(theirs.vcov().diagonal()), atol=1e-4)
    by_likelihood = mixedlm.lmer("y ~ x + (1 | subject)", data, REML=False)
    assert model.aic()[0] == pytest.approx(by_likelihood.AIC(), abs=1e-3)


def test_the_papers_t_tests_are_scipys_on_the_estimates(small):
    tables = fitted(small.drop_isel(session=[3, 30]), by=CELLS, formula=FORMULA, permutations=9)
    rho = tables["estimates"].query("parameter == 'rho'")
    rho = rho.pivot(index=["group", "subject"], columns="condition", values="estimate")
    control, patient, change = rho.loc["control"], rho.loc["patient"], rho.salient - rho.neutral
    expected = [
        *(stats.ttest_ind(patient[name], control[name], nan_policy="omit") for name in rho),
        *(
            stats.ttest_rel(own.salient, own.neutral, nan_policy="omit")
            for own in (control, patient)
        ),
        stats.ttest_ind(change["patient"], change["control"], nan_policy="omit"),
    ]
    ours = tables["t_tests"].query("parameter == 'rho'")
    np.testing.assert_allclose(
        ours[["t", "p_nominal", "df"]], [[t.statistic, t.pvalue, t.df] for t in expected]
    )
    assert list(ours.among) == [
        "condition = neutral",
        "condition = salient",
        "group = control",
        "group = patient",
        "",
    ]
    assert list(ours.paired) == [False, False, True, True, False] and ours.p.between(0.1, 1).all()
    assert tables["mixed_models"].formula.nunique() == 2
    assert set(tables["effects"].term) == {"group", "condition", "group:condition", "age"}


def test_with_one_session_each_the_mixed_model_is_the_t_test(small):
    tables = fitted(small, by="group", where="condition == 'neutral'", permutations=19)
    columns = ["t", "df", "p", "p_nominal"]
    np.testing.assert_allclose(
        tables["mixed_models"][columns], tables["t_tests"][columns], rtol=1e-6
    )


@given(seed=st.integers(0, 999), term=st.integers(0, 3))
def test_a_shuffle_changes_its_own_column_alone_and_keeps_subjects_whole(seed, term):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"subject": range(12), "group": [*"aaaaabbbbbbb"], "age": random.random(12)}
    )
    table = (
        table.loc[table.index.repeat(2)].reset_index(drop=True).assign(condition=["x", "y"] * 12)
    )
    design = build_design(*design_terms(table, FORMULA))
    shuffled, others = design.shuffled(term, random), np.delete(design.matrix, term + 1, 1)
    np.testing.assert_array_equal(np.delete(shuffled, term + 1, 1), others)
    column, real = shuffled[:, term + 1], design.matrix[:, term + 1]
    sign = -1 if "condition" in design.terms[term] else 1
    np.testing.assert_allclose(column[::2], sign * column[1::2])
    residuals = real - others @ np.linalg.lstsq(others, real)[0]
    np.testing.assert_allclose(np.sort(abs(column)), np.sort(abs(residuals)), atol=1e-9)


def test_matched_shuffles_keep_the_cells_sizes_and_the_confound():
    sessions = Sessions.of(
        hpcpm.simulate_trials(trials=2, age_gap=8).drop_isel(session=[0, 5, 141])
    )
    tests, ages = FitPlan.of(sessions, "age", CELLS).tests, sessions.table.age
    real, correlations = np.corrcoef(tests.labels[0], ages)[0, 1], {}
    for matched in False, True:
        exchanges = tests.shuffles_of(0, model=matched)
        shuffles = [exchanges.shuffled(np.random.default_rng(seed)) for seed in range(100)]
        cells = sorted([2, 1] @ tests.labels)
        assert all(sorted(2 * groups + tests.labels[1]) == cells for groups in shuffles)
        assert np.mean(shuffles != tests.labels[0]) > 0.2
        correlations[matched] = np.mean([np.corrcoef(groups, ages)[0, 1] for groups in shuffles])
    assert real > 0.4 and abs(correlations[False]) < 0.1
    assert correlations[True] == pytest.approx(real, abs=0.05)


def test_matched_shuffles_hold_their_level_however_strong_the_covariate():
    """Known values stand in for estimates, so that there can be thousands of studies."""
    random, subjects, rejected = np.random.default_rng(0), 72, []
    design = Design({}, (), np.arange(subjects))
    for _ in range(2000):
        labels, ages = np.arange(subjects) % 2, random.normal(30, 6, (subjects, 1)).round(1)
        exchanges = Exchanges.of(labels[None], 0, design).matched(ages)
        groups = np.array([labels, *(exchanges.shuffled(random) for _ in range(19))])
        gaps = abs((groups - 0.5) @ (ages / 3 + random.normal(size=(subjects, 5))))
        rejected.append(gaps.argmax(axis=0) == 0)
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.008)


@pytest.mark.parametrize(("effect", "other"), [("condition", "condition"), ("group", "sex")])
def test_a_main_effect_does_not_narrow_its_interactions_null(effect, other):
    """Cells that mixed the two levels would be wide, shrink little, and give t an SD near 1."""
    options = {"model": SMOOTH, "population": {"rho": (0, 0.08)}, "correlation": 0}
    trials = hpcpm.simulate_trials(160, 60, effects={effect: {"rho": 1.6}}, **options)
    trials["sex"] = "session", np.arange(320) // 2 % 2
    study = FitPlan.of(Sessions.of(trials), None, ["group", other])
    cohort = study.sessions.cohort(SMOOTH)
    shuffling = shuffle_blocks.Shuffling.of(study.tests, FitSettings("robust"))
    baseline = shuffling.fit_baseline(cohort, 0)
    null = shuffling.statistics(cohort, baseline, study.tests.scheme_of[-1], range(1, 61))
    spread = np.sqrt((null.scores[:, -1, 0] ** 2).mean())
    assert spread > 1.5  # the inverse of the estimates' reliability, which is about a half


def test_refits_that_do_not_converge_are_counted(small, monkeypatch):
    for options in {"formula": "group"}, {"by": "group"}:
        assert not fitted(small, permutations=9, **options)["effects"].unconverged.any()
        warned = pytest.warns(hpcpm.ConvergenceWarning)
        with monkeypatch.context() as patch, warned:
            patch.setattr(em, "_MOST_ITERATIONS", 1)
            assert (fitted(small, permutations=9, **options)["effects"].unconverged == 10).all()
        assert any("10 of a test's 10 refits did not converge" in str(w.message) for w in warned)


def test_a_refit_that_circles_round_a_jump_comes_to_rest(onysk):
    study = FitPlan.of(Sessions.of(onysk), FORMULA, [])
    cohort = study.baseline(study.sessions.cohort(as_model("daw2011")))
    baseline = BaselineFit(cohort, fit_robust(cohort, False), False)
    refits = study.tests.statistics(baseline, 1, map(np.random.default_rng, range(6)))
    assert all(converged for _, converged in refits)


@pytest.mark.parametrize("where", [None, "condition == 'neutral'"])
def test_a_parameter_that_no_trial_informs_has_no_test_and_spoils_no_other(small, where):
    def rule(p, q, trial):
        trial.first_choice(p.rho * trial.previous + p.late * (trial.number > 1000))
        trial.second_choice(0)

    model = hpcpm.Model("idle", rule, {"rho": "linear", "late": "linear"}, {})
    effects = fitted(small, model, by="group", where=where, permutations=19)["effects"]
    rho, late = effects.itertuples()
    assert np.isnan([late.se, late.p, late.p_fwer]).all()
    assert rho.p == rho.p_fwer < 1


def test_codes_units_and_more_levels(small):
    plain = fitted(small, formula="group + age", permutations=9)["effects"]
    recoded = small.assign(
        {"group": 1.0 + (small.group == "patient"), "age in days": 365 * small.age}
    )
    other = fitted(recoded, formula="group + `age in days`", permutations=9)["effects"]
    np.testing.assert_allclose(other.estimate * np.repeat([1, 365], 5), plain.estimate, atol=1e-6)
    np.testing.assert_array_equal(other.p, plain.p)
    small["Site"] = ("session", np.resize(["a", "b", "c"], 20).repeat(2))
    effects = fitted(small, formula="site", permutations=9)["effects"]
    assert list(effects.contrast.unique()) == ["b - a", "c - a"] and effects.p.notna().all()
    assert fitted(small, formula="site", permutations=0)["effects"].p.isna().all()


@pytest.mark.parametrize(
    "options",
    [
        {"formula": FORMULA, "models": SMOOTH},
        {"formula": FORMULA, "algorithm": "robust"},
        {"by": CELLS, "formula": "age"},
    ],
)
def test_shuffles_resume_and_do_not_depend_on_their_blocks(
    small, tmp_path, monkeypatch, capsys, options, one_round
):
    options = options | {"draws": 0, "permutations": 7}
    whole, work, calls = (
        hpcpm.fit_twostep(small, **options),
        shuffle_blocks.Shuffling.statistics,
        [],
    )

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 8:
            raise OSError("The node went down.")
        return work(*arguments)

    monkeypatch.setattr(shuffle_blocks._ByRefits, "block_size", 120)
    monkeypatch.setattr(shuffle_blocks._ByScores, "block_size", 120)
    monkeypatch.setattr(shuffle_blocks, "_FEWEST_SHUFFLES", 1)
    monkeypatch.setattr(shuffle_blocks.Shuffling, "statistics", failing)
    with pytest.raises(OSError, match="went down"):
        hpcpm.fit_twostep(small, out=tmp_path / "fit.zarr", **options)
    resumed = hpcpm.fit_twostep(small, out=tmp_path / "fit.zarr", **options)
    assert "Resuming permutations" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed["null"].shuffled, whole["null"].shuffled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "group + agee"}, "no column 'agee'. Did you mean 'age'"),
        ({"by": "gruop"}, "Did you mean 'group'"),
        ({"formula": "group + age + months"}, "collinear: 'months' can't be told apart from 'age'"),
        ({"formula": "site"}, "Only one subject has site 'b'"),
        ({"by": "site"}, "site = b has 1 subject"),
        ({"formula": "bmi"}, "'bmi' is missing for 1 of the subjects: 's02'"),
        ({"formula": "condition", "where": "condition == 'neutral'"}, "'neutral' in every session"),
        ({"formula": "(age + group)^2"}, "Can't use the formula"),
        ({"formula": "spline(age)"}, r"'spline\(age, 4\)' has several"),
        ({"formula": "log(bmi)"}, "'bmi' is missing for 1 of the subjects"),
        ({"formula": "rho ~ group"}, "Can't use the formula"),
        ({"formula": "group + (1 | subject)"}, "Can't use the formula"),
        ({"formula": "group - 1"}, "Can't use the formula"),
        ({"by": "condition", "formula": "true_rho"}, "'true_rho' varies within subjects"),
        ({"formula": "group +"}, "Can't use the formula"),
        ({"formula": "group + group:condition"}, "needs the terms inside it"),
        ({"by": "group", "where": "group == 'patient' or condition == 'neutral'"}, "only 0 subj"),
        (
            {
                "by": "condition",
                "where": "subject == 's01' or (condition == 'neutral') == (group == 'control')",
            },
            "only 1 subj",
        ),
    ],
)
def test_a_design_that_cannot_be_fitted_gets_its_cause(small, options, message):
    small["months"], small["bmi"] = 12 * small.age, small.age.where(small.subject != "s02")
    small["site"] = ("session", np.where(small.subject == "s05", "b", "a"))
    with pytest.raises(hpcpm.InputError, match=message):
        fitted(small, **options)


def test_a_fit_with_nothing_to_test_is_still_made(small):
    tables = fitted(small, formula="1")
    assert tables["effects"].empty and (tables["population"].variance_between > 0).all()
    with pytest.warns(hpcpm.DesignWarning, match="Nothing is tested"):
        tables = fitted(small, by=CELLS, where="group == 'control' or condition == 'neutral'")
    assert tables["effects"].empty and len(tables["models"]) == 3


def test_with_by_any_term_that_holds_a_factor_refits_the_cells(small):
    tests = FitPlan.of(Sessions.of(small), "group * age", ["Group"]).tests
    assert tests.mixed[-1].names == ["Group", "age", "Group:age"]
    assert [hasattr(scheme, "factor") for scheme in tests._schemes[-3:]] == [True, False, True]


def test_a_shuffle_that_repeats_the_real_labels_ties_with_them():
    trials = hpcpm.simulate_trials([3, 4], conditions=1, effects={"group": {"rho": 3}}, seed=3)
    null = hpcpm.fit_twostep(trials, formula="group", permutations=199, draws=0)["null"]
    assert (null.shuffled == null.observed).all("test").sum() >= 2


def test_the_advice_on_a_missing_covariate_works(small):
    small["bmi"] = small.age.where(small.subject != "s02")
    tables = fitted(small, formula="bmi", where="`bmi`.notna()", permutations=0)
    assert tables["sessions"].subject.nunique() == 19


def test_neither_a_formula_nor_a_column_name_is_run(small, tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    small[code] = small.age
    for formula in code, f"{{{code}}}", f"I({code})":
        with pytest.raises(hpcpm.InputError, match="Can't use the formula"):
            fitted(small, formula=formula)
    assert set(fitted(small, formula=f"`{code}`", permutations=0)["effects"].term) == {code}
    assert not list(tmp_path.iterdir())
