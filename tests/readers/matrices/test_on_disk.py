"""Stacks that are too large to hold are read a part at a time."""

import shutil
import struct
import tracemalloc
from types import SimpleNamespace

import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.io

import hpcpm
from hpcpm import InputError
from hpcpm.readers.matrices import on_disk, sources
from hpcpm.store import connectivity

SUBJECTS, NODES = 400, 50
UPPER = np.triu_indices(NODES, 1)
VECTORS = np.random.default_rng(0).normal(size=(SUBJECTS, len(UPPER[0]))).round(4)
IDS = [f"Zoë-{number:03}" for number in range(SUBJECTS)]
TABLE = pd.DataFrame(VECTORS, pd.Index(IDS, name="id")).add_prefix("edge")[::-1]


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(on_disk, "BATCH_BYTES", 2**17)
    monkeypatch.setattr(sources, "_CACHE_BYTES", 2**17)
    monkeypatch.setattr(connectivity, "CHUNK_SUBJECTS", 40)


def matrices():
    stack = np.zeros((SUBJECTS, NODES, NODES))
    stack[:, *UPPER] = stack[:, *UPPER[::-1]] = VECTORS
    return stack


def conn(path):
    names = np.array([f"roi{node}" for node in range(NODES)], object)
    variables = {"Z": matrices().T[:, ::-1], "names": names, "names2": names[::-1]}
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)


def peak_bytes(path):
    tracemalloc.start()
    try:
        hpcpm.import_connectomes(path, edge_order="upper", out=path.with_suffix(".zarr"))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


WRITERS = {
    "all.npy": lambda path: np.save(path, VECTORS),
    "in-columns.npy": lambda path: np.save(path, VECTORS.T.copy()),
    "fortran.npy": lambda path: np.save(path, matrices().T),
    "all.npz": lambda path: np.savez_compressed(path, edges=VECTORS[::-1], ids=IDS[::-1]),
    "all.csv": TABLE.to_csv,
    "netmats1.txt": lambda path: np.savetxt(path, matrices().reshape(SUBJECTS, -1), "%.4f"),
    "resultsROI_Condition001.mat": conn,
    "uncompressed.mat": lambda path: scipy.io.savemat(
        path, {"ids": np.array(IDS[::-1], object), "all_mats": matrices()[::-1].T}
    ),
    "compressed.mat": lambda path: scipy.io.savemat(
        path, {"tr": 2.0, "fc": VECTORS[::-1], "ids": IDS[::-1]}, do_compression=True
    ),
    "vectors-7.3.mat": lambda path: hdf5storage.savemat(str(path), {"fc": VECTORS.T}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stack_is_never_held_whole_unless_its_format_demands_it(name, tmp_path):
    WRITERS[name](tmp_path / name)
    first = hpcpm.import_connectomes(tmp_path / name, edge_order="upper")
    np.testing.assert_array_equal(first["connectivity"], VECTORS.astype(np.float32))
    if not name.endswith("compressed.mat"):  # before v7.3
        assert peak_bytes(tmp_path / name) < VECTORS.nbytes / 2


@pytest.mark.parametrize("name", ["uncompressed.mat", "compressed.mat", "all.npz"])
def test_a_truncated_stack_is_named(name, tmp_path):
    WRITERS[name](tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-50_000])
    with pytest.raises(InputError, match=f"Can't read .*{name}"):
        hpcpm.import_connectomes(tmp_path / name, edge_order="upper")


@pytest.mark.filterwarnings("ignore:Complex objects")
def test_a_matlab_table_beside_a_stack_does_no_harm(tmp_path):
    def tagged(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    flags, names = struct.pack("<II", 17, 0), (b"people", b"MCOS", b"table")
    table = tagged(6, flags) + b"".join(tagged(1, name) for name in names) + tagged(14, b"")
    WRITERS["compressed.mat"](tmp_path / "all.mat")
    content = (tmp_path / "all.mat").read_bytes()
    (tmp_path / "all.mat").write_bytes(content[:128] + tagged(14, table) + content[128:])
    dataset = hpcpm.import_connectomes(tmp_path / "all.mat", edge_order="upper")
    np.testing.assert_array_equal(dataset["connectivity"], VECTORS.astype(np.float32))


def test_a_complex_stack_is_refused(tmp_path):
    scipy.io.savemat(tmp_path / "all.mat", {"fc": matrices()[:20].T * 1j})
    with pytest.raises(InputError, match="real numbers"):
        hpcpm.import_connectomes(tmp_path / "all.mat", variable="fc")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_large_table_as_excel_saves_it(encoding, tmp_path):
    body = TABLE[-60:].to_csv(sep=";", decimal=",")
    (tmp_path / "all.csv").write_text(f"Kanten für Ruhe;;\n;;\n{body};;\n", encoding, None, "\r\n")
    dataset = hpcpm.import_connectomes(tmp_path / "all.csv", edge_order="upper")
    assert dataset["subject"].values.tolist() == IDS[:60]
    np.testing.assert_array_equal(dataset["connectivity"], VECTORS[:60].astype(np.float32))


def test_a_fault_deep_in_a_large_table_is_placed(tmp_path):
    table = TABLE[:60].astype(object)
    table.iloc[50, 7] = "oops"
    table.to_csv(tmp_path / "all.csv")
    with pytest.raises(InputError, match=r"Row 51 .* 'oops'"):
        hpcpm.import_connectomes(tmp_path / "all.csv", edge_order="upper")
    TABLE[:60].set_axis([*range(100, 159), 101]).rename_axis("id").to_csv(tmp_path / "all.csv")
    with pytest.raises(InputError, match=r"'101' is on both subject 2 .* subject 60"):
        hpcpm.import_connectomes(tmp_path / "all.csv", edge_order="upper")


def test_too_little_room_to_unpack_is_refused(tmp_path, monkeypatch):
    WRITERS["all.npz"](tmp_path / "all.npz")
    room = {str(tmp_path): 10**12}
    monkeypatch.setattr(shutil, "disk_usage", lambda at: SimpleNamespace(free=room.get(at, 10**6)))
    with pytest.raises(InputError, match="TMPDIR"):
        hpcpm.import_connectomes(tmp_path / "all.npz", edge_order="upper")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)  # as in a new process
    assert "connectivity" in hpcpm.import_connectomes(tmp_path / "all.npz", edge_order="upper")
