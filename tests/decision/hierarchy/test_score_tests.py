import numpy as np
import pandas as pd
import pytest

import hpcpm
from benchmarks.twostep_calibration import SCENARIOS, one_study, uneven
from tests.decision.studies import COIN, SMOOTH, fitted, sampled


def test_each_kind_of_term_has_the_z_of_the_whole_fit():
    """The score test and the posterior agree in large samples, so each checks the other."""
    effects = {"group": {"rho": 0.2}, "condition": {"beta": 0.1}, "age": {"rho": 0.01}}
    trials = hpcpm.simulate_trials(120, 60, model=SMOOTH, effects=effects, age_gap=6)
    trials["site"] = "session", np.resize(["a", "b", "c"], 120).repeat(2)
    trials["mood"] = "session", np.random.default_rng(0).normal(size=240)
    trials = trials.drop_isel(session=np.arange(0, 240, 7))
    formula = "group * condition + age + site + mood"
    result = hpcpm.fit_twostep(trials, SMOOTH, formula=formula, permutations=99, draws=0)
    effects = hpcpm.tables(result)["effects"]
    assert len(effects) == 14
    z = abs(effects.estimate / effects.se)
    np.testing.assert_allclose(result["null/observed"], z, atol=0.15, rtol=0.1)
    assert np.sqrt((result["null/shuffled"].values ** 2).mean()) == pytest.approx(1, abs=0.1)
    assert (effects.p_fwer >= effects.p).all()


def test_shorter_sessions_in_one_group_are_no_effect():
    """With so many subjects, Laplace's bias alone gives alpha a z of about 4."""
    trials = uneven(1500, (30, 150))()
    options = {"formula": "group", "permutations": 0}
    with pytest.warns(hpcpm.DesignWarning, match="about 30 complete trials where group is control"):
        laplace = fitted(trials, **options)["effects"]
    assert abs(laplace.estimate / laplace.se).max() > 3.3
    plan = SCENARIOS["uneven"]._replace(make=lambda **_: trials)
    assert not one_study(plan, 0, ["sampled"]).query("parameter == 'alpha'").rejects.any()


def test_p_holds_its_level_with_a_confound_and_uneven_sessions():
    """A short form of benchmarks/twostep_calibration.py."""
    scenario = SCENARIOS["age-rules"]._replace(
        formula="group + age", make=uneven([8, 16], (25, 75))
    )
    studies = pd.concat(one_study(scenario, seed, ["sampled"], trials=75) for seed in range(50))
    assert set(studies.term) == {"group"}
    assert 0.01 < studies.rejects.mean() < 0.09  # three standard errors, for 250 tests


def test_by_refuses_levels_that_differ_in_their_trials_and_its_advice_works():
    trials = uneven(72)(model=COIN)
    with pytest.raises(hpcpm.InputError, match=r"50 complete trials .* 150 .* Put it in `formula`"):
        hpcpm.fit_twostep(trials, COIN, by="group")
    assert sampled(trials, COIN, formula="group", permutations=9)["effects"].p.notna().all()
    slightly = uneven(72, (135, 150))(model=COIN)
    assert len(sampled(slightly, COIN, by="group", permutations=0)["t_tests"]) == 1


def test_units_change_no_test(small, one_round):
    days = small.assign(age=365 * small.age)
    usual, other = (
        sampled(t, SMOOTH, formula="age", permutations=19)["effects"] for t in (small, days)
    )
    np.testing.assert_allclose(365 * other.estimate, usual.estimate, atol=1e-6)
    np.testing.assert_array_equal(other.p, usual.p)


def test_parameters_that_the_trials_cannot_tell_have_no_test_and_spoil_no_other():
    def rule(p, q, trial):
        trial.first_choice(p.rho * trial.previous + p.late * (trial.number > 1000))
        trial.second_choice(p.one + p.twin)

    model = hpcpm.Model("idle", rule, dict.fromkeys(["rho", "late", "one", "twin"], "linear"), {})
    trials = hpcpm.simulate_trials(24, 60, conditions=1, effects={"group": {"rho": 2}})
    effects = sampled(trials, model, formula="group", permutations=99)["effects"]
    for p in effects.p, effects.p_fwer:
        np.testing.assert_array_equal(p, [0.01, np.nan, np.nan, np.nan])
