"""Glass brains: the consensus edges in MNI space, with nodes sized by degree."""

import functools
import pickle
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from numpy.typing import ArrayLike

from hpcpm.compiling import kept
from hpcpm.connectome.prediction.networks import SIGNS
from hpcpm.errors import InputError
from hpcpm.figures import declaring, style
from hpcpm.figures.edge_lines import draw_edges
from hpcpm.figures.lookup import USUAL_CONSENSUS, OutcomeRows, ResultOrTables
from hpcpm.figures.style import GREY, NETWORK_COLOURS, StyledFigure
from hpcpm.figures.words import counted

# By the axis that is looked along: the title, the coordinates shown, and the ends of the first.
_VIEWS = {
    "x": ("from the right", ["y", "z"], "PA"),
    "y": ("from behind", ["x", "z"], "LR"),
    "z": ("from above", ["x", "y"], "LR"),
}
#: MNI millimetres, with room to spare around the brain.
_LIMITS = {"x": (-82, 82), "y": (-114, 80), "z": (-76, 88)}
# In square points: of one node, for each of its edges, and of all the nodes in a view.
_LARGEST_AREA, _AREA_FOR_EACH_EDGE, _TOTAL_AREA = 110, 14, 3000


@declaring.public_figure(declaring.CPM)
def glass_brains(
    result: ResultOrTables,
    outcome: str | None = None,
    *,
    level: float | None = None,
    model: str | None = None,
    connectome: str | None = None,
    consensus: int = USUAL_CONSENSUS,
) -> StyledFigure:
    """Each sign's edges that are in at least ``consensus`` percent of the fits, in three views."""
    selected = OutcomeRows(result, "degree", outcome, level, model, connectome)
    places = selected.tables["nodes"].set_index("node").reindex(columns=list(_LIMITS))
    if not all(places[axis].between(*limits).all() for axis, limits in _LIMITS.items()):
        raise InputError("There is no glass brain: it needs every node's MNI coordinates.")
    percent = selected.consensus(consensus)
    edges = {sign: selected.edges(sign, percent) for sign in SIGNS}
    degrees = {sign: selected.rows("degree", network=sign, consensus=percent) for sign in SIGNS}
    highest = max(np.max(table["degree"].to_numpy(), initial=1) for table in degrees.values())
    ends_in_a_view = 2 * max(1, *map(len, edges.values()))
    area = min(_LARGEST_AREA / highest, _AREA_FOR_EACH_EDGE, _TOTAL_AREA / ends_in_a_view)

    figure = style.new_figure(5.0, selected.title)
    shapes = [np.ptp(_LIMITS[x]) / np.ptp(_LIMITS[y]) for _, (x, y), _ in _VIEWS.values()]
    grid = figure.subplots(len(SIGNS), len(_VIEWS), width_ratios=shapes)
    for row, sign in zip(grid, SIGNS, strict=True):
        for axes, (view, (title, shown, _)) in zip(row, _VIEWS.items(), strict=True):
            _draw_brain(axes, view)
            ends = [places.loc[edges[sign][end], shown] for end in ("node_1", "node_2")]
            draw_edges(axes, {sign: np.stack(ends, axis=1)}, 2 * len(edges[sign]))
            # Nodes of one size share a marker, which keeps a vector file small.
            for degree, nodes in degrees[sign].groupby("degree", sort=False)["node"]:
                x, y = places.loc[nodes, shown].to_numpy().T
                axes.add_artist(_nodes(x, y, area * degree, NETWORK_COLOURS[sign]))
            axes.set_title(title if sign == SIGNS[0] else "", color=GREY)
        row[0].set_ylabel(f"{sign}: {counted(len(edges[sign]), 'edge')}")
    sizes = sorted({1, (highest + 1) // 2, highest})
    keys = [_nodes([], [], area * size, GREY) for size in sizes]
    figure.legend(keys, [f"degree {size}" for size in sizes], loc="outside lower center", ncols=3)
    return figure


def _nodes(x: ArrayLike, y: ArrayLike, area: float, colour: str) -> Line2D:
    marker: dict[str, Any] = {"marker": "o", "markeredgecolor": "white", "markeredgewidth": 0.3}
    return Line2D(x, y, linestyle="", color=colour, markersize=np.sqrt(area), **marker)


def _draw_brain(axes: Axes, view: str) -> None:
    _, (across, upwards), ends = _VIEWS[view]
    for (colour, width), path in _outline(view).items():
        patch = PathPatch(path, fill=False, edgecolor=colour, linewidth=width / 3, alpha=0.5)
        axes.add_artist(patch)
    for x, letter in zip((0.05, 0.95), ends, strict=True):
        axes.text(x, 0.93, letter, transform=axes.transAxes, ha="center", fontweight="bold")
    axes.set(xlim=_LIMITS[across], ylim=_LIMITS[upwards], aspect="equal", xticks=[], yticks=[])
    axes.set_frame_on(False)


@functools.cache
def _outline(view: str) -> dict[tuple[Any, float], Path]:
    """Kept between runs, because nilearn takes longer to load than a figure does to draw."""
    recipe = f"outline {view}, nilearn {version('nilearn')}, matplotlib {matplotlib.__version__}"
    return pickle.loads(kept(recipe, lambda: pickle.dumps(_from_nilearn(view))))


def _from_nilearn(view: str) -> dict[tuple[Any, float], Path]:
    """The outline, by colour and width. Joining its strokes keeps a vector file small."""
    # As it loads, nilearn switches to the backend's name in lower case, and to Agg if that fails.
    # It finds nothing to do if that is the name already. `styled` restores the other settings.
    if backend := matplotlib.get_backend(auto_select=False):
        matplotlib.rcParams["backend"] = backend.lower()
    try:
        from nilearn.plotting.displays import GlassBrainAxes
    finally:
        if backend:
            matplotlib.rcParams["backend"] = backend
    GlassBrainAxes(axes := Figure().subplots(), view, coord=None)
    strokes = defaultdict(list)
    for patch in axes.patches:
        path = patch.get_path().transformed(patch.get_transform() - axes.transData)
        strokes[patch.get_edgecolor(), patch.get_linewidth()].append(path)
    return {line_style: Path.make_compound_path(*paths) for line_style, paths in strokes.items()}
