"""The package's own steps for scans, which the preset `volume` runs in `fixed`."""

import math
from typing import Any

import numpy as np
import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.ops.geometry import Resize, Size
from lightning_lazydata.ops.voxel_grid import moved_affine

_MOST_VOXELS = 2_000_000_000


class Resample:
    """Resamples a volume to a `spacing` in millimetres, or to a `size`: one number, or depth, height and width.

    Images and maps are interpolated, masks take the nearest value, and the volume covers the same space as before.
    """

    def __init__(self, spacing: Any = None, size: Any = None) -> None:
        if (spacing is None) == (size is None):
            raise ConfigError("Resample needs either a spacing or a size.")
        given = config.plain(size if spacing is None else spacing)
        numbers = _numbers(given if isinstance(given, list | tuple) else [given] * 3, 3)
        if not numbers or min(numbers) <= 0:
            name = "size" if spacing is None else "spacing"
            raise ConfigError(f"A {name} cannot be {given!r}. Give a number above 0, or [depth, height, width].")
        self.spacing, self.size = numbers * (size is None), numbers * (spacing is None)

    def __call__(self, sample: Sample, schema: Schema = Schema()) -> Sample:  # noqa: B008
        if "affine" not in sample:
            raise TypeError("it takes only a volume, with its affine")
        before = sample["image"].shape[:3]
        wanted = self.size or np.linalg.norm(sample["affine"][:3, :3], axis=0) * before / self.spacing
        size = tuple(max(1, round(length)) for length in wanted)
        if math.prod(size) > _MOST_VOXELS:
            raise ValueError(f"{size} is over the limit of {_MOST_VOXELS:,} voxels; a spacing is in millimetres")
        moved = {name: _resized(sample[name], size, how.interpolated) for name, how in schema.motions(sample).items()}
        return {**sample, **moved, "affine": moved_affine(sample["affine"], [Resize(size)], before)}


def _resized(array: Array, size: Size, interpolated: bool) -> Array:
    if array.shape[:3] == size:
        return array
    given = torch.from_numpy(np.array(np.moveaxis(array.reshape(*array.shape[:3], -1), 3, 0), np.float32, order="C"))
    made = torch.nn.functional.interpolate(given[None], size, mode="trilinear" if interpolated else "nearest-exact")[0]
    made = made if array.dtype.kind == "f" else made.round_()
    return np.ascontiguousarray(made.movedim(0, 3).numpy(), array.dtype).reshape(*size, *array.shape[3:])


class IntensityWindow:
    """Clips the image to a `window` of values, such as [-57, 164] Hounsfield units, and scales that to 0-1."""

    def __init__(self, window: Any) -> None:
        given = config.plain(window)
        self.window = _numbers(given if isinstance(given, list | tuple) else [], 2)
        if not self.window or self.window[0] >= self.window[1]:
            raise ConfigError(f"A window cannot be {given!r}. Give its lowest and highest value, as in [-57, 164].")

    def __call__(self, sample: Sample, schema: Schema = Schema()) -> Sample:  # noqa: B008
        (low, high), names = self.window, sample.keys() & {"image", *schema.images}
        scaled = {name: (np.asarray(sample[name], np.float32) - low) / (high - low) for name in names}
        return sample | {name: image.clip(0, 1, out=image) for name, image in scaled.items()}


def _numbers(values: Any, count: int) -> tuple[float, ...]:
    """The values as floats, if they are so many finite numbers. Otherwise nothing."""
    are_numbers = all(isinstance(value, int | float | np.number) and math.isfinite(value) for value in values)
    return tuple(map(float, values)) if are_numbers and len(values) == count else ()


#: By the names that a config gives them.
VOLUME_STEPS = {kind.__name__: kind for kind in (Resample, IntensityWindow)}
