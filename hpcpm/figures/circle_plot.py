"""Circle plots: the consensus edges between nodes that are ordered by side and lobe."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from hpcpm.connectome.prediction.networks import SIGNS
from hpcpm.errors import InputError, suggest
from hpcpm.figures import declaring, style
from hpcpm.figures.edge_lines import draw_edges
from hpcpm.figures.lookup import OutcomeRows, ResultOrTables
from hpcpm.figures.style import GREY, NETWORK_COLOURS, StyledFigure, wrapped
from hpcpm.figures.words import when

# From the top of the circle, as in BioImage Suite. Other lobes follow in the atlas's order.
_LOBES = (
    *("prefrontal", "frontal", "motorstrip", "insula", "parietal", "temporal", "occipital"),
    *("limbic", "cerebellum", "subcortical", "brainstem"),
)
_MOST_REGIONS = 20  # on a side, whose labels then fill its height
_GAP_BETWEEN_SIDES, _GAP_BETWEEN_REGIONS = 0.05, 0.025  # radians
# In radii of the circle on which the edges end.
_BAND, _LABELS, _LINE_HEIGHT = 1.05, 1.2, 0.115
_LOWEST_LABEL, _HIGHEST_LABEL = -1.28, 1.22


@declaring.public_figure(declaring.CPM)
def circles(
    result: ResultOrTables,
    outcome: str | None = None,
    *,
    level: float | None = None,
    model: str | None = None,
    connectome: str | None = None,
    network: str = "combined",
    consensus: int | Sequence[int] = (100, 90, 80, 70),
) -> StyledFigure:
    """The edges at each consensus level, by lobe. The left hemisphere is on the left.

    Parameters
    ----------
    network
        The edges to draw: "positive", "negative", or "combined" for both.
    consensus
        Draw a circle for each of these percentages of the fits.
    """
    selected = OutcomeRows(result, "degree", outcome, level, model, connectome)
    if network not in NETWORK_COLOURS:
        raise InputError(f"There is no network {network!r}. {suggest(network, NETWORK_COLOURS)}")
    signs = SIGNS if network == "combined" else (network,)
    ring = _ring(selected.tables["nodes"])
    percents = np.array([selected.consensus(percent) for percent in np.ravel(consensus).tolist()])
    percents = percents[:1] if np.isnan(percents[0]) else percents
    figure, grid = style.panels(len(percents), 2, 2.95, selected.title)
    for axes, percent in zip(grid, percents.tolist(), strict=True):
        edges = {sign: selected.edges(sign, percent) for sign in signs}
        curves = {sign: _curves(ring["angle"], table) for sign, table in edges.items()}
        draw_edges(axes, curves, sum(map(len, curves.values())))
        _draw_ring(axes, ring)
        counts = ", ".join(f"{len(table):,} {sign}" for sign, table in edges.items())
        which = f"In {when(percent < 100, 'at least ')}{percent:g}% of the fits"
        axes.set_title(f"{'The largest Haufe weights' if np.isnan(percent) else which}\n{counts}")
    handles = [Line2D([], [], color=NETWORK_COLOURS[sign], label=f"{sign} edge") for sign in signs]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return figure


def _ring(nodes: pd.DataFrame) -> pd.DataFrame:
    """Each node's side, region and angle, clockwise from the top, by its number."""
    column = next((name for name in ("lobe", "canonical_network") if name in nodes), None)
    if column is None:
        raise InputError("There is no circle plot: the atlas names neither lobes nor networks.")
    nodes = nodes.set_index("node")
    side = nodes["side"] if "side" in nodes else pd.Series("", nodes.index)
    if "x" in nodes:
        by_x = np.select([nodes["x"] < 0, nodes["x"] > 0], ["left", "right"], "")
        side = side.mask(side == "", by_x)
    region = nodes[column].replace("", "unlabelled")
    known = {name: place for place, name in enumerate(_LOBES)}
    usual = region.str.casefold().str.replace(r"\W|lobe", "", regex=True).map(known)
    in_atlas = pd.factorize(region)[0]
    ring = pd.DataFrame({"side": side, "region": region, "usual": usual, "in_atlas": in_atlas})
    if ring.groupby("side")["region"].nunique().max() > _MOST_REGIONS:
        raise InputError(f"There is no circle plot: it can name {_MOST_REGIONS} regions on a side.")
    ring = ring.sort_values(["usual", "in_atlas"])
    right, middle, left = (ring[ring["side"] == name] for name in ("right", "", "left"))
    # Each hemisphere keeps to its own half, whatever its number of nodes.
    reach = np.pi * (1 - len(middle) / len(ring))
    return pd.concat(
        [
            _with_angles(right, 0, reach),
            _with_angles(middle, reach, 2 * np.pi - reach),
            _with_angles(left, 0, -reach),
        ]
    )


