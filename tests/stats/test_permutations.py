from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hpcpm.stats.null_model import as_many_cases, fit_null_model
from hpcpm.stats.pvalues import familywise_p, on_one_scale, permutation_p
from hpcpm.stats.shuffles import PlainShuffler, RestrictedShuffler
from hpcpm.stats.strata import Traits, stratify
from hpcpm.stats.streams import generator


def traits(sites, categories=(), measures=()):
    shape = -1, len(sites)
    return Traits(np.array([sites]), np.reshape(categories, shape), np.reshape(measures, shape))


def restricted(seed, families, sites, **others):
    return RestrictedShuffler(seed, families, np.arange(len(sites)), traits(sites, **others))


@pytest.mark.parametrize("kind", [PlainShuffler, restricted])
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2)), min_size=1, max_size=30))
def test_families_move_whole_and_nobody_changes_site(kind, subjects):
    families, sites = np.transpose(subjects)
    shuffler = kind(0, families, sites)
    real, donors = shuffler.orders(range(2))
    assert list(real) == list(range(len(sites)))
    assert sorted(donors) == list(range(len(sites)))
    assert (sites[donors] == sites).all()
    assert len(set(zip(families, families[donors], strict=True))) == len(set(families))


@pytest.mark.parametrize(
    ("kind", "families", "sites", "orders"),
    [
        (PlainShuffler, [0, 1, 2, 3], [0, 0, 0, 0], 24),
        (restricted, [0, 1, 2, 3], [0, 0, 0, 0], 24),
        (restricted, [0, 1, 2, 3, 4], [0, 1, 0, 1, 0], 6 * 2),
        (restricted, [0, 1, 0, 1, 2, 3], [0, 0, 0, 0, 0, 0], 2 * 2 * 2 * 2),
    ],
)
def test_every_order_is_equally_likely(kind, families, sites, orders):
    shuffler = kind(0, np.array(families), np.array(sites))
    counts = Counter(map(tuple, shuffler.orders(range(1, 2401))))
    assert len(counts) == orders
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("kind", [PlainShuffler, restricted])
@given(st.lists(st.tuples(*(st.integers(0, most) for most in (3, 1, 1))), min_size=1, max_size=6))
def test_it_knows_whether_a_shuffle_can_change_an_outcome(kind, subjects):
    families, sites, outcome = np.transpose(subjects)
    shuffler = kind(0, families, sites)
    changes = (outcome[shuffler.orders(range(40))] != outcome).any()
    assert shuffler.can_move(outcome) == changes


def test_strata_are_the_cells_halved_at_each_median_in_turn():
    sex, first, second = np.arange(90) % 2, *np.random.default_rng(0).normal(size=(2, 90))
    strata = stratify(traits(np.zeros(90, int), [sex], [first, second]))
    expected = sex
    for values in (first, second):
        medians = np.array([np.median(values[expected == cell]) for cell in expected])
        expected = 2 * expected + (values > medians)
    assert np.bincount(strata).min() >= 10 and len(set(strata)) == 8
    assert len(set(zip(strata, expected, strict=True))) == 8


def test_categories_too_small_to_shuffle_stay_together_within_their_site():
    strata = stratify(traits([0] * 9 + [1] * 2, [[0, 0, 0, 0, 0, 1, 2, 2, 3, 1, 2]]))
    assert [*Counter(strata).values()] == [5, 4, 2]


def test_parents_swap_with_parents_wherever_their_rows_are():
    random = np.random.default_rng(0)
    family, member = np.divmod(random.permutation(160), 4)
    age = np.where(member < 2, 45, 15) + random.normal(size=160)
    shuffler = restricted(0, family, np.zeros(160, int), measures=[age])
    for donors in shuffler.orders(range(1, 10)):
        assert np.array_equal(member[donors] < 2, member < 2)
        assert np.mean(family[donors] != family) > 0.5


def test_samples_that_differ_by_one_subject_share_nearly_all_of_a_shuffle():
    def donors(rows, shuffle):
        shuffler = RestrictedShuffler(0, rows, rows, traits(rows % 3))
        return dict(zip(rows, rows[shuffler.orders(range(shuffle, shuffle + 1))[0]], strict=True))

    everyone = np.arange(300)
    shared = [
        len(donors(everyone, k).items() & donors(np.delete(everyone, k), k).items())
        for k in range(1, 50)
    ]
    assert np.mean(shared) > 295


