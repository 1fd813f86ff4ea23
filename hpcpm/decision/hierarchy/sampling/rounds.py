"""Two chains for each fit, run in rounds until they have enough effective draws.

One chain's round is a block. Its length and its random numbers follow from the seed and from the
rounds before it, so neither the cluster nor a restart can change the draws.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcpm.decision.hierarchy.population import Cohort, Population
from hpcpm.decision.hierarchy.sampling.chain import Sampler, Start
from hpcpm.decision.hierarchy.sampling.draws import Draws
from hpcpm.decision.hierarchy.sampling.hyperpriors import GivenPriors, Hyperpriors
from hpcpm.decision.hierarchy.sampling.state import State
from hpcpm.stats.streams import generator

CHAINS = 2
#: Of each chain, after its warm-up. The first round is enough for a well-measured model.
FIRST_SWEEPS, MOST_SWEEPS = 800, 20_000
#: Each chain keeps its sessions' points from this many sweeps, however long it runs.
KEPT_SWEEPS = 500
# A round aims past the estimated need, which is noisy, and multiplies the sweeps within limits.
_MARGIN, _LEAST_GROWTH, _MOST_GROWTH = 1.2, 1.25, 4

Arrays = dict[str, np.ndarray]
#: Runs a function of inputs and a block on each block, as an analysis's ``Run.sweep`` does.
BlockRunner = Callable[[str, Any, Any, Sequence[Any]], Iterable[tuple[Any, Arrays]]]


class Request(NamedTuple):
    """One posterior to be drawn."""

    cohort: Cohort
    full: bool
    hyperpriors: GivenPriors
    prior: Population | None  # if it is fixed
    seed: int
    study: tuple[int, ...] = ()  # tells apart studies that share the seed


class _Leg(NamedTuple):
    name: str
    place: int
    chain: int
    done: int  # sweeps before it
    sweeps: int


def in_this_process(
    name: str, work: Any, inputs: Any, blocks: Sequence[Any]
) -> Iterable[tuple[Any, Arrays]]:
    return ((block, work(inputs, block)) for block in blocks)


def draw(requests: list[Request], run_blocks: BlockRunner, most_sweeps: int) -> list[Draws]:
    drawn: dict[int, Draws] = {}
    ends: dict[tuple[int, int], Arrays] = {}
    wanted = dict.fromkeys(range(len(requests)), (0, FIRST_SWEEPS))
    for number in itertools.count(1):
        legs = [
            _Leg(f"{place}-{chain}", place, chain, *wanted[place])
            for place in wanted
            for chain in range(CHAINS)
        ]
        inputs = {place: requests[place] for place in wanted}, ends
        finished, ends = run_blocks(f"chains-{number}", _run_leg, inputs, legs), {}
        for place, pairs in itertools.groupby(finished, lambda pair: pair[0].place):
            chains = [arrays for _, arrays in pairs]
            drawn[place] = _joined(requests[place], drawn.get(place), chains)
            done = drawn[place].weights.shape[1]
            if drawn[place].fit.converged or done >= most_sweeps:
                del wanted[place]
                continue
            growth = np.clip(_MARGIN * drawn[place].needed_multiple, _LEAST_GROWTH, _MOST_GROWTH)
            wanted[place] = done, min(int(done * growth), most_sweeps) - done
            ends |= {(place, chain): arrays for chain, arrays in enumerate(chains)}
        if not wanted:
            break
    return [drawn[place] for place in range(len(requests))]


def _run_leg(inputs: tuple[dict[int, Request], dict[tuple[int, int], Arrays]], leg: _Leg) -> Arrays:
    request, end = inputs[0][leg.place], inputs[1].get((leg.place, leg.chain))
    cohort, held = request.cohort, request.prior is not None
    random = generator(request.seed, "chain", *request.study, leg.chain, leg.done)
    if end is None:
        start = Start.of(cohort) if request.prior is None else Start.under(cohort, request.prior)
        sampler = Sampler.of(cohort, start, request.full, request.hyperpriors)
        state = sampler.warmed_up(start, random, held)
    else:
        sampler = Sampler(cohort, Hyperpriors(*end["hyperpriors"]), request.full)
        state = State(*(end[name].copy() for name in State._fields))
    kept = max(1, KEPT_SWEEPS * leg.sweeps // (leg.done + leg.sweeps))
    sweeps = sampler.run(state, leg.sweeps, kept, random, held=held)
    return state._asdict() | {
        "hyperpriors": np.array(sampler.hyperpriors),
        "drawn_weights": sweeps.weights,
        "drawn_points": sweeps.points,
    }


def _joined(request: Request, earlier: Draws | None, chains: list[Arrays]) -> Draws:
    """Take a round's draws out of its chains' arrays, and put them after the earlier ones."""
    weights, points = (
        np.array([arrays.pop(name) for arrays in chains])
        for name in ("drawn_weights", "drawn_points")
    )
    if earlier is not None:
        kept = np.linspace(0, KEPT_SWEEPS - 1, KEPT_SWEEPS - points.shape[1]).astype(int)
        weights = np.concatenate([earlier.weights, weights], axis=1)
        points = np.concatenate([earlier.points[:, kept], points], axis=1)
    hyperpriors = Hyperpriors(*chains[0]["hyperpriors"]) if request.prior is None else None
    cohort = request.cohort
    return Draws(cohort.model, request.full, cohort.design.shape[1], hyperpriors, weights, points)
