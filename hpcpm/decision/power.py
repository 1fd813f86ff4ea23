"""``power``: how many subjects and trials an effect needs, by simulating studies."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import xarray as xr
from distributed import Client
from pydantic import Field

from hpcpm.calls import Options
from hpcpm.decision.blocks import SpanBlock, blocks_of
from hpcpm.decision.hierarchy.formula_tests import FormulaTests
from hpcpm.decision.model import name_or_record
from hpcpm.decision.options import Algorithm, FitSettings, GivenModel
from hpcpm.decision.priors import as_pairs, population_record
from hpcpm.decision.recovery import agents_of, check_agents, first_same_version, study_hashes
from hpcpm.decision.sessions import worker_bytes
from hpcpm.decision.shuffle_blocks import Shuffling
from hpcpm.decision.simulation import (
    CONDITIONS,
    GROUPS,
    Correlation,
    Effects,
    Moments,
    PlannedStudy,
    TrialCount,
    shared_out,
)
from hpcpm.decision.task import GivenTask, about_environment, usual_models
from hpcpm.engine.analysis import Analysis, Rehearsal, Run, analysis
from hpcpm.errors import InputError
from hpcpm.options import Count, Distinct, Estimate, OneOrMore, Seed, read_as
from hpcpm.phenotypes.designs import build_design
from hpcpm.stats.streams import generator
from hpcpm.store.frames import as_tree, long_table
from hpcpm.store.reading import Result, StorePath
from hpcpm.store.results import Arrays

# Each study is shuffled only a few times, and all the studies of a size pool their shuffles.
_SHUFFLES = 10
_FEWEST_IN_THE_TAIL = 5  # of the pooled shuffles, or the critical value is mostly chance
_RESAMPLES = 500  # gives the standard error to about 3%
_SESSIONS_IN_A_BLOCK = 500  # about a second's work

_Sizes = OneOrMore, Distinct, Field(min_length=1)
_Subjects = Annotated[int | Sequence[int], read_as(list[Annotated[Count, Field(ge=8)]], *_Sizes)]
_TrialCounts = Annotated[int | Sequence[int], read_as(list[TrialCount], OneOrMore, Distinct)]
_Probability = Annotated[float, Field(gt=0, lt=1)]


def _check_options(options: Options) -> None:
    check_agents(options, [options.model or usual_models(options.task)[0]])
    if empty := [term for term, effect in options.effects.items() if not effect]:
        raise InputError(f"The effect of {empty[0]} names no parameter.")
    if options.alpha * options.runs * _SHUFFLES < _FEWEST_IN_THE_TAIL:
        raise InputError(
            f"A test at alpha = {options.alpha:g} needs at least "
            f"{np.ceil(_FEWEST_IN_THE_TAIL / options.alpha / _SHUFFLES):.0f} runs."
        )


@analysis(method_version=4, check_options=_check_options)
def power(
    fit: Result | None = None,
    *,
    effects: Annotated[Effects, Field(min_length=1)],
    subjects: _Subjects = (40, 80, 160),
    trials: _TrialCounts | None = None,
    model: GivenModel | None = None,
    task: GivenTask | None = None,
    population: Moments = None,
    conditions: Annotated[Count, Field(ge=1, le=2)] | None = None,
    correlation: Correlation = 0.7,
    runs: Annotated[Count, Field(ge=10, le=10_000)] = 200,
    alpha: _Probability = 0.05,
    target: _Probability = 0.8,
    algorithm: Algorithm = "sampled",
    seed: Seed = 0,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Give the chance that ``fit``'s permutation test finds an effect, at each size.

    Parameters
    ----------
    fit
        A result of ``fit``, whose population is used.
    effects
        By term and then parameter, on the fitting scale, as in ``{"group": {"beta_mb": -0.3}}``.
        Terms are made of group, condition and age.
    subjects
        Numbers of subjects to try, in two equal groups together.
    trials
        Numbers of trials a session to try. By default the fit's, or else 150.
    model
        A name or a ``Model``. By default the fit's first, the task's first, or else onysk2020.
    task
        A ``Task``, or a built-in one's name, alone or with its options. By default the fit's, as
        far as its trials showed it, or else the models' own.
    population
        With no fit: (mean, variance) on the fitting scale by parameter, in place of a model's own.
    conditions
        Sessions a subject. By default 2 if an effect is of condition, or else 1.
    correlation
        Of a subject's parameters between conditions.
    runs
        How many studies are simulated at each size.
    alpha
        The level of the test.
    target
        The power that is wanted.
    algorithm
        "sampled", "robust" or "plain", as in ``fit``.
    seed
        Fixes every random draw.
    out
        The store to write. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result whose tables are ``power`` and ``needed``.

    Examples
    --------
    >>> planned = hpcpm.power(effects={"group": {"rho": 1}}, subjects=20, trials=60, runs=10)
    >>> curves = hpcpm.tables(planned)["power"]
    """
    options = Options(**locals())
    given = model or (usual_models(options.task)[0] if fit is None else None)
    (chosen, *_), (drawn_from, *_), sizes, played = agents_of(options, [given] if given else None)
    names = list(CONDITIONS[: conditions or 1 + any("condition" in term for term in effects)])
    plans = [
        PlannedStudy(
            chosen,
            drawn_from,
            shared_out(size, GROUPS),
            names,
            length,
            effects,
            correlation,
            environment=played,
        ).check()
        for length in sorted(options.trials or [sizes["trials"]])
        for size in sorted(options.subjects)
    ]
    return Analysis(
        study_hashes(options, plans[:1]),
        functools.partial(_estimate, options, plans),
        functools.partial(_compute, options, plans),
        rehearse=functools.partial(_rehearse, options, plans),
        # Version 3 changed only how models are compared, and none are here.
        unchanged_since=2 if first_same_version(options, [chosen]) < 4 else 4,
        kept_as={
            "model": model and name_or_record(chosen),
            "population": population and as_pairs([chosen], population),
        },
    )


