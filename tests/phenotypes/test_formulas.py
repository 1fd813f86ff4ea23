import numpy as np
import pandas as pd
import patsy
import pytest
from scipy.linalg import subspace_angles

import hpcpm
from hpcpm.phenotypes.covariate_terms import covariate_terms, covariates_of

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RANDOM.uniform(18, 60, 50),
        "fd": RANDOM.uniform(size=50),
        "site": RANDOM.integers(3, size=50).astype(float),
        "sex": RANDOM.choice(["f", "m"], 50),
        "a+b (mm)": RANDOM.normal(size=50),
        "head size (mm)": RANDOM.uniform(1, 2, 50),
    }
)


def covariates(entries):
    return covariates_of(TABLE, covariate_terms(TABLE, entries, "Confound"), "Confound")


@pytest.mark.parametrize(
    ("terms", "formula"),
    [
        (["age", "sex"], "age + sex"),
        (["age + age**2"], "age + I(age**2)"),
        (["age^3", "I(fd ** 2)"], "I(age**3) + I(fd**2)"),
        (["poly(age, 3)"], "age + I(age**2) + I(age**3)"),
        (["C(site)", "log(age)"], "C(site) + np.log(age)"),
        (["age * sex"], "age * sex"),
        (["age:fd"], "age:fd"),
        (["spline(age, 4)"], "cr(age, df=5)"),
        (["bs(age, df=3)"], "cr(age, df=4)"),
        (["a+b (mm)"], "Q('a+b (mm)')"),
        (["`a+b (mm)`**2 + (AGE + fd) * sex"], "I(Q('a+b (mm)')**2) + (age + fd) * sex"),
        (["log(head size (mm)) + age"], "np.log(Q('head size (mm)')) + age"),
        (["age * age"], "age + I(age**2)"),
        (["age * fd - age:fd"], "age + fd"),
    ],
)
def test_terms_span_what_patsy_builds(terms, formula):
    ours = covariates(terms).basis(np.ones(50, bool), ranked=False)
    theirs = np.asarray(patsy.dmatrix(formula, TABLE))
    assert 1 + len(ours) == np.linalg.matrix_rank(theirs)
    assert subspace_angles(ours.T, theirs).max() < 1e-6


@pytest.mark.parametrize(
    ("terms", "formula"),
    [
        (["age", "age**2"], "age + I(age**2)"),
        (["poly(age, 3)"], "age + I(age**2) + I(age**3)"),
        (["spline(age, 4)", "log(fd)"], "cr(age, df=5) + fd"),
    ],
)
def test_for_spearman_curves_are_of_the_ranks(terms, formula):
    ours = covariates(terms).basis(np.ones(50, bool), ranked=True)
    theirs = np.asarray(patsy.dmatrix(formula, TABLE.rank()))
    assert 1 + len(ours) == np.linalg.matrix_rank(theirs)
    assert subspace_angles(ours.T, theirs).max() < 1e-6


def test_terms_keep_the_order_that_stored_fingerprints_have():
    terms = covariate_terms(TABLE, ["age:sex * fd * site + log(age)"], "Confound")
    assert " ".join(":".join(map(str, term)) for term in terms) == (
        "age:sex fd site age:sex:fd age:sex:site fd:site age:sex:fd:site log(age)"
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("(age + fd)**2", "Can't use the formula"),
        ("exp(age)", "Can't use the formula"),
        ("age - 1", "Can't use the formula"),
        ("fd ~ age", "Can't use the formula"),
        ("age - age", "names no column"),
        ("spline(age):sex", r"'spline\(age, 4\)' can't be in a product"),
        ("C(sight)", "'sight' is not a column"),
    ],
)
def test_what_makes_no_sense_as_a_covariate_is_refused(entry, message):
    with pytest.raises(hpcpm.InputError, match=message):
        covariates([entry])


@pytest.mark.usefixtures("client")
def test_a_fit_takes_functions_as_if_they_were_columns(tmp_path):
    trials = hpcpm.simulate_trials([9, 9], 40, conditions=1)
    site, age = np.arange(18) % 3 + 1.0, trials["age"].values
    columns = {"site": site, "text": site.astype(int).astype(str).astype(object)}
    columns |= {"square": age**2, "logarithm": np.log(age)}
    trials = trials.assign({name: ("session", values) for name, values in columns.items()})
    fits = [
        hpcpm.fit_twostep(trials, formula=formula, permutations=2, draws=0, out=tmp_path / out)
        for out, formula in (
            ("functions", "C(Site) + age^2 + np.log(`age`)"),
            ("columns", "text + square + logarithm"),
        )
    ]
    ours, theirs = (hpcpm.tables(fit)["effects"] for fit in fits)
    assert list(ours["term"].unique()) == ["C(Site)", "age**2", "log(age)"]
    pd.testing.assert_frame_equal(*(t[["estimate", "se", "p"]] for t in (ours, theirs)))
