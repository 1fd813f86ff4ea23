"""How far a cluster's sweeps have got, for its dashboard, its supervisor and ``status``."""

import getpass
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from hpcpm.console import logger
from hpcpm.engine import limits

_FINISHED_SWEEPS_KEPT = 5


@dataclass(eq=False)
class Tally:
    """One sweep's count of blocks."""

    name: str
    total: int
    done: int = 0
    active: bool = True
    #: Set when the cluster can't do the work. The sweep raises it.
    failure: Exception | None = None
    #: The nodes that hold up a block, for which another node should be had.
    late_nodes: set[str] = field(default_factory=set)
    #: Whether no block has finished for unusually long.
    is_stalled: bool = False
    #: Known only of workers that are threads of this process.
    is_compiling: bool = False
    _first: tuple[float, int] | None = None

    def advance(self) -> None:
        self.done, self.is_stalled = self.done + 1, False
        # The pace is taken from the first block on, so that a wait in the queue isn't in it.
        self._first = self._first or (time.monotonic(), self.done)

    def seconds_left(self) -> float | None:
        if self._first is None or self.done == self._first[1] or not self.active or self.is_stalled:
            return None
        began, done_then = self._first
        return (time.monotonic() - began) / (self.done - done_then) * (self.total - self.done)

    def count(self) -> str:
        return f"{self.name}: {self.done:,} of {self.total:,} blocks"

    def __str__(self) -> str:
        if self.is_compiling and self.active:
            return f"{self.count()}, and compiling the code"
        if self.is_stalled and self.active:
            return f"{self.count()}, and none lately"
        left = self.seconds_left()
        return self.count() if left is None else f"{self.count()}, about {duration(left)} left"


@dataclass(frozen=True)
class Dashboard:
    """Where a dashboard is. Its link holds the token."""

    link: str
    host: str
    port: int
    on_loopback: bool

    def tunnel(self) -> str:
        """The command that makes the link work on the user's own computer."""
        user = getpass.getuser()
        login = os.environ.get("SLURM_SUBMIT_HOST", socket.gethostname())
        if not self.on_loopback:
            return f"ssh -N -L {self.port}:{self.host}:{self.port} {user}@{login}"
        jump = "" if login == self.host else f"-J {user}@{login} "
        return f"ssh -N -L {self.port}:127.0.0.1:{self.port} {jump}{user}@{self.host}"


@dataclass
class Board:
    """What a cluster's sweeps and its supervisor know of each other."""

    tallies: list[Tally] = field(default_factory=list)
    #: Which step of a job is running.
    step: str = ""
    #: The last thing that the supervisor said of a job.
    news: str = ""
    #: Whether jobs are held up in SLURM's queue.
    waits_for_slurm: bool = False
    dashboard: Dashboard | None = None
    has_shown_dashboard: bool = False
    #: What is known of the end of a worker, by its name.
    last_words: Callable[[str], str] = lambda worker: ""
    #: The node of a worker, by its address.
    node_of: Callable[[str], str] = lambda worker: urlsplit(worker).hostname or ""
    #: Whether the workers of an avoided node give way to new ones elsewhere.
    replaces_nodes: bool = False
    _avoided_until: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def tracking(self, tally: Tally) -> Iterator[None]:
        # A sweep that is repeated, as for each iteration of a fit, keeps one line.
        finished = [old for old in self.tallies if not old.active and old.name != tally.name]
        self.tallies = [*finished[-_FINISHED_SWEEPS_KEPT:], *self.active(), tally]
        try:
            yield
        finally:
            tally.active = False

    def active(self) -> list[Tally]:
        return [tally for tally in self.tallies if tally.active]

    def avoid(self, node: str, why: str) -> None:
        if node not in self.avoided():
            self._avoided_until[node] = time.monotonic() + limits.AVOID_SECONDS
            self.news = f"Avoiding the node {node}: {why}"
            logger.info(self.news)

    def avoided(self) -> set[str]:
        now = time.monotonic()
        return {node for node, until in self._avoided_until.copy().items() if until > now}

    def forgive_nodes(self) -> None:
        self._avoided_until = {}

    def fail(self, error: Exception) -> None:
        for tally in self.active():
            tally.failure = error

    def summary(self) -> dict[str, Any]:
        active = self.active()
        return {
            "step": self.step,
            "news": self.news,
            "waits_for_slurm": self.waits_for_slurm,
            "counts": [tally.count() for tally in self.tallies],
            "progress": [str(tally) for tally in self.tallies],
            "seconds_left": active[-1].seconds_left() if active else None,
        }

    def blocks_left(self) -> int:
        return sum(tally.total - tally.done for tally in self.active() if not tally.failure)


@contextmanager
def never_silent(message: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Say what we wait for, whenever the yielded function hasn't been called for a while.

    A thread does so, since the one that waits may be stuck in a command or on a hung mount.
    """
    ended, due = threading.Event(), time.monotonic() + limits.SILENCE_SECONDS

    def break_silence() -> None:
        nonlocal due
        due = time.monotonic() + limits.SILENCE_SECONDS

    def remind() -> None:
        while not ended.wait(due - time.monotonic()):
            if time.monotonic() >= due:
                logger.info(message())
                break_silence()

    threading.Thread(target=remind, name="hpcpm reminder", daemon=True).start()
    try:
        yield break_silence
    finally:
        ended.set()


def duration(seconds: float) -> str:
    """A length of time, as precisely as an estimate deserves."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
