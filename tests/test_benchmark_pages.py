import re

import pytest

from benchmarks import pages

PAGE = """Before.

<!-- speed: python -m benchmarks.speed --write -->

| Step | Size | Ours | Theirs |
|---|---|---|---|
| `a` | small | 1 | 10 |
| `a` | large | 2 | x \\| y |

| Another | table |
|---|---|
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(PAGE)
    monkeypatch.setattr(pages, "PAGES", [page])
    monkeypatch.setattr("sys.argv", ["speed", "--write"])
    return page


def test_a_partial_run_changes_only_its_own_cells(page):
    rows = [{"Step": "`a`", "Size": "large", "Ours": 3}, {"Step": "`b`", "Size": "small"}]
    pages.show_table("speed", rows, keys=2)
    assert page.read_text() == PAGE.replace("2 | x \\| y |", "3 | x \\| y |\n| `b` | small |  |  |")


def test_without_write_the_table_is_only_printed(page, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["speed"])
    pages.show_table("speed", [{"Step": "`a`", "Ours": 3}])
    assert capsys.readouterr().out == "| Step | Ours |\n|---|---|\n| `a` | 3 |\n\n"
    assert page.read_text() == PAGE


@pytest.mark.parametrize(("name", "heading"), [("sped", "Ours"), ("speed", "Our")])
def test_a_wrong_name_or_heading_is_refused_after_printing(page, capsys, name, heading):
    with pytest.raises(LookupError):
        pages.show_table(name, [{"Step": "`a`", heading: 345}])
    assert "345" in capsys.readouterr().out
    assert page.read_text() == PAGE


def test_each_marker_has_its_own_name_a_benchmark_and_a_table():
    text = "".join(page.read_text() for page in pages.PAGES)
    markers = re.findall(r"^<!-- ([^:\n]+): .*-m benchmarks\.(\w+).* -->\n\n\|", text, re.M)
    assert len(dict(markers)) == text.count("<!--")
    for _, module in markers:
        assert (pages.PAGES[0].parents[1] / f"benchmarks/{module}.py").exists()
