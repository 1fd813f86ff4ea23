"""Probabilistic reversal learning: the better of two options changes without warning."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks import chances
from hpcpm.decision.tasks.bandit import BANDIT, net_outcome, win_stay_lose_shift
from hpcpm.decision.tasks.environment import Batch, Columns, Environment
from hpcpm.decision.tasks.paradigm import Paradigm, typical


def _fictitious(p: Any, q: Any, trial: Trial) -> None:
    chosen = trial.choose("choice", p.beta * (q.value[1] - q.value[0] + p.alpha))
    outcome, other = np.where(trial.outcome > 0, 1, -1), 1 - chosen
    error = trial.record("error", outcome - trial.record("value", q.value[chosen]))
    other_error = trial.record("other_error", -outcome - q.value[other])
    q.value[chosen] += p.eta * error
    q.value[other] += p.eta * other_error


def _reward_and_punishment(p: Any, q: Any, trial: Trial) -> None:
    chosen, won = trial.choose("choice", p.beta * q.value), trial.outcome > 0
    error = np.where(won, 1, -1) - trial.record("value", q.value[chosen])
    q.value[chosen] += np.where(won, p.Arew, p.Apun) * trial.record("error", error)


def _schedule(chance: float, block: int, batch: Batch) -> Columns:
    sessions, trials = batch.shape
    better = (batch.random.integers(2, size=(sessions, 1)) + np.arange(trials) // block) % 2
    each = np.where(better[..., None] == np.arange(2), chance, 1 - chance)
    return chances.odds("outcome", each, -1, 1)


def _standard(_: Sequence[TracedModel], chance: float = 0.8, block: int = 20) -> Environment:
    return Environment(
        "prl",
        chances.paying_by_chance("choice", 2, ("outcome",)),
        f"a reversal task, in which chances of {chance:g} and {1 - chance:g} change places every "
        f"{block} trials",
        schedule=functools.partial(_schedule, chance, block),
    )


_RATE, _BETA = typical("probit", 0.35), typical((0, 10), 2, 0.4)
REVERSAL = Paradigm(
    {"choice": ()},
    "prl",
    "a probabilistic reversal task",
    outcomes=("outcome",),
    spellings=BANDIT.spellings,
    option_count=2,
    outcomes_needed=(("outcome",),),
    models={
        "prl_fictitious": (
            _fictitious,
            {"value": [0, 0]},
            {"eta": _RATE, "alpha": typical("linear", 0, 0.25), "beta": _BETA},
        ),
        "prl_rp": (
            _reward_and_punishment,
            {"value": [0, 0]},
            {"Apun": _RATE, "Arew": _RATE, "beta": _BETA},
        ),
    },
    standard=_standard,
    inferred=chances.inferred,
    reward=net_outcome,
    own_measures=win_stay_lose_shift,
    meaning=BANDIT.meaning,
)
