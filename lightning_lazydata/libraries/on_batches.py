"""Calls torchvision's and Kornia's transforms on whole batches of tensors, for the `batch` stage."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, suggest
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.index import LABEL_PREFIX
from lightning_lazydata.libraries import kornia
from lightning_lazydata.libraries.albumentations import traits as albu
from lightning_lazydata.libraries.containers import nested
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.libraries.torchvision import traits as vision
from lightning_lazydata.libraries.torchvision.record import with_mask_fills

#: Runs a step on a batch, given each sample's seed.
BatchCall = Callable[[Sample, list[int]], Sample]

_KNOWN_MODULES: tuple[str, ...] = ("torchvision.transforms.", "torch.nn.modules.container")
_KNOWN_MODULES += ("kornia.augmentation.", "kornia.color.", "kornia.enhance.", "kornia.filters.")
# Kornia pads masks as it pads images, with 0 or a colour. Class ids are raised by this, so that padding stands out.
_ABOVE_COLOURS = 256
_MASKS_LEFT = "it sees only images, so masks would not follow; use torchvision's v2, Kornia alone, or a function"


def transform_class(name: str, where: str) -> Any:
    """The torchvision v2 transform class that a config key of this stage names."""
    kinds = {key: kind for key, kind in vars(v2).items() if isinstance(kind, type) and issubclass(kind, v2.Transform)}
    if name not in kinds:
        raise ConfigError(f"{where} is not a transform of torchvision.transforms.v2. {suggest(name, kinds)}")
    return kinds[name]


def check(transform: Any, where: str) -> None:
    """Refuses a transform that would give wrong batches in this stage."""
    if albu.is_transform(transform):
        raise ConfigError(f"{where} works on one array at a time. Move it to data.pipeline.train.")
    if any(map(_normalizes, _parts(transform))):
        raise ConfigError(f"{where} normalizes, which follows this stage anyway. Set data.pipeline.normalize.")
    if any(type(part).__module__.startswith("kornia.augmentation._2d.mix") for part in _parts(transform)):
        raise ConfigError(f"{where} would mix images and not their labels. Use torchvision's v2.MixUp or v2.CutMix.")


def unpack(transform: Any) -> Any:
    """The list of a Compose's transforms. Anything else as it is."""
    return list(transform.transforms) if vision.stock_name(transform) == "Compose" else transform


def is_transform(value: Any) -> bool:
    """Whether it takes images, where a function takes the batch dict."""
    return isinstance(value, torch.nn.Module) or vision.is_transform(value)


def only_recolours(step: Step) -> bool:
    """Whether the step is known to move no pixels, so that maps and extra masks need not follow it."""
    return all(map(_is_known, _parts(step.transform))) and not (traits_of(step).moves or mixes(step.transform))


def call_of(transform: Any, classes: int, ignore_index: int | None) -> BatchCall:
    """What runs a transform on a batch. It may edit the transform, so give it a private copy."""
    if mixes(transform):
        return functools.partial(_run_mixing, transform, classes)
    if _has_torchvision(transform):
        for part in kornia.augmentations(transform):
            # Given one image, it would add an axis for the batch.
            part.keepdim = True
        return functools.partial(_run_per_sample, with_mask_fills(transform))
    return functools.partial(_run_on_batch, transform, ignore_index)


def on_stacks(transform: Any, call: BatchCall, batch: Sample, seeds: list[int]) -> Sample:
    """Runs `call` on volumes or clips. A batch has them as NCTHW, and torchvision wants NTCHW."""
    stacks = batch["image"]
    if mixes(transform):
        made = call({**batch, "image": stacks.flatten(1, 2)}, seeds)
        return {**made, "image": made["image"].view(stacks.shape)}
    if not _has_torchvision(transform):
        return call(batch, seeds)
    made = call({**batch, "image": stacks.transpose(1, 2)}, seeds)
    return {**made, "image": made["image"].transpose(1, 2)}


