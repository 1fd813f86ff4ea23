import functools
import hashlib
import json
import math
import operator
import pickle
import sys

import numpy as np
import pytest
import scipy
from distributed import Client, LocalCluster
from scipy import special
from scipy.special import softmax

import hpcpm
from hpcpm.decision.hierarchy.population import Modes
from hpcpm.decision.sessions import Sessions
from tests.decision.studies import assert_derivatives_match, fitted, model_named, run_examples


def model_of(log_odds, parameters="x"):
    def rule(p, q, trial):
        trial.first_choice(log_odds(p, q, trial))
        trial.second_choice(0)

    values = {"table": [[1, 2], [3, 5]], "three": [0, 0, 0]}
    return hpcpm.Model("mine", rule, dict.fromkeys(parameters, "linear"), values)


def test_the_docs_example_runs_and_its_model_wins():
    names = run_examples("two-step-models.md")
    assert names["each_session"].shape == (60,)
    assert names["comparison"].model[0] == "nussenbaum2020"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, t: np.exp(x * y) / (2 + np.tanh(y)) - np.log(1 + x**2) * np.sqrt(2 + y),
        lambda x, y, t: (
            (x + 2) ** y + 2**x + np.log1p(y**4) + special.expit(x - y) + (x + 2) ** -1.5
        ),
        lambda x, y, t: np.clip(x * t[0, 1], -1, 0.3) + abs(y) * np.sign(x) + np.minimum(x, y),
        lambda x, y, t: np.clip(x, 0, None) + np.clip(y, a_min=None, a_max=0.2),
        lambda x, y, t: np.where((x > 0) & ~(y >= 0) | (x < -0.5), x * y, y**2),
        lambda x, y, t: np.array([[0.7, 0.3], [0.2, 0.8]]) @ (t * x) @ t[0] @ (t[1] * y) / 50,
        lambda x, y, t: (
            special.ndtr(x * y - x) + special.gammaln(1.01 + x) / 9 - np.sin(x) * np.cos(y)
        ),
        lambda x, y, t: special.logsumexp(t * x, axis=1) @ softmax([y, x * y]) / 9,
        lambda x, y, t: np.dot(special.log_softmax(t * x, 0)[1], np.stack([y, 0.3])) / 9,
        lambda x, y, t: np.concatenate([t[0] * x, [y]]).sum() / 9 + np.logaddexp(x, np.expm1(y)),
        lambda x, y, t: special.logit(0.5 + x / 3) + (y - 2) ** -3 + (x - 2) ** (t[0, 1] + 3) / 99,
        lambda x, y, t: x * (t[1, 1] // 2) + y * (-t[1, 1] % 3) + (0 * t[0, 0]) ** (2 + x),
        lambda x, y, t: np.std(t * x + y * t[0], axis=0).prod() / 9 + np.round(t[0, 1] + 0.5) * y,
        lambda x, y, t: np.cumsum(np.outer(t[0] * x, t[1]))[np.argmax(t * y)] / 9 + y,
        lambda x, y, t: (t * x - (t * y).max(axis=1, keepdims=True))[1, 0] / 9,
        lambda x, y, t: special.logsumexp(a=t[0] * x, b=[1, 2]) * softmax(x=t.flatten() * y)[2],
        lambda x, y, t: ((x + t[0] + 1) ** np.array([1, 2])).sum() * y / t.size / 9,
        lambda x, y, t: np.log(np.array([x + 2, y + 2])).sum(),
        lambda x, y, t: (t * x).max(axis=0).sum() / 9 + np.mean(t[1] * y) * np.min(t + x) / 9,
    ],
)
def test_a_rule_computes_what_numpy_would_with_exact_slopes(small, function):
    model = model_of(lambda p, q, trial: function(p.x, p.y, q.table), "xy")
    points = np.random.default_rng(0).uniform(-1, 1, (40, 2))

    def expected(points):
        log_odds = np.array([[function(x, y, np.array([[1, 2], [3, 5]]))] for x, y in points])
        return np.logaddexp(0, log_odds * (1 - 2 * small.choice1.values)).sum(axis=1) + 80 * np.log(
            2
        )

    cohort = Sessions.of(small).cohort(model)
    np.testing.assert_allclose(Modes.at(cohort, points).terms[:, 0], expected(points), rtol=1e-11)
    assert_derivatives_match(cohort, points, atol=1e-5)


def _second_chance(logits, depth=2):
    return _second_chance(logits, depth - 1) if depth else softmax(logits)[1]


def _imported_late(logits):
    from scipy.special import softmax as late

    return late(logits)[1]


class _Policy:
    def chance(self, logits):
        return softmax(logits)[1]


@pytest.mark.parametrize(
    "chance",
    [
        _second_chance,
        _imported_late,
        _Policy().chance,
        functools.partial(_second_chance, depth=0),
        lambda logits, given=softmax: given(logits)[1],
        lambda logits: [scipy.special.softmax(each)[1] for each in [logits]].pop(),
    ],
)
def test_a_rule_reaches_scipys_softmax_by_any_name_and_nothing_else_sees_a_change(chance):
    theirs, seen = [softmax], []

    def log_odds(p, q, trial):
        seen.extend([vars(sys.modules[name])["softmax"] for name in ("scipy.special", __name__)])
        return chance(p.x * q.table[0])

    plain = model_of(lambda p, q, trial: softmax(p.x * q.table[0])[1])
    assert model_of(log_odds) == plain and seen == 2 * theirs


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, q, trial: _Policy().chance(p.x * q.row), "SciPy's softmax itself"),
        (lambda p, q, trial: scipy.stats.norm.cdf(p.x), "can't use .scipy.stats' cdf.*ndtr"),
        (lambda p, q, trial: q.row.astype(int), "can't use '.astype'"),
        (lambda p, q, trial: operator.setitem(np.zeros(2), 0, p.x), "numpy.stack"),
        (lambda p, trial: None, r"takes \(p, q, trial\)"),
    ],
)
def test_what_a_library_cant_do_with_stand_ins_is_refused_by_its_cause(rule, message):
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.Model("mine", rule, {"x": "linear"}, {"row": [0, 1]})


