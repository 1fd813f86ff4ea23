"""SLURM's own commands. None goes through a shell."""

import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hpcpm.console import logger
from hpcpm.engine import limits
from hpcpm.engine.progress import duration, never_silent
from hpcpm.errors import InputError, RunError

_ENDED = re.compile("BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|.*FAIL.*|OUT_OF_ME.*|PREEMPTED|TIMEOUT")
# Reasons for waiting that no wait will cure.
_HOPELESS = re.compile(
    r"Partition(Time|Node)Limit|Invalid(Account|QOS)|\w+NotAllowed|BadConstraints"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
)
_NO_ANSWER = re.compile(
    r"unable to contact|connect failure|connection refused|socket timed out|zero bytes were"
    r"|gave no answer|temporarily un|standby mode|communication \w+ failure",
    re.IGNORECASE,
)
_NO_PLACE = re.compile(r"(Max|Grp)SubmitJob")
_NO_NODE = re.compile(r"node configuration is not available|node not available", re.IGNORECASE)
_ANSWER_SECONDS = 50
_WALLTIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")

Answer = TypeVar("Answer")


class SlurmError(RunError):
    """A command failed. The message is in its words."""

    @property
    def is_outage(self) -> bool:
        return bool(_NO_ANSWER.search(str(self)))

    @property
    def is_transient(self) -> bool:
        """Whether a wait may cure it: the controller is away, or our places are all taken."""
        return self.is_outage or bool(_NO_PLACE.search(str(self)))


@dataclass(frozen=True)
class QueuedJob:
    """A line of ``squeue``."""

    id: str
    state: str
    reason: str
    node: str
    time_left: str
    partitions: str
    name: str

    @property
    def has_ended(self) -> bool:
        return bool(_ENDED.fullmatch(self.state))

    @property
    def can_never_start(self) -> bool:
        # For a job that may go to several, the reason is only that of the last one tried.
        is_sure = self.state == "PENDING" and "," not in self.partitions
        return is_sure and bool(_HOPELESS.fullmatch(self.reason))

    def __str__(self) -> str:
        reason = "" if self.reason == "None" else f" ({self.reason})"
        return f"{self.state}{f' on {self.node}' if self.node else ''}{reason}"


@dataclass(frozen=True)
class Partition:
    name: str
    state: str
    time_limit: str


def seconds_of(walltime: str) -> float:
    """Read SLURM's minutes, minutes:seconds, hours:minutes:seconds or days-hours[:minutes...]."""
    if walltime.lower() in ("infinite", "unlimited"):
        return math.inf
    if not (match := _WALLTIME.fullmatch(walltime)):
        raise ValueError("it should be a time as SLURM writes it, such as '02:00:00'")
    days, *clock = match.groups()
    units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
    return int(days or 0) * 86400 + sum(
        int(count or 0) * unit for count, unit in zip(clock, units, strict=True)
    )


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def _call(*command: str, script: str = "", environment: dict[str, str] | None = None) -> str:
    # A user's defaults for these commands could hide our jobs, or ask a question.
    hiding = ("SQUEUE_", "SCANCEL_", "SINFO_")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(hiding)}
    try:
        finished = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=inherited | (environment or {}),
            timeout=_ANSWER_SECONDS,
            start_new_session=True,  # Ctrl-C must not cut short the command that tidies up
            check=False,
        )
    except FileNotFoundError:
        raise InputError(
            f"SLURM's {command[0]} isn't here. Use a login node of your cluster."
        ) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s.") from None
    if finished.returncode:
        raise SlurmError(finished.stderr.strip() or f"{command[0]} failed.")
    return finished.stdout


def patiently(ask: Callable[[], Answer], seconds: float | None = None) -> Answer:
    """Ask again while SLURM's refusal is transient, and say why we wait."""
    seconds = limits.OUTAGE_SECONDS if seconds is None else seconds
    deadline, why = time.monotonic() + seconds, ""
    with never_silent(lambda: f"Still waiting for SLURM. {why}"):
        while True:
            try:
                return ask()
            except SlurmError as error:
                if not error.is_transient or time.monotonic() > deadline:
                    raise
                if not why:
                    logger.info(f"Waiting for SLURM, for up to {duration(seconds)}. {error}")
                why = str(error)
            time.sleep(limits.RETRY_SECONDS)


