"""A page under construction: its sections, and the figures that are saved beside it."""

import base64
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import jinja2
import pandas as pd
import xarray as xr

from hpcpm.engine.analysis import AnalysisCall
from hpcpm.errors import InputError
from hpcpm.figures.lookup import Tables
from hpcpm.reporting.references import REFERENCES, Reference
from hpcpm.reporting.table_text import MOST_ROWS, table_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

#: The level at which a page calls a corrected p-value evidence.
ALPHA = 0.05
# A figure of the full width then fills the page's column.
_PIXELS_IN_AN_INCH = 125


class Page:
    def __init__(
        self, call: AnalysisCall, result: xr.DataTree, tables: Tables, files: Path
    ) -> None:
        self.call, self.result, self.tables, self.files = call, result, dict(tables), files
        self.options = call.options_of(result)
        #: For the job that gives the result again: its optional stores, and the steps before it.
        self.inputs: dict[str, Any] = {}
        self.earlier_steps: list[dict[str, Any]] = []
        self.title = ""
        self._sections: list[dict[str, Any]] = []
        self._cited: set[Reference] = set()

    def section(self, title: str) -> None:
        self._sections.append({"title": title, "parts": []})

    def _add(self, kind: str, **content: Any) -> None:
        self._sections[-1]["parts"].append({"kind": kind, **content})

    def answer(self, sentence: str) -> None:
        """Begin the first section with what the analysis found."""
        self.section("Result")
        self._add("answer", text=sentence)

    def heading(self, text: str) -> None:
        self._add("heading", text=text)

    def paragraph(self, *sentences: str) -> None:
        self._add("paragraph", text=" ".join(filter(None, sentences)))

    def note(self, text: str) -> None:
        """Say why something isn't here, or what to beware of."""
        self._add("note", text=text)

    def code(self, text: str) -> None:
        self._add("code", text=text)

    def cite(self, key: str) -> str:
        self._cited.add(reference := REFERENCES[key])
        return f"({reference.authors}, {reference.year})"

    def methods(self, sentences: Iterable[str]) -> None:
        self.section("Methods")
        software = f"The analysis used hpcpm {self.result.attrs['versions']['hpcpm']}."
        self.paragraph(*sentences, software)
        self._add("references", works=sorted(self._cited))

    def table(
        self, name: str, caption: str, rows: pd.DataFrame | None = None, folded: bool = False
    ) -> None:
        """Show the table of this name, or some of its rows. An empty one is passed over."""
        rows = self.tables[name] if rows is None else rows
        if len(rows) > MOST_ROWS:
            caption += " Only the first rows are here."
        if len(rows):
            self._add("table", name=name, caption=caption, table=table_text(rows), folded=folded)

    def figure(
        self,
        name: str,
        caption: str,
        draw: Callable[Concatenate[Tables, Arguments], "Figure"],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        """Save and show what a function of ``hpcpm.figures`` draws, or say why it can't."""
        from hpcpm.reporting.rendering import render  # only a figure needs matplotlib

        try:
            svg, size = render(
                lambda: draw(self.tables, *arguments, **keywords), self.files / "figures", name
            )
        except InputError as reason:
            self.note(str(reason))
            return
        # As an image, a drawing can neither clash with another's ids nor run anything.
        image = base64.b64encode(svg).decode()
        width, height = (round(inches * _PIXELS_IN_AN_INCH) for inches in size)
        self._add("figure", name=name, caption=caption, image=image, width=width, height=height)

    def html(self, signature: str) -> str:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        content = {"title": self.title, "sections": self._sections, "signature": signature}
        return templates.get_template("page.html").render(content)


PageWriter = Callable[[Page], None]


def page_for(analysis: Any) -> Callable[[PageWriter], PageWriter]:
    """Make a function the writer of this analysis's report."""

    def attach(writer: PageWriter) -> PageWriter:
        analysis.call.page = writer
        return writer

    return attach


def in_words(items: Iterable[Any], last: str = "and") -> str:
    *others, final = (f"{item:g}" if isinstance(item, float) else str(item) for item in items)
    return f"{', '.join(others)} {last} {final}" if others else final


def too_few_permutations(page: Page, tails: int = 1) -> str:
    """``tails`` is 2 for a p that is twice the smaller tail."""
    smallest_p = tails / (page.options["permutations"] + 1)
    return f", but so few permutations can't give a p of {ALPHA}" if smallest_p > ALPHA else ""
