"""`Operation`: something that a library does to an RGB image, and the kernel that does the same.

Call one only where the kernels are present: see `available.why_absent`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.errors import warn
from lightning_lazydata.fields.sample import Array

#: The operations whose kernel was found to differ from their library in this process, by name.
DIFFERING: list[str] = []
#: Every level of a channel, from which lookup tables are computed.
LEVELS = np.arange(256)
# Its rows end within a vector, where libraries may use other code.
_TRIAL_SHAPE = (64, 107, 3)


class Operation:
    """Called with a uint8 RGB image, an optional output buffer and its own arguments, it returns the library's result.

    The buffer may be the image itself, or be ignored. `by_kernel(image, out, *arguments)` fills `out`, or raises
    NotImplementedError for a case that it cannot match. Then `by_library(image, *arguments)` is used, as it always is
    if the two differ for any of the `trials`, which are arguments to compare them with on first use.
    """

    def __init__(
        self,
        name: str,
        by_library: Callable[..., Any],
        by_kernel: Callable[..., None],
        trials: Sequence[tuple[Any, ...]],
        resizes: bool = False,
    ) -> None:
        self.name, self.by_library, self._by_kernel, self._trials = name, by_library, by_kernel, trials
        #: If so, its first argument is the new height and width.
        self._resizes = resizes

    def __call__(self, image: Array, out: Array | None, *arguments: Any) -> Array:
        if self.matches:
            try:
                return self.by_kernel(image, out, *arguments)
            except NotImplementedError:
                pass
        return np.asarray(self.by_library(image, *arguments))

    def by_kernel(self, image: Array, out: Array | None, *arguments: Any) -> Array:
        shape = (*arguments[0], 3) if self._resizes else image.shape
        if not self._resizes or image.strides[1:] != (3, 1):
            image = np.ascontiguousarray(image)
        overlaps = (self._resizes or image is not out) and np.may_share_memory(image, out)
        if out is None or out.shape != shape or overlaps:
            out = np.empty(shape, np.uint8)
        self._by_kernel(image, out, *arguments)
        return out

    @functools.cached_property
    def matches(self) -> bool:
        image = np.random.default_rng(0).integers(9, 240, _TRIAL_SHAPE, np.uint8)
        for arguments in self._trials:
            if not np.array_equal(self.by_kernel(image, None, *arguments), self.by_library(image, *arguments)):
                warn(f"The kernel for {self.name} differs from its library here, so it is off. Batches are right.")
                DIFFERING.append(self.name)
                return False
        return True
