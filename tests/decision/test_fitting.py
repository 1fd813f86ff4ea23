import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hpcpm
from hpcpm.decision import blocks
from hpcpm.decision.compiler.evaluation import terms_at
from hpcpm.decision.hierarchy import posterior
from hpcpm.decision.hierarchy.e_step import expect, free_entries
from hpcpm.decision.hierarchy.em import fit_robust
from hpcpm.decision.hierarchy.modes import settle
from hpcpm.decision.hierarchy.population import Modes, Population
from hpcpm.decision.model import as_model
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.summaries import labelled
from tests.decision.studies import MODELS, SMOOTH, fitted, with_misses
from tests.oracles import twostep as oracle

NEUTRAL, CELLS = "condition == 'NT'", ["group", "condition"]


def nll_of(cohort, sessions):
    """The likelihood of some sessions, as a function of their stacked parameters."""
    likelihood, sessions = cohort.likelihood("value"), np.array(sessions)
    return lambda x: terms_at(
        likelihood, sessions, x.reshape(len(sessions), -1).copy(), False
    ).sum()


def test_the_plain_algorithm_gives_em_jls_answer(onysk, real_data):
    tables = fitted(onysk, algorithm="plain", where=NEUTRAL)
    population, model = tables["population"], tables["models"].iloc[0]
    means = [0.34051, 1.18322, 2.00579, 0.04621, 0.80149]
    variances = [0.22577, 0.94768, 1.41553, 0.64501, 0.50648]
    errors = [0.07755, 0.13784, 0.16478, 0.10780, 0.09764]
    np.testing.assert_allclose(population["mean"], means, atol=0.005)
    np.testing.assert_allclose(population[["variance", "se"]].T, [variances, errors], rtol=0.03)
    assert model.nlml == pytest.approx(9212.26, abs=0.2)
    assert (model.iterations, model.trials) == (26, 9988)
    assert model.ibic == pytest.approx(2 * model.nlml + 10 * np.log(9988))
    assert model.iaic == pytest.approx(2 * model.nlml + 20)
    theirs = pd.read_csv(real_data / "onysk/expected_em_neutral.csv", dtype={"sub": str}).set_index(
        "sub"
    )
    theirs["alpha"] = special.ndtr(theirs.alpha_probit)
    ours = tables["estimates"].pivot(index="subject", columns="parameter", values="estimate")
    np.testing.assert_allclose(ours, theirs.loc[ours.index, ours.columns], atol=0.005)


@pytest.mark.parametrize("name", MODELS)
def test_the_robust_fit_converges_and_random_starts_find_little_more(onysk, name):
    improved, random = [], np.random.default_rng(0)
    for group, condition in itertools.product(["HC", "ED"], ["NT", "BID"]):
        cohort = Sessions.of(onysk, f"group == '{group}' and condition == '{condition}'").cohort(
            as_model(name)
        )
        fit = fit_robust(cohort, False)
        assert fit.converged
        prior = fit.population.prior_for(cohort)
        spread = fit.population.covariances[0].diagonal() ** 0.5
        starts = prior.means + 1.5 * spread * random.normal(size=(50, *prior.means.shape))
        others = np.min([settle(cohort, prior, Modes.at(cohort, x))[0] for x in starts], axis=0)
        improved += list(settle(cohort, prior, fit.modes)[0] - others > 0.5)
    assert len(improved) == 134 and np.mean(improved) <= 0.01


def test_a_step_with_little_information_behind_it_does_not_saturate_a_rate(onysk):
    tables = fitted(onysk, "daw2011", formula="group * condition + age", permutations=0)
    assert tables["models"].converged[0]
    assert (abs(tables["population"]["mean"]) < 2).all() and (tables["population"].se < 0.3).all()


def test_one_session_whose_mode_is_about_to_vanish_does_not_derail_thousands():
    """Among many short sessions, there is always one."""
    trials = hpcpm.simulate_trials(3000, 30, conditions=1)
    fit = fit_robust(Sessions.of(trials).cohort(as_model("onysk2020")), False)
    assert fit.converged and fit.iterations < 30 and (fit.errors < 0.03).all()


