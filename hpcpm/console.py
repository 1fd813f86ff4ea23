"""Messages, warnings and progress bars. They go to standard error, so output can be piped."""

import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hpcpm.errors import HpcpmWarning

logger = logging.getLogger("hpcpm")


class _ToStandardError(logging.Handler):
    """Shows our messages, unless the program's own logging already shows them there."""

    def emit(self, record: logging.LogRecord) -> None:
        others = (handler for handler in logging.root.handlers if handler.level <= record.levelno)
        streams = [getattr(handler, "stream", None) for handler in others]
        if sys.stderr not in streams and sys.__stderr__ not in streams:
            print(self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_ToStandardError())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def warn(message: str, category: type[HpcpmWarning]) -> None:
    """Warn at the line of the user's own code that called us."""
    package = Path(__file__).parent
    is_ours = [Path(frame.filename).is_relative_to(package) for frame in inspect.stack(context=0)]
    warnings.warn(message, category, stacklevel=[*is_ours, False].index(False) + 1)


@contextmanager
def silenced() -> Iterator[None]:
    """No message, bar or warning of ours is shown."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=HpcpmWarning):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Show a bar, and yield the function that moves it on by one."""
    columns = (
        # Names come from users' files, so nothing in them may be read as markup.
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    is_quiet = not logger.isEnabledFor(logging.INFO)
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, quiet=is_quiet)
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda: bar.advance(task)
