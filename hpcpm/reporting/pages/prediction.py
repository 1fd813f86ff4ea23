"""The sections that the pages of ``cpm`` and ``validate`` share."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from hpcpm import figures
from hpcpm.connectome.connectomes import ALL, JOINT
from hpcpm.connectome.cpm import DEFAULT_THRESHOLD, ignores_threshold
from hpcpm.connectome.results import arms_of
from hpcpm.figures.lookup import ARM, OutcomeRows, arms_in, level_column, short_arm_name
from hpcpm.figures.words import USUAL_CLASSES, when
from hpcpm.reporting.exports import file_name
from hpcpm.reporting.page import Page
from hpcpm.reporting.pages.prediction_answer import (
    Finding,
    answer,
    beyond_baseline,
    findings_of,
)
from hpcpm.reporting.pages.prediction_methods import scoring_confounds
from hpcpm.reporting.privacy import selection_sentence

#: The outcomes that get figures and masks. Every one is in the tables.
MOST_OUTCOMES = 8
_DETAILS = ["subjects", "edges", "r", "r2", "q2", "mae", "rmse", "balanced_accuracy"]
_MEANINGS = {
    "r": " r is Pearson's.",
    "r2": " R² is above 0 if they beat the test subjects' own mean.",
    "q2": " q² is above 0 if they beat the training subjects' mean.",
}


def store_names(page: Page, role: str) -> str | dict[str, str]:
    """For the job that gives the result again, names that stand for its stores."""
    names = dict.fromkeys(arm.connectome for arm in arms_of(page.result) if arm.connectome != JOINT)
    if ALL in names and len(names) == 1:
        return f"{role}.zarr"
    return {name: f"{role}-{place}.zarr" for place, name in enumerate(names, start=1)}


def arm_suffix(page: Page, arm: dict[str, str]) -> str:
    """For a file's name."""
    return when(
        arm, f"-{file_name(arms_in(page.tables).index(arm), short_arm_name(page.tables, arm))}"
    )


def as_run(options: dict[str, Any]) -> dict[str, Any]:
    """An old result may keep a threshold that it ignored, and that its job would be refused for."""
    return options | {"threshold": [DEFAULT_THRESHOLD]} if ignores_threshold(options) else options


def without_constant_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns of thresholds, learners and connectomes that have only one."""
    labels = table.filter([level_column(table), *ARM])
    return table.drop(columns=labels.columns[labels.nunique() < 2])


def result_section(
    page: Page, discovery: dict[str, Any], subject: str, caveat: str = ""
) -> dict[str, Finding]:
    performance = page.tables["performance"]
    findings = findings_of(page.tables, discovery[level_column(performance)][0])
    caveat = when(any(finding.is_shown for finding in findings.values()), caveat)
    each = list(findings.values())
    page.answer(" ".join([*answer(page, each, subject), *beyond_baseline(page, each)]) + caveat)
    caption = "{} of subjects that the model had not seen."
    if "lower" in performance:
        caption += " Lower and upper bound an approximate 95% interval."
    if performance["p"].notna().any():
        is_by_outcomes = page.options["correction"] == "outcomes"
        caption += (
            " The null mean is the score with shuffled outcomes. The family-wise p allows for "
            f"every row, and Bonferroni's {'for the outcomes' if is_by_outcomes else 'does too'}."
        )
    rows = performance.drop(columns="pooled", errors="ignore")
    rows = without_constant_labels(rows)
    for column, usual in (("scored_against", rows["outcome"]), ("alternative", "greater")):
        if column in rows and (rows[column] == usual).all():
            rows = rows.drop(columns=column)
    is_binary = rows["outcome"].isin(page.result["scores"].attrs["classes"])
    # One table would be wider than the page.
    labels, details = rows.loc[:, :"network"].columns, rows.filter(_DETAILS if "q2" in rows else [])
    tests = rows.drop(columns=details.columns)
    page.table("performance", caption.format("Prediction"), tests[~is_binary])
    page.table("performance", caption.format("Classification"), tests[is_binary])
    if not details.empty:
        caption = "The models' sizes, and how close their predictions came."
        caption += "".join(
            words for name, words in _MEANINGS.items() if details[name].notna().any()
        )
        page.table("performance", caption, rows[labels].join(details))
    return findings


def outcome_figure(
    page: Page, kind: str, caption: str, draw: Callable[..., Any], of: OutcomeRows, **options: Any
) -> None:
    name = f"{kind}-{file_name(of.place, of.name)}{arm_suffix(page, of.arm)}"
    page.figure(name, caption, draw, of.name, level=of.level, **of.arm, **options)


def prediction_section(
    page: Page, options: dict[str, Any], findings: dict[str, Finding]
) -> list[OutcomeRows]:
    """Draw the first outcomes, each at the level of its headline. Returns them."""
    page.section("Prediction")
    performance, about = page.tables["performance"], page.result["scores"].attrs
    names, column = performance["outcome"].unique(), level_column(performance)
    if performance[column].nunique() > 1:
        page.note(
            f"Each outcome is drawn at the {column} of its result above: the first that was "
            "given, unless only another showed an effect. hpcpm.figures draws any other."
        )
    if len(arms_in(page.tables)) > 1:
        page.note(
            "Each outcome is drawn for the model that the result above names. hpcpm.figures draws "
            "any other."
        )
    if len(names) > MOST_OUTCOMES:
        page.note("Only the first outcomes are drawn. hpcpm.figures draws any other.")
    levels = {name: own.row[column] for name, own in findings.items() if pd.notna(own.row[column])}
    arms = {name: own.arm for name, own in findings.items()}
    outcomes = [
        OutcomeRows(page.tables, "performance", name, levels.get(name), **arms.get(name, {}))
        for name in names[:MOST_OUTCOMES]
    ]
    for outcome in outcomes:
        caption = "Each point is a subject"
        if "repeats" in page.tables:
            caption += ", predicted while held out and averaged over any repeats"
            is_binary = outcome.name in page.result["scores"].attrs["classes"]
            adjusted = "the predictions" if is_binary else "both axes"
            caption += when(options["confounds"], f", with the confounds removed from {adjusted}")
        elif scoring_confounds(page):
            caption += ", before the confounds were removed for scoring"
        caption += "." + when(outcome.has_one_scale, " The dashed line is perfect prediction.")
        if "repeats" in page.tables:
            caption += " The score is the table's, and is not computed from these points."
        elif options["calibrate"]:
            caption += " The predictions are calibrated, and the score is the fitted model's."
        classes = about["classes"].get(outcome.name, USUAL_CLASSES)
        outcome_figure(page, "predictions", caption, figures.predictions, outcome, classes=classes)
        if outcome.performance["p"].notna().any():
            caption = "The same score with the outcome shuffled. These p-values are uncorrected."
            outcome_figure(page, "null", caption, figures.null, outcome)
    return outcomes


def notes_section(page: Page) -> None:
    page.section("Left out, and other notes")
    notes = page.result["scores"].attrs["notes"]
    selection = selection_sentence(page.options, page.tables["left_out"])
    for note in filter(None, [selection, *notes]):
        page.paragraph(note)
