"""Planners, which turn albumentations' crops, resizes, pads and flips into image ops.

Each draws its parameters as the transform does, and its ops make the same OpenCV call, so no pixel can differ. A draw
needs only the image's shape, so a whole batch can be planned before any pixel is touched.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import cv2

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import ResizePlan
from lightning_lazydata.pipeline.adapters import albu
from lightning_lazydata.pipeline.ops import Crop, Flip, ImageOp, Pad, Resize

MOST_ENLARGED_ASPECT = 200

Shape = tuple[int, ...]
#: A step's ops, and the shape of the image after them.
Drawn = tuple[tuple[ImageOp, ...], Shape]
#: Draws a step's ops for an image of some shape.
Planner = Callable[[Shape], Drawn]


def _draw(transform: Any, shape: Shape) -> dict[str, Any]:
    params: dict[str, Any] = transform.get_params_dependent_on_data({"shape": shape}, {})
    return params


def _resized_crop(transform: Any, shape: Shape) -> Drawn:
    left, top, right, bottom = _draw(transform, shape)["crop_coords"]
    interpolation = transform._get_interpolation_for_resize((bottom - top, right - left), "image")  # noqa: SLF001
    height, width = transform.size
    return (Crop(top, bottom, left, right), Resize(height, width, interpolation)), (height, width, shape[2])


def refuse_sliver(height: int, width: int, shorter_side: float) -> None:
    """Raises if scaling the image's shorter side to this length would make a few pixels into a huge image."""
    if min(height, width) < shorter_side and max(height, width) > MOST_ENLARGED_ASPECT * min(height, width):
        raise UnreadableError(
            f"it is {height} by {width} pixels, and an image that is over {MOST_ENLARGED_ASPECT} times as long as it "
            "is wide is not enlarged by its shorter side (to keep it, resize by the longer side)"
        )


def resize_op(transform: Any, height: int, width: int) -> Resize:
    if hasattr(transform, "max_size"):
        scale = _draw(transform, (height, width))["scale"]
        if albu.stock_name(transform) == "SmallestMaxSize":
            refuse_sliver(height, width, scale * min(height, width))
        size, shrinks = (max(1, round(height * scale)), max(1, round(width * scale))), scale < 1
    else:
        size, shrinks = (transform.height, transform.width), transform.height < height or transform.width < width
    return Resize(*size, cv2.INTER_AREA if shrinks and transform.area_for_downscale else transform.interpolation)


def _resize(transform: Any, shape: Shape) -> Drawn:
    resize = resize_op(transform, *shape[:2])
    return (resize,), (resize.height, resize.width, shape[2])


def _pad_op(transform: Any, params: dict[str, int], channels: int) -> Pad:
    top, bottom, left, right = (params[f"pad_{side}"] for side in ("top", "bottom", "left", "right"))
    fill = (transform.fill,) * channels if isinstance(transform.fill, float) else transform.fill
    return Pad(top, bottom, left, right, transform.border_mode, fill)


def _pad(transform: Any, shape: Shape) -> Drawn:
    pad = _pad_op(transform, _draw(transform, shape), shape[2])
    return (pad,), (pad.top + shape[0] + pad.bottom, pad.left + shape[1] + pad.right, shape[2])


def _crop(transform: Any, shape: Shape) -> Drawn:
    params = _draw(transform, shape)
    left, top, right, bottom = params["crop_coords"]
    if left < 0 or top < 0:
        raise ValueError(f"the crop is larger than the image, {shape[:2]}")
    pad = () if params["pad_params"] is None else (_pad_op(transform, params["pad_params"], shape[2]),)
    return (*pad, Crop(top, bottom, left, right)), (bottom - top, right - left, shape[2])


def _random_crop(transform: Any, shape: Shape) -> Drawn:
    height, width = transform.height, transform.width
    if height > shape[0] or width > shape[1]:
        return _crop(transform, shape)
    # The transform's own two draws, without the dicts that cost more than a small image's pixels.
    draw = transform.py_random.random
    top, left = int((shape[0] - height + 1) * draw()), int((shape[1] - width + 1) * draw())
    return (Crop(top, top + height, left, left + width),), (height, width, shape[2])


def _flip(axis: int, transform: Any, shape: Shape) -> Drawn:
    return (Flip(axis),), shape


_RESIZES = ("Resize", "SmallestMaxSize", "LongestMaxSize")
#: The planner of each albumentations class, by its name.
PLANNERS: dict[str | None, Callable[..., Drawn]] = {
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
    """The transform's planner, if it has one. The caller draws whether the step fires."""
    name = albu.stock_name(transform)
    if name not in PLANNERS or albu.further_fields(transform):
        return None
    plan = partial(PLANNERS[name], transform)
    return lru_cache(256)(plan) if name in _DRAW_NOTHING else plan


def resize_plan(transform: Any) -> ResizePlan | None:
    """For a plain resize, a function that gives its output size, so a large JPEG can be decoded at a reduced scale."""
    if albu.stock_name(transform) not in _RESIZES or transform.p < 1:
        return None
    if not transform.area_for_downscale and transform.interpolation in (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
        return None
    return partial(resize_op, transform) if isinstance(getattr(transform, "max_size", 0), int) else None
