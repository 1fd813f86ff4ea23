"""A kill at any write leaves a store as it was before, or as it is after."""

import subprocess
import sys

# Run in a fresh process, which can fork safely: each child dies at its n-th change to the disk.
KILL_EVERYWHERE = """
import itertools, os, shutil, signal, sys
from pathlib import Path

import hpcpm
from tests.readers.samples import R, people

folder = Path(sys.argv[1])
store = folder / "data.zarr"


def in_child(action, last_change=-1):
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        return status == 0
    changes = itertools.count()

    def watch(event, _):
        is_change = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if is_change and next(changes) == last_change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    action()
    os._exit(0)


def importing():
    hpcpm.import_connectomes(R, people()[["participant_id", "age"]], out=store)


def adding():
    hpcpm.add_phenotypes(store, people().assign(age=0).drop(columns="site"), replace=True)


def after_a_killed_import():
    if store.exists():
        hpcpm.load(store).load()
    importing()
    assert hpcpm.load(store).load()["age"][0] == 21


def after_a_killed_addition():
    dataset = hpcpm.load(store).load()
    assert (dataset["age"][0], "score" in dataset) in [(21, False), (0, True)]
    adding()
    assert hpcpm.load(store)["score"][0] == 1.5


importing()
for kills in itertools.count():
    shutil.rmtree(store, ignore_errors=True)
    if in_child(importing, 4 * kills):
        break
    after_a_killed_import()
print(kills)
store.rename(folder / "before")
for kills in itertools.count():
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(folder / "before", store)
    if in_child(adding, kills):
        break
    after_a_killed_addition()
print(kills)
"""


def test_a_kill_loses_nothing(tmp_path, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-c", KILL_EVERYWHERE, tmp_path],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    imports, additions = map(int, done.stdout.split())
    assert imports >= 3
    assert additions >= 10
