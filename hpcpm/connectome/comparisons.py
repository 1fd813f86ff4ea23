"""Models beside the covariates' own, and the test of the difference between two models.

The test is Nadeau and Bengio's conservative Z. Two halves of the sample share no subject, so their
two differences are independent, and each varies at least as much as the whole sample's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from hpcpm.connectome.plan import Plan
from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.prediction.fold_results import FoldResult, RepeatResult
from hpcpm.stats.folds import Split, deal_folds, splits_of
from hpcpm.stats.intervals import critical_t

#: The models of ``baseline``, which take the networks' place in its arrays.
FEATURES = ("covariates", "both")
#: The times that the sample is split at random into two halves.
HALVINGS = 8
#: Fewer repeats than the whole sample has add to the halves' variance, which is on the safe side.
REPEATS_IN_A_HALF = 3


def folds_in_half(plan: Plan, half: int) -> dict[int, np.ndarray]:
    """Each repeat's folds, with -1 for the other half. Halves 2h and 2h + 1 make up the sample."""
    families, seed = plan.sample.families, plan.variant.seed
    # Three numbers key these draws, where the repeats have one and the inner folds two.
    is_in = deal_folds(families, 2, seed, half // 2, 0, 0) == half % 2
    folds = {}
    for repeat in range(min(plan.repeats, REPEATS_IN_A_HALF)):
        folds[repeat] = np.full(len(families), -1)
        if plan.given_folds is not None:
            folds[repeat][is_in] = np.unique(plan.given_folds[is_in], return_inverse=True)[1]
        if folds[repeat].max() < 1:
            # Half as many folds keep their size, and so are scored as the whole sample's are.
            count = max(2, len(plan.fold_labels) // 2)
            folds[repeat][is_in] = deal_folds(families[is_in], count, seed, half, repeat, 1)
    return folds


def baseline_repeats(plan: Plan, folds: Mapping[int, np.ndarray]) -> Iterator[RepeatResult]:
    """The covariates' least squares, alone and with the whole model of what they leave.

    With the covariates removed from its predictors too, that sum is one regression on both.
    """
    assert plan.sample.baseline is not None
    problem = replace(
        plan.problem(plan.sample.outcomes),
        confounds=plan.sample.baseline,
        variant=replace(plan.variant, is_binary=False),
    )
    for fold_of, repeat in zip(folds.values(), problem.repeats(folds), strict=True):
        pairs = zip(splits_of(fold_of), repeat.folds, strict=True)
        yield repeat._replace(folds=[_with_covariates(plan, *pair) for pair in pairs])


def _with_covariates(plan: Plan, split: Split, left: FoldResult) -> FoldResult:
    sample, (training, test) = plan.sample, split
    adjusted = sample.confounds.remove(sample.outcomes, training)[:, None, None]
    brain = left.predicted[:, :, -1:]
    predicted = adjusted[..., test] - left.observed + np.concatenate([0 * brain, brain], axis=2)
    observed = sample.outcomes[:, None, None] if sample.binary else adjusted
    mean, base_rate = (v[..., training].mean(axis=-1, keepdims=True) for v in (adjusted, observed))
    if sample.binary:
        predicted = scoring.as_log_odds(predicted - mean, base_rate)
    # Even with no edge, these models have something to predict from.
    edges = np.ones(predicted.shape[:-1], int)
    return FoldResult(test, predicted, observed[..., test], base_rate, edges)


def conservative_z(difference: float, in_halves: Sequence[float] | np.ndarray) -> dict[str, float]:
    """The 95% interval and the two-sided p. They are NaN if the halves show no variance at all."""
    gaps = np.subtract(*np.reshape(in_halves, (-1, 2)).T)
    gaps = gaps[np.isfinite(gaps)]
    error = np.sqrt(np.mean(gaps**2) / 2) if gaps.any() else np.nan
    return {
        "difference": difference,
        "lower": difference - float(critical_t()) * error,
        "upper": difference + float(critical_t()) * error,
        "p": 2 * special.ndtr(-abs(difference) / error),
    }
