"""Rewrites a list of ops as a cheaper one that gives the same bytes.

A crop moves to the front as far as it can, so that earlier ops make only the pixels that it keeps. Lookup tables in a
row become one. Flips and transposes need no rewriting: they give views, which cost nothing until they are stored.
"""

from collections.abc import Iterable
from operator import add

import cv2

from lightning_lazydata.kernels import tables
from lightning_lazydata.ops.affine import Affine
from lightning_lazydata.ops.geometry import Aligned, Crop, Flip, Pad, Resize, Size, Transpose
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.replay import Replay

#: An op that acts on arrays.
PixelOp = Aligned | Affine | Replay | Paint


def simplify(ops: Iterable[PixelOp], size: Size) -> list[PixelOp]:
    """`size` is the image's before the ops. The result holds for arrays, but not for boxes or points."""
    done: list[PixelOp] = []
    for op in ops:
        if done and isinstance(op, Crop):
            done = _with_crop(done, size, op)
        elif done and _is_table(op) and _is_table(last := done[-1]):
            done[-1] = Paint.table(tables.combined(last.arguments[0], op.arguments[0]))  # type: ignore[union-attr]
        else:
            done.append(op)
    return done


def _is_table(op: PixelOp) -> bool:
    return isinstance(op, Paint) and op.kernel is tables.look_up


def _with_crop(ops: list[PixelOp], start: Size, crop: Crop) -> list[PixelOp]:
    """Ops that give what these give, cropped. `start` is the image's size before them."""
    if not ops:
        return [crop]
    *earlier, last = ops
    if isinstance(last, Crop):
        return _with_crop(earlier, start, _inside(last, crop))
    if isinstance(last, Resize):
        return [*earlier, last._replace(part=_inside(last.part, crop) if last.part else crop)]
    if isinstance(last, Affine):
        # Only the rows below the crop are left out. OpenCV's rounding depends on a row's length, and on the matrix.
        return [*earlier, last._replace(size=(crop.corner[0] + crop.size[0], last.size[1])), crop]
    if isinstance(last, Paint) and last.is_pointwise:
        return [*_with_crop(earlier, start, crop), last]
    if isinstance(last, Transpose):
        corner, size = (tuple(numbers[last.order.index(axis)] for axis in range(len(start))) for numbers in crop)
        return [*_with_crop(earlier, start, Crop(corner, size)), last]
    if isinstance(last, Flip):
        axes = zip(last.axes, crop.corner, crop.size, size_after(earlier, start), strict=True)
        corner = tuple(side - first - kept if flips else first for flips, first, kept, side in axes)
        return [*_with_crop(earlier, start, Crop(corner, crop.size)), last]
    if isinstance(last, Pad) and (found := _before_pad(last, size_after(earlier, start), crop)):
        return [*_with_crop(earlier, start, found[0]), *found[1:]]
    return [*ops, crop]


def size_after(ops: Iterable[PixelOp], size: Size) -> Size:
    for op in ops:
        size = op.size_after(size)
    return size


def _inside(outer: Crop, inner: Crop) -> Crop:
    return Crop(tuple(map(add, outer.corner, inner.corner)), inner.size)


def _before_pad(pad: Pad, size: Size, crop: Crop) -> tuple[Crop] | tuple[Crop, Pad] | None:
    """A crop and a pad that do what a pad and a crop do. None if the padding needs pixels that the crop drops."""
    axes = []
    for side, margin, first, length in zip(size, pad.before, crop.corner, crop.size, strict=True):
        low, high = max(first - margin, 0), min(first - margin + length, side)
        axes.append((low, high - low, low + margin - first, first + length - margin - high))
    corner, kept, before, after = zip(*axes, strict=True)
    if kept == crop.size:
        return (Crop(corner, kept),)
    if pad.border.mode != cv2.BORDER_CONSTANT or min(kept) < 1:
        return None
    return Crop(corner, kept), Pad(before, after, pad.border)
