"""The built-in tasks' models: their speed, their posteriors, their intervals and their tests.

    python -m benchmarks.tasks [PART ...] [--write]

`posteriors` needs HPCPM_TEST_DATA. `nulls` takes ten CPU-minutes, `coverage` about four,
and each of the others under two.
"""

import itertools
import logging
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import hpcpm
from benchmarks.pages import show_table
from benchmarks.units import cpu_seconds, measure_l, seconds_for
from hpcpm.decision.compiler import codegen, evaluation
from hpcpm.decision.compiler.trial_loops import likelihood_loop, recording_loop
from hpcpm.decision.hierarchy.population import Population
from hpcpm.decision.model import as_model
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.summaries import describe_trials
from hpcpm.decision.task import as_task, planned_environment, study_environment
from hpcpm.decision.tasks import TASK_OF_MODEL, TASKS

MODELS = [
    *("bandit2arm_delta", "bandit4arm_4par", "prl_fictitious", "prl_rp", "gng_m1", "gng_m4"),
    *("igt_pvl_delta", "igt_orl", "dd_hyperbolic", "dd_exp", "ra_prospect", "pst_gainloss_Q"),
    *("choiceRT_ddm", "pstRT_rlddm1"),
]
# hBayesDM 1.3.1 under CmdStan 2.39: its warm-up, and then 400 effective draws, in L.
_STAN = {"bandit2arm_delta": 35_300, "gng_m1": 56_800, "dd_hyperbolic": 45_400}


def _hbayesdms_study(name):
    """Its example trials, its priors, and the posterior that Stan gives."""
    folder = Path(os.environ["HPCPM_TEST_DATA"]) / "hbayesdm"
    known = pd.read_csv(folder / "expected_posterior.csv").query(f"model == '{name}'")
    trials = hpcpm.import_trials(folder / known.file.iloc[0], task=as_model(name).task)
    return trials, dict.fromkeys(known.parameter, {"mean": (0, 1), "sd": 0.2}), known  # noqa: RUF024


def distances_from_stan(name):
    """Of each population mean and SD, in posterior SDs."""
    trials, priors, known = _hbayesdms_study(name)
    ours = hpcpm.tables(hpcpm.fit(trials, name, hyperpriors=priors, draws=0))["population"]
    ours = ours.set_index("parameter").rename(columns={"mean": "mu_pr", "sd": "sigma"})
    return np.array(
        [(ours.loc[row.parameter, row.name] - row.mean) / row.sd for row in known.itertuples()]
    )


def posteriors():
    unit, rows = measure_l(), []
    for name, stan in _STAN.items():
        distance, (trials, priors, _) = abs(distances_from_stan(name)).max(), _hbayesdms_study(name)
        runs = [_timed_fit(trials, name, hyperpriors=priors, seed=seed) for seed in range(10)]
        seconds, sizes = np.transpose(runs)
        rows.append(
            {
                "Model": f"`{name}`",
                "Subjects": trials.sizes["session"],
                "Largest difference, in posterior SDs": f"{distance:.2f}",
                "Our effective draws": f"{min(sizes):.0f} to {max(sizes):.0f}",
                "Stan": f"{stan:,} L",
                "hpcpm": f"{seconds.mean() / unit:,.0f} L",
                "Ratio": f"{stan * unit / seconds.mean():.0f}",
            }
        )
    show_table("beside-hbayesdm", rows)


def _timed_fit(*arguments, **options):
    began = cpu_seconds()
    result = hpcpm.fit(*arguments, **options)
    return cpu_seconds() - began, hpcpm.tables(result)["population"].ess.min()


def calls():
    """Each task's first model, through the public calls."""
    unit, rows = measure_l(), []
    for task in TASKS.values():
        name, row = next(iter(task.models)), {"Task": f"`{task.name}`"}
        for sessions in 50, 5000:
            simulate = partial(hpcpm.simulate_trials, sessions, conditions=1, task=task.name)
            trials = simulate()
            timed = {
                "`simulate_trials`": simulate,
                "`describe`": partial(hpcpm.describe, trials, "group"),
                "Robust `fit`": partial(hpcpm.fit, trials, name, algorithm="robust", draws=0),
            }
            if sessions == 50:
                timed["Default `fit`"] = partial(hpcpm.fit, trials, name)
                timed["`recover`"] = partial(hpcpm.recover, models=name, runs=1, subjects=sessions)
            for label, call in timed.items():
                cost = seconds_for(call, tries=2 if sessions == 50 else 1) / unit
                row[label] = "; ".join(filter(None, [row.get(label), f"{cost:,.0f}"]))
        rows.append(row)
    show_table("task-calls", rows)


