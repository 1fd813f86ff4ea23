"""The published models. docs/two-step-models.md has their equations."""

from statistics import NormalDist
from typing import Any

import numpy as np

from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks.paradigm import ModelDefinition, typical

# The chance of the common transition, less that of the rare one.
_TRANSITION_GAP = 0.7 - 0.3


def _gap(pair: Any) -> Any:
    return pair[1] - pair[0]


def _choose(p: Any, q: Any, trial: Trial, model_free: Any, transition_gap: float = 1) -> None:
    model_based = p.beta_mb * transition_gap * _gap(q.second.max(axis=1))
    trial.first_choice(model_based + model_free + p.rho * trial.previous)
    trial.second_choice(p.beta_2 * _gap(q.second[trial.state]))


def _decay_then_reward(p: Any, q: Any, trial: Trial) -> None:
    before = q.first.copy(), q.second.copy()
    q.first *= 1 - p.alpha
    q.second *= 1 - p.alpha
    q.first[trial.choice1] += trial.reward
    q.second[trial.state, trial.choice2] += trial.reward
    _record(trial, p.alpha, *before)


def _record(trial: Trial, scale: Any, first: Any, second: Any) -> None:
    """The chosen options' values before the trial, in rewards, and their errors."""
    for name, value in ("1", first[trial.choice1]), ("2", second[trial.state, trial.choice2]):
        trial.record(f"error{name}", trial.reward - trial.record(f"value{name}", scale * value))


def _onysk2020(p: Any, q: Any, trial: Trial) -> None:
    _choose(p, q, trial, p.beta_mf * _gap(q.first))
    _decay_then_reward(p, q, trial)


def _gillan2016(p: Any, q: Any, trial: Trial) -> None:
    _choose(p, q, trial, p.beta_mf1 * _gap(q.first) + p.beta_mf0 * _gap(q.seen))
    q.seen *= 1 - p.alpha
    q.seen[trial.choice1] += q.second[trial.state, trial.choice2]
    _decay_then_reward(p, q, trial)


def _onysk2022(p: Any, q: Any, trial: Trial) -> None:
    _choose(p, q, trial, p.beta_mf * _gap(q.first), _TRANSITION_GAP)
    before = q.first.copy(), q.second.copy()
    for table, chosen in (q.first, trial.choice1), (q.second, (trial.state, trial.choice2)):
        table[chosen] = (1 - p.alpha) * table[chosen] + trial.reward
    _record(trial, p.alpha, *before)


def _daw2011(p: Any, q: Any, trial: Trial) -> None:
    mixed = p.w * _TRANSITION_GAP * _gap(q.second.max(axis=1)) + (1 - p.w) * _gap(q.first)
    trial.first_choice(p.beta_1 * (mixed + p.rho * trial.previous))
    trial.second_choice(p.beta_2 * _gap(q.second[trial.state]))
    first_error = q.second[trial.state, trial.choice2] - q.first[trial.choice1]
    second_error = trial.reward - q.second[trial.state, trial.choice2]
    trial.record("value1", q.first[trial.choice1])
    trial.record("error1", first_error)
    trial.record("value2", q.second[trial.state, trial.choice2])
    trial.record("error2", second_error)
    q.first[trial.choice1] += p.alpha_1 * (first_error + p["lambda"] * second_error)
    q.second[trial.state, trial.choice2] += p.alpha_2 * second_error


def _lagged_regression(lags: int) -> ModelDefinition:
    """The first choice on the last complete ones: alone, and by their rewards and transitions."""
    medians = {"stay": 1.0, "reward": 0.4, "transition": 0.0, "interaction": 0.2}
    names = [[name + f"_{lag}" * (lags > 1) for name in medians] for lag in range(1, lags + 1)]

    def rule(p: Any, q: Any, trial: Trial) -> None:
        weights = np.stack([np.stack([p[name] for name in row]) for row in names])
        trial.first_choice((weights * q.past).sum(), counts=q.last == trial.number - 1)
        trial.second_choice(0, counts=False)
        reward, common = 2 * trial.reward - 1, np.where(trial.choice1 == trial.state, 1, -1)
        q.past[1:] = q.past[:-1]
        q.past[0] = (2 * trial.choice1 - 1) * np.stack([1, reward, common, reward * common])
        q.last = trial.number

    parameters = {
        name: typical("linear", median / lag**2, (0.2 + median / 2) / lag)
        for lag, row in enumerate(names, 1)
        for name, median in zip(row, medians.values(), strict=True)
    }
    return rule, {"past": np.zeros((lags, len(medians))), "last": -1}, parameters


def _tables(start: float) -> dict[str, Any]:
    return {"first": np.full(2, start), "second": np.full((2, 2), start)}


_probit = NormalDist().inv_cdf
# Each parameter's scale, then its mean and variance there. Those of daw2011 are about the medians
# that its authors give. The others are sampled fits to the neutral condition of Onysk and Seriès.
DEFINITIONS: dict[str, ModelDefinition] = {
    "onysk2020": (
        _onysk2020,
        _tables(0),
        {
            "beta_mb": ("linear", 0.35, 0.31),
            "beta_mf": ("linear", 1.40, 1.24),
            "beta_2": ("linear", 2.26, 1.84),
            "alpha": ("probit", 0.29, 0.78),
            "rho": ("linear", 0.83, 0.58),
        },
    ),
    "gillan2016": (
        _gillan2016,
        {**_tables(0), "seen": np.zeros(2)},
        {
            "beta_mb": ("linear", 0.40, 0.31),
            "beta_mf0": ("linear", -0.18, 0.15),
            "beta_mf1": ("linear", 1.40, 1.18),
            "beta_2": ("linear", 2.21, 1.64),
            "alpha": ("probit", 0.20, 0.82),
            "rho": ("linear", 0.89, 0.58),
        },
    ),
    "daw2011": (
        _daw2011,
        _tables(0),
        {
            "w": ("probit", _probit(0.39), 0.25),
            "alpha_1": ("probit", _probit(0.54), 0.25),
            "alpha_2": ("probit", _probit(0.42), 0.25),
            "lambda": ("probit", _probit(0.57), 0.25),
            "beta_1": ("log", np.log(5.19), 0.25),
            "beta_2": ("log", np.log(3.69), 0.25),
            "rho": ("linear", 0.11, 0.01),
        },
    ),
    "onysk2022": (
        _onysk2022,
        _tables(0.5),
        {
            "beta_mb": ("linear", 0.97, 1.29),
            "beta_mf": ("linear", 1.01, 0.79),
            "beta_2": ("linear", 1.32, 0.54),
            "alpha": ("logit", 0.47, 3.63),
            "rho": ("linear", 1.32, 0.81),
        },
    ),
    "lagged_regression": _lagged_regression(1),
    "lagged_regression_3": _lagged_regression(3),
}
