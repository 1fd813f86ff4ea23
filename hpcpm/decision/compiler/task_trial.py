"""The trial that a task's rule is given, and the one run in which its arithmetic is recorded."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcpm.decision.compiler.graph import Graph
from hpcpm.decision.compiler.responses import KINDS
from hpcpm.decision.compiler.rules import Rule, StandIn, Values, kept_steps, names_read, run
from hpcpm.decision.compiler.tracing import Symbol
from hpcpm.decision.compiler.wiener import standard_normal
from hpcpm.errors import InputError, listing

#: The input that says whether the agent takes part in a trial.
PLAYED = "trial is played"


class TaskTrial(StandIn):
    """What a task's rule is given for a trial: its inputs and responses, and chance."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._given: dict[str, int] = {}
        self._uniforms = (Symbol(graph, graph.leaf("draw", n)) for n in itertools.count())

    def give(self, column: str, value: Any) -> Any:
        """Set a column of this trial, and give its value back."""
        if not isinstance(column, str) or column in self._given:
            raise InputError("A task gives each column once, by name: trial.give('reward', ...).")
        self._given[column] = int(self._number(value, f"the column {column!r}").steps)
        return value

    def uniform(self, low: Any = 0, high: Any = 1) -> Any:
        return low + (high - low) * next(self._uniforms)

    def chance(self, probability: Any) -> Any:
        """1 with this probability, and otherwise 0."""
        return self.uniform() < self._number(probability, "a chance")

    def normal(self, mean: Any = 0, sd: Any = 1) -> Any:
        """A normal draw, or for a table one for each entry."""
        shape = np.broadcast_shapes(*(Symbol.of(self._graph, each).shape for each in (mean, sd)))
        steps = [standard_normal(self._uniforms).steps for _ in range(int(np.prod(shape)))]
        return mean + sd * Symbol(self._graph, np.reshape(steps, shape))

    def pick(self, weights: Any) -> Any:
        """A place, from 0, drawn in proportion to these weights."""
        row: Any = Symbol.of(self._graph, weights)
        return KINDS["probabilities"].draw(list(row / row.sum()), self._uniforms)[0]


def trace_task(rule: Callable[[Any, TaskTrial], None] | None, given: Mapping[str, Any]) -> Rule:
    graph = Graph()
    values, trial = Values(graph, given), TaskTrial(graph)
    if rule is not None:
        run(graph, rule, values.names, trial)
    learnt, indexes = values.learnt(), sorted(graph.indexes)
    steps, place = kept_steps(graph, [*trial._given.values(), *learnt, *dict(indexes)])
    traced = {
        "start": values.start,
        "steps": steps,
        "gives": [[name, place[number]] for name, number in trial._given.items()],
        "learnt": [place[number] for number in learnt],
        "indexes": [[place[number], length] for number, length in indexes],
    }
    if circular := [name for name, read in causes_in(traced).items() if name in read]:
        raise InputError(f"The task makes {listing(circular)} depend on the same trial's own.")
    return traced


def causes_in(task: Rule) -> dict[str, list[str]]:
    """All that each column which a task gives depends on, in the same trial."""
    causes = {name: names_read(task, [place]) for name, place in task["gives"]}
    for read in causes.values():
        for name in read:  # which grows meanwhile
            read += [further for further in causes.get(name, ()) if further not in read]
    return causes
