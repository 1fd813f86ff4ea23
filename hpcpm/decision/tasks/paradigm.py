"""What a task that we know must supply. The rest of the package knows one through this alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.decision.compiler.model import Scale, TracedModel
from hpcpm.decision.compiler.task_trial import trace_task
from hpcpm.decision.tasks import codings
from hpcpm.decision.tasks.environment import Columns, Environment, UnplayableError
from hpcpm.readers.tabular.values import name_key
from hpcpm.readers.trials.logs import LogFormat, TrialTable
from hpcpm.readers.trials.session_grid import SessionGrid
from hpcpm.store.frames import ratio
from hpcpm.store.schemas import BY_TRIAL, Variable

#: A rule; the values that it starts with; and each parameter's scale, typical mean and variance.
ModelDefinition = tuple[Any, dict[str, Any], dict[str, tuple[Scale, float, float]]]
#: By column: a choice's options as they are logged, or what kind of number it is.
Responses = Mapping[str, Sequence[float | str] | Literal["time", "number"]]
#: By name: a number for each trial, and the trials to take its mean over.
Measures = dict[str, tuple[Any, Any]]


def typical(scale: Scale, median: float, sd: float = 0.5) -> tuple[Scale, float, float]:
    """A parameter, from its median on the natural scale and its SD on the fitting one."""
    if scale in ("linear", "log"):
        return scale, median if scale == "linear" else math.log(median), sd**2
    low, high = (0, 1) if isinstance(scale, str) else scale
    return scale, NormalDist().inv_cdf((median - low) / (high - low)), sd**2


def is_known(values: np.ndarray) -> np.ndarray:
    return values >= 0 if values.dtype.kind == "i" else ~np.isnan(values)


def stays(choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On each trial but the last: whether its choice was repeated, and whether that is known."""
    return choice[:, :-1] == choice[:, 1:], (choice[:, :-1] >= 0) & (choice[:, 1:] >= 0)


