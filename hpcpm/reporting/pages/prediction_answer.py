"""The headline of ``cpm`` and ``validate``: what was shown for each outcome, and no more."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import pandas as pd

from hpcpm.figures.lookup import (
    ARM,
    Tables,
    arms_in,
    level_column,
    rows_where,
    score_column,
    short_arm_name,
)
from hpcpm.figures.words import RHO, SCORE_NAMES, p_text, score_text, scored_name, when
from hpcpm.reporting.page import ALPHA, Page, in_words, too_few_permutations

# More would swamp the answer with numbers.
_MOST_OUTCOMES_WITH_NUMBERS = 3
# A model with no slope left has a q2 of 0, but for rounding.
_NO_GAIN = 1e-6


class Verdict(Enum):
    PREDICTED = auto()
    #: The predictions are in the right order, and their errors are under the training mean's.
    BEAT_TRAINING_MEAN = auto()
    RANKED = auto()
    FAILED_CONTROL = auto()
    #: Beyond the shuffles' scores, but on the wrong side of chance.
    BEAT_ONLY_SHUFFLES = auto()
    NOT_SHOWN = auto()


_SHOWN = {
    Verdict.PREDICTED: "{subject} did better than chance at predicting {outcomes}.",
    Verdict.BEAT_TRAINING_MEAN: (
        "{subject} ranked people better than chance on {outcomes}. Its predictions beat the "
        "training subjects' mean, but not the test subjects' own{errors}."
    ),
    Verdict.RANKED: (
        "{subject} ranked people better than chance on {outcomes}, but its predictions were no "
        "closer than simply guessing the mean{errors}."
    ),
}


class Finding(NamedTuple):
    """An outcome's headline model."""

    row: pd.Series  # of the table performance
    controls: pd.DataFrame  # its rows of the table control
    name: str
    numbers: str
    verdict: Verdict
    #: Its learner and connectome, if the result has several.
    arm: dict[str, str]

    @property
    def is_shown(self) -> bool:
        return self.verdict in _SHOWN


def findings_of(tables: Tables, first_level: float) -> dict[str, Finding]:
    """Each scored outcome's best model, a choice that p_fwer allows for.

    It is at the level that the user gave first, unless only another one shows an effect.
    """
    performance, findings = tables["performance"], {}
    column = level_column(performance)
    for outcome, own in performance.groupby("outcome", sort=False):
        if (scored := own.dropna(subset=(score := score_column(own)))).empty:
            continue
        alternative = own.iloc[0].get("alternative", "greater")
        is_inverse = (scored[score] < scored["null_mean"]) & (alternative == "two-sided")
        is_inverse |= alternative == "less"
        excess = scored[score] - (0.5 if score == "auc" else 0)
        size = excess.mask(is_inverse, -excess)
        # In order of priority: each only breaks the ties of those before it.
        merits = {
            "is_found": (scored["p_fwer"] <= ALPHA) & (size > 0),
            "has_edges": scored["edges"] > 0,
            "is_first": (scored[column] == first_level) | scored[column].isna(),
            "evidence": -scored["p_fwer"],
            "size": excess.abs() if alternative == "two-sided" else size,
        }
        ranked = scored.assign(**merits, is_inverse=is_inverse)
        row = ranked.sort_values(list(merits), ascending=False).iloc[0]
        arm = {} if arms_in(tables) == [{}] else row[list(ARM)].to_dict()
        controls = pd.DataFrame(columns=["covariates", "rho", "p"])
        if "control" in tables:
            controls = rows_where(tables["control"], **row[["outcome", column, "network"]], **arm)
        name = scored_name(row["outcome"], row.get("scored_against"))
        name += when(row["is_inverse"] and row[score] < row["null_mean"], ", inversely")
        has_levels = own[column].nunique() > 1 and pd.notna(row[column])
        numbers = _numbers(row, score, column if has_levels else None)
        numbers = when(arm, f"{short_arm_name(tables, arm)}, ") + numbers
        verdict = _verdict(row, controls)
        findings[str(outcome)] = Finding(row, controls, name, numbers, verdict, arm)
    return findings


def _numbers(row: pd.Series, score: str, level: str | None) -> str:
    if not row["edges"]:
        return "no edge was selected"
    edges = "all edges" if row["network"] == "all" else f"{row['network']} network"
    parts = [edges, level and f"{level} {row[level]:g}"]
    parts += [f"{SCORE_NAMES[score]} = {score_text(row[score])}"]
    if "lower" in row:
        parts += [f"95% interval {score_text(row['lower'])} to {score_text(row['upper'])}"]
    if pd.notna(row["p_fwer"]):
        sides = {"less": "lower-tailed ", "two-sided": "two-sided "}.get(row.get("alternative", ""))
        parts += [f"null mean {score_text(row['null_mean'])}"]
        parts += [f"{sides or ''}family-wise p = {p_text(row['p_fwer'])}"]
    return ", ".join(filter(None, parts))


def _failed(controls: pd.DataFrame) -> pd.DataFrame:
    return controls[(controls["p"] > ALPHA) | (controls["rho"] <= 0)]


