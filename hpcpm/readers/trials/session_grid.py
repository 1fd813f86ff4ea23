"""A long table's rows find their places in a grid of sessions by trials."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hpcpm.errors import InputError
from hpcpm.readers.tabular.table import Table
from hpcpm.readers.trials.logs import NO_CONDITION, LogFormat, TrialTable
from hpcpm.readers.trials.rows import joined

_VISITS = ("session", "sess", "ses", "sessionid", "visit", "timepoint", "wave", "day", "occasion")
MOST_TRIALS = 100_000
MOST_CELLS = 200_000_000


@dataclass(frozen=True)
class SessionGrid:
    """Sessions sorted by subject and condition, and each row's place among them."""

    subjects: np.ndarray
    conditions: np.ndarray
    of_row: np.ndarray
    #: From 0.
    trial_of_row: np.ndarray

    def __len__(self) -> int:
        return len(self.subjects)

    @property
    def lengths(self) -> np.ndarray:
        lengths = np.zeros(len(self), int)
        np.maximum.at(lengths, self.of_row, self.trial_of_row + 1)
        return lengths

    def name(self, session: int | np.integer) -> str:
        condition = self.conditions[session]
        return repr(self.subjects[session]) + ("" if condition == "all" else f" in {condition!r}")

    def grid(self, values: np.ndarray, absent: object) -> np.ndarray:
        """The rows' values as (session, trial)."""
        grid = np.full((len(self), self.trial_of_row.max() + 1), absent, values.dtype)
        grid[self.of_row, self.trial_of_row] = values
        return grid

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value for each session if the column has no more, and otherwise its grid."""
        each = np.empty(len(self), values.dtype)
        each[self.of_row] = values
        is_text = values.dtype == object
        if np.array_equal(each[self.of_row], values, equal_nan=not is_text):
            return each
        return self.grid(values, "" if is_text else np.nan)


def arrange(
    log: TrialTable,
    log_format: LogFormat,
    practice: pd.DataFrame,
    is_condition_given: bool,
    notes: list[str],
) -> tuple[TrialTable, SessionGrid]:
    """Place a log's trials, given the subject and the number of each practice trial."""
    table, subjects, trial_column = log.table, log.subjects, log.roles.get("trial")
    conditions = np.full(len(table), "all", object)
    if "condition" in log.roles:
        conditions = table.levels(log.roles["condition"], notes, missing=NO_CONDITION)
    for what, values in (("subject", subjects), ("condition", conditions)):
        if (values == "").any():
            raise InputError(f"There is no {what} in {table.place((values == '').argmax())}.")
    groups = pd.DataFrame({"subject": subjects, "condition": conditions}, dtype=object)
    of_row = groups.groupby(["subject", "condition"]).ngroup().to_numpy()
    _, firsts = np.unique(of_row, return_index=True)
    if len(firsts) == len(table) > 1:
        raise InputError(
            f"Every row of {table.name} would be a session of its own. Check the columns of the "
            "subject and the condition, as in columns={'subject': ''} for ids in the files' names."
        )
    numbers = None if trial_column is None else table.numbers(trial_column)[0]
    may_be_mixed = "condition" in log.roles and log_format.may_mix_conditions
    is_mixed = may_be_mixed and _are_mixed(log, conditions, numbers)
    if is_mixed and not is_condition_given:
        raise InputError(
            f"{log.roles['condition']!r} changes back and forth within a subject's trials. If it "
            "is a kind of trial, pass columns={'condition': ''}, and a rule can read it. To fit "
            "each level as a session of its own, pass "
            f"columns={{'condition': {log.roles['condition']!r}}}."
        )
    if numbers is None:
        if not is_condition_given:
            _refuse_other_visits(log, of_row)
        notes.append("There are no trial numbers, so trials are taken IN THE ORDER OF THE ROWS.")
        _refuse_split_sessions(table, of_row, firsts)
        trials = pd.Series(of_row).groupby(of_row).cumcount().to_numpy()
    else:
        if (wrong := ~((numbers >= 0) & (numbers % 1 == 0) & (numbers < 2**53))).any():
            raise InputError(
                f"{trial_column!r} should be a whole number from 0 or 1 up, but it isn't in "
                f"{table.place(wrong.argmax())}."
            )
        first_numbers = _first_numbers(numbers, of_row, subjects[firsts], practice, notes)
        trials = numbers.astype(int) - first_numbers[of_row]
        if is_mixed:
            trials = pd.Series(numbers).groupby(of_row).rank().to_numpy(int) - 1
    if trials.max() >= MOST_TRIALS or len(firsts) * (trials.max() + 1) > MOST_CELLS:
        raise InputError(
            f"There are {len(firsts):,} sessions, and {table.place(trials.argmax())} is trial "
            f"{trials.max() + 1:,}. The limits are {MOST_TRIALS:,} trials in a session, and "
            f"{MOST_CELLS:,} for the sessions times the longest."
        )
    sessions = SessionGrid(subjects[firsts], conditions[firsts], of_row, trials)
    places = of_row * MOST_TRIALS + trials
    if (repeated := pd.Index(places).duplicated()).any():
        responses = [log.roles[role] for role in log_format.responses if role in log.roles]
        whole, kept = joined(table, places, responses, notes) or (None, None)
        if whole is not None and set(log.roles.values()) <= set(whole.columns):
            sessions = SessionGrid(subjects[firsts], conditions[firsts], of_row[kept], trials[kept])
            return TrialTable(whole, log.roles, subjects[kept]), sessions
        first, second = np.flatnonzero(places == places[repeated.argmax()])[:2]
        raise InputError(
            f"Subject {sessions.name(of_row[first])} has the same trial number in "
            f"{table.place(first)} and {table.place(second)}. If a column tells their sessions "
            f"apart, pass {_as_condition(log, 'its name')}. If the numbers restart in each block, "
            "pass columns={'trial': ''} to take the rows in order."
        )
    return log, sessions


