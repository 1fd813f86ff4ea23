"""The loop in which a model plays a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hpcpm.decision.compiler import checks
from hpcpm.decision.compiler.codegen import LANES
from hpcpm.decision.compiler.evaluation import each_trial
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.responses import KINDS, Demand
from hpcpm.decision.compiler.rules import Rule, names_read, replay
from hpcpm.decision.compiler.task_trial import PLAYED, causes_in
from hpcpm.decision.compiler.trial_loops import TrialLoop
from hpcpm.errors import InputError, listing

#: Results are taken for so many trials at a time, which keeps them in the CPU's cache.
TRIALS_IN_CACHE = 10_000


@dataclass(frozen=True)
class Game:
    """A model and a task's rule, joined. As the purpose of a loop, it is known by that rule."""

    model: TracedModel = field(compare=False)
    task: Rule = field(compare=False)
    key: str

    @classmethod
    def of(cls, model: TracedModel, task: Rule) -> "Game":
        model.refuse_foresight(causes_in(task))
        if both := [name for name, _ in task["gives"] if name in model.response_columns]:
            raise InputError(f"The task gives {listing(both)}, which {model.name} responds with.")
        return cls(model, task, repr(task))

    @property
    def outputs(self) -> list[str]:
        return [*self.model.response_columns, *dict(self.task["gives"])]

    @cached_property
    def inputs(self) -> list[str]:
        """What either rule reads, and neither gives."""
        read = [*self.model.names_read, *names_read(self.task, range(len(self.task["steps"])))]
        known = (*self.outputs, *self.model.signs_before, "complete")
        return [name for name in dict.fromkeys(read) if name not in known]

    @cached_property
    def _draws(self) -> list[tuple[int, int, int]]:
        """The responses and the task take turns at a row's uniform draws, as in a trial."""
        responses = [
            (place, 0, own)
            for place, response in enumerate(self.model.layout.responses)
            for own in range(KINDS[response.kind].draws)
        ]
        tasks = [(step[1], 1, 0) for step in self.task["steps"] if step[0] == "draw"]
        return sorted(responses + tasks)

    @property
    def draws(self) -> int:
        return len(self._draws)

    def __call__(self, _: TracedModel) -> TrialLoop:
        return self._build()[0]

    def _build(self) -> tuple[TrialLoop, list[str]]:
        """The loop, which gives the outputs and then what is demanded; and each demand's fault."""
        model, task, gives = self.model, self.task, dict(self.task["gives"])
        loop = TrialLoop(self.draws + len(self.inputs) + 1)
        known = {
            name: loop.leaf("row", self.draws + n) for n, name in enumerate([*self.inputs, PLAYED])
        }
        before = {
            name: loop.leaf("before", name) for name in model.signs_before if name not in gives
        }
        known |= {"complete": 1, **before}
        demands: list[Demand] = []

        def column(name: str) -> Any:
            """Worked out when it is first needed. No column depends on itself."""
            if name in gives and name not in known:
                (known[name],) = in_task([gives[name]])
            for place, response in enumerate(model.layout.responses):
                if name in response.columns and name not in known:
                    kind, arguments = (
                        KINDS[response.kind],
                        in_model(model.rule["choices"][place][:-1]),
                    )
                    uniforms = (uniform(place, 0, own) for own in range(kind.draws))
                    known.update(zip(response.columns, kind.draw(arguments, uniforms), strict=True))
                    demands.extend(checks.response_demands(model, place, kind, arguments))
            return known[name]

        def uniform(*key: int) -> Any:
            return loop.leaf("row", self._draws.index(key))  # type: ignore[arg-type]

        def models_leaf(kind: str, key: Any) -> Any:
            return column(key) if kind in ("column", "fact") else loop.leaf(kind, key)

        def tasks_leaf(kind: str, key: Any) -> Any:
            if kind == "draw":
                return uniform(key, 1, 0)
            return column(key) if kind == "column" else loop.leaf("world", key)

        def in_model(places: list[int]) -> list[Any]:
            return replay(model.rule, loop.graph, models_leaf, places)

        def in_task(places: list[int]) -> list[Any]:
            return replay(task, loop.graph, tasks_leaf, places)

        outputs = [column(name) for name in self.outputs]
        for name, sign in before.items():
            loop.carry(sign, 0, known[PLAYED] * (2 * column(model.signs_before[name]) - 1))
        for kind, rule, at in ("value", model.rule, in_model), ("world", task, in_task):
            loop.carry_values(kind, rule["start"], at(rule["learnt"]), known[PLAYED])
            demands[:0] = checks.index_demands(rule, at)
        results = checks.demanded(demands, [known[PLAYED]] * len(demands))
        return loop.give([*outputs, *results]), [demand.fault for demand in demands]

    def play(
        self, natural: np.ndarray, uniforms: np.ndarray, inputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The outputs, each (session x replay, trial). They mean nothing where nobody played.

        Parameters
        ----------
        natural : (session, replay, parameter)
        uniforms : (session, replay, trial, draw)
        inputs : each (session, trial), with ``PLAYED`` among them
        """
        sessions, replays, trials, draws = uniforms.shape
        layout = self.model.layout
        coded = {*layout.events, *(each.columns[0] for each in layout.responses if each.options)}
        outputs = {
            name: np.empty((sessions * replays, trials), np.int8 if name in coded else float)
            for name in self.outputs
        }
        step = min(sessions, max(LANES, TRIALS_IN_CACHE // (replays * trials)))
        buffer = np.empty((step, replays, trials, draws + len(self.inputs) + 1))
        for first in range(0, sessions, step):
            some, rows = slice(first, first + step), buffer[: sessions - first]
            for place in range(draws):  # NumPy is slow to copy along a short last axis
                rows[..., place] = uniforms[some, ..., place]
            for place, name in enumerate([*self.inputs, PLAYED], draws):
                if not first or inputs[name].strides[0]:  # one that all share is there already
                    rows[..., place] = inputs[name][some, None]
            agents = natural[some].reshape(-1, natural.shape[2])
            results = each_trial(self.model, self, agents, rows.reshape(len(agents), trials, -1))
            given, demanded = results[: len(outputs)], results[len(outputs) :]
            if fault := checks.first_fault(lambda: self._build()[1], demanded):
                raise InputError(f"{self.model.name} can't play this task: {fault.text}.")
            for (name, whole), values in zip(outputs.items(), given, strict=True):
                self._refuse_unfit(name, values, rows[..., -1])
                whole[first * replays : (first + step) * replays] = values
        return outputs

    def _refuse_unfit(self, name: str, values: np.ndarray, played: np.ndarray) -> None:
        """Refuse an output that the model's trials could not hold."""
        is_binary = name in self.model.layout.events
        is_unfit = (values != 0) & (values != 1) if is_binary else ~np.isfinite(values)
        if is_unfit.any() and (unfit := values[is_unfit & (played.reshape(values.shape) > 0)]).size:
            fault = "has no number."
            if np.isfinite(unfit[0]):
                fault = (
                    f"is {unfit[0]:g}, and in its task that is 0 or 1. For other values, write "
                    "the model with trial.choose."
                )
            raise InputError(f"When {self.model.name} plays, {name} {fault}")
