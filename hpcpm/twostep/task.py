"""The task itself: drifting chances of reward, and agents who play it."""

import numpy as np

from hpcpm.compiling import compiled
from hpcpm.twostep.kernels import address_of, play
from hpcpm.twostep.model import EVENTS, Model

WALK_SD, LOWEST_CHANCE, HIGHEST_CHANCE = 0.0275, 0.25, 0.75
#: A simulation holds eight draws for each trial, so a large study is played in parts.
TRIALS_AT_ONCE = 200_000
_GOOD_START, _POOR_START, _START_RANGE = 0.58, 0.31, 0.14


def reward_chances(random: np.random.Generator, mirrored: np.ndarray, trials: int) -> np.ndarray:
    """Random walks that reflect at the bounds: (session, trial, state x second choice).

    The outer two options start as the better ones, or the inner two where ``mirrored``.
    """
    is_good = np.array([True, False, False, True]) != mirrored[:, None]
    walks = random.standard_normal((len(mirrored), trials, 4))
    starts = np.where(is_good, _GOOD_START, _POOR_START) + _START_RANGE * random.random(
        is_good.shape
    )
    _walk(starts, walks)
    return walks


@compiled
def _walk(positions: np.ndarray, steps: np.ndarray) -> None:
    """Turn standard normal steps into walks. Folding a free walk reflects each of its steps."""
    period = 2 * (HIGHEST_CHANCE - LOWEST_CHANCE)
    for session in range(len(steps)):
        for trial in range(steps.shape[1]):
            for option in range(4):
                positions[session, option] += WALK_SD * steps[session, trial, option] * (trial > 0)
                turns = (positions[session, option] - LOWEST_CHANCE) / period
                steps[session, trial, option] = LOWEST_CHANCE + period * abs(turns - np.rint(turns))


def simulate(
    model: Model,
    natural: np.ndarray,
    mirrored: np.ndarray,
    columns: np.ndarray,
    random: np.random.Generator,
    replays: int = 1,
) -> np.ndarray:
    """Let an agent play each session, ``replays`` times over with the same chances of reward.

    Parameters
    ----------
    natural : (session, parameter)
    mirrored : (session,)
    columns : (session, trial, column that the rule reads)

    Returns
    -------
    (event, session x replay, trial), each 0 or 1.
    """
    sessions, trials, _ = columns.shape
    draws = random.random((sessions * replays, trials, len(EVENTS)))
    parts = draws, reward_chances(random, mirrored, trials), np.array(columns, order="C")
    events = np.empty((len(EVENTS), len(draws), trials), np.int8)
    play(address_of(model, "simulator"), np.ascontiguousarray(natural), parts, events)
    return events


def count_stays(events: np.ndarray) -> np.ndarray:
    """How often the first choice was repeated after each kind of complete trial.

    Returns
    -------
    (session, rewarded, common, [repeats, chances to repeat])
    """
    choice1, state, _, reward = events[:, :, :-1]
    following = events[0, :, 1:]
    counted = (events[:, :, :-1] >= 0).all(axis=0) & (following >= 0)
    kinds = np.where(counted, 2 * reward + (choice1 == state), -1).astype(np.int8)
    stayed = following == choice1
    counts = [
        [(stayed & (kinds == kind)).sum(axis=1), (kinds == kind).sum(axis=1)] for kind in range(4)
    ]
    return np.array(counts).transpose(2, 0, 1).reshape(-1, 2, 2, 2)
