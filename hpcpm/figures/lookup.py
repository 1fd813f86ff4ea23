"""Finding the rows that a figure draws."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

import hpcpm
from hpcpm.connectome.prediction.networks import SIGNS
from hpcpm.errors import InputError, listing, suggest
from hpcpm.figures.words import arm_name, scored_name, when
from hpcpm.store.reading import Result

Tables = Mapping[str, pd.DataFrame]
ResultOrTables = Result | Tables

#: Published anatomy usually shows the edges that are in this percentage of the fits.
USUAL_CONSENSUS = 90
#: The columns that tell a result's arms apart.
ARM = ("model", "connectome")
# An arm with no row in the first of these tables has none of them.
_ABSENT_TOGETHER = {
    "consensus": ("consensus_edges",),
    "nodes": ("degree", "top_nodes"),
    **dict.fromkeys(("lobes", "networks", "tuning"), ()),
}


def tables_with(result: ResultOrTables, needed: str) -> Tables:
    """A result's tables, which must include this one."""
    tables = result if isinstance(result, dict) else hpcpm.tables(result)  # type: ignore[arg-type]
    if needed not in tables:
        raise InputError(
            f"This figure needs the table {needed!r}. This result has {listing(tables, 20)}."
        )
    return tables


def chosen_value(table: pd.DataFrame, column: str, wanted: Any) -> Any:
    """One of a column's values: the first, unless another is wanted."""
    values = table[column].unique().tolist()
    if wanted is not None and wanted not in values:
        raise InputError(f"This result has no {column} {wanted!r}. {suggest(wanted, values)}")
    return values[0] if wanted is None else wanted


def rows_where(table: pd.DataFrame, /, **values: Any) -> pd.DataFrame:
    """The rows with these values. A missing value, such as a tuned threshold, matches itself."""
    for column, value in values.items():
        table = table[table[column].isna() if pd.isna(value) else table[column] == value]
    return table


def level_column(table: pd.DataFrame) -> str:
    """The column that says how many edges were selected. Its values are called levels."""
    return next(name for name in ("threshold", "sparsity") if name in table)


def score_column(rows: pd.DataFrame) -> str:
    """The measure of one outcome's rows."""
    return "auc" if "auc" in rows and rows["auc"].notna().any() else "rho"


def arms_in(tables: Tables) -> list[dict[str, str]]:
    """Each learner on each connectome, as keywords of a figure. A lone one needs none."""
    arms = tables["performance"].filter(ARM).drop_duplicates()
    is_lone = arms.empty or len(arms) == 1  # an older result has no such columns
    return [{}] if is_lone else arms.to_dict("records")


def short_arm_name(tables: Tables, arm: Mapping[str, Any]) -> str:
    """An arm, by as much as tells it from the others."""
    performance = tables["performance"]
    varying = (key for key in ARM if key in performance and performance[key].nunique() > 1)
    return arm_name(**{key: arm[key] for key in varying})


def tables_of_arm(
    result: ResultOrTables, needed: str, model: str | None, connectome: str | None
) -> tuple[Tables, dict[str, str]]:
    """One arm's tables, as a run of it alone would give them, and its keywords."""
    tables = tables_with(result, needed)
    performance = tables["performance"]
    given = dict(zip(ARM, (model, connectome), strict=True))
    arm = {key: chosen_value(performance, key, given[key]) for key in ARM if key in performance}
    if arms_in(tables) == [{}]:
        return tables, {}
    own = {}
    for name, table in tables.items():
        labels = {key: value for key, value in arm.items() if key in table}
        own[name] = rows_where(table, **labels).drop(columns=list(labels))
    for lacking, with_it in _ABSENT_TOGETHER.items():
        if lacking in own and own[lacking].empty:
            own = {name: table for name, table in own.items() if name not in (lacking, *with_it)}
    if "nodes" in own:  # another connectome's atlas may say more
        own["nodes"] = own["nodes"].dropna(axis=1, how="all")
    if needed not in own:
        raise InputError(f"The model {arm_name(**arm)} has no rows in the table {needed!r}.")
    return own, arm


class OutcomeRows:
    """The rows of one outcome of a CPM result, in one arm and at one threshold or sparsity."""

    def __init__(
        self,
        result: ResultOrTables,
        needed: str,
        name: str | None,
        level: float | None,
        model: str | None = None,
        connectome: str | None = None,
    ) -> None:
        every = tables_with(result, needed)
        self.tables, self.arm = tables_of_arm(every, needed, model, connectome)
        performance = self.tables["performance"]
        column = level_column(performance)
        self.name: str = chosen_value(performance, "outcome", name)
        self.place = performance["outcome"].unique().tolist().index(self.name)
        level = chosen_value(performance, column, level)
        self.level = None if pd.isna(level) else level  # a tuned model has none
        self._key = {"outcome": self.name, column: level}
        self.performance = self.rows("performance").set_index("network")
        self.score = score_column(self.performance)
        scored_against = self.performance.iloc[0].get("scored_against", self.name)
        #: Whether a perfect prediction would equal the observed value.
        self.has_one_scale = self.score == "rho" and scored_against == self.name
        self.has_one_scale &= bool(self.performance["r2"].notna().all())
        self.title = scored_name(self.name, scored_against)
        self.title += f", {short_arm_name(every, self.arm)}" if self.arm else ""
        self.title += when(performance[column].nunique() > 1, f", {column} {level:g}")

    def rows(self, table: str, **values: Any) -> pd.DataFrame:
        return rows_where(self.tables[table], **self._key, **values)

    def consensus(self, wanted: float) -> float:
        """As the tables have it: NaN for a model of all edges, whose strongest ones are drawn."""
        if "consensus" not in self.tables:
            return float("nan")
        return chosen_value(self.tables["consensus"], "consensus", wanted)

    def edges(self, network: str, consensus: float) -> pd.DataFrame:
        """The edges of one sign that are in at least this percentage of the fits."""
        if pd.isna(self.consensus(consensus)):
            edges = self.rows("weights", strongest=True)
            return edges[(edges["haufe"] > 0) == (network == SIGNS[0])]
        edges = self.rows("consensus_edges", network=network)
        return edges[edges["consensus"] >= consensus]


def behaviour(tables: Tables) -> pd.DataFrame:
    """What people did, in each of a fit's cells. A fit of format 1 has only its stays."""
    return tables["checks" if "checks" in tables else "stays"]


def cell_columns(summaries: pd.DataFrame) -> list[str]:
    """The columns that split a summary of sessions into cells. They come before its own."""
    is_own = summaries.columns.isin(["rewarded", "measure"])
    return [name for name in summaries.columns[: is_own.argmax()] if name != "model"]
