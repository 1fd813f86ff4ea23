"""An error in a block, on its way from a worker to the user."""

import errno
import io
import marshal
import os
import pickle
import traceback
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import cloudpickle

from hpcpm.errors import RunError

_BROKEN_MOUNT_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def pickled_for_tracebacks(work: Any) -> bytes:
    """As by cloudpickle, which would forget the file or the cell that a function came from."""
    _Pickler(buffer := io.BytesIO()).dump(work)
    return buffer.getvalue()


@dataclass
class Failed:
    """Is returned and not raised, since a worker would log an error with all that it says."""

    error: BaseException
    #: File, line and function. The client finds their text, since it alone has a notebook's cells.
    frames: list[tuple[str, int | None, str, None]] = field(default_factory=list)
    #: The system's error behind it, if there is one.
    cause: OSError | None = None

    @classmethod
    def for_another_process(cls, error: BaseException) -> "Failed":
        stack = traceback.extract_tb(error.__traceback__)[1:]
        frames = [(frame.filename, frame.lineno, frame.name, None) for frame in stack]
        cause = _system_error(error)
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            notes = getattr(error, "__notes__", [])
            error = RunError(f"{type(error).__name__}: {error}")
            error.__notes__ = notes
        return cls(error, frames, cause)

    def with_traceback(self) -> BaseException:
        if self.frames:
            lines = "".join(traceback.format_list(self.frames))  # type: ignore[arg-type]
            self.error.add_note(f"On the worker:\n{lines.rstrip()}")
        return self.error

    def is_the_nodes_fault(self) -> bool:
        """Whether the worker's mount is broken, or it couldn't read a file that we can."""
        if self.cause is None:
            return False
        if self.cause.errno in (errno.ENOENT, errno.EACCES) and self.cause.filename:
            return os.access(self.cause.filename, os.R_OK)
        return self.cause.errno in _BROKEN_MOUNT_ERRORS


def _system_error(error: BaseException | None) -> OSError | None:
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror, error.filename and str(error.filename))
    return _system_error(error.__cause__) if error else None
