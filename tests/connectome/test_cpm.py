"""cpm as users call it: what it keeps, what can't change its answer, and what it refuses."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import hpcpm
from hpcpm.connectome import edge_source
from hpcpm.connectome.plan import Planner
from tests.connectome.studies import checked, folds_of, study

pytestmark = pytest.mark.usefixtures("client")
QUICK = {"repeats": 3, "permutations": 19, "threshold": 0.05, "folds": 4}


def assert_same_tables(first, second):
    first, second = hpcpm.tables(first), hpcpm.tables(second)
    assert list(first) == list(second)
    for name in first:
        pd.testing.assert_frame_equal(first[name], second[name], atol=1e-12, rtol=1e-12)


def performance(*arguments, **keywords):
    return hpcpm.tables(hpcpm.cpm(*arguments, **keywords))["performance"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.zarr"
    hpcpm.simulate_connectomes(60, 100, outcomes=["a", "b"], effect=0.5, out=path)
    return path


@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
def test_the_answer_depends_on_no_resource_and_no_row_order(store, correlation, monkeypatch):
    keywords = {"outcomes": ["a", "b"], "correlation": correlation, **QUICK}
    reference = hpcpm.cpm(store, **keywords)
    with hpcpm.connect("local", workers=1) as one_worker:
        assert_same_tables(reference, hpcpm.cpm(store, client=one_worker, **keywords))
    assert_same_tables(reference, hpcpm.cpm(store, block_size=3, **keywords))
    reordered = hpcpm.load(store).isel(subject=np.random.default_rng(0).permutation(60))
    assert_same_tables(reference, hpcpm.cpm(reordered, **keywords))
    monkeypatch.setattr(edge_source, "_SLAB_VALUES", 60 * 512)
    monkeypatch.setattr(edge_source, "_BAND_VALUES", 0)
    monkeypatch.setattr("hpcpm.store.connectivity.CHUNK_SUBJECTS", 25)
    for cache_bytes in (0, 2 * 60 * 4950):  # room for nothing, and for the ranks
        monkeypatch.setattr(edge_source, "CACHE_BYTES", cache_bytes)
        assert_same_tables(reference, hpcpm.cpm(reordered, **keywords))


@pytest.mark.parametrize(
    "variant",
    [
        {"folds": 13, "threshold": [0.05, 0.01], "control": "age", "permutations": 2},
        {"folds": "loo", "repeats": 1, "correlation": "pearson", "confounds": "age"},
        {"sparsity": 0.01, "model": "ridge"},
        {"lesions": True, "baseline": "age"},
    ],
)
def test_folds_share_the_passes_over_edges_that_are_not_cached(store, variant, monkeypatch):
    keywords = {"outcomes": ["a", "b"], "repeats": 3, "permutations": 0, "folds": 4} | variant
    passes, one_pass = [], edge_source.StoredEdges.__iter__
    monkeypatch.setattr(
        edge_source.StoredEdges, "__iter__", lambda edges: passes.append(1) or one_pass(edges)
    )
    reference, cached_passes = hpcpm.cpm(store, **keywords), len(passes)
    passes.clear()
    monkeypatch.setattr(edge_source, "CACHE_BYTES", 0)
    monkeypatch.setattr(edge_source, "_SLAB_VALUES", 60 * 2048)
    assert_same_tables(reference, hpcpm.cpm(store, **keywords))
    assert 0 < len(passes) < cached_passes


def test_a_store_that_is_replaced_during_a_run_is_noticed(tmp_path, monkeypatch):
    path, plans_reading = tmp_path / "data.zarr", Planner.plans_reading
    hpcpm.simulate_connectomes(30, 20, out=path)

    def after_replacing(*arguments):
        shutil.rmtree(path)
        hpcpm.simulate_connectomes(30, 20, seed=1, out=path)
        return plans_reading(*arguments)

    monkeypatch.setattr(Planner, "plans_reading", after_replacing)
    with pytest.raises(hpcpm.InputError, match="was replaced while"):
        hpcpm.cpm(path, "score", **QUICK)


def test_a_stored_result_is_the_returned_one_and_guards_itself(store, tmp_path):
    keywords = {"outcomes": "a", "out": tmp_path / "result.zarr", **QUICK}
    stored = hpcpm.cpm(store, **keywords)
    assert_same_tables(keywords["out"], hpcpm.cpm(store, "a", **QUICK))
    assert hpcpm.cpm(hpcpm.load(store), block_size=2, **keywords).identical(stored)
    assert checked(hpcpm.cpm, data=store, **keywords) == "finished already"
    with pytest.raises(hpcpm.InputError, match=r"threshold was \[0.05\] and is now \[0.02\]"):
        hpcpm.cpm(store, **keywords | {"threshold": 0.02})
    for name, cause in (("a", "column a"), ("connectivity", "connectivity")):
        changed = hpcpm.load(store).load()
        changed[name].values[0] += 1
        with pytest.raises(hpcpm.InputError, match=rf"input data changed \({cause}\)"):
            hpcpm.cpm(changed, **keywords)


def test_a_damaged_store_is_named_before_any_work(tmp_path):
    hpcpm.simulate_connectomes(30, 100, out=tmp_path / "data.zarr")
    chunk = tmp_path / "data.zarr/connectivity/c/0/1"
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(hpcpm.InputError, match="connectivity/c/0/1"):
        hpcpm.cpm(tmp_path / "data.zarr", "score", out=tmp_path / "result.zarr")
    assert not (tmp_path / "result.zarr").exists()


def test_the_p_values_that_are_corrected_by_outcomes_follow_from_the_stored_null():
    data = study(1, effect=0.3)
    data["partial"] = data["age"].where(np.arange(48) >= 5)
    result = hpcpm.cpm(
        data, ["y", "partial", "age"], correction="outcomes", **QUICK | {"threshold": [0.05, 0.01]}
    )
    table, scores = hpcpm.tables(result)["performance"], result["scores"].to_dataset()
    assert list(table["outcome"].unique()) == ["y", "partial", "age"]
    for row in table.itertuples():
        null = scores["null"].sel(outcome=row.outcome, level=row.threshold, network=row.network)
        assert row.p == (1 + np.sum(null.values >= row.rho - 1e-9)) / 20
        assert row.null_mean == pytest.approx(null.mean())
        assert row.p_bonferroni == min(1, 3 * row.p)
        together = ["partial"] if row.outcome == "partial" else ["y", "age"]
        highest = scores["null"].sel(outcome=together).max(["outcome", "level", "network"])
        assert row.p_fwer == min(1, 2 * (1 + np.sum(highest.values >= row.rho - 1e-9)) / 20)


def test_one_outcomes_gaps_cost_another_nothing():
    data = study(2)
    data["partial"] = data["age"].where(np.arange(48) >= 5)
    tables = hpcpm.tables(hpcpm.cpm(data, ["partial", "y"], **QUICK))
    together = tables["performance"].set_index("outcome")
    columns = ["subjects", "edges", "rho", "r2", "p"]
    for name in ("y", "partial"):
        assert_allclose(together.loc[name, columns], performance(data, name, **QUICK)[columns])
    assert tables["left_out"].to_dict("list") == {
        "subject": [f"s{number:05}" for number in range(5)],
        "outcome": ["partial"] * 5,
        "reason": ["no partial"] * 5,
    }
    assert tables["predictions"].groupby("outcome").size().to_dict() == {"partial": 129, "y": 144}


def test_everyone_is_tested_once_in_folds_that_ignore_the_outcome():
    data = study(3, subjects=277)
    first, second = (hpcpm.cpm(data, name, repeats=2, permutations=0) for name in ("y", "age"))
    assert set(np.bincount(folds_of(first))[1:]) == {27, 28}
    assert_array_equal(folds_of(first, 1), folds_of(second, 1))
    assert (folds_of(first, 0) != folds_of(first, 1)).any()
    assert first["predictions"]["predicted"].notnull().all()
    assert hpcpm.tables(first)["performance"][["p", "p_bonferroni", "p_fwer"]].isna().all(axis=None)


@pytest.mark.parametrize("folds", [4, "loo"])
def test_relatives_share_a_fold(folds):
    data = study(4).assign(family=("subject", np.arange(48) * 5 // 12))
    result = hpcpm.cpm(data, "y", families="family", folds=folds, repeats=2, permutations=3)
    by_family = pd.Series(folds_of(result)).groupby(data["family"].values)
    assert by_family.nunique().max() == 1
    assert by_family.first().nunique() == (20 if folds == "loo" else 4)


def test_leave_one_site_out_with_site_as_a_confound():
    result = hpcpm.cpm(study(5, 60), "y", folds="scanner", sites="scanner", confounds="scanner")
    tables = hpcpm.tables(result)
    assert list(tables["folds"]["fold"].unique()) == ["a", "b", "c"]
    assert tables["performance"]["p"].iloc[-1] < 0.01


@pytest.mark.parametrize("folds", [4, 10, "loo"])
@pytest.mark.parametrize("outcome", ["y", "case"])
def test_a_run_that_selects_no_edge_is_not_significant(folds, outcome):
    table = performance(study(6), outcome, **QUICK | {"threshold": 1e-30, "folds": folds})
    assert (table["edges"] == 0).all()
    assert (table["rho"] == 0).all() if outcome == "y" else (table["auc"] == 0.5).all()
    assert (table[["p", "p_bonferroni", "p_fwer"]] == 1).all(axis=None)
    assert (table["pooled"] == (folds != 4)).all()


def test_a_number_of_folds_may_be_in_quotes():
    assert hpcpm.cpm.call.parse({"data": "a.zarr", "outcomes": "y", "folds": "3"}).folds == 3


def test_where_is_the_same_as_a_smaller_study():
    data = study(7, 70)
    kept = data.isel(subject=(data["scanner"] != "a").values)
    assert_same_tables(
        hpcpm.cpm(data, "y", where="Scanner != 'a'", **QUICK), hpcpm.cpm(kept, "y", **QUICK)
    )


def test_text_classes_are_their_numeric_twin():
    data = study(8)
    data["group"] = xr.where(data["case"] == 1, "patient", "control")
    columns = ["auc", "balanced_accuracy", "p"]
    text, numbers = (performance(data, name, **QUICK)[columns] for name in ("group", "case"))
    assert_allclose(text, numbers)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
def test_units_change_no_score(scale, correlation):
    data, keywords = study(9), {**QUICK, "correlation": correlation, "confounds": "age"}
    scaled = data.assign({name: data[name] * scale for name in ("y", "age", "connectivity")})
    columns = ["edges", "rho", "r2", "p"]
    assert_allclose(*(performance(d, "y", **keywords)[columns] for d in (data, scaled)), atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outcomes": "agee"}, "Outcome 'agee' is not a column.*Did you mean 'age'"),
        ({"outcomes": ["y", "y"]}, "'y' is given twice"),
        ({"outcomes": []}, "'outcomes'"),
        ({"outcomes": "flat"}, "'flat' is constant"),
        ({"outcomes": "scanner"}, "'scanner' holds text"),
        ({"outcomes": "rare"}, "only 2 subjects"),
        ({"where": "age > 1.5"}, "Only . subjects"),
        ({"where": "height > 1"}, "height"),
        ({"threshold": 1.5}, "'threshold' can't be 1.5"),
        ({"threshold": float("nan")}, "'threshold'"),
        ({"permutations": -1}, "'permutations'"),
        ({"permutations": 10**7}, "'permutations'"),
        ({"correlation": "kendall"}, "'spearman' or 'pearson'"),
        ({"folds": 1}, "'folds'"),
        ({"folds": 49}, "48 subjects: too few for 49 folds"),
        ({"folds": "fodl"}, "Did you mean 'fold'"),
        ({"folds": "flat"}, "everyone in one fold"),
        ({"folds": "rare"}, "trains on only 2 subjects"),
        ({"folds": "fold", "families": "scanner"}, "relatives in different folds"),
        ({"sites": "subject"}, "No shuffle is possible"),
        ({"confounds": ["age", "months"]}, "'months' is collinear with age"),
        ({"confounds": "flat"}, "'flat' is constant"),
        ({"confounds": "y"}, "explain outcome 'y' completely"),
        ({"confounds": "subject"}, "explain outcome 'y' completely"),
        ({"confounds": "log(age)"}, "needs values above 0"),
        ({"confounds": "scanner**2"}, "holds text"),
        ({"confounds": "__import__('os').getcwd()"}, "Can't use the formula"),
        ({"control": {"motion": "mean_fd"}}, "Control 'mean_fd' is not a column"),
        ({"control": [[3]]}, "'control'"),
        ({"tune": True}, "`tune` needs several"),
        ({"binary": "y"}, "exactly two values"),
        (
            {"outcomes": "case", "binary": "case", "confounds": "age", "shuffles": "plain"},
            "can't be combined",
        ),
        ({"lesions": True}, "with an atlas"),
    ],
)
def test_bad_input_is_refused_with_its_cause(keywords, message, tmp_path):
    data = study(10).assign(flat=("subject", np.ones(48)), rare=("subject", np.arange(48) < 2))
    data["months"] = 12 * data["age"]
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.cpm(data, **{"outcomes": "y", "out": tmp_path / "out", **keywords})
    assert not any(tmp_path.iterdir())


def test_a_sample_with_no_complete_edge_is_refused():
    data = study(11)
    data["connectivity"].values[0] = np.nan
    with pytest.raises(hpcpm.InputError, match="Every edge is missing"):
        hpcpm.cpm(data, "y")


def test_a_connectome_that_is_there_twice_is_refused():
    data = study(12, nodes=21)
    data["connectivity"].values[30] = data["connectivity"].values[4]
    with pytest.raises(hpcpm.InputError, match="'s00004' and 's00030' have the same connectome"):
        hpcpm.cpm(data, "y")


def test_a_dataset_with_an_out_gives_a_store_that_opens(tmp_path):
    returned = hpcpm.cpm(study(13), "y", out=tmp_path / "result", **QUICK)
    assert_same_tables(returned, tmp_path / "result")
    assert not (tmp_path / "result/unfinished").exists()


def test_control_sets_in_another_order_are_another_run(tmp_path):
    hpcpm.cpm(study(13), "y", control=["age", "scanner"], out=tmp_path / "result", **QUICK)
    with pytest.raises(hpcpm.InputError, match="control was"):
        hpcpm.cpm(study(13), "y", control=["scanner", "age"], out=tmp_path / "result", **QUICK)


def test_a_sparsity_beyond_the_edges_that_vary_spoils_no_other():
    data = study(1, nodes=15)
    data["connectivity"].values[:, 18:] = 0
    quick = {name: QUICK[name] for name in QUICK.keys() - {"threshold"}}
    both = performance(data, "y", sparsity=[0.2, 0.05], **quick).set_index(["sparsity", "network"])
    assert both.loc[(0.2, "combined"), "edges"] == 18
    alone = performance(data, "y", sparsity=0.05, **quick)
    assert_allclose(both.loc[0.05][["edges", "rho", "p"]], alone[["edges", "rho", "p"]])
