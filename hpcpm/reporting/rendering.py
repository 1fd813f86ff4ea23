"""A figure as SVG and PNG files, with the same bytes in every run."""

import gc
import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from hpcpm.figures.style import DPI, settings

# matplotlib writes paths to a millionth of a point. A hundredth saves a third of the page.
_OUTLINE, _EXTRA_DECIMALS = re.compile(rb'<path d="[^"]*"'), re.compile(rb"(?<=\.\d\d)\d+")


def render(draw: Callable[[], Figure], folder: Path, name: str) -> tuple[bytes, np.ndarray]:
    """Draw a figure, save it and free it. Returns its SVG, and its width and height in inches."""
    with settings(), _freeing_cycles():  # the settings' lock has threads take turns
        figure = draw()
        svg, size = save_figure(figure, folder, name), figure.get_size_inches()
        del figure
    return svg, size


@contextmanager
def _freeing_cycles() -> Iterator[None]:
    """Free what is made within, without a full collection, which takes half as long as a figure.

    A figure is held by its own cycles. While the collector is off, new objects stay in the youngest
    generation, which can be searched alone.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def save_figure(figure: Figure, folder: Path, name: str) -> bytes:
    """Write both files, and return the SVG."""
    folder.mkdir(exist_ok=True)
    with settings(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # one warning has named them all
        _fix_layout(figure)
        figure.savefig(folder / f"{name}.png")
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    svg = _OUTLINE.sub(lambda path: _EXTRA_DECIMALS.sub(b"", path[0]), buffer.getvalue())
    (folder / f"{name}.svg").write_bytes(svg)
    return svg


def _fix_layout(figure: Figure) -> None:
    """Round the panels' places, whose last bits vary between runs and show in an SVG's ids."""
    figure.set_dpi(DPI)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(9)))
