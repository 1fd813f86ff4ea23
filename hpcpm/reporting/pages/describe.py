"""The page of ``describe``, for either kind of data."""

from collections.abc import Iterator

import pandas as pd

from hpcpm import figures
from hpcpm.description import describe
from hpcpm.figures.lookup import cell_columns
from hpcpm.figures.words import RHO, counted, when
from hpcpm.reporting.page import Page, page_for
from hpcpm.reporting.privacy import filter_sentence

_LONE = "Groups of one subject are not shown here, since they would describe a person."


@page_for(describe)
def describe_page(page: Page) -> None:
    page.section("Summary")
    (_trials if "performance" in page.tables else _phenotypes)(page)


def _phenotypes(page: Page) -> None:
    page.title = "The sample"
    demographics = _without_ids(page.tables["demographics"])
    is_lone = demographics["subjects"] < 2
    caption = "Numeric columns, overall and by group." + when(
        demographics.loc[~is_lone, "median"].isna().any(),
        " A median that could be someone's id is left blank.",
    )
    page.table("demographics", caption, demographics[~is_lone])
    if is_lone.any():
        page.note(_LONE)
    page.table("categories", "Columns that hold a few categories.")
    page.table("differences", "Welch's t for the first group less the second. p is uncorrected.")
    page.section("Correlations")
    page.figure("correlations", f"Spearman's {RHO} between the columns.", figures.correlations)
    if "motion" in page.tables:
        page.table("motion", "Correlations with head motion, which can confound a prediction.")
    page.table("correlations", "Every correlation, with its uncorrected p.", folded=True)
    if len(page.tables["normality"]):
        page.section("Normality")
    page.table("normality", "The distance from a normal distribution. A small p says it isn't one.")
    page.methods(_phenotype_methods(page))


def _without_ids(demographics: pd.DataFrame) -> pd.DataFrame:
    """An extreme or a median is one person's value. In a second column of ids, it is their id."""
    overall = demographics[demographics["by"] == ""].set_index("variable")
    is_whole = (overall[["minimum", "maximum"]] % 1 == 0).all(axis=1)
    could_all_differ = overall["maximum"] - overall["minimum"] + 1 >= overall["subjects"]
    could_be_ids = demographics["variable"].isin(overall.index[is_whole & could_all_differ])
    median = demographics["median"].mask(could_be_ids)
    shown = demographics.assign(median=median).drop(columns=["minimum", "maximum"])
    return shown[shown["variable"] != "subject_column"]


def _phenotype_methods(page: Page) -> Iterator[str]:
    yield filter_sentence(page.options)
    yield "Each summary used every subject who had its columns, and no p-value was corrected."
    if len(page.tables["correlations"]):
        pearson = when("r" in page.tables["correlations"], " and by Pearson's r")
        yield f"Columns were related by Spearman's {RHO}{pearson}."
    if len(page.tables["differences"]):
        yield "Groups were compared by Welch's t-test."
    if len(page.tables["normality"]):
        yield (
            "Normality was tested by the Kolmogorov-Smirnov distance, against simulated normal "
            "samples whose mean and SD were estimated too (Lilliefors's test)."
        )


def _trials(page: Page) -> None:
    from hpcpm.reporting.pages.tasks import cited_task, task_of_page  # which is slow to load

    task = task_of_page(page)
    page.title = f"Behaviour in {task.title}"
    tables, factors = page.tables, cell_columns(page.tables["performance"])
    sizes = tables["performance"].groupby(factors, dropna=False)["subjects"].transform("max")
    performance = tables["performance"][sizes > 1]
    cells = performance[factors].drop_duplicates()
    # The CSV files keep every group.
    if "stays" in tables:
        page.tables = tables | {"stays": tables["stays"].merge(cells)}
    page.table(
        "performance",
        "Missed trials, any rewards and reaction times in seconds, and the task's measures.",
        performance[performance["subjects"] > 0],
    )
    if (sizes < 2).any():
        page.note(_LONE)
    test = "Student's" if page.result.attrs["method_version"] < 4 else "Welch's"
    page.table("comparisons", f"{test} t between groups. p is uncorrected.", folded=True)
    if len(page.tables.get("stays", ())):
        page.section("Choices")
        caption = (
            "The chance of repeating a first choice, by the previous trial's reward and "
            "transition: the mean over sessions, with its standard error."
        )
        page.figure("stays", caption, figures.stays)
        page.table("stays", "The stay probabilities.", folded=True)
    page.methods(
        [
            f"We summarised {counted(len(tables['sessions']), 'session')} of {cited_task(page)}.",
            filter_sentence(page.options),
            task.meaning,
            when(len(tables["comparisons"]), f"Groups were compared by {test} t-test."),
        ]
    )