def _trial_cost(model, purpose):
    """Nanoseconds."""
    cohort = Sessions.of(hpcpm.simulate_trials(64, model=model, conditions=1)).cohort(model)
    sessions = np.tile(cohort.sessions, 20)
    points = Population.of(model).coefficients.repeat(len(sessions), axis=0)
    arguments = cohort.likelihood(purpose), sessions, points, purpose == "derivatives"
    seconds = seconds_for(evaluation.terms_at, *arguments, tries=9)
    return 1e9 * seconds / cohort.lengths[sessions].sum()


def large_model(arms, parameters):
    """Every value depends on every parameter, which is the dearest case."""

    def rule(p, q, trial):
        weights = np.stack([p[f"w{n}"] for n in range(parameters)])
        arm = trial.choose("choice", q.value)
        q.value *= weights[::2].mean()
        q.value[arm] += weights[1::2].mean() * (trial.outcome - q.value[arm])

    scales = {f"w{n}": "probit" for n in range(parameters)}
    return hpcpm.Model(f"{arms} arms, {parameters} parameters", rule, scales, {"value": [0] * arms})


def _compiling_seconds(model):
    game = planned_environment(None if model.task else as_task("bandit"), [model]).game(model)
    with (
        mock.patch.object(codegen, "kept_code", lambda compiler, _, *given: compiler(*given)),
        mock.patch.object(evaluation, "_addresses", {}),
    ):
        purposes = "value", "derivatives", recording_loop, game
        return sum(seconds_for(evaluation.address_of, model, each, tries=1) for each in purposes)


def models():
    names = [f"bandit{arms}arm_delta" for arms in (3, 5, 10)]
    names += ["dd_hyperbolic", "gng_m4", "igt_orl", "pstRT_rlddm1", "bandit16arm_4par"]
    rows = []
    for model in *map(as_model, names), large_model(16, 16):
        row = {"Model": f"`{model.name}`" if model.task else model.name}
        for purpose, label in ("value", "Likelihood"), ("derivatives", "With derivatives"):
            steps = len(likelihood_loop(model, purpose == "derivatives").steps)
            row[label] = f"{steps:,} steps" + (
                f", {_trial_cost(model, purpose):.1f} ns" if model.task else ""
            )
        rows.append(row | {"Compiling": f"{_compiling_seconds(model):.1f} s"})
    show_table("model-costs", rows)


def recovered(name, runs=5, subjects=30):
    result = hpcpm.recover(models=name, runs=runs, subjects=subjects, draws=0)
    return hpcpm.tables(result)


def _span(values, form):
    return " to ".join(dict.fromkeys(format(end, form) for end in (min(values), max(values))))


def coverage():
    groups = {}
    for name in TASK_OF_MODEL:
        is_listed = name in (*MODELS, "bandit3arm_delta") or not name.startswith("bandit")
        label = f"`{name}`" if is_listed else f"Each other `{name.partition('arm')[2]}` bandit"
        groups.setdefault(label, []).append(recovered(name))
    rows = []
    for label, results in groups.items():
        each = pd.concat(tables["parameters"] for tables in results)
        pooled = [tables["values"].covered.mean() for tables in results]
        rows.append(
            {
                "Model": label,
                "Coverage": _span(pooled, ".1%"),
                "Its lowest for a parameter": f"{each.coverage.min():.0%}",
                "`r`": _span(each.r, ".2f"),
            }
        )
    show_table("task-coverage", rows)


def checks_held(name, seed, algorithm):
    """For each measure: whether a study of the true model is inside its check's interval."""
    trials = hpcpm.simulate_trials(40, 100, conditions=1, model=name, seed=seed)
    fit = hpcpm.fit(trials, name, algorithm=algorithm, draws=0, seed=seed)
    table = hpcpm.tables(fit)["checks"].set_index("measure")
    return table.observed.between(table.lower, table.upper)


