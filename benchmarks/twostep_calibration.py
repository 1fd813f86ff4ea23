"""Do the two-step group tests hold their error rate, and how often do they find an effect?

    python -m benchmarks.twostep_calibration [--studies 100] [--routes ROUTE,...] [SCENARIO ...]

Studies have the seeds from 0, and 19 shuffles. A route is `sampled`, `robust` or `by`. The first
makes only the tests' own fits, and every fiftieth study checks its p-values against the public
call's. That takes about half a CPU-second for each term. `real` needs HPCPM_TEST_DATA.
"""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

import hpcpm
from benchmarks.pages import show_table, write_option
from benchmarks.twostep_data import onysk
from hpcpm.decision.model import as_model
from hpcpm.decision.options import FitSettings
from hpcpm.decision.plan import FitPlan
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.shuffle_blocks import Shuffling
from hpcpm.stats.pvalues import permutation_p

LEVEL, SHUFFLES = 0.05, 19
_SDS = {name: variance**0.5 for name, (_, variance) in as_model("onysk2020").population.items()}
_AGE_SD = 6
_DEFAULT, _ROBUST = "Default", "Robust EM"
_HEADINGS = {
    "group": "Group",
    "condition": "Condition",
    "group:condition": "Both",
    "age": "Age",
    "group:age": "Group by age",
}


def in_sds(size: float) -> dict[str, float]:
    return {name: size * sd for name, sd in _SDS.items()}


class Scenario(NamedTuple):
    formula: str
    effects: dict[str, dict[str, float]]
    age_gap: float = 0
    make: Callable[..., xr.Dataset] = lambda **keywords: hpcpm.simulate_trials(**keywords)
    is_of_power: bool = False
    has_random_signs: bool = False

    @property
    def shuffles(self) -> int:
        """Two tests' power is compared far more finely if each study has shuffles to spare."""
        return 59 if self.is_of_power else SHUFFLES


def relabelled(seed: int, **_: Any) -> xr.Dataset:
    """The real subjects, with groups dealt at random and conditions swapped at random."""
    trials, random = onysk(), np.random.default_rng(seed)
    groups = random.permutation(trials.group.values[::2]).repeat(2)
    conditions = random.permuted(trials.condition.values.reshape(-1, 2), axis=1).ravel()
    return trials.assign(group=("session", groups), condition=("session", conditions))


def uneven(subjects: Any, lengths: tuple[int, int] = (50, 150)) -> Callable[..., xr.Dataset]:
    """One session each, which is shorter in the first group."""

    def make(**keywords: Any) -> xr.Dataset:
        trials = hpcpm.simulate_trials(**{"subjects": subjects, "conditions": 1} | keywords)
        return trials.assign(length=("session", np.where(trials.group == "control", *lengths)))

    return make


_PLANTED = Scenario(
    "group * condition + age",
    {
        "group": in_sds(-0.5),
        "condition": in_sds(0.25),
        "group:condition": in_sds(-0.4),
        "age": in_sds(0.25 / _AGE_SD),
    },
    is_of_power=True,
)
SCENARIOS = {
    "null": Scenario("group * condition", {}),
    # One term moves every parameter. Where there is an age gap, the groups' ages differ.
    "age-matters": Scenario("group * condition + age", {"age": in_sds(0.5 / _AGE_SD)}, _AGE_SD),
    "group-matters": Scenario("group * condition + age", {"group": in_sds(1.5)}, _AGE_SD),
    "condition-matters": Scenario("group * condition", {"condition": in_sds(1.5)}),
    "age-rules": Scenario("group * condition + age", {"age": in_sds(1.5 / _AGE_SD)}, 1.5 * _AGE_SD),
    "age-by-group": Scenario("group * (condition + age)", {"age": in_sds(0.5 / _AGE_SD)}),
    "real": Scenario("group * condition", {}, make=relabelled),
    "uneven": Scenario("group", {}, make=uneven([34, 38])),
    "uneven-500": Scenario("group", {}, make=uneven(500)),
    "uneven-few-short": Scenario("group", {}, make=uneven([18, 54])),
    "nearly-even": Scenario("group", {}, make=uneven([34, 38], (115, 150))),
    "nearly-even-short": Scenario("group", {}, make=uneven([34, 38], (38, 50))),
    "one-parameter": Scenario("group", {"group": {"alpha": 1.0}}, make=uneven(72, (150, 150))),
    "betas-matter": Scenario(
        "group", {"group": {name: size for name, size in in_sds(-1.5).items() if "beta" in name}}
    ),
    "planted": _PLANTED,
    "planted-mixed": _PLANTED._replace(has_random_signs=True),
}


def true_effects(scenario: Scenario, seed: int) -> dict[str, dict[str, float]]:
    if not scenario.has_random_signs:
        return scenario.effects
    random = np.random.default_rng(seed)
    return {
        term: {name: size * random.choice([-1, 1]) for name, size in sizes.items()}
        for term, sizes in scenario.effects.items()
    }


