"""Crops, resizes and flips that skip albumentations' copies, and write straight into the batch.

Each draws its parameters through the transform itself and makes the same OpenCV call, so no pixel can differ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.pipeline import albu
from lightning_lazydata.sample import Array, ResizePlan, with_channels

# Takes an image and perhaps its place in the batch, which it fills if its result has that shape.
Shortcut = Callable[[Array, Array | None], Array]


def _draw(transform: Any, image: Array) -> dict[str, Any]:
    params: dict[str, Any] = transform.get_params_dependent_on_data({"shape": image.shape}, {})
    return params


def _resized_crop(transform: Any, image: Array, out: Array | None) -> Array:
    left, top, right, bottom = _draw(transform, image)["crop_coords"]
    crop = image[top:bottom, left:right]
    height, width = transform.size
    if crop.shape[:2] == (height, width):
        return crop
    if out is not None and (out.shape != (height, width, image.shape[2]) or np.may_share_memory(crop, out)):
        out = None
    interpolation = transform._get_interpolation_for_resize(crop.shape[:2], "image")
    return with_channels(cv2.resize(crop, (width, height), out, interpolation=interpolation))


def _crop(transform: Any, image: Array, out: Array | None) -> Array:
    params = _draw(transform, image)
    if params["pad_params"] is not None:
        return with_channels(transform.apply(np.ascontiguousarray(image), **params))
    left, top, right, bottom = params["crop_coords"]
    if left < 0 or top < 0:
        raise ValueError(f"the crop is larger than the image, {image.shape[:2]}")
    return image[top:bottom, left:right]


def _flip(axis: int, transform: Any, image: Array, out: Array | None) -> Array:
    return with_channels(cv2.flip(image, axis, out if out is not None and out.shape == image.shape else None))


_SHORTCUTS: dict[str | None, Callable[..., Array]] = {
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
    return partial(known, transform) if known else None


def suits(image: Array) -> bool:
    return image.dtype == np.uint8 and image.shape[2] <= 4


def resize_plan(transform: Any) -> ResizePlan | None:
    """For a plain resize, the size that it makes, so that a large JPEG can be decoded at a reduced scale."""
    name = albu.stock_name(transform)
    if name not in ("Resize", "SmallestMaxSize", "LongestMaxSize") or transform.p < 1:
        return None
    interpolation = cv2.INTER_AREA if transform.area_for_downscale else transform.interpolation
    if interpolation in (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
        return None
    if name == "Resize":
        return lambda height, width: (transform.height, transform.width, interpolation)
    if not isinstance(transform.max_size, int):
        return None

    def plan(height: int, width: int) -> tuple[int, int, int]:
        scale = transform.get_params_dependent_on_data({"shape": (height, width)}, {})["scale"]
        return max(1, round(height * scale)), max(1, round(width * scale)), interpolation

    return plan
