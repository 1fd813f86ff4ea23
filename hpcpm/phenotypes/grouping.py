"""Finding the columns of sites and of families, by their names and the look of their values."""

import re
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import BeforeValidator

from hpcpm.errors import InputError, listing
from hpcpm.options import Formerly
from hpcpm.phenotypes.formulas import column_of

AUTO = "auto"
#: A column's name, "auto" or None. A job file, which has no None, says false.
GroupColumn = Annotated[
    str | None, BeforeValidator(lambda name: None if name is False else name), Formerly(None)
]

# These match a name's letters and digits, in lower case.
_SITE = re.compile(
    r"(scan|scanning|study|imaging|mri|acquisition|recruitment|assessment)?"
    r"(site|scanner|centre|center)(id|idl|name|code|number|no|label|model)?"
)
_FAMILY = re.compile(r"(rel)?(family|fam)(id|code|number|no)?|fid")
# Sites have at least this many subjects on average. A column with fewer is an id or a measure.
_FEWEST_AT_A_SITE = 3
# Families are many or small. A column with a few large groups is an answer, such as yes or no.
_MANY_FAMILIES, _SMALL_FAMILY = 10, 5


def _named(table: pd.DataFrame, pattern: re.Pattern[str]) -> dict[str, pd.Series]:
    names = (name for name in table if pattern.fullmatch(re.sub(r"[\W_]", "", name.casefold())))
    return {name: column_of(table, name, "Column") for name in names}


def find_sites(table: pd.DataFrame) -> list[str]:
    return [
        name
        for name, column in _named(table, _SITE).items()
        if column.nunique(dropna=False) > 1 and column.nunique() * _FEWEST_AT_A_SITE <= len(column)
    ]


def find_families(table: pd.DataFrame) -> list[str]:
    """One column at most. Several are refused, unless they all say the same."""
    found = {}
    for name, column in _named(table, _FAMILY).items():
        ids = column.dropna()
        is_measure = pd.api.types.is_float_dtype(ids) and (ids % 1).any()
        # The last term lets a column that is filled only for relatives hold a few small families.
        fewest = min(_MANY_FAMILIES, len(column) / _SMALL_FAMILY, 1 + len(ids) / _SMALL_FAMILY)
        if not is_measure and fewest < ids.nunique() < len(ids):
            found[name] = pd.factorize(family_codes(pd.factorize(column)[0]))[0]
    if len({codes.tobytes() for codes in found.values()}) > 1:
        raise InputError(
            f"The columns {listing(found)} all look like family ids, but they disagree. "
            "Name the right one as `families`, or give families=None."
        )
    return list(found)[:1]


def family_codes(codes: np.ndarray) -> np.ndarray:
    """Someone with no family id, coded -1, is a family of one."""
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)
