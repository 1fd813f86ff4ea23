"""What a study's outcomes show of the chances behind them.

People see only the outcome of what they chose, so the rest has to be inferred. A study's chances
may be fixed, drift, reverse, or follow one schedule for everyone. Each of these ways is fitted to
the outcomes, as a hidden Markov chain. Every way that the outcomes don't rule out is
kept, so that none is taken for the truth by a narrow lead. A cell is an option with a chance.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from hpcpm.compiling import inlined, kernel
from hpcpm.decision.hierarchy.population import spans

# A way is ruled out if another is likelier by this much in logs, which is 150 times.
_MARGIN = 5
# A task's usual way is only roughly a chain, so it is given this much more for each outcome.
_MARGIN_PER_OUTCOME = 1e-3
# The ways are compared on so many trials. More are taken for as long as several ways are left, or
# the usual one trails by this share of its margin.
_TRIALS_TO_COMPARE, _DOUBTFUL = (5_000, 20_000, 80_000), 0.25
# How many chances a drifting one can have between its bounds, and a shared one from 0 to 1.
_LEVELS, _SHARED_LEVELS = 8, 16
# Where a way's search starts: the share of the room about the mean rate that its chances take, and
# its step's SD or its hazard.
_FIRST_DRIFT, _FIRST_REVERSAL = (0.6, 0.04), (0.35, 0.04)
# A search takes steps of these sizes in a chance, for as long as they gain this much in logs.
_SEARCH_STEPS, _LEAST_GAIN = (0.08, 0.08, 0.03, 0.03), 0.5
# Walks that all start alike do so near the rate of so many first trials, with this SD.
_FIRST_TRIALS, _STARTING_SD = 15, 0.06
# A shared schedule may drift, or jump: each as the SD of its step, and its chance of a jump.
_SCHEDULES = (0.03, 0.002), (0.01, 0.05)
_CHANCES_AT_ONCE = 100_000
_SCORE = attrgetter("score")

#: A chain's lowest chance, its highest, and its step's SD or its hazard.
Point = tuple[float, float, float]


@dataclass(frozen=True)
class Outcomes:
    cells: np.ndarray  # (session, trial): which chance decided the outcome, or -1 for none
    wins: np.ndarray  # (session, trial)
    cell_count: int

    def of(self, sessions: np.ndarray) -> "Outcomes":
        return Outcomes(self.cells[sessions], self.wins[sessions], self.cell_count)

    @cached_property
    def together(self) -> np.ndarray:
        """(trial, session): 0 for no outcome, and then a loss and a win for each cell."""
        codes = (1 + 2 * self.cells.astype(np.uint32) + self.wins) * (self.cells >= 0)
        return np.ascontiguousarray(codes.T)

    @cached_property
    def apart(self) -> np.ndarray:
        """(trial, session x cell): the same, as if each cell were a session with one cell."""
        is_own = self.cells.T[..., None] == np.arange(self.cell_count)
        codes = is_own * (1 + self.wins.T[..., None].astype(np.uint32))
        return np.ascontiguousarray(codes.reshape(len(codes), -1))

    @cached_property
    def tallies(self) -> np.ndarray:
        """(trial, cell, 2): the losses and the wins of all sessions."""
        trials, codes = len(self.together), 1 + 2 * self.cell_count
        places = self.together + codes * np.arange(trials)[:, None]
        counts = np.bincount(places.ravel(), minlength=trials * codes)
        return counts.reshape(trials, codes)[:, 1:].reshape(trials, -1, 2)


class Chain(NamedTuple):
    """A way for chances to change."""

    moves: np.ndarray  # (state, state), symmetric
    chances: np.ndarray  # (state, cell), or (state, 1) if every cell has a chain of its own
    description: str  # follows "chances that"
    start: np.ndarray | None = None  # (state, cell), unless all states are as likely
    #: A study, if all its sessions have one run of the chains between them.
    shared_by: Outcomes | None = None

    def _filtered(self, outcomes: Outcomes, kept_trials: int) -> tuple[np.ndarray, float]:
        """Beliefs (trial, state, chain) after the last trials, and the log-likelihood."""
        (size, cells), scale = self.chances.shape, 0
        if self.shared_by:  # each trial's tally in a cell has a code of its own
            logs = (
                np.log(np.hstack([1 - self.chances, self.chances]))
                @ outcomes.tallies.reshape(-1, 2).T
            )
            by_code, scale = np.exp(logs - logs.max(axis=0)), logs.max(axis=0).sum()
            codes = np.arange(logs.shape[1], dtype=np.uint32).reshape(-1, outcomes.cell_count)
        else:
            by_code = np.ones((size, 1 + 2 * cells))
            by_code[:, 1::2], by_code[:, 2::2] = 1 - self.chances, self.chances
            codes = outcomes.apart if cells == 1 else outcomes.together
        beliefs = np.empty((kept_trials, size, codes.shape[1]), np.float32)
        beliefs[-1] = 1 / size if self.start is None else np.tile(self.start, len(outcomes.cells))
        totals = np.zeros(codes.shape, np.float32)
        _filter(self.moves.astype(np.float32), by_code.astype(np.float32), codes, beliefs, totals)
        return beliefs, float(np.log(totals, out=totals).sum()) + scale

    def loglik(self, outcomes: Outcomes) -> float:
        return self._filtered(outcomes, 2)[1]

    def drawn(self, outcomes: Outcomes, random: np.random.Generator) -> np.ndarray:
        """Chances (session, trial, cell), given each session's own outcomes or else the study's."""
        trials = outcomes.cells.shape[1]
        beliefs, _ = self._filtered(self.shared_by or outcomes, trials + 1)
        uniforms = random.random((trials, beliefs.shape[2]), np.float32)
        states = np.zeros(uniforms.shape, np.uint8)
        _draw_backward(self.moves.astype(np.float32), beliefs, uniforms, states)
        chances = self.chances.astype(np.float32).take(states, axis=0)
        return chances.reshape(trials, -1, outcomes.cell_count).swapaxes(0, 1)


class Fitted(NamedTuple):
    #: The log-likelihood, less one for each fitted number, as by Akaike's criterion.
    score: float
    way: Chain


@kernel()
def _filter(
    moves: np.ndarray,
    by_code: np.ndarray,
    codes: np.ndarray,
    beliefs: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Chains lie side by side, so each step takes many at once. The last belief is the start."""
    for trial in range(len(codes)):
        before, now = beliefs[(trial - 1) % len(beliefs)], beliefs[trial % len(beliefs)]
        seen, total = codes[trial], totals[trial]
        for state in range(len(moves)):
            own, chances = now[state], by_code[state]
            own.fill(0)
            for earlier in range(len(moves)):
                _add(own, moves[state, earlier], before[earlier])
            if len(chances) == 3:  # choosing among so few is quicker than looking them up
                none, loss, win = chances[0], chances[1], chances[2]
                for chain in range(len(own)):
                    own[chain] *= win if seen[chain] == 2 else loss if seen[chain] else none
            else:
                for chain in range(len(own)):
                    own[chain] *= chances[seen[chain]]
            _add(total, np.float32(1), own)
        for state in range(len(moves)):
            own = now[state]
            for chain in range(len(own)):
                own[chain] /= total[chain]


