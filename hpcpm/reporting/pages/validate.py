"""The page of ``validate``, and its methods."""

from collections.abc import Iterator, Mapping
from typing import Any

from hpcpm.connectome.cpm import cpm
from hpcpm.connectome.models.importing import PUBLISHED
from hpcpm.connectome.plan import selects_edges
from hpcpm.connectome.validation import validate
from hpcpm.figures.words import when
from hpcpm.reporting.page import Page, in_words, page_for
from hpcpm.reporting.pages import prediction_methods as say
from hpcpm.reporting.pages.prediction import (
    as_run,
    notes_section,
    prediction_section,
    result_section,
    store_names,
)
from hpcpm.reporting.pages.prediction_methods import groups_taken, scoring_confounds
from hpcpm.reporting.privacy import filter_sentence


@page_for(validate)
def validate_page(page: Page) -> None:
    page.title = "External validation of a connectome-based model"
    about = page.result["scores"].attrs
    stored = about["discovery"]
    discovery = as_run(vars(cpm)["call"].with_former_defaults(stored))
    if page.result.attrs["method_version"] < 3:  # None then stood for the discovery's column
        page.options |= {role: own or None for role, own in groups_taken(page).items()}
    page.inputs["result"] = "MODEL.zarr"
    if about.get("origin", "cpm") == "cpm":
        data = store_names(page, "DISCOVERY")
        page.earlier_steps = [{"call": "cpm", "data": data, **discovery, "out": "cpm.zarr"}]
        page.inputs["result"] = "cpm.zarr"
    page.inputs["data"] = store_names(page, "DATA")
    findings = result_section(
        page, discovery, "In the new sample, the model", _uncontrolled(page, discovery)
    )
    prediction_section(page, discovery, findings)
    notes_section(page)
    page.methods(_methods(page))


def _uncontrolled(page: Page, discovery: dict[str, Any]) -> str:
    controlled = dict.fromkeys(term for terms in discovery["control"].values() for term in terms)
    if not (ignored := [term for term in controlled if term not in scoring_confounds(page)]):
        return ""
    return (
        f" The discovery's control analysis allowed for {in_words(ignored)}, and these scores "
        "don't. To do so, validate with those as confounds."
    )


def _methods(page: Page) -> Iterator[str]:
    about = page.result["scores"].attrs
    describe = _published_model if about.get("origin") == PUBLISHED else _discovered_model
    yield from describe(page, about["discovery"])
    yield from say.derived(page)
    yield filter_sentence(page.options)
    if not page.tables["performance"]["subjects"].any():
        return
    yield from say.scores(page)
    if "lower" in page.tables["performance"]:
        units = "whole families" if groups_taken(page)["families"] else "the subjects"
        yield (
            f"The 95% interval was that for independent subjects {say.textbook_intervals(page)}, "
            f"widened to the variance in a bootstrap of {units} if that was greater."
        )
    if confounds := scoring_confounds(page):
        yield f"We removed {in_words(confounds)} from both predicted and observed values."
        yield say.adjusted_classes(page, confounds)
        yield from say.curves(page)
    yield from say.shuffles(page, confounds)


def _published_model(page: Page, given: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"A published connectome-based predictive model {page.cite('cpm')} was applied unchanged "
        f"to predict {say.outcomes(page)}. A subject's strength was the sum of the edges in its "
        "positive or its negative mask, and the combined strength was the first less the second."
    )
    if given["slope"] is None:
        yield "The predictions were the strengths themselves, with the negative one reversed."
    else:
        twice = when(given["summed"] == "matrix", ", with each edge counted twice")
        yield (
            f"The combined prediction was the line with intercept {given['intercept']:g} and slope "
            f"{given['slope']:g} on that strength{twice}."
        )


def _discovered_model(page: Page, discovery: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"A connectome-based predictive model {page.cite('cpm')} was fitted to the whole discovery "
        f"sample, and applied unchanged to a new sample to predict {say.outcomes(page)}."
    )
    if consensus := page.options["consensus"]:
        yield (
            f"Its edges were those selected in at least {consensus}% of the discovery sample's "
            f"cross-validation fits. In each fit, {say.selection(discovery)}"
        )
    elif selects_edges(discovery):
        yield f"In the discovery sample, {say.selection(discovery)}"
    yield from say.learners(page, discovery)
    if discovery["confounds"]:
        yield f"It was fitted with {in_words(discovery['confounds'])} removed."
    if discovery.get("calibrate"):
        yield (
            "Its slope was shrunk by as much as the discovery sample's held-out predictions called "
            "for. Correlations, any AUC and p-values are those of the unshrunk model."
        )
