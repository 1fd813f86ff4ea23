"""The sessions that a fit uses, divided into cells, and the tests that it makes of them."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hpcpm.decision.hierarchy.cell_tests import CellTests
from hpcpm.decision.hierarchy.formula_tests import FormulaTests
from hpcpm.decision.hierarchy.population import Cohort
from hpcpm.decision.sessions import Sessions
from hpcpm.errors import InputError, listing
from hpcpm.phenotypes.designs import build_design, design_terms
from hpcpm.phenotypes.formulas import complete_column, in_any_case, level_name
from hpcpm.stats.design import Design

FEWEST_SUBJECTS = 3
# A subject's sessions are solved as one, at a cost that grows with the cube of their number.
MOST_SESSIONS = 30
# Groups of 50 and 150 trials reach 9.3 with 72 subjects, and a test then rejects 10% of true nulls.
# The excess goes with the square, and docs/error-rates.md has the rates near this limit.
_MOST_UNEVENNESS = 2.5


@dataclass(frozen=True)
class FitPlan:
    sessions: Sessions
    by: list[str]
    #: The sessions of each cell, which has a population of its own.
    cells: list[np.ndarray]
    tests: FormulaTests | CellTests | None
    #: Whether a subject's sessions share an effect, as they do under any formula in the prior.
    by_subject: bool = False

    @classmethod
    def of(
        cls, sessions: Sessions, formula: str | None, by: list[str], by_subject: bool = False
    ) -> "FitPlan":
        """Check a formula and ``by`` against sessions that are in order of subject."""
        table, terms = in_any_case(sessions.table, by), None
        if formula is not None:
            table, terms = design_terms(sessions.table, formula, by)
        sessions = replace(sessions, table=table)
        if by:
            labels = np.array(
                [pd.factorize(complete_column(table, name), sort=True)[0] for name in by]
            )
            cell_of = np.unique(labels, axis=1, return_inverse=True)[1]
            cells = np.split(cell_of.argsort(kind="stable"), np.bincount(cell_of).cumsum()[:-1])
            plan = cls(sessions, by, cells, None)
            plan.require_subjects()
            return replace(plan, tests=_cell_tests(table, by, labels, terms or ()))
        by_subject |= terms is not None
        if by_subject and (most := table.subject.value_counts().max()) > MOST_SESSIONS:
            raise InputError(
                f"A fit takes at most {MOST_SESSIONS} sessions a subject, and one has {most}. Pick "
                'some with `where`. With no formula, algorithm="robust" takes any number, as '
                "independent sessions."
            )
        tests = None if terms is None else FormulaTests(build_design(table, terms))
        return cls(sessions, by, [np.arange(len(table))], tests, by_subject)

    def require_subjects(self) -> None:
        """Refuse a cell that is too small to have a population fitted to it."""
        subjects = self.sessions.table.subject.to_numpy()
        for place, cell in enumerate(self.cells):
            if (count := len(set(subjects[cell]))) < FEWEST_SUBJECTS:
                merge = "Merge levels, or leave it out with `where`."
                advice = merge if self.by else "Give a fixed `prior`."
                name, counted = self.cell_name(place), f"{count} subject{'s' * (count > 1)}"
                raise InputError(
                    f"{name or 'The study'} has {counted}, and fitting a population takes at "
                    f"least {FEWEST_SUBJECTS}. {advice}"
                )

    def cell_name(self, cell: int) -> str:
        first = self.cells[cell][0]
        return ", ".join(
            f"{name} = {level_name(self.sessions.table[name][first])}" for name in self.by
        )

    @property
    def design(self) -> Design | None:
        """The design that is in the prior."""
        return self.tests.design if isinstance(self.tests, FormulaTests) else None

    @property
    def schemes(self) -> int:
        """How many sets of shuffles the tests need."""
        return len(set(self.tests.scheme_of)) if self.tests else 0

    @property
    def _given_factors(self) -> list[str]:
        """Those of ``by``, or else of the formula."""
        variables = self.design.variables if self.design else {}
        return self.by or [name for name, variable in variables.items() if variable.is_factor]

    @property
    def factors(self) -> list[str]:
        """The columns that summaries are split by."""
        factors = self._given_factors
        has_conditions = self.sessions.table.condition.nunique() > 1
        return factors + ["condition"] * (has_conditions and "condition" not in factors)

    def cohorts(self, everyone: Cohort) -> list[Cohort]:
        """One for each cell."""
        if self.design:
            return [replace(self.baseline(everyone), design=self.design.matrix)]
        return (
            [everyone.among(cell) for cell in self.cells] if self.by else [self.baseline(everyone)]
        )

    def baseline(self, everyone: Cohort) -> Cohort:
        """The whole study, about one mean."""
        if not self.by_subject:
            return everyone
        subjects = self.sessions.table.subject
        return replace(
            everyone, bounds=np.append(np.flatnonzero(~subjects.duplicated()), len(subjects))
        )

    def uneven_factor(self, trials: np.ndarray) -> str | None:
        """Say which factor's levels differ so much in trials that Laplace's bias would mislead.

        The bias shrinks as sessions lengthen, so its difference between two levels goes with the
        log of their ratio, while a test's standard error shrinks with the root of the sessions.
        """
        for name in self._given_factors:
            levels = pd.Series(np.log(trials.clip(1))).groupby(self.sessions.table[name].to_numpy())
            logs, counts = levels.mean(), levels.size()
            for few, many in itertools.combinations(logs.sort_values().index, 2):
                # Two equal groups with so many sessions in all would have the same error.
                sessions = 4 / (1 / counts[few] + 1 / counts[many])
                if (logs[many] - logs[few]) * np.sqrt(sessions) > _MOST_UNEVENNESS:
                    return (
                        f"Sessions have about {np.exp(logs[few]):.0f} complete trials where {name} "
                        f"is {level_name(few)}, and {np.exp(logs[many]):.0f} where it is "
                        f"{level_name(many)}. Under Laplace's approximation that alone can look "
                        "like an effect."
                    )
        return None


def _cell_tests(
    table: pd.DataFrame, by: list[str], labels: np.ndarray, terms: tuple[tuple[str, ...], ...]
) -> CellTests | None:
    tested = [name for name, codes in zip(by, labels, strict=True) if codes.max() == 1]
    if terms and tested != by:
        raise InputError(
            "With `by`, a formula needs factors of two levels, unlike "
            f"{listing(name for name in by if name not in tested)}. "
            "Give the formula without `by`."
        )
    has_every_cell = np.unique(labels, axis=1).shape[1] == np.prod(labels.max(axis=1) + 1)
    if not tested or not (has_every_cell or terms):
        return None
    crossed = [
        term for count in range(len(tested)) for term in itertools.combinations(tested, count + 1)
    ]
    crossed = [next((own for own in terms if set(own) == set(term)), term) for term in crossed]
    added = [term for term in terms if term not in crossed]
    mixed = [crossed, sorted(crossed + added, key=len)] if added else [crossed]
    tests = CellTests(tuple(by), labels, tuple(build_design(table, terms) for terms in mixed))
    within = [name for name, v in tests.mixed[-1].variables.items() if not v.is_between]
    if set(within) & set(by) and (covariates := [name for name in within if name not in by]):
        # Swapping a subject's conditions would part them from the covariate.
        raise InputError(
            f"{listing(covariates)} varies within subjects, as a factor of `by` does, so that "
            "factor's test can't be protected from it. Give the formula without `by`."
        )
    for name in tested:
        if (count := tests.shuffles_of(by.index(name)).movable.sum()) < FEWEST_SUBJECTS:
            who = (
                "have both its levels"
                if tests.is_paired(by.index(name))
                else "have the same sessions as someone in its other level"
            )
            raise InputError(
                f"With `by`, {name!r} can't be shuffled: only {count} subject(s) {who}. "
                "Use `formula` without `by`, or pick sessions with `where`."
            )
    return tests