@inlined()
def _add(target: np.ndarray, weight: np.float32, values: np.ndarray) -> None:
    for place in range(len(target)):
        target[place] += weight * values[place]


@kernel()
def _draw_backward(
    moves: np.ndarray, beliefs: np.ndarray, uniforms: np.ndarray, states: np.ndarray
) -> None:
    """Draw each state from its belief and the next trial's state. Beliefs become running sums."""
    for trial in range(len(states) - 1, -1, -1):
        sums, drawn, uniform = beliefs[trial], states[trial], uniforms[trial]
        for state in range(len(moves)):
            own, onward = sums[state], moves[state]
            for chain in range(len(own) if trial < len(states) - 1 else 0):
                own[chain] *= onward[states[trial + 1, chain]]
            if state:
                _add(own, np.float32(1), sums[state - 1])
        for state in range(len(moves) - 1):
            own, whole = sums[state], sums[len(moves) - 1]
            for chain in range(len(own)):
                drawn[chain] += own[chain] < uniform[chain] * whole[chain]


def _walk_moves(levels: int, sd: float) -> np.ndarray:
    """Of a walk that reflects at 0 and 1. Its modes are cosines, each fading at its own rate."""
    orders = np.arange(levels)
    modes = np.cos(np.pi * np.outer(_middles(levels), orders)) * np.sqrt(
        (1 + (orders > 0)) / levels
    )
    rates = 2 * (sd * levels * np.sin(np.pi * orders / (2 * levels))) ** 2
    return np.maximum(modes * np.exp(-rates) @ modes.T, 0)


