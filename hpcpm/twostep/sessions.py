"""A Dataset of trials as the arrays that models read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.errors import InputError, listing, suggest
from hpcpm.store.filtering import columns_along, rows_where
from hpcpm.store.reading import Data, open_data
from hpcpm.twostep.hierarchy import Cohort, Population
from hpcpm.twostep.kernels import pack_events, terms_at
from hpcpm.twostep.model import EVENTS, Model


@dataclass(frozen=True)
class Sessions:
    """Some of a Dataset's sessions, in order of subject and then condition."""

    dataset: xr.Dataset
    table: pd.DataFrame  # whatever has one value for each session
    events: np.ndarray  # (event, session, trial), -1 for a miss

    @classmethod
    def of(cls, data: Data, where: str | None = None) -> "Sessions":
        dataset = open_data(data, "trials")
        table = columns_along(dataset, "session")
        events = np.stack([dataset[name].values for name in EVENTS])
        events[:, np.arange(events.shape[2]) >= table.length.to_numpy()[:, None]] = -1
        return cls(dataset, table, events).take(rows_where(table, where))

    def take(self, places: np.ndarray) -> "Sessions":
        if np.array_equal(places, np.arange(len(self.table))):
            return self
        table = self.table.iloc[places].reset_index(drop=True)
        return Sessions(self.dataset.isel(session=places), table, self.events[:, places])

    @property
    def complete(self) -> np.ndarray:
        """(session, trial): whether both choices were made."""
        return self.events.min(axis=0) >= 0

    @property
    def missed(self) -> np.ndarray:
        """(session,): how many trials are incomplete."""
        return self.table.length.to_numpy() - self.complete.sum(axis=1)

    def same_choice(self, event: str) -> np.ndarray:
        """(session,): the share of the choices that went to the more frequent option."""
        counts = [(self.events[EVENTS.index(event)] == choice).sum(axis=1) for choice in (0, 1)]
        return np.maximum(*counts) / np.maximum(sum(counts), 1)

    def cohort(self, model: Model) -> Cohort:
        """Every session as this model reads it, each a unit of its own."""
        columns = [self._column(model, name) for name in model.columns]
        rows = np.stack([pack_events(self.events), *columns], axis=2)
        return Cohort.independent(model, rows, self.table.length.to_numpy(np.int64, copy=True))

    def checked_cohort(self, model: Model) -> Cohort:
        """The same, once the model is known to give every session a likelihood."""
        cohort = self.cohort(model)
        typical = Population.of(model).coefficients.repeat(len(self.table), axis=0)
        terms = terms_at(cohort.likelihood(), cohort.sessions, typical, True)
        if (failed := ~np.isfinite(terms).all(axis=1)).any():
            gaps = [
                name
                for place, name in enumerate(model.columns, 1)
                if np.isnan(cohort.rows[failed, :, place]).any()
            ]
            cause = (
                f"It reads {listing(gaps)}, which has missing values."
                if gaps
                else "Check its rule for a division by zero, or a logarithm of it."
            )
            raise InputError(
                f"At its typical parameters, {model.name} gives no likelihood for subjects "
                f"{listing(self.table.subject[failed].unique())}. {cause}"
            )
        return cohort

    def _column(self, model: Model, name: str) -> np.ndarray:
        readable: dict[Any, xr.Variable] = {
            key: variable
            for key, variable in self.dataset.variables.items()
            if variable.dtype.kind in "biuf" and set(variable.dims) <= {"session", "trial"}
        }
        sizes = dict(zip(("session", "trial"), self.events.shape[1:], strict=True))
        readable["number"] = readable["trial"]
        if name not in readable:
            raise InputError(
                f"{model.name} reads trial.{name}, which isn't a numeric column of the trials. "
                f"{suggest(name, readable)}"
            )
        return readable[name].set_dims(sizes).values.astype(float)
