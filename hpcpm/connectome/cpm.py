"""``cpm``: the public call, and the order of its sweeps."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from distributed import Client
from pydantic import BeforeValidator, Field

from hpcpm.calls import Options
from hpcpm.connectome import blocks, results
from hpcpm.connectome.blocks import CpmBlock
from hpcpm.connectome.connectomes import JOINT
from hpcpm.connectome.forecast import estimate, rehearse
from hpcpm.connectome.plan import (
    Arm,
    Plan,
    Planner,
    can_classify,
    candidates_of,
    obstacle_to_classifying,
    selects_edges,
)
from hpcpm.connectome.prediction.learners import LearnerName
from hpcpm.connectome.prediction.scoring import Pooling
from hpcpm.connectome.results import Finished
from hpcpm.connectome.tables import Correction, cpm_tables
from hpcpm.console import logger
from hpcpm.engine.analysis import Analysis, Run, analysis
from hpcpm.engine.sweep import Work
from hpcpm.errors import InputError
from hpcpm.options import (
    NO_EFFECT,
    Count,
    Distinct,
    Formerly,
    Names,
    OneOrMore,
    Permutations,
    Seed,
    read_as,
)
from hpcpm.phenotypes.grouping import AUTO, GroupColumn
from hpcpm.phenotypes.samples import Curves, Shuffles
from hpcpm.store.reading import Data, StorePath

DEFAULT_THRESHOLD = 0.01
_MOST_LEVELS = 16


def _levels_below(limit: float) -> Any:
    level = Annotated[float, Field(gt=0, lt=limit)]
    return read_as(list[level], OneOrMore, Distinct, Field(min_length=1, max_length=_MOST_LEVELS))  # type: ignore[valid-type]


def _named_sets(value: Any) -> Any:
    """A list stands for one set in each entry."""
    if value is None or isinstance(value, dict):
        return value or {}
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        return value
    return {" + ".join(map(str, e)) if isinstance(e, list | tuple) else str(e): e for e in entries}


FoldCount = Annotated[Count, Field(ge=2)]
Confounds = Annotated[Names | None, read_as(Names, BeforeValidator(lambda terms: terms or []))]
Models = Annotated[
    LearnerName | Sequence[LearnerName],
    read_as(list[LearnerName], OneOrMore, Distinct, Field(min_length=1)),
]
ControlSets = Annotated[
    str | Sequence[Names] | Mapping[str, Names] | None,
    read_as(dict[str, Names], BeforeValidator(_named_sets)),
]


def ignores_threshold(options: Mapping[str, Any]) -> bool:
    """Beside a sparsity, only the components of the edge tests use one."""
    return bool(options["sparsity"]) and not options["edge_tests"]


def _check_options(options: Options) -> None:
    if not selects_edges(vars(options)):
        has_threshold = options.threshold != [DEFAULT_THRESHOLD] and not options.edge_tests
        if options.tune or options.sparsity or has_threshold:
            raise InputError(
                f"The model {options.model[0]!r} uses every edge, so it takes no `threshold`, "
                "`sparsity` or `tune`."
            )
    if options.tune and len(candidates_of(options)) < 2:
        raise InputError("`tune` needs several values of `threshold` or `sparsity`.")
    is_ignored = ignores_threshold(vars(options)) and options.threshold != [DEFAULT_THRESHOLD]
    if is_ignored or (options.sparsity and len(options.threshold) > 1):
        raise InputError("`threshold` and `sparsity` each choose the edges. Give only one.")
    if options.binary and not can_classify(options):
        model = obstacle_to_classifying(options)
        obstacle = f"the model {model!r}" if model else '`confounds` under shuffles="plain"'
        raise InputError(f"`binary` can't be combined with {obstacle}.")
    if strangers := set(options.binary or ()) - set(options.outcomes):
        raise InputError(f"`binary` names {min(strangers)!r}, which is not in `outcomes`.")
    if empty := [name for name, terms in options.control.items() if not terms]:
        raise InputError(f"The control set {empty[0]!r} has no covariate.")


@analysis(method_version=3, tables=cpm_tables, check_options=_check_options)
def cpm(
    data: Data | Mapping[str, Data],
    outcomes: Annotated[Names, Field(min_length=1)],
    *,
    correlation: Literal["spearman", "pearson"] = "spearman",
    threshold: Annotated[float | Sequence[float], _levels_below(1)] = DEFAULT_THRESHOLD,
    sparsity: Annotated[float | Sequence[float], _levels_below(0.5)] | None = None,
    tune: bool = False,
    inner_folds: FoldCount = 5,
    model: Models = "linear",
    baseline: Confounds = None,
    binary: Names | None = None,
    folds: Annotated[FoldCount | str, Field(union_mode="left_to_right")] = 10,
    repeats: Annotated[Count, Field(ge=1, le=10_000)] = 100,
    null_repeats: Annotated[Annotated[Count, Field(ge=1)] | Literal["all"], Formerly("all")] = 10,
    permutations: Permutations = 1000,
    confounds: Confounds = None,
    control: ControlSets = None,
    curves: Curves = True,
    families: GroupColumn = AUTO,
    sites: GroupColumn = AUTO,
    shuffles: Shuffles = "restricted",
    missing: Literal["drop", "mean"] = "drop",
    pooling: Annotated[Pooling, Formerly("repeat")] = "small_folds",
    correction: Correction = "rows",
    calibrate: Annotated[bool, Formerly(False)] = True,
    edge_tests: bool = False,
    lesions: bool = False,
    where: str | None = None,
    seed: Seed = 0,
    block_size: Annotated[Annotated[Count, Field(ge=1)] | None, NO_EFFECT] = None,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Predict outcomes from connectomes under cross-validation, and test that by permutation.

    Parameters
    ----------
    data
        A store of connectomes, or its Dataset. Several, by name, each get their own models and a
        joint one, on the subjects who are in them all.
    outcomes
        The columns to predict.
    correlation
        How an edge is correlated with the outcome.
    threshold
        Keep the edges with a two-sided p below this. Several thresholds share one pass.
    sparsity
        Instead of a threshold, keep this share of the edges at each end. It may be a list.
    tune
        Let an inner cross-validation choose among the thresholds or sparsities in each fit.
    inner_folds
        The folds of that inner cross-validation.
    model
        What is fitted: "linear" or "two_slopes" to the networks' strengths, "ridge" to their edges,
        or "kernel_ridge" to all edges. Several share their folds and shuffles, and are compared.
    baseline
        Columns, or a formula, for a model without the brain and for one with both.
    binary
        The outcomes to classify. By default those with two values, if the model can classify.
    folds
        A number of random folds, "loo" for leave-one-out, or a column of folds.
    repeats
        The times that random folds are drawn. Fixed folds run once.
    null_repeats
        A shuffle goes through this many of the repeats, or "all". The real data go through all.
    permutations
        The number of shuffles. With 0 there is no p-value. Raising it extends a finished result.
    confounds
        Columns, or a formula such as "age * sex + linear(bmi)", to remove inside each fold.
    control
        Sets of covariates, by name, each for a partial rho of predicted and observed.
    curves
        Take a bare column of numbers in confounds or control as a spline, or as categories if it
        has few values. Otherwise it is a straight line.
    families
        A column of family ids, or None. Relatives share a fold and are shuffled together. By
        default, the column that is evidently one.
    sites
        A column of sites, or None. Shuffles stay within a site, and as a covariate it is
        categorical. By default, the columns that are evidently sites.
    shuffles
        "restricted" swaps only those who are alike in their covariates, and also shuffles within
        families. "plain" swaps any families of one size within a site.
    missing
        Leave out an edge that anyone lacks, or fill in its training mean.
    pooling
        What is pooled if a test fold has under 10 subjects: the small folds with one another, or
        the whole repeat. With "repeat", so is a repeat in which a fold lacks a class.
    correction
        What p_bonferroni multiplies by. With "outcomes", p_fwer also compares the scores
        themselves and not their p-values, and is multiplied by the number of samples.
    calibrate
        Shrink the final model's slope by what the held-out predictions show.
    edge_tests
        Also test each edge and each connected component, family-wise.
    lesions
        Also score without each of the atlas's networks.
    where
        A pandas query that picks subjects, such as "age >= 18".
    seed
        Fixes every random draw.
    block_size
        The most shuffles in a block, which trades memory for time and changes no result.
    out
        The store to write, from which the same call resumes. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result for ``tables``, ``report`` and ``validate``.

    References
    ----------
    Shen et al. (2017). Using connectome-based predictive modeling to predict individual behavior
    from brain connectivity. Nature Protocols 12, 506-518. doi:10.1038/nprot.2016.178

    Examples
    --------
    >>> data = hpcpm.simulate_connectomes(100, 30, effect=0.4)
    >>> result = hpcpm.cpm(data, "score", confounds="age + sex", repeats=2, permutations=99)
    >>> performance = hpcpm.tables(result)["performance"]
    """
    planner = Planner(options := Options(**locals()))
    grids = {
        arm: blocks.cut_into_blocks(plans, range(permutations + 1), block_size)
        for arm, plans in planner.arms.items()
    }
    is_idle = {
        "threshold": ignores_threshold(vars(options)),
        "correlation": not selects_edges(vars(options)) and not edge_tests,
        "inner_folds": not tune,
        "repeats": isinstance(folds, str),
        "null_repeats": not permutations,
        "curves": not (options.confounds or options.control or options.baseline),
        "missing": not any(map(np.any, planner.incomplete.values())),
        "seed": isinstance(folds, str) and not (tune or permutations or planner.compares),
    }
    kept_as = {"model": model[0]} if len(model) == 1 else {}
    if all(plan.null_repeats == plan.repeats for plan in next(iter(planner.arms.values()))):
        kept_as["null_repeats"] = "all"
    return Analysis(
        planner.hashes,
        kept_as=kept_as,
        estimate=lambda: estimate(planner, grids),
        rehearse=lambda rehearsal: rehearse(planner, rehearsal),
        compute=lambda run: _compute(planner, run),
        idle_options=[name for name in is_idle if is_idle[name]],
    )


