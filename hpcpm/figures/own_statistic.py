"""A user's own statistic beside its shuffles."""

import numpy as np

from hpcpm.errors import InputError
from hpcpm.figures import declaring, style
from hpcpm.figures.lookup import ResultOrTables, tables_with
from hpcpm.figures.style import VERMILION, StyledFigure, wrapped
from hpcpm.figures.words import p_text

_EXAMPLE = ">>> result = hpcpm.permutation_test(lambda x, y: x @ y, range(9), range(9))"


@declaring.public_figure(_EXAMPLE)
def histograms(result: ResultOrTables) -> StyledFigure:
    """The shuffled and observed values of a ``permutation_test``, for up to six of its tests."""
    tables = tables_with(result, "histograms")
    if tables["histograms"].empty:
        raise InputError("There is no null distribution to draw.")
    by_name = tables["histograms"].groupby("name", sort=False)
    figure, grid = style.panels(len(by_name), 3, 1.9)
    for axes, (name, bins) in zip(grid, by_name, strict=True):
        test = tables["tests"][tables["tests"]["name"] == name].iloc[0]
        edges = np.append(bins["lower"], bins["upper"].iloc[-1])
        mean, observed = test["null_mean"], test["observed"]
        style.null_histogram(axes, bins["shuffles"], edges, mean, observed, VERMILION)
        axes.set_title(f"{wrapped(name, 28, 2)}\np = {p_text(test['p'])}")
    grid[0].set_ylabel("Shuffles")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
