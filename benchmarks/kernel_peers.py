"""Prints kernel ridge's CPU-seconds for each shuffle x fold on AOMIC, in two other libraries.

Run by benchmarks/cpm.py in an environment of its own: pip install himalaya==0.4.11 packaging
Both are given the kernel, and only their loops over folds are timed.
"""

import json
import os
import time
from pathlib import Path

import numpy as np
from himalaya.kernel_ridge import KernelRidgeCV
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold, permutation_test_score
from threadpoolctl import threadpool_limits

PENALTIES = np.logspace(-4, 3, 15)

folder = Path(os.environ["HPCPM_TEST_DATA"]) / "aomic"
kernel = np.corrcoef(np.arctanh(np.load(folder / "edges_r.npy")))
outcome = np.genfromtxt(folder / "phenotypes.csv", delimiter=",", names=True)["IST_fluid"]
outcome, random = outcome - outcome.mean(), np.random.default_rng(0)
splits = list(KFold(10, shuffle=True, random_state=0).split(kernel))


def himalaya(columns=1000, folds=2):
    """In float32, which is its quickest, with shuffles as columns."""
    shuffles = np.column_stack([random.permutation(outcome) for _ in range(columns)]).astype("f4")
    for training, test in splits[:folds]:
        model = KernelRidgeCV(PENALTIES, kernel="precomputed", cv=5)
        model.fit(kernel[np.ix_(training, training)].astype("f4"), shuffles[training])
        model.predict(kernel[np.ix_(test, training)].astype("f4"))
    return columns * folds


def scikit_learn(model, shuffles, folds):
    permutation_test_score(model, kernel, outcome, cv=splits[:folds], n_permutations=shuffles)
    return (shuffles + 1) * folds


fixed = KernelRidge(kernel="precomputed")
runs = {
    "himalaya's `KernelRidgeCV`, in float32 with 1,000 shuffles as columns": himalaya,
    "scikit-learn's `permutation_test_score`, with one penalty": lambda: scikit_learn(fixed, 9, 10),
    "The same, with the penalty tuned by `GridSearchCV`": lambda: scikit_learn(
        GridSearchCV(fixed, {"alpha": PENALTIES}), 1, 2
    ),
}
seconds = {}
with threadpool_limits(1):
    for name, run in runs.items():
        began = time.process_time()
        fits = run()
        seconds[name] = (time.process_time() - began) / fits
print(json.dumps(seconds))