def directives_of(script: str) -> list[str]:
    """The words of the #SBATCH lines that come before a script's first command."""
    lines = itertools.takewhile(lambda line: line.strip()[:1] in "#", script.splitlines())
    directives = (line.removeprefix("#SBATCH") for line in lines if line.startswith("#SBATCH"))
    try:
        return [word for directive in directives for word in shlex.split(directive, comments=True)]
    except ValueError as error:
        raise InputError(f"An #SBATCH line can't be read: {error}.") from None


def value_of(script: str, short: str, long: str) -> str | None:
    """What a script's directives last give an option."""
    found = re.findall(rf"(?:^| )(?:-{short} ?|--{long}[= ])(\S+)", " ".join(directives_of(script)))
    return found[-1] if found else None


def _sbatch(script: str, *options: str, environment: dict[str, str] | None = None) -> str:
    # Every command follows SLURM_CLUSTERS, but only sbatch follows the other ways to name one.
    followed = os.environ.get("SLURM_CLUSTERS", "")
    named = value_of(script, "M", "clusters?") or os.environ.get("SBATCH_CLUSTERS") or followed
    if named != followed or "," in named or named == "all":
        raise InputError(
            f"Jobs that --clusters or SBATCH_CLUSTERS sends to {named!r} can't be followed. Leave "
            "that out, and use the cluster's own login node, or set SLURM_CLUSTERS to its name."
        )
    # A variable such as SBATCH_PARTITION beats a script's directive, but not an argument.
    return _call("sbatch", *directives_of(script), *options, script=script, environment=environment)


def try_out(script: str) -> None:
    """Raise what sbatch would say against this script, without running it."""
    try:
        try:
            _sbatch(script, "--test-only")
        except SlurmError as error:
            if not _NO_NODE.search(str(error)):
                raise
            # It says the same of nodes that are only drained, for which a real job would wait.
            cancel_ids([submit(script, "hpcpm-trial", Path(os.devnull), "--hold")])
    except SlurmError as error:
        if error.is_transient:
            raise
        raise InputError(f"SLURM refuses the job: {error}") from None


def submit(
    script: str, name: str, log: Path, *options: str, environment: dict[str, str] | None = None
) -> str:
    """Submit a script, and return its job's id."""
    # sbatch expands % in a log's path, unless that has a backslash, which it then drops.
    path = str(log).replace("\\", "\\\\") if "\\" in str(log) else str(log).replace("%", "%%")
    ours = [f"--job-name={name}", f"--output={path}", f"--error={path}", "--open-mode=append"]
    answer = _sbatch(script, "--parsable", *ours, *options, environment=environment)
    # Some sites' sbatch prints a notice first.
    if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id: {answer.strip()}")
    return ids[-1]


def list_jobs(*names: str) -> list[QueuedJob]:
    """This user's jobs with these names, including those that SLURM remembers having ended."""
    lines = _call(
        "squeue",
        "--all",
        "--noheader",
        "--states=all",
        f"--user={os.getuid()}",
        f"--name={','.join(names)}",
        "--format=%i|%T|%r|%N|%L|%P|%j",
    )
    return [QueuedJob(*line.split("|", 6)) for line in lines.splitlines() if "|" in line]


def cancel_ids(ids: Iterable[str]) -> None:
    if ids := list(ids):
        _call("scancel", "--quiet", *ids)


def cancel_named(name: str) -> None:
    _call("scancel", "--quiet", f"--user={os.getuid()}", f"--name={name}")


def requeue(job_id: str) -> None:
    _call("scontrol", "requeue", job_id)


def wait_until_gone(name: str) -> None:
    """Give cancelled jobs a few seconds to leave the queue."""
    for pause in (0.2, 0.5, 1, 2, 3, 4):
        if all(job.has_ended for job in list_jobs(name)):
            return
        time.sleep(pause)


def find_partitions(queue: str | None) -> list[Partition]:
    """Those that a job could go to: the ones named, with commas between, or else the default."""
    lines = _call("sinfo", "--all", "--noheader", "--format=%P|%a|%l").splitlines()
    rows = [line.split("|") for line in lines if "|" in line]
    return [
        Partition(name.removesuffix("*"), state, limit)
        for name, state, limit in rows
        if (name.removesuffix("*") in queue.split(",") if queue else name.endswith("*"))
    ]


def log_tail(log: Path, lines: int = 12) -> str:
    """The end of a job's log, ready to follow a sentence."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 4000))
            last = file.read().decode(errors="replace").strip().splitlines()[-lines:]
    except OSError:
        return f" It has written no log. Can the compute nodes write to {log.parent}?"
    return " Its log ends:" + "".join(f"\n    {line}" for line in last) if last else ""
