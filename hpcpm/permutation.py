"""``permutation_test``: a user's own statistic, as a sweep."""

import itertools
import math
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cloudpickle
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from hpcpm.console import logger, warn
from hpcpm.engine.analysis import Analysis, Rehearsal, Run, analysis
from hpcpm.errors import DesignWarning, InputError, suggest
from hpcpm.options import NO_EFFECT, Estimate, Permutations, Seed
from hpcpm.phenotypes.grouping import AUTO
from hpcpm.phenotypes.labels import Labels
from hpcpm.stats.pvalues import Alternative
from hpcpm.stats.statistic import Imports, Shuffles, Test, observe, shuffle
from hpcpm.stats.tails import tail_tests
from hpcpm.store.code_hashing import digest_of_object, imported_sources
from hpcpm.store.frames import as_tree
from hpcpm.store.hashing import digest
from hpcpm.store.reading import DATA_KINDS, StorePath, absolute, load, open_data, read_label

# A kill loses a block at most. Under the shorter time, handing it out costs more than its work.
_BLOCK_SECONDS, _SHORTEST_SECONDS = 4.0, 0.1
# So that a short run is still spread over the workers.
_FEWEST_BLOCKS = 32
# 16 MiB of results, for a statistic that gives many values.
_MOST_BLOCK_VALUES = 2**21
_HISTOGRAMS = 6

#: Any value, which the body hashes and keeps in a form of its own.
Hashed = Annotated[Any, NO_EFFECT]


