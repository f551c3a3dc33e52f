"""Tells the kernel which records a batch is about to read, while the cache is not in memory.

Left to page faults, a worker waits for one record at a time, and the kernel reads neighbours that nobody wants.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import numpy as np

from lightning_lazydata.fields.sample import Array

# NumPy 2 moved it.
_byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds
# Larger arrays are left to page faults, since a crop may need only a small part of one.
_MOST_BYTES = 4 << 20

if sys.platform == "win32":

    def will_need(arrays: Iterable[Array]) -> None:
        """Windows has no such advice."""

else:
    import resource

    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _disk_reads = [-1]

    def will_need(arrays: Iterable[Array]) -> None:
        """Asks the kernel to read these views of mapped files. It does nothing unless the last batch read the disk.

        `arrays` is then not even iterated, so a warm cache pays nothing for it.
        """
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, _disk_reads[0] = _disk_reads[0], usage.ru_inblock + usage.ru_majflt
        if before == _disk_reads[0]:
            return
        for array in arrays:
            start, end = _byte_bounds(array)
            if end - start <= _MOST_BYTES:
                start -= start % mmap.PAGESIZE
                _madvise(start, end - start, mmap.MADV_WILLNEED)
