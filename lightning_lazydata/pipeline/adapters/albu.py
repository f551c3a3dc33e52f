"""The albumentations adapter: builds, checks and inspects its transforms. `albu_runner.py` runs them."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import albumentations as A
import cv2
import numpy as np
from albumentations.augmentations.pixel.functional import noop

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError

_BASES = (A.BasicTransform, A.BaseCompose)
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
    """The fields of no kind that a transform is called with, such as FDA's reference images."""
    inside = [inner for inner, _ in nested(transform, "")] if is_transform(transform) else []
    names = {name for t in inside for name in (*t._additional_targets, *getattr(t, "targets_as_params", ()))}  # noqa: SLF001
    return names - {"image", "mask", "bboxes", "keypoints", *declared_kinds(transform)}


def declared_kinds(transform: Any) -> dict[str, str]:
    """The kinds that its `additional_targets` give."""
    inside = [inner for inner, _ in nested(transform, "")] if is_transform(transform) else []
    targets = (target for inner in inside for target in inner._additional_targets.items())  # noqa: SLF001
    return {name: kind for name, kind in targets if kind in ("image", "mask")}


class Need(NamedTuple):
    """The other samples that a transform needs."""

    samples: int
    #: Whether it takes samples, and not only their images.
    whole: bool


class Drawn(list[Any]):
    """Partners that the collator has added to a sample, and takes out again."""


def partners_needed(transform: Any) -> dict[str, Need]:
    """What the transforms in a step need, by the field in which each looks for it."""
    needs = {}
    for inner in leaves(transform):
        if isinstance(inner, A.Mosaic):
            needs[inner.metadata_key] = Need(inner.grid_yx[0] * inner.grid_yx[1] - 1, whole=True)
        elif isinstance(inner, A.FDA | A.HistogramMatching | A.PixelDistributionAdaptation):
            needs[inner.metadata_key] = Need(int(inner.reference_images is None), whole=False)
    return needs


def mosaic_field(transform: Any) -> str | None:
    return next((name for name, need in partners_needed(transform).items() if need.whole), None)


def metadata_fields(transform: Any) -> set[str]:
    """The fields that it only reads, such as FDA's reference images."""
    return {name for inner in leaves(transform) for name in inner.targets_as_params} & further_fields(transform)


def runs_user_code(transform: Any) -> bool:
    return any(stock_name(inner) in (None, "Lambda") for inner, _ in nested(transform, ""))


def leaves(transform: Any) -> list[Any]:
    """The transforms in it that can fire, less containers."""
    inside = [inner for inner, _ in nested(transform, "")] if is_transform(transform) else []
    return [inner for inner in inside if isinstance(inner, A.BasicTransform) and inner.p > 0]


def moves_pixels(transform: Any) -> bool:
    return any(map(_moves_pixels, leaves(transform)))


def _moves_pixels(leaf: Any) -> bool:
    if isinstance(leaf, A.Lambda):
        given = {name for name, function in leaf.custom_apply_fns.items() if function is not noop}
        return "image" in given and len(given) > 1
    drops = any(".dropout." in kind.__module__ for kind in type(leaf).__mro__)
    stays = drops or isinstance(leaf, A.NoOp | A.Morphological | A.PixelDropout | A.OverlayElements)
    return isinstance(leaf, A.DualTransform) and not stays


def pads_mask_with_zero(transform: Any) -> bool:
    return any(
        getattr(inner, "fill_mask", None) == 0
        and getattr(inner, "border_mode", None) == cv2.BORDER_CONSTANT
        and getattr(inner, "pad_if_needed", True)
        and not getattr(inner, "crop_border", False)
        for inner in leaves(transform)
    )


def shorter_side(transform: Any) -> int:
    """The length that the transform scales an image's shorter side to, or 0 if it does no such thing."""
    sizes = [inner.max_size or 0 for inner in leaves(transform) if isinstance(inner, A.SmallestMaxSize)]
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


def box_filter() -> Any:
    """A transform that changes nothing, for a step whose only job is to apply box limits."""
    return A.NoOp(p=1)


def in_turn(transforms: list[Any]) -> Any:
    return A.Sequential(transforms, p=1)
