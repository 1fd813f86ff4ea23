"""A Dataset of trials as the arrays that models read, and the rules that leave sessions out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import BeforeValidator, Field

from hpcpm.decision.compiler.checks import fault_in
from hpcpm.decision.compiler.evaluation import terms_at
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.compiler.rules import names_read
from hpcpm.decision.hierarchy.population import Cohort, Population
from hpcpm.decision.tasks import task_of
from hpcpm.decision.tasks.environment import Columns
from hpcpm.decision.tasks.paradigm import Paradigm, is_known
from hpcpm.errors import InputError, listing, suggest
from hpcpm.options import Count, Settings
from hpcpm.store.filtering import columns_along, matching_columns, rows_matching, rows_where
from hpcpm.store.reading import Data, open_data
from hpcpm.store.schemas import BY_TRIAL, as_declared

_LIBRARY_BYTES, _BYTES_PER_TRIAL = 300 * 2**20, 30
# The rules of Onysk and Seriès (2020).
_PAPERS_EXCLUSIONS = {"missed": 9, "reward_sd": 2}


@dataclass(frozen=True)
class Sessions:
    """Some of a Dataset's sessions, in order of subject and then condition."""

    task: Paradigm
    dataset: xr.Dataset
    table: pd.DataFrame  # whatever has one value for each session
    events: Columns  # the task's own

    @classmethod
    def of(cls, data: Data, where: str | None = None) -> "Sessions":
        dataset = open_data(data, "trials")
        task, table = task_of(dataset), columns_along(dataset, "session")
        may_be_edited = isinstance(data, xr.Dataset)  # by hand, unlike a store
        if may_be_edited:
            dataset = as_declared(dataset, "trials", task.variables)
            unknown = BY_TRIAL, np.broadcast_to(np.nan, [dataset.sizes[name] for name in BY_TRIAL])
            if untimed := [name for name in task.times if name not in dataset.variables]:
                dataset = dataset.assign(dict.fromkeys(untimed, unknown))
        events = task.events(dataset, may_be_edited)
        is_padding = np.arange(dataset.sizes["trial"]) >= table.length.to_numpy()[:, None]
        for values in events.values():
            values[is_padding] = -1 if values.dtype.kind == "i" else np.nan
        return cls(task, dataset, table, events).take(rows_where(table, where))

    def take(self, places: np.ndarray) -> "Sessions":
        if np.array_equal(places, np.arange(len(self.table))):
            return self
        table = self.table.iloc[places].reset_index(drop=True)
        events = {name: values[places] for name, values in self.events.items()}
        return Sessions(self.task, self.dataset.isel(session=places), table, events)

    @cached_property
    def complete(self) -> np.ndarray:
        """(session, trial): whether it wasn't missed."""
        return self.task.complete(self.events)

    @property
    def is_trial(self) -> np.ndarray:
        """(session, trial): whether it is within the session."""
        return np.arange(self.dataset.sizes["trial"]) < self.table.length.to_numpy()[:, None]

    @property
    def missed(self) -> np.ndarray:
        """(session,): how many trials are incomplete."""
        return self.table.length.to_numpy() - self.complete.sum(axis=1)

    @property
    def rewards(self) -> np.ndarray:
        """(session,): what its trials paid in all."""
        if self.task.reward is None:
            raise InputError("`reward_sd` needs a built-in task that has rewards. Use other rules.")
        return np.nansum(self.task.reward(self.events), axis=1)

    @property
    def same_choice(self) -> np.ndarray:
        """(response, session): the share of the choices that went to the most frequent option."""
        shares = []
        for name in self.task.responses:
            if options := self.task.options.get(name):
                counts = np.array([(self.events[name] == k).sum(axis=1) for k in range(options)])
                shares.append(counts.max(axis=0) / np.maximum(counts.sum(axis=0), 1))
        return np.array(shares or [np.zeros(len(self.table))])

    def cohort(self, model: TracedModel) -> Cohort:
        """Every session as this model reads it, each a unit of its own."""
        self._refuse_other_responses(model)
        model.refuse_foresight(self.task.causes)
        for name in sorted(model.flags.intersection(model.columns)):
            if not np.isin(self.column(name, model.name)[self.complete], (0, 1)).all():
                raise InputError(
                    f"{model.name} uses &, | or ~ on trial.{name}, which isn't always 0 or 1. "
                    f"Compare it first, as in trial.{name} > 0."
                )
        lengths = self.table.length.to_numpy(np.int64, copy=True)
        return cohort_of(model, self.task, lambda name: self.column(name, model.name), lengths)

    def checked_cohort(self, model: TracedModel) -> Cohort:
        """The same, once the model is known to give every session a likelihood."""
        cohort = self.cohort(model)
        if fault := fault_in(model, cohort.rows):
            raise InputError(
                f"{model.name} can't be right for trial {fault.trial + 1} of subject "
                f"{self.table.subject[fault.session]!r}: {fault.text}."
            )
        typical = Population.of(model).coefficients.repeat(len(self.table), axis=0)
        terms = terms_at(cohort.likelihood(), cohort.sessions, typical, True)
        if (failed := ~np.isfinite(terms).all(axis=1)).any():
            gaps = [
                name
                for place, name in enumerate(model.columns, 1)
                if np.isnan(cohort.rows[failed, :, place][self.complete[failed]]).any()
            ]
            cause = (
                f"It reads {listing(gaps)}, which has missing values."
                if gaps
                else "Check its rule for a division by zero, a logarithm of it, a power of a "
                "negative number, or a chosen option that has no chance."
            )
            raise InputError(
                f"At its typical parameters, {model.name} gives no likelihood for subjects "
                f"{listing(self.table.subject[failed].unique())}. {cause}"
            )
        return cohort

    def column(self, name: str, reader: str) -> np.ndarray:
        """(session, trial), for the model or the task that has this name."""
        if name in self.events:
            return self.events[name]
        readable: dict[Any, xr.Variable] = {
            key: variable
            for key, variable in self.dataset.variables.items()
            if variable.dtype.kind in "biuf" and set(variable.dims) <= set(BY_TRIAL)
        }
        sizes = {name: self.dataset.sizes[name] for name in BY_TRIAL}
        readable["number"] = readable["trial"]
        if len(spellings := matching_columns(list(readable), name)) == 1:
            return readable[spellings[0]].set_dims(sizes).values.astype(float)
        if (derived := self.task.derived(name, self.events, self.dataset)) is None:
            is_text = name in self.dataset.variables
            raise InputError(
                f"{reader} reads trial.{name}, which isn't a numeric column of the trials. "
                + ("It holds text, so code it as numbers." if is_text else suggest(name, readable))
            )
        return np.broadcast_to(derived, self.complete.shape).astype(float)

    def _refuse_other_responses(self, model: TracedModel) -> None:
        known = self.task.options
        if model.layout.task not in ("", self.task.name):
            raise InputError(
                f"{model.name} is a model of the two-step task, and the trials aren't."
            )
        for response in model.layout.responses:
            name, options = response.columns[0], response.options
            if options and name not in known:
                raise InputError(
                    f"{model.name} has the choice {name!r}, and the trials' choices are "
                    f"{listing(known) or 'none'}. Import them with its `task`, or with `responses`."
                )
            if options != known.get(name, 0):
                stated = f"{options} options" if options else "any number"
                raise InputError(
                    f"In {model.name}, {name} has {stated}, and in the trials {known[name]}."
                )


