"""A result is sound with any file system's locks, and with none."""

import errno
import fcntl
import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client

import hpcpm
from hpcpm.engine.analysis import Analysis, analysis
from hpcpm.store import results
from hpcpm.store.blocks import BlockFiles
from hpcpm.store.frames import as_tree
from hpcpm.store.reading import StorePath
from tests.engine.toy import is_right, toy

pytestmark = pytest.mark.usefixtures("client")


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_imports_and_analyses_run_where_flock_fails(number, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    assert hpcpm.simulate_connectomes(10, 4, out=tmp_path / "data").sizes["subject"] == 10
    assert is_right(toy(out=tmp_path / "out"))


@pytest.mark.parametrize("is_extension", [False, True])
def test_of_two_hosts_that_finish_one_result_one_stands_whole(is_extension, tmp_path, monkeypatch):
    """The second runs whole before each rename of the first. Their numbers differ."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    hosts = itertools.count()

    @analysis(method_version=1)
    def study(permutations: int = 1, out: StorePath | None = None, client: Client | None = None):
        table = pd.DataFrame({"host": [next(hosts)]})
        return Analysis({}, None, lambda _: as_tree({"first": table, "second": table}, {}))

    for moment in itertools.count():
        out, moments, returned = tmp_path / str(moment) / "out", itertools.count(), []
        if is_extension:
            study(0, out)
        with monkeypatch.context() as patch:
            for name in "rename", "replace":

                def renaming(*paths, rename=getattr(os, name)):  # noqa: B008
                    is_ours = threading.current_thread() is threading.main_thread()
                    if is_ours and next(moments) == moment:  # noqa: B023
                        returned.append(study(out=out))  # noqa: B023
                    rename(*paths)

                patch.setattr(os, name, renaming)
            returned.append(study(out=out))
        stored = hpcpm.load(out)
        assert stored["first/host"] == stored["second/host"]
        assert all(stored.identical(tree) for tree in returned), moment
        assert [path.name for path in out.parent.iterdir()] == ["out"]
        assert sorted(path.name for path in out.iterdir()) == ["first", "second", "zarr.json"]
        if len(returned) == 1:
            break
    assert moment >= 6


@pytest.mark.parametrize("seed", [0, 1], ids=["same run", "other run"])
def test_a_run_whose_files_another_host_has_cleared(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    out, write = tmp_path / "out", BlockFiles.write

    def second_host_first(*arguments):
        monkeypatch.setattr(BlockFiles, "write", write)
        if seed:
            out.rename(tmp_path / "deleted")
            with pytest.raises(ZeroDivisionError):
                toy(out=out, seed=seed, behaviour={"faulty": 5})
        else:
            toy(out=out)
        write(*arguments)

    monkeypatch.setattr(BlockFiles, "write", second_host_first)
    if seed:
        with pytest.raises(hpcpm.InputError, match="different run"):
            toy(out=out)
        assert is_right(toy(out=out, seed=seed), seed)
    else:
        assert is_right(toy(out=out))


@pytest.mark.parametrize("where", ["folder", "final write"])
def test_a_full_disk_is_one_message_and_the_run_resumes(where, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if where == "folder":
            mkdir, fail = Path.mkdir, failing(errno.ENOSPC)
            patch.setattr(
                Path, "mkdir", lambda p, **o: (fail if p.name == "toy" else mkdir)(p, **o)
            )
        else:
            patch.setattr(results, "write_group", failing(errno.ENOSPC))
        with pytest.raises(
            (hpcpm.RunError, hpcpm.InputError), match=r"Can't write .*No space left"
        ):
            toy(out=tmp_path / "out")
    assert is_right(toy(out=tmp_path / "out", behaviour={"faulty": -1 if where == "folder" else 0}))


def test_any_number_of_blocks_take_one_file_and_come_back_as_they_were(tmp_path):
    arrays = {"text": np.array(["é", ""]), "none": np.empty((0, 2)), "one": np.uint8(7)}
    files = BlockFiles(tmp_path)
    for number in range(3000):
        files.write(f"block-{number}", arrays | {"number": number})
    assert len(list(tmp_path.iterdir())) == 1
    again = BlockFiles(tmp_path)
    assert len(again.names()) == 3000
    np.testing.assert_equal(again.read("block-17"), arrays | {"number": 17})
