"""Running a job file as a batch job, and following it from any shell."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xarray as xr

from hpcpm.console import logger
from hpcpm.engine import limits
from hpcpm.engine.progress import Dashboard, never_silent
from hpcpm.engine.slurm import allocation, commands
from hpcpm.engine.slurm.options import DEFAULT_DRIVER_WALLTIME, SlurmOptions
from hpcpm.engine.slurm.run_folder import SUFFIX, UNDER_WAY, RunFolder
from hpcpm.errors import InputError, RunError, telling_of_a_full_disk
from hpcpm.jobs.running import Job, read_job
from hpcpm.store.reading import StorePath, absolute, load

_LONGEST_PAUSE_SECONDS = 30
_CANCEL_PATIENCE_SECONDS = 15


@dataclass(frozen=True, repr=False)
class Status:
    """Where a run stands."""

    #: "queued", "running", "finished", "failed", "cancelled", or "stopped" if it was killed.
    state: str
    step: str
    #: A line for each of the latest sweeps.
    progress: list[str]
    #: Of the sweep under way, once it has a pace.
    seconds_left: float | None
    #: SLURM's word on each job that is in the queue, by its id.
    jobs: dict[str, str]
    #: Why the run waits, or why it ended.
    message: str
    dashboard: str | None
    #: The command that brings the dashboard to the user's own computer.
    ssh: str | None

    def __repr__(self) -> str:
        rows: dict[str, Sequence[str | None]] = {
            "State": [self.state],
            "Step": [self.step],
            "Progress": self.progress,
            "Jobs": [f"{job_id} {state}" for job_id, state in self.jobs.items()],
            "Dashboard": [self.dashboard],
            "Tunnel": [self.ssh],
        }
        lines = [
            f"{'' if place else label:<11}{text}"
            for label, texts in rows.items()
            for place, text in enumerate(filter(None, texts))
        ]
        return "\n".join([*lines, self.message]).rstrip()


class Submission:
    """A job file's run on SLURM. ``Submission(path)`` picks it up again in any session.

    Parameters
    ----------
    path
        The job file, which must have been submitted.

    Examples
    --------
    >>> hpcpm.Submission("job.toml").status()  # doctest: +SKIP
    """

    def __init__(self, path: StorePath) -> None:
        self.path = Path(str(absolute(path)).removesuffix(SUFFIX))
        self._folder = RunFolder(self.path)
        if not self._folder.read():
            raise InputError(f"{self.path} has not been submitted. Start it with `hpcpm submit`.")

    def __repr__(self) -> str:
        return f"Submission({str(self.path)!r})"

    def status(self) -> Status:
        """The run's progress, its jobs and its dashboard."""
        folder, cluster = self._folder, self._folder.cluster_folder()
        names = [folder.driver_name, allocation.job_name_of(cluster) if cluster else None]
        listed = sorted(commands.list_jobs(*filter(None, names)), key=lambda job: int(job.id))
        drivers = [job for job in listed if job.name == folder.driver_name]
        is_driven = folder.is_driven_from_a_shell()
        # Read last: a driver writes of its end before it leaves the queue.
        record = folder.read()
        state, message = record["state"], record.get("error") or record.get("news", "")
        if state != "finished" and folder.cancel_request.exists():
            state, message = "cancelled", ""
        elif state in UNDER_WAY and not is_driven:
            state, message = self._state_by(drivers, message)
        shown = state == "running" and record.get("dashboard")
        dashboard = Dashboard(**shown) if shown else None
        return Status(
            state=state,
            step=record.get("step", ""),
            progress=record.get("progress" if state == "running" else "counts", []),
            seconds_left=record.get("seconds_left") if state == "running" else None,
            jobs={
                job.id: f"{'driver' if job in drivers else 'workers'}: {job}"
                for job in listed
                if not job.has_ended
            },
            message="" if state == "finished" else message,
            dashboard=dashboard.link if dashboard else None,
            ssh=dashboard.tunnel() if dashboard else None,
        )

    def result(self, timeout: float | None = None) -> xr.Dataset | xr.DataTree:
        """Wait for the run, and open its last step's result. Ctrl-C leaves the run going.

        Parameters
        ----------
        timeout
            The most seconds to wait. By default there is no limit.

        Raises
        ------
        InputError, RunError
            What stopped the run.
        TimeoutError
            If it is still under way after ``timeout`` seconds.
        """
        status = self._wait(timeout)
        folder, record = self._folder, self._folder.read()
        with suppress(commands.SlurmError):
            gone = partial(commands.wait_until_gone, folder.driver_name)
            commands.patiently(gone, limits.TIDYING_SECONDS)
            if folder.was_submitted() and not folder.drivers():
                folder.clear_cluster()  # the driver may have been killed as it was tidying up
        if status.state == "finished":
            return load(record["result"])
        kind = InputError if record.get("bad_input") else RunError
        raise kind(status.message or f"{self.path.name} was {status.state}.")

    def cancel(self) -> None:
        """Stop the run, and remove its jobs and keys. What is finished is kept."""
        folder = self._folder
        if folder.should_be_running():
            folder.cancel_request.touch()
        for command in commands.cancel_named, commands.wait_until_gone:
            commands.patiently(partial(command, folder.driver_name), limits.TIDYING_SECONDS)
        # A driver in someone's terminal sees the request, and would replace the jobs until then.
        deadline = time.monotonic() + _CANCEL_PATIENCE_SECONDS
        while folder.is_driven_from_a_shell() and time.monotonic() < deadline:
            time.sleep(0.25)
        folder.clear_cluster()

    def _wait(self, timeout: float | None) -> Status:
        began, pause, said = time.monotonic(), 1.0, None
        answered, news = began, ""
        with never_silent(lambda: news) as break_silence:
            while True:
                status, has_answered = self._status_despite_outages()
                if status.state not in UNDER_WAY:
                    return status
                if has_answered:
                    answered = time.monotonic()
                elif time.monotonic() - answered > limits.OUTAGE_SECONDS:
                    raise RunError(f"{status.message} The run may go on when it does.")
                parts = [f"{self.path.name} is {status.state}.", status.step, status.message]
                news = " ".join(filter(None, [*parts[:2], *status.progress[-1:], status.message]))
                if parts != said:
                    said = parts
                    logger.info(news)
                    break_silence()
                # The record costs SLURM nothing to read, so a finished run is noticed at once.
                next_look = time.monotonic() + (pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
                while time.monotonic() < next_look:
                    if timeout is not None and time.monotonic() - began >= timeout:
                        raise TimeoutError(f"{self.path.name} is still {status.state}.")
                    time.sleep(0.25)
                    if not self._folder.should_be_running():
                        break

    def _status_despite_outages(self) -> tuple[Status, bool]:
        """A wait of hours must not end because SLURM's controller was restarted."""
        try:
            return self.status(), True
        except commands.SlurmError as error:
            record = self._folder.read()
            message = record.get("error") or f"SLURM doesn't answer: {error}"
            return Status(record["state"], "", [], None, {}, message, None, None), False

    def _state_by(self, drivers: list[commands.QueuedJob], news: str) -> tuple[str, str]:
        states = {job.state for job in drivers if not job.has_ended}
        if "RUNNING" in states:
            return "running", news
        if waiting := [job for job in drivers if job.state == "PENDING"]:
            cure = " It will never start, so cancel it." if waiting[-1].can_never_start else ""
            return "queued", f"The driver is {waiting[-1]}.{cure}"
        if states:
            return "running", ""
        how = "The driver was stopped."
        if self._folder.was_submitted():
            how = f"The driver ended: {drivers[-1]}." if drivers else "The driver has gone."
            how += commands.log_tail(self._folder.driver_log)
        return "stopped", f"{how}\nThe same command resumes the run."


def submit(job: StorePath) -> Submission:
    """Check a job file, and run it as a batch job, which outlives this session.

    Finished steps are skipped, and an unfinished one resumes. If the job is under way already,
    that run is returned.

    Parameters
    ----------
    job
        A TOML file that lists imports and analyses, as ``hpcpm init`` writes it.

    Returns
    -------
    Submission
        A handle with ``status()``, ``result()`` and ``cancel()``.

    Examples
    --------
    >>> result = hpcpm.submit("job.toml").result()  # doctest: +SKIP
    """
    checked = read_job(job, cluster_kind="slurm")
    folder = RunFolder(checked.path)
    if folder.is_in_the_queue():
        if folder.read().get("text") != checked.text:
            raise InputError(
                f"{checked.path} has changed since it was submitted, and that run is under way. "
                "Wait for it, or stop it with `hpcpm cancel`."
            )
        logger.info(f"{checked.path.name} is under way already.")
        return Submission(checked.path)
    script = commands.patiently(lambda: _check_with_slurm(checked))
    for step in checked.steps:
        if checked.is_ready(step):
            step.check()
    with telling_of_a_full_disk(folder.path), folder.locked():
        if folder.is_in_the_queue():
            return Submission(checked.path)  # from another shell, while we were checking
        folder.clear_cluster()
        # The driver runs what was submitted, whatever happens to the files meanwhile.
        options = json.loads(checked.cluster.model_dump_json())
        folder.start_anew(state="queued", text=checked.text, options=options, script=script)
        folder.driver_log.write_text("")
        _submit_driver(folder, script)
    return Submission(checked.path)


def _submit_driver(folder: RunFolder, script: str) -> None:
    try:
        job_id = folder.submit_driver(script)
        for job in commands.patiently(folder.drivers):
            if job.id == job_id and job.can_never_start:
                raise commands.SlurmError(f"{job.reason}. Try a shorter `driver_walltime`.")
    except commands.SlurmError as error:
        message = f"SLURM refuses the driver's job: {error}"
        folder.update(state="failed", error=message, bad_input=True)
        commands.cancel_named(folder.driver_name)
        raise InputError(message) from None


def _batch_options(job: Job) -> SlurmOptions:
    if isinstance(job.cluster, SlurmOptions):
        return job.cluster
    return SlurmOptions.over_site_settings({})


def _driver_script(job: Job, walltime: str) -> str:
    """A local cluster runs inside the driver's own job."""
    local_workers = 0 if isinstance(job.cluster, SlurmOptions) else job.cluster.most_workers()
    arguments = ["-m", "hpcpm.jobs.driver", str(job.path)]
    return _batch_options(job).driver_script(arguments, walltime, local_workers)


def _check_with_slurm(job: Job) -> str:
    """Refuse jobs that SLURM would refuse or never start. Returns the driver's script."""
    options = _batch_options(job)
    if isinstance(job.cluster, SlurmOptions):
        options.check_with_slurm()
    queue = options.driver_queue or options.queue
    options.check_partition(queue, "driver_walltime", options.driver_walltime)
    commands.try_out(script := _driver_script(job, options.find_driver_walltime()))
    return script


def scripts_of(job: Job) -> dict[str, str]:
    """A SLURM job's sbatch scripts by title. If SLURM is here, it has tried them."""
    if not isinstance(job.cluster, SlurmOptions):
        return {}
    script = _driver_script(job, job.cluster.driver_walltime or DEFAULT_DRIVER_WALLTIME)
    try:
        if commands.is_installed():
            script = _check_with_slurm(job)
    except commands.SlurmError as error:
        logger.warning(f"SLURM doesn't answer here, so it hasn't tried the scripts. {error}")
    return {"The driver's job": script, "Each worker job": job.cluster.worker_script()}


def clear_abandoned() -> int:
    """Cancel the jobs of Python sessions that were killed. Returns how many sessions there were."""
    site = SlurmOptions.over_site_settings({})
    return allocation.clear_abandoned(allocation.shared_root(site.shared_temp_directory))
