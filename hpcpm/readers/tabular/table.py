"""A table's columns, as numbers, levels or ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from hpcpm.calls import Options
from hpcpm.errors import InputError, listing, suggest
from hpcpm.readers.tabular import values as cell_rules
from hpcpm.readers.tabular.missing_codes import NINES, USUAL_CODES, Codes, find_codes
from hpcpm.readers.tabular.values import MISSING, as_id, as_number, clean, level_key, name_key

EVERY_COLUMN = "*"
# With more, a column is free text or codes, in which letter case may matter.
_MOST_LEVELS = 20
# The rows that show which decimal mark a table uses.
_SAMPLE_ROWS = 1000
# Spreadsheets write semicolons where the comma is taken. Tabs and spaces go with either mark.
_MARK_BY_SEPARATOR = {";": ",", ",": ".", "": "."}


class Dialect(NamedTuple):
    """What the user has told us of their tables."""

    decimal: str | None = None
    #: The values that mean missing in each column, and under "*" those that do in all.
    missing: Mapping[str, Sequence[str | float]] = {}
    encoding: str | None = None

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(options.decimal, options.missing or {}, options.encoding)

    def refuse_unknown_columns(self, *tables: "Table | None") -> None:
        """Under a mistyped name, a column's codes would stay in it as scores."""
        columns = [column for table in tables if table for column in table.columns]
        keys = set(map(name_key, columns))
        for name in self.missing:
            if name != EVERY_COLUMN and name_key(name) not in keys:
                raise InputError(
                    f"`missing` names {name!r}, which is not a column. {suggest(name, columns)}"
                )


