"""Image ops: crops, resizes, pads and flips as plain numbers, each with the call that carries it out on one image.

`apply` is not random. Its `out` is an optional output buffer, which may be ignored, so use the returned image.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.kernels import available

_COPY_BEFORE_FLIP_BYTES = 16384


class Crop(NamedTuple):
    """Crops to `image[top:bottom, left:right]`, without a copy."""

    top: int
    bottom: int
    left: int
    right: int

    def apply(self, image: Array, out: Array | None) -> Array:
        top, bottom, left, right = self
        return image[top:bottom, left:right]


class Resize(NamedTuple):
    """Resizes to a height and width, with an OpenCV interpolation."""

    height: int
    width: int
    interpolation: int

    def apply(self, image: Array, out: Array | None) -> Array:
        height, width, interpolation = self
        shape = height, width, image.shape[2]
        if image.shape == shape:
            return image
        if out is not None and (out.shape != shape or np.may_share_memory(image, out)):
            out = None
        if interpolation == cv2.INTER_LINEAR and image.shape[2] in available.CHANNELS and not available.why_off():
            out = np.empty(shape, np.uint8) if out is None else out
            with contextlib.suppress(NotImplementedError):
                available.resize(image, out)
                return out
        return with_channels(cv2.resize(image, (width, height), out, interpolation=interpolation))


class Pad(NamedTuple):
    """Adds this many pixels on each side, with an OpenCV border mode."""

    top: int
    bottom: int
    left: int
    right: int
    border_mode: int
    #: A value for each channel.
    fill: Any

    def apply(self, image: Array, out: Array | None) -> Array:
        return with_channels(cv2.copyMakeBorder(image, *self[:5], None, self.fill))


class Flip(NamedTuple):
    """Mirrors the image along one axis."""

    #: 0 swaps top and bottom, and 1 swaps left and right.
    axis: int

    def apply(self, image: Array, out: Array | None) -> Array:
        if out is None or out.shape != image.shape:
            return with_channels(cv2.flip(image, self.axis))
        if image is not out and image.size > _COPY_BEFORE_FLIP_BYTES:
            # Memory is read fastest in order, and a flip in place then costs little.
            image = cv2.copyTo(image, None, out)
        cv2.flip(image, self.axis, out)
        return out


ImageOp = Crop | Resize | Pad | Flip
#: A direct step, which draws and does in one call. It takes a uint8 RGB image and `out`, as `apply` does.
Direct = Callable[[Array, Array | None], Array]
