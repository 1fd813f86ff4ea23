"""How every figure looks: its settings and fonts, its panels, its labels and its marks."""

import functools
import io
import math
import textwrap
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from hpcpm.console import warn
from hpcpm.errors import ReportWarning

Drawing = TypeVar("Drawing", bound=Callable[..., Figure])

#: A journal's two columns, in inches.
WIDTH = 7.2
DPI = 300
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
VERMILION, BLUE, SKY = "#d55e00", "#0072b2", "#56b4e9"
INK, GREY, PALE = "#222222", "#777777", "#cccccc"
NETWORK_COLOURS = {"positive": VERMILION, "negative": BLUE, "combined": "#555555"}
SMALL = 7  # points
# In inches, at our font sizes.
_TITLE_LINE, _LABEL_LINE, _ROW_GAP = 0.17, 0.12, 0.06
# More points than this become an image inside a vector file, which would otherwise open slowly.
_MOST_VECTOR_POINTS = 1500
_USUAL_FONT = "DejaVu Sans"
_SETTINGS = {
    "font.sans-serif": [_USUAL_FONT, "Arial"],
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "figure.titleweight": "bold",
    "figure.labelsize": 8,
    "xtick.labelsize": SMALL,
    "ytick.labelsize": SMALL,
    "legend.fontsize": SMALL,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1,
    "lines.markersize": 4,
    "text.hinting": "no_hinting",  # hinting is for screens
    "text.parse_math": False,  # a name with two dollar signs is not a formula
    "savefig.dpi": DPI,
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "hpcpm",  # the same ids in every run
    "pdf.fonttype": 42,  # TrueType, which journals ask for
}
# matplotlib's settings are global. Two threads that took turns to restore them would leave ours.
_SETTINGS_LOCK = threading.RLock()


@contextmanager
def settings() -> Iterator[None]:
    """Our style in place of the user's, which is put back afterwards."""
    with _SETTINGS_LOCK, matplotlib.style.context(["default", _SETTINGS]):
        yield


class StyledFigure(Figure):
    """Keeps its style when it is drawn later, and shows in a notebook without pyplot."""

    draw = settings()(Figure.draw)
    savefig = settings()(Figure.savefig)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=130)
        return image.getvalue()


def styled(draw: Drawing) -> Drawing:
    """Build a figure in our style, with a font for every character that it shows."""

    @functools.wraps(draw)
    def build(*arguments: Any, **keywords: Any) -> Figure:
        with settings():
            figure = draw(*arguments, **keywords)
            _add_fallback_fonts(figure)
        return figure

    return cast(Drawing, build)


def _add_fallback_fonts(figure: Figure) -> None:
    """Find fonts for the characters in users' names that the usual font lacks."""
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    characters = {c for text in texts for c in text.get_text()} - {"\n"}
    usual = font_manager.get_font(font_manager.findfont(_USUAL_FONT))
    lacking = frozenset(c for c in characters if not usual.get_char_index(ord(c)))
    if lacking and (families := _installed_families(lacking)):
        for text in texts:
            # Few such fonts have a bold face, and matplotlib complains of that.
            text.set(fontfamily=[_USUAL_FONT, *families, "sans-serif"], fontweight="normal")


@functools.cache
def _installed_families(characters: frozenset[str]) -> list[str]:
    families = []
    # The files are searched, since matplotlib's own list lacks fonts installed after it was made.
    for file in sorted(font_manager.findSystemFonts(), key=lambda file: ("Sans" not in file, file)):
        with suppress(OSError, RuntimeError):  # a broken font, or one of bitmaps
            font = font_manager.get_font(file)
            if found := {c for c in characters if font.get_char_index(ord(c))}:
                font_manager.fontManager.addfont(file)
                families.append(font.family_name)
                characters -= found
        if not characters:
            return families
    warn(
        f"No font here has {''.join(sorted(characters))}, so PNG figures show boxes for them. "
        "The page and the SVG files are right. For Chinese, install Noto Sans CJK.",
        ReportWarning,
    )
    return families


