"""How often true scores are taken for codes of a missing answer, and codes for scores.

python -m benchmarks.missing_codes [TABLES [FIRST_SEED]] [--write]

A clean table has 10 to 3,000 subjects and one column of each kind below, with a random shape and
scale. Codes are then planted in the kinds of column that studies use them in.
"""

import ast
import collections
import re

import click
import numpy as np
import pandas as pd

from benchmarks.pages import show_table, write_option
from hpcpm.errors import InputError
from hpcpm.readers.tabular.read import read_table
from hpcpm.readers.tabular.table import Dialect

#: The codes, and the columns that they are planted in.
STUDIES = {
    "ABCD: 777, 999": ([777, 999], ["item", "likert", "questionnaire", "age"]),
    "UK Biobank: -818, -121": ([-818, -121], ["item", "likert", "questionnaire"]),
    "UK Biobank: -1, -3": ([-1, -3], ["item", "likert", "hours", "age"]),
    "SPSS: 99": ([99], ["item", "likert", "hours", "questionnaire"]),
}
CODED_SHARE = 0.03
HEADINGS = {
    "right": "Read rightly",
    "refused": "Refused",
    "kept a code": "A code kept as a score",
    "lost a score": "A score lost",
}


def clean_table(seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)

    def between(low: float, high: float) -> float:
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    size, uniform, normal = round(between(10, 3000)), random.uniform, random.normal
    half, centre = random.integers(1, 6), uniform(0, 30)
    bipolar = (normal(uniform(-1, 1), half / 1.5, size)).round().clip(-half, half)
    columns = {
        "skewed": random.lognormal(uniform(0, 6), uniform(0.3, 1.5), size).round(seed % 3),
        "heavy": (between(1, 300) * random.pareto(uniform(0.8, 3), size)).round(),
        "heavy and signed": (centre + between(1, 100) * random.standard_t(2, size)).round(),
        "count": random.poisson(between(0.2, 100), size),
        "overdispersed": random.poisson(random.gamma(0.5, between(0.5, 200), size)),
        "mostly zero": random.geometric(between(0.01, 0.5), size) * (random.random(size) < 0.3),
        "bipolar": bipolar,
        "bipolar without 0": np.where(bipolar == 0, random.choice([-1, 1], size), bipolar),
        "change": normal(uniform(-5, 10), uniform(1, 10), size).round(),
        "z": normal(size=size).round(1),
        "age": normal(uniform(25, 85), uniform(3, 20), size).round().clip(18, 99),
        "any age": random.integers(random.integers(0, 70), 100, size),
        "percent": (100 * random.beta(uniform(0.5, 8), uniform(0.5, 8), size)).round(),
        "item": random.binomial(3, uniform(0.1, 0.6), size),
        "likert": 1 + random.binomial(random.choice([4, 6]), uniform(0.2, 0.8), size),
        "questionnaire": random.gamma(2, uniform(2, 7), size).round().clip(0, 63),
        "hours": normal(7, 1.2, size).round(),
    }
    return pd.DataFrame(columns, dtype=float)


def typed(table: pd.DataFrame, missing: dict) -> pd.DataFrame:
    return pd.DataFrame(read_table(table, (), Dialect(missing=missing)).typed(list(table), []))


def outcome(table: pd.DataFrame, truth: pd.DataFrame) -> str:
    """Where there are codes, a refusal's advice is followed."""
    try:
        read, success = typed(table, {}), "right"
    except InputError as refusal:
        if table.equals(truth):
            return "refused"
        advice = ast.literal_eval(re.search("missing=({.*})", str(refusal))[1])
        read, success = typed(table, advice), "refused"
    if (read.isna() & truth.notna()).any(axis=None):
        return "lost a score"
    return success if read.equals(truth) else "kept a code"


def on_clean_tables(seeds: range) -> collections.Counter[str]:
    return collections.Counter(outcome(table, table) for table in map(clean_table, seeds))


def with_codes(study: str, seeds: range) -> collections.Counter[str]:
    codes, names = STUDIES[study]
    found = collections.Counter[str]()
    for seed in seeds:
        random, truth = np.random.default_rng([seed, 1]), clean_table(seed)[names]
        size = max(1, round(CODED_SHARE * len(truth)))
        for name in names:
            truth.loc[random.choice(len(truth), size, replace=False), name] = np.nan
        planted = pd.DataFrame(random.choice(codes, truth.shape), columns=names)
        found[outcome(truth.fillna(planted), truth)] += 1
    return found


@click.command()
@click.argument("count", default=1000)
@click.argument("first", default=0)
@write_option
def main(count: int, first: int) -> None:
    seeds = range(first, first + count)
    found = {"None": on_clean_tables(seeds)} | {name: with_codes(name, seeds) for name in STUDIES}
    rows = [
        {"Codes": name, "Tables": f"{count:,}"}
        | {heading: f"{counts[kind]:,}" for kind, heading in HEADINGS.items()}
        for name, counts in found.items()
    ]
    show_table("missing-codes", rows)


if __name__ == "__main__":
    main()
