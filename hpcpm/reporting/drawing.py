"""What a studio's process does: orders for figures become SVG and PNG files' bytes."""

import gc
import io
import re
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imsave

from hpcpm import figures
from hpcpm.errors import InputError
from hpcpm.figures.brains import load_outlines
from hpcpm.figures.rows import Tables
from hpcpm.figures.style import DPI, StyledFigure, panels, settings
from hpcpm.reporting.studio import Drawing, Order

# matplotlib writes paths to a millionth of a point. A hundredth saves a third of the page.
_OUTLINE, _EXTRA_DECIMALS = re.compile(rb'<path d="[^"]*"'), re.compile(rb"(?<=\.\d\d)\d+")

# Forked workers inherit these, and need no copy for each figure.
_tables: Tables = {}


def draw(tables: Tables, order: Order) -> Drawing | InputError:
    with redirect_stderr(remarks := io.StringIO()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the figure says so, once
        try:
            figure = getattr(figures, order.function)(tables, *order.arguments, **order.keywords)
        except InputError as reason:
            return reason
        svg, png = rendered(figure)
    return Drawing(svg, png, tuple(figure.get_size_inches()), remarks.getvalue())


def rendered(figure: StyledFigure) -> tuple[bytes, bytes]:
    """As SVG and as PNG. A thread compresses the second while the first is drawn."""
    canvas, vector, pixels = FigureCanvasAgg(figure), io.BytesIO(), io.BytesIO()
    figure.set_dpi(DPI)
    figure.fix_layout()
    canvas.draw()
    png: dict[str, Any] = {"format": "png", "origin": "upper", "pil_kwargs": {"compress_level": 2}}
    with ThreadPoolExecutor(1) as thread:
        compressed = thread.submit(imsave, pixels, canvas.buffer_rgba(), dpi=DPI, **png)
        figure.savefig(vector, format="svg", metadata={"Date": None})
    compressed.result()
    svg = _OUTLINE.sub(lambda path: _EXTRA_DECIMALS.sub(b"", path[0]), vector.getvalue())
    return svg, pixels.getvalue()


def _draw_inherited(order: Order) -> Drawing | InputError:
    return draw(_tables, order)


def _answer(line: Connection) -> None:
    global _tables
    _tables, orders, cores = line.recv()
    gc.freeze()  # or each worker's collector would copy every page that it inherits
    reply: list[Drawing | InputError] | Exception
    try:
        # A worker that kept the line open would hide our death from the parent.
        with ProcessPoolExecutor(min(cores, len(orders)), get_context("fork"), line.close) as pool:
            # Last first, because a page ends with its slowest figures.
            reply = list(pool.map(_draw_inherited, orders[::-1]))[::-1]
    except Exception as error:
        error.add_note(f"While drawing:\n{traceback.format_exc()}")
        reply = error
    line.send(reply)


def _rehearse() -> None:
    """Load now what every worker would: modules, fonts and the brain's outlines."""
    for name in dir(figures):
        getattr(figures, name)
    load_outlines()
    rendered(panels(1, 1, 0.5, "Title")[0])


def _serve(line: Connection) -> None:
    gc.set_threshold(20_000)
    with settings(), suppress(EOFError, ConnectionError):  # the parent has gone
        _rehearse()
        while True:
            _answer(line)


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))
