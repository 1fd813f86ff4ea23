"""A rule becomes a loop over a session's trials: its likelihood, or what it gives on each trial.

A loop reads each trial's row of numbers: its layout's bits, and then the columns that the rule
reads. The simulator, in ``games.py``, is built from the same parts.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcpm.decision.compiler.graph import Graph, Step
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.responses import KINDS, Orders, Statement, Surprise
from hpcpm.decision.compiler.rules import replay
from hpcpm.decision.compiler.tracing import Symbol
from hpcpm.errors import InputError

# A running product is scaled down on passing this, which is exact and far from overflow.
_LARGE_PRODUCT = 2.0**500
#: A trial's arithmetic, with its derivatives. More would take over ten seconds to compile.
MOST_STEPS = 40_000


@dataclass
class TrialLoop:
    """A loop over trials."""

    width: int  # of a row
    graph: Graph = field(default_factory=Graph)
    #: For each leaf that is carried from trial to trial: its start, and its next value.
    carried: dict[int, tuple[float, int]] = field(default_factory=dict)
    #: What is given back after the last trial, or else after every trial.
    results: list[int] = field(default_factory=list)
    every_trial: bool = False

    @property
    def steps(self) -> list[int]:
        """Those that the loop needs."""
        return self.graph.needed_for([*self.results, *(step for _, step in self.carried.values())])

    def leaf(self, *step: Any) -> Any:
        return Symbol(self.graph, self.graph.leaf(*step))

    def carry(self, leaf: Symbol, start: float, following: Any) -> None:
        self.carried[int(leaf.steps)] = (start, int(Symbol.of(self.graph, following).steps))

    def carry_values(
        self, kind: str, start: list[float], learnt: list[Symbol], learns: Any
    ) -> None:
        for place, (first, value) in enumerate(zip(start, learnt, strict=True)):
            old = self.leaf(kind, place)
            operation, condition, *cases = self.graph.steps[int(value.steps)]
            when = learns
            if operation == "where" and cases[1] == old.steps:  # one choice then serves for two
                when = np.where(learns, Symbol(self.graph, condition), 0)
                value = Symbol(self.graph, cases[0])
            self.carry(old, first, value.apply("where", when, value, old))

    def give(self, results: Iterable[Any]) -> "TrialLoop":
        """Give these back after every trial."""
        self.results = [int(Symbol.of(self.graph, result).steps) for result in results]
        self.every_trial = True
        return self


class RealTrial:
    """A loop that carries a rule's values through real trials, and what the rule says of one."""

    def __init__(self, model: TracedModel) -> None:
        rule, layout = model.rule, model.layout
        self.loop = loop = TrialLoop(1 + len(model.columns))
        facts = layout.unpack(loop.leaf("row", 0))

        def leaf(kind: str, key: Any) -> Symbol:
            if kind == "column":
                return loop.leaf("row", 1 + model.columns.index(key))
            return facts[key] if kind == "fact" else loop.leaf(kind, key)

        #: The Symbols of some of the rule's steps.
        self.at: Callable[[list[int]], list[Any]] = functools.partial(
            replay, rule, loop.graph, leaf
        )
        self.at(list(range(model.core_steps)))  # so that the loop has them in the rule's order
        self.learns = facts[layout.learns_if]
        loop.carry_values("value", rule["start"], self.at(rule["learnt"]), self.learns)
        self.statements = []
        for response, places in zip(layout.responses, rule["choices"], strict=True):
            *arguments, counts = self.at(places)
            data = [leaf("fact" if name in facts else "column", name) for name in response.columns]
            counted = facts[response.made_if] & counts
            self.statements.append(Statement(KINDS[response.kind], arguments, data, counted))


def counting_loop(model: TracedModel) -> TrialLoop:
    """Whether each of a trial's responses counts in the likelihood."""
    trial = RealTrial(model)
    return trial.loop.give(statement.counts != 0 for statement in trial.statements)


