"""Bandits with any number of arms, whose chances drift. They pay outcomes, or gains and losses."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks import chances
from hpcpm.decision.tasks.environment import Batch, Columns, Environment
from hpcpm.decision.tasks.paradigm import Measures, Paradigm, stays, typical

MOST_ARMS = 16
_PAYS = {"outcome": (-1, 1), "gain": (0, 1), "loss": (-1, 0)}


def _delta(p: Any, q: Any, trial: Trial) -> None:
    arm = trial.choose("choice", p.tau * q.value)
    error = trial.outcome - trial.record("value", q.value[arm])
    q.value[arm] += p.A * trial.record("error", error)


def _four_parameters(p: Any, q: Any, trial: Trial) -> None:
    arm = trial.choose("choice", q.gain + q.loss)
    trial.record("value", q.gain[arm] + q.loss[arm])
    gain, loss = p.R * trial.gain, -p.P * abs(trial.loss)
    trial.record("gain_error", gain - q.gain[arm])
    trial.record("loss_error", loss - q.loss[arm])
    q.gain *= 1 - p.Arew
    q.loss *= 1 - p.Apun
    q.gain[arm] += p.Arew * gain
    q.loss[arm] += p.Apun * loss


_DELTA = {"A": typical("probit", 0.35), "tau": typical((0, 5), 1.5)}
_FOUR = {
    **dict.fromkeys(["Arew", "Apun"], typical("probit", 0.35)),
    "R": typical((0, 30), 7, 0.4),
    "P": typical((0, 30), 4, 0.4),
}


def _schedule(
    arms: int, outcomes: Sequence[str], drift: float, bounds: Sequence[float], batch: Batch
) -> Columns:
    from hpcpm.decision.tasks.walks import walks

    (low, high), shape = bounds, (*batch.shape, arms)
    inputs: dict[str, np.ndarray] = {}
    for name in outcomes:
        each = walks(batch.random, lambda draws: low + (high - low) * draws, shape, drift, bounds)
        inputs |= chances.odds(name, each, *_PAYS[name])
    return inputs


def _standard(
    models: Sequence[TracedModel], drift: float = 0.05, bounds: tuple[float, float] = (0.1, 0.9)
) -> Environment:
    arms = models[0].layout.responses[0].options
    read = {name for model in models for name in model.columns}
    outcomes = tuple(name for name in _PAYS if name in read) or ("outcome",)
    return Environment(
        "bandit",
        chances.paying_by_chance("choice", arms, outcomes),
        f"a bandit with {arms} arms, whose chances take steps of SD {drift:g} between "
        f"{bounds[0]:g} and {bounds[1]:g}",
        schedule=functools.partial(_schedule, arms, outcomes, drift, bounds),
    )


def net_outcome(events: Columns) -> np.ndarray:
    return events["outcome"] if "outcome" in events else events["gain"] - abs(events["loss"])


def win_stay_lose_shift(events: Columns) -> Measures:
    (stayed, is_known), before = stays(events["choice"]), net_outcome(events)[:, :-1]
    return {
        "win_stay": (stayed, is_known & (before > 0)),
        "lose_shift": (~stayed, is_known & (before <= 0)),
        "switch": (~stayed, is_known),
    }


BANDIT = Paradigm(
    {"choice": ()},
    "bandit",
    "a bandit task",
    outcomes=tuple(_PAYS),
    spellings={"choice": ("arm", "action"), "outcome": ("reward", "feedback"), "gain": ("win",)},
    outcomes_needed=(("outcome",), ("gain", "loss")),
    models={
        f"bandit{arms}arm_{name}": (rule, dict.fromkeys(tables, [0] * arms), parameters)
        for arms in range(2, MOST_ARMS + 1)
        for name, rule, tables, parameters in (
            ("delta", _delta, ["value"], _DELTA),
            ("4par", _four_parameters, ["gain", "loss"], _FOUR),
        )
    },
    standard=_standard,
    inferred=chances.inferred,
    reward=net_outcome,
    own_measures=win_stay_lose_shift,
    meaning="win_stay is how often a choice was repeated after a positive outcome, lose_shift how "
    "often it changed after any other, and switch how often it changed at all.",
)
