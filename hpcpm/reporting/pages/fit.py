"""The page of ``fit``."""

import pandas as pd

from hpcpm import figures
from hpcpm.decision.fit_tables import FELL_SHORT
from hpcpm.decision.fitting import fit, fit_twostep
from hpcpm.figures.lookup import behaviour, cell_columns, rows_where
from hpcpm.figures.words import CRITERION_NAMES, counted, p_text, when
from hpcpm.reporting.page import ALPHA, Page, in_words, page_for, too_few_permutations
from hpcpm.reporting.pages.fit_methods import fit_methods, shared_responses
from hpcpm.reporting.pages.tasks import add_checks, task_of_page
from hpcpm.reporting.privacy import selection_sentence, shareable_reasons
from hpcpm.reporting.table_text import cell_text

_MOST_EFFECTS_IN_WORDS = 3
_SAMPLED_TABLES = "population", "effects", "reliability", "correlations"
_FLAGS = {
    "one key": "one of its choices was always the same",
    "no choice counts": "the model ignores all of its choices",
    "not converged": "its chains disagree, or the search for its mode ran out of steps",
    "not positive definite": "its estimates have no SD",
    "unbounded": "its choices set no limit on a parameter",
}


@page_for(fit)
@page_for(fit_twostep)
def fit_page(page: Page) -> None:
    page.title = f"Models of {task_of_page(page).title}"
    if page.result.attrs["prior"] == "fixed":
        page.inputs["prior"] = "PRIOR.zarr"  # unless the options hold its numbers
    best, *others = page.tables["comparison"]["model"]
    _answer(page, best)
    add_checks(page, best)
    _parameters(page, best)
    if others:
        _comparison(page, others)
    _convergence(page)
    _left_out(page)
    page.methods(fit_methods(page))


def _rows_of_model(page: Page, table: str, model: str) -> pd.DataFrame:
    return rows_where(page.tables[table], model=model).drop(columns="model")


def _choice_of_model(page: Page) -> str:
    best, *others = (row for _, row in page.tables["comparison"].iterrows())
    about = page.result.attrs
    sample = f"{counted(about['sessions'], 'session')} of {counted(about['subjects'], 'subject')}"
    if not others or pd.isna(others[0].difference):
        names = page.tables["comparison"]["model"]
        return f"{in_words(names)} {'were' if others else 'was'} fitted to {sample}."
    error, kind = others[0].difference_se, "sampling error"
    if (over_subjects := others[0].get("difference_se_subjects", float("nan"))) > 0:
        error, kind = over_subjects, "error over subjects"
    lead = f"{others[0].difference:,.1f}" + when(pd.notna(error), f" ± {error:.1f}")
    if_close = when(others[0].difference < 2 * error, f", which is within twice its {kind}")
    aic = best.criterion.replace("ibic", "iaic")
    best_by_aic = page.tables["comparison"].set_index("model")[aic].idxmin()
    if_disputed = when(
        best_by_aic != best.model, f" (though {CRITERION_NAMES[aic]} prefers {best_by_aic})"
    )
    return (
        f"{best.model} fitted {sample} best, ahead of {others[0].model} by {lead} in "
        f"{CRITERION_NAMES[best.criterion]}{if_close}{if_disputed}."
    )


def _findings(page: Page, effects: pd.DataFrame) -> str:
    if effects.empty:
        return "No effect was tested."
    if effects["p_fwer"].isna().all():
        return "There is no permutation p-value, so no effect is claimed."
    found = effects[effects["p_fwer"] <= ALPHA].sort_values("p_fwer", kind="stable")
    if found.empty:
        return (
            f"No effect of {in_words(effects['term'].unique(), 'or')} was shown, after correction "
            f"over the parameters{too_few_permutations(page)}."
        )
    words = [
        f"{row.term} on {row.parameter} ({row.contrast}: {cell_text(row.estimate)}, "
        f"family-wise p = {p_text(row.p_fwer)})"
        for _, row in found.head(_MOST_EFFECTS_IN_WORDS).iterrows()
    ]
    words += ["others in the table"] * (len(found) > len(words))
    terms = effects["term"].nunique()
    caveat = f" Each of the {terms} terms was tested on its own, with no correction between them."
    return f"There was an effect of {in_words(words)}.{when(terms > 1, caveat)}"


