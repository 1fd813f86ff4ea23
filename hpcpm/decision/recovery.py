"""``recover``: simulate from each model, and fit them all."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from pydantic import Field

from hpcpm.calls import Options
from hpcpm.decision.blocks import SpanBlock, blocks_of
from hpcpm.decision.compiler.evaluation import to_natural
from hpcpm.decision.hierarchy.comparison import CRITERIA, Counts, criteria
from hpcpm.decision.hierarchy.em import Fit
from hpcpm.decision.hierarchy.population import Cohort, Population
from hpcpm.decision.hierarchy.posterior import posteriors
from hpcpm.decision.hierarchy.sampling.rounds import draw, in_this_process
from hpcpm.decision.model import Model, as_model, name_or_record
from hpcpm.decision.options import (
    Algorithm,
    Covariance,
    DrawCount,
    FitSettings,
    GivenModels,
)
from hpcpm.decision.plan import FEWEST_SUBJECTS
from hpcpm.decision.priors import as_pairs, fitted_populations, given_populations, population_record
from hpcpm.decision.sessions import worker_bytes
from hpcpm.decision.simulation import Moments, PlannedStudy, TrialCount
from hpcpm.decision.task import (
    GivenTask,
    about_environment,
    environment_hashes,
    planned_environment,
    usual_models,
)
from hpcpm.decision.tasks.environment import Environment
from hpcpm.engine.analysis import Analysis, Rehearsal, Run, analysis
from hpcpm.errors import InputError
from hpcpm.options import Count, Estimate, Seed
from hpcpm.stats.streams import generator
from hpcpm.store.frames import as_tree
from hpcpm.store.hashing import digest
from hpcpm.store.reading import FIT_KINDS, Result, StorePath, open_result
from hpcpm.store.results import Arrays

# Those of Onysk and Seriès (2020).
_USUAL_SIZES = {"subjects": 72, "trials": 150}
_NORMAL_95 = 1.959964
# Runs average out their chains' errors, so these stop early, and need only to have met.
_MOST_SWEEPS, _HIGHEST_RHAT = 1200, 1.2


def agents_of(
    options: Options, given: Sequence[str | Model] | None
) -> tuple[list[Model], list[Population], dict[str, int], Environment]:
    """The models to simulate, their populations, a study's usual size, and what they play."""
    if options.fit is None:
        models = [as_model(model) for model in given or usual_models(options.task)]
        populations = given_populations(models, options.population or {})
        return models, populations, _USUAL_SIZES, planned_environment(options.task, models)
    fit = open_result(options.fit, *FIT_KINDS)
    models, populations = fitted_populations(fit, given)
    sizes = {name: fit.attrs[name] for name in _USUAL_SIZES}
    return models, populations, sizes, planned_environment(options.task, models, fit)


def check_agents(options: Options, given: Sequence[str | Model] | None) -> None:
    if options.fit is None:
        agents_of(options, given)
    elif options.population is not None:
        raise InputError("Give a `fit` or a `population`, not both.")


def study_hashes(options: Options, plans: list[PlannedStudy]) -> dict[str, str]:
    """A fit is known by its populations. Without one, the options say all that is drawn from."""
    fitted = [] if options.fit is None else [population_record(plan.population) for plan in plans]
    return {"fitted populations": digest(fitted), **environment_hashes(plans[0].played)}


def first_same_version(options: Options, models: list[Model]) -> int:
    """The oldest version of the method that gives these studies the same numbers."""
    # Version 4 samples, and has new typical populations for our models, where the robust EM starts.
    is_named = any(isinstance(name_or_record(model), str) for model in models)
    uses_typical = options.algorithm == "robust" or options.fit is None
    if options.algorithm == "sampled" or (is_named and uses_typical):
        return 4
    # Version 3 compares models on the responses that all of them count.
    return 3 if any(model.may_skip_responses for model in models) else 2


