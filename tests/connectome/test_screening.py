"""The screen's error bounds hold, and the two screens lead to the same selections."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import hpcpm
from hpcpm.connectome.screening.proxies import sample_rows
from hpcpm.connectome.screening.selection_codes import TILE, WORD, as_codes, selected_at
from hpcpm.connectome.screening.slabs import make_slab
from hpcpm.connectome.screening.training_scores import TrainingSets
from hpcpm.connectome.screening.transposing import transpose
from hpcpm.connectome.screening.walk_screen import WalkScreen
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.folds import splits_of
from tests.connectome.studies import study
from tests.oracles.cpm import residuals


def unit_rows(rows, confounds):
    left = residuals(rows.T.astype(float), confounds, np.ones(rows.shape[1], bool)).T
    lengths = np.linalg.norm(left, axis=1, keepdims=True)
    return left / np.where(lengths > 1e-9, lengths, np.nan)


def distances_and_bounds(values, fold_of, confounds, ranked, measured):
    """Between each varying row's proxy and its exact scores, in each fold."""
    splits, scores = splits_of(fold_of), sample_rows(values, ranked)
    training = TrainingSets(splits, Covariates(confounds), ranked)
    bounds = training.proxies(scores, training.rows(scores) if measured else None).error_bound
    for (kept, _), bound in zip(splits, bounds, strict=True):
        exact, covariates = values[:, kept], confounds[:, kept]
        if ranked:
            exact, covariates = (stats.rankdata(rows, axis=1) for rows in (exact, covariates))
        proxy = scores.proxy[:, kept]
        forms = [unit_rows(rows, covariates.T) for rows in (exact, proxy)]
        varies = (np.ptp(exact, axis=1) > 0) & (np.ptp(proxy, axis=1) > 0)
        yield np.linalg.norm(forms[0] - forms[1], axis=1)[varies], bound[: len(values)][varies]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    subjects=st.integers(20, 300) | st.sampled_from([1860, 1861]),
    edges=st.sampled_from(["smooth", "tied", "zeros", "counts", "offset", "outliers"]),
    folds=st.integers(2, 10),
    confounds=st.integers(0, 1),
    ranked=st.booleans(),
    measured=st.booleans(),
)
def test_no_proxy_is_further_from_its_exact_scores_than_its_bound(
    seed, subjects, edges, folds, confounds, ranked, measured
):
    data = study(seed, subjects, nodes=13, edges=edges)
    values = np.ascontiguousarray(data["connectivity"].values.T)
    # These folds hold out the ends and the middle of the first edge, as sites might.
    fold_of = values[0].argsort().argsort() * folds // subjects
    fold_of[:: seed % 7 + 4] = -(seed % 2)
    covariates = data["age"].values[None][:confounds]
    for distances, bounds in distances_and_bounds(values, fold_of, covariates, ranked, measured):
        assert (distances <= bounds).all()


@pytest.mark.parametrize(("subjects", "for_rounding"), [(333, 0), (2500, 0.5 * 2500**0.5 / 46_000)])
def test_the_bound_from_held_out_ranks_is_tight_without_ties(subjects, for_rounding):
    values = np.random.default_rng(0).random((70, subjects), np.float32)
    fold_of, confounds = np.arange(subjects) % 10, np.empty((0, subjects))
    for distances, bounds in distances_and_bounds(values, fold_of, confounds, True, False):
        assert (bounds < 1.25 * distances + for_rounding).all()


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    subjects=st.integers(20, 300) | st.sampled_from([1100, 9000]),
    edges=st.sampled_from(["smooth", "tied", "zeros", "counts", "outliers"]),
    folds=st.integers(2, 10),
    confounds=st.integers(0, 2),
)
def test_the_walk_decides_no_edge_wrongly_however_near_the_cutoff(
    seed, subjects, edges, folds, confounds
):
    data = study(seed, subjects, nodes=7, edges=edges)
    values = np.ascontiguousarray(data["connectivity"].values.T)
    covariates = np.stack([data["age"].values, values[1] + data["y"].values / 9])[:confounds]
    # One outcome is rare, and one is the first edge itself, whose sums are the largest possible.
    outcomes = np.stack([data["y"].values, np.arange(subjects) % 9 == 0, values[0]], dtype=float)
    splits = splits_of(np.random.default_rng(seed).permutation(subjects) % folds)
    r = np.empty((folds, len(outcomes), len(values)))
    for fold, (kept, _) in enumerate(splits):
        ranks = [stats.rankdata(rows[:, kept], axis=1) for rows in (outcomes, values, covariates)]
        r[fold] = unit_rows(ranks[0], ranks[2].T) @ unit_rows(ranks[1], ranks[2].T).T
    # Each level's cutoffs lie a hair from one edge's r.
    near = np.abs(np.nan_to_num(r[..., None, :10])) + np.resize([1e-9, -1e-9], 10)
    cutoffs = np.sort(near.clip(0)).repeat(2, axis=2)

    training = TrainingSets(splits, Covariates(covariates), ranked=True)
    screen = WalkScreen(training, training.rows(sample_rows(outcomes, ranked=True)))
    selected = np.zeros((1, *r.shape[:2], 10, 2, TILE // WORD), np.int64)
    borderline = np.zeros((*r.shape[:2], TILE // WORD), np.int64)
    slab = make_slab(np.arange(len(values)), values, ranked=True)
    screen.mark(slab, slice(TILE), cutoffs.astype(np.float32), (selected[0], borderline))

    truth = np.stack([r, -r], axis=2)[:, :, None] > cutoffs.swapaxes(2, 3)[..., None]
    is_right = (selected_at(as_codes(selected, len(values)), 10) == truth).all(axis=(2, 3))
    in_doubt = borderline[..., :1] >> np.arange(len(values)) & 1 == 1
    assert (is_right | in_doubt | np.isnan(r)).all()
    if edges == "smooth" and not confounds and 100 <= subjects <= 300:
        assert in_doubt[:, 0, 10:].mean() < 0.2


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("edges", ["smooth", "counts"])
@pytest.mark.parametrize(
    "variant",
    [
        {"threshold": [0.2, 0.05]},
        {"sparsity": 0.1},
        {"threshold": [0.2, 0.05], "tune": True},
        {"sparsity": [0.1, 0.02], "tune": True, "confounds": "age", "missing": "mean"},
        {"threshold": 0.2, "confounds": "age + scanner", "missing": "mean"},
    ],
)
def test_the_product_selects_what_the_walk_does(edges, variant):
    data = study(3, 100, nodes=35, edges=edges)
    data["connectivity"].values[[0, 5], [0, 4]] = np.nan
    keywords = {"folds": 4, "repeats": 1, "permutations": 63, **variant}
    every, few = (hpcpm.cpm(data, "y", block_size=size, **keywords) for size in (64, 8))
    assert_array_equal(every["edges"]["times_selected"], few["edges"]["times_selected"])
    assert_allclose(every["scores"]["null"], few["scores"]["null"], atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("shape", [(1, 1), (15, 40), (16, 16), (33, 17), (70, 131)])
def test_transposing_fills_its_own_columns_and_no_others(shape, dtype):
    rows = np.random.default_rng(0).integers(1, 1000, shape).astype(dtype)
    target = np.zeros((shape[1], 3 + shape[0] + 5), dtype)
    transpose(rows, target, 3)
    np.testing.assert_array_equal(target, np.pad(rows.T, [(0, 0), (3, 5)]))
