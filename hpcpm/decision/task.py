"""Tasks as users give them, and the environment that agents then play."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import xarray as xr
from pydantic import BeforeValidator, Field, PlainSerializer

from hpcpm.decision.compiler.evaluation import to_natural
from hpcpm.decision.compiler.games import Game
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.rules import check_record
from hpcpm.decision.compiler.task_trial import PLAYED, causes_in, trace_task
from hpcpm.decision.hierarchy.population import Population
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.tasks import DEFAULT_TASK, TASKS, task_named
from hpcpm.decision.tasks.environment import TRIALS_AT_ONCE, Environment, UnplayableError
from hpcpm.errors import InputError, listing, suggest
from hpcpm.options import Count, Settings, read_as
from hpcpm.stats.streams import generator
from hpcpm.store.filtering import matching_columns
from hpcpm.store.hashing import digest

# A result keeps the inputs of this many sessions, for the studies that are simulated from it.
_SESSIONS_KEPT = 256
_INPUTS, _OWN = "task_inputs", "our own task, {}"
_Chance = Annotated[float, Field(ge=0, le=1)]


class _TaskOptions(Settings):
    """Those of any built-in task. Each takes the ones in its own signature."""

    transition: _Chance | None = None
    chance: _Chance | None = None
    drift: _Chance | None = None
    bounds: Annotated[list[_Chance], Field(min_length=2, max_length=2)] | None = None
    block: Annotated[Count, Field(ge=1)] | None = None


class Task:
    """What happens in a task, so that models can be simulated in it. Fitting needs none.

    Parameters
    ----------
    name
        Names the task in reports. With no rule, a built-in task's name stands for that task.
    rule
        ``rule(world, trial)`` reads the trial's responses and inputs, and sets every other column
        that a model reads with ``trial.give``. It draws with ``trial.chance``, ``trial.uniform``,
        ``trial.normal`` and ``trial.pick``, and can change ``world``. It runs once.
    inputs
        The columns that no response can change, such as cues. They are replayed from the data. To
        simulate without data, give each its values in order: {"cue": [1, 2, 2, 1]}, which repeat.
    values
        What ``world`` holds as each session starts: a number or a nested list, by name.
    **options
        For a built-in task: ``transition``, ``drift`` and ``bounds`` for twostep, the last two for
        bandit, ``chance`` and ``block`` for prl, and ``chance`` for gng.

    Examples
    --------
    >>> def rule(world, trial):
    ...     trial.give("outcome", trial.chance(world.odds[trial.choice]))
    >>> fixed = hpcpm.Task("three fixed arms", rule, values={"odds": [0.2, 0.5, 0.8]})
    >>> trials = hpcpm.simulate_trials(10, model="bandit3arm_delta", task=fixed)
    """

    def __init__(
        self,
        name: str,
        rule: Callable[[Any, Any], None] | None = None,
        inputs: Sequence[str] | Mapping[str, Sequence[float]] = (),
        values: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(name, str) or not name or not (rule is None or callable(rule)):
            raise InputError("A Task needs a name, then its rule as a function.")
        self.name, self.is_built_in = name, rule is None and name in TASKS
        self.rule = trace_task(rule, {} if values is None else values)
        self.options = _checked_options(name, options) if options else {}
        if options and rule is not None:
            raise InputError(
                f"A Task with a rule of its own has no options, such as {min(options)!r}."
            )
        self.inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        self.schedule = _checked_schedule(dict(inputs)) if hasattr(inputs, "keys") else {}  # type: ignore[arg-type]
        if both := [name for name in self.inputs if name in causes_in(self.rule)]:
            raise InputError(f"The task gives {listing(both)}, so that can't be an input too.")

    def record(self) -> dict[str, Any]:
        """The whole task as plain data. It holds arithmetic, and no code."""
        rule = {} if self.is_built_in else {"rule": copy.deepcopy(self.rule)}
        return {"name": self.name, **rule, "inputs": self.schedule or self.inputs, **self.options}

    def __repr__(self) -> str:
        return f"Task({self.name!r}, inputs={self.inputs})"


def _checked_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    own = list(inspect.signature(task_named(name).standard).parameters)[1:]  # type: ignore[arg-type]
    for key in options:
        if key not in own:
            raise InputError(f"The task {name} has no option {key!r}. {suggest(key, own)}")
    checked = _TaskOptions.parse(options).model_dump(exclude_none=True)
    if "bounds" in checked and checked["bounds"][0] >= checked["bounds"][1]:
        raise InputError("`bounds` is the lowest chance of reward, and then a higher one.")
    return checked


def _checked_schedule(inputs: Mapping[str, Any]) -> dict[str, list[float]]:
    schedule = {}
    for name, given in inputs.items():
        try:
            values = np.array(given, float, ndmin=1)
        except (TypeError, ValueError):
            values = np.array([np.nan])
        if values.ndim > 1 or not values.size or not np.isfinite(values).all():
            raise InputError(f"The input {name!r} needs a number, or one for each trial.")
        schedule[name] = values.tolist()
    return schedule


def as_task(given: Any) -> Task:
    """A task, from itself, a built-in one's name, or its record."""
    if isinstance(given, Task):
        return given
    if not isinstance(given, str | Mapping) or (isinstance(given, Mapping) and "name" not in given):
        raise ValueError("it should be a Task, a name, or a name with options: {'name': ..., ...}")
    arguments: Any = {"name": given} if isinstance(given, str) else dict(given)
    if (rule := arguments.pop("rule", None)) is None:
        task_named(arguments["name"])
        return Task(**arguments)
    task = Task(**arguments)
    try:
        check_record(rule, {"value": len(rule["start"]), "draw": 2**31})
        causes_in(rule)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"This is not the record of a task: {error!r}.") from error
    task.rule, task.is_built_in = rule, False
    return task


