"""A job file becomes calls."""

import re
import time
import tomllib
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr
from distributed import Client
from pydantic import Field

from hpcpm.calls import Call, Option
from hpcpm.catalogue import all_calls, find_call, tables
from hpcpm.console import logger
from hpcpm.engine.analysis import AnalysisCall
from hpcpm.engine.cluster import client_or_local, cluster_options
from hpcpm.engine.local import LocalOptions
from hpcpm.engine.progress import duration
from hpcpm.engine.sweep import board_of
from hpcpm.errors import InputError, suggest, telling_of_a_full_disk
from hpcpm.figures.lookup import Tables
from hpcpm.options import Estimate, Settings
from hpcpm.reporting.writing import keep_report
from hpcpm.store.folders import is_whole
from hpcpm.store.reading import StorePath, absolute

if TYPE_CHECKING:
    from hpcpm.engine.slurm.options import SlurmOptions

# A report takes about this many times as long as the libraries take to load.
_REPORT_TO_LOADING = 2


class _JobFile(Settings):
    cluster: dict[str, Any] = Field(default_factory=dict)
    reports: bool = True
    steps: list[dict[str, Any]] = Field(min_length=1)


@dataclass(frozen=True)
class Step:
    title: str
    call: Call
    options: Settings
    inputs: frozenset[Path]
    out: Path | None

    def check(self) -> Estimate:
        with _blaming(self.title):
            return self.call.check(self.options)

    def estimate(self) -> Estimate:
        with _blaming(self.title):
            return self.call.estimate(self.options)

    def run(self) -> xr.Dataset | xr.DataTree:
        with _blaming(self.title):
            return self.call.run(self.options)


@dataclass(frozen=True)
class Job:
    path: Path
    text: str
    cluster: "LocalOptions | SlurmOptions"
    names_a_cluster: bool
    reports: bool
    steps: list[Step]

    def is_ready(self, step: Step, steps_done: int = 0) -> bool:
        """Whether the step can be checked now, or must wait for what an earlier one writes."""
        earlier = self.steps[steps_done : self.steps.index(step)]
        # A step with no `out` changes its input in place, as add_phenotypes does.
        changed = {path for other in earlier if other.out is None for path in other.inputs}
        awaited = {other.out for other in earlier if other.out and not is_whole(other.out)}
        return not step.inputs & (changed | awaited)

    def verdicts(self) -> Iterator[str]:
        """Check each step that can be checked, and say what it will cost."""
        loading = time.process_time()  # so far this process has only loaded the libraries
        for step in self.steps:
            if self.is_ready(step):
                yield f"{step.title}: {self._cost(step, loading)}"
            else:
                yield f"{step.title}: its data come from an earlier step, and are checked then."

    def _cost(self, step: Step, loading: float) -> str:
        estimate, is_analysis = step.estimate(), isinstance(step.call, AnalysisCall)
        # An analysis compares its fingerprint itself. An import may have to read all of its data.
        if not is_analysis and step.out and is_whole(step.out):
            return (
                "its store is finished. A run keeps it, and stops if this step would now give "
                "other data."
            )
        sentences = [f"{estimate.work.rstrip('.')}."]
        if shared := estimate.cpu_seconds:
            alone = loading * (1 + _REPORT_TO_LOADING * (self.reports and is_analysis))
            cores = self.cluster.most_workers()
            sentences.append(
                f"About {duration(alone + shared)} of CPU time, so "
                f"{duration(alone + shared / cores)} or more on {cores} core{'s' * (cores > 1)}."
            )
        if needed := estimate.worker_bytes:
            sentences.append(f"About {max(needed / 2**30, 0.1):.1f} GiB for each worker.")
            if not isinstance(self.cluster, LocalOptions) and needed > self.cluster.core_bytes():
                sentences.append("That is more than each core has: raise `memory`.")
        if estimate.compiling_seconds >= 1:
            sentences.append(
                f"Compiling took {duration(estimate.compiling_seconds)} more, and is needed only "
                "once on each kind of CPU."
            )
        return " ".join(sentences)

    def run(
        self, show: Callable[[Step, Tables], None] | None = None, submitted: bool = False
    ) -> xr.Dataset | xr.DataTree:
        """Run the steps in order, on one cluster. ``show`` gets each analysis's tables."""
        checked: set[str] = set()
        with telling_of_a_full_disk(self.path.parent), self._connect(submitted) as client:
            for place, step in enumerate(self.steps):
                board_of(client).step = step.title
                # A mistake in a late step must not wait for hours of earlier work.
                for later in self.steps[place + 1 :]:
                    if later.title not in checked and self.is_ready(later, steps_done=place):
                        later.check()
                        checked.add(later.title)
                with client.as_current():
                    result = step.run()
                if submitted:
                    logger.info(f"{step.title} is finished.")
                is_analysis = isinstance(step.call, AnalysisCall)
                if step.out and is_analysis and isinstance(result, xr.DataTree):
                    if show:
                        show(step, tables(result))
                    if self.reports:
                        keep_report(result, step.out)
        return result

    def _connect(self, submitted: bool) -> AbstractContextManager[Client]:
        if isinstance(self.cluster, LocalOptions) and not submitted:
            return self.cluster.connect() if self.names_a_cluster else client_or_local(None)
        from hpcpm.engine.slurm.run_folder import RunFolder  # dask-jobqueue is slow to import

        last = self.steps[-1]
        result = last.out or Path(last.options.data)  # type: ignore[attr-defined]
        return RunFolder(self.path).driving(self.cluster, result, submitted)


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def read_job(path: StorePath, cluster_kind: str = "local") -> Job:
    """Read a job file and check its options. ``cluster_kind`` serves if it has no [cluster]."""
    path = absolute(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read the job file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not in UTF-8, as TOML must be. Save it so.") from error
    return parse_job(path, text, {"kind": cluster_kind})


def parse_job(path: Path, text: str, cluster: dict[str, Any], settled: bool = False) -> Job:
    """The job with this text. ``cluster`` is a default for its table, or replaces it if settled."""
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_pasted(text, error)}") from error
    with _blaming(path.name):
        job = _JobFile.parse(content)
    if job.cluster and not settled:
        cluster = {key: _setting_beside(path, key, value) for key, value in job.cluster.items()}
    with _blaming(f"{path.name}, [cluster]"):
        options = cluster_options(cluster)
    steps = [_read_step(keys, number, path) for number, keys in enumerate(job.steps, start=1)]
    writers: dict[Path, Step] = {}
    for step in steps:
        if step.out and writers.setdefault(step.out, step) is not step:
            raise InputError(f"{step.title}: an earlier step already writes {step.out}.")
    return Job(path, text, options, bool(job.cluster), job.reports, steps)


