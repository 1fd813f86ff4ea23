"""The keywords of ``connect("slurm")``, over the site's settings, and the scripts they give."""

import datetime
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import dask
from dask.utils import parse_bytes
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hpcpm.engine.slurm import commands
from hpcpm.engine.slurm.jobqueue import SLURMJob
from hpcpm.errors import InputError, suggest
from hpcpm.options import Count, OneOrMore, Settings

_DEFAULT_GIB_PER_CORE = 2
DEFAULT_DRIVER_WALLTIME = "24:00:00"
# The others would let other users in.
_SCHEDULER_OPTIONS = (
    *("interface", "host", "port", "contact_address", "dashboard_address"),
    *("allowed_failures", "worker_ttl", "idle_timeout"),
)


def _matching(pattern: str, wish: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it should {wish}")
        return text

    return AfterValidator(check)


def _as_walltime(value: Any) -> str:
    # Unquoted, TOML reads 02:00:00 as a time of day, and YAML reads 2:00:00 as the number 7200.
    text = value.isoformat() if isinstance(value, datetime.time) else value
    if not isinstance(text, str) or not commands.seconds_of(text):
        raise ValueError("it should be a time in quotes, such as '02:00:00'")
    return text


def _as_memory(value: Any) -> str:
    if not re.fullmatch(r"[\d.]+ ?[MGT](i?B)?", str(value), re.I) or parse_bytes(value) < 1e8:
        raise ValueError("it should have a unit and be at least 100 MB, such as '8GiB'")
    return value


def _as_words(text: str) -> str:
    shlex.split(text)
    return text


_ONE_LINE = _matching(r"[^\n\r\0]+", "be one line")
Positive = Annotated[Count, Field(ge=1)]
Word = Annotated[str, _matching(r"[\w.,:+@/=-]+", "have only letters, digits and . , : + @ / = -")]
Line = Annotated[str, _ONE_LINE]
Folder = Annotated[
    str, BeforeValidator(lambda path: str(path) if isinstance(path, Path) else path), _ONE_LINE
]
Walltime = Annotated[str, BeforeValidator(_as_walltime)]
Memory = Annotated[str, BeforeValidator(_as_memory)]


def _option(default: Any, description: str) -> Any:
    return Field(default, description=description)


class SlurmOptions(Settings):
    """The keywords of ``connect("slurm")``. Others come from sbatch's variables, or the site."""

    kind: Literal["slurm"] = "slurm"
    jobs: Annotated[Positive, Field(le=10_000)] = _option(4, "The most worker jobs at a time.")
    idle_seconds: Annotated[float, Field(ge=0)] = _option(30, "How long a job with no work stays.")
    queue: Word | None = _option(None, "The partition.")
    account: Word | None = _option(None, "The account to charge.")
    cores: Positive = _option(4, "Cores in each worker job.")
    memory: Memory | None = _option(None, "Memory of each worker job. By default 2 GiB a core.")
    walltime: Walltime = _option("00:30:00", "Time limit of each worker job.")
    processes: Positive | None = _option(None, "Workers in a job. By default one for each core.")
    interface: Word | None = _option(None, "The network interface, such as ib0.")
    job_cpu: Positive | None = _option(None, "Cores to ask SLURM for, if not `cores`.")
    job_mem: Word | int | None = _option(None, "Memory to ask SLURM for, if not `memory`.")
    job_name: Annotated[str, _matching(r"[\w.-]+", "have only letters, digits and . -")] = _option(
        "hpcpm", "How the jobs' names start. Other users can see it."
    )
    job_extra_directives: Annotated[list[Line], OneOrMore] = _option([], "More #SBATCH options.")
    job_directives_skip: Annotated[list[Line], OneOrMore] = _option(
        [], "Leave out our #SBATCH lines that have this text."
    )
    job_script_prologue: Annotated[list[str], OneOrMore] = _option(
        [], "Shell commands that each job runs first, such as `module load`."
    )
    shebang: Annotated[str, _matching(r"#![\w/. -]+", "be #! and a shell")] = _option(
        "#!/usr/bin/env bash", "The scripts' first line."
    )
    python: Folder | None = _option(None, "Python on the compute nodes. By default this one.")
    worker_extra_args: Annotated[list[Annotated[Line, AfterValidator(_as_words)]], OneOrMore] = (
        _option([], "More arguments for `dask worker`.")
    )
    death_timeout: Annotated[float, Field(gt=0)] = _option(
        60, "Seconds in which a worker must start and reach the scheduler."
    )
    local_directory: Folder | None = _option(None, "Scratch space on each compute node.")
    shared_temp_directory: Folder | None = _option(
        None, "Where the cluster's private folder goes. Every node must see it."
    )
    log_directory: Folder | None = _option(None, "Where to keep the workers' logs.")
    scheduler_options: dict[str, Any] = _option(
        {}, f"The scheduler's {', '.join(f'`{key}`' for key in _SCHEDULER_OPTIONS)}."
    )
    security: Literal[True] = _option(True, "Connections always use TLS.")
    driver_queue: Word | None = _option(None, "The partition of `submit`'s driver, if not `queue`.")
    driver_memory: Memory = _option("8GiB", "The driver's memory.")
    driver_walltime: Walltime | None = _option(
        None, "The driver's time limit. By default a day, or the partition's limit."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.cores % (self.processes or 1):
            raise ValueError(f"{self.cores} cores don't divide into {self.processes} processes")
        for key in self.scheduler_options.keys() - _SCHEDULER_OPTIONS:
            advice = suggest(key, _SCHEDULER_OPTIONS)
            raise ValueError(f"There is no {key!r} in scheduler_options. {advice}")
        return self

    @classmethod
    def over_site_settings(cls, keywords: Mapping[str, Any]) -> Self:
        site = {key.replace("-", "_"): value for key, value in dask.config.get(_SITE).items()}
        if site.get("name") != "dask-worker":  # dask-jobqueue's default
            site["job_name"] = site.get("name")
        site = {key: site[key] for key in site.keys() & cls.model_fields if site[key] is not None}
        shell = {key: os.environ[name] for key, name in _VARIABLES.items() if os.environ.get(name)}
        given = {key: value for key, value in keywords.items() if value is not None}
        try:
            return cls.parse(site | shell | given)
        except InputError as error:
            cls.parse(given)
            sources = ["jobqueue.yaml", *(_VARIABLES[key] for key in shell)]
            raise InputError(f"With the settings in {' and '.join(sources)}: {error}") from None

    def most_workers(self) -> int:
        return self.jobs * self.cores

    def job_memory(self) -> str:
        return self.memory or f"{_DEFAULT_GIB_PER_CORE * self.cores}GiB"

    def core_bytes(self) -> float:
        return parse_bytes(self.job_memory()) / self.cores

    def workers_in_a_job(self) -> int:
        return self.processes or self.cores

    def python_command(self) -> str:
        """With -P, so that nothing is imported from the folder that a job starts in."""
        python = os.path.expandvars(self.python) if self.python else sys.executable
        try:
            words = [python] if Path(python).exists() else shlex.split(python)
        except ValueError as error:
            raise InputError(f"The option 'python' can't be {python!r}: {error}.") from None
        return shlex.join([os.path.expanduser(words[0]), *words[1:], "-P"])  # noqa: PTH111

    def worker_script(self, scheduler: str = "tls://SCHEDULER", folder: Path = Path("KEYS")) -> str:
        processes = self.workers_in_a_job()
        arguments = [
            *("--nworkers", str(processes)),
            *("--tls-ca-file", str(folder / "cert.pem")),
            *("--tls-cert", str(folder / "cert.pem")),
            *("--tls-key", str(folder / "key.pem")),
            *(word for argument in self.worker_extra_args for word in shlex.split(argument)),
        ]
        return self._job(
            scheduler=shlex.quote(scheduler),
            name='"$SLURM_JOB_ID@$SLURMD_NODENAME@"',
            processes=processes,
            python=self.python_command(),
            worker_command="hpcpm.engine.slurm.worker",
            worker_extra_args=[shlex.join(arguments)],
            local_directory=self.local_directory and shlex.quote(self.local_directory),
        ).job_script()

    def driver_script(self, arguments: list[str], walltime: str, local_workers: int = 0) -> str:
        """The script of a job that runs Python with these arguments, and perhaps the work too."""
        job = self._job(
            queue=self.driver_queue or self.queue,
            cores=local_workers or 1,
            memory=max(
                self.driver_memory,
                f"{_DEFAULT_GIB_PER_CORE * local_workers}GiB",
                key=parse_bytes,
            ),
            walltime=walltime,
            job_cpu=None,
            job_mem=None,
        )
        command = f"exec {self.python_command()} {shlex.join(arguments)}"
        return "\n".join([self.shebang, "", job.job_header, *self.job_script_prologue, command, ""])

    def check_with_slurm(self) -> None:
        """Refuse worker jobs that would be rejected, or would wait for ever."""
        self.check_partition(self.queue, "walltime", self.walltime)
        commands.try_out(self.worker_script())

    def check_partition(self, queue: str | None, option: str, walltime: str | None) -> None:
        """What ``sbatch --test-only`` lets through."""
        overridden = " ".join([*self.job_extra_directives, *os.environ])
        if re.search(r"(^| )(-p|--partition)", overridden):
            return
        if not (partitions := commands.find_partitions(queue)):
            return
        if not (open_ones := [partition for partition in partitions if partition.state == "up"]):
            raise InputError(
                f"The partition {partitions[0].name!r} is {partitions[0].state}, so its jobs "
                "would wait (PartitionDown). Choose another `queue`, or come back later."
            )
        longest = max(open_ones, key=lambda partition: commands.seconds_of(partition.time_limit))
        # A quality of service may lift the limit. If it doesn't, the queue will say so.
        if re.search(r"(^| )(-q|--qos|SBATCH_QOS|-t|--time)", overridden):
            return
        if walltime and commands.seconds_of(walltime) > commands.seconds_of(longest.time_limit):
            raise InputError(
                f"The {option} {walltime} is over the time limit of the partition "
                f"{longest.name!r}, {longest.time_limit} (PartitionTimeLimit). Ask for less: "
                "work carries on in new jobs."
            )

    def find_driver_walltime(self) -> str:
        if self.driver_walltime:
            return self.driver_walltime
        partitions = commands.find_partitions(self.driver_queue or self.queue)
        limits = [partition.time_limit for partition in partitions]
        return min([DEFAULT_DRIVER_WALLTIME, *limits], key=commands.seconds_of)

    def _job(self, **changes: Any) -> SLURMJob:
        keywords = self.model_dump(include=_PASSED_ON) | {"memory": self.job_memory()}
        with without_site_paths():
            return SLURMJob(**keywords | changes)


_SITE = "jobqueue.slurm"
_VARIABLES = {
    "queue": "SBATCH_PARTITION",
    "account": "SBATCH_ACCOUNT",
    "walltime": "SBATCH_TIMELIMIT",
}
_PASSED_ON = {
    *("queue", "account", "cores", "walltime", "interface", "job_cpu", "job_mem", "job_name"),
    *("job_extra_directives", "job_directives_skip", "job_script_prologue", "shebang"),
    "death_timeout",
}


def without_site_paths() -> dask.config.set:
    """Keep dask-jobqueue from using, unquoted, the site settings that we have read already."""
    keys = ("log-directory", "local-directory", "job-cpu", "job-mem")
    return dask.config.set({f"{_SITE}.{key}": None for key in keys})
