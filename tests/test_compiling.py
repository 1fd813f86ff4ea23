"""Machine code that is kept between processes."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hpcpm
from hpcpm import compiling
from hpcpm.decision.compiler import codegen, evaluation
from hpcpm.decision.model import as_model


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Forget the models that were loaded. Gives the loops that have had to be compiled since."""
    monkeypatch.setattr(compiling, "_machine_code_folder", lambda: tmp_path)
    compiled, compile_now = [], codegen._object_code

    def counted(loop, target):
        compiled.append(loop)
        return compile_now(loop, target)

    def start():
        monkeypatch.setattr(evaluation, "_addresses", {})
        compiled.clear()
        return compiled

    monkeypatch.setattr(codegen, "_object_code", counted)
    return start


@pytest.fixture(scope="module")
def loglik():
    trials = hpcpm.simulate_trials(4, trials=30)

    def loglik(name):
        parameters = as_model(name).parameters
        return hpcpm.loglik(trials, name, dict.fromkeys(parameters, 0.4)).values

    loglik("onysk2020")  # numba's own code stays in its usual folder
    return loglik


def test_a_model_is_compiled_once_and_not_mistaken_for_another(loglik, new_process):
    compiled = new_process()
    first = loglik("onysk2020")
    assert compiled
    new_process()
    np.testing.assert_array_equal(loglik("onysk2020"), first)
    assert not compiled
    assert (loglik("gillan2016") != first).all() and compiled


@pytest.mark.parametrize("size", [0, 200])
def test_torn_code_is_compiled_again(loglik, new_process, tmp_path, size):
    new_process()
    first = loglik("onysk2020")
    file = min(tmp_path.iterdir())
    os.truncate(file, size)
    compiled = new_process()
    np.testing.assert_array_equal(loglik("onysk2020"), first)
    assert len(compiled) == 1


COUNT_SELECTED_EDGES = """
import numpy as np
from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.connectome.screening.strengths import Strengths
from hpcpm.connectome.screening.selection_codes import as_bits
strengths = Strengths(1, 1, 1, 4, Scratch())
is_selected = np.repeat([True, False], 600).reshape(1, 1, 1, 2, 600)
strengths.add(np.ones((600, 4), np.float32), as_bits(is_selected))
print(strengths.edge_counts(0).sum())
"""


def test_a_changed_constant_in_another_file_is_compiled_in(tmp_path):
    package = shutil.copytree(Path(hpcpm.__file__).parent, tmp_path / "hpcpm")

    def count():
        script = [sys.executable, "-c", COUNT_SELECTED_EDGES]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return int(subprocess.check_output(script, cwd=tmp_path, env=environment))

    before = count()
    constant = "TILE = 64, 512"
    (codes,) = [file for file in package.rglob("*.py") if constant in file.read_text()]
    codes.write_text(codes.read_text().replace(constant, "TILE = 64, 256"))
    assert count() == before == 600


def test_sums_are_reordered_only_where_that_is_asked():
    def total(values):
        return values.sum()

    assert not compiling.compiled()(total).targetoptions["fastmath"]
    assert "reassoc" in compiling.compiled(reorder_sums=True)(total).targetoptions["fastmath"]


def test_numba_still_has_the_private_parts_that_we_use(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_machine_code_folder", lambda: tmp_path)

    @compiling.kernel()
    def first(values):
        return values[0]

    assert first(np.arange(3, 6)) == 3
    assert list(tmp_path.iterdir()), "numba no longer saves through Dispatcher._cache"


def test_subroutines_are_kept_within_their_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_machine_code_folder", lambda: tmp_path)
    counted = compiling.subroutine()(lambda count: np.arange(count))
    doubled = compiling.subroutine()(lambda count: counted(2 * count))
    first, second = (compiling.compiled()(lambda count: doubled(count)) for _ in range(2))
    assert list(first(2)) == list(second(2)) == [0, 1, 2, 3]
    assert second.stats.cache_hits


@pytest.fixture
def times_compiled(tmp_path, monkeypatch):
    """Call a function with two signatures as a new process would, and count the compilations."""
    monkeypatch.setattr(compiling, "_machine_code_folder", lambda: tmp_path)

    def times_compiled():
        @compiling.kernel()
        def double(number):
            return 2 * number

        assert (double(2), double(0.25)) == (4, 0.5)
        return sum(double.stats.cache_misses.values())

    return times_compiled


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda code: code[:-50], lambda code: code[:900] + bytes(512) + code[1412:]],
    ids=["empty", "cut short", "zeros"],
)
def test_a_damaged_file_is_compiled_again_and_mended(times_compiled, tmp_path, damage):
    assert (times_compiled(), times_compiled()) == (2, 0)
    file = min(tmp_path.iterdir())
    file.write_bytes(damage(file.read_bytes()))
    assert (times_compiled(), times_compiled()) == (1, 0)


def test_a_full_disk_only_costs_the_compiling(times_compiled, tmp_path, monkeypatch):
    def write_some(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_some)
    assert (times_compiled(), times_compiled()) == (2, 2)
    assert not list(tmp_path.iterdir())


def test_no_lock_is_taken_that_a_stopped_process_could_hold(times_compiled, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: pytest.fail("a lock was taken"))
    assert (times_compiled(), times_compiled()) == (2, 0)
