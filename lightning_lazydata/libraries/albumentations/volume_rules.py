"""Rules for albumentations' 3-D transforms, which always run by them. Each has its transform draw the parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from albumentations.augmentations.transforms3d.functional import transform_cube

from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.ops.geometry import Aligned, Border, Crop, Flip, Pad, Size, Transpose
from lightning_lazydata.ops.paint import dropout
from lightning_lazydata.ops.simplify import PixelOp

_FILLS = {"fill": 77, "fill_mask": 255}
_SIDES = ("pad_front", "pad_back", "pad_top", "pad_bottom", "pad_left", "pad_right")


def _drawn(transform: Any, size: Size) -> dict[str, Any]:
    params: dict[str, Any] = transform.get_params_dependent_on_data({}, {"volume": np.broadcast_to(0, size)})
    return params


def _require_volume(form: Form) -> None:
    require(form.axes == 3, "it works on volumes and clips, not on an image; a clip's fixed takes one frame at a time")


def _border(transform: Any, form: Form) -> Border:
    _require_volume(form)
    require(np.ndim(transform.fill) == np.ndim(transform.fill_mask) == 0, "its fill and fill_mask must be one number")
    return Border(image=float(transform.fill), mask=transform.fill_mask)


def _pad_op(sides: Sequence[int], border: Border) -> list[Aligned]:
    return [Pad(tuple(sides[::2]), tuple(sides[1::2]), border)] if any(sides) else []


@rule("albumentations.Pad3D", {"padding": (1, 2, 3), **_FILLS}, {"padding": (0, 1, 2, 3, 4, 5), "p": 0.5})
@rule("albumentations.PadIfNeeded3D", {"min_zyx": (9, 30, 9)}, {"pad_divisor_zyx": (4, 7, 9), "position": "random"})
def _pad(transform: Any, form: Form) -> Rule:
    border = _border(transform, form)
    return Rule(lambda size: _pad_op(_drawn(transform, size)["padding"], border))


_CROPS: list[dict[str, Any]] = [{"size": (3, 5, 4)}, {"size": (12, 5, 50), "pad_if_needed": True, **_FILLS}]


@rule("albumentations.RandomCrop3D", *_CROPS)
@rule("albumentations.CenterCrop3D", *_CROPS)
def _crop(transform: Any, form: Form) -> Rule:
    border = _border(transform, form)

    def draw(size: Size) -> list[Aligned]:
        params = _drawn(transform, size)
        kept = tuple(map(min, transform.size, size))
        if kept != tuple(transform.size) and not params["pad_params"]:
            raise ValueError(f"the crop is larger than the volume, {size}; set pad_if_needed")
        sides = [params["pad_params"][side] for side in _SIDES] if params["pad_params"] else []
        return [Crop(params["crop_coords"][::2], kept), *_pad_op(sides, border)]

    return Rule(draw)


@functools.cache
def _symmetry(number: int) -> list[Aligned]:
    """The ops for one of the library's symmetries, from what it does to a cube of the corners' coordinates."""
    corners = transform_cube(np.moveaxis(np.indices((2, 2, 2)), 0, -1), number)
    first, neighbours = corners[0, 0, 0], corners[tuple(np.eye(3, dtype=int))]
    return [Flip(tuple(first.tolist())), Transpose(tuple((neighbours != first).argmax(axis=1).tolist()))]


@rule("albumentations.CubicSymmetry", {}, {"p": 0.5})
def _cubic_symmetry(transform: Any, form: Form) -> Rule:
    _require_volume(form)
    return Rule(lambda size: _symmetry(_drawn(transform, size)["index"]))


@rule("albumentations.CoarseDropout3D", {}, {"num_holes_range": (1, 3), "fill": 9, "fill_mask": 9, "p": 1})
def _coarse_dropout(transform: Any, form: Form) -> Rule:
    _require_volume(form)

    def draw(size: Size) -> Sequence[PixelOp]:
        holes = [tuple(map(slice, hole[:3], hole[3:])) for hole in _drawn(transform, size)["holes"].tolist()]
        # The library itself would fill a mask's holes with the image's value, whatever `fill_mask` says.
        return dropout(size, holes, transform.fill, transform.fill_mask)

    return Rule(draw)
