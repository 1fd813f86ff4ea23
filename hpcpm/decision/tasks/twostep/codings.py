"""How a study coded its choices, states, rewards and misses, as far as the data settle it."""

import numpy as np

from hpcpm.decision.tasks.codings import CodedColumn, Codes, Decoded, Level, has_many
from hpcpm.decision.tasks.twostep.trials import COMMON_CHANCE, EVENTS, SWAP_NOTE, carry_misses
from hpcpm.errors import InputError, listing
from hpcpm.readers.tabular.table import Table
from hpcpm.readers.tabular.values import clean, name_key
from hpcpm.readers.trials.logs import TrialTable, unknown_column
from hpcpm.readers.trials.session_grid import SessionGrid

_REWARD_WORDS = {
    **dict.fromkeys(("yes", "y", "win", "won", "reward", "rewarded"), 1),
    **dict.fromkeys(("no", "n", "loss", "lose", "lost", "nowin", "noreward", "unrewarded"), 0),
}
# Nobody presses one key on so many trials, and someone else the same one.
_TOO_MANY_ALIKE = 40
# Evidence at these odds turns up by chance in under one study in so many.
_DECISIVE_ODDS = 1000
# In a counterbalanced study, a session that is kept is then wrong under once in so many.
_SETTLING_ODDS = 100
# Log odds of 20 to 1, over a whole study, that its first choices don't predict its states.
_STUDY_AT_CHANCE = -3


def decode(trials: TrialTable, sessions: SessionGrid, codes: Codes, notes: list[str]) -> Decoded:
    """Each row's events as 0 or 1, or -1 where missed."""
    table, roles = trials.table, trials.roles
    columns = {role: CodedColumn.read(table, role, roles[role]) for role in EVENTS if role in roles}
    rows = np.ones(len(table), bool)
    coded: dict[str, np.ndarray] = {}
    for role, following in zip(columns, [*list(columns.values())[1:], None], strict=True):
        column = columns[role]
        if role in codes:
            levels = column.named(codes[role])
        elif following is None:
            levels = _reward_codes(column, rows)
        else:
            levels = _option_codes(column, following, rows, sessions.of_row)
        coded[role] = column.coded(levels)
        if role == "choice2":
            coded |= _second_stage(column, levels, coded, rows)
        rows &= coded[role] >= 0
        shown = listing(clean(level) for level in levels if level is not None)
        notes.append(f"{role} is coded {shown}; anything else is a miss.")
    coded = dict(zip(EVENTS, carry_misses(np.stack([coded[role] for role in EVENTS])), strict=True))
    if "choice2" not in codes:
        _refuse_constant(columns["choice2"], coded, trials)
    # In the store, the first choice 0 commonly leads to state 0.
    choice1 = coded["choice1"]
    is_reversed, is_unsettled = _reversed_sessions(choice1, coded["state"], trials, sessions)
    if is_reversed.any():
        is_swapped = is_reversed[sessions.of_row] & (choice1 >= 0)
        coded["choice1"] = np.where(is_swapped, 1 - choice1, choice1)
        notes.append(
            f"In {is_reversed.sum():,} of {len(sessions):,} sessions the first option commonly "
            f"leads to the second state, so {SWAP_NOTE} A rule that compares it with another "
            "column, such as a side, must read trial.swapped or trial.logged_choice1."
        )
    reason = "too few trials in {!r} to tell which transitions are common"
    unsettled = np.flatnonzero(is_unsettled).tolist()
    unusable = {session: reason.format(sessions.conditions[session]) for session in unsettled}
    swapped = {"swapped": is_reversed.astype(float)} if is_reversed.any() else {}
    return Decoded(coded, unusable=unusable, by_session=swapped)


