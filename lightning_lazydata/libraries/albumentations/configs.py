"""Makes albumentations' transforms from configs, and prepares our copies of a user's own."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import albumentations as A
import cv2

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.libraries.albumentations.crop_at_most import CenterCropAtMost
from lightning_lazydata.libraries.albumentations.traits import BASES

_BOX_LIMITS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")


@functools.cache
def classes() -> dict[str, Any]:
    named = vars(A) | {"CenterCropAtMost": CenterCropAtMost}
    return {name: kind for name, kind in named.items() if isinstance(kind, type) and issubclass(kind, BASES)}


def make(name: str, options: dict[str, Any], where: str) -> Any:
    """The transform that a config names."""
    kind = classes()[name]
    if name == "CenterCrop" and options.pop("at_most", False) and not options.get("pad_if_needed"):
        kind = CenterCropAtMost
    _check_arguments(kind, options, where)
    transform = config.call(kind, options, where)
    if "fill_mask" in options:
        transform.has_own_mask_fill = True
    return transform


def _check_arguments(kind: Any, given: Iterable[str], where: str) -> None:
    if "always_apply" in given:
        raise ConfigError(f"{where}.always_apply is gone from albumentations, which would ignore it. Set p=1.")
    config.check_keys(given, list(inspect.signature(kind.__init__).parameters)[1:], where)


def unpack(transform: Any) -> list[Any] | None:
    """The transforms of a Compose that always runs."""
    return list(transform.transforms) if type(transform) is A.Compose and transform.p >= 1 else None


def box_limits(transform: Any) -> dict[str, float]:
    """The limits below which a Compose drops boxes."""
    boxes = transform.processors.get("bboxes") if isinstance(transform, A.Compose) else None
    return {name: limit for name in _BOX_LIMITS if boxes and (limit := getattr(boxes.params, name))}


def adopt(transform: Any, where: str) -> None:
    """Checks our copy of a user's transform and edits it: masks are not interpolated, and box settings are cleared."""
    # albumentations only warns of an unknown argument, and then runs at its default strength.
    if unknown := getattr(transform, "invalid_args", None):
        _check_arguments(type(transform), unknown, where)
    if getattr(transform, "mask_interpolation", None) not in (None, cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT):
        transform.mask_interpolation = cv2.INTER_NEAREST
    if getattr(transform, "area_for_downscale", None) == "image_mask":
        transform.area_for_downscale = "image"
    # Processors expect the box format of the user's old Dataset. AlbumentationsCall sets up its own.
    transform.processors = {}
    if isinstance(transform, A.BaseCompose):
        transform.check_each_transform = ()
        for inner in transform.transforms:
            adopt(inner, f"{where}.{type(inner).__name__}")
