"""What a table's cells mean: text, a number, or nothing."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.errors import InputError

_BLANKS = ("", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "-999", "-9999")
_WORDS = ("na", "n/a", "n.a.", "<na>", "nan", "null", "missing")
_SPREADSHEET_ERRORS = ("#n/a", "#null!", "#div/0!", "#value!", "#num!", "#ref!", "#name?")
MISSING = frozenset([*_BLANKS, *_WORDS, *_SPREADSHEET_ERRORS])
_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\u200b\u200e\u200f\ufeff")
_TRUTH = {"true": 1.0, "false": 0.0}


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    groups = "|".join(rf"(?:[{mark}]\d{{3}})+" for mark in (thousands, " ", "'\u2019"))
    fraction = rf"(?:[{decimal}]\d*)?"
    plain = rf"(?=[{decimal}]?\d)\d*{fraction}(?:[eE][+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{plain}|[1-9]\d{{0,2}}(?:{groups}){fraction})")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_WRITTEN_AS_FLOAT = re.compile(r"[1-9]\d{0,14}\.0+|\d(\.\d+)?[eE]\+(0\d|1[0-4])")
_WHOLE = re.compile(r"[+-]?[1-9]\d+")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def clean(cell: Any) -> str:
    """A cell as text, without the differences that can't be seen."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).translate(_INVISIBLE).strip()
    if cell is None or pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def level_key(text: str) -> str:
    """The same for texts that differ only in letter case, width, spacing or a last full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def as_id(cell: Any) -> str:
    """An id stays text, but 12.0 and 1.2e+01 are how programs write the id 12."""
    text = clean(cell)
    if _WRITTEN_AS_FLOAT.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return "" if text.casefold() in ("nan", "n/a", "#n/a") else text


def name_key(name: Any) -> str:
    """The same for ``Subject ID``, ``subject_id`` and ``subjectId``."""
    return "".join(filter(str.isalnum, level_key(clean(name))))


def as_number(cell: Any, decimal: str = ".") -> float | None:
    """A cell's number, NaN if it is missing, or None if it is other text."""
    if isinstance(cell, int | float | np.integer | np.floating | np.bool_):
        return float(cell)
    text = unicodedata.normalize("NFKC", clean(cell)).replace("\N{MINUS SIGN}", "-").casefold()
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    # The order matters only where both readings would do.
    for mark in sorted(".,", key=lambda mark: (mark not in decimal, mark not in text)):
        if _SPELLINGS[mark].fullmatch(text):
            return float(re.sub(rf"[^\de+{mark}-]", "", text).replace(mark, "."))
    if text in MISSING or text.lstrip("+-") in ("inf", "infinity", "∞"):
        return math.nan
    return _TRUTH.get(text)


def as_numbers(cells: np.ndarray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's number, and whether it holds other text instead."""
    # Python's own reading is far faster, but takes 1_2 for 12.
    with suppress(ValueError, TypeError):
        if decimal == "." and "_" not in "".join(cells):
            is_gap = pd.Index(cells, dtype=object).isin(("", "NA", "n/a", "."))
            return np.where(is_gap, "nan", cells).astype(float), np.zeros(len(cells), bool)
    numbers = [as_number(cell, decimal) for cell in cells]
    return np.array(numbers, float), np.array([number is None for number in numbers], bool)


def decimal_marks(cells: Iterable[Any]) -> set[str]:
    """The decimal marks that these cells can only be using."""
    texts = [cell for cell in cells if isinstance(cell, str)]

    def shows(mark: str, other: str) -> bool:
        # The patterns are slow, and few cells could show a mark that the table doesn't use.
        marked = (clean(text) for text in texts if mark in text or text.count(other) > 1)
        own, others = _SPELLINGS[mark].fullmatch, _SPELLINGS[other].fullmatch
        return any(own(text) and not others(text) for text in marked)

    return {mark for mark, other in ((".", ","), (",", ".")) if shows(mark, other)}


def either_way(cells: Iterable[Any]) -> list[str]:
    """The cells such as 1,234, whose mark may set off decimals or thousands."""
    return [cell for cell in cells if isinstance(cell, str) and _EITHER_WAY.fullmatch(cell.strip())]


def has_whole_number(cells: Iterable[Any]) -> bool:
    """Whether a cell is like 973, beside which 1.234 may well be 1234."""
    return any(isinstance(cell, str) and _WHOLE.fullmatch(cell.strip()) for cell in cells)


def unclear_mark(where: str) -> InputError:
    return InputError(
        f"{where}, where the mark could set off decimals or thousands. Say which mark is the "
        "decimal one: pass decimal='.' or decimal=','."
    )
