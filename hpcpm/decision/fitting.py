"""``fit``: fitting models to trials, comparing them, and testing groups and conditions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import xarray as xr
from distributed import Client

from hpcpm.calls import Options
from hpcpm.decision.options import (
    Algorithm,
    Covariance,
    DrawCount,
    Fixed,
    GivenModels,
    HyperpriorsOption,
)
from hpcpm.decision.predictions.trials import tables_with_trials
from hpcpm.decision.sessions import ExclusionsOption
from hpcpm.decision.study_fit import StudyFit, algorithm_of, models_and_priors
from hpcpm.decision.task import GivenTask
from hpcpm.engine.analysis import Analysis, analysis, variant_of
from hpcpm.errors import InputError
from hpcpm.options import Names, Permutations, Seed, read_as
from hpcpm.store.reading import Data, Result, StorePath


def _check_options(options: Options) -> None:
    if options.prior is not None and (options.formula is not None or options.by):
        raise InputError(
            "A fixed `prior` leaves nothing for `formula` or `by` to fit. Give one or the other."
        )
    if options.hyperpriors and (options.prior is not None or algorithm_of(options) != "sampled"):
        raise InputError(
            "`hyperpriors` are for a population that is sampled, which it isn't with `prior`, "
            "`by` or another `algorithm`."
        )
    if options.fixed and isinstance(options.prior, xr.DataTree | Path):
        raise InputError("An earlier fit's models hold what they held there, so leave out `fixed`.")
    if not isinstance(options.prior, Path):  # which an earlier step of a job may yet write
        models_and_priors(options)


@analysis(method_version=4, tables=tables_with_trials, check_options=_check_options)
def fit(
    data: Data,
    models: GivenModels,
    *,
    task: GivenTask | None = None,
    formula: str | None = None,
    by: Names | None = None,
    prior: Literal["flat"] | Result | Mapping[str, Any] | None = None,
    algorithm: Algorithm = "sampled",
    covariance: Covariance = "diagonal",
    hyperpriors: HyperpriorsOption | None = None,
    fixed: Fixed | None = None,
    draws: DrawCount = 500,
    permutations: Permutations = 1000,
    exclude: Annotated[
        Literal["paper"] | Mapping[str, Any] | None, read_as(ExclusionsOption)
    ] = None,
    where: str | None = None,
    seed: Seed = 0,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Fit hierarchical models of a decision task, and test groups and conditions.

    Parameters
    ----------
    data
        Trials: a store's path, or its Dataset.
    models
        Built-in models' names, such as "onysk2020" or "igt_orl", or a ``Model`` of your own.
        Several are compared on the responses that all of them count.
    task
        What agents play in the predictive checks: a ``Task``. By default it is a built-in task, as
        far as the trials show it. With neither, nothing is simulated.
    formula
        Terms to put in the prior and test by permutation, such as "group * condition + age".
        With ``by``, the terms of the larger mixed model.
    by
        Columns whose every combination gets a population of its own, which is fitted by the EM.
    prior
        Fixes the population: an earlier fit, (mean, variance) by parameter, or "flat".
    algorithm
        "sampled" draws from the exact posterior. The others use Laplace's approximation, which
        is biased: "plain" is the textbook EM, and "robust" adds restarts and Fisher scoring.
    covariance
        "full" lets parameters be correlated in the population.
    hyperpriors
        By parameter, as in ``{"alpha": {"mean": (0, 1), "sd": 0.2}}``: the mean and SD of its
        population mean's normal prior, and the scale of its population SD's half-normal one.
    fixed
        Holds parameters at values on their natural scale, as in ``{"lambda": 1}``.
    draws
        The fewest draws for each session's sampled evidence: 0 for none, or 50 and more.
    permutations
        Shuffles of each term. Raising it extends a finished result.
    exclude
        Leaves subjects out, by the rules ``missed``, ``reward_sd``, ``same_choice`` and ``rules``.
        "paper" stands for those of Onysk and Seriès (2020).
    where
        A pandas query that picks sessions, such as "age >= 18".
    seed
        Fixes every random draw.
    out
        The store to write. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result for ``tables``, ``report``, ``recover`` and ``power``. ArviZ reads a sampled
        fit's draws from its group ``posterior``.

    References
    ----------
    Huys et al. (2011), PLoS Computational Biology 7, e1002028, for the EM and the integrated BIC.
    Rigoux et al. (2014), NeuroImage 84, 971-985, for models as a random effect of subjects.

    Examples
    --------
    >>> trials = hpcpm.simulate_trials(20, 100, conditions=1, task="prl")
    >>> fit = hpcpm.fit(trials, "prl_rp", formula="group", permutations=19)
    >>> effects = hpcpm.tables(fit)["effects"]
    """
    return StudyFit(Options(**locals())).analysis()


fit_twostep = variant_of(
    fit,
    "fit_twostep",
    "Fit hierarchical models of the two-step task. This is ``fit``, with a default model.",
    ">>> fit = hpcpm.fit_twostep(hpcpm.simulate_trials(20, 100, conditions=1))",
    models=("onysk2020",),
)
