"""Every variant, on the real data and on shuffles, against the literal oracle."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hpcpm
from hpcpm.stats.folds import deal_folds
from tests.connectome.studies import LITERAL, folds_of, shuffle_order, study
from tests.oracles import cpm as oracle

pytestmark = pytest.mark.usefixtures("client")
SHAPES = st.sampled_from(["smooth", "tied", "zeros", "counts", "offset", "outliers"])


def assert_same(result, repeat, level=0):
    """A result of one repeat and one outcome."""
    own = {"outcome": 0, "level": level}
    assert_array_equal(result["repeats"]["fold_edges"].isel(repeat=0, **own), repeat.edges)
    chosen = [[fit.positive, fit.negative] for fit in repeat.fits]
    assert_array_equal(result["edges"]["times_selected"].isel(own), np.sum(chosen, axis=0))
    predicted = result["predictions"]["predicted"].isel(repeat=0, **own)
    assert_allclose(predicted, repeat.predicted, rtol=1e-7, atol=1e-7)
    assert_allclose(result["scores"]["score"].isel(own), repeat.score(), atol=1e-9)
    assert_allclose(result["scores"]["accuracy"].isel(own), repeat.accuracy(), rtol=1e-6, atol=1e-7)


def shuffled(outcome, shuffle, confounds=None):
    order = shuffle_order(len(outcome), shuffle)
    if confounds is None:
        return outcome[order]
    left = oracle.residuals(outcome, confounds, np.ones(len(outcome), bool))
    return outcome - left + left[order]


@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    subjects=st.integers(24, 70),
    edges=SHAPES,
    outcome=SHAPES,
    correlation=st.sampled_from(["spearman", "pearson"]),
    threshold=st.sampled_from([0.01, 0.1, 0.4]),
    folds=st.integers(2, 5),
)
def test_real_and_shuffled_outcomes(seed, subjects, edges, outcome, correlation, threshold, folds):
    data = study(seed, subjects, edges=edges, outcome=outcome)
    method = {"correlation": correlation, "threshold": threshold}
    result = hpcpm.cpm(
        data, "y", folds=folds, repeats=1, permutations=2, binary=[], **LITERAL, **method
    )
    literal, y = oracle.Cpm(data["connectivity"].values, **method), data["y"].values
    assert_same(result, literal.repeat(y, folds_of(result)))
    null = [literal.repeat(shuffled(y, shuffle), folds_of(result)).score() for shuffle in (1, 2)]
    assert_allclose(result["scores"]["null"][:, 0, 0], null, atol=1e-9)


VARIANTS = {
    "leave-one-out": {"folds": "loo"},
    "sparsity": {"sparsity": 0.1},
    "two slopes": {"model": "two_slopes"},
    "ridge": {"model": "ridge"},
    "ridge with more edges than subjects": {"model": "ridge", "threshold": 0.95},
    "binary": {"binary": True},
    "binary, two slopes": {"binary": True, "model": "two_slopes"},
    "binary, pooled": {"binary": True, "folds": 12},
    "missing edges dropped": {"missing": "drop"},
    "missing edges filled": {"missing": "mean"},
    "filled, sparsity and ridge": {"missing": "mean", "sparsity": 0.1, "model": "ridge"},
    "confounds": {"confounds": True},
    "confounds and sparsity": {"confounds": True, "sparsity": 0.1},
    "confounds and ridge": {"confounds": True, "model": "ridge", "threshold": 0.95, "folds": 2},
    "confounds and two slopes": {"confounds": True, "model": "two_slopes"},
}


def variant_study(variant, seed=3):
    """The data, the outcome's name, the keywords of cpm and the oracle, for one variant."""
    selection = {} if "sparsity" in variant else {"threshold": 0.05}
    data, variant = study(seed, nodes=10), {**selection, "folds": "fold", **variant}
    if "missing" in variant:
        data["connectivity"].values[[0, 5, 5, 9], [0, 0, 4, 20]] = np.nan
    keywords, literal = variant | LITERAL, {k: v for k, v in variant.items() if k != "folds"}
    if keywords.pop("confounds", False):
        keywords["confounds"] = ["age", "scanner"]
        scanner = data["scanner"].values
        literal["confounds"] = np.column_stack([data["age"], scanner == "b", scanner == "c"])
    name = "case" if keywords.pop("binary", False) else "y"
    return data, name, keywords, oracle.Cpm(data["connectivity"].values, **literal)


@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, correlation):
    data, name, keywords, literal = variant_study({**VARIANTS[variant], "correlation": correlation})
    result = hpcpm.cpm(data, name, repeats=1, permutations=1, **keywords)
    outcome, folds = data[name].values, folds_of(result)
    assert_same(result, literal.repeat(outcome, folds))
    null = literal.repeat(shuffled(outcome, 1, literal.confounds), folds).score()
    assert_allclose(result["scores"]["null"][0, 0, 0], null, atol=1e-9)


