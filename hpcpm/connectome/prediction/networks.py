"""The networks and the consensus sets, which both the fits and their tables name."""

from collections.abc import Mapping

import numpy as np

SIGNS = ("positive", "negative")
#: CPM's networks, and whether each holds the edges of each sign.
NETWORKS = {"positive": (True, False), "negative": (False, True), "combined": (True, True)}
CONSENSUS_PERCENTS = (100, 90, 80, 70)
#: A model of all edges is drawn by this percentage of them, with the largest Haufe weights.
STRONGEST_PERCENT = 1
#: The network-based statistic joins edges of either sign, and then those of one sign.
COMPONENTS = ("component", "signed_component")


def strength_weights(networks: Mapping[str, tuple[bool, bool]]) -> np.ndarray:
    """(network, sign): a network with both signs is the positive strength less the negative."""
    return np.array([(up, -down if up else down) for up, down in networks.values()], float)


def consensus(times_selected: np.ndarray, fits: np.ndarray | int, percent: int) -> np.ndarray:
    return times_selected >= np.ceil(percent * fits / 100)
