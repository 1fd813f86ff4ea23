"""A choice between two options, and the time that it took."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.task_trial import trace_task
from hpcpm.decision.compiler.trial import Trial
from hpcpm.decision.tasks.environment import Columns, Environment
from hpcpm.decision.tasks.paradigm import Measures, Paradigm, typical

TIME_SPELLINGS = {"RT": ("reactiontime", "responsetime", "latency")}
#: The delay's range is the same for everyone, so that its effects are not those of the fastest
#: response. The likelihood itself keeps it under each session's fastest.
DIFFUSION = {"boundary": typical("log", 1.6, 0.2), "delay": typical((0.1, 2), 0.25, 0.25)}


def _diffusion(p: Any, _: Any, trial: Trial) -> None:
    trial.diffuse("choice", "RT", drift=p.delta, boundary=p.alpha, bias=p.beta, delay=p.tau)


def _standard(_: Sequence[TracedModel]) -> Environment:
    return Environment("choiceRT", trace_task(None, {}), "trials that are all alike")


def speeds(events: Columns) -> Measures:
    """There are none for a model that gives no time."""
    if (time := events.get("RT")) is None:
        return {}
    is_timed = ~np.isnan(time)
    return {
        **{f"rt_{n + 1}": (time, is_timed & (events["choice"] == n)) for n in (0, 1)},
        "under_500_ms": (time < 0.5, is_timed),
        "over_1500_ms": (time > 1.5, is_timed),
    }


def _measures(events: Columns) -> Measures:
    return {"option_2": (events["choice"] == 1, events["choice"] >= 0), **speeds(events)}


REACTION = Paradigm(
    {"choice": (1, 2), "RT": "time"},
    "choiceRT",
    "a choice task with reaction times",
    spellings=TIME_SPELLINGS,
    models={
        "choiceRT_ddm": (
            _diffusion,
            {},
            {
                "alpha": DIFFUSION["boundary"],
                "beta": typical("probit", 0.5, 0.15),
                "delta": typical("linear", 0.8),
                "tau": DIFFUSION["delay"],
            },
        )
    },
    standard=_standard,
    own_measures=_measures,
    meaning="option_2 is the second option's share of the choices. rt_1 and rt_2 are each option's "
    "mean time, in seconds. under_500_ms and over_1500_ms are shares of all.",
)
