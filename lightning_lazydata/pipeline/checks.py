"""Checks of what steps do to a sample, for mistakes that would otherwise give wrong batches without an error."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.errors import ConfigError, StepError, warn
from lightning_lazydata.fields.kinds import VALUE, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, Array
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.normalize import IMAGENET, UNIT, WHERE, Normalization, Setting, may_normalize
from lightning_lazydata.pipeline.views import every_step

# Floats in 0-1 cannot reach these, with or without noise. Most normalized photos reach one.
_NORMALIZED_MEAN, _NORMALIZED_STD = -0.1, 0.75
# Floats that were made from integers and reach this were not scaled, nor normalized.
_UNSCALED = 16
_MOST_UNIT_STD = 0.5
_PIXELS_LOOKED_AT = 32


class RangeCheck:
    """Checks that the floats which a stage makes of an integer image suit the `normalize` that follows."""

    def __init__(self, steps: Mapping[str, Sequence[Step]], stage: str, setting: Setting) -> None:
        self._stage, self._setting, self._warned = stage, setting, False
        self._may_normalize = may_normalize(steps[stage])
        self._other = {"train": "eval", "eval": "train"}.get(stage)
        # An empty train stage says nothing, since a module that only predicts has no use for one.
        self._other_is_plain = self._other is not None and (
            (stage == "train" or bool(steps["train"])) and not may_normalize(steps[self._other])
        )

    def __call__(self, step: str, given: Any, image: Array) -> None:
        """`given` is the image that the stage got, and `step` the last one that may have changed its range."""
        if self._setting is None or image.dtype.kind != "f":
            return
        where, pixels = f"data.pipeline.{self._stage}.{step}", _thinned(image)
        was_in_range = given.dtype.kind == "u" or 0 <= given.min() <= given.max() <= 1
        if self._may_normalize and was_in_range and _is_normalized(pixels):
            twice = (
                f"{where} gives an image that is already normalized ({pixels.min():.2g} to {pixels.max():.2g}), "
                f"and {WHERE}, or a Normalize that closes a stage, would normalize it again. Normalize in one way "
                "only: turn it off in this step, or do it in a step of each stage."
            )
            if IMAGENET.is_close(self._setting):
                raise StepError(twice)
            # A user's own mean and std may be meant for just this range. Those for 0-1 have a std of a half at most.
            if isinstance(self._setting, Normalization) and max(self._setting.std) <= _MOST_UNIT_STD:
                self._warn(twice)
            if self._other_is_plain and self._setting in (UNIT, "dataset"):
                self._warn(
                    f"{where} normalizes the image, and no step in data.pipeline.{self._other} does, so the two give "
                    "a model different ranges. Normalize in both stages, or in neither."
                )
        elif given.dtype.kind == "u" and self._setting in (UNIT, IMAGENET) and pixels.max() > _UNSCALED:
            self._warn(
                f"{where} turns a {given.dtype} image into floats of up to {pixels.max():.4g}, and floats are not "
                f"scaled to 0-1. Return {given.dtype}, or floats in 0-1; to keep this range, set {WHERE}=null."
            )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)


def _thinned(image: Array) -> Array:
    rows, columns = (max(1, side // _PIXELS_LOOKED_AT) for side in image.shape[:2])
    return image[::rows, ::columns].astype(np.float32)


def _is_normalized(pixels: Array) -> bool:
    return bool(
        -_UNSCALED < pixels.min() < 0
        and pixels.max() < _UNSCALED
        and (pixels.mean() < _NORMALIZED_MEAN or pixels.std() > _NORMALIZED_STD)
    )


def channels_last(given: Array, image: Any) -> Any:
    """A step's result as height x width x channels, if it came back with its channels first."""
    if type(image) is list:
        return [channels_last(given, view) for view in image]
    if not isinstance(image, np.ndarray) or image.ndim != 3 or image.shape[:2] == given.shape[:2]:
        return image
    channels = (1, 3, given.shape[2])
    is_first = image.shape[1:] == given.shape[:2] or (
        image.shape[0] in channels and image.shape[2] not in (4, *channels)
    )
    return np.ascontiguousarray(image.transpose(1, 2, 0)) if is_first else image


def warn_of_fields_left_behind(sample: Mapping[str, Any], mover: str, moved: Iterable[str]) -> None:
    """Warns of an array that has the image's height and width, and that `mover` will not move with the image."""
    size = getattr(sample.get("image"), "shape", (1, 1))[:2]
    known = {"image", *(BOX_FIELDS if "boxes" in sample else ()), *moved}
    for name, value in sample.items():
        shape = getattr(value, "shape", ())
        if name not in known and min(size) > 1 and size in (shape[:2], shape[-2:]):
            warn(
                f"The field {name!r} has the image's height and width, but {mover} moves only fields that have a kind, "
                f"so it will no longer line up. Give it one, such as kinds={{{name!r}: 'map'}}."
            )


def check_alignment(steps: Sequence[Step], stage: str, sample: Mapping[str, Any], schema: Schema) -> None:
    """Refuses a field that lacks its kind's form. Warns of one that the first step to move the image leaves behind."""
    for name, value in sample.items():
        if name in schema.declared and schema.named.get(name, VALUE).has_channels and getattr(value, "ndim", 3) == 2:
            raise ConfigError(
                f"The field {name!r} is {value.shape}, with no axis for channels, so it was stored without its kind. "
                "Export the originals again with data.kinds. In a source of your own, add the axis."
            )
    if step := next((step for step in every_step(steps) if traits_of(step).moves), None):
        known = {*schema.named, *traits_of(step).extra_fields}
        warn_of_fields_left_behind(sample, f"data.pipeline.{stage}.{step.name}", known)


def check_mask_padding(stages: Mapping[str, Sequence[Step]], ignore_index: int | None) -> None:
    """Warns of a step that pads masks with class 0, although the source has a value for pixels of no class."""
    for stage, steps in stages.items() if ignore_index else ():
        for step in every_step(steps):
            if advice := traits_of(step).mask_fill_advice:
                warn(
                    f"data.pipeline.{stage}.{step.name} pads masks with class 0, although data.source.ignore_index is "
                    f"{ignore_index}. To have the loss ignore the padding, set {advice.format(ignore_index)}."
                )