def wrapped(value: Any, width: int = 24, lines: int = 3) -> str:
    """A name or a level as a label of at most this many columns and lines."""
    text = f"{value:.10g}" if isinstance(value, float) else str(value)
    text = "".join(c if c.isprintable() else " " for c in text)
    wide = sum(unicodedata.east_asian_width(c) == "W" for c in text)
    width = width * len(text) // (len(text) + wide) if wide else width
    parts = textwrap.wrap(text, width)
    if len(parts) > lines:
        # Long names often differ only at their ends.
        tail = text.rstrip()[-(width // 2) :]
        parts[lines - 1 :] = [f"{parts[lines - 1][: width - len(tail) - 1]}…{tail}"]
    return "\n".join(parts)


def new_figure(height: float, title: str = "", width: float = WIDTH) -> StyledFigure:
    title = wrapped(title, int(width * 10), 2)
    height += _TITLE_LINE * len(title.splitlines())
    figure = StyledFigure((width, height), layout="constrained")
    if title:
        figure.suptitle(title)
    return figure


def panels(
    count: int, most_columns: int, height: float, title: str = "", **shared: Any
) -> tuple[StyledFigure, list[Axes]]:
    """A figure with this many panels of this height, in rows that are as even as can be."""
    rows = math.ceil(count / most_columns)
    columns = math.ceil(count / rows)
    figure = new_figure(rows * height + 0.3, title, min(WIDTH, 0.9 + 3.15 * columns))
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for place in range(count, len(grid)):
        grid[place].remove()
        grid[place - columns].tick_params(labelbottom=True)
    for axes in grid[:count]:
        axes.locator_params(nbins=4, min_n_ticks=3)
    return figure, grid[:count]


def rows_height(labels: Sequence[str], least: float = 0.22) -> float:
    """The inches that ``label_rows`` needs."""
    lines = max(label.count("\n") + 1 for label in labels)
    return len(labels) * max(least, _ROW_GAP + _LABEL_LINE * lines)


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label rows 0, 1, ... from the top."""
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def scatter(axes: Axes, x: Any, y: Any, colour: str) -> None:
    """A cloud of points. They are sorted, so that a vector file doesn't list subjects in order."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    order = np.lexsort([y, x])
    axes.plot(
        x[order],
        y[order],
        "o",
        color=colour,
        markersize=3 if len(x) < 300 else 2.2,
        markeredgewidth=0,
        # Crowds are fainter, so that their density shows.
        alpha=float(np.clip(12 / math.sqrt(len(x) + 1), 0.1, 0.6)),
        rasterized=len(x) > _MOST_VECTOR_POINTS,
    )


def jitter(count: int) -> np.ndarray:
    """Even offsets within a row, by the golden ratio, which need no seed."""
    return 0.5 * ((0.5 + 0.618034 * np.arange(count)) % 1 - 0.5)


def strip_plot(axes: Axes, values: Any, row: int, colour: str) -> None:
    scatter(axes, np.sort(values), row + jitter(len(values)), colour)


def null_histogram(
    axes: Axes, counts: Any, bin_edges: Any, mean: float, observed: float, colour: str
) -> None:
    axes.stairs(counts, bin_edges, fill=True, color=PALE, label="shuffled")
    axes.axvline(mean, color=INK, linestyle=":", linewidth=0.8, label="their mean")
    axes.axvline(observed, color=colour, linewidth=1.8, label="observed")
    axes.locator_params("y", integer=True)


def identity_line(axes: Axes) -> None:
    """The line on which x equals y, without widening the axes for it."""
    low, high = axes.get_xlim()
    axes.set(xlim=(low, high), ylim=axes.get_ylim())
    axes.plot([low, high], [low, high], "--", color=INK, linewidth=0.6)
