"""The ops that crop, pad, flip, transpose and resize. Each has a number for each spatial axis, in the array's order.

For a whole batch, the numbers are arrays with a row for each sample. Every op has these members, where `size` is the
image's size before it:

    mirrors       whether it swaps left and right
    size_after    the image's size after it
    apply         does it to an array, and may return a view
    matrix        takes (y, x, 1) along; with `last=1` as the index of a pixel, and else as a place between pixels
    move_points   does the same to coordinates in pixels, in float32, as both libraries do
    move_boxes    does it to corners in 0-1, in albumentations' own steps and dtypes, so that they round as there
    times         the op for an array that is so many times as large as the image
    fold          adds it to a batch's `Warps`
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array, mask_dtype
from lightning_lazydata.kernels.resizing import LINEAR, NEAREST, Filter, in_channel_groups, resize
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.kernels.warp import Warps

Size = tuple[int, ...]
#: A number for each axis, or for a batch an array of such rows.
Numbers = Any

_NUMPY_BORDERS = {
    cv2.BORDER_CONSTANT: "constant",
    cv2.BORDER_REPLICATE: "edge",
    cv2.BORDER_REFLECT: "symmetric",
    cv2.BORDER_REFLECT_101: "reflect",
    cv2.BORDER_WRAP: "wrap",
}


class Border(NamedTuple):
    """What lies outside the image: one of OpenCV's border modes, and for a constant one the values."""

    mode: int = cv2.BORDER_CONSTANT
    #: One value for all channels, or one for each. Channels beyond those get 0.
    image: float | tuple[float, ...] = 0
    mask: float | tuple[float, ...] = 0

    def fill(self, motion: Motion) -> tuple[float, ...]:
        """The four values that OpenCV pads such a field with."""
        fill = self.image if motion.fill == "image" else self.mask if motion.fill == "mask" else 0
        return (*fill, 0, 0, 0)[:4] if isinstance(fill, tuple) else (fill,) * 4

    def widened(self, array: Array, motion: Motion) -> Array:
        """A mask in a dtype that holds its fill. Any other field as it is."""
        return array.astype(mask_dtype(array.dtype, [self.mask]), copy=False) if motion.fill == "mask" else array


class Filters(NamedTuple):
    """The interpolation of images, and that of masks."""

    image: Filter = LINEAR
    mask: Filter = NEAREST

    def of(self, motion: Motion) -> Filter:
        return self.image if motion.interpolated else self.mask


def _matrix(scale: Any, shift: Sequence[float]) -> Array:
    matrix = np.diag([*np.broadcast_to(scale, len(shift)), 1.0])
    matrix[:-1, -1] = shift
    return matrix


def _times(numbers: Size, scale: int) -> Size:
    return tuple(scale * number for number in numbers)


class Crop(NamedTuple):
    """Keeps the window of this size that starts at `corner`. The window lies inside the image."""

    corner: Numbers
    size: Numbers

    @property
    def mirrors(self) -> bool:
        return False

    def size_after(self, size: Numbers) -> Numbers:
        return self.size

    def apply(self, array: Array, motion: Motion) -> Array:
        return array[tuple(map(slice, self.corner, map(operator.add, self.corner, self.size)))]

    def matrix(self, size: Size, last: int = 0) -> Array:
        return _matrix(1, np.negative(self.corner))

    def move_points(self, points: Array, size: Array, last: int) -> Array:
        return np.asarray(points - np.asarray(self.corner, np.float32))

    def move_boxes(self, boxes: Array, size: Array) -> Array:
        return np.asarray((boxes.astype(np.float32) * size - self.corner) / self.size)

    def times(self, scale: int) -> "Crop":
        return Crop(_times(self.corner, scale), _times(self.size, scale))

    def fold(self, warps: Warps) -> Warps:
        return warps.crop(self.corner, self.size)


class Pad(NamedTuple):
    """Adds so many pixels before and after the image."""

    before: Numbers
    after: Numbers
    border: Border = Border()

    @property
    def mirrors(self) -> bool:
        return False

    def size_after(self, size: Numbers) -> Numbers:
        if isinstance(size, np.ndarray):
            return size + self.before + self.after
        return tuple(map(sum, zip(self.before, size, self.after, strict=True)))

    def apply(self, array: Array, motion: Motion) -> Array:
        array, sides = self.border.widened(array, motion), list(zip(self.before, self.after, strict=True))
        mode, fill = self.border.mode, self.border.fill(motion)
        if len(sides) == 2 and array.size:
            rows, columns = sides
            return in_channel_groups(
                with_dense_rows(array), lambda part: cv2.copyMakeBorder(part, *rows, *columns, mode, None, fill)
            )
        channels = array.shape[len(sides) :]
        if mode != cv2.BORDER_CONSTANT:
            return np.asarray(np.pad(array, sides + [(0, 0)] * len(channels), _NUMPY_BORDERS[mode]))  # type: ignore[call-overload]
        inside = Crop(self.before, array.shape[: len(sides)])
        padded = np.full((*self.size_after(inside.size), *channels), np.resize(fill, channels), array.dtype)
        inside.apply(padded, motion)[...] = array
        return padded

    def matrix(self, size: Size, last: int = 0) -> Array:
        return _matrix(1, self.before)

    def move_points(self, points: Array, size: Array, last: int) -> Array:
        return np.asarray(points + np.asarray(self.before, np.float32))

    def move_boxes(self, boxes: Array, size: Array) -> Array:
        moved = (boxes * size + self.before) / self.size_after(size)
        return np.where(np.add(self.before, self.after).any(axis=-1, keepdims=True), moved, boxes)

    def times(self, scale: int) -> "Pad":
        return Pad(_times(self.before, scale), _times(self.after, scale), self.border)

    def fold(self, warps: Warps) -> Warps:
        return warps.pad(self.before, self.after)


