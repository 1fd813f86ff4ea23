"""The methods paragraphs of decision analyses, from the options that were used."""

from collections.abc import Collection, Iterable, Iterator

from hpcpm.decision.hierarchy.sampling.chain import WARM_UP
from hpcpm.decision.hierarchy.sampling.rounds import CHAINS
from hpcpm.figures.words import counted, when
from hpcpm.reporting.page import Page, in_words
from hpcpm.reporting.pages.tasks import checks_sentence, cited_model, cited_task, played
from hpcpm.reporting.privacy import filter_sentence, shareable_reasons


def _models(page: Page, names: Iterable[str]) -> str:
    """A user's model is in the options as its record, even if it borrows a published name."""
    given = [*(page.options.get("models") or []), page.options.get("model")]
    own = {model["name"] for model in given if isinstance(model, dict)}
    named = [f"our own {name}" if name in own else cited_model(page, name) for name in names]
    return f"the model{when(len(named) > 1, 's')} {in_words(named)}"


def _fitting(page: Page) -> str:
    prior = (
        f"Parameters had a normal prior with {page.options['covariance']} covariance on their "
        "fitting scale"
    )
    if page.options["algorithm"] == "sampled":
        return (
            f"{prior}. Its means had normal priors, its SDs half-normal ones"
            + when(page.options["covariance"] == "full", ", its correlations an LKJ(2) prior")
            + ", and the joint posterior was sampled by Markov chain Monte Carlo, interweaving "
            f"centred and non-centred moves {page.cite('interweaving')}."
        )
    variant = {
        "robust": "with restarts of the searches and Fisher scoring of the variances",
        "plain": "with warm starts and the plain M-step",
    }[page.options["algorithm"]]
    return (
        f"{prior}, which was estimated by expectation-maximisation under Laplace's "
        f"approximation {page.cite('em')}, {variant}."
    )


def _chains(page: Page) -> Iterator[str]:
    for model, priors in page.tables["hyperpriors"].groupby("model", sort=False):
        each = (
            f"{row['parameter']} N({row['mean']:.3g}, {row['mean_sd']:.3g}) and "
            f"{row['sd_scale']:.3g}"
            for _, row in priors.iterrows()
        )
        yield (
            f"In {model}, each mean's prior (with its SD) and the scale of each SD's prior were: "
            f"{'; '.join(each)}."
        )
    population, sweeps = page.tables["population"], page.tables["models"]["iterations"]
    yield (
        f"Each of {CHAINS} chains ran {sum(WARM_UP)} sweeps of warm-up and at least "
        f"{sweeps.min():,} more. Population means and SDs had at least "
        f"{int(population['ess'].min()):,} effective draws, and an R-hat of at most "
        f"{population['rhat'].max():.3f} {page.cite('rhat')}."
    )


def _evidence(page: Page) -> str:
    if draws := page.options["draws"]:
        return f"importance sampling, with at least {counted(draws, 'draw')} for each session"
    return "Laplace's approximation"


def shared_responses(counts: Iterable[int], refitted: Collection[str]) -> str:
    """Which responses the models were compared on, from their number in each study."""
    if not (fewest := min(counts)):
        return "No response counts in every model, so the models can't be compared."
    number = when(fewest < max(counts), "at least ") + counted(fewest, "response")
    sentence = f"The models were compared on those responses that all of them count: {number}."
    if not len(refitted):
        return sentence
    return (
        f"{sentence} For that alone, {in_words(refitted)} had a second fit, with no other "
        "response in the likelihood."
    )


def fit_methods(page: Page) -> Iterator[str]:
    options, about, comparison = page.options, page.result.attrs, page.tables["comparison"]
    yield (
        f"We fitted {_models(page, page.tables['models']['model'].unique())} to "
        f"{counted(about['sessions'], 'session')} of {cited_task(page)} from "
        f"{counted(about['subjects'], 'subject')}, with a median of {about['trials']:,} trials."
    )
    if "onysk2020" in options["models"]:
        yield "The equations of onysk2020 were inferred from the authors' description."
    if fixed := options["fixed"]:
        yield f"We held {in_words(f'{name} at {value:g}' for name, value in fixed.items())}."
    yield filter_sentence(options)
    if rules := list(_exclusions(page)):
        yield f"A subject was excluded for any of these: {'; '.join(rules)}."
    yield checks_sentence(page)
    if about["prior"] == "flat":
        yield "Each session was fitted alone, by maximum likelihood."
        return
    yield _fitting(page) if about["prior"] == "fitted" else "Parameters had a fixed normal prior."
    if "hyperpriors" in page.tables:
        yield from _chains(page)
    if "variance_between" in page.tables["population"]:
        yield "A subject's sessions shared a random effect."
    is_sampled = options["algorithm"] == "sampled"
    yield f"A session's estimates are the {'medians' if is_sampled else 'mode'} of its posterior."
    if options["by"]:
        yield f"A separate prior was fitted for each cell of {in_words(options['by'])}."
    if len(page.tables["effects"]):
        yield from _tests(page)
    if len(comparison) > 1:
        yield (
            f"Models were ranked by the integrated BIC, with the evidence from {_evidence(page)}"
            + when("hyperpriors" in page.tables, ", at the posterior mean population")
            + "."
        )
    if "frequency" in comparison:
        yield f"They were also compared as a random effect of subjects {page.cite('frequencies')}."


