"""Records what albumentations' transforms do as `Move`s."""

import copy
import functools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import albumentations as A
import numpy as np

from lightning_lazydata.fields.kinds import INSTANCES, MAP, MASK, Kind
from lightning_lazydata.fields.sample import Array, mask_dtype
from lightning_lazydata.pipeline.moves import Move, Window

#: The keyword under which a call carries its `Log`. albumentations passes on what it does not know.
LOG = "lazydata_log"

_FLIPS = (A.HorizontalFlip, A.VerticalFlip, A.Transpose)
_MIRRORING_ELEMENTS = ("h", "v", "t", "hvt")
_TURNS = (*_FLIPS, A.RandomRotate90, A.D4)
_WINDOWS = (A.Resize, A.RandomScale, A.SmallestMaxSize, A.LongestMaxSize, A.Pad, A.PadIfNeeded, A.Crop, A.CenterCrop)
_CROPS = (A.RandomCrop, A.RandomResizedCrop, A.RandomSizedCrop, A.RandomCropFromBorders, A.CropNonEmptyMaskIfExists)
_BOX_CROPS = (A.BBoxSafeRandomCrop, A.AtLeastOneBBoxRandomCrop, A.RandomCropNearBBox)


class Log(NamedTuple):
    moves: list[Move]


def keeps_scale(transform: Any) -> bool:
    """Whether a map that is larger than the image can follow the transform."""
    return isinstance(transform, (*_TURNS, *_WINDOWS, *_CROPS, *_BOX_CROPS))


def may_mirror(transform: Any) -> bool:
    return isinstance(transform, (*_FLIPS, A.D4, A.Affine))


def record_calls(transform: Any, moves_pixels: bool) -> None:
    """Has a transform add a move to the log of each call that carries one. Give it only a private copy."""
    transform.apply_with_params = functools.partial(_apply_and_record, transform, moves_pixels)
    if isinstance(transform, A.Mosaic):
        # A mosaic's parameters are finished pixels. To make one of another field, it has to draw again.
        transform.get_params = lambda: {"state": transform.py_random.getstate()}


def _apply_and_record(transform: Any, moves_pixels: bool, params: dict[str, Any], **data: Any) -> Any:
    result = type(transform).apply_with_params(transform, params, **data)
    if LOG in data:
        before, after = data["image"].shape[:2], result["image"].shape[:2]
        mirrors = (
            isinstance(transform, _FLIPS)
            or params.get("group_element") in _MIRRORING_ELEMENTS
            or (isinstance(transform, A.Affine) and np.linalg.det(params["matrix"][:2, :2]) < 0)
        )
        replay = functools.partial(_replay, transform, moves_pixels, params)
        data[LOG].moves.append(Move(before, after, replay, _window(transform, params, before), bool(mirrors)))
    return result


def _window(transform: Any, params: dict[str, Any], size: tuple[int, int]) -> Window | None:
    if not keeps_scale(transform) or isinstance(transform, _TURNS):
        return None
    padding = params.get("pad_params") or params
    above, below, before, after = (padding.get(f"pad_{side}", 0) for side in ("top", "bottom", "left", "right"))
    left, top, right, bottom = params.get("crop_coords", (0, 0, before + size[1] + after, above + size[0] + below))
    modes = {name: getattr(transform, name) for name in ("border_mode", "interpolation") if hasattr(transform, name)}
    return Window(top - above, bottom - above, left - before, right - before, **modes)


def _replay(
    transform: Any, moves_pixels: bool, params: dict[str, Any], array: Array, kind: Kind, others: Sequence[Array]
) -> Any:
    # Dropout and the like are for what a model sees. A further mask gets what the mask gets.
    if not moves_pixels and kind != MASK:
        return array
    fill = getattr(transform, "fill_mask", None) if kind == MASK else 0
    array = array.astype(mask_dtype(np.result_type(array, *others), [fill]), copy=False)
    if kind in (MAP, INSTANCES) or isinstance(transform, A.Mosaic):
        transform = copy.copy(transform)
        transform.fill = transform.fill_mask = fill
        params = params | dict.fromkeys(params.keys() & {"fill", "fill_mask"}, fill)
    if not isinstance(transform, A.Mosaic):
        return (transform.apply if kind == MAP else transform.apply_to_mask)(array, **params)
    transform.py_random = random.Random()
    transform.py_random.setstate(params["state"])
    transform.interpolation = transform.interpolation if kind == MAP else transform.mask_interpolation
    data = {"image": array, transform.metadata_key: [{"image": np.asarray(other, array.dtype)} for other in others]}
    return transform.apply(array, **transform.get_params_dependent_on_data({}, data))
