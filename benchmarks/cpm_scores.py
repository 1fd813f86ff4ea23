"""CPM's corrected p-values, intervals and calibration: python -m benchmarks.cpm_scores --help

Study k has the seed FIRST + k. Every study has 300 edges, and runs through the public calls.
"""

import logging
from dataclasses import dataclass, field

import click
import numpy as np
import pandas as pd
from scipy import special, stats

import hpcpm
from benchmarks.pages import show_table, write_option
from tests.connectome.studies import as_dataset

EDGES, PLANTED, NEW_SUBJECTS = 300, 20, 4000
# Each outcome adds this much of its signal to 20 edges of its own, half of them negatively.
EFFECTS = np.array([0, 0, 0.1, 0.1, 0.15, 0.15, 0.2, 0.2, 0.3, 0.5])
NAMES = [f"y{place}" for place in range(len(EFFECTS))]


@dataclass(frozen=True)
class Design:
    subjects: int
    keywords: dict = field(default_factory=dict)
    cases: float = 0  # their share, if the outcomes are binary
    cause: str = ""  # what else moves edges and outcomes
    validation: int = 0  # subjects. With none, the interval is the cross-validation's.


DESIGNS = {
    "10 folds": Design(200),
    "5 folds, once": Design(100, {"folds": 5, "repeats": 1}),
    "wrong model": Design(200, cause="skew"),
    "confound": Design(200, {"confounds": "age"}, cause="age"),
    "uneven sites as folds": Design(200, {"folds": "site"}, cause="sites"),
    "families": Design(200, cause="families"),
    "pooled": Design(60),
    "leave-one-out": Design(60, {"folds": "loo"}),
    "leave-one-family-out": Design(90, {"folds": "loo"}, cause="families"),
    "AUC": Design(200, cases=0.5),
    "AUC, rare, confound": Design(200, {"confounds": "age"}, cases=0.08, cause="age"),
    "AUC, leave-one-out": Design(60, {"folds": "loo"}, cases=0.2),
    "validate, wrong model": Design(200, {"repeats": 1}, cause="skew", validation=40),
    "validate, families": Design(200, {"repeats": 1}, cause="families", validation=100),
    "validate, AUC, rare": Design(200, {"repeats": 1}, cases=0.08, validation=100),
}


def planted(signals, effects):
    """(subject, edge): what the signals (outcome, subject) add."""
    loadings = np.kron(np.diag(effects), np.resize([1, -1], PLANTED))
    return signals.T @ np.pad(loadings, [(0, 0), (0, EDGES - loadings.shape[1])])


def draw(design, subjects, seed, part):
    """Edges, outcomes and other columns. A study's parts come from one population."""
    loadings = np.random.default_rng(seed).normal(0, 0.3, (5, EDGES))
    random, columns = np.random.default_rng([seed, part]), {}
    edges, signals = random.normal(size=(subjects, EDGES)), random.normal(size=(10, subjects))
    if design.cause == "families":
        family = np.repeat(np.arange(subjects), np.resize([1, 2, 2, 3, 6], subjects))[:subjects]
        edges = 0.7 * edges + 0.7 * random.normal(size=edges.shape)[family]
        signals = 0.7 * signals + 0.7 * random.normal(size=signals.shape)[:, family]
        columns["family_id"] = family
    outcomes = signals + 0.5 * random.normal(size=signals.shape)
    if design.cause == "skew":  # with heavy tails, uneven noise and correlated edges
        edges = random.standard_t(4, edges.shape) * random.uniform(0.3, 1.2, (subjects, 1))
        edges += random.normal(size=(subjects, 5)) @ loadings
        outcomes = np.floor(np.exp(outcomes))
    # New subjects are of one age and one site, since the scores are given those.
    elif design.cause == "age" and subjects != NEW_SUBJECTS:
        columns["age"] = age = random.normal(size=subjects)
        edges, outcomes = edges + np.outer(age, loadings[0]), outcomes + 0.4 * age
    elif design.cause == "sites" and subjects != NEW_SUBJECTS:
        columns["site"] = site = np.repeat(np.arange(7), [85, 50, 30, 16, 8, 7, 4])
        edges += random.normal(0, 0.3, (7, EDGES))[site]
        outcomes += random.normal(0, 0.4, (10, 7))[:, site]
    if design.cases:
        outcomes = 1.0 * (outcomes > np.quantile(outcomes, 1 - design.cases, 1, keepdims=True))
    return edges + planted(signals, EFFECTS), outcomes, columns