def _shortfalls(page: Page) -> dict[str, str]:
    """By model, a sentence on the quantities that its chains fell short for."""
    sentences = {}
    for model, status in page.tables["models"][["model", "status"]].to_numpy():
        if status.startswith(FELL_SHORT):
            worst, *others = status.split("; ")
            more = when(others, f", and for {len(others)} more that the table of fits names")
            sentences[model] = f"In {model}, {worst}{more}."
    return sentences


def _answer(page: Page, best: str) -> None:
    effects = _rows_of_model(page, "effects", best)
    short = _shortfalls(page)
    page.answer(" ".join([_choice_of_model(page), _findings(page, effects), *short.values()]))
    fits = pd.concat([page.tables["models"], page.tables["comparison"]])
    unconverged = fits.loc[fits["converged"].eq(False), "model"].unique()
    if unconverged := [model for model in unconverged if model not in short]:
        page.note(
            f"The fit of {in_words(unconverged)} did not converge. Read its results with care."
        )
    if effects.empty:
        return
    if page.options["by"]:
        caption = (
            f"Mixed models of the estimates of {best}, on the natural scale. Each cell had its own "
            "prior, which makes textbook errors, intervals and p-values too small. So no interval "
            "is given, and the nominal p is only for comparison with papers."
        )
    else:
        caption = f"Effects in {best} on the fitting scale, with 95% intervals."
    family = " The family-wise p allows for all the parameters and contrasts of one term."
    shown = effects.drop(columns=["ess", "rhat"], errors="ignore")
    page.table("effects", caption + when(effects["p"].notna().any(), family), shown)
    if page.options["by"]:
        caption = "The same effects. They have no valid intervals: go by the permutation p."
    page.figure("effects", caption, figures.effects, best)
    if "t_tests" in page.tables:
        tests = _rows_of_model(page, "t_tests", best)
        tests = tests.drop(columns=tests.filter(regex="^(n|sd)_").columns)
        page.table("t_tests", f"t-tests of the estimates of {best}.", tests, folded=True)


def _parameters(page: Page, best: str) -> None:
    page.section("Parameters")
    caption = "Each session's estimates, on the natural scale."
    if page.result.attrs["prior"] != "flat":
        caption += " They are shrunk towards their prior, so they can't be compared by a t-test."
    page.figure("parameters", caption, figures.parameters, best)
    page.table("distributions", "The estimates of every model, summarised.", folded=True)
    if page.result.attrs["prior"] == "flat":
        return
    page.section("Population")
    caption = f"The population of {best}. Its median is on the natural scale, and the rest on the "
    if "hyperpriors" in page.tables:
        drawn = "Posterior means and 95% intervals, on the fitting scale."
        page.figure("population", drawn, figures.population, best)
        caption += "fitting one. The intervals are 95% posterior intervals."
    else:
        caption += "fitting one."
        caption += when(
            page.result.attrs["prior"] == "fitted",
            " Laplace's approximation biases these means, so they have no intervals.",
        )
    page.table("population", caption, _population_columns(_rows_of_model(page, "population", best)))
    if "reliability" in page.tables:
        caption = (
            "Test-retest reliability: the share of each parameter's true variance that lies "
            "between subjects, and not between one subject's sessions. The noise of estimating it "
            "from few trials is left out, so sessions' estimates can agree less."
        )
        page.table("reliability", caption, _rows_of_model(page, "reliability", best))
    if "correlations" in page.tables:
        caption = f"Correlations between the parameters of {best} in the population."
        page.table("correlations", caption, _rows_of_model(page, "correlations", best))


