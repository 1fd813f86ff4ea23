"""How fast the two-step analyses are, in CPU time and in L.

    python -m benchmarks.twostep [PART ...]

All but `kernel` go through the public calls. It needs HPCPM_TEST_DATA, and no
part takes over two CPU-minutes.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile

import click
import numpy as np
import xarray as xr

import hpcpm
from benchmarks.pages import show_table, write_option
from benchmarks.twostep_data import onysk
from benchmarks.units import cpu_seconds, measure_l, peak_bytes
from hpcpm.decision.compiler.evaluation import terms_at, to_natural
from hpcpm.decision.hierarchy.em import fit_plain, fit_robust
from hpcpm.decision.hierarchy.posterior import posteriors
from hpcpm.decision.hierarchy.sampling.chain import Sampler, Start
from hpcpm.decision.model import as_model
from hpcpm.decision.predictions.checks import check_tables
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.task import study_environment

_COPIES, _NEUTRAL = 60, "condition == 'NT'"
_FORMULA, _CELLS = "group * condition + age", ["group", "condition"]
_SMALL_FIT = "import hpcpm; hpcpm.fit_twostep(hpcpm.simulate_trials(30, conditions=1))"


def cost(call, *arguments, repeats=1, **keywords) -> float:
    """The least CPU time of some calls."""
    times = []
    for _ in range(repeats):
        with contextlib.redirect_stderr(io.StringIO()):
            began = cpu_seconds()
            call(*arguments, **keywords)
            times.append(cpu_seconds() - began)
    return min(times)


def copies_of(trials: xr.Dataset, count: int) -> xr.Dataset:
    """The same sessions many times over, under new ids, with a column that tells which copy."""
    copy = np.arange(count).repeat(trials.sizes["session"])
    many = trials.isel(session=np.tile(np.arange(trials.sizes["session"]), count))
    ids = [f"{number:04}-{name}" for number, name in zip(copy, many.subject.values, strict=True)]
    return many.assign(subject=("session", ids), copy=("session", copy))


def kernel():
    """Where the time of one fit to the neutral condition goes."""
    model = as_model("onysk2020")
    sessions = Sessions.of(onysk(), _NEUTRAL)
    cohort, played = sessions.cohort(model), study_environment(None, sessions, [model], 0)
    fit, many = fit_robust(cohort, False), np.tile(cohort.sessions, _COPIES)
    labels = {"value": "Every session's likelihood", "derivatives": "With its gradient and Hessian"}
    for purpose, label in labels.items():
        arguments = cohort.likelihood(purpose), many, fit.modes.points[many], purpose != "value"
        yield label, cost(terms_at, *arguments, repeats=9) / _COPIES
    yield "The plain EM", cost(fit_plain, cohort, False, repeats=9)
    yield "The robust EM, which also starts each chain", cost(fit_robust, cohort, False, repeats=9)
    start, random = Start.of(cohort), np.random.default_rng(0)
    sampler = Sampler.of(cohort, start, False, None)
    sweeps = cost(sampler.run, sampler.warmed_up(start, random), 100, 0, random, repeats=9)
    yield "One sweep of the sampler: four likelihoods, and two with derivatives", sweeps / 100
    natural = to_natural(model, fit.modes.points)[0][:, None]
    arguments = sessions, model, natural, [cohort.sessions], sessions.table[[]], played, 0
    yield "Predictive checks", cost(check_tables, *arguments, repeats=9)
    yield "Sampled evidence", cost(posteriors, cohort, fit.population, fit.modes, 500, 0, repeats=9)


def em():
    neutral = onysk().isel(session=onysk().condition.values == "NT")
    for algorithm in "plain", "robust":
        options, name = {"algorithm": algorithm, "draws": 0, "repeats": 3}, f"The {algorithm} EM"
        each = cost(hpcpm.fit_twostep, copies_of(neutral, _COPIES), by="copy", **options) / _COPIES
        yield f"{name}: the neutral condition, each of {_COPIES} fits in one call", each
        yield f"{name}: a call's fixed cost", cost(hpcpm.fit_twostep, neutral, **options) - each
        seconds = cost(hpcpm.fit_twostep, copies_of(neutral, 150), **options)
        yield f"{name}: each 67 of 10,050 sessions in one fit", seconds / 150


def refits():
    options = {"formula": _FORMULA, "algorithm": "robust"}
    seconds = cost(hpcpm.fit_twostep, onysk(), **options)
    yield "The whole study, with 1,000 refits for each of four terms", seconds
    yield "The same with `by`", cost(hpcpm.fit_twostep, onysk(), by=_CELLS, **options)


def sampled():
    neutral = {"where": _NEUTRAL, "draws": 0}
    seconds = [cost(hpcpm.fit_twostep, onysk(), seed=seed, **neutral) for seed in range(10)]
    yield "The neutral condition with `draws=0`: the mean of 10 seeds", np.mean(seconds)
    yield "The slowest of those", max(seconds)
    yield "One with sampled evidence", cost(hpcpm.fit_twostep, onysk(), where=_NEUTRAL)
    yield "`daw2011` with `draws=0`", cost(hpcpm.fit_twostep, onysk(), "daw2011", **neutral)
    seconds = cost(hpcpm.fit_twostep, onysk(), formula=_FORMULA, draws=0)
    yield "The whole study, with 1,000 shuffles of each of four terms", seconds


def large():
    for subjects in 670, 6700:
        trials = hpcpm.simulate_trials(subjects, conditions=1)
        seconds = cost(hpcpm.fit_twostep, trials, draws=0)
        peak = {"Peak memory": f"{peak_bytes() / 2**30:.1f} GiB"}
        yield f"Each 67 of {subjects:,} simulated subjects", seconds * 67 / subjects, peak


def recovery():
    yield "Recovery, 3 x 3 models x 10 seeds, sampled evidence included", cost(hpcpm.recover)


def compiling():
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _SMALL_FIT]
        options = {"env": os.environ | {"XDG_CACHE_HOME": cache}, "capture_output": True}
        for label in "A small fit in a new process, the first time", "The same, every later time":
            yield label, cost(subprocess.run, command, check=True, **options)


#: Each part, and the table that holds its rows.
_PARTS = {
    sampled: "twostep-sampled",
    large: "twostep-sampled",
    recovery: "twostep-sampled",
    em: "twostep-em",
    refits: "twostep-em",
    compiling: "twostep-compiling",
    kernel: "twostep-kernel",
}


def _row(label: str, seconds: float, others: dict[str, str] | None = None) -> dict[str, str]:
    def rounded(number: float) -> str:
        return f"{float(f'{number:.3g}'):,g}"

    time = f"{rounded(seconds)} s" if seconds >= 0.1 else f"{rounded(1e3 * seconds)} ms"
    return {"Work": label, "CPU time": time, "In L": rounded(seconds / measure_l())} | (
        others or {}
    )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([part.__name__ for part in _PARTS]))
@write_option
def main(parts: tuple[str, ...]) -> None:
    print(f"L = {1e3 * measure_l():.2f} ms")
    with hpcpm.connect("local"):
        # So that no timing includes compiling or loading.
        cost(hpcpm.fit_twostep, hpcpm.simulate_trials(6), formula="group", permutations=1)
        for part, table in _PARTS.items():
            if part.__name__ in parts or not parts:
                show_table(table, [_row(*timing) for timing in part()])


if __name__ == "__main__":
    main()
