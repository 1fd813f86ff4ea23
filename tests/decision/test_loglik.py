import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hpcpm
from hpcpm.decision.compiler.evaluation import to_natural
from hpcpm.decision.hierarchy.population import Population
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.tasks.twostep.environment import reward_chances, standard
from hpcpm.decision.tasks.twostep.trials import EVENTS
from tests.decision.studies import (
    MODELS,
    assert_derivatives_match,
    fitted,
    model_named,
    with_misses,
)
from tests.oracles import twostep as oracle

SHARED = {"beta_mb": 0.5, "beta_2": 2, "alpha": 0.6, "rho": 0.8}
PUBLISHED = {
    "onysk2020": SHARED | {"beta_mf": 1.2},
    "gillan2016": SHARED | {"beta_mf1": 1.2, "beta_mf0": 0.3},
    "daw2011": {
        "w": 0.39,
        "alpha_1": 0.54,
        "alpha_2": 0.42,
        "lambda": 0.57,
        "beta_1": 5.19,
        "beta_2": 3.69,
        "rho": 0.11,
    },
}


def drawn_points(model, count, seed):
    (mean,), (covariance,) = Population.of(model)
    return np.random.default_rng(seed).multivariate_normal(mean, covariance, count)


@pytest.mark.parametrize("model", PUBLISHED)
def test_real_sessions_have_their_known_likelihoods(onysk, real_data, model):
    expected = pd.read_csv(real_data / "onysk" / "expected_nll.csv", dtype={"sub": str})
    ours = hpcpm.loglik(onysk, model, PUBLISHED[model]).to_dataframe()
    both = ours.merge(expected.rename(columns={"sub": "subject"}))
    assert len(both) == 134
    np.testing.assert_allclose(-both.loglik, both[model], rtol=0, atol=1e-6)


def test_the_docs_model_gives_nussenbaums_published_objectives(nussenbaum_trials, real_data):
    model, path = model_named("nussenbaum"), real_data / "nussenbaum/published/online_fits.txt"
    fits = pd.read_csv(path, sep="\t", names=["index", *model.parameters, "objective", "subject"])
    both = hpcpm.loglik(nussenbaum_trials, model, fits).to_dataframe().merge(fits)
    prior = stats.beta.logpdf(both[["alpha", "trace"]], 1.1, 1.1).sum(axis=1)
    prior += stats.gamma.logpdf(both[["beta_mb", "beta_mf", "beta_2"]], 3).sum(axis=1)
    prior += stats.norm.logpdf(both.stickiness, 0, 10)
    assert len(both) == 151
    np.testing.assert_allclose(-both.loglik - prior, both.objective, rtol=0, atol=1e-3)


@given(
    name=st.sampled_from(MODELS),
    sessions=st.integers(1, 11),
    trials=st.integers(2, 40),
    seed=st.integers(0, 99),
)
def test_any_sessions_match_the_literal_loop(name, sessions, trials, seed):
    model = model_named(name)
    data = with_misses(
        hpcpm.simulate_trials(sessions, trials, groups=1, conditions=1, seed=seed), 0.15
    )
    data["length"][:] = np.random.default_rng(seed).integers(1, trials + 1, sessions)
    columns = zip(model.parameters.items(), drawn_points(model, sessions, seed).T, strict=True)
    natural = pd.DataFrame({key: oracle.TO_NATURAL[scale](x) for (key, scale), x in columns})
    expected = [
        oracle.negative_loglik(
            name, dict(natural.loc[row]), *(data[e].values[row, :length] for e in EVENTS)
        )
        for row, length in enumerate(data.length.values)
    ]
    np.testing.assert_allclose(-hpcpm.loglik(data, name, natural), expected, rtol=1e-11, atol=1e-11)


def test_a_very_long_session_does_not_overflow():
    data = hpcpm.simulate_trials(1, 5000, groups=1, conditions=1)
    guessing = dict.fromkeys(PUBLISHED["onysk2020"], 0)
    assert hpcpm.loglik(data, "onysk2020", guessing).item() == pytest.approx(10_000 * np.log(0.5))


@pytest.mark.parametrize("name", [*MODELS, "nussenbaum"])
def test_derivatives_match_finite_differences(small, name):
    model = model_named(name)
    cohort = Sessions.of(with_misses(small)).cohort(model)
    assert_derivatives_match(cohort, drawn_points(model, len(cohort.sessions), 0))


