"""Tables as coloured squares: edges by region, correlations, and confusion between models."""

from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from hpcpm.connectome.prediction.networks import SIGNS
from hpcpm.errors import InputError
from hpcpm.figures import declaring, style
from hpcpm.figures.lookup import (
    USUAL_CONSENSUS,
    OutcomeRows,
    ResultOrTables,
    rows_where,
    tables_with,
)
from hpcpm.figures.style import BLUE, INK, VERMILION, StyledFigure, wrapped
from hpcpm.figures.words import CRITERION_NAMES, RHO

_WARM, _COOL = ["#f5f5f5", VERMILION, "#7a2e00"], ["#f5f5f5", BLUE, "#003556"]
_POSITIVE, _NEGATIVE, _SIGNED = (
    LinearSegmentedColormap.from_list("", colours)
    for colours in (_WARM, _COOL, _COOL[:0:-1] + _WARM)
)
_BRIGHTNESS = (0.3, 0.59, 0.11)  # of red, green and blue
_DARK = 0.55  # below this brightness, white text is the easier to read
# With more rows, there is no room for their labels, or for a number in each square.
_MOST_ROWS, _MOST_WITH_NUMBERS = 40, 12


def _labels(names: pd.Index) -> list[str]:
    return [wrapped(name, 22, 1) for name in names]


def _heatmap(
    axes: Axes,
    matrix: pd.DataFrame,
    colours: Colormap,
    limits: tuple[float, float],
    decimals: int = 2,
    fontsize: float = style.SMALL,
    shows_zeros: bool = True,
) -> QuadMesh:
    values = matrix.to_numpy(float)
    rows, columns = (np.arange(size + 1) - 0.5 for size in values.shape)
    mesh = axes.pcolormesh(columns, rows, values, cmap=colours, clim=limits, ec="white", lw=0.4)
    if len(values) <= _MOST_WITH_NUMBERS:
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value) and (value or shows_zeros):
                is_dark = np.dot(mesh.to_rgba(value)[:3], _BRIGHTNESS) < _DARK
                ink = "white" if is_dark else INK
                text = f"{value:z.{decimals}f}"
                axes.text(column, row, text, color=ink, fontsize=fontsize, ha="center", va="center")
    axes.set_xticks(range(values.shape[1]), _labels(matrix.columns), rotation=90)
    style.label_rows(axes, _labels(matrix.index))
    axes.tick_params(length=0)
    axes.set_frame_on(False)
    return mesh


def _lower_triangle(first: pd.Series, second: pd.Series, values: pd.Series) -> pd.DataFrame:
    """A lower triangle, from the two names and the value of each pair."""
    names = pd.Index(pd.concat([first, second]).unique())
    if len(names) > _MOST_ROWS:
        raise InputError(f"There is no matrix: it can show {_MOST_ROWS} rows, not {len(names)}.")
    ends = np.sort([names.get_indexer(end) for end in (first, second)], axis=0)
    matrix = np.full((len(names), len(names)), np.nan)
    matrix[ends[1], ends[0]] = values
    return pd.DataFrame(matrix, names, names)


@declaring.public_figure(declaring.CPM)
def region_matrices(
    result: ResultOrTables,
    outcome: str | None = None,
    *,
    level: float | None = None,
    model: str | None = None,
    connectome: str | None = None,
    consensus: int = USUAL_CONSENSUS,
    regions: Literal["networks", "lobes"] = "networks",
    share: bool = False,
) -> StyledFigure:
    """Edges within and between regions: positive, negative, and the first less the second.

    Parameters
    ----------
    regions
        The atlas's canonical networks, or its lobes.
    share
        Show the percentage of the possible edges, rather than the count.
    """
    selected = OutcomeRows(result, regions, outcome, level, model, connectome)
    percent = selected.consensus(consensus)

    def triangle(sign: str, counts: str, shares: str) -> pd.DataFrame:
        pairs = selected.rows(regions, network=sign, consensus=percent)
        values = 100 * pairs[shares] if share else pairs[counts]
        return _lower_triangle(pairs["region_1"], pairs["region_2"], values)

    positive, negative = (triangle(sign, "edges", "share") for sign in SIGNS)
    difference = triangle("positive", "difference", "difference_share")
    most = float(np.nanmax([positive, negative])) or 1
    decimals = int(share and most < 10)
    matrices = {
        "positive": (positive, _POSITIVE, 0),
        "negative": (negative, _NEGATIVE, 0),
        "positive less negative": (difference, _SIGNED, -most),
    }
    # The largest type in which numbers of two digits, or of three, fit their squares.
    fontsize = min(style.SMALL, (60 if most < 100 and not decimals else 46) / len(positive))
    scale = max(1, len(positive) / 15)  # the usual width holds 15 regions
    label_inches = 0.06 * max(map(len, _labels(positive.index)))
    height = 2.25 * scale + 0.7 * label_inches
    figure = style.new_figure(height, selected.title, style.WIDTH * scale)
    grid = figure.subplots(1, len(matrices), sharey=True)
    for axes, (title, (matrix, colours, least)) in zip(grid, matrices.items(), strict=True):
        mesh = _heatmap(axes, matrix, colours, (least, most), decimals, fontsize, shows_zeros=False)
        ticks = MaxNLocator(3, integer=not share, symmetric=least < 0)
        bar = figure.colorbar(mesh, axes.inset_axes((0.74, 0.55, 0.04, 0.42)), ticks=ticks)
        bar.set_label("% of possible" if share else "edges", fontsize=style.SMALL)
        bar.ax.yaxis.set_label_position("left")
        axes.set_title(title)
    return figure


@declaring.public_figure(declaring.PHENOTYPES)
def correlations(result: ResultOrTables) -> StyledFigure:
    """Spearman's correlations between the phenotypes that ``describe`` summarised."""
    pairs = tables_with(result, "normality")["correlations"]
    if pairs.empty:
        raise InputError("There are no two numeric columns to correlate.")
    matrix = _lower_triangle(pairs["variable"], pairs["other"], pairs["rho"]).iloc[1:, :-1]
    side = min(0.36 * len(matrix), 5.2) + 1.4
    figure = style.new_figure(side, width=side + 0.9)
    mesh = _heatmap(figure.subplots(), matrix, _SIGNED, (-1, 1))
    figure.colorbar(mesh, shrink=0.6, ticks=[-1, 0, 1], label=f"Spearman's {RHO}")
    return figure


@declaring.public_figure(declaring.RECOVERY)
def confusion(result: ResultOrTables) -> StyledFigure:
    """How often each model won in ``recover`` on studies simulated from each, by criterion."""
    shares = tables_with(result, "confusion")["confusion"]
    criteria, models = shares["criterion"].unique(), shares["simulated"].unique()
    side = max(1.3, 0.4 * len(models))
    most_columns = 4 if len(models) < 5 else 2
    figure, grid = style.panels(len(criteria), most_columns, side + 0.7, sharex=True, sharey=True)
    for axes, criterion in zip(grid, criteria, strict=True):
        subset = rows_where(shares, criterion=criterion)
        matrix = subset.pivot(index="simulated", columns="fitted", values="share")
        _heatmap(axes, matrix.loc[models, models], _NEGATIVE, (0, 1))
        axes.set(title=CRITERION_NAMES[criterion], xlabel="Best fitting", ylabel="Simulated from")
        axes.label_outer()
    return figure
