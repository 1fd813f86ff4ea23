"""Student's and Welch's t-tests, of many measures at once."""

from typing import Any, NamedTuple

import numpy as np
import scipy


class TTestResult(NamedTuple):
    """The two samples (subject, measure), and their t."""

    first: np.ndarray
    second: np.ndarray
    t: np.ndarray
    degrees_of_freedom: int


def t_test(first: np.ndarray, second: np.ndarray, paired: bool) -> TTestResult:
    """Student's t of the second sample against the first. Each is (subject, measure).

    A subject whose row is NaN isn't in that sample. SciPy's test is too slow to repeat under
    every shuffle.
    """
    has_first, has_second = ~np.isnan(first).any(axis=1), ~np.isnan(second).any(axis=1)
    if paired:
        has_first = has_second = has_first & has_second
    first, second = first[has_first], second[has_second]
    groups = [second - first] if paired else [first, second]
    degrees_of_freedom = max(sum(len(group) - 1 for group in groups), 0)
    if min(map(len, groups)) < 2:
        return TTestResult(first, second, np.full(first.shape[1], np.nan), degrees_of_freedom)
    variance = sum(group.var(axis=0) * len(group) for group in groups) / degrees_of_freedom
    error = np.sqrt(variance * sum(1 / len(group) for group in groups))
    t = (second.mean(axis=0) - first.mean(axis=0)) / np.where(error > 0, error, np.nan)
    return TTestResult(first, second, t, degrees_of_freedom)


def welch_test(counts: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """t of the first group against the second, its df and p. Each argument is (2, measure)."""
    errors = variances / counts
    total = np.where(errors.sum(axis=0) > 0, errors.sum(axis=0), np.nan)
    t = (means[0] - means[1]) / np.sqrt(total)
    degrees_of_freedom = total**2 / np.sum(errors**2 / (counts - 1), axis=0)
    return np.array([t, degrees_of_freedom, two_sided_p(t, degrees_of_freedom)])


def two_sided_p(t: np.ndarray, degrees_of_freedom: Any) -> np.ndarray:
    return 2 * scipy.special.stdtr(degrees_of_freedom, -abs(t))
