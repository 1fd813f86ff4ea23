"""A benchmark prints its table and, given ``--write``, puts it in the manual.

On docs/speed.md or docs/error-rates.md, the table follows a marker with its name and command::

    <!-- small-jobs: python -m benchmarks.small --write -->

    | Command | Median |
    |---|---|

and the benchmark calls ``show_table("small-jobs", [{"Command": "`ls`", "Median": "0.01"}])``.
A click command takes ``@write_option``; any other parser need only let ``--write`` through.
"""

import re
import sys
from pathlib import Path

import click

PAGES = [Path(__file__).parents[1] / "docs" / name for name in ("speed.md", "error-rates.md")]

write_option = click.option(
    "--write", is_flag=True, expose_value=False, help="Put the results in the manual."
)


def show_table(name, rows, keys=1):
    """Print rows, each a dict from a column's heading to its cell, and with --write store them.

    A row updates the one on the page whose first ``keys`` cells are the same, or else is added.
    Other rows and cells stay, so a partial run changes only what it measured.
    """
    rows = [{heading: str(cell) for heading, cell in row.items()} for row in rows]
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    print(_markdown(headings, rows), flush=True)
    if "--write" not in sys.argv:
        return
    for page in PAGES:
        text = page.read_text()
        if found := re.search(rf"^<!-- {re.escape(name)}: .+ -->\n\n((?:\|.*\n)+)", text, re.M):
            table = _updated(found[1], rows, keys)
            page.write_text(text[: found.start(1)] + table + text[found.end(1) :])
            return
    raise LookupError(f"No page has a table after the marker <!-- {name}: COMMAND -->.")


def _updated(table, rows, keys):
    headings, _, *lines = (
        [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()
    )
    stored = [dict(zip(headings, cells, strict=True)) for cells in lines]
    for row in rows:
        if unknown := row.keys() - set(headings):
            raise LookupError(f"The page's table has the columns {headings}, and not {unknown}.")
        same = (old for old in stored if all(old[key] == row[key] for key in headings[:keys]))
        if (old := next(same, None)) is None:
            stored.append(row)
        else:
            old.update(row)
    return _markdown(headings, stored)


def _markdown(headings, rows):
    lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    first, *others = ("| " + " | ".join(cells) + " |\n" for cells in lines)
    return "".join([first, "|---" * len(headings) + "|\n", *others])
