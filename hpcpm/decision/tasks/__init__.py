"""The table of decision tasks.

``import_trials`` reads it, and numba is slow to load. So the modules that need numba (``games``,
``walks`` and ``hidden_chances``) are imported only within the functions that play a task.
"""

from dataclasses import replace

import xarray as xr

from hpcpm.decision.compiler.model import TracedModel
from hpcpm.decision.tasks import bandit, gambling, go_nogo, offers, reaction, reversal, selection
from hpcpm.decision.tasks.paradigm import Paradigm
from hpcpm.decision.tasks.twostep import LAYOUT, TWOSTEP
from hpcpm.errors import InputError, suggest

TASKS = {
    task.name: task
    for task in (
        TWOSTEP,
        bandit.BANDIT,
        reversal.REVERSAL,
        go_nogo.GO_NOGO,
        gambling.GAMBLING,
        offers.DISCOUNTING,
        offers.RISK,
        selection.SELECTION,
        reaction.REACTION,
        selection.TIMED_SELECTION,
    )
}
TASK_OF_MODEL = {name: task for task in TASKS.values() for name in task.models}
#: The task of logs and stores that don't say theirs, and the layout of its rules' short forms.
DEFAULT_TASK, DEFAULT_LAYOUT = TWOSTEP, LAYOUT


def task_named(name: str) -> Paradigm:
    if name not in TASKS:
        raise InputError(f"There is no built-in task {name!r}. {suggest(name, TASKS)}")
    return TASKS[name]


def task_of(given: TracedModel | xr.Dataset) -> Paradigm:
    """A Dataset's task, with its own options; or the one that a model is written for."""
    if isinstance(given, TracedModel):
        return TASKS.get(given.task, Paradigm({}))
    if not (responses := given.attrs.get("responses")):
        return DEFAULT_TASK
    name = given.attrs.get("task")
    return replace(task_named(name), responses=responses) if name else Paradigm(responses)