def cohort_of(
    model: TracedModel, task: Paradigm, column: Callable[[str], np.ndarray], lengths: np.ndarray
) -> Cohort:
    """From a way to get any column (session, trial)."""
    layout, column = model.layout, cache(column)
    if layout.task:
        facts = task.facts({name: column(name) for name in layout.events})
    else:
        facts = _facts(model, {*task.responses, *task.outcomes}, column, lengths)
    rows = np.stack([layout.pack(facts), *map(column, model.columns)], axis=2, dtype=float)
    return Cohort.independent(model, rows, lengths)


def _facts(
    model: TracedModel, events: set[str], column: Callable[[str], np.ndarray], lengths: np.ndarray
) -> Columns:
    """A response counts, and values change, only if the events that they read weren't missed."""
    layout, rule, stated = model.layout, model.rule, model.response_columns
    is_trial = np.arange(column(stated[0]).shape[1]) < lengths[:, None]

    def are_known(names: set[str]) -> np.ndarray:
        return np.all(
            [is_trial, *(is_known(column(name)) for name in names - {"complete"})], axis=0
        )

    events = events | set(stated)
    made = {
        response.made_if: are_known(
            {*response.columns, *events.intersection(names_read(rule, places))}
        )
        for response, places in zip(layout.responses, rule["choices"], strict=True)
    }
    taught_by = set(names_read(rule, rule["learnt"]))
    # With no response, a trial may be only a gap in the log.
    took_place = np.any([*made.values(), are_known(taught_by)], axis=0)
    return made | {
        "complete": are_known(set(stated)),
        layout.learns_if: took_place & are_known(events & taught_by),
        **{name: column(name) == 1 for name in stated if name in layout.facts},
    }


