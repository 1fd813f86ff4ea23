"""What outcomes show of the chances behind them."""

import itertools

import numpy as np
import pytest

import hpcpm
from benchmarks.tasks import HIDDEN_TASKS, said_of_task
from hpcpm.decision.tasks.hidden_chances import Chain, Fitted, Outcomes, drawn_chances

MOVES = np.array([[0.8, 0.2], [0.2, 0.8]])
CELLS = np.array([[0, 1, -1, 0, 0], [1, 1, 0, -1, 0]])
WINS = np.array([[1, 0, 0, 1, 0], [1, 1, 0, 1, 1]], bool)
OUTCOMES = Outcomes(CELLS, WINS, 2)
PATHS = np.array(list(itertools.product((0, 1), repeat=5)))


def weights_of_paths(chances, cells, wins):
    """The joint probability of each path of states, and of these sessions' outcomes."""
    each = chances[PATHS[:, None], cells]
    likelihoods = np.where(cells < 0, 1, np.where(wins, each, 1 - each)).prod(axis=(1, 2))
    return MOVES[PATHS[:, :-1], PATHS[:, 1:]].prod(axis=1) / 2 * likelihoods


@pytest.mark.parametrize("kind", ["together", "apart", "shared"])
def test_a_chains_likelihood_is_the_sum_over_its_paths(kind):
    chances = np.array([[0.1, 0.6], [0.9, 0.3]])[:, : 2 if kind == "together" else 1]
    sessions = [slice(None)] if kind == "shared" else [[0], [1]]
    chains = [CELLS] if kind == "together" else [(cell == CELLS) - 1 for cell in (0, 1)]
    expected = sum(
        np.log(weights_of_paths(chances, cells[own], WINS[own]).sum())
        for cells, own in itertools.product(chains, sessions)
    )
    chain = Chain(MOVES, chances, "", shared_by=OUTCOMES if kind == "shared" else None)
    assert chain.loglik(OUTCOMES) == pytest.approx(expected, rel=1e-5)


def test_chances_are_drawn_from_their_posterior():
    chances = np.array([[0.1, 0.6], [0.9, 0.3]])
    weights = weights_of_paths(chances, CELLS[:1], WINS[:1])
    ways, many = [Fitted(0, Chain(MOVES, chances, ""))], OUTCOMES.of(np.zeros(20_000, int))
    drawn = drawn_chances(ways, many, np.random.default_rng(0))
    counts = np.bincount((drawn[..., 0] > 0.5) @ 2 ** np.arange(5)[::-1], minlength=len(PATHS))
    np.testing.assert_allclose(counts / len(drawn), weights / weights.sum(), atol=0.012)


@pytest.mark.parametrize("label", HIDDEN_TASKS)
def test_the_true_way_is_named(label):
    assert sum(said_of_task(label, 20, seed) == "not" for seed in range(10)) <= 1


def test_a_narrow_lead_settles_nothing_and_the_seed_changes_no_word(real_data):
    trials = hpcpm.import_trials(real_data / "hbayesdm/bandit4arm_exampleData.txt", task="bandit")
    options = {"algorithm": "robust", "draws": 0}
    fits = [hpcpm.fit(trials, "bandit4arm_4par", seed=seed, **options) for seed in range(3)]
    (said,) = {fit.attrs["environment"]["description"] for fit in fits}
    assert "don't tell which" in said and "drift" in said
    assert hpcpm.tables(fits[0])["checks"].simulated.notna().all()
