"""The manual stays true: its reference, its links and its job files."""

import ast
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import hpcpm
from docs.write_reference import PAGE, reference
from hpcpm.cli import commands
from hpcpm.jobs.running import read_job

ROOT = Path(__file__).parents[1]
# tests/decision/test_jobs.py runs the others.
CPM_JOBS = sorted(job.name for job in ROOT.glob("jobs/*") if not job.match("twostep-*.toml"))


def test_the_reference_is_current():
    assert PAGE.read_text() == reference(), "Run python -m docs.write_reference"


def test_every_command_and_flag_is_in_the_manual():
    manual = (ROOT / "docs/jobs.md").read_text()
    for name, command in commands.commands.items():
        (row,) = re.findall(rf"^\| `hpcpm {name} .*", manual, re.M)
        for parameter in command.params:
            is_flag = parameter.opts[0].startswith("--")
            assert (parameter.opts[0] if is_flag else parameter.name.upper()) in row


def test_the_contributors_analysis_runs(client, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    exec(code, module := {"__name__": __name__})
    data = hpcpm.simulate_connectomes(100, 5)
    result = module["mean"](data, "age", out=tmp_path / "mean.zarr")
    monkeypatch.setattr(hpcpm, "mean", module["mean"], raising=False)
    monkeypatch.setattr(hpcpm, "__dir__", lambda: [*hpcpm.__all__, "mean"])
    interval = hpcpm.tables(result)["interval"].iloc[0]
    assert "Bootstrap a phenotype" in hpcpm.report(tmp_path / "mean.zarr").read_text()
    expected = stats.bootstrap([data["age"].values], np.mean, rng=0).confidence_interval
    assert interval.tolist() == pytest.approx(list(expected), abs=0.2)


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()
        ):
            path = page.parent / target if target else page
            headings = (
                re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor and path.exists() else []
            )
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
            if not path.exists() or (anchor and anchor not in slugs):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert not broken


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_an_example_calls_only_what_exists(page):
    """Many examples need the reader's own files, so they can't be run."""
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    for call in ast.walk(ast.parse(code)):
        if isinstance(call, ast.Call) and re.fullmatch(
            r"hpcpm[\w.]+", name := ast.unparse(call.func)
        ):
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(eval(name)).bind_partial(*call.args, **keywords)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme]


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    shutil.copytree(ROOT / "jobs", folder / "jobs")
    job = shutil.copy(ROOT / "hpcpm/jobs/templates/demo-connectomes.toml", folder)
    for step in read_job(job).steps:
        if step.call.name.startswith("simulate"):
            step.run()
    return folder


@pytest.mark.parametrize("name", CPM_JOBS)
def test_a_cpm_job_runs_on_the_demos_data(name, demo_folder):
    job = demo_folder / "jobs" / name
    text = re.sub(r"^(repeats|permutations) = .*\n", "", job.read_text(), flags=re.M)
    shorter = text.replace('call = "cpm"', 'call = "cpm"\nrepeats = 2\npermutations = 19')
    job.write_text(f"reports = false\n{shorter}")
    performance = hpcpm.tables(hpcpm.run(job))["performance"]
    assert (performance.query("network == 'combined'")["p"] <= 0.05).all()
