"""Nothing about a test subject may change what its fold fits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hpcpm
from hpcpm.connectome.plan import Arm
from hpcpm.connectome.prediction.learners import LEARNERS
from tests.connectome.calibration import plans_in_memory
from tests.connectome.studies import study
from tests.connectome.test_against_oracle import VARIANTS, variant_study

pytestmark = pytest.mark.usefixtures("client")

KERNEL = {"model": "kernel_ridge", "threshold": 0.01}
EXTRA_KEYWORDS = {
    "plain": {},
    "pearson": {"correlation": "pearson"},
    "thresholds": {"threshold": [0.1, 0.02]},
    "tuned": {"threshold": [0.2, 0.05, 0.01], "tune": True},
    "tuned sparsity": {"sparsity": [0.2, 0.05], "threshold": 0.01, "tune": True},
    "spline": {"confounds": ["spline(age, 3)", "scanner"]},
    "kernel ridge": KERNEL,
    "kernel ridge, spline": KERNEL | {"confounds": ["spline(age, 3)", "scanner"]},
    "kernel ridge, binary": KERNEL | {"outcomes": "case", "confounds": "age"},
    "square": {"confounds": "age + age**2", "correlation": "pearson"},
}
JOINT_KEYWORDS = {
    "filled": {"missing": "mean"},
    "confounds": {"confounds": ["spline(age, 3)", "scanner"]},
}


@pytest.mark.parametrize("name", [*VARIANTS, *EXTRA_KEYWORDS])
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([1.0, 1e4]))
def test_a_test_subject_changes_nothing_in_its_fold(name, seed, size):
    data, outcome, keywords, _ = variant_study(VARIANTS.get(name, {}), seed)
    keywords |= {**EXTRA_KEYWORDS.get(name, {}), "folds": "fold", "permutations": 0}
    outcome = keywords.pop("outcomes", outcome)
    others = np.flatnonzero(data["fold"] == 0)[1:]
    altered = with_one_changed(data, seed, size)
    before, after = (hpcpm.cpm(version, outcome, **keywords) for version in (data, altered))
    assert_array_equal(*(r["repeats"]["fold_edges"].sel(fold=0) for r in (before, after)))
    for variable in ("predicted", "observed"):
        values = [result["predictions"][variable].values for result in (before, after)]
        assert_allclose(values[0][..., others], values[1][..., others], atol=1e-9)
    assert not np.allclose(*values)


@pytest.mark.parametrize("model", LEARNERS)
@pytest.mark.parametrize("name", JOINT_KEYWORDS)
def test_nor_in_a_joint_model(model, name):
    learner, keywords = LEARNERS[model], {"model": model, "folds": "fold", "permutations": 0}
    keywords |= JOINT_KEYWORDS[name] | ({"threshold": 0.2} if learner.selects else {})
    keywords["outcomes"] = "case" if "confounds" in keywords and learner.can_classify else "y"
    stores = {"rest": study(1), "task": study(1)}
    stores["task"]["connectivity"] += study(2)["connectivity"]
    for store in stores.values() if "missing" in keywords else ():
        store["connectivity"].values[store["fold"] == 1, :4] = np.nan

    def first_fold(data):
        """Only the joint model is run, which spares the others and their comparisons."""
        plan = plans_in_memory(keywords | {"data": data})[Arm(model, "joint")]
        problem = plan.problem(plan.sample.outcomes)
        return next(problem.repeats(plan.folds_in(range(1)))).folds[0]

    altered = {name: with_one_changed(store, 0, 1e3) for name, store in stores.items()}
    before, after = first_fold(stores), first_fold(altered)
    assert_array_equal(before.edges, after.edges)
    for values in ((before.observed, after.observed), (before.predicted, after.predicted)):
        assert_allclose(values[0][..., 1:], values[1][..., 1:], atol=1e-9)
        assert not np.allclose(*values)


def with_one_changed(data, seed, size):
    """The first subject of the first fold."""
    changed = np.flatnonzero(data["fold"] == 0)[0]
    random, altered = np.random.default_rng(seed), data.copy(deep=True)
    altered["connectivity"].values[changed] += size * random.normal(size=data.sizes["edge"])
    altered["y"].values[changed] += size
    altered["case"].values[changed] = 1 - data["case"].values[changed]
    altered["age"].values[changed] -= size
    altered["scanner"].values[changed] = "a new one"
    return altered
