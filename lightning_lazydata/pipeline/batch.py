"""The `batch` stage: steps on a whole training batch of floats in 0-1, on the device that it is on."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, LazyDataError, StepError, suggest
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.fingerprint.generators import held_generators
from lightning_lazydata.index.index import LABEL_PREFIX
from lightning_lazydata.pipeline.adapters import albu, vision
from lightning_lazydata.pipeline.checks import check_alignment, moves_pixels
from lightning_lazydata.pipeline.rng import globals_kept, seed_globals
from lightning_lazydata.pipeline.step import Step, Views
from lightning_lazydata.system import CloudPickleMixin

WHERE = "data.pipeline.batch"
_KNOWN_MODULES: tuple[str, ...] = ("torchvision.transforms.", "torch.nn.modules.container")
_KNOWN_MODULES += ("kornia.augmentation.", "kornia.color.", "kornia.enhance.", "kornia.filters.")


def transform_class(name: str, where: str) -> Any:
    """The torchvision v2 transform class that a config key of this stage names."""
    kinds = {key: kind for key, kind in vars(v2).items() if isinstance(kind, type) and issubclass(kind, v2.Transform)}
    if name not in kinds:
        raise ConfigError(f"{where} is not a transform of torchvision.transforms.v2. {suggest(name, kinds)}")
    return kinds[name]


def parse_batch(spec: Any) -> tuple[Step, ...]:
    steps = tuple(
        Step(name, copy.deepcopy(transform), "float") for name, transform in _named(config.plain(spec), WHERE)
    )
    for step in steps:
        where = f"{WHERE}.{step.name}"
        if albu.is_transform(step.transform) or isinstance(step.transform, Views):
            raise ConfigError(f"{where} works on one array at a time. Move it to data.pipeline.train.")
        if isinstance(step.transform, type) or not callable(step.transform):
            raise ConfigError(f"{where} cannot be {step.transform!r}. Give a module, or a function of the batch dict.")
        if any(map(_normalizes, _parts(step.transform))):
            raise ConfigError(f"{where} normalizes, which follows this stage anyway. Set data.pipeline.normalize.")
        if any(type(part).__module__.startswith("kornia.augmentation._2d.mix") for part in _parts(step.transform)):
            raise ConfigError(
                f"{where} would mix images and not their labels. Use torchvision's v2.MixUp or v2.CutMix."
            )
    return steps


def erases_to_black(steps: Sequence[Step]) -> bool:
    """Whether there is a RandomErasing that fills with 0, which is the mean only after normalizing."""
    erasers = (part for step in steps for part in _parts(step.transform) if vision.stock_name(part) == "RandomErasing")
    return any(eraser.value in (0, [0]) for eraser in erasers)


def _normalizes(part: Any) -> bool:
    kind = type(part)
    return kind.__name__ == "Normalize" and kind.__module__.startswith(("torchvision.", "kornia."))


def _is_known(part: Any) -> bool:
    """Whether `moves_pixels` can tell what a part of a step does."""
    return type(part).__module__.startswith(_KNOWN_MODULES) and type(part).__name__ != "Lambda"


def _mixes(transform: Any) -> bool:
    return any(isinstance(part, v2.MixUp | v2.CutMix) for part in _parts(transform))


def _named(spec: Any, where: str) -> Iterator[tuple[str, Any]]:
    if vision.stock_name(spec) == "Compose":
        spec = list(spec.transforms)
    if isinstance(spec, list | tuple):
        for item in spec:
            yield from _named({item: {}} if isinstance(item, str) else item, where)
    elif isinstance(spec, dict) and "_target_" not in spec:
        for key, entry in spec.items():
            if entry is not None:
                yield key, _from_entry(key, entry, f"{where}.{key}")
    elif spec is not None:
        transform = config.function(spec, where) if isinstance(spec, dict) else spec
        yield getattr(transform, "__name__", type(transform).__name__).strip("<>"), transform


def _from_entry(key: str, entry: Any, where: str) -> Any:
    if not isinstance(entry, dict) or "_target_" in entry:
        return config.function(entry, where)
    options = dict(entry)
    if "transforms" in options:
        options["transforms"] = [inner for _, inner in _named(options["transforms"], f"{where}.transforms")]
    return config.call(transform_class(key.rstrip("0123456789").rstrip("_"), where), options, where)


def _parts(transform: Any) -> Iterator[Any]:
    yield transform
    inside = transform.children() if isinstance(transform, torch.nn.Module) else ()
    for inner in getattr(transform, "transforms", inside):
        yield from _parts(inner)


class BatchStage(CloudPickleMixin):
    """Runs the `batch` steps on a batch. It is seeded from the samples' seeds alone, so it repeats on resume."""

    def __init__(self, steps: Sequence[Step], classes: int, schema: Schema) -> None:
        self._steps, self._classes, self._schema = copy.deepcopy(tuple(steps)), classes, schema
        self._held = held_generators(step.transform for step in self._steps)
        self.mixes = any(_mixes(step.transform) for step in self._steps)
        self._checked = False

    def __call__(self, batch: Sample, seeds: Sequence[int]) -> Sample:
        device = batch["image"].device
        if not self._checked:
            self._checked, first = True, {name: value[0] for name, value in batch.items() if torch.is_tensor(value)}
            check_alignment(self._steps, "batch", first | {"image": first["image"].movedim(0, -1)}, self._schema)
        with torch.no_grad(), globals_kept(self._held), _generator_kept(device):
            for number, step in enumerate(self._steps):
                step_seeds = [(seed * (2 * number + 3) + 1) % 2**64 for seed in seeds]
                try:
                    batch = self._run(step, batch, step_seeds)
                except (LazyDataError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    raise StepError(
                        f"{WHERE}.{step.name} failed on images of shape {tuple(batch['image'].shape)}: "
                        f"{type(error).__name__}: {error}. Change the step."
                    ) from error
        return batch

    def _run(self, step: Step, batch: Sample, seeds: list[int]) -> Sample:
        """A function gets the whole batch. Any other step runs on each image, from the same seeds if aligned."""

        def seeded(runner: Callable[[Sample, list[int]], Sample], batch: Sample, seeds: list[int]) -> Sample:
            seed_globals(seeds[0], self._held)
            if (device := batch["image"].device).type != "cpu":
                torch.get_device_module(device).manual_seed(seeds[0])
            return runner(batch, seeds)

        if not isinstance(step.transform, torch.nn.Module) and not vision.is_transform(step.transform):
            return seeded(functools.partial(_run_function, step.transform), batch, seeds)
        runner = self._runner(step, batch)
        result = seeded(runner, batch, seeds)
        # Mixed labels hold only if every image is mixed by the same share.
        shared = self._schema.aligned or _mixes(step.transform)
        for number, name in enumerate((name for name in self._schema.images if name in batch), 1):
            if shared and batch[name].shape[-2:] != batch["image"].shape[-2:]:
                raise ValueError(f"{name!r} is not of the image's size, so they cannot share a draw")
            own = seeds if shared else [seed ^ number for seed in seeds]
            result[name] = seeded(runner, {**batch, "image": batch[name]}, own)["image"]
        return result

    def _runner(self, step: Step, batch: Sample) -> Callable[[Sample, list[int]], Sample]:
        transform = step.transform
        recolours = all(map(_is_known, _parts(transform))) and not (moves_pixels(step) or _mixes(transform))
        for name in ("boxes", "keypoints", *(() if recolours else self._schema.followers)):
            if name in batch:
                raise TypeError(f"{name} would not follow the images; move it to data.pipeline.train")
        if "mask" in batch and batch["mask"].ndim != 3:
            raise TypeError("only a mask of height x width can follow its image; move it to data.pipeline.train")
        if isinstance(transform, torch.nn.Module):
            transform.to(batch["image"].device)
        if _mixes(transform):
            return functools.partial(_run_mixing, transform, self._classes)
        in_torchvision = any(map(vision.is_transform, _parts(transform)))
        return functools.partial(_run_per_sample if in_torchvision else _run_on_batch, transform)


def _generator_kept(device: torch.device) -> Any:
    return (
        contextlib.nullcontext() if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )


def _run_function(function: Callable[[Sample], Any], batch: Sample, seeds: list[int]) -> Sample:
    result = function(dict(batch))
    if not isinstance(result, dict):
        raise TypeError(f"it returned {type(result).__name__}, but a function must return the batch dict")
    return result


def _mask_error() -> TypeError:
    return TypeError("it sees only images, so masks would not follow; use torchvision's v2, Kornia or a function")


def _run_on_batch(module: Any, batch: Sample, seeds: list[int]) -> Sample:
    """Calls a module once on the whole batch. Kornia draws separate parameters for each sample."""
    if "mask" not in batch:
        return {**batch, "image": module(batch["image"])}
    if not type(module).__module__.startswith("kornia.augmentation"):
        raise _mask_error()
    sequential = config.extra("kornia.augmentation", "kornia").AugmentationSequential
    sequential = module if isinstance(module, sequential) else sequential(module)
    images, masks = sequential(batch["image"], batch["mask"][:, None].float(), data_keys=["input", "mask"])
    return {**batch, "image": images, "mask": masks[:, 0].long()}


def _run_per_sample(transform: Any, batch: Sample, seeds: list[int]) -> Sample:
    """Calls a transform on each sample, since torchvision draws its parameters once per call."""
    if "mask" in batch and not isinstance(transform, v2.Transform):
        raise _mask_error()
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
