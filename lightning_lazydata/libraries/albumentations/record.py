"""Records what albumentations' transforms do, as `Replay` ops."""

import copy
import functools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import albumentations as A
import cv2
import numpy as np

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array, mask_dtype, with_channels
from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.ops.geometry import Aligned, Border, Filters, Resize, Size, orientation, window
from lightning_lazydata.ops.replay import Replay

#: The keyword under which a call carries its `Log`. albumentations passes on what it does not know.
LOG = "lazydata_log"

_FLIPS = (A.HorizontalFlip, A.VerticalFlip, A.Transpose)
_TURNS = (*_FLIPS, A.RandomRotate90, A.D4)
_RESIZES = (A.Resize, A.RandomScale, A.SmallestMaxSize, A.LongestMaxSize)
_WINDOWS = (*_RESIZES, A.Pad, A.PadIfNeeded, A.Crop, A.CenterCrop)
_CROPS = (A.RandomCrop, A.RandomResizedCrop, A.RandomSizedCrop, A.RandomCropFromBorders, A.CropNonEmptyMaskIfExists)
_BOX_CROPS = (A.BBoxSafeRandomCrop, A.AtLeastOneBBoxRandomCrop, A.RandomCropNearBBox)


class Log(NamedTuple):
    replays: list[Replay]


def is_aligned(transform: Any) -> bool:
    """Whether the transform only crops, pads, flips, turns by right angles or resizes."""
    return isinstance(transform, (*_TURNS, *_WINDOWS, *_CROPS, *_BOX_CROPS))


def may_cut(transform: Any) -> bool:
    """Whether the transform may cut objects or warp them. A reflecting border cuts the copies that it makes."""
    if isinstance(transform, A.Pad):
        return bool(transform.border_mode != cv2.BORDER_CONSTANT)
    return not isinstance(transform, (*_TURNS, *_RESIZES))


def may_mirror(transform: Any) -> bool:
    return isinstance(transform, (*_FLIPS, A.D4, A.Affine))


def record_calls(transform: Any, moves_pixels: bool) -> None:
    """Has a transform add a `Replay` to the log of each call that carries one. Give it only a private copy."""
    transform.apply_with_params = functools.partial(_apply_and_record, transform, moves_pixels)
    if isinstance(transform, A.Mosaic):
        # A mosaic's parameters are finished pixels. To make one of another field, it has to draw again.
        transform.get_params = lambda: {"state": transform.py_random.getstate()}


def _apply_and_record(transform: Any, moves_pixels: bool, params: dict[str, Any], **data: Any) -> Any:
    result = type(transform).apply_with_params(transform, params, **data)
    if LOG in data:
        before, after = data["image"].shape[:2], result["image"].shape[:2]
        replay = Replay(functools.partial(_replay, transform, moves_pixels, params), after)
        if not moves_pixels or is_aligned(transform):
            ops = _geometry(transform, params, before, after) if moves_pixels else []
            replay = replay._replace(ops=ops, mirrors=sum(op.mirrors for op in ops) % 2 == 1)
        elif isinstance(transform, A.Affine | A.Rotate):
            linear = params["matrix"][1::-1, 1::-1]
            replay = replay._replace(linear=lambda: linear, mirrors=bool(np.linalg.det(linear) < 0))
        data[LOG].replays.append(replay)
    return result


def _geometry(transform: Any, params: dict[str, Any], size: Size, made: Size) -> list[Aligned]:
    if isinstance(transform, _TURNS):
        return orientation(lambda corners: transform.apply(corners, **params))
    padding = params.get("pad_params") or params
    above, below, before, after = (padding.get(f"pad_{side}", 0) for side in ("top", "bottom", "left", "right"))
    left, top, right, bottom = params.get("crop_coords", (0, 0, before + size[1] + after, above + size[0] + below))
    border = Border(getattr(transform, "border_mode", cv2.BORDER_CONSTANT))
    modes = (getattr(transform, "interpolation", cv2.INTER_LINEAR), getattr(transform, "mask_interpolation", 0))
    scale = (params["scale"],) * 2 if "scale" in params else None
    resize = Resize(made, Filters(*(Filter("opencv", mode) for mode in modes)), scale)
    return [*window(size, (top - above, left - before), (bottom - top, right - left), border), resize]


def _replay(
    transform: Any, moves_pixels: bool, params: dict[str, Any], array: Array, motion: Motion, others: Sequence[Array]
) -> Array:
    # Dropout and the like are for what a model sees. An extra mask gets what the mask gets.
    if not moves_pixels and motion.fill != "mask":
        return array
    fill = getattr(transform, "fill_mask", None) if motion.fill == "mask" else 0
    array = array.astype(mask_dtype(np.result_type(array, *others), [fill]), copy=False)
    if motion.fill != "mask" or isinstance(transform, A.Mosaic):
        transform = copy.copy(transform)
        transform.fill = transform.fill_mask = fill
        params = params | dict.fromkeys(params.keys() & {"fill", "fill_mask"}, fill)
    if isinstance(transform, A.Mosaic):
        made = _mosaic(transform, params["state"], array, motion, others)
    else:
        made = (transform.apply if motion.interpolated else transform.apply_to_mask)(array, **params)
    return with_channels(made) if array.ndim == 3 else made


def _mosaic(transform: Any, state: Any, array: Array, motion: Motion, others: Sequence[Array]) -> Array:
    transform.py_random = random.Random()
    transform.py_random.setstate(state)
    transform.interpolation = transform.interpolation if motion.interpolated else transform.mask_interpolation
    data = {"image": array, transform.metadata_key: [{"image": np.asarray(other, array.dtype)} for other in others]}
    return np.asarray(transform.apply(array, **transform.get_params_dependent_on_data({}, data)))
