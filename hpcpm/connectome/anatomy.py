"""Where the edges lie: the atlas, consensus sets, node degree, and counts by region."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.connectome.prediction.networks import (
    COMPONENTS,
    CONSENSUS_PERCENTS,
    NETWORKS,
    SIGNS,
    STRONGEST_PERCENT,
    consensus,
)
from hpcpm.errors import InputError
from hpcpm.stats.pvalues import familywise_p

_TOP_NODES, _FEWEST_STRONGEST = 10, 10
_SAME_PLACE_MM = 2.0
_NODE_COLUMNS = ("name", "network", "side", "lobe", "brodmann", "x", "y", "z")
# `network` is the sign of a CPM network, so the atlas's own needs another name.
_RENAMED = {"network": "canonical_network"}
_REGIONS = {"lobes": "lobe", "networks": "canonical_network"}

Columns = dict[str, Any]


def atlas_of(data: xr.Dataset) -> xr.Dataset:
    along_node = [name for name, variable in data.data_vars.items() if variable.dims == ("node",)]
    atlas = xr.Dataset(
        {name: data[name] for name in sorted(map(str, along_node))}, {"node": data["node"]}
    )
    return atlas.assign_attrs(name=data.attrs.get("atlas") or "", measure=data.attrs["measure"])


def refuse_other_atlas(old: xr.Dataset, new: xr.Dataset) -> None:
    def both_have(*names: str) -> bool:
        return all(name in old and name in new for name in names)

    if old.attrs["measure"] not in (None, new.attrs["measure"]):
        raise InputError(
            f"The model's edges are of measure {old.attrs['measure']!r}, "
            f"but these are of {new.attrs['measure']!r}."
        )
    if old.sizes["node"] != new.sizes["node"]:
        difference = f"{new.sizes['node']} nodes, and the model's has {old.sizes['node']}"
    elif both_have(*(axes := ("node_x", "node_y", "node_z"))):
        apart = np.abs([old[axis].values - new[axis].values for axis in axes]) > _SAME_PLACE_MM
        difference = f"{apart.any(axis=0).sum()} nodes in other places" if apart.any() else ""
    elif both_have("node_name"):
        renamed = np.sum(old["node_name"].values != new["node_name"].values)
        difference = f"{renamed} nodes with other names" if renamed else ""
    else:
        names = old.attrs["name"], new.attrs["name"]
        differ = all(names) and names[0] != names[1]
        difference = f"the name {names[1]!r}, and the model's is {names[0]!r}" if differ else ""
    if difference:
        raise InputError(f"These data use another atlas: it has {difference}.")


def _node_table(atlas: xr.Dataset) -> pd.DataFrame:
    known = {
        _RENAMED.get(c, c): atlas[f"node_{c}"].values for c in _NODE_COLUMNS if f"node_{c}" in atlas
    }
    return pd.DataFrame({"node": atlas["node"].values, **known})


def _ends(atlas: xr.Dataset, edges: np.ndarray) -> dict[str, np.ndarray]:
    ends = np.array(np.triu_indices(atlas.sizes["node"], 1))[:, edges]
    numbers = atlas["node"].values
    names = atlas["node_name"].values if "node_name" in atlas else np.full(len(numbers), "", object)
    return dict(
        zip(("node_1", "node_2", "name_1", "name_2"), (*numbers[ends], *names[ends]), strict=True)
    )


def _final_entries(model: xr.Dataset) -> pd.DataFrame:
    """The whole model's edges, as selected in the whole sample."""
    entries = model.isel(entry=model["place"].values[:, 0] == 0)
    _, outcome, level, edge = entries["place"].values.T
    return pd.DataFrame(
        {
            "outcome": model["outcome"].values[outcome],
            "level": model["level"].values[level],
            "edge": edge,
            "weight": entries["weight"].values[:, -1],
            "haufe": entries["haufe"].values,
        }
    )


def _is_strongest(haufe: np.ndarray) -> np.ndarray:
    count = max(round(len(haufe) * STRONGEST_PERCENT / 100), _FEWEST_STRONGEST)
    return (np.argsort(np.argsort(-np.abs(haufe), kind="stable")) < count) & (haufe != 0)


