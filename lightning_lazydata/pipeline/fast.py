"""Crops, resizes, pads and flips that skip albumentations' copies, and write straight into the batch.

Each draws its parameters through the transform itself and makes the same OpenCV call, so no pixel can differ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.pipeline import albu
from lightning_lazydata.sample import Array, ResizePlan, Sample, with_channels

# Takes an image and perhaps its place in the batch, which it fills if its result has that shape.
Shortcut = Callable[[Array, Array | None], Array]

_UINT8, _MOVING = np.dtype(np.uint8), frozenset({"mask", "boxes", "keypoints"})


def _draw(transform: Any, image: Array) -> dict[str, Any]:
    params: dict[str, Any] = transform.get_params_dependent_on_data({"shape": image.shape}, {})
    return params


def _resized(image: Array, height: int, width: int, interpolation: int, out: Array | None) -> Array:
    if image.shape[:2] == (height, width):
        return image
    if out is not None and (out.shape != (height, width, image.shape[2]) or np.may_share_memory(image, out)):
        out = None
    return with_channels(cv2.resize(image, (width, height), out, interpolation=interpolation))


def _resized_crop(transform: Any, image: Array, out: Array | None) -> Array:
    left, top, right, bottom = _draw(transform, image)["crop_coords"]
    crop = image[top:bottom, left:right]
    height, width = transform.size
    return _resized(crop, height, width, transform._get_interpolation_for_resize(crop.shape[:2], "image"), out)


def _resize_target(transform: Any, height: int, width: int) -> tuple[int, int, int]:
    if hasattr(transform, "max_size"):
        scale = transform.get_params_dependent_on_data({"shape": (height, width)}, {})["scale"]
        size, shrinks = (max(1, round(height * scale)), max(1, round(width * scale))), scale < 1
    else:
        size, shrinks = (transform.height, transform.width), transform.height < height or transform.width < width
    return *size, cv2.INTER_AREA if shrinks and transform.area_for_downscale else transform.interpolation


def _resize(transform: Any, image: Array, out: Array | None) -> Array:
    return _resized(image, *_resize_target(transform, *image.shape[:2]), out)


def _pad(transform: Any, image: Array, out: Array | None) -> Array:
    pads, fill = _draw(transform, image), transform.fill
    sides = pads["pad_top"], pads["pad_bottom"], pads["pad_left"], pads["pad_right"]
    fill = (fill,) * image.shape[2] if isinstance(fill, float) else fill
    return with_channels(cv2.copyMakeBorder(image, *sides, transform.border_mode, None, fill))


def _crop(transform: Any, image: Array, out: Array | None) -> Array:
    params = _draw(transform, image)
    if params["pad_params"] is not None:
        return with_channels(transform.apply(np.ascontiguousarray(image), **params))
    left, top, right, bottom = params["crop_coords"]
    if left < 0 or top < 0:
        raise ValueError(f"the crop is larger than the image, {image.shape[:2]}")
    return image[top:bottom, left:right]


def _flip(axis: int, transform: Any, image: Array, out: Array | None) -> Array:
    if out is None or out.shape != image.shape:
        return with_channels(cv2.flip(image, axis))
    if image is not out:
        # Memory is read fastest in order, and a flip in place then costs little.
        cv2.copyTo(image, None, out)
    cv2.flip(out, axis, out)
    return out


_RESIZES = ("Resize", "SmallestMaxSize", "LongestMaxSize")
_SHORTCUTS: dict[str | None, Callable[..., Array]] = {
    **dict.fromkeys(_RESIZES, _resize),
    "Pad": _pad,
    "PadIfNeeded": _pad,
    "RandomResizedCrop": _resized_crop,
    "RandomSizedCrop": _resized_crop,
    "RandomCrop": _crop,
    "CenterCrop": _crop,
    "HorizontalFlip": partial(_flip, 1),
    "VerticalFlip": partial(_flip, 0),
}


def shortcut(transform: Any) -> Shortcut | None:
    """The transform's fast form, if it has one. The caller decides whether the step fires."""
    known = _SHORTCUTS.get(albu.stock_name(transform))
    return partial(known, transform) if known and not albu.further_fields(transform) else None


def suits(sample: Sample) -> bool:
    """Whether the sample has one plain image, and nothing that would have to move with it."""
    image = sample.get("image")
    return type(image) is np.ndarray and image.dtype == _UINT8 and image.shape[2] <= 4 and _MOVING.isdisjoint(sample)


def resize_plan(transform: Any) -> ResizePlan | None:
    """For a plain resize, the size that it makes, so that a large JPEG can be decoded at a reduced scale."""
    if albu.stock_name(transform) not in _RESIZES or transform.p < 1:
        return None
    if not transform.area_for_downscale and transform.interpolation in (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
        return None
    return partial(_resize_target, transform) if isinstance(getattr(transform, "max_size", 0), int) else None
