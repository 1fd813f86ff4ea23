"""Tasks in which each option pays one of two outcomes by chance."""

import functools
from typing import Any

import numpy as np

from hpcpm.decision.compiler.rules import Rule
from hpcpm.decision.compiler.task_trial import trace_task
from hpcpm.decision.tasks.environment import Columns, Environment, UnplayableError
from hpcpm.decision.tasks.paradigm import Paradigm

_MOST_CELLS = 64


@functools.cache
def paying_by_chance(choice: str, options: int, outcomes: tuple[str, ...]) -> Rule:
    """The rule that reads what ``odds`` lays out."""

    def rule(_: Any, trial: Any) -> None:
        for name in outcomes:
            chances = np.stack([trial[f"{name} chance {place}"] for place in range(options)])
            is_high = trial.chance(chances[trial[choice]])
            trial.give(name, np.where(is_high, trial[f"{name} high"], trial[f"{name} low"]))

    return trace_task(rule, {})


def odds(outcome: str, chances: np.ndarray, low: Any = 0, high: Any = 1) -> dict[str, np.ndarray]:
    """Hidden inputs, from the chances (session, trial, option) of the higher of two outcomes."""
    each = {f"{outcome} chance {n}": chances[..., n] for n in range(chances.shape[-1])}
    return each | {f"{outcome} low": np.atleast_2d(low), f"{outcome} high": np.atleast_2d(high)}


def inferred(task: Paradigm, _: Any, events: Columns, random: np.random.Generator) -> Environment:
    """For a task whose one input, if it has any, says which set of options is on offer."""
    from hpcpm.decision.tasks.hidden_chances import Outcomes, drawn_chances, in_words, likely_ways

    (choice, options), *_ = task.options.items()
    made = events[choice] >= 0
    offers, offer = np.unique(
        events[task.inputs[0]][made] if task.inputs else [0], return_inverse=True
    )
    if (count := len(offers) * options) > _MOST_CELLS:
        raise UnplayableError(
            f"The study has over {_MOST_CELLS} options in all, so give its `task`."
        )
    offered = np.zeros(made.shape, int)
    offered[made] = offer
    outcomes, said = tuple(name for name in task.outcomes if name in events), []
    replayed: dict[str, np.ndarray] = {}
    for name in outcomes:
        seen = made & ~np.isnan(events[name])
        pairs = [np.unique(events[name][seen & (offered == n)]) for n in range(len(offers))]
        if not all(len(pair) in (1, 2) for pair in pairs):
            raise UnplayableError(
                f"{name!r} doesn't have two values, so the data don't show what another choice "
                "would have paid. Give the study's `task`."
            )
        low, high = np.array([pair[[0, -1]] for pair in pairs]).T[:, offered]
        cells = np.where(seen, offered * options + events[choice], -1)
        ways = likely_ways(shown := Outcomes(cells, events[name] == high, count))
        chances = drawn_chances(ways, shown, random)
        if len(offers) > 1:
            chances = np.take_along_axis(chances, offered[..., None] * options + range(options), 2)
        replayed |= odds(name, chances, low, high)
        said.append(f"chances{f' of {name}' * (len(outcomes) > 1)} that {in_words(ways)}")
    description = f"the study's task as far as the data show it, with {' and '.join(said)}"
    rule = paying_by_chance(choice, options, outcomes)
    return Environment(task.name, rule, description, replayed=replayed)
