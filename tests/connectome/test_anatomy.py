import numpy as np
import pandas as pd
import pytest

import hpcpm


@pytest.fixture(scope="module")
def planted(client):
    data = hpcpm.simulate_connectomes(200, 36, effect=0.6, planted=10)
    result = hpcpm.cpm(
        data,
        "score",
        repeats=3,
        permutations=99,
        threshold=[0.05, 1e-6],
        edge_tests=True,
        lesions=True,
    )
    first, second = np.triu_indices(36, 1)
    truth = pd.DataFrame({"node_1": first + 1, "node_2": second + 1, "sign": data["planted"][0]})
    return data, result, hpcpm.tables(result), truth.query("sign != 0")


def pairs(table):
    return set(zip(table["node_1"], table["node_2"], strict=True))


@pytest.mark.parametrize(
    ("network", "sign", "regions"),
    [("positive", 1, ["Default mode"] * 2), ("negative", -1, ["Fronto-parietal", "Limbic"])],
)
def test_planted_edges_are_found_in_their_nodes_and_networks(planted, network, sign, regions):
    data, _, tables, truth = planted
    own, truth = (
        f"threshold == 1e-6 and network == '{network}' and consensus == 100",
        truth[truth["sign"] == sign],
    )
    assert pairs(tables["consensus_edges"].query(own)) == pairs(truth)
    degree = tables["degree"].query(own).set_index("node")
    assert (
        degree["degree"].to_dict() == truth[["node_1", "node_2"]].stack().value_counts().to_dict()
    )
    assert degree["degree"].is_monotonic_decreasing
    assert list(degree["x"]) == list(data["node_x"].sel(node=degree.index.values))
    assert list(tables["top_nodes"].query(own)["node"]) == list(degree.index[:10])
    found = tables["networks"].query(f"{own} and edges > 0")
    possible = 15 if sign > 0 else 36
    assert found.loc[:, "region_1":"share"].values.tolist() == [
        [*regions, 10, possible, 10 / possible]
    ]


def test_consensus_counts_add_up(planted):
    _, result, tables, _ = planted
    shares = result["edges"]["times_selected"].sel(level=0.05, sign="positive").values / 30
    own = "threshold == 0.05 and network == 'positive'"
    counts = tables["consensus"].query(own).set_index("consensus")["edges"]
    assert counts.to_dict() == {p: np.sum(shares >= p / 100 - 1e-9) for p in (100, 90, 80, 70)}
    assert counts[70] > counts[100]
    for name in ("lobes", "networks"):
        totals = tables[name].query(own).groupby("consensus")[["edges", "possible"]].sum()
        assert totals["edges"].to_dict() == counts.to_dict()
        assert set(totals["possible"]) == {630}
        keys = ["threshold", "consensus", "region_1", "region_2"]
        signs = tables[name].pivot(index=keys, columns="network")
        for own_column, column in (("edges", "difference"), ("share", "difference_share")):
            less = signs[own_column]["positive"] - signs[own_column]["negative"]
            np.testing.assert_allclose(signs[column], np.column_stack([less, less]), atol=1e-12)


def test_edge_tests_and_lesions_point_at_the_planted_edges(planted):
    _, _, tables, truth = planted
    assert pairs(tables["edge_tests"].query("p_fwer <= 0.01")) == pairs(truth)
    lesions = tables["lesions"].query("threshold == 1e-6 and network == 'positive'")
    assert list(lesions.query("change < 0")["without"]) == ["Default mode"]


def test_with_no_atlas_there_are_nodes_but_no_regions(planted):
    bare = planted[0][["connectivity", "score"]]
    tables = hpcpm.tables(hpcpm.cpm(bare, "score", repeats=1, permutations=0))
    assert len(tables["degree"]) and not {"lobes", "networks"} & set(tables)
