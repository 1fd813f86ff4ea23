"""Models that travel: exported from a result, or read from published masks."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import io, stats
from scipy.spatial.distance import squareform

import hpcpm
from tests.connectome.studies import as_dataset, study
from tests.connectome.test_comparisons import two_stores

pytestmark = pytest.mark.usefixtures("client")
UP, DOWN = np.eye(9, k=1), np.eye(9, k=3)


def renamed(stores, prefix):
    return {k: v.assign_coords(subject=prefix + v["subject"]) for k, v in stores.items()}


@pytest.fixture(scope="module")
def shared(client, tmp_path_factory):
    stores, out = (
        renamed(two_stores(subjects=47), "secret"),
        tmp_path_factory.mktemp("m") / "m.zarr",
    )
    keywords = {"model": ["linear", "kernel_ridge"], "folds": 2, "repeats": 1, "permutations": 0}
    keywords |= {"confounds": "age", "threshold": 0.1, "where": "subject != 'secrets00001'"}
    result = hpcpm.cpm(stores, ["y", "case"], **keywords)
    hpcpm.export_model(result, out)
    return stores, result, out


def test_an_export_validates_to_the_same_numbers(shared):
    _, result, out = shared
    first, second = (
        hpcpm.validate(model, two_stores(5), permutations=9) for model in (result, out)
    )
    for name, table in hpcpm.tables(first).items():
        pd.testing.assert_frame_equal(table, hpcpm.tables(second)[name], check_exact=True)
    assert len(hpcpm.tables(second)["performance"]) == 24
    assert "was not checked" in " ".join(second["scores"].attrs["notes"])
    assert "was not checked" not in " ".join(first["scores"].attrs["notes"])
    (note,) = (note for note in first["scores"].attrs["notes"] if "no slope" in note)
    assert "of the 24 models" in note


def test_an_export_holds_nothing_of_any_one_subject(shared):
    stores, result, out = shared
    model = hpcpm.load(out)
    own = [
        stores["rest"]["y"],
        stores["rest"]["age"],
        *(s["connectivity"] for s in stores.values()),
    ]
    own += [node["predicted"] for node in result.subtree if "predicted" in node]
    own = np.concatenate([np.ravel(values) for values in own])
    for node in model.subtree:
        assert "subject" not in node.dims and not {46, 47} & set(node.sizes.values())
        assert "secret" not in str(node.attrs)
        for variable in node.variables.values():
            assert "secret" not in str(variable.values.tolist())
            if variable.dtype.kind == "f":
                assert not np.isin(variable.values[variable.values != 0], own).any()
    assert not any(b"secret" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_an_edge_that_one_subject_has_is_not_exported_as_its_mean():
    data = study(1)
    data["connectivity"].values[1:, 3] = np.nan
    result = hpcpm.cpm(data, "y", model="kernel_ridge", missing="mean", repeats=1, permutations=0)
    means = hpcpm.export_model(result)["model/mean"]
    assert len(means) == 36 and not np.isin(means, data["connectivity"]).any()


def test_an_export_is_written_once_and_over_nothing_else(shared):
    stores, result, out = shared
    xr.testing.assert_identical(hpcpm.export_model(result, out), hpcpm.load(out))
    other = hpcpm.cpm(stores["rest"], "y", repeats=1, permutations=0)
    with pytest.raises(hpcpm.InputError, match="already holds another model"):
        hpcpm.export_model(other, out)


def test_some_of_the_connectomes_can_be_validated_by_name(shared):
    stores, result, out = shared
    new = two_stores(5)
    performance = hpcpm.tables(hpcpm.validate(out, {"rest": new["rest"]}, permutations=0))[
        "performance"
    ]
    assert set(performance["connectome"]) == {"rest"}
    with pytest.raises(hpcpm.InputError, match="under those names"):
        hpcpm.validate(out, new["rest"])
    with pytest.raises(hpcpm.InputError, match="connectomes were in the discovery sample"):
        hpcpm.validate(
            result,
            new
            | {
                "task": renamed(stores, "")["task"].assign_coords(
                    subject=new["task"]["subject"][:47].values
                )
            },
        )


def test_a_mask_is_the_same_however_it_is_written(tmp_path):
    whole = UP + UP.T
    np.savetxt(tmp_path / "a.txt", whole, fmt="%d")
    np.savetxt(tmp_path / "b.csv", np.where(np.tri(9), np.nan, UP), delimiter=",")
    np.save(tmp_path / "c.npy", whole + np.eye(9))
    io.savemat(tmp_path / "d.mat", {"mask": whole, "fit": [1.0, 2.0]})
    named = pd.DataFrame(whole, [*"abcdefghi"], [*"abcdefghi"])
    named.iloc[:, ::-1].to_csv(tmp_path / "e.csv")
    forms = [(source, None) for source in (*tmp_path.iterdir(), UP.T, whole > 0)]
    forms += [(squareform(whole), "upper"), (whole[np.tril_indices(9, -1)], "lower")]
    for source, order in forms:
        model = hpcpm.import_model(source, -DOWN, edge_order=order)
        xr.testing.assert_identical(model, hpcpm.import_model(UP, DOWN))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"positive": None}, "needs a mask"),
        ({"slope": 1.0}, "both `intercept` and `slope`"),
        ({"negative": UP}, "8 edges are in both masks"),
        ({"negative": np.eye(5, k=1)}, "9 nodes, and the negative 5"),
        ({"positive": UP + DOWN.T}, "isn't symmetric"),
        ({"positive": 0.4 * UP}, "only 0 and 1"),
        ({"positive": 0 * UP}, "has no edge"),
        ({"positive": np.ones((20, 2))}, "square matrix"),
        ({"positive": np.ones(36)}, "edge_order"),
    ],
)
def test_a_bad_mask_is_refused(keywords, message):
    with pytest.raises(hpcpm.InputError, match=message):
        hpcpm.import_model(**{"positive": UP} | keywords)


def test_a_mask_without_a_line_ranks_people_and_has_no_errors():
    data, published = study(1), hpcpm.import_model(UP, DOWN, outcome="y")
    edges = data["connectivity"].values
    edges[0, 0] = np.nan
    performance = hpcpm.tables(hpcpm.validate(published, data, permutations=9))["performance"]
    filled = np.where(np.isnan(edges), np.nanmean(edges, axis=0), edges)
    up, down = (filled @ squareform(mask + mask.T) for mask in (UP, DOWN))
    assert_allclose(
        performance["rho"], [stats.spearmanr(v, data["y"])[0] for v in (up, -down, up - down)]
    )
    assert performance[["r2", "q2", "mae", "rmse"]].isna().all(axis=None)
    with pytest.raises(hpcpm.InputError, match="10 nodes, and the model's has 9"):
        hpcpm.validate(published, study(1, nodes=10))
    with pytest.raises(hpcpm.InputError, match="no consensus sets"):
        hpcpm.validate(published, data, consensus=90)


def test_the_published_model_of_attention(real_data):
    file, people = real_data / "sacpm/saCPM.mat", pd.read_csv(real_data / "aomic/phenotypes.csv")
    authors, edges = io.loadmat(file), np.arctanh(np.load(real_data / "aomic/edges_r.npy"))
    intercept, slope = authors["robGLM_fit"].ravel().tolist()
    with pytest.raises(hpcpm.InputError, match="`positive_variable`"):
        hpcpm.import_model(file, file)
    masks = {"positive_variable": "high_attention_mask", "negative_variable": "low_attention_mask"}
    published = hpcpm.import_model(
        file, file, intercept=intercept, slope=slope, summed="matrix", **masks
    )
    data = as_dataset(edges, iq=people["IST_fluid"].values)
    tables = hpcpm.tables(hpcpm.validate(published, data, outcomes={"score": "iq"}, permutations=0))
    assert tables["performance"]["edges"].tolist() == [757, 630, 1387]
    assert tables["performance"]["rho"][2] == pytest.approx(0.04638, abs=5e-6)
    combined = tables["predictions"].query("network == 'combined'")[:2]
    assert_allclose(combined["strength"], [-3.83866, 31.34957], atol=2e-5)
    difference = 1.0 * authors["high_attention_mask"] - authors["low_attention_mask"]
    theirs = [intercept + slope * np.sum(squareform(row) * difference) for row in edges[:2]]
    assert_allclose(combined["predicted"], theirs)
