"""The variables of each kind of data, declared once. Any others are a task's or the user's."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.errors import InputError, listing

_DTYPE_KINDS = {"numbers": "fiu", "whole numbers": "iu", "codes": "fiub", "text": "OUTiu"}


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    holds: str
    meaning: str
    is_required: bool = False
    options: int = 0  # how many codes there are, from 0


_LEFT_OUT = {
    "left_out_id": Variable(("left_out",), "text", "Who was left out."),
    "left_out_reason": Variable(("left_out",), "text", "Why."),
}
BY_TRIAL = ("session", "trial")
SCHEMAS = {
    "connectomes": {
        "connectivity": Variable(("subject", "edge"), "numbers", "NaN where missing.", True),
        "subject": Variable(("subject",), "text", "Ids, sorted."),
        "node": Variable(("node",), "whole numbers", "From 1."),
        "node_name": Variable(("node",), "text", "From the atlas, or else from the files."),
        "node_network": Variable(("node",), "text", "The canonical network."),
        "node_lobe": Variable(("node",), "text", "The lobe."),
        "node_side": Variable(("node",), "text", "left, right or empty."),
        "node_brodmann": Variable(("node",), "text", "The Brodmann area's number."),
        **{f"node_{axis}": Variable(("node",), "numbers", "In mm.") for axis in "xyz"},
        "flat_node_id": Variable(("flat_node",), "text", "Who has a flat or empty node."),
        **_LEFT_OUT,
    },
    "trials": {
        "trial": Variable(("trial",), "whole numbers", "From 1."),
        "subject": Variable(("session",), "text", "Ids, sorted.", True),
        "condition": Variable(("session",), "text", "'all' where there is none."),
        "length": Variable(("session",), "whole numbers", "Later trials are padding."),
        **_LEFT_OUT,
    },
}


def reserved_names(kind: str) -> set[str]:
    """The names that a user's column can't have."""
    return {name for key, variable in SCHEMAS[kind].items() for name in (key, *variable.dims)}


def conformed(dataset: xr.Dataset, kind: str) -> xr.Dataset:
    """Check a Dataset that was built or changed by hand, and fill in what it may leave out."""
    complete = _complete_trials if kind == "trials" else _complete_connectomes
    return _with_plain_columns(complete(as_declared(dataset, kind, SCHEMAS[kind])), kind)


def as_declared(dataset: xr.Dataset, kind: str, variables: Mapping[str, Variable]) -> xr.Dataset:
    """Check these variables, and give each its declared type and order of dimensions."""
    changed = {}
    for name, declared in variables.items():
        shape = f"{name}({', '.join(declared.dims)})"
        if name not in dataset.variables:
            if declared.is_required:
                raise InputError(
                    f"A Dataset of {kind} needs {shape}. This one has {listing(dataset.variables)}."
                )
            continue
        variable = dataset.variables[name]
        if set(variable.dims) != set(declared.dims) or (declared.is_required and not variable.size):
            raise InputError(f"A Dataset of {kind} needs {shape}, not {dict(variable.sizes)}.")
        if variable.dtype.kind not in _DTYPE_KINDS[declared.holds]:
            raise InputError(f"{name!r} should hold {declared.holds}, not {variable.dtype}.")
        if variable.dims != declared.dims:
            changed[name] = variable = variable.transpose(*declared.dims)
        if declared.holds == "codes":
            if (codes := _as_codes(name, variable, declared.options)) is not variable:
                changed[name] = codes
        elif declared.holds == "text" and not _is_text(variable.values):
            text = np.where(pd.isna(variable.values), "", variable.values.astype(str))
            changed[name] = xr.Variable(variable.dims, text.astype(object))
    return _assigned(dataset, changed)


def _assigned(dataset: xr.Dataset, variables: Mapping[Any, Any]) -> xr.Dataset:
    """Even with nothing to assign, xarray would take as long as all the checks."""
    return dataset.assign(variables) if variables else dataset


def _is_text(values: np.ndarray) -> bool:
    return values.dtype == object and all(isinstance(value, str) for value in values.flat)


def _as_codes(name: str, variable: xr.Variable, options: int) -> xr.Variable:
    values = np.nan_to_num(variable.values, nan=-1)
    if (wrong := (values < -1) | (values >= options) | (values != values.round())).any():
        codes = " or ".join(map(str, range(options)))
        raise InputError(
            f"{name!r} should be {codes}, or -1 for a miss, but it holds {values[wrong][0]}. "
            "import_trials reads other codings."
        )
    return variable if variable.dtype == np.int8 else variable.copy(data=values.astype(np.int8))


def _with_plain_columns(dataset: xr.Dataset, kind: str) -> xr.Dataset:
    """The user's columns as float64 with NaN, or as text with ""."""
    plain = {}
    for name, variable in dataset.variables.items():
        if name in reserved_names(kind) or not {"subject", "session"}.intersection(variable.dims):
            continue
        if "trial" in variable.dims and variable.dtype.kind in "biuf":
            continue  # it may be a task's, which declares its own type
        if variable.dtype == np.float64 or _is_text(values := np.asarray(variable.values)):
            continue
        cells = pd.Series(values.ravel()).convert_dtypes()
        if pd.api.types.is_numeric_dtype(cells):
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            values = cells.astype(str).fillna("").to_numpy(object)
        plain[name] = xr.Variable(variable.dims, values.reshape(variable.shape))
    return _assigned(dataset, plain)


