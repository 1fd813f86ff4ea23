"""dask-jobqueue's SLURMCluster, made private and supervised."""

import logging
import math
import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client

from hpcpm.console import logger
from hpcpm.engine import dask_internals, limits
from hpcpm.engine.progress import Board, never_silent
from hpcpm.engine.slurm.allocation import Allocation, clear_abandoned, shared_root
from hpcpm.engine.slurm.commands import SlurmError, patiently
from hpcpm.engine.slurm.jobqueue import SLURMCluster
from hpcpm.engine.slurm.keys import new_keys
from hpcpm.engine.slurm.options import SlurmOptions, without_site_paths
from hpcpm.engine.slurm.supervisor import Presence, Supervisor, job_and_node
from hpcpm.engine.tls import keep_errors_apart
from hpcpm.errors import InputError, telling_of_a_full_disk

_STEP_SECONDS = 0.5


def connect_slurm(options: SlurmOptions, check: bool = True) -> Client:
    if check:
        patiently(options.check_with_slurm)
    root = shared_root(options.shared_temp_directory)
    if clear_abandoned(root):
        logger.info("Cleared the jobs and keys of a run that was killed.")
    allocation = Allocation(root, options.job_name, options.log_directory)
    try:
        dask_internals.quieten()
        keep_errors_apart()
        with (
            telling_of_a_full_disk(root),
            dask.config.set(dask_internals.CALM),
            without_site_paths(),
        ):
            return dask_internals.owning_client(SupervisedCluster(options, allocation))
    except BaseException as error:
        allocation.release()
        if type(error) is RuntimeError:  # Dask's wrapper for a bad interface, host or port
            raise InputError(f"The scheduler can't start: {error.__cause__ or error}") from error
        raise


class SupervisedCluster(SLURMCluster):
    """Its jobs follow the work, so ``scale`` and ``adapt`` only set the most that there may be."""

    def __init__(self, options: SlurmOptions, allocation: Allocation) -> None:
        self._options, self._allocation = options, allocation
        self._supervisor = Supervisor(self, allocation, options)
        self._awaited_workers = 0
        self._failure: Exception | None = None
        self.folder = allocation.folder
        self._nodes: dict[str, str] = {}
        self.board = Board(
            last_words=self._supervisor.last_words, node_of=self._node_of, replaces_nodes=True
        )
        scheduler_options = dict(options.scheduler_options)
        if not options.interface and "interface" not in scheduler_options:
            # Each node then reaches us by the address that it knows for this host's name.
            scheduler_options.setdefault("host", "0.0.0.0")
        super().__init__(
            cores=options.cores,
            memory=options.job_memory(),
            interface=options.interface,
            security=new_keys(allocation.folder),
            scheduler_cls=dask_internals.PrivateScheduler,
            scheduler_options={
                "board": self.board,
                # A tunnel through the login node must be able to reach a compute node's.
                "pages_on_loopback": "SLURM_JOB_ID" not in os.environ,
                "dashboard_address": None,
                "local_directory": str(allocation.folder),
                **scheduler_options,
            },
            # The loss of a worker is routine here, and the supervisor tells of it.
            silence_logs=logging.CRITICAL,
        )
        address = self.scheduler.contact_address or self.scheduler.address
        self._script = options.worker_script(address, self.folder)
        threading.Thread(target=self._supervise, name="hpcpm supervisor", daemon=True).start()

    @property
    def dashboard_link(self) -> str:
        return self.scheduler.board.dashboard.link

    def job_script(self) -> str:
        return self._script

    def scale(self, n: int | None = None, jobs: int = 0) -> None:  # type: ignore[override]
        workers_in_a_job = self._options.workers_in_a_job()
        self._supervisor.most_jobs = jobs if n is None else math.ceil(n / workers_in_a_job)

    def adapt(self, *_: Any, **bounds: Any) -> Any:
        self.scale(bounds.get("maximum"), bounds.get("maximum_jobs", self._supervisor.most_jobs))

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> None:
        """Ask for this many workers although there is no work yet, and wait for them."""
        most = self._supervisor.most_jobs * self._options.workers_in_a_job()
        if n_workers > most:
            raise InputError(f"This cluster's `jobs` can hold {most} workers, not {n_workers}.")
        deadline = time.monotonic() + (math.inf if timeout is None else parse_timedelta(timeout))
        self._awaited_workers, self._failure = n_workers, None
        try:
            with never_silent(lambda: f"Waiting for {n_workers} workers. {self.board.news}"):
                while len(self.scheduler.running) < n_workers:
                    if self._failure:
                        raise self._failure
                    if time.monotonic() > deadline:
                        raise TimeoutError(
                            f"Fewer than {n_workers} workers came. {self.board.news}"
                        )
                    time.sleep(0.1)
        finally:
            self._awaited_workers = 0

    def look_at_jobs(self) -> tuple[dict[str, Presence], int]:
        workers, tasks = self.sync(self.scheduler.look_at_workers)
        jobs: dict[str, Presence] = {}
        for worker in workers:
            job_id, node = job_and_node(worker.name)
            job = jobs.setdefault(job_id, Presence(node))
            job.workers.append(worker.name)
            job.is_busy |= worker.is_busy
            job.silent_seconds = max(job.silent_seconds, worker.silent_seconds)
        threads = self._options.cores // self._options.workers_in_a_job()
        return jobs, max(tasks, self.board.blocks_left(), self._awaited_workers * threads)

    def retire(self, names: list[str]) -> bool:
        retiring = partial(self.scheduler.retire_workers, names=names, close_workers=True)
        with suppress(TimeoutError):
            return len(self.sync(retiring, callback_timeout=limits.LATE_SECONDS)) == len(names)
        return False

    def drop(self, names: list[str]) -> None:
        self.sync(self.scheduler.drop_workers, names)

    def _node_of(self, address: str) -> str:
        if worker := self.scheduler.workers.get(address):
            self._nodes[address] = job_and_node(str(worker.name))[1]
        return self._nodes.get(address, address)  # a worker's last answer may outlive it

    def _supervise(self) -> None:
        while self._allocation.is_open:
            try:
                self._supervisor.step()
            except Exception as error:
                if self._allocation.is_open:
                    self._fail(error)
            time.sleep(_STEP_SECONDS)

    def _fail(self, error: Exception) -> None:
        """Hand the error to whoever waits for workers."""
        with suppress(SlurmError):
            self._supervisor.start_afresh()
        self._awaited_workers, self._failure = 0, error
        self.board.fail(error)
        with suppress(RuntimeError):  # the error may have closed the cluster already
            self.sync(self.scheduler.cancel_unfinished, str(error))

    async def _close(self) -> None:
        self._allocation.cancel_jobs()
        try:
            await super()._close()
        finally:
            self._allocation.release()
