"""What studies call the two-step task's columns, and Gillan et al.'s files, which don't say."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcpm.decision.tasks.twostep.trials import EVENTS
from hpcpm.readers.tabular.table import Table
from hpcpm.readers.tabular.values import as_number
from hpcpm.readers.trials.logs import TRIAL_NAMES, LogFormat
from hpcpm.readers.trials.rows import joined

_GILLAN_COLUMNS = (
    *("trial", "probability1", "probability2", "probability3", "probability4"),
    *("key1", "choice1", "rt1", "common", "key2", "choice2", "state", "rt2", "reward", "constant"),
)


def _staged(word: str, short: str, stage: int) -> tuple[str, ...]:
    ordinal = ("first", "second")[stage - 1]
    prefixed = (f"{prefix}{word}" for prefix in (f"level{stage}", f"stage{stage}", ordinal))
    return (f"{word}{stage}", f"{short}{stage}", *prefixed, f"{ordinal}stage{word}")


def _with_gillans_misses(table: Table, notes: list[str]) -> Table:
    if table.columns != list(_GILLAN_COLUMNS):
        return table
    notes.append("The files are in Gillan's layout, where a key of -1 marks a miss.")
    # On a miss the task still writes choice 2.
    choices = {
        f"choice{stage}": np.where(
            table.numbers(f"key{stage}")[0] == -1, "-1", table.cells[f"choice{stage}"]
        )
        for stage in (1, 2)
    }
    common = table.cells["common"].where(table.numbers("common")[0] != -1, "")
    cells = table.cells.assign(**choices, common=common).drop(columns="constant")
    return replace(table, cells=cells)


def _gillan_header(row: Sequence[object]) -> Sequence[str] | None:
    """The names of Gillan et al.'s columns, if this is a trial in their files, which have none."""
    if len(row) != len(_GILLAN_COLUMNS) or as_number(row[0]) is None:
        return None
    is_key = [re.fullmatch(r"left|right|-1(\.0)?", str(row[at]).lower()) for at in (5, 9)]
    return _GILLAN_COLUMNS if all(is_key) else None


_SPELLINGS = {
    "choice1": _staged("choice", "ch", 1),
    "state": ("state", "st", "finalstate", "state2", "secondstate", "stage2state"),
    "choice2": _staged("choice", "ch", 2),
    "reward": ("reward", "r", "rew", "rewarded", "money", "won"),
    "rt1": _staged("rt", "reactiontime", 1),
    "rt2": _staged("rt", "reactiontime", 2),
}
# The state may be left out, where the second choice shows it.
_REQUIRED = ("choice1", "choice2", "reward")


def _with_stages_apart(table: Table, notes: list[str]) -> Table:
    """A log with a row for each stage gets a column for each stage's choice and time."""
    stages, choices = (
        table.named(("stage", "step", "level")),
        table.named(("choice", "action", "response")),
    )
    if len(stages) != 1 or len(choices) != 1 or table.named(_SPELLINGS["choice1"]):
        return table
    stage = table.text(stages[0])
    if len(labels := sorted(set(stage) - {""}, key=str.casefold)) != 2:
        return table
    cells = table.cells.astype(object)
    for name, columns in ("choice", choices), ("rt", table.named(("rt", "reactiontime"))[:1]):
        for column, (number, label) in itertools.product(columns, enumerate(labels, 1)):
            cells[f"{name}{number}"] = cells[column].where(stage == label, "")
        cells = cells.drop(columns=columns)
    for column in table.named((*_SPELLINGS["state"], *_SPELLINGS["reward"])):
        cells[column] = cells[column].where(stage == labels[1], "")
    table = replace(table, cells=cells.drop(columns=stages))
    if table.named(TRIAL_NAMES):  # which says what rows to join, in any order
        return table
    trial_of_row = np.cumsum(stage != labels[1])
    return (joined(table, trial_of_row, ["choice1", "choice2"], notes) or [table])[0]


LOG_FORMAT = LogFormat(
    _SPELLINGS,
    _REQUIRED,
    EVENTS,
    ("choice1", "choice2"),
    prefers_own_names=False,
    may_mix_conditions=False,
    most_codes={"choice2": 4},
    header_for=_gillan_header,
    mend=lambda table, notes: _with_stages_apart(_with_gillans_misses(table, notes), notes),
)
