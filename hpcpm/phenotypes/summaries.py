"""The sample at a glance: demographics, normality, and what the phenotypes go with."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import special

from hpcpm.errors import InputError
from hpcpm.phenotypes.formulas import column_of, level_name
from hpcpm.stats.pvalues import permutation_p
from hpcpm.stats.streams import generator
from hpcpm.stats.t_tests import two_sided_p, welch_test

MOST_COLUMNS = 200
_MOTION = re.compile(
    r"(func_)?(mean_?)?fd(_mean)?|(head_)?motion|mean_framewise_displacement", re.I
)
_SEX = re.compile("sex|gender|female|male", re.I)
_MOST_CATEGORIES, _FEWEST_VALUES = 20, 5
_NORMAL_SAMPLES, _LARGEST_NORMAL_SAMPLE = 1999, 200


def describe_connectomes(
    table: pd.DataFrame,
    columns: Sequence[str] | None,
    by: Sequence[str],
    motion: str | None,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """``by`` and ``motion`` default to the columns whose names mean sex and head motion."""
    names = list(columns or table.columns.drop("subject"))
    if not 0 < len(names) <= MOST_COLUMNS:
        raise InputError(
            f"describe takes 1 to {MOST_COLUMNS} `columns`, and these data have {len(names)}."
        )
    by = by or list(filter(_SEX.fullmatch, table))[:1]
    motion = motion or next(filter(_MOTION.fullmatch, table), None)
    groups = {name: column_of(table, name, "Group") for name in by}
    for name, group in groups.items():
        if group.nunique() > _MOST_CATEGORIES:
            raise InputError(f"Column {name!r} has {group.nunique()} values: too many for groups.")
    chosen = {c.name: c for c in (column_of(table, name, "Column") for name in names)}
    if motion:
        column = column_of(table, motion, "Motion")
        motion = str(column.name)
        chosen[motion] = column
        if not pd.api.types.is_numeric_dtype(column):
            raise InputError(f"Motion {motion!r} holds text, and should hold numbers.")
    frame = pd.DataFrame(chosen)
    numbers = frame.select_dtypes("number")
    measured = numbers.loc[:, (numbers.nunique() > 2) & (numbers.count() >= _FEWEST_VALUES)]
    categories = frame.drop(columns=measured.columns)
    correlations = _table(_correlations(measured), "variable other subjects rho p r p_pearson")
    tables = {
        "demographics": _table(
            _summaries(measured, groups),
            "variable by group subjects mean sd minimum median maximum",
        ),
        "categories": _table(_counts(categories), "variable value subjects share"),
        "correlations": correlations,
        "normality": _table(_normality(measured, seed), "variable subjects skewness distance p"),
        "differences": _table(_differences(measured, groups), "variable by group_1 group_2 t df p"),
    }
    if motion:
        pairs = correlations[(correlations[["variable", "other"]] == motion).any(axis=1)]
        variable = pairs["variable"].mask(pairs["variable"] == motion, pairs["other"])
        pairs = pairs.assign(variable=variable, other=motion)
        tables["motion"] = pairs.rename(columns={"other": "motion"})
    return tables


def _table(rows: Iterator[tuple[Any, ...]], columns: str) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=columns.split())


def _summaries(numbers: pd.DataFrame, groups: dict[str, pd.Series]) -> Iterator[tuple[Any, ...]]:
    for name, column in numbers.items():
        for by, group in {"": pd.Series("all", numbers.index), **groups}.items():
            summary = column.groupby(group).agg(["count", "mean", "std", "min", "median", "max"])
            for level, *values in summary.itertuples():
                yield name, by, level_name(level), *values


def _counts(categories: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    for name, column in categories.items():
        # A column with many values is free text or ids, which a summary must not list.
        if column.nunique() <= min(_MOST_CATEGORIES, column.count() / 2):
            for value, count in column.value_counts().sort_index().items():
                yield name, level_name(value), count, count / column.count()


def _correlations(numbers: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    present = numbers.notna().to_numpy(float)
    first, second = np.triu_indices(numbers.shape[1], 1)
    subjects = (present.T @ present)[first, second].astype(int)

    def tested(method: Literal["spearman", "pearson"]) -> tuple[np.ndarray, np.ndarray]:
        r = numbers.corr(method, min_periods=_FEWEST_VALUES).to_numpy()[first, second].clip(-1, 1)
        with np.errstate(divide="ignore"):
            return r, two_sided_p(r * np.sqrt((subjects - 2) / (1 - r**2)), subjects - 2)

    names, (rho, p) = (numbers.columns[first], numbers.columns[second]), tested("spearman")
    rows = zip(*names, subjects, rho, p, *tested("pearson"), strict=True)
    return itertools.compress(rows, np.isfinite(rho))


def _distance_from_normal(values: np.ndarray) -> np.ndarray:
    centred = np.sort(values - values.mean(axis=-1, keepdims=True))
    below = special.ndtr(centred / values.std(axis=-1, ddof=1, keepdims=True))
    steps = np.linspace(0, 1, values.shape[-1] + 1)
    return np.maximum(steps[1:] - below, below - steps[:-1]).max(axis=-1)


def _for_any_size(distance: np.ndarray, size: int) -> np.ndarray:
    """The distance on a scale where its null distribution hardly changes with a large size."""
    return (distance + 1 / (6 * size)) * np.sqrt(size)


def _normality(numbers: pd.DataFrame, seed: int) -> Iterator[tuple[Any, ...]]:
    """Kolmogorov-Smirnov, with Lilliefors's null because the mean and SD are estimated."""

    @functools.cache
    def null(size: int) -> np.ndarray:
        samples = generator(seed, "normal samples", size).normal(size=(_NORMAL_SAMPLES, size))
        return _for_any_size(_distance_from_normal(samples), size)

    for name, column in numbers.items():
        values = column.dropna().to_numpy()
        distance, size = _distance_from_normal(values), len(values)
        p = permutation_p(_for_any_size(distance, size), null(min(size, _LARGEST_NORMAL_SAMPLE)))
        skewness = np.mean(((values - values.mean()) / values.std()) ** 3)
        yield name, size, skewness, distance, float(p)


def _differences(numbers: pd.DataFrame, groups: dict[str, pd.Series]) -> Iterator[tuple[Any, ...]]:
    """Welch's t for each pair of groups."""
    for (name, column), (by, group) in itertools.product(numbers.items(), groups.items()):
        moments = column.groupby(group).agg(["count", "mean", "var"]).query("count > 1")
        pairs = np.array(np.triu_indices(len(moments), 1))
        pairs = pairs[:, moments["var"].to_numpy()[pairs].any(axis=0)]
        tests = welch_test(*moments.to_numpy(float).T[:, pairs])
        levels = np.array([level_name(level) for level in moments.index], object)[pairs]
        for row in zip(*levels, *tests, strict=True):
            yield name, by, *row
