"""All that this package knows of albumentations."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import albumentations as A
import cv2
import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, suggest
from lightning_lazydata.pipeline.seeding import Draws
from lightning_lazydata.pipeline.step import Step
from lightning_lazydata.sample import Sample, keep_boxes, move_keypoints, with_channels

_BASES = (A.BasicTransform, A.BaseCompose)
_BOX_LIMITS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")

#: Attributes that a transform keeps for its own running, and that say nothing about its result.
BOOKKEEPING = frozenset(
    {"params", "processors", "seed", "random_generator", "py_random", "invalid_args", "_key2func", "_available_keys"}
    | {"_strict", "_additional_targets", "replay_mode", "save_applied_params", "_images_was_list", "_masks_was_list"}
)


def is_transform(value: Any) -> bool:
    return isinstance(value, _BASES)


def stock_name(transform: Any) -> str | None:
    """The class's name, if it is one of the library's own and not a subclass."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("albumentations.") else None


def transform_class(name: str, where: str) -> Any:
    kinds = {key: kind for key, kind in vars(A).items() if isinstance(kind, type) and issubclass(kind, _BASES)}
    if name not in kinds:
        raise ConfigError(f"{where} is not an albumentations transform. {suggest(name, [*kinds, 'Views'])}")
    return kinds[name]


def nested(transform: Any, where: str) -> Iterator[tuple[Any, str]]:
    """The transform and all those inside it, each with its config key."""
    yield transform, where
    if isinstance(transform, A.BaseCompose):
        for inner in transform.transforms:
            yield from nested(inner, f"{where}.{type(inner).__name__}")


def unpack(transform: Any) -> tuple[list[Any], dict[str, float]] | None:
    """For a Compose that always runs, its transforms and its limits on boxes."""
    if type(transform) is not A.Compose or transform.p < 1:
        return None
    boxes = transform.processors.get("bboxes")
    limits = {name: getattr(boxes.params, name) for name in _BOX_LIMITS} if boxes else {}
    return list(transform.transforms), {name: limit for name, limit in limits.items() if limit}


def adopt(transform: Any, where: str) -> None:
    """Checks our copy of a user's transform, and keeps it from interpolating masks."""
    for inner, place in nested(transform, where):
        # albumentations only warns of an unknown argument, and then runs at its default strength.
        if unknown := getattr(inner, "invalid_args", None):
            config.check_keys(unknown, inner.get_transform_init_args_names(), place)
        if getattr(inner, "mask_interpolation", None) not in (None, cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
            inner.mask_interpolation = cv2.INTER_NEAREST
        if getattr(inner, "area_for_downscale", None) == "image_mask":
            inner.area_for_downscale = "image"


def runs_user_code(transform: Any) -> bool:
    return any(stock_name(inner) in (None, "Lambda") for inner, _ in nested(transform, ""))


def chance(transform: Any, where: str) -> tuple[str, float] | None:
    """The first transform in this one that runs only sometimes, and its p."""
    if 0 < transform.p < 1:
        return where, transform.p
    # In these, a child's p is a weight.
    if isinstance(transform, A.BaseCompose) and transform.p and not isinstance(transform, A.OneOf | A.OneOrOther):
        found = (chance(inner, f"{where}.{type(inner).__name__}") for inner in transform.transforms)
        return next(filter(None, found), None)
    return None


def drawn_numbers(transform: Any) -> list[float]:
    """The real numbers that the transform last ran with."""
    drawn = [getattr(inner, "params", {}) for inner, _ in nested(transform, "")]
    return [value for params in drawn for value in params.values() if isinstance(value, float)]


class Runner:
    """Runs an albumentations step on a sample."""

    def __init__(self, step: Step, draws: Draws) -> None:
        self._step, self._draws = step, draws
        # Each transform gets the same two generators. Seeding each alike would tie their decisions together.
        step.transform.set_random_state(draws.numpy, draws.python)
        self._composed: dict[bool, Any] = {}

    def __call__(self, sample: Sample) -> Sample:
        data: Sample = {name: sample[name] for name in ("image", "mask") if name in sample}
        if "boxes" not in sample:
            return self._with_pixels(sample, self._step.transform(**data))
        with_points = "keypoints" in sample
        # A last column of row numbers tells which boxes and points come through.
        data["bboxes"] = _numbered(sample["boxes"])
        if with_points:
            data["keypoints"] = _numbered(sample["keypoints"].reshape(-1, 3)[:, :2])
        result = self._compose(with_points)(force_apply=True, **data)
        moved = self._with_pixels(sample, result)
        if with_points:
            points = np.full((sample["keypoints"][..., 0].size, 2), -1, np.float32)
            kept = np.asarray(result["keypoints"], np.float32).reshape(-1, 3)[::-1]
            points[kept[:, 2].astype(int)] = kept[:, :2]
            moved["keypoints"] = move_keypoints(moved, points)
        boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
        return keep_boxes(moved, boxes[:, :4], boxes[:, 4].astype(int))

    @staticmethod
    def _with_pixels(sample: Sample, result: dict[str, Any]) -> Sample:
        changed = {**sample, "image": with_channels(result["image"])}
        if "mask" in sample:
            # Whether a mask keeps its dtype depends on which transforms fired.
            changed["mask"] = result["mask"].astype(sample["mask"].dtype, copy=False)
        return changed

    def _compose(self, with_points: bool) -> Any:
        if with_points not in self._composed:
            with warnings.catch_warnings(action="ignore"):
                composed = A.Compose(
                    [copy.deepcopy(self._step.transform)],
                    bbox_params=A.BboxParams(
                        "pascal_voc", clip=True, filter_invalid_bboxes=True, **self._step.box_limits
                    ),
                    keypoint_params=A.KeypointParams("xy", remove_invisible=False) if with_points else None,
                )
            composed.set_random_state(self._draws.numpy, self._draws.python)
            self._composed[with_points] = composed
        return self._composed[with_points]


def _numbered(rows: Any) -> Any:
    return np.column_stack([rows, np.arange(len(rows))]).astype(np.float32)


def in_turn(transforms: list[Any]) -> Any:
    return A.Sequential(transforms, p=1)