@pytest.mark.parametrize("option", ["threshold", "sparsity"])
@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
def test_several_levels_in_one_pass(option, correlation):
    data, levels = study(4, nodes=10), [0.2, 0.1, 0.02]
    method = {option: levels[::-1], "correlation": correlation}
    result = hpcpm.cpm(data, "y", folds="fold", permutations=0, **method)
    for place, level in enumerate(levels):
        literal = oracle.Cpm(data["connectivity"].values, correlation, **{option: level})
        assert_same(result, literal.repeat(data["y"].values, folds_of(result)), place)


@pytest.mark.parametrize("method", [{"threshold": 0.1}, {"sparsity": 0.02}])
@pytest.mark.parametrize(("correlation", "edges"), [("spearman", "tied"), ("pearson", "smooth")])
def test_edges_in_several_tiles_and_slabs(method, correlation, edges, monkeypatch):
    monkeypatch.setattr("hpcpm.connectome.edge_source._SLAB_VALUES", 48 * 1024)
    data, method = study(9, nodes=50, edges=edges), {**method, "correlation": correlation}
    result = hpcpm.cpm(data, "y", folds="fold", permutations=1, **LITERAL, **method)
    literal, y = oracle.Cpm(data["connectivity"].values, **method), data["y"].values
    assert_same(result, literal.repeat(y, folds_of(result)))
    null = literal.repeat(shuffled(y, 1), folds_of(result)).score()
    assert_allclose(result["scores"]["null"][0, 0, 0], null, atol=1e-9)


@pytest.mark.parametrize("option", ["threshold", "sparsity"])
def test_tuning_is_redone_under_a_shuffle(option):
    data, levels = study(5, effect=0.4), [0.3, 0.1, 0.03]
    result = hpcpm.cpm(
        data,
        "y",
        folds="fold",
        permutations=1,
        tune=True,
        inner_folds=3,
        **LITERAL,
        **{option: levels},
    )
    candidates = [oracle.Cpm(data["connectivity"].values, **{option: level}) for level in levels]
    chosen = []

    def tuned_fit(outcome, training, fold):
        inner = np.full(len(outcome), -1)
        inner[training] = deal_folds(np.flatnonzero(training), 3, 0, 0, fold)
        chosen.append(np.argmax([c.repeat(outcome, inner).score()[2].round(9) for c in candidates]))
        return candidates[chosen[-1]].fit(outcome, training)

    y, folds = data["y"].values, folds_of(result)
    assert_same(result, candidates[0].repeat(y, folds, tuned_fit))
    shares = hpcpm.tables(result)["tuning"]["share"]
    assert_allclose(shares, np.bincount(chosen, minlength=3) / 4)
    null = candidates[0].repeat(shuffled(y, 1), folds, tuned_fit).score()
    assert_allclose(result["scores"]["null"][0, 0, 0], null, atol=1e-9)
    assert len(set(chosen)) > 1


@pytest.mark.parametrize("subjects", [30, 72])
def test_control(subjects):
    data = study(6, subjects)
    data["age"].values[3] = np.nan
    sets = {"age": "age", "both": ["age", "scanner"]}
    result = hpcpm.cpm(
        data, "y", folds="fold", threshold=0.05, permutations=1, control=sets, **LITERAL
    )
    literal, y = oracle.Cpm(data["connectivity"].values, threshold=0.05), data["y"].values
    columns = np.column_stack([data["age"], data["scanner"] == "b", data["scanner"] == "c"])
    real, null = (literal.repeat(values, folds_of(result)) for values in (y, shuffled(y, 1)))
    assert_same(result, real)
    for name, covariates in (("age", columns[:, :1]), ("both", columns)):
        found = result["control"].sel(covariates=name)
        assert_allclose(found["score"][0, 0], real.control(covariates), atol=1e-9)
        assert_allclose(found["null"][0, 0, 0], null.control(covariates), atol=1e-9)
    assert set(hpcpm.tables(result)["control"]["subjects"]) == {subjects - 1}


@pytest.mark.parametrize(("null_repeats", "folds"), [("all", 3), (7, 3), (2, 3), (1, 6)])
def test_shuffles_go_through_the_first_repeats(null_repeats, folds):
    data, keywords = study(2, nodes=6), {"folds": folds, "repeats": 3, "permutations": 2}
    keywords |= {"null_repeats": null_repeats, "control": "age", "block_size": 2}
    result = hpcpm.cpm(data, "y", threshold=0.05, **LITERAL, **keywords)
    literal, y = oracle.Cpm(data["connectivity"].values, threshold=0.05), data["y"].values

    def score(outcome, fold_of):
        repeat = literal.repeat(outcome, fold_of)
        return repeat.score(), repeat.control(data["age"].values[:, None])

    repeats = [folds_of(result, repeat) for repeat in range(3)]
    shuffles = [shuffled(y, shuffle) for shuffle in (1, 2)]
    real, null = oracle.over_repeats(score, y, shuffles, repeats, null_repeats)
    for place, group in enumerate(["scores", "control"]):
        assert_allclose(result[group]["score"].squeeze(), real[place], atol=1e-9)
        assert_allclose(result[group]["null"].squeeze(), np.array(null)[:, place], atol=1e-9)


