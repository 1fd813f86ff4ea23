"""The one grammar of ``confounds``, ``control`` and ``formula``, and the columns that it names.

Factors are matched by pattern, and formulaic parses the operators between them. Its evaluator is
never used, since that would run a formula as Python.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.errors import InputError, listing, suggest
from hpcpm.store.filtering import matching_columns

_GRAMMAR = (
    "A formula joins columns by +, : and *, as in 'group * condition + age'. It may hold brackets, "
    "C(x), linear(x), log(x), x**2, poly(x, 3) and spline(x, 4). Put a name with symbols in "
    "backticks."
)
_FACTOR = r"""
    %in%
    | (?P<is_wrapped>I\(\s*)?(?P<base>{name})(?:\s*(?:\*\*|\^)\s*(?P<exponent>[2-9]))?
      (?(is_wrapped)\s*\))
    | (?:np\.)?(?P<function>C|linear|log|poly|spline|cr|bs)
      \(\s*(?P<argument>{name})\s*(?:,\s*(?:df\s*=\s*)?(?P<order>[1-9]\d?)\s*)?\)
"""
_SYNONYMS = {"cr": "spline", "bs": "spline"}
_DEFAULT_ORDERS = {"poly": 2, "spline": 4}


@dataclass(frozen=True)
class Factor:
    """A column, or a function of one."""

    column: str
    function: str = ""  # C, linear, log, power, poly or spline
    order: int = 0  # an exponent, or degrees of freedom
    #: How many + and * come before it in the formula.
    place: tuple[int, int] = field(default=(0, 0), compare=False)

    def __str__(self) -> str:
        if self.function == "power":
            return f"{self.column}**{self.order}"
        order = f", {self.order}" if self.order else ""
        return f"{self.function}({self.column}{order})" if self.function else self.column


#: A product of factors.
Term = tuple[Factor, ...]


def parse_formula(formula: str, unquoted: Iterable[str]) -> list[Term]:
    """Its terms. The columns in ``unquoted`` need no backticks, whatever their names hold."""
    from formulaic import Formula, SimpleFormula  # it takes a quarter of a second
    from formulaic.errors import FormulaicError

    operators, factors = _with_placeholders(formula, unquoted)
    refusal = InputError(f"Can't use the formula {formula!r}. {_GRAMMAR}")
    # To formulaic, (age + sex)^2 would hold no square, silently.
    if re.search(r"\^|\*\*", operators):
        raise refusal
    try:
        parsed = Formula(operators, _ordering="none")
    except (FormulaicError, SyntaxError, ValueError, KeyError) as error:
        raise refusal from error
    if not isinstance(parsed, SimpleFormula) or "1" not in map(str, parsed):
        raise refusal
    terms = [term.factors for term in parsed if term.degree]
    if any(factor.expr not in factors for term in terms for factor in term):
        raise refusal

    def located(factor: Any) -> Factor:
        before = operators[: factor.token.source_start]
        return replace(factors[factor.expr], place=(before.count("+"), before.count("*")))

    return [tuple(map(located, term)) for term in terms]


def _with_placeholders(formula: str, unquoted: Iterable[str]) -> tuple[str, dict[str, Factor]]:
    """The formula with a plain word in place of each factor, and the factor for each word."""
    names = [name for name in unquoted if name.casefold() in formula.casefold()]
    names = sorted((name for name in names if re.search(r"\w", name)), key=len, reverse=True)
    spellings = [*(f"(?i:{re.escape(name)})" for name in names), r"[\w.]+"]
    pattern = _FACTOR.format(name=rf"`[^`]+`|(?:{'|'.join(spellings)})(?![\w.(])")
    words: dict[tuple[Factor, int], str] = {}
    in_product: Counter[Factor] = Counter()

    def placeholder(match: re.Match[str]) -> str:
        if match[0] == "%in%" or (match[0].isdigit() and match[0] not in names):
            return match[0]
        if not formula[: match.start()].rstrip().endswith((":", "*")):
            in_product.clear()
        # To formulaic age:age is age, so a factor that comes again in a product gets another word.
        in_product[factor := _factor(match)] += 1
        return words.setdefault((factor, in_product[factor]), f" factor{len(words)} ")

    operators = re.sub(pattern, placeholder, formula, flags=re.VERBOSE)
    return operators, {word.strip(): factor for (factor, _), word in words.items()}


def _factor(match: re.Match[str]) -> Factor:
    column = (match["base"] or match["argument"]).strip("`")
    if match["exponent"]:
        return Factor(column, "power", int(match["exponent"]))
    function = _SYNONYMS.get(match["function"], match["function"] or "")
    default = _DEFAULT_ORDERS.get(function)
    return Factor(column, function, int(match["order"] or default) if default else 0)


def column_of(table: pd.DataFrame, name: str, role: str) -> pd.Series:
    """A phenotype, with NaN for what is missing."""
    if len(found := matching_columns(table, name)) != 1:
        raise InputError(f"{role} {name!r} is not a column of the data. {suggest(name, table)}")
    column = table[found[0]]
    if pd.api.types.is_numeric_dtype(column):
        return column.where(np.isfinite(column))
    return column.mask(column == "")


def column_named(table: pd.DataFrame, name: str) -> str:
    """Lets 'age' name a column 'Age', where there is no doubt."""
    matches = matching_columns(table, name)
    return matches[0] if len(matches) == 1 else name


def in_any_case(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """The table, with its columns under these spellings too. Each must name one."""
    columns = {name: column_named(table, name) for name in names}
    for name, own in columns.items():
        if own not in table:
            raise InputError(f"The sessions have no column {name!r}. {suggest(name, table)}")
    return table.assign(**{name: table[own] for name, own in columns.items() if own != name})


def complete_column(table: pd.DataFrame, name: str) -> pd.Series:
    """A column that has a value for every session."""
    column = table[name]
    is_number = pd.api.types.is_numeric_dtype(column)
    missing = ~np.isfinite(column) if is_number else column.isna() | (column == "")
    if missing.any():
        subjects, test = table.subject[missing].unique(), ".notna()" if is_number else " != ''"
        raise InputError(
            f"{name!r} is missing for {len(subjects)} of the subjects: {listing(subjects)}. "
            f'Fill it in, or leave them out with where="`{name}`{test}".'
        )
    return column


def level_name(level: object) -> str:
    return f"{level:.15g}" if isinstance(level, float) else str(level)
