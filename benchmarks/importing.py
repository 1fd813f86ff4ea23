"""An import's time and memory, beside merely reading the files with the same library.

python -m benchmarks.importing [SUBJECTS [FORMAT ...]] [--write]
"""

import io
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path

import click
import hdf5storage
import nibabel
import numpy as np
import pandas as pd
import pymatreader
import scipy.io
from nibabel import cifti2

import hpcpm
from benchmarks.pages import show_table, write_option
from benchmarks.units import cpu_seconds, peak_bytes

NODES = 268
NAMES = np.array([f"parcel_{node}" for node in range(NODES)], object)
UPPER = np.triu_indices(NODES, 1)
PARCELS = cifti2.ParcelsAxis.from_brain_models(
    [(NAMES[at], cifti2.BrainModelAxis.from_surface([at], NODES, "Cortex")) for at in range(NODES)]
)


@dataclass(frozen=True)
class Format:
    #: A name with ``{}`` for the id is one subject's. Any other is a stack's.
    name: str
    write: Callable
    read: Callable
    options: dict = field(default_factory=dict)


def save_mat(path: Path, values: np.ndarray, **options: bool) -> None:
    scipy.io.savemat(path, {"fc": values.T}, **options)


def save_conn(path: Path, matrix: np.ndarray) -> None:
    variables = {"Z": matrix, "names": NAMES, "names2": NAMES}
    scipy.io.savemat(path, variables, do_compression=True)


FORMATS = {
    "mat": Format("{}.mat", lambda p, m: save_mat(p, m, do_compression=True), pymatreader.read_mat),
    "mat-uncompressed": Format("{}.mat", save_mat, pymatreader.read_mat),
    "conn": Format("resultsROI_Subject{}_Condition001.mat", save_conn, pymatreader.read_mat),
    "text": Format("{}.txt", lambda p, m: np.savetxt(p, m, "%.7e", "\t"), np.loadtxt),
    "xcp-d": Format(
        "sub-{}_stat-pearsoncorrelation_relmat.tsv",
        lambda path, matrix: pd.DataFrame(matrix, NAMES, NAMES).to_csv(path, sep="\t"),
        lambda path: np.loadtxt(path, skiprows=1, usecols=range(1, NODES + 1)),
    ),
    "cifti": Format(
        "{}.pconn.nii",
        lambda path, matrix: nibabel.save(cifti2.Cifti2Image(matrix, (PARCELS, PARCELS)), path),
        lambda path: nibabel.load(path).get_fdata(),
    ),
    "npy": Format("{}.npy", np.save, np.load),
    "npy-stack": Format("all.npy", np.save, np.load),
    "npy-vectors": Format(
        "all.npy",
        lambda path, stack: np.save(path, np.ascontiguousarray(stack[:, *UPPER])),
        np.load,
        {"measure": "r", "edge_order": "upper"},
    ),
    "npz-stack": Format("all.npz", np.savez_compressed, lambda path: dict(np.load(path))),
    "mat-stack": Format("all.mat", save_mat, pymatreader.read_mat),
    "mat-stack-7.3": Format(
        "all.mat",
        lambda path, stack: hdf5storage.savemat(str(path), {"fc": stack.T}),
        pymatreader.read_mat,
    ),
    "hcp": Format(
        "netmats1.txt",
        lambda path, stack: np.savetxt(path, stack.reshape(len(stack), -1), "%.5g"),
        np.loadtxt,
    ),
}


def matrices(subjects: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return (np.corrcoef(random.normal(size=(NODES, 40))) for _ in range(subjects))


def write_study(folder: Path, kind: str, subjects: int) -> None:
    form = FORMATS[kind]
    folder.mkdir()
    if "{}" in form.name:
        for subject, matrix in enumerate(matrices(subjects), start=1):
            form.write(folder / form.name.format(f"{subject:05}"), matrix)
    else:
        stack = np.fromiter(matrices(subjects), (float, (NODES, NODES)), subjects)
        form.write(folder / form.name, stack)


def read_study(folder: Path, kind: str) -> None:
    for file in sorted(folder.iterdir()):
        FORMATS[kind].read(file)


def import_study(folder: Path, kind: str) -> None:
    with redirect_stderr(io.StringIO()):
        hpcpm.import_connectomes(folder, out=folder.with_suffix(".zarr"), **FORMATS[kind].options)


def measure(work: Callable, folder: Path, kind: str, is_cached: bool) -> tuple[float, float, int]:
    """Wall and CPU seconds and peak bytes. A small study goes first, to load the libraries."""
    work(folder / "small", kind)
    for file in (folder / "study").iterdir():
        with file.open("rb") as content, Path(os.devnull).open("wb") as nowhere:
            os.fsync(content.fileno())
            if is_cached:
                shutil.copyfileobj(content, nowhere)
            else:
                os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    wall, cpu = time.perf_counter(), cpu_seconds()
    work(folder / "study", kind)
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    for store in folder.glob("*.zarr"):
        shutil.rmtree(store)
    return wall, cpu, peak_bytes()


def compare(folder: Path, kind: str) -> dict[str, str]:
    """A table's cells, for files on the disk and then for files in the system's cache."""
    cells = {}
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        for place, is_cached in ("From the disk", False), ("From the cache", True):
            (read, read_cpu, _), (wall, cpu, peak) = (
                pool.submit(measure, work, folder, kind, is_cached).result()
                for work in (read_study, import_study)
            )
            cells[place] = f"{wall:.2f} / {read:.2f} s = {wall / read:.1f} ({cpu / read_cpu:.1f})"
    return cells | {"Peak memory": f"{peak / 2**20:.0f} MiB"}


@click.command()
@click.argument("subjects", default=6600)
@click.argument("kinds", nargs=-1, type=click.Choice(list(FORMATS)))
@write_option
def main(subjects: int, kinds: tuple[str, ...]) -> None:
    rows = []
    for kind in kinds or FORMATS:
        with tempfile.TemporaryDirectory() as name:
            write_study(Path(name, "small"), kind, 2)
            write_study(Path(name, "study"), kind, subjects)
            row = {"Format": f"`{kind}`", "Matrices": f"{subjects:,}"}
            rows.append(row | compare(Path(name), kind))
    show_table("imports", rows)


if __name__ == "__main__":
    main()
