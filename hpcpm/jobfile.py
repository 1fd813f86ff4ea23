"""A job file's text. This loads no library, so a command can look before it waits for any."""

import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from hpcpm.errors import InputError


def text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read the job file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not in UTF-8, as TOML must be. Save it so.") from error


def content_of(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def wants_reports(path: Path) -> bool:
    return content_of(path, text_of(path)).get("reports") is not False


def write_template(name: str, path: Path) -> None:
    """Start a job file from one of ours. Another file at ``path`` is left alone."""
    text = (resources.files("hpcpm") / "templates" / f"{name}.toml").read_bytes()
    try:
        if path.exists() and path.read_bytes() != text:
            raise InputError(f"{path} already exists. Choose another name, or delete it first.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from error
