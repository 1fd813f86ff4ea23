"""``check`` scales up the right amount of work. Here its clock counts that work, not seconds."""

import time
from contextlib import ExitStack

import numba
import pytest

import hpcpm
from hpcpm.compiling import CompilerClock
from hpcpm.connectome import blocks, forecast
from hpcpm.connectome.models import new_scores
from hpcpm.decision import power, recovery
from hpcpm.decision.shuffle_blocks import Shuffling
from hpcpm.engine.run import Rehearsal

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture
def charge(monkeypatch):
    """Have each call of a function move the clock on, by what ``cost`` makes of its arguments."""
    ticks = []
    monkeypatch.setattr(Rehearsal, "now", lambda _: sum(ticks))
    monkeypatch.setattr(CompilerClock, "busy_seconds", 0)
    monkeypatch.setattr(CompilerClock, "compiling_seconds", 0)

    def charging(owner, name, cost):
        work = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given: (ticks.append(cost(*given)), work(*given))[1]
        )
        return ticks

    charging.ticks = ticks
    return charging


def estimated(function, **options):
    return function.call.estimate(function.call.parse(options)).cpu_seconds


def estimate_over_truth(ticks, function, **options):
    estimate = estimated(function, **options)
    ticks.clear()
    function(**options)
    return estimate / sum(ticks)


def test_a_fixed_cost_is_not_multiplied(charge, tmp_path):
    ticks = charge.ticks
    with ExitStack() as cleanup:
        rehearsal = Rehearsal(tmp_path, cleanup)
        whole = rehearsal.extrapolated(lambda count: ticks.append(3 + 0.1 * count), 10**6)
    assert whole == pytest.approx(3 + 10**5)
    assert sum(ticks) < 30


def test_compiling_is_left_out_of_the_time(tmp_path):
    with ExitStack() as cleanup:
        rehearsal = Rehearsal(tmp_path, cleanup)
        seconds = rehearsal.seconds(numba.njit(lambda number: number + 1), 1)
    assert rehearsal.compiler.compiling_seconds > seconds


@pytest.mark.parametrize("most_subjects", [1000, 40])
def test_cpm_and_its_extension(charge, tmp_path, monkeypatch, most_subjects):
    monkeypatch.setattr(forecast, "_MOST_SUBJECTS", most_subjects)

    def cost(plans, block):
        return 1e3 * forecast._weight(plans, block)

    ticks = charge(blocks, "score_block", cost)
    data = hpcpm.simulate_connectomes(120, 12, outcomes=["a", "b"])
    options = {"data": data, "outcomes": ["a", "b"], "repeats": 30, "out": tmp_path / "out"}
    for permutations in 300, 500:
        ratio = estimate_over_truth(ticks, hpcpm.cpm, **options, permutations=permutations)
        assert ratio == pytest.approx(1, abs=0.1)
    assert estimated(hpcpm.cpm, **options, permutations=500) is None


def test_validate(charge):
    found = hpcpm.cpm(hpcpm.simulate_connectomes(40, 12), "score", repeats=1, permutations=0)
    charge(new_scores, "_score_block", lambda _, block: len(block.shuffles))
    ticks = charge(new_scores, "_bootstrap_block", lambda _, block: 3 * len(block.repeats))
    data = hpcpm.simulate_connectomes(30, 12, seed=1)
    assert estimate_over_truth(ticks, hpcpm.validate, result=found, data=data) == pytest.approx(1)


def test_a_fit_is_timed_on_some_subjects_and_shuffles(charge):
    def cost(_, cohort, baseline, scheme, shuffles):
        return len(cohort.sessions) * len(shuffles)

    ticks = charge(Shuffling, "statistics", cost)
    data = hpcpm.simulate_trials(120, 40, conditions=1)
    data["rare"] = data["age"] * 0 + [number in (1, 4, 7, 10) for number in range(120)]
    options = {"data": data, "algorithm": "robust", "draws": 0, "permutations": 60}
    for formula in "group", "rare":  # the first few subjects to be tried have no second level
        ratio = estimate_over_truth(ticks, hpcpm.fit_twostep, **options, formula=formula)
        assert ratio == pytest.approx(1)


def test_recover_and_power(charge):
    def cost(inputs, block):
        plan = inputs[0][block.place]
        return plan.sessions * plan.trials * len(block.span)

    options = {"trials": 20, "algorithm": "robust"}
    ticks = charge(recovery, "_recover_block", cost)
    models = {"models": ["onysk2020", "gillan2016"], "subjects": 60, "runs": 2, "draws": 0}
    assert estimate_over_truth(ticks, hpcpm.recover, **options, **models) == pytest.approx(1)
    charge(power, "_power_block", cost)
    planned = {"effects": {"group": {"rho": 1}}, "subjects": [10, 60], "runs": 10}
    assert estimate_over_truth(ticks, hpcpm.power, **options, **planned) == pytest.approx(1)


def test_a_users_statistic_is_timed():
    def statistic(data, labels):
        time.sleep(0.01)
        return data @ labels

    given = {"statistic": statistic, "data": range(9), "labels": range(9)}
    assert estimated(hpcpm.permutation_test, **given, permutations=100_000) > 1000
