"""One chain: its start, its warm-up and its sweeps."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import compiled
from hpcpm.decision.hierarchy.em import fit_robust
from hpcpm.decision.hierarchy.linalg import semidefinite
from hpcpm.decision.hierarchy.modes import settle
from hpcpm.decision.hierarchy.population import Cohort, Modes, Population
from hpcpm.decision.hierarchy.sampling.centred_moves import move_centred
from hpcpm.decision.hierarchy.sampling.hyperpriors import GivenPriors, Hyperpriors
from hpcpm.decision.hierarchy.sampling.noncentred_move import (
    move_noncentred,
    move_without_correlations,
    walk_population,
)
from hpcpm.decision.hierarchy.sampling.side_by_side import add_into, combine, copy_into
from hpcpm.decision.hierarchy.sampling.state import State, Target, terms_of
from hpcpm.decision.hierarchy.sampling.subject_moves import (
    ALONG_PRIOR,
    FRESH,
    WALK,
    move_sessions,
    move_subjects,
)

#: Sweeps. After each stage the surrogates are made again, and after the last they are frozen.
WARM_UP = (40, 60, 100)
# Sessions make fewer moves of their own if their subjects move too.
_MOVES = np.array([FRESH, WALK, ALONG_PRIOR, FRESH])
_FEWER_MOVES = np.array([ALONG_PRIOR, FRESH])
# With more, the population's posterior is near enough to normal that a walk isn't worth its cost.
_FEW_SUBJECTS = 16
# A variance that the EM let collapse starts at this share of the typical one.
_LEAST_VARIANCE = 0.1


class Sweeps(NamedTuple):
    """What some sweeps of a chain saw."""

    weights: np.ndarray  # (sweep, feature, parameter)
    #: (kept sweep, session, parameter), in single precision.
    points: np.ndarray
    gradients: np.ndarray  # the same, or none
    mean_terms: np.ndarray  # (session, term), as `evaluate` fills them


class Start(NamedTuple):
    """A rough population and each session's mode under it, which know no design."""

    population: Population
    modes: Modes

    @classmethod
    def of(cls, cohort: Cohort) -> "Start":
        count = len(cohort.sessions)
        alone = replace(cohort, bounds=np.arange(count + 1), design=np.ones((count, 1)))
        fit = fit_robust(alone, full=False)
        least = _LEAST_VARIANCE * Population.of(cohort.model).covariances
        covariances = np.maximum(fit.population.covariances, least)
        return cls(fit.population._replace(covariances=covariances), fit.modes)

    @classmethod
    def under(cls, cohort: Cohort, prior: Population) -> "Start":
        priors = prior.prior_for(cohort)
        settle(cohort, priors, modes := Modes.at(cohort, priors.means))
        return cls(prior, modes)


