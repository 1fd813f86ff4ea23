"""How long small work keeps a user waiting: python -m benchmarks.small [RUNS] [--demo] [--write]

The commands take turns, so that all meet the same load. Unset PYTHONDONTWRITEBYTECODE.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import pandas as pd
import tomli_w

import hpcpm
from benchmarks.pages import show_table, write_option

_HPCPM = Path(sys.executable).with_name("hpcpm")
_LIBRARIES = "import gc, os; gc.disable(); import distributed, numba, xarray, zarr; os._exit(0)"
_STEPS = {
    "CPM": {"call": "cpm", "outcomes": "score", "repeats": 10, "permutations": 100},
    "Fit": {"call": "fit_twostep"},
}


def seconds_of(*command):
    """Until its first output, and until its end."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        first = time.perf_counter() - began
        process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return first, time.perf_counter() - began


def one_round():
    seed = secrets.randbelow(10**6)
    hpcpm.simulate_connectomes(60, 100, seed=seed, out="CPM.zarr")
    hpcpm.simulate_trials(60, conditions=1, seed=seed, out="Fit.zarr")
    _, libraries = seconds_of(sys.executable, "-c", _LIBRARIES)
    yield "Importing Dask, numba, xarray and Zarr, and nothing else", libraries
    yield "`import hpcpm`", seconds_of(sys.executable, "-c", "import hpcpm")[1]
    yield "`hpcpm --help`", seconds_of(_HPCPM, "--help")[1]
    for name, step in _STEPS.items():
        own = step | {"data": f"{name}.zarr", "out": f"{name}-result.zarr"}
        Path("job.toml").write_text(tomli_w.dumps({"steps": [own]}))
        printed, ended = seconds_of(_HPCPM, "run", "job.toml")
        yield f"{name}: until its result is stored and printed", printed
        yield f"{name}: with its report", ended


def demo_round():
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())
    yield "`hpcpm demo`, with nothing compiled", seconds_of(_HPCPM, "demo", "first")[1]
    yield "`hpcpm demo`, once it is compiled", seconds_of(_HPCPM, "demo", "second")[1]


@click.command()
@click.argument("runs", default=5)
@click.option("--demo", is_flag=True, help="Time the demo instead.")
@write_option
def main(runs, demo):
    rounds = []
    for _ in range(runs if demo else 1 + runs):  # one more, to compile
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            rounds.append(dict(demo_round() if demo else one_round()))
    summary = pd.DataFrame(rounds[-runs:]).quantile([0, 0.5, 1]).map("{:.2f}".format).T
    summary.columns = ["Fastest", "Median", "Slowest"]
    show_table("small-jobs", summary.reset_index(names="Command").to_dict("records"))


if __name__ == "__main__":
    main()
