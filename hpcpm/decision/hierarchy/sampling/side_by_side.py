"""Linear algebra on many small problems. The last axis numbers them, and fills the vector lanes."""

import math

import numpy as np

from hpcpm.compiling import subroutine


@subroutine()
def combine(weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """``weights.T @ vectors``, with no work for a weight of zero."""
    combined = np.zeros((weights.shape[1], vectors.shape[1]))
    for row in range(weights.shape[0]):
        for column in range(weights.shape[1]):
            weight = weights[row, column]
            if weight:
                for each in range(vectors.shape[1]):
                    combined[column, each] += weight * vectors[row, each]
    return combined


@subroutine()
def sandwich(left: np.ndarray, matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """``left.T @ matrix @ right`` for each matrix."""
    size, _, count = matrices.shape
    product = combine(left, matrices.reshape(size, size * count)).reshape(size, size, count)
    for row in range(size):
        copy_into(product[row], combine(right, product[row]))
    return product


@subroutine(allocates=False)
def copy_into(target: np.ndarray, vectors: np.ndarray) -> None:
    """``target[:] = vectors``, which takes numba seconds to compile."""
    for row in range(vectors.shape[0]):
        for each in range(vectors.shape[1]):
            target[row, each] = vectors[row, each]


@subroutine(allocates=False)
def add_into(target: np.ndarray, weight: float, vectors: np.ndarray) -> None:
    for row in range(vectors.shape[0]):
        for each in range(vectors.shape[1]):
            target[row, each] += weight * vectors[row, each]


@subroutine(allocates=False)
def add_dots(totals: np.ndarray, weight: float, left: np.ndarray, right: np.ndarray) -> None:
    """Add each pair of vectors' dot product, times the weight, to its total."""
    for row in range(left.shape[0]):
        for each in range(len(totals)):
            totals[each] += weight * left[row, each] * right[row, each]


@subroutine(allocates=False)
def factorise_plus_identity(matrices: np.ndarray) -> None:
    """Put the Cholesky factor of ``matrix + I`` in each semidefinite matrix's lower triangle."""
    size, _, count = matrices.shape
    for column in range(size):
        for row in range(column, size):
            for earlier in range(column):
                for each in range(count):
                    product = matrices[row, earlier, each] * matrices[column, earlier, each]
                    matrices[row, column, each] -= product
        for each in range(count):
            matrices[column, column, each] = math.sqrt(1 + matrices[column, column, each])
        for row in range(column + 1, size):
            for each in range(count):
                matrices[row, column, each] /= matrices[column, column, each]


@subroutine(allocates=False)
def solve_lower(factors: np.ndarray, vectors: np.ndarray) -> None:
    """Multiply each vector by the inverse of its factor."""
    size, count = vectors.shape
    for row in range(size):
        for earlier in range(row):
            for each in range(count):
                vectors[row, each] -= factors[row, earlier, each] * vectors[earlier, each]
        for each in range(count):
            vectors[row, each] /= factors[row, row, each]


@subroutine(allocates=False)
def solve_upper(factors: np.ndarray, vectors: np.ndarray) -> None:
    """Multiply each vector by the inverse of its factor's transpose."""
    size, count = vectors.shape
    for row in range(size - 1, -1, -1):
        for later in range(row + 1, size):
            for each in range(count):
                vectors[row, each] -= factors[later, row, each] * vectors[later, each]
        for each in range(count):
            vectors[row, each] /= factors[row, row, each]


@subroutine()
def times_upper(factors: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each vector, multiplied by its factor's transpose."""
    size, count = vectors.shape
    products = np.zeros((size, count))
    for row in range(size):
        for later in range(row, size):
            for each in range(count):
                products[row, each] += factors[later, row, each] * vectors[later, each]
    return products


@subroutine()
def take(vectors: np.ndarray, places: np.ndarray) -> np.ndarray:
    """``vectors[:, places]``."""
    taken = np.empty((len(vectors), len(places)))
    for row in range(len(vectors)):
        for each in range(len(places)):
            taken[row, each] = vectors[row, places[each]]
    return taken


@subroutine()
def sum_by(vectors: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The sum of each owner's vectors. Owners are counted from 0, in order."""
    sums = np.zeros((len(vectors), owners[-1] + 1))
    for row in range(len(vectors)):
        for each in range(len(owners)):
            sums[row, owners[each]] += vectors[row, each]
    return sums


@subroutine()
def standard_normals(size: int, count: int, random: np.random.Generator) -> np.ndarray:
    normals = np.empty((size, count))
    for row in range(size):
        for each in range(count):
            normals[row, each] = random.standard_normal()
    return normals
