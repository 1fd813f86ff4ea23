import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import hpcpm
from hpcpm.cli import _in_parts, main
from tests.engine.job_files import job_text


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line in an empty folder with no SLURM. Gives its status and its output."""
    monkeypatch.chdir(tmp_path)
    # The command tunes its own process, which this one isn't.
    monkeypatch.setattr("hpcpm.cli.gc", mock.Mock())
    monkeypatch.setattr("hpcpm.cli._settle_libraries", mock.Mock())
    monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", str(tmp_path))

    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["hpcpm", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return command


@pytest.fixture
def study(tmp_path):
    """The files that the job from `init` names."""
    random = np.random.default_rng(0)
    (tmp_path / "matrices").mkdir()
    for subject in range(40):
        matrix = np.corrcoef(random.normal(size=(10, 50)))
        np.savetxt(tmp_path / f"matrices/sub-{subject:02}.txt", matrix)
    rows = [f"sub-{subject:02},{random.normal()}" for subject in range(40)]
    (tmp_path / "phenotypes.csv").write_text("\n".join(["id,score", *rows]))


def test_init_check_run_and_report(command, study):
    assert command("init")[0] == 0
    job = Path("job.toml")
    edits = {".mat": ".txt", "repeats = 100": "repeats = 1", "permutations = 1000": ""}
    job.write_text(re.sub("|".join(map(re.escape, edits)), lambda m: edits[m[0]], job.read_text()))

    status, said = command("check", "job.toml")
    assert status == 0
    assert "step 2 (cpm): its data come from an earlier step" in said
    assert re.search(r"step 1 .*Import 40 subjects.*CPU time", said)
    assert not Path("data").exists()

    status, said = command("run", "job.toml")
    assert status == 0
    assert re.search(r"outcome .*network .*\n *score .*positive", said)
    assert Path("results/cpm.html").exists()
    assert command("report", "results/cpm.zarr", "--out", "data")[0] == 2
    said = command("check", "job.toml")[1]
    assert "step 1 (import_connectomes): its store is finished." in said
    assert "step 2 (cpm): finished already" in said
    assert "CPU time" not in said and "GiB" not in said

    status, said = command("init")
    assert (status, "repeats = 1\n" in job.read_text()) == (2, True)
    assert "already exists" in said


def test_import_takes_the_python_functions_options(command, study):
    options = ["--phenotypes", "phenotypes.csv", "--id-column", "id", "--out", "data.zarr"]
    assert command("import", "connectomes", "matrices/*.txt", *options)[0] == 0
    assert hpcpm.load("data.zarr")["connectivity"].shape == (40, 45)


def test_a_table_wider_than_the_terminal_is_shown_in_parts(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    numbers = {f"measure_{n}": [n + 0.25, n + 0.5] for n in range(6)}
    shown = _in_parts(pd.DataFrame({"outcome": "iq", "network": ["high", "low"], **numbers}))
    assert max(map(len, shown.splitlines())) <= 40
    assert shown.count("iq") == 1 < shown.count("high")
    assert all(str(value) in shown for values in numbers.values() for value in values)


def test_help_gives_an_options_choices(command):
    assert "--measure r|z|other" in command("import", "connectomes", "--help")[1]


def test_check_estimates_the_cost_and_prints_the_scripts(command):
    hpcpm.simulate_connectomes(40, 12, out="data.zarr")
    step = {"call": "cpm", "data": "data.zarr", "outcomes": "score", "out": "cpm.zarr"}
    cluster = {"kind": "slurm", "jobs": 5, "cores": 8, "memory": "1GiB", "queue": "long"}
    Path("job.toml").write_text(job_text(step, cluster=cluster))
    status, said = command("check", "job.toml")
    assert status == 0
    assert re.search(r"40 subjects .* of CPU time, .* on 40 cores\..*raise `memory`", said)
    assert said.count("#SBATCH -p long") == 2
    assert "--cpus-per-task=8" in said
    assert {path.name for path in Path().iterdir()} == {"data.zarr", "job.toml"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.toml"], "Can't read the job file"),
        (["check", "bad.toml"], "Did you mean 'walltime'"),
        (["submit", "good.toml"], "Use a login node"),
        (["status", "good.toml"], "has not been submitted"),
        (["cancel", "good.toml"], "has not been submitted"),
        (["report", "good.toml"], "not an hpcpm store"),
        (["import", "connectomes", "*.mat", "--out", "a.zarr"], "There are no files"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(command, arguments, cause):
    step = {"call": "simulate_connectomes", "out": "data.zarr"}
    Path("good.toml").write_text(job_text(step))
    Path("bad.toml").write_text(job_text(step, cluster={"kind": "slurm", "waltime": "5"}))
    status, said = command(*arguments)
    assert status == 2
    assert re.fullmatch(f"Error: .*{cause}.*\n", said)


def test_ctrl_c_gives_status_130(command, monkeypatch):
    Path("job.toml").touch()
    monkeypatch.setattr(
        "hpcpm.jobs.running.read_job", lambda path: signal.default_int_handler(2, None)
    )
    assert command("run", "job.toml") == (130, "Interrupted. What was finished is kept.\n")


def test_help_imports_nothing_heavy():
    code = "import sys, hpcpm.cli; sys.exit(bool({'numpy', 'dask', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_job_without_reports_leaves_matplotlib_unloaded(tmp_path):
    steps = (
        {"call": "simulate_connectomes", "subjects": 30, "nodes": 10, "out": "data.zarr"},
        {"call": "cpm", "data": "data.zarr", "outcomes": "score", "repeats": 1, "out": "a.zarr"},
    )
    (tmp_path / "job.toml").write_text(job_text(*steps, reports=False))
    code = (
        "import atexit, sys, hpcpm.cli;"
        "atexit.register(lambda: print({'matplotlib'} & set(sys.modules)));"
        "hpcpm.cli.main()"
    )
    said = subprocess.check_output([sys.executable, "-c", code, "run", "job.toml"], cwd=tmp_path)
    assert said.endswith(b"set()\n")
