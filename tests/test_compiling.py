"""Machine code that is kept between processes."""

import os

import numpy as np
import pytest

import hpcpm
from hpcpm import compiling
from hpcpm.twostep import kernels, machine
from hpcpm.twostep.library import as_model


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Forget the models that were loaded. Gives the scans that have had to be compiled since."""
    monkeypatch.setattr(compiling, "_machine_code_folder", lambda package: tmp_path)
    compiled, compile_now = [], machine._object_code

    def counted(scan, target):
        compiled.append(scan)
        return compile_now(scan, target)

    def start():
        monkeypatch.setattr(kernels, "_addresses", {})
        compiled.clear()
        return compiled

    monkeypatch.setattr(machine, "_object_code", counted)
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
