"""Finished blocks become one sample's labelled arrays, the samples an arm, and arms a result.

The first arm's groups are the result's own. Those of the others are under arm_2, arm_3 and so on.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from hpcpm.connectome import performance
from hpcpm.connectome.blocks import CpmBlock
from hpcpm.connectome.comparisons import FEATURES
from hpcpm.connectome.connectomes import ALL
from hpcpm.connectome.plan import Arm, Plan
from hpcpm.connectome.prediction.final_model import EDGE_SETS
from hpcpm.connectome.prediction.networks import COMPONENTS, SIGNS, strength_weights
from hpcpm.phenotypes.samples import Phenotypes
from hpcpm.store.results import Arrays

#: The dimensions that tell one model from another. A level is a threshold or a sparsity.
MODEL = ("outcome", "level", "network")
Finished = Iterable[tuple[CpmBlock, Arrays]]
Groups = dict[str, xr.Dataset]


def shuffles_to_do(earlier: xr.DataTree | None, permutations: int) -> range:
    """Shuffle 0 is the real data. A result that is being extended has it, and the next ones."""
    first = 0 if earlier is None else earlier["scores"].sizes["shuffle"] + 1
    return range(first, permutations + 1)


def _prefix(place: int) -> str:
    return f"arm_{place + 1}/" if place else ""


def sweep_name(name: str, place: int) -> str:
    """Each arm has sweeps of its own."""
    return f"{name}-of-arm-{place + 1}" if place else name


def as_tree(arms: Iterable[Groups]) -> xr.DataTree:
    return xr.DataTree.from_dict(
        {_prefix(at) + name: group for at, own in enumerate(arms) for name, group in own.items()}
    )


def arms_of(tree: xr.DataTree) -> dict[Arm, Groups]:
    """Of a result of ``cpm`` or ``validate``, or of a model. An older one names its only arm."""
    others = sum(name.startswith("arm_") for name in tree.children)
    arms = {}
    for node in [tree, *(tree.children[_prefix(at + 1)[:-1]] for at in range(others))]:
        groups = {name: own.to_dataset() for name, own in node.children.items() if own.is_leaf}
        about = groups["scores"].attrs
        model = about.get("model") or about.get("discovery", tree.attrs["options"])["model"]
        arms[Arm(model, about.get("connectome", ALL))] = groups
    return arms


def with_more_shuffles(earlier: xr.DataTree, later: Sequence[Groups]) -> xr.DataTree:
    """An earlier result, with each arm's null distributions in these groups after its own."""
    arms = []
    for before, own in zip(arms_of(earlier).values(), later, strict=True):
        arms.append(groups := {name: v.drop_encoding().compute() for name, v in before.items()})
        for name, group in own.items():
            joined = {
                key: xr.Variable.concat([groups[name][key].variable, null.variable], "shuffle")
                for key, null in group.items()
                if "shuffle" in null.dims
            }
            groups[name] = groups[name].drop_dims("shuffle").assign(joined)
    return as_tree(arms)


def by_model(arrays: Arrays) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    return {name: (MODEL, values) for name, values in arrays.items()}


def cross_validation_groups(
    plan: Plan, finished: Finished, shuffles: range, ids: np.ndarray
) -> Groups:
    """Without the real data among the shuffles, there are only the null distributions."""
    shape = len(plan.sample.names), plan.variant.levels, len(plan.variant.learner.networks)
    # Only sums over the repeats are kept for the shuffles, however many there are.
    sums = {"score": np.zeros((len(shuffles), *shape))}
    sums["control"] = np.zeros((len(shuffles), *shape, len(plan.controls)))
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    times_selected: Any = np.uint32(0)
    for block, arrays in finished:
        for name in sums.keys() & arrays.keys():
            total = sums[name][shuffles.index(block.shuffles[0]) :][: len(block.shuffles)]
            total += arrays[name].sum(axis=0).reshape(total.shape)
        if 0 in block.shuffles:
            times_selected = times_selected + arrays.pop("times_selected")
            arrays["score"] = arrays["score"][:, : shape[0]].copy()
            for name in arrays.keys() - {"control"}:
                parts[name].append(arrays[name])
    is_null = np.array(shuffles) > 0
    repeats = np.where(is_null, plan.null_repeats, plan.repeats)
    score, control = ((total.T / repeats).T for total in sums.values())
    groups = {"scores": xr.Dataset({"null": (("shuffle", *MODEL), score[is_null])})}
    if plan.controls:
        null = ("shuffle", *MODEL, "covariates"), control[is_null]
        groups["control"] = xr.Dataset({"null": null}, {"covariates": list(plan.controls)})
    if 0 in shuffles:
        real = {name: np.concatenate(values) for name, values in parts.items()}
        real |= {"mean_score": score[0], "control": control[0], "times_selected": times_selected}
        for name, group in _real_data_groups(plan, real, ids).items():
            groups[name] = group.merge(groups.get(name, {}))
    return groups


