"""What is computed for the real data alone: errors, intervals and the final model's calibration.

Arrays are (outcome, level, network), after any repeat and before any subject.
"""

import numpy as np
from scipy import special

from hpcpm.connectome.plan import Plan
from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.prediction.final_model import calibration
from hpcpm.phenotypes.samples import Sample
from hpcpm.stats.intervals import AucIn, RhoIn, across_folds, critical_t, hull
from hpcpm.store.results import Arrays

ERRORS = ("r", "mae", "rmse", "q2")
# Each subject's outcome shapes the others' predictions, so a pooled score varies more than that of
# a fixed model. This is about the factor in ``across_folds`` for one repeat.
_POOLED_VARIANCE = 4


def of_cross_validation(plan: Plan, real: Arrays, fold_of: np.ndarray) -> Arrays:
    """The errors and the interval, from the real data's arrays and the folds (repeat, subject)."""
    lower, upper = _interval(plan.sample, real["mean_score"], real["fold_score"])
    errors = np.full((len(ERRORS), *lower.shape), np.nan)
    if not plan.sample.binary:
        errors = np.mean([_errors(plan, real, *repeat) for repeat in enumerate(fold_of)], axis=0)
    return {"lower": lower, "upper": upper, **dict(zip(ERRORS, errors, strict=True))}


def _errors(plan: Plan, real: Arrays, repeat: int, fold_of: np.ndarray) -> list[np.ndarray]:
    predicted, observed = real["predicted"][repeat], real["observed"][repeat, :, None, None]
    tests = [fold_of == fold for fold in range(len(plan.fold_labels))]
    by_fold = ([values[..., test] for test in tests] for values in (predicted, observed))
    (r, mae, rmse), _ = scoring.score_repeat(
        scoring.errors, *by_fold, pooling=plan.variant.pooling, few_columns=True
    )
    r = np.where(real["fold_edges"][repeat].any(axis=0), r, 0)  # as for rho
    return [r, mae, rmse, scoring.q2(predicted, observed, _training_means(plan.sample, fold_of))]


def _training_means(sample: Sample, fold_of: np.ndarray) -> np.ndarray:
    """(outcome, 1, 1, subject): the mean of what was fitted while each subject was held out."""
    if sample.confounds and not sample.binary:
        return np.zeros_like(sample.outcomes)[:, None, None]
    sums = np.array([np.bincount(fold_of, outcome) for outcome in sample.outcomes])
    means = (sums.sum(axis=1, keepdims=True) - sums) / (len(fold_of) - np.bincount(fold_of))
    return means[:, None, None, fold_of]


def calibration_of(plan: Plan, real: Arrays, fold_of: np.ndarray) -> Arrays:
    """The ``slope`` and ``intercept`` that turn the final model's predictions into shrunk ones."""
    sample, is_logistic = plan.sample, plan.sample.binary
    link = special.logit if is_logistic else np.asarray
    baseline = link(np.array([_training_means(sample, folds) for folds in fold_of]))
    observed = real["observed"][:, :, None, None]
    has_edges = np.take_along_axis(
        np.moveaxis(real["fold_edges"], 1, -1) > 0, fold_of[:, None, None, None], axis=-1
    )
    # A fold's training set may lack a class, and then has no finite log odds.
    departures = np.where(has_edges & np.isfinite(baseline), real["predicted"] - baseline, 0)
    slope, shift = calibration(
        departures, observed if is_logistic else observed - baseline, is_logistic
    )
    centre = link(sample.outcomes.mean(axis=1))[:, None, None]
    return {"slope": slope, "intercept": centre - slope * (centre + shift)}


def _sampling(sample: Sample, units: np.ndarray) -> RhoIn | AucIn:
    """As if each of these groups of subjects were one independent subject."""
    if not sample.binary:
        return RhoIn(len(np.unique(units)))
    counts = [[len(np.unique(units[row == kind])) for row in sample.outcomes] for kind in (1, 0)]
    return AucIn(*np.array(counts)[..., None, None])


def _for_unrelated(sample: Sample) -> RhoIn | AucIn:
    return _sampling(sample, np.arange(len(sample.subjects)))


def _interval(sample: Sample, score: np.ndarray, by_fold: np.ndarray) -> np.ndarray:
    lowest, chance = (0, 0.5) if sample.binary else (-1, 0)
    families = _sampling(sample, sample.families)
    standard_errors = critical_t() * _POOLED_VARIANCE**0.5
    # Pooling can put a useless model far below chance, which new subjects wouldn't repeat.
    centres = score, np.maximum(score, chance)
    pooled = hull(*(families.interval(centre, standard_errors) for centre in centres))
    of_folds = across_folds(score, by_fold)
    # The folds may all agree, as they do at an AUC of 1.
    at_least = _for_unrelated(sample).interval(score, critical_t())
    return np.where(np.isnan(of_folds), pooled, hull(of_folds, at_least)).clip(lowest, 1)


def bootstrap_interval(sample: Sample, score: np.ndarray, resampled: np.ndarray) -> np.ndarray:
    """The textbook interval, widened to the variance of the scores of resampled families.

    Percentiles alone are too narrow with few cases, and have no width at an AUC of 1.
    """
    unrelated = _for_unrelated(sample)
    # Satterthwaite's count: a few large families can make up most of the variance.
    squares = np.unique(sample.families, return_counts=True)[1] ** 2.0
    families = squares.sum() ** 2 / np.sum(squares**2)
    variance = np.ma.masked_invalid(resampled).var(axis=0, ddof=1).filled(0)
    textbook = unrelated.variance(score)
    widening = np.maximum(variance / np.where(textbook > 0, textbook, np.inf), 1)
    return unrelated.interval(score, critical_t(max(families - 1, 1)) * np.sqrt(widening))