@dataclass(frozen=True)
class Paradigm:
    """A task. One that we don't know has its responses, and nothing else."""

    responses: Responses
    name: str = ""
    title: str = "a decision task"
    #: What is shown before the response, and what follows from it.
    inputs: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()
    #: The ``name_key`` of other names for any of its columns.
    spellings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: How many options a choice must have, if the data say which they are.
    option_count: int | None = None
    #: A log must have one of these sets of outcomes.
    outcomes_needed: tuple[tuple[str, ...], ...] = ()
    models: Mapping[str, ModelDefinition] = field(default_factory=dict)
    usual_models: int = 2  # how many of the first are simulated, where none is named
    #: The task as it is usually run, for these models. Its keywords are the task's options.
    standard: Callable[..., Environment] | None = None
    #: The task as far as a study's columns show it. It may raise UnplayableError.
    inferred: Callable[["Paradigm", Any, Columns, np.random.Generator], Environment] | None = None
    #: What a trial paid.
    reward: Callable[[Columns], np.ndarray] | None = None
    own_measures: Callable[[Columns], Measures] | None = None
    #: Sentences that say what those are.
    meaning: str = ""
    #: What its tables of its own call their columns.
    table_columns: ClassVar[tuple[str, ...]] = ()
    #: Whether a simulated agent misses the responses that the person did.
    replays_misses: ClassVar[bool] = True
    #: Whether so much is left to chance that any long stretch of like trials must be a copy.
    copies_are_certain: ClassVar[bool] = False

    # Its trials

    @property
    def options(self) -> dict[str, int]:
        """How many each coded column has."""
        return {
            name: len(each) for name, each in self.responses.items() if not isinstance(each, str)
        }

    @property
    def times(self) -> dict[str, str | None]:
        """Each reaction time's choice, which is the last before it."""
        times: dict[str, str | None] = {}
        choice = None
        for name, kind in self.responses.items():
            if kind == "time":
                times[name] = choice
            elif name in self.options:
                choice = name
        return times

    @property
    def variables(self) -> dict[str, Variable]:
        return {
            name: Variable(BY_TRIAL, "codes", "The option's place.", True, self.options[name])
            if name in self.options
            else Variable(BY_TRIAL, "numbers", "NaN if missed.", True)
            for name in self.responses
        }

    @property
    def attributes(self) -> dict[str, Any]:
        """What a Dataset says of its task."""
        responses = {k: v if isinstance(v, str) else list(v) for k, v in self.responses.items()}
        return {"task": self.name, "responses": responses}

    @property
    def causes(self) -> Mapping[str, Sequence[str]]:
        """The responses that each column follows from."""
        timed = {name: [choice] for name, choice in self.times.items() if choice}
        return dict.fromkeys(self.outcomes, list(self.responses)[:1]) | timed

    def events(self, dataset: xr.Dataset, may_be_edited: bool) -> dict[str, np.ndarray]:
        """Copies of its columns. A Dataset of the user's may have been changed by hand."""
        sizes = {name: dataset.sizes[name] for name in BY_TRIAL}
        names = [*self.responses, *self.inputs, *self.outcomes]
        return {
            name: dataset.variables[name]
            .set_dims(sizes)
            .values.astype(np.int8 if name in self.options else float, order="C")
            for name in names
            if name in dataset.variables and dataset[name].dtype.kind in "biuf"
        }

    def complete(self, events: Columns) -> np.ndarray:
        """(session, trial): whether the trial wasn't missed."""
        return np.any([is_known(events[name]) for name in self.responses if name in events], axis=0)

    def derived(self, name: str, events: Columns, dataset: xr.Dataset) -> np.ndarray | None:
        """A column that a rule can read, though no store has it."""
        return None

    def facts(self, events: Columns) -> Columns:
        """The bits of the task's own layout, if it has one."""
        raise NotImplementedError

    # Its logs

    @property
    def log_format(self) -> LogFormat:
        names = [*self.responses, *self.inputs, *self.outcomes]
        spellings = {name: (name_key(name), *self.spellings.get(name, ())) for name in names}
        # Every screen of a log may have a time.
        responses = [name for name in self.responses if name not in self.times] or list(self.times)
        required, events = (
            [*self.responses, *self.inputs],
            [*responses, *self.inputs, *self.outcomes],
        )
        return LogFormat(spellings, required, events, responses, is_whole=bool(self.name))

    def decode(
        self, trials: TrialTable, sessions: SessionGrid, codes: codings.Codes, notes: list[str]
    ) -> codings.Decoded:
        """Each row's events, but for its times."""
        return codings.decode(
            trials,
            sessions,
            self.responses,
            self.inputs,
            self.outcomes,
            self.outcomes_needed,
            self.option_count,
            codes,
            notes,
        )

    def count_misses(self, events: Columns, trials: int) -> str:
        return f"{trials - self.complete(events).sum():,} have no response"

    # Its environment

    def environment(
        self, models: Sequence[TracedModel], events: Columns, random: np.random.Generator
    ) -> Environment:
        """The study's own task."""
        if not self.name:
            raise UnplayableError("The task isn't one that hpcpm knows, and no `task` was given.")
        inputs = {name: events[name] for name in self.inputs if name in events}
        if self.inferred is None:
            description = "the study's own trials" + ", with the same offers" * bool(inputs)
            played = Environment(self.name, trace_task(None, {}), description)
        else:
            played = self.inferred(self, models, events, random)
        return played._replace(inputs=self.inputs, replayed={**played.replayed, **inputs})

    # Its summaries, which need no model

    def measures(self, events: Columns) -> Measures:
        """The task's own; or each option's share, how often a choice repeats, and mean numbers."""
        if self.own_measures:
            return self.own_measures(events)
        measures: Measures = {}
        for name, options in self.responses.items():
            if (values := events.get(name)) is None:
                continue
            if isinstance(options, str):
                measures[f"mean_{name}"] = values, is_known(values)
                continue
            for place, option in enumerate(options):
                measures[f"{name}_{option}"] = values == place, values >= 0
            measures[f"{name}_repeated"] = stays(values)
        return measures

    def summary(
        self, dataset: xr.Dataset, events: Columns, total: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The measures of each set of sessions that ``total`` sums over."""
        return {
            name: ratio(*total(sums.T).T) for name, sums in summed(self.measures(events)).items()
        }

    def compared(self, measures: Sequence[str]) -> list[str]:
        """Those of the summary that groups are compared on."""
        return list(measures)

    def choice_tables(
        self, labels: pd.DataFrame, events: Columns, simulated: Columns | None = None
    ) -> dict[str, pd.DataFrame]:
        """Any tables of its own, by cell. ``simulated`` has columns (cell, measure)."""
        return {}


def summed(measures: Measures) -> dict[str, np.ndarray]:
    """For each measure (2, session): its sum, and the number of trials that it is over."""
    return {
        name: np.array(
            [
                np.count_nonzero(values & taken, axis=1)
                if values.dtype == bool
                else np.where(taken, values, 0).sum(axis=1),
                np.count_nonzero(taken, axis=1),
            ],
            float,
        )
        for name, (values, taken) in measures.items()
    }
