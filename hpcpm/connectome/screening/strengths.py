"""Network strengths: each subject's sum over the selected edges."""

import math
import threading

import numpy as np

from hpcpm.compiling import kernel
from hpcpm.connectome.screening.selection_codes import TILE, WORD, as_flags
from hpcpm.connectome.screening.simd import (
    ROWS_AHEAD,
    STRIP_LANES,
    SUBJECT_LANES,
    add_rows,
    aligned_zeros,
    list_bits,
    padded,
    prefetch_strip,
)

# At the usual thresholds, few words have more selected edges of one sign.
_LIKELY_IN_A_WORD = 4
# How early rows are fetched from memory.
_EDGES_AHEAD, _SUMS_AHEAD = 12, 4


class StrengthBuffer(threading.local):
    """Each thread's memory for its Strengths, one at a time, because fresh pages are slow."""

    _memory = np.empty(0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StrengthBuffer, ()

    def zeros(self, *shape: int) -> np.ndarray:
        if len(self._memory) < (size := math.prod(shape)):
            self._memory = np.empty(0)  # or both would be held
            self._memory = aligned_zeros((size,), float)
        else:
            self._memory[:size] = 0
        return self._memory[:size].reshape(shape)


class Strengths:
    """Running sums over slabs of edges.

    They are float64 sums of float32 values, so they hardly round, and ties stay ties.
    """

    def __init__(
        self, folds: int, columns: int, levels: int, subjects: int, buffer: StrengthBuffer
    ) -> None:
        # An edge is added only at the strictest level that it passes.
        self._sums = buffer.zeros(folds, columns, levels, 2, padded(subjects, SUBJECT_LANES))
        self._counts = np.zeros((folds, columns, levels, 2), np.int64)

    def add(self, values: np.ndarray, selected: np.ndarray, first_fold: int = 0) -> None:
        """Add edges (edge, subject), as a Selector chose them for the folds from this one on."""
        counts = np.zeros_like(self._counts)
        in_any_sum = np.zeros((len(selected), TILE // WORD), np.int64)
        most = selected[:, :, :, 0, 0].size * WORD + _LIKELY_IN_A_WORD + ROWS_AHEAD
        members = np.empty(most, np.uint16)  # few of its pages are ever touched
        scratch = np.empty((2, in_any_sum.size), np.int64)
        _list_members(selected, scratch, counts[first_fold:], members, in_any_sum.ravel())
        self._counts += counts
        rows, used = np.flatnonzero(counts), as_flags(in_any_sum, len(values))
        strip = aligned_zeros((len(values), STRIP_LANES), np.float32)
        sums = self._sums.reshape(counts.size, -1)
        _add_members(
            values, np.flatnonzero(used), members, counts.ravel()[rows], rows, 1.0, strip, sums
        )

    def finish(self) -> None:
        """Let each level take in the edges of the stricter ones. Nothing may be added after."""
        for bands in self._sums, self._counts:
            for level in reversed(range(bands.shape[2] - 1)):
                bands[:, :, level] += bands[:, :, level + 1]

    def of(self, fold: int) -> np.ndarray:
        """(column, level, sign, subject), with padding after the last subject."""
        return self._sums[fold]

    def edge_counts(self, fold: int) -> np.ndarray:
        """(column, level, sign)"""
        return self._counts[fold]


@kernel(reorder_sums=True)
def _list_members(
    selected: np.ndarray,
    scratch: np.ndarray,
    counts: np.ndarray,
    members: np.ndarray,
    in_any_sum: np.ndarray,
) -> None:
    """Fill in each sum's ``counts`` (fold, column, level, sign), and its edges, sum after sum."""
    tiles, folds, columns, levels, signs, _ = selected.shape
    words, places, listed = scratch[0], scratch[1], 0
    for fold, column, level, sign in np.ndindex(folds, columns, levels, signs):
        first, found = listed, np.uintp(0)
        for tile in range(tiles):
            own = selected[tile, fold, column]
            for word in range(TILE // WORD):
                bits = own[level, sign, word]
                if level + 1 < levels:
                    bits &= ~own[level + 1, sign, word]
                words[found], places[found] = bits, tile * (TILE // WORD) + word
                found += np.uintp(bits != 0)  # most are empty, and a branch couldn't be foreseen
        for word in range(found):
            in_any_sum[places[word]] |= words[word]
            listed = list_bits(words[word], places[word] * WORD, _LIKELY_IN_A_WORD, members, listed)
        counts[fold, column, level, sign] = listed - first


@kernel(reorder_sums=True)
def _add_members(
    values: np.ndarray,
    used: np.ndarray,
    members: np.ndarray,
    lengths: np.ndarray,
    rows: np.ndarray,
    weight: float,
    strip: np.ndarray,
    sums: np.ndarray,
) -> None:
    # A strip of a few subjects stays in the L2 cache while every sum takes its rows.
    subjects = values.shape[1]
    for start in range(0, subjects, STRIP_LANES):
        for place, edge in enumerate(used):
            prefetch_strip(values, used[min(place + _EDGES_AHEAD, len(used) - 1)], start)
            part = values[edge, start:]
            for lane in range(min(STRIP_LANES, subjects - start)):
                strip[edge, lane] = part[lane]
        first = 0
        for place, length in enumerate(lengths):
            prefetch_strip(sums, rows[min(place + _SUMS_AHEAD, len(rows) - 1)], start)
            add_rows(strip, members[first : first + length], weight, sums, rows[place], start)
            first += length
