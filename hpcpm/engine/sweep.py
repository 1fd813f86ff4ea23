"""The one way that work is fanned out: a pure function over a list of blocks."""

import asyncio
import itertools
import math
import queue
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from distributed import Client, Future, KilledWorker

from hpcpm.console import logger
from hpcpm.engine import limits
from hpcpm.engine.block_runner import (
    BlockTask,
    Outcome,
    has_threads_for_workers,
    limiting_threads,
    run_blocks,
    shared,
)
from hpcpm.engine.failures import Failed
from hpcpm.engine.progress import Board, Tally, duration, never_silent
from hpcpm.engine.stragglers import Stragglers
from hpcpm.errors import InputError, RunError, listing

# One task runs and one waits, so that no thread is idle while its result travels.
_IN_FLIGHT_PER_THREAD = 2
_FETCHES_AT_ONCE = 64
# A task costs the client and the scheduler some milliseconds. So each holds one more block for
# every so many threads, and the tasks in a second don't grow with the cluster.
_THREADS_FOR_A_BLOCK = 128
_LOOK_AROUND_SECONDS, _LONGEST_GAP_SECONDS = 1.0, 5.0
# With thousands of workers a look takes long, and must leave time for the blocks.
_PAUSE_TO_LOOK_RATIO = 20
# A sweep that is over sooner needs no word of missing workers, nor a link to the dashboard.
_QUIET_SECONDS = 10.0
# Dask gives a task up when it has lost a few workers, but so it does the tasks queued behind it,
# and those that were pre-empted. So a block that is given up twice gets a last try, alone.
_MOST_ATTEMPTS = 3
# A block that is late in this many more places is taken to be long.
_MOST_COPIES = 2
# If this many nodes in a row can't read a file, the fault is in where it is kept.
_MOST_BLIND_NODES = 3


class Block(Protocol):
    @property
    def name(self) -> str:
        """Says which part of the work this is. It names a task, so it has no subject's id."""


SomeBlock = TypeVar("SomeBlock", bound=Block)
Work = Callable[[Any, SomeBlock], dict[str, np.ndarray]]


def board_of(client: Client) -> Board:
    """The board of a cluster of ours. Nobody reads the one that another cluster gets."""
    return getattr(client.cluster, "board", None) or Board()


def fan_out(
    client: Client,
    name: str,
    work: Work[SomeBlock],
    inputs: Any,
    blocks: Iterable[SomeBlock],
    done_before: int = 0,
) -> Generator[tuple[SomeBlock, dict[str, np.ndarray]], None, None]:
    """Yield each block with ``work(inputs, block)`` as it finishes, a bounded number at a time."""
    blocks = list(blocks)
    tally = Tally(name, total=done_before + len(blocks), done=done_before)
    with (
        board_of(client).tracking(tally),
        shared(client, partial(work, inputs)) as token,
        limiting_threads(),
    ):
        yield from _Sweep(client, tally, token, blocks).results()


def _is_compiling_here() -> bool:
    """A run that needs no numba must not wait for it to load."""
    if "hpcpm.compiling" not in sys.modules:
        return False
    from hpcpm.compiling import is_compiling

    return is_compiling()


@dataclass(eq=False)
class _Attempt:
    """A task, of one block or of several."""

    #: Of its blocks, in the sweep's list.
    places: list[int]
    #: Counts the times that Dask has given it up.
    number: int = 1
    #: The only workers that it may run on, unless any will do.
    allowed: list[str] | None = None
    original: "_Attempt | None" = None
    copies: "list[_Attempt]" = field(default_factory=list)
    worker: str = ""
    #: How long its result has lain on a worker that doesn't hand it over.
    unfetched_seconds: float = 0


