"""What an analysis does its work through: a run on a cluster, or a rehearsal that times it."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr
from distributed import Client

from hpcpm.console import logger, progress
from hpcpm.engine.block_runner import has_threads_for_workers
from hpcpm.engine.cluster import client_or_local
from hpcpm.engine.processes import Processes
from hpcpm.engine.sweep import SomeBlock, Work, fan_out
from hpcpm.store.results import Arrays, PassingStore

# A shorter timing is too noisy to be multiplied by thousands.
_ENOUGH_SECONDS = 0.5


class Run:
    """An analysis under way. Its cluster starts when there is first work for it."""

    def __init__(
        self,
        store: PassingStore,
        client: Client | None,
        cleanup: ExitStack,
        earlier: xr.DataTree | None = None,
    ) -> None:
        self._store, self._given_client, self._cleanup = store, client, cleanup
        #: The finished result that this run extends with more permutations, if there is one. An
        #: analysis may take the first shuffles from it, and must return the whole new result.
        self.earlier = earlier

    @cached_property
    def folder(self) -> Path:
        """A folder that workers can read, and no other run. It is removed when this one ends."""
        own = tempfile.TemporaryDirectory(dir=self._store.scratch, ignore_cleanup_errors=True)
        return Path(self._cleanup.enter_context(own))

    @cached_property
    def client(self) -> Client:
        return self._cleanup.enter_context(client_or_local(self._given_client))

    @cached_property
    def _processes(self) -> Processes:
        return self._cleanup.enter_context(closing(Processes()))

    def sweep(
        self,
        name: str,
        work: Work[SomeBlock],
        inputs: Any,
        blocks: Sequence[SomeBlock],
        holds_gil: bool = False,
    ) -> Iterator[tuple[SomeBlock, Arrays]]:
        """Run and store the blocks that aren't done. Then read them all back, in order.

        Local workers pass work that ``holds_gil`` on to processes.
        """
        if len({block.name for block in blocks}) < len(blocks):
            raise ValueError(f"Two blocks of {name} have one name, so one would be lost.")
        files = self._store.blocks(name, len(blocks))
        left = [block for block in blocks if not files.is_done(block.name)]
        done = len(blocks) - len(left)
        if done:
            logger.info(f"Resuming {name}: {done} of {len(blocks)} blocks are done.")
        if left:
            if holds_gil and has_threads_for_workers(self.client):
                work = self._processes.running(work, inputs)
            with (
                closing(fan_out(self.client, name, work, inputs, left, done)) as results,
                progress(name, len(blocks), done) as advance,
            ):
                for block, arrays in results:
                    files.write(block.name, arrays)
                    advance()
        return ((block, files.read(block.name)) for block in blocks)


class Rehearsal(Run):
    """Does a little of an analysis's work in this thread, and keeps none of it.

    Its times are CPU seconds, without those that went to compiling code or loading it.
    """

    def __init__(
        self, folder: Path, cleanup: ExitStack, earlier: xr.DataTree | None = None
    ) -> None:
        from hpcpm.compiling import CompilerClock  # not every run needs numba

        super().__init__(PassingStore(folder), None, cleanup, earlier)
        self.compiler = cleanup.enter_context(CompilerClock())
        #: The time of the sweeps so far, by name.
        self.sweep_seconds: dict[str, float] = defaultdict(float)

    def now(self) -> float:
        return time.process_time() - self.compiler.busy_seconds

    def seconds(self, work: Callable[..., Any], *arguments: Any) -> float:
        began = self.now()
        work(*arguments)
        return self.now() - began

    def extrapolated(self, work: Callable[[int], Any], amount: int, patience: float = 1) -> float:
        """The time of ``work(amount)``, from smaller amounts, if each adds the same.

        The timing goes on for about ``patience`` times as long as usual.
        """
        if not amount:
            return 0.0
        counts, times = [1], [self.seconds(work, 1)]
        # Until what grows with the amount stands out from what doesn't.
        while counts[-1] < amount and times[-1] < max(patience * _ENOUGH_SECONDS, 2 * times[0]):
            counts.append(min(4 * counts[-1], amount))
            times.append(self.seconds(work, counts[-1]))
        if counts[-1] == amount:
            return times[-1]
        # Two close times would say that the rest is free, which is more likely noise.
        added = max(times[-1] - times[-2], times[-1] / 3)
        return times[-1] + added * (amount - counts[-1]) / (counts[-1] - counts[-2])

    def sweep(
        self,
        name: str,
        work: Work[SomeBlock],
        inputs: Any,
        blocks: Sequence[SomeBlock],
        holds_gil: bool = False,
    ) -> Iterator[tuple[SomeBlock, Arrays]]:
        began = self.now()
        finished = [(block, work(inputs, block)) for block in blocks]
        self.sweep_seconds[name] += self.now() - began
        return iter(finished)
