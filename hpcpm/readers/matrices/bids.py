"""What BIDS file names say, and which files go together."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hpcpm.errors import InputError, listing, suggest
from hpcpm.options import read_as

_RUN = re.compile(r"_(?:run|dir)-[A-Za-z0-9]+")
# Files that differ in these are one scan processed in several ways, and not several runs.
PROCESSING = ("space", "res", "den", "seg", "atlas", "desc", "stat", "measure")
# Nor may subjects differ in these. Any other, such as a site or a cohort, may describe them.
_KINDS = (*PROCESSING, "ses", "task", "acq", "ce", "rec", "echo", "part", "hash", "ends")
NATIVE_SPACES = ("T1w", "T2w", "anat", "func", "run", "individual", "orig", "boldref")
_OTHER_NAMES = {"atlas": "seg", "seg": "atlas", "session": "ses", "acquisition": "acq"}
_ANY = "*"
_FOLDER = re.compile(r"(?:^|/)(sub|ses)-([A-Za-z0-9]+)(?=/|$)")
_TRACED_ENDINGS = (".connectivity.mat", ".connectogram.txt")
# Newer versions of DSI Studio put a measure after the atlas without saying pass or end.
_TRACED = re.compile(
    r"(?P<sub>.*?)(?:(?:\.(?:gz|fz|fib|trk|tt))+\.(?P<atlas>[\w-]+))?"
    r"(?:\.(?P<measure>[^.]+)(?:\.(?P<ends>pass|end)|(?(atlas)|(?!))))?\.connect\w+\.\w+"
)


def _as_labels(values: Any) -> Any:
    """On the command line, several come as "rest,nback"."""
    if isinstance(values, str | int):
        return str(values).split(",")
    return list(map(str, values)) if isinstance(values, list | tuple) else values


#: The type of the option ``entities``.
Entities = Annotated[
    Mapping[str, str | int | Sequence[str | int]],
    read_as(dict[str, Annotated[list[str], BeforeValidator(_as_labels), Field(min_length=1)]]),
]


def entities(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?:^|_)([a-z]+)-([A-Za-z0-9+]+)", path.name))


def _described(path: Path) -> dict[str, str]:
    """With the subject and session that its folders name, and what DSI Studio's names say."""
    above = dict(_FOLDER.findall("/".join(path.parts[-4:-1])))
    if traced := path.name.endswith(_TRACED_ENDINGS) and _TRACED.fullmatch(path.name):
        above = {key: value for key, value in traced.groupdict().items() if value} | above
    if "sub" in (named := entities(path)):
        return above | named
    # In any other name, a word before a hyphen need be no entity, as in fc-1001.csv.
    return above | {key: named[key] for key in named if key in (*_KINDS, "run", "dir")}


def _label(value: str) -> str:
    """The same for 1 and 01, and for 0 and 00."""
    return value.casefold().lstrip("0") or value[:1]


def _spelled(key: str, named: Sequence[Mapping[str, str]]) -> str:
    """The files' own name for an entity."""
    is_there = any(key in one for one in named)
    return key if is_there else _OTHER_NAMES.get(key, key)


def with_entities(
    files: list[Path], wanted: Mapping[str, list[str]]
) -> tuple[list[Path], list[str]]:
    """The files whose names have these values, and notes on that."""
    named = list(map(_described, files))
    everyone, kept = {one.get("sub") for one in named}, list(range(len(files)))
    for given, values in wanted.items():
        key = _spelled(given, named)
        if not any(key in one for one in named) and "" not in values:
            keys = sorted({key for one in named for key in one})
            raise InputError(f"No file's name has the entity {given!r}. {suggest(given, keys)}")
        labels = {_label(value.removeprefix(f"{key}-")) for value in values}
        there = sorted({named[at][key] for at in kept if key in named[at]})
        known = set(map(_label, there))
        for value in values:
            if value not in ("", _ANY) and _label(value.removeprefix(f"{key}-")) not in known:
                raise InputError(f"No file that is left has {key}-{value}. {suggest(value, there)}")
        kept = [at for at in kept if _ANY in labels or _label(named[at].get(key, "")) in labels]
        if not kept:
            raise InputError(f"Every file that is left has a {key}. {suggest('', there)}")
    notes = _notes_on_choice(wanted)
    if lacking := everyone - {named[at].get("sub") for at in kept} - {None}:
        notes.append(f"Subjects who have no such file: {len(lacking):,}.")
    return [files[at] for at in kept], notes


def _notes_on_choice(wanted: Mapping[str, list[str]]) -> list[str]:
    conditions, pooled = [], []
    for key, values in wanted.items():
        if _ANY in values:
            pooled.append(key)
        else:
            options = (f"{key}-{v.removeprefix(f'{key}-')}" if v else f"no {key}" for v in values)
            conditions.append(" or ".join(options))
    notes = []
    if conditions:
        notes.append(f"Only the files with {', and with '.join(conditions)} are read.")
    if pooled:
        notes.append(f"Files of any {' and any '.join(pooled)} are taken as one kind.")
    return notes


def refuse_mixed(files: Sequence[Path], wanted: Mapping[str, list[str]]) -> None:
    """Only runs and directions go together unasked. The advice is the choice that keeps most."""
    named = [one for one in map(_described, files) if "sub" in one]
    allowed = {"sub", "run", "dir", *(_spelled(key, named) for key in wanted)}
    keys = dict.fromkeys(key for one in named for key in one if key not in allowed)
    mixed = [key for key in keys if _is_mixed(key, named)]
    if not mixed:
        return
    subjects_of = defaultdict(set)
    for one in named:
        subjects_of[tuple(one.get(key, "") for key in mixed)].add(one["sub"])

    def merit(values: tuple[str, ...]) -> tuple[int, ...]:
        space = dict(zip(mixed, values, strict=True)).get("space")
        plain_values = values.count("") + values.count("rest")
        return space not in ("", *NATIVE_SPACES), len(subjects_of[values]), plain_values

    advice = {key: values[0] if len(values) == 1 else values for key, values in wanted.items()}
    advice |= zip(mixed, max(sorted(subjects_of), key=merit), strict=True)
    kinds = (f"{key} ({listing(sorted({one.get(key, '') for one in named}))})" for key in mixed)
    raise InputError(
        f"The files differ in their {' and '.join(kinds)}. Choose one kind, as in "
        f"entities={advice}. To take several as one, give a list of them, or {_ANY!r} for all."
    )


def _is_mixed(key: str, named: Sequence[Mapping[str, str]]) -> bool:
    pairs = {(one["sub"], _label(one.get(key, ""))) for one in named}
    subjects, values = (len(set(column)) for column in zip(*pairs, strict=True))
    # Sessions that are named by their date leave nothing to choose.
    is_dated = key == "ses" and values == subjects > 2
    return len(pairs) > subjects or (values > 1 and key in _KINDS and not is_dated)


def sessions_of(runs_of: Mapping[str, list[int]], files: Sequence[Path]) -> dict[str, str]:
    """Each id's session, if the files name one and only one for everybody."""
    sessions = {}
    for subject, runs in runs_of.items() if files else ():
        labels = {_described(files[run]).get("ses", "") for run in runs}
        if len(labels) > 1 or "" in labels:
            return {}
        sessions[subject] = labels.pop()
    return sessions


def without_joined_runs(files: Sequence[Path]) -> list[Path]:
    """The files, but for the runs that one of the others holds together."""
    names = {file.name for file in files}
    return [f for f in files if not _RUN.search(f.name) or _RUN.sub("", f.name) not in names]
