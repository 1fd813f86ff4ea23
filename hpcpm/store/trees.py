"""Writing a small DataTree that took no sweep to make, such as a model."""

from pathlib import Path

import xarray as xr

from hpcpm.errors import InputError
from hpcpm.store.checksums import seal, write_group
from hpcpm.store.folders import draft_of, existing_label, publish
from hpcpm.store.hashing import digest, with_one_nan
from hpcpm.store.reading import absolute, open_result, read_label
from hpcpm.store.results import as_if_stored


def create_tree(kind: str, tree: xr.DataTree, out: Path | None) -> xr.DataTree:
    """Write it whole, or not at all. A store at ``out`` is returned if it is the same."""
    if out is None:
        return as_if_stored(tree, {"kind": kind})
    groups = {node.path: node.to_dataset(inherit=False) for node in tree.subtree}
    values = {
        path: [group.attrs, {k: digest(with_one_nan(v.values)) for k, v in group.variables.items()}]
        for path, group in groups.items()
    }
    del groups["/"]
    if existing_label(out := absolute(out), kind) is None:
        with draft_of(out) as draft:
            for path, group in groups.items():
                write_group(group, draft, path)
            attributes = {str(name): value for name, value in tree.attrs.items()}
            seal(draft, kind, groups=list(groups), imported=digest(values), **attributes)
            publish(draft, out)
    if read_label(out).get("imported") != digest(values):
        raise InputError(
            f"{out} already holds another {kind}. It was left as it is. "
            "Choose another `out`, or delete it first."
        )
    return open_result(out, kind)
