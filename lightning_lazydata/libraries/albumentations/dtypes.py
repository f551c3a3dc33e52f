"""Runs albumentations' colour steps on images that are neither uint8 nor float32.

The library is written for those two. On others, many of its steps give wrong values in another dtype, with no error.
Such a step is found by trying it, and then gets the image as float32 in 0-1.
"""

import contextlib
import copy
import warnings
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array

_TRIAL_SIDE, _TOLERANCE = 64, 0.02


def _white(dtype: np.dtype[Any]) -> float:
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def to_floats(image: Array) -> Array:
    if image.dtype.kind not in "uf":
        raise TypeError(f"it gives wrong values for {image.dtype}; scale the image to floats in 0-1 before this step")
    return (image / _white(image.dtype)).astype(np.float32)


def from_floats(image: Array, dtype: np.dtype[Any]) -> Array:
    scaled = image if dtype.kind == "f" else np.rint(image.clip(0, 1) * np.float64(_white(dtype)))
    return scaled.astype(dtype)


def _ramp(channels: int) -> Array:
    return np.linspace(0, 1, _TRIAL_SIDE**2 * channels, dtype=np.float32).reshape(_TRIAL_SIDE, _TRIAL_SIDE, channels)


def _result(transform: Any, image: Array) -> Array | None:
    """What the transform makes of an image, or None if it fails. The real call will say what is wrong then."""
    twin = copy.deepcopy(transform)
    twin.set_random_seed(0)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        return np.asarray(twin(image=image, force_apply=True)["image"])
    return None


def clips(transform: Any, channels: int) -> bool:
    """Whether the transform cuts floats that lie far outside 0-1, such as a CT scan's, down to that range."""
    made = _result(transform, 100 * _ramp(channels) - 50)
    return made is not None and bool(0 <= made.min() <= made.max() <= 1)


def needs_floats(transform: Any, dtype: np.dtype[Any], channels: int) -> bool:
    """Whether the transform runs on this dtype, but gives another result than it does on the same image as floats."""
    own, expected = (_result(transform, image) for image in (from_floats(_ramp(channels), dtype), _ramp(channels)))
    if own is None or expected is None:
        return False
    return own.dtype != dtype or bool(np.abs(own / _white(dtype) - expected).mean() > _TOLERANCE)