def _estimate(options: Options, plans: list[PlannedStudy]) -> Estimate:
    work = f"{options.runs:,} simulated studies at each of {len(plans)} size(s)"
    return Estimate(work, worker_bytes=worker_bytes(plans[-1].sessions * plans[-1].trials))


def _rehearse(options: Options, plans: list[PlannedStudy], rehearsal: Rehearsal) -> float:
    """Studies of the middle size stand for all, by their number of trials."""
    timed = plans[len(plans) // 2].to_time()
    inputs = [timed], FitSettings(options.algorithm, seed=options.seed)
    seconds = rehearsal.extrapolated(
        lambda runs: _power_block(inputs, *blocks_of(0, runs, runs)), options.runs
    )
    trials = sum(plan.sessions * plan.trials for plan in plans)
    return seconds * trials / (timed.sessions * timed.trials)


def _compute(options: Options, plans: list[PlannedStudy], run: Run) -> xr.DataTree:
    blocks = []
    for place, plan in enumerate(plans):
        blocks += blocks_of(place, options.runs, max(1, _SESSIONS_IN_A_BLOCK // plan.sessions))
    effects = [(term, *effect) for term, own in options.effects.items() for effect in own.items()]
    scores = np.empty((len(plans), options.runs, 1 + _SHUFFLES, len(effects)))
    unconverged = np.zeros((len(effects), len(plans)), int)
    inputs = plans, FitSettings(options.algorithm, seed=options.seed)
    for block, arrays in run.sweep("power", _power_block, inputs, blocks):
        scores[block.place, block.span] = arrays["scores"]
        unconverged[:, block.place] += arrays["unconverged"]
    model = plans[0].model
    shares = np.array(
        [
            [_power_and_error(own, options.alpha, options.seed) for own in each]
            for each in np.moveaxis(scores, 3, 0)
        ]
    )
    curves = long_table(
        [
            {"model": model.name, "parameter": parameter, "term": term, "effect": size}
            for term, parameter, size in effects
        ],
        [{"subjects": sum(plan.groups.values()), "trials": plan.trials} for plan in plans],
        {"power": shares[..., 0], "se": shares[..., 1], "unconverged": unconverged},
    )
    enough = curves.assign(
        subjects=curves.subjects.where(curves.power >= options.target), target=options.target
    )
    needed = enough.groupby(
        ["model", "parameter", "term", "effect", "trials", "target"], sort=False
    ).subjects.min()
    return as_tree(
        {"power": curves, "needed": needed.astype(float).reset_index()},
        {"null": xr.Dataset({"scores": (("size", "run", "shuffle", "effect"), scores)})},
        models=[model.record()],
        populations=[population_record(plans[0].population)],
        from_fit=options.fit is not None,
        **about_environment(plans[0].played),
        conditions=len(plans[0].conditions),
    )


def _power_and_error(scores: np.ndarray, alpha: float, seed: int) -> tuple[float, float]:
    """The share of studies that reject, from scores (run, 1 + shuffle), and its error.

    The error is from resampling whole studies, so it includes that of the pooled null.
    """
    # Each study's rank among all shuffles. A shuffle with no score counts against it.
    null = np.nan_to_num(scores[:, 1:], nan=np.inf).ravel()
    order = null.argsort()
    lower = null[order].searchsorted(np.nan_to_num(scores[:, 0]))

    def rejected(weights: np.ndarray) -> float:
        below = np.append(0, weights.repeat(_SHUFFLES)[order].cumsum())
        p = (1 + len(null) - below[lower]) / (1 + len(null))
        return weights @ (p <= alpha) / len(scores)

    even = np.ones(len(scores))
    resamples = generator(seed, "resamples").multinomial(len(even), even / len(even), _RESAMPLES)
    spread = float(np.std([rejected(weights) for weights in resamples]))
    # Near 0 and 1 resampling understates the error, so Agresti and Coull's is its floor.
    tempered = (rejected(even) * len(even) + 2) / (len(even) + 4)
    return rejected(even), max(spread, (tempered * (1 - tempered) / (len(even) + 4)) ** 0.5)


def _terms(plan: PlannedStudy) -> list[frozenset[str]]:
    """What a study would fit: group by condition, and each effect with the terms inside it."""
    largest = [
        ["group", "condition"][: len(plan.conditions)],
        *(term.split(":") for term in plan.effects),
    ]
    inside = (
        part
        for term in largest
        for count in range(len(term))
        for part in itertools.combinations(term, count + 1)
    )
    return list(dict.fromkeys(map(frozenset, inside)))


def _power_block(inputs: tuple[list[PlannedStudy], FitSettings], block: SpanBlock) -> Arrays:
    plans, settings = inputs
    plan, scores, converged = plans[block.place], [], []
    terms = _terms(plan)
    for run in block.span:
        index = plan.sessions, plan.trials, run
        study = plan.simulate(generator(settings.seed, "power", *index))
        tests = FormulaTests(build_design(study.table, (tuple(sorted(term)) for term in terms)))
        cohort = replace(study.cohort(plan.model), bounds=tests.design.bounds)
        shuffling = Shuffling.of(tests, settings, *index)
        fit_baseline = functools.cache(functools.partial(shuffling.fit_baseline, cohort))
        for term, effect in plan.effects.items():
            scheme = terms.index(frozenset(term.split(":")))
            baseline = fit_baseline(shuffling.baseline_of(scheme))
            null = shuffling.statistics(cohort, baseline, scheme, range(1 + _SHUFFLES))
            scores += [null.scores[:, 0, plan.model.place_of(parameter)] for parameter in effect]
            converged += [null.converged[:, 0]] * len(effect)
    shape = len(block.span), -1, 1 + _SHUFFLES  # the second axis is the effect
    return {
        "scores": np.reshape(scores, shape).mT,
        "unconverged": (~np.reshape(converged, shape)).sum(axis=(0, 2)),
    }