@analysis(method_version=4, check_options=lambda options: check_agents(options, options.models))
def recover(
    fit: Result | None = None,
    *,
    models: GivenModels | None = None,
    task: GivenTask | None = None,
    population: Moments = None,
    runs: Annotated[Count, Field(ge=1, le=10_000)] = 10,
    subjects: Annotated[Count, Field(ge=FEWEST_SUBJECTS)] | None = None,
    trials: TrialCount | None = None,
    algorithm: Algorithm = "sampled",
    covariance: Covariance = "diagonal",
    draws: DrawCount = 500,
    seed: Seed = 0,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Simulate studies from each model and fit every model to them.

    Parameters
    ----------
    fit
        A result of ``fit``, for recovery after data: its models, populations and sizes.
    models
        Names or ``Model``s. By default the fit's, the task's, or else onysk2020, gillan2016 and
        daw2011.
    task
        A ``Task``, or a built-in one's name, alone or with its options. By default the fit's, as
        far as its trials showed it, or else the models' own.
    population
        With no fit: (mean, variance) on the fitting scale by parameter, in place of a model's own.
    runs
        How many studies are simulated from each model.
    subjects
        In each study. By default the fit's number, or else 72.
    trials
        For each subject. By default the fit's number, or else 150.
    algorithm
        "sampled", "robust" or "plain", as in ``fit``.
    covariance
        "full" lets the fitted parameters be correlated in the population.
    draws
        The fewest draws for each session's sampled evidence: 0 for none, or 50 and more.
    seed
        Fixes every random draw.
    out
        The store to write. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result whose main tables are ``parameters`` and ``confusion``.

    References
    ----------
    Wilson and Collins (2019), eLife 8, e49547.

    Examples
    --------
    >>> recovery = hpcpm.recover(models="onysk2020", runs=2, subjects=20, draws=0)
    >>> parameters = hpcpm.tables(recovery)["parameters"]
    """
    options = Options(**locals())
    chosen, populations, sizes, played = agents_of(options, options.models)
    groups = {"all": subjects or max(sizes["subjects"], FEWEST_SUBJECTS)}
    length, read = trials or sizes["trials"], [name for model in chosen for name in model.columns]
    plans = [
        PlannedStudy(*pair, groups, ["all"], length, environment=played, wanted=read).check()
        for pair in zip(chosen, populations, strict=True)
    ]
    return Analysis(
        study_hashes(options, plans),
        functools.partial(_estimate, options, plans),
        functools.partial(_compute, options, plans),
        rehearse=functools.partial(_rehearse, options, plans),
        unchanged_since=first_same_version(options, chosen),
        kept_as={
            "models": models and [name_or_record(model) for model in chosen],
            "population": population and as_pairs(chosen, population),
        },
    )


def _estimate(options: Options, plans: list[PlannedStudy]) -> Estimate:
    trials = plans[0].sessions * plans[0].trials
    return Estimate(f"{options.runs * len(plans) ** 2:,} fits", worker_bytes=worker_bytes(trials))


def _rehearse(options: Options, plans: list[PlannedStudy], rehearsal: Rehearsal) -> float:
    """One study of the first model stands for all."""
    timed = [plan.to_time() for plan in plans]
    inputs = timed, FitSettings.of(options)
    seconds = rehearsal.seconds(_recover_block, inputs, *blocks_of(0, 1, 1))
    return seconds * options.runs * len(plans) * plans[0].sessions / timed[0].sessions


def _compute(options: Options, plans: list[PlannedStudy], run: Run) -> xr.DataTree:
    blocks = [block for place in range(len(plans)) for block in blocks_of(place, options.runs, 1)]
    names, values, fits = [plan.model.name for plan in plans], [], []
    inputs = plans, FitSettings.of(options)
    for block, arrays in run.sweep("recovery", _recover_block, inputs, blocks):
        model, labels = plans[block.place].model, {"run": block.span.start + 1}
        each = np.repeat(list(model.parameters), len(arrays["true"]))
        columns = {name: arrays[name].T.ravel() for name in ("true", "estimate", "covered")}
        values.append(pd.DataFrame({"model": model.name, "parameter": each} | labels | columns))
        columns = {name: arrays[name] for name in (*CRITERIA, "converged", "responses", "refitted")}
        fits.append(pd.DataFrame({"simulated": model.name, "fitted": names} | labels | columns))
    tables = {"values": pd.concat(values), "fits": pd.concat(fits, ignore_index=True)}
    summaries = {
        "parameters": _parameters(tables["values"]),
        "confusion": _confusion(tables["fits"], CRITERIA if options.draws else CRITERIA[:2]),
    }
    return as_tree(
        summaries | tables,
        {},
        models=[plan.model.record() for plan in plans],
        populations=[population_record(plan.population) for plan in plans],
        from_fit=options.fit is not None,
        **about_environment(plans[0].played),
        subjects=plans[0].groups["all"],
        trials=plans[0].trials,
    )


def _recover_block(inputs: tuple[list[PlannedStudy], FitSettings], block: SpanBlock) -> Arrays:
    plans, settings = inputs
    truth, (run,) = plans[block.place].model, block.span
    random = generator(settings.seed, f"recovery of {truth.name}", run)
    study = plans[block.place].simulate(random)
    cohorts = [study.cohort(plan.model) for plan in plans]
    counts = Counts.of(cohorts)

    scores: list[dict[str, Any]] = []
    for place, cohort in enumerate(cohorts):
        is_refitted, compared = place in counts.restricted, counts.restricted.get(place, cohort)
        fit, sessions = _fitted(compared, settings, run)
        modes = None if settings.is_sampled else fit.modes
        posterior = posteriors(compared, fit.population, modes, settings.draws, settings.seed, run)
        evidence = posterior.nlml.sum(), posterior.nlml_sampled.sum()
        score = criteria(fit, settings.full, *evidence, counts.shared_trials.sum())
        scores.append(score | {"converged": fit.converged, "refitted": is_refitted})
        if place == block.place:  # its parameters are recovered from all that it counts
            fit, (estimates, lower, upper) = (
                _fitted(cohort, settings, run) if is_refitted else (fit, sessions)
            )
            scores[-1]["converged"] &= fit.converged
    return {
        "true": to_natural(truth, study.points)[0],
        "estimate": to_natural(truth, estimates)[0],
        "covered": (lower < study.points) & (study.points < upper),
        "responses": np.array(counts.shared_responses),
        **{name: np.array([score[name] for score in scores]) for name in scores[0]},
    }


def _fitted(cohort: Cohort, settings: FitSettings, run: int) -> tuple[Fit, Sequence[np.ndarray]]:
    """A fit, with each session's estimates and the ends of their intervals."""
    if settings.is_sampled:
        (draws,) = draw([settings.request(cohort, None, run)], in_this_process, _MOST_SWEEPS)
        rhat = max(summary.rhat.max() for summary in draws.summaries.values())
        return draws.fit._replace(converged=rhat <= _HIGHEST_RHAT), draws.sessions[:3]
    fit = settings.em(cohort)
    own = posteriors(cohort, fit.population, fit.modes, 0, settings.seed)
    reach = _NORMAL_95 * np.sqrt(own.variances)
    return fit, (own.points, own.points - reach, own.points + reach)


def _parameters(values: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (model, parameter), own in values.groupby(["model", "parameter"], sort=False):
        true, estimate = (
            own[name].to_numpy().reshape(own.run.max(), -1) for name in ("true", "estimate")
        )
        correlations = pd.DataFrame(true).corrwith(pd.DataFrame(estimate), axis=1)
        errors = estimate - true
        rows.append(
            {
                "model": model,
                "parameter": parameter,
                "r": correlations.mean(),
                "r_sd": correlations.std(),
                "bias": errors.mean(),
                "rmse": np.sqrt((errors**2).mean()),
                "coverage": own.covered.mean(),
            }
        )
    return pd.DataFrame(rows)


def _confusion(fits: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    tables = []
    for criterion in names:
        is_best = fits[criterion] == fits.groupby(["simulated", "run"])[criterion].transform("min")
        tied = is_best.groupby([fits.simulated, fits.run]).transform("sum")
        wins = (is_best / tied).where(fits.responses > 0)
        shares = wins.groupby([fits.simulated, fits.fitted], sort=False).mean()
        tables.append(
            shares.index.to_frame(index=False).assign(criterion=criterion, share=shares.to_numpy())
        )
    return pd.concat(tables, ignore_index=True)
