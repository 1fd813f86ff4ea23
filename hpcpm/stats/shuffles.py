"""Shuffles that move only subjects who are exchangeable under the null."""

from typing import Any

import numpy as np

from hpcpm.stats.strata import FEWEST_NEIGHBOURS, FEWEST_TO_SWAP, Traits, grouped, stratify
from hpcpm.stats.streams import generator

# Shuffles are drawn together, as many as stay in the CPU's cache.
_VALUES_AT_ONCE = 2**14


class Shuffler:
    """Moves whole families onto others of their stratum, and members within their family.

    Parameters
    ----------
    subjects : (subject,)
        Their positions, family by family, and the families stratum by stratum.
    sizes, strata : (family,)
        In that order. A stratum's families are of one size, and their members correspond.
    kinds : (subject,)
        In that order too, and increasing. Members of one kind may change places.
    """

    def __init__(
        self, subjects: np.ndarray, sizes: np.ndarray, strata: np.ndarray, kinds: np.ndarray
    ) -> None:
        self._subjects, self._sizes, self._strata, self._kinds = subjects, sizes, strata, kinds
        self._starts = np.cumsum(sizes) - sizes

    def orders(self, shuffles: range) -> np.ndarray:
        """Whose row each subject gets, (shuffle, subject). Shuffle 0 is the real data."""
        donors = np.empty((len(shuffles), count := len(self._subjects)), int)
        step = max(1, _VALUES_AT_ONCE // count)
        for some in (slice(first, first + step) for first in range(0, len(shuffles), step)):
            donors[some, self._subjects] = self._subjects[self._draw(shuffles[some])]
        donors[np.equal(shuffles, 0)] = np.arange(count)
        return donors

    def can_move(self, values: np.ndarray) -> bool:
        """Whether any shuffle changes these values, one for each subject."""
        values = values[self._subjects]
        in_first_family = self._places_in(np.searchsorted(self._strata, self._strata))
        first_of_kind = np.searchsorted(self._kinds, self._kinds)
        return bool(np.any(values != values[np.stack([in_first_family, first_of_kind])]))

    def _places_in(self, families: np.ndarray) -> np.ndarray:
        """Each member's counterpart in the family that is given for theirs."""
        offsets = np.repeat(self._starts[families] - self._starts, self._sizes, axis=-1)
        return np.arange(len(self._subjects)) + offsets

    def _draw(self, shuffles: range) -> np.ndarray:
        """Each one's donor as a place in ``subjects``, (shuffle, place)."""
        raise NotImplementedError


class PlainShuffler(Shuffler):
    """Swaps families that have as many members at each site. Members keep their order.

    ``families`` and ``sites`` are codes, and unrelated subjects each have a family of their own.
    """

    def __init__(self, seed: int, families: np.ndarray, sites: np.ndarray) -> None:
        self._seed = seed
        by_site = np.argsort(sites, kind="stable")
        members = [by_site[family] for family in grouped(families[by_site])]
        codes: dict[bytes, int] = {}
        strata = [codes.setdefault(sites[family].tobytes(), len(codes)) for family in members]
        members = [members[family] for family in np.argsort(strata, kind="stable")]
        sizes = np.array([len(family) for family in members])
        super().__init__(np.concatenate(members), sizes, np.sort(strata), np.arange(len(sites)))

    def _draw(self, shuffles: range) -> np.ndarray:
        keys = _random_keys(self._seed, "shuffle", shuffles, len(self._strata))
        return self._places_in(np.argsort(self._strata + keys, kind="stable"))


class RestrictedShuffler(Shuffler):
    """Swaps families whose members are alike, and within a family those who are neighbours.

    ``families`` and ``rows`` number the families and subjects of the whole study. Random sort keys
    are drawn for those numbers, so samples that differ by a few subjects share most of a shuffle.
    """

    def __init__(self, seed: int, families: np.ndarray, rows: np.ndarray, traits: Traits) -> None:
        neighbours = stratify(traits)
        by_family = np.lexsort((neighbours, families))
        _, starts, sizes = np.unique(families[by_family], return_index=True, return_counts=True)
        members, strata = [], np.empty(0, int)
        for size in np.unique(sizes):
            own = by_family[starts[sizes == size, None] + np.arange(size)]
            fewest = FEWEST_NEIGHBOURS if size == 1 else FEWEST_TO_SWAP
            stratum = stratify(traits.of_families(own), fewest)
            members.append(own[np.argsort(stratum, kind="stable")].ravel())
            strata = np.append(strata, len(strata) + np.sort(stratum))
        subjects = np.concatenate(members)
        is_new_kind = np.diff([families[subjects], neighbours[subjects]], prepend=-1).any(axis=0)
        super().__init__(subjects, np.sort(sizes), strata, np.cumsum(is_new_kind))
        self._seed, self._rows = seed, rows[subjects]
        self._families = families[subjects[self._starts]]

    def _draw(self, shuffles: range) -> np.ndarray:
        count = 1 + max(self._rows.max(), self._families.max())
        keys = _random_keys(self._seed, "restricted shuffle", shuffles, count, 3)
        first, second = (keys[..., which].take(self._families, axis=1) for which in (0, 1))
        places = _in_cycles(self._strata, first, second)
        if len(self._families) == len(self._subjects):
            return places
        within = np.argsort(self._kinds + keys[:, self._rows, 2], kind="stable")
        return np.take_along_axis(within, self._places_in(places), axis=1)


class QuickShuffler(RestrictedShuffler):
    """The same moves, for one sample and a statistic that may take only microseconds.

    A generator for each shuffle would take longer, so each has its own stretch of one stream.
    """

    def _draw(self, shuffles: range) -> np.ndarray:
        families, subjects = len(self._families), len(self._subjects)
        width = families if families == subjects else families + subjects
        stream: Any = generator(self._seed, "quick shuffles")
        stream.bit_generator.advance(shuffles.start * width)
        keys = stream.random((len(shuffles), width))
        places = np.argsort(self._strata + keys[:, :families])
        if families == subjects:
            return places
        within = np.argsort(self._kinds + keys[:, families:])
        return np.take_along_axis(within, self._places_in(places), axis=1)


def _random_keys(seed: int, purpose: str, shuffles: range, *shape: int) -> np.ndarray:
    """Uniform sort keys, (shuffle, *shape)."""
    return np.array([generator(seed, purpose, shuffle).random(shape) for shuffle in shuffles])


def _in_cycles(strata: np.ndarray, first_keys: np.ndarray, second_keys: np.ndarray) -> np.ndarray:
    """A uniform permutation of each stratum, which changes little if a unit is left out.

    Units queue by their first key, and each takes the next one's row. A new cycle begins wherever
    the second key is the lowest so far: at place k with chance 1 / k, as in Feller's coupling.
    Sorting alone would do, but one unit fewer would then shift all those after it.
    The keys and the permutations are (shuffle, unit).
    """
    queue = np.argsort(strata + first_keys, kind="stable")
    # Each stratum starts below all the earlier ones.
    keys = np.take_along_axis(second_keys, queue, axis=1) - strata
    begins = np.flatnonzero(keys == np.minimum.accumulate(keys, axis=1))
    following = np.arange(1, queue.size + 1)
    following[np.append(begins[1:], queue.size) - 1] = begins
    donors = np.empty_like(queue)
    np.put_along_axis(donors, queue, queue.take(following).reshape(queue.shape), axis=1)
    return donors
