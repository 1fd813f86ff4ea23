"""Is a sampled fit unbiased, and do its intervals cover?

    python -m benchmarks.twostep_coverage [--studies N] [SCENARIO ...]

Each study goes through the public call, and studies have the seeds from 0. A mean's bias is taken
from its study's own true sample mean, and is given in posterior SDs. `prior` is simulation-based
calibration: each study's population is drawn from the hyperpriors, and the true values' ranks
among the draws should then be uniform.
"""

import contextlib
import io
import warnings
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd
from scipy import special, stats

import hpcpm
from benchmarks.pages import show_table, write_option
from hpcpm.decision.model import as_model

_TO_FITTING = {"linear": np.asarray, "probit": special.ndtri, "logit": special.logit, "log": np.log}
_EFFECTS = {"group": {"beta_mb": -0.3}, "condition": {"alpha": 0.2}, "age": {"rho": 0.02}}
_MAIN = {"mean": "Means", "sd": "SDs", "session": "Sessions"}
_OTHERS = {"correlation": "Correlations of 0", "icc": "Reliabilities of 0.7", "effect": "Effects"}


class Scenario(NamedTuple):
    studies: int
    simulation: dict[str, Any]
    fit: dict[str, Any]


SCENARIOS = {
    "onysk2020": Scenario(200, {}, {}),
    "daw2011": Scenario(30, {"model": "daw2011"}, {}),
    "500-subjects": Scenario(40, {"subjects": 500}, {}),
    "small-sd": Scenario(60, {"population": {"beta_mb": (0.35, 0.15**2)}}, {}),
    "correlations": Scenario(60, {}, {"covariance": "full"}),
    "reliability": Scenario(
        40,
        {"conditions": 2, "correlation": 0.7, "effects": _EFFECTS},
        {"formula": "group * condition + age", "permutations": 0},
    ),
    "prior": Scenario(200, {"subjects": 12, "trials": 60}, {}),
}


def one_study(name: str, seed: int) -> pd.DataFrame:
    """A row for each quantity and parameter: its error, its SE and the share that was covered."""
    _, simulation, options = SCENARIOS[name]
    model = as_model(simulation.get("model", "onysk2020"))
    population = model.population | simulation.get("population", {})
    if name == "prior":
        random = np.random.default_rng(seed)
        options = {
            "hyperpriors": {p: {"mean": (m, 0.5), "sd": 0.7} for p, (m, _) in population.items()}
        }
        population = {
            p: (random.normal(m, 0.5), random.normal(0, 0.7) ** 2)
            for p, (m, _) in population.items()
        }
    trials = hpcpm.simulate_trials(
        **{"conditions": 1, **simulation, "population": population, "seed": seed}
    )
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        result = hpcpm.fit_twostep(trials, model, draws=0, seed=seed, **options)
    tables, (means, variances) = hpcpm.tables(result), np.transpose(list(population.values()))
    true = np.array([trials[f"true_{parameter}"].values for parameter in model.parameters])
    sample_means = [
        _TO_FITTING[s](own).mean() for s, own in zip(model.parameters.values(), true, strict=True)
    ]

    def judged(table: pd.DataFrame, estimate: str, truth: Any, prefix: str = "") -> pd.DataFrame:
        covered = (table[f"{prefix}lower"] <= truth) & (truth <= table[f"{prefix}upper"])
        label = table.parameter + (", " + table.other if "other" in table else "")
        columns = {"error": table[estimate] - truth, "se": table.get(f"{prefix}se")}
        return pd.DataFrame({"parameter": label, "covered": covered} | columns)

    fitted = tables["population"]
    parts = {
        "mean": judged(fitted, "mean", means).assign(error=fitted["mean"] - sample_means),
        "sd": judged(fitted, "sd", np.sqrt(variances), "sd_"),
        "session": judged(tables["estimates"], "estimate", true.T.ravel()),
    }
    for kind, truth in ("mean", means), ("sd", np.sqrt(variances)):
        draws = result["posterior"][f"{model.name}_{kind}"]
        parts[kind]["rank"] = (draws < truth).mean(["chain", "draw"]).values
    if "correlations" in tables:
        parts["correlation"] = judged(tables["correlations"], "correlation", 0)
    if "reliability" in tables:
        parts["icc"] = judged(tables["reliability"], "icc", simulation["correlation"])
        effects = tables["effects"]
        truth = [_EFFECTS.get(row.term, {}).get(row.parameter, 0) for row in effects.itertuples()]
        parts["effect"] = judged(effects, "estimate", truth).assign(parameter=effects.term)
    outcomes = pd.concat(parts, names=["quantity"]).reset_index("quantity")
    return outcomes.assign(converged=tables["models"].converged[0])


def _by_parameter(outcomes: pd.DataFrame, quantity: str) -> pd.DataFrame:
    own = outcomes[outcomes.quantity == quantity].drop(columns="quantity")
    return own.astype({"se": float}).groupby("parameter").mean()


def _coverage(each: pd.DataFrame) -> str:
    return f"{100 * each.covered.mean():.1f} ({100 * each.covered.min():.1f})"


def show(name: str, studies: list[pd.DataFrame]) -> None:
    outcomes, key = pd.concat(studies), {"Scenario": f"`{name}`"}
    means = _by_parameter(outcomes, "mean")
    row = {
        "Studies": len(studies),
        "Converged": sum(study.converged.iloc[0] for study in studies),
        "Bias": f"{abs(means.error / means.se).max():.2f}",
    }
    row |= {heading: _coverage(_by_parameter(outcomes, kind)) for kind, heading in _MAIN.items()}
    show_table("twostep-coverage", [key | row])
    for kind, label in _OTHERS.items():
        if len(each := _by_parameter(outcomes, kind)):
            row = {"Bias": f"{abs(each.error).max():.3f}", "Covered": f"{each.covered.mean():.0%}"}
            show_table("twostep-coverage-others", [key | {"Quantity": label} | row], keys=2)
    if name == "prior":
        ranks = outcomes.dropna(subset="rank").groupby("quantity")["rank"]
        rows = [
            {"Ranks of": _MAIN[kind], "p": f"{stats.kstest(own, 'uniform').pvalue:.2f}"}
            for kind, own in ranks
        ]
        show_table("twostep-ranks", rows)


@click.command(help=__doc__)
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--studies", type=int, help="By default, each scenario's own number.")
@write_option
def main(scenarios: tuple[str, ...], studies: int | None) -> None:
    with hpcpm.connect("local", workers=1):
        for name in scenarios or SCENARIOS:
            seeds = range(studies or SCENARIOS[name].studies)
            show(name, [one_study(name, seed) for seed in seeds])


if __name__ == "__main__":
    main()