def _population_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Those that fit on a page. Results of the first format have a variance but no SD."""
    spare = ["sd_se", "ess", "rhat", "variance_between", "variance_within"]
    spare += ["variance"] * ("sd" in table) + ["collapsed"] * (not table["collapsed"].any())
    return table.drop(columns=spare, errors="ignore")


def _comparison(page: Page, others: list[str]) -> None:
    page.section("Model comparison")
    table = page.tables["comparison"]
    caption = "Lower is better. An error is that of sampling the evidence, not the subjects."
    if "difference_se_subjects" in table:
        caption = "Lower is better. An error says how much other subjects could change the lead."
    page.figure("comparison", caption, figures.comparison)
    if "responses" in table:  # results of the first format don't say
        page.paragraph(shared_responses(table["responses"], page.result.attrs["refitted"]))
    criterion = table["criterion"].iloc[0]
    columns = ["model", "nll", criterion.replace("ibic", "iaic"), criterion, "difference"]
    columns += ["difference_se_subjects", "difference_se", "frequency", "protected_exceedance"]
    is_ranked = table["difference"].notna().any()
    caption = "The models, best first." if is_ranked else "The models, which are not ranked."
    if "frequency" in table:
        caption += (
            " If subjects may differ in their model, the last columns give each model's share of "
            "them, and the chance that it is the commonest."
        )
    page.table("comparison", caption, table.reindex(columns=columns))
    for name in ("effects", "population"):
        rest = page.tables[name][page.tables[name]["model"].isin(others)]
        rest = _population_columns(rest) if name == "population" else rest
        page.table(name, f"The {name} of the other models.", rest, folded=True)


def _convergence(page: Page) -> None:
    page.section("Convergence")
    models = page.tables["models"]
    cells = [name for name in cell_columns(behaviour(page.tables)) if name in models]
    caption = "How each fit ended."
    if models["status"].str.contains("collapsed").any():
        caption += (
            " A variance that collapsed was estimated as nearly zero. Within subjects that is "
            "harmless. If a parameter's whole variance did, every session got nearly the same "
            "estimate, which says nothing about the person."
        )
    columns = ["model", *cells, "sessions", "trials", "iterations", "status"]
    page.table("models", caption, models[columns])
    if "hyperpriors" in page.tables:
        _chains(page)
    flagged = page.tables["statuses"].query("status != 'ok'")
    if flagged.empty:
        page.paragraph("No session was flagged.")
    flags = "; ".join(flagged["status"])
    meanings = "".join(f' "{flag}": {means}.' for flag, means in _FLAGS.items() if flag in flags)
    caption = f"Sessions that were flagged and kept. sessions.csv names them.{meanings}"
    page.table("statuses", caption, flagged)


def _chains(page: Page) -> None:
    names = [name for name in _SAMPLED_TABLES if name in page.tables and len(page.tables[name])]
    rows = pd.concat(page.tables[name].assign(table=name) for name in names)
    groups = rows.groupby(["model", "table"], sort=False)
    page.table(
        "population",
        "The fewest effective draws and the highest R-hat in each table. With 400 draws, the "
        "sampler's error is a twentieth of a posterior SD. R-hat is near 1 if the chains agree.",
        groups.agg(ess=("ess", "min"), rhat=("rhat", "max")).reset_index(),
    )
    page.table(
        "hyperpriors",
        "Priors, on the fitting scale. A population mean's is normal, and a population SD's is "
        "half-normal. An effect's is normal about zero, with this SD for each SD of its variable.",
        folded=True,
    )


def _left_out(page: Page) -> None:
    page.section("Left out")
    counts = page.tables["exclusion_counts"]
    page.paragraph(selection_sentence(page.options, counts))
    rules = (page.options["exclude"] or {}).get("rules", {})
    names = shareable_reasons(rules, page.tables["exclusions"])
    page.table(
        "exclusion_counts",
        "Subjects who were left out, or who lost a session. One can have several reasons. "
        "exclusions.csv names them.",
        counts.assign(reason=[names.get(reason, reason) for reason in counts["reason"]]),
    )
