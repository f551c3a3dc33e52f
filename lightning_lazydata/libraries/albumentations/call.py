"""Calls an albumentations transform on a sample, with its mask, boxes and keypoints."""

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import albumentations as A
import numpy as np

from lightning_lazydata.fields.sample import (
    BOX_FIELDS,
    Array,
    PartnerList,
    Sample,
    keep_boxes,
    mask_dtype,
    move_keypoints,
    with_channels,
)
from lightning_lazydata.libraries.albumentations import dtypes, record
from lightning_lazydata.libraries.albumentations.traits import colour_steps, leaves, moves_pixels
from lightning_lazydata.libraries.step import Step, Traits
from lightning_lazydata.ops.replay import Replay
from lightning_lazydata.seeds import StageRng


class _Forced(A.BaseCompose):  # type: ignore[misc]
    """Runs its one transform whatever its `p`, which a Compose cannot be told to do."""

    def __call__(self, force_apply: bool = False, **data: Any) -> Any:
        return self.transforms[0](force_apply=True, **data)


class AlbumentationsCall:
    """Calls an albumentations step on a sample."""

    def __init__(self, step: Step, traits: Traits, rng: StageRng, held: Sequence[Any]) -> None:
        self._step, self._traits, self._rng, self._held = step, traits, rng, held
        self._composed: dict[tuple[bool, bool], Any] = {}
        self._fields = ("image", "mask", *sorted(traits.extra_fields))
        self._mask_fills = [getattr(inner, "fill_mask", None) for inner in traits.parts]
        firing, self._colour_steps = leaves(step.transform), colour_steps(step.transform)
        self._needs, self._mosaic_field = traits.partners, traits.mosaic_field
        # On other dtypes it gives a white or a black image.
        self._needs_uint8 = any(isinstance(inner, A.PixelDistributionAdaptation) for inner in firing)
        self._needs_floats: dict[tuple[Any, int], bool] = {}

    def __call__(self, sample: Sample, replays: list[Replay] | None = None, forced: bool = False) -> Sample:
        for name in self._needs.keys() - sample.keys():
            if self._needs[name].samples:
                raise ValueError(
                    "it needs other samples, which only train and eval are given, and not for a stream; move it "
                    f"there, or put a function before it that adds {name!r}"
                )
            sample = {**sample, name: []}
        image: Any = sample.get("image")
        for name in self._needs:
            if type(sample[name]) is PartnerList:
                _check_partners(image, sample[name])
                if self._needs_uint8 and image.dtype != np.uint8:
                    raise TypeError("PixelDistributionAdaptation gives right values only for uint8")
        if not self._colour_steps or not isinstance(image, np.ndarray) or image.dtype in (np.uint8, np.float32):
            return self._run(sample, replays, forced)
        if (form := (image.dtype, image.shape[2])) not in self._needs_floats:
            self._needs_floats[form] = any(dtypes.needs_floats(inner, *form) for inner in self._colour_steps)
        if not self._needs_floats[form]:
            return self._run(sample, replays, forced)
        partners = {name: sample[name] for name in self._needs}
        floats = {name: list(map(_in_floats, own)) for name, own in partners.items()}
        result = self._run(_in_floats(sample) | floats, replays, forced)
        return {**result, **partners, "image": dtypes.from_floats(result["image"], image.dtype)}

    def _run(self, sample: Sample, replays: list[Replay] | None, forced: bool) -> Sample:
        data: Sample = {name: sample[name] for name in self._fields if name in sample}
        if "mask" in data:
            # A mosaic has the dtype of the sample's own mask, and pads each partner in that of the partner's.
            partners = [dict(one) for one in data.get(self._mosaic_field or "", ())]
            masked = [one for one in (data, *partners) if one.get("mask") is not None]
            dtype = mask_dtype(np.result_type(*(one["mask"] for one in masked)), self._mask_fills)
            for one in masked:
                one["mask"] = one["mask"].astype(dtype, copy=False)
            data |= {self._mosaic_field: partners} if self._mosaic_field and partners else {}
        log = {} if replays is None else {record.LOG: record.Log(replays)}
        with_points = "keypoints" in sample
        if self._traits.leaves_annotations or not ("boxes" in sample or with_points):
            transform = self._recording if log else self._step.transform
            return self._with_pixels(
                sample, data, transform(**data, **log, **({"force_apply": True} if forced else {}))
            )
        data |= _numbered_coordinates(sample, 0)
        if self._mosaic_field and self._mosaic_field in sample:
            sample, partners = _with_partners(sample, data[self._mosaic_field])
            data = _off_far_edge(data) | {self._mosaic_field: list(map(_off_far_edge, partners))}
        result = self._compose(with_points, forced)(force_apply=True, **data, **log)
        moved = self._with_pixels(sample, data, result)
        if with_points:
            # Keypoints are replaced by their numbers until it is known which boxes survive.
            rows = sample["keypoints"].reshape(-1, sample["keypoints"].shape[-1])
            moved["keypoints"] = np.arange(len(rows)).reshape(sample["keypoints"].shape[:-1])
        if "boxes" in sample:
            boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
            moved = keep_boxes(moved, boxes[:, :4], boxes[:, 4].astype(int))
        if with_points:
            points = _find_points(moved, np.asarray(result["keypoints"], np.float32).reshape(-1, 3))
            # Points that have no visibility cannot be marked as absent.
            points = np.nan_to_num(points, nan=-1) if rows.shape[-1] == 2 else points
            sizes = (one["image"].shape[:2] for one in (sample, moved))
            moved["keypoints"] = move_keypoints(rows[moved["keypoints"]], points, *sizes)
        return moved

    def _with_pixels(self, sample: Sample, given: Sample, result: dict[str, Any]) -> Sample:
        made = {name: result[name] for name in self._fields if name in given and name not in self._needs}
        changed = {**sample, **made, "image": with_channels(result["image"])}
        if "mask" in given:
            # Whether a mask keeps its dtype depends on which transforms fired.
            changed["mask"] = result["mask"].astype(given["mask"].dtype, copy=False)
        return changed

    def _recording_copy(self) -> Any:
        """A copy of the transform that records what it does, and shares the generators that are seeded."""
        shared = {id(generator): generator for generator in (self._rng.python, self._rng.numpy, *self._held)}
        transform = copy.deepcopy(self._step.transform, shared)
        for inner in leaves(transform):
            if isinstance(inner, A.DualTransform):
                record.record_calls(inner, moves_pixels(inner))
        return transform

    @functools.cached_property
    def _recording(self) -> Any:
        return self._recording_copy()

    def _compose(self, with_points: bool, forced: bool) -> Any:
        if (with_points, forced) not in self._composed:
            # A Compose alters what it wraps, so it gets a copy of its own.
            with warnings.catch_warnings(action="ignore"):
                composed = A.Compose(
                    [_Forced([self._recording_copy()], p=1) if forced else self._recording_copy()],
                    bbox_params=A.BboxParams(
                        "pascal_voc", clip=True, filter_invalid_bboxes=True, **self._step.box_limits
                    ),
                    keypoint_params=A.KeypointParams("xy", remove_invisible=False) if with_points else None,
                )
            composed.set_random_state(self._rng.numpy, self._rng.python)
            self._composed[with_points, forced] = composed
        return self._composed[with_points, forced]