def _verdict(row: pd.Series, controls: pd.DataFrame) -> Verdict:
    if not row["is_found"]:
        return Verdict.BEAT_ONLY_SHUFFLES if row["p_fwer"] <= ALPHA else Verdict.NOT_SHOWN
    if len(_failed(controls)):
        return Verdict.FAILED_CONTROL
    # Errors mean nothing on another column's scale, and a binary outcome has none.
    if row.get("scored_against", row["outcome"]) != row["outcome"] or row["is_inverse"]:
        return Verdict.PREDICTED
    if row.get("q2", row["r2"]) <= _NO_GAIN:
        return Verdict.RANKED
    return Verdict.BEAT_TRAINING_MEAN if row["r2"] <= 0 else Verdict.PREDICTED


def _listed(findings: Sequence[Finding], last: str = "and") -> str:
    """A few outcomes with their numbers, or many by name."""
    is_few = len(findings) <= _MOST_OUTCOMES_WITH_NUMBERS
    return in_words((own.name + when(is_few, f" ({own.numbers})") for own in findings), last)


def _errors(findings: Sequence[Finding]) -> str:
    def of(row: pd.Series) -> str:
        names = {"r2": "R²", "q2": "q²"}
        return ", ".join(f"{names[key]} = {score_text(row[key])}" for key in names if key in row)

    each = "; ".join(of(finding.row) for finding in findings)
    return when(len(findings) <= _MOST_OUTCOMES_WITH_NUMBERS, f" ({each})")


def _weakest(controls: pd.DataFrame) -> str:
    row = controls.sort_values(["p", "rho"], ascending=[False, True]).iloc[0]
    numbers = f"partial {RHO} = {score_text(row['rho'])}, p = {p_text(row['p'])}"
    return f"({when(len(controls) > 1, 'at the weakest, ')}{numbers})"


def _failed_controls(findings: Sequence[Finding], subject: str) -> Iterator[str]:
    if len(findings) > _MOST_OUTCOMES_WITH_NUMBERS:
        names = _listed(findings, "or")
        yield f"{subject} was not shown to predict {names} beyond the control's covariates."
        return
    for finding in findings:
        failed = _failed(finding.controls)
        yield (
            f"{subject} was not shown to predict {finding.name} once we controlled for "
            f"{in_words(failed['covariates'], 'or for')} {_weakest(failed)}, although the "
            f"uncontrolled score beat the shuffles' ({finding.numbers})."
        )


def beyond_baseline(page: Page, findings: Sequence[Finding]) -> Iterator[str]:
    """For each headline's learner and connectome, what the brain added to the covariates."""
    rows, terms = page.tables.get("comparisons"), page.options.get("baseline")
    if rows is None or not terms:
        return
    added = []
    for finding in findings:
        outcome, first = finding.row["outcome"], {"first": "both", "second": "covariates"}
        row = rows_where(rows, outcome=outcome, **first, **finding.arm).iloc[-1]
        added += [outcome] * bool(row["lower"] > 0)
        if len(findings) <= _MOST_OUTCOMES_WITH_NUMBERS:
            alone = rows_where(page.tables["baseline"], outcome=outcome, features="covariates")
            score = score_column(alone)
            gain = "added to that" if outcome in added else "was not shown to add to that"
            interval = f", 95% interval {score_text(row['lower'])} to {score_text(row['upper'])}"
            yield (
                f"For {outcome}, {in_words(terms)} alone gave {SCORE_NAMES[score]} = "
                f"{score_text(alone[score].iloc[0])}, and connectivity {gain} (a change of "
                f"{score_text(row['difference'])}{when(pd.notna(row['lower']), interval)})."
            )
    if len(findings) > _MOST_OUTCOMES_WITH_NUMBERS:
        names = in_words(added) if added else "no outcome"
        yield f"Without correction, it added to {in_words(terms)} alone for {names}."


def answer(page: Page, findings: Sequence[Finding], subject: str) -> Iterator[str]:
    if not findings:
        yield f"{subject} made predictions, but nobody has an outcome to score them against."
        return
    if not page.options["permutations"]:
        yield (
            "No permutations were run, so nothing here shows that a prediction is better than "
            f"chance. The best scores were for {_listed(findings)}."
        )
        return
    having = defaultdict(list)
    for finding in findings:
        having[finding.verdict].append(finding)
    for verdict, sentence in _SHOWN.items():
        if own := having[verdict]:
            yield sentence.format(subject=subject, outcomes=_listed(own), errors=_errors(own))
    shown = [finding for finding in findings if finding.is_shown]
    if shown and "control" in page.tables:
        controls = pd.concat([finding.controls for finding in shown])
        sets = in_words(controls["covariates"].unique(), "and for")
        yield f"The effect remained when we controlled for {sets} {_weakest(controls)}."
    yield from _failed_controls(having[Verdict.FAILED_CONTROL], subject)
    if own := having[Verdict.BEAT_ONLY_SHUFFLES]:
        yield (
            f"{subject} did not predict {_listed(own, 'or')}: the score beat the shuffles', but "
            "was itself no better than a guess's."
        )
    if own := having[Verdict.NOT_SHOWN]:
        # Beside a finding, their numbers would only bury it.
        names = (
            _listed(own, "or")
            if len(own) == len(findings)
            else in_words((f.name for f in own), "or")
        )
        yield (
            f"{subject} was not shown to do better than chance at predicting "
            f"{names}{too_few_permutations(page)}."
        )
