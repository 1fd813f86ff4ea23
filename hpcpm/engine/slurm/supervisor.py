"""Keeps as many jobs as the work can use, and says why when it can't."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from dask.utils import format_bytes

from hpcpm.console import logger
from hpcpm.engine import limits
from hpcpm.engine.progress import Board, duration
from hpcpm.engine.slurm import commands
from hpcpm.engine.slurm.allocation import Allocation
from hpcpm.engine.slurm.commands import QueuedJob, SlurmError
from hpcpm.engine.slurm.options import SlurmOptions
from hpcpm.errors import InputError, RunError

# Sites limit the rate of squeue, so we ask less and less often until something happens.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_WHEN_ALL_IS_WELL = 2.0, 20.0, 120.0
_PAUSE_GROWTH = 1.4
# This many jobs in which no worker starts end the run. While others work, each is soon forgotten.
_MOST_FAILED_STARTS = 3
_FAILED_START_MEMORY_SECONDS = 300
# For each job that is wanted: how many may reach their time limit while no block finishes.
_MOST_FRUITLESS_WALLTIMES = 3
# A job that waits in the queue, or runs with no worker, for longer than this is told of.
_SLOW_QUEUE_SECONDS, _SLOW_START_SECONDS = 4, 15
_REPEAT_A_TOPIC_SECONDS = 600
_RETRY_AT_THE_LIMIT_SECONDS = 60
_HALTED = ("SUSPENDED", "STOPPED")
_OUTAGE = "SLURM takes no orders for now, and we will keep asking."


@dataclass
class Presence:
    """A job's workers, as the scheduler sees them."""

    node: str
    workers: list[str] = field(default_factory=list)
    is_busy: bool = False
    silent_seconds: float = 0


def job_and_node(worker: str) -> tuple[str, str]:
    """From a worker's name, which its job's script gave it."""
    job_id, node, *_ = *worker.split("@"), ""
    return job_id, node


class Workers(Protocol):
    """What the supervisor needs of the cluster."""

    board: Board

    def job_script(self) -> str: ...

    def look_at_jobs(self) -> tuple[dict[str, Presence], int]:
        """Each job that has workers, and how many threads there is work for."""

    def retire(self, names: list[str]) -> bool:
        """Take workers out of use. False if they hold results that are needed."""

    def drop(self, names: list[str]) -> None:
        """The same, at once, for workers that may not answer."""


@dataclass
class _Job:
    log: Path
    #: When its state last changed, or it last had a worker.
    since: float
    #: The supervisor's ``_progress`` when it was submitted.
    progress_at_first: list[tuple[int, int]]
    queued: QueuedJob | None = None
    has_connected: bool = False
    node: str = ""
    submitted: float = field(default_factory=time.monotonic)

    @property
    def state(self) -> str:
        return self.queued.state if self.queued else "PENDING"


class _FailedStart(NamedTuple):
    when: float
    why: str
    node: str


