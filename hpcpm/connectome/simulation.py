"""Simulated studies with known effects."""

from typing import Annotated

import numpy as np
import xarray as xr
from pydantic import Field

from hpcpm.calls import Options, Work, call
from hpcpm.errors import InputError
from hpcpm.options import Count, Estimate, Names, Seed
from hpcpm.stats.streams import generator
from hpcpm.store.connectivity import AddEdges
from hpcpm.store.datasets import create_data
from hpcpm.store.folders import existing_label
from hpcpm.store.hashing import digest
from hpcpm.store.reading import StorePath, absolute
from hpcpm.store.schemas import reserved_names

_NETWORKS = ("Default mode", "Fronto-parietal", "Limbic", "Motor", "Salience", "Visual")
_LOBES = ("Prefrontal", "Motor strip", "Parietal", "Temporal", "Occipital")  # front to back
_COVARIATES = ("age", "sex", "bmi", "mean_fd", "site")
# Half of the brain's width, length and height, and its centre, in MNI millimetres.
_RADII, _CENTRE = np.array([60, 80, 52]), np.array([0, -18, 14])
_EDGE_SD, _SHARED_FACTORS, _SHARED_VARIANCE = 0.2, 8, 0.15
# These decide which draw goes where, so changing them changes a seed's data.
_SUBJECTS_AT_ONCE, _VALUES_AT_ONCE = 256, 2**24


def _check_options(options: Options) -> None:
    taken = {*reserved_names("connectomes"), *_COVARIATES, "planted", "outcome"}
    for name in options.outcomes:
        if name in taken or not name.isidentifier():
            raise InputError(f"A simulated outcome can't be named {name!r}.")


@call(xr.Dataset, check_options=_check_options)
def simulate_connectomes(
    subjects: Annotated[Count, Field(ge=2, le=100_000)] = 200,
    nodes: Annotated[Count, Field(ge=3, le=2_000)] = 100,
    *,
    outcomes: Annotated[Names, Field(min_length=1)] = "score",
    effect: Annotated[float, Field(ge=0, lt=1)] = 0.25,
    planted: Annotated[Count, Field(ge=0)] = 20,
    seed: Seed = 0,
    anatomy_seed: Annotated[Count, Field(ge=0)] = 0,
    out: StorePath | None = None,
) -> Work[xr.Dataset]:
    """Simulate connectomes, a made-up atlas, and outcomes that some edges follow.

    Parameters
    ----------
    subjects
        The number of subjects.
    nodes
        The number of nodes.
    outcomes
        The outcomes' names.
    effect
        A planted edge's correlation with its outcome. With 0 there is nothing to find.
    planted
        The edges of each sign that follow each outcome, if there is room for so many.
    seed
        Fixes the subjects. Change only this for a validation sample. Its ids are the same again,
        so `validate` notes that they are shared.
    anatomy_seed
        Fixes the planted edges and the mean connectome.
    out
        The store to write. Without it nothing is kept.

    Returns
    -------
    xarray.Dataset
        Like that of ``import_connectomes``. ``planted`` (outcome, edge) is 1 or -1 at the edges
        that follow each outcome. The columns age, sex, bmi, mean_fd and site are noise.

    Examples
    --------
    >>> data = hpcpm.simulate_connectomes(50, 20, outcomes=["mood", "sleep"], effect=0.4)
    """
    return _ConnectomeSimulation(**locals())


