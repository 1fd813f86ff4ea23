"""Probabilistic selection: three pairs of stimuli, in each of which one pays more often."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks import chances
from hpcpm.decision.tasks.environment import Batch, Columns, Environment
from hpcpm.decision.tasks.paradigm import Measures, Paradigm, typical
from hpcpm.decision.tasks.reaction import DIFFUSION, TIME_SPELLINGS, speeds

_PAIRS, _CHANCES = (12, 34, 56), (0.8, 0.7, 0.6)


def _gain_and_loss(p: Any, q: Any, trial: Trial) -> None:
    first, second = trial.type // 10 - 1, trial.type % 10 - 1
    took_first = trial.choose("choice", p.beta * (q.value[first] - q.value[second]))
    chosen = np.where(took_first, first, second)
    error = trial.record("error", trial.reward - trial.record("value", q.value[chosen]))
    q.value[chosen] += np.where(error >= 0, p.alpha_pos, p.alpha_neg) * error


def _learning_diffusion(p: Any, q: Any, trial: Trial) -> None:
    values = q.value[trial.cond - 1]
    drift = trial.record("drift", p.v * (values[1] - values[0]))
    chosen = trial.diffuse("choice", "RT", drift=drift, boundary=p.a, delay=p.tau)
    error = trial.feedback - trial.record("value", values[chosen])
    values[chosen] += p.alpha * trial.record("error", error)


def _schedule(task: Paradigm, labels: Sequence[int], better: int, batch: Batch) -> Columns:
    pair = batch.kinds(task.inputs[0], labels)
    chance = np.take(_CHANCES, pair)[..., None]
    each = np.where(np.arange(2) == better, chance, 1 - chance)
    return {task.inputs[0]: np.take(labels, pair), **chances.odds(task.outcomes[0], each)}


def _pairs(task: Paradigm, labels: Sequence[int], better: int) -> Environment:
    return Environment(
        task.name,
        chances.paying_by_chance("choice", 2, task.outcomes),
        "three pairs of stimuli, whose better ones pay with chances of 0.8, 0.7 and 0.6",
        task.inputs,
        functools.partial(_schedule, task, labels, better),
    )


def _standard(_: Sequence[TracedModel]) -> Environment:
    return _pairs(SELECTION, _PAIRS, better=1)


def _standard_with_times(_: Sequence[TracedModel]) -> Environment:
    return _pairs(TIMED_SELECTION, (1, 2, 3), better=0)


def _measures(events: Columns) -> Measures:
    choice, pair = events["choice"], events["type"]
    return {
        f"better_in_{label}": (
            (choice == 1) == (pair == label),
            (choice >= 0) & ((pair == label) | (pair == int(str(label)[::-1]))),
        )
        for label in _PAIRS
    }


def _measures_with_times(events: Columns) -> Measures:
    choice, pair = events["choice"], events["cond"]
    each = {f"better_in_{n}": (choice == 0, (choice >= 0) & (pair == n)) for n in (1, 2, 3)}
    return each | speeds(events)


_RATE = typical("probit", 0.2)
SELECTION = Paradigm(
    {"choice": (0, 1)},
    "pst",
    "a probabilistic selection task",
    inputs=("type",),
    outcomes=("reward",),
    spellings={"type": ("pair",), "reward": ("outcome", "feedback")},
    outcomes_needed=(("reward",),),
    models={
        "pst_gainloss_Q": (
            _gain_and_loss,
            {"value": np.zeros(6)},
            {"alpha_pos": _RATE, "alpha_neg": _RATE, "beta": typical((0, 10), 4, 0.4)},
        )
    },
    standard=_standard,
    inferred=chances.inferred,
    reward=operator.itemgetter("reward"),
    own_measures=_measures,
    meaning="Each measure is how often stimulus 1, 3 or 5 was chosen over the other of its pair.",
)
TIMED_SELECTION = Paradigm(
    {"choice": (1, 2), "RT": "time"},
    "pstRT",
    "a probabilistic selection task with reaction times",
    inputs=("cond",),
    outcomes=("feedback",),
    spellings={"cond": ("pair",), "feedback": ("outcome", "reward"), **TIME_SPELLINGS},
    outcomes_needed=(("feedback",),),
    models={
        "pstRT_rlddm1": (
            _learning_diffusion,
            {"value": np.full((3, 2), 0.5)},
            {
                "a": DIFFUSION["boundary"],
                "tau": DIFFUSION["delay"],
                "v": typical("linear", 3, 0.8),
                "alpha": typical("probit", 0.1, 0.4),
            },
        )
    },
    standard=_standard_with_times,
    inferred=chances.inferred,
    reward=operator.itemgetter("feedback"),
    own_measures=_measures_with_times,
    meaning="better_in_1 to better_in_3 are how often option 1 was chosen in each pair. rt_1 and "
    "rt_2 are the mean times of each option's responses, in seconds. under_500_ms and over_1500_ms "
    "are shares of all responses.",
)
