"""Every call, through Python, the shell and SLURM, beside its floor and what ``check`` expects.

    python -m benchmarks.suite small paper --only cpm,validate --through python,shell --write

Each runs in a new process with one worker, on newly simulated files, once the code is compiled.
Unset OPENBLAS_CORETYPE, OPENBLAS_L2_SIZE and PYTHONDONTWRITEBYTECODE. SLURM needs root.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import tomli_w
from threadpoolctl import threadpool_limits

import hpcpm
from benchmarks.pages import show_table, write_option
from benchmarks.suite_steps import SIZES, Size, steps_at, write_inputs
from benchmarks.units import cpu_seconds, measure_g, measure_l
from hpcpm.console import silenced

HPCPM = Path(sys.executable).with_name("hpcpm")
PRIVATE_SLURM = Path(__file__).parents[1] / "deploy/private-slurm"
# Times the call alone, with its module loaded. ru_maxrss would start from the parent's.
_CALLING = """
import contextlib, json, os, pathlib, sys, hpcpm
call, keywords = getattr(hpcpm, sys.argv[1]), json.loads(sys.argv[2])
began, has_workers = sum(os.times()[:4]), "client" in call.__annotations__
with hpcpm.connect("local", workers=1) if has_workers else contextlib.nullcontext():
    call(**keywords)
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(sum(os.times()[:4]) - began, int(peak) * 1024)
"""
_UNITS = {"s": 1, "min": 60, "h": 3600}


def _run(*command):
    """Its output, its CPU seconds and its seconds by the clock."""
    wall, cpu = time.perf_counter(), cpu_seconds()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return done.stdout, cpu_seconds() - cpu, time.perf_counter() - wall


def writing_to(stem, step):
    if step.call == "add_phenotypes":  # it changes its store, so each run takes a copy
        shutil.copytree(step.keywords["data"], stem, copy_function=os.link)
        return step.keywords | {"data": stem}
    return step.keywords | {"out": f"{stem}.{'html' if step.call == 'report' else 'zarr'}"}


def job_file(stem, step, **cluster):
    steps = [{"call": step.call, **writing_to(stem, step)}]
    job = Path(f"{stem}.toml")
    job.write_text(tomli_w.dumps({"reports": False, "cluster": cluster, "steps": steps}))
    return job


def through_python(name, step):
    keywords = json.dumps(writing_to(f"{name}-python", step))
    output = _run(sys.executable, "-c", _CALLING, step.call, keywords)[0]
    cpu, peak = map(float, output.split()[-2:])
    return {"Python": f"{cpu:.1f}", "GiB": f"{peak / 2**30:.1f}"}


def through_shell(name, step):
    if step.call == "report":
        return {"Shell": f"{_run(HPCPM, 'report', step.keywords['result'])[1]:.1f}"}
    job = job_file(name, step, workers=1)
    said, checking, _ = _run(HPCPM, "check", job)
    row = {"Shell": f"{(cpu := _run(HPCPM, 'run', job)[1]):.1f}"}
    if "of CPU time" in said:
        *_, number, unit = said.partition("of CPU time")[0].split()
        ratio = float(number) * _UNITS[unit] / cpu
        row |= {"`check` says": f"{ratio:.1f} times", "`check` takes": f"{checking:.1f}"}
    return row


def through_slurm(name, step, folder):
    if step.call == "report":
        return {}
    job = job_file(f"{name}-slurm", step, kind="slurm", jobs=1, cores=1, memory="4GiB")
    return {"SLURM": f"{_run(PRIVATE_SLURM, 'run', folder, HPCPM, 'run', job)[2]:.1f}"}


@contextlib.contextmanager
def private_slurm():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        _run(PRIVATE_SLURM, "start", folder)
        try:
            yield folder
        finally:
            _run(PRIVATE_SLURM, "stop", folder)


def run_here(name, steps):
    """Untimed, after the steps that it reads, unless it has been run."""
    if not Path(f"{name}.zarr").exists():
        run_inputs(name, steps)
        with silenced():
            getattr(hpcpm, steps[name].call)(**writing_to(name, steps[name]))


def run_inputs(name, steps):
    for other in filter(steps[name].reads, steps):
        run_here(other, steps)


@contextlib.contextmanager
def new_study(size, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with silenced():
            write_inputs(size, seed)
        yield steps_at(size, seed)


@click.command()
@click.argument("sizes", nargs=-1, required=True, type=click.Choice(list(SIZES)))
@click.option("--only", default="", help="The beginnings of steps' names, with commas between.")
@click.option("--through", default="python,shell", show_default=True, help="Also: slurm.")
@click.option("--seed", type=int, default=lambda: secrets.randbelow(10**6))
@write_option
def main(sizes, only, through, seed):
    """Prints each step's row, and then the steps that are furthest above their floors."""
    print(f"The seed is {seed}.")
    units = {"G": measure_g(), "L": measure_l()}
    show_table("units", [{"Unit": unit, "Here": f"{units[unit] * 1e3:.2f} ms"} for unit in units])
    with new_study(Size(40, 20, 12), seed) as steps:
        wanted = [name for name in steps if name.startswith(tuple(only.split(",")))]
        names = [name for name in wanted if only or not name.startswith("players")]
        for name in names:
            if steps[name].call in ("cpm", "fit", "fit_twostep", "recover", "power"):
                run_here(name, steps)  # compiles
    with private_slurm() if "slurm" in through else contextlib.nullcontext() as slurm:
        routes = {"python": through_python, "shell": through_shell}
        routes["slurm"] = lambda name, step: through_slurm(name, step, slurm)
        chosen = [routes[name] for name in through.split(",")]
        for size in sizes:
            with new_study(SIZES[size], seed) as steps:
                rows = [measure(name, size, steps, chosen) for name in names]
            gaps = {row["Step"]: _seconds(row) - float(row["Floor"]) for row in rows}
            print("Furthest above the floor:", *sorted(gaps, key=gaps.get, reverse=True)[:8])


def measure(name, size, steps, routes):
    run_inputs(name, steps)
    row = {"Step": f"`{name}`"}
    for route in routes:
        row |= route(name, steps[name])
    with threadpool_limits(1):
        row["Floor"] = f"{steps[name].floor():.2f}"
    show_table(f"suite-{size}", [row])  # at once, since the whole size takes minutes
    return row


def _seconds(row):
    return float(row.get("Python") or row.get("Shell") or row.get("SLURM", 0))


if __name__ == "__main__":
    main()
