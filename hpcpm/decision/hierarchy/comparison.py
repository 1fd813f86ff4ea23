"""Comparing models by their penalised evidence, on the responses that all of them count.

A model that ignores some responses has less to explain. So any model that counts more than the
shared ones is fitted once more, with only those in its likelihood. Scoring its first fit on them
would not do: the criteria take the population to be fitted to the very data that they judge.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpcpm.decision.compiler.evaluation import each_trial, to_natural
from hpcpm.decision.compiler.trial_loops import counting_loop
from hpcpm.decision.hierarchy.em import Fit
from hpcpm.decision.hierarchy.population import Cohort, Population

CRITERIA = ("iaic", "ibic", "iaic_sampled", "ibic_sampled")


class Counts(NamedTuple):
    """What some models count of the same sessions."""

    trials: list[np.ndarray]  # for each model (session,): complete trials on which anything counts
    shared_trials: np.ndarray
    shared_responses: int
    #: By place, each model that counts more than the shared responses, held to those.
    restricted: dict[int, Cohort]

    @classmethod
    def of(cls, cohorts: list[Cohort], complete: np.ndarray | bool = True) -> "Counts":
        each = [_counted(cohort) for cohort in cohorts]
        # A response that a model doesn't state is one that it never counts.
        none = np.zeros(cohorts[0].rows.shape[:2], bool)
        shared = {key: np.all([own.get(key, none) for own in each], axis=0) for key in each[0]}
        responses, restricted = sum(int(counted.sum()) for counted in shared.values()), {}
        for place, cohort in enumerate(cohorts):
            held = [shared.get(key, none) for key in each[place]]
            if responses and not np.array_equal(list(each[place].values()), held):
                rows = np.dstack([cohort.rows, *held])
                restricted[place] = replace(
                    cohort, model=cohort.model.told_what_counts(), rows=rows
                )
        *trials, shared_trials = (
            (np.any(list(own.values()), axis=0) & complete).sum(axis=1) for own in (*each, shared)
        )
        return cls(trials, shared_trials, responses, restricted)


def _counted(cohort: Cohort) -> dict[tuple[str, ...], np.ndarray]:
    """By response's columns (session, trial): whether it counts, at the typical parameters."""
    model = cohort.model
    typical, _ = to_natural(model, Population.of(model).coefficients)
    counted = each_trial(model, counting_loop, typical, cohort.rows, np.int8)
    return {each.columns: own for each, own in zip(model.layout.responses, counted, strict=True)}


def criteria(fit: Fit, full: bool, nlml: float, sampled: float, trials: int) -> dict[str, float]:
    """The integrated AIC and BIC, from Laplace's evidence and from the sampled one."""
    levels, size, _ = fit.population.covariances.shape
    free = fit.population.coefficients.size + levels * (size * (size + 1) // 2 if full else size)
    penalties = free * np.array([2, np.log(max(trials, 1))]) * bool(fit.iterations)
    return dict(zip(CRITERIA, [*2 * nlml + penalties, *2 * sampled + penalties], strict=True))
