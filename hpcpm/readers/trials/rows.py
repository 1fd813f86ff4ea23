"""Which of a log's rows are trials. Many logs have a row for each screen, or for each stage."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing
from hpcpm.readers.tabular.table import Table
from hpcpm.readers.tabular.values import as_number, name_key
from hpcpm.readers.trials.logs import LogFormat, TrialTable
from hpcpm.store.filtering import rows_matching

MISS_WORDS = ("none", "miss", "missed", "timeout", "noresponse", "noresp", "tooslow", "null")
#: As ``rows``, it says that every row but those of practice is a trial.
ALL_ROWS = "all"
_PRACTICE_FLAGS = ("practice", "ispractice", "practicetrial")
_PHASES = (*_PRACTICE_FLAGS, "phase", "block", "blocktype", "trialtype", "condition", "cond")
# What jsPsych, lab.js, Gorilla and their users call the column that says what a row is.
_ROW_KINDS = (
    *("trialtype", "type", "task", "screen", "screenname", "event", "eventtype", "phase"),
    *("routine", "sender", "part", "trialpart", "testpart", "display", "zonetype"),
)
_SCREENS = ("fixation", "instruction", "welcome", "preload", "fullscreen", "survey", "debrief")
# These are no trial if they hold nothing of one.
_PAUSES = ("iti", "isi", "blank", "break", "pause", "rest", "feedback", "end", "html", "call")
# A spreadsheet may end in such a row.
_SUMS = ("total", "totals", "grandtotal", "sum", "mean", "average")
# PsychoPy's, which are filled on every trial of their loop, missed or not.
_LOOP_COUNTERS = ("thisn", "thistrialn")
# Trials that everyone lacks are no misses, if chance would give so many less often than this.
_TOO_REGULAR = 1e-4
_ENOUGH_RESPONSES = 20


def only_trials(
    log: TrialTable, log_format: LogFormat, query: str | None, notes: list[str]
) -> tuple[TrialTable, pd.DataFrame]:
    """The log's real trials; and the subject and the number of each practice trial."""
    table, roles = log.table, log.roles
    numbers = table.numbers(roles["trial"])[0] if "trial" in roles else np.zeros(len(table))
    is_practice, is_other = _is_practice(table), np.isnan(numbers) | (log.subjects == "")
    if is_other.any():
        is_other &= _is_blank(log, [*log_format.events, "trial"])
    if name_key(log.subjects[-1]) in _SUMS and (log.subjects == log.subjects[-1]).sum() == 1:
        is_other[-1] = True
    if query is None:
        is_screen = _is_screen(log, log_format, is_practice | is_other)
    else:
        is_screen = ~_picked(table, query) if query != ALL_ROWS else np.zeros(len(table), bool)
    is_screen &= ~is_practice
    dropped = {"practice trials": is_practice, "rows with no trial in them": is_other | is_screen}
    notes += [f"Dropped {rows.sum():,} {what}." for what, rows in dropped.items() if rows.any()]
    kept = np.flatnonzero(~(is_practice | is_other | is_screen))
    if not kept.size:
        fault = (
            f"has no row for which {query!r}" if query else "holds no trials, except for practice"
        )
        raise InputError(f"{table.name} {fault}.")
    if "trial" in roles and (is_screen & ~np.isnan(numbers)).any():
        numbers = _closed_up(log, numbers, is_screen, is_practice)
        table = replace(table, cells=table.cells.assign(**{roles["trial"]: numbers}))
    practice = pd.DataFrame({"subject": log.subjects, "trial": numbers})[is_practice]
    return TrialTable(table.take(kept), roles, log.subjects[kept]), practice


def _is_blank(log: TrialTable, roles: Sequence[str]) -> np.ndarray:
    return np.all([log.table.text(log.roles[r]) == "" for r in roles if r in log.roles], axis=0)


def _is_practice(table: Table) -> np.ndarray:
    is_practice = np.zeros(len(table), bool)
    for column in table.named(_PHASES):
        places, texts = pd.factorize(table.text(column))
        words = ("practice", "practise", "tutorial")
        marked = [text.casefold().startswith(words) for text in texts]
        if name_key(column) in _PRACTICE_FLAGS:
            is_true = [as_number(text) == 1 or text.casefold() == "yes" for text in texts]
            marked = np.logical_or(marked, is_true).tolist()
        is_practice |= np.array(marked)[places]
    return is_practice


def _picked(table: Table, query: str) -> np.ndarray:
    columns = {}
    for name in table.columns:
        is_used = name.casefold() in query.casefold()
        numbers, is_text = table.numbers(name) if is_used else (np.nan, np.zeros(0))
        columns[name] = table.text(name) if is_text.any() else numbers
    return rows_matching(pd.DataFrame(columns, index=range(len(table))), query)


