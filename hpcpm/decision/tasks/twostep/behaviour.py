"""What people did in the two-step task, with no model: reaction times and stay probabilities."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.decision.tasks.environment import Columns
from hpcpm.decision.tasks.paradigm import Measures, stays, summed
from hpcpm.decision.tasks.twostep.trials import TIMES, complete
from hpcpm.store.frames import Cells, long_table, ratio

_STAY_KINDS = list(itertools.product((False, True), ("rare", "common")))
_STAYS = [
    f"stay_{'' if rewarded else 'un'}rewarded_{transition}" for rewarded, transition in _STAY_KINDS
]
COMPARED = (*TIMES, "rt", "model_free", "model_based")
COLUMNS = (*_STAYS, *COMPARED, "rewarded", "transition", "stay")
MEANING = (
    "A stay is a first choice that repeats the one before. The model-free score is the stay "
    "probability after a reward less that after none, summed over both transitions. The "
    "model-based score is that difference after common transitions less that after rare ones."
)


def is_rewarded(events: Columns) -> np.ndarray:
    return events["reward"] == 1


def stay_measures(events: Columns) -> Measures:
    """Whether the first choice was repeated, after each kind of complete trial."""
    stayed, is_known = stays(events["choice1"])
    is_known &= complete(events)[:, :-1]
    kinds = (2 * events["reward"] + (events["choice1"] == events["state"]))[:, :-1]
    return {name: (stayed, is_known & (kinds == kind)) for kind, name in enumerate(_STAYS)}


def stay_tables(
    labels: pd.DataFrame, events: Columns, simulated: Mapping[str, np.ndarray] | None
) -> dict[str, pd.DataFrame]:
    """The mean over each cell's sessions of their chances of staying, and its standard error."""
    kinds = pd.DataFrame(_STAY_KINDS[::-1], columns=["rewarded", "transition"])
    cells, sums = Cells.of(labels), summed(stay_measures(events))
    chances = cells.moments(np.transpose([ratio(*sums[name]) for name in reversed(_STAYS)]))
    columns = {"stay": chances.mean, "se": chances.se}
    columns |= {name: values[:, ::-1] for name, values in (simulated or {}).items()}
    return {"stays": long_table(cells.labels, kinds, columns)}


def summary(
    dataset: xr.Dataset, events: Columns, total: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    times = np.array([dataset[name] for name in TIMES], dtype=float)
    is_timed = np.isfinite(times) & [events[choice] >= 0 for choice in TIMES.values()]
    seconds = total(np.where(is_timed, times, 0).sum(axis=2).T)
    timed = total(is_timed.sum(axis=2).T)
    chances = {
        name: ratio(*total(sums.T).T) for name, sums in summed(stay_measures(events)).items()
    }
    return {
        **dict(zip(TIMES, ratio(seconds, timed).T, strict=True)),
        "rt": ratio(seconds.sum(axis=1), timed.sum(axis=1)),
        **chances,
        "model_free": np.column_stack(list(chances.values())) @ [-1, -1, 1, 1],
        "model_based": np.column_stack(list(chances.values())) @ [1, -1, -1, 1],
    }
