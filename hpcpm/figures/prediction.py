"""How well CPM predicts: against the observed values, the null, other folds and lesions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hpcpm.errors import InputError
from hpcpm.figures import declaring, style
from hpcpm.figures.lookup import (
    OutcomeRows,
    ResultOrTables,
    chosen_value,
    level_column,
    rows_where,
    score_column,
    short_arm_name,
    tables_of_arm,
    tables_with,
)
from hpcpm.figures.style import INK, NETWORK_COLOURS, StyledFigure, wrapped
from hpcpm.figures.words import RHO, SCORE_NAMES, USUAL_CLASSES, arm_name, p_text, score_text, when

_AXIS_NAMES = {"rho": f"Spearman's {RHO} of predicted and observed", "auc": "AUC"}


def _network_panels(
    outcome: OutcomeRows, height: float, xlabel: str, ylabel: str, sharey: bool = True
) -> tuple[StyledFigure, dict[str, Axes]]:
    """A panel for each network, side by side."""
    networks = outcome.performance.index
    figure, grid = style.panels(len(networks), 3, height, outcome.title, sharex=True, sharey=sharey)
    grid[0].set_ylabel(ylabel)
    grid[len(grid) // 2].set_xlabel(xlabel)
    return figure, dict(zip(networks, grid, strict=True))


def _heading(row: pd.Series, score: str) -> str:
    if not row["edges"]:
        return f"{row.name}\nno edge was selected"
    numbers = f"{SCORE_NAMES[score]} = {score_text(row[score])}"
    return f"{row.name}\n{numbers}" + when(pd.notna(row["p"]), f", p = {p_text(row['p'])}")


@declaring.public_figure(declaring.CPM)
def predictions(
    result: ResultOrTables,
    outcome: str | None = None,
    *,
    level: float | None = None,
    model: str | None = None,
    connectome: str | None = None,
    classes: Sequence[str] = USUAL_CLASSES,
) -> StyledFigure:
    """Predicted against observed, for each network of a ``cpm`` or ``validate`` result.

    Parameters
    ----------
    classes
        What to call a binary outcome's two values, in sorted order.
    """
    selected = OutcomeRows(result, "predictions", outcome, level, model, connectome)
    if selected.performance[selected.score].isna().all():
        raise InputError(f"Nobody here has {selected.name!r}, so there is nothing to compare.")
    is_binary = selected.score == "auc"
    chance = wrapped(f"Predicted chance of class {classes[1]}", 28, 2)
    figure, grid = _network_panels(selected, 2.2, "Observed", chance if is_binary else "Predicted")
    for network, axes in grid.items():
        points = selected.rows("predictions", network=network).dropna(subset="observed")
        points = points.sort_values(["observed", "predicted"])
        x = points["observed"] + (style.jitter(len(points)) if is_binary else 0)
        style.scatter(axes, x, points["predicted"], NETWORK_COLOURS.get(network, INK))
        axes.set_title(_heading(selected.performance.loc[network], selected.score))
    is_flat = selected.rows("predictions").groupby("network")["predicted"].nunique().max() == 1
    if is_flat or not selected.performance["edges"].any():
        # Magnified, the training means of the folds would look like a negative correlation.
        axes.set_ylim(points["observed"].min(), points["observed"].max())
    for axes in grid.values():
        if is_binary:
            axes.set_xticks([0, 1], [wrapped(name, 14) for name in classes])
            axes.set_xlim(-0.6, 1.6)
        elif selected.has_one_scale:
            style.identity_line(axes)
    return figure


@declaring.public_figure(declaring.CPM)
def null(
    result: ResultOrTables,
    outcome: str | None = None,
    *,
    level: float | None = None,
    model: str | None = None,
    connectome: str | None = None,
) -> StyledFigure:
    """Each network's scores under shuffling, with the observed score marked."""
    selected = OutcomeRows(result, "null", outcome, level, model, connectome)
    shuffles, score = selected.rows("null"), selected.score
    if shuffles.empty:
        raise InputError(f"{selected.name!r} was not shuffled, so it has no null distribution.")
    figure, grid = _network_panels(selected, 1.9, _AXIS_NAMES[score], "Shuffles", sharey=False)
    every = pd.concat([shuffles[score], selected.performance[score]])
    bins = np.histogram_bin_edges(every, int(np.clip(np.sqrt(len(every)), 20, 60)))
    for network, axes in grid.items():
        row = selected.performance.loc[network]
        counts, _ = np.histogram(rows_where(shuffles, network=network)[score], bins)
        colour = NETWORK_COLOURS.get(network, INK)
        style.null_histogram(axes, counts, bins, row["null_mean"], row[score], colour)
        axes.set_title(_heading(row, score))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@declaring.public_figure(declaring.CPM)
