"""What a chain samples, and where it stands, as the compiled moves read them."""

import math
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import subroutine
from hpcpm.decision.compiler.evaluation import Likelihood, evaluate


class Target(NamedTuple):
    """The data and the priors. It holds addresses, so it stays in-process."""

    value: Likelihood
    derivatives: Likelihood
    sessions: np.ndarray  # (session,), places in the likelihoods' rows
    subject_of: np.ndarray  # (session,)
    firsts: np.ndarray  # (subject,), each one's first session
    columns: int  # of the design
    #: The parameters that may be correlated come in blocks of this many: one, or all.
    block: int
    #: (2, weight): the feature and the parameter of each weight that isn't always zero.
    free: np.ndarray
    #: (feature, parameter): the normal part of the weights' prior.
    prior_means: np.ndarray
    prior_precisions: np.ndarray


class State(NamedTuple):
    """The moves change all but the surrogates, in place."""

    weights: np.ndarray  # (feature, parameter)
    features: np.ndarray  # (feature, session)
    points: np.ndarray  # (parameter, session)
    nll: np.ndarray  # (session,)
    #: The surrogates' Hessians (parameter, parameter, session), and their gradients at zero.
    hessians: np.ndarray
    gradients: np.ndarray


@subroutine()
def level_of(target: Target, state: State, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of a level's weights and normals. Level 0 is the sessions', and 1 the subjects'."""
    size = len(state.points)
    first = target.columns + level * size
    return state.weights[first : first + size], state.features[first : first + size]


@subroutine()
def terms_of(target: Target, points: np.ndarray, derivatives: bool) -> np.ndarray:
    """``evaluate`` at points (parameter, session). A point with no likelihood is impossible."""
    size, count = points.shape
    terms = np.empty((count, 1 + derivatives * (size + size**2)))
    likelihood = target.derivatives if derivatives else target.value
    evaluate(likelihood, target.sessions, transposed(points), np.arange(count), terms)
    for session in range(count):
        if not math.isfinite(terms[session, 0]):
            terms[session, 0] = math.inf
    return terms


@subroutine()
def transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy, so that each helper is compiled for one layout alone."""
    copy = np.empty((matrix.shape[1], matrix.shape[0]))
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            copy[column, row] = matrix[row, column]
    return copy
