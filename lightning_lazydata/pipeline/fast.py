"""Crops, resizes, pads and flips that skip albumentations' copies, and write straight into the batch.

Each draws its parameters as the transform does and makes the same OpenCV call, so no pixel can differ. A draw needs
only the image's shape, so a whole batch can be planned before any pixel is touched.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.pipeline import albu
from lightning_lazydata.sample import Array, ResizePlan, Sample, with_channels

Shape = tuple[int, ...]
#: Takes an image and perhaps its place in the batch, which it may fill if its result has that shape.
Move = Callable[[Array, Array | None], Array]
#: Draws a step's move for an image of some shape, and gives the shape that it leads to.
Planner = Callable[[Shape], tuple[Move, Shape]]

_UINT8, _MOVING = np.dtype(np.uint8), frozenset({"mask", "boxes", "keypoints"})


def _cut(top: int, left: int, height: int, width: int, image: Array, out: Array | None) -> Array:
    return image[top : top + height, left : left + width]


def _scale(window: tuple[slice, slice], shape: Shape, interpolation: int, image: Array, out: Array | None) -> Array:
    image = image[window]
    if image.shape == shape:
        return image
    if out is not None and (out.shape != shape or np.may_share_memory(image, out)):
        out = None
    return with_channels(cv2.resize(image, shape[1::-1], out, interpolation=interpolation))


def _border(sides: Sequence[int], mode: int, fill: Any, image: Array, out: Array | None) -> Array:
    return with_channels(cv2.copyMakeBorder(image, *sides, mode, None, fill))


def _mirror(axis: int, image: Array, out: Array | None) -> Array:
    if out is None or out.shape != image.shape:
        return with_channels(cv2.flip(image, axis))
    if image is not out and image.size > 16384:
        # Memory is read fastest in order, and a flip in place then costs little.
        image = cv2.copyTo(image, None, out)
    cv2.flip(image, axis, out)
    return out


def _draw(transform: Any, shape: Shape) -> dict[str, Any]:
    params: dict[str, Any] = transform.get_params_dependent_on_data({"shape": shape}, {})
    return params


def _resized_crop(transform: Any, shape: Shape) -> tuple[Move, Shape]:
    left, top, right, bottom = _draw(transform, shape)["crop_coords"]
    interpolation = transform._get_interpolation_for_resize((bottom - top, right - left), "image")
    shape = (*transform.size, shape[2])
    return partial(_scale, (slice(top, bottom), slice(left, right)), shape, interpolation), shape


def _resize_target(transform: Any, height: int, width: int) -> tuple[int, int, int]:
    if hasattr(transform, "max_size"):
        scale = _draw(transform, (height, width))["scale"]
        size, shrinks = (max(1, round(height * scale)), max(1, round(width * scale))), scale < 1
    else:
        size, shrinks = (transform.height, transform.width), transform.height < height or transform.width < width
    return *size, cv2.INTER_AREA if shrinks and transform.area_for_downscale else transform.interpolation


def _resize(transform: Any, shape: Shape) -> tuple[Move, Shape]:
    height, width, interpolation = _resize_target(transform, *shape[:2])
    shape = (height, width, shape[2])
    return partial(_scale, (slice(None), slice(None)), shape, interpolation), shape


def _pad(transform: Any, shape: Shape) -> tuple[Move, Shape]:
    pads, fill = _draw(transform, shape), transform.fill
    top, bottom, left, right = sides = [pads[f"pad_{side}"] for side in ("top", "bottom", "left", "right")]
    move = partial(_border, sides, transform.border_mode, (fill,) * shape[2] if isinstance(fill, float) else fill)
    return move, (top + shape[0] + bottom, left + shape[1] + right, shape[2])


def _crop(transform: Any, shape: Shape) -> tuple[Move, Shape]:
    params = _draw(transform, shape)
    left, top, right, bottom = params["crop_coords"]
    if left < 0 or top < 0:
        raise ValueError(f"the crop is larger than the image, {shape[:2]}")
    shape = (bottom - top, right - left, shape[2])
    if params["pad_params"] is None:
        return partial(_cut, top, left, *shape[:2]), shape
    return lambda image, out: with_channels(transform.apply(np.ascontiguousarray(image), **params)), shape


def _random_crop(transform: Any, shape: Shape) -> tuple[Move, Shape]:
    height, width = transform.height, transform.width
    if height > shape[0] or width > shape[1]:
        return _crop(transform, shape)
    # The transform's own two draws, without the dicts that cost more than a small image's pixels.
    draw = transform.py_random.random
    top, left = int((shape[0] - height + 1) * draw()), int((shape[1] - width + 1) * draw())
    return partial(_cut, top, left, height, width), (height, width, shape[2])


def _flip(axis: int, transform: Any, shape: Shape) -> tuple[Move, Shape]:
    return partial(_mirror, axis), shape


_RESIZES = ("Resize", "SmallestMaxSize", "LongestMaxSize")
_SHORTCUTS: dict[str | None, Callable[..., tuple[Move, Shape]]] = {
    **dict.fromkeys(_RESIZES, _resize),
    "Pad": _pad,
    "PadIfNeeded": _pad,
    "RandomResizedCrop": _resized_crop,
    "RandomSizedCrop": _resized_crop,
    "RandomCrop": _random_crop,
    "CenterCrop": _crop,
    "HorizontalFlip": partial(_flip, 1),
    "VerticalFlip": partial(_flip, 0),
}
_DRAW_NOTHING = ("Pad", "Resize", "HorizontalFlip", "VerticalFlip")


def planner(transform: Any) -> Planner | None:
    """The transform's fast form, if it has one. The caller decides whether the step fires."""
    name = albu.stock_name(transform)
    if name not in _SHORTCUTS or albu.further_fields(transform):
        return None
    plan = partial(_SHORTCUTS[name], transform)
    return lru_cache(256)(plan) if name in _DRAW_NOTHING else plan


def shortcut(transform: Any) -> Move | None:
    """As `planner`, for one image at a time."""
    plan = planner(transform)
    return None if plan is None else lambda image, out: plan(image.shape)[0](image, out)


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
