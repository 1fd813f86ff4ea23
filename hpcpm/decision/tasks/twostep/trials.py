"""A trial of the two-step task: its events, what a miss does to them, and what a rule reads."""

import numpy as np
import xarray as xr

from hpcpm.decision.compiler.layout import Response, TrialLayout
from hpcpm.decision.tasks.environment import Columns
from hpcpm.errors import InputError
from hpcpm.store.schemas import BY_TRIAL, Variable

EVENTS = ("choice1", "state", "choice2", "reward")
TIMES = {"rt1": "choice1", "rt2": "choice2"}
#: How often a first choice leads to the state of its own number.
COMMON_CHANCE = 0.7
VARIABLES = {
    "choice1": Variable(BY_TRIAL, "codes", "0 commonly leads to state 0.", True, options=2),
    "state": Variable(BY_TRIAL, "codes", "The second stage's state.", True, options=2),
    "choice2": Variable(BY_TRIAL, "codes", "The choice in that state.", True, options=2),
    "reward": Variable(BY_TRIAL, "codes", "1 if rewarded.", True, options=2),
    **dict.fromkeys(TIMES, Variable(BY_TRIAL, "numbers", "Seconds, NaN if unknown.")),
}
#: Ends a sentence of an import's notes, by which a store of format 1 shows that it was done.
SWAP_NOTE = "choice1 is swapped there."
LAYOUT = TrialLayout(
    task="twostep",
    responses=(
        Response("log odds", ("choice1",), 2, made_if="started"),
        Response("log odds", ("choice2",), 2, made_if="complete"),
    ),
    facts={**dict.fromkeys([*EVENTS, "complete"], (0, 1)), "previous": (-1, 0, 1)},
    learns_if="complete",
    bits=(*EVENTS, "started", "complete", "after_1", "after_0"),
    differences={"previous": ("after_1", "after_0")},
    short_forms=("first_choice", "second_choice"),
    events=EVENTS,
    signs_before={"previous": "choice1"},
)
CAUSES = {"state": ["choice1"], "logged_choice1": ["choice1"], "reward": ["choice1", "choice2"]}


def carry_misses(events: np.ndarray) -> np.ndarray:
    """Nothing follows a missed first choice, and a second stage counts only if it is whole."""
    carried = events.copy()
    carried[1, events[0] < 0] = -1
    carried[2:, (events < 0).any(axis=0)] = -1
    return carried


def count_misses(events: Columns, trials: int) -> str:
    first, second = ((events[name] >= 0).sum() for name in ("choice1", "choice2"))
    return f"{trials - first:,} lack a first choice and {first - second:,} more lack a second stage"


def complete(events: Columns) -> np.ndarray:
    return np.all([events[name] >= 0 for name in EVENTS], axis=0)


def facts(events: Columns) -> Columns:
    before = np.full_like(events["choice1"], -1)
    before[:, 1:] = events["choice1"][:, :-1]
    return {
        **{name: events[name] == 1 for name in EVENTS},
        "started": events["choice1"] >= 0,
        "complete": complete(events),
        "after_1": before == 1,
        "after_0": before == 0,
    }


def derived(name: str, events: Columns, dataset: xr.Dataset) -> np.ndarray | None:
    if name == "previous":
        return np.subtract(*(facts(events)[key] for key in LAYOUT.differences[name]), dtype=float)
    if name not in ("swapped", "logged_choice1"):
        return None
    if "swapped" in dataset:
        swapped = dataset["swapped"].values[:, None]
    elif any(SWAP_NOTE in note for note in dataset.attrs.get("notes", ())):
        raise InputError(
            f"A rule reads trial.{name}, but this store doesn't say which sessions were swapped. "
            "Import the trials again, to another `out`."
        )
    else:
        swapped = np.zeros((dataset.sizes["session"], 1))
    choice = events["choice1"]
    return swapped if name == "swapped" else np.where(choice < 0, -1, abs(choice - swapped))