def checks(studies=60):
    rows = []
    for name in "onysk2020", "prl_rp", "bandit3arm_delta", "gng_m4", "igt_pvl_delta":
        held = pd.DataFrame(checks_held(name, seed, "robust") for seed in range(studies))
        shares = {"All its checks": held.mean(axis=None), "Its worst measure": held.mean().min()}
        rows.append({"Model": f"`{name}`"} | {key: f"{share:.0%}" for key, share in shares.items()})
    show_table("task-checks", rows)


#: A model, what it plays, and the words that are true of that task's chances.
HIDDEN_TASKS = {
    "The standard two-step task": ("onysk2020", "twostep", "don't rule out"),
    "Two-step, drifting by 0.1 from 0 to 1": (
        "onysk2020",
        {"name": "twostep", "drift": 0.1, "bounds": (0, 1)},
        "drift between",
    ),
    "A drifting bandit": ("bandit3arm_delta", "bandit", "drift between"),
    "A bandit that is fixed in each session": (
        "bandit3arm_delta",
        {"name": "bandit", "drift": 0},
        "fixed in each",
    ),
    "Reversals of 0.7 and 0.3": ("prl_rp", {"name": "prl", "chance": 0.7}, "reverse"),
    "Go/no-go": ("gng_m1", "gng", "fixed, at the rates"),
}


def said_of_task(label, subjects, seed):
    """Whether the true way is named "alone", "among others", or "not" at all."""
    name, task, truth = HIDDEN_TASKS[label]
    trials = hpcpm.simulate_trials(subjects, 100, conditions=1, model=name, task=task, seed=seed)
    said = study_environment(None, Sessions.of(trials), [as_model(name)], seed).description
    return "not" if truth not in said else "among others" if "tell which" in said else "alone"


def inference(studies=100):
    rows = [{"Truth": label} for label in HIDDEN_TASKS]
    for row, subjects in itertools.product(rows, (10, 20, 80)):
        said = Counter(said_of_task(row["Truth"], subjects, seed) for seed in range(studies))
        row[f"{subjects} subjects"] = f"{said['alone']}; {said['among others']}; {said['not']}"
    show_table("task-inference", rows)


def null_p_values(name, seed):
    """Groups of 12 and 18 with no effect, of which the second has half the trials."""
    trials = hpcpm.simulate_trials([12, 18], 120, model=name, conditions=1, seed=seed)
    trials["length"] = trials["length"].where(trials["group"] == "control", 60)
    fit = hpcpm.fit(trials, name, formula="group", permutations=199, draws=0, seed=seed)
    return hpcpm.tables(fit)["effects"][["parameter", "p", "p_fwer"]]


def nulls(studies=200):
    rows = []
    for name in "bandit3arm_delta", "dd_hyperbolic", "choiceRT_ddm":
        each = pd.concat(null_p_values(name, seed).assign(seed=seed) for seed in range(studies))
        rows.append(
            {
                "Model": f"`{name}`",
                "All tests": f"{(each.p <= 0.05).mean():.1%}",
                "Each parameter": _span((each.p <= 0.05).groupby(each.parameter).mean(), ".1%"),
                "Family-wise": f"{(each.groupby('seed').p_fwer.min() <= 0.05).mean():.1%}",
            }
        )
    show_table("task-nulls", rows)


def described_p_values(sizes, trials, seed):
    """Of two groups with no effect, with these numbers of subjects and of trials."""
    data = hpcpm.simulate_trials(sizes, max(trials), conditions=1, seed=seed)
    data["length"] = data["length"].where(data["group"] == "control", trials[1])
    comparisons = describe_trials(data, ["group"])["comparisons"].set_index("measure")
    return comparisons.p[["reward_rate", "model_free", "model_based"]]


def descriptions(studies=2000):
    rows = []
    for design in ([34, 38], [150, 150]), ([60, 20], [150, 50]), ([20, 60], [150, 50]):
        p = pd.DataFrame(described_p_values(*design, seed) for seed in range(studies))
        sizes, trials = ("{} and {}".format(*pair) for pair in design)
        rates = {f"`{name}`": f"{(p[name] <= 0.05).mean():.1%}" for name in p}
        rows.append({"Subjects": sizes, "Trials": trials, **rates})
    show_table("described-nulls", rows, keys=2)


def main() -> None:
    each = models, calls, posteriors, coverage, checks, inference, nulls, descriptions
    parts = {part.__name__: part for part in each}
    logging.getLogger("hpcpm").setLevel(logging.WARNING)
    with hpcpm.connect("local"):
        for name in [word for word in sys.argv[1:] if word != "--write"] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