GivenTask = Annotated[
    str | Task | Mapping[str, Any],
    read_as(Task, BeforeValidator(as_task), PlainSerializer(Task.record)),
]


def usual_models(task: Task | None) -> list[str]:
    """Those to simulate where none is named."""
    known = DEFAULT_TASK if task is None or not task.is_built_in else TASKS[task.name]
    return list(known.models)[: known.usual_models]


def _standard(name: str, options: Mapping[str, Any], models: Sequence[TracedModel]) -> Environment:
    task = TASKS[name]
    for model in models:
        if lacking := [
            each
            for each in task.responses
            if each in task.options and each not in model.response_columns
        ]:
            raise InputError(
                f"{model.name} can't play {task.title}: it has no choice {lacking[0]!r}."
            )
        for _, (choice, *_), count, _ in model.layout.responses:
            if (expected := task.options.get(choice)) and count != expected:
                raise InputError(
                    f"In {model.name}, {choice} has {count} options, and in its task {expected}."
                )
    return task.standard(models, **options)._replace(options=options)  # type: ignore[misc]


def _as_given(task: Task, models: Sequence[TracedModel]) -> Environment:
    if not task.is_built_in:
        return Environment(task.name, task.rule, _OWN.format(task.name), tuple(task.inputs))
    played = _standard(task.name, task.options, models)
    return played._replace(inputs=tuple(dict.fromkeys([*played.inputs, *task.inputs])))


def planned_environment(
    task: Task | None, models: Sequence[TracedModel], fit: xr.DataTree | None = None
) -> Environment:
    """For a simulated study: the task that is given, or else the fit's, or else the models' own."""
    if task is not None:
        played = _as_given(task, models)
        if task.schedule:
            given = {name: np.array([values]) for name, values in task.schedule.items()}
        else:
            # A built-in task draws its own inputs, to go with its hidden ones.
            given = {name: rows for name, rows in _kept_inputs(fit).items() if name in task.inputs}
            if fit is not None and (lacking := [name for name in task.inputs if name not in given]):
                raise InputError(
                    f"The fit didn't keep {listing(lacking)}. Fit again with this task."
                )
        return played._replace(replayed=given)
    if fit is not None and (about := fit.attrs.get("environment")):
        if "rule" not in about:
            raise InputError(f"The fit's task can't be played. {about['description']}")
        played = Environment(about["task"], about["rule"], about["description"])
        if about["options"] is not None:
            played = _standard(about["task"], about["options"], models)
        return played._replace(inputs=tuple(about["inputs"]), replayed=_kept_inputs(fit))
    if not (names := list(dict.fromkeys(model.task for model in models if model.task))):
        raise InputError(
            f"To simulate {models[0].name}, give the `task` that it plays: a Task, or one of "
            f"{listing(TASKS, 20)}."
        )
    if len(names) > 1:
        raise InputError(f"The models are of different tasks: {listing(names)}. Give one `task`.")
    return _standard(names[0], {}, models)


def _kept_inputs(fit: xr.DataTree | None) -> dict[str, np.ndarray]:
    if fit is None or _INPUTS not in fit.children:
        return {}
    return dict(
        zip(
            fit.attrs["environment"]["replayed"], fit[_INPUTS].dataset["inputs"].values, strict=True
        )
    )