def recording_loop(model: TracedModel) -> TrialLoop:
    """Each response's probability or density; that of each choice alone; then what is recorded.

    They are NaN where the response doesn't count, or where the record reads one that was missed.
    """
    trial, results = RealTrial(model), []
    for kind, arguments, data, counts in trial.statements:
        results.append((counts, kind.probability(arguments, data)))
    for kind, arguments, data, counts in trial.statements:
        if kind.options(len(arguments)):
            results.append((counts, kind.chance_of_choice(arguments, data)))
    facts = model.layout.unpack(trial.loop.leaf("row", 0))
    for _, place in model.rule.get("records", []):
        needs = [facts[name] for name in model.facts_needed_for(place)]
        results.append((math.prod(needs), trial.at([place])[0]))
    unknown = Symbol(trial.loop.graph, trial.loop.graph.constant(math.nan))
    return trial.loop.give(unknown.apply("where", *result, unknown) for result in results)


def likelihood_loop(model: TracedModel, derivatives: bool) -> TrialLoop:
    """The negative log-likelihood; then its gradient and the lower triangle of its Hessian.

    They are with respect to the natural parameters.
    """
    trial = RealTrial(model)
    loop, statements = trial.loop, trial.statements
    # A trial that doesn't count may have no number in a column, so multiplying by 0 won't do.
    stated = [
        [np.where(counts, argument, 0) for argument in kind.relevant(arguments, data)]
        for kind, arguments, data, counts in statements
    ]
    orders = _derivative_orders(len(model.parameters)) if derivatives else []
    slopes = _differentiate(loop, [argument for own in stated for argument in own], orders)

    # The logarithms are kept as a product, so that a session takes one.
    total, product = loop.leaf("sum", "linear"), loop.leaf("sum", "product")
    sums = {order: loop.leaf("sum", order) for order in orders}
    following, first = Surprise(total, product, dict(sums)), 0
    for statement, own in zip(statements, stated, strict=True):
        own_slopes = {order: slopes[order][first : first + len(own)] for order in orders}
        following, first = statement.kind.added(following, statement, own_slopes), first + len(own)
    is_large = following.factor > _LARGE_PRODUCT
    loop.carry(total, 0, following.linear + np.where(is_large, math.log(_LARGE_PRODUCT), 0))
    loop.carry(product, 1, following.factor * np.where(is_large, 1 / _LARGE_PRODUCT, 1))
    for order in orders:
        loop.carry(sums[order], 0, following.slopes[order])
    loop.results = [int(result.steps) for result in (total + np.log(product), *sums.values())]
    _refuse_too_long(len(loop.steps))
    return loop


def _refuse_too_long(steps: float) -> None:
    if steps > MOST_STEPS:
        raise InputError(
            f"The rule takes over {MOST_STEPS:,} steps a trial with its derivatives, which is "
            "the limit. They grow with its tables' entries, and with the square of the number of "
            "parameters that those depend on."
        )


def _derivative_orders(parameters: int) -> list[tuple[int, ...]]:
    pairs = [(low, high) for high in range(parameters) for low in range(high + 1)]
    return [*((place,) for place in range(parameters)), *pairs]


def _differentiate(loop: TrialLoop, results: list[Any], orders: list[tuple[int, ...]]) -> Orders:
    """The results' derivatives of each order. The values' own are carried along with them.

    Most values depend on few parameters. Start from none, and add what turns out to be needed.
    """
    graph, values = loop.graph, len(loop.carried)
    learnt = [following for _, following in loop.carried.values()]
    found: dict[tuple[int, ...], list[int]] = {(): learnt + [int(r.steps) for r in results]}

    def of_leaf(step: Step, parameter: int) -> int:
        if step[0] == "value":
            slope = graph.leaf("value", step[1], *sorted([*step[2:], parameter]))
            return slope if slope in loop.carried else graph.zero
        return graph.one if step == ("parameter", parameter) else graph.zero

    for order in orders:
        _refuse_too_long(len(graph.steps) / 2)  # before the long work. Fewer than half go unused
        known = -1
        while known < len(loop.carried):
            known = len(loop.carried)
            by_last = functools.partial(of_leaf, parameter=order[-1])
            found[order] = graph.derivatives(found[order[:-1]], by_last)
            for place, following in enumerate(found[order][:values]):
                if following != graph.zero:
                    loop.carried[graph.leaf("value", place, *order)] = (0, following)
    return {order: [Symbol(graph, step) for step in found[order][values:]] for order in orders}
