"""Shuffles of one factor's labels that keep the design's cells, and its confounds."""

from typing import NamedTuple

import numpy as np

from hpcpm.twostep.design import Design

# Labels are exchanged among this many subjects who are alike in their covariates.
_MATCHED = 4


class Swaps(NamedTuple):
    """A within-subject factor's two labels change places, in subjects who have both."""

    labels: np.ndarray  # (session,), 0 or 1
    design: Design

    @property
    def movable(self) -> np.ndarray:
        """(subject,): whose labels a shuffle can change."""
        firsts = self.design.bounds[:-1]
        return np.maximum.reduceat(self.labels, firsts) > np.minimum.reduceat(self.labels, firsts)

    def shuffled(self, random: np.random.Generator) -> np.ndarray:
        is_swapped = self.movable & (random.random(len(self.design.bounds) - 1) < 0.5)
        return self.labels ^ is_swapped[self.design.subject_of]


class Exchanges(NamedTuple):
    """A between-subject factor's labels move among the subjects of a stratum."""

    labels: np.ndarray  # (subject,), 0 or 1
    strata: np.ndarray  # (subject,)
    design: Design

    @classmethod
    def of(cls, labels: np.ndarray, factor: int, design: Design) -> "Exchanges":
        """Among those who have the same cells, by ``labels`` (factor, session), but for this."""
        others, firsts = labels.copy(), design.bounds[:-1]
        others[factor] = 0
        cell_of = np.ravel_multi_index(tuple(others), others.max(axis=1) + 1)
        cells = np.zeros((len(firsts), cell_of.max() + 1), int)
        np.add.at(cells, (design.subject_of, cell_of), 1)
        return cls(labels[factor, firsts], np.unique(cells, axis=0, return_inverse=True)[1], design)

    def matched(self, covariates: np.ndarray) -> "Exchanges":
        """Only among those who are alike in how well covariates (session, column) predict it.

        Then a shuffled label is as confounded with age as the real one, and misleads the cells'
        priors as much.
        """
        bounds, strata = self.design.bounds, self.strata
        means = np.add.reduceat(covariates, bounds[:-1]) / np.diff(bounds)[:, None]
        predictors = np.hstack([np.eye(strata.max() + 1)[strata], means])
        propensity = (predictors @ np.linalg.lstsq(predictors, self.labels)[0]).round(9)
        matched = strata * len(strata)
        for stratum in range(strata.max() + 1):
            scores = propensity[strata == stratum]
            matched[strata == stratum] += np.sort(scores).searchsorted(scores) // _MATCHED
        return self._replace(strata=matched)

    @property
    def movable(self) -> np.ndarray:
        """(subject,): whose label a shuffle can change."""
        mixed = np.intersect1d(self.strata[self.labels == 0], self.strata[self.labels == 1])
        return np.isin(self.strata, mixed)

    def shuffled(self, random: np.random.Generator) -> np.ndarray:
        donors = np.empty(len(self.strata), int)
        donors[self.strata.argsort(kind="stable")] = np.lexsort(
            [random.random(len(donors)), self.strata]
        )
        return self.labels[donors][self.design.subject_of]
