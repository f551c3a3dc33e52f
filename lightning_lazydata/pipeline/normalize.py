"""The `normalize` setting, and how it relates to Normalize steps in the stages."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.store import Scaling
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.views import Views, every_step

WHERE = "data.pipeline.normalize"


@dataclass(frozen=True)
class Normalization:
    """`(x / scale - mean) / std` in float32. The default scale is 255 for uint8, 65535 for uint16, and else 1."""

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
        if not (len(means) and np.isfinite([means, stds]).all() and (stds > 0).all()):
            raise ConfigError(f"{WHERE} cannot use mean={mean!r}, std={std!r}. Each std must be above 0.")
        return cls(tuple(means.tolist()), tuple(stds.tolist()), scale)

    @classmethod
    def measure(cls, images: Iterable[Array], blank: float | None = None) -> Self:
        """The mean and deviation of each channel, without the pixels that are `blank` in all channels."""
        count, mean, squares = 0, np.zeros(1), np.zeros(1)
        for image in images:
            image = image.reshape(-1, *image.shape[-2:])
            # Large images are thinned out to about a million pixels.
            stride = max(1, int((image.shape[0] * image.shape[1]) ** 0.5) // 1024)
            planes = np.ascontiguousarray(image[::stride, ::stride].transpose(2, 0, 1), np.float64)
            pixels = planes.reshape(len(planes), -1)
            pixels = (pixels if blank is None else pixels[:, (pixels != blank).any(axis=0)]) / cls().white(image.dtype)
            if not pixels.size:
                continue
            shift, size = pixels.mean(axis=1) - mean, pixels.shape[1]
            squares = squares + size * pixels.var(axis=1) + shift**2 * count * size / (count + size)
            count += size
            mean = mean + shift * size / count
        std = np.sqrt(squares / max(count, 1))
        return cls.of(mean, np.where(std > 1e-12, std, 1.0))

    def to_stored(self) -> dict[str, Any]:
        """Its form in checkpoints and exports, which `of` takes as keywords."""
        return {"mean": self.mean, "std": self.std, "scale": self.scale}

    def is_close(self, other: object) -> bool:
        """Whether the other is the same but for float32's rounding."""
        if not isinstance(other, Normalization) or self.scale != other.scale:
            return False
        own, others = np.array((self.mean, self.std)), np.array((other.mean, other.std))
        return (own.size == others.size or 2 in (own.size, others.size)) and np.allclose(own, others, 1e-6, 0)

    def white(self, dtype: Any) -> float:
        return self.scale or {"uint8": 255.0, "uint16": 65535.0}.get(np.dtype(dtype).name, 1.0)

    def scaling(self, dtype: Any, channels: int) -> Scaling:
        """Its numbers for an image of this dtype and this many channels."""
        return _scaling(self, np.dtype(dtype), channels)

    def on_device(self, images: torch.Tensor, axes: int = 2) -> torch.Tensor:
        """Normalizes uint8 images of shape (..., channels, height, width), with the arithmetic of `Scaling`."""
        mean, std = self.tensors(images, were_uint8=True, axes=axes)
        return images.float().div_(self.white(np.uint8)).sub_(mean).div_(std)

    def tensors(self, images: torch.Tensor, were_uint8: bool, axes: int = 2) -> list[torch.Tensor]:
        """The mean and std on the images' device. They are cached, since each copy to a GPU would synchronize it."""
        scaling = self.scaling(np.uint8 if were_uint8 else np.float32, images.shape[-1 - axes])
        return _device_tensors(scaling, images.device, axes)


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


Stages = dict[str, tuple[Step, ...]]


def normalizes(steps: Iterable[Step]) -> bool:
    """Whether there is a Normalize among the steps, however deep."""
    return any(traits_of(step).normalizes for step in every_step(steps))


def common(found: Iterable[Normalization | None]) -> Normalization | None:
    """The first of these normalizations, if all are the same."""
    first, *others = found
    return first if first and all(map(first.is_close, others)) else None


