"""The page of ``cpm``."""

import pandas as pd

from hpcpm import figures
from hpcpm.connectome.connectomes import JOINT
from hpcpm.connectome.cpm import cpm
from hpcpm.figures.lookup import ARM, USUAL_CONSENSUS, OutcomeRows, arms_in, level_column
from hpcpm.figures.words import RHO, when
from hpcpm.reporting.exports import file_name, write_masks
from hpcpm.reporting.page import ALPHA, Page, in_words, page_for
from hpcpm.reporting.pages.cpm_methods import component_edges, cpm_methods
from hpcpm.reporting.pages.prediction import (
    MOST_OUTCOMES,
    arm_suffix,
    as_run,
    notes_section,
    outcome_figure,
    prediction_section,
    result_section,
    store_names,
    without_constant_labels,
)
from hpcpm.reporting.pages.prediction_answer import Finding, Verdict

# More would swamp the page.
_MOST_UNFOLDED_ROWS = 15
_AGREEMENT = "The fits share their subjects, so they agree on some edges even in pure noise."
_LARGEST = "Some weights are the largest even in pure noise."


@page_for(cpm)
def cpm_page(page: Page) -> None:
    page.title = "Connectome-based predictive modelling"
    page.options = as_run(page.options)
    page.inputs["data"] = store_names(page, "DATA")
    findings = result_section(page, page.options, "Connectivity")
    _comparisons(page)
    outcomes = prediction_section(page, page.options, findings)
    names = [outcome.name for outcome in outcomes]
    drawn = [arm for arm in arms_in(page.tables) if any(own.arm == arm for own in outcomes)]
    for arm in drawn if page.tables["repeats"]["repeat"].nunique() > 1 else ():
        page.figure(
            "repeats" + arm_suffix(page, arm),
            "The score in each repeat of the cross-validation. Repeats share their subjects, so "
            "this spread is that of the folds, and is no confidence interval.",
            figures.repeats,
            names,
            **arm,
        )
    if "tuning" in page.tables:
        page.table("tuning", "The share of the fits in which each candidate was chosen.")
    _controls(page, outcomes)
    write_masks(page.tables, names, page.files / "masks")
    _anatomy(page, outcomes, findings)
    if "edge_tests" in page.tables:
        _edge_tests(page)
    notes_section(page)
    page.methods(cpm_methods(page))


def _comparisons(page: Page) -> None:
    if "comparisons" not in page.tables:
        return
    page.section("Comparisons")
    if "baseline" in page.tables:
        caption = (
            f"Prediction from {in_words(page.options['baseline'])} alone (covariates), and with "
            "the whole model of the edges added (both)."
        )
        rows = without_constant_labels(page.tables["baseline"])
        is_repeated = (rows["features"] == "covariates") & rows.duplicated(["outcome", "features"])
        labels = rows.columns.intersection([*ARM, "threshold", "sparsity"])
        rows.loc[rows["features"] == "covariates", labels] = None
        page.table("baseline", caption, rows[~is_repeated].drop(columns=["mae", "rmse"]))
    rows = page.tables["comparisons"]
    for place, name in enumerate(rows["outcome"].unique()[:MOST_OUTCOMES]):
        caption = "The first model's score less the second's, on the same folds."
        page.figure(f"differences-{file_name(place, name)}", caption, figures.differences, name)
    shared = [key for key in ARM if page.tables["performance"][key].nunique() > 1]
    rows = rows[["outcome", *shared, "first", "second", "difference", "lower", "upper", "p"]]
    page.table(
        "comparisons",
        "Whole models, at the first threshold or sparsity. The test is conservative, so an "
        "interval that holds 0 doesn't show that two models are equally good. p is uncorrected.",
        rows.rename(columns={"difference": "change"}),  # which has a score's decimals
        folded=len(rows) > _MOST_UNFOLDED_ROWS,
    )


def _controls(page: Page, outcomes: list[OutcomeRows]) -> None:
    if page.tables.keys() & {"control", "lesions"}:
        page.section("Control analyses")
    if "control" in page.tables:
        caption = f"The partial {RHO} of predicted and observed, given each set of covariates."
        rows = without_constant_labels(page.tables["control"])
        page.table("control", f"{caption} p is uncorrected.", rows)
    for outcome in outcomes if "lesions" in page.tables else ():
        caption = "The change in score without the edges that touch each canonical network."
        outcome_figure(page, "lesions", caption, figures.lesions, outcome)