@pytest.mark.parametrize("name", [*MODELS, "nussenbaum"])
def test_the_simulator_chooses_with_the_likelihoods_probabilities(name):
    """A choice is made where its uniform draw is below its probability, so each can be checked."""
    model, sessions, trials = model_named(name), 500, 24
    natural = to_natural(model, drawn_points(model, sessions, 1))[0]
    played, places = standard([model]), np.arange(sessions)
    game, random = played.game(model), np.random.default_rng(5)
    columns, _ = played.play(game, natural, places, places < 0, trials, random)
    events = np.array([columns[name] for name in EVENTS], np.int8)
    draws = np.random.default_rng(5).random((sessions, trials, len(EVENTS)))[:, -1]
    data, last = hpcpm.simulate_trials(sessions, trials, conditions=1), events[:, :, -1].copy()

    def loglik(choice1, choice2):
        """With other choices in the last trial."""
        events[0, :, -1], events[2, :, -1] = choice1, choice2
        changed = data.assign(
            {e: (("session", "trial"), v) for e, v in zip(EVENTS, events, strict=True)}
        )
        return hpcpm.loglik(
            changed, model, dict(zip(model.parameters, natural.T, strict=True))
        ).values

    joint = np.exp(np.array([[loglik(a, b) for b in (0, 1)] for a in (0, 1)]) - loglik(-1, -1))
    np.testing.assert_allclose(joint.sum(axis=(0, 1)), 1)
    np.testing.assert_array_equal(last[0], draws[:, 0] < joint[1].sum(axis=0))
    np.testing.assert_array_equal(last[2], draws[:, 2] < joint[:, 1].sum(axis=0))


def test_the_task_is_the_papers():
    mirrored = np.arange(2000) % 2 == 1
    chances = reward_chances(np.random.default_rng(0), mirrored, 150)
    assert 0.25 <= chances.min() < 0.251 and 0.749 < chances.max() <= 0.75
    for starts, good in (chances[~mirrored, 0], [0, 3]), (chances[mirrored, 0], [1, 2]):
        ranges = [
            np.percentile(part, [0, 100]) for part in (starts[:, good], np.delete(starts, good, 1))
        ]
        np.testing.assert_allclose(ranges, [[0.58, 0.72], [0.31, 0.45]], atol=1e-3)
    steps = np.diff(chances, axis=1)[abs(chances[:, :-1] - 0.5) < 0.1]
    assert steps.std() == pytest.approx(0.0275, rel=0.01)
    trials = hpcpm.simulate_trials(400)
    assert (trials.choice1 == trials.state).mean().item() == pytest.approx(0.7, abs=0.005)


def test_parameters_follow_the_order_of_the_users_dataset(small):
    values, order = PUBLISHED["onysk2020"] | {"rho": np.linspace(0, 1, 40)}, np.roll(range(40), 7)
    moved = hpcpm.loglik(
        small.isel(session=order), "onysk2020", values | {"rho": values["rho"][order]}
    )
    np.testing.assert_array_equal(moved, hpcpm.loglik(small, "onysk2020", values)[order])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 1.2}, "from 0 to 1"),
        ({"alpah": 0.1}, "Did you mean 'alpha'"),
        ({"rho": [1, 2]}, "one for each session"),
    ],
)
def test_wrong_parameters_are_named(small, change, message):
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.loglik(small, "onysk2020", PUBLISHED["onysk2020"] | change)


@pytest.mark.parametrize("options", [{}, {"by": "group", "where": "subject != 's03'"}])
def test_a_fits_own_estimates_give_its_likelihoods(small, options):
    tables = fitted(small, "onysk2020", "gillan2016", permutations=0, **options)
    for name, expected in tables["sessions"].groupby("model"):
        ours = hpcpm.loglik(small, name, tables["estimates"])
        assert list(ours.subject) == list(expected.subject)
        np.testing.assert_allclose(-ours, expected.nll, rtol=1e-10)
    with pytest.raises(hpcpm.InputError, match="and not of 'onysk2022'"):
        hpcpm.loglik(small, "onysk2022", tables["estimates"])
    with pytest.raises(hpcpm.InputError, match="no row for subjects"):
        hpcpm.loglik(
            small,
            "onysk2020",
            tables["estimates"].assign(subject=lambda table: "x" + table.subject),
        )