def test_a_collapsed_variance_is_named(onysk):
    with pytest.warns(hpcpm.ConvergenceWarning, match="beta_mb collapsed"):
        tables = fitted(onysk, where="group == 'ED' and condition == 'BID'")
    assert tables["models"].status[0] == "converged; the variance of beta_mb collapsed"
    assert list(tables["population"].collapsed) == [True, False, False, False, False]


def test_the_sampled_evidence_barely_varies_between_seeds(onysk):
    runs = [
        fitted(onysk, "gillan2016", "daw2011", where=NEUTRAL, draws=500, seed=n) for n in range(6)
    ]
    models = pd.concat(run["models"] for run in runs).groupby("model")
    spread = models.nlml_sampled.std()
    assert (spread < 1).all() and (spread > 0).all()
    assert (spread < 3 * models.nlml_sampled_se.mean()).all()


def test_modes_sds_and_evidence_match_scipy_and_quadrature():
    trials = hpcpm.simulate_trials(6, 25, conditions=1, model=SMOOTH)
    tables = fitted(trials, SMOOTH, prior=SMOOTH.population, draws=20_000)
    cohort, ((mean,), (covariance,)) = Sessions.of(trials).cohort(SMOOTH), Population.of(SMOOTH)
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 161)] * 2), axis=-1).reshape(-1, 2)
    prior = stats.multivariate_normal(mean, covariance).logpdf(grid)
    for session, row in tables["sessions"].iterrows():
        mode, spread, nlml = oracle.laplace(nll_of(cohort, [session]), mean, covariance)
        own, slopes = tables["estimates"].query(f"subject == '{row.subject}'"), [1, np.exp(mode[1])]
        np.testing.assert_allclose(own.estimate, [mode[0], np.exp(mode[1])], atol=1e-3)
        np.testing.assert_allclose(own.sd, slopes * np.sqrt(spread.diagonal()), rtol=1e-3)
        assert row.nlml == pytest.approx(nlml, abs=1e-3)
        nlls = terms_at(cohort.likelihood("value"), np.full(len(grid), session), grid, False)[:, 0]
        assert row.nlml_sampled == pytest.approx(
            -special.logsumexp(prior - nlls, b=0.05**2), abs=0.01
        )


@pytest.mark.parametrize("full", [False, True])
def test_the_e_step_of_an_unbalanced_hierarchy_matches_dense_algebra(full):
    trials = hpcpm.simulate_trials(7, 40, conditions=1, model=SMOOTH)
    random = np.random.default_rng(0)
    design = np.column_stack([np.ones(7), random.normal(size=7)])
    units = [[0], [1, 2], [3, 4, 5], [6]]
    cohort = replace(
        Sessions.of(trials).cohort(SMOOTH), design=design, bounds=np.array([0, 1, 3, 6, 7])
    )
    covariances = np.array([[[0.2, 0.05], [0.05, 0.1]], [[0.3, -0.1], [-0.1, 0.25]]])
    population = Population(np.array([[0.4, 0.1], [0.2, -0.1]]), covariances)
    entries = free_entries(2, full)
    sums = expect(cohort, population, Modes.at(cohort, np.zeros((7, 2))), entries, False)
    nlls, designs = [nll_of(cohort, unit) for unit in units], [design[unit] for unit in units]
    expected = oracle.scoring_sums(nlls, designs, population.coefficients, *covariances, entries.T)
    for ours, theirs in zip(sums[:4], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * abs(theirs).max())


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize("algorithm", ["robust", "plain"])
def test_a_fit_ends_where_the_textbook_m_step_would_leave_it(covariance, algorithm):
    trials = hpcpm.simulate_trials(30, 200, conditions=1, model=SMOOTH)
    fit = hpcpm.fit_twostep(trials, SMOOTH, covariance=covariance, algorithm=algorithm, draws=0)
    cohort = Sessions.of(trials).cohort(SMOOTH)
    mean, spread = (np.array(fit.attrs["populations"][0][key]) for key in ("mean", "covariance"))
    each = [oracle.laplace(nll_of(cohort, [session]), mean, spread) for session in range(30)]
    modes, covariances, _ = map(np.array, zip(*each, strict=True))
    updated = np.cov(modes.T, ddof=0) + covariances.mean(axis=0)
    np.testing.assert_allclose(modes.mean(axis=0), mean, atol=3e-3)
    np.testing.assert_allclose(updated * (covariance == "full" or np.eye(2)), spread, atol=3e-3)
    assert ("correlations" in hpcpm.tables(fit)) == (covariance == "full")


