"""A log's cells become the places of options, misses and numbers, for any task."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing
from hpcpm.readers.tabular.table import Table
from hpcpm.readers.tabular.values import as_number, clean, level_key, name_key
from hpcpm.readers.trials.logs import TrialTable, unknown_column
from hpcpm.readers.trials.rows import MISS_WORDS
from hpcpm.readers.trials.session_grid import SessionGrid

_MISS_NUMBERS = (99, 999, 9999)
# A value on this many of a session's rows, and this share of them, may be an option and no miss.
_MANY_ROWS, _SHARE_OF_ROWS = 10, 0.1
# The same for a whole study, as a share of its rows.
_MOST_MISSES = 0.15
#: A choice is stored in one byte.
MOST_OPTIONS = 100

Level = float | str
Codes = Mapping[str, Sequence[Level]]


class Decoded(NamedTuple):
    events: dict[str, np.ndarray]  # by row
    options: Mapping[str, Sequence[Level]] = {}  # of each choice, as they are logged
    unusable: Mapping[int, str] = {}  # why, by session
    by_session: Mapping[str, np.ndarray] = {}


@dataclass(frozen=True)
class CodedColumn:
    """One stage's cells, as places in a list of its distinct values. -1 is an empty cell."""

    role: str
    name: str
    table: Table
    places: np.ndarray
    values: list[Level]

    @classmethod
    def read(cls, table: Table, role: str, name: str) -> "CodedColumn":
        cells, is_text = table.numbers(name)
        if is_text.any():
            cells = cells.astype(object)
            cells[is_text] = list(map(functools.cache(level_key), table.text(name)[is_text]))
        places, values = pd.factorize(cells)
        return cls(role, name, table, places, values.tolist())

    def rows(self, value: Level) -> np.ndarray:
        return self.places == self.values.index(value)

    def used(self, rows: np.ndarray) -> list[Level]:
        """The values in these rows, without those that can only mean a miss."""
        values = [self.values[place] for place in np.unique(self.places[rows]) if place >= 0]
        return sorted((value for value in values if not _is_miss(value)), key=in_order)

    def coded(self, levels: Sequence[Level | None]) -> np.ndarray:
        codes = [levels.index(value) if value in levels else -1 for value in self.values]
        return np.array([*codes, levels.index("") if "" in levels else -1], np.int8)[self.places]

    def named(self, codes: Sequence[Level], usual: Sequence[Level] = ()) -> list[Level | None]:
        """The values that the user gives for the options. Nobody need have chosen a usual one."""
        levels: list[Level | None] = [as_level(code) for code in codes]
        others = [value for value in self.values if value not in levels and not _is_miss(value)]
        if sum(self.rows(value).mean() for value in others) >= _MOST_MISSES:
            usual = ()  # the option is more likely there, under another code
        known = (*self.values, *map(as_level, usual), "")
        if absent := [level for level in levels if level not in known]:
            found = listing(map(clean, sorted(self.values, key=in_order)))
            raise InputError(f"{self.name!r} has no {clean(absent[0])!r}. It holds {found}.")
        return levels

    def unclear(self, values: list[Level], rows: np.ndarray) -> InputError:
        rarest = min(values, key=lambda value: (self.rows(value) & rows).sum())
        place = self.table.place((self.rows(rarest) & rows).argmax())
        meaning = {
            "reward": "no reward and a reward",
            "choice2": "its two options, or with all four if each state has its own",
        }.get(self.role, "its two options")
        return InputError(
            f"Can't tell how {self.name!r} codes {self.role}: it holds "
            f"{listing(map(clean, values))} ({clean(rarest)!r} is in {place}). Correct it, or pass "
            f"codes={{{self.role!r}: [a, b]}} with the values for {meaning}. "
            "Any others are then misses."
        )


def _is_miss(value: Level) -> bool:
    return (
        name_key(value) in MISS_WORDS
        if isinstance(value, str)
        else value in _MISS_NUMBERS or value < -1
    )


def has_many(rows: np.ndarray, sessions: np.ndarray) -> np.ndarray:
    """(session,): whether it has too many of these rows for them to be taken for misses."""
    counts = np.bincount(sessions, rows)
    return (counts >= _MANY_ROWS) & (counts / np.bincount(sessions) >= _SHARE_OF_ROWS)


def in_order(value: Level) -> tuple[bool, Level]:
    return isinstance(value, str), value


def as_level(code: Level) -> Level:
    number = as_number(code)
    return level_key(clean(code)) if number is None or code == "" else number