def _anatomy(page: Page, outcomes: list[OutcomeRows], findings: dict[str, Finding]) -> None:
    page.section("Anatomy")
    if not _has_atlas(page.tables["nodes"]):
        page.note(
            "The anatomy is not drawn, because the data were imported with no atlas of the nodes' "
            "lobes, networks or coordinates. Import them with one, and run the analysis again."
        )
    if "consensus" in page.tables:
        consensus = without_constant_labels(page.tables["consensus"])
        labels = [name for name in consensus if name not in ("consensus", "edges")]
        counts = consensus.assign(consensus=consensus["consensus"].map("{}%".format)).pivot_table(
            "edges", labels, "consensus", "first", sort=False
        )
        page.table(
            "consensus",
            "The number of edges that were selected in at least this share of the fits. A positive "
            "edge is stronger in subjects with a higher outcome, and a negative edge weaker.",
            counts.reset_index(),
        )
    for headline in outcomes:
        finding, parts = findings[headline.name], [headline]
        if headline.arm.get("connectome") == JOINT:
            page.note(f"The joint model of {headline.name} is shown by each connectome's own.")
            key = page.tables, "performance", headline.name, headline.level, headline.arm["model"]
            parts = [
                OutcomeRows(*key, name) for name in page.tables["nodes"]["connectome"].unique()
            ]
        for outcome in parts:
            page.heading(outcome.title)
            if finding.verdict is Verdict.FAILED_CONTROL:
                page.note(
                    "This prediction failed a control, so these edges may be the covariates'."
                )
            elif page.options["permutations"] and not finding.is_shown:
                page.note(
                    "This prediction was not shown to be better than chance. "
                    + (_AGREEMENT if "consensus" in outcome.tables else _LARGEST)
                )
            _anatomy_of(page, outcome)


def _has_atlas(nodes: pd.DataFrame) -> bool:
    return not {"lobe", "canonical_network", "x"}.isdisjoint(nodes)


def _anatomy_of(page: Page, outcome: OutcomeRows) -> None:
    percent, edges = USUAL_CONSENSUS, "the edges with the largest Haufe weights"
    circled = "The edges with the largest Haufe weights"
    if "consensus" in outcome.tables:
        if (filled := outcome.rows("consensus").query("edges > 0")["consensus"]).empty:
            page.note("No edge was selected often enough to be in a consensus set.")
            return
        percent = min(percent, int(filled.max()))
        edges, circled = f"the edges in at least {percent}% of the fits", "The consensus edges"
    else:
        page.paragraph(
            "An edge's Haufe weight is its covariance with the prediction. A positive edge is "
            "stronger in subjects with a higher prediction, and a negative edge weaker."
        )
    if _has_atlas(outcome.tables["nodes"]):
        caption = f"{circled}, between nodes that are arranged by side and region."
        outcome_figure(page, "circles", caption, figures.circles, outcome)
        caption = f"Glass brains of {edges}. A node's area follows its number of edges."
        outcome_figure(
            page, "glass-brains", caption, figures.glass_brains, outcome, consensus=percent
        )
    regions = "networks" if "networks" in outcome.tables else "lobes"
    if regions in outcome.tables:
        caption = (
            f"Counts of {edges}, within (on the diagonal) and between the atlas's {regions}. "
            f"Larger {regions} have more edges to choose from: {regions}.csv also gives shares."
        )
        options = {"consensus": percent, "regions": regions}
        outcome_figure(page, regions, caption, figures.region_matrices, outcome, **options)
    nodes = outcome.rows("top_nodes", consensus=outcome.consensus(percent))
    has_places = "x" in outcome.tables["nodes"]
    page.table(
        "top_nodes",
        f"The nodes with the most of {edges}{when(has_places, ', with MNI coordinates')}.",
        nodes.drop(columns=["outcome", level_column(nodes), "consensus"]),
    )


def _edge_tests(page: Page) -> None:
    page.section("Edge tests")
    if not page.options["permutations"]:
        page.note("No permutations were run, so no edge or component has a p-value.")
        return
    family = "outcome" + when("connectome" in page.tables["edge_tests"], " and connectome")
    captions = {
        "components": f"Connected components of {component_edges(page.options)}",
        "signed_components": "Connected components of one sign",
        "edge_tests": "Single edges",
    }
    for name, caption in captions.items():
        if name not in page.tables:  # an older result
            continue
        found = page.tables[name][page.tables[name]["p_fwer"] <= ALPHA]
        rule = f"a p of {ALPHA} or less, corrected within the {family}"
        if found.empty:
            page.paragraph(f"{caption}: none has {rule}.")
        page.table(
            name, f"{caption}: those with {rule}.", found, folded=len(found) > _MOST_UNFOLDED_ROWS
        )