def _refuse_constant(column: CodedColumn, coded: dict[str, np.ndarray], trials: TrialTable) -> None:
    started = coded["choice1"] >= 0
    is_alike = len(column.used(started)) == 1 and started.sum() >= _TOO_MANY_ALIKE
    if (started.any() and not column.used(started)) or (is_alike and len(set(trials.subjects)) > 1):
        held = listing(map(clean, column.used(started))) or "a miss"
        raise InputError(
            f"{column.name!r} is {held} on every trial, so it can't be the second choice. Name the "
            "column that is, with columns={'choice2': 'its name'}."
        )


def _option_codes(
    column: CodedColumn, following: CodedColumn, rows: np.ndarray, sessions: np.ndarray
) -> list[Level | None]:
    """The values that stand for a choice's or the state's options. -1 and 0 may be misses."""
    values = column.used(rows)
    sizes = (2, 4) if column.role == "choice2" else (2,)

    def leads_on(value: Level, among: np.ndarray = rows) -> bool:
        """After a real choice, the next stage varies. After a miss it mostly doesn't."""
        return len(following.used(column.rows(value) & among)) > 1

    levels: list[Level]
    if values == [-1, 0, 1]:  # either 0 and 1, or -1 and 1
        real = [value for value in (-1.0, 0.0) if leads_on(value)]
        levels = [*real, 1.0]
        if len(real) != 1:
            raise column.unclear(values, rows)
    elif values == [-1, 0]:
        levels = [0.0]
    elif len(values) == 2 and (-1 not in values or 1 in values):
        # With one key pressed throughout, the lower value may be the miss and not the other key.
        low, high = (set(following.used(column.rows(value) & rows)) for value in values)
        is_miss = column.role == "choice1" and values[0] in (-1, 0) and len(high) > 1
        levels = values[1:] if is_miss and not low & high else values
    elif values in ([-1, 0, 1, 2, 3], [0, 1, 2, 3]):  # four second choices, counted from 0
        levels = values[-4:]
    else:
        levels = [value for value in values if value not in (-1, 0)]
    if len(levels) <= 1:  # a lone 2 or 3 is the second of a pair of keys
        return [None, *levels] if levels in ([2], [3]) and column.role != "state" else [*levels]
    if len(levels) not in sizes or len({type(level) for level in levels}) > 1:
        raise column.unclear(values, rows)
    if 0 in values and 0 not in levels:
        # Files coded 0 and 1 among files coded 1 and 2 would seem to miss half their trials.
        never_last = ~np.isin(sessions, sessions[column.rows(levels[-1])]) & rows
        suspects = has_many(column.rows(0) & never_last, sessions)[sessions]
        if leads_on(0, suspects) and (column.rows(levels[0]) & suspects).any():
            raise column.unclear(values, rows)
    return [*levels]


