"""The work of ``fit``: checking a study, fitting and testing it, and making its result."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.calls import Options
from hpcpm.console import logger, warn
from hpcpm.decision.blocks import fit_cohorts
from hpcpm.decision.effect_tables import effect_tables, joined_to_earlier, null_arrays
from hpcpm.decision.fit_tables import ModelFit, comparison_table
from hpcpm.decision.hierarchy.comparison import Counts
from hpcpm.decision.hierarchy.formula_tests import Null
from hpcpm.decision.hierarchy.population import Population
from hpcpm.decision.hierarchy.sampling.rounds import CHAINS, KEPT_SWEEPS
from hpcpm.decision.model import Model, as_model, name_or_record
from hpcpm.decision.options import FitSettings
from hpcpm.decision.plan import FitPlan
from hpcpm.decision.population_tables import posterior_group
from hpcpm.decision.predictions.trials import refuse_taken_names, trial_groups
from hpcpm.decision.priors import (
    as_pairs,
    check_parameters,
    fitted_populations,
    given_populations,
    holding,
    population_record,
)
from hpcpm.decision.sessions import Sessions, exclude, subjects_to_time, worker_bytes
from hpcpm.decision.shuffle_blocks import Shuffling, permute
from hpcpm.decision.summaries import labelled
from hpcpm.decision.task import check_task, stored_environment, study_environment
from hpcpm.decision.tasks.environment import Environment, UnplayableError
from hpcpm.engine.analysis import Analysis, Rehearsal, Run
from hpcpm.errors import ConvergenceWarning, DesignWarning, InputError
from hpcpm.options import Estimate
from hpcpm.store.filtering import only_subjects
from hpcpm.store.frames import as_tree
from hpcpm.store.hashing import digest
from hpcpm.store.reading import FIT_KINDS, open_result

_FIRST_TABLES = ("effects", "population", "models", "comparison", "estimates")
_TIMED_SHUFFLES = 24


def algorithm_of(options: Options) -> str:
    """Cells and maximum likelihood are never sampled."""
    has_no_sampler = options.by or isinstance(options.prior, str)
    return "robust" if options.algorithm == "sampled" and has_no_sampler else options.algorithm


def models_and_priors(options: Options) -> tuple[list[Model], list[Population]]:
    """There are no priors if populations are to be fitted."""
    if isinstance(options.prior, xr.DataTree | Path):
        return fitted_populations(open_result(options.prior, *FIT_KINDS), options.models)
    models = holding([as_model(model) for model in options.models], options.fixed)
    check_parameters(models, options.hyperpriors or {}, "hyperprior")
    if isinstance(options.prior, Mapping):
        return models, given_populations(models, options.prior, complete=True)
    return models, [Population.flat(model) for model in models if options.prior == "flat"]


class StudyFit:
    """A call's checked data, and its work."""

    def __init__(self, options: Options) -> None:
        self.options, self.is_flat = options, isinstance(options.prior, str)
        settings = FitSettings.of(options)._replace(
            algorithm=algorithm_of(options), hyperpriors=options.hyperpriors
        )
        self.settings = settings._replace(draws=0) if self.is_flat else settings  # no evidence
        sessions, self.left_out = exclude(Sessions.of(options.data, options.where), options.exclude)
        by_subject = settings.is_sampled and options.prior is None
        self.plan = FitPlan.of(sessions, options.formula, options.by or [], by_subject)
        self.models, self.priors = models_and_priors(options)
        if not self.priors:
            self.plan.require_subjects()
        repeats = sessions.table.subject.duplicated().any()
        if settings.algorithm == "plain" and self.plan.design and repeats:
            raise InputError(
                "The plain algorithm takes sessions to be independent, so it can't test a formula "
                "on subjects who have several. Use the default one, or pick a condition "
                "with `where`."
            )
        self.cohorts = [sessions.checked_cohort(model) for model in self.models]
        refuse_taken_names(self.models)
        check_task(options.task, sessions, self.models)
        self.counts = Counts.of(self.cohorts, sessions.complete)
        if not settings.is_sampled and (
            fault := self.plan.uneven_factor(self.counts.shared_trials)
        ):
            advice = "Put it in `formula`, with no `by` and the default `algorithm`."
            if options.by:
                raise InputError(f"{fault} {advice}")
            warn(f"{fault} {advice}", DesignWarning)

    @cached_property
    def played(self) -> Environment | UnplayableError:
        try:
            return study_environment(
                self.options.task, self.plan.sessions, self.models, self.settings.seed
            )
        except UnplayableError as error:
            return error

    def analysis(self) -> Analysis:
        plan, cohorts, prior = self.plan, self.cohorts, self.options.prior
        designs = [plan.design] if plan.design else getattr(plan.tests, "mixed", [])
        labels = plan.sessions.table[["subject", "condition", *plan.factors]]
        hashes = {
            "trials": digest(*(cohort.rows for cohort in cohorts), cohorts[0].lengths),
            "subjects": digest(
                labels.to_numpy(), self.left_out.to_numpy(), *(design.matrix for design in designs)
            ),
        }
        if not self.is_flat:
            hashes["prior"] = digest([population_record(prior) for prior in self.priors])
        idle = {"permutations": not plan.schemes, "algorithm": self.is_flat, "draws": self.is_flat}
        if isinstance(prior, xr.DataTree | Path):
            prior = None  # it is known by its hash alone
        elif isinstance(prior, Mapping):
            in_order = {name: prior[name] for model in self.models for name in model.parameters}
            prior = as_pairs(self.models, in_order)
        # An earlier fit's models hold their own parameters, and ours are kept as they were given.
        given = map(as_model, self.options.models) if self.options.fixed else self.models
        models, algorithm = [name_or_record(model) for model in given], self.settings.algorithm
        return Analysis(
            hashes,
            self.estimate,
            self.compute,
            rehearse=self.rehearse,
            idle_options=[name for name, is_idle in idle.items() if is_idle],
            kept_as={"models": models, "prior": prior, "algorithm": algorithm},
        )

    def estimate(self) -> Estimate:
        plan, permutations = self.plan, self.options.permutations
        sessions, refits = len(plan.sessions.table), plan.schemes * permutations
        parameters = sum(len(model.parameters) for model in self.models)
        cohorts = [*self.cohorts, *self.counts.restricted.values()]
        numbers = sum(cohort.rows.size for cohort in cohorts)
        if self.settings.is_sampled:  # the sessions' draws, and a copy
            numbers += 2 * CHAINS * KEPT_SWEEPS * sessions * parameters
        if plan.tests:  # the null is held three times over, on its way into the result
            numbers += 3 * permutations * len(plan.tests.scheme_of) * parameters
        work = f"{len(self.models)} model(s), {sessions:,} sessions in {len(plan.cells)} cell(s)"
        work += f", {refits:,} shuffles of each" * bool(refits)
        return Estimate(work, worker_bytes=worker_bytes(self.cohorts[0].lengths.sum(), numbers))

    def rehearse(self, rehearsal: Rehearsal) -> float:
        """Time the same call on some of the subjects, with a few shuffles."""
        earlier, rehearsal.earlier = rehearsal.earlier, None
        shuffles = self.options.permutations
        if earlier is not None and "null" in earlier:
            shuffles -= earlier["null"].sizes["shuffle"]
        subjects = self.plan.sessions.table.subject.drop_duplicates().to_numpy()
        count, few = subjects_to_time(len(subjects)), min(shuffles, _TIMED_SHUFFLES)
        given = vars(self.options) | {"permutations": few}
        while True:
            where = only_subjects(subjects, count, self.options.where)
            try:
                part = StudyFit(Options(**given | {"where": where}))
                break
            except InputError:  # so few may lack a level of a factor
                if count == len(subjects):
                    raise
                count = min(2 * count, len(subjects))
        seconds = rehearsal.seconds(part.compute, rehearsal)
        seconds += rehearsal.sweep_seconds["permutations"] * (shuffles - few) / (few + 1)
        return seconds * len(subjects) / count

    def compute(self, run: Run) -> xr.DataTree:
        (fits, refits), nulls = self._fits(run), self._nulls(run)
        compared = [refits.get(place, fit) for place, fit in enumerate(fits)]
        comparison = comparison_table(compared, self.counts.shared_responses)
        _warn_of_problems(fits, nulls, refits.values())
        populations = [] if self.is_flat else self.priors or [fit.pooled() for fit in fits]
        table = self.plan.sessions.table
        arrays = {"null": null_arrays(fits, nulls)} if nulls else {}
        if drawn := [fit.draws for fit in fits if fit.draws and not self.priors]:
            arrays["posterior"] = posterior_group(drawn, self.plan.design)
        checks, reasons = zip(
            *(fit.checks(self.played, self.settings.seed) for fit in fits), strict=True
        )
        environment, inputs = stored_environment(self.played)
        by_trial = {fit.model.name: fit.by_trial.columns for fit in fits}
        variables = self.plan.design.variables if self.plan.design else {}
        return as_tree(
            _tables(fits, nulls, checks, comparison, self.left_out),
            arrays | inputs | trial_groups(self.plan.sessions, by_trial),
            task=self.plan.sessions.task.name,
            environment=environment,
            not_simulated=[
                [f.model.name, why] for f, why in zip(fits, reasons, strict=True) if why
            ],
            between_subjects=[name for name, each in variables.items() if each.is_between],
            prior="flat" if self.is_flat else "fixed" if self.priors else "fitted",
            populations=[population_record(population) for population in populations],
            refitted=[fit.model.name for fit in refits.values()],
            factors=list(labelled(table, self.plan.factors)),
            subjects=table.subject.nunique(),
            sessions=len(table),
            trials=int(table.length.median()),
        )

    def _fits(self, run: Run) -> tuple[list[ModelFit], dict[int, ModelFit]]:
        """Each model's own fit; and by place, those that were held to the shared responses."""
        plan, restricted, models = self.plan, self.counts.restricted, len(self.models)
        cohorts = [plan.cohorts(cohort) for cohort in (*self.cohorts, *restricted.values())]
        priors = self.priors and self.priors + [self.priors[place] for place in restricted]
        trials = self.counts.trials + [self.counts.shared_trials] * len(restricted)
        every_cell = [cell for cells in cohorts for cell in cells]
        done = iter(fit_cohorts(run, every_cell, self.settings, priors))
        fits = [
            ModelFit(plan, cells, [next(done) for _ in cells], n, self.settings.full, self.is_flat)
            for cells, n in zip(cohorts, trials, strict=True)
        ]
        return fits[:models], dict(zip(restricted, fits[models:], strict=True))

    def _nulls(self, run: Run) -> list[Null]:
        plan, last = self.plan, self.options.permutations
        if not (plan.tests and plan.schemes and last):
            return []
        baselines = [plan.baseline(cohort) for cohort in self.cohorts]
        shuffling = Shuffling.of(plan.tests, self.settings)
        if run.earlier is None or "null" not in run.earlier:
            return permute(run, shuffling, baselines, range(last + 1))
        further = range(run.earlier["null"].sizes["shuffle"] + 1, last + 1)
        nulls = permute(run, shuffling, baselines, further)
        return [
            joined_to_earlier(null, model.name, run.earlier)
            for null, model in zip(nulls, self.models, strict=True)
        ]


