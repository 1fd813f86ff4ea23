"""Digests of a user's function or object, which are the same in every session.

A pickle won't do. It holds file names, line numbers and the chance order of sets, and it knows an
imported function only by its name.
"""

import copyreg
import hashlib
import inspect
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from hpcpm.errors import InputError
from hpcpm.store.hashing import digest, with_one_nan

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_DESCRIPTORS = (staticmethod, classmethod, property, cached_property)
_CACHED = type(cache(len))
# By file: the module as it was loaded, and the file's checksum then.
_first_seen: dict[str, tuple[Any, int]] = {}


def digest_of_object(thing: Any) -> str:
    """Covers the user's own code, and the functions, classes and values that it refers to.

    An installed library's functions and classes count by their names.
    """
    return _Hasher().digest(thing)


def imported_sources(thing: Any) -> dict[str, tuple[str, int]]:
    """The file and checksum of each module of the user's own that a worker would import for it.

    Refuses one that was edited and not loaded again, whose digest would be of other code.
    """
    (hasher := _Hasher()).digest(thing)
    sources = {}
    for module in hasher.modules():
        file = getattr(module, "__file__", None) or ""
        if module.__name__ != "__main__" and file.endswith(".py") and not _is_installed(file):
            with suppress(OSError):
                checksum = zlib.crc32(Path(file).read_bytes())
                spec, before = _first_seen.get(file, (None, checksum))
                if spec is module.__spec__ and before != checksum:
                    raise InputError(
                        f"{file} has changed since this session imported it. Reload it with "
                        "importlib.reload, or start a new session."
                    )
                _first_seen[file] = module.__spec__, checksum
                sources[module.__name__] = file, checksum
    return sources


class _Hasher:
    def __init__(self) -> None:
        # Each is kept, so that its id can't pass to another.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, thing: Any) -> str:
        if type(thing) in _PLAIN:
            return hashlib.sha256(repr(thing).encode(errors="replace")).hexdigest()
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "itself"  # for whatever refers back to it
            kind = type(thing).__name__
            self._seen[id(thing)] = thing, digest(kind, [*map(self.digest, self._parts(thing))])
        return self._seen[id(thing)][1]

    def modules(self) -> Iterator[ModuleType]:
        """Those that were met, and those of the functions and classes."""
        for thing, _ in self._seen.values():
            if isinstance(thing, ModuleType):
                yield thing
            elif isinstance(thing, FunctionType | type) and thing.__module__ in sys.modules:
                yield sys.modules[thing.__module__]

    def _parts(self, thing: Any) -> Any:
        if type(thing) in (list, tuple):
            return thing
        if type(thing) in (dict, MappingProxyType):
            return thing.items()
        if type(thing) in (set, frozenset):
            return sorted(map(self.digest, thing))
        if type(thing) in (np.ndarray, np.memmap):
            if thing.dtype.kind in "biuf":
                return [digest(with_one_nan(np.asarray(thing)))]
            return str(thing.dtype), thing.shape, thing.tolist()
        if isinstance(thing, pd.Index):
            return list(thing.names), thing.to_numpy(), *_chosen_categories(thing)
        if isinstance(thing, pd.Series):
            return thing.name, thing.index, thing.to_numpy(), *_chosen_categories(thing)
        if isinstance(thing, pd.DataFrame):
            return [column for _, column in thing.items()]
        if isinstance(thing, ModuleType):
            return [thing.__name__]
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_exceptiontable
        if isinstance(thing, FunctionType):
            return _function_parts(thing)
        if isinstance(thing, type):
            return _class_parts(thing)
        if isinstance(thing, _DESCRIPTORS):
            return _functions_behind(thing)
        if callable(thing) and "__wrapped__" in getattr(thing, "__dict__", ()):
            return [thing.__wrapped__]  # by numba, or by a cache
        return _pickled_parts(thing)


def _chosen_categories(values: pd.Index | pd.Series) -> list[Any]:
    """A Categorical's order and unused categories, unless they follow from its values."""
    if not isinstance(kind := values.dtype, pd.CategoricalDtype):
        return []
    is_usual = kind.categories.is_monotonic_increasing and len(kind.categories) == values.nunique()
    return [] if is_usual and not kind.ordered else [kind.categories, kind.ordered]


