"""``permutation_test``: its cost beside a bare loop, and its rate of false positives.

    python -m benchmarks.permutation [workers] [quick] [nulls] [--write]

"workers" needs two idle cores. Each figure is for the whole call, with its cluster and its `out`.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import hpcpm
from benchmarks.pages import show_table
from hpcpm.phenotypes.labels import Labels
from hpcpm.stats.tails import tail_tests


def taking(seconds):
    """A statistic in plain Python that spins for this much CPU time, however fast the core is."""

    def statistic(scores, labels):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass
        return float(scores[labels[0]])

    return statistic


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def compare(seconds, permutations, counts):
    statistic, random = taking(seconds), np.random.default_rng(0)
    scores, labels = random.normal(size=100), np.arange(100)

    def ours(workers, permutations=permutations):
        with tempfile.TemporaryDirectory() as folder, hpcpm.connect(workers=workers):
            out = Path(folder) / "out"
            hpcpm.permutation_test(statistic, scores, labels, permutations=permutations, out=out)

    ours(1, permutations=1)  # for its imports
    bare = timed(
        lambda: [statistic(scores, random.permutation(labels)) for _ in range(permutations)]
    )
    row = {"Statistic": f"{seconds * 1e3:g} ms", "Shuffles": f"{permutations:,}"}
    row["Bare loop"] = f"{bare:.1f} s"
    for workers in counts:
        row[["One worker", "Two workers"][workers - 1]] = f"{timed(ours, workers):.1f} s"
    show_table("own-statistic", [row])


def false_positive_rates(studies, permutations=99):
    """Null studies of five correlations, in which sites and families shift data and labels alike.

    Families have one to three members and sites differ in size. This takes the call's shuffles and
    p-values without its cluster, and reads the first test's p and the lowest corrected ones.
    """
    found = []
    for study in range(studies):
        random = np.random.default_rng([19, study])
        family = np.repeat(np.arange(60), random.integers(1, 4, 60))
        site = random.choice(4, 60, p=[0.5, 0.3, 0.15, 0.05])[family]
        columns = random.normal(size=(len(family), 6)) + random.normal(size=(60, 6))[family]
        columns += random.normal(0, 0.7, (4, 6))[site]
        labels = Labels(None, np.exp(columns[:, 0] / 2), None)
        for design, groups in {"Given": (family, site), "Left out": (None, None)}.items():
            orders = labels.shuffler(study, *groups).orders(range(permutations + 1))
            p = tail_tests(labels.values[orders] @ columns[:, 1:], "greater")
            found.append((design, p["p"][0], p["p_fwer"].min(), p["p_fdr"].min()))
    table = pd.DataFrame(found, columns=["design", "p", "p_fwer", "p_fdr"]).set_index("design")
    return (table <= 0.05).groupby("design").mean()


if __name__ == "__main__":
    parts = set(sys.argv[1:]) - {"--write"} or ["workers", "quick", "nulls"]
    logging.getLogger("hpcpm").setLevel("WARNING")
    if "workers" in parts:
        compare(0.01, 2000, [1, 2])
    if "quick" in parts:
        compare(20e-6, 1_000_000, [1])
    if "nulls" in parts:
        rates = false_positive_rates(4000, permutations=199).map("{:.1%}".format)
        rates.columns = ["One test's `p`", "Any `p_fwer`", "Any `p_fdr`"]
        rows = rates.reset_index(names="`families` and `sites`").to_dict("records")
        show_table("own-statistic-nulls", rows)
