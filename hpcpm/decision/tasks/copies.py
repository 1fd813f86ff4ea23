"""Trials that were pasted twice: under another id, or after themselves."""

import numpy as np

from hpcpm.decision.tasks.environment import Columns
from hpcpm.decision.tasks.paradigm import Paradigm, is_known
from hpcpm.errors import InputError
from hpcpm.readers.trials.session_grid import SessionGrid

# Two people agree on so many choices and chance outcomes less than once in 10^12.
_TELLING_TRIALS = 40
# Outcomes may be the same for everyone, and then people who keep to one option do agree.
_TELLING_SWITCHES = 10
# Missed trials are all alike, so a stretch tells only if this share of it is complete.
_TELLING_SHARE = 0.75
# The multiplier of Fibonacci hashing: 2**64 over the golden ratio.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def refuse_copies(
    task: Paradigm, columns: Columns, sessions: SessionGrid, is_numbered: bool, notes: list[str]
) -> None:
    """Where nothing is left to chance, people can agree on every trial, so that is only noted."""
    # The two-step task's times are no response, and a copy may lack them.
    names = [name for name in (*task.responses, *task.inputs, *task.outcomes) if name in columns]
    keys = np.zeros(columns[names[0]].shape, np.uint64)
    for name in names:
        values = columns[name]
        bits = (
            np.nan_to_num(values + 0.0, nan=np.inf).view(np.uint64)
            if values.dtype.kind == "f"
            else values.astype(np.uint64)
        )
        keys = (keys ^ bits ^ bits >> np.uint64(32)) * _HASH_MULTIPLIER + np.uint64(1)
    complete, first = task.complete(columns), columns[names[0]]
    is_switch = np.zeros_like(complete)
    is_switch[:, 1:] = (first[:, 1:] != first[:, :-1]) & is_known(first)[:, 1:]
    is_timed = len(task.options) < len(task.responses)

    def found(session: int, trials: slice, fault: str, note: str) -> None:
        is_varied = is_switch[session, trials].sum() >= _TELLING_SWITCHES
        if task.copies_are_certain or (is_varied and (is_timed or task.inferred)):
            raise InputError(f"{fault}, so one is a copy. Remove it.")
        if is_varied:
            notes.append(f"{note} Check that none is a copy.")

    seen: dict[bytes, int] = {}
    for session in np.flatnonzero(complete.sum(axis=1) >= _TELLING_TRIALS).tolist():
        if (other := seen.setdefault(keys[session].tobytes(), session)) != session:
            both = f"{sessions.name(other)} and {sessions.name(session)}"
            fault = f"Subjects {both} have the very same trials"
            found(session, slice(None), fault, "Some sessions have the very same responses.")
    for session, earlier, later in () if is_numbered else _repeats(keys, complete):
        fault = (
            f"Subject {sessions.name(session)} has the very same {_TELLING_TRIALS} trials or "
            f"more from their trial {earlier + 1} and from their trial {later + 1}"
        )
        stretch = slice(later, later + _TELLING_TRIALS)
        found(session, stretch, fault, "Some sessions repeat a long stretch of their responses.")


def _repeats(keys: np.ndarray, complete: np.ndarray) -> list[tuple[int, int, int]]:
    """For each session that repeats a stretch: where it first is, and where it is again."""
    if (starts := keys.shape[1] - _TELLING_TRIALS + 1) <= _TELLING_TRIALS:
        return []
    hashes, known = np.zeros((len(keys), starts), np.uint64), np.zeros((len(keys), starts), np.int8)
    for shift in range(_TELLING_TRIALS):
        hashes = (hashes ^ hashes >> np.uint64(29)) * _HASH_MULTIPLIER
        hashes += keys[:, shift : shift + starts]
        known += complete[:, shift : shift + starts]
    is_telling = known >= _TELLING_SHARE * _TELLING_TRIALS
    hashes = np.where(is_telling, hashes, np.arange(starts, dtype=np.uint64))
    order = hashes.argsort(axis=1, kind="stable")
    is_again = np.diff(np.take_along_axis(hashes, order, axis=1)) == 0
    is_again &= np.diff(order) >= _TELLING_TRIALS
    repeats = []
    for session in np.flatnonzero(is_again.any(axis=1)).tolist():
        place = np.where(is_again[session], order[session, :-1], starts).argmin()
        repeats.append((session, *order[session, place : place + 2].tolist()))
    return repeats  # type: ignore[return-value]
