"""What only data can show of a rule: that its indexes, probabilities and delays are possible."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hpcpm.decision.compiler.evaluation import each_trial, to_natural
from hpcpm.decision.compiler.indexes import places_in
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.responses import Demand
from hpcpm.decision.compiler.rules import Rule, names_read, needed_for
from hpcpm.decision.compiler.trial_loops import RealTrial, TrialLoop

# On the fitting scale, where a probit is within 1e-15 of its ends.
_FAR = 8


class Fault(NamedTuple):
    """The first trial on which a rule can't be right."""

    session: int
    trial: int
    text: str


def _escaped(name: str) -> str:
    """A column's name, for a fault that is yet to be formatted."""
    return name.replace("{", "{{").replace("}", "}}")


def index_demands(rule: Rule, at: Callable[[list[int]], list[Any]]) -> list[Demand]:
    """That each index which the data decide is a place in its table."""
    demands = []
    for place, length in rule.get("indexes", []):
        (index,) = at([place])
        is_met = (index >= 0) & (index < length) & (np.floor(index) == index)
        names = _escaped(" and ".join(names_read(rule, [place])))
        fault = f"an index{names and ' from '}{names} is {{:g}}, {places_in(length)}"
        demands.append(Demand(index, is_met, fault))
    return demands


def response_demands(model: TracedModel, place: int, kind: Any, arguments: Any) -> list[Demand]:
    name = _escaped(model.layout.responses[place].columns[0])
    return [each._replace(fault=f"{name}'s {each.fault}") for each in kind.demands(arguments)]


def first_fault(faults: Callable[[], list[str]], results: np.ndarray) -> Fault | None:
    """From the results that ``demanded`` lays out."""
    if not results[1::2].any():
        return None
    demand, session, trial = np.argwhere(results[1::2])[0].tolist()
    return Fault(session, trial, faults()[demand].format(results[2 * demand, session, trial]))


def demanded(demands: list[Demand], matters: list[Any]) -> list[Any]:
    """Each demand's value, then whether it is unmet where that matters."""
    pairs = zip(demands, matters, strict=True)
    return [result for (value, is_met, _), when in pairs for result in (value, when * ~is_met)]


def _demands(model: TracedModel) -> tuple[TrialLoop, list[str]]:
    trial, rule = RealTrial(model), model.rule
    demands, matters = index_demands(rule, trial.at), []
    users = [
        (each.counts, places)
        for each, places in zip(trial.statements, rule["choices"], strict=True)
    ]
    users.append((trial.learns, rule["learnt"]))
    for place, _ in rule.get("indexes", []):
        used = [when for when, places in users if place in needed_for(rule, places)]
        matters.append(sum(used or [trial.learns]) > 0)
    for place, (kind, arguments, _, counts) in enumerate(trial.statements):
        own = response_demands(model, place, kind, arguments)
        # A missing value is reported with its column's name, once there is no likelihood.
        matters += [counts * ~np.isnan(demand.value) for demand in own]
        demands += own
    return trial.loop.give(demanded(demands, matters)), [demand.fault for demand in demands]


def _demanding_loop(model: TracedModel) -> TrialLoop:
    return _demands(model)[0]


def _timing_loop(model: TracedModel) -> TrialLoop:
    """Each Wiener response's time and delay, with a time of 1 and no delay if it doesn't count."""
    trial = RealTrial(model)
    return trial.loop.give(
        result
        for _, arguments, data, counts in trial.statements
        if len(data) == 2
        for result in (np.where(counts, data[1], 1), np.where(counts, arguments[3], 0))
    )


def _is_timed(model: TracedModel) -> bool:
    return any(response.kind == "wiener" for response in model.layout.responses)


def times_before_delay(model: TracedModel, rows: np.ndarray, natural: np.ndarray) -> np.ndarray:
    """(session,): whether a response came before its delay was over, which is impossible."""
    if not _is_timed(model):
        return np.zeros(len(rows), bool)
    results = each_trial(model, _timing_loop, natural, rows)
    return np.asarray((results[::2] <= results[1::2]).any(axis=(0, 2)))


def fault_in(model: TracedModel, rows: np.ndarray) -> Fault | None:
    """Try a rule on its data, at its typical parameters and at some about them."""
    kinds = {response.kind for response in model.layout.responses}
    if kinds <= {"log odds", "logits"} and "indexes" not in model.rule:
        return None
    means, variances = np.array(list(model.population.values())).T
    # Half an SD to either side, since typical values such as one half can hide a wrong sum.
    steps = np.sqrt(variances) * np.linspace(0.3, 0.5, len(means))
    for natural in to_natural(model, means + np.outer([0, 1, -1], steps))[0]:
        results = each_trial(model, _demanding_loop, natural[None], rows)
        if fault := first_fault(lambda: _demands(model)[1], results):
            return fault
    return _impossible_time(model, rows, means) if _is_timed(model) else None


def _impossible_time(model: TracedModel, rows: np.ndarray, means: np.ndarray) -> Fault | None:
    """A time that is under its delay with all the parameters, or any one, at either extreme."""
    directions = np.vstack([np.ones(len(means)), np.eye(len(means))])
    least: Any = np.inf
    for natural in to_natural(model, means + _FAR * np.vstack([-directions, directions]))[0]:
        results = each_trial(model, _timing_loop, natural[None], rows)
        times, least = results[::2], np.fmin(least, results[1::2])
        if (times > least).all():
            return None
    response, session, trial = at = tuple(np.argwhere(~(times > least))[0].tolist())
    name = [each.columns[1] for each in model.layout.responses if each.kind == "wiener"][response]
    text = (
        f"{name} is {times[at]:g} s, and no delay can be under {least[at]:.3g} s. "
        f"{(times <= least).sum():,} response(s) are that fast. Import with `fastest` to take them "
        "for misses, or give the delay a lower range"
    )
    return Fault(session, trial, text)
