"""The tables of ``cpm`` and ``validate``. Every p-value is computed here, from the stored null."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.connectome import anatomy
from hpcpm.connectome.comparisons import FEATURES, conservative_z
from hpcpm.connectome.plan import Arm
from hpcpm.connectome.results import MODEL, Groups, arms_of
from hpcpm.options import Formerly
from hpcpm.stats.pvalues import (
    Alternative,
    false_discovery_p,
    familywise_p,
    on_one_scale,
    oriented,
    permutation_p,
)

#: What the corrected p-values allow for.
Correction = Annotated[Literal["rows", "outcomes"], Formerly("outcomes")]
_SCORES = ("score", "lower", "upper", "r", "accuracy", "q2", "mae", "rmse")
_TESTS = ("null_mean", "p", "p_bonferroni", "p_fwer", "p_fdr")
_PERFORMANCE = ("subjects", "edges", *_SCORES, *_TESTS, "pooled")
# No learner has a part in these.
_OF_A_CONNECTOME = ("nodes", "edge_tests", "components", "signed_components")

Tables = dict[str, pd.DataFrame]


def cpm_tables(tree: xr.DataTree) -> Tables:
    arms, options = arms_of(tree), tree.attrs["options"]
    first = next(iter(arms.values()))
    atlases = {arm.connectome: own["atlas"] for arm, own in arms.items() if "atlas" in own}
    each = {arm: _of_cpm_arm(groups, options, atlases) for arm, groups in arms.items()}
    tables = {"performance": _performance(arms, options)}
    if "baseline" in first:
        tables["baseline"] = _by_arm({arm: _baseline(groups) for arm, groups in arms.items()})
    if "halves" in first:
        level = (options["sparsity"] or options["threshold"])[0]
        tables["comparisons"] = pd.DataFrame(_comparisons(arms, level))
    tables |= _stacked(each)
    if "weights" in tables and len(arms) == 1:
        tables["weights"] = _by_arm({arm: own["weights"] for arm, own in each.items()})
    return _in_users_words(tables, first)


def _of_cpm_arm(
    groups: Groups, options: Mapping[str, Any], atlases: Mapping[str, xr.Dataset]
) -> Tables:
    scores, repeats = groups["scores"], groups["repeats"]
    by_fold = repeats[["fold_edges", "fold_score", "fold_accuracy"]]
    by_fold = by_fold.rename({name: str(name).removeprefix("fold_") for name in by_fold})
    folds = _rows(by_fold, [*MODEL, "repeat", "fold"]).dropna(subset="edges")
    tables = {
        "repeats": _rows(repeats[["score", "accuracy"]], [*MODEL, "repeat"]),
        "folds": folds.astype({"edges": int}),
        "null": _null(scores),
        "predictions": _predictions(groups["predictions"].drop_vars("tested_in").mean("repeat")),
    }
    if "control" in groups:
        tables["control"] = _control(groups["control"])
    if options["tune"] and "times_selected" in groups["edges"]:
        tables["tuning"] = _tuning(repeats["chosen_level"], scores.attrs["candidates"])
    if "lesions" in groups:
        change = groups["lesions"]["score"] - scores["score"].variable
        tables["lesions"] = _rows(groups["lesions"].assign(change=change), [*MODEL, "without"])
    model = groups["model"].assign_coords(level=scores["level"])
    if "atlas" in groups:  # a joint model has the others'
        atlases = {"": groups["atlas"]}
        tables |= anatomy.anatomy_tables(groups["edges"], model, groups["atlas"])
    if "haufe" in model:
        tables["weights"] = anatomy.weights_table(model, atlases)
    if "edge_tests" in groups:
        tables |= anatomy.edge_test_tables(groups["edge_tests"], groups["atlas"])
    return tables


def validate_tables(tree: xr.DataTree) -> Tables:
    arms, options = arms_of(tree), tree.attrs["options"]
    first, columns = next(iter(arms.values())), options["outcomes"] or {}
    each = {
        arm: {"null": _null(own["scores"]), "predictions": _predictions(own["predictions"])}
        for arm, own in arms.items()
    }
    tables = {"performance": _performance(arms, options), **_stacked(each)}
    for table in tables.values():
        table.insert(1, "scored_against", table["outcome"].map(lambda o: columns.get(o, o)))
    performance = tables["performance"]
    performance["alternative"] = performance["outcome"].map(_alternatives(first["scores"]))
    return _in_users_words(tables, first)


def _stacked(each: Mapping[Arm, Tables]) -> Tables:
    """With several arms, each table says whose its rows are."""
    if len(each) == 1:
        return next(iter(each.values()))
    tables = {}
    for name in dict.fromkeys(name for own in each.values() for name in own):
        parts = {arm: own[name] for arm, own in each.items() if name in own}
        if name in _OF_A_CONNECTOME:
            once = {arm._replace(model=""): table for arm, table in parts.items()}
            tables[name] = _by_arm(once).drop(columns="model")
        else:
            tables[name] = _by_arm(parts)
    return tables


def _by_arm(parts: Mapping[Arm, pd.DataFrame]) -> pd.DataFrame:
    """One table, outcome by outcome. Its columns keep the order of the part that has most."""
    table = pd.concat([part.assign(**arm._asdict()) for arm, part in parts.items()])
    fullest = list(max(parts.values(), key=lambda part: len(part.columns)))
    first = ["outcome"] * ("outcome" in table)
    table = table[list(dict.fromkeys([*first, *Arm._fields, *fullest, *table]))]
    return (
        table.iloc[np.argsort(pd.factorize(table["outcome"])[0], kind="stable")] if first else table
    )


def _baseline(groups: Groups) -> pd.DataFrame:
    rows = _rows(groups["baseline"][list(_SCORES)], ["outcome", "level", "features"])
    return rows[["outcome", "features", "level", *_SCORES]]


def _comparisons(arms: Mapping[Arm, Groups], level: float) -> Iterator[dict[str, Any]]:
    """Whole models, at the threshold or sparsity that was given first."""

    def scores(arm: Arm, outcome: str, features: str | None = None) -> np.ndarray:
        """The whole sample's, and then each half's."""
        groups = arms[arm]
        place = {"level": int(np.argmax(groups["scores"]["level"].values == level))}
        place |= {"features": FEATURES.index(features)} if features else {"network": -1}
        whole = groups["baseline" if features else "scores"]["score"]
        halves = groups["halves"]["baseline" if features else "score"]
        return np.hstack([own.sel(outcome=outcome).isel(place) for own in (whole, halves)])

    def row(first: str, second: str, differences: np.ndarray) -> dict[str, Any]:
        return {"first": first, "second": second} | conservative_z(differences[0], differences[1:])

    for outcome in next(iter(arms.values()))["scores"]["outcome"].values:
        for differs, shared in (("model", "connectome"), ("connectome", "model")):
            for one, other in itertools.combinations(arms, 2):
                if getattr(one, shared) == getattr(other, shared):
                    names = getattr(one, differs), getattr(other, differs)
                    found = row(*names, scores(one, outcome) - scores(other, outcome))
                    yield {"outcome": outcome} | found | one._replace(**{differs: ""})._asdict()
        for arm in (arm for arm, groups in arms.items() if "baseline" in groups):
            alone, both = (scores(arm, outcome, features) for features in FEATURES)
            yield {"outcome": outcome} | row(FEATURES[1], FEATURES[0], both - alone) | arm._asdict()


def _rows(dataset: xr.Dataset, order: Sequence[str]) -> pd.DataFrame:
    return dataset.to_dataframe(order).reset_index()


def _null(scores: xr.Dataset) -> pd.DataFrame:
    numbered = scores["null"].assign_coords(shuffle=np.arange(1, scores.sizes["shuffle"] + 1))
    return _rows(numbered.to_dataset(name="score"), [*MODEL, "shuffle"]).dropna(subset="score")


def _alternatives(scores: xr.Dataset) -> dict[str, Alternative]:
    return dict.fromkeys(scores["outcome"].values, "greater") | scores.attrs.get("alternatives", {})


def _evidence(scores: xr.Dataset) -> np.ndarray:
    """(real data and shuffles, outcome, ...): the scores, turned so that higher is stronger."""
    null = scores["null"].transpose("shuffle", *scores["score"].dims)
    evidence = np.concatenate([scores["score"].values[None], null.values])
    for place, (name, alternative) in enumerate(_alternatives(scores).items()):
        chance = 0.5 if name in scores.attrs.get("classes", ()) else 0.0
        evidence[:, place] = oriented(evidence[:, place], alternative, chance)
    return evidence


def _with_p(scores: xr.Dataset, evidence: np.ndarray) -> xr.Dataset:
    # Sites, and pooled folds, move the null away from 0.
    has_null = scores.sizes["shuffle"] > 0
    null_mean = scores["null"].mean("shuffle", skipna=False) if has_null else np.nan
    p = scores["score"].dims, permutation_p(evidence[0], evidence[1:])
    return scores.drop_vars("null").assign(null_mean=null_mean, p=p)


def _performance(arms: Mapping[Arm, Groups], options: Mapping[str, Any]) -> pd.DataFrame:
    """A result from before there were intervals keeps the columns that it had."""
    each = [groups["scores"].transpose("shuffle", *MODEL) for groups in arms.values()]
    evidence = [_evidence(scores) for scores in each]
    rows = [own.reshape(*own.shape[:2], -1) for own in evidence]
    corrected = _corrected(np.concatenate(rows, axis=2), each[0], options)
    stops, parts = np.cumsum([own.shape[2] for own in rows]), {}
    for arm, scores, own, stop in zip(arms, each, evidence, stops, strict=True):
        table, shape = _with_p(scores, own), own.shape[1:]
        for name, p in corrected.items():
            table[name] = MODEL, p[:, stop - own[0, 0].size : stop].reshape(shape)
        parts[arm] = _rows(table[[name for name in _PERFORMANCE if name in table]], MODEL)
    if "lower" in each[0]:
        return _by_arm(parts)
    return next(iter(parts.values())).drop(columns="p_fdr")


def _corrected(
    evidence: np.ndarray, scores: xr.Dataset, options: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Corrected p-values (outcome, row), from all arms' (real data and shuffles, outcome, row)."""
    tested, p = ~np.isnan(evidence[0]).all(axis=1), permutation_p(evidence[0], evidence[1:])
    p_fwer, p_fdr = np.full((2, *p.shape), np.nan)
    if options.get("correction", "outcomes") == "outcomes":
        tests, samples = tested.sum(), scores["shuffled_with"].values
        for sample in (distinct := set(samples[tested])):
            own = samples == sample
            within = familywise_p(evidence[0, own], evidence[1:, own])
            p_fwer[own] = np.minimum(within * len(distinct), 1)
    elif tests := p[tested].size:
        scaled = on_one_scale(evidence[:, tested])
        p_fwer[tested] = familywise_p(scaled[0], scaled[1:])
    if tested.any():
        p_fdr[tested] = false_discovery_p(p[tested])
    return {"p_bonferroni": np.minimum(p * tests, 1), "p_fwer": p_fwer, "p_fdr": p_fdr}


