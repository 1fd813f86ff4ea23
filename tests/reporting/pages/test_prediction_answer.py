"""The headline claims what the tables show, and no more."""

import numpy as np
import pandas as pd
import pytest

import hpcpm
from hpcpm.reporting import writing
from hpcpm.reporting.page import Page
from tests.connectome.studies import structured_study, study
from tests.reporting.reading import Report, quick_cpm

pytestmark = pytest.mark.usefixtures("client")
SUCCESS = "did better than chance"


@pytest.fixture
def page_of(tmp_path, monkeypatch):
    """A result's page, with some columns of `performance` replaced, and its figures' options."""
    drawn = []
    monkeypatch.setattr(Page, "figure", lambda *_, **options: drawn.append(options))

    def page(result, **columns):
        tables = hpcpm.tables(result)
        tables["performance"] = tables["performance"].assign(**columns)
        monkeypatch.setattr(writing, "tables", lambda _: tables)
        report = Report(hpcpm.report(result, tmp_path / "page.html"))
        report.levels = {options["level"] for options in drawn if "level" in options}
        drawn.clear()
        return report

    return page


@pytest.fixture(scope="module")
def result(client):
    return quick_cpm(study(1, 80), "y", threshold=[0.01, 0.05])


def test_an_effect_that_a_control_removes_is_not_claimed(page_of):
    data = structured_study("confound", 0)
    report = page_of(quick_cpm(data, "y", control=["age", "group"], threshold=0.05))
    assert report.answer.startswith(
        "Connectivity was not shown to predict y once we controlled for age ("
    )
    assert "better than chance" not in report.answer and "failed a control" in report.of("note")


def test_an_effect_that_survives_its_controls_says_so(page_of):
    answer = page_of(quick_cpm(study(1, 80), "y", control=["age", "scanner"])).answer
    assert SUCCESS in answer and "remained when we controlled for age and for scanner" in answer


def test_a_negative_rho_is_no_success_whatever_its_p(result, page_of):
    answer = page_of(result, rho=-0.047, null_mean=-0.3).answer
    assert (
        answer.startswith("Connectivity did not predict y") and "better than chance" not in answer
    )


@pytest.mark.parametrize(
    ("q2", "words"),
    [(-0.01, "no closer than simply guessing"), (0.01, "not the test subjects' own")],
)
def test_ranking_without_beating_the_mean(result, page_of, q2, words):
    answer = page_of(result, r2=-0.04, q2=q2).answer
    assert "ranked people" in answer and words in answer and SUCCESS not in answer
    assert f"R² = -0.040, q² = {q2:.3f}" in answer


@pytest.mark.parametrize(("p_at_first", "level"), [(0.04, 0.01), (0.2, 0.05)])
def test_the_figures_are_at_the_headlines_threshold(result, page_of, p_at_first, level):
    report = page_of(
        result, p_fwer=lambda rows: np.where(rows["threshold"] == 0.01, p_at_first, 0.025)
    )
    assert SUCCESS in report.answer and f"threshold {level}," in report.answer
    assert report.levels == {level}


def test_the_methods_give_a_derived_outcomes_expression(page_of, tmp_path):
    data, store = study(2), tmp_path / "data.zarr"
    np.save(tmp_path / "edges.npy", data["connectivity"].values)
    table = data[["y", "age", "scanner"]].to_dataframe().reset_index()
    table.to_csv(tmp_path / "people.csv", index=False)
    derive = {"total": "y + 2 * age", "unused": "age ** 2"}
    options = {"derive": derive, "measure": "other", "edge_order": "upper", "out": store}
    hpcpm.import_connectomes(tmp_path / "edges.npy", tmp_path / "people.csv", **options)
    later = {"shifted": "Total + (scanner == 'a')", "mended": "where(subject == 's00007', 0, y)"}
    hpcpm.add_phenotypes(store, derive=later)
    report = page_of(quick_cpm(store, list(later), permutations=0))
    methods = report.of("paragraph")
    assert "shifted as Total + (scanner == 'a')" in methods and "total as y + 2 * age" in methods
    assert "unused" not in methods and "s00007" not in report.everything
    assert "mended by an expression that could name subjects" in methods

    replaced = pd.DataFrame({"subject": table["subject"], "total": table["y"]})
    hpcpm.add_phenotypes(store, replaced, replace=True)
    assert "We computed" not in page_of(quick_cpm(store, "total", permutations=0)).of("paragraph")
    hpcpm.add_phenotypes(store, derive={"total": "y"})  # the values that it has already
    assert hpcpm.load(store).attrs["derived"]["total"] == "y"