@dataclass(frozen=True)
class Sampler:
    """A cohort's posterior. Its units are subjects, with a level of their own if they repeat."""

    cohort: Cohort
    hyperpriors: Hyperpriors
    full: bool

    @classmethod
    def of(cls, cohort: Cohort, start: Start, full: bool, given: GivenPriors) -> "Sampler":
        return cls(cohort, Hyperpriors.of(cohort.model, start.population, given), full)

    @property
    def levels(self) -> int:
        return 1 + (self.cohort.units < len(self.cohort.sessions))

    @cached_property
    def _target(self) -> Target:
        cohort, priors = self.cohort, self.hyperpriors
        size, columns = len(priors.mean), cohort.design.shape[1]
        effects = priors.effect_sd / cohort.design[:, 1:].std(axis=0)[:, None]
        sds = np.vstack([priors.mean_sd, effects, *[priors.sd_scale] * (self.levels * size)])
        means = np.vstack([priors.mean, np.zeros_like(sds[1:])])
        shape = np.triu(np.ones((size, size))) if self.full else np.eye(size)
        is_free = np.vstack([np.ones((columns, size)), *[shape] * self.levels])
        return Target(
            cohort.likelihood("value"),
            cohort.likelihood("derivatives"),
            cohort.sessions,
            np.arange(cohort.units).repeat(cohort.sizes),
            cohort.bounds[:-1],
            columns,
            size if self.full else 1,
            np.array(np.nonzero(is_free)),
            means,
            sds**-2.0,
        )

    @cached_property
    def _diagonal_target(self) -> Target:
        return replace(self, full=False)._target

    def warmed_up(self, start: Start, random: np.random.Generator, held: bool = False) -> State:
        """A chain that is ready for its first draw. If ``held``, the population is the start's."""
        state = self._first_state(start)
        for count in WARM_UP:
            sweeps = self.run(state, count, count, random, held=held)
            points = sweeps.points.mean(axis=0, dtype=float)
            state = state._replace(**_surrogates(Modes(points, sweeps.mean_terms)))
        return state

    def run(
        self,
        state: State,
        count: int,
        kept: int,
        random: np.random.Generator,
        *,
        held: bool = False,
        with_gradients: bool = False,
    ) -> Sweeps:
        """Move ``state`` on by ``count`` sweeps, and keep the sessions of ``kept`` of them."""
        size, sessions = state.points.shape
        points = np.empty((kept, sessions, size), np.float32)
        gradients = np.empty((kept if with_gradients else 0, sessions, size), np.float32)
        mean_terms = np.zeros((sessions, 1 + size + size**2))
        sweeps = Sweeps(np.empty((count, *state.weights.shape)), points, gradients, mean_terms)
        _sweep(self._target, self._diagonal_target, state, held, sweeps, random)
        return sweeps

    def _first_state(self, start: Start) -> State:
        cohort, points = self.cohort, start.modes.points
        coefficients = np.zeros((cohort.design.shape[1], points.shape[1]))
        coefficients[0] = start.population.coefficients[0]
        factor = np.linalg.cholesky(start.population.covariances[0] / self.levels)
        normals = [np.linalg.solve(factor, (points - coefficients[0]).T)]
        if self.levels > 1:
            sums = np.add.reduceat(normals[0], cohort.bounds[:-1], axis=1)
            shared = (sums / (1 + cohort.sizes)).repeat(cohort.sizes, axis=1)
            normals = [normals[0] - shared, shared]
        return State(
            np.ascontiguousarray(np.vstack([coefficients, *[factor.T] * self.levels])),
            np.ascontiguousarray(np.vstack([cohort.design.T, *normals])),
            points.T.copy(),
            start.modes.terms[:, 0].copy(),
            **_surrogates(start.modes),
        )


def _surrogates(about: Modes) -> dict[str, np.ndarray]:
    """The fields of a ``State``: convex quadratics that have these gradients at these points."""
    size, terms = about.points.shape[1], np.nan_to_num(about.terms, posinf=0, neginf=0)
    hessians = semidefinite(terms[:, 1 + size :].reshape(-1, size, size))
    gradients = terms[:, 1 : 1 + size] - np.matvec(hessians, about.points)
    return {"hessians": hessians.T.copy(), "gradients": gradients.T.copy()}


@compiled()
def _sweep(
    target: Target,
    diagonal: Target,
    state: State,
    held: bool,
    sweeps: Sweeps,
    random: np.random.Generator,
) -> None:
    (size, sessions), count, kept = state.points.shape, len(sweeps.weights), len(sweeps.points)
    copy_into(state.points, combine(state.weights, state.features))
    terms = terms_of(target, state.points, False)
    for session in range(sessions):
        state.nll[session] = terms[session, 0]
    has_repeats = len(target.firsts) < sessions
    for sweep in range(count):
        if has_repeats:
            move_subjects(target, state, _MOVES, random)
        move_sessions(target, state, _FEWER_MOVES if has_repeats else _MOVES, random)
        if not held and len(target.firsts) <= _FEW_SUBJECTS:
            walk_population(target, state, random)
        terms = terms_of(target, state.points, True)
        if not held:
            move_centred(target, state, random)
            terms = move_noncentred(target, state, terms, random)
            if target.block > 1:
                terms = move_without_correlations(diagonal, state, terms, random)
        copy_into(sweeps.weights[sweep], state.weights)
        add_into(sweeps.mean_terms, 1 / count, terms)
        draw = sweep * kept // count
        if draw < (sweep + 1) * kept // count:
            for session in range(sessions):
                for place in range(size):
                    sweeps.points[draw, session, place] = state.points[place, session]
                    if len(sweeps.gradients):
                        sweeps.gradients[draw, session, place] = terms[session, 1 + place]
