"""`Operation`: something that a library does to an image, and the kernel that does the same."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.kernels.checks import Check
from lightning_lazydata.kernels.store import copy_to, with_dense_rows

# Its rows end within a vector, where libraries may use other code.
_TRIAL_SHAPE = (64, 107, 3)


class Operation:
    """Called with an image, an optional output buffer and its own arguments, it returns the library's result.

    The buffer may be the image itself, or be ignored. `by_kernel(image, out, *arguments)` fills `out` or returns
    another array, or raises NotImplementedError for a case that it cannot match. Then `by_library(image, *arguments)`
    is used. That is always so without the kernels, for other dtypes than uint8, and if the two differ for any of the
    `trials`, which are arguments to compare them with on first use. `needs` tests for a difference that is too rare
    for trials to show.
    """

    def __init__(
        self,
        name: str,
        by_library: Callable[..., Any],
        by_kernel: Callable[..., Array | None],
        trials: Sequence[tuple[Any, ...]],
        resizes: bool = False,
        needs: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name, self.by_library, self._by_kernel, self._trials = name, by_library, by_kernel, trials
        #: If so, its first argument is the new height and width.
        self._resizes = resizes
        self.check = Check(name, lambda: needs() and self._compare())

    def __call__(self, image: Array, out: Array | None, *arguments: Any) -> Array:
        if image.dtype == np.uint8 and self.check:
            try:
                return self.by_kernel(image, out, *arguments)
            except NotImplementedError:
                pass
        return with_channels(np.asarray(self.by_library(image, *arguments)))

    def by_kernel(self, image: Array, out: Array | None, *arguments: Any) -> Array:
        shape = (*arguments[0], image.shape[2]) if self._resizes else image.shape
        if self._resizes:
            image = with_dense_rows(image)
        elif not image.flags.c_contiguous:
            image = out = copy_to(np.empty(shape, np.uint8), image)
        overlaps = out is not None and (self._resizes or image is not out) and np.may_share_memory(image, out)
        if out is None or out.shape != shape or overlaps:
            out = np.empty(shape, np.uint8)
        made = self._by_kernel(image, out, *arguments)
        return out if made is None else made

    def _compare(self) -> bool:
        image = np.random.default_rng(0).integers(9, 240, _TRIAL_SHAPE, np.uint8)
        return all(
            np.array_equal(self.by_kernel(image, None, *arguments), self.by_library(image, *arguments))
            for arguments in self._trials
        )
