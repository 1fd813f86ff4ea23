"""Showing, with no data, that a rule's indexes stay in their tables, and its truths are 0 or 1."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from hpcpm.decision.compiler.graph import COMPARISONS, OPERATIONS, Graph
from hpcpm.errors import InputError

#: The numbers that a step can be, or None if it may be anything.
Possible = set[float] | None

# A step with more is taken to be anything, which ends the search where a value counts up.
_MOST_NUMBERS = 64


def check_indexes(
    graph: Graph, facts: Mapping[str, Sequence[int]], start: list[float], learnt: list[int]
) -> list[tuple[int, int]]:
    """Follow indexes, truths and the values that they read through every sequence of trials.

    Returns
    -------
    The indexes that only the data can bear out, each with the length of its axis.
    """
    truths = graph.truths - set(flags_of(graph, facts))
    indexes, unsettled = sorted(graph.indexes), set()
    reached: dict[int, Possible] = {}  # by each value that they depend on
    known = None
    while known != reached:
        known = dict(reached)
        wanted = [*(number for number, _ in indexes), *truths, *(learnt[place] for place in known)]
        steps = graph.needed_for(wanted)
        read = [name for name in facts if ("column", name) in map(graph.steps.__getitem__, steps)]
        for numbers in itertools.product(*(facts[name] for name in read)):
            case = dict(zip(read, numbers, strict=True))
            possible: dict[int, Possible] = {}
            for number in steps:
                kind, key, *_ = step = graph.steps[number]
                if kind in OPERATIONS:
                    possible[number] = _apply(kind, [possible[earlier] for earlier in step[1:]])
                elif kind == "value":
                    possible[number] = reached.setdefault(key, {start[key]})
                elif kind == "column" and key in case:
                    possible[number] = {case[key]}
                else:
                    possible[number] = {key} if kind == "constant" else None
            for place in known:
                reached[place] = _union(reached[place], possible[learnt[place]])
            for number, length in indexes:
                if possible[number] is None:
                    unsettled.add((number, length))
                _refuse_outside(possible[number] or set(), length)
            if any(possible[number] not in ({0}, {1}, {0, 1}) for number in truths):
                raise InputError(
                    "In a rule, &, | and ~ are for what can only be 0 or 1. "
                    "Compare any other number first, as in trial.previous != 0."
                )
    _refuse_parameters(graph, [number for number, _ in unsettled], learnt)
    return sorted(unsettled)


def flags_of(graph: Graph, facts: Mapping[str, Sequence[int]]) -> dict[int, str]:
    """The truths that are columns, which only the data can bear out. A trial's number is none."""
    steps, known = {number: graph.steps[number] for number in graph.truths}, {*facts, "number"}
    return {n: step[1] for n, step in steps.items() if step[0] == "column" and step[1] not in known}


def _union(*parts: Possible) -> Possible:
    numbers = {number for part in parts for number in part or ()}
    return None if None in parts or len(numbers) > _MOST_NUMBERS else numbers


def _apply(operation: str, arguments: list[Possible]) -> Possible:
    if operation == "where":
        return _union(*(arguments[1 if truth else 2] for truth in arguments[0] or (0, 1)))
    if None in arguments or operation == "erfc":
        return {0, 1} if operation in COMPARISONS else None
    cases = np.array(list(itertools.product(*filter(None, arguments))), float)
    with np.errstate(all="ignore"):
        results = getattr(np, operation)(*cases.T).astype(float)
    return _union(set(results.tolist())) if np.isfinite(results).all() else None


def _refuse_outside(numbers: set[float], length: int) -> None:
    # As in NumPy, -1 is the last of a pair. In a longer table it is more often a slip.
    if outside := numbers - set(range(-(length == 2), length)):
        raise InputError(f"An index in the rule can be {max(outside):g}, {places_in(length)}.")


def places_in(length: int) -> str:
    return f"and its table has the places 0 to {length - 1}"


def _refuse_parameters(graph: Graph, indexes: list[int], learnt: list[int]) -> None:
    """The data can't bear out an index that moves with a parameter, except by a comparison."""
    seen, waiting = set(), list(indexes)
    while waiting:
        if (number := waiting.pop()) not in seen:
            seen.add(number)
            kind, *arguments = graph.steps[number]
            if kind == "parameter":
                raise InputError(
                    "In a rule, an index can't be a parameter, or a value that one changes: it "
                    "might be any number. Index by a comparison of it."
                )
            if kind == "value":
                waiting.append(learnt[arguments[0]])
            elif kind in OPERATIONS and kind not in COMPARISONS:
                waiting += arguments[kind == "where" :]
