"""Rules for albumentations' crops, resizes, pads, flips and right-angle turns.

`draw` has the transform draw its own parameters. `draw_many` makes the same draws for a batch at once, on arrays, from
each sample's own numbers in the same order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from albumentations.augmentations.geometric.functional import d4
from albumentations.core.type_definitions import d4_group_elements

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.libraries.rules import BatchOp, Form, Rule, require, rule
from lightning_lazydata.libraries.step import refuse_sliver
from lightning_lazydata.ops.annotations import as_fractions
from lightning_lazydata.ops.geometry import (
    Aligned,
    Border,
    Crop,
    Filters,
    Flip,
    Pad,
    Resize,
    Size,
    Transpose,
    orientation,
)
from lightning_lazydata.seeds import Uniforms

#: The classes that resize the whole image.
RESIZES = ("Resize", "SmallestMaxSize", "LongestMaxSize")
_CROP_ATTEMPTS = 10
_NO_PADDING = dict.fromkeys(("pad_top", "pad_left", "pad_bottom", "pad_right"), 0)
_FILLS = {"fill": 77, "fill_mask": 255}


def drawn(transform: Any, size: Size) -> dict[str, Any]:
    """The parameters of a transform that looks at nothing but the image's size."""
    params: dict[str, Any] = transform.get_params_dependent_on_data({"shape": size}, {})
    return params


def border_of(transform: Any, form: Form) -> Border:
    def values(fill: Any) -> float | tuple[float, ...]:
        # The library gives a float to every channel, and anything else to the first ones.
        require(isinstance(fill, float) or (np.size(fill) <= 4 and form.channels <= 4))
        return fill if isinstance(fill, float) else tuple(np.ravel(fill).tolist())

    reflects = transform.border_mode in (cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101)
    require(not (reflects and form.has_coordinates), "a reflecting border repeats boxes and keypoints")
    return Border(transform.border_mode, values(transform.fill), values(transform.fill_mask))


def filters_of(transform: Any, shrinks: bool = False) -> Filters:
    mode = cv2.INTER_AREA if shrinks and transform.area_for_downscale else transform.interpolation
    return Filters(Filter("opencv", mode), Filter("opencv", transform.mask_interpolation))


def _resizing_rule(transform: Any, form: Form, made: Rule) -> Rule:
    """With `area_for_downscale` the filter depends on each array's size, so batches and larger maps cannot share it."""
    if not transform.area_for_downscale:
        return made
    require("scaled" not in form.fields)
    return made._replace(draw_many=None)


def _for_each_size(numbers: Callable[[Size], Any]) -> Callable[[Array], Array]:
    """Turns a function of one image's size into a function of a batch's sizes. It is cached, since few differ."""
    known = functools.lru_cache(4096)(numbers)
    return lambda size: np.array([known((height, width)) for height, width in size.tolist()])


def _random_corner(size: Array, window: Array, uniforms: Array) -> Array:
    return np.asarray(((size - window + 1) * uniforms).astype(np.int64))


def _crop_op(params: dict[str, Any], size: Size) -> Crop:
    left, top, right, bottom = params["crop_coords"]
    if not (0 <= top < bottom <= size[0] and 0 <= left < right <= size[1]):
        raise ValueError(f"the crop is larger than the image, {size}")
    return Crop((top, left), (bottom - top, right - left))


def _pad_op(params: dict[str, int], border: Border) -> Pad:
    return Pad((params["pad_top"], params["pad_left"]), (params["pad_bottom"], params["pad_right"]), border)


def _pads_for_batch(pad: Callable[[Size], Pad], border: Border) -> Callable[[Array], Pad]:
    sides = _for_each_size(lambda size: pad(size)[:2])
    return lambda size: Pad((found := sides(size))[:, 0], found[:, 1], border)


@rule("albumentations.RandomSizedCrop", {"min_max_height": (4, 8), "size": (21, 30)})
def _sized_crop(transform: Any, form: Form) -> Rule:
    made = tuple(transform.size)
    resizes = [Resize(made, filters_of(transform, shrinks)) for shrinks in (False, True)]

    def draw(size: Size) -> Sequence[Aligned]:
        crop = _crop_op(drawn(transform, size), size)
        return crop, resizes[crop.size[0] > made[0] or crop.size[1] > made[1]]

    return _resizing_rule(transform, form, Rule(draw))


