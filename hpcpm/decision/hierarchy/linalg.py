"""Linear algebra on the top left corner of small matrices, where LAPACK's overhead would rule."""

import math

import numpy as np

from hpcpm.compiling import compiled, inlined


@inlined()
def factorise(matrix: np.ndarray, size: int) -> bool:
    """Put the Cholesky factor in the lower triangle. False if it isn't positive definite."""
    for column in range(size):
        pivot = matrix[column, column]
        for earlier in range(column):
            pivot -= matrix[column, earlier] ** 2
        if not 0 < pivot < math.inf:
            return False
        matrix[column, column] = math.sqrt(pivot)
        scale = 1 / matrix[column, column]
        for row in range(column + 1, size):
            entry = matrix[row, column]
            for earlier in range(column):
                entry -= matrix[row, earlier] * matrix[column, earlier]
            matrix[row, column] = entry * scale
    return True


@inlined()
def solve(factor: np.ndarray, vector: np.ndarray, size: int) -> None:
    """Multiply ``vector`` by the inverse of the matrix that has this Cholesky factor."""
    for row in range(size):
        entry = vector[row]
        for earlier in range(row):
            entry -= factor[row, earlier] * vector[earlier]
        vector[row] = entry / factor[row, row]
    for row in range(size - 1, -1, -1):
        entry = vector[row] = vector[row] / factor[row, row]
        for earlier in range(row):
            vector[earlier] -= factor[row, earlier] * entry


@inlined()
def inverse_form(factor: np.ndarray, sides: np.ndarray, size: int, out: np.ndarray) -> None:
    """``out = sides' inverse(matrix) sides``, from the matrix's factor. Overwrites ``sides``."""
    for row in range(size):
        for earlier in range(row):
            weight = factor[row, earlier]
            for column in range(size):
                sides[row, column] -= weight * sides[earlier, column]
        scale = 1 / factor[row, row]
        for column in range(size):
            sides[row, column] *= scale
    for row in range(size):
        for column in range(row + 1):
            entry = 0.0
            for inner in range(size):
                entry += sides[inner, row] * sides[inner, column]
            out[row, column] = out[column, row] = entry


@compiled()
def invert(matrix: np.ndarray, size: int, inverse: np.ndarray) -> float:
    """Fill ``inverse``. Returns half the log determinant, or NaN if it isn't positive definite."""
    factor, sides = np.empty((size, size)), np.zeros((size, size))
    for row in range(size):
        for column in range(size):
            factor[row, column] = matrix[row, column]
    if not factorise(factor, size):
        return math.nan
    half = 0.0
    for row in range(size):
        sides[row, row] = 1.0
        half += math.log(factor[row, row])
    inverse_form(factor, sides, size, inverse)
    return half


def semidefinite(matrices: np.ndarray, floor: float = 0) -> np.ndarray:
    """Symmetric matrices with each eigenvalue that is under the floor raised to it."""
    values, vectors = np.linalg.eigh(matrices)
    return vectors * values.clip(floor)[..., None, :] @ vectors.mT