def _with_angles(nodes: pd.DataFrame, start: float, stop: float) -> pd.DataFrame:
    gaps, length = pd.factorize(nodes["region"])[0], abs(stop - start)
    margin, gap = (min(1, length) * size for size in (_GAP_BETWEEN_SIDES, _GAP_BETWEEN_REGIONS))
    step = (length - 2 * margin - gap * gaps.max(initial=0)) / max(len(nodes), 1)
    along = margin + step * (np.arange(len(nodes)) + 0.5) + gap * gaps
    return nodes.assign(angle=start + np.sign(stop - start) * along, step=step)


def _points(angles: np.ndarray, radius: float = 1) -> np.ndarray:
    return radius * np.stack([np.sin(angles), np.cos(angles)], axis=-1)


def _curves(angles: pd.Series, edges: pd.DataFrame) -> np.ndarray:
    """(edge, start and control and end, xy). The longer an edge, the deeper it bends."""
    first, second = (_points(angles[edges[end]].to_numpy()) for end in ("node_1", "node_2"))
    half_chord = np.linalg.norm(first - second, axis=1, keepdims=True) / 2
    return np.stack([first, (first + second) / 2 * 0.8 * (1 - half_chord), second], axis=1)


def _draw_ring(axes: Axes, ring: pd.DataFrame) -> None:
    arcs, shades, names = [], [], []
    for _, nodes in ring.groupby("side"):
        for place, (name, region) in enumerate(nodes.groupby("region", sort=False)):
            angles, half = region["angle"], region["step"].iloc[0] / 2
            arcs.append(_points(np.linspace(angles.min() - half, angles.max() + half, 25), _BAND))
            shades.append("#aaaaaa" if place % 2 else "#555555")
            names.append(wrapped(name, 15, 1))
    axes.add_collection(LineCollection(arcs, colors=shades, linewidths=5, capstyle="butt"))
    middles = np.array([arc[len(arc) // 2] for arc in arcs])
    leaders = []
    for direction, align in ((-1, "right"), (1, "left")):
        on_side = np.flatnonzero((middles[:, 0] < 0) == (direction < 0))
        on_side = on_side[middles[on_side, 1].argsort()]
        heights = _spaced_out(middles[on_side, 1] * _LABELS / _BAND)
        for place, y in zip(on_side, heights, strict=True):
            x = direction * np.sqrt(max(_LABELS**2 - y**2, (abs(middles[place, 0]) + 0.12) ** 2))
            axes.text(x, y, names[place], ha=align, va="center", fontsize=6.5)
            leaders.append([middles[place], (x - 0.02 * direction, y)])
    axes.add_collection(LineCollection(leaders, colors=GREY, linewidths=0.4, zorder=0))
    if any(ring["side"]):
        for x, letter in ((-1.6, "L"), (1.6, "R")):
            axes.text(x, 1.35, letter, ha="center", va="center", fontsize=10, fontweight="bold")
    axes.set(xlim=(-1.95, 1.95), ylim=(-1.45, 1.3), aspect="equal", xticks=[], yticks=[])
    axes.set_axis_off()


def _spaced_out(heights: np.ndarray) -> np.ndarray:
    """The nearest heights to these sorted ones that leave a line's room between labels."""
    offsets = _LINE_HEIGHT * np.arange(len(heights))
    if not len(heights):
        return heights
    # Halfway between pushing every crowded label up, and pushing every one down.
    up = np.maximum.accumulate(heights - offsets)
    down = np.minimum.accumulate((heights - offsets)[::-1])[::-1]
    return np.clip((up + down) / 2, _LOWEST_LABEL, _HIGHEST_LABEL - offsets[-1]) + offsets