def _second_stage(
    column: CodedColumn, levels: list[Level | None], coded: dict[str, np.ndarray], rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Four second choices are two for each state, so they can stand for the state."""
    choice = coded["choice2"]
    if "state" not in coded:
        if levels not in ([0, 1, 2, 3], [1, 2, 3, 4], [3, 4, 5, 6]):
            raise unknown_column(column.table, "state")
        return {
            "state": np.where(choice < 0, -1, choice // 2),
            "choice2": np.where(choice < 0, -1, choice % 2),
        }
    if len(levels) < 4:
        return {}
    within = np.full_like(choice, -1)
    for state in (0, 1):
        here = rows & (coded["state"] == state) & (choice >= 0)
        options, within[here] = np.unique(choice[here], return_inverse=True)
        if len(options) > 2:
            raise column.unclear(column.used(rows), rows)
    return {"choice2": within}


def _reward_codes(column: CodedColumn, rows: np.ndarray) -> list[Level | None]:
    """Judged on completed trials alone, because tasks write anything after a miss."""
    values = column.used(rows)
    if "none" in column.values and len(values) == 1 and isinstance(values[0], str):
        return ["none", *values]
    if len(values) == 1:
        values = [*_outcome_taken_for_a_miss(column, values[0], rows), *values]
    meanings = [
        _REWARD_WORDS.get(name_key(value)) if isinstance(value, str) else int(value > 0)
        for value in values
    ]
    if None in meanings or len(set(meanings)) < len(meanings):
        raise column.unclear(values, rows)
    return [values[meanings.index(paid)] if paid in meanings else None for paid in (0, 1)]


def _outcome_taken_for_a_miss(column: CodedColumn, seen: Level, rows: np.ndarray) -> list[Level]:
    """Beside a lone outcome, many cells that look like misses must be the other one."""
    others = rows & ~column.rows(seen)
    if not has_many(others[rows], np.zeros(rows.sum(), int))[0]:
        return []
    held = [column.values[at] if at >= 0 else "" for at in np.unique(column.places[others])]
    match held, seen:
        case [float(loss)], float(win) if loss < 0 < win:
            return held
    raise InputError(
        f"{column.name!r} holds {listing(map(clean, held))} on {others.sum():,} trials with both "
        f"choices, which would all count as missed and leave {clean(seen)!r} as the only outcome. "
        "Pass codes={'reward': [a, b]} with the values for no reward and a reward. An empty cell "
        "is ''."
    )


def _reversed_sessions(
    choice1: np.ndarray, state: np.ndarray, log: TrialTable, sessions: SessionGrid
) -> tuple[np.ndarray, np.ndarray]:
    """In each session: whether choice 0 commonly leads to state 1; whether that is unsettled."""
    seen = state >= 0

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(sessions.of_row, values & seen)

    trials, lead = total(seen), total(choice1 == state) - total(choice1 != state)
    # Each session's log odds of the direct mapping against the reversed one.
    log_odds = lead * np.log(COMMON_CHANCE / (1 - COMMON_CHANCE))
    # Its log odds of either mapping against states that come by chance.
    over_chance = trials / 2 * np.log(4 * COMMON_CHANCE * (1 - COMMON_CHANCE))
    over_chance += np.logaddexp(log_odds / 2, -log_odds / 2) - np.log(2)
    decisive = np.log(_DECISIVE_ODDS * len(trials))
    is_chance = over_chance < -decisive if over_chance.sum() > _STUDY_AT_CHANCE else trials > 0
    if is_chance.any():
        whose = (
            "" if is_chance.mean() > 0.5 else f" for subject {sessions.name(is_chance.argmax())}"
        )
        raise InputError(
            f"The first choice {log.roles['choice1']!r} doesn't predict the state{whose}, "
            f"as it should on {COMMON_CHANCE:.0%} of trials. The column is probably the screen "
            "side or the key. Name the column of the chosen stimulus, with "
            "columns={'choice1': 'its name'}."
        )
    flags = _transition_flags(log.table)
    if flags is not None and (flags[seen] >= 0).all():
        is_common = flags == np.bincount(flags[seen], minlength=2).argmax()
        against = total((choice1 == state) != is_common)
        if ((against == 0) | (against == trials)).all():
            return against > 0, np.zeros(len(trials), bool)
    usual = 1 if log_odds.sum() >= 0 else -1
    # The odds that each session was given either mapping at random, against all having the usual.
    counterbalanced = (np.logaddexp(0, -usual * log_odds) - np.log(2)).sum()
    if counterbalanced < np.log(_DECISIVE_ODDS) and (usual * log_odds > -decisive).all():
        return np.full(len(trials), usual < 0), np.zeros(len(trials), bool)
    return log_odds < 0, (trials > 0) & (np.abs(log_odds) < np.log(_SETTLING_ODDS))


def _transition_flags(table: Table) -> np.ndarray | None:
    """The column that marks common and rare transitions, in whichever coding."""
    for name in table.named(("common", "transition", "iscommon", "rare", "transitiontype")):
        column = CodedColumn.read(table, "transition", name)
        values = column.used(np.ones(len(table), bool))
        if len(values) == 2:
            return column.coded(values)
    return None