def _refuse_repeats(keys: pd.Index, what: str) -> None:
    if keys.has_duplicates:
        raise InputError(f"The {what} {keys[keys.duplicated()][0]!r} is in the Dataset twice.")


def _complete_connectomes(dataset: xr.Dataset) -> xr.Dataset:
    subjects, edges = dataset["connectivity"].shape
    if "subject" not in dataset.variables:
        dataset = dataset.assign_coords(subject=np.array(row_ids(subjects), object))
    _refuse_repeats(pd.Index(dataset["subject"].values), "subject")
    if not pd.Index(dataset["subject"].values).is_monotonic_increasing:
        dataset = dataset.isel(subject=np.argsort(dataset["subject"].values))
    nodes = nodes_in(edges)
    if nodes is None or dataset.sizes.get("node", nodes) != nodes:
        expected = f"{dataset.sizes['node']} nodes" if "node" in dataset.sizes else "a matrix"
        raise InputError(
            f"`connectivity` has {edges:,} edges, which aren't the upper triangle of {expected}. "
            "To leave edges out, set them to NaN."
        )
    if "node" not in dataset.variables:
        dataset = dataset.assign_coords(node=np.arange(1, nodes + 1))
    if dataset["connectivity"].dtype != np.float32:
        dataset = dataset.assign(connectivity=dataset["connectivity"].astype(np.float32))
    return dataset.assign_attrs({"measure": "other", "notes": [], **dataset.attrs})


def _complete_trials(dataset: xr.Dataset) -> xr.Dataset:
    sessions, trials = (dataset.sizes.get(name, 0) for name in BY_TRIAL)
    defaults = {
        "condition": ("session", np.full(sessions, "all", object)),
        "length": ("session", np.full(sessions, trials)),
        "trial": ("trial", np.arange(1, trials + 1)),
    }
    dataset = _assigned(dataset, {k: v for k, v in defaults.items() if k not in dataset.variables})
    # A Dataset that was cut to fewer trials still has the old lengths.
    if (lengths := dataset.variables["length"].values).min() < 0 or lengths.max() > trials:
        dataset = dataset.assign(length=dataset["length"].clip(0, trials))
    labels = [dataset.variables[name].values for name in ("subject", "condition")]
    if not all(one < other for one, other in pairwise(zip(*labels, strict=True))):
        _refuse_repeats(keys := pd.MultiIndex.from_arrays(labels), "session")
        dataset = dataset.isel(session=keys.argsort())
    return dataset.assign_attrs({"notes": [], **dataset.attrs})


def nodes_in(edges: int) -> int | None:
    """The number of nodes that have this many edges, if any has."""
    nodes = round((1 + (1 + 8 * edges) ** 0.5) / 2)
    return nodes if nodes >= 3 and nodes * (nodes - 1) // 2 == edges else None


def row_ids(count: int) -> list[str]:
    """Ids for subjects who have none. They sort in order, and match no real id by chance."""
    return [f"row-{number:0{len(str(count))}}" for number in range(1, count + 1)]
