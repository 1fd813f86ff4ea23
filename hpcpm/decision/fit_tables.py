"""The tables of a fit's sessions and models."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.decision.blocks import CellFit
from hpcpm.decision.compiler.evaluation import to_natural
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.hierarchy.comparison import CRITERIA, criteria
from hpcpm.decision.hierarchy.frequencies import model_frequencies
from hpcpm.decision.hierarchy.population import Cohort, Population
from hpcpm.decision.hierarchy.posterior import Posteriors
from hpcpm.decision.hierarchy.sampling.draws import Draws
from hpcpm.decision.plan import FitPlan
from hpcpm.decision.population_tables import population_tables, shortfalls
from hpcpm.decision.predictions.agents import laplace_draws
from hpcpm.decision.predictions.checks import check_tables, replays_for
from hpcpm.decision.predictions.trials import TrialValues, trial_values
from hpcpm.decision.summaries import labelled
from hpcpm.decision.tasks.environment import Environment, UnplayableError
from hpcpm.stats.streams import generator
from hpcpm.store.frames import Cells, long_table

# A posterior SD on the fitting scale that only a flat prior allows, where the data set no limit.
_UNBOUNDED_SD = 10
# A standard error with which a rate could be anything from 0 to 1.
_LOOSE_MEAN = 2
#: How the status of a sampled fit starts, before it names the quantities.
FELL_SHORT = "the chains fell short for"
_TOTALS = ["nll", "nlml", "nlml_sampled", *CRITERIA]


@dataclass(frozen=True)
class ModelFit:
    """One model's fit in every cell of a study."""

    plan: FitPlan
    cohorts: list[Cohort]
    cell_fits: list[CellFit]
    trials: np.ndarray  # (session,), the complete ones that count
    full: bool
    is_flat: bool

    @property
    def model(self) -> TracedModel:
        return self.cohorts[0].model

    @cached_property
    def _order(self) -> np.ndarray:
        """From the cells' sessions, one after another, to the study's."""
        return np.concatenate(self.plan.cells).argsort()

    @cached_property
    def posteriors(self) -> Posteriors:
        joined = Posteriors.joined([cell_fit.posteriors for cell_fit in self.cell_fits])
        posterior = Posteriors(*(values[self._order] for values in joined))
        return posterior._replace(nlml=posterior.nlml * np.nan) if self.is_flat else posterior

    @property
    def draws(self) -> Draws | None:
        """A sampled fit has one cell."""
        return self.cell_fits[0].draws

    @cached_property
    def estimates(self) -> dict[str, Any]:
        """Columns (session, parameter) on the natural scale. Laplace's SD is a linear guess."""
        posterior = self.posteriors
        estimates, slopes = to_natural(self.model, posterior.points)
        if not self.draws:
            sds = np.where(posterior.exact[:, None], slopes * np.sqrt(posterior.variances), np.nan)
            return {"estimate": estimates, "sd": sds, "lower": np.nan, "upper": np.nan}
        sampled = self.draws.sessions
        lower, upper = (to_natural(self.model, end)[0] for end in (sampled.lower, sampled.upper))
        return {"estimate": estimates, "sd": sampled.natural_sd, "lower": lower, "upper": upper}

    @cached_property
    def statuses(self) -> np.ndarray:
        posterior, sessions = self.posteriors, self.plan.sessions
        faults = {
            "one key": (sessions.same_choice == 1).any(axis=0),
            "no choice counts": posterior.nll == 0,
            "not converged": ~posterior.settled,
            "not positive definite": ~posterior.exact,
            "unbounded": self.is_flat & (posterior.variances > _UNBOUNDED_SD**2).any(axis=1),
        }
        statuses = np.full(len(posterior.nll), "ok", object)
        for session in np.flatnonzero(np.any(list(faults.values()), axis=0)):
            statuses[session] = "; ".join(name for name, has in faults.items() if has[session])
        return statuses

    @cached_property
    def evidence(self) -> list[dict[str, Any]]:
        """A row for each cell."""
        return [self._evidence(cell) for cell in range(len(self.cell_fits))]

    @cached_property
    def by_trial(self) -> TrialValues:
        return trial_values(self.model, self.cohorts[0].rows, self.estimates["estimate"])

    def checks(
        self, played: Environment | UnplayableError, seed: int
    ) -> tuple[dict[str, pd.DataFrame], str]:
        """The tables of its predictive checks; and why nothing was simulated, if so."""
        plan, natural = self.plan, self._agents(seed)
        factors = labelled(plan.sessions.table, plan.factors)
        return check_tables(plan.sessions, self.model, natural, plan.cells, factors, played, seed)

    def _agents(self, seed: int) -> np.ndarray:
        """(session, draw, parameter). Estimates are shrunk, so agents with them are too alike."""
        count = max(replays_for(cell) for cell in self.plan.cells)
        if self.draws:
            return self.draws.natural_points(count)
        if self.is_flat:  # which shrinks nothing
            return self.estimates["estimate"][:, None]
        random, parts = generator(seed, "agents"), []
        for cohort, (fit, posterior, _) in zip(self.cohorts, self.cell_fits, strict=True):
            normal = random.standard_normal((len(cohort.sessions), count, len(cohort.model.scales)))
            parts.append(laplace_draws(cohort, fit.population, posterior.points, normal))
        return to_natural(self.model, np.concatenate(parts)[self._order])[0]

    def tables(self, checks: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        plan, table, posterior = self.plan, self.plan.sessions.table, self.posteriors
        keys = list(dict.fromkeys(["subject", "condition", *plan.factors]))
        labels, factors = labelled(table, keys), labelled(table, plan.factors)
        cells = labelled(table, plan.by).iloc[[cell[0] for cell in plan.cells]]
        parameters = {"parameter": list(self.model.parameters)}
        by_session = {
            "trials": self.trials,
            "nll": posterior.nll,
            "nlml": posterior.nlml,
            "nlml_sampled": posterior.nlml_sampled,
            "pseudo_r2": self.by_trial.pseudo_r2,
            "status": self.statuses,
        }
        return {
            "estimates": long_table(
                labels, parameters, self.estimates | {"status": self.statuses[:, None]}
            ),
            "sessions": pd.DataFrame(dict(labels.items()) | by_session),
            "statuses": pd.DataFrame(
                Counter(self.statuses).most_common(), columns=["status", "sessions"]
            ),
            "distributions": _distributions(
                Cells.of(factors), parameters, self.estimates["estimate"]
            ),
            **checks,
            "models": cells.reset_index(drop=True).join(pd.DataFrame(self.evidence)),
            **population_tables(self.model, cells, self.cell_fits, self.full, self.is_flat),
        }

    def pooled(self) -> Population:
        """One normal population with the mean and the spread of all the sessions' priors."""
        populations = [cell_fit.fit.population for cell_fit in self.cell_fits]
        means = np.vstack(
            [c.design @ p.coefficients for c, p in zip(self.cohorts, populations, strict=True)]
        )
        sizes = [len(cell) for cell in self.plan.cells]
        spread = np.average([p.covariances.sum(axis=0) for p in populations], axis=0, weights=sizes)
        spread += np.cov(means.T, ddof=0)
        return Population(
            means.mean(axis=0)[None], (spread if self.full else np.diag(spread.diagonal()))[None]
        )

    def _evidence(self, cell: int) -> dict[str, Any]:
        fit, places, posterior = self.cell_fits[cell].fit, self.plan.cells[cell], self.posteriors
        nlml, sampled = posterior.nlml[places].sum(), posterior.nlml_sampled[places].sum()
        return {
            "sessions": len(places),
            "trials": self.trials[places].sum(),
            "nll": posterior.nll[places].sum(),
            "nlml": nlml,
            "nlml_sampled": sampled,
            "nlml_sampled_se": np.sqrt(posterior.sampling_variance[places].sum()),
            **criteria(fit, self.full, nlml, sampled, self.trials[places].sum()),
            "iterations": fit.iterations,
            "converged": fit.converged,
            "status": self._status(cell),
        }

    def _status(self, cell: int) -> str:
        fit = self.cell_fits[cell].fit
        ending = "converged" if fit.converged else "did not converge"
        if self.draws and not fit.converged:
            return f"{FELL_SHORT} {'; '.join(shortfalls(self.draws, self.plan.design))}"
        notes = [ending if fit.iterations else "fixed prior"]
        levels = ["within-subject ", "between-subject "] if len(fit.collapsed) > 1 else [""]
        for level, flags in zip(levels, fit.collapsed, strict=True):
            if names := [
                name for name, flag in zip(self.model.parameters, flags, strict=True) if flag
            ]:
                given = ", given the other parameters" * self.full
                notes.append(f"the {level}variance of {', '.join(names)} collapsed{given}")
        errors = zip(self.model.parameters.items(), fit.errors[0], strict=True)
        if names := [
            name for (name, scale), se in errors if scale != "linear" and se > _LOOSE_MEAN
        ]:
            notes.append(f"the data set no limit on the mean of {', '.join(names)}")
        if fit.iterations and np.isnan(fit.errors).any():
            notes.append("the means have no standard errors, because the fit is not at a maximum")
        return "; ".join(notes)


def _distributions(cells: Cells, parameters: Any, estimates: np.ndarray) -> pd.DataFrame:
    columns = dict(zip(("sessions", "mean", "sd"), cells.moments(estimates), strict=True))
    each = (estimates[cells.cell_of == cell] for cell in range(len(cells.labels)))
    quartiles = np.stack([np.quantile(own, [0.25, 0.5, 0.75], axis=0) for own in each], axis=1)
    columns |= dict(zip(("q1", "median", "q3"), quartiles, strict=True))
    return long_table(cells.labels, parameters, columns)


def comparison_table(fits: list[ModelFit], responses: int) -> pd.DataFrame:
    """Fits to the same responses, best first: by sampled evidence, where there is any."""
    totals = {
        name: np.array([sum(cell[name] for cell in fit.evidence) for fit in fits])
        * (1 if responses else np.nan)
        for name in _TOTALS
    }
    variances = np.array([fit.posteriors.sampling_variance.sum() for fit in fits])
    suffix = "" if np.isnan(totals["nlml_sampled"]).any() else "_sampled"
    scores = totals[f"ibic{suffix}"]
    best, *_ = order = scores.argsort(kind="stable")
    columns = {
        "model": [fit.model.name for fit in fits],
        **totals,
        "nlml_sampled_se": np.sqrt(variances),
        "criterion": f"ibic{suffix}",
        "difference": scores - scores[best],
        "difference_se": 2 * np.sqrt(variances + variances[best]) * (np.arange(len(fits)) != best),
        "rank": np.where(np.isnan(scores), np.nan, 1 + scores[order].searchsorted(scores)),
        "responses": responses,
        "converged": [all(cell["converged"] for cell in fit.evidence) for fit in fits],
    }
    evidence = np.column_stack([-getattr(fit.posteriors, f"nlml{suffix}") for fit in fits])
    if len(fits) > 1 and responses and np.isfinite(evidence).all():
        evidence = Cells.of(fits[0].plan.sessions.table[["subject"]]).sums(evidence)
        leads = pd.DataFrame(evidence - evidence[:, [best]])
        columns["difference_se_subjects"] = 2 * np.sqrt(len(leads)) * leads.std()
        columns |= model_frequencies(evidence)
    return pd.DataFrame(columns).take(order)