def _real_data_groups(plan: Plan, real: Arrays, ids: np.ndarray) -> Groups:
    sample, binary = plan.sample, plan.sample.binary
    fold_of = np.stack([plan.folds(repeat) for repeat in range(plan.repeats)])
    each, by_fold = len(sample.names), ("repeat", "fold", *MODEL)
    usable = np.concatenate([edges.usable for edges in plan.connectomes])
    strength = strength_weights(plan.variant.learner.networks) @ real["strengths"].mean(axis=0)
    groups = {
        "scores": xr.Dataset(
            {
                "score": (MODEL, real["mean_score"]),
                "accuracy": (MODEL, real["accuracy"].mean(axis=0)),
                **by_model(performance.of_cross_validation(plan, real, fold_of)),
                "edges": (MODEL, real["fold_edges"].mean(axis=(0, 1))),
                "subjects": ("outcome", [len(sample.subjects)] * each),
                # Outcomes with the same first one were shuffled together.
                "shuffled_with": ("outcome", np.array(sample.names[:1] * each, object)),
                "pooled": ("outcome", np.any(np.isnan(real["fold_score"]).all(1), axis=(0, 2, 3))),
            }
        ),
        "calibration": xr.Dataset(by_model(performance.calibration_of(plan, real, fold_of))),
        "repeats": xr.Dataset(
            {
                "score": (("repeat", *MODEL), real["score"]),
                "accuracy": (("repeat", *MODEL), real["accuracy"]),
                "fold_score": (by_fold, real["fold_score"]),
                "fold_accuracy": (by_fold, real["fold_accuracy"]),
                "fold_edges": (by_fold, real["fold_edges"]),
                "chosen_level": (by_fold[:3], real["chosen_level"]),
            },
            {"repeat": np.arange(1, plan.repeats + 1), "fold": plan.fold_labels},
        ),
        "predictions": xr.Dataset(
            {
                "predicted": (
                    ("repeat", *MODEL, "subject"),
                    special.expit(real["predicted"]) if binary else real["predicted"],
                ),
                "strength": ((*MODEL, "subject"), strength),
                "observed": (("repeat", "outcome", "subject"), real["observed"]),
                "tested_in": (("outcome", "repeat", "subject"), [plan.fold_labels[fold_of]] * each),
            },
            {"repeat": np.arange(1, plan.repeats + 1), "subject": ids[sample.subjects]},
        ),
        "edges": xr.Dataset(
            {
                "usable": (("outcome", "edge"), [usable] * each),
                "fits": ("outcome", [plan.fits] * each),
            },
            {"sign": list(SIGNS)},
        ),
    }
    if plan.variant.learner.selects:
        times_selected = ("outcome", "level", "sign", "edge"), real["times_selected"]
        groups["edges"]["times_selected"] = times_selected
    if plan.controls:
        counts = [control.covariates.complete().sum() for control in plan.controls.values()]
        groups["control"] = xr.Dataset(
            {
                "score": ((*MODEL, "covariates"), real["control"]),
                "subjects": (("outcome", "covariates"), [counts] * each),
            }
        )
    return groups


def _joined(finished: Finished) -> Arrays:
    parts = [arrays for _, arrays in finished]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def lesion_group(finished: Finished, lesions: np.ndarray) -> xr.Dataset:
    arrays = _joined(finished)
    arrays["edges"] = arrays["fold_edges"].mean(axis=1)
    means = {name: arrays[name].mean(axis=0) for name in ("score", "accuracy", "edges")}
    return xr.Dataset(
        {
            name: (("without", *MODEL), mean.reshape(len(lesions), -1, *mean.shape[1:]))
            for name, mean in means.items()
        },
        {"without": lesions},
    )


def baseline_group(plan: Plan, finished: Finished) -> xr.Dataset:
    real = _joined(finished)
    real["mean_score"] = real["score"].mean(axis=0)
    fold_of = np.stack([plan.folds(repeat) for repeat in range(plan.repeats)])
    scores = {"score": real["mean_score"], "accuracy": real["accuracy"].mean(axis=0)}
    scores |= performance.of_cross_validation(plan, real, fold_of)
    dimensions = "outcome", "level", "features"
    return xr.Dataset({k: (dimensions, v) for k, v in scores.items()}, {"features": list(FEATURES)})


