"""The trial that a model's rule is given, and the one run in which its arithmetic is recorded."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcpm.decision.compiler.graph import Graph
from hpcpm.decision.compiler.indexes import check_indexes, flags_of
from hpcpm.decision.compiler.layout import MOST_RESPONSES, TrialLayout
from hpcpm.decision.compiler.responses import KINDS
from hpcpm.decision.compiler.rules import Names, Rule, StandIn, Values, kept_steps, run
from hpcpm.decision.compiler.tracing import Symbol
from hpcpm.errors import InputError, listing


class Trial(StandIn):
    """What a model's rule is given for a trial: its columns, and ways to state a response."""

    def __init__(self, graph: Graph, own: TrialLayout) -> None:
        super().__init__(graph)
        self._own = own
        #: By each response's columns: its kind, and the steps of its arguments and of `counts`.
        self._stated: dict[tuple[str, ...], tuple[str, list[int]]] = {}
        self._short_forms: set[str] = set()
        self._records: dict[str, int] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._own.short_forms:
            return super().__getattr__(name)
        self._short_forms.add(name)
        columns = self._own.responses[self._own.short_forms.index(name)].columns
        return lambda log_odds, counts=True: self._state("log odds", columns, [log_odds], counts)

    def choose(
        self, column: str, logits: Any = None, counts: Any = True, *, probabilities: Any = None
    ) -> Any:
        """State a choice, and give the chosen option's place, from 0.

        One number stands for the log odds, or the probability, of the second of two options.
        """
        if (logits is None) == (probabilities is None):
            raise InputError("trial.choose takes a column's name, then logits or probabilities=.")
        given = Symbol.of(self._graph, probabilities if logits is None else logits)
        if given.is_table and (len(given.shape) > 1 or len(given) < 2):
            raise InputError(
                f"The choice {column!r} needs a row with a number for each of its options, "
                f"and has a table of shape {given.shape}."
            )
        if logits is not None and self._graph.chances.issuperset(given.steps.ravel().tolist()):
            raise InputError(
                f"The choice {column!r} is given probabilities where its logits go. Pass them as "
                "probabilities=, or leave out the softmax or the expit."
            )
        each = [given[place] for place in range(len(given))] if given.is_table else []
        if logits is None:
            return self._state("probabilities", (column,), each or [1 - given, given], counts)
        if len(each) > 2:
            return self._state("logits", (column,), each, counts)
        return self._state("log odds", (column,), [each[1] - each[0] if each else given], counts)

    def observe(self, column: str, mean: Any, sd: Any, counts: Any = True) -> Any:
        """State a normal response, and give it."""
        return self._state("normal", (column,), [mean, sd], counts)

    def diffuse(
        self,
        choice: str,
        time: str,
        *,
        drift: Any,
        boundary: Any,
        bias: Any = 0.5,
        delay: Any = 0,
        counts: Any = True,
    ) -> Any:
        """State a Wiener response, and give its choice: 0 at the lower boundary, 1 at the upper."""
        return self._state("wiener", (choice, time), [drift, boundary, bias, delay], counts)

    def record(self, name: str, value: Any) -> Any:
        """Keep a number or a table for each trial, as it is now, and give it back."""
        table = Symbol.of(self._graph, value).steps
        for place, step in np.ndenumerate(table):
            entry = "_".join([str(name), *map(str, place)])
            if entry in self._records:
                raise InputError(f"The rule records {entry!r} twice.")
            self._records[entry] = int(step)
        return value

    def _state(self, kind: str, columns: tuple[str, ...], arguments: list[Any], counts: Any) -> Any:
        if not all(isinstance(column, str) for column in columns):
            raise InputError(
                "A rule names a response's column first, as in trial.choose('key', ..."
            )
        if not set(columns).isdisjoint(itertools.chain(*self._stated)):
            raise InputError(
                f"A rule states each response once, and {columns[0]!r} is there twice."
            )
        what = f"each thing that is stated of {columns[0]!r}"
        self._stated[columns] = (
            kind,
            [int(self._number(v, what).steps) for v in (*arguments, counts)],
        )
        return _Later(self, columns[0])


class _Later(Symbol):
    """A column whose step is made when it is used, which keeps the order of format 1's records."""

    def __init__(self, trial: Trial, name: str) -> None:
        self.graph, self._trial, self._name = trial._graph, trial, name

    @functools.cached_property
    def memory(self) -> np.ndarray:  # type: ignore[override]
        return self._trial[self._name].memory


def trace_model(
    own: TrialLayout, rule: Any, parameters: list[str], given: Mapping[str, Any]
) -> tuple[Rule, set[str]]:
    """Run a rule on stand-ins, and keep the steps that its results need. Gives its flags too."""
    graph = Graph()
    values = Values(graph, given)
    free = {name: graph.leaf("parameter", place) for place, name in enumerate(parameters)}
    trial = Trial(graph, own)
    run(graph, rule, Names(**{k: Symbol(graph, v) for k, v in free.items()}), values.names, trial)

    stated, others = trial._stated, {}
    if not 0 < len(stated) <= MOST_RESPONSES:
        raise InputError(
            f"A rule must state 1 to {MOST_RESPONSES} responses, by trial.choose, trial.observe "
            "or trial.diffuse."
        )
    if len(stated) == len(trial._short_forms) == len(own.responses):
        layout, data = own, []
    else:
        others["responses"] = [
            [kind, KINDS[kind].options(len(steps) - 1), *columns]
            for columns, (kind, steps) in stated.items()
        ]
        layout = TrialLayout.of(others["responses"])
        data = [graph.leaf("column", name) for name in itertools.chain(*stated)]
    choices = [stated[response.columns][1] for response in layout.responses]
    learnt = values.learnt()
    known = {r.columns[0]: range(r.options) for r in layout.responses if r.options}
    known_values = {**known, **layout.facts}
    indexes = check_indexes(graph, known_values, values.start, learnt)
    core = [*itertools.chain(*choices), *learnt]
    if unused := [name for name, step in free.items() if step not in graph.needed_for(core)]:
        raise InputError(f"The rule never uses {listing(unused)}, so that can't be fitted.")
    steps, place = kept_steps(graph, core, data, dict(indexes), trial._records.values())
    for step in steps:
        if step[0] == "column" and step[1] in layout.facts:
            step[0] = "fact"
    if indexes:
        others["indexes"] = [[place[number], length] for number, length in indexes]
    if trial._records:
        others["records"] = [[name, place[number]] for name, number in trial._records.items()]
    traced = {
        "start": values.start,
        "steps": steps,
        "choices": [[place[number] for number in numbers] for numbers in choices],
        "learnt": [place[number] for number in learnt],
    }
    return traced | others, set(flags_of(graph, known_values).values())
