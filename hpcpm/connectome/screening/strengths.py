"""Network strengths: each subject's sum over the selected edges."""

import numpy as np

from hpcpm.compiling import kernel
from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.connectome.screening.selection_codes import TILE, WORD, as_flags
from hpcpm.connectome.screening.simd import (
    SUBJECT_LANES,
    aligned_zeros,
    clear,
    list_bits,
    padded,
    prefetch,
)
from hpcpm.connectome.screening.strips import MEMBERS_AHEAD, STRIP_LANES, Lists, add_lists

# At the usual thresholds, few words have more selected edges of one sign.
_LIKELY_IN_A_WORD = 4
# How early a column's bits are fetched from memory.
_COLUMNS_AHEAD = 4


class Strengths:
    """Running sums over slabs of edges.

    They are float64 sums of float32 values, so they hardly round, and ties stay ties.
    """

    def __init__(
        self, folds: int, columns: int, levels: int, subjects: int, scratch: Scratch
    ) -> None:
        shape = folds, columns, levels, 2, padded(subjects, SUBJECT_LANES)
        self._sums = scratch.empty("sums", shape, float)
        clear(self._sums)
        # By band: each edge counts only at the strictest level that it passes, the strictest first.
        self._counts = np.zeros((folds, columns, 2, levels), np.int64)

    def add(self, values: np.ndarray, selected: np.ndarray, first_fold: int = 0) -> None:
        """Add edges (edge, subject), as a Selector chose them for the folds from this one on."""
        counts = np.zeros_like(self._counts)
        in_any_sum = np.zeros((len(selected), TILE // WORD), np.int64)
        most = selected[:, :, :, 0, 0].size * WORD + _LIKELY_IN_A_WORD + MEMBERS_AHEAD
        members = np.empty(most, np.uint16)  # few of its pages are ever touched
        scratch = np.empty((2, in_any_sum.size), np.int64)
        _list_members(selected, scratch, counts[first_fold:], members, in_any_sum.ravel())
        self._counts += counts
        lengths = counts.reshape(-1, counts.shape[-1])
        networks = np.flatnonzero(lengths @ np.ones(lengths.shape[1], np.int64))
        lists = Lists(
            *np.divmod(networks, 2),
            np.append(0, lengths.take(networks, axis=0).cumsum()),
            members,
            np.flatnonzero(as_flags(in_any_sum, len(values))),
        )
        strip = aligned_zeros((len(values), STRIP_LANES), np.float32)
        add_lists(values, lists, 1.0, strip, self._sums.reshape(-1, *self._sums.shape[2:]))

    def of(self, fold: int) -> np.ndarray:
        """(column, level, sign, subject), with padding after the last subject."""
        return self._sums[fold]

    def edge_counts(self, fold: int) -> np.ndarray:
        """(column, level, sign)"""
        return self._counts[fold].cumsum(axis=-1)[..., ::-1].mT


@kernel(reorder_sums=True)
def _list_members(
    selected: np.ndarray,
    scratch: np.ndarray,
    counts: np.ndarray,
    members: np.ndarray,
    in_any_sum: np.ndarray,
) -> None:
    """Fill in ``counts`` (fold, column, sign, band), and each one's edges in that order."""
    tiles, folds, columns, levels, signs, _ = selected.shape
    words, places, listed = scratch[0], scratch[1], 0
    for fold, column, sign, band in np.ndindex(folds, columns, signs, levels):
        level, first, found = levels - 1 - band, listed, np.uintp(0)
        for tile in range(tiles):
            prefetch(selected, (tile, fold, column + _COLUMNS_AHEAD, level, sign))
            own = selected[tile, fold, column]
            for word in range(TILE // WORD):
                bits = own[level, sign, word]
                if band:
                    bits &= ~own[level + 1, sign, word]
                words[found], places[found] = bits, tile * (TILE // WORD) + word
                found += np.uintp(bits != 0)  # most are empty, and a branch couldn't be foreseen
        for word in range(found):
            in_any_sum[places[word]] |= words[word]
            listed = list_bits(words[word], places[word] * WORD, _LIKELY_IN_A_WORD, members, listed)
        counts[fold, column, sign, band] = listed - first
