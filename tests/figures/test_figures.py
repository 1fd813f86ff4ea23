import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

import hpcpm
from hpcpm import figures
from hpcpm.figures import style
from hpcpm.figures.words import p_text
from hpcpm.reporting.rendering import save_figure
from tests.reporting.reading import collisions, quick_cpm

# Node numbers: left prefrontal to right occipital, and two on the left.
POSITIVE, NEGATIVE = (5, 12), (2, 8)
NODES = pd.DataFrame(
    {
        "lobe": ["Occipital", "Temporal", "Prefrontal"] * 4,
        "network": ["Visual", "Motor", "Motor", "Limbic"] * 3,
        "side": ["left", "left", "right", "left", "left", "right"] * 2,
        "x": [-20, -50, 30, -25, -35, 15, -10, -55, 40, -5, -45, 22],
        "y": [-80, -20, 50, -85, 55, 40, -75, -10, 45, -90, -30, -88],
        "z": np.arange(12) * 5 - 20,
    }
)
NODES.loc[[4, 11], "lobe"] = ["Prefrontal", "Occipital"]


@pytest.fixture(scope="module")
def planted(client):
    """Planted in square matrices, so that no order of edges is assumed here."""
    random = np.random.default_rng(0)
    score, noise = random.normal(size=80), random.normal(size=(80, 12, 12))
    for sign, (first, second) in ((1, POSITIVE), (-1, NEGATIVE)):
        noise[:, first - 1, second - 1] += 4 * sign * score
    matrices = 0.1 * (noise + noise.transpose(0, 2, 1)) * (1 - np.eye(12))
    data = hpcpm.import_connectomes(
        matrices, pd.DataFrame({"score": score}), atlas=NODES, measure="z"
    )
    return quick_cpm(data, threshold=1e-6)


def edges_in(axes, sign):
    return [patch.get_path().vertices for patch in axes.patches if patch.get_label() == sign]


