"""Resizes an array with the arithmetic of OpenCV, Pillow or torch. Each rounds in its own way."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import torch

from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.kernels import available, checks, pillow
from lightning_lazydata.kernels.operation import Operation
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.kernels.warp import resize_table


class Filter(NamedTuple):
    """An interpolation, and whose it is. torch's nearest modes have OpenCV's numbers, and its others Pillow's."""

    library: Literal["opencv", "pillow", "torch"]
    mode: int

    @property
    def takes_corners(self) -> bool:
        """Whether it takes the value under each new pixel's corner, which shifts a mask by up to half a pixel."""
        return self.library != "pillow" and self.mode == cv2.INTER_NEAREST


LINEAR, NEAREST = Filter("opencv", cv2.INTER_LINEAR), Filter("opencv", cv2.INTER_NEAREST)
AREA = Filter("opencv", cv2.INTER_AREA)
_NEAREST_MODES = (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT)
# For each way to resize a mask, the kernel's number and its check. torch's way is checked with the rule that uses it.
_MASK_KERNELS: dict[Filter, tuple[int, checks.Check | bool]] = {
    NEAREST: (0, checks.NEAREST_RESIZE),
    Filter("opencv", cv2.INTER_NEAREST_EXACT): (1, checks.EXACT_RESIZE),
    Filter("torch", cv2.INTER_NEAREST): (2, True),
}


def resize(array: Array, size: Sequence[int], filter: Filter, part: Sequence[Sequence[int]] | None = None) -> Array:
    """The array, which is height x width with or without channels, at another height and width.

    `part` is the corner and the size of what is wanted of that. The kernels make no more.
    """
    corner, kept = part or ((0, 0), size)
    if filter.library == "pillow":
        return pillow.resize(array, None, kept, corner, size, filter.mode)
    if filter.library == "torch" and filter.mode not in _NEAREST_MODES:
        return torch_resize(array, None, kept, corner, size, filter.mode)
    array = with_dense_rows(array)
    if array.dtype == np.uint8 and min(size) > 0 and not available.why_absent():
        out, table = np.empty((*kept, *array.shape[2:]), np.uint8), resize_table(array.shape, size, part)
        if array.ndim == 2 and (number := mask_kernel(filter)) is not None:
            available.native.warp_masks([array], [out], table, 0, number)
            return out
        if array.ndim == 3 and array.shape[2] in available.CHANNELS and filter == LINEAR and checks.LINEAR_RESIZE:
            available.native.warp_images([array], [out.transpose(2, 0, 1)], table, available.NO_FILL, None, False)
            return out
    if filter == AREA and array.ndim == 3 and min(size) > 0:
        return _part(area_resize(array, None, size), corner, kept)
    whole = _torch_nearest(array, size, filter) if filter.library == "torch" else _opencv_resize(array, size, filter)
    return _part(whole, corner, kept)


def mask_kernel(filter: Filter) -> int | None:
    """The number by which the kernel for masks knows this filter, if it matches the library's."""
    number, matches = _MASK_KERNELS.get(filter, (None, False))
    return number if matches else None


def _part(array: Array, corner: Sequence[int], size: Sequence[int]) -> Array:
    return array[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]


def in_channel_groups(array: Array, function: Callable[[Array], Array]) -> Array:
    """Calls an OpenCV function on an array of any number of channels, and keeps its dtype and its axes.

    Channels go four at a time, and a last pair one by one, as in albumentations. OpenCV's rounding depends on that.
    """
    if array.ndim == 2 or array.shape[2] <= 4:
        made = function(array).astype(array.dtype, copy=False)
        return made if array.ndim == 2 else with_channels(made)
    channels = array.shape[2]
    starts = [*range(4, channels, 4), *[channels - 1] * (channels % 4 == 2)]
    parts = [np.array(_as_pixels(part)).view(array.dtype) for part in np.split(with_dense_rows(array), starts, axis=2)]
    parts = [in_channel_groups(part, function) for part in parts]
    made = np.empty((*parts[0].shape[:2], channels), array.dtype)
    for out, part in zip(np.split(made, starts, axis=2), parts, strict=True):
        _as_pixels(out)[...] = _as_pixels(part)
    return made


def _as_pixels(array: Array) -> Array:
    """A view with one item for each pixel. NumPy copies those several times as fast as short rows of channels."""
    return array.view(f"V{array.shape[2] * array.itemsize}")


def _opencv_resize(array: Array, size: Sequence[int], filter: Filter) -> Array:
    return in_channel_groups(array, lambda some: cv2.resize(some, size[::-1], interpolation=filter.mode))


def _torch_nearest(array: Array, size: Sequence[int], filter: Filter) -> Array:
    for axis, (old, new) in enumerate(zip(array.shape, size, strict=False)):
        places = np.arange(new, dtype=np.float32) + (0 if filter.takes_corners else 0.5)
        array = array.take((places * (np.float32(old) / np.float32(new))).astype(np.intp), axis, mode="clip")
    return array


def _interpolated(image: Array, kept: Sequence[int], corner: Sequence[int], size: Sequence[int], filter: int) -> Array:
    planes = torch.from_numpy(np.array(with_dense_rows(image)))[None].permute(0, 3, 1, 2)
    mode = "bilinear" if filter == pillow.BILINEAR else "bicubic"
    made = torch.nn.functional.interpolate(planes, tuple(size), mode=mode, antialias=True)
    return _part(made[0].permute(1, 2, 0).numpy(), corner, kept)


def _resample(image: Array, out: Array, kept: Any, corner: Sequence[int], size: Sequence[int], filter: int) -> None:
    if size[1] == 1:
        # On ARM, torch 2.9 makes a single column in another way.
        raise NotImplementedError
    available.native.resample(image, out, size, corner, filter, available.TORCH, False)


#: torch's resize with antialiasing. Its arguments are those of `pillow.resize`.
torch_resize = Operation("torch's resize", _interpolated, _resample, pillow.RESIZE_TRIALS, resizes=True)


area_resize = Operation(
    "OpenCV's INTER_AREA",
    lambda image, size: _opencv_resize(image, size, AREA),
    lambda image, out, size: available.native.resize_by_area(image, out),
    # In the last two, many means are halves, which show the order of the roundings.
    [((41, 53),), ((32, 100),), ((48, 107),)],
    resizes=True,
)
