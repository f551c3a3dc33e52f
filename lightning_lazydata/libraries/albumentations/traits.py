"""Inspects albumentations' transforms."""

import functools
from typing import Any

import albumentations as A
import cv2
import numpy as np
from albumentations.augmentations.pixel.functional import noop

from lightning_lazydata.fields.sample import ResizePlan
from lightning_lazydata.libraries.albumentations import record
from lightning_lazydata.libraries.albumentations.crop_at_most import CenterCropAtMost
from lightning_lazydata.libraries.albumentations.geometry_rules import RESIZES, resize_op
from lightning_lazydata.libraries.albumentations.grid_deform import GridElasticDeform
from lightning_lazydata.libraries.step import PartnerNeed, Step, Traits

BASES = (A.BasicTransform, A.BaseCompose)
_CONVERSIONS = (None, "Lambda", "ToFloat", "FromFloat", "Normalize")
_NEAREST = (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT)

#: A transform's internal attributes, which do not affect its result. Fingerprints leave them out.
BOOKKEEPING = frozenset(
    {"params", "processors", "seed", "random_generator", "py_random", "invalid_args", "_key2func", "_available_keys"}
    | {"_strict", "replay_mode", "save_applied_params", "_images_was_list", "_masks_was_list", "has_own_mask_fill"}
)


def is_transform(value: Any) -> bool:
    return isinstance(value, BASES)


def stock_name(transform: Any) -> str | None:
    """The class's name, if it is one of the library's own and not a subclass."""
    kind = type(transform)
    is_stock = kind.__module__.startswith("albumentations.") or kind in (CenterCropAtMost, GridElasticDeform)
    return kind.__name__ if is_stock else None


def parts(transform: Any) -> list[Any]:
    """The transform and all those in the library's containers. Anything that is not albumentations' has none."""
    # ColorJitter has `transforms` too, which are functions.
    inside = transform.transforms if isinstance(transform, A.BaseCompose) else ()
    return [transform, *(part for inner in inside for part in parts(inner))] if is_transform(transform) else []


def leaves(transform: Any) -> list[Any]:
    """The transforms in it that can fire, less containers."""
    return [inner for inner in parts(transform) if isinstance(inner, A.BasicTransform) and inner.p > 0]


def declared_kinds(transform: Any) -> dict[str, str]:
    """The kinds that its `additional_targets` give."""
    targets = (target for inner in parts(transform) for target in inner._additional_targets.items())  # noqa: SLF001
    return {name: kind for name, kind in targets if kind in ("image", "mask")}


def traits_of(step: Step) -> Traits:
    transform, name = step.transform, stock_name(step.transform)
    every, firing = parts(transform), leaves(transform)
    movers, partners, plan = list(filter(moves_pixels, firing)), _partners(firing), _resize_plan(transform)
    is_opaque = any(stock_name(inner) in (None, "Lambda") for inner in every)
    given = {key for t in every for key in (*t._additional_targets, *getattr(t, "targets_as_params", ()))}  # noqa: SLF001
    extra = frozenset(given - {"image", "mask", "bboxes", "keypoints", *declared_kinds(transform)})
    is_plain_normalize = name == "Normalize" and transform.normalization == "standard" and transform.p >= 1
    sides = [inner.max_size or 0 for inner in firing if isinstance(inner, A.SmallestMaxSize)]
    return Traits(
        tuple(every),
        rule_name=f"albumentations.{name}" if name and not extra else None,
        is_opaque=is_opaque,
        generators="any" if is_opaque else "stage",
        fires=transform.should_apply if name and isinstance(transform, A.BasicTransform) and not partners else None,
        p=transform.p,
        chance=_chance(transform, ""),
        is_3d=any(isinstance(inner, A.Transform3D) for inner in every),
        moves=bool(movers),
        warping=tuple(type(inner).__name__ for inner in movers if not record.is_aligned(inner)),
        cuts=any(map(record.may_cut, movers)),
        trims_boxes=any(map(_is_dropout, firing)),
        repeats_unboxed=any(map(_repeats_without_boxes, movers)),
        blends=any(getattr(inner, "interpolation", cv2.INTER_NEAREST) not in _NEAREST for inner in movers),
        records=True,
        leaves_annotations=isinstance(transform, A.ImageOnlyTransform) and not step.box_limits,
        keeps_boxes=name in (*RESIZES, "Pad", "PadIfNeeded"),
        only_resizes=plan is not None,
        resize_plan=plan,
        shorter_side=int(max(map(np.max, sides), default=0)),
        normalizes="Normalize" in map(stock_name, every),
        converts=any(isinstance(inner, A.ToFloat | A.FromFloat) for inner in firing),
        normalization=(transform.mean, transform.std, float(transform.max_pixel_value)) if is_plain_normalize else None,
        partners=partners,
        extra_fields=extra,
        metadata_fields=extra & {key for inner in firing for key in inner.targets_as_params},
    )


