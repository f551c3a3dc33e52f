"""`Replay`: the op for what a library did to an image by its own code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.ops.affine import Affine
from lightning_lazydata.ops.geometry import Aligned, Size


class Replay(NamedTuple):
    """A library's call, with the parameters that it drew, to be made again on another field."""

    #: Takes the field, how it follows the image, and for a mosaic the same field of each partner.
    call: Callable[[Array, Motion, Sequence[Array]], Array]
    size: Size
    #: The same geometry as ops. None if it warps the image.
    ops: Sequence[Aligned] | None = None
    #: For a warp that keeps parallel lines parallel, gives the 2 x 2 matrix that it applies to a step of (y, x).
    linear: Callable[[], Array] | None = None
    #: Whether left and right have changed places.
    mirrors: bool = False
    partners: Sequence[Array] = ()

    def size_after(self, size: Any) -> Size:
        return self.size

    def apply(self, array: Array, motion: Motion) -> Array:
        return self.call(array, motion, self.partners)


def linear_part(ops: Sequence[Aligned | Affine | Replay], size: Size) -> Array | None:
    """The matrix that the ops apply to a step from one place to another. None if that differs across the image."""
    total = np.eye(len(size))
    for op in ops:
        if not isinstance(op, Replay):
            own: Array | None = op.matrix(size)[:-1, :-1]
        else:
            own = linear_part(op.ops, size) if op.ops is not None else op.linear() if op.linear else None
        if own is None:
            return None
        total, size = own @ total, op.size_after(size)
    return total