def _pasted(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Text from a message or a web page may only look right."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if character == ":":
            return ". For Python's {'task': 'rest'}, write {'task' = 'rest'}."
        if not character.isascii():
            name = unicodedata.name(character, "strange character").lower()
            return f". Line {place[1]} has a {name} there. Delete it, and type that part again."
    return ""


def _setting_beside(job: Path, key: str, value: Any) -> Any:
    """A cluster's folder is relative to the job file too, unless it starts with ~ or a variable."""
    is_folder = key.endswith("_directory") and isinstance(value, str)
    return str(job.parent / value) if is_folder and not value.startswith(("~", "$")) else value


def _read_step(keys: dict[str, Any], number: int, job: Path) -> Step:
    title = f"{job.name}, step {number}"
    with _blaming(title):
        if "call" not in keys:
            raise InputError(f"The key 'call' is required. {suggest('', all_calls())}")
        call = find_call(keys.pop("call"))
        found: dict[str, list[Path]] = {}
        for key, option in call.options.items():
            if key in keys and option.is_path:
                keys[key] = _beside(job, keys[key], option, found.setdefault(key, []))
        options = call.parse(keys)
        if "out" in call.options and "out" not in keys:
            raise InputError("The option 'out' is required in a job, or the work would be lost.")
    (out,) = found.pop("out", [None])
    inputs = frozenset(path for paths in found.values() for path in paths)
    return Step(f"{title} ({call.name})", call, options, inputs, out)


def _beside(job: Path, value: Any, option: Option, found: list[Path]) -> Any:
    """Make paths relative to the job file absolute, and add them to ``found``."""
    if isinstance(value, list):
        return [_beside(job, item, option, found) for item in value]
    if isinstance(value, dict) and option.takes_mapping:
        return {name: _beside(job, item, option, found) for name, item in value.items()}
    if not isinstance(value, str) or value in option.words:
        return value
    found.append(absolute(value if value.startswith("~") else job.parent / value))
    return str(found[-1])


def run(job: StorePath) -> xr.Dataset | xr.DataTree:
    """Run a job file's steps in order. Finished steps are skipped, and an unfinished one resumes.

    Parameters
    ----------
    job
        A TOML file that lists imports and analyses, as ``hpcpm init`` writes it.

    Returns
    -------
    xarray.Dataset or xarray.DataTree
        The last step's result. ``load`` opens the others.

    Examples
    --------
    >>> from pathlib import Path
    >>> step = '{ call = "simulate_trials", out = "trials.zarr" }'
    >>> _ = Path("job.toml").write_text(f"steps = [{step}]")
    >>> trials = hpcpm.run("job.toml")
    """
    return read_job(job).run()
