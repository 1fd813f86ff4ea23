"""The suite's inputs, its steps, and the least work that each step could do."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import hpcpm
from benchmarks.units import measure_g, measure_l, seconds_for

OUTCOMES = ["a", "b", "c"]
VOLUMES, TRIALS, REPEATS, SHUFFLES = 200, 150, 2, 1000
RUNS, MANY_OUTCOMES, FEW_SHUFFLES = 2, [f"item_{number}" for number in range(500)], 9
MODELS = ["bandit4arm_4par", "prl_fictitious", "gng_m1", "igt_pvl_delta", "dd_hyperbolic"]
MODELS += ["ra_prospect", "pst_gainloss_Q", "choiceRT_ddm", "pstRT_rlddm1"]
STATISTIC = """
def strongest(edges, score):
    return abs((score - score.mean()).astype(edges.dtype) @ edges).max()
"""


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
    "cohort": Size(60, 100, 5000),
}


class Step(NamedTuple):
    call: str
    keywords: dict
    #: Seconds for the work that no implementation could leave out.
    floor: Callable[[], float]

    def reads(self, name):
        return f"'{name}.zarr'" in repr(self.keywords)


def write_inputs(size: Size, seed: int) -> None:
    """A lab's files, in the working folder."""
    random, upper = np.random.default_rng(seed), np.triu_indices(size.nodes, 1)
    sample = {"subjects": size.subjects, "nodes": size.nodes, "outcomes": OUTCOMES}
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
    items = random.normal(size=(size.subjects, len(MANY_OUTCOMES)))
    pd.DataFrame(items, people.index, MANY_OUTCOMES).to_csv("items.csv")
    np.save("mask.npy", np.eye(size.nodes, k=1))
    Path("statistic.py").write_text(STATISTIC)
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


def _products(values):
    """Of so many multiplications, at the rate of G."""
    return lambda: measure_g() * values / (594 * 35_778)


def _tables(result):
    return lambda: seconds_for(lambda: hpcpm.tables(result))


def steps_at(size: Size, seed: int) -> dict[str, Step]:
    """In order. Each writes the store that has its name, and may read those before it."""
    return _imports(size, seed) | _predictions(size, seed) | _decisions(size, seed)


