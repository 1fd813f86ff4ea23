"""The suite's inputs, its steps, and the least work that each step could do."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import hpcpm
from benchmarks.units import measure_g, measure_l, seconds_for

OUTCOMES = ["a", "b", "c"]
VOLUMES, TRIALS, FOLDS, REPEATS, SHUFFLES = 200, 150, 10, 2, 1000
TWOSTEP_SHUFFLES, RUNS = 200, 2


class Size(NamedTuple):
    subjects: int
    nodes: int
    sessions: int

    @property
    def values(self):
        return self.subjects * self.nodes * (self.nodes - 1) // 2


SIZES = {
    "small": Size(60, 100, 60),
    "paper": Size(660, 268, 68),
    "large": Size(6600, 268, 680),
    "wide": Size(660, 1000, 68),
}


class Step(NamedTuple):
    call: str
    keywords: dict
    #: Seconds for the work that no implementation could leave out.
    floor: Callable[[], float]


def write_inputs(size: Size, seed: int) -> None:
    """A lab's files, and a second sample to validate on, in the working folder."""
    random, upper = np.random.default_rng(seed), np.triu_indices(size.nodes, 1)
    sample = {"subjects": size.subjects, "nodes": size.nodes, "outcomes": OUTCOMES}
    hpcpm.simulate_connectomes(**sample, seed=seed + 1, out="validation.zarr")
    data = hpcpm.simulate_connectomes(**sample, seed=seed)
    for folder in ("matrices", "series"):
        Path(folder).mkdir()
    for subject, edges in zip(data["subject"].values, data["connectivity"].values, strict=True):
        matrix = np.eye(size.nodes, dtype=np.float32)
        matrix[upper] = matrix.T[upper] = np.tanh(edges)
        np.save(f"matrices/{subject}.npy", matrix)
        np.save(f"series/{subject}.npy", random.standard_normal((VOLUMES, size.nodes), np.float32))
    people = data[[*OUTCOMES, "age", "sex", "mean_fd"]].to_dataframe()
    people.to_csv("people.csv")
    data[["bmi"]].to_dataframe().to_csv("more.csv")
    atlas = data[[name for name in data if name.startswith("node_")]].to_dataframe()
    atlas.rename(columns=lambda name: name.removeprefix("node_")).to_csv("atlas.csv")
    trials = hpcpm.simulate_trials(size.sessions // 2, TRIALS, seed=seed)
    kept = ["subject", "group", "condition", "choice1", "state", "choice2", "reward"]
    trials[kept].to_dataframe().reset_index("trial").to_csv("trials.csv", index=False)


def _reading(pattern, read=np.load):
    return lambda: seconds_for(lambda: [read(path) is None for path in Path().glob(pattern)])


def _likelihoods(sessions):
    # L takes one session at a time, where a vector could take eight.
    return lambda: measure_l() * sessions / 67 / 8


def _tables(result):
    return lambda: seconds_for(lambda: hpcpm.tables(result))


def steps_at(size: Size, seed: int) -> dict[str, Step]:
    """In order. Each writes the store that has its name, and may read those before it."""
    files = {"phenotypes": "people.csv", "atlas": "atlas.csv"}
    cpm = {"data": "connectomes.zarr", "outcomes": OUTCOMES, "repeats": REPEATS, "seed": seed}
    fit = {"data": "trials.zarr", "seed": seed}
    # A repeat's folds can share one product, and 16 bits go twice as fast as G's 32.
    products = REPEATS * len(OUTCOMES) * (SHUFFLES + 1) * size.values / (594 * 35_778) / 2
    read_edges = _reading("connectomes.zarr/connectivity/c/*/*", Path.read_bytes)
    draw = np.random.default_rng().standard_normal
    effect = {"group": {"beta_mb": -0.3}}
    return {
        "connectomes": Step(
            "import_connectomes", {"source": "matrices", **files}, _reading("matrices/*")
        ),
        "series": Step(
            "import_timeseries",
            {"source": "series", "time_axis": 0, **files},
            _reading("series/*", lambda path: np.corrcoef(np.load(path).T)),
        ),
        "phenotypes": Step(
            "add_phenotypes",
            {"data": "connectomes.zarr", "phenotypes": "more.csv"},
            _reading("more.csv", pd.read_csv),
        ),
        "simulated-connectomes": Step(
            "simulate_connectomes",
            {"subjects": size.subjects, "nodes": size.nodes, "seed": seed},
            lambda: size.subjects * seconds_for(lambda: draw(size.values // size.subjects)),
        ),
        "sample": Step("describe", {"data": "connectomes.zarr"}, _reading("*.csv", pd.read_csv)),
        "spearman": Step("cpm", cpm, lambda: products * measure_g()),
        "pearson": Step("cpm", cpm | {"correlation": "pearson"}, lambda: products * measure_g()),
        "validated": Step(
            "validate", {"result": "spearman.zarr", "data": "validation.zarr"}, read_edges
        ),
        "cpm-report": Step("report", {"result": "spearman.zarr"}, _tables("spearman.zarr")),
        "trials": Step(
            "import_trials", {"source": "trials.csv"}, _reading("trials.csv", pd.read_csv)
        ),
        "simulated-trials": Step(
            "simulate_trials",
            {"subjects": size.sessions // 2, "seed": seed},
            _likelihoods(size.sessions),
        ),
        "behaviour": Step("describe", {"data": "trials.zarr"}, _likelihoods(size.sessions)),
        # A fit's floor is its 500 draws of the evidence, and a refit's is six Newton steps.
        "fit": Step("fit_twostep", fit, _likelihoods(500 * size.sessions)),
        "group-test": Step(
            "fit_twostep",
            fit | {"formula": "group * condition", "permutations": TWOSTEP_SHUFFLES},
            _likelihoods((500 + 3 * 6 * TWOSTEP_SHUFFLES) * size.sessions),
        ),
        "recovery": Step(
            "recover",
            {"fit": "fit.zarr", "runs": RUNS, "subjects": size.sessions, "seed": seed},
            _likelihoods(500 * RUNS * size.sessions),
        ),
        "power": Step(
            "power",
            {"effects": effect, "subjects": [size.sessions], "runs": 20, "seed": seed},
            _likelihoods(20 * 2 * 6 * size.sessions),
        ),
        "twostep-report": Step("report", {"result": "group-test.zarr"}, _tables("group-test.zarr")),
    }
