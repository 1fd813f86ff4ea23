"""``describe``: summary tables of either kind of data."""

import pandas as pd
import xarray as xr
from distributed import Client

from hpcpm.engine.analysis import Analysis, analysis
from hpcpm.errors import InputError
from hpcpm.options import Estimate, Names, Seed
from hpcpm.store.filtering import columns_along, rows_where
from hpcpm.store.frames import as_tree
from hpcpm.store.hashing import digest
from hpcpm.store.reading import Data, StorePath, load, open_data


@analysis(method_version=4)
def describe(
    data: Data,
    by: Names | None = None,
    *,
    columns: Names | None = None,
    motion: str | None = None,
    where: str | None = None,
    seed: Seed = 0,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Summarise a sample.

    For connectomes, it gives demographics, correlations, normality, head motion and group
    differences. For trials, it gives misses, rewards and the task's own measures, such as
    stay probabilities.

    Parameters
    ----------
    data
        A store of connectomes or trials, or its Dataset.
    by
        Columns whose groups to compare. For connectomes, by default sex.
    columns
        The phenotypes to describe. By default all.
    motion
        The column of head motion, if its name isn't a usual one like mean_fd.
    where
        A pandas query that picks subjects or sessions, such as "age >= 18".
    seed
        Fixes every random draw.
    out
        The store to write. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result for ``tables`` and ``report``.

    Examples
    --------
    >>> data = hpcpm.simulate_connectomes(40, 10)
    >>> result = hpcpm.describe(data, columns=["age", "score"])
    >>> demographics = hpcpm.tables(result)["demographics"]
    """
    opened = data if isinstance(data, xr.Dataset) else load(data)
    about = {}
    # Each kind's code is imported when it is needed, since the other's is slow to load.
    if "session" in opened.dims and "connectivity" not in opened:
        from hpcpm.decision.summaries import describe_trials
        from hpcpm.decision.tasks import task_of

        if columns or motion:
            raise InputError("`columns` and `motion` are for connectomes, and these are trials.")
        trials = open_data(opened, "trials")  # type: ignore[arg-type]
        sessions = rows_where(columns_along(trials, "session"), where)
        tables = describe_trials(trials.isel(session=sessions), list(by or []))
        about = {"task": task_of(trials).name}
    else:
        from hpcpm.phenotypes.summaries import describe_connectomes

        people = columns_along(open_data(opened, "connectomes"), "subject")  # type: ignore[arg-type]
        people = people.iloc[rows_where(people, where)]
        tables = describe_connectomes(people, columns, list(by or []), motion, seed)
    return Analysis(
        _hashes(tables),
        estimate=lambda: Estimate("summary tables"),
        compute=lambda _: as_tree(tables, {}, **about),
        unchanged_since=_first_same_version(tables),
    )


def _first_same_version(tables: dict[str, pd.DataFrame]) -> int:
    """Version 3 added Pearson's correlations, and version 4 compares trials by Welch's t."""
    return 4 if len(tables.get("comparisons", ())) else 3 if "correlations" in tables else 2


def _hashes(tables: dict[str, pd.DataFrame]) -> dict[str, str]:
    """What those versions changed is hashed apart, so that the rest matches an older result."""
    parts = dict(tables)
    if "comparisons" in parts:
        parts["Welch's comparisons"] = parts.pop("comparisons")
    for name in tables.keys() & {"correlations", "motion"}:
        parts[name], parts[f"Pearson's {name}"] = tables[name].loc[:, :"p"], tables[name][["r"]]
    return {name: digest(part.to_csv(float_format="%.9g")) for name, part in parts.items()}
