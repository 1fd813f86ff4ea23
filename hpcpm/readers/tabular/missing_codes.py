"""Numbers that stand for a missing answer, told from scores by where they lie in their column.

A code is sure only where a true score would hardly ever land on it. A value that could be either
is doubtful, and the user is asked. ``benchmarks/missing_codes.py`` measures both kinds of error.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np


def _signed(*codes: int) -> frozenset[float]:
    return frozenset([*codes, *(-code for code in codes)])


NINES = _signed(99, 999, 9999, 99999)
_BIOBANK_LONG, _BIOBANK_SHORT = frozenset([-121.0, -818.0]), frozenset([-1.0, -3.0])
#: With ABCD's and UK Biobank's. One of these may be taken for a code even if it stands alone.
USUAL_CODES = NINES | _BIOBANK_LONG | _signed(555, 777, 888)
_LONG_CODES = (
    USUAL_CODES
    | _signed(77, 88, 97, 98, 313, 996, 997, 998, 9997, 9998)
    | _signed(*(digit * ones for digit in range(2, 9) for ones in (111, 1111, 11111)))
)
_SMALL_NEGATIVES = frozenset(np.arange(-10.0, 0))
_BIOBANK_FIELD = re.compile(r"\d+-\d+\.\d+|f\.\d+\.\d+\.\d+|n_\d+_\d+_\d+|p\d+_i\d(_a\d+)?")
# So many answers at a scale's last value show that it ends there.
_AT_THE_END = 10
# A short code beside a scale is suspected only in up to this share of the answers.
_RARE = 0.15
# So many of the scores' own steps make a gap that one can see.
_APART = 3
# A value's reach is how many times further from the median it lies than the last score does.
# At these we ask about a code that repeats, a lone code that studies use, and any lone code.
_REPEATED_REACH, _USUAL_REACH, _UNUSUAL_REACH = 1.5, 3, 10
# At these a lone code is sure: a run of nines, and any other that studies use.
_SURE_NINES_REACH, _SURE_REACH = 2, 30
# Any value is asked about if it lies so many lengths of a short scale beyond its end.
_SCALE_LENGTHS = 10
# The odds against a gap in true scores, beyond which we ask.
_TELLING_ODDS = 1000
# A negative that studies seldom use as a code needs so many times the log of those odds.
_UNUSUAL_EVIDENCE = 3


class Codes(NamedTuple):
    sure: frozenset[float]
    doubtful: frozenset[float]


def find_codes(columns: Mapping[str, np.ndarray]) -> dict[str, Codes]:
    """Each column's codes. What was found in one column needs less evidence in the others."""
    found = {name: _codes_in(numbers) for name, numbers in columns.items()}
    known = {code for codes in found.values() for code in codes.sure}
    suspects = known.union(*(codes.doubtful for codes in found.values()))
    if suspects & _BIOBANK_SHORT or sum(map(_hints_at_biobanks, columns.values())) > 1:
        suspects |= _BIOBANK_SHORT
    for name, numbers in columns.items():
        if np.isin(numbers, list(suspects - found[name].sure)).any():
            found[name] = _codes_in(numbers, known, suspects)
        is_field = bool(_BIOBANK_FIELD.fullmatch(name))
        if is_field or known & _BIOBANK_LONG:
            found[name] = _with_biobanks(found[name], numbers, is_field)
    return found


def _hints_at_biobanks(numbers: np.ndarray) -> bool:
    """Whether a rare -1 or -3 lies apart. In a small table, that tells only in several columns."""
    negatives = set(numbers[numbers < 0].tolist())
    if not negatives or not negatives <= _BIOBANK_SHORT:
        return False
    gaps = _gaps(*np.unique(numbers[np.isfinite(numbers)], return_counts=True))
    return any(gap.could_be_code() and gap.code < 0 and gap.steps() >= _APART for gap in gaps)


def _with_biobanks(codes: Codes, numbers: np.ndarray, is_field: bool) -> Codes:
    """UK Biobank's -1 and -3 may lie right beside a scale. Its -7 and -10 are answers."""
    negatives = frozenset(numbers[numbers < 0].tolist()) - codes.sure
    if not negatives <= _SMALL_NEGATIVES or not (is_field or negatives <= _BIOBANK_SHORT):
        return codes
    sure = negatives & _BIOBANK_SHORT if is_field or negatives <= codes.doubtful else frozenset()
    return Codes(codes.sure | sure, (codes.doubtful | negatives) - sure)


def _codes_in(
    numbers: np.ndarray, known: Collection[float] = (), suspects: Collection[float] = ()
) -> Codes:
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    sure: set[float] = set()
    doubtful: set[float] = set()
    for gap in _gaps(values, counts):
        if gap.is_sure(known):
            sure.update(gap.beyond)
        elif gap.is_doubtful() or (gap.code in suspects and gap.could_be_code()):
            doubtful.update(gap.beyond)
    if doubtful & _SMALL_NEGATIVES:  # then those beside the scale may be codes too
        doubtful.update(values[values < 0].tolist())
    return Codes(frozenset(sure), frozenset(doubtful - sure))


def _gaps(values: np.ndarray, counts: np.ndarray) -> Iterator["_Gap"]:
    """At each end, the gap before the last value, and before each of a last run of codes."""
    for sign in (1, -1) if len(values) else ():
        # The other end's long codes are no scores, and would move the median.
        outward, weights = sign * values[::sign], counts[::sign]
        while len(outward) and outward[0] < 0 and sign * outward[0] in _LONG_CODES:
            outward, weights = outward[1:], weights[1:]
        short = _SMALL_NEGATIVES | ({7, 8, 9} if 9 in values else set())
        for cut in reversed(range(len(outward))):
            code = sign * outward[cut]
            is_listed = outward[cut] > 0 and (code in _LONG_CODES or code in short)
            if is_listed or cut == len(outward) - 1:
                yield _Gap(sign, outward, weights, cut, is_listed)
            if not is_listed:
                break


