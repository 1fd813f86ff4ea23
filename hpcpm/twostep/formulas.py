"""A formula and a table of sessions become a design. Nothing in either is ever evaluated."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from hpcpm.console import say
from hpcpm.errors import InputError, listing, suggest
from hpcpm.store.filtering import matching_columns
from hpcpm.twostep.design import Design, Variable

Terms = tuple[tuple[str, ...], ...]

_FEW_CODES = 6
_FORM = (
    "A formula holds column names joined by +, : and *, as in 'group * condition + age'. Put a "
    "name with spaces or symbols in backticks, and give a square or a logarithm a "
    "column of its own."
)


def parse_terms(formula: str) -> Terms:
    """Each term's variables. Only formulaic's parser is used: its evaluator would run Python."""
    from formulaic import Formula, SimpleFormula  # it takes a quarter of a second
    from formulaic.errors import FormulaicError

    refusal = InputError(f"Can't use the formula {formula!r}. {_FORM}")
    # To a formula, age^2 would be age again, silently.
    if re.search(r"\^|\*\*", re.sub("`.*?`", "", formula)):
        raise refusal
    try:
        parsed = Formula(formula)
    except (FormulaicError, SyntaxError, ValueError, KeyError) as error:
        raise refusal from error
    if not isinstance(parsed, SimpleFormula) or "1" not in map(str, parsed):
        raise refusal
    terms = [term.factors for term in parsed if term.degree]
    if any(factor.eval_method.value != "lookup" for term in terms for factor in term):
        raise refusal
    return tuple(tuple(factor.expr for factor in term) for term in terms)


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


def _code(table: pd.DataFrame, name: str) -> Variable:
    column = complete_column(table, name)
    codes, levels = pd.factorize(column, sort=True)
    if len(levels) == 1:
        raise InputError(
            f"{name!r} is {level_name(levels[0])!r} in every session, so it has no effect to fit."
        )
    by_subject = column.groupby(table.subject)
    is_between = bool((by_subject.nunique() == 1).all())
    if len(levels) > 2 and pd.api.types.is_numeric_dtype(column):
        if len(levels) <= _FEW_CODES and (column % 1 == 0).all():
            say(f"{name!r} is fitted as a slope. If its numbers are categories, give them as text.")
        centred = column.to_numpy(float) - by_subject.mean().mean()
        return Variable(centred[:, None], (f"per unit of {name}",), is_between, False)
    subjects = table.subject.groupby(codes).nunique().to_numpy()
    if lone := [level_name(level) for level in levels[subjects < 2]]:
        raise InputError(
            f"Only one subject has {name} {listing(lone)}, which is too few to compare. "
            "Merge that level with another, or leave it out with `where`."
        )
    # Each coefficient is a level's difference from the first. Two levels are -1/2 and +1/2.
    columns = (codes[:, None] == np.arange(1, len(levels))) - 1 / len(levels)
    contrasts = tuple(f"{level_name(level)} - {level_name(levels[0])}" for level in levels[1:])
    return Variable(columns, contrasts, is_between, True)


def build_design(table: pd.DataFrame, terms: Iterable[tuple[str, ...]]) -> Design:
    """Code the terms over a table of sessions, which is in order of subject."""
    terms = tuple(terms)
    present = [set(term) for term in ((), *terms)]
    for term in terms:
        if any(set(term) - {name} not in present for name in term):
            raise InputError(
                f"The term {':'.join(term)!r} needs the terms inside it. Write "
                f"{' * '.join(term)!r}."
            )
    names = dict.fromkeys(name for term in terms for name in term)
    design = Design(
        {name: _code(table, name) for name in names}, terms, pd.factorize(table.subject)[0]
    )
    if design.freedom < 2:
        raise InputError(
            f"{len(design.bounds) - 1} subjects are too few for the terms {listing(design.names)}."
        )
    unit = design.matrix / (np.linalg.norm(design.matrix, axis=0) + 1e-300)
    for count in range(2, unit.shape[1] + 1):
        if np.linalg.matrix_rank(unit[:, :count], tol=1e-6) < count:
            weights = np.linalg.lstsq(unit[:, : count - 1], unit[:, count - 1])[0]
            others = np.unique(design.term_of[: count - 2][abs(weights[1:]) > 1e-4])
            raise InputError(
                f"The design is collinear: {design.names[design.term_of[count - 2]]!r} can't be "
                f"told apart from {listing(design.names[term] for term in others) or 'the mean'}. "
                "Drop a term, or check that every combination of levels has subjects."
            )
    return design