@pytest.mark.parametrize("binary", [False, True])
def test_shuffles_keep_an_interaction_that_the_neighbours_would_lose(binary):
    random, site = np.random.default_rng(0), np.arange(4000) // 8
    age, sex = random.normal(size=4000), random.integers(2, size=4000)
    product = age * (sex - 0.5)
    y = (2 * product + random.logistic(size=4000))[None]
    y, uniforms = (1.0 * (y > 1), random.random(4000)) if binary else (y, None)
    model = fit_null_model(y, np.array([age, sex]), traits(site, [sex], [age]), uniforms)
    orders = restricted(0, np.arange(4000), site, categories=[sex], measures=[age]).orders(range(2))
    both, order = model.shuffled(orders), orders[1]
    unmoved, shuffled = as_many_cases(both, y) if binary else both
    assert not binary or shuffled.sum() == y.sum()
    np.testing.assert_allclose(unmoved, y, atol=1e-9)
    real, kept, lost = (stats.pearsonr(v[0], product)[0] for v in (y, shuffled, y[:, order]))
    assert abs(kept - real) < 0.04 and lost < real / 2


@pytest.mark.parametrize("uniforms", [None, np.linspace(0, 0.99, 60)])
def test_among_equals_a_shuffle_only_reorders_the_outcome(uniforms):
    sex, y = np.arange(60) % 2, 1.0 * (np.random.default_rng(0).random((1, 60)) < 0.3)
    model = fit_null_model(y, sex[None], traits(np.zeros(60, int), [sex]), uniforms)
    orders = restricted(0, np.arange(60), np.zeros(60, int), categories=[sex]).orders(range(4))
    shuffled = model.shuffled(orders)
    shuffled = shuffled if uniforms is None else as_many_cases(shuffled, y)
    assert np.array_equal(shuffled[:, 0], y[0, orders])


@pytest.mark.parametrize("kind", [PlainShuffler, restricted])
def test_a_shuffle_is_the_same_whichever_are_drawn_with_it(kind):
    shuffler = kind(0, np.arange(900) * 2 // 3, np.arange(900) // 300)
    alone = [shuffler.orders(range(number, number + 1))[0] for number in range(50)]
    assert np.array_equal(shuffler.orders(range(50)), alone)


def test_streams_differ_by_seed_purpose_and_index():
    keys = [(0, "folds", 1), (1, "folds", 1), (0, "shuffle", 1), (0, "folds", 2), (0, "folds", 1)]
    assert len({generator(*key).random() for key in keys}) == 4


def test_rounded_ties_and_failed_shuffles_count_against_the_data():
    null = np.array([[0.3, 0.0], [0.1, 0.6], [np.nan, 0.0]])
    observed = np.array([0.1 + 0.2, 0.5])
    assert list(permutation_p(observed, null)) == [3 / 4, 2 / 4]
    assert list(familywise_p(observed, null)) == [4 / 4, 3 / 4]
    assert np.isnan(permutation_p(observed, null[:0])).all()
    assert np.isnan(familywise_p(observed, null[:0])).all()


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 6))
def test_a_familywise_p_is_exact_and_lies_between_p_and_bonferronis(seed, shuffles, tests):
    random = np.random.default_rng(seed)
    scores = (random.normal(size=(shuffles + 1, tests)) ** random.integers(1, 5, tests)).round(1)
    scaled, p = on_one_scale(scores), permutation_p(scores[0], scores[1:])
    found = familywise_p(scaled[0], scaled[1:])
    assert (p <= found).all() and (found <= tests * p + 1e-12).all()
    # Under the null, any of these could have been the real data.
    turns = (on_one_scale(np.roll(scores, turn, axis=0)) for turn in range(len(scores)))
    lowest = np.array([familywise_p(own[0], own[1:]).min() for own in turns])
    assert all(np.mean(lowest <= alpha) <= alpha + 1e-12 for alpha in lowest)