def _is_screen(log: TrialTable, log_format: LogFormat, is_dropped: np.ndarray) -> np.ndarray:
    """Rows of a kind that never holds a trial, or outside the loop that the trials are in."""
    table, is_screen = log.table, np.zeros(len(log.table), bool)
    kinds = [name for name in table.named(_ROW_KINDS) if name not in log.roles.values()]
    counters = [name for name in table.columns if name_key(name).endswith(_LOOP_COUNTERS)]
    if not kinds and not counters:
        return is_screen
    is_blank, doubts = _is_blank(log, log_format.events), []
    if counters:
        is_in_loop = np.column_stack([table.text(name) != "" for name in counters])
        loops = is_in_loop @ 2.0 ** np.arange(len(counters))  # a code for each set of loops
        is_screen |= ~np.isin(loops, loops[~is_blank])
    for name in kinds:
        places, texts = pd.factorize(table.text(name))
        for place, text in enumerate(texts):
            rows, key = places == place, name_key(text)
            # A log may leave a missed trial's cells empty, but jsPsych labels every trial.
            is_named = key not in MISS_WORDS if text else bool(table.named(["trialindex"]))
            if key.startswith(_SCREENS):
                is_screen |= rows
            elif (
                is_named
                and is_blank[rows].all()
                and (len(texts) <= rows.sum() or key.startswith(_PAUSES))
            ):
                if log_format.is_whole or not text or key.startswith(_PAUSES):
                    is_screen |= rows
                else:
                    doubts.append((name, text, rows))
    if doubts := [doubt for doubt in doubts if (doubt[2] & ~is_screen & ~is_dropped).any()]:
        name, text, rows = doubts[0]
        is_doubtful = np.any([rows for *_, rows in doubts], axis=0)
        without, within = (
            _query_without(table, [*kinds, *counters], others)
            for others in (is_screen | is_doubtful, is_screen)
        )
        raise InputError(
            f"No row whose {name!r} is {text!r} has a response, as in "
            f"{table.place(rows.argmax())}, so those may not be trials. If they aren't, pass "
            f"rows={without!r}. If they are, pass rows={within!r}."
        )
    return is_screen


def _query_without(table: Table, columns: Sequence[str], is_other: np.ndarray) -> str:
    """A query for ``rows`` that leaves out these rows, by the values that only they have."""
    tests = []
    for name in columns:
        numbers, is_text = table.numbers(name)
        cells = pd.Series(table.text(name) if is_text.any() else numbers)
        only_theirs = cells[is_other & ~cells.isin(cells[~is_other])]
        if only_theirs.isna().any():
            tests.append(f"`{name}`.notna()")
        if values := only_theirs.dropna().unique().tolist():
            tests.append(f"`{name}` not in {values}")
    return " and ".join(tests) or ALL_ROWS


def _closed_up(
    log: TrialTable, numbers: np.ndarray, is_screen: np.ndarray, is_practice: np.ndarray
) -> np.ndarray:
    """Where screens were numbered as trials, their numbers would be gaps, and so misses."""
    conditions = log.table.text(log.roles["condition"]) if "condition" in log.roles else ""
    rows = pd.DataFrame({"subject": log.subjects, "condition": conditions, "number": numbers})
    if rows["condition"][is_screen].eq("").any():
        rows["condition"] = ""
    # Unless a subject's numbers restart, the screens of one condition shift the next one's too.
    sharing = rows[~is_practice].groupby(["subject", "number"])["condition"].nunique()
    restarting = sharing[sharing > 1].index.get_level_values("subject")
    rows.loc[~rows["subject"].isin(restarting), "condition"] = ""
    # Practice may have numbers of its own, so it doesn't keep a screen's number in use.
    kinds = rows.assign(screen=is_screen, trial=~is_screen & ~is_practice)
    has = kinds.groupby(list(rows)).any()
    is_unused = has["screen"] & ~has["trial"]
    unused_so_far = is_unused.groupby(["subject", "condition"]).cumsum()
    return numbers - unused_so_far.reindex(pd.MultiIndex.from_frame(rows)).to_numpy()


def joined(
    table: Table, trial_of_row: np.ndarray, single: Sequence[str], notes: list[str]
) -> tuple[Table, np.ndarray] | None:
    """One row for each trial, and which it was; unless ``single`` is in two rows of a trial."""
    texts = pd.DataFrame({name: table.text(name) for name in table.columns}).replace("", np.nan)
    by_trial = texts.groupby(trial_of_row, sort=False)
    if (by_trial[list(single)].count() > 1).any(axis=None):
        return None
    differ = by_trial.nunique().gt(1).any()
    firsts = np.sort(np.unique(trial_of_row, return_index=True)[1])
    cells = (
        table.cells.astype(object)
        .where(texts.notna().to_numpy())
        .groupby(trial_of_row, sort=False)
        .first()
    )
    notes.append("Each trial has several rows, which are joined.")
    if differ.any():
        notes.append(
            f"These differ within a trial, and are dropped: {listing(differ.index[differ], 20)}."
        )
    cells = cells.loc[:, ~differ].fillna("").set_axis(table.cells.index[firsts])
    return replace(table, cells=cells), firsts


def refuse_regular_misses(made: np.ndarray, lengths: np.ndarray, is_numbered: bool) -> None:
    """People don't miss every other trial, nor all of them the same few.

    Parameters
    ----------
    made : (session, trial), whether there is a response
    """
    if made.sum() >= _ENOUGH_RESPONSES and not (made[:, 1:] & made[:, :-1]).any():
        pattern = "No two trials in a row have a response"
    elif is_numbered:
        return
    else:
        is_trial = np.arange(made.shape[1]) < lengths[:, None]
        lacking = np.flatnonzero(~made.any(axis=0) & (is_trial.sum(axis=0) > 1))
        if (count := len(lacking)) < 2:
            return
        rates = np.where(is_trial, 1 - (made.sum(axis=1) / lengths)[:, None], 1)
        expected = max(rates.prod(axis=0)[is_trial.sum(axis=0) > 1].sum(), 1e-300)
        log_chance = count * math.log(expected) - expected - math.lgamma(count + 1)  # Poisson
        if count <= expected or log_chance > math.log(_TOO_REGULAR):
            return
        pattern = f"Nobody has a response in their rows {listing(lacking + 1, 5)}"
    raise InputError(
        f"{pattern}, so some rows are probably screens or breaks, and not missed trials. "
        "Pick the trials with a query, as in rows=\"screen == 'choice'\". If every row is one, "
        f"pass rows={ALL_ROWS!r}."
    )
