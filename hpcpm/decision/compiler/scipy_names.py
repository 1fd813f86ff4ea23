"""Letting a rule call SciPy's softmax and its kin, which unlike ufuncs take no stand-ins.

The rule runs as a copy, in which the names that led to those functions lead to ours. So does each
function of the user's that it reaches by name. Nothing that other code can see is changed.
"""

import builtins
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from hpcpm.decision.compiler.functions import log_softmax, logsumexp, softmax

OURS: dict[str, Any] = {each.__name__: each for each in (logsumexp, log_softmax, softmax)}
#: Their functions run as they are.
LIBRARIES = {"numpy", "scipy", "pandas", "hpcpm", *sys.stdlib_module_names} - {"__main__"}


class Redirection:
    """Gives what to use in place of anything. ``as_traced`` gives None for plain numbers."""

    def __init__(self, as_traced: Callable[[Any], Any]) -> None:
        self._as_traced = as_traced
        self._copies: dict[FunctionType, FunctionType] = {}

    def __call__(self, thing: Any) -> Any:
        if isinstance(thing, ModuleType):
            package = thing.__name__.partition(".")[0]
            return _Module(thing, self) if package == "scipy" or package not in LIBRARIES else thing
        if isinstance(thing, partial):
            return partial(self(thing.func), *map(self, thing.args), **self._each(thing.keywords))
        if isinstance(thing, MethodType):
            return MethodType(self(thing.__func__), thing.__self__)
        if not isinstance(thing, FunctionType):
            return thing
        package = str(thing.__module__).partition(".")[0]
        if package == "scipy" and thing.__name__ in OURS:
            return partial(self._either, OURS[thing.__name__], thing)
        return thing if package in LIBRARIES else self._copies.get(thing) or self._copy(thing)

    def _either(self, ours: Any, theirs: Any, *arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(theirs).bind(*arguments, **keywords).arguments
        first = next(iter(given))
        if (traced := self._as_traced(given[first])) is None:
            return theirs(**given)
        return ours(**given | {first: traced})

    def _each(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in named.items()}

    def _import(self, *arguments: Any) -> Any:
        return self(builtins.__import__(*arguments))

    def _copy(self, function: FunctionType) -> FunctionType:
        code, names = function.__code__, function.__globals__
        own = names | {"__builtins__": vars(builtins) | {"__import__": self._import}}
        cells = tuple(CellType() for _ in code.co_freevars)
        # It is noted before its names are filled in, since they may lead back to it.
        copy = self._copies[function] = FunctionType(code, own, closure=cells)
        own |= {name: self(names[name]) for name in _names_in(code) if name in names}
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != CellType():  # an empty one stays so
                cell.cell_contents = self(original.cell_contents)
        vars(copy).update(vars(function))
        copy.__defaults__ = tuple(map(self, function.__defaults__ or ()))
        copy.__kwdefaults__ = self._each(function.__kwdefaults__ or {})
        return copy


class _Module:
    def __init__(self, module: ModuleType, redirection: Redirection) -> None:
        self.__module, self.__redirection = module, redirection

    def __getattr__(self, name: str) -> Any:
        return self.__redirection(getattr(self.__module, name))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