def label_nearest(axes, point):
    """The label beside the middle of the arc that this point is under."""
    arc = min(axes.collections[0].get_segments(), key=lambda arc: np.hypot(*(arc - point).T).min())
    middle = arc[len(arc) // 2]
    return min(axes.texts, key=lambda text: np.hypot(*(text.get_position() - middle))).get_text()


def x_of(axes, letter):
    (text,) = (text for text in axes.texts if text.get_text() == letter)
    return text.get_window_extent().x0


def test_a_planted_edge_joins_the_right_lobes_on_the_right_sides_of_the_circle(planted):
    (axes,) = figures.circles(planted, consensus=100).axes
    ((start, _, end),), ((one, _, other),) = (edges_in(axes, s) for s in ("positive", "negative"))
    assert (label_nearest(axes, start), label_nearest(axes, end)) == ("Prefrontal", "Occipital")
    assert start[0] < 0 < end[0] and start[1] > 0 > end[1]
    assert label_nearest(axes, one) == label_nearest(axes, other) == "Temporal"
    assert one[0] < 0 and other[0] < 0
    assert x_of(axes, "L") < axes.transData.transform([0, 0])[0] < x_of(axes, "R")
    assert not axes.xaxis_inverted()


def test_a_planted_edge_joins_the_right_places_in_the_glass_brains(planted):
    rows = np.reshape(figures.glass_brains(planted).axes, (2, 3))
    for row, sign, nodes in zip(rows, ("positive", "negative"), (POSITIVE, NEGATIVE), strict=True):
        for axes, shown, ends in zip(row, ("yz", "xz", "xy"), ("PA", "LR", "LR"), strict=True):
            places = NODES.loc[np.subtract(nodes, 1), list(shown)].to_numpy()
            np.testing.assert_array_equal(edges_in(axes, sign), [places])
            np.testing.assert_array_equal(axes.lines[0].get_xydata(), places)
            assert x_of(axes, ends[0]) < x_of(axes, ends[1]) and not axes.xaxis_inverted()


def test_a_planted_edge_is_counted_between_the_right_networks(planted):
    grid = figures.region_matrices(planted).axes[:3]
    names = [label.get_text() for label in grid[0].get_yticklabels()]
    found = [
        {(*sorted(names[at] for at in text.get_position()), text.get_text()) for text in axes.texts}
        for axes in grid
    ]
    positive, negative = ("Limbic", "Visual"), ("Limbic", "Motor")
    assert found == [{(*positive, "1")}, {(*negative, "1")}, {(*positive, "1"), (*negative, "-1")}]


def test_the_difference_that_is_drawn_is_the_tables(planted):
    tables = hpcpm.tables(planted)
    tables["networks"]["difference"] = 7
    assert {text.get_text() for text in figures.region_matrices(tables).axes[2].texts} == {"7"}


def test_the_masks_hold_the_planted_edges(planted, tmp_path):
    hpcpm.report(planted, tmp_path / "page.html")
    for sign, nodes in (("positive", POSITIVE), ("negative", NEGATIVE)):
        mask = np.loadtxt(tmp_path / f"page-files/masks/1-score-90-{sign}.txt", int)
        assert mask.shape == (12, 12)
        assert (np.argwhere(mask) + 1).tolist() == [list(nodes), list(nodes[::-1])]


def test_nodes_are_sized_by_degree(client):
    result = quick_cpm(hpcpm.simulate_connectomes(100, 30, effect=0.5), permutations=0)
    edges = hpcpm.tables(result)["consensus_edges"].query("network == 'positive' & consensus >= 90")
    degrees = pd.concat([edges["node_1"], edges["node_2"]]).value_counts().to_numpy()
    markers = figures.glass_brains(result).axes[0].lines
    areas = np.array([nodes.get_markersize() ** 2 for nodes in markers for _ in nodes.get_xdata()])
    assert np.ptp(degrees) > 0
    np.testing.assert_allclose(areas / areas[0], degrees / degrees[0])


def test_the_points_and_the_null_are_those_of_the_tables(planted):
    tables = hpcpm.tables(planted)
    points = tables["predictions"].query("network == 'negative'")[["observed", "predicted"]]
    drawn = figures.predictions(planted).axes[1].lines[0].get_xydata()
    # In order of value, so that a vector file can't be matched to a sorted list of ids.
    assert drawn.tolist() == sorted(points.to_numpy().tolist())
    axes = figures.null(planted).axes[1]
    assert axes.patches[0].get_data().values.sum() == 39
    assert axes.lines[-1].get_xdata()[0] == tables["performance"]["rho"][1]


@pytest.mark.parametrize(
    "atlas",
    [
        NODES[["lobe"]],
        NODES[["network", "x"]],
        NODES.assign(side=["", "left", "right"] * 4, x=0),
        NODES.assign(side="left"),
        NODES.assign(lobe=[f"A rather long name {number}" for number in range(12)], side="left"),
    ],
    ids=["no sides", "sides from x", "midline", "one side", "long names"],
)
def test_a_circle_takes_a_partial_atlas(planted, atlas, tmp_path):
    nodes = atlas.rename(columns={"network": "canonical_network"}).assign(node=range(1, 13))
    figure = figures.circles(hpcpm.tables(planted) | {"nodes": nodes}, consensus=90)
    assert not collisions(figure, lambda: save_figure(figure, tmp_path, "circle"))
    assert len(edges_in(figure.axes[0], "positive")) == 1


def test_coordinates_that_are_not_mni_get_no_brain(planted):
    tables = hpcpm.tables(planted)
    with pytest.raises(hpcpm.InputError, match="MNI"):
        figures.glass_brains(tables | {"nodes": tables["nodes"].eval("x = x + 128")})


@pytest.mark.parametrize(
    ("draw", "keywords", "message"),
    [
        (figures.circles, {"outcome": "scroe"}, "Did you mean 'score'"),
        (figures.circles, {"network": "postive"}, "Did you mean 'positive'"),
        (figures.glass_brains, {"consensus": 50}, "no consensus 50"),
        (figures.null, {"level": 0.05}, "no threshold 0.05"),
        (figures.stays, {}, "needs the table 'stays'"),
    ],
)
def test_a_wrong_request_is_explained(planted, draw, keywords, message):
    with pytest.raises(hpcpm.InputError, match=message):
        draw(planted, **keywords)


@pytest.mark.parametrize(
    ("p", "text"), [(1, "1.000"), (1 / 1001, "0.001"), (1e-4, "0.0001"), (0.0502, "0.0502")]
)
def test_a_p_value_is_not_rounded_to_zero_or_into_significance(p, text):
    assert p_text(p) == text


def test_a_users_settings_neither_change_a_figure_nor_are_changed(planted):
    usual = figures.null(planted)._repr_png_()
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "savefig.facecolor": "k"}):
        assert figures.null(planted)._repr_png_() == usual
        assert matplotlib.rcParams["font.size"] == 30


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
DICHROMATS = {
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def apart_for_dichromats(one, other):
    linear = np.array([to_rgb(one), to_rgb(other)]) ** 2.2
    seen = ((linear @ np.transpose(eye)).clip(0, 1) ** (1 / 2.2) for eye in DICHROMATS.values())
    return min(np.linalg.norm(first - second) for first, second in seen)


def test_colours_that_share_a_panel_differ_for_colour_blind_readers():
    assert apart_for_dichromats("tab:red", "tab:green") < 0.25  # the usual mistake
    for pair in itertools.combinations([style.VERMILION, style.BLUE, style.SKY, style.INK], 2):
        assert apart_for_dichromats(*pair) > 0.25


def test_a_factor_may_be_called_table(client):
    trials = hpcpm.simulate_trials((4, 4), 30, conditions=1).rename(group="table")
    assert len(figures.stays(hpcpm.describe(trials, "table")).axes) == 2
