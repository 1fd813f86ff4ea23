"""Simulated studies: groups of subjects who play a model's task in each condition."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import BeforeValidator, Field, FiniteFloat

from hpcpm.calls import Options, Work, call
from hpcpm.decision.compiler.evaluation import to_natural
from hpcpm.decision.compiler.games import Game
from hpcpm.decision.hierarchy.population import Cohort, Population, spans
from hpcpm.decision.model import Model, ModelOption, as_model
from hpcpm.decision.priors import given_populations
from hpcpm.decision.sessions import cohort_of, subjects_to_time, worker_bytes
from hpcpm.decision.task import GivenTask, planned_environment, usual_models
from hpcpm.decision.tasks import TASKS, task_of
from hpcpm.decision.tasks.environment import TRIALS_AT_ONCE, Environment
from hpcpm.decision.tasks.paradigm import Paradigm
from hpcpm.errors import InputError, suggest
from hpcpm.options import Count, Estimate, Names, OneOrMore, Seed, read_as
from hpcpm.stats.streams import generator
from hpcpm.store.datasets import create_data
from hpcpm.store.folders import existing_label
from hpcpm.store.reading import StorePath, absolute
from hpcpm.store.schemas import BY_TRIAL

GROUPS, CONDITIONS = ("control", "patient"), ("neutral", "salient")
MOST_TRIALS = 10**8  # in one simulated study
_MOST_LEVELS = 100  # of groups or conditions that are given as a count
# Onysk and Seriès (2020) had groups of these sizes.
_PAPERS_GROUPS = (34, 38)
_MEAN_AGE, _AGE_SD = 30, 6

TrialCount = Annotated[Count, Field(ge=2, le=100_000)]
Moments = dict[str, tuple[FiniteFloat, FiniteFloat] | dict[str, FiniteFloat]] | None
Correlation = Annotated[float, Field(ge=0, le=1)]
Effects = dict[str, dict[str, FiniteFloat]]


class SimulatedStudy(NamedTuple):
    labels: dict[str, np.ndarray]  # subject, condition, group and age, for each session
    points: np.ndarray  # (session, parameter), on the fitting scale
    columns: dict[str, np.ndarray]  # each (session, trial)

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.labels)

    def cohort(self, model: Model) -> Cohort:
        sessions, trials = next(iter(self.columns.values())).shape

        def column(name: str) -> np.ndarray:
            if name in model.signs_before and name not in self.columns:
                signs = 2.0 * self.columns[model.signs_before[name]][:, :-1] - 1
                return np.pad(signs, [(0, 0), (1, 0)])
            if name not in self.columns:
                raise InputError(f"{model.name} reads {name!r}, which the simulated trials lack.")
            return self.columns[name]

        return cohort_of(model, task_of(model), column, np.full(sessions, trials))


class PlannedStudy(NamedTuple):
    """A study that could be run."""

    model: Model
    population: Population
    groups: dict[str, int]  # the number of subjects in each
    conditions: list[str]
    trials: int
    effects: Mapping[str, Mapping[str, float]] = {}
    correlation: float = 0.0
    age_gap: float = 0.0
    #: By default, the standard form of the model's task.
    environment: Environment | None = None
    #: Other columns that the simulated trials must have, for the models that are fitted to them.
    wanted: Sequence[str] = ()

    @property
    def played(self) -> Environment:
        return self.environment or planned_environment(None, [self.model])

    @property
    def sessions(self) -> int:
        return sum(self.groups.values()) * len(self.conditions)

    def to_time(self) -> "PlannedStudy":
        """The same study, with few enough subjects to be timed quickly."""
        subjects = sum(self.groups.values())
        share = subjects_to_time(subjects) / subjects
        return self._replace(groups={g: math.ceil(share * n) for g, n in self.groups.items()})

    def check(self) -> "PlannedStudy":
        self.played.game(self.model)
        if (total := self.sessions * self.trials) > MOST_TRIALS:
            raise InputError(
                f"A simulated study can have {MOST_TRIALS:,} trials, and this one has {total:,}."
            )
        levels = {"group": len(self.groups), "condition": len(self.conditions), "age": 2}
        for term, sizes in self.effects.items():
            for name in term.split(":"):
                if name not in levels:
                    raise InputError(f"An effect can't be of {name!r}. {suggest(name, levels)}")
                if levels[name] != 2:
                    raise InputError(f"An effect of {name} needs two {name}s, not {levels[name]}.")
            for parameter in sizes:
                self.model.place_of(parameter)
        return self

    def simulate(self, random: np.random.Generator) -> SimulatedStudy:
        subjects, each = sum(self.groups.values()), len(self.conditions)
        groups = np.repeat(list(self.groups), list(self.groups.values()))
        # As a formula codes them: -1/2 and +1/2, in sorted order.
        is_second = (groups != min(self.groups)) - 0.5 * (len(self.groups) > 1)
        ages = (random.normal(_MEAN_AGE, _AGE_SD, subjects) + self.age_gap * is_second).round(1)
        place = np.tile(np.arange(each), subjects)
        codes = {
            "group": is_second.repeat(each),
            "condition": place - 0.5,
            "age": (ages - ages.mean()).repeat(each),
        }

        shared, own = (
            random.standard_normal((count, len(self.model.parameters)))
            for count in (subjects, len(place))
        )
        normal = (
            math.sqrt(self.correlation) * shared.repeat(each, axis=0)
            + math.sqrt(1 - self.correlation) * own
        )
        points = (
            self.population.coefficients
            + normal @ np.linalg.cholesky(self.population.covariances[0]).T
        )
        for term, sizes in self.effects.items():
            for parameter, size in sizes.items():
                points[:, self.model.place_of(parameter)] += size * math.prod(
                    codes[name] for name in term.split(":")
                )

        natural, played = to_natural(self.model, points)[0], self.played
        game, by_trial = Game.of(self.model, played.rule), dict[str, np.ndarray]()
        kept = dict.fromkeys([*played.inputs, *self.model.names_read, *self.wanted])
        for span in spans(len(place), max(1, TRIALS_AT_ONCE // self.trials)):
            sessions, some = np.array(span), slice(span.start, span.stop)
            outputs, inputs = played.play(
                game, natural[some], sessions, place[some] % 2 == 1, self.trials, random
            )
            for name, values in (outputs | {n: inputs[n] for n in kept if n in inputs}).items():
                if name not in by_trial:
                    by_trial[name] = np.empty((len(place), self.trials), values.dtype)
                by_trial[name][some] = values
        ids = np.array([f"s{number + 1:0{len(str(subjects))}}" for number in range(subjects)])
        labels = {
            "subject": ids.astype(object).repeat(each),
            "condition": np.array(sorted(self.conditions), object)[place],
            "group": groups.astype(object).repeat(each),
            "age": ages.repeat(each),
        }
        return SimulatedStudy(labels, points, by_trial)


def shared_out(subjects: int, groups: Sequence[str]) -> dict[str, int]:
    """Groups that are as equal as can be."""
    return {name: (subjects + place) // len(groups) for place, name in enumerate(groups)}


def _names_or_count(usual: tuple[str, ...], stem: str) -> Any:
    """Lets a count stand for names."""

    def name(given: Any) -> Any:
        if not isinstance(given, int):
            return given
        if given > _MOST_LEVELS:
            raise ValueError(f"it should be at most {_MOST_LEVELS}")
        return (
            usual[: max(given, 0)]
            if given <= len(usual)
            else [f"{stem}{n + 1:02}" for n in range(given)]
        )

    return read_as(Names, BeforeValidator(name), Field(min_length=1))


Groups = Annotated[int | Sequence[str], _names_or_count(GROUPS, "group")]
Conditions = Annotated[int | Sequence[str], _names_or_count(CONDITIONS, "condition")]
GroupSizes = Annotated[
    int | Sequence[int],
    read_as(list[Annotated[Count, Field(ge=1)]], OneOrMore, Field(min_length=1)),
]


@call(xr.Dataset)
def simulate_trials(
    subjects: GroupSizes = _PAPERS_GROUPS,
    trials: TrialCount = 150,
    *,
    groups: Groups = GROUPS,
    conditions: Conditions = CONDITIONS,
    model: Annotated[str | Model, read_as(ModelOption)] | None = None,
    task: GivenTask | None = None,
    population: Annotated[Mapping[str, Any] | None, read_as(Moments)] = None,
    effects: Annotated[Mapping[str, Mapping[str, float]], read_as(Effects)] | None = None,
    correlation: Correlation = 0.7,
    age_gap: FiniteFloat = 0.0,
    seed: Seed = 0,
    out: StorePath | None = None,
) -> Work[xr.Dataset]:
    """Simulate a study, in which a model's agents play a task.

    Parameters
    ----------
    subjects
        The number in each group, or in all.
    trials
        The number in each session.
    groups
        Their names, or their number.
    conditions
        Their names, or their number. Every subject has a session in each.
    model
        The model that plays: a name, or a Model. By default the task's first, or else onysk2020.
    task
        What it plays: a Task; or a built-in one's name, alone or with its options, as in
        {"name": "twostep", "transition": 0.8}. By default the model's own.
    population
        (mean, variance) on the fitting scale, by parameter, in place of the model's own.
    effects
        By term and then parameter, as in {"group:condition": {"beta_mb": -0.3}}. Terms are made of
        group, condition and age, and sizes are as ``fit`` would estimate them.
    correlation
        How strongly a subject's parameters correlate between conditions.
    age_gap
        How many years older the second group is, on average.
    seed
        Fixes every random draw.
    out
        The store to write. Without it the data stay in memory.

    Returns
    -------
    xarray.Dataset
        Trials, with ``group``, ``age`` and each parameter's ``true_`` value along ``session``.

    Examples
    --------
    >>> trials = hpcpm.simulate_trials([10, 12], 100, effects={"group": {"beta_mb": -0.3}})
    >>> trials["choice1"].shape
    (44, 100)
    """
    return _Simulation(Options(**locals()))


class _Simulation:
    def __init__(self, options: Options) -> None:
        self.seed, self.out = options.seed, options.out
        sizes, names = options.subjects, options.groups
        if len(sizes) == 1 or (sizes == list(_PAPERS_GROUPS) and len(names) != 2):
            sizes = list(shared_out(sum(sizes), names).values())
        if len(sizes) != len(names) or not all(sizes):
            raise InputError(f"`subjects` must give each of {len(names)} group(s) at least one.")
        model = options.model or as_model(usual_models(options.task)[0])
        (population,) = given_populations([model], options.population or {})
        self.plan = PlannedStudy(
            model,
            population,
            dict(zip(names, sizes, strict=True)),
            options.conditions,
            options.trials,
            options.effects or {},
            options.correlation,
            options.age_gap,
            planned_environment(options.task, [model]),
        ).check()

    def check(self) -> Estimate:
        if self.out is not None:
            existing_label(absolute(self.out), "trials")
        sessions, trials = self.plan.sessions, self.plan.sessions * self.plan.trials
        work = f"{sessions:,} sessions of {self.plan.trials:,} trials"
        return Estimate(work, worker_bytes=worker_bytes(trials))

    def run(self) -> xr.Dataset:
        return create_data("trials", self.out, lambda _: self._dataset())

    def _dataset(self) -> xr.Dataset:
        model, trials, played = self.plan.model, self.plan.trials, self.plan.played
        task = _task_of_trials(model, played)
        labels, points, columns = self.plan.simulate(generator(self.seed, "trials"))
        true = zip(model.parameters, to_natural(model, points)[0].T.copy(), strict=True)
        labels |= {"length": np.full(len(points), trials)}
        labels |= {f"true_{name}": values for name, values in true}
        outputs = *model.response_columns, *dict(played.rule["gives"])
        by_trial = {
            name: columns[name].astype(np.int8 if name in task.options else float, copy=False)
            for name in (*task.options, *outputs, *played.inputs)
            if name in columns
        }
        for name in task.times:
            if name not in by_trial:
                by_trial[name] = np.full((len(points), trials), np.nan, np.float32)
        return xr.Dataset(
            {name: xr.Variable(BY_TRIAL, v, fastpath=True) for name, v in by_trial.items()}
            | {name: xr.Variable("session", v, fastpath=True) for name, v in labels.items()},
            coords={"trial": np.arange(1, trials + 1)},
            attrs={
                "notes": [f"Simulated from {model.name}, with seed {self.seed}."],
                **task.attributes,
            },
        )


def _task_of_trials(model: Model, played: Environment) -> Paradigm:
    """A built-in task keeps its name and its codes, if the model gives all its responses."""
    responses: dict[str, Any] = {}
    for _, (name, *times), options, _ in model.layout.responses:
        responses |= {name: list(range(options)) or "number", **dict.fromkeys(times, "time")}
    known = task_of(model) if model.layout.task else TASKS.get(played.task)
    is_built_in = played.options is not None or model.layout.task
    if not (known and is_built_in and set(known.responses) <= set(responses)):
        return Paradigm(responses)
    codes = {
        name: own or range(1, len(responses[name]) + 1) for name, own in known.responses.items()
    }
    return replace(known, responses=responses | codes)