def _middles(levels: int) -> np.ndarray:
    return (np.arange(levels)[:, None] + 0.5) / levels


def _drifting(starts: np.ndarray | None, low: float, high: float, sd: float) -> Chain:
    """A walk between two bounds. It starts anywhere, or near each cell's own start."""
    moves = _walk_moves(_LEVELS, sd / (high - low))
    chances, start = low + (high - low) * _middles(_LEVELS), None
    if starts is not None:
        start = np.exp(-(((chances - starts) / _STARTING_SD) ** 2) / 2)
        start /= start.sum(axis=0)
    verb = "drift" if sd else "are fixed in each session,"
    return Chain(moves, chances, f"{verb} between about {low:.2f} and {high:.2f}", start)


def _reversing(pattern: np.ndarray, low: float, high: float, hazard: float) -> Chain:
    """``pattern`` says which cells are the good ones in each state."""
    size = len(pattern)
    moves = np.where(np.eye(size), 1 - hazard, hazard / (size - 1))
    description = f"are fixed in each session, at about {low:.2f} or {high:.2f}"
    if hazard:  # it isn't given, since it overstates how often regular blocks reverse
        description = f"reverse between {low:.2f} and {high:.2f} from time to time"
    return Chain(moves, np.where(pattern, high, low), description)


def _one_schedule(study: Outcomes, sd: float, hazard: float) -> Chain:
    moves = (1 - hazard) * _walk_moves(_SHARED_LEVELS, sd) + hazard / _SHARED_LEVELS
    description = "follow one schedule in every session"
    return Chain(moves, _middles(_SHARED_LEVELS), description, shared_by=study)


