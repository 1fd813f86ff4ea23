"""Chances that drift from trial to trial."""

from typing import Any

import numpy as np

from hpcpm.compiling import compiled


def walks(
    random: np.random.Generator, starts: Any, shape: tuple[int, ...], sd: float, bounds: Any
) -> np.ndarray:
    """Random walks (session, trial, option) that reflect at the bounds.

    ``starts`` turns uniform draws (session, option) into their first positions.
    """
    chances = np.empty(shape)
    _draw_steps(random, chances.reshape(-1))
    _walk(starts(random.random(shape[::2])), chances, float(sd), *map(float, bounds))
    return chances


@compiled()
def _draw_steps(random: np.random.Generator, steps: np.ndarray) -> None:
    """The draws that NumPy would give, in a third of its time."""
    for place in range(len(steps)):
        steps[place] = random.standard_normal()


@compiled()
def _walk(positions: np.ndarray, steps: np.ndarray, sd: float, low: float, high: float) -> None:
    """Turn standard normal steps into walks. Folding a free walk reflects each of its steps."""
    period, options = 2 * (high - low), steps.shape[2]
    for session in range(len(steps)):
        walk = steps[session].reshape(-1)
        for option in range(options):
            walk[option] = positions[session, option]
        for place in range(options, len(walk)):
            walk[place] = walk[place - options] + sd * walk[place]
        for place in range(len(walk)):
            turns = (walk[place] - low) / period
            walk[place] = low + period * abs(turns - np.rint(turns))