def test_odd_subjects_are_flagged_or_listed(small):
    small = with_misses(small)
    small.choice1[0], small.choice2[0] = 1, 1
    small.choice1[2:4] = -1
    small.length[5:9] = [3, 5, 30, 60]
    tables = fitted(small, *MODELS, draws=100)
    assert tables["exclusions"].to_numpy().tolist() == [
        ["s02", name, "no complete trial"] for name in ("neutral", "salient")
    ]
    assert (tables["sessions"].groupby("model").status.first() == "one key").all()
    assert np.isfinite(tables["estimates"][["estimate", "sd"]]).all(axis=None)
    assert np.isfinite(tables["models"].nlml_sampled).all() and tables["models"].converged.all()
    flat = fitted(small, prior="flat")
    assert flat["sessions"].status[0] == "one key; unbounded" and flat["models"].nlml.isna().all()


def test_padding_changes_nothing(small):
    cut = small.isel(trial=slice(50)).copy(deep=True)
    small.length[:] = 50
    pd.testing.assert_frame_equal(fitted(small)["estimates"], fitted(cut)["estimates"])


def test_a_hessian_that_is_not_positive_definite_is_flagged(monkeypatch):
    """The likelihood is even in x, so a search from zero stays on the saddle there."""

    def rule(p, q, trial):
        trial.first_choice(1e3 * p.x**2 * trial.previous)
        trial.second_choice(0)

    model = hpcpm.Model("saddle", rule, {"x": "linear"}, {})
    trials = hpcpm.simulate_trials(
        5, 60, conditions=1, model=SMOOTH, population={"rho": (1.5, 0.01)}
    )
    assert (
        fitted(trials, model, prior={"x": (0, 1)})["estimates"].sd.notna().all()
    )  # restarts escape
    monkeypatch.setattr("hpcpm.decision.hierarchy.modes._offsets", lambda scales: np.zeros((1, 1)))
    estimates = fitted(trials, model, prior={"x": (0, 1)}, draws=50)["estimates"]
    assert (
        estimates.status.str.contains("not positive definite").all() and estimates.sd.isna().all()
    )


def test_a_fixed_prior_fits_each_session_on_its_own(small, tmp_path):
    first = fitted(small, SMOOTH, out=tmp_path / "first.zarr")
    again = fitted(small, SMOOTH, prior=tmp_path / "first.zarr")
    np.testing.assert_allclose(again["estimates"].estimate, first["estimates"].estimate, atol=2e-3)
    moments = {row.parameter: (row.mean, row.variance) for row in first["population"].itertuples()}
    alone = fitted(small, SMOOTH, prior=moments, where="subject == 's03'")["estimates"]
    np.testing.assert_allclose(
        alone.estimate, again["estimates"].query("subject == 's03'").estimate
    )
    assert again["models"].ibic[0] == 2 * again["models"].nlml[0]


def test_a_flat_prior_maximises_the_likelihood():
    trials = hpcpm.simulate_trials(4, 400, conditions=1, model=SMOOTH)
    cohort, tables = Sessions.of(trials).cohort(SMOOTH), fitted(trials, SMOOTH, prior="flat")
    for session, nll in enumerate(tables["sessions"].nll):
        mode, *_ = oracle.laplace(nll_of(cohort, [session]), np.zeros(2), 1e12 * np.eye(2))
        assert nll == pytest.approx(nll_of(cohort, [session])(mode), abs=1e-4)


