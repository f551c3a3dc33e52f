"""Checks that a sample's fields stay aligned with its image, where a mistake would give wrong batches and no error."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, StepError
from lightning_lazydata.fields.kinds import VALUE, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, Array, Sample
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.views import every_step, is_function


def channels_last(given: Array, image: Any) -> Any:
    """What the user's own code returned, as height x width x channels if it came back with its channels first."""
    if type(image) is list:
        return [channels_last(given, view) for view in image]
    if not isinstance(image, np.ndarray) or image.ndim != 3 or image.shape[:2] == given.shape[:2]:
        return image
    channels = given.shape[2]
    is_first = image.shape == (channels, *given.shape[:2])
    if image.shape[2] != channels:
        is_first = image.shape[1:] == given.shape[:2] or (
            image.shape[0] in (1, 3, channels) and image.shape[2] not in (1, 3, 4)
        )
    return np.ascontiguousarray(image.transpose(1, 2, 0)) if is_first else image


def refuse_fields_left_behind(sample: Mapping[str, Any], mover: str, moved: Iterable[str]) -> None:
    """Refuses an array that has the image's height and width, and that `mover` will not move with the image."""
    size = getattr(sample.get("image"), "shape", (1, 1, 1))[:-1]
    known = {"image", *(BOX_FIELDS if "boxes" in sample else ()), *moved}
    for name, value in sample.items():
        shape = getattr(value, "shape", ())
        if name not in known and min(size) > 1 and size in (shape[: len(size)], shape[-len(size) :]):
            raise ConfigError(
                f"The field {name!r} has the image's height and width, but {mover} moves only fields that have a kind, "
                f"so it would no longer line up. Give it one, such as kinds={{{name!r}: 'map'}}, or to leave it as it "
                "is, the kind value."
            )


def first_mover(steps: Sequence[Step], stage: str, schema: Schema) -> tuple[str, set[str]] | None:
    """The first step to move the image, and the fields that it knows. None if a function may change them before."""
    for step in itertools.takewhile(lambda step: not is_function(step), every_step(steps)):
        if (traits := traits_of(step)).moves:
            return f"data.pipeline.{stage}.{step.name}", {*schema.named, *traits.extra_fields}
    return None


def check_alignment(steps: Sequence[Step], stage: str, sample: Mapping[str, Any], schema: Schema) -> None:
    """Refuses a field that lacks its kind's form, and one that the first step to move the image leaves behind."""
    for name, value in sample.items():
        if name in schema.declared and schema.named.get(name, VALUE).has_channels and getattr(value, "ndim", 3) == 2:
            raise ConfigError(
                f"The field {name!r} is {value.shape}, with no axis for channels, so it was stored without its kind. "
                "Export the originals again with data.kinds. In a source of your own, add the axis."
            )
    if mover := first_mover(steps, stage, schema):
        refuse_fields_left_behind(sample, *mover)


def misfit_masks(sample: Sample, schema: Schema) -> dict[str, tuple[int, ...]]:
    """The height and width of each of the sample's masks that has another size than its image."""
    if len(image := getattr(sample.get("image"), "shape", ())) not in (3, schema.axes + 1):
        return {}
    masks = {name: motion for name, motion in schema.motions(sample).items() if not (motion.painted or motion.scalable)}
    sizes = {name: np.shape(sample[name])[motion.leading_axes :][: len(image) - 1] for name, motion in masks.items()}
    return {name: size for name, size in sizes.items() if len(size) >= 2 and size != image[:-1]}


def check_mask_sizes(given: Sample, made: Sample, step: str, schema: Schema) -> None:
    """Refuses a step that leaves a mask with another size than its image, unless it had one before."""
    if misfits := misfit_masks(made, schema):
        for name in sorted(misfits.keys() - misfit_masks(given, schema).keys()):
            Check.MASK_SIZE.refuse(
                f"{step} leaves {name!r} with another size than the image, so they no longer line up. Crop or resize "
                "both in it.",
                schema.accept,
                StepError,
            )
