"""``validate``: a final CPM model, applied unchanged to an independent sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from pydantic import BeforeValidator
from scipy import special

from hpcpm.calls import Options
from hpcpm.connectome import costs, performance, results
from hpcpm.connectome.anatomy import atlas_of, refuse_other_atlas
from hpcpm.connectome.blocks import CpmBlock, even_spans
from hpcpm.connectome.connectomes import ALL, JOINT, Connectomes, hash_name
from hpcpm.connectome.edge_source import survey_edges
from hpcpm.connectome.models.applying import apply_models
from hpcpm.connectome.models.exporting import MODEL_KIND, models_in
from hpcpm.connectome.models.importing import PUBLISHED
from hpcpm.connectome.models.overlap import are_same_people
from hpcpm.connectome.plan import Arm, as_classes
from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.results import MODEL
from hpcpm.connectome.tables import Correction, validate_tables
from hpcpm.console import logger
from hpcpm.engine.analysis import Analysis, Rehearsal, Run, analysis
from hpcpm.errors import InputError, listing, suggest
from hpcpm.options import Estimate, Formerly, Names, Permutations, Seed, read_as
from hpcpm.phenotypes.formulas import column_of
from hpcpm.phenotypes.grouping import AUTO, GroupColumn
from hpcpm.phenotypes.samples import Curves, Phenotypes, Sample, Shuffles
from hpcpm.stats.pvalues import Alternative
from hpcpm.stats.streams import generator
from hpcpm.store.filtering import matching_columns
from hpcpm.store.folders import existing_label
from hpcpm.store.hashing import digest, with_one_nan
from hpcpm.store.reading import Data, Result, StorePath, absolute, open_result
from hpcpm.store.results import Arrays

_VALUES_IN_A_BLOCK = 4_000_000
# They give a standard error to within 4%.
_RESAMPLES = 400
# As a share of the largest prediction.
_ROUNDING = 1e-10


def _same_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    return {name: name for name in names} if isinstance(names, list | tuple) else value


Columns = Annotated[
    Names | Mapping[str, str], read_as(dict[str, str], BeforeValidator(_same_names))
]


@analysis(method_version=3, tables=validate_tables)
def validate(
    result: Result,
    data: Data | Mapping[str, Data],
    *,
    outcomes: Columns | None = None,
    consensus: Literal[100, 90, 80, 70] | None = None,
    permutations: Permutations = 1000,
    alternative: Annotated[Alternative | None, Formerly("greater")] = None,
    correction: Correction = "rows",
    confounds: Names | None = None,
    curves: Curves = True,
    families: GroupColumn = AUTO,
    sites: GroupColumn = AUTO,
    shuffles: Shuffles = "restricted",
    where: str | None = None,
    seed: Seed = 0,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Predict new subjects from a CPM result or a model, and test that by shuffling their outcomes.

    Parameters
    ----------
    result
        A result of cpm, a model from export_model or import_model, or the path of either. The
        discovery data aren't needed.
    data
        A store of new connectomes, or its Dataset. Subjects with no outcome are predicted too.
        For a result of several connectomes, give any of them by name.
    outcomes
        Some of the result's outcomes, or the column to score each against. By default all.
    consensus
        Use the edges selected in this percentage of the fits. By default, those selected in the
        whole discovery sample.
    permutations
        The number of shuffles. With 0 there is no p-value. Raising it extends a finished result.
    alternative
        Which scores count as evidence. By default "greater", and "two-sided" for a model that is
        scored against a column of another name, which may run the other way.
    correction
        What p_bonferroni multiplies by, as in cpm.
    confounds
        Columns, or a formula, to remove from predicted and observed. By default the result's.
    curves
        Take a bare column of numbers in confounds as a spline, or as categories if it has few
        values. Otherwise it is a straight line.
    families
        A column of family ids, whose members are shuffled together, or None. By default the
        result's, or else the column that is evidently one.
    sites
        A column of sites, within which shuffles stay, or None. By default the result's, and the
        columns that are evidently sites.
    shuffles
        "restricted" swaps only those who are alike in their confounds, and also shuffles within
        families. "plain" swaps any families of one size within a site.
    where
        A pandas query that picks subjects, such as "age >= 18".
    seed
        Fixes every random draw.
    out
        The store to write. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result for ``tables`` and ``report``.

    Examples
    --------
    >>> first, second = (hpcpm.simulate_connectomes(100, 30, seed=seed) for seed in (1, 2))
    >>> result = hpcpm.cpm(first, "score", repeats=1, permutations=0)
    >>> performance = hpcpm.tables(hpcpm.validate(result, second))["performance"]
    """
    validation = _Validation(Options(**locals()))
    is_greater = set(validation.alternatives.values()) == {"greater"}
    return Analysis(
        validation.hashes,
        estimate=validation.estimate,
        compute=validation.compute,
        rehearse=validation.rehearse,
        idle_options=() if permutations else ("alternative",),
        kept_as={"alternative": "greater"} if is_greater else {},
    )


