"""What a fitted model says of each trial, and each session's fit against chance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.decision.compiler.codegen import LANES
from hpcpm.decision.compiler.evaluation import each_trial
from hpcpm.decision.compiler.games import TRIALS_IN_CACHE
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.trial_loops import recording_loop
from hpcpm.decision.hierarchy.population import spans
from hpcpm.decision.sessions import Sessions
from hpcpm.errors import InputError
from hpcpm.store.frames import ratio, stored_tables

_GROUP, _KEYS = "by_trial", ("model", "subject", "condition", "trial")


class TrialValues(NamedTuple):
    columns: dict[str, np.ndarray]  # each (session, trial)
    pseudo_r2: np.ndarray  # (session,)


def probability_columns(model: TracedModel) -> list[str]:
    responses = model.layout.responses
    return ["probability" + f"_{each.columns[0]}" * (len(responses) > 1) for each in responses]


def refuse_taken_names(models: Sequence[TracedModel]) -> None:
    for model in models:
        for name, _ in model.rule.get("records", []):
            if name in (*_KEYS, *probability_columns(model)):
                raise InputError(
                    f"{model.name} records {name!r}, a column that `trials` has already."
                )


def trial_values(model: TracedModel, rows: np.ndarray, natural: np.ndarray) -> TrialValues:
    responses, records = model.layout.responses, [name for name, _ in model.rule.get("records", [])]
    options = np.array([each.options for each in responses if each.options])
    names = [*probability_columns(model), *records]
    columns = np.empty((len(names), *rows.shape[:2]), np.float32)
    pseudo_r2, ends = np.empty(len(rows)), np.cumsum([len(responses), len(options)])
    for span in spans(len(rows), max(LANES, TRIALS_IN_CACHE // rows.shape[1])):
        some = slice(span.start, span.stop)
        results = each_trial(model, recording_loop, natural[some], rows[some])
        columns[: ends[0], some], choices, columns[ends[0] :, some] = np.split(results, ends)
        counts = ~np.isnan(choices)
        with np.errstate(divide="ignore"):
            surprise = -np.log(choices).sum(axis=(0, 2), where=counts)
        by_chance = np.log(options) @ counts.sum(axis=2)
        pseudo_r2[some] = 1 - ratio(surprise, by_chance)
    return TrialValues(dict(zip(names, columns, strict=True)), pseudo_r2)


def trial_groups(
    sessions: Sessions, values: dict[str, dict[str, np.ndarray]]
) -> dict[str, xr.Dataset]:
    """A result keeps every model's columns as one array, which is far smaller than their table."""
    names = [[model, name] for model, own in values.items() for name in own]
    array = np.stack([column for own in values.values() for column in own.values()])
    variables = {
        "values": (("column", "fitted_session", "fitted_trial"), array),
        "length": ("fitted_session", sessions.table.length.to_numpy()),
        "trial": ("fitted_trial", sessions.dataset["trial"].values),
    }
    return {_GROUP: xr.Dataset(variables, attrs={"columns": names})}


def tables_with_trials(fit: xr.DataTree) -> dict[str, pd.DataFrame]:
    """Those that are stored, and the table ``trials`` if the fit is recent enough to have it."""
    tables = stored_tables(fit)
    if _GROUP not in fit.children:
        return tables
    group = fit[_GROUP].dataset
    parts: dict[str, dict[str, Any]] = {}
    sessions, trials = np.nonzero(
        np.arange(group.sizes["fitted_trial"]) < group["length"].values[:, None]
    )
    for (model, name), values in zip(group.attrs["columns"], group["values"].values, strict=True):
        own = parts.setdefault(model, {"trial": group["trial"].values[trials]})
        own[name] = values[sessions, trials]
    labels = tables["sessions"][list(_KEYS[:3])].groupby("model")
    each = [
        labels.get_group(model).take(sessions).assign(**columns) for model, columns in parts.items()
    ]
    return tables | {"trials": pd.concat(each, ignore_index=True)}