def score_tests(
    trials: xr.Dataset, scenario: Scenario, seed: int, skipped: set[str]
) -> pd.DataFrame:
    """The default's p-values, without the fit of the whole formula, which they don't use."""
    plan, model = FitPlan.of(Sessions.of(trials), scenario.formula, []), as_model("onysk2020")
    cohort = plan.baseline(plan.sessions.cohort(model))
    shuffling, tables = Shuffling.of(plan.tests, FitSettings(seed=seed)), []
    for scheme, term in enumerate(plan.design.names):
        if term not in skipped:
            baseline, shuffles = shuffling.fit_baseline(cohort, scheme), 1 + scenario.shuffles
            z = shuffling.statistics(cohort, baseline, scheme, range(shuffles)).scores[:, 0]
            p = permutation_p(z[0], z[1:])
            tables.append(pd.DataFrame({"term": term, "parameter": list(_SDS), "p": p}))
    return pd.concat(tables, ignore_index=True)


def one_study(scenario: Scenario, seed: int, routes: Sequence[str], **sizes: Any) -> pd.DataFrame:
    """A row for each test: whether it `rejects`, and whether its effect `is_real`."""
    effects, formula, shuffles = true_effects(scenario, seed), scenario.formula, scenario.shuffles
    trials = scenario.make(seed=seed, effects=effects, age_gap=scenario.age_gap, **sizes)
    options = {"formula": formula, "draws": 0, "permutations": shuffles, "seed": seed}

    def public(**route: Any) -> dict[str, pd.DataFrame]:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return hpcpm.tables(hpcpm.fit_twostep(trials, **route, **options))

    def by_shuffles(table: pd.DataFrame) -> pd.DataFrame:
        """The chance that 19 of the shuffles, picked at random, are all weaker than the data."""
        weaker = ((1 - table.p) * (1 + shuffles)).round()
        return table.assign(
            rejects=special.comb(weaker, SHUFFLES) / special.comb(shuffles, SHUFFLES)
        )

    tests = {}
    if "sampled" in routes:
        # A term that moves every parameter has no null, and is of interest only for power.
        moving = {term for term, moved in effects.items() if len(moved) == len(_SDS)}
        skipped = set() if scenario.is_of_power else moving
        tests[_DEFAULT] = by_shuffles(score_tests(trials, scenario, seed, skipped))
        if seed % 50 == 49:
            whole = public()["effects"]
            assert list(whole.p[~whole.term.isin(skipped)]) == list(tests[_DEFAULT].p)
    if "robust" in routes:
        robust = public(algorithm="robust")["effects"]
        tests[_ROBUST] = by_shuffles(robust)
        tests[f"{_ROBUST}, `p_wald`"] = robust.assign(rejects=robust.p_wald <= LEVEL)
    if "by" in routes:
        by = public(by=[name for name in ("group", "condition") if name in formula])
        mixed = by["effects"]
        tests["`by`, mixed model"] = by_shuffles(mixed)
        tests["`by`, `p_nominal`"] = mixed.assign(rejects=mixed.p_nominal <= LEVEL)
        if "age" not in formula and "condition" in formula:
            tests["`by`, t-tests"] = by_shuffles(by["t_tests"])
    table = pd.concat(tests, names=["test"]).reset_index("test").astype({"rejects": float})
    is_real = [row.parameter in effects.get(row.term, {}) for row in table.itertuples()]
    return table[["test", "term", "parameter", "rejects"]].assign(is_real=is_real, study=seed)


def false_findings(outcomes: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """For each test and term: the percentage over all parameters, and the worst parameter's."""
    for test, own in outcomes[~outcomes.is_real].groupby("test", sort=False):
        each = 100 * own.groupby(["term", "parameter"]).rejects.mean()
        yield {"Test": test, "Studies": own.study.nunique()} | {
            _HEADINGS[term]: f"{rates.mean():.1f} ({rates.max():.1f})"
            for term, rates in each.groupby("term")
        }


def power(outcomes: pd.DataFrame) -> dict[str, Any]:
    found = 100 * outcomes.pivot_table("rejects", "study", "test")
    gains = found[_DEFAULT] - found[_ROBUST]
    return {
        "Studies": len(found),
        **{test: f"{found[test].mean():.1f}" for test in (_DEFAULT, _ROBUST)},
        "Difference": f"{gains.mean():+.1f} ± {gains.sem():.1f}",
    }


@click.command(help=__doc__)
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--studies", default=100)
@click.option("--routes", default="sampled")
@write_option
def main(scenarios: Sequence[str], studies: int, routes: str) -> None:
    with hpcpm.connect("local", workers=1):
        for name in scenarios or SCENARIOS:
            scenario, key = SCENARIOS[name], {"Scenario": f"`{name}`"}
            taken = ["sampled", "robust"] if scenario.is_of_power else routes.split(",")
            outcomes = pd.concat(one_study(scenario, seed, taken) for seed in range(studies))
            if scenario.is_of_power:
                show_table("twostep-power", [key | power(outcomes)])
            else:
                show_table("twostep-tests", [key | row for row in false_findings(outcomes)], keys=2)


if __name__ == "__main__":
    main()