def _normalization(step: Step, literally: bool) -> Normalization | None:
    if (found := traits_of(step).normalization) is None:
        return None
    mean, std, white = found
    # The default max_pixel_value of 255 is read as "the dtype's maximum", so floats and uint16 scale correctly.
    return Normalization.of(mean, std, None if white == 255 and not literally else white)


def split_normalize(steps: tuple[Step, ...], literally: bool = False) -> tuple[tuple[Step, ...], Normalization | None]:
    """Splits off a final Normalize, if it is the only one: the other steps, and its Normalization or None.

    In a `Views`, it must be last in every view.
    """
    last = steps[-1].transform if steps else None
    rest, found = steps[:-1], _normalization(steps[-1], literally) if steps else None
    if isinstance(last, Views):
        branches, finals = zip(*(split_normalize(branch, literally) for branch in last.transforms), strict=True)
        rest += (dataclasses.replace(steps[-1], transform=Views(branches, last.count)),)
        found = common(finals)
    return (rest, found) if found and not normalizes(rest) else (steps, None)


def move_normalize(stages: Mapping[str, tuple[Step, ...]], setting: Setting) -> tuple[Stages, Setting]:
    """Moves a final Normalize out of the stages and into the setting. One that other steps follow stays a step."""
    fixed = stages["fixed"]
    has_preset = any(traits_of(step).is_weights_preset for steps in stages.values() for step in every_step(steps))
    twice = ConfigError(f"data.pipeline has a Normalize step, and {WHERE} is set as well. Remove one of them.")
    if has_preset and isinstance(setting, Normalization) and setting != UNIT:
        raise ConfigError(f"{twice} The transforms() of torchvision's weights end with one.")
    normalizing = {name: fixed + stages[name] for name in ("train", "eval") if normalizes(fixed + stages[name])}
    if not normalizing:
        return dict(stages), setting
    finals = [split_normalize(steps)[1] for steps in normalizing.values()]
    shared = common(finals)
    if setting not in (UNIT, None) and not (shared and shared.is_close(setting)):
        raise twice
    if has_preset:
        return dict(stages), setting
    if None not in finals:
        if shared is None:
            raise ConfigError("data.pipeline.train and eval close with different Normalize steps. Make them the same.")
        taken = {name: split_normalize(stages[name])[0] for name in ("fixed", "train", "eval")}
        return {**stages, **taken}, shared
    if len(normalizing) == 1:
        (has,), (lacks,) = normalizing, {"train", "eval"} - set(normalizing)
        raise ConfigError(
            f"data.pipeline.{has} has a Normalize among its steps and {lacks} has none, so their images would differ "
            f"in range. Add it to data.pipeline.{lacks}, or set {WHERE} in its place."
        )
    return dict(stages), setting


@functools.lru_cache(maxsize=16)
def _device_tensors(scaling: Scaling, device: torch.device, axes: int) -> list[torch.Tensor]:
    with torch.inference_mode(False):
        rows = torch.tensor([scaling.mean, scaling.std], dtype=torch.float32, device=device)
        return list(rows.view(2, -1, *[1] * axes))


@functools.lru_cache(maxsize=16)
def _scaling(normalization: Normalization, dtype: np.dtype[Any], channels: int) -> Scaling:
    white = normalization.white(dtype)
    if dtype == np.uint8 and white == 255 and max(normalization.mean) > 1:
        raise ConfigError(
            f"{WHERE} has mean={list(normalization.mean)}, but uint8 images are scaled to 0-1 first. "
            "Divide mean and std by 255."
        )
    if channels == 1 and IMAGENET.is_close(dataclasses.replace(normalization, scale=None)):
        normalization = _IMAGENET_GREY
    if len(normalization.mean) not in (1, channels):
        raise ConfigError(
            f"{WHERE} has {len(normalization.mean)} means, but the image has {channels} channels. "
            "Give a mean and std for each, or use normalize=dataset."
        )
    mean, std = (np.resize(np.array(row, np.float32), channels) for row in (normalization.mean, normalization.std))
    return Scaling(white, tuple(mean.tolist()), tuple(std.tolist()))
