"""A vector never gains or loses a node."""

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import ConnectivityMeasure, sym_matrix_to_vec

import hpcpm
from hpcpm import InputError
from tests.readers.samples import NODE_NAMES, UPPER, R, Z, time_series, with_diagonal

WITH_DIAGONAL = np.triu_indices(12)
COUNTS = np.abs(Z * 300).round()


def edges(vectors, **options):
    return hpcpm.import_connectomes(vectors, **options)["connectivity"].values


@pytest.mark.parametrize(
    "diagonal", [0, np.nan, np.inf, 1, 2, 0.5, 3.8, np.where(np.arange(12) % 3, np.inf, 18.7)]
)
@pytest.mark.parametrize("order", ["upper", "nilearn"])
def test_a_diagonal_that_is_alike_is_found(diagonal, order):
    matrices = with_diagonal(Z, diagonal)
    matrices[0, 4, :] = matrices[0, :, 4] = np.nan
    vectors = matrices[:, *WITH_DIAGONAL] if order == "upper" else sym_matrix_to_vec(matrices)
    found = edges(vectors, edge_order=order, measure="z")
    np.testing.assert_allclose(found, matrices[:, *UPPER], 1e-6)


def test_the_z_of_nilearns_vectors_shows_that_it_is_z():
    found = edges(np.arctanh(sym_matrix_to_vec(R)).round(4), edge_order="nilearn")
    np.testing.assert_allclose(found, Z[:, *UPPER], atol=1e-4)


def measured(kind):
    return ConnectivityMeasure(kind=kind, standardize=False).fit_transform(list(time_series()))


@pytest.mark.parametrize(
    ("matrices", "order"),
    [
        (lambda: measured("tangent"), "nilearn"),
        (lambda: measured("covariance"), "nilearn"),
        (lambda: measured("covariance"), "upper"),
        (lambda: with_diagonal(COUNTS * (COUNTS > 33), 0), "upper"),
        (lambda: with_diagonal(COUNTS, np.arange(12)), "upper"),
    ],
)
def test_a_diagonal_that_isnt_alike_is_asked_about(matrices, order):
    matrices, options = matrices(), {"edge_order": order, "measure": "other"}
    vectors = matrices[:, *WITH_DIAGONAL] if order == "upper" else sym_matrix_to_vec(matrices)
    with pytest.raises(InputError, match="diagonal=True if there are 12 nodes"):
        edges(vectors, **options)
    np.testing.assert_allclose(edges(vectors, diagonal=True, **options), matrices[:, *UPPER], 1e-6)
    assert edges(vectors, diagonal=False, **options).shape == vectors.shape


def test_an_atlas_settles_tangent_vectors():
    matrices, atlas = measured("tangent"), pd.DataFrame({"name": NODE_NAMES})
    for discards in (False, True):
        vectors = sym_matrix_to_vec(matrices, discard_diagonal=discards)
        found = edges(vectors, edge_order="nilearn", measure="other", atlas=atlas)
        np.testing.assert_allclose(found, matrices[:, *UPPER], 1e-6)


@pytest.mark.parametrize("nodes", [5, 8, 30])
@pytest.mark.parametrize("order", ["upper", "nilearn"])
def test_strong_neighbours_and_rounding_are_no_diagonal(nodes, order):
    series = np.random.default_rng(0).normal(size=(300, 40, nodes)).cumsum(axis=2)
    matrices = np.array([np.corrcoef(one.T) for one in series]).round(3)
    pairs = np.triu_indices(nodes, 1) if order == "upper" else np.tril_indices(nodes, -1)
    found = edges(matrices[:, *pairs], edge_order=order, measure="r")
    np.testing.assert_allclose(np.tanh(found), matrices[:, *np.triu_indices(nodes, 1)], atol=1e-6)


@pytest.mark.parametrize("layer", ["FA", "GM", "RS"])
def test_real_vectors_keep_their_nodes(layer, real_data):
    folder = real_data / "multilayer"
    dataset = hpcpm.import_connectomes(folder / f"{layer}.npy", edge_order="upper", measure="other")
    assert dataset.sizes["node"] == 76


@pytest.mark.parametrize("stem", ["edge_", ""])
def test_edges_whose_numbers_were_sorted_as_text_are_refused(stem, tmp_path):
    table = pd.DataFrame(Z[:, *UPPER]).add_prefix(stem)
    table[sorted(table)].to_csv(path := tmp_path / "edges.csv", index=False)
    with pytest.raises(InputError, match=f"'{stem}19' comes before '{stem}2'"):
        edges(path, measure="z", edge_order="upper")
    table.to_csv(path, index=False)
    np.testing.assert_allclose(edges(path, measure="z", edge_order="upper"), table, atol=1e-6)


@pytest.mark.parametrize("in_columns", [True, False])
def test_numbers_that_may_be_ids_are_not_matched_by_order(tmp_path, in_columns):
    vectors, numbers = Z[:, *UPPER], np.arange(1, len(Z) + 1)
    table = pd.DataFrame(vectors, numbers).add_prefix("e")
    (table.T if in_columns else table).to_csv(file := tmp_path / "edges.csv")
    people = pd.DataFrame({"subject": numbers, "age": 20.0 + numbers})
    options = {"edge_order": "upper", "measure": "z"}
    in_order = hpcpm.import_connectomes(file, phenotypes=people, **options)
    with pytest.raises(InputError, match=r"those numbers in another order\. Give `ids`"):
        hpcpm.import_connectomes(file, phenotypes=people[::-1], **options)
    named = hpcpm.import_connectomes(file, phenotypes=people[::-1], ids=list(numbers), **options)
    for data in in_order, named:
        np.testing.assert_allclose(data.sortby("age")["connectivity"], vectors, rtol=1e-6)