class _Sweep(Generic[SomeBlock]):
    def __init__(self, client: Client, tally: Tally, token: str, blocks: list[SomeBlock]) -> None:
        self._client, self._tally, self._token, self._blocks = client, tally, token, blocks
        self._board, self._is_local = board_of(client), has_threads_for_workers(client)
        self._stragglers = Stragglers(client, self._board)
        self._left = set(range(len(blocks)))
        self._waiting = deque(range(len(blocks)))
        self._given_up: deque[_Attempt] = deque()
        # The tasks that are submitted, and those whose outcomes have come back.
        self._flying: dict[_Attempt, Future] = {}
        self._landed: queue.SimpleQueue[tuple[_Attempt, Outcome]] = queue.SimpleQueue()
        self._fetching = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._serials = itertools.count()
        self._workers: dict[str, int] = {}
        self._threads = self._blind_nodes = 0
        self._began = self._had_workers = self._last_look = self._next_look = time.monotonic()
        self._last_landing = self._began

    def results(self) -> Iterator[tuple[SomeBlock, dict[str, np.ndarray]]]:
        try:
            with never_silent(self._why_waiting) as break_silence:
                while self._left:
                    was_compiling = self._tally.is_compiling
                    self._look_around()
                    if was_compiling and not self._tally.is_compiling:
                        break_silence()  # the blocks' own work begins only now
                    self._launch()
                    for attempt, outcome in self._landings():
                        for place, arrays in zip(attempt.places, outcome.results, strict=False):
                            if place in self._left:  # the first answer wins
                                self._left.remove(place)
                                yield self._blocks[place], arrays
                                self._tally.advance()
                                self._last_landing = time.monotonic()
                                break_silence()
                        self._settle(attempt, outcome)
        finally:
            if self._flying and self._client.status == "running":
                self._client.cancel(list(self._flying.values()))

    def _why_waiting(self) -> str:
        if self._tally.is_compiling:
            return f"{self._tally}. That is needed only once on each kind of CPU."
        waited, why = duration(time.monotonic() - self._last_landing), self._board.news
        if not why and not self._threads:
            why = "There are no workers."
        elif not why and self._last_landing == self._began and not self._is_local:
            why = "That is usual on a first run, in which the workers also compile the code."
        return f"{self._tally.count()}, and none has finished for {waited}. {why}".strip()

    def _look_around(self) -> None:
        """Count the workers now and then, and see whether any is late."""
        now, board = time.monotonic(), self._board
        if now < self._next_look:
            return
        self._raise_if_stopped()
        self._workers = self._client.nthreads()
        self._threads = sum(self._workers.values())
        if self._is_local:
            self._tally.is_compiling = _is_compiling_here()
        elif self._flying:
            # A longer gap means that we were suspended ourselves, which makes nobody late.
            self._find_late_attempts(min(now - self._last_look, _LONGEST_GAP_SECONDS))
        stall = max(limits.SILENCE_SECONDS, self._stragglers.patience())
        self._tally.is_stalled = now - self._last_landing > stall
        pause = min(_PAUSE_TO_LOOK_RATIO * (time.monotonic() - now), _LONGEST_GAP_SECONDS / 2)
        self._last_look, self._next_look = now, now + max(_LOOK_AROUND_SECONDS, pause)
        if self._threads:
            self._had_workers = now
        elif now - self._had_workers > _QUIET_SECONDS and not board.news:
            logger.info(f"{self._tally.name} is waiting, because the cluster has no workers.")
            self._had_workers = float("inf")
        # Only to a terminal: others may be able to read a log file or a saved notebook.
        if board.dashboard and not board.has_shown_dashboard and sys.stderr.isatty():
            board.has_shown_dashboard = now - self._began > _QUIET_SECONDS
            if board.has_shown_dashboard:
                logger.info(f"Dashboard: {board.dashboard.link}")
                logger.info(f"From another computer, first run: {board.dashboard.tunnel()}")

    def _raise_if_stopped(self) -> None:
        if self._tally.failure:
            raise self._tally.failure
        if self._client.status != "running":
            raise RunError(f"The cluster was closed before {self._tally.name} had finished.")

    def _find_late_attempts(self, elapsed: float) -> None:
        held = {key: worker for worker, keys in self._client.processing().items() for key in keys}
        # While others arrive, a result may only be waiting for its turn.
        is_fetching = self._last_landing > self._last_look
        for attempt, future in list(self._flying.items()):
            attempt.worker = held.get(future.key, "")
            attempt.unfetched_seconds += elapsed * (future.done() and not is_fetching)
            if attempt.allowed and self._workers.keys().isdisjoint(attempt.allowed):
                self._drop(attempt)
                self._put_back(attempt, attempt.places)
        self._stragglers.look({attempt.worker for attempt in self._flying} - {""}, elapsed)
        late = list(filter(self._needs_copy, self._flying))
        tries = [own for attempt in late for own in (attempt, *self._live_copies(attempt))]
        workers = self._stragglers.late.intersection(own.worker for own in tries)
        nodes = set(map(self._board.node_of, workers))
        if new := ", ".join(sorted(nodes - self._tally.late_nodes)):
            logger.info(
                f"A block of {self._tally.name} is late on {new}, so it also runs elsewhere."
            )
        self._tally.late_nodes = nodes
        if late:
            self._copy(late)

    def _copy(self, late: list[_Attempt]) -> None:
        node_of, avoided = self._board.node_of, self._board.avoided()
        # While there is other work, one copy is enough to tell whether a node has hung.
        probed = {node_of(own.worker) for own in late if self._live_copies(own)}
        # Only a block's first copy may go to a late worker's node.
        for_first = self._stragglers.helpers(self._workers, may_share_node=True)
        for_later = self._stragglers.helpers(self._workers, may_share_node=False)
        for attempt in late:
            node, allowed = node_of(attempt.worker), for_later if attempt.copies else for_first
            is_due = not self._waiting or node not in probed or node in avoided
            if allowed and is_due and all(map(self._is_late, self._live_copies(attempt))):
                probed.add(node)
                places = self._left.intersection(attempt.places)
                copies = [_Attempt([place], allowed=allowed, original=attempt) for place in places]
                attempt.copies += copies
                self._submit(copies)

    def _is_late(self, attempt: _Attempt) -> bool:
        is_withheld = attempt.unfetched_seconds > limits.LATE_SECONDS
        return is_withheld or attempt.worker in self._stragglers.late

    def _live_copies(self, attempt: _Attempt) -> list[_Attempt]:
        return [copy for copy in attempt.copies if copy in self._flying]

    def _needs_copy(self, attempt: _Attempt) -> bool:
        if attempt.original or not self._is_late(attempt):
            return False
        copies = self._live_copies(attempt)
        is_spent = len(copies) >= _MOST_COPIES * len(attempt.places)
        return not (is_spent and all(map(self._is_late, copies)))

    def _launch(self) -> None:
        """Fill the room for tasks, first with those that Dask gave up. A last try runs alone."""
        if any(attempt.number == _MOST_ATTEMPTS for attempt in self._flying):
            return
        threads, allowed = max(self._threads, 1), None
        if avoided := self._board.avoided():
            usable = [own for own in self._workers if self._board.node_of(own) not in avoided]
            if self._workers and not usable and self._board.replaces_nodes:
                return
            allowed = usable if 0 < len(usable) < len(self._workers) else None
        room = _IN_FLIGHT_PER_THREAD * threads
        size = math.ceil(min(threads / _THREADS_FOR_A_BLOCK, len(self._left) / room))
        batch: list[_Attempt] = []
        while len(batch) + len(self._flying) < room and (self._given_up or self._waiting):
            if not self._given_up:
                count = min(size, len(self._waiting))
                batch.append(_Attempt([self._waiting.popleft() for _ in range(count)]))
            elif self._given_up[0].number < _MOST_ATTEMPTS:
                batch.append(self._given_up.popleft())
            else:
                batch = batch or ([] if self._flying else [self._given_up.popleft()])
                break
        for attempt in batch:
            attempt.allowed = allowed
        self._submit(batch)

    def _submit(self, batch: list[_Attempt]) -> None:
        if not batch:
            return
        # The dashboard shows a group's name up to its first number.
        group = f"{self._tally.name}-0{self._token[:8]}"
        tasks = [BlockTask(self._token, [self._blocks[at] for at in own.places]) for own in batch]
        keys = [(group, repr(task), next(self._serials)) for task in tasks]
        futures = self._client.map(
            run_blocks, tasks, key=keys, workers=batch[0].allowed, pure=False
        )
        for attempt, future in zip(batch, futures, strict=True):
            self._flying[attempt] = future
            self._client.loop.add_callback(self._collect, attempt, future)  # type: ignore[union-attr]

    async def _collect(self, attempt: _Attempt, future: Future) -> None:
        """Fetch in Dask's own thread, so that a worker which has gone holds up no other."""
        try:
            await future.exception()  # until it is done
            # Dask would fetch all that are done in one message, which could hold gigabytes.
            async with self._fetching:
                fetch = asyncio.ensure_future(future)
                await asyncio.wait([fetch], timeout=_LONGEST_GAP_SECONDS)
            outcome = await fetch
        except Exception as error:
            outcome = Outcome(failure=Failed(error))
        self._landed.put((attempt, outcome))

    def _landings(self) -> Iterator[tuple[_Attempt, Outcome]]:
        landings = []
        with suppress(queue.Empty):
            landings.append(self._landed.get(timeout=_LOOK_AROUND_SECONDS))
            while True:
                landings.append(self._landed.get_nowait())
        # What has finished is kept, even if another block's error ends the sweep.
        landings.sort(key=lambda landing: landing[1].failure is not None)
        return (landing for landing in landings if landing[0] in self._flying)

    def _settle(self, attempt: _Attempt, outcome: Outcome) -> None:
        """Deal with what a task left undone, and with the tries that it has made needless."""
        self._drop(attempt)
        undone = [place for place in attempt.places if place in self._left]
        if outcome.results:
            self._stragglers.heard_from(outcome.worker, outcome.seconds)
            self._blind_nodes = 0
            original = attempt.original or attempt
            for rival in [original, *original.copies]:
                if rival in self._flying and self._left.isdisjoint(rival.places):
                    self._drop(rival)
                    if self._stragglers.was_overtaken(rival.worker, outcome.seconds):
                        why = f"a block of {self._tally.name} hung there, and finished elsewhere."
                        self._board.avoid(self._board.node_of(rival.worker), why)
        if outcome.failure and undone:
            self._recover(attempt, undone, outcome.failure, outcome.worker)
        else:
            self._put_back(attempt, undone)

    def _drop(self, attempt: _Attempt) -> None:
        self._flying.pop(attempt).release()

    def _put_back(self, attempt: _Attempt, places: list[int]) -> None:
        if not attempt.original:
            self._waiting.extendleft(reversed(places))

    def _recover(self, attempt: _Attempt, undone: list[int], failure: Failed, worker: str) -> None:
        self._raise_if_stopped()
        error = failure.error
        block = f"Block {self._blocks[undone[0]].name!r} of {self._tally.name}"
        if isinstance(error, CancelledError):
            raise RunError(f"{block} was cancelled.") from error
        if failure.is_the_nodes_fault():
            self._avoid_blind_node(self._board.node_of(worker), failure)
            self._put_back(attempt, undone)
        elif not isinstance(error, KilledWorker):
            if not isinstance(error, InputError):
                error.add_note(f"{block} raised this.")
            raise failure.with_traceback()
        elif attempt.number == _MOST_ATTEMPTS:
            raise RunError(
                f"{block} lost its worker {_MOST_ATTEMPTS * (error.allowed_failures + 1)} "
                "times, also when it ran alone. It may need more memory or more time than a worker "
                f"has. {self._board.last_words(str(error.last_worker.name))}".strip()
            ) from None
        elif not attempt.original:
            self._given_up.extendleft(_Attempt([place], attempt.number + 1) for place in undone)

    def _avoid_blind_node(self, node: str, failure: Failed) -> None:
        board, cause = self._board, failure.cause
        assert cause is not None
        what = f"{cause.filename or 'a file'} ({cause.strerror})"
        self._blind_nodes += node not in board.avoided()
        board.avoid(node, f"it can't read {what}.")
        self._workers = self._client.nthreads()
        is_hopeless = self._blind_nodes >= _MOST_BLIND_NODES or not board.replaces_nodes
        if is_hopeless and set(map(board.node_of, self._workers)) <= board.avoided():
            nodes = listing(sorted(board.avoided()))
            board.forgive_nodes()
            raise RunError(
                f"The workers on {nodes} can't read {what}. Keep the data and `out` on storage "
                "that every node can see."
            ) from failure.with_traceback()