def weights_table(model: xr.Dataset, atlases: Mapping[str, xr.Dataset]) -> pd.DataFrame:
    """``atlases`` are those of the model's connectomes, whose edges follow one another."""
    entries, parts, first = _final_entries(model), [], 0
    if model.attrs.get("standardised"):
        by_outcome = entries.groupby("outcome")["haufe"]
        entries["strongest"] = by_outcome.transform(lambda own: _is_strongest(own.to_numpy()))
    for name, atlas in atlases.items():
        count = atlas.sizes["node"] * (atlas.sizes["node"] - 1) // 2
        own = entries[entries["edge"].between(first, first + count - 1)]
        ends = {"edge_of": name} if len(atlases) > 1 else {}
        labels = own[["outcome", "level"]].assign(**ends, **_ends(atlas, own["edge"] - first))
        parts.append(labels.join(own.loc[:, "weight":]))
        first += count
    return pd.concat(parts).sort_index()


#: A set of edges: its labels, and whether each edge is in it.
EdgeSet = tuple[Columns, np.ndarray]


def _consensus_sets(edges: xr.Dataset) -> Iterator[tuple[Columns, np.ndarray, np.ndarray]]:
    """One outcome's networks, with each edge's share of the fits and the consensus it reaches."""
    fits = edges["fits"].item()
    for level, signed in zip(edges["level"].values, edges["times_selected"].values, strict=True):
        for network, counts in zip(NETWORKS, (*signed, signed.max(axis=0)), strict=True):
            reached = np.max([p * consensus(counts, fits, p) for p in CONSENSUS_PERCENTS], 0)
            labels = {"outcome": edges["outcome"].item(), "level": level, "network": network}
            yield labels, counts / fits, reached


def _strongest_sets(entries: pd.DataFrame, edges: int) -> Iterator[EdgeSet]:
    """A model of all edges has no consensus, so its largest Haufe weights stand for it."""
    signs = np.zeros(edges)
    signs[entries["edge"]] = np.sign(haufe := entries["haufe"].to_numpy()) * _is_strongest(haufe)
    labels = {"outcome": entries["outcome"].iloc[0], "level": np.nan}
    for network, members in zip(NETWORKS, (signs > 0, signs < 0, signs != 0), strict=True):
        yield labels | {"network": network, "consensus": np.nan}, members


def anatomy_tables(
    edges: xr.Dataset, model: xr.Dataset, atlas: xr.Dataset
) -> dict[str, pd.DataFrame]:
    nodes, ends = _node_table(atlas), np.array(np.triu_indices(atlas.sizes["node"], 1))
    regions = {name: column for name, column in _REGIONS.items() if column in nodes}
    entries = None if "times_selected" in edges else _final_entries(model).groupby("outcome")
    parts: dict[str, list[Columns]] = defaultdict(list)
    for outcome in edges["outcome"].values:
        own = edges.sel(outcome=outcome)
        sets: list[EdgeSet] = []
        if entries is not None:
            sets += _strongest_sets(entries.get_group(outcome), ends.shape[1])
        else:
            for labels, shares, reached in _consensus_sets(own):
                for percent in CONSENSUS_PERCENTS:
                    row, members = labels | {"consensus": percent}, reached >= percent
                    sets.append((row, members))
                    parts["consensus"].append(row | {"edges": np.array([members.sum()])})
                if labels["network"] in SIGNS:
                    kept = np.flatnonzero(reached)
                    found = {"share": shares[kept], "consensus": reached[kept]}
                    parts["consensus_edges"].append(labels | _ends(atlas, kept) | found)
        usable = ends[:, own["usable"].values]
        counters = {name: _PairCounter(nodes[column], usable) for name, column in regions.items()}
        for row, members in sets:
            parts["degree"].append(row | _degree(nodes, ends[:, members]))
            if row["network"] in SIGNS:
                for name, counter in counters.items():
                    parts[name].append(row | counter.count(ends[:, members]))
    order = ("consensus", "degree", *regions, "consensus_edges")
    tables = {name: _stacked(parts[name]) for name in order if name in parts}
    tables |= {name: _with_difference(tables[name]) for name in regions}
    top_nodes = tables["degree"][tables["degree"]["rank"] <= _TOP_NODES]
    return tables | {"top_nodes": top_nodes.copy(), "nodes": nodes}


