"""Where the arrays of a batch are allocated."""

import contextlib
import functools
import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array

_ALIGNMENT = 64
# The C library keeps smaller blocks for reuse by itself.
_SMALL_BYTES = 128 << 10
# Just under the largest block that glibc learns from.
_LARGE_BYTES = (32 << 20) - (64 << 10)


@functools.cache
def reuse_large_blocks() -> None:
    """Has glibc keep freed blocks of up to 32 MB, such as the batches that a user's `torch.stack` makes.

    It keeps blocks up to the size of the largest that was freed so far. Others get fresh pages each time.
    """
    np.empty(_LARGE_BYTES, np.uint8)


class Allocator:
    """Allocates arrays in this process's own memory. A worker has a subclass, which allocates shared memory."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)


class ReusingAllocator(Allocator):
    """Uses an array's memory again once the last view of it is freed. Fresh pages cost as much as a batch's pixels.

    It never holds more buffers than were in use at one time.
    """

    def __init__(self) -> None:
        self._free: deque[Array] = deque()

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
        # A buffer is taken out before it is looked at, so that threads need no lock.
        with contextlib.suppress(IndexError):
            for _ in range(len(self._free)):
                if size <= len(buffer := self._free.pop()) <= 2 * size:
                    return buffer
                self._free.appendleft(buffer)
            self._free.popleft()
        return np.empty(size, np.uint8)
