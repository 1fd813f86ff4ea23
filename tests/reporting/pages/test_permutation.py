import numpy as np
import pytest

import hpcpm
from hpcpm.reporting.page import Page
from tests.reporting.reading import Report

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture
def page_of(tmp_path, monkeypatch):
    """Of a perfect correlation, whose p is the smallest that the shuffles can give."""
    monkeypatch.setattr(Page, "figure", lambda *_: None)

    def page(**options):
        values = np.arange(20.0)
        result = hpcpm.permutation_test(lambda x, y: x @ y, values, values, **options)
        return Report(hpcpm.report(result, tmp_path / "page.html"))

    return page


@pytest.mark.parametrize(
    ("alternative", "permutations", "is_too_few"),
    [("greater", 19, False), ("two-sided", 38, True), ("two-sided", 39, False)],
)
def test_the_answer_says_when_no_p_could_be_significant(
    page_of, alternative, permutations, is_too_few
):
    answer = page_of(alternative=alternative, permutations=permutations).answer
    assert ("not significantly" in answer) == is_too_few
    assert ("so few permutations" in answer) == is_too_few


def test_with_no_shuffles_the_methods_describe_no_test(page_of):
    methods = page_of(permutations=0).of("paragraph")
    assert "No permutations were run" in methods and "shuffle" not in methods
