"""The `batch` stage: steps on a whole training batch of floats in 0-1, on the device that it is on."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, LazyDataError, StepError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.fingerprint.generators import held_generators
from lightning_lazydata.libraries import on_batches
from lightning_lazydata.libraries.interface import pad_masks_with
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.checks.alignment import check_alignment, check_mask_sizes
from lightning_lazydata.pipeline.views import Views
from lightning_lazydata.seeds import globals_kept, seed_globals
from lightning_lazydata.system import CloudPickleMixin

WHERE = "data.pipeline.batch"


def parse_batch(spec: Any) -> tuple[Step, ...]:
    steps = tuple(
        Step(name, copy.deepcopy(transform), "float") for name, transform in _named(config.plain(spec), WHERE)
    )
    for step in steps:
        where = f"{WHERE}.{step.name}"
        if isinstance(step.transform, Views):
            raise ConfigError(f"{where} works on one array at a time. Move it to data.pipeline.train.")
        if isinstance(step.transform, type) or not callable(step.transform):
            raise ConfigError(f"{where} cannot be {step.transform!r}. Give a module, or a function of the batch dict.")
        on_batches.check(step.transform, where)
    return steps


def _named(spec: Any, where: str) -> Iterator[tuple[str, Any]]:
    spec = on_batches.unpack(spec)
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
    return config.call(on_batches.transform_class(key.rstrip("0123456789").rstrip("_"), where), options, where)


class BatchStage(CloudPickleMixin):
    """Runs the `batch` steps on a batch. It is seeded from the samples' seeds alone, so it repeats on resume."""

    def __init__(self, steps: Sequence[Step], classes: int, schema: Schema) -> None:
        self._steps, self._classes, self._schema = copy.deepcopy(tuple(steps)), classes, schema
        for step in self._steps:
            pad_masks_with(step, schema.ignore_index)
        self._held = held_generators(step.transform for step in self._steps)
        self.mixes = any(on_batches.mixes(step.transform) for step in self._steps)
        self._checked = False

    def __call__(self, batch: Sample, seeds: Sequence[int]) -> Sample:
        device = batch["image"].device
        with torch.no_grad(), globals_kept(self._held), _generator_kept(device):
            for number, step in enumerate(self._steps):
                step_seeds = [(seed * (2 * number + 3) + 1) % 2**64 for seed in seeds]
                given = batch
                try:
                    batch = self._run(step, batch, step_seeds)
                except (LazyDataError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    raise StepError(
                        f"{WHERE}.{step.name} failed on images of shape {tuple(batch['image'].shape)}: "
                        f"{type(error).__name__}: {error}. Change the step."
                    ) from error
                if not self._checked:
                    check_alignment([step], "batch", self._first(given), self._schema)
                    check_mask_sizes(self._first(given), self._first(batch), f"{WHERE}.{step.name}", self._schema)
        self._checked = True
        return batch

    def _first(self, batch: Sample) -> Sample:
        """The batch's first sample, with the channels of its images and maps last."""
        first = {name: value[0] for name, value in batch.items() if torch.is_tensor(value) and value.ndim}
        named = (name for name, kind in self._schema.named.items() if kind.has_channels and name in first)
        return first | {name: first[name].movedim(0, -1) for name in named}

    def _run(self, step: Step, batch: Sample, seeds: list[int]) -> Sample:
        """A function gets the whole batch. Any other step runs on each image, from the same seeds if aligned."""

        def seeded(runner: on_batches.BatchCall, batch: Sample, seeds: list[int]) -> Sample:
            seed_globals(seeds[0], self._held)
            if (device := batch["image"].device).type != "cpu":
                torch.get_device_module(device).manual_seed(seeds[0])
            return runner(batch, seeds)

        if not on_batches.is_transform(step.transform):
            return seeded(functools.partial(_run_function, step.transform), batch, seeds)
        runner = self._runner(step, batch)
        result = seeded(runner, batch, seeds)
        # Mixed labels hold only if every image is mixed by the same share.
        shared = self._schema.aligned or on_batches.mixes(step.transform)
        for number, name in enumerate((name for name in self._schema.images if name in batch), 1):
            if shared and batch[name].shape[-2:] != batch["image"].shape[-2:]:
                raise ValueError(f"{name!r} is not of the image's size, so they cannot share a draw")
            own = seeds if shared else [seed ^ number for seed in seeds]
            result[name] = seeded(runner, {**batch, "image": batch[name]}, own)["image"]
        return result

    def _runner(self, step: Step, batch: Sample) -> on_batches.BatchCall:
        transform = step.transform
        recolours = on_batches.only_recolours(step)
        for name in ("boxes", "keypoints", *(() if recolours else self._schema.followers)):
            if name in batch:
                raise TypeError(f"{name} would not follow the images; move it to data.pipeline.train")
        if "mask" in batch and batch["mask"].ndim != 1 + self._schema.axes:
            raise TypeError("only a mask of height x width can follow its image; move it to data.pipeline.train")
        if "mask" in batch and not recolours and batch["mask"].shape[-2:] != batch["image"].shape[-2:]:
            raise ValueError("the mask is not of the image's size, so they cannot stay aligned")
        if isinstance(transform, torch.nn.Module):
            transform.to(batch["image"].device)
        call = on_batches.call_of(transform, self._classes, self._schema.ignore_index)
        return call if self._schema.axes == 2 else functools.partial(on_batches.on_stacks, transform, call)


def _generator_kept(device: torch.device) -> Any:
    return (
        contextlib.nullcontext() if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )


def _run_function(function: Callable[[Sample], Any], batch: Sample, seeds: list[int]) -> Sample:
    result = function(dict(batch))
    if not isinstance(result, dict):
        raise TypeError(f"it returned {type(result).__name__}, but a function must return the batch dict")
    return result
