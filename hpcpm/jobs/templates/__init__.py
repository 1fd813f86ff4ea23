"""The files that ``hpcpm init`` and ``hpcpm demo`` start from."""

from importlib import resources
from pathlib import Path

from hpcpm.errors import InputError


def write_template(name: str, path: Path) -> None:
    """Another file at ``path`` is left alone."""
    text = (resources.files(__name__) / name).read_bytes()
    try:
        if path.exists() and path.read_bytes() != text:
            raise InputError(f"{path} already exists. Choose another name, or delete it first.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from error
