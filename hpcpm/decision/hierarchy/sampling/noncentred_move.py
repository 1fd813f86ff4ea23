"""A move of the population with every feature held. It mixes well where the data are weak.

Points are then linear in the weights, so the sessions' gradients and Hessians give a normal
approximation to the weights' posterior, from which to propose. The sign of a row of a level's
weights is free, so that an SD can pass through zero.
"""

import math

import numpy as np

from hpcpm.compiling import subroutine
from hpcpm.decision.hierarchy.linalg import factorise, invert, solve
from hpcpm.decision.hierarchy.sampling.centred_moves import add_noise, log_correlation_prior
from hpcpm.decision.hierarchy.sampling.side_by_side import add_into, combine, copy_into
from hpcpm.decision.hierarchy.sampling.state import State, Target, terms_of

# Half of the proposals keep up to this much of the way from the mode, in case it is a poor guess.
_MOST_KEPT = 0.8
# Of a walk's steps, in SDs of the normal approximation. A short one would gain little.
_WALK_LENGTHS = (1.0, 4.0)


@subroutine()
def move_noncentred(
    target: Target, state: State, terms: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Takes the sessions' terms, with derivatives, and returns those after the move."""
    is_definite, factor, newton = _newton(target, state.weights, state.features, terms)
    if not is_definite:
        return terms
    count, kept = len(newton), max(0.0, random.uniform(-_MOST_KEPT, _MOST_KEPT))
    step, weights = np.zeros(count), state.weights.copy()
    add_noise(step, factor, math.sqrt(1 - kept**2), random)
    solve(factor, step, count)
    for entry in range(count):
        step[entry] += (1 - kept) * newton[entry]
        weights[target.free[0, entry], target.free[1, entry]] += step[entry]

    points = combine(weights, state.features)
    new_terms = terms_of(target, points, True)
    is_definite, new_factor, new_newton = _newton(target, weights, state.features, new_terms)
    if not is_definite:
        return terms
    log_ratio = _log_posterior(target, weights, new_terms)
    log_ratio -= _log_posterior(target, state.weights, terms)
    log_ratio += _log_proposal(step, -1.0, new_factor, new_newton, kept)
    log_ratio -= _log_proposal(step, 1.0, factor, newton, kept)
    if not log_ratio + random.standard_exponential() > 0:
        return terms
    copy_into(state.weights, weights)
    copy_into(state.points, points)
    for session in range(len(terms)):
        state.nll[session] = new_terms[session, 0]
    return new_terms


@subroutine()
def move_without_correlations(
    diagonal: Target, state: State, terms: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """The same move with the correlations held too, given the target that has none.

    In a whole factor the correlations' prior is far from normal near an SD of zero, and there
    ``move_noncentred`` sticks. With them held, each SD is again the weight of one feature.
    """
    size, columns = len(state.points), diagonal.columns
    weights, features = np.zeros(state.weights.shape), np.zeros(state.features.shape)
    copy_into(weights, state.weights[:columns])
    copy_into(features, state.features[:columns])
    sds = np.zeros(len(weights))
    for row in range(columns, len(weights)):
        place = (row - columns) % size
        for earlier in range(row - place, row + 1):
            sds[row] = weights[row, place] = math.hypot(sds[row], state.weights[earlier, place])
        for earlier in range(row - place, row + 1):
            share = state.weights[earlier, place] / sds[row]
            add_into(features[row : row + 1], share, state.features[earlier : earlier + 1])
    held = State(weights, features, state.points, state.nll, state.hessians, state.gradients)
    terms = move_noncentred(diagonal, held, terms, random)
    copy_into(state.weights, weights[:columns])
    for row in range(columns, len(weights)):
        place = (row - columns) % size
        for earlier in range(row - place, row + 1):
            state.weights[earlier, place] *= weights[row, place] / sds[row]
    return terms


@subroutine()
def walk_population(target: Target, state: State, random: np.random.Generator) -> None:
    """A random step of each mean in turn, and of each SD if there are no correlations.

    With few subjects these can have long tails, as where a rate may be anything near 0. Newton's
    proposals seldom enter one, and then stick there. These steps need no derivatives.
    """
    size, sessions = state.points.shape
    hessian, covariance = np.zeros((size, size)), np.empty((size, size))
    for row in range(size):
        hessian[row, row] = target.prior_precisions[0, row]
        for column in range(size):
            for session in range(sessions):
                hessian[row, column] += state.hessians[row, column, session]
    invert(hessian, size, covariance)
    intercept = np.intp(0)  # for a literal 0, numba would compile `_walk` a second time
    for place in range(size):  # the other means follow, as far as they go with this one
        step = covariance[place] / math.sqrt(covariance[place, place])
        _walk(target, state, intercept, step, random)
    for row in range(target.columns, len(state.weights) if target.block == 1 else 0):
        place, step = (row - target.columns) % size, np.zeros(size)
        precision = target.prior_precisions[row, place]
        for session in range(sessions):
            precision += state.features[row, session] ** 2 * state.hessians[place, place, session]
        step[place] = 1 / math.sqrt(precision)
        _walk(target, state, row, step, random)


@subroutine()
def _walk(
    target: Target,
    state: State,
    row: int | np.intp,
    direction: np.ndarray,
    random: np.random.Generator,
) -> None:
    """Propose to move one feature's weights by a random multiple of a direction."""
    length = random.uniform(*_WALK_LENGTHS) * (1 if random.random() < 0.5 else -1)
    points, log_ratio = state.points.copy(), random.standard_exponential()
    for place in range(len(points)):
        step = length * direction[place]
        midway = state.weights[row, place] + step / 2 - target.prior_means[row, place]
        log_ratio -= target.prior_precisions[row, place] * midway * step
        for session in range(len(state.nll)):
            points[place, session] += step * state.features[row, session]
    terms = terms_of(target, points, False)
    for session in range(len(terms)):
        log_ratio += state.nll[session] - terms[session, 0]
    if log_ratio > 0:
        copy_into(state.points, points)
        for place in range(len(points)):
            state.weights[row, place] += length * direction[place]
        for session in range(len(terms)):
            state.nll[session] = terms[session, 0]


@subroutine()
def _newton(
    target: Target, weights: np.ndarray, features: np.ndarray, terms: np.ndarray
) -> tuple[bool, np.ndarray, np.ndarray]:
    """Whether the free weights' Hessian is positive definite, its factor, and Newton's step."""
    feature_of, parameter_of = target.free[0], target.free[1]
    count, size = len(feature_of), weights.shape[1]
    hessian, step = np.zeros((count, count)), np.empty(count)
    for entry in range(count):
        place = feature_of[entry], parameter_of[entry]
        hessian[entry, entry] = target.prior_precisions[place]
        step[entry] = hessian[entry, entry] * (target.prior_means[place] - weights[place])
    own, rows = np.empty(count), np.empty((size, count))
    for session in range(len(terms)):
        for entry in range(count):
            own[entry], parameter = features[feature_of[entry], session], parameter_of[entry]
            step[entry] -= own[entry] * terms[session, 1 + parameter]
            for other in range(size):
                rows[other, entry] = own[entry] * terms[session, 1 + (1 + parameter) * size + other]
        for entry in range(count):
            weight, parameter = own[entry], parameter_of[entry]
            for other in range(count):
                hessian[entry, other] += weight * rows[parameter, other]
    is_definite = factorise(hessian, count)
    solve(hessian, step, count)
    return is_definite, hessian, step


@subroutine(allocates=False)
def _log_posterior(target: Target, weights: np.ndarray, terms: np.ndarray) -> float:
    total, size = 0.0, weights.shape[1]
    for session in range(len(terms)):
        total -= terms[session, 0]
    for place in np.ndindex(weights.shape):
        total -= (
            target.prior_precisions[place] * (weights[place] - target.prior_means[place]) ** 2 / 2
        )
    for first in range(target.columns, len(weights), size):
        total += log_correlation_prior(weights[first : first + size], target.block)
        for row in range(1, target.block):  # the rest of the Jacobian, from covariance to factor
            total -= row * math.log(abs(weights[first + row, row]))
    return total


@subroutine(allocates=False)
def _log_proposal(
    step: np.ndarray, direction: float, factor: np.ndarray, newton: np.ndarray, kept: float
) -> float:
    total = 0.0
    for column in range(len(step)):
        whitened = 0.0
        for row in range(column, len(step)):
            whitened += factor[row, column] * (direction * step[row] - (1 - kept) * newton[row])
        total += math.log(factor[column, column]) - whitened**2 / (1 - kept**2) / 2
    return total
