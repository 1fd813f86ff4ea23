"""Units of work that make timings comparable between machines, and the clocks that we read."""

import functools
import math
import resource
import time
from pathlib import Path

import numba
import numpy as np
from threadpoolctl import threadpool_limits


def cpu_seconds() -> float:
    """CPU time of this process, its threads and the children that it has waited for."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def peak_bytes() -> int:
    """The most memory that this process has held. ru_maxrss would start from its parent's."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def seconds_for(function, *arguments, tries=2) -> float:
    """The CPU time of the fastest try."""
    fastest = math.inf
    for _ in range(tries):
        began = time.process_time()
        function(*arguments)
        fastest = min(fastest, time.process_time() - began)
    return fastest


@functools.cache
def measure_g() -> float:
    """Seconds in one G: a column of a float32 product with 35,778 edges x 594 subjects."""
    random, columns = np.random.default_rng(1), 1000
    shapes = (35_778, 594), (594, columns), (35_778, columns)
    with threadpool_limits(1):
        return (
            seconds_for(np.matmul, *(random.random(s, np.float32) for s in shapes), tries=6)
            / columns
        )


@numba.njit
def _score_sessions(choices):
    surprise = 0.0
    for session in range(len(choices)):
        table = np.zeros(6)  # two first-stage values, then two for each state
        last_sign = 0.0
        for trial in range(choices.shape[1]):
            choice1, state, choice2, reward = choices[session, trial]
            sign, offset = 2.0 * choice1 - 1, 2 + 2 * state
            planned = max(table[4], table[5]) - max(table[2], table[3])
            logit1 = 0.5 * planned + 1.2 * (table[1] - table[0]) + 0.8 * last_sign
            logit2 = 2.0 * (table[offset + 1] - table[offset])
            surprise += math.log1p(math.exp(-sign * logit1))
            surprise += math.log1p(math.exp(logit2 * (1 - 2 * choice2)))
            for entry in range(6):
                table[entry] *= 0.4
            table[choice1] += reward
            table[offset + choice2] += reward
            last_sign = sign
    return surprise


@functools.cache
def measure_l() -> float:
    """Seconds in one L: a compiled likelihood of 67 sessions of 150 trials, with no derivatives."""
    studies = 50
    choices = np.random.default_rng(1).integers(2, size=(67 * studies, 150, 4))
    return seconds_for(_score_sessions, choices, tries=6) / studies
