"""The Iowa gambling task: of four decks, the two that pay more on each card lose in the end."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.rules import Rule
from hpcpm.decision.compiler.task_trial import trace_task
from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks.bandit import net_outcome, win_stay_lose_shift
from hpcpm.decision.tasks.environment import Batch, Columns, Environment, UnplayableError
from hpcpm.decision.tasks.paradigm import Measures, Paradigm, typical

_DECKS, _OUTCOMES = 4, ("gain", "loss")
# Each deck's gain, and the losses among ten of its cards.
_CARDS = (
    (100, (150, 200, 250, 300, 350)),
    (100, (1250,)),
    (50, (25, 50, 50, 50, 75)),
    (50, (250,)),
)


def _net(trial: Trial) -> Any:
    return (trial.gain - abs(trial.loss)) / 100


def _pvl_delta(p: Any, q: Any, trial: Trial) -> None:
    deck, net = trial.choose("choice", (3**p.cons - 1) * q.value), _net(trial)
    utility = np.where(net < 0, -p["lambda"], 1) * abs(net) ** p.alpha
    error = utility - trial.record("value", q.value[deck])
    q.value[deck] += p.A * trial.record("error", error)


def _orl(p: Any, q: Any, trial: Trial) -> None:
    deck = trial.choose("choice", q.value + p.betaF * q.frequency + p.betaP * q.habit)
    net = _net(trial)
    rate, other_rate = np.where(net >= 0, [p.Arew, p.Apun], [p.Apun, p.Arew])
    q.value[deck] += rate * trial.record("error", net - trial.record("value", q.value[deck]))
    before = q.frequency[deck]
    q.frequency += other_rate * (-np.sign(net) / 3 - q.frequency)
    q.frequency[deck] = before + rate * trial.record("frequency_error", np.sign(net) - before)
    q.habit[deck] = 1
    q.habit *= 3**-p.K


@functools.cache
def _dealing() -> Rule:
    def rule(_: Any, trial: Any) -> None:
        for name in _OUTCOMES:
            trial.give(name, np.stack([trial[f"{name} {n}"] for n in range(_DECKS)])[trial.choice])

    return trace_task(rule, {})


def _dealt(decks: list[np.ndarray], batch: Batch) -> Columns:
    """The card on top of each deck (outcome, card), drawn afresh on every trial."""
    inputs: dict[str, np.ndarray] = {}
    for place, cards in enumerate(decks):
        drawn = batch.random.integers(cards.shape[1], size=batch.shape)
        for name, own in zip(_OUTCOMES, cards, strict=True):
            inputs[f"{name} {place}"] = own.take(drawn)
    return inputs


def _standard(_: Sequence[TracedModel]) -> Environment:
    decks = [
        np.array([[gain] * 10, -np.pad(losses, (0, 10 - len(losses)))]) for gain, losses in _CARDS
    ]
    description = "the Iowa gambling task, with each card drawn at random from its usual deck"
    return Environment("igt", _dealing(), description, schedule=functools.partial(_dealt, decks))


def _inferred(task: Paradigm, _: Any, events: Columns, random: np.random.Generator) -> Environment:
    choice, seen = events["choice"], np.stack([events[name] for name in _OUTCOMES])
    decks = [seen[:, (choice == n) & ~np.isnan(seen).any(axis=0)] for n in range(_DECKS)]
    if not all(deck.size for deck in decks):
        raise UnplayableError("Nobody drew from one of the decks, so its cards aren't known.")
    description = "the study's own decks, with each card drawn at random from those that people saw"
    cards = _dealt(decks, Batch(random, np.zeros(len(choice), bool), choice.shape[1]))
    return Environment(task.name, _dealing(), description, replayed=cards)


def _measures(events: Columns) -> Measures:
    choice, made = events["choice"], events["choice"] >= 0
    is_late = made.cumsum(axis=1) > made.sum(axis=1, keepdims=True) / 2
    return {
        **{f"deck_{name}": (choice == place, made) for place, name in enumerate("ABCD")},
        "good_early": (choice >= 2, made & ~is_late),
        "good_late": (choice >= 2, made & is_late),
        **win_stay_lose_shift(events),
    }


_RATE, _TABLE = typical("probit", 0.2), np.zeros(_DECKS)
GAMBLING = Paradigm(
    {"choice": (1, 2, 3, 4)},
    "igt",
    "the Iowa gambling task",
    outcomes=_OUTCOMES,
    spellings={"choice": ("deck",), "gain": ("win", "reward")},
    outcomes_needed=(_OUTCOMES,),
    models={
        "igt_pvl_delta": (
            _pvl_delta,
            {"value": _TABLE},
            {
                "A": _RATE,
                "alpha": typical((0, 2), 0.5, 0.4),
                "cons": typical((0, 5), 1.2, 0.3),
                "lambda": typical((0, 10), 1.2, 0.4),
            },
        ),
        "igt_orl": (
            _orl,
            dict.fromkeys(["value", "frequency", "habit"], _TABLE),
            {
                "Arew": _RATE,
                "Apun": typical("probit", 0.08),
                "K": typical((0, 5), 0.5, 0.4),
                "betaF": typical("linear", 1.5, 1),
                "betaP": typical("linear", 0.5, 1.5),
            },
        ),
    },
    standard=_standard,
    inferred=_inferred,
    reward=net_outcome,
    own_measures=_measures,
    meaning="deck_A to deck_D are each deck's share of the choices. good_early and good_late are "
    "the share of C and D in each half of a session. win_stay is how often a deck was kept after a "
    "net gain, lose_shift how often it was left otherwise, and switch how often at all.",
)
