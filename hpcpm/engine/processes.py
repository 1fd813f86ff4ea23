"""Local processes, for work that holds the GIL.

Each worker thread passes its blocks to a child process through pipes, so there is still no socket.
A child is a new Python that never imports the user's script, so that needs no ``__main__`` guard.
This file is what the child runs, so it imports little.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import cloudpickle

from hpcpm.engine.failures import Failed, pickled_for_tracebacks
from hpcpm.errors import RunError

#: For a worker's environment, before it imports NumPy.
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")}


class Processes:
    """As many children as there are blocks under way at once. They last until ``close``."""

    def __init__(self) -> None:
        self._all: list[_Child] = []
        self._idle: list[_Child] = []
        self._lock, self._is_closed = threading.Lock(), False

    def running(self, work: Callable[[Any, Any], Any], inputs: Any) -> Callable[[Any, Any], Any]:
        """Work for a sweep, which does ``work`` with these inputs in a child."""
        return partial(self._run, pickled_for_tracebacks(partial(work, inputs)))

    def _run(self, work: bytes, _: Any, block: Any) -> Any:
        with self._lock:
            if self._is_closed:
                raise RunError("The run has ended.")
            if not self._idle:
                self._all.append(_Child())
                self._idle.append(self._all[-1])
            child = self._idle.pop()
        outcome = child.run(work, block)
        self._idle.append(child)
        if isinstance(outcome, Failed):
            raise outcome.with_traceback()
        return outcome

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for child in self._all:
            child.end()


class _Child:
    def __init__(self) -> None:
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_THREAD | {"PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is for the client, which then ends us
        )
        self._work: bytes | None = None

    def run(self, work: bytes, block: Any) -> Any:
        new_work = None if work is self._work else work
        try:
            _send(self._process.stdin, new_work, cloudpickle.dumps(block))
            (answer,) = pickle.load(self._process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            status = self._process.wait()
            how = f"by a signal: {signal.strsignal(-status)}" if status < 0 else f"with {status}"
            raise RunError(
                f"A worker's process ended {how}. It may have crashed, or memory may be short."
            ) from None
        outcome = pickle.loads(answer)
        self._work = None if isinstance(outcome, Failed) else work  # it may have failed to load
        return outcome

    def end(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # it is stuck on a hung mount
            self._process.wait(timeout=5)
            for pipe in self._process.stdin, self._process.stdout:
                with suppress(OSError):
                    pipe.close()


def _send(pipe: IO[bytes], *parts: bytes | None) -> None:
    pickle.dump(parts, pipe)
    pipe.flush()


def serve() -> None:
    """Run blocks until the parent ends. What they print goes to standard error."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:
            os._exit(0)  # also in the middle of a block, if the parent was killed

    threading.Thread(target=listen, daemon=True).start()
    work: Any = None
    while True:
        new_work, block = inbox.get()
        try:
            work = pickle.loads(new_work) if new_work else work
            outcome = work(pickle.loads(block))
        except Exception as error:
            outcome = Failed.for_another_process(error)
        _send(answers, cloudpickle.dumps(outcome))
