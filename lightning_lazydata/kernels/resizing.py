"""Resizes an array with the arithmetic of OpenCV, Pillow or torch. Each rounds in its own way."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.kernels import available, pillow
from lightning_lazydata.kernels.store import with_dense_rows


class Filter(NamedTuple):
    """An interpolation, and whose it is. Pillow's modes are its own numbers, and the others' are OpenCV's."""

    library: Literal["opencv", "pillow", "torch"]
    mode: int

    @property
    def takes_corners(self) -> bool:
        """Whether it takes the value under each new pixel's corner, which shifts a mask by up to half a pixel."""
        return self.library != "pillow" and self.mode == cv2.INTER_NEAREST


LINEAR, NEAREST = Filter("opencv", cv2.INTER_LINEAR), Filter("opencv", cv2.INTER_NEAREST)


def resize(array: Array, size: Sequence[int], filter: Filter) -> Array:
    """The array, which is height x width with or without channels, at another height and width."""
    if filter.library == "torch":
        return _torch_nearest(array, size, filter)
    array = with_dense_rows(array)
    if filter.library == "pillow":
        return pillow.resize(array, None, size, filter.mode)
    has_kernel = filter == LINEAR and array.dtype == np.uint8 and array.ndim == 3 and min(size) > 0
    if has_kernel and array.shape[2] in available.CHANNELS and not available.why_off():
        with contextlib.suppress(NotImplementedError):
            available.resize(array, out := np.empty((*size, array.shape[2]), np.uint8))
            return out
    return by_opencv(array, lambda part: cv2.resize(part, size[::-1], interpolation=filter.mode))


def by_opencv(array: Array, function: Callable[[Array], Array]) -> Array:
    """Calls an OpenCV function on an array of any number of channels, and keeps its dtype and its axes.

    Channels go four at a time, and a last pair one by one, as in albumentations. OpenCV's rounding depends on that.
    """
    if array.ndim == 2 or array.shape[2] <= 4:
        made = function(array).astype(array.dtype, copy=False)
        return made if array.ndim == 2 else with_channels(made)
    channels = array.shape[2]
    starts = [*range(4, channels, 4), *[channels - 1] * (channels % 4 == 2)]
    return np.concatenate([by_opencv(part, function) for part in np.split(array, starts, axis=2)], axis=2)


def _torch_nearest(array: Array, size: Sequence[int], filter: Filter) -> Array:
    for axis, (old, new) in enumerate(zip(array.shape, size, strict=False)):
        places = np.arange(new, dtype=np.float32) + (0 if filter.takes_corners else 0.5)
        array = array.take((places * (np.float32(old) / np.float32(new))).astype(np.intp), axis, mode="clip")
    return array
