import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hpcpm
from hpcpm.jobs.running import read_job
from hpcpm.reporting import writing
from hpcpm.reporting.pages import prediction
from tests.reporting.reading import quick_cpm, without_atlas, written

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture(scope="module")
def study():
    data = hpcpm.simulate_connectomes(90, 24, effect=0.5)
    case = np.where(data["score"] > 0, "patient", "control").astype(object)
    noise = np.random.default_rng(0).normal(size=90)
    noise[:4] = np.nan
    return data.assign(
        case=("subject", case), noise=("subject", noise), family=("subject", np.arange(90) // 2)
    )


@pytest.fixture(scope="module")
def bare(study):
    return without_atlas(study)


@pytest.fixture(scope="module")
def result(study, client):
    return quick_cpm(
        study.drop_vars("family"), control="age", lesions=True, edge_tests=True, seed=7, sites=None
    )


@pytest.fixture(scope="module")
def report(result, tmp_path_factory):
    return written(result, tmp_path_factory.mktemp("report") / "page.html")


def test_the_answer_comes_first(report, result):
    best = hpcpm.tables(result)["performance"].sort_values("rho").iloc[-1]
    assert report.answer.startswith("Connectivity did better than chance at predicting score")
    assert f"{best.network} network" in report.answer and f"{best.rho:.3f}" in report.answer
    assert report.tables[0][0] == "performance"


def test_every_table_and_figure_is_beside_the_page(report, result):
    for name, table in hpcpm.tables(result).items():
        saved = pd.read_csv(report.files / f"tables/{name}.csv")
        pd.testing.assert_frame_equal(saved, table, check_dtype=False, check_index_type=False)
    each = ("predictions", "null", "lesions", "circles", "glass-brains", "networks")
    assert report.figures == {"repeats", *(f"{name}-1-score" for name in each)}
    assert len(report.drawings) == len(report.figures)
    for name in report.figures:
        with Image.open(report.files / f"figures/{name}.png") as image:
            assert round(image.info["dpi"][0]) == 300 and image.width == 2160


def test_the_table_of_nodes_is_the_papers(report, result):
    heading, *rows = report.table("top_nodes")
    assert {"degree", "name", "canonical network", "side", "lobe", "x", "y", "z"} <= set(heading)
    nodes = hpcpm.tables(result)["top_nodes"].query("consensus == 90")
    assert [row[:4] for row in rows] == nodes[heading[:4]].astype(str).to_numpy().tolist()
    assert {row[0] for row in rows} == {"positive", "negative", "combined"}


def test_every_number_comes_from_the_tables(bare, tmp_path, monkeypatch):
    """With the tables tampered with, a number from anywhere else would stand out."""
    result = quick_cpm(bare, control="age", edge_tests=True)
    tables, numbers = hpcpm.tables(result), []
    for name, table in tables.items():
        measured = table.select_dtypes(float).columns.drop("threshold", errors="ignore")
        table[measured] *= 0.8137
        if name in ("performance", "control", "edge_tests", "components"):
            numbers += table[measured].head(30).to_numpy().ravel().tolist()
    monkeypatch.setattr(writing, "tables", lambda _: tables)
    report = written(result, tmp_path / "page.html")
    titles = [label for label in report.labels if "=" in label]
    shown = re.findall(r"-?\d+\.(?:\d+)", " ".join([report.of("answer", "td"), *titles]))
    assert len(titles) == 6 and len(shown) > 40
    for text in shown:
        rounding = 0.5001 * 10.0 ** -len(text.split(".")[1])
        assert np.abs(np.array(numbers) - float(text)).min() <= rounding, text


def test_the_job_gives_the_result_again(report, result, study, tmp_path):
    job = report.of("pre")
    assert job == (report.files / "job.toml").read_text()
    assert tomllib.loads(job)["steps"][0]["seed"] == 7
    assert f"numpy {np.__version__}" in report.of("paragraph")
    hpcpm.simulate_connectomes(90, 24, effect=0.5, out=tmp_path / "DATA.zarr")
    (tmp_path / "job.toml").write_text(job)
    (step,) = read_job(tmp_path / "job.toml").steps
    again = hpcpm.tables(step.run())
    pd.testing.assert_frame_equal(again["performance"], hpcpm.tables(result)["performance"])


def test_the_methods_claim_only_what_was_done(report):
    methods = report.of("paragraph")
    for words in ("4-fold cross-validation 2 times", "Spearman correlation", "p < 0.01", "(age)"):
        assert words in methods
    assert "39 shuffles" in methods and "Zalesky" in methods and "Zalesky" in report.of("li")
    for words in ("confound", "logistic", "ridge", "famili", "site", "Winkler", "inner", "pooled"):
        assert words not in methods + report.of("li").replace("families of hypotheses", "")


def test_the_edges_of_an_outcome_that_was_not_predicted_come_with_a_warning(bare, report, tmp_path):
    noise = written(quick_cpm(bare, "noise"), tmp_path / "page.html")
    assert "was not shown" in noise.answer and "even in pure noise" in noise.of("note")
    assert "noise" not in report.of("note")


def test_several_thresholds_a_binary_outcome_and_gaps(bare, tmp_path):
    result = quick_cpm(bare, ["case", "noise"], threshold=[0.01, 0.05], model="two_slopes")
    report = written(result, tmp_path / "page.html")
    assert re.search(r"predicting case \(.* threshold 0.0\d, AUC = 0.9", report.answer)
    assert "not shown to do better than chance at predicting noise" in report.answer
    assert {"case, threshold 0.01", "patient", "control", "AUC"} <= set(report.labels)
    methods = report.of("paragraph")
    assert "left out 4 of 90 subjects" in methods and "noise (86 subjects)" in methods
    assert "(patient against control)" in methods and "standardised" in methods
    assert "no atlas" in report.of("note")
    assert not [name for name in report.figures if name.startswith(("circles", "glass", "net"))]
    assert len(list(report.files.glob("masks/*.txt"))) == 2 * 2 * 4 * 2


def test_tuning_confounds_families_and_sites(bare, tmp_path):
    data = bare.assign(site=("subject", np.arange(90) // 30))
    options = {"sparsity": [0.02, 0.1], "tune": True, "inner_folds": 2, "correlation": "pearson"}
    groups = {"confounds": ["age", "bmi"], "families": "family", "sites": "site"}
    report = written(quick_cpm(data, **options, **groups, repeats=1), tmp_path / "page.html")
    assert [row[1] for row in report.table("tuning")] == ["sparsity", "0.1", "0.02"]
    for words in ("partial Pearson", "2% or 10% of edges", "inner 2-fold", "(age and bmi)"):
        assert words in report.of("paragraph")
    for words in ("Freedman-Lane", "whole families", "within each site", "once"):
        assert words in report.of("paragraph")
    assert "confounds removed from both axes" in report.of("figcaption")


@pytest.mark.parametrize(
    ("options", "threshold"), [({"sparsity": 0.2}, 0.01), ({"threshold": [0.001, 0.05]}, 0.05)]
)
def test_components_are_described_by_their_own_threshold(bare, tmp_path, options, threshold):
    result = quick_cpm(bare, edge_tests=True, repeats=1, **options)
    report = written(result, tmp_path / "page.html")
    edges = f"the edges whose Spearman correlation had a two-sided p < {threshold} in"
    assert f"Components were formed from {edges}" in report.of("paragraph")
    assert f"Connected components of {edges}" in report.everything


def test_empty_networks_and_few_permutations(study, tmp_path):
    result = quick_cpm(study, "noise", threshold=1e-9, permutations=9)
    report = written(result, tmp_path / "page.html")
    assert "not shown" in report.answer and "no edge was selected" in report.answer
    assert "so few permutations" in report.answer
    assert "No edge was selected often enough" in report.of("note")
    assert not re.search(r"\bnan\b", report.everything, re.I)


def test_no_permutations_and_leave_one_out(bare, tmp_path):
    result = quick_cpm(bare, permutations=0, folds="loo", edge_tests=True)
    report = written(result, tmp_path / "page.html")
    assert report.answer.startswith("No permutations were run")
    assert report.figures == {"predictions-1-score"}
    assert "p" not in report.table("performance")[0]
    assert "held out in turn" in report.of("paragraph") and "pooled" in report.of("paragraph")
    assert not re.search(r"\bnan\b", report.everything, re.I)


def test_five_thousand_consensus_edges_of_one_sign_and_none_of_the_other(tmp_path):
    data = hpcpm.simulate_connectomes(40, 102, effect=0)
    data["connectivity"] = data["connectivity"] + data["score"].astype("float32")
    report = written(quick_cpm(data, repeats=1, permutations=0), tmp_path / "page.html")
    assert "5,151 positive, 0 negative" in report.labels and "negative: 0 edges" in report.labels
    assert report.path.stat().st_size < 10e6


def test_many_outcomes_are_all_in_the_table_and_the_first_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "MOST_OUTCOMES", 1)
    names = ["w", "x", "y", "z"]
    data = without_atlas(hpcpm.simulate_connectomes(40, 8, outcomes=names))
    report = written(quick_cpm(data, names, repeats=1, model="ridge"), tmp_path / "page.html")
    assert {row[0] for row in report.table("performance")[1:]} == set(names)
    assert report.figures == {"predictions-1-w", "null-1-w"}
    assert "Only the first outcomes" in report.of("note") and "ridge" in report.of("paragraph")


def test_validation(result, tmp_path):
    new = hpcpm.simulate_connectomes(40, 24, effect=0.5, seed=1)
    validation = hpcpm.validate(result, new, permutations=99, consensus=80, sites="site")
    report = written(validation, tmp_path / "page.html")
    rho = hpcpm.tables(validation)["performance"]["rho"].max()
    assert report.answer.startswith("In the new sample") and f"{rho:.3f}" in report.answer
    assert report.figures == {"predictions-1-score", "null-1-score"}
    assert "at least 80%" in report.of("paragraph") and "was shrunk" in report.of("paragraph")
    assert "control analysis allowed for age, and these scores don't" in report.answer
    for words in ("Shuffles respect the sites in site.", "stayed within each site (site)"):
        assert words in report.of("paragraph")
    assert [s["call"] for s in tomllib.loads(report.of("pre"))["steps"]] == ["cpm", "validate"]

    unscored = written(hpcpm.validate(result, new.drop_vars("score")), tmp_path / "unscored.html")
    assert "nobody has an outcome" in unscored.answer and not unscored.figures
    assert "shuffles" not in unscored.of("paragraph")


def test_a_description_of_connectomes(study, tmp_path):
    report = written(hpcpm.describe(study), tmp_path / "page.html")
    names = {"demographics", "categories", "differences", "motion", "correlations", "normality"}
    assert {name for name, _ in report.tables} == names
    assert report.figures == {"correlations"}