def _exclusions(page: Page) -> Iterator[str]:
    rules = page.options["exclude"] or {}
    if (missed := rules.get("missed")) is not None:
        yield f"more than {counted(missed, 'missed trial')} in a session"
    if sds := rules.get("reward_sd"):
        yield f"a reward rate {sds:g} SD or more below the mean"
    if share := rules.get("same_choice"):
        first = when("stays" in page.tables, "first ")
        yield f"the same {first}choice on over {100 * share:g}% of a session's trials"
    yield from shareable_reasons(rules.get("rules", {}), page.tables["exclusions"]).values()


def _tests(page: Page) -> Iterator[str]:
    terms = in_words(page.tables["effects"]["term"].unique())
    if page.options["by"]:
        yield f"The estimates were compared by t-tests, and by linear mixed models of {terms}."
        shuffled = "the labels, with every cell's prior fitted again each time"
    else:
        yield (
            f"The prior's mean depended on {terms}, with two-level factors coded as -1/2 and +1/2 "
            "and covariates centred."
        )
        shuffled = "each term, residualised on the others, with " + (
            "the score statistic of a fit that lacked the term"
            if page.options["algorithm"] == "sampled"
            else "the hierarchy fitted again each time"
        )
    if permutations := page.options["permutations"]:
        yield (
            f"Two-sided p-values came from {counted(permutations, 'shuffle')} of {shuffled} "
            f"{page.cite('plus one')}. Family-wise p-values used each shuffle's largest "
            f"statistic over the parameters and contrasts of a term {page.cite('maximum')}."
        )
        if page.options["by"] and ":" in terms:
            yield "For an interaction, the main effects were carried over to the shuffled labels."
    else:
        yield "No permutations were run."


def _population(page: Page) -> str:
    if page.result.attrs["from_fit"]:
        return "Parameters were drawn from the normal population of an earlier fit."
    usual = "Parameters were drawn from hpcpm's default normal population for the model"
    if not (given := page.options["population"]):
        return f"{usual}."
    moments = []
    for name, pair in given.items():
        mean, variance = (pair["mean"], pair["variance"]) if isinstance(pair, dict) else pair
        moments.append(f"{name} ({float(mean):g}, {float(variance):g})")
    return f"{usual}, but with these means and variances on the fitting scale: {in_words(moments)}."


def recover_methods(page: Page) -> Iterator[str]:
    about, names = page.result.attrs, page.tables["parameters"]["model"].unique()
    yield (
        f"To assess recovery {page.cite('recovery')}, we simulated "
        f"{cited_task(page)} from {_models(page, names)}: "
        f"{counted(page.options['runs'], 'run')} each, of {counted(about['subjects'], 'subject')} "
        f"with {counted(about['trials'], 'trial')}."
    )
    yield played(page)
    yield _population(page)
    yield _fitting(page)
    yield (
        "True and fitted parameters were compared on the natural scale, by Pearson's r within each "
        "run, bias and root mean square error. Coverage is that of 95% posterior intervals."
    )
    if len(names) > 1:
        yield (
            "Every model was fitted to every run, and the best chosen by the integrated AIC and "
            "BIC, with the evidence from Laplace's approximation"
            + when(page.options["draws"], f" and from {_evidence(page)}")
            + "."
        )


def power_methods(page: Page) -> Iterator[str]:
    options, curves = page.options, page.tables["power"]
    groups = (
        "groups that differed by at most one" if (curves["subjects"] % 2).any() else "equal groups"
    )
    yield (
        f"To estimate power, we simulated {cited_task(page)} from "
        f"{_models(page, curves['model'].unique())}: {options['runs']:,} studies for each size, of "
        f"{in_words(curves['subjects'].unique(), 'or')} subjects in two {groups}, with "
        f"{in_words(curves['trials'].unique(), 'or')} trials in a session."
    )
    yield played(page)
    if page.result.attrs["conditions"] > 1:
        yield (
            "Each subject did two conditions, between which the parameters correlated by "
            f"{options['correlation']:g}."
        )
    yield _population(page)
    is_sampled = options["algorithm"] == "sampled"
    method = "sampling" if is_sampled else f"expectation-maximisation {page.cite('em')}"
    yield (
        f"Effects were added on the fitting scale. Each study was fitted hierarchically, by "
        f"{method}, with its terms in the prior, and each effect tested by permutation at "
        f"an uncorrected two-sided level of {options['alpha']:g}, against the pooled shuffles of "
        "all studies of that size. Standard errors came from resampling the studies."
    )
