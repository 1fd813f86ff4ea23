"""numba's options, a cache that workers share with no lock, and every private name of numba's."""

import atexit
import functools
import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import llvmlite.binding as llvm
import numba
import platformdirs
from numba.core import cgutils as cgutils
from numba.core import event
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.serialize import dumps

Function = TypeVar("Function", bound=Callable[..., Any])
_COMPILING_A_MODEL = "hpcpm:compile"


@functools.cache
def cache_folder() -> Path:
    """This user's folder for compiled code, or a temporary one if theirs is read-only."""
    folder = platformdirs.user_cache_path("hpcpm")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Loading the cache runs what is in it, so it must be our own.
        is_ours = not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid()
        if is_ours and os.access(folder, os.W_OK):
            return folder
    temporary = tempfile.mkdtemp(prefix="hpcpm-cache-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


@functools.cache
def _machine_code_folder() -> Path:
    """A folder for each CPU type and version of the source.

    numba notices a change to a function's own file, but not to its callees or their constants.
    """
    key = hashlib.sha256(f"{sys.version} {numba.__version__} {llvm.get_host_cpu_name()}".encode())
    key.update(f"{numba.config.CPU_NAME} {numba.config.CPU_FEATURES}".encode())  # type: ignore[attr-defined]
    key.update(llvm.get_host_cpu_features().flatten().encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        key.update(source.read_bytes())
    return cache_folder() / f"numba-{key.hexdigest()[:16]}"


def kept(recipe: str, make: Callable[[], bytes]) -> bytes:
    """What ``make`` gives, from the cache if it is there. ``recipe`` must describe it in full."""
    file = _file_for(_machine_code_folder(), recipe)
    if (content := _read(file)) is None:
        _write(file, content := make())
    return content


def kept_code(compiler: Callable[..., bytes], recipe: str, *arguments: Any) -> bytes:
    """``kept``, for a model's machine code."""

    def compile_now() -> bytes:
        with event.trigger_event(_COMPILING_A_MODEL):
            return compiler(*arguments)

    return kept(recipe, compile_now)


class CompilerClock:
    """While it is entered, counts the CPU time of one thread's compiling and loading of code."""

    def __enter__(self) -> Self:
        self._busy, self._compiling = _Timer(), _Timer()
        self._timers = {
            "numba:compiler_lock": self._busy,
            "numba:compile": self._compiling,
            _COMPILING_A_MODEL: self._compiling,
        }
        for kind, timer in self._timers.items():
            event.register(kind, timer)
        return self

    def __exit__(self, *_: Any) -> None:
        for kind, timer in self._timers.items():
            event.unregister(kind, timer)

    @property
    def busy_seconds(self) -> float:
        return self._busy.seconds

    @property
    def compiling_seconds(self) -> float:
        """The part of that time which the cache spares later processes."""
        return self._compiling.seconds


class _Timer(event.Listener):
    """Events nest, as a function's callees are compiled within it."""

    seconds, depth = 0.0, 0

    def on_start(self, _: Any) -> None:
        self.depth += 1
        if self.depth == 1:
            self._began = time.process_time()

    def on_end(self, _: Any) -> None:
        self.depth -= 1
        if not self.depth:
            self.seconds += time.process_time() - self._began


_ANY_COMPILING = _Timer()
event.register("numba:compile", _ANY_COMPILING)
event.register(_COMPILING_A_MODEL, _ANY_COMPILING)


def is_compiling() -> bool:
    """Whether some thread of this process is."""
    return _ANY_COMPILING.depth > 0


def _file_for(folder: Path, recipe: str) -> Path:
    return folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.zlib"


def _read(file: Path) -> bytes | None:
    """None if it is missing or damaged, which zlib's checksum shows."""
    with suppress(OSError, zlib.error):
        return zlib.decompress(file.read_bytes())
    return None


def _write(file: Path, content: bytes) -> None:
    """By rename, so no reader waits. If the disk is full, the next process compiles again."""
    partial = file.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        try:
            file.parent.mkdir(exist_ok=True)
            partial.write_bytes(zlib.compress(content, level=0))
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def compiled(*, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """Compile on first call, release the GIL while running, and keep the machine code.

    ``reorder_sums`` lets sums vectorise, while NaN and infinity keep their meaning. That is
    repeatable only in a function that calls nothing but ``inlined`` steps: any other callee is
    optimised again within each caller, and which copy runs depends on what was loaded first.
    """
    return lambda function: _cached(function, _options(reorder_sums))


def kernel(*, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """``compiled``, for loops that allocate nothing. Their array views count no references."""
    return lambda function: _cached(function, _options(reorder_sums, _nrt=False))


def inlined(*, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """A step of a kernel, which costs no call. Python can't call it."""
    options = _options(reorder_sums, forceinline=True, _nrt=False, no_cpython_wrapper=True)
    return cast(Callable[[Function], Function], numba.njit(**options))


def subroutine(*, allocates: bool = True) -> Callable[[Function], Function]:
    """A part of a ``compiled`` function. Python can't call it, so it is quicker to compile."""
    options = _options(False, _nrt=allocates, no_cpython_wrapper=True)
    return cast(Callable[[Function], Function], numba.njit(**options))


def _options(reorder_sums: bool, **others: bool) -> dict[str, Any]:
    return {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract", "nsz"} if reorder_sums else False,
        "no_cfunc_wrapper": True,  # unused, and slow to compile
        **others,
    }


def _cached(function: Function, options: dict[str, Any]) -> Function:
    dispatcher: Any = numba.njit(**options)(function)
    dispatcher._cache = _Cache(function, _machine_code_folder())
    return cast(Function, dispatcher)


class _Cache(NullCache):
    """A file for each signature, with a checksum.

    numba's own cache has an index, which two writers spoil unless they take turns, and it runs
    whatever a damaged file holds.
    """

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._function, self._folder = function, folder

    def _file(self, signature: Any) -> Path:
        function = self._function
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        return _file_for(self._folder, f"{place} {signature!r} {dumps(cells).hex()}")

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if kept := _read(self._file(signature)):
            kept_signature, parts = pickle.loads(kept)
            if kept_signature == signature:
                return CompileResult._rebuild(context, *parts)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses that hold only in this process
            _write(self._file(signature), dumps((signature, result._reduce())))
