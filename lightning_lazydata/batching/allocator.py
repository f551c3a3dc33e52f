"""Where the arrays of a batch are allocated."""

import math
import weakref
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array

_ALIGNMENT = 64
# The C library keeps smaller blocks for reuse by itself.
_SMALL_BYTES = 128 << 10


class Allocator:
    """Allocates arrays in this process's own memory. A worker has a subclass, which allocates shared memory."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)


class ReusingAllocator(Allocator):
    """Uses an array's memory again once the last view of it is freed. Fresh pages cost as much as a batch's pixels.

    It never holds more buffers than were in use at one time.
    """

    def __init__(self) -> None:
        self._free: list[Array] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ReusingAllocator, ()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALL_BYTES:
            return np.empty(shape, dtype)
        buffer = self._take(size + _ALIGNMENT)
        # Views keep this array alive, and not the buffer behind it.
        lent = np.frombuffer(buffer.data, np.uint8, size, -buffer.ctypes.data % _ALIGNMENT)
        weakref.finalize(lent, self._free.append, buffer).atexit = False
        return np.ndarray(shape, dtype, lent)

    def _take(self, size: int) -> Array:
        # Another thread may append at any time, which moves no earlier buffer.
        for at in reversed(range(len(self._free))):
            if size <= len(self._free[at]) <= 2 * size:
                return self._free.pop(at)
        del self._free[:1]
        return np.empty(size, np.uint8)