def _tables(
    fits: list[ModelFit],
    nulls: list[Null],
    checks: Iterable[dict[str, pd.DataFrame]],
    comparison: pd.DataFrame,
    left_out: pd.DataFrame,
) -> dict[str, pd.DataFrame]:
    """Every model's tables, one under another, and those of the whole study."""
    each = [
        fit.tables(own) | effect_tables(fit, null)
        for fit, null, own in zip_longest(fits, nulls, checks)
    ]
    models, tables = [fit.model.name for fit in fits], {}
    for name in each[0]:
        for model, own in zip(models, each, strict=True):
            own[name].insert(0, "model", model)
        tables[name] = pd.concat(own[name] for own in each) if len(each) > 1 else each[0][name]
    tables |= {"comparison": comparison, "exclusions": left_out}
    reasons = np.array(list(dict.fromkeys(left_out.reason)), object)
    subjects = [left_out.subject[left_out.reason == reason].nunique() for reason in reasons]
    counts = {"reason": reasons, "subjects": np.array(subjects, int)}
    tables["exclusion_counts"] = pd.DataFrame(counts)
    first = [name for name in _FIRST_TABLES if len(tables[name])]
    return {name: tables[name] for name in (*first, *tables)}


def _warn_of_problems(fits: list[ModelFit], nulls: list[Null], refits: Iterable[ModelFit]) -> None:
    """Say what a user must know before reading the estimates, or the comparison of the refits."""
    named = [(fit.model.name, fit) for fit in fits]
    for model, fit in named + [(f"{fit.model.name} on shared responses", fit) for fit in refits]:
        for place, (population_fit, *_) in enumerate(fit.cell_fits):
            if not population_fit.converged or population_fit.collapsed.all(axis=0).any():
                name = ", ".join(filter(None, [model, fit.plan.cell_name(place)]))
                warn(f"{name}: {fit.evidence[place]['status']}.", ConvergenceWarning)
    if fits[0].plan.by and not fits[0].plan.tests:
        warn(
            "Nothing is tested: that takes a factor of two levels, and sessions in every cell.",
            DesignWarning,
        )
    for fit, null in zip(fits, nulls, strict=False):
        if most := (~null.converged).sum(axis=0).max():
            warn(
                f"{fit.model.name}: up to {most:,} of a test's {len(null.converged):,} refits did "
                "not converge. See `unconverged` in the tests' tables.",
                ConvergenceWarning,
            )
    for fit in fits:
        if flagged := (fit.statuses != "ok").sum():
            logger.info(
                f"{fit.model.name}: {flagged} session(s) are flagged. See `status` in the "
                "table `sessions`."
            )
