"""Rules for torchvision's crops, resizes, pads and flips, in v1 and v2."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import pillow
from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.libraries.rules import BatchOp, Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision import draws
from lightning_lazydata.libraries.torchvision.record import BORDERS, centre_corner, nearest_mode
from lightning_lazydata.libraries.torchvision.traits import fill_for, fills, is_v2
from lightning_lazydata.ops.geometry import Aligned, Border, Crop, Filters, Flip, Pad, Resize, Size, window
from lightning_lazydata.seeds import Uniforms

_ATTEMPTS = 10


def check_fields(transform: Any, form: Form) -> None:
    """Raises for samples that the library's call would convert, or refuse because v1 moves only the image."""
    draws.require_unconverted(form)
    require(form.dtype in (np.uint8, np.float32) and (is_v2(transform) or not form.fields))


def checked_fills(transform: Any, form: Form) -> tuple[Any, float]:
    """The image's fill, as one value or one for each channel, and the mask's. Raises for those that no op can hold."""
    image_type = Image.Image if draws.gets_pil(form) else tv_tensors.Image if form.fields else torch.Tensor
    require("others" in fills(transform) or fills(transform).keys() >= {image_type, tv_tensors.Mask})
    image, mask = (np.ravel(fill_for(transform, kind)) for kind in (image_type, tv_tensors.Mask))
    require(len(image) == 1 or len(image) == form.channels <= 4)
    require(form.dtype == np.float32 or all(value in range(256) for value in image))
    require("mask" not in form.fields or (len(mask) == 1 and mask[0] % 1 == 0))
    return float(image[0]) if len(image) == 1 else tuple(image.tolist()), float(mask[0])


def _border(transform: Any, form: Form) -> Border:
    mode = BORDERS.get(transform.padding_mode, cv2.BORDER_CONSTANT)
    # The library refuses to reflect boxes, and a tensor by more than its size.
    require(mode == cv2.BORDER_CONSTANT or (draws.gets_pil(form) and not form.fields))
    return Border(mode, *checked_fills(transform, form))


def _filters(transform: Any, form: Form) -> Filters:
    check_fields(transform, form)
    require("map" not in form.fields)
    nearest = Filter("torch", nearest_mode(transform.interpolation))
    if draws.gets_pil(form):
        return Filters(Filter("pillow", draws.pillow_filter(transform.interpolation, nearest_too=True)), nearest)
    # v1 resizes a uint8 tensor as floats.
    require(is_v2(transform) and transform.antialias and form.channels <= 4)
    mode = draws.pillow_filter(transform.interpolation, nearest_too=True)
    return Filters(nearest if mode == pillow.NEAREST else Filter("torch", mode), nearest)