def test_each_cell_of_by_is_its_own_fit(small):
    where = "group == 'patient' and condition == 'neutral'"
    cells, alone = fitted(small, by=CELLS, permutations=0), fitted(small, where=where)
    for name, column in ("population", "mean"), ("estimates", "estimate"), ("models", "nlml"):
        np.testing.assert_array_equal(cells[name].query(where)[column], alone[name][column])


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "plain"}, {"formula": "condition", "permutations": 0}]
)
def test_spreading_the_e_step_over_workers_changes_nothing(monkeypatch, options):
    trials = hpcpm.simulate_trials(20, model=SMOOTH)
    whole = fitted(trials, SMOOTH, draws=50, **options)
    monkeypatch.setattr(blocks, "UNITS_IN_AN_E_STEP", 12)
    monkeypatch.setattr(blocks, "_UNITS_IN_A_SUMMARY", 7)
    monkeypatch.setattr(posterior, "UNITS_IN_A_SEARCH", 5)
    monkeypatch.setattr(blocks, "_TRIALS_WORTH_SENDING", 0)
    spread = fitted(trials, SMOOTH, draws=50, **options)
    for name in "population", "estimates", "models":
        pd.testing.assert_frame_equal(spread[name], whole[name], atol=1e-6)


def test_a_stored_result_has_the_same_tables_whatever_its_factors_are_called(small, tmp_path):
    small = small.assign({"status": small.group, "Arm / 组": small.condition})
    options = {"by": ["status", "Arm / 组"], "permutations": 3}
    fitted(small, out=tmp_path / "fit.zarr", **options)
    stored, fresh = hpcpm.tables(tmp_path / "fit.zarr"), fitted(small, **options)
    assert list(stored) == list(fresh)
    assert list(stored["models"])[:3] == ["model", "status_level", "Arm / 组"]
    for name, table in fresh.items():
        pd.testing.assert_frame_equal(stored[name], table)


def test_a_cell_keeps_its_label_if_its_factor_has_the_name_of_any_of_our_columns(small):
    """Such as ess, for a split on the Epworth Sleepiness Scale."""
    options = {"covariance": "full", "permutations": 0}
    tables = fitted(small.assign(ess=small.group), SMOOTH, by="ess", **options)
    assert set(tables["population"].ess_level) == {"control", "patient"}
    for name, table in tables.items():
        if "ess_level" in table:
            ours = table.columns.difference(["subject", "condition", "ess_level"])
            renamed = labelled(pd.DataFrame(columns=ours), ours)
            assert list(renamed) == [f"{column}_level" for column in ours], name


def test_simulated_stay_probabilities_follow_the_observed_ones():
    stays = fitted(hpcpm.simulate_trials(200, conditions=1))["stays"]
    assert (abs(stays.stay - stays.simulated) < 2 * stays.se).all()
    assert stays.stay.max() - stays.stay.min() > 8 * stays.se.max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "onysk202"}, "Did you mean 'onysk202"),
        ({"models": ["daw2011", "daw2011"]}, "two models are named"),
        ({"draws": 3}, "at least 50"),
        ({"where": "subject == 's01'"}, "1 subject, .* fixed `prior`"),
        ({"prior": {"alpha": (0, 1)}}, "no mean and variance for 'beta_mb'"),
        ({"prior": {"alpah": (0, 1)}}, "Did you mean 'alpha'"),
        ({"prior": "flat", "by": "group"}, "one or the other"),
        ({"algorithm": "plain", "formula": "group"}, "sessions to be independent"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(small, tmp_path, options, message):
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.fit_twostep(small, out=tmp_path / "fit.zarr", **options)
    assert not list(tmp_path.iterdir())