def _refuse_other_visits(log: TrialTable, of_row: np.ndarray) -> None:
    """With no trial numbers to restart, nothing else shows that two visits were joined."""
    for column in log.table.named(_VISITS):
        texts = pd.Series(log.table.text(column)).replace("", np.nan)
        if column not in log.roles.values() and texts.groupby(of_row).nunique().max() > 1:
            raise InputError(
                f"A subject has more than one {column!r}. If learning starts afresh in each, pass "
                f"{_as_condition(log, column)}. If it carries on, pass "
                f"columns={{'condition': {log.roles.get('condition', '')!r}}}."
            )


def _as_condition(log: TrialTable, column: str) -> str:
    """The option that parts sessions by this column too."""
    names = " + ".join(filter(None, [log.roles.get("condition"), column]))
    return f"columns={{'condition': {names!r}}}"


def _are_mixed(log: TrialTable, conditions: np.ndarray, numbers: np.ndarray | None) -> bool:
    """Whether someone's conditions take turns, within one run of trials."""
    order = np.arange(len(conditions)) if numbers is None else numbers
    rows = pd.DataFrame({"who": log.subjects, "n": order, "condition": pd.factorize(conditions)[0]})
    if rows.duplicated(["who", "n"]).any():
        return False
    own = rows.sort_values("n").groupby("who")["condition"]
    changes = own.diff().fillna(0).ne(0).groupby(rows["who"]).sum()
    return bool((changes >= own.nunique()).any())


def _refuse_split_sessions(table: Table, of_row: np.ndarray, firsts: np.ndarray) -> None:
    """Without trial numbers, a second file of a session may be a copy, or come first."""
    files = np.asarray(table.cells.index.codes[0])  # type: ignore[attr-defined]
    if (elsewhere := files != files[firsts][of_row]).any():
        row = elsewhere.argmax()
        raise InputError(
            f"One session is in both {table.place(firsts[of_row[row]])} and {table.place(row)}, "
            "with no trial numbers to put them in order."
        )


def _first_numbers(
    numbers: np.ndarray,
    of_row: np.ndarray,
    subjects: np.ndarray,
    practice: pd.DataFrame,
    notes: list[str],
) -> np.ndarray:
    """The number of each session's first trial, which is absent from some logs if it was missed."""
    spans = pd.Series(numbers).groupby(of_row).agg(["min", "max"]).assign(subject=subjects)
    origin = 0 if numbers.min() == 0 else 1
    if origin == 0:
        notes.append("Trials count from 0 in the data, and from 1 in the store.")
    # Numbers may run on from a subject's practice trials, or from their other condition.
    ends = pd.concat([spans[["subject", "max"]], practice.set_axis(["subject", "max"], axis=1)])
    ends = ends.dropna().astype({"subject": object, "max": float}).sort_values("max")
    starts = spans[["subject", "min"]].astype({"subject": object}).sort_values("min").reset_index()
    before = pd.merge_asof(
        starts, ends, left_on="min", right_on="max", by="subject", allow_exact_matches=False
    ).set_index("index")["max"]
    firsts = (before.sort_index() + 1).fillna(origin).to_numpy(int)
    if (firsts != origin).any():
        notes.append("Trial numbers that run on from practice or another session restart at 1.")
    return firsts
