"""An environment is a task as it is played: its rule, and where that rule's inputs come from."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.rules import Rule
from hpcpm.decision.compiler.task_trial import PLAYED
from hpcpm.errors import InputError, listing

if TYPE_CHECKING:
    from hpcpm.decision.compiler.games import Game

#: A simulation holds several draws for each trial, so a large study is played in parts.
TRIALS_AT_ONCE = 200_000
#: By name, each (session, trial). A choice is its option's place, or -1. Any other gap is NaN.
Columns = Mapping[str, np.ndarray]


class Batch(NamedTuple):
    """Some sessions that are about to be played, and so need inputs."""

    random: np.random.Generator
    is_second: np.ndarray  # (session,): whether it is in a second condition
    trials: int
    #: The inputs that are known already, each (session, trial).
    given: Columns = {}  # noqa: RUF012

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.is_second), self.trials

    def shuffled(self, kinds: int) -> np.ndarray:
        """(session, trial): each of some kinds of trial once, in a new order, over and over."""
        rounds = self.random.random((len(self.is_second), math.ceil(self.trials / kinds), kinds))
        return rounds.argsort(axis=2).reshape(len(rounds), -1)[:, : self.trials]

    def kinds(self, name: str, labels: Sequence[int]) -> np.ndarray:
        """(session, trial): the place of each trial's label, as it is given or else shuffled."""
        if name not in self.given:
            return self.shuffled(len(labels))
        is_label = self.given[name][..., None] == np.asarray(labels)
        if (is_other := ~is_label.any(axis=2) & self.given[PLAYED]).any():
            raise InputError(
                f"The input {name!r} holds {self.given[name][is_other][0]:g}, but this task has "
                f"chances only for {listing(labels)}. For others, give a Task with a rule."
            )
        return is_label.argmax(axis=2)


class UnplayableError(InputError):
    """Nothing says what would have happened after other responses than people made."""


class Environment(NamedTuple):
    task: str
    rule: Rule
    #: Follows "They played", as in "the standard task, in which ...".
    description: str
    #: The inputs that a log would have. The others are hidden, such as the chances of reward.
    inputs: tuple[str, ...] = ()
    #: Draws the inputs that aren't given.
    schedule: Callable[[Batch], Columns] | None = None
    #: Inputs that are given. Sessions take the rows in turn, and a row repeats if it is short.
    replayed: Columns = {}  # noqa: RUF012
    #: If it is a built-in task's standard form, its options. They give the schedule again.
    options: Mapping[str, Any] | None = None

    def game(self, model: TracedModel) -> "Game":
        """Refuses a model that reads anything which would not come from the task."""
        from hpcpm.decision.compiler.games import Game

        game = Game.of(model, self.rule)
        one_trial = Batch(np.random.default_rng(0), np.zeros(1, bool), 1)
        drawn = self.schedule(one_trial) if self.schedule else {}
        if others := [
            name for name in game.inputs if name not in (*drawn, *self.replayed, "number")
        ]:
            if unset := [name for name in others if name in self.inputs]:
                raise UnplayableError(
                    f"The task's inputs {listing(unset)} have no data to come from. Give their "
                    f"values, as in inputs={{{unset[0]!r}: [...]}}, or start from a fit."
                )
            raise UnplayableError(
                f"{model.name} can't be simulated: it or its task reads {listing(others)}, which "
                "only real data have. If no response can change that, list it in a Task's "
                "`inputs`. Otherwise the Task's rule must give it."
            )
        return game

    def play(
        self,
        game: "Game",
        natural: np.ndarray,
        sessions: np.ndarray,
        is_second: np.ndarray,
        trials: int,
        random: np.random.Generator,
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Let an agent play each session. Its replays have the same inputs.

        ``natural`` is (session, replay, parameter), or (session, parameter) for one play each.

        Returns
        -------
        The responses and outcomes (session x replay, trial), and the inputs (session, trial).
        """
        shape = len(sessions), trials
        natural = natural.reshape(len(sessions), -1, natural.shape[-1])
        uniforms = random.random((*natural.shape[:2], trials, game.draws))
        inputs: dict[str, Any] = {"number": np.arange(1.0, trials + 1), PLAYED: np.True_}
        for name, rows in self.replayed.items():
            own = rows[sessions % len(rows)] if len(rows) > 1 else rows
            is_whole = own.shape[1] in (1, trials)
            inputs[name] = own if is_whole else own[:, np.arange(trials) % own.shape[1]]
        given = {name: np.broadcast_to(values, shape) for name, values in inputs.items()}
        drawn = self.schedule(Batch(random, is_second, trials, given)) if self.schedule else {}
        whole = {name: np.broadcast_to(values, shape) for name, values in drawn.items()} | given
        return game.play(natural, uniforms, whole), whole
