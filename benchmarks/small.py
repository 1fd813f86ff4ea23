"""How long small work keeps a user waiting: python -m benchmarks.small [RUNS]

The commands take turns, so that all meet the same load. Unset PYTHONDONTWRITEBYTECODE.
"""

import contextlib
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import tomli_w

import hpcpm

_HPCPM = Path(sys.executable).with_name("hpcpm")
_LIBRARIES = "import gc, os; gc.disable(); import distributed, numba, xarray, zarr; os._exit(0)"
_STEPS = {
    "CPM": {"call": "cpm", "outcomes": "score", "repeats": 10, "permutations": 100},
    "fit": {"call": "fit_twostep"},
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
    hpcpm.simulate_trials(60, seed=seed, out="fit.zarr")
    _, libraries = seconds_of(sys.executable, "-c", _LIBRARIES)
    yield "importing Dask, numba, xarray and Zarr", libraries
    yield "import hpcpm", seconds_of(sys.executable, "-c", "import hpcpm")[1]
    yield "hpcpm --help", seconds_of(_HPCPM, "--help")[1]
    for name, step in _STEPS.items():
        for reports in False, True:
            own = step | {"data": f"{name}.zarr", "out": f"{name}-{reports}.zarr"}
            Path("job.toml").write_text(tomli_w.dumps({"reports": reports, "steps": [own]}))
            printed, ended = seconds_of(_HPCPM, "run", "job.toml")
            if reports:
                yield f"{name}: until the result is stored and printed", printed
            yield f"{name}: the whole command, {'with' if reports else 'no'} report", ended


def main(runs=9):
    rounds = []
    for _ in range(1 + int(runs)):  # the first compiles
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            rounds.append(dict(one_round()))
    seconds = pd.DataFrame(rounds[1:])
    summary = seconds.agg(["min", "median", "max"]).T
    summary["times the libraries"] = seconds.div(seconds.iloc[:, 0], axis=0).median()
    print(summary.round(2).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
