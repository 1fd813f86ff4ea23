"""The time and size of CPM's report: python -m benchmarks.report SIZE ... [--write]

The sizes are small, paper and large. The path of a result of any kind times that result instead.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import xarray as xr

import hpcpm
from benchmarks.pages import show_table, write_option
from benchmarks.units import cpu_seconds
from hpcpm.store.checksums import label, seal, write_group

OUTCOMES = ["body_image", "binge", "compensatory"]


class Size(NamedTuple):
    subjects: int
    nodes: int
    permutations: int


SIZES = {
    "small": Size(60, 100, 1000),
    "paper": Size(660, 268, 1000),
    "large": Size(6600, 1000, 100_000),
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
    out.mkdir()
    groups = [node for node in result.subtree if not node.is_root]
    for node in groups:
        write_group(node.to_dataset(inherit=False), out, node.path)
    label(out, **result.attrs)
    seal(out, "cpm", groups=[node.path for node in groups])
    return out


def measure_report(result: Path, folder: Path) -> dict[str, str]:
    """In a new process, so that loading the libraries counts too."""
    page, began = folder / "report.html", cpu_seconds()
    subprocess.check_output(
        [Path(sys.executable).with_name("hpcpm"), "report", result, "--out", page]
    )
    row, sizes = {"CPU time": f"{cpu_seconds() - began:.1f} s"}, {"page": page.stat().st_size}
    for part in folder.glob("report-files/*/"):
        sizes[part.name] = sum(file.stat().st_size for file in part.iterdir())
    return row | {name.title(): f"{size / 1e6:.1f} MB" for name, size in sizes.items()}


@click.command()
@click.argument("names", nargs=-1, required=True)
@write_option
def main(names):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            if name not in SIZES:
                print(name, measure_report(Path(name), Path(folder)))
                continue
            result = spliced_cpm(SIZES[name], Path(folder, "cpm.zarr"))
            row = {"Subjects; nodes; shuffles": "; ".join(f"{count:,}" for count in SIZES[name])}
            show_table("reports", [row | measure_report(result, Path(folder))])


if __name__ == "__main__":
    main()