@pytest.mark.parametrize("method", [{"threshold": 0.05}, {"sparsity": 0.1}])
def test_lesions(method):
    data = study(7).assign(node_network=("node", np.resize(["motor", "visual", "limbic"], 9)))
    result = hpcpm.cpm(data, "y", folds="fold", permutations=0, lesions=True, **method)
    ends = data["node_network"].values[np.array(np.triu_indices(9, 1))]
    literal = oracle.Cpm(data["connectivity"].values, **method)
    for network, rows in hpcpm.tables(result)["lesions"].groupby("without"):
        without = replace(literal, without=np.flatnonzero((ends == network).any(axis=0)))
        repeat = without.repeat(data["y"].values, folds_of(result))
        assert_allclose(rows["rho"], repeat.score(), atol=1e-9)
        assert_allclose(rows["edges"], repeat.edges.mean(axis=0))


@pytest.mark.parametrize("variant", [{}, {"confounds": True}])
def test_edges_and_components(variant):
    data, _, keywords, literal = variant_study(variant)
    tables = hpcpm.tables(hpcpm.cpm(data, "y", permutations=9, edge_tests=True, **keywords))
    ends = np.transpose(np.triu_indices(10, 1))

    def statistics(outcome):
        r, p = oracle.edge_tests(literal.edges, outcome, confounds=literal.confounds)
        graph = nx.Graph(ends[p < 0.05].tolist())
        sizes = [graph.subgraph(nodes).size() for nodes in nx.connected_components(graph)]
        return r, sorted(sizes, reverse=True)

    r, sizes = statistics(data["y"].values)
    null = [statistics(shuffled(data["y"].values, s, literal.confounds)) for s in range(1, 10)]
    edges = tables["edge_tests"].sort_values(["node_1", "node_2"])
    assert_allclose(edges["r"], r, atol=1e-9)
    as_large = sum(np.abs(other).max() >= np.abs(r) - 1e-9 for other, _ in null)
    assert_allclose(edges["p_fwer"], (1 + as_large) / 10)
    assert tables["components"]["edges"].tolist() == sizes
    as_large = sum(max(other, default=0) >= np.array(sizes) for _, other in null)
    assert_allclose(tables["components"]["p_fwer"], (1 + as_large) / 10)


@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
@pytest.mark.parametrize("subjects", [1860, 1861, 50_000])
def test_large_samples_stay_exact(subjects, correlation):
    data = study(8, subjects, nodes=8, effect=50)
    noise = np.random.default_rng(0).normal(size=(subjects, 22))
    data["connectivity"].values[:, 6:] = noise  # near the threshold, beside six with r near 1
    method = {"correlation": correlation, "threshold": 0.4}
    result = hpcpm.cpm(data, "y", folds="fold", permutations=0, **method)
    literal = oracle.Cpm(data["connectivity"].values, **method)
    assert_same(result, literal.repeat(data["y"].values, folds_of(result)))


@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
def test_aomic(real_data, correlation):
    folder = real_data / "aomic"
    data = hpcpm.import_connectomes(
        folder / "edges_r.npy",
        phenotypes=folder / "phenotypes.csv",
        measure="r",
        edge_order="upper",
    )
    expected = pd.read_csv(folder / "expected_cpm.csv").query("correlation == @correlation")
    outcomes = list(expected["outcome"].unique())
    result = hpcpm.cpm(data, outcomes, correlation=correlation, folds="fold", permutations=0)
    both = hpcpm.tables(result)["folds"].merge(expected, on=["outcome", "network", "fold"])
    assert len(both) == 90
    assert_array_equal(both["edges_x"], both["edges_y"])
    assert_allclose(both[["rho_x", "r2_x"]], both[["rho_y", "r2_y"]], atol=1e-6)


@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
@pytest.mark.parametrize("subjects", [10, 15])
def test_samples_shorter_than_one_vector(subjects, correlation):
    data, method = study(1, subjects), {"correlation": correlation, "sparsity": 0.1}
    result = hpcpm.cpm(data, "y", folds="loo", permutations=0, **method)
    literal = oracle.Cpm(data["connectivity"].values, **method)
    assert_same(result, literal.repeat(data["y"].values, folds_of(result)))
