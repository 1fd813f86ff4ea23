"""The two-step task of Daw et al. (2011). Its logs and its misses have rules of their own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.decision.tasks.codings import Codes, Decoded
from hpcpm.decision.tasks.environment import Columns
from hpcpm.decision.tasks.paradigm import Paradigm
from hpcpm.decision.tasks.twostep import behaviour, codings, columns, environment, models, trials
from hpcpm.decision.tasks.twostep.trials import EVENTS
from hpcpm.decision.tasks.twostep.trials import LAYOUT as LAYOUT
from hpcpm.readers.trials.logs import TrialTable
from hpcpm.readers.trials.session_grid import SessionGrid

_OPTIONS = dict.fromkeys(EVENTS, 2)
_TIMES: dict[str, str | None] = dict(trials.TIMES)


class _TwoStep(Paradigm):
    options, times = _OPTIONS, _TIMES
    variables, causes, log_format = trials.VARIABLES, trials.CAUSES, columns.LOG_FORMAT
    attributes: dict[str, Any] = {}  # noqa: RUF012
    table_columns, replays_misses, copies_are_certain = behaviour.COLUMNS, False, True
    complete, facts = staticmethod(trials.complete), staticmethod(trials.facts)
    derived, count_misses = staticmethod(trials.derived), staticmethod(trials.count_misses)

    def events(self, dataset: xr.Dataset, may_be_edited: bool) -> dict[str, np.ndarray]:
        events = np.stack([dataset[name].values for name in EVENTS])
        if may_be_edited:
            events = trials.carry_misses(events)
        return dict(zip(EVENTS, events, strict=True))

    def decode(
        self, trials: TrialTable, sessions: SessionGrid, codes: Codes, notes: list[str]
    ) -> Decoded:
        return codings.decode(trials, sessions, codes, notes)

    def summary(
        self, dataset: xr.Dataset, events: Columns, total: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, np.ndarray]:
        return behaviour.summary(dataset, events, total)

    def compared(self, measures: Sequence[str]) -> list[str]:
        return list(behaviour.COMPARED)

    def choice_tables(
        self,
        labels: pd.DataFrame,
        events: Columns,
        simulated: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, pd.DataFrame]:
        return behaviour.stay_tables(labels, events, simulated)


TWOSTEP = _TwoStep(
    {"choice1": (0, 1), "choice2": (0, 1)},
    "twostep",
    "the two-step task",
    outcomes=("state", "reward"),
    models=models.DEFINITIONS,
    usual_models=3,  # those of Onysk and Seriès (2020)
    standard=environment.standard,
    inferred=environment.inferred,
    reward=behaviour.is_rewarded,
    own_measures=behaviour.stay_measures,
    meaning=behaviour.MEANING,
)
