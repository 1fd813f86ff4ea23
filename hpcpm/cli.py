"""The command line: arguments in, tables out. Commands import what they need, so help is quick."""

import atexit
import gc
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import hpcpm
from hpcpm.errors import HpcpmWarning, InputError, RunError, listing
from hpcpm.version import __version__

if TYPE_CHECKING:
    import pandas as pd

    from hpcpm.calls import Option
    from hpcpm.figures.lookup import Tables
    from hpcpm.jobs.running import Step

#: A public call whose name starts so is a command of ``hpcpm import``, under the rest of its name.
_IMPORT_PREFIXES = ("import_", "add_")
_job_file = click.argument("job", type=click.Path(path_type=Path))


class _Commands(click.Group):
    """Ends with one message and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, RunError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            click.echo("Interrupted. What was finished is kept.", err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Connectome-based predictive modelling and decision models, on Dask."""


@commands.command()
@click.argument("folder", type=click.Path(path_type=Path), default="hpcpm-demo")
def demo(folder: Path) -> None:
    """Simulate some studies and analyse them, by default in hpcpm-demo."""
    from hpcpm.console import silenced
    from hpcpm.jobs.templates import write_template

    first, second = jobs = [folder / f"demo-{kind}.toml" for kind in ("connectomes", "decisions")]
    for file in (*jobs, folder / "demo_statistic.py"):
        write_template(file.name, file)
    click.echo(f"Running {first} and {second}. The first run also compiles the code.", err=True)
    # A process compiles on one core at a time, so the second job has a process of its own.
    command = [sys.executable, "-P", "-m", "hpcpm.cli", "run", str(second.absolute())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as other:
        try:
            _run_and_show(first)
            click.echo(f"Waiting for {second}.", err=True)
            click.echo(other.communicate()[1], nl=False, err=True)
        finally:
            other.kill()
    if other.returncode:
        sys.exit(other.returncode)
    with silenced():
        _run_and_show(second)  # it is finished, so this only shows its tables


@commands.command()
@click.argument("job", type=click.Path(path_type=Path), default="job.toml")
@click.option(
    "--analysis",
    type=click.Choice(["cpm", "twostep"]),
    default="cpm",
    show_default=True,
    help="The kind of study.",
)
def init(job: Path, analysis: str) -> None:
    """Write a commented job file to edit, by default job.toml."""
    from hpcpm.jobs.templates import write_template

    write_template(f"{analysis}.toml", job)
    click.echo(f"Wrote {job}. Name your files in it, then check it with `hpcpm check`.")


@commands.command()
@_job_file
def check(job: Path) -> None:
    """Validate a job and its data, and estimate its time and memory.

    For SLURM, print its sbatch scripts too.
    """
    from hpcpm.jobs.running import read_job
    from hpcpm.jobs.submission import scripts_of

    checked = read_job(job)
    for verdict in checked.verdicts():
        click.echo(verdict)
    for title, script in scripts_of(checked).items():
        click.echo(f"\n{title}:\n\n{script}", nl=False)


@commands.command()
@_job_file
def submit(job: Path) -> None:
    """Run a job in SLURM's queue, or resume it. It outlives this shell."""
    from hpcpm.jobs import submission

    submission.submit(job)
    click.echo(f"Submitted. Follow it with: hpcpm status {shlex.quote(str(job))}")


@commands.command()
@_job_file
def status(job: Path) -> None:
    """Show a job's progress, its SLURM jobs and its dashboard."""
    from hpcpm.jobs.submission import Submission

    click.echo(Submission(job).status())


@commands.command()
@click.argument("job", type=click.Path(path_type=Path), required=False)
def cancel(job: Path | None) -> None:
    """Stop a job, and keep what it has finished.

    With no JOB, clear the SLURM jobs of Python sessions that were killed.
    """
    from hpcpm.jobs.submission import Submission, clear_abandoned

    if job is None:
        click.echo(f"Killed sessions cleared: {clear_abandoned()}. To stop a job, name its file.")
    else:
        Submission(job).cancel()
        click.echo(f"{job} has no jobs left. Finished blocks are kept.")


@commands.command()
@_job_file
def run(job: Path) -> None:
    """Run a job here, or resume it."""
    _run_and_show(job)


@commands.command()
@click.argument("result", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), help="The page. By default, beside RESULT.")
def report(result: Path, out: Path | None) -> None:
    """Write a result's page, figures and tables."""
    from hpcpm.reporting import writing

    _settle_libraries()
    click.echo(writing.report(result, out))


