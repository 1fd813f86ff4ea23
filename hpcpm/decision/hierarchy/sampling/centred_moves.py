"""Draws of the population with every point held. They mix well where the data are strong."""

import math

import numpy as np

from hpcpm.compiling import subroutine
from hpcpm.decision.hierarchy.linalg import factorise, invert, solve
from hpcpm.decision.hierarchy.sampling.side_by_side import (
    add_into,
    combine,
    copy_into,
    factorise_plus_identity,
    solve_lower,
    solve_upper,
    standard_normals,
    sum_by,
    take,
)
from hpcpm.decision.hierarchy.sampling.state import State, Target, level_of, transposed

#: Correlations have the prior of Lewandowski, Kurowicka and Joe (2009), with this shape.
LKJ_SHAPE = 2


@subroutine()
def move_centred(target: Target, state: State, random: np.random.Generator) -> None:
    """Draw the coefficients with the normals integrated out, then the normals, then each SD."""
    levels = (len(state.weights) - target.columns) // len(state.points)
    _draw_coefficients(target, state, levels, random)
    own_weights, own = level_of(target, state, 0)
    residuals, unmixing = state.points.copy(), _inverse_upper(own_weights)
    columns = target.columns
    add_into(residuals, -1.0, combine(state.weights[:columns], state.features[:columns]))
    copy_into(own, combine(unmixing, residuals))
    if levels > 1:
        _draw_subjects(target, state, unmixing, random)
    for level in range(levels):
        weights, normals = level_of(target, state, level)
        distinct = take(normals, target.firsts) if level else normals
        precisions = target.prior_precisions[columns + level * len(weights)]
        change = _covariance_change(weights, distinct, precisions, target.block, random)
        copy_into(weights, combine(transposed(change), weights))
        copy_into(normals, combine(_inverse_upper(change), normals))


