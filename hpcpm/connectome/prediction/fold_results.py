"""What a fold and a repeat give for their held-out subjects, and its scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.screening.selection_codes import at_level
from hpcpm.stats.covariates import Covariates


class FoldResult(NamedTuple):
    """One fold's test subjects. Arrays end in their axis."""

    subjects: np.ndarray
    predicted: np.ndarray  # (column, level, network, subject); log odds for a binary outcome
    observed: np.ndarray  # (column, 1, 1, subject), without the confounds
    base_rate: np.ndarray  # (column, 1, 1, 1): the mean in training
    edges: np.ndarray  # (column, level, network)

    def beyond_base_rate(self) -> np.ndarray:
        """Log odds that can be pooled: the more cases a fold tests, the fewer it trained on."""
        departures = self.predicted - special.logit(self.base_rate)
        return np.where((self.edges[..., None] > 0) & np.isfinite(departures), departures, 0)


class FoldFit(NamedTuple):
    """A fold's result, and the selections behind it."""

    result: FoldResult
    strengths: np.ndarray  # (column, level, strength, subject), until the next fold is asked for
    codes: np.ndarray  # (kept column, edge)
    chosen_level: np.ndarray  # (column,), by the inner CV

    def at_levels(self, chosen: np.ndarray) -> "FoldFit":
        """With only one level for each column, and only the kept columns' strengths."""
        own = np.arange(len(chosen))[:, None], chosen[:, None]
        result = self.result._replace(
            predicted=self.result.predicted[own], edges=self.result.edges[own]
        )
        kept = slice(len(self.codes))
        codes = at_level(self.codes, chosen[kept, None])
        return FoldFit(result, self.strengths[own[0][kept], own[1][kept]], codes, chosen)


class RepeatResult(NamedTuple):
    """One repeat's out-of-fold results."""

    folds: list[FoldResult]
    chosen_level: np.ndarray  # (fold, column), by the inner CV
    times_selected: np.ndarray  # (counted column, level, sign, edge)
    strengths: np.ndarray  # (counted column, level, sign, subject), while held out
    pooling: scoring.Pooling

    def score(self, binary: bool) -> tuple[np.ndarray, np.ndarray]:
        """rho or AUC: the repeat's, and each fold's."""
        return score_folds(self.folds, binary, self.pooling)

    def score_given(self, covariates: Covariates) -> np.ndarray:
        tests, predicted, observed, *_ = zip(*self.folds, strict=True)
        score = scoring.score_given(covariates, predicted, observed, tests, self.pooling)
        return _with_no_edge_at(0, score, self.folds)

    def accuracy(self, binary: bool, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """r2 or balanced accuracy: the repeat's, and each fold's."""
        observed = [fold.observed[columns] for fold in self.folds]
        predicted = [fold.predicted[columns] for fold in self.folds]
        if binary:
            base_rates = (fold.base_rate[columns] for fold in self.folds)
            predicted = list(map(scoring.call_cases, predicted, base_rates))
        measure = scoring.balanced_accuracy if binary else scoring.r2
        return scoring.score_repeat(
            measure, predicted, observed, pooling=self.pooling, few_columns=True
        )

    def by_subject(self, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        """Predicted (column, level, network, subject) and observed (column, subject)."""
        order = np.argsort(np.concatenate([fold.subjects for fold in self.folds]))
        predicted = np.concatenate([fold.predicted[columns] for fold in self.folds], axis=-1)
        observed = np.concatenate([fold.observed[columns, 0, 0] for fold in self.folds], axis=-1)
        return predicted[..., order], observed[..., order]


def score_folds(
    folds: Sequence[FoldResult], binary: bool, pooling: scoring.Pooling
) -> tuple[np.ndarray, np.ndarray]:
    """rho or AUC: that of all these folds, and each one's."""
    measure, chance = (scoring.auc, 0.5) if binary else (scoring.rho, 0.0)
    _, predicted, observed, *_ = zip(*folds, strict=True)
    if binary and pooling != "repeat":
        predicted = tuple(fold.beyond_base_rate() for fold in folds)
    score, by_fold = scoring.score_repeat(measure, predicted, observed, pooling=pooling)
    return _with_no_edge_at(chance, score, folds), by_fold


def _with_no_edge_at(chance: float, score: np.ndarray, folds: Sequence[FoldResult]) -> np.ndarray:
    """Pooled training means run against the outcome, but an empty model predicts nothing."""
    return np.where(sum(fold.edges for fold in folds), score, chance)