class _ConnectomeSimulation(Options):
    def check(self) -> Estimate:
        if self.out is not None:
            existing_label(absolute(self.out), "connectomes")
        edges = self.nodes * (self.nodes - 1) // 2
        return Estimate(f"{self.subjects:,} subjects x {edges:,} edges")

    def run(self) -> xr.Dataset:
        stamp = digest({name: value for name, value in vars(self).items() if name != "out"})
        return create_data("connectomes", self.out, self._build, stamp)

    def _build(self, add_edges: AddEdges) -> xr.Dataset:
        atlas = _atlas(self.nodes)
        network = np.arange(self.nodes) % len(_NETWORKS)
        ends = network[np.array(np.triu_indices(self.nodes, 1))]
        planted = self._plant(ends)
        anatomy = generator(self.anatomy_seed, "connectome")
        means = anatomy.normal(0.1 + 0.3 * (ends[0] == ends[1]), 0.1)
        loadings = anatomy.normal(size=(_SHARED_FACTORS, len(means)))
        loadings *= np.sqrt(_SHARED_VARIANCE) / np.linalg.norm(loadings, axis=0)
        noise_sd = _EDGE_SD * np.sqrt(1 - self.effect**2 * planted.any(axis=0))
        spreads = noise_sd * np.sqrt(1 - _SHARED_VARIANCE)
        patterns = np.vstack([noise_sd * loadings, _EDGE_SD * self.effect * planted])

        people = generator(self.seed, "phenotypes")
        scores = people.normal(size=(self.subjects, len(self.outcomes)))
        height = min(_SUBJECTS_AT_ONCE, _VALUES_AT_ONCE // len(means))
        buffer = np.empty((height, len(means)))
        for start in range(0, self.subjects, height):
            own = scores[start : start + height]
            draws = generator(self.seed, "edges", start)
            noise = draws.standard_normal(out=buffer[: len(own)])
            causes = np.hstack([draws.normal(size=(len(own), _SHARED_FACTORS)), own])
            noise *= spreads
            noise += causes @ patterns
            add_edges(np.add(noise, means, out=noise))

        columns = {
            **dict(zip(self.outcomes, scores.T, strict=True)),
            "age": people.uniform(18, 45, self.subjects).round(1),
            "sex": people.choice(["female", "male"], self.subjects).astype(object),
            "bmi": people.normal(23, 3, self.subjects).round(1),
            "mean_fd": people.lognormal(-2.4, 0.3, self.subjects).round(3),
            "site": people.choice(["A", "B", "C"], self.subjects).astype(object),
        }
        width = len(str(self.subjects))
        ids = [f"sim-{number:0{width}}" for number in range(1, self.subjects + 1)]
        return xr.Dataset(
            {name: ("subject", values) for name, values in columns.items()}
            | {name: ("node", values) for name, values in atlas.items()}
            | {"planted": (("outcome", "edge"), planted)},
            {
                "subject": np.array(ids, object),
                "node": np.arange(1, self.nodes + 1),
                "outcome": np.array(self.outcomes, object),
            },
            {"measure": "z", "atlas": f"simulated{self.nodes}", "notes": ["Simulated data."]},
        )

    def _plant(self, networks_at_ends: np.ndarray) -> np.ndarray:
        """Outcome k's positive edges lie in network k, and its negative ones join the next two."""
        planted = np.zeros((len(self.outcomes), networks_at_ends.shape[1]), np.int8)
        pairs = np.sort(networks_at_ends, axis=0).T
        for outcome in range(len(planted)):
            for sign, steps in ((1, [0, 0]), (-1, [1, 2])):
                pair = np.sort((outcome + np.array(steps)) % len(_NETWORKS))
                free = np.flatnonzero((pairs == pair).all(axis=1) & ~planted.any(axis=0))
                chosen = generator(self.anatomy_seed, "planted", outcome, sign + 1).permutation(
                    free
                )
                planted[outcome, chosen[: self.planted]] = sign
        return planted


def _atlas(nodes: int) -> dict[str, np.ndarray]:
    """Nodes scattered through a brain-sized ellipsoid, the first half of them on the right."""
    draws = generator(0, "atlas")
    directions = draws.normal(size=(nodes, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    x, y, z = (_CENTRE + _RADII * directions * draws.uniform(0.6, 1, (nodes, 1))).T
    is_right = np.arange(nodes) < nodes / 2
    front_to_back = np.argsort(np.argsort(-y)) * len(_LOBES) // nodes
    return {
        "node_name": np.array([f"node {number}" for number in range(1, nodes + 1)], object),
        "node_network": np.resize(np.array(_NETWORKS, object), nodes),
        "node_lobe": np.array(_LOBES, object)[front_to_back],
        "node_side": np.where(is_right, "right", "left").astype(object),
        "node_x": ((np.abs(x) + 3) * np.where(is_right, 1, -1)).round(1),
        "node_y": y.round(1),
        "node_z": z.round(1),
    }
