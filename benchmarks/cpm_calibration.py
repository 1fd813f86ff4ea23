"""False positives and power in simulated studies: python -m benchmarks.cpm_calibration --help

The studies on AOMIC need HPCPM_TEST_DATA to name the folder of real data.
"""

import logging

import click
import numpy as np
import pandas as pd

import hpcpm
from benchmarks.pages import show_table, write_option
from tests.connectome.calibration import (
    CASES,
    of_two,
    p_values,
    public_p,
    quick_comparison,
    quick_familywise_p,
    quick_p,
)
from tests.connectome.recipes import NULL_STUDIES, POWER_STUDIES, VALIDATIONS
from tests.connectome.studies import LITERAL

CHECK_EVERY = 100
POWER_PERMUTATIONS = 99
TESTS = {
    "p": "`p`",
    "control": "`p`",
    "p_fwer": "Any `p_fwer`",
    "edges": "Any edge",
    "components": "Any component",
    "signed": "Any signed component",
}
model_option = click.option("--model", default="linear")
plain_option = click.option(
    "--plain", is_flag=True, help="Straight lines, plain shuffles and no found columns."
)


def percent(found):
    return f"{100 * np.mean(found):.1f} of {len(found):,}"


@click.group()
@click.pass_context
def main(context):
    logging.getLogger("hpcpm").setLevel("WARNING")
    context.with_resource(hpcpm.connect("local", workers=1))


@main.command()
@click.argument("names", nargs=-1)
@click.option("--studies", default=1000, help="Their seeds run from 0.")
@click.option("--repeats", default=2, help="For power, and 10 at most. Null studies have one.")
@model_option
@plain_option
@click.option("--unadjusted", is_flag=True, help="For power: give no confound.")
@write_option
def recipes(names, studies, repeats, model, plain, unadjusted):
    """The share of studies with p of 0.05 or less, for these recipes or for all."""
    power = {"repeats": repeats, "permutations": POWER_PERMUTATIONS}
    for name in names or NULL_STUDIES | VALIDATIONS | POWER_STUDIES:
        changes = (power if name in POWER_STUDIES else {}) | (LITERAL if plain else {})
        changes |= {"model": model} | ({"confounds": []} if unadjusted else {})
        p = np.array([quick_p(name, seed, **changes) for seed in range(studies)])
        for seed in range(0, studies, CHECK_EVERY):
            assert p[seed] == public_p(name, seed, **changes)
        method = "Plain" if plain else "No confound" if unadjusted else "Default"
        column = "Kernel ridge" if model == "kernel_ridge" else method
        table = "cpm-power" if name in POWER_STUDIES else "cpm-nulls"
        show_table(table, [{"Recipe": name, column: percent(p <= 0.05)}])


@main.command()
@click.argument("effects", type=(float, float))
@click.option("--studies", default=300, help="Their seeds run from 0.")
@click.option("--repeats", default=1)
@model_option
@write_option
def comparisons(effects, studies, **changes):
    """How often two connectomes with these effects on 20 edges are found to differ."""
    rows = pd.DataFrame(
        quick_comparison(of_two(seed, effects, **changes)) for seed in range(studies)
    )
    public = hpcpm.tables(hpcpm.cpm(**of_two(0, effects, **changes)))["comparisons"]
    assert np.isclose(public["p"][0], rows["p"][0])
    study = "A difference between effects of {} and {}, with `{model}`".format(*effects, **changes)
    show_table("cpm-comparisons", [{"Study": study, "Found": percent(rows["p"] <= 0.05)}])


@main.command()
@click.option("--studies", default=300, help="Their seeds run from 0.")
@write_option
def arms(studies):
    """How often any p_fwer is 0.05 or less, with two learners on two connectomes and on both."""
    changes = {"model": ["linear", "kernel_ridge"], "confounds": "age", "permutations": 19}
    p = np.array([quick_familywise_p(of_two(seed, (0, 0), **changes)) for seed in range(studies)])
    public = hpcpm.tables(hpcpm.cpm(**of_two(0, (0, 0), **changes)))["performance"]
    assert public["p_fwer"].min() == p[0]
    row = {"Study": "Any `p_fwer` of the six models", "Found": percent(p <= 0.05)}
    show_table("cpm-comparisons", [row])


@main.command()
@click.argument("cases", nargs=-1)
@click.option("--studies", default=500, help="Their seeds run from 0.")
@plain_option
@write_option
def tests(cases, studies, plain):
    """The same for every kind of test, edges and components too, in smaller studies."""
    for case in cases or CASES:
        kind, keywords, tests = CASES[case]
        keywords = LITERAL | keywords if plain else keywords
        found = pd.DataFrame([p_values(kind, keywords, seed) for seed in range(studies)]) <= 0.05
        row = {"Case": case, "Method": "Plain" if plain else "Default"}
        row |= {TESTS[test]: percent(found[test]) for test in tests}
        show_table("cpm-tests", [row], keys=2)


if __name__ == "__main__":
    main()
