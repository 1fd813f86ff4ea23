"""Metropolis-Hastings moves of every session, and of every subject, under a given population."""

import math

import numpy as np

from hpcpm.compiling import subroutine
from hpcpm.decision.hierarchy.sampling.side_by_side import (
    add_dots,
    add_into,
    combine,
    factorise_plus_identity,
    sandwich,
    solve_lower,
    solve_upper,
    standard_normals,
    sum_by,
    take,
    times_upper,
)
from hpcpm.decision.hierarchy.sampling.state import State, Target, level_of, terms_of, transposed

#: A fresh draw from a t density about the surrogate's mode; a random walk of the surrogate's
#: shape; and a step that keeps the prior, which is what crosses between modes and along plateaus.
FRESH, WALK, ALONG_PRIOR = range(3)
# Steps of many lengths, since no one length suits every session. A walk's are over root size.
_WALK_LENGTHS, _PRIOR_LENGTHS = (1.2, 3.6), (0.15, 1.0)
_T_DEGREES = 4  # of freedom


@subroutine()
def move_sessions(
    target: Target, state: State, moves: np.ndarray, random: np.random.Generator
) -> None:
    """Move each session's own normals."""
    weights, normals = level_of(target, state, 0)
    factors, gradients = _sessions_given_subjects(state, weights, normals)
    modes, alone = _modes(factors, gradients, normals), np.arange(len(state.nll))
    for move in moves:
        steps, log_ratios = _propose(move, normals, modes, factors, random)
        accepted = _metropolis(target, state, combine(weights, steps), alone, log_ratios, random)
        _add_where(normals, steps, accepted)


@subroutine()
def move_subjects(
    target: Target, state: State, moves: np.ndarray, random: np.random.Generator
) -> None:
    """Move each subject's normals, while their sessions follow as far as their data allow.

    By the surrogates, that integrates the sessions out. So a proposal has the size of one session,
    however many a subject has, and is as good for a small within-subject SD as for a large one.
    """
    own_weights, own = level_of(target, state, 0)
    weights, shared = level_of(target, state, 1)
    size, count = own.shape
    own_factors, own_gradients = _sessions_given_subjects(state, own_weights, own)
    factor = transposed(weights)
    couplings = sandwich(factor, state.hessians, transposed(own_weights))
    hessians = sandwich(factor, state.hessians, factor)
    gradients = combine(factor, _surrogate_gradients(state))
    for row in range(size):
        solve_lower(own_factors, couplings[row])
        add_dots(gradients[row], -1.0, couplings[row], own_gradients)
        for column in range(row + 1):
            add_dots(hessians[row, column], -1.0, couplings[row], couplings[column])
    subject_of, normals = target.subject_of, take(shared, target.firsts)
    factors = sum_by(hessians.reshape(size * size, count), subject_of).reshape(size, size, -1)
    gradients = sum_by(gradients, subject_of)
    _add_prior(factors, gradients, normals)
    modes = _modes(factors, gradients, normals)

    for move in moves:
        steps, log_ratios = _propose(move, take(shared, target.firsts), modes, factors, random)
        steps, own_steps = take(steps, subject_of), np.zeros((size, count))
        for row in range(size):
            for place in range(size):
                for session in range(count):
                    own_steps[place, session] -= (
                        couplings[row, place, session] * steps[row, session]
                    )
        solve_upper(own_factors, own_steps)
        for session, change in enumerate(_log_prior_changes(own, own_steps)):
            log_ratios[subject_of[session]] += change
        shifts = combine(weights, steps)
        add_into(shifts, 1.0, combine(own_weights, own_steps))
        accepted = _metropolis(target, state, shifts, subject_of, log_ratios, random)
        _add_where(shared, steps, accepted)
        _add_where(own, own_steps, accepted)


@subroutine()
def _surrogate_gradients(state: State) -> np.ndarray:
    gradients = state.gradients.copy()
    for row in range(len(gradients)):
        add_dots(gradients[row], 1.0, state.hessians[row], state.points)
    return gradients


