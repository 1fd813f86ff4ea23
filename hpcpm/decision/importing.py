"""``import_trials``: logs become a Dataset of trials, with their task's help to decode them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import BeforeValidator, Field

from hpcpm.calls import Options, Work, call
from hpcpm.decision.tasks import DEFAULT_TASK, TASKS, task_named
from hpcpm.decision.tasks.codings import MOST_OPTIONS
from hpcpm.decision.tasks.copies import refuse_copies
from hpcpm.decision.tasks.paradigm import Paradigm, is_known
from hpcpm.errors import InputError, listing, suggest
from hpcpm.options import Distinct, Estimate, read_as
from hpcpm.readers.files import Encoding, Paths, file_stamps, unchanged, without
from hpcpm.readers.notes import LIBRARY_BYTES, LeftOut, all_left_out, announce, summarised
from hpcpm.readers.tabular.derive import derive
from hpcpm.readers.tabular.subjects import (
    Match,
    Missing,
    Visit,
    match_subjects,
    possible_ids,
    read_subjects,
    renamed,
    respelled,
)
from hpcpm.readers.tabular.table import Dialect, Table
from hpcpm.readers.trials.logs import TrialTable, UnknownColumnError, find_logs, read_trials
from hpcpm.readers.trials.rows import only_trials, refuse_regular_misses
from hpcpm.readers.trials.session_grid import SessionGrid, arrange
from hpcpm.store.datasets import create_data, refuse_occupied
from hpcpm.store.reading import StorePath, absolute
from hpcpm.store.schemas import BY_TRIAL, reserved_names

# As measured, for the estimate of ``check``.
_WRITING_SECONDS, _PEAK_PER_STORED_BYTE = 0.1, 13
# Nobody takes this many seconds, or this few milliseconds, over a tenth of their choices.
_SECONDS_OR_MILLISECONDS = 50

Variables = dict[str, np.ndarray]
Levels = Annotated[
    list[int | float | str],
    BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given),
    Field(min_length=2, max_length=MOST_OPTIONS),
    Distinct,
]
Logs = Annotated[StorePath | Sequence[StorePath] | pd.DataFrame, read_as(pd.DataFrame | Paths)]
Codes = Annotated[Mapping[str, Sequence[str | float]], read_as(dict[str, Levels])]
Responses = Annotated[
    Mapping[str, Sequence[str | float] | Literal["time", "number"]],
    read_as(dict[str, Literal["time", "number"] | Levels], Field(min_length=1)),
]


def _task_of(options: Options) -> Paradigm:
    if options.responses is None:
        return DEFAULT_TASK if options.task is None else task_named(options.task)
    if options.task is not None:
        raise InputError(
            "Give a `task` or `responses`, not both. For a task's options, use `codes`."
        )
    if taken := reserved_names("trials").intersection(options.responses):
        raise InputError(
            f"A response can't be named {listing(taken)}. Give it another name, and say which "
            "column that is in `columns`."
        )
    return Paradigm(options.responses)


def _check_keys(options: Options) -> None:
    task = _task_of(options)
    if options.visit is not None and options.subjects is None:
        raise InputError("`visit` picks rows of `subjects`. To pick trials, use `rows`.")
    for option, ours in ("columns", list(task.log_format.spellings)), ("codes", list(task.options)):
        for name in getattr(options, option) or ():
            if name not in ours:
                raise InputError(
                    f"The keys of {option!r} are our names, and {name!r} isn't one. "
                    f"{suggest(name, ours)}"
                )
    for name, codes in (options.codes or {}).items():
        expected = task.options[name] or task.option_count
        if expected and len(codes) not in (expected, task.log_format.most_codes.get(name)):
            raise InputError(f"`codes` needs {expected} values for {name}, and has {len(codes)}.")


@call(xr.Dataset, check_options=_check_keys)
def import_trials(
    source: Logs,
    subjects: StorePath | pd.DataFrame | None = None,
    *,
    task: str | None = None,
    responses: Responses | None = None,
    id_column: str | None = None,
    visit: Visit | None = None,
    columns: Mapping[str, str] | None = None,
    codes: Codes | None = None,
    rows: str | None = None,
    fastest: Annotated[float, Field(ge=0)] = 0,
    id_pattern: str | None = None,
    derive: Mapping[str, str] | None = None,
    missing: Missing | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: Encoding = None,
    out: StorePath | None = None,
) -> Work[xr.Dataset]:
    """Read a task's trials, work out their codings, match them to subjects, and store them.

    Parameters
    ----------
    source
        A table with a row for each trial: files, a pattern, a folder or a DataFrame.
    subjects
        A table with a row for each subject, matched by id.
    task
        A built-in task: "twostep", which is the default, "bandit", "prl", "gng", "igt", "dd", "ra",
        "pst", "choiceRT" or "pstRT".
    responses
        For any other task, the columns that hold responses: each with a choice's options, "time"
        or "number", as in {"choice": [1, 2, 3], "rt": "time"}.
    id_column
        The table's column of subject ids. By default it is found by its name.
    visit
        The rows of ``subjects`` to use, if it has one for each visit: "baseline", or {"wave": 2}.
    columns
        Your name for subject, condition, trial or any of the task's columns, where it isn't
        recognised, as in {"choice1": "ship"}. "" means that there is none. A condition may be
        several columns, as in "drug + day".
    codes
        Your values for a choice's options, in our order, or for the two-step task's state or
        reward, as in {"reward": [2, 1]}. Any other value is a miss.
    rows
        A pandas query that picks the rows which are trials, or "all". By default a log's own marks
        tell them from its other screens.
    fastest
        Reaction times under this many seconds are stored as missing.
    id_pattern
        A regular expression whose groups capture a path's id and condition.
    derive
        New columns by name, each with its expression, as in "q1 + q2 + q3".
    missing
        Values that mean missing in the tables, besides the usual ones: a list for all columns,
        or one for each, as in {"sleep": [-1, -3]}. A column that is named has no other codes.
    decimal
        The tables' decimal mark. Needed only if their numbers don't show it.
    encoding
        The encoding of text tables, such as "cp1250". Needed only if their letters come out wrong.
    out
        The store to write. Without it the data stay in memory.

    Returns
    -------
    xarray.Dataset
        Each choice (session, trial) as its option's place from 0, or -1 for a miss; the reaction
        times, in seconds; and every other column.

    Examples
    --------
    >>> log = hpcpm.simulate_trials(4, 50).to_dataframe().reset_index()
    >>> log = log.rename(columns={"choice1": "ship"})
    >>> hpcpm.import_trials(log, columns={"choice1": "ship"})["choice1"].shape
    (8, 50)
    """
    return _TrialImport(Options(**locals()))


class _TrialImport:
    def __init__(self, options: Options) -> None:
        self.task, self.options = _task_of(options), options

    def check(self) -> Estimate:
        began = time.process_time()
        dataset = self._build()
        if self.options.out is not None:
            refuse_occupied(self.options.out, "trials", set(dataset["subject"].values))
        trials = int(dataset["length"].sum())
        work = f"Import {trials:,} trials in {dataset.sizes['session']:,} sessions"
        memory = LIBRARY_BYTES + _PEAK_PER_STORED_BYTE * dataset.nbytes
        return Estimate(work, time.process_time() - began + _WRITING_SECONDS, memory)

    def run(self) -> xr.Dataset:
        return announce(create_data("trials", self.options.out, lambda _: self._build()))

    def _build(self) -> xr.Dataset:
        notes: list[str] = []
        task, options, log_format = self.task, self.options, self.task.log_format
        trials, people = self._read(notes)
        trials, practice = only_trials(trials, log_format, options.rows, notes)
        is_condition_given = "condition" in (options.columns or {})
        trials, sessions = arrange(trials, log_format, practice, is_condition_given, notes)
        coded, found, unreadable, marks = task.decode(trials, sessions, options.codes or {}, notes)
        task = replace(task, responses={**task.responses, **found})
        left_out = [(sessions.subjects[place], reason) for place, reason in unreadable.items()]
        ours = {
            name: sessions.grid(values.astype(np.int8), -1)
            if name in task.options
            else sessions.grid(values, np.nan)
            for name, values in coded.items()
        }
        ours |= _reaction_times(task, trials, sessions, coded, options.fastest, notes)
        made = np.any([is_known(ours[name]) for name in log_format.responses], axis=0)
        if options.rows is None:
            refuse_regular_misses(made, sessions.lengths, "trial" in trials.roles)
        refuse_copies(task, ours, sessions, "trial" in trials.roles, notes)
        ours |= {"subject": sessions.subjects, "condition": sessions.conditions}
        ours |= {"length": sessions.lengths, **marks}
        others = [name for name in trials.table.columns if name not in trials.roles.values()]
        typed = trials.table.typed(others, notes, (sessions.of_row, trials.subjects))
        theirs = {k: sessions.spread(v) for k, v in typed.items()}
        theirs = renamed(theirs, {*reserved_names("trials"), *ours}, notes)
        kept = ~np.isin(range(len(sessions)), list(unreadable))
        if people is not None:
            ids, places = np.unique(sessions.subjects, return_inverse=True)
            match = match_subjects(people, self.options.id_column, ids.tolist())
            kept &= match.rows[places] >= 0
            left_out += [(subject, "not in the subjects table") for subject in ids[match.rows < 0]]
            left_out += [(subject, "no trials") for subject in match.unused_ids]
            theirs |= _subjects_columns(match, places, ours, theirs, notes)
        variables = {name: values[kept] for name, values in (ours | theirs).items()}
        return self._dataset(task, variables, left_out, notes)

    def _read(self, notes: list[str]) -> tuple[TrialTable, Table | None]:
        """The logs, and the table of subjects."""
        options, people = self.options, None
        source, id_column, columns = options.source, options.id_column, options.columns or {}
        files = [absolute(options.subjects, False)] if isinstance(options.subjects, Path) else []
        if isinstance(source, list):
            if not (source := without(find_logs(source), *files)):
                raise InputError("`source` holds only the table of subjects, and no trials.")
            files += source
        dialect = Dialect.of(options)
        with unchanged(file_stamps(file for file in files if file.is_file())):
            if options.subjects is not None:
                people = read_subjects(options.subjects, id_column, dialect, options.visit)
            elif id_column:
                columns = {"subject": id_column} | columns
            expected = [] if people is None else possible_ids(people, id_column)
            log_format, id_pattern = self.task.log_format, options.id_pattern
            try:
                trials = read_trials(
                    source, log_format, columns, id_column, id_pattern, expected, dialect, notes
                )
            except UnknownColumnError as error:
                if options.task or options.responses:
                    raise
                raise InputError(
                    f"{error} If this isn't the two-step task, give its `task`, one of "
                    f"{listing(list(TASKS)[1:], 20)}, or else its `responses`."
                ) from None
        dialect.refuse_unknown_columns(trials.table, people)
        return trials, people

    def _dataset(
        self, task: Paradigm, variables: Variables, left_out: LeftOut, notes: list[str]
    ) -> xr.Dataset:
        lengths = variables["length"]
        if not len(lengths):
            raise all_left_out(left_out)
        by_session = {name: values for name, values in variables.items() if values.ndim == 1}
        taken = {*variables, *reserved_names("trials")}
        variables |= derive(self.options.derive or {}, by_session, len(lengths), taken)
        notes.append(
            f"Stored {len(lengths):,} sessions of {len(set(variables['subject'])):,} subjects: "
            f"{lengths.sum():,} trials, of which {task.count_misses(variables, lengths.sum())}."
        )
        if empty := (~task.complete(variables).any(axis=1)).sum():
            notes.append(f"Sessions without one completed trial: {empty:,}.")
        longest = lengths.max()
        arrays = {
            name: ("session", values) if values.ndim == 1 else (BY_TRIAL, values[:, :longest])
            for name, values in variables.items()
        }
        trial = ("trial", np.arange(1, longest + 1))
        return summarised({"trial": trial, **arrays}, left_out, notes, **task.attributes)


def _reaction_times(
    task: Paradigm,
    trials: TrialTable,
    sessions: SessionGrid,
    coded: Variables,
    fastest: float,
    notes: list[str],
) -> Variables:
    grids = {}
    for name, choice in task.times.items():
        times = np.full(len(trials.table), np.nan)
        if name in trials.roles:
            times = trials.table.strict_numbers(trials.roles[name])
            times[(coded[choice] < 0 if choice else False) | (times < 0)] = np.nan
            long = np.bincount(sessions.of_row, times > _SECONDS_OR_MILLISECONDS)
            in_milliseconds = long > np.bincount(sessions.of_row, times >= 0) / 10
            if in_milliseconds.any():
                times[in_milliseconds[sessions.of_row]] /= 1000
                notes.append("Reaction times in milliseconds are stored in seconds.")
            if (hasty := times < fastest).any():
                times[hasty] = np.nan
                notes.append(
                    f"{hasty.sum():,} times in {name} are under {fastest:g} s, and missing."
                )
        grids[name] = sessions.grid(times, np.nan)
    return grids


def _subjects_columns(
    match: Match, places: np.ndarray, ours: Variables, theirs: Variables, notes: list[str]
) -> Variables:
    """The subjects table's columns for each session, but for those that the trials have too."""
    notes += match.notes
    columns = match.columns(np.arange(len(match.rows)), notes)
    columns = respelled({name: values[places] for name, values in columns.items()}, theirs)
    known = match.rows[places] >= 0
    new = {
        name: values
        for name, values in columns.items()
        if name not in theirs
        or theirs[name].ndim > 1
        or not pd.Index(values[known]).equals(pd.Index(theirs[name][known]))
    }
    return renamed(new, {*reserved_names("trials"), *ours, *theirs}, notes)
