"""Permutation tests of a sampled fit, by the score statistic.

One fit that lacks the tested term says how each subject's evidence would change with their prior's
mean. A shuffle then needs no fit of its own, only a regression of those scores on its labels.
The letters are those of docs/group-tests.md.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpcpm.decision.hierarchy.formula_tests import Null, Randoms
from hpcpm.decision.hierarchy.linalg import invert, semidefinite
from hpcpm.decision.hierarchy.population import Cohort
from hpcpm.decision.hierarchy.sampling.chain import Sampler, Start
from hpcpm.decision.hierarchy.sampling.draws import mean_population
from hpcpm.stats.design import Design

# Sweeps after the warm-up: to find the population; to settle under it; and to take the scores.
# The real labels and the shuffles share any error in these, which so costs only a little power.
_REDUCED_SWEEPS = 200, 20, 300
# As shares of the population's precision. A trace of information keeps every matrix invertible,
# and a parameter with little more than that, given the others, has no test.
_TRACE, _LEAST_INFORMATION = 1e-10, 1e-7


class Scores(NamedTuple):
    """The gradient and the information of the log evidence, by each session's prior mean."""

    gradients: np.ndarray  # (session, parameter)
    pairs: np.ndarray  # (2, pair): every two sessions of one subject, in both orders
    informations: np.ndarray  # (pair, parameter, parameter)
    variances: np.ndarray  # (parameter,), of the population

    @classmethod
    def without(
        cls, design: Design, term: int, sampler: Sampler, start: Start, random: np.random.Generator
    ) -> "Scores":
        """From a fit of the other terms, at its posterior mean population."""
        others = np.ascontiguousarray(design.matrix[:, np.append(True, design.term_of != term)])
        sampler = replace(sampler, cohort=replace(sampler.cohort, design=others))
        fitting, settling, scoring = _REDUCED_SWEEPS
        state = sampler.warmed_up(start, random)
        population = mean_population(
            sampler.run(state, fitting, 0, random).weights, others.shape[1]
        )
        factors = np.linalg.cholesky(population.covariances).mT
        state.weights[:] = np.vstack([population.coefficients, *factors])
        sampler.run(state, settling, 0, random, held=True)
        sweeps = sampler.run(state, scoring, scoring, random, held=True, with_gradients=True)

        size, surrogates = len(state.points), state.hessians.T
        deviations = sweeps.points - (others @ population.coefficients).astype(np.float32)
        # The gradient of the log posterior has a mean of zero. Taking it away leaves a quantity
        # that would not vary at all if the likelihood were normal.
        remainders = np.nan_to_num(
            np.matvec(surrogates.astype(np.float32), deviations) - sweeps.gradients
        )
        hessians = np.nan_to_num(sweeps.mean_terms[:, 1 + size :]).reshape(-1, size, size)
        return _by_subject(sampler.cohort, population.covariances, surrogates, hessians, remainders)

    def statistics(self, design: Design, term: int, randoms: Randoms) -> Null:
        """|z| for each of the term's columns and each parameter, given all the others."""
        tested = np.append(False, design.term_of == term)
        others = design.matrix[:, ~tested]
        inverse = np.linalg.inv(self._information(others, others))
        others_gradient, scores = (others.T @ self.gradients).ravel(), []
        for random in randoms:
            labels = design.shuffled(term, random)[:, tested]
            crossed = self._information(labels, others)
            gradient = (labels.T @ self.gradients).ravel() - crossed @ inverse @ others_gradient
            information = self._information(labels, labels) - crossed @ inverse @ crossed.T
            # In a small study a shuffle can make the design collinear, and then it has no z.
            covariance = np.full_like(information, np.nan)
            invert(information, len(information), covariance)
            variances = covariance.diagonal().reshape(tested.sum(), -1)
            z = abs(covariance @ gradient).reshape(variances.shape) / np.sqrt(variances)
            # About what those variances would be if every session's point were known.
            least = self.variances / np.square(labels).sum(axis=0)[:, None]
            scores.append(np.where(least / variances > _LEAST_INFORMATION, z, np.nan))
        return Null(np.array(scores), np.ones((len(scores), tested.sum()), bool))

    def _information(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Between the coefficients of two sets of columns (session, column)."""
        products = left[self.pairs[0], :, None] * right[self.pairs[1], None, :]
        blocks = np.tensordot(products, self.informations, (0, 0)).swapaxes(1, 2)
        return blocks.reshape(blocks.shape[0] * blocks.shape[1], -1)


def _by_subject(
    cohort: Cohort,
    covariances: np.ndarray,
    surrogates: np.ndarray,
    hessians: np.ndarray,
    remainders: np.ndarray,
) -> Scores:
    """``a = K E[d]`` and ``W = K A - K (Var[d] + A - E[H]) K'``, where d is ``remainders``."""
    size = surrogates.shape[1]
    gradients, pairs, informations = np.empty(remainders.shape[1:]), [], []
    for count in np.unique(cohort.sizes):
        sessions = cohort.bounds[:-1][cohort.sizes == count, None] + np.arange(count)
        prior = np.kron(np.eye(count), covariances[0])
        prior += np.kron(np.ones((count, count)), covariances[1:].sum(axis=0))
        surrogate, hessian = (_block_diagonal(each[sessions]) for each in (surrogates, hessians))
        shrinking = np.linalg.inv(np.eye(len(prior)) + surrogate @ prior)
        draws = remainders[:, sessions].reshape(len(remainders), len(sessions), -1).swapaxes(0, 1)
        mean = draws.mean(axis=1)
        draws -= mean[:, None]
        excess = draws.mT @ draws / len(remainders) + surrogate - hessian
        information = shrinking @ (surrogate - excess @ shrinking.mT)
        # Where a posterior is wider than its prior, the information is negative. Under some
        # shuffles a few such subjects would cancel all the rest, so that counts as none.
        root = np.linalg.cholesky(prior)
        unroot = np.linalg.inv(root)
        shares = semidefinite(root.T @ information @ root) + _TRACE * np.eye(len(prior))
        information = unroot.T @ shares @ unroot
        gradients[sessions] = np.matvec(shrinking, mean).reshape(*sessions.shape, size)
        pairs.append(
            np.reshape(np.broadcast_arrays(sessions[..., None], sessions[:, None]), (2, -1))
        )
        blocks = information.reshape(-1, count, size, count, size).swapaxes(2, 3)
        informations.append(blocks.reshape(-1, size, size))
    variances = covariances.sum(axis=0).diagonal().copy()
    return Scores(gradients, np.hstack(pairs), np.vstack(informations), variances)


def _block_diagonal(blocks: np.ndarray) -> np.ndarray:
    """From (subject, session, parameter, parameter), one matrix for each subject."""
    subjects, count, size, _ = blocks.shape
    spread = np.einsum("isab,st->isatb", blocks, np.eye(count))
    return spread.reshape(subjects, count * size, count * size)
