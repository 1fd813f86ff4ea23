"""``import_model``: a published model, from its masks of edges."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import Field

from hpcpm.calls import Options, call
from hpcpm.connectome import results
from hpcpm.connectome.connectomes import ALL
from hpcpm.connectome.models.exporting import ModelWriter
from hpcpm.connectome.plan import Arm
from hpcpm.connectome.prediction.final_model import EDGE_SETS
from hpcpm.connectome.prediction.networks import NETWORKS, SIGNS
from hpcpm.errors import InputError, listing
from hpcpm.readers.matrices.checks import reordering
from hpcpm.readers.matrices.formats import numeric, read_grid
from hpcpm.store.reading import StorePath, absolute
from hpcpm.store.schemas import nodes_in

#: The tables' name for a model that was imported, and such a model's origin.
PUBLISHED = "published"
Number = Annotated[float, Field(allow_inf_nan=False)]


def _check_options(options: Options) -> None:
    if options.positive is None and options.negative is None:
        raise InputError("A model needs a mask: give `positive`, `negative` or both.")
    if (options.intercept is None) != (options.slope is None):
        raise InputError("Give both `intercept` and `slope`, or neither.")
    if options.slope == 0:
        raise InputError("A `slope` of 0 predicts nothing.")


@call(xr.DataTree, check_options=_check_options)
def import_model(
    positive: StorePath | np.ndarray | None = None,
    negative: StorePath | np.ndarray | None = None,
    *,
    intercept: Number | None = None,
    slope: Number | None = None,
    summed: Literal["edges", "matrix"] = "edges",
    outcome: Annotated[str, Field(min_length=1)] = "score",
    positive_variable: str | None = None,
    negative_variable: str | None = None,
    edge_order: Literal["upper", "lower"] | None = None,
    measure: Literal["z", "other"] | None = None,
    out: StorePath | None = None,
) -> ModelWriter:
    """Read a published model from its masks, for ``validate`` to apply.

    Parameters
    ----------
    positive
        The edges that are stronger with a higher outcome: a matrix of 0 and 1, as a file or an
        array. One triangle is enough.
    negative
        Likewise, the edges that are weaker.
    intercept
        With slope, the authors' line on the positive strength less the negative one.
    slope
        Without the line, a prediction is the strength itself, which can only rank people.
    summed
        What the authors' strength added up: each of the "edges" once, or the whole symmetric
        "matrix", which counts each twice and so doubles the slope.
    outcome
        A name for what the model predicts.
    positive_variable
        The positive mask's name, in a .mat or .npz file that holds several.
    negative_variable
        The negative mask's name there.
    edge_order
        For masks that are vectors: "upper" for NumPy's triu_indices, or "lower" for tril_indices.
    measure
        What the authors' edges were, if that is known. Data of the other kind are then refused.
    out
        The store to write. Without it the model stays in memory.

    Returns
    -------
    xarray.DataTree
        A model for ``validate``.

    Examples
    --------
    >>> import numpy as np
    >>> published = hpcpm.import_model(positive=np.eye(30, k=1), negative=np.eye(30, k=2))
    >>> data = hpcpm.simulate_connectomes(60, 30, outcomes="attention")
    >>> validated = hpcpm.validate(published, data, outcomes={"score": "attention"})
    """
    given = zip(SIGNS, (positive, negative), (positive_variable, negative_variable), strict=True)
    masks = {
        sign: _mask(source, sign, variable, edge_order)
        for sign, source, variable in given
        if source is not None
    }
    sizes = [nodes_in(len(mask)) or 0 for mask in masks.values()]
    if len(set(sizes)) > 1:
        raise InputError(f"The positive mask has {sizes[0]} nodes, and the negative {sizes[1]}.")
    empty = np.zeros_like(next(iter(masks.values())))
    up, down = (masks.get(sign, empty) for sign in SIGNS)
    if shared := np.sum(up & down):
        raise InputError(f"{shared:,} edges are in both masks. Each can have only one sign.")
    (edges,) = np.nonzero(up | down)
    gain = 1.0 if slope is None else slope * (2 if summed == "matrix" else 1)
    weights = np.column_stack([1.0 * up, -1.0 * down, gain * up - gain * down])[edges]
    model = xr.Dataset(
        {
            "intercept": (("edge_set", *results.MODEL), [[[[0.0, 0.0, intercept or 0.0]]]]),
            # Each edge is in the first edge set, outcome and level.
            "place": (("entry", "axis"), np.pad(edges[:, None], [(0, 0), (3, 0)])),
            "weight": (("entry", "network"), weights),
            "mean": ("entry", np.full(len(edges), np.nan)),
            # Only the authors' line is on the outcome's scale.
            "has_scale": ("network", [False, False, slope is not None]),
        },
        {"edge_set": list(EDGE_SETS[:1]), "outcome": [outcome]},
    )
    groups = {
        "model": model,
        "atlas": xr.Dataset(
            coords={"node": np.arange(1, sizes[0] + 1)}, attrs={"name": "", "measure": measure}
        ),
        "scores": xr.Dataset(
            {"base_rate": ("outcome", [np.nan])},
            {"outcome": [outcome], "level": [np.nan], "network": list(NETWORKS)},
        ),
    }
    about: dict[str, Any] = {"chosen_by": "threshold", "classes": {}, "codings": {}}
    labels = {"network": list(NETWORKS)}
    tree = results.as_tree([results.labelled(groups, Arm(PUBLISHED, ALL), labels, about)])
    tree.attrs["origin"] = PUBLISHED
    tree.attrs["options"] = {
        **{"model": PUBLISHED, "intercept": intercept, "slope": slope, "summed": summed},
        **{"confounds": [], "control": {}, "families": None, "sites": None},
    }
    return ModelWriter(tree, Path(out) if out else None)


def _mask(source: Any, sign: str, variable: str | None, order: str | None) -> np.ndarray:
    """(edge,) bool, in the order of a store's edges."""
    label = f"The {sign} mask"
    if isinstance(source, Path):
        label += f" in {source}"
        try:
            grid = read_grid(absolute(source), variable, lambda shape: len(set(shape)) == 1)
        except InputError as error:
            raise InputError(str(error).replace("`variable`", f"`{sign}_variable`")) from error
        source = grid.values
        if places := reordering(grid.column_names or [], grid.row_names or []):
            source = source[:, places]  # as for a connectome, the rows give the nodes' order
    values = numeric(np.asarray(source), label).squeeze().astype(float)
    if values.ndim == 1 and (nodes := nodes_in(len(values))):
        if order is None:
            raise InputError(f'{label} is a vector. Give edge_order="upper" or "lower".')
        vector, values = values, np.zeros((nodes, nodes))
        values[np.triu_indices(nodes, 1) if order == "upper" else np.tril_indices(nodes, -1)] = (
            vector
        )
    if values.ndim != 2 or len(values) != values.shape[1] or len(values) < 3:
        raise InputError(f"{label} should be a square matrix, but its shape is {values.shape}.")
    upper, lower = (side[np.triu_indices(len(values), 1)] for side in (values, values.T))
    # A triangle that wasn't filled may be empty, and a negative mask may be written with -1.
    filled = [side for side in (upper, lower) if np.nan_to_num(side).any()]
    if not filled:
        raise InputError(f"{label} has no edge.")
    found = np.unique(filled).tolist()
    if not (set(found) <= {0, 1} or (sign == "negative" and set(found) <= {0, -1})):
        raise InputError(f"{label} should hold only 0 and 1, but has {listing(found, 4)}.")
    if not np.array_equal(filled[0], filled[-1]):
        raise InputError(f"{label} isn't symmetric: its two triangles hold different edges.")
    return filled[0] != 0
