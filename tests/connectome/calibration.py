"""How often each test rejects on simulated studies. The benchmark runs many more of them."""

import functools
from dataclasses import replace

import numpy as np

import hpcpm
from hpcpm.calls import Options
from hpcpm.connectome.blocks import CpmBlock, halves_block, score_block
from hpcpm.connectome.comparisons import HALVINGS, conservative_z
from hpcpm.connectome.plan import Planner
from hpcpm.connectome.screening.slabs import make_slab
from hpcpm.stats.pvalues import familywise_p, on_one_scale, permutation_p
from tests.connectome.recipes import VALIDATIONS, draw, two_connectomes
from tests.connectome.studies import structured_study

# With 19 shuffles, p <= 0.05 means beating them all: an exact 5% test.
SETTINGS = {"folds": 3, "repeats": 1, "permutations": 19, "threshold": [0.1, 0.05]}

# The kind of study, the keywords that it calls for, and the tests that should then hold.
CASES = {
    "plain": ("none", {"edge_tests": True}, ["p", "p_fwer", "edges", "components", "signed"]),
    "pearson": ("none", {"correlation": "pearson"}, ["p", "p_fwer"]),
    "leave-one-out": ("none", {"folds": "loo"}, ["p", "p_fwer"]),
    "binary": ("none", {"outcomes": "case"}, ["p", "p_fwer"]),
    "tuned": ("none", {"tune": True, "inner_folds": 3}, ["p", "p_fwer"]),
    "confounds": (
        "confound",
        {"confounds": "age", "edge_tests": True},
        ["p", "p_fwer", "edges", "components", "signed"],
    ),
    "control": ("confound", {"control": "age"}, ["control"]),
    "families": (
        "families",
        {"families": "group", "edge_tests": True},
        ["p", "p_fwer", "edges", "components", "signed"],
    ),
    "sites": (
        "sites",
        {"sites": "group", "edge_tests": True},
        ["p", "p_fwer", "edges", "components", "signed"],
    ),
}


def p_values(kind, keywords, seed, effect=0.0):
    """One study's p for each test. `p` is the first outcome's, for the combined network."""
    data = structured_study(kind, seed, effect)
    result = hpcpm.cpm(data, **{"outcomes": ["y", "other"], **SETTINGS, **keywords}, seed=seed)
    tables = hpcpm.tables(result)
    found = {"p": tables["performance"]["p"][2], "p_fwer": tables["performance"]["p_fwer"].min()}
    if "control" in tables:
        found["control"] = tables["control"]["p"][2]
    for name, table in (
        ("edges", "edge_tests"),
        ("components",) * 2,
        ("signed", "signed_components"),
    ):
        if table in tables:
            found[name] = np.min(tables[table].query("outcome == 'y'")["p_fwer"].values, initial=1)
    return found


def _keywords(name, seed, changes):
    data, own = draw(name, seed)
    plain = {"data": data, "outcomes": "y", "repeats": 1, "permutations": 19, "seed": seed}
    return plain | own | changes


def public_p(name, seed, **changes):
    """The combined network's p in one study of `recipes.py`, or its control's if it has one."""
    if name in VALIDATIONS:
        data, own = draw(name, seed, population=0)
        keywords = {"permutations": 19, "seed": seed} | own | changes
        result = hpcpm.validate(
            _unadjusted_model(name, keywords.pop("model", "linear")), data, **keywords
        )
    else:
        result = hpcpm.cpm(**_keywords(name, seed, changes))
    tables = hpcpm.tables(result)
    return tables.get("control", tables["performance"])["p"].iloc[-1]


@functools.cache
def _unadjusted_model(name, model):
    return hpcpm.cpm(
        draw(name, 2**32, population=0)[0], "y", model=model, repeats=1, permutations=0
    )


def quick_p(name, seed, **changes):
    """`public_p` from cpm's own plan and block. Its stores and tables take five times as long."""
    if name in VALIDATIONS:
        return public_p(name, seed, **changes)
    keywords = _keywords(name, seed, changes)
    (plan,) = plans_in_memory(keywords).values()
    arrays = score_block(
        [plan], CpmBlock(0, range(plan.repeats), range(keywords["permutations"] + 1))
    )
    scores = arrays.get("control", arrays["score"]).mean(axis=0)
    combined = scores.reshape(len(scores), -1)[:, -1]
    return float(permutation_p(combined[0], combined[1:]))


def plans_in_memory(keywords):
    """Each arm's plan, for one sample."""
    planner, plans = Planner(Options(**dict(hpcpm.cpm.call.parse(keywords)))), {}
    for arm, (plan,) in planner.arms.items():
        connectomes = []
        for name, edges in zip(planner.parts[arm.connectome], plan.connectomes, strict=True):
            values = planner.connectomes.data[name]["connectivity"].values[plan.sample.subjects]
            positions, ranked = np.arange(values.shape[1]), plan.variant.ranked
            slab = make_slab(positions, values.T.copy(), ranked, edges.has_gaps)
            connectomes.append(edges._replace(slabs=[slab]))
        plans[arm] = replace(plan, connectomes=tuple(connectomes))
    return plans


def of_two(seed, effects, **changes):
    """The keywords for a study of two connectomes, with these effects."""
    data = two_connectomes(seed, effects)
    return {"data": data, "outcomes": "y", "repeats": 1, "permutations": 0, "seed": seed} | changes


def quick_comparison(keywords):
    """The first connectome against the second, as the table `comparisons` has it."""
    scores = []
    for plan in list(plans_in_memory(keywords).values())[:2]:
        whole = score_block([plan], CpmBlock(0, range(plan.repeats), range(1)))["score"].mean(
            axis=0
        )
        halves = halves_block([plan], CpmBlock(0, range(2 * HALVINGS)))["score"]
        scores.append(np.append(whole[0, 0, -1], halves[:, 0, 0, -1]))
    return conservative_z((differences := scores[0] - scores[1])[0], differences[1:])


def quick_familywise_p(keywords):
    """The lowest `p_fwer` over all arms."""
    block = CpmBlock(0, range(1), range(keywords["permutations"] + 1))
    scores = [
        score_block([plan], block)["score"][0, :, 0] for plan in plans_in_memory(keywords).values()
    ]
    scaled = on_one_scale(np.hstack(scores))
    return familywise_p(scaled[0], scaled[1:]).min()
