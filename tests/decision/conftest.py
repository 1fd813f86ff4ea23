import pytest

import hpcpm
from benchmarks import twostep_data
from hpcpm.decision.hierarchy.sampling import draws


@pytest.fixture(autouse=True)
def on_one_cluster(client):
    """Calls find the module's cluster, and so don't each start one."""


@pytest.fixture(scope="session")
def onysk(real_data):
    return twostep_data.onysk()


@pytest.fixture(scope="session")
def nussenbaum_trials(real_data):
    return twostep_data.nussenbaum()


@pytest.fixture
def one_round(monkeypatch):
    """Chains stop after their first round, for tests that don't need precise draws."""
    monkeypatch.setattr(draws, "GOALS", dict.fromkeys(draws.GOALS, 1))
    monkeypatch.setattr(draws, "HIGHEST_RHAT", 10)


@pytest.fixture
def small():
    """20 subjects in two groups and two conditions."""
    return hpcpm.simulate_trials([9, 11], 80, seed=1)