def decode(
    trials: TrialTable,
    sessions: SessionGrid,
    responses: Mapping[str, Sequence[Level]],
    inputs: Sequence[str],
    outcomes: Sequence[str],
    outcomes_needed: Sequence[Sequence[str]],
    count: int | None,
    codes: Codes,
    notes: list[str],
) -> Decoded:
    """A choice with no options has those that the data show, which may have to be ``count``."""
    table, roles = trials.table, trials.roles
    if outcomes_needed and not any(set(names) <= set(roles) for names in outcomes_needed):
        raise unknown_column(table, next(name for name in outcomes_needed[0] if name not in roles))
    measured = [name for name, kind in responses.items() if kind == "number"]
    events = {
        name: table.strict_numbers(roles[name]) for name in (*inputs, *outcomes) if name in roles
    }
    paid = [events[name] for name in outcomes if name in events]
    for name in measured:
        table.strict_numbers(roles[name])
        events[name] = table.typed([roles[name]], notes)[roles[name]]
    found: dict[str, list[Level]] = {}
    for name, options in responses.items():
        if isinstance(options, str):
            continue
        column = CodedColumn.read(table, name, roles[name])
        if name in codes:
            column.named(codes[name], usual=options)
            options = codes[name]
        else:
            options = options or _options_shown(column, paid, sessions.of_row, count)
            _refuse_others(column, options, sessions.of_row)
        events[name] = column.coded([as_level(option) for option in options])
        found[name] = [int(o) if isinstance(o, float) and o.is_integer() else o for o in options]
        notes.append(
            f"{name} has the options {listing(found[name], 12)}, stored from 0 in that order."
        )
    is_made = np.any([events[name] >= 0 for name in found], axis=0)
    for name in inputs:
        if (lacking := is_made & np.isnan(events[name])).any():
            raise InputError(
                f"{roles[name]!r} is empty in {table.place(lacking.argmax())}, beside a response."
            )
    declared = set(map(name_key, table.dialect.missing))
    for name in [name for names in outcomes_needed for name in names if name in events]:
        lacking = is_made & np.isnan(events[name])
        if lacking.any() and name_key(roles[name]) not in declared:
            raise InputError(
                f"{roles[name]!r} is empty in {table.place(lacking.argmax())}, beside a response. "
                "If that means 0, fill it in. If no outcome was shown, so that nothing was learnt, "
                f"pass missing={{{roles[name]!r}: []}}."
            )
    for name in set(outcomes) & set(events):
        events[name][~is_made] = np.nan  # tasks write anything after a miss
    return Decoded(events, found)


def _options_shown(
    column: CodedColumn, outcomes: list[np.ndarray], sessions: np.ndarray, count: int | None
) -> list[Level]:
    """Beside higher numbers, -1 and 0 are options only if their outcomes vary or pay."""
    values = column.used(np.ones(len(column.places), bool))

    def is_option(value: Level) -> bool:
        after = [each[column.rows(value) & ~np.isnan(each)] for each in outcomes]
        return value not in (-1, 0) or any(len(set(each)) > 1 or (each > 0).any() for each in after)

    options = values if len(values) == 2 else [value for value in values if is_option(value)]
    numbers = [option for option in options if not isinstance(option, str)]
    has_gaps = len(options) > 2 and bool((np.diff(numbers) != 1).any())
    is_possible = len(options) == count if count else 2 <= len(options) <= MOST_OPTIONS
    # What is that common may be an option that never pays.
    is_possible &= all(column.rows(v).mean() < _MOST_MISSES for v in values if v not in options)
    if not is_possible or has_gaps or len(numbers) not in (0, len(options)):
        raise InputError(
            f"Can't tell the options of {column.name!r}: it holds {listing(map(clean, values))}. "
            f"Correct it, or list them with codes={{{column.role!r}: [...]}}. Any others are then "
            "misses."
        )
    if len(options) > 2 and options[0] == 0:
        lowest, highest = (set(sessions[column.rows(end)]) for end in (options[0], options[-1]))
        if not lowest & highest:
            raise InputError(
                f"No session has both 0 and {clean(options[-1])} in {column.name!r}, so some "
                "seem to count from 0 and others from 1. Give them one coding. If they have one, "
                f"list its options with codes={{{column.role!r}: [...]}}."
            )
    return options


def _refuse_others(column: CodedColumn, options: Sequence[Level], sessions: np.ndarray) -> None:
    """Any value that is no option must be a miss, and not an option in another coding."""
    levels = [as_level(option) for option in options]
    places = column.coded(levels)
    chosen = np.zeros((sessions.max() + 1, len(levels) + 1), bool)
    chosen[sessions, places] = True
    lacks_one = ~chosen[:, :-1].all(axis=1)
    is_one_unused = not chosen[:, :-1].any(axis=0).all()
    for value in [value for value in (*column.values, "") if value not in levels]:
        rows = column.places < 0 if value == "" else column.rows(value)
        is_many = has_many(rows, sessions)
        if value in (-1, 0):  # a miss in some logs, and an option in others
            is_wrong = is_one_unused or bool((is_many & lacks_one).any())
        elif value == "" or _is_miss(value):
            is_wrong = is_one_unused and bool(is_many.any())
        else:
            is_wrong = True
        if is_wrong:
            raise InputError(
                f"{column.name!r} has {clean(value)!r} in {column.table.place(rows.argmax())}, "
                f"which is none of its options, {listing(map(clean, options), 12)}. Correct it, or "
                f"give your own values for them in that order, as in codes={{{column.role!r}: "
                "[...]}. Any others are then misses."
            )
