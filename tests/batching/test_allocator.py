"""Memory is used again, but never while anything can still see it."""

import numpy as np
import pytest
import torch

from lightning_lazydata.batching.allocator import ReusingAllocator

SHAPE = (8, 3, 64, 64)


@pytest.mark.parametrize(
    "keep",
    [lambda a: a[1:], lambda a: torch.from_numpy(a)[2], lambda a: torch.from_numpy(a.transpose()).detach().numpy()],
)
def test_a_buffer_is_used_again_only_after_its_last_view_is_freed(keep):
    allocator = ReusingAllocator()
    first = allocator.empty(SHAPE, np.float32)
    first[...], address, kept = 1, first.ctypes.data, keep(first)
    del first
    second = allocator.empty(SHAPE, np.float32)
    second[...] = 2
    assert (kept == 1).all() and address % 64 == 0
    del kept
    assert allocator.empty(SHAPE, np.float32).ctypes.data == address


def test_growing_sizes_leave_no_more_buffers_than_were_in_use_at_once():
    allocator = ReusingAllocator()
    for count in range(1, 30):
        allocator.empty((count << 17,), np.uint8)
    assert len(allocator._free) == 1  # noqa: SLF001
