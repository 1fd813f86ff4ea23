"""Options and data become a checked description of the work."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from hpcpm.calls import Options
from hpcpm.connectome.anatomy import atlas_of
from hpcpm.connectome.connectomes import JOINT, Connectomes, hash_name
from hpcpm.connectome.edge_source import StoredEdges, StoreIdentity, survey_edges
from hpcpm.connectome.prediction.crossvalidation import PredictionProblem
from hpcpm.connectome.prediction.edges import Edges, Memo
from hpcpm.connectome.prediction.kernels import KernelProblem
from hpcpm.connectome.prediction.learners import LEARNERS
from hpcpm.connectome.prediction.learners.base import Learner
from hpcpm.connectome.prediction.variant import Variant
from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.errors import InputError
from hpcpm.phenotypes.samples import FEWEST_SUBJECTS, Control, Phenotypes, Sample
from hpcpm.stats.folds import deal_folds
from hpcpm.store.hashing import digest

MOST_SUBJECTS = Learner.most_subjects
_FEWEST_DEGREES_OF_FREEDOM = 3
# Each half of the sample must fill two folds.
_FEWEST_FAMILIES_TO_COMPARE = 4


class Arm(NamedTuple):
    """One learner on one connectome, or on all of them. Arms share their folds and shuffles."""

    model: str
    connectome: str


@dataclass(frozen=True)
class Plan:
    """All that a worker needs to analyse one sample, in one arm."""

    sample: Sample
    variant: Variant
    controls: dict[str, Control]
    fold_labels: np.ndarray
    given_folds: np.ndarray | None
    repeats: int
    #: The first so many repeats are those that the shuffles go through.
    null_repeats: int
    #: Their slabs are empty until ``Planner.plans_reading`` says where workers find them.
    connectomes: tuple[Edges, ...] = ()
    #: (lesion, edge): the edges that touch no node of each canonical network.
    lesions: np.ndarray | None = None
    #: What a worker keeps between blocks. A changed copy of the plan starts with none.
    memo: Memo = field(default_factory=Memo, init=False)

    @property
    def fits(self) -> int:
        return self.repeats * len(self.fold_labels)

    @property
    def edge_count(self) -> int:
        return sum(len(edges.usable) for edges in self.connectomes)

    def folds(self, repeat: int) -> np.ndarray:
        if self.given_folds is not None:
            return self.given_folds
        return deal_folds(self.sample.families, len(self.fold_labels), self.variant.seed, repeat)

    def folds_in(self, repeats: range) -> dict[int, np.ndarray]:
        return {number: self.folds(number) for number in repeats}

    def problem(self, outcomes: np.ndarray, allowed: np.ndarray | None = None) -> PredictionProblem:
        kind, sample = problem_type(self.variant.learner), self.sample
        return kind(
            self.connectomes, outcomes, sample.confounds, sample.families, self.variant, allowed
        )


def problem_type(learner: Learner) -> type[PredictionProblem]:
    return PredictionProblem if learner.selects else KernelProblem


class Planner:
    """Reads every edge once, and raises InputError for whatever would stop the analysis."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.connectomes = connectomes = Connectomes(options.data)
        self.phenotypes = phenotypes = Phenotypes(connectomes.people, options)
        if len(rows := phenotypes.rows) > MOST_SUBJECTS:
            raise InputError(f"cpm takes at most {MOST_SUBJECTS:,} subjects, not {len(rows):,}.")
        present = connectomes.leave_out_incomplete(phenotypes)
        #: The stores that each value of the tables' ``connectome`` stands for.
        self.parts = {name: [name] for name in connectomes.data}
        self.parts |= {JOINT: list(self.parts)} if len(self.parts) > 1 else {}
        arms = [Arm(model, name) for model in models_of(vars(options)) for name in self.parts]
        self.compares = len(arms) > 1 or bool(options.baseline)
        samples = self._samples()
        self.lesion_names = _canonical_networks(connectomes.data) if options.lesions else None
        plans = [self._plan(sample) for sample in samples]

        among = [np.searchsorted(present, sample.subjects) for sample in samples]
        self.hashes, self.atlases, self.signatures = dict(phenotypes.hashes), {}, {}
        self.incomplete = {}
        for name, data in connectomes.data.items():
            survey = survey_edges(data, connectomes.rows(name, phenotypes.ids[present]), among)
            self.incomplete[name] = survey.incomplete
            self.signatures[name] = np.full(len(rows), "", object)
            self.signatures[name][present] = survey.signatures
            self.atlases[name] = atlas = atlas_of(data)
            self.hashes[hash_name("connectivity", name)] = survey.digest
            self.hashes[hash_name("atlas", name)] = digest(
                *(v.values for v in atlas.variables.values())
            )
        if JOINT in self.parts:
            self.hashes["order of the connectomes"] = digest(self.parts[JOINT])
        #: Each arm's plan for each sample.
        self.arms = {arm: self._in_arm(arm, plans) for arm in arms}

    def plans_reading(self, arm: Arm, sources: Mapping[str, StoreIdentity]) -> list[Plan]:
        fill, names = self.options.missing == "mean", self.parts[arm.connectome]
        plans, scratches, memo = [], [Scratch() for _ in names], Memo()
        for plan in self.arms[arm]:
            ids, variant = self.phenotypes.ids[plan.sample.subjects], plan.variant
            ranked = variant.ranked and (variant.learner.selects or self.tests_edges(arm))
            connectomes = tuple(
                edges._replace(
                    slabs=StoredEdges(
                        sources[name], self.connectomes.rows(name, ids), ranked, fill
                    ),
                    scratch=scratch,
                    memo=memo,
                )
                for name, edges, scratch in zip(names, plan.connectomes, scratches, strict=True)
            )
            plans.append(replace(plan, connectomes=connectomes))
        return plans

    def tests_edges(self, arm: Arm) -> bool:
        """No learner has a part in those tests, so the first one's arms carry them."""
        is_first = arm.model == models_of(vars(self.options))[0]
        return self.options.edge_tests and is_first and arm.connectome != JOINT

    def notes(self) -> Iterator[str]:
        yield from self.phenotypes.notes()
        for name in self.connectomes.data:
            of = f" of {name}" if JOINT in self.parts else ""
            for plan in next(own for arm, own in self.arms.items() if arm.connectome == name):
                if dropped := np.sum(~plan.connectomes[0].usable):
                    names, edges = ", ".join(plan.sample.names), plan.edge_count
                    share = f"{dropped:,} of {edges:,} edges{of}"
                    yield f"{names}: left out {share} that someone lacks."

    def _samples(self) -> list[Sample]:
        options, phenotypes = self.options, self.phenotypes
        is_column = isinstance(options.folds, str) and options.folds != "loo"
        self._given = phenotypes.groups(str(options.folds), "Folds") if is_column else None
        controls = [entry for entries in options.control.values() for entry in entries]
        entries = [*options.outcomes, *options.confounds, *options.baseline, *controls]
        outcomes = {name: self._outcome(name) for name in options.outcomes}
        samples = phenotypes.samples(outcomes, options.confounds, baseline=options.baseline)
        self.connectomes.refuse_disputed(phenotypes, [*entries, options.where, str(options.folds)])
        for sample in samples:
            _check_sample_size(sample, options, self.compares)
        return samples

    def _outcome(self, name: str) -> np.ndarray:
        values, classes = self.phenotypes.outcome(name)
        if self.options.binary is None:
            is_binary = bool(classes) and can_classify(self.options)
        elif (is_binary := name in self.options.binary) and not classes:
            raise InputError(f"`binary` names {name!r}, which doesn't have exactly two values.")
        if is_binary:
            self.phenotypes.classes[name] = classes
        return as_classes(values) if is_binary else values

    def _plan(self, sample: Sample) -> Plan:
        options = self.options
        labels, given = self._folds(sample)
        shared = {own.name for own in fields(Variant)} & vars(options).keys() - {"model"}
        variant = Variant(
            model=models_of(vars(options))[0],
            thresholds=tuple(sorted(options.threshold, reverse=True)),
            sparsities=tuple(sorted(options.sparsity or (), reverse=True)),
            is_binary=sample.binary,
            **{name: getattr(options, name) for name in shared},
        )
        controls = {
            name: self.phenotypes.control(sample, name, entries)
            for name, entries in options.control.items()
        }
        repeats = options.repeats if given is None else 1
        for_null = repeats if options.null_repeats == "all" else min(options.null_repeats, repeats)
        plan = Plan(sample, variant, controls, labels, given, repeats, for_null)
        _check_training_size(plan)
        return plan

    def _folds(self, sample: Sample) -> tuple[np.ndarray, np.ndarray | None]:
        """The folds' labels, and each subject's fold if it is fixed."""
        folds = self.options.folds
        related = "".join(self.phenotypes.group_columns["families"])
        families, family_of = np.unique(sample.families, return_inverse=True)
        if folds == "loo":
            return np.arange(1, len(families) + 1), family_of
        if self._given is None:
            if int(folds) > len(families):
                units = f"families in {related!r}" if related else "subjects"
                raise InputError(
                    f"{sample.names[0]!r} has {len(families)} {units}: too few for {folds} folds."
                )
            return np.arange(1, int(folds) + 1), None
        codes, labels = self._given
        present, fold_of = np.unique(codes[sample.subjects], return_inverse=True)
        if len(present) < 2:
            raise InputError(f"Column {folds!r} puts everyone in one fold.")
        if len(set(zip(family_of, fold_of, strict=True))) > len(families):
            raise InputError(
                f"Column {folds!r} puts relatives in different folds, which leaks. "
                f"If {related!r} holds no family ids, give families=None."
            )
        is_whole = labels.dtype.kind == "f" and not (labels % 1).any()
        return labels[present].astype(int if is_whole else labels.dtype), fold_of

    def _in_arm(self, arm: Arm, plans: list[Plan]) -> list[Plan]:
        names, lesions = self.parts[arm.connectome], None
        if self.lesion_names is not None:
            spared = (_spared(self.connectomes.data[name], self.lesion_names) for name in names)
            lesions = np.hstack(list(spared))
        tune = self.options.tune and LEARNERS[arm.model].selects
        return [
            replace(
                plan,
                variant=replace(plan.variant, model=arm.model, tune=tune),
                connectomes=tuple(self._edges(plan, self.incomplete[n][place]) for n in names),
                lesions=lesions,
            )
            for place, plan in enumerate(plans)
        ]

    def _edges(self, plan: Plan, incomplete: np.ndarray) -> Edges:
        fills = self.options.missing == "mean"
        if not (usable := ~incomplete | fills).any():
            raise InputError(
                f"Every edge is missing for someone who has {plan.sample.names[0]!r}. "
                'Leave those subjects out with `where`, or use missing="mean".'
            )
        return Edges((), usable, fills and bool(incomplete.any()), Scratch(), Memo())