def _patterns(count: int) -> Iterator[np.ndarray]:
    """Each cell for itself; one good cell at a time; and halves that are good in turn."""
    yield np.array([[False], [True]])
    yield np.eye(count, dtype=bool)
    places = np.arange(count)
    for half in (places % 2, 2 * places // count, (places + 1) // 2 % 2) if count > 2 else ():
        yield np.array([half == 0, half == 1])


class _Likeliest(NamedTuple):
    changing: Fitted
    still: Fitted  # with no change within a session


class _Family:
    """Chains that differ only in their lowest chance, their highest, and how fast they change."""

    def __init__(self, make: Callable[..., Chain], outcomes: Outcomes, fitted: int = 0) -> None:
        self.make = make
        self.score = cache(lambda *point: make(*point).loglik(outcomes) - fitted)

    def searched(self, best: Point, bar: float) -> _Likeliest:
        """Only what passes ``bar`` is refined."""
        for step in _SEARCH_STEPS:
            faster = 2 ** (step / _SEARCH_STEPS[0])
            for wider, higher, factor in (0, 0, faster), (step, 0, 1), (0, step / 2, 1):
                best = self._climbed(best, wider, higher, factor)
                best = self._climbed(best, -wider, -higher, 1 / factor)
            if self.score(*best) < bar:
                break
        still = *best[:2], 0.0
        for wider in (step, -step) if self.score(*best) > bar else ():
            still = self._climbed(still, wider, 0, 1)
        return _Likeliest(
            Fitted(self.score(*best) - len(best), self.make(*best)),
            Fitted(self.score(*still) - len(best) + 1, self.make(*still)),
        )

    def _climbed(self, point: Point, wider: float, higher: float, factor: float) -> Point:
        while True:
            # Rounded, so that a step back finds its score in the cache.
            low, high = round(point[0] + higher - wider, 6), round(point[1] + higher + wider, 6)
            near = low, high, round(point[2] * factor, 9)
            is_possible = 0 < low < high < 1 and near[2] < 0.5
            if not is_possible or self.score(*near) < self.score(*point) + _LEAST_GAIN:
                return point
            point = near


def _win_rates(tallies: np.ndarray) -> np.ndarray:
    """Half a loss and half a win are added, so that none is 0 or 1."""
    return (tallies[..., 1] + 0.5) / (tallies.sum(axis=-1) + 1)


def _compared(study: Outcomes, some: Outcomes, usual: Point | None) -> tuple[list[Fitted], float]:
    """The ways that some sessions don't rule out, best first; and their lead on the usual one."""
    count, totals = study.cell_count, study.tallies.sum(axis=0)
    mean = float(_win_rates(totals.sum(axis=0)))
    first_drift, first_reversal = (
        (mean - share * min(mean, 1 - mean), mean + share * min(mean, 1 - mean), rate)
        for share, rate in (_FIRST_DRIFT, _FIRST_REVERSAL)
    )
    first_drift = usual or first_drift
    starts = _win_rates(study.tallies[:_FIRST_TRIALS].sum(axis=0))
    drifts = (
        _Family(partial(_drifting, None), some),
        _Family(partial(_drifting, starts), some, fitted=count),
    )
    other_drift, drift = sorted(drifts, key=lambda family: family.score(*first_drift))
    reversals = (_Family(partial(_reversing, each), some) for each in _patterns(count))
    reversal = max(reversals, key=lambda family: family.score(*first_reversal))
    bar = drift.score(*usual) if usual else -math.inf

    rates = _win_rates(totals)[None]
    fixed = Chain(np.ones((1, 1)), rates, "are fixed, at the rates that the study saw")
    for_all = Fitted(fixed.loglik(some) - count, fixed)
    drifted, turned = drift.searched(first_drift, bar), reversal.searched(first_reversal, bar)
    # A schedule can't rule out the usual drift, since everyone may have had the same run of it.
    if (lead := max(for_all, *drifted, *turned, key=_SCORE).score - bar) < 0:
        return [], lead

    redrifted = other_drift.searched(first_drift, bar)
    schedules = (_one_schedule(study, *each) for each in _SCHEDULES)
    changing = (
        max(drifted.changing, redrifted.changing, key=_SCORE),
        turned.changing,
        max((Fitted(each.loglik(some), each) for each in schedules), key=_SCORE),
    )
    # No outcomes can rule out a very slow change, so a way that changes must do better than none.
    still = max(for_all, drifted.still, redrifted.still, turned.still, key=_SCORE)
    ways = [each for each in changing if each.score > still.score]
    ways += [for_all] if still is for_all else [still, for_all]
    ways.sort(key=_SCORE, reverse=True)
    return [each for each in ways if each.score > ways[0].score - _MARGIN], lead


def likely_ways(study: Outcomes, usual: Point | None = None) -> list[Fitted]:
    """Those that the outcomes allow, best first; or none, if the ``usual`` drift stands."""
    sessions, trials = study.cells.shape
    # The order is fixed, so that what is found doesn't depend on the fit's seed.
    order = np.random.default_rng(0).permutation(sessions)
    for most in _TRIALS_TO_COMPARE:
        some = study.of(order[: math.ceil(most / trials)])
        ways, lead = _compared(study, some, usual)
        margin = _MARGIN + _MARGIN_PER_OUTCOME * np.count_nonzero(some.cells >= 0)
        if (
            lead < _DOUBTFUL * margin
            or len(some.cells) == sessions
            or (len(ways) == 1 and lead > margin)
        ):
            break
    return ways if lead > margin else []


def in_words(ways: list[Fitted]) -> str:
    """Follows "chances that"."""
    if len(ways) == 1:
        return ways[0].way.description
    each = ", or that ".join(fitted.way.description for fitted in ways)
    return f"{each} (the outcomes don't tell which, so each was played)"


def drawn_chances(
    ways: list[Fitted], outcomes: Outcomes, random: np.random.Generator
) -> np.ndarray:
    """(session, trial, cell). Each session takes one of the ways, by their likelihoods."""
    weights = np.exp([each.score - ways[0].score for each in ways])
    taken = random.choice(len(ways), len(outcomes.cells), p=weights / weights.sum())
    chances = np.empty((*outcomes.cells.shape, outcomes.cell_count), np.float32)
    for place, (_, way) in enumerate(ways):
        sessions = np.flatnonzero(taken == place)
        for span in spans(len(sessions), max(1, _CHANCES_AT_ONCE // chances[0].size)):
            chances[sessions[span]] = way.drawn(outcomes.of(sessions[span]), random)
    return chances
