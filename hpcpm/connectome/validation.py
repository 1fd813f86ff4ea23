"""``validate``: a final CPM model, applied unchanged to an independent sample."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from distributed import Client
from pydantic import BeforeValidator

from hpcpm.calls import Options
from hpcpm.connectome.models import new_scores
from hpcpm.connectome.models.new_sample import NewSample
from hpcpm.connectome.tables import Correction, validate_tables
from hpcpm.engine.analysis import Analysis, analysis
from hpcpm.options import Formerly, Names, Permutations, Seed, read_as
from hpcpm.phenotypes.grouping import AUTO, GroupColumn
from hpcpm.phenotypes.samples import Curves, Shuffles
from hpcpm.stats.pvalues import Alternative
from hpcpm.store.reading import Data, Result, StorePath


def _same_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    return {name: name for name in names} if isinstance(names, list | tuple) else value


Columns = Annotated[
    Names | Mapping[str, str], read_as(dict[str, str], BeforeValidator(_same_names))
]


@analysis(method_version=3, tables=validate_tables)
def validate(
    result: Result,
    data: Data | Mapping[str, Data],
    *,
    outcomes: Columns | None = None,
    consensus: Literal[100, 90, 80, 70] | None = None,
    permutations: Permutations = 1000,
    alternative: Annotated[Alternative | None, Formerly("greater")] = None,
    correction: Correction = "rows",
    confounds: Names | None = None,
    curves: Curves = True,
    families: GroupColumn = AUTO,
    sites: GroupColumn = AUTO,
    shuffles: Shuffles = "restricted",
    where: str | None = None,
    seed: Seed = 0,
    out: StorePath | None = None,
    client: Client | None = None,
) -> Analysis:
    """Predict new subjects from a CPM result or a model, and test that by shuffling their outcomes.

    Parameters
    ----------
    result
        A result of cpm, a model from export_model or import_model, or the path of either. The
        discovery data aren't needed.
    data
        A store of new connectomes, or its Dataset. Subjects with no outcome are predicted too.
        For a result of several connectomes, give any of them by name.
    outcomes
        Some of the result's outcomes, or the column to score each against. By default all.
    consensus
        Use the edges selected in this percentage of the fits. By default, those selected in the
        whole discovery sample.
    permutations
        The number of shuffles. With 0 there is no p-value. Raising it extends a finished result.
    alternative
        Which scores count as evidence. By default "greater", and "two-sided" for a model that is
        scored against a column of another name, which may run the other way.
    correction
        What p_bonferroni multiplies by, as in cpm.
    confounds
        Columns, or a formula, to remove from predicted and observed. By default the result's.
    curves
        Take a bare column of numbers in confounds as a spline, or as categories if it has few
        values. Otherwise it is a straight line.
    families
        A column of family ids, whose members are shuffled together, or None. By default the
        result's, or else the column that is evidently one.
    sites
        A column of sites, within which shuffles stay, or None. By default the result's, and the
        columns that are evidently sites.
    shuffles
        "restricted" swaps only those who are alike in their confounds, and also shuffles within
        families. "plain" swaps any families of one size within a site.
    where
        A pandas query that picks subjects, such as "age >= 18".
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
    >>> first, second = (hpcpm.simulate_connectomes(100, 30, seed=seed) for seed in (1, 2))
    >>> result = hpcpm.cpm(first, "score", repeats=1, permutations=0)
    >>> performance = hpcpm.tables(hpcpm.validate(result, second))["performance"]
    """
    new = NewSample(Options(**locals()))
    is_greater = set(new.alternatives.values()) == {"greater"}
    return Analysis(
        new.hashes,
        estimate=partial(new_scores.estimate, new),
        compute=partial(new_scores.compute, new),
        rehearse=partial(new_scores.rehearse, new),
        idle_options=() if permutations else ("alternative",),
        kept_as={"alternative": "greater"} if is_greater else {},
    )
