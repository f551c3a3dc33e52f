"""The `normalize` setting, and the last move of an image: from height x width x channels to its place in a batch."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.pipeline import albu, vision
from lightning_lazydata.pipeline.step import Step, every_step
from lightning_lazydata.sample import Array

WHERE = "data.pipeline.normalize"


@dataclass(frozen=True)
class Normalization:
    """`(x / scale - mean) / std` in float32. Unless given, the scale is white for uint8 and uint16, and else 1."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    scale: float | None = None

    @classmethod
    def of(cls, mean: Any, std: Any, scale: float | None = None) -> Self:
        try:
            means, stds = np.broadcast_arrays(np.asarray(mean, float).ravel(), np.asarray(std, float).ravel())
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{WHERE} cannot use mean={mean!r}, std={std!r}. Give a number for each channel."
            ) from error
        if not (len(means) and np.isfinite(means).all() and (stds > 0).all()):
            raise ConfigError(f"{WHERE} cannot use mean={mean!r}, std={std!r}. Each std must be above 0.")
        return cls(tuple(means.tolist()), tuple(stds.tolist()), scale)

    @classmethod
    def measure(cls, images: Iterable[Array]) -> Self:
        count, mean, squares = 0, np.zeros(1), np.zeros(1)
        for image in images:
            # Large images are thinned out to about a million pixels.
            stride = max(1, int((image.shape[0] * image.shape[1]) ** 0.5) // 1024)
            planes = np.ascontiguousarray(image[::stride, ::stride].transpose(2, 0, 1), np.float64)
            pixels = planes.reshape(len(planes), -1) / cls().white(image.dtype)
            shift, size = pixels.mean(axis=1) - mean, pixels.shape[1]
            squares = squares + size * pixels.var(axis=1) + shift**2 * count * size / (count + size)
            count += size
            mean = mean + shift * size / count
        std = np.sqrt(squares / max(count, 1))
        return cls.of(mean, np.where(std > 1e-12, std, 1.0))

    def white(self, dtype: Any) -> float:
        return self.scale or {"uint8": 255.0, "uint16": 65535.0}.get(np.dtype(dtype).name, 1.0)

    def per_channel(self, channels: int) -> tuple[Array, Array]:
        own = _IMAGENET_GREY if self == IMAGENET and channels == 1 else self
        if len(own.mean) not in (1, channels):
            raise ConfigError(
                f"{WHERE} has {len(own.mean)} means, but the image has {channels} channels. "
                "Give a mean and std for each, or use normalize=dataset."
            )
        return np.resize(np.array(own.mean, np.float32), channels), np.resize(np.array(own.std, np.float32), channels)

    def on_device(self, images: torch.Tensor) -> torch.Tensor:
        """Finishes uint8 images that are (..., channels, height, width), with the arithmetic of `write_image`."""
        mean, std = _on(images.device, self, images.shape[-3])
        return images.float().div_(self.white(np.uint8)).sub_(mean).div_(std)


UNIT = Normalization()
IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_IMAGENET_GREY = Normalization((0.449,), (0.226,))

#: A normalization, "dataset" for one that is still to be measured, or None to leave images as they are.
Setting = Normalization | str | None


def parse_normalize(spec: Any) -> Setting:
    spec = config.plain(spec)
    if isinstance(spec, dict):
        config.check_keys(spec, ("mean", "std"), WHERE)
        return config.call(Normalization.of, spec, WHERE)
    if spec is None or isinstance(spec, Normalization):
        return spec
    named: dict[str, Setting] = {"unit": UNIT, "imagenet": IMAGENET, "dataset": "dataset", "none": None, "None": None}
    return named[config.one_of(spec, named, WHERE)]


def _normalization(step: Step) -> Normalization | None:
    transform = step.transform
    if vision.stock_name(transform) == "Normalize":
        return Normalization.of(transform.mean, transform.std)
    if albu.stock_name(transform) == "Normalize" and transform.normalization == "standard" and transform.p >= 1:
        # Its default of 255 is meant as white, which for floats and uint16 it is not.
        scale = None if transform.max_pixel_value == 255 else float(transform.max_pixel_value)
        return Normalization.of(transform.mean, transform.std, scale)
    return None


def take_closing(
    stages: Mapping[str, tuple[Step, ...]], setting: Setting
) -> tuple[dict[str, tuple[Step, ...]], Setting]:
    """Takes a Normalize that closes the stages as the setting. One that other steps follow stays a step."""
    live = bool(stages["train"] or stages["eval"])
    closing = {
        name: steps[-1]
        for name, steps in stages.items()
        if steps and _normalization(steps[-1]) and live != (name == "fixed")
    }
    found = [step for steps in stages.values() for step in every_step(steps) if _normalization(step)]
    taken = {_normalization(step) for step in found}
    if len(taken) > 1 and len(found) == len(closing):
        raise ConfigError("data.pipeline.train and eval close with different Normalize steps. Make them the same.")
    if found and setting not in (UNIT, None) and (taken != {setting} or len(found) > len(closing)):
        raise ConfigError(f"data.pipeline has a Normalize step, and {WHERE} is set as well. Remove one of them.")
    if not found or len(found) > len(closing):
        return dict(stages), setting
    return {name: steps[:-1] if name in closing else steps for name, steps in stages.items()}, taken.pop()


@functools.lru_cache(maxsize=16)
def _on(device: torch.device, normalization: Normalization, channels: int) -> list[torch.Tensor]:
    with torch.inference_mode(False):
        return [torch.from_numpy(values)[:, None, None].to(device) for values in normalization.per_channel(channels)]


@functools.lru_cache(maxsize=16)
def _tables(normalization: Normalization, channels: int) -> tuple[list[Array], Array]:
    """What each uint8 value becomes: a table for each channel, and the same interleaved."""
    mean, std = normalization.per_channel(channels)
    table = (np.arange(256, dtype=np.float32)[:, None] / np.float32(normalization.white(np.uint8)) - mean) / std
    return list(np.ascontiguousarray(table.T)), table[None]


def write_image(image: Array, out: Array, normalization: Normalization | None) -> None:
    """Writes an image into `out`, which is channels x height x width in either memory order."""
    channels, interleaved = image.shape[2], out.transpose(1, 2, 0)
    if image.dtype != np.uint8 or channels > 4:
        if normalization is not None:
            mean, std = normalization.per_channel(channels)
            image = (image.astype(np.float32) / np.float32(normalization.white(image.dtype)) - mean) / std
        interleaved[...] = image
    elif interleaved.flags.c_contiguous:
        if normalization is None:
            interleaved[...] = image
        else:
            cv2.LUT(image, _tables(normalization, channels)[1], interleaved)
    elif normalization is None:
        cv2.split(image, list(out))
    else:
        for plane, table, target in zip(cv2.split(image), _tables(normalization, channels)[0], out, strict=True):
            cv2.LUT(plane, table, target)