class Supervisor:
    def __init__(self, cluster: Workers, allocation: Allocation, options: SlurmOptions) -> None:
        self._cluster, self._allocation, self._options = cluster, allocation, options
        self.most_jobs = options.jobs
        self._jobs: dict[str, _Job] = {}
        self._logs: dict[str, Path] = {}
        self._fates: dict[str, str] = {}
        self._working: dict[str, Presence] = {}
        self._wanted_lately: deque[tuple[float, int]] = deque()
        self._failed_starts: list[_FailedStart] = []
        #: Each active sweep's identity, and its count of finished blocks.
        self._progress: list[tuple[int, int]] = []
        self._fruitless_walltimes = 0
        self._last_look, self._pause = -math.inf, _SHORTEST_PAUSE
        self._next_submission = -math.inf
        self._outage_began: float | None = None
        self._said: dict[str, float] = {}
        self._wait_explained = ""
        self._news = "", 0.0

    def step(self) -> None:
        """Look, and act once. Raises when the work can't be done."""
        demand = self._look_at_workers()
        wanted = min(self.most_jobs, math.ceil(demand / self._options.cores))
        if not wanted:
            self._end_outage()
        if suspects := self._suspect_nodes():
            held_up = sum(job.node in suspects for job in self._jobs.values())
            wanted = max(wanted, min(held_up, self.most_jobs) + 1)
            self._pause = min(self._pause, _LONGEST_PAUSE / 2)
        try:
            if self._jobs and time.monotonic() >= self._last_look + self._pause:
                self._look_at_queue()
            self._replace_useless_jobs()
            self._shrink(self._most_wanted_lately(wanted), max(wanted, self.most_jobs))
        except SlurmError as error:
            self._note_outage(error)
        self._explain_wait()
        self._stop_if_hopeless(wanted)
        self._grow(wanted, suspects)

    def start_afresh(self) -> None:
        """After a failure: drop every job, and let the next analysis try again."""
        self._jobs.clear()
        self._failed_starts.clear()
        self._fruitless_walltimes, self._outage_began = 0, None
        self._cluster.board.forgive_nodes()
        commands.cancel_named(self._allocation.name)

    def last_words(self, worker: str) -> str:
        """What SLURM and the log say of the job that a worker was in."""
        job_id, _ = job_and_node(worker)
        if job_id not in self._logs:
            return ""
        words = self._fates.get(job_id, f"The last was in job {job_id}.")
        words += commands.log_tail(self._logs[job_id])
        if "memory budget" in words or "OUT_OF_MEMORY" in words:
            core = format_bytes(int(self._options.core_bytes()))
            return f"Memory is short, at {core} for each core: raise `memory`. {words}"
        return words

    def _look_at_workers(self) -> int:
        working, demand = self._cluster.look_at_jobs()
        if self._working.keys() - working.keys():
            self._pause = _SHORTEST_PAUSE
        self._working = working
        for job_id in working.keys() & self._jobs.keys():
            job, presence = self._jobs[job_id], working[job_id]
            if not job.has_connected:
                self._failed_starts.clear()
            job.has_connected, job.node, job.since = True, presence.node, time.monotonic()
            if presence.silent_seconds > 2 * limits.LATE_SECONDS:
                self._pause = min(self._pause, _LONGEST_PAUSE / 2)
                self._tell(f"silent {job_id}", f"A worker of job {job_id} on {job.node} is silent.")
        return demand

    def _suspect_nodes(self) -> set[str]:
        """Those that hold up the work, and may have hung. One job should be elsewhere."""
        nodes = {node for tally in self._cluster.board.active() for node in tally.late_nodes}
        if not self._working and self._cluster.board.blocks_left():
            nodes |= {job.node for job in self._without_workers(2 * limits.LATE_SECONDS).values()}
        return nodes

    def _without_workers(self, seconds: float) -> dict[str, _Job]:
        """The jobs that have run for this long with no worker."""
        before = time.monotonic() - seconds
        running = ((key, job) for key, job in self._jobs.items() if job.state == "RUNNING")
        return {key: job for key, job in running if job.since < before and key not in self._working}

    def _look_at_queue(self) -> None:
        self._last_look = time.monotonic()
        all_is_well = self._jobs.keys() <= self._working.keys()
        longest = _PAUSE_WHEN_ALL_IS_WELL if all_is_well else _LONGEST_PAUSE
        self._pause = min(_PAUSE_GROWTH * self._pause, longest)
        listed = {queued.id: queued for queued in commands.list_jobs(self._allocation.name)}
        self._end_outage()
        for job_id, job in list(self._jobs.items()):
            queued, before = listed.get(job_id), job.state
            job.queued, job.node = queued, job.node or (queued.node if queued else "")
            if queued is None or queued.has_ended:
                self._note_end(job_id, f"ended: {queued or 'SLURM no longer lists it'}")
            elif queued.can_never_start:
                raise InputError(
                    f"SLURM will never start job {job_id}: {queued.reason}. Change what the "
                    "jobs ask for, such as `walltime`, `cores`, `memory`, `queue` or `account`."
                )
            elif queued.state == "PENDING" and (job.has_connected or "requeue" in queued.reason):
                # SLURM holds a requeued job back for minutes, or for good. A new one needn't wait.
                self._note_end(job_id, f"was requeued ({queued.reason})")
            elif queued.state in _HALTED:
                self._note_end(job_id, f"is {queued}, so another takes its place")
            elif queued.state != before:
                job.since, self._pause = time.monotonic(), _SHORTEST_PAUSE
        # Among these are any that sbatch submitted although it reported a failure.
        commands.cancel_ids(
            queued.id
            for queued in listed.values()
            if queued.id not in self._jobs and queued.state in ("PENDING", "RUNNING", *_HALTED)
        )

    def _replace_useless_jobs(self) -> None:
        avoided = self._cluster.board.avoided()
        connected = {key: job for key, job in self._jobs.items() if job.has_connected}
        on_bad_nodes = [
            key for key, job in (connected | self._working).items() if job.node in avoided
        ]
        for job_id in on_bad_nodes:
            self._forget(job_id)
        empty = self._without_workers(self._options.death_timeout + limits.START_SECONDS)
        for job_id, job in empty.items():
            self._note_end(job_id, f"has run on {job.node} for too long with no worker")
        commands.cancel_ids([*on_bad_nodes, *empty])

    def _forget(self, job_id: str) -> None:
        self._jobs.pop(job_id, None)
        if presence := self._working.pop(job_id, None):
            self._cluster.drop(presence.workers)

    def _note_end(self, job_id: str, how: str) -> None:
        job = self._jobs[job_id]
        self._forget(job_id)
        state = job.queued.state if job.queued else "unknown"
        self._fates[job_id] = fate = f"Job {job_id} {how}."
        self._fruitless_walltimes += state == "TIMEOUT" and job.progress_at_first == self._progress
        # Its workers may have given up on a scheduler that was suspended.
        missed_us = job.submitted < self._allocation.last_woke
        if job.has_connected or missed_us or state in ("CANCELLED", "PREEMPTED", *_HALTED):
            crashed = state in ("FAILED", "OUT_OF_MEMORY")
            self._tell(job_id, fate + (commands.log_tail(job.log) if crashed else ""))
        else:
            why = f"{fate} No worker started in it.{commands.log_tail(job.log)}"
            self._note_failed_start(why, job.node)

    def _note_failed_start(self, why: str, node: str = "") -> None:
        board = self._cluster.board
        # All our jobs may have gone to one bad node, which must not be enough to end the run.
        there = sum(start.node == node for start in self._failed_starts)
        if node not in board.avoided() or there < _MOST_FAILED_STARTS - 1:
            self._failed_starts.append(_FailedStart(time.monotonic(), why, node))
        if node and all(presence.node != node for presence in self._working.values()):
            board.avoid(node, "no worker started there.")
        self._tell("failed start", why)

    def _note_outage(self, error: SlurmError) -> None:
        self._outage_began = self._outage_began or time.monotonic()
        self._tell("outage", f"{_OUTAGE} {error}")
        if self._working:
            self._outage_began = time.monotonic()
        elif (seconds := time.monotonic() - self._outage_began) > limits.OUTAGE_SECONDS:
            raise RunError(f"SLURM has taken no job for {duration(seconds)}. {error}")

    def _end_outage(self) -> None:
        self._outage_began = None
        if self._cluster.board.news.startswith(_OUTAGE):
            self._cluster.board.news = ""

    def _stop_if_hopeless(self, wanted: int) -> None:
        progress = [(id(tally), tally.done) for tally in self._cluster.board.active()]
        if progress != self._progress or not progress:
            self._progress, self._fruitless_walltimes = progress, 0
            self._drop_old_news()
        if self._fruitless_walltimes >= _MOST_FRUITLESS_WALLTIMES * max(wanted, 1):
            raise RunError(
                f"{self._fruitless_walltimes} jobs reached their time limit (TIMEOUT) while no "
                f"block finished. Ask for a `walltime` longer than {self._options.walltime}."
            )
        recent = time.monotonic() - _FAILED_START_MEMORY_SECONDS
        # One bad node or a limit on submissions must not end a run that other jobs carry on.
        if self._working or any(job.state != "PENDING" for job in self._jobs.values()):
            self._failed_starts = [start for start in self._failed_starts if start.when > recent]
        elif len(self._failed_starts) >= _MOST_FAILED_STARTS:
            count, why = len(self._failed_starts), self._failed_starts[-1].why
            raise RunError(f"No worker has started in {count} tries. {why}")

    def _grow(self, wanted: int, suspects: set[str]) -> None:
        if len(self._failed_starts) >= _MOST_FAILED_STARTS:
            return
        # A job can take minutes to leave a node that has failed.
        held = sum(job.state != "COMPLETING" for job in self._jobs.values())
        if held >= wanted or time.monotonic() < self._next_submission:
            return
        for _ in range(wanted - held):
            try:
                job_id, log = self._submit(suspects | self._cluster.board.avoided())
            except SlurmError as error:
                self._note_refusal(error)
                break
            self._end_outage()
            self._jobs[job_id] = _Job(log, time.monotonic(), self._progress)
            self._logs[job_id] = log
        self._last_look, self._pause = time.monotonic(), _SHORTEST_PAUSE

    def _submit(self, shunned: set[str]) -> tuple[str, Path]:
        script = self._cluster.job_script()
        if shunned:
            nodes = filter(None, [commands.value_of(script, "x", "exclude"), *sorted(shunned)])
            try:
                return self._allocation.submit(script, f"--exclude={','.join(nodes)}")
            except SlurmError as error:
                if error.is_transient:
                    raise
        submitted = self._allocation.submit(script)
        if shunned:  # no other node would do
            self._cluster.board.forgive_nodes()
        return submitted

    def _note_refusal(self, error: SlurmError) -> None:
        if not self._allocation.is_open:
            return
        self._next_submission = time.monotonic() + limits.RETRY_SECONDS
        if self._jobs and not error.is_outage:  # probably as many as the site allows
            self._next_submission = time.monotonic() + _RETRY_AT_THE_LIMIT_SECONDS
            self._tell("refusal", f"Going on with {len(self._jobs)} of the jobs. {error}")
        elif error.is_transient:
            self._note_outage(error)
        else:
            self._note_failed_start(f"SLURM refuses the job: {error}")

    def _most_wanted_lately(self, wanted: int) -> int:
        """Jobs stay over a short lull, as between two analyses: new ones would have to queue."""
        now, lately = time.monotonic(), self._wanted_lately
        while lately and lately[0][0] < now - self._options.idle_seconds:
            lately.popleft()
        while lately and lately[-1][1] <= wanted:
            lately.pop()
        lately.append((now, wanted))
        return lately[0][1]

    def _shrink(self, keep: int, most: int) -> None:
        """Give up unneeded jobs until ``keep`` are left, and any others until ``most`` are."""
        held = [job_id for job_id, job in reversed(self._jobs.items()) if job.state != "COMPLETING"]
        unstarted = [job_id for job_id in held if job_id not in self._working]
        busy = [
            job_id for job_id in held if job_id not in unstarted and self._working[job_id].is_busy
        ]
        idle = [job_id for job_id in held if job_id not in unstarted and job_id not in busy]
        # While the last blocks run, one job on another node stands by, in case theirs has hung.
        busy_nodes = {self._jobs[job_id].node for job_id in busy}
        elsewhere = [job_id for job_id in idle if self._jobs[job_id].node not in busy_nodes]
        standby = (
            elsewhere[:1] if len(busy_nodes) == 1 and self._cluster.board.blocks_left() else []
        )
        unneeded = [job_id for job_id in unstarted + idle if job_id not in standby]
        count = max(min(len(held) - keep, len(unneeded)), len(held) - most, 0)
        spare = (unneeded + standby + busy)[:count]
        dropped = [
            job_id
            for job_id in spare
            if job_id in unstarted or self._cluster.retire(self._working[job_id].workers)
        ]
        for job_id in dropped:
            del self._jobs[job_id]
        if len(dropped) < len(spare):  # try again after another lull
            self._wanted_lately = deque([(time.monotonic(), len(held) - len(dropped))])
        commands.cancel_ids(dropped)

    def _explain_wait(self) -> None:
        reasons: Counter[str] = Counter()
        for job_id, job in self._jobs.items():
            waited = time.monotonic() - job.since
            if job_id in self._working or job.queued is None:
                continue
            if job.state == "RUNNING" and not job.has_connected and waited > _SLOW_START_SECONDS:
                self._tell(
                    "slow start",
                    f"Job {job_id} is {job.queued}, but no worker has connected yet. If none does, "
                    f"try another `interface`, or use `submit`.{commands.log_tail(job.log)}",
                )
            elif job.state not in ("RUNNING", "COMPLETING") and waited > _SLOW_QUEUE_SECONDS:
                reasons[str(job.queued)] += 1
        board = self._cluster.board
        board.waits_for_slurm = bool(reasons or self._outage_began)
        if reasons and not self._outage_began:
            counts = ", ".join(f"{count} {reason}" for reason, count in sorted(reasons.items()))
            self._wait_explained = f"Waiting for SLURM. Worker jobs: {counts}."
            self._tell(" ".join(sorted(reasons)), self._wait_explained)
        elif board.news == self._wait_explained:
            board.news = ""

    def _drop_old_news(self) -> None:
        """Or it would pass for the cause of some later wait."""
        board, now = self._cluster.board, time.monotonic()
        if board.news != self._news[0]:
            self._news = board.news, now
        elif now - self._news[1] > limits.SILENCE_SECONDS:
            board.news = ""

    def _tell(self, topic: str, message: str) -> None:
        """Say it, unless this topic has come up lately."""
        self._cluster.board.news = message
        if time.monotonic() - self._said.get(topic, -math.inf) > _REPEAT_A_TOPIC_SECONDS:
            self._said[topic] = time.monotonic()
            logger.info(message)