def erases_to_black(steps: Sequence[Step]) -> bool:
    """Whether there is a RandomErasing that fills with 0, which is the mean only after normalizing."""
    erasers = (part for step in steps for part in _parts(step.transform) if vision.stock_name(part) == "RandomErasing")
    return any(eraser.value in (0, [0]) for eraser in erasers)


def _normalizes(part: Any) -> bool:
    kind = type(part)
    return kind.__name__ == "Normalize" and kind.__module__.startswith(("torchvision.", "kornia."))


def _is_known(part: Any) -> bool:
    """Whether its traits tell what a part of a step does."""
    return type(part).__module__.startswith(_KNOWN_MODULES) and type(part).__name__ != "Lambda"


def mixes(transform: Any) -> bool:
    return any(isinstance(part, v2.MixUp | v2.CutMix) for part in _parts(transform))


def _parts(transform: Any) -> list[Any]:
    return list(nested(transform, submodules=True))


def _has_torchvision(transform: Any) -> bool:
    return any(map(vision.is_transform, _parts(transform)))


def _run_on_batch(module: Any, ignore_index: int | None, batch: Sample, seeds: list[int]) -> Sample:
    """Calls a module once on the whole batch. Kornia draws separate parameters for each sample."""
    if "mask" not in batch:
        return {**batch, "image": module(batch["image"])}
    if not type(module).__module__.startswith("kornia.augmentation"):
        raise TypeError(_MASKS_LEFT)
    sequential = config.extra("kornia.augmentation", "kornia").AugmentationSequential
    sequential = module if isinstance(module, sequential) else sequential(module)
    masks = batch["mask"][:, None]
    if ignore_index is not None:
        masks = torch.where(masks == ignore_index, 0, masks + _ABOVE_COLOURS)
    images, masks = sequential(batch["image"], masks.float(), data_keys=["input", "mask"])
    masks = masks[:, 0].long()
    if ignore_index is not None:
        masks = torch.where(masks < _ABOVE_COLOURS, ignore_index, masks - _ABOVE_COLOURS)
    return {**batch, "image": images, "mask": masks}


def _run_per_sample(transform: Any, batch: Sample, seeds: list[int]) -> Sample:
    """Calls a transform on each sample, since torchvision draws its parameters once per call."""
    if "mask" in batch and (not isinstance(transform, v2.Transform) or kornia.augmentations(transform)):
        raise TypeError(_MASKS_LEFT)
    results = []
    for position, seed in enumerate(seeds):
        torch.default_generator.manual_seed(seed)
        image = batch["image"][position]
        results.append(
            transform(image, tv_tensors.Mask(batch["mask"][position])) if "mask" in batch else [transform(image)]
        )
    return batch | {name: torch.stack(column) for name, column in zip(("image", "mask"), zip(*results), strict=False)}  # noqa: B905


def _run_mixing(transform: Any, classes: int, batch: Sample, seeds: list[int]) -> Sample:
    """Runs MixUp or CutMix on each sample and the one before it, with its own seed. Class ids become soft labels."""
    if "label" not in batch or "mask" in batch:
        raise TypeError("mixing needs a label for each image, and no mask")
    if any(name.startswith(LABEL_PREFIX) for name in batch):
        raise TypeError("only one of several labels would be mixed with the images; use a function")
    if "features" in batch:
        raise TypeError("features would not be mixed with their images and labels; use a function")
    images, labels = batch["image"], batch["label"]
    if labels.is_floating_point():
        soft_labels = labels
    else:
        soft_labels = (labels if labels.ndim > 1 else torch.nn.functional.one_hot(labels, classes)).float()
    rows = soft_labels.reshape(len(soft_labels), -1)
    images, rows = torch.cat([images[-1:], images]), torch.cat([rows[-1:], rows])
    mixed_images, mixed_rows = [], []
    for position, seed in enumerate(seeds):
        torch.default_generator.manual_seed(seed)
        pair = transform(images[position : position + 2], rows[position : position + 2])
        mixed_images.append(pair[0][1])
        mixed_rows.append(pair[1][1])
    return {**batch, "image": torch.stack(mixed_images), "label": torch.stack(mixed_rows).reshape(soft_labels.shape)}