def _run_and_show(job: Path) -> None:
    from hpcpm.jobs.running import read_job

    checked = read_job(job)
    _settle_libraries()
    checked.run(_show_main_table)


def _show_main_table(step: "Step", tables: "Tables") -> None:
    name, table = next(iter(tables.items()))
    shown = table.to_string(index=False, float_format=_short, max_rows=60)
    if sys.stdout.isatty() and len(shown.partition("\n")[0]) > shutil.get_terminal_size().columns:
        shown = _in_parts(table)
    click.echo(f"\n{name} ({step.out})\n{shown}\n")


def _in_parts(table: "pd.DataFrame") -> str:
    """A table that is too wide for the terminal, with each row's labels on every part of it."""
    is_same = table.nunique(dropna=False) == 1
    heading = ", ".join(
        f"{name} = {_short(table[name].iloc[0])}" for name in table.columns[is_same]
    )
    table = table.loc[:, ~is_same]
    if labels := list(table.select_dtypes(exclude=["number", "bool"])):
        table = table.set_index(labels)
    width = shutil.get_terminal_size().columns
    rows = table.to_string(float_format=_short, max_rows=60, line_width=width)
    return textwrap.fill(heading, width) + ("" if table.empty else f"\n{rows}")


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class _Imports(click.Group):
    """One command for each import, with the Python function's own options."""

    @staticmethod
    def _calls() -> dict[str, str]:
        names = (name for name in dir(hpcpm) if name.startswith(_IMPORT_PREFIXES))
        return {name.partition("_")[2]: name for name in names}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._calls())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        from hpcpm.calls import descriptions_of, summary_of
        from hpcpm.catalogue import find_call

        if cmd_name not in self._calls():
            return None
        call = find_call(self._calls()[cmd_name])
        first, *others = (name for name in call.options if name != "client")

        def callback(**given: tuple[str, ...]) -> None:
            values = {
                key: _value(call.options[key], texts) for key, texts in given.items() if texts
            }
            _settle_libraries()
            call.run(call.parse(values))

        meanings = descriptions_of(call.body) | {"out": "The store to write."}
        parameters: list[click.Parameter] = [click.Argument([first], nargs=-1, required=True)]
        parameters += [_flag(name, call.options[name], meanings.get(name)) for name in others]
        summary = summary_of(call.body)
        return click.Command(
            cmd_name, params=parameters, callback=callback, help=summary, short_help=summary
        )


def _flag(name: str, option: "Option", meaning: str | None) -> click.Option:
    choices = ["true", "false"] if bool in option.types else [] if option.is_path else option.words
    return click.Option(
        [f"--{name.replace('_', '-')}"],
        multiple=True,
        required=name == "out" or option.is_required,
        metavar="NAME=VALUE" if option.takes_mapping else "|".join(map(str, choices)) or "VALUE",
        help=meaning and meaning.replace("``", "`"),
    )


def _value(option: "Option", texts: tuple[str, ...]) -> Any:
    """An option given several times is a list or a mapping."""
    if option.takes_mapping and all("=" in text for text in texts):
        if len(mapping := dict(text.split("=", 1) for text in texts)) < len(texts):
            raise InputError(f"A name is given twice in {listing(texts)}. Give each once.")
        return mapping
    return texts[0] if len(texts) == 1 else list(texts)


commands.add_command(_Imports("import", help="Read your files into a store."))


def _settle_libraries() -> None:
    """Once they are loaded, and before the work."""
    gc.freeze()
    gc.set_threshold(20_000)


def _plain_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> str:
    """In a shell, the file and line that warned are no help."""
    return f"{'Warning' if issubclass(category, HpcpmWarning) else category.__name__}: {message}\n"


def main() -> None:
    warnings.formatwarning = _plain_warning  # type: ignore[assignment]
    # Workers use one BLAS thread each. A pool for every core would only spin as it starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Searching the libraries' objects for garbage, as they load and at exit, would take a quarter
    # of a small job's time.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    commands()


if __name__ == "__main__":
    main()