@functools.cache
def _reversing(axes: Size) -> tuple[slice, ...]:
    return tuple(slice(None, None, -1 if reverses else 1) for reverses in axes)


class Flip(NamedTuple):
    """Reverses each axis for which `axes` has a 1."""

    axes: Numbers

    @property
    def mirrors(self) -> Any:
        return np.sum(self.axes, axis=-1) % 2 == 1

    def size_after(self, size: Numbers) -> Numbers:
        return size

    def apply(self, array: Array, motion: Motion) -> Array:
        return array[_reversing(self.axes)]

    def matrix(self, size: Size, last: int = 0) -> Array:
        return _matrix(1 - 2 * np.array(self.axes), np.subtract(size, last) * self.axes)

    def move_points(self, points: Array, size: Array, last: int) -> Array:
        return np.where(self.axes, (size - last).astype(np.float32) - points, points)

    def move_boxes(self, boxes: Array, size: Array) -> Array:
        return np.where(self.axes, 1 - boxes, boxes)

    def times(self, scale: int) -> "Flip":
        return self

    def fold(self, warps: Warps) -> Warps:
        return warps.flip(self.axes)


class Transpose(NamedTuple):
    """Puts the axes into another order. `Warps` cannot hold it, so it has no `fold`."""

    order: Size = (1, 0)

    @property
    def mirrors(self) -> bool:
        return bool(np.linalg.det(self.matrix(self.order)) < 0)

    def size_after(self, size: Numbers) -> Numbers:
        return tuple(size[axis] for axis in self.order)

    def apply(self, array: Array, motion: Motion) -> Array:
        return array.transpose(*self.order, *range(len(self.order), array.ndim))

    def matrix(self, size: Size, last: int = 0) -> Array:
        return np.eye(len(size) + 1)[[*self.order, len(size)]]

    def move_points(self, points: Array, size: Array, last: int) -> Array:
        return points[..., self.order]

    def move_boxes(self, boxes: Array, size: Array) -> Array:
        return boxes[..., self.order]

    def times(self, scale: int) -> "Transpose":
        return self


class Resize(NamedTuple):
    """Resizes the image to `size`."""

    size: Numbers
    filters: Filters = Filters()
    #: The factor for keypoints, where the library does not round it to the image's whole pixels.
    scale: Numbers = None
    #: The part of the result that is wanted, if not all. Only `simplify` sets it.
    part: Crop | None = None

    @property
    def mirrors(self) -> bool:
        return False

    def size_after(self, size: Numbers) -> Numbers:
        return self.part.size if self.part else self.size

    def apply(self, array: Array, motion: Motion) -> Array:
        if array.shape[: len(self.size)] == self.size:
            return self.part.apply(array, motion) if self.part else array
        return resize(array, self.size, self.filters.of(motion), self.part)

    def _factors(self, size: Numbers, last: int) -> Any:
        return self.scale if last and self.scale is not None else np.divide(self.size, size)

    def matrix(self, size: Size, last: int = 0) -> Array:
        return _matrix(self._factors(size, last), [0] * len(size))

    def move_points(self, points: Array, size: Array, last: int) -> Array:
        return np.asarray(points * np.asarray(self._factors(size, last), np.float32))

    def move_boxes(self, boxes: Array, size: Array) -> Array:
        return boxes

    def times(self, scale: int) -> "Resize":
        return self._replace(size=_times(self.size, scale), part=self.part and self.part.times(scale))

    def fold(self, warps: Warps) -> Warps:
        return warps.resize(self.size)


#: The ops that keep rows as rows or columns, so that a larger map can follow them and a prediction can go back.
Aligned = Crop | Pad | Flip | Transpose | Resize


def window(size: Size, corner: Sequence[int], extent: Sequence[int], border: Border = Border()) -> list[Aligned]:  # noqa: B008
    """The ops that cut a window out of an image of this size. Where it reaches outside, they pad."""
    before = tuple(max(0, -start) for start in corner)
    after = tuple(max(0, start + length - side) for start, length, side in zip(corner, extent, size, strict=True))
    crop = Crop(tuple(max(0, start) for start in corner), tuple(extent))
    if any(before) or any(after):
        return [Pad(before, after, border), crop]
    return [] if crop.size == size else [crop]


def orientation(turn: Callable[[Array], Array]) -> list[Aligned]:
    """The ops that do what a function does, which flips an image or turns it by right angles."""
    first, second = np.asarray(turn(np.array([[0, 1], [2, 3]], np.uint8))).reshape(4)[:2].tolist()
    flips: list[Aligned] = [Flip(divmod(first, 2))] if first else []
    return [*flips, Transpose()] if first ^ second == 2 else flips


def unfolded(warps: Warps, filters: Filters, border: Border) -> list[list[Aligned]]:
    """Each sample's warp as ops, for the arrays that no kernel takes."""
    every: list[list[Aligned]] = []
    rows = zip(*(map(tuple, numbers.tolist()) for numbers in warps.tightened()), strict=True)
    for start, length, scaled, first, kept, flipped, before, size in rows:
        ops: list[Aligned] = [Crop(start, length)]
        every.append(ops)
        if scaled != length:
            ops.append(Resize(scaled, filters))
        if kept != scaled:
            ops.append(Crop(first, kept))
        if any(flipped):
            ops.append(Flip(flipped))
        if kept != size:
            ops.append(Pad(before, tuple(map(operator.sub, size, map(operator.add, before, kept))), border))
    return every
