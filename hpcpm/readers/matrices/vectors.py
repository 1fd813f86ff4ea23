"""A matrix's triangle, written as a vector.

With its diagonal, a triangle has the length of one with a node more. Read as that, every edge lies
between the wrong nodes. The diagonal's places are then those of neighbouring nodes' edges, which
are stronger than the rest in real data. So being high is no sign of a diagonal: being alike is.
"""

import functools

import numpy as np

from hpcpm.errors import InputError

#: Tools that clip r just below 1 leave this much on the diagonal, or more: it is the z of 0.995.
LEAST_Z_OF_ONE = 3
# Fewer places could be alike by chance.
_FEWEST_PLACES = 4
# So many later vectors are held against the first, in case that was an odd one.
_COMPARED = 20
# A few places may differ, as a flat node's does, and a few edges may look like them.
_NEARLY_ALL, _HARDLY_MORE = 0.9, 1.1
_NILEARN_SCALE = 2**0.5  # by which it divides the diagonal
# Text may have been rounded to four decimals.
_ROUNDING = 1e-4
# A slightly larger diagonal gives singular or rounded covariances a Cholesky factor too.
_INFLATION = 1.001
# An empty diagonal is suspected where edges would be so empty less often than this.
_BY_CHANCE = 1e-3


@functools.lru_cache(maxsize=2)
def _places(nodes: int, order: str, offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the edges lie in the vector, and where the diagonal does."""
    pairs = np.triu_indices(nodes, offset) if order == "upper" else np.tril_indices(nodes, -offset)
    places = np.full((nodes, nodes), -1)
    places[pairs] = places[pairs[::-1]] = np.arange(len(pairs[0]))
    return places[np.triu_indices(nodes, 1)], places.diagonal().copy()


class VectorReader:
    """Parts each vector's edges from its diagonal. What the first one shows holds for the rest."""

    def __init__(
        self, order: str | None, diagonal: bool | None, measure: str | None, atlas_size: int | None
    ) -> None:
        self.order, self.given = order, diagonal
        self.measure, self.atlas_size = measure, atlas_size
        self.has_diagonal = bool(diagonal)
        self._first, self._compared = np.empty(0), 0

    def __call__(self, vector: np.ndarray, nodes: int, label: str) -> tuple[np.ndarray, np.ndarray]:
        """The edges and the diagonal of a vector that would have ``nodes`` without one."""
        if self.order is None:
            raise InputError(
                f"{label} is a vector, which doesn't show the order of its edges. Pass "
                "edge_order='upper' (numpy.triu_indices, or MATLAB's squareform), or "
                "edge_order='nilearn' (the lower triangle by rows, or MATLAB's triu mask)."
            )
        edge_places, diagonal_places = _places(nodes - 1, self.order, offset=0)
        if self.given is None and len(diagonal_places) >= _FEWEST_PLACES:
            self._judge(vector, edge_places, diagonal_places, label)
        if not self.has_diagonal:
            return vector.take(_places(nodes, self.order, offset=1)[0]), np.full(nodes, np.nan)
        diagonal = vector[diagonal_places]
        diagonal[np.abs(diagonal - 1 / _NILEARN_SCALE) < _ROUNDING] = 1
        diagonal[np.abs(diagonal - np.arctanh(1 / _NILEARN_SCALE)) < _ROUNDING] = np.inf
        return vector.take(edge_places), diagonal

    def _judge(
        self, vector: np.ndarray, edge_places: np.ndarray, diagonal_places: np.ndarray, label: str
    ) -> None:
        diagonal, nodes = vector[diagonal_places], len(diagonal_places)
        if len(vector) != len(self._first):
            is_evident = _is_evidently_diagonal(diagonal, vector)
            doubt = "" if is_evident else self._why_it_may_be_there(diagonal, vector[edge_places])
            if doubt and self.atlas_size not in (nodes, nodes + 1):
                raise _question(label, doubt, nodes)
            self.has_diagonal = is_evident or (bool(doubt) and self.atlas_size == nodes)
            self._first = vector.copy()
        elif not self.has_diagonal and self.atlas_size != nodes + 1 and self._compared < _COMPARED:
            self._compared += 1
            if _is_evidently_diagonal(diagonal, vector):
                raise _question(label, "its places are alike, but not the first subject's", nodes)
            is_same = (diagonal == self._first[diagonal_places]) & (diagonal != 0)
            if is_same.mean() > _NEARLY_ALL and (vector == self._first).mean() < 0.5:
                raise _question(label, "its places hold just what the first subject's do", nodes)

    def _why_it_may_be_there(self, diagonal: np.ndarray, edges: np.ndarray) -> str:
        """Why a diagonal whose places aren't alike may be there all the same."""
        is_nilearns = self.order == "nilearn"
        if is_nilearns and self.measure == "other" and (edges < 0).any():
            return "nilearn keeps it by default, and in tangent space it looks like any edge"
        if not (np.abs(diagonal) > 0).any():
            return "its places are all empty" if _is_unlikely(diagonal, edges) else ""
        is_other = self.measure == "other" or (self.measure is None and diagonal.max() > 1)
        if not (is_other and len(diagonal) > _FEWEST_PLACES + 1 and (diagonal > 0).all()):
            return ""
        matrix = np.diag(diagonal * (_NILEARN_SCALE if is_nilearns else 1) * _INFLATION)
        matrix.T[np.triu_indices(len(diagonal), 1)] = edges
        try:
            np.linalg.cholesky(np.nan_to_num(matrix))  # which reads the lower triangle
        except np.linalg.LinAlgError:
            return ""
        return "with it, the values are a matrix of covariances"


def _question(label: str, doubt: str, nodes: int) -> InputError:
    return InputError(
        f"Can't tell whether {label} holds its diagonal: {doubt}. Pass diagonal=True if there are "
        f"{nodes:,} nodes, or diagonal=False if there are {nodes + 1:,}."
    )


def _is_unlikely(empty_diagonal: np.ndarray, edges: np.ndarray) -> bool:
    """Whether so many places would hardly be empty by chance."""
    return (1 - (np.abs(edges) > 0).mean()) ** len(empty_diagonal) < _BY_CHANCE


def _is_evidently_diagonal(diagonal: np.ndarray, vector: np.ndarray) -> bool:
    """Whether most of these places hold one value, or the z of 1, and hardly any other does."""
    filled = diagonal[np.abs(diagonal) > 0]  # a flat node has 0 or NaN
    if not filled.size:
        return bool((np.abs(vector) > 0).mean() > 0.5)
    if 2 * len(filled) <= len(diagonal):
        return False
    usual = np.sort(filled)[len(filled) // 2]
    most = _HARDLY_MORE * len(diagonal)
    if filled.min() > LEAST_Z_OF_ONE and (vector > LEAST_Z_OF_ONE).sum() < most:
        return True
    is_of_one = np.isclose(usual, [1, 1 / _NILEARN_SCALE, np.inf], atol=_ROUNDING).any()
    least = len(diagonal) // 2 + 1 if is_of_one else max(_NEARLY_ALL * len(filled), _FEWEST_PLACES)
    if np.isclose(filled, usual).sum() < least:
        return False
    return bool(np.isclose(vector, usual).sum() < most)
