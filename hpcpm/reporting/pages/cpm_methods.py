"""The methods paragraph of ``cpm``, from the options that were used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import xarray as xr

from hpcpm.connectome.comparisons import HALVINGS
from hpcpm.connectome.connectomes import ALL
from hpcpm.connectome.plan import selects_edges
from hpcpm.connectome.prediction.networks import STRONGEST_PERCENT
from hpcpm.connectome.prediction.scoring import FEWEST_IN_A_FOLD
from hpcpm.connectome.results import arms_of
from hpcpm.figures.words import counted, when
from hpcpm.reporting.page import Page, in_words
from hpcpm.reporting.pages import prediction_methods as say
from hpcpm.reporting.pages.prediction_methods import groups_taken
from hpcpm.reporting.privacy import filter_sentence


def cpm_methods(page: Page) -> Iterator[str]:
    options = page.options
    yield (
        f"We used connectome-based predictive modelling {page.cite('cpm')} to predict "
        f"{say.outcomes(page)} from {_connectomes(page)}."
    )
    yield from say.derived(page)
    yield filter_sentence(options)
    yield _folds(page)
    if selects_edges(options):
        yield f"Within each training set, {say.selection(options)}"
    yield {
        "drop": "An edge that any subject lacked was not used.",
        "mean": "A missing edge was given its mean among the training subjects.",
    }[options["missing"]]
    yield from say.learners(page, options)
    if options["confounds"]:
        yield (
            f"The confounds ({in_words(options['confounds'])}) were removed from edges, strengths "
            "and outcomes within each fold, with weights from the training subjects alone."
        )
    yield say.adjusted_classes(page, options["confounds"])
    # Curves that came before their baseline or control would read as part of the main model.
    has_later_covariates = options["baseline"] or options["control"]
    if not has_later_covariates:
        yield from say.curves(page)
    yield from say.scores(page)
    yield from _averaging(page)
    yield _interval(page)
    yield from say.shuffles(page, options["confounds"], _null_folds(options))
    yield from _baseline_and_controls(page)
    if has_later_covariates:
        yield from say.curves(page)
    yield _comparisons(page)
    yield from _further(page)


def _connectomes(page: Page) -> str:
    """Those with one atlas and measure are named together."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for arm, groups in arms_of(page.result).items():
        if "atlas" in groups:
            names[_edges(page, groups["atlas"])][arm.connectome] = None
    return in_words(
        f"the {when(list(own) != [ALL], f'{in_words(own)} ')}{edges}"
        for edges, own in names.items()
    )


def _edges(page: Page, atlas: xr.Dataset) -> str:
    name, measure = atlas.attrs["name"], when(atlas.attrs["measure"] == "z", " (Fisher z)")
    parcellation = when(name, f" of the atlas {name}")
    if name.startswith("shen268"):
        parcellation = f" of the Shen atlas {page.cite('shen268')}"
    return f"connectivity{measure} between {counted(atlas.sizes['node'], 'node')}{parcellation}"


def _folds(page: Page) -> str:
    folds, families = page.options["folds"], groups_taken(page)["families"]
    if folds == "loo":
        return f"Each {f'family ({families})' if families else 'subject'} was held out in turn."
    if isinstance(folds, str):
        return f"The subjects at each level of {folds} were held out in turn."
    repeats = page.tables["repeats"]["repeat"].max()
    times = "once" if repeats == 1 else f"{repeats:,} times"
    together = when(families, f" that kept each family ({families}) together")
    return f"We ran {folds}-fold cross-validation {times}, with random folds{together}."


def _null_folds(options: Mapping[str, Any]) -> str:
    if options["null_repeats"] == "all":
        return ", through the same folds and repeats"
    count = options["null_repeats"]
    repeats = "repeat" if count == 1 else f"{count:,} repeats"
    return f", each scored on the folds of the first {repeats} only"


