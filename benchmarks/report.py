"""The time of ``describe``, ``tables`` and ``report``: python -m benchmarks.report [SIZE ...]

The sizes are small, paper (the default) and large. A result's path times that result instead.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

import hpcpm
from benchmarks.units import cpu_seconds, measure_g
from hpcpm.store.results import claim_result

OUTCOMES = ["body_image", "binge", "compensatory"]


class Size(NamedTuple):
    subjects: int
    nodes: int
    permutations: int
    sessions: int


SIZES = {
    "small": Size(60, 100, 1000, 60),
    "paper": Size(660, 268, 1000, 134),
    "large": Size(6600, 1000, 100_000, 1340),
}


def spliced_cpm(size: Size, out: Path) -> Path:
    """A result whose tables have all their rows, from runs that each have one side of its size."""

    def simulated(subjects: int, nodes: int, planted: int) -> xr.Dataset:
        return hpcpm.simulate_connectomes(
            subjects, nodes, outcomes=OUTCOMES, effect=0.3, planted=planted
        )

    control = ["age", "sex", "mean_fd", "bmi"]
    tall = simulated(size.subjects, 30, 10)
    result = hpcpm.cpm(tall, OUTCOMES, permutations=0, control=control)
    shuffled = hpcpm.cpm(tall, OUTCOMES, repeats=1, permutations=99, control=control)
    for name in ("scores", "control"):
        drawn = np.random.default_rng(0).integers(99, size=size.permutations)
        null = shuffled[name]["null"].isel(shuffle=drawn)
        result[name] = result[name].to_dataset().drop_vars("null").assign(null=null)
    wide = simulated(min(size.subjects, 200), size.nodes, size.nodes)
    anatomy = hpcpm.cpm(wide, OUTCOMES, repeats=1, permutations=0)
    result["edges"], result["atlas"] = anatomy["edges"], anatomy["atlas"]
    result.attrs["options"]["permutations"] = size.permutations
    provenance = {name: value for name, value in result.attrs.items() if name != "format_version"}
    with claim_result(out, provenance) as store:
        store.finish(xr.DataTree(children=result.children))
    return out


def show_time(title: str, call: Callable, *arguments, **keywords) -> None:
    began, cpu_began = time.perf_counter(), cpu_seconds()
    call(*arguments, **keywords)
    seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu_began
    print(f"{title}: {seconds:.2f} s; {cpu:.2f} s of CPU time, or {cpu / measure_g():,.0f} G")


def time_result(result: Path, folder: Path) -> None:
    show_time(f"tables of {result.stem}", hpcpm.tables, result)
    # In a new process, so that loading the libraries counts too.
    page = folder / f"{result.stem}.html"
    command = [Path(sys.executable).with_name("hpcpm"), "report", result, "--out", page]
    show_time(f"report of {result.stem}", subprocess.check_output, command)
    sizes = {"page": page.stat().st_size}
    for part in sorted(folder.glob(f"{result.stem}-files/*/")):
        sizes[part.name] = sum(file.stat().st_size for file in part.iterdir())
    print("   ", ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in sizes.items()))


def time_size(size: Size, folder: Path) -> None:
    trials = hpcpm.simulate_trials(size.sessions // 2)
    samples = {"connectomes": hpcpm.simulate_connectomes(size.subjects, 10), "trials": trials}
    for kind, data in samples.items():
        show_time(f"describe {kind}", hpcpm.describe, data, out=folder / f"{kind}.zarr")
    hpcpm.fit_twostep(trials, formula="group * condition", permutations=0, out=folder / "fit.zarr")
    spliced_cpm(size, folder / "cpm.zarr")
    for result in sorted(folder.glob("*.zarr")):
        time_result(result, folder)


def main() -> None:
    for name in sys.argv[1:] or ["paper"]:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            if name in SIZES:
                time_size(SIZES[name], Path(folder))
            else:
                time_result(Path(name), Path(folder))


if __name__ == "__main__":
    main()