def _stacked(parts: list[Columns]) -> pd.DataFrame:
    """Each part has arrays of one length, and labels that hold for all of its rows."""
    columns = zip(*(np.broadcast_arrays(*part.values()) for part in parts), strict=True)
    return pd.DataFrame(dict(zip(parts[0], map(np.concatenate, columns), strict=True)))


def _with_difference(counts: pd.DataFrame) -> pd.DataFrame:
    """Give the rows of both signs the positive edges less the negative ones."""
    positive, negative = (counts["network"] == sign for sign in SIGNS)
    difference = np.empty(len(counts), int)
    edges = counts["edges"].to_numpy()
    difference[positive] = difference[negative] = edges[positive] - edges[negative]
    return counts.assign(difference=difference, difference_share=difference / counts["possible"])


def _degree(nodes: pd.DataFrame, ends: np.ndarray) -> dict[str, np.ndarray]:
    """The nodes with any edge, the best connected first."""
    degree = np.bincount(ends.ravel(), minlength=len(nodes))
    order = np.argsort(-degree, kind="stable")[: np.count_nonzero(degree)]
    described = {name: column.to_numpy()[order] for name, column in nodes.items()}
    return {"rank": np.arange(1, len(order) + 1), "degree": degree[order], **described}


class _PairCounter:
    """Counts edges within and between regions, raw and as a share of the usable ones."""

    def __init__(self, region_of: pd.Series, usable: np.ndarray) -> None:
        self._codes, self._names = pd.factorize(region_of.replace("", "unlabelled"), sort=True)
        self._pairs = np.triu_indices(len(self._names))
        self._possible = self._tally(usable)

    def _tally(self, ends: np.ndarray) -> np.ndarray:
        size, (first, second) = len(self._names), self._codes[ends]
        pairs = np.minimum(first, second) * size + np.maximum(first, second)
        return np.bincount(pairs, minlength=size**2).reshape(size, size)[self._pairs]

    def count(self, ends: np.ndarray) -> dict[str, np.ndarray]:
        edges = self._tally(ends)
        return {
            "region_1": self._names.to_numpy()[self._pairs[0]],
            "region_2": self._names.to_numpy()[self._pairs[1]],
            "edges": edges,
            "possible": self._possible,
            "share": edges / np.where(self._possible > 0, self._possible, np.nan),
        }


def edge_test_tables(tests: xr.Dataset, atlas: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Both kinds of p are corrected over the edges or the components of one outcome."""
    parts = defaultdict(list)
    for outcome in tests["outcome"].values:
        own = tests.sel(outcome=outcome)
        r, kinds = own["r"].values, [kind for kind in COMPONENTS if kind in own]
        order = np.argsort(-np.abs(r), kind="stable")[: np.isfinite(r).sum()]
        p = familywise_p(np.abs(r[order]), own["null_largest_r"].values)
        columns = {"r": r[order], "p_fwer": p} | {kind: own[kind].values[order] for kind in kinds}
        parts["edge_tests"].append(
            pd.DataFrame({"outcome": outcome, **_ends(atlas, order), **columns})
        )
        for kind in kinds:
            sizes = np.bincount(own[kind].values)[1:]
            columns = {kind: np.arange(1, len(sizes) + 1)}
            if kind != COMPONENTS[0]:
                is_negative = np.bincount(own[kind].values, r < 0)[1:] > 0
                columns["sign"] = np.array(SIGNS, object)[is_negative.astype(int)]
            p = familywise_p(sizes.astype(float), own[f"null_largest_{kind}"].values)
            columns |= {"edges": sizes, "p_fwer": p}
            parts[f"{kind}s"].append(pd.DataFrame({"outcome": outcome, **columns}))
    return {name: pd.concat(tables) for name, tables in parts.items()}