def colour_steps(transform: Any) -> list[Any]:
    """The transforms in it that change only the image. It has none if a part may convert the image on purpose."""
    firing = leaves(transform)
    converts = any(stock_name(inner) in _CONVERSIONS for inner in firing)
    return [inner for inner in firing if isinstance(inner, A.ImageOnlyTransform) and not converts]


def _partners(firing: list[Any]) -> dict[str, PartnerNeed]:
    needs = {}
    for inner in firing:
        if isinstance(inner, A.Mosaic):
            needs[inner.metadata_key] = PartnerNeed(inner.grid_yx[0] * inner.grid_yx[1] - 1, whole=True)
        elif isinstance(inner, A.FDA | A.HistogramMatching | A.PixelDistributionAdaptation):
            needs[inner.metadata_key] = PartnerNeed(int(inner.reference_images is None), whole=False)
    return needs


def moves_pixels(leaf: Any) -> bool:
    if isinstance(leaf, A.Lambda):
        given = {name for name, function in leaf.custom_apply_fns.items() if function is not noop}
        return "image" in given and len(given) > 1
    stays = isinstance(leaf, A.NoOp | A.Morphological | A.PixelDropout | A.OverlayElements | A.CoarseDropout3D)
    return isinstance(leaf, A.DualTransform) and not (stays or _is_dropout(leaf))


def _is_dropout(leaf: Any) -> bool:
    return isinstance(leaf, A.DualTransform) and any(".dropout." in kind.__module__ for kind in type(leaf).__mro__)


def pad_masks_with(transform: Any, ignore_index: int) -> None:
    for leaf in filter(moves_pixels, leaves(transform)):
        if ignore_index and type(leaf) is A.GridElasticDeform:
            GridElasticDeform.convert(leaf)
        # The library keeps no trace of whether a 0 was given or is the default. `configs.make` does.
        is_default = getattr(leaf, "fill_mask", None) == 0 and not hasattr(leaf, "has_own_mask_fill")
        pads = getattr(leaf, "pad_if_needed", True) and not getattr(leaf, "crop_border", False)
        if ignore_index and is_default and pads and getattr(leaf, "border_mode", 0) == cv2.BORDER_CONSTANT:
            leaf.fill_mask = float(ignore_index)


def _repeats_without_boxes(leaf: Any) -> bool:
    reflects = (mode := getattr(leaf, "border_mode", None)) in (cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101)
    repeats = mode == cv2.BORDER_WRAP or (reflects and isinstance(leaf, A.CropAndPad | A.Perspective))
    return repeats and getattr(leaf, "pad_if_needed", True)


def _chance(transform: Any, where: str) -> tuple[str, float] | None:
    if 0 < transform.p < 1:
        return where, transform.p
    # In these, a child's p is a weight.
    if isinstance(transform, A.BaseCompose) and transform.p and not isinstance(transform, A.OneOf | A.OneOrOther):
        found = (_chance(inner, f"{where}.{type(inner).__name__}") for inner in transform.transforms)
        return next(filter(None, found), None)
    return None


def _resize_plan(transform: Any) -> ResizePlan | None:
    if stock_name(transform) not in RESIZES or transform.p < 1:
        return None
    if not transform.area_for_downscale and transform.interpolation in _NEAREST:
        return None
    return functools.partial(_resized, transform) if isinstance(getattr(transform, "max_size", 0), int) else None


def _resized(transform: Any, height: int, width: int) -> tuple[int, int, int]:
    resize = resize_op(transform, (height, width))
    return resize.size[0], resize.size[1], resize.filters.image.mode