def _averaging(page: Page) -> Iterator[str]:
    performance, folds = page.tables["performance"], page.tables["folds"]
    pooled = performance.loc[performance["pooled"], "outcome"].unique()
    is_whole, has_classes = page.options["pooling"] == "repeat", "auc" in performance
    why = "a test fold was too small to score, or lacked a class"
    if not is_whole:
        why = "no test fold could be scored alone"
    exception = f"a repeat's predictions were pooled before scoring where {why}."
    if performance["pooled"].all():
        yield f"Scores were averaged over repeats; {exception}"
    else:
        yield "Scores were computed in each test fold, and averaged over folds and repeats."
        yield f"For {in_words(pooled)}, {exception}" if len(pooled) else ""
    if is_whole:
        return
    is_unscored = folds.filter(["rho", "auc"]).isna().all(axis=1)
    if (is_unscored & ~folds["outcome"].isin(pooled)).any():
        yield (
            f"Any folds of under {FEWEST_IN_A_FOLD} subjects were scored together and weighted by "
            "their share of the subjects, or were left out of the average if even together they "
            f"were that few.{when(has_classes, ' A fold that lacked a class was left out of it.')}"
        )
    if set(pooled) & set(page.result["scores"].attrs["classes"]):
        yield "Log odds were pooled less those of the training set's share of cases."


def _interval(page: Page) -> str:
    if "lower" not in (performance := page.tables["performance"]):
        return ""
    fixed = f"a fixed model {say.textbook_intervals(page)}"
    units = when(groups_taken(page)["families"], ", counting each family as one subject")
    pooled = f"was that of {fixed} with four times its variance{units}"
    if performance["pooled"].all():
        return f"The approximate 95% interval {pooled}."
    return (
        "The approximate 95% interval came from the spread of the folds' scores, with twice the "
        f"corrected variance {page.cite('interval')}, and was no narrower than that of {fixed}."
    ) + when(performance["pooled"].any(), f" For pooled scores it {pooled}.")


def _baseline_and_controls(page: Page) -> Iterator[str]:
    options = page.options
    if terms := options["baseline"]:
        yield (
            f"As a baseline, we predicted by least squares from {in_words(terms)} alone, and then "
            "added the whole model of the edges, fitted with those covariates removed."
        )
    if options["control"]:
        sets = "; ".join(in_words(terms) for terms in options["control"].values())
        yield (
            "As a control, we computed the partial Spearman correlation of predicted and observed "
            f"values, given each set of covariates ({sets})."
        )
        if options["permutations"] and options["shuffles"] == "restricted":
            yield (
                "Each set had its own shuffles, which kept the outcome's relation to its "
                "covariates and exchanged only subjects who were alike in them."
            )


def component_edges(options: Mapping[str, Any]) -> str:
    """These pass the loosest threshold, however the models chose their own edges."""
    return (
        f"the edges whose {say.correlation(options)} correlation had a two-sided "
        f"p < {max(options['threshold']):g} in the whole sample"
    )


def _further(page: Page) -> Iterator[str]:
    options = page.options
    if options["lesions"]:
        yield "We also scored the models without the edges that touch each canonical network."
    if options["edge_tests"] and options["permutations"]:
        yield (
            "In the whole sample, each edge's correlation and each connected component's number "
            f"of edges {page.cite('components')} were compared with every shuffle's largest. "
            f"Components were formed from {component_edges(options)}."
        )
        if "signed_components" in page.tables:
            yield "Components of one sign were compared with the largest such one of either sign."
    if "consensus" in page.tables:
        percents = in_words(f"{own}%" for own in page.tables["consensus"]["consensus"].unique())
        yield f"Consensus sets hold the edges selected in at least {percents} of the fits."
    if "strongest" in page.tables.get("weights", ()):
        yield (
            f"A model of all edges was described by the {STRONGEST_PERCENT}% of edges, and at "
            "least ten, that covaried most with its predictions in the whole sample "
            f"{page.cite('haufe')}."
        )


def _comparisons(page: Page) -> str:
    if "comparisons" not in page.tables:
        return ""
    return (
        "All models shared their folds and any shuffles. Pairs of them were compared by the "
        f"conservative Z test {page.cite('interval')}, with the variance of their difference taken "
        f"from {HALVINGS} random halvings of the sample. Its p is two-sided and uncorrected."
    )
