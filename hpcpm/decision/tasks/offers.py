"""Tasks of offers, with nothing to learn: delay discounting and risky choice."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.task_trial import trace_task
from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks.environment import Batch, Columns, Environment
from hpcpm.decision.tasks.paradigm import Measures, Paradigm, typical

_DELAYED = ("amount_later", "delay_later", "amount_sooner", "delay_sooner")
_RISKY = ("gain", "loss", "cert")
_DAYS_IN_A_MONTH = 30


def _wait_or_not(p: Any, trial: Trial, discounted: Callable[[Any, Any], Any]) -> None:
    later = trial.record("value_later", discounted(trial.amount_later, trial.delay_later))
    sooner = trial.record("value_sooner", discounted(trial.amount_sooner, trial.delay_sooner))
    trial.choose("choice", p.beta * (later - sooner))


def _hyperbolic(p: Any, _: Any, trial: Trial) -> None:
    _wait_or_not(p, trial, lambda amount, delay: amount / (1 + p.k * delay))


def _exponential(p: Any, _: Any, trial: Trial) -> None:
    _wait_or_not(p, trial, lambda amount, delay: amount * np.exp(-p.r * delay))


def _prospect(p: Any, _: Any, trial: Trial) -> None:
    gamble = (trial.gain**p.rho - p["lambda"] * abs(trial.loss) ** p.rho) / 2
    gap = trial.record("value_gamble", gamble) - trial.record("value_sure", trial.cert**p.rho)
    trial.choose("gamble", p.tau * gap)


def _schedule(names: Sequence[str], offers: np.ndarray, batch: Batch) -> Columns:
    return dict(zip(names, offers.T[:, batch.shuffled(len(offers))], strict=True))


def _offering(
    task: str, names: tuple[str, ...], offers: list[Any], description: str
) -> Environment:
    schedule = functools.partial(_schedule, names, np.array(offers, float))
    return Environment(task, trace_task(None, {}), description, names, schedule)


def _delays(_: Sequence[TracedModel]) -> Environment:
    pairs = itertools.product((11, 13, 16, 20, 25, 30, 40, 50), (1, 7, 14, 30, 90, 180))
    description = "offers of 10 now, or 11 to 50 after 1 to 180 days"
    return _offering("dd", _DELAYED, [(*pair, 10, 0) for pair in pairs], description)


def _gambles(_: Sequence[TracedModel]) -> Environment:
    gains = (2, 4, 6, 8, 10, 12)
    mixed = [(gain, -gain * share / 8, 0) for gain in gains for share in (1, 2, 3, 4, 6, 8, 12)]
    sure = [(2 * gain, 0, gain * share / 4) for gain in gains for share in (2, 3, 4)]
    description = (
        "even gambles of a gain or a loss against nothing, and of a gain against a sure sum"
    )
    return _offering("ra", _RISKY, mixed + sure, description)


def _waiting(events: Columns) -> Measures:
    waited, made = events["choice"] == 1, events["choice"] >= 0
    is_long = events["delay_later"] - events["delay_sooner"] >= _DAYS_IN_A_MONTH
    is_large = events["amount_later"] >= 2 * events["amount_sooner"]
    kinds = {"short": ~is_long, "long": is_long, "small": ~is_large, "large": is_large}
    return {"later": (waited, made)} | {f"later_{k}": (waited, made & v) for k, v in kinds.items()}


def _gambling(events: Columns) -> Measures:
    took, made, is_mixed = events["gamble"] == 1, events["gamble"] >= 0, events["loss"] != 0
    pays = (events["gain"] - abs(events["loss"])) / 2 > events["cert"]
    kinds = {"mixed": is_mixed, "gain_only": ~is_mixed, "better": pays, "worse": ~pays}
    return {"gambled": (took, made)} | {f"gambled_{k}": (took, made & v) for k, v in kinds.items()}


_BETA = typical((0, 5), 0.4, 0.3)
DISCOUNTING = Paradigm(
    {"choice": (0, 1)},
    "dd",
    "a delay discounting task",
    inputs=_DELAYED,
    models={
        "dd_hyperbolic": (_hyperbolic, {}, {"k": typical("probit", 0.02, 0.3), "beta": _BETA}),
        "dd_exp": (_exponential, {}, {"r": typical("probit", 0.01, 0.3), "beta": _BETA}),
    },
    standard=_delays,
    own_measures=_waiting,
    meaning="later is how often the later amount was chosen: over all offers, those that are under "
    "or from 30 days later, and those that are under or from twice as large.",
)
RISK = Paradigm(
    {"gamble": (0, 1)},
    "ra",
    "a risky choice task",
    inputs=_RISKY,
    outcomes=("outcome",),
    spellings={"cert": ("certain", "sure")},
    models={
        "ra_prospect": (
            _prospect,
            {},
            {
                "rho": typical((0, 2), 0.9, 0.2),
                "lambda": typical((0, 5), 1.5, 0.4),
                "tau": typical((0, 30), 1.5, 0.3),
            },
        )
    },
    standard=_gambles,
    own_measures=_gambling,
    meaning="gambled is how often the gamble was taken: over all offers, those with and without a "
    "loss, and those whose mean is or isn't better than the sure sum.",
)