@rule(
    "torchvision.RandomResizedCrop",
    {"size": 20, "scale": (0.5, 1.2)},
    {"size": (31, 18), "scale": (0.9, 1), "ratio": (0.3, 0.5), "interpolation": Mode.BICUBIC},
    {"size": (24, 44), "scale": (0.9, 1), "ratio": (2, 3), "interpolation": Mode.NEAREST},
)
def _resized_crop(transform: Any, form: Form) -> Rule:
    numbers, resize = draws.Draws(), Resize(draws.pair(transform.size), _filters(transform, form))
    scale, ratio, log_ratio = transform.scale, transform.ratio, torch.tensor(transform.ratio).log().tolist()

    def draw(size: Size) -> Sequence[Aligned]:
        height, width = size
        for _ in range(_ATTEMPTS):
            area, aspect = height * width * numbers.uniform(*scale), numbers.exp_of_uniform(*log_ratio)
            across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < across <= width and 0 < down <= height:
                top, left = numbers.below(height - down + 1), numbers.below(width - across + 1)
                return Crop((top, left), (down, across)), resize
        down = round(width / min(ratio)) if width / height < min(ratio) else height
        across = round(height * max(ratio)) if width / height > max(ratio) else width
        return Crop(((height - down) // 2, (width - across) // 2), (down, across)), resize

    return Rule(draw)


def _by_shorter_side(size: Size, side: int, most: int | None = None) -> Size:
    short, long = side, int(side * max(size) / min(size))
    if most is not None and long > most:
        short, long = int(most * short / long), most
    return (long, short) if size[1] <= size[0] else (short, long)


@rule(
    "torchvision.Resize",
    {"size": 17},
    {"size": (40, 23), "interpolation": Mode.BICUBIC},
    {"size": [30], "max_size": 36},
)
def _resize(transform: Any, form: Form) -> Rule:
    filters, given, most = _filters(transform, form), np.ravel(transform.size).tolist(), transform.max_size
    made = draws.pair(given * 2 if len(given) == 1 else given)
    require(most is None or (len(given) == 1 and most > made[0]))
    return Rule(lambda size: [Resize(made if len(given) == 2 else _by_shorter_side(size, made[0], most), filters)])


@rule("torchvision.RandomResize", {"min_size": 20, "max_size": 90})
@rule("torchvision.RandomShortestSize", {"min_size": [20, 50, 90], "max_size": 80})
@rule("torchvision.ScaleJitter", {"target_size": (40, 50), "scale_range": (0.5, 2)})
def _random_resize(transform: Any, form: Form) -> Rule:
    filters = _filters(transform, form)

    def draw(size: Size) -> list[Resize]:
        made = transform.make_params([draws.blank_image(size)])["size"]
        return [Resize(tuple(made) if len(made) == 2 else _by_shorter_side(size, *made), filters)]

    return Rule(draw)


@rule("torchvision.CenterCrop", {"size": (13, 43)}, {"size": 30})
def _centre_crop(transform: Any, form: Form) -> Rule:
    check_fields(transform, form)
    require(not form.has_coordinates, "where it pads, the library moves coordinates by other numbers than pixels")
    made, border = draws.pair(transform.size), Border(mask=float(fill_for(transform, tv_tensors.Mask)))
    return Rule(lambda size: window(size, centre_corner(size, made), made, border))


def _margins(padding: Any) -> tuple[Size, Size]:
    """The pixels before and after each axis, from torchvision's left, top, right and bottom or a short form of them."""
    left, top, right, bottom = np.resize(padding or 0, 4).tolist()
    require(min(left, top, right, bottom) >= 0)
    return (top, left), (bottom, right)


def _for_batch(pad: Pad, size: Array) -> Pad:
    return Pad(np.full_like(size, pad.before), np.full_like(size, pad.after), pad.border)


@rule("torchvision.Pad", {"padding": (1, 2, 3, 4), "fill": 77}, {"padding": 4, "padding_mode": "symmetric"})
def _pad(transform: Any, form: Form) -> Rule:
    check_fields(transform, form)
    pad = Pad(*_margins(transform.padding), _border(transform, form))
    return Rule(lambda size: [pad], lambda size, uniforms, fired: [_for_batch(pad, size)])


@rule("torchvision.RandomZoomOut", {"side_range": (1, 2)}, {"fill": (1, 2, 3), "side_range": (1, 1.5), "p": 1})
def _zoom_out(transform: Any, form: Form) -> Rule:
    check_fields(transform, form)
    fires, border = draws.coin(transform), Border(cv2.BORDER_CONSTANT, *checked_fills(transform, form))

    def draw(size: Size) -> list[Pad]:
        return [Pad(*_margins(transform.make_params([draws.blank_image(size)])["padding"]), border)] if fires() else []

    return Rule(draw)


@rule(
    "torchvision.RandomCrop",
    {"size": 20, "padding": 2},
    {"size": (12, 14)},
    {"size": (40, 30), "padding": (1, 2, 3, 4), "pad_if_needed": True, "fill": 77},
    {"size": 16, "padding": (4, 3), "padding_mode": "reflect"},
)
def _random_crop(transform: Any, form: Form) -> Rule:
    check_fields(transform, form)
    numbers, made, in_v2 = draws.Draws(), draws.pair(transform.size), is_v2(transform)
    pads = transform.padding or transform.pad_if_needed
    border, padding = _border(transform, form) if pads else Border(), transform.padding
    # v2 keeps its padding as left, right, top and bottom.
    margin = Pad(*_margins([padding[at] for at in (0, 2, 1, 3)] if in_v2 and padding else padding), border)
    no_pad = Pad((0, 0), (0, 0), border)
    require(not (transform.padding and transform.pad_if_needed) or border.mode == cv2.BORDER_CONSTANT)

    def draw(size: Size) -> Sequence[Aligned]:
        pad, (height, width) = margin, margin.size_after(size)
        if height < made[0] or width < made[1]:
            if not transform.pad_if_needed:
                raise ValueError(f"the crop is larger than the image, {height, width}")
            lacking = max(made[0] - height, 0), max(made[1] - width, 0)
            before, after = (tuple(np.add(side, lacking).tolist()) for side in (margin.before, margin.after))
            pad = Pad(before, after, border)
        ops, size = [pad] if pad != no_pad else [], pad.size_after(size)
        spare = size[0] - made[0], size[1] - made[1]
        top, left = (numbers.below(room + 1) if (room if in_v2 else any(spare)) else 0 for room in spare)
        return [*ops, Crop((top, left), made)]

    def draw_many(size: Array, uniforms: Uniforms, fired: Array) -> list[BatchOp]:
        pad = _for_batch(margin, size)
        spare = pad.size_after(size) - made
        require((spare >= 0).all(), "the crop does not fit the image")
        drawn = spare > 0 if in_v2 else spare.any(axis=1, keepdims=True) | (spare > 0)
        corner = np.hstack([uniforms.take(1, drawn[:, axis]) for axis in range(2)]).astype(np.int64) % (spare + 1)
        return [*[pad] * (margin != no_pad), Crop(corner, np.full_like(size, made))]

    return Rule(draw, None if transform.pad_if_needed else draw_many, 2)


@rule("torchvision.RandomHorizontalFlip", {}, {"p": 1}, {"p": 0})
@rule("torchvision.RandomVerticalFlip", {}, {"p": 0.8})
def _flip(transform: Any, form: Form) -> Rule:
    check_fields(transform, form)
    flip = Flip((0, 1) if "Horizontal" in type(transform).__name__ else (1, 0))
    draw = draws.sometimes(transform, flip).draw
    return Rule(draw, lambda size, uniforms, fired: [Flip(draws.coins(transform, uniforms) * np.array(flip.axes))], 1)