@subroutine()
def _draw_coefficients(
    target: Target, state: State, levels: int, random: np.random.Generator
) -> None:
    """A regression on independent parts: sessions about their subject's mean, and those means."""
    size, columns = len(state.points), target.columns
    count, scatters = columns * size, _scatters(target, state)
    precision, vector = np.zeros((count, count)), np.empty(count)
    for entry in range(count):
        precision[entry, entry] = target.prior_precisions[entry // size, entry % size]
        vector[entry] = precision[entry, entry] * target.prior_means[entry // size, entry % size]
    inverse = np.empty((size, size))
    for sessions, scatter in enumerate(scatters):
        if sessions and not scatter[0, 0]:  # no subject has so many
            continue
        covariance = np.zeros((size, size))
        for level in range(levels):
            weights = level_of(target, state, level)[0]
            add_into(covariance, float(sessions) if level else 1.0, combine(weights, weights))
        if math.isnan(invert(covariance, size, inverse)):
            return
        for entry in range(count):
            column, place = divmod(entry, size)
            for other in range(size):
                weight = inverse[place, other]
                vector[entry] += weight * scatter[column, columns + other]
                for across in range(columns):
                    precision[entry, across * size + other] += weight * scatter[column, across]
    if factorise(precision, count):
        add_noise(vector, precision, 1.0, random)
        solve(precision, vector, count)
        copy_into(state.weights, vector.reshape(columns, size))


@subroutine()
def _scatters(target: Target, state: State) -> np.ndarray:
    """(part, column, column + parameter): the design's products with itself and the points.

    Part 0 is within subjects, and part n is between the subjects who have n sessions.
    """
    columns, subject_of = target.columns, target.subject_of
    sums = sum_by(state.features[:columns], subject_of)
    counts, most = sums[0], 0  # the intercept's sums count each subject's sessions
    for count in counts:
        most = max(most, int(count))
    scatters = np.zeros((most + 1, columns, columns + len(state.points)))
    for column in range(columns):
        for other in range(scatters.shape[2]):
            values = state.features[other] if other < columns else state.points[other - columns]
            for session, subject in enumerate(subject_of):
                mean = sums[column, subject] / counts[subject]
                deviation = state.features[column, session] - mean
                scatters[0, column, other] += deviation * values[session]
                scatters[int(counts[subject]), column, other] += mean * values[session]
    return scatters


@subroutine()
def add_noise(
    vector: np.ndarray, factor: np.ndarray, scale: float, random: np.random.Generator
) -> None:
    """Add noise whose covariance is scale squared times the matrix with this Cholesky factor."""
    for column in range(len(vector)):
        normal = scale * random.standard_normal()
        for row in range(column, len(vector)):
            vector[row] += factor[row, column] * normal


@subroutine()
def _draw_subjects(
    target: Target, state: State, unmixing: np.ndarray, random: np.random.Generator
) -> None:
    """Give subjects their share of the residuals, all of which the sessions' normals now hold."""
    own, (weights, shared) = level_of(target, state, 0)[1], level_of(target, state, 1)
    effects = combine(unmixing, transposed(weights))  # of a subject's normals on a session's
    counts, gram = sum_by(state.features[:1], target.subject_of), combine(effects, effects)
    size, subjects = len(own), counts.shape[1]
    factors = combine(gram.reshape(1, size * size), counts).reshape(size, size, subjects)
    factorise_plus_identity(factors)
    normals = combine(effects, sum_by(own, target.subject_of))
    solve_lower(factors, normals)
    add_into(normals, 1.0, standard_normals(size, subjects, random))
    solve_upper(factors, normals)
    copy_into(shared, take(normals, target.subject_of))
    add_into(own, -1.0, combine(transposed(effects), shared))


@subroutine()
def _covariance_change(
    weights: np.ndarray,
    normals: np.ndarray,
    precisions: np.ndarray,
    block: int,
    random: np.random.Generator,
) -> np.ndarray:
    """The triangular matrix by which to multiply a level's weights.

    Each block's covariance is proposed from an inverse Wishart, by Bartlett's decomposition. That
    leaves only its prior in the acceptance ratio.
    """
    (size, count), change = normals.shape, np.eye(len(normals))
    for first in range(0, size if count > block else 0, block):
        own = transposed(normals[first : first + block])
        scatter, bartlett = combine(own, own), np.zeros((block, block))
        if not factorise(scatter, block):
            continue
        for row in range(block):
            bartlett[row, row] = math.sqrt(random.chisquare(count - block + row))
            for column in range(row + 1, block):
                bartlett[row, column], scatter[row, column] = random.standard_normal(), 0.0
        proposal = change.copy()
        part = combine(transposed(_inverse_upper(bartlett)), transposed(scatter))
        for row in range(block):
            for column in range(block):
                proposal[first + row, first + column] = part[row, column]
        proposed = combine(transposed(proposal), weights)
        log_ratio = log_correlation_prior(proposed, block) - log_correlation_prior(weights, block)
        for place in range(first, first + block):
            for row in range(size):
                growth = proposed[row, place] ** 2 - weights[row, place] ** 2
                log_ratio -= precisions[place] * growth / 2
        if log_ratio + random.standard_exponential() > 0:
            change = proposal
    return change


@subroutine(allocates=False)
def log_correlation_prior(weights: np.ndarray, block: int) -> float:
    """What the LKJ prior, with the Jacobians that both kinds of move share, adds to a level's."""
    total = 0.0
    for place in range(1, block):
        variance = 0.0
        for row in range(place + 1):
            variance += weights[row, place] ** 2
        total += (block / 2 + LKJ_SHAPE - 1) * math.log(weights[place, place] ** 2 / variance)
    return total


@subroutine()
def _inverse_upper(matrix: np.ndarray) -> np.ndarray:
    inverse = np.zeros(matrix.shape)
    for column in range(len(matrix)):
        for row in range(column, -1, -1):
            entry = 1.0 if row == column else 0.0
            for later in range(row + 1, column + 1):
                entry -= matrix[row, later] * inverse[later, column]
            inverse[row, column] = entry / matrix[row, row]
    return inverse
