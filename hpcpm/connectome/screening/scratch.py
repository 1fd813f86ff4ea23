"""Large arrays that are used again and again, because fresh pages of memory are slow."""

import math
import threading
from typing import Any

import numpy as np

from hpcpm.connectome.screening.simd import aligned_zeros


class Scratch(threading.local):
    """Each thread's own. An array is valid until the next is asked for under its name."""

    def __init__(self) -> None:
        self._memory: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Scratch, ()

    def release(self) -> None:
        self._memory.clear()

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape)
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory.pop(name, None)  # or both would be held
            self._memory[name] = aligned_zeros((size,), dtype)
        return self._memory[name][:size].reshape(shape)
