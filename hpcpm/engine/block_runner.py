"""What a worker does with a block, and how it comes by the sweep's inputs."""

import functools
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, get_worker
from threadpoolctl import ThreadpoolController

from hpcpm.engine import limits
from hpcpm.engine.dask_internals import read_metadata_on_worker
from hpcpm.engine.failures import Failed, pickled_for_tracebacks

# Workers that are threads of the client's process find the inputs here, uncopied.
_shared_here: dict[str, Callable[[Any], Any]] = {}
_fetched: dict[str, Callable[[Any], Any]] = {}
_fetching, _finding_libraries, _counting_sweeps = (threading.Lock() for _ in range(3))
_thread_limits: list[Any] = []


def has_threads_for_workers(client: Client) -> bool:
    return client.scheduler.address.startswith("inproc://")


@contextmanager
def shared(client: Client, work: Callable[[Any], Any]) -> Iterator[str]:
    """Make ``work`` and the inputs bound to it available to workers, under the yielded token.

    Each worker fetches it once from the scheduler. As a Dask dependency, it would draw blocks
    to the few workers that hold it, and be lost with them.
    """
    token = uuid.uuid4().hex
    remote = not has_threads_for_workers(client)
    if remote:
        client.set_metadata(token, pickled_for_tracebacks(work))
    _shared_here[token] = work
    try:
        yield token
    finally:
        del _shared_here[token]
        if remote and client.status == "running":
            client.set_metadata(token, None)


def _fetch(token: str) -> Callable[[Any], Any]:
    """One copy serves all of a sweep's blocks on this worker, so it can hold a cache."""
    with _fetching:
        if token not in _fetched:
            for old in [old for old in _fetched if read_metadata_on_worker(old) is None]:
                del _fetched[old]
            _fetched[token] = pickle.loads(read_metadata_on_worker(token))
        return _fetched[token]


@functools.lru_cache(maxsize=1)
def _thread_pools(modules_loaded: int) -> ThreadpoolController:
    return ThreadpoolController()


def one_thread_each() -> Any:
    """Limit BLAS to one thread. Finding the libraries is slow, so that waits for a new import."""
    with _finding_libraries:
        return _thread_pools(len(sys.modules)).limit(limits=1)


@contextmanager
def limiting_threads() -> Iterator[None]:
    """``one_thread_each``, until the last of this process's sweeps has ended."""
    with _counting_sweeps:
        _thread_limits.append(one_thread_each())
    try:
        yield
    finally:
        with _counting_sweeps:
            _thread_limits.pop().restore_original_limits()  # only the first holds the user's own


@dataclass
class BlockTask:
    """Blocks, wrapped so that Dask neither searches them for tasks nor prints them."""

    token: str
    blocks: list[Any]

    def __repr__(self) -> str:
        return self.blocks[0].name


@dataclass
class Outcome:
    """The results of a task's first blocks, and why the next has none if it was tried."""

    results: list[Any] = field(default_factory=list)
    failure: Failed | None = None
    worker: str = ""
    seconds: float = 0


def run_blocks(task: BlockTask) -> Outcome:
    outcome, began = Outcome(worker=get_worker().address), time.monotonic()
    try:
        work = _shared_here.get(task.token) or _fetch(task.token)
        for block in task.blocks:
            one_thread_each()  # not restored: workers may share a process, and the client restores
            outcome.results.append(work(block))
            outcome.seconds = time.monotonic() - began
            if outcome.seconds > limits.BUNDLE_SECONDS:
                break
    except Exception as error:
        is_here = task.token in _shared_here
        outcome.failure = Failed(error) if is_here else Failed.for_another_process(error)
    return outcome