def repeats(
    result: ResultOrTables,
    outcomes: str | Sequence[str] | None = None,
    *,
    model: str | None = None,
    connectome: str | None = None,
) -> StyledFigure:
    """Each repeat's score and their mean, at every threshold or sparsity of a ``cpm`` result.

    Parameters
    ----------
    outcomes
        The outcomes to draw. By default they all are.
    """
    every = tables_with(result, "repeats")
    tables, arm = tables_of_arm(every, "repeats", model, connectome)
    performance, column = tables["performance"], level_column(tables["performance"])
    names = [outcomes] if isinstance(outcomes, str) else outcomes or performance["outcome"].unique()
    levels, networks = performance[column].unique(), performance["network"].unique()
    labels: dict[str, dict[tuple[str, float], str]] = {}
    for name in names:
        chosen_value(performance, "outcome", name)
        score = score_column(rows_where(performance, outcome=name))
        for level in levels:
            label = wrapped(name, 20, 2) + when(len(levels) > 1, f", {level:g}")
            labels.setdefault(score, {})[name, level] = label
    heights = [style.rows_height(list(row_labels.values()), 0.32) for row_labels in labels.values()]
    figure = style.new_figure(sum(heights) + 0.7 * len(heights) + 0.3, short_arm_name(every, arm))
    grid = figure.subplots(
        len(labels), len(networks), sharex="row", sharey="row", squeeze=False, height_ratios=heights
    )
    for row_of_axes, (score, row_labels) in zip(grid, labels.items(), strict=True):
        for axes, network in zip(row_of_axes, networks, strict=True):
            colour = NETWORK_COLOURS.get(network, INK)
            for place, (name, level) in enumerate(row_labels):
                key = {"outcome": name, column: level, "network": network}
                style.strip_plot(axes, rows_where(tables["repeats"], **key)[score], place, colour)
                row = rows_where(performance, **key).iloc[0]
                axes.plot([row[score]] * 2, [place - 0.35, place + 0.35], color=INK)
                axes.plot(row["null_mean"], place, "x", color=style.GREY)
            axes.set_title(network)
            axes.locator_params("x", nbins=4, min_n_ticks=3)
        style.label_rows(row_of_axes[0], list(row_labels.values()))
        row_of_axes[0].set_ylabel("Outcome" + when(len(levels) > 1, f", {column}"))
        row_of_axes[len(networks) // 2].set_xlabel(_AXIS_NAMES[score])
    keys = ["one repeat", "mean", "mean of the null"][: 2 + performance["p"].notna().any()]
    figure.legend(axes.lines[: len(keys)], keys, loc="outside lower center", ncols=3)
    return figure


@declaring.public_figure(declaring.ARMS)
def differences(result: ResultOrTables, outcome: str | None = None) -> StyledFigure:
    """The differences between models, with their 95% intervals, from the table ``comparisons``."""
    tables = tables_with(result, "comparisons")
    name = chosen_value(tables["comparisons"], "outcome", outcome)
    rows, labels = rows_where(tables["comparisons"], outcome=name), []
    for row in rows.to_dict("records"):
        shared, pair = short_arm_name(tables, row), [row["first"], row["second"]]
        pair = list(map(arm_name, pair)) if not row["model"] else pair
        labels.append(wrapped(when(shared, f"{shared}: ") + " less ".join(pair), 48, 2))
    figure = style.new_figure(style.rows_height(labels) + 0.7, name)
    axes = figure.subplots()
    axes.axvline(0, color=style.GREY, linewidth=0.6)
    axes.hlines(range(len(rows)), rows["lower"], rows["upper"], color=INK)
    axes.plot(rows["difference"], range(len(rows)), "o", color=INK, markersize=4)
    style.label_rows(axes, labels)
    score = score_column(rows_where(tables["performance"], outcome=name))
    axes.set_xlabel(f"Difference in {SCORE_NAMES[score]}, with its 95% interval")
    return figure


@declaring.public_figure(declaring.LESIONS)
def lesions(
    result: ResultOrTables,
    outcome: str | None = None,
    *,
    level: float | None = None,
    model: str | None = None,
    connectome: str | None = None,
) -> StyledFigure:
    """The change in score without each of the atlas's networks, from ``cpm(lesions=True)``."""
    selected = OutcomeRows(result, "lesions", outcome, level, model, connectome)
    labels = [wrapped(name, 26, 2) for name in selected.rows("lesions")["without"].unique()]
    height = style.rows_height(labels, 0.16) + 0.5
    xlabel = f"Change in {SCORE_NAMES[selected.score]}"
    figure, grid = _network_panels(selected, height, xlabel, "Left out")
    for network, axes in grid.items():
        changes = selected.rows("lesions", network=network)["change"]
        axes.barh(range(len(labels)), changes, color=NETWORK_COLOURS.get(network, INK))
        axes.axvline(0, color=INK, linewidth=0.6)
        axes.set_title(network)
    style.label_rows(figure.axes[0], labels)
    return figure