@dataclass(frozen=True)
class Table:
    """Named columns of cells, not yet taken for numbers or text.

    The index of ``cells`` is each row's file and its number there, for messages.
    """

    name: str
    cells: pd.DataFrame
    dialect: Dialect
    separator: str
    #: What was understood in reading it.
    notes: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, cells=self.cells.iloc[rows])

    def place(self, row: int | np.integer) -> str:
        file, number = self.cells.index[int(row)]
        return f"row {number} of {file}"

    def named(self, keys: Collection[str]) -> list[str]:
        """The columns whose names, in any case or spacing, are among these."""
        return [column for column in self.columns if name_key(column) in keys]

    def find(self, name: str) -> str:
        """The table's own spelling of a column that the user names."""
        alike = [name] if name in self.cells else self.named([name_key(name)])
        if len(alike) != 1:
            raise InputError(
                f"{name!r} is not a column of {self.name}. {suggest(name, self.columns)}"
            )
        return alike[0]

    def text(self, column: str, missing: Collection[str] = MISSING) -> np.ndarray:
        """A column as text, with "" for missing."""
        places, distinct = self._distinct(column)
        texts = [clean(cell) for cell in distinct]
        blank = {*missing, *self._missing_texts(column)}
        return np.array(["" if t.casefold() in blank else t for t in texts], object)[places]

    def ids(self, column: str) -> np.ndarray:
        places, distinct = self._distinct(column)
        return np.array(list(map(as_id, distinct)), object)[places]

    def numbers(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's numbers, NaN for missing, and which rows hold other text instead."""
        if pd.api.types.is_numeric_dtype(self.cells[column]):
            numbers = self.cells[column].to_numpy(float, na_value=np.nan, copy=True)
            is_text = np.zeros(len(self), bool)
        else:
            places, distinct = self._distinct(column)
            numbers, is_text = cell_rules.as_numbers(distinct, self._decimal(column, distinct))
            blank = self._missing_texts(column)
            is_text[is_text] = [clean(cell).casefold() not in blank for cell in distinct[is_text]]
            numbers, is_text = numbers[places], is_text[places]
        codes = np.array([as_number(code) for code in self._missing(column)], float)
        numbers[np.isinf(numbers) | np.isin(numbers, codes)] = np.nan
        return numbers, is_text

    def strict_numbers(self, column: str) -> np.ndarray:
        """A column that may hold nothing but numbers and gaps."""
        numbers, is_text = self.numbers(column)
        if is_text.any():
            row = is_text.argmax()
            text = self.text(column)[row]
            raise InputError(
                f"{column!r} should be a number, but {self.place(row)} has {text!r}. "
                f"Correct it, or pass missing={[text]}."
            )
        return numbers

    def levels(
        self, column: str, notes: list[str], missing: Collection[str] = MISSING
    ) -> np.ndarray:
        """A column as text, in which ``Female`` and ``female`` are one level."""
        places, texts = pd.factorize(self.text(column, missing))
        counts = np.bincount(places)
        usual: dict[str, str] = {}
        for _, text in sorted(zip(-counts, texts, strict=True)):
            usual.setdefault(level_key(text), text)
        if len(usual) < len(texts) and len(usual) <= _MOST_LEVELS:
            notes.append(
                f"In {column!r}, values that differ only in case or spacing are one level."
            )
            texts = np.array([usual[level_key(text)] for text in texts], object)
        return texts[places]

    def typed(
        self, columns: Sequence[str], notes: list[str], owners: Sequence[np.ndarray] = ()
    ) -> dict[str, np.ndarray]:
        """Each column as float64 with NaN for missing, or else as text with "".

        For a log of trials, ``owners`` has each row's session and each row's subject.
        """
        notes += self.notes
        typed = {}
        coded: dict[float, list[str]] = {}
        for column in columns:
            numbers, is_text = self.numbers(column)
            if is_text.any() and np.isfinite(numbers).sum() > is_text.sum():
                # Under its own name, a covariate with one typing error would pass for a factor.
                name = free_name(f"{column}_as_text", self.columns)
                typed[name] = self.text(column)
                strays = listing(sorted(set(typed[name][is_text])), 3)
                notes.append(
                    f"{column!r} holds numbers, but also {strays}, so it is stored as {name!r}. "
                    "To use it, correct that or list it in `missing`."
                )
            elif is_text.any() or self._holds_long_codes(column, numbers):
                typed[column] = levels = self.levels(column, notes)
                among_words = set(numbers[np.isfinite(numbers) & (levels != "")].tolist())
                if among_words <= USUAL_CODES and column not in self._own_missing:
                    levels[np.isfinite(numbers)] = ""
                    for code in among_words:
                        coded.setdefault(code, []).append(column)
            else:
                typed[column] = numbers
        scores = {
            name: values
            for name, values in typed.items()
            if values.dtype != object and name not in self._own_missing
        }
        found = _codes_in_log(scores, *owners) if owners else find_codes(scores)
        self._refuse_doubtful(found)
        for column, codes in found.items():
            for code in codes.sure:
                typed[column][typed[column] == code] = np.nan
                coded.setdefault(code, []).append(column)
        for code, having in sorted(coded.items()):
            notes.append(f"{code:g} is read as missing in {listing(having, 20)}.")
        return typed

    def _refuse_doubtful(self, found: Mapping[str, Codes]) -> None:
        asked = {column: codes for column, codes in found.items() if codes.doubtful}
        if not asked:
            return
        column, codes = next(iter(asked.items()))
        row = np.isin(self.numbers(column)[0], list(codes.doubtful)).argmax()
        others = f" So do values in {listing(list(asked)[1:])}." if len(asked) > 1 else ""
        advice = {
            name: [_plain(code) for code in listed] for name, listed in self.dialect.missing.items()
        } | {name: list(map(_plain, sorted(c.sure | c.doubtful))) for name, c in asked.items()}
        raise InputError(
            f"{column!r} has {self.text(column, ())[row]} in {self.place(row)}, which lies apart "
            f"from its scores like a code for a missing answer.{others} If they are codes, pass "
            f"missing={advice!r}. Take any true score out of its list, even if that leaves []."
        )

    def _holds_long_codes(self, column: str, numbers: np.ndarray) -> bool:
        """Whether float64 would make two long codes, such as family ids, into one."""
        long = np.abs(numbers) > 2**53
        return bool(long.any()) and len(set(self.text(column)[long])) > len(set(numbers[long]))

    @cached_property
    def _own_missing(self) -> dict[str, Sequence[str | float]]:
        """The codes that the user gave for single columns. No others are looked for there."""
        given = self.dialect.missing
        return {
            column: given[name]
            for name in given.keys() - {EVERY_COLUMN}
            for column in ([name] if name in self.cells else self.named([name_key(name)]))
        }

    def _missing(self, column: str) -> list[str | float]:
        return [*self.dialect.missing.get(EVERY_COLUMN, ()), *self._own_missing.get(column, ())]

    def _missing_texts(self, column: str) -> set[str]:
        return {clean(code).casefold() for code in self._missing(column)}

    def _distinct(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        cells = self.cells[column].to_numpy(object)
        try:
            return pd.factorize(cells, use_na_sentinel=False)
        except TypeError:  # a DataFrame's cells can be lists
            return np.arange(len(cells)), cells

    def _decimal(self, column: str, distinct: np.ndarray) -> str:
        """The marks that set off decimals in cells such as 1,234. All others show their own."""
        unclear = cell_rules.either_way(distinct)
        if not unclear:
            return "."
        if marks := cell_rules.decimal_marks(distinct):
            return marks.pop() if len(marks) == 1 else self.dialect.decimal or ",."
        if self.dialect.decimal:
            return self.dialect.decimal
        if len(self._table_marks) == 1:
            return min(self._table_marks)
        used = {cell.strip()[-4] for cell in unclear}
        likely = self._table_marks or {_MARK_BY_SEPARATOR.get(self.separator, "")}
        if len(used) == 1 and used <= likely and not cell_rules.has_whole_number(distinct):
            return min(used)
        row = (self.cells[column] == unclear[0]).argmax()
        raise cell_rules.unclear_mark(f"{column!r} has {unclear[0]!r} in {self.place(row)}")

    @cached_property
    def _table_marks(self) -> set[str]:
        cells = self.cells.iloc[:_SAMPLE_ROWS].to_numpy(object)
        return cell_rules.decimal_marks(pd.unique(cells.ravel()))


def _plain(code: str | float) -> str | float:
    return int(code) if isinstance(code, float) and code.is_integer() else code


def _codes_in_log(
    columns: Mapping[str, np.ndarray], sessions: np.ndarray, subjects: np.ndarray
) -> dict[str, Codes]:
    """What holds for a whole session is a phenotype. In a trial's own value, -1 or 777 is data."""
    by_trial, phenotypes = {}, {}
    _, first, places = np.unique(sessions, return_index=True, return_inverse=True)
    for name, values in columns.items():
        known = ~np.isnan(values)
        of_session = np.full(len(first), np.nan)
        of_session[places[known]] = values[known]
        if (of_session[places[known]] == values[known]).all():
            answers = set(zip(subjects[first], of_session.tolist(), strict=True))
            phenotypes[name] = np.array([value for _, value in answers])
        elif np.isin(values, list(NINES)).any():
            by_trial[name] = Codes(find_codes({"": values})[""].sure & NINES, frozenset())
    return by_trial | find_codes(phenotypes)


def free_name(name: str, taken: Collection[str]) -> str:
    """The name, with a number after it if it is taken."""
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return name if name not in taken else next(new for new in numbered if new not in taken)