def sample(design, subjects, seed, part):
    edges, outcomes, columns = draw(design, subjects, seed, part)
    data = as_dataset(edges, **dict(zip(NAMES, outcomes, strict=True)), **columns)
    return data.assign_coords(subject=f"{part}-" + data["subject"])


def in_new_subjects(result, design, seed):
    """The final models' true scores, and their r2 or Brier's skill before and after calibration."""
    edges, outcomes, _ = draw(design, NEW_SUBJECTS, seed, 0)
    model, observed = result["model"], outcomes[:, None]
    weights = np.zeros((len(NAMES), EDGES, 3))
    edge_set, outcome, _, edge = model["place"].values.T
    weights[outcome[edge_set == 0], edge[edge_set == 0]] = model["weight"].values[edge_set == 0]
    predicted = (edges @ weights + model["intercept"].values[0]).swapaxes(1, 2)
    ranks = stats.rankdata(predicted, axis=-1) / NEW_SUBJECTS - (0.5 + 0.5 / NEW_SUBJECTS)
    if design.cases:
        found = {"truth": 0.5 + (ranks * observed).sum(-1) / (1 - observed).sum(-1) / design.cases}
    else:
        covariance = np.mean(ranks * stats.zscore(stats.rankdata(observed, axis=-1), axis=-1), -1)
        found = {"truth": covariance / np.maximum(ranks.std(axis=-1), 1e-9)}
    slope, intercept = (
        result["calibration"][k].values[:, 0, :, None] for k in ("slope", "intercept")
    )
    for name, values in {"fitted": predicted, "calibrated": intercept + slope * predicted}.items():
        errors = (special.expit(values) if design.cases else values) - observed
        found[name] = 1 - np.mean(errors**2, axis=-1) / observed.var(axis=-1)
    return {name: values.ravel() for name, values in found.items()}


def interval_study(design, seed):
    keywords = {"repeats": 5, "permutations": 0, "seed": seed, **design.keywords}
    result = scored = hpcpm.cpm(sample(design, design.subjects, seed, 1), NAMES, **keywords)
    if design.validation:
        scored = hpcpm.validate(result, sample(design, design.validation, seed, 2), permutations=0)
    table = hpcpm.tables(scored)["performance"][["network", "lower", "upper"]]
    return table.assign(effect=np.repeat(EFFECTS, 3), **in_new_subjects(result, design, seed))


def performance(result, correction="rows"):
    result.attrs["options"]["correction"] = correction  # only the tables read it
    return hpcpm.tables(result)["performance"]


def with_sites(random, subjects=200):
    """Edges that 5 sites shift, an outcome with half its variance from them, and the sites."""
    site = np.arange(subjects) % 5
    edges = random.normal(size=(subjects, EDGES)) + random.normal(0, 0.3, (5, EDGES))[site]
    return edges, random.normal(size=subjects) + stats.zscore(random.normal(size=5))[site], site


def beside_sites(seed):
    random = np.random.default_rng(seed)
    (edges, by_site, site), real = with_sites(random), random.normal(size=200)
    edges[:, :PLANTED] += 0.2 * real[:, None]
    data = as_dataset(edges, real=real, by_site=by_site, site=site)
    result = hpcpm.cpm(data, ["real", "by_site"], repeats=2, permutations=99, seed=seed)
    scores = np.vstack([result["scores/score"][0], result["scores/null"][:, 0, 0]])
    found = {"Found alone": np.mean(scores.max(axis=1) >= scores[0].max())}
    for by in ("rows", "outcomes"):
        found[f'Found with `correction="{by}"`'] = performance(result, by)["p_fwer"][:3].min()
    return {name: p <= 0.05 for name, p in found.items()}


def all_null(seed):
    """Three samples: two complete outcomes, a skewed one with gaps, and a binary one with gaps."""
    random = np.random.default_rng(seed)
    edges, by_site, site = with_sites(random, 120)
    noise, gaps = random.normal(size=(3, 120)), np.where(random.random((2, 120)) < 0.1, np.nan, 0)
    outcomes = {"by_site": by_site, "plain": noise[0], "skewed": np.exp(noise[1]) + gaps[0]}
    outcomes["binary"] = (noise[2] + noise[0] > 1) + gaps[1]
    keywords = {"folds": 5, "repeats": 1, "permutations": 19, "threshold": [0.05, 0.01]}
    result = hpcpm.cpm(
        as_dataset(edges, site=site, **outcomes), list(outcomes), **keywords, seed=seed
    )
    return {"Any `p_fwer` is 0.05 or less": performance(result)["p_fwer"].min() <= 0.05}


