"""What the chains of one fit drew, and whether that is enough."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcpm.decision.compiler.evaluation import to_natural
from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.hierarchy.em import Fit
from hpcpm.decision.hierarchy.population import Population, spans
from hpcpm.decision.hierarchy.sampling.hyperpriors import Hyperpriors
from hpcpm.stats.convergence import effective_draws_and_rhat, split_rhat

#: The effective draws that each kind of quantity is to have. With 400, the error of its estimate
#: is a twentieth of its posterior SD. Correlations and reliabilities mix far more slowly.
GOALS = {"mean": 400, "sd": 400, "effect": 400, "correlation": 100, "icc": 100}
HIGHEST_RHAT = 1.05
# Among thousands of sessions some pass a tighter limit by chance.
_HIGHEST_SESSION_RHAT = 1.2
_MEDIAN_AND_INTERVAL = 0.5, 0.025, 0.975
_SESSIONS_AT_ONCE = 256


class Summary(NamedTuple):
    """Of some quantities' posteriors."""

    mean: np.ndarray
    se: np.ndarray  # the posterior's SD
    median: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    ess: np.ndarray
    rhat: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> "Summary":
        """From draws (chain, draw, ...)."""
        flat = draws.reshape(*draws.shape[:2], -1)
        moments = flat.mean(axis=(0, 1)), flat.std(axis=(0, 1))
        quantiles = np.quantile(flat, _MEDIAN_AND_INTERVAL, axis=(0, 1))
        parts = *moments, *quantiles, *effective_draws_and_rhat(flat)
        return cls(*(part.reshape(draws.shape[2:]) for part in parts))


class SessionSummary(NamedTuple):
    """Each is (session, parameter)."""

    median: np.ndarray  # on the fitting scale, as are the interval's ends
    lower: np.ndarray
    upper: np.ndarray
    natural_sd: np.ndarray
    is_mixed: np.ndarray


@dataclass(frozen=True)
class Draws:
    """Under a fixed prior only the sessions were drawn, and there are no hyperpriors."""

    model: TracedModel
    full: bool
    columns: int  # of the design
    hyperpriors: Hyperpriors | None
    weights: np.ndarray  # (chain, sweep, feature, parameter)
    points: np.ndarray  # (chain, kept sweep, session, parameter)

    @cached_property
    def quantities(self) -> dict[str, np.ndarray]:
        """The population's draws, by kind: (chain, sweep, parameter), or of effects and pairs."""
        if self.hyperpriors is None:
            return {}
        variances = np.square(self._factors).sum(axis=3)
        sds = np.sqrt(variances.sum(axis=2))
        found = {"mean": self.weights[:, :, 0], "sd": sds}
        if self.columns > 1:
            found["effect"] = self.weights[:, :, 1 : self.columns]
        if variances.shape[2] > 1:
            found["icc"] = variances[:, :, 1] / sds**2
        if self.full and sds.shape[2] > 1:
            one, other = np.triu_indices(sds.shape[2], 1)
            scaled = self.weights[:, :, self.columns :] / sds[:, :, None]
            found["correlation"] = (scaled.mT @ scaled)[..., one, other]
        return found

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        return {kind: Summary.of(draws) for kind, draws in self.quantities.items()}

    @property
    def short(self) -> dict[str, np.ndarray]:
        """By kind, whether each quantity falls short of its goal."""
        return {
            kind: ~((summary.ess >= GOALS[kind]) & (summary.rhat <= HIGHEST_RHAT))
            for kind, summary in self.summaries.items()
        }

    @property
    def needed_multiple(self) -> float:
        """About how many times as many sweeps would meet every goal."""
        return max(GOALS[kind] / summary.ess.min() for kind, summary in self.summaries.items())

    @cached_property
    def fit(self) -> Fit:
        """The posterior mean population, in the form that the EM gives one."""
        population = mean_population(self.weights, self.columns)
        if self.hyperpriors is None:
            return Fit.fixed(population)
        return Fit.fixed(population)._replace(
            errors=self.weights[:, :, : self.columns].std(axis=(0, 1)),
            collapsed=np.zeros(population.covariances.shape[:2], bool),
            iterations=self.weights.shape[1],
            converged=not any(short.any() for short in self.short.values()),
        )

    @cached_property
    def sessions(self) -> SessionSummary:
        parts = []
        for span in spans(self.points.shape[2], _SESSIONS_AT_ONCE):
            points = self.points[:, :, span.start : span.stop]
            quantiles = np.quantile(points, _MEDIAN_AND_INTERVAL, axis=(0, 1)).astype(float, "C")
            sds = to_natural(self.model, points)[0].std(axis=(0, 1))
            parts.append([*quantiles, sds, split_rhat(points) <= _HIGHEST_SESSION_RHAT])
        return SessionSummary(*map(np.concatenate, zip(*parts, strict=True)))

    def natural_points(self, count: int) -> np.ndarray:
        """(session, draw, parameter): some draws that lie far apart, on the natural scale."""
        pooled = self.points.reshape(-1, *self.points.shape[2:])
        points = pooled[np.linspace(0, len(pooled) - 1, count).astype(int)].swapaxes(0, 1)
        return to_natural(self.model, points)[0]

    @property
    def _factors(self) -> np.ndarray:
        """(chain, sweep, level, row, parameter)."""
        size = self.weights.shape[3]
        return self.weights[:, :, self.columns :].reshape(*self.weights.shape[:2], -1, size, size)


def mean_population(weights: np.ndarray, columns: int) -> Population:
    """The mean coefficients and covariances of weights (..., feature, parameter)."""
    size = weights.shape[-1]
    weights = weights.reshape(-1, *weights.shape[-2:])
    factors = weights[:, columns:].reshape(len(weights), -1, size, size)
    return Population(weights[:, :columns].mean(axis=0), (factors.mT @ factors).mean(axis=0))