def test_a_rule_reads_columns_of_trials_and_of_sessions(small):
    small["stake"] = (("session", "trial"), np.random.default_rng(0).normal(size=(40, 80)))
    model = model_of(lambda p, q, trial: p.x * trial["stake"] * trial.age / trial.number)
    log_odds = 0.1 * small.stake * small.age / small.trial
    expected = np.logaddexp(0, log_odds * (1 - 2 * small.choice1)).sum("trial") + 80 * np.log(2)
    np.testing.assert_allclose(-hpcpm.loglik(small, model, {"x": 0.1}), expected)
    assert (
        fitted(small, model, task=hpcpm.Task("twostep", inputs=["stake"]))["stays"]
        .simulated.notna()
        .all()
    )
    with pytest.raises(hpcpm.InputError, match="only real data"):
        hpcpm.recover(models=[model])
    small.stake[3, 7] = np.nan
    with pytest.raises(hpcpm.InputError, match=r"'s02'.*'stake', which has missing"):
        fitted(small, model)
    for bounded in (
        lambda p, q, trial: p.x * np.maximum(0, trial.stake),
        lambda p, q, trial: np.minimum(p.x, trial.stake),
        lambda p, q, trial: np.stack([p.x, trial.stake]).max(),
    ):
        with pytest.raises(hpcpm.InputError, match=r"'s02'.*'stake', which has missing"):
            fitted(small, model_of(bounded))
    small.choice1[3, 7] = -1  # on a missed trial it is never needed
    assert np.isfinite(hpcpm.loglik(small, model, {"x": 0.1})).all()
    with pytest.raises(hpcpm.InputError, match="Did you mean 'stake'"):
        fitted(small, model_of(lambda p, q, trial: p.x * trial.stakes))


def test_a_session_in_which_no_choice_counts_is_flagged(small):
    small.length[0] = 9
    statuses = fitted(small, model_named("nussenbaum"))["sessions"].status
    assert list(statuses.str.contains("no choice counts")) == [True] + [False] * 39


@pytest.mark.parametrize(
    ("log_odds", "message"),
    [
        (lambda p, q, trial: p.x if trial.previous else 0, "numpy.where"),
        (lambda p, q, trial: max(q.table[0]) * p.x, "numpy.maximum"),
        (lambda p, q, trial: math.exp(p.x), "not math's"),
        (lambda p, q, trial: np.arctan(p.x), "can't use 'arctan'"),
        (lambda p, q, trial: p.x * trial.reward, "isn't known yet"),
        (lambda p, q, trial: p.x * q.tabel[0, 0], "Did you mean 'table'"),
        (lambda p, q, trial: p.x * q.table[0], "single number"),
        (lambda p, q, trial: p.x * q.three[trial.previous], "can be -1"),
        (lambda p, q, trial: p.x * [1, 2][trial.previous > 0], "declared in `values`"),
        (lambda p, q, trial: p.x * np.ones(2)[trial.previous > 0], "declared in `values`"),
        (lambda p, q, trial: trial.chose(p.x), "'chose' is a number in a rule"),
        (lambda p, q, trial: 1, "never uses 'x'"),
    ],
)
def test_a_rule_that_would_mislead_is_refused(log_odds, message):
    with pytest.raises(hpcpm.InputError, match=message):
        model_of(log_odds)


def test_a_record_is_plain_data_that_gives_the_same_model():
    model = model_named("nussenbaum")
    assert hpcpm.Model.from_record(json.loads(json.dumps(model.record()))) == model
    assert pickle.loads(pickle.dumps(model)) == model
    record = model.record()
    record["rule"]["steps"][-1] = ["sine", 1]
    with pytest.raises(hpcpm.InputError, match="not the record of a model"):
        hpcpm.Model.from_record(record)


def test_a_rule_keeps_the_record_that_format_1_fits_hold():
    """With its steps in another order, every earlier fit of it would be a different run."""
    record = json.dumps(model_named("nussenbaum").record())
    assert hashlib.md5(record.encode()).hexdigest() == "2ce3f120692a9481369a44b1e300019c"


def test_a_stored_fit_keeps_its_rule_and_refuses_a_changed_one(small, tmp_path):
    out = tmp_path / "fit.zarr"
    fitted(small, model_of(lambda p, q, trial: p.x * trial.previous), out=out)
    assert hpcpm.tables(hpcpm.recover(out, runs=1, draws=0))["parameters"].r.item() > 0.8
    with pytest.raises(hpcpm.InputError, match="different run"):
        fitted(small, model_of(lambda p, q, trial: 2 * p.x * trial.previous), out=out)


def test_a_notebooks_model_gives_the_same_numbers_in_another_process(small):
    model, options = model_named("nussenbaum"), {"formula": "group", "permutations": 3, "draws": 50}
    here = fitted(small, model, **options)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster,
        Client(cluster, set_as_default=False) as other,
    ):
        there = fitted(small, model, client=other, **options)
    assert all(there[name].equals(here[name]) for name in here)
