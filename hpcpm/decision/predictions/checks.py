"""Predictive checks: agents with each session's parameters play the study's task again."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.task_trial import PLAYED
from hpcpm.decision.hierarchy.population import spans
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.tasks.environment import TRIALS_AT_ONCE, Environment, UnplayableError
from hpcpm.decision.tasks.paradigm import is_known, summed
from hpcpm.errors import InputError
from hpcpm.stats.streams import generator
from hpcpm.store.frames import Cells, long_table, ratio

# Each session is replayed often enough that its cell has this many replays, within limits.
_REPLAYS_OF_A_CELL, _FEWEST_REPLAYS, _MOST_REPLAYS = 512, 2, 8
# About so many sessions of a group show how much replays vary. Any others are replayed only once.
_SESSIONS_REPEATED = 256


class Replays(NamedTuple):
    """Each (session, measure), over an agent's replays."""

    measures: list[str]
    means: np.ndarray
    variances: np.ndarray  # of one replay
    counts: np.ndarray  # the replays that had the measure


def replays_for(cell: np.ndarray) -> int:
    return max(_FEWEST_REPLAYS, min(_MOST_REPLAYS, math.ceil(_REPLAYS_OF_A_CELL / len(cell))))


def check_tables(
    sessions: Sessions,
    model: TracedModel,
    natural: np.ndarray,
    cells: list[np.ndarray],
    factors: pd.DataFrame,
    played: Environment | UnplayableError,
    seed: int,
) -> tuple[dict[str, pd.DataFrame], str]:
    """The table ``checks``, and any of the task's own; and why nothing was simulated, if so.

    Parameters
    ----------
    natural : (session, draw, parameter). Replays take the draws in turn, and there may be one.
    cells : the sessions that were fitted together
    factors : the columns that the tables are split by
    """
    sums = summed(measures := sessions.task.measures(sessions.events))
    observed = np.transpose([ratio(*own) for own in sums.values()])
    means, variances, counts = np.full((3, *observed.shape), np.nan)
    groups = Cells.of(factors)
    try:
        if isinstance(played, UnplayableError):
            raise played
        for some, times in _batches(cells, groups, generator(seed, "repeated replays")):
            replays = _replayed(sessions, model, natural, some, times, played, seed)
            places = some[:, None], [list(sums).index(name) for name in replays.measures]
            means[places], variances[places], counts[places] = replays[1:]
        reason = ""
    except InputError as error:  # which must not cost the fit
        reason = str(error)
    for values in means, variances, counts:
        values[np.isnan(observed)] = np.nan
    simulated = _interval(groups, means, variances, counts)
    is_share = [values.dtype == bool for values, _ in measures.values()]
    simulated = {
        name: np.where(is_share, ends.clip(0, 1), ends) for name, ends in simulated.items()
    }
    people = groups.moments(observed)
    columns = {"observed": people.mean, "se": people.se, **simulated}
    checks = long_table(groups.labels, {"measure": list(sums)}, columns)
    own = sessions.task.choice_tables(factors, sessions.events, simulated)
    return {**own, "checks": checks}, reason


def _batches(
    cells: list[np.ndarray], groups: Cells, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, int]]:
    """Sessions, and how often each of them is replayed."""
    sizes = np.bincount(groups.cell_of)[groups.cell_of]
    is_repeated = random.random(len(sizes)) * sizes < _SESSIONS_REPEATED
    for cell in cells:
        own = (cell[is_repeated[cell]], replays_for(cell)), (cell[~is_repeated[cell]], 1)
        yield from (pair for pair in own if len(pair[0]))


def _interval(
    groups: Cells, means: np.ndarray, variances: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Where the mean of one more replay of each cell would lie, 19 times in 20."""
    from scipy.special import stdtrit

    sessions, centre, _ = groups.moments(means)
    # The centre is from few replays, so it has an error of its own.
    spread = ratio(groups.moments(variances).mean * groups.moments(1 + 1 / counts).mean, sessions)
    degrees_of_freedom = groups.sums(np.where(np.isnan(variances), 0, counts - 1))
    margin = stdtrit(degrees_of_freedom, 0.975) * np.sqrt(spread)
    return {"simulated": centre, "lower": centre - margin, "upper": centre + margin}


def _replayed(
    sessions: Sessions,
    model: TracedModel,
    natural: np.ndarray,
    cell: np.ndarray,
    replays: int,
    played: Environment,
    seed: int,
) -> Replays:
    task, game, trials = sessions.task, played.game(model), sessions.dataset.sizes["trial"]
    if idle := [name for name in task.options if name not in game.outputs] if task.name else []:
        raise UnplayableError(f"{model.name} and its task don't give {idle[0]}.")
    parts = []
    for span in spans(len(cell), max(1, TRIALS_AT_ONCE // (replays * trials))):
        places, is_second = cell[span], np.arange(len(span)) % 2 == 1
        random = generator(seed, "replay", places[0])
        agents = natural[places][:, np.arange(replays) % natural.shape[1]]
        outputs, inputs = played.play(game, agents, places, is_second, trials, random)
        events = {n: inputs[n].repeat(replays, axis=0) for n in task.inputs if n in inputs}
        for name, values in outputs.items():
            is_there = inputs[PLAYED]
            if task.replays_misses and name in task.responses:
                is_there = is_there & is_known(sessions.events[name][places])
            events[name] = values.astype(np.int8, copy=False) if name in task.options else values
            if not is_there.all():
                events[name][~is_there.repeat(replays, axis=0)] = (
                    -1 if name in task.options else np.nan
                )
        # An outcome that the task's rule doesn't give is unknown.
        unknown = np.broadcast_to(np.nan, (len(places) * replays, trials))
        lacking = [name for name in (*task.inputs, *task.outcomes) if name in sessions.events]
        sums = summed(task.measures(dict.fromkeys(lacking, unknown) | events))
        parts.append(np.array(list(sums.values())).reshape(len(sums), 2, -1, replays))
    totals, counts = np.concatenate(parts, axis=2).transpose(1, 2, 0, 3)
    each, had = ratio(totals, counts), (counts > 0).sum(axis=2)
    deviations = each - ratio(np.nansum(each, axis=2), had)[..., None]
    variances = ratio(np.nansum(deviations**2, axis=2), had - 1)
    means = ratio(totals.sum(axis=2), counts.sum(axis=2))
    return Replays(list(sums), means, variances, np.where(had > 0, had, np.nan))