def halves_group(finished: Finished) -> xr.Dataset:
    last = {"score": "network", "baseline": "features"}
    return xr.Dataset(
        {name: (("half", *MODEL[:2], last[name]), v) for name, v in _joined(finished).items()}
    )


def edge_test_group(finished: Finished, shuffles: range) -> xr.Dataset:
    arrays, is_null = _joined(finished), np.array(shuffles) > 0
    group = xr.Dataset()
    for name in ("r", *COMPONENTS):
        if 0 in shuffles:
            group[name] = ("outcome", "edge"), arrays[name]
        largest = arrays[f"largest_{name}"].reshape(len(shuffles), -1)
        group[f"null_largest_{name}"] = ("shuffle", "outcome"), largest[is_null]
    return group


def model_group(finished: Finished, plans: Sequence[Plan], outcomes: list[str]) -> xr.Dataset:
    """The final models of all samples. ``place`` indexes edge set, outcome, level and edge."""
    final = list(finished)
    for block, arrays in final:
        positions = np.array([outcomes.index(name) for name in plans[block.sample].sample.names])
        arrays["place"][:, 1] = positions[arrays["place"][:, 1]]
        arrays["intercept"], arrays["outcome"] = arrays["intercept"].swapaxes(0, 1), positions
    arrays = _joined(final)
    order = np.argsort(arrays["outcome"])
    intercepts = arrays["intercept"][order].swapaxes(0, 1)
    group = xr.Dataset(
        {
            "intercept": (("edge_set", *MODEL), intercepts),
            "place": (("entry", "axis"), arrays["place"]),
            "weight": (("entry", "network"), arrays["weight"]),
            "mean": ("entry", arrays["mean"]),
            "haufe": ("entry", arrays["haufe"]),
        },
        {"edge_set": list(EDGE_SETS[: len(intercepts)]), "outcome": outcomes},
    )
    if "centre" in arrays:
        # The weights are on each subject's z-scores, so no edge's mean gives the mean prediction.
        group["centre"] = "outcome", arrays["centre"][order]
        group.attrs["standardised"] = True
    return group


def discovery_group(plans: Sequence[Plan], ids: np.ndarray, signatures: np.ndarray) -> xr.Dataset:
    """What lets ``validate`` recognise the subjects: their connectomes' hashes and outcomes."""
    names = [name for plan in plans for name in plan.sample.names]
    observed = np.full((len(names), len(ids)), np.nan)
    for sample in (plan.sample for plan in plans):
        for name, values in zip(sample.names, sample.outcomes, strict=True):
            observed[names.index(name), sample.subjects] = values
    everyone = xr.Dataset(
        {"signature": ("subject", signatures), "observed": (("outcome", "subject"), observed)},
        {"outcome": np.array(names, object), "subject": ids},
    )
    return everyone.isel(subject=np.isfinite(observed).any(axis=0))


def side_by_side(plans: Sequence[Plan], groups: Sequence[Groups], outcomes: list[str]) -> Groups:
    """Join the samples' groups along ``outcome``, in the user's order."""
    joined = {}
    for name in groups[0]:
        parts = [
            own[name].assign_coords(outcome=np.array(plan.sample.names, object))
            for plan, own in zip(plans, groups, strict=True)
        ]
        is_text = "tested_in" in parts[0] and parts[0]["tested_in"].dtype == object
        fill = {"tested_in": ""} if is_text else {}
        whole = xr.concat(parts, "outcome", join="outer", data_vars="all", fill_value=fill)
        joined[name] = whole.reindex(outcome=np.array(outcomes, object))
    return joined


def labelled(
    groups: Groups, arm: Arm, labels: Mapping[str, Any], about: Mapping[str, Any]
) -> Groups:
    """``labels`` are those of the dimensions level and network."""
    groups = {
        name: group.assign_coords({k: v for k, v in labels.items() if k in group.dims})
        for name, group in groups.items()
    }
    groups["scores"].attrs.update(**about, **arm._asdict())
    return groups


def result_tree(arms: Sequence[Groups], phenotypes: Phenotypes) -> xr.DataTree:
    left_out = np.array(phenotypes.left_out, object).reshape(-1, 3)
    arms[0]["left_out"] = xr.Dataset(
        {name: ("row", left_out[:, at]) for at, name in enumerate(("subject", "outcome", "reason"))}
    )
    return as_tree(arms)
