"""The demo and real studies, from files to a page opened offline in Chromium."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hpcpm
from tests.reporting.browsing import faults_in
from tests.reporting.reading import Report, quick_cpm, written

pytestmark = pytest.mark.usefixtures("client")


def test_the_browser_check_can_fail(tmp_path):
    (tmp_path / "page.html").write_text('<img src="figure.svg" alt="lost"><script>x()</script>')
    faults = " ".join(map(str, faults_in(tmp_path / "page.html")))
    assert "figure.svg" in faults and "lost" in faults and "x is not defined" in faults


def test_the_demo(tmp_path):
    # CI names the folder of its wheel's demo, whose finished steps need not run again.
    folder = Path(os.environ.get("HPCPM_TEST_DEMO", tmp_path))
    command = [sys.executable, "-m", "hpcpm.cli", "demo", folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
    assert done.stdout.count(f"({folder}") == 5  # each main table
    pages = {path.stem: Report(path) for path in folder.glob("results/*.html")}
    for name in ("demo-cpm", "demo-validation"):
        assert "did better than chance" in pages[name].answer
    assert "in the discovery sample too" not in pages["demo-validation"].path.read_text("utf-8")
    assert "which is significantly higher" in pages["demo-statistic"].answer
    assert "group on eta" in pages["demo-reversal"].answer
    found = re.findall(r"(\S+) on (\w+) \(", pages["demo-twostep"].answer)
    assert {("group", "beta_mb"), ("group:condition", "beta_mb")} <= set(found)  # as planted
    assert not [fault for page in pages.values() for fault in faults_in(page.path)]


def test_aomic_with_the_shen_atlas(real_data, tmp_path):
    data = hpcpm.import_connectomes(
        np.load(real_data / "aomic/edges_r.npy"),
        real_data / "aomic/phenotypes.csv",
        atlas=real_data / "shen268",
        measure="r",
        edge_order="upper",
    )
    report = written(quick_cpm(data, "IST_fluid", folds="fold"), tmp_path / "aomic.html")
    assert "0.203" in report.answer and "Shen et al., 2013" in report.of("paragraph")
    assert {"Brainstem", "Visual Association"} <= set(report.labels)
    assert "sub-0" not in report.everything
    assert not faults_in(report.path)


def test_abide_with_no_atlas(real_data, tmp_path):
    folder = real_data / "abide"
    data = hpcpm.import_timeseries(
        folder / "timeseries", folder / "phenotypes.csv", id_column="SUB_ID"
    )
    report = written(quick_cpm(data, ["FIQ", "DX_GROUP"], sites="SITE_ID"), tmp_path / "abide.html")
    assert "no atlas" in report.of("note")
    assert "FIQ: left out 2 of 100" in report.of("paragraph")
    assert not set(data["subject"].values) & set(re.findall(r"(?<![.\d])\d+", report.everything))
    assert not faults_in(report.path)


def test_onysk(real_data, tmp_path):
    data = hpcpm.import_trials(real_data / "onysk/all_subjects.csv")
    fit = hpcpm.fit_twostep(data, by=["group", "condition"], permutations=19, draws=0)
    report = written(fit, tmp_path / "onysk.html")
    assert "the variance of beta_mb collapsed" in report.of("td") and "ED, BID" in report.labels
    assert not faults_in(report.path)