def _compute(planner: Planner, run: Run) -> xr.DataTree:
    notes = list(planner.notes())
    for note in notes:
        logger.info(note)
    sources = planner.connectomes.readable(lambda: run.folder)
    arms = [
        _ArmRun(planner, run, arm, planner.plans_reading(arm, sources)).groups(notes)
        for arm in planner.arms
    ]
    if run.earlier is not None:
        return results.with_more_shuffles(run.earlier, arms)
    return results.result_tree(arms, planner.phenotypes)


@dataclass(frozen=True)
class _ArmRun:
    planner: Planner
    run: Run
    arm: Arm
    plans: list[Plan]

    def groups(self, notes: list[str]) -> results.Groups:
        """Only the null distributions, if an earlier result is being extended."""
        planner, plans, options = self.planner, self.plans, self.planner.options
        groups = self._permuted(results.shuffles_to_do(self.run.earlier, options.permutations))
        if self.run.earlier is not None:
            return results.side_by_side(plans, groups, options.outcomes)

        self._add_unshuffled(groups)
        counts = [np.asarray(own["edges"].get("times_selected", 0)) for own in groups]
        each_sample = [CpmBlock(sample) for sample in range(len(plans))]
        final = self._sweep("final-models", blocks.final_model_block, (plans, counts), each_sample)
        whole = results.side_by_side(plans, groups, options.outcomes)
        whole["model"] = results.model_group(final, plans, options.outcomes)
        if not options.calibrate:
            del whole["calibration"]
        if (name := self.arm.connectome) != JOINT:
            whole["atlas"] = planner.atlases[name]
            ids, signatures = planner.phenotypes.ids, planner.signatures[name]
            whole["discovery"] = results.discovery_group(plans, ids, signatures)
        candidates, variant = candidates_of(options), plans[0].variant
        labels = {
            "level": candidates if variant.has_levels else [np.nan],
            "network": list(variant.learner.networks),
        }
        about = {
            **planner.phenotypes.about(),
            "chosen_by": "sparsity" if options.sparsity else "threshold",
            "candidates": candidates,
            "notes": notes,
        }
        return results.labelled(whole, self.arm, labels, about)

    def _permuted(self, shuffles: range) -> list[results.Groups]:
        """Each sample's sweeps that the shuffles go through too."""
        plans, ids = self.plans, self.planner.phenotypes.ids
        grid = blocks.cut_into_blocks(plans, shuffles, self.planner.options.block_size)
        groups = [
            results.cross_validation_groups(plans[sample], own, shuffles, ids)
            for sample, own in self._by_sample("cpm", blocks.score_block, grid)
        ]
        if self.planner.tests_edges(self.arm):
            grid = blocks.cut_for_edge_tests(plans, shuffles)
            for sample, own in self._by_sample("edge-tests", blocks.edge_test_block, grid):
                groups[sample]["edge_tests"] = results.edge_test_group(own, shuffles)
        return groups

    def _add_unshuffled(self, groups: list[results.Groups]) -> None:
        planner, real_data = self.planner, blocks.cut_into_blocks(self.plans, range(1))
        if planner.lesion_names is not None:
            for sample, own in self._by_sample("lesions", blocks.lesion_block, real_data):
                groups[sample]["lesions"] = results.lesion_group(own, planner.lesion_names)
        if planner.options.baseline:
            for sample, own in self._by_sample("baseline", blocks.baseline_block, real_data):
                groups[sample]["baseline"] = results.baseline_group(self.plans[sample], own)
        if planner.compares:
            grid = blocks.cut_into_halves(self.plans)
            for sample, own in self._by_sample("halves", blocks.halves_block, grid):
                groups[sample]["halves"] = results.halves_group(own)

    def _sweep(
        self, name: str, work: Work[CpmBlock], inputs: Any, grid: list[CpmBlock]
    ) -> Finished:
        place = list(self.planner.arms).index(self.arm)
        return self.run.sweep(results.sweep_name(name, place), work, inputs, grid)

    def _by_sample(
        self, name: str, work: Work[CpmBlock], grid: list[CpmBlock]
    ) -> Iterator[tuple[int, Finished]]:
        finished = self._sweep(name, work, self.plans, grid)
        return itertools.groupby(finished, lambda pair: pair[0].sample)