def _imports(size, seed):
    files = {"phenotypes": "people.csv", "atlas": "atlas.csv"}
    sample = {"subjects": size.subjects, "nodes": size.nodes, "outcomes": OUTCOMES}
    draw = np.random.default_rng().standard_normal
    return {
        "import-connectomes": Step(
            "import_connectomes", {"source": "matrices", **files}, _reading("matrices/*")
        ),
        "import-500-outcomes": Step(
            "import_connectomes",
            {"source": "matrices", "phenotypes": "items.csv"},
            _reading("matrices/*"),
        ),
        "import-timeseries": Step(
            "import_timeseries",
            {"source": "series", "time_axis": 0, **files},
            _reading("series/*", lambda path: np.corrcoef(np.load(path).T)),
        ),
        "import-phenotypes": Step(
            "add_phenotypes",
            {"data": "import-connectomes.zarr", "phenotypes": "more.csv"},
            _reading("more.csv", pd.read_csv),
        ),
        "import-model": Step("import_model", {"positive": "mask.npy"}, _reading("mask.npy")),
        "import-trials": Step(
            "import_trials", {"source": "trials.csv"}, _reading("trials.csv", pd.read_csv)
        ),
        "simulate-connectomes": Step(
            "simulate_connectomes",
            sample | {"seed": seed + 1},
            lambda: size.subjects * seconds_for(lambda: draw(size.values // size.subjects)),
        ),
        "describe-connectomes": Step(
            "describe", {"data": "import-connectomes.zarr"}, _reading("people.csv", pd.read_csv)
        ),
        "describe-trials": Step(
            "describe", {"data": "import-trials.zarr"}, _likelihoods(size.sessions)
        ),
    }


def _predictions(size, seed):
    def cpm(**keywords):
        given = {"data": "import-connectomes.zarr", "outcomes": OUTCOMES, "repeats": REPEATS}
        given |= {"permutations": SHUFFLES, "seed": seed} | keywords
        columns = given["repeats"] * len(given["outcomes"]) * (given["permutations"] + 1)
        # A repeat's folds can share one product, and 16 bits go twice as fast as G's 32.
        values = columns * size.values / 2
        if given.get("model") == "kernel_ridge":  # the kernel, and one product with it
            values = size.subjects * (size.values / 2 + columns * size.subjects)
        return Step("cpm", given, _products(values))

    many = {"data": "import-500-outcomes.zarr", "outcomes": MANY_OUTCOMES}
    result, own = {"result": "cpm-spearman.zarr"}, {"statistic": "statistic.py:strongest"}
    return {
        "cpm-spearman": cpm(),
        "cpm-pearson": cpm(correlation="pearson"),
        "cpm-unshuffled": cpm(repeats=100, permutations=0),
        "cpm-leave-one-out": cpm(folds="loo", repeats=1, permutations=99, outcomes=["a"]),
        "cpm-500-outcomes": cpm(**many, permutations=FEW_SHUFFLES),
        "cpm-ridge": cpm(model="ridge", repeats=1, permutations=FEW_SHUFFLES),
        "cpm-kernel-ridge": cpm(model="kernel_ridge", repeats=10),
        "cpm-baseline": cpm(baseline=["age", "sex"], permutations=99),
        "validate": Step(
            "validate",
            result | {"data": "simulate-connectomes.zarr"},
            _reading("simulate-connectomes.zarr/connectivity/c/*/*", Path.read_bytes),
        ),
        "export-model": Step("export_model", result, lambda: 0),
        "report-cpm": Step("report", result, _tables(result["result"])),
        "permutation-test": Step(
            "permutation_test",
            own | {"data": "import-connectomes.zarr", "labels": "a", "permutations": 99},
            _products(100 * size.values),
        ),
    }


def _decisions(size, seed):
    fit = {"data": "import-trials.zarr", "seed": seed}
    tested = fit | {"formula": "group * condition", "permutations": SHUFFLES}
    # A fit's floor is its 500 draws of the evidence. A refit's is six Newton steps, and that of a
    # sampled posterior is one likelihood for each of 400 effective draws.
    sampled = _likelihoods(900 * size.sessions)
    steps = {
        "simulate-trials": Step(
            "simulate_trials",
            {"subjects": size.sessions // 2, "seed": seed},
            _likelihoods(size.sessions),
        ),
        "fit-sampled": Step("fit_twostep", fit, sampled),
        "fit-groups": Step("fit_twostep", tested, _likelihoods(2100 * size.sessions)),
        "fit-groups-em": Step(
            "fit_twostep",
            tested | {"algorithm": "robust", "permutations": 200},
            _likelihoods((500 + 3 * 6 * 200) * size.sessions),
        ),
        "recover": Step(
            "recover",
            {"fit": "fit-sampled.zarr", "runs": RUNS, "subjects": size.sessions, "seed": seed},
            lambda: RUNS * sampled(),
        ),
        "power": Step(
            "power",
            {"effects": {"group": {"beta_mb": -0.3}}, "subjects": [size.sessions], "runs": 20},
            _likelihoods(20 * 400 * size.sessions),
        ),
        "report-fit": Step("report", {"result": "fit-groups.zarr"}, _tables("fit-groups.zarr")),
    }
    for model in MODELS:
        players = {"model": model, "subjects": size.sessions, "conditions": 1, "seed": seed}
        steps[f"players-{model}"] = Step("simulate_trials", players, _likelihoods(size.sessions))
        steps[f"task-{model}"] = Step(
            "fit", {"data": f"players-{model}.zarr", "models": model, "seed": seed}, sampled
        )
    return steps
