"""Records what torchvision's v2 transforms do as `Move`s, through a blank mask that has kernels of its own."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from lightning_lazydata.fields.kinds import MAP, MASK, Kind
from lightning_lazydata.fields.sample import Array, mask_dtype, with_channels
from lightning_lazydata.pipeline.moves import Move, Window

_FLIPS = (F.horizontal_flip, F.vertical_flip)
_WINDOWS = (F.crop, F.center_crop, F.pad, F.resize, F.resized_crop)
_WARPS = (F.affine, F.rotate, F.perspective, F.elastic)
#: The transforms that call one of `_WARPS`.
WARPING = ("RandomAffine", "RandomRotation", "RandomPerspective", "ElasticTransform")
_BORDERS = {"edge": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101, "symmetric": cv2.BORDER_REFLECT}


class Witness(tv_tensors.Mask):  # type: ignore[misc]
    """A blank mask that keeps a list of what is done to it. A transform that refuses masks refuses it too."""

    moves: list[Move]


def witness(size: Sequence[int], moves: list[Move]) -> Witness:
    made: Witness = torch.zeros(tuple(size), dtype=torch.uint8).as_subclass(Witness)
    made.moves = moves
    return made


def mask_fill(transforms: Sequence[Any]) -> Any:
    """What the first of the transforms that pads would pad a mask with."""
    fills = [t.fill if isinstance(t.fill, dict) else {"others": t.fill} for t in transforms if hasattr(t, "fill")]
    return next((fill.get(tv_tensors.Mask, fill.get("others")) or 0 for fill in fills), 0)


def with_fill(move: Move, fill: Any) -> Move:
    """The move, padding masks with `fill`."""
    replayed: Any = move.apply
    return move._replace(apply=functools.partial(replayed, fill=fill))


def _record(functional: Any, blank: Witness, *args: Any, **kwargs: Any) -> Witness:
    bound = inspect.signature(functional).bind(blank, *args, **kwargs).arguments
    options = dict(list(bound.items())[1:]) | ({"fill": 0} if "fill" in bound else {})
    before = blank.shape[-2], blank.shape[-1]
    after = tuple(functional(blank.as_subclass(tv_tensors.Mask), **options).shape[-2:])
    window = _window(functional, options, before, after) if functional in _WINDOWS else None
    blank.moves.append(
        Move(before, after, functools.partial(replay, functional, options), window, functional in _FLIPS)
    )
    return witness(after, blank.moves)


def _window(functional: Any, options: dict[str, Any], before: Sequence[int], after: Sequence[int]) -> Window:
    top, left = options.get("top", 0), options.get("left", 0)
    height, width = (options.get("height", before[0]), options.get("width", before[1]))
    if functional is F.center_crop:
        # Where it has to pad, the odd pixel goes after the image.
        top, left = (
            round((old - new) / 2) if old >= new else -((new - old) // 2)
            for old, new in zip(before, after, strict=True)
        )
    if functional is F.pad:
        left, top = (-int(side) for side in np.resize(options["padding"], 2))
    if functional in (F.center_crop, F.pad):
        height, width = after
    interpolation = cv2.INTER_AREA if after[0] < height and after[1] < width else cv2.INTER_LINEAR
    border = _BORDERS.get(options.get("padding_mode", ""), cv2.BORDER_CONSTANT)
    return Window(top, top + height, left, left + width, border, interpolation)


def replay(
    functional: Any, options: dict[str, Any], array: Array, kind: Kind, others: Sequence[Array], fill: Any = 0
) -> Array:
    """Calls a functional on an array of height x width (x channels). `fill` is what pads a mask."""
    fill = fill if kind == MASK else 0
    dtype = mask_dtype(array.dtype, [fill])
    # torch has few kernels for other integers.
    planes = with_channels(array).transpose(2, 0, 1).astype(np.uint8 if dtype == np.uint8 else np.float32, order="C")
    given = (tv_tensors.Image if kind == MAP else tv_tensors.Mask)(torch.from_numpy(planes))
    made = functional(given, **options | ({"fill": fill} if "fill" in options else {})).numpy().transpose(1, 2, 0)
    if made.dtype != dtype and dtype.kind != "f":
        made = np.rint(made).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(made if array.ndim == 3 else made[:, :, 0], dtype)


for _functional in (*_FLIPS, *_WINDOWS, *_WARPS):
    F.register_kernel(_functional, Witness)(functools.partial(_record, _functional))