@subroutine()
def _sessions_given_subjects(
    state: State, weights: np.ndarray, normals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The surrogate posterior of the sessions' normals, as ``_add_prior`` leaves it."""
    factor = transposed(weights)
    factors = sandwich(factor, state.hessians, factor)
    gradients = combine(factor, _surrogate_gradients(state))
    _add_prior(factors, gradients, normals)
    return factors, gradients


@subroutine(allocates=False)
def _add_prior(hessians: np.ndarray, gradients: np.ndarray, normals: np.ndarray) -> None:
    """Turn a likelihood's terms into the posterior's Cholesky factors and whitened gradients."""
    factorise_plus_identity(hessians)
    add_into(gradients, 1.0, normals)
    solve_lower(hessians, gradients)


@subroutine()
def _modes(factors: np.ndarray, gradients: np.ndarray, normals: np.ndarray) -> np.ndarray:
    modes = normals.copy()
    solve_upper(factors, gradients)
    add_into(modes, -1.0, gradients)
    return modes


@subroutine()
def _propose(
    move: int,
    normals: np.ndarray,
    modes: np.ndarray,
    factors: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the log of each one's acceptance ratio, but for the likelihood."""
    size, count = normals.shape
    steps, lengths = standard_normals(size, count, random), np.empty(count)
    for each in range(count):
        if move == FRESH:
            lengths[each] = math.sqrt(_T_DEGREES / random.chisquare(_T_DEGREES))
        elif move == WALK:
            lengths[each] = random.uniform(*_WALK_LENGTHS) / math.sqrt(size)
        else:
            lengths[each] = random.uniform(*_PRIOR_LENGTHS)
    for row in range(size):
        for each in range(count):
            steps[row, each] *= lengths[each]
            if move == ALONG_PRIOR:
                steps[row, each] += (math.sqrt(1 - lengths[each] ** 2) - 1) * normals[row, each]
    if move == ALONG_PRIOR:
        return steps, np.zeros(count)
    if move == WALK:
        solve_upper(factors, steps)
        return steps, _log_prior_changes(normals, steps)

    from_mode, distances = normals.copy(), np.zeros((2, count))
    add_into(from_mode, -1.0, modes)
    whitened = times_upper(factors, from_mode)
    add_dots(distances[0], 1.0, whitened, whitened)
    add_dots(distances[1], 1.0, steps, steps)
    solve_upper(factors, steps)
    add_into(steps, -1.0, from_mode)
    log_ratios = _log_prior_changes(normals, steps)
    for each in range(count):
        ratio = (_T_DEGREES + distances[1, each]) / (_T_DEGREES + distances[0, each])
        log_ratios[each] += (_T_DEGREES + size) / 2 * math.log(ratio)
    return steps, log_ratios


@subroutine()
def _log_prior_changes(normals: np.ndarray, steps: np.ndarray) -> np.ndarray:
    changes = np.zeros(normals.shape[1])
    add_dots(changes, -1.0, normals, steps)
    add_dots(changes, -0.5, steps, steps)
    return changes


@subroutine()
def _metropolis(
    target: Target,
    state: State,
    shifts: np.ndarray,
    owners: np.ndarray,
    log_ratios: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """Accept or refuse each owner's shifts of their points. Returns which sessions moved."""
    proposed = state.points.copy()
    add_into(proposed, 1.0, shifts)
    terms, accepted = terms_of(target, proposed, False), np.empty(len(owners), np.bool_)
    for owner in range(len(log_ratios)):
        log_ratios[owner] += random.standard_exponential()
    for session, owner in enumerate(owners):
        log_ratios[owner] += state.nll[session] - terms[session, 0]
    for session, owner in enumerate(owners):
        accepted[session] = log_ratios[owner] > 0
        if accepted[session]:
            state.nll[session] = terms[session, 0]
    _add_where(state.points, shifts, accepted)
    return accepted


@subroutine(allocates=False)
def _add_where(vectors: np.ndarray, steps: np.ndarray, accepted: np.ndarray) -> None:
    for row in range(len(vectors)):
        for each in range(len(accepted)):
            vectors[row, each] += steps[row, each] if accepted[each] else 0.0