def some_real(seed):
    """5 real outcomes and 15 null ones, which are correlated. Gives the shares of false finds."""
    random = np.random.default_rng(seed)
    signals, edges = random.normal(size=(20, 100)), random.normal(size=(100, EDGES))
    signals[5:] += random.normal(size=100)
    outcomes = {f"y{place}": signal for place, signal in enumerate(signals)}
    data = as_dataset(edges + planted(signals[:5], [0.35] * 5), **outcomes)
    keywords = {"folds": 5, "repeats": 1, "permutations": 399, "threshold": 0.05, "seed": seed}
    table = performance(hpcpm.cpm(data, list(outcomes), **keywords))
    shares = {}
    for name, p in {
        "`p_fdr`": table["p_fdr"],
        "Benjamini and Hochberg's rule on all rows": stats.false_discovery_control(table["p"]),
    }.items():
        rows = np.reshape(p <= 0.05, (20, 3))
        for unit, found in {"outcomes": rows.any(axis=1), "rows": rows}.items():
            shares[f"False {unit} among the finds of {name}"] = found[5:].sum() / max(
                found.sum(), 1
            )
    return shares


def rare_class(seed):
    """The AUC of 20 null outcomes with 6 cases."""
    random, found = np.random.default_rng(seed), {}
    outcomes = {f"y{place}": 1.0 * (random.permutation(100) < 6) for place in range(20)}
    data = as_dataset(random.normal(size=(100, EDGES)), **outcomes)
    for folds in (10, 20):
        for pooling in ("small_folds", "repeat"):
            keywords = {"folds": folds, "pooling": pooling, "repeats": 1, "permutations": 0}
            table = performance(hpcpm.cpm(data, list(outcomes), **keywords, seed=seed))
            found[f'AUC in {folds} folds, `pooling="{pooling}"`'] = table["auc"].mean()
    return found


def many_outcomes(seed):
    """One strong outcome among 51, each of which another subject lacks."""
    random = np.random.default_rng(seed)
    signals, edges = random.normal(size=(51, 200)), random.normal(size=(200, EDGES))
    edges[:, :PLANTED] += 0.8 * signals[0, :, None]
    np.fill_diagonal(signals, np.nan)
    outcomes = {f"y{place}": signal for place, signal in enumerate(signals)}
    result = hpcpm.cpm(as_dataset(edges, **outcomes), list(outcomes), repeats=1, seed=seed)
    return {"rho": performance(result)["rho"][2]} | {
        f'`p_fwer` with `correction="{by}"`': performance(result, by)["p_fwer"][2]
        for by in ("rows", "outcomes")
    }


RATES = {
    "beside-sites": (beside_sites, 300),
    "all-null": (all_null, 500),
    "some-real": (some_real, 100),
    "rare-class": (rare_class, 10),
    "many-outcomes": (many_outcomes, 1),
}


@click.group()
@click.option("--first", default=1_000_000, help="The first seed.")
@click.option("--studies", type=int, help="Instead of each kind's own number.")
@click.pass_context
def main(context, first, studies):
    context.with_resource(hpcpm.connect("local", workers=1))
    logging.getLogger("hpcpm").setLevel(logging.WARNING)
    context.obj = lambda usual: range(first, first + (studies or usual))


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(RATES)))
@write_option
@click.pass_obj
def rates(seeds, names):
    """Power and error rates."""
    for name in names or RATES:
        study, count = RATES[name]
        found = pd.DataFrame(map(study, seeds(count))).astype(float)
        rows = [
            {"Study": name, "Measure": measure, "Studies": len(found), "Mean": f"{mean:.3f}"}
            for measure, mean in found.mean().items()
        ]
        show_table("cpm-corrections", rows, keys=2)


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(DESIGNS)))
@write_option
@click.pass_obj
def intervals(seeds, names):
    """How often the interval holds the final model's true score, or its mean over studies."""
    for name in names or DESIGNS:
        rows = pd.concat(
            [interval_study(DESIGNS[name], seed) for seed in seeds(100)], ignore_index=True
        )
        typical = rows.groupby(["effect", "network"])["truth"].transform("mean")
        own, mean = (t.between(rows["lower"], rows["upper"]) for t in (rows["truth"], typical))
        row = {
            "Design": name,
            "Studies": len(seeds(100)),
            "Covers the truth": f"{100 * own.mean():.1f}",
            "Covers its mean": f"{100 * mean.mean():.1f}",
            "Width": f"{np.mean(rows['upper'] - rows['lower']):.2f}",
            "r2: fitted, calibrated": "{:.2f}, {:.2f}".format(
                *rows[["fitted", "calibrated"]].mean()
            ),
        }
        show_table("cpm-intervals", [row])


if __name__ == "__main__":
    main()
