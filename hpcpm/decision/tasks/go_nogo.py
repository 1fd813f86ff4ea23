"""The orthogonalised go/no-go task: four cues cross acting or not with winning or not losing."""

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

# Cues 1 to 4.
_CUES = ("go_to_win", "nogo_to_win", "go_to_avoid", "nogo_to_avoid")


def _act_and_learn(p: Any, q: Any, trial: Trial, bias: Any, utility: Any) -> None:
    values = q.action[trial.cue - 1]
    go = (1 - p.xi) / (1 + np.exp(values[0] - values[1] - bias)) + p.xi / 2
    action = trial.choose("keyPressed", probabilities=go)
    error = utility - trial.record("value", values[action])
    values[action] += p.ep * trial.record("error", error)


def _m1(p: Any, q: Any, trial: Trial) -> None:
    _act_and_learn(p, q, trial, 0, p.rho * trial.outcome)


def _m4(p: Any, q: Any, trial: Trial) -> None:
    utility = np.where(trial.outcome >= 0, p.rhoRew, p.rhoPun) * trial.outcome
    cue_value = trial.record("cue_value", q.cue[trial.cue - 1])
    _act_and_learn(p, q, trial, p.b + p.pi * cue_value, utility)
    q.cue[trial.cue - 1] += p.ep * (utility - cue_value)


def _schedule(chance: float, batch: Batch) -> Columns:
    cue = batch.kinds("cue", range(1, len(_CUES) + 1))
    each = np.where(cue[..., None] % 2 != np.arange(2), chance, 1 - chance)
    return {"cue": cue + 1.0, **chances.odds("outcome", each, -(cue // 2), 1 - cue // 2)}


def _standard(_: Sequence[TracedModel], chance: float = 0.8) -> Environment:
    return Environment(
        "gng",
        chances.paying_by_chance("keyPressed", 2, ("outcome",)),
        f"a go/no-go task, in which the right action has the better outcome with chance {chance:g}",
        ("cue",),
        functools.partial(_schedule, chance),
    )


def _measures(events: Columns) -> Measures:
    key, cue = events["keyPressed"], events["cue"]
    return {
        f"go_on_{name}": (key == 1, (key >= 0) & (cue == number))
        for number, name in enumerate(_CUES, 1)
    }


_SHARED = {"xi": typical("probit", 0.08, 0.4), "ep": typical("probit", 0.2, 0.4)}
_RHO, _ACTIONS = typical("log", 5, 0.4), {"action": np.zeros((4, 2))}
_BIASES = {"b": typical("linear", 0.5), "pi": typical("linear", 0.3, 0.3)}
GO_NOGO = Paradigm(
    {"keyPressed": (0, 1)},
    "gng",
    "a go/no-go task",
    inputs=("cue",),
    outcomes=("outcome",),
    spellings={"keyPressed": ("go", "pressed"), "outcome": ("reward", "feedback")},
    outcomes_needed=(("outcome",),),
    models={
        "gng_m1": (_m1, _ACTIONS, {**_SHARED, "rho": _RHO}),
        "gng_m4": (
            _m4,
            {**_ACTIONS, "cue": np.zeros(4)},
            {**_SHARED, **_BIASES, "rhoRew": _RHO, "rhoPun": _RHO},
        ),
    },
    standard=_standard,
    inferred=chances.inferred,
    reward=operator.itemgetter("outcome"),
    own_measures=_measures,
    meaning="Each measure is how often the key was pressed for a cue. Cues 1 to 4 are taken to be "
    "go to win, no-go to win, go to avoid a loss, and no-go to avoid one.",
)
