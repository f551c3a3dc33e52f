"""Records what torchvision's v2 transforms do as `Replay` ops, through a blank mask that has kernels of its own."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array, mask_dtype, with_channels
from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.libraries.containers import nested
from lightning_lazydata.libraries.torchvision.traits import fill_for
from lightning_lazydata.ops.geometry import Aligned, Border, Filters, Flip, Resize, Size, window
from lightning_lazydata.ops.replay import Replay

_FLIPS = {F.horizontal_flip: Flip((0, 1)), F.vertical_flip: Flip((1, 0))}
_WINDOWS = (F.crop, F.center_crop, F.pad, F.resize, F.resized_crop)
_AFFINE = (F.affine, F.rotate)
_BENDING = (F.perspective, F.elastic)
#: OpenCV's name for each `padding_mode` but `constant`.
BORDERS = {"edge": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101, "symmetric": cv2.BORDER_REFLECT}


class RecordingMask(tv_tensors.Mask):  # type: ignore[misc]
    """A blank mask that keeps a list of what is done to it. A transform that refuses masks refuses it too."""

    replays: list[Replay]
    #: What masks are padded with.
    mask_fill: Any


def recording_mask(size: Sequence[int], replays: list[Replay], fill: Any) -> RecordingMask:
    made: RecordingMask = torch.zeros(tuple(size), dtype=torch.uint8).as_subclass(RecordingMask)
    made.replays, made.mask_fill = replays, fill
    return made


def centre_corner(size: Size, crop: Size) -> list[int]:
    """Where CenterCrop starts. On a side that it has to pad, that is negative, and an odd pixel goes at the end."""
    return [round((old - new) / 2) if old >= new else -((new - old) // 2) for old, new in zip(size, crop, strict=True)]


def with_mask_fills(transform: Any) -> Any:
    """The transform, or if a CenterCrop in it has been given a fill for masks, a copy that pads them with that."""
    if not any(isinstance(part, v2.CenterCrop) and fill_for(part, tv_tensors.Mask) for part in nested(transform)):
        return transform
    for part in nested(transform := copy.deepcopy(transform)):
        if isinstance(part, v2.CenterCrop):
            part.transform = functools.partial(_centre_crop, part.transform, fill_for(part, tv_tensors.Mask))
    return transform


def _centre_crop(crop: Callable[[Any, Any], Any], fill: Any, given: Any, params: Any) -> Any:
    """Calls a crop that can pad only with 0. A mask gets `fill` there."""
    made = crop(given, params)
    if type(given) is not tv_tensors.Mask or not fill:
        return made
    return tv_tensors.Mask(made.masked_fill(crop(tv_tensors.Mask(torch.ones_like(given)), params) == 0, fill))


def _record(functional: Any, blank: RecordingMask, *args: Any, **kwargs: Any) -> RecordingMask:
    bound = inspect.signature(functional).bind(blank, *args, **kwargs).arguments
    options = dict(list(bound.items())[1:]) | ({"fill": 0} if "fill" in bound else {})
    before = blank.shape[-2], blank.shape[-1]
    after = tuple(functional(blank.as_subclass(tv_tensors.Mask), **options).shape[-2:])
    replay = Replay(functools.partial(_replay, functional, options, blank.mask_fill), after)
    if functional in _FLIPS:
        replay = replay._replace(ops=[_FLIPS[functional]], mirrors=True)
    elif functional in _WINDOWS:
        replay = replay._replace(ops=_geometry(functional, options, before, after))
    elif functional in _AFFINE:
        replay = replay._replace(linear=functools.partial(_linear, functional, options, before))
    blank.replays.append(replay)
    return recording_mask(after, blank.replays, blank.mask_fill)


def _linear(functional: Any, options: dict[str, Any], size: Size) -> Array:
    """What a functional does to a step down and to a step across, as three keypoints show it."""
    points = tv_tensors.KeyPoints(torch.tensor([[0, 0], [0, 1], [1, 0]], dtype=torch.float64), canvas_size=size)
    moved = functional(points, **options).numpy()[:, ::-1]
    return np.asarray((moved[1:] - moved[0]).T)


def _geometry(functional: Any, options: dict[str, Any], before: Size, after: Size) -> list[Aligned]:
    top, left = options.get("top", 0), options.get("left", 0)
    height, width = (options.get("height", before[0]), options.get("width", before[1]))
    if functional is F.center_crop:
        top, left = centre_corner(before, after)
    if functional is F.pad:
        left, top = (-int(side) for side in np.resize(options["padding"], 2))
    if functional in (F.center_crop, F.pad):
        height, width = after
    smooth = cv2.INTER_AREA if after[0] < height and after[1] < width else cv2.INTER_LINEAR
    filters = Filters(Filter("opencv", smooth), Filter("opencv", nearest_mode(options.get("interpolation"))))
    border = Border(BORDERS.get(options.get("padding_mode", ""), cv2.BORDER_CONSTANT))
    return [*window(before, (top, left), (height, width), border), Resize(after, filters)]


def nearest_mode(interpolation: Any) -> int:
    """OpenCV's name for how masks are resized beside images with this interpolation."""
    is_exact = getattr(interpolation, "value", interpolation) == "nearest-exact"
    return int(cv2.INTER_NEAREST_EXACT if is_exact else cv2.INTER_NEAREST)


def _replay(
    functional: Any, options: dict[str, Any], fill: Any, array: Array, motion: Motion, others: Sequence[Array]
) -> Array:
    """Calls a functional on an array of height x width (x channels). `fill` is what pads a mask."""
    fill = fill if motion.fill == "mask" else 0
    dtype = mask_dtype(array.dtype, [fill])
    # torch has few kernels for other integers.
    planes = with_channels(array).transpose(2, 0, 1).astype(np.uint8 if dtype == np.uint8 else np.float32, order="C")
    given = (tv_tensors.Image if motion.interpolated else tv_tensors.Mask)(torch.from_numpy(planes))
    if functional is F.center_crop:
        moved = _centre_crop(functional, fill, given, options["output_size"])
    else:
        moved = functional(given, **options | ({"fill": fill} if "fill" in options else {}))
    made = moved.numpy().transpose(1, 2, 0)
    if made.dtype != dtype and dtype.kind != "f":
        made = np.rint(made).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(made if array.ndim == 3 else made[:, :, 0], dtype)


for _functional in (*_FLIPS, *_WINDOWS, *_AFFINE, *_BENDING):
    F.register_kernel(_functional, RecordingMask)(functools.partial(_record, _functional))