@analysis(method_version=1)
def permutation_test(
    statistic: Callable[[Any, Any], Any] | StorePath,
    data: StorePath | object,
    labels: Hashed,
    *,
    permutations: Permutations = 1000,
    alternative: Alternative = "greater",
    sites: Hashed = AUTO,
    families: Hashed = AUTO,
    where: str | None = None,
    seed: Seed = 0,
    version: str | None = None,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Test a statistic of your own against its values under shuffled labels.

    Parameters
    ----------
    statistic
        A function of ``data`` and ``labels`` that returns a number, an array or a dict of them.
        Or a Python file and a function in it, as "analysis.py:accuracy".
    data
        Anything that pickles, or a store. Of connectomes the function gets the edges, as an array
        (subject, edge), and of trials the Dataset.
    labels
        An array whose rows are shuffled, or the names of a store's columns. Those who lack one of
        these columns are left out.
    permutations
        The number of shuffles. Raising it extends a finished result.
    alternative
        Whether high values are the evidence, low ones, or either.
    sites
        Each row's site, or a store's column. Shuffles stay within sites. "auto" takes the columns
        that are evidently sites, and None says that there are none.
    families
        The same for families, or for one person's rows. Whole families swap, and so do the members
        of each.
    where
        A pandas query that picks a store's subjects or sessions, such as "age >= 18".
    seed
        Fixes the shuffles, and the global random streams if the function draws from them.
    version
        A text that stands for what the function's code can't show, such as a file that it reads.
        Another text makes it another run.
    out
        The store to write, in which a run resumes. Without it nothing is kept.
    client
        A Dask client. By default the active one, or else a local cluster.

    Returns
    -------
    xarray.DataTree
        A result for ``tables`` and ``report``. Its group ``null`` has every shuffle's values.

    Examples
    --------
    >>> import numpy as np
    >>> def difference(scores, is_patient):
    ...     return scores[is_patient].mean() - scores[~is_patient].mean()
    >>> scores, is_patient = np.arange(20.0), np.arange(20) >= 10
    >>> result = hpcpm.permutation_test(difference, scores, is_patient, permutations=99)
    >>> hpcpm.tables(result)["tests"]["p"].tolist()
    [0.01]
    """
    function, folder = (statistic, "") if callable(statistic) else _from_file(absolute(statistic))
    store = _store_of(data)
    rows = Labels(store, labels, where)
    shuffler = rows.shuffler(seed, families, sites)
    data = data if store is None else _rows_of(store, data, rows.rows)
    hashes = {
        "the statistic, or what it uses": _checked_digest(function, "statistic"),
        "data": _checked_digest(data, "data"),
        "labels": _checked_digest(rows.values, "labels"),
        "families": digest(rows.families),
        "sites": digest(rows.sites),
    }
    imports = Imports(folder, imported_sources(function))
    test = Test(imports, function, data, rows.values, shuffler, seed, permutations)
    name = getattr(getattr(function, "func", function), "__name__", "")
    about = {
        "statistic": name if name.isidentifier() else "statistic",
        "rows": len(rows.rows),
        "unit": rows.unit,
        "families": len(np.unique(rows.families)),
        "sites": np.unique(rows.sites, axis=1).shape[1],
        "notes": rows.notes,
    }
    return Analysis(
        hashes,
        estimate=lambda: Estimate(f"{permutations:,} shuffles of {len(rows.rows):,} {rows.unit}s"),
        rehearse=partial(_rehearse, test),
        compute=partial(_compute, test, alternative, about),
        # The hashes hold these, however they were given.
        idle_options=["labels", "sites", "families", "where"],
        kept_as={
            "labels": labels if rows.names else "LABELS",
            "sites": _as_kept(sites, "sites"),
            "families": _as_kept(families, "families"),
        },
    )


def _as_kept(given: Any, role: str) -> str | None:
    """In a report's job, a name in capitals stands for an array."""
    if given is None or given is False:
        return None
    return given if isinstance(given, str) else role.upper()


def _from_file(reference: Path) -> tuple[Callable[..., Any], str]:
    """The function, and the folder that its file may import from."""
    file, _, name = str(reference).rpartition(":")
    if not file.endswith(".py"):
        raise InputError(
            f"The statistic must be a function, or name one as 'analysis.py:accuracy'. "
            f"{reference.name!r} does neither."
        )
    if not os.access(file, os.R_OK):
        raise InputError(f"Can't read {file}, the file of the statistic.")
    sys.path.insert(0, folder := str(Path(file).parent))
    try:
        # Under a name that can't be imported, so workers get the code as it is now.
        defined = runpy.run_path(file, run_name="hpcpm statistic")
    finally:
        sys.path.remove(folder)
    functions = [key for key, value in defined.items() if callable(value) and key[0] != "_"]
    if not callable(defined.get(name)):
        raise InputError(f"{file} has no function {name!r}. {suggest(name, functions)}")
    return defined[name], folder


def _store_of(data: Any) -> xr.Dataset | None:
    if isinstance(data, str | os.PathLike):
        if isinstance(opened := load(data), xr.DataTree):
            raise InputError(f"{data} holds a result, and `data` needs connectomes or trials.")
        return opened
    if not isinstance(data, xr.Dataset):
        return None
    kind = data.attrs.get("kind", "connectomes" if "connectivity" in data else None)
    return open_data(data, kind) if kind in DATA_KINDS else None


@dataclass(frozen=True)
class _StoredEdges:
    """Turns into the edges as it is unpickled, so each worker reads them from the store itself."""

    path: Path
    imported: str
    rows: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_edges, (self.path, self.imported, self.rows)


def _read_edges(path: Path, imported: str, rows: np.ndarray) -> np.ndarray:
    store = open_data(path, "connectomes")
    if read_label(path).get("imported", "") != imported:
        raise InputError(f"{path} was replaced while the analysis was running.")
    return store["connectivity"].isel(subject=rows).values


def _rows_of(store: xr.Dataset, data: Any, rows: np.ndarray) -> Any:
    if "session" in store.dims:
        return store.isel(session=rows)
    if isinstance(data, xr.Dataset):
        return store["connectivity"].isel(subject=rows).values
    return _StoredEdges(path := absolute(data), read_label(path).get("imported", ""), rows)


def _checked_digest(thing: Any, name: str) -> str:
    if isinstance(thing, _StoredEdges):  # which is the same wherever the store is moved
        return digest(thing.imported, thing.rows)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            cloudpickle.dump(thing, nowhere)
        return digest_of_object(thing)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"Workers can't be sent `{name}`, since it holds or uses something that doesn't "
            f"pickle: {error}. Have the statistic make or open that itself."
        ) from error