class _Gap:
    """Between a column's scores and the values beyond them. All are signed so that out is up."""

    def __init__(
        self, sign: int, values: np.ndarray, counts: np.ndarray, cut: int, is_listed: bool
    ) -> None:
        self.scores, self.counts, self.is_listed = values[:cut], counts[:cut], is_listed
        #: As they are in the column, the nearest first.
        self.beyond: list[float] = (sign * values[cut:]).tolist()
        self.code, self.place = self.beyond[0], values[cut]
        self.is_long = is_listed and self.code in _LONG_CODES
        self.answers = int(counts[cut:].sum())
        self.is_rare = self.answers <= _RARE * counts.sum()

    def is_sure(self, known: Collection[float]) -> bool:
        if not self.is_long:
            return False
        if not len(self.scores):
            return self.code <= -99 or (self.code > 99 and self.code in known)
        if not self._is_far_out():
            return False
        if self.answers > 1 or self.code in known:
            return True
        # One value alone could be the end of a long tail, so a longer tail takes more reach.
        least = _SURE_NINES_REACH if self.code in NINES else _SURE_REACH
        if self.code not in (USUAL_CODES if len(self.scores) > 1 else NINES):
            return False
        return self._reach() >= max(least, self._tail() ** 2 / 2)

    def is_doubtful(self) -> bool:
        if self.is_long and len(self.scores):
            if self.answers > 1:
                return self._is_far_out() or (self._reach() >= _REPEATED_REACH and self._is_piled())
            if self.code in USUAL_CODES:
                return self._is_far_out() or (
                    self._reach() >= _USUAL_REACH and self.place >= 2 * self.scores[-1]
                )
            return self._is_far_out() and self._reach() >= _UNUSUAL_REACH
        if len(self.scores) < 2:
            return False
        if not self.is_listed:
            return self._ends_a_scale() and self.steps() >= _SCALE_LENGTHS * len(self.scores)
        if self.code > 0:
            return self.is_rare and (
                self._is_piled() or (self._ends_a_scale() and self.steps() >= _APART)
            )
        return self._is_below_zero_alone()

    def could_be_code(self) -> bool:
        """Enough, for a value that looks like a code in another column."""
        if self.is_long:
            return bool(len(self.scores) and self._reach() >= _REPEATED_REACH)
        return self.is_listed and self.is_rare and self.code < 0 and self.scores[-1] <= 0

    def _ends_a_scale(self) -> bool:
        return self.counts[-1] >= _AT_THE_END and bool((np.diff(self.scores) == 1).all())

    def _is_far_out(self) -> bool:
        """Many times the last score. Scores often come near 99, and hardly ever near -999."""
        times = 10 if 0 < self.code < 100 else 2 if self.code <= -999 else 3
        return bool(self.place >= times * self.scores[-1])

    def _is_piled(self) -> bool:
        """A score is no likelier to land here than on each of the gap's empty steps."""
        steps = self.steps()
        return steps >= 2 and self.answers * np.log(steps) >= np.log(_TELLING_ODDS)

    def _is_below_zero_alone(self) -> bool:
        """Whether a gap parts -1, -3 and the like from a scale that isn't signed."""
        is_signed = -2 in self.beyond and abs(self.beyond[-1] - self.scores[0]) <= 1
        # UK Biobank's -1 lies right beside a scale from 0, so that only its -3 shows.
        if is_signed or not set(self.scores[self.scores > 0]) <= {1}:
            return False
        codes = set(self.beyond) - _LONG_CODES
        is_usual, skips_zero = codes <= {-1, -3, -9}, self.scores[-1] < 0 and self.steps() >= 2
        is_plain = codes == _BIOBANK_SHORT or (is_usual and self._ends_a_scale())
        if skips_zero and self.is_rare and is_plain:
            return True
        # What the gap would hold if the counts ran smoothly from one side of it to the other.
        expected = (self.steps() - 1) * np.sqrt(self.answers * self.counts[-1])
        if self.answers == 1 and not (is_usual and self._reach() >= self._tail() / 2):
            return False  # it could be the end of a long tail
        is_telling = expected >= np.log(_TELLING_ODDS) * (1 if is_usual else _UNUSUAL_EVIDENCE)
        return is_telling and (self.is_rare or self.steps() >= _APART)

    def _step(self) -> float:
        """How far apart the last few scores are."""
        return float(np.diff(self.scores[-4:]).mean()) if len(self.scores) > 1 else 1

    def steps(self) -> float:
        """How wide the gap is."""
        return (self.place - self.scores[-1]) / self._step()

    def _quantile(self, share: float) -> float:
        total = np.cumsum(self.counts)
        return self.scores[np.searchsorted(total, share * total[-1])]

    def _reach(self) -> float:
        """How many times further from the median the value lies than the last score does."""
        median = self._quantile(0.5)
        return (self.place - median) / max(self.scores[-1] - median, self._step())

    def _tail(self) -> float:
        """How many times further from the median the last score lies than the quartile does."""
        start = self._quantile(0.5) - np.diff(self.scores).min(initial=1)
        return (self.scores[-1] - start) / (self._quantile(0.75) - start)