@dataclass(frozen=True)
class _Predicted:
    """One arm's models in the new sample. Arrays start with (outcome, level, network)."""

    labels: dict[str, np.ndarray]
    fitted: np.ndarray  # (..., subject)
    calibrated: np.ndarray  # (..., subject)
    strength: np.ndarray  # (..., subject)
    edges: np.ndarray
    centres: np.ndarray
    has_scale: np.ndarray | bool  # (network,): whether a prediction is on the outcome's scale


class _Validation:
    """Checks the new data and predicts from them, which is quick. The resampling fans out."""

    def __init__(self, options: Options) -> None:
        self.options = options
        given = open_result(options.result, "cpm", MODEL_KIND)
        is_result = given.attrs["kind"] == "cpm"
        self.origin = "cpm" if is_result else given.attrs["origin"]
        models = results.arms_of(models_in(given) if is_result else given)
        first = next(iter(models.values()))
        self.about, self.discovery_options = first["scores"].attrs, given.attrs["options"]
        self.base_rates = first["scores"]["base_rate"]
        self.connectomes = connectomes = Connectomes(options.data)
        self.stores = self._stores(models)
        self.phenotypes = Phenotypes(connectomes.people, options)
        self.ids, self.present = (
            self.phenotypes.ids,
            connectomes.leave_out_incomplete(self.phenotypes),
        )
        self.notes: list[str] = []

        known = first["model"]["outcome"].values.tolist()
        columns = options.outcomes or {name: name for name in known}
        for name in columns.keys() - set(known):
            raise InputError(f"The result has no outcome {name!r}. {suggest(name, known)}")
        if options.consensus and all(
            own["model"].sizes["edge_set"] == 1 for own in models.values()
        ):
            raise InputError("This model has no consensus sets. Leave `consensus` out.")
        self.names, self.phenotypes.outcome_columns = list(columns), columns
        self.alternatives = {name: self._alternative(name, columns[name]) for name in columns}
        self.observed = {name: self._observed(name, column) for name, column in columns.items()}
        self.nuisance = self._nuisance(self.discovery_options)
        self.samples = self._samples()
        used = [*columns.values(), *self.nuisance["confounds"], options.where]
        connectomes.refuse_disputed(self.phenotypes, used)

        self.hashes = dict(self.phenotypes.hashes)
        self._survey(given if is_result else None)
        self.arms = {
            arm: self._predict(groups, self.stores[arm.connectome])
            for arm, groups in models.items()
            if arm.connectome in self.stores
        }
        self.hashes["model"] = self._model_digest()
        if self._out_has_another_unhashed_model():
            self.hashes["result"] = self.hashes["model"]

    def _stores(self, models: Mapping[Arm, results.Groups]) -> dict[str, list[str]]:
        """The new stores for each of the models' connectomes that has them all."""
        atlases = {arm.connectome: own["atlas"] for arm, own in models.items() if "atlas" in own}
        given = list(self.connectomes.data)
        if len(atlases) == len(given) == 1 and ALL in (*atlases, *given):
            stores = dict.fromkeys(atlases, given)
        elif set(given) <= set(atlases):
            stores = {name: [name] for name in given}
        elif ALL in atlases:
            raise InputError("The model is of one connectome, so `data` takes one store.")
        else:
            raise InputError(
                f"The models are of the connectomes {listing(atlases)}. Give `data` for any of "
                f"them under those names, as in {{{next(iter(atlases))!r}: 'new.zarr'}}."
            )
        for name, (store,) in stores.items():
            refuse_other_atlas(atlases[name], atlas_of(self.connectomes.data[store]))
        return stores | ({JOINT: list(atlases)} if len(stores) == len(atlases) > 1 else {})

    def _rows(self, store: str) -> tuple[xr.Dataset, np.ndarray]:
        return self.connectomes.data[store], self.connectomes.rows(store, self.ids[self.present])

    def _survey(self, result: xr.DataTree | None) -> None:
        """Hash the new edges, and refuse the discovery's own connectomes and people."""
        arms = results.arms_of(result).values() if result else []
        before = [own["discovery"]["signature"].values for own in arms if "discovery" in own]
        for store in self.connectomes.data:
            survey = survey_edges(*self._rows(store), [])
            self.hashes[hash_name("connectivity", store)] = survey.digest
            if before and (seen := np.isin(survey.signatures, np.concatenate(before))).any():
                raise InputError(
                    f"{seen.sum()} of these connectomes were in the discovery sample: "
                    f"{listing(self.ids[self.present][seen], 4)}. Leave them out with `where`."
                )
        if result:
            self._refuse_same_people(result)
        else:
            self.notes.append(
                "The model holds nothing of its discovery subjects, so overlap with them was not "
                "checked. If any are in this sample, this is no validation."
            )

    def _refuse_same_people(self, result: xr.DataTree) -> None:
        discovery, table = result["discovery"].to_dataset(), self.phenotypes.table
        if not (shared := np.isin(self.ids, discovery["subject"].values)).any():
            return
        # An older result has its outcomes only beside its predictions, and without any confounds.
        known = discovery.get("observed", result["predictions"].dataset["observed"].isel(repeat=0))
        for name, before in known.to_pandas().iterrows():
            # Its own column tells, even if the model is scored against another.
            own = table[matching_columns(table, name)].select_dtypes("number").to_numpy(float).T
            for now in [*own, *([self.observed[name]] if name in self.observed else [])]:
                if are_same_people(before, pd.Series(now, self.ids)) and not self._is_stored():
                    raise InputError(
                        f"{shared.sum()} of these ids were in the discovery sample, and their "
                        f"values of {name!r} show that at least some are the same people: "
                        f"{listing(self.ids[shared], 4)}. Their second scans would validate even "
                        "a model of noise. Leave them out with `where`, and give other people "
                        "other ids."
                    )
        self.notes.append(
            f"{shared.sum():,} of the {len(shared):,} ids were in the discovery sample too. No "
            "outcome shows that they are the same people. If they are, this is no validation."
        )

    def _is_stored(self) -> bool:
        """Whether ``out`` holds a result from before the same people were refused."""
        label = self.options.out and existing_label(absolute(self.options.out), "validate")
        return bool(label and "checksums" in label and label["method_version"] < 3)

    def _predict(self, groups: results.Groups, stores: list[str]) -> _Predicted:
        model, sets = groups["model"], groups["model"]["edge_set"].values.tolist()
        # A model of all edges has only the one set.
        edge_set = sets.index(str(self.options.consensus or "selected")) if len(sets) > 1 else 0
        applied = apply_models(model, edge_set, [self._rows(store) for store in stores])
        if applied.filled:
            whose = "this sample's" if self.origin == PUBLISHED else "the discovery"
            self.notes.append(
                f"{applied.filled:.2%} of the models' edge values were missing, "
                f"and took {whose} mean."
            )
        wanted = [model["outcome"].values.tolist().index(name) for name in self.names]
        edges, centres = applied.edges[wanted], applied.centres[wanted]
        fitted, strength = np.full((2, *edges.shape, len(self.ids)), np.nan)
        fitted[..., self.present] = applied.predicted[wanted]
        strength[..., self.present] = applied.strength[wanted]
        calibrated = fitted
        if "calibration" in groups:
            line = groups["calibration"].sel(outcome=self.names)
            slope, intercept = (line[name].values[..., None] for name in ("slope", "intercept"))
            if flat := np.sum((slope[..., 0] == 0) & (edges > 0)):
                self.notes.append(
                    f"{flat} of the {slope.size} models predicted nothing in cross-validation, so "
                    "calibration left them no slope. They are still tested as they were fitted."
                )
            calibrated = intercept + slope * fitted
        labels = {name: groups["scores"][name].values for name in ("level", "network")}
        has_scale = np.asarray(model.get("has_scale", True))
        return _Predicted(labels, fitted, calibrated, strength, edges, centres, has_scale)

    def _model_digest(self) -> str:
        """All that this run takes from the discovery, less the last bits, which differ by CPU."""
        base_rates = self.base_rates.sel(outcome=list(self.phenotypes.classes)).values
        numbers = (
            with_one_nan(np.asarray(values, np.float32))
            for own in self.arms.values()
            for values in (own.fitted, own.calibrated, own.edges, base_rates, own.labels["level"])
        )
        return digest(*numbers, self.nuisance)

    def _out_has_another_unhashed_model(self) -> bool:
        """Version 1 hashed the discovery's options, as "result". Only its predictions can tell."""
        label = self.options.out and existing_label(absolute(self.options.out), "validate")
        if not label or "model" in label["input_hashes"] or "checksums" not in label:
            return False
        stored = open_result(self.options.out, "validate")
        before = np.asarray(stored["predictions/predicted"])
        now = self._predictions(next(iter(self.arms.values())))
        if self._nuisance(stored["scores"].attrs["discovery"]) != self.nuisance:
            return True
        tolerance = _ROUNDING * np.abs(now).max()
        return before.shape != now.shape or not np.allclose(before, now, rtol=0, atol=tolerance)

    def _alternative(self, name: str, column: str) -> Alternative:
        if name.casefold() == column.casefold():
            return self.options.alternative or "greater"
        self.notes.append(f"The model of {name} is scored against {column}.")
        if not self.options.alternative and self.options.permutations:
            self.notes[-1] += (
                ' Its p is two-sided. For the same measure, give alternative="greater".'
            )
        return self.options.alternative or "two-sided"

    def _observed(self, name: str, column: str) -> np.ndarray:
        phenotypes, classes = self.phenotypes, self.about["classes"].get(name)
        if classes:
            phenotypes.classes[name] = classes
        if self.options.outcomes is None and not matching_columns(phenotypes.table, column):
            return np.full(len(self.ids), np.nan)
        values, own_classes = phenotypes.outcome(column)
        if np.isnan(values).all():
            return values
        expected = classes or self.about["codings"].get(name)
        if expected and own_classes != expected:
            raise InputError(f"Column {column!r} should hold the classes {listing(expected)}.")
        if not expected and column in phenotypes.codings and self.origin != PUBLISHED:
            raise InputError(f"Column {column!r} holds text, but the model predicts numbers.")
        return as_classes(values) if classes else values

    def _nuisance(self, discovery: Mapping[str, Any]) -> dict[str, Any]:
        """The confounds, and those of the discovery's families and sites that are here too."""
        options, table = self.options, self.phenotypes.table
        given = options.confounds
        nuisance = {"confounds": discovery["confounds"] if given is None else given}
        for role in ("families", "sites"):
            same = matching_columns(table, discovery[role] or "")[:1]
            is_here = same and column_of(table, same[0], role).notna().any()
            nuisance[role] = same[0] if is_here else None
        return nuisance

    def _samples(self) -> list[Sample]:
        scored = {
            name: values for name, values in self.observed.items() if np.isfinite(values).any()
        }
        for name in self.observed:
            if name not in scored:
                self.notes.append(f"{name} is predicted but not scored: nobody here has it.")
        if not scored:
            return []
        groups = dict(self.nuisance)
        confounds = groups.pop("confounds")
        is_binary = self.phenotypes.classes.keys() & scored.keys()
        if confounds and is_binary and self.options.shuffles == "plain":
            raise InputError('A binary outcome with `confounds` needs shuffles="restricted".')
        if confounds:
            self.notes.append(f"Scores are given {' + '.join(confounds)}.")
        return self.phenotypes.samples(scored, confounds, carried=groups)

    def _predictions(self, own: _Predicted) -> np.ndarray:
        """As the result keeps them: chances for a binary outcome."""
        is_binary = np.isin(self.names, list(self.phenotypes.classes))[:, None, None, None]
        return np.where(is_binary, special.expit(own.calibrated), own.calibrated)

    def estimate(self) -> Estimate:
        return Estimate(f"{len(self.ids):,} subjects", worker_bytes=1.3 * costs.LIBRARY_BYTES)

    def rehearse(self, rehearsal: Rehearsal) -> float:
        """The first sample of the first arm stands for the others."""
        if not self.samples:
            return 0.0
        sample, models = self.samples[0], next(iter(self.arms.values()))
        inputs = [(sample, self._adjusted(models.fitted, sample))]
        shuffles = results.shuffles_to_do(rehearsal.earlier, self.options.permutations)
        seconds = rehearsal.extrapolated(
            lambda count: _score_block(inputs, CpmBlock(0, shuffles=range(count))), len(shuffles)
        )
        seconds += rehearsal.extrapolated(
            lambda count: _bootstrap_block((inputs, 0), CpmBlock(0, range(count))), _RESAMPLES
        )
        return seconds * len(self.arms) * len(self.names) / len(sample.names)

    def compute(self, run: Run) -> xr.DataTree:
        notes = [*self.phenotypes.notes(), *dict.fromkeys(self.notes)]
        for note in notes:
            logger.info(note)
        about = {
            **self.phenotypes.about(),
            "chosen_by": self.about["chosen_by"],
            "notes": notes,
            "discovery": self.discovery_options,
            "origin": self.origin,
            "alternatives": self.alternatives,
        }
        arms = []
        for arm, own in self.arms.items():
            scores = self._scores(run, arm)
            predictions = xr.Dataset(
                {
                    "predicted": ((*MODEL, "subject"), self._predictions(own)),
                    "strength": ((*MODEL, "subject"), own.strength),
                    "observed": (("outcome", "subject"), list(self.observed.values())),
                },
                {"outcome": scores["outcome"], "subject": self.ids},
            )
            groups = {"scores": scores, "predictions": predictions}
            arms.append(results.labelled(groups, arm, own.labels, about))
        return results.result_tree(arms, self.phenotypes)

    def _scores(self, run: Run, arm: Arm) -> xr.Dataset:
        """An outcome that nobody has is in no sample, and keeps NaN."""
        models, number = self.arms[arm], list(self.arms).index(arm)
        shape = models.edges.shape
        inputs = [(sample, self._adjusted(models.fitted, sample)) for sample in self.samples]
        shuffles = results.shuffles_to_do(run.earlier, self.options.permutations)
        blocks = [
            CpmBlock(place, shuffles=span)
            for place, (_, predicted) in enumerate(inputs)
            for span in even_spans(shuffles, _VALUES_IN_A_BLOCK / predicted[:, 0, 0].size)
        ]
        by_shuffle = np.full((shuffles.stop, *shape), np.nan)
        if run.earlier is not None:
            earlier = list(results.arms_of(run.earlier).values())[number]
            before = earlier["scores"].sel(outcome=self.names)
            by_shuffle[0], by_shuffle[1 : shuffles.start] = before["score"], before["null"]
        name = results.sweep_name("validate", number)
        for block, arrays in run.sweep(name, _score_block, inputs, blocks):
            own = self._places(self.samples[block.sample])
            by_shuffle[np.ix_(block.shuffles, own)] = arrays["score"]

        blocks = [
            CpmBlock(place, repeats=span)
            for place, (_, predicted) in enumerate(inputs)
            for span in even_spans(range(_RESAMPLES), _VALUES_IN_A_BLOCK / predicted.size)
        ]
        resampled = np.full((_RESAMPLES, *shape), np.nan)
        seeded, name = (inputs, self.options.seed), results.sweep_name("bootstrap", number)
        for block, arrays in run.sweep(name, _bootstrap_block, seeded, blocks):
            own = self._places(self.samples[block.sample])
            resampled[np.ix_(block.repeats, own)] = arrays["score"]

        names = ("accuracy", "lower", "upper", *performance.ERRORS)
        real = {name: np.full(shape, np.nan) for name in names}
        subjects = np.zeros(len(self.names), int)
        shuffled_with = np.full(len(self.names), "", object)
        for sample, predicted in inputs:
            own = self._places(sample)
            real["lower"][own], real["upper"][own] = performance.bootstrap_interval(
                sample, by_shuffle[0, own], resampled[:, own]
            )
            for name, values in self._errors(models, sample, predicted).items():
                real[name][own] = np.where(models.has_scale | (name == "r"), values, np.nan)
            subjects[own], shuffled_with[own] = len(sample.subjects), sample.names[0]
        return xr.Dataset(
            {
                "score": (MODEL, by_shuffle[0]),
                **results.by_model(real),
                "edges": (MODEL, models.edges),
                "null": (("shuffle", *MODEL), by_shuffle[1:]),
                "subjects": ("outcome", subjects),
                "shuffled_with": ("outcome", shuffled_with),
            },
            {"outcome": np.array(self.names, object)},
        )

    def _places(self, sample: Sample) -> list[int]:
        return [self.names.index(name) for name in sample.names]

    def _adjusted(self, predicted: np.ndarray, sample: Sample) -> np.ndarray:
        predicted = predicted[self._places(sample)][..., sample.subjects]
        varies = np.ptp(predicted, axis=-1, keepdims=True) > 0
        residuals = sample.remove_confounds(predicted)
        if not sample.confounds:
            return predicted
        # Log odds keep their level, since cases are called by it.
        level = predicted.mean(axis=-1, keepdims=True) if sample.binary else 0
        return np.where(varies, residuals, 0) + level

    def _errors(self, models: _Predicted, sample: Sample, predicted: np.ndarray) -> Arrays:
        """Like rho, r is that of the line as it was fitted. The rest are the calibrated line's."""
        observed = sample.targets(sample.outcomes)[:, None, None]
        calibrated = self._adjusted(models.calibrated, sample)
        if sample.binary:
            base_rates = self.base_rates.sel(outcome=sample.names).values[:, None, None, None]
            called = scoring.call_cases(calibrated, base_rates)
            return {"accuracy": scoring.balanced_accuracy(called, observed)}
        baseline = models.centres[self._places(sample), ..., None] * (not sample.confounds)
        _, mae, rmse = scoring.errors(calibrated, observed)
        return {
            "accuracy": scoring.r2(calibrated, observed),
            "r": scoring.errors(predicted, observed)[0],
            "mae": mae,
            "rmse": rmse,
            "q2": scoring.q2(calibrated, observed, baseline),
        }


def _score_block(inputs: list[tuple[Sample, np.ndarray]], block: CpmBlock) -> Arrays:
    sample, predicted = inputs[block.sample]
    observed = sample.targets(sample.shuffled(block.shuffles))
    observed = observed.reshape(len(block.shuffles), len(sample.names), 1, 1, -1)
    return {"score": (scoring.auc if sample.binary else scoring.rho)(predicted, observed)}


def _bootstrap_block(
    inputs: tuple[list[tuple[Sample, np.ndarray]], int], block: CpmBlock
) -> Arrays:
    """The scores of whole families, drawn with replacement."""
    (sample, predicted), seed = inputs[0][block.sample], inputs[1]
    observed = sample.targets(sample.outcomes)
    families, family_of = np.unique(sample.families, return_inverse=True)
    measure, scores = scoring.auc if sample.binary else scoring.rho, []
    for number in block.repeats:
        drawn = generator(seed, "bootstrap", number).integers(len(families), size=len(families))
        times = np.bincount(drawn, minlength=len(families))[family_of]
        subjects = np.repeat(np.arange(len(times)), times)
        scores.append(measure(predicted[..., subjects], observed[:, None, None, subjects]))
    return {"score": np.array(scores)}
