"""The sentences that the methods of ``cpm`` and ``validate`` share, from the options used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from hpcpm.connectome.connectomes import JOINT
from hpcpm.connectome.plan import models_of
from hpcpm.connectome.prediction.learners import LEARNERS
from hpcpm.connectome.results import arms_of
from hpcpm.figures.words import RHO, arm_name, counted, scored_name, when
from hpcpm.reporting.page import Page, in_words
from hpcpm.stats.strata import FEWEST_NEIGHBOURS

_OTHER_SCORES = {
    "r": "Pearson's r",
    "mae": "the mean absolute error (MAE)",
    "rmse": "the root mean squared error (RMSE)",
    "q2": "q², which compares the squared errors of all test subjects together with those of the "
    "training mean",
}
_TESTS = {
    "greater": "one-sided, for a score above the shuffles'",
    "less": "one-sided, for a score below the shuffles'",
    "two-sided": "two-sided, on the score's distance from the shuffles' mean",
}


def correlation(options: Mapping[str, Any]) -> str:
    return f"{when(options['confounds'], 'partial ')}{options['correlation'].title()}"


def selection(options: Mapping[str, Any]) -> str:
    if shares := options["sparsity"]:
        percents = in_words((f"{100 * share:g}%" for share in shares), "or")
        rule = f"we kept the {percents} of edges with the highest and with the lowest correlation"
    else:
        thresholds = in_words(options["threshold"], "or")
        rule = f"we kept the edges with two-sided p < {thresholds}, split by their sign"
    *_, whole_model = next(LEARNERS[m] for m in models_of(options) if LEARNERS[m].selects).networks
    tuning = (
        f" The value was chosen in each fit by an inner {options['inner_folds']}-fold "
        f"cross-validation of the {whole_model} model, and chosen again under any shuffle."
    )
    is_mixed = not all(LEARNERS[model].selects for model in models_of(options))
    return (
        f"{when(is_mixed, 'for the models that select edges, ')}each edge was related to the "
        f"outcome by {correlation(options)} correlation, and {rule}.{when(options['tune'], tuning)}"
    )


def learners(page: Page, options: Mapping[str, Any]) -> Iterator[str]:
    models = models_of(options)
    for model in models:
        yield when(len(models) > 1, f"Model {arm_name(model)}: ") + LEARNERS[model].sentence
        if any(arm.connectome == JOINT for arm in arms_of(page.result)):
            yield LEARNERS[model].joint_sentence


def outcomes(page: Page) -> str:
    sizes = page.tables["performance"].groupby("outcome", sort=False)["subjects"].first()
    if isinstance(columns := page.options["outcomes"], dict):
        sizes = sizes.rename(lambda name: scored_name(name, columns.get(name)))
    if not sizes.any():
        return in_words(sizes.index)
    if sizes.nunique() == 1:
        return f"{in_words(sizes.index)} in {counted(sizes.iloc[0], 'subject')}"
    return in_words(f"{name} ({counted(size, 'subject')})" for name, size in sizes.items())


def derived(page: Page) -> Iterator[str]:
    for name, expression in page.result["scores"].attrs.get("derived", {}).items():
        how = f"as {expression}" if expression else "by an expression that could name subjects"
        yield f"We computed {name} {how}."


def scores(page: Page) -> Iterator[str]:
    classes = page.result["scores"].attrs["classes"]
    # An older result has only R², and a published model lacks what its line can't give.
    performance = page.tables["performance"].dropna(axis=1, how="all")
    if set(performance["outcome"]) - set(classes):
        r2 = when("r2" in performance, ", and by R² = 1 - SSE/SST, which can be negative")
        yield f"Predictions were scored by Spearman's {RHO} with the observed values{r2}."
        if others := [words for column, words in _OTHER_SCORES.items() if column in performance]:
            yield f"We also give {in_words(others)}."
    if classes:
        names = (f"{name} ({case} against {other})" for name, (other, case) in classes.items())
        options = page.result["scores"].attrs.get("discovery", page.options)
        fits = defaultdict(list)
        for model in models_of(options):
            fits["logistic" if LEARNERS[model].selects else "on 0 and 1"].append(arm_name(model))
        kinds = (kind + when(len(fits) > 1, f" ({in_words(fits[kind])})") for kind in fits)
        yield (
            f"For {in_words(names)} the regression was {in_words(kinds, 'or')}, and was scored by "
            "the area under the ROC curve (AUC) and balanced accuracy."
        )


def textbook_intervals(page: Page) -> str:
    scores = page.tables["performance"].filter(["rho", "auc"]).dropna(axis=1, how="all")
    return f"({'; '.join(page.cite(f'{score} interval')[1:-1] for score in scores)})"


def shuffles(page: Page, confounds: list[str], through: str = "") -> Iterator[str]:
    if not (permutations := page.options["permutations"]):
        yield "No permutations were run, and no p-value is given."
        return
    shuffled = "the outcomes"
    if confounds:
        classes = page.result["scores"].attrs["classes"]
        if set(page.tables["performance"]["outcome"]) - set(classes):
            shuffled = f"the outcomes' residuals, by Freedman-Lane {page.cite('residuals')}"
            shuffled += when(classes, ", and of the binary outcomes themselves")
    alternatives = page.result["scores"].attrs.get("alternatives", {})
    others = set(alternatives.values()) - {"greater"}
    yield (
        f"{'P' if others else 'One-sided p'}-values came from {counted(permutations, 'shuffle')} "
        f"of {shuffled}{through}, counting the observed score as one more {page.cite('plus one')}."
    )
    yield from _restrictions(page, confounds)
    for side, test in _TESTS.items() if others else ():
        if names := [name for name in alternatives if alternatives[name] == side]:
            yield f"For the model of {in_words(names)}, the test was {test}."
    yield from _corrections(page, "most extreme" if others else "highest")


def _corrections(page: Page, extreme: str) -> Iterator[str]:
    is_by_rows = page.options["correction"] == "rows"
    compared, best = ("p-value", "lowest") if is_by_rows else ("score", extreme)
    yield (
        f"Family-wise p-values compared each {compared} with every shuffle's {best} over all the "
        f"models {page.cite('maximum')}"
        f"{when(is_by_rows, ', and equal p-values by their standardised scores')}."
    )
    if "p_fdr" in page.tables["performance"]:
        yield (
            "The false discovery rate (FDR) was controlled over outcomes, and then over each "
            f"outcome's models {page.cite('discoveries')}."
        )
    samples = set(page.result["scores"].dataset["shuffled_with"].values) - {""}
    if not is_by_rows and len(samples) > 1:
        yield (
            "Outcomes that differed in their subjects or their kind of score were shuffled apart, "
            "with Bonferroni's correction between them."
        )


def groups_taken(page: Page) -> dict[str, str]:
    """The columns of families and of sites. An older result has them in its options or notes."""
    about, taken = page.result["scores"].attrs, {}
    for role in ("families", "sites"):
        start = f"Shuffles respect the {role} in "
        noted = [note[len(start) : -1] for note in about["notes"] if note.startswith(start)]
        taken[role] = " by ".join(
            about.get(role, [page.options[role]] if page.options[role] else noted)
        )
    return taken


def adjusted_classes(page: Page, confounds: list[str]) -> str:
    return when(
        confounds and page.result["scores"].attrs["classes"],
        "A binary outcome kept its classes, and was scored against the adjusted predictions.",
    )


def curves(page: Page) -> Iterator[str]:
    taken = page.result["scores"].attrs.get("curves", [])
    if splines := [f"{name} ({df} degrees of freedom)" for name, _, df in taken if df]:
        yield f"Among these covariates, we used natural cubic splines of {in_words(splines)}."
    if categories := [name for name, _, df in taken if not df]:
        yield f"The values of {in_words(categories)} were taken as categories."


def _restrictions(page: Page, confounds: list[str]) -> Iterator[str]:
    families, sites = groups_taken(page).values()
    is_restricted = page.options["shuffles"] == "restricted"
    limits = [
        when(families, f"moved only whole families of equal size ({families})"),
        when(families and is_restricted, "reordered the members of each family"),
        when(sites, f"stayed within each site ({sites})"),
    ]
    if any(limits):
        yield f"Shuffles {in_words(filter(None, limits))}."
    if confounds and is_restricted:
        yield (
            "They exchanged only subjects who were alike in the confounds: each cell of the "
            "categorical ones was halved at the median of each continuous one in turn, while both "
            f"halves kept {FEWEST_NEIGHBOURS} subjects."
        )


def scoring_confounds(page: Page) -> list[str]:
    """A validation's own confounds, or else the discovery sample's."""
    given = page.options["confounds"]
    return page.result["scores"].attrs["discovery"]["confounds"] if given is None else given
