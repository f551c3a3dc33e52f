"""Where the arrays of a batch are allocated."""

from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array


class Allocator:
    """Allocates arrays in this process's own memory. A worker has a subclass, which allocates shared memory."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)
