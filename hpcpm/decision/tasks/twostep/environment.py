"""The task itself: its transitions, and its chances of reward."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.rules import Rule
from hpcpm.decision.compiler.task_trial import trace_task
from hpcpm.decision.tasks import chances
from hpcpm.decision.tasks.environment import Batch, Columns, Environment
from hpcpm.decision.tasks.paradigm import Paradigm
from hpcpm.decision.tasks.twostep.trials import COMMON_CHANCE, complete

# The chances of reward are those of Onysk and Seriès (2020).
DRIFT, BOUNDS = 0.0275, (0.25, 0.75)
_GOOD_START, _POOR_START, _START_RANGE = 0.58, 0.31, 0.14
# A study's transitions are the usual ones unless they are this many standard errors away.
_CLEARLY_OTHER = 3.5
_OPTIONS = 4


def reward_chances(
    random: np.random.Generator,
    mirrored: np.ndarray,
    trials: int,
    drift: float = DRIFT,
    bounds: Sequence[float] = BOUNDS,
) -> np.ndarray:
    """Random walks that reflect at the bounds: (session, trial, state x second choice).

    The outer two options start as the better ones, or the inner two where ``mirrored``.
    """
    from hpcpm.decision.tasks.walks import walks

    is_good = np.array([True, False, False, True]) != mirrored[:, None]
    stretch = (bounds[1] - bounds[0]) / (BOUNDS[1] - BOUNDS[0])

    def starts(draws: np.ndarray) -> np.ndarray:
        usual = np.where(is_good, _GOOD_START, _POOR_START) + _START_RANGE * draws
        return usual * stretch + (bounds[0] - BOUNDS[0] * stretch)

    return walks(random, starts, (len(mirrored), trials, _OPTIONS), drift, bounds)


@functools.cache
def _rule(is_logged: bool) -> Rule:
    def rule(_: Any, trial: Any) -> None:
        is_common = trial.chance(trial["common chance"])
        state = trial.give("state", np.where(is_common, trial.choice1, 1 - trial.choice1))
        each = np.stack([trial[f"reward chance {place}"] for place in range(_OPTIONS)])
        pair: Any = np.where(state, each[2:], each[:2])
        trial.give("reward", trial.chance(np.where(trial.choice2, pair[1], pair[0])))
        if is_logged:
            trial.give("logged_choice1", abs(trial.choice1 - trial.swapped))

    return trace_task(rule, {})


def _rule_for(models: Sequence[TracedModel]) -> Rule:
    return _rule(any("logged_choice1" in model.columns for model in models))


def _inputs(transition: float, each: np.ndarray) -> Columns:
    hidden = {"common chance": np.full((1, 1), transition), "swapped": np.zeros((1, 1))}
    return hidden | chances.odds("reward", each)


def _schedule(transition: float, drift: float, bounds: Sequence[float], batch: Batch) -> Columns:
    each = reward_chances(batch.random, batch.is_second, batch.trials, drift, bounds)
    return _inputs(transition, each)


def standard(
    models: Sequence[TracedModel],
    transition: float = COMMON_CHANCE,
    drift: float = DRIFT,
    bounds: tuple[float, float] = BOUNDS,
) -> Environment:
    return Environment(
        "twostep",
        _rule_for(models),
        f"the two-step task with {transition:.0%} common transitions, and chances of reward that "
        f"take steps of SD {drift:g} between {bounds[0]:g} and {bounds[1]:g}",
        schedule=functools.partial(_schedule, transition, drift, bounds),
    )


def inferred(
    _: Paradigm, models: Sequence[TracedModel], events: Columns, random: np.random.Generator
) -> Environment:
    """The standard task, unless the transitions or the rewards show that it was another."""
    from hpcpm.decision.tasks.hidden_chances import Outcomes, drawn_chances, in_words, likely_ways

    common = (events["choice1"] == events["state"])[events["state"] >= 0]
    error = math.sqrt(COMMON_CHANCE * (1 - COMMON_CHANCE) / len(common))
    is_other = abs(common.mean() - COMMON_CHANCE) > _CLEARLY_OTHER * error
    transition = round(float(common.mean()), 2) if is_other else COMMON_CHANCE
    cells = np.where(complete(events), 2 * events["state"] + events["choice2"], -1)
    outcomes = Outcomes(cells, events["reward"] == 1, _OPTIONS)
    if not (ways := likely_ways(outcomes, (*BOUNDS, DRIFT))):
        options = {} if transition == COMMON_CHANCE else {"transition": transition}
        played = standard(models, transition)
        description = f"{played.description}, which the data don't rule out"
        return played._replace(description=description, options=options)
    return Environment(
        "twostep",
        _rule_for(models),
        f"the study's task as far as the data show it, with {transition:.0%} common transitions "
        f"and chances of reward that {in_words(ways)}",
        replayed=_inputs(transition, drawn_chances(ways, outcomes, random)),
    )
