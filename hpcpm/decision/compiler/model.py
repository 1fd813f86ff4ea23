"""A model is one trial's rule, which runs once on stand-ins and is kept as its arithmetic."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hpcpm.decision.compiler.layout import TrialLayout
from hpcpm.decision.compiler.rules import Rule, names_read
from hpcpm.decision.compiler.trial import Trial, trace_model
from hpcpm.errors import InputError, listing, suggest

#: How the fitting scale maps to the natural one: as it is, or by Phi, the logistic or exp.
SCALES = ("linear", "probit", "logit", "log")
_RANGES = {"linear": (-math.inf, math.inf), "probit": (0, 1), "logit": (0, 1), "log": (0, math.inf)}
#: The Hessian's code, and the time to compile it, grow with the square of this.
MOST_PARAMETERS = 16

#: One of SCALES, or the ends of a range that a probit is stretched to.
Scale = str | Sequence[float]


class TracedModel:
    """A model of any task. Users make one as ``hpcpm.Model``, which describes the arguments."""

    def __init__(
        self,
        own_layout: TrialLayout,
        name: str,
        rule: Callable[[Any, Any, Trial], None] | Rule,
        parameters: Mapping[str, Scale],
        values: Mapping[str, Any],
        population: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(parameters, Mapping) or not 0 < len(parameters) <= MOST_PARAMETERS:
            raise InputError(
                f"A model needs 1 to {MOST_PARAMETERS} parameters, each with its scale, "
                "as in {'alpha': 'probit'}."
            )
        self.name = name
        #: Each parameter's lowest and highest natural value.
        self.ranges = {key: _range_of(key, scale) for key, scale in parameters.items()}
        #: Each one's name in SCALES. With a range of its own, that is "probit".
        self.parameters = {k: v if isinstance(v, str) else "probit" for k, v in parameters.items()}
        self.population = dict.fromkeys(parameters, (0.0, 1.0))
        self.population |= self.moments(population or {})
        #: The columns that the rule takes to be 0 or 1.
        self.flags: set[str] = set()
        if callable(rule):
            rule, self.flags = trace_model(own_layout, rule, list(parameters), values)
        self.rule: Rule = rule
        self.layout = TrialLayout.of(rule["responses"]) if "responses" in rule else own_layout
        #: The task that it is written for, if that is known.
        self.task = self.layout.task
        self.signs_before = {
            name: choice
            for name, choice in own_layout.signs_before.items()
            if choice in self.response_columns
        }
        self._note_changes()

    def _note_changes(self) -> None:
        #: (parameter, 3): its place in SCALES, and the low end and the width of its range.
        self.scales = np.array(
            [
                (SCALES.index(scale), low, high - low)
                for scale, (low, high) in zip(
                    self.parameters.values(), self.ranges.values(), strict=True
                )
            ],
            float,
        )
        #: Models that compute the same share their compiled code.
        self.arithmetic = repr((self.layout.task, self.rule))
        #: The columns of the data that the rule reads.
        self.columns: list[str] = [step[1] for step in self.rule["steps"] if step[0] == "column"]

    def moments(self, population: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
        """Check a mean and a variance for some of the parameters."""
        checked = {}
        for parameter, given in population.items():
            self.place_of(parameter)
            try:
                pair = (given["mean"], given["variance"]) if isinstance(given, Mapping) else given
                mean, variance = map(float, pair)
            except (KeyError, TypeError, ValueError):
                mean = variance = np.nan
            if not (np.isfinite([mean, variance]).all() and variance > 0):
                raise InputError(
                    f"{parameter!r} needs a mean and a positive variance, as in [0.5, 1.0], "
                    f"but has {given!r}."
                )
            checked[parameter] = (mean, variance)
        return checked

    def place_of(self, parameter: str) -> int:
        if parameter not in self.parameters:
            advice = suggest(parameter, self.parameters)
            raise InputError(f"{self.name} has no parameter {parameter!r}. {advice}")
        return list(self.parameters).index(parameter)

    def scale_of(self, parameter: str) -> str | list[float]:
        """As it was given."""
        scale, ends = self.parameters[parameter], self.ranges[parameter]
        return scale if ends == _RANGES[scale] else list(ends)

    def scale_name(self, parameter: str) -> str:
        scale = self.scale_of(parameter)
        return scale if isinstance(scale, str) else "probit from {:g} to {:g}".format(*scale)

    @property
    def core_steps(self) -> int:
        """How many of the rule's first steps the likelihood needs."""
        return 1 + max(itertools.chain(*self.rule["choices"], self.rule["learnt"]))

    @property
    def names_read(self) -> list[str]:
        """Every column and fact that the rule reads."""
        return names_read(self.rule, range(len(self.rule["steps"])))

    @property
    def response_columns(self) -> list[str]:
        return [name for response in self.layout.responses for name in response.columns]

    def facts_needed_for(self, place: int) -> list[str]:
        """Those without which a step of the rule means nothing, as what it reads was missed."""
        read, layout = set(names_read(self.rule, [place])), self.layout
        needed = [response.made_if for response in layout.responses if read & {*response.columns}]
        return needed + [layout.learns_if] * bool(
            read & {*layout.events} - {*self.response_columns}
        )

    def refuse_foresight(self, causes: Mapping[str, Sequence[str]]) -> None:
        """Refuse a response that depends on itself, on a later one, or on what those cause."""
        stated = zip(self.layout.responses, self.rule["choices"], strict=True)
        to_come = set(self.response_columns)
        for response, (*arguments, _) in stated:
            for name in names_read(self.rule, arguments):
                if to_come & {name, *causes.get(name, ())}:
                    raise InputError(
                        f"In {self.name}, {response.columns[0]} depends on the same trial's "
                        f"{name}, which isn't known yet. State it before values learn from that."
                    )
            to_come -= set(response.columns)

    @property
    def may_skip_responses(self) -> bool:
        steps = self.rule["steps"]
        return any(steps[counts] != ["constant", 1] for *_, counts in self.rule["choices"])

    def told_what_counts(self) -> Self:
        """It learns as before, but reads whether each response counts from a further column."""
        told = copy.deepcopy(self)
        for response, choice in zip(self.layout.responses, told.rule["choices"], strict=True):
            choice[-1] = len(told.rule["steps"])
            told.rule["steps"].append(["column", f"{response.columns[0]} counts"])
        told._note_changes()
        return told

    def holding(self, fixed: Mapping[str, float]) -> Self:
        """The model with those of its parameters that are in ``fixed`` held at natural values."""
        names = list(self.parameters)
        free = [name for name in names if name not in fixed]
        if free == names:
            return self
        if not free:
            raise InputError(f"`fixed` leaves {self.name} no parameter to fit.")
        held = copy.deepcopy(self)
        for step in held.rule["steps"]:
            if step[0] == "parameter":
                name = names[step[1]]
                step[:] = (
                    ["constant", fixed[name]] if name in fixed else [step[0], free.index(name)]
                )
        held.parameters = {name: self.parameters[name] for name in free}
        held.population = {name: self.population[name] for name in free}
        held.ranges = {name: self.ranges[name] for name in free}
        held._note_changes()
        return held

    def record(self) -> dict[str, Any]:
        """The whole model as plain data. It holds arithmetic, and no code."""
        parameters = [[name, self.scale_of(name), *self.population[name]] for name in self.ranges]
        return {"name": self.name, "parameters": parameters, "rule": copy.deepcopy(self.rule)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedModel) and (self is other or self.record() == other.record())

    def __repr__(self) -> str:
        scales = {name: self.scale_of(name) for name in self.parameters}
        return f"Model({self.name!r}, parameters={scales})"


def _range_of(parameter: str, scale: Any) -> tuple[float, float]:
    if isinstance(scale, str):
        if scale not in SCALES:
            raise InputError(f"{parameter!r} has no scale {scale!r}. {suggest(scale, SCALES)}")
        return _RANGES[scale]
    try:
        low, high = map(float, scale)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(
            f"The scale of {parameter!r} must be {listing(SCALES)} or a finite range such as "
            f"(0, 5), and not {scale!r}."
        )
    return low, high
