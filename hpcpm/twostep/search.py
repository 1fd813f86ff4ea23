"""Looking for each unit's other modes, from starts spread over its prior."""

import functools
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hpcpm.stats.streams import generator
from hpcpm.twostep.hierarchy import Cohort, Modes, Population, Prior
from hpcpm.twostep.kernels import terms_at
from hpcpm.twostep.newton import descend

#: A search holds a copy of its sessions for every start. This many stay in the cache.
UNITS_IN_A_SEARCH = 128
_STARTS = 8
# Under a flat prior, too, starts must be where the likelihood has a slope.
_WIDEST_SPREAD = 1.5
# A gain in nats that is more than two searches for one mode would differ by.
_REAL_GAIN = 0.01


class Found(NamedTuple):
    """Where searches ended. The first axis is the start, and start 0 is the given modes."""

    points: np.ndarray  # (start, session, parameter)
    terms: np.ndarray  # (start, session, term)
    objectives: np.ndarray  # (start, unit)
    settled: np.ndarray  # (start, unit)

    def best(self, sizes: np.ndarray) -> tuple[Modes, np.ndarray]:
        """Each unit's highest mode, and the start that found it."""
        gains = self.objectives[0] - self.objectives.min(axis=0)
        starts = np.where(gains > _REAL_GAIN, self.objectives.argmin(axis=0), 0)
        picked = starts.repeat(sizes), np.arange(sizes.sum())
        return Modes(self.points[picked], self.terms[picked]), starts


def settle(cohort: Cohort, prior: Prior, modes: Modes) -> tuple[np.ndarray, np.ndarray]:
    """Move ``modes`` to the nearest ones. Returns each unit's objective, and if it came to rest."""
    units = len(prior.bounds) - 1
    objectives, settled = np.empty(units), np.empty(units, bool)
    descend(cohort.likelihood(), cohort.sessions, prior, modes, objectives, settled)
    return objectives, settled


@functools.cache
def _offsets(scales: tuple[str, ...]) -> np.ndarray:
    """A Latin hypercube, in SDs. Modes differ most in their rates, so those spread further."""
    quantiles = [NormalDist().inv_cdf((start + 0.5) / _STARTS) for start in range(_STARTS)]
    random = generator(0, "starts")
    spreads = [1.5 if scale in ("probit", "logit") else 0.75 for scale in scales]
    return np.column_stack([spread * random.permutation(quantiles) for spread in spreads])


def search(cohort: Cohort, population: Population, modes: Modes) -> Found:
    """Descend from the given modes, and from other starts."""
    prior, count = population.prior_for(cohort), len(cohort.sessions)
    spread = np.sqrt(population.covariances.sum(axis=0).diagonal()).clip(max=_WIDEST_SPREAD)
    fresh = prior.means + (_offsets(tuple(cohort.model.parameters.values())) * spread)[:, None]
    starts = [modes.points[None], fresh]
    if count > cohort.units:  # one of a subject's sessions may be stuck alone
        odd = (np.arange(count) - cohort.bounds[:-1].repeat(cohort.sizes))[:, None] % 2 == 1
        starts += [np.where(odd, fresh, modes.points), np.where(odd, modes.points, fresh)]
    points = np.concatenate(starts)
    copies, flat = len(points), points.reshape(-1, points.shape[2])
    bounds = np.append(0, np.tile(cohort.sizes, copies).cumsum())
    repeated = replace(cohort, sessions=np.tile(cohort.sessions, copies), bounds=bounds)
    prior = prior._replace(bounds=bounds, means=np.tile(prior.means, (copies, 1)))
    terms = terms_at(cohort.likelihood(), repeated.sessions, flat, True)
    objectives, settled = settle(repeated, prior, Modes(flat, terms))
    return Found(
        points,
        terms.reshape(copies, count, -1),
        objectives.reshape(copies, -1),
        settled.reshape(copies, -1),
    )