def check_task(task: Task | None, sessions: Sessions, models: Sequence[TracedModel]) -> None:
    """Refuse, before a fit, a task that doesn't go with its trials or its models."""
    if task is None:
        return
    if task.is_built_in and task.name != sessions.task.name:
        raise InputError(f"These trials weren't imported with task={task.name!r}. Import them so.")
    if outcomes := [
        name for name in task.inputs if task.is_built_in and name in sessions.task.outcomes
    ]:
        raise InputError(f"{listing(outcomes)} follows from a response, so it can't be an input.")
    for name in task.inputs:
        sessions.column(name, f"The task {task.name}")
    if task.options:
        _standard(task.name, task.options, models)
    if not task.is_built_in:
        played = study_environment(task, sessions, models, 0)
        everyone, trials = np.arange(len(sessions.table)), sessions.dataset.sizes["trial"]
        some = everyone[: max(1, TRIALS_AT_ONCE // trials)]
        is_second = np.zeros(len(some), bool)
        for model in models:
            typical = to_natural(model, Population.of(model).coefficients)[0].repeat(len(some), 0)
            played.play(played.game(model), typical, some, is_second, trials, generator(0, "task"))


def study_environment(
    task: Task | None, sessions: Sessions, models: Sequence[TracedModel], seed: int
) -> Environment:
    """The task that these sessions played, with their own inputs. It may be unplayable."""
    declared = task.inputs if task else []
    if task is None or (task.is_built_in and not task.options):
        played = sessions.task.environment(models, sessions.events, generator(seed, "task"))
    else:
        played = _as_given(task, models)
    replayed, is_played = dict(played.replayed), sessions.is_trial
    inputs, read = list(played.inputs), []
    for model in models:
        with contextlib.suppress(InputError):  # raised again if the model is asked to play
            read += Game.of(model, played.rule).inputs
    for name in dict.fromkeys([*declared, *read]):
        # What a session has only one value of can't follow from any of its responses.
        if name in declared or matching_columns(sessions.table, name):
            replayed[name] = sessions.column(name, f"The task {played.task}")
            inputs += [name] * (name not in inputs)
    for name in inputs:
        is_played &= ~np.isnan(replayed.get(name, 0))
    if sessions.task.replays_misses and sessions.task.options:
        is_played &= sessions.complete
    if not is_played.any():
        raise UnplayableError(f"No trial has all of {listing(inputs)}.")
    return played._replace(inputs=tuple(inputs), replayed=replayed | {PLAYED: is_played})


def stored_environment(
    played: Environment | UnplayableError,
) -> tuple[dict[str, Any], dict[str, xr.Dataset]]:
    """What a fit keeps for ``planned_environment``: an attribute, and any group of inputs."""
    if isinstance(played, UnplayableError):
        return {"description": str(played)}, {}
    replayed = {name: rows for name, rows in played.replayed.items() if name != PLAYED}
    about = {name: getattr(played, name) for name in ("task", "rule", "description", "options")}
    about |= {"inputs": list(played.inputs), "replayed": list(replayed)}
    if not replayed:
        return about, {}
    # Each session's trials close up over its gaps, and then repeat to the longest one's length.
    is_played = played.replayed[PLAYED]
    usable = np.flatnonzero(is_played.any(axis=1))
    kept = usable[:: math.ceil(len(usable) / _SESSIONS_KEPT)]
    counts = is_played[kept].sum(axis=1, keepdims=True)
    order = np.argsort(~is_played[kept], axis=1, kind="stable")
    trials = np.take_along_axis(order, np.arange(counts.max()) % counts, axis=1)
    rows = [
        np.broadcast_to(own, is_played.shape)[kept[:, None], trials] for own in replayed.values()
    ]
    inputs = ("input", "kept_session", "kept_trial"), np.array(rows, float)
    return about, {_INPUTS: xr.Dataset({"inputs": inputs})}


def about_environment(played: Environment) -> dict[str, Any]:
    """A simulated study's attributes."""
    is_built_in = played.task in TASKS and played.description != _OWN.format(played.task)
    return {"task": played.task * is_built_in, "played": played.description}


def environment_hashes(played: Environment) -> dict[str, str]:
    """None for a task's standard form, of which a result's options say all."""
    if played.options == {} and not played.replayed:
        return {}
    return {
        "task": digest(
            played.rule, played.options, list(played.replayed), *played.replayed.values()
        )
    }