class Exclusions(Settings):
    """Rules that leave a subject out, with all their sessions."""

    missed: Count | None = Field(
        None, ge=0, description="More missed trials than this in a session."
    )
    reward_sd: float | None = Field(
        None, gt=0, description="A reward rate that is not above the mean less this many SDs."
    )
    same_choice: float | None = Field(
        None,
        ge=0.5,
        lt=1,
        description="One option, of the first choice, on more than this share of a session.",
    )
    rules: dict[str, str] = Field(
        {}, description="Reasons, each with a pandas query that picks who is left out for it."
    )

    def failures(self, sessions: Sessions) -> Iterator[tuple[str, np.ndarray]]:
        """Each rule's reason, and which sessions fail it."""
        table = sessions.table
        if self.missed is not None:
            yield (
                f"more than {self.missed} missed trials in a session",
                sessions.missed > self.missed,
            )
        if self.reward_sd is not None:
            # A rate, not a total, so that having fewer sessions is no fault.
            rewards = table.assign(reward=sessions.rewards)
            totals = rewards[sessions.complete.any(axis=1)].groupby("subject")
            rates = totals.reward.sum() / totals.length.sum()
            is_low = (rates <= rates.mean() - self.reward_sd * rates.std()) & (rates < rates.max())
            yield (
                f"rewards {self.reward_sd:g} SD or more below the mean",
                table.subject.isin(rates.index[is_low]).to_numpy(),
            )
        if self.same_choice is not None:
            first = "first " * (len(sessions.same_choice) > 1)
            reason = f"one {first}choice on over {100 * self.same_choice:g}% of a session's trials"
            yield reason, sessions.same_choice[0] > self.same_choice
        for reason, query in self.rules.items():
            yield reason, rows_matching(table, query)


def _as_exclusions(given: Any) -> Any:
    if given == "paper":
        return Exclusions.parse(_PAPERS_EXCLUSIONS)
    if isinstance(given, dict):
        return Exclusions.parse(given)
    if given is None or isinstance(given, Exclusions):
        return given
    raise ValueError("it should be 'paper', or rules such as {'missed': 9}")


ExclusionsOption = Annotated[Exclusions | None, BeforeValidator(_as_exclusions)]


def exclude(sessions: Sessions, exclusions: Exclusions | None) -> tuple[Sessions, pd.DataFrame]:
    """The sessions that are kept, and a row for each reason that someone isn't."""
    table, dataset = sessions.table, sessions.dataset
    rows = []
    if "left_out_id" in dataset.variables:
        imported = zip(dataset.left_out_id.values, dataset.left_out_reason.values, strict=True)
        rows += [(subject, "", f"on import: {reason}") for subject, reason in imported]
    dropped = sessions.complete.sum(axis=1) == 0
    empty = zip(table.subject[dropped], table.condition[dropped], strict=True)
    rows += [(*session, "no complete trial") for session in empty]
    for reason, failed in exclusions.failures(sessions) if exclusions else ():
        subjects = table.subject[failed].unique()
        rows += [(subject, "", reason) for subject in subjects]
        dropped |= table.subject.isin(subjects).to_numpy()
    left_out = pd.DataFrame(rows, columns=["subject", "condition", "reason"], dtype=str)
    if dropped.all():
        raise InputError(f"Every session is left out: {'; '.join(left_out.reason.unique())}.")
    return sessions.take(np.flatnonzero(~dropped)), left_out


def worker_bytes(trials: int, numbers: float = 0) -> float:
    """About the memory of the libraries, a study of this many trials, and more float64 numbers."""
    return _LIBRARY_BYTES + _BYTES_PER_TRIAL * trials + 8 * numbers


def subjects_to_time(subjects: int) -> int:
    """A fit's time is in proportion to its subjects, so ``check`` fits a sixteenth of them.

    With fewer than 40, fixed costs would count for too much, and chains would mix otherwise.
    """
    return min(subjects, max(40, subjects // 16))