@rule(
    "albumentations.RandomResizedCrop",
    {"size": (24, 24)},
    {"size": (33, 20), "scale": (0.9, 1), "ratio": (0.5, 0.7), "mask_interpolation": cv2.INTER_NEAREST_EXACT},
    {"size": (17, 45), "scale": (0.7, 1), "ratio": (1.5, 3), "p": 0.5},
    {"size": (20, 20), "interpolation": cv2.INTER_CUBIC, "area_for_downscale": "image"},
)
def _resized_crop(transform: Any, form: Form) -> Rule:
    (least, most), (thinnest, widest) = transform.scale, map(math.log, transform.ratio)

    @_for_each_size
    def fallback_size(size: Size) -> Size:
        height, width = size
        if width / height < transform.ratio[0]:
            return round(width / transform.ratio[0]), width
        return height, round(height * transform.ratio[1]) if width / height > transform.ratio[1] else width

    def draw_many(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        # Every attempt is worked out, and each sample takes the first that fits.
        tried, whole = uniforms.ahead(2 * _CROP_ATTEMPTS), size[:, :1] * size[:, 1:]
        area = least * whole + (most * whole - least * whole) * tried[:, 0::2]
        aspect = np.exp(thinnest + (widest - thinnest) * tried[:, 1::2])
        heights, widths = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
        fits = (heights > 0) & (heights <= size[:, :1]) & (widths > 0) & (widths <= size[:, 1:])
        chosen = np.arange(len(size)), fits.argmax(axis=1)
        found, window = fits[chosen], np.array([heights[chosen], widths[chosen]], np.int64).T
        uniforms.skip(2 * np.where(found, chosen[1] + 1, _CROP_ATTEMPTS) * fired)
        corner = _random_corner(size, window, uniforms.take(2, found & fired))
        if not found.all():
            window[~found] = fallback_size(size[~found])
            corner[~found] = (size - window)[~found] // 2
        require(((window > 0) & (window <= size)).all(), "the crop does not fit the image")
        return [Crop(corner, window), Resize(np.full_like(size, transform.size), filters_of(transform))]

    return _resizing_rule(transform, form, Rule(_sized_crop(transform, form).draw, draw_many, 2 * _CROP_ATTEMPTS + 2))


@rule("albumentations.BBoxSafeRandomCrop", {}, {"erosion_rate": 0.3, "p": 0.5})
@rule("albumentations.RandomSizedBBoxSafeCrop", {"height": 24, "width": 30}, {"height": 70, "width": 41, "p": 0.5})
def _crop_around_boxes(transform: Any, form: Form) -> Rule:
    require("boxes" in form.fields and "scaled" not in form.fields, "it needs boxes")
    resizes = (
        [Resize((transform.height, transform.width), filters_of(transform))] if hasattr(transform, "width") else []
    )

    def draw_by_boxes(size: Size, boxes: Array) -> Sequence[Aligned]:
        corners, kept = as_fractions(np.asarray(boxes, np.float32).reshape(-1, 2, 2), np.array(size[::-1]))
        params = transform.get_params_dependent_on_data({"shape": size}, {"bboxes": corners[kept].reshape(-1, 4)})
        return _crop_op(params, size), *resizes

    return Rule(lambda size: draw_by_boxes(size, np.empty((0, 4))), draw_by_boxes=draw_by_boxes)


def resize_op(transform: Any, size: Size) -> Resize:
    """The op of one of the `RESIZES`."""
    height, width = size
    if not hasattr(transform, "max_size"):
        shrinks = transform.height < height or transform.width < width
        factors = transform.height / height, transform.width / width
        return Resize((transform.height, transform.width), filters_of(transform, shrinks), factors)
    scale = drawn(transform, size)["scale"]
    if type(transform).__name__ == "SmallestMaxSize":
        refuse_sliver(height, width, scale * min(size))
    made = max(1, round(height * scale)), max(1, round(width * scale))
    return Resize(made, filters_of(transform, scale < 1), (scale, scale))


@rule("albumentations.Resize", {"height": 30, "width": 21}, {"height": 9, "width": 70, "interpolation": 4, "p": 0.5})
@rule("albumentations.SmallestMaxSize", {"max_size": 29}, {"max_size": [20, 41], "area_for_downscale": "image"})
@rule("albumentations.LongestMaxSize", {"max_size": 51}, {"max_size_hw": (40, 50), "p": 0.5})
def _resize(transform: Any, form: Form) -> Rule:
    @_for_each_size
    def numbers(size: Size) -> tuple[float, ...]:
        resize = resize_op(transform, size)
        return *resize.size, *resize.scale

    def draw_many(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        found = numbers(size)
        return [Resize(found[:, :2].astype(np.int64), filters_of(transform), found[:, 2:])]

    draws_a_size = isinstance(getattr(transform, "max_size", 0), list | tuple)
    made = Rule(lambda size: [resize_op(transform, size)], None if draws_a_size else draw_many)
    return _resizing_rule(transform, form, made)


@rule("albumentations.RandomScale", {"scale_limit": (-0.5, 1), "p": 0.8}, {"area_for_downscale": "image"})
def _random_scale(transform: Any, form: Form) -> Rule:
    least, most = transform.scale_limit

    def draw(size: Size) -> list[Resize]:
        scale = transform.get_params()["scale"]
        return [Resize((int(size[0] * scale), int(size[1] * scale)), filters_of(transform, scale < 1), (scale, scale))]

    def draw_many(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        scale = least + (most - least) * uniforms.take(1, fired) + 1.0
        require(((made := (size * scale).astype(np.int64)) > 0).all(), "it leaves no pixel")
        return [Resize(made, filters_of(transform), scale)]

    return _resizing_rule(transform, form, Rule(draw, draw_many, 1))


@rule(
    "albumentations.Pad",
    {"padding": (0, 1, 2, 3), **_FILLS},
    {"padding": 4, "border_mode": cv2.BORDER_REFLECT_101},
    {"padding": (1, 2), "fill": (1, 2, 3), "fill_mask": -100, "p": 0.5},
)
@rule(
    "albumentations.PadIfNeeded",
    {"min_height": 60, "min_width": 50, **_FILLS},
    {"min_height": 50, "min_width": 70, "position": "random", "border_mode": cv2.BORDER_WRAP},
    {"min_height": 45, "min_width": 45, "position": "bottom_right", "border_mode": cv2.BORDER_REPLICATE},
)
def _pad(transform: Any, form: Form) -> Rule:
    border = border_of(transform, form)
    require(np.min(transform.padding) >= 0)

    def pad(size: Size) -> Pad:
        return _pad_op(drawn(transform, size), border)

    pads, is_fixed = _pads_for_batch(pad, border), getattr(transform, "position", None) != "random"
    return Rule(lambda size: [pad(size)], (lambda size, uniforms, fired: [pads(size)]) if is_fixed else None)


_CROPS: list[dict[str, Any]] = [
    {"height": 14, "width": 17},
    {"height": 24, "width": 48, "pad_if_needed": True, "pad_position": "top_left", "p": 0.5, **_FILLS},
    {"height": 50, "width": 30, "pad_if_needed": True, "pad_position": "random", "border_mode": cv2.BORDER_REFLECT},
]


@rule("albumentations.RandomCrop", *_CROPS)
@rule("albumentations.CenterCrop", *_CROPS)
def _crop(transform: Any, form: Form) -> Rule:
    wanted, at_random = (transform.height, transform.width), type(transform).__name__ == "RandomCrop"
    border = border_of(transform, form) if transform.pad_if_needed else Border()

    def draw(size: Size) -> Sequence[Aligned]:
        params = drawn(transform, size)
        if params["pad_params"] is None:
            return [_crop_op(params, size)]
        pad = _pad_op(params["pad_params"], border)
        return pad, _crop_op(params, pad.size_after(size))

    pads = _pads_for_batch(lambda size: _pad_op(transform._get_pad_params(size, wanted) or _NO_PADDING, border), border)  # noqa: SLF001

    def draw_many(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        window, ops = np.full_like(size, wanted), list[BatchOp]()
        if transform.pad_if_needed:
            ops, size = [pads(size)], np.maximum(size, window)
        require((window <= size).all(), "the crop does not fit the image")
        corner = _random_corner(size, window, uniforms.take(2, fired)) if at_random else (size - window) // 2
        return [*ops, Crop(corner, window)]

    pads_at_random = transform.pad_if_needed and transform.pad_position == "random"
    return Rule(draw, None if pads_at_random else draw_many, 2 * at_random)


@rule("albumentations.HorizontalFlip", {}, {"p": 1}, {"p": 0})
@rule("albumentations.VerticalFlip", {})
def _flip(transform: Any, form: Form) -> Rule:
    flip = Flip((0, 1) if type(transform).__name__ == "HorizontalFlip" else (1, 0))
    return Rule(lambda size: (flip,), lambda size, uniforms, fired: [Flip(np.full_like(size, flip.axes))])


QUARTER_TURNS = [orientation(functools.partial(np.rot90, k=turns)) for turns in range(4)]


@rule("albumentations.RandomRotate90", {}, {"p": 0.5})
def _rotate90(transform: Any, form: Form) -> Rule:
    return Rule(lambda size: QUARTER_TURNS[transform.get_params()["factor"]])


@rule("albumentations.Transpose", {})
def _transpose(transform: Any, form: Form) -> Rule:
    return Rule(lambda size: [Transpose()])


@rule("albumentations.D4", {})
@rule("albumentations.SquareSymmetry", {"p": 0.5})
def _symmetry(transform: Any, form: Form) -> Rule:
    turns = [orientation(functools.partial(d4, group_member=element)) for element in d4_group_elements]
    return Rule(lambda size: turns[transform.random_generator.integers(len(turns))])