def _check_partners(image: Array, partners: list[Any]) -> None:
    for other in (partner["image"] if isinstance(partner, dict) else partner for partner in partners):
        if (other.dtype, other.shape[2]) != (image.dtype, image.shape[2]):
            raise ValueError(
                f"its partners come from the cache, where one is {other.dtype} of shape {other.shape}; put it before "
                "the steps that change the dtype or the channels"
            )


def _in_floats(given: Any) -> Any:
    """An image, or a sample with its image, as floats in 0-1."""
    return {**given, "image": dtypes.to_floats(given["image"])} if isinstance(given, dict) else dtypes.to_floats(given)


def _numbered_coordinates(sample: Sample, first: int) -> Sample:
    """Boxes and keypoints for the library. A last column of row numbers tells which of them come through."""
    boxes = np.reshape(sample.get("boxes", ()), (-1, 4))
    found = {"bboxes": np.column_stack([boxes, first + np.arange(len(boxes))])}
    if "keypoints" in sample:
        points = sample["keypoints"][..., :2].reshape(-1, 2)
        numbers = first * sample["keypoints"].shape[-2] + np.arange(len(points))
        found["keypoints"] = np.column_stack([points, numbers])
    return {name: rows.astype(np.float32) for name, rows in found.items()}


def _off_far_edge(data: Sample) -> Sample:
    """The library's data with the keypoints on the image's far edge moved just inside, since a Mosaic refuses them."""
    if "keypoints" not in data:
        return data
    points = data["keypoints"].copy()
    points[:, :2] -= 0.01 * (points[:, :2] == data["image"].shape[1::-1])
    return data | {"keypoints": points}


def _with_partners(sample: Sample, partners: list[Sample]) -> tuple[Sample, list[Sample]]:
    """The sample with its partners' boxes after its own, and the partners as a Mosaic takes them.

    Keypoints that have no boxes are a fixed number for each image, so those of partners are left out.
    """
    names = [name for name in ("boxes", *BOX_FIELDS) if name in sample] if "boxes" in sample else ["keypoints"]
    joined, given = {name: sample[name] for name in names}, []
    for partner in partners:
        own = {name: sample[name][:0] for name in names}
        boxes: Any = partner.get("boxes", partner.get("bboxes", ()))
        if len(boxes) and "boxes" in sample:
            if lacking := [name for name in names[1:] if name not in partner]:
                raise ValueError(f"one of its partners has boxes but no {lacking[0]!r}; give each the sample's fields")
            own = {name: np.asarray(partner[name]) for name in names[1:]} | {"boxes": np.asarray(boxes)[:, :4]}
        pixels = {name: partner[name] for name in ("image", "mask") if name in partner}
        given.append(pixels | _numbered_coordinates(own, len(joined.get("boxes", ()))))
        joined = {name: np.concatenate([joined[name], own[name]]) for name in names}
    return sample | joined, given


def _find_points(sample: Sample, found: Array) -> Array:
    """Each numbered keypoint's new position, looked up in `found` (rows of x, y, number), or NaN if it is gone."""
    numbers = sample["keypoints"]
    height, width = sample["image"].shape[:2]
    bounds = np.array([0, 0, width, height])
    repeated = np.zeros(1, bool)
    if "boxes" in sample and numbers.size:
        # A reflecting border repeats objects. Each copy of a box takes only the copies of its points that it holds.
        bounds = sample["boxes"][:, None]
        repeated = np.bincount(numbers[:, 0])[numbers[:, :1]] > 1
    found = np.concatenate([found[np.argsort(found[:, 2])], [[-1, -1, -1]]])
    first, end = np.searchsorted(found[:-1, 2], [numbers, numbers + 1])
    points = np.full((*numbers.shape, 2), np.nan, np.float32)
    least = np.broadcast_to(np.where(repeated, 1.0, np.inf), numbers.shape).copy()
    for nth in range(int((end - first).max(initial=0))):
        copies = found[np.minimum(first + nth, end), :2]
        outside = np.maximum(bounds[..., :2] - copies, copies - bounds[..., 2:]).max(axis=-1)
        better = (first + nth < end) & (outside < least)
        points[better], least[better] = copies[better], outside[better]
    return points