def _control(control: xr.Dataset) -> pd.DataFrame:
    tested = _with_p(control, _evidence(control)).rename(score="rho")
    table = _rows(tested, [*MODEL, "covariates"])
    return table[[*MODEL, "covariates", "subjects", "rho", "null_mean", "p"]]


def _predictions(predictions: xr.Dataset) -> pd.DataFrame:
    columns = [name for name in ("observed", "predicted", "strength") if name in predictions]
    table = _rows(predictions[columns], [*MODEL, "subject"])
    return table.dropna(subset="predicted")


def _tuning(chosen: xr.DataArray, candidates: list[float]) -> pd.DataFrame:
    levels = xr.DataArray(np.arange(len(candidates)), {"level": candidates})
    share = (chosen == levels).sum(["repeat", "fold"]) / chosen.count(["repeat", "fold"])
    return _rows(share.to_dataset(name="share"), ["outcome", "level"])


def _in_users_words(tables: Tables, groups: Groups) -> Tables:
    """Name the level, and each outcome's own measures: rho and r2, or AUC and balanced accuracy."""
    about = groups["scores"].attrs
    measures = {"score": ("rho", "auc"), "accuracy": ("r2", "balanced_accuracy")}
    for name, table in tables.items():
        for measure in measures.keys() & set(table):
            is_binary = table["outcome"].isin(about["classes"])
            place, values = list(table).index(measure), table.pop(measure)
            if about["classes"]:
                table.insert(place, measures[measure][1], values.where(is_binary))
            table.insert(place, measures[measure][0], values.mask(is_binary))
        tables[name] = table.rename(columns={"level": about["chosen_by"]}).reset_index(drop=True)
    return tables | {"left_out": groups["left_out"].to_dataframe().reset_index(drop=True)}
