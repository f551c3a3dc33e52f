"""Batch planners: what `planners.py` does for one sample, for a whole batch at once and on arrays.

A step's draws are those that albumentations would make, taken in the same order from each sample's own numbers.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.pipeline.adapters import albu
from lightning_lazydata.pipeline.adapters.planners import planner, resize_op
from lightning_lazydata.pipeline.batch_ops import BatchCrop, BatchFlip, BatchOp, BatchPad, BatchResize
from lightning_lazydata.pipeline.rng import Uniforms

_CROP_ATTEMPTS = 10
_SIDES = ("pad_top", "pad_left", "pad_bottom", "pad_right")

#: Gets the images' sizes, the samples' random numbers, and which samples the step runs on.
_Draw = Callable[[Array, Uniforms, Array], list[BatchOp]]


class NoKernel(Exception):
    """The kernels cannot run a step, or a batch. The message says why."""


@dataclass(frozen=True)
class BatchPlanner:
    """Draws one step's ops for a batch."""

    draw: _Draw
    p: float
    #: The most random numbers that it takes for a sample, besides the one for `p`.
    most_draws: int = 0
    #: If it resizes, the interpolation of masks.
    resizes: int | None = None
    #: If it pads, the values for images and for masks.
    fills: tuple[Any, Any] | None = None
    flips: bool = False


def _each(size: Array, pair: Any) -> Array:
    return np.full_like(size, pair)


def _by_size(numbers: Callable[[int, int], Any]) -> Callable[[Array], Array]:
    """Makes a function of one image's height and width into one of a batch's. Few sizes differ, so it remembers."""
    known = functools.lru_cache(4096)(numbers)
    return lambda size: np.array([known(height, width) for height, width in size.tolist()])


def _corner(size: Array, window: Array, uniforms: Array) -> Array:
    return np.asarray(((size - window + 1) * uniforms).astype(np.int64))


def _resizing(transform: Any) -> int:
    if transform.interpolation != cv2.INTER_LINEAR or transform.area_for_downscale:
        raise NoKernel("only INTER_LINEAR has a kernel")
    return int(transform.mask_interpolation)


def _fills(transform: Any, position: str = "") -> tuple[Any, Any]:
    if transform.border_mode != cv2.BORDER_CONSTANT or position == "random":
        raise NoKernel("only constant padding at a set position has a kernel")
    return transform.fill, transform.fill_mask


def _resized_crop(transform: Any) -> BatchPlanner:
    (least, most), (thinnest, widest) = transform.scale, map(math.log, transform.ratio)

    @_by_size
    def last_resort(height: int, width: int) -> tuple[int, int]:
        if width / height < transform.ratio[0]:
            return round(width / transform.ratio[0]), width
        return height, round(height * transform.ratio[1]) if width / height > transform.ratio[1] else width

    def draw(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        # Every attempt is worked out, and each sample takes the first that fits.
        tried, whole = uniforms.ahead(2 * _CROP_ATTEMPTS), size[:, :1] * size[:, 1:]
        area = least * whole + (most * whole - least * whole) * tried[:, 0::2]
        aspect = np.exp(thinnest + (widest - thinnest) * tried[:, 1::2])
        heights, widths = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
        fits = (heights > 0) & (heights <= size[:, :1]) & (widths > 0) & (widths <= size[:, 1:])
        chosen = np.arange(len(size)), fits.argmax(axis=1)
        found, window = fits[chosen], np.array([heights[chosen], widths[chosen]], np.int64).T
        uniforms.skip(2 * np.where(found, chosen[1] + 1, _CROP_ATTEMPTS) * fired)
        corner = _corner(size, window, uniforms.take(2, found & fired))
        if not found.all():
            window[~found] = last_resort(size[~found])
            corner[~found] = (size - window)[~found] // 2
        if (window < 1).any() or (window > size).any():
            raise NoKernel("the crop does not fit the image")
        return [BatchCrop(corner, window), BatchResize(made := _each(size, transform.size), made / window)]

    return BatchPlanner(draw, transform.p, 2 * _CROP_ATTEMPTS + 2, resizes=_resizing(transform))


def _resize(transform: Any) -> BatchPlanner:
    if isinstance(getattr(transform, "max_size", 0), list | tuple):
        raise NoKernel("a list of sizes has no kernel")

    @_by_size
    def numbers(height: int, width: int) -> tuple[float, ...]:
        made = resize_op(transform, height, width)
        if not hasattr(transform, "max_size"):
            return made.height, made.width, made.height / height, made.width / width
        scale = transform.get_params_dependent_on_data({"shape": (height, width)}, {})["scale"]
        return made.height, made.width, scale, scale

    def draw(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        found = numbers(size)
        return [BatchResize(found[:, :2].astype(np.int64), found[:, 2:])]

    return BatchPlanner(draw, transform.p, resizes=_resizing(transform))


def _pad(transform: Any) -> BatchPlanner:
    @_by_size
    def sides(height: int, width: int) -> list[int]:
        params = transform.get_params_dependent_on_data({"shape": (height, width)}, {})
        return [params[side] for side in _SIDES]

    def draw(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        if ((found := sides(size)) < 0).any():
            raise NoKernel("the padding is negative")
        return [BatchPad(found[:, :2], found[:, 2:])]

    return BatchPlanner(draw, transform.p, fills=_fills(transform, getattr(transform, "position", "")))


def _crop(at_random: bool, transform: Any) -> BatchPlanner:
    wanted = transform.height, transform.width

    @_by_size
    def sides(height: int, width: int) -> list[int]:
        params = transform._get_pad_params((height, width), wanted)  # noqa: SLF001
        return [params[side] if params else 0 for side in _SIDES]

    def draw(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        ops: list[BatchOp] = []
        if ((window := _each(size, wanted)) > size).any():
            if not transform.pad_if_needed:
                raise NoKernel("the crop does not fit the image")
            found, size = sides(size), np.maximum(size, window)
            ops.append(BatchPad(found[:, :2], found[:, 2:]))
        corner = _corner(size, window, uniforms.take(2, fired)) if at_random else (size - window) // 2
        return [*ops, BatchCrop(corner, window)]

    fills = _fills(transform, transform.pad_position) if transform.pad_if_needed else None
    return BatchPlanner(draw, transform.p, 2 * at_random, fills=fills)


def _flip(axes: tuple[int, int], transform: Any) -> BatchPlanner:
    return BatchPlanner(lambda size, uniforms, fired: [BatchFlip(_each(size, axes))], transform.p, flips=True)


#: By the name of the albumentations class.
BATCH_PLANNERS: dict[str | None, Callable[[Any], BatchPlanner]] = {
    **dict.fromkeys(("Resize", "SmallestMaxSize", "LongestMaxSize"), _resize),
    "Pad": _pad,
    "PadIfNeeded": _pad,
    "RandomResizedCrop": _resized_crop,
    "RandomCrop": functools.partial(_crop, True),
    "CenterCrop": functools.partial(_crop, False),
    "HorizontalFlip": functools.partial(_flip, (0, 1)),
    "VerticalFlip": functools.partial(_flip, (1, 0)),
}


def batch_planner(transform: Any) -> BatchPlanner:
    """The transform's batch planner. Raises NoKernel if it has none."""
    if not planner(transform) or (name := albu.stock_name(transform)) not in BATCH_PLANNERS:
        raise NoKernel("it has no kernel")
    return BATCH_PLANNERS[name](transform)