def models_of(options: Mapping[str, Any]) -> list[str]:
    """A result keeps a lone model as its name."""
    return [options["model"]] if isinstance(options["model"], str) else options["model"]


def selects_edges(options: Mapping[str, Any]) -> bool:
    return any(LEARNERS[model].selects for model in models_of(options))


def candidates_of(options: Options) -> list[float]:
    """Thresholds or sparsities, the loosest first."""
    return sorted(options.sparsity or options.threshold, reverse=True)


def can_classify(options: Options) -> bool:
    # Plain shuffles allow for confounds only by moving residuals, and those have no classes.
    moves_residuals = options.confounds and options.shuffles == "plain"
    return not moves_residuals and not obstacle_to_classifying(options)


def obstacle_to_classifying(options: Options) -> str | None:
    return next((m for m in models_of(vars(options)) if not LEARNERS[m].can_classify), None)


def as_classes(values: np.ndarray) -> np.ndarray:
    """1 for the higher of two values, and 0 for the lower."""
    return np.where(np.isnan(values), np.nan, values == np.nanmax(values))


def _canonical_networks(stores: Mapping[str, xr.Dataset]) -> np.ndarray:
    each = [
        set(d["node_network"].values) - {""} if "node_network" in d else set()
        for d in stores.values()
    ]
    if not all(each):
        raise InputError("`lesions` needs each node's network. Import the data with an atlas.")
    return np.array(sorted(set().union(*each)), object)


