"""What the two-step tests share."""

import re
from pathlib import Path

import numpy as np

import hpcpm
from hpcpm.decision.compiler.evaluation import terms_at
from hpcpm.decision.hierarchy.population import Modes
from hpcpm.decision.model import as_model
from hpcpm.decision.tasks.twostep.trials import EVENTS

MODELS = ["onysk2020", "gillan2016", "daw2011", "onysk2022"]
ROOT = Path(__file__).parents[2]


def fitted(trials, *models, **options):
    """The tables of a fit by the robust EM, with no sampled evidence unless it is asked for."""
    options = {"draws": 0, "algorithm": "robust"} | options
    return hpcpm.tables(hpcpm.fit_twostep(trials, list(models) or ["onysk2020"], **options))


def sampled(trials, *models, **options):
    return fitted(trials, *models, algorithm="sampled", **options)


def run_examples(page, blocks=None):
    """Run a docs page's Python, and give the names that it leaves."""
    names, text = {"__name__": "a_notebook"}, (ROOT / "docs" / page).read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)[:blocks]:
        exec(code, names)
    return names


def model_named(name):
    return run_examples("two-step-models.md", 1)[name] if name == "nussenbaum" else as_model(name)


def with_misses(trials, share=0.05, seed=0):
    """A copy in which some first choices, and some second ones, are missed."""
    draws, trials = np.random.default_rng(seed).random(trials.choice1.shape), trials.copy(deep=True)
    for name in EVENTS:
        trials[name].values[draws < share * (1 if name in EVENTS[:2] else 2)] = -1
    return trials


def assert_derivatives_match(cohort, points, atol=1e-6):
    """The gradient and the Hessian, against finite differences."""
    terms, size = Modes.at(cohort, points).terms, points.shape[1]
    alone = terms_at(cohort.likelihood("value"), cohort.sessions, points, False)
    np.testing.assert_allclose(alone, terms[:, :1], rtol=1e-12)
    for place, step in enumerate(1e-6 * np.eye(size)):
        above, below = (Modes.at(cohort, points + sign * step).terms for sign in (1, -1))
        ours = np.column_stack([terms[:, 1 + place], terms[:, 1 + size + place :: size]])
        slopes = (above - below)[:, : 1 + size] / 2e-6
        np.testing.assert_allclose(ours, slopes, rtol=1e-5, atol=atol)


def _smooth_rule(p, q, trial):
    trial.first_choice(p.rho * trial.previous)
    trial.second_choice(p.beta * (q.second[trial.state, 1] - q.second[trial.state, 0]))
    q.second[trial.state, trial.choice2] = 2 * trial.reward - 1


#: Two parameters and no kink, so that quadrature and SciPy's optimiser are exact references.
SMOOTH = hpcpm.Model(
    "smooth",
    _smooth_rule,
    {"rho": "linear", "beta": "log"},
    {"second": np.zeros((2, 2))},
    {"rho": (0.5, 0.4), "beta": (0, 0.3)},
)


def _coin_rule(p, q, trial):
    trial.first_choice(p.x)
    trial.second_choice(0)


#: One parameter and a binomial likelihood, so that a whole hierarchy can be integrated.
COIN = hpcpm.Model("coin", _coin_rule, {"x": "linear"}, {})


def rows_of(trials, session):
    """One session's trials, each as a dict of plain numbers."""
    own = trials.isel(session=session, trial=slice(int(trials.length[session])))
    names = [name for name in own.data_vars if own[name].dims == ("trial",)]
    return own[names].to_dataframe()[names].astype(float).to_dict("records")
