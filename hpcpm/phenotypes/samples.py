"""Who has each outcome. Outcomes that the same subjects have are analysed together."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.calls import Options
from hpcpm.errors import InputError, listing
from hpcpm.options import Formerly
from hpcpm.phenotypes.covariate_terms import check_covariates, covariate_terms, covariates_of
from hpcpm.phenotypes.curves import default_curves, traits_of, with_sites_as_categories
from hpcpm.phenotypes.derived import expressions_behind
from hpcpm.phenotypes.formulas import Factor, Term, column_named, column_of
from hpcpm.phenotypes.grouping import AUTO, family_codes, find_families, find_sites
from hpcpm.stats.covariates import Covariates
from hpcpm.stats.null_model import NullModel, as_many_cases, fit_null_model
from hpcpm.stats.shuffles import PlainShuffler, RestrictedShuffler, Shuffler
from hpcpm.stats.streams import generator
from hpcpm.store.filtering import columns_along, rows_where
from hpcpm.store.hashing import digest

FEWEST_SUBJECTS, FEWEST_IN_A_CLASS = 10, 5
# Residuals with less than this share of an outcome's spread are only rounding.
_EXPLAINED = 1e-9

Shuffles = Annotated[Literal["restricted", "plain"], Formerly("plain")]
Curves = Annotated[bool, Formerly(False)]


@dataclass(frozen=True)
class Sample:
    names: list[str]
    subjects: np.ndarray  # positions in the table
    outcomes: np.ndarray  # (outcome, subject)
    binary: bool
    confounds: Covariates
    families: np.ndarray
    shuffler: Shuffler
    null_model: NullModel
    #: The terms of ``baseline`` with the confounds, if there are any.
    baseline: Covariates | None = None

    def remove_confounds(self, values: np.ndarray) -> np.ndarray:
        """Residuals (..., subject), with weights from the whole sample."""
        return self.confounds.remove(values, np.ones(len(self.subjects), bool))

    def targets(self, outcomes: np.ndarray) -> np.ndarray:
        """What is scored: outcomes without the confounds, or else their classes."""
        return outcomes if self.binary else self.remove_confounds(outcomes)

    def shuffled(self, shuffles: range) -> np.ndarray:
        """Columns (shuffle x outcome, subject)."""
        values = self.null_model.shuffled(self.shuffler.orders(shuffles))
        if self.binary:
            values = as_many_cases(values, self.outcomes)
        values[np.equal(shuffles, 0)] = self.outcomes  # the two parts' sum may round
        return values.reshape(-1, len(self.subjects))


class Control(NamedTuple):
    """A set of ``control``, in one sample."""

    covariates: Covariates
    #: The sample with shuffles that keep the outcomes' ties to these covariates too, so that a
    #: shuffle's model can learn them as the real one can. None if the usual shuffles serve.
    null: Sample | None


class Phenotypes:
    """The columns that ``cpm`` or ``validate`` uses, for the subjects that ``where`` picked."""

    def __init__(self, data: xr.Dataset, options: Options) -> None:
        table = columns_along(data, "subject")
        self._options, self._is_plain = options, options.shuffles == "plain"
        self._everyone, self._expressions = table, data.attrs.get("derived", {})
        self._derived: dict[str, str | None] = {}
        self.rows = rows_where(table, options.where)
        self.table = table.iloc[self.rows].reset_index(drop=True)
        self.ids = self.table["subject"].to_numpy(object)
        self.hashes = {"subjects": digest(self.ids)}
        #: Why a subject can't be used for any outcome, or "".
        self.unusable = np.full(len(self.rows), "", object)
        #: Likewise, which connectome a subject lacks. That is given before any other reason.
        self.unscanned = self.unusable.copy()
        #: A binary outcome's two values. The second is the case.
        self.classes: dict[str, list[str]] = {}
        #: The same for every outcome that is text, even one that is treated as 0 and 1.
        self.codings: dict[str, list[str]] = {}
        #: The column of each outcome that may have another name here.
        self.outcome_columns: dict[str, str] = {}
        #: The columns that were taken for "families" and "sites", and those found by their names.
        self.group_columns: dict[str, list[str]] = {"families": [], "sites": []}
        self._found: set[str] = set()
        #: Columns of sites, which are categories even where they are numbered.
        self._site_terms: set[str] = set()
        self._families, self._sites = np.arange(len(self.rows)), np.zeros(len(self.rows), int)
        self._confounds: list[Term] = []
        self._baseline: list[Term] = []
        #: The splines and categories that bare columns stood for.
        self._curves: dict[Factor, None] = {}
        #: Rows of subject, outcome and reason. The outcome is "" for those never imported.
        self.left_out: list[tuple[str, str, str]] = []
        if "left_out_id" in data:
            earlier = zip(data["left_out_id"].values, data["left_out_reason"].values, strict=True)
            self.left_out += [(subject, "", reason) for subject, reason in earlier]

    def notes(self) -> Iterator[str]:
        """What the user should know, with no subject's id."""
        for (outcome, reason), count in Counter(row[1:] for row in self.left_out).items():
            if outcome:
                yield f"{outcome}: left out {count:,} of {len(self.ids):,} subjects ({reason})."
            else:
                yield f"The import left out {count:,} subjects ({reason})."
        for outcome, (control, case) in self.classes.items():
            yield f"{outcome} is binary: {case} against {control}, scored by AUC."
        for outcome, (zero, one) in self.codings.items():
            if outcome not in self.classes:
                yield f"{outcome} is taken as 1 for {one} and 0 for {zero}."
        for role, names in self.group_columns.items():
            if names:
                note = f"Shuffles respect the {role} in {' and '.join(names)}"
                found = f", found by name. If there are none, give {role}=None (in TOML, false)"
                yield f"{note}{found if self._found.intersection(names) else ''}."
        if self._curves:
            yield (
                f"Covariates are taken as {', '.join(map(str, self._curves))}. "
                "For a straight line, write linear(x)."
            )

    def about(self) -> dict[str, Any]:
        """What a result keeps of the choices that were made from the data."""
        curves = [[factor.column, factor.function, factor.order] for factor in self._curves]
        groups = {role: list(names) for role, names in self.group_columns.items()}
        outcomes = {"classes": self.classes, "codings": self.codings, "derived": self._derived}
        return outcomes | {"curves": curves} | groups

    def groups(self, name: str, role: str, is_needed: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """A column as codes, with -1 where it is missing, and their sorted labels."""
        codes, labels = pd.factorize(column_of(self.table, name, role), sort=True)
        self.hashes[f"column {name}"] = digest(codes, labels.tolist())
        if is_needed:
            self.unusable[codes < 0] = f"no {name}"
        return codes, labels.to_numpy()

    def _take_groups(self, outcomes: Sequence[str], carried: Mapping[str, str]) -> None:
        """``carried`` are the columns that an earlier analysis was given, by their role."""
        # The one thing to predict is no nuisance. Beside other outcomes it would be theirs.
        columns = {column_named(self.table, self.outcome_columns.get(o, o)) for o in outcomes}
        others = self.table.drop(columns=list(columns) if len(columns) == 1 else [])
        for role, find in (("families", find_families), ("sites", find_sites)):
            given = getattr(self._options, role)
            named = carried.get(role) if given == AUTO else given
            names = [named] if named else []
            if given == AUTO and not (named and role == "families"):
                self._found.update(found := [name for name in find(others) if name != named])
                names += found
            self.group_columns[role] = names

        def codes_of(name: str, role: str) -> np.ndarray:
            return self.groups(name, role, self._is_plain and name not in self._found)[0]

        for name in self.group_columns["families"]:
            self._families = family_codes(codes_of(name, "Family"))
        if sites := [codes_of(name, "Site") for name in self.group_columns["sites"]]:
            self._sites = np.unique(sites, axis=1, return_inverse=True)[1]
        self._site_terms.update(self.group_columns["sites"], filter(None, [carried.get("sites")]))
        if self._options.curves:
            self._site_terms.update(find_sites(others))

    def _terms(self, entries: Sequence[str], role: str) -> tuple[list[Term], np.ndarray]:
        """The terms of ``confounds`` or of a set of ``control``, and who has them all."""
        written = covariate_terms(self.table, entries, role)
        values = covariates_of(self.table, written, role)
        if entries:
            splines = (column for column, _ in values.splines)
            self.hashes[f"covariates {' + '.join(entries)}"] = digest(values.columns, *splines)
        return with_sites_as_categories(self.table, written, self._site_terms), values.complete()

    def _with_curves(self, terms: Sequence[Term], rows: np.ndarray) -> list[Term]:
        """Terms are checked before this, so what only a curve makes redundant is not refused."""
        curves = default_curves(self.table.iloc[rows], terms) if self._options.curves else {}
        self._curves |= dict.fromkeys(curves.values())
        return [(curves[term],) if term in curves else term for term in terms]

    def _null(
        self,
        rows: np.ndarray,
        outcomes: np.ndarray,
        binary: bool,
        terms: Sequence[Term],
        *covariates: Covariates,
    ) -> tuple[Shuffler, NullModel]:
        """Shuffles that keep the outcomes' relation to the terms, and to their ``covariates``."""
        seed, families, sites = self._options.seed, self._families[rows], self._sites[rows]
        if self._is_plain:
            residuals = covariates[0].remove(outcomes, np.ones(len(rows), bool))
            return PlainShuffler(seed, families, sites), NullModel(outcomes - residuals, residuals)
        # Those who lack a control's covariates stay in training, and swap only with each other.
        fixed = np.stack([sites, covariates[-1].complete()])
        traits = traits_of(self.table.iloc[rows], terms, fixed)
        shuffler = RestrictedShuffler(seed, families, rows, traits)
        if not terms:
            return shuffler, NullModel(np.zeros(outcomes.shape), outcomes)
        design = np.vstack([own.basis(own.complete(), ranked=False) for own in covariates])
        uniforms = generator(seed, "liabilities").random(len(self.table))[rows] if binary else None
        return shuffler, fit_null_model(outcomes, design, traits, uniforms)

    def outcome(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Its values, with text as 0 and 1, and its two classes if it has just two."""
        column = column_of(self.table, name, "Outcome")
        self._derived |= expressions_behind(name, self._expressions, self._everyone)
        codes, labels = pd.factorize(column, sort=True)
        if pd.api.types.is_numeric_dtype(column):
            values, labels = column.to_numpy(float), [f"{label:g}" for label in labels[:3]]
        elif len(labels) > 2:
            raise InputError(
                f"Outcome {name!r} holds text: {listing(labels, 4)}. "
                "It must be numbers, or two classes."
            )
        else:
            values = np.where(codes < 0, np.nan, codes)
        classes = list(labels) if len(labels) == 2 else []
        if classes and not pd.api.types.is_numeric_dtype(column):
            self.codings[name] = classes
        self.hashes[f"column {name}"] = digest(values, classes)
        return values, classes

    def samples(
        self,
        outcomes: Mapping[str, np.ndarray],
        confounds: Sequence[str],
        carried: Mapping[str, str] | None = None,
        baseline: Sequence[str] = (),
    ) -> list[Sample]:
        """Group the outcomes. Those in ``classes`` are binary, and must be 0 or 1."""
        self._take_groups(list(outcomes), carried or {})
        # Stored fingerprints know an entry of sites by this spelling.
        sites = {name.casefold() for name in self.group_columns["sites"] if name not in self._found}
        confounds = [f"C({entry})" if entry.casefold() in sites else entry for entry in confounds]
        self._confounds, complete = self._terms(confounds, "Confound")
        self.unusable[~complete] = "a confound is missing"
        if baseline:
            self._baseline, complete = self._terms(baseline, "Baseline")
            self.unusable[~complete] = "a term of the baseline is missing"
        members: dict[tuple[bytes, bool], list[str]] = {}
        for name, values in outcomes.items():
            column = self.outcome_columns.get(name, name)
            reasons = np.where(np.isnan(values), f"no {column}", self.unusable)
            reasons = np.where(self.unscanned == "", reasons, self.unscanned)
            ids = self.table["subject"][reasons != ""]
            self.left_out += [(id_, name, reasons[row]) for row, id_ in ids.items()]
            members.setdefault(((reasons == "").tobytes(), name in self.classes), []).append(name)
        samples = []
        for (has_all, binary), names in members.items():
            rows = np.flatnonzero(np.frombuffer(has_all, bool))
            if len(rows) < FEWEST_SUBJECTS:
                raise InputError(
                    f"Only {len(rows)} subjects have {names[0]!r} and all else that the analysis "
                    f"needs. It takes at least {FEWEST_SUBJECTS}."
                )
            values = np.stack([outcomes[name][rows] for name in names])
            samples.append(self._sample(names, rows, values, binary))
        return samples

    def _sample(
        self, names: list[str], rows: np.ndarray, values: np.ndarray, binary: bool
    ) -> Sample:
        table = self.table.iloc[rows]
        check_covariates(table, self._confounds, "Confound")
        confounds = covariates_of(table, self._with_curves(self._confounds, rows), "Confound")
        null = self._null(rows, values, binary, self._confounds, confounds)
        sample = Sample(names, rows, values, binary, confounds, self._families[rows], *null)
        _check_outcomes(sample)
        if self._baseline:
            sample = self._with_baseline(sample)
        if self._options.permutations:
            _check_shuffles(sample)
        return sample

    def _with_baseline(self, sample: Sample) -> Sample:
        table = self.table.iloc[sample.subjects]
        check_covariates(table, self._baseline, "Baseline")
        own = covariates_of(table, self._with_curves(self._baseline, sample.subjects), "Baseline")
        both, everyone = sample.confounds.beside(own), np.ones(len(table), bool)
        if len(both.basis(everyone, False)) == len(sample.confounds.basis(everyone, False)):
            raise InputError(
                "The confounds hold all of `baseline`, and are removed from the outcome, so the "
                "baseline could predict nothing. Give each term in only one of them."
            )
        _check_outcomes(replace(sample, confounds=both), "baseline's terms")
        return replace(sample, baseline=both)

    def control(self, sample: Sample, name: str, entries: Sequence[str]) -> Control:
        terms, complete = self._terms(entries, "Control")
        rows, complete = sample.subjects, complete[sample.subjects]
        table, curved = self.table.iloc[rows], self._with_curves(terms, rows[complete])
        covariates = covariates_of(table, curved, "Control")
        if complete.sum() < FEWEST_SUBJECTS + len(covariates.columns):
            raise InputError(f"Only {complete.sum()} subjects have the control set {name!r}.")
        check_covariates(table[complete], terms, "Control")
        if self._is_plain:
            return Control(covariates, None)
        both = [*terms, *self._confounds]
        shuffler, model = self._null(
            rows, sample.outcomes, sample.binary, both, sample.confounds, covariates
        )
        return Control(covariates, replace(sample, shuffler=shuffler, null_model=model))


def _check_outcomes(sample: Sample, covariates: str = "confounds") -> None:
    count = len(sample.subjects)
    residuals = sample.remove_confounds(sample.outcomes)
    for name, values, left in zip(sample.names, sample.outcomes, residuals, strict=True):
        if np.ptp(values) == 0:
            raise InputError(f"Outcome {name!r} is constant among its {count} subjects.")
        if left.std() < _EXPLAINED * values.std():
            raise InputError(f"The {covariates} explain outcome {name!r} completely.")
        if (
            sample.binary
            and (fewest := min(values.sum(), count - values.sum())) < FEWEST_IN_A_CLASS
        ):
            raise InputError(
                f"One class of outcome {name!r} has only {fewest:.0f} subjects. "
                f"It takes at least {FEWEST_IN_A_CLASS}."
            )


def _check_shuffles(sample: Sample) -> None:
    for name, values in zip(sample.names, sample.outcomes, strict=True):
        if not sample.shuffler.can_move(values):
            raise InputError(
                f"No shuffle is possible that would change {name!r}: it is the same for all who "
                "may swap places, given their sites, families and confounds. Its effect can't be "
                "told from theirs. Check `sites`, `families`, `confounds` and `shuffles`."
            )
