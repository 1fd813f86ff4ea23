"""Saving figures as SVG and PNG files."""

import io
import re
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imsave

from hpcpm.figures.style import DPI, StyledFigure

# matplotlib writes paths to a millionth of a point. A hundredth saves a third of the page.
_OUTLINE, _EXTRA_DECIMALS = re.compile(rb'<path d="[^"]*"'), re.compile(rb"(?<=\.\d\d)\d+")


class Drawings:
    """A folder of figures. A thread compresses each PNG while the next figure is drawn."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        for write in self._writes:
            write.result()

    def save(self, name: str, figure: StyledFigure) -> bytes:
        """Write both files, and return the SVG."""
        self._folder.mkdir(exist_ok=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the figure has said so, once
            canvas = FigureCanvasAgg(figure)
            figure.set_dpi(DPI)
            figure.fix_layout()
            canvas.draw()
            image = np.asarray(canvas.buffer_rgba())
            self._writes.append(self._thread.submit(_write_png, self._folder / name, image))
            figure.savefig(drawing := io.BytesIO(), format="svg", metadata={"Date": None})
        vector = _OUTLINE.sub(lambda path: _EXTRA_DECIMALS.sub(b"", path[0]), drawing.getvalue())
        (self._folder / f"{name}.svg").write_bytes(vector)
        return vector


def _write_png(stem: Path, image: np.ndarray) -> None:
    imsave(f"{stem}.png", image, origin="upper", dpi=DPI, pil_kwargs={"compress_level": 3})