def _spared(data: xr.Dataset, networks: np.ndarray) -> np.ndarray:
    is_hit = networks[:, None] == data["node_network"].values
    first, second = np.triu_indices(data.sizes["node"], 1)
    return ~(is_hit[:, first] | is_hit[:, second])


def _check_sample_size(sample: Sample, options: Options, compares: bool) -> None:
    name, count = sample.names[0], len(sample.subjects)
    for model in models_of(vars(options)):
        if count > (most := LEARNERS[model].most_subjects):
            raise InputError(
                f"The model {model!r} takes at most {most:,} subjects, and {count:,} have "
                f"{name!r}. Pick fewer with `where`, or use another model."
            )
    families = len(np.unique(sample.families))
    if compares and (count < 2 * FEWEST_SUBJECTS or families < _FEWEST_FAMILIES_TO_COMPARE):
        raise InputError(
            f"Models are compared in halves of the sample, which takes {2 * FEWEST_SUBJECTS} "
            f"subjects in at least {_FEWEST_FAMILIES_TO_COMPARE} families. {name!r} has {count} "
            f"in {families}. Give one model and one store, and no `baseline`."
        )


def _check_training_size(plan: Plan) -> None:
    sample, inner_folds = plan.sample, plan.variant.inner_folds
    fold_of = plan.folds(0)
    fewest = len(fold_of) - np.bincount(fold_of).max()
    if plan.variant.tune:
        units = min(len(set(sample.families[fold_of != fold])) for fold in set(fold_of))
        if units < inner_folds:
            raise InputError(f"A training set is too small for {inner_folds} inner folds.")
        fewest -= math.ceil(fewest / inner_folds)
    confounds = len(
        (sample.baseline or sample.confounds).basis(np.ones(len(fold_of), bool), ranked=False)
    )
    # A correlation takes two degrees of freedom, and each column of confounds one.
    if fewest < (needed := 2 + confounds + _FEWEST_DEGREES_OF_FREEDOM):
        raise InputError(
            f"A fold of {sample.names[0]!r} trains on only {fewest} subjects. With {confounds} "
            f"columns of confounds it takes at least {needed}."
        )
