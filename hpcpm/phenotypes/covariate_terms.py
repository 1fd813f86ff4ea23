"""The terms of ``confounds``, ``control`` and ``baseline``, as covariates."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hpcpm.errors import InputError
from hpcpm.phenotypes.formulas import Factor, Term, column_named, column_of, parse_formula
from hpcpm.stats.covariates import Covariates

_CROSSING = r"(?<!\*)\*(?!\*)"


def _numbers(table: pd.DataFrame, name: str, role: str) -> np.ndarray:
    column = column_of(table, name, role)
    if not pd.api.types.is_numeric_dtype(column):
        raise InputError(f"{role} {name!r} holds text, and this term needs numbers.")
    return column.to_numpy(float)


def _exponents(factor: Factor) -> range:
    first = {"power": factor.order, "poly": 1}.get(factor.function)
    return range(first, factor.order + 1) if first else range(0)


def factor_rows(table: pd.DataFrame, factor: Factor, role: str) -> np.ndarray:
    """(row, subject). Every category has a row, so that no fold depends on a reference level."""
    column = column_of(table, factor.column, role)
    is_text = not pd.api.types.is_numeric_dtype(column)
    if factor.function == "C" or (is_text and not factor.function):
        codes, levels = pd.factorize(column, sort=True)
        return np.where(codes < 0, np.nan, codes == np.arange(max(len(levels), 1))[:, None])
    values = _numbers(table, factor.column, role)
    if factor.function == "spline":
        raise InputError(f"{role} {str(factor)!r} can't be in a product. Use poly there.")
    if factor.function == "log":
        if (values <= 0).any():
            raise InputError(f"{role} {str(factor)!r} needs values above 0.")
        return np.log(values)[None]
    return np.stack([values**exponent for exponent in _exponents(factor) or [1]])


def covariate_terms(table: pd.DataFrame, entries: Sequence[str], role: str) -> list[Term]:
    """The terms of ``confounds``, or of a set of ``control``. An entry is a column or a formula."""

    def as_written(term: Term) -> tuple[int, int, list[int]]:
        """Each summand in turn, and a*b*c as a, b, c, a:b and so on."""
        crossed = sorted({factor.place[1] for factor in term})
        return term[0].place[0], len(crossed), crossed

    unquoted, terms = [name for name in table if not re.search(rf"\+|{_CROSSING}", name)], []
    for entry in entries:
        own = [(Factor(entry),)] if entry in table else parse_formula(entry, unquoted)
        if not own:
            raise InputError(f"{role} {entry!r} names no column.")
        terms += sorted(own, key=as_written)
    return list(dict.fromkeys(terms))


def covariates_of(table: pd.DataFrame, terms: Sequence[Term], role: str) -> Covariates:
    """The covariates of every subject in ``table``, with NaN where one is missing."""
    columns, splines, powers = [np.empty((0, len(table)))], [], []
    for term in terms:
        if len(term) == 1 and (alone := term[0]).function == "spline":
            splines.append((_numbers(table, alone.column, role), alone.order))
            continue
        powers += _powers_in(table, term, role)
        product = np.ones((1, len(table)))
        for factor in term:
            product = (product[:, None] * factor_rows(table, factor, role)).reshape(-1, len(table))
        columns.append(product)
    return Covariates(np.vstack(columns), tuple(splines), tuple(powers))


def _powers_in(table: pd.DataFrame, term: Term, role: str) -> list[tuple[np.ndarray, int]]:
    """The values and each exponent above 1, if the term is a power of one column, as age:age is."""
    names = {column_named(table, factor.column) for factor in term}
    if len(names) > 1 or any(factor.function in ("C", "log") for factor in term):
        return []
    if not pd.api.types.is_numeric_dtype(column := column_of(table, term[0].column, role)):
        return []
    exponents = map(sum, itertools.product(*(_exponents(factor) or [1] for factor in term)))
    return [(column.to_numpy(float), exponent) for exponent in exponents if exponent > 1]


def check_covariates(table: pd.DataFrame, terms: Sequence[Term], role: str) -> None:
    """Refuse a term that adds nothing to the ones before it, among these subjects."""

    def rank(some: Sequence[Term]) -> int:
        return len(covariates_of(table, some, role).basis(np.ones(len(table), bool), ranked=False))

    names = [":".join(map(str, term)) for term in terms]
    ranks = (rank(terms[:count]) for count in range(1, len(terms) + 1))
    for place, (before, after) in enumerate(itertools.pairwise([0, *ranks])):
        if after == before:
            others = " + ".join(names[:place])
            cause = f"collinear with {others}" if rank([terms[place]]) else "constant"
            raise InputError(
                f"{role} {names[place]!r} is {cause} among these subjects. Leave it out."
            )
