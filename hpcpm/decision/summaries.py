"""What people did, with no model: ``describe``'s tables of any task's trials."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from hpcpm.decision.hierarchy.comparison import CRITERIA
from hpcpm.decision.sessions import Sessions
from hpcpm.decision.tasks import TASKS
from hpcpm.phenotypes.formulas import in_any_case, level_name
from hpcpm.stats.t_tests import welch_test
from hpcpm.store.frames import Cells, long_table

_TOTALS = ["reward", "missed"]
# What the tables that are split by a user's factors call their own columns.
_OUR_COLUMNS = (
    *(name for task in TASKS.values() for name in task.table_columns),
    *_TOTALS,
    *CRITERIA,
    *("model", "parameter", "estimate", "sd", "status", "trials", "sessions", "subjects", "nll"),
    *("nlml", "nlml_sampled", "nlml_sampled_se", "iterations", "converged", "measure", "mean"),
    *("se", "median", "q1", "q3", "variance", "variance_between", "variance_within", "collapsed"),
    *("scale", "other", "correlation", "reward_rate", "row", "simulated", "observed", "lower"),
    *("upper", "pseudo_r2", "sd_se", "sd_lower", "sd_upper", "ess", "rhat"),
)


def labelled(
    table: pd.DataFrame, factors: Sequence[str], taken: Sequence[str] = ()
) -> pd.DataFrame:
    """These columns of the sessions. One that has a name of ours gets a suffix."""
    names = [name + "_level" * (name in (*_OUR_COLUMNS, *taken)) for name in factors]
    columns = {name: table[factor] for name, factor in zip(names, factors, strict=True)}
    return pd.DataFrame(columns, table.index, copy=False)


def describe_trials(dataset: xr.Dataset, by: list[str]) -> dict[str, pd.DataFrame]:
    """Summaries by these columns and by condition; and the measures of each session and subject."""
    sessions = Sessions.of(dataset)
    table = in_any_case(sessions.table, by)
    factors = [name for name in by if name not in ("subject", "condition")]
    own = list(sessions.task.measures(sessions.events))
    labels = labelled(table, ["subject", *factors, "condition"], own)
    each_session, each_subject = _measures(sessions, labels)
    measures = each_session
    if table.condition.nunique() > 1:
        measures = pd.concat(
            [each_session, each_subject.assign(condition="all conditions")], ignore_index=True
        )
    totals = [name for name in (*_TOTALS, "reward_rate") if name in measures]
    compared = [*totals, *sessions.task.compared(own)]
    splits = list(labels.columns[1:])
    cells = Cells.of(measures[splits])
    values = cells.moments(measures[compared].to_numpy(float))
    performance = {"subjects": values.known, "mean": values.mean, "sd": values.sd}
    return {
        "performance": long_table(cells.labels, {"measure": compared}, performance),
        "comparisons": _comparisons(measures, splits[:-1], compared),
        **sessions.task.choice_tables(labels[splits], sessions.events),
        "sessions": each_session,
        "subjects": each_subject,
    }


def _measures(sessions: Sessions, labels: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each session; and one for each subject, from all their sessions' trials."""
    subjects = labels.drop(columns="condition")
    row_of = subjects.groupby(list(subjects), dropna=False, sort=False).ngroup().to_numpy()

    def total(values: np.ndarray) -> np.ndarray:
        """The sessions' own values, and then the subjects' sums."""
        sums = np.zeros((row_of.max() + 1, *values.shape[1:]), np.result_type(values, int))
        np.add.at(sums, row_of, values)
        return np.concatenate([values, sums])

    columns = {"trials": total(sessions.table.length.to_numpy()), "missed": total(sessions.missed)}
    if sessions.task.reward:
        columns["reward"] = total(sessions.rewards)
        columns["reward_rate"] = columns["reward"] / columns["trials"]
    columns |= sessions.task.summary(sessions.dataset, sessions.events, total)
    table = pd.DataFrame(columns)
    return (
        labels.join(table[: len(labels)]),
        subjects.drop_duplicates(ignore_index=True).join(
            table[len(labels) :].reset_index(drop=True)
        ),
    )


def _comparisons(measures: pd.DataFrame, factors: list[str], compared: list[str]) -> pd.DataFrame:
    """Welch's t for each two-level factor of subjects, since fewer trials spread a group more."""
    rows = []
    for factor in factors:
        known = measures[measures[factor].notna() & (measures[factor] != "")]
        levels = sorted(known[factor].unique())
        if len(levels) != 2 or (known.groupby("subject")[factor].nunique() > 1).any():
            continue
        contrast = f"{level_name(levels[1])} - {level_name(levels[0])}"
        for condition, group in known.groupby("condition"):
            # A total would compare how many trials people had.
            names = [n for n in compared if n not in _TOTALS or group.trials.nunique() == 1]
            second, first = (group[group[factor] == level][names] for level in reversed(levels))
            moments = [[own.count(), own.mean(), own.var()] for own in (second, first)]
            tests = welch_test(*np.array(moments, float).swapaxes(0, 1))
            rows += [(factor, contrast, condition, *row) for row in zip(names, *tests, strict=True)]
    return pd.DataFrame(
        rows, columns=["factor", "contrast", "condition", "measure", "t", "df", "p"]
    )
