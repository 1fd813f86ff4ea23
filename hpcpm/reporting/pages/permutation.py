"""The page of ``permutation_test``."""

from collections.abc import Iterator

from hpcpm import figures
from hpcpm.figures.words import counted, p_text, when
from hpcpm.permutation import permutation_test
from hpcpm.reporting.page import ALPHA, Page, page_for, too_few_permutations
from hpcpm.reporting.privacy import filter_sentence
from hpcpm.reporting.table_text import MOST_ROWS

_DIRECTIONS = {"greater": "higher than", "less": "lower than", "two-sided": "different from"}


@page_for(permutation_test)
def permutation_page(page: Page) -> None:
    about, tests = page.result.attrs, page.tables["tests"]
    page.title = f"Permutation test of {about['statistic']}"
    page.inputs = {"statistic": f"FILE.py:{about['statistic']}"}
    page.answer(_answer(page))
    caption = "The statistic of the real data, and its mean under shuffling."
    if len(tests) == 1:
        tests = tests.drop(columns=["p_fwer", "p_fdr"])
    elif len(tests) > MOST_ROWS:
        tests, caption = tests.sort_values(["p_fwer", "p"]), f"{caption} The lowest p is first."
    # A score is shown to three decimals, and this statistic could have any scale.
    page.table("tests", caption, tests.rename(columns={"null_mean": "null mean"}))
    for note in about["notes"]:
        page.note(note)
    if about["undefined"]:
        shuffles = counted(about["undefined"], "shuffle")
        page.note(f"The statistic was NaN in {shuffles}, which counted against the real data.")
    page.section("Null distribution")
    is_a_part = page.tables["histograms"]["name"].nunique() < len(tests)
    caption = "Values under shuffling" + when(is_a_part, ", for the tests with the lowest p") + "."
    page.figure("null", caption, figures.histograms)
    page.methods(_methods(page))


def _answer(page: Page) -> str:
    tests = page.tables["tests"].dropna(subset="p")
    if tests.empty:
        return "The labels were not shuffled, so nothing was tested."
    found = (tests["p_fwer"] <= ALPHA).sum()
    chance = f"{_DIRECTIONS[page.options['alternative']]} chance"
    tails = 2 if page.options["alternative"] == "two-sided" else 1
    caveat = when(not found, too_few_permutations(page, tails))
    if len(tests) > 1:
        return (
            f"{found:,} of the {len(tests):,} values {'was' if found == 1 else 'were'} "
            f"significantly {chance}, with the family-wise error held at {ALPHA}{caveat}."
        )
    test = tests.iloc[0]
    return (
        f"{test['name']} was {test['observed']:.4g}, which is {when(not found, 'not ')}"
        f"significantly {chance} (shuffled mean {test['null_mean']:.4g}, "
        f"p = {p_text(test['p'])}){caveat}."
    )


def _methods(page: Page) -> Iterator[str]:
    about, options = page.result.attrs, page.options
    yield filter_sentence(options)
    rows = counted(about["rows"], about["unit"])
    computed = f"The function {about['statistic']} was computed on {rows}"
    if not options["permutations"]:
        yield f"{computed}. No permutations were run, and no p-value is given."
        return
    shuffles = counted(options["permutations"], "shuffle")
    yield f"{computed}, and again under each of {shuffles} of their labels."
    if about["sites"] > 1:
        yield f"Shuffles stayed within each of {about['sites']:,} sites."
    if about["families"] < about["rows"]:
        yield (
            f"The {about['families']:,} families swapped labels whole, with others of their size, "
            "and labels were also shuffled within each."
        )
    is_two_sided = options["alternative"] == "two-sided"
    share = "twice the smaller tail" if is_two_sided else "the share at least as extreme"
    yield f"p is {share}, with the real data counted among the shuffles {page.cite('plus one')}."
    if len(page.tables["tests"]) > 1:
        yield (
            "The family-wise p is from each shuffle's most extreme standardised value "
            f"{page.cite('maximum')}, and the FDR's is Benjamini and Hochberg's."
        )
