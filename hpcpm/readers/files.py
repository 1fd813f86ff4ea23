"""Finding and reading users' files, and saying which one was unreadable or changed meanwhile."""

import glob
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator

from hpcpm.errors import InputError, listing
from hpcpm.store.reading import absolute

MOST_FILES = 1_000_000
MOST_TEXT_BYTES = 2**32
_READERS, _PREFETCHED = 2, 8
# Handing a matrix from one thread to another costs about a third of this.
_WORTH_A_THREAD_SECONDS, _TIMED_FILES = 1.5e-3, 4
# When so many files fail from the start, the fault is in the options, and the rest aren't read.
_TRIED_IN_VAIN = 20

# What Excel, SPSS, R and Notepad write. Rarer code pages are easily mistaken for these.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"),
    *("cp1251", "cp1252", "gb18030", "cp932", "cp949"),
]

Content = TypeVar("Content")
#: The size and the times of each file, by its path.
Stamps = dict[str, tuple[int, int, int]]


def _as_paths(value: Any) -> Any:
    paths = list(value) if isinstance(value, list | tuple | set | Iterator) else [value]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ValueError("it should be a path, or a list of paths")
    return paths


def _as_encoding(name: str | None) -> str | None:
    try:
        "".encode("utf-8" if name is None else name)
    except LookupError:
        raise ValueError("it should be an encoding, such as 'utf-8' or 'cp1252'") from None
    return name


Paths = Annotated[list[Path], BeforeValidator(_as_paths)]
#: The type of the option ``encoding``, in every call that reads a table.
Encoding = Annotated[str | None, AfterValidator(_as_encoding)]


def find_files(sources: Sequence[Path], endings: tuple[str, ...]) -> list[Path]:
    """The files named, matched by a pattern, or lying in a folder with one of these endings."""
    found: list[Path] = []
    for source in sources:
        # Not resolved: in a DataLad data set, a link's target has lost the subject's id.
        source = Path(os.path.normpath(absolute(source, follow_links=False)))
        files: list[Path] = []
        for match in [source] if source.exists() else _matches(source):
            files += _files_below(match, endings) if match.is_dir() else [match]
        if not files:
            wanted = f" that end in {', '.join(endings)}" if source.is_dir() else ""
            raise InputError(f"There are no files at {source}{wanted}.")
        found += set(files)  # ** matches both a file and the folders above it
    if len(found) > MOST_FILES:
        raise InputError(f"There are {len(found):,} files, and the limit is {MOST_FILES:,}.")
    return sorted(found, key=lambda file: file.parts)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally, so their names may hold brackets.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in found]


def _files_below(top: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names = [name for name in names if not name.startswith((".", "~$"))]
        yield from map(Path(folder).joinpath, (n for n in names if n.lower().endswith(endings)))


def without(files: Iterable[Path], *tables: Path) -> list[Path]:
    """Leave out the tables that were given for another purpose, and lie among the data."""
    names, places = {table.name for table in tables}, set(map(absolute, tables))
    # Few files have such a name, and following links is slow.
    return [file for file in files if file.name not in names or absolute(file) not in places]


def file_stamps(files: Iterable[Path | str]) -> Stamps:
    """What changes whenever one of the files does."""
    stamps = {}
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116 (to make a Path takes longer than this)
        except OSError as error:
            raise InputError(f"Can't read {file}: {error.strerror}.") from error
        stamps[str(file)] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


@contextmanager
def unchanged(stamps: Stamps) -> Iterator[None]:
    """Refuse files that have changed by the end. That comes before any fault found in them."""
    try:
        yield
    finally:
        now = file_stamps(stamps)
        if changed := [file for file in stamps if now[file] != stamps[file]]:
            raise InputError(
                f"{listing(changed, 3)} changed during the import, which could have mixed old "
                "values with new. Import again when nothing is writing there."
            )


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Name the file in whatever a library raises while it is read."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file makes parsers raise almost anything
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise InputError(f"Can't read {path}: {reason.rstrip('.')}.") from error


class Faults:
    """Gathers what is wrong with each of many files, so that one refusal names them all."""

    def __init__(self) -> None:
        self.found: list[InputError] = []
        self._passed = 0

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Around the work on one file."""
        try:
            yield
            self._passed += 1
        except InputError as fault:
            self.found.append(fault.with_traceback(None))  # which would hold the file's values
            if self._is_hopeless():
                self.refuse_any()

    def _is_hopeless(self) -> bool:
        """One file may have passed, since the first sets the standard for the rest."""
        return len(self.found) >= _TRIED_IN_VAIN and self._passed <= 1

    def refuse_any(self) -> None:
        if not self.found:
            return
        if len(self.found) == 1:
            raise self.found[0]
        if not self._passed or self._is_hopeless():
            raise InputError(f"{self.found[0]} The next {len(self.found) - 1} files fail too.")
        lines = "".join(f"\n- {fault}" for fault in self.found)
        raise InputError(f"{len(self.found):,} files can't be used:{lines}")


def each(read: Callable[..., Content], *items: Iterable[Any]) -> list[Content]:
    """As ``map``, with one refusal for all that fail."""
    faults, contents = Faults(), []
    for arguments in zip(*items, strict=True):
        with faults.noted():
            contents.append(read(*arguments))
    faults.refuse_any()
    return contents


def read_ahead(read: Callable[[Path], Content], files: Sequence[Path]) -> Iterator[Content]:
    """Each file's content in turn. Where unpacking is slow, it overlaps with our checks."""
    recent: deque[float] = deque(maxlen=_TIMED_FILES)
    unread = _prefetched(files)
    for file in unread:
        began = time.thread_time()
        content = read(file)
        recent.append(time.thread_time() - began)
        yield content
        if len(recent) == _TIMED_FILES and min(recent) > _WORTH_A_THREAD_SECONDS:
            break
    with ThreadPoolExecutor(_READERS) as pool:
        ahead: deque[Future[Content]] = deque()
        for file in unread:
            ahead.append(pool.submit(read, file))
            if len(ahead) > _READERS:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _prefetched(files: Sequence[Path]) -> Iterator[Path]:
    """The files in turn, while the system fetches the next few from the disk."""
    for file, later in zip_longest(files, files[_PREFETCHED:]):
        if later and hasattr(os, "posix_fadvise"):
            with suppress(OSError), later.open("rb", buffering=0) as content:
                os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        yield file


def read_text(path: Path, telling_bytes: int | None = None, encoding: str | None = None) -> str:
    """A text file's content, with plain line ends."""
    with reading(path):
        if (size := path.stat().st_size) > MOST_TEXT_BYTES:
            raise InputError(
                f"{path} is over the limit of {MOST_TEXT_BYTES // 2**30} GiB for text."
            )
        with open_text(path, telling_bytes or size + 1, encoding) as text:
            return text.read().replace("\0", "")


def open_text(path: Path, telling_bytes: int, encoding: str | None = None) -> IO[str]:
    """A text file, in the encoding that is given, or else that its first bytes show."""
    import chardet

    if encoding:
        return path.open(encoding=encoding)
    with path.open("rb") as file:
        opening = file.read(telling_bytes + 1)
    found = chardet.detect(opening, max_bytes=telling_bytes, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise InputError(f"{path} is not text, nor in a format that its ending names.")
    # A character further on may not be ASCII.
    return path.open(encoding=found["encoding"].replace("ascii", "utf-8"))
