"""The albumentations adapter: builds, checks, inspects and runs its transforms."""

import copy
import functools
import inspect
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import albumentations as A
import cv2
import numpy as np

from lightning_lazydata import config
from lightning_lazydata.core.sample import Array, Sample, keep_boxes, mask_dtype, move_keypoints, with_channels
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.pipeline.adapters import dtypes
from lightning_lazydata.pipeline.generators import held_generators
from lightning_lazydata.pipeline.rng import StageRng
from lightning_lazydata.pipeline.step import Step

_BASES = (A.BasicTransform, A.BaseCompose)
_CONVERSIONS = (None, "Lambda", "ToFloat", "FromFloat", "Normalize")
_BOX_LIMITS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")

#: A transform's internal attributes, which do not affect its result. Fingerprints leave them out.
BOOKKEEPING = frozenset(
    {"params", "processors", "seed", "random_generator", "py_random", "invalid_args", "_key2func", "_available_keys"}
    | {"_strict", "replay_mode", "save_applied_params", "_images_was_list", "_masks_was_list"}
)


def is_transform(value: Any) -> bool:
    return isinstance(value, _BASES)


def stock_name(transform: Any) -> str | None:
    """The class's name, if it is one of the library's own and not a subclass."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("albumentations.") else None


@functools.cache
def classes() -> dict[str, Any]:
    return {name: kind for name, kind in vars(A).items() if isinstance(kind, type) and issubclass(kind, _BASES)}


def make(name: str, options: dict[str, Any], where: str) -> Any:
    """The transform that a config names."""
    kind = classes()[name]
    _check_arguments(kind, options, where)
    return config.call(kind, options, where)


def _check_arguments(kind: Any, given: Iterable[str], where: str) -> None:
    if "always_apply" in given:
        raise ConfigError(f"{where}.always_apply is gone from albumentations, which would ignore it. Set p=1.")
    config.check_keys(given, list(inspect.signature(kind.__init__).parameters)[1:], where)


def nested(transform: Any, where: str) -> Iterator[tuple[Any, str]]:
    """The transform and all those inside it, each with its config key."""
    yield transform, where
    if isinstance(transform, A.BaseCompose):
        for inner in transform.transforms:
            yield from nested(inner, f"{where}.{type(inner).__name__}")


def unpack(transform: Any) -> list[Any] | None:
    """The transforms of a Compose that always runs."""
    return list(transform.transforms) if type(transform) is A.Compose and transform.p >= 1 else None


def box_limits(transform: Any) -> dict[str, float]:
    """The limits below which a Compose drops boxes."""
    boxes = transform.processors.get("bboxes") if isinstance(transform, A.Compose) else None
    return {name: limit for name in _BOX_LIMITS if boxes and (limit := getattr(boxes.params, name))}


def adopt(transform: Any, where: str) -> None:
    """Checks our copy of a user's transform and edits it: masks are not interpolated, and box settings are cleared."""
    for inner, place in nested(transform, where):
        if isinstance(inner, A.Transform3D):
            raise ConfigError(f"{place} works on volumes, and would leave an image as it is. Remove it.")
        # albumentations only warns of an unknown argument, and then runs at its default strength.
        if unknown := getattr(inner, "invalid_args", None):
            _check_arguments(type(inner), unknown, place)
        if getattr(inner, "mask_interpolation", None) not in (None, cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
            inner.mask_interpolation = cv2.INTER_NEAREST
        if getattr(inner, "area_for_downscale", None) == "image_mask":
            inner.area_for_downscale = "image"
        # Processors expect the box format of the user's old Dataset. AlbumentationsRunner sets up its own.
        inner.processors = {}
        if isinstance(inner, A.BaseCompose):
            inner.check_each_transform = ()


def further_fields(transform: Any) -> set[str]:
    """The fields that a transform uses besides image and mask: additional targets, or FDA's reference images."""
    inside = [inner for inner, _ in nested(transform, "")] if is_transform(transform) else []
    names = {name for t in inside for name in (*t._additional_targets, *getattr(t, "targets_as_params", ()))}  # noqa: SLF001
    return names - {"image", "mask", "bboxes", "keypoints"}


def metadata_fields(transform: Any) -> set[str]:
    """The fields that it only reads, such as FDA's reference images."""
    return {name for inner in _leaves(transform) for name in inner.targets_as_params} & further_fields(transform)


def runs_user_code(transform: Any) -> bool:
    return any(stock_name(inner) in (None, "Lambda") for inner, _ in nested(transform, ""))


def _leaves(transform: Any) -> list[Any]:
    inside = [inner for inner, _ in nested(transform, "")] if is_transform(transform) else []
    return [inner for inner in inside if isinstance(inner, A.BasicTransform) and inner.p > 0]


def moves_pixels(transform: Any) -> bool:
    stays = ("NoOp", "Lambda", "Morphological")
    return any(
        isinstance(inner, A.DualTransform) and stock_name(inner) not in stays and not _drops_pixels(inner)
        for inner in _leaves(transform)
    )


def _drops_pixels(transform: Any) -> bool:
    return ".dropout." in type(transform).__module__ or stock_name(transform) == "PixelDropout"


def pads_mask_with_zero(transform: Any) -> bool:
    return any(
        getattr(inner, "fill_mask", None) == 0
        and getattr(inner, "border_mode", None) == cv2.BORDER_CONSTANT
        and getattr(inner, "pad_if_needed", True)
        and not getattr(inner, "crop_border", False)
        for inner in _leaves(transform)
    )


def shorter_side(transform: Any) -> int:
    """The length that the transform scales an image's shorter side to, or 0 if it does no such thing."""
    sizes = [inner.max_size or 0 for inner in _leaves(transform) if isinstance(inner, A.SmallestMaxSize)]
    return int(max(map(np.max, sizes), default=0))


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
    """The float parameters that the transform drew in its last call."""
    drawn = [getattr(inner, "params", {}) for inner, _ in nested(transform, "")]
    return [value for params in drawn for value in params.values() if isinstance(value, float)]


class AlbumentationsRunner:
    """Runs an albumentations step on a sample."""

    def __init__(self, step: Step, rng: StageRng) -> None:
        self._step, self._rng = step, rng
        # Each transform gets the same two generators. Seeding each alike would tie their decisions together.
        step.transform.set_random_state(rng.numpy, rng.python)
        self._composed: dict[bool, Any] = {}
        self._fields = ("image", "mask", *sorted(further_fields(step.transform)))
        self._mask_fills = [getattr(inner, "fill_mask", None) for inner, _ in nested(step.transform, "")]
        #: Whether masks, boxes and keypoints come out as they went in.
        self.leaves_annotations = isinstance(step.transform, A.ImageOnlyTransform) and not step.box_limits
        # These change the dtype on purpose, or may.
        converts = any(stock_name(inner) in _CONVERSIONS for inner in _leaves(step.transform))
        self._colour_steps = [
            inner for inner in _leaves(step.transform) if isinstance(inner, A.ImageOnlyTransform) and not converts
        ]
        self._warned = False
        self._needs_floats: dict[tuple[Any, int], bool] = {}

    def __call__(self, sample: Sample) -> Sample:
        image: Any = sample.get("image")
        if not self._colour_steps or not isinstance(image, np.ndarray) or image.dtype == np.uint8:
            return self._run(sample)
        if image.dtype == np.float32:
            result = self._run(sample)
            if not self._warned and dtypes.was_clipped(image, result["image"]):
                self._warned = True
                warn(
                    f"{self._step.name} clips floats to 0-1, and it got an image of {image.min():.4g} to "
                    f"{image.max():.4g}. Scale the image to 0-1 in a step before it."
                )
            return result
        if (form := (image.dtype, image.shape[2])) not in self._needs_floats:
            self._needs_floats[form] = any(dtypes.needs_floats(inner, *form) for inner in self._colour_steps)
        if not self._needs_floats[form]:
            return self._run(sample)
        result = self._run({**sample, "image": dtypes.to_floats(image)})
        return {**result, "image": dtypes.from_floats(result["image"], image.dtype)}

    def _run(self, sample: Sample) -> Sample:
        data: Sample = {name: sample[name] for name in self._fields if name in sample}
        if "mask" in data:
            data["mask"] = data["mask"].astype(mask_dtype(data["mask"].dtype, self._mask_fills), copy=False)
        with_points = "keypoints" in sample
        if self.leaves_annotations or not ("boxes" in sample or with_points):
            return self._with_pixels(sample, data, self._step.transform(**data))
        # A last column of row numbers tells which boxes and points come through.
        places = {"bboxes": _numbered(sample.get("boxes", np.empty((0, 4))))}
        if with_points:
            places["keypoints"] = _numbered(sample["keypoints"].reshape(-1, 3)[:, :2])
        result = self._compose(with_points)(force_apply=True, **data, **places)
        moved = self._with_pixels(sample, data, result)
        if with_points:
            # Keypoints are replaced by their numbers until it is known which boxes survive.
            moved["keypoints"] = np.arange(len(places["keypoints"])).reshape(sample["keypoints"].shape[:-1])
        if "boxes" in sample:
            boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
            moved = keep_boxes(moved, boxes[:, :4], boxes[:, 4].astype(int))
        if with_points:
            points = _find_points(moved, np.asarray(result["keypoints"], np.float32).reshape(-1, 3))
            moved["keypoints"] = sample["keypoints"].reshape(-1, 3)[moved["keypoints"]]
            moved["keypoints"] = move_keypoints(moved, points)
        return moved

    @staticmethod
    def _with_pixels(sample: Sample, given: Sample, result: dict[str, Any]) -> Sample:
        changed = {**sample, **{name: result[name] for name in given}, "image": with_channels(result["image"])}
        if "mask" in given:
            # Whether a mask keeps its dtype depends on which transforms fired.
            changed["mask"] = result["mask"].astype(given["mask"].dtype, copy=False)
        return changed

    def _compose(self, with_points: bool) -> Any:
        if with_points not in self._composed:
            # A Compose alters what it wraps, so it gets a copy, but one that shares the generators that are seeded.
            shared = {id(generator): generator for generator in held_generators([self._step.transform])}
            with warnings.catch_warnings(action="ignore"):
                composed = A.Compose(
                    [copy.deepcopy(self._step.transform, shared)],
                    bbox_params=A.BboxParams(
                        "pascal_voc", clip=True, filter_invalid_bboxes=True, **self._step.box_limits
                    ),
                    keypoint_params=A.KeypointParams("xy", remove_invisible=False) if with_points else None,
                )
            composed.set_random_state(self._rng.numpy, self._rng.python)
            self._composed[with_points] = composed
        return self._composed[with_points]


def _numbered(rows: Any) -> Any:
    return np.column_stack([rows, np.arange(len(rows))]).astype(np.float32)


def _find_points(sample: Sample, found: Array) -> Array:
    """Each numbered keypoint's new position, looked up in `found` (rows of x, y, number), or (-1, -1) if it is gone."""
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
    points = np.full((*numbers.shape, 2), -1, np.float32)
    least = np.broadcast_to(np.where(repeated, 1.0, np.inf), numbers.shape).copy()
    for nth in range(int((end - first).max(initial=0))):
        copies = found[np.minimum(first + nth, end), :2]
        outside = np.maximum(bounds[..., :2] - copies, copies - bounds[..., 2:]).max(axis=-1)
        better = (first + nth < end) & (outside < least)
        points[better], least[better] = copies[better], outside[better]
    return points


def box_filter() -> Any:
    """A transform that changes nothing, for a step whose only job is to apply box limits."""
    return A.NoOp(p=1)


def in_turn(transforms: list[Any]) -> Any:
    return A.Sequential(transforms, p=1)
