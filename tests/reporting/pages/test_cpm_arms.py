"""Reports and jobs of several learners and connectomes, and of models from elsewhere."""

import tomllib

import numpy as np
import pytest

import hpcpm
from hpcpm import figures
from tests.reporting.reading import written

pytestmark = pytest.mark.usefixtures("client")
JOB = """
reports = false

[[steps]]
call = "cpm"
data = { rest = "rest.zarr", "task <b>" = "task.zarr" }
outcomes = "score"
model = ["kernel_ridge", "linear"]
baseline = ["age", "sex"]
folds = 2
repeats = 1
permutations = 19
out = "cpm.zarr"

[[steps]]
call = "export_model"
result = "cpm.zarr"
out = "model.zarr"

[[steps]]
call = "validate"
result = "model.zarr"
data = { rest = "new.zarr" }
permutations = 19
out = "validated.zarr"
"""


@pytest.fixture(scope="module")
def folder(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arms")
    for name, nodes, seed in (("rest", 20, 0), ("task", 12, 0), ("new", 20, 1)):
        hpcpm.simulate_connectomes(60, nodes, effect=0.5, seed=seed, out=folder / f"{name}.zarr")
    (folder / "job.toml").write_text(JOB)
    hpcpm.run(folder / "job.toml")
    return folder


def test_the_page_names_the_best_model_and_what_it_adds_to_the_baseline(folder):
    report, tables = (
        written(folder / "cpm.zarr", folder / "a.html"),
        hpcpm.tables(folder / "cpm.zarr"),
    )
    best = tables["performance"].sort_values(["p_fwer", "rho"], ascending=[True, False]).iloc[0]
    assert f"{best.model.replace('_', ' ')} on {best.connectome}" in report.answer
    assert (
        f"age and sex alone gave \N{GREEK SMALL LETTER RHO} = {tables['baseline']['rho'][0]:.3f}"
        in report.answer
    )
    assert {"baseline", "comparisons", "top_nodes"} <= {table[0] for table in report.tables}
    page = (folder / "a.html").read_text("utf-8")
    assert "task <b>" not in page
    # Any earlier, the baseline's curve would read as an adjustment of the main model.
    assert page.index("As a baseline") < page.index("splines of age")
    (step,) = tomllib.loads((folder / "a-files/job.toml").read_text())["steps"]
    assert list(step["data"]) == ["rest", "task <b>"] and step["model"] == [
        "kernel_ridge",
        "linear",
    ]
    assert len(list((folder / "a-files/masks").iterdir())) == 2 * (2 + 8)


def test_kernel_ridge_is_drawn_by_its_largest_haufe_weights(folder):
    tables = hpcpm.tables(folder / "cpm.zarr")
    arm = {"model": "kernel_ridge", "connectome": "rest"}
    weights = tables["weights"].query("model == 'kernel_ridge' and connectome == 'rest'")
    positive = np.sum(weights.sort_values("haufe", key=abs)["haufe"][-10:] > 0)
    (axes,) = figures.circles(tables, **arm).axes
    assert axes.get_title().endswith(f"{positive} positive, {10 - positive} negative")
    assert (
        figures.glass_brains(tables, **arm)
        .axes[0]
        .get_ylabel()
        .startswith(f"positive: {positive} ")
    )
    assert (
        np.nansum(figures.region_matrices(tables, **arm).axes[0].collections[0].get_array())
        == positive
    )
    with pytest.raises(hpcpm.InputError, match="linear on joint has no rows"):
        figures.circles(tables, model="linear", connectome="joint")


def test_a_validation_says_where_its_model_came_from(folder):
    hpcpm.report(folder / "validated.zarr")
    page = (folder / "validated.html").read_text("utf-8")
    assert "was not checked" in page and "Kernel ridge regression used all edges" in page
    published = hpcpm.import_model(np.eye(20, k=1), intercept=1, slope=2)
    hpcpm.report(hpcpm.validate(published, folder / "new.zarr", permutations=0), folder / "p.html")
    page = (folder / "p.html").read_text("utf-8")
    assert "the line with intercept 1 and slope 2" in page
    assert "R²" in page and "q²" not in page  # which needs the discovery's mean