def _rehearse(test: Test, rehearsal: Rehearsal) -> float:
    began = rehearsal.now()
    real = observe(pickle.loads(cloudpickle.dumps(test)), Shuffles(range(1)))  # as on a worker
    done = 0 if rehearsal.earlier is None else rehearsal.earlier["null"].sizes["shuffle"]
    return rehearsal.now() - began + float(real["seconds"]) * (test.permutations - done)


def _compute(test: Test, alternative: Alternative, about: dict[str, Any], run: Run) -> xr.DataTree:
    for note in about["notes"]:
        logger.info(note)
    # This block keeps the statistic's time too, so a run resumes with the blocks that it began.
    ((_, real),) = run.sweep("observed", observe, test, [Shuffles(range(1))], holds_gil=True)
    test = replace(
        test,
        keys=tuple(real["keys"].tolist()),
        size=real["values"].size,
        draws_at_random=bool(real["draws_at_random"]),
    )
    values, first = np.empty((test.permutations + 1, test.size)), 1
    values[0] = real["values"]
    if run.earlier is not None:
        first += run.earlier["null"].sizes["shuffle"]
        values[1:first] = run.earlier["null"]["value"]
    blocks = _cut(range(first, len(values)), float(real["seconds"]), test.size)
    for block, arrays in run.sweep("shuffles", shuffle, test, blocks, holds_gil=True):
        values[block.numbers.start : block.numbers.stop] = arrays["values"]
    prefix = about["statistic"] if test.keys == ("",) else ""
    names = [prefix + name for name in real["names"].tolist()]
    tests = pd.DataFrame({"name": names, "observed": values[0], **tail_tests(values, alternative)})
    if undefined := np.isnan(values[1:, ~np.isnan(values[0])]).any(axis=1).sum():
        warn(
            f"The statistic was NaN in {undefined:,} of {test.permutations:,} shuffles. Each "
            "counts as at least as extreme as the real data.",
            DesignWarning,
        )
    null = xr.Dataset({"value": (("shuffle", "test"), values[1:])}, coords={"test": names})
    tables = {"tests": tests, "histograms": _histograms(tests, values[1:])}
    return as_tree(tables, {"null": null}, undefined=int(undefined), **about)


def _cut(shuffles: range, seconds: float, size: int) -> list[Shuffles]:
    """Even blocks, for a statistic that takes this long and gives this many values."""
    whole = seconds * len(shuffles)
    target = np.clip(whole / _FEWEST_BLOCKS, _SHORTEST_SECONDS, _BLOCK_SECONDS)
    count = max(round(whole / target), math.ceil(len(shuffles) * size / _MOST_BLOCK_VALUES))
    parts = min(count, len(shuffles))
    ends = [len(shuffles) * part // max(parts, 1) for part in range(parts + 1)]
    return [Shuffles(shuffles[start:end]) for start, end in itertools.pairwise(ends)]


def _histograms(tests: pd.DataFrame, null: np.ndarray) -> pd.DataFrame:
    """For the tests with the lowest p."""
    rows: list[tuple[Any, ...]] = []
    for place in tests.dropna().sort_values(["p_fwer", "p"]).index[:_HISTOGRAMS].sort_values():
        finite = null[np.isfinite(null[:, place]), place]
        with suppress(ValueError):  # the values differ only by rounding
            counts, edges = np.histogram(finite, int(np.clip(np.sqrt(len(finite)), 10, 60)))
            rows += zip(
                [tests["name"][place]] * len(counts), edges, edges[1:], counts, strict=False
            )
    return pd.DataFrame(rows, columns=["name", "lower", "upper", "shuffles"])
