"""The sample that ``validate`` is given: its checks, outcomes and predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from hpcpm.calls import Options
from hpcpm.connectome import results
from hpcpm.connectome.anatomy import atlas_of, refuse_other_atlas
from hpcpm.connectome.connectomes import ALL, JOINT, Connectomes, hash_name
from hpcpm.connectome.edge_source import survey_edges
from hpcpm.connectome.models.applying import apply_models
from hpcpm.connectome.models.exporting import MODEL_KIND, models_in
from hpcpm.connectome.models.importing import PUBLISHED
from hpcpm.connectome.models.overlap import are_same_people
from hpcpm.connectome.plan import Arm, as_classes
from hpcpm.errors import InputError, listing, suggest
from hpcpm.phenotypes.formulas import column_of
from hpcpm.phenotypes.samples import Phenotypes, Sample
from hpcpm.stats.pvalues import Alternative
from hpcpm.store.filtering import matching_columns
from hpcpm.store.folders import existing_label
from hpcpm.store.hashing import digest, with_one_nan
from hpcpm.store.reading import absolute, open_result

# As a share of the largest prediction.
_ROUNDING = 1e-10


@dataclass(frozen=True)
class Predicted:
    """One arm's models in the new sample. Arrays start with (outcome, level, network)."""

    labels: dict[str, np.ndarray]
    fitted: np.ndarray  # (..., subject)
    calibrated: np.ndarray  # (..., subject)
    strength: np.ndarray  # (..., subject)
    edges: np.ndarray
    centres: np.ndarray
    has_scale: np.ndarray | bool  # (network,): whether a prediction is on the outcome's scale
    is_flat: np.ndarray  # calibration left it no slope
    filled: float  # the share of its edge values that were missing


class NewSample:
    """Making one checks the new data and predicts from them, which is quick."""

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
        self.ids = self.phenotypes.ids
        self.present = connectomes.leave_out_incomplete(self.phenotypes)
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
        self.notes += self._notes_on_models()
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
                are_same = are_same_people(before, pd.Series(now, self.ids))
                if are_same and not self._out_predates_overlap_check():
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

    def _out_predates_overlap_check(self) -> bool:
        """Whether ``out`` holds a result from before the same people were refused."""
        label = self.options.out and existing_label(absolute(self.options.out), "validate")
        return bool(label and "checksums" in label and label["method_version"] < 3)

    def _predict(self, groups: results.Groups, stores: list[str]) -> Predicted:
        model, sets = groups["model"], groups["model"]["edge_set"].values.tolist()
        # A model of all edges has only the one set.
        edge_set = sets.index(str(self.options.consensus or "selected")) if len(sets) > 1 else 0
        applied = apply_models(model, edge_set, [self._rows(store) for store in stores])
        wanted = [model["outcome"].values.tolist().index(name) for name in self.names]
        edges, centres = applied.edges[wanted], applied.centres[wanted]
        fitted, strength = np.full((2, *edges.shape, len(self.ids)), np.nan)
        fitted[..., self.present] = applied.predicted[wanted]
        strength[..., self.present] = applied.strength[wanted]
        calibrated, is_flat = fitted, np.zeros(edges.shape, bool)
        if "calibration" in groups:
            line = groups["calibration"].sel(outcome=self.names)
            slope, intercept = (line[name].values[..., None] for name in ("slope", "intercept"))
            is_flat = (slope[..., 0] == 0) & (edges > 0)
            calibrated = intercept + slope * fitted
        labels = {name: groups["scores"][name].values for name in ("level", "network")}
        has_scale = np.asarray(model.get("has_scale", True))
        return Predicted(
            labels, fitted, calibrated, strength, edges, centres, has_scale, is_flat, applied.filled
        )

    def _notes_on_models(self) -> Iterator[str]:
        shares = {own.filled for own in self.arms.values()}
        if any(shares):
            whose = "this sample's" if self.origin == PUBLISHED else "the discovery"
            yield (
                f"{'Up to ' if len(shares) > 1 else ''}{max(shares):.2%} of the models' edge "
                f"values were missing, and took {whose} mean."
            )
        is_flat = np.concatenate([own.is_flat.ravel() for own in self.arms.values()])
        if is_flat.any():
            yield (
                f"{is_flat.sum()} of the {is_flat.size} models predicted nothing in "
                "cross-validation, so calibration left them no slope. They are still tested as "
                "they were fitted."
            )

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
        now = self.as_stored(next(iter(self.arms.values())))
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

    def as_stored(self, own: Predicted) -> np.ndarray:
        """As the result keeps them: chances for a binary outcome."""
        is_binary = np.isin(self.names, list(self.phenotypes.classes))[:, None, None, None]
        return np.where(is_binary, special.expit(own.calibrated), own.calibrated)
