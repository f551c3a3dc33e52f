"""The ops that change an image's values and move nothing: colour, blur and holes. No other kind of field gets them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.store import copy_to
from lightning_lazydata.kernels.tables import look_up
from lightning_lazydata.ops.geometry import Border, Size
from lightning_lazydata.ops.replay import Replay


class Paint(NamedTuple):
    """A call of `kernel(image, out, *arguments)`, which returns the result. `out` is the image itself, or None.

    The kernel may write to the image only if it is `out`.
    """

    kernel: Callable[..., Array]
    arguments: tuple[Any, ...] = ()
    #: Whether a pixel's new value depends on nothing but its old one, so that a crop may come first.
    is_pointwise: bool = False

    @classmethod
    def table(cls, levels: Array) -> "Paint":
        """The op that looks up each level of a uint8 image: in one table of 256, or in a row for each channel."""
        return cls(look_up, (levels,), is_pointwise=True)

    def size_after(self, size: Size) -> Size:
        return size


def dropout(size: Size, holes: Sequence[Any], fill: Any, mask_fill: Any) -> list[Paint | Replay]:
    """The ops that fill holes, each a tuple of slices, in images. Masks get them too, unless `mask_fill` is None."""

    def in_masks(array: Array, motion: Motion, partners: Sequence[Array]) -> Array:
        if motion.fill != "mask":
            return array
        return _filled(Border(mask=mask_fill).widened(array, motion), None, holes, mask_fill)

    in_images = Paint(_filled, (holes, fill))
    return [in_images] if mask_fill is None else [in_images, Replay(in_masks, size, ops=())]


def _filled(array: Array, out: Array | None, holes: Sequence[Any], fill: Any) -> Array:
    array = array if array is out else copy_to(np.empty(array.shape, array.dtype), array)
    for hole in holes:
        array[hole] = fill
    return array
