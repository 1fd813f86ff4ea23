"""The design that a fit's formula gives, over a table of sessions."""

import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from hpcpm.console import warn
from hpcpm.errors import DesignWarning, InputError, listing
from hpcpm.phenotypes.covariate_terms import factor_rows
from hpcpm.phenotypes.formulas import (
    Factor,
    column_named,
    complete_column,
    in_any_case,
    level_name,
    parse_formula,
)
from hpcpm.stats.design import CodedVariable, Design

# A column with no more whole numbers than this may well hold codes.
_FEW_CODES = 6
# Among columns of unit length: the singular value that is as good as 0, and the weight that is not.
_COLLINEAR, _INVOLVED = 1e-6, 1e-4


def design_terms(
    table: pd.DataFrame, formula: str, by: Sequence[str] = ()
) -> tuple[pd.DataFrame, tuple[tuple[str, ...], ...]]:
    """The sessions with a column for each factor of a fit's formula, and each term's columns.

    A column of ``by`` keeps the spelling that it has there.
    """
    # A name that could be read as an operation on other columns is read so.
    unquoted = [name for name in table if not re.search(r"[-+*:/]|^\d+$", name)]
    terms = sorted(parse_formula(formula, unquoted), key=lambda term: len(set(term)))
    factors = dict.fromkeys(itertools.chain(*terms))
    spellings = {column_named(table, name): name for name in by}
    extended, names = in_any_case(table, [*by, *(factor.column for factor in factors)]), {}
    for factor in factors:
        as_in_by = factor.function in ("", "C") and spellings.get(
            column_named(table, factor.column)
        )
        names[factor] = as_in_by or str(factor)
        if factor.function and not as_in_by:
            extended[str(factor)] = _transformed(extended, factor)
    distinct: dict[frozenset[str], tuple[str, ...]] = {}
    for term in terms:
        columns = tuple(dict.fromkeys(names[factor] for factor in term))
        distinct.setdefault(frozenset(columns), columns)
    return extended, tuple(distinct.values())


def _transformed(table: pd.DataFrame, factor: Factor) -> pd.Series | np.ndarray:
    column = complete_column(table, factor.column)
    if factor.function in ("poly", "spline"):
        raise InputError(
            f"A fit estimates one slope for each covariate, and {str(factor)!r} has several. "
            f"Write a curve as '{factor.column} + {factor.column}**2'."
        )
    return (
        column.map(level_name) if factor.function == "C" else factor_rows(table, factor, "Term")[0]
    )


def _code(table: pd.DataFrame, name: str) -> CodedVariable:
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
            warn(
                f"{name!r} is fitted as a slope. If its numbers are categories, write C({name}).",
                DesignWarning,
            )
        centred = column.to_numpy(float) - by_subject.mean().mean()
        return CodedVariable(centred[:, None], (f"per unit of {name}",), is_between, False)
    subjects = table.subject.groupby(codes).nunique().to_numpy()
    if lone := [level_name(level) for level in levels[subjects < 2]]:
        raise InputError(
            f"Only one subject has {name} {listing(lone)}, which is too few to compare. "
            "Merge that level with another, or leave it out with `where`."
        )
    # Each coefficient is a level's difference from the first. Two levels are -1/2 and +1/2.
    columns = (codes[:, None] == np.arange(1, len(levels))) - 1 / len(levels)
    contrasts = tuple(f"{level_name(level)} - {level_name(levels[0])}" for level in levels[1:])
    return CodedVariable(columns, contrasts, is_between, True)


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
    if design.degrees_of_freedom < 2:
        raise InputError(
            f"{len(design.bounds) - 1} subjects are too few for the terms {listing(design.names)}."
        )
    unit = design.matrix / (np.linalg.norm(design.matrix, axis=0) + 1e-300)
    for count in range(2, unit.shape[1] + 1):
        if np.linalg.matrix_rank(unit[:, :count], tol=_COLLINEAR) < count:
            weights = np.linalg.lstsq(unit[:, : count - 1], unit[:, count - 1])[0]
            others = np.unique(design.term_of[: count - 2][abs(weights[1:]) > _INVOLVED])
            raise InputError(
                f"The design is collinear: {design.names[design.term_of[count - 2]]!r} can't be "
                f"told apart from {listing(design.names[term] for term in others) or 'the mean'}. "
                "Drop a term, or check that every combination of levels has subjects."
            )
    return design