def _function_parts(function: FunctionType) -> list[Any]:
    code = function.__code__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if _is_installed(code.co_filename):
        # A library's decorator or factory holds the user's functions and settings in its closure.
        if "<locals>" not in function.__qualname__:  # a decorator's closure has caches too
            cells = [own for own in cells if isinstance(own, (*_PLAIN, FunctionType))]
        return [function.__module__, function.__qualname__, cells]
    names = sorted(set(_names_in(code)))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    modules = [own for own in (*used.values(), *cells) if isinstance(own, ModuleType)]
    members = [member for module in modules for member in _members_of(module, names)]
    classes = [own for own in (*used.values(), *cells) if isinstance(own, type)]
    members += [value for kind in classes for value in _private_values(kind, names).values()]
    for own in (*used.values(), *cells, *members):
        members += _named_on_wrapper(own, names)
    members += _attributes(function).items()
    return [code, function.__defaults__, function.__kwdefaults__, cells, used, members]


def _attributes(function: Any) -> dict[str, Any]:
    """As in ``f.alpha = 2``, less what functools.wraps copied from the function within."""
    copied = getattr(getattr(function, "__wrapped__", None), "__dict__", {})
    return {
        name: value
        for name, value in sorted(vars(function).items())
        if not name.endswith("__") and not (name in copied and copied[name] is value)
    }


def _named_on_wrapper(thing: Any, names: list[str]) -> list[Any]:
    """A library's wrapper of a user's function has notes too, so only named attributes count."""
    if not isinstance(thing, (FunctionType, _CACHED)) or _is_own_function(thing):
        return []
    if not _is_own_function(inspect.unwrap(thing)):
        return []
    return [(name, value) for name, value in _attributes(thing).items() if name in names]


def _is_own_function(thing: Any) -> bool:
    return isinstance(thing, FunctionType) and not _is_installed(thing.__code__.co_filename)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _members_of(module: ModuleType, names: list[str], depth: int = 3) -> Iterator[Any]:
    """What code with these names could take from a module of the user's own."""
    if depth and not _is_library(module):
        for name in filter(vars(module).__contains__, names):
            yield (member := vars(module)[name])
            if isinstance(member, ModuleType):
                yield from _members_of(member, names, depth - 1)


def _class_parts(kind: type) -> list[Any]:
    if _is_library_class(kind):
        return [kind.__module__, kind.__qualname__]
    # Python and libraries keep notes of their own in a class, under names that start with _.
    members = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, (FunctionType, *_DESCRIPTORS))
        or not (name.startswith("_") or hasattr(member, "__get__"))
    }
    members |= _private_values(kind, sorted(set(_names_in_methods(kind))))
    return [kind.__qualname__, kind.__bases__, members]


def _private_values(kind: type, names: list[str]) -> dict[str, Any]:
    """A class's values whose names start with _. Those that the user's code names are no notes."""
    return {
        name: vars(base)[name]
        for base in reversed(kind.__mro__)
        if not _is_library_class(base)
        for name in filter(vars(base).__contains__, names)
        if name.startswith("_") and not name.endswith("__")
        if not hasattr(vars(base)[name], "__get__")
    }


def _names_in_methods(kind: type) -> Iterator[str]:
    """In those that the user wrote, of the class and of its bases."""
    for member in (member for base in kind.__mro__ for member in vars(base).values()):
        for method in _functions_behind(member) if isinstance(member, _DESCRIPTORS) else [member]:
            if _is_own_function(method):
                yield from _names_in(method.__code__)


def _functions_behind(descriptor: Any) -> list[Any]:
    return [getattr(descriptor, name, None) for name in ("__func__", "fget", "func")]


def _pickled_parts(thing: Any) -> list[Any]:
    reduce = copyreg.dispatch_table.get(type(thing))
    parts = reduce(thing) if reduce else thing.__reduce_ex__(4)
    if isinstance(parts, str):
        return [parts]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _is_library_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and _is_library(module)


def _is_library(module: ModuleType) -> bool:
    if module.__name__ == "__main__":
        return False
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return all(map(_is_installed, filter(None, places)))


@cache
def _is_installed(file: str) -> bool:
    folders: list[Any] = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        Path(__file__).parents[1],
    ]
    path = Path(file)
    is_in_one = any(map(path.is_relative_to, folders)) or "site-packages" in path.parts
    return is_in_one or file.startswith("<frozen")
