"""Ridge's choice of penalty, on edges that are hard for float32."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import RidgeCV

from hpcpm.connectome.prediction.learners.base import FoldData
from hpcpm.connectome.prediction.learners.ridge import PENALTIES, Ridge
from hpcpm.stats.covariates import Covariates

SHAPES = {
    "independent": lambda edges, _: edges,
    "nearly one edge": lambda edges, _: edges[0] + 0.01 * edges,
    "copies of three edges": lambda edges, _: edges[np.arange(len(edges)) % 3],
    "mostly 0": lambda edges, _: (edges == edges.max(axis=1, keepdims=True)) + 1.0 * (edges > 2),
    "an outlier": lambda edges, random: edges * np.append(1e3, np.ones(edges.shape[1] - 1)),
    "twins": lambda edges, _: edges[:, np.arange(edges.shape[1]) // 2],
}


def fitted(edges, outcome, confounds=None):
    """The combined network's weights."""
    confounds = Covariates(np.empty((0, len(outcome))) if confounds is None else confounds)
    everyone, negative = np.ones(len(outcome), bool), np.arange(len(edges)) % 2 == 1
    edges, outcome = (confounds.remove(values, everyone) for values in (edges, outcome))
    return Ridge().fit(FoldData(edges, negative, outcome, everyone, False, confounds)).weights[-1]


def literal(edges, outcome):
    model = RidgeCV(PENALTIES, store_cv_results=True).fit(stats.zscore(edges.T), outcome)
    return model.coef_ / edges.std(axis=1), model.cv_results_.mean(axis=0)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    count=st.sampled_from([1, 2, 5, 33, 68, 69, 70, 71, 200]),
    shape=st.sampled_from(list(SHAPES)),
    noise=st.sampled_from([1e-3, 0.3, 10]),
    unit=st.sampled_from([1e-40, 1, 1e40]),
)
def test_the_weights_are_those_of_scikit_learn(seed, count, shape, noise, unit):
    random = np.random.default_rng(seed)
    edges = SHAPES[shape](random.normal(size=(count, 70)), random)
    outcome = stats.zscore(random.normal(size=count) @ edges) + noise * random.normal(size=70)
    expected, _ = literal(edges, outcome)
    assert_allclose(fitted(edges, unit * outcome) / unit, expected, atol=1e-7 * abs(expected).max())


@pytest.mark.parametrize("count", [40, 120])
def test_penalties_that_tie_in_float32_are_told_apart(count):
    random = np.random.default_rng(0)
    edges, noise = random.normal(size=(count, 70)), random.normal(size=70)
    signal = stats.zscore(edges.sum(axis=0))

    def gap(share):
        return np.diff(literal(edges, signal + share * noise)[1][5:7]).item()

    tie = optimize.brentq(gap, 0.01, 10, xtol=1e-14)
    chosen = set()
    for step in np.linspace(-1e-8, 1e-8, 8):
        expected, errors = literal(edges, outcome := signal + (tie + step) * noise)
        assert_allclose(fitted(edges, outcome), expected, atol=1e-9)
        chosen.add(errors.argmin())
    assert chosen == {5, 6}


def test_a_confound_that_does_nothing_changes_little():
    """Without it, each subject is a sum of the others, which the least penalty would exploit."""
    random = np.random.default_rng(0)
    edges, outcome = random.normal(size=(90, 80)), random.normal(size=80)
    edges += 0.1 * outcome
    confounds = np.vstack([random.normal(size=80), np.arange(80) == 0])  # a site of one, too
    plain, adjusted = fitted(edges, outcome), fitted(edges, outcome, confounds)
    assert np.linalg.norm(adjusted - plain) < 0.3 * np.linalg.norm(plain)
