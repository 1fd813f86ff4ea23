"""A table as the page shows it."""

from typing import Any

import numpy as np
import pandas as pd

from hpcpm.figures.words import CRITERION_NAMES, RHO, p_text, score_text

#: Nobody reads more on a page. The CSV files have every row.
MOST_ROWS = 300

_HEADINGS = CRITERION_NAMES | {
    "rho": RHO,
    "r2": "R²",
    "q2": "q²",
    "mae": "MAE",
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "null_mean": "null mean",
    "p_bonferroni": "p, Bonferroni",
    "p_fwer": "p, family-wise",
    "p_fdr": "p, FDR",
    "p_pearson": "p of r",
    "p_wald": "p, Wald",
    "p_nominal": "p, nominal",
    "unconverged": "refits that didn't converge",
    "canonical_network": "canonical network",
    "brodmann": "BA",
    "group_1": "first",
    "group_2": "second",
    "sd": "SD",
    "se": "SE",
    "r_sd": "SD of r",
    "rmse": "RMSE",
    "nll": "negative log-likelihood",
    "difference_se": "its sampling error",
    "difference_se_subjects": "its SE over subjects",
    "sd_lower": "SD, lower",
    "sd_upper": "SD, upper",
    "icc": "ICC",
    "ess": "effective draws",
    "rhat": "R-hat",
    "mean_sd": "SD of the mean",
    "sd_scale": "scale of the SD",
    "effect_sd": "SD of an effect",
    "protected_exceedance": "protected exceedance",
}
# These lie near -1 to 1, and have three decimals however small they are.
_SCORES = {
    "change",
    "rho",
    "r2",
    "q2",
    "auc",
    "null_mean",
    "r",
    "r_sd",
    "share",
    "protected_exceedance",
}
_DECIMALS = {
    "ess": 0,
    **dict.fromkeys(["edges", "df", "difference", "difference_se", "difference_se_subjects"], 1),
    **dict.fromkeys(["x", "y", "z"], 2),
}
_AS_GIVEN = {"threshold", "sparsity", "effect", "target", "node", "node_1", "node_2"}


def table_text(table: pd.DataFrame) -> dict[str, list[Any]]:
    """The first rows as text, without the columns that are empty."""
    if "subject" in table:
        raise ValueError("A table of subjects belongs in the CSV files, and not on the page.")
    if "unconverged" in table and not table["unconverged"].any():
        table = table.drop(columns="unconverged")
    columns = [column for _, column in table.head(MOST_ROWS).items()]
    columns = [column for column in columns if (column.notna() & (column != "")).any()]
    return {
        "headings": [_HEADINGS.get(name := str(column.name), name) for column in columns],
        "is_number": [column.dtype.kind in "iuf" for column in columns],
        "rows": list(zip(*map(_texts, columns), strict=True)),
    }


def _texts(column: pd.Series) -> list[str]:
    name = str(column.name)
    is_whole = column.dtype.kind in "iuf" and not (column % 1).any()
    return ["" if pd.isna(value) else cell_text(value, name, is_whole) for value in column]


def cell_text(value: Any, column: str = "", is_whole: bool = False) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, str):
        return value
    if column == "p" or column.startswith("p_"):
        return p_text(value)
    if column in _SCORES:
        return score_text(value)
    if column in _AS_GIVEN:
        return f"{value:g}"
    if is_whole:
        return f"{value:z,.0f}" if abs(value) >= 10_000 else f"{value:z.0f}"
    if column not in _DECIMALS and 0 < abs(value) < 0.001:
        return f"{value:.2g}"
    return f"{value:z,.{_DECIMALS.get(column, 1 if abs(value) >= 100 else 3)}f}"
